"""Read the distribution or the greedy action of a Stable-Baselines3 or sb3-contrib model."""

import math
from annotationlib import Format
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope.policies.adapters import forms
from ope.policies.adapters.arrays import (
    convert_tensor,
    encode_one_hot,
    get_torch,
    join_parts,
    select_best_actions,
    split_distribution,
)
from ope.policies.adapters.context import PolicyContext
from ope.policies.adapters.pytorch.draws import get_mode, intercept_draws
from ope.policies.adapters.sb3.frame_stack import FrameStack, detect_frame_stack
from ope.policies.adapters.sb3.inputs import (
    convert_observations,
    lacks_normalization_statistics,
    split_observations,
)
from ope.policies.distributions import Gaussian
from ope.policies.protocols import Deterministic


def adapt_stable_baselines(model: Any, greedy: bool, context: PolicyContext) -> Any:
    """Convert `model` to one of the policy protocols. It is recurrent if it has an LSTM or stacks frames.

    Under gSDE each step draws from the Gaussian that the library's `log_prob` describes, independently of the
    other steps. That is the model with its exploration matrix drawn again at every step.

    Raises:
        InputError: If the model's inputs or actions cannot be reproduced.
    """
    _check_supported(model)
    stack = None if context.observations is None else detect_frame_stack(model, context.observations)
    is_maskable = "action_masks" in signature(model.predict, annotation_format=Format.STRING).parameters
    space = model.action_space
    is_continuous = hasattr(space, "low")
    bounds = (space.low.ravel().astype(float), space.high.ravel().astype(float)) if is_continuous else None
    ranges = None if is_continuous else list(map(range, _get_action_sizes(space)))
    step = _ModelStep(model, greedy, is_maskable, stack, bounds)
    if state_size := step.frame_state_size + math.prod(_get_lstm_shape(model.policy)):
        return forms.RecurrentModel(step, state_size, is_maskable, ranges, bounds)
    if not is_continuous:
        return forms.DiscreteModel(step, is_maskable, ranges)
    if greedy or not _has_distribution(model.policy):
        return forms.create_deterministic_policy(step)
    return forms.create_gaussian_policy(step, bounds, model.policy.squash_output)


@dataclass(frozen=True)
class _ModelStep:
    """A `forms.StepFunction`. Its state is the earlier frames, followed by the LSTM's two states."""

    model: Any
    greedy: bool
    is_maskable: bool
    stack: FrameStack | None
    bounds: forms.Bounds | None  # None for discrete actions.

    @property
    def frame_state_size(self) -> int:
        return self.stack.state_size if self.stack else 0

    def __call__(self, observations: Any, action_mask: np.ndarray | None, state: Any) -> tuple[Any, Any]:
        parts = split_observations(self.model.observation_space, observations)
        states, lstm_state = [], None
        if self.stack:
            inputs, frame_state = self.stack.push_frames(state[:, : self.frame_state_size], parts)
            states.append(frame_state)
        else:
            inputs = convert_observations(self.model, parts)
        if all(shape := _get_lstm_shape(self.model.policy)):
            lstm_state = state[:, self.frame_state_size :].reshape(-1, *shape).transpose(1, 2, 0, 3).copy()
        if _has_distribution(self.model.policy) and not (self.greedy and self.bounds):
            output, lstm_state = self._read_distribution(inputs, action_mask, lstm_state)
        else:
            output, lstm_state = self._read_greedy_actions(inputs, action_mask, lstm_state)
        if lstm_state is not None:
            states.append(np.transpose(lstm_state, (2, 0, 1, 3)).reshape(len(state), -1))
        return output, np.concatenate(states, axis=1) if states else None

    def _read_distribution(self, inputs: Any, action_mask: Any, lstm_state: Any) -> tuple[Any, Any]:
        policy, torch = self.model.policy, get_torch()
        if policy.training:
            policy.set_training_mode(False)
        # Nothing is drawn here, but the interception also skips PyTorch's slow validation of arguments.
        with torch.no_grad(), intercept_draws(get_mode):
            tensors = policy.obs_to_tensor(inputs)[0]
            if lstm_state is not None:
                layers = torch.as_tensor(lstm_state, dtype=torch.float32, device=policy.device)
                starts = layers.new_zeros(layers.shape[2])
                wrapper, layers = policy.get_distribution(tensors, tuple(layers), starts)
                lstm_state = [layer.cpu().numpy() for layer in layers]
            elif self.is_maskable:  # Masking the logits is exact where allowed probabilities would underflow.
                wrapper = policy.get_distribution(tensors, self._validate_mask(action_mask))
            elif hasattr(policy, "get_distribution"):
                wrapper = policy.get_distribution(tensors)
            else:
                mean, log_deviation, extra = policy.actor.get_action_dist_params(tensors)
                wrapper = policy.actor.action_dist.proba_distribution(mean, log_deviation, **extra)
        if self.bounds:
            mean, deviation = map(convert_tensor, (wrapper.distribution.mean, wrapper.distribution.stddev))
            return Gaussian(mean, deviation, self.bounds, policy.squash_output), lstm_state
        parts = _list_probabilities(wrapper)
        return join_parts(select_best_actions(parts, action_mask) if self.greedy else parts), lstm_state

    def _read_greedy_actions(self, inputs: Any, action_mask: Any, lstm_state: Any) -> tuple[Any, Any]:
        model = self.model
        if _has_q_network(model.policy):
            q_values = _compute_q_values(model.policy, inputs)
            (best,) = select_best_actions([q_values], action_mask if self.greedy else None)
        else:
            options = {} if lstm_state is None else {"state": tuple(lstm_state)}
            actions, lstm_state = model.predict(inputs, deterministic=True, **options)
            if self.bounds:
                return Deterministic(actions.reshape(len(actions), -1)), lstm_state
            best = encode_one_hot(actions, model.action_space.n)
        epsilon = 0.0 if self.greedy else getattr(model, "exploration_rate", 0.0)
        return (1 - epsilon) * best + epsilon / best.shape[1], lstm_state

    def _validate_mask(self, action_mask: np.ndarray | None) -> np.ndarray | None:
        width = sum(_get_action_sizes(self.model.action_space))
        if action_mask is not None and action_mask.shape[1] != width:
            problem = f"takes masks of {width} values, but action_mask has {action_mask.shape[1]} columns"
            raise InputError(problem, "policy")
        return None if action_mask is None else action_mask.copy()


def _check_supported(model: Any) -> None:
    if np.any(getattr(model.action_space, "start", 0)):
        cause = "Stable-Baselines3 ignores start and numbers actions from 0"
        remedy = "train and log on an action space that starts at 0"
        raise InputError(f"acts in {model.action_space}, but {cause}; {remedy}", "policy")
    if lacks_normalization_statistics(model):
        remedy = "load it with env=VecNormalize.load(path, env), and log the raw observations; "
        remedy += "if only rewards were normalized, load it with env=VecNormalize(env, norm_obs=False)"
        raise InputError(f"was trained under VecNormalize, whose statistics it lacks; {remedy}", "policy")


def _has_distribution(policy: Any) -> bool:
    return hasattr(policy, "get_distribution") or hasattr(getattr(policy, "actor", None), "action_dist")


def _has_q_network(policy: Any) -> bool:
    return hasattr(policy, "q_net_target") or hasattr(policy, "quantile_net")


def _get_lstm_shape(policy: Any) -> tuple[int, int, int]:
    """Return the shape of one episode's hidden and cell states, which is empty without an LSTM."""
    lstm = getattr(policy, "lstm_actor", None)
    return (0, 0, 0) if lstm is None else (2, lstm.num_layers, lstm.hidden_size)


def _get_action_sizes(space: Any) -> list[int]:
    """Return the number of values of each part of a Discrete, MultiDiscrete or MultiBinary action."""
    if hasattr(space, "nvec"):
        return space.nvec.ravel().tolist()
    return [2] * math.prod(space.shape) if space.shape else [int(space.n)]


def _list_probabilities(wrapper: Any) -> list[np.ndarray]:
    """List the probabilities of each part of an action, from one of the library's distribution objects."""
    distribution = wrapper.distributions if hasattr(wrapper, "distributions") else wrapper.distribution
    parts = distribution if isinstance(distribution, list) else [distribution]
    return [rows for part in parts for rows in split_distribution(part, len(part.logits))]


def _compute_q_values(policy: Any, inputs: Any) -> np.ndarray:
    if policy.training:
        policy.set_training_mode(False)
    with get_torch().no_grad():
        tensors = policy.obs_to_tensor(inputs)[0]
        has_quantiles = hasattr(policy, "quantile_net")
        return convert_tensor(
            policy.quantile_net(tensors).mean(1) if has_quantiles else policy.q_net(tensors)
        )
