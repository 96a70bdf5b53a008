"""Sample a policy's long-run reward per step, from independent chains that restart after a termination."""

from typing import Any

import numpy as np

from agents.actors import Actor
from agents.collector import RolloutCollector, Seed
from agents.simulators import AnyEnv
from ope import InputError
from ope.internal import checks, track_progress

CHAIN_LENGTHS = [1 << exponent for exponent in range(10, 17)]
_DRIFT_QUANTILE = 0.98
_RELATIVE_ROUNDING = 1e-9


def sample_average_rewards(env: AnyEnv, actor: Actor, count: int, seed: Seed, use_action_mask: bool) -> Any:
    """Return the mean reward per step of each of `count` chains, after their start-up transient.

    Raises:
        InputError: If the mean reward still drifts in the longest chains.
    """
    from scipy.special import stdtrit

    for length in CHAIN_LENGTHS:
        collector = RolloutCollector(env, seed, length, use_action_mask=use_action_mask)
        early, late = _sample_window_means(collector, actor, count, length)
        checks.require_finite("rewards", drift := late - early)
        tolerance = stdtrit(count - 1, _DRIFT_QUANTILE) * drift.std(ddof=1) / np.sqrt(count)
        if abs(drift.mean()) <= tolerance + _RELATIVE_ROUNDING * abs(late.mean()):
            return late
    problem = (
        f"the mean reward still drifts from {early.mean():.6g} to {late.mean():.6g} within {length:,} steps"
    )
    raise InputError(f"{problem}; pass a finite horizon, or a discount", "average_reward")


def _sample_window_means(collector: RolloutCollector, actor: Actor, count: int, length: int) -> np.ndarray:
    """Return each chain's mean reward in two consecutive windows, with shape (2, count).

    The windows span 1/4 and 1/2 of `length`. They start at random, so that a periodic reward causes no bias.
    """
    widths = np.array([length // 4, length // 2])
    # Time is counted from the start of the first window.
    time = -collector.training_rng.integers(length // 8, length // 4, size=count)
    totals, is_first_round = np.zeros((2, count)), True
    with track_progress(None, "Monte Carlo", unit=" episodes") as progress:
        while len(chains := np.flatnonzero(time < widths.sum())):
            start = time[chains]
            for batch in collector.generate_steps(actor, len(chains), progress, is_checked=is_first_round):
                chain, row_time = chains[batch.episode], start[batch.episode] + batch.step
                reward = np.where((row_time >= 0) & (row_time < widths.sum()), batch.reward, 0)
                np.add.at(totals, (1 * (row_time >= widths[0]), chain), reward)
                np.add.at(time, chain, 1)
            is_first_round = False
    return totals / widths[:, None]
