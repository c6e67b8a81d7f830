"""Classifies each unmapped column of a source by its content, whatever the language of its header."""

import re
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import polars as pl

from site_adapter.clinical.measurements import is_unit
from site_adapter.config.plan import UnusedColumn
from site_adapter.extract.column_mapping import map_columns
from site_adapter.findings import FindingCollector
from site_adapter.onboarding.headers import rank_header
from site_adapter.onboarding.later_times import TimeRelation, compare_times
from site_adapter.onboarding.tentative_source import TentativeSource
from site_adapter.sources.cells import count_values, map_text, to_text
from site_adapter.sources.raw import RawFile
from site_adapter.text.parsing import NULL_MARKERS, normalize_header

_MEANING_COLUMNS = ("time", "available_at", "unit")  # without one of these, rows would mean something else
_ROWS_PER_REPEATED_ID = 1_000  # even an id repeats occasionally
_MAX_STATUS_VALUES = 12  # a column with this few values may be a status, even if none of them recurs
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")  # no id has one
_NEGATIVE_VALUES = {"0", "0.0", "no", "n", "false"}
_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class _UnmappedColumn:
    header: str
    locations: list[tuple[RawFile, int]] = field(default_factory=list)
    """Each file that has it, with its index there."""

    @property
    def file_name(self) -> str:
        return self.locations[0][0].origin.name

    def get_first_cells(self, pattern: str = "(?s).*") -> list[str]:
        return next(filter(None, (file.rows.get_first_cells(index, pattern) for file, index in self.locations)), [])


def classify_columns(source: TentativeSource, *, is_frozen: bool, adopts_result_time: bool = False) -> dict[str, Any]:
    """Return the plan's fields for columns. An unmapped column that could change the rows' meaning is an error."""
    if not is_frozen and (ward_headers := _find_ward_columns(source)):
        source = source.update_plan(unused=dict.fromkeys(ward_headers, UnusedColumn(reason="harmless")))
    raw = source.raw
    is_inspected = source.layout.is_event_table and not raw.is_translated
    headers: dict[str, str] = {}
    names_by_file: list[set[str]] = []
    unmapped: dict[str, _UnmappedColumn] = {}
    for file in raw.files:
        if not (mapping := map_columns(FindingCollector(), raw.table, file, raw.source, source.plan, source.layout)):
            continue
        headers |= {name: file.rows.headers[index] for name, index in mapping.named.items()}
        names_by_file.append(set(mapping.named))
        for index, header in enumerate(file.rows.headers):
            if index not in (*mapping.named.values(), *mapping.wide):
                unmapped.setdefault(header, _UnmappedColumn(header)).locations.append((file, index))
        if is_frozen and is_inspected:
            _check_planned_columns(source, file, set(mapping.named))
    unused = dict(source.plan.unused)
    for header, column in unmapped.items():
        if normalize_header(header) in map(normalize_header, raw.source.ignore):
            unused[header] = UnusedColumn(reason="ignored")
        elif is_inspected and not (header in unused and unused[header].reason == "harmless"):
            role = _classify_column(source, column, headers, is_frozen=is_frozen, adopts_result_time=adopts_result_time)
            if isinstance(role, str):
                headers[role] = header
            elif role:
                unused[header] = role
    in_some_files = [name for name in headers if not all(name in names for names in names_by_file)]
    return {"columns": headers, "in_some_files": in_some_files, "unused": unused}


def _check_planned_columns(source: TentativeSource, file: RawFile, mapped_names: set[str]) -> None:
    for name in _MEANING_COLUMNS:
        if name in source.plan.columns and name not in mapped_names and name not in source.plan.in_some_files:
            problem = "The fit saw this column, and without it the rows would mean something else."
            source.add_finding("error", "plan-contradicted", name, problem, file=file.origin.name)


def _classify_column(
    source: TentativeSource,
    column: _UnmappedColumn,
    headers: dict[str, str],
    *,
    is_frozen: bool,
    adopts_result_time: bool,
) -> UnusedColumn | str | None:
    """Return why the column can stay unread, or the standard name to map it to. None follows an error finding."""
    if len(column.locations) != len(source.raw.files):
        source = source.select_files([file for file, _ in column.locations])
    table, settings, header, file = source.raw.table, source.raw.source, column.header, column.file_name
    if not (sample := column.get_first_cells()):
        return UnusedColumn(reason="nothing shown")
    mapped_names = {*headers, *settings.constants}
    if table == "measurements" and "unit" not in mapped_names and not settings.wide and _contains_units(header, sample):
        if is_frozen:
            source.add_finding("error", "plan-contradicted", header, "It holds units, and the fit saw none.", file=file)
            return None
        source.add_finding("warning", "unit-found", header, "It holds units, so values are converted by it.", file=file)
        return "unit"
    has_availability, is_outcome = settings.available or "available_at" in mapped_names, table.startswith("outcomes.")
    if has_availability and not is_outcome:
        return UnusedColumn(reason="harmless")
    # Cells with no digit, such as a word for "pending", are not evidence.
    relation = compare_times(source, header, column.get_first_cells(r"(?s).*\d.*"))
    if relation in (TimeRelation.LATER, TimeRelation.LATER_TIMESTAMP) and not has_availability:
        # A fit with a partial plan was made on results that counted from such a column.
        is_result_time = table == "measurements" and rank_header("available_at", header) == 0 and len(set(sample)) > 1
        if adopts_result_time and relation is TimeRelation.LATER_TIMESTAMP and is_result_time:
            return "available_at"
        problem = "It holds times that follow the row's own, so it may say when the row became known."
        source.add_finding("error", "result-time-unknown", header, problem, file=file)
        return None
    if relation is None and is_outcome:
        return _classify_outcome_column(source, column)
    is_uninformative = relation is TimeRelation.SAME or set(map(str.upper, sample)) <= set(NULL_MARKERS)
    return UnusedColumn(reason="nothing shown" if is_uninformative else "harmless")


def _contains_units(header: str, sample: list[str]) -> bool:
    """Ignore short cells, since a ward may be called C. Unless `header` suggests units, most cells must be units."""
    unit_count = sum(len(cell) > 2 and is_unit(cell) for cell in sample)
    return unit_count > (0 if rank_header("unit", header) == 0 else len(sample) / 2)


def _find_ward_columns(source: TentativeSource) -> list[str]:
    """Return the headers like `unit` in a wide file that hold no unit of measure, and so name a hospital unit."""
    settings = source.raw.source
    if not settings.wide or "unit" in (*settings.columns, *settings.constants):
        return []
    return [
        header
        for file in source.raw.files
        for index, header in enumerate(file.rows.headers)
        if normalize_header(header) == "unit" and not any(map(is_unit, file.rows.get_first_cells(index)))
    ]


def _classify_outcome_column(source: TentativeSource, column: _UnmappedColumn) -> UnusedColumn | None:
    """Accept a column that is constant, or like an id. Any other could negate a row, which counts as an event."""
    id_headers = {normalize_header(source.raw.source.columns.get(name, name)) for name in ("patient_id", "stay_id")}
    counts: Counter[str] = Counter()
    for file, column_index in column.locations:
        id_indices = [index for index, header in enumerate(file.rows.headers) if normalize_header(header) in id_headers]
        rows = file.rows.frame.filter(pl.any_horizontal(False, *(pl.nth(index).is_not_null() for index in id_indices)))
        cells = map_text(to_text(rows.to_series(column_index)), str.lower)
        counts += count_values(cells) | {"": cells.null_count()}
    planned = source.plan.unused.get(column.header)
    max_id_count = max(1, counts.total() / _ROWS_PER_REPEATED_ID)
    is_id = len(counts) > _MAX_STATUS_VALUES and max(counts.values()) <= max_id_count
    if is_id and not (planned or any(map(_FRACTION.fullmatch, counts))):
        return UnusedColumn(reason="harmless")
    value = min(counts, default=None)
    digest = sha256(str(value).encode()).hexdigest()[:_DIGEST_LENGTH]
    if len(counts) <= 1 and value not in _NEGATIVE_VALUES and digest == ((planned and planned.digest) or digest):
        return UnusedColumn(reason="constant", digest=digest)
    problem = "It could mark some rows as no event, but every row of this source counts as one."
    source.add_finding("error", "outcome-not-events", column.header, problem, file=column.file_name)
    return None
