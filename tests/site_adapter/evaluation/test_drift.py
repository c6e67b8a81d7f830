"""The power and the false-alert rate of the drift tests, on simulated sites."""

import numpy as np
import pytest

from site_adapter.evaluation.drift import assess_performance_drift
from site_adapter.evaluation.verdicts import Status
from tests.site_adapter.evaluation.simulated_site import (
    SimulatedSite,
    measure_detection_rates,
    measure_false_alert_rate,
)

RARE_OUTCOME = {"monthly_stays": 1_000, "intercept": -4.0}  # a prevalence of 3%


@pytest.mark.simulation
@pytest.mark.parametrize("settings", [{}, RARE_OUTCOME])
@pytest.mark.parametrize("change", ["shuffled", "halved"])
def test_large_change_alerts_within_three_months_and_persists(settings, change):
    assert min(measure_detection_rates(100, change, **settings)) >= 0.95


@pytest.mark.simulation
@pytest.mark.parametrize(("settings", "run_count"), [({}, 200), ({"monthly_stays": 40, "repeats": 5}, 100)])
def test_false_alert_rate_is_below_five_percent(settings, run_count):
    assert measure_false_alert_rate(run_count, **settings) < 0.05


@pytest.mark.parametrize(("change", "verdict_index"), [("shuffled", 0), ("halved", 1)])
def test_underpowered_site_rarely_passes_after_change(change, verdict_index):
    sites = (SimulatedSite(seed, monthly_stays=30, change=change) for seed in range(100))
    statuses = [site.assess_performance(3)[verdict_index].status for site in sites]
    assert statuses.count(Status.PASSED) <= 5


def test_weak_evidence_accumulates_over_one_year():
    sites = [SimulatedSite(seed, monthly_stays=40, change="halved") for seed in range(40)]
    early_rate, late_rate = (
        np.mean([site.assess_performance(month)[1].status == Status.CONCERN for site in sites]) for month in (3, 12)
    )
    assert early_rate < 0.6 and late_rate > 0.8


def test_pending_non_events_cause_no_alert():
    site = SimulatedSite(0, monthly_stays=1_000)
    sample = site.build_sample((site.times > site.times[-1] - np.timedelta64(40, "D")) & (site.labels == 0))
    _, verdicts = assess_performance_drift("died", sample, site.fitted_count, is_adjusted=False)
    assert [verdict.status for verdict in verdicts] == [Status.PASSED] * 2


@pytest.mark.parametrize("fitted_count", [0, 2_000])
def test_chance_discrimination_alerts_with_or_without_baseline(fitted_count):
    site = SimulatedSite(0, change="shuffled", change_month=-12)
    sample = site.build_sample(np.isnan(site.labels))
    _, verdicts = assess_performance_drift("died", sample, fitted_count, is_adjusted=False)
    assert verdicts[0].status == Status.CONCERN
