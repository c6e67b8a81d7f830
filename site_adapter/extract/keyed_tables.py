"""Reads a table that has one row for each id: stays, patients or ready-made features.

The result is one frame. It has `row_id`, the ids and times under their standard names, and two flags:
`has_unreadable_time`, and `has_unreadable_death`, which is separate because a later death must not decide whether a
stay is scored. A death or a discharge that is a date is the end of that day, and `NAME_from` is its start. The task's
own columns are prefixed with NUMBER, SIDE or TEXT, since one column can be read in several ways. A column that no
source has is omitted.
"""

from collections.abc import Sequence

import polars as pl

from bundle.errors import UsageError, suggest_choice
from bundle.features import Quantity
from site_adapter.clinical.measurements import Conversion, find_conversion
from site_adapter.config.layouts import YES_NO, Layout, is_age
from site_adapter.extract.availability import resolve_dates
from site_adapter.extract.identities import build_mangled_id_rule, get_ids
from site_adapter.extract.numbers import ParsedNumbers, parse_numbers
from site_adapter.extract.quantities import QuantitySummary, UnitGroup, convert_groups
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.source_table import FALSE, IS_KEPT, SYSTEMATIC_FAULT_SHARE, Rule, SourceTable, match_nulls
from site_adapter.extract.times import ParsedTimes, parse_times, report_ambiguous_times
from site_adapter.findings import Severity
from site_adapter.sources.cells import count_values, is_numeric
from site_adapter.text.parsing import NULL_MARKERS, normalize_text

NUMBER, SIDE, TEXT = "number:", "side:", "text:"
START_TIMES = ("admitted_at", "born_at")  # for these, a date means the start of its day
_INTERVAL_TIMES = ("died_at", "discharged_at")

# MIMIC-III shifts the birth of everyone over 89 to 300 years before their first admission. Their true median age is
# 91.4 (mimic.mit.edu/docs/III/tables/patients.html), and MIMIC-IV gives them 91.
_MASKED_AGES = (299, 330)
_UNMASKED_AGE = 91.0

_YES_NO_ALIASES = dict.fromkeys(("1", "true", "t", "y"), "yes") | dict.fromkeys(("0", "false", "f", "n"), "no")
_MAX_UNMAPPED_SHARE = 0.05  # more are a value that the site really uses, and not typing errors
_MAX_VALUES_SHOWN = 30  # a column with more distinct values may hold free text or ids


def read_keyed_table(reader: ExtractReader, name: str, summaries: list[QuantitySummary]) -> pl.DataFrame | None:
    """Read all sources, sorted by id, and append to `summaries`. Only `patients` may have several rows for one id."""
    layout = reader.layouts[name]
    parts = [_read_source(table, layout, summaries) for table in reader.open_tables(name)]
    if not parts:
        return None
    rows = _drop_duplicates(reader, name, pl.concat(parts, how="diagonal"), layout.required[0])
    texts = [
        _map_values(reader, name, column, rows, allowed)
        for column, allowed in layout.texts.items()
        if TEXT + column in rows
    ]
    return rows.with_columns(texts)


def select_prefixed(rows: pl.DataFrame, prefix: str) -> pl.DataFrame:
    """Return the columns with `prefix`, without it. The result has the height of `rows`, even with no columns."""
    columns = {name.removeprefix(prefix): rows[name] for name in rows.columns if name.startswith(prefix)}
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=rows.height)


def match_text(rows: pl.DataFrame, column: str, value: str) -> pl.Expr:
    """Return the condition that a text column, which `rows` may lack, equals `value`."""
    return pl.col(TEXT + column).eq_missing(value) if TEXT + column in rows else FALSE


def is_years(unit: str | None) -> bool:
    return unit is None or find_conversion(unit, "years", None) == Conversion()


def unmask_ages(years: pl.Expr, declared: Quantity) -> pl.Expr:
    """Replace the ages that de-identified data gives its oldest patients. A task may end its range at 89 or 90."""
    age = min(_UNMASKED_AGE, declared.range[1]) if declared.range else _UNMASKED_AGE
    return pl.when(years.is_between(*_MASKED_AGES)).then(age).otherwise(years)


def report_conflicts(reader: ExtractReader, name: str, key: str, row_ids: pl.Series) -> None:
    problem = "Rows with the same id have different contents."
    reader.collector.add_rows("error", "key-conflict", name, key, problem, row_ids.to_numpy())


def _read_source(table: SourceTable, layout: Layout, summaries: list[QuantitySummary]) -> pl.DataFrame:
    names = list(filter(table.has_column, (*layout.required, *layout.optional)))
    key = names[0]
    times = {name: parse_times(table, name) for name in names if name in layout.times}
    ids = {name: get_ids(table, name) for name in names if name not in times}
    numbers = {name: parse_numbers(table, name) for name in layout.numbers if table.has_column(name)}
    report_ambiguous_times(table, list(times))
    _apply_rules(table, key, ids, times, numbers)

    unreadable = [parsed.is_unreadable for name, parsed in times.items() if name != "died_at"]
    columns: dict[str, pl.Expr | pl.Series] = {
        "has_unreadable_time": pl.any_horizontal(FALSE, *unreadable),
        "has_unreadable_death": times.get("died_at", ParsedTimes()).is_unreadable,
    }
    columns |= {name: text.cast(pl.String) for name, text in ids.items()}
    for name, parsed in times.items():
        columns[name] = parsed.instant if name in START_TIMES else resolve_dates(table, name, parsed)
        if name in _INTERVAL_TIMES:
            columns[f"{name}_from"] = parsed.instant
    for name, number in numbers.items():
        columns[NUMBER + name] = _convert_numbers(table, name, number, layout, summaries)
        if not is_numeric(table.columns[name]):
            columns[SIDE + name] = pl.when(number.is_bound).then(number.side)
    columns |= {TEXT + name: table.get_text(name).cast(pl.String) for name in layout.texts if table.has_column(name)}
    rows = table.select(**columns)
    rows = rows.filter(IS_KEPT) if table.kept_count < rows.height else rows
    rows = rows if rows["row_id"].is_sorted() else rows.sort("row_id", maintain_order=True)
    table.excluded_counts += {"row-repeated": len(_find_duplicates(rows, key))}
    table.close()
    return rows.drop("is_kept")


def _apply_rules(
    table: SourceTable,
    key: str,
    ids: dict[str, pl.Series],
    times: dict[str, ParsedTimes],
    numbers: dict[str, ParsedNumbers],
) -> None:
    lacks_id = match_nulls(ids[key])
    if table.name == "stays" and ids["patient_id"].has_nulls():
        lacks_id |= match_nulls(ids["patient_id"]) & times["admitted_at"].instant.is_null()
    problem = "The row has no id, or nothing but one, as under a table or in a total."
    missing_id_rule = Rule(lacks_id, "id-missing", key, problem, error_share=SYSTEMATIC_FAULT_SHARE)
    table.apply_rules([missing_id_rule, *(build_mangled_id_rule(name, text) for name, text in ids.items())])
    rules = [
        parsed.build_unreadable_rule(name, SYSTEMATIC_FAULT_SHARE, excludes_rows=False)
        for name, parsed in times.items()
    ]
    rules += [parsed.build_repeated_rule(name) for name, parsed in times.items()]
    table.apply_rules(rules + [rule for name, parsed in numbers.items() for rule in parsed.build_rules(name)])


def _convert_numbers(
    table: SourceTable, name: str, numbers: ParsedNumbers, layout: Layout, summaries: list[QuantitySummary]
) -> pl.Series:
    """Return a column in the task's unit."""
    declared, local = layout.numbers[name], table.site.measurements.get(name)
    value = pl.lit(numbers.values)
    unit = pl.lit(None, pl.String) if numbers.units is None else pl.lit(numbers.units)
    if is_age(name, declared) and is_years(declared.unit) and is_years(local.unit if local else None):
        value = pl.when(unit.is_null()).then(unmask_ages(value, declared)).otherwise(value)
    rows = table.select(value=value, unit=unit)
    indices = (rows["is_kept"] & rows["value"].is_not_null()).arg_true()
    groups = [UnitGroup(indices, name, name, None, None)] if len(indices) else []
    if numbers.units is not None:
        by_unit = rows.with_row_index()[indices].group_by("unit").agg("index")
        groups = [UnitGroup(unit_indices, name, name, None, text) for text, unit_indices in zip(*by_unit, strict=True)]
    converted_groups = convert_groups(table, name, rows["value"], groups, layout.numbers, table.source.columns.get)
    summaries += [group.summary for group in converted_groups]
    if len(converted_groups) == 1 and len(converted_groups[0].values) == rows.height:
        return converted_groups[0].values
    converted = rows["value"].clear(rows.height)
    for group in converted_groups:
        converted.scatter(group.indices, group.values)
    return converted


def _find_duplicates(rows: pl.DataFrame, key: str) -> list[int]:
    """Return the indices of the rows that equal an earlier row in everything but `row_id`."""
    if rows[key].n_unique() == rows.height:
        return []
    return rows.select((~pl.struct(pl.exclude("row_id")).is_first_distinct()).arg_true()).to_series().to_list()


def _drop_duplicates(reader: ExtractReader, name: str, rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Sort by `key`, drop repeated rows, and report different rows with the same key."""
    rows = rows if rows[key].is_sorted() else rows.sort(key, maintain_order=True)
    if rows[key].n_unique() == rows.height:
        return rows
    duplicates = _find_duplicates(rows, key)
    problem = "The row repeats an earlier one."
    reader.collector.add_rows("note", "row-repeated", name, key, problem, rows["row_id"].gather(duplicates).to_numpy())
    rows = rows.filter(~pl.int_range(pl.len()).is_in(duplicates))
    if name == "patients":
        return rows
    report_conflicts(reader, name, key, rows["row_id"].filter(rows[key].is_duplicated()))
    return rows.filter(pl.col(key).is_first_distinct())


def _map_values(
    reader: ExtractReader, name: str, column: str, rows: pl.DataFrame, allowed: Sequence[str] | None
) -> pl.Series:
    """Apply `values:` of site.yaml. If `allowed` is given, any other value is reported and becomes null."""
    cells = rows[TEXT + column]
    aliases = {normalize_text(alias): value for alias, value in reader.site.values.get(column, {}).items()}
    if allowed is None and not aliases:
        return cells
    counts = count_values(cells)
    if allowed is None:
        mapping = {cell: aliases.get(normalize_text(cell), cell) for cell in counts}
    else:
        known = _build_value_mapping(column, allowed, aliases)
        mapping = {cell: known.get(normalize_text(cell)) for cell in counts}
        if unmapped := [cell for cell in counts if normalize_text(cell) not in known]:
            allowed_values, unmapped_count = list(allowed), len(unmapped)
            unmapped_values = list({normalize_text(cell): cell for cell in reversed(unmapped)}.values())[::-1]
            problem = t"Not among the task's values ({allowed_values}), and so taken as missing: "
            problem += (
                t"{unmapped_values}." if len(counts) <= _MAX_VALUES_SHOWN else t"{unmapped_count:,} different values."
            )
            row_ids = rows["row_id"].filter(cells.is_in(unmapped)).to_numpy()
            severity: Severity = "error" if len(row_ids) > _MAX_UNMAPPED_SHARE * len(cells) else "warning"
            reader.collector.add_rows(severity, "value-unmapped", name, column, problem, row_ids)
    if all(cell == value for cell, value in mapping.items()):
        return cells
    return cells.replace_strict(mapping, return_dtype=pl.String)


def _build_value_mapping(column: str, allowed: Sequence[str], aliases: dict[str, str | None]) -> dict[str, str | None]:
    """Map each normalized cell that has a meaning to its allowed value, or to None for a missing one."""
    known: dict[str, str | None] = dict.fromkeys(map(normalize_text, NULL_MARKERS))
    known |= _YES_NO_ALIASES if set(allowed) == set(YES_NO) else {}
    known |= {normalize_text(value): value for value in allowed}
    for value in aliases.values():
        if value is not None and normalize_text(value) not in known:
            raise UsageError(f"site.yaml, values.{column}: '{value}' is not a value. {suggest_choice(value, allowed)}")
    return known | {alias: None if value is None else known[normalize_text(value)] for alias, value in aliases.items()}
