"""Fitted Q evaluation with one regression model for all steps, initialized on the logged returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope._base import checks
from ope._base.batches import call_in_batches
from ope.nuisance.crossfit import Fold, QFunction, cross_fit
from ope.nuisance.encoding import (
    MAX_SHORT_HORIZON,
    NETWORK_FOLD_COUNT,
    InputEncoder,
    Scaler,
    compute_time_features,
)
from ope.nuisance.fitting import limit_threads
from ope.nuisance.values import QValues
from ope.policies.protocols import WeightedActions
from ope.task import Task, cache_per_task, sum_discounts

_SEGMENT_LENGTH = 8  # The number of consecutive rows that a return is summed over.
_MAX_LAMBDA = 0.8
_SHIFTED_FRACTION = 0.25  # Of the segments, moved to another step if episodes terminate before the horizon.
_RETURN_MARGIN = 0.3  # How far a value may lie outside the logged returns, as a fraction of their range.
_MAX_REFITS = 25
_MIN_ROWS_PER_ACTION = 5
_MAX_BACKUP_ACTIONS = 6

# Maps encoded inputs and their actions to standardized values.
type Regression = Callable[[np.ndarray, np.ndarray], np.ndarray]


@cache_per_task
@limit_threads()
def fit_neural_q(task: Task) -> QValues:
    """Run FQE with a network of the state, action and remaining time. Larger logs get more iterations."""
    from ope.nuisance.network import BATCH_SIZE, Network

    states = _StateTable(task)
    iteration_count = int(np.clip(len(task.reward) // 100, 20, 160))

    def fit_fold(fold: Fold) -> QFunction:
        problem = _RegressionProblem(fold, states)
        inputs, outputs = problem.sample_logged_returns(iteration_count * BATCH_SIZE)
        network = Network(inputs.shape[1], 1, fold.rng).fit(inputs, outputs, iteration_count)
        predict = problem.make_q_function(lambda inputs, _: network.predict(inputs)[:, 0])
        for index in range(iteration_count):
            inputs, outputs, _ = problem.sample_backups(predict, _SEGMENT_LENGTH * BATCH_SIZE, _MAX_LAMBDA)
            network.train_rows(inputs, outputs, np.arange(len(inputs)), (1 - index / iteration_count) / 2)
        return states.wrap_function(predict)

    return cross_fit(task, fit_fold, "neural", NETWORK_FOLD_COUNT)


@dataclass(frozen=True)
class FQE:
    """Fitted Q evaluation (Le, Voloshin and Yue 2019) with a scikit-learn regressor. Pass it as `q`.

    The regressor is fitted to the logged returns, and then refitted min(horizon, 25) times to Q(lambda)
    returns (Harutyunyan et al. 2016), which need no propensities:

        y_t = q_t + sum_k (gamma lambda)^k (r_(t+k) + gamma v_(t+k+1) - q_(t+k))

    The sum has at most eight terms. The target's Q-function is the fixed point for every lambda, and a larger
    lambda propagates values further in one iteration. Lambda is 0 if the iterations cover the horizon, and
    at most 0.8. The inputs are the state, the action and the remaining time. Each discrete action gets a
    separate copy of the regressor.

    Args:
        regressor: An unfitted scikit-learn regressor. The default is five extremely randomized trees.
        max_rows: The maximum number of transitions that are sampled in each iteration.
    """

    regressor: Any = None
    max_rows: int = 10_000

    def cross_fit(self, task: Task) -> QValues:
        """Fit the model in three folds. `evaluate` calls this method.

        Args:
            task: The log, the target policy, the discount and the horizon.

        Returns:
            The out-of-fold values of every row.

        Raises:
            InputError: If `max_rows` is not a positive integer, there are more than 500 actions, or an
                observation has more than 5,000 numbers and the task has no features.
        """
        states = _StateTable(task)
        iteration_count = min(task.horizon, _MAX_REFITS)
        decay = float(np.clip(1 - iteration_count / sum_discounts(task.gamma, task.horizon), 0, _MAX_LAMBDA))

        def fit_fold(fold: Fold) -> QFunction:
            problem = _RegressionProblem(fold, states)
            size = min(checks.validate_count("max_rows", self.max_rows), 2 * len(fold.training_rows))
            model = self._make_regressor(int(fold.rng.integers(2**31)))
            predict = problem.make_q_function(_fit_regressor(model, *problem.sample_logged_returns(size)))
            for _ in range(iteration_count):
                examples = problem.sample_backups(predict, size, decay)
                predict = problem.make_q_function(_fit_regressor(model, *examples))
            return states.wrap_function(predict)

        return cross_fit(task, fit_fold, "fqe", NETWORK_FOLD_COUNT)

    def _make_regressor(self, seed: int) -> Any:
        """Copy the regressor, with `seed` for every `random_state` that is not set."""
        from sklearn.base import clone
        from sklearn.ensemble import ExtraTreesRegressor

        default = ExtraTreesRegressor(5, min_samples_leaf=3)
        model = clone(default if self.regressor is None else self.regressor)
        unset = [name for name, value in model.get_params().items() if value is None]
        return model.set_params(**{name: seed for name in unset if name.endswith("random_state")})


fit_fqe_q = FQE().cross_fit


def _fit_regressor(model: Any, inputs: np.ndarray, outputs: np.ndarray, actions: Any = None) -> Regression:
    """Fit a copy of `model` for each discrete action, or a single copy if `actions` is None or continuous."""
    from sklearn.base import clone

    inputs = _add_time_interactions(inputs)
    if actions is None or actions.ndim > 1:
        pooled = clone(model).fit(inputs, outputs)
        return lambda new_inputs, _: pooled.predict(_add_time_interactions(new_inputs))
    frequent = np.flatnonzero(np.bincount(actions) >= _MIN_ROWS_PER_ACTION)
    masks = ((action, actions == action) for action in frequent)
    models = {action: clone(model).fit(inputs[mask], outputs[mask]) for action, mask in masks}

    def predict(new_inputs: np.ndarray, new_actions: np.ndarray) -> np.ndarray:
        values = np.full(len(new_inputs), outputs.mean())  # The value of actions that are too rare to fit.
        for action in np.intersect1d(frequent, new_actions):
            rows = new_actions == action
            values[rows] = models[action].predict(_add_time_interactions(new_inputs[rows]))
        return values

    return predict


def _add_time_interactions(inputs: np.ndarray) -> np.ndarray:
    """Append each input's product with the remaining time, which a linear regressor cannot form."""
    return np.hstack((inputs, inputs[:, :1] * inputs), dtype=np.float64)


class _StateTable:
    """The encoded state of each row. Those of wide observations are stored, to be computed only once."""

    def __init__(self, task: Task) -> None:
        self.encoder = InputEncoder(task, use_features=task.features is not None)
        self._observation, encode = task.observation, self.encoder.encode_observations
        self._states = call_in_batches(encode, task.observation) if self.encoder.is_reduced else None

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self._states is None:
            return self.encoder.encode_observations(self._observation[rows])
        return self._states[rows]

    def wrap_function(self, predict: QFunction) -> QFunction:
        """Make a Q-function of states accept observations."""
        return lambda observations, *rest: predict(self.encoder.encode_observations(observations), *rest)


class _RegressionProblem:
    """Generates one fold's training data for FQE, with standardized inputs and outputs."""

    def __init__(self, fold: Fold, states: _StateTable) -> None:
        task, rows = fold.task, fold.training_rows
        self._task, self._rows, self._rng, self._states = task, rows, fold.rng, states
        self._returns = task.episodes.sum_to_go(task.reward, task.gamma)
        returns, reward = self._returns[rows], task.reward[rows]
        self._base_reward = 0.0 if task.terminated.any() else np.clip(0, reward.min(), reward.max())
        self._scaler = Scaler(returns - self._compute_baseline(task.episodes.step[rows]))
        margin = _RETURN_MARGIN * np.ptp(returns)
        self._bounds = np.clip((returns.min() - margin, returns.max() + margin), *task.q_bounds)
        # The target may outlast the logged episodes, and a transition is valid at all but the last step.
        is_long = task.estimand.scope != "whole episodes" and task.model_horizon > MAX_SHORT_HORIZON
        self._shifts_steps = is_long and task.terminated.any()

    def make_q_function(self, regression: Regression) -> QFunction:
        """Return the Q-function of encoded states that `regression` represents."""

        def predict(states: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
            inputs = self._encode_inputs(states, actions, steps)
            values = regression(inputs, actions.reshape(-1, *actions.shape[2:])).reshape(actions.shape[:2])
            values = self._scaler.inverse_transform(values) + self._compute_baseline(steps)[:, None]
            return values.clip(*self._bounds)

        return predict

    def sample_logged_returns(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample the inputs and the Monte Carlo returns of `size` rows."""
        rows = self._rng.choice(self._rows, size)
        return self._encode_examples(rows, self._task.episodes.step[rows], self._returns[rows])

    def sample_backups(self, predict: QFunction, size: int, decay: float) -> tuple[np.ndarray, ...]:
        """Sample about `size` inputs, their Q(lambda) returns for lambda = `decay`, and their actions."""
        task, (rows, step) = self._task, self._sample_segments(size)
        has_next = task.episodes.has_next[rows]
        q = predict(self._states[rows], task.action[rows, None], step)[:, 0]
        target = _subsample_actions(task.target_actions.take(rows + has_next), self._rng)
        next_q = call_in_batches(predict, self._states[rows + has_next], target.actions, step + 1)
        next_v = np.einsum("ij,ij->i", next_q, target.weights)
        error = (task.reward[rows] + task.gamma * has_next * next_v - q).reshape(-1, _SEGMENT_LENGTH)
        trace = task.gamma * decay * (has_next & (np.roll(step, -1) == step + 1)).reshape(error.shape)
        for index in range(_SEGMENT_LENGTH - 2, -1, -1):
            error[:, index] += trace[:, index] * error[:, index + 1]
        order, returns = self._rng.permutation(len(rows)), (q + error.ravel()).clip(*self._bounds)
        return *self._encode_examples(rows[order], step[order], returns[order]), task.action[rows[order]]

    def _compute_baseline(self, steps: np.ndarray) -> np.ndarray:
        """Sum the reward that every step earns, if no episode terminates. Only the excess is fitted."""
        return self._base_reward * sum_discounts(self._task.gamma, self._task.model_horizon - steps)

    def _sample_segments(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample segments of consecutive rows, and assign their steps. A small log is covered in full."""
        rng, row_count, length = self._rng, len(self._rows), _SEGMENT_LENGTH
        starts = np.resize(rng.permutation(min(row_count, size) // length + 1), size // length + 1) * length
        starts = starts if row_count <= size else rng.integers(row_count, size=size // length)
        rows = self._rows.take(starts[:, None] + rng.integers(length) + np.arange(length), mode="wrap")
        step = self._task.episodes.step[rows]
        if self._shifts_steps:
            last = self._task.model_horizon - 1
            shift = (rng.random((len(rows), 1)) < _SHIFTED_FRACTION) * rng.integers(last, size=(len(rows), 1))
            step = np.where(step == last, last, (step + shift) % last)
        return rows.ravel(), step.ravel()

    def _encode_examples(self, rows: np.ndarray, steps: np.ndarray, returns: np.ndarray) -> tuple[Any, Any]:
        inputs = self._encode_inputs(self._states[rows], self._task.action[rows, None], steps)
        return inputs, self._scaler.transform(returns - self._compute_baseline(steps))

    def _encode_inputs(self, states: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Build one row for each of a state's k actions. Column 0 is the remaining time."""
        context = np.hstack((compute_time_features(self._task, steps), states)).repeat(actions.shape[1], 0)
        return np.hstack((context, self._states.encoder.encode_actions(actions).reshape(len(context), -1)))


def _subsample_actions(target: WeightedActions, rng: np.random.Generator) -> WeightedActions:
    """Replace more than `_MAX_BACKUP_ACTIONS` actions by that many systematic draws."""
    if target.weights.shape[1] <= _MAX_BACKUP_ACTIONS:
        return target
    quantiles = (np.arange(_MAX_BACKUP_ACTIONS) + rng.random((len(target.weights), 1))) / _MAX_BACKUP_ACTIONS
    draws = (target.weights.cumsum(axis=1)[:, None, :-1] < quantiles[:, :, None]).sum(axis=2)
    return WeightedActions.from_draws(draws)
