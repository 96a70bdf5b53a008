"""Record the distributions that a network samples from, and substitute the values that it draws.

That reveals a policy's distribution whatever its attributes are called, and uses no random numbers.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ope.policies.adapters.arrays import get_torch

_PATCH_LOCK = threading.RLock()


class Draw(NamedTuple):
    distribution: Any
    value: Any


def get_mode(distribution: Any) -> Any:
    """Return the most probable value of `distribution`, or its mean if PyTorch does not compute the mode."""
    if isinstance(distribution, get_torch().distributions.Bernoulli):
        return distribution.probs.round()  # Its `mode` is NaN at a tie.
    try:
        return distribution.mode
    except NotImplementedError:
        return distribution.mean


@contextmanager
def intercept_draws(choose_value: Callable[[Any], Any]) -> Iterator[list[Draw]]:
    """Make each distribution that this thread creates in the block return `choose_value(distribution)`.

    Yields:
        The draws so far. A distribution that wraps another, such as `Independent`, draws from that one.
    """
    torch, thread = get_torch(), threading.get_ident()
    base_class, scalar_shape = torch.distributions.Distribution, torch.Size()
    draws: list[Draw] = []
    instances: list[Any] = []

    def draw_value(distribution: Any, sample_shape: Any = ()) -> Any:
        value = choose_value(distribution)
        draws.append(Draw(distribution, value))
        return value.expand(*sample_shape, *value.shape).clone() if sample_shape else value.clone()

    def initialize(
        self: Any, batch_shape: Any = scalar_shape, event_shape: Any = scalar_shape, validate_args: Any = None
    ) -> None:
        is_intercepted = threading.get_ident() == thread
        # The caller validates the output, in a fraction of the time that PyTorch takes.
        original(self, batch_shape, event_shape, False if is_intercepted else validate_args)
        if is_intercepted and not hasattr(self, "base_dist"):
            self.sample = self.rsample = partial(draw_value, self)
            instances.append(self)

    with _PATCH_LOCK:
        original, base_class.__init__ = base_class.__init__, initialize
        try:
            yield draws
        finally:
            base_class.__init__ = original
            for instance in instances:
                vars(instance).pop("sample", None)
                vars(instance).pop("rsample", None)
