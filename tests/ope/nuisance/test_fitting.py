"""Interrupts, warnings and progress while models are fitted, and the log that a user's Q-model is given."""

import io
import warnings

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.neural_network._stochastic_optimizers import BaseOptimizer

import ope
from ope._base import progress


@pytest.mark.parametrize(
    "options",
    [
        {"q": ope.FQE(MLPRegressor())},
        {"target": ope.Learner(lambda log: MLPClassifier().fit(log.observation[:, None], log.action))},
    ],
    ids=["user's regressor", "user's learner"],
)
def test_ctrl_c_during_training_interrupts(options, random_mdp, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    mdp = random_mdp(0)
    monkeypatch.setattr(BaseOptimizer, "update_params", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ope.evaluate(mdp.sample_log(50, 0), **{"target": mdp.policy} | options)


def test_built_in_models_raise_no_warnings_on_badly_scaled_columns():
    rng, row_count = np.random.default_rng(0), 300
    observation = rng.normal(size=(row_count, 70)) * 1e-6 + 1e6
    log = ope.Trajectories(
        episode=np.arange(row_count) // 2,
        observation=observation,
        action=rng.integers(2, size=row_count),
        reward=observation[:, 0],
    )
    with warnings.catch_warnings(action="error"):
        estimate = ope.evaluate(log, ope.Deterministic(0), q="neural", estimators=["dm"])["dm"]
    assert estimate.value == pytest.approx(2e6, rel=0.01)


def test_nested_operations_report_on_a_shared_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr", pipe := io.StringIO())
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 0)
    with progress.share_progress_bar("outer", 2) as bar:
        bar.delay = 0
        list(progress.track_progress(range(3), "inner", mininterval=0))
    lines = pipe.getvalue().splitlines()
    assert all(line.startswith("outer") for line in lines) and "inner 3/3]" in pipe.getvalue()


def test_progress_in_a_pipe_is_plain_lines(monkeypatch):
    monkeypatch.setattr("sys.stderr", pipe := io.StringIO())
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 0)
    for _ in progress.track_progress(range(2), "outer", delay=0):
        list(progress.track_progress(range(2), "inner", delay=0))
    assert "inner: 100% 2/2" in pipe.getvalue()
    assert all(line.isprintable() for line in pipe.getvalue().split("\n"))


class RecordingModel:
    def __init__(self):
        self.logs = []

    def fit(self, log, target, **_):
        self.logs.append(log)
        return lambda observations, steps: np.zeros((len(steps), 2))


class BootstrappingModel:
    def fit(self, log, target, **_):
        return log.next_observation.max()


def evaluate_counter(model, horizon=None, **columns):
    """Ten episodes whose observation counts 0, 1, 2."""
    step = np.arange(30) % 3
    columns = {name: compute_column(step) for name, compute_column in columns.items()}
    log = ope.Trajectories(
        episode=np.arange(30) // 3,
        observation=step,
        action=step % 2,
        reward=step,
        behavior_prob=[0.5] * 30,
        **columns,
    )
    ope.evaluate(log, np.full((30, 2), 0.5), q=model, horizon=horizon, estimators=["dr"])
    return model.logs[0]


def test_an_unknown_next_observation_is_missing_and_reported():
    assert evaluate_counter(RecordingModel(), truncated=lambda step: step == 2).next_observation is None
    with pytest.raises(ope.InputError, match=r"log\.next_observation is None"):
        evaluate_counter(BootstrappingModel(), truncated=lambda step: step == 2)


@pytest.mark.parametrize("options", [{"horizon": 2}, {"next_observation": lambda step: step + 1}])
def test_a_known_next_observation_is_passed_on(options):
    log = evaluate_counter(RecordingModel(), **options)
    assert log.truncated.any() and log.next_observation.tolist() == (log.observation + 1).tolist()
