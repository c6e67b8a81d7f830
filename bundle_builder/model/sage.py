"""Weighted GraphSAGE in NumPy, with its gradients and training loop. Tests compare it with PyG's `SAGEConv`.

With x the features [N, F], and m the weighted mean over a node's neighbours:

    h1 = relu(x R1 + m(x) L1 + b1)        [N, first width]
    h2 = relu(h1 R2 + m(h1) L2 + b2)      [N, second width]
    output = h2 . readout                 [N]
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from bundle.arrays import Floats, Integers, Mask, Sparse
from site_adapter.concurrency import parallel_map
from site_adapter.progress import track_progress
from site_adapter.stats.adam import Adam
from site_adapter.stats.logistic import compute_log_loss

_MAX_TRAINING_NODES = 60_000  # the latest, so that an epoch costs no more at a large hospital
_DROPOUT = 0.25
_WEIGHT_DECAY = 1e-4


@dataclass(frozen=True)
class SageSettings:
    widths: tuple[int, int]
    learning_rate: float
    epochs: int
    early_stopping_epochs: int
    """Training stops after this many epochs without a lower validation loss."""


RESIDUAL_SETTINGS = SageSettings(widths=(16, 8), learning_rate=1e-2, epochs=100, early_stopping_epochs=10)
PUBLISHED_SETTINGS = SageSettings(widths=(128, 128), learning_rate=1e-3, epochs=300, early_stopping_epochs=20)


class Layer(NamedTuple):
    root: Floats
    """R, [inputs, outputs], applied to the node itself."""
    message: Floats
    """L, [inputs, outputs], applied to the mean of its neighbours."""
    bias: Floats

    @classmethod
    def initialize_weights(cls, input_width: int, output_width: int, rng: np.random.Generator) -> Self:
        """Draw weights from the same distribution as `SAGEConv`."""
        bound = input_width**-0.5
        shapes = [(input_width, output_width), (input_width, output_width), (output_width,)]
        return cls(*(rng.uniform(-bound, bound, shape).astype(np.float32) for shape in shapes))


@dataclass(frozen=True)
class Targets:
    """The T of N nodes on which a loss is computed."""

    rows: Integers
    adjacency: Sparse
    """[T, N]: their row-normalised edge weights."""
    offsets: Floats
    """The logits to which the network's output is added."""
    labels: Floats
    weights: Floats
    """Loss weights, which sum to 1."""


@dataclass(frozen=True)
class Sage:
    first: Layer
    second: Layer
    readout: Floats

    @classmethod
    def initialize_weights(cls, feature_count: int, widths: tuple[int, int], rng: np.random.Generator) -> Self:
        """Return a network with random layers and a zero readout."""
        first = Layer.initialize_weights(feature_count, widths[0], rng)
        return cls(first, Layer.initialize_weights(*widths, rng), np.zeros(widths[1], np.float32))

    @property
    def parameters(self) -> list[Floats]:
        return [*self.first, *self.second, self.readout]

    def apply_first_layer(self, features: Floats, mean_features: Floats) -> Floats:
        """Return h1. The caller computes `mean_features`, m(x), once, since it is constant during training."""
        state = features @ self.first.root
        state += mean_features @ self.first.message
        state += self.first.bias
        return np.asarray(np.maximum(state, 0, out=state))

    def apply_second_layer(self, hidden: Floats, rows: Integers | slice, adjacency: Sparse) -> Floats:
        """Return h2 of `rows`, given every node's h1 and the `adjacency` of those rows."""
        state = adjacency @ (hidden @ self.second.message)
        state += (hidden @ self.second.root)[rows]
        state += self.second.bias
        return np.asarray(np.maximum(state, 0, out=state))

    def compute_loss(self, hidden: Floats, targets: Targets) -> float:
        logits = targets.offsets + self.apply_second_layer(hidden, targets.rows, targets.adjacency) @ self.readout
        return float(targets.weights @ compute_log_loss(targets.labels, logits))

    def compute_gradients(
        self, features: Floats, mean_features: Floats, hidden: Floats, dropout_scale: float, targets: Targets
    ) -> list[Floats]:
        """Return the loss gradients in the order of `parameters`. `hidden` is h1 after dropout."""
        state = self.apply_second_layer(hidden, targets.rows, targets.adjacency)
        # Each `grad_` is the derivative of the loss with respect to that value, before any relu.
        residuals = expit(targets.offsets + state @ self.readout) - targets.labels
        grad_logit = (targets.weights * residuals).astype(np.float32)
        grad_state = np.outer(grad_logit, self.readout) * (state > 0)
        grad_message = targets.adjacency.T @ grad_state
        grad_root = np.zeros_like(grad_message)
        grad_root[targets.rows] = grad_state
        grad_hidden = grad_message @ (dropout_scale * self.second.message.T)
        grad_hidden += grad_root @ (dropout_scale * self.second.root.T)
        grad_hidden *= hidden > 0
        first = Layer(features.T @ grad_hidden, mean_features.T @ grad_hidden, grad_hidden.sum(axis=0))
        second = Layer(hidden.T @ grad_root, hidden.T @ grad_message, grad_state.sum(axis=0))
        return [*first, *second, grad_logit @ state]


def predict_sage(networks: list[Sage], features: Floats, adjacency: Sparse) -> Floats:
    """Return the outputs, with shape [nodes, networks]. `adjacency` is row-normalised."""
    features = features.astype(np.float32, copy=False)
    mean_features = adjacency @ features
    outputs = np.empty((len(features), len(networks)))
    for index, network in enumerate(networks):
        hidden = network.apply_first_layer(features, mean_features)
        outputs[:, index] = network.apply_second_layer(hidden, slice(None), adjacency) @ network.readout
    return outputs


def fit_sage(
    features: Floats,
    adjacency: Sparse,
    offsets: Floats,
    labels: Floats,
    weights: Floats,
    folds: Integers,
    settings: SageSettings,
    seed: int,
) -> list[Sage]:
    """Fit one network for each fold, on the residual of the logits `offsets`.

    Each is trained on the other folds and stopped early on its own, possibly at epoch 0.
    """
    end = int(np.flatnonzero(weights)[-1]) + 1
    latest = slice(max(end - _MAX_TRAINING_NODES, 0), end)
    features = features.astype(np.float32, copy=False)
    mean_features = adjacency[latest] @ features
    features = features[latest]
    subgraph = adjacency[latest][:, latest]

    def select_targets(mask: Mask) -> Targets:
        rows = np.flatnonzero((mask & (weights > 0))[latest])
        nodes = latest.start + rows
        return Targets(rows, subgraph[rows], offsets[nodes], labels[nodes], weights[nodes] / weights[nodes].sum())

    def fit_fold(fold: int) -> Sage:
        training = select_targets(folds != fold)
        validation = select_targets(folds == fold)
        rng = np.random.default_rng([seed, fold])
        network = Sage.initialize_weights(features.shape[1], settings.widths, rng)
        optimizer = Adam(network.parameters, _WEIGHT_DECAY)
        dropout_scale = 1 / (1 - _DROPOUT)
        best_network = network
        best_loss = np.inf
        best_epoch = 0
        for epoch in track_progress(range(settings.epochs + 1), "Training one fold's GraphSAGE"):
            hidden = network.apply_first_layer(features, mean_features)
            if (loss := network.compute_loss(hidden, validation)) < best_loss:
                best_network = deepcopy(network)
                best_loss = loss
                best_epoch = epoch
            if epoch - best_epoch >= settings.early_stopping_epochs:
                break
            # Random bytes are several times cheaper to draw than random floats.
            hidden *= rng.integers(256, size=hidden.shape, dtype=np.uint8) >= int(256 * _DROPOUT)
            hidden *= dropout_scale
            gradients = network.compute_gradients(features, mean_features, hidden, dropout_scale, training)
            optimizer.step(gradients, settings.learning_rate)
        return best_network

    return parallel_map(fit_fold, range(int(folds.max()) + 1), "Training GraphSAGE")
