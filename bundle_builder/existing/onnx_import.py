"""Imports an ONNX model: rewrites its graph into the form that a bundle allows, and maps its inputs to features."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bundle.arrays import Floats
from bundle.errors import TrustError, UsageError, suggest_choice
from bundle.model import ImportedModel, ModelInput, get_categories_by_feature
from bundle.network import IMPORTED_OPERATORS, Network
from bundle.schema import CategoryEncoding, FeatureSchema, NumberEncoding
from bundle.task import Task
from bundle_builder.existing.model import EMPTY_SCHEMA, ExistingModel, generate_probe_values

_MISSING_MARKERS = ("", "nan", "None")  # how skl2onnx writes an empty string, NaN and None as encoder categories
_PROBE_COUNT = 8  # complete probes, in which each feature is masked in turn
_SUM_TOLERANCE = 0.001  # far above the float32 error in a sum of two probabilities
_ROW_STORING_OPERATORS = ("SVMClassifier", "SVMRegressor", "Scan", "TopK", "CDist", "knn_imputer_column")
"""The operators that skl2onnx writes for support vectors, nearest neighbours and Gaussian processes."""
_LINEAR_OPERATORS = ("LinearClassifier", "LinearRegressor", "MatMul", "Gemm")
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)
_INTEGER_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_POSITIVE_LABELS = ("1", "1.0", "true", "yes")


@dataclass(frozen=True)
class OnnxImport:
    """An ONNX model that matches the task, before imputation values are added from home's data."""

    declaration: ImportedModel
    graph: ModelProto
    model: ExistingModel


def import_onnx(content: bytes, task: Task, column_order: Sequence[str] = ()) -> OnnxImport:
    """Import a model, or raise UsageError. `column_order` applies to a matrix input, and defaults to the task's."""
    if len(task.outcomes) != 1:
        raise UsageError(f"It gives one probability, so the task needs one outcome, not {len(task.outcomes)}.")
    original = _parse_onnx(content)
    graph = _prune_graph(original)
    inputs = _map_inputs(graph, task, list(column_order or task.features))
    vocabularies = list(_find_vocabularies(graph))
    for model_input in inputs.values():
        _check_input(model_input, task, vocabularies)
    markers = [marker for marker in _MISSING_MARKERS if any(marker in vocabulary for vocabulary in vocabularies)]
    if len(markers) > 1:
        raise UsageError(f"Its encoders have several markers for a missing category, {markers}. Train it with one.")
    features = get_categories_by_feature(task.features)
    marker = markers[0] if markers else ""
    declaration = ImportedModel(kind="imported", features=features, inputs=inputs, column=0, missing_word=marker)
    (outcome,) = task.outcomes
    try:
        model = ExistingModel.from_declaration(declaration, outcome, {"own": graph.SerializeToString()})
    except TrustError as error:
        raise UsageError(f"{error} Export it with inputs of type float, and string for categories.") from error
    column = _find_risk_column(model, declaration, task, _find_positive_class_column(original))
    declaration = declaration.model_copy(update={"column": column})
    return OnnxImport(declaration, graph, replace(model, declaration=declaration))


def _map_inputs(graph: ModelProto, task: Task, column_order: list[str]) -> dict[str, ModelInput]:
    # skl2onnx replaces non-alphanumeric characters in column names.
    features = {re.sub(r"\W", "_", name): name for name in task.features} | {name: name for name in task.features}
    inputs = {}
    for graph_input in graph.graph.input:
        name = graph_input.name
        tensor = graph_input.type.tensor_type
        as_text = tensor.elem_type == TensorProto.STRING
        width = tensor.shape.dim[1].dim_value if len(tensor.shape.dim) > 1 else 1  # 0 if unspecified
        if name in features and width <= 1:
            inputs[name] = ModelInput(features=[features[name]], as_text=as_text)
        elif len(graph.graph.input) > 1 or as_text:
            suggestion = suggest_choice(name, task.features)
            raise UsageError(f"Its input {name[:80]!r} is not one feature of the task. {suggestion}")
        elif width in (0, len(column_order)):
            inputs[name] = ModelInput(features=column_order)
        else:
            raise UsageError(
                f"It takes a matrix of {width} columns, but the task has {len(column_order)} features: "
                f"{', '.join(column_order)}. List the model's columns as the task's features, in order, or give it "
                "one named input for each."
            )
    if not inputs:
        raise UsageError("Its output depends on none of its inputs.")
    return inputs


def _check_input(model_input: ModelInput, task: Task, vocabularies: list[list[str]]) -> None:
    for name in model_input.features:
        feature = task.features[name]
        if feature.encoding not in ("number", "category"):
            raise UsageError(f"It reads '{name}', of type {feature.encoding}; expected only numbers and categories.")
        if not model_input.as_text:
            continue
        if not feature.categories:
            raise UsageError(f"It takes '{name}' as a string, but the task declares a number.")
        # An encoder ignores unknown categories, so `M` for `male` would silently give wrong risks.
        declared = set(feature.categories)
        closest = max(vocabularies, key=lambda values: (len(declared.intersection(values)), -len(values)), default=[])
        learned = set(closest).difference(_MISSING_MARKERS)
        if not declared & learned or (declared - learned and learned - declared):
            raise UsageError(
                f"Its encoders lack the values {sorted(declared - learned)[:10]} of '{name}'. Spell the task's "
                "`values` as in the model's training data."
            )


def _find_risk_column(model: ExistingModel, declaration: ImportedModel, task: Task, labelled_column: int | None) -> int:
    probes = generate_probe_values(task, EMPTY_SCHEMA)[:_PROBE_COUNT]
    model.predict_risks(probes)  # raises UsageError if the model cannot run
    (output,) = model.stages.networks["own"](**declaration.build_input_feed(probes))
    width = output.size // _PROBE_COUNT
    if width not in (1, 2) or len(output) != _PROBE_COUNT:
        raise UsageError(f"It gives {width} numbers for each patient; expected one probability, or two.")
    if width == 1:
        return 0
    if np.abs(output.sum(axis=1) - 1).max() > _SUM_TOLERANCE:
        raise UsageError(
            "Its two outputs do not add up to 1. They are raw scores, or a step was converted incorrectly, as "
            "skl2onnx converts an imputer's `add_indicator`."
        )
    return 1 if labelled_column is None else labelled_column


def add_imputation_values(
    imported: OnnxImport, task: Task, schema: FeatureSchema, estimator_accepts: Callable[[Floats], bool]
) -> ImportedModel:
    """Return the declaration, with home's typical value for each feature that the model needs to be present."""
    instrumented = _expose_linear_inputs(imported.graph)
    network = Network("The model", instrumented.SerializeToString(), IMPORTED_OPERATORS)

    def accepts_values(values: Floats) -> bool:
        try:
            outputs = network(**imported.declaration.build_input_feed(values))
        except Exception:  # an encoder rejects the missing marker; onnxruntime's errors share no narrower base class
            return False
        return all(np.isfinite(output).all() for output in outputs) and estimator_accepts(values)

    probes = generate_probe_values(task, schema)
    probes = probes[np.argsort(np.isnan(probes).sum(axis=1), kind="stable")[:_PROBE_COUNT]]
    input_names = {name for model_input in imported.declaration.inputs.values() for name in model_input.features}
    imputation_values = {
        name: _get_typical_value(task, schema, name)
        for column, name in enumerate(task.features)
        if name in input_names and not accepts_values(np.where(np.arange(len(task.features)) == column, np.nan, probes))
    }
    return imported.declaration.model_copy(update={"stand_ins": imputation_values})


def _get_typical_value(task: Task, schema: FeatureSchema, name: str) -> float:
    """Return home's median, or the index of its most frequent category."""
    feature = task.features[name]
    encoding = schema.features[name]
    if feature.required and isinstance(encoding, NumberEncoding) and encoding.knots:
        return float(f"{np.interp(0.5, encoding.ranks, encoding.knots):.4g}")
    if feature.required and isinstance(encoding, CategoryEncoding) and encoding.shares and feature.categories:
        return feature.categories.index(max(encoding.shares, key=encoding.shares.__getitem__))
    reason = "too few of home's patients have it" if feature.required else "the task says that a site may lack it"
    raise UsageError(f"It cannot take a missing '{name}', and {reason}. Add an imputer to the model.")


def _parse_onnx(content: bytes) -> ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except Exception:  # protobuf's errors share no narrower base class
        model = ModelProto()
    if not (model.graph.node and model.graph.output and all(isinstance(name, str) for name in _iterate_names(model))):
        raise UsageError("It is not an ONNX model. Export one with skl2onnx or onnxmltools; a pickle is never read.")
    return model


def _iterate_names(model: ModelProto) -> Iterator[object]:
    """Yield every identifier. protobuf returns bytes for one that is not valid UTF-8, as in a corrupt file."""
    graph = model.graph
    yield from (value.name for values in (graph.input, graph.output, graph.initializer) for value in values)
    for node in graph.node:
        yield from (node.name, node.domain, node.op_type, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def _find_positive_class_column(model: ModelProto) -> int | None:
    """Return the column of the positive class's probability, or None if the model has no class labels."""
    attributes_by_node = (
        [attribute for attribute in node.attribute if attribute.name.startswith("classlabels")]
        for node in reversed(model.graph.node)
    )
    if not (attributes := next(filter(None, attributes_by_node), None)):
        return None
    labels = [
        label.decode(errors="replace") if isinstance(label, bytes) else str(label)
        for attribute in attributes
        for label in (*attribute.ints, *attribute.strings)
    ]
    columns = [column for column, label in enumerate(labels) if label.casefold() in _POSITIVE_LABELS]
    if len(labels) != 2 or len(columns) != 1 or set(labels) == {"1", "2"}:
        raise UsageError(f"Its classes are {labels[:10]}. Train it on two, 0 and 1, where 1 is the outcome.")
    return columns[0]


def _prune_graph(model: ModelProto) -> ModelProto:
    """Keep only what computes the probabilities. Doc strings, metadata and unused nodes could hold patient data."""
    graph = model.graph
    if forbidden := [node.op_type for node in graph.node if node.op_type in _ROW_STORING_OPERATORS]:
        raise UsageError(
            f"It uses the operator {forbidden[0]}, which stores training rows, as support vectors and nearest "
            "neighbours do. A bundle may not contain patient rows, so use another kind of model."
        )
    output = _find_probability_output(model)
    required = {output}
    nodes: list[NodeProto] = []
    for node in reversed(graph.node):
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        if operator not in IMPORTED_OPERATORS and operator != "ai.onnx.ml.ZipMap":
            raise UsageError(f"It uses the operator {operator[:80]!r}, which a bundle may not contain.")
        if required.intersection(node.output):
            required.update(node.input)
            nodes.insert(0, _sanitize_node(node))
    weights = [tensor for tensor in graph.initializer if tensor.name in required]
    required -= {tensor.name for tensor in weights}
    inputs = [_normalize_input(graph_input) for graph_input in graph.input if graph_input.name in required]
    for tensor in weights:
        tensor.ClearField("doc_string")
    return helper.make_model(
        helper.make_graph(nodes, "imported", inputs, [helper.make_empty_tensor_value_info(output)], weights),
        ir_version=max(model.ir_version, 4),  # before version 4, weights had to be inputs too
        opset_imports=model.opset_import,
    )


def _find_probability_output(model: ModelProto) -> str:
    if zipmap_inputs := [node.input[0] for node in model.graph.node if node.op_type == "ZipMap" and node.input]:
        return str(zipmap_inputs[-1])
    float_outputs = [output.name for output in model.graph.output if output.type.tensor_type.elem_type in _FLOAT_TYPES]
    candidates = [name for name in float_outputs if "prob" in name.casefold()] or float_outputs
    if len(candidates) != 1:
        raise UsageError(f"It has {len(candidates)} outputs of probabilities; expected one.")
    return str(candidates[0])


def _sanitize_node(node: NodeProto) -> NodeProto:
    """Clear doc strings, and clip the infinite threshold of a split on missingness to the largest float32."""
    node.ClearField("doc_string")
    for attribute in node.attribute:
        attribute.ClearField("doc_string")
        if attribute.name == "nodes_values":
            attribute.floats[:] = np.clip(attribute.floats, -_FLOAT32_MAX, _FLOAT32_MAX).tolist()
    return node


def _normalize_input(graph_input: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Accept any batch size, and floats instead of integers: an integer column at home may hold 67.5 at a site."""
    tensor = graph_input.type.tensor_type
    is_supported = tensor.elem_type in (*_FLOAT_TYPES, *_INTEGER_TYPES, TensorProto.STRING)
    if not is_supported or len(tensor.shape.dim) not in (1, 2):
        raise UsageError(f"Its input {graph_input.name[:80]!r} is not a column or a matrix of numbers or strings.")
    element_type = TensorProto.FLOAT if tensor.elem_type in _INTEGER_TYPES else tensor.elem_type
    shape = [None, *(dimension.dim_value or None for dimension in tensor.shape.dim[1:])]
    return helper.make_tensor_value_info(graph_input.name, element_type, shape)


def expand_imputers(model: ModelProto) -> ModelProto:
    """Replace each Imputer of NaN by IsNaN and Where, since onnxruntime's Imputer does not support float64."""
    nodes = []
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type != "Imputer" or not np.isnan(attributes.get("replaced_value_float", 0)):
            nodes.append(deepcopy(node))
            continue
        missing, fill = (f"{node.output[0]} {suffix}" for suffix in ("missing", "fill"))
        model.graph.initializer.append(numpy_helper.from_array(np.array(attributes["imputed_value_floats"]), fill))
        nodes.append(helper.make_node("IsNaN", node.input, [missing]))
        nodes.append(helper.make_node("Where", [missing, fill, node.input[0]], node.output))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _find_vocabularies(model: ModelProto) -> Iterator[list[str]]:
    """Yield the string categories of each encoder."""
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name in ("cats_strings", "keys_strings"):
            yield [category.decode(errors="replace") for category in attribute.strings]
        elif attribute.name == "keys_tensor" and attribute.t.data_type == TensorProto.STRING:
            yield list(numpy_helper.to_array(attribute.t))


def _expose_linear_inputs(model: ModelProto) -> ModelProto:
    """Return a copy that also outputs each linear operator's input, since later steps can turn a NaN into a number."""
    instrumented = deepcopy(model)
    names = {node.input[0] for node in model.graph.node if node.op_type in _LINEAR_OPERATORS}
    names -= {tensor.name for tensor in model.graph.initializer}
    for name in sorted(names):
        instrumented.graph.node.append(helper.make_node("Identity", [name], [f"exposed {name}"]))
        instrumented.graph.output.append(helper.make_empty_tensor_value_info(f"exposed {name}"))
    return instrumented
