"""The probability of termination, which must be accurate where it is small: it applies at every step."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ope.nuisance.regression import is_significant_gain, solve_ridge

type Hazard = Callable[[np.ndarray], np.ndarray]

_MIN_CLASS_ROWS = 10  # With fewer there is no validation set.
_WEAK_PENALTY = 1e-3
_MAX_ITERATIONS, _TOLERANCE = 30, 1e-3
_MAX_PRODUCT_COLUMNS = 6


def fit_hazard(features: np.ndarray, terminated: np.ndarray, next_columns: slice) -> Hazard:
    """Fit models of increasing flexibility, and take one that reduces the validation loss significantly.

    They are probit regressions and boosted trees. A threshold on a noisy next state has a probit hazard,
    which falls much faster than a logistic one. `next_columns` of `features` describe that state.
    """
    candidates: list[Callable[[np.ndarray, np.ndarray], Hazard]] = [
        partial(_fit_probit, lambda values: values, 1.0),
        partial(_fit_probit, lambda values: _expand_quadratic(values[:, next_columns]), _WEAK_PENALTY),
        partial(_fit_probit, lambda values: np.hstack((values, np.square(values))), 1.0),
        _fit_trees,
    ]
    best, best_loss = candidates[0], None
    if min(terminated.sum(), (~terminated).sum()) >= _MIN_CLASS_ROWS:
        held_out = np.where(terminated, np.cumsum(terminated), np.cumsum(~terminated)) % 3 == 0
        for fit in candidates:
            probability = fit(features[~held_out], terminated[~held_out])(features[held_out])
            loss = -np.log(np.abs(~terminated[held_out] - probability) + 1 / len(features))
            if best_loss is None or is_significant_gain(best_loss - loss):
                best, best_loss = fit, loss
    return best(features, terminated)


def _expand_quadratic(values: np.ndarray) -> np.ndarray:
    """Append the squares, and the products too if there are few."""
    if values.shape[1] > _MAX_PRODUCT_COLUMNS:
        return np.hstack((values, np.square(values)))
    first, second = np.triu_indices(values.shape[1])
    return np.hstack((values, values[:, first] * values[:, second]))


def _fit_probit(
    expand: Callable[[np.ndarray], np.ndarray], penalty: float, features: np.ndarray, terminated: np.ndarray
) -> Hazard:
    """Maximize the penalized likelihood by Newton's method. The intercept is all but unpenalized."""
    from scipy.special import log_ndtr, ndtr

    signed = np.column_stack((np.ones(len(features)), expand(features))) * (2 * terminated[:, None] - 1)
    penalties, weights = np.append(1e-6, np.full(signed.shape[1] - 1, penalty)), np.zeros(signed.shape[1])
    for _ in range(_MAX_ITERATIONS):
        margin = signed @ weights
        slope = np.exp(-np.square(margin) / 2 - log_ndtr(margin)) / np.sqrt(2 * np.pi)
        gradient = slope @ signed - penalties * weights
        step = solve_ridge(signed.T * (slope * (slope + margin)) @ signed, gradient, penalties)
        weights += step
        if step @ gradient < _TOLERANCE:
            break
    return lambda values: ndtr(weights[0] + expand(values) @ weights[1:])


def _fit_trees(features: np.ndarray, terminated: np.ndarray) -> Hazard:
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees = HistGradientBoostingClassifier(
        max_iter=30,
        learning_rate=0.35,
        max_leaf_nodes=12,
        min_samples_leaf=5,
        l2_regularization=1,
        early_stopping=False,
        random_state=0,
    ).fit(features, terminated)
    return lambda values: trees.predict_proba(values)[:, 1]
