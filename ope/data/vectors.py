"""Encode coded observations as the float vectors that models take."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from ope.data.episodes import find_distinct
from ope.data.parts import is_image_shape
from ope.features import chunks

type Tables = Mapping[int, np.ndarray]  # By column index.

_MAX_LEVELS, _MAX_INDICATORS = 200, 512  # That a model gets of one categorical column, and of all of them.
_MAX_FRAME_SIZE = 2048  # A larger frame is average-pooled to at most this many numbers.
_MAX_CHANNELS = 16  # Shorter axes hold channels or stacked frames, and are not pooled.
_CELLS_PER_BATCH = 1 << 21


class ObservationEncoder:
    """Encodes coded observations as float vectors, a categorical column by indicators of its frequent levels.

    Args:
        observation: Coded observations of shape (row_count, ...), from which the levels are taken.
        categorical: The indices of the categorical columns.
        frames: By column index, the frames that an image part's codes stand for. They are flattened.

    Attributes:
        width: The length of a vector.
        images: Each image's slice of the vector.
    """

    def __init__(
        self, observation: np.ndarray, categorical: Sequence[int], frames: Tables | None = None
    ) -> None:
        self._levels: dict[int, np.ndarray] = {}
        for index in categorical:
            levels, code = find_distinct(observation.reshape(len(observation), -1)[:, index])
            level_count = min(_MAX_LEVELS, max(_MAX_INDICATORS // len(categorical), 2))
            frequent = np.argsort(-np.bincount(code), kind="stable")[:level_count]
            self._levels[index] = np.array(levels, dtype=observation.dtype)[np.sort(frequent)]
        self._frames = {index: table for index, table in (frames or {}).items() if index not in categorical}
        self._is_image = is_image_shape(observation.shape[1:]) and not categorical
        widths = np.ones(self._flatten(observation[:1]).size, dtype=np.int64)
        widths[list(self._levels)] = list(map(len, self._levels.values()))
        widths[list(self._frames)] = [pool_frames(table[:1]).size for table in self._frames.values()]
        offsets = [0, *np.cumsum(widths).tolist()]
        self.width: int = offsets[-1]
        self.images = [slice(None)] if self._is_image else [slice(*offsets[i : i + 2]) for i in self._frames]

    def __call__(self, observation: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
        return encode_columns(self._flatten(observation), self._levels, self._frames, dtype)

    def compose(self, function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """Make a function of vectors accept observations, without holding all their vectors at once."""

        def call_on_vectors(observation: np.ndarray) -> np.ndarray:
            batches = chunks(len(observation) or 1, 1 + _CELLS_PER_BATCH // self.width)
            outputs = [function(self(observation[rows])) for rows in batches]
            return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

        return call_on_vectors

    def _flatten(self, observation: np.ndarray) -> np.ndarray:
        if self._is_image:
            return pool_frames(observation)
        return observation.reshape(len(observation), math.prod(observation.shape[1:]))


def encode_columns(table: np.ndarray, levels: Tables, frames: Tables, dtype: Any) -> np.ndarray:
    """Replace the columns in `levels` by indicators, and those in `frames` by the flattened frames."""
    if not (levels or frames):
        return table.astype(dtype, copy=False)
    blocks = list(table.T[:, :, None])
    for index, values in levels.items():
        blocks[index] = blocks[index] == values
    for index, values in frames.items():
        blocks[index] = pool_frames(values, table[:, index].astype(np.intp))
    return np.hstack(blocks, dtype=dtype)


def pool_frames(frames: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Flatten `frames`, or those at `rows`. Large ones are first averaged over equal blocks of pixels."""
    shape, rows = frames.shape[1:], np.arange(len(frames)) if rows is None else rows
    if math.prod(shape) <= _MAX_FRAME_SIZE:
        return frames[rows].reshape(len(rows), math.prod(shape))
    for stride in count(2):
        strides = [min(stride, size) if size > _MAX_CHANNELS else 1 for size in shape]
        sizes = [size // step for size, step in zip(shape, strides, strict=True)]
        if math.prod(sizes) <= _MAX_FRAME_SIZE or stride >= max(shape):
            break
    pooled = np.empty((len(rows), math.prod(sizes)), dtype=np.float32)
    for batch in chunks(len(rows), 1 + _CELLS_PER_BATCH // math.prod(shape)):
        block = frames[rows[batch]]
        for axis, size in enumerate(sizes, 1):
            if size < block.shape[axis]:
                starts = np.arange(size) * block.shape[axis] // size
                lengths = np.diff(starts, append=block.shape[axis]).reshape(-1, *[1] * (len(shape) - axis))
                block = np.add.reduceat(block, starts, axis, np.float32) / lengths.astype(np.float32)
        pooled[batch] = block.reshape(len(block), -1)
    return pooled
