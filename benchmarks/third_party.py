"""`auto` on other people's environments, with briefly trained policies: python -m benchmarks.third_party

It requires the `integration` extra. Policies, logs and ground truths are cached in `--cache-directory`.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from scipy.stats import gmean

import agents
import ope
from benchmarks.scores import Scores, map_parallel
from benchmarks.tables import print_header, print_row
from ope._base.trees import map_leaves

BASELINES = ("sis", "snsis", "dr")
TARGET_WEIGHT = 0.9  # On the trained policy's greedy action, as in the paper.
_GROUND_TRUTH_FACTOR = 40  # The ground truth's rollouts, as a multiple of one log's episodes.


def make_minatar(game: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def make_highway() -> gym.Env:
    # Normalization in pandas is most of a step's time, so VecNormalize replaces it.
    observation = {"type": "Kinematics", "normalize": False}
    config = {"observation": observation, "vehicles_count": 6, "vehicles_density": 1.5, "duration": 8}
    return gym.make("highway_env:highway-fast-v0", config=config)


@dataclass(frozen=True)
class Task:
    """An environment, how its policy is trained, and the size of its logs.

    Attributes:
        algorithm: A Stable-Baselines3 class as "module:name", or "" for `agents.q_learning`.
        held_out: Whether the task was first run after the default models were designed.
    """

    name: str
    make_env: Callable[[], gym.Env]
    algorithm: str
    training_steps: int
    episodes: int
    horizon: int
    use_action_mask: bool = False
    normalize: bool = False
    held_out: bool = False


PPO, RECURRENT_PPO = "stable_baselines3:PPO", "sb3_contrib:RecurrentPPO"
TASKS = [
    Task("MiniGrid LavaGapS6", partial(gym.make, "minigrid:MiniGrid-LavaGapS6-v0"), "", 60_000, 200, 20),
    Task(
        "MiniGrid Dynamic-Obstacles-6x6",
        partial(gym.make, "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"),
        *("", 60_000, 200, 20),
        held_out=True,
    ),
    Task("MinAtar Breakout", partial(make_minatar, "breakout"), PPO, 60_000, 300, 40),
    Task("MinAtar SpaceInvaders", partial(make_minatar, "space_invaders"), PPO, 40_000, 300, 30),
    Task("MinAtar Asterix", partial(make_minatar, "asterix"), PPO, 40_000, 400, 30, held_out=True),
    Task(
        "POPGym PositionOnlyCartPole",
        partial(gym.make, "popgym:popgym-PositionOnlyCartPoleEasy-v0"),
        *(RECURRENT_PPO, 30_000, 400, 40),
    ),
    Task(
        "POPGym RepeatFirst",
        partial(gym.make, "popgym:popgym-RepeatFirstEasy-v0"),
        *(RECURRENT_PPO, 20_000, 300, 25),
        held_out=True,
    ),
    Task("Taxi, masked", partial(gym.make, "Taxi-v4"), "", 400_000, 500, 40, use_action_mask=True),
    Task("highway-fast", make_highway, PPO, 4_000, 60, 8, normalize=True),
]


@dataclass(frozen=True)
class Cache:
    """A task's policy, logs and ground truth, each computed once."""

    task: Task
    directory: Path
    behavior_weight: float

    @cached_property
    def greedy_policy(self) -> Any:
        if self.task.algorithm:
            return ope.Deterministic(self._load_model())
        if not (path := self.directory / "policy.npz").exists():
            options = {"steps": self.task.training_steps, "use_action_mask": self.task.use_action_mask}
            agents.save_policy(agents.q_learning(self.task.make_env(), **options), path)
        return agents.load_policy(path)

    def load_log(self, seed: int) -> ope.Trajectories:
        if not (path := self.directory / f"log {self.behavior_weight} {seed}.parquet").exists():
            self._roll_out(agents.collect, self.behavior_weight, self.task.episodes, seed).write(path)
        return ope.read_log(path)

    def load_ground_truth(self) -> dict[str, float]:
        if not (path := self.directory / "ground truth.json").exists():
            episodes = _GROUND_TRUTH_FACTOR * self.task.episodes
            mean = self._roll_out(agents.monte_carlo_value, TARGET_WEIGHT, episodes, seed=2**32)
            path.write_text(json.dumps({"value": mean.value, "stderr": mean.stderr}))
        return json.loads(path.read_text())

    def evaluate_log(self, seed: int) -> ope.Result:
        target = agents.Mixture(self.greedy_policy, TARGET_WEIGHT)
        return ope.evaluate(self.load_log(seed), target, estimators=["auto", *BASELINES])

    def measure_collection_cost(self) -> float:
        """The CPU time of `collect`, over that of a plain loop of as many steps of the greedy policy."""
        task, env, state = self.task, self.task.make_env(), None
        self._roll_out(agents.collect, self.behavior_weight, 2, 0)  # Loads and compiles.
        start_time = time.process_time()
        log = self._roll_out(agents.collect, self.behavior_weight, task.episodes, 0)
        collection_time = time.process_time() - start_time
        observations, model = log.observation, getattr(self.greedy_policy, "choose", None)
        for row, step in enumerate(log.step):
            if step == 0:
                state, is_done = None, True
            if is_done:
                observation, _ = env.reset()
            if model:
                action, state = model.predict(observation, state, deterministic=True)
            else:
                batch = map_leaves(itemgetter(slice(row, row + 1)), observations)
                options = {"action_mask": log.action_mask[row : row + 1]} if task.use_action_mask else {}
                action = self.greedy_policy(batch, **options).argmax()
            observation, _, terminated, truncated, _ = env.step(int(action))
            is_done = terminated or truncated
        return collection_time / (time.process_time() - start_time - collection_time)

    def _roll_out(self, function: Callable[..., Any], weight: float, episodes: int, seed: int) -> Any:
        task, policy = self.task, agents.Mixture(self.greedy_policy, weight)
        options = {"horizon": task.horizon, "use_action_mask": task.use_action_mask}
        return function(task.make_env(), policy, episodes=episodes, seed=seed, **options)

    def _load_model(self) -> Any:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        task, algorithm = self.task, resolve_name(self.task.algorithm)
        path, statistics = self.directory / "model.zip", self.directory / "statistics.pkl"
        env: Any = make_vec_env(task.make_env, 8, seed=0)
        if not path.exists():
            training_env = VecNormalize(env, norm_obs=task.normalize)
            is_recurrent = task.algorithm == RECURRENT_PPO
            network = {"lstm_hidden_size": 16, "net_arch": [32]} if is_recurrent else {}
            options = {"n_steps": 32, "batch_size": 256, "learning_rate": 3e-3, "policy_kwargs": network}
            model = algorithm(
                "MlpLstmPolicy" if is_recurrent else "MlpPolicy", training_env, seed=0, **options
            )
            model.learn(task.training_steps).save(path)
            training_env.save(str(statistics))
        return algorithm.load(path, env=VecNormalize.load(str(statistics), env))


def main(
    cache_directory: Path, behavior: float = 0.8, logs: int = 50, tasks: str = "", jobs: int = -1
) -> None:
    """Score `auto` against the best of SIS, SNSIS and DR, on the tasks whose name contains `tasks`."""
    columns = "log", "ground truth", "auto's RMSE", "over the best baseline", "over on-policy"
    print_header("task", *columns, "ok", "ok that cover", "half-width over 1.96 RMSE", "`collect` cost")
    ratios = []
    for task in (task for task in TASKS if tasks in task.name):
        (directory := cache_directory / task.name).mkdir(parents=True, exist_ok=True)
        cache = Cache(task, directory, behavior)
        truth = cache.load_ground_truth()
        results = map_parallel(cache.evaluate_log, range(logs), jobs, task.name)
        scores = Scores.from_results(results, truth["value"])
        rmse, best = scores.compute_rmse("auto"), min(BASELINES, key=scores.compute_rmse)
        ratios.append(rmse / scores.compute_rmse(best))
        is_ok, is_covered = (scores.get_column(metric, "auto") for metric in ("ok", "covered"))
        print_row(
            task.name + " (held out)" * task.held_out,
            f"{task.episodes} x {task.horizon}",
            f"{truth['value']:.4g} ± {truth['stderr']:.2g}",
            rmse,
            f"{ratios[-1]:.2f} ({best})",
            f"{rmse / (truth['stderr'] * _GROUND_TRUTH_FACTOR**0.5):.2f}",
            f"{is_ok.sum()} of {logs}",
            np.count_nonzero(is_ok & is_covered),
            f"{scores.compute_median_width('auto') / (2 * 1.96 * rmse):.2f}",
            f"{np.median([cache.measure_collection_cost() for _ in range(3)]):.2f}",
        )
    print_row("geometric mean", "", "", "", f"{gmean(ratios):.2f}", *[""] * 5)


if __name__ == "__main__":
    tyro.cli(main)
