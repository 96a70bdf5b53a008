"""Read the distribution of continuous actions from a PyTorch network."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows
from ope.policies.adapters import forms
from ope.policies.adapters.arrays import convert_tensor, get_torch, seed_torch
from ope.policies.adapters.pytorch.network import Network, Probe, Trace
from ope.policies.distributions import Gaussian
from ope.policies.protocols import Deterministic

# Substituted for a normal draw. At the last two, tanh is -1 and 1 in single precision.
_PROBE_VALUES = (0.0, 1.0, -0.5, 3.0, -20.0, 20.0)
_TOLERANCE = 1e-4
_UNKNOWN_TRANSFORM = (
    "returns an action that is not its draw, nor a fixed scaling of a normal draw or of its tanh; "
    "pass a function that returns the distribution of its actions, or ope.Deterministic(module)"
)


class _Transform(NamedTuple):
    """Maps a normal draw to the action: `center + scale * draw`, with tanh(draw) if `squashed`."""

    center: np.ndarray
    scale: np.ndarray
    squashed: bool

    @property
    def bounds(self) -> forms.Bounds | None:
        return (self.center - self.scale, self.center + self.scale) if self.squashed else None

    def explains(self, draws: Any, actions: np.ndarray) -> bool:
        expected = self.center + self.scale * (np.tanh(draws) if self.squashed else draws)
        return not (abs(actions - expected) > _TOLERANCE * (self.scale + abs(expected))).any()


def adapt_continuous_network(network: Network, greedy: bool, probe: Probe | None) -> Any:
    """Convert `network` to a policy over continuous actions.

    Raises:
        InputError: If its output is ambiguous, or its actions have no known density.
    """
    transform = None if greedy or probe is None else _fit_transform(network, probe)
    if greedy:
        step = partial(_compute_greedy_actions, network)
    elif transform is None:
        step = partial(_compute_distribution, network)
    else:
        step = partial(_compute_gaussian, network, transform)
    if probe is not None:
        step(*probe)
    bounds = transform.bounds if transform else None
    if network.state_size:
        return forms.RecurrentModel(step, network.state_size, action_bounds=bounds)
    if greedy:
        return forms.create_deterministic_policy(step)
    return forms.create_gaussian_policy(step, bounds, transform.squashed) if transform else _Sampler(step)


@dataclass(frozen=True)
class _Distribution:
    """Any PyTorch distribution over a batch of actions, with arrays in place of tensors."""

    distribution: Any
    example: Any  # A batch of actions, for its shape, dtype and device.

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        with seed_torch(rng):
            return _convert_rows(self.distribution.sample(), len(self.example))

    def log_density(self, actions: np.ndarray) -> np.ndarray:
        torch, row_count = get_torch(), len(self.example)
        values = self.example.new_tensor(actions).reshape(self.example.shape)
        with torch.no_grad():
            terms = self.distribution.log_prob(values)
        is_supported = self.distribution.support.check(values)
        if isinstance(self.distribution, torch.distributions.TransformedDistribution):
            is_supported = is_supported & ~terms.isnan()  # Its `support` ignores that of the base.
        return _convert_rows(torch.where(is_supported, terms, -np.inf), row_count).sum(axis=1)


@dataclass(frozen=True)
class _Sampler:
    """A stateless policy from a step whose output is a `_Distribution`."""

    compute_step: forms.StepFunction

    def compute_distribution(self, observations: Any) -> _Distribution:
        return self.compute_step(observations, None, None)[0]

    def sample(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        return self.compute_distribution(observations).sample(rng)

    def log_density(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return self.compute_distribution(observations).log_density(actions)


def _convert_rows(tensor: Any, row_count: int) -> np.ndarray:
    return convert_tensor(tensor).reshape(row_count, -1)


def _read_actions(trace: Trace, row_count: int) -> np.ndarray:
    if isinstance(trace.output, tuple | list):
        problem = f"returned {len(trace.output)} values, such as a mean and a log standard deviation"
        raise InputError(
            f"{problem}; pass a function that returns its actions or their distribution", "policy"
        )
    if names := [type(item).__name__ for item, _ in trace.draws if item.has_enumerate_support]:
        raise InputError(f"draws from a {names[0]}, but the actions are continuous", "policy")
    actions = get_torch().as_tensor(trace.output)
    if actions.shape[:1] != (row_count,) and row_count > 1:  # A network may squeeze a batch of one row.
        raise InputError(f"returned shape {tuple(actions.shape)} for {row_count} observations", "policy")
    return _convert_rows(actions, row_count)


def _fit_transform(network: Network, probe: Probe) -> _Transform | None:
    """Find how a single normal draw becomes the action, by substituting constants for it."""
    torch, row_count, draws = get_torch(), count_rows(probe.observations), network.trace_call(*probe).draws
    if len(draws) != 1 or not isinstance(draws[0].distribution, torch.distributions.Normal):
        return None
    constants = [partial(_fill_draw, value) for value in _PROBE_VALUES]
    actions = [_read_actions(network.trace_call(*probe, choose), row_count) for choose in constants]
    if actions[0].size != draws[0].value.numel():
        return None
    at_zero, at_one, *_, at_maximum = (rows[0] for rows in actions)
    candidates = _Transform(at_zero, at_one - at_zero, False), _Transform(at_zero, at_maximum - at_zero, True)
    valid = (
        item
        for item in candidates
        if all(item.scale > 0) and all(map(item.explains, _PROBE_VALUES, actions, strict=True))
    )
    return next(valid, None)


def _fill_draw(value: float, distribution: Any) -> Any:
    return get_torch().full_like(distribution.mean, value)


def _compute_greedy_actions(
    network: Network, observations: Any, action_mask: Any, state: Any
) -> tuple[Any, Any]:
    trace = network.trace_call(observations, None, state)
    return Deterministic(_read_actions(trace, count_rows(observations))), trace.state


def _compute_gaussian(
    network: Network, transform: _Transform, observations: Any, action_mask: Any, state: Any
) -> tuple[Any, Any]:
    trace, row_count = network.trace_call(observations, None, state), count_rows(observations)
    normal = trace.draws[0].distribution
    mean, deviation = _convert_rows(normal.loc, row_count), _convert_rows(normal.scale, row_count)
    if not transform.explains(mean, _read_actions(trace, row_count)):
        raise InputError(_UNKNOWN_TRANSFORM, "policy")
    if not transform.squashed:
        mean, deviation = transform.center + transform.scale * mean, transform.scale * deviation
    return Gaussian(mean, deviation, transform.bounds, transform.squashed), trace.state


def _compute_distribution(
    network: Network, observations: Any, action_mask: Any, state: Any
) -> tuple[Any, Any]:
    trace = network.trace_call(observations, None, state)
    actions = _read_actions(trace, count_rows(observations))
    if not trace.draws:
        problem = "returned a tensor without drawing from a distribution"
        raise InputError(f"{problem}; if those are its actions, pass ope.Deterministic(module)", "policy")
    distribution, value = trace.draws[0]
    if len(trace.draws) == 1 and trace.distribution is not None:
        return _Distribution(trace.distribution, trace.output), trace.state
    is_normal = isinstance(
        distribution, get_torch().distributions.Normal
    )  # `_fit_transform` has rejected it.
    if (
        len(trace.draws) > 1
        or is_normal
        or not np.array_equal(convert_tensor(value).ravel(), actions.ravel())
    ):
        raise InputError(_UNKNOWN_TRANSFORM, "policy")
    return _Distribution(distribution, value), trace.state
