"""Q-learning: select a tabular or a linear Q-function for an environment, and train it."""

import math

import gymnasium as gym
import numpy as np

from agents.encoding import HashIndex, PartFeatures, RangeIndex, has_image_or_text
from agents.greedy import Features, LinearGreedyPolicy, apply_features
from agents.linear_learning import train_linear_policy
from agents.policies import Policy, create_uniform_policy
from agents.rollout import RolloutCollector, Seed
from agents.spaces import count_actions, flatten_observations, get_integer_ranges
from agents.tabular_learning import train_tabular_policy
from ope import InputError
from ope.features import RandomFourier
from ope.internal import checks

DEFAULT_LINEAR_STEPS = 200_000
_DEFAULT_IMAGE_STEPS = 80_000  # Also for text.
_DEFAULT_HORIZON = 500
_MAX_TABLE_SIZE = 2_000_000
_MAX_JOINT_ACTIONS = 5000  # Of a Q-function that is not a full table. Each update visits all of them.
_SCALING_EPISODES = 20
_MAX_REPLAY_ELEMENTS = 200_000_000  # Steps times the observation size, which bounds the replay buffer.
_MAX_IMAGE_SIZE = 4096  # The values in an observation with an image or text that needs no `features`.
_LOOKUP_SAMPLE_STEPS, _MAX_DISTINCT_FRACTION = 3000, 0.25


def q_learning(
    env: gym.Env,
    seed: Seed = 0,
    features: Features | None = None,
    gamma: float = 0.99,
    *,
    steps: int | None = None,
    use_action_mask: bool = False,
) -> Policy:
    """Train a Q-function with experience replay, and return its greedy policy.

    The Q-function is tabular for discrete observations with at most 2 million state-action pairs, and for
    small images and text that repeat under random actions. It is linear for other observations, or if
    `features` is passed.

    Args:
        env: A single Gymnasium environment with Discrete, MultiDiscrete or MultiBinary actions, or a Tuple of
            those. If it has no time limit, training episodes are truncated after 500 steps.
        seed: A non-negative integer or a `numpy.random.SeedSequence`. It determines the policy.
        features: A callable from a batch of observations to shape (batch, features). The default is the
            environment's preset if it has one. Otherwise it is indicators of pixel values and of words for
            images of up to 4,096 values and text, and `ope.features.RandomFourier.fit` for the rest.
        gamma: The discount factor for training, in [0, 1].
        steps: The approximate number of environment steps. The default is 80,000 for small images and text.
            Otherwise the linear default is 200,000, and the tabular one 400,000: fewer if a deterministic
            environment is fully explored, and up to 4 million while new states are being discovered.
        use_action_mask: Whether exploration, the bootstrap maximum and the returned policy use only the
            actions that `env` allows. That policy takes an `action_mask`, and turns masks on in rollouts.

    Returns:
        A callable from a batch of observations to one-hot probabilities of shape (batch, actions), which
        `save_policy` can save. A table of images, text or masked actions is uniform where it has no data.

    Raises:
        InputError: If an argument or a space is unsupported, actions have too many combinations, a reward is
            not finite, or linear training diverges or would replay more than 200 million observed values.
    """
    checks.validate_discount(gamma)
    if not isinstance(env, gym.Env):
        raise InputError(f"must be a single Gymnasium environment, as gym.make returns, not {env!r}", "env")
    steps = None if steps is None else checks.validate_count("steps", steps)
    space, sizes = env.observation_space, tuple(map(len, get_integer_ranges(env.action_space) or ()))
    ranges = get_integer_ranges(space) if features is None else None
    is_table = ranges and math.prod(sizes) * math.prod(map(len, ranges)) <= _MAX_TABLE_SIZE
    if len(sizes) > 1 and not is_table and math.prod(sizes) > _MAX_JOINT_ACTIONS:
        problem = f"{env.action_space} has {math.prod(sizes):,} joint actions, too many for Q-learning"
        raise InputError(f"{problem}; train a policy elsewhere, and in a sweep pass it as --policy", "env")
    action_count, part_sizes = count_actions(env.action_space), sizes if use_action_mask else None
    collector = RolloutCollector(env, seed, None, _DEFAULT_HORIZON, use_action_mask=use_action_mask)
    if ranges and is_table:
        index = RangeIndex(tuple(map(len, ranges)), np.array([values.start for values in ranges]))
        return train_tabular_policy(collector, index, part_sizes, gamma, steps)

    size = _count_values(space)
    features = create_default_features(env) if features is None else features
    is_encoded_by_part = features is None and has_image_or_text(space) and size <= _MAX_IMAGE_SIZE
    max_steps = _MAX_REPLAY_ELEMENTS // size
    linear_steps = steps or (
        min(_DEFAULT_IMAGE_STEPS, max_steps) if is_encoded_by_part else DEFAULT_LINEAR_STEPS
    )
    uniform = create_uniform_policy(action_count)
    if is_encoded_by_part:
        sample = _sample_observations(collector, uniform)
        if HashIndex().add_states(sample).max() < _MAX_DISTINCT_FRACTION * len(sample):
            return train_tabular_policy(
                collector, HashIndex(), part_sizes, gamma, steps or _DEFAULT_IMAGE_STEPS
            )
        features = PartFeatures.fit(sample)
    if linear_steps > max_steps:
        problem = (
            f"{linear_steps:,} observations of size {size:,} exceed {_MAX_REPLAY_ELEMENTS:,} replay elements"
        )
        raise InputError(f"{problem}; reduce steps, or wrap env to return smaller observations", "steps")
    if not is_encoded_by_part:
        sample = collector.sample_transitions(uniform, _SCALING_EPISODES).observation
    if features is None:
        features = RandomFourier.fit(
            flatten_observations(sample), int(collector.training_rng.integers(2**32))
        )
    feature_count = checks.validate_numbers("features", apply_features(features, sample[:2]), 2, (2,)).shape[
        1
    ]
    learner = LinearGreedyPolicy(features, np.zeros((action_count, feature_count), dtype=np.float32))
    return train_linear_policy(collector, learner, part_sizes, gamma, linear_steps)


def _count_values(space: gym.Space) -> int:
    """Count the numbers and strings in an observation."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return sum(map(_count_values, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return math.prod(space.shape or ())


def _sample_observations(collector: RolloutCollector, policy: Policy) -> np.ndarray:
    """Return the observations of enough episodes to show whether they repeat."""
    batches: list[np.ndarray] = []
    while sum(map(len, batches)) < _LOOKUP_SAMPLE_STEPS:
        batches.append(collector.sample_transitions(policy, 2 ** (len(batches) + 1)).observation)
    return np.concatenate(batches)


def create_default_features(env: gym.Env) -> Features | None:
    """Create the features that `env` defines, as Mountain Car does, unless a wrapper changes its space."""
    factory = getattr(env.unwrapped, "create_default_features", None)
    return factory() if factory and env.observation_space is env.unwrapped.observation_space else None
