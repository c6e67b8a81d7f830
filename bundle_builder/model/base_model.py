"""Trains the base model on a node's features: a cross-fitted ensemble of boosted trees and ridge regression.

There is one member for each pair of folds, trained on the other two. So for any node and any neighbour, one member
was trained on the label of neither. An ordinary out-of-fold logit of the neighbour would depend on the node's label,
and the graph signal would learn to exploit that leak.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from threading import Lock
from typing import Self

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import ThreadpoolController

from bundle.arrays import Floats, Integers, Mask
from bundle.forward import ModelInputs
from bundle.limits import MIN_PATIENTS
from bundle.model import TreesAndRidge
from bundle.network import Network
from bundle_builder.model.disclosure import LEAF_STEP, THRESHOLD_STEP, round_to_grid
from bundle_builder.model.onnx_export import export_base_stage, export_leaf_sum
from bundle_builder.model.splits import FOLD_COUNT, sample_one_per_key
from site_adapter.concurrency import parallel_map
from site_adapter.stats.logistic import build_hinge_features, fit_logistic

_RIDGE_PENALTY = 12.0
_MAX_MEMBER_NODES = 200_000  # bounds each member's time and memory
# The ridge model also trains on augmented rows: copies in which optional features are masked.
_AUGMENTED_WEIGHT = 0.3  # more helps a site that lacks features, at the cost of a site that has them all
_MAX_AUGMENTED_ROWS = 50_000  # enough for a linear model, and a bound on memory
_FULLY_MASKED_SHARE = 0.2  # of the augmented rows; each of the others has a random share masked
_RIDGE_LOCK = Lock()  # each fit holds several float64 copies of its rows
# With fewer events, more or larger trees would overfit.
_MIN_EVENTS_FOR_MORE_TREES = 2_000
_MIN_EVENTS_FOR_LARGER_TREES = 1_000
_MIN_ROWS_FOR_ONNX = 5_000  # on fewer, opening a session costs more than it saves


@dataclass(frozen=True)
class EnsembleMember:
    trees: HistGradientBoostingClassifier
    coefficients: Floats
    intercept: float

    def predict_logits(self, features: Floats) -> Floats:
        linear = build_hinge_features(features) @ self.coefficients + self.intercept
        if len(features) < _MIN_ROWS_FOR_ONNX:  # so the known answers always come from scikit-learn
            return np.asarray((self.trees.decision_function(features) + linear) / 2)
        (leaf_sums,) = self._leaf_network(features=features)
        return np.asarray((leaf_sums[:, 0].astype(float) + self.trees._baseline_prediction.item() + linear) / 2)

    @cached_property
    def _leaf_network(self) -> Network:
        """The sum of the leaves on onnxruntime, which is faster than scikit-learn. On their grid, float32 is exact."""
        return Network("The trees", export_leaf_sum(self.trees))


@dataclass(frozen=True)
class BaseEnsemble:
    """The base of a model trained at home. Its logits are centred on home's mean."""

    members: list[EnsembleMember]
    centre: float

    @property
    def min_leaf_patients(self) -> float:
        """A lower bound, since a patient contributes at most two rows. A tree with no split discloses nothing."""
        trees = [tree.nodes for member in self.members for (tree,) in member.trees._predictors]
        return float(min((nodes["count"].min() / 2 for nodes in trees if len(nodes) > 1), default=np.inf))

    def predict_logits(self, inputs: ModelInputs) -> Floats:
        logits = [member.predict_logits(inputs.features) for member in self.members]
        return np.asarray(np.mean(logits, axis=0) - self.centre)

    def export_networks(self) -> dict[str, bytes]:
        scale = 1 / (2 * len(self.members))  # each member is the mean of its trees and its ridge model
        coefficients = scale * np.sum([member.coefficients for member in self.members], axis=0)
        bias = scale * sum(member.intercept for member in self.members) - self.centre
        return {"own": export_base_stage([member.trees for member in self.members], scale, coefficients, bias)}

    def to_declaration(self) -> TreesAndRidge:
        return TreesAndRidge(kind="trees and ridge")


@dataclass(frozen=True)
class MemberSample:
    """All random draws of one member. They are made in advance, so that thread order cannot affect results."""

    rows: Integers
    """Training rows, in random order."""
    feature_masks: list[Mask]
    """For each optional feature, the augmented rows in which it is masked."""
    tree_rows: Integers
    """One row for each patient and label, so that a leaf of 22 rows covers at least 11 patients."""
    tree_weights: Floats
    """The total weight of the nodes that each of `tree_rows` represents."""
    seed: int

    @classmethod
    def from_weights(
        cls, weights: Floats, labels: Floats, patients: Integers, optional_count: int, rng: np.random.Generator
    ) -> Self:
        """Sample from the nodes whose weight is positive."""
        rows = rng.permutation(np.flatnonzero(weights > 0))[:_MAX_MEMBER_NODES]
        augmented_count = min(len(rows), _MAX_AUGMENTED_ROWS) if optional_count else 0
        mask_probabilities = rng.random(augmented_count) / (1 - _FULLY_MASKED_SHARE)
        feature_masks = [rng.random(augmented_count) < mask_probabilities for _ in range(optional_count)]
        strata = 2 * patients[rows] + labels[rows].astype(int)
        tree_weights = np.bincount(np.unique(strata, return_inverse=True)[1], weights[rows]).astype(float)
        return cls(rows, feature_masks, rows[sample_one_per_key(strata, rng)], tree_weights, int(rng.integers(2**31)))


def fit_base_ensemble(
    features: Floats,
    optional_columns: list[slice],
    labels: Floats,
    weights: Floats,
    patients: Integers,
    folds: Integers,
    rng: np.random.Generator,
) -> tuple[BaseEnsemble, Floats]:
    """Return the ensemble, and centred logits [nodes, folds] from members trained on neither the node nor the fold."""
    pairs = list(combinations(range(FOLD_COUNT), 2))
    samples = [
        MemberSample.from_weights(weights * ~np.isin(folds, pair), labels, patients, len(optional_columns), rng)
        for pair in pairs
    ]
    # One core for each member: scikit-learn's own threads gain less, and busy-wait on a loaded machine.
    openmp = ThreadpoolController().select(user_api="openmp")

    def fit_single_threaded(sample: MemberSample) -> EnsembleMember:
        with openmp.limit(limits=1):  # the limit is per thread on some platforms, and per process on others
            return fit_member(features, optional_columns, labels, weights, sample)

    # scikit-learn swaps the warning filters as it fits. Concurrent fits corrupt them, and it then warns about that.
    with openmp.limit(limits=1), warnings.catch_warnings(record=True, action="ignore"):
        members = parallel_map(fit_single_threaded, samples, "Training the trees")
    out_of_fold_logits = np.zeros((len(features), FOLD_COUNT))
    for pair, member in zip(pairs, members, strict=True):
        held_out = np.isin(folds, pair)
        logits = member.predict_logits(features[held_out])
        for fold in pair:
            out_of_fold_logits[held_out, fold] += logits / np.where(folds[held_out] == fold, FOLD_COUNT - 1, 1)
    centre = float(out_of_fold_logits[np.arange(len(folds)), folds].mean())
    return BaseEnsemble(members, centre), out_of_fold_logits - centre


def fit_member(
    features: Floats, optional_columns: list[slice], labels: Floats, weights: Floats, sample: MemberSample
) -> EnsembleMember:
    with _RIDGE_LOCK:
        coefficients, intercept = _fit_ridge(features, optional_columns, labels, weights, sample)
    trees = fit_trees(features[sample.tree_rows], labels[sample.tree_rows], sample.tree_weights, sample.seed)
    return EnsembleMember(trees, coefficients, intercept)


def fit_trees(features: Floats, labels: Floats, weights: Floats, seed: int) -> HistGradientBoostingClassifier:
    """Fit boosted trees whose thresholds and leaf values lie on coarse grids, so that neither discloses a patient."""
    event_count = min(labels.sum(), (1 - labels).sum())
    trees = HistGradientBoostingClassifier(
        learning_rate=0.07,
        max_iter=100 if event_count < _MIN_EVENTS_FOR_MORE_TREES else 200,
        max_leaf_nodes=8 if event_count < _MIN_EVENTS_FOR_LARGER_TREES else 16,
        min_samples_leaf=2 * MIN_PATIENTS,
        max_features=0.2,
        l2_regularization=10.0,
        early_stopping=False,
        random_state=seed,
    )
    quantized = np.ceil(features / THRESHOLD_STEP) * THRESHOLD_STEP
    trees.fit(quantized, labels, sample_weight=None if (weights == 1).all() else weights)
    for (tree,) in trees._predictors:
        # A value is at or below this grid point exactly when its quantized value is at or below the threshold.
        tree.nodes["num_threshold"] = np.floor(tree.nodes["num_threshold"] / THRESHOLD_STEP) * THRESHOLD_STEP
        tree.nodes["value"] = round_to_grid(tree.nodes["value"], LEAF_STEP)
    return trees


def _fit_ridge(
    features: Floats, optional_columns: list[slice], labels: Floats, weights: Floats, sample: MemberSample
) -> tuple[Floats, float]:
    """Fit on the sample's rows, and on copies with optional features masked as at a site that lacks them.

    The copies train the other features to compensate. Masking the original rows would discard information, at the
    cost of a site that has every feature. The trees get no copies, since a leaf could then count one patient twice.
    """
    rows = sample.rows
    if not optional_columns:
        return fit_logistic(build_hinge_features(features[rows]), labels[rows], _RIDGE_PENALTY, weights=weights[rows])
    augmented_rows = rows[:_MAX_AUGMENTED_ROWS]
    all_rows = np.append(rows, augmented_rows)
    inputs = features[all_rows]
    augmented = inputs[len(rows) :]
    for columns, mask in zip(optional_columns, sample.feature_masks, strict=True):
        augmented[mask, columns] = 0
    augmented_weights = _AUGMENTED_WEIGHT * weights[augmented_rows] * len(rows) / len(augmented_rows)
    all_weights = np.append((1 - _AUGMENTED_WEIGHT) * weights[rows], augmented_weights)
    return fit_logistic(build_hinge_features(inputs), labels[all_rows], _RIDGE_PENALTY, weights=all_weights)
