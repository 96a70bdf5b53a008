"""The forms of `dm` and `mis` on a continuing task. They take the interval and the status of double RL."""

from dataclasses import replace

import numpy as np

from ope.inference import ContinuingSteps, Estimate, estimate_stationary_drl


def estimate_stationary_dm(steps: ContinuingSteps) -> Estimate:
    """Estimate the value of the stationary model of the whole log."""
    reference = estimate_stationary_drl(steps)
    return replace(reference, value=steps.model.in_sample.value, anchor=reference.value)


def weight_by_pair_ratio(steps: ContinuingSteps) -> Estimate:
    """Weight the rewards by the normalized stationary ratio of the state and action."""
    reference, model = estimate_stationary_drl(steps), steps.model
    value = model.total_weight * (model.weight @ steps.reward) / model.weight.sum()
    return replace(reference, value=float(value), anchor=reference.value)


def estimate_stationary_mis(steps: ContinuingSteps) -> Estimate:
    """Weight the rewards by the stationary ratio of the state times rho (Liu et al. 2018).

    The linear model, and a log without propensities, use the ratio of the state and action instead.
    """
    reference, model = estimate_stationary_drl(steps), steps.model
    if model.state_weight is None or model.mean_reward is None or not steps.has_weights:
        return weight_by_pair_ratio(steps)
    weight = model.state_weight * steps.ratio
    mean = weight @ steps.reward / weight.sum()
    # The model's own error adds to the noise of which actions were drawn in each state.
    expected = steps.n_episodes * weight * (model.mean_reward - mean)
    state_mean = np.bincount(steps.state, expected) / np.maximum(np.bincount(steps.state), 1)
    influence = reference.influence + steps.episodes.sum(expected - state_mean[steps.state])
    return replace(
        reference, value=float(model.total_weight * mean), influence=influence, anchor=reference.value
    )
