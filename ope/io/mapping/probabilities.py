"""Read the fields that may hold a number per action: the policies, the Q-values and the mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError, find_first_row, reject_rows
from ope.data.actions import is_continuous
from ope.data.trajectories import Trajectories
from ope.io.fields import FieldColumns, FieldMap, get_target_name
from ope.io.mapping import actions, masks
from ope.io.names import format_names, format_option
from ope.io.table import Table

_TOLERANCE = 0.0102  # Between two probabilities that were both rounded to two decimals.


def resolve_log_probabilities(table: Table, fields: FieldMap) -> None:
    """Replace each `*_logprob` field, in place.

    If a policy also has a column of probabilities, the explicit column is used, or else the two must agree.
    A target's logarithms are exponentiated. The behavior policy's become the field "behavior_log_prob".
    """
    for log_key in [key for key in fields if key.endswith("_logprob")]:
        key, columns = log_key.removesuffix("logprob") + "prob", fields.pop(log_key)
        if fields[key].is_explicit and not columns.is_explicit:
            continue
        name, other_name = columns.names[0], fields[key].single
        logarithms = checks.validate_column(name, table.read_numbers(name), table.row_count, (1, 2))
        with np.errstate(over="ignore"):
            values = np.exp(checks.convert_to_floats(name, logarithms))
        if key in fields and not columns.is_explicit:
            if other_name and (other := table.read_numbers(other_name)).shape == values.shape:
                source = f"exp({name}); choose one, as with {format_option(key, other_name)}"
                _require_agreement(other_name, other, values, source)
        elif key == "behavior_prob":
            reject_rows(logarithms == np.inf, "is infinite; write a finite log-probability", name)
            fields.pop(key, None)
            fields["behavior_log_prob"] = columns
        else:
            table.columns[name], fields[key] = values, columns


def add_per_action_fields(table: Table, fields: FieldMap, arguments: dict[str, Any]) -> None:
    """Add the action labels, policies, Q-values and mask to the `arguments` of `Trajectories`, in place."""
    labels, action = arguments.get("action_labels"), arguments["action"]
    is_ordered = labels is not None  # Whether the user or the source specified the order of the actions.
    masks.unmap_unrelated_masks(table, fields, action)
    if not is_ordered:
        if "action_bounds" in arguments or action.ndim > 1 or is_continuous(action):
            _add_continuous_targets(table, fields, arguments)
        labels = actions.infer_labels(table, fields, action)
    if labels is not None and action.dtype.kind == "O" and action.ndim == 1:
        labels = [str(label) for label in labels]
        arguments["action"] = actions.respell_actions(action, labels)
    is_saved = is_ordered and table.manifest  # A saved log's labels keep their types.
    if labels is not None and not is_saved and (is_ordered or not _are_implied(labels, action)):
        arguments["action_labels"] = labels

    def read_field(key: str) -> Any:
        if key.endswith("_action"):
            return actions.read_deterministic_target(table, fields[key].names[0], labels)
        if fields[key].has_labels:
            return _read_by_label(table, key, fields[key], labels)
        if key == "action_mask":
            values = masks.read_mask_columns(table, fields[key].names)
        else:
            values = _read_numbers(table, fields[key], missing_as_zero=key != "q")
        if values.ndim == 2 and labels is not None and not is_ordered and not _are_indices(labels):
            remedy = f"specify their order with action_labels={list(labels)[:20]!r}"
            raise InputError(f"does not label its numbers with actions; {remedy}", fields[key].names[0])
        return values

    if "behavior_log_prob" in fields:
        arguments |= {"behavior_prob": None, "behavior_log_prob": read_field("behavior_log_prob")}
    elif "behavior_prob" in fields:
        arguments["behavior_prob"] = read_field("behavior_prob")
    arguments["targets"] |= {name: read_field(key) for name, key in find_targets(fields).items()}
    if "action_mask" in fields:
        arguments["action_mask"] = read_field("action_mask")
    q = fields["q"]
    if q.is_explicit or set(actions.match_labels(labels or (), q.by_label)) - {None}:
        arguments["q"] = read_field("q")
    elif q.single and table.read_values(q.single).ndim == 2:
        q.by_label = {}
        arguments["q"] = read_field("q")
    else:  # Columns such as q_score and q_values name no action, and become extras.
        fields.pop("q", None)


def find_targets(fields: FieldMap) -> dict[str, str]:
    """Return the field of each target policy, by the policy's name. Explicit fields take precedence."""
    keys: dict[str, str] = {}
    for key in sorted(fields, key=lambda key: not fields[key].is_explicit):
        first_key = keys.setdefault(name, key) if (name := get_target_name(key)) else key
        if first_key != key and fields[first_key].is_explicit == fields[key].is_explicit:
            problem = f"both {fields[first_key].names[0]!r} and {fields[key].names[0]!r} define the target"
            raise InputError(f"{problem}; disable one, as with {format_option(key, None)}")
    return keys


def construct_log(table: Table, fields: FieldMap, arguments: dict[str, Any]) -> Trajectories:
    """Construct the log, and check that redundant columns of the behavior policy agree with it."""
    # A saved log may hold the full distribution beside the logged action's logarithm.
    has_both = all(arguments.get(key) is not None for key in ("behavior_prob", "behavior_log_prob"))
    logarithms = arguments.pop("behavior_log_prob") if has_both else None
    log = Trajectories(**arguments)
    if has_both:
        log.behavior_log_prob = checks.validate_numbers("behavior_log_prob", logarithms, len(log))
        source = "exp(behavior_logprob); correct or remove one of them"
        _require_agreement("behavior_prob", log.behavior_prob, np.exp(log.behavior_log_prob), source)
    if (name := fields["behavior_prob"].single) and fields["behavior_prob"].by_label:
        logged = checks.validate_probabilities(name, table.read_numbers(name), len(log), densities=False)
        source = "the column of that action; correct or remove one of them"
        _require_agreement(name, logged, log.behavior_prob, source)
    return log


def _add_continuous_targets(table: Table, fields: FieldMap, arguments: dict[str, Any]) -> None:
    """Store the targets' continuous or vector actions as extras, where `evaluate` looks for them."""
    action = arguments["action"]
    for key in [key for key in fields if key.endswith("_action")]:
        values = _read_numbers(table, columns := fields.pop(key))
        arguments["extra"][key] = checks.validate_numbers(columns.names[0], values, None, (1, 2))
        is_unbounded = action.dtype.kind == "f" and "action_bounds" not in arguments
        if is_unbounded and action.ndim > 1 and not (action % 1).any():
            arguments["action"] = action.astype(np.int64)  # A multi-discrete action.


def _read_numbers(table: Table, columns: FieldColumns, missing_as_zero: bool = False) -> np.ndarray:
    names = columns.names
    return table.read_matrix(names, missing_as_zero) if columns.by_label else table.read_numbers(names[0])


def _read_by_label(table: Table, key: str, columns: FieldColumns, labels: Sequence[Any] | None) -> np.ndarray:
    """Read a column per action, in the order of `labels`. Unmatched q columns are removed from `columns`."""
    if labels is None:
        remedy = f"pass {format_option(key, None)}" if key == "action_mask" else "use densities"
        raise InputError(f"is for one action, but the actions are vectors; {remedy}", columns.names[0])
    indices, candidates = actions.match_labels(labels, columns.by_label), columns.names
    if None in indices:
        problem = f"none of {format_names(candidates)} is for action {labels[indices.index(None)]!r}"
        raise InputError(f"{problem}; add one, or disable them all with {format_option(key, None)}")
    names = [candidates[index] for index in indices if index is not None]
    unmatched = set(columns.by_label.values()).difference(names)
    if key != "q" and (name := next(filter(unmatched.__contains__, candidates), None)):
        raise InputError(f"is for none of the actions ({format_names(labels)}); rename or remove it", name)
    columns.by_label = {label: name for label, name in columns.by_label.items() if name not in unmatched}
    if key == "action_mask":
        return masks.read_mask_columns(table, names)
    return table.read_matrix(names, missing_as_zero=key != "q")


def _require_agreement(name: str, values: Any, expected: Any, source: str) -> None:
    values = checks.validate_numbers(name, values, None, (1, 2))
    if (differs := ~np.isclose(values, expected, rtol=_TOLERANCE, atol=_TOLERANCE)).any():
        row = find_first_row(differs)
        problem = f"{values[row].round(6)} differs from {expected[row].round(6)} in {source}"
        raise InputError(problem, name, row)


def _are_indices(labels: Sequence[Any]) -> bool:
    return list(labels) == list(range(len(labels)))


def _are_implied(labels: Sequence[Any], action: np.ndarray) -> bool:
    """Return whether `labels` are 0, 1, ... and `action` indexes them, so that the log needs no labels."""
    is_integer = action.dtype.kind in "biu" or (action.dtype.kind == "f" and (action % 1 == 0).all())
    return bool(_are_indices(labels) and is_integer and 0 <= action.min() <= action.max() < len(labels))
