"""Batches of observations as trees: arrays with a leading row axis, nested in dicts and tuples."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

type Path = tuple[str | int, ...]  # Dict keys and tuple indices, from the root to a leaf.

TUPLE_FIELD = "[{}]"  # The name of a tuple's item among the fields of a structured array.


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of `tree`, and return the results in the same structure."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, child) for child in tree)
    return function(tree)


def iterate_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each leaf."""
    if isinstance(tree, Mapping | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from iterate_leaves(child, (*path, key))
    else:
        yield path, tree


def build_tree(leaves: Iterable[tuple[Path, Any]]) -> Any:
    """Invert `iterate_leaves`."""
    children: dict[str | int, list[tuple[Path, Any]]] = {}
    for path, value in leaves:
        if not path:
            return value
        children.setdefault(path[0], []).append((path[1:], value))
    tree = {key: build_tree(child) for key, child in children.items()}
    return tuple(tree.values()) if isinstance(next(iter(tree)), int) else tree


def count_rows(tree: Any) -> int:
    """Return the length of the row axis."""
    return len(next(iterate_leaves(tree))[1])


def unpack_fields(batch: Any, copy: bool = True) -> Any:
    """Convert a structured array to a tree of its fields. Any other value is returned unchanged.

    Args:
        batch: An array of shape (row_count,) whose fields may be nested, or any other value.
        copy: Whether the leaves are contiguous copies, instead of views.
    """
    if not isinstance(batch, np.ndarray) or (names := batch.dtype.names) is None:
        return batch
    tree = {}
    for name in names:
        field = batch[name]
        tree[name] = unpack_fields(field, copy) if field.dtype.names else field.copy() if copy else field
    return tuple(tree.values()) if names[0] == TUPLE_FIELD.format(0) else tree


def flatten_observations(observations: Any) -> np.ndarray:
    """Join the parts of a batch of observations into one array, with dict keys in sorted order.

    Args:
        observations: A dict or tuple of batches, which may be nested, or a structured array. Any other
            array is returned unchanged.

    Returns:
        An array of shape (batch, values). Its dtype is object if a part holds text.
    """
    tree = unpack_fields(observations, copy=False)
    if not isinstance(tree, Mapping | tuple):
        return tree
    leaves = [np.asarray(leaf) for _, leaf in sorted(iterate_leaves(tree), key=lambda item: item[0])]
    blocks = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
    return np.hstack([block.astype(object) if block.dtype.kind == "U" else block for block in blocks])
