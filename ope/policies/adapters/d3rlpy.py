"""d3rlpy's algorithms as policies."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope._base.trees import count_rows
from ope.policies.adapters.arrays import (
    encode_one_hot,
    get_torch,
    reshape_observations,
    seed_torch,
    split_distribution,
)
from ope.policies.protocols import Deterministic


def adapt_d3rlpy(model: Any, greedy: bool) -> Any:
    """Convert `model` to a function of probabilities, a sampler or a `Deterministic`.

    Raises:
        InputError: If the model has not been built or is a Decision Transformer, or a random policy is to act
            greedily.
    """
    if not hasattr(model, "sample_action"):
        problem = "is a Decision Transformer, whose actions depend on a target return and earlier steps"
        remedy = "wrap it in an ope.RecurrentPolicy, or pass ope.Deterministic(actions on the logged rows)"
        raise InputError(f"{problem}, which is not supported; {remedy}", "policy")
    is_continuous = model.get_action_type().name == "CONTINUOUS"
    if type(model).__name__ in ("RandomPolicy", "DiscreteRandomPolicy"):  # These never have an `impl`.
        if greedy:
            raise InputError("is a random policy with no greedy action; pass the model itself", "policy")
        return _RandomSampler(model) if is_continuous else partial(_compute_uniform_probabilities, model)
    if model.impl is None:
        raise InputError("is a d3rlpy model that has not been built or fitted", "policy")
    if is_continuous and not greedy:
        return _Sampler(partial(_sample_actions, model))
    if is_continuous:
        # BCQ and BEAR take the best of several random candidates, so their greedy action is a draw too.
        sampler, shapes = _Sampler(partial(_predict_actions, model)), _list_input_shapes(model)
        zeros = np.zeros((8, sum(map(math.prod, shapes))))
        with seed_torch(np.random.default_rng(0)):
            random_state = get_torch().get_rng_state()
            sampler.draw(zeros)
            is_random = not random_state.equal(get_torch().get_rng_state())
        return sampler if is_random else Deterministic(sampler.draw)
    is_stochastic = hasattr(model.impl.modules, "policy") and not greedy
    return partial(_compute_probabilities if is_stochastic else _compute_greedy_probabilities, model)


@dataclass(frozen=True)
class _Sampler:
    """A function that draws from PyTorch's global generator, seeded from the caller's `rng`."""

    draw: Callable[[Any], np.ndarray]

    def sample(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        with seed_torch(rng):
            return self.draw(observations)


@dataclass(frozen=True)
class _RandomSampler:
    """d3rlpy draws these actions from NumPy's global generator, so they are drawn from `rng` here."""

    model: Any

    def sample(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        config, shape = self.model.config, (count_rows(observations), self.model._action_size)
        if config.distribution == "uniform":
            actions = rng.uniform(-1, 1, shape)
        else:
            actions = rng.normal(0, config.normal_std, shape).clip(-1, 1)
        return config.action_scaler.reverse_transform_numpy(actions) if config.action_scaler else actions


def _takes_tuples(model: Any) -> bool:
    return np.ndim(model.observation_shape[0]) > 0


def _list_input_shapes(model: Any) -> list[tuple[int, ...]]:
    return list(map(tuple, model.observation_shape if _takes_tuples(model) else [model.observation_shape]))


def _convert_inputs(model: Any, observations: Any) -> Any:
    """Convert observations to a float32 array, or to a list of them for a model of tuple observations."""
    shapes = _list_input_shapes(model)
    parts = zip(_split_observations(observations, shapes), shapes, strict=True)
    inputs = [reshape_observations(part, shape).astype(np.float32) for part, shape in parts]
    return inputs if _takes_tuples(model) else inputs[0]


def _split_observations(observations: Any, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Return one array for each of the model's inputs, whose `shapes` are all that it records of them."""
    sizes = list(map(math.prod, shapes))
    if isinstance(observations, Mapping):
        by_size = {math.prod(np.shape(part)[1:]): part for part in observations.values()}
        if len(by_size) == len(observations) and sorted(by_size) == sorted(sizes):
            return [by_size[size] for size in sizes]
        problem = f"takes inputs of shapes {shapes}, which do not identify the keys {list(observations)}"
        raise InputError(f"{problem}; use a Tuple or flattened observation space, as in training", "policy")
    parts = list(observations) if isinstance(observations, tuple) else [np.asarray(observations)]
    if len(parts) == len(shapes):
        return parts
    if len(parts) == 1 and parts[0].shape[1:] == (sum(sizes),):  # A Tuple of numeric parts arrives flattened.
        return np.split(parts[0], np.cumsum(sizes)[:-1], axis=1)
    actual = [np.shape(part)[1:] for part in parts]
    raise InputError(f"takes observations with parts of shapes {shapes}, but these have {actual}", "policy")


def _predict_actions(model: Any, observations: Any) -> np.ndarray:
    return model.predict(_convert_inputs(model, observations))


def _sample_actions(model: Any, observations: Any) -> np.ndarray:
    return model.sample_action(_convert_inputs(model, observations))


def _compute_uniform_probabilities(model: Any, observations: Any) -> np.ndarray:
    return np.full((count_rows(observations), model._action_size), 1 / model._action_size)


def _compute_greedy_probabilities(model: Any, observations: Any) -> np.ndarray:
    return encode_one_hot(_predict_actions(model, observations), model.action_size)


def _compute_probabilities(model: Any, observations: Any) -> np.ndarray:
    impl, scaler = model.impl, model.observation_scaler
    impl.modules.set_eval()  # `fit` leaves dropout and batch normalization in training mode.
    inputs, convert_array = (
        _convert_inputs(model, observations),
        partial(get_torch().as_tensor, device=impl.device),
    )
    tensors = list(map(convert_array, inputs)) if _takes_tuples(model) else convert_array(inputs)
    with get_torch().no_grad():
        distribution = impl.modules.policy(scaler.transform(tensors) if scaler else tensors)
    return split_distribution(distribution, count_rows(observations))[0]
