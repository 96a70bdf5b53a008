"""Resolve which value a sweep estimates, and at which lengths it truncates the logged episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agents.average_reward import CHAIN_LENGTHS
from agents.rollout import NEGLIGIBLE_DISCOUNT
from ope import InputError, internal
from runs.harness.options import deduplicate, validate_range
from runs.harness.simulation.domain import Domain


@dataclass(frozen=True)
class Estimand:
    """The value that a sweep estimates.

    Attributes:
        gamma: The discount factor.
        scope: "infinite horizon" or "average reward" for a continuing task, and None for an episodic one.
        lengths: The steps at which logged episodes are truncated, or an episodic task's horizons. If it
            is empty, the environment's time limit applies.
    """

    gamma: float
    scope: str | None
    lengths: Sequence[int]

    @classmethod
    def from_domain(cls, domain: Domain) -> Estimand:
        """Validate the fields of `domain`, or raise InputError."""
        validate_range("--gamma", [gamma := float(domain.gamma)], 0, 1)
        horizons, lengths = _to_list(domain.horizon), _to_list(domain.lengths)
        finite = [horizon for horizon in horizons if horizon != math.inf]
        is_average = internal.checks.validate_boolean("average_reward", domain.average_reward)
        if finite and (is_average or finite != horizons):
            problem = f"got {finite[0]}, but the estimand has an infinite horizon"
            raise InputError(f"{problem}; pass the lengths of the logged episodes as --lengths", "--horizon")
        if scope := internal.resolve_continuing_scope(gamma, horizons[0] if horizons else None, is_average):
            lengths = [internal.checks.validate_count("--lengths", length) for length in lengths]
            return cls(gamma, scope, deduplicate(map(internal.validate_horizon, lengths)))
        if lengths:
            problem = "requires --horizon inf or --average-reward"
            raise InputError(
                f"{problem}; otherwise --horizon is the length of the logged episodes", "--lengths"
            )
        return cls(gamma, None, deduplicate(map(internal.validate_horizon, horizons)))

    def get_cell_fields(self, length: int) -> dict[str, Any]:
        """Return the fields of a `Cell` whose episodes are truncated after `length` steps."""
        return {"horizon": math.inf, "length": length} if self.scope else {"horizon": length}

    def get_arguments(self, horizon: float) -> dict[str, Any]:
        """Return the arguments of `ope.evaluate` and of the ground truth, for a cell's `horizon`."""
        return {"gamma": self.gamma, "horizon": horizon, "average_reward": self.scope == "average reward"}

    def count_rollout_steps(self) -> float | None:
        """Return about how many steps an episode of a continuing task's Monte Carlo ground truth takes."""
        if self.scope == "infinite horizon":
            return -math.log(NEGLIGIBLE_DISCOUNT) / (1 - self.gamma)
        return CHAIN_LENGTHS[0] if self.scope else None

    def count_equivalent_rollouts(self, episodes: int, length: int) -> float:
        """Return how many Monte Carlo episodes hold as much data as `episodes` of `length` steps."""
        if self.scope == "infinite horizon":
            return episodes * max(length * (1 - self.gamma), 1)
        return episodes * length / CHAIN_LENGTHS[0] if self.scope else episodes

    def describe(self) -> str:
        """Name a continuing estimand for a title."""
        return (
            f"infinite horizon, gamma {self.gamma:g}"
            if self.scope == "infinite horizon"
            else self.scope or ""
        )


def override_estimand(
    domain: Domain,
    gamma: float | None,
    horizons: Sequence[float],
    lengths: Sequence[int],
    average_reward: bool,
) -> Domain:
    """Apply the flags to `domain`. If they make it a continuing task, its horizons become its lengths."""
    if average_reward:
        domain = replace(domain, average_reward=True, gamma=1.0)
    elif horizons and gamma is not None and gamma < 1:
        domain = replace(domain, average_reward=False)
    declared = _to_list(domain.horizon)
    if (average_reward or math.inf in horizons) and math.inf not in declared:
        domain = replace(domain, horizon=None, lengths=_to_list(domain.lengths) or declared)
    elif horizons and math.inf not in horizons:
        domain = replace(domain, lengths=None)
    flags: dict[str, Any] = {"gamma": gamma, "horizon": horizons or None, "lengths": lengths or None}
    return replace(domain, **{name: value for name, value in flags.items() if value is not None})


def _to_list(values: Any) -> list[Any]:
    return [] if values is None else np.array(values, dtype=object, ndmin=1).tolist()
