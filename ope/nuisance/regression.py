"""The regression solvers that the nuisance models share."""

import numpy as np

_MIN_GAIN_Z = 2.0


def solve_ridge(gram: np.ndarray, moments: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
    """Solve `(gram + diag(penalty)) coefficients = moments`. Leading axes are broadcast.

    Args:
        gram: X'X, of shape (..., feature_count, feature_count).
        moments: X'y, of shape (feature_count,) or (..., feature_count, output_count).
        penalty: A scalar, or a penalty for each coefficient, of shape (..., feature_count).

    Returns:
        The coefficients, in the shape of `moments`.
    """
    return np.linalg.solve(gram + np.atleast_1d(penalty)[..., None] * np.eye(gram.shape[-1]), moments)


def is_significant_gain(gain: np.ndarray) -> bool:
    """Test whether the mean of the validation rows' reductions in loss is positive."""
    return bool(gain.mean() * np.sqrt(len(gain)) > _MIN_GAIN_Z * gain.std())


class RidgePath:
    """Ridge regression for many scalar penalties, from one eigendecomposition of X'X.

    Attributes:
        eigenvalues: Nonnegative and ascending, of shape (feature_count,).
        eigenvectors: In columns, of shape (feature_count, feature_count).
    """

    def __init__(self, gram: np.ndarray) -> None:
        eigenvalues, self.eigenvectors = np.linalg.eigh(gram)
        self.eigenvalues = eigenvalues.clip(0)

    def solve(self, moments: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Map X'y, of shape (feature_count, output_count), to coefficients of that shape for each penalty."""
        denominators = self.eigenvalues + penalties[:, None]
        return self.eigenvectors @ (self.eigenvectors.T @ moments / denominators[:, :, None])

    def compute_leverage(self, design: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Compute x' (X'X + penalty I)^-1 x in the precision of `design`, as (row_count, penalty_count)."""
        rotated = design @ self.eigenvectors.astype(design.dtype, copy=False)
        return np.square(rotated, out=rotated) @ (1 / (self.eigenvalues[:, None] + penalties))
