"""Reads labs and vital signs under the task's names and in its units."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from bundle.errors import UsageError
from bundle.features import Quantity
from bundle.limits import MIN_PATIENTS
from bundle.task import Task
from site_adapter.clinical.code_systems import SPREADSHEET_DATE
from site_adapter.clinical.measurements import find_measured_analyte, is_synonym
from site_adapter.config.site import Site
from site_adapter.extract.availability import compute_availability
from site_adapter.extract.dictionaries import Dictionary
from site_adapter.extract.events import EventRows, apply_event_rules, match_events
from site_adapter.extract.identities import get_ids
from site_adapter.extract.numbers import ParsedNumbers, parse_numbers
from site_adapter.extract.quantities import (
    ConvertedGroup,
    QuantitySummary,
    UnitGroup,
    convert_groups,
    convert_values,
    resolve_analyte,
)
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.result_versions import ResultGroup, compute_withdrawals, merge_results
from site_adapter.extract.source_table import (
    IS_KEPT,
    SYSTEMATIC_FAULT_SHARE,
    Rule,
    SourceTable,
    match_categories,
    match_nulls,
    match_values,
)
from site_adapter.extract.stay_index import StayIndex
from site_adapter.extract.times import report_ambiguous_times
from site_adapter.sources.cells import count_values, get_categories, map_text
from site_adapter.sources.relations import MAX_UNUSABLE_SHARE
from site_adapter.text.parsing import normalize_text, split_words

_LATEST_VALUE_COUNT = 40  # most of these must be implausible for a unit to count as changed
_MIN_CHANGED_PATIENTS = 5  # one patient's faulty probe is not a change of unit
_MAX_NAMES_SHOWN = 8  # as many as `format_list` shows in full
_MAX_DESCRIPTION_LENGTH = 60
_BATCH_ROWS = 1_000_000  # grouping takes 20 bytes of working memory for each row
_NORMAL_RANGE = ("normal_low", "normal_high")
NUMBER_COLUMNS = ("value", *_NORMAL_RANGE)


@dataclass(frozen=True)
class UnusedName:
    """A measurement name in the data that no feature uses."""

    name: str
    description: str | None

    def __str__(self) -> str:
        return f"{self.name} ({self.description})" if self.description else self.name

    def is_similar_to(self, quantity: str) -> bool:
        """Return whether the name or description is a synonym of `quantity`, or contains its words.

        >>> lab = UnusedName("50813", "Lactate [Moles/volume] in Blood")
        >>> lab.is_similar_to("lactate"), lab.is_similar_to("sodium"), UnusedName("HR", None).is_similar_to("pulse")
        (True, False, True)
        """
        texts = (self.name, self.description or self.name)
        return any(is_synonym(text, quantity) or set(split_words(quantity)) <= set(split_words(text)) for text in texts)


@dataclass(frozen=True)
class Measurements:
    results: dict[str, pl.DataFrame]
    summaries: list[QuantitySummary]
    similar_names: dict[str, list[str]]
    """For each measurement with no rows, the similar unused names, with their descriptions."""


def read_measurements(reader: ExtractReader, stay_index: StayIndex, task: Task, dictionary: Dictionary) -> Measurements:
    names = map_measurement_names(task, reader.site, dictionary)
    described_codes = names.keys() - map_measurement_names(task, reader.site, Dictionary({}))
    quantities = dict(task.measured_features.values())
    summaries = []
    groups: dict[str, list[ResultGroup]] = {name: [] for name in quantities}
    unused_names: list[UnusedName] = []
    for table in reader.open_tables("measurements", stay_index):
        name_counts = count_values(table.get_text("name").filter(table.rows["is_kept"]))
        unused_names += _report_unused_names(table, name_counts, names, dictionary)
        _report_ambiguous_names(table, described_codes.intersection(map(normalize_text, name_counts)), dictionary)
        table = filter_used_names(table, names)
        if events := match_events(table, stay_index):
            rows, converted_groups = _parse_rows(events, names, quantities, dictionary)
            table.close()
            del events, table  # free the parsed columns before the results are gathered
            rows = rows.rechunk()
            while converted_groups:
                group = converted_groups.pop(0)
                summaries.append(group.summary)
                groups[group.summary.quantity].append(_gather_results(rows, group))
            del rows
    similar_names = {
        name: [str(unused) for unused in unused_names if unused.is_similar_to(name)]
        for name in quantities
        if not groups[name]
    }
    if stay_index.is_empty:  # no row has a patient, so the rows were read only to be checked
        groups = {name: [] for name in quantities}
    return Measurements({name: merge_results(groups.pop(name)) for name in quantities}, summaries, similar_names)


def map_measurement_names(task: Task, site: Site, dictionary: Dictionary) -> dict[str, str]:
    """Map each normalized name that rows may carry to the task's measurement.

    A name also stands for the codes that it describes in a dictionary, unless site.yaml lists such a code itself.
    """
    features = [pair for name, pair in task.measured_features.items() if name not in site.absent]
    names = {normalize_text(alias): name for name, feature in features for alias in (name, *feature.loinc)}
    configured: dict[str, str] = {}
    for name in dict(features).keys() & site.measurements:
        for alias in map(normalize_text, site.measurements[name].names):
            if configured.setdefault(alias, name) != name:
                raise UsageError(
                    f"site.yaml, measurements: '{alias}' is a name of both {configured[alias]} and {name}."
                )
    codes_by_description = dictionary.codes_by_description
    with_listed_codes = {
        configured[code] for codes in codes_by_description.values() for code in codes if code in configured
    }
    names |= configured
    described = {
        code: name
        for alias, name in names.items()
        if name not in with_listed_codes
        for code in codes_by_description.get(alias, ())
    }
    return described | names


def filter_used_names(table: SourceTable, names: Mapping[str, str]) -> SourceTable:
    """Drop the measurements that no feature uses, which in most exports are most of the rows."""
    local_names = table.get_text("name")
    is_used = tuple(normalize_text(name) in names for name in get_categories(local_names))
    if all(is_used) and not local_names.has_nulls():
        return table
    return table.filter_rows(match_categories(local_names, is_used), is_used)


def _report_ambiguous_names(table: SourceTable, described_codes: set[str], dictionary: Dictionary) -> None:
    """Report codes that share a description, as glucose in blood and in urine can."""
    for description, codes in dictionary.codes_by_description.items() if len(described_codes) > 1 else ():
        if len(shared_codes := sorted(described_codes.intersection(codes))) > 1:
            description = description[:_MAX_DESCRIPTION_LENGTH]
            problem = t"'{description}' describes {shared_codes}, which may be different tests."
            table.add_finding("error", "name-ambiguous", "name", problem, len(shared_codes))


def _report_unused_names(
    table: SourceTable, name_counts: dict[str, int], names: Mapping[str, str], dictionary: Dictionary
) -> list[UnusedName]:
    """Report the names that no feature uses. Return those that may be shown, by descending row count."""
    local_names = table.get_text("name")
    unused_counts = {name: count for name, count in name_counts.items() if normalize_text(name) not in names}
    if dates := {name for name in unused_counts if re.fullmatch(SPREADSHEET_DATE, name)}:
        problem = t"The name looks like a code that a spreadsheet turned into a date."
        is_date = match_values(local_names, dates)
        table.apply_rules([Rule(is_date, "text-became-date", "name", problem, "error", excludes_rows=False)])
    nameless_count = table.count_rows(match_nulls(local_names))
    # Names of tests recur. A column that is mapped here by mistake may hold patients' values.
    common = [
        UnusedName(name, dictionary.describe_measurement(name) or table.raw.measurement_descriptions.get(name))
        for name, count in unused_counts.items()
        if count >= MIN_PATIENTS
    ]
    if row_count := sum(unused_counts.values()) + nameless_count:
        name_count = len(unused_counts) + bool(nameless_count)
        problem = t"No feature uses {name_count:,} of the names."
        if common_names := list(map(str, common[:_MAX_NAMES_SHOWN])):
            problem += t" The commonest: {common_names}."
        table.add_finding("note", "name-unused", "name", problem, row_count)
        table.excluded_counts["name-unused"] += row_count
    return common


def _parse_rows(
    events: EventRows, names: Mapping[str, str], quantities: Mapping[str, Quantity], dictionary: Dictionary
) -> tuple[pl.DataFrame, list[ConvertedGroup]]:
    """Apply all rules. Return the columns of all rows except their values, and the usable groups of values."""
    table = events.table
    numbers = parse_numbers(table, "value")
    optional = {name: parse_numbers(table, name).values for name in _NORMAL_RANGE if table.has_column(name)}
    withdrawn_at = events.parse_times("withdrawn_at")
    report_ambiguous_times(table, ["withdrawn_at"])
    time, available = compute_availability(events)
    withdrawn = compute_withdrawals(events, available, withdrawn_at)
    apply_event_rules(events, requires_time=True)
    table.apply_rules(
        [withdrawn_at.build_unreadable_rule("withdrawn_at", MAX_UNUSABLE_SHARE), *numbers.build_rules("value")]
    )
    if not (table.has_column("available_at") or table.source.available):
        problem = "No column says when results came back, so each counts from when it was taken."
        table.add_finding("note", "result-time-missing", None, problem, table.read_count)
    if table.has_column("result_id"):
        optional["result_id"] = get_ids(table, "result_id")
    keys = _select_group_keys(table, numbers, quantities)
    table.release_cells()
    groups = _group_by_unit(table, keys, IS_KEPT & ~match_nulls(numbers.values), names)
    del keys
    converted_groups = convert_groups(
        table, "value", numbers.values, groups, quantities, dictionary.describe_measurement
    )
    rows = table.select(
        patient=events.patient, side=numbers.side, time=time, available=available, withdrawn=withdrawn, **optional
    ).drop("row_id", "is_kept")
    _check_latest_values(table, rows, converted_groups)
    _count_exclusions(table, numbers, converted_groups)
    return rows, converted_groups


def _gather_results(rows: pl.DataFrame, group: ConvertedGroup) -> ResultGroup:
    results = rows[group.indices].hstack([group.values.alias("value")])
    if group.summary.implausible_count:
        results = results.drop_nulls("value")
    limits = [convert_values(results[name], group.summary.conversion) for name in _NORMAL_RANGE if name in results]
    return ResultGroup(results.with_columns(limits) if limits else results, group.summary.local_name)


def _select_group_keys(
    table: SourceTable, numbers: ParsedNumbers, quantities: Mapping[str, Quantity]
) -> dict[str, pl.Series]:
    """Return the columns that determine a value's conversion: `name` and, if any row has one, `analyte` and `unit`."""
    keys = {"name": table.get_text("name")}
    analytes = (resolve_analyte(name, declared) for name, declared in quantities.items())
    if table.has_column("description") and any(analyte and analyte.substance for analyte in analytes):
        keys["analyte"] = map_text(table.get_text("description"), _find_analyte_name)
    if numbers.units is not None:
        keys["unit"] = numbers.units.cast(pl.String).fill_null(table.get_text("unit").cast(pl.String))
    elif table.has_column("unit"):
        keys["unit"] = table.get_text("unit")
    return keys


def _group_by_unit(
    table: SourceTable, keys: dict[str, pl.Series], is_usable: pl.Expr, names: Mapping[str, str]
) -> list[UnitGroup]:
    rows = table.select(is_usable=is_usable, **keys)
    indices: dict[tuple[str, str | None, str | None], list[pl.Series]] = {}
    for start in range(0, rows.height, _BATCH_ROWS):
        batch = rows.slice(start, _BATCH_ROWS).with_row_index(offset=start)
        groups = batch.group_by("is_usable", *keys).agg("index")
        for key, batch_indices in zip(groups.drop("index").to_dicts(), groups["index"], strict=True):
            if key["is_usable"]:
                indices.setdefault((key["name"], key.get("analyte"), key.get("unit")), []).append(batch_indices)
    return [
        UnitGroup(pl.concat(parts, rechunk=True), names[normalize_text(name)], name, analyte, unit)
        for (name, analyte, unit), parts in indices.items()
    ]


def _find_analyte_name(description: str) -> str | None:
    analyte = find_measured_analyte(description)
    return analyte.name if analyte else None


def _count_exclusions(table: SourceTable, numbers: ParsedNumbers, groups: list[ConvertedGroup]) -> None:
    unreadable_count = table.count_rows(numbers.is_unreadable)
    placeholder_count = table.count_rows(numbers.is_placeholder)
    null_count = table.count_rows(match_nulls(numbers.values))
    table.excluded_counts += {
        "number-unreadable": unreadable_count,
        "number-placeholder": placeholder_count,
        "not measured": null_count - unreadable_count - placeholder_count,
        "value-implausible": sum(group.summary.implausible_count for group in groups),
        "unit-unknown": table.kept_count - null_count - sum(group.summary.count for group in groups),
    }


def _check_latest_values(table: SourceTable, rows: pl.DataFrame, groups: list[ConvertedGroup]) -> None:
    """Report a unit that changed days ago: too small a share of the extract to show, but it spoils every new risk."""
    suspects = {group.summary.quantity for group in groups if group.summary.implausible_count >= _MIN_CHANGED_PATIENTS}
    for quantity in sorted(suspects):
        results = pl.concat(
            rows[["patient", "time"]][group.indices].with_columns(value=group.values)
            for group in groups
            if group.summary.quantity == quantity
        )
        if results.height < _LATEST_VALUE_COUNT or results["value"].null_count() >= SYSTEMATIC_FAULT_SHARE * len(
            results
        ):
            continue
        latest = results.top_k(_LATEST_VALUE_COUNT, by=["time", "patient", "value"])
        patients = latest.filter(pl.col("value").is_null())["patient"]
        count, latest_count = len(patients), latest.height
        if count > SYSTEMATIC_FAULT_SHARE * latest_count and patients.n_unique() >= _MIN_CHANGED_PATIENTS:
            problem = t"{count} of the latest {latest_count} values of '{quantity}' are implausible."
            table.collector.add(
                "error", "unit-changed", table.name, problem, column=quantity, count=count, file=table.raw.label
            )
