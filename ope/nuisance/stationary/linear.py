"""The stationary linear model: least-squares temporal differences (LSTD), with the ratio that it implies.

With features f of a state and action, f' their mean under the policy at the next state, and f0 at the start,

    A = sum f (f - gamma f')^T,    Q = f^T A^-1 sum f r,    weight = f^T A^-T f0.

The error of the value is the product of the errors of Q and of the weight (Uehara, Huang and Jiang 2020). For
the average reward, f' = f0 after a termination, and (sum f) f0^T is added to A, as in `chain`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ope._base.batches import call_in_batches
from ope.data.folds import FOLD_COUNT
from ope.data.transitions import TERMINAL, UNKNOWN
from ope.features import RandomFourier, chunks
from ope.nuisance.inputs import compute_principal_axes, require_few_actions, resolve_features
from ope.nuisance.stationary.fit import Solution, StationaryFit, select_complete_rows
from ope.task import Task

_MAX_PARAMETERS, _MAX_COMPONENTS, _ROWS_PER_PARAMETER = 240, 80, 100
_MAX_QUADRATIC_INPUTS = 8
_KERNEL_GAMMAS, _FEATURES_PER_KERNEL = (4.0, 1.0, 0.5, 0.25), 40
_SAMPLE_ROWS, _CHUNK_ROWS = 4000, 1024
_PENALTY = 0.01  # In rows, as the features have unit variance.


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearFit(StationaryFit):
    """A stationary linear model.

    Attributes:
        coarse_value: The value with the first half of the features.
        input_count: The number of numeric inputs of the features that vary.
    """

    coarse_value: float
    input_count: int


def fit_stationary_lstd(task: Task, fold: np.ndarray, *, is_behavior: bool) -> LinearFit:
    """Fit the model of the target, or that of the behavior policy, whose features ignore the action.

    Args:
        task: A continuing task.
        fold: Each row's cross-fitting fold.
        is_behavior: Whether the policy is the behavior policy.
    """
    design, gamma = _Design(task, is_behavior), task.gamma
    next_row = task.transitions.get_next_rows()
    is_complete = select_complete_rows(task, (next_row == UNKNOWN) | (next_row >= design.state_row_count))
    start = sum(design.compute_expected(rows).sum(axis=0) for rows in _split_rows(task.episodes.first))
    start = np.asarray(start) / len(task.episodes)
    restart = start * (gamma == 1)

    def compute_next_features(rows: np.ndarray) -> np.ndarray:
        following = design.compute_expected(np.where(is_complete[rows], next_row[rows], rows))
        following[next_row[rows] == TERMINAL] = restart
        return following

    fold_rows = [np.flatnonzero(fold == index) for index in range(FOLD_COUNT)]
    matrices, totals = np.zeros((FOLD_COUNT, len(start), len(start))), np.zeros((FOLD_COUNT, len(start)))
    for index, all_rows in enumerate(fold_rows):
        for rows in _split_rows(all_rows[is_complete[all_rows]]):
            features = design.compute_logged(rows)
            matrices[index] += features.T @ (features - gamma * compute_next_features(rows) + restart)
            totals[index] += task.reward[rows] @ features
    matrix, total = matrices.sum(axis=0) + np.diag(design.penalty), totals.sum(axis=0)
    coefficients, weight_coefficients = _solve_system(matrix, total), _solve_system(matrix.T, start)

    solutions, weight, held_out_value = np.empty((3, 2, len(fold))), np.empty(len(fold)), 0.0
    for index, all_rows in enumerate(fold_rows):
        both = np.array((coefficients, _solve_system(matrix - matrices[index], total - totals[index])))
        held_out_value += float(both[1] @ start) * len(all_rows) / len(fold)
        for rows in _split_rows(all_rows):
            features = design.compute_logged(rows)
            q, next_value = both @ features.T, both @ compute_next_features(rows).T
            residual = task.reward[rows] - (both @ restart)[:, None] + gamma * next_value - q
            solutions[:, :, rows] = q, both @ design.compute_expected(rows).T, residual * is_complete[rows]
            weight[rows] = features @ weight_coefficients * is_complete[rows]

    coarse = slice(design.coarse_count)
    return LinearFit(
        in_sample=Solution(float(start @ coefficients), *solutions[:, 0]),
        held_out=Solution(held_out_value, *solutions[:, 1]),
        weight=weight,
        total_weight=float(weight.sum()),
        start_weight=float(weight[next_row == TERMINAL].sum()) if gamma == 1 else 1.0,
        pair=np.zeros(len(fold), dtype=np.intp),
        coarse_value=float(start[coarse] @ _solve_system(matrix[coarse, coarse], total[coarse])),
        input_count=design.input_count,
    )


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[chunk] for chunk in chunks(len(rows), _CHUNK_ROWS)]


def _solve_system(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right_side)
    except np.linalg.LinAlgError:  # A fold has all the rows, or an action has none.
        return np.linalg.lstsq(matrix, right_side)[0]


class _Design:
    """The features of the rows, and then of the final observations at which the policy is known.

    Discrete actions each have a copy of the observation's basis. Continuous actions are inputs of the basis.
    """

    def __init__(self, task: Task, is_behavior: bool) -> None:
        observation, row_count = task.observation, len(task.reward)
        final = task.transitions.final_observation
        if has_final := bool(len(final)) and (is_behavior or task.policy is not None):
            observation = np.concatenate((observation, final))
        self.state_row_count = len(observation)
        self._action, self._probability = np.zeros(row_count, np.intp), np.ones((len(observation), 1))
        logged_actions = np.empty((len(observation), 0))
        target_actions, draw_weights = logged_actions[:, None], self._probability
        if not is_behavior:
            require_few_actions(task)
            parts = [task.target_actions, *([task.get_target_actions(final)] if has_final else [])]
            actions, weights = map(np.concatenate, zip(*parts, strict=True))
            if task.log.continuous:
                logged_actions, target_actions, draw_weights = task.action, actions, weights
            else:
                self._action, self._probability = task.action, weights

        action_count = self._probability.shape[1]
        parameter_count = min(_MAX_PARAMETERS, row_count // _ROWS_PER_PARAMETER)
        size = int(np.clip(parameter_count // action_count, 4, _MAX_COMPONENTS))
        sample = task.shuffled_rows[:: 1 + row_count // _SAMPLE_ROWS]
        basis = _Basis(task, observation[sample], logged_actions[sample], size)
        self._logged = self._expected = call_in_batches(
            basis, observation[: len(logged_actions)], logged_actions
        )
        if target_actions.size:
            draws = zip(target_actions.swapaxes(0, 1), draw_weights.T[:, :, None], strict=True)
            terms = (weight * call_in_batches(basis, observation, draw) for draw, weight in draws)
            self._expected = np.asarray(sum(terms))
        size, self.input_count = self._logged.shape[1], basis.input_count
        self.coarse_count = (size + 1) // 2 * action_count
        self.penalty = np.repeat(_PENALTY * (np.arange(size) > 0), action_count)

    def compute_logged(self, rows: np.ndarray) -> np.ndarray:
        return _multiply_outer(
            self._logged[rows], self._action[rows, None] == range(self._probability.shape[1])
        )

    def compute_expected(self, rows: np.ndarray) -> np.ndarray:
        return _multiply_outer(self._expected[rows], self._probability[rows])


def _multiply_outer(basis: np.ndarray, probability: np.ndarray) -> np.ndarray:
    return (basis[:, :, None] * probability[:, None, :].astype(np.float64)).reshape(len(basis), -1)


class _Basis:
    """At most `size` orthonormal functions of an observation and a continuous action, smoothest first.

    They are a constant, and the principal components of each of these groups beyond the earlier ones: the
    inputs, which are the user's `features` if there are any; their products; and random Fourier features.
    """

    def __init__(self, task: Task, observations: np.ndarray, actions: np.ndarray, size: int) -> None:
        self._encode = task.vectorize if task.features is None else resolve_features(task)
        inputs = np.hstack((self._encode(observations), actions), dtype=np.float64)
        self._is_varying = np.ptp(inputs, axis=0) > 0
        inputs, self.input_count = inputs[:, self._is_varying], int(self._is_varying.sum())
        self._mean, self._scale = inputs.mean(axis=0), inputs.std(axis=0)
        self._fourier = None
        if 0 < self.input_count < size:
            gammas = [gamma / self.input_count for gamma in _KERNEL_GAMMAS]
            self._fourier = RandomFourier(self._mean, self._scale, gammas, _FEATURES_PER_KERNEL, task.seed)
        self._projections: list[tuple[np.ndarray, np.ndarray]] = []
        basis = np.ones((len(inputs), 1))
        for group in self._compute_groups(inputs):
            if basis.shape[1] >= size or not group.size:
                break
            overlap = basis.T @ group / len(group)
            variances, axes = compute_principal_axes(group - basis @ overlap, size - basis.shape[1])
            is_kept = variances > 1e-5 * np.mean(group**2)
            projection = axes[:, is_kept] / np.sqrt(variances[is_kept])
            self._projections.append((projection, overlap @ projection))
            basis = np.hstack((basis, (group - basis @ overlap) @ projection))

    def __call__(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.hstack((self._encode(observations), actions), dtype=np.float64)[:, self._is_varying]
        basis = np.ones((len(inputs), 1))
        for (projection, overlap), group in zip(
            self._projections, self._compute_groups(inputs), strict=False
        ):
            basis = np.hstack((basis, group @ projection.astype(group.dtype) - basis @ overlap))
        return basis

    def _compute_groups(self, inputs: np.ndarray) -> Iterator[np.ndarray]:
        yield (standardized := (inputs - self._mean) / self._scale)
        if self.input_count <= _MAX_QUADRATIC_INPUTS:
            first, second = np.triu_indices(self.input_count)
            yield standardized[:, first] * standardized[:, second]
        if self._fourier is not None:
            yield self._fourier(inputs)
