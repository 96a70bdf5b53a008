"""What a stationary model provides, and the rows that it can be fitted to."""

from dataclasses import dataclass

import numpy as np

from ope._base.errors import InputError
from ope.data.transitions import UNKNOWN
from ope.nuisance.values import QValues
from ope.task import Task


@dataclass(frozen=True, eq=False)
class Solution:
    """A solution of the Bellman equation on the logged rows. Arrays have shape (row_count,).

    Attributes:
        value: The discounted value of the start states, or the average reward.
        q: The value of the logged action. For the average reward, it is defined up to a constant.
        v: The mean of the Q-values under the policy.
        residual: The TD error, in which the average reward is subtracted from the reward. It is 0 on rows
            whose successor is unknown.
    """

    value: float
    q: np.ndarray
    v: np.ndarray
    residual: np.ndarray

    def to_q_values(self, kind: str) -> QValues:
        return QValues(self.q, self.v, kind, by_fold=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class StationaryFit:
    """A stationary model of one policy.

    Attributes:
        in_sample: The solution of the model of the whole log.
        held_out: Each row's solution in the model without its fold, and the mean of those models' values.
        weight: Each row's part of the policy's occupancy, so that `weight @ reward` estimates the value.
        total_weight: The whole occupancy, with the part that no row has: the expected discounted number of
            steps, or 1 for the average reward.
        start_weight: The derivative of the value with respect to the mean of `v` over the start states.
        pair: Each row's flat index in a table of states and actions; 0 in a model without one.
        state_weight: In a tabular model, each row's part of the occupancy of its state.
        mean_reward: In a tabular model, the mean reward of each row's state and action.
    """

    in_sample: Solution
    held_out: Solution
    weight: np.ndarray
    total_weight: float
    start_weight: float
    pair: np.ndarray
    state_weight: np.ndarray | None = None
    mean_reward: np.ndarray | None = None


def select_complete_rows(task: Task, has_unknown_successor: np.ndarray | None = None) -> np.ndarray:
    """Return whether each row is a complete transition, or else raise InputError if none is.

    If the rows at a time limit lack their successors, those that terminate there are dropped too. Keeping
    only them would overstate the probability of termination.
    """
    episodes = task.episodes
    if has_unknown_successor is None:
        has_unknown_successor = task.transitions.get_next_rows() == UNKNOWN
    is_complete, at_limit = ~has_unknown_successor, episodes.last[episodes.lengths == episodes.max_length]
    is_complete[at_limit] &= is_complete[at_limit].all()
    if not is_complete.any():
        problem = f"each of the {len(episodes):,} episodes has one step and no usable next observation"
        raise InputError(f"{problem}; add an episode column, which is constant for one trajectory", "log")
    return is_complete
