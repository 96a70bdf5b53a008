"""Distributions over actions, for a batch of observations.

Discrete actions are indices from 0: of shape (batch,) for a joint action, and (batch, parts) for its parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ope._base.errors import InputError, reject_rows
from ope.policies.arrays import to_array

MAX_JOINT_ACTIONS = 100_000

_MAX_TANH = 1 - 1e-6  # Single precision rounds tanh to 1, whose inverse is infinite.


class Gaussian:
    """Independent normal draws of continuous actions, as the `step` of a recurrent policy may return.

    Args:
        mean: Shape (batch, dimensions), or (batch,) for one dimension.
        deviation: The standard deviations, which broadcast to the shape of `mean`.
        action_bounds: (low, high), the range of squashed actions. The default is (-1, 1).
        squashed: Whether tanh maps the draws into `action_bounds`. If not, the environment clips them.
    """

    def __init__(self, mean: Any, deviation: Any, action_bounds: Any = None, squashed: bool = False) -> None:
        self.mean, self.deviation = to_array(mean), to_array(deviation)
        if self.mean.ndim == 1:
            self.mean, self.deviation = self.mean[:, None], self.deviation.reshape(-1, 1)
        self.action_bounds, self.squashed = action_bounds, squashed
        low, high = map(np.asarray, action_bounds) if squashed and action_bounds is not None else (-1, 1)
        self._center, self._half_width = (high + low) / 2, (high - low) / 2

    @property
    def mode(self) -> np.ndarray:
        """The greedy actions: the mean, after any squashing."""
        return self._squash_draws(self.mean)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw an action for each row.

        Args:
            rng: The source of randomness.

        Returns:
            Shape (batch, dimensions).
        """
        return self._squash_draws(rng.normal(self.mean, self.deviation))

    def log_density(self, actions: np.ndarray) -> np.ndarray:
        """Compute the log-density of an action for each row.

        Args:
            actions: Shape (batch, dimensions).

        Returns:
            Shape (batch,).
        """
        mean, deviation = self.mean, self.deviation
        actions = np.reshape(actions, mean.shape)
        if not self.squashed:
            return _compute_normal_log_density(actions, mean, deviation).sum(axis=1)
        from scipy.special import log_ndtr

        unit = (actions - self._center) / self._half_width
        clipped = unit.clip(-_MAX_TANH, _MAX_TANH)
        inner = _compute_normal_log_density(np.arctanh(clipped), mean, deviation) - np.log1p(-(clipped**2))
        # A saturated action stands for the whole tail, whose probability is spread over the last interval.
        tail = log_ndtr((np.sign(unit) * mean - np.arctanh(_MAX_TANH)) / deviation) - np.log(1 - _MAX_TANH)
        terms = np.select([unit == clipped, np.abs(unit) * _MAX_TANH <= 1], [inner, tail], -np.inf)
        return (terms - np.log(self._half_width)).sum(axis=1)

    def _squash_draws(self, draws: np.ndarray) -> np.ndarray:
        return self._center + self._half_width * np.tanh(draws) if self.squashed else draws


def _compute_normal_log_density(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    return -(((values - mean) / deviation) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * deviation)


@dataclass(frozen=True)
class PointMass:
    """Continuous actions that are taken with probability 1, and so have no density."""

    mode: np.ndarray  # (batch, dimensions)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.mode


class Parts:
    """The layout of an array that has a column for each value of each part of an action, part by part."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(map(int, sizes))
        self.offsets, self.width = np.cumsum((0, *self.sizes[:-1])), sum(self.sizes)

    def split_columns(self, array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, self.offsets[1:], axis=1)

    def sum_columns(self, array: np.ndarray) -> np.ndarray:
        """Sum within each part, from shape (batch, width) to (batch, parts)."""
        return np.add.reduceat(array, self.offsets, axis=1, dtype=np.float64)

    def repeat_columns(self, array: np.ndarray) -> np.ndarray:
        """Repeat for each value of a part, from shape (batch, parts) to (batch, width)."""
        return array.repeat(self.sizes, axis=1)

    def encode_one_hot(self, indices: np.ndarray) -> np.ndarray:
        return 1.0 * (self.repeat_columns(indices + self.offsets) == np.arange(self.width))

    def expand_to_joint(self, array: np.ndarray) -> np.ndarray:
        """Multiply the parts' probabilities or masks, for each joint action in row-major order."""
        if (count := np.prod(self.sizes, dtype=np.float64)) > MAX_JOINT_ACTIONS and len(self.sizes) > 1:
            problem = f"a table of {count:,.0f} joint actions is past the limit of {MAX_JOINT_ACTIONS:,}"
            raise InputError(f"{problem}; use one array of probabilities for each part")
        blocks = self.split_columns(array)
        return reduce(lambda left, right: (left[:, :, None] * right[:, None]).reshape(len(left), -1), blocks)

    def marginalize_joint(self, table: np.ndarray) -> np.ndarray:
        """Sum a table of shape (batch, joint actions) over the other parts, to shape (batch, width)."""
        table, axes = table.reshape(len(table), *self.sizes), range(1, len(self.sizes) + 1)
        return np.hstack([table.sum(axis=tuple(set(axes) - {axis})) for axis in axes])


@dataclass(slots=True)
class Categorical:
    """A probability for each joint action. The methods on parts require `parts`."""

    table: np.ndarray  # (batch, joint actions)
    parts: Any = None

    @property
    def marginals(self) -> np.ndarray:
        return self.parts.marginalize_joint(self.table)

    def sample_parts(self, rng: np.random.Generator) -> np.ndarray:
        indices = draw_indices(self.table.cumsum(axis=1), rng)
        return np.column_stack(np.unravel_index(indices, self.parts.sizes))

    def compute_log_probability(self, indices: np.ndarray) -> np.ndarray:
        columns = np.ravel_multi_index(tuple(indices.T), self.parts.sizes)
        with np.errstate(divide="ignore"):
            return np.log(self.table[np.arange(len(columns)), columns])


@dataclass(slots=True)
class Factored:
    """A mixture of distributions whose parts are independent. Only `table` lists the joint actions."""

    components: np.ndarray  # (components, batch, parts.width)
    weights: np.ndarray  # (components,)
    parts: Parts

    @classmethod
    def from_marginals(cls, marginals: np.ndarray, parts: Parts) -> Factored:
        return cls(marginals[None], np.ones(1), parts)

    @property
    def table(self) -> np.ndarray:
        return self._average_components(map(self.parts.expand_to_joint, self.components))

    @property
    def marginals(self) -> np.ndarray:
        return self._average_components(self.components)

    def sample_parts(self, rng: np.random.Generator) -> np.ndarray:
        parts, rows = self.parts, np.arange(self.components.shape[1])
        component = draw_indices(np.tile(self.weights.cumsum(), (len(rows), 1)), rng)
        cumulative = self.components[component, rows].cumsum(axis=1)
        upper = cumulative[:, parts.offsets + parts.sizes - 1]
        lower = np.hstack((np.zeros((len(rows), 1)), upper[:, :-1]))
        # Rounding must not reach `upper`, which would select a value of the next part.
        draws = np.minimum(lower + rng.random(upper.shape) * (upper - lower), np.nextafter(upper, 0))
        return parts.sum_columns(cumulative <= parts.repeat_columns(draws)).astype(np.int64)

    def compute_log_probability(self, indices: np.ndarray) -> np.ndarray:
        selected = np.take_along_axis(self.components, (indices + self.parts.offsets)[None], axis=2)
        with np.errstate(divide="ignore"):
            return np.logaddexp.reduce(np.log(selected).sum(axis=2) + np.log(self.weights)[:, None])

    def _average_components(self, arrays: Any) -> np.ndarray:
        return reduce(np.add, (weight * array for weight, array in zip(self.weights, arrays, strict=True)))


type DiscreteDistribution = Categorical | Factored


def mix_distributions(
    first: DiscreteDistribution, weight: float, second: DiscreteDistribution
) -> DiscreteDistribution:
    """Return `weight * first + (1 - weight) * second`, which is a table only if one of them is."""
    if isinstance(first, Factored) and isinstance(second, Factored):
        shapes: tuple[Any, Any] = first.parts.sizes, second.parts.sizes
        if shapes[0] == shapes[1]:
            weights = np.concatenate((weight * first.weights, (1 - weight) * second.weights))
            return Factored(np.concatenate((first.components, second.components)), weights, first.parts)
    else:
        tables = first.table, second.table
        if (shapes := (tables[0].shape, tables[1].shape))[0] == shapes[1]:
            return Categorical(weight * tables[0] + (1 - weight) * tables[1], first.parts or second.parts)
    raise InputError(f"returned shape {shapes[1]}, but policy returned {shapes[0]}", "other")


def compute_likelihood(field: str, distribution: Any, actions: np.ndarray) -> np.ndarray:
    """Return the log-densities of continuous `actions`, or else their densities, or else shape (batch, 0)."""
    method = getattr(distribution, "log_density", None) or getattr(distribution, "density", None)
    if method is None:
        return np.empty((len(actions), 0))
    values = np.array(to_array(method(actions.copy())), dtype=np.float64)
    if values.size != len(actions):
        raise InputError(f"gave densities of shape {values.shape}, expected ({len(actions)},)", field)
    if np.isnan(values).any():
        reject_rows(np.isnan(values), "gave a density of NaN for the action {}", field, actions)
    return values.reshape(len(actions))


def draw_indices(cumulative: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an action for each row of cumulative probabilities."""
    if len(cumulative) == 1:  # The same draw, without the overhead of broadcasting.
        return cumulative[0].searchsorted([rng.random() * cumulative[0, -1]], side="right")
    return (cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:]).argmax(axis=1)
