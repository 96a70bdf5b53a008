"""The default encoder of wide observations, such as images. It is fitted without the rewards."""

from functools import partial

import numpy as np

from ope.features import chunks
from ope.nuisance.encoding import sample_rows
from ope.nuisance.inputs import compute_principal_axes, resolve_features
from ope.task import Task

_HIDDEN_UNITS = 400
_BIAS_DEVIATION = 0.7  # Relative to the deviation of a unit's input.
_MAX_SAMPLE_ROWS, _MAX_CELLS = 3000, 2_000_000


def embed_observations(task: Task, max_components: int) -> np.ndarray:
    """Compute the leading principal components of the observations together with a random ReLU layer of them.

    The layer lets a linear model express interactions, as between two objects in a frame. The task's
    `features` replace the observations if there are any.

    Returns:
        A float32 array of shape (row_count, components), whose variances sum to 1 and descend.
    """

    def read_inputs(rows: np.ndarray) -> np.ndarray:
        batches = chunks(len(rows), 1 + _MAX_CELLS // task.log.schema.count_values(task.observation))
        return np.concatenate([encode(task.observation[rows[batch]]) for batch in batches])

    encode = resolve_features(task) if task.features else partial(task.vectorize, dtype=np.float32)
    batch_size = 1 + _MAX_CELLS // (read_inputs(np.arange(1)).size + _HIDDEN_UNITS)
    sample = read_inputs(sample_rows(task, min(_MAX_SAMPLE_ROWS, 2 * batch_size)))
    deviation = 4 * sample.std(axis=0)
    # A frame's pixels keep their relative scale, or a rarely lit one would count as much as any other.
    for columns in () if task.features else task.vectorize.images:
        deviation[columns] = np.ptp(sample[:, columns])
    varies = np.ptp(sample, axis=0) > 0
    mean, scale = sample.mean(axis=0)[varies], deviation[varies]
    scale *= _compute_norm((sample[:, varies] - mean) / scale)
    rng = np.random.default_rng([task.seed, 3])
    weights = rng.standard_normal((len(mean), _HIDDEN_UNITS), np.float32)
    biases = _BIAS_DEVIATION * rng.standard_normal(_HIDDEN_UNITS, np.float32)

    def expand_inputs(inputs: np.ndarray) -> np.ndarray:
        inputs = (inputs[:, varies] - mean) / scale
        # Rectified units of variance 1 have a variance near 1/3, so both blocks have a total near 1.
        return np.hstack((inputs, np.maximum(inputs @ weights + biases, 0) * (3 / _HIDDEN_UNITS) ** 0.5))

    center = (expanded := expand_inputs(sample)).mean(axis=0)
    axes = compute_principal_axes(expanded - center, max_components)[1]
    axes = axes / _compute_norm((expanded - center) @ axes)
    embedding = np.empty((len(task.reward), axes.shape[1]), dtype=np.float32)
    for rows in chunks(len(embedding), batch_size):
        embedding[rows] = (expand_inputs(read_inputs(np.arange(rows.start, rows.stop))) - center) @ axes
    return embedding * varies.any()


def _compute_norm(centered: np.ndarray) -> float:
    """Compute the square root of the columns' total variance, or 1 if they are constant."""
    return float(np.sqrt(np.square(centered).sum() / len(centered))) or 1.0
