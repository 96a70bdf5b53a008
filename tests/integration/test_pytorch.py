"""Plain PyTorch modules as policies, against their own actions and log-probabilities."""

import copy
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import ks_2samp
from torch import distributions, nn

import agents
import ope
from tests.integration import modules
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
    get_step_masks,
    perturb_weights,
)

UNIT_BOX = spaces.Box(0, 1, (2,))
AGENTS = {
    "discrete": (modules.ActorCritic, VECTOR, CHOICE),
    "pixels": (modules.PixelAgent, IMAGE, CHOICE),
    "embedding": (modules.EmbeddingAgent, spaces.Discrete(2), CHOICE),
    "dict": (modules.DictAgent, spaces.Dict(position=VECTOR, gear=spaces.Discrete(2)), CHOICE),
    "binary": (modules.BernoulliAgent, VECTOR, SWITCHES),
    "gaussian": (modules.GaussianAgent, VECTOR, TORQUE),
    "beta": (modules.BetaAgent, VECTOR, UNIT_BOX),
    "parts": (lambda: modules.MultiDiscreteAgent([2, 3]), VECTOR, PARTS),
    "many parts": (lambda: modules.MultiDiscreteAgent([3] * 20), VECTOR, MANY_PARTS),
    "masked": (lambda: modules.MaskedAgent([3]), VECTOR, CHOICE),
    "masked parts": (lambda: modules.MaskedAgent([2, 3]), VECTOR, PARTS),
    "lstm": (lambda: modules.LstmAgent(modules.ActorCritic()), VECTOR, CHOICE),
    "lstm gaussian": (lambda: modules.LstmAgent(modules.GaussianAgent()), VECTOR, TORQUE),
}


def build_module(module_class, *arguments):
    torch.manual_seed(0)
    return perturb_weights(module_class(*arguments))


def scale_weights(module):
    module = copy.deepcopy(module)
    for weights in module.parameters():
        weights.data *= 0.9
    return module


def call_module(module, log, method="forward"):
    with torch.no_grad():
        return getattr(copy.deepcopy(module).eval(), method)(torch.tensor(log.observation))


def to_tensor(observation):
    if isinstance(observation, dict):
        return {key: torch.tensor(part) for key, part in observation.items()}
    return torch.tensor(observation)


@torch.no_grad()
def compute_log_probabilities(agent, env, log):
    arguments = [to_tensor(log.observation)]
    if isinstance(agent, modules.MaskedAgent):
        arguments.append(torch.tensor(get_step_masks(env, log)))
    if isinstance(agent, modules.LstmAgent):
        arguments += [(torch.zeros(2, 1, 4),) * 2, torch.tensor(log.step == 0).float()]
    actions = torch.tensor(get_actions(log)).float()
    return copy.deepcopy(agent).eval().get_action_and_value(*arguments, actions)[1].numpy()


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_has_its_own_log_probabilities(name, tmp_path):
    module_class, *env_spaces = AGENTS[name]
    agent = build_module(module_class)
    env = (MaskedActions if "masked" in name else RandomObservations)(*env_spaces)
    behavior, weights, random_state = (
        scale_weights(agent),
        copy.deepcopy(agent.state_dict()),
        torch.get_rng_state(),
    )
    assert_distribution_matches(
        env, agent, behavior, lambda log: compute_log_probabilities(agent, env, log), tmp_path
    )
    assert all(module.training for module in agent.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(agent.state_dict(), weights)


@pytest.mark.parametrize("name", AGENTS)
def test_a_greedy_agent_takes_its_most_probable_action(name):
    module_class, *env_spaces = AGENTS[name]
    agent = build_module(module_class)
    env = (MaskedActions if "masked" in name else RandomObservations)(*env_spaces)
    greedy, sampled = (
        agents.collect(env, policy, episodes=10) for policy in (ope.Deterministic(agent), agent)
    )
    np.testing.assert_equal(greedy.observation, sampled.observation)
    gaps = compute_log_probabilities(agent, env, greedy) - compute_log_probabilities(agent, env, sampled)
    assert gaps.min() > -1e-5 and gaps.max() > 0.1


def test_a_squashed_actor(tmp_path):
    actor, env = build_module(modules.SquashedActor, TORQUE), RandomObservations(VECTOR, TORQUE)

    def build_distribution(x):
        mean, log_std = actor(x)
        transforms = [
            distributions.TanhTransform(),
            distributions.AffineTransform(actor.action_bias, actor.action_scale),
        ]
        return distributions.TransformedDistribution(distributions.Normal(mean, log_std.exp()), transforms)

    def compute_expected(log):
        return (
            build_distribution(torch.tensor(log.observation))
            .log_prob(torch.tensor(log.action))
            .sum(1)
            .detach()
            .numpy()
        )

    actor.eval()
    for policy in (actor, actor.get_action, build_distribution):
        assert_distribution_matches(env, policy, scale_weights(actor), compute_expected, tmp_path)
        assert_actions_match(
            env, ope.Deterministic(policy), lambda log: call_module(actor, log, "get_action")[2]
        )
    log = agents.collect(env, actor, episodes=300)
    assert ks_2samp(log.action, call_module(actor, log, "get_action")[0]).pvalue.min() > 0.001


def test_each_way_to_give_a_categorical_distribution(tmp_path):
    actor, env = build_module(modules.DiscreteSoftActor).eval(), RandomObservations(VECTOR, CHOICE)

    def compute_expected(log):
        return call_module(actor, log, "get_action")[1].numpy()[np.arange(len(log)), log.action]

    policies = [
        actor,
        nn.Sequential(actor.network, nn.Softmax(1)),
        lambda x: actor(x).softmax(1),
        lambda x: actor(torch.as_tensor(x)).softmax(1),
        lambda x: distributions.Categorical(logits=actor(x)),
        lambda x: distributions.Categorical(logits=actor(torch.from_numpy(x))),
    ]
    for policy in policies:
        assert_distribution_matches(env, policy, scale_weights(actor), compute_expected, tmp_path)


def test_a_function_may_return_any_continuous_distribution(tmp_path):
    network, env = build_module(nn.Linear, 4, 2), RandomObservations(VECTOR, TORQUE)

    def build_distribution(x, scale=1.0):
        return distributions.MultivariateNormal(network(x), scale * torch.tensor([[1, 0.5], [0.5, 1]]))

    def compute_expected(log):
        return (
            build_distribution(torch.tensor(log.observation))
            .log_prob(torch.tensor(log.action).float())
            .detach()
            .numpy()
        )

    assert_distribution_matches(
        env, build_distribution, lambda x: build_distribution(x, 1.3), compute_expected, tmp_path
    )


def test_a_q_network_is_greedy_only_in_deterministic():
    network, env = build_module(modules.QNetwork), MaskedActions(VECTOR, CHOICE)
    with pytest.raises(
        ope.InputError, match=r"not probabilities.*Deterministic\(module\).*Categorical\(logits"
    ):
        agents.collect(env, network, episodes=2)
    assert_actions_match(env, ope.Deterministic(network), lambda log: call_module(network, log).argmax(1))
    assert_actions_match(
        env,
        ope.Deterministic(network),
        lambda log: np.where(log.action_mask, call_module(network, log), -np.inf).argmax(1),
        use_action_mask=True,
    )


@pytest.mark.parametrize("module_class", [modules.QNetwork, modules.CategoricalQNetwork])
def test_an_epsilon_greedy_value_network(module_class):
    network, env = build_module(module_class), RandomObservations(VECTOR, CHOICE)
    is_q_network = module_class is modules.QNetwork
    policy = ope.Deterministic(network) if is_q_network else network
    log = agents.collect(env, agents.Mixture(policy, 0.7), episodes=30)
    best = call_module(network, log).argmax(1) if is_q_network else call_module(network, log, "get_action")[0]
    is_greedy = log.action == best.numpy()
    assert log.behavior_prob == pytest.approx(np.where(is_greedy, 0.8, 0.1))
    weights = (is_greedy / 0.8).reshape(-1, EPISODE_LENGTH).cumprod(axis=1).ravel()
    result = ope.evaluate(log, policy, estimators=["sis", "dr"])
    assert result["sis"].value == pytest.approx(weights @ log.reward / 30)


def test_a_deterministic_actor():
    actor, env = build_module(modules.DeterministicActor, TORQUE), RandomObservations(VECTOR, TORQUE)
    with pytest.raises(ope.InputError, match=r"ope.Deterministic\(module\)"):
        agents.collect(env, actor, episodes=2)
    assert_actions_match(env, ope.Deterministic(actor), lambda log: call_module(actor, log))
    log = agents.collect(env, agents.Noisy(actor, 0.3), episodes=60)
    assert (log.action - call_module(actor, log).numpy()).std() == pytest.approx(0.3, rel=0.1)
    truth = agents.monte_carlo_value(env, ope.Deterministic(actor), episodes=500).value
    assert ope.evaluate(log, ope.Deterministic(actor))["auto"].value == pytest.approx(truth, rel=0.15)


class AutoregressiveAgent(nn.Module):
    def get_action(self, x):
        first = distributions.Categorical(logits=x[:, :2]).sample()
        second = distributions.Categorical(logits=x[:, 1:] * first[:, None]).sample()
        return torch.stack((first, second), dim=1)


class ShiftedAgent(nn.Module):
    def get_action(self, x):
        return (distributions.Categorical(logits=x[:, :3]).sample() + 1) % 3


class MultinomialAgent(nn.Module):
    def get_action(self, x):
        return torch.multinomial(x[:, :3].softmax(1), 1)[:, 0]


class ClampedActor(nn.Module):
    def get_action(self, x):
        return distributions.Normal(x[:, :2], 1).sample().clamp(-1, 1)


class MeanAndDeviation(nn.Module):
    def forward(self, x):
        return x[:, :2], x[:, 2:]


class GoalAgent(nn.Module):
    def forward(self, x, goal):
        return (x + goal).softmax(1)


@pytest.mark.parametrize(
    ("policy", "action_space", "message"),
    [
        (AutoregressiveAgent(), PARTS, "depending on another"),
        (ShiftedAgent(), CHOICE, "other actions than those that it draws"),
        (MultinomialAgent(), CHOICE, "random numbers outside torch.distributions"),
        (ClampedActor(), TORQUE, "not its draw"),
        (ope.Deterministic(MeanAndDeviation()), TORQUE, "returned 2 values"),
        (ope.Deterministic(nn.Linear(4, 5)), PARTS, "actions in parts"),
        (ope.Deterministic(nn.Linear(4, 1)), CHOICE, r"expected one of shape"),
        (GoalAgent(), CHOICE, r"requires the arguments \['goal'\]"),
        (modules.GaussianAgent(), CHOICE, "Normal, but the actions are discrete"),
        (modules.ActorCritic(), TORQUE, "Categorical, but the actions are continuous"),
        (modules.ActorCritic(input_size=5), CHOICE, "failed on a batch of observations"),
    ],
)
def test_a_module_that_does_not_determine_a_policy_is_rejected(policy, action_space, message):
    initialize, random_state = distributions.Distribution.__init__, torch.get_rng_state()
    with pytest.raises(ope.InputError, match=message):
        agents.collect(RandomObservations(VECTOR, action_space), policy, episodes=2)
    assert distributions.Distribution.__init__ is initialize
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["discrete", "gaussian", "beta"])
def test_the_seed_determines_the_actions(name):
    module_class, *env_spaces = AGENTS[name]
    agent, actions = build_module(module_class), []
    for torch_seed, seed in [(1, 0), (2, 0), (1, 1)]:
        torch.manual_seed(torch_seed)
        actions.append(agents.collect(RandomObservations(*env_spaces), agent, episodes=5, seed=seed).action)
    assert np.array_equal(actions[0], actions[1]) and not np.array_equal(actions[0], actions[2])


def test_a_torchscript_module():
    network, env = build_module(modules.QNetwork), RandomObservations(VECTOR, CHOICE)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        scripted = torch.jit.script(network)
    assert_actions_match(env, ope.Deterministic(scripted), lambda log: call_module(network, log).argmax(1))
    assert scripted.training


def test_a_module_that_takes_arrays_is_still_called_on_them():
    class ArrayPolicy(nn.Linear):
        def forward(self, observations):
            return super().forward(torch.from_numpy(observations)).softmax(1).detach().numpy()

    policy = build_module(ArrayPolicy, 4, 3)
    log = agents.collect(RandomObservations(VECTOR, CHOICE), policy, episodes=3)
    assert np.asarray(log.behavior_distribution) == pytest.approx(policy(log.observation.copy()), abs=1e-6)


def test_functions_of_arrays_are_unchanged_when_pytorch_is_loaded():
    mixture = agents.Mixture(lambda states: np.eye(2)[np.asarray(states)], 0.5)
    assert mixture([0, 1]) == pytest.approx(np.array([[0.75, 0.25], [0.25, 0.75]]))
    with pytest.raises(ZeroDivisionError):
        agents.collect(RandomObservations(VECTOR, CHOICE), lambda observations: 1 / 0, episodes=2)
