"""Checks of a log's actions, masks and end flags, which `Trajectories` runs on construction."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError, find_first_row
from ope.data.actions import get_part_offsets, select_actions

type PartialLog = Any  # A `Trajectories` under construction, whose actions and episodes are set.


def validate_ranges(action_ranges: Sequence[range]) -> tuple[range, ...]:
    ranges = tuple(action_ranges) if np.iterable(action_ranges) else ()
    if not ranges or not all(isinstance(values, range) and values and values.step == 1 for values in ranges):
        problem = "must have a nonempty range of step 1 for each part, such as [range(3), range(2)]"
        raise InputError(f"{problem}, not {action_ranges!r}", "action_ranges")
    return ranges


def validate_action_parts(log: PartialLog) -> np.ndarray:
    """Return the log's actions in parts as int64, of shape (steps, parts)."""
    ranges = log.action_ranges or ()
    if log.action_labels is not None or log.action_bounds is not None:
        raise InputError("cannot be combined with action_labels or action_bounds", "action_ranges")
    if log.action.shape[1] != len(ranges):
        raise InputError(f"has {log.action.shape[1]} parts, but action_ranges has {len(ranges)}", "action")
    values = log.action if log.action.dtype.kind in "biu" else checks.convert_to_floats("action", log.action)
    start, stop = np.array([(part.start, part.stop) for part in ranges]).T
    if (is_invalid := (values < start) | (values >= stop) | (values % 1 != 0)).any():
        row = find_first_row(is_invalid)
        part = find_first_row(is_invalid[row])
        problem = f"part {part} of {log.action[row]} is outside {ranges[part]}"
        raise InputError(f"{problem} in {log.describe_row(row)}", "action", row)
    return values.astype(np.int64, copy=False)


def validate_bounds(log: PartialLog, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (low, high), each with a number for every dimension of the log's actions."""
    if log.action_labels is not None or log.action.dtype.kind not in "iuf":
        raise InputError("are for continuous actions, not for labels", "action_bounds")
    width = log.action[0].size
    try:
        low, high = (np.broadcast_to(np.ravel(bound).astype(np.float64), width) for bound in bounds)
        if (low <= high).all():
            return low, high
    except TypeError, ValueError:
        pass
    raise InputError(f"must be (low, high), each one number or {width}, not {bounds!r}", "action_bounds")


def validate_mask(log: PartialLog, action_mask: Any) -> np.ndarray:
    """Return a boolean mask that allows each logged action."""
    mask = checks.validate_column("action_mask", log.order_action_columns(action_mask), len(log), (2,))
    if mask.dtype != bool:
        mask = mask if mask.dtype.kind in "iu" else checks.validate_numbers("action_mask", mask, None, (2,))
        if (is_invalid := (mask != 0) & (mask != 1)).any():
            row = find_first_row(is_invalid)
            problem = f"must hold only True and False, but is {mask[row]} in {log.describe_row(row)}"
            raise InputError(problem, "action_mask", row)
        mask = mask.astype(bool)
    if not log.has_action_parts:
        offsets = np.array([0, mask.shape[1]])
        is_allowed = select_actions(mask, log.get_action_indices("action_mask", mask.shape[1]))[:, None]
    elif (offsets := get_part_offsets(log.action_ranges or ()))[-1] == mask.shape[1]:
        is_allowed = np.take_along_axis(mask, log.part_columns, axis=1)
    else:
        problem = f"has {mask.shape[1]} columns, expected {offsets[-1]}: one for each value of each part"
        raise InputError(problem, "action_mask")
    if is_allowed.all():
        return mask
    row = find_first_row(~is_allowed)
    part = find_first_row(~is_allowed[row])
    part_mask = mask[row, offsets[part] : offsets[part + 1]]
    problem = "excludes the logged action" if part_mask.any() else "allows no action"
    values = f"the action is {log.action[row]} and the mask"
    values += f" of part {part}" * log.has_action_parts + f" is {part_mask.astype(int)}"
    values += "" if log.action_labels is None else f" for {list(log.action_labels[:20])}"
    remedy = "True marks the allowed actions"
    raise InputError(f"{problem} in {log.describe_row(row)}: {values}; {remedy}", "action_mask", row)


def check_end_flags(log: PartialLog) -> None:
    """Reject a terminated or truncated flag before the last row of its episode."""
    for field, flags in (("terminated", log.terminated), ("truncated", log.truncated)):
        if flags is None or log.episode is None:
            continue
        is_early = flags.copy() if log.order is None else flags[log.order]
        is_early[log.episodes.last] = False
        if is_early.any():
            row = int(log.get_rows(find_first_row(is_early)))
            remedy = "remove them or, if they follow a reset, give them a new id"
            raise InputError(f"episode {log.episode[row]} has rows after it; {remedy}", field, row)
