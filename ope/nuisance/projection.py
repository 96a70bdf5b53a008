"""The marginal ratio that is linear in given features."""

import numpy as np

from ope.nuisance.regression import solve_ridge


def compute_marginal_ratio(
    features: np.ndarray, gram: np.ndarray, target_total: np.ndarray, penalty: np.ndarray | float = 0.0
) -> np.ndarray:
    """Compute `features @ gram^-1 @ target_total`.

    Without a penalty, this is the linear weighting under which the logged features sum to `target_total`.

    Args:
        features: Shape (row_count, feature_count). For one-hot features, the index of each row's nonzero
            feature, of shape (row_count,).
        gram: The log's sum of outer products of the features, of shape (feature_count, feature_count).
            For one-hot features its diagonal, of shape (feature_count,).
        target_total: The target policy's discounted sum of the features, of shape (feature_count,).
        penalty: The ridge penalty, added to the diagonal of `gram`.

    Returns:
        The ratio of each row, of shape (row_count,).
    """
    if gram.ndim == 1:
        return (target_total / np.where(gram > 0, gram + penalty, 1)).take(features)
    return features @ solve_ridge(gram, target_total, penalty)
