"""A target policy that is learned from the log, and cross-fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope.data.folds import FOLD_COUNT
from ope.data.trajectories import Trajectories
from ope.nuisance.crossfit import iterate_folds
from ope.nuisance.fitting import propagate_interrupts
from ope.policies.protocols import Deterministic
from ope.policies.targets import Target, read_target
from ope.task import Task

_MAX_COMPARISON_EPISODES = 1000


@dataclass(frozen=True)
class Learner:
    """A target policy that is learned from the log that evaluates it.

    The episodes are split into five folds, and each fold is evaluated under the policy that was learned from
    the other four (cross-fitting; Chernozhukov et al. 2018, "Double/debiased machine learning for treatment
    and structural parameters"). The estimand is therefore the mean value of those five policies:

        V = (1 / 5) sum_k V(learn(log without fold k))

    Evaluation raises InputError if the log has fewer than five episodes or clusters, or if `learn` does not
    return a policy that can be evaluated at new observations.

    Args:
        learn: A function from a `Trajectories` to a policy, in any form of `evaluate`'s `target` other than
            an array or a column name: a function, a classifier, a `Deterministic` and so on.
    """

    learn: Callable[[Trajectories], Any]


@propagate_interrupts()
def cross_fit_target(learner: Learner, task: Task) -> tuple[Trajectories, Target]:
    """Return the log with its action space resolved, and the out-of-fold target on its rows."""
    if not callable(learner.learn):
        raise InputError(f"Learner needs a function from a log to a policy, got {learner.learn!r}", "target")
    if task.unit_count < FOLD_COUNT:
        problem = f"a Learner needs at least {FOLD_COUNT} episodes or clusters, got {task.unit_count}"
        raise InputError(problem, "target")
    log = task.log
    if log.action_index is None and not (log.continuous or log.has_action_parts):
        log = log.with_action_labels(np.unique(log.action).tolist())
    comparison_log = log.take(task.episode_index[task.shuffled_episodes[:_MAX_COMPARISON_EPISODES]])
    fold_results, fold_rows, comparison_targets = [], [], []
    for fold in iterate_folds(task, "learning the target"):
        policy = learner.learn(log.take(task.episode_index[fold.select_episodes(~fold.is_held_out)]))
        source = policy.choose if isinstance(policy, Deterministic) else policy
        if policy is None or isinstance(policy, str) or getattr(source, "ndim", 0) > 0:
            problem = "a Learner's function must return a policy that accepts new observations"
            raise InputError(f"{problem}, got {type(source).__name__}", "target")
        held_out = task.episode_index[fold.held_out]
        fold_results.append(read_target(log.take(held_out), policy))
        fold_rows.append(log.get_rows(log.episodes.take(held_out)[1]))
        comparison_targets.append(read_target(comparison_log, policy)[1])
    fold_logs, targets = zip(*fold_results, strict=True)
    if fold_logs[0].continuous:
        log = log.with_continuous_actions(fold_logs[0].action_bounds)
    elif labels := max((fold_log.action_labels or () for fold_log in fold_logs), key=len):
        log = log.with_action_labels(labels)
    logged, distribution, actions, marginals = (
        _merge_folds([getattr(target, name) for target in targets], fold_rows, len(log))
        for name in ("logged", "distribution", "actions", "part_probabilities")
    )
    if logged is None and actions is None:
        raise InputError("a learned continuous policy must be Deterministic or have a density", "target")
    form = f"learned, cross-fitted in {FOLD_COUNT} folds"
    instability = _estimate_instability(comparison_targets, comparison_log)
    return log, Target(logged, distribution, form, None, actions, instability, part_probabilities=marginals)


def _merge_folds(arrays: list[Any], fold_rows: list[np.ndarray], row_count: int) -> np.ndarray | None:
    """Merge the folds' arrays, or return None if one is missing. Folds with fewer actions are zero-padded."""
    if any(array is None for array in arrays):
        return None
    arrays = [np.asarray(array) for array in arrays]
    merged = np.zeros((row_count, *max(array.shape[1:] for array in arrays)))
    for array, rows in zip(arrays, fold_rows, strict=True):
        (merged if array.ndim == 1 else merged[:, : array.shape[1]])[rows] = array
    return merged


def _estimate_instability(targets: list[Target], log: Trajectories) -> float:
    """Estimate by the jackknife what fraction of the mean of (ratio - 1)^2 is noise from learning."""
    if targets[0].logged is None or log.behavior_prob is None:
        return 1.0
    deviation = np.array([np.asarray(target.logged) / log.behavior_prob - 1 for target in targets])
    variance = (FOLD_COUNT - 1) * deviation.var(axis=0).mean()
    return float(min(variance / (np.square(deviation).mean() or 1), 1))
