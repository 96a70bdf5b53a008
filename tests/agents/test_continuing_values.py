"""Monte Carlo values of continuing tasks, against closed forms."""

import math

import gymnasium as gym
import numpy as np
import pytest

import agents
import envs
import ope

UNIFORM = np.full((2, 4), 0.25)


class Cycle(gym.Env):
    """Pays 10 for the first `delay` steps, and then 1 on every third step."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def __init__(self, delay):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 10.0 if self.time <= self.delay else float(self.time % 3 == 0), False, False, {}


def test_an_infinite_horizon_overrides_the_time_limit():
    env = gym.wrappers.TimeLimit(Cycle(delay=0), 4)
    estimate = agents.monte_carlo_value(env, [[1]], episodes=2, gamma=0.9, horizon=math.inf)
    assert estimate.value == pytest.approx(0.9**2 / (1 - 0.9**3), rel=2e-6)


def test_the_average_reward_has_no_start_up_bias():
    env = gym.wrappers.TimeLimit(Cycle(delay=450), 4)
    estimate = agents.monte_carlo_value(env, [[1]], episodes=8, average_reward=True)
    assert 1 / 3 in estimate.interval and estimate.stderr < 1e-3


def test_the_average_reward_restarts_after_a_termination():
    """An episode pays 6 at its end. Its length is geometric with mean 4, so the ratio of means is 1.5."""
    outcomes = {0: {0: [(0.75, 0, 0, False), (0.25, 0, 6, True)]}}
    env = envs.tabular.TabularEnv(envs.tabular.TransitionTable.from_outcomes(outcomes, np.ones(1), 1))
    estimate = agents.monte_carlo_value(env, [[1]], episodes=100, average_reward=True)
    assert 1.5 in estimate.interval and estimate.stderr == pytest.approx(np.sqrt(6.75 / 512 / 100), rel=0.25)


@pytest.mark.parametrize(
    "options",
    [{"horizon": math.inf}, {"average_reward": True, "gamma": 0.9}, {"average_reward": True, "horizon": 5}],
)
def test_an_undefined_estimand_is_rejected(options):
    with pytest.raises(ope.InputError, match=r"^(horizon|gamma): "):
        agents.monte_carlo_value(envs.GridWorld("SG"), UNIFORM, episodes=2, **options)


def test_a_long_trajectory_keeps_its_order():
    log = agents.collect(Cycle(delay=0), [[1]], episodes=1, horizon=2500)
    assert np.array_equal(log.reward, np.arange(1, 2501) % 3 == 0) and log.truncated.sum() == 1
