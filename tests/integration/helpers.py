"""An environment for any spaces, and checks of an adapted policy against a library's own outputs."""

import copy
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import agents
import ope

VECTOR, TORQUE = spaces.Box(-3, 3, (4,)), spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
IMAGE, CHOICE = spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(3)
PARTS, SWITCHES = spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)
MANY_PARTS = spaces.MultiDiscrete([3] * 20)
EPISODE_LENGTH = 4


class RandomObservations(gym.Env):
    """Observations are random, or taken from `queue`. The reward is the sum of the action's components."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.queue = deque()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == EPISODE_LENGTH
        observation = self.draw_value(self.observation_space) if is_last else self.get_observation()
        return observation, float(np.sum(action)), is_last, False, {}

    def get_observation(self):
        return self.queue.popleft() if self.queue else self.draw_value(self.observation_space)

    def draw_value(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw_value(subspace) for key, subspace in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self.draw_value, space))
        if isinstance(space, spaces.Box):
            return self.np_random.uniform(space.low, space.high).astype(space.dtype)
        return self.np_random.integers(2, size=space.shape).astype(space.dtype)


class MaskedActions(RandomObservations):
    """Forbids one value of each part of an action on all steps but the first."""

    def action_masks(self):
        sizes = list_action_sizes(self.action_space)
        forbidden = [(self.step_count + index) % size for index, size in enumerate(sizes)]
        masks = [np.arange(size) != value for size, value in zip(sizes, forbidden, strict=True)]
        return np.concatenate(masks) | (self.step_count == 0)


def list_action_sizes(space):
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.n
    return [space.n] if isinstance(space, spaces.Discrete) else list(space.nvec)


def perturb_weights(module, seed=0):
    """Make the weights large enough that the policy is far from uniform and depends on the observation."""
    generator = torch.Generator().manual_seed(seed)
    for name, weights in module.named_parameters():
        if "std" not in name and weights.ndim > 1:
            torch.nn.init.normal_(weights, std=1.5 / weights[0].numel() ** 0.5, generator=generator)
    return module


def get_actions(log):
    """Return the logged actions as an environment takes them, with one row for each step."""
    if log.action_ranges and log.action.ndim == 1:
        return np.column_stack(np.unravel_index(log.action, list(map(len, log.action_ranges))))
    return log.action


def get_log_probabilities(log):
    return np.log(log.behavior_prob) if log.behavior_log_prob is None else log.behavior_log_prob


def get_step_masks(env, log):
    """Return the log's masks with one column for each value of each part, as a library takes them."""
    if log.action_mask is None:
        return None
    env = copy.deepcopy(env)
    masks = [env.action_masks() for env.step_count in range(EPISODE_LENGTH)]
    return np.tile(masks, (log.n_episodes, 1))


def save_and_read(log, directory):
    log.write(directory / "log.parquet")
    return ope.read_log(directory / "log.parquet")


def assert_distribution_matches(env, policy, behavior, compute_log_probabilities, directory):
    """Compare `policy` with the library's log-probabilities: as behavior policy, ground truth and target."""
    log = agents.collect(env, policy, episodes=8)
    assert get_log_probabilities(log) == pytest.approx(compute_log_probabilities(log), rel=2e-3, abs=2e-3)
    value = agents.monte_carlo_value(env, policy, episodes=8).value
    assert value == pytest.approx(log.reward.sum() / 8)

    log = save_and_read(agents.collect(env, behavior, episodes=8, seed=1), directory)
    log_ratios = (compute_log_probabilities(log) - get_log_probabilities(log)).reshape(-1, EPISODE_LENGTH)
    assert log_ratios.std() > 0.01
    expected = np.sum(np.exp(log_ratios.cumsum(axis=1)).ravel() * log.reward) / 8
    result = ope.evaluate(log, policy, q="none", estimators=["sis"])
    assert result["sis"].value == pytest.approx(expected, rel=2e-2, abs=0)


def assert_actions_match(env, policy, compute_actions, **options):
    """Compare the actions of a deterministic `policy` with the library's."""
    log = agents.collect(env, policy, episodes=8, **options)
    expected = np.asarray(compute_actions(log)).reshape(len(log), -1)
    assert len(np.unique(expected, axis=0)) > 1
    assert get_actions(log).reshape(len(log), -1) == pytest.approx(expected, abs=1e-4)
    return log
