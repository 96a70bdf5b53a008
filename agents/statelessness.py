"""Check during a rollout that a policy depends only on its arguments."""

from typing import Any

import numpy as np

from agents.actors import Actor, History
from ope.internal import SAMPLE_ROWS, check_stateless


class StepSample:
    """A few rows of each of the first steps of a rollout, with the outputs of `actor` on them."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._steps: list[list[Any]] = []

    def add_step(self, observations: Any, mask: Any, history: Any, actions: Any, likelihoods: Any) -> bool:
        """Record the arguments and the results of `sample_actions`. Return whether the sample is full."""
        columns = [observations, mask, actions, likelihoods]
        columns += history.list_arrays() if history else []
        stride = 1 + len(actions) // 4
        self._steps.append([None if column is None else column[::stride].copy() for column in columns])
        return len(self._steps) == SAMPLE_ROWS

    def check_policy(self) -> None:
        """Raise InputError unless the policy reproduces its outputs, in one batch and in another order."""
        columns: Any = (
            None if parts[0] is None else np.concatenate(parts) for parts in zip(*self._steps, strict=True)
        )
        observations, mask, actions, likelihoods, *history = columns
        actor = self._actor

        def compute_outputs(rows: np.ndarray) -> np.ndarray:
            selected = History.from_arrays(array[rows] for array in history) if history else None
            inputs = observations[rows], None if mask is None else mask[rows], selected
            return actor.summarize_distribution(actor.compute_distribution(*inputs)[0], actions[rows])

        if likelihoods.size or actor.is_deterministic:
            expected = likelihoods if likelihoods.size else actions
            check_stateless("policy", compute_outputs, expected, np.arange(len(actions)))
