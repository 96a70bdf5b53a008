"""Save and load the policies that `q_learning` trains, as NumPy .npz archives without pickled objects."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from agents.encoding import HashIndex, PartFeatures, RangeIndex
from agents.greedy import Features, LinearGreedyPolicy, MaskedGreedyPolicy, TableGreedyPolicy, apply_masks
from agents.policies import Policy, TabularPolicy
from ope import InputError
from ope.features import RandomFourier
from ope.internal import checks, open_atomic

FORMAT_VERSION = 2
_FORMAT_2_ARRAYS = {"q", "levels", "part_sizes"}  # A policy that has none of these is written in format 1.


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write a policy to a file atomically, so that a failure leaves an existing file unchanged.

    Args:
        policy: A `TabularPolicy`, or a result of `q_learning`. The default features are saved with it.
            Custom features are code and are not saved; pass them to `load_policy`.
        path: The destination, which must end in .npz.

    Raises:
        InputError: If `policy` has another type, or `path` has another suffix or is not a regular file.
        OSError: If the file cannot be written.
    """
    arrays = _convert_to_arrays(policy)
    version = FORMAT_VERSION if _FORMAT_2_ARRAYS & arrays.keys() else 1
    if Path(path).suffix != ".npz":
        raise InputError(f"{path} must end in .npz", "path")
    with open_atomic(Path(path).expanduser()) as file:
        np.savez_compressed(file, ope_policy=version, **arrays)


def _convert_to_arrays(policy: Any) -> dict[str, Any]:
    match policy:
        case TabularPolicy():
            return {"table": policy.table, "start": policy.start}
        case MaskedGreedyPolicy():
            return _convert_to_arrays(policy.policy) | {"part_sizes": policy.part_sizes}
        case TableGreedyPolicy(index=index, q=q):
            arrays = {"q": np.where(q > -np.inf, q, 0), "is_tried": q > -np.inf}
            if isinstance(index, HashIndex):
                return arrays | {"hashes": np.array(list(index.states), dtype=np.uint64)}
            return arrays | vars(index)
        case LinearGreedyPolicy(features=RandomFourier() as features):
            return {"weights": policy.weights} | features.to_arrays()
        case LinearGreedyPolicy(features=features):
            return {"weights": policy.weights} | (
                vars(features) if isinstance(features, PartFeatures) else {}
            )
    raise InputError(f"must be a TabularPolicy or a result of q_learning, not {type(policy)}", "policy")


def load_policy(path: str | os.PathLike[str], features: Features | None = None) -> Policy:
    """Read a policy that `save_policy` wrote.

    Args:
        path: The .npz file.
        features: For a policy that was trained on custom features, the same callable from a batch of
            observations to shape (batch, features). Other policies ignore it.

    Returns:
        A callable from a batch of observations to probabilities of shape (batch, actions).

    Raises:
        InputError: If the file is unreadable, damaged or of a newer format, or `features` is required.
    """
    try:
        with np.load(Path(path).expanduser(), allow_pickle=False) as archive:
            if (version := int(archive["ope_policy"])) > FORMAT_VERSION:
                raise InputError(f"has format {version}, newer than {FORMAT_VERSION}; upgrade ope-harness")
            if not all(np.isfinite(array).all() for array in archive.values()):
                raise ValueError
            if "table" in archive:
                return TabularPolicy(archive["table"], start=archive["start"])
            part_sizes = tuple(archive["part_sizes"].tolist()) if "part_sizes" in archive else None
            return apply_masks(
                _read_table(archive) if "q" in archive else _read_weights(archive, features), part_sizes
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None
    except KeyError, ValueError, TypeError, EOFError, RuntimeError, BadZipFile, zlib.error:
        raise InputError(f"{path}: is damaged, or is not a saved policy") from None


def _read_table(archive: Mapping[str, np.ndarray]) -> TableGreedyPolicy:
    index: HashIndex | RangeIndex
    if "hashes" in archive:
        index = HashIndex(archive["hashes"].tolist())
    else:
        index = RangeIndex(tuple(archive["shape"].tolist()), archive["start"])
    q = checks.validate_numbers("q", archive["q"], len(index), (2,))
    return TableGreedyPolicy(index, np.where(archive["is_tried"], q, -np.inf))


def _read_weights(archive: Mapping[str, np.ndarray], features: Features | None) -> LinearGreedyPolicy:
    if "turns" in archive:
        features = RandomFourier.from_arrays(archive)
    elif "levels" in archive:
        features = PartFeatures(archive["levels"], archive["scales"], archive["anchors"])
    weights = checks.validate_numbers("weights", archive["weights"], None, (2,))
    if features is None:
        raise InputError("was trained on custom features; pass them as features=")
    return LinearGreedyPolicy(features, weights.astype(np.float32))
