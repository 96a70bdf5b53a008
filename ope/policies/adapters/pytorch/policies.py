"""Decide whether an object is a PyTorch policy, and which form its output has."""

from dataclasses import replace
from functools import partial
from inspect import isfunction, ismethod
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows, map_leaves
from ope.policies.adapters.arrays import get_torch
from ope.policies.adapters.context import PolicyContext
from ope.policies.adapters.pytorch.continuous import adapt_continuous_network
from ope.policies.adapters.pytorch.discrete import adapt_discrete_network
from ope.policies.adapters.pytorch.network import (
    Network,
    Probe,
    inspect_network,
    list_distributions,
    use_evaluation_mode,
)

_PROBE_ROWS = 8
# An object with one of these implements a policy protocol itself, even if it is a module.
_PROTOCOL_METHODS = ("get_initial_state", "density", "log_density", "predict_proba")


def adapt_pytorch(policy: Any, greedy: bool, context: PolicyContext) -> Any:
    """Convert a module, or a function that needs tensors or returns a distribution. Otherwise return None.

    Raises:
        InputError: If a module fails on the observations, or its output does not determine a policy.
    """
    torch = get_torch()
    if torch is None or any(hasattr(policy, name) for name in _PROTOCOL_METHODS):
        return None
    if isinstance(policy, torch.nn.Module):
        if _has_array_interface(policy, greedy):
            return None
        network = inspect_network(policy)
        probe = _create_probe(network, context)
        network = network if probe is None else _select_input_type(network, probe)
    elif isfunction(policy) or ismethod(policy) or isinstance(policy, partial):
        if (inspected := _inspect_function(policy, context)) is None:
            return None
        network, probe = inspected
    else:
        return None
    if context.is_continuous:
        return adapt_continuous_network(network, greedy, probe)
    return adapt_discrete_network(network, greedy, probe, context.action_sizes)


def _has_array_interface(module: Any, greedy: bool) -> bool:
    """Whether the module has the `predict` that `Deterministic` calls, or `sample(observations, rng)`."""
    code = getattr(getattr(module, "sample", None), "__code__", None)
    return hasattr(module, "predict") if greedy else code is not None and "rng" in code.co_varnames


def _create_probe(network: Network, context: PolicyContext) -> Probe | None:
    if context.observations is None or (network.requires_action_mask and not context.action_sizes):
        return None
    observations = map_leaves(lambda array: array[:_PROBE_ROWS], context.observations)
    row_count, action_mask = count_rows(observations), None
    if network.requires_action_mask:
        action_mask = np.ones((row_count, sum(context.action_sizes or ())), dtype=bool)
    return Probe(observations, action_mask, np.zeros((row_count, network.state_size), np.float32))


def _select_input_type(network: Network, probe: Probe) -> Network:
    """Return `network` with the first type of input that it accepts. An embedding needs integers."""
    errors = []
    for input_type in ("float", "integer", "array"):
        candidate = replace(network, input_type=input_type)
        try:
            candidate.trace_call(*probe)
        except InputError:
            raise
        except Exception as error:  # The user's code can raise anything.
            errors.append(error)
        else:
            return candidate
    problem = f"failed on a batch of observations ({type(errors[0]).__name__}: {errors[0]})"
    raise InputError(
        f"{problem}; use the observation wrappers that it was trained with", "policy"
    ) from errors[0]


def _inspect_function(function: Any, context: PolicyContext) -> tuple[Network, Probe | None] | None:
    """Call `function` once. Return None if it works on arrays as any policy does, or fails on tensors too."""
    try:
        network = replace(inspect_network(function), input_type="array")
    except InputError:
        return None
    if (probe := _create_probe(network, context)) is None:
        return None
    try:
        with get_torch().random.fork_rng(devices=[]), use_evaluation_mode(network.modules):
            output = network.call_function(*probe)
    except Exception:  # If tensors fail too, the caller reports this error from its own call.
        try:
            return _select_input_type(network, probe), probe
        except InputError as error:
            if error.__cause__ is None:
                raise
            return None
    is_pytorch = list_distributions(output) or getattr(output, "requires_grad", False)
    return (network, probe) if is_pytorch else None
