"""Test whether the episodes of an environment can run in parallel, in deep copies of it."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

_EPISODE_STEPS = 30
TRIAL_STEPS = 3 * _EPISODE_STEPS  # In all copies together.


def are_episodes_independent(create_copy: Callable[[], tuple[gym.Env, list[Any]]]) -> bool:
    """Return whether a copy repeats its seeded steps exactly, when another copy takes steps in between.

    That fails if copies share state, or an episode depends on earlier ones, as with a cursor over a data set
    or running statistics. It also fails if the steps are not reproducible, which would hide both.

    Args:
        create_copy: Returns a deep copy of the environment, and the objects that were created for it.
    """
    with _restore_global_generators():
        first = create_copy()
        alone = list(islice(_generate_outcomes(*first, 0), _EPISODE_STEPS))
        pairs = zip(_generate_outcomes(*first, 0), _generate_outcomes(*create_copy(), 1), strict=False)
        interleaved = [outcome for outcome, _ in islice(pairs, _EPISODE_STEPS)]
    return data_equivalence(alone, interleaved, exact=True)


def reseed_generators(objects: list[Any], rng: np.random.Generator) -> None:
    """Seed each random generator among `objects`. `reset(seed=)` does not seed those of wrappers."""
    for value in objects:
        if isinstance(value, np.random.BitGenerator):
            value.state = type(value)(rng.integers(2**63)).state
        elif isinstance(value, random.Random):
            value.seed(int(rng.integers(2**63)))


def _generate_outcomes(env: gym.Env, objects: list[Any], seed: int) -> Iterator[Any]:
    """Yield the outcomes of random actions without end. The global generators are seeded for each call."""
    rng, is_done = np.random.default_rng(seed), True
    reseed_generators(objects, rng)
    action_space = copy.deepcopy(env.action_space)  # Copies share a space that is a class attribute.
    action_space.seed(seed)
    env.action_space.seed(seed)
    while True:
        call_seed, outcome = int(rng.integers(2**31)), None
        random.seed(call_seed)
        np.random.seed(call_seed)  # noqa: NPY002
        is_reset, is_done = is_done, True
        with suppress(Exception):  # An environment may reject a masked action. The next call then resets it.
            outcome = env.reset(seed=call_seed)[:1] if is_reset else env.step(action_space.sample())[:4]
            is_done = any(outcome[2:])
        yield copy.deepcopy(outcome)


@contextmanager
def _restore_global_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
