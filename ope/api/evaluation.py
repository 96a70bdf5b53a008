"""`evaluate`: from a log and a target policy to estimates with intervals and statuses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ope._base import checks
from ope._base.cache import FitCache
from ope._base.errors import InputError, locate_errors
from ope._base.progress import track_progress
from ope.analyses.bounds import compute_betting_bounds
from ope.analyses.distribution import Distribution, Risk
from ope.analyses.sample_size import estimate_sample_size
from ope.analyses.sensitivity import compute_sensitivity
from ope.api.continuing import reject_options
from ope.api.preparation import prepare_steps
from ope.api.rewards import build_reward_logs, drop_supplied_q, find_costs
from ope.api.scoring import Scorer
from ope.api.segments import check_segment_weights, evaluate_segments, group_episodes
from ope.data.trajectories import Trajectories
from ope.estimators import Estimator, get_default_estimators, resolve_estimators
from ope.estimators.auto.plan import build_plan, count_tested_rows, write_adjustment_notes
from ope.inference import Minimax, Steps
from ope.inference.simultaneous import compute_sidak_level
from ope.results import Result
from ope.task import Features

MIN_RESAMPLES, MAX_RESAMPLES = 20, 1_000_000


def evaluate(
    log: Trajectories,
    target: Any = None,
    *,
    gamma: float = 1.0,
    horizon: float | None = None,
    average_reward: bool = False,
    q: Any = None,
    ratio: Any = None,
    propensity_model: Any = None,
    estimators: Sequence[str | Estimator | Minimax] | Mapping[str, str | Estimator | Minimax] | None = None,
    level: float = 0.95,
    seed: int = 0,
    features: Features | None = None,
    cluster: Any = None,
    bootstrap: int = 0,
    assume_ended: bool = False,
    assume_markov: bool = False,
    value_range: tuple[float, float] | None = None,
    censoring: Literal["estimate"] | None = None,
    lower_is_better: bool | Sequence[str] = False,
    by: Any = None,
    rewards: Sequence[str] | Mapping[str, Any] = (),
    worst: float | None = None,
    bounds: bool = False,
    max_weight: float | None = None,
    odds: float | None = None,
    power: float | None = None,
    gain: float | None = None,
    _cache: FitCache | None = None,
) -> Result:
    """Estimate the target policy's expected discounted return over the first `horizon` steps.

    A continuing task is evaluated with `horizon=math.inf` or `average_reward=True`, from truncated episodes
    or one long trajectory. That assumes a Markov state and stationary dynamics. It allows the estimators
    auto, dm, mis, drl and those of `Minimax`, and the Q-models "tabular" and "linear". It does not allow a
    `Learner`, sampling weights, `ratio`, `propensity_model`, `bootstrap`, `censoring`, `by`, or the analyses
    from `worst` on.

    Args:
        log: The logged trajectories. Arrays that are passed here follow its row order.
        target: The policy to evaluate, in one of these forms:

            - probabilities of shape (steps, actions), dense or as a SciPy sparse matrix. A frame's columns
              are matched by name if they are named after the actions;
            - the logged action's probability or density, of shape (steps,), which allows no Q-model;
            - a function from a batch of observations to (batch, actions). It must depend on each
              observation alone, which a second call on up to 256 rows checks;
            - a fitted classifier, which samples by `predict_proba`; a `Deterministic`; a `RecurrentPolicy`;
            - for continuous actions, an object with `sample(observations, rng)`, which models need, and
              `density(observations, actions)` or `log_density`, which weights need;
            - a Stable-Baselines3 or d3rlpy model, or a PyTorch module; a `Learner`;
            - the name of a policy in `log.targets`, or None for its only one.
        gamma: The discount factor, from 0 to 1.
        horizon: By default the log's own, or else the time limit that it shows, or else whole episodes.
            `math.inf`, with `gamma` below 1, gives the value from the logged start states of a task that goes
            on after a truncation. Only a termination ends its rewards.
        average_reward: Estimate the long-run reward per step instead. A termination restarts the task.
        q: A Q-model's name, a `QModel`, a scikit-learn regressor, Q-values of shape (steps, actions), or a
            dict of these. By default the log's Q-values, or else "auto" if there are observations.
        ratio: The marginal ratios for `mis`, `drl` and `steps.marginal_ratio`: "tabular", "linear",
            "dualdice", "bestdice", "mwl", a `Minimax`, a `RatioModel`, or values of shape (steps,). It adds
            those two to the default estimators.
        propensity_model: A scikit-learn style classifier, or a "module:name" reference to one, with which the
            propensities are estimated, in place of any logged ones. It is cloned and cross-fitted. Its inputs
            are the observation with categories as indicators, any history, row order or interaction that
            predicts the action, and the step.
        estimators: Names, "module:name" references, `Minimax` settings or functions of `Steps`, or a dict
            that names them. By default those of auto, sis, snsis, dm, dr, sndr, reg and emp that apply. A
            function may return a dict of estimates, which appear as `name[label]` with simultaneous
            intervals.
        level: The confidence level.
        seed: For the cross-fitting folds, the models and the bootstrap.
        features: A function from observations to (batch, d), for the linear, TD, MDR and learned models.
        cluster: A key of `log.extra`, or an array of shape (steps,), that groups dependent episodes. By
            default, an id in `log.extra` or identical continuous observations do so if their episodes are
            correlated. False treats the episodes as independent.
        bootstrap: The number of resamples, from 20, for percentile intervals in place of jackknife ones.
        assume_ended: Count episodes that were truncated before the horizon as terminated.
        assume_markov: Assert that the observation is a Markov state, for the model's narrower interval.
        value_range: Known (low, high) bounds on the return. Intervals stay within them.
        censoring: "estimate" reweights for episodes that drop out and for missing rewards.
        lower_is_better: Whether the reward is a cost, or the names of the rewards that are.
        by: A key of `log.extra`, or an array of shape (steps,), whose values define `result.segments`.
        rewards: Further rewards, as keys of `log.extra` or a dict of arrays, for `result.rewards`.
        worst: The CVaR level, a fraction of the episodes, for `result.risk`.
        bounds: Compute `result.bounds`, which hold at every sample size. It requires `value_range`.
        max_weight: The largest importance weight that any episode could have, which narrows those bounds.
        odds: The bound on the odds ratio of unobserved confounding, for `result.sensitivity`.
        power: The probability of detecting the gain, for `result.episodes_needed`.
        gain: The gain to detect; by default the estimated one.
        _cache: Internal: the fitted models that `compare` shares between targets.

    Returns:
        The estimates by name, with their diagnostics and the plan that was followed.

    Raises:
        InputError: If an argument is invalid, or the log lacks what a requested estimator needs.
    """
    level = checks.validate_fraction("level", level, 0.95)
    if bootstrap != 0 and checks.validate_count("bootstrap", bootstrap, MIN_RESAMPLES) > MAX_RESAMPLES:
        raise InputError(f"is past the limit of {MAX_RESAMPLES:,} resamples", "bootstrap")
    requested = None if estimators is None else resolve_estimators(estimators)
    prepare = partial(
        prepare_steps, gamma=gamma, horizon=horizon, ratio=ratio, seed=seed, features=features,
        cluster=cluster, assume_ended=assume_ended, assume_markov=assume_markov, censoring=censoring,
        average_reward=average_reward, propensity_model=propensity_model, cache=_cache or FitCache(),
        tested_row_count=count_tested_rows(log, requested),
    )  # fmt: skip
    steps = prepare(log, target, q=q, value_range=value_range)
    if steps.is_continuing:
        reject_options(
            steps.scope, by=by, worst=worst, max_weight=max_weight, odds=odds, power=power, gain=gain
        )
        reject_options(steps.scope, bootstrap=bootstrap or None, bounds=bounds or None)
    with locate_errors(log.origin):
        reward_logs = build_reward_logs(steps.task.source_log or steps.task.log, rewards)
        groups = None if by is None else group_episodes(steps.task, by)
    is_cost, *are_costs = find_costs([log.reward_name, *reward_logs], lower_is_better)
    name = log.target_names[0] if target is None else target
    target_name = name if isinstance(name, str) and name != "target" else ""

    def make_scorer(steps: Steps, level: float, is_cost: bool) -> Scorer:
        functions = requested or resolve_estimators(get_default_estimators(steps))
        plan = build_plan(steps, functions)
        return Scorer(plan, level, bootstrap, is_cost, target_name)

    scorer = make_scorer(steps, level, is_cost)
    result = scorer.score_steps(steps)
    result.notes.extend(write_adjustment_notes(steps.task))

    analyses: dict[str, Any] = {"rewards": {}}
    for index, (name, reward_log) in enumerate(track_progress(reward_logs.items(), "rewards")):
        other = prepare(reward_log, steps.task.target, q=drop_supplied_q(q))
        other_scorer = make_scorer(other, compute_sidak_level(level, len(reward_logs)), are_costs[index])
        analyses["rewards"][name] = other_scorer.score_steps(other)
    if groups is not None:
        result = check_segment_weights(result, steps, groups)
        analyses["by"] = by if isinstance(by, str) else "segment"
        analyses["segments"] = evaluate_segments(result, scorer, groups)
    if worst is not None:
        worst = checks.validate_fraction("worst", worst, 0.1)
        distribution = Distribution(steps, level, is_cost)
        analyses["risk"] = Risk.from_distribution(distribution, worst, is_cost)
        analyses["logged_risk"] = Risk.from_distribution(distribution.logged, worst, is_cost)
    if checks.validate_boolean("bounds", bounds) or max_weight is not None:
        analyses["bounds"] = compute_betting_bounds(steps, level, max_weight)
        analyses["logged_bounds"] = compute_betting_bounds(steps.with_behavior_target(), level)
    if odds is not None:
        lead = result[result.lead]
        analyses["sensitivity"] = compute_sensitivity(steps, lead, result.gain, odds, level)
    if power is not None or gain is not None:
        estimate_gain = scorer.restrict_to(result.lead).estimate_subset_gain
        sample_size = estimate_sample_size(result.gain, steps.task, estimate_gain, level, power, gain)
        analyses["episodes_needed"] = sample_size
    return replace(result, **analyses)
