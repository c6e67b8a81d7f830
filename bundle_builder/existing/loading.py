"""Loads and validates the existing model that `train` is given: equations, an ONNX file or an estimator.

A scikit-learn, XGBoost or LightGBM classifier is converted to ONNX, and both must give the same risks.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from bundle.arrays import Floats
from bundle.errors import TrustError, UsageError, require_extra, suggest_choice
from bundle.files import read_at_most
from bundle.limits import LIMITS
from bundle.model import Equations, ImportedModel, decode_categories, get_categories_by_feature, get_category_numbers
from bundle.schema import FeatureSchema
from bundle.task import Task
from bundle_builder.existing.model import (
    EMPTY_SCHEMA,
    MAX_ERROR_LENGTH,
    ExistingModel,
    check_probe_risks,
    generate_probe_values,
)
from bundle_builder.existing.onnx_import import OnnxImport, add_imputation_values, expand_imputers, import_onnx

_MAX_PARITY_NODES = 20_000  # home's latest nodes, on which an estimator and its ONNX conversion must agree
_RISK_TOLERANCE = 1e-5


def load_equations(task: Task) -> dict[str, ExistingModel]:
    """Return the model of each outcome's equation, after checking it on synthetic patients."""
    features = get_categories_by_feature(task.features)
    declaration = Equations(kind="equation", features=features, equations=task.equations)
    models = {outcome: ExistingModel.from_declaration(declaration, outcome, {}) for outcome in task.outcomes}
    for model in models.values():
        check_probe_risks(model, generate_probe_values(task, EMPTY_SCHEMA))
    return models


@contextmanager
def _prefix_errors(label: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, TrustError) as error:
        raise UsageError(f"{label} cannot be shipped. {error}") from error


@dataclass(frozen=True)
class SuppliedModel:
    """The `model` argument of `train`. It is imported before home's extract is read, so that errors come early."""

    label: str
    """The subject of error messages."""
    imported: OnnxImport
    estimator: Any = None
    """The estimator from which `imported` was converted, if any."""

    @classmethod
    def from_argument(cls, model: object, task: Task) -> Self:
        if isinstance(model, str | PathLike):
            with _prefix_errors(label := str(model)):
                return cls(label, import_onnx(read_at_most(Path(model), LIMITS.bundle_bytes), task))
        with _prefix_errors(label := "The estimator"):
            estimator = getattr(model, "best_estimator_", model)  # unwraps a hyperparameter search
            return cls(label, _convert_estimator(estimator, task), estimator)

    def bind_to_home(self, task: Task, schema: FeatureSchema, values: Floats) -> dict[str, ExistingModel]:
        """Add imputation values from home's `schema`, validate the result, and return it by outcome."""
        with _prefix_errors(self.label):
            declaration = add_imputation_values(self.imported, task, schema, self._accepts_values)
            model = replace(self.imported.model, declaration=declaration)
            probes = generate_probe_values(task, schema)
            check_probe_risks(model, probes)
            if self.estimator is not None:
                self._check_parity(declaration, model, np.vstack([values[-_MAX_PARITY_NODES:], probes]))
        return {model.stages.outcome: model}

    def _accepts_values(self, values: Floats) -> bool:
        try:
            if self.estimator is not None:
                self._predict_risks(values)
        except UsageError:
            return False
        return True

    def _check_parity(self, declaration: ImportedModel, model: ExistingModel, values: Floats) -> None:
        """Compare the ONNX `model` with the estimator, since converters get some models wrong without a warning."""
        errors = np.abs(self._predict_risks(declaration.impute_missing(values)) - model.predict_risks(values))
        if mismatch_count := int((~(errors <= _RISK_TOLERANCE)).sum()):
            raise UsageError(
                f"Its ONNX conversion gives different risks for {mismatch_count:,} of {len(values):,} patients, by up "
                f"to {np.nanmax(errors):.2g}; at most {_RISK_TOLERANCE:g} is allowed. Known causes are a forest that "
                "is given NaN, isotonic calibration, and QuantileTransformer. Change that step, or export the model "
                "yourself and ship that file's risks."
            )

    def _predict_risks(self, values: Floats) -> Floats:
        declaration = self.imported.declaration
        raw_columns = declaration.split_columns(values)
        columns = {}
        for model_input in declaration.inputs.values():
            for name in model_input.features:
                column = raw_columns[name]
                categories = declaration.features[name]
                if model_input.as_text:
                    column = pd.Series(decode_categories(column, categories, self._get_missing_marker()), dtype=object)
                elif categories:
                    column = decode_categories(column, get_category_numbers(categories), np.nan).astype(float)
                columns[name] = column
        names = _get_column_names(self.estimator)
        inputs = pd.DataFrame(columns).reindex(columns=names) if names else pd.DataFrame(columns).to_numpy()
        try:
            with warnings.catch_warnings(action="ignore"):
                return np.asarray(self.estimator.predict_proba(inputs)[:, declaration.column], float)
        except (ValueError, TypeError) as error:
            raise UsageError(f"It cannot run on the task's features. {str(error)[:MAX_ERROR_LENGTH]}") from error

    def _get_missing_marker(self) -> object:
        """Return the value that the estimator expects for a missing category."""
        if imputers := _find_string_imputers(self.estimator):
            return "" if any(imputer.missing_values == "" for imputer in imputers) else np.nan
        marker = self.imported.declaration.missing_word
        if marker == "" and "" in _collect_categories(self.estimator):
            return ""
        return None if marker == "None" else np.nan


def _convert_estimator(estimator: Any, task: Task) -> OnnxImport:
    if not hasattr(estimator, "predict_proba") or not hasattr(estimator, "classes_"):
        raise UsageError("`model` must be the path of an ONNX file, or a fitted classifier with `predict_proba`.")
    require_extra("models", "skl2onnx", "onnxmltools")
    names = _get_column_names(estimator)
    if unknown := [name for name in names if name not in task.features]:
        suggestion = suggest_choice(unknown[0], task.features)
        raise UsageError(f"Its column '{unknown[0]}' is not a feature of the task. {suggestion}")

    def convert_with_precision(*, use_float64: bool) -> OnnxImport:
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = _run_converter(deepcopy(estimator), task, names, use_float64)
        except Exception as error:  # the converters' errors share no narrower base class
            raise UsageError(f"It cannot be converted to ONNX. {str(error)[:MAX_ERROR_LENGTH]}") from error
        return import_onnx(graph.SerializeToString(), task, names)

    # A pipeline scales in float64. In float32, a value on a tree's threshold may fall on the wrong side of it.
    if isinstance(estimator, Pipeline):
        with suppress(UsageError):  # not every step has a float64 operator
            return convert_with_precision(use_float64=True)
    return convert_with_precision(use_float64=False)


def _get_column_names(estimator: Any) -> list[str]:
    """Return the training DataFrame's column names, ignoring those that LightGBM generates for an array."""
    names = list(map(str, getattr(estimator, "feature_names_in_", ())))
    return [] if names == [f"Column_{index}" for index in range(len(names))] else names


def _run_converter(estimator: Any, task: Task, names: list[str], use_float64: bool) -> Any:
    """Return the ONNX model. This modifies `estimator`."""
    import onnxmltools
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
    from skl2onnx.sklapi import CastTransformer

    library = type(estimator).__module__.partition(".")[0]
    shape = [None, estimator.n_features_in_]
    if library in ("xgboost", "lightgbm"):
        matrix = [("matrix", onnxmltools.convert.common.data_types.FloatTensorType(shape))]
        if library == "lightgbm":
            return onnxmltools.convert_lightgbm(estimator, initial_types=matrix)
        estimator.get_booster().feature_names = None  # the converter supports only column indices
        return onnxmltools.convert_xgboost(estimator, initial_types=matrix)
    for imputer in _find_string_imputers(estimator):
        imputer.missing_values = ""  # a string tensor cannot hold NaN
    numeric_type = DoubleTensorType if use_float64 else FloatTensorType
    inputs = [("matrix", numeric_type(shape))]
    if names and any(isinstance(step, ColumnTransformer) for step in _walk_steps(estimator)):
        learned = _collect_categories(estimator)
        reads_strings = any(isinstance(category, str) for category in learned)
        inputs = []
        for name in names:
            categories = task.features[name].categories or []
            as_text = not learned.isdisjoint(categories) or (reads_strings and not all(map(str.isdecimal, categories)))
            inputs.append((name, (StringTensorType if as_text else numeric_type)([None, 1])))
    if not use_float64:
        return convert_sklearn(estimator, initial_types=inputs)
    estimator.steps.insert(-1, ("to_float32", CastTransformer(dtype=np.float32)))  # as scikit-learn's trees do
    return expand_imputers(convert_sklearn(estimator, initial_types=inputs))


def _walk_steps(estimator: Any) -> Iterator[Any]:
    """Yield the estimator and, recursively, the steps of pipelines and column transformers."""
    yield estimator
    if isinstance(estimator, Pipeline | ColumnTransformer):
        for _, step, *_ in estimator.steps if isinstance(estimator, Pipeline) else estimator.transformers_:
            yield from _walk_steps(step)


def _collect_categories(estimator: Any) -> set[object]:
    """Return every category that the estimator's encoders learned."""
    return {value for step in _walk_steps(estimator) for column in getattr(step, "categories_", ()) for value in column}


def _find_string_imputers(estimator: Any) -> list[SimpleImputer]:
    imputers = [step for step in _walk_steps(estimator) if isinstance(step, SimpleImputer)]
    return [step for step in imputers if any(isinstance(value, str) for value in getattr(step, "statistics_", ()))]
