"""The direct method, and its correction by the weighted TD errors d_t = r_t + gamma v_(t+1) - q_t."""

from dataclasses import replace

import numpy as np

from ope.estimators.continuing import estimate_stationary_dm
from ope.estimators.marginal import add_tabular_interval
from ope.inference import ContinuingSteps, Estimate, Kind, Problem, Steps, memoize

UNVERIFIED_MODEL = Problem(Kind.UNVERIFIED, "the Q-model's error is unknown", "prefer a corrected estimate")


def dm(steps: Steps) -> Estimate:
    """The direct method: `mean(v_0)` (Dudik, Langford and Li 2011).

    The variance of v_0 says nothing of the model's error, so only the tabular model gives an interval. That
    one is fitted to the whole log, and a dynamics model reports the mean return of its rollouts. On a
    continuing task it is the value of the stationary model, with the interval of `drl`.
    """
    if isinstance(steps, ContinuingSteps):
        return estimate_stationary_dm(steps)
    value = steps.start_values.mean()
    if steps.has_tabular_q:
        return add_tabular_interval(steps, steps.tabular_model.start_value)
    if steps.has_simulated_q:
        value = steps.rollouts.values.mean()
    return Estimate(float(value), problems=(UNVERIFIED_MODEL,), uses_weights=False)


def fqe(steps: Steps) -> Estimate:
    """Fitted Q evaluation: `dm` on the Q-model "fqe", whatever `q` is (Le, Voloshin and Yue 2019)."""
    return dm(steps.with_q("fqe"))


def dr(steps: Steps) -> Estimate:
    """Doubly robust: `mean(v_0 + sum_t gamma^t w_t d_t)` (Jiang and Li 2016)."""
    estimate = steps.estimate_mean(steps.start_values + steps.sum_weighted(steps.residual), "residuals")
    inflation = max(values.inflation for values in steps.q_values.values())
    return replace(estimate, influence=inflation * np.asarray(estimate.influence))


def mdr(steps: Steps) -> Estimate:
    """More robust doubly robust: `dr` on the Q-model "mdr", whatever `q` is (Farajtabar et al. 2018)."""
    return replace(dr(steps.with_q("mdr")), outcomes=None)


@memoize
def sndr(steps: Steps) -> Estimate:
    """Weighted doubly robust, or WDR: `mean(v_0) + sum_t gamma^t mean(w_t d_t) / mean(w_t)`.

    From Thomas and Brunskill (2016).
    """
    return add_start_value(steps, steps.estimate_normalized_sum(steps.residual))


def add_start_value(steps: Steps, correction: Estimate) -> Estimate:
    """Return mean(v_0) + `correction`."""
    if correction.influence is None:
        return correction
    start = steps.estimate_mean(steps.start_values)
    influence = correction.influence + np.asarray(start.influence)
    return Estimate(start.value + correction.value, influence, outcomes="residuals")
