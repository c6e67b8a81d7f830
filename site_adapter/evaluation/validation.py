"""Runs the external validation behind `evaluate`, or the readiness assessment while no outcome is known.

The model is compared with its ablations, a locally trained baseline and existing scores.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from scipy.special import expit

from bundle.arrays import Floats, Integers, Mask
from bundle.code_group import CodeGroup, compute_idf, compute_tfidf
from bundle.compact_repr import CompactRepr
from bundle.forward import HeadLogits
from bundle.loading import Bundle
from bundle.task import Task
from site_adapter.checks.distributions import summarize_features
from site_adapter.concurrency import run_in_background
from site_adapter.evaluation import validation_tables
from site_adapter.evaluation.metrics import Sample, compute_alert_metrics, compute_metrics
from site_adapter.evaluation.readiness import Readiness, assess_readiness
from site_adapter.evaluation.training_data import detect_training_data
from site_adapter.evaluation.verdicts import Status, derive_verdicts
from site_adapter.features.cohort.outcomes import get_event_column
from site_adapter.features.cohort.sampling import sample_one_node_per_stay
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix
from site_adapter.graph.embedder import fit_embedder
from site_adapter.progress import log
from site_adapter.scoring.adjustment import MIN_EVENTS
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import Predictions
from site_adapter.scoring.signals import select_logits
from site_adapter.stats.inference import Placements
from site_adapter.stats.logistic import build_hinge_features, fit_logistic

_TRAINING_DATA_NOTE = "The model was trained on these stays, so they cannot pass it. They show: "
_COMPARISON_COLUMNS = ["alternative", "nodes", "auroc", "model_auroc", "difference", "low", "high", "z", "p"]
_MAX_CATEGORY_LEVELS = 50  # rarer levels would only add columns
_MAX_Z_SCORE = 3  # about the range of home's normal scores
_MAX_TRAINING_ROWS = 100_000  # the ridge baseline trains on the latest rows, which bounds its time
_MIN_GROUP_ROWS = 3  # a rarer code group gets no coefficient
_FEATURE_SCALE = 0.3  # relative to the codes; under one shared penalty, it limits the features' coefficients


@dataclass(frozen=True, repr=False)
class Evaluation(CompactRepr):
    """The result of `evaluate`. Each table after the first two has a column `outcome`. NaN means not estimable."""

    bundle_id: str
    characteristics: pd.DataFrame
    code_groups: pd.DataFrame
    cohort: pd.DataFrame
    flow: pd.DataFrame
    metrics: pd.DataFrame
    calibration: pd.DataFrame
    decision_curve: pd.DataFrame
    risk_distribution: pd.DataFrame
    subgroups: pd.DataFrame
    sample_size: pd.DataFrame
    comparisons: pd.DataFrame
    verdicts: pd.DataFrame
    """The report's conclusions: a `topic`, its `status` and the `reason`."""
    findings: list[str] = field(default_factory=list)
    """One line for each warning of the checks, and for each finding that the site accepted."""
    training_data: str | None = None
    """The evidence that the extract is home's training data, and so no external validation. Otherwise None."""
    readiness: Readiness | None = None
    """Set only if no outcome is known. Every metric that requires outcomes is then NaN."""
    early_warning: pd.DataFrame | None = None
    """Set only for a task with a schedule: each tier's alert metrics, with repeated alerts suppressed."""
    real_dates: bool = True
    """False under `calendar: shifted`."""

    def get_outcome_tables(self, outcome: str) -> dict[str, pd.DataFrame]:
        """Return the rows for `outcome` of each table that has a column `outcome`, by attribute name."""
        tables = {name: value for name, value in vars(self).items() if isinstance(value, pd.DataFrame)}
        return {name: table[table.outcome == outcome] for name, table in tables.items() if "outcome" in table}

    def to_json(self) -> str:
        def convert_value(value: object) -> object:
            if isinstance(value, pd.DataFrame):
                return json.loads(value.to_json(orient="records", date_format="iso"))
            return vars(value)

        return json.dumps(self, default=convert_value, indent=1)


def get_evaluation_mask(fit: Fit, dataset: NodeDataset, outcome: str) -> Mask:
    """Select the nodes with a known label. If the fit used outcomes, select only those from `fit.until` on."""
    known = dataset.labels[outcome].known
    return known & (dataset.nodes.predicted_at >= fit.until).to_numpy() if fit.adjustments else known


def select_sample(dataset: NodeDataset, predictions: Predictions, outcome: str, mask: Mask) -> Sample:
    return Sample(dataset.labels[outcome].values, expit(predictions.logits[outcome]), dataset.patients)[mask]


def validate_model(
    bundle: Bundle, fit: Fit, dataset: NodeDataset, predictions: Predictions, *, real_dates: bool, findings: list[str]
) -> Evaluation:
    has_labels = any(labels.known.any() for labels in dataset.labels.values())
    # The unadapted graph is the slowest step and most other steps are single-threaded, so they run concurrently.
    with run_in_background(
        lambda: _compute_unadapted_heads(bundle, fit, dataset, predictions) if has_labels else {}
    ) as unadapted_heads:
        training_data = detect_training_data(bundle, dataset)
        rows = sample_one_node_per_stay(dataset.nodes) if bundle.task.schedule else slice(None)
        characteristics = summarize_features(bundle.task, dataset.values.iloc[rows], bundle.schema)
        tables_by_name = defaultdict(list)
        for outcome in bundle.task.outcomes:
            log.info("Evaluating '%s'", outcome)
            mask = get_evaluation_mask(fit, dataset, outcome)
            sample = select_sample(dataset, predictions, outcome, mask)
            tables = _build_outcome_tables(bundle.task, fit, dataset, outcome, mask, sample, real_dates=real_dates)
            ridge_logits = _compute_ridge_logits(bundle, fit, dataset, outcome, predictions.fitted_count)
            unadapted = unadapted_heads.result().get(outcome)
            tables["comparisons"] = _compare_alternatives(fit, dataset, predictions, outcome, unadapted, ridge_logits)
            unadjusted = None
            if outcome in fit.adjustments:
                label_free_logits = fit.compute_label_free_logits(outcome, predictions.heads[outcome])
                unadjusted = replace(sample, risks=expit(label_free_logits[mask]))
            verdicts = derive_verdicts(sample, tables, unadjusted, has_rate=outcome in fit.rate_shifts)
            table = tables["verdicts"] = pd.DataFrame(verdicts).astype(str)
            if training_data:  # it can reveal a fault, but its metrics are too optimistic for a pass
                is_passed = table.status == Status.PASSED
                table.loc[is_passed, "reason"] = _TRAINING_DATA_NOTE + table.reason
                table.loc[is_passed, "status"] = str(Status.NOT_TESTED)
            for name, table in tables.items():
                table.insert(0, "outcome", outcome)
                tables_by_name[name].append(table)
    return Evaluation(
        bundle.id,
        characteristics,
        validation_tables.build_code_prevalence_table(bundle, dataset),
        findings=findings,
        real_dates=real_dates,
        training_data=training_data.reason if training_data else None,
        readiness=None if has_labels else assess_readiness(bundle, fit, dataset, predictions),
        **{name: pd.concat(parts, ignore_index=True) for name, parts in tables_by_name.items()},
    )


def _build_outcome_tables(
    task: Task, fit: Fit, dataset: NodeDataset, outcome: str, mask: Mask, sample: Sample, *, real_dates: bool
) -> dict[str, pd.DataFrame]:
    """Return the tables that require no alternative model, by their attribute names in `Evaluation`."""
    times = dataset.nodes.predicted_at[mask]
    thresholds = dict(zip(("medium", "high"), fit.tiers[outcome], strict=True))
    metrics = compute_metrics(sample.labels, sample.risks, sample.patients, thresholds)
    cohort = {
        "nodes": len(sample),
        "patients": len(np.unique(sample.patients)),
        "events": sample.event_count,
        "expected": sample.expected_event_count,
        "first": times.min() if real_dates else pd.NaT,
        "last": times.max() if real_dates else pd.NaT,
        "signals": fit.format_signals(outcome),
    }
    prevalence = float(sample.labels.mean()) if len(sample) else np.nan
    required_sizes = validation_tables.compute_required_sizes(prevalence, sample.risks, metrics.value[0])
    sizes = pd.DataFrame(required_sizes.items(), columns=["aim", "needed"])
    # The repeated predictions of a stay are not independent, so they count once.
    sizes["nodes"] = dataset.nodes.stay_id[mask].nunique() if task.schedule else len(sample)
    tables = {
        "cohort": pd.DataFrame([cohort]),
        "flow": validation_tables.build_flow_table(dataset, outcome, mask),
        "metrics": metrics,
        "calibration": validation_tables.compute_calibration_curve(sample),
        "decision_curve": validation_tables.compute_decision_curve(sample.labels, sample.risks),
        "risk_distribution": validation_tables.compute_risk_histogram(sample),
        "subgroups": validation_tables.build_subgroup_table(sample, dataset.subgroups[mask], thresholds["high"]),
        "sample_size": sizes.assign(enough=sizes.nodes >= sizes.needed),
    }
    if task.schedule and (column := get_event_column(outcome)) in dataset.candidates:
        nodes = dataset.nodes.loc[mask, ["node_id", "stay_id", "patient_id", "predicted_at"]]
        nodes = nodes.merge(dataset.candidates[["node_id", "discharged_at", column]], "left", on="node_id")
        nodes = nodes.assign(risk=sample.risks, event_at=nodes[column].where(sample.labels == 1))
        tables["early_warning"] = compute_alert_metrics(nodes, task.schedule, thresholds)
    return tables


def _compute_unadapted_heads(
    bundle: Bundle, fit: Fit, dataset: NodeDataset, predictions: Predictions
) -> dict[str, HeadLogits]:
    """Compute each outcome's heads on a graph whose embedder is restricted to home's code groups.

    Return an empty dict if the site has none of those groups, since no such graph exists then.
    """
    codes = bundle.settings.signals.codes
    if "graph" not in fit.signals or codes is None:
        return {}
    vocabulary = sorted({CodeGroup(group.system, group.name) for group in codes.groups})
    window = GroupMatrix(vocabulary, GroupMatrix.union_windows(dataset.windows).reindex_columns(vocabulary))
    embedder = fit_embedder([window[: predictions.fitted_count]], "static")
    if embedder is None:
        return {}
    graph = replace(fit.recipe, embedder=embedder).build(replace(dataset, windows=[window]))
    inputs = fit.build_inputs(bundle, dataset, graph.vectors)
    return {
        outcome: fit.run_model(bundle, outcome, inputs, graph.edges, base_logit=heads.base_logit)[0]
        for outcome, heads in predictions.heads.items()
    }


def _compute_ridge_logits(bundle: Bundle, fit: Fit, dataset: NodeDataset, outcome: str, fitted_count: int) -> Floats:
    """Train a ridge baseline on the nodes before --until, else on the earlier half, and score the later nodes.

    The logits of the earlier nodes are NaN.
    """
    labels = dataset.labels[outcome].values
    labelled_rows = np.flatnonzero(~np.isnan(labels))
    split = fitted_count if fit.adjustments or not len(labelled_rows) else labelled_rows[len(labelled_rows) // 2]
    rows = labelled_rows[labelled_rows < split][-_MAX_TRAINING_ROWS:]
    logits = np.full(len(labels), np.nan)
    if min(labels[rows].sum(), (1 - labels[rows]).sum()) < MIN_EVENTS:
        return logits
    counts = dataset.history[rows].counts
    columns = np.flatnonzero(counts >= _MIN_GROUP_ROWS)
    indicator_matrix = dataset.history.reindex_columns([dataset.history.names[column] for column in columns])
    codes = compute_tfidf(indicator_matrix, compute_idf(counts[columns], len(rows)))
    if bundle.schema.width:
        encoded = dataset.encode_features(bundle.schema, fit.absent)
    else:  # an equation may ship without a feature schema
        encoded = _standardize_features(dataset.values, rows)
    features = _FEATURE_SCALE * build_hinge_features(encoded)
    coefficients, _ = fit_logistic(hstack([codes[rows], csr_array(features[rows])], format="csr"), labels[rows], 1.0)
    logits[split:] = (codes @ coefficients[: len(columns)] + features @ coefficients[len(columns) :])[split:]
    return logits


def _standardize_features(values: pd.DataFrame, training_rows: Integers) -> Floats:
    """Return z-scores, missing-value indicators and one-hot categories, with statistics from `training_rows`."""
    categorical = [name for name in values if not pd.api.types.is_float_dtype(values[name])]
    one_hot = {
        f"{name}: {level}": values[name] == level
        for name in categorical
        for level in values[name].iloc[training_rows].value_counts().index[:_MAX_CATEGORY_LEVELS]
    }
    numeric = values.drop(columns=categorical)
    training = numeric.iloc[training_rows]
    z_scores = ((numeric - training.mean()) / training.std()).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    table = pd.concat([z_scores.fillna(0), numeric.isna(), pd.DataFrame(one_hot, values.index)], axis=1)
    return np.asarray(table, np.float32)


def _compare_alternatives(
    fit: Fit, dataset: NodeDataset, predictions: Predictions, outcome: str, unadapted: HeadLogits | None, ridge: Floats
) -> pd.DataFrame:
    """Test the model's AUROC against each alternative's by a paired DeLong test, on the nodes that have both scores."""
    heads = predictions.heads[outcome]
    alternatives = {}
    if outcome in fit.adjustments:
        alternatives["The label-free model"] = select_logits(heads, fit.signals)
    if fit.signals:
        alternatives["The patient's own features alone"] = select_logits(heads, [])
    if "graph" in fit.signals and len(fit.signals) > 1:
        alternatives["No graph"] = select_logits(heads, set(fit.signals) - {"graph"})
        alternatives["The graph alone, without a term for codes"] = select_logits(heads, ["graph"])
    if unadapted is not None:
        alternatives["Edges without adaptation (home's vocabulary)"] = select_logits(unadapted, fit.signals)
    alternatives["A ridge model trained at the site, on earlier stays"] = ridge
    alternatives |= {f"Existing score: {name}": column.to_numpy(float) for name, column in dataset.comparators.items()}
    labels = dataset.labels[outcome].values
    logits = predictions.logits[outcome]
    evaluation_mask = get_evaluation_mask(fit, dataset, outcome)
    rows = []
    for name, scores in alternatives.items():
        mask = evaluation_mask & ~np.isnan(logits + scores)
        model = Placements.from_scores(labels[mask], logits[mask], dataset.patients[mask])
        alternative = Placements.from_scores(labels[mask], scores[mask], dataset.patients[mask])
        gain = (model - alternative).estimate
        aurocs = (alternative.estimate.value, model.estimate.value)
        rows.append((name, int(mask.sum()), *aurocs, gain.value, *gain.interval, gain.z, gain.p))
    return pd.DataFrame(rows, columns=_COMPARISON_COLUMNS)
