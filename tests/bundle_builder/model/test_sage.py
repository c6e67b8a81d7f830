"""Compares GraphSAGE and Adam with PyTorch Geometric and PyTorch. The data is synthetic."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, random_array
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bundle.forward import normalize_edge_weights
from bundle_builder.model.sage import RESIDUAL_SETTINGS, Sage, Targets, fit_sage, predict_sage
from site_adapter.stats.adam import Adam
from tests.geometric import GeometricSage


@pytest.mark.filterwarnings("ignore:Sparse")
def test_outputs_loss_and_gradients_match_pytorch_geometric():
    rng = np.random.default_rng(0)
    adjacency = normalize_edge_weights(csr_array(np.tril(rng.random((30, 30)) * (rng.random((30, 30)) < 0.3), -1)))
    features = rng.normal(size=(30, 3)).astype(np.float32)
    sage = Sage.initialize_weights(3, (4, 5), rng)
    sage.readout[:] = rng.normal(size=5)
    oracle = GeometricSage(sage)
    inputs = torch.tensor(features), torch.tensor(adjacency.toarray()).to_sparse_csr()
    assert predict_sage([sage], features, adjacency)[:, 0] == pytest.approx(oracle(*inputs).detach().numpy(), abs=1e-6)

    rows = np.arange(0, 30, 2)
    targets = Targets(
        rows, adjacency[rows], rng.normal(size=15), rng.integers(2, size=15) * 1.0, rng.dirichlet([1] * 15)
    )
    dropout = (2 * rng.integers(2, size=(30, 4))).astype(np.float32)
    logits = torch.tensor(targets.offsets) + oracle(*inputs, torch.tensor(dropout))[rows]
    loss = torch.nn.BCEWithLogitsLoss(torch.tensor(targets.weights), reduction="sum")(
        logits, torch.tensor(targets.labels)
    )
    loss.backward()
    layers = (oracle.first, oracle.second)
    parameters = [
        parameter for layer in layers for parameter in (layer.lin_r.weight, layer.lin_l.weight, layer.lin_l.bias)
    ]
    hidden = sage.apply_first_layer(features, adjacency @ features) * dropout
    assert sage.compute_loss(hidden, targets) == pytest.approx(loss.item())
    gradients = sage.compute_gradients(features, adjacency @ features, hidden, 2.0, targets)
    for actual, parameter in zip(gradients, [*parameters, oracle.output.weight], strict=True):
        assert actual.any()
        assert actual == pytest.approx(parameter.grad.numpy().T.squeeze(), abs=1e-6)


def test_adam_matches_pytorch():
    rng = np.random.default_rng(0)
    actual = rng.normal(size=(3, 2))
    expected = torch.tensor(actual, requires_grad=True)
    adam = Adam([actual], weight_decay=0.1)
    oracle = torch.optim.Adam([expected], 0.05, weight_decay=0.1)
    for gradient in rng.normal(size=(20, 3, 2)):
        adam.step([gradient], 0.05)
        expected.grad = torch.tensor(gradient)
        oracle.step()
    assert actual == pytest.approx(expected.detach().numpy(), abs=1e-12)


def test_graphsage_learns_from_neighbours_and_is_deterministic():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3_000, 4)).astype(np.float32)
    adjacency = normalize_edge_weights(csr_array(random_array((3_000, 3_000), density=0.001, rng=rng)))
    true_logits = 4 * (adjacency @ features[:, 0])
    labels = (rng.random(3_000) < expit(true_logits)) * 1.0
    weights = (np.arange(3_000) < 2_000) * 1.0
    training_labels = np.where(weights > 0, labels, np.nan)

    def fit_and_predict():
        networks = fit_sage(
            features,
            adjacency,
            np.zeros(3_000),
            training_labels,
            weights,
            np.arange(3_000) % 4,
            RESIDUAL_SETTINGS,
            seed=1,
        )
        return predict_sage(networks, features, adjacency).mean(axis=1)

    actual = fit_and_predict()
    assert roc_auc_score(labels[2_000:], actual[2_000:]) > roc_auc_score(labels[2_000:], true_logits[2_000:]) - 0.02
    assert (actual == fit_and_predict()).all()
