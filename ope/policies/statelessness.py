"""Reject a policy whose output depends on its earlier calls or on the other rows of a batch."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ope._base.batches import call_in_batches
from ope._base.errors import InputError

SAMPLE_ROWS = 256

_FIRST_ROWS = 32  # Always in the sample, since only they were computed from the initial state.
_TOLERANCE = 1e-3  # Single-precision networks round differently in batches of different sizes.
_MAX_CHANGED_FRACTION = 0.01  # That rounding may also flip an argmax between two nearly tied actions.
_DRAW_CHECK_CALLS = 10
_REMEDY = (
    "a policy must be a function of its arguments alone, so add its state to the observation, or return it "
    "from the step of an ope.RecurrentPolicy, or for a target pass its outputs on the logged rows as an array"
)


def check_stateless(
    field: str, function: Callable[..., Any], outputs: Any, *inputs: np.ndarray, is_same_call: bool = False
) -> None:
    """Call `function` again on a shuffled sample of rows, and compare with its earlier outputs.

    Args:
        field: The name of the policy, for the error message.
        function: A function from batches of `inputs` to one output for each row.
        outputs: What it returned for those rows before.
        *inputs: Its arguments, such as observations of shape (row_count, ...).
        is_same_call: Whether `outputs` came from `call_in_batches(function, *inputs)`. Repeating that call
            then distinguishes rounding in a few rows from a state that stopped changing early.

    Raises:
        InputError: If the outputs differ, or a further call fails.
    """
    row_count, rng = len(inputs[0]), np.random.default_rng(0)
    rows = np.arange(min(row_count, SAMPLE_ROWS))
    if row_count > SAMPLE_ROWS:
        rows[_FIRST_ROWS:] = rng.integers(_FIRST_ROWS, row_count, SAMPLE_ROWS - _FIRST_ROWS)
    # One draw for a whole batch seldom changes the output. Another thread draws in only some calls.
    for _ in range(_DRAW_CHECK_CALLS):
        random_state = serialize_random_state()
        changed = _count_changes(field, function, outputs, inputs, rng.permutation(rows))
        if serialize_random_state() == random_state:
            break
    else:
        problem = "draws from the global generator of random or numpy.random, as epsilon-greedy code does"
        raise InputError(f"{problem}; return probabilities, or use agents.Mixture or agents.Noisy", field)
    is_rounding = changed <= _MAX_CHANGED_FRACTION * len(rows)
    if changed and is_rounding and is_same_call:
        is_rounding = not _count_changes(field, function, outputs, inputs, np.arange(row_count))
    if not is_rounding:
        problem = f"changed its output for {changed} of {len(rows)} observations on a second call"
        cause = "so it keeps state, draws random numbers or normalizes by batch"
        raise InputError(f"{problem}, {cause}; {_REMEDY}", field)


def serialize_random_state(generators: Sequence[Any] = ()) -> bytes:
    """Serialize the state of `generators`, and of Python's and NumPy's global generators."""
    return pickle.dumps((generators, random.getstate(), np.random.get_state()))  # noqa: NPY002


def _count_changes(
    field: str, function: Callable[..., Any], outputs: Any, inputs: Sequence[np.ndarray], rows: np.ndarray
) -> int:
    expected = np.asarray(outputs)[rows].reshape(len(rows), -1)
    try:
        actual = call_in_batches(function, *(array[rows] for array in inputs)).reshape(expected.shape)
    except Exception as error:  # State that has the size of the earlier batch can raise anything.
        problem = f"failed on a second batch, of {len(rows)} rows ({type(error).__name__}: {error})"
        raise InputError(f"{problem}; {_REMEDY}", field) from error
    if expected.dtype.kind == "f" and actual.dtype.kind in "biuf":
        scale = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        is_equal = np.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True)
    else:
        is_equal = actual == expected
    return int(np.count_nonzero(~is_equal.all(axis=1)))
