"""DualDICE, BestDICE, MWL and MQL beside `auto`: python -m benchmarks.ratios"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro

import envs
import ope
from benchmarks.continuing import FAMILIES
from benchmarks.continuing_families import ESTIMANDS, TabularProblem
from benchmarks.control.tasks import TASKS, to_policy
from benchmarks.scores import Scores
from benchmarks.tables import print_header, print_row
from ope.estimators import ESTIMATORS

type Group = Literal["tabular", "continuous", "control"]

NAMES = ("auto", "dualdice", "bestdice", "mwl", "mql")
EPISODE_LENGTH = 50


class Case(NamedTuple):
    """Logs of one task, the arguments of `evaluate`, and the ground truth."""

    label: str
    logs: list[ope.Trajectories]
    options: dict[str, Any]
    true_value: float


def main(
    groups: tuple[Group, ...] = ("tabular", "continuous", "control"),
    tabular_replications: int = 40,
    network_replications: int = 2,
    seed: int = 0,
) -> None:
    """Score the estimators in one process. `drl` corrects `auto`'s dynamics model by BestDICE's ratios.

    The CPU time is per log. It leaves out what an earlier estimator has computed, and includes compilation.
    """
    print_header("task", "estimator", "RMSE", "over the behavior value's", "ok", "ok and missed", "CPU s")
    for group in groups:
        count = tabular_replications if group == "tabular" else network_replications
        for case in GENERATORS[group](count, seed):
            score_case(case)


def score_case(case: Case) -> None:
    seconds = Counter[str]()

    def run_estimator(name: str, steps: ope.Steps) -> ope.Estimate:
        start_time = time.process_time()
        estimate = ESTIMATORS[name].function(steps)
        seconds.update({name: time.process_time() - start_time})
        return estimate

    estimators = {name: partial(run_estimator, name) for name in (*NAMES, *["drl"] * ("q" in case.options))}
    results = [ope.evaluate(log, estimators=estimators, **case.options) for log in case.logs]
    scores = Scores.from_results(results, case.true_value)
    baseline = math.sqrt(np.mean([(result.behavior.value - case.true_value) ** 2 for result in results]))
    for name in estimators:
        rmse, ok = scores.compute_rmse(name), scores.get_column("ok", name)
        rates = (f"{mask.mean():.0%}" for mask in (ok, ok & ~scores.get_column("covered", name)))
        print_row(case.label, name, rmse, f"{rmse / baseline:.2f}", *rates, seconds[name] / len(results))


def generate_tabular_cases(count: int, seed: int) -> Iterator[Case]:
    """Logs of up to 10,000 steps. The merged queue's observation is not a Markov state."""
    for name in ("random", "500 states", "terminations", "RiverSwim", "merged queue"):
        problem = FAMILIES[name]()
        assert isinstance(problem, TabularProblem)
        logs = list(problem.generate_logs(200, EPISODE_LENGTH, count, seed))
        for label, options in (
            ("discounted", ESTIMANDS["discounted"]),
            ("50 steps", {"horizon": EPISODE_LENGTH}),
        ):
            true_value = envs.exact_value(problem.env, problem.target, **options)
            yield Case(f"{name}, {label}", logs, {"target": problem.get_target, **options}, true_value)


def generate_continuous_cases(count: int, seed: int) -> Iterator[Case]:
    """Logs of 20,000 steps, for the discounted value of a continuing task."""
    for name in ("linear system", "regulator", "coupled system"):
        problem = FAMILIES[name]()
        logs = list(problem.generate_logs(400, EPISODE_LENGTH, count, seed))
        options = {"target": problem.get_target, **ESTIMANDS["discounted"]}
        yield Case(name, logs, options, problem.compute_values("discounted", logs[0])[0])


def generate_control_cases(count: int, seed: int) -> Iterator[Case]:
    """The main target of control tasks, on logs of about 40,000 steps without propensities."""
    for task in (task for task in TASKS if task.name in ("CartPole", "Pendulum")):
        target = to_policy(task.make_target(0))
        true_value = task.estimate_true_value(0).value
        options = {"target": target, "gamma": task.gamma, "q": "dynamics", "ratio": "bestdice"}
        yield Case(task.name, [task.collect_log(seed + index) for index in range(count)], options, true_value)


GENERATORS = {
    "tabular": generate_tabular_cases,
    "continuous": generate_continuous_cases,
    "control": generate_control_cases,
}

if __name__ == "__main__":
    tyro.cli(main)
