"""An LSTM encoder of a node's code windows, and its self-supervised training.

It is written in NumPy because torch is 4.6 GB installed, and takes longer to import than this takes to fit. The
initial weights, batches and optimizer steps are those of PyTorch with seed 0, so a test compares the whole training.

Internal arrays have shape (windows, units, nodes), so that each gate is one contiguous block.
"""

import math
from dataclasses import dataclass

import numpy as np

from bundle.arrays import Floats, Integers
from site_adapter.concurrency import limit_library_threads
from site_adapter.progress import track_progress
from site_adapter.stats.adam import Adam

_GATE_COUNT = 4
_HIDDEN_SIZE = 32
_BATCH_SIZE = 256
_MAX_STEPS = 300
_MAX_EPOCHS = 40
_INITIAL_LEARNING_RATE = 0.02  # decays linearly to 0
_MANTISSA_BITS = 24  # of a float32


@dataclass(frozen=True)
class Activations:
    """The intermediate values of a forward pass, which the backward pass needs."""

    gates: Floats
    """Shape (windows, 4, units, nodes)."""
    cells: Floats
    tanh_cells: Floats
    states: Floats


@dataclass(frozen=True)
class LstmLayer:
    """One LSTM layer, with the gates in PyTorch's order: input, forget, cell, output.

        i, f, g, o = sigmoid, sigmoid, tanh, sigmoid of (input_weights x + state_weights h + bias)
        c' = f c + i g
        h' = o tanh(c')

    `input_weights` has shape (4 units, dimensions), `state_weights` (4 units, units) and `bias` (4 units,).
    """

    input_weights: Floats
    state_weights: Floats
    bias: Floats

    def forward(self, inputs: Floats, window_count: int) -> Activations:
        """Run on `inputs` of shape (windows, dimensions, nodes). A single window is repeated `window_count` times."""
        unit_count = self.state_weights.shape[1]
        node_count = inputs.shape[2]
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one vectorized tanh serves all four gates.
        gate_scales = np.repeat(np.array([0.5, 0.5, 1, 0.5], inputs.dtype), unit_count)[:, None]
        state_weights = gate_scales * self.state_weights
        gates = (gate_scales * self.input_weights) @ inputs
        gates += gate_scales * self.bias[:, None]
        if len(gates) < window_count:
            gates = np.repeat(gates, window_count, axis=0)
        cells, tanh_cells, states = np.empty((3, window_count, unit_count, node_count), inputs.dtype)
        for window, window_gates in enumerate(gates):
            if window:
                window_gates += state_weights @ states[window - 1]
            np.tanh(window_gates, out=window_gates)
            for sigmoid_gates in (window_gates[: 2 * unit_count], window_gates[3 * unit_count :]):
                sigmoid_gates += 1
                sigmoid_gates *= 0.5
            input_gate, forget_gate, cell_gate, output_gate = window_gates.reshape(_GATE_COUNT, unit_count, node_count)
            np.multiply(input_gate, cell_gate, out=cells[window])
            if window:
                cells[window] += forget_gate * cells[window - 1]
            np.tanh(cells[window], out=tanh_cells[window])
            np.multiply(output_gate, tanh_cells[window], out=states[window])
        return Activations(gates.reshape(window_count, _GATE_COUNT, unit_count, node_count), cells, tanh_cells, states)


@dataclass(frozen=True)
class LstmEncoder(LstmLayer):
    centre: Floats
    """The mean last state of the training nodes."""

    def compute_last_state(self, sequence: Floats) -> Floats:
        """Map shape (nodes, windows, dimensions) to (nodes, units)."""
        return np.asarray(self.forward(sequence.transpose(1, 2, 0), sequence.shape[1]).states[-1].T)


@dataclass(frozen=True)
class _TrainableLstm:
    """An `LstmLayer` with bias = input_bias + state_bias. Adam updates both, so their sum learns twice as fast."""

    input_weights: Floats
    state_weights: Floats
    input_bias: Floats
    state_bias: Floats

    @property
    def layer(self) -> LstmLayer:
        return LstmLayer(self.input_weights, self.state_weights, self.input_bias + self.state_bias)

    def backward(self, inputs: Floats, activations: Activations, d_states: Floats, gradients: _TrainableLstm) -> Floats:
        """Write the parameters' gradients to `gradients`, and return the gradient of the gates' pre-activations.

        `d_x` is the gradient of the loss with respect to `x`.
        """
        window_count, _, node_count = d_states.shape
        d_gates = 1 - activations.gates
        d_gates *= activations.gates  # the derivative of each sigmoid
        d_stacked = d_gates.reshape(window_count, -1, node_count)
        d_cell_from_next: Floats | float = 0.0
        for window in reversed(range(window_count)):
            input_gate, forget_gate, cell_gate, output_gate = activations.gates[window]
            d_input_gate, d_forget_gate, d_cell_gate, d_output_gate = d_gates[window]
            tanh_cell = activations.tanh_cells[window]
            d_state = d_states[window]
            if window < window_count - 1:
                d_state = d_state + self.state_weights.T @ d_stacked[window + 1]
            d_cell = d_state * (output_gate - activations.states[window] * tanh_cell) + d_cell_from_next
            d_input_gate *= d_cell * cell_gate
            d_forget_gate *= d_cell * activations.cells[window - 1] if window else 0
            np.multiply(d_cell * input_gate, 1 - cell_gate * cell_gate, out=d_cell_gate)
            d_output_gate *= d_state * tanh_cell
            d_cell_from_next = d_cell * forget_gate
        gradients.state_weights[:] = _sum_outer_products(d_stacked[1:], activations.states[:-1])
        if len(inputs) < window_count:
            d_stacked = d_stacked.sum(axis=0, keepdims=True)
        gradients.input_weights[:] = _sum_outer_products(d_stacked, inputs)
        gradients.input_bias[:] = gradients.state_bias[:] = _sum_by_unit(d_stacked)
        return d_stacked


@dataclass(frozen=True)
class _LinearLayer:
    """y = weights h + bias, with `weights` of shape (dimensions, units), under a mean squared error loss."""

    weights: Floats
    bias: Floats

    def compute_errors(self, states: Floats, targets: Floats) -> Floats:
        errors = self.weights @ states
        errors += self.bias[:, None]
        errors -= targets
        return np.asarray(errors)

    def backward(self, states: Floats, errors: Floats, gradients: _LinearLayer) -> Floats:
        """Write the parameters' gradients to `gradients`, and return the gradient of `states`."""
        scale = 2 / max(errors.size, 1)
        gradients.weights[:] = scale * _sum_outer_products(errors, states)
        gradients.bias[:] = scale * _sum_by_unit(errors)
        return np.asarray((scale * self.weights.T) @ errors)


class EncoderDecoder:
    """The training network, for sequences x of shape (windows, dimensions, nodes).

        h = encoder(x)
        loss = mse(prediction_head(h[:-1]), x[1:]) + mse(reconstruction_head(decoder(repeat(h[-1]))), x)

    All weights are views of the vector `parameters`.
    """

    def __init__(self, dimensions: int) -> None:
        gate_size = _GATE_COUNT * _HIDDEN_SIZE
        state_shapes = [(gate_size, _HIDDEN_SIZE), (gate_size,), (gate_size,)]
        head_shapes = [(dimensions, _HIDDEN_SIZE), (dimensions,)]
        shapes = [(gate_size, dimensions), *state_shapes, (gate_size, _HIDDEN_SIZE), *state_shapes, *head_shapes * 2]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        self.parameters = np.zeros(ends[-1], np.float32)
        views = [view.reshape(shape) for view, shape in zip(np.split(self.parameters, ends[:-1]), shapes, strict=True)]
        self.encoder = _TrainableLstm(*views[:4])
        self.decoder = _TrainableLstm(*views[4:8])
        self.prediction_head = _LinearLayer(*views[8:10])
        self.reconstruction_head = _LinearLayer(*views[10:])

    def compute_loss(self, sequence: Floats) -> float:
        return _sum_mean_squares(*self._forward(sequence)[2:])

    def backward(self, sequence: Floats, gradients: EncoderDecoder) -> None:
        """Write the gradient of the loss on `sequence` to `gradients`."""
        encoded, decoded, prediction_errors, decoder_errors = self._forward(sequence)
        d_decoded = self.reconstruction_head.backward(decoded.states, decoder_errors, gradients.reconstruction_head)
        d_gates = self.decoder.backward(encoded.states[-1:], decoded, d_decoded, gradients.decoder)
        d_earlier = self.prediction_head.backward(encoded.states[:-1], prediction_errors, gradients.prediction_head)
        d_encoded = np.concatenate([d_earlier, self.decoder.input_weights.T @ d_gates])
        self.encoder.backward(sequence, encoded, d_encoded, gradients.encoder)

    def _forward(self, sequence: Floats) -> tuple[Activations, Activations, Floats, Floats]:
        encoded = self.encoder.layer.forward(sequence, len(sequence))
        decoded = self.decoder.layer.forward(encoded.states[-1:], len(sequence))
        prediction_errors = self.prediction_head.compute_errors(encoded.states[:-1], sequence[1:])
        return encoded, decoded, prediction_errors, self.reconstruction_head.compute_errors(decoded.states, sequence)


def train_lstm(sequence: Floats) -> tuple[LstmEncoder, float, float]:
    """Train on `sequence` of shape (nodes, windows, dimensions), with the nodes in time order.

    Return the encoder, its loss on the held-out latest tenth, and the loss of predicting each window's mean.
    """
    scale = math.sqrt(sequence.shape[2])  # a window has norm 1 at most, so this gives entries of about 1
    data = (sequence * scale).astype(np.float32)
    training_count = len(data) - max(len(data) // 10, 1)
    training = data[:training_count]
    held_out = data[training_count:].transpose(1, 2, 0)
    with limit_library_threads(_BATCH_SIZE):
        network = _train_network(training)
        layer = network.encoder.layer
        states = layer.forward(training.transpose(1, 2, 0), training.shape[1]).states
        loss = network.compute_loss(held_out)
    weights = (layer.input_weights.astype(float) * scale, layer.state_weights.astype(float), layer.bias.astype(float))
    encoder = LstmEncoder(*weights, centre=states[-1].mean(axis=1, dtype=float))
    deviations = held_out - training.mean(axis=0)[:, :, None]
    return encoder, loss, _sum_mean_squares(deviations[1:], deviations)


def _train_network(data: Floats) -> EncoderDecoder:
    """Train with Adam, on batches sampled with replacement."""
    node_count, _, dimensions = data.shape
    generator = np.random.RandomState(0)
    network = EncoderDecoder(dimensions)
    uniform = _draw_integers(generator, 2**_MANTISSA_BITS, len(network.parameters)) / 2**_MANTISSA_BITS
    network.parameters[:] = (2 * uniform - 1) / math.sqrt(_HIDDEN_SIZE)
    gradients = EncoderDecoder(dimensions)
    optimizer = Adam([network.parameters])
    step_count = min(_MAX_STEPS, _MAX_EPOCHS * math.ceil(node_count / _BATCH_SIZE))
    for step in track_progress(range(step_count), "Fitting the LSTM"):
        batch = data[_draw_integers(generator, node_count, min(_BATCH_SIZE, node_count))]
        network.backward(np.ascontiguousarray(batch.transpose(1, 2, 0)), gradients)
        optimizer.step([gradients.parameters], _INITIAL_LEARNING_RATE * (1 - step / step_count))
    return network


def _draw_integers(generator: np.random.RandomState, limit: int, count: int) -> Integers:
    """Draw `count` integers below `limit`, as PyTorch derives them from the Mersenne Twister."""
    return generator.randint(2**32, size=count, dtype=np.uint32).astype(np.int64) % limit


def _sum_outer_products(left: Floats, right: Floats) -> Floats:
    """Sum the outer products over all windows and nodes."""
    return np.asarray((left @ right.transpose(0, 2, 1)).sum(axis=0))


def _sum_by_unit(values: Floats) -> Floats:
    return np.asarray((values @ np.ones(values.shape[2], values.dtype)).sum(axis=0))


def _sum_mean_squares(*errors: Floats) -> float:
    return float(sum(np.square(values).sum() / max(values.size, 1) for values in errors))
