"""Apply the transposition and the normalization that a model's vector environment would."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope.policies.adapters.arrays import reshape_observations

type Parts = dict[str | None, np.ndarray]  # The parts of Dict observations by key. An array has the key None.


def get_subspaces(space: Any) -> dict[str | None, Any]:
    return dict(space.spaces) if space.shape is None else {None: space}


def split_observations(space: Any, observations: Any) -> Parts:
    """Select the parts of `observations` that a model with the observation space `space` reads."""
    parts = observations if isinstance(observations, Mapping) else {None: observations}
    keys = list(get_subspaces(space))
    if any(key not in parts for key in keys):
        expected, actual = (
            "an array" if None in names else f"the keys {list(names)}" for names in (keys, parts)
        )
        remedy = "use the observation wrappers that it was trained with"
        raise InputError(f"takes observations with {expected}, but these have {actual}; {remedy}", "policy")
    return {key: np.asarray(parts[key]) for key in keys}


def join_observations(parts: Parts) -> Any:
    return parts.get(None, parts)


def is_image(space: Any) -> bool:
    return len(space.shape) == 3 and space.dtype == np.uint8


def get_normalized_shapes(model: Any) -> dict[str | None, tuple[int, ...]]:
    """Return the shape of the `VecNormalize` statistics of each part that has them."""
    normalizer = model.get_vec_normalize_env()
    if normalizer is None or not getattr(normalizer, "norm_obs", True):
        return {}
    subspaces = get_subspaces(getattr(normalizer, "observation_space", model.observation_space))
    return {key: subspaces[key].shape for key in ([None] if None in subspaces else normalizer.norm_obs_keys)}


def normalize_parts(model: Any, parts: Parts) -> Parts:
    """Normalize `parts`, which are exactly those that have statistics."""
    normalized = model.get_vec_normalize_env().normalize_obs(join_observations(parts))
    return {None: normalized} if None in parts else normalized


def convert_observations(model: Any, parts: Parts, is_normalized: bool = False) -> Any:
    """Convert `parts` to the input of the model's `predict`."""
    subspaces = get_subspaces(model.observation_space)
    shapes = {} if is_normalized else get_normalized_shapes(model)
    parts = {key: _match_layout(part, subspaces[key], key in shapes) for key, part in parts.items()}
    if all(shape == subspaces[key].shape for key, shape in shapes.items()):
        normalized = normalize_parts(model, {key: parts[key] for key in shapes}) if shapes else {}
    else:
        normalized = _normalize_frames(model, parts, shapes)
    return join_observations(parts | normalized)


def lacks_normalization_statistics(model: Any) -> bool:
    """Only on-policy algorithms save a trace of `VecNormalize`, and it does not record `norm_obs`."""
    if model.get_vec_normalize_env() is not None or not hasattr(model.policy, "get_distribution"):
        return False
    if getattr(model, "_last_original_obs", None) is None:
        return False
    if getattr(model, "_last_obs", None) is None:
        return True
    # Normalized observations are float32, so any other type shows that they were passed on unchanged.
    parts = split_observations(model.observation_space, model._last_obs)
    return any(part.dtype == np.float32 for part in parts.values())


def _match_layout(observations: np.ndarray, space: Any, has_statistics: bool) -> np.ndarray:
    if is_image(space):
        if observations.dtype.kind == "f" and (observations % 1).any():
            raise InputError("takes integer pixels from 0 to 255, not fractions; do not scale them", "policy")
        observations = _move_channels_first(observations, space.shape)
    elif has_statistics and observations.ndim == 4 and observations.dtype == np.uint8:
        observations = _move_channels_first(observations, space.shape)  # VecNormalize made the space float32.
    return reshape_observations(observations, space.shape)


def _move_channels_first(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Stable-Baselines3 records (channels, height, width), whichever layout the environment has."""
    channels_last = (*shape[1:], shape[0])
    if images.shape[1:] == channels_last != shape:
        return np.moveaxis(images, -1, 1)
    if images.ndim == 2 and shape[0] > 1:
        remedy = f"reshape them to (steps, *{channels_last}) or (steps, *{shape}), as the environment returns"
        raise InputError(f"takes images, but flat rows do not determine the layout; {remedy}", "policy")
    return images


def _normalize_frames(model: Any, stacks: Parts, shapes: dict[str | None, tuple[int, ...]]) -> Parts:
    """VecFrameStack wraps VecNormalize: each frame is normalized alone, but not the initial zero padding."""
    axes, frames = {}, {}
    for key, shape in shapes.items():
        axes[key] = axis = 1 + int(np.argmax(np.not_equal(shape, stacks[key].shape[1:])))
        frames[key] = np.array(np.split(stacks[key], stacks[key].shape[axis] // shape[axis - 1], axis))
    is_nonzero = np.any([part.any(axis=tuple(range(2, part.ndim))) for part in frames.values()], axis=0)
    has_started = np.logical_or.accumulate(is_nonzero)  # (frames, batch)
    has_started[-1] = True
    normalized = normalize_parts(model, frames)
    for part in normalized.values():
        part[~has_started] = 0
    return {key: np.concatenate(part, axes[key]) for key, part in normalized.items()}
