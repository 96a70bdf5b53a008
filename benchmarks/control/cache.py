"""Logs, true values and estimates, cached in the task's directory because they are slow to compute."""

import json
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ope
from benchmarks.control.actor_tasks import ActorTask
from benchmarks.control.tasks import Task, to_policy

type Record = dict[str, Any]


def load_log(task: Task | ActorTask, log_index: int) -> ope.Trajectories:
    if not (path := task.cache_directory / f"{task.name} {log_index}.parquet").exists():
        task.collect_log(log_index).write(path)
    return ope.read_log(path)


def load_true_value(task: Task, target: int | None) -> float:
    """The Monte Carlo value of the target with this index, or of the behavior policy for None."""

    def run_rollouts() -> Record:
        estimate = task.estimate_true_value(target)
        return {"value": estimate.value, "stderr": estimate.stderr}

    return _load_or_compute(task.cache_directory / f"{task.name} truth {target}.json", run_rollouts)["value"]


def load_ground_truths(task: ActorTask) -> list[Record]:
    """Each target's Monte Carlo `value`, its `stderr` and the number of `episodes`."""
    return _load_or_compute(task.cache_directory / f"{task.name} truths.json", task.estimate_true_values)


@dataclass(frozen=True)
class EstimateCache:
    """Loads the estimates of `auto` and FQE, and computes the missing ones.

    Attributes:
        label: The subdirectory for `auto`'s outputs. If it is empty, they are not cached.
        peer: The Python executable that has d3rlpy. If it is empty, only cached FQE estimates are available.
    """

    label: str = ""
    peer: str = ""

    def load_evaluation(self, task: Task, log_index: int) -> Record:
        """`auto`'s `estimate` of the main target, as `Estimate.to_dict` returns it, and the CPU `seconds`."""

        def run_evaluation() -> Record:
            log, target = load_log(task, log_index), to_policy(task.make_target(0))
            start_time = time.process_time()
            estimate = ope.evaluate(log, target, gamma=task.gamma)["auto"]
            return {"seconds": time.process_time() - start_time, "estimate": estimate.to_dict()}

        return self._load_output(task, f"evaluation {log_index}", run_evaluation)

    def load_comparison(self, task: Task | ActorTask, log_index: int) -> Record:
        """The outputs of `ope.compare`, with targets identified by index.

        The `estimates` have pointwise intervals. Those of the `differences` between targets are simultaneous.
        """

        def run_comparison() -> Record:
            targets = {str(index): to_policy(task.make_target(index)) for index in range(len(task.targets))}
            log, start_time = load_log(task, log_index), time.process_time()
            comparison = ope.compare(log, targets, gamma=task.gamma)
            return {
                "seconds": time.process_time() - start_time,
                "estimates": [comparison.results[name]["auto"].to_dict() for name in targets],
                "ranks": [comparison.ranking.index(name) for name in targets],
                "differences": [
                    {"pair": list(map(int, pair)), **comparison.differences[pair].to_dict()}
                    for pair in comparison.differences
                    if set(pair) <= set(targets)
                ],
            }

        return self._load_output(task, f"comparison {log_index}", run_comparison)

    def load_fqe_estimates(self, task: Task | ActorTask, log_index: int, target_count: int) -> list[Record]:
        """FQE's `value` and CPU `seconds` for the first `target_count` targets; empty if any is missing."""
        paths = [task.cache_directory / f"{task.name} fqe {log_index} {i}.json" for i in range(target_count)]
        if not self.peer and not all(path.exists() for path in paths):
            return []
        return [
            _load_or_compute(path, lambda target=target: fit_fqe(task, log_index, target, self.peer))
            for target, path in enumerate(paths)
        ]

    def _load_output(self, task: Task | ActorTask, name: str, compute: Callable[[], Record]) -> Record:
        if not self.label:
            return compute()
        return _load_or_compute(task.cache_directory / self.label / f"{task.name} {name}.json", compute)


def fit_fqe(task: Task | ActorTask, log_index: int, target: int, python: str) -> Record:
    log, names = (
        load_log(task, log_index),
        ("observation", "action", "reward", "step", "horizon", "action_bounds"),
    )
    columns = {name: getattr(log, name) for name in names}
    with tempfile.NamedTemporaryFile(delete_on_close=False) as job:
        pickle.dump((columns, task.make_target(target), task.gamma, task.fqe_update_interval, log_index), job)
        job.close()
        command = [python, "-m", "benchmarks.control.fqe_worker", job.name]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def _load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """The write is atomic, so processes can share a cache and an interrupted one can resume."""
    if not path.exists():
        text, temporary_path = json.dumps(compute(), default=str), path.with_suffix(f".{os.getpid()}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(text)
        temporary_path.replace(path)
    return json.loads(path.read_text())
