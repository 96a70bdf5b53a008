"""Resolve the mixing weights and policy names in a domain's cells to policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

import agents
from agents.actors import create_context
from ope import Deterministic, InputError
from ope.internal import load_instance, requires_action_mask
from runs.harness.options import deduplicate, parse_policy


@dataclass
class PolicySet:
    """The policies of a domain, indexed by mixing weight or by name.

    Attributes:
        base: The policy that the mixing weights apply to. None or "optimal" until `Simulation.prepare`.
        other: The policy that has the remaining weight, or None for the uniform policy.
        named: The policies that are used without mixing, by name.
        action_range: The width of a continuous action space. Weight w adds noise of scale (1 - w) times that.
        has_mixtures: Whether any cell has a mixing weight.
    """

    base: Any
    other: Any
    named: dict[str, Any] = field(default_factory=dict)
    action_range: np.ndarray | None = None
    has_mixtures: bool = False

    @property
    def is_base_pending(self) -> bool:
        """Whether `base` has yet to be trained or computed."""
        return isinstance(self.base, str | None)

    def __getitem__(self, key: float | str) -> Any:
        if isinstance(key, str):
            return self.named[key]
        if self.action_range is None:
            return agents.Mixture(self.base, weight=key, other=self.other)
        if key == 1:
            return self.base if isinstance(self.base, Deterministic) else Deterministic(self.base)
        return agents.Noisy(self.base, (1 - key) * self.action_range)

    def register_policies(self, role: str, declared: Any, requested: Sequence[Any]) -> list[float | str]:
        """Load the policies of `role` ("behavior" or "target"), and return their keys.

        The flag's values, `requested`, replace the domain's field, `declared`, and may name its policies.
        """
        named, specs = {}, []
        if isinstance(declared, Mapping):
            named = {str(name): policy for name, policy in declared.items()}
        elif isinstance(declared, list | tuple) or (isinstance(declared, np.ndarray) and declared.ndim == 1):
            specs = list(declared)
        elif isinstance(declared, Real | str):
            specs = [declared]
        else:
            named = {role: declared}
        if not all(isinstance(spec, Real | str) for spec in specs):
            raise InputError("a list must hold mixing weights; pass policy objects in a dict, by name", role)
        keys = list(requested) or [*named] or deduplicate(parse_policy(role, spec) for spec in specs)
        for key in keys:
            if not isinstance(key, str):
                self.has_mixtures = True
            elif key in named or ":" in key:
                self._add_policy(key, load_instance(named.get(key, key)))
            else:
                expected = ", ".join([*named, "a weight from 0 to 1", "or module:name"])
                raise InputError(f"expected {expected}, got {key!r}", f"--{role}")
        return keys

    def requires_action_mask(self, env: gym.Env) -> bool:
        """Return whether any policy is a maskable model."""
        policies = [*self.named.values(), self.other, None if self.is_base_pending else self.base]
        context = create_context(env.observation_space, env.action_space)
        return any(requires_action_mask(policy, context) for policy in policies if policy is not None)

    def list_trial_policies(self) -> dict[str, Any]:
        """Return a policy for each one that the user passed, by the name that an error shows."""
        policies = {f"policy {name}": policy for name, policy in self.named.items()}
        return policies | ({"the mixture policy": self[0.5]} if self.has_mixtures else {})

    def _add_policy(self, name: str, policy: Any) -> None:
        if isinstance(policy, Real) or (":" not in name and self.named.get(name, policy) is not policy):
            raise InputError(f"the name {name!r} must refer to exactly one policy, and not to a weight")
        self.named[name] = agents.TabularPolicy(policy) if isinstance(policy, np.ndarray | list) else policy
