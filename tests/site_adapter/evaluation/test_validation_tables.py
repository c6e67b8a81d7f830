"""The decision curve, and the intervals of subgroups, against reference values."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest, chi2

from site_adapter.evaluation.validation_tables import compute_decision_curve
from site_adapter.stats.inference import compute_proportion_interval, compute_ratio_interval


def test_net_benefit_matches_dcurves():
    """The four counts are those of cancer by family history in dcurves' example, and the benefits are its results."""
    counts = [554, 91, 81, 24]
    cancer = np.repeat([0.0, 0.0, 1.0, 1.0], counts)
    family_history = np.repeat([0.0, 1.0, 0.0, 1.0], counts)
    curve = compute_decision_curve(cancer, family_history, np.array([0.05, 0.1, 0.2]))
    assert curve.model.tolist() == pytest.approx([0.0256140350877193, 0.0185185185185185, 0.0016666666666667])
    assert curve.everyone.tolist() == pytest.approx([0.0947368421052632, 0.0444444444444444, -0.075])


@pytest.mark.parametrize("event_count", [0, 3])
@pytest.mark.parametrize("repeats", [1, 4])
def test_small_count_intervals_match_poisson_and_wilson_despite_repeats(event_count, repeats):
    labels = np.repeat(np.arange(50) < event_count, repeats).astype(float)
    patients = np.repeat(np.arange(50), repeats)
    poisson = (chi2.ppf(0.025, 2 * event_count) / 2 if event_count else 0, chi2.ppf(0.975, 2 * event_count + 2) / 2)
    wilson = binomtest(event_count, 50).proportion_ci(method="wilson")
    assert compute_ratio_interval(labels, np.full(len(labels), 0.1), patients) == pytest.approx(np.divide(poisson, 5))
    assert compute_proportion_interval(labels, patients) == pytest.approx(wilson)


@pytest.mark.parametrize("patient_count", [40, 400])
def test_ratio_interval_has_nominal_coverage_with_clustered_outcomes(patient_count):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        risks = expit(rng.normal(-1.5, 1, patient_count))
        patients = np.repeat(np.arange(patient_count), rng.integers(1, 8, patient_count))
        labels = (rng.random(patient_count) < risks).astype(float)
        low, high = compute_ratio_interval(labels[patients], risks[patients], patients)
        covered.append(low < 1 < high)
    assert 0.93 <= np.mean(covered) < 1
