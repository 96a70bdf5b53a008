"""The probability that a step terminates its episode, and the reward if it does."""

from typing import Any

import numpy as np

from ope.nuisance.dynamics.hazard import fit_hazard
from ope.nuisance.encoding import Scaler
from ope.nuisance.fitting import suppress_fit_warnings

_MAX_BOUNDARY_P_VALUE = 0.01
_MAX_CLASS_ROWS = 20_000
_MIN_DISTANCE = 1e-3


class TerminationModel:
    """Boundaries past which every logged step terminated, and a classifier for the steps within them.

    Many tasks end when a coordinate leaves a range. A classifier would blur that boundary, and end the
    episodes of a policy that stays close to it. A regression tree predicts the terminal reward.

    Args:
        features: Standardized, with the rows in random order.
        terminated: A mask over the rows.
        reward: Of each row.
        candidates: The columns of `features` that describe the next state, and may have a boundary.
    """

    @suppress_fit_warnings()
    def __init__(
        self, features: np.ndarray, terminated: np.ndarray, reward: np.ndarray, candidates: slice
    ) -> None:
        self._scaler = Scaler(reward[terminated])
        self._reward = fit_tree(features[terminated], self._scaler.transform(reward[terminated]))
        self._candidates, self._boundaries = candidates, _find_boundaries(features[:, candidates], terminated)
        features, is_within = self._append_distances(features)
        features, terminated = features[is_within], terminated[is_within]
        self._hazard, self._rate, self._odds_factor = None, float(terminated.mean()), 1.0
        if 0 < self._rate < 1:
            kept = np.where(terminated, np.cumsum(terminated), np.cumsum(~terminated)) <= _MAX_CLASS_ROWS
            self._odds_factor = kept[~terminated].mean() / kept[terminated].mean()
            self._hazard = fit_hazard(features[kept], terminated[kept], candidates)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the termination probability and the terminal reward, in shape (2, row_count)."""
        reward = self._scaler.inverse_transform(self._reward.tree_.predict(features).ravel())
        features, is_within = self._append_distances(features)
        if self._hazard is None:
            return np.array([np.where(is_within, self._rate, 1), reward])
        hazard = self._hazard(features)
        hazard = hazard * self._odds_factor / (hazard * self._odds_factor + 1 - hazard)
        return np.array([np.where(is_within, hazard, 1), reward])

    def _append_distances(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append the logarithm of the distance to each boundary. Also mask the rows within all of them."""
        columns, signs, limits = self._boundaries
        distance = limits - signs * features[:, self._candidates][:, columns]
        return np.hstack((features, np.log(distance.clip(0) + _MIN_DISTANCE))), (distance >= 0).all(axis=1)


def _find_boundaries(values: np.ndarray, terminated: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the ends of the non-terminal rows' ranges that significantly many terminal rows exceed.

    Returns:
        Columns, signs and limits: a row terminates if any `sign * value[column] > limit`.
    """
    width, boundaries, limits = values.shape[1], [], []
    signed = np.hstack((values, -values))
    ends, remaining = signed[~terminated].max(axis=0, initial=-np.inf), signed[terminated]
    while len(remaining) and not terminated.all():
        is_beyond = remaining > ends
        best = int(is_beyond.sum(axis=0).argmax())
        is_explained, rate = is_beyond[:, best], len(remaining) / (len(remaining) + (~terminated).sum())
        if 2 * width * rate ** is_explained.sum() > _MAX_BOUNDARY_P_VALUE:
            break
        boundaries.append(best)
        limits.append((ends[best] + remaining[is_explained, best].min()) / 2)
        remaining = remaining[~is_explained]
    is_lower, columns = np.divmod(np.array(boundaries, dtype=np.intp), width)
    return columns, (1 - 2 * is_lower).astype(np.float32), np.array(limits, np.float32)


def fit_tree(inputs: np.ndarray, outcome: np.ndarray) -> Any:
    """Fit a deterministic regression tree."""
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(min_samples_leaf=3, random_state=0).fit(inputs, outcome)
