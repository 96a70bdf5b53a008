"""`auto` on continuing tasks, against the Cramér-Rao bound: python -m benchmarks.continuing"""

import math
from functools import partial

import numpy as np
import tyro

import ope
from benchmarks.continuing_families import (
    DESIGN_FAMILIES,
    ESTIMANDS,
    HELD_OUT_FAMILIES,
    ContinuousProblem,
    Problem,
)
from benchmarks.scores import map_parallel
from benchmarks.tables import print_header, print_row

FAMILIES = DESIGN_FAMILIES | HELD_OUT_FAMILIES
EPISODE_LENGTH = 50


def main(
    families: tuple[str, ...] = tuple(FAMILIES),
    steps: int = 10_000,
    replications: int = 60,
    seed: int = 0,
    jobs: int = -1,
) -> None:
    """Score both estimands on one trajectory of `steps`, and on that many steps in truncated episodes.

    A termination ends a trajectory, so the families that have them get only episodes. Those with continuous
    states get half of the `replications`.
    """
    score = partial(score_family, step_count=steps, replications=replications, seed=seed)
    columns = "RMSE", "over bound", "ok", "coverage if ok", "ok and missed", "half-width over 1.96 RMSE"
    print_header("family", "log", "estimand", *columns, "gain: ok and missed")
    for rows in map_parallel(score, families, jobs, "families"):
        for row in rows:
            print_row(*row)


def score_family(name: str, step_count: int, replications: int, seed: int) -> list[list[object]]:
    problem, rows = FAMILIES[name](), []
    replications //= 2 if isinstance(problem, ContinuousProblem) else 1
    for episodes, length in ((1, step_count), (step_count // EPISODE_LENGTH, EPISODE_LENGTH)):
        logs = list(problem.generate_logs(episodes, length, replications, seed))
        if episodes == 1 and len(logs[0]) < step_count:
            continue
        for estimand in ESTIMANDS:
            error, ok, missed, width, gain_missed = np.transpose(
                [score_log(problem, estimand, log) for log in logs]
            )
            rmse, bound = math.sqrt(np.mean(error**2)), problem.compute_bound(estimand, episodes, length)
            cells = [rmse, "" if math.isnan(bound) else f"{rmse / bound:.2f}", f"{ok.mean():.0%}"]
            cells += [f"{1 - missed.sum() / ok.sum():.0%}" if ok.any() else "", f"{missed.mean():.1%}"]
            cells += [f"{np.median(width[ok > 0]) / 2 / 1.96 / rmse:.2f}" if ok.any() else ""]
            label = name + " (held out)" * (name in HELD_OUT_FAMILIES)
            rows.append([label, f"{episodes:,} x {length:,}", estimand, *cells, f"{gain_missed.mean():.1%}"])
    return rows


def score_log(problem: Problem, estimand: str, log: ope.Trajectories) -> tuple[float, ...]:
    """Return the error, ok, ok and missed, the width, and whether the gain is ok and missed.

    An estimate without a value makes the RMSE NaN, and an exception stops the benchmark.
    """
    result = ope.evaluate(log, problem.get_target, estimators=["auto"], **ESTIMANDS[estimand])
    (value, behavior_value), estimate, gain = (
        problem.compute_values(estimand, log),
        result["auto"],
        result.gain,
    )
    is_missed = estimate.ok and value not in estimate.interval
    is_gain_missed = gain.ok and value - behavior_value not in gain.interval
    width = estimate.interval.high - estimate.interval.low
    return estimate.value - value, estimate.ok, is_missed, width, is_gain_missed


if __name__ == "__main__":
    tyro.cli(main)
