"""Reads diagnoses, procedures, drugs and any other codes."""

from dataclasses import dataclass

import polars as pl

from site_adapter.clinical.code_groups import Grouping
from site_adapter.clinical.code_systems import Code
from site_adapter.extract.availability import compute_availability, find_billed_codes
from site_adapter.extract.code_cells import CodeCells, Vocabulary, apply_code_rules, parse_code_cells
from site_adapter.extract.descriptions import CodeDescriptions
from site_adapter.extract.dictionaries import Lookups
from site_adapter.extract.events import EventRows, apply_event_rules, match_events
from site_adapter.extract.numbers import parse_counts
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.schema import CODE_ROWS_SCHEMA, INDEX, ORPHAN_CODES_SCHEMA, concat_rows
from site_adapter.extract.source_table import IS_KEPT, Rule, SourceTable, match_nulls
from site_adapter.extract.stay_index import StayIndex

MAX_CODES_PER_CELL = 100
_MAX_UNCODED_SHARE = 0.95  # many rows of a drug feed may lack a code, but not all


@dataclass(frozen=True)
class Codes:
    distinct: list[Code]
    """`rows` and `descriptions` refer to each code by its index here."""
    rows: pl.DataFrame
    orphans: pl.DataFrame
    descriptions: CodeDescriptions


def read_codes(reader: ExtractReader, stay_index: StayIndex, grouping: Grouping, lookups: Lookups) -> Codes:
    vocabulary = Vocabulary(grouping, lookups.own_groups)
    descriptions = CodeDescriptions()
    parts, orphans = [], []
    for table in reader.open_tables("codes", stay_index):
        if not table.has_column("system"):
            problem = "The codes have no system, and one spelling can be a code of both ICD-9 and ICD-10."
            table.add_finding("error", "system-missing", "system", problem)
        elif not any(map(table.has_column, ("time", "stay_id", "available_at"))):
            table.add_finding("error", "column-missing", "time", "There is neither this column nor stay_id.")
        elif events := match_events(table, stay_index):
            if events.stays is not None and events.stays.has_nulls():
                orphans.append(_find_orphans(events))
            parts.append(_read_rows(events, vocabulary, descriptions))
            table.close()
    for code, index in vocabulary.indices.items():
        if description := lookups.dictionary.describe_code(code.system, code.code):
            descriptions.from_dictionaries[index] = description
    rows = concat_rows(parts, CODE_ROWS_SCHEMA)
    return Codes(list(vocabulary.indices), rows, concat_rows(orphans, ORPHAN_CODES_SCHEMA), descriptions)


def _find_orphans(events: EventRows) -> pl.DataFrame:
    lacks_time = events.time.instant.is_null() & events.available_at.instant.is_null()
    is_orphan = pl.col("stay_id").is_not_null() & events.stay.is_null() & (events.patient.is_null() | lacks_time)
    return events.table.select(stay_id=events.table.get_text("stay_id")).filter(IS_KEPT & is_orphan)


def _read_rows(events: EventRows, vocabulary: Vocabulary, descriptions: CodeDescriptions) -> pl.DataFrame:
    table = events.table
    apply_event_rules(events, requires_time=False)
    lacks_code = match_nulls(table.columns["code"])
    rules = [Rule(lacks_code, "code-missing", "code", "The row has no code.", "note", _MAX_UNCODED_SHARE)]
    if (systems := table.get_text("system")).has_nulls():
        lacks_system = ~lacks_code & match_nulls(systems)
        rules.append(Rule(lacks_system, "system-missing", "system", "The code has no system.", "error"))
    table.apply_rules(rules)
    cells = parse_code_cells(table, vocabulary)
    apply_code_rules(table, cells)

    columns: dict[str, pl.Expr | pl.Series] = {
        "patient": events.patient,
        "cell": cells.indices,
        **_compute_times(events),
    }
    if table.has_column("position"):
        columns["position"] = parse_counts(table, "position").round() * MAX_CODES_PER_CELL
    has_descriptions = table.has_column("description") and not table.source.split
    if has_descriptions:
        columns["description"] = table.get_verbatim_text("description")
    rows = _explode_cells(table.select(**columns).drop("row_id").filter(IS_KEPT), cells)
    if has_descriptions and table.raw.is_translated:
        descriptions.from_warehouse.update(_find_warehouse_descriptions(table, cells, rows))
    elif has_descriptions:
        descriptions.from_rows.append(rows[["code", "patient", "available", "description"]].drop_nulls("description"))
    return rows


def _explode_cells(rows: pl.DataFrame, cells: CodeCells) -> pl.DataFrame:
    """Return one row for each usable code in each row's `cell`."""
    if all(len(cell.codes) == 1 for cell in cells.distinct):  # the rules have excluded the unusable ones
        codes = pl.Series("code", [cell.codes[0].code for cell in cells.distinct], INDEX)
        return rows.hstack([codes[rows["cell"]]])
    usable = [
        (cell_index, parsed.code, min(offset, MAX_CODES_PER_CELL - 1))
        for cell_index, cell in enumerate(cells.distinct)
        for offset, parsed in enumerate(cell.codes)
        if parsed.code is not None
    ]
    items = pl.DataFrame(usable, {"cell": pl.UInt32, "code": INDEX, "offset": pl.Int8}, orient="row")
    rows = rows.join(items, on="cell", maintain_order="left_right")
    return rows.with_columns(pl.col("position") + pl.col("offset")) if "position" in rows else rows


def _compute_times(events: EventRows) -> dict[str, pl.Expr]:
    """Return `stay`, `time`, `available` and `billed`. A code with no time counts from discharge."""
    time, available = compute_availability(events)
    stay, is_billed = find_billed_codes(events)
    billed = events.table.evaluate(is_billed | (stay.is_not_null() & time.is_null()))
    if billed.any():
        discharged_at = pl.lit(events.stay_index.stays["discharged_at"]).gather(stay)
        is_stated_later = events.available_at.instant.is_not_null() & (available > discharged_at)
        time = pl.when(billed).then(discharged_at).otherwise(time)
        available = pl.when(pl.lit(billed) & ~is_stated_later.fill_null(False)).then(discharged_at).otherwise(available)
    return {"stay": stay, "time": time, "available": available, "billed": pl.lit(billed)}


def _find_warehouse_descriptions(table: SourceTable, cells: CodeCells, rows: pl.DataFrame) -> dict[int, str]:
    """Return each used code's description, which a warehouse gives on only one row, even if that row is excluded."""
    described = pl.DataFrame({"cell": cells.indices, "description": table.get_verbatim_text("description")})
    first = described.drop_nulls().unique("cell", keep="first").cast({"description": pl.String})
    pairs = rows[["cell", "code"]].unique("cell").join(first, on="cell")
    return dict(pairs.group_by("code").agg(pl.col("description").min()).sort("code").iter_rows())
