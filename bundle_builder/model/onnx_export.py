"""Builds ONNX networks directly from fitted weights.

The export is written by hand for three reasons. Exporters embed source paths and stack traces, which must not enter
a bundle. GraphSAGE is trained in NumPy, and is exported as dense stages between which a site aggregates neighbours.
And skl2onnx is an optional extra that writes a newer IR version than older onnxruntime releases load. The known
answers in each bundle verify the result against the trained model.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from scipy.linalg import block_diag
from sklearn.ensemble import HistGradientBoostingClassifier

from bundle.arrays import Floats
from bundle_builder.model.sage import Sage

type RowShapes = Mapping[str, Sequence[int | str]]
"""The shape of one row of each named tensor."""


class OnnxGraphBuilder:
    def __init__(self, inputs: RowShapes) -> None:
        self._inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *inputs: str | Floats, **attributes: Any) -> str:
        """Add an operator on named tensors and weight arrays, and return the name of its output."""
        input_names = [value if isinstance(value, str) else self._add_weight(value) for value in inputs]
        output_name = f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_affine(self, input_name: str, weights: Floats, bias: Floats) -> str:
        return self.add_node("Add", self.add_node("MatMul", input_name, weights), bias)

    def to_bytes(self, outputs: RowShapes) -> bytes:
        input_infos, output_infos = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", *shapes[name]]) for name in shapes]
            for shapes in (self._inputs, outputs)
        )
        graph = helper.make_graph(self._nodes, "network", input_infos, output_infos, self._weights)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())

    def _add_weight(self, values: Floats) -> str:
        name = f"w{len(self._weights)}"
        self._weights.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
        return name


def export_sage_stages(sages: Sequence[Sage]) -> dict[str, bytes]:
    """Return the stages of `bundle.model.GraphSignal`, with the folds' networks as blocks of one matrix."""
    root = np.hstack([sage.first.root for sage in sages])
    message = np.hstack([sage.first.message for sage in sages])
    bias = np.hstack([sage.first.bias for sage in sages])
    input_width, hidden_width = root.shape
    first = OnnxGraphBuilder({"features": [input_width]})
    outputs = (first.add_affine("features", root, bias), first.add_node("MatMul", "features", message))
    stages = {"first": first.to_bytes(dict.fromkeys(outputs, (hidden_width,)))}

    root = block_diag(*(sage.second.root for sage in sages))
    message = block_diag(*(sage.second.message for sage in sages))
    bias = np.hstack([sage.second.bias for sage in sages])
    second = OnnxGraphBuilder({"root": [hidden_width], "mean": [hidden_width]})
    state = second.add_node("Relu", second.add_node("Add", "root", "mean"))
    outputs = (second.add_affine(state, root, bias), second.add_node("MatMul", state, message))
    return stages | {"second": second.to_bytes(dict.fromkeys(outputs, root.shape[1:]))}


def compute_sage_readout(sages: Sequence[Sage]) -> list[float]:
    """Return the weights that map the networks' concatenated final states to the mean of their outputs."""
    return [weight / len(sages) for sage in sages for weight in sage.readout.tolist()]


def export_base_stage(
    forests: Sequence[HistGradientBoostingClassifier], scale: float, hinge_coefficients: Floats, bias: float
) -> bytes:
    """Export `scale` times the sum of the forests' logits, plus a linear model of the hinge features."""
    positive, negative = np.split(hinge_coefficients[:, None], 2)
    bias += scale * sum(forest._baseline_prediction.item() for forest in forests)
    stage = OnnxGraphBuilder({"features": [len(positive)]})
    linear = stage.add_affine("features", negative, np.array([bias]))
    hinge = stage.add_node("MatMul", stage.add_node("Relu", "features"), positive - negative)
    linear = stage.add_node("Add", linear, hinge)
    return stage.to_bytes({stage.add_node("Add", linear, _add_trees(stage, forests, scale)): [1]})


def export_leaf_sum(forest: HistGradientBoostingClassifier) -> bytes:
    """Export the forest's logit without its baseline."""
    graph = OnnxGraphBuilder({"features": [forest.n_features_in_]})
    return graph.to_bytes({_add_trees(graph, [forest], 1.0): [1]})


def _add_trees(graph: OnnxGraphBuilder, forests: Sequence[HistGradientBoostingClassifier], scale: float) -> str:
    """Add all trees as one ensemble. This reads scikit-learn's internals, which the known answers guard."""
    attributes: dict[str, list[Any]] = defaultdict(list)
    for tree_id, nodes in enumerate(tree.nodes for forest in forests for (tree,) in forest._predictors):
        leaves = np.flatnonzero(nodes["is_leaf"])
        # Features are float32, so the largest float32 at or below a threshold splits them identically.
        rounded = nodes["num_threshold"].astype(np.float32)
        thresholds = np.where(rounded > nodes["num_threshold"], np.nextafter(rounded, -np.inf), rounded)
        for name, values in {
            "nodes_treeids": np.full(len(nodes), tree_id),
            "nodes_nodeids": np.arange(len(nodes)),
            "nodes_featureids": nodes["feature_idx"],
            "nodes_modes": np.where(nodes["is_leaf"], "LEAF", "BRANCH_LEQ"),
            "nodes_values": thresholds,
            "nodes_truenodeids": nodes["left"],
            "nodes_falsenodeids": nodes["right"],
            "target_treeids": np.full(len(leaves), tree_id),
            "target_nodeids": leaves,
            "target_ids": np.zeros(len(leaves), int),
            "target_weights": scale * nodes["value"][leaves],
        }.items():
            attributes[name] += values.tolist()
    return graph.add_node("TreeEnsembleRegressor", "features", domain="ai.onnx.ml", n_targets=1, **attributes)
