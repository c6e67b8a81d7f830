"""The registry of compared models. Each is trained and tuned on a trial's first period, and calibrated on the next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from bundle.arrays import Floats
from bundle.forward import normalize_edge_weights
from bundle_builder.comparison.trial import BaselineInputs, BaselineSettings, Predictor, Trial, TrialFit
from bundle_builder.model import splits
from bundle_builder.model.sage import PUBLISHED_SETTINGS, fit_sage, predict_sage
from bundle_builder.training.fitting import fit_on_periods
from site_adapter.concurrency import limit_library_threads
from site_adapter.progress import log
from site_adapter.stats.logistic import compute_log_loss

_MAX_TRAINING_NODES = 200_000
_LASSO_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0)
_MAX_DENSE_GROUPS = 500

type Learner = Callable[[BaselineInputs, Floats, BaselineSettings], Predictor]
"""Trains on nodes and their labels."""


def _fit_lasso(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    """Select the penalty by validation loss on every fourth node of each class."""
    matrix = inputs.matrix
    is_validation = np.zeros(len(labels), bool)
    is_validation[np.argsort(labels, kind="stable")[::4]] = True

    def build_model(inverse_penalty: float) -> LogisticRegression:
        return LogisticRegression(alpha=1 / inverse_penalty, l1_ratio=1.0, solver="newton-cd", tol=1e-3)

    def compute_validation_loss(inverse_penalty: float) -> float:
        model = build_model(inverse_penalty).fit(matrix[~is_validation], labels[~is_validation])
        return float(compute_log_loss(labels[is_validation], model.decision_function(matrix[is_validation])).sum())

    model = build_model(min(_LASSO_INVERSE_PENALTIES, key=compute_validation_loss)).fit(matrix, labels)
    return lambda batch: np.asarray(model.decision_function(batch.matrix))


def _fit_forest(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    model = RandomForestClassifier(settings.scale_count(200), max_depth=20, random_state=settings.seed)
    model.fit(inputs.matrix, labels)
    return lambda batch: np.asarray(logit(model.predict_proba(batch.matrix)[:, 1].clip(1e-3, 1 - 1e-3)))


def _fit_boosted_trees(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    """Use only the most frequent groups, since this estimator accepts no sparse matrix."""
    groups = np.argsort(-inputs.codes.counts, kind="stable")[:_MAX_DENSE_GROUPS]

    def to_dense(batch: BaselineInputs) -> Floats:
        return np.hstack([batch.features, batch.codes.indicator_matrix[:, groups].toarray() > 0])

    model = HistGradientBoostingClassifier(
        learning_rate=0.07,
        max_iter=settings.scale_count(150),
        max_leaf_nodes=16,
        max_features=0.2,
        l2_regularization=10.0,
        early_stopping=False,
        random_state=settings.seed,
    ).fit(to_dense(inputs), labels)
    return lambda batch: np.asarray(model.decision_function(to_dense(batch)))


def _fit_catboost(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        iterations=settings.scale_count(1_000),
        learning_rate=0.05,
        depth=6,
        random_seed=settings.seed,
        thread_count=1,
        allow_writing_files=False,
        verbose=False,
    ).fit(csr_matrix(inputs.matrix), labels)  # CatBoost accepts sparse matrices, but not sparse arrays
    return lambda batch: np.asarray(model.predict(csr_matrix(batch.matrix), prediction_type="RawFormulaVal"))


def _fit_mlp(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    from bundle_builder.comparison.networks import fit_mlp  # imports torch, which only the extra `study` installs

    return fit_mlp(inputs, labels, settings)


def _fit_distilbert(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    from bundle_builder.comparison.networks import fit_distilbert

    return fit_distilbert(inputs, labels, settings)


def _fit_baseline(learner: Learner, trial: Trial, *, balanced: bool = False, sampled: bool = False) -> TrialFit:
    """Train and calibrate `learner`. With `sampled`, it sees only a sample of each period, and gets no importances."""
    sample_size = trial.settings.text_sample_size
    training_rows = trial.get_labelled_rows(splits.TRAIN)
    if balanced:
        training_rows = trial.balance_rows(training_rows)
    training_rows = trial.sample_rows(training_rows, sample_size if sampled else _MAX_TRAINING_NODES)
    later_rows = map(trial.get_labelled_rows, (splits.CALIBRATE, splits.TEST))
    scored_rows = np.concatenate([trial.sample_rows(rows, sample_size) if sampled else rows for rows in later_rows])
    scores = np.full((len(trial.labels), 1), np.nan)
    with limit_library_threads(len(training_rows)):
        predictor = learner(trial.inputs[training_rows], trial.labels[training_rows], trial.settings)
        scores[scored_rows, 0] = predictor(trial.inputs[scored_rows])
    return TrialFit(trial.calibrate_scores(scores), len(training_rows), None if sampled else predictor)


def _fit_plain_graphsage(trial: Trial) -> TrialFit:
    """Fit one network, as in the papers, stopped early on one fold. `preset: published` ships the mean of four."""
    cohort = trial.home.cohort
    seed = trial.settings.seed
    labels = np.where(trial.periods == splits.TRAIN, trial.labels, np.nan)
    weights = (~np.isnan(labels)).astype(float)
    adjacency = normalize_edge_weights(cohort.edges)
    folds = np.where(splits.assign_folds(cohort.patients, labels, np.random.default_rng(seed)) == 0, 0, -1)
    offsets = np.full(len(labels), logit(np.nanmean(labels)))
    settings = replace(PUBLISHED_SETTINGS, epochs=trial.settings.scale_count(PUBLISHED_SETTINGS.epochs))
    with limit_library_threads(len(labels)):
        sages = fit_sage(cohort.features, adjacency, offsets, labels, weights, folds, settings, seed)
        return TrialFit(trial.calibrate_scores(predict_sage(sages, cohort.features, adjacency)), int(weights.sum()))


def _fit_shipped_design(trial: Trial) -> TrialFit:
    home = trial.home
    if home.task.training.preset == "published":
        home = replace(home, cohort=replace(home.cohort, groups=[], codes=home.cohort.codes[:, :0]))
    fitted = fit_on_periods(home, trial.outcome, trial.periods)
    if fitted is None:
        return TrialFit(np.full(len(trial.labels), np.nan), 0)
    model, logits = fitted

    def predict_without_graph(batch: BaselineInputs) -> Floats:
        node_count = len(batch.features)
        isolated = replace(
            home.cohort,
            features=batch.features,
            edges=csr_array((node_count, node_count)),
            load=np.zeros((node_count, 2)),
            codes=batch.codes.indicator_matrix[:, : len(home.cohort.groups)],
        )
        return model.predict_logits(isolated).select_signals(logits.signals - {"graph"})

    return TrialFit(logits.with_all_signals, len(trial.get_labelled_rows(splits.TRAIN)), predict_without_graph, logits)


@dataclass(frozen=True)
class ComparedModel:
    title: str
    fit_function: Callable[[Trial], TrialFit]
    required_modules: tuple[str, ...] = ()
    """Modules that the extra `study` installs."""
    input_kind: Literal["table", "texts", "graph"] = "table"
    scales_with_effort: bool = True

    def fit(self, trial: Trial, log_suffix: str = "") -> TrialFit:
        log.info("%s, for '%s'%s", self.title, trial.outcome, f": {log_suffix}" if log_suffix else "")
        return self.fit_function(trial)

    def is_undertrained(self, trial: Trial) -> bool:
        """Return whether it gets fewer iterations than were published, or only a sample of the training texts."""
        if self.input_kind == "texts":
            training_rows = trial.balance_rows(trial.get_labelled_rows(splits.TRAIN))
            if len(training_rows) > trial.settings.text_sample_size:
                return True
        return self.scales_with_effort and trial.settings.effort < 1


MODELS = {
    "shipped": ComparedModel("Shipped model", _fit_shipped_design, input_kind="graph", scales_with_effort=False),
    "graphsage": ComparedModel("Plain GraphSAGE", _fit_plain_graphsage, input_kind="graph"),
    "lasso": ComparedModel("LASSO", partial(_fit_baseline, _fit_lasso), scales_with_effort=False),
    "forest": ComparedModel("Random forest", partial(_fit_baseline, _fit_forest, balanced=True)),
    "trees": ComparedModel("Boosted trees", partial(_fit_baseline, _fit_boosted_trees)),
    "mlp": ComparedModel("MLP with entity embeddings", partial(_fit_baseline, _fit_mlp, balanced=True), ("torch",)),
    "catboost": ComparedModel("CatBoost", partial(_fit_baseline, _fit_catboost, balanced=True), ("catboost",)),
    "distilbert": ComparedModel(
        "DistilBERT",
        partial(_fit_baseline, _fit_distilbert, balanced=True, sampled=True),
        ("torch", "transformers"),
        input_kind="texts",
    ),
}
