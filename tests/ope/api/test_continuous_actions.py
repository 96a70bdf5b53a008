"""Evaluation of logs with continuous actions."""

import numpy as np
import pytest
from scipy import stats

import ope
from tests.helpers import GaussianPolicy, evaluate_sis, has_problem, make_continuous_log


class ExactQModel:
    """The true Q-function of `make_continuous_log`."""

    def fit(self, log, target, *, gamma, horizon, rng):
        return lambda observations, actions, steps: observations[:, 0] * actions[:, 0]


def test_continuous_actions_accept_densities():
    rng = np.random.default_rng(0)
    action = rng.normal(0, 0.3, 5000)
    log = ope.Trajectories(action=action, reward=action, behavior_prob=stats.norm.pdf(action, 0, 0.3))
    auto = ope.evaluate(log, stats.norm.pdf(action, 0.1, 0.25))["auto"]
    assert auto.ok and auto.value == pytest.approx(0.1, abs=3 * auto.stderr)


def test_a_q_model_of_continuous_actions_serves_as_a_control_variate():
    result = ope.evaluate(
        make_continuous_log(), GaussianPolicy(0.4), q=ExactQModel(), estimators=["sis", "dr", "emp"]
    )
    assert all(estimate.ok and 0.4 in estimate.interval for estimate in result.values())
    assert max(result["dr"].stderr, result["emp"].stderr) < 0.5 * result["sis"].stderr


@pytest.mark.usefixtures("short_training")
def test_a_deterministic_continuous_target_needs_no_propensities():
    log = make_continuous_log(has_propensities=False, action_bounds=(-1, 1))
    target_action = 2 * log.observation[:, 0]
    for target in (target_action, lambda x: 2 * x):
        result = ope.evaluate(log, ope.Deterministic(target), q=ExactQModel())
        assert result["dm"].value == pytest.approx(np.mean(log.observation[:, 0] * target_action.clip(-1, 1)))
        assert "no propensities" in result.notes[0] and result.to_dict()["diagnostics"] is None
        assert "sis" not in result and "Importance weights" not in result._repr_html_()
    with pytest.raises(ope.InputError, match="propensities"):
        evaluate_sis(log, GaussianPolicy(1))


def test_densities_at_clipped_actions_are_flagged():
    unclipped = make_continuous_log()
    action = unclipped.action.clip(-1, 1)
    density = GaussianPolicy(0).density(unclipped.observation, action)
    log = ope.Trajectories(
        observation=unclipped.observation, action=action, reward=action, behavior_prob=density
    )
    assert has_problem(evaluate_sis(log, GaussianPolicy(0.1))["sis"], "unreliable", "clip")
    assert evaluate_sis(unclipped, GaussianPolicy(0.1))["sis"].ok
