"""The schema-mapping step: assign a table's columns to fields, read them, and validate the log."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from ope._base import checks
from ope._base.errors import InputError, SourceLocator
from ope.data.trajectories import Trajectories
from ope.io import cells, manifest
from ope.io.fields import ALIASES, END_FLAGS, ColumnSpecs, FieldMap, assign_columns
from ope.io.mapping import actions, probabilities
from ope.io.mapping.episodes import read_episode_structure
from ope.io.mapping.observations import get_observation_parts, read_observations
from ope.io.mapping.unmapped import check_unmapped_columns
from ope.io.names import format_names, format_option, normalize_name
from ope.io.table import Table


def build_log(
    table: Table, specs: ColumnSpecs, settings: dict[str, Any], locator: SourceLocator, read_behavior: bool
) -> Trajectories:
    """Build a log from a table with a row per step.

    Args:
        table: The source's columns. They are released once the log is built.
        specs: The user's assignment of columns to fields.
        settings: Arguments of `Trajectories` that override those of the source.
        locator: Receives the columns of each field, and becomes the log's `origin`.
        read_behavior: Whether to read behavior probabilities. If False, their columns become extras.

    Raises:
        InputError: If a required column is missing, a value is invalid, or a column contradicts the log.
    """
    if not table.row_count:
        raise InputError("has no rows")

    # Assign columns to fields: by the user's specs, then by a saved log's manifest, then by alias.
    stored, stored_columns = manifest.restore_arguments(table, specs, settings.get("action_labels"))
    if table.observation_parts:
        stored, stored_columns = get_observation_parts(table, specs)
    fields = assign_columns(table.columns, specs, stored_columns)
    disabled = {key: fields.pop(key) for key in list(fields) if not fields[key].names}
    read_behavior &= "behavior_prob" not in disabled or "behavior_logprob" in specs
    has_stored_behavior = "behavior_prob" in stored and "behavior_logprob" not in specs
    is_superseded = {
        "step": "time" in fields,
        "next_observation": "observation" in disabled,
        "behavior_prob": not read_behavior,
        "behavior_logprob": not read_behavior or has_stored_behavior,
    }
    fields = FieldMap({key: fields[key] for key in fields if not is_superseded.get(key)})
    probabilities.resolve_log_probabilities(table, fields)
    _require_fields(table, {*fields, *stored})

    # Read the fields as arguments of Trajectories.
    arguments: dict[str, Any] = {"targets": {}, "extra": {}} | table.settings | stored | settings
    arguments |= {key: table.read_numbers(name) for key in ("reward", "weight") for name in fields[key].names}
    for name in fields["reward"].names:
        arguments["reward_name"] = "" if name.lower() in ALIASES["reward"].split() else name
    if "action" in fields:
        arguments["action"] = actions.read_actions(table, fields["action"])
    else:  # A saved log may have been edited.
        arguments["action"] = checks.validate_labels("action", stored["action"], table.row_count, (1, 2))
    arguments |= read_episode_structure(table, fields, arguments.get("episode"))
    probabilities.add_per_action_fields(table, fields, arguments)
    arguments |= read_observations(table, fields, arguments.get("terminated"))
    if not read_behavior:
        arguments |= {"behavior_prob": None, "behavior_log_prob": None}
    elif not arguments.keys() & {"behavior_prob", "behavior_log_prob"}:
        problem = "has no behavior_prob column, the behavior policy's probability of each logged action"
        remedy = f"pass its name or constant value with {format_option('behavior_prob')}, or if none was"
        remedy += f" logged pass {format_option('behavior_prob', None)}"
        raise InputError(f"{problem}; {remedy}. Its columns are {format_names(table.columns)}")

    # Keep the unmapped columns as extras, and those that the log cannot reproduce under their names.
    mapped = {*stored_columns, *fields.get_names(*fields)}
    unmapped = _read_extras(table, (name for name in table.columns if name not in mapped))
    kept = fields.get_names("extra", *["observation"] * fields["observation"].is_explicit, "time")
    arguments["extra"] |= unmapped | _read_extras(table, [*kept, *fields["episode"].by_label.values()])

    # Validate.
    locator.columns = {**locator.columns, **_describe_fields(fields)}
    try:
        log = probabilities.construct_log(table, fields, arguments)
    except InputError as error:
        _add_mapping_remedy(error, fields, arguments)
        raise
    log.origin, log.row_index = locator, table.row_index
    table.columns.clear()
    pa.default_memory_pool().release_unused()
    if table.manifest is None:
        check_unmapped_columns(log, FieldMap(fields | disabled), unmapped, table.file_starts)
    return log


def _require_fields(table: Table, keys: set[str]) -> None:
    for key in (key for key in ("action", "reward") if key not in keys):
        if any(map(cells.is_serialized, _read_extras(table, table.columns.keys() & {"item"}).values())):
            raise InputError("is in RLlib's episode format, which is unsupported; record one row per step")
        problem = f"has no {key} column; name it with {format_option(key)}"
        raise InputError(f"{problem}. Its columns are {format_names(table.columns)}")


def _read_extras(table: Table, names: Iterable[str]) -> dict[str, np.ndarray]:
    extras = {}
    for name in names:
        with suppress(InputError):  # An invalid column that no field needs is dropped.
            extras[name] = checks.validate_column(name, table.read_labels(name), table.row_count, None)
    return extras


def _describe_fields(fields: FieldMap) -> dict[str, str]:
    """Describe the source columns of each `field` that an error from `Trajectories` can name."""
    descriptions = {}
    for key in fields.keys() - {"extra"}:
        first, *others = fields[key].names
        descriptions[key] = f"{first} ... {others[-1]}" if others else f"column {first!r}"
    flags = dict.fromkeys(END_FLAGS, descriptions["done"]) if "done" in fields else {}
    targets = {name: descriptions[key] for name, key in probabilities.find_targets(fields).items()}
    return flags | descriptions | targets


def _add_mapping_remedy(error: InputError, fields: FieldMap, arguments: dict[str, Any]) -> None:
    """Add a remedy in terms of `columns=` to an error from `Trajectories`."""
    key = "done" if error.field in END_FLAGS and error.field not in fields else error.field or ""
    if key not in fields:
        return
    name = fields[key].names[0]
    if key == "behavior_prob" and _is_negative(arguments[key], error.row):
        remedy = f"if these are log-probabilities, pass {format_option('behavior_logprob', name)}"
        error.problem = f"{error.problem.partition(';')[0]}; {remedy}"
    elif key == "step" and "episode" not in arguments and error.row is None:
        remedy = f"name it with {format_option('episode')}, or for a bandit pass {format_option(key, None)}"
        error.problem = f"{error.problem.partition(';')[0]}; {remedy}"
    elif key == "step" and _lacks_first_step(arguments[key], arguments.get("episode"), error.row):
        error.problem += f" (if this column only orders the rows, pass {format_option('time', name)})"
    elif key == "action_mask":
        error.problem += f" (if no mask applied to the actions, pass {format_option(key, None)})"
    elif key in ("step", *END_FLAGS) and not fields[key].is_explicit and normalize_name(name) != key:
        error.problem += f" (if this column means something else, pass {format_option(key, None)})"


def _is_negative(values: np.ndarray, row: int | None) -> bool:
    return row is not None and values.dtype.kind in "if" and bool(-np.inf < values[row].min() < 0)


def _lacks_first_step(step: np.ndarray, episode: np.ndarray | None, row: int | None) -> bool:
    """Return whether the steps are integers that do not count from 1, and `row`'s episode starts after 0."""
    if episode is None or row is None or step.dtype.kind not in "biuf" or (step != np.floor(step)).any():
        return False
    return bool(step.min() != 1 and step[episode == episode[row]].min() > 0)
