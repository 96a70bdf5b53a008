"""Observations in named parts, as on a Dict space, and their coding as one numeric array.

A numeric part takes a column per value. Text and images are dictionary-encoded: their columns hold indices
into a table of distinct values, so that a float part beside an image does not widen the frames' dtype.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError
from ope._base.trees import Path, iterate_leaves, unpack_fields
from ope.data.episodes import build_value_table
from ope.data.transitions import fill_terminal_observations

_MAX_MATRIX_SIZE = 64  # A larger observation with two axes is an image.
_MAX_EXACT_INTEGER = 2**53  # In float64.


@dataclass(frozen=True, eq=False)
class Part:
    """One array of an observation in parts.

    Attributes:
        path: The dict keys and tuple indices that lead to it.
        shape: The shape of one row.
        dtype: Its dtype, which is object for text.
        start: Its first column in the coded observation.
        table: If it is dictionary-encoded, its distinct frames, strings or integers; otherwise None.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    table: np.ndarray | None

    @property
    def name(self) -> str:
        return format_path(self.path)

    @property
    def is_image(self) -> bool:
        return self.table is not None and self.table.ndim > 1

    @property
    def columns(self) -> range:
        return range(self.start, self.start + (1 if self.is_image else math.prod(self.shape)))

    @property
    def column_names(self) -> list[str]:
        is_single = self.is_image or not self.shape
        return [self.name] if is_single else [f"{self.name}_{index}" for index in range(len(self.columns))]

    def decode(self, coded: np.ndarray) -> np.ndarray:
        """Return this part of `coded`, (row_count, columns), as a new array of shape (row_count, *shape)."""
        block = coded[:, self.columns.start : self.columns.stop]
        if self.table is not None:
            return self.table.take(block.astype(np.intp), axis=0).reshape(len(coded), *self.shape)
        if block.dtype.kind == "f" and self.dtype.kind != "f":  # A dynamics model predicts fractions.
            block = np.rint(block)
        return block.astype(self.dtype, order="C").reshape(len(coded), *self.shape)


def format_path(path: Path) -> str:
    return ".".join(map(str, path))


def is_image_shape(shape: Sequence[int]) -> bool:
    """Return whether numbers of this shape are an image, as opposed to a vector or a small matrix."""
    return len(shape) > 2 or (len(shape) == 2 and math.prod(shape) > _MAX_MATRIX_SIZE)


def has_parts(observation: Any, row_count: int) -> bool:
    """Return whether `observation` is a dict, a structured array, or a tuple with a dict or a text batch.

    Any other tuple is a sequence of rows.
    """
    if isinstance(observation, np.ndarray):
        return observation.dtype.names is not None
    if isinstance(observation, tuple):
        return any(_is_text_batch(item, row_count) or has_parts(item, row_count) for item in observation)
    return isinstance(observation, Mapping)


def encode_parts(
    observation: Any, next_observation: Any, terminated: np.ndarray | None, row_count: int
) -> tuple[np.ndarray, np.ndarray | None, tuple[Part, ...]]:
    """Validate observations in parts, and code them as arrays of shape (row_count, columns).

    Returns:
        The coded observations, the coded next observations or None, and the parts.
    """
    current = _collect_leaves("observation", observation, row_count)
    following = None
    if next_observation is not None:
        is_tree = has_parts(next_observation, row_count)
        following = _collect_leaves("next_observation", next_observation, row_count) if is_tree else {}
        if following.keys() != current.keys():
            expected, actual = (list(map(format_path, leaves)) for leaves in (current, following))
            raise InputError(f"has the parts {actual}, but observation has {expected}", "next_observation")

    parts, blocks, start = [], [], 0
    for path, values in current.items():
        arrays = [_validate_part("observation", path, values)]
        if following is not None:
            arrays.append(_validate_next_part(path, following[path], arrays[0], terminated))
        dtype, table = arrays[0].dtype, None
        if dtype.kind != "O" and is_image_shape(values.shape[1:]):
            table, arrays = build_value_table(arrays)
        elif dtype.kind == "O" or any(map(_exceeds_float_precision, arrays)):
            table, arrays = build_value_table([array.ravel() for array in arrays])
        parts.append(Part(path, values.shape[1:], dtype, start, table))
        blocks.append([array.reshape(row_count, -1) for array in arrays])
        start = parts[-1].columns.stop
    coded_dtype = np.result_type(*(_find_storage_dtype(block) for pair in blocks for block in pair))
    coded = [np.hstack(group, dtype=coded_dtype, casting="unsafe") for group in zip(*blocks, strict=True)]
    return coded[0], None if following is None else coded[1], tuple(parts)


def _collect_leaves(field: str, tree: Any, row_count: int) -> dict[Path, np.ndarray]:
    leaves = dict(iterate_leaves(_normalize_tree(field, unpack_fields(tree, copy=False))))
    if not leaves:
        raise InputError("has no parts; pass a dict of arrays, or None", field)
    return {
        path: checks.validate_column(f"{field}.{format_path(path)}", values, row_count, None)
        for path, values in leaves.items()
    }


def _normalize_tree(field: str, tree: Any) -> Any:
    """Check the keys, and turn each tuple of scalars into a list, so that it is one leaf."""
    if isinstance(tree, Mapping):
        if invalid_keys := [key for key in tree if not isinstance(key, str)]:
            raise InputError(f"has the key {invalid_keys[0]!r}; the names of parts must be str", field)
        return {key: _normalize_tree(field, child) for key, child in tree.items()}
    if not isinstance(tree, tuple):
        return tree
    return list(tree) if any(map(np.isscalar, tree)) else tuple(_normalize_tree(field, x) for x in tree)


def _validate_part(field: str, path: Path, values: np.ndarray) -> np.ndarray:
    field = f"{field}.{format_path(path)}"
    values = checks.validate_labels(field, values, len(values), None)
    if values.dtype.kind not in "biufOU" or not values.size:
        raise InputError(f"has dtype {values.dtype} and shape {values.shape}; pass numbers or text", field)
    return values.astype(object) if values.dtype.kind == "U" else values


def _validate_next_part(
    path: Path, following: np.ndarray, current: np.ndarray, terminated: np.ndarray | None
) -> np.ndarray:
    """Return the next values of a part, in the dtype of its `current` values."""
    field = f"next_observation.{format_path(path)}"
    if following.shape != current.shape:
        raise InputError(f"has shape {following.shape}, but the observation's has {current.shape}", field)
    following = fill_terminal_observations(following, current, terminated)
    following = _validate_part("next_observation", path, following)
    if following.dtype == current.dtype:
        return following
    if "O" not in (following.dtype.kind, current.dtype.kind):
        with np.errstate(all="ignore"):
            converted = following.astype(current.dtype)
        if np.allclose(converted, following, rtol=1e-3 * (current.dtype.kind == "f"), atol=1e-30):
            return converted
    raise InputError(f"has {following.dtype} values that do not fit the observation's {current.dtype}", field)


def _is_text_batch(values: Any, row_count: int) -> bool:
    is_batch = isinstance(values, np.ndarray) and values.shape == (row_count,)
    return is_batch and isinstance(values[0], str)


def _exceeds_float_precision(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > _MAX_EXACT_INTEGER


def _find_storage_dtype(block: np.ndarray) -> np.dtype:
    """Return the smallest signed integer dtype, or float dtype from float32, that holds `block` exactly."""
    if block.dtype.kind == "f":
        return np.promote_types(block.dtype, np.float32)
    return np.min_scalar_type(min(int(block.min()), -1 - int(block.max())))
