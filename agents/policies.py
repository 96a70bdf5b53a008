"""Policy classes. A discrete policy maps a batch of observations to (batch, actions) probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ope import Deterministic, InputError
from ope.internal import (
    Gaussian,
    GaussianPolicy,
    MixturePolicy,
    PolicyContext,
    adapt_policy,
    checks,
    count_rows,
    find_first_row,
    flatten_observations,
    get_action_function,
    get_greedy_actions,
    has_state,
    to_array,
)

Policy = Callable[[np.ndarray], ArrayLike]


class TabularPolicy:
    """A policy that looks up the action probabilities of each state in a table.

    Args:
        table: Probabilities of shape (states, actions). If an observation consists of several integers, the
            table has one leading axis for each. A row of zeros, as is common for terminal states, is read as
            the uniform distribution.
        start: The smallest observation: a scalar, or one value per leading axis of `table`.

    Raises:
        InputError: If `table` is empty, has fewer than two axes, or has a row that is not a distribution.
    """

    def __init__(self, table: ArrayLike, *, start: ArrayLike = 0) -> None:
        array = checks.validate_column("table", table, None, None)
        if array.ndim < 2 or not array.size:
            raise InputError(f"has shape {array.shape}, expected (states, actions)", "table")
        rows = checks.validate_numbers("table", array.reshape(-1, array.shape[-1]), None, (2,))
        rows = np.where(rows.any(axis=1, keepdims=True), rows, 1 / rows.shape[1])
        self._rows = checks.validate_distributions("table", rows, len(rows))
        self.table, self.start = self._rows.reshape(array.shape), np.asarray(start)

    def __call__(self, observations: ArrayLike) -> np.ndarray:
        """Look up action probabilities.

        Args:
            observations: Integers of shape (batch,), or (batch, components) for several leading axes. The
                components may also be a tuple of batches, or a dict of them in the order of its sorted keys.

        Returns:
            Probabilities of shape (batch, actions).

        Raises:
            InputError: If `observations` has another shape, or a value is fractional or outside the table.
        """
        return self._rows.take(index_states(observations, self.table.shape[:-1], self.start), axis=0)

    def __repr__(self) -> str:
        return f"TabularPolicy({len(self._rows):,} states, {self._rows.shape[1]} actions)"


@dataclass(frozen=True)
class Mixture(MixturePolicy):
    """A per-step mixture of two discrete policies: `weight * policy + (1 - weight) * other`.

    With action masks, each policy is restricted to the allowed actions before they are mixed. A recurrent
    policy sees every step, whichever policy the action is drawn from.

    Args:
        policy: A discrete policy in any form that `collect` accepts: a function, a table of shape
            (states, actions), an `ope.Deterministic`, an `ope.RecurrentPolicy`, a model or another mixture.
        weight: The probability of following `policy` at each step, in [0, 1].
        other: The second policy, in any of the same forms. The default is uniform over the allowed actions,
            which makes the mixture of a greedy `policy` epsilon-greedy with epsilon = 1 - `weight`.

    Raises:
        InputError: If `weight` is outside [0, 1], or a policy has continuous actions.
    """

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"must be between 0 and 1, not {self.weight}", "weight")
        object.__setattr__(self, "policy", to_policy(self.policy))
        object.__setattr__(self, "other", None if self.other is None else to_policy(self.other))


class Noisy(GaussianPolicy):
    """A continuous policy that adds independent Gaussian noise to a deterministic one.

    `sample(observations, rng)` returns actions of shape (batch, dimensions). `log_density` and `density`
    take `(observations, actions)` and return shape (batch,). If `policy` is recurrent, the result is an
    `ope.RecurrentPolicy` instead.

    Args:
        policy: A function from a batch of observations to actions of shape (batch, dimensions), an
            `ope.Deterministic`, or a model or an `ope.RecurrentPolicy`, whose greedy actions are used.
        noise: The standard deviation: a scalar, or an array of shape (dimensions,).

    Raises:
        InputError: If `noise` is not positive, or `policy` does not predict actions. A length of `noise` that
            does not match the actions is reported on the first call.
    """

    def __new__(cls, policy: Any = None, noise: Any = None) -> Any:  # Unpickling passes no arguments.
        source = None if policy is None else _adapt_greedy_policy(policy)
        if has_state(source):
            return _RecurrentNoisy(source, _validate_noise(noise), policy)
        return super().__new__(cls)

    def __init__(self, policy: Any, noise: ArrayLike) -> None:
        scale = _validate_noise(noise)
        super().__init__(partial(_compute_parameters, to_action_function(policy), scale))
        self._arguments = policy, scale

    def _adapt_to_context(self, context: PolicyContext) -> Any:
        return _add_recurrent_noise(*self._arguments, context) or self


@dataclass(frozen=True, eq=False)
class _RecurrentNoisy:
    """Adds Gaussian noise of standard deviation `scale` to the greedy actions of a recurrent `policy`."""

    policy: Any
    scale: np.ndarray
    source: Any  # `policy` before its conversion.

    def _adapt_to_context(self, context: PolicyContext) -> Any:
        return _add_recurrent_noise(self.source, self.scale, context) or self

    def get_initial_state(self, batch_size: int) -> np.ndarray:
        return self.policy.get_initial_state(batch_size)

    def step(self, state: np.ndarray, *inputs: Any) -> Any:
        result = self.policy.step(state, *inputs)
        if not isinstance(result, tuple) or len(result) != 2:
            return result  # The caller reports it.
        parameters = _compute_parameters(partial(get_greedy_actions, "policy"), self.scale, result[0])
        return Gaussian(*parameters), result[1]


def _add_recurrent_noise(source: Any, scale: np.ndarray, context: PolicyContext) -> _RecurrentNoisy | None:
    """Convert `source` again, since only the observations show whether a model has to stack its frames."""
    policy = _adapt_greedy_policy(source, context.observations)
    return _RecurrentNoisy(policy, scale, policy) if has_state(policy) and policy is not source else None


def _validate_noise(noise: ArrayLike) -> np.ndarray:
    scale = checks.validate_numbers("noise", np.ravel(noise), None)
    if scale.min(initial=1) <= 0:
        raise InputError(f"must be above 0, not {scale}; for none use ope.Deterministic(policy)", "noise")
    return scale


def _compute_parameters(select_actions: Policy, scale: np.ndarray, inputs: Any) -> tuple:
    """Return the mean and the standard deviation of a `Noisy` policy's actions."""
    mean = np.atleast_1d(to_array(select_actions(inputs))).astype(np.float64)
    mean = mean.reshape(len(mean), -1)
    if len(scale) not in (1, mean.shape[1]):
        raise InputError(f"has {len(scale)} values, but an action has {mean.shape[1]}", "noise")
    return mean, scale


def to_action_function(policy: Any) -> Policy:
    """Convert a function, a model or an `ope.Deterministic` to a function that gives continuous actions."""
    return get_action_function(_adapt_greedy_policy(policy), "policy")


def _adapt_greedy_policy(policy: Any, observations: Any = None) -> Any:
    """Return the function, the model or the recurrent policy that selects greedy continuous actions."""
    greedy = policy if isinstance(policy, Deterministic) else Deterministic(policy)
    adapted = adapt_policy(greedy, PolicyContext(observations, is_continuous=True))
    return adapted if has_state(adapted) else getattr(adapted, "choose", None)


def create_uniform_policy(action_count: int) -> Policy:
    return lambda observations: np.full((count_rows(observations), action_count), 1 / action_count)


def to_policy(policy: Any) -> Any:
    """Convert a table to a `TabularPolicy`. Other policies are converted once the spaces are known."""
    if (hasattr(policy, "density") or hasattr(policy, "log_density")) and not callable(policy):
        raise InputError("returns actions, expected probabilities of shape (batch, actions)", "policy")
    is_table = isinstance(policy, Sequence | Number | None) or hasattr(policy, "__array__")
    return TabularPolicy(policy) if is_table and not callable(policy) else policy


def index_states(observations: ArrayLike, shape: tuple[int, ...], start: np.ndarray) -> np.ndarray:
    """Return the flat index of each observation in a table of `shape` whose first entry is `start`."""
    is_rows = isinstance(observations, tuple) and not any(
        isinstance(x, np.ndarray | dict) for x in observations
    )
    states = np.asarray(observations if is_rows else flatten_observations(observations))
    if states.ndim == 0 or states.size != len(states) * len(shape):
        raise InputError(f"has shape {states.shape}, expected (batch, {len(shape)})", "observations")
    if states.dtype.kind != "i":
        states = checks.validate_integers("observations", states.ravel(), states.size).reshape(states.shape)
    indices = states.reshape(len(states), len(shape)) - start
    try:
        return np.ravel_multi_index(tuple(indices.T), shape)
    except ValueError:
        row = find_first_row((indices < 0) | (indices >= shape))
        problem = f"{states[row]} is outside the policy's table of {' x '.join(map(str, shape))} states"
        raise InputError(problem, "observations", row) from None
