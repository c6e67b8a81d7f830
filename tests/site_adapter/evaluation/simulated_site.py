"""Simulates two years of a site's risks, outcomes and features, and runs the drift tests of `monitor` on them."""

import numpy as np
import pandas as pd
from scipy.special import expit

from site_adapter.evaluation import drift
from site_adapter.evaluation.drift import TimedSample, assess_performance_drift
from site_adapter.evaluation.verdicts import Status

START = np.datetime64("2023-01-01T00:00:00")
MONTH = np.timedelta64(365 * 24 * 3_600 // 12, "s")
DAY = np.timedelta64(24 * 3_600, "s")


class SimulatedSite:
    """A baseline year and a monitored year, in which `change` applies from month `change_month` on.

    The defaults match the demo's site: 165 stays a month, a prevalence of 19%, and an AUROC of 0.75. The risks are
    too low, as label-free risks often are, and an outcome is pending until discharge, which an event delays.
    """

    def __init__(self, seed, monthly_stays=165, intercept=-1.74, change=None, change_month=0, repeats=1):
        self.rng = rng = np.random.default_rng(seed)
        count = rng.poisson(24 * monthly_stays)
        times = START + (np.sort(rng.random(count)) * 24 * MONTH).astype("timedelta64[s]")
        logits = rng.normal(intercept, 1.05, count)
        labels = (rng.random(count) < expit(logits)).astype(float)
        changed = times >= START + (12 + change_month) * MONTH
        if change == "shuffled":
            labels[changed] = rng.permutation(labels[changed])
        elif change == "halved":
            labels[changed] *= rng.random(changed.sum()) < 0.5
        known_at = times + rng.gamma(3, 1.5, count) * (1 + labels / 2) * DAY
        self.patients = np.arange(count).repeat(repeats)
        self.times = times[self.patients]
        self.labels = labels[self.patients]
        self.risks = expit(logits - 0.3)[self.patients]
        self.known_at = known_at[self.patients]
        self.fitted_count = int((self.times < START + 12 * MONTH).sum())

    def build_sample(self, pending):
        return TimedSample(np.where(pending, np.nan, self.labels), self.risks, self.patients, self.times, pending)

    def assess_performance(self, month):
        """Return the verdicts on discrimination and on the event rate, `month` months into the monitored year."""
        now = START + (12 + month) * MONTH
        sample = self.build_sample(self.known_at > now)[self.times < now]
        return assess_performance_drift("died", sample, self.fitted_count, is_adjusted=False)[1]

    def assess_data(self, feature_count=20):
        """Yield the verdicts on volume, codes and features at the end of each month."""
        rng = self.rng
        count = self.patients.max() + 1
        reference = np.arange(len(self.times)) < self.fitted_count
        bins = {}
        for feature, missing_rate in enumerate(np.linspace(0, 0.7, feature_count)):
            values = np.where(rng.random(count) < missing_rate, np.nan, rng.normal(size=count))
            bins[str(feature)] = drift.assign_bins(pd.Series(values[self.patients]), reference)
        group_counts = rng.poisson(8, count)
        new_counts = rng.binomial(group_counts, rng.beta(0.2, 5, count))
        group_counts, new_counts = (counts[self.patients].astype(float) for counts in (group_counts, new_counts))
        for month in range(12, 24):
            start = START + month * MONTH
            end = start + MONTH
            recent = np.flatnonzero((self.times >= start) & (self.times < end))
            samples = drift.SamplePair.from_rows(self.patients, np.flatnonzero(reference), recent)
            yield drift.assess_volume_drift(self.times[self.times < end], self.patients, samples, start)
            yield drift.assess_code_drift(new_counts, group_counts, self.patients, samples)
            yield from drift.assess_value_drift(bins, samples)


def has_alert(verdicts):
    return any(verdict.status == Status.CONCERN for verdict in verdicts)


def measure_false_alert_rate(run_count, **settings):
    """Return the share of stable years with any alert, when `monitor` runs monthly."""
    alerts = [
        has_alert(site.assess_data()) or any(has_alert(site.assess_performance(month)) for month in range(1, 13))
        for site in (SimulatedSite(seed, **settings) for seed in range(run_count))
    ]
    return np.mean(alerts)


def measure_detection_rates(run_count, change, **settings):
    """Return the share of runs that alert three months after `change`, and the share that also do at six and nine."""
    sites = (SimulatedSite(seed, change=change, change_month=3, **settings) for seed in range(run_count))
    alerts = np.array([[has_alert(site.assess_performance(month)) for month in (6, 9, 12)] for site in sites])
    return alerts[:, 0].mean(), alerts.all(axis=1).mean()
