"""Control over the warnings and the threads of a library while it fits a model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_INTERRUPTED = "Training interrupted by user"


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt where scikit-learn's networks would warn and return a half-trained model."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _INTERRUPTED, UserWarning)
        try:
            yield
        except UserWarning as warning:
            if str(warning).startswith(_INTERRUPTED):
                raise KeyboardInterrupt from None
            raise


@contextmanager
def suppress_fit_warnings() -> Iterator[None]:
    """Hide the warnings of a built-in model, whose settings users cannot change. Ctrl-C still interrupts.

    The quality of such a fit is measured on held-out rows, and reported in the estimate's status.
    """
    with warnings.catch_warnings(), propagate_interrupts():
        for category in (UserWarning, RuntimeWarning):
            warnings.filterwarnings("ignore", f"(?!{_INTERRUPTED})", category)
        yield


@contextmanager
def limit_threads() -> Iterator[None]:
    """Use one thread, and skip scikit-learn's validation. Small products stall on busy cores otherwise."""
    import sklearn
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        yield
