"""The adapter against real d3rlpy models, and their `predict` and `sample_action`."""

import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
import torch
from d3rlpy import algos, preprocessing
from gymnasium import spaces
from scipy.stats import ks_2samp

import agents
import ope
from agents.actors import create_actor
from tests.integration.helpers import (
    CHOICE,
    EPISODE_LENGTH,
    VECTOR,
    RandomObservations,
    assert_actions_match,
    assert_distribution_matches,
    perturb_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BOUNDS = preprocessing.MinMaxActionScaler(np.array([-2.0]), np.array([2.0]))
SCALER = preprocessing.StandardObservationScaler(np.ones(4), np.full(4, 0.1))
ENCODER = d3rlpy.models.VectorEncoderFactory([32, 32], use_batch_norm=True, dropout_rate=0.5)


@pytest.mark.parametrize(
    ("config", "env_id"),
    [
        (algos.DQNConfig(), "CartPole-v1"),
        (algos.DiscreteBCConfig(), "CartPole-v1"),
        (algos.DiscreteSACConfig(observation_scaler=SCALER), "CartPole-v1"),
        (algos.DiscreteSACConfig(actor_encoder_factory=ENCODER), "CartPole-v1"),
        (algos.DiscreteRandomPolicyConfig(), "CartPole-v1"),
        (algos.CQLConfig(action_scaler=BOUNDS), "Pendulum-v1"),
        (algos.TD3PlusBCConfig(action_scaler=BOUNDS), "Pendulum-v1"),
        (algos.BCQConfig(n_action_samples=5), "Pendulum-v1"),
        (algos.RandomPolicyConfig(action_scaler=BOUNDS), "Pendulum-v1"),
        (algos.RandomPolicyConfig(distribution="normal", normal_std=0.3), "Pendulum-v1"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_actions_match_those_of_the_model(config, env_id):
    d3rlpy.seed(0)
    env, model = gym.make(env_id), config.create()
    model.build_with_env(env)
    forms = [(model, model.sample_action)]
    if model.impl is not None:
        forms.append((ope.Deterministic(model), model.predict))
    for policy, sample_expected in forms:
        if model.impl is not None:
            model.impl.modules.set_train()  # As `fit` leaves it.
        log = agents.collect(env, policy, episodes=5, horizon=10)
        repeated, actor = np.repeat(log.observation[:1], 2000, axis=0), create_actor(env.action_space, policy)
        actual = actor.to_env_actions(actor.sample_actions(repeated, np.random.default_rng(0))[0])
        assert ks_2samp(actual.ravel().round(4), sample_expected(repeated).ravel().round(4)).pvalue > 0.001


def test_channels_last_images_are_not_reshaped():
    model = algos.DQNConfig().create()
    model.create_impl((3, 40, 40), 2)
    log = ope.Trajectories(
        observation=np.zeros((2, 40, 40, 3)), action=[0, 1], reward=[0, 1], behavior_prob=[0.5] * 2
    )
    with pytest.raises(ope.InputError, match="shape"):
        ope.evaluate(log, model)


CONFIG_NAMES = sorted(name for name in dir(algos) if name.endswith("Config") and hasattr(algos, name[:-6]))
TRANSFORMERS = ["DecisionTransformerConfig", "DiscreteDecisionTransformerConfig", "TACRConfig"]
PIXELS, BYTES = (spaces.Box(0, 255, shape, np.uint8) for shape in [(1, 36, 36), (6,)])


class TupleEncoder(torch.nn.Linear):
    def forward(self, parts, *action):
        return super().forward(torch.cat([*parts, *action], dim=1))


class TupleEncoderFactory(d3rlpy.models.EncoderFactory):
    """d3rlpy has no default encoder for tuples."""

    def create(self, observation_shape):
        return self.create_with_action(observation_shape, 0)

    def create_with_action(self, observation_shape, action_size, discrete_action=False):
        return TupleEncoder(sum(size for (size,) in observation_shape) + action_size, 8)


def build_model(config, observation_shape):
    d3rlpy.seed(0)
    model = config.create()
    is_discrete = model.get_action_type().name == "DISCRETE"
    model.create_impl(observation_shape, 3 if is_discrete else 2)
    for module in vars(model.impl.modules).values():
        if isinstance(module, torch.nn.Module):
            perturb_weights(module)
    return model, CHOICE if is_discrete else spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    "name", [name for name in CONFIG_NAMES if name not in TRANSFORMERS and "Random" not in name]
)
def test_every_algorithm_acts_as_it_predicts(name):
    options = {"n_action_samples": 3} if name in ("BCQConfig", "BEARConfig", "CRRConfig") else {}
    model, action_space = build_model(getattr(algos, name)(**options), (4,))
    env = RandomObservations(VECTOR, action_space)
    assert len(agents.collect(env, model, episodes=2)) == 2 * EPISODE_LENGTH
    if not options:  # The others predict the best of several random actions.
        assert_actions_match(env, ope.Deterministic(model), lambda log: model.predict(log.observation))


@pytest.mark.parametrize("config_class", [algos.DiscreteSACConfig, algos.DQNConfig, algos.IQLConfig])
@pytest.mark.parametrize("kind", ["image", "tuple", "dict"])
def test_images_and_tuples_with_scalers(config_class, kind, tmp_path):
    scaler, shape, space = preprocessing.PixelObservationScaler(), PIXELS.shape, PIXELS
    options, standard_scaler = {}, preprocessing.StandardObservationScaler(np.ones(4), np.full(4, 2.0))
    if kind != "image":
        options = {name: TupleEncoderFactory() for name in vars(config_class()) if "encoder_factory" in name}
        scaler, shape = preprocessing.TupleObservationScaler([standard_scaler, scaler]), ((4,), (6,))
        space = spaces.Tuple((VECTOR, BYTES)) if kind == "tuple" else spaces.Dict(z=VECTOR, a=BYTES)
    model, action_space = build_model(config_class(observation_scaler=scaler, **options), shape)
    env = RandomObservations(space, action_space)

    def get_inputs(log):
        observation = log.observation
        if kind == "tuple":
            return [observation[:, :4], observation[:, 4:]]
        return observation if kind == "image" else [observation["z"], observation["a"]]

    log = agents.collect(env, ope.Deterministic(model), episodes=8)
    assert log.action == pytest.approx(model.predict(get_inputs(log)), abs=1e-4)
    if config_class is algos.DiscreteSACConfig:

        def compute_expected(log):
            inputs = scaler.transform(
                d3rlpy.torch_utility.convert_to_torch_recursively(get_inputs(log), "cpu")
            )
            return model.impl.policy(inputs).log_prob(torch.tensor(log.action)).detach().numpy()

        assert_distribution_matches(env, model, agents.Mixture(model, 0.5), compute_expected, tmp_path)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_decision_transformer_is_rejected(name):
    model, action_space = build_model(getattr(algos, name)(num_layers=1), (4,))
    for policy in (model, ope.Deterministic(model), model.as_stateful_wrapper(target_return=1)):
        with pytest.raises(ope.InputError, match="Decision Transformer"):
            agents.collect(RandomObservations(VECTOR, action_space), policy, episodes=2)
