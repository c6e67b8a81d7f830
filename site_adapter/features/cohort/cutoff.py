"""Decides up to which time a run may read an extract. `checks/history.py` reports the late feeds found here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, cast

import pandas as pd
import polars as pl

from site_adapter.extract.tables import Extract
from site_adapter.extract.zones import to_local_series
from site_adapter.features.cohort.feed_schedule import (
    COMMON_FEED_SHARE,
    MAX_HOLIDAY_LENGTH,
    MIN_MONITORED_SHARE,
    FeedArrivals,
    FeedSchedule,
    list_feed_arrivals,
)
from site_adapter.features.cohort.queries import collect_query, get_earliest, select_stay_periods

_MIN_TIMESTAMP = datetime(1800, 1, 1)
_MAX_FRESH_AGE = timedelta(hours=36)  # last night's export, on the next afternoon
_RECENT_HOUR_COUNT = 200  # arrival hours in which to find a feed's longest normal gap
_MIN_HOUR_COUNT = 20  # with fewer arrival hours, a feed has no normal gap


@dataclass(frozen=True)
class FeedDelay:
    """A feed without rows for twice its longest recent gap, not counting the days on which it is closed."""

    table: str
    feed: str
    last_arrival: datetime
    duration: timedelta
    status: Literal["stale", "late", "paused"]
    """`stale`: it has stopped. `late`: later predictions wait for it. `paused`: a holiday or season may explain it."""


@dataclass(frozen=True)
class Cutoff:
    """The limits of a run, in UTC. Both are inclusive."""

    known_until: datetime | None
    """Later admissions, discharges, deaths and images have not happened yet. None for the whole extract."""
    due_until: datetime
    """Later predictions are not yet due."""
    feed_delays: tuple[FeedDelay, ...] = ()
    """Only a daily run detects these."""


@dataclass(frozen=True)
class ExtractSpan:
    """The period that an extract covers, which distinguishes deleted rows from those that left a rolling window."""

    cutoff: Cutoff
    latest: datetime
    """The requested time, else the extract's latest timestamp."""
    stays_from: datetime
    """The earliest final discharge of any patient. Every stay that was admitted later should be in the extract."""
    codes_from: datetime


def compute_span(extract: Extract, cutoff: Cutoff, live_time: datetime | None) -> ExtractSpan:
    discharged_at = pl.col("discharged_at")
    # A patient with an open stay has no final discharge.
    final_discharge = pl.when(discharged_at.null_count() == 0).then(discharged_at.max())
    query = select_stay_periods(extract).group_by("patient").agg(final_discharge)
    stays_from = get_earliest(collect_query(query, len(extract.stays.core))["discharged_at"])
    codes_from = get_earliest(extract.code_rows["time"])
    latest = cutoff.known_until or get_latest_timestamp(extract, live_time or datetime.max)
    return ExtractSpan(cutoff, latest, stays_from or latest, codes_from or latest)


def compute_batch_cutoff(extract: Extract, as_of: datetime | None) -> Cutoff:
    stated_end = min(filter(None, (as_of, extract.site.end)), default=None)
    return Cutoff(as_of, stated_end or get_latest_timestamp(extract, datetime.max))


def compute_daily_cutoff(
    extract: Extract, as_of: datetime | None, live_time: datetime, baseline: Sequence[FeedSchedule]
) -> Cutoff:
    """Return a cutoff at which the nodes after a late feed's last row wait for the next extract."""
    extract_end = as_of or get_latest_timestamp(extract, live_time)
    delays = tuple(_find_feed_delays(extract, live_time, extract_end, baseline))
    due_until = min([extract_end, *(delay.last_arrival for delay in delays if delay.status == "late")])
    return Cutoff(as_of, due_until, delays)


def get_latest_timestamp(extract: Extract, limit: datetime) -> datetime:
    """Return the extract's latest time up to `limit`. An open stay is known to have lasted only until then."""
    stays = collect_query(select_stay_periods(extract), len(extract.stays.core))
    tables = (extract.code_rows, extract.images, *extract.results.values())
    latest = _MIN_TIMESTAMP
    for times in (stays["admitted_at"], stays["discharged_at"], *(table["available"] for table in tables)):
        maximum = cast("datetime | None", times.max())
        if maximum and maximum > limit:
            maximum = cast("datetime | None", times.filter(times <= limit).max())
        latest = max(latest, maximum or latest)
    return latest


def _find_feed_delays(
    extract: Extract, live_time: datetime, extract_end: datetime, baseline: Sequence[FeedSchedule]
) -> Iterator[FeedDelay]:
    fitted = {(schedule.table, schedule.feed): schedule for schedule in baseline}
    feeds = [
        replace(feed, schedule=fitted.get((feed.schedule.table, feed.schedule.feed), feed.schedule))
        for feed in list_feed_arrivals(extract, live_time)
    ]
    feeds = [feed for feed in feeds if feed.schedule.share >= MIN_MONITORED_SHARE]
    zone = extract.site.timezone
    for feed in feeds:
        if not _is_overdue(feed, live_time, zone):
            continue
        schedule = feed.schedule
        last_arrival = feed.hours.iloc[-1].to_pydatetime()
        table_feeds = [other for other in feeds if other.schedule.table == schedule.table]
        is_essential = schedule.share >= min(COMMON_FEED_SHARE, max(other.schedule.share for other in table_feeds))
        # A service that closes each week closes on holidays too, and so may one whose table still receives rows.
        may_be_closed = schedule.closed_weekdays or not all(
            _is_overdue(other, live_time, zone) for other in table_feeds
        )
        is_accepted = any(
            (code, schedule.feed.casefold()) in extract.site.accepted for code in ("feed-late", "feed-stale")
        )
        if is_essential and live_time - last_arrival > (MAX_HOLIDAY_LENGTH if may_be_closed else _MAX_FRESH_AGE):
            yield FeedDelay(schedule.table, schedule.feed, last_arrival, live_time - last_arrival, "stale")
        elif schedule.table != "stays" and _is_overdue(feed, extract_end, zone):
            must_wait = is_essential and not (schedule.closed_weekdays or is_accepted)
            duration = extract_end - last_arrival
            yield FeedDelay(schedule.table, schedule.feed, last_arrival, duration, "late" if must_wait else "paused")


def _is_overdue(feed: FeedArrivals, now: datetime, zone: str) -> bool:
    if len(feed.hours) < _MIN_HOUR_COUNT:
        return feed.schedule.table == "stays"
    times = pd.Series([*feed.hours.iloc[-_RECENT_HOUR_COUNT:], now])
    gaps = feed.schedule.subtract_closed_days(to_local_series(times, zone)).diff()
    return bool(gaps.iloc[-1] > 2 * gaps.iloc[:-1].max())
