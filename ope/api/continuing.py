"""What differs in `evaluate` for a continuing task: the options, the checks of an estimate, and the notes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ope._base.errors import InputError, find_first_row
from ope.inference import ContinuingSteps, Estimate, Kind, Problem, estimate_stationary_drl
from ope.inference.usage import Input
from ope.task import Task

_MAX_DISAGREEMENT_Z = 3
_NO_MODEL = Problem(
    Kind.UNVERIFIED,
    "nothing shows that it estimates the value beyond the logged steps",
    "use steps.marginal_ratio, or a model with steps.is_start and steps.next_observation",
)


def reject_options(scope: str, **options: Any) -> None:
    """Raise InputError for the first of `options` that is not None. They need a finite horizon."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"does not apply to the {scope}; omit it, or give a finite horizon", name)


def validate_continuing_task(task: Task) -> None:
    """Raise InputError if a stationary model cannot be fitted to `task`."""
    scope = task.estimand.scope
    if task.log.has_action_parts:
        problem = f"the {scope} needs a model of each joint action, but this log holds actions in parts"
        raise InputError(f"{problem}, as it does past 500 combinations; give a finite horizon", "action")
    if not task.can_fit_model:
        needs = "observations, and the target's probability of every action or its own continuous actions"
        raise InputError(f"the {scope} is estimated by a model, which needs {needs}")
    if task.sampling_weight is not None:
        raise InputError(f"sampling weights do not apply to the {scope}; give a finite horizon", "weight")
    if task.missing.any():
        problem = f"{task.missing.sum():,} rewards are missing, and the {scope} needs all; fill them in"
        raise InputError(problem, "reward", find_first_row(task.to_log_order(task.missing, False)))


def check_continuing_estimate(
    estimate: Estimate, steps: ContinuingSteps, inputs: set[Input]
) -> Problem | None:
    """Check an estimate against the stationary model. One that was written for episodes may be truncated."""
    if Input.MARGINAL_RATIO not in inputs and not {Input.TARGET, Input.START_BLOCKS} <= inputs:
        return _NO_MODEL
    if not (reference := estimate_stationary_drl(steps)).ok:
        return reference.problems[0]
    tolerance = _MAX_DISAGREEMENT_Z * steps.compute_standard_error(reference.influence) + reference.margin
    if (
        estimate.interval.low > reference.value + tolerance
        or estimate.interval.high < reference.value - tolerance
    ):
        cause = f"it disagrees with double RL, which gives {reference.value:.4g}"
        return Problem(Kind.UNRELIABLE, cause, "check that it does not treat blocks as whole episodes")
    return None


def write_continuing_notes(steps: ContinuingSteps) -> Iterator[str]:
    task = steps.task
    if len(task.episodes) == 1 and steps.gamma < 1:
        yield "The log is one trajectory, so the values are conditional on its start state."
    if task.log.behavior_prob is None or task.log.propensities_estimated:
        yield "With no logged propensities, this assumes that the behavior policy saw only the logged state."
    if task.terminated.any():
        effect = "restarts the task from the logged start states" if steps.gamma == 1 else "ends the rewards"
        yield f"A termination {effect} ({np.count_nonzero(task.terminated):,} in the log)."
    if flag_count := task.estimand.flagged_at_limit:
        yield (
            f"The termination flags at step {task.horizon:,} ({flag_count:,} in the log) are read as a time "
            "limit. If the task ends there, add a truncated column, which is false there."
        )
    if steps.n_episodes > len(task.episodes) and steps.cluster is None:
        length = len(steps.reward) // steps.n_episodes
        blocks = f"{steps.n_episodes:,} blocks of about {length:,} steps"
        yield f"The intervals allow for dependence within {blocks}."
