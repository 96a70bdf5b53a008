"""MuJoCo tasks whose policies are trained actors with Gaussian noise: published ones, or our checkpoints."""

import math
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

import agents
import ope
from agents.rollout import RolloutCollector
from benchmarks.control.controllers import Controller, control_actor, load_actor
from benchmarks.control.tasks import to_policy
from ope.internal import track_progress

LOG_NAMES = ("two policies", "one policy", "four policies")
_STEP_COUNT = 100_000
_MAX_RELATIVE_STDERR = 0.06
_EPISODE_BATCH_SIZE = 30
_MAX_MONTE_CARLO_EPISODES = 1500

type NoisyActor = tuple[str, float]
"""The stem of an actor's file, and the standard deviation of the action noise."""


@dataclass(frozen=True)
class ActorTask:
    """Three logs and six targets in one environment.

    Attributes:
        name: The Gymnasium id.
        behaviors: For each of `LOG_NAMES`, the policies that contribute equal numbers of episodes.
        training: The algorithm and the step count that produce the actors; None if they are published.
        fqe_update_interval: The updates per backup of FQE. Of the design tasks, 10 was better where episodes
            reach the horizon, and 30 where they terminate early.
        policy_directory: The directory of the published actors.
    """

    name: str
    behaviors: tuple[list[NoisyActor], ...]
    targets: list[NoisyActor]
    held_out: bool = False
    training: tuple[str, int] | None = None
    fqe_update_interval: int = 10
    policy_directory: Path = Path()
    cache_directory: Path = Path()

    gamma: ClassVar[float] = 0.995

    @property
    def actor_directory(self) -> Path:
        return self.cache_directory / f"{self.name} checkpoints" if self.training else self.policy_directory

    def train_actors(self, python: str) -> None:
        """Run the training worker in `python`. An interrupted run leaves no `actor_directory`."""
        with tempfile.TemporaryDirectory(dir=self.cache_directory) as output_directory:
            arguments = map(str, (self.name, *self.training, output_directory))
            subprocess.run([python, "-m", "benchmarks.control.training_worker", *arguments], check=True)
            Path(output_directory).rename(self.actor_directory)

    def make_controller(self, actor: str, noise: float) -> Controller:
        return Controller(control_actor, load_actor(self.actor_directory / f"{actor}.npz"), noise)

    def make_target(self, index: int) -> Controller:
        return self.make_controller(*self.targets[index])

    def collect_log(self, index: int, step_count: int = _STEP_COUNT) -> ope.Trajectories:
        """About `step_count` steps from `behaviors[index]`, without propensities, in random episode order."""
        env, seeds = gym.make(self.name), (np.random.SeedSequence([index, part]) for part in count())
        policies = [to_policy(self.make_controller(*behavior)) for behavior in self.behaviors[index]]
        parts, episode_count, batch_size = [], 0, 5
        while batch_size > 0:
            parts += [
                agents.collect(env, policy, episodes=batch_size, seed=next(seeds)) for policy in policies
            ]
            episode_count += batch_size
            expected_count = round(episode_count * step_count / sum(map(len, parts)))
            batch_size = min(expected_count - episode_count, 4 * episode_count)
        names = ("step", "observation", "next_observation", "action", "reward", "terminated", "truncated")
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        episode = np.cumsum(columns["step"] == 0) - 1
        episode = np.random.default_rng(next(seeds)).permutation(episode[-1] + 1)[episode]
        order = np.argsort(episode, kind="stable")
        return ope.Trajectories(
            episode=episode[order],
            **{name: column[order] for name, column in columns.items()},
            horizon=env.spec.max_episode_steps,
            action_bounds=parts[0].action_bounds,
        )

    def estimate_true_values(self) -> list[dict[str, float]]:
        """Add episodes until each standard error is small relative to the deviation of the values."""
        indices = range(len(self.targets))
        policies = [to_policy(self.make_target(index)) for index in indices]
        collectors = [RolloutCollector(gym.make(self.name), 999 + index, None) for index in indices]
        returns, pending = [np.empty(0) for _ in indices], list(indices)
        while pending:
            for index in track_progress(pending, f"{self.name} ground truths"):
                batch = collectors[index].sample_returns(policies[index], _EPISODE_BATCH_SIZE, self.gamma)
                returns[index] = np.append(returns[index], batch)
            values = [sample.mean() for sample in returns]
            stderrs = [sample.std(ddof=1) / math.sqrt(len(sample)) for sample in returns]
            pending = [
                index
                for index in indices
                if stderrs[index] > _MAX_RELATIVE_STDERR * np.std(values)
                and len(returns[index]) < _MAX_MONTE_CARLO_EPISODES
            ]
        return [{"value": values[i], "stderr": stderrs[i], "episodes": len(returns[i])} for i in indices]


def _define_behaviors(first: str, second: str, noise_scale: float = 1) -> tuple[list[NoisyActor], ...]:
    wide_mixture = [(actor, noise) for actor in (first, second) for noise in (0.15, 0.5)]
    mixtures = [(first, 0.35), (second, 0.35)], [(first, 0.3)], wide_mixture
    return tuple([(actor, noise_scale * noise) for actor, noise in mixture] for mixture in mixtures)


def _define_published_task(name: str, **options: Any) -> ActorTask:
    actors = f"{name.lower()}-sac", f"{name.lower()}-tqc"
    targets = [(actor, noise) for actor in actors for noise in (0.05, 0.25, 0.5)]
    return ActorTask(f"{name}-v4", _define_behaviors(*actors), targets, **options)


ACTOR_TASKS = [
    _define_published_task("HalfCheetah"),
    _define_published_task("Hopper", fqe_update_interval=30),
    _define_published_task("Swimmer", held_out=True),
    ActorTask(
        "Walker2d-v5",
        _define_behaviors("10", "7", noise_scale=0.7),
        [("10", 0.05), ("10", 0.25), ("7", 0.05), ("7", 0.35), ("4", 0.35), ("2", 0.05)],
        held_out=True,
        training=("ppo", 614_400),
        fqe_update_interval=30,
    ),
    ActorTask(
        "InvertedDoublePendulum-v5",
        _define_behaviors("10", "3", noise_scale=0.7),
        [("10", 0.1), ("10", 0.22), ("5", 0.25), ("3", 0.05), ("2", 0.25), ("1", 0.15)],
        held_out=True,
        training=("sac", 20_000),
    ),
]
