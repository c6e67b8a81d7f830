"""A very small ONNX embedder, of the kind that a home may bring, for tests that need images but not DenseNet."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 16
RECIPE = {"size": 32, "channels": 1, "mean": [0.5], "std": [0.25]}


def write_tiny_onnx(path: Path) -> Path:
    """Write a network whose embedding is the mean of each cell of a 4 by 4 grid over the preprocessed image."""
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "mean"], ["cells"], strides=[8, 8]),
            helper.make_node("Flatten", ["cells"], ["embedding"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["images", 1, 32, 32])],
        [helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["images", WIDTH])],
        [numpy_helper.from_array(np.full((1, 1, 8, 8), 1 / 64, np.float32), "mean")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, {"recipe": json.dumps(RECIPE)})
    onnx.save(model, path)
    return path
