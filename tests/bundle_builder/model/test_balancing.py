import numpy as np

from bundle_builder.model.balancing import compute_training_weights


def test_matching_is_one_to_one_and_nearest():
    covariate = np.array([0, 1, 2, 3, 10, 11, 20, 2.1, 10.4, 10.45])[:, None]
    weights = compute_training_weights("match", np.array([0] * 7 + [1.0] * 3), covariate, np.random.default_rng(0))
    assert np.flatnonzero(weights).tolist() == [2, 4, 5, 7, 8, 9]
