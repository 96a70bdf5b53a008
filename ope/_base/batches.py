"""Call a user's function on a bounded number of rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows, iterate_leaves, map_leaves, unpack_fields

_MAX_ROWS, _MAX_ELEMENTS = 1 << 16, 1 << 22


def call_in_batches(function: Callable[..., Any], *columns: Any) -> np.ndarray:
    """Call `function` on batches of rows of `columns`, and concatenate the results.

    A column is an array, or a dict or tuple of arrays. Arguments and results are copied, since a user's
    function may mutate its input and reuse its output.
    """
    width = sum(leaf[:1].size for _, leaf in iterate_leaves(unpack_fields(columns[0], copy=False)))
    size = min(_MAX_ROWS, 1 + _MAX_ELEMENTS // max(width, 1))
    outputs = []
    for start in range(0, count_rows(columns[0]), size):
        output = function(*_copy_rows(columns, slice(start, start + size)))
        if isinstance(output, tuple) and len(output) == 2 and np.ndim(output[0]) > np.ndim(output[1]):
            raise InputError("returned a pair, such as (actions, state); return only the first", "policy")
        outputs.append(np.array(output))
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)


def _copy_rows(tree: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: leaf[rows].copy(), tree)
