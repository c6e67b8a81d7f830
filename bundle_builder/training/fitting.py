"""Encodes home's nodes as model inputs, fits a risk model for each outcome, and validates it temporally.

Temporal validation evaluates on home's latest period a model that was trained and calibrated on the earlier ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit

from bundle.arrays import Floats, Integers, Mask
from bundle.card import Balance, HeldOut, Performance
from bundle.code_group import CodeGroup, compute_idf, compute_tfidf
from bundle.errors import DataError, UsageError, suggest_choice
from bundle.forward import HeadLogits, Terms, run_heads
from bundle.limits import MIN_PATIENTS, round_count
from bundle.schema import CategoryEncoding, FeatureSchema
from bundle.task import Task
from bundle_builder.existing.model import ExistingModels
from bundle_builder.model import splits
from bundle_builder.model.balancing import compute_balance, compute_training_weights
from bundle_builder.model.disclosure import get_shareable_descriptions, select_shareable_groups
from bundle_builder.model.risk import RiskModel, fit_risk_model
from bundle_builder.model.signals import Cohort
from bundle_builder.training.schema_learning import learn_schema
from site_adapter.concurrency import limit_library_threads
from site_adapter.config.site import Edges
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix
from site_adapter.graph.recipe import GraphRecipe, fit_recipe
from site_adapter.progress import log
from site_adapter.scoring.signals import format_signals
from site_adapter.stats.inference import compute_auroc, count_minority_patients
from site_adapter.stats.logistic import compute_calibration_slope

_MAX_ABLATION_NODES = 40_000  # the model runs on these once for each optional feature
_MIN_PAIRS_FOR_THREE_DECIMALS = 1_000


@dataclass(frozen=True)
class HomeData:
    """Home's nodes, encoded with a schema, a graph recipe and a code vocabulary learned from a subset of them."""

    task: Task
    dataset: NodeDataset
    schema: FeatureSchema
    recipe: GraphRecipe
    cohort: Cohort
    existing: ExistingModels


def encode_home(
    task: Task, dataset: NodeDataset, edges: Edges, training_mask: Mask, existing: ExistingModels
) -> HomeData:
    """Learn the encoding from the nodes in `training_mask`, and apply it to every node."""
    subset = dataset[training_mask]
    schema = learn_schema(task, subset, edges)
    if not schema.width:
        raise DataError(f"Training needs a feature with a value that {MIN_PATIENTS} patients share; none has one.")
    training = task.training
    recipe = fit_recipe(
        subset, edges, training.neighbours, training.threshold, one_per_patient=task.one_neighbour_per_patient
    )
    graph = recipe.build(dataset)
    groups = [] if training.preset == "published" else select_shareable_groups(subset.history, subset.patients)
    group_counts = [round_count(count) for count in subset.history.reindex_columns(groups).sum(axis=0)]
    idf = compute_idf(group_counts, round_count(len(subset)))
    cohort = Cohort(
        features=dataset.encode_features(schema),
        optional_columns=[columns for name, columns in schema.columns.items() if not task.features[name].required],
        has_graph=recipe.embedder is not None,
        edges=graph.edges,
        load=graph.code_load,
        groups=groups,
        codes=compute_tfidf(dataset.history.reindex_columns(groups), idf),
        patients=dataset.patients,
        descriptions=get_shareable_descriptions(subset),
        values=build_raw_value_matrix(task, dataset.values) if existing else np.empty((0, 0)),
    )
    return HomeData(task, dataset, schema, recipe, cohort, existing)


def fit_outcome(home: HomeData, outcome: str, labels: Floats) -> tuple[RiskModel, Terms, dict[str, Balance]]:
    """Return the model, each node's cross-fitted terms, and the balance of the matching covariates."""
    training = home.task.training
    rng = np.random.default_rng(training.seed)
    names, covariates = _build_matching_covariates(home)
    weights = compute_training_weights(training.balance, labels, covariates, rng)
    with limit_library_threads(len(labels)):
        model, terms = fit_risk_model(home.cohort, labels, weights, training, rng, home.existing.get(outcome))
    return model, terms, compute_balance(names, covariates, labels, weights)


def _build_matching_covariates(home: HomeData) -> tuple[list[str], Floats]:
    """Return the column names and the matrix for propensity matching."""
    match = home.task.training.match
    history = home.dataset.history
    names: list[str] = []
    columns: list[Floats] = [np.empty((len(home.dataset), 0))]
    if not match:
        return names, columns[0]
    for name in match.features:
        encoding = home.schema.features[name]
        levels = [f"{name}: {value}" for value in encoding.shares] if isinstance(encoding, CategoryEncoding) else [name]
        names += levels
        columns.append(home.cohort.features[:, home.schema.columns[name]][:, : len(levels)])
    shareable = select_shareable_groups(history, home.dataset.patients) if match.groups else []
    for name in match.groups:
        group = CodeGroup.from_code(name)
        variants = [group, group.earlier]
        if set(variants).isdisjoint(shareable):
            suggestion = suggest_choice(name, map(str, shareable))
            raise UsageError(f"training.match: fewer than {MIN_PATIENTS} patients have '{name}'. {suggestion}")
        names.append(name)
        columns.append(history.reindex_columns(variants).toarray().max(axis=1, keepdims=True))
    return names, np.hstack(columns).astype(float)


def assign_periods(task: Task, dataset: NodeDataset) -> Integers:
    """Split the nodes up to the last known label, so that pending labels at the end do not shrink the test set."""
    end = 1 + int(np.flatnonzero(np.any([labels.known for labels in dataset.labels.values()], axis=0))[-1])
    periods = splits.split_patients_by_time(dataset.patients[:end], np.random.default_rng(task.training.seed))
    return np.append(periods, np.full(len(dataset) - end, splits.EXCLUDED))


def fit_on_periods(home: HomeData, outcome: str, periods: Integers) -> tuple[RiskModel, HeadLogits] | None:
    """Train on the first period and calibrate on the second. Return the model and all logits, or None.

    The result is None unless each class has one training patient for each fold.
    """
    labels = home.dataset.labels[outcome].values
    training_labels = np.where(periods == splits.TRAIN, labels, np.nan)
    if count_minority_patients(training_labels, home.cohort.patients) < splits.FOLD_COUNT:
        return None
    model, _, _ = fit_outcome(home, outcome, training_labels)
    terms = model.compute_terms(model.build_inputs(home.cohort))
    model = model.recalibrate_heads(terms, labels, (periods == splits.CALIBRATE) & ~np.isnan(labels))
    return model, run_heads(model.heads, terms)


def evaluate_training(task: Task, dataset: NodeDataset, edges: Edges, existing: ExistingModels) -> dict[str, HeldOut]:
    """Return test-period results for each outcome that has enough events there."""
    periods = assign_periods(task, dataset)
    if not (test_labels := _select_test_labels(dataset, periods)):
        return {}
    home = encode_home(task, dataset, edges, periods == splits.TRAIN, existing)
    results = {}
    for outcome, labels in test_labels.items():
        log.info("Testing '%s' on home's latest period", outcome)
        if fitted := fit_on_periods(home, outcome, periods):
            model, logits = fitted
            full_auroc = compute_auroc(labels, logits.with_all_signals, dataset.patients).value
            ablations = _compute_ablation_aurocs(home, model, labels, full_auroc)
            results[outcome] = _summarize_results(labels, dataset.patients, logits.by_signals, ablations)
    return results


def evaluate_existing(
    task: Task, dataset: NodeDataset, models: ExistingModels, logits: Mapping[str, Floats]
) -> dict[str, HeldOut]:
    """Return test-period results of unadapted existing models, given each outcome's `logits` for every node."""
    optional_features = [name for name, feature in task.features.items() if not feature.required]
    results = {}
    for outcome, labels in _select_test_labels(dataset, assign_periods(task, dataset)).items():
        rows = ~np.isnan(labels)
        ablations = {}
        for name in optional_features:
            ablated = models[outcome].predict_checked_logits(_ablate_values(task, dataset.values[rows], [name]))
            ablations[name] = compute_auroc(labels[rows], ablated, dataset.patients[rows]).value
        results[outcome] = _summarize_results(labels, dataset.patients, {frozenset(): logits[outcome]}, ablations)
    return results


def _select_test_labels(dataset: NodeDataset, periods: Integers) -> dict[str, Floats]:
    """Return labels that are NaN outside the test period, for each outcome that has enough events in it."""
    masked = {name: np.where(periods == splits.TEST, labels.values, np.nan) for name, labels in dataset.labels.items()}
    return {
        name: labels
        for name, labels in masked.items()
        if count_minority_patients(labels, dataset.patients) >= MIN_PATIENTS
    }


def _summarize_results(
    labels: Floats, patients: Integers, logits_by_signals: Mapping[frozenset[str], Floats], ablations: dict[str, float]
) -> HeldOut:
    rows = ~np.isnan(labels)
    return HeldOut(
        nodes=round_count(rows.sum()),
        events=round_count(labels[rows].sum()),
        by_signals={
            format_signals(signals): compute_performance(labels[rows], logits[rows], patients[rows])
            for signals, logits in logits_by_signals.items()
        },
        auroc_without={name: round(auroc, _get_auroc_decimals(labels)) for name, auroc in ablations.items()},
    )


def compute_performance(labels: Floats, logits: Floats, patients: Integers) -> Performance:
    """Return discrimination and calibration, rounded for the model card."""
    auroc = compute_auroc(labels, logits, patients)
    decimals = _get_auroc_decimals(labels)
    return Performance(
        auroc=round(auroc.value, decimals),
        auroc_low=round(max(auroc.interval[0], 0), decimals),
        auroc_high=round(min(auroc.interval[1], 1), decimals),
        slope=round(compute_calibration_slope(labels, logits), 2),
        observed_to_expected=round(float(labels.sum() / expit(logits).sum()), 2),
    )


def _get_auroc_decimals(labels: Floats) -> int:
    """Return 2 for few pairs, where three decimals would disclose the counts of events and non-events."""
    pair_count = (labels == 1).sum() * (labels == 0).sum()
    return 3 if pair_count >= _MIN_PAIRS_FOR_THREE_DECIMALS else 2


def _compute_ablation_aurocs(home: HomeData, model: RiskModel, labels: Floats, full_auroc: float) -> dict[str, float]:
    """Return the AUROC without each optional feature: `full_auroc` minus the loss on the latest nodes."""
    ablations = {name: [name] for name, feature in home.task.features.items() if not feature.required}
    ablations |= {"all of them": list(ablations)} if len(ablations) > 1 else {}
    end = int(np.flatnonzero(~np.isnan(labels))[-1]) + 1
    rows = slice(max(end - _MAX_ABLATION_NODES, 0), end)
    cohort = home.cohort[rows]
    dataset = home.dataset[rows]

    def compute_ablated_auroc(absent: list[str]) -> float:
        values = _ablate_values(home.task, dataset.values, absent) if home.existing else cohort.values
        ablated = replace(cohort, features=dataset.encode_features(home.schema, absent), values=values)
        return compute_auroc(labels[rows], model.predict_logits(ablated).with_all_signals, dataset.patients).value

    baseline = compute_ablated_auroc([]) if ablations else np.nan
    if not np.isfinite(baseline):
        return {}
    return {name: full_auroc - baseline + compute_ablated_auroc(absent) for name, absent in ablations.items()}


def _ablate_values(task: Task, values: pd.DataFrame, absent: list[str]) -> Floats:
    """Return the raw value matrix without the `absent` features, recomputing the formulas that depend on them."""
    columns = {name: values[name].to_numpy() for name in values if name not in absent}
    changed = set(absent)
    for name, feature in task.formula_features.items():
        if name not in absent and changed.intersection(feature.parsed.names):
            columns[name] = feature.parsed.evaluate(columns, len(values))
            changed.add(name)
    return build_raw_value_matrix(task, pd.DataFrame(columns, values.index))
