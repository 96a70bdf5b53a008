"""Gated residual networks, trained by JAX and Optax. Importing this module loads both.

The forward pass takes JAX or NumPy arrays. Training is compiled for batches of one shape. Prediction runs in
NumPy, where a new batch size costs no compilation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ope._base.progress import track_progress

BATCH_SIZE = 256

type Parameters = list[tuple[Any, Any]]  # The weights and biases of each layer.

_CHUNK_UPDATES = 8
_BLOCK_ROWS = 1024  # Predictions for this many rows stay in the CPU's cache.
_MAX_EXPONENT = 30
_INPUT_PADDING, _OUTPUT_PADDING = 16, 4  # Networks of similar shapes then share one compilation.
_PEAK_LEARNING_RATE, _WARMUP_FRACTION = 0.015, 0.03
_STUDENT_DEGREES, _SCALE_LOSS_WEIGHT = 8, 0.05
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1e-2), optax.adamw(1.0, b2=0.99, weight_decay=0.01))


def initialize_parameters(
    rng: np.random.Generator, input_count: int, width: int, depth: int, output_count: int
) -> Parameters:
    """Draw the float32 parameters of `depth` hidden layers and an output layer, which starts near 0."""
    shapes = [(input_count, width), *[(width, width)] * (2 * depth - 2), (width, output_count)]
    gains = [1.0, *[0.5] * (2 * depth - 2), 0.1]
    return [
        (rng.standard_normal(shape, np.float32) * (gain / shape[0] ** 0.5), np.zeros(shape[1], np.float32))
        for shape, gain in zip(shapes, gains, strict=True)
    ]


def compute_hidden_units(parameters: Parameters, inputs: Any) -> Any:
    """Compute the last hidden layer: a SiLU layer, to which each later layer adds gated linear units."""
    units = inputs @ parameters[0][0] + parameters[0][1]
    units = _apply_gate(units, units * 0.5)
    for value, gate in zip(parameters[1:-1:2], parameters[2:-1:2], strict=True):
        units = units + _apply_gate(units @ value[0] + value[1], units @ gate[0] + gate[1])
    return units


def apply_network(parameters: Parameters, inputs: Any) -> Any:
    """Compute the outputs, of shape (row_count, output_count)."""
    return compute_hidden_units(parameters, inputs) @ parameters[-1][0] + parameters[-1][1]


def _apply_gate(values: Any, gate: Any) -> Any:
    """Multiply by the sigmoid of twice `gate`."""
    library = gate.__array_namespace__()
    return values / (1 + library.exp(library.minimum(-2 * gate, _MAX_EXPONENT)))


@partial(jax.jit, static_argnums=(0, 1))
def run_updates(
    loss: Callable[[Any, Any], Any],
    optimizer: Any,
    parameters: Any,
    optimizer_state: Any,
    batches: Any,
    step_size: float = 1.0,
) -> tuple[Any, Any]:
    """Take one step for each batch. It is compiled once for each `loss`, `optimizer` and set of shapes.

    Args:
        loss: Maps the parameters and one batch to a scalar.
        optimizer: An Optax gradient transformation.
        parameters: A tree of arrays.
        optimizer_state: The state of `optimizer`.
        batches: A tree of arrays whose first axis indexes the batches.
        step_size: A factor on the optimizer's updates.

    Returns:
        The new parameters and optimizer state.
    """

    def run_update(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
        current, state = carry
        updates, state = optimizer.update(jax.grad(loss)(current, batch), state, current)
        return (optax.apply_updates(current, optax.tree.scale(step_size, updates)), state), None

    return jax.lax.scan(run_update, (parameters, optimizer_state), batches)[0]


class Network:
    """A network that predicts the mean and the error scale of each output. Both sides should be standardized.

    With `is_weighted`, each squared error is divided by its predicted scale, so that a few hard rows, such
    as collisions, do not dominate. The weights depend on the inputs alone, so the optimum is still the mean.
    """

    def __init__(
        self,
        input_count: int,
        output_count: int,
        rng: np.random.Generator,
        width: int = 32,
        depth: int = 3,
        is_weighted: bool = False,
    ) -> None:
        self._input_count, self._output_count, self._rng = input_count, output_count, rng
        padded_count = output_count + -output_count % _OUTPUT_PADDING
        self._mask = np.tile(np.arange(padded_count) < output_count, (_CHUNK_UPDATES, 1)).astype(np.float32)
        self._exponent = np.full(_CHUNK_UPDATES, is_weighted, np.float32)
        first, *others = initialize_parameters(rng, input_count, width, depth, 2 * padded_count)
        parameters = [(np.pad(first[0], ((0, -input_count % _INPUT_PADDING), (0, 0))), first[1]), *others]
        shapes = jax.eval_shape(_OPTIMIZER.init, parameters)  # Its zeros would be compiled one by one.
        self._state = parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        self._parameters: Parameters = []

    def train_rows(self, inputs: np.ndarray, outputs: np.ndarray, rows: np.ndarray, rate: float) -> None:
        """Run `_CHUNK_UPDATES` updates on `rows`, repeated or cut to fit, at `rate` times the peak rate."""
        rows = np.resize(rows, (_CHUNK_UPDATES, BATCH_SIZE))
        padded_inputs = np.zeros((*rows.shape, len(self._state[0][0][0])), np.float32)
        padded_outputs = np.zeros((*rows.shape, self._mask.shape[1]), np.float32)
        padded_inputs[..., : self._input_count] = inputs[rows]
        padded_outputs[..., : self._output_count] = outputs[rows].reshape(*rows.shape, -1)
        batches = padded_inputs, padded_outputs, self._mask, self._exponent
        step_size = np.float32(rate * _PEAK_LEARNING_RATE)
        with jax.default_device("cpu"):  # An accelerator would round differently, and gain little here.
            self._state = jax.device_get(
                run_updates(_compute_loss, _OPTIMIZER, *self._state, batches, step_size)
            )
        (weights, biases), *others = self._state[0]
        self._parameters = [(weights[: self._input_count], biases), *others]

    def fit(self, inputs: np.ndarray, outputs: np.ndarray, update_count: int) -> Network:
        """Train on shuffled epochs, with a learning rate that warms up and then decays linearly."""
        chunk_count = max(update_count // _CHUNK_UPDATES, 1)
        epoch_count = -(-chunk_count * _CHUNK_UPDATES * BATCH_SIZE // len(inputs))
        rows = self._rng.permuted(np.tile(np.arange(len(inputs)), (epoch_count, 1)), axis=1)
        chunks = np.resize(rows, (chunk_count, _CHUNK_UPDATES * BATCH_SIZE))
        for index in track_progress(range(chunk_count), "training a network"):
            rate = min((index + 1) / chunk_count / _WARMUP_FRACTION, 1 - index / chunk_count)
            self.train_rows(inputs, outputs, chunks[index], rate)
        return self

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Predict the means, of shape (row_count, output_count)."""
        return self._map_blocks(apply_network, inputs)[:, : self._output_count]

    def predict_log_scale(self, inputs: np.ndarray) -> np.ndarray:
        """Predict the logarithm of each error's scale."""
        return _split_outputs(self._map_blocks(apply_network, inputs))[1][:, : self._output_count]

    def compute_features(self, inputs: np.ndarray) -> np.ndarray:
        """Concatenate a constant, the inputs and the last hidden layer."""
        units = self._map_blocks(compute_hidden_units, inputs)
        return np.hstack((np.ones((len(inputs), 1), dtype=np.float32), inputs, units))

    def _map_blocks(self, function: Callable[[Parameters, Any], Any], inputs: np.ndarray) -> np.ndarray:
        starts = range(0, max(len(inputs), 1), _BLOCK_ROWS)
        return np.concatenate([function(self._parameters, inputs[i : i + _BLOCK_ROWS]) for i in starts])


def _split_outputs(outputs: Any) -> tuple[Any, Any]:
    """Return the means, and the log scales, which lie between -6 and 2."""
    count = outputs.shape[1] // 2
    return outputs[:, :count], 4 * outputs.__array_namespace__().tanh(outputs[:, count:] / 2) - 2


def _compute_loss(parameters: Parameters, batch: Any) -> Any:
    """Add the weighted squared error of the means and the Student's t loss of the scales."""
    inputs, outputs, mask, exponent = batch
    mean, log_scale = _split_outputs(apply_network(parameters, inputs))
    squared_error = jnp.square(mean - outputs)
    standardized = jax.lax.stop_gradient(squared_error) * jnp.exp(-2 * log_scale)
    scale_loss = log_scale + (_STUDENT_DEGREES + 1) / 2 * jnp.log1p(standardized / _STUDENT_DEGREES)
    mean_loss = squared_error * jax.lax.stop_gradient(jnp.exp(-exponent * log_scale))
    return jnp.mean(mask * (mean_loss + exponent * _SCALE_LOSS_WEIGHT * scale_loss))
