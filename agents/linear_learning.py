"""Linear Q-learning with experience replay."""

import math
from collections import deque

import numpy as np
from numpy.random import Generator

from agents.encoding import PartFeatures
from agents.greedy import LinearGreedyPolicy, apply_masks
from agents.policies import Mixture, Policy
from agents.rollout import RolloutCollector
from ope import InputError
from ope.features import chunks
from ope.internal import jit, track_progress

_ITERATIONS = 60
_BUFFER_ITERATIONS = 20
_UPDATES_PER_ITERATION, _STEP_SIZE = 60_000, 0.3
_PART_UPDATES_PER_ITERATION, _PART_STEP_SIZE = 10_000, 0.1  # For `PartFeatures`, which are sparse.
_GREEDY_WEIGHT = 0.9
_CANDIDATE_COUNT = 5
_EVALUATION_EPISODES = 40


def train_linear_policy(
    collector: RolloutCollector,
    learner: LinearGreedyPolicy,
    part_sizes: tuple[int, ...] | None,
    gamma: float,
    steps: int,
) -> Policy:
    """Alternate epsilon-greedy rollouts with replay updates of `learner`, for about `steps` steps.

    Q-learning with function approximation need not improve monotonically, so this returns the checkpoint with
    the highest mean return instead of the last one. `part_sizes` is None unless masks are used.
    """
    buffer: deque[tuple[np.ndarray, ...]] = deque(maxlen=_BUFFER_ITERATIONS)
    mean_returns: dict[Policy, float] = {}
    policy = initial_policy = apply_masks(learner, part_sizes)
    episodes, rng = 4, collector.training_rng
    for iteration in track_progress(range(_ITERATIONS), "Q-learning", unit=" iterations"):
        batch = collector.sample_transitions(Mixture(policy, _GREEDY_WEIGHT if iteration else 0.0), episodes)
        mean_returns[policy] = batch.reward.sum() / episodes
        episodes = min(2 * episodes, math.ceil(episodes * steps / _ITERATIONS / len(batch.step)))
        discount = gamma * ~batch.terminated  # Truncated steps still bootstrap.
        outcome = batch.reward, batch.next_observation, discount, batch.next_action_mask
        buffer.append((batch.observation, batch.action, *outcome))
        columns = [np.concatenate(column) for column in zip(*buffer, strict=True)]
        weights = _replay_transitions(learner, columns, rng)
        policy = apply_masks(LinearGreedyPolicy(learner.features, weights), part_sizes)

    def evaluate_checkpoint(checkpoint: Policy) -> float:
        epsilon_greedy, count = Mixture(checkpoint, _GREEDY_WEIGHT), max(episodes, _EVALUATION_EPISODES)
        return float(collector.sample_returns(epsilon_greedy, count, 1.0).mean())

    del mean_returns[initial_policy]  # Its rollouts were uniformly random.
    candidates = sorted(mean_returns, key=mean_returns.__getitem__)[-_CANDIDATE_COUNT:]
    return max([policy, *candidates], key=evaluate_checkpoint)


def _replay_transitions(learner: LinearGreedyPolicy, columns: list[np.ndarray], rng: Generator) -> np.ndarray:
    """Update `learner` on randomly sampled transitions, and return its tail-averaged weights."""
    update_count, step_size = _UPDATES_PER_ITERATION, _STEP_SIZE
    if isinstance(learner.features, PartFeatures):
        update_count, step_size = _PART_UPDATES_PER_ITERATION, _PART_STEP_SIZE
    rows = rng.integers(len(columns[0]), size=update_count)
    update_weights, history = jit(_update_weights, fastmath=True), []
    for chunk in chunks(len(rows)):
        observation, action, reward, successor, discount, mask = (
            array.take(rows[chunk], 0) for array in columns
        )
        features, next_features = learner.compute_features(observation), learner.compute_features(successor)
        update_weights(learner.weights, (features, action, reward, next_features, discount, mask), step_size)
        history.append(learner.weights.copy())
    if not np.isfinite(learner.weights).all():
        raise InputError("made Q-learning diverge; rescale them, or reduce gamma", "features")
    return np.mean(history[len(history) // 2 :], axis=0)


def _update_weights(weights: np.ndarray, transitions: tuple[np.ndarray, ...], step_size: float) -> None:
    """Move each Q(s, a) toward `r + discount * max Q(s', .)`, by a step normalized by the feature norm.

    The maximum is over the actions that `next_mask` allows, or over all if it has no columns.
    """
    features, action, reward, next_features, discount, next_mask = transitions
    for row in range(len(action)):
        max_q = np.float32(-np.inf)
        for next_action in range(len(weights)):
            if next_mask.shape[1] and not next_mask[row, next_action]:
                continue
            next_q = np.float32(0)
            for j in range(weights.shape[1]):
                next_q += weights[next_action, j] * next_features[row, j]
            max_q = next_q if next_q > max_q else max_q
        action_weights, q, squared_norm = weights[action[row]], np.float32(0), np.float32(0)
        for j in range(len(action_weights)):
            q += action_weights[j] * features[row, j]
            squared_norm += features[row, j] * features[row, j]
        if squared_norm != 0:
            scale = np.float32(step_size * (reward[row] + discount[row] * max_q - q) / squared_norm)
            for j in range(len(action_weights)):
                action_weights[j] += scale * features[row, j]
