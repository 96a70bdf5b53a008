"""A dynamics model's held-out residuals, and tests of whether the step or the history explains them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ope.nuisance.dynamics.model import DynamicsModel, TransitionBatch, find_regular_rows
from ope.nuisance.encoding import MAX_SHORT_HORIZON, InputEncoder, Scaler
from ope.nuisance.regression import RidgePath
from ope.task import Task

_MAX_TIME_FRACTION = 0.03  # If the step explains more of an outcome's variance, it becomes an input.


class HeldOut(NamedTuple):
    """Predictions of held-out rows. `residual` has a column for the termination after those of `outcome`."""

    inputs: np.ndarray
    context: np.ndarray
    outcome: np.ndarray
    residual: np.ndarray
    model_variance: np.ndarray


def predict_held_out(
    task: Task, rows: np.ndarray, model: DynamicsModel, members: Iterable[DynamicsModel] = ()
) -> HeldOut:
    """Predict `rows` by `model`, and measure the variance between the predictions of `members`."""
    batch = TransitionBatch(task, model.encoder, rows)
    prediction = model.predict(batch.state, batch.action, batch.step)
    residual = batch.outcome - prediction.outcome
    residual[batch.terminated] = 0
    residual[:, :-1] *= batch.has_next[:, None]
    residual = np.column_stack((residual, batch.terminated - prediction.termination))
    others = [other.predict(batch.state, batch.action, batch.step) for other in members if other is not model]
    variance = np.var([item.outcome for item in (prediction, *others)], axis=0, ddof=bool(others))
    return HeldOut(prediction.inputs, prediction.context, batch.outcome, residual, variance)


def standardize_residuals(task: Task, rows: np.ndarray, held_out: HeldOut) -> np.ndarray:
    """Divide each residual by the standard deviation of its outcome."""
    rate = task.terminated.sum() / len(task.reward)
    scale = Scaler(held_out.outcome[find_regular_rows(task, rows)]).scale
    return held_out.residual / np.append(scale, np.sqrt(rate * (1 - rate)) or 1)


def depends_on_time(task: Task, rows: np.ndarray, held_out: HeldOut) -> bool:
    """Test whether the step explains the residuals of long episodes, alone or in interaction with inputs."""
    if task.episodes.max_length <= MAX_SHORT_HORIZON:
        return False
    time = Scaler(task.episodes.step[rows, None]).transform(task.episodes.step[rows, None])
    design = np.hstack((time, time**2, time**3, time * held_out.inputs, time**2 * held_out.inputs))
    residual = standardize_residuals(task, rows, held_out)
    return _estimate_explained_fraction(design, residual) > _MAX_TIME_FRACTION


def measure_history_effect(
    task: Task, encoder: InputEncoder, rows: np.ndarray, residual: np.ndarray
) -> float:
    """Return the largest fraction of an outcome's variance that earlier steps or the propensity explain."""
    step, state = task.episodes.step[rows], encoder.encode_observations(task.observation[rows])
    events = np.hstack((encoder.encode_actions(task.action[rows]), residual))
    total = np.cumsum(events, axis=0) - events
    history = [
        (state - np.roll(state, 1, axis=0)) * (step > 0)[:, None],
        *(np.roll(events, lag, axis=0) * (step >= lag)[:, None] for lag in (1, 2)),
        (total - total[np.arange(len(rows)) - step]) / (step + 5)[:, None],
        step[:, None],
    ]
    if task.log.behavior_prob is not None and not task.log.propensities_estimated:
        history.append(np.log(task.to_episode_order(task.log.behavior_prob)[rows, None]))
    return _estimate_explained_fraction(np.hstack(history), residual)


def _estimate_explained_fraction(design: np.ndarray, residual: np.ndarray) -> float:
    """Return the largest variance that least squares explains in a residual of a unit-variance outcome.

    A network's approximation errors have structure too, so the effect size matters and not its significance.
    The variance explained under the null hypothesis, plus four standard errors, is subtracted.
    """
    design = design.astype(np.float64)
    design = (design - design.mean(axis=0)) / (design.std(axis=0) + 1e-12)
    path = RidgePath(design.T @ design)
    kept = path.eigenvalues > 1e-6 * len(design)
    explained = (1 / path.eigenvalues[kept]) @ np.square(path.eigenvectors[:, kept].T @ (design.T @ residual))
    null_bound = (kept.sum() + 4 * np.sqrt(2 * kept.sum())) * residual.var(axis=0)
    return float(np.max((explained - null_bound) / len(design), initial=0))
