"""Stable-Baselines3, d3rlpy and PyTorch models as policies, detected by duck typing and without imports.

The adapters read a model's distribution and sample from it, so that the caller's seed determines the actions.
"""

from typing import Any

from ope._base.errors import InputError
from ope.policies.adapters.context import PolicyContext
from ope.policies.adapters.d3rlpy import adapt_d3rlpy
from ope.policies.adapters.pytorch.policies import adapt_pytorch
from ope.policies.adapters.sb3.policies import adapt_stable_baselines
from ope.policies.protocols import Deterministic


def unwrap_method(policy: Any) -> Any:
    """Replace a model's bound `predict_proba`, or its `predict` in a `Deterministic`, by the model."""
    greedy = isinstance(policy, Deterministic)
    method = policy.choose if greedy else policy
    model = getattr(method, "__self__", None)
    is_model = hasattr(model, "get_params") or hasattr(model, "get_vec_normalize_env")
    if not is_model or method.__name__ != ("predict" if greedy else "predict_proba"):
        return policy
    return Deterministic(model) if greedy else model


def adapt_policy(policy: Any, context: PolicyContext | None = None) -> Any:
    """Convert a library's model to one of the policy protocols. Return any other object unchanged."""
    greedy = isinstance(policy, Deterministic)
    model = unwrap_method(policy).choose if greedy else policy
    context = context or PolicyContext()
    if context.observations is not None and hasattr(policy, "_adapt_to_context"):  # It wraps a model.
        return policy._adapt_to_context(context)
    if hasattr(model, "obs_to_tensor"):
        raise InputError("is the network of a Stable-Baselines3 model; pass the model itself", "policy")
    if hasattr(model, "get_vec_normalize_env"):
        return adapt_stable_baselines(model, greedy, context)
    algorithm = getattr(model, "algo", None) if hasattr(model, "reset") else model  # A stateful transformer.
    if hasattr(algorithm, "get_action_type") and hasattr(algorithm, "impl"):
        return adapt_d3rlpy(algorithm, greedy)
    return adapt_pytorch(model, greedy, context) or policy
