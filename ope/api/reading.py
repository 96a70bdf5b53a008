"""`read_log`: read and validate a log from a file, a data frame or a dataset."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ope._base import checks
from ope._base.errors import InputError
from ope.data.columns import ObservationKind
from ope.data.trajectories import Trajectories
from ope.io.fields import ColumnSpec, HeaderHints


def read_log(
    source: Any,
    columns: Mapping[str, ColumnSpec] | None = None,
    *,
    action_labels: Sequence[Any] | None = None,
    action_bounds: tuple[Any, Any] | None = None,
    observation_kind: ObservationKind = None,
    horizon: int | None = None,
    estimate_propensities: bool = False,
    seed: int = 0,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    infos: str | Mapping[str, str] | None = None,
) -> Trajectories:
    """Read a log from a table with a row per step.

    Columns are assigned to fields by `columns`, and otherwise by their names. The allowed actions are read
    from a column `action_mask` of lists, or from the columns `action_mask_<action>` or `mask_<action>`. The
    Dict observations of a saved log or a Minari dataset are read as dicts of arrays.

    Args:
        source: The path of a CSV, TSV or JSON file (each may be gzipped), a Parquet file, a workbook, or a
            directory of Parquet or JSON files; "-" for standard input; a pandas, polars, Dask or Arrow
            frame; a dict of columns; or a Minari dataset or its directory.
        columns: Maps fields to the source's columns, as in `{"episode": "patient", "target_prob": "new_*"}`,
            where `*` stands for the action's label. An observation may be a list of columns, a reward may
            be a sum of columns, and a probability or a target's action may be a constant. None declares
            that the source does not have the field.
        action_labels: The actions, in the order of list-valued columns and of a callable target's output.
        action_bounds: (low, high), to which the environment clips continuous actions.
        observation_kind: "numeric", "categorical", or a dict of these by column name. By default, it is
            the kind that a saved log records, or else it is inferred. See `Trajectories`.
        horizon: The default number of steps to evaluate over.
        estimate_propensities: Whether to fit the behavior policy to the observations, instead of reading
            its probabilities.
        seed: The random seed of that fit.
        encoding: The encoding of a text file.
        sheet: The sheet of a workbook that has several nonempty ones.
        infos: How the T + 1 infos of a Minari episode of T steps align with its actions: "step" drops the
            first, which is from the reset, and "observation" drops the last. A dict sets this by key. It is
            needed only if no placeholder shows the alignment.

    Returns:
        The log. Target policies are in its `targets`, Q-values in its `q`, and other columns in its `extra`.

    Raises:
        InputError: If the source cannot be read, a required column is missing, a value is invalid, or an
            unmapped column appears to define episodes, step order or sampling weights. The message names
            the source, line and column.
    """
    from ope.io.formats import files, frames, minari
    from ope.io.mapping.build import build_log
    from ope.io.mapping.derived import add_derived_columns

    if not isinstance(columns, Mapping | None):
        raise InputError(f"must be a dict from fields to column names, not {columns!r}", "columns")
    estimate_propensities = checks.validate_boolean("estimate_propensities", estimate_propensities)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    path = Path("/dev/stdin") if path == Path("-") else path
    settings: dict[str, Any] = {"action_labels": action_labels, "action_bounds": action_bounds}
    settings |= {"observation_kind": observation_kind, "horizon": horizon}
    settings = {key: value for key, value in settings.items() if value is not None}
    with files.translate_errors(str(source) if path else "the table") as locator:
        if minari.is_dataset(path or source):
            table = minari.open_dataset(path or source, infos)
        elif path:
            table = files.open_file(path, HeaderHints(columns or {}), encoding, sheet)
        else:
            table = frames.open_frame(source)
        table.update_locator(locator)
        table, specs = add_derived_columns(table, columns or {})
        table.update_locator(locator)
        log = build_log(table, specs, settings, locator, read_behavior=not estimate_propensities)
        if estimate_propensities:
            from ope.nuisance.propensities import add_estimated_propensities

            log = add_estimated_propensities(log, seed, context_free=specs.get("observation", "") is None)
    return log
