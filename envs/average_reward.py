"""The long-run average reward on a transition table, for periodic and multichain processes too.

A termination leads to one extra state, the restart state, which takes no time and moves to the initial state
distribution. Every matrix therefore stays as sparse as the table. The notation is that of Puterman, Markov
Decision Processes (1994), chapters 8 and 9.
"""

from typing import Any

import numpy as np

from envs.tabular import TransitionTable
from ope import InputError
from ope.internal import select_actions

_MAX_POLICY_ITERATIONS = 10_000
_TIE_TOLERANCE = 1e-9


class AverageRewardSolution:
    """The gain and the bias of a policy, given as probabilities of shape (states, actions).

    Each array has one entry per state, followed by that of the restart state.

    Attributes:
        gain: The long-run reward per step from each state.
        bias: The relative values, which are 0 at the first state of each recurrent class.
        successor: For each outcome of the table, its next state, or the restart state if it terminates.
    """

    def __init__(self, table: TransitionTable, policy: np.ndarray) -> None:
        from scipy import sparse

        restart, starts = table.state_count, np.flatnonzero(table.initial)
        self.successor = np.where(table.terminated, restart, table.next_state)
        probability = table.probability * policy.take(table.pair)
        reward = np.bincount(table.state, probability * table.reward, restart + 1)
        edges = np.append(table.state, np.full(len(starts), restart)), np.append(self.successor, starts)
        transitions = sparse.csr_array(
            (np.append(probability, table.initial[starts]), edges), (restart + 1,) * 2
        )
        transitions.eliminate_zeros()
        duration = np.append(np.ones(restart), 0)

        is_recurrent, labels = _find_recurrent_classes(transitions)
        self._recurrent, self._transient = recurrent, transient = is_recurrent, ~is_recurrent
        _, self._references, self._classes = np.unique(
            labels[recurrent], return_index=True, return_inverse=True
        )
        laplacian = sparse.eye_array(restart + 1, format="csr") - transitions
        # The unknown at a class's reference state is the gain of the class, in place of a bias of 0.
        size, gain_columns = len(self._classes), self._references[self._classes]
        is_bias = np.arange(size) != gain_columns
        gain_terms = sparse.csr_array((duration[recurrent], (np.arange(size), gain_columns)), (size, size))
        self._recurrent_system = _factorize(laplacian[recurrent][:, recurrent].multiply(is_bias) + gain_terms)
        unknowns = self._recurrent_system.solve(reward[recurrent])
        self.gain, self.bias = np.zeros(restart + 1), np.zeros(restart + 1)
        self.gain[recurrent], self.bias[recurrent] = unknowns[gain_columns], unknowns * is_bias

        self._exits = transitions[transient][:, recurrent]
        self._transient_system = _factorize(laplacian[transient][:, transient])
        is_unichain = len(self._references) == 1
        exit_gain = self._exits @ self.gain[recurrent]
        self.gain[transient] = unknowns[0] if is_unichain else self._transient_system.solve(exit_gain)
        excess_reward = (reward - duration * self.gain)[transient] + self._exits @ self.bias[recurrent]
        self.bias[transient] = self._transient_system.solve(excess_reward)

    def compute_occupancies(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of the gain from the restart state, as weights on the bias and on the gain.

        Returns:
            The long-run visits per step to each state, and the expected visits to each transient state. The
            latter are 0 if only one recurrent class is reachable, since the path to it then has no effect.
        """
        frequency, transient_visits = np.zeros(len(self.gain)), np.zeros(len(self.gain))
        start = np.append(np.zeros(len(self.gain) - 1), 1)
        visits = self._transient_system.solve(start[self._transient], trans="T")
        arrivals = start[self._recurrent] + self._exits.T @ visits
        absorption = np.bincount(self._references[self._classes], arrivals, len(self._classes))
        frequency[self._recurrent] = self._recurrent_system.solve(absorption, trans="T")
        if np.count_nonzero(absorption > _TIE_TOLERANCE) > 1:
            transient_visits[self._transient] = visits
        return frequency, transient_visits


def maximize_gain(table: TransitionTable, is_allowed: np.ndarray) -> np.ndarray:
    """Return the action of each state in a gain-optimal policy, by multichain policy iteration."""
    reward = table.compute_expectation(table.reward)
    actions = np.where(is_allowed, reward, -np.inf).argmax(axis=1)
    for _ in range(_MAX_POLICY_ITERATIONS):
        solution = AverageRewardSolution(table, np.eye(table.action_count)[actions])
        next_gain = table.compute_expectation(solution.gain[solution.successor])
        is_greedy = _select_maxima(next_gain, is_allowed, np.abs(reward).max())
        if select_actions(is_greedy, actions).all():
            q = reward + table.compute_expectation(solution.bias[solution.successor])
            is_greedy = _select_maxima(q, is_greedy, np.abs(q).max(axis=1, keepdims=True))
        if (is_kept := select_actions(is_greedy, actions)).all():
            return actions
        actions = np.where(is_kept, actions, is_greedy.argmax(axis=1))
    raise InputError(
        f"policy iteration did not converge in {_MAX_POLICY_ITERATIONS:,} iterations; pass gamma < 1"
    )


def _select_maxima(values: np.ndarray, is_candidate: np.ndarray, scale: Any) -> np.ndarray:
    """Return the mask of the candidates that tie for the maximum of their row, relative to `scale`."""
    values = np.where(is_candidate, values, -np.inf)
    return values >= values.max(axis=1, keepdims=True) - _TIE_TOLERANCE * scale


def _find_recurrent_classes(transitions: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the recurrent states, and the strongly connected component of each state."""
    from scipy.sparse.csgraph import connected_components

    _, labels = connected_components(transitions, connection="strong")
    origin, destination = (labels[states] for states in transitions.nonzero())
    return ~np.isin(labels, origin[origin != destination]), labels


def _factorize(matrix: Any) -> Any:
    from scipy.sparse import linalg

    try:
        return linalg.splu(matrix.tocsc())
    except RuntimeError:
        problem = "some states are left with a probability below the rounding error"
        raise InputError(f"cannot be computed, since {problem}; pass gamma < 1", "average_reward") from None
