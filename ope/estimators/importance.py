"""Importance sampling. Means are over episodes, and G is the discounted return."""

from dataclasses import replace

import numpy as np

from ope.inference import ContinuingSteps, Estimate, Steps, check_censoring, estimate_stationary_drl, memoize


def tis(steps: Steps) -> Estimate:
    """Trajectory-wise importance sampling: `mean(w_last G)` (Precup et al. 2000)."""
    return steps.estimate_mean(steps.final_weight * steps.returns, "returns")


def sntis(steps: Steps) -> Estimate:
    """Weighted importance sampling, or WIS: `mean(w_last G) / mean(w_last)` (Precup et al. 2000)."""
    return _estimate_normalized_mean(steps, steps.weights.normalized_final * steps.returns)


def sis(steps: Steps) -> Estimate:
    """Per-decision importance sampling, or PDIS: `mean(sum_t gamma^t w_t r_t)` (Precup et al. 2000)."""
    return steps.estimate_mean(steps.sum_weighted(steps.reward), "returns")


@memoize
def snsis(steps: Steps) -> Estimate:
    """Consistent weighted PDIS, or CWPDIS: `sum_t gamma^t mean(w_t r_t) / mean(w_t)` (Thomas 2015)."""
    return replace(steps.estimate_normalized_sum(steps.reward), outcomes="centered returns")


def sn2sis(steps: Steps) -> Estimate:
    """SIS with one normalizer: `sis / mean(w_last)` (Kallus and Uehara 2019, appendix C)."""
    scaled_weight = np.exp(steps.weights.log - steps.weights.log_mean[-1])
    return _estimate_normalized_mean(steps, steps.discounted_sum(scaled_weight * steps.reward))


@memoize
def estimate_behavior_value(steps: Steps) -> Estimate:
    """Estimate the behavior policy's mean return. With censoring, that is SNSIS on the censoring weights."""
    if isinstance(steps, ContinuingSteps):
        return estimate_stationary_drl(steps.with_behavior_target())
    if not steps.is_censored:
        return steps.estimate_mean(steps.sampling_weight * steps.returns)
    estimate = steps.with_behavior_target().estimate_normalized_sum(steps.reward)
    return estimate.add_problems(check_censoring(steps))


def _estimate_normalized_mean(steps: Steps, terms: np.ndarray) -> Estimate:
    """Estimate the mean of terms that have been divided by mean(w_last), with that divisor's influence."""
    if steps.weights.first_zero_step is not None:
        return steps.make_zero_weight_estimate()
    value, weight = float(terms.mean()), steps.weights.normalized_final
    influence = (terms - value * weight) / (1 - weight / steps.n_episodes)
    return Estimate(value, influence, outcomes="centered returns")
