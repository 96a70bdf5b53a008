"""The format of saved logs: ordinary columns, and a manifest that describes them.

The manifest is JSON: the format version, the log's settings, and each array's columns, type and shape.
Parquet stores it in the schema's metadata. CSV stores it in the first cell of the last column, since pandas
and spreadsheets would misread a comment line.

Version 2 added logs without propensities and `action_bounds`. Version 3 added `weight` and `reward_name`.
Version 4 added text observation columns, `observation_kind`, `action_mask`, `behavior_log_prob` and sparse
targets. Version 5 added observations and actions in parts, and images as binary columns in Parquet.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ope._base.errors import InputError, reject_rows
from ope._base.trees import build_tree
from ope.data.actions import SparseProbabilities
from ope.data.columns import ColumnTable
from ope.io import cells
from ope.io.fields import ColumnSpecs, get_target_name, resolve_specs
from ope.io.names import format_names, format_option
from ope.io.table import Table, index_by_name

MANIFEST_KEY = "ope_format"
VERSION = 5
MAX_UNPACKED_WIDTH = 256  # Parquet stores wider arrays, other than images, in one list-valued column.
ARRAY_FIELDS = ["episode", "step", "action", "reward", "behavior_prob", "behavior_log_prob", "action_mask"]
ARRAY_FIELDS += ["observation", "next_observation", "terminated", "truncated", "q", "weight"]
OBSERVATION_FIELDS = ("observation", "next_observation")

_REQUIRED_SETTINGS = ("horizon", "action_labels", "propensities_estimated")
_OPTIONAL_SETTINGS = {"reward_name": "", "observation_names": None, "observation_kind": None}
# If the user maps the key, the stored field is not restored.
_OVERRIDES = {"time": "step", "observation": "next_observation"}
_OVERRIDES |= dict.fromkeys(("behavior_prob", "behavior_logprob"), "behavior_log_prob")


@dataclass(frozen=True)
class Entry:
    """The description of one stored array. The attribute names are keys of the manifest.

    Attributes:
        field: The argument of `Trajectories`.
        name: The key in `targets` or `extra`, or None for other fields.
        column: The name of the column, or the prefix of the columns.
        dtype: The NumPy type, or "json" for objects other than text.
        shape: The shape of one row.
        packed: Whether it is one list-valued column, instead of a column per number.
        text_columns: The indices of the observation's columns that hold text instead of `dtype`.
        action_count: If nonzero, this is a sparse target of shape (2, k): action indices and probabilities.
        path: For a part of an observation, the dict keys and tuple indices that lead to it.
        binary: Whether it is one column of each row's little-endian bytes, in row-major order.
    """

    field: str
    name: str | None
    column: str
    dtype: str
    shape: Sequence[int]
    packed: bool = False
    text_columns: Sequence[int] = ()
    action_count: int = 0
    path: Sequence[str | int] = ()
    binary: bool = False

    @property
    def is_per_action(self) -> bool:
        return self.field in ("behavior_prob", "targets", "q", "action_mask") and len(self.shape) == 1

    def get_columns(self, labels: Sequence[Any] | None) -> list[str]:
        if self.packed or self.binary or not self.shape:
            return [self.column]
        suffixes = labels if self.is_per_action and labels is not None else range(math.prod(self.shape))
        if self.action_count:
            suffixes = [f"{kind}_{index}" for kind in ("index", "prob") for index in range(self.shape[-1])]
        return [f"{self.column}_{suffix}".strip() for suffix in suffixes]

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes that differ from their defaults."""
        return {key: value for key, value in vars(self).items() if value != getattr(Entry, key, MISSING)}

    def is_valid(self, column_count: int) -> bool:
        return (
            self.field in (ARRAY_FIELDS if self.name is None else ("targets", "extra"))
            and isinstance(self.name, str | None)
            and isinstance(self.column, str)
            and (self.dtype == "json" or np.dtype(self.dtype).kind in "biufmMOU")
            and all(isinstance(size, int) and size > 0 for size in self.shape)
            and (self.packed or self.binary or math.prod(self.shape) <= max(column_count, 100_000))
            and all(isinstance(number, int) for number in (*self.text_columns, self.action_count))
            and all(isinstance(key, str | int) for key in self.path)
            and (not self.path or self.field in OBSERVATION_FIELDS)
            and (not self.binary or np.dtype(self.dtype).kind in "biuf")
            and (not self.action_count or (len(self.shape), self.shape[0], self.dtype) == (2, 2, "float64"))
        )


def restore_arguments(table: Table, specs: ColumnSpecs, labels: Any) -> tuple[dict[str, Any], set[str]]:
    """Return the arguments of `Trajectories` that a table's manifest describes, and the columns they use.

    Arrays with a missing column, and fields that `specs` maps, are left to be read by name.

    Args:
        table: Any table. Without a manifest, nothing is restored.
        specs: The user's assignment of columns to fields.
        labels: The user's `action_labels`, which replace the stored ones, or None.
    """
    if table.manifest is None:
        return {}, set()
    arguments, entries = _parse_manifest(table.manifest, len(table.columns))
    keys = [*resolve_specs(table.columns, specs)]
    keys += [_OVERRIDES[key] for key in keys if key in _OVERRIDES]
    overridden = {("targets", get_target_name(key)) if get_target_name(key) else (key, None) for key in keys}
    used_columns, one_hot = set[str](), arguments.pop("one_hot")
    for entry in entries:
        if entry.binary and entry.column in table.columns:  # The user may map the column, too.
            table.columns[entry.column] = partial(_decode_binary, table.columns[entry.column], entry)
    for field in OBSERVATION_FIELDS:
        parts = [entry for entry in entries if entry.path and entry.field == field]
        names = [name for entry in parts for name in entry.get_columns(None)]
        if (field, None) not in overridden and table.columns.keys() & names:
            arguments[field] = _load_parts(table, parts)
            used_columns.update(names)
    for entry in (entry for entry in entries if not entry.path):
        names = entry.get_columns(arguments["action_labels"])
        is_read_by_name = labels is not None and entry.is_per_action and entry.field != "action_mask"
        if is_read_by_name or (entry.field, entry.name) in overridden or set(names) - table.columns.keys():
            continue
        array = _load_array(table, entry, names, arguments["observation_names"])
        if isinstance(array, ColumnTable):
            array.one_hot = one_hot
        if labels is not None and (entry.action_count or entry.field == "action_mask"):
            array = _reorder_actions(array, arguments["action_labels"], labels)
        used_columns.update(names)
        if entry.name is None:
            arguments[entry.field] = array
        else:
            arguments.setdefault(entry.field, {})[entry.name] = array
        if entry.field == "extra" and len(names) == 1:
            table.columns[names[0]] = array  # The user may map it to a field, with its restored type.
    if "observation" not in arguments:
        arguments |= {"observation_names": None, "observation_kind": None}
    if "action" not in arguments:
        arguments["action_ranges"] = None
    return arguments, used_columns


def _parse_manifest(text: str, column_count: int) -> tuple[dict[str, Any], list[Entry]]:
    version = VERSION
    with suppress(ValueError, LookupError, TypeError, SyntaxError, RecursionError):
        manifest = _OPTIONAL_SETTINGS | json.loads(text)
        version = max(manifest["version"], VERSION)
        entries = [Entry(**entry) for entry in manifest["arrays"]]
        settings: dict[str, Any] = {key: manifest[key] for key in (*_REQUIRED_SETTINGS, *_OPTIONAL_SETTINGS)}
        if (ranges := manifest.get("action_ranges")) is not None:
            settings["action_ranges"] = [range(*bounds) for bounds in ranges]
        if (bounds := manifest.get("action_bounds")) is not None:
            settings["action_bounds"] = np.array(bounds, dtype=np.float64)
        settings["one_hot"] = bool(manifest.get("one_hot", True))
        if not any(entry.field in ("behavior_prob", "behavior_log_prob") for entry in entries):
            settings["behavior_prob"] = None
        lists = [settings[key] for key in ("action_labels", "observation_names") if settings[key] is not None]
        are_lists = all(isinstance(items, list) for items in lists)
        are_lists &= all(isinstance(item, str | int | float) for item in chain(*lists))
        if version == VERSION and are_lists and all(entry.is_valid(column_count) for entry in entries):
            return settings, entries
    if version > VERSION:
        problem = f"is in format version {version}, and this release reads up to version {VERSION}"
        raise InputError(f"{problem}; upgrade ope-harness")
    raise InputError(f"its {MANIFEST_KEY} entry is damaged; restore the file, or remove that entry")


def _load_parts(table: Table, entries: list[Entry]) -> Any:
    """Load the parts of one field as a dict or a tuple of arrays."""
    leaves = []
    for entry in entries:
        names = entry.get_columns(None)
        if missing := [name for name in names if name not in table.columns]:
            remedy = f"restore it, or map the other columns with {format_option(entry.field)}"
            raise InputError(f"lacks the column {missing[0]!r} that {MANIFEST_KEY} records; {remedy}")
        leaves.append((tuple(entry.path), _load_array(table, entry, names, None)))
    return build_tree(leaves)


def _decode_binary(column: Any, entry: Entry) -> np.ndarray:
    """View a binary column, which is loaded as uint8 of shape (row_count, width), as images."""
    data, dtype = column() if callable(column) else column, np.dtype(entry.dtype).newbyteorder("<")
    width = math.prod(entry.shape) * dtype.itemsize
    if not isinstance(data, np.ndarray) or (data.dtype, data.shape[1:]) != (np.uint8, (width,)):
        raise InputError(f"does not hold the {width} bytes per row that {MANIFEST_KEY} records", entry.column)
    return data.view(dtype).astype(entry.dtype, copy=False).reshape(len(data), *entry.shape)


def _load_array(table: Table, entry: Entry, names: list[str], observation_names: Any) -> Any:
    dtypes = dict.fromkeys(entry.text_columns, "object")
    columns = (_load_column(table, name, dtypes.get(index, entry.dtype)) for index, name in enumerate(names))
    if entry.text_columns and len(observation_names or ()) == len(names):
        return ColumnTable(index_by_name(zip(observation_names, columns, strict=True)))
    array = next(columns)
    if len(names) > 1:  # The array is filled column by column, so that the data is never held twice.
        array = np.repeat(array[:, None], len(names), axis=1)
        for index, values in enumerate(columns, 1):
            array = array.astype(np.result_type(array, values), copy=False)
            array[:, index] = values
    if entry.text_columns or array.size != len(array) * math.prod(entry.shape):
        raise InputError(f"does not have the shape that {MANIFEST_KEY} records", names[0])
    array = array.reshape(len(array), *entry.shape)
    if not entry.action_count:
        return array
    indices, probabilities = array[:, 0], array[:, 1]
    is_valid = (indices >= 0) & (indices < entry.action_count) & (indices == indices.round())
    reject_rows(~is_valid, f"must be an action index below {entry.action_count}", names[0])
    return SparseProbabilities(indices.astype(np.int64), probabilities, entry.action_count)


def _load_column(table: Table, name: str, dtype_name: str) -> np.ndarray:
    dtype, column = np.dtype(object if dtype_name == "json" else dtype_name), table.load_column(name)
    may_be_integers = dtype.kind in "ium" and cells.is_text(column)
    if not table.is_untyped or isinstance(column, np.ndarray):
        values = table.read_values(name)
    elif dtype.kind in "OUM":  # Remove the apostrophe that the writer adds to keep text from being parsed.
        text = cells.replace_with_null(column.cast(pa.large_string()))
        values = cells.to_numpy(pc.replace_substring_regex(text, "^'", "", max_replacements=1))
    elif may_be_integers and cells.match_pattern(column.unique(), r"^-?\d+$").all():  # Floats lose digits.
        values = cells.to_numpy(column.cast(pa.uint64() if dtype.kind == "u" else pa.int64()))
    else:
        values = table.read_flags(name) if dtype.kind == "b" else table.read_numbers(name)
    try:
        if dtype_name == "json":
            return np.fromiter(map(json.loads, values), dtype=object, count=len(values))
        if dtype.kind == "U" and None in values.ravel().tolist():
            return values
        with np.errstate(all="ignore"):
            typed = values.astype(str if dtype.kind == "U" else dtype, copy=False)
    except ValueError, TypeError, OverflowError:
        raise InputError(f"does not hold the {dtype_name} values that {MANIFEST_KEY} records", name) from None
    was_edited = dtype.kind in "iub" and typed is not values and not np.array_equal(typed, values)
    return values if was_edited else typed


def _reorder_actions(array: Any, stored_labels: Sequence[Any] | None, labels: Sequence[Any]) -> Any:
    """Permute the actions of a mask or a sparse target from `stored_labels` to `labels`."""
    stored_indices = {str(label): index for index, label in enumerate(stored_labels or range(array.shape[1]))}
    if sorted(map(str, labels)) != sorted(stored_indices):
        raise InputError(f"must list the saved actions, {format_names(stored_indices)}", "action_labels")
    order = [stored_indices[str(label)] for label in labels]
    if isinstance(array, SparseProbabilities):
        return replace(array, actions=np.argsort(order)[array.actions])
    return array[:, order]
