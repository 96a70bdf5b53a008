"""Call a PyTorch module or function on arrays, in evaluation mode and without random numbers."""

import math
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any, Literal, NamedTuple

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import map_leaves
from ope.policies.adapters.arrays import get_torch
from ope.policies.adapters.pytorch.draws import Draw, get_mode, intercept_draws

ACTION_METHODS = ("get_action_and_value", "get_action")  # Each returns the action first.

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ROLE_WORDS = {"mask": ("mask",), "state": ("state", "hidden", "hx"), "done": ("done", "episode_start")}


class Probe(NamedTuple):
    """The arguments of a call that reveals the form of a network's output."""

    observations: Any
    action_mask: np.ndarray | None
    state: np.ndarray


class Trace(NamedTuple):
    """The result of one call."""

    output: Any  # The action if there are draws, and otherwise what the network returned.
    draws: list[Draw]
    distribution: Any  # The distribution that the network returned, if it did.
    state: np.ndarray | None


@dataclass(frozen=True)
class Network:
    """A function of observations, and optionally of an action mask and a recurrent layer's state."""

    function: Callable[..., Any]
    modules: tuple[Any, ...]  # The module that `function` belongs to, if that is known, and its submodules.
    weights: Any  # One of their parameters, for its dtype and device, or None.
    parameters: dict[str, str]  # The name of the parameter for each role in `_ROLE_WORDS` that it has.
    requires_action_mask: bool = False
    state_shape: tuple[int, ...] = ()  # (tensors, layers, hidden units), if it is recurrent.
    input_type: Literal["float", "integer", "array"] = "float"

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape) if self.state_shape else 0

    @property
    def returns_action(self) -> bool:
        return getattr(self.function, "__name__", None) in ACTION_METHODS

    def trace_call(
        self,
        observations: Any,
        action_mask: np.ndarray | None,
        state: np.ndarray | None,
        choose_value: Callable[[Any], Any] = get_mode,
    ) -> Trace:
        """Call the network, with `choose_value(distribution)` in place of each random draw."""
        torch, distribution = get_torch(), None
        with (
            torch.no_grad(),
            use_evaluation_mode(self.modules),
            _reject_random_numbers(),
            intercept_draws(choose_value) as draws,
        ):
            output = result = self.call_function(observations, action_mask, state)
            if distributions := list_distributions(result):
                values = [item.sample() for item in distributions]
                distribution = distributions[0]
                output = torch.column_stack(values) if len(values) > 1 else values[0]
            elif isinstance(result, tuple | list) and (draws or self.returns_action or self.state_shape):
                output = result[0]
        return Trace(output, draws, distribution, self._flatten_state(result) if self.state_shape else None)

    def call_function(
        self, observations: Any, action_mask: np.ndarray | None, state: np.ndarray | None
    ) -> Any:
        torch, names, weights, arguments = get_torch(), self.parameters, self.weights, {}
        dtype, device = (torch.float32, None) if weights is None else (weights.dtype, weights.device)

        def convert_array(array: np.ndarray) -> Any:
            if self.input_type == "array" or array.dtype.kind not in "biuf":
                return array.copy()
            is_integer = self.input_type == "integer" and array.dtype.kind in "iu"
            return torch.from_numpy(array.copy()).to(device, torch.int64 if is_integer else dtype)

        if "mask" in names:
            is_array = action_mask is None or self.input_type == "array"
            arguments[names["mask"]] = action_mask if is_array else torch.tensor(action_mask, device=device)
        if state is not None and self.state_shape:
            layers = state.reshape(-1, *self.state_shape).transpose(1, 2, 0, 3).copy()
            tensors = tuple(torch.from_numpy(layers).to(device, dtype))
            arguments[names["state"]] = tensors if len(tensors) > 1 else tensors[0]
            if "done" in names:  # The initial state is zero already, so nothing has to be reset.
                arguments[names["done"]] = torch.zeros(len(state), dtype=dtype, device=device)
        return self.function(map_leaves(convert_array, observations), **arguments)

    def _flatten_state(self, result: Any) -> np.ndarray:
        last = result[-1] if isinstance(result, tuple | list) else None
        tensors = list(last) if isinstance(last, tuple | list) else [last]
        shapes = [tuple(getattr(tensor, "shape", ()))[::2] for tensor in tensors]
        if shapes != [self.state_shape[1:]] * self.state_shape[0]:
            remedy = "return it last, or implement ope.RecurrentPolicy"
            raise InputError(f"does not return the next {self.parameters['state']}; {remedy}", "policy")
        return get_torch().stack(tensors).permute(2, 0, 1, 3).flatten(1).float().cpu().numpy()


def list_distributions(result: Any) -> list[Any]:
    """List the PyTorch distributions at the start of a network's result."""
    items = result if isinstance(result, tuple | list) else [result]
    if items and isinstance(items[0], tuple | list):
        return list_distributions(items[0])
    is_distribution = [isinstance(item, get_torch().distributions.Distribution) for item in items]
    return list(items[: [*is_distribution, False].index(False)])


def inspect_network(policy: Any) -> Network:
    """Find the method that selects actions, and the role of each of its parameters.

    Raises:
        InputError: If it requires an argument other than observations, a mask and an LSTM's or GRU's state.
    """
    torch = get_torch()
    owner = policy if isinstance(policy, torch.nn.Module) else getattr(policy, "__self__", None)
    module = owner if isinstance(owner, torch.nn.Module) else None
    methods = (getattr(policy, name) for name in ACTION_METHODS if hasattr(policy, name))
    function: Any = next(methods, policy)
    parameters = _list_parameters(getattr(function, "forward", function))[1:]
    modules = () if module is None else tuple(module.modules())
    weights = None if module is None else next(module.parameters(), None)
    layers = [item for item in modules if isinstance(item, torch.nn.RNNBase)]
    roles = _ROLE_WORDS if len(layers) == 1 else {"mask": _ROLE_WORDS["mask"]}
    names, required = {}, {item.name for item in parameters if item.default is item.empty}
    for role, words in roles.items():
        if matches := [item.name for item in parameters if any(word in item.name for word in words)]:
            names[role] = matches[0]
    if unknown := sorted(required - set(names.values())):
        remedy = "pass a function of the observations that returns a distribution, or an ope.RecurrentPolicy"
        raise InputError(f"requires the arguments {unknown}, whose values are unknown; {remedy}", "policy")
    state_shape: tuple[int, ...] = ()
    if "state" in names:
        state_shape = (1 + isinstance(layers[0], torch.nn.LSTM), layers[0].num_layers, layers[0].hidden_size)
    return Network(function, modules, weights, names, names.get("mask") in required, state_shape)


def _list_parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        parameters = signature(function, annotation_format=Format.STRING).parameters.values()
    except ValueError:  # A TorchScript method has no signature.
        return []
    return [parameter for parameter in parameters if parameter.kind not in _VARIADIC]


@contextmanager
def use_evaluation_mode(modules: tuple[Any, ...]) -> Iterator[None]:
    """Turn dropout and batch statistics off, and restore the mode of each module afterwards."""
    training = [module for module in modules if module.training]
    _set_training(training, False)
    try:
        yield
    finally:
        _set_training(training, True)


def _set_training(modules: list[Any], is_training: bool) -> None:
    for module in modules:
        if "training" in vars(module):  # `Module.__setattr__` takes as long as a small layer does.
            vars(module)["training"] = is_training
        else:
            module.training = is_training


@contextmanager
def _reject_random_numbers() -> Iterator[None]:
    generator = get_torch().default_generator
    state = generator.get_state()
    yield
    if generator.get_state().numpy().tobytes() != state.numpy().tobytes():
        generator.set_state(state)
        problem = "draws random numbers outside torch.distributions, so its probabilities are unknown"
        remedy = "pass a function that returns the distribution of its actions, with any dropout in eval mode"
        raise InputError(f"{problem}; {remedy}", "policy")
