"""Read observations from one or several columns."""

import re
import warnings
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError, find_first_row
from ope.data.columns import ColumnTable
from ope.data.episodes import find_distinct
from ope.data.transitions import fill_terminal_observations
from ope.io import cells
from ope.io.fields import ColumnSpecs, FieldMap, resolve_specs
from ope.io.names import format_option
from ope.io.table import Table

_KEYS = ("observation", "next_observation")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# A spreadsheet's error value, or an abbreviated or malformed array.
_BROKEN_NUMBER = re.compile(r"#[A-Z/0]+[!?]?|[\[(].*(\d\.|\.\.\.).*", re.DOTALL)


def read_observations(table: Table, fields: FieldMap, terminated: np.ndarray | None) -> dict[str, Any]:
    """Return the observation arguments of `Trajectories`: arrays for one column, or else `ColumnTable`s."""
    names, next_names = (fields[key].names for key in _KEYS)
    loaded = {name: table.read_values(name) for name in (*names, *next_names)}
    for name in (name for name, values in loaded.items() if cells.is_serialized(values)):
        problem = "holds serialized objects, which are never unpickled; log numeric arrays instead"
        if any(fields[key].is_explicit for key in _KEYS):
            raise InputError(problem, name)
        warnings.warn(f"The observations were omitted: column {name!r} {problem}.", stacklevel=2)
        return {}
    if not names:
        return {}
    table.columns |= {name: loaded[name] for name in names if _is_text(loaded[name])}  # Shared with `extra`.
    if next_names and len(next_names) != len(names):
        remedy = f"map one for each, or disable them with {format_option('next_observation', None)}"
        raise InputError(f"does not pair with the observation's columns; {remedy}", next_names[0])

    current = ColumnTable({name: _validate_column(table, _KEYS[0], name, loaded[name]) for name in names})
    following = ColumnTable()
    for name, next_name in zip(names, next_names, strict=False):
        filled = fill_terminal_observations(loaded[next_name], current[name], terminated)
        pair = current[name], _validate_column(table, _KEYS[1], next_name, filled)
        if pair[1].shape != pair[0].shape:
            raise InputError(f"has shape {pair[1].shape}, but {name!r} has {pair[0].shape}", next_name)
        is_mixed = _is_text(pair[0]) != _is_text(pair[1])
        current[name], following[name] = (x.astype(str) if is_mixed and not _is_text(x) else x for x in pair)
    tables = {key: columns for key, columns in zip(_KEYS, (current, following), strict=True) if columns}
    if len(names) > 1:
        return tables
    arrays = {key: columns[names[0]] for key, columns in tables.items()}
    return arrays | {"observation_names": names if arrays["observation"].ndim == 1 else None}


def get_observation_parts(table: Table, specs: ColumnSpecs) -> tuple[dict[str, Any], set[str]]:
    """Return `table.observation_parts`, except for fields that `specs` maps, and the columns they replace."""
    mapped = resolve_specs(table.columns, specs)
    if "observation" in mapped or mapped["next_observation"].names:
        return {}, set()
    arguments = {key: value for key, value in table.observation_parts.items() if key not in mapped}
    return arguments, {name for name in table.columns if name.partition(".")[0] in _KEYS}


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OU"


def _validate_column(table: Table, key: str, name: str, values: np.ndarray) -> np.ndarray:
    cells.reject_ragged_lists(name, values)
    try:
        values = checks.validate_labels(name, values, len(values), None)
    except InputError as error:
        error.problem += f", or disable the {key} with {format_option(key, None)}"
        raise
    if values.dtype.kind not in "biufOU" or not values.size:
        raise InputError(f"holds {values.dtype} values, but an observation must be numbers or text", name)
    if table.is_untyped and _is_text(values):  # One "n/a" must not make a numeric column categorical.
        levels, codes = find_distinct(values)
        is_number = np.array([_NUMBER.fullmatch(level) is not None for level in levels])[codes]
        is_broken = np.array([_BROKEN_NUMBER.fullmatch(level) is not None for level in levels])[codes]
        if (is_invalid := ~is_number if is_number.mean() > 0.5 else is_broken).any():
            row = find_first_row(is_invalid)
            remedy = "fill it in or, if these are categories, start each with a letter"
            remedy += ", or remove the line if it holds units" * (row == 0)
            raise InputError(f"{values[row][:60]!r} is not a number, unlike other cells; {remedy}", name, row)
    return values
