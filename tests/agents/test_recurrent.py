"""Recurrent policies receive the same inputs in a rollout and on its log."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import agents
import envs
import ope
from ope.policies.targets import read_target
from tests.agents.environments import MemoryPolicy, compute_ratios, make_env

BOX = spaces.Box(-0.7, 0.7, (2,))
DISCRETE_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([3, 2], start=[1, -1]),
    spaces.MultiBinary(12),
    spaces.Tuple((spaces.Discrete(3, start=2), spaces.MultiBinary(2))),
]


def shuffle_rows(log, seed):
    rows = np.random.default_rng(seed).permutation(len(log))
    columns = {name: getattr(log, name) for name in ("episode", "step", "action", "reward", "action_mask")}
    columns["behavior_prob" if log.behavior_log_prob is None else "behavior_log_prob"] = (
        log.behavior_prob if log.behavior_log_prob is None else log.behavior_log_prob
    )
    columns = {name: column[rows] for name, column in columns.items() if column is not None}
    observation = log.schema.expand(log.coded_observation[rows])
    options = {name: getattr(log, name) for name in ("action_labels", "action_ranges", "action_bounds")}
    return ope.Trajectories(observation=observation, **columns, **options)


@pytest.mark.parametrize("space", DISCRETE_SPACES, ids=str)
@settings(max_examples=5)
@given(
    source=st.sampled_from([None, "info", "observation"]),
    weight=st.floats(0, 1),
    seed=st.integers(0, 99),
    is_vector=st.booleans(),
)
def test_a_nested_mixture_has_weights_of_one_on_its_own_log(space, source, weight, seed, is_vector):
    greedy = agents.Mixture(ope.Deterministic(MemoryPolicy(space)), weight)
    policy = agents.Mixture(greedy, 0.5, other=MemoryPolicy(space))
    env = (
        gym.vector.SyncVectorEnv([lambda: make_env(space, source)] * 3)
        if is_vector
        else make_env(space, source)
    )
    log = agents.collect(env, policy, episodes=7, seed=seed, use_action_mask=bool(source))
    assert (compute_ratios(shuffle_rows(log, seed), policy) == 1).all()


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        *((space, MemoryPolicy(space)) for space in DISCRETE_SPACES[:3]),
        (BOX, MemoryPolicy(BOX)),
        (BOX, agents.Noisy(MemoryPolicy(BOX), 0.5)),
        (BOX, agents.Noisy(MemoryPolicy(BOX, is_deterministic=True), [0.5, 1])),
    ],
)
def test_a_saved_log_has_weights_of_one(space, policy, tmp_path):
    source = None if space is BOX else "observation"
    log = agents.collect(make_env(space, source), policy, episodes=12, use_action_mask=bool(source))
    shuffle_rows(log, 0).write(tmp_path / "log.parquet")
    assert (
        compute_ratios(ope.read_log(tmp_path / "log.parquet"), pickle.loads(pickle.dumps(policy))) == 1
    ).all()


def test_the_context_is_the_state_after_each_step():
    policy = MemoryPolicy(BOX, is_deterministic=True)
    log = agents.collect(make_env(BOX), policy, episodes=6)
    target = read_target(log, policy)[1]
    expected = np.empty((len(log), 2))
    for row in range(len(log)):
        if log.step[row] == 0:
            expected[row] = 1 + log.observation[row], 1
        else:
            action_sum = log.action[row - 1].clip(-0.7, 0.7).sum()
            expected[row] = expected[row - 1] + [action_sum + log.observation[row], -log.reward[row - 1] / 3]
    assert target.context.dtype == np.float32 and target.context == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(target.actions, log.action)


class StepCounter:
    """Looks up its probabilities by the step, which it keeps in its state."""

    def __init__(self, table):
        self.table = table

    def get_initial_state(self, batch_size):
        return np.zeros(batch_size, dtype=int)

    def step(self, state, observations, previous_actions, previous_rewards):
        return self.table[state], state + 1


def test_the_ground_truth_on_native_dynamics():
    right_twice = StepCounter(np.tile(envs.optimal_policy(envs.GridWorld("SG"))[0], (2, 1)))
    assert agents.monte_carlo_value(envs.GridWorld("S.G"), right_twice, episodes=5).value == -2


def test_memory_outside_the_state_is_rejected():
    class HiddenCounter(StepCounter):
        call_count = 0

        def step(self, state, *inputs):
            self.call_count += 1
            return self.table[[self.call_count % 2] * len(state)], state

    env, policy = make_env(spaces.Discrete(2)), HiddenCounter(np.array([[0.3, 0.7], [0.6, 0.4]]))
    with pytest.raises(ope.InputError, match="keeps state"):
        agents.collect(env, policy, episodes=10)
    with pytest.raises(ope.InputError, match="keeps state"):
        ope.evaluate(agents.collect(env, np.full((4, 2), 0.5), episodes=10), policy)


def test_a_recurrent_mixture_cannot_be_called_on_observations():
    with pytest.raises(ope.InputError, match="is recurrent"):
        agents.Mixture(MemoryPolicy(spaces.Discrete(2)), 0.5)(np.arange(2))
