"""Named columns from any source, converted one at a time so that a large log is never held twice."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ope._base import checks
from ope._base.errors import InputError, SourceLocator, find_first_row, reject_rows
from ope.io import cells

_ROUNDED_ID = r"^\d([.,]\d+)?E\+[1-9]\d$|^\d{16}\.0$"  # A spreadsheet keeps 15 digits, and shows fewer.


@dataclass(frozen=True)
class TextSource:
    """Text that can be reopened, to find the line number of an invalid row."""

    open_bytes: Callable[[], pa.NativeFile]
    encoding: str

    def open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open_bytes(), self.encoding, newline="")


@dataclass
class Table:
    """The columns of a source. The `field` of an `InputError` from a method is the column's name.

    Attributes:
        columns: Maps each name to an Arrow or NumPy array, or to a function that loads one.
        row_count: The number of rows.
        describe_row: Maps a row index to its location in the source. It outlives the table, so it must be
            picklable and must not reference the data.
        is_untyped: Whether text cells may represent numbers, as in a CSV file.
        decimal_comma: Whether such numbers use a decimal comma.
        manifest: The JSON manifest, if `Trajectories.write` wrote the table.
        settings: Arguments of `Trajectories` that the source's metadata specifies.
        file_starts: The first row of each file, for a directory.
        row_index: The index of a pandas frame.
        observation_parts: The observation arguments of `Trajectories`, if the source has them in parts. They
            replace the columns "observation.*" and "next_observation.*", unless the user maps those.
        has_unused_mask: Whether the column "action_mask" is from an environment, and was not obeyed.
    """

    columns: dict[str, Any]
    row_count: int
    describe_row: Callable[[int], str] = "row {}".format
    is_untyped: bool = False
    decimal_comma: bool = False
    manifest: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    file_starts: Any = (0,)
    row_index: Any = None
    observation_parts: dict[str, Any] = field(default_factory=dict)
    has_unused_mask: bool = False

    def update_locator(self, locator: SourceLocator) -> None:
        """Make `locator` describe this table's rows and columns."""
        locator.describe_row = self.describe_row
        locator.columns = {name: f"column {name!r}" for name in self.columns}

    def load_column(self, name: str) -> Any:
        """Return the column as a NumPy array or a decoded Arrow array, without parsing text."""
        column = self.columns[name]
        column = column() if callable(column) else column
        return column if isinstance(column, np.ndarray) else cells.decode_column(column)

    def read_values(self, name: str) -> np.ndarray:
        """Read a column with its stored type or, in an untyped table, its inferred type."""
        if not self.is_untyped:
            return self._convert_column(name, cells.to_numpy)
        infer_values = partial(cells.infer_values, decimal_comma=self.decimal_comma)
        return cells.downcast_floats(self._convert_column(name, infer_values))

    def read_labels(self, name: str) -> np.ndarray:
        """Like `read_values`, but keep the text if two cells, such as 1.1 and 1.10, parse to one number."""
        parse = self._parse_labels if self.is_untyped else cells.to_numpy
        return cells.downcast_floats(self._convert_column(name, parse))

    def read_ids(self, name: str) -> np.ndarray:
        """Like `read_labels`, but reject numbers that have lost digits."""
        values = self.read_labels(name)
        is_rounded = np.abs(values) >= 2**53 if values.dtype.kind == "f" else np.zeros(1)
        if self.is_untyped and cells.is_text(self.load_column(name)):
            is_rounded = self._convert_column(name, partial(cells.match_pattern, pattern=_ROUNDED_ID))
        reject_rows(is_rounded, "is too large to be exact as a float; write the ids as text", name)
        return values

    def read_numbers(self, name: str) -> np.ndarray:
        """Read a numeric column. Text is parsed in typed tables too, and may be a percentage."""

        def parse_text(text: pa.Array) -> np.ndarray:
            text = pc.replace_substring_regex(text, r"(\d)\s*%$", r"\1e-2")
            return cells.parse_numbers(name, text, self.decimal_comma)

        cells.reject_ragged_lists(name, values := self._convert_column(name, parse_text))
        return values[:, 0] if values.shape[1:] == (1,) else values

    def read_matrix(self, names: Sequence[str], missing_as_zero: bool = False) -> np.ndarray:
        """Read finite numeric columns as a float64 array of shape (row_count, len(names))."""
        matrix = np.empty((self.row_count, len(names)))
        for index, name in enumerate(names):
            column = checks.validate_column(name, self.read_numbers(name), self.row_count)
            column = checks.convert_to_floats(name, column)
            if not np.isfinite(column.sum()):
                checks.require_finite(name, column := np.where(np.isnan(column) & missing_as_zero, 0, column))
            matrix[:, index] = column
        return matrix

    def read_flags(self, name: str) -> np.ndarray:
        values = self._convert_column(name, partial(cells.parse_flags, name))
        return values[:, 0] if values.shape[1:] == (1,) else values

    def read_flag_lists(self, name: str) -> np.ndarray:
        """Like `read_flags`, but a cell may be a list, as in "[True, False]" or "[1 0]"."""

        def parse_text(text: pa.Array) -> np.ndarray:
            if not cells.match_pattern(text[:1], cells.LIST_START).all():
                return cells.parse_flags(name, text)
            for word, digit in (("true", "1"), ("false", "0")):
                text = pc.replace_substring_regex(text, rf"(?i)(np\.)?{word}_?", digit)
            return cells.parse_numbers(name, text, decimal_comma=False)

        cells.reject_ragged_lists(name, values := self._convert_column(name, parse_text))
        return values

    def _parse_labels(self, text: pa.Array) -> np.ndarray:
        values = cells.infer_values(text, self.decimal_comma)
        if values.dtype.kind not in "if" or values.ndim > 1:
            return values
        is_present = ~np.isnan(values)
        spellings = cells.to_numpy(pc.replace_substring_regex(text, r"[.,]0$", ""))[is_present]
        is_injective = len(np.unique(values[is_present])) == len(set(spellings))
        return values if is_injective else np.where(is_present, cells.to_numpy(text), np.array(None))

    def _convert_column(self, name: str, parse: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
        """Convert a column to NumPy. For text, `parse` receives only the distinct cells."""
        if not cells.is_text(column := self.load_column(name)):
            return column if isinstance(column, np.ndarray) else cells.to_numpy(column)
        encoded = column.dictionary_encode(null_encoding="encode")
        text, codes = encoded.dictionary, cells.to_numpy(encoded.indices)
        if self.manifest is None and pc.all(pc.string_is_ascii(text)).as_py() is False:
            text = pa.array([cell and normalize("NFC", cell) for cell in text.to_pylist()])
        try:
            return parse(cells.trim_text(text) if self.is_untyped else text)[codes]
        except InputError as error:
            raise InputError(error.problem, error.field, find_first_row(codes == error.row)) from None


def index_by_name(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Build a dict from (name, column) pairs, and reject duplicate names."""
    items = [(str(name), column) for name, column in items]
    for name, count in Counter(name for name, _ in items).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}; remove or rename all but one")
    return dict(items)


def describe_source_row(describe_row: Callable[[int], str], source_rows: np.ndarray, row: int) -> str:
    """Describe a row of a table that was derived from the `source_rows` of another."""
    return describe_row(int(source_rows[row]))


def describe_block_row(prefixes: Sequence[str], starts: np.ndarray, row: int) -> str:
    """Describe a row of concatenated blocks by its block's prefix and its index within the block."""
    block = int(np.searchsorted(starts, row, side="right")) - 1
    return f"{prefixes[block]} {row - starts[block]}"
