"""Sample episodes of a stateless policy from a transition table, in a compiled loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ope.internal import jit

_MAX_BATCH_ROWS = 1 << 16


def generate_outcomes(
    table: Any, probabilities: np.ndarray, episodes: int, horizon: int, generators: tuple[Any, Any]
) -> Iterator[np.ndarray]:
    """Yield the episode, the step and the table's outcome index of each row, with shape (3, row_count).

    Args:
        table: The native dynamics of a tabular environment.
        probabilities: The policy, of shape (states, actions).
        episodes: The number of episodes.
        horizon: The step at which episodes are truncated.
        generators: The random generators of the policy and of the environment.
    """
    policy_rng, env_rng = generators
    policy_cdf = probabilities.cumsum(axis=1)
    policy_cdf /= policy_cdf[:, -1:]
    model = policy_cdf, table.offsets, table.cumulative, table.next_state, table.terminated
    starts, cursor = table.sample_initial_states(episodes, env_rng), np.zeros(3, dtype=np.int64)
    while (pending := episodes - cursor[0]) > 0:
        size = min(max(24 * pending, 1024), _MAX_BATCH_ROWS)
        draws = policy_rng.random(size), env_rng.random(size)
        yield jit(_sample_outcomes)(model, starts, horizon, draws, cursor)


def _sample_outcomes(model: tuple, starts: np.ndarray, horizon: int, draws: tuple, cursor: np.ndarray) -> Any:
    """Take one step per pair of uniform `draws`, from `cursor` (episode, step, state), which is updated.

    Returns:
        The episode, the step and the table's outcome index of each row, with shape (3, row_count).
    """
    policy_cdf, offsets, cumulative, next_state, terminated = model
    action_draws, outcome_draws = draws
    episode, step, state = cursor
    columns, row = np.empty((3, len(action_draws)), dtype=np.int64), 0
    while row < len(action_draws) and episode < len(starts):
        if step == 0:
            state = starts[episode]
        action = 0
        while policy_cdf[state, action] <= action_draws[row]:
            action += 1
        pair = state * policy_cdf.shape[1] + action
        outcome = offsets[pair]
        while outcome + 1 < offsets[pair + 1] and cumulative[outcome] <= pair + outcome_draws[row]:
            outcome += 1
        columns[0, row], columns[1, row], columns[2, row] = episode, step, outcome
        state, step, row = next_state[outcome], step + 1, row + 1
        if terminated[outcome] or step == horizon:
            episode, step = episode + 1, 0
    cursor[0], cursor[1], cursor[2] = episode, step, state
    return columns[:, :row]
