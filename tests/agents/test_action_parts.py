"""Policies that return the probabilities of each part of an action."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

import agents
import ope
from ope.policies.action_spaces import DiscreteSpace
from ope.policies.targets import read_target
from tests.agents.environments import STATE_COUNT, compute_parts, compute_ratios, make_env, make_masks

SIZES = [9, 8, 8]  # 576 combinations, which are logged as parts.
COMBINATIONS = np.array(list(itertools.product(*map(range, SIZES))))
OFFSETS = np.array([0, 9, 17])


def compute_policy(states):
    return compute_parts(SIZES, states)


def enumerate_joint_table(marginals, masks):
    weights = (marginals * masks)[:, COMBINATIONS + OFFSETS].prod(axis=2)
    return weights / weights.sum(axis=1, keepdims=True)


MASKS, MARGINALS = make_masks(SIZES), np.hstack(compute_policy(np.arange(STATE_COUNT)))
MIXED_TABLE = 0.7 * enumerate_joint_table(MARGINALS, MASKS) + 0.3 * enumerate_joint_table(1, MASKS)


@pytest.mark.parametrize("logs_parts", [True, False])
def test_either_form_of_target_matches_enumeration_on_either_form_of_log(logs_parts):
    policies = [
        agents.Mixture(policy, 0.7) for policy in (enumerate_joint_table(MARGINALS, 1), compute_policy)
    ]
    env = make_env(spaces.MultiDiscrete(SIZES), "info")
    log = agents.collect(env, policies[logs_parts], episodes=20, use_action_mask=True)
    table = MIXED_TABLE[log.observation]
    index = np.ravel_multi_index(log.action.T, SIZES) if logs_parts else log.action
    assert log.has_action_parts == logs_parts
    assert log.behavior_prob == pytest.approx(table[np.arange(len(log)), index])
    for policy in (*policies, table):
        target = read_target(log, policy)[1]
        assert target.logged == pytest.approx(log.behavior_prob)
        if logs_parts:
            indicators = np.eye(sum(SIZES))[COMBINATIONS + OFFSETS].sum(axis=1)
            assert target.part_probabilities == pytest.approx(table @ indicators)
    assert compute_ratios(log, compute_policy(log.observation)) == pytest.approx(
        compute_ratios(log, compute_policy)
    )


def test_samples_of_a_mixture_follow_its_joint_distribution():
    space, count = DiscreteSpace(6, [range(2), range(3)], is_joint=False), 20_000
    output, mask = (
        [np.tile(row, (count, 1)) for row in ([0.9, 0.1], [0, 0.2, 0.8])],
        np.tile([1, 1, 1, 0, 1], (count, 1)),
    )
    mixture = space.mix_uniform(space.convert_output("policy", output, count, mask > 0), 0.5, mask > 0)
    frequencies = np.bincount(mixture.sample_parts(np.random.default_rng(0)) @ [3, 1], minlength=6) / count
    expected = np.array([0.125, 0, 0.575, 0.125, 0, 0.175])
    assert frequencies == pytest.approx(expected, abs=0.012) and not frequencies[expected == 0].any()


def test_forty_binary_parts_need_no_table():
    env, ones = make_env(spaces.MultiBinary(40)), ope.Deterministic(lambda states: np.ones((len(states), 40)))
    log = agents.collect(env, agents.Mixture(ones, 0.5), episodes=300, horizon=1)
    is_greedy = log.action.all(axis=1)
    assert log.behavior_log_prob == pytest.approx(np.log(0.5 * is_greedy + 0.5**41))
    assert agents.monte_carlo_value(env, ones, episodes=3, horizon=1).value == 40
    for target in (ones, ope.Deterministic([1] * 40), ope.Deterministic(np.ones((300, 40)))):
        assert ope.evaluate(log, target, q="none")["snsis"].value == pytest.approx(40)
    assert 30 < ope.evaluate(log, agents.Mixture(ones, 0.8))["auto"].value < 40


@pytest.mark.parametrize("sizes", [[2, 3], SIZES])
def test_a_log_without_ranges_takes_them_from_the_target(sizes):
    rng = np.random.default_rng(0)
    states, action = rng.integers(STATE_COUNT, size=50), rng.integers(sizes, size=(50, len(sizes)))
    log = ope.Trajectories(observation=states, action=action, reward=states, behavior_prob=[0.1] * 50)
    expected = [
        block[np.arange(50), part] for block, part in zip(compute_parts(sizes, states), action.T, strict=True)
    ]
    target = read_target(log, lambda batch: compute_parts(sizes, batch))[1]
    assert target.logged == pytest.approx(np.prod(expected, axis=0))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda states: compute_policy(states)[:2], r"shapes \[\(1, 9\), \(1, 8\)\]"),
        (lambda states: [2 * block for block in compute_policy(states)], "part 0: .* sum to 2"),
        (lambda states: np.hstack(compute_policy(states)), r"shape \(1, 25\), expected .*576"),
        (
            ope.Deterministic(lambda states: np.array([[1, 8, 0]])),
            r"\[1 8 0\] .* part 1 must be in range\(0, 8\)",
        ),
    ],
)
def test_output_that_does_not_fit_the_space_is_rejected(policy, message):
    with pytest.raises(ope.InputError, match=message) as error:
        agents.collect(make_env(spaces.MultiDiscrete(SIZES)), policy, episodes=1)
    assert error.match("episode 0, step 0")


def test_a_deterministic_policy_may_return_a_batch_for_each_subspace():
    env = make_env(spaces.Tuple((spaces.Discrete(STATE_COUNT), spaces.MultiBinary(2))))
    policy = ope.Deterministic(lambda states: (states, np.ones((len(states), 2))))
    log = agents.collect(env, policy, episodes=5)
    assert np.array_equal(log.reward, log.observation + 2) and (compute_ratios(log, policy) == 1).all()
