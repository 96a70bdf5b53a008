"""The layout of ragged episodes in flat columns, and the grouping of a log's rows into it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np

from ope._base import loops
from ope._base.errors import InputError, find_first_row

_MAX_SORTED_WIDTH = 256


class Episodes:
    """The layout of episodes that are stored end to end, without padding.

    Args:
        lengths: The number of steps of each episode, of shape (episodes,).

    Attributes:
        lengths: As passed.
        offsets: Episode `i` has the rows from `offsets[i]` up to `offsets[i + 1]`.
        first: Each episode's first row, of shape (episodes,).
        last: Each episode's last row, of shape (episodes,).
        max_length: The length of the longest episode.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.offsets = np.concatenate(([0], np.cumsum(lengths)))
        self.first = self.offsets[:-1]
        self.last = self.offsets[1:] - 1
        self.max_length = int(lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def step(self) -> np.ndarray:
        """Each row's step within its episode, from 0. Shape (rows,)."""
        step = np.arange(self.offsets[-1])
        step -= self.repeat_per_step(self.first)
        return step

    @cached_property
    def active_count(self) -> np.ndarray:
        """The number of episodes that reach each step. Shape (max_length,)."""
        return len(self) - np.cumsum(np.bincount(self.lengths))[:-1]

    @cached_property
    def has_next(self) -> np.ndarray:
        """Whether each row is followed by another of its episode. Shape (rows,)."""
        return self.get_next(np.ones(self.offsets[-1], dtype=bool), at_end=False)

    def repeat_per_step(self, per_episode: np.ndarray) -> np.ndarray:
        """Repeat each episode's value on each of its rows.

        Args:
            per_episode: Shape (episodes, ...).

        Returns:
            Shape (rows, ...).
        """
        return np.repeat(per_episode, self.lengths, axis=0)

    def sum(self, per_row: np.ndarray) -> np.ndarray:
        """Sum over the rows of each episode.

        Args:
            per_row: Shape (rows, ...).

        Returns:
            Shape (episodes, ...).
        """
        return np.add.reduceat(per_row, self.first, axis=0) if self.max_length > 1 else per_row + 0

    def sum_by_step(self, per_row: np.ndarray, times: np.ndarray | float = 1.0) -> np.ndarray:
        """Sum `per_row * times` over the episodes that reach each step.

        Args:
            per_row: Floats of shape (rows,).
            times: A float, or floats of shape (rows,).

        Returns:
            Shape (max_length,).
        """
        total = np.zeros(self.max_length)
        factor = np.broadcast_to(times, per_row.shape) if isinstance(times, float) else times
        loops.sum_by_step(self.offsets, self.check_rows(per_row), self.check_rows(factor), total)
        return total

    def rescale_by_step(
        self, per_row: np.ndarray, factor: np.ndarray, center: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute `(per_row - center[t]) * factor[t]` in place.

        Args:
            per_row: float64 values of shape (rows,).
            factor: Shape (max_length,).
            center: Shape (max_length,). By default 0.

        Returns:
            `per_row`.
        """
        center = np.zeros(self.max_length) if center is None else center.reshape(self.max_length)
        loops.rescale_by_step(self.offsets, center, factor.reshape(self.max_length), self.check_rows(per_row))
        return per_row

    def sum_preceding(self, per_row: np.ndarray, decay: float = 1.0) -> np.ndarray:
        """Compute the sum over k < t of `decay^(t - 1 - k) * per_row[k]` within each episode.

        Args:
            per_row: Shape (rows,).
            decay: The factor for each further step.

        Returns:
            Shape (rows,).
        """
        loops.sum_preceding(self.offsets, self.check_rows(per_row), decay, sums := np.empty(len(per_row)))
        return sums

    def sum_to_go(self, per_row: np.ndarray, gamma: float) -> np.ndarray:
        """Compute the discounted sum from each row to the end of its episode.

        Args:
            per_row: Shape (rows,).
            gamma: The discount factor.

        Returns:
            Shape (rows,).
        """
        total = self.check_rows(per_row).copy()
        loops.accumulate_backward(self.offsets, np.full(len(total), float(gamma)), total)
        return total

    def get_previous(self, per_row: np.ndarray, at_start: float | np.ndarray) -> np.ndarray:
        """Return each row's value one step earlier.

        Args:
            per_row: Shape (rows, ...).
            at_start: The value at the first step: a scalar, or one for each episode.

        Returns:
            Shape (rows, ...).
        """
        shifted = np.roll(per_row, 1, axis=0)
        shifted[self.first] = at_start
        return shifted

    def get_next(self, per_row: np.ndarray, at_end: float | np.ndarray) -> np.ndarray:
        """Return each row's value one step later.

        Args:
            per_row: Shape (rows, ...).
            at_end: The value at the last step: a scalar, or one for each episode.

        Returns:
            Shape (rows, ...).
        """
        shifted = np.roll(per_row, -1, axis=0)
        shifted[self.last] = at_end
        return shifted

    # The methods below are internal.

    def check_rows(self, values: Any) -> np.ndarray:
        # Compiled loops do not check their bounds.
        if np.shape(values) != (self.offsets[-1],):
            raise InputError(f"has shape {np.shape(values)}, expected ({self.offsets[-1]} steps,)", "values")
        return np.asarray(values, dtype=np.float64)

    def count_episodes_per_code(self, code: np.ndarray, code_count: int) -> np.ndarray:
        # Returns 0, 1, or 2 for two or more. `code` may cover only the first rows.
        episode = self.repeat_per_step(np.arange(len(self)))[: len(code)]
        example = np.full(code_count, -1)
        example[code] = episode
        return 1 * (example >= 0) + (np.bincount(code, example[code] != episode, code_count) > 0)

    def make_row_lookup(self, indices: np.ndarray) -> Callable[[int], np.ndarray]:
        # Returns a function from a step to these episodes' rows at that step, longest episode first.
        first = self.first[indices[np.argsort(-self.lengths[indices], kind="stable")]]
        active_count = len(indices) - np.cumsum(np.bincount(self.lengths[indices], minlength=1))
        return lambda step: first[: active_count[min(step, len(active_count) - 1)]] + step

    def take(self, indices: np.ndarray) -> tuple[Episodes, np.ndarray]:
        # Returns the layout of these episodes, in the order given, and the rows that fill it.
        subset = Episodes(self.lengths[indices])
        return subset, subset.repeat_per_step(self.first[indices]) + subset.step


def group_rows(episode: np.ndarray, step: np.ndarray | None) -> tuple[Episodes, np.ndarray | None]:
    """Find the episodes, and the order of rows that lays them out (None if they already are)."""
    run_starts = np.flatnonzero(np.concatenate(([True], episode[1:] != episode[:-1])))
    episodes = Episodes(np.diff(run_starts, append=len(episode)))
    origin = 1 if step is not None and step.min() == 1 else 0
    run_ids = episode[run_starts]
    code = np.arange(len(run_ids)) if (run_ids[1:] > run_ids[:-1]).all() else encode_values(run_ids)
    is_grouped = code.max() + 1 == len(episodes)
    if is_grouped and (step is None or ((step - 1 if origin else step) == episodes.step).all()):
        return episodes, None

    code = episodes.repeat_per_step(code)
    episodes = Episodes(np.bincount(code))
    if step is None:
        return episodes, np.argsort(code, kind="stable")
    # Valid steps give each row's position directly, so nothing needs sorting.
    order = np.full(len(code), -1)
    if ((step >= origin) & (step - origin < episodes.lengths[code])).all():
        order[episodes.first[code] + step - origin] = np.arange(len(code))
    if order.min() >= 0:
        return episodes, order

    order = np.lexsort((step, code))
    position = find_first_row(step[order] - origin != episodes.step)
    row, expected = int(order[position]), episodes.step[position] + origin
    if step[row] > expected:
        problem = f"lacks step {expected}; restore that row or drop the episode"
    elif step[row] < origin:
        problem = f"has step {step[row]}; steps count up from 0 or 1"
    else:
        problem = f"repeats step {step[row]}; remove the duplicate, or give each episode its own id"
    raise InputError(f"episode {episode.item(row)!r} {problem}", "step", row)


def encode_values(values: np.ndarray) -> np.ndarray:
    """Number the distinct values (or rows) from 0: in sorted order, unless rows are as wide as images."""
    if _has_wide_rows(values):
        return encode_values(_hash_rows(values))
    if _has_byte_rows(values):
        return _encode_byte_rows([values])
    if values.ndim > 1:
        return _encode_rows(values.reshape(len(values), -1))
    if values.dtype.kind == "O":
        items = values.tolist()
        index = {item: code for code, item in enumerate(sorted(set(items)))}
        return np.fromiter(map(index.__getitem__, items), np.int64, len(items))
    if values.dtype.kind == "i" and int(values.max()) - int(values.min()) < 4 * len(values):
        from_zero = values.astype(np.int64, copy=False) - int(values.min())
        return (np.cumsum(np.bincount(from_zero) > 0) - 1)[from_zero]
    return np.unique(values, return_inverse=True)[1]


def find_distinct(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values in sorted order, and each row's index among them."""
    code = encode_values(values)
    distinct = np.empty(code.max() + 1, dtype=values.dtype)
    distinct[code] = values
    return distinct.tolist(), code


def encode_jointly(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Apply `encode_values` to the concatenation of `arrays`, without copying images, and split the codes."""
    has_one_dtype = len({array.dtype for array in arrays}) == 1
    if has_one_dtype and _has_wide_rows(arrays[0]):
        code = encode_values(np.concatenate(list(map(_hash_rows, arrays))))
    elif has_one_dtype and _has_byte_rows(arrays[0]):
        code = _encode_byte_rows(arrays)
    else:
        code = encode_values(np.concatenate(arrays))
    return np.split(code, np.cumsum(list(map(len, arrays)))[:-1])


def build_value_table(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the distinct values (or rows) of `arrays`, which have one dtype, and each array's indices."""
    codes = encode_jointly(arrays)
    table = np.empty((1 + max(code.max() for code in codes), *arrays[0].shape[1:]), arrays[0].dtype)
    for array, code in zip(arrays, codes, strict=True):
        table[code] = array
    return table, codes


def _has_wide_rows(values: np.ndarray) -> bool:
    return values.ndim > 1 and values[:1].size > _MAX_SORTED_WIDTH and values.dtype.kind != "O"


def _hash_rows(values: np.ndarray) -> np.ndarray:
    return np.frombuffer(
        b"".join(blake2b(row.tobytes(), digest_size=8).digest() for row in values), np.uint64
    )


def _has_byte_rows(values: np.ndarray) -> bool:
    return values.dtype in (bool, np.uint8) and values[:1].size > 1


def _encode_byte_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Number the distinct rows of bool or uint8 arrays in lexicographic order, holding each row once."""
    index: dict[bytes, int] = {}
    row_codes = (index.setdefault(row.tobytes(), len(index)) for array in arrays for row in array)
    code = np.fromiter(row_codes, np.int64)
    return np.argsort([index[row] for row in sorted(index)])[code]


def _encode_rows(table: np.ndarray) -> np.ndarray:
    """Number the distinct rows of a matrix in lexicographic order."""
    code = np.zeros(len(table), dtype=np.int64)
    for column_code in map(encode_values, table.T):
        code = encode_values(code * (column_code.max() + 1) + column_code)
        if code.max() + 1 == len(code):
            break
    return code
