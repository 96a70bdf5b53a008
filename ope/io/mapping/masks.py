"""Decide which columns hold the action mask, and read them."""

import warnings
from collections.abc import Sequence

import numpy as np

from ope._base import checks
from ope._base.errors import InputError
from ope.data.episodes import find_distinct
from ope.io.fields import FieldMap
from ope.io.mapping.actions import match_labels
from ope.io.names import format_option, normalize_name
from ope.io.table import Table


def unmap_unrelated_masks(table: Table, fields: FieldMap, action: np.ndarray) -> None:
    """Remove the field "action_mask" from `fields`, in place, if its columns only resemble a mask.

    A name that starts with "mask" may mean something else, as in "mask_type", or a "mask" of padding rows.
    """
    columns = fields["action_mask"]
    if columns.is_explicit or not columns.names:
        return
    if "action" in normalize_name(columns.names[0]).partition("mask")[0]:
        if not (is_mask := not table.has_unused_mask):
            problem = "The action_mask of the dataset does not fit its logged actions, so it was not applied"
            warnings.warn(f"{problem}; pass {format_option('action_mask', None)} to confirm.", stacklevel=2)
    elif action.ndim > 1:
        is_mask = False
    else:
        is_mask = bool(set(match_labels(find_distinct(action)[0], columns.by_label)) - {None})
        if is_mask:
            columns.single = None
            columns.by_label = {
                key: name for key, name in columns.by_label.items() if _has_flags(table, name)
            }
        is_mask = bool(is_mask and columns.by_label)
    if not is_mask:
        del fields["action_mask"]


def read_mask_columns(table: Table, names: Sequence[str]) -> np.ndarray:
    """Read a column of flags for each action, or one column of lists, as (row_count, actions)."""
    columns = [table.read_flag_lists(name) for name in names]
    if len(columns) == 1 and columns[0].ndim == 1:
        remedy = "write a list of flags such as [1, 0, 1], or a column action_mask_<action> for each action"
        raise InputError(
            f"has one value per row; {remedy}, or pass {format_option('action_mask', None)}", names[0]
        )
    if len(columns) == 1:
        return columns[0]
    pairs = zip(names, columns, strict=True)
    return np.column_stack([checks.validate_flags(name, flags, table.row_count) for name, flags in pairs])


def _has_flags(table: Table, name: str) -> bool:
    """Return whether most values are flags, so that one invalid cell is an error instead of hiding a mask."""
    values = table.read_values(name)
    spellings = ("0", "1", "0.0", "1.0", "true", "false", "yes", "no", "t", "f", "y", "n")
    is_flag = np.isin(np.strings.lower(values[:1000].astype(str)), spellings)
    return values.ndim == 1 and bool(is_flag.mean() > 0.5)
