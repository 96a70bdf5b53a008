"""Statistics of cached estimates, which are dicts from `Estimate.to_dict`, against true values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr


class Scores(NamedTuple):
    """Arrays with one element per estimate. `error` and `width` are in units of the task's scale.

    Attributes:
        sign: 1 if the interval excludes 0 on the side of the true value, -1 if on the other side, else 0.
    """

    error: np.ndarray
    width: np.ndarray
    ok: np.ndarray
    covered: np.ndarray
    sign: np.ndarray

    @property
    def missed(self) -> np.ndarray:
        """Whether the estimate is ok although its interval excludes the true value."""
        return self.ok & ~self.covered


def score_estimates(estimates: Sequence[dict[str, Any]], true_values: ArrayLike, scale: float) -> Scores:
    low, high = np.array([estimate["interval"] for estimate in estimates]).T
    return Scores(
        error=(np.array([estimate["value"] for estimate in estimates]) - true_values) / scale,
        width=(high - low) / scale,
        ok=np.array([estimate["status"] == "ok" for estimate in estimates]),
        covered=(low <= true_values) & (true_values <= high),
        sign=(1 * (low > 0) - (high < 0)) * np.sign(true_values),
    )


def concatenate_scores(parts: Sequence[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def score_ranking(values: ArrayLike, true_values: np.ndarray, scale: float) -> tuple[float, float]:
    """Return the rank correlation, and the regret of the top target over `scale`. NaN values rank last."""
    values = np.where(np.isnan(values), -np.inf, values)
    regret = true_values.max() - true_values[values.argmax()]
    return float(spearmanr(values, true_values).statistic), float(regret / scale)


def compute_rms(errors: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
