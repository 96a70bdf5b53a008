"""The adapter for user-defined Q-models and ratio models."""

from annotationlib import Format
from collections.abc import Callable
from inspect import signature
from typing import Any, Protocol

import numpy as np

from ope._base import checks
from ope._base.errors import InputError
from ope._base.trees import flatten_observations, map_leaves
from ope.data.episodes import encode_values
from ope.data.trajectories import Trajectories
from ope.nuisance.crossfit import Fold, QFunction, cross_fit
from ope.nuisance.inputs import tabulate_target
from ope.nuisance.values import QValues
from ope.policies.protocols import CategoricalPolicy
from ope.task import Task

_NO_NEXT_OBSERVATION = (
    "log.next_observation is None, because the log does not record the observation after a truncation; "
    "log it, or use the following row's observation and skip the rows where log.truncated is true"
)


class QModel(Protocol):
    """A user-defined model of the target policy's action values. It is cross-fitted."""

    def fit(
        self, log: Trajectories, target: Any, *, gamma: float, horizon: int, rng: np.random.Generator
    ) -> Callable[..., np.ndarray]:
        """Fit the model to the training episodes of one fold.

        Args:
            log: The training episodes in episode order, cut to the horizon and resampled by their sampling
                weights. Discrete actions are indices. `step`, `terminated` and `truncated` are filled in.
                `next_observation` is None if the observation after any truncation is unknown.
            target: The target policy. With discrete actions, `target(observations)` returns probabilities
                of shape (batch, actions); a target that was given as an array is uniform at observations
                that are not in the log. With continuous actions, `target.sample(observations, rng)` returns
                actions of shape (batch, dimensions), and `target` is None if it was given as an array.
            gamma: The discount factor.
            horizon: The number of steps that the value is summed over.
            rng: A generator that is seeded for this fold.

        Returns:
            A function `predict(observations, actions, steps)` that returns values of shape (batch,). With
            discrete actions it may instead be `predict(observations, steps)`, of shape (batch, actions).
        """


def fit_custom_q(model: QModel, task: Task) -> QValues:
    """Cross-fit a user-defined Q-model."""
    return cross_fit(task, make_fold_fitter(model, task, "q"), type(model).__name__)


def make_fold_fitter(model: QModel, task: Task, field: str) -> Callable[[Fold], QFunction]:
    """Return a function that fits `model` to a fold. Errors name the argument `field`."""
    target = get_user_target(task)

    def fit_fold(fold: Fold) -> QFunction:
        log = _build_training_log(task.take(fold.training)[0])
        try:
            predict = model.fit(log, target, gamma=task.gamma, horizon=task.horizon, rng=fold.rng)
        except (AttributeError, TypeError) as error:
            if log.next_observation is None and "NoneType" in str(error):
                raise InputError(f"{type(error).__name__}: {error}; {_NO_NEXT_OBSERVATION}", field) from error
            raise
        return task.log.schema.wrap_function(_adapt_predictor(predict, task, field))

    return fit_fold


def _adapt_predictor(predict: Callable[..., np.ndarray], task: Task, field: str) -> QFunction:
    """Convert either documented signature of `predict` to a QFunction."""

    def validate_shape(values: Any, *shape: int) -> np.ndarray:
        if np.shape(values) != shape:
            raise InputError(f"predicted shape {np.shape(values)}, expected {shape}", field)
        return checks.convert_to_floats(field, np.array(values))

    def predict_all_actions(observations: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        values = validate_shape(predict(observations, steps), len(steps), task.n_actions)
        return np.take_along_axis(values, actions, 1)

    def predict_pairs(observations: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        columns = (
            predict(map_leaves(np.copy, observations), action, steps.copy())
            for action in actions.swapaxes(0, 1)
        )
        return np.column_stack([validate_shape(column, len(steps)) for column in columns])

    if not callable(predict):
        raise InputError(f"fit() must return a function that predicts, got {predict!r}", field)
    try:
        signature(predict, annotation_format=Format.STRING).bind("observations", "steps")
    except TypeError:
        return predict_pairs
    return predict_all_actions


def get_user_target(task: Task) -> Any:
    """Return the target for user code. An array becomes a lookup, uniform at unlogged observations."""
    if task.target.policy or task.log.continuous:
        return task.target.policy
    states, first_rows, counts = np.unique(task.states[0], return_index=True, return_counts=True)
    logged = flatten_observations(task.log.schema.expand(task.observation[first_rows]))
    totals = counts[:, None] * tabulate_target(task)[states]

    def get_probabilities(observations: Any) -> np.ndarray:
        # Several states have one observation if they differ in the policy's state.
        code = encode_values(np.concatenate((logged, flatten_observations(observations))))
        table = np.zeros((code.max() + 1, task.n_actions))
        np.add.at(table, code[: len(logged)], totals)
        table[~table.any(axis=1)] = 1
        return (table / table.sum(axis=1, keepdims=True))[code[len(logged) :]]

    return CategoricalPolicy(get_probabilities)


def _build_training_log(task: Task) -> Trajectories:
    """Build the log that `QModel.fit` documents."""
    episodes, schema, following = task.episodes, task.log.schema, _get_next_observations(task)
    # Indicators are those of the whole log, since the training episodes may lack a category.
    convert = schema.expand if schema.one_hot else schema.decode
    terminated = ~episodes.has_next & episodes.repeat_per_step(task.terminated)
    return Trajectories(
        episode=episodes.repeat_per_step(np.arange(len(episodes))),
        step=episodes.step,
        observation=convert(task.observation),
        action=task.action,
        reward=task.reward,
        behavior_prob=task.to_episode_order(task.log.behavior_prob),
        action_mask=task.to_episode_order(task.log.action_mask),
        next_observation=None if following is None else convert(following),
        terminated=terminated,
        truncated=~episodes.has_next & ~terminated,
        horizon=task.horizon,
    )


def _get_next_observations(task: Task) -> np.ndarray | None:
    """Return each row's next observation, or None if any that follows a truncation is unknown.

    After a termination, the row's observation is the placeholder.
    """
    if task.log.coded_next_observation is not None:
        return task.to_episode_order(task.log.coded_next_observation)
    transitions = task.transitions
    if len(transitions.truncated_episodes) < np.count_nonzero(~task.terminated):
        return None
    last = task.observation[task.episodes.last]
    return transitions.get_next(task.observation, transitions.final_observation, last)
