"""Builds a bundle's members from a trained or existing model: JSON documents, ONNX networks and known answers."""

from collections.abc import Mapping
from datetime import UTC, datetime
from math import isnan

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.special import expit

from bundle.archive import get_network_member_name
from bundle.arrays import Floats
from bundle.card import Balance, Card, GraphShape, HeldOut, OutcomeCard
from bundle.errors import UsageError
from bundle.forward import BASE_TERM, Case, Head, KnownAnswers, run_heads
from bundle.limits import round_count
from bundle.model import HOME_TIER_SHARES, ModelSettings, Signals
from bundle.schema import FeatureSchema
from bundle.strict import dump_document
from bundle.task import Task
from bundle_builder.existing.model import EMPTY_SCHEMA, ExistingModel, ExistingModels, select_known_answer_values
from bundle_builder.model import splits
from bundle_builder.model.disclosure import compute_rounded_share
from bundle_builder.model.risk import RiskModel
from bundle_builder.training.fitting import HomeData, encode_home, evaluate_existing, evaluate_training, fit_outcome
from bundle_builder.training.schema_learning import learn_schema
from site_adapter.config.site import Edges
from site_adapter.evaluation.training_data import compute_fingerprint
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix
from site_adapter.progress import log

_CASE_SIZES = (1, 2, 9, 40)
_IDENTITY_HEAD = Head(signals=(), bias=0.0, weights={BASE_TERM: 1.0})
_TIER_MARGIN = 1 - 1e-12  # a point score's risk may equal a tier threshold, and lose its last bit as a logit


def build_trained_members(
    task: Task, dataset: NodeDataset, edges: Edges, existing: ExistingModels
) -> tuple[dict[str, bytes], float]:
    """Validate temporally, then fit each outcome on all nodes and recalibrate it on the most recent ones.

    Return the members, and the smallest number of patients in a tree leaf.
    """
    if existing:  # an isolated node's neighbour mean is 0, which must correspond to a typical risk
        values = build_raw_value_matrix(task, dataset.values)
        means = {name: round(float(model.predict_checked_logits(values).mean()), 1) for name, model in existing.items()}
        existing = {name: model.centre_logits(means) for name, model in existing.items()}
    held_out = evaluate_training(task, dataset, edges, existing)
    home = encode_home(task, dataset, edges, np.ones(len(dataset), bool), existing)
    models = {}
    tiers = {}
    balance = {}
    for outcome, labels in dataset.labels.items():
        log.info("Training '%s' on all of home", outcome)
        model, terms, balance[outcome] = fit_outcome(home, outcome, labels.values)
        labelled = np.flatnonzero(labels.known)
        recent = labelled[splits.split_by_time(len(labelled)) != splits.TRAIN]
        models[outcome] = model = model.recalibrate_heads(terms, labels.values, recent)
        risks = expit(run_heads(model.heads, terms).with_all_signals[labelled])
        tiers[outcome] = _compute_tier_thresholds(task, outcome, risks)
    # The base's declaration and the set of signals depend only on the cohort, so any outcome's model gives them.
    signals = {
        name: signal.to_declaration({key: models[key].signals[name] for key in models}, home.cohort, home.schema)
        for name, signal in model.signals.items()
    }
    settings = ModelSettings(
        neighbours=home.recipe.neighbours,
        threshold=home.recipe.threshold,
        tiers=tiers,
        base=model.base.to_declaration(),
        signals=Signals.model_validate(signals),
        heads={outcome: model.heads for outcome, model in models.items()},
    )
    card = _build_card(dataset, home.schema, held_out, balance, _describe_graph(home))
    min_leaf_patients = min(model.base.min_leaf_patients for model in models.values())
    return _serialize_models(task, home.schema, settings, card, models), min_leaf_patients


def _compute_tier_thresholds(task: Task, outcome: str, risks: Floats) -> tuple[float, float]:
    """Return the lower bounds of the medium and high tiers: the equation's if stated, else quantiles of `risks`."""
    if (equation := task.equations.get(outcome)) and equation.tiers:
        return equation.tiers
    medium, high = (float(f"{risk:.3g}") for risk in np.quantile(risks, np.cumsum(HOME_TIER_SHARES[:2]).round(9)))
    return medium, high


def build_existing_members(task: Task, models: ExistingModels, dataset: NodeDataset, edges: Edges) -> dict[str, bytes]:
    """Serialise existing models so that sites get exactly their risks. Home's data gives only tiers and statistics."""
    schema = learn_schema(task, dataset, edges)
    values = build_raw_value_matrix(task, dataset.values)
    logits = {outcome: model.predict_checked_logits(values) for outcome, model in models.items()}
    tiers = {
        outcome: _compute_tier_thresholds(task, outcome, expit(logits[outcome][dataset.labels[outcome].known]))
        for outcome in models
    }
    card = _build_card(dataset, schema, evaluate_existing(task, dataset, models, logits), {}, None)
    return _serialize_unadapted(task, schema, tiers, card, models)


def build_equation_members(task: Task, models: ExistingModels) -> dict[str, bytes]:
    """Serialise the task's equations without any home data."""
    tiers = {}
    for outcome, equation in task.equations.items():
        if equation.tiers is None:
            raise UsageError(
                f"equations.{outcome} needs `tiers`, the risks at which the medium and high tiers start, such as "
                "[0.05, 0.15]. Alternatively, give home's site.yaml to derive them from its patients."
            )
        tiers[outcome] = equation.tiers
    outcomes = dict.fromkeys(task.outcomes, OutcomeCard(nodes=0))
    card = Card(trained_at=datetime.now(UTC).replace(microsecond=0), nodes=0, patients=0, outcomes=outcomes)
    return _serialize_unadapted(task, EMPTY_SCHEMA, tiers, card, models)


def _serialize_unadapted(
    task: Task, schema: FeatureSchema, tiers: dict[str, tuple[float, float]], card: Card, existing: ExistingModels
) -> dict[str, bytes]:
    models = {outcome: RiskModel(base, {}, [_IDENTITY_HEAD]) for outcome, base in existing.items()}
    settings = ModelSettings(
        neighbours=task.training.neighbours,
        threshold=task.training.threshold,
        tiers={outcome: (medium * _TIER_MARGIN, high * _TIER_MARGIN) for outcome, (medium, high) in tiers.items()},
        base=next(iter(existing.values())).to_declaration(),
        signals=Signals(),
        heads={outcome: model.heads for outcome, model in models.items()},
    )
    return _serialize_models(task, schema, settings, card, models)


def _serialize_models(
    task: Task, schema: FeatureSchema, settings: ModelSettings, card: Card, models: Mapping[str, RiskModel]
) -> dict[str, bytes]:
    existing = {outcome: model.base for outcome, model in models.items() if isinstance(model.base, ExistingModel)}
    values = select_known_answer_values(task, schema, existing) if existing else np.empty((0, 0))
    documents: dict[str, BaseModel] = {
        "task.json": task,
        "schema.json": schema,
        "model.json": settings,
        "card.json": card,
        "known_answers.json": _build_known_answers(settings, schema, values, models),
    }
    members = {name: dump_document(document) for name, document in documents.items()}
    for index, model in enumerate(models.values()):
        for stage, content in model.export_networks().items():
            members[get_network_member_name(index, stage)] = content
    return members


def _build_known_answers(
    settings: ModelSettings, schema: FeatureSchema, values: Floats, models: Mapping[str, RiskModel]
) -> KnownAnswers:
    """Return the models' logits on random graphs of several sizes, in which every third node is isolated.

    `values` holds the synthetic patients that an existing model reads, and is otherwise empty.
    """
    rng = np.random.default_rng(0)
    site_terms = [name for signal in settings.signals.present.values() for name in signal.supplied]
    rows = [[None if isnan(value) else value for value in row] for row in values.tolist()]
    cases = []
    for size in _CASE_SIZES:
        pairs = [(node, source) for node in range(size) if node % 3 for source in range(max(node - 5, 0), node)]
        case = Case(
            features=rng.normal(size=(size, schema.width)).round(2).tolist(),
            values=rows[:size],
            edges=[(*pair, round(rng.uniform(0.1, 1), 2)) for pair in pairs],
            supplied={name: rng.normal(size=size).round(2).tolist() for name in site_terms},
        )
        logits = {
            outcome: run_heads(model.heads, model.compute_terms(case.model_inputs)).matrix.round(7).tolist()
            for outcome, model in models.items()
        }
        cases.append(case.model_copy(update={"logits": logits}))
    return KnownAnswers(cases=cases)


def _describe_graph(home: HomeData) -> GraphShape | None:
    if not (embedder := home.recipe.embedder):
        return None
    degrees = pd.Series(np.diff(home.cohort.edges.indptr))
    isolated = compute_rounded_share(degrees == 0, pd.Series(home.dataset.patients))
    return GraphShape(embedder=embedder.kind, mean_degree=round(float(degrees.mean()), 1), isolated=isolated)


def _build_card(
    dataset: NodeDataset,
    schema: FeatureSchema,
    held_out: dict[str, HeldOut],
    balance: dict[str, dict[str, Balance]],
    graph: GraphShape | None,
) -> Card:
    outcomes = {
        name: OutcomeCard(
            nodes=round_count(labels.known.sum()), held_out=held_out.get(name), balance=balance.get(name, {})
        )
        for name, labels in dataset.labels.items()
    }
    return Card(
        trained_at=datetime.now(UTC).replace(microsecond=0),
        nodes=round_count(len(dataset)),
        patients=round_count(len(np.unique(dataset.patients))),
        graph=graph,
        fingerprint=compute_fingerprint(schema, dataset),
        outcomes=outcomes,
    )
