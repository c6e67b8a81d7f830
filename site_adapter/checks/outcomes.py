"""Checks that the site can determine each outcome, and that its event rate is plausible."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl

from bundle.arrays import Integers, Mask
from bundle.outcomes import ReadmissionOutcome
from bundle.task import Task
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.nodes import MONTH_FORMAT, to_local_month
from site_adapter.features.cohort.outcomes import Labels
from site_adapter.findings import Severity

_MIN_SAMPLE_SIZE = 20
_MIN_EXPECTED_EVENTS = 10
_MAX_RATE_RATIO = 3  # to home's rate, in either direction; hospitals commonly differ twofold
_MAX_NOT_AT_RISK_SHARE = 0.5  # of nodes; a useful task has far fewer
_ERROR_NOT_AT_RISK_SHARE = 0.95
_MIN_GAP_DURATION = timedelta(days=7)  # longer than any holiday
_MIN_GAP_EVENTS = 16  # expected in a gap; the probability of none is then 1 in 10 million
_MIN_OUTAGE_EVENTS = 20  # higher, since the rate beside a gap is estimated from few events
_NEARBY_EVENTS = 30
_EDGE_EVENTS = 10
# How many times rarer events are at the edges of a seasonal gap: at each edge, and at both multiplied.
_MIN_EDGE_DECLINE = 1.3
_MIN_COMBINED_DECLINE = 3


def check_event_sources(extract: Extract, task: Task) -> None:
    """Report event outcomes without a source, which scoring needs to exclude the patients who have had the event."""
    for name in task.event_outcomes:
        if name not in extract.outcomes_with_events:
            problem = t"'{name}' has no usable source, so patients who have already had it get a risk too."
            extract.collector.add("warning", "outcome-unknown", "outcomes", problem, column=name)


def check_at_risk(extract: Extract, task: Task, not_at_risk: Mapping[str, Mask]) -> None:
    """Report an event source that leaves few nodes at risk, as a table with a label for each hour does."""
    for name in task.event_outcomes:
        mask = not_at_risk[name]
        if len(mask) >= _MIN_SAMPLE_SIZE and (share := mask.mean()) > _MAX_NOT_AT_RISK_SHARE:
            problem = (
                t"{share:.0%} of predictions come after '{name}', and get no risk. "
                t"Every row of its source counts as an event, even one with a label of 0."
            )
            severity: Severity = "error" if share > _ERROR_NOT_AT_RISK_SHARE else "warning"
            count = int(mask.sum())
            extract.collector.add(severity, "outcome-not-events", "outcomes", problem, column=name, count=count)


def check_outcomes(
    extract: Extract,
    task: Task,
    nodes: pd.DataFrame,
    labels: Mapping[str, Labels],
    home_rates: Mapping[str, float],
    *,
    is_required: bool,
) -> dict[str, Labels]:
    """Return `labels`, in which an outcome is unknown if it has no event although home's rate predicts many."""
    collector = extract.collector
    frame = pl.from_pandas(nodes[["stay", "predicted_at"]])
    checked = {}
    for name, outcome in task.outcomes.items():
        labelled = frame.with_columns(event=labels[name].values == 1).filter(labels[name].known)
        _check_event_gaps(extract, name, labelled, is_required=is_required)
        reason = _check_event_rate(extract, name, labelled, home_rates.get(name, 0))
        checked[name] = Labels.create_unknown(len(nodes), reason) if reason else labels[name]
        if pending_count := int(checked[name].pending.sum()):
            problem = t"'{name}' is pending for {pending_count:,} predictions."
            collector.add("note", "outcome-pending", "outcomes", problem, column=name, count=pending_count)
        if isinstance(outcome, ReadmissionOutcome) and outcome.unplanned and "planned" not in extract.stays.texts:
            problem = t"No stay is marked as planned, so '{name}' counts every return."
            collector.add("warning", "planned-unknown", "stays", problem, column="planned")
    # Home trains every outcome. A site can use those that it has.
    is_training = not (home_rates or task.equations)
    reasons = {name: labels.unknown_reason for name, labels in checked.items() if labels.unknown_reason}
    severity: Severity = "error" if is_required and (is_training or len(reasons) == len(checked)) else "warning"
    for name, reason in reasons.items():
        collector.add(severity, "outcome-unknown", "outcomes", t"'{name}' is unknown, not 0: {reason}.", column=name)
    return checked


def _check_event_rate(extract: Extract, name: str, labelled: pl.DataFrame, home_rate: float) -> str | None:
    """Report a rate far from home's. Return the reason why the outcome is unknown, if it implausibly has no event."""
    event_count = int(labelled["event"].sum())
    expected_count = len(labelled) * home_rate
    # The nodes of one stay share their event, so the sample size is counted in stays.
    nodes_per_stay = max(len(labelled), 1) / max(labelled["stay"].n_unique(), 1)
    if not event_count and expected_count / nodes_per_stay >= _MIN_EXPECTED_EVENTS:
        return (
            f"its source gives no event in {len(labelled):,} predictions, "
            f"where home's rate expects {expected_count:,.0f}"
        )
    is_significant = max(event_count, expected_count) / nodes_per_stay >= 2 * _MIN_EXPECTED_EVENTS
    if expected_count and is_significant and not 1 / _MAX_RATE_RATIO < event_count / expected_count < _MAX_RATE_RATIO:
        rate = event_count / len(labelled)
        problem = t"'{name}' occurs in {rate:.1%} of predictions, against {home_rate:.1%} at home."
        extract.collector.add("warning", "outcome-rate", "outcomes", problem, column=name, count=event_count)
    return None


def _check_event_gaps(extract: Extract, name: str, labelled: pl.DataFrame, *, is_required: bool) -> None:
    """Report a week or more without an event where many were expected, which is a season or an outage."""
    site = extract.site
    # The nodes of one stay share their event.
    stays = labelled.group_by("stay", maintain_order=True).agg(pl.first("predicted_at"), pl.col("event").any())
    event_indices = np.flatnonzero(stays["event"].to_numpy())
    if site.calendar == "shifted" or len(event_indices) < _MIN_SAMPLE_SIZE:
        return
    starts = np.append(0, event_indices + 1)
    ends = np.append(event_indices, len(stays))
    run_lengths = ends - starts
    for gap in np.flatnonzero(run_lengths > _MIN_GAP_EVENTS * _estimate_stays_per_event(run_lengths)).tolist():
        first_time, last_time = stays["predicted_at"].gather([starts[gap], ends[gap] - 1])
        if last_time - first_time < _MIN_GAP_DURATION:
            continue
        # With `outcomes_from`, the site has stated that the source covers the start.
        is_outage = _is_outage(run_lengths, gap) and not (gap == 0 and site.outcomes_from)
        times = labelled.filter(pl.col("predicted_at").is_between(first_time, last_time))["predicted_at"]
        months = to_local_month(times, site.timezone).unique(maintain_order=True).dt.strftime(MONTH_FORMAT).to_list()
        node_count = len(times)
        problem = t"'{name}' never occurs in {node_count:,} predictions of {months}, where many events were due."
        severity: Severity = "error" if is_required and is_outage else "warning"
        extract.collector.add(severity, "outcome-gap", "outcomes", problem, column=name, count=node_count)


def _is_outage(run_lengths: Integers, gap: int) -> bool:
    """Return whether events are as common right beside the gap as further away. Before a season, they decline."""
    sides = [side for side in (run_lengths[:gap][::-1], run_lengths[gap + 1 :]) if len(side) >= _EDGE_EVENTS]
    expected_events = run_lengths[gap] / max(_estimate_stays_per_event(side[:_NEARBY_EVENTS]) for side in sides)
    declines = [
        (side[:_EDGE_EVENTS].mean() + 1) / _estimate_stays_per_event(side[: 2 * _NEARBY_EVENTS]) for side in sides
    ]
    is_seasonal = min(declines) > _MIN_EDGE_DECLINE and np.prod(declines) > _MIN_COMBINED_DECLINE
    return bool(expected_events > _MIN_OUTAGE_EVENTS and not is_seasonal)


def _estimate_stays_per_event(run_lengths: Integers) -> float:
    """Estimate it from the runs of stays without an event, except the longest two, which may be outages."""
    return float(np.sort(run_lengths)[:-2].mean() + 1)
