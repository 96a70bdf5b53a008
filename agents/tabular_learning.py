"""Tabular Q-learning with experience replay."""

import math

import numpy as np

from agents.encoding import HashIndex, RangeIndex
from agents.greedy import TableGreedyPolicy, apply_masks, find_maxima
from agents.policies import Mixture, Policy, TabularPolicy, create_uniform_policy
from agents.rollout import RolloutCollector, StepBatch
from agents.spaces import count_actions
from ope.internal import track_progress

DEFAULT_STEPS, _MAX_STEPS = 400_000, 4_000_000
_MIN_ITERATIONS, _PLANNED_ITERATIONS = 5, 40
_MAX_SWEEPS = 2000
_MIN_DETERMINISTIC_VISITS = 10
_GREEDY_WEIGHT, _NOVELTY_WEIGHT = 0.7, 0.95
_NOVELTY_GAMMA = 0.99
_MAX_GAMMA = 1 - 1e-6  # At 1, a zero-reward self-loop would tie with moving toward a reward.
_COARSE_TOLERANCE, _FINAL_TOLERANCE = 1e-3, 1e-12
_TERMINAL = 2**32 - 1  # The successor of a termination: an absorbing state of value 0.


class ReplayTable:
    """A replay buffer that stores a count and a reward sum for each (state, action, successor).

    A successor is a state, together with its action mask if masks are used: one observation may have several.

    Args:
        index: Maps observations to states.
        action_count: The number of joint actions.
        part_sizes: The number of values of each part of an action if masks are used, and otherwise None.
    """

    def __init__(
        self, index: RangeIndex | HashIndex, action_count: int, part_sizes: tuple[int, ...] | None
    ) -> None:
        self.index, self.action_count, self.part_sizes = index, action_count, part_sizes
        self._keys, self._counts, self._reward_sums = np.arange(0), np.zeros(0), np.zeros(0)
        self._masked_successors: dict[tuple[int, bytes], int] = {}
        self._has_random_rewards = False

    def add_transitions(self, batch: StepBatch) -> None:
        """Merge `batch`, and update `visits` and the mean `reward`, both of shape (states, actions)."""
        state, continues = self.index.add_states(batch.observation), ~batch.terminated
        successor = np.full(len(state), _TERMINAL)  # Truncated steps still bootstrap.
        successor[continues] = self.index.add_states(batch.next_observation[continues])
        if self.part_sizes is None:
            self._successor_state = np.arange(len(self.index))
            self._successor_mask = np.ones((len(self.index), self.action_count), dtype=bool)
        else:
            self._add_successors(state, batch.action_mask)
            successor[continues] = self._add_successors(
                successor[continues], batch.next_action_mask[continues]
            )
            states, masks = zip(*self._masked_successors, strict=True)
            self._successor_state = np.array(states)
            self._successor_mask = np.frombuffer(b"".join(masks), dtype=bool).reshape(len(states), -1)
        keys = (state * self.action_count + batch.action) * (_TERMINAL + 1) + successor
        self._keys, inverse = np.unique(np.concatenate((self._keys, keys)), return_inverse=True)
        self._counts = np.bincount(inverse, np.concatenate((self._counts, np.ones(len(keys)))))
        self._reward_sums = np.bincount(inverse, np.concatenate((self._reward_sums, batch.reward)))
        mean_reward = (self._reward_sums / self._counts)[inverse[-len(keys) :]]
        self._has_random_rewards |= not np.allclose(mean_reward, batch.reward, atol=0)

        self._pair, self._successor = np.divmod(self._keys, _TERMINAL + 1)
        self._successor[self._successor == _TERMINAL] = -1
        self.visits = self._sum_by_pair(self._counts)
        self.reward = self._sum_by_pair(self._reward_sums) / np.maximum(self.visits, 1)
        self._probability = self._counts / self.visits.take(self._pair)

    def _add_successors(self, states: np.ndarray, masks: np.ndarray) -> list[int]:
        indices, keys = (
            self._masked_successors,
            zip(states.tolist(), map(np.ndarray.tobytes, masks), strict=True),
        )
        return [indices.setdefault(key, len(indices)) for key in keys]

    def is_fully_explored(self) -> bool:
        """Return whether every allowed action in every observed state was taken often, with one outcome."""
        visits = self.visits[self._successor_state]
        is_observed = visits.any(axis=1)
        is_observed[self._successor[self._successor >= 0]] = True
        is_deterministic = self._probability.min() == 1 and not self._has_random_rewards
        min_visits = visits[is_observed[:, None] & self._successor_mask].min()
        return bool(is_deterministic and min_visits >= _MIN_DETERMINISTIC_VISITS)

    def solve_mdp(self, reward: np.ndarray, gamma: float, default_q: float, tolerance: float) -> np.ndarray:
        """Run Q-value iteration on the stored transitions, and return the Q-values.

        `reward` and the result have shape (states, actions). `default_q` is the value of an unvisited pair.
        """
        is_visited = ((self.visits[self._successor_state] > 0) & self._successor_mask).any(axis=1)
        states, is_allowed = self._successor_state[is_visited], self._successor_mask[is_visited]
        immediate, values = np.where(self.visits > 0, reward, default_q), np.zeros(len(is_visited) + 1)
        values[:-1][~is_visited] = max(default_q, min(reward.min(), 0))
        for _ in range(_MAX_SWEEPS):
            q = immediate + gamma * self._sum_by_pair(self._probability * values[self._successor])
            max_q = (q[states] if self.part_sizes is None else np.where(is_allowed, q[states], -np.inf)).max(
                axis=1
            )
            change, values[:-1][is_visited] = np.abs(max_q - values[:-1][is_visited]), max_q
            if (change <= tolerance * np.abs(max_q)).all():
                break
        return q

    def create_policy(self, q: np.ndarray, *, splits_ties: bool) -> Policy:
        """Create the greedy policy of `q`. Without `splits_ties`, the lowest of the tied actions is taken."""
        if self.part_sizes is not None or isinstance(self.index, HashIndex):
            return apply_masks(TableGreedyPolicy(self.index, q, splits_ties), self.part_sizes)
        is_selected = find_maxima(q)
        if not splits_ties:
            is_selected &= is_selected.cumsum(axis=1) == 1
        table = is_selected / is_selected.sum(axis=1, keepdims=True)
        return TabularPolicy(table.reshape(*self.index.shape, self.action_count), start=self.index.start)

    def _sum_by_pair(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self._pair, values, len(self.index) * self.action_count)
        return sums.reshape(-1, self.action_count)


def train_tabular_policy(
    collector: RolloutCollector,
    index: RangeIndex | HashIndex,
    part_sizes: tuple[int, ...] | None,
    gamma: float,
    steps: int | None,
) -> Policy:
    """Alternate count-based exploration with epsilon-greedy rollouts, for about `steps` steps.

    If `steps` is None, the step budget grows while new states are being discovered. `index` and `part_sizes`
    are as for `ReplayTable`.
    """
    action_count, gamma = count_actions(collector.action_space), min(gamma, _MAX_GAMMA)
    replay, policy = ReplayTable(index, action_count, part_sizes), create_uniform_policy(action_count)
    budget = initial_budget = steps or DEFAULT_STEPS
    step_count, episodes, iteration, visited_count = 0, 8, 0, 0
    with track_progress(None, "Q-learning", total=budget, unit=" steps") as progress:
        while step_count < budget and not (iteration >= _MIN_ITERATIONS and replay.is_fully_explored()):
            replay.add_transitions(batch := collector.sample_transitions(policy, episodes))
            step_count, iteration = step_count + len(batch.step), iteration + 1
            visited_count, previous_count = int(replay.visits.any(axis=1).sum()), visited_count
            if steps is None and visited_count > previous_count:
                progress.total = budget = min(max(budget, 2 * step_count), _MAX_STEPS)
            progress.update(len(batch.step))
            planned_episodes = math.ceil(episodes * initial_budget / _PLANNED_ITERATIONS / len(batch.step))
            episodes = min(4 * episodes, planned_episodes)
            if is_exploring := iteration % 2 or visited_count > previous_count:
                novelty = 1 / np.maximum(replay.visits, 1)
                q = replay.solve_mdp(novelty, _NOVELTY_GAMMA, 1 / (1 - _NOVELTY_GAMMA), _COARSE_TOLERANCE)
            else:
                q = replay.solve_mdp(replay.reward, gamma, -np.inf, _COARSE_TOLERANCE)
            weight = _NOVELTY_WEIGHT if is_exploring else _GREEDY_WEIGHT
            policy = Mixture(replay.create_policy(q, splits_ties=True), weight)
    q = replay.solve_mdp(replay.reward, gamma, -np.inf, _FINAL_TOLERANCE)
    return replay.create_policy(q, splits_ties=False)
