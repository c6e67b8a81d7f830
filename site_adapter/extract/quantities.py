"""Converts numbers to the task's units, masks implausible ones, and summarises them for the checks."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from bundle.errors import UsageError, suggest_choice
from bundle.features import Quantity
from site_adapter.clinical.measurements import (
    ANALYTES,
    Analyte,
    Conversion,
    find_analyte,
    find_conversion,
    find_measured_analyte,
)
from site_adapter.extract.source_table import SourceTable
from site_adapter.findings import MAX_ROWS_SHOWN, FindingCollector
from site_adapter.sources.cells import mask_values
from site_adapter.text.parsing import NULL_MARKERS

_NOT_BLOOD = re.compile("urin|csf|fluid|stool|saliva|ascit|pleur|dialysate", re.IGNORECASE)
_DECIMALS = 9
_UNBOUNDED = (-1e30, 1e30)
_MAX_UNIT_LENGTH = 40  # characters shown in a finding
_MISSING_MARKERS = {-7, -8, -9, -77, -88, -98, -99, -888, -999, -9_999}
"""Those of surveys and registries. -1 is not among them, since it is a real step on many scales."""
_MIN_MARKER_ROWS = 10  # fewer may be typing errors
_MIN_OTHER_ROWS = 100  # among this many, a quantity that can be negative would also show -1 or -2.5


@dataclass(frozen=True)
class QuantitySummary:
    """The values of one quantity that one source gives under one name and unit."""

    table: str
    column: str
    quantity: str
    declared: Quantity
    local_name: str
    unit: str | None
    """As the rows or site.yaml state it."""
    has_row_unit: bool
    count: int
    conversion: Conversion
    plausible_range: tuple[float, float]
    first_row_ids: list[int]
    median: float = 0.0
    """Before conversion."""
    implausible_count: int = 0
    implausible_row_ids: Sequence[int] = ()


@dataclass(frozen=True)
class UnitGroup:
    """The rows of a table that hold one quantity's values under one name and unit."""

    indices: pl.Series
    quantity: str
    local_name: str
    analyte: str | None
    """The analyte that the rows' description names, if any."""
    unit: str | None

    @property
    def sort_key(self) -> tuple[str, ...]:
        return self.quantity, self.local_name, self.analyte or "~", self.unit or "~"  # None sorts last


@dataclass(frozen=True)
class ConvertedGroup:
    summary: QuantitySummary
    indices: pl.Series
    values: pl.Series
    """In the task's unit, and null where implausible."""


def resolve_analyte(name: str, declared: Quantity) -> Analyte | None:
    """Return the known analyte that a feature measures, if any. Raises UsageError if it declares an unknown one."""
    analyte = find_analyte(declared.analyte or name) or find_measured_analyte(declared.analyte or name)
    if declared.analyte and not analyte:
        names = [known.name for known in ANALYTES]
        raise UsageError(f"task.yaml: unknown analyte '{declared.analyte}'. {suggest_choice(declared.analyte, names)}")
    if analyte is None or _has_known_range(name, declared.unit, analyte):
        return analyte
    return replace(analyte, median_range=_UNBOUNDED, plausible_range=None)


def _has_known_range(name: str, unit: str | None, analyte: Analyte) -> bool:
    """In another fluid, or in an uncommon unit such as albumin in mg/L, the magnitude of the values is unknown."""
    is_common = not unit or any(
        find_conversion(common, unit, analyte) == Conversion() for common in analyte.common_units
    )
    return is_common and not _NOT_BLOOD.search(name)


def _get_plausible_range(declared: Quantity, analyte: Analyte | None) -> tuple[float, float]:
    if declared.range:
        return declared.range
    if analyte and analyte.plausible_range and declared.unit:
        low, high = analyte.plausible_range
        if conversion := find_conversion(analyte.unit, declared.unit, analyte):
            return round(conversion(low), _DECIMALS), round(conversion(high), _DECIMALS)
    return _UNBOUNDED


def _resolve_conversion(
    analyte: Analyte | None, declared: Quantity, unit: str | None, names: Sequence[str | None]
) -> Conversion | None:
    """Take the substance from the first of `names` that names one. A unit that is not stated equals the other."""
    source_unit, target_unit = unit or declared.unit, declared.unit or unit
    if not (source_unit and target_unit):
        return Conversion()
    measured = next(filter(None, map(find_measured_analyte, filter(None, names))), None)
    return find_conversion(source_unit, target_unit, analyte, measured)


def convert_groups(
    table: SourceTable,
    column: str,
    values: pl.Series,
    groups: Iterable[UnitGroup],
    quantities: Mapping[str, Quantity],
    describe_name: Callable[[str], str | None],
) -> list[ConvertedGroup]:
    """Convert each group of `values`. One whose unit cannot be converted is reported, and omitted."""
    unit_aliases = {alias.casefold(): unit for alias, unit in table.site.units.items()}
    all_row_ids = table.rows["row_id"].rechunk()
    converted_groups = []
    for group in sorted(groups, key=lambda group: group.sort_key):
        quantity, count = group.quantity, len(group.indices)
        declared, local = quantities[quantity], table.site.measurements.get(quantity)
        has_row_unit = group.unit is not None and group.unit.upper() not in NULL_MARKERS
        unit = group.unit if has_row_unit else local.unit if local else None
        unit = unit_aliases.get(unit.casefold(), unit) if unit else None
        names = []
        if (analyte := resolve_analyte(quantity, declared)) and analyte.substance:
            names = [local.analyte if local else None, group.analyte, describe_name(group.local_name), group.local_name]
        conversion = _resolve_conversion(analyte, declared, unit, names)
        row_ids = all_row_ids[group.indices]
        first_row_ids = _get_first_row_ids(row_ids)
        if conversion is None:
            target_unit = declared.unit or quantity
            unit = (unit or target_unit)[:_MAX_UNIT_LENGTH]
            problem = t"'{quantity}' is in '{unit}', which cannot be converted to the task's '{target_unit}'."
            table.collector.add_row_sample("error", "unit-unknown", table.name, column, problem, first_row_ids, count)
            continue
        low, high = _get_plausible_range(declared, analyte)
        original = values[group.indices]
        converted = convert_values(original, conversion)
        is_implausible = (converted < low) | (converted > high)
        if low < 0:
            check_missing_markers(table, column, row_ids, mask_values(original, is_implausible), quantity)
        summary = QuantitySummary(
            table=table.name,
            column=column,
            quantity=quantity,
            declared=declared,
            local_name=group.local_name,
            unit=unit,
            has_row_unit=has_row_unit,
            count=count,
            conversion=conversion,
            plausible_range=(low, high),
            first_row_ids=first_row_ids,
            median=float(original.median()),  # type: ignore[arg-type]
            implausible_count=int(is_implausible.sum()),
            implausible_row_ids=_get_first_row_ids(row_ids.filter(is_implausible)),
        )
        converted_groups.append(ConvertedGroup(summary, group.indices, mask_values(converted, is_implausible)))
    _check_consistent_units(table.collector, [group.summary for group in converted_groups])
    return converted_groups


def convert_values(values: pl.Series, conversion: Conversion) -> pl.Series:
    """Convert and round, which keeps a value on the correct side of a bound that it equals.

    >>> convert_values(pl.Series([98.6]), find_conversion("degF", "degC", None)).to_list()
    [37.0]
    """
    return values if conversion == Conversion() else (values * conversion.scale + conversion.shift).round(_DECIMALS)


def check_missing_markers(
    table: SourceTable, column: str, row_ids: pl.Series, numbers: pl.Series, subject: str
) -> None:
    """Report a number like -9 that stands for a missing value, and would be read as a value or a code."""
    is_negative = numbers < 0
    count = int(is_negative.sum())
    if count < _MIN_MARKER_ROWS or len(numbers) - count < _MIN_OTHER_ROWS:
        return
    negatives = numbers.filter(is_negative).unique().sort()
    if _MISSING_MARKERS.issuperset(negatives):
        markers = ", ".join(f"{marker:g}" for marker in negatives)
        problem = t"'{subject}' is never negative but for {markers}, which probably stands for a missing value."
        first_row_ids = _get_first_row_ids(row_ids.filter(is_negative))
        table.collector.add_row_sample(
            "error", "missing-marker", table.name, column, problem, first_row_ids, count, subject
        )


def _get_first_row_ids(row_ids: pl.Series) -> list[int]:
    return (row_ids if row_ids.is_sorted() else row_ids.sort()).head(MAX_ROWS_SHOWN).to_list()


def _check_consistent_units(collector: FindingCollector, summaries: list[QuantitySummary]) -> None:
    """Report values in two different units where the task names no unit to convert them to."""
    first_units: dict[str, str] = {}
    for summary in summaries:
        if not summary.unit or summary.declared.unit:
            continue
        first_unit = first_units.setdefault(summary.quantity, summary.unit)
        if (
            find_conversion(summary.unit, first_unit, resolve_analyte(summary.quantity, summary.declared))
            != Conversion()
        ):
            first_unit, unit = first_unit[:_MAX_UNIT_LENGTH], summary.unit[:_MAX_UNIT_LENGTH]
            problem = t"'{summary.quantity}' is in both '{first_unit}' and '{unit}', and the task names no unit."
            collector.add_row_sample(
                "error", "unit-unknown", summary.table, summary.column, problem, summary.first_row_ids, summary.count
            )
