"""Exact values under action masks, Dict observations and recurrent policies."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import agents
import envs


@pytest.fixture(scope="module")
def taxi():
    return gym.make("Taxi-v4")


def test_masks_restrict_tables_and_functions(taxi):
    mask = np.array([taxi.unwrapped.action_mask(state) for state in range(500)])
    table = np.random.default_rng(0).dirichlet([1] * 6, size=500)
    expected = envs.exact_value(taxi, table * mask / (table * mask).sum(axis=1, keepdims=True))
    for policy in (
        table,
        lambda states: table[states],
        lambda states, action_mask: (
            table[states] * action_mask / (table[states] * action_mask).sum(axis=1, keepdims=True)
        ),
    ):
        assert envs.exact_value(taxi, policy, use_action_mask=True) == pytest.approx(expected)
    assert envs.exact_value(taxi, table) < expected - 100


def test_the_twin_reports_the_masks_of_taxi(taxi):
    twin = envs.tabular_twin(taxi)
    state, info = twin.reset(seed=0)
    for _ in range(20):
        np.testing.assert_array_equal(info["action_mask"], taxi.unwrapped.action_mask(state), strict=True)
        state, _, _, _, info = twin.step(twin.action_space.sample(info["action_mask"]))


def add_parts(env, observe):
    parts = {"row": spaces.Discrete(4), "column": spaces.Discrete(4), "action_mask": spaces.MultiBinary(4)}
    return gym.wrappers.TransformObservation(env, observe, spaces.Dict(parts))


def observe_parts(state):
    return {"row": state // 4, "column": state % 4, "action_mask": np.int8([state % 2, 1, 1, 0])}


def test_dict_observations_and_their_masks():
    env, table = gym.make("FrozenLake-v1"), np.random.default_rng(0).dirichlet([1] * 4, size=16)
    mask = np.array([observe_parts(state)["action_mask"] for state in range(16)], dtype=bool)
    wrapped = add_parts(env, observe_parts)

    def policy(observations):
        return table[4 * observations["row"] + observations["column"]]

    assert envs.exact_value(wrapped, policy) == pytest.approx(envs.exact_value(env, table))
    expected = envs.exact_value(env, table * mask / (table * mask).sum(axis=1, keepdims=True))
    assert envs.exact_value(wrapped, policy, use_action_mask=True) == pytest.approx(expected)
    optimal = envs.optimal_policy(wrapped, use_action_mask=True)
    np.testing.assert_array_equal(optimal, envs.optimal_policy(env, allowed=mask))
    assert not optimal[~mask].any()


@pytest.mark.parametrize("is_random", [False, True])
def test_observations_that_are_not_functions_of_the_state_have_no_model(is_random):
    class DelayedParts(gym.ObservationWrapper):
        def observation(self, state):
            if is_random:
                return observe_parts(state if self.np_random.random() > 1e-6 else 0)
            previous, self.previous = getattr(self, "previous", 0), state
            return observe_parts(previous)

    env = DelayedParts(gym.make("FrozenLake-v1"))
    env.observation_space = add_parts(env, observe_parts).observation_space
    with pytest.raises(envs.NoExactModel, match="functions of the state"):
        envs.exact_value(env, np.full((16, 4), 0.25))


def test_a_mask_that_the_table_does_not_determine_has_no_model():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.action_masks = lambda: np.ones(4, dtype=bool)
    with pytest.raises(envs.NoExactModel, match="action mask"):
        envs.exact_value(env, np.full((16, 4), 0.25), use_action_mask=True)


def test_a_recurrent_policy_has_no_exact_value():
    class Recurrent:
        def get_initial_state(self, batch_size):
            return np.zeros(batch_size)

        def step(self, state, observations, previous_actions, previous_rewards):
            return np.full((len(state), 4), 0.25), state + 1

    with pytest.raises(envs.NoExactModel, match="recurrent"):
        envs.exact_value(gym.make("FrozenLake-v1"), agents.Mixture(Recurrent(), 0.5))
