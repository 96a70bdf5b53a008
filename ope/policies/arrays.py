"""Convert the tensors that a policy returns to arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ope._base.trees import flatten_observations, iterate_leaves, map_leaves


def to_array(values: Any) -> np.ndarray:
    """Convert `values` to an array. A PyTorch tensor may require gradients, or be on another device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values  # NumPy has no bfloat16.
    return np.asarray(values)


def join_batches(actions: Any) -> Any:
    """Join a tuple with a batch for each subspace of a Tuple space, to shape (batch, parts).

    Any other value is returned unchanged.
    """
    if not isinstance(actions, tuple):
        return actions
    lengths = {np.shape(batch)[:1] for _, batch in iterate_leaves(actions)}
    return (
        flatten_observations(map_leaves(to_array, actions))
        if len(lengths) == 1 and () not in lengths
        else actions
    )


def return_array(function: Callable[..., Any], has_parts: bool = False) -> Callable[..., Any]:
    """Wrap `function`, to convert a tensor that it returns. With `has_parts`, `join_batches` applies too."""

    def call_function(*arguments: Any) -> Any:
        output = function(*arguments)
        if hasattr(output, "detach"):
            return to_array(output)
        return join_batches(output) if has_parts else output

    return call_function
