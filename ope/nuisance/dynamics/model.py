"""A one-step dynamics model, which does not depend on the target policy.

A termination model gives the probability that the episode terminates, and the reward if it does. Otherwise

    (state change, reward) = mean(state, action) + noise
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ope.nuisance.crossfit import Fold
from ope.nuisance.dynamics.mean import Capacity, list_capacities, select_mean_regressor
from ope.nuisance.dynamics.termination import TerminationModel, fit_tree
from ope.nuisance.encoding import MAX_SHORT_HORIZON, InputEncoder, Scaler
from ope.task import Task

_MAX_TRAINING_ROWS, _MAX_VALIDATION_ROWS = 2_000_000, 4000
_STATE_BATCH_ROWS = 4096


class Prediction(NamedTuple):
    """A dynamics model's prediction for a batch of steps.

    Attributes:
        inputs: The encoded state, action and time.
        outcome: The mean state change and reward, if the episode does not terminate.
        termination: The probability that it terminates.
        terminal_reward: The mean reward if it does.
    """

    inputs: np.ndarray
    outcome: np.ndarray
    termination: np.ndarray
    terminal_reward: np.ndarray

    @property
    def context(self) -> np.ndarray:
        """What the distribution of the noise may depend on."""
        return np.hstack((self.inputs, self.outcome))


def read_states(task: Task, encoder: InputEncoder, rows: np.ndarray) -> np.ndarray:
    """Compute the states at `rows`, without copying all of their observations at once."""
    batches = np.array_split(rows, 1 + len(rows) // _STATE_BATCH_ROWS)
    return np.concatenate([encoder.compute_states(task.observation[batch]) for batch in batches])


def find_regular_rows(task: Task, rows: np.ndarray) -> np.ndarray:
    """Mask the `rows` that the mean is fitted to. The horizon's last step is one only in short episodes."""
    is_short = task.episodes.max_length <= MAX_SHORT_HORIZON
    is_regular = ~_find_terminal_rows(task, rows) if is_short else task.episodes.has_next[rows]
    return is_regular if is_regular.any() else ~is_regular


def _find_terminal_rows(task: Task, rows: np.ndarray) -> np.ndarray:
    return ~task.episodes.has_next[rows] & task.terminated[task.episodes.last.searchsorted(rows)]


class TransitionBatch:
    """The logged transitions at `rows`.

    Attributes:
        outcome: The state change, which is 0 on an episode's last row, and the reward in the last column.
    """

    def __init__(self, task: Task, encoder: InputEncoder, rows: np.ndarray) -> None:
        self.state = read_states(task, encoder, rows)
        self.action, self.step = task.action[rows], task.episodes.step[rows]
        self.has_next = task.episodes.has_next[rows]
        self.terminated = _find_terminal_rows(task, rows)
        next_state = read_states(task, encoder, rows + self.has_next)
        self.outcome = np.column_stack((next_state - self.state, task.reward[rows]))


class DynamicsModel:
    """A model that is fitted to the training episodes of one fold.

    In short episodes the inputs include an indicator of the step. With `use_time` they include the step as a
    number. The horizon's last step has a separate reward term.

    `capacities` are those to try; by default, all that the number of rows allows.
    """

    def __init__(
        self, fold: Fold, encoder: InputEncoder, use_time: bool, capacities: Sequence[Capacity] = ()
    ) -> None:
        task, rng, max_length = fold.task, fold.rng, fold.task.episodes.max_length
        rows = rng.permutation(fold.training_rows)[:_MAX_TRAINING_ROWS]
        batch, regular = TransitionBatch(task, encoder, rows), find_regular_rows(task, rows)
        self.encoder, self._last_step = encoder, task.model_horizon - 1
        self._indicator_count = max_length * (max_length <= MAX_SHORT_HORIZON)
        self._times = np.linspace(-2, 2, max_length, dtype=np.float32)[:, None][:, : int(use_time)]
        inputs = self._encode_inputs(batch.state, batch.action, batch.step)
        self._scaler = Scaler(batch.outcome[regular])
        self._bounds = batch.outcome[regular].min(axis=0), batch.outcome[regular].max(axis=0)
        outcome = self._scaler.transform(batch.outcome)

        validation_count = min(regular.sum() // 10, _MAX_VALIDATION_ROWS)
        capacities = capacities or list_capacities(regular.sum())
        self.mean = select_mean_regressor(
            inputs[regular], outcome[regular], validation_count, capacities, rng
        )
        self._termination = None
        if batch.terminated.any():
            features = self._append_next_state(inputs, self._predict_mean(inputs))
            self._termination = TerminationModel(
                features, batch.terminated, batch.outcome[:, -1], slice(inputs.shape[1], None)
            )
        is_last = ~regular & ~batch.terminated
        self._last_reward = None
        if is_last.any():
            residual = batch.outcome[is_last, -1] - self._predict_mean(inputs[is_last])[:, -1]
            self._last_reward = fit_tree(inputs[is_last], residual / self._scaler.scale[-1])

    def predict(self, state: np.ndarray, action: np.ndarray, step: np.ndarray) -> Prediction:
        """Predict the mean outcome and the termination of a batch of steps."""
        inputs = self._encode_inputs(state, action, step)
        mean, termination = self._predict_mean(inputs), np.zeros((2, len(inputs)))
        if self._termination is not None:
            termination = self._termination.predict(self._append_next_state(inputs, mean))
        if self._last_reward is not None and (is_last := step == self._last_step).any():
            mean[is_last, -1] += self._scaler.scale[-1] * self._last_reward.predict(inputs[is_last])
        return Prediction(inputs, mean, *termination)

    def _predict_mean(self, inputs: np.ndarray) -> np.ndarray:
        """Predict the state change and the reward, within their logged ranges, widened by a deviation."""
        margin = self._scaler.scale * (self._bounds[0] < self._bounds[1])
        mean = self._scaler.inverse_transform(self.mean.predict(inputs))
        return mean.clip(self._bounds[0] - margin, self._bounds[1] + margin)

    def _encode_inputs(self, state: np.ndarray, action: np.ndarray, step: np.ndarray) -> np.ndarray:
        indicators = step.clip(0, self._indicator_count - 1)[:, None] == np.arange(self._indicator_count)
        state, action = self.encoder.state_scaler.transform(state), self.encoder.encode_actions(action)
        return np.hstack((state, action, np.float32(2) * indicators, self._times.take(step, 0, mode="clip")))

    def _append_next_state(self, inputs: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Append the predicted next state and reward, which are the best predictors of termination."""
        change = mean[:, :-1] / self.encoder.state_scaler.scale
        reward = self._scaler.transform(mean)[:, -1:]
        return np.hstack((inputs, inputs[:, : change.shape[1]] + change, reward), dtype=np.float32)
