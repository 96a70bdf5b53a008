"""Short rollouts before a sweep, to find failing policies, undeclared time limits and slow environments."""

import copy
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

import agents
from ope import InputError, Trajectories

_TRIAL_EPISODES, _TRIAL_HORIZON, _TRIAL_SECONDS = 20, 50, 3.0
_PROBE_STEPS, _PROBE_SECONDS = 200, 0.5
_MAX_SEARCH_STEPS = 400  # For each policy, in search of a truncation.
_MIN_WARNING_SECONDS = 600


@dataclass(frozen=True)
class Trials:
    """Runs `policies`, by the name that an error shows. One that raises gives an InputError."""

    env: gym.Env
    policies: Mapping[str, Any]
    use_action_mask: bool

    def find_time_limit(self, max_steps: int) -> int:
        """Return the step at which the environment truncates by itself, as MiniGrid does, or `max_steps`."""
        env = gym.wrappers.TimeLimit(self.env, max_steps)
        for name in self.policies:
            step_count = 0
            while step_count < _MAX_SEARCH_STEPS:
                log = self._collect_log(env, name, episodes=2, seed=step_count)
                if len(lengths := _get_lengths(log)[_is_truncated(log)]):
                    return int(lengths.min())
                step_count += len(log.reward)
        return max_steps

    def check_policies(self, max_steps: int, step_seconds: float) -> float:
        """Run every policy twice, and warn if one seed gives two different logs.

        Returns:
            An estimate of the mean length of episodes that are truncated after `max_steps`.
        """
        horizon, lengths, is_reproducible = min(max_steps, _TRIAL_HORIZON), [], True
        episodes = int(np.clip(_TRIAL_SECONDS / max(horizon * step_seconds, 1e-9), 2, _TRIAL_EPISODES))
        for name in self.policies:
            first, second = (
                self._collect_log(self.env, name, episodes=episodes, horizon=horizon) for _ in range(2)
            )
            is_reproducible &= np.array_equal(first.reward, second.reward) and np.array_equal(
                first.action, second.action
            )
            lengths.append(np.where(_is_truncated(first), max_steps, _get_lengths(first)).mean())
        if not is_reproducible:
            problem = "one seed gave two different logs, so this run cannot be repeated exactly"
            print(f"warning: {problem}; draw random numbers from env.np_random", file=sys.stderr)
        return float(np.mean(lengths))

    def _collect_log(self, env: gym.Env, name: str, **options: Any) -> Trajectories:
        try:
            return agents.collect(env, self.policies[name], use_action_mask=self.use_action_mask, **options)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f"{name} failed in a trial rollout: {type(error).__name__}: {error}") from error


def _get_lengths(log: Any) -> np.ndarray:
    return np.bincount(log.episode)


def _is_truncated(log: Any) -> np.ndarray:
    return ~log.terminated[_get_lengths(log).cumsum() - 1]


def has_random_start(env: gym.Env) -> bool:
    """Return whether several resets give different observations."""
    first, *others = (copy.deepcopy(env.reset(seed=seed)[0]) for seed in range(_TRIAL_EPISODES))
    return not all(data_equivalence(first, other, exact=True) for other in others)


def measure_step_seconds(env: gym.Env) -> float:
    """Return the time of one step under random actions, or 0 if that is negligible or unknown."""
    get_dynamics = getattr(env.unwrapped, "get_unmodified_dynamics", None)
    if get_dynamics and get_dynamics(env):
        return 0.0
    with suppress(Exception):  # An environment may reject a random action.
        env.reset(seed=0)
        env.action_space.seed(0)
        start_time, step_count = time.perf_counter(), 0
        while step_count < _PROBE_STEPS and time.perf_counter() < start_time + _PROBE_SECONDS:
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
            step_count += 1
        return (time.perf_counter() - start_time) / step_count
    return 0.0


def warn_if_slow(activity: str, step_count: float, step_seconds: float, remedy: str) -> None:
    """Print a warning if `step_count` steps of the environment take more than ten minutes."""
    if (seconds := step_count * step_seconds) > _MIN_WARNING_SECONDS:
        duration = f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"
        cost = f"{step_count:,.0f} steps, or {duration} of CPU time at {1 / step_seconds:,.0f} steps a second"
        print(f"warning: {activity} about {cost}; {remedy}", file=sys.stderr)
