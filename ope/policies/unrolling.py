"""Evaluate a stepper on a log's rows, with the inputs that it would have received in a rollout."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ope._base.batches import call_in_batches
from ope._base.errors import InputError
from ope._base.trees import count_rows
from ope.data.actions import encode_joint_actions
from ope.data.trajectories import Trajectories
from ope.policies.action_spaces import MAX_TABULATED_ACTIONS, ActionSpace, ContinuousSpace, DiscreteSpace
from ope.policies.adapters.context import PolicyContext
from ope.policies.distributions import Factored, PointMass, compute_likelihood
from ope.policies.protocols import DRAW_COUNT, CategoricalPolicy, PartsPolicy
from ope.policies.statelessness import SAMPLE_ROWS, check_stateless
from ope.policies.stepping import State, StepInputs, Stepper, flatten_state


class Unrolled(NamedTuple):
    """A recurrent policy along a log, in the log's row order."""

    outputs: np.ndarray  # As `summarize_distribution` returns them.
    context: np.ndarray  # (steps, state size): the state after each step.
    draws: np.ndarray | None  # (steps, draws, dimensions), of a stochastic continuous policy.
    distribution: Any  # That of the last step, which shows the kind of `outputs`.


def get_observations(log: Trajectories) -> np.ndarray:
    if log.coded_observation is None:
        raise InputError("is a policy, but the log has no observations; give its probabilities", "target")
    return log.coded_observation


def create_context(log: Trajectories) -> PolicyContext:
    """Describe a log's spaces to the adapters of other libraries' models."""
    observations = log.schema.expand(get_observations(log)[:1].copy()) if log.has_observations else None
    space = create_discrete_space(log)
    sizes = space.parts.sizes if space.ranges else (space.count,) if space.count else None
    return PolicyContext(observations, log.continuous, sizes)


def create_discrete_space(log: Trajectories) -> DiscreteSpace:
    """Describe a log's actions. Only labels, ranges and masks fix the number of a target's columns."""
    tables = (log.action_mask, log.behavior_distribution, log.q)
    count = next((table.shape[1] for table in tables if table is not None), None)
    if log.action_ranges or log.action_labels:
        count = math.prod(map(len, log.action_ranges or [log.action_labels or ()]))
    is_exact = bool(log.action_ranges or log.action_labels) or log.action_mask is not None
    is_joint, order_columns = not log.has_action_parts, log.order_action_columns
    return DiscreteSpace(count, log.action_ranges, log.action_labels, is_joint, is_exact, True, order_columns)


def add_action_ranges(log: Trajectories, stepper: Stepper) -> Trajectories:
    """If the log has a column for each part of an action but no ranges, take them from the policy."""
    if log.action.ndim == 1 or log.has_action_parts:
        return log
    ranges = stepper.action_ranges
    if ranges is None and log.action.shape[1] > 1 and not (log.continuous and stepper.state_count):
        observations = log.schema.expand(get_observations(log)[:1].copy())
        inputs = StepInputs(1, observations, None, np.zeros_like(log.action[:1]), np.zeros(1))
        distribution, _ = stepper.step(DiscreteSpace(is_joint=False), stepper.get_initial_state(1), inputs)
        ranges = list(map(range, distribution.parts.sizes)) if isinstance(distribution, Factored) else None
    if ranges is None:
        return log
    space = DiscreteSpace(ranges=tuple(ranges))
    log = log.with_fields(action_ranges=space.ranges, continuous=False, action_bounds=None)
    if len(ranges) > 1 and math.prod(space.parts.sizes) > MAX_TABULATED_ACTIONS:
        return log.with_fields(action=space.index_parts("action", log.action) + space.starts)
    index = encode_joint_actions("action", log.action, ranges)
    return log.with_fields(action=index, action_index=index)


def summarize_distribution(log: Trajectories, space: Any, distribution: Any, rows: Any) -> np.ndarray:
    """Reduce the distribution on the log's `rows` to one array.

    Returns:
        For joint actions, the table of probabilities. For actions in parts, the logged action's
        log-probability followed by the marginals. For continuous actions, as `compute_likelihood`, or the
        actions of a deterministic policy.
    """
    if isinstance(distribution, PointMass):
        return distribution.mode
    if isinstance(space, ContinuousSpace):
        return compute_likelihood("target", distribution, log.action[rows].reshape(-1, space.width))
    if space.is_joint:
        return distribution.table
    log_probability = distribution.compute_log_probability(log.action[rows] - space.starts)
    return np.column_stack((log_probability, distribution.marginals))


def call_on_log(log: Trajectories, function: Callable[..., Any], *columns: np.ndarray) -> np.ndarray:
    """Call a user's function on the observations, and check that its outputs depend on each row alone."""
    function, columns = log.schema.wrap_function(function), (get_observations(log), *columns)
    outputs = call_in_batches(function, *columns)
    if outputs.shape[:1] == (len(log),):  # The caller reports any other shape.
        check_stateless("target", function, outputs, *columns, is_same_call=True)
    return outputs


def evaluate_stateless(log: Trajectories, stepper: Stepper, space: DiscreteSpace) -> np.ndarray:
    """Return the summary of a stateless policy's distribution on each row."""

    def compute_outputs(observations: Any, rows: np.ndarray) -> np.ndarray:
        return _step_rows(log, stepper, space, rows, (), observations)[1]

    return call_on_log(log, compute_outputs, np.arange(len(log)))


def unroll_policy(log: Trajectories, stepper: Stepper, space: ActionSpace) -> Unrolled:
    """Run a recurrent policy along each episode, and check that all its memory is in its state."""
    coded, history = get_observations(log), _build_history(log, space)

    def step_rows(rows: np.ndarray, *state: np.ndarray) -> tuple[Any, np.ndarray, State]:
        observations = log.schema.expand(coded[rows])
        return _step_rows(log, stepper, space, rows, state, observations, *(array[rows] for array in history))

    get_positions, rng = log.episodes.make_row_lookup(np.arange(log.n_episodes)), np.random.default_rng(0)
    state, sample, columns = stepper.get_initial_state(log.n_episodes), [], list[np.ndarray]()
    for step in range(log.episodes.max_length):
        # The longest episodes come first, so those still running are a prefix of the batch.
        rows = log.get_rows(get_positions(step))
        inputs = rows, *(array[: len(rows)] for array in state)
        distribution, outputs, state = step_rows(*inputs)
        results = [outputs, flatten_state(state, len(rows)).astype(np.float32)]
        if isinstance(space, ContinuousSpace) and not isinstance(distribution, PointMass):
            draws = (distribution.sample(rng) for _ in range(DRAW_COUNT))
            results.append(np.stack([space.validate_actions("target", x, len(rows)) for x in draws], axis=1))
        columns = columns or [np.empty((len(log), *array.shape[1:]), array.dtype) for array in results]
        if [array.shape[1:] for array in results] != [column.shape[1:] for column in columns]:
            problem = f"changed the form of its output, from shape {columns[0].shape[1:]} for each row"
            raise InputError(f"{problem} to {outputs.shape[1:]}", "target", int(rows[0]))
        for column, array in zip(columns, results, strict=True):
            column[rows] = array
        if step < SAMPLE_ROWS:
            sample.append([array[:: 1 + len(rows) // 4].copy() for array in (outputs, *inputs)])
    sampled_columns = map(np.concatenate, zip(*sample, strict=True))
    check_stateless("target", lambda *arguments: step_rows(*arguments)[1], *sampled_columns)
    return Unrolled(columns[0], columns[1], columns[2] if len(columns) > 2 else None, distribution)


def create_policy(log: Trajectories, stepper: Stepper, space: DiscreteSpace) -> Any:
    """Return a stateless policy for observations outside the log, or None if their masks are unknown."""
    space = replace(space, is_strict=False)

    def read_mask(observations: Any) -> np.ndarray:
        mask = np.reshape(observations["action_mask"], (count_rows(observations), -1)) != 0
        return space.parts.expand_to_joint(mask) if space.is_joint and space.parts else mask

    if has_mask := log.action_mask is not None:
        first = create_context(log).observations
        mask = first.get("action_mask") if isinstance(first, Mapping) else None
        if not isinstance(mask, np.ndarray) or mask.size != (
            space.parts.width if space.parts else space.count
        ):
            return None
        if not np.array_equal(log.schema.wrap_function(read_mask)(get_observations(log)), log.action_mask):
            return None

    def compute_probabilities(observations: Any) -> np.ndarray:
        inputs = StepInputs(
            count_rows(observations), observations, read_mask(observations) if has_mask else None
        )
        distribution, _ = stepper.step(space, (), inputs)
        return distribution.table if space.is_joint else distribution.marginals

    return (CategoricalPolicy if space.is_joint else PartsPolicy)(compute_probabilities)


def _step_rows(
    log: Trajectories,
    stepper: Stepper,
    space: Any,
    rows: np.ndarray,
    state: State,
    observations: Any,
    *history: Any,
) -> tuple[Any, np.ndarray, State]:
    """Return the distribution on `rows`, its summary and the next state. Errors name a row of the log."""
    mask = None if log.action_mask is None else log.action_mask[rows]
    try:
        distribution, state = stepper.step(space, state, StepInputs(len(rows), observations, mask, *history))
        return distribution, summarize_distribution(log, space, distribution, rows), state
    except InputError as error:
        if error.row is None and not state:  # The error is the same on every row.
            raise
        row = rows[error.row if error.row is not None and error.row < len(rows) else 0]
        raise InputError(error.problem, error.field, int(row)) from error


def _build_history(log: Trajectories, space: ActionSpace) -> list[np.ndarray]:
    """Return the previous action and reward of each row, which are zero at the first step of an episode."""
    if isinstance(space, ContinuousSpace):
        actions = space.clip_actions(log.action)
    elif log.has_action_parts:
        actions = log.action.astype(np.int64)
    elif log.action_index is None:
        raise InputError("is recurrent, which needs discrete actions as indices or action_labels", "target")
    else:
        actions = space.decode_joint_actions(log.action_index) if space.ranges else log.action_index
    positions, history = np.flatnonzero(log.episodes.step), []
    for column in (actions, np.nan_to_num(log.reward)):
        history.append(np.zeros_like(column))
        history[-1][log.get_rows(positions)] = column[log.get_rows(positions - 1)]
    return history
