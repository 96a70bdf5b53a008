"""Read an environment's action masks, from its info, its observations or its `action_masks` method."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ope import InputError
from ope.internal import Parts, find_first_row

_KEY = "action_mask"
_SOURCES = 'info["action_mask"]', 'observation["action_mask"]', "env.action_masks()"


class MaskReader:
    """Reads masks of shape (batch, parts.width) from the first source that the first reset provides."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._source: int | None = None

    def fetch_masks(self, infos: Sequence[Any], observations: Any, call_method: Callable[[], Any]) -> list:
        """List each environment's mask as it provides it, or None where it has none.

        Args:
            infos: The info dict of each environment.
            observations: The observation of each environment.
            call_method: Lists the result of each environment's `action_masks()`, or None if it has none.
        """
        for source in range(len(_SOURCES)) if self._source is None else (self._source,):
            if source == 2:
                masks = call_method()
            else:
                items = observations if source else infos
                masks = [item.get(_KEY) if isinstance(item, dict) else None for item in items]
            if self._source is not None or masks[0] is not None:
                self._source = source
                return list(masks)
        raise InputError(f"env provides none of {', '.join(_SOURCES)} after reset", _KEY, 0)

    def stack_masks(self, masks: list[Any], is_done: np.ndarray | None = None) -> np.ndarray:
        """Validate and stack `masks`. Where `is_done`, one that is missing or invalid allows every action."""
        try:
            array = np.array(masks)
            if array.shape[1:] == (self.parts.width,) and _is_binary(array):
                array = array.astype(bool, copy=False)
                if np.logical_or.reduceat(array, self.parts.offsets, axis=1).all():
                    return array
        except ValueError:  # The masks differ in shape, or are tuples of the parts' masks.
            pass
        array = np.ones((len(masks), self.parts.width), dtype=bool)
        for row, mask in enumerate(masks):
            try:
                array[row] = self._validate_mask(mask, row)
            except InputError:
                if is_done is None or not is_done[row]:
                    raise
        return array

    def _validate_mask(self, mask: Any, row: int) -> np.ndarray:
        source, parts = _SOURCES[self._source or 0], self.parts
        if mask is None:
            raise InputError(f"{source} is missing", _KEY, row)
        values = _flatten_mask(mask)
        if values.shape != (parts.width,):
            layout = f", the masks of parts of sizes {parts.sizes} concatenated" * (len(parts.sizes) > 1)
            problem = f"{source} has {values.size} values, {values}, expected shape ({parts.width},){layout}"
            raise InputError(problem, _KEY, row)
        if not _is_binary(values):
            raise InputError(f"{source} is {values}, expected only True (1) and False (0)", _KEY, row)
        if not (counts := parts.sum_columns(values[None])[0]).all():
            part = f" for part {find_first_row(counts == 0)}" * (len(counts) > 1)
            problem = f"{source} is {values}, which allows no action{part}, but the episode has not ended"
            raise InputError(problem, _KEY, row)
        return values


def _flatten_mask(mask: Any) -> np.ndarray:
    """Gymnasium's spaces take the masks of an action's parts as a nested tuple."""
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_flatten_mask(part) for part in mask])
    return np.ravel(mask)


def _is_binary(values: np.ndarray) -> bool:
    return values.dtype == bool or (values.dtype.kind in "iuf" and bool((values == (values != 0)).all()))
