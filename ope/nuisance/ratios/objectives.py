"""The objectives of DualDICE, BestDICE, MWL and MQL on networks. Importing this module loads JAX.

All four are made of the Lagrangian of the linear program for the target's value,

    L(z, Q) = start_weight E[Q(x_0, a_0)] + E[z (r + discount Q(x', a') - Q(x, a))],

in which z is the ratio. Q is a network plus `offset` times the remaining discounted time. That offset is the
multiplier of the normalization constraint.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial.distance import pdist

from ope._base.progress import track_progress
from ope.nuisance.network import BATCH_SIZE, apply_network, initialize_parameters, run_updates
from ope.nuisance.ratios.flow import Batch, Flow

_DEPTH = 2
_UPDATES_PER_CALL = 100
_BANDWIDTH_ROWS = 500
_MULTIPLIER_SCALE = 10  # Adam would move BestDICE's one multiplier much more slowly than a network's output.
_NORMALIZATION_WEIGHT = 0.1  # Of the remaining time in MWL's kernel, beside the Gaussian part.


class Players(NamedTuple):
    """The parameters of z and Q. A method that lacks one of the networks has None there."""

    ratio: Any
    value: Any
    offset: Any


class _Constants(NamedTuple):
    start_weight: Any
    bandwidth: Any


def compute_ratio(method: str, players: Players, inputs: Any) -> Any:
    """Compute z, which starts near 1. BestDICE squares the output and MWL takes its softplus."""
    output = apply_network(players.ratio, inputs)[:, 0]
    if method == "mwl":
        return output.__array_namespace__().logaddexp(output + math.log(math.e - 1), 0)
    return (1 + output) ** 2 if method == "bestdice" else 1 + output


def compute_mql_values(players: Players, inputs: Any, start_weight: Any) -> Any:
    """Compute the network's part of MQL's Q-function, whose scale grows with the effective horizon."""
    return apply_network(players.value, inputs)[:, 0] / start_weight**0.5


def _compute_lagrangian(players: Players, offset: Any, ratio: Any, batch: Batch, start_weight: Any) -> Any:
    """Compute L without the reward."""
    logged, following, start = apply_network(players.value, jnp.vstack(batch[:3])).reshape(3, -1)
    difference = batch.discount * following - logged - offset * batch.duration
    return start_weight * start.mean() + offset + jnp.mean(ratio * difference)


def _compute_dualdice_loss(players: Players, data: tuple[Batch, _Constants]) -> Any:
    """The saddle point for f(x) = |x|^1.5 / 1.5. The fixed offset starts Q at its on-policy solution."""
    batch, constants = data
    ratio = compute_ratio("dualdice", players, batch.logged)
    lagrangian = _compute_lagrangian(players, -1, ratio, batch, constants.start_weight)
    return lagrangian - jnp.mean(jnp.abs(ratio) ** 3) / 3


def _compute_bestdice_loss(players: Players, data: tuple[Batch, _Constants]) -> Any:
    """L with the reward, a quadratic penalty on z, and the positivity and normalization constraints."""
    batch, constants = data
    ratio = compute_ratio("bestdice", players, batch.logged)
    multiplier = _MULTIPLIER_SCALE * players.offset - 1
    lagrangian = _compute_lagrangian(players, multiplier, ratio, batch, constants.start_weight)
    return lagrangian + jnp.mean(ratio * batch.reward - ratio**2 / 2)


def _compute_mwl_loss(players: Players, data: tuple[Batch, _Constants]) -> Any:
    """The squared kernel norm of the flow's imbalance. A product of two half batches has no bias."""
    batch, constants = data
    ratio = compute_ratio("mwl", players, batch.logged)
    flows = jnp.stack((-ratio, ratio * batch.discount, jnp.full_like(ratio, constants.start_weight)), axis=1)
    flows = flows.reshape(2, -1) / (len(ratio) / 2)
    points = jnp.stack(batch[:3], axis=1).reshape(*flows.shape, -1) / constants.bandwidth
    excess = (ratio * batch.duration - 1).reshape(2, -1).mean(axis=1)
    return flows[0] @ _compute_kernel(points[0], points[1]) @ flows[1] + _NORMALIZATION_WEIGHT * excess.prod()


def _compute_mql_loss(players: Players, data: tuple[Batch, _Constants]) -> Any:
    """The squared kernel norm of the Bellman error. The diagonal is left out, as it holds the noise."""
    batch, constants = data
    logged, following = compute_mql_values(players, jnp.vstack(batch[:2]), constants.start_weight).reshape(
        2, -1
    )
    error = batch.reward + batch.discount * following - logged - players.offset * batch.duration
    points = batch.logged / constants.bandwidth
    return (error @ _compute_kernel(points, points) @ error - error @ error) / len(error) ** 2


def _compute_kernel(first: Any, second: Any) -> Any:
    squares = jnp.vecdot(first, first)[:, None] + jnp.vecdot(second, second)
    return jnp.exp(jnp.minimum(first @ second.T - squares / 2, 0))


# The ratio ascends. Plain simultaneous steps would circle the saddle point, which optimistic ones approach.
_SADDLE_OPTIMIZER = optax.chain(
    optax.masked(optax.scale(-1.0), Players(True, False, False)), optax.optimistic_adam_v2(1.0)
)
_KERNEL_OPTIMIZER = optax.adam(1.0)
_OBJECTIVES = {
    "dualdice": (_compute_dualdice_loss, _SADDLE_OPTIMIZER),
    "bestdice": (_compute_bestdice_loss, _SADDLE_OPTIMIZER),
    "mwl": (_compute_mwl_loss, _KERNEL_OPTIMIZER),
    "mql": (_compute_mql_loss, _KERNEL_OPTIMIZER),
}


def train_players(
    flow: Flow,
    rng: np.random.Generator,
    method: str,
    update_count: int,
    width: int,
    learning_rate: float,
    bandwidth: float,
) -> Players:
    """Optimize with a linearly decaying step, and average the parameters over the second half of the run."""
    loss, optimizer = _OBJECTIVES[method]
    sample = flow.sample_batch(_BANDWIDTH_ROWS, rng).logged
    distances = pdist(sample)
    median = np.median(distances[distances > 0]) if distances.any() else 1
    scalars = np.array((flow.start_weight, bandwidth * median), np.float32)
    constants = _Constants(*scalars[:, None].repeat(_UPDATES_PER_CALL, axis=1))
    ratio, value = (initialize_parameters(rng, sample.shape[1], width, _DEPTH, 1) for _ in range(2))
    players = Players(None if method == "mql" else ratio, None if method == "mwl" else value, np.float32(0))
    state, iterates, call_count = optimizer.init(players), [], -(-update_count // _UPDATES_PER_CALL)
    for index in track_progress(range(call_count), method):
        columns = flow.sample_batch(_UPDATES_PER_CALL * BATCH_SIZE, rng)
        batches = Batch(*(column.reshape(-1, BATCH_SIZE, *column.shape[1:]) for column in columns))
        step_size = learning_rate * (1 - index / call_count)
        players, state = run_updates(loss, optimizer, players, state, (batches, constants), step_size)
        iterates.append(jax.device_get(players))
    return jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *iterates[call_count // 2 :])
