"""The analyses beyond the mean, each as a function of its own."""

from typing import Any, cast

from ope._base import checks
from ope.analyses.bounds import Bounds, compute_betting_bounds
from ope.analyses.distribution import Distribution
from ope.analyses.sensitivity import Sensitivity
from ope.api.evaluation import evaluate
from ope.api.preparation import prepare_steps
from ope.data.trajectories import Trajectories
from ope.inference import InputError, Steps


def _prepare_episodic_steps(analysis: str, log: Trajectories, target: Any, **options: Any) -> Steps:
    if (steps := prepare_steps(log, target, **options)).is_continuing:
        raise InputError(f"ope.{analysis} does not apply to the {steps.scope}; give a finite horizon")
    return steps


def distribution(
    log: Trajectories,
    target: Any = None,
    *,
    level: float = 0.95,
    lower_is_better: bool = False,
    **options: Any,
) -> Distribution:
    """Estimate the distribution of the target's return.

    Args:
        log: The logged trajectories.
        target: As for `evaluate`.
        level: The confidence level.
        lower_is_better: Whether the reward is a cost, so that the worst episodes have the largest returns.
        **options: The options of `evaluate` that define the estimand and the models, such as `gamma` and `q`.

    Returns:
        An object that estimates the CDF, quantiles and CVaR.

    Raises:
        InputError: If an argument is invalid, or there are no nonzero importance weights.
    """
    level = checks.validate_fraction("level", level, 0.95)
    is_cost = checks.validate_boolean("lower_is_better", lower_is_better)
    return Distribution(_prepare_episodic_steps("distribution", log, target, **options), level, is_cost)


def bounds(
    log: Trajectories,
    target: Any = None,
    *,
    value_range: tuple[float, float],
    max_weight: float | None = None,
    level: float = 0.95,
    **options: Any,
) -> Bounds:
    """Compute confidence bounds on the target's value that hold at every sample size.

    Args:
        log: The logged trajectories.
        target: As for `evaluate`.
        value_range: Finite (low, high) bounds on the return.
        max_weight: The largest importance weight that any episode could have, which narrows the bounds.
        level: The confidence level.
        **options: The options of `evaluate` that define the estimand, such as `gamma` and `cluster`.

    Returns:
        The bounds, with their assumptions.

    Raises:
        InputError: If the propensities are estimated, rows are censored, or the log exceeds a stated bound.
    """
    level = checks.validate_fraction("level", level, 0.95)
    steps = _prepare_episodic_steps("bounds", log, target, value_range=value_range, **options)
    return compute_betting_bounds(steps, level, max_weight)


def sensitivity(log: Trajectories, target: Any = None, *, odds: float, **options: Any) -> Sensitivity:
    """Bound the target's value under unobserved confounding.

    Args:
        log: A one-step log with discrete actions and propensities.
        target: As for `evaluate`.
        odds: The largest factor, from 1, by which a confounder changes the odds of the logged action.
        **options: The options of `evaluate`.

    Returns:
        The bounds, and the critical odds ratio at which the gain is no longer significant.

    Raises:
        InputError: If an argument is invalid, or the log is of another kind.
    """
    options = {"estimators": ["auto"]} | options
    odds = checks.validate_minimum("odds", odds, 1)
    return cast(Sensitivity, evaluate(log, target, odds=odds, **options).sensitivity)
