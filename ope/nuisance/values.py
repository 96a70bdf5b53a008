"""The predictions of a Q-model on the logged rows."""

from dataclasses import dataclass

import numpy as np

from ope._base import loops
from ope.task import Task

# The standard error of an event count that is observed to be 0. Twice this is about 3.7, the 95% bound.
_ZERO_COUNT_STDERR = 2


@dataclass(frozen=True, eq=False)
class QValues:
    """The predictions of a Q-model, in episode order.

    Attributes:
        q: The value of the logged action, of shape (row_count,).
        v: The mean value under the target policy, of shape (row_count,).
        kind: The model's display name. No control flow depends on it.
        by_fold: Whether there is one fit for each of the task's default folds.
        in_sample: Whether the model was fitted to the rows that it predicts.
        unobserved_error: The estimated error of the value due to unobserved state-action pairs.
        inflation: A factor for DR's standard error, if the model was fitted to minimize that error.
    """

    q: np.ndarray
    v: np.ndarray
    kind: str = "supplied"
    by_fold: bool = False
    in_sample: bool = False
    unobserved_error: float = 0.0
    inflation: float = 1.0

    @classmethod
    def from_action_values(cls, task: Task, action_values: np.ndarray, kind: str) -> QValues:
        """Build from cross-fitted `action_values` of shape (row_count, action_count)."""
        assert action_values.shape == task.target_prob.shape
        q, v = np.empty(len(action_values)), np.empty(len(action_values))
        loops.select_and_average(task.action, task.target_prob, np.asarray(action_values, np.float64), q, v)
        return cls(q, v, kind, by_fold=True)

    def take(self, rows: np.ndarray) -> QValues:
        """Select rows. The result is a plain QValues, since a subclass's model describes the whole log."""
        metadata = self.kind, self.by_fold, self.in_sample, self.unobserved_error, self.inflation
        return QValues(self.q[rows], self.v[rows], *metadata)

    def estimate_extrapolation_error(self, n_episodes: int) -> float:
        """Estimate the error due to unobserved events, which remains when every residual is 0.

        A transition that occurs once in `n_episodes` may be absent from the log. Its cost is taken to be
        that of a different action, the mean of |q - v|.
        """
        event_cost = loops.sum_absolute_differences(self.q, self.v) / len(self.q)
        return float(np.hypot(self.unobserved_error, _ZERO_COUNT_STDERR * event_cost / n_episodes))

    def compute_prediction_error(self, task: Task) -> float:
        """Compute DR's error without cumulative weights. Episode sums count persistent error."""
        residual = self.compute_residual(task) * task.gamma**task.episodes.step
        errors = task.episodes.sum(task.ratio * residual if task.has_weights else residual)
        return float(np.nan_to_num((errors**2).sum(), nan=np.inf))

    def compute_residual(self, task: Task) -> np.ndarray:
        """Compute the Bellman residual r_t + gamma v_(t+1) - q_t of each row."""
        residual, offsets = np.empty(len(self.q)), task.episodes.offsets
        loops.compute_bellman_residuals(offsets, task.reward, self.q, self.v, task.gamma, residual)
        return residual
