"""Trains the signals that are added to the base model: `graph` and `codes`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np
from scipy.sparse import csr_array, hstack
from sklearn.utils.extmath import randomized_svd

from bundle.arrays import Floats, Integers, Sparse
from bundle.code_group import CodeGroup
from bundle.forward import BASE_TERM, ModelInputs, Signal, Terms, normalize_edge_weights
from bundle.limits import round_count
from bundle.model import CODE_TERM, CodesSignal, GraphSignal, HomeGroup, build_code_load_terms
from bundle.schema import FeatureSchema
from bundle.task import Training
from bundle_builder.model import disclosure
from bundle_builder.model.onnx_export import compute_sage_readout, export_sage_stages
from bundle_builder.model.sage import PUBLISHED_SETTINGS, RESIDUAL_SETTINGS, Sage, fit_sage, predict_sage
from bundle_builder.model.splits import FOLD_COUNT
from site_adapter.concurrency import parallel_map
from site_adapter.scoring.matching.code_profiles import compute_cooccurrence, compute_group_profiles
from site_adapter.stats.logistic import fit_logistic

_SKIP_PENALTY = 4.0
_SKIP_PRIOR = np.array([1.0, 0.0, 0.0, 0.0])  # the node's base logit alone
_CODES_PENALTY = 1.5
_MAX_TRAINING_TOPICS = 32
_MAX_EXPORTED_TOPICS = 24
_MAX_TRAINING_NODES = 200_000  # the latest, as a bound on time and memory
_OFFSET_SCALE = 0.5  # the fraction of the base logit that serves as the regression's offset


@dataclass(frozen=True)
class Cohort:
    """Home's nodes, encoded as model inputs."""

    features: Floats
    optional_columns: list[slice]
    """The columns of each optional feature."""
    has_graph: bool
    edges: Sparse
    load: Floats
    groups: list[CodeGroup]
    """The code groups that a bundle may disclose."""
    codes: Sparse
    """The tf-idf matrix, [nodes, groups]."""
    patients: Integers
    descriptions: Mapping[CodeGroup, str]
    """The descriptions that a bundle may disclose."""
    values: Floats
    """Raw feature values, as in `ModelInputs`. Empty unless the base is an existing model."""

    def __getitem__(self, rows: slice) -> Cohort:
        return replace(
            self,
            features=self.features[rows],
            values=self.values[rows],
            edges=self.edges[rows][:, rows],
            load=self.load[rows],
            codes=self.codes[rows],
            patients=self.patients[rows],
        )


@dataclass(frozen=True)
class TrainingSet:
    """The training data of a signal, for one outcome."""

    cohort: Cohort
    labels: Floats
    """NaN for a node that serves only as a neighbour."""
    weights: Floats
    folds: Integers
    out_of_fold_logits: Floats
    """[nodes, folds]: the base logit, from ensemble members trained on neither the node nor that fold."""
    training: Training


class TrainedSignal(Protocol):
    """The training-side counterpart of `bundle.forward.Signal`, for one outcome."""

    name: ClassVar[str]
    """The field name in `bundle.model.Signals`."""
    priors: ClassVar[dict[str, float]]
    """Prior head weights of the signal's terms, and of any earlier term whose weight changes in their presence."""

    @classmethod
    def fit(cls, data: TrainingSet) -> tuple[Self, Terms] | None:
        """Return the signal and its out-of-fold terms, or None if the cohort lacks its inputs."""

    def compute_site_terms(self, cohort: Cohort) -> Terms:
        """Return the terms that a site computes outside the networks."""

    def compute_terms(self, inputs: ModelInputs, base_logits: Floats) -> Terms:
        """Return the remaining terms as the training library computes them, which the bundle must reproduce."""

    def export_networks(self) -> dict[str, bytes]:
        """Return the ONNX network of each stage."""

    @classmethod
    def to_declaration(cls, by_outcome: Mapping[str, Self], cohort: Cohort, schema: FeatureSchema) -> Signal:
        """Return the signal's entry in model.json."""


@dataclass(frozen=True)
class TrainedGraph:
    """The neighbours' mean base logit, the code load, and GraphSAGE on their residual."""

    name: ClassVar[str] = "graph"
    priors: ClassVar[dict[str, float]] = {"mean_own": 0.5, "sage": 0.5, "load": 0.0, "earlier_load": 0.0}

    sages: list[Sage]
    """One network for each fold."""

    @classmethod
    def fit(cls, data: TrainingSet) -> tuple[Self, Terms] | None:
        cohort = data.cohort
        if not cohort.has_graph:
            return None
        by_fold = (np.arange(len(data.folds)), data.folds)
        adjacency = normalize_edge_weights(cohort.edges)
        neighbour_logits = (adjacency @ data.out_of_fold_logits)[by_fold]
        skip_inputs = np.column_stack([data.out_of_fold_logits[by_fold], neighbour_logits, cohort.load])
        settings = RESIDUAL_SETTINGS
        if data.training.preset == "published":
            skip_inputs = skip_inputs[:, :0]
            settings = PUBLISHED_SETTINGS
        rows = data.weights > 0
        prior = _SKIP_PRIOR[: skip_inputs.shape[1]]
        coefficients, intercept = fit_logistic(
            skip_inputs[rows], data.labels[rows], _SKIP_PENALTY, weights=data.weights[rows], prior=prior
        )
        offsets = skip_inputs @ coefficients + intercept
        sages = fit_sage(
            cohort.features, adjacency, offsets, data.labels, data.weights, data.folds, settings, data.training.seed
        )
        outputs = predict_sage(sages, cohort.features, adjacency)[by_fold]
        return cls(sages), {"mean_own": neighbour_logits, "sage": outputs} | build_code_load_terms(cohort.load)

    def compute_site_terms(self, cohort: Cohort) -> Terms:
        return build_code_load_terms(cohort.load)

    def compute_terms(self, inputs: ModelInputs, base_logits: Floats) -> Terms:
        adjacency = normalize_edge_weights(inputs.edges)
        outputs = predict_sage(self.sages, inputs.features, adjacency)
        return {"mean_own": adjacency @ base_logits, "sage": outputs.mean(axis=1)}

    def export_networks(self) -> dict[str, bytes]:
        return export_sage_stages(self.sages)

    @classmethod
    def to_declaration(cls, by_outcome: Mapping[str, Self], cohort: Cohort, schema: FeatureSchema) -> GraphSignal:
        readout = {outcome: compute_sage_readout(graph.sages) for outcome, graph in by_outcome.items()}
        return GraphSignal(readout=readout)


@dataclass(frozen=True)
class TrainedCodes:
    """Ridge logistic regression on the tf-idf of code groups."""

    name: ClassVar[str] = "codes"
    priors: ClassVar[dict[str, float]] = {CODE_TERM: 1.0, BASE_TERM: 0.9, "mean_own": 0.3}

    weights: Floats
    """The mean of the folds' coefficients."""
    centre: float

    @classmethod
    def fit(cls, data: TrainingSet) -> tuple[Self, Terms] | None:
        if not data.cohort.groups:
            return None
        tfidf = data.cohort.codes
        # Adding the leading SVD components lets co-occurring groups share statistical strength.
        topics = randomized_svd(tfidf, min(_MAX_TRAINING_TOPICS, *tfidf.shape), random_state=0)[2].T
        inputs = hstack([tfidf, csr_array(tfidf @ topics)], format="csr")

        def fit_fold(fold: int) -> Floats:
            rows = np.flatnonzero((data.folds != fold) & (data.weights > 0))[-_MAX_TRAINING_NODES:]
            offset = _OFFSET_SCALE * data.out_of_fold_logits[rows, fold]
            coefficients, _ = fit_logistic(
                inputs[rows], data.labels[rows], _CODES_PENALTY, offset=offset, weights=data.weights[rows]
            )
            return np.asarray(coefficients[: len(topics)] + topics @ coefficients[len(topics) :])

        fold_weights = parallel_map(fit_fold, range(FOLD_COUNT), "Fitting the code weights")
        scores = tfidf @ np.column_stack(fold_weights)
        term = (scores - scores.mean(axis=0))[np.arange(len(scores)), data.folds]
        weights = np.mean(fold_weights, axis=0).round(5)
        return cls(weights, float((tfidf @ weights).mean())), {CODE_TERM: term}

    def compute_site_terms(self, cohort: Cohort) -> Terms:
        return {CODE_TERM: cohort.codes @ self.weights - self.centre}

    def compute_terms(self, inputs: ModelInputs, base_logits: Floats) -> Terms:
        return {}

    def export_networks(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def to_declaration(cls, by_outcome: Mapping[str, Self], cohort: Cohort, schema: FeatureSchema) -> CodesSignal:
        indicators = (cohort.codes > 0).astype(np.float32)
        exact_counts = indicators.sum(axis=0).astype(int).tolist()
        counts = [round_count(count) for count in exact_counts]
        features = cohort.features[:, : schema.profile_width]
        profiles = compute_group_profiles(indicators, features, cohort.load).round(disclosure.VECTOR_DECIMALS)
        # An exact profile would disclose, say, that 3 of a code group's 13 patients are women.
        profile_steps = np.append(disclosure.compute_count_steps(features), 0)  # a profile ends with the code load
        topics = _compute_exported_topics(cohort.codes)
        steps = disclosure.compute_cooccurrence_steps(np.array(counts))
        cooccurrence = disclosure.round_to_grid(compute_cooccurrence(indicators, topics), steps)
        groups = [
            HomeGroup(
                system=group.system,
                name=group.name,
                earlier=group.is_earlier,
                count=counts[index],
                profile=disclosure.round_means(profiles[index].astype(float), count, profile_steps).tolist(),
                weights={outcome: float(codes.weights[index]) for outcome, codes in by_outcome.items()},
                description=cohort.descriptions.get(group, ""),
                topics=topics[index].tolist(),
                company=(cooccurrence[index].round(disclosure.COOCCURRENCE_DECIMALS) + 0.0).tolist(),
            )
            for index, (group, count) in enumerate(zip(cohort.groups, exact_counts, strict=True))
        ]
        centres = {outcome: codes.centre for outcome, codes in by_outcome.items()}
        return CodesSignal(nodes=round_count(indicators.shape[0]), groups=groups, centres=centres)


def _compute_exported_topics(tfidf: Sparse) -> Floats:
    """Return the leading singular vectors, [groups, topics], scaled so that a typical entry is 1."""
    group_count = tfidf.shape[1]
    topic_count = min(_MAX_EXPORTED_TOPICS, group_count // disclosure.MIN_GROUPS_PER_TOPIC)
    if not topic_count:
        return np.empty((group_count, 0))
    vectors = randomized_svd(tfidf[-_MAX_TRAINING_NODES:], topic_count, random_state=0)[2].T
    return np.asarray((vectors * np.sqrt(group_count)).round(disclosure.VECTOR_DECIMALS) + 0.0)
