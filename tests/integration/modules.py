"""Small networks with the calling conventions of CleanRL's agents."""

import torch
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Normal


def build_network(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 16), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, output_size))


class ActorCritic(nn.Module):
    def __init__(self, output_size=3, input_size=4):
        super().__init__()
        self.actor, self.critic = build_network(input_size, output_size), build_network(input_size, 1)

    def encode(self, x):
        return x

    def build_distribution(self, output):
        return Categorical(logits=output)

    def get_action_and_value(self, x, action=None):
        features = self.encode(x)
        distribution = self.build_distribution(self.actor(features))
        action = distribution.sample() if action is None else action
        log_probability = distribution.log_prob(action).reshape(len(features), -1).sum(1)
        return action, log_probability, distribution.entropy(), self.critic(features)


class PixelAgent(ActorCritic):
    def __init__(self):
        super().__init__(input_size=50)
        self.convolution = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten())

    def encode(self, x):
        return self.convolution(x.permute(0, 3, 1, 2) / 255.0)


class EmbeddingAgent(ActorCritic):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 4)

    def encode(self, x):
        return self.embedding(x)


class DictAgent(ActorCritic):
    def encode(self, x):
        return x["position"] * (1 + x["gear"][:, None])


class BernoulliAgent(ActorCritic):
    def build_distribution(self, output):
        return Bernoulli(logits=output)


class GaussianAgent(ActorCritic):
    def __init__(self):
        super().__init__(2)
        self.actor_logstd = nn.Parameter(torch.tensor([[-0.5, 0.2]]))

    def build_distribution(self, output):
        return Normal(output, self.actor_logstd.expand_as(output).exp())


class BetaAgent(ActorCritic):
    def __init__(self):
        super().__init__(4)

    def build_distribution(self, output):
        return Beta(*(1 + nn.functional.softplus(output)).chunk(2, dim=1))


class MultiDiscreteAgent(ActorCritic):
    def __init__(self, sizes):
        super().__init__(sum(sizes))
        self.sizes = sizes

    def evaluate_parts(self, x, parts, action):
        action = torch.stack([part.sample() for part in parts]) if action is None else action.T
        log_probability = sum(part.log_prob(value) for part, value in zip(parts, action, strict=True))
        return action.T, log_probability, sum(part.entropy() for part in parts), self.critic(x)

    def get_action_and_value(self, x, action=None):
        parts = [Categorical(logits=logits) for logits in self.actor(x).split(self.sizes, dim=1)]
        return self.evaluate_parts(x, parts, action)


class MaskedCategorical(Categorical):
    def __init__(self, logits, masks):
        super().__init__(logits=logits.masked_fill(~masks.type(torch.BoolTensor), -1e8))


class MaskedAgent(MultiDiscreteAgent):
    def get_action_and_value(self, x, action_mask, action=None):
        pairs = zip(self.actor(x).split(self.sizes, dim=1), action_mask.split(self.sizes, dim=1), strict=True)
        action = None if action is None else action.reshape(len(x), -1)
        return self.evaluate_parts(x, [MaskedCategorical(*pair) for pair in pairs], action)


class LstmAgent(nn.Module):
    """Takes rows in time-major order, and resets its state where `done` is 1."""

    def __init__(self, head):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 4, num_layers=2), head

    def get_action_and_value(self, x, lstm_state, done, action=None):
        batch_size, outputs = lstm_state[0].shape[1], []
        for inputs, is_done in zip(x.view(-1, 1, batch_size, 4), done.view(-1, batch_size, 1), strict=True):
            output, lstm_state = self.lstm(inputs, tuple((1 - is_done) * part for part in lstm_state))
            outputs.append(5 * output[0])
        return *self.head.get_action_and_value(torch.cat(outputs), action), lstm_state


class SquashedActor(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.network = build_network(4, 4)
        self.register_buffer("action_scale", torch.tensor((space.high - space.low) / 2))
        self.register_buffer("action_bias", torch.tensor((space.high + space.low) / 2))

    def forward(self, x):
        mean, log_std = self.network(x).chunk(2, dim=1)
        return mean, log_std.tanh() - 1

    def squash(self, values):
        return values.tanh() * self.action_scale + self.action_bias

    def get_action(self, x):
        mean, log_std = self(x)
        normal = Normal(mean, log_std.exp())
        draw = normal.rsample()
        log_probability = normal.log_prob(draw) - (self.action_scale * (1 - draw.tanh() ** 2) + 1e-6).log()
        return self.squash(draw), log_probability.sum(1, keepdim=True), self.squash(mean)


class DeterministicActor(SquashedActor):
    get_action = property()  # Raises AttributeError, as if the method did not exist.

    def forward(self, x):
        return self.squash(self.network(x)[:, :2])


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = build_network(4, 3)

    def forward(self, x):
        return self.network(x)


class DiscreteSoftActor(QNetwork):
    def get_action(self, x):
        distribution = Categorical(logits=self(x))
        return distribution.sample(), distribution.logits, distribution.probs


class CategoricalQNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = build_network(4, 3 * 5)
        self.register_buffer("atoms", torch.linspace(-1, 1, 5))

    def get_action(self, x, action=None):
        masses = self.network(x).view(len(x), 3, 5).softmax(2)
        action = (masses @ self.atoms).argmax(1) if action is None else action
        return action, masses[torch.arange(len(x)), action]
