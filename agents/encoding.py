"""Encode observations for Q-learning: as the states of a table, or as the features of a linear model."""

import functools
import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from agents.policies import index_states
from agents.spaces import to_user_observations
from ope import InputError

_MAX_LEVELS = 15  # An integer part with values from 0 to this is categorical, as MiniGrid's image is.
_TEXT_BUCKETS = 256


def has_image_or_text(space: spaces.Space) -> bool:
    """Return whether `space` or one of its parts holds images or strings."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(has_image_or_text, space.values() if isinstance(space, spaces.Dict) else space))
    axis_count, dtype = len(space.shape or ()), np.dtype(space.dtype)
    return dtype.kind == "U" or axis_count > 2 or (axis_count == 2 and dtype in (np.uint8, np.bool_))


def _list_parts(observations: Any) -> list[np.ndarray]:
    """List the parts of a batch as arrays, with dict keys in sorted order."""
    tree = to_user_observations(observations)
    if isinstance(tree, Mapping):
        return [part for key in sorted(tree) for part in _list_parts(tree[key])]
    if isinstance(tree, tuple):
        return [part for member in tree for part in _list_parts(member)]
    return [np.asarray(tree)]


def _flatten_rows(part: np.ndarray) -> np.ndarray:
    return part.reshape(len(part), math.prod(part.shape[1:]))


def _is_text(part: np.ndarray) -> bool:
    return part.dtype.kind in "OU"


@dataclass(frozen=True, eq=False)
class RangeIndex:
    """Numbers all combinations of integer components, which have `shape` values from `start`."""

    shape: tuple[int, ...]
    start: np.ndarray

    def __len__(self) -> int:
        return math.prod(self.shape)

    def find_states(self, observations: Any) -> np.ndarray:
        return index_states(observations, self.shape, self.start)

    add_states = find_states


class HashIndex:
    """Numbers distinct observations in order of appearance, by a 64-bit hash that every machine shares."""

    def __init__(self, hashes: Sequence[int] = ()) -> None:
        self.states = {key: state for state, key in enumerate(hashes)}

    def __len__(self) -> int:
        return len(self.states)

    def find_states(self, observations: Any) -> np.ndarray:
        """Return the state of each observation, or -1 if it was never added."""
        return np.array([self.states.get(key, -1) for key in _hash_rows(observations)], dtype=np.int64)

    def add_states(self, observations: Any) -> np.ndarray:
        """Return the state of each observation, and number the new ones."""
        states = self.states
        return np.array(
            [states.setdefault(key, len(states)) for key in _hash_rows(observations)], dtype=np.int64
        )


def _hash_rows(observations: Any) -> list[int]:
    parts = list(map(_flatten_rows, _list_parts(observations)))
    hashers = [hashlib.blake2b(digest_size=8) for _ in parts[0]]
    for part in parts:
        for hasher, row in zip(hashers, part, strict=True):
            hasher.update(repr(list(map(str, row))).encode() if _is_text(part) else row.astype("<f4").data)
    return [int.from_bytes(hasher.digest()) for hasher in hashers]


@dataclass(frozen=True, eq=False)
class PartFeatures:
    """A constant, and features of each part: indicators of small integers and of words, or scaled numbers.

    Attributes:
        levels: For each part, the number of values from 1 that have an indicator, or 0 to scale the part.
        scales: For each part, the divisor of its numbers.
        anchors: For each part, -1, or the channel of an image in which a single pixel marks the agent. The
            image is centered on that pixel, so that what is learned at one position applies at all.
    """

    levels: np.ndarray
    scales: np.ndarray
    anchors: np.ndarray

    @classmethod
    def fit(cls, observations: Any) -> PartFeatures:
        """Select the encoding of each part from a sample."""
        parts = [np.ones(1) if _is_text(part) else part for part in _list_parts(observations)]
        scales = np.array([np.abs(part.astype(np.float64)).max() or 1 for part in parts])
        is_natural = np.array([part.dtype.kind in "biu" and part.min() >= 0 for part in parts])
        levels = np.where(is_natural & (scales <= _MAX_LEVELS), scales, 0).astype(np.int64)
        return cls(levels, scales, np.array(list(map(_find_anchor, parts))))

    def __call__(self, observations: Any) -> np.ndarray:
        if len(parts := _list_parts(observations)) != len(self.levels):
            raise InputError(f"has {len(parts)} parts, expected {len(self.levels)}", "observations")
        blocks = [np.ones((len(parts[0]), 1), dtype=bool)]
        for array, level_count, scale, anchor in zip(
            parts, self.levels.tolist(), self.scales, self.anchors, strict=True
        ):
            part = _flatten_rows(array) if anchor < 0 else _center_images(array, anchor)
            if _is_text(part):
                blocks.append(_encode_words(part))
            elif level_count:
                blocks += [*(part == level for level in range(1, level_count)), part >= level_count]
            else:
                blocks.append(part / np.float32(scale))
        return np.concatenate(blocks, axis=1, dtype=np.float32)


def _find_anchor(part: np.ndarray) -> int:
    """Return the first channel of (batch, height, width, channels) images with one nonzero pixel, or -1."""
    if part.ndim != 4:
        return -1
    is_single = (np.count_nonzero(part, axis=(1, 2)) == 1).all(axis=0)
    return int(is_single.argmax()) if is_single.any() else -1


def _center_images(images: np.ndarray, anchor: int) -> np.ndarray:
    """Roll each image to move its `anchor` pixel to the origin, and append that channel as it was."""
    count, height, width, channels = images.shape
    marker = images[..., anchor].reshape(count, height * width)
    pixels = (
        _list_rolled_pixels(height, width)[marker.argmax(axis=1)] + height * width * np.arange(count)[:, None]
    )
    return np.hstack((_flatten_rows(images.reshape(-1, channels).take(pixels, axis=0)), marker))


@functools.cache
def _list_rolled_pixels(height: int, width: int) -> np.ndarray:
    """Return, for each origin and each offset from it, the flat index of that pixel on a torus."""
    rows, columns = np.divmod(np.arange(height * width, dtype=np.int32), width)
    return (rows[:, None] + rows) % height * width + (columns[:, None] + columns) % width


def _encode_words(part: np.ndarray) -> np.ndarray:
    """Return hashed indicators of each row's whole text and of its words."""
    texts, inverse = np.unique([" ".join(row) for row in part], return_inverse=True)
    indicators = np.zeros((len(texts), _TEXT_BUCKETS), dtype=bool)
    for row, text in zip(indicators, texts.tolist(), strict=True):
        row[[zlib.crc32(token.encode()) % _TEXT_BUCKETS for token in (text, *text.split())]] = True
    return indicators[inverse]
