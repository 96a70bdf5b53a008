"""The adapters on stubs. `tests/integration` compares them with the real libraries."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import ope


class StackedModel:
    """A stub of a Stable-Baselines3 model on three stacked frames. It acts on the oldest."""

    policy, action_space = SimpleNamespace(), spaces.Discrete(2)

    def __init__(self, high):
        self.observation_space = spaces.Box(0, np.float32(high))

    def get_vec_normalize_env(self):
        return None

    def get_env(self):
        return None

    def predict(self, observations, deterministic):
        return 1 * (observations[:, 0] > 0.5), None


def make_log():
    """The reward is 1 for the action that `StackedModel` takes."""
    rng = np.random.default_rng(0)
    frames, action = rng.random((100, 4, 2)), rng.integers(2, size=(100, 4))
    expected_action = np.pad(frames[:, :2, 0] > 0.5, ((0, 0), (2, 0)))
    return ope.Trajectories(
        episode=np.arange(100).repeat(4),
        observation=frames.reshape(-1, 2),
        action=action.ravel(),
        reward=(action == expected_action).ravel(),
        behavior_prob=[0.5] * 400,
    )


def test_single_frames_are_stacked_within_each_episode():
    result = ope.evaluate(make_log(), StackedModel(np.repeat([1, 2], 3)), q="none", estimators=["snsis"])
    assert result["snsis"].value == pytest.approx(4)


@pytest.mark.parametrize("high", [np.ones(6), np.tile([1, 2], 3)])
def test_a_frame_stack_is_not_assumed_from_the_shape_alone(high):
    with pytest.raises(ope.InputError, match=r"env=VecFrameStack\(env, 3\)"):
        ope.evaluate(make_log(), StackedModel(high))


def test_a_decision_transformer_is_rejected():
    with pytest.raises(ope.InputError, match="Decision Transformer"):
        ope.evaluate(make_log(), SimpleNamespace(get_action_type=None, impl=None))
