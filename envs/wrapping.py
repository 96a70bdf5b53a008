"""Inspect the wrappers of an environment."""

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

# These change no observation, action or reward. A subclass might, so types are compared exactly.
_TRANSPARENT_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics)


def list_wrappers(env: gym.Env) -> list[gym.Wrapper]:
    """List the wrappers from outermost to innermost."""
    return [env, *list_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def list_opaque_wrappers(env: gym.Env) -> list[gym.Wrapper]:
    """List the wrappers that may change the environment's behavior."""
    wrappers = list_wrappers(env)
    return [layer for layer in wrappers if type(layer) not in _TRANSPARENT_WRAPPERS or _is_patched(layer)]


def changes_only_observations(wrapper: gym.Wrapper) -> bool:
    """Return whether `wrapper` has the `step` and `reset` of `ObservationWrapper`."""
    return find_step_owner(wrapper) is gym.ObservationWrapper


def get_time_limit(env: gym.Env) -> int | None:
    """Return the smallest time limit. `env.spec` records only the outermost."""
    limits = (layer._max_episode_steps for layer in list_wrappers(env) if isinstance(layer, TimeLimit))
    return min(limits, default=None)


def find_step_owner(env: gym.Env) -> type | None:
    """Return the class that defines both `step` and `reset` for `env`, or None if no single class does."""
    owners = {next(base for base in type(env).__mro__ if name in vars(base)) for name in ("step", "reset")}
    return owners.pop() if len(owners) == 1 and not _is_patched(env) else None


def _is_patched(env: gym.Env) -> bool:
    return "step" in vars(env) or "reset" in vars(env)
