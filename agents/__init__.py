"""Policies, Q-learning, and the collection of trajectories from Gymnasium environments."""

import pkgutil

# Keep a user's agents/ namespace package (a directory without __init__.py) importable beside this one.
__path__ = pkgutil.extend_path(__path__, __name__)

from agents.learning import q_learning
from agents.policies import Mixture, Noisy, TabularPolicy
from agents.rollout import collect, monte_carlo_value
from agents.saving import load_policy, save_policy
from agents.spaces import flatten_observations

__all__ = [
    "Mixture",
    "Noisy",
    "TabularPolicy",
    "collect",
    "flatten_observations",
    "load_policy",
    "monte_carlo_value",
    "q_learning",
    "save_policy",
]
