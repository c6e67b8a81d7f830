"""Infers when each feed's rows arrive, and on which days it is closed. A feed is a measurement or a code family."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
from pydantic import Field

from bundle.arrays import Mask
from bundle.strict import StrictModel
from site_adapter.clinical.code_systems import get_system_family
from site_adapter.extract.tables import Extract
from site_adapter.extract.zones import to_local_series
from site_adapter.features.cohort.queries import collect_query, join_by_patient, select_stay_periods

MAX_HOLIDAY_LENGTH = timedelta(days=6)
"""Three public holidays beside a weekend, with the night before and the night after."""
COMMON_FEED_SHARE = 2 / 3
"""A feed that a smaller share of patients has may be seasonal, like a swab for influenza."""
MIN_MONITORED_SHARE = 0.2
"""A rarer feed can have long gaps by chance, so it is not monitored."""
DAY_OF_YEAR = "%m-%d"

_MAX_CLOSED_SHARE = 0.1  # of the busiest weekday's hours: a closed laboratory still runs a few urgent tests
_MIN_WEEKDAY_HOURS = 8  # with fewer on its busiest weekday, a feed misses another weekday by chance
_MIN_CALENDAR_DAYS = 14  # each weekday must occur twice
_MIN_ACTIVE_DAY_SHARE = 0.9  # only in such a feed is a day without rows significant
_RECENT_PERIOD = timedelta(days=400)  # covers a year's holidays, and no older outages


class FeedSchedule(StrictModel):
    """The coverage of a feed, and the local days on which it is closed."""

    table: str
    feed: str
    share: float
    """The share of patients who have a row of it."""
    closed_weekdays: list[int] = Field(default_factory=list)
    """Monday is 0."""
    closed_dates: list[str] = Field(default_factory=list)
    """In the format `DAY_OF_YEAR`, like 12-25."""

    def is_closed(self, days: pd.DatetimeIndex) -> Mask:
        is_closed_weekday = days.day_of_week.isin(self.closed_weekdays)
        return np.asarray(is_closed_weekday | days.strftime(DAY_OF_YEAR).isin(self.closed_dates))

    def subtract_closed_days(self, times: pd.Series) -> pd.Series:
        """Shift local times so that their differences exclude the closed days.

        >>> weekdays = FeedSchedule(table="measurements", feed="lactate", share=1, closed_weekdays=[5, 6])
        >>> friday_and_monday = pd.Series(pd.to_datetime(["2024-03-01 17:00", "2024-03-04 08:00"]))
        >>> weekdays.subtract_closed_days(friday_and_monday).diff()[1]
        Timedelta('0 days 15:00:00')
        """
        days = times.dt.normalize()
        calendar = pd.date_range(days.min(), days.max())
        is_closed = self.is_closed(calendar)
        day_indices = calendar.get_indexer(days)
        earlier_closed_days = (is_closed.cumsum() - is_closed)[day_indices]
        return times.mask(is_closed[day_indices], days) - pd.to_timedelta(earlier_closed_days, "D")


class FeedBaseline(StrictModel):
    """The feeds as the fit saw them, against which later extracts are compared. The fit stores it."""

    rhythms: list[FeedSchedule] = Field(default_factory=list)
    measured: float = 0.0
    """The share of nodes that had any measurement. `Fit.feeds` has the share of each single feed."""
    lulls: dict[str, dict[int, float]] = Field(default_factory=dict)
    """For a feed, the six-hour periods of the week in which far fewer nodes had it, and the share that did."""


@dataclass(frozen=True)
class FeedArrivals:
    """The hours in which a feed's rows became available, sorted and in UTC."""

    schedule: FeedSchedule
    hours: pd.Series


def list_feed_arrivals(extract: Extract, until: datetime = datetime.max) -> Iterator[FeedArrivals]:
    """Yield each feed that has a row by `until`, with the schedule that this extract shows."""
    patient_count = None
    for table, feed, rows in _list_feeds(extract):
        query = (
            rows.lazy()
            .filter(pl.col("available") <= until)
            .select(pl.col("patient").n_unique(), pl.col("available").dt.truncate("1h").unique().sort().implode())
        )
        summary = collect_query(query, len(rows))
        if patient_count is None:  # the first feed is that of the admissions
            patient_count = max(summary["patient"].item(), 1)
        hours = pd.Series(summary["available"].item().to_numpy())
        if len(hours):
            weekdays, dates = _find_closed_days(to_local_series(hours, extract.site.timezone))
            share = min(summary["patient"].item() / patient_count, 1)
            schedule = FeedSchedule(table=table, feed=feed, share=share, closed_weekdays=weekdays, closed_dates=dates)
            yield FeedArrivals(schedule, hours)


def _list_feeds(extract: Extract) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Yield each feed's table, name and rows, which have the columns `patient` and `available`."""
    stays = select_stay_periods(extract)
    yield "stays", "admissions", collect_query(stays.rename({"admitted_at": "available"}), len(extract.stays.core))
    for name in sorted(extract.results):
        yield "measurements", name, extract.results[name]
    yield "images", "films", extract.images
    # Only codes recorded during a stay count: in a rolling extract, older ones end wherever the window does.
    time = pl.col("time")
    during_stay = join_by_patient(extract.code_rows, stays).filter(time >= pl.col("admitted_at"))
    during_stay = during_stay.remove(time > pl.col("discharged_at")).select("patient", "code", "available")
    code_rows = collect_query(during_stay, len(extract.code_rows))
    families = pl.Series([get_system_family(code.system) for code in extract.codes], dtype=pl.String)
    for family in families.unique().sort():
        yield "codes", family, code_rows.filter((families == family).gather(code_rows["code"]))


def _find_closed_days(hours: pd.Series) -> tuple[list[int], list[str]]:
    """Return the weekdays and the dates on which almost no row arrives, from the local arrival `hours`."""
    days = hours[hours > hours.max() - _RECENT_PERIOD].dt.normalize()
    calendar = pd.date_range(days.min(), days.max())
    hour_counts = np.bincount(days.dt.day_of_week, minlength=7)
    is_comparable = hour_counts.max() >= _MIN_WEEKDAY_HOURS and len(calendar) >= _MIN_CALENDAR_DAYS
    weekdays = np.flatnonzero(hour_counts <= _MAX_CLOSED_SHARE * hour_counts.max()).tolist() if is_comparable else []
    open_days = calendar[~calendar.day_of_week.isin(weekdays)]
    empty_days = open_days[~open_days.isin(days)]
    if len(empty_days) > (1 - _MIN_ACTIVE_DAY_SHARE) * len(open_days):
        return weekdays, []
    return weekdays, sorted(set(empty_days.strftime(DAY_OF_YEAR)))
