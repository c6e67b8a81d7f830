"""The base ensemble. The data is synthetic."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bundle_builder.model import splits
from bundle_builder.model.base_model import MemberSample, fit_base_ensemble, fit_member


@pytest.mark.parametrize("count", [10, 218])
def test_augmentation_helps_on_masked_features_and_costs_little_on_complete_ones(count):
    rng = np.random.default_rng(1)
    features = rng.normal(size=(12_000, count + 2)).astype(np.float32)
    # Two of the optional features matter. One required feature is a proxy for them, and one matters itself.
    features[:, -1] = (features[:, -1] + features[:, 0] + features[:, 1]) / np.sqrt(3)
    labels = (rng.random(12_000) < expit(features[:, 0] + features[:, 1] + features[:, -2] / 2 - 2.5)) * 1.0
    home, site = slice(3_000), slice(3_000, None)
    masked = features[site] * (np.arange(count + 2) >= count)

    def compute_aurocs(optional_columns):
        weights = np.ones(3_000)
        rng = np.random.default_rng(0)
        sample = MemberSample.from_weights(weights, labels[home], np.arange(3_000), len(optional_columns), rng)
        model = fit_member(features[home], optional_columns, labels[home], weights, sample)
        return np.array(
            [roc_auc_score(labels[site], model.predict_logits(inputs)) for inputs in (features[site], masked)]
        )

    complete_gain, masked_gain = compute_aurocs([slice(index, index + 1) for index in range(count)]) - compute_aurocs(
        []
    )
    assert complete_gain > -0.005
    assert masked_gain > 0.01


def test_neighbour_logit_is_independent_of_the_node_label():
    # Twins have the same features, so a model that was trained on one's random label repeats it for the other.
    rng = np.random.default_rng(0)
    features, labels = np.tile(rng.normal(size=(700, 30)).astype(np.float32), (2, 1)), (rng.random(1_400) < 0.3) * 1.0
    patients, twin = np.arange(1_400), np.roll(np.arange(1_400), 700)
    folds = splits.assign_folds(patients, labels, rng)
    _, out_of_fold_logits = fit_base_ensemble(features, [], labels, np.ones(1_400), patients, folds, rng)
    assert roc_auc_score(labels, out_of_fold_logits[twin, folds[twin]]) > 0.7  # the ordinary out-of-fold logit
    assert roc_auc_score(labels, out_of_fold_logits[twin, folds]) == pytest.approx(0.5, abs=0.05)


def test_a_large_batch_gives_the_logits_of_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6_000, 4)).astype(np.float32)
    features[::2] = (features[::2] * 32).round() / 32  # values that lie exactly on thresholds
    labels = (rng.random(6_000) < expit(features[:, 0] * features[:, 1])) * 1.0
    weights = np.ones(6_000)
    member = fit_member(
        features, [], labels, weights, MemberSample.from_weights(weights, labels, np.arange(6_000), 0, rng)
    )
    expected = np.concatenate([member.predict_logits(batch) for batch in np.split(features, 6)])
    np.testing.assert_allclose(member.predict_logits(features), expected, rtol=0, atol=1e-12)
