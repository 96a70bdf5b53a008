"""Infinite-horizon values and bounds, against dense linear algebra."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agents
import envs
import ope
from envs.tabular import TabularEnv, TransitionTable

STATE_COUNT = 4


def make_problem(seed):
    """Return sparse outcomes, which are often periodic or multichain, a start distribution and a policy."""
    rng = np.random.default_rng(seed)

    def sample_outcomes(state):
        probabilities = rng.dirichlet([3] * rng.integers(1, 3))
        successors = [state if rng.random() < 0.4 else rng.integers(STATE_COUNT) for _ in probabilities]
        return [
            [p, s, rng.normal(), rng.random() < 0.1] for p, s in zip(probabilities, successors, strict=True)
        ]

    outcomes = [[sample_outcomes(state) for _ in range(2)] for state in range(STATE_COUNT)]
    return outcomes, np.array([0.3, 0.7, 0, 0]), np.eye(2)[rng.integers(2, size=STATE_COUNT)]


def make_env(outcomes, initial):
    return TabularEnv(TransitionTable.from_outcomes(outcomes, np.array(initial), len(outcomes[0])))


def build_chain(outcomes, restart, policy):
    transitions, reward = np.zeros((len(outcomes),) * 2), np.zeros(len(outcomes))
    for state, action in np.ndindex(policy.shape):
        for probability, successor, outcome_reward, terminated in outcomes[state][action]:
            weight = policy[state, action] * probability
            transitions[state] += weight * (restart if terminated else np.eye(len(outcomes))[successor])
            reward[state] += weight * outcome_reward
    return transitions, reward


def compute_dense_value(outcomes, initial, policy, gamma):
    """Return the discounted value, or for `gamma` None the average reward, from the limit of a lazy chain."""
    transitions, reward = build_chain(outcomes, initial * (gamma is None), policy)
    if gamma is not None:
        return initial @ np.linalg.solve(np.eye(len(reward)) - gamma * transitions, reward)
    limit = (np.eye(len(reward)) + transitions) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(axis=1, keepdims=True)
    return initial @ limit @ reward


def get_estimand(gamma):
    return {"average_reward": True} if gamma is None else {"gamma": gamma, "horizon": math.inf}


@settings(max_examples=20)
@given(st.integers(0, 10_000), st.sampled_from([None, 0.9]))
def test_values_and_optimal_policies_match_enumeration(seed, gamma):
    outcomes, initial, policy = make_problem(seed)
    env, estimand = gym.wrappers.TimeLimit(make_env(outcomes, initial), 3), get_estimand(gamma)
    assert envs.exact_value(env, policy, **estimand) == pytest.approx(
        compute_dense_value(outcomes, initial, policy, gamma)
    )
    policies = (np.eye(2)[list(actions)] for actions in itertools.product((0, 1), repeat=STATE_COUNT))
    expected = max(compute_dense_value(outcomes, initial, candidate, gamma) for candidate in policies)
    assert envs.exact_value(env, envs.optimal_policy(env, **estimand), **estimand) == pytest.approx(expected)


def compute_dense_variance(outcomes, initial, target, behavior, gamma, length):
    """Apply the delta method to numerical derivatives, for one episode."""
    value, epsilon = compute_dense_value(outcomes, initial, target, gamma), 1e-6
    transitions, _ = build_chain(outcomes, 0, behavior)
    visits = sum(initial @ np.linalg.matrix_power(transitions, step) for step in range(length))
    starts = np.flatnonzero(initial)
    shifted = [(1 - epsilon) * initial + epsilon * np.eye(STATE_COUNT)[state] for state in starts]
    derivatives = np.array([compute_dense_value(outcomes, start, target, gamma) - value for start in shifted])
    variance = initial[starts] @ (derivatives / epsilon) ** 2
    for state, action in np.ndindex(behavior.shape):
        original = outcomes[state][action]
        for probability, *outcome in original * bool(visits[state]):
            outcomes[state][action] = [[(1 - epsilon) * p, *rest] for p, *rest in original] + [
                [epsilon, *outcome]
            ]
            derivative = (compute_dense_value(outcomes, initial, target, gamma) - value) / epsilon
            variance += probability * derivative**2 / (visits[state] * behavior[state, action])
        outcomes[state][action] = original
    return variance


@settings(max_examples=20)
@given(st.integers(0, 10_000), st.sampled_from([None, 0.9]))
def test_bounds_match_the_delta_method(seed, gamma):
    outcomes, initial, target = make_problem(seed)
    behavior = 0.2 + 0.6 * target
    bound = envs.cramer_rao_bound(
        make_env(outcomes, initial), target, behavior, episodes=5, length=9, **get_estimand(gamma)
    )
    expected = compute_dense_variance(outcomes, initial, target, behavior, gamma, 9)
    assert bound == pytest.approx(math.sqrt(expected / 5), rel=1e-3, abs=1e-6)


def test_one_trajectory_is_conditioned_on_its_start_state():
    (outcomes, initial, target), estimand = make_problem(3), get_estimand(0.9)
    env, behavior, starts = make_env(outcomes, initial), 0.2 + 0.6 * target, np.eye(STATE_COUNT)[:2]
    expected_value = compute_dense_value(outcomes, starts[1], target, 0.9)
    assert envs.exact_value(env, target, start_state=1, **estimand) == pytest.approx(expected_value)
    variances = [compute_dense_variance(outcomes, start, target, behavior, 0.9, 9) for start in starts]
    bound = envs.cramer_rao_bound(
        env, target, behavior, episodes=1, length=9, condition_on_start=True, **estimand
    )
    assert 0 < bound == pytest.approx(math.sqrt(initial[:2] @ variances), rel=1e-3)


@pytest.mark.parametrize(("stay_probability", "length"), [(0, 3000), (0.5, 10**7)])
def test_bound_of_a_long_trajectory_is_the_standard_error_of_its_mean(stay_probability, length):
    def list_outcomes(state):
        moves = (stay_probability, state), (1 - stay_probability, 1 - state)
        return [
            (probability / 2, successor, reward, False)
            for probability, successor in moves
            for reward in (0, 4)
        ]

    env, policy = make_env([[list_outcomes(0)], [list_outcomes(1)]], [1.0, 0.0]), np.ones((2, 1))
    assert envs.exact_value(env, policy, average_reward=True) == pytest.approx(2)
    bound = envs.cramer_rao_bound(env, policy, policy, episodes=1, length=length, average_reward=True)
    assert bound == pytest.approx(2 / math.sqrt(length))
    with pytest.raises(ope.InputError, match="length: is required"):
        envs.cramer_rao_bound(env, policy, policy, episodes=1, average_reward=True)


def test_optimal_average_reward_is_the_return_per_step_of_a_shortest_path():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    optimal = envs.optimal_policy(env, average_reward=True)
    assert envs.exact_value(env, optimal, average_reward=True) == pytest.approx(1 / 6)
    uniform = np.full((16, 4), 0.25)
    assert envs.cramer_rao_bound(env, uniform, optimal, episodes=9, average_reward=True) == math.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": math.inf}, "gamma"),
        ({"average_reward": True, "gamma": 0.9}, "gamma"),
        ({"average_reward": True, "horizon": 5}, "horizon"),
        ({"start_state": 3}, "not an initial state"),
    ],
)
def test_invalid_estimands_are_rejected(options, message):
    with pytest.raises(ope.InputError, match=message):
        envs.exact_value(gym.make("FrozenLake-v1"), np.full((16, 4), 0.25), **options)


@pytest.mark.parametrize("gamma", [None, 0.8])
def test_values_match_monte_carlo(gamma):
    env, estimand = envs.tabular_twin(gym.make("FrozenLake-v1")), get_estimand(gamma)
    policy = agents.Mixture(envs.optimal_policy(env, **estimand), 0.9)
    estimate = agents.monte_carlo_value(env, policy, episodes=5000 if gamma else 100, **estimand)
    assert abs(estimate.value - envs.exact_value(env, policy, **estimand)) < 4 * estimate.stderr
