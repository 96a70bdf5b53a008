"""Rewards and transition probabilities, estimated by counting.

A state-action pair without data falls back to the rows of its state, and then to the rows of the least
visited states. The latter follows Good and Turing: unobserved events resemble those that were observed once.
"""

from typing import TYPE_CHECKING

import numpy as np

from ope.data.episodes import encode_values
from ope.data.folds import FOLD_COUNT
from ope.data.transitions import TERMINAL, UNKNOWN
from ope.task import Task

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class TransitionCounts:
    """Totals by fold and edge (state, action, next state), so that a fit's cost does not grow with the rows.

    Args:
        task: Supplies the states, rewards and folds.
        pair: Each row's flat index in a (state_count, action_count) table.
        weight: Each row's weight.
        fold: Each row's fold. By default, that of its episode.
    """

    def __init__(
        self, task: Task, pair: np.ndarray, weight: np.ndarray, fold: np.ndarray | None = None
    ) -> None:
        state, final_state, state_count = task.states
        next_state = task.transitions.get_next_codes(state, final_state)
        edge = encode_values(pair * (state_count - UNKNOWN) + next_state - UNKNOWN)
        edge_row = np.empty(edge.max() + 1, dtype=np.int64)
        edge_row[edge] = np.arange(len(edge))
        self._shape = state_count, task.n_actions
        self._state, self._pair, self._next_state = state[edge_row], pair[edge_row], next_state[edge_row]
        cell = (task.episodes.repeat_per_step(task.fold) if fold is None else fold) * len(edge_row) + edge
        terms = None, weight, weight * task.reward
        self._totals = [np.bincount(cell, term, FOLD_COUNT * len(edge_row)) for term in terms]

    def estimate_model(
        self, folds: np.ndarray | slice, advantage: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, csr_array]:
        """Estimate the `reward`, `index` and `transitions` of a FiniteMDP from `folds`.

        An unobserved pair of an observed state earns the state's mean reward plus `advantage`.
        """
        count, weight, reward = (total.reshape(FOLD_COUNT, -1)[folds].sum(axis=0) for total in self._totals)
        is_known = self._next_state != UNKNOWN
        visits = np.bincount(self._state, count * is_known, self._shape[0])
        min_visits = visits[visits > 0].min(initial=np.inf)
        is_rare = (visits[self._state] == min_visits) | np.isinf(min_visits)

        pair_weight, pair_total = self._sum_by_pair(weight), self._sum_by_pair(reward)
        mean = np.full(self._shape, reward[is_rare].sum() / (weight[is_rare].sum() or 1))
        for axes, offset in ((1, advantage), ((), 0)):
            total, divisor = pair_total.sum(axes, keepdims=True), pair_weight.sum(axes, keepdims=True)
            mean = np.where(divisor > 0, total / np.where(divisor > 0, divisor, 1) + offset, mean)
        return mean, *self._estimate_transitions(weight * is_known, is_rare)

    def _estimate_transitions(self, weight: np.ndarray, is_rare: np.ndarray) -> tuple[np.ndarray, csr_array]:
        """Return each pair's row index in a matrix of next-state probabilities, and that matrix.

        Row 0 pools the least visited states. One row for each state follows, then one for each observed pair.
        """
        from scipy.sparse import csr_array

        state_count, is_observed = self._shape[0], self._sum_by_pair(weight) > 0
        state_index = np.where(is_observed.any(axis=1), 1 + np.arange(state_count), 0)
        index = state_index[:, None].repeat(self._shape[1], axis=1)
        index[is_observed] = 1 + state_count + np.arange(is_observed.sum())

        # An edge counts for its pair, for its state if a pair falls back to that, and in row 0 if rare.
        pair_edges = np.flatnonzero(weight)
        state_edges = pair_edges[~is_observed.all(axis=1)[self._state[pair_edges]]]
        rare_edges = pair_edges[is_rare[pair_edges]]
        edges = np.concatenate((pair_edges, state_edges, rare_edges))
        pair_rows, state_rows = index.take(self._pair[pair_edges]), 1 + self._state[state_edges]
        rows = np.concatenate((pair_rows, state_rows, np.zeros_like(rare_edges)))
        probability, columns = weight[edges] / np.bincount(rows, weight[edges])[rows], self._next_state[edges]
        kept, shape = columns != TERMINAL, (1 + state_count + is_observed.sum(), state_count)
        return index, csr_array((probability[kept], (rows[kept], columns[kept])), shape)

    def _sum_by_pair(self, per_edge: np.ndarray) -> np.ndarray:
        return np.bincount(self._pair, per_edge, self._shape[0] * self._shape[1]).reshape(self._shape)
