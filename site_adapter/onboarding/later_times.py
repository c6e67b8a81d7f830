"""Detects whether an unmapped column holds times after each row's own: as timestamps, times of day or numbers."""

import re
from dataclasses import replace
from datetime import datetime
from enum import IntEnum, auto

import numpy as np
import polars as pl

from site_adapter.extract.numbers import parse_counts
from site_adapter.extract.source_table import SYSTEMATIC_FAULT_SHARE, SourceTable
from site_adapter.extract.times import SECONDS_PER_UNIT, SPREADSHEET_ORIGIN, ParsedTimes
from site_adapter.onboarding.formats import infer_source_date_order
from site_adapter.onboarding.headers import contains_times, rank_header
from site_adapter.onboarding.tentative_source import TentativeSource
from site_adapter.sources.cells import broadcast, get_categories, match_pattern, parse_plain_numbers, to_text
from site_adapter.text.parsing import DateOrder

_COMPACT = re.compile(r"(19|2[0-3])\d\d(0[1-9]|1[0-2])[0-3]\d([T _]?\d{4}(\d\d)?)?(\.0+)?(Z|[+-]\d{4})?")
_TIME_OF_DAY = re.compile(r"(?i)(\d\d?)[:h](\d\d)(?::\d\d(?:\.\d+)?)? ?(?:([AP])\.?M\.?)?(?:Z|[+-][\d:]+| \w{3})?")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_COLUMN = "unmapped"

# Lags are in seconds.
_DAY = SECONDS_PER_UNIT["days"]
_MAX_CLOCK_LAG = 18 * SECONDS_PER_UNIT["hours"]  # a time of day that is further ahead is more likely a little behind
_MAX_RESULT_LAG = 30 * _DAY
_MAX_HHMM_LAG = 8 * SECONDS_PER_UNIT["hours"]
_MIN_LAG = -365 * _DAY  # an earlier time, like 1900-01-01, is a placeholder
_MIN_FOLLOWING_SHARE = 0.8
"""Any number can be read as a time. It counts as one only if this share of the rows then fall soon after their own."""
_MIN_CORRELATION = 0.9  # distinguishes a second offset from a measured value of the same magnitude
_SAMPLE_SIZE = 2_000


class TimeRelation(IntEnum):
    """How a column's times relate to the rows' own."""

    LATER_TIMESTAMP = auto()
    LATER = auto()
    """But not as a date with a time, so the column cannot be mapped as it is."""
    SAME = auto()
    EARLIER = auto()


def compare_times(source: TentativeSource, header: str, sample: list[str]) -> TimeRelation | None:
    """Compare the column `header` with the rows' own times. Return None if its `sample` of cells holds no times."""

    def is_mostly_matched(pattern: re.Pattern[str]) -> bool:
        return sum(bool(pattern.fullmatch(cell)) for cell in sample) > SYSTEMATIC_FAULT_SHARE * len(sample)

    if contains_times(sample) or is_mostly_matched(_COMPACT):
        return _compare_timestamps(source, header)
    is_time_of_day = is_mostly_matched(_TIME_OF_DAY)
    if not (is_time_of_day or is_mostly_matched(_NUMBER)):
        return None
    layout = replace(source.layout, optional=[*source.layout.optional, _COLUMN])
    source = replace(source, layout=layout).map_column(_COLUMN, header)
    table, times = source.table, source.parse_times("time")
    if not (table and times):
        return TimeRelation.SAME if is_time_of_day else None
    return _compare_times_of_day(table, times) if is_time_of_day else _compare_numbers(table, times, header)


def _classify_lags(lags: pl.Series, if_later: TimeRelation) -> TimeRelation:
    """Let only the rows whose times differ vote, since vital signs are known at once and labs later."""
    later_count, earlier_count = (lags > 0).sum(), lags.is_between(_MIN_LAG, -1).sum()
    if later_count and later_count >= earlier_count:
        return if_later
    return TimeRelation.EARLIER if earlier_count else TimeRelation.SAME


def _to_seconds(time: pl.Expr) -> pl.Expr:
    return time.cast(pl.Int64) / 1e6


def _compare_timestamps(source: TentativeSource, header: str) -> TimeRelation:
    source = source.update_settings(date_order=None).map_column("available_at", header)
    if source.table is None or source.table.source.offset_unit:
        return TimeRelation.SAME if source.table is None else TimeRelation.LATER
    known_order = infer_source_date_order(source.table, ["available_at"]) or source.plan.date_order
    orders: list[DateOrder] = [known_order] if known_order else ["day-first", "month-first"]
    relations = []
    for order in orders:
        if events := source.update_plan(date_order=order).match_events():
            # A code with no time counts from discharge, and a date from the end of its day.
            time = events.time.get_latest(events.time.is_date).fill_null(events.get_stay_column("discharged_at"))
            lags = events.table.evaluate(_to_seconds(events.available_at.instant - time))
            relations.append(_classify_lags(lags, TimeRelation.LATER_TIMESTAMP))
    return min(relations, default=TimeRelation.SAME)


def _compare_times_of_day(table: SourceTable, times: ParsedTimes) -> TimeRelation:
    text = table.get_verbatim_text(_COLUMN)
    seconds = pl.Series([_parse_time_of_day(cell) for cell in get_categories(text)], dtype=pl.Float64)
    lag = _compute_clock_lag(pl.lit(broadcast(seconds, text)), times.clock)
    lags = table.evaluate(pl.when(times.is_date).then(None).when(lag >= _MAX_CLOCK_LAG).then(-1).otherwise(lag))
    return _classify_lags(lags, TimeRelation.LATER)


def _parse_time_of_day(cell: str) -> int | None:
    """Return the seconds from midnight to the cell's minute.

    >>> _parse_time_of_day("1:30 PM"), _parse_time_of_day("00h01")
    (48600, 60)
    """
    if not (match := _TIME_OF_DAY.search(cell)):
        return None
    hour, minute, meridiem = match.groups()
    hours = int(hour) % 12 + 12 * (meridiem.upper() == "P") if meridiem else int(hour)
    return (hours * 60 + int(minute)) * 60


def _compute_clock_lag(seconds_of_day: pl.Expr, clock: pl.Expr) -> pl.Expr:
    """Return the seconds from the minute of `clock` until the next occurrence of that time of day."""
    return (seconds_of_day - _to_seconds(clock) // 60 * 60) % _DAY


def _compare_numbers(table: SourceTable, times: ParsedTimes, header: str) -> TimeRelation | None:
    unit = table.source.offset_unit
    offset = parse_counts(table, "time") if unit else pl.lit(None)
    rows = table.select(
        cell=table.columns.get(_COLUMN, pl.lit(None)), time=times.instant, clock=times.clock, offset=offset
    )
    indices = (rows["cell"].is_not_null() & rows["time"].is_not_null()).arg_true().to_numpy()
    rows = rows[np.random.default_rng(0).choice(indices, min(len(indices), _SAMPLE_SIZE), replace=False)]
    cells = to_text(rows["cell"]).cast(pl.String)
    rows = rows.with_columns(
        number=parse_plain_numbers(cells.str.replace_all(",", ".", literal=True)),
        is_hhmm=match_pattern(cells, r"([01]\d|2[0-3])[0-5]\d"),
    ).drop_nulls("number")
    number = pl.col("number")

    def is_within_lag(lag: pl.Expr, max_lag: int) -> bool:
        is_mostly_soon_after = lag.is_between(0, max_lag).sum() >= _MIN_FOLLOWING_SHARE * pl.len()
        return bool(rows.select(is_mostly_soon_after & (lag > 1).any()).item())

    if unit:
        correlation = rows.select(pl.corr("number", "offset")).item() or 0
        is_offset = rank_header("available_at", header) == 0 or correlation >= _MIN_CORRELATION
        is_later = is_offset and is_within_lag((number - pl.col("offset")) * SECONDS_PER_UNIT[unit], _MAX_RESULT_LAG)
        return TimeRelation.LATER_TIMESTAMP if is_later else None
    time, clock = _to_seconds(pl.col("time")), pl.col("clock")
    origin = _to_seconds(pl.lit(datetime.combine(table.source.day_origin or SPREADSHEET_ORIGIN, datetime.min.time())))
    hhmm_seconds = pl.when("is_hhmm").then((number // 100 * 60 + number % 100) * 60)
    is_later = (
        is_within_lag(number - time, _MAX_RESULT_LAG)  # Unix seconds
        or is_within_lag(number / 1_000 - time, _MAX_RESULT_LAG)  # Unix milliseconds
        or is_within_lag((number * _DAY).round() + origin - _to_seconds(clock), _MAX_RESULT_LAG)  # a day count
        or is_within_lag(_compute_clock_lag(hhmm_seconds, clock), _MAX_HHMM_LAG)
    )
    return TimeRelation.LATER if is_later else None
