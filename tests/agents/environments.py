"""A small environment with any action space and source of masks, and policies for it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import ope
from agents.spaces import get_integer_ranges
from ope.policies.distributions import Gaussian
from ope.policies.targets import read_target

STATE_COUNT = 4


def get_part_sizes(space):
    return [len(values) for values in get_integer_ranges(space)]


def make_masks(sizes):
    """In state s, a part of size n excludes the index s % (n + 1), if it has that index."""
    states = np.arange(STATE_COUNT)[:, None]
    return np.hstack([np.arange(size) != (states + part) % (size + 1) for part, size in enumerate(sizes)])


def flatten_action(action):
    if isinstance(action, tuple):
        return np.concatenate([flatten_action(part) for part in action])
    return np.ravel(action)


class RandomWalk(gym.Env):
    """Visits random states. The reward is the sum of the action's values. A masked action is an error."""

    def __init__(self, action_space, source=None):
        self.action_space, self.source = action_space, source
        self.observation_space = spaces.Discrete(STATE_COUNT)
        if source:
            self.masks = make_masks(get_part_sizes(action_space))
        if source == "observation":
            mask_space = spaces.MultiBinary(self.masks.shape[1])
            self.observation_space = spaces.Dict(state=self.observation_space, action_mask=mask_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.move(False)

    def step(self, action):
        assert self.action_space.contains(action)
        values = flatten_action(action)
        if self.source:
            ranges = get_integer_ranges(self.action_space)
            masks = np.split(self.masks[self.state], np.cumsum(list(map(len, ranges)))[:-1])
            assert all(
                mask[value - part.start] for mask, value, part in zip(masks, values, ranges, strict=True)
            )
        terminated = self.np_random.random() < 0.3
        observation, info = self.move(terminated)
        return observation, float(values.sum()), terminated, False, info

    def move(self, terminated):
        self.state = int(self.np_random.integers(STATE_COUNT))
        mask = (self.masks[self.state] * (not terminated)).astype(np.int8) if self.source else None
        if self.source == "observation":
            return {"state": self.state, "action_mask": mask}, {}
        return self.state, {"action_mask": mask} if self.source == "info" else {}


class MaskMethod(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.masks[self.unwrapped.state].tolist()


def make_env(action_space, source=None):
    env = RandomWalk(action_space, source)
    return gym.wrappers.TimeLimit(MaskMethod(env) if source == "method" else env, 5)


def get_states(observations):
    return observations["state"] if isinstance(observations, dict) else observations


def compute_parts(sizes, scores):
    """Return a distribution for each part, which depends on `scores` of shape (batch,)."""
    weights = [2 + np.sin(scores[:, None] + part + 2 * np.arange(size)) for part, size in enumerate(sizes)]
    return tuple(block / block.sum(axis=1, keepdims=True) for block in weights)


class MemoryPolicy:
    """A recurrent policy whose state depends on all of its inputs."""

    def __init__(self, space, is_deterministic=False):
        self.space, self.is_deterministic = space, is_deterministic

    def get_initial_state(self, batch_size):
        return np.ones((batch_size, 2))

    def step(self, state, observations, previous_actions, previous_rewards):
        state[:, 0] += previous_actions.reshape(len(state), -1).sum(axis=1) + get_states(observations)
        state[:, 1] -= previous_rewards / 3
        scores = state.sum(axis=1)
        if isinstance(self.space, spaces.Box):
            mean = np.sin(scores[:, None] + np.arange(self.space.shape[0]))
            return ope.Deterministic(mean) if self.is_deterministic else Gaussian(mean, 0.8), state
        parts = compute_parts(get_part_sizes(self.space), scores)
        return parts[0] if isinstance(self.space, spaces.Discrete) else parts, state


def compute_ratios(log, policy):
    log, target = read_target(log, policy)
    if log.behavior_log_prob is None:
        return target.logged / log.behavior_prob
    return np.exp(target.log_density - log.behavior_log_prob)
