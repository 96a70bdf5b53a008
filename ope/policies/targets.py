"""Convert each form of a target policy to its values on a log's rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.errors import InputError
from ope._base.trees import count_rows, flatten_observations
from ope.data.actions import (
    Probabilities,
    encode_joint_actions,
    index_actions,
    join_action_parts,
    make_deterministic_probabilities,
)
from ope.data.frames import build_frame, check_row_order, get_feature_names, match_features
from ope.data.trajectories import MAX_LOG_PROBABILITY, Trajectories
from ope.policies.action_spaces import ContinuousSpace, is_per_part
from ope.policies.adapters import adapt_policy, unwrap_method
from ope.policies.arrays import return_array, to_array
from ope.policies.distributions import PointMass
from ope.policies.protocols import (
    CategoricalPolicy,
    ContinuousPolicy,
    Deterministic,
    Policy,
    validate_actions,
)
from ope.policies.stepping import (
    FunctionStepper,
    MixturePolicy,
    Stepper,
    accepts_action_mask,
    create_stepper,
    has_state,
)
from ope.policies.unrolling import (
    add_action_ranges,
    call_on_log,
    create_context,
    create_discrete_space,
    create_policy,
    evaluate_stateless,
    get_observations,
    summarize_distribution,
    unroll_policy,
)

_AMBIGUOUS_VECTOR = (
    "holds only 0 and 1, which could be actions or probabilities; for actions pass "
    "ope.Deterministic(vector), and for the logged actions' probabilities keep it in the log, "
    "as Trajectories(targets={name: vector}) or a target_prob column"
)


@dataclass(frozen=True)
class Target:
    """A target policy on a log, in the log's row order."""

    logged: np.ndarray | None  # The logged action's probability or density, if there is one.
    distribution: Probabilities | None  # (steps, actions)
    form: str  # A description of the form in which it was passed.
    policy: Policy | None = None  # For observations that are not in the log.
    actions: np.ndarray | None = None  # (steps, dimensions), of a deterministic continuous target.
    instability: float = 0.0  # Of a target that was learned on the log: the fraction of it that is noise.
    log_density: np.ndarray | None = None  # The logarithm of `logged`, if it was computed directly.
    part_probabilities: np.ndarray | None = None  # (steps, values of all parts): marginals, for action parts.
    context: np.ndarray | None = None  # (steps, size) float32: a recurrent policy's state after each step.
    retains_history: bool = False  # Whether that state is known to depend on the distant past.
    action_draws: np.ndarray | None = None  # (steps, draws, dimensions), of a recurrent continuous policy.

    @property
    def has_actions(self) -> bool:
        """Whether its actions on each row are known, as a Q-model requires."""
        if self.part_probabilities is not None:
            return False
        return any(
            value is not None for value in (self.distribution, self.policy, self.actions, self.action_draws)
        )


NO_TARGET = Target(None, None, "none")

type LoggedTarget = tuple[Trajectories, Target]


def read_target(log: Trajectories, target: Any) -> LoggedTarget:
    """Evaluate `target` on the log's rows. The log is returned too, as a target may name more actions."""
    if isinstance(target, Target):
        return log, target
    try:
        converted_log, converted = _convert_target(log, target)
    except InputError as error:
        if error.row is None or error.row >= len(log) or log.episode is None:
            raise
        problem = f"{error.problem} ({log.describe_row(error.row)})"
        raise InputError(problem, error.field, error.row) from error.__cause__
    if log.action_mask is not None and not (converted.distribution is converted.part_probabilities is None):
        converted = replace(converted, form=f"{converted.form}, masked")
    return converted_log, converted


def _convert_target(log: Trajectories, target: Any) -> LoggedTarget:
    if target is None or isinstance(target, str):
        name = _find_stored_name(log, target)
        if name not in log.targets:
            return _read_deterministic(log, log.extra[name])
        return log, _read_probabilities(log, log.targets[name])
    if isinstance(target, type):
        raise InputError(f"is a class; pass an instance, such as {target.__name__}()", "target")
    check_row_order([("target", getattr(target, "choose", target))], log.row_index)
    target = unwrap_method(target)
    if (adapted := adapt_policy(target, create_context(log))) is not target:
        log, converted = _convert_target(log, adapted)
        is_greedy = isinstance(target, Deterministic) or isinstance(adapted, Deterministic)
        name = type(target.choose if isinstance(target, Deterministic) else target).__name__
        return log, replace(converted, form=f"{name}, {'deterministic' if is_greedy else 'as it samples'}")
    if has_state(target.choose if isinstance(target, Deterministic) else target):
        return _read_policy(log, target, "a recurrent policy")
    if isinstance(target, Deterministic):
        return _read_deterministic(log, target.choose)
    if hasattr(target, "predict_proba"):
        return _read_classifier(log, target)
    # A frame has `sample` too, and so may a function of probabilities.
    can_sample = hasattr(target, "sample") and not hasattr(target, "__array__")
    has_density = hasattr(target, "density") or hasattr(target, "log_density")
    if has_density or (can_sample and (log.continuous or not callable(target))):
        return _read_sampler(log, target)
    if callable(target):
        return _read_policy(log, target, "a function's probabilities")
    if hasattr(target, "predict"):
        raise InputError("predicts actions, not probabilities; pass ope.Deterministic(model)", "target")
    if hasattr(target, "step") and not hasattr(target, "__len__"):
        raise InputError("has step but no get_initial_state; see ope.RecurrentPolicy", "target")
    if is_per_part(target) or (log.has_action_parts and np.ndim(target) == 2):
        return log, _read_output(log, target, "probabilities")
    if log.continuous and log.behavior_prob is None and np.ndim(target) == 1:
        raise InputError("is a density, but the log has none; for actions use ope.Deterministic", "target")
    converted = _read_probabilities(log, to_array(target) if hasattr(target, "detach") else target)
    is_vector = converted.distribution is None
    is_binary = is_vector and _is_binary(np.asarray(converted.logged)) and _is_binary(log.action)
    if is_binary and log.action.min() != log.action.max():
        raise InputError(_AMBIGUOUS_VECTOR, "target")
    return log, converted


def _is_binary(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and values.ndim == 1 and bool(((values == 0) | (values == 1)).all())


def _read_probabilities(log: Trajectories, probabilities: Any) -> Target:
    logged, distribution = log.check_policy("target", probabilities)
    form = "densities" if log.continuous else "the logged actions' probabilities"
    return _apply_mask(log, Target(logged, distribution, form if distribution is None else "probabilities"))


def _read_policy(log: Trajectories, policy: Any, form: str) -> LoggedTarget:
    """Read a recurrent policy or a discrete one as a rollout calls it, with the log's masks and history."""
    stepper = create_stepper(policy, "target", create_context(log)._replace(is_continuous=False))
    if stepper.requires_mask and log.action_mask is None:
        remedy = "collect it with use_action_mask=True, or pass Trajectories(action_mask=...)"
        raise InputError(f"requires action masks, but the log has none; {remedy}", "target")
    log = add_action_ranges(log, stepper)
    if log.continuous and stepper.state_count and not isinstance(policy, MixturePolicy):
        return _read_continuous_recurrent(log.with_continuous_actions(stepper.action_bounds), stepper)
    space = create_discrete_space(log)
    if not stepper.state_count:
        outputs = evaluate_stateless(log, stepper, space)
        return log, _build_target(log, outputs, form, create_policy(log, stepper, space))
    unrolled = unroll_policy(log, stepper, space)
    return log, replace(_build_target(log, unrolled.outputs, "a recurrent policy"), context=unrolled.context)


def _read_continuous_recurrent(log: Trajectories, stepper: Stepper) -> LoggedTarget:
    space = ContinuousSpace(log.action[0].size, log.action_bounds)
    outputs, context, draws, distribution = unroll_policy(log, stepper, space)
    target = Target(None, None, "a recurrent policy", context=context, action_draws=draws)
    if isinstance(distribution, PointMass):
        return log, replace(target, actions=outputs)
    if not hasattr(distribution, "log_density"):
        raise InputError("step returned a distribution without log_density(actions)", "target")
    return log, replace(target, logged=_exponentiate(log, outputs), log_density=outputs)


def _read_output(log: Trajectories, output: Any, form: str, stepper: Stepper | None = None) -> Target:
    """Read what a discrete policy returns for all the log's rows. `stepper` gives it elsewhere."""
    space = create_discrete_space(log)
    distribution = space.convert_output("target", output, len(log), log.action_mask)
    outputs = summarize_distribution(log, space, distribution, slice(None))
    return _build_target(log, outputs, form, stepper and create_policy(log, stepper, space))


def _apply_mask(log: Trajectories, target: Target) -> Target:
    """Restrict a target that was computed without the log's masks, and its function too."""
    if log.action_mask is None or target.distribution is None:
        return target
    stepper = FunctionStepper(target.policy, "target") if callable(target.policy) else None
    return _read_output(log, np.asarray(target.distribution), target.form, stepper)


def _build_target(log: Trajectories, outputs: np.ndarray, form: str, policy: Any = None) -> Target:
    """Build a discrete target from the result of `summarize_distribution`."""
    if not log.has_action_parts:
        return Target(*log.check_policy("target", outputs), form, policy)
    log_density, marginals = np.minimum(outputs[:, 0], 0), np.ascontiguousarray(outputs[:, 1:])
    return Target(
        np.exp(log_density), None, form, policy, log_density=log_density, part_probabilities=marginals
    )


def _exponentiate(log: Trajectories, log_density: np.ndarray) -> np.ndarray:
    return log.check_policy("target", np.exp(np.minimum(log_density, MAX_LOG_PROBABILITY)))[0]


def _read_sampler(log: Trajectories, target: Any) -> LoggedTarget:
    """Read an object with `sample`, `density` or `log_density`. `sample` marks the actions as continuous."""
    density = log_density = policy = None
    if hasattr(target, "sample"):
        get_observations(log)
        log = log.with_continuous_actions(getattr(target, "action_bounds", None))
        policy = ContinuousPolicy(return_array(target.sample), log.action[0].size)
    if hasattr(target, "log_density"):
        log_density = call_on_log(log, return_array(target.log_density), log.action)
        density = _exponentiate(log, log_density)
    elif hasattr(target, "density"):
        density, _ = log.check_policy("target", call_on_log(log, return_array(target.density), log.action))
    form = f"sampled, with {'no density' if density is None else 'densities'}" if policy else "densities"
    return log, Target(density, None, form, policy, log_density=log_density)


def _read_classifier(log: Trajectories, classifier: Any) -> LoggedTarget:
    """Match the classes to the log's actions by label, since they may be fewer and in another order."""
    if not hasattr(classifier, "classes_"):
        raise InputError("is a classifier that has not been fitted", "target")
    log = _add_action_labels(log, np.asarray(classifier.classes_))
    columns, width = _index_target_actions(log, np.asarray(classifier.classes_)), len(log.action_labels or ())

    def predict(table: Any) -> np.ndarray:
        probabilities = np.zeros((len(table), width))
        probabilities[:, columns] = classifier.predict_proba(table)
        return probabilities

    probabilities, function = _predict_on_log(log, classifier, predict)
    policy, form = CategoricalPolicy(function) if function else None, "a classifier, sampled by predict_proba"
    return log, _apply_mask(log, _build_target(log, probabilities, form, policy))


def _read_deterministic(log: Trajectories, choose: Any) -> LoggedTarget:
    part_shape = (len(log.action_ranges),) if log.action_ranges else log.action.shape[1:]
    is_one_vector = isinstance(choose, list | tuple) and (len(choose),) == part_shape != (len(log),)
    if np.isscalar(choose) or is_one_vector:
        constant = np.array([choose])
        actions = constant.repeat(len(log), axis=0)
        function = (
            (lambda inputs: constant.repeat(count_rows(inputs), axis=0)) if log.has_observations else None
        )
        return _read_actions(log, actions, function)
    function = getattr(choose, "predict", choose)
    if callable(function) and (
        accepts_action_mask(function) or getattr(choose, "requires_action_mask", False)
    ):
        if log.action_mask is not None or getattr(choose, "requires_action_mask", False):
            return _read_policy(log, Deterministic(choose), "deterministic")
        choose = partial(function, action_mask=None)
    if hasattr(choose, "predict"):
        classes = getattr(choose, "classes_", None)
        return _read_actions(log, *_predict_on_log(log, choose, choose.predict), classes)
    if callable(choose):
        function = return_array(choose, has_parts=bool(log.action_ranges))
        return _read_actions(log, call_on_log(log, function), function)
    return _read_actions(log, choose, None)


def _read_actions(log: Trajectories, actions: Any, function: Any, classes: Any = None) -> LoggedTarget:
    """Read a deterministic target's `actions` on the log's rows. `function` gives them elsewhere."""
    values = np.asarray(actions)
    if log.has_action_parts or log.action_mask is not None:
        stepper = function and FunctionStepper(function, "target", returns_actions=True)
        return log, _read_output(log, Deterministic(values), "deterministic", stepper)
    # Fractional actions are continuous, if the log's integers have no probabilities that say otherwise.
    if log.continuous or (log.behavior_prob is None and values.dtype.kind == "f" and (values % 1 > 0).any()):
        log, width = log.with_continuous_actions(), log.action[0].size
        policy = function and ContinuousPolicy(lambda inputs, _: function(inputs), width, True)
        return log, Target(None, None, "deterministic", policy, validate_actions(actions, len(log), width))
    if (log.action.ndim > 1 and log.action_index is None) or (log.action_ranges and values.ndim > 1):
        if log.action.ndim > 1 and values.shape != log.action.shape:
            raise InputError(f"has shape {values.shape}, but the actions have {log.action.shape}", "target")
        ranges = log.action_ranges if log.action.ndim == 1 else None

        def join_parts(parts: Any) -> np.ndarray:
            parts = np.asarray(parts)
            return encode_joint_actions("target", parts, ranges) if ranges else join_action_parts(parts)

        log = log if ranges else log.with_fields(action=join_action_parts(log.action))
        return _read_actions(log, join_parts(actions), function and (lambda x: join_parts(function(x))))
    actions = values.ravel() if values.shape[1:] == (1,) else actions
    actions = checks.validate_labels("target", actions, len(log))
    log = _add_action_labels(log, np.unique(actions if classes is None else classes))

    def compute_probabilities(labels: Any) -> Probabilities:
        indices = _index_target_actions(log, np.ravel(labels))
        return make_deterministic_probabilities(indices, len(log.action_labels or ()))

    policy = function and CategoricalPolicy(lambda inputs: compute_probabilities(function(inputs)))
    return log, Target(*log.check_policy("target", compute_probabilities(actions)), "deterministic", policy)


def _add_action_labels(log: Trajectories, actions: np.ndarray) -> Trajectories:
    """Return the log with a label for each of its own actions and each of `actions`."""
    if log.action_labels is not None:
        return log
    labels, logged = actions.tolist(), set(np.unique(log.action).tolist())
    if log.action_index is not None and actions.dtype.kind in "biuf":
        indices = checks.validate_integers("target", actions, len(actions))
        tables = (log.q, log.behavior_distribution, log.action_mask)
        min_width = next((table.shape[1] for table in tables if table is not None), 0)
        if indices.min() >= 0 and indices.max() <= 2 * max(logged) + 1:
            return log.with_action_labels(range(max(int(max(*logged, *labels)) + 1, min_width)))
    if not logged & set(labels):
        raise InputError(f"its actions {labels[:10]} match none of the logged ones", "target")
    return log.with_action_labels([*labels, *sorted(logged - set(labels))])


def _index_target_actions(log: Trajectories, actions: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(index_actions(actions, log.action_labels))
    except InputError as error:
        raise InputError(f"its action {error.problem}", "target") from None


def _predict_on_log(log: Trajectories, model: Any, predict: Callable[[Any], Any]) -> tuple[np.ndarray, Any]:
    """Return a model's predictions on the log's rows, and a function that predicts at other observations.

    There is no such function if the model was fitted on text columns, or on columns of `log.extra`.
    """
    names = get_feature_names(model)
    if not set(names) <= set(log.observation_names or ()):
        columns = (log.schema.decode(get_observations(log)) if log.schema.categories else {}) | log.extra
        if set(names) <= set(columns):
            return predict(build_frame({name: columns[name] for name in names})), None
    build_table = match_features(model, log.observation_names, log.extra)

    def predict_at(observations: np.ndarray) -> Any:
        return predict(build_table(flatten_observations(observations)))

    return call_on_log(log, predict_at), predict_at


def _find_stored_name(log: Trajectories, name: str | None) -> str:
    if not (names := log.target_names):
        raise InputError("no target policy: pass one, or add target_prob_<action> columns to the log")
    if name is None and len(names) == 1:
        return names[0]
    if name is None or name not in names:
        raise InputError(f"name one of the log's policies ({', '.join(names)}), or use ope.compare", "target")
    return name
