"""Convert Arrow columns to NumPy arrays, and parse text cells.

pyarrow imports pandas as soon as it converts a Python or NumPy value (`to_numpy`, `array`, a scalar
argument). That takes longer than evaluating a small log, so the common paths here avoid those calls.
"""

import re
from bisect import bisect
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ope._base.errors import InputError, find_first_row

type Column = np.ndarray | pa.Array | pa.ChunkedArray

# Missing values in a numeric column. In a text column, only "" is missing.
MISSING_TOKENS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N"]
LIST_START = r"^(array|tensor)?[\[(]"

_MISSING = f"^({'|'.join(map(re.escape, MISSING_TOKENS))})$"
_TRUE, _FALSE = r"^(true|yes|t|y|1|1[.,]0)$", r"^(false|no|f|n|0|0[.,]0)$"
_BASE64_OBJECT = re.compile(r"(BCJNG|gA[I-X])[\w+/]{12}")
_PROBE_ROWS = 100  # A check on these first rows rejects most columns without a full pass.


def is_text(column: Column) -> bool:
    return getattr(column, "type", None) in (pa.string(), pa.large_string())


def is_list(column: pa.Array | pa.Field) -> bool:
    return hasattr(column.type, "value_field") and not pa.types.is_map(column.type)


def decode_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one contiguous array without extension, dictionary, decimal or view types."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if pa.types.is_dictionary(column.type):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        column = pa.chunked_array([decode_column(chunk.dictionary).take(chunk.indices) for chunk in chunks])
    if pa.types.is_decimal(data_type := column.type):
        column = column.cast(pa.large_string())
        with suppress(pa.ArrowInvalid):  # An id that overflows int64 stays text.
            column = column.cast(pa.float64() if data_type.scale else pa.int64())
    elif pa.types.is_string(data_type) or pa.types.is_string_view(data_type):
        column = column.cast(pa.large_string())
    if isinstance(column, pa.ChunkedArray) and pa.types.is_primitive(column.type) and column.num_chunks:
        # The log keeps these buffers. In Arrow's default pool they would keep whole arenas resident.
        return pa.concat_arrays(column.chunks, memory_pool=pa.system_memory_pool())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def to_numpy(column: pa.Array) -> np.ndarray:
    """Convert a column. Nulls become NaN or None, and lists of equal length become a further axis."""
    if is_text(column):
        encoded = column.dictionary_encode(null_encoding="encode")
        return np.array(encoded.dictionary.to_pylist(), dtype=object)[to_numpy(encoded.indices)]
    is_complete = len(column) and not column.null_count
    if is_complete and is_list(column) and not np.ptp(lengths := to_numpy(pc.list_value_length(column))):
        items = to_numpy(decode_column(column.flatten()))
        return items.reshape(len(column), lengths[0], *items.shape[1:])
    if pa.types.is_nested(column.type):
        return np.fromiter(column.to_pylist(), dtype=object, count=len(column))
    if is_complete and pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(bool)
    if is_complete and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return np.from_dlpack(column)
    return column.to_numpy(zero_copy_only=False)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each cell matches `pattern`, ignoring case. Nulls do not match."""
    return to_numpy(pc.and_kleene(pc.match_substring_regex(text, pattern, ignore_case=True), text.is_valid()))


def replace_with_null(text: pa.Array, pattern: str = "^$") -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, pattern), pa.nulls(len(text), text.type), text)


def trim_text(column: pa.Array) -> pa.Array:
    """Strip whitespace from a text column, and make empty cells null. Other columns are unchanged."""
    return replace_with_null(pc.utf8_trim_whitespace(column)) if is_text(column) else column


def parse_text(name: str, text: pa.Array, data_type: pa.DataType, decimal_comma: bool = False) -> np.ndarray:
    """Cast `text` to `data_type`, or raise an `InputError` for the first invalid cell."""
    normalized = pc.replace_substring(replace_with_null(text, _MISSING), "\N{MINUS SIGN}", "-")
    if decimal_comma:  # A point is then a thousands separator or a mistake, so it must fail to parse.
        normalized = pc.replace_substring(pc.replace_substring(normalized, ".", "?"), ",", ".")
    if (parsed := _try_cast(normalized, data_type)) is not None:
        return to_numpy(parsed)
    row = bisect(range(len(text)), False, key=lambda end: _try_cast(normalized[: end + 1], data_type) is None)
    remedy = "like 1234,5, as elsewhere in this file" if decimal_comma else "like -1234.5"
    remedy += ", or remove the line if it holds units or a second header" * (row == 0)
    raise InputError(f"{text[row].as_py()[:60]!r} is not a number; write it {remedy}", name, row)


def parse_numbers(name: str, text: pa.Array, decimal_comma: bool) -> np.ndarray:
    """Parse floats. Cells like "[0.1, 0.9]", as pandas saves a list, become rows of a matrix."""
    if not match_pattern(text[:1], LIST_START).all():
        return parse_text(name, text, pa.float64(), decimal_comma)
    text = pc.replace_substring_regex(text, r"(np\.\w+|array|tensor)\(|, dtype=[\w.]+|\)", "")
    lists = pc.split_pattern_regex(pc.utf8_trim(text, "[]() "), r"[\[\],\s]+")
    reject_ragged_lists(name, items := to_numpy(lists))
    try:
        return parse_text(name, lists.flatten(), pa.float64()).reshape(items.shape)
    except InputError as error:
        raise InputError(error.problem, name, (error.row or 0) // items.shape[1]) from None


def parse_flags(name: str, text: pa.Array) -> np.ndarray:
    is_true = match_pattern(text, _TRUE)
    if (is_invalid := ~(is_true | match_pattern(text, _FALSE))).any():
        row = find_first_row(is_invalid)
        raise InputError(f"{text[row].as_py() or ''!r} is neither true (1) nor false (0)", name, row)
    return is_true


def infer_values(text: pa.Array, decimal_comma: bool) -> np.ndarray:
    """Parse numbers or booleans if every cell is one, and else keep the text. "007" and long ids are text."""
    with suppress(InputError):
        parse_numbers("", text[:_PROBE_ROWS], decimal_comma)
        if not match_pattern(text, r"^([-+]?0[\dx]|-?\d{16,}$)").any():
            return downcast_floats(parse_numbers("", text, decimal_comma))
    is_boolean = all(match_pattern(rows, "^(true|false)$").all() for rows in (text[:_PROBE_ROWS], text))
    return parse_flags("", text) if is_boolean else to_numpy(text)


def cast_integer_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast a text column to int64 if every cell is an integer without leading zeros."""
    with suppress(pa.ArrowInvalid):
        if is_text(column) and column[:_PROBE_ROWS].cast(pa.int64()) is not None:
            max_length = pc.max(pc.binary_length(column).filter(pc.starts_with(column, "0"))).as_py()
            return column if (max_length or 1) > 1 else column.cast(pa.int64())
    return column


def downcast_floats(values: np.ndarray) -> np.ndarray:
    """Cast a float vector to int64 if that is lossless."""
    exact = (((rows == rows.round()) & (abs(rows) < 2**53)).all() for rows in (values[:_PROBE_ROWS], values))
    return values.astype(np.int64) if values.dtype.kind == "f" and values.ndim == 1 and all(exact) else values


def reject_ragged_lists(name: str, values: np.ndarray) -> None:
    """Raise an `InputError` if `values` holds lists, which `to_numpy` leaves only if their lengths differ."""
    if values.dtype.kind == "O" and any(isinstance(cell, list) for cell in values.flat):
        lengths = np.array([len(cell) if isinstance(cell, list) else 0 for cell in values])
        row = find_first_row((lengths != lengths[0]) | (lengths == 0))
        raise InputError(f"holds {lengths[row]} numbers; all rows need the same nonzero count", name, row)


def is_serialized(values: np.ndarray) -> bool:
    """Return whether the cells are bytes, or base64 of an LZ4 frame or a pickle, as RLlib writes them."""
    first = values.flat[0] if values.size else None
    return isinstance(first, bytes) or bool(isinstance(first, str) and _BASE64_OBJECT.match(first))


def _try_cast(text: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        return text.cast(data_type)
    return None
