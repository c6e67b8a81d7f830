import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from site_adapter.stats.logistic import fit_logistic


def test_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(500, 4)) * [1, 10, 0.1, 1], rng.uniform(0.5, 2, 500)
    labels = (inputs[:, 0] + rng.logistic(size=500) > 1).astype(float)
    expected = LogisticRegression(alpha=4, tol=1e-10, solver="newton-cholesky").fit(inputs, labels, weights)
    coefficients, intercept = fit_logistic(inputs, labels, 4.0, weights=weights)
    assert [*coefficients, intercept] == pytest.approx([*expected.coef_[0], *expected.intercept_], abs=1e-3)
