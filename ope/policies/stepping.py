"""Convert every form of policy to a stepper, which rollouts and the evaluation of targets both call.

`stepper.step(space, state, inputs)` returns a distribution over the allowed actions, and the next state. A
state is a tuple that holds an array for each recurrent component, so that of a stateless policy is empty.
"""

import copy
import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows
from ope.policies.action_spaces import DiscreteSpace
from ope.policies.adapters import adapt_policy
from ope.policies.adapters.context import PolicyContext
from ope.policies.arrays import to_array
from ope.policies.distributions import mix_distributions
from ope.policies.protocols import Deterministic, RecurrentPolicy

type State = tuple[np.ndarray, ...]


class StepInputs(NamedTuple):
    """The arguments of one step. A policy may mutate the observations, so they must be a copy."""

    row_count: int
    observations: Any
    mask: np.ndarray | None = None
    previous_actions: Any = None
    previous_rewards: Any = None


@dataclass(frozen=True)
class MixturePolicy:
    """`weight * policy + (1 - weight) * other` at each step, where `other` is uniform by default."""

    policy: Any
    weight: float
    _: KW_ONLY
    other: Any = None

    def __call__(self, observations: Any, action_mask: Any = None) -> np.ndarray:
        """Compute the mixed probabilities of two stateless policies.

        Args:
            observations: An array of shape (batch, ...), or a dict of such arrays.
            action_mask: The allowed actions, to which each policy is restricted before they are mixed.

        Returns:
            Probabilities of shape (batch, actions), over the joint actions if there are several parts.

        Raises:
            InputError: If a policy is recurrent, returns another shape, or takes no allowed action.
        """
        stepper = MixtureStepper(self, "policy", PolicyContext(observations))
        return _call_stepper(stepper, observations, action_mask)


class Stepper:
    """The base class, for a stateless policy."""

    state_count = 0

    def __init__(self, policy: Any, field: str) -> None:
        self.field = field
        self.requires_mask = bool(getattr(policy, "requires_action_mask", False))
        self.action_ranges = getattr(policy, "action_ranges", None)
        self.action_bounds = getattr(policy, "action_bounds", None)

    def get_initial_state(self, batch_size: int) -> State:
        return ()

    def step(self, space: Any, state: State, inputs: StepInputs) -> tuple[Any, State]:
        raise NotImplementedError


class FunctionStepper(Stepper):
    """A function that returns probabilities, or actions if `returns_actions`."""

    def __init__(self, policy: Any, field: str, returns_actions: bool = False) -> None:
        super().__init__(policy, field)
        function = get_action_function(policy, field) if returns_actions else policy
        self._function, self._returns_actions = function, returns_actions
        self._accepts_mask = accepts_action_mask(function)

    def step(self, space: Any, state: State, inputs: StepInputs) -> tuple[Any, State]:
        if self._accepts_mask:
            output = self._function(inputs.observations, action_mask=space.to_policy_mask(inputs.mask))
        else:
            output = self._function(inputs.observations)
        output = Deterministic(output) if self._returns_actions else output
        return space.convert_output(self.field, output, inputs.row_count, inputs.mask), ()


class SamplerStepper(Stepper):
    """An object with `sample(observations, rng)`, and optionally `log_density` or `density`."""

    def __init__(self, policy: Any, field: str) -> None:
        super().__init__(policy, field)
        names = ("sample", "log_density", "density")
        self._methods = {name: getattr(policy, name) for name in names if hasattr(policy, name)}

    def step(self, space: Any, state: State, inputs: StepInputs) -> tuple[Any, State]:
        def call_method(method: Any, argument: Any) -> Any:
            return method(copy_observations(inputs.observations), argument)

        return SimpleNamespace(
            {name: partial(call_method, value) for name, value in self._methods.items()}
        ), ()


class RecurrentStepper(Stepper):
    """A `RecurrentPolicy`. If `is_greedy`, it takes the mode of its distribution."""

    state_count = 1

    def __init__(self, policy: RecurrentPolicy, field: str, is_greedy: bool) -> None:
        super().__init__(policy, field)
        self._policy, self._is_greedy = policy, is_greedy
        self._accepts_mask = accepts_action_mask(policy.step)

    def get_initial_state(self, batch_size: int) -> State:
        state = self._policy.get_initial_state(batch_size)
        if not _is_batch(state, batch_size):
            problem = (
                f"get_initial_state({batch_size}) must return one numeric array of shape ({batch_size}, ...)"
            )
            raise InputError(f"{problem}, not {_describe_value(state)}", self.field)
        return (to_array(state).copy(),)

    def step(self, space: Any, state: State, inputs: StepInputs) -> tuple[Any, State]:
        options = {"action_mask": space.to_policy_mask(inputs.mask)} if self._accepts_mask else {}
        history = inputs.previous_actions.copy(), inputs.previous_rewards.copy()
        result = self._policy.step(state[0].copy(), inputs.observations, *history, **options)
        if not (isinstance(result, tuple) and len(result) == 2 and _is_batch(result[1], inputs.row_count)):
            problem = f"step must return (probabilities, state), each with {inputs.row_count} rows"
            raise InputError(f"{problem}, not {_describe_value(result)}", self.field)
        if (next_state := to_array(result[1]).copy()).shape != state[0].shape:
            problem = f"step changed the shape of the state from {state[0].shape} to {next_state.shape}"
            raise InputError(problem, self.field)
        convert = space.select_mode if self._is_greedy else space.convert_output
        return convert(self.field, result[0], inputs.row_count, inputs.mask), (next_state,)


class MixtureStepper(Stepper):
    """A `MixturePolicy`. Both components see every step, whichever of them the action is drawn from."""

    def __init__(self, mixture: MixturePolicy, field: str, context: PolicyContext) -> None:
        super().__init__(mixture, field)
        self._weight, self._first = mixture.weight, create_stepper(mixture.policy, field, context)
        self._second = None if mixture.other is None else create_stepper(mixture.other, "other", context)
        for component in filter(None, (self._first, self._second)):
            self.state_count += component.state_count
            self.requires_mask |= component.requires_mask
            self.action_ranges = self.action_ranges or component.action_ranges

    def get_initial_state(self, batch_size: int) -> State:
        state = self._first.get_initial_state(batch_size)
        return state + self._second.get_initial_state(batch_size) if self._second else state

    def step(self, space: Any, state: State, inputs: StepInputs) -> tuple[Any, State]:
        if self._second is None:
            distribution, state = self._first.step(space, state, inputs)
            return space.mix_uniform(distribution, self._weight, inputs.mask), state
        split, copied = self._first.state_count, copy_observations(inputs.observations)
        first, first_state = self._first.step(space, state[:split], inputs._replace(observations=copied))
        second, second_state = self._second.step(space, state[split:], inputs)
        return mix_distributions(first, self._weight, second), first_state + second_state


def create_stepper(policy: Any, field: str, context: PolicyContext) -> Stepper:
    """Convert any form of policy that can be called at new observations. `field` names it in errors."""
    policy = adapt_policy(policy, context)
    source = policy.choose if isinstance(policy, Deterministic) else policy
    if has_state(source):
        return RecurrentStepper(source, field, is_greedy=source is not policy)
    if source is not policy:
        return FunctionStepper(source, field, returns_actions=True)
    if context.is_continuous:
        if not hasattr(policy, "sample"):
            remedy = "define sample(observations, rng), or wrap it in ope.Deterministic or agents.Noisy"
            raise InputError(f"cannot sample continuous actions; {remedy}", field)
        if _has_own_distribution(policy):
            return FunctionStepper(policy.compute_distribution, field)
        return SamplerStepper(policy, field)
    if _is_mixture(policy):
        return MixtureStepper(policy, field, context)
    if hasattr(policy, "step") and not callable(policy):
        raise InputError("has step but no get_initial_state; see ope.RecurrentPolicy", field)
    if not callable(policy):
        expected = "a function that returns probabilities of shape (batch, actions)"
        remedy = "; if it predicts actions, pass ope.Deterministic(model)" * hasattr(policy, "predict")
        raise InputError(f"is a {type(policy).__name__}, expected {expected}{remedy}", field)
    return FunctionStepper(policy, field)


def requires_action_mask(policy: Any, context: PolicyContext | None = None) -> bool:
    """Return whether any form of policy, or a component of it, needs action masks."""
    return any(getattr(item, "requires_action_mask", False) for item in _list_components(policy, context))


def has_state(policy: Any) -> bool:
    """Return whether `policy` itself implements `RecurrentPolicy`."""
    return hasattr(policy, "get_initial_state") and hasattr(policy, "step")


def accepts_action_mask(function: Callable[..., Any]) -> bool:
    try:
        return "action_mask" in inspect.signature(function, annotation_format=Format.STRING).parameters
    except TypeError, ValueError:  # Some built-in functions have no signature.
        return False


def get_action_function(source: Any, field: str) -> Callable[..., Any]:
    """Return the function from observations to actions that a `Deterministic` holds as `source`."""
    if not callable(function := getattr(source, "predict", source)):
        raise InputError("must be a function from observations to actions, or a model with predict", field)
    return function


def flatten_state(state: State, row_count: int) -> np.ndarray:
    """Join the arrays of a state, to shape (row_count, size)."""
    if not state:
        return np.empty((row_count, 0))
    return np.hstack([array.reshape(row_count, -1) for array in state], dtype=np.float64, casting="unsafe")


def copy_observations(observations: Any) -> Any:
    return observations.copy() if isinstance(observations, np.ndarray) else copy.deepcopy(observations)


def _call_stepper(stepper: Stepper, observations: Any, action_mask: Any) -> np.ndarray:
    if stepper.state_count:
        raise InputError("is recurrent, so it has no probabilities for observations alone", "policy")
    if stepper.requires_mask and action_mask is None:
        raise InputError("requires action masks; pass use_action_mask=True", "policy")
    mask = None if action_mask is None else np.asarray(action_mask, dtype=bool)
    ranges = stepper.action_ranges
    count = None if mask is None or ranges else mask.shape[1]
    space = DiscreteSpace(count, ranges, is_joint=False, is_count_exact=False, is_strict=mask is not None)
    inputs = StepInputs(count_rows(observations), observations, mask)
    return stepper.step(space, (), inputs)[0].table


def _is_mixture(policy: Any) -> bool:
    """A subclass that overrides `__call__` is a function like any other."""
    return isinstance(policy, MixturePolicy) and type(policy).__call__ is MixturePolicy.__call__


def _has_own_distribution(policy: Any) -> bool:
    """`compute_distribution` saves a forward pass, unless a subclass overrides a method that it replaces."""
    names = {"compute_distribution", "sample", "log_density"}
    owner = next((base for base in type(policy).__mro__ if names & vars(base).keys()), object)
    return "compute_distribution" in vars(owner)


def _list_components(policy: Any, context: PolicyContext | None) -> list[Any]:
    policy = adapt_policy(policy, context)
    if isinstance(policy, MixturePolicy):
        return [policy, *_list_components(policy.policy, context), *_list_components(policy.other, context)]
    return [policy.choose if isinstance(policy, Deterministic) else policy]


def _is_batch(state: Any, row_count: int) -> bool:
    if isinstance(state, tuple):
        return False
    array = to_array(state)
    return array.shape[:1] == (row_count,) and array.dtype.kind in "biuf"


def _describe_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
