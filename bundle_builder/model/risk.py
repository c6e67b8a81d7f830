"""Fits one outcome's risk model: the base model, then the signals, then a head for each combination of signals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bundle.arrays import Floats, Integers, Mask
from bundle.forward import BASE_TERM, Head, HeadLogits, ModelInputs, Terms, list_signal_combinations, run_heads
from bundle.task import Training
from bundle_builder.existing.model import ExistingModel
from bundle_builder.model.base_model import BaseEnsemble, fit_base_ensemble
from bundle_builder.model.signals import Cohort, TrainedCodes, TrainedGraph, TrainedSignal, TrainingSet
from bundle_builder.model.splits import FOLD_COUNT, assign_folds
from site_adapter.concurrency import limit_library_threads
from site_adapter.stats.logistic import fit_logistic

SIGNALS: tuple[type[TrainedSignal], ...] = (TrainedGraph, TrainedCodes)
_HEAD_PENALTY = 30.0  # small cohorts cannot determine a head's weights, so these shrink strongly toward the priors
# Recalibration on a later period moves slope and intercept only as far as the period's size justifies.
_SLOPE_PENALTY = 50.0
_INTERCEPT_PENALTY = 25.0


@dataclass(frozen=True)
class RiskModel:
    base: BaseEnsemble | ExistingModel
    signals: dict[str, TrainedSignal]
    heads: list[Head]

    def build_inputs(self, cohort: Cohort) -> ModelInputs:
        site_terms: Terms = {}
        for signal in self.signals.values():
            site_terms |= signal.compute_site_terms(cohort)
        return ModelInputs(cohort.features, cohort.edges, site_terms, cohort.values)

    def compute_terms(self, inputs: ModelInputs) -> Terms:
        with limit_library_threads(len(inputs.features)):
            base_logits = self.base.predict_logits(inputs)
            terms = {BASE_TERM: base_logits} | inputs.site_terms
            for signal in self.signals.values():
                terms |= signal.compute_terms(inputs, base_logits)
        return terms

    def predict_logits(self, cohort: Cohort) -> HeadLogits:
        return run_heads(self.heads, self.compute_terms(self.build_inputs(cohort)))

    def export_networks(self) -> dict[str, bytes]:
        networks = self.base.export_networks()
        for signal in self.signals.values():
            networks |= signal.export_networks()
        return networks

    def recalibrate_heads(self, terms: Terms, labels: Floats, rows: Mask | Integers) -> RiskModel:
        """Return a copy whose heads have their intercept and slope refitted on `rows`."""
        if not len(labels := labels[rows]):
            return self
        heads = []
        for head in self.heads:
            logits = head.compute_logits(terms)[rows]
            centre = logits.mean()
            (slope_change,), shift = fit_logistic(
                (logits - centre)[:, None], labels, _SLOPE_PENALTY, offset=logits, intercept_penalty=_INTERCEPT_PENALTY
            )
            bias = head.bias + slope_change * (head.bias - centre) + shift
            weights = {name: weight * (1 + slope_change) for name, weight in head.weights.items()}
            heads.append(Head(signals=head.signals, bias=bias, weights=weights))
        return replace(self, heads=heads)


def fit_risk_model(
    cohort: Cohort,
    labels: Floats,
    weights: Floats,
    training: Training,
    rng: np.random.Generator,
    base: BaseEnsemble | ExistingModel | None,
) -> tuple[RiskModel, Terms]:
    """Return the model and each node's cross-fitted terms. Nodes whose label is NaN serve only as neighbours."""
    folds = assign_folds(cohort.patients, labels, rng)
    if base:  # an existing model was trained on none of the folds
        logits = base.predict_logits(ModelInputs(cohort.features, cohort.edges, {}, cohort.values))
        out_of_fold_logits = np.repeat(logits[:, None], FOLD_COUNT, axis=1)
    else:
        base, out_of_fold_logits = fit_base_ensemble(
            cohort.features, cohort.optional_columns, labels, weights, cohort.patients, folds, rng
        )
    data = TrainingSet(cohort, labels, weights, folds, out_of_fold_logits, training)
    signals: dict[str, TrainedSignal] = {}
    signal_terms: dict[str, Terms] = {}
    for signal_class in SIGNALS:
        if fitted := signal_class.fit(data):
            signals[signal_class.name], signal_terms[signal_class.name] = fitted
    heads = []
    for names in list_signal_combinations(list(signals)):
        terms = {BASE_TERM: out_of_fold_logits[np.arange(len(folds)), folds]}
        priors = {BASE_TERM: 1.0}
        for name in names:
            terms |= signal_terms[name]
            priors |= signals[name].priors
        if training.preset == "published" and "graph" in names:  # the papers' model is GraphSAGE alone
            heads.append(_fit_head(names, {"sage": terms["sage"]}, labels, {"sage": 1.0}, penalty=1.0))
        else:
            heads.append(_fit_head(names, terms, labels, priors, _HEAD_PENALTY))
    return RiskModel(base, signals, heads), terms  # the last combination includes every signal


def _fit_head(
    signals: Sequence[str], terms: Terms, labels: Floats, priors: Mapping[str, float], penalty: float
) -> Head:
    """Fit on every labelled node, without class balancing. A term that is always zero gets no weight."""
    is_labelled = ~np.isnan(labels)
    names = [name for name in terms if terms[name][is_labelled].any()]
    inputs = np.column_stack([np.empty((len(labels), 0)), *(terms[name] for name in names)])
    prior = np.array([priors[name] for name in names])
    weights, bias = fit_logistic(inputs[is_labelled], labels[is_labelled], penalty, prior=prior)
    return Head(signals=tuple(signals), bias=bias, weights=dict(zip(names, weights.tolist(), strict=True)))
