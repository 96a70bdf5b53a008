"""The part `published`. Errors, widths and regrets are relative to the deviation of the true values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import gmean

from benchmarks.control.actor_tasks import LOG_NAMES, ActorTask
from benchmarks.control.cache import EstimateCache, load_ground_truths, load_log
from benchmarks.control.scoring import Scores, compute_rms, concatenate_scores, score_estimates, score_ranking
from benchmarks.tables import print_header, print_row

type Row = dict[str, float]


class MethodScore(NamedTuple):
    """One method's estimates of all targets on one log. They are ranked by value."""

    error: np.ndarray
    rank_correlation: float
    regret: float
    seconds: float


class LogScore(NamedTuple):
    """`behavior_rmse` is the RMSE of reporting the log's mean return for every target."""

    auto: MethodScore
    fqe: MethodScore | None
    values: Scores
    differences: Scores
    behavior_rmse: float


def benchmark_actors(
    tasks: list[ActorTask], log_count: int, fqe_log_count: int, cache: EstimateCache
) -> None:
    """Missing FQE estimates are computed on the first `fqe_log_count` logs. All cached ones are used."""
    print_header("task", "true values", "standard deviation", "max relative standard error", "episodes")
    for task in tasks:
        truths = load_ground_truths(task)
        values, stderrs, counts = (
            [truth[key] for truth in truths] for key in ("value", "stderr", "episodes")
        )
        text, scale = ", ".join(f"{value:.4g}" for value in values), np.std(values)
        print_row(task.name + "*" * task.held_out, text, scale, max(stderrs) / scale, sum(counts))
    caches = [cache if index < fqe_log_count else replace(cache, peer="") for index in range(log_count)]
    scores = [
        (task, [score_log(task, *pair) for pair in enumerate(caches[: len(LOG_NAMES)])]) for task in tasks
    ]
    _print_rows(
        [
            (f"{task.name}{'*' * task.held_out}, {name}", summarize_values([log]))
            for task, logs in scores
            for name, log in zip(LOG_NAMES, logs, strict=False)
        ]
    )
    for summarize in (summarize_values, summarize_differences, summarize_fqe):
        _print_task_table(scores, summarize)


def score_log(task: ActorTask, log_index: int, cache: EstimateCache) -> LogScore:
    true_values = np.array([truth["value"] for truth in load_ground_truths(task)])
    comparison, scale = cache.load_comparison(task, log_index), true_values.std()

    def score_method(estimates: Sequence[dict], seconds: float) -> MethodScore:
        values = np.array([estimate["value"] for estimate in estimates])
        return MethodScore(
            (values - true_values) / scale, *score_ranking(values, true_values, scale), seconds
        )

    fits, log = cache.load_fqe_estimates(task, log_index, len(true_values)), load_log(task, log_index)
    first, second = np.array([difference["pair"] for difference in comparison["differences"]]).T
    behavior_value = log.reward @ task.gamma**log.step / log.n_episodes
    return LogScore(
        auto=score_method(comparison["estimates"], comparison["seconds"]),
        fqe=score_method(fits, sum(fit["seconds"] for fit in fits)) if fits else None,
        values=score_estimates(comparison["estimates"], true_values, scale),
        differences=score_estimates(
            comparison["differences"], true_values[first] - true_values[second], scale
        ),
        behavior_rmse=compute_rms(behavior_value - true_values) / scale,
    )


def summarize_values(logs: list[LogScore]) -> Row:
    scores = concatenate_scores([log.values for log in logs])
    return _summarize_method([log.auto for log in logs]) | {
        "behavior value's RMSE": compute_rms([log.behavior_rmse for log in logs]),
        "ok": scores.ok.mean(),
        "ok and missed": scores.missed.mean(),
        "half-width / 1.96 RMSE": scores.width.mean() / 2 / (1.96 * compute_rms(scores.error)),
    }


def summarize_differences(logs: list[LogScore]) -> Row:
    """Fractions of all pairs of targets. A sign is counted if the interval excludes 0."""
    scores = concatenate_scores([log.differences for log in logs])
    return {
        "differences covered": scores.covered.mean(),
        "median width": np.median(scores.width),
        "correct sign": (scores.sign > 0).mean(),
        "wrong sign": (scores.sign < 0).mean(),
        "ok": scores.ok.mean(),
        "ok and missed": scores.missed.mean(),
        "ok and correct sign": (scores.ok & (scores.sign > 0)).mean(),
        "ok and wrong sign": (scores.ok & (scores.sign < 0)).mean(),
    }


def summarize_fqe(logs: list[LogScore]) -> Row:
    """Both methods on the logs that have FQE estimates; empty if none has.

    FQE sometimes diverges, so the capped ratio limits its RMSE on each log to the behavior value's.
    """
    if not (logs := [log for log in logs if log.fqe]):
        return {}
    auto, fqe = _summarize_method([log.auto for log in logs]), _summarize_method([log.fqe for log in logs])
    capped_rmse = compute_rms([np.fmin(compute_rms(log.fqe.error), log.behavior_rmse) for log in logs])
    row = {"logs": len(logs), "ratio": auto["RMSE"] / fqe["RMSE"], "capped ratio": auto["RMSE"] / capped_rmse}
    for name in auto:
        row |= {name: auto[name], f"FQE's {name}": fqe[name]}
    return row


def average_rows(rows: list[Row]) -> Row:
    """Geometric means of the RMSEs and their ratios, and arithmetic means of the other columns."""
    return {
        name: (gmean if "RMSE" in name or "ratio" in name else np.mean)([row[name] for row in rows])
        for name in rows[0]
    }


def _summarize_method(scores: list[MethodScore]) -> Row:
    errors, correlations, regrets, seconds = zip(*scores, strict=True)
    return {
        "RMSE": compute_rms(errors),
        "rank correlation": np.mean(correlations),
        "regret": np.mean(regrets),
        "CPU s": np.mean(seconds),
    }


def _print_task_table(
    scores: list[tuple[ActorTask, list[LogScore]]], summarize: Callable[[list[LogScore]], Row]
) -> None:
    task_rows = [(task, row) for task, logs in scores if (row := summarize(logs))]
    named_rows = [(task.name + "*" * task.held_out, row) for task, row in task_rows]
    for name, is_trained in (("published", False), ("trained here", True)):
        if rows := [row for task, row in task_rows if bool(task.training) == is_trained]:
            named_rows.append((f"mean, {name}", average_rows(rows)))
    _print_rows(named_rows)


def _print_rows(named_rows: list[tuple[str, Row]]) -> None:
    if named_rows:
        print_header("task", *named_rows[0][1])
    for name, row in named_rows:
        print_row(name, *row.values())
