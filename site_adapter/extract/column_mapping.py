"""Maps the headers of a source's files to a table's standard names, and builds its `SourceTable`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from bundle.errors import suggest_choice
from site_adapter.config.layouts import Layout
from site_adapter.config.plan import SourcePlan
from site_adapter.config.site import Source
from site_adapter.extract.source_table import Cache, SourceTable, memoize
from site_adapter.extract.zones import to_local
from site_adapter.findings import FindingCollector, Problem
from site_adapter.sources.cells import INSTANT, TIMESTAMP, concat_cells, mask_markers, mask_values, to_text
from site_adapter.sources.opening import Sources
from site_adapter.sources.raw import RawFile, RawSource
from site_adapter.text.parsing import normalize_header

_PLANNED_SETTINGS = ("decimal", "date_order", "day_origin")

type ColumnIndices = tuple[int | None, ...]
"""For each file, the index of the column that one name is mapped to."""


@dataclass(frozen=True)
class ColumnMapping:
    """Indices into one file's columns."""

    named: dict[str, int]
    """By standard name."""
    wide: list[int]


def build_source_table(
    sources: Sources, raw: RawSource, plan: SourcePlan, layout: Layout, collector: FindingCollector
) -> SourceTable | None:
    """Concatenate the files that have every required column, and report the others to `collector`."""
    settings = {name: getattr(raw.source, name) or getattr(plan, name) for name in _PLANNED_SETTINGS}
    source = raw.source.model_copy(update=settings | {"timezone": raw.source.timezone or sources.site.timezone})
    mappings = {}
    for file in raw.files:
        if (short := file.rows.short).count:
            problem = "The row has fewer cells than the header. Its last ones are taken as empty."
            collector.add(
                "warning", "row-short", raw.table, problem, rows=short.first, count=short.count, file=file.origin.name
            )
        if mapping := map_columns(collector, raw.table, file, source, plan, layout):
            mappings[file] = mapping
            file.origin.headers.update({name: file.rows.headers[index] for name, index in mapping.named.items()})
    if not mappings:
        return None
    files = tuple(mappings)
    cache: Cache = raw.cache.setdefault(files, {})
    load_column = partial(_load_column, files, source)
    names = [name for name in layout.columns if any(name in mapping.named for mapping in mappings.values())]
    indices = {name: tuple(mapping.named.get(name) for mapping in mappings.values()) for name in names}
    if source.wide and layout.wide:
        wide_indices = zip(*(mapping.wide for mapping in mappings.values()), strict=True)
        selection, unpivoted = memoize(
            cache, "wide", lambda: _unpivot(list(map(load_column, wide_indices)), source, layout)
        )
    else:
        selection, unpivoted = None, {}

    def select_rows(cells: pl.Series) -> pl.Series:
        return cells if selection is None else cells[selection]

    def build_rows() -> pl.DataFrame:
        row_ids = select_rows(pl.concat([file.get_row_ids() for file in files]))
        is_filled = pl.lit(True)
        if all(cells.has_nulls() for cells in columns.values()):
            is_filled = pl.any_horizontal(False, *(pl.lit(cells).is_not_null() for cells in columns.values()))
        return row_ids.to_frame("row_id").with_columns(is_kept=is_filled)

    columns = dict(unpivoted)
    for name, key in indices.items():
        columns[name] = memoize(cache, ("cells", key), lambda key=key: select_rows(load_column(key)))  # type: ignore[misc]
    rows = memoize(cache, "rows", build_rows)
    constants = {name: value for name, value in source.constants.items() if name in layout.columns}
    for name, value in constants.items():
        columns[name] = to_text(pl.Series([value or None], dtype=pl.String)).new_from_index(0, rows.height)
    keys: dict[str, Hashable] = {**indices, **constants}
    read_count = int(rows["is_kept"].sum())
    return SourceTable(sources.site, sources.collector, raw, source, plan, rows, columns, keys, cache, read_count)


def map_columns(
    collector: FindingCollector, table: str, file: RawFile, source: Source, plan: SourcePlan, layout: Layout
) -> ColumnMapping | None:
    """Find a file's column for each standard name. Return None if a required one is missing, or any is repeated."""
    headers = file.rows.headers
    ignored = {normalize_header(header) for header in (*source.ignore, *plan.unused)}
    indices_by_header: dict[str, list[int]] = {}
    for index, header in enumerate(headers):
        indices_by_header.setdefault(normalize_header(header), []).append(index)
    errors: dict[tuple[str, str], tuple[Problem, str]] = {}

    def find_column(header: str, *, is_required: bool, hint: str = "") -> int | None:
        normalized = normalize_header(header)
        candidates = indices_by_header.get(normalized, []) if is_required or normalized not in ignored else []
        matches = [index for index in candidates if headers[index] == header] or candidates
        if (count := len(matches)) > 1:
            errors["column-repeated", header] = t"The column occurs {count} times; expected once.", ""
        elif is_required and not matches:
            suggestion = _suggest_header(header, headers)
            errors["column-missing", header] = t"No such column. {suggestion}", hint
        return matches[0] if matches else None

    named = {}
    unpivoted_names = layout.wide if layout.wide and source.wide else ()
    for name in layout.columns:
        if name in source.constants or name in unpivoted_names:
            continue
        is_required = name in source.columns or name in layout.required
        hint = "" if name in source.columns else _get_hint(table, name, layout)
        match = find_column(source.columns.get(name, name), is_required=is_required, hint=hint)
        if match is None:
            match = find_column(plan.columns.get(name, name), is_required=False)
        if match is not None:
            named[name] = match
    wide = [find_column(header, is_required=True) for header in source.wide]
    for (code, header), (problem, hint) in errors.items():
        collector.add("error", code, table, problem, column=header, file=file.origin.name, hint=hint)
    return None if errors else ColumnMapping(named, [index for index in wide if index is not None])


def _get_hint(table: str, name: str, layout: Layout) -> str:
    if layout.wide and name == layout.wide[1]:
        return f"If each of the {table} has a column of its own, list those columns under `wide:`."
    return "If the data has no dates, see 'Data without dates' in docs/site.md." if name == "admitted_at" else ""


def _suggest_header(header: str, headers: list[str]) -> str:
    # Without a header row, the suggestions would be a patient's cells.
    return "Is there a header?" if any(name[:1].isdigit() for name in headers) else suggest_choice(header, headers)


def _load_column(files: Sequence[RawFile], source: Source, indices: ColumnIndices) -> pl.Series:
    parts = [
        pl.Series(dtype=pl.Null).clear(len(file.rows)) if index is None else file.rows.frame.to_series(index)
        for file, index in zip(files, indices, strict=True)
    ]
    if any(part.dtype not in (INSTANT, pl.Null) for part in parts):
        parts = [_format_instants(part, str(source.timezone)) if part.dtype == INSTANT else part for part in parts]
    return mask_markers(concat_cells(parts), source.missing)


def _format_instants(instants: pl.Series, zone: str) -> pl.Series:
    """Format instants to join other files' times. One at local midnight may be a date, so it loses its offset."""
    clocks = to_local(instants.cast(TIMESTAMP), zone)
    midnights = mask_values(clocks, clocks != clocks.dt.truncate("1d"))
    return to_text(to_text(midnights).cast(pl.String).fill_null(to_text(instants).cast(pl.String)))


def _unpivot(columns: list[pl.Series], source: Source, layout: Layout) -> tuple[pl.Series, dict[str, pl.Series]]:
    """Make one row of each non-empty wide cell. Return each one's original row index, and its label and value."""
    assert layout.wide
    label_name, value_name = layout.wide
    labels = [str(number) for number in range(1, len(columns) + 1)] if label_name == "position" else source.wide
    row_indices = [cells.is_not_null().arg_true() for cells in columns]
    encoded = to_text(pl.Series(labels))
    label_parts = [encoded.new_from_index(index, len(rows)) for index, rows in enumerate(row_indices)]
    values = concat_cells([cells.drop_nulls() for cells in columns])
    unpivoted = {label_name: pl.concat(label_parts, rechunk=True), value_name: values.rechunk()}
    return pl.concat(row_indices, rechunk=True), unpivoted
