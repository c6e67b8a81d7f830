"""Explanations against the scores, and against GNNExplainer on a model with known weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import site_adapter
from benchmarks.geometric import Explainer, GNNExplainer
from bundle.forward import Head, RiskNetwork, Stages, normalize_edge_weights
from bundle.model import GraphSignal
from bundle.network import Network
from bundle_builder.model.onnx_export import compute_sage_readout, export_sage_stages
from bundle_builder.model.sage import Layer, Sage
from site_adapter.evaluation.explanation import explain_last_node
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.scoring.risks import score_nodes
from site_adapter.storage.workspace import open_workspace
from tests.geometric import GeometricSage


def test_explanation_matches_score_and_omits_future_outcomes(workspace, hospital):
    site_adapter.fit(workspace, use_outcomes=True)
    scores = site_adapter.score(workspace).dropna(subset="risk")
    last = scores.iloc[-1]
    result = site_adapter.explain(workspace, last.stay_id)
    assert (result.risk, len(result.neighbours)) == (pytest.approx(last.risk, abs=1e-6), last.neighbours)
    result = site_adapter.explain(workspace, scores.stay_id.iloc[40])
    neighbours = result.neighbours.merge(hospital.stays, left_on="node_id", right_on="stay_id")
    is_pending = neighbours.discharged_at > result.predicted_at.tz_localize(None)
    assert is_pending.any() and neighbours.outcome[is_pending].isna().all()


class EdgeListSage(torch.nn.Module):
    """GNNExplainer masks messages on an edge list, so the edge weights are applied by scaling the senders."""

    def __init__(self, sage, scale):
        super().__init__()
        self.sage = sage
        self.scale = scale

    def forward(self, x, edge_index):
        hidden = self.sage.first((x * self.scale, x), edge_index).relu()
        return self.sage.output(self.sage.second((hidden * self.scale, hidden), edge_index).relu())


def test_influential_neighbour_ranks_first_and_ranking_matches_gnn_explainer(workspace):
    """The model reads only a node's age and its neighbours' creatinine."""
    site_adapter.fit(workspace)
    with open_workspace(workspace) as opened:
        bundle = opened.bundle
        fit = opened.load_fit()
        dataset = opened.load_dataset(PipelineOptions("optional"), None).dataset
    root_weights, message_weights = np.zeros((2, bundle.schema.width, 1), np.float32)
    root_weights[bundle.schema.columns["age"].start] = 1
    message_weights[bundle.schema.columns["creatinine"].start] = 8
    ones = np.ones((1, 1), np.float32)
    sage = Sage(Layer(root_weights, message_weights, 30 * ones[0]), Layer(ones, 0 * ones, 0 * ones[0]), ones[0])
    trained = bundle.networks["deteriorated"]
    networks = trained.stages.networks | {
        name: Network(name, content) for name, content in export_sage_stages([sage]).items()
    }
    heads = [Head(signals=head.signals, bias=-30, weights={"sage": 1}) for head in trained.heads]
    graph = GraphSignal(readout={"deteriorated": compute_sage_readout([sage])})
    network = RiskNetwork(trained.base, [graph], heads, Stages("deteriorated", networks))
    bundle = replace(bundle, networks={"deteriorated": network})
    node = len(dataset) - 1
    # GNNExplainer masks one edge, so each stay is a separate patient, and a replacement neighbour contributes nothing.
    dataset = replace(dataset, nodes=dataset.nodes.assign(patient=range(node + 1), patient_id=dataset.nodes.node_id))
    dataset.values["creatinine"] = 1.0
    edges = score_nodes(bundle, fit, dataset).edges
    neighbours = edges[[node]].indices
    dataset.values.loc[neighbours, "creatinine"] = np.linspace(1.15, 1.5, len(neighbours))
    dataset.values.loc[neighbours[5], "creatinine"] = 9.0
    dataset.values.loc[node, "age"] = 99.0
    scored = score_nodes(bundle, fit, dataset)

    result = explain_last_node(bundle, fit, dataset, "deteriorated", None)
    assert result.neighbours.node_id[0] == dataset.nodes.node_id[neighbours[5]]

    scale = torch.tensor([*normalize_edge_weights(edges)[[node]].data, 0.0], dtype=torch.float32)[:, None]
    edge_index = torch.tensor([list(range(len(neighbours))), [len(neighbours)] * len(neighbours)])
    torch.manual_seed(0)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(
        EdgeListSage(GeometricSage(sage).requires_grad_(False), scale),
        GNNExplainer(epochs=300, lr=0.05, edge_size=0.05, edge_ent=0),
        "model",
        config,
        edge_mask_type="object",
    )
    features = torch.tensor(scored.inputs.features[[*neighbours, node]])
    mask = explainer(features, edge_index, index=len(neighbours)).edge_mask.numpy()
    contributions = result.neighbours.set_index("node_id").contribution[dataset.nodes.node_id[neighbours]]
    assert mask.argmax() == 5
    assert spearmanr(mask, contributions).statistic == pytest.approx(1, abs=0.3)
