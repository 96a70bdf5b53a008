"""Resolve the `ratio` argument of `evaluate` to a function from a task to marginal ratios."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np

from ope._base import checks, plugins
from ope._base.errors import InputError
from ope.data.frames import check_row_order
from ope.data.trajectories import Trajectories
from ope.nuisance.crossfit import Fold, cross_predict, predict_rows
from ope.nuisance.custom import make_fold_fitter
from ope.nuisance.ratios.minimax import Minimax, fit_minimax
from ope.task import Task

_BUILT_IN = {
    "linear": "ope.nuisance.q.linear:fit_linear_ratio",
    "tabular": "ope.nuisance.q.tabular:fit_tabular_ratio",
}
_MINIMAX: dict[str, Minimax] = {
    model.method: model for model in (Minimax("dualdice"), Minimax("bestdice"), Minimax("mwl"))
}


class RatioModel(Protocol):
    """A user-defined model of the marginal ratio. It is cross-fitted.

    The ratio of a state-action pair is the target policy's expected discounted number of visits to it in an
    episode, divided by the log's mean undiscounted number of visits in an episode. It therefore includes
    the discount: `sum(ratio * log.reward) / log.n_episodes` estimates the target's value.
    """

    def fit(
        self, log: Trajectories, target: Any, *, gamma: float, horizon: int, rng: np.random.Generator
    ) -> Callable[..., np.ndarray]:
        """Fit the model to the training episodes of one fold.

        Args:
            log: The training episodes, as for `QModel.fit`.
            target: The target policy, as for `QModel.fit`.
            gamma: The discount factor.
            horizon: The number of steps that the value is summed over.
            rng: A generator that is seeded for this fold.

        Returns:
            A function `predict(observations, actions, steps)` that returns ratios of shape (batch,). With
            discrete actions it may instead be `predict(observations, steps)`, of shape (batch, actions).
        """


def resolve_ratio_model(ratio: Any) -> Callable[[Task], np.ndarray]:
    """Return the function that computes the marginal ratios that `ratio` specifies.

    Args:
        ratio: "linear", "tabular", "dualdice", "bestdice", "mwl", a `Minimax`, a `RatioModel`, a
            "module:name" reference to either, or an array of shape (steps,) in the log's row order. The
            built-in models are fitted to the whole log.

    Returns:
        A function from a task to the ratio of each row, in episode order. The ratios include the discount
        and `task.row_weight`, so that `sum(ratio * task.reward) / n_episodes` estimates the value. It raises
        InputError, with the field "ratio", if the ratios have the wrong shape or are not finite.
        Those of a `Minimax` that diverged are NaN instead.

    Raises:
        InputError: If `ratio` is an unknown name, or a reference that cannot be loaded.
    """
    if isinstance(ratio, str) and ":" not in ratio:
        if ratio.lower() in _BUILT_IN:
            return resolve_name(_BUILT_IN[ratio.lower()])
        if ratio.lower() not in _MINIMAX:
            choices = ", ".join([*_BUILT_IN, *_MINIMAX])
            raise InputError(f"unknown model {ratio!r}; use {choices} or module:name", "ratio")
        ratio = _MINIMAX[ratio.lower()]
    model = plugins.load_instance(ratio)
    if isinstance(model, Minimax):
        if model.method not in _MINIMAX:
            raise InputError(f"{model.method} learns a Q-function, not a ratio; pass it as q=", "ratio")
        return partial(_fit_minimax_ratio, model)
    if callable(model) and not hasattr(model, "fit"):
        raise InputError("is a function; pass its values on the log's rows, or an ope.RatioModel", "ratio")
    return partial(_cross_fit_ratio if hasattr(model, "fit") else _read_supplied_ratio, model)


def _fit_minimax_ratio(model: Minimax, task: Task) -> np.ndarray:
    ratio = fit_minimax(model, task).ratio
    assert ratio is not None
    return ratio


def _cross_fit_ratio(model: RatioModel, task: Task) -> np.ndarray:
    fit = make_fold_fitter(model, task, "ratio")

    def fill_fold(fold: Fold, ratio: np.ndarray) -> None:
        ratio[fold.rows] = predict_rows(task, fit(fold), fold.rows, task.action[fold.rows, None])

    ratio = cross_predict(task, fill_fold, type(model).__name__, column_count=1)[:, 0]
    checks.require_finite("ratio", task.to_log_order(ratio, 0.0))
    return task.row_weight * ratio


def _read_supplied_ratio(values: Any, task: Task) -> np.ndarray:
    check_row_order([("ratio", values)], task.log.row_index)
    return task.row_weight * task.to_episode_order(checks.validate_numbers("ratio", values, len(task.log)))
