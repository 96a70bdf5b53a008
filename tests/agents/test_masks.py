"""Action masks in rollouts and on targets."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from sklearn.dummy import DummyClassifier

import agents
import ope
from agents.collector import RolloutCollector
from ope.internal import requires_action_mask
from ope.policies.targets import read_target
from tests.agents.environments import STATE_COUNT, get_states, make_env, make_masks

SPACE, MASKS = spaces.Discrete(3), make_masks([3])
TABLE = np.random.default_rng(0).dirichlet([2, 2, 2], STATE_COUNT)
SOURCES = ["info", "observation", "method"]


def normalize(weights):
    return weights / weights.sum(axis=1, keepdims=True)


def look_up_table(observations):
    return TABLE[get_states(observations)]


def collect_log(source, episodes=30):
    return agents.collect(make_env(SPACE, source), look_up_table, episodes=episodes, use_action_mask=True)


EXPECTED_MIXTURE = 0.6 * normalize(TABLE * MASKS) + 0.4 * normalize(MASKS)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_mixture_draws_from_the_allowed_actions(source, mode):
    make = partial(make_env, SPACE, source)
    env = gym.vector.SyncVectorEnv([make] * 4, autoreset_mode=mode) if mode else make()
    policy = agents.Mixture(look_up_table, 0.6)
    log = agents.collect(env, policy, episodes=14, use_action_mask=True)
    states = get_states(log.observation)
    assert np.array_equal(log.action_mask, MASKS[states])
    assert log.behavior_distribution == pytest.approx(EXPECTED_MIXTURE[states])
    assert np.array_equal(read_target(log, policy)[1].distribution, log.behavior_distribution)


def test_the_ground_truth_uses_the_masks():
    policy, env = agents.Mixture(TABLE, 0.6), make_env(SPACE, "info")
    estimate = agents.monte_carlo_value(env, policy, episodes=600, horizon=1, use_action_mask=True)
    assert abs(estimate.value - (EXPECTED_MIXTURE @ np.arange(3)).mean()) < 3 * estimate.stderr


def test_next_masks_allow_every_action_after_a_termination():
    batch = RolloutCollector(make_env(SPACE, "info"), 0, None, use_action_mask=True).sample_transitions(
        TABLE, 30
    )
    assert np.array_equal(batch.next_action_mask, MASKS[batch.next_observation] | batch.terminated[:, None])


class FirstAllowed:
    requires_action_mask = True

    def __call__(self, observations, action_mask):
        return action_mask.argmax(axis=1)


def test_a_policy_that_requires_masks_turns_them_on():
    policy = agents.Mixture(TABLE, 0.5, other=ope.Deterministic(FirstAllowed()))
    log = agents.collect(make_env(SPACE, "info"), policy, episodes=10)
    expected = (normalize(TABLE * MASKS) + np.eye(3)[MASKS.argmax(axis=1)]) / 2
    assert requires_action_mask(policy) and log.behavior_distribution == pytest.approx(
        expected[log.observation]
    )
    assert policy(np.arange(STATE_COUNT), MASKS) == pytest.approx(expected)
    for target in (policy, policy.other):
        with pytest.raises(ope.InputError, match="requires action masks"):
            ope.evaluate(agents.collect(make_env(SPACE), TABLE, episodes=2), target)


@pytest.mark.parametrize("source", ["info", "observation"])
@pytest.mark.parametrize("form", ["function", "array", "classifier"])
def test_no_form_of_target_keeps_an_unmasked_function(source, form):
    log, table = collect_log(source), np.tile([0.5, 0.25, 0.25], (STATE_COUNT, 1))
    states = get_states(log.observation)
    policy = {
        "function": lambda observations: table[get_states(observations)],
        "array": table[states],
        "classifier": DummyClassifier().fit(np.zeros(4), [0, 0, 1, 2]),
    }[form]
    target, expected = read_target(log, policy)[1], normalize(table * MASKS)
    assert target.distribution == pytest.approx(expected[states])
    if source == "info" or form == "array":
        assert target.policy is None
    else:
        next_states = log.next_observation["state"]
        expected = np.where(log.terminated[:, None], 1 / 3, expected[next_states])
        assert target.policy(log.next_observation) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, 0], r"episode 0, step 1: .*\[0 0 0\], which allows no action"),
        ([1, 1], r"episode 0, step 1: .*\[1 1\], expected shape \(3,\)"),
        ([1, 2, 0], r"episode 0, step 1: .*\[1 2 0\]"),
        (None, r"episode 0, step 1: .*is missing"),
    ],
)
def test_an_invalid_mask_is_rejected(mask, message):
    class InvalidMask(gym.Wrapper):
        def step(self, action):
            return 0, 0.0, False, False, {"action_mask": mask}

    with pytest.raises(ope.InputError, match=message):
        agents.collect(InvalidMask(make_env(SPACE, "info")), TABLE, episodes=1, use_action_mask=True)


def test_a_missing_source_of_masks_is_rejected():
    for env in (make_env(SPACE), gym.make_vec("FrozenLake-v1", 2), gym.make("ope/MountainCar-v0")):
        with pytest.raises(ope.InputError, match=r"episode 0, step 0: .*env\.action_masks\(\)"):
            agents.collect(env, TABLE, episodes=2, use_action_mask=True)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            agents.Mixture(np.eye(3)[[0, 1, 2, 0]], 0.5),
            r"excludes: the indices \[\d\], where it allows \[\d, \d\]",
        ),
        (ope.Deterministic(lambda states: states * 0 + 3), r"action 3 is outside range\(3\)"),
        (lambda states: TABLE[states] * np.where(states == 2, 2, 1)[:, None], "sum to 2"),
        (lambda states: TABLE[states] * np.where(states == 2, np.nan, 1)[:, None], "nan"),
    ],
)
def test_invalid_output_names_the_episode_and_the_step(policy, message):
    collect = partial(agents.collect, make_env(SPACE, "info"), episodes=30, use_action_mask=True)
    for call in (collect, partial(ope.evaluate, collect_log("info"))):
        with pytest.raises(ope.InputError, match=message) as error:
            call(policy)
        assert error.match(r"episode \d+, step \d")
