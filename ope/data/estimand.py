"""The estimand: which steps the return covers, and which of a log's episodes terminated."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ope._base import checks
from ope._base.errors import InputError
from ope.data.trajectories import MAX_HORIZON, Trajectories, validate_horizon

ContinuingScope = Literal["infinite horizon", "average reward"]
Scope = Literal["horizon", "time limit", "whole episodes", ContinuingScope]

_MAX_TIE_PROBABILITY = 0.01  # Episodes whose equal length is less probable than this show a time limit.
_TAIL_EPISODES = 20  # The longest episodes, from which the termination rate at their length is estimated.
_MODEL_HORIZON_FACTOR = 100  # A model follows whole episodes to this multiple of the longest one logged.


@dataclass(frozen=True, eq=False)
class Estimand:
    """The return to estimate.

    Attributes:
        scope: "horizon" if one was given. Otherwise the log's "time limit", or "whole episodes" without one.
            For a continuing task, "infinite horizon" or "average reward".
        horizon: The logged steps that count. Without a finite horizon, the length of the longest episode.
        model_horizon: The steps for which a model must follow the target.
        terminated: For each of the log's episodes, whether it terminated within the horizon.
        assumed_ended: How many of those have no flag that says so.
        dropped_out: For each episode, whether it was truncated before the horizon.
        cut_off_as_ended: How many were truncated so, and count as terminated by `assume_ended`.
        flagged_at_limit: In a continuing task, how many termination flags are read as a time limit.
    """

    scope: Scope
    horizon: int
    model_horizon: int
    terminated: np.ndarray
    assumed_ended: int
    dropped_out: np.ndarray
    cut_off_as_ended: int
    flagged_at_limit: int = 0

    @property
    def is_continuing(self) -> bool:
        return self.scope in ("infinite horizon", "average reward")


def resolve_continuing_scope(gamma: Any, horizon: Any, average_reward: Any) -> ContinuingScope | None:
    """Validate the options that select a continuing estimand. Return None for an episodic one."""
    gamma, is_infinite = checks.validate_discount(gamma), isinstance(horizon, float) and horizon == math.inf
    if checks.validate_boolean("average_reward", average_reward):
        if gamma != 1:
            raise InputError(
                f"must be 1 for average_reward=True, which has no discount, got {gamma}", "gamma"
            )
        if horizon is not None and not is_infinite:
            raise InputError(f"must be omitted for average_reward=True, got {horizon!r}", "horizon")
        return "average reward"
    if is_infinite and gamma == 1:
        remedy = "pass a discount (gamma=) or average_reward=True, or omit it for whole episodes"
        raise InputError(f"is infinite, so the undiscounted return may diverge; {remedy}", "horizon")
    return "infinite horizon" if is_infinite else None


def infer_continuing_estimand(log: Trajectories, scope: ContinuingScope, assume_ended: bool) -> Estimand:
    """Find the terminations. Any other episode is truncated, at whatever length, and the task goes on."""
    lengths, max_length = log.episodes.lengths, log.episodes.max_length
    flagged_terminated, flagged_truncated = _get_end_flags(log)
    is_longest, last = lengths == max_length, log.get_rows(log.episodes.last)
    if log.terminated is None and log.truncated is None and not (assume_ended or is_longest.all()):
        raise InputError(
            f"episodes have {lengths.min():,} to {max_length:,} steps, and no column tells termination from "
            f"truncation, on which the {scope} depends; add a terminated column, which is false if the task "
            "goes on, or treat the shorter episodes as terminated (assume_ended=True)",
            "log",
        )
    is_assumed = assume_ended & ~flagged_terminated & ~is_longest
    terminated = flagged_terminated | is_assumed
    # Only a row with both columns, and just one flag, is certain not to hold `done`.
    is_ambiguous = is_longest if log.terminated is None or log.truncated is None else log.truncated[last]
    if not (flagged_truncated & is_longest).any() and _shows_time_limit(lengths, max_length):
        terminated &= ~(is_longest & is_ambiguous)
    elif assume_ended and log.terminated is None and log.truncated is None:
        terminated, is_assumed = terminated | is_longest, is_assumed | is_longest
    limit_count = 0 if log.terminated is None else int((flagged_terminated & ~terminated).sum())
    endings = int(is_assumed.sum()), np.zeros_like(terminated), int((is_assumed & flagged_truncated).sum())
    return Estimand(scope, max_length, max_length, terminated, *endings, limit_count)


def infer_estimand(log: Trajectories, horizon: Any, assume_ended: bool) -> Estimand:
    stated_horizon = log.horizon if horizon is None else validate_horizon(horizon)
    lengths, max_length = log.episodes.lengths, log.episodes.max_length
    horizon = stated_horizon or max_length
    flagged_terminated, flagged_truncated = _get_end_flags(log)
    is_short = flagged_truncated & (lengths < horizon)
    dropped_out = is_short & (not assume_ended)

    # A flag on many episodes of one length may be `done`, which conflates truncation and termination.
    is_longest = lengths == max_length
    has_flagged_limit = bool((flagged_truncated & is_longest).any())
    has_inferred_limit = not has_flagged_limit and _shows_time_limit(lengths, max_length)
    terminated = ((lengths < horizon) & ~dropped_out) | ((lengths == horizon) & ~flagged_truncated)
    if has_inferred_limit:
        terminated &= ~is_longest
    elif stated_horizon == max_length:
        terminated &= flagged_terminated | ~is_longest
    assumed = int(np.count_nonzero(~flagged_terminated & ~dropped_out & (terminated | (lengths < horizon))))
    endings = terminated, assumed, dropped_out, int(is_short.sum() - dropped_out.sum())

    if stated_horizon or has_flagged_limit or has_inferred_limit:
        scope: Scope = "horizon" if stated_horizon or max_length == 1 else "time limit"
        return Estimand(scope, horizon, min(horizon, max_length) if has_inferred_limit else horizon, *endings)
    return Estimand("whole episodes", horizon, min(_MODEL_HORIZON_FACTOR * max_length, MAX_HORIZON), *endings)


def _get_end_flags(log: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """Return which episodes are flagged as terminated, and which as not terminated."""
    last = log.get_rows(log.episodes.last)
    if log.terminated is not None:
        return log.terminated[last], ~log.terminated[last]
    if log.truncated is not None:
        return ~log.truncated[last], log.truncated[last]
    return np.zeros(len(last), dtype=bool), np.zeros(len(last), dtype=bool)


def _shows_time_limit(lengths: np.ndarray, max_length: int) -> bool:
    """Test whether more episodes stop at `max_length` than the termination rate before it explains."""
    shorter = lengths[lengths < max_length]
    if not len(shorter):
        return True
    tie_count = len(lengths) - len(shorter)
    if tie_count <= np.count_nonzero(shorter == shorter.max()):  # A rising termination rate explains them.
        return False
    index = max(len(shorter) - _TAIL_EPISODES, 0)
    tail_start = np.partition(shorter, index)[index]
    tail = shorter[shorter >= tail_start]
    rate = len(tail) / ((tail - tail_start + 1).sum() + tie_count * (max_length - tail_start))
    return bool(rate ** (tie_count - 1) < _MAX_TIE_PROBABILITY)
