"""The policy objects that the adapters return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ope.policies.protocols import Deterministic, GaussianPolicy

# Maps the observations, the action mask and the state to what `RecurrentPolicy.step` returns.
type StepFunction = Callable[[Any, np.ndarray | None, Any], tuple[Any, Any]]
type Bounds = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class DiscreteModel:
    """A stateless policy that returns probabilities: one array, or one for each part of an action."""

    compute_step: StepFunction
    requires_action_mask: bool = False
    action_ranges: Sequence[range] | None = None

    def __call__(self, observations: Any, action_mask: np.ndarray | None = None) -> Any:
        return self.compute_step(observations, action_mask, None)[0]


@dataclass(frozen=True)
class RecurrentModel:
    """An `ope.RecurrentPolicy` whose state is a vector that starts at zero."""

    compute_step: StepFunction
    state_size: int
    requires_action_mask: bool = False
    action_ranges: Sequence[range] | None = None
    action_bounds: Bounds | None = None

    def get_initial_state(self, batch_size: int) -> np.ndarray:
        return np.zeros((batch_size, self.state_size), dtype=np.float32)

    def step(
        self,
        state: np.ndarray,
        observations: Any,
        previous_actions: np.ndarray,
        previous_rewards: np.ndarray,
        action_mask: np.ndarray | None = None,
    ) -> tuple[Any, np.ndarray]:
        return self.compute_step(observations, action_mask, state)


def create_deterministic_policy(compute_step: StepFunction) -> Deterministic:
    """Create a stateless policy from a step whose output is a `Deterministic`."""
    return Deterministic(partial(_compute_actions, compute_step))


def create_gaussian_policy(
    compute_step: StepFunction, bounds: Bounds | None, squashed: bool
) -> GaussianPolicy:
    """Create a stateless policy from a step whose output is a `Gaussian`."""
    return GaussianPolicy(partial(_compute_parameters, compute_step), bounds, squashed)


def _compute_actions(compute_step: StepFunction, observations: Any) -> np.ndarray:
    return compute_step(observations, None, None)[0].choose


def _compute_parameters(compute_step: StepFunction, observations: Any) -> tuple[np.ndarray, np.ndarray]:
    gaussian = compute_step(observations, None, None)[0]
    return gaussian.mean, gaussian.deviation
