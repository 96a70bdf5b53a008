"""Least-squares temporal difference learning over a finite horizon, and its marginal ratios."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ope.data.folds import FOLD_COUNT
from ope.data.transitions import UNKNOWN
from ope.features import chunks
from ope.nuisance.crossfit import Fold, cross_fit_action_values, iterate_folds
from ope.nuisance.inputs import fit_linear_basis
from ope.nuisance.projection import compute_marginal_ratio
from ope.nuisance.regression import solve_ridge
from ope.nuisance.values import QValues
from ope.task import Features, Task

_MAX_PARAMETERS, _MAX_COMPONENTS = 600, 100
_ROWS_PER_CHUNK = 4096
_PENALTIES = (1e-6, 1e-4, 1e-2, 1.0, 100.0)


@dataclass(frozen=True)
class LSTD:
    """A linear Q-model, fitted by least-squares temporal difference learning. Pass it as `q`.

    This is LSTD-Q (Lagoudakis and Parr 2003, "Least-squares policy iteration") over a finite horizon, with
    Q_t(x, a) = phi(x, a) . theta_t and separate coefficients for each action:

        theta_t = C^-1 b + gamma K^-1 D theta_(t+1)
        C = sum phi phi',  b = sum phi r              over all rows
        K = sum phi phi',  D = sum phi E[phi_next]'   over the rows whose next observation is known

    phi holds a constant and at most 100 whitened principal components of the features. C and K get the
    smallest ridge penalty that keeps the recursion from diverging.

    Args:
        features: A function from a batch of observations to an array of shape (batch, features). The default
            is `evaluate`'s `features`, or else random Fourier features.
    """

    features: Features | None = None

    def cross_fit(self, task: Task) -> QValues:
        """Fit the model in five folds. `evaluate` calls this method.

        Args:
            task: The log, the target policy, the discount and the horizon.

        Returns:
            The out-of-fold values of every row.

        Raises:
            InputError: If the actions are continuous or more than 500, or `features` returns a wrong shape.
        """
        return cross_fit_action_values(task, LinearModel(task, self.features).fill_fold, "linear")


fit_linear_q = LSTD().cross_fit


def fit_linear_ratio(task: Task) -> np.ndarray:
    """Compute each row's marginal ratio from the linear model of the whole log."""
    return LinearModel(task).compute_ratio()


class LinearModel:
    """The sums C, K, b and D of `LSTD` by fold and action, from which any set of folds is solved."""

    def __init__(self, task: Task, features: Features | None = None) -> None:
        self._task, action_count = task, task.n_actions
        max_components = max(1, min(_MAX_COMPONENTS, _MAX_PARAMETERS // action_count))
        self._compute_basis = fit_linear_basis(task, max_components, features)
        size = self._compute_basis(task.observation[:1]).shape[1]
        self._gram, self._known_gram = np.zeros((2, FOLD_COUNT, action_count, size, size))
        self._reward_moments = np.zeros((FOLD_COUNT, action_count, size, 1))
        self._next_moments = np.zeros((FOLD_COUNT, action_count, size, action_count * size))
        self._accumulate_sums()

    def fill_fold(self, fold: Fold, action_values: np.ndarray) -> None:
        """Solve the other folds, and write the Q-values of the held-out rows."""
        task, (_, reward, transition) = self._task, self._solve_folds(np.arange(FOLD_COUNT) != fold.index)
        get_rows = task.episodes.make_row_lookup(fold.held_out)
        for step, theta in self._iterate_theta(reward, transition):
            if len(rows := get_rows(step)):
                values = self._compute_basis(task.observation[rows]) @ theta.reshape(task.n_actions, -1).T
                action_values[rows] = values.clip(*task.q_bounds)

    def compute_ratio(self) -> np.ndarray:
        """Compute the linear weighting of the rows that reproduces the target's discounted feature total."""
        task, (gram, _, transition) = self._task, self._solve_folds(slice(None))
        first, weight = task.episodes.first, task.apply_sampling_weights(np.ones(len(task.episodes)))
        total, current = np.zeros((2, len(transition)))
        for chunk in chunks(len(first), _ROWS_PER_CHUNK):
            rows = first[chunk]
            current += weight[chunk] @ self._average_basis(task.observation[rows], task.target_prob[rows])
        for _ in range(task.model_horizon):
            total += current
            current = current @ transition
            if np.abs(current).max() < 1e-9:
                break
        ratio = np.empty(len(task.reward))
        for action, rows, basis in self._iterate_chunks(np.arange(len(ratio))):
            ratio[rows] = compute_marginal_ratio(basis, gram[action], total.reshape(len(gram), -1)[action])
        return task.row_weight * ratio

    def _iterate_chunks(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Split `rows` into chunks of one action, and yield the action, the chunk and its basis."""
        for action in range(self._task.n_actions):
            action_rows = rows[self._task.action[rows] == action]
            for batch in (action_rows[chunk] for chunk in chunks(len(action_rows), _ROWS_PER_CHUNK)):
                yield action, batch, self._compute_basis(self._task.observation[batch])

    def _average_basis(self, observations: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Compute the mean of phi(x, a) under the action `probabilities`."""
        products = probabilities[:, :, None] * self._compute_basis(observations)[:, None]
        return products.reshape(len(observations), -1)

    def _accumulate_sums(self) -> None:
        task, row_count = self._task, len(self._task.reward)
        # Bootstrapping after a truncation needs the target's probabilities there, which an array lacks.
        transitions = task.transitions if task.policy else task.transitions.drop_final_observations()
        final, next_rows = transitions.final_observation, transitions.get_next_rows()
        final_target = task.get_target_actions(final).weights if len(final) else task.target_prob[:0]
        for fold in iterate_folds(task, "linear model's sums"):
            for action, rows, basis in self._iterate_chunks(fold.rows):
                root_weight = np.sqrt(np.broadcast_to(task.row_weight, row_count)[rows, None])
                basis *= root_weight
                next_row = next_rows[rows]
                gram, unknown = basis.T @ basis, basis[(next_row == UNKNOWN) & (task.model_horizon > 1)]
                self._gram[fold.index, action] += gram
                self._known_gram[fold.index, action] += gram - unknown.T @ unknown
                self._reward_moments[fold.index, action] += basis.T @ (task.reward[rows, None] * root_weight)

                in_log, is_final = rows + task.episodes.has_next[rows], next_row >= row_count
                observation, target = task.observation[in_log], task.target_prob[in_log]
                final_index = next_row[is_final] - row_count
                observation[is_final], target[is_final] = final[final_index], final_target[final_index]
                target *= root_weight * (next_row >= 0)[:, None]
                self._next_moments[fold.index, action] += basis.T @ self._average_basis(observation, target)

    def _solve_folds(self, folds: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the penalized C, C^-1 b and gamma K^-1 D, for the smallest stable penalty."""
        gram, known_gram = self._gram[folds].sum(axis=0), self._known_gram[folds].sum(axis=0)
        unit_penalty = np.append(1e-9, np.ones(gram.shape[1] - 1)) * (1 + gram[:, 0, :1])
        frequency = gram[:, 0, 0] / max(gram[:, 0, 0].sum(), 1)
        for penalty in np.multiply.outer(_PENALTIES, unit_penalty):
            reward = solve_ridge(gram, self._reward_moments[folds].sum(axis=0), penalty)
            transition = self._task.gamma * solve_ridge(known_gram, self._next_moments[folds].sum(0), penalty)
            for solution in (reward, transition):  # An unobserved action gets the mean of the observed ones.
                solution[frequency == 0] = np.tensordot(frequency, solution, 1)
            reward, transition = reward.ravel(), transition.reshape(reward.size, -1)
            ((_, theta),) = deque(self._iterate_theta(reward, transition), maxlen=1)
            if np.linalg.norm(theta) / np.sqrt(len(gram)) <= 2 * np.abs(self._task.q_bounds).max():
                break
        return gram + penalty[:, None] * np.eye(gram.shape[1]), reward, transition

    def _iterate_theta(self, reward: np.ndarray, transition: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield t and theta_t for the logged steps, from the last to the first."""
        theta, step_count = np.zeros(len(reward)), self._task.episodes.max_length
        for step in range(self._task.model_horizon - 1, -1, -1):
            previous, theta = theta, reward + transition @ theta
            if step < step_count:
                yield step, theta
            if not np.abs(theta - previous).max() > 1e-10 * np.abs(theta).max():
                break
        yield from ((earlier, theta) for earlier in range(min(step, step_count) - 1, -1, -1))
