"""Save a log as Parquet or CSV, in the format that `manifest` describes."""

import csv
import gzip
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import WriteOptions, write_csv
from pyarrow.parquet import ParquetWriter

from ope._base.atomic import open_atomic
from ope._base.errors import InputError
from ope._base.progress import track_progress
from ope.data.actions import SparseProbabilities
from ope.data.parts import Part, is_image_shape
from ope.data.trajectories import Trajectories
from ope.io.formats.delimited import MAX_COLUMNS
from ope.io.manifest import ARRAY_FIELDS, MANIFEST_KEY, MAX_UNPACKED_WIDTH, OBSERVATION_FIELDS, VERSION, Entry

type Arrays = list[tuple[Entry, np.ndarray | _PartRows]]

_CELLS_PER_BATCH = 2**23
_MIN_BINARY_WIDTH = 64  # Parquet stores a smaller image as a column per number.
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}
# Text that a spreadsheet would evaluate, or that it or pandas would parse as a number, date or missing value.
_AMBIGUOUS_TEXT = r"^([\s=+@'#<-]|\.\d|[\d][\d\s.,:/eE%-]*$|(none|null|na|n/a|nan|inf|infinity|true|false|)$)"


@dataclass(frozen=True)
class _PartRows:
    """A part of the coded observations, which is decoded one slice of rows at a time."""

    part: Part
    coded: np.ndarray

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.part.decode(self.coded[rows])


def write_log(log: Trajectories, path: str | os.PathLike[str]) -> None:
    """Write `log` atomically, in the format that the suffix of `path` specifies."""
    path = Path(path).expanduser()
    suffix = next(filter(path.name.lower().endswith, (".parquet", *_SEPARATORS)), None)
    if suffix is None:
        raise InputError(f"cannot infer the format of {path}; end it in .parquet, {', '.join(_SEPARATORS)}")
    labels, is_csv = log.action_labels or (), suffix != ".parquet"
    spellings = {str(label).rstrip() for label in labels if isinstance(label, str | int | float)}
    if len(spellings) < len(labels):
        raise InputError("must be numbers or text with distinct spellings to be saved", "action_labels")
    arrays = _describe_arrays(log, is_csv)
    manifest = _serialize_manifest(log, arrays)
    width = sum(len(entry.get_columns(log.action_labels)) for entry, _ in arrays)
    if is_csv and (width >= MAX_COLUMNS or len(manifest) > csv.field_size_limit()):
        limits = f"{MAX_COLUMNS:,} columns, and {csv.field_size_limit():,} characters in {MANIFEST_KEY}"
        raise InputError(f"the log has too many columns or labels for CSV (at most {limits}); use Parquet")

    batches = _iterate_batches(log, arrays, is_csv)
    with open_atomic(path) as file:
        if is_csv:
            return _write_csv(file, batches, manifest, suffix)
        first = next(batches)
        schema = first.schema.with_metadata({MANIFEST_KEY: manifest})
        compression = "zstd" if any(entry.binary for entry, _ in arrays) else "snappy"
        with ParquetWriter(file, schema, compression=compression) as writer:
            for batch in chain([first], batches):
                writer.write_table(batch)


def _write_csv(file: Any, batches: Iterator[pa.Table], manifest: str, suffix: str) -> None:
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if ".gz" in suffix else nullcontext(file) as stream:
        for index, batch in enumerate(batches):
            column = pa.array([None if index else manifest] + [None] * (len(batch) - 1), pa.string())
            options = WriteOptions(include_header=index == 0, delimiter=_SEPARATORS[suffix])
            write_csv(batch.append_column(MANIFEST_KEY, column), stream, options)


def _serialize_manifest(log: Trajectories, arrays: Arrays) -> str:
    keys = ("horizon", "action_labels", "propensities_estimated", "reward_name", "observation_kind")
    manifest = {"version": VERSION} | {key: getattr(log, key) for key in keys}
    manifest |= {
        "observation_names": None if log.schema.parts else log.schema.names,
        "one_hot": log.schema.one_hot,
    }
    if log.action_ranges is not None:
        manifest["action_ranges"] = [(values.start, values.stop) for values in log.action_ranges]
    if log.action_bounds is not None:  # As text, since JSON has no infinity.
        manifest["action_bounds"] = np.array(log.action_bounds).astype(str).tolist()
    manifest["arrays"] = [entry.to_dict() for entry, _ in arrays]
    return json.dumps(manifest, separators=(",", ":"), default=dict)


def _iterate_arrays(log: Trajectories) -> Iterator[tuple[str, Any, str, Any]]:
    """Yield the field, key, preferred column name and value of each array. Absent fields yield None."""
    stem = "state" if getattr(log.coded_observation, "ndim", 0) == 1 else "obs"
    logged = log.behavior_prob if log.behavior_log_prob is None else None  # The logarithms replace it.
    behavior_prob = logged if log.behavior_distribution is None else log.behavior_distribution
    special_cases = {
        "behavior_prob": ("behavior_prob", behavior_prob),
        "behavior_log_prob": ("behavior_logprob", log.behavior_log_prob),
        "observation": (stem, log.coded_observation),
        "next_observation": (f"next_{stem}", log.coded_next_observation),
    }
    for field in ARRAY_FIELDS:
        column, array = special_cases.get(field) or (field, getattr(log, field))
        if field in OBSERVATION_FIELDS and log.schema.parts and array is not None:
            yield from (
                (field, None, f"{column}.{part.name}", _PartRows(part, array)) for part in log.schema.parts
            )
        else:
            yield field, None, column, array
    for name, array in log.targets.items():
        template = "sparse_{}" if isinstance(array, SparseProbabilities) else "{}_prob"
        yield "targets", name, template.format("target" if name == "target" else f"target_{name}"), array
    yield from (("extra", name, str(name), array) for name, array in log.extra.items())


def _describe_arrays(log: Trajectories, is_csv: bool) -> Arrays:
    """Pair each array with its manifest entry, under a unique column name."""
    arrays, used_columns = [], {MANIFEST_KEY}
    for field, name, column, array in _iterate_arrays(log):
        if array is None:
            continue
        if action_count := getattr(array, "action_count", 0):
            array = np.stack([array.actions, array.weights], axis=1, dtype=np.float64)
        path = array.part.path if isinstance(array, _PartRows) else ()
        sample = array[:1] if path else array
        if (field in ("targets", "extra") and not isinstance(name, str)) or not sample.size:
            raise InputError(f"{name!r} cannot be saved; it needs a str as its name, and some values", field)
        header = re.sub(r"^(?=[\s=+@'-])", "'", column).strip() or "'"  # Not a formula, and safe to trim.
        text_columns = tuple(log.schema.categories) if field in OBSERVATION_FIELDS and not path else ()
        entry = Entry(field, name, header, _get_dtype(column, sample), sample.shape[1:], path=path)
        entry = replace(entry, text_columns=text_columns, action_count=int(action_count))
        if sample.dtype.kind in "biuf" and not (is_csv or entry.is_per_action or text_columns):
            is_image = field in OBSERVATION_FIELDS and is_image_shape(entry.shape)
            binary = is_image and sample[0].size >= _MIN_BINARY_WIDTH
            entry = replace(entry, binary=binary, packed=not binary and sample[0].size > MAX_UNPACKED_WIDTH)
        while not used_columns.isdisjoint(entry.get_columns(log.action_labels)):
            entry = replace(entry, column=f"{field}_{entry.column}")
        used_columns.update(entry.get_columns(log.action_labels))
        arrays.append((entry, array))
    return arrays


def _get_dtype(column: str, array: np.ndarray) -> str:
    if array.dtype.kind == "O":
        return "object" if all(isinstance(cell, str | None) for cell in array.flat) else "json"
    if array.dtype.kind not in "biufmMU" or (array.dtype.kind == "f" and array.dtype.itemsize > 8):
        raise InputError(f"holds {array.dtype} values, which cannot be saved; convert or remove it", column)
    return "str" if array.dtype.kind == "U" else array.dtype.name


def _iterate_batches(log: Trajectories, arrays: Arrays, is_csv: bool) -> Iterator[pa.Table]:
    batch_size = max(1, _CELLS_PER_BATCH // sum(math.prod(entry.shape) for entry, _ in arrays))
    for start in track_progress(range(0, len(log), batch_size), "Writing"):
        columns = {}
        for entry, array in arrays:
            rows = array[start : start + batch_size].reshape(-1, math.prod(entry.shape))
            if entry.binary:
                data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).view(np.uint8)
                buffers = [None, pa.py_buffer(data)]
                columns[entry.column] = pa.Array.from_buffers(pa.binary(data.shape[1]), len(data), buffers)
                continue
            if entry.packed:
                items = _convert_column(entry, rows.ravel(), is_csv)
                columns[entry.column] = pa.FixedSizeListArray.from_arrays(items, rows.shape[1])
                continue
            for index, name in enumerate(entry.get_columns(log.action_labels)):
                values = rows[:, index]
                if index in entry.text_columns:
                    values = np.array(log.schema.categories[index], dtype=object)[values.astype(np.intp)]
                columns[name] = _convert_column(entry, values, is_csv)
        yield pa.table(columns)


def _convert_column(entry: Entry, values: np.ndarray, is_csv: bool) -> pa.Array:
    kind = values.dtype.kind
    if kind in "OU":
        try:
            encode = json.JSONEncoder(default=_convert_numpy_value).encode
            items = list(map(encode, values)) if entry.dtype == "json" else values.tolist()
            text = pa.array(items, pa.string())
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot be saved ({error}); convert or remove it", entry.column) from None
        return _escape_text(text) if is_csv else text
    if kind == "m":
        return pa.array(values.astype(np.int64))
    if kind == "M":
        return pa.array(values.astype(str if is_csv else np.promote_types(values.dtype, "datetime64[ms]")))
    native = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return pa.array(values.astype(native, copy=False))


def _escape_text(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to the cells that a CSV reader would not keep as text."""
    is_ambiguous = pc.match_substring_regex(text, _AMBIGUOUS_TEXT, ignore_case=True)
    return pc.if_else(is_ambiguous, pc.binary_replace_slice(text, 0, 0, "'"), text)


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
