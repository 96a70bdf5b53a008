"""The transitions on which the minimax methods balance the target's flow of probability.

With z the ratio of the target's normalized occupancy to the distribution of the transitions, every f has

    E[z (f(x, a) - discount f(x', a'))] = start_weight E[f(x_0, a_0)],      a' and a_0 from the target.

The papers have an infinite horizon. A finite one makes the step part of x. A termination leads to an
absorbing state without reward, whose time counts in the `duration` of the terminal transition. The
normalization constraint is therefore E[z duration] = 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ope._base.batches import call_in_batches
from ope._base.errors import InputError
from ope.data.transitions import TERMINAL, UNKNOWN
from ope.features import chunks
from ope.nuisance.encoding import MAX_SHORT_HORIZON, InputEncoder, compute_time_features
from ope.nuisance.stationary.fit import select_complete_rows
from ope.policies.protocols import WeightedActions
from ope.task import Task, sum_discounts

_NEGLIGIBLE_DISCOUNT = 0.01  # A long horizon counts as infinite if gamma^horizon is less.
_COPY_WEIGHT = 0.5  # Of a row at a random step, beside 1 at its logged step.
_ROWS_PER_CHUNK = 8192


class Batch(NamedTuple):
    """Sampled transitions. The first three fields are network inputs, and `reward` is standardized."""

    logged: np.ndarray
    following: np.ndarray
    start: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    duration: np.ndarray


class Flow:
    """The complete transitions of a task, or of the episodes in the mask `is_training`.

    Attributes:
        rows: The task's row of each transition. If the target may outlast the logged episodes before a finite
            horizon, a row occurs a second time at a random step.
        step: The step of each transition.
        probability: The distribution of the transitions.
        duration: The discounted time that each transition accounts for, scaled to a mean of 1.
        total_visits: The target's discounted steps in an episode, if the ratio has a mean of 1.
        start_weight: The inverse of that, or 0 for the average reward.
        mean_reward: A batch's rewards are centered by this times `duration`.
        reward_scale: They are then divided by this.
    """

    def __init__(self, task: Task, rng: np.random.Generator, is_training: np.ndarray | None = None) -> None:
        self._task, self._encoder = task, InputEncoder(task, use_features=task.features is not None)
        horizon, is_average = task.model_horizon, task.estimand.scope == "average reward"
        is_relevant = horizon <= MAX_SHORT_HORIZON or task.gamma**horizon >= _NEGLIGIBLE_DISCOUNT
        is_finite = task.estimand.scope in ("horizon", "time limit")
        self._has_horizon = is_finite and is_relevant
        self._ignores_horizon = is_finite and not is_relevant and not task.terminated.all()
        transitions = task.transitions if task.policy else task.transitions.drop_final_observations()
        self._states, self._target = self._encode_rows(transitions.final_observation)
        episodes = task.shuffled_episodes
        episodes = episodes if is_training is None else episodes[is_training[episodes]]
        self._start_rows = task.episodes.first[episodes]
        self._start_probability = _normalize(
            task.apply_sampling_weights(np.ones(len(task.episodes)))[episodes]
        )

        next_row = transitions.get_next_rows()
        self.rows, self.step, weight = self._list_transitions(task.episodes.take(episodes)[1], next_row, rng)
        if not weight.any():
            raise InputError(
                "no row has a known next observation at which the target's action is known", "log"
            )
        self.probability, self._next_row = _normalize(weight), next_row[self.rows]
        is_last = (self._next_row == TERMINAL) | (self._has_horizon & (self.step == horizon - 1))
        self._discount = task.gamma * (~is_last | is_average)
        if is_average:
            self.duration, self.total_visits, self.start_weight = np.ones(len(self.rows)), 1.0, 0.0
        else:
            duration = self._sum_remaining(self.step) - self._discount * self._sum_remaining(self.step + 1)
            self._mean_duration = float(self.probability @ duration)
            self.duration = duration / self._mean_duration
            self.total_visits = float(self.compute_remaining_visits(np.zeros(1))[0])
            self.start_weight = 1 / self.total_visits
        reward = task.reward[self.rows]
        self.mean_reward = float(self.probability @ reward)
        centered = reward - self.mean_reward * self.duration
        self.reward_scale = float(np.sqrt(self.probability @ centered**2))
        self._reward = centered / (self.reward_scale or 1)

    def compute_remaining_visits(self, step: np.ndarray) -> np.ndarray:
        """Compute the function of the step whose temporal difference is `duration`."""
        return self._sum_remaining(step) / self._mean_duration

    def compute_horizon_fraction(self, step: Any) -> Any:
        """Compute the fraction of a constant reward's value at `step` that lies within an ignored horizon."""
        return 1 - self._task.gamma ** (self._task.model_horizon - step) if self._ignores_horizon else 1

    def predict_transitions(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `predict` to the network inputs of every transition's logged state and action."""
        indices = np.arange(len(self.rows))
        parts = chunks(len(indices), _ROWS_PER_CHUNK)
        return np.concatenate([predict(self._encode_transitions(indices[part])) for part in parts])

    def encode_pairs(self, observations: np.ndarray, actions: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Compute the network inputs of any observations, with one action each."""
        return self._join_inputs(self._encoder.encode_observations(observations), actions, step)

    def sample_batch(self, size: int, rng: np.random.Generator) -> Batch:
        """Sample `size` transitions and as many start states, each with one action of the target."""
        indices = rng.choice(len(self.rows), size, p=self.probability)
        start, restart = rng.choice(self._start_rows, (2, size), p=self._start_probability)
        next_row = np.where(self._next_row[indices] < 0, restart, self._next_row[indices])
        return Batch(
            self._encode_transitions(indices),
            self._sample_target_inputs(next_row, self.step[indices] + 1, rng),
            self._sample_target_inputs(start, np.zeros(size), rng),
            *(column[indices].astype(np.float32) for column in (self._reward, self._discount, self.duration)),
        )

    def _encode_transitions(self, indices: np.ndarray) -> np.ndarray:
        rows = self.rows[indices]
        return self._join_inputs(self._states[rows], self._task.action[rows], self.step[indices])

    def _encode_rows(self, final: np.ndarray) -> tuple[np.ndarray, WeightedActions]:
        """Return the states and the target's actions of the rows, and then of the `final` observations."""
        task, encode = self._task, self._encoder.encode_observations
        states, target = call_in_batches(encode, task.observation), task.target_actions
        if not len(final):
            return states, target
        parts = zip(target, task.get_target_actions(final), strict=True)
        return np.vstack((states, call_in_batches(encode, final))), WeightedActions(
            *map(np.concatenate, parts)
        )

    def _list_transitions(
        self, rows: np.ndarray, next_row: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        task = self._task
        step, weight = task.episodes.step, np.broadcast_to(task.row_weight, len(next_row))
        if not self._has_horizon:
            rows = rows[select_complete_rows(task, next_row == UNKNOWN)[rows]]
            return rows, step[rows], weight[rows]
        is_last = step[rows] == task.model_horizon - 1
        needs_copies = task.model_horizon > MAX_SHORT_HORIZON and task.terminated.any()
        copies = rows[~is_last & (next_row[rows] != UNKNOWN) & needs_copies]
        rows = rows[is_last | (next_row[rows] != UNKNOWN)]
        step = np.append(step[rows], rng.integers(task.model_horizon, size=len(copies)))
        weight = np.append(weight[rows], _COPY_WEIGHT * weight[copies])
        return np.append(rows, copies), step, weight * task.gamma**step

    def _sum_remaining(self, step: np.ndarray) -> np.ndarray:
        """Sum the discounts up to the horizon. Without one the sum is constant, and its scale cancels."""
        if not self._has_horizon:
            return np.ones(len(step))
        return sum_discounts(self._task.gamma, np.maximum(self._task.model_horizon - step, 0))

    def _sample_target_inputs(
        self, rows: np.ndarray, step: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        cumulative = self._target.weights[rows].cumsum(axis=1)
        draw = (cumulative[:, :-1] <= rng.random((len(rows), 1))).sum(axis=1)
        return self._join_inputs(self._states[rows], self._target.actions[rows, draw], step)

    def _join_inputs(self, states: np.ndarray, actions: np.ndarray, step: np.ndarray) -> np.ndarray:
        time = [compute_time_features(self._task, step)] if self._has_horizon else []
        return np.hstack((states, self._encoder.encode_actions(actions), *time), dtype=np.float32)


def _normalize(weight: np.ndarray) -> np.ndarray:
    return weight / weight.sum()
