"""Resolve a user's environment specification to an environment that every worker can construct."""

import functools
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator, parse_env_id

import envs
from agents.copies import EnvCopier, list_layers
from ope import InputError
from ope.internal import load_module
from runs.harness.storage.fingerprint import compute_fingerprint
from runs.harness.storage.installation import is_user_module

# The environments of these packages follow their transition tables, which can be sampled much faster.
_TABULAR_PACKAGES = ("gymnasium.envs.toy_text.", "icu_sepsis.")


class Environment:
    """An environment that workers rebuild from `factory` if there is one, since not all can be pickled."""

    def __init__(self, env_spec: Any, options: Mapping[str, Any]) -> None:
        """Construct the environment of `Domain.env` and `Domain.env_options`, or raise InputError."""
        module = None
        if isinstance(env_spec, str) and ":" in env_spec:
            source, _, name = env_spec.rpartition(":")
            module = load_module(source)
            env_spec = name if name in gym.registry else getattr(module, name, name)
        try:
            if isinstance(env_spec, str):
                _load_plugins(env_spec)
            self.instance, self.factory = _make_env(env_spec, options)
        except InputError:
            raise
        except Exception as error:  # A constructor can raise anything.
            message = f"cannot make {get_env_name(env_spec)}: {type(error).__name__}: {error}"
            if isinstance(error, gym.error.UnregisteredEnv) and module is None:
                message += " If a package or file registers it, pass module:ID or file.py:ID."
            raise InputError(message) from None

    def switch_to_table(self, use_action_mask: bool) -> None:
        """Replace the environment by its tabular equivalent, if it has one with the required masks."""
        if type(self.env.unwrapped).__module__.startswith(_TABULAR_PACKAGES):
            with suppress(envs.NoExactModel):
                twin: Any = envs.tabular_twin(self.env)
                if not use_action_mask or twin.unwrapped.dynamics.action_mask is not None:
                    self.instance, self.factory = twin, None

    def create_copy(self) -> gym.Env:
        """Create another instance, or return the only one if it cannot be copied."""
        return (
            self.factory() if self.factory else EnvCopier(self.env, None, np.random.default_rng(0)).first_copy
        )

    @property
    def env(self) -> gym.Env:
        if self.instance is None:
            self.instance = self.factory()
        return self.instance

    def list_code(self) -> list[Any]:
        """List the factory, the class of each layer, and the functions and types of their attributes."""
        values = [value for layer in list_layers(self.env) for value in vars(layer).values()]
        functions = [value for value in values if isinstance(value, FunctionType)]
        classes = [type(value) for value in values if is_user_module(type(value).__module__)]
        return [self.factory, [type(layer) for layer in list_layers(self.env)], functions, classes]

    def compute_fingerprints(self) -> dict[str, str]:
        """Hash each attribute of the environment and of its wrappers, after a seeded reset.

        Attributes that differ between two instances, such as timers, are omitted.
        """
        first, second = (self._hash_attributes() for _ in range(2))
        return {name: fingerprint for name, fingerprint in first.items() if second.get(name) == fingerprint}

    def _hash_attributes(self) -> dict[str, str]:
        env = self.create_copy()
        try:
            env.reset(seed=0)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f"cannot reset {get_env_name(env)}: {type(error).__name__}: {error}") from error
        return {
            f"{type(layer).__name__}.{name} (layer {depth})": compute_fingerprint(value)
            for depth, layer in enumerate(list_layers(env))
            for name, value in vars(layer).items()
            if not (isinstance(layer, gym.Wrapper) and name in ("env", "_cached_spec"))
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "instance": None if self.factory else self.instance}


def get_env_name(env: Any) -> str:
    """Return the name of an environment, an id or a factory, without constructing anything."""
    if isinstance(env, str):
        return env.rpartition(":")[2]
    if isinstance(env, gym.Env):
        return env.spec.id if env.spec else type(env.unwrapped).__name__
    return getattr(env, "__name__", "environment")


def get_directory_name(env: Any, name: str = "") -> str:
    """Convert `name`, or by default the name of `env`, to a directory name."""
    return re.sub(r"[^\w-]+", "-", name or get_env_name(env)).strip("-") or "environment"


def _load_plugins(env_id: str) -> None:
    """Register an unknown id's namespace from the entry points that Gymnasium ran before version 1.0."""
    namespace, name, _ = parse_env_id(env_id)
    for plugin in entry_points(group="gymnasium.envs", name=namespace or "__root__"):
        if not any((spec.namespace, spec.name) == (namespace, name) for spec in gym.registry.values()):
            with (
                suppress(Exception),
                warnings.catch_warnings(action="ignore"),
            ):  # `gym.make` reports a failure.
                plugin.load()()


def _make_env(env_spec: Any, options: Mapping[str, Any]) -> tuple[gym.Env, Any]:
    """Return the environment, and a function without arguments that makes another, or None."""
    if isinstance(env_spec, gym.Env):
        if options:
            raise InputError(f"cannot apply {dict(options)} to an instance; pass an id as env", "env_options")
        return env_spec, None
    if isinstance(env_spec, str):
        env = gym.make(env_spec, **options)
        spec: Any = env.spec
        # A worker may not have run the registration, nor be able to import the entry point by name.
        if isinstance(spec.entry_point, str):
            spec = replace(spec, entry_point=load_env_creator(spec.entry_point))
        return env, functools.partial(gym.make, spec)
    if not isinstance(env := env_spec(**options), gym.Env):
        raise InputError(f"{get_env_name(env_spec)} returned {type(env).__name__}, not gymnasium.Env", "env")
    return env, functools.partial(env_spec, **options)
