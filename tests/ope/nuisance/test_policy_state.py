"""Models are given a recurrent target's state, and masks that the observation does not determine."""

from functools import cache

import numpy as np
import pytest

import ope


class RepeatingPolicy:
    """Prefers the action numbered like the previous observation, which it remembers in `width` columns."""

    def __init__(self, width):
        self.memory = np.random.default_rng(0).normal(size=(5, width)).astype(np.float32)

    def get_initial_state(self, batch_size):
        return self.memory[np.full(batch_size, 4)]

    def step(self, state, observations, previous_actions, previous_rewards):
        previous = (state[:, None] == self.memory).all(axis=2).argmax(axis=1)
        return compute_probabilities(previous), self.memory[observations]


def compute_probabilities(previous):
    return 0.1 + 0.7 * np.eye(3)[previous % 3]


def enumerate_value(mdp):
    @cache
    def compute_value(step, state, previous):
        if step == mdp.horizon:
            return 0.0
        following = [compute_value(step + 1, successor, state) for successor in range(mdp.states)]
        return compute_probabilities(previous) @ (
            mdp.rewards[state] + mdp.transitions[state, :, :-1] @ following
        )

    return compute_value(0, 0, 4)


@pytest.mark.parametrize("width", [1, 64])
def test_the_tabular_model_evaluates_a_finite_memory(random_mdp, width):
    mdp = random_mdp(1)
    result = ope.evaluate(mdp.sample_log(4000, 0), RepeatingPolicy(width), assume_markov=True)
    assert result.q_model == "auto (tabular)"
    assert result["auto"].ok and result["dm"].ok and enumerate_value(mdp) in result["auto"].interval
    assert result["auto"].stderr < result["sis"].stderr / 2


def test_user_code_sees_only_the_observation(random_mdp):
    log, shapes = random_mdp(1).sample_log(300, 0), set()

    def compute_features(observations):
        shapes.add(observations.shape[1:])
        return np.eye(4)[observations]

    def read_observations(steps):
        assert steps.observation.dtype == log.observation.dtype
        assert sorted(steps.observation) == sorted(log.observation)
        with pytest.raises(ope.InputError, match="target_prob"):
            _ = steps.target
        return steps.estimate_mean(steps.start_values)

    ope.evaluate(
        log, RepeatingPolicy(2), q="linear", features=compute_features, estimators=[read_observations]
    )
    assert shapes == {()}


def test_a_random_mask_is_a_part_of_the_state():
    rng, episodes, horizon = np.random.default_rng(0), 500, 20
    is_open = rng.random(episodes * horizon) < 0.5  # Action 2 is the best, where it is allowed.
    mask = np.column_stack((np.ones((len(is_open), 2), dtype=bool), is_open))
    action = rng.integers(2 + is_open)
    log = ope.Trajectories(
        episode=np.arange(episodes).repeat(horizon),
        observation=rng.integers(2, size=len(action)),
        action=action,
        reward=action + rng.normal(size=len(action)),
        behavior_prob=mask / mask.sum(axis=1, keepdims=True),
        action_mask=mask,
    )
    estimate = ope.evaluate(log, np.tile([0.1, 0.3, 0.6], (len(log), 1)), assume_markov=True)["auto"]
    assert estimate.ok and horizon * (1.5 + 0.75) / 2 in estimate.interval and estimate.stderr < 0.4
