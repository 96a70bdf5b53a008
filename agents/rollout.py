"""Roll out a policy in an environment, to log its trajectories or to estimate its value."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np

from agents.actors import Actor, create_actor
from agents.average_reward import sample_average_rewards
from agents.collector import RolloutCollector, Seed, StepBatch, get_spaces
from agents.simulators import AnyEnv
from agents.spaces import get_observation_options
from ope import Estimate, InputError, Interval, Trajectories
from ope.internal import checks, resolve_continuing_scope, track_progress

__all__ = ["RolloutCollector", "Seed", "StepBatch", "collect", "monte_carlo_value"]

_MAX_BATCH_EPISODES = 1 << 16
_MAX_SEPARATE_BATCHES = 1024  # An array has an overhead of about 100 bytes, which may exceed its data.
NEGLIGIBLE_DISCOUNT = 1e-6


def collect(
    env: AnyEnv,
    policy: Any,
    *,
    episodes: int,
    seed: Seed = 0,
    horizon: int | None = None,
    use_action_mask: bool = False,
) -> Trajectories:
    """Roll out `policy` in `env`, and log every step.

    Args:
        env: A Gymnasium environment, or a vector environment in any autoreset mode.
        policy: The behavior policy. For discrete actions, a callable from a batch of observations to
            probabilities of shape (batch, actions), or a table of shape (states, actions). For MultiDiscrete,
            MultiBinary and Tuple actions the callable may instead return a tuple, with the probabilities of
            each independent part. If it has a parameter named `action_mask`, it receives the masks or None.
            For continuous actions, an object with `sample(observations, rng)`, which returns shape
            (batch, dimensions). Its `log_density(observations, actions)`, or else its `density`, is logged if
            it has one; both return shape (batch,). An `ope.Deterministic`, an `ope.RecurrentPolicy` or
            another library's model is accepted for either kind of action.
        episodes: The number of episodes.
        seed: A non-negative integer or a `numpy.random.SeedSequence`. It determines the log, unless `env`
            draws from a global generator.
        horizon: The step at which episodes are truncated. The default is the environment's time limit.
        use_action_mask: Whether to restrict the policy to the allowed actions, and log the masks. They come
            from `info["action_mask"]`, or else the observation's `action_mask` part, or else
            `env.action_masks()`. The masks of an action's parts are concatenated. A policy with the attribute
            `requires_action_mask = True`, such as a maskable model, turns this on.

    Returns:
        The log, with one row per step, ordered by episode and then by step. For discrete actions it holds the
        behavior policy's full distribution at each step. If the policy returns the probabilities of parts
        that have more than 500 combinations, it holds the parts' values and their log-probability instead.
        Discrete observations are declared categorical.

    Raises:
        InputError: If an argument or a space is unsupported, `policy` keeps hidden state or returns invalid
            output, a mask is missing or invalid, the environment truncates before `horizon`, or an episode
            without a time limit reaches 10,000 steps.
    """
    episodes = checks.validate_count("episodes", episodes)
    if horizon == math.inf:
        raise InputError(
            "must be finite for a log; pass the number of steps to log, such as 100_000", "horizon"
        )
    actor, use_action_mask = _prepare_actor(env, policy, use_action_mask)
    collector = RolloutCollector(env, seed, horizon, use_action_mask=use_action_mask)
    with track_progress(None, "Logging", total=episodes, unit=" episodes") as progress:
        columns = _join_batches(collector.generate_steps(actor, episodes, progress))
    if (probabilities := columns.pop("behavior_prob")).size:
        columns[actor.probability_field] = probabilities
    columns["action_mask"] = actor.to_log_mask(columns["action_mask"]) if use_action_mask else None
    # A time limit inside a frame skip counts frames, so prefer the length of the truncated episodes.
    lengths = columns["step"][columns["truncated"] & ~columns["terminated"]] + 1
    has_common_length = len(lengths) and (lengths == columns["step"].max() + 1).all()
    horizon = int(lengths[0]) if has_common_length else collector.horizon
    options = actor.log_options | get_observation_options(collector.observation_space)
    return Trajectories(**columns, **options, horizon=horizon)


def monte_carlo_value(
    env: AnyEnv,
    policy: Any,
    *,
    episodes: int,
    seed: Seed = 0,
    gamma: float = 1.0,
    horizon: float | None = None,
    use_action_mask: bool = False,
    average_reward: bool = False,
) -> Estimate:
    """Estimate a policy's value as the mean discounted return of on-policy rollouts.

    No steps are stored, so memory does not grow with `episodes`.

    Args:
        env: A Gymnasium environment, or a vector environment in any autoreset mode.
        policy: The policy, in any form that `collect` accepts.
        episodes: The number of episodes, at least 2.
        seed: A non-negative integer or a `numpy.random.SeedSequence`.
        gamma: The discount factor, in [0, 1].
        horizon: The step at which episodes are truncated. The default is the environment's time limit.
            `math.inf` needs `gamma` below 1, and runs past the time limit until the discount is below 1e-6.
        use_action_mask: As in `collect`.
        average_reward: Whether to estimate the long-run reward per step. Each of the `episodes` is then an
            independent chain of at least 1,024 steps, which ignores the time limit and restarts after a
            termination. Its first 3/8 or more are discarded, and its length is doubled while the mean reward
            still drifts. `gamma` must be 1, and `horizon` None or `math.inf`.

    Returns:
        An estimate with `value`, `stderr` and a 95% Student t `interval`.

    Raises:
        InputError: In the same cases as `collect`, or if `gamma` is invalid, a return is not finite, or the
            average reward has not converged after 65,536 steps.
    """
    episodes = checks.validate_count("episodes", episodes, minimum=2)
    step_limit: Any = horizon
    if resolve_continuing_scope(gamma, horizon, average_reward) == "infinite horizon":
        step_limit = math.ceil(math.log(NEGLIGIBLE_DISCOUNT, gamma)) if gamma else 1
    actor, use_action_mask = _prepare_actor(env, policy, use_action_mask)
    if average_reward:
        return _estimate_mean([sample_average_rewards(env, actor, episodes, seed, use_action_mask)])
    collector = RolloutCollector(env, seed, step_limit, use_action_mask=use_action_mask)
    counts = (min(pending, _MAX_BATCH_EPISODES) for pending in range(episodes, 0, -_MAX_BATCH_EPISODES))
    with track_progress(None, "Monte Carlo", total=episodes, unit=" episodes") as progress:
        return _estimate_mean(collector.sample_returns(actor, count, gamma, progress) for count in counts)


def _prepare_actor(env: AnyEnv, policy: Any, use_action_mask: bool) -> tuple[Actor, bool]:
    """Return the actor, and whether it acts under action masks."""
    observation_space, action_space = get_spaces(env)
    actor = create_actor(action_space, policy, observation_space)
    return actor, checks.validate_boolean("use_action_mask", use_action_mask) or actor.stepper.requires_mask


def _estimate_mean(samples: Iterable[np.ndarray]) -> Estimate:
    """Pool batches of independent values."""
    from scipy.special import stdtrit

    count, mean, sum_of_squares = 0, 0.0, 0.0
    for values in samples:
        size, shift = len(values), float(values.mean()) - mean
        sum_of_squares += size * values.var() + shift**2 * size * count / (count + size)
        mean, count = mean + shift * size / (count + size), count + size
    stderr = float(np.sqrt(sum_of_squares / (count - 1) / count))
    radius = float(stdtrit(count - 1, 0.975)) * stderr
    return Estimate(mean, uses_weights=False, stderr=stderr, interval=Interval(mean - radius, mean + radius))


def _join_batches(batches: Iterator[StepBatch]) -> dict[str, Any]:
    """Concatenate `batches` and sort the rows by episode, one column at a time to limit peak memory."""
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in StepBatch._fields[:-1]}  # Not the next mask.
    for group in batched(batches, _MAX_SEPARATE_BATCHES, strict=False):
        for parts, arrays in zip(chunks.values(), zip(*group, strict=True), strict=False):
            parts += [np.concatenate(arrays)] if len(group) == _MAX_SEPARATE_BATCHES else arrays
    del group, arrays, parts
    columns: dict[str, Any] = {}
    for name in list(chunks):
        columns[name] = chunks.pop(name)[0] if len(chunks[name]) == 1 else np.concatenate(chunks.pop(name))
    episode = columns["episode"]
    if (episode[1:] < episode[:-1]).any():
        lengths = np.bincount(episode)
        order = np.empty(len(episode), dtype=np.int64)
        order[(np.cumsum(lengths) - lengths)[episode] + columns["step"]] = np.arange(len(episode))
        for name in columns:
            columns[name] = columns[name].take(order, axis=0)
    return columns
