"""Trains a policy with Stable-Baselines3: `training_worker.py ENV_ID ALGORITHM STEP_COUNT OUTPUT_DIRECTORY`.

It runs in the peer's environment, and writes ten evenly spaced checkpoints, `1.npz` to `10.npz`, in the
format of `controllers.load_actor`.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

_CHECKPOINT_COUNT = 10


def squash_actions(env: gym.Env) -> gym.Env:
    """Apply tanh in the environment, so that PPO's greedy action is tanh(mean), like SAC's."""
    return gym.wrappers.TransformAction(env, np.tanh, gym.spaces.Box(-10, 10, env.action_space.shape))


def create_model(env_id: str, algorithm: str) -> PPO | SAC:
    options = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU}
    if algorithm == "sac":
        return SAC("MlpPolicy", env_id, learning_rate=1e-3, policy_kwargs=options, seed=0)
    env = VecNormalize(make_vec_env(env_id, 16, seed=0, wrapper_class=squash_actions), clip_obs=np.inf)
    options["log_std_init"] = -1
    return PPO("MlpPolicy", env, n_steps=256, batch_size=256, policy_kwargs=options, seed=0)


def export_actor(model: PPO | SAC) -> dict[str, np.ndarray]:
    """Return the layers of the mean action, with any observation normalization folded into the first."""
    if isinstance(model, SAC):
        layers = *model.actor.latent_pi[::2], model.actor.mu
    else:
        layers = *model.policy.mlp_extractor.policy_net[::2], model.policy.action_net
    weights = {
        f"{name}_{kind}": tensor.numpy()
        for name, layer in zip(("hidden1", "hidden2", "mean"), layers, strict=True)
        for kind, tensor in layer.state_dict().items()
    }
    if normalizer := model.get_vec_normalize_env():
        slopes = weights["hidden1_weight"] / np.sqrt(normalizer.obs_rms.var + normalizer.epsilon)
        intercepts = weights["hidden1_bias"] - slopes @ normalizer.obs_rms.mean
        weights |= {"hidden1_weight": slopes, "hidden1_bias": intercepts}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def main(env_id: str, algorithm: str, step_count: str, output_directory: str) -> None:
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = create_model(env_id, algorithm)
    for checkpoint in range(1, _CHECKPOINT_COUNT + 1):
        model.learn(int(step_count) // _CHECKPOINT_COUNT, reset_num_timesteps=False)
        np.savez(Path(output_directory) / f"{checkpoint}.npz", **export_actor(model))
        mean_return = np.mean([episode["r"] for episode in model.ep_info_buffer])
        print(f"{env_id}: {model.num_timesteps:,} steps, mean return {mean_return:.0f}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
