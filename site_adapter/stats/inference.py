"""Estimates, confidence intervals and tests, clustered by patient: AUROC (DeLong), proportions and event counts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import gammaincinv, ndtr, xlogy

from bundle.arrays import Floats, Integers, Mask

Z95 = 1.959963984540054
_MIN_PATIENTS_FOR_RESIDUALS = 10  # with fewer in either class, all residuals can be near zero by chance


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - Z95 * self.standard_error, self.value + Z95 * self.standard_error

    @property
    def z(self) -> float:
        return self.value / self.standard_error if self.standard_error else 0.0

    @property
    def p(self) -> float:
        return float(2 * ndtr(-abs(self.z)))


@dataclass(frozen=True)
class Placements:
    """DeLong's placement values: the share of non-events below each event, and of events above each non-event."""

    events: Floats
    non_events: Floats
    event_patients: Integers
    non_event_patients: Integers

    @classmethod
    def from_scores(cls, labels: Floats, scores: Floats, patients: Integers) -> Self:
        is_event = labels == 1
        is_non_event = labels == 0
        distinct_scores, ranks = np.unique(scores, return_inverse=True)

        def compute_share_below(mask: Mask) -> Floats:
            """Return the share of masked scores below each distinct score, counting ties as half."""
            counts = np.bincount(ranks[mask], minlength=len(distinct_scores))
            return np.asarray((counts.cumsum() - counts / 2) / max(int(counts.sum()), 1))

        events = compute_share_below(is_non_event)[ranks[is_event]]
        non_events = 1 - compute_share_below(is_event)[ranks[is_non_event]]
        return cls(events, non_events, patients[is_event], patients[is_non_event])

    def __sub__(self, other: Self) -> Self:
        """Subtract the placements of another score of the same nodes."""
        return replace(self, events=self.events - other.events, non_events=self.non_events - other.non_events)

    @property
    def estimate(self) -> Estimate:
        """The mean placement. Deviations are summed by patient before squaring; for one node each, this is DeLong's."""
        all_patients = np.concatenate([self.event_patients, self.non_event_patients])
        patients, clusters = np.unique(all_patients, return_inverse=True)
        class_clusters = np.split(clusters, [len(self.events)])
        counts = [*(int(np.count_nonzero(np.bincount(indices))) for indices in class_clusters), len(patients)]
        if min(counts) < 2:
            return Estimate(np.nan, np.nan)
        event_sums, non_event_sums = (
            np.bincount(indices, placements - placements.mean(), len(patients)) / len(indices)
            for indices, placements in zip(class_clusters, (self.events, self.non_events), strict=True)
        )
        terms = (event_sums**2, non_event_sums**2, 2 * event_sums * non_event_sums)
        variance = sum(term.sum() * count / (count - 1) for term, count in zip(terms, counts, strict=True))
        return Estimate(float(self.events.mean()), float(np.sqrt(max(variance, 0))))


def compute_auroc(labels: Floats, scores: Floats, patients: Integers) -> Estimate:
    """Return the AUROC, which is NaN unless each class has at least two patients.

    >>> compute_auroc(np.array([0, 0, 1, 1]), np.array([0.1, 0.5, 0.3, 0.9]), patients=np.arange(4)).value
    0.75
    """
    return Placements.from_scores(labels, scores, patients).estimate


def compare_aurocs(labels: Floats, first: Floats, second: Floats, patients: Integers) -> Estimate:
    """Return the AUROC of the scores `first` minus that of `second`, for the paired DeLong test."""
    return (Placements.from_scores(labels, first, patients) - Placements.from_scores(labels, second, patients)).estimate


def sum_by_patient(values: Floats, patients: Integers) -> Floats:
    """Sum `values` for each distinct patient, in sorted order.

    >>> sum_by_patient(np.array([1.0, 2.0, 4.0]), np.array([9, 3, 9])).tolist()
    [2.0, 5.0]
    """
    return np.bincount(np.unique(patients, return_inverse=True)[1], values).astype(float)


def count_minority_patients(labels: Floats, patients: Integers) -> int:
    """Return the number of distinct patients in the smaller class.

    >>> count_minority_patients(np.array([1, 1, 0, 0, np.nan]), np.array([7, 7, 8, 9, 10]))
    1
    """
    return min(len(np.unique(patients[labels == label])) for label in (0, 1))


def compute_proportion_interval(successes: Floats, patients: Integers) -> tuple[float, float]:
    """Return the 95% Wilson interval for the mean of the binary `successes`, at their effective sample size.

    >>> np.round(compute_proportion_interval(np.arange(100) % 2.0, patients=np.arange(100)), 2).tolist()
    [0.4, 0.6]
    """
    if not len(successes):
        return np.nan, np.nan
    proportion = successes.mean()
    deviations = sum_by_patient(successes - proportion, patients)
    if 0 < proportion < 1:
        design_effect = deviations @ deviations / (len(successes) * proportion * (1 - proportion))
        effective_size = len(successes) / max(design_effect, 1)
    else:
        effective_size = len(deviations)
    shrinkage = Z95**2 / effective_size
    centre = (proportion + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4) / (1 + shrinkage)
    return max(float(centre - half_width), 0), min(float(centre + half_width), 1)


def compute_dispersion(labels: Floats, risks: Floats, patients: Integers) -> float:
    """Return the variance of the event count, relative to that of a Poisson count."""
    events = sum_by_patient(labels, patients)
    if not events.any():
        return len(labels) / len(events)
    if count_minority_patients(labels, patients) < _MIN_PATIENTS_FOR_RESIDUALS:
        return float(events @ events / events.sum())
    residuals = events - sum_by_patient(risks, patients) * labels.sum() / risks.sum()
    return float(residuals @ residuals / events.sum())


def compute_ratio_interval(labels: Floats, risks: Floats, patients: Integers) -> tuple[float, float]:
    """Return the exact 95% Poisson interval of observed / expected, with the counts divided by their dispersion.

    Unlike a bootstrap, it is valid with few or no events.
    """
    if not len(labels):
        return np.nan, np.nan
    dispersion = compute_dispersion(labels, risks, patients)
    observed = labels.sum() / dispersion
    expected = risks.sum() / dispersion
    lower = gammaincinv(observed, 0.025) if observed else 0.0
    return float(lower / expected), float(gammaincinv(observed + 1, 0.975) / expected)


def compute_poisson_z(count: float, expected: float, reference_count: float) -> float:
    """Return the signed root of the likelihood ratio statistic for a Poisson `count` against `expected`.

    `expected` was itself estimated from `reference_count` events.

    >>> round(compute_poisson_z(130, 100, reference_count=1_000), 1)
    2.7
    """
    pooled_ratio = (count + reference_count) / (expected + reference_count)
    deviance = 2 * (xlogy(count, count / (expected * pooled_ratio)) - xlogy(reference_count, pooled_ratio))
    return float(np.sign(count - expected) * np.sqrt(max(deviance, 0)))
