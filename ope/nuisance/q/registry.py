"""Resolve the `q` argument of `evaluate` to functions from a task to cross-fitted Q-values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from ope._base import checks, plugins
from ope._base.errors import InputError
from ope.data.frames import check_row_order
from ope.nuisance.custom import fit_custom_q
from ope.nuisance.q.fqe import FQE
from ope.nuisance.values import QValues
from ope.task import Task

QModelFit = Callable[[Task], QValues]

_BUILT_IN = {
    "td": "ope.nuisance.q.td:fit_td_q",
    "tabular": "ope.nuisance.q.tabular:fit_tabular_q",
    "rewards": "ope.nuisance.rewards.model:fit_reward_model",
    "logistic_l1": "ope.nuisance.rewards.logistic:fit_logistic_l1",
    "logistic_l2": "ope.nuisance.rewards.logistic:fit_logistic_l2",
    "linear": "ope.nuisance.q.linear:fit_linear_q",
    "dueling": "ope.nuisance.q.dueling:fit_dueling_q",
    "fqe": "ope.nuisance.q.fqe:fit_fqe_q",
    "neural": "ope.nuisance.q.fqe:fit_neural_q",
    "dynamics": "ope.nuisance.dynamics.simulation:fit_dynamics_q",
    "interpolated": "ope.nuisance.q.interpolated:fit_interpolated_q",
    "mdr": "ope.nuisance.q.mdr:fit_mdr_q",
    "retrace": "ope.nuisance.q.traces:fit_retrace_q",
    "tree-backup": "ope.nuisance.q.traces:fit_tree_backup_q",
    "q-lambda": "ope.nuisance.q.traces:fit_q_lambda",
    "mql": "ope.nuisance.ratios.minimax:fit_mql_q",
}
Q_MODEL_NAMES = ("none", "logistic", *_BUILT_IN, "auto")


def resolve_q_models(q: Any, auto: QModelFit | None = None) -> dict[str, QModelFit]:
    """Return the Q-models that `q` specifies, by display name.

    Args:
        q: One of `Q_MODEL_NAMES`, a `QModel`, a scikit-learn regressor, a "module:name" reference to either,
            an array of shape (steps, actions) in the log's row order, or a mapping from names to these.
        auto: The model that "auto" stands for.

    Raises:
        InputError: If `q` is an unknown name, or a reference that cannot be loaded.
    """
    if isinstance(q, Mapping):
        groups = {str(name): resolve_q_models(model, auto) for name, model in q.items()}
        return {
            name if len(fits) == 1 else f"{name}.{suffix}": fit
            for name, fits in groups.items()
            for suffix, fit in fits.items()
        }
    if isinstance(q, str):
        if q.lower() == "none":
            return {}
        if q.lower() == "auto" and auto:
            return {"auto": auto}
        if q.lower() == "logistic":
            return resolve_q_models("logistic_l1") | resolve_q_models("logistic_l2")
        if q.lower() in _BUILT_IN:
            return {q.lower(): resolve_name(_BUILT_IN[q.lower()])}
        if ":" not in q:
            raise InputError(f"unknown Q-model {q!r}; choose from {', '.join(Q_MODEL_NAMES)}, or module:name")
        return resolve_q_models({q: plugins.load_instance(q)})
    if isinstance(q, type):
        return resolve_q_models(plugins.load_instance(q))
    if hasattr(q, "cross_fit"):
        return {type(q).__name__: q.cross_fit}
    if hasattr(q, "get_params") and hasattr(q, "predict"):
        return {type(q).__name__: FQE(q).cross_fit}
    if hasattr(q, "fit"):
        return {type(q).__name__: partial(fit_custom_q, q)}
    return {"supplied": partial(_read_supplied_q, q)}


def _read_supplied_q(values: Any, task: Task) -> QValues:
    check_row_order([("q", values)], task.log.row_index)
    array = checks.validate_column("q", task.log.order_action_columns(values), len(task.log), (2,))
    action_values = checks.convert_to_floats("q", array)
    if action_values.shape[1] != task.n_actions:
        raise InputError(f"has {action_values.shape[1]} columns, but the target has {task.n_actions}", "q")
    supplied = QValues.from_action_values(task, task.to_episode_order(action_values), "supplied")
    if not np.isfinite(supplied.v).all():  # v is smaller, and has every non-finite entry.
        checks.require_finite("q", action_values)
    return replace(supplied, by_fold=False)
