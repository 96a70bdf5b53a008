"""Open a file or a directory of part files, by its suffix."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import pyarrow as pa

from ope._base.errors import InputError, SourceLocator
from ope.io import cells
from ope.io.fields import HeaderHints
from ope.io.formats.delimited import read_delimited
from ope.io.formats.frames import is_nested, open_arrow_table
from ope.io.formats.json_lines import describe_json_row, read_json
from ope.io.manifest import MANIFEST_KEY, MAX_UNPACKED_WIDTH
from ope.io.table import Table, TextSource, describe_block_row, index_by_name

MAX_TEXT_BYTES = 4 * 2**30
MAX_ROWS = 1_000_000_000

# A gzip file may expand to this many bytes plus this multiple of its size, far more than real logs do.
_GZIP_BASE_BYTES, _MAX_GZIP_RATIO = 2**28, 200
_PARQUET, _JSON, _WORKBOOKS = {".parquet", ".pq"}, {".jsonl", ".ndjson", ".json"}, {".xlsx", ".xls", ".ods"}
_REMEDY = "save the table as CSV or Parquet"
_UNSUPPORTED = {
    (".pkl", ".pickle", ".joblib", ".pt"): f"is a pickle, which could run code when opened; {_REMEDY}",
    (".zip", ".bz2", ".xz", ".zst"): "is an archive; extract it first (only .gz is read directly)",
    (".npy", ".npz", ".feather", ".arrow"): f"is in an unsupported format; {_REMEDY}",
    (".h5", ".hdf5"): f"is an HDF5 file; for a Minari dataset pass its directory, and otherwise {_REMEDY}",
}


@contextmanager
def translate_errors(source: str) -> Iterator[SourceLocator]:
    """Convert any read failure in the block to an `InputError` with the yielded locator's location."""
    try:
        yield (locator := SourceLocator(source))
    except InputError as error:
        locator.add_location(error)
        raise error from None
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "that encoding's").upper()
        remedy = 'save it as UTF-8 CSV, or pass its encoding, such as encoding="utf-16" or encoding="cp1252"'
        raise InputError(f"{source}: is not {encoding} text; {remedy}") from None
    except (pa.ArrowException, OSError, OverflowError, MemoryError) as error:
        reason = "it does not fit in memory" if isinstance(error, MemoryError) else str(error).strip()[:300]
        raise InputError(f"{source}: cannot be read: {getattr(error, 'strerror', None) or reason}") from None


def open_file(path: Path, hints: HeaderHints, encoding: str, sheet: str | None = None) -> Table:
    path, suffix = path.absolute(), _get_suffix(path)
    if path.is_fifo():  # A pipe can be read only once, and has no suffix.
        data = path.read_bytes()
        text = TextSource(partial(pa.BufferReader, data), encoding)
        return _parse_text(text, hints, is_json=data.lstrip().startswith((b"{", b"[")))
    if path.is_dir():
        return _open_directory(path, encoding)
    if problem := next((problem for suffixes, problem in _UNSUPPORTED.items() if suffix in suffixes), None):
        raise InputError(problem)
    path.open("rb").close()  # Python's message for a missing file is clearer than Arrow's.
    if suffix in _PARQUET:
        return _open_parquet(path)
    text = _convert_sheet(path, sheet) if suffix in _WORKBOOKS else _open_text(path, encoding)
    return _parse_text(text, hints, is_json=suffix in _JSON)


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parse_text(text: TextSource, hints: HeaderHints, is_json: bool) -> Table:
    if is_json:
        return open_arrow_table(read_json(text), partial(describe_json_row, text))
    table = read_delimited(text, hints)
    if MANIFEST_KEY in table.columns:
        manifests = cells.trim_text(table.load_column(MANIFEST_KEY).unique()).drop_null().to_pylist()
        if len(manifests) > 1:
            raise InputError("describes several different logs; remove this column", MANIFEST_KEY)
        table.manifest = str(manifests[0]) if manifests else None
        del table.columns[MANIFEST_KEY]
    return table


def _open_text(path: Path, encoding: str) -> TextSource:
    """Open a text file, after checking its decompressed size without holding it in memory."""
    size, compression = path.stat().st_size, "gzip" if path.suffix.lower() == ".gz" else None
    text = TextSource(partial(pa.input_stream, path, compression), encoding)
    max_size = min(_GZIP_BASE_BYTES + _MAX_GZIP_RATIO * size, MAX_TEXT_BYTES)
    if compression:
        with text.open_bytes() as stream:
            size = sum(len(stream.read_buffer(2**22)) for _ in range(max_size // 2**22 + 1))
    if size > max_size:
        raise InputError(f"holds more than {max_size / 2**30:.2g} GiB of text; use Parquet")
    try:
        if not any(map(str.strip, text.open_text())):
            raise InputError("is empty")
    except LookupError, TypeError:
        raise InputError(f"{encoding!r} is not a text encoding") from None
    return text


def _convert_sheet(path: Path, sheet: str | None) -> TextSource:
    """Convert a workbook's sheet to CSV, so that the same parsing rules apply to both."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise InputError("is a workbook, which needs the excel extra, as in pip install '.[excel]'") from None
    try:
        book = calamine.load_workbook(path)
        loaded = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        sheets = {worksheet.name: worksheet for worksheet in loaded if worksheet.height}
    except calamine.CalamineError as error:
        raise InputError(f"is not a readable workbook ({error})") from None
    first_name = next(iter(sheets), "")
    if (sheet := sheet or (first_name if len(sheets) == 1 else "")) not in sheets:
        raise InputError(f'has the sheets {list(sheets)}; select one, as in sheet="{first_name}"')
    csv.writer(text := io.StringIO()).writerows(sheets[sheet].to_python(False, preserve_errors=True))
    return TextSource(partial(pa.BufferReader, text.getvalue().encode()), "utf-8")


def _open_parquet(path: Path) -> Table:
    """Open a Parquet file. Unless its schema is nested, each column is loaded when it is read."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pa.OSFile(str(path)), pre_buffer=False)
    schema, row_count = file.schema_arrow, file.metadata.num_rows
    if row_count > MAX_ROWS:
        raise InputError(f"has {row_count:,} rows, above the limit of {MAX_ROWS:,}")

    manifest = (schema.metadata or {}).get(MANIFEST_KEY.encode(), b"").decode() or None

    def load_column(name: str) -> cells.Column:
        if manifest and pa.types.is_fixed_size_binary(schema.field(name).type):
            return _read_bytes(file, name)
        if (width := getattr(schema.field(name).type, "list_size", 0)) > MAX_UNPACKED_WIDTH:
            batches = file.iter_batches(1 + 2**22 // width, columns=[name])  # In small batches.
            rows = chain.from_iterable(cells.to_numpy(batch.column(name)) for batch in batches)
            first = np.asarray(next(rows))
            return np.fromiter(chain([first], rows), np.dtype((first.dtype, first.shape)), row_count)
        column = file.read([name], use_threads=False).column(name)
        column.validate(full=True)
        if len(column) != row_count:
            raise InputError(f"is damaged: it has {len(column):,} of the file's {row_count:,} rows", name)
        return column

    columns = index_by_name((name, partial(load_column, name)) for name in schema.names)
    is_lazy = row_count and not any(map(is_nested, schema))
    table = Table(columns, row_count) if is_lazy else open_arrow_table(file.read())
    if not is_lazy and manifest:
        names = [field.name for field in schema if pa.types.is_fixed_size_binary(field.type)]
        table.columns |= {name: columns[name] for name in names}
    return replace(table, manifest=manifest)


def _read_bytes(file: Any, name: str) -> np.ndarray:
    """Read a Parquet file's column of fixed-size binary values as uint8, of shape (row_count, width)."""
    width, start = file.schema_arrow.field(name).type.byte_width, 0
    data = np.empty((file.metadata.num_rows, width), np.uint8)
    for batch in file.iter_batches(1 + 2**22 // width, columns=[name], use_threads=False):
        if (column := batch.column(name)).null_count:
            raise InputError("is empty; fill it in", name, start + column.is_null().index(True).as_py())
        values = np.frombuffer(column.buffers()[1], np.uint8, len(column) * width, column.offset * width)
        data[start : start + len(column)] = values.reshape(-1, width)
        start += len(column)
    if start != len(data):
        raise InputError(f"is damaged: it has {start:,} of the file's {len(data):,} rows", name)
    return data


def _open_directory(directory: Path, encoding: str) -> Table:
    """Concatenate part files, as RLlib, Dask and Spark write them. Hive partitions become columns."""
    from pyarrow.parquet import ParquetFile

    if any((directory / name).exists() for name in ("_delta_log", ".hoodie", "metadata/version-hint.text")):
        raise InputError(f"is a versioned table, whose files include deleted rows; {_REMEDY}")
    nonempty = (path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
    paths = [path.relative_to(directory) for path in nonempty]
    paths = [path for path in paths if not any(name.startswith((".", "_")) for name in path.parts)]
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))  # 2 before 10.
    suffixes = set(map(_get_suffix, paths))
    if paths and suffixes <= _PARQUET:
        tables = [ParquetFile(directory / path).read() for path in paths]
    elif paths and suffixes <= _JSON:
        tables = [read_json(_open_text(directory / path, encoding)) for path in paths]
    else:
        raise InputError("is a directory, but not of only Parquet files, only JSON files or a Minari dataset")
    if any(MANIFEST_KEY.encode() in (table.schema.metadata or {}) for table in tables):
        raise InputError("holds saved logs, whose episode ids and settings may conflict; pass one file")

    starts = np.cumsum([0, *map(len, tables)])
    joined = pa.concat_tables(list(filter(len, tables)) or tables[:1], promote_options="permissive")
    queries = ("&".join(path.parent.parts).replace("__HIVE_DEFAULT_PARTITION__", "") for path in paths)
    partitions = [dict(parse_qsl(query)) for query in queries]
    for key in sorted(set(chain(*partitions)) - set(joined.column_names)):
        text = pa.array([partition.get(key) for partition in partitions], pa.large_string())
        joined = joined.append_column(key, pa.array(cells.infer_values(text, False).repeat(np.diff(starts))))
    describe_row = partial(describe_block_row, [f"{path}, row" for path in paths], starts)
    return replace(open_arrow_table(joined, describe_row), file_starts=starts)
