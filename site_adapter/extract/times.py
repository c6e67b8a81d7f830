"""Parses a column of times, in any supported format, into naive UTC."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import polars as pl

from site_adapter.extract.numbers import parse_counts
from site_adapter.extract.source_table import FALSE, Rule, SourceTable, match_categories, to_condition
from site_adapter.extract.time_formats import split_times, to_duration
from site_adapter.extract.zones import MICROSECONDS_PER_DAY, to_local, to_utc
from site_adapter.sources.cells import (
    DURATION,
    INSTANT,
    TIMESTAMP,
    broadcast,
    get_categories,
    is_text,
    mask_values,
    match_ignoring_case,
)
from site_adapter.text.parsing import NULL_MARKERS, infer_date_order, is_ambiguous, parse_date

SPREADSHEET_ORIGIN = date(1899, 12, 30)
MIN_SPREADSHEET_DAY_COUNT = 32_874
"""1990 in a spreadsheet. Counted from 1960 or 1970, as other tools do, this is still decades in the future."""
SECONDS_PER_UNIT = {"seconds": 1, "minutes": 60, "hours": 3_600, "days": 86_400}
NULL_TIME = pl.lit(None, TIMESTAMP)

_BIRTH_YEARS = (1_700, 2_300)  # de-identified data shifts births by centuries
_MIN_YEAR = 1_880  # for any other time; an earlier one is a placeholder for an empty cell
_MAX_YEAR = 2_400
_TO_LAST_SECOND = timedelta(days=1, seconds=-1)

DAY_COUNT = pl.col("day_count")
IS_BIRTH_YEAR = DAY_COUNT.is_between(*_BIRTH_YEARS) & (DAY_COUNT % 1 == 0)


@dataclass(frozen=True)
class ParsedTimes:
    """Expressions over the rows of a `SourceTable`. The defaults describe a column that the source lacks."""

    instant: pl.Expr = NULL_TIME
    clock: pl.Expr = NULL_TIME
    """The wall-clock time."""
    is_midnight: pl.Expr = FALSE
    """Such a time may stand for a date."""
    day_end: pl.Expr = NULL_TIME
    """For a midnight, the last second of its day."""
    is_date: pl.Expr = FALSE
    """Whether the cell is written as a date with no time."""
    is_unreadable: pl.Expr = FALSE
    is_repeated: pl.Expr = FALSE
    """Whether the wall-clock time occurred twice."""

    def get_latest(self, may_be_date: pl.Expr | bool = True) -> pl.Expr:
        """Return `instant`, with the end of the day for each midnight where `may_be_date` holds."""
        if self.is_midnight is FALSE:
            return self.instant
        return pl.when(self.is_midnight & may_be_date).then(self.day_end).otherwise(self.instant)

    def build_unreadable_rule(self, column: str, error_share: float, *, excludes_rows: bool = True) -> Rule:
        problem = "The time cannot be read."
        return Rule(self.is_unreadable, "time-unreadable", column, problem, "warning", error_share, excludes_rows)

    def build_repeated_rule(self, column: str) -> Rule:
        problem = "The clocks showed this time twice that night, and the later one is taken."
        return Rule(self.is_repeated, "time-repeated", column, problem, "note", excludes_rows=False)


def parse_times(table: SourceTable, column: str, admitted_at: pl.Expr = NULL_TIME) -> ParsedTimes:
    """Parse a column. `admitted_at` is the admission of each row's stay, for times that are offsets from it."""
    if not table.has_column(column):
        return ParsedTimes()
    if has_offsets(table, column):
        return _parse_offsets(table, column, admitted_at)
    source = table.source
    settings = (source.date_order, table.raw.source.date_order, source.day_origin, table.plan.births_are_day_counts)
    return table.memoize(column, ("times", settings), lambda: _parse_clocks(table, column))


def has_offsets(table: SourceTable, column: str) -> bool:
    """Return whether the times of a column are counted from admission."""
    return table.has_column(column) and bool(table.source.offset_unit or table.columns[column].dtype == DURATION)


def get_time_parts(table: SourceTable, column: str) -> pl.DataFrame | None:
    """Return `split_times` of a column's categories, or None unless it holds times as text or as numbers."""
    if not table.has_column(column) or table.source.offset_unit or table.columns[column].dtype.is_temporal():
        return None
    return table.memoize(column, "parts", lambda: split_times(get_categories(table.get_verbatim_text(column))))


def get_written_dates(table: SourceTable, column: str) -> list[str]:
    """Return the distinct dates of a column, as written, apart from those of ISO 8601 times."""
    parts = get_time_parts(table, column)
    if parts is None:
        return []
    return parts.filter(~pl.col("is_iso"), DAY_COUNT.is_null())["date"].unique().to_list()


def report_ambiguous_times(table: SourceTable, columns: Sequence[str]) -> None:
    """Report the cells whose meaning the plan does not determine, or which contradict it."""
    order = table.source.date_order
    for column in columns:
        parts = get_time_parts(table, column)
        if parts is None or parts["is_iso"].all():
            continue
        dates = get_categories(parts["date"])
        checks = []
        if order is None:
            is_match = pl.Series([is_ambiguous(text) for text in dates])
            problem = t"The date is ambiguous: it could have the day or the month first."
            checks.append((broadcast(is_match, parts["date"]), "time-ambiguous", problem))
        elif not table.raw.source.date_order:
            is_match = pl.Series([infer_date_order(text) not in (None, order) for text in dates])
            problem = t"This date is not {order}, as the source's others are, so those near it are ambiguous."
            checks.append((broadcast(is_match, parts["date"]), "time-ambiguous", problem))
        if column == "born_at" and not table.source.day_origin:
            problem = t"The birth is a count of days, and tools count from different days."
            checks.append((parts.select(_is_day_count(table, column)).to_series(), "day-origin-unknown", problem))
        text = table.get_verbatim_text(column)
        table.apply_rules(
            [
                Rule(match_categories(text, is_match), code, column, problem, "error", excludes_rows=False)
                for is_match, code, problem in checks
            ]
        )


def _parse_offsets(table: SourceTable, column: str, admitted_at: pl.Expr) -> ParsedTimes:
    unit = table.source.offset_unit
    elapsed, is_whole_day = pl.lit(table.columns[column]), FALSE
    if table.columns[column].dtype != DURATION:
        counts = pl.lit(parse_counts(table, column))
        elapsed = to_duration(counts * SECONDS_PER_UNIT[str(unit)])
        if unit == "days":  # a whole number of days is no more precise than a date
            is_whole_day = counts % 1 == 0
    instants, is_unreadable = _mask_impossible_times(table, column, table.evaluate(admitted_at + elapsed))
    instant = pl.lit(instants)
    is_midnight = to_condition(table.evaluate(is_whole_day & instant.is_not_null()))
    return ParsedTimes(instant, instant, is_midnight, instant + _TO_LAST_SECOND, is_unreadable=is_unreadable)


def _parse_clocks(table: SourceTable, column: str) -> ParsedTimes:
    zone = str(table.source.timezone)
    clocks, utc_offsets, is_date = _read_clocks(table, column, zone)
    clocks, is_unreadable = _mask_impossible_times(table, column, clocks)
    instants, is_repeated = _resolve_instants(clocks, utc_offsets, zone)
    is_midnight = _is_midnight(clocks)
    day_end = pl.lit(instants) + _TO_LAST_SECOND
    if zone != "UTC" and is_midnight.any():
        indices = is_midnight.arg_true()
        offsets = None if utc_offsets is None else utc_offsets[indices]
        day_ends, _ = _resolve_instants(clocks[indices] + _TO_LAST_SECOND, offsets, zone)
        if (day_ends - instants[indices] != _TO_LAST_SECOND).any():  # a day with a transition
            day_end = pl.lit(instants.clone().scatter(indices, day_ends))
    return ParsedTimes(
        instant=pl.lit(instants),
        clock=pl.lit(clocks),
        is_midnight=to_condition(is_midnight),
        day_end=day_end,
        is_date=is_date,
        is_unreadable=is_unreadable,
        is_repeated=pl.lit(is_repeated) & ~is_date if column != "born_at" and is_repeated.any() else FALSE,
    )


def _is_midnight(clocks: pl.Series) -> pl.Series:
    return clocks.cast(pl.Int64) % MICROSECONDS_PER_DAY == 0


def _mask_impossible_times(table: SourceTable, column: str, times: pl.Series) -> tuple[pl.Series, pl.Expr]:
    """Return the times that can be real, and the condition that a cell is neither such a time nor empty."""
    min_year = _BIRTH_YEARS[0] if column == "born_at" else _MIN_YEAR
    times = mask_values(times, (times < datetime(min_year, 1, 1)) | (times > datetime(_MAX_YEAR, 1, 1)))
    cells = table.columns[column]
    if times.null_count() == cells.null_count():
        return times, FALSE
    is_unreadable = pl.lit(times).is_null() & pl.lit(cells).is_not_null()
    if is_text(cells):
        is_unreadable &= ~match_categories(cells, match_ignoring_case(get_categories(cells), NULL_MARKERS))
    return times, is_unreadable


def _resolve_instants(clocks: pl.Series, utc_offsets: pl.Series | None, zone: str) -> tuple[pl.Series, pl.Series]:
    """Apply `to_utc`, but only to the times that have no offset of their own."""
    if utc_offsets is None:
        return to_utc(clocks, zone)
    if not utc_offsets.has_nulls():
        return to_utc(clocks - utc_offsets, "UTC")
    instants, is_repeated = to_utc(clocks, zone)
    lacks_offset = utc_offsets.is_null()
    return instants.zip_with(lacks_offset, clocks - utc_offsets), is_repeated & lacks_offset


def _read_clocks(table: SourceTable, column: str, zone: str) -> tuple[pl.Series, pl.Series | None, pl.Expr]:
    """Return each row's wall-clock time, its UTC offset if any cell has one, and whether it is written as a date."""
    if (parts := get_time_parts(table, column)) is not None:
        text = table.get_verbatim_text(column)
        clocks, is_date = _combine_parts(table, column, parts)
        has_offset = parts["utc_offset"].null_count() < parts.height
        utc_offsets = broadcast(parts["utc_offset"], text) if has_offset else None
        return broadcast(clocks, text), utc_offsets, match_categories(text, is_date)
    cells = table.columns[column]
    times = cells.cast(TIMESTAMP, strict=False)
    if cells.dtype != INSTANT:
        return times, None, pl.lit(True) if cells.dtype == pl.Date else FALSE
    # Dates that were converted to instants lie at midnight, in the site's zone or in UTC.
    clocks = times.zip_with(_is_midnight(times), to_local(times, zone))
    return clocks, clocks - times, FALSE


def _is_day_count(table: SourceTable, column: str) -> pl.Expr:
    """Unless site.yaml gives `day_origin`, a small number may be a year or an offset."""
    if column == "born_at":
        return DAY_COUNT.is_not_null() & (table.plan.births_are_day_counts | ~IS_BIRTH_YEAR)
    return DAY_COUNT.is_not_null() & (bool(table.raw.source.day_origin) | (DAY_COUNT >= MIN_SPREADSHEET_DAY_COUNT))


def _combine_parts(table: SourceTable, column: str, parts: pl.DataFrame) -> list[pl.Series]:
    """Return the wall-clock time of each row of `parts`, and whether it is written as a date."""

    def parse_planned_date(text: str) -> date | None:
        # A date that is valid in only one order is read in that order, unless site.yaml sets `date_order`.
        order = table.raw.source.date_order or infer_date_order(text) or table.source.date_order
        return parse_date(text, order, birth=column == "born_at")

    is_count = _is_day_count(table, column)
    texts = get_categories(parts["date"])
    needed = set(parts.filter(~is_count)["date"].unique()) if parts["day_count"].count() else set(texts)
    dates = pl.Series([parse_planned_date(text) if text in needed else None for text in texts], dtype=pl.Date)
    written = pl.lit(broadcast(dates.cast(TIMESTAMP), parts["date"])) + pl.col("time_of_day")
    origin = pl.lit(table.source.day_origin or SPREADSHEET_ORIGIN).cast(TIMESTAMP)
    counted = origin + to_duration((DAY_COUNT * SECONDS_PER_UNIT["days"]).round())
    clock = pl.when(is_count).then(counted).otherwise(written)
    return parts.select(clock=clock, is_date=pl.col("is_date") & ~is_count).get_columns()
