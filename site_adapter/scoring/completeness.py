"""Detects truncated exports, by comparing the nodes' feeds with the fit's baseline for that time of the week.

A file truncated in patient order leaves nodes without any measurement, one in measurement order loses a feature, and
one in time order loses the latest patients. So each feed is tested on all nodes, and on the latest ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
from scipy.special import bdtr

from bundle.arrays import Floats, Integers, Mask
from bundle.task import Task
from site_adapter.checks.coverage import has_fallen, is_recorded
from site_adapter.checks.report import ChecksFailed
from site_adapter.extract.zones import to_local_series
from site_adapter.features.cohort.feed_schedule import (
    COMMON_FEED_SHARE,
    DAY_OF_YEAR,
    MAX_HOLIDAY_LENGTH,
    FeedBaseline,
    FeedSchedule,
)
from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import FindingCollector, Severity
from site_adapter.progress import log
from site_adapter.scoring.fit import Feed, Fit

# The minimum ratios of a feed's share to its baseline share.
_MIN_RATIO = 0.1  # a change of clinical practice stays above this
_MIN_EARLIER_CODES_RATIO = 0.5  # a rolling extract keeps some earlier codes even if its look-back is too short
_MIN_UNIVERSAL_FEED_RATIO = 0.7  # also applies to the measurements table
_MIN_UNIVERSAL_TABLE_RATIO = 0.95  # a change of practice does not leave patients without any rows
_WARNING_RATIO = 0.85
_UNIVERSAL_SHARE = 0.98

_MAX_CHECKED_NODES = 2_000
_MIN_SUFFIX_NODES = 10
_WEEK_BINS = 28  # of six hours
_LOW_BIN_RATIO = 0.7  # to the feed's overall share
_LOW_BIN_P_VALUE = 1e-4  # allows for 28 tests of each feed
_MIN_GAP_NODES = 5
_MIN_GAP_DURATION = timedelta(hours=12)
_GAP_MARGIN = timedelta(days=1)  # a node next to a gap saw only part of a working day

_ANY_MEASUREMENT = Feed("measurements")
_TABLE_FEEDS = (_ANY_MEASUREMENT, Feed("known codes"))


def compute_feed_masks(task: Task, dataset: NodeDataset, vectors: Floats) -> dict[Feed, Mask]:
    """Return the nodes that have each code system and each feature."""
    history = dataset.history
    systems = np.array([group.system for group in history.names])
    is_earlier = np.array([group.is_earlier for group in history.names], bool)
    masks = {Feed("earlier codes"): history.indicator_matrix @ is_earlier > 0} if is_earlier.any() else {}
    for system in np.unique(systems[~is_earlier]):
        masks[Feed("system", str(system))] = history.indicator_matrix @ ((systems == system) & ~is_earlier) > 0
    for name in dataset.values:
        masks[Feed("feature", name)] = is_recorded(task.features[name], dataset.values[name]).to_numpy()
    masks[Feed("known codes")] = vectors.any(axis=1)
    return masks


def add_feed_baseline(fit: Fit, task: Task, zone: str, dataset: NodeDataset, schedules: Sequence[FeedSchedule]) -> Fit:
    """Return `fit` with the baseline of its feeds. `dataset` must be the one that it was fitted on."""
    latest = dataset[(dataset.nodes.predicted_at >= fit.feeds_from).to_numpy()]
    masks = _compute_masks(fit, task, latest)
    bins = _to_week_bins(to_local_series(latest.nodes.predicted_at, zone))
    totals = np.bincount(bins, minlength=_WEEK_BINS)
    day_bins = (np.arange(_WEEK_BINS)[:, None] + np.arange(-2, 3)) % _WEEK_BINS  # the day around each bin
    low_bin_shares = {}
    for feed, has_feed in masks.items():
        counts = np.bincount(bins[has_feed], minlength=_WEEK_BINS)
        share = has_feed.mean()
        # A small site has too few nodes in one bin, so each bin is also tested with its surrounding day.
        is_significant = bdtr(counts, totals, share) < _LOW_BIN_P_VALUE
        is_significant |= bdtr(counts[day_bins].sum(axis=1), totals[day_bins].sum(axis=1), share) < _LOW_BIN_P_VALUE
        low_bins = np.flatnonzero(is_significant & (counts < _LOW_BIN_RATIO * share * totals))
        if len(low_bins):
            low_bin_shares[str(feed)] = {int(index): float(counts[index] / totals[index]) for index in low_bins}
    measured_share = float(masks[_ANY_MEASUREMENT].mean())
    return replace(fit, usual=FeedBaseline(rhythms=list(schedules), measured=measured_share, lulls=low_bin_shares))


def require_complete(
    fit: Fit, task: Task, zone: str, dataset: NodeDataset, collector: FindingCollector, selection: Mask | None = None
) -> None:
    """Run `check_completeness`. Raise ChecksFailed if `collector` then has any error, else log its warnings."""
    check_completeness(fit, task, zone, dataset, collector, selection)
    if collector.has_errors():
        raise ChecksFailed(collector.findings)
    for finding in collector.findings:
        if finding.severity == "warning":
            log.warning("%s: %s", finding.code, finding.message)


def check_completeness(
    fit: Fit, task: Task, zone: str, dataset: NodeDataset, collector: FindingCollector, selection: Mask | None = None
) -> None:
    """Add a `feed-changed` finding for each feed whose share fell.

    `selection` masks the nodes to test, by default all. The other nodes only show when a gap began.
    """
    # The baseline describes the fit's latest nodes, so it does not apply to earlier ones.
    rows = np.flatnonzero((dataset.nodes.predicted_at >= fit.feeds_from).to_numpy())[-_MAX_CHECKED_NODES:]
    is_selected = np.ones(len(rows), bool) if selection is None else selection[rows]
    if not is_selected.any():
        return
    latest = dataset[rows]
    masks = _compute_masks(fit, task, latest)
    times = to_local_series(latest.nodes.predicted_at, zone)
    is_after_fit = (latest.nodes.predicted_at >= fit.until).to_numpy()
    stays = pd.factorize(latest.nodes.stay_id)[0]
    bins = _to_week_bins(times)
    is_holiday = np.zeros(len(rows), bool)  # on a date when any feed was closed, or on the next day
    if dates := {date for schedule in fit.usual.rhythms if schedule.table != "stays" for date in schedule.closed_dates}:
        for days in (times, times - _GAP_MARGIN):
            is_holiday |= days.dt.strftime(DAY_OF_YEAR).isin(dates).to_numpy()
    for feed, share in (fit.feeds | {_ANY_MEASUREMENT: fit.usual.measured}).items():
        has_feed = masks.get(feed, np.zeros(len(rows), bool))
        low_bin_shares = fit.usual.lulls.get(str(feed), {})
        bin_shares = [low_bin_shares.get(index, share) for index in range(_WEEK_BINS)]
        # A low period can begin or end inside a bin, so it extends to the adjacent bins.
        expected = np.min([np.roll(bin_shares, shift) for shift in (-1, 0, 1)], axis=0)[bins]
        source = task.features[feed.name].source if feed.kind == "feature" else None
        is_exempt = np.zeros(len(rows), bool)
        if source != "stays" and feed.kind != "earlier codes":
            is_exempt = is_holiday | _find_closure_nodes(feed, has_feed, times, closes_weekly=bool(low_bin_shares))
        severity: Severity = "error"
        subsets = _iter_test_subsets(is_selected & ~is_exempt, is_after_fit)
        drop = _find_drop(has_feed, expected, stays, subsets, _get_min_ratio(feed, share))
        if drop is None or _may_be_seasonal(feed, fit, task):
            severity = "warning"
            subsets = _iter_test_subsets(is_selected & ~is_holiday, is_after_fit)
            drop = _find_drop(has_feed, expected, stays, subsets, _WARNING_RATIO)
        if drop is not None:
            table = source or ("measurements" if feed == _ANY_MEASUREMENT else "codes")
            node_count = len(drop)
            actual_share = float(has_feed[drop].mean())
            baseline_share = float(expected[drop].mean())
            problem = (
                t"{actual_share:.0%} of the latest {node_count:,} predictions have {feed}, "
                t"against {baseline_share:.0%} when the fit was made."
            )
            collector.add(severity, "feed-changed", table, problem, count=node_count, subject=feed.name or feed.kind)


def _find_drop(
    has_feed: Mask, expected: Floats, stays: Integers, subsets: Iterator[Integers], min_ratio: float
) -> Integers | None:
    """Return the first subset whose share is significantly below `min_ratio` times the expected one."""
    for rows in subsets:
        # A stay's repeated predictions have nearly the same feeds, so the effective sample size is the stay count.
        stay_count = len(np.unique(stays[rows]))
        if has_fallen(round(has_feed[rows].mean() * stay_count), stay_count, float(expected[rows].mean()), min_ratio):
            return rows
    return None


def _iter_test_subsets(is_selected: Mask, is_after_fit: Mask) -> Iterator[Integers]:
    """Yield all selected rows, then those after the fit, then repeatedly the later half of those.

    >>> [len(rows) for rows in _iter_test_subsets(np.ones(100, bool), np.arange(100) >= 60)]
    [100, 40, 20, 10]
    """
    if is_selected.any():
        yield np.flatnonzero(is_selected)
    rows = np.flatnonzero(is_selected & is_after_fit)
    while len(rows) >= _MIN_SUFFIX_NODES:
        yield rows
        rows = rows[len(rows) // 2 :]


def _compute_masks(fit: Fit, task: Task, dataset: NodeDataset) -> dict[Feed, Mask]:
    """Return the nodes that have each feed, including the measurements table as a whole."""
    masks = compute_feed_masks(task, dataset, fit.recipe.embed(dataset))
    has_measurement = np.zeros(len(dataset), bool)
    for name in dataset.values:
        if task.features[name].source == "measurements":
            has_measurement |= masks[Feed("feature", name)]
    return masks | {_ANY_MEASUREMENT: has_measurement}


def _get_min_ratio(feed: Feed, share: float) -> float:
    if feed in _TABLE_FEEDS and share >= _UNIVERSAL_SHARE:
        return _MIN_UNIVERSAL_TABLE_RATIO
    if feed == _ANY_MEASUREMENT or share >= _UNIVERSAL_SHARE:
        return _MIN_UNIVERSAL_FEED_RATIO
    return _MIN_EARLIER_CODES_RATIO if feed.kind == "earlier codes" else _MIN_RATIO


def _may_be_seasonal(feed: Feed, fit: Fit, task: Task) -> bool:
    """Return whether only a minority of nodes had `feed`, and neither the task nor the graph depends on it."""
    if feed.kind == "system":
        max_system_share = max(share for other, share in fit.feeds.items() if other.kind == "system")
        return fit.feeds[feed] < min(COMMON_FEED_SHARE, max_system_share)
    return feed.kind == "feature" and not task.features[feed.name].required and fit.feeds[feed] < COMMON_FEED_SHARE


def _to_week_bins(times: pd.Series) -> Integers:
    return np.asarray((times.dt.day_of_week * 24 + times.dt.hour) * _WEEK_BINS // (7 * 24))


def _find_closure_nodes(feed: Feed, has_feed: Mask, times: pd.Series, *, closes_weekly: bool) -> Mask:
    """Return the nodes in or next to a gap in `feed` that a holiday could explain.

    If a service closes weekly, its gap may be ongoing. Any other gap must have ended, and not affect a whole table.
    """
    is_closed = np.zeros(len(has_feed), bool)
    if feed in _TABLE_FEEDS and not closes_weekly:
        return is_closed
    rows = np.flatnonzero(has_feed)
    next_rows = np.append(rows[1:], len(has_feed)) if closes_weekly else rows[1:]
    for row, next_row in zip(rows, next_rows, strict=False):
        is_ongoing = next_row == len(has_feed)
        if next_row - row - 1 >= (1 if is_ongoing else _MIN_GAP_NODES):
            start = times.iloc[row + 1]
            end = times.iloc[next_row - 1]
            if (is_ongoing or end - start >= _MIN_GAP_DURATION) and end - start <= MAX_HOLIDAY_LENGTH:
                is_closed |= times.between(start - _GAP_MARGIN, end + _GAP_MARGIN).to_numpy()
    return is_closed
