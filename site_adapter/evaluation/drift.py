"""Tests the latest predictions for drift in volume, features, codes, discrimination and event rate.

A change is an alert only if it is both large and statistically significant. Sample sizes count patients, because one
patient's predictions are correlated.

Performance is tested against a fixed baseline period. Every window ends at the latest matured outcome, and the longer
windows accumulate weak evidence. Later predictions never enter the baseline, so an alert persists as long as its cause.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri

from bundle.arrays import Floats, Integers, Mask
from site_adapter.evaluation.metrics import Sample
from site_adapter.evaluation.verdicts import CHANCE_AUROC, MIN_CLASS_PATIENTS, MIN_USEFUL_AUROC, Status, Verdict
from site_adapter.stats.inference import Z95, Estimate, compute_dispersion, compute_poisson_z, sum_by_patient

MIN_SAMPLE_PATIENTS = 30
"""Required in both the latest period and the reference."""
MAX_STABILITY_INDEX = 0.25
"""A larger population stability index, net of sampling noise, is an alert."""
MISSING_BIN = 0
_MAX_MISSING_RATE_CHANGE = 0.15
_MAX_NEW_CODE_INCREASE = 0.05  # in the share of code groups that are outside the fit's vocabulary
_MAX_VOLUME_CHANGE = 0.5  # relative to the expected count
_MIN_EXPECTED_VOLUME = 10  # with fewer expected predictions, even a count of zero is uninformative
_SIGNIFICANCE_LEVEL = 1e-4  # per kind of test and period, divided among the measures that the test covers
_YEAR = np.timedelta64(365, "D")
_MONTH = np.timedelta64(30, "D")
_QUARTER = np.timedelta64(91, "D")  # a pass describes current performance, so older outcomes do not count toward it
_WINDOW_SIGNIFICANCE_LEVELS = {_MONTH: 1e-5, _QUARTER: 1.5e-4, 2 * _QUARTER: 1e-4, _YEAR: 1e-4, 10 * _YEAR: 1e-4}
"""By window length. Together they keep the false-alert rate of a stable year under 5%. The month's level is the
lowest, since a year has many independent months."""

_UNCLEAR_Z = 2.58  # a change with p < 0.005 prevents a pass, although it is too weak for an alert
_MIN_AUROC_LOSS = 0.05  # a smaller loss is no alert however significant, or a large site would always alert
_MIN_RATE_CHANGE = 0.3  # likewise, relative to the expected number of events
_MIN_EXPECTED_EVENTS = 5  # for the likelihood ratio to be near its limiting distribution
_MIN_BASELINE_PATIENTS = 2 * MIN_CLASS_PATIENTS  # the baseline's error enters every later test
_MAX_PENDING_SHARE = 0.05  # short stays end first, so the known outcomes are biased while more are pending


@dataclass(frozen=True)
class SamplePair:
    """The rows of the reference sample and of the recent sample, with their patient counts."""

    reference: Mask | Integers
    recent: Mask | Integers
    reference_patient_count: int
    recent_patient_count: int

    @classmethod
    def from_rows(cls, patients: Integers, reference: Mask | Integers, recent: Mask | Integers) -> Self:
        return cls(reference, recent, len(np.unique(patients[reference])), len(np.unique(patients[recent])))

    @property
    def variance_factor(self) -> float:
        """The variance of the difference between the two means, relative to the variance of one value."""
        return 1 / self.reference_patient_count + 1 / self.recent_patient_count


def assign_bins(column: pd.Series, reference: Mask) -> Integers:
    """Bin by category, or by decile of the `reference` rows. A value equal to a bin edge gets a separate bin.

    >>> assign_bins(pd.Series([1.0, 1.0, np.nan, 0.0, 2.0]), np.arange(5) < 2).tolist()
    [2, 2, 0, 1, 3]
    """
    if column.dtype != float:
        return np.asarray(pd.factorize(column)[0] + 1)
    edges = column[reference].quantile(np.linspace(0.1, 0.9, 9)).dropna().unique()
    bins = 1 + np.searchsorted(edges, column) + np.searchsorted(edges, column, "right")
    return np.asarray(np.where(column.isna(), MISSING_BIN, bins))


def compute_stability_index(
    reference_counts: Integers, recent_counts: Integers, samples: SamplePair, test_count: int
) -> float:
    """Return the population stability index of two histograms, minus its critical value for `test_count` tests."""
    if not samples.reference_patient_count:
        return np.nan
    bin_count = max(len(reference_counts), len(recent_counts))
    counts = np.array([np.pad(row, (0, bin_count - len(row))) for row in (reference_counts, recent_counts)])
    shares = counts[:, counts.any(axis=0)] / counts.sum(axis=1, keepdims=True)
    patient_counts = np.array([[samples.reference_patient_count], [samples.recent_patient_count]])
    # A pseudocount of half a patient in each occupied bin keeps the logarithm finite.
    reference, recent = (shares * patient_counts + 0.5) / (patient_counts + shares.shape[1] / 2)
    critical_value = chdtri(max(len(recent) - 1, 1), _SIGNIFICANCE_LEVEL / test_count) * samples.variance_factor
    return max(float((recent - reference) @ np.log(recent / reference) - critical_value), 0.0)


def assess_value_drift(bins_by_measure: Mapping[str, Integers], samples: SamplePair) -> list[Verdict]:
    """Return a concern for each measure that has changed, or else one verdict for all measures."""
    topic = "Features and risks"
    if verdict := _check_sample_size(topic, samples):
        return [verdict]
    test_count = len(bins_by_measure)
    alerts = []
    for name, bins in bins_by_measure.items():
        reference_bins = bins[samples.reference]
        recent_bins = bins[samples.recent]
        reference_rate = np.mean(reference_bins == MISSING_BIN)
        recent_rate = np.mean(recent_bins == MISSING_BIN)
        variance = max(rate * (1 - rate) for rate in (reference_rate, recent_rate)) * samples.variance_factor
        critical_change = -ndtri(_SIGNIFICANCE_LEVEL / test_count) * np.sqrt(variance)
        index = compute_stability_index(np.bincount(reference_bins), np.bincount(recent_bins), samples, test_count)
        if abs(recent_rate - reference_rate) > max(_MAX_MISSING_RATE_CHANGE, critical_change):
            rates = f"{recent_rate:.0%} of the latest predictions, against {reference_rate:.0%} in the fit"
            alerts.append(f"'{name}' is missing for {rates}.")
        elif index > MAX_STABILITY_INDEX:
            alerts.append(f"'{name}' has drifted: its values differ from the fit's (stability index {index:.2f}).")
    passed = Verdict(topic, Status.PASSED, "No feature or risk has clearly changed since the fit, or gone missing.")
    return [Verdict(topic, Status.CONCERN, alert) for alert in alerts] or [passed]


def assess_code_drift(new_counts: Floats, group_counts: Floats, patients: Integers, samples: SamplePair) -> Verdict:
    """Test for an increase in the share of each prediction's code groups that are outside the fit's vocabulary."""
    topic = "Codes"
    if verdict := _check_sample_size(topic, samples):
        return verdict
    recent_total = group_counts[samples.recent].sum()
    if not recent_total:
        return Verdict(topic, Status.NOT_TESTED, "Codes are not tested: the latest predictions have none.")
    reference_share = new_counts[samples.reference].sum() / max(float(group_counts[samples.reference].sum()), 1)
    recent_share = new_counts[samples.recent].sum() / recent_total
    residuals = sum_by_patient((new_counts - recent_share * group_counts)[samples.recent], patients[samples.recent])
    critical_increase = -ndtri(_SIGNIFICANCE_LEVEL) * np.sqrt(residuals @ residuals) / recent_total
    has_drifted = recent_share - reference_share > max(_MAX_NEW_CODE_INCREASE, critical_increase)
    comparison = f"against {reference_share:.0%} before"
    reason = f"{recent_share:.0%} of the latest predictions' code groups are new to the fit, {comparison}."
    return Verdict(topic, Status.CONCERN if has_drifted else Status.PASSED, reason)


def assess_volume_drift(times: np.ndarray, patients: Integers, samples: SamplePair, start: np.datetime64) -> Verdict:
    """Test the number of predictions from `start` on against the rate in the reference's last year."""
    topic = "Volume"
    if not samples.reference_patient_count:
        return Verdict(topic, Status.NOT_TESTED, "Volume is not tested: there is no earlier period to compare with.")
    reference_times = times[samples.reference]
    in_last_year = reference_times > reference_times[-1] - _YEAR
    duration = max(reference_times[-1] - reference_times[in_last_year][0], np.timedelta64(1, "D"))
    expected = float(in_last_year.sum() * ((times[-1] - start) / duration))
    if expected < _MIN_EXPECTED_VOLUME:
        return Verdict(topic, Status.NOT_TESTED, "Volume is not tested: a usual period has too few predictions.")
    count = len(times[samples.recent])
    start_date = start.astype("datetime64[D]")
    reason = f"There are {count:,} predictions since {start_date}, where about {expected:,.0f} are usual."
    if abs(count - expected) <= _MAX_VOLUME_CHANGE * expected:
        return Verdict(topic, Status.PASSED, reason)
    cluster_sizes = sum_by_patient(np.ones(in_last_year.sum()), patients[samples.reference][in_last_year])
    dispersion = cluster_sizes @ cluster_sizes / cluster_sizes.sum()
    z = compute_poisson_z(count, expected, in_last_year.sum()) / np.sqrt(dispersion)
    return Verdict(topic, Status.CONCERN if abs(z) > -ndtri(_SIGNIFICANCE_LEVEL) else Status.UNCLEAR, reason)


def _check_sample_size(topic: str, samples: SamplePair) -> Verdict | None:
    if min(samples.reference_patient_count, samples.recent_patient_count) >= MIN_SAMPLE_PATIENTS:
        return None
    reason = (
        f"{topic} are not tested: that needs {MIN_SAMPLE_PATIENTS} patients in the latest period, and as many in the "
        f"fit before it. There are {samples.recent_patient_count:,} and {samples.reference_patient_count:,}."
    )
    return Verdict(topic, Status.NOT_TESTED, reason)


@dataclass(frozen=True)
class TimedSample(Sample):
    """A sample in time order. Its `labels` are NaN where unknown, so compute statistics on `known`."""

    times: np.ndarray
    pending: Mask

    def select_first(self, duration: np.timedelta64) -> Self:
        return self[self.times < self.times[0] + duration] if len(self) else self

    def select_last(self, duration: np.timedelta64) -> Self:
        return self[self.times > self.times[-1] - duration] if len(self) else self

    @property
    def known(self) -> Self:
        return self[~np.isnan(self.labels)]

    @property
    def date_range(self) -> str:
        first, last = self.times[[0, -1]].astype("datetime64[D]")
        return f"from {first} to {last}"


@dataclass(frozen=True)
class Baseline:
    """The performance in the baseline period."""

    date_range: str
    auroc: Estimate
    observed_to_expected: float
    event_count: int
    dispersion: float


type _Windows = list[tuple[TimedSample, float]]
"""Each window's known outcomes, and its critical z."""


def assess_performance_drift(
    outcome: str, sample: TimedSample, fitted_count: int, *, is_adjusted: bool, outcome_count: int = 1
) -> tuple[Baseline | None, list[Verdict]]:
    """Return the baseline (None if it has too few outcomes), and the verdicts on discrimination and event rate.

    The fit was made on the first `fitted_count` rows. The baseline is the first of their last two years, so that a
    refit does not make a bad year the reference; if that year has too few outcomes, it is all of those rows. If
    `is_adjusted`, the fit used their outcomes, so only later rows are tested, against an observed / expected of 1.
    """
    reference = sample[:fitted_count].known.select_last(2 * _YEAR).select_first(_YEAR)
    if reference.minority_patient_count < _MIN_BASELINE_PATIENTS:
        reference = sample[:fitted_count].known
    baseline = None
    start = fitted_count
    if reference.minority_patient_count >= _MIN_BASELINE_PATIENTS:
        ratio = 1.0 if is_adjusted else reference.observed_to_expected
        dispersion = compute_dispersion(reference.labels, reference.risks, reference.patients)
        baseline = Baseline(reference.date_range, reference.auroc, ratio, reference.event_count, dispersion)
        if not is_adjusted:
            start = int(np.searchsorted(sample.times, reference.times[-1], "right"))
    # The matured rows end at the last one whose preceding month has few pending outcomes.
    pending_share = pd.Series(sample.pending, sample.times).rolling(pd.Timedelta(_MONTH)).mean().to_numpy()
    matured_rows = np.flatnonzero((pending_share <= _MAX_PENDING_SHARE) & ~sample.pending)
    matured = sample[start : matured_rows.max(initial=-1) + 1]
    windows = [
        (matured.select_last(duration).known, -float(ndtri(level / outcome_count)))
        for duration, level in _WINDOW_SIGNIFICANCE_LEVELS.items()
    ]
    recent = matured.select_last(_QUARTER).known
    return baseline, [
        Verdict(f"Ranking of '{outcome}'", *_assess_discrimination(outcome, baseline, windows, recent)),
        Verdict(f"Event rate of '{outcome}'", *_assess_event_rate(outcome, baseline, windows, recent)),
    ]


def _assess_discrimination(
    outcome: str, baseline: Baseline | None, windows: _Windows, recent: TimedSample
) -> tuple[Status, str]:
    def compute_loss_z(auroc: Estimate) -> float:
        if baseline is None or (loss := baseline.auroc.value - auroc.value) <= _MIN_AUROC_LOSS:
            return 0
        return Estimate(loss, np.hypot(auroc.standard_error, baseline.auroc.standard_error)).z

    def format_reason(sample: TimedSample, auroc: Estimate) -> str:
        comparison = f", against {baseline.auroc.value:.2f} in the baseline" if baseline else ""
        return f"The AUROC of '{outcome}' was {auroc.value:.2f} {sample.date_range}{comparison}."

    for sample, critical_z in windows:
        if sample.minority_patient_count >= MIN_CLASS_PATIENTS:
            auroc = sample.auroc
            if compute_loss_z(auroc) > critical_z or auroc.value + critical_z * auroc.standard_error < MIN_USEFUL_AUROC:
                return Status.CONCERN, format_reason(sample, auroc)
    if baseline is None or recent.minority_patient_count < MIN_CLASS_PATIENTS:
        return Status.NOT_TESTED, _describe_missing_evidence(f"ranking of '{outcome}'", baseline, recent)
    auroc = recent.auroc
    reason = format_reason(recent, auroc)
    if compute_loss_z(auroc) > _UNCLEAR_Z:
        return Status.UNCLEAR, f"{reason} That may be a fall; more outcomes will tell."
    if auroc.interval[0] <= CHANCE_AUROC:
        return Status.UNCLEAR, f"{reason} That does not rule out a ranking no better than chance."
    return Status.PASSED, reason


def _assess_event_rate(
    outcome: str, baseline: Baseline | None, windows: _Windows, recent: TimedSample
) -> tuple[Status, str]:
    if baseline is None:
        return Status.NOT_TESTED, _describe_missing_evidence(f"event rate of '{outcome}'", baseline, recent)

    def predict_event_count(sample: TimedSample) -> float:
        return sample.expected_event_count * baseline.observed_to_expected

    def compute_z(sample: TimedSample, expected: float) -> float:
        z = compute_poisson_z(sample.event_count, expected, baseline.event_count)
        return z / float(np.sqrt(baseline.dispersion))

    def has_changed(sample: TimedSample, critical_z: float) -> bool:
        expected = predict_event_count(sample)
        return (
            max(sample.event_count, expected) >= _MIN_EXPECTED_EVENTS
            and abs(sample.event_count - expected) > _MIN_RATE_CHANGE * expected
            and abs(compute_z(sample, expected)) > critical_z
        )

    def format_reason(sample: TimedSample) -> str:
        return (
            f"'{outcome}' had {sample.event_count:,} events {sample.date_range}, "
            f"where about {predict_event_count(sample):,.0f} were likely if nothing had changed since the baseline."
        )

    for sample, critical_z in windows:
        if has_changed(sample, critical_z):
            return Status.CONCERN, format_reason(sample)
    expected = predict_event_count(recent)
    if expected < MIN_CLASS_PATIENTS:
        return Status.NOT_TESTED, _describe_missing_evidence(f"event rate of '{outcome}'", baseline, recent)
    reason = format_reason(recent)
    if has_changed(recent, _UNCLEAR_Z):
        return Status.UNCLEAR, f"{reason} That may be a change; more outcomes will tell."
    if compute_z(recent, expected / 2) < Z95 or compute_z(recent, expected * 2) > -Z95:
        return Status.UNCLEAR, f"{reason} That does not rule out a halving or a doubling."
    return Status.PASSED, reason


def _describe_missing_evidence(subject: str, baseline: Baseline | None, recent: TimedSample) -> str:
    if baseline is None:
        cause = (
            f"the baseline needs {_MIN_BASELINE_PATIENTS} patients with the outcome and as many without. "
            "Give an extract that holds the fit's stays and their outcomes, or fit again once there are more"
        )
    elif len(recent):
        counts = f"known: {len(recent):,}; events: {recent.event_count:,}"
        cause = f"the latest three months have too few outcomes ({counts})"
    else:
        cause = "no recent prediction after the baseline has a known outcome yet"
    return f"The {subject} is not tested: {cause}."
