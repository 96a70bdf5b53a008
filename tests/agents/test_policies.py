import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agents
import ope


@given(st.floats(0, 1))
def test_a_mixture_is_the_weighted_mean_of_its_policies(weight):
    first, second, states = [[1, 0], [0, 1]], [[0.25, 0.75], [1, 0]], np.array([1, 0])
    other_weight = 1 - weight
    with_uniform = pickle.loads(pickle.dumps(agents.Mixture(agents.TabularPolicy(first), weight=weight)))
    assert with_uniform(states)[0] == pytest.approx([other_weight / 2, weight + other_weight / 2])
    assert agents.Mixture(first, weight=weight, other=second)(states)[1] == pytest.approx(
        [weight + 0.25 * other_weight, 0.75 * other_weight]
    )


def test_a_table_with_several_axes_and_a_start():
    table = np.random.default_rng(0).dirichlet([1, 1], size=(3, 4))
    policy = agents.TabularPolicy(table, start=[-1, 10])
    assert policy([[-1, 13], [1.0, 10.0]]) == pytest.approx(table[[0, 2], [3, 0]])


def test_a_zero_row_is_uniform_and_the_callers_table_is_not_modified():
    table = np.array([[1.0, 0.0], [0.0, 0.0]])
    assert agents.TabularPolicy(table)([1, 0]).tolist() == [[0.5, 0.5], [1, 0]]
    assert not table[1].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: agents.TabularPolicy([0, 1, 1]), "shape"),
        (lambda: agents.TabularPolicy([[0.5, 0.2]]), "sum to 0.7"),
        (lambda: agents.TabularPolicy(np.eye(2))([0, -1]), "row 1"),
        (lambda: agents.TabularPolicy(np.eye(2))([0.5]), "integer"),
        (lambda: agents.TabularPolicy(np.eye(2))(0), "batch"),
        (lambda: agents.Mixture(np.eye(2), weight=90), "weight"),
        (lambda: agents.Mixture(np.eye(2), weight=0.5, other=np.eye(3))([0]), "other"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ope.InputError, match=message):
        call()


def test_a_table_takes_the_parts_of_an_observation_in_sorted_order():
    table = np.random.default_rng(0).dirichlet([1, 1], size=(3, 4))
    rows, columns = np.array([0, 2]), np.array([3, 0])
    for observations in ({"y": columns, "x": rows}, (rows, columns), ((0, 3), (2, 0))):
        assert agents.TabularPolicy(table)(observations) == pytest.approx(table[rows, columns])


class TensorStub:
    """Like a PyTorch tensor that requires gradients, it converts to an array only after `detach`."""

    def __init__(self, values):
        self.values, self.ndim, self.shape = values, values.ndim, values.shape

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("requires grad")

    def detach(self):
        return SimpleNamespace(cpu=lambda: self.values)


def test_a_function_may_return_a_tensor():
    def compute_probabilities(states):
        return TensorStub(np.tile(np.float32([0.1, 0.2, 0.3, 0.4]), (len(states), 1)))

    log = agents.collect(gym.make("FrozenLake-v1"), agents.Mixture(compute_probabilities, 1), episodes=5)
    estimate = ope.evaluate(log, compute_probabilities, q="none", estimators=["tis"])["tis"]
    assert (
        log.behavior_prob == pytest.approx((log.action + 1) / 10) and estimate.value == log.reward.sum() / 5
    )
