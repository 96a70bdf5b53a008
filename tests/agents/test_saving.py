"""Saved policies."""

import contextlib
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import agents
import envs
import ope
from agents.greedy import LinearGreedyPolicy
from ope.features import RandomFourier
from runs import mountaincar

STORED = Path(__file__).parent / "stored"
POINTS = np.array([[0.0, 0.0], [1.0, -1.0], [0.3, 2.0], [-2.0, 0.5]])


def make_linear_policy(features):
    return LinearGreedyPolicy(features, np.eye(2, dtype=np.float32))


def test_a_trained_table_round_trips(tmp_path):
    policy = agents.q_learning(gym.make("FrozenLake-v1"), steps=2000)
    agents.save_policy(policy, tmp_path / "policy.npz")
    assert (agents.load_policy(tmp_path / "policy.npz")(np.arange(16)) == policy(np.arange(16))).all()


def test_features_are_saved_unless_they_are_code(tmp_path):
    agents.save_policy(
        policy := make_linear_policy(RandomFourier([0, 0], [1, 1], (1.0,), 2, seed=5)),
        path := tmp_path / "p.npz",
    )
    assert (agents.load_policy(path).features(POINTS) == policy.features(POINTS)).all()
    agents.save_policy(make_linear_policy(np.square), path)
    assert agents.load_policy(path, np.square)(POINTS).argmax(axis=1).tolist() == [0, 0, 1, 0]
    with pytest.raises(ope.InputError, match="features="):
        agents.load_policy(path)


def test_format_1_still_opens():
    assert agents.load_policy(STORED / "table1.npz")([-1, 0]).tolist() == [[0.25, 0.75], [1, 0]]
    policy = agents.load_policy(STORED / "linear1.npz")  # Its features are cos(2 pi x) and cos(2 pi y).
    assert policy.features([[0.5, 0.0]]) == pytest.approx(np.array([[-1, 1]]), abs=1e-5)
    assert policy([[0.5, 0.0], [0.0, 0.5]]).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(print)), "not a saved policy"),
        (lambda path: np.savez(path, ope_policy=1, table=np.array([print]), start=0), "not a saved policy"),
        (lambda path: np.savez(path, ope_policy=3), "has format 3"),
        (lambda path: np.savez(path, ope_policy=1), "damaged"),
        (lambda path: np.savez(path, ope_policy=1, weights=[[np.nan]]), "damaged"),
        (lambda path: None, "cannot be read"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, write_file, message):
    write_file(tmp_path / "policy.npz")
    with pytest.raises(ope.InputError, match=message):
        agents.load_policy(tmp_path / "policy.npz")


def test_any_flipped_byte_is_harmless_or_rejected(tmp_path):
    content = (STORED / "table1.npz").read_bytes()
    for index in range(len(content)):
        (tmp_path / "p.npz").write_bytes(
            content[:index] + bytes([content[index] ^ 255]) + content[index + 1 :]
        )
        with contextlib.suppress(ope.InputError):
            assert agents.load_policy(tmp_path / "p.npz")([-1, 0]).tolist() == [[0.25, 0.75], [1, 0]]


def test_the_shipped_policy_solves_mountain_car_with_the_papers_features():
    policy = agents.load_policy(mountaincar.POLICY_PATH)
    states = np.random.default_rng(0).uniform([-1.2, -0.07], [0.6, 0.07], (50, 2))
    assert policy.weights.shape == (3, 400)
    assert policy.features(states) == pytest.approx(envs.mountain_car_features()(states), abs=1e-5)
    assert agents.monte_carlo_value(gym.make("MountainCar-v0"), policy, episodes=20).value > -120


def test_actions_near_a_tie_are_selected_in_double_precision():
    policy = agents.load_policy(mountaincar.POLICY_PATH)
    arrays, (left, right) = policy.features.to_arrays(), np.array([[-0.5, -0.03], [-0.5, 0.03]])

    def select_exact_actions(states):
        angles = 2 * np.pi * ((states - arrays["mean"]) @ arrays["turns"][:-1] + arrays["turns"][-1])
        return (np.cos(angles) @ policy.weights.T).argmax(axis=-1)

    for _ in range(40):  # Bisect to the decision boundary.
        middle = (left + right) / 2
        left, right = (
            (middle, right) if select_exact_actions(middle) == select_exact_actions(left) else (left, middle)
        )
    states = left + np.linspace(-1e-8, 1e-8, 200)[:, None] * [0, 1]
    assert len(set(expected := select_exact_actions(states))) == 2
    assert policy(states).argmax(axis=1).tolist() == expected.tolist()
