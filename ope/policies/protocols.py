"""The forms of a policy: those that users pass, and the two that every form is converted to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ope._base import checks
from ope._base.batches import call_in_batches
from ope._base.errors import InputError
from ope.policies.distributions import Gaussian, draw_indices

DRAW_COUNT = 4  # Of a continuous target on each row. Their noise is small beside the logged action's.

type Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Deterministic:
    """A target policy that takes one action with probability 1.

    Args:
        choose: One action; an action for each row of the log, of shape (steps, ...); a function from a batch
            of observations to actions; or an object with such a `predict`. Actions are written as in the log.
            A function with a parameter named `action_mask` receives the mask. A `RecurrentPolicy` takes its
            most probable action.
    """

    choose: Any


@runtime_checkable
class RecurrentPolicy(Protocol):
    """A policy that has a state: an array with a leading batch axis.

    It can be a behavior policy, a target, or a component of `agents.Mixture` or `agents.Noisy`. As a target
    it is unrolled along each logged episode, so its importance weights are exact. All its memory must be in
    the state, since one object serves many episodes at once.
    """

    def get_initial_state(self, batch_size: int) -> np.ndarray:
        """Return the state before the first step.

        Args:
            batch_size: The number of episodes.

        Returns:
            An array of shape (batch_size, ...).
        """

    def step(
        self, state: np.ndarray, observations: Any, previous_actions: np.ndarray, previous_rewards: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Advance a batch of episodes by one step.

        If the method has a further parameter named `action_mask`, it receives the mask or None.

        Args:
            state: Shape (batch, ...).
            observations: Shape (batch, ...), or a dict of such arrays.
            previous_actions: Zeros at step 0. Discrete actions are indices from 0, of shape (batch,). Actions
                in parts are the parts' values, of shape (batch, parts). Continuous actions are clipped to the
                action bounds, and have shape (batch, dimensions).
            previous_rewards: Shape (batch,); zeros at step 0.

        Returns:
            The distribution of the actions, and the next state. The distribution is an array of probabilities
            of shape (batch, actions), a tuple of such arrays for independent parts, or
            `ope.Deterministic(actions)`. For continuous actions it is `ope.Deterministic(actions)`, or an
            object with `sample(rng)` and `log_density(actions)`, such as
            `ope.policies.distributions.Gaussian`.
        """


class WeightedActions(NamedTuple):
    """Actions whose weighted mean is a mean under the policy: exactly, or without bias if they are drawn."""

    actions: np.ndarray  # (batch, k) indices, or (batch, k, dimensions) values.
    weights: np.ndarray  # (batch, k), each row summing to 1.

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray) -> WeightedActions:
        return cls(np.broadcast_to(np.arange(probabilities.shape[1]), probabilities.shape), probabilities)

    @classmethod
    def from_draws(cls, actions: np.ndarray) -> WeightedActions:
        return cls(actions, np.full(actions.shape[:2], 1 / actions.shape[1]))

    def take(self, rows: np.ndarray) -> WeightedActions:
        return WeightedActions(self.actions[rows], self.weights[rows])


@dataclass(frozen=True)
class CategoricalPolicy:
    """A policy over discrete actions. Calling it returns probabilities of shape (batch, actions)."""

    probabilities: Callable[[np.ndarray], Any]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        rows = call_in_batches(self.probabilities, observations)
        if rows.ndim != 2:
            remedy = "; if those are actions, pass ope.Deterministic(function)" * (rows.ndim == 1)
            raise InputError(f"returned shape {rows.shape}, expected (batch, actions){remedy}", "target")
        return rows

    def list_actions(
        self, observations: np.ndarray, rng: np.random.Generator, draw_count: int
    ) -> WeightedActions:
        return WeightedActions.from_probabilities(self(observations))

    def sample(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return draw_indices(self(observations).cumsum(axis=1), rng)

    def with_inputs(self, wrap: Wrapper) -> CategoricalPolicy:
        return CategoricalPolicy(wrap(self.probabilities))


@dataclass(frozen=True)
class ContinuousPolicy:
    """A policy over actions of `width` numbers. `draw` takes the observations and a generator."""

    draw: Callable[[np.ndarray, np.random.Generator], Any]
    width: int
    deterministic: bool = False

    def list_actions(
        self, observations: np.ndarray, rng: np.random.Generator, draw_count: int
    ) -> WeightedActions:
        draws = [self.sample(observations, rng) for _ in range(1 if self.deterministic else draw_count)]
        return WeightedActions.from_draws(np.stack(draws, axis=1))

    def sample(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        actions = call_in_batches(lambda batch: self.draw(batch, rng), observations)
        return validate_actions(actions, len(observations), self.width)

    def with_inputs(self, wrap: Wrapper) -> ContinuousPolicy:
        return replace(self, draw=lambda inputs, rng: wrap(lambda batch: self.draw(batch, rng))(inputs))


@dataclass(frozen=True)
class PartsPolicy:
    """A policy over actions in parts. Calling it returns marginals of shape (batch, sum of part sizes)."""

    marginals: Callable[[Any], Any]

    def __call__(self, observations: Any) -> np.ndarray:
        return call_in_batches(self.marginals, observations)

    def list_actions(self, observations: Any, rng: np.random.Generator, draw_count: int) -> WeightedActions:
        return WeightedActions.from_draws(self.sample(observations, rng)[:, None])

    def sample(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        raise InputError("this model needs joint actions, but the log's actions are in parts", "q")

    def with_inputs(self, wrap: Wrapper) -> PartsPolicy:
        return PartsPolicy(wrap(self.marginals))


type Policy = CategoricalPolicy | ContinuousPolicy | PartsPolicy


@dataclass(frozen=True)
class GaussianPolicy:
    """Independent normal draws. If `squashed`, tanh maps them into the bounds; if not, they are clipped."""

    parameters: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # The means and standard deviations.
    action_bounds: tuple[np.ndarray, np.ndarray] | None = None
    squashed: bool = False

    def sample(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.compute_distribution(observations).sample(rng)

    def density(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.exp(self.log_density(observations, actions))

    def log_density(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.compute_distribution(observations).log_density(actions)

    def compute_distribution(self, observations: np.ndarray) -> Gaussian:
        return Gaussian(*self.parameters(observations), self.action_bounds, self.squashed)


def validate_actions(values: Any, row_count: int, width: int) -> np.ndarray:
    """Return a target's continuous actions in the shape (row_count, width)."""
    actions = checks.validate_numbers("target", values, row_count, (1, 2)).reshape(row_count, -1)
    if actions.shape[1] != width:
        raise InputError(f"gives {actions.shape[1]} numbers for an action, but the log has {width}", "target")
    return actions
