"""Read actions, and match them to the labels in column names and other columns, never by position."""

from collections.abc import Collection, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from ope._base import checks
from ope._base.errors import InputError, find_first_row
from ope.data.actions import Probabilities, make_deterministic_probabilities
from ope.data.episodes import find_distinct
from ope.io import cells
from ope.io.fields import FieldColumns, FieldMap, get_target_name
from ope.io.names import format_names, normalize_name
from ope.io.table import Table

_MAX_FRACTIONAL_LABELS = 100  # Actions such as 0.5 and 1.5 are labels, but hundreds of them are continuous.
_MAX_RESPELLED_LABELS = 1000


def read_actions(table: Table, columns: FieldColumns) -> np.ndarray:
    name = columns.names[0]
    action = table.read_matrix(columns.names) if columns.by_label else table.read_values(name)
    if cells.is_serialized(action):
        raise InputError("holds serialized objects, which are never unpickled", name)
    return checks.validate_labels(name, action, table.row_count, (1, 2))


def read_deterministic_target(table: Table, name: str, labels: Sequence[Any] | None) -> Probabilities:
    """Read the policy that always takes the action in the column `name`."""
    target_labels, codes = _read_distinct(table, name)
    fraction_count = sum(isinstance(label, float) and not label.is_integer() for label in labels or ())
    if labels is None or fraction_count > _MAX_FRACTIONAL_LABELS:
        raise InputError("needs discrete actions; if they are continuous, pass action_bounds=", name)
    indices = match_labels(target_labels, labels)
    if None in indices:
        problem = f"{target_labels[indices.index(None)]!r} is not among the actions ({format_names(labels)})"
        raise InputError(problem, name, find_first_row(codes == indices.index(None)))
    return make_deterministic_probabilities(np.array(indices)[codes], len(labels))


def infer_labels(table: Table, fields: FieldMap, action: np.ndarray) -> list[Any] | None:
    """Return the actions that the columns name, typed like `action`, or None if they name none."""
    policies = [fields[key] for key in fields if key.endswith("_prob") and fields[key].has_labels]
    targets = [fields[key].single for key in fields if get_target_name(key) and key.endswith("_action")]
    is_text, mask = action.dtype.kind == "O", fields["action_mask"]
    if action.ndim > 1 or not (policies or targets or fields["q"].has_labels or mask.has_labels or is_text):
        return None
    logged = sorted(set(action.tolist())) if is_text else find_distinct(action)[0]
    by_case = {str(label).casefold(): label for label in logged}
    if not (policies or table.manifest) and (variants := sorted(set(logged) - set(by_case.values()))):
        problem = f"{variants[0]!r} and {by_case[variants[0].casefold()]!r} differ only in letter case"
        raise InputError(f"{problem}; use one spelling, or list both in action_labels=", "action")

    has_q = not policies and fields["q"].has_labels and None not in match_labels(logged, fields["q"].by_label)
    if labeled_fields := policies + [fields["q"]] * has_q + [mask] * mask.has_labels:
        spellings = list(labeled_fields[0].by_label)
        if labeled_fields[0] is mask and None in match_labels(logged, spellings):
            return logged  # Reading the mask then names the action that lacks a column.
        logged_by_index = dict(zip(match_labels(logged, spellings), logged, strict=True))
        parsed = spellings if isinstance(logged[0], str) else map(_parse_number, spellings)
        labels = [logged_by_index.get(index, label) for index, label in enumerate(parsed)]
    elif targets:
        labels = list(logged)
        for name in filter(None, targets):
            target_labels, _ = _read_distinct(table, name)
            if "_action=" in name and None in match_labels(target_labels, logged):  # A constant column.
                raise InputError(f"is neither a column nor a logged action ({format_names(logged)})", name)
            matches = zip(target_labels, match_labels(target_labels, labels), strict=True)
            labels += [label for label, index in matches if index is None]
    else:
        return None
    return labels if any(isinstance(label, str) for label in labels) else sorted(labels)


def match_labels(labels: Sequence[Any], spellings: Collection[Any]) -> list[int | None]:
    """Return each label's index in `spellings`, or None. 1 matches "1.0", and "low dose" "LOW_DOSE"."""
    exact = {str(spelling): index for index, spelling in enumerate(spellings)}
    label_texts = set(map(str, labels))
    loose: dict[Any, int | None] = {}
    for index, spelling in enumerate(spellings):
        if str(spelling) not in label_texts:
            key = _normalize_label(spelling)
            loose[key] = None if key in loose else index  # An ambiguous spelling matches nothing.
    return [exact[str(x)] if str(x) in exact else loose.pop(_normalize_label(x), None) for x in labels]


def respell_actions(action: np.ndarray, labels: Sequence[Any]) -> np.ndarray:
    """Replace text actions with the labels that they match, as "LOW" with "low"."""
    if not (unknown := list(set(action.tolist()) - set(labels))):
        return action
    logged, codes = find_distinct(action)
    indices = {text: match_labels([text], labels)[0] for text in unknown[:_MAX_RESPELLED_LABELS]}
    replacements = {text: labels[index] for text, index in indices.items() if index is not None}
    return np.array([replacements.get(text, text) for text in logged], dtype=object)[codes]


def _read_distinct(table: Table, name: str) -> tuple[list[Any], np.ndarray]:
    return find_distinct(checks.validate_labels(name, table.read_values(name), table.row_count))


def _parse_number(label: Any) -> Any:
    """Return `label` as an int or a finite float, or unchanged if it is neither."""
    try:
        number = float(label)
    except TypeError, ValueError:
        return label
    return int(number) if number.is_integer() else number if np.isfinite(number) else label


def _normalize_label(label: Any) -> Any:
    number = _parse_number(label.replace(",", ".") if isinstance(label, str) else label)
    if not isinstance(number, str):
        return number
    text = " ".join(normalize("NFC", label).casefold().replace("_", " ").split())
    return {"true": 1, "false": 0}.get(normalize_name(label), text)
