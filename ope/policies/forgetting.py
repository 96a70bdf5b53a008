"""Test whether a recurrent target forgets the distant past, as a stationary model of few episodes needs."""

from dataclasses import replace
from typing import Any

import numpy as np

from ope.data.episodes import Episodes
from ope.data.trajectories import Trajectories
from ope.policies.targets import LoggedTarget, Target, read_target

_RESTART_COUNT, _MIN_RESTART_STEPS = 50, 100
_FORGETTING_TOLERANCE = 0.01  # Of the range of a component of the state.


def read_continuing_target(log: Trajectories, target: Any) -> LoggedTarget:
    """Read `target`. On few episodes, also test whether a recurrent one forgets the distant past.

    If it does, restarting it within an episode soon leads to the state that it had without the restart.
    """
    converted_log, converted = read_target(log, target)
    if converted.context is None or isinstance(target, Target) or log.n_episodes >= _RESTART_COUNT:
        return converted_log, converted
    length = max(len(log) // _RESTART_COUNT, _MIN_RESTART_STEPS)
    starts = np.flatnonzero(log.episodes.step % length == 0)
    blocks = Episodes(np.diff(starts, append=len(log)))
    restarted = np.asarray(read_target(log.with_fields(episodes=blocks), target)[1].context)
    rows = log.get_rows(blocks.last[blocks.lengths == length])
    difference = np.abs(restarted[rows] - converted.context[rows])
    differs = (difference > _FORGETTING_TOLERANCE * np.ptp(converted.context, axis=0) + 1e-6).any(axis=1)
    return converted_log, replace(converted, retains_history=bool(differs.any()))
