"""Open a Minari dataset. The keys of its `infos`, which hold any probabilities, become columns."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import flatten_observations, iterate_leaves
from ope.data.episodes import Episodes
from ope.data.trajectories import MAX_HORIZON
from ope.io.table import Table, describe_block_row

type Alignment = str | Mapping[str, str] | None
type ArraysByKey = dict[str, list[np.ndarray]]  # An array per episode.

# For each alignment of T + 1 infos: the index of the entry without an action, and the slice of the others.
_ALIGNMENTS = {"step": (0, slice(1, None)), "observation": (-1, slice(-1))}
_PLACEHOLDERS = (0, 1, -1)


def is_dataset(source: Any) -> bool:
    if isinstance(source, Path):
        return any((directory / "metadata.json").is_file() for directory in (source, source / "data"))
    return hasattr(source, "iterate_episodes")


def open_dataset(source: Any, infos: Alignment) -> Table:
    """Open a dataset or its directory. `infos` is the argument of `read_log`."""
    alignments = infos.values() if isinstance(infos, Mapping) else [] if infos is None else [infos]
    if not all(alignment in tuple(_ALIGNMENTS) for alignment in alignments):
        raise InputError(f'must be "step" or "observation", or a dict of those, not {infos!r}', "infos")
    try:
        return _build_table(_load_dataset(source) if isinstance(source, Path) else source, infos)
    except InputError, MemoryError:
        raise
    except ImportError as error:
        raise InputError(f"needs the minari extra, as in pip install '.[minari]' ({error})") from None
    except Exception as error:  # Minari validates its files with assertions and unguarded lookups.
        raise InputError(f"is not a readable Minari dataset ({type(error).__name__}: {error})") from error


def _load_dataset(directory: Path) -> Any:
    import minari

    data = directory if (directory / "metadata.json").is_file() else directory / "data"
    if not {"observation_space", "action_space"} <= json.loads((data / "metadata.json").read_bytes()).keys():
        remedy = "if you trust it, load it with Minari and pass the dataset to ope.read_log"
        raise InputError(f"does not record its spaces, so Minari would run the code that it names; {remedy}")
    return minari.MinariDataset(data)


def _build_table(dataset: Any, alignment: Alignment) -> Table:
    if not (episodes := list(dataset.iterate_episodes())):
        raise InputError("has no episodes")
    layout = Episodes(np.array([len(episode) for episode in episodes]))
    ids = np.array([episode.id for episode in episodes])
    actions = _group_by_key([episode.actions for episode in episodes])
    components = [np.concatenate(arrays) for arrays in actions.values()]
    columns: dict[str, Any] = {"episode": layout.repeat_per_step(ids)}
    columns["action"] = components[0] if "" in actions else np.column_stack(components)
    for key, arrays in _group_by_key([episode.observations for episode in episodes]).items():
        if _count_extra_entries(arrays, layout) != {1}:
            raise InputError("has an episode without exactly one more observation than steps")
        columns[f"observation{key}"] = np.concatenate([array[:-1] for array in arrays])
        columns[f"next_observation{key}"] = np.concatenate([array[1:] for array in arrays])
    for name, key in (("reward", "rewards"), ("terminated", "terminations"), ("truncated", "truncations")):
        columns[name] = np.concatenate([getattr(episode, key) for episode in episodes])
    infos = _group_by_key([episode.infos or {} for episode in episodes])
    for path in infos:
        name = f"infos{path}" if path[1:] in (*columns, "step") else path[1:]
        columns[name] = partial(_align_info, infos, path, layout, alignment)

    settings: dict[str, Any] = {}
    if (limit := getattr(dataset.env_spec, "max_episode_steps", None) or 0) >= layout.max_length:
        # With a frame skip the limit counts frames, so use the step at which episodes are truncated.
        is_truncated = (columns["truncated"] & ~columns["terminated"])[layout.step == layout.max_length - 1]
        settings["horizon"] = layout.max_length if is_truncated.sum() > 1 else int(min(limit, MAX_HORIZON))
    space = dataset.action_space
    if type(space).__name__ == "Discrete" and space.start != 0:
        settings["action_labels"] = list(range(space.start, space.start + space.n))
    if type(space).__name__ == "Box" and space.dtype.kind == "f":
        settings["action_bounds"] = space.low, space.high
    describe_row = partial(describe_block_row, [f"episode {number}, step" for number in ids], layout.first)
    table = Table(columns, len(layout.step), describe_row, settings=settings)
    example = episodes[0].observations
    if any(isinstance(key, str) for path, _ in iterate_leaves(example) for key in path):
        for name in ("observation", "next_observation"):
            table.observation_parts[name] = _assemble_parts(example, columns, name)
        names = _iterate_categorical_parts(
            dataset.observation_space, table.observation_parts["observation"], ""
        )
        table.observation_parts["observation_kind"] = dict.fromkeys(names, "categorical") or None
    if "action_mask" in columns:
        table.has_unused_mask = not _is_mask_obeyed(columns, space)
    return table


def _assemble_parts(example: Any, columns: dict[str, Any], name: str) -> Any:
    """Nest the columns under `name` like `example`. A tuple of numbers is flattened, as in `collect`."""
    if isinstance(example, Mapping):
        return {key: _assemble_parts(child, columns, f"{name}.{key}") for key, child in example.items()}
    if not isinstance(example, tuple):
        return columns[name]
    items = tuple(_assemble_parts(child, columns, f"{name}.{index}") for index, child in enumerate(example))
    is_numeric = all(isinstance(item, np.ndarray) and item.dtype.kind != "O" for item in items)
    return flatten_observations(items) if is_numeric else items


def _iterate_categorical_parts(space: Any, parts: Any, name: str) -> Iterator[str]:
    if isinstance(parts, dict | tuple):
        for key in parts if isinstance(parts, dict) else range(len(parts)):
            yield from _iterate_categorical_parts(space[key], parts[key], f"{name}.{key}")
    elif type(space).__name__ in ("Discrete", "MultiDiscrete") and parts.ndim < 3:
        yield name[1:]


def _is_mask_obeyed(columns: dict[str, Any], space: Any) -> bool:
    """Return whether the mask allows each action. Environments report it even if a policy ignores it."""
    if type(space).__name__ != "Discrete":
        return False
    mask, index = columns["action_mask"](), columns["action"].ravel() - space.start
    return mask.shape[1:] != (space.n,) or bool(mask[np.arange(len(mask)), index].all())


def _group_by_key(episodes: list[Any]) -> ArraysByKey:
    """Collect each episode's array under every path that all episodes have."""
    leaves = [dict(_iterate_leaves(episode)) for episode in episodes]
    return {key: [leaf[key] for leaf in leaves] for key in leaves[0] if all(key in leaf for leaf in leaves)}


def _iterate_leaves(values: Any, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays in nested dicts and tuples with paths such as ".goal.0", in sorted key order."""
    if isinstance(values, Mapping | tuple):
        for key in sorted(values) if isinstance(values, Mapping) else range(len(values)):
            yield from _iterate_leaves(values[key], f"{path}.{key}")
    elif (array := np.asarray(values)).ndim:
        yield path, np.frompyfunc(_decode_cell, 1, 1)(array) if array.dtype.kind in "OSU" else array


def _decode_cell(cell: Any) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def _count_extra_entries(arrays: list[np.ndarray], layout: Episodes) -> set[int]:
    """Return the distinct differences between an episode's entry count and its step count."""
    return {len(array) - length for array, length in zip(arrays, layout.lengths, strict=True)}


def _align_info(infos: ArraysByKey, path: str, layout: Episodes, alignment: Alignment) -> np.ndarray:
    """Return one entry per step. Minari's collector stores T + 1, and does not record which has no action."""
    arrays, key = infos[path], path[1:]
    if (extra_counts := _count_extra_entries(arrays, layout)) == {0}:
        return np.concatenate(arrays)
    if extra_counts != {1}:
        raise InputError("must have T entries in every episode of T steps, or T + 1 in every episode", key)
    if key == "action_mask" and not (isinstance(alignment, Mapping) and key in alignment):
        alignment = "observation"  # An environment returns the mask for the next action.
    alignment = alignment.get(key) if isinstance(alignment, Mapping) else alignment
    _, rows = _ALIGNMENTS[alignment or _infer_alignment(infos, path, layout)]
    return np.concatenate([array[rows] for array in arrays])


def _infer_alignment(infos: ArraysByKey, path: str, layout: Episodes) -> str:
    if all((array == array[0]).all() for array in infos[path]):
        return "step"  # Both alignments give the same values.
    candidates = _find_placeholders(infos[path], must_be_unique=True)
    if not candidates:  # A placeholder of 0 is also a valid probability, so other keys must confirm it.
        others = (arrays for arrays in infos.values() if _count_extra_entries(arrays, layout) == {1})
        confirmed = set().union(*(_find_placeholders(arrays, must_be_unique=True) for arrays in others))
        if len(confirmed) == 1:
            candidates = confirmed & _find_placeholders(infos[path], must_be_unique=False)
    if len(candidates) != 1:
        problem = "has T + 1 entries for T steps, and neither end is clearly a placeholder"
        remedy = 'pass infos="step" if each was returned by its action\'s step() and the first by reset(),'
        remedy += ' or infos="observation" if each describes the following action'
        raise InputError(f"{problem}; {remedy}", path[1:])
    return candidates.pop()


def _find_placeholders(arrays: list[np.ndarray], must_be_unique: bool) -> set[str]:
    """Return the alignments whose dropped entry is the same placeholder in every episode.

    With `must_be_unique`, a placeholder other than NaN must occur in no other entry.
    """
    alignments = set()
    for alignment, (index, rows) in _ALIGNMENTS.items() if arrays[0].dtype.kind in "biuf" else ():
        dropped = np.array([array[index] for array in arrays], dtype=np.float64)
        if np.isnan(dropped).all():
            alignments.add(alignment)
        elif (placeholder := dropped.flat[0]) in _PLACEHOLDERS and (dropped == placeholder).all():
            kept = np.concatenate([array[rows] for array in arrays])
            if not must_be_unique or not (kept == placeholder).reshape(len(kept), -1).all(axis=1).any():
                alignments.add(alignment)
    return alignments
