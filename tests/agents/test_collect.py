import functools
import threading
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import agents
import envs
import ope
from ope.policies.statelessness import SAMPLE_ROWS

COLUMNS = (
    "episode",
    "step",
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
)


def make_uniform_policy(action_count):
    return lambda observations: np.full((len(observations), action_count), 1 / action_count)


def are_logs_equal(first, second):
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in COLUMNS)


class Counter(gym.Env):
    """The observation is the step count, in a reused array, and the reward is the action."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, termination_probability=0.25):
        self.termination_probability, self.count = termination_probability, np.zeros(1, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        terminated = self.np_random.random() < self.termination_probability
        return self.count, float(action), terminated, False, {}


def make_limited_counter():
    return gym.wrappers.TimeLimit(Counter(), 6)


def make_locked_counter():
    env = make_limited_counter()
    env.unwrapped.lock = threading.Lock()
    return env


def make_vector_counter(mode):
    """SyncVectorEnv keeps a final observation without copying it, so here each is a new array."""
    return gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.TransformObservation(make_limited_counter(), np.copy, None)] * 7,
        autoreset_mode=mode,
        copy=False,
    )


COUNTER_FACTORIES = {
    "copied": make_limited_counter,
    "uncopyable": make_locked_counter,
    **{mode.name: functools.partial(make_vector_counter, mode) for mode in AutoresetMode},
}

BACKENDS = {
    "table": (lambda: gym.make("ope/CliffWalking-v0", slip=0.2), 4),
    "arrays": (lambda: gym.make("ope/MountainCar-v0"), 3),
    "copies": (lambda: gym.make("CartPole-v1"), 2),
    "native vector": (lambda: gym.make_vec("ope/CliffWalking-v0", 3), 4),
    "sync vector": (lambda: gym.make_vec("FrozenLake-v1", 3), 4),
}


@pytest.mark.parametrize("kind", COUNTER_FACTORIES)
def test_every_step_is_logged_except_autoreset_steps(kind):
    log = agents.collect(
        COUNTER_FACTORIES[kind](), lambda batch: np.tile([0.2, 0.3, 0.5], (len(batch), 1)), episodes=600
    )
    assert (log.n_episodes, log.horizon, log.action_labels) == (600, 6, (-1, 0, 1))
    assert np.array_equal(log.observation[:, 0], log.step)
    assert np.array_equal(log.next_observation[:, 0], log.step + 1)
    assert np.array_equal(log.reward, log.action)
    assert np.array_equal(log.behavior_prob, np.array([0.2, 0.3, 0.5])[log.action + 1])
    assert np.bincount(log.action + 1) / len(log) == pytest.approx([0.2, 0.3, 0.5], abs=0.04)
    assert np.array_equal(np.flatnonzero(log.terminated | log.truncated), log.episodes.last)
    assert np.array_equal(log.truncated, log.step == 5)
    assert (log.terminated & log.truncated).any()
    assert log.episodes.lengths.mean() == pytest.approx(4 * (1 - 0.75**6), abs=0.25)


@pytest.mark.parametrize("backend", BACKENDS)
@given(episodes=st.integers(1, 12), horizon=st.integers(1, 15))
def test_rows_form_complete_episodes(backend, episodes, horizon):
    make_env, action_count = BACKENDS[backend]
    log = agents.collect(make_env(), make_uniform_policy(action_count), episodes=episodes, horizon=horizon)
    continues = ~(log.terminated | log.truncated)
    assert (log.n_episodes, log.horizon, log.order) == (episodes, horizon, None)
    assert np.array_equal(log.next_observation[continues], log.observation[1:][continues[:-1]])
    assert np.array_equal(log.truncated, log.step == horizon - 1)
    assert log.behavior_distribution.shape == (len(log), action_count)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_seed_determines_the_log(backend):
    make_env, action_count = BACKENDS[backend]
    env, sequence = make_env(), np.random.SeedSequence(5)
    first, *others, different = (
        agents.collect(env, make_uniform_policy(action_count), episodes=8, horizon=20, seed=seed)
        for seed in (5, np.int64(5), sequence, sequence, sequence.spawn(1)[0])
    )
    assert all(are_logs_equal(first, log) for log in others) and not are_logs_equal(first, different)


@pytest.mark.parametrize("mode", [None, "sync", "async", "vector_entry_point"])
def test_adjacent_seeds_share_no_episode(mode):
    env = gym.make_vec("CartPole-v1", 2, vectorization_mode=mode) if mode else gym.make("CartPole-v1")
    logs = [agents.collect(env, make_uniform_policy(2), episodes=8, seed=seed) for seed in (0, 1)]
    env.close()
    assert len({log.observation[row, 0] for log in logs for row in log.episodes.first}) == 16
    assert logs[0].horizon == 500


@pytest.mark.parametrize("env", [gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 1000)])
def test_short_episodes_are_not_oversampled(env):
    assert len(agents.collect(env, make_uniform_policy(2), episodes=1500)) / 1500 == pytest.approx(
        22.2, abs=1.1
    )


def test_modified_attributes_take_effect():
    for name in "MountainCar-v0", "ope/MountainCar-v0":
        env = gym.make(name)
        env.unwrapped.goal_position, env.unwrapped.force = -1.0, 0.1
        push_right = agents.collect(env, lambda batch: np.eye(3)[[2] * len(batch)], episodes=30)
        assert len(push_right) == 30


def test_wrappers_and_subclasses_of_native_environments_take_effect():
    class ConstantReward(envs.GridWorld):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 7.0, *rest

    for env in (
        gym.wrappers.TransformReward(gym.make("ope/CliffWalking-v0"), lambda _: 7.0),
        ConstantReward("S.G"),
    ):
        assert set(agents.collect(env, make_uniform_policy(4), episodes=20, horizon=9).reward) == {7}


def test_a_wrapper_closure_reads_the_active_environment():
    inner = Counter()
    log = agents.collect(
        gym.wrappers.TransformReward(inner, lambda _: inner.count[0]), make_uniform_policy(3), episodes=50
    )
    assert np.array_equal(log.reward, log.step + 1)


def test_copies_of_a_wrapper_generator_draw_independent_numbers():
    class Noisy(gym.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.rng = np.random.default_rng()

        def reward(self, reward):
            return self.rng.random()

    log, repeated = (agents.collect(Noisy(Counter()), make_uniform_policy(3), episodes=200) for _ in range(2))
    assert len(set(log.reward)) == len(log) and are_logs_equal(log, repeated)


@pytest.mark.parametrize("name", ["MountainCar-v0", "ope/MountainCar-v0"])
def test_a_horizon_past_the_time_limit_applies_without_modifying_the_environment(name):
    env = gym.wrappers.TimeLimit(gym.make(name, max_episode_steps=10), 20)
    assert set(agents.collect(env, make_uniform_policy(3), episodes=40, horizon=30).episodes.lengths) == {30}
    assert set(agents.collect(env, make_uniform_policy(3), episodes=40).episodes.lengths) == {10}


@pytest.mark.parametrize("kind", ["uncopyable", "NEXT_STEP"])
def test_the_time_limit_of_an_environment_that_is_not_copied_is_restored(kind):
    env = COUNTER_FACTORIES[kind]()
    for horizon, expected in ((7, 7), (None, 6)):
        log = agents.collect(env, make_uniform_policy(3), episodes=50, horizon=horizon)
        assert log.episodes.max_length == expected


def test_a_horizon_past_a_fixed_time_limit_is_rejected():
    env = gym.make_vec("ope/MountainCar-v0", 2, max_episode_steps=6)
    with pytest.raises(ope.InputError, match=r"^horizon: .* after 6 steps"):
        agents.collect(env, make_uniform_policy(3), episodes=2, horizon=7)


@pytest.mark.parametrize(
    ("env", "action_count"), [(Counter(termination_probability=0), 3), (envs.GridWorld("S#G"), 4)]
)
def test_a_non_terminating_episode_is_rejected(env, action_count):
    with pytest.raises(ope.InputError, match=r"^horizon: .*10,000 steps"):
        agents.collect(env, make_uniform_policy(action_count), episodes=1)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_tuples_become_integer_rows(mode):
    env = (
        gym.make_vec("Blackjack-v1", 3, vector_kwargs={"autoreset_mode": mode})
        if mode
        else gym.make("Blackjack-v1")
    )
    log = agents.collect(env, make_uniform_policy(2), episodes=40)
    assert (log.observation.shape, log.observation.dtype, log.horizon) == ((len(log), 3), np.int64, None)
    assert np.array_equal(log.observation[:, 1], log.next_observation[:, 1])  # The dealer's card.


@pytest.mark.parametrize(
    ("make_env", "action_count", "expected_kind"),
    [
        (*BACKENDS["table"], "categorical"),
        (*BACKENDS["sync vector"], "categorical"),
        (*BACKENDS["arrays"], None),
        (lambda: gym.make("Blackjack-v1"), 2, None),
    ],
)
def test_only_a_discrete_observation_space_is_declared_categorical(make_env, action_count, expected_kind):
    log = agents.collect(make_env(), make_uniform_policy(action_count), episodes=2, horizon=3)
    assert log.observation_kind == expected_kind


def test_dict_observations_and_multi_discrete_actions():
    class MultiDiscreteEnv(gym.Env):
        observation_space = spaces.Dict(b=spaces.Box(0, 9, (2,)), a=spaces.Discrete(9))
        action_space = spaces.MultiDiscrete([2, 3], start=[1, 0])

        def reset(self, *, seed=None, options=None):
            return {"b": np.array([1, 2]), "a": 3}, {}

        def step(self, action):
            return self.reset()[0], 10 * action[0] + action[1], True, False, {}

    log = agents.collect(MultiDiscreteEnv(), lambda batch: make_uniform_policy(6)(batch["a"]), episodes=50)
    assert np.array_equal(log.reward, np.array([10, 11, 12, 20, 21, 22])[log.action])
    assert (log.observation["a"][0], log.observation["b"][0].tolist()) == (3, [1, 2])


class Gaussian:
    def __init__(self, mean):
        self.mean = mean

    def sample(self, observations, rng):
        return rng.normal(self.mean, 1, size=len(observations))

    def density(self, observations, actions):
        return np.exp(-((actions[:, 0] - self.mean) ** 2) / 2) / np.sqrt(2 * np.pi)


def test_continuous_actions_are_logged_unclipped_and_can_be_evaluated():
    env = gym.make("MountainCarContinuous-v0")
    log = agents.collect(env, Gaussian(0), episodes=3000, horizon=2)
    assert log.continuous and np.abs(log.action).max() > 1
    assert log.reward == pytest.approx(-0.1 * log.action[:, 0].clip(-1, 1) ** 2, abs=1e-6)
    estimate = ope.evaluate(log, Gaussian(0.5), q="none", estimators=["snsis"])["snsis"]
    ground_truth = agents.monte_carlo_value(env, Gaussian(0.5), episodes=3000, horizon=2, seed=1)
    assert abs(estimate.value - ground_truth.value) < 4 * np.hypot(estimate.stderr, ground_truth.stderr)
    with pytest.raises(ope.InputError, match="sample"):
        agents.collect(env, make_uniform_policy(2), episodes=1)


def test_the_policy_sees_only_active_episodes_and_cannot_mutate_the_log():
    sizes = []

    def follow_velocity(observations):
        sizes.append(len(observations))
        rows = np.eye(3)[2 * (observations[:, 1] > 0)]
        observations[:] = 99
        return rows

    log = agents.collect(gym.make("ope/MountainCar-v0"), follow_velocity, episodes=50)
    sizes.remove(SAMPLE_ROWS)  # The check that the policy keeps no state.
    assert sum(sizes) == len(log) and log.observation.max() < 1 and len(set(log.episodes.lengths)) > 1


@pytest.mark.parametrize("backend", ["table", "copies"])
@pytest.mark.parametrize("run_rollouts", [agents.collect, agents.monte_carlo_value])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows[:, 0], "shape"),
        (lambda rows: rows * 2, "sum to 2"),
        (lambda rows: rows * np.nan, "not finite"),
        (np.log, "log-probabilities"),
    ],
)
def test_invalid_policy_output_is_rejected(backend, run_rollouts, corrupt, message):
    make_env, action_count = BACKENDS[backend]
    with pytest.raises(ope.InputError, match=message):
        run_rollouts(make_env(), lambda batch: corrupt(make_uniform_policy(action_count)(batch)), episodes=2)


@pytest.mark.parametrize("setting", [{"episodes": 0}, {"episodes": 2.5}, {"seed": -1}, {"horizon": 0}])
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(ope.InputError, match=next(iter(setting))):
        agents.collect(gym.make("FrozenLake-v1"), make_uniform_policy(4), **{"episodes": 1, **setting})


@pytest.mark.parametrize("convert_env", [lambda env: env, envs.tabular_twin])
def test_monte_carlo_agrees_with_the_exact_value(convert_env):
    env = gym.make("Taxi-v4", is_rainy=True)
    policy = agents.Mixture(envs.optimal_policy(env), weight=0.9)
    estimate = agents.monte_carlo_value(convert_env(env), policy, episodes=1500, gamma=0.9, horizon=15)
    assert abs(estimate.value - envs.exact_value(env, policy, 0.9, 15)) < 3.5 * estimate.stderr


def test_monte_carlo_stores_no_steps_and_pools_its_batches():
    env, episodes = envs.GridWorld("SG"), 400_000  # An episode's length is geometric: mean 4, variance 12.
    agents.monte_carlo_value(env, make_uniform_policy(4), episodes=70_000)  # Loading Numba would be traced.
    tracemalloc.start()
    estimate = agents.monte_carlo_value(env, make_uniform_policy(4), episodes=episodes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert estimate.stderr == pytest.approx(np.sqrt(12 / episodes), rel=0.01)
    assert abs(estimate.value + 4) < 4 * estimate.stderr and estimate.value in estimate.interval
    assert peak < 25e6


def test_memory_scales_with_the_steps_and_not_the_horizon():
    env, policy = gym.make("FrozenLake-v1"), make_uniform_policy(4)
    tracemalloc.start()
    log = agents.collect(env, policy, episodes=1000, horizon=10_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * len(log)


class FrameSkip(gym.Wrapper):
    def step(self, action):
        for _ in range(4):
            *result, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                break
        return *result, terminated, truncated, info


def test_a_time_limit_inside_a_frame_skip_counts_frames():
    env, table = FrameSkip(gym.make("Taxi-v4", max_episode_steps=20)), np.full((500, 6), 1 / 6)
    log = agents.collect(env, table, episodes=20)
    assert ope.evaluate(log, table[log.observation], q="none").horizon == log.horizon == 5


def test_infos_as_a_list_keep_the_final_observation():
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = gym.make_vec("FrozenLake-v1", 3, "sync", vector_kwargs=same_step)
    gym.make_vec("FrozenLake-v1", 3, "sync")  # Some releases let this one rewrite the first one's metadata.
    log = agents.collect(gym.wrappers.vector.DictInfoToList(env), np.full((16, 4), 0.25), episodes=20)
    assert set(log.next_observation[log.terminated]) <= {5, 7, 11, 12, 15}
