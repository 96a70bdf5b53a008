"""The parts `error`, `ranking` and `hidden`. Errors, widths and regrets are relative to the value gap."""

import math

import numpy as np
from scipy.stats import gmean

from benchmarks.control.cache import EstimateCache, load_true_value
from benchmarks.control.scoring import Scores, compute_rms, concatenate_scores, score_estimates, score_ranking
from benchmarks.control.tasks import Task
from benchmarks.tables import print_header, print_row


def benchmark_error(tasks: list[Task], log_count: int, cache: EstimateCache) -> None:
    print_header(
        "task", "RMSE", "FQE's", "ratio", "ok", "ok and narrow", "ok and missed", "width", "CPU s", "FQE's"
    )
    ratios, times, task_scores = [], [], []
    for task in tasks:
        scores, seconds = _score_main_target(task, log_count, cache)
        rmse, (fqe_rmse, fqe_seconds) = compute_rms(scores.error), _score_fqe(task, log_count, cache)
        ratios.append(rmse / fqe_rmse)
        times.append((seconds, fqe_seconds))
        task_scores.append(scores)
        outcomes, width = _count_outcomes(scores), np.median(scores.width)
        print_row(task.name + "*" * task.held_out, rmse, fqe_rmse, ratios[-1], *outcomes, width, *times[-1])
    outcomes = _count_outcomes(concatenate_scores(task_scores))
    print_row(f"all {len(tasks) * log_count} logs", "", "", gmean(ratios), *outcomes, "", *np.mean(times, 0))


def benchmark_ranking(tasks: list[Task], cache: EstimateCache) -> None:
    """Rank the targets on the first log with `ope.compare`, which puts flagged estimates last, and FQE."""
    print_header(
        "task", "rank correlation", "FQE's", "regret", "FQE's", "ok", "ok and missed", "CPU s", "FQE's"
    )
    rows = []
    for task in tasks:
        comparison, gap = cache.load_comparison(task, 0), _compute_value_gap(task)
        true_values = np.array([load_true_value(task, index) for index in range(len(task.targets))])
        correlation, regret = score_ranking(-np.array(comparison["ranks"]), true_values, gap)
        fqe_correlation = fqe_regret = fqe_seconds = math.nan
        if fits := cache.load_fqe_estimates(task, 0, len(task.targets)):
            fqe_correlation, fqe_regret = score_ranking([fit["value"] for fit in fits], true_values, gap)
            fqe_seconds = sum(fit["seconds"] for fit in fits)
        ok, _, missed = _count_outcomes(score_estimates(comparison["estimates"], true_values, gap))
        seconds = comparison["seconds"]
        rows.append([correlation, fqe_correlation, regret, fqe_regret, ok, missed, seconds, fqe_seconds])
        print_row(task.name + "*" * task.held_out, *rows[-1])
    print_row("mean", *np.mean(rows, axis=0))


def benchmark_partial_observation(tasks: list[Task], log_count: int, cache: EstimateCache) -> None:
    print_header("task", "RMSE", "ok", "ok and narrow", "ok and missed")
    for task in tasks:
        scores, _ = _score_main_target(task, log_count, cache)
        print_row(task.name, compute_rms(scores.error), *_count_outcomes(scores))


def _compute_value_gap(task: Task) -> float:
    """The absolute difference between the main target's value and the behavior policy's."""
    return abs(load_true_value(task, 0) - load_true_value(task, None))


def _score_main_target(task: Task, log_count: int, cache: EstimateCache) -> tuple[Scores, float]:
    """Return `auto`'s scores on the logs, and its mean CPU seconds."""
    records = [cache.load_evaluation(task, index) for index in range(log_count)]
    estimates = [record["estimate"] for record in records]
    scores = score_estimates(estimates, load_true_value(task, 0), _compute_value_gap(task))
    return scores, np.mean([record["seconds"] for record in records])


def _score_fqe(task: Task, log_count: int, cache: EstimateCache) -> tuple[float, float]:
    """Return FQE's RMSE and mean CPU seconds, or NaN if an estimate is unavailable.

    FQE sometimes diverges, so its errors are capped at 1, the error of returning the behavior value.
    """
    fits = [fit for index in range(log_count) for fit in cache.load_fqe_estimates(task, index, 1)]
    if len(fits) < log_count:
        return math.nan, math.nan
    errors = [abs(fit["value"] - load_true_value(task, 0)) / _compute_value_gap(task) for fit in fits]
    return compute_rms(np.fmin(errors, 1)), np.mean([fit["seconds"] for fit in fits])


def _count_outcomes(scores: Scores) -> tuple[int, int, int]:
    return scores.ok.sum(), (scores.ok & (scores.width < 1)).sum(), scores.missed.sum()
