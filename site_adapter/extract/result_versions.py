"""Orders each measurement's results, and computes when each was corrected, voided or replaced."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl

from site_adapter.extract.asof import find_next
from site_adapter.extract.events import EventRows
from site_adapter.extract.identities import get_ids
from site_adapter.extract.schema import RESULTS_SCHEMA, concat_rows
from site_adapter.extract.source_table import ROW_INDEX, SYSTEMATIC_FAULT_SHARE, Rule, SourceTable
from site_adapter.extract.times import ParsedTimes
from site_adapter.sources.cells import broadcast, get_categories
from site_adapter.text.parsing import normalize_header, normalize_text

_MICROSECONDS_PER_SECOND = 1_000_000
_SECONDS_PER_PATIENT = 1 << 35  # over a thousand years, so a patient and a second fit in one integer
_RESULT_ORDER = ("patient", "time", "available", "value", "side", "normal_low", "normal_high")


class _Status(IntEnum):
    """Of versions that become available at one instant, the last in this order is the latest."""

    ORDINARY = 0
    CORRECTED = 1
    VOID = 2


# The letters are those of HL7 v2's table 0085, in which W is "post original as wrong".
_STATUSES = dict.fromkeys(("corrected", "amended", "c"), _Status.CORRECTED) | dict.fromkeys(
    ("enteredinerror", "cancelled", "canceled", "void", "voided", "deleted", "retracted", "d", "w", "x"), _Status.VOID
)


@dataclass(frozen=True)
class ResultGroup:
    """The results that one source gives under one name and unit, unsorted."""

    results: pl.DataFrame
    """Columns of RESULTS_SCHEMA, and `result_id` if the source has it."""
    local_name: str


def compute_withdrawals(events: EventRows, available: pl.Expr, withdrawn_at: ParsedTimes) -> pl.Expr:
    """Return the time at which each result was corrected or voided, else null. Exclude the notices of voiding.

    A result's versions share its patient, name and `result_id`, and each is valid until the next is available. With no
    id, a row that is marked as corrected or void replaces those with the same time.
    """
    table = events.table
    withdrawn = withdrawn_at.get_latest()
    if not (table.has_column("result_id") or table.has_column("status")):
        return withdrawn
    status = pl.lit(_parse_statuses(table))
    # A void row with a `withdrawn_at` is the result itself. Any other is only the notice.
    is_notice = (status == _Status.VOID) & withdrawn_at.instant.is_null()
    problem = "The result is cancelled or deleted."
    table.apply_rules([Rule(is_notice, "result-void", "status", problem, "note", SYSTEMATIC_FAULT_SHARE)])

    result_id = pl.lit(get_ids(table, "result_id").to_physical())
    has_id, is_marked = result_id.is_not_null(), status != _Status.ORDINARY
    marked_patients = events.patient.filter(~has_id & is_marked).implode()
    has_versions = pl.when(has_id).then(result_id.is_duplicated()).otherwise(events.patient.is_in(marked_patients))
    versions = table.select(
        index=ROW_INDEX,
        patient=events.patient,
        name=table.get_text("name"),
        result_id=result_id,
        time=pl.when(~has_id).then(events.time.instant),
        available=available,
        status=status,
        can_replace=has_id | is_marked,
    ).filter(has_versions & pl.col("available").is_not_null())
    if versions.is_empty():
        return withdrawn
    order = pl.col("available").cast(pl.Int64) * len(_Status) + pl.col("status")
    by = ["patient", "name", "result_id", "time"]
    replaced_at = find_next(versions, by, order, pl.col("available"), pl.col("can_replace"))
    return pl.min_horizontal(withdrawn, replaced_at.clear(table.rows.height).scatter(versions["index"], replaced_at))


def _parse_statuses(table: SourceTable) -> pl.Series:
    aliases = {normalize_text(alias): value for alias, value in table.site.values.get("status", {}).items()}
    text = table.get_text("status")
    names = (normalize_header(aliases.get(normalize_text(cell), cell) or "") for cell in get_categories(text))
    statuses = pl.Series([int(_STATUSES.get(name, _Status.ORDINARY)) for name in names], dtype=pl.Int8)
    return broadcast(statuses, text).fill_null(_Status.ORDINARY)


def merge_results(groups: Sequence[ResultGroup]) -> pl.DataFrame:
    """Sort one measurement's results. Ties go by availability and then by value, and never by row order."""
    results = concat_rows([group.results for group in groups], RESULTS_SCHEMA)
    order, positions = _sort_by_second(results)
    if positions.is_empty():
        return results[order]
    ties = _resolve_ties(results, groups, order[positions])
    if ties["withdrawn"].count():
        results = results.with_columns(results["withdrawn"].scatter(ties["index"], ties["withdrawn"]))
    return results[order.scatter(positions, ties["index"].set(ties["is_duplicate"], None)).drop_nulls()]


def _sort_by_second(results: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Return the row indices in the order of patient and second, and the positions in that order which are tied.

    NumPy sorts one integer several times faster than Polars sorts by two columns, and in a quarter of the memory.
    """
    keys = results["time"].to_numpy().view(np.int64) // _MICROSECONDS_PER_SECOND
    keys += results["patient"].to_numpy() * np.int64(_SECONDS_PER_PATIENT)
    order = keys.argsort().astype(np.uint32)
    keys = keys[order]
    tie_starts = np.flatnonzero(keys[1:] == keys[:-1]).astype(np.uint32)
    return pl.Series(order), pl.Series(np.union1d(tie_starts, tie_starts + 1))


def _resolve_ties(results: pl.DataFrame, groups: Sequence[ResultGroup], indices: pl.Series) -> pl.DataFrame:
    """Sort the rows at `indices`, update their `withdrawn`, and flag those that duplicate a later row.

    A result that becomes available later replaces an earlier one for the same instant, if both have the same local name
    and `result_id`. Two drains that are read at the same time are two results.
    """
    indices = indices.sort()
    start = 0
    identities = []
    for group in groups:
        end = start + group.results.height
        rows = group.results[indices.filter((indices >= start) & (indices < end)) - start]
        result_id = pl.col("result_id") if "result_id" in rows else pl.lit(None)
        identity = {"local_name": pl.lit(group.local_name.lower()), "result_id": result_id.cast(pl.String)}
        identities.append(rows.with_columns(**identity)[list(identity)])
        start = end
    ties = results[indices].hstack([indices.alias("index"), *pl.concat(identities)])
    ties = ties.sort(_RESULT_ORDER, nulls_last=True, maintain_order=True)
    by = ["patient", "time", "local_name", "result_id"]
    replaced_at = find_next(ties, by, pl.col("available"), pl.col("available"))
    ties = ties.with_columns(withdrawn=pl.min_horizontal("withdrawn", replaced_at))
    return ties.with_columns(is_duplicate=~pl.struct(*by, "available", "withdrawn", "value").is_last_distinct())
