"""Several target policies on one log: paired differences and a ranking."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.cache import FitCache
from ope._base.progress import share_progress_bar
from ope.api.differences import DifferenceEstimator
from ope.api.evaluation import evaluate
from ope.api.ranking import Ranking
from ope.data.trajectories import Trajectories
from ope.inference import InputError
from ope.inference.simultaneous import compute_simultaneous_level
from ope.results import BEHAVIOR_NAME, Comparison, Result


def compare(
    log: Trajectories, targets: Mapping[str, Any] | None = None, *, joint: bool = True, **options: Any
) -> Comparison:
    """Evaluate several targets on one log, and rank them with the behavior policy.

    Differences are paired by episode, so they are far more precise than the values. For `auto`, REG and EMP
    each is the narrowest valid one of three: the mean difference of DR's terms, its regression on the
    control variates, and the difference of the two estimates. Any other primary estimator keeps the last.
    Models that do not depend on the target are fitted once, and targets are rolled out in them together.

    Args:
        log: The logged trajectories.
        targets: Policies by name, in any form that `evaluate` takes. By default, those of `log.targets`.
        joint: Whether the intervals of the differences between targets hold simultaneously, and likewise
            those of the gains and those of the values. The winner and the best set do not depend on it.
        **options: The options of `evaluate`.

    Returns:
        The winner or the policies that may be best, the ranking, the differences, and each target's result.

    Raises:
        InputError: If there is no target, one is named "logged", or `evaluate` raises it.
    """
    targets = {name: name for name in log.target_names} if targets is None else targets
    if not isinstance(targets, Mapping) or not targets or BEHAVIOR_NAME in targets:
        raise InputError(f"must be a dict of policies by name, none named {BEHAVIOR_NAME!r}", "targets")
    joint, cache = checks.validate_boolean("joint", joint), FitCache()
    results, cache.pending_targets = {}, list(targets.values())
    with share_progress_bar("targets", len(targets)) as bar:
        for name in targets:
            target = cache.pending_targets.pop(0)
            results[name] = evaluate(log, target, **options, _cache=cache).with_target_name(str(name))
            bar.update()
    return _compare_results(results, joint, options.get("seed", 0), options.get("value_range"))


@np.errstate(all="ignore")
def _compare_results(results: dict[str, Result], joint: bool, seed: int, value_range: Any) -> Comparison:
    first = next(iter(results.values()))
    values = {name: result[first.lead] for name, result in results.items()} | {BEHAVIOR_NAME: first.behavior}
    terms = {name: result._terms for name, result in results.items()}
    terms[BEHAVIOR_NAME] = next(filter(None, (result._behavior_terms for result in results.values())), None)
    estimator = DifferenceEstimator(
        values, terms, first._cluster, first.level, value_range, first.bootstrap, seed
    )
    ranking, value_level = Ranking(estimator, first.lower_is_better, joint), first.level
    if joint and len(results) > 1:
        value_level = compute_simultaneous_level(list(values.values()), first._cluster, first.level, seed)

    def compare_parts(attribute: str, value_range: Any) -> dict[Any, Comparison]:
        parts = {
            label: {name: getattr(result, attribute)[label] for name, result in results.items()}
            for label in getattr(first, attribute)
        }
        return {label: _compare_results(part, joint, seed, value_range) for label, part in parts.items()}

    winner = ranking.find_winner()
    return Comparison(
        results=results,
        estimator=first.lead,
        values={name: estimator.adjust_estimate(name, value_level) for name in values},
        winner=winner,
        best_set=ranking.find_best_set() if winner is None else [winner],
        unranked=ranking.unranked,
        ranking=list(ranking.names),
        differences=ranking.differences,
        gains={
            name: ranking.get_difference(name, BEHAVIOR_NAME) for name in ranking.names if name in results
        },
        joint=joint,
        segments=compare_parts("segments", value_range),
        rewards=compare_parts("rewards", None),
    )
