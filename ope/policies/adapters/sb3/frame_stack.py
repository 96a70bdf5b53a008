"""`VecFrameStack` as the state of a recurrent policy, for observations that are single frames."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ope._base.errors import InputError
from ope.policies.adapters.sb3.inputs import (
    Parts,
    convert_observations,
    get_normalized_shapes,
    get_subspaces,
    is_image,
    normalize_parts,
    split_observations,
)

_RGB_CHANNELS = 3


class _Layout(NamedTuple):
    frame_count: int
    axis: int  # The axis of a frame along which frames are concatenated: the first or the last.
    history_shape: tuple[int, ...]  # Of the concatenation of all frames but one.


@dataclass(frozen=True)
class FrameStack:
    """Concatenates each frame with the earlier ones, which are zero at the start of an episode."""

    model: Any
    layouts: dict[str | None, _Layout]
    normalizes_frames: bool  # Whether VecNormalize is inside VecFrameStack.

    @property
    def state_size(self) -> int:
        return sum(math.prod(layout.history_shape) for layout in self.layouts.values())

    def push_frames(self, state: np.ndarray, frames: Parts) -> tuple[Any, np.ndarray]:
        """Return the model's input, and the next state of shape (batch, state_size)."""
        if self.normalizes_frames:
            keys = get_normalized_shapes(self.model)
            frames = frames | normalize_parts(self.model, {key: frames[key] for key in keys})
        stacks, histories, start = {}, [], 0
        for key, (_, axis, shape) in self.layouts.items():
            frame, stop = frames[key], start + math.prod(shape)
            history = state[:, start:stop].reshape(-1, *shape).astype(frame.dtype)
            stacks[key], start = np.concatenate((history, frame), axis + 1), stop
            history = np.split(stacks[key], [frame.shape[axis + 1]], axis + 1)[1]
            histories.append(history.reshape(len(frame), -1))
        inputs = convert_observations(self.model, stacks, self.normalizes_frames)
        return inputs, np.concatenate(histories, axis=1, dtype=state.dtype)


def detect_frame_stack(model: Any, observations: Any) -> FrameStack | None:
    """Return the stack that turns `observations` into the model's input, or None if they need none.

    Raises:
        InputError: If the shapes fit a stack, but the model may have been trained without `VecFrameStack`.
    """
    subspaces = get_subspaces(model.observation_space)
    frames = split_observations(model.observation_space, observations)
    shapes = {key: frame.shape[1:] for key, frame in frames.items()}
    candidates = {key: _list_layouts(shapes[key], space) for key, space in subspaces.items()}
    frame_counts = {layout.frame_count for layouts in candidates.values() for layout in layouts}
    if len(frame_counts) != 1 or any(len(layouts) != 1 for layouts in candidates.values()):
        return None
    layouts, frame_count = {key: layout for key, (layout,) in candidates.items()}, frame_counts.pop()
    if (env := model.get_env()) is not None:
        is_certain = _count_stacked_frames(env) == frame_count
    else:
        is_certain = any(_has_stacked_space(subspaces[key], layout) for key, layout in layouts.items())
    if not is_certain:
        key = next(iter(shapes))
        problem = f"takes observations of shape {subspaces[key].shape}, but these have {shapes[key]}"
        remedy = f"if it was trained under VecFrameStack, load it with env=VecFrameStack(env, {frame_count})"
        raise InputError(
            f"{problem}; {remedy}, and otherwise use the wrappers that it was trained with", "policy"
        )
    statistics = get_normalized_shapes(model)
    return FrameStack(model, layouts, any(shape == shapes[key] for key, shape in statistics.items()))


def _list_layouts(frame_shape: tuple[int, ...], space: Any) -> list[_Layout]:
    """List the ways in which frames of `frame_shape` concatenate to an element of `space`."""
    if not hasattr(space, "low") or len(frame_shape) != len(space.shape) or not frame_shape:
        return []
    stack_shapes = {space.shape, (*space.shape[1:], space.shape[0])} if is_image(space) else {space.shape}
    frame_count, layouts = math.prod(space.shape) // math.prod(frame_shape), []
    for axis in {0, len(frame_shape) - 1} if frame_count > 1 else ():
        before, size, after = frame_shape[:axis], frame_shape[axis], frame_shape[axis + 1 :]
        if (*before, size * frame_count, *after) in stack_shapes:
            layouts.append(_Layout(frame_count, axis, (*before, size * (frame_count - 1), *after)))
    return layouts


def _count_stacked_frames(env: Any) -> int:
    attributes = vars(env)  # A vector wrapper forwards other attribute lookups to the one inside it.
    if "stacked_obs" in attributes:
        return env.stacked_obs.n_stack
    return _count_stacked_frames(env.venv) if "venv" in attributes else 1


def _has_stacked_space(space: Any, layout: _Layout) -> bool:
    """Whether `space` shows the use of VecFrameStack, which a saved model does not record otherwise."""
    if is_image(space):  # Three channels may be colors, and the frames their grayscale version.
        channel_count = layout.history_shape[layout.axis] // (layout.frame_count - 1) * layout.frame_count
        return channel_count != _RGB_CHANNELS
    # It repeats each bound consecutively, whereas a flattened FrameStackObservation tiles the bounds.
    bounds = np.moveaxis(np.stack((space.low, space.high)), layout.axis + 1, -1)
    groups = bounds.reshape(*bounds.shape[:-1], -1, layout.frame_count)
    return bool((groups == groups[..., :1]).all() and (bounds != bounds[..., :1]).any())
