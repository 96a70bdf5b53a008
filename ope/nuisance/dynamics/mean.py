"""The conditional mean of a dynamics model: a linear model, plus a network that grows while it gains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ope._base.batches import call_in_batches
from ope.nuisance.projection import compute_marginal_ratio
from ope.nuisance.regression import RidgePath, is_significant_gain

_REFERENCE_ROWS, _REFERENCE_UPDATES, _UPDATE_RANGE = 64_000, 7500, (300, 20_000)
_UPDATE_GROWTH, _MIN_TRIAL_UPDATES = 2.5, 600
_PENALTIES = 10.0 ** np.arange(-6, 4)
_LINEAR_SCALE = 30  # Weakens the penalty on the inputs, so that a noisy outcome shrinks to a linear model.
_MAX_RIDGE_ROWS = 200_000
_RATIO_PENALTY = 10  # Relative to a sum over the rows.


class Capacity(NamedTuple):
    """The size of a network and the length of its training."""

    width: int
    depth: int
    update_count: int


def list_capacities(row_count: int) -> list[Capacity]:
    """List the capacities that `row_count` training rows allow. Each costs about four times the previous."""
    size = row_count / _REFERENCE_ROWS
    counts = [float(np.clip(_REFERENCE_UPDATES * min(size, size**0.5), *_UPDATE_RANGE))]
    while counts[-1] / _UPDATE_GROWTH >= _MIN_TRIAL_UPDATES:
        counts.append(counts[-1] / _UPDATE_GROWTH)
    widths = [16 * max(round(count**0.4 / 7.3), 2) for count in counts]
    return [Capacity(w, 3 + (w > 32), int(count)) for w, count in zip(widths, counts, strict=True)][::-1]


def select_mean_regressor(
    inputs: np.ndarray,
    outcome: np.ndarray,
    validation_count: int,
    capacities: Sequence[Capacity],
    rng: np.random.Generator,
) -> MeanRegressor:
    """Fit each capacity in turn, until one fails to reduce the validation error significantly.

    The test is on absolute errors, since a few collisions would decide one on their squares.
    """
    best = MeanRegressor(inputs, outcome, validation_count, capacities[0], rng)
    for capacity in capacities[1:]:
        candidate = MeanRegressor(inputs, outcome, validation_count, capacity, rng)
        before, after = np.sqrt(best.validation_errors), np.sqrt(candidate.validation_errors)
        gain = ((before - after) / ((before + after).mean(axis=0) + 1e-10)).sum(axis=1)
        if not is_significant_gain(gain):
            break
        best = candidate
    return best


class MeanRegressor:
    """Regresses standardized outcomes on standardized inputs, whose rows are in random order.

    The network learns what a linear model leaves. Its output layer is then refitted by ridge regression.
    The first `validation_count` rows are held out, and select a penalty for each outcome.

    Attributes:
        validation_errors: Their squared errors, of shape (validation_count, outcome_count).
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outcome: np.ndarray,
        validation_count: int,
        capacity: Capacity,
        rng: np.random.Generator,
    ) -> None:
        from ope.nuisance.network import Network

        self.capacity, split = capacity, [validation_count]
        (held_inputs, inputs), (held_outcome, outcome) = np.split(inputs, split), np.split(outcome, split)
        design = np.column_stack((np.ones(len(inputs), np.float32), inputs))
        nonlinear = outcome - design @ np.linalg.lstsq(design[:_MAX_RIDGE_ROWS], outcome[:_MAX_RIDGE_ROWS])[0]
        nonlinear /= np.maximum(nonlinear.std(axis=0), 0.1)
        self.network = Network(inputs.shape[1], outcome.shape[1], rng, *capacity[:2], is_weighted=True)
        self.network.fit(inputs, nonlinear, capacity.update_count)

        inputs, outcome = inputs[:_MAX_RIDGE_ROWS], outcome[:_MAX_RIDGE_ROWS]
        weight = 1 / np.exp(self.network.predict_log_scale(inputs)).mean(axis=1, dtype=np.float64)
        root_weight, features = np.sqrt(weight / weight.sum())[:, None], self.network.compute_features(inputs)
        scale = np.where(np.arange(features.shape[1]) <= inputs.shape[1], _LINEAR_SCALE, 1)
        design = features * (scale * root_weight)
        self._path, self._scale = RidgePath(design.T @ design), scale.astype(np.float32)
        layers = scale[:, None] * self._path.solve(design.T @ (outcome * root_weight), _PENALTIES)
        errors = np.square(self.network.compute_features(held_inputs) @ layers - held_outcome)
        best = np.argmin(errors.sum(axis=1), axis=0), slice(None), np.arange(outcome.shape[1])
        self._output_layer, self.validation_errors = layers[best].T.astype(np.float32), errors[best].T

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Predict the standardized outcomes."""
        return call_in_batches(lambda rows: self.network.compute_features(rows) @ self._output_layer, inputs)

    def compute_leverage(self, inputs: np.ndarray) -> np.ndarray:
        """Compute the leverage of each row's network features. It is large far from the training rows."""
        features = self.network.compute_features(inputs)
        return self._path.compute_leverage(features * self._scale, _PENALTIES[:1])[:, 0]

    def compute_ratio(self, inputs: np.ndarray, target_inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Weight logged `inputs` so that their features' mean is the `weight`ed sum over `target_inputs`."""
        features = self.network.compute_features(inputs).astype(np.float64)
        target_total = len(inputs) * weight @ self.network.compute_features(target_inputs)
        return compute_marginal_ratio(features, features.T @ features, target_total, _RATIO_PENALTY)
