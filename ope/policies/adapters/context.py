"""What an adapter knows about the environment or the log on which a policy is used."""

from typing import Any, NamedTuple


class PolicyContext(NamedTuple):
    """The spaces in which a policy acts, as far as they are known.

    A model does not record them all. Only the observations show whether its frames still have to be stacked,
    and only the action space shows whether a network's output holds actions or Q-values.
    """

    observations: Any = None  # A batch of at least one row, in the form that a policy receives.
    is_continuous: bool = False
    action_sizes: tuple[int, ...] | None = None  # The number of values of each part of a discrete action.
