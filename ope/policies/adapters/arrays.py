"""Convert between a log's arrays and those of a PyTorch model."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope.policies.arrays import to_array


def reshape_observations(observations: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Reshape a batch of observations to a model's input `shape`, by flattening or unflattening it.

    Raises:
        InputError: If the sizes differ, or both shapes have several axes and these differ. A reshape would
            then permute the observation's values.
    """
    actual = observations.shape[1:]
    actual_axes, expected_axes = ([size for size in axes if size > 1] for axes in (actual, shape))
    is_flat = min(len(actual_axes), len(expected_axes)) <= 1
    if math.prod(actual) != math.prod(shape) or not (is_flat or actual_axes == expected_axes):
        remedy = "log the observations as the model takes them, after any frame stack or transposition"
        raise InputError(f"takes observations of shape {shape}, but these have {actual}; {remedy}", "policy")
    return observations.reshape(len(observations), *shape)


def convert_tensor(tensor: Any) -> np.ndarray:
    """Copy a PyTorch tensor to a float64 array."""
    return to_array(tensor).astype(np.float64)


def split_distribution(distribution: Any, row_count: int) -> list[np.ndarray]:
    """List the (row_count, values) probabilities of each part of a PyTorch Categorical or Bernoulli."""
    probabilities = convert_tensor(distribution.probs)
    if isinstance(distribution, get_torch().distributions.Bernoulli):
        probabilities = np.stack((1 - probabilities, probabilities), axis=-1)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)  # Removes single precision's rounding error.
    return list(probabilities.reshape(row_count, -1, probabilities.shape[-1]).swapaxes(0, 1))


def join_parts(parts: Sequence[np.ndarray]) -> Any:
    """Return the probabilities of each part of an action as a policy does: one array, or a tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def select_best_actions(scores: Sequence[np.ndarray], action_mask: np.ndarray | None) -> list[np.ndarray]:
    """Give probability 1 to the allowed value with the highest score, in each part of an action.

    Raises:
        InputError: If a score is NaN, or `action_mask` does not have one column for each score.
    """
    if any(np.isnan(part).any() for part in scores):
        raise InputError("returned NaN, so it has no greedy action", "policy")
    if action_mask is not None:
        sizes = [part.shape[1] for part in scores]
        if action_mask.shape[1] != sum(sizes):
            problem = f"scores {sum(sizes)} actions, but action_mask has {action_mask.shape[1]} columns"
            raise InputError(problem, "policy")
        masks = np.split(action_mask, np.cumsum(sizes)[:-1], axis=1)
        scores = [np.where(mask, part, -np.inf) for mask, part in zip(masks, scores, strict=True)]
    return [encode_one_hot(part.argmax(axis=1), part.shape[1]) for part in scores]


def encode_one_hot(indices: np.ndarray, size: int) -> np.ndarray:
    return 1.0 * (indices.reshape(-1, 1) == np.arange(size))


def get_torch() -> Any:
    """Return PyTorch if the user's program has imported it, and otherwise None."""
    return sys.modules.get("torch")


@contextmanager
def seed_torch(rng: np.random.Generator) -> Iterator[None]:
    """Seed PyTorch's global generator from `rng`, and restore its state afterwards."""
    with get_torch().random.fork_rng():
        get_torch().manual_seed(int(rng.integers(2**63)))
        yield
