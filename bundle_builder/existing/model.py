"""Wraps an imported model or an equation as the base of a risk model, and checks it on probes.

Probes are synthetic patients, none of whom is derived from a real patient's row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import numpy as np
import pandas as pd

from bundle.arrays import Floats
from bundle.errors import UsageError
from bundle.features import Feature, Quantity
from bundle.forward import ModelInputs, Stages
from bundle.model import DeclaredExisting, decode_categories, risks_to_logits
from bundle.network import Network
from bundle.schema import Encoding, FeatureSchema, NumberEncoding
from bundle.task import Task
from site_adapter.features.encoding import build_raw_value_matrix

MAX_ERROR_LENGTH = 400
"""The number of characters quoted from another library's error."""
EMPTY_SCHEMA = FeatureSchema(features={}, codes_from=timedelta(0), outcome_rates={})
_PROBE_COUNT = 400
_MISSING_RATE = 0.15  # in the second half of the probes
_GRID_SIZE = 41  # points across a feature's range, including both ends
_DEFAULT_RANGE = (1.0, 100.0)  # positive, so that logs and ratios are defined
_BATCH_TOLERANCE = 1e-6  # float32 sums may run in a different order in a different batch
_MAX_STABLE_LOGIT = 4.6  # a risk of 1% or 99%; beyond it, float32 error approaches the known answers' tolerance
_UNBATCHED_COUNT = 5  # the number of probes that are also scored individually


@dataclass(frozen=True)
class ExistingModel:
    """One outcome's base model, if it was trained elsewhere."""

    declaration: DeclaredExisting
    stages: Stages
    onnx_by_stage: dict[str, bytes]
    min_leaf_patients: float = np.inf
    """No parameter is fitted on home's patients. The card says that the original sample is unknown."""

    @classmethod
    def from_declaration(cls, declaration: DeclaredExisting, outcome: str, onnx_by_stage: dict[str, bytes]) -> Self:
        networks = {name: Network("The model", onnx, declaration.operators) for name, onnx in onnx_by_stage.items()}
        return cls(declaration, Stages(outcome, networks), onnx_by_stage)

    def predict_risks(self, values: Floats) -> Floats:
        try:
            return self.declaration.predict_risks(self.stages, values)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise UsageError(f"The model cannot run on the task's features. {str(error)[:MAX_ERROR_LENGTH]}") from error

    def predict_checked_logits(self, values: Floats) -> Floats:
        """Return uncentred logits, or raise UsageError if any is undefined. The error quotes no patient values."""
        logits = risks_to_logits(self.predict_risks(values))
        if invalid_count := int(np.isnan(logits).sum()):
            raise UsageError(
                f"The model gives no risk from 0 to 1 for '{self.stages.outcome}' in {invalid_count:,} of home's "
                "nodes. Give each feature a `range` within which the model is defined."
            )
        return logits

    def centre_logits(self, centres: dict[str, float]) -> Self:
        """Return a copy whose `predict_logits` subtracts the outcome's centre."""
        return replace(self, declaration=self.declaration.model_copy(update={"centres": centres}))

    def predict_logits(self, inputs: ModelInputs) -> Floats:
        return self.declaration.predict_logits(self.stages, inputs)

    def export_networks(self) -> dict[str, bytes]:
        return self.onnx_by_stage

    def to_declaration(self) -> DeclaredExisting:
        return self.declaration


type ExistingModels = Mapping[str, ExistingModel]
"""The base model of each outcome. Empty if the base models are to be trained."""


def generate_probe_values(task: Task, schema: FeatureSchema) -> Floats:
    """Return raw values, [probes, features]. The first half is complete, the rest has NaNs, and the last is all NaN."""
    rng = np.random.default_rng(0)
    rows = np.arange(_PROBE_COUNT)
    columns = {}
    for name, feature in task.features.items():
        if name not in task.formula_features:
            is_missing = ((rng.random(_PROBE_COUNT) < _MISSING_RATE) & (rows >= _PROBE_COUNT // 2)) | (rows == rows[-1])
            candidates = _list_candidate_values(feature, schema.features.get(name))
            column = np.where(is_missing, np.nan, rng.choice(candidates, _PROBE_COUNT))
            columns[name] = decode_categories(column, feature.categories, None) if feature.categories else column
    for name, formula in task.formula_features.items():
        columns[name] = formula.parsed.evaluate(columns, _PROBE_COUNT)
    return build_raw_value_matrix(task, pd.DataFrame(columns))


def _list_candidate_values(feature: Feature, encoding: Encoding | None) -> Floats:
    if feature.categories:
        return np.arange(len(feature.categories), dtype=float)
    if isinstance(encoding, NumberEncoding) and encoding.knots:  # the bundle discloses these in any case
        return np.array(encoding.knots)
    if feature.counts_rows:
        return np.array([0.0, 1.0])
    bounds = feature.range if isinstance(feature, Quantity) and feature.is_level else None
    low, high = bounds or _DEFAULT_RANGE
    return np.linspace(low, high, _GRID_SIZE)


def check_probe_risks(model: ExistingModel, probes: Floats) -> None:
    """Raise UsageError unless every probe gets a probability that is independent of the rest of its batch."""
    risks = model.predict_risks(probes)
    if len(invalid := np.flatnonzero(np.isnan(risks_to_logits(risks)))):
        raise UsageError(_describe_invalid_risk(model, probes[invalid[0]], risks[invalid[0]]))
    unbatched = np.concatenate([model.predict_risks(probe[None]) for probe in probes[:_UNBATCHED_COUNT]])
    if not np.allclose(unbatched, risks[:_UNBATCHED_COUNT], rtol=0, atol=_BATCH_TOLERANCE):
        raise UsageError("The model's risk for one patient depends on the other rows in the batch; it must not.")


def _describe_invalid_risk(model: ExistingModel, probe: Floats, risk: float) -> str:
    declaration = model.declaration
    outcome = model.stages.outcome
    if declaration.kind == "imported":
        return (
            f"The model gives {risk:.3g} for a synthetic patient, which is not a probability. Export a classifier's "
            "probabilities, and not its raw scores or a regressor."
        )
    categories = declaration.features
    input_names = declaration.equations[outcome].parsed.names
    inputs = {name: value for name, value in zip(categories, probe, strict=True) if name in input_names}
    if missing := [name for name, value in inputs.items() if np.isnan(value)]:
        return (
            f"equations.{outcome} gives no risk where {' or '.join(map(repr, missing))} is missing, as any value may "
            f"be in a single stay. Give a default, such as coalesce({missing[0]}, 0) with a typical value instead of "
            "0, or coalesce(sex == 'male', 0) for a category."
        )
    assignments = ", ".join(
        f"{name} = {categories[name][int(value)] if categories[name] else format(value, 'g')}"
        for name, value in inputs.items()
    )
    return (
        f"equations.{outcome} gives {risk:.3g}, which is not a risk from 0 to 1, for {assignments}. Correct it, or "
        "give the features a `range` within which it is valid. A score's points must be converted to a risk."
    )


def select_known_answer_values(task: Task, schema: FeatureSchema, models: ExistingModels) -> Floats:
    """Return the probes in random order, except that those with extreme risks come last."""
    probes = np.random.default_rng(0).permutation(generate_probe_values(task, schema))
    magnitudes = np.abs([model.predict_checked_logits(probes) for model in models.values()]).max(axis=0)
    return np.asarray(probes[np.argsort(np.maximum(magnitudes, _MAX_STABLE_LOGIT), kind="stable")])
