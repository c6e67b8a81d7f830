"""Adjusts the frozen model to a site's past outcomes, by recalibration or by a ridge logistic correction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.sparse import csr_array, hstack

from bundle.arrays import Floats, Integers, Sparse
from bundle.code_group import compute_idf, compute_tfidf
from bundle.forward import HeadLogits
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.vocabulary import Vocabulary
from site_adapter.graph.neighbours import QUANTIZATION_SCALE
from site_adapter.scoring.signals import NodeInputs, SignalChoice, select_logits
from site_adapter.stats.inference import compare_aurocs
from site_adapter.stats.logistic import (
    build_hinge_features,
    compute_calibration_intercept,
    compute_log_loss,
    fit_logistic,
)

OutcomeUse = Literal["none", "intercept", "slope", "correction"]
type InputBuilder = Callable[[Integers | slice], NodeInputs]
"""Builds the inputs of the given rows, since those of all rows may not fit in memory."""

MIN_EVENTS = 5
_DROP_SIGNAL_Z = -2  # a signal is dropped only if it lowers AUROC significantly
_MIN_EVENTS_TO_DROP_SIGNAL = 20  # with fewer, that test is unreliable
_SLOPE_PENALTY = 0.1  # keeps the slope finite if the classes are separable

_MIN_EVENTS_TO_TUNE_PENALTY = 200  # with fewer, cross-validation does worse than the default
_DEFAULT_PENALTY = 1.0
_PENALTIES = (0.3, 1.0, 3.0, 10.0)
_FOLD_COUNT = 3
_MAX_CORRECTION_NODES = 100_000  # the latest; bounds the time and memory of a fit
_MIN_GROUP_NODES = 3  # a rarer group has no coefficient
# Under one shared penalty, the scale of each block of inputs sets how far its coefficients can move.
_GROUP_SCALE = 0.7
_VECTOR_SCALE = 0.5
_FEATURE_SCALE = 0.1
_LOGIT_SCALE = 0.2
_LOAD_AND_LOGIT_COLUMNS = 3  # the last columns, whose penalty is not tuned


@dataclass(frozen=True)
class Correction:
    """The `outcomes` signal: a ridge logistic regression with the frozen model's logit as its offset."""

    groups: Vocabulary
    idf: Floats
    centre: float
    """The mean logit of the training nodes."""
    coefficients: Floats
    intercept: float

    def correct_logits(self, inputs: NodeInputs, logits: Floats) -> Floats:
        sparse, dense = self.build_design_blocks(inputs, logits)
        group_coefficients, dense_coefficients = np.split(self.coefficients, [sparse.shape[1]])
        return np.asarray(logits + sparse @ group_coefficients + dense @ dense_coefficients + self.intercept)

    def build_design_blocks(self, inputs: NodeInputs, logits: Floats) -> tuple[Sparse, Floats]:
        """Return the sparse and the dense columns of the design matrix."""
        tfidf = compute_tfidf(inputs.history.reindex_columns(self.groups), self.idf)
        dense = [
            _VECTOR_SCALE / QUANTIZATION_SCALE * inputs.vectors,
            _FEATURE_SCALE * build_hinge_features(inputs.features),
            (_LOGIT_SCALE * np.column_stack([inputs.code_load, logits - self.centre])).astype(np.float32),
        ]
        return _GROUP_SCALE * tfidf, np.hstack(dense)


@dataclass(frozen=True)
class Adjustment:
    """One outcome's correction, or else its recalibration. It applies only to nodes from the fit's `until` on."""

    signals: list[str]
    correction: Correction | None
    intercept: float = 0.0
    slope: float = 1.0

    def compute_logits(self, inputs: NodeInputs, heads: HeadLogits) -> Floats:
        logits = select_logits(heads, self.signals)
        if self.correction:
            return self.correction.correct_logits(inputs, logits)
        return self.intercept + self.slope * logits


def fit_adjustment(
    signals: list[str],
    heads: HeadLogits,
    build_inputs: InputBuilder,
    dataset: NodeDataset,
    outcome: str,
    use: OutcomeUse,
) -> tuple[Adjustment | None, list[SignalChoice]]:
    """Return the adjustment for `outcome`, or None if there are too few events, and the choices that it made."""
    labels = dataset.labels[outcome]
    is_known = labels.known
    known_labels = labels.values[is_known]
    event_count = int(known_labels.sum())
    minority_count = min(event_count, len(known_labels) - event_count)
    sample = f"{event_count:,} events in {len(known_labels):,} predictions"
    if minority_count < MIN_EVENTS:
        reason = f"{sample}, and it needs {MIN_EVENTS} with the outcome and {MIN_EVENTS} without"
        return None, [SignalChoice("outcomes", False, labels.unknown_reason or reason, outcome)]
    if use != "correction":
        logits = select_logits(heads, signals)[is_known]
        if use == "slope":
            (slope,), intercept = fit_logistic(logits[:, None], known_labels, _SLOPE_PENALTY, prior=1.0)
        else:
            slope, intercept = 1.0, compute_calibration_intercept(known_labels, logits)
        reason = f"intercept {intercept:+.2f} and slope {slope:.2f}, from {sample}"
        adjustment = Adjustment([*signals, "recalibrated"], None, intercept, float(slope))
        return adjustment, [SignalChoice("recalibrated", True, reason, outcome)]
    choices = []
    for signal in reversed(signals) if minority_count >= _MIN_EVENTS_TO_DROP_SIGNAL else ():
        remaining = [other for other in signals if other != signal]
        with_signal, without_signal = (select_logits(heads, subset)[is_known] for subset in (signals, remaining))
        z = compare_aurocs(known_labels, with_signal, without_signal, dataset.patients[is_known]).z
        if z < _DROP_SIGNAL_Z:
            signals = remaining
            reason = f"it clearly lowers AUROC here (paired DeLong z {z:.1f})"
            choices.append(SignalChoice(signal, False, reason, outcome))
    correction = _fit_correction(build_inputs, select_logits(heads, signals), labels.values, dataset.patients)
    return Adjustment([*signals, "outcomes"], correction), [*choices, SignalChoice("outcomes", True, sample, outcome)]


def _fit_correction(build_inputs: InputBuilder, logits: Floats, labels: Floats, patients: Integers) -> Correction:
    """Fit on the most recent nodes whose label is not NaN."""
    rows = np.flatnonzero(~np.isnan(labels))[-_MAX_CORRECTION_NODES:]
    inputs = build_inputs(rows)
    logits = logits[rows]
    labels = labels[rows]
    history = inputs.history
    columns = np.flatnonzero(history.counts >= _MIN_GROUP_NODES)
    idf = compute_idf(history.counts[columns], len(rows))
    unfitted = Correction([history.names[column] for column in columns], idf, float(logits.mean()), np.empty(0), 0.0)
    sparse, dense = unfitted.build_design_blocks(inputs, logits)
    design = hstack([sparse, csr_array(dense)], format="csr")
    # A patient's fold depends on the index of their first node, so that later rows of the extract cannot change it.
    _, first_rows, patient_indices = np.unique(patients[rows], return_index=True, return_inverse=True)
    folds = first_rows[patient_indices] % _FOLD_COUNT

    def fit_subset(subset: Integers | slice, penalty: float) -> tuple[Floats, float]:
        penalties = np.full(design.shape[1], penalty)
        penalties[-_LOAD_AND_LOGIT_COLUMNS:] = _DEFAULT_PENALTY
        return fit_logistic(design[subset], labels[subset], penalties, offset=logits[subset], intercept_penalty=1)

    def cross_validate_penalty(penalty: float) -> float:
        loss = 0.0
        for fold in range(_FOLD_COUNT):
            coefficients, intercept = fit_subset(np.flatnonzero(folds != fold), penalty)
            loss += float(compute_log_loss(labels, logits + design @ coefficients + intercept)[folds == fold].sum())
        return loss

    can_tune = min(labels.sum(), (1 - labels).sum()) >= _MIN_EVENTS_TO_TUNE_PENALTY
    penalty = min(_PENALTIES, key=cross_validate_penalty) if can_tune else _DEFAULT_PENALTY
    coefficients, intercept = fit_subset(slice(None), penalty)
    return replace(unfitted, coefficients=coefficients, intercept=intercept)
