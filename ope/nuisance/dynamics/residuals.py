"""Residuals that are resampled from similar logged steps, so that their size and shape follow the state."""

import numpy as np

from ope.nuisance.encoding import Scaler

_MIN_GROUP_ROWS, _MAX_COLUMNS = 20, 64


class ResidualSampler:
    """Samples residuals given a context, which is a step's inputs and its predicted outcome.

    A tree groups the steps whose residuals have similar signs and magnitudes. Each group is centered, since
    its mean would memorize noise.
    """

    def __init__(self, context: np.ndarray, residual: np.ndarray, rng: np.random.Generator) -> None:
        from sklearn.tree import ExtraTreeRegressor

        self._scaler, self._projection = Scaler(context), None
        if context.shape[1] > _MAX_COLUMNS:  # A random projection approximately preserves distances.
            self._projection = rng.standard_normal((context.shape[1], _MAX_COLUMNS), np.float32)
        columns = rng.permutation(residual.shape[1])[: _MAX_COLUMNS // 2]
        scaled = Scaler(residual).transform(residual)[:, columns]
        tree = ExtraTreeRegressor(min_samples_leaf=_MIN_GROUP_ROWS, random_state=int(rng.integers(2**31)))
        signs_and_sizes = np.hstack((scaled, np.log(np.abs(scaled) + 0.1)))
        self._tree = tree.fit(self._project_context(context), signs_and_sizes).tree_
        group = self.find_groups(context)
        self._order = np.argsort(group, kind="stable")
        self._sizes = np.bincount(group, minlength=self._tree.node_count)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._residuals = (residual - self.average_by_group(residual)[group])[self._order]

    def find_groups(self, context: np.ndarray) -> np.ndarray:
        """Return the group index of each row."""
        return self._tree.apply(self._project_context(context))

    def average_by_group(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, which has a row for each fitted residual, over each group."""
        totals = np.add.reduceat(values[self._order], self._starts.clip(0, len(values) - 1))
        return totals / np.maximum(self._sizes, 1)[:, None]

    def sample(self, group: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Select a residual vector from each `group`, by the row's `uniform` number in [0, 1)."""
        return self._residuals[self._starts[group] + (uniform * self._sizes[group]).astype(np.intp)]

    def _project_context(self, context: np.ndarray) -> np.ndarray:
        context = self._scaler.transform(context)
        return context if self._projection is None else context @ self._projection
