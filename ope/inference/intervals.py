"""Confidence intervals from influence values or bootstrap draws, for estimates and their differences."""

import math
from dataclasses import astuple, replace
from statistics import NormalDist

import numpy as np

from ope.inference.bias import BiasPosterior, infer_bias
from ope.inference.estimate import Corrections, Estimate, Interval, TailCorrection
from ope.inference.problems import Kind, Problem
from ope.inference.standard_error import compute_deviations, compute_standard_error, summarize_deviations

_SIDES = np.array([-1, 1])  # Below and above.
_SKEW_INFLATION = 2.0
_MIN_DISAGREEMENT_Z = 1.2  # One dominant episode alone gives 1.


def add_interval(estimate: Estimate, cluster: np.ndarray | None, level: float) -> Estimate:
    """Compute an estimate's standard error and interval from its influence values, as `evaluate` does.

    Args:
        estimate: An estimator's result.
        cluster: `steps.cluster`.
        level: The confidence level.

    Returns:
        A copy with `stderr` and `interval` set.
    """
    stderr, half_widths = _compute_half_widths(estimate, cluster, level)
    if (
        estimate.corrections
        and np.isfinite(half_widths).all()
        and (posterior := infer_model_bias(estimate, cluster))
    ):
        z = compute_normal_quantile(level)
        sides = zip((-1, 1), half_widths, strict=True)
        half_widths = np.array([posterior.compute_upper_bound(sign, width / z, z) for sign, width in sides])
        half_widths = _compare_with_weights(estimate, estimate.corrections, half_widths, cluster, level)
        stderr *= math.sqrt(1 + posterior.compute_relative_variance())
    stderr = math.hypot(stderr, *estimate.model_errors.values())
    low, high = estimate.center + _SIDES * (half_widths + estimate.margin)
    return replace(estimate, stderr=stderr, interval=extend_to_value(estimate, low, high))


def infer_model_bias(estimate: Estimate, cluster: np.ndarray | None) -> BiasPosterior | None:
    """Infer the bias of an estimate from its corrections.

    Args:
        estimate: An estimator's result.
        cluster: `steps.cluster`.

    Returns:
        The posterior; None without corrections, or without a positive standard error to scale them by.
    """
    tail_variance = 0.0 if estimate.unseen is None else estimate.unseen.variance.mean()
    stderr = math.hypot(compute_standard_error(estimate.influence, cluster), math.sqrt(tail_variance))
    if estimate.corrections is None or not 0 < stderr < math.inf:
        return None
    return infer_bias(estimate.corrections, cluster, stderr)


def _compare_with_weights(
    estimate: Estimate,
    corrections: Corrections,
    half_widths: np.ndarray,
    cluster: np.ndarray | None,
    level: float,
) -> np.ndarray:
    """Prefer the interval of the fully corrected estimate, which needs no prior, to `half_widths`.

    It replaces them if it is reliable and narrower. If the two estimates differ by clearly over a standard
    error, the result holds both intervals: even poor weights can cast doubt on a model, but not confirm it.
    """
    if corrections.tail is None:
        return half_widths
    total = corrections.terms.sum(axis=0)
    weighted = Estimate(math.nan, estimate.influence + total, unseen=corrections.tail)
    weighted_widths = _compute_half_widths(weighted, cluster, level)[1] + _SIDES * total.mean()
    if corrections.is_reliable and weighted_widths.sum() < half_widths.sum():
        return weighted_widths
    error = math.hypot(compute_standard_error(total, cluster), math.sqrt(corrections.tail.variance.mean()))
    disagrees = abs(total.mean()) > _MIN_DISAGREEMENT_Z * error
    return np.fmax(half_widths, weighted_widths) if disagrees else half_widths


def compute_normal_quantile(level: float) -> float:
    """Compute the half-width of a two-sided normal interval, in standard errors."""
    return NormalDist().inv_cdf((1 + level) / 2)


def adjust_level(estimate: Estimate, cluster: np.ndarray | None, level: float, new_level: float) -> Estimate:
    """Widen an interval to `new_level`. A bootstrap has too few draws that far out, so it is scaled."""
    if new_level == level or estimate.influence is None:
        return estimate
    if estimate.draws is None:
        return add_interval(estimate, cluster, new_level)
    factor = compute_normal_quantile(new_level) / compute_normal_quantile(level)
    low, high = (estimate.value + factor * (end - estimate.value) for end in astuple(estimate.interval))
    return replace(estimate, interval=Interval(low, high))


def extend_to_value(estimate: Estimate, low: float, high: float) -> Interval:
    return Interval(float(np.minimum(low, estimate.value)), float(np.maximum(high, estimate.value)))


def _compute_half_widths(
    estimate: Estimate, cluster: np.ndarray | None, level: float
) -> tuple[float, np.ndarray]:
    """Return the standard error, and the half-widths below and above of Wilson's score interval.

    It lets the variance grow with the distance from the estimate, at the rate m = third moment / variance,
    as it does where rare events of size m make up the error. A skewed sample understates m, most of all when
    it lacks the largest events, so m is raised in proportion to the skewness. Neither side is shorter
    than that of a t interval.
    """
    from scipy.special import stdtrit

    deviation = np.zeros(1) if estimate.influence is None else compute_deviations(estimate.influence, cluster)
    if math.isnan(stderr := summarize_deviations(deviation)):
        return stderr, np.full(2, np.nan)
    variance, skew = np.full(2, stderr) ** 2, _SIDES * ((deviation * deviation) @ deviation)
    skew *= 1 + _SKEW_INFLATION * np.nan_to_num(np.maximum(skew, 0) / variance**1.5)
    if (tail := estimate.unseen) is not None:
        variance, skew = variance + tail.variance, skew + tail.skew
    t = stdtrit(len(deviation) - 1, (1 + level) / 2)
    shift = t**2 / 2 * np.divide(skew, variance, out=np.zeros(2), where=variance > 0)
    half_widths = np.fmax(t * stderr, shift + np.sqrt(t**2 * variance + shift**2))
    model_error = math.hypot(*estimate.model_errors.values())
    return stderr, np.hypot(half_widths, compute_normal_quantile(level) * model_error)


def add_bootstrap_interval(
    estimate: Estimate, draws: np.ndarray, cluster: np.ndarray | None, level: float
) -> Estimate:
    """Replace the interval by percentiles of `draws`. A failed draw counts against both ends.

    No resample holds what the log has missed, so each side gets the usual interval's tail correction.
    """
    failed, tail = ~np.isfinite(draws), (1 - level) / 2
    details = estimate.details | {"failed_resamples": int(failed.sum())}
    estimate = replace(estimate, draws=draws, details=details)
    rank = max(int((len(draws) + 1) * tail + 1e-9), 1)  # Of the draw at each end, from 1.
    if failed.sum() >= rank:
        cause = f"undefined in {failed.sum()} of {len(draws)} resamples"
        problem = Problem(Kind.NO_INTERVAL, cause, "log more episodes that overlap with the target")
        return replace(estimate, stderr=np.nan, interval=Interval(), problems=estimate.problems or (problem,))
    stderr, half_widths = _compute_half_widths(estimate, cluster, level)
    below, above = estimate.margin + np.fmax(half_widths - compute_normal_quantile(level) * stderr, 0)
    ordered = np.sort(draws[~failed])
    ends = ordered[[rank - 1 - failed.sum(), failed.sum() - rank]]
    # The extremes of too few draws fall short of the level, and are extended as those of a normal sample.
    scale = compute_normal_quantile(level) / compute_normal_quantile(1 - 2 * rank / (len(draws) + 1))
    low, high = ends + max(scale - 1, 0) * (ends - np.median(ordered)) + (-below, above)
    problems = tuple(problem for problem in estimate.problems if problem.kind != Kind.NO_INTERVAL)
    interval = extend_to_value(estimate, low, high)
    return replace(estimate, problems=problems, stderr=float(draws[~failed].std(ddof=1)), interval=interval)


def estimate_difference(
    estimates: dict[str, Estimate],
    a: str,
    b: str,
    cluster: np.ndarray | None,
    level: float,
    adjusted_level: float = 0.0,
) -> Estimate:
    """Estimate the value of policy `a` minus that of `b`, paired by episode.

    The estimates have intervals at `level`. Simultaneous intervals need an `adjusted_level`.
    """
    first, second, adjusted_level = estimates[a], estimates[b], adjusted_level or level
    flagged = " and ".join(name for name in (a, b) if not estimates[name].ok)
    paired = Estimate(
        first.value - second.value,
        None if first.influence is None or second.influence is None else first.influence - second.influence,
        problems=(Problem(Kind.UNRELIABLE, f"see the status of {flagged}"),) * bool(flagged),
        margin=first.margin + second.margin,
        model_errors={
            name: first.model_errors.get(name, 0.0) - second.model_errors.get(name, 0.0)
            for name in first.model_errors | second.model_errors
        },
        corrections=_subtract_corrections(first, second),
        anchor=first.center - second.center,
        unseen=_subtract_tail_corrections(first.unseen, second.unseen),
    )
    if first.draws is not None and second.draws is not None and math.isfinite(paired.value):
        paired = add_bootstrap_interval(paired, first.draws - second.draws, cluster, level)  # Same resamples.
        paired = adjust_level(paired, cluster, level, adjusted_level)
    else:
        paired = add_interval(paired, cluster, adjusted_level)
    # Pairing may only narrow what the two intervals allow, which is how a stated range bounds a difference.
    low = np.fmax(paired.interval.low, first.interval.low - second.interval.high)
    high = np.fmin(paired.interval.high, first.interval.high - second.interval.low)
    return replace(paired, interval=extend_to_value(paired, low, high))


def _subtract_tail_corrections(first: TailCorrection | None, second: TailCorrection | None) -> TailCorrection:
    """Add each side's correction, scaled to the part of its weights that the other does not have."""
    difference = np.asarray(first.weight if first else 1.0) - (second.weight if second else 1.0)
    variance, skew = np.zeros((2, 2))
    for tail, order in ((first, slice(None)), (second, slice(None, None, -1))):
        if tail is not None and tail.weight.any():
            scale = min(1.0, float(np.abs(difference).max() / tail.weight.max()))
            variance, skew = variance + scale**2 * tail.variance[order], skew + scale**3 * tail.skew[order]
    return TailCorrection(variance, skew, difference)


def _subtract_corrections(first: Estimate, second: Estimate) -> Corrections | None:
    """Subtract term by term, so that what the models share of their biases cancels. A missing side has 0."""
    if not (template := first.corrections or second.corrections):
        return None
    sides = [
        side.corrections or Corrections(np.broadcast_to(0.0, template.terms.shape), side.unseen, side.ok)
        for side in (first, second)
    ]
    count = min(len(side.terms) for side in sides)
    has_tail = all(side.corrections is None or side.corrections.tail for side in (first, second))
    return Corrections(
        sides[0].terms[:count] - sides[1].terms[:count],
        _subtract_tail_corrections(sides[0].tail, sides[1].tail) if has_tail else None,
        all(side.is_reliable for side in sides),
        any(side.has_long_memory for side in sides),
    )
