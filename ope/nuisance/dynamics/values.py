"""The Q-function of a policy in one dynamics model:

    q(x, a, t) = mean reward + gamma V(mean next state, t + 1)

V is a network that is fitted to the returns of the policy's rollouts.
"""

import numpy as np

from ope.nuisance.crossfit import Fold
from ope.nuisance.dynamics.model import DynamicsModel, Prediction, TransitionBatch
from ope.nuisance.dynamics.rollouts import SampledSteps
from ope.nuisance.encoding import Scaler, compute_time_features

_ROWS_PER_UPDATE, _UPDATE_RANGE = 50, (120, 400)


class ValueFunction:
    """The state and action values in `model`, fitted to a `sample` of the steps of rollouts."""

    def __init__(self, fold: Fold, model: DynamicsModel, sample: SampledSteps) -> None:
        from ope.nuisance.network import Network

        self._task, self._model, is_complete = fold.task, model, ~np.isnan(sample.returns)
        returns, states = (
            sample.returns[is_complete],
            sample.inputs[:, : model.encoder.state_scaler.mean.size],
        )
        self._scaler, self._bounds = Scaler(returns), (returns.min(), returns.max())
        context = np.hstack((states, compute_time_features(fold.task, sample.step)))[is_complete]
        self._network = Network(context.shape[1], 1, fold.rng)
        update_count = int(np.clip(len(fold.task.reward) // _ROWS_PER_UPDATE, *_UPDATE_RANGE))
        self._network.fit(context, self._scaler.transform(returns), update_count)

    def predict_v(self, state: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Predict the value of each state, which is 0 from the horizon on."""
        context = self._model.encoder.state_scaler.transform(state), compute_time_features(self._task, step)
        value = self._scaler.inverse_transform(self._network.predict(np.hstack(context))[:, 0])
        return value.clip(*self._bounds) * (step < self._task.model_horizon)

    def predict_start_values(self, rows: np.ndarray) -> np.ndarray:
        """Predict the value at step 0 of the observations at `rows`."""
        return self.predict_v(self._model.encoder.compute_states(self._task.observation[rows]), 0 * rows)

    def predict_q(self, observations: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Predict the values of (batch, k) `actions`. This method is a QFunction."""
        state = self._model.encoder.compute_states(observations)
        predictions = (self._model.predict(state, action, steps) for action in actions.swapaxes(0, 1))
        return np.column_stack([self._compute_backup(state, prediction, steps) for prediction in predictions])

    def compute_td_errors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model inputs of logged `rows`, and their TD errors r + gamma V(x') - q(x, a)."""
        batch = TransitionBatch(self._task, self._model.encoder, rows)
        prediction = self._model.predict(batch.state, batch.action, batch.step)
        next_value = self.predict_v(batch.state + batch.outcome[:, :-1], batch.step + 1) * ~batch.terminated
        q = self._compute_backup(batch.state, prediction, batch.step)
        return prediction.inputs, batch.outcome[:, -1] + self._task.gamma * next_value - q

    def _compute_backup(self, state: np.ndarray, prediction: Prediction, step: np.ndarray) -> np.ndarray:
        outcome = prediction.outcome
        non_terminal = outcome[:, -1] + self._task.gamma * self.predict_v(state + outcome[:, :-1], step + 1)
        return non_terminal + prediction.termination * (prediction.terminal_reward - non_terminal)
