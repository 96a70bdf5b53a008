"""The greedy policies of Q-functions.

`select_actions(observations, is_allowed)` returns probabilities of shape (batch, actions). `is_allowed` is a
boolean array of that shape, or None to allow every action.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from agents.encoding import HashIndex, RangeIndex
from agents.spaces import flatten_observations, to_user_observations
from ope import InputError
from ope.features import RandomFourier, chunks
from ope.internal import call_in_batches, count_rows, jit

Features = Callable[[Any], np.ndarray]

_RELATIVE_ROUNDING = 1e-6  # The rounding error of a float32 Q-value, relative to its sum of absolute weights.
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class LinearGreedyPolicy:
    """Selects the action that maximizes `features(observation) @ weights[action]`."""

    features: Features
    weights: np.ndarray

    def __call__(self, observations: Any) -> np.ndarray:
        return self.select_actions(observations, None)

    def select_actions(self, observations: Any, is_allowed: np.ndarray | None) -> np.ndarray:
        if isinstance(self.features, RandomFourier):
            observations = flatten_observations(observations)
        if not isinstance(observations, dict | tuple):
            observations = np.asarray(observations)
        q = np.empty((count_rows(observations), len(self.weights)))
        compute_q = jit(_compute_q, fastmath=True)
        for chunk in chunks(len(q)):
            compute_q(self.weights, self.compute_features(_slice_rows(observations, chunk)), q[chunk])
        if is_allowed is not None:
            q[~is_allowed] = -np.inf
        if isinstance(self.features, RandomFourier):
            # float32 rounding depends on the processor, so near ties are resolved in float64.
            tolerance = _RELATIVE_ROUNDING * np.abs(self.weights).sum(axis=1).max()
            is_near_max = q > q.max(axis=1, keepdims=True) - tolerance
            if len(ties := np.flatnonzero(is_near_max.sum(axis=1) > 1)):
                compute_exact_q = partial(self.features.compute_projection, weights=self.weights)
                q[ties] = np.where(
                    q[ties] > -np.inf, call_in_batches(compute_exact_q, observations[ties]), -np.inf
                )
        return 1.0 * (np.arange(len(self.weights)) == q.argmax(axis=1)[:, None])

    def compute_features(self, observations: Any) -> np.ndarray:
        """Return contiguous float32 features. Check their shape, since compiled loops check no bounds."""
        features = np.ascontiguousarray(apply_features(self.features, observations), dtype=np.float32)
        if features.shape != (shape := (count_rows(observations), self.weights.shape[1])):
            raise InputError(f"returned shape {features.shape}, expected {shape}", "features")
        return features


def apply_features(features: Features, observations: Any) -> np.ndarray:
    """Call `features` on a batch in the form that it takes: flat for `RandomFourier`, else as a policy."""
    convert = flatten_observations if isinstance(features, RandomFourier) else to_user_observations
    return features(convert(observations))


def _slice_rows(observations: Any, rows: slice) -> Any:
    if isinstance(observations, dict):
        return {key: _slice_rows(part, rows) for key, part in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_slice_rows(part, rows) for part in observations)
    return observations[rows]


def _compute_q(weights: np.ndarray, features: np.ndarray, q: np.ndarray) -> None:
    """Set `q` to `features @ weights.T`. BLAS is several times slower for a product with so few columns."""
    for row in range(len(q)):
        for action in range(len(weights)):
            total = np.float32(0)
            for j in range(weights.shape[1]):
                total += weights[action, j] * features[row, j]
            q[row, action] = total


@dataclass(frozen=True, eq=False)
class TableGreedyPolicy:
    """Selects the action that maximizes `q[state]`, and is uniform where no allowed action was ever tried.

    Attributes:
        index: Maps observations to states.
        q: The Q-values, with shape (states, actions). They are -inf for an action that was never tried.
        splits_ties: Whether tied actions share the probability. Otherwise the lowest index has it.
    """

    index: RangeIndex | HashIndex
    q: np.ndarray
    splits_ties: bool = False

    def __call__(self, observations: Any) -> np.ndarray:
        return self.select_actions(observations, None)

    def select_actions(self, observations: Any, is_allowed: np.ndarray | None) -> np.ndarray:
        states = self.index.find_states(observations)
        is_allowed = np.ones(self.q.shape[1], dtype=bool) if is_allowed is None else is_allowed
        q = np.where((states >= 0)[:, None] & is_allowed, self.q[states], -np.inf)
        is_selected = find_maxima(q) & is_allowed
        if not self.splits_ties:
            is_selected &= (is_selected.cumsum(axis=1) == 1) | (q == -np.inf)
        return is_selected / is_selected.sum(axis=1, keepdims=True)


def find_maxima(q: np.ndarray) -> np.ndarray:
    """Return the mask of the values that tie for the maximum of their row."""
    max_q = q.max(axis=1, keepdims=True)
    return q >= max_q - _TIE_TOLERANCE * np.abs(max_q)


@dataclass(frozen=True, eq=False)
class MaskedGreedyPolicy:
    """Selects the best action of `policy` that the action mask allows.

    Attributes:
        policy: The greedy policy of the Q-function.
        part_sizes: The number of values of each part of an action. A Discrete action has one part.
    """

    policy: LinearGreedyPolicy | TableGreedyPolicy
    part_sizes: tuple[int, ...]

    requires_action_mask = True

    def __call__(self, observations: Any, action_mask: ArrayLike | None = None) -> np.ndarray:
        if action_mask is None:
            return self.policy(observations)
        mask = np.asarray(action_mask, dtype=bool)
        if mask.shape != (shape := (count_rows(observations), sum(self.part_sizes))):
            raise InputError(f"has shape {mask.shape}, expected {shape}", "action_mask")
        parts = np.split(mask, np.cumsum(self.part_sizes[:-1], dtype=np.int64), axis=1)
        is_allowed = reduce(lambda a, b: (a[:, :, None] & b[:, None, :]).reshape(len(mask), -1), parts)
        is_allowed = is_allowed | ~is_allowed.any(axis=1, keepdims=True)  # As in a terminal state.
        return self.policy.select_actions(observations, is_allowed)


def apply_masks(policy: LinearGreedyPolicy | TableGreedyPolicy, part_sizes: tuple[int, ...] | None) -> Any:
    """Return `policy` as one that takes action masks, unless `part_sizes` is None."""
    return policy if part_sizes is None else MaskedGreedyPolicy(policy, part_sizes)
