"""Audits an ONNX network, and runs it on onnxruntime."""

import os
from collections.abc import Collection
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from bundle.arrays import Floats
from bundle.errors import TrustError, UnknownContentError
from bundle.limits import LIMITS

# onnxruntime reads this once, as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

OPERATORS = frozenset({"Add", "Concat", "MatMul", "Relu", "ai.onnx.ml.TreeEnsembleRegressor"})
IMPORTED_OPERATORS = OPERATORS | {
    *("Abs", "And", "ArgMax", "ArgMin", "Cast", "Clip", "Constant", "ConstantOfShape", "Div", "Equal", "Exp"),
    *("Flatten", "Gather", "Gemm", "Greater", "GreaterOrEqual", "Identity", "IsNaN", "Less", "LessOrEqual", "Log"),
    *("Max", "Mean", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "ReduceLogSumExp", "ReduceMax"),
    *("ReduceMean", "ReduceProd", "ReduceSum", "Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt"),
    *("Squeeze", "Sub", "Sum", "Tanh", "Transpose", "Unsqueeze", "Where"),
    *(f"ai.onnx.ml.{name}" for name in ("ArrayFeatureExtractor", "Binarizer", "Imputer", "LabelEncoder")),
    *(f"ai.onnx.ml.{name}" for name in ("LinearClassifier", "LinearRegressor", "Normalizer", "OneHotEncoder")),
    *(f"ai.onnx.ml.{name}" for name in ("Scaler", "TreeEnsembleClassifier")),
}
"""The operators allowed in an imported model. None loops, contains a subgraph, or is meant to store training rows."""
_NAN_ATTRIBUTES = ("replaced_value_float", "default_float", "keys_floats", "values_floats")
"""The attributes of Imputer and LabelEncoder in which NaN denotes a missing value rather than a weight."""
_INPUT_TYPES = {"tensor(double)": np.float64, "tensor(string)": object}  # any other input is given float32
_BATCH_SIZE = 16_384
_FLOAT_TYPES = {1: "<f4", 10: "<f2", 11: "<f8"}  # by TensorProto.DataType
_INTEGER_TYPES = (2, 3, 4, 5, 6, 7, 9)
_STRING_TYPE = 8


@cache
def _import_onnx_protobuf() -> Any:
    """Import only ONNX's protobuf classes. The whole package would add half a second to every command."""
    package = find_spec("onnx")
    spec = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations if package else None)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("onnx")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


class Network:
    """An audited ONNX network with its inference session."""

    def __init__(self, name: str, content: bytes, operators: Collection[str] = OPERATORS, threads: int = 0) -> None:
        self.name = name
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        parse = _import_onnx_protobuf().ModelProto.FromString
        try:
            _audit_network(name, parse(content), operators)
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except TrustError:
            raise
        except Exception as error:  # protobuf and onnxruntime share no narrower base
            raise UnknownContentError(f"{name} is not a valid ONNX network.", name) from error
        self.inputs: dict[str, list[int]] = {entry.name: entry.shape[1:] for entry in self._session.get_inputs()}
        self._types = {entry.name: _INPUT_TYPES.get(entry.type, np.float32) for entry in self._session.get_inputs()}

    def __call__(self, /, **inputs: Floats) -> list[Floats]:
        """Run the network in batches, and return its outputs, each with one row per input row."""
        batches = []
        for start in range(0, max(len(next(iter(inputs.values()))), 1), _BATCH_SIZE):
            feed: dict[str, Floats] = {}
            for name, rows in inputs.items():
                batch = rows[start : start + _BATCH_SIZE]
                feed[name] = np.ascontiguousarray(batch if self.inputs[name] else batch.ravel(), self._types[name])
            batches.append(self._session.run(None, feed))
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def read_weights(name: str, content: bytes) -> list[Floats]:
    """Audit a network, and return its initializers in their stored order."""
    Network(name, content)
    tensors = _import_onnx_protobuf().ModelProto.FromString(content).graph.initializer
    return [
        np.frombuffer(tensor.raw_data, _FLOAT_TYPES[tensor.data_type]).reshape(tuple(tensor.dims)) for tensor in tensors
    ]


def _audit_network(name: str, model: Any, operators: Collection[str]) -> None:
    graph = model.graph
    if model.functions or model.training_info or graph.sparse_initializer:
        raise TrustError(f"{name} contains functions, training steps or sparse tensors, which are not allowed.")
    if len(graph.node) > LIMITS.onnx_nodes:
        raise TrustError(f"{name} has {len(graph.node):,} operators; expected at most {LIMITS.onnx_nodes:,}.")
    tensors = list(graph.initializer)
    weights = []
    for node in graph.node:
        if (operator := f"{node.domain}.{node.op_type}".lstrip(".")) not in operators:
            description = f"operator {operator[:80]!r}"
            raise UnknownContentError(f"{name} uses the unlisted {description}.", f"the {description} in {name}")
        for attribute in node.attribute:
            if attribute.HasField("sparse_tensor"):
                raise TrustError(f"{name} contains sparse tensors, which are not allowed.")
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.name not in _NAN_ATTRIBUTES:
                weights.append(np.array([attribute.f, *attribute.floats]))
    if any(tensor.data_location or tensor.external_data for tensor in tensors):
        raise TrustError(f"{name} refers to external data; expected all weights inline.")
    always_finite = (*_INTEGER_TYPES, _STRING_TYPE) if operators is IMPORTED_OPERATORS else _INTEGER_TYPES
    for tensor in (tensor for tensor in tensors if tensor.data_type not in always_finite):
        if tensor.data_type not in _FLOAT_TYPES or tensor.int32_data:
            raise TrustError(f"{name} has weights of an unlisted type or storage (ONNX type {tensor.data_type}).")
        weights.append(np.frombuffer(tensor.raw_data, _FLOAT_TYPES[tensor.data_type]))
        weights.append(np.array([*tensor.float_data, *tensor.double_data]))
    if not all(np.isfinite(values).all() for values in weights):
        raise TrustError(f"{name} has weights that are NaN or infinite; expected finite values.")
