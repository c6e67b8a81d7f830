"""Computes when each row happened and when it became available. Of two possible readings, the later is taken."""

import polars as pl

from site_adapter.clinical.code_systems import BILLING_SYSTEMS
from site_adapter.config.plan import ALL_ROWS
from site_adapter.extract.events import EventRows
from site_adapter.extract.source_table import FALSE, IS_KEPT, SourceTable, match_values
from site_adapter.extract.times import ParsedTimes
from site_adapter.sources.cells import map_text, to_text

# Conditions on the result of `EventRows.select_with_stays`.
IS_DURING_STAY = pl.col("stay").is_not_null() & ~(pl.col("time") > pl.col("discharged_at")).fill_null(False)
IS_AT_ADMISSION = ((pl.col("time") == pl.col("admitted_at")) & (pl.col("latest") == pl.col("time"))).fill_null(False)
"""At that very instant. A midnight only says that it is on that day."""


def get_subjects(table: SourceTable) -> pl.Series:
    """Return the text that groups rows with the same timing: a measurement's name, or a code's standard system."""
    if table.name == "measurements":
        return table.get_text("name")
    if table.name == "codes":
        return table.memoize(
            "system", "standard", lambda: map_text(table.get_text("system"), table.site.resolve_system)
        )
    return to_text(pl.Series([ALL_ROWS])).new_from_index(0, table.rows.height)


def resolve_dates(table: SourceTable, column: str, times: ParsedTimes) -> pl.Expr:
    """Return the times with each date moved to the end of its day. Dates are often stored as midnight."""
    if times.is_midnight is FALSE:
        return times.instant
    is_exact = pl.lit(table.source.precision == "exact")
    if table.source.precision is None:
        is_exact = match_values(get_subjects(table), table.plan.exact_times.get(column, ()))
    is_date = times.is_date | ~is_exact
    return times.get_latest(is_date) if table.evaluate(times.is_midnight & is_date).any() else times.instant


def compute_availability(events: EventRows) -> tuple[pl.Expr, pl.Expr]:
    """Return when each row happened, and when it became available. Both are null for a row with neither time."""
    latest = resolve_dates(events.table, "time", events.time)
    if not events.table.has_column("available_at"):
        return latest, latest
    stated = resolve_dates(events.table, "available_at", events.available_at)
    if latest is events.time.instant and events.table.evaluate(stated >= latest).all(ignore_nulls=False):
        return latest, stated  # the common case needs no new columns
    # A date says nothing about the hour, unless the row's `available_at` does.
    available = pl.when(stated.is_null()).then(latest).otherwise(pl.max_horizontal(events.time.instant, stated))
    return pl.min_horizontal(latest, available), available


def select_events(events: EventRows, **columns: pl.Series) -> pl.DataFrame:
    """Return the kept rows with `row_id`, `patient`, `stay`, `time`, `available` and `columns`."""
    time, available = compute_availability(events)
    rows = events.table.select(patient=events.patient, stay=events.stay, time=time, available=available, **columns)
    return rows.filter(IS_KEPT)


def find_billed_codes(events: EventRows) -> tuple[pl.Expr, pl.Expr]:
    """Return each code's stay, and whether the code counts from that stay's discharge, whatever its time is.

    Warehouses often stamp billing codes with the start of the visit, although coders assign them after it. A row at
    that instant always counts from discharge. The others do unless the plan trusts the times of their system.
    """
    table = events.table
    if table.source.available == "time" or not table.has_column("time"):
        return events.stay, FALSE
    if table.source.available == "discharge":
        rows = events.select_with_stays(IS_KEPT)
        is_billed = IS_DURING_STAY
    else:
        systems = get_subjects(table)
        if (is_billing := match_values(systems, BILLING_SYSTEMS)) is FALSE:
            return events.stay, FALSE
        rows = events.select_with_stays(
            IS_KEPT & is_billing,
            is_trusted=match_values(systems, table.plan.timed_systems),
            lacks_available_at=events.available_at.instant.is_null(),
        )
        is_billed = IS_DURING_STAY & pl.col("lacks_available_at") & (IS_AT_ADMISSION | ~pl.col("is_trusted"))
    stays, billed = table.select(stay=events.stay, billed=FALSE)[["stay", "billed"]]
    stays.scatter(rows["index"], rows["stay"])
    billed.scatter(rows["index"], rows.select(is_billed).to_series())
    return pl.lit(stays), pl.lit(billed)
