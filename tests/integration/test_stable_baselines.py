"""The adapter against real Stable-Baselines3 and sb3-contrib models, and their `predict`."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from scipy.stats import ks_2samp
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import agents
import ope
from agents.actors import create_actor
from tests.integration.helpers import IMAGE, VECTOR, RandomObservations

TORQUE = spaces.Box(-2, 2, (1,))


def build_model(algorithm, env, **options):
    """An untrained model, with weights large enough that its action depends on the observation."""
    options |= (
        {"buffer_size": 10}
        if issubclass(algorithm, sb3.common.off_policy_algorithm.OffPolicyAlgorithm)
        else {}
    )
    model = algorithm(next(iter(algorithm.policy_aliases)), env, seed=0, **options)
    for name, weights in model.policy.named_parameters():
        if "log_std" not in name and weights.ndim == 2:
            torch.nn.init.normal_(weights, std=2 / weights.shape[1] ** 0.5)
    return model


def sample_env_actions(env, policy, observations):
    actor = create_actor(env.action_space, policy)
    return actor.to_env_actions(actor.sample_actions(observations, np.random.default_rng(0))[0])


MODELS = [
    (sb3.PPO, VECTOR, spaces.Discrete(3)),
    (sb3.PPO, spaces.Discrete(2), spaces.Discrete(3)),
    (sb3.PPO, IMAGE, spaces.Discrete(3)),
    (sb3.PPO, spaces.Box(0, 255, (3, 7, 7), np.uint8), spaces.Discrete(3)),
    (sb3.PPO, spaces.MultiBinary(4), spaces.MultiBinary(3)),
    (sb3.PPO, VECTOR, spaces.MultiDiscrete([2, 3])),
    (sb3.A2C, VECTOR, TORQUE),
    (sb3.DQN, IMAGE, spaces.Discrete(3)),
    (sb3.SAC, VECTOR, TORQUE),
    (sb3.TD3, VECTOR, TORQUE),
    (sb3_contrib.TRPO, VECTOR, spaces.Discrete(3)),
    (sb3_contrib.QRDQN, VECTOR, spaces.Discrete(3)),
    (sb3_contrib.ARS, VECTOR, spaces.Discrete(3)),
    (sb3_contrib.ARS, VECTOR, TORQUE),
    (sb3_contrib.TQC, VECTOR, TORQUE),
    (sb3_contrib.CrossQ, VECTOR, TORQUE),
]


@pytest.mark.parametrize(("algorithm", "observation_space", "action_space"), MODELS, ids=str)
def test_actions_match_those_of_the_model(algorithm, observation_space, action_space):
    env = RandomObservations(observation_space, action_space)
    model = build_model(algorithm, env)
    if hasattr(model, "exploration_rate"):
        model.exploration_rate = 0.3
    log = agents.collect(env, model, episodes=30)
    expected = model.predict(log.observation, deterministic=True)[0]
    assert sample_env_actions(env, ope.Deterministic(model), log.observation) == pytest.approx(
        expected, abs=1e-5
    )

    repeated = np.repeat(log.observation[:1], 1000, axis=0)
    batches = (
        repeated[:, None] if hasattr(model, "exploration_rate") else [repeated]
    )  # DQN explores by batch.
    reference = np.array([model.predict(batch)[0] for batch in batches]).reshape(1000, -1)
    actual = sample_env_actions(env, model, repeated).reshape(1000, -1)
    assert ks_2samp(actual.round(4), reference.round(4)).pvalue.min() > 0.001
    if log.behavior_prob is not None:
        sis = ope.evaluate(log, model, q="none", estimators=["sis"])["sis"]
        assert sis.value == pytest.approx(log.reward.sum() / 30, abs=1e-3)


@pytest.mark.parametrize("action_space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_logged_action_components_get_the_models_log_probabilities(action_space):
    model = build_model(sb3.PPO, RandomObservations(VECTOR, action_space))
    rng = np.random.default_rng(0)
    observation, action = rng.normal(size=(200, 4)).astype(np.float32), rng.integers(2, size=(200, 2))
    log = ope.Trajectories(
        observation=observation, action=action, reward=action[:, 0], behavior_prob=[0.25] * 200
    )
    tensors = torch.tensor(observation), torch.tensor(action).float()
    log_probability = model.policy.evaluate_actions(*tensors)[1]
    expected = np.mean(log_probability.exp().detach().numpy() / 0.25 * log.reward)
    assert ope.evaluate(log, model, estimators=["sis", "dr"])["sis"].value == pytest.approx(
        expected, rel=1e-5
    )
    is_greedy = (model.predict(observation, deterministic=True)[0] == action).all(axis=1)
    greedy = ope.evaluate(log, ope.Deterministic(model), estimators=["sis"])["sis"]
    assert greedy.value == pytest.approx(np.mean(is_greedy / 0.25 * log.reward))


def test_flat_rows_of_an_image_are_rejected():
    model = build_model(sb3.PPO, RandomObservations(IMAGE, spaces.Discrete(2)))
    log = ope.Trajectories(
        observation=np.zeros((2, 147)), action=[0, 1], reward=[0, 1], behavior_prob=[0.5] * 2
    )
    with pytest.raises(ope.InputError, match="layout"):
        ope.evaluate(log, model)


@pytest.mark.parametrize("normalize_frames", [True, False])
def test_a_frame_stack_under_or_over_normalization(normalize_frames):
    base = DummyVecEnv([lambda: RandomObservations(spaces.Box(-1, 9, (4,)), TORQUE)])
    vector = (
        VecFrameStack(VecNormalize(base), 3) if normalize_frames else VecNormalize(VecFrameStack(base, 3))
    )
    model = build_model(sb3.PPO, vector, n_steps=64).learn(64)
    model.get_vec_normalize_env().training = False
    env = gym.wrappers.FrameStackObservation(
        RandomObservations(spaces.Box(-1, 9, (4,)), TORQUE), 3, padding_type="zero"
    )
    vector.seed(5)
    vector_observation, observation = vector.reset(), env.reset(seed=5)[0]
    for _ in range(3):
        expected = model.predict(vector_observation, deterministic=True)[0]
        assert sample_env_actions(env, ope.Deterministic(model), observation[None]) == pytest.approx(
            expected, abs=1e-5
        )
        vector_observation, observation = vector.step(expected)[0], env.step(expected[0])[0]


@pytest.mark.parametrize("observation_space", [VECTOR, IMAGE, spaces.Discrete(2)], ids=str)
def test_a_model_that_normalized_only_rewards(observation_space, tmp_path):
    env = RandomObservations(observation_space, spaces.Discrete(2))
    vector = VecNormalize(DummyVecEnv([lambda: env]), norm_obs=False)
    model = build_model(sb3.PPO, vector, n_steps=64).learn(64)
    expected = agents.collect(env, model, episodes=5).behavior_prob
    model.save(tmp_path / "model")
    loaded = sb3.PPO.load(tmp_path / "model")
    if observation_space is VECTOR:  # The file is then the same as with norm_obs=True.
        with pytest.raises(ope.InputError, match="norm_obs=False"):
            agents.collect(env, loaded, episodes=5)
        loaded = sb3.PPO.load(
            tmp_path / "model", env=VecNormalize(DummyVecEnv([lambda: env]), norm_obs=False)
        )
    assert agents.collect(env, loaded, episodes=5).behavior_prob == pytest.approx(expected)


def test_an_action_space_with_a_start_is_rejected():
    env = RandomObservations(VECTOR, spaces.Discrete(3, start=-1))
    with pytest.raises(ope.InputError, match="ignores start"):
        agents.monte_carlo_value(env, build_model(sb3.PPO, env), episodes=2)
