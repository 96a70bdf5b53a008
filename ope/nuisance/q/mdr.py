"""The Q-model of the more robust doubly robust estimator (Farajtabar, Chow and Ghavamzadeh 2018).

It is the per-action linear q that minimizes the variance of DR. DR is SIS minus a control variate that is
linear in the parameters of q, so they are the coefficients of a ridge regression of the episodes' SIS terms.
"""

from dataclasses import replace

import numpy as np

from ope.data.folds import FOLD_COUNT
from ope.features import chunks
from ope.nuisance.inputs import fit_principal_components, resolve_features
from ope.nuisance.regression import RidgePath, solve_ridge
from ope.nuisance.values import QValues
from ope.task import Task, cache_per_task

_MAX_PARAMETERS, _MAX_COMPONENTS = 1_000, 64
_CELLS_PER_ROW = 4  # Large logs get fewer parameters, so that memory is linear in the rows.
_ROWS_PER_CHUNK = 1024
_PENALTIES = 10.0 ** np.arange(-7, 1.1, 0.5)  # Relative to the mean eigenvalue.
_INTERCEPT_SCALE = 100.0  # Makes the penalty on the shared intercept negligible.


@cache_per_task
def fit_mdr_q(task: Task) -> QValues:
    """Cross-fit the coefficients, with one penalty that is selected by leave-one-out error."""
    controls = LinearControls(task)
    design, sis = controls.design, controls.sis_terms
    fold_designs = [design[task.fold == fold] for fold in range(FOLD_COUNT)]
    grams = [fold_design.T @ fold_design for fold_design in fold_designs]
    gram, moments, total = np.sum(grams, axis=0), design.T @ sis, design.sum(axis=0)
    coefficients, dr_terms = np.zeros((FOLD_COUNT, len(total))), sis.copy()
    if not (np.isfinite(gram).all() and np.isfinite(sis @ sis)):  # DR then overflows for every q.
        return controls.predict_values(coefficients)
    penalty, in_sample_variance = _select_penalty(design, gram, sis - sis.mean())
    for fold, fold_design in enumerate(fold_designs):
        if (held_out := task.fold == fold).any() and (size := (~held_out).sum()):
            mean = (total - fold_design.sum(axis=0)) / size
            centered_gram = gram - grams[fold] - size * np.outer(mean, mean)
            centered_moments = moments - fold_design.T @ sis[held_out] - mean * sis[~held_out].sum()
            coefficients[fold] = solve_ridge(centered_gram, centered_moments, penalty)
            dr_terms[held_out] -= fold_design @ coefficients[fold]
    # The variance due to the coefficients is half the difference between held-out and in-sample variance.
    # It counts twice, because each fold is both corrected by the others and used to correct them.
    inflation = float(np.sqrt(np.fmax(1, 1.5 - 0.5 * np.divide(in_sample_variance, dr_terms.var()))))
    return replace(controls.predict_values(coefficients), inflation=inflation)


class LinearControls:
    """The control variates of a q that is linear, for each action, in the features, states or observations.

    Attributes:
        design: The derivative of each episode's control variate, of shape (episode_count, parameter_count).
            The parameters are a shared intercept, an intercept for each action, and the slopes by action.
        sis_terms: Each episode's term of SIS.
    """

    def __init__(self, task: Task) -> None:
        self._task, episodes, episode_count = task, task.episodes, len(task.episodes)
        weight = np.exp(task.compute_log_weights()[0])
        previous_weight = episodes.get_previous(weight, task.apply_sampling_weights(np.ones(episode_count)))
        discount = (task.gamma ** np.arange(episodes.max_length)).take(episodes.step)
        gradient = task.target_prob * -(discount * previous_weight)[:, None]  # With respect to q(x_t, a).
        gradient.ravel()[np.arange(len(gradient)) * task.n_actions + task.action] += discount * weight
        self.sis_terms, intercepts = episodes.sum(discount * weight * task.reward), episodes.sum(gradient)
        columns = [_INTERCEPT_SCALE * intercepts.sum(axis=1, keepdims=True), intercepts]
        max_cells = max(6_000_000, _CELLS_PER_ROW * len(gradient))
        width = min(_MAX_PARAMETERS, max_cells // episode_count) // task.n_actions
        self._basis: _StateBasis | _ComponentBasis | None = None
        if task.log.has_observations and width:
            is_tabular = task.features is None and task.has_discrete_states
            self._basis = _StateBasis(task, width) if is_tabular else _ComponentBasis(task, width)
            columns.append(self._basis.sum_by_episode(gradient).reshape(episode_count, -1))
        self.design = np.hstack(columns)

    def predict_values(self, coefficients: np.ndarray) -> QValues:
        """Evaluate each row with its fold's `coefficients`, of shape (fold_count, parameter_count)."""
        task, row_fold = self._task, self._task.episodes.repeat_per_step(self._task.fold)
        shared, intercepts, slopes = np.split(coefficients, (1, 1 + task.n_actions), axis=1)
        values = (_INTERCEPT_SCALE * shared + intercepts).take(row_fold, axis=0)
        if self._basis:
            values += self._basis.predict(slopes.reshape(FOLD_COUNT, task.n_actions, -1), row_fold)
        return QValues.from_action_values(task, values, "mdr")


class _StateBasis:
    """Indicators of the `width` most visited states."""

    def __init__(self, task: Task, width: int) -> None:
        state, _, state_count = task.states
        self._episodes, self._width = task.episodes, min(width, state_count)
        rank = np.argsort(np.argsort(-np.bincount(state, minlength=state_count), kind="stable"))
        self._column = np.minimum(rank, self._width).take(state)  # The other states share an extra column.

    def sum_by_episode(self, gradient: np.ndarray) -> np.ndarray:
        count, size = len(self._episodes), self._width + 1
        cell = self._episodes.repeat_per_step(np.arange(count) * size) + self._column
        totals = (np.bincount(cell, column, count * size).reshape(count, -1) for column in gradient.T)
        return np.hstack([total[:, :-1] for total in totals])

    def predict(self, slopes: np.ndarray, row_fold: np.ndarray) -> np.ndarray:
        table = np.pad(slopes, ((0, 0), (0, 0), (0, 1))).transpose(0, 2, 1).reshape(-1, slopes.shape[1])
        return table.take(row_fold * (self._width + 1) + self._column, axis=0)


class _ComponentBasis:
    """The leading principal components of the features, or else of the observations."""

    def __init__(self, task: Task, width: int) -> None:
        self._task, self._features = task, task.vectorize if task.features is None else resolve_features(task)
        width = min(width, _MAX_COMPONENTS)
        self._mean, self._axes = fit_principal_components(task, self._features, width, whiten=False)

    def sum_by_episode(self, gradient: np.ndarray) -> np.ndarray:
        from scipy.sparse import csc_array

        task, action_count = self._task, gradient.shape[1]
        episode = task.episodes.repeat_per_step(np.arange(len(task.episodes)))
        design = -np.outer(task.episodes.sum(gradient).ravel(), self._mean @ self._axes)
        for rows in chunks(len(gradient), _ROWS_PER_CHUNK):
            values, first = self._features(task.observation[rows]), episode[rows.start]
            cell = ((episode[rows] - first)[:, None] * action_count + np.arange(action_count)).ravel()
            offsets = np.arange(len(values) + 1) * action_count
            summation = csc_array((gradient[rows].ravel().astype(values.dtype), cell, offsets))
            design[first * action_count :][: summation.shape[0]] += summation @ values @ self._axes
        return design

    def predict(self, slopes: np.ndarray, row_fold: np.ndarray) -> np.ndarray:
        values = np.empty((len(row_fold), slopes.shape[1]))
        for fold, weights in enumerate((self._axes @ slopes.mT).astype(self._axes.dtype)):
            fold_rows = np.flatnonzero(row_fold == fold)
            for rows in (fold_rows[chunk] for chunk in chunks(len(fold_rows))):
                values[rows] = self._features(self._task.observation[rows]) @ weights
            values[fold_rows] -= self._mean @ weights
        return values


def _select_penalty(design: np.ndarray, gram: np.ndarray, outcome: np.ndarray) -> tuple[float, float]:
    """Return the best penalty for a centered outcome by leave-one-out error, and its residual variance."""
    mean = design.mean(axis=0)
    path, centered = RidgePath(gram - len(design) * np.outer(mean, mean)), design - mean
    penalties = _PENALTIES * (path.eigenvalues[:-1].mean() + 1e-6 * path.eigenvalues[-1] or 1)
    residuals = outcome[:, None] - centered @ path.solve(centered.T @ outcome[:, None], penalties)[:, :, 0].T
    errors = np.square(residuals / (1 - path.compute_leverage(centered, penalties))).sum(axis=0)
    best = np.argmin(np.nan_to_num(errors, nan=np.inf))
    return float(penalties[best]), float(residuals[:, best].var())
