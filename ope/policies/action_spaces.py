"""Action spaces, which convert a policy's output to a validated distribution over the allowed actions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError, find_first_row, reject_rows
from ope.data.actions import index_actions
from ope.policies.arrays import join_batches, to_array
from ope.policies.distributions import (
    Categorical,
    DiscreteDistribution,
    Factored,
    Parts,
    PointMass,
    mix_distributions,
)
from ope.policies.protocols import Deterministic

MAX_TABULATED_ACTIONS = 500  # With more combinations, actions in parts are logged as parts where possible.

_MAX_SMALL_SIZE = 32


@dataclass(frozen=True)
class DiscreteSpace:
    """Discrete actions, as far as they are known.

    Attributes:
        count: The number of joint actions.
        ranges: The values of each part, for actions in parts.
        labels: The actions, if they are not indices from 0.
        is_joint: Whether every distribution is a `Categorical`, and a mask has a column for each joint
            action. If not, a mask has one for each value of each part.
        is_count_exact: Whether a table of probabilities must have `count` columns.
        is_strict: Whether invalid probabilities are an error. A model may ask about a terminal or simulated
            observation, at which the policy is not defined. If no action is allowed there, it is uniform.
        order_columns: Puts the columns of a data frame of probabilities in the order of the actions.
    """

    count: int | None = None
    ranges: Sequence[range] | None = None
    labels: Sequence[Any] | None = None
    is_joint: bool = True
    is_count_exact: bool = True
    is_strict: bool = True
    order_columns: Callable[[Any], Any] | None = None

    @cached_property
    def parts(self) -> Any:
        """The `Parts` of `ranges`, or None."""
        return Parts(list(map(len, self.ranges))) if self.ranges else None

    @cached_property
    def starts(self) -> np.ndarray:
        """The smallest value of each part."""
        return np.array([values.start for values in self.ranges or ()])

    def to_policy_mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        """Return a copy of `mask` in the layout that a policy receives, which is part by part."""
        if mask is None:
            return None
        return self.parts.marginalize_joint(mask) > 0 if self.is_joint and self.parts else mask.copy()

    def decode_joint_actions(self, indices: np.ndarray) -> np.ndarray:
        """Return the values of the parts, of shape (batch, parts), from joint indices of shape (batch,)."""
        return np.column_stack(np.unravel_index(indices, self.parts.sizes)) + self.starts

    def index_parts(self, field: str, actions: np.ndarray) -> np.ndarray:
        """Validate the values of the parts, and return their indices from 0, of shape (batch, parts)."""
        values = checks.convert_to_floats(field, actions.reshape(len(actions), -1))
        if values.shape[1] != len(self.starts):
            raise InputError(f"has {values.shape[1]} parts for an action, expected {len(self.starts)}", field)
        indices = values - self.starts
        is_invalid = ~((indices >= 0) & (indices < self.parts.sizes) & (indices == indices.round()))
        if is_invalid.any():
            row, part = np.argwhere(is_invalid)[0].tolist()
            problem = f"action {actions[row]} is outside the action space"
            raise InputError(f"{problem}: part {part} must be in {(self.ranges or ())[part]}", field, row)
        return indices.astype(np.int64)

    def convert_output(
        self, field: str, output: Any, row_count: int, mask: np.ndarray | None
    ) -> DiscreteDistribution:
        """Convert a table, a sequence of the parts' probabilities or a `Deterministic`, and apply `mask`."""
        distribution: DiscreteDistribution
        if isinstance(output, Deterministic):
            actions = join_batches(output.choose) if self.ranges else output.choose
            distribution = self._read_actions(field, to_array(_reject_pair(field, actions)), row_count)
        elif is_per_part(output):
            distribution = self._read_parts(field, list(map(to_array, output)), row_count)
        else:
            distribution = self._read_table(field, output, row_count)
        if self.is_joint and isinstance(distribution, Factored):
            distribution = Categorical(distribution.table, distribution.parts)
        return distribution if mask is None else self.apply_mask(field, distribution, mask)

    def apply_mask(self, field: str, distribution: DiscreteDistribution, mask: Any) -> DiscreteDistribution:
        """Restrict a table, or one product of independent parts, to the allowed actions, and rescale it."""
        probabilities, parts, mask = self._align_mask(distribution, mask)
        if mask.shape != probabilities.shape:
            raise InputError(f"has shape {probabilities.shape}, but action_mask {mask.shape}", field)
        allowed = probabilities * mask
        totals = _sum_within_parts(allowed, parts)
        if not totals.all():
            if self.is_strict:
                row = find_first_row(totals == 0)
                columns = np.broadcast_to(totals == 0, mask.shape)[row]
                taken, valid = (
                    np.flatnonzero(array[row] * columns).tolist() for array in (probabilities, mask)
                )
                problem = f"takes only actions that action_mask excludes: the indices {taken[:20]}"
                raise InputError(f"{problem}, where it allows {valid[:20]}", field, row)
            allowed = np.where(totals == 0, mask | (_sum_within_parts(mask, parts) == 0), allowed)
            totals = _sum_within_parts(allowed, parts)
        return _replace_probabilities(distribution, allowed / totals)

    def mix_uniform(
        self, distribution: DiscreteDistribution, weight: float, mask: Any
    ) -> DiscreteDistribution:
        """Return `weight * distribution + (1 - weight) * uniform`, which is over the allowed actions."""
        if mask is None and isinstance(distribution, Categorical):
            table = weight * distribution.table
            table += (1 - weight) / table.shape[1]
            return Categorical(table, distribution.parts)
        probabilities, parts, mask = self._align_mask(distribution, mask)
        allowed = np.ones(probabilities.shape) if mask is None else mask
        if not self.is_strict:
            allowed = allowed + (_sum_within_parts(allowed, parts) == 0)
        uniform = _replace_probabilities(distribution, allowed / _sum_within_parts(allowed, parts))
        return mix_distributions(distribution, weight, uniform)

    def select_mode(self, field: str, output: Any, row_count: int, mask: Any) -> DiscreteDistribution:
        """Convert `output` to the distribution that always takes its most probable allowed action."""
        distribution = self.convert_output(field, output, row_count, mask)
        probabilities, parts, _ = self._align_mask(distribution, None)
        parts = parts or Parts(probabilities.shape[1:])
        indices = np.column_stack([block.argmax(axis=1) for block in parts.split_columns(probabilities)])
        return _replace_probabilities(distribution, parts.encode_one_hot(indices))

    def _align_mask(self, distribution: DiscreteDistribution, mask: Any) -> tuple[np.ndarray, Any, Any]:
        """Return the probabilities, their `Parts` or None for a table, and `mask` in the same layout."""
        if isinstance(distribution, Factored):
            return distribution.components[0], distribution.parts, mask
        is_per_part = mask is not None and self.parts and not self.is_joint
        return distribution.table, None, self.parts.expand_to_joint(mask) if is_per_part else mask

    def _read_table(self, field: str, output: Any, row_count: int) -> Categorical:
        output = _reject_pair(field, output)
        table = to_array(self.order_columns(output) if self.order_columns else output)
        count = self.count if self.is_count_exact else None
        if table.ndim != 2 or len(table) != row_count or count not in (None, table.shape[1]):
            expected = f"(batch, actions) = ({row_count}, {count or 'any'})"
            if self.parts:
                expected += (
                    f", or a tuple with a (batch, size) array for each part size in {self.parts.sizes}"
                )
            remedy = "; if those are actions, pass ope.Deterministic(function)" * (table.ndim == 1)
            raise InputError(f"returned shape {table.shape}, expected {expected}{remedy}", field)
        table = table.astype(np.float64) if table.dtype.kind in "biuf" else table  # The policy may reuse it.
        if self.is_strict and not _is_small_and_valid(table):
            table = checks.validate_distributions(field, table, row_count)
        return Categorical(table, self.parts)

    def _read_parts(self, field: str, blocks: list[np.ndarray], row_count: int) -> DiscreteDistribution:
        if len(blocks) == 1:
            return self._read_table(field, blocks[0], row_count)
        parts = self.parts or Parts([block.shape[1] for block in blocks])
        shapes, expected = [block.shape for block in blocks], [(row_count, size) for size in parts.sizes]
        if shapes != expected:
            raise InputError(f"returned parts of shapes {shapes}, expected {expected}", field)
        if self.is_count_exact and self.count not in (None, math.prod(parts.sizes)):
            raise InputError(
                f"returned parts of shapes {shapes}, expected ({row_count}, {self.count})", field
            )
        marginals = checks.convert_to_floats(field, np.concatenate(blocks, axis=1))
        if self.is_strict:
            totals = parts.sum_columns(marginals)
            if marginals.min() >= 0 and np.abs(totals - 1).max() < 1e-5:  # The full check is slower.
                marginals /= parts.repeat_columns(totals)
            else:
                named = ((f"{field}, part {index}", block) for index, block in enumerate(blocks))
                marginals = np.hstack([checks.validate_distributions(*item, row_count) for item in named])
        return Factored.from_marginals(marginals, parts)

    def _read_actions(self, field: str, actions: np.ndarray, row_count: int) -> DiscreteDistribution:
        """Read the values of each part, or else labels or joint indices."""
        part_count = len(self.ranges or "1")
        if actions.shape[:1] != (row_count,) or actions.size // row_count not in (1, part_count):
            expected = (row_count, part_count) if self.ranges else (row_count,)
            raise InputError(f"returned actions of shape {actions.shape}, expected {expected}", field)
        if self.ranges and actions.size == row_count * part_count and actions.ndim > 1:
            return Factored.from_marginals(
                self.parts.encode_one_hot(self.index_parts(field, actions)), self.parts
            )
        if self.count is None:
            remedy = "return probabilities, or pass the log's action_labels"
            raise InputError(f"returns actions, but the number of actions is unknown; {remedy}", field)
        actions = actions.ravel()
        if self.labels is not None:
            try:
                indices = np.asarray(index_actions(actions, tuple(self.labels)))
            except InputError as error:
                raise InputError(f"its action {error.problem}", field, error.row) from None
        else:
            indices = checks.validate_integers(field, actions, row_count)
            is_invalid = (indices < 0) | (indices >= self.count)
            reject_rows(is_invalid, f"action {{}} is outside range({self.count})", field, actions)
        if self.is_joint or not self.ranges:
            return Categorical(1.0 * (indices[:, None] == np.arange(self.count)), self.parts)
        return self._read_actions(field, self.decode_joint_actions(indices), row_count)


@dataclass(frozen=True)
class ContinuousSpace:
    """Actions of `width` numbers, which the environment clips to `bounds` if there are any."""

    width: int
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def to_policy_mask(self, mask: None) -> None:
        return None

    def clip_actions(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(len(actions), -1).astype(np.float64)
        return actions if self.bounds is None else actions.clip(*self.bounds)

    def convert_output(self, field: str, output: Any, row_count: int, mask: None) -> Any:
        """Return an object with `sample(rng)`, and with `log_density` or `density` if `output` has one."""
        if isinstance(output, Deterministic):
            return PointMass(self.validate_actions(field, output.choose, row_count))
        if hasattr(output, "__array__") or not hasattr(output, "sample"):
            expected = "ope.Deterministic(actions), or an object with sample(rng) and log_density(actions)"
            raise InputError(f"returned {type(output).__name__}; continuous actions need {expected}", field)
        return output

    def select_mode(self, field: str, output: Any, row_count: int, mask: None) -> PointMass:
        """Convert actions, a `Deterministic` or a distribution with a `mode` to its greedy actions."""
        return PointMass(self.validate_actions(field, get_greedy_actions(field, output), row_count))

    def validate_actions(self, field: str, actions: Any, row_count: int) -> np.ndarray:
        """Return a finite float64 copy of `actions`, of shape (row_count, width)."""
        actions, shape = (
            np.array(to_array(_reject_pair(field, actions)), dtype=np.float64),
            (row_count, self.width),
        )
        if actions.shape[:1] != (row_count,) or actions.size != row_count * self.width:
            raise InputError(f"returned actions of shape {actions.shape}, expected {shape}", field)
        if not np.isfinite(actions).all():
            reject_rows(~np.isfinite(actions), "action {} is not finite", field, actions)
        return actions.reshape(shape)


type ActionSpace = DiscreteSpace | ContinuousSpace


def get_greedy_actions(field: str, output: Any) -> np.ndarray:
    """Return the greedy continuous actions from the first item that a recurrent policy's `step` returns."""
    if isinstance(output, Deterministic):
        return to_array(output.choose)
    if hasattr(output, "__array__") or not hasattr(output, "sample"):
        return to_array(output)
    if not hasattr(output, "mode"):
        raise InputError("returned a distribution without a mode; return ope.Deterministic(actions)", field)
    return to_array(output.mode)


def is_per_part(output: Any) -> bool:
    """Return whether a policy's `output` has a table of probabilities for each part of an action."""
    return isinstance(output, tuple | list) and bool(output) and all(np.ndim(item) == 2 for item in output)


def _reject_pair(field: str, output: Any) -> Any:
    if isinstance(output, tuple) and len(output) == 2 and np.ndim(output[0]) > np.ndim(output[1]):
        raise InputError("returned a pair, such as (actions, state); return only the first", field)
    return output


def _is_small_and_valid(table: np.ndarray) -> bool:
    """Validate a few probabilities in Python, which is faster than the overhead of NumPy's reductions."""
    if table.size > _MAX_SMALL_SIZE or table.dtype != np.float64:
        return False
    return all(abs(sum(row) - 1) <= 1e-12 and min(row) >= 0 for row in table.tolist())


def _sum_within_parts(array: np.ndarray, parts: Parts | None) -> np.ndarray:
    return parts.repeat_columns(parts.sum_columns(array)) if parts else array.sum(axis=1, keepdims=True)


def _replace_probabilities(distribution: DiscreteDistribution, values: np.ndarray) -> DiscreteDistribution:
    if isinstance(distribution, Factored):
        return Factored.from_marginals(values, distribution.parts)
    return Categorical(values, distribution.parts)
