"""Dict observations, images, LSTMs, masks, gSDE and frame stacks, against the model's own wrappers."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from scipy.stats import ks_2samp, norm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import agents
import ope
from tests.integration.helpers import (
    CHOICE,
    EPISODE_LENGTH,
    IMAGE,
    MANY_PARTS,
    PARTS,
    SWITCHES,
    TORQUE,
    VECTOR,
    MaskedActions,
    RandomObservations,
    assert_actions_match,
    assert_distribution_matches,
    get_actions,
    get_log_probabilities,
    get_step_masks,
    perturb_weights,
    save_and_read,
)

FRAME = spaces.Box(0, 255, (36, 36, 1), np.uint8)  # The smallest that the default CNN takes.
SENSORS = spaces.Dict(camera=FRAME, position=VECTOR)
MIXED = spaces.Dict(camera=FRAME, position=VECTOR, gear=spaces.Discrete(2), lights=spaces.MultiBinary(2))
UNEVEN = spaces.Box(np.float32([-1, -2, -3]), np.float32([1, 2, 3]))
PPO, SAC, MaskablePPO, RecurrentPPO = sb3.PPO, sb3.SAC, sb3_contrib.MaskablePPO, sb3_contrib.RecurrentPPO
SDE = {"use_sde": True}


def normalize(vector):
    keys = ["position"] if isinstance(vector.observation_space, spaces.Dict) else None
    return VecNormalize(vector, norm_obs_keys=keys)


def stack(vector):
    return VecFrameStack(vector, 3)


def build_model(algorithm, observation_space, action_space, wrappers=(), options=None):
    """Return an untrained model, and the environment without its vector wrappers."""
    env_class = MaskedActions if algorithm is MaskablePPO else RandomObservations
    vector = DummyVecEnv([lambda: env_class(observation_space, action_space)])
    for wrap in wrappers:
        vector = wrap(vector)
    options = copy.deepcopy(options or {})
    network = options.setdefault("policy_kwargs", {})
    network["net_arch"] = [16]
    name = "MultiInput" if isinstance(observation_space, spaces.Dict) else "Mlp"
    if observation_space is FRAME:
        name, network["features_extractor_kwargs"] = "Cnn", {"features_dim": 16}
    if algorithm is RecurrentPPO:
        name, network["lstm_hidden_size"] = f"{name}Lstm", 8
    if algorithm is not sb3_contrib.ARS:
        options["buffer_size" if issubclass(algorithm, OffPolicyAlgorithm) else "n_steps"] = 64
    model = algorithm(f"{name}Policy", vector, seed=0, **options)
    perturb_weights(model.policy)
    if algorithm in (SAC, sb3_contrib.TQC, sb3_contrib.CrossQ):
        # The library's log_prob is inexact where tanh saturates.
        for name, weights in model.actor.named_parameters():
            weights.data *= 0.2 if name in ("mu.weight", "log_std.weight") else 1
    if normalizer := model.get_vec_normalize_env():
        for _ in range(20):
            model.env.reset()
        normalizer.training = False
    return model, env_class(observation_space, action_space)


def replay_observations(model, log):
    """Yield the logged observations as they come out of the model's vector wrappers."""
    observation, queue = log.observation, model.env.unwrapped.envs[0].queue
    for row in range(len(log)):
        is_dict = isinstance(observation, dict)
        queue.append({key: part[row] for key, part in observation.items()} if is_dict else observation[row])
    yield model.env.reset()
    for _ in range(len(log) - 1):
        yield model.env.step(np.array([model.action_space.sample()]))[0]


def predict_actions(model, env, log):
    masks, state, actions = get_step_masks(env, log), None, []
    for row, observation in enumerate(replay_observations(model, log)):
        options = {} if masks is None else {"action_masks": masks[row]}
        starts = np.array([row % EPISODE_LENGTH == 0])
        action, state = model.predict(observation, state, starts, deterministic=True, **options)
        actions.append(action[0])
    return actions


@torch.no_grad()
def compute_log_probabilities(model, env, log):
    """Evaluate the logged actions as the model's training does."""
    policy, actions, jacobian = model.policy, get_actions(log), 0
    policy.set_training_mode(False)
    rows = [policy.obs_to_tensor(copy.deepcopy(item))[0] for item in replay_observations(model, log)]
    is_dict = isinstance(rows[0], dict)
    inputs = {key: torch.cat([row[key] for row in rows]) for key in rows[0]} if is_dict else torch.cat(rows)
    if policy.squash_output:
        actions, jacobian = policy.scale_action(actions), np.log((TORQUE.high - TORQUE.low) / 2).sum()
    arguments = [inputs, torch.tensor(actions).float()]
    if isinstance(model, OffPolicyAlgorithm):
        policy.actor(inputs)
        return policy.actor.action_dist.log_prob(arguments[1]).numpy() - jacobian
    if isinstance(model, RecurrentPPO):
        zeros = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
        arguments += [RNNStates(zeros, zeros), torch.tensor(log.step == 0).float()]
    if isinstance(model, MaskablePPO):
        arguments.append(get_step_masks(env, log))
    return policy.evaluate_actions(*arguments)[1].numpy() - jacobian


def describe(value):
    names = {name: item for name, item in globals().items() if name.isupper()}
    if isinstance(value, list):
        return "+".join(item.__name__ for item in value)
    return next((name for name, item in names.items() if item is value), getattr(value, "__name__", ""))


STOCHASTIC_MODELS = [
    (PPO, FRAME, MANY_PARTS, [], None),
    (PPO, MIXED, PARTS, [normalize], None),
    (PPO, VECTOR, MANY_PARTS, [], None),
    (PPO, VECTOR, spaces.MultiBinary(40), [], None),
    (PPO, IMAGE, CHOICE, [VecTransposeImage, normalize], None),
    (sb3.A2C, MIXED, TORQUE, [], None),
    (sb3_contrib.TRPO, MIXED, SWITCHES, [], None),
    (SAC, MIXED, TORQUE, [normalize], None),
    (sb3_contrib.TQC, FRAME, TORQUE, [], None),
    (sb3_contrib.CrossQ, VECTOR, TORQUE, [], None),
    (PPO, VECTOR, TORQUE, [], SDE),
    (PPO, VECTOR, TORQUE, [], SDE | {"policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
    (SAC, UNEVEN, TORQUE, [], SDE | {"policy_kwargs": {"log_std_init": -2}}),
    (MaskablePPO, VECTOR, CHOICE, [], None),
    (MaskablePPO, MIXED, PARTS, [], None),
    (MaskablePPO, VECTOR, SWITCHES, [], None),
    (MaskablePPO, VECTOR, MANY_PARTS, [], None),
    (MaskablePPO, VECTOR, CHOICE, [stack], None),
    (RecurrentPPO, VECTOR, CHOICE, [], {"policy_kwargs": {"n_lstm_layers": 2}}),
    (RecurrentPPO, spaces.Discrete(2), SWITCHES, [], None),
    (RecurrentPPO, FRAME, PARTS, [], None),
    (RecurrentPPO, VECTOR, MANY_PARTS, [], None),
    (RecurrentPPO, MIXED, TORQUE, [normalize], None),
    (RecurrentPPO, VECTOR, TORQUE, [stack], SDE),
    (PPO, FRAME, CHOICE, [stack], None),
    (PPO, IMAGE, CHOICE, [stack], None),
    (PPO, IMAGE, CHOICE, [VecTransposeImage, stack], None),
    (PPO, VECTOR, CHOICE, [normalize, stack], None),
    (PPO, VECTOR, PARTS, [stack, normalize], None),
    (PPO, SENSORS, CHOICE, [normalize, stack], None),
    (SAC, VECTOR, TORQUE, [stack], None),
]
GREEDY_MODELS = [
    (sb3.DQN, MIXED, CHOICE, [normalize], None),
    (sb3.DQN, VECTOR, CHOICE, [stack], None),
    (sb3_contrib.QRDQN, SENSORS, CHOICE, [], None),
    (sb3.DDPG, MIXED, TORQUE, [], None),
    (sb3.TD3, FRAME, TORQUE, [stack], None),
    (sb3_contrib.ARS, VECTOR, TORQUE, [normalize], None),
]
PARAMETERS = ("algorithm", "observation_space", "action_space", "wrappers", "options")


@pytest.mark.parametrize(PARAMETERS, STOCHASTIC_MODELS, ids=describe)
def test_the_distribution_is_the_models(
    algorithm, observation_space, action_space, wrappers, options, tmp_path
):
    model, env = build_model(algorithm, observation_space, action_space, wrappers, options)
    behavior, _ = build_model(algorithm, observation_space, action_space, wrappers, options)
    for weights in behavior.policy.parameters():
        weights.data *= 0.9
    assert_distribution_matches(
        env, model, behavior, lambda log: compute_log_probabilities(model, env, log), tmp_path
    )


@pytest.mark.parametrize(PARAMETERS, STOCHASTIC_MODELS + GREEDY_MODELS, ids=describe)
def test_the_greedy_actions_are_the_models(algorithm, observation_space, action_space, wrappers, options):
    model, env = build_model(algorithm, observation_space, action_space, wrappers, options)
    log = assert_actions_match(env, ope.Deterministic(model), lambda log: predict_actions(model, env, log))
    if not log.continuous:
        result = ope.evaluate(log, ope.Deterministic(model), q="none", estimators=["sis"])
        assert result["sis"].value == pytest.approx(log.reward.sum() / log.n_episodes)


@pytest.mark.parametrize(
    PARAMETERS,
    [
        (RecurrentPPO, VECTOR, CHOICE, [], None),
        (RecurrentPPO, VECTOR, TORQUE, [], None),
        (MaskablePPO, VECTOR, PARTS, [], None),
        (PPO, SENSORS, CHOICE, [normalize, stack], None),
    ],
    ids=describe,
)
def test_the_default_estimate_covers_the_ground_truth(
    algorithm, observation_space, action_space, wrappers, options, tmp_path
):
    model, env = build_model(algorithm, observation_space, action_space, wrappers, options)
    behavior = model if action_space is TORQUE else agents.Mixture(model, 0.7)
    log = save_and_read(agents.collect(env, behavior, episodes=150), tmp_path)
    estimate, truth = ope.evaluate(log, model)["auto"], agents.monte_carlo_value(env, model, episodes=400)
    assert estimate.value == pytest.approx(truth.value, abs=4 * np.hypot(estimate.stderr, truth.stderr))


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_gsde_acts_as_with_a_new_exploration_matrix_at_every_step(algorithm):
    model, env = build_model(algorithm, spaces.Box(1, 1.00001, (4,)), TORQUE, options=SDE)
    actor, expected = getattr(model.policy, "actor", model.policy), []
    for _ in range(600):
        actor.reset_noise()
        expected.append(model.predict(np.ones(4))[0])
    actions = agents.collect(env, model, episodes=300).action
    assert ks_2samp(actions.clip(TORQUE.low, TORQUE.high), expected).pvalue.min() > 0.001
    assert abs(np.corrcoef(actions[::2, 0], actions[1::2, 0])[0, 1]) < 0.15


def test_a_model_with_hindsight_experience_replay():
    goals = spaces.Dict(observation=VECTOR, achieved_goal=UNEVEN, desired_goal=UNEVEN)
    model, env = build_model(sb3.TD3, goals, TORQUE, options={"replay_buffer_class": sb3.HerReplayBuffer})
    assert_actions_match(env, model, lambda log: predict_actions(model, env, log))


@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3_contrib.QRDQN, PPO])
def test_a_greedy_model_takes_its_best_allowed_action(algorithm):
    model, _ = build_model(algorithm, VECTOR, spaces.Discrete(4))
    env = MaskedActions(VECTOR, spaces.Discrete(4))
    log = agents.collect(env, ope.Deterministic(model), episodes=20, use_action_mask=True)
    unmasked, rows = model.predict(log.observation, deterministic=True)[0], np.arange(len(log))
    assert log.action_mask[rows, log.action].all()
    assert np.array_equal(log.action == unmasked, log.action_mask[rows, unmasked])
    assert (log.action != unmasked).any()


def test_a_maskable_model_is_rejected_on_a_log_without_masks():
    model, env = build_model(MaskablePPO, VECTOR, CHOICE)
    log = agents.collect(env, lambda observations: np.full((len(observations), 3), 1 / 3), episodes=2)
    with pytest.raises(ope.InputError, match="mask"):
        ope.evaluate(log, model)


@pytest.mark.parametrize(
    ("space", "frame_count", "is_detected"),
    [(UNEVEN, 3, True), (FRAME, 4, True), (IMAGE, 2, True), (VECTOR, 3, False), (FRAME, 3, False)],
    ids=describe,
)
def test_the_frame_stack_of_a_model_that_was_loaded_without_env(space, frame_count, is_detected, tmp_path):
    model, env = build_model(PPO, space, CHOICE, [lambda vector: VecFrameStack(vector, frame_count)])
    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    if not is_detected:
        with pytest.raises(ope.InputError, match=rf"env=VecFrameStack\(env, {frame_count}\)"):
            agents.collect(env, loaded, episodes=2)
        loaded = PPO.load(tmp_path / "model", env=VecFrameStack(DummyVecEnv([lambda: env]), frame_count))
    log = agents.collect(env, loaded, episodes=4)
    assert get_log_probabilities(log) == pytest.approx(compute_log_probabilities(model, env, log), abs=1e-4)


def test_a_flattened_gymnasium_stack_is_not_taken_for_a_vector_stack(tmp_path):
    env = RandomObservations(UNEVEN, CHOICE)
    model = PPO("MlpPolicy", gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 3)))
    model.save(tmp_path / "model")
    for policy in (model, PPO.load(tmp_path / "model")):
        with pytest.raises(ope.InputError, match="wrappers that it was trained with"):
            agents.collect(env, policy, episodes=2)


def make_minigrid():
    return ImgObsWrapper(gym.make("MiniGrid-Empty-Random-5x5-v0", max_steps=6))


@pytest.mark.parametrize(
    "make_env",
    [
        make_minigrid,
        lambda: gym.wrappers.FlattenObservation(make_minigrid()),
        lambda: gym.wrappers.FrameStackObservation(make_minigrid(), 2),
        lambda: gym.wrappers.FrameStackObservation(RandomObservations(VECTOR, CHOICE), 3),
        lambda: gym.wrappers.FrameStackObservation(RandomObservations(SENSORS, CHOICE), 2),
    ],
    ids=["image", "flattened", "stacked images", "stacked vectors", "stacked Dict"],
)
def test_a_model_on_the_wrapped_environment_that_it_was_trained_on(make_env, tmp_path):
    env = make_env()
    name = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = PPO(name, make_env(), n_steps=64, n_epochs=1, policy_kwargs={"net_arch": [16]}, seed=0).learn(64)
    perturb_weights(model.policy)
    log = save_and_read(agents.collect(env, model, episodes=6), tmp_path)
    inputs = model.policy.obs_to_tensor(log.observation)[0]
    expected = model.policy.evaluate_actions(inputs, torch.tensor(log.action))[1].detach().numpy()
    assert get_log_probabilities(log) == pytest.approx(expected, abs=1e-4)
    result = ope.evaluate(log, model, q="none", estimators=["sis"])
    assert result["sis"].value == pytest.approx(log.reward.sum() / 6, abs=1e-4)


def test_missing_observation_keys_are_named():
    model, _ = build_model(PPO, SENSORS, CHOICE)
    with pytest.raises(ope.InputError, match=r"\['camera', 'position'\], but these have an array"):
        agents.collect(RandomObservations(VECTOR, CHOICE), model, episodes=2)


@pytest.mark.parametrize("algorithm", [SAC, RecurrentPPO])
def test_noise_on_a_model_that_stacks_frames(algorithm):
    model, env = build_model(algorithm, VECTOR, TORQUE, [stack])
    log = agents.collect(env, agents.Noisy(model, 0.1), episodes=8)
    expected = norm.logpdf(log.action, predict_actions(model, env, log), 0.1).sum(axis=1)
    assert log.behavior_log_prob == pytest.approx(expected, abs=1e-2)
    result = ope.evaluate(log, agents.Noisy(model, 0.1), q="none", estimators=["sis"])
    assert result["sis"].value == pytest.approx(log.reward.sum() / 8, rel=1e-3)
