"""Computes discrimination, calibration, threshold and alert metrics, with intervals that are clustered by patient.

`Sample` has the closed-form intervals, and `compute_metrics` the bootstrap. There, each metric is a function of a few
weighted sums, aggregated by patient once, so that a batch of draws costs one matrix product instead of a sort per draw.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csc_array
from scipy.special import expit, logit

from bundle.arrays import Floats, Integers, Mask
from bundle.task import Schedule
from site_adapter.concurrency import parallel_map
from site_adapter.progress import track_progress
from site_adapter.stats.inference import Estimate, compute_auroc, compute_ratio_interval, count_minority_patients
from site_adapter.stats.logistic import compute_calibration_intercept, compute_calibration_slope

DRAW_COUNT = 1_000
_OVERALL_METRICS = ("auroc", "auprc", "brier", "observed_to_expected", "calibration_slope", "calibration_intercept")
_THRESHOLD_METRICS = ("sensitivity", "specificity", "ppv", "f1", "mcc", "alerts_per_100")
_MIN_VALID_DRAW_SHARE = 0.9  # if a metric is undefined in more draws, its percentile interval is meaningless
_CALIBRATION_BIN_COUNT = 200  # quantile bins of risk, on which each draw's calibration is fitted
_BATCH_SIZE = 25  # draws per matrix product
_NEWTON_STEP_COUNT = 12
_SLOPE_TOLERANCE = 1e-3  # of the last Newton step
_MIN_RISK = 1e-12  # keeps a logit finite
_ALERT_METRICS = ("events_warned_of", "lead_hours", "alerts_per_100_days", "true_alerts")
_HOUR = pd.Timedelta(hours=1)


@dataclass(frozen=True)
class Sample:
    """One outcome's predictions, as parallel arrays. Intervals treat each patient as one cluster.

    >>> sample = Sample(np.array([0.0, 0, 1, 1]), np.array([0.1, 0.2, 0.3, 0.4]), np.arange(4))
    >>> sample.auroc.value, sample.observed_to_expected, sample[1:].minority_patient_count
    (1.0, 2.0, 1)
    """

    labels: Floats
    risks: Floats
    patients: Integers

    def __getitem__(self, rows: Mask | Integers | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def event_count(self) -> int:
        return int(self.labels.sum())

    @property
    def expected_event_count(self) -> float:
        return float(self.risks.sum())

    @property
    def minority_patient_count(self) -> int:
        return count_minority_patients(self.labels, self.patients)

    @property
    def auroc(self) -> Estimate:
        return compute_auroc(self.labels, self.risks, self.patients)

    @property
    def observed_to_expected(self) -> float:
        """Calibration-in-the-large, as a ratio. NaN for an empty sample."""
        expected = self.expected_event_count
        return self.event_count / expected if expected else np.nan

    @property
    def observed_to_expected_with_interval(self) -> tuple[float, float, float]:
        """The ratio, and the bounds of its exact 95% interval."""
        return self.observed_to_expected, *compute_ratio_interval(self.labels, self.risks, self.patients)


def compute_metrics(
    labels: Floats,
    risks: Floats,
    patients: Integers,
    thresholds: Mapping[str, float] | None = None,
    draws: int = DRAW_COUNT,
) -> pd.DataFrame:
    """Return the `value`, `low`, `high` and `error` of each `metric` and `tier`. NaN means not estimable.

    `tier` is a key of `thresholds`, or empty for an overall metric. A risk at or above a threshold is an alert.

    >>> table = compute_metrics(np.array([0.0, 1, 0, 1]), np.array([0.1, 0.2, 0.3, 0.4]), np.arange(4), draws=0)
    >>> table.set_index("metric").value[["auroc", "observed_to_expected"]].tolist()
    [0.75, 2.0]
    """
    thresholds = thresholds or {}
    keys = [(name, "") for name in _OVERALL_METRICS]
    keys += [(name, tier) for tier in thresholds for name in _THRESHOLD_METRICS]
    table = pd.DataFrame(keys, columns=["metric", "tier"]).assign(value=np.nan, low=np.nan, high=np.nan, error=np.nan)
    if not len(labels):
        return table
    sums = _PatientSums(labels, risks, patients, list(thresholds.values()))
    values = sums.compute_metrics(np.ones((sums.patient_count, 1), np.float64))[:, 0]
    has_both_classes = 0 < labels.sum() < len(labels)
    slope_index = _OVERALL_METRICS.index("calibration_slope")
    if has_both_classes and np.isfinite(values[slope_index]):  # only the draws need binned risks
        values[slope_index] = compute_calibration_slope(labels, sums.logits)
        values[_OVERALL_METRICS.index("calibration_intercept")] = compute_calibration_intercept(labels, sums.logits)
    table["value"] = values
    if has_both_classes and draws:

        def compute_batch(start: int) -> Floats:
            rng = np.random.default_rng(start)
            return sums.compute_metrics(_draw_weights(rng, sums.patient_count, min(_BATCH_SIZE, draws - start)))

        replicates = np.hstack(parallel_map(compute_batch, range(0, draws, _BATCH_SIZE), "Bootstrap"))
        table[["low", "high", "error"]] = _summarize_replicates(replicates).where(table.value.notna(), axis=0)
    return table


def _draw_weights(rng: np.random.Generator, patient_count: int, draw_count: int) -> Floats:
    """Return how often each patient occurs in each resample with replacement, with shape (patients, draws)."""
    weights = np.empty((draw_count, patient_count), np.float32)
    for row in weights:
        row[:] = np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
    return np.ascontiguousarray(weights.T)


def _summarize_replicates(replicates: Floats) -> pd.DataFrame:
    """Return the 95% interval (`low`, `high`) and standard `error` of each row of a (metrics, draws) array."""
    draws = pd.DataFrame(replicates.T)
    summary = pd.DataFrame({"low": draws.quantile(0.025), "high": draws.quantile(0.975), "error": draws.std()})
    return summary.where(draws.notna().mean() >= _MIN_VALID_DRAW_SHARE, axis=0)


class _PatientSums:
    """Each patient's contribution to the sufficient statistics of every metric."""

    def __init__(self, labels: Floats, risks: Floats, patients: Integers, thresholds: list[float]) -> None:
        patient_indices = pd.factorize(patients)[0]
        classes = labels.astype(int)
        self.patient_count = int(patient_indices.max()) + 1
        self.logits = logit(np.clip(risks, _MIN_RISK, 1 - _MIN_RISK))

        def count_by_patient(cells: Integers, cell_count: int) -> csc_array:
            """Return (cells, patients) counts in column-major order, so that a product reads weights sequentially."""
            ones = np.ones(len(cells), np.float32)
            return csc_array((ones, (cells, patient_indices)), shape=(cell_count, self.patient_count))

        # Only a non-event's rank among the events matters. So each distinct risk of an event has three cells: the
        # non-events between it and the previous one, the non-events that tie with it, and its events.
        levels = np.unique(risks[classes == 1])
        level_indices = np.searchsorted(levels, risks)
        is_tied = np.append(levels, np.inf)[level_indices] == risks
        rank_cells = is_tied * (1 + classes) * (len(levels) + 1) + level_indices
        self._rank_counts = count_by_patient(rank_cells, 3 * (len(levels) + 1))
        edges = np.unique(np.quantile(self.logits, np.linspace(0, 1, _CALIBRATION_BIN_COUNT + 1)[1:-1]))
        bins = pd.factorize(np.searchsorted(edges, self.logits))[0]
        self._bin_logits = (np.bincount(bins, self.logits) / np.bincount(bins))[:, None]
        self._bin_counts = count_by_patient(2 * bins + classes, 2 * len(self._bin_logits))
        alerts = [(risks >= threshold) & (classes == label) for threshold in thresholds for label in (1, 0)]
        columns = (risks, (risks - labels) ** 2, *alerts)
        self._totals = np.array([np.bincount(patient_indices, column) for column in columns])

    def compute_metrics(self, weights: Floats) -> Floats:
        """Map weights with shape (patients, draws) to metrics with shape (metrics, draws)."""
        between, tied, events = np.split((self._rank_counts @ weights).astype(float), 3)
        expected, squared_error, *alerts = (self._totals.astype(weights.dtype) @ weights).astype(float)
        negatives_below = (between + tied).cumsum(axis=0) - tied
        positives = events.sum(axis=0)
        negatives = negatives_below[-1]
        with np.errstate(all="ignore"):
            recalled = positives - events.cumsum(axis=0) + events
            precision = recalled / np.maximum(recalled + negatives - negatives_below, 1)
            rows = [
                np.einsum("ij,ij->j", events, negatives_below + tied / 2) / (positives * negatives),
                np.einsum("ij,ij->j", events, precision) / np.where(negatives > 0, positives, 0),
                squared_error / (positives + negatives),
                positives / expected,
                *self._fit_calibration((self._bin_counts @ weights).astype(float)),
            ]
            for true_positives, false_positives in zip(alerts[0::2], alerts[1::2], strict=True):
                alert_count = true_positives + false_positives
                false_negatives = positives - true_positives
                true_negatives = negatives - false_positives
                determinant = true_positives * true_negatives - false_positives * false_negatives
                rows += [  # in the order of `_THRESHOLD_METRICS`
                    true_positives / positives,
                    true_negatives / negatives,
                    true_positives / alert_count,
                    2 * true_positives / (alert_count + positives),
                    determinant / np.sqrt(alert_count * positives * negatives * (false_negatives + true_negatives)),
                    100 * alert_count / (positives + negatives),
                ]
        matrix = np.asarray(rows)
        return np.where(np.isfinite(matrix), matrix, np.nan)

    def _fit_calibration(self, counts: Floats) -> tuple[Floats, Floats]:
        """Fit the slope and calibration-in-the-large of all draws by Newton's method. An unconverged slope is NaN."""
        events = counts[1::2]
        totals = counts[0::2] + events
        logits = self._bin_logits
        centred = logits - logits.mean()
        bias = logit(events.sum(axis=0) / totals.sum(axis=0))
        slope = np.zeros(counts.shape[1])
        intercept = bias - logits.mean()
        for _ in range(_NEWTON_STEP_COUNT):
            risk = expit(bias + slope * centred)
            residual = events - totals * risk
            weight = totals * risk * (1 - risk)
            # The gradient (g) and Hessian (h) of the log likelihood, indexed by the power of the logit.
            g0, g1 = ((residual * centred**power).sum(axis=0) for power in (0, 1))
            h0, h1, h2 = ((weight * centred**power).sum(axis=0) for power in (0, 1, 2))
            step = (h0 * g1 - h1 * g0) / (h0 * h2 - h1 * h1)
            bias += (g0 - h1 * step) / h0
            slope += step
            risk = expit(logits + intercept)
            intercept += np.clip((events - totals * risk).sum(axis=0) / (totals * risk * (1 - risk)).sum(axis=0), -1, 1)
        return np.where(np.abs(step) < _SLOPE_TOLERANCE, slope, np.nan), intercept


def compute_alert_metrics(
    nodes: pd.DataFrame, schedule: Schedule, thresholds: Mapping[str, float], draws: int = DRAW_COUNT
) -> pd.DataFrame:
    """Simulate a schedule's alerts, with repeats suppressed. Return each `metric` and `tier`, with its interval.

    `nodes` has `stay_id`, `patient_id`, `predicted_at`, `discharged_at`, `risk`, and `event_at` where the event
    followed within the horizon. A stay has at most one event. An alert is true if the event is within its horizon.
    """
    stays = pd.factorize(nodes.stay_id, sort=True)[0]
    order = np.lexsort((nodes.predicted_at.to_numpy(), stays))
    nodes = nodes.iloc[order].reset_index(drop=True)
    stays = stays[order]
    # A prediction covers the time until the next prediction, the event or the discharge, whichever is first.
    covered_until = (nodes.predicted_at + schedule.every).to_numpy()
    for end_time in (nodes.discharged_at, nodes.event_at):
        covered_until = np.fmin(covered_until, end_time.to_numpy(covered_until.dtype))
    lead = (nodes.event_at - nodes.predicted_at) / _HOUR
    days = (covered_until - nodes.predicted_at) / (24 * _HOUR)
    table = pd.DataFrame({"patient": pd.factorize(nodes.patient_id)[0], "days": days, "event": lead.notna()})
    aggregations = {"patient": "first", "days": "sum", "event": "max", "alerts": "sum", "true": "sum", "lead": "max"}
    rows = []
    for tier, threshold in thresholds.items():
        alerts = _suppress_repeats(stays, nodes.predicted_at, (nodes.risk >= threshold).to_numpy(), schedule.silence)
        table = table.assign(alerts=alerts, true=alerts & table.event, lead=lead.where(alerts))
        estimates = _bootstrap_alert_metrics(table.groupby(stays).agg(aggregations), draws)
        rows += [(metric, tier, *estimate) for metric, estimate in zip(_ALERT_METRICS, estimates, strict=True)]
    return pd.DataFrame(rows, columns=["metric", "tier", "value", "low", "high"])


def _suppress_repeats(stays: Integers, times: pd.Series, is_above_threshold: Mask, silence: timedelta) -> Mask:
    """Select the nodes above the threshold that come at least `silence` after their stay's previous alert."""
    alerts = np.zeros(len(stays), bool)
    indices = np.flatnonzero(is_above_threshold)
    seconds = times.to_numpy("datetime64[s]").astype(np.int64)
    suppressed_until: dict[int, float] = {}
    for index, stay, time in zip(indices.tolist(), stays[indices].tolist(), seconds[indices].tolist(), strict=True):
        if time >= suppressed_until.get(stay, time):
            alerts[index] = True
            suppressed_until[stay] = time + silence.total_seconds()
    return alerts


def _bootstrap_alert_metrics(stays: pd.DataFrame, draws: int) -> Floats:
    """Return the value, lower bound and upper bound of each of `_ALERT_METRICS`."""
    patient_indices, patients = pd.factorize(stays.patient)
    is_detected = stays.lead.notna().to_numpy()
    columns = (stays.event, is_detected, stays.alerts, stays.true, stays.days)
    sums = np.array([np.bincount(patient_indices, np.asarray(column, float)) for column in columns])
    leads = stays.lead.to_numpy(float)[is_detected]
    detected_patients = patient_indices[is_detected]

    def compute_weighted_metrics(weights: Floats) -> list[float]:
        events, detections, alerts, true_alerts, days = sums @ weights
        lead = float(np.median(leads.repeat(weights[detected_patients].astype(int)))) if detections else np.nan
        with np.errstate(invalid="ignore"):
            return [detections / events, lead, 100 * alerts / days, true_alerts / alerts]

    rng = np.random.default_rng(0)
    replicates = [
        compute_weighted_metrics(_draw_weights(rng, len(patients), 1)[:, 0])
        for _ in track_progress(range(draws if len(patients) else 0), "Bootstrap of the early warnings")
    ]
    intervals = _summarize_replicates(np.reshape(replicates, (-1, len(_ALERT_METRICS))).T)[["low", "high"]]
    return np.column_stack([compute_weighted_metrics(np.ones(len(patients))), intervals])
