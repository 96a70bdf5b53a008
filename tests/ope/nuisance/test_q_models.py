"""Built-in and user-defined Q-models, against values that are known exactly."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import ope
from ope.api.preparation import prepare_steps
from ope.data.columns import ColumnTable
from ope.nuisance.q.tabular import TabularQValues, fit_tabular_q
from ope.nuisance.values import QValues

HORIZON_AWARE = [
    "tabular",
    "linear",
    "interpolated",
    "dynamics",
    ope.FQE(DecisionTreeRegressor()),
    DecisionTreeRegressor(),
    "fqe",
]


@pytest.mark.parametrize("q", HORIZON_AWARE)
def test_the_bellman_target_follows_the_target_policy(q):
    action = np.random.default_rng(0).integers(2, size=400)
    state = np.arange(400) % 2
    rewards = np.array([[1.0, 0], [5, 2]])
    log = ope.Trajectories(
        episode=np.arange(400) // 2,
        observation=state,
        action=action,
        reward=rewards[state, action],
        behavior_prob=np.full(400, 0.5),
        terminated=state == 1,
    )
    exact = np.array([[1 + 0.5 * 2, 0.5 * 2], [5, 2]])
    assert prepare_steps(log, np.eye(2)[state], q=q, gamma=0.5).q == pytest.approx(
        exact[state, action], abs=1e-3
    )


@pytest.mark.parametrize("q", HORIZON_AWARE[:5])
@pytest.mark.usefixtures("short_training")
def test_a_non_terminating_loop_is_summed_to_the_horizon(q):
    zeros = np.zeros(250, dtype=int)
    log = ope.Trajectories(
        episode=np.arange(250) // 50,
        observation=zeros,
        action=zeros,
        reward=zeros - 1,
        behavior_prob=zeros + 1,
    )
    assert ope.evaluate(log, np.ones((250, 1)), q=q, estimators=["dm"])["dm"].value == pytest.approx(
        -50, abs=1e-4
    )


@pytest.mark.parametrize("gamma", [1.0, 0.99])
def test_extrapolated_values_equal_backward_induction(gamma):
    rng, horizon = np.random.default_rng(0), 2000
    state = rng.integers(3, size=horizon)
    log = ope.Trajectories(
        episode=0 * state, observation=state, action=0 * state, reward=state, behavior_prob=np.ones(horizon)
    )
    transitions = np.zeros((3, 3))
    np.add.at(transitions, (state[:-1], state[1:]), 1)
    values = np.zeros(3)
    for _ in range(horizon):
        values = np.arange(3) + gamma * transitions / transitions.sum(axis=1, keepdims=True) @ values
    dm = ope.evaluate(log, np.ones((horizon, 1)), gamma=gamma, estimators=["dm"])["dm"]
    assert dm.value == pytest.approx(values[state[0]], rel=1e-6)


def test_an_unobserved_action_does_not_terminate_the_episode():
    state = np.arange(900) % 3
    log = ope.Trajectories(
        episode=np.arange(900) // 3,
        observation=state,
        action=0 * state,
        reward=np.full(900, -1),
        behavior_prob=np.ones(900),
    )
    dm = ope.evaluate(log, np.eye(2)[(state == 1).astype(int)], estimators=["dm"])["dm"]
    assert dm.value == pytest.approx(-3)
    assert dm.details["unlogged_share"] == pytest.approx(1 / 3)
    assert "no overlap" in [problem.kind for problem in dm.problems]


def test_td_matches_a_manual_calculation():
    # Each fold learns from four identical episodes: q(1) is 0.1, 0.19, 0.271, 0.3439, and q(0) lags by one.
    state = np.arange(10) % 2
    log = ope.Trajectories(
        episode=np.arange(10) // 2,
        observation=state,
        action=0 * state,
        reward=state,
        behavior_prob=np.ones(10),
        terminated=state,
    )
    assert prepare_steps(log, np.ones((10, 1)), q="td").q == pytest.approx([0.0523, 0.3439] * 5)


def test_linear_td_on_indicators_is_tabular_td(random_mdp):
    mdp = random_mdp(1, horizon=3)
    log = mdp.sample_log(400, 0)
    linear = prepare_steps(log, mdp.policy, q="td", features=lambda states: np.eye(4)[states])
    assert linear.q == pytest.approx(prepare_steps(log, mdp.policy, q="td").q, abs=1e-4)


@pytest.mark.parametrize("q", ["td", "neural", *HORIZON_AWARE[1:5]])
@pytest.mark.usefixtures("short_training")
def test_an_episodes_rewards_do_not_leak_into_its_q_values(q):
    log, target, _ = make_random_walk(30, 1)
    columns = {name: getattr(log, name) for name in ("episode", "observation", "action", "behavior_prob")}
    steps = prepare_steps(ope.Trajectories(**columns, reward=log.episode == 7), target, q=q)
    assert (steps.q[steps.reward == 1] == 0).all() and steps.q.max() > 0


def test_a_users_model_is_cross_fitted_by_cluster(random_mdp):
    class MemorizingModel:
        def fit(self, log, target, *, gamma, horizon, rng):
            assert (gamma, horizon, target(log.observation[:, 0]).shape) == (0.9, 6, (len(log), 3))
            training_ids = log.observation[:, 1]
            return lambda observations, step: (
                np.isin(observations[:, 1], training_ids)[:, None] + step[:, None] + np.zeros(3)
            )

    mdp = random_mdp(0)
    columns = mdp.sample_columns(100, 0)
    patient = columns["episode"] // 4
    log = mdp.sample_log(
        100, 0, observation=np.column_stack((columns["observation"], patient)), next_observation=None
    )
    steps = prepare_steps(
        log,
        lambda x: mdp.policy(x.reshape(len(x), -1)[:, 0]),
        q=MemorizingModel(),
        gamma=0.9,
        cluster=patient,
    )
    assert (steps.q == steps.step).all()


def make_random_walk(episodes, dimensions):
    """Each action pushes a point left or right, and the reward is its position: the value is linear."""
    rng, horizon = np.random.default_rng(0), 8
    action = rng.integers(2, size=(episodes, horizon))
    path = rng.normal(size=(episodes, 1)) + np.cumsum(0.2 * (2 * action - 1), axis=1)
    position = (path - 0.2 * (2 * action - 1)).ravel()
    observation = np.column_stack((position, rng.normal(size=(len(position), dimensions - 1))))
    log = ope.Trajectories(
        episode=np.repeat(np.arange(episodes), horizon),
        observation=observation,
        action=action.ravel(),
        reward=position,
        behavior_prob=np.full(len(position), 0.5),
    )
    return log, np.tile([0.35, 0.65], (len(log), 1)), horizon * position[::horizon].mean() + 0.06 * 28


@pytest.mark.parametrize(
    ("q", "dimensions"),
    [
        ("auto", 1),
        ("interpolated", 2),
        ("linear", 2),
        (ope.FQE(LinearRegression()), 1),
        ("auto", 6),
        ("neural", 6),
    ],
)
def test_continuous_models_remove_most_of_the_noise_from_actions(q, dimensions):
    log, target, expected = make_random_walk(800, dimensions)
    result = ope.evaluate(log, target, q=q, estimators=["dr", "auto", "dm", "drl"])
    assert result["dr"].value == pytest.approx(expected, abs=0.1)
    assert result["auto"].details["how"].startswith("EMP") and result["auto"].ok
    assert result["drl"].value == pytest.approx(expected, abs=0.5)
    assert not result["dm"].ok and np.isnan(result["dm"].stderr)


def test_models_reject_unsuitable_observations():
    log, target, _ = make_random_walk(20, 6)
    for q, message in (("tabular", "discrete states"), ("interpolated", "up to 4 dimensions")):
        with pytest.raises(ope.InputError, match=message):
            ope.evaluate(log, target, q=q)


def test_a_users_model_can_call_a_target_that_was_given_as_an_array(random_mdp):
    class ProbabilityModel:
        def fit(self, log, target, *, gamma, horizon, rng):
            return lambda observations, step: target(observations)

    mdp = random_mdp(0)
    log = mdp.sample_log(30, 0)
    steps = prepare_steps(log, mdp.policy(log.observation), q=ProbabilityModel())
    assert steps.q == pytest.approx(mdp.target[steps.task.observation, steps.task.action])


def test_the_tabular_model_matches_the_exact_discounted_value(random_mdp):
    mdp = random_mdp(3, gamma=0.8)
    result = ope.evaluate(
        mdp.sample_log(20_000, 0), mdp.policy, gamma=0.8, estimators=["dm", "drl", "mis", "auto"]
    )
    for estimate in result.values():
        assert estimate.ok and abs(estimate.value - mdp.value) < 3 * estimate.stderr < 0.05


def test_the_labels_of_states_do_not_matter(random_mdp):
    mdp, names = random_mdp(1), np.array(["d", "a", "c", "b"])
    log = mdp.sample_log(200, 0)
    named = mdp.sample_log(
        200, 0, observation=names[log.observation], next_observation=names[log.next_observation]
    )
    expected, actual = (ope.evaluate(variant, mdp.policy(log.observation)) for variant in (log, named))
    assert [actual[name].value for name in actual] == pytest.approx(
        [expected[name].value for name in expected]
    )


def test_a_subset_of_values_keeps_the_metadata_but_not_the_model(random_mdp):
    mdp = random_mdp(0)
    values = fit_tabular_q(prepare_steps(mdp.sample_log(4, 0), mdp.policy).task)
    subset = values.take(np.array([2, 0]))
    assert isinstance(values, TabularQValues) and type(subset) is QValues
    assert subset.q.tolist() == values.q[[2, 0]].tolist() and subset.v.tolist() == values.v[[2, 0]].tolist()
    assert (subset.kind, subset.by_fold, subset.unobserved_error) == (
        "tabular",
        True,
        values.unobserved_error,
    )


def make_mixed_log():
    """The reward is a number plus the effect of a text column, which is not linear in the category codes."""
    rng = np.random.default_rng(0)
    category, number = rng.integers(3, size=600), rng.normal(size=600)
    color = np.array(["blue", "green", "red"])[category]
    return ope.Trajectories(
        episode=np.arange(600) // 2,
        observation=ColumnTable(color=color, size=number),
        action=rng.integers(2, size=600),
        reward=np.array([0, 5, 1])[category] + number,
        behavior_prob=np.full(600, 0.5),
        next_observation=ColumnTable(color=np.roll(color, -1), size=np.roll(number, -1)),
    )


@pytest.mark.parametrize("is_function", [True, False])
def test_a_users_model_gets_text_columns_as_indicators(is_function):
    def get_probabilities(observations):
        return 0.25 + 0.5 * np.column_stack((observations[:, 1], 1 - observations[:, 1]))

    class ProbabilityModel:
        def fit(self, log, target, **_):
            assert log.observation.shape == log.next_observation.shape == (len(log), 4)
            return lambda observations, steps: target(observations)

    log = make_mixed_log()
    expected = get_probabilities(log.observation)
    steps = prepare_steps(log, get_probabilities if is_function else expected, q=ProbabilityModel())
    assert steps.q == pytest.approx(expected[np.arange(600), log.action])


@pytest.mark.parametrize(
    "q", [ope.LSTD(lambda observations: observations[:, :4]), ope.FQE(LinearRegression())]
)
def test_linear_models_fit_the_effect_of_each_category(q):
    log = make_mixed_log()
    steps = prepare_steps(log, np.full((600, 2), 0.5), q=q, gamma=0)
    assert np.abs(steps.q - log.reward).mean() < 0.02


def test_the_interpolated_model_takes_integer_states_as_coordinates(random_mdp):
    mdp = random_mdp(0, states=9)
    result = ope.evaluate(mdp.sample_log(400, 0), mdp.policy, q="interpolated", estimators=["dr"])
    assert mdp.value in result["dr"].interval
