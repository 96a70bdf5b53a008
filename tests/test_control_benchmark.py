"""The actor format, the scores and the cache of the control benchmark."""

import json

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor

import ope
from benchmarks.control import actor_tables
from benchmarks.control.actor_tasks import ActorTask
from benchmarks.control.cache import EstimateCache
from benchmarks.control.controllers import control_actor, load_actor
from benchmarks.control.scoring import score_estimates, score_ranking


def write_actor(path, observation_size, action_size):
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in {
        "hidden1": (5, observation_size),
        "hidden2": (5, 5),
        "mean": (action_size, 5),
    }.items():
        arrays |= {f"{name}_weight": rng.normal(0, 0.5, shape), f"{name}_bias": rng.normal(0, 0.5, shape[0])}
    np.savez(path, **arrays)
    return list(arrays.values())


def create_estimate(value, half_width, status="ok"):
    return {"value": value, "interval": [value - half_width, value + half_width], "status": status}


def test_actor_matches_scikit_learn(tmp_path):
    arrays = write_actor(tmp_path / "actor.npz", 3, 2)
    observations = np.random.default_rng(1).normal(size=(20, 3))
    network = MLPRegressor(hidden_layer_sizes=(5, 5)).partial_fit(observations, observations[:, :2])
    network.coefs_, network.intercepts_ = [weight.T for weight in arrays[::2]], arrays[1::2]
    actions = control_actor(observations, load_actor(tmp_path / "actor.npz"))
    assert actions == pytest.approx(np.tanh(network.predict(observations)), abs=1e-6)


def test_mixture_log_has_the_requested_size_and_equal_episode_counts(tmp_path):
    write_actor(tmp_path / "actor.npz", 3, 1)
    task = ActorTask("Pendulum-v1", ([("actor", 0.01), ("actor", 1)],), [], policy_directory=tmp_path)
    log = task.collect_log(0, step_count=2400)
    noise = log.action - task.make_controller("actor", 0).compute_greedy_actions(log.observation)
    is_noisy = noise.reshape(12, 200).std(axis=1) > 0.5
    assert is_noisy.sum() == 6
    assert log.behavior_prob is None


def test_scores_distinguish_misses_flags_and_signs():
    estimates = [create_estimate(3, 2), create_estimate(-3, 1), create_estimate(0, 1, "flagged")]
    scores = score_estimates(estimates, np.array([2, 1, 5]), scale=2)
    assert scores.error.tolist() == [0.5, -2, -2.5]
    assert scores.missed.tolist() == [False, True, False]
    assert scores.sign.tolist() == [1, -1, 0]


def test_undefined_estimate_ranks_last():
    assert score_ranking([1, 2, np.nan], np.array([0, 1, 5]), scale=2) == pytest.approx((-0.5, 2))


def test_tables_use_cached_outputs_and_pair_fqe_by_log(tmp_path):
    task = ActorTask("Task", (), [], cache_directory=tmp_path)
    (tmp_path / "label").mkdir()
    (tmp_path / "Task truths.json").write_text(json.dumps([{"value": 0}, {"value": 4}]))
    for index, error in enumerate((1, 7)):
        log = ope.Trajectories(episode=[0, 1], step=[0, 0], action=[0, 1], reward=[1.0, 3.0])
        log.write(tmp_path / f"Task {index}.parquet")
        comparison = {
            "seconds": 1,
            "estimates": [create_estimate(value + error, 2) for value in (0, 4)],
            "differences": [{"pair": [1, 0], **create_estimate(4, 1)}],
        }
        (tmp_path / "label" / f"Task comparison {index}.json").write_text(json.dumps(comparison))
    for target, value in enumerate((10, -6)):
        (tmp_path / f"Task fqe 0 {target}.json").write_text(json.dumps({"value": value, "seconds": 1}))
    logs = [actor_tables.score_log(task, index, EstimateCache("label")) for index in range(2)]

    values, fqe = actor_tables.summarize_values(logs), actor_tables.summarize_fqe(logs)
    assert (values["RMSE"], values["behavior value's RMSE"], values["ok and missed"]) == (2.5, 1, 0.5)
    assert values["half-width / 1.96 RMSE"] == pytest.approx(2 / (1.96 * 5))
    assert (fqe["logs"], fqe["ratio"], fqe["capped ratio"], fqe["FQE's regret"]) == (1, 0.1, 0.5, 2)
    assert actor_tables.summarize_differences(logs)["differences covered"] == 1
