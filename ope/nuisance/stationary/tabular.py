"""The stationary tabular model: transitions are counted, and the policy's chain is solved exactly."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ope._base.errors import InputError
from ope.data.folds import FOLD_COUNT
from ope.data.transitions import TERMINAL
from ope.nuisance.inputs import tabulate_target
from ope.nuisance.projection import compute_marginal_ratio
from ope.nuisance.q.counts import TransitionCounts
from ope.nuisance.stationary.chain import Edges, RewardChain, label_closed_classes
from ope.nuisance.stationary.fit import Solution, StationaryFit, select_complete_rows
from ope.task import Task

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MIN_CLOSED_CLASS_ROWS = 20  # With fewer, the log may fail to sample the exit of a class.
_MIN_CLASS_OCCUPANCY = 1e-3
_MIN_PROBABILITY = 1e-11  # Of a termination. Less is rounding error.


@dataclass(frozen=True, eq=False, kw_only=True)
class TabularFit(StationaryFit):
    """A stationary tabular model. The tables have shape (state_count, action_count).

    Attributes:
        policy: The probabilities of the actions.
        pair_counts: The number of complete transitions.
        occupancy: The policy's discounted visits, or its visits per step.
        closed_class_count: For the average reward, the number of closed classes that the policy reaches.
    """

    policy: np.ndarray
    pair_counts: np.ndarray
    occupancy: np.ndarray
    state_weight: np.ndarray
    closed_class_count: int


def fit_stationary_table(task: Task, fold: np.ndarray, *, is_behavior: bool) -> TabularFit:
    """Fit the model of the target, or that of the behavior policy, which pools the actions of a state.

    Args:
        task: A continuing task.
        fold: Each row's cross-fitting fold.
        is_behavior: Whether the policy is the behavior policy.
    """
    if not task.is_tabular:
        raise InputError('"tabular" needs discrete actions, and observations that recur; use "linear"', "q")
    (state, final_state, state_count), action_count = task.states, task.n_actions
    policy = np.eye(1, action_count).repeat(state_count, axis=0) if is_behavior else tabulate_target(task)
    pair = state * action_count + (0 if is_behavior else task.action)
    is_complete = select_complete_rows(task)
    counts = TransitionCounts(task, pair, is_complete.astype(np.float64), fold)
    pair_counts = np.bincount(pair[is_complete], minlength=policy.size).reshape(policy.shape)
    start = np.bincount(state[task.episodes.first], minlength=state_count) / len(task.episodes)
    next_state = task.transitions.get_next_codes(state, final_state)
    is_terminal = next_state == TERMINAL

    def solve_model(folds: np.ndarray | slice, reference: _Model | None = None) -> _Model:
        return _Model(task.gamma, policy, start, pair_counts, *counts.estimate_model(folds, 0), reference)

    def evaluate_rows(model: _Model, rows: np.ndarray | slice) -> np.ndarray:
        q = model.q.take(pair[rows])
        next_value = np.where(
            is_terminal[rows], model.terminal_value, model.v.take(next_state[rows], mode="clip")
        )
        residual = task.reward[rows] - model.average_reward + task.gamma * next_value - q
        return np.array((q, model.v.take(state[rows]), residual * is_complete[rows]))

    model = solve_model(slice(None))
    held_out, held_out_value = np.empty((3, len(pair))), 0.0
    for index in range(FOLD_COUNT):
        if len(rows := np.flatnonzero(fold == index)):
            fold_model = solve_model(np.arange(FOLD_COUNT) != index, model)
            held_out[:, rows] = evaluate_rows(fold_model, rows)
            held_out_value += fold_model.value * len(rows) / len(pair)

    node_occupancy = model.chain.compute_occupancy()
    visits = node_occupancy[:state_count]
    occupancy, is_closed = visits[:, None] * policy, model.closed_class >= 0
    class_occupancy = np.bincount(model.closed_class[is_closed], visits[is_closed])
    return TabularFit(
        in_sample=Solution(model.value, *evaluate_rows(model, slice(None))),
        held_out=Solution(held_out_value, *held_out),
        weight=is_complete * compute_marginal_ratio(pair, pair_counts.ravel(), occupancy.ravel()),
        total_weight=float(visits.sum()),
        start_weight=float(node_occupancy[-1]),
        pair=pair,
        policy=policy,
        pair_counts=pair_counts,
        occupancy=occupancy,
        mean_reward=model.reward.take(pair),
        state_weight=is_complete * compute_marginal_ratio(state, pair_counts.sum(axis=1), visits),
        closed_class_count=int(np.count_nonzero(class_occupancy > _MIN_CLASS_OCCUPANCY)),
    )


class _Model:
    """The solved chain of a policy in the `reward`, `index` and `transitions` of `TransitionCounts`.

    Its two auxiliary nodes are row 0 of `transitions`, which many states may share, and the start.
    """

    def __init__(
        self,
        gamma: float,
        policy: np.ndarray,
        start: np.ndarray,
        pair_counts: np.ndarray,
        reward: np.ndarray,
        index: np.ndarray,
        transitions: csr_array,
        reference: _Model | None,
    ) -> None:
        edges = _list_edges(policy, start, index, transitions)
        state_count, self.closed_class = len(policy), np.full(len(policy), -1)
        if gamma == 1:
            edges = _add_restarts(edges, state_count)
            # One more row leaves a closed class of few rows, which would otherwise decide the value alone.
            label = label_closed_classes(edges, state_count + 2)[:state_count]
            class_rows = np.bincount(label + 1, (pair_counts * (policy > 0)).sum(axis=1))[label + 1]
            is_small = (label >= 0) & (class_rows < _MIN_CLOSED_CLASS_ROWS)
            retention = np.append(np.where(is_small, class_rows / (class_rows + 1), 1), (1, 1))
            edges = edges._replace(probability=edges.probability * retention[edges.source])
            edges, self.closed_class = _add_restarts(edges, state_count), np.where(is_small, -1, label)

        self.reward = reward
        self.chain: RewardChain = RewardChain(
            edges, np.append(np.ones(state_count), (0, 0)), gamma, reference.chain if reference else None
        )
        node_reward = np.append(np.vecdot(policy, reward), (0, 0))
        self.values: np.ndarray = self.chain.compute_values(
            node_reward, reference.values if reference else None
        )
        self.v, self.value = self.values[:state_count], float(self.values[-1])
        self.average_reward = self.terminal_value = self.value * (gamma == 1)
        next_values = transitions @ (self.v - self.terminal_value) + self.terminal_value
        self.q = reward - self.average_reward + gamma * next_values[index]


def _list_edges(policy: np.ndarray, start: np.ndarray, index: np.ndarray, transitions: csr_array) -> Edges:
    state_count, (state, action) = len(policy), np.nonzero(policy)
    row, probability = index[state, action], policy[state, action]
    is_pooled, start_states = row == 0, np.flatnonzero(start)
    selected = transitions[np.append(row[~is_pooled], 0)]
    owner = np.repeat(np.arange(selected.shape[0]), np.diff(selected.indptr))
    source, scale = np.append(state[~is_pooled], state_count), np.append(probability[~is_pooled], 1)
    return Edges.concatenate(
        Edges(source[owner], selected.indices, scale[owner] * selected.data),
        Edges(state[is_pooled], np.full(is_pooled.sum(), state_count), probability[is_pooled]),
        Edges(np.full(len(start_states), state_count + 1), start_states, start[start_states]),
    )


def _add_restarts(edges: Edges, state_count: int) -> Edges:
    """Lead the probability that each node's edges lack to the start."""
    remainder = 1 - np.bincount(edges.source, edges.probability, state_count + 2)
    source = np.flatnonzero(remainder > _MIN_PROBABILITY)
    return Edges.concatenate(edges, Edges(source, np.full(len(source), state_count + 1), remainder[source]))
