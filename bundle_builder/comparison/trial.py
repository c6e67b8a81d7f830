"""The data on which models are compared, and a model's metrics on its test period.

A trial is one outcome on a run's three periods. The estimators and tests are those that `evaluate` uses.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.special import expit

from bundle.arrays import Floats, Integers, Mask, Sparse
from bundle.forward import HeadLogits
from bundle.limits import MIN_PATIENTS
from bundle.task import Task
from bundle_builder.model import splits
from bundle_builder.model.balancing import compute_training_weights
from bundle_builder.training.fitting import HomeData, encode_home
from site_adapter.clinical.code_systems import get_system_family
from site_adapter.concurrency import limit_library_threads
from site_adapter.config.site import Edges
from site_adapter.evaluation.metrics import compute_metrics
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix
from site_adapter.stats.inference import compare_aurocs, compute_auroc
from site_adapter.stats.logistic import fit_logistic

_TEXT_SAMPLE_SIZE = 2_000  # at an effort of 1
NON_INFERIORITY_MARGIN = 0.01
"""The largest loss of AUROC that still counts as "as good"."""
_METRICS = ("auroc", "auprc", "brier", "sensitivity", "specificity", "f1", "mcc")
_MAX_PERMUTED_NODES = 10_000

type Row = dict[str, Any]


@dataclass(frozen=True)
class BaselineInputs:
    """The inputs of a baseline model. A variable is a feature with all its columns, or a family of codes."""

    features: Floats
    column_variables: list[str]
    """The variable of each column of `features`."""
    codes: GroupMatrix
    """Positive where the node has the group."""
    texts: list[str] = field(default_factory=list)
    """The descriptions of each node's codes. Empty unless a language model reads them."""

    @classmethod
    def from_home(cls, home: HomeData) -> Self:
        variables = [name for name, encoding in home.schema.features.items() for _ in range(encoding.width)]
        return cls(home.cohort.features, variables, GroupMatrix(home.cohort.groups, home.cohort.codes))

    def __getitem__(self, rows: Integers) -> BaselineInputs:
        texts = [self.texts[row] for row in rows] if self.texts else []
        return BaselineInputs(self.features[rows], self.column_variables, self.codes[rows], texts)

    @property
    def group_variables(self) -> list[str]:
        """The variable of each code group."""
        return [f"codes: {get_system_family(group.system)}" for group in self.codes.names]

    @property
    def matrix(self) -> Sparse:
        """The features, followed by a binary column for each group."""
        return hstack([csr_array(self.features), self.codes.indicator_matrix > 0], format="csr", dtype=np.float32)

    def select_variables(self, variables: Collection[str]) -> BaselineInputs:
        columns = [index for index, name in enumerate(self.column_variables) if name in variables]
        groups = [index for index, name in enumerate(self.group_variables) if name in variables]
        codes = GroupMatrix([self.codes.names[index] for index in groups], self.codes.indicator_matrix[:, groups])
        return BaselineInputs(self.features[:, columns], [self.column_variables[index] for index in columns], codes)

    def permute_variable(self, variable: str, order: Integers) -> BaselineInputs:
        """Return a copy in which the rows of one variable are in `order`."""
        features = np.where([name == variable for name in self.column_variables], self.features[order], self.features)
        is_permuted = np.array([name == variable for name in self.group_variables], bool)
        indicators = self.codes.indicator_matrix
        indicators = csr_array(indicators[order] * is_permuted + indicators * ~is_permuted)
        indicators.eliminate_zeros()
        return replace(self, features=features, codes=GroupMatrix(self.codes.names, indicators))


type Predictor = Callable[[BaselineInputs], Floats]
"""Returns a logit for each node, which need not be calibrated."""


@dataclass(frozen=True)
class BaselineSettings:
    effort: float
    """The multiplier of the papers' trees, iterations and epochs, and of the language model's sample size."""
    language_model: str
    device: str
    seed: int

    @property
    def text_sample_size(self) -> int:
        """The number of nodes that the language model samples from each period."""
        return max(self.scale_count(_TEXT_SAMPLE_SIZE), 2 * MIN_PATIENTS)

    def scale_count(self, published_count: int) -> int:
        return max(1, round(self.effort * published_count))


@dataclass(frozen=True)
class Trial:
    """One outcome on the run's periods. Baselines read `inputs`, and graph models read `home`."""

    home: HomeData
    inputs: BaselineInputs
    outcome: str
    periods: Integers
    settings: BaselineSettings

    @property
    def labels(self) -> Floats:
        return self.home.dataset.labels[self.outcome].values

    @property
    def patients(self) -> Integers:
        return self.home.cohort.patients

    def get_labelled_rows(self, period: int) -> Integers:
        return np.flatnonzero((self.periods == period) & ~np.isnan(self.labels))

    def restrict_labels(self, mask: Mask) -> Trial:
        """Exclude the nodes outside `mask` from every period. They still serve as neighbours."""
        return replace(self, periods=np.where(mask, self.periods, splits.EXCLUDED))

    def balance_rows(self, rows: Integers) -> Integers:
        """Return all rows of the minority class, and an equal random sample of the majority class."""
        rng = np.random.default_rng(self.settings.seed)
        return rows[compute_training_weights("undersample", self.labels[rows], np.empty((len(rows), 0)), rng) > 0]

    def sample_rows(self, rows: Integers, max_count: int) -> Integers:
        """Return a sorted sample of at most `max_count` rows, stratified by label."""
        shuffled = np.random.default_rng(self.settings.seed).permutation(rows)
        by_label = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        return np.sort(by_label[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).round().astype(int)])

    def calibrate_scores(self, scores: Floats) -> Floats:
        """Return logits from a logistic regression on the columns of `scores`, fitted on the calibration period."""
        rows = self.get_labelled_rows(splits.CALIBRATE)
        rows = rows[~np.isnan(scores[rows]).any(axis=1)]
        if not len(rows):
            return np.asarray(scores.mean(axis=1))
        weights, intercept = fit_logistic(scores[rows], self.labels[rows], 1.0, prior=1 / scores.shape[1])
        if len(weights) == 1 and weights[0] <= 0:  # calibration must not reverse a poor model's ranking
            weights = np.array([1e-3])
            intercept = fit_logistic(scores[rows, :0], self.labels[rows], 1.0)[1]
        return np.asarray(scores @ weights + intercept)


@dataclass(frozen=True)
class TrialFit:
    """The predictions of one model on a trial."""

    logits: Floats
    """Each node's calibrated logit, or NaN if the model did not score it."""
    training_count: int
    predictor: Predictor | None = None
    """Used for permutation importance."""
    head_logits: HeadLogits | None = None
    """The shipped model's logits for each combination of signals."""


def encode_for_comparison(task: Task, dataset: NodeDataset, edges: Edges, periods: Integers) -> HomeData:
    """Encode as `train` does for its test, but with code groups under any preset, since the baselines read them."""
    default_task = task.model_copy(update={"training": task.training.model_copy(update={"preset": "default"})})
    with limit_library_threads(len(dataset)):
        return replace(encode_home(default_task, dataset, edges, periods == splits.TRAIN, {}), task=task)


def evaluate_fit(trial: Trial, fit: TrialFit, reference_logits: Floats | None, rows: Integers | None = None) -> Row:
    """Return metrics on the scored test nodes, or on `rows`. `difference` is the AUROC minus the reference's."""
    rows = trial.get_labelled_rows(splits.TEST) if rows is None else rows
    rows = rows[~np.isnan(fit.logits[rows])]
    labels = trial.labels[rows]
    logits = fit.logits[rows]
    patients = trial.patients[rows]
    # A calibrated risk above the event rate is a risk above one half on the papers' balanced data.
    thresholds = {"alert": float(trial.labels[trial.get_labelled_rows(splits.TRAIN)].mean())}
    row: Row = {"trained_on": fit.training_count, "nodes": len(rows), "events": int(labels.sum())}
    with limit_library_threads(len(rows)):
        metrics = compute_metrics(labels, expit(logits), patients, thresholds).set_index("metric")
    for name in _METRICS:
        row |= {name: metrics.value[name], f"{name}_low": metrics.low[name], f"{name}_high": metrics.high[name]}
    if reference_logits is None:
        return row | dict.fromkeys(("difference", "low", "high", "p"), np.nan)
    difference = compare_aurocs(labels, logits, reference_logits[rows], patients)
    low, high = difference.interval
    return row | {"difference": difference.value, "low": low, "high": high, "p": difference.p}


def classify_difference(row: Row) -> str:
    """Return a non-inferiority verdict. An interval that merely includes zero would pass anything on a small sample.

    >>> classify_difference({"low": -0.005, "high": 0.02}), classify_difference({"low": -0.05, "high": 0.05})
    ('as good', 'unclear')
    """
    if np.isnan(row["low"]):
        return ""
    if row["low"] > -NON_INFERIORITY_MARGIN:
        return "as good"
    return "worse" if row["high"] < 0 else "unclear"


def mark_undertrained(row: Row, is_undertrained: bool) -> Row:
    """Set `weakened`, and remove an undertrained model's test and verdict, which would only reflect the effort."""
    if not is_undertrained:
        return row | {"weakened": False}
    row = row | {"weakened": True, "low": np.nan, "high": np.nan, "p": np.nan}
    return row | {"verdict": "not tested"} if row.get("verdict") else row


def compute_permutation_importance(trial: Trial, predictor: Predictor) -> dict[str, float]:
    """Return the AUROC that is lost when each variable is permuted among the test nodes."""
    rows = trial.sample_rows(trial.get_labelled_rows(splits.TEST), _MAX_PERMUTED_NODES)
    inputs = trial.inputs[rows]
    labels = trial.labels[rows]
    patients = trial.patients[rows]
    order = np.random.default_rng(trial.settings.seed).permutation(len(rows))
    with limit_library_threads(len(rows)):
        baseline = compute_auroc(labels, predictor(inputs), patients).value
        return {
            name: baseline - compute_auroc(labels, predictor(inputs.permute_variable(name, order)), patients).value
            for name in dict.fromkeys([*inputs.column_variables, *inputs.group_variables])
        }
