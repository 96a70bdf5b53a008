"""Actors, which sample a policy's actions and convert them to an environment's action space.

After sampling, an actor's `log_options` are the arguments of `Trajectories` that describe its action space,
and its `probability_field` is the argument that receives the likelihoods from `sample_actions`.
"""

import copy
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from agents.policies import to_policy
from agents.spaces import create_batcher, get_integer_ranges, is_discrete, to_user_observations
from ope import InputError
from ope.internal import (
    MAX_TABULATED_ACTIONS,
    Categorical,
    ContinuousSpace,
    DiscreteSpace,
    Parts,
    PointMass,
    PolicyContext,
    StepInputs,
    compute_likelihood,
    create_stepper,
    draw_indices,
)


class History(NamedTuple):
    """What a recurrent policy carries from one step to the next, with a row for each episode."""

    previous_actions: np.ndarray
    previous_rewards: np.ndarray
    state: tuple[np.ndarray, ...]

    def list_arrays(self) -> list[np.ndarray]:
        return [self.previous_actions, self.previous_rewards, *self.state]

    @classmethod
    def from_arrays(cls, arrays: Any) -> History:
        actions, rewards, *state = arrays
        return cls(actions, rewards, tuple(state))


class Actor:
    """The base class. Observations are one array, as `create_batcher` builds, and masks are part by part."""

    space: Any
    probability_field = "behavior_prob"
    is_deterministic = False  # Whether it has continuous actions that it does not draw.
    log_options: dict[str, Any]
    _zero_action: np.ndarray

    def __init__(self, env_space: Any, policy: Any, context: PolicyContext) -> None:
        self._env_space, self.stepper = env_space, create_stepper(policy, "policy", context)

    def start_history(self, count: int) -> History | None:
        """Return the history of `count` new episodes, or None for a stateless policy."""
        if not self.stepper.state_count:
            return None
        actions = self._zero_action[None].repeat(count, axis=0)
        return History(actions, np.zeros(count), self.stepper.get_initial_state(count))

    def compute_distribution(self, observations: np.ndarray, mask: Any, history: History | None) -> Any:
        """Return the distribution of the actions, and the policy's next state."""
        inputs = len(observations), to_user_observations(observations.copy()), mask
        if history is None:
            return self.stepper.step(self.space, (), StepInputs(*inputs))
        return self.stepper.step(self.space, history.state, StepInputs(*inputs, *history[:2]))

    def sample_actions(
        self, observations: np.ndarray, rng: np.random.Generator, mask: Any = None, history: Any = None
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return the actions and their likelihoods as they are logged, and the policy's next state."""
        distribution, state = self.compute_distribution(observations, mask, history)
        return *self._draw_actions(distribution, len(observations), rng), state

    def to_log_mask(self, mask: Any) -> Any:
        """Convert an environment's masks to the layout of the logged actions."""
        return mask

    def summarize_distribution(self, distribution: Any, actions: np.ndarray) -> np.ndarray:
        """Return the logged likelihoods of `actions`, or what identifies a distribution that has none."""
        raise NotImplementedError

    def to_previous_actions(self, actions: np.ndarray) -> np.ndarray:
        """Convert logged actions to the form that a recurrent policy receives."""
        raise NotImplementedError

    def to_env_actions(self, actions: np.ndarray) -> Any:
        """Convert logged actions to a batch of the action space, as a vector environment takes it."""
        raise NotImplementedError

    def _draw_actions(self, distribution: Any, count: int, rng: Any) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class DiscreteActor(Actor):
    """Logs joint indices with every action's probability, or else part values with a log-probability."""

    def __init__(self, env_space: Any, policy: Any, context: PolicyContext, is_joint: bool = False) -> None:
        super().__init__(env_space, to_policy(policy), context)
        is_scalar = isinstance(env_space, spaces.Discrete)
        ranges = None if is_scalar else get_integer_ranges(env_space)
        count, self.offset = math.prod(context.action_sizes or ()), int(env_space.start) if is_scalar else 0
        labels = range(self.offset, self.offset + count) if self.offset else None
        is_joint = is_joint or is_scalar or count <= MAX_TABULATED_ACTIONS
        self.space = DiscreteSpace(count, ranges, labels, is_joint)
        self.log_options = {"action_labels": labels, "action_ranges": ranges}
        self._zero_action = np.zeros(len(ranges) if ranges else (), dtype=np.int64)
        self._has_sampled = False

    def compute_distribution(self, observations: np.ndarray, mask: Any, history: History | None) -> Any:
        return super().compute_distribution(observations, self.to_log_mask(mask), history)

    def to_log_mask(self, mask: Any) -> Any:
        is_expanded = mask is not None and self.space.is_joint and self.space.parts
        return self.space.parts.expand_to_joint(mask) if is_expanded else mask

    def summarize_distribution(self, distribution: Any, actions: np.ndarray) -> np.ndarray:
        if self.space.is_joint:
            return distribution.table
        return distribution.compute_log_probability(actions - self.space.starts)

    def to_previous_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.space.ranges is None:
            return actions - self.offset
        return self.space.decode_joint_actions(actions) if actions.ndim == 1 else actions

    def to_env_actions(self, actions: np.ndarray) -> Any:
        if self.space.ranges is None:
            return actions
        return split_action_parts(self._env_space, self.to_previous_actions(actions))

    def _draw_actions(self, distribution: Any, count: int, rng: Any) -> tuple[np.ndarray, np.ndarray]:
        if not (self._has_sampled or self.space.is_joint):  # The first output sets the form of the log.
            self.space = replace(self.space, is_joint=isinstance(distribution, Categorical))
            self.probability_field = "behavior_prob" if self.space.is_joint else "behavior_log_prob"
            self._has_sampled = True
        if not self.space.is_joint:
            actions = distribution.sample_parts(rng) + self.space.starts
            return actions, self.summarize_distribution(distribution, actions)
        indices = draw_indices(distribution.table.cumsum(axis=1), rng)
        return indices + self.offset if self.offset else indices, distribution.table


class ContinuousActor(Actor):
    """Logs unclipped samples, with their log-densities, their densities, or an array of shape (batch, 0)."""

    def __init__(self, env_space: spaces.Box, policy: Any, context: PolicyContext) -> None:
        super().__init__(env_space, policy, context)
        bounds = env_space.low.ravel().astype(np.float64), env_space.high.ravel().astype(np.float64)
        self.space = ContinuousSpace(math.prod(env_space.shape), bounds)
        self.log_options, self._zero_action = {"action_bounds": bounds}, np.zeros(self.space.width)

    def summarize_distribution(self, distribution: Any, actions: np.ndarray) -> np.ndarray:
        if isinstance(distribution, PointMass):
            return distribution.mode
        return compute_likelihood("policy", distribution, actions)

    def to_previous_actions(self, actions: np.ndarray) -> np.ndarray:
        return self.space.clip_actions(actions)

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        space = self._env_space
        return actions.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def _draw_actions(self, distribution: Any, count: int, rng: Any) -> tuple[np.ndarray, np.ndarray]:
        actions = self.space.validate_actions("policy", distribution.sample(rng), count)
        self.is_deterministic = isinstance(distribution, PointMass)
        has_logarithm = hasattr(distribution, "log_density")
        self.probability_field = "behavior_log_prob" if has_logarithm else "behavior_prob"
        return actions, compute_likelihood("policy", distribution, actions)


def create_actor(space: spaces.Space, policy: Any, observation_space: spaces.Space | None = None) -> Actor:
    """Create the actor for an action space, from any form of policy that `collect` accepts."""
    context = create_context(observation_space, space)
    if isinstance(space, spaces.Box):
        return ContinuousActor(space, policy, context)
    return DiscreteActor(space, policy, context)


def create_context(observation_space: spaces.Space | None, action_space: spaces.Space) -> PolicyContext:
    """Describe an environment's spaces to the adapters of other libraries' models."""
    observations = None
    if observation_space is not None:
        sampled_space = copy.deepcopy(observation_space)  # Sampling advances the generator of a space.
        sampled_space.seed(0)
        observations = to_user_observations(create_batcher(observation_space)([sampled_space.sample()]))
    if isinstance(action_space, spaces.Box):
        return PolicyContext(observations, is_continuous=True)
    return PolicyContext(observations, action_sizes=get_action_parts(action_space).sizes)


def get_action_parts(space: spaces.Space) -> Parts:
    """Return the layout of the parts of a discrete action space. A Discrete space has one part."""
    if not is_discrete(space):
        expected = "Box, Discrete, MultiDiscrete, MultiBinary or a Tuple of the last three"
        raise InputError(f"action space {space} must be {expected}", "env")
    return Parts(list(map(len, get_integer_ranges(space) or ())))


def split_action_parts(space: Any, values: np.ndarray) -> Any:
    """Convert part values of shape (batch, parts) to an array, or to a tuple of batches for a Tuple space."""
    if not isinstance(space, spaces.Tuple):
        return values.reshape(-1, *space.shape).astype(space.dtype)
    ends = np.cumsum([len(get_integer_ranges(subspace) or ()) for subspace in space])
    return tuple(map(split_action_parts, space, np.split(values, ends[:-1], axis=1), strict=True))
