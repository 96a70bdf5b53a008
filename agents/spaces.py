"""Convert Gymnasium spaces to arrays and integer ranges.

A batch of observations is always one array, so that it can be indexed and concatenated. For a Dict space, or
a Tuple that holds text or a Dict, it is a structured array, which `to_user_observations` unpacks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ope import InputError
from ope.internal import TUPLE_FIELD, flatten_observations, unpack_fields

__all__ = [
    "DISCRETE_SPACES",
    "count_actions",
    "create_batcher",
    "flatten_observations",
    "get_integer_ranges",
    "get_observation_options",
    "is_discrete",
    "to_user_observations",
]

type Batcher = Callable[[Sequence[Any]], np.ndarray]

# A Tuple is discrete only if its parts are, which `count_actions` checks.
DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Tuple)

_MAX_JOINT_ACTIONS = 100_000  # Every logged step stores one probability per joint action.


def create_batcher(space: spaces.Space) -> Batcher:
    """Create a function that copies a sequence of observations into one array.

    Raises:
        InputError: If `space` or one of its parts has no fixed shape.
    """
    return _create_part_batcher(space, "observation")[0]


def to_user_observations(batch: np.ndarray) -> Any:
    """Return `batch` as a policy gets it: a structured array as a dict or tuple of copies, others as is."""
    return unpack_fields(batch)


def get_observation_options(space: spaces.Space) -> dict[str, Any]:
    """Return the arguments of `Trajectories` that describe an observation space."""
    if isinstance(space, spaces.Discrete):  # Inference could take sparse state ids for measurements.
        return {"observation_kind": "categorical"}
    names = [".".join(path) for path in _iterate_categorical_parts(space, ()) if path]
    return {"observation_kind": dict.fromkeys(names, "categorical")} if names else {}


def get_integer_ranges(space: spaces.Space) -> list[range] | None:
    """Return the range of each scalar component of `space`, or None unless all are bounded integers.

    The components are in the order of `flatten_observations`.
    """
    if isinstance(space, spaces.Discrete):
        return [range(space.start, space.start + space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [range(int(low), int(low) + int(size)) for low, size in np.broadcast(space.start, space.nvec)]
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    if isinstance(space, spaces.Box):
        if not np.issubdtype(space.dtype, np.integer) or not space.is_bounded():
            return None
        return [range(int(low), int(high) + 1) for low, high in np.broadcast(space.low, space.high)]
    if not isinstance(space, spaces.Tuple | spaces.Dict):
        return None
    subspaces = _get_subspaces(space)
    nested = [get_integer_ranges(subspaces[key]) for key in sorted(subspaces)]
    return None if None in nested else [component for ranges in nested for component in ranges or ()]


def count_actions(space: spaces.Space) -> int:
    """Count the joint actions of a discrete action space."""
    if not is_discrete(space):
        raise InputError(f"action space {space} is not discrete; pass a policy that was trained elsewhere")
    count = math.prod(map(len, get_integer_ranges(space) or ()))
    if count > _MAX_JOINT_ACTIONS and not isinstance(space, spaces.Discrete):
        raise InputError(f"{space} has {count:,} joint actions, past the limit of {_MAX_JOINT_ACTIONS:,}")
    return count


def is_discrete(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Tuple):
        return all(map(is_discrete, space.spaces))
    return isinstance(space, DISCRETE_SPACES)


def _is_text(space: spaces.Space) -> bool:
    """Custom spaces of strings, such as MiniGrid's `MissionSpace`, declare their dtype as `Text` does."""
    return space.dtype is not None and space.dtype.kind == "U"


def _is_structured(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Tuple):
        return any(_is_text(subspace) or _is_structured(subspace) for subspace in space.spaces)
    return isinstance(space, spaces.Dict)


def _get_subspaces(space: Any) -> dict[Any, spaces.Space]:
    return dict(enumerate(space.spaces) if isinstance(space, spaces.Tuple) else space.spaces)


def _iterate_categorical_parts(space: spaces.Space, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if _is_structured(space):
        for key, subspace in _get_subspaces(space).items():
            yield from _iterate_categorical_parts(subspace, (*path, str(key)))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and len(space.shape or ()) < 2:
        yield path


def _create_part_batcher(space: spaces.Space, name: str) -> tuple[Batcher, np.dtype]:
    """Return the batcher of the part `name`, and the dtype of one row, which includes its shape."""
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        subspaces = _get_subspaces(space)
        children = {key: _create_part_batcher(subspaces[key], f"{name}[{key!r}]") for key in subspaces}
        if not _is_structured(space):
            return _create_flat_batcher(children)
        if isinstance(space, spaces.Dict) and not all(isinstance(key, str) and key for key in subspaces):
            raise InputError(f"{name} has the keys {list(subspaces)}; rename them to nonempty str", "env")
        return _create_structured_batcher(children, name)
    if _is_text(space):
        return _create_array_batcher(np.dtype(object), space.shape or (), name)
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biuf":
        remedy = "convert it to a Box, padded to a maximum size, with gymnasium.wrappers.TransformObservation"
        raise InputError(f"the space {space} of {name} has no fixed shape and dtype; {remedy}", "env")
    dtype = np.dtype(np.int64) if isinstance(space, spaces.Discrete) else space.dtype
    return _create_array_batcher(dtype, space.shape, name)


def _create_array_batcher(dtype: np.dtype, shape: tuple[int, ...], name: str) -> tuple[Batcher, np.dtype]:
    def stack_arrays(observations: Sequence[Any]) -> np.ndarray:
        try:
            return np.array(observations, dtype=dtype)
        except (TypeError, ValueError, OverflowError) as error:
            problem = f"{name} does not fit its space, of shape {shape} and dtype {dtype}"
            raise InputError(f"{problem} ({error})", "env") from None

    return stack_arrays, np.dtype((dtype, shape))


def _create_flat_batcher(children: dict[Any, tuple[Batcher, np.dtype]]) -> tuple[Batcher, np.dtype]:
    def concatenate_parts(observations: Sequence[Any]) -> np.ndarray:
        blocks = [to_batch([item[key] for item in observations]) for key, (to_batch, _) in children.items()]
        return np.concatenate([block.reshape(len(observations), -1) for block in blocks], axis=1)

    dtypes = [dtype for _, dtype in children.values()]
    width = sum(math.prod(dtype.shape) for dtype in dtypes)
    return concatenate_parts, np.dtype((np.result_type(*(dtype.base for dtype in dtypes)), (width,)))


def _create_structured_batcher(
    children: dict[Any, tuple[Batcher, np.dtype]], name: str
) -> tuple[Batcher, np.dtype]:
    fields = {key: key if isinstance(key, str) else TUPLE_FIELD.format(key) for key in children}
    row_dtype = np.dtype([(fields[key], dtype) for key, (_, dtype) in children.items()], align=True)

    def fill_fields(observations: Sequence[Any]) -> np.ndarray:
        batch = np.empty(len(observations), row_dtype)
        for key, (to_batch, dtype) in children.items():
            try:
                values = [item[key] for item in observations]
            except LookupError, TypeError:
                raise InputError(f"{name} lacks the part {key!r} of its space", "env") from None
            block, field = to_batch(values), batch[fields[key]]
            if block.size != field.size:
                problem = f"{name}[{key!r}] has shape {block.shape[1:]}, but its space has {dtype.shape}"
                raise InputError(problem, "env")
            field[...] = block.reshape(field.shape)
        return batch

    return fill_fields, row_dtype
