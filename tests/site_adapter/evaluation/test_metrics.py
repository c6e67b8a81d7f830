"""Metrics and their intervals, against reference implementations and a worked example of alerts."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression

from bundle.task import Schedule
from site_adapter.clinical.risk_indices import compute_lace_index
from site_adapter.evaluation.metrics import Sample, _PatientSums, compute_alert_metrics, compute_metrics
from site_adapter.evaluation.validation_tables import (
    compute_calibration_curve,
    compute_size_for_auroc,
    compute_size_for_observed_to_expected,
)
from site_adapter.stats.inference import compare_aurocs, compute_auroc

# Eighteen synthetic patients. The grade has ties, within and across the two classes.
LABELS = np.repeat([0.0, 1.0], [11, 7])
GRADE = np.array([1, 1, 1, 2, 2, 1, 3, 2, 4, 1, 3, 2, 4, 5, 3, 5, 4, 3], float)
MARKER = np.array([3, 12, 8, 5, 21, 9, 12, 30, 4, 16, 7, 12, 6, 24, 19, 9, 33, 5]) / 10
RISKS = np.array([5, 10, 10, 20, 15, 30, 40, 25, 60, 5, 35, 20, 50, 80, 30, 70, 45, 10]) / 100
PATIENTS = np.arange(18)
SCHEDULE = Schedule.model_validate({"every": "4h", "from": "admission", "until": "admission + 9d", "silence": "8h"})
START = pd.Timestamp("2031-03-01")
HOUR = pd.Timedelta("1h")


def test_delong_matches_proc():
    """From pROC 1.18.0: `auc`, `ci.auc` and `roc.test`, with `direction = "<"` and `method = "delong"`."""
    assert compute_auroc(LABELS, GRADE, PATIENTS).value == pytest.approx(0.876623376623377)
    assert compute_auroc(LABELS, MARKER, PATIENTS).value == pytest.approx(0.623376623376623)
    assert compute_auroc(LABELS, MARKER, PATIENTS).interval == pytest.approx((0.342131140980245, 0.904622105773002))
    difference = compare_aurocs(LABELS, GRADE, MARKER, PATIENTS)
    assert (difference.z, difference.p) == pytest.approx((1.502075304876219, 0.133077661786577))


def test_calibration_matches_r():
    """From R 4.2.2: `glm(y ~ qlogis(risk), binomial)` for the slope, and the same as an offset for the intercept."""
    values = compute_metrics(LABELS, RISKS, PATIENTS, draws=0).set_index("metric").value
    assert values.calibration_slope == pytest.approx(0.910430947927956, abs=1e-4)
    assert values.calibration_intercept == pytest.approx(0.445055196988544, abs=1e-4)


def test_sample_sizes_match_pmvalsampsize():
    assert compute_size_for_observed_to_expected(0.018, 1) in (905, 906)
    assert compute_size_for_auroc(0.018, 0.8, 0.1) == 4_252


def test_lace_index_matches_published_points():
    assert compute_lace_index(np.array([5.0]), np.array([True]), np.array([5.0]), np.array([2.0])) == 14
    days = np.array([0.5, 1, 2, 3, 4, 6.9, 7, 13, 14])
    expected = [7 + points for points in (0, 1, 2, 3, 4, 4, 5, 5, 7)]
    assert compute_lace_index(days, days < 0, 0 * days + 3, 0 * days + 9).tolist() == expected


def simulate_sample(row_count, seed=0):
    rng = np.random.default_rng(seed)
    risks = expit(rng.normal(-1.5, 1, row_count)).round(2).clip(0.01)  # rounded, so that there are ties
    labels = (rng.random(row_count) < expit(0.3 + 0.8 * logit(risks))).astype(float)
    return Sample(labels, risks, np.arange(row_count))


def test_bootstrap_draw_matches_scikit_learn_on_resampled_patients():
    sample = simulate_sample(900)
    patients = np.arange(900) // 3
    weights = np.random.default_rng(1).poisson(1, 300)
    labels, risks = (np.repeat(column, weights[patients]) for column in (sample.labels, sample.risks))
    alerts = risks >= 0.3
    expected = [
        sklearn_metrics.roc_auc_score(labels, risks),
        sklearn_metrics.average_precision_score(labels, risks),
        sklearn_metrics.brier_score_loss(labels, risks),
        labels.sum() / risks.sum(),
        LogisticRegression(alpha=1e-9, tol=1e-10).fit(logit(risks)[:, None], labels).coef_[0, 0],
        min(np.linspace(-1, 1, 4_001), key=lambda shift: abs(expit(logit(risks) + shift).sum() - labels.sum())),
        sklearn_metrics.recall_score(labels, alerts),
        sklearn_metrics.recall_score(labels, alerts, pos_label=0),
        sklearn_metrics.precision_score(labels, alerts),
        sklearn_metrics.f1_score(labels, alerts),
        sklearn_metrics.matthews_corrcoef(labels, alerts),
        100 * alerts.mean(),
    ]
    sums = _PatientSums(sample.labels, sample.risks, patients, [0.3])
    actual = sums.compute_metrics(weights[:, None].astype(float))[:, 0]
    assert actual == pytest.approx(expected, abs=5e-3)  # a draw's calibration is fitted on binned risks
    assert np.delete(actual, [4, 5]) == pytest.approx(np.delete(expected, [4, 5]))


def test_bootstrap_resamples_patients_instead_of_nodes():
    sample = simulate_sample(500)
    repeated = sample[np.arange(500).repeat(9)]
    metrics = compute_metrics(repeated.labels, repeated.risks, repeated.patients)
    assert metrics.error[0] == pytest.approx(sample.auroc.standard_error, rel=0.1)


def test_repeated_nodes_do_not_narrow_intervals():
    sample = simulate_sample(300)
    other_risks = simulate_sample(300, seed=1).risks
    rows = np.arange(300).repeat(7)
    repeated = sample[rows]
    expected = compare_aurocs(sample.labels, sample.risks, other_risks, sample.patients).interval
    actual = compare_aurocs(repeated.labels, repeated.risks, other_risks[rows], repeated.patients).interval
    assert actual == pytest.approx(expected)
    curves = map(compute_calibration_curve, (sample, repeated))
    np.testing.assert_allclose(*((curve.high - curve.low).mean() for curve in curves), rtol=0.02)


def test_clustered_error_matches_jackknife_over_patients():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(150), 6)
    labels = (rng.random(900) < expit(rng.normal(-1, 2, 150))[patients]).astype(float)
    scores = labels + 2 * rng.normal(size=150)[patients] + rng.normal(size=900) / 3
    masks = [patients != patient for patient in range(150)]
    replicates = np.array([sklearn_metrics.roc_auc_score(labels[mask], scores[mask]) for mask in masks])
    error = compute_auroc(labels, scores, patients).standard_error
    assert error == pytest.approx(np.sqrt(149 * replicates.var()), rel=0.03)
    assert error > 1.5 * compute_auroc(labels, scores, np.arange(900)).standard_error


def build_stay(stay_id, risks, discharge_hour, event_hour=np.nan):
    """Return a prediction every four hours from hour 0, with a horizon of 12 hours."""
    hours = 4 * pd.Series(range(len(risks)))
    columns = {
        "predicted_at": START + hours * HOUR,
        "discharged_at": START + discharge_hour * HOUR,
        "event_at": START + (event_hour + 0 * hours).where(event_hour - hours <= 12) * HOUR,
    }
    return pd.DataFrame({"stay_id": stay_id, "patient_id": stay_id, "risk": risks, **columns})


STAYS = [
    build_stay("detected", [0, 1, 1, 1, 1], 99, 18),  # alerts at hour 4 (too early) and 12
    build_stay("two_alerts", [1, 1, 1], 99, 10),  # at 0 and 8
    build_stay("suppressed", [1, 1, 0, 0], 99, 14),  # at 0 (too early), which suppresses the alert at 4
    build_stay("no_event", [0, 0, 1], 9),
]


def test_alert_metrics_match_worked_example():
    table = compute_alert_metrics(pd.concat(STAYS), SCHEDULE, {"high": 0.5, "never": 2}, 50)
    values = table.set_index(["tier", "metric"]).value
    days = (18 + 10 + 14 + 9) / 24
    assert values["high"].to_dict() == pytest.approx(
        {"events_warned_of": 2 / 3, "lead_hours": (6 + 10) / 2, "alerts_per_100_days": 600 / days, "true_alerts": 3 / 6}
    )
    np.testing.assert_array_equal(values["never"], [0, np.nan, 0, np.nan])
    assert compute_alert_metrics(STAYS[0][:0], SCHEDULE, {"high": 0.5}).value.isna().all()


def test_repeated_stays_do_not_narrow_intervals():
    def compute_intervals(copy_count):
        stays = [
            stay.assign(stay_id=f"{patient:02}-{copy}", patient_id=patient)
            for patient, stay in enumerate(STAYS * 5)
            for copy in range(copy_count)
        ]
        return compute_alert_metrics(pd.concat(stays), SCHEDULE, {"": 1})[["low", "high"]]

    expected = compute_intervals(1)
    assert (expected.low < expected.high).all()
    pd.testing.assert_frame_equal(compute_intervals(3), expected)
