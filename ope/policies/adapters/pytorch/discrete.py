"""Read the probabilities of discrete actions from a PyTorch network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows
from ope.policies.adapters import forms
from ope.policies.adapters.arrays import (
    convert_tensor,
    encode_one_hot,
    get_torch,
    join_parts,
    select_best_actions,
    split_distribution,
)
from ope.policies.adapters.pytorch.network import Network, Probe, Trace
from ope.policies.protocols import Deterministic

_SUM_TOLERANCE = 1e-4
_DISTRIBUTION_REMEDY = "pass a function that returns the distribution of its actions"


def adapt_discrete_network(
    network: Network, greedy: bool, probe: Probe | None, action_sizes: tuple[int, ...] | None
) -> Any:
    """Convert `network` to a policy over discrete actions.

    Raises:
        InputError: If its output is ambiguous, or the parts of its actions are not independent.
    """
    step = _DiscreteStep(network, greedy, action_sizes)
    output = None if probe is None else step(*probe)[0]
    if probe is not None and isinstance(output, tuple):
        _check_independent_parts(network, probe)
    if network.state_size:
        return forms.RecurrentModel(step, network.state_size, network.requires_action_mask)
    if isinstance(output, Deterministic) and "mask" not in network.parameters:
        return forms.create_deterministic_policy(step)
    return forms.DiscreteModel(step, network.requires_action_mask)


@dataclass(frozen=True)
class _DiscreteStep:
    """A `forms.StepFunction`."""

    network: Network
    greedy: bool
    action_sizes: tuple[int, ...] | None

    def __call__(self, observations: Any, action_mask: np.ndarray | None, state: Any) -> tuple[Any, Any]:
        trace, row_count = self.network.trace_call(observations, action_mask, state), count_rows(observations)
        if trace.draws:
            parts = _read_draws(trace, row_count)
        elif (self.greedy or self.network.returns_action) and _is_integer_tensor(trace.output):
            return self._encode_actions(trace.output.cpu().numpy()), trace.state
        else:
            parts = self._read_scores(trace.output, row_count)
        return join_parts(select_best_actions(parts, action_mask) if self.greedy else parts), trace.state

    def _encode_actions(self, actions: np.ndarray) -> Any:
        """A stateless policy that takes a mask has to return probabilities."""
        if "mask" not in self.network.parameters or not self.action_sizes:
            return Deterministic(actions)
        parts = actions.reshape(len(actions), -1).T
        return join_parts(list(map(encode_one_hot, parts, self.action_sizes, strict=True)))

    def _read_scores(self, output: Any, row_count: int) -> list[np.ndarray]:
        """Read tensors that no distribution explains: probabilities, or any scores if `greedy`."""
        tensors = output if isinstance(output, tuple | list) else [output]
        parts = [convert_tensor(get_torch().as_tensor(tensor)) for tensor in tensors]
        shapes = [part.shape for part in parts]
        if any(len(shape) != 2 or shape[0] != row_count or shape[1] < 2 for shape in shapes):
            problem = f"returned tensors of shapes {shapes}, expected one of shape ({row_count}, actions)"
            raise InputError(f"{problem}; {_DISTRIBUTION_REMEDY}", "policy")
        if self.greedy:
            if len(parts) == 1 and len(self.action_sizes or ()) > 1:
                problem = f"returned one tensor of shape {shapes[0]} for actions in parts {self.action_sizes}"
                raise InputError(f"{problem}; return integer actions, or one tensor for each part", "policy")
            return parts
        for part in parts:
            is_valid = (part.min(axis=1) >= 0) & (abs(part.sum(axis=1) - 1) < _SUM_TOLERANCE)
            if not is_valid.all():
                problem = f"returned {part[is_valid.argmin()].round(3)}, which are not probabilities"
                remedy = "for the argmax of Q-values or logits pass ope.Deterministic(module); to sample "
                remedy += "from logits pass lambda x: torch.distributions.Categorical(logits=module(x))"
                raise InputError(f"{problem}; {remedy}", "policy")
        return [part / part.sum(axis=1, keepdims=True) for part in parts]


def _is_integer_tensor(value: Any) -> bool:
    return get_torch().is_tensor(value) and not value.is_floating_point()


def _read_draws(trace: Trace, row_count: int) -> list[np.ndarray]:
    """List the probabilities of each part of the action, after checking that the draws are that action."""
    torch = get_torch()
    for distribution, value in trace.draws:
        if not isinstance(distribution, torch.distributions.Categorical | torch.distributions.Bernoulli):
            problem = f"draws from a {type(distribution).__name__}, but the actions are discrete"
            raise InputError(f"{problem}, which needs a Categorical or a Bernoulli", "policy")
        if value.numel() % row_count:
            raise InputError(f"draws shape {tuple(value.shape)} for {row_count} observations", "policy")
    drawn = np.hstack([value.cpu().numpy().reshape(row_count, -1) for _, value in trace.draws])
    if not torch.is_tensor(trace.output) or not np.array_equal(
        trace.output.cpu().numpy().ravel(), drawn.ravel()
    ):
        raise InputError(f"returns other actions than those that it draws; {_DISTRIBUTION_REMEDY}", "policy")
    return [rows for distribution, _ in trace.draws for rows in split_distribution(distribution, row_count)]


def _check_independent_parts(network: Network, probe: Probe) -> None:
    """Substitute the first and then the last value for every draw, which must change no probability."""
    row_count = count_rows(probe.observations)
    traces = [network.trace_call(*probe, choose) for choose in (_get_first_value, _get_last_value)]
    if not traces[0].draws:
        return
    first, last = (np.hstack(_read_draws(trace, row_count)) for trace in traces)
    if not np.allclose(first, last):
        remedy = "pass a function that returns the probability of each combination"
        raise InputError(f"draws one part of its action depending on another; {remedy}", "policy")


def _get_first_value(distribution: Any) -> Any:
    return distribution.enumerate_support()[0]


def _get_last_value(distribution: Any) -> Any:
    return distribution.enumerate_support()[-1]
