"""The default Q-model for images and for actions in parts, against exact values."""

import numpy as np
import pytest

import ope
from ope.api.preparation import prepare_steps
from ope.data.vectors import pool_frames
from ope.estimators.auto.model_based import estimate_model_based
from ope.inference import Kind


def draw_frames(state, size, rng):
    """Each state lights one quadrant. Pixel noise keeps frames from recurring."""
    quadrants = (state[:, None] == np.arange(4)).reshape(-1, 2, 2).astype(np.uint8) * 200
    frames = quadrants.repeat(size // 2, axis=1).repeat(size // 2, axis=2)[..., None]
    return frames + rng.integers(30, size=frames.shape, dtype=np.uint8)


@pytest.mark.parametrize(("size", "episodes", "is_dict"), [(10, 600, False), (84, 200, True)])
def test_noisy_frames_need_no_features(random_mdp, size, episodes, is_dict):
    mdp = random_mdp(0, deterministic=True, horizon=4)
    columns = mdp.sample_columns(episodes, 0)
    state = columns.pop("observation")
    columns.pop("next_observation", None)
    frames = draw_frames(state, size, np.random.default_rng(0))
    observation = {"frame": frames, "name": np.full(len(state), "task", dtype=object)} if is_dict else frames
    result = ope.evaluate(ope.Trajectories(**columns, observation=observation), mdp.target[state])
    assert result.q_model == "auto (dueling)"
    assert result["dm"].value == pytest.approx(mdp.value, abs=0.1)
    assert result["auto"].ok and mdp.value in result["auto"].interval
    assert result["dr"].stderr < result["snsis"].stderr


def test_pooling_averages_blocks_and_keeps_channels():
    frames = np.random.default_rng(0).integers(256, size=(3, 4, 84, 84), dtype=np.uint8)
    expected = frames.reshape(3, 4, 21, 4, 21, 4).mean(axis=(3, 5))
    assert pool_frames(frames) == pytest.approx(expected.reshape(3, -1))
    assert pool_frames(frames, np.array([2])) == pytest.approx(expected[2:].reshape(1, -1))


def test_actions_in_forty_parts_get_exact_state_values():
    rng, episodes, horizon, part_count = np.random.default_rng(0), 600, 3, 40
    effect, context = rng.normal(size=part_count), rng.normal(size=(episodes * horizon, 2))
    action = (rng.random((len(context), part_count)) < 0.5).astype(np.int64)
    log = ope.Trajectories(
        episode=np.arange(episodes).repeat(horizon),
        observation=context,
        action=action,
        action_ranges=[range(2)] * part_count,
        reward=action @ effect + context[:, 0] * action[:, 0],
        behavior_log_prob=np.full(len(context), part_count * np.log(0.5)),
    )
    on = 0.5 + 0.04 * np.sign(effect)

    def choose_parts(observations):
        return [np.tile([1 - probability, probability], (len(observations), 1)) for probability in on]

    result, expected = ope.evaluate(log, choose_parts), horizon * on @ effect
    assert result["dm"].value == pytest.approx(expected, abs=0.1)
    assert result["auto"].ok and expected in result["auto"].interval
    assert result["auto"].stderr < result["snsis"].stderr / 3
    with pytest.raises(ope.InputError, match="joint actions"):
        ope.evaluate(log, choose_parts, q="linear")
    assert ope.evaluate(log, ope.Learner(lambda _: choose_parts), estimators=["dr"])[
        "dr"
    ].value == pytest.approx(result["dr"].value)


@pytest.mark.usefixtures("short_training")
def test_a_dynamics_model_that_cannot_predict_the_frames_is_flagged():
    rng, episodes, horizon = np.random.default_rng(0), 20, 20
    action = rng.integers(2, size=episodes * horizon)
    log = ope.Trajectories(
        episode=np.arange(episodes).repeat(horizon),
        observation=draw_frames(rng.integers(4, size=len(action)), 10, rng),
        action=action,
        reward=rng.normal(size=len(action)),
    )
    steps = prepare_steps(log, np.full((len(log), 2), 0.5), q="none")
    assert steps.rollouts.ensemble.encoder.is_reduced
    assert [problem.kind for problem in estimate_model_based(steps).problems] == [Kind.UNVERIFIED]
