"""The value and the occupancy of a sparse Markov reward process.

Nodes are the states, followed by auxiliary nodes that take no time. The last node draws a start state.
With D the discount of each node, the discounted value is the last entry of the solution of

    (I - D P) v = r.

For the average reward a termination leads to the last node, and D is just below 1. The column `duration` is
added to the last one, which removes the nearly singular direction. The last entry is then the average reward
from the start states, even of a periodic or reducible chain, and the others are the differential values.
"""

from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

_VANISHING_RATE = 1e-10  # 1 - D for the average reward. The bias is this times the mixing time.
_MAX_DIRECT_NODES = 500  # The LU factors of a larger random graph are dense.
_MAX_ITERATIONS, _TOLERANCE = 300, 1e-10
_MAX_REFACTORIZED_ENTRIES, _SWEEP_COUNT = 2_000_000, 50


class Edges(NamedTuple):
    """The transitions of a chain. The probabilities of a repeated edge add."""

    source: np.ndarray
    destination: np.ndarray
    probability: np.ndarray

    @staticmethod
    def concatenate(*parts: Edges) -> Edges:
        return Edges(*map(np.concatenate, zip(*parts, strict=True)))


class RewardChain:
    """Solves a Markov reward process.

    Args:
        edges: The transitions.
        duration: 1 for a state and 0 for an auxiliary node, of shape (node_count,).
        gamma: The discount factor, or 1 for the average reward.
        reference: The solved chain of the whole log, if this is the chain of some folds.
    """

    def __init__(
        self, edges: Edges, duration: np.ndarray, gamma: float, reference: RewardChain | None = None
    ) -> None:
        from scipy.sparse import csc_array

        node_count, nodes = len(duration), np.arange(len(duration))
        discount = np.where(duration, 1 - _VANISHING_RATE if gamma == 1 else gamma, 1)
        parts = [edges._replace(probability=-discount[edges.source] * edges.probability)]
        parts.append(Edges(nodes, nodes, np.ones(node_count)))
        if gamma == 1:
            parts.append(Edges(nodes, np.full(node_count, node_count - 1), duration))
        rows, columns, entries = Edges.concatenate(*parts)
        self._matrix = csc_array((entries, (rows, columns)), (node_count, node_count))
        self._is_iterative = node_count > _MAX_DIRECT_NODES
        self._is_costly = False
        if reference is not None and not reference._is_iterative:
            self._is_iterative, self._is_costly = False, reference._factors.nnz > _MAX_REFACTORIZED_ENTRIES

    def compute_values(self, reward: np.ndarray, reference_values: np.ndarray | None = None) -> np.ndarray:
        """Compute each node's value from the rewards. All arrays have shape (node_count,).

        If the reference's factors are too large to compute again, its values are updated by value iteration.
        That removes the local overfitting, which is what cross-fitted residuals must not have.
        """
        if reference_values is None or not self._is_costly:
            return self._solve(reward, "N")
        values = reference_values.copy()
        for _ in range(_SWEEP_COUNT):
            values += (reward - self._matrix @ values) / 2
        return values

    def compute_occupancy(self) -> np.ndarray:
        """Compute each node's discounted visits, or for the average reward its visits per step."""
        start = np.zeros(self._matrix.shape[0])
        start[-1] = 1
        return np.maximum(self._solve(start, "T"), 0)

    def _solve(self, right_side: np.ndarray, transpose: Literal["N", "T"]) -> np.ndarray:
        """Iterate if the chain mixes fast. One that does not has local transitions, and so sparse factors."""
        from scipy.sparse.linalg import bicgstab

        if not (scale := np.linalg.norm(right_side)):
            return right_side
        if self._is_iterative:
            matrix = self._matrix.T if transpose == "T" else self._matrix
            # A sparse initial residual makes BiCGSTAB break down.
            guess = np.random.default_rng(0).random(len(right_side)) / len(right_side)
            with np.errstate(all="ignore"):
                solution, _ = bicgstab(
                    matrix, right_side / scale, guess, rtol=_TOLERANCE, maxiter=_MAX_ITERATIONS
                )
                if np.linalg.norm(matrix @ solution - right_side / scale) < 100 * _TOLERANCE:
                    return scale * solution
            self._is_iterative = False
        return self._factors.solve(right_side, transpose)

    @cached_property
    def _factors(self) -> Any:
        from scipy.sparse.linalg import splu

        return splu(self._matrix, diag_pivot_thresh=0.01)  # Diagonal pivots keep the factors sparse.


def label_closed_classes(edges: Edges, node_count: int) -> np.ndarray:
    """Label each node with its communicating class if the chain never leaves that class, and else with -1."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    graph = csr_array((edges.probability, (edges.source, edges.destination)), (node_count, node_count))
    class_count, label = connected_components(graph, connection="strong")
    source, destination = label[edges.source], label[edges.destination]
    is_open = np.bincount(source[source != destination], minlength=class_count) > 0
    return np.where(is_open[label], -1, label)
