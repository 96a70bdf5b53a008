"""Q-learning under action masks, and on Dict, text and image observations and Tuple actions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import agents
import envs
import ope
from agents import learning, linear_learning
from agents.encoding import PartFeatures


@pytest.fixture(autouse=True)
def _shorten_training(monkeypatch):
    monkeypatch.setattr(linear_learning, "_ITERATIONS", 6)
    monkeypatch.setattr(linear_learning, "_UPDATES_PER_ITERATION", 2000)
    monkeypatch.setattr(linear_learning, "_PART_UPDATES_PER_ITERATION", 2000)
    monkeypatch.setattr(learning, "_LOOKUP_SAMPLE_STEPS", 200)


def reload_policy(policy, directory, features=None):
    agents.save_policy(policy, directory / "policy.npz")
    return agents.load_policy(directory / "policy.npz", features)


def test_masked_taxi_is_solved_with_allowed_actions(tmp_path):
    env = envs.tabular_twin(gym.make("Taxi-v4"))
    policy = reload_policy(agents.q_learning(env, use_action_mask=True), tmp_path)
    expected = envs.exact_value(env, envs.optimal_policy(env, use_action_mask=True))
    assert envs.exact_value(env, policy) == pytest.approx(expected)


class Doors(gym.Env):
    """Action 0 costs 5. Others lead to state 1, where the actions cost 10, 9 and 1; the last is rare."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.mask = 0, np.ones(3, dtype=bool)
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        if self.state == 1 or action == 0:
            return (
                0,
                float([-10, -9, -1][action] if self.state else -5),
                True,
                False,
                {"action_mask": self.mask},
            )
        self.state, self.mask = 1, np.array([True, True, self.np_random.random() < 0.1])
        return 1, 0.0, False, False, {"action_mask": self.mask}


@pytest.mark.parametrize("features", [None, np.eye(2).__getitem__])
def test_the_bootstrap_maximum_is_over_allowed_actions(features, tmp_path):
    trained = agents.q_learning(Doors(), features=features, steps=3000, use_action_mask=True)
    masks = np.array([[1, 1, 1], [1, 1, 1], [1, 1, 0], [1, 0, 0]], dtype=bool)
    for policy in trained, reload_policy(trained, tmp_path, features):
        assert policy(np.array([0, 1, 1, 1]), action_mask=masks).argmax(axis=1).tolist() == [0, 2, 1, 0]


class Cue(gym.Env):
    """One step, in which the action that `observe` encodes earns 1."""

    def __init__(self, observation_space, observe, action_space=None):
        self.observation_space, self.observe = observation_space, observe
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.observe(self.cue, self.np_random), {}

    def step(self, action):
        return (
            self.observe(self.cue, self.np_random),
            float(np.all(np.equal(action, self.cue))),
            True,
            False,
            {},
        )

    def action_masks(self):
        return np.array([True, True, True, True, False])


def draw_image(cue, rng, noise=0.0):
    image = rng.random((4, 4, 2)) < noise
    image[0, 0] = cue, not cue
    return image


IMAGE, TEXT, WORDS = (
    spaces.Box(0, 1, (4, 4, 2), bool),
    spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz 0123456789"),
    ("left", "right"),
)
OBSERVATIONS = {
    "repeated images": (IMAGE, draw_image),
    "distinct images": (IMAGE, lambda cue, rng: draw_image(cue, rng, 0.3)),
    "repeated text": (TEXT, lambda cue, rng: WORDS[cue]),
    "distinct text in a Tuple": (
        spaces.Tuple((TEXT, spaces.Discrete(2))),
        lambda cue, rng: (f"{WORDS[cue]} {rng.integers(10**6)}", 1),
    ),
    "discrete Dict": (
        spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3)),
        lambda cue, rng: {"b": cue, "a": 2},
    ),
    "continuous Dict": (
        spaces.Dict(b=spaces.Discrete(2), a=spaces.Box(0, 1)),
        lambda cue, rng: {"b": cue, "a": rng.random(1, np.float32)},
    ),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_need_no_features(name, tmp_path):
    env = Cue(*OBSERVATIONS[name])
    policy = reload_policy(agents.q_learning(env, steps=600), tmp_path)
    assert agents.monte_carlo_value(env, policy, episodes=50).value > 0.9


def test_images_are_centered_on_a_channel_with_one_pixel():
    images = np.random.default_rng(0).random((12, 3, 4, 2)) < 0.5
    images[..., 1] = np.eye(12, dtype=bool).reshape(12, 3, 4)
    expected = [
        np.roll(image, np.negative(divmod(index, 4)), axis=(0, 1)).ravel()
        for index, image in enumerate(images)
    ]
    np.testing.assert_array_equal(PartFeatures.fit(images)(images), np.c_[np.ones(12), expected, np.eye(12)])


def test_tuple_actions_take_a_mask_for_each_part(tmp_path):
    env = Cue(
        spaces.Discrete(2), lambda cue, rng: cue, spaces.Tuple((spaces.Discrete(2), spaces.Discrete(3)))
    )
    policy = reload_policy(agents.q_learning(env, steps=600, use_action_mask=True), tmp_path)
    assert agents.monte_carlo_value(env, policy, episodes=20).value == 1


def test_too_many_joint_actions_are_rejected():
    with pytest.raises(ope.InputError, match="--policy"):
        agents.q_learning(Cue(IMAGE, draw_image, spaces.MultiBinary(20)))
