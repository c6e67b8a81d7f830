"""Infers a source's decimal mark, date order and day origin from its cells."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import polars as pl

from site_adapter.extract.asof import find_previous
from site_adapter.extract.events import STAY_MARGIN
from site_adapter.extract.measurements import NUMBER_COLUMNS
from site_adapter.extract.numbers import parse_quantity
from site_adapter.extract.source_table import FALSE, FILE_INDEX, SYSTEMATIC_FAULT_SHARE, SourceTable, match_categories
from site_adapter.extract.stay_index import StayIndex
from site_adapter.extract.times import (
    DAY_COUNT,
    IS_BIRTH_YEAR,
    MIN_SPREADSHEET_DAY_COUNT,
    SPREADSHEET_ORIGIN,
    get_time_parts,
    get_written_dates,
)
from site_adapter.onboarding.tentative_source import TentativeSource
from site_adapter.sources.cells import get_categories, is_numeric, match_pattern
from site_adapter.text.parsing import NUMERIC_DATE, DateOrder, DecimalMark, infer_date_order, is_ambiguous

_MAX_VOTING_NUMBERS = 50_000  # distinct cells of a column; rarer ones would not change the vote
_MIN_SCATTER_RATIO = 3
"""A few days, read in the wrong order, fall in this many times as many months as in the right one."""
_MIN_PATIENTS = 3  # one patient's few dates can fit the other order by chance
_FILE_MARGIN = timedelta(days=14)  # how far a file's dates may lie outside those of the others
_OPEN_STAY_LENGTH = timedelta(days=14)
_NUMBERS_SCHEMA = pl.Schema(
    {
        "quantity": pl.String(),
        "value": pl.Float64(),  # the smaller, if the two marks give two values
        "required_mark": pl.String(),
        "likely_mark": pl.String(),
        "row_count": pl.Int64(),
    }
)


def propose_formats(source: TentativeSource) -> dict[str, Any]:
    """Return the plan's fields for numbers and dates."""
    table, settings = source.table, source.raw.source
    if table is None:
        return {}
    numbers = NUMBER_COLUMNS if table.name == "measurements" else source.layout.numbers
    text_numbers = [name for name in numbers if table.has_column(name) and not is_numeric(table.columns[name])]
    # A source writes all its dates in one format, so any column can decide it for the others.
    times = source.layout.times
    is_serial = DAY_COUNT >= MIN_SPREADSHEET_DAY_COUNT
    has_serial_dates = any(_is_mostly_day_counts(table, name, is_serial) for name in times if name != "born_at")
    return {
        "decimal": settings.decimal or _infer_decimal_mark(table, text_numbers),
        "date_order": settings.date_order or infer_source_date_order(table, times),
        "day_origin": settings.day_origin or (SPREADSHEET_ORIGIN if has_serial_dates else None),
        "births_are_day_counts": _is_mostly_day_counts(table, "born_at", ~IS_BIRTH_YEAR),
    }


def infer_source_date_order(table: SourceTable, columns: Sequence[str]) -> DateOrder | None:
    """Return the order that most distinct dates require. The reader reports those that require the other."""
    orders = [order for name in columns for text in get_written_dates(table, name) if (order := infer_date_order(text))]
    return max(sorted(set(orders)), key=orders.count, default=None)


def _is_mostly_day_counts(table: SourceTable, column: str, condition: pl.Expr) -> bool:
    """Return whether most of a column's distinct times that are not ISO 8601 are day counts that meet `condition`."""
    parts = get_time_parts(table, column)
    return (
        parts is not None and parts.select(condition.sum() > SYSTEMATIC_FAULT_SHARE * (~pl.col("is_iso")).sum()).item()
    )


def _infer_decimal_mark(table: SourceTable, columns: list[str]) -> DecimalMark | None:
    """Decide by a vote of the rows. Return None if a number like 1,200 would be a guess."""

    def is_used(mark: str) -> bool:
        texts = map(table.get_verbatim_text, columns)
        return any(
            match_categories(text, get_categories(text).str.contains(mark, literal=True)) is not FALSE for text in texts
        )

    def count_rows(condition: pl.Expr) -> int:
        return int(numbers.filter(condition)["row_count"].sum())

    if not is_used(","):
        return "point" if is_used(".") else None
    numbers = pl.concat(_parse_distinct_numbers(table, column) for column in columns)
    required_mark, likely_mark = pl.col("required_mark"), pl.col("likely_mark")
    point_count, comma_count = count_rows(required_mark == "point"), count_rows(required_mark == "comma")
    if not comma_count:
        return "point" if point_count or not count_rows(likely_mark == "comma") else None
    # 1.015 has a decimal point unless the quantity's other values are nearer to 1015 than to 1.
    magnitude = pl.col("value").abs().clip(lower_bound=1e-9).log10()
    median_magnitude = magnitude.filter(likely_mark.is_null()).median().over("quantity")
    has_thousands = (median_magnitude > magnitude + math.log10(1_000) / 2).fill_null(False)
    likely_point_count = count_rows((likely_mark == "point") & ~has_thousands)
    if point_count + likely_point_count >= comma_count:
        return "point"
    return None if likely_point_count else "comma"


def _parse_distinct_numbers(table: SourceTable, column: str) -> pl.DataFrame:
    quantity = table.get_text("name") if table.name == "measurements" else pl.lit(column)
    cells = table.select(quantity=quantity, cell=table.get_verbatim_text(column))[["quantity", "cell"]].drop_nulls(
        "cell"
    )
    counts = (
        cells.group_by("quantity", "cell", maintain_order=True).len().sort("len", descending=True, maintain_order=True)
    )
    rows = [
        (name, min(number.values.values(), key=abs), number.required_mark, number.likely_mark, row_count)
        for name, cell, row_count in counts.head(_MAX_VOTING_NUMBERS).iter_rows()
        if (number := parse_quantity(cell))
    ]
    return pl.DataFrame(rows, _NUMBERS_SCHEMA, orient="row")


def check_date_order(source: TentativeSource) -> None:
    """Report a file with no day past the twelfth that fits the other date order better than the planned one."""
    column, order = "time" if source.layout.is_event_table else "admitted_at", source.plan.date_order
    if not (order and column in source.layout.times):
        return
    table, times = source.table, source.parse_times(column)
    if not (table and times and any(map(is_ambiguous, get_written_dates(table, column)))):
        return
    events = source.match_events() if source.layout.is_event_table else None
    if source.layout.is_event_table and not events:
        return
    text = table.get_verbatim_text(column)
    is_numeric_date = match_categories(text, match_pattern(get_categories(text), f"(?s){NUMERIC_DATE.pattern}.*"))
    patient = events.patients if events else table.get_verbatim_text("patient_id")
    rows = table.select(file=FILE_INDEX, patient=patient, planned=times.clock, swapped=_swap_day_and_month(times.clock))
    rows = rows.filter(is_numeric_date & pl.col("planned").is_not_null())
    is_certain = pl.col("swapped").has_nulls().over("file")
    certain_times = rows.filter(is_certain)["planned"]

    def count_plausible(file_rows: pl.DataFrame, reading: str) -> int:
        if events:
            return int(_is_near_stay(events.stay_index, file_rows["patient"], file_rows[reading]).sum())
        first, last = pl.lit(certain_times).min() - _FILE_MARGIN, pl.lit(certain_times).max() + _FILE_MARGIN
        return file_rows.filter(pl.col(reading).is_between(first, last)).height

    for file_rows in rows.filter(~is_certain).partition_by("file"):
        if file_rows["patient"].drop_nulls().n_unique() < _MIN_PATIENTS:
            continue
        file, count = table.collector.origins[file_rows["file"][0]].name, file_rows.height
        planned_months, swapped_months = (
            file_rows[name].dt.truncate("1mo").n_unique() for name in ("planned", "swapped")
        )
        limit = max(SYSTEMATIC_FAULT_SHARE * count, count_plausible(file_rows, "planned") / SYSTEMATIC_FAULT_SHARE)
        if count_plausible(file_rows, "swapped") > limit:
            problem = t"Read {order}, as the source's other dates are, these fit the stays far worse than when swapped."
            table.collector.add("error", "dates-swapped", table.name, problem, count=count, file=file)
        elif planned_months >= _MIN_SCATTER_RATIO * swapped_months and not source.raw.source.date_order:
            problem = (
                t"The dates are ambiguous. Read {order}, as the source's others are, they scatter over many months."
            )
            source.add_finding("error", "time-ambiguous", column, problem, count, file)


def _swap_day_and_month(clock: pl.Expr) -> pl.Expr:
    """Return each time as the other order would read it, or null if its day cannot be a month.

    >>> print(pl.select(_swap_day_and_month(pl.datetime(2031, 3, 4, 10))).item())
    2031-04-03 10:00:00
    """
    month = pl.when(clock.dt.day() <= 12).then(clock.dt.day())
    return pl.datetime(clock.dt.year(), month, clock.dt.month()) + (clock - clock.dt.truncate("1d"))


def _is_near_stay(stay_index: StayIndex, patients: pl.Series, times: pl.Series) -> pl.Series:
    end = pl.col("discharged_at").fill_null(pl.col("admitted_at") + _OPEN_STAY_LENGTH)
    latest_end = end.cum_max().over("patient", order_by="admitted_at")
    stays = stay_index.admissions.select(group="patient", key="admitted_at", value=latest_end)
    return times <= find_previous(pl.DataFrame({"group": patients, "key": times + STAY_MARGIN}), stays) + STAY_MARGIN
