"""Create independent copies of an environment, if that is cheap and preserves its behavior."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from agents.independence import TRIAL_STEPS, are_episodes_independent, reseed_generators

# Large tables that the environments of these packages never modify, so that copies can share them.
_READ_ONLY_ATTRIBUTES = {
    "gymnasium.envs.toy_text.": ("P",),
    "icu_sepsis.": ("_tx_mat", "_r_mat", "_admissible_actions", "_admissible_action_sets"),
}
_INDEPENDENT_MODULES = ("gymnasium.envs.", "gymnasium.wrappers.common")  # Their episodes need no trial.
_MAX_TOTAL_BYTES = 200_000_000
_MAX_COPIES = 128
_MIN_STEPS_PER_TRIAL_STEP = 10


def list_layers(env: gym.Env) -> list[gym.Env]:
    """List the wrappers from outermost to innermost, followed by the unwrapped environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def list_time_limits(env: gym.Env) -> list[gym.wrappers.TimeLimit]:
    """List the `TimeLimit` wrappers of `env`."""
    return [layer for layer in list_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


@contextmanager
def extend_time_limits(envs: Iterable[gym.Env], horizon: int | None) -> Iterator[None]:
    """Raise the time limits of `envs` to `horizon`, and restore them on exit."""
    limits = [(wrapper, wrapper._max_episode_steps) for env in envs for wrapper in list_time_limits(env)]
    try:
        for wrapper, limit in limits:
            wrapper._max_episode_steps = max(limit, horizon or 0)
        yield
    finally:
        for wrapper, limit in limits:
            wrapper._max_episode_steps = limit


class EnvCopier:
    """Creates deep copies of `env`, which keep the wrappers and modified attributes that `env.spec` omits.

    Attributes:
        first_copy: The first copy, or `env` itself if a copy would behave differently.
        max_copies: The maximum number of environments in use at once, including `first_copy`.
        object_count: The number of objects in a copy, as a deterministic measure of its cost.
    """

    def __init__(self, env: gym.Env, horizon: int | None, rng: np.random.Generator) -> None:
        self._rng, self._shared = rng, {id(value): value for value in _find_read_only_objects(env)}
        self.first_copy, self.max_copies, self.object_count = env, 1, 1
        self._copy_untested: Callable[[], tuple[gym.Env, list[Any]]] | None = None
        if not all(map(_is_copyable, list_layers(env))):
            return
        try:
            first_copy, objects, originals = _copy_deeply(env, self._shared)
        except Exception:  # Copying an open file, a lock or a window can raise any exception.
            return
        if _has_array_views(originals):
            return
        reseed_generators(objects, rng)
        self.first_copy = first_copy
        read_only = dict(self._shared)
        self.first_copy.action_space.seed(int(rng.integers(2**63)))  # Wrappers that add noise sample from it.
        for wrapper in list_time_limits(self.first_copy):
            wrapper._max_episode_steps = max(wrapper._max_episode_steps, horizon or 0)
        for layer in list_layers(self.first_copy):  # All copies share the spaces of the first.
            self._shared |= {id(space): space for space in (layer.observation_space, layer.action_space)}
        template, objects = self._copy_env(self.first_copy)
        if type(template) is gym.wrappers.TimeLimit and horizon:
            template = template.env  # The caller truncates at the horizon.
        self._template, self.object_count = _remove_checkers(template), len(objects)
        self._capacity = min(max(_MAX_TOTAL_BYTES // sum(map(sys.getsizeof, objects)), 1), _MAX_COPIES)
        if all(type(layer).__module__.startswith(_INDEPENDENT_MODULES) for layer in list_layers(env)):
            self.max_copies = self._capacity
        else:
            self._copy_untested = lambda: _copy_deeply(env, read_only)[:2]

    def verify_copies(self, step_count: int) -> None:
        """Raise `max_copies` if copies are independent, and `step_count` steps justify the cost of a trial.

        No episode may be running, since a trial would disturb it if copies do share state.
        """
        if self._copy_untested and step_count >= _MIN_STEPS_PER_TRIAL_STEP * TRIAL_STEPS:
            self.max_copies = self._capacity if are_episodes_independent(self._copy_untested) else 1
            self._copy_untested = None

    def create_copy(self) -> gym.Env:
        """Create a further copy. This requires `max_copies` > 1."""
        return self._copy_env(self._template)[0]

    def _copy_env(self, env: gym.Env) -> tuple[gym.Env, list[Any]]:
        """Return a deep copy with reseeded generators, and the objects that were created for it."""
        env_copy, objects, _ = _copy_deeply(env, self._shared)
        reseed_generators(objects, self._rng)
        return env_copy, objects


def _copy_deeply(env: gym.Env, shared: dict[int, Any]) -> tuple[gym.Env, list[Any], list[Any]]:
    """Return a deep copy, the objects that were created for it, and those that they were copied from."""
    memo = dict(shared)
    env_copy = copy.deepcopy(env, memo)
    objects = [value for key, value in memo.items() if key not in shared]
    return env_copy, objects, memo[id(memo)]  # `deepcopy` keeps the originals alive under that key.


def _has_array_views(originals: list[Any]) -> bool:
    """Return whether two arrays have one buffer. Their deep copies would not see each other's changes."""
    arrays = [value for value in originals if isinstance(value, np.ndarray) and value.flags.writeable]
    buffers = [id(array if array.base is None else array.base) for array in arrays]
    return len(set(buffers)) < len(buffers)


def _remove_checkers(env: gym.Env) -> gym.Env:
    """Remove Gymnasium's checker wrappers, which need to run and warn in the first copy only."""
    if type(env) in (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing):
        return _remove_checkers(env.env)  # type: ignore[attr-defined]
    if isinstance(env, gym.Wrapper):
        env.env = _remove_checkers(env.env)
    return env


def _find_read_only_objects(env: gym.Env) -> Iterator[Any]:
    for layer in list_layers(env):
        yield from (value for value in vars(layer).values() if isinstance(value, EnvSpec))
    for package, names in _READ_ONLY_ATTRIBUTES.items():
        if type(env.unwrapped).__module__.startswith(package):
            yield from (value for name, value in vars(env.unwrapped).items() if name in names)


def _is_copyable(layer: gym.Env) -> bool:
    """EzPickle rebuilds from constructor arguments, and a copied closure still references the original."""
    closures = map(inspect.getclosurevars, filter(inspect.isfunction, vars(layer).values()))
    captured = (value for scope in closures for value in {**scope.globals, **scope.nonlocals}.values())
    return not isinstance(layer, EzPickle) and not any(isinstance(value, gym.Env) for value in captured)
