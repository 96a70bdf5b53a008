"""Policies that keep state, mutate their arguments, take joint actions or come from other libraries."""

import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import agents
import envs
import ope


class Corridor(gym.Env):
    """Emits a cue of 0 or 1, then the observation 2. The last reward is 1 if the action equals the cue."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.step_count += 1
        return 2, float(self.step_count == 2 and action == self.cue), self.step_count == 2, False, {}


class LastCue:
    cue = 0

    def __call__(self, observations):
        actions = []
        for observation in observations:
            self.cue = self.cue if observation == 2 else observation % 2
            actions.append(self.cue)
        return np.eye(2)[actions]


class CuePerRow:
    cues = 0

    def __call__(self, observations):
        self.cues = np.where(observations < 2, observations, self.cues)
        return np.eye(2)[self.cues]


@pytest.mark.parametrize("policy_class", [LastCue, CuePerRow])
@pytest.mark.parametrize("episodes", [100, 400])
def test_a_stateful_policy_is_rejected(policy_class, episodes):
    log = agents.collect(Corridor(), np.full((3, 2), 0.5), episodes=episodes)
    policy = policy_class()
    for target in (policy_class(), ope.Deterministic(lambda batch: policy(batch).argmax(axis=1))):
        with pytest.raises(ope.InputError, match="add its state to the observation"):
            ope.evaluate(log, target)


def test_a_state_that_stops_changing_early_is_rejected():
    log = ope.Trajectories(
        observation=np.arange(5000) % 5, action=[0, 1] * 2500, reward=[1] * 5000, behavior_prob=[0.5] * 5000
    )
    seen = set()

    def select_actions(states):
        return [int(seen.add(state) or 1 in seen) for state in states]

    with pytest.raises(ope.InputError, match="keeps state"):
        ope.evaluate(log, ope.Deterministic(select_actions))


def test_a_tie_that_the_batch_size_breaks_is_not_state():
    log = ope.Trajectories(
        observation=np.arange(500), action=[0, 1] * 250, reward=[1] * 500, behavior_prob=[0.5] * 500
    )
    target = ope.Deterministic(lambda states: 1 * ((states == 3) & (len(states) == 500))[:, None])
    assert ope.evaluate(log, target, q="none")["sis"].value == pytest.approx(2 * 251 / 500)


def test_a_stateful_policy_gets_no_ground_truth():
    with pytest.raises(ope.InputError, match="add its state to the observation"):
        agents.monte_carlo_value(Corridor(), LastCue(), episodes=100)
    counter = iter(range(10_000))
    with pytest.raises(ope.InputError, match="keeps state"):
        envs.exact_value(
            gym.make("FrozenLake-v1"), lambda states: np.eye(4)[[next(counter) % 4 for _ in states]]
        )


def test_a_controller_with_an_integral_term_is_rejected():
    integral = np.zeros(1)

    def compute_torque(observations):
        integral[:] += observations[:, 1].mean()
        return integral - observations[:, 2:]

    for policy in (ope.Deterministic(compute_torque), agents.Noisy(compute_torque, 1)):
        with pytest.raises(ope.InputError, match="keeps state"):
            agents.collect(gym.make("Pendulum-v1"), policy, episodes=3, horizon=20)


def test_a_target_that_mutates_its_argument_leaves_the_log_unchanged():
    rng = np.random.default_rng(0)
    observation, action = rng.normal(50, 10, (300, 1)), rng.integers(2, size=300)
    reward = action == (observation[:, 0] > 50)
    log = ope.Trajectories(
        observation=observation.copy(), action=action, reward=reward, behavior_prob=[0.5] * 300
    )

    def center_in_place(observations):
        observations -= 50
        return observations

    target = ope.Deterministic(lambda batch: 1 * (center_in_place(batch)[:, 0] > 0))
    result = ope.evaluate(log, target, features=center_in_place, q="td", estimators=["snsis", "dr"])
    assert result["snsis"].value == pytest.approx(1) and np.array_equal(log.observation, observation)


class Switches(gym.Env):
    """One step, whose reward is the number of action components that equal the observation's."""

    observation_space = spaces.MultiBinary(2)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(2, size=2).astype(np.int8)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.state, float((action == self.state).sum()), True, False, {}


@pytest.mark.parametrize(
    ("space", "action_count"), [(spaces.MultiBinary(2), 4), (spaces.MultiDiscrete([3, 2], start=[-1, 0]), 6)]
)
def test_a_deterministic_policy_may_return_action_components(space, action_count, tmp_path):
    env, copy_observation = Switches(space), ope.Deterministic(lambda observations: observations)
    assert agents.monte_carlo_value(env, copy_observation, episodes=20).value == 2
    agents.collect(env, np.full((2, 2, action_count), 1 / action_count), episodes=300).write(
        tmp_path / "log.csv"
    )
    log = ope.read_log(tmp_path / "log.csv")
    assert ope.evaluate(log, copy_observation)["auto"].value == pytest.approx(2)
    assert ope.evaluate(log, ope.Deterministic([1, 1]))["auto"].value == pytest.approx(1, abs=0.15)


class GreedyModel:
    """A stub of a Stable-Baselines3 model. Its action is one pixel of a channels-first image."""

    policy, observation_space = SimpleNamespace(), spaces.Box(0, 255, (3, 2, 4), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get_vec_normalize_env(self):
        return None

    def predict(self, observations, deterministic):
        return observations[:, 2, 0, 1], None


def test_channels_last_images_are_transposed():
    rng = np.random.default_rng(0)
    images, action = rng.integers(2, size=(200, 2, 4, 3), dtype=np.uint8), rng.integers(2, size=200)
    reward = action == images[:, 0, 1, 2]
    for observation in (images, np.moveaxis(images, -1, 1)):
        log = ope.Trajectories(
            observation=observation, action=action, reward=reward, behavior_prob=[0.5] * 200
        )
        for target in (GreedyModel(), ope.Deterministic(GreedyModel().predict)):
            assert ope.evaluate(log, target, q="none")["snsis"].value == pytest.approx(1)
    log = ope.Trajectories(observation=images / 255, action=action, reward=reward, behavior_prob=[0.5] * 200)
    with pytest.raises(ope.InputError, match="do not scale"):
        ope.evaluate(log, GreedyModel())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"predict": lambda observations, deterministic, action_masks: None}, "mask"),
        ({"action_space": spaces.Discrete(2, start=-1)}, "ignores start"),
        ({"observation_space": spaces.Box(0, 1, (4, 3, 2))}, "shape"),
    ],
)
def test_an_unsupported_model_is_rejected(attributes, message):
    log = ope.Trajectories(
        observation=np.zeros((2, 2, 4, 3)), action=[0, 1], reward=[0, 1], behavior_prob=[0.5] * 2
    )
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(log, GreedyModel(**attributes))


def test_a_policy_that_explores_by_a_global_generator_is_rejected():
    def explore_rarely(observations):
        return np.eye(2)[np.full(len(observations), int(random.random() < 1e-9))]

    with pytest.raises(ope.InputError, match="global generator"):
        agents.collect(Corridor(), explore_rarely, episodes=5)


def test_copies_that_drive_one_simulator_run_one_at_a_time():
    class SharedCorridor(Corridor):
        simulator = SimpleNamespace(cue=0)  # `deepcopy` does not copy the attributes of a class.
        cue = property(lambda self: self.simulator.cue, lambda self, cue: setattr(self.simulator, "cue", cue))

    log = agents.collect(SharedCorridor(), np.full((3, 2), 0.5), episodes=600)
    assert (log.reward[1::2] == (log.action[1::2] == log.observation[::2])).all()


def test_independent_copies_are_batched():
    batch_sizes = []

    def choose_uniformly(observations):
        batch_sizes.append(len(observations))
        return np.full((len(observations), 2), 0.5)

    agents.collect(Corridor(), choose_uniformly, episodes=600)
    assert len(batch_sizes) < 300


def test_a_cursor_over_a_data_set_advances_through_all_episodes():
    class ReplayedCorridor(Corridor):
        cursor = 0

        def reset(self, *, seed=None, options=None):
            self.cue, self.step_count, self.cursor = int(self.cursor % 7 == 0), 0, self.cursor + 1
            return self.cue, {}

    log = agents.collect(ReplayedCorridor(), np.full((3, 2), 0.5), episodes=600)
    assert (log.observation[::2] == (np.arange(600) % 7 == 0)).all()


def test_views_of_an_array_stay_views():
    class ViewCorridor(Corridor):
        def __init__(self):
            self.state = np.zeros(2, dtype=np.int64)
            self.view = self.state[:1]

        cue = property(lambda self: self.view[0], lambda self, cue: self.state.fill(cue))

    assert agents.collect(ViewCorridor(), np.full((3, 2), 0.5), episodes=30).observation[::2].any()
