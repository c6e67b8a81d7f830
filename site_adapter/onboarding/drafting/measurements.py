"""Finds the measurement series in event files, and matches them to the task's by name, else by unit and distribution.

A file is in long format (one measurement in each row) or wide (one in each column).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bundle.arrays import Floats
from bundle.features import FlagFeature, MeasuredFeature
from bundle.limits import MIN_PATIENTS
from bundle.schema import FeatureSchema, NumberEncoding
from bundle.task import Task
from site_adapter.clinical.measurements import Analyte, Conversion, find_analyte, find_conversion, is_unit
from site_adapter.extract.source_table import SYSTEMATIC_FAULT_SHARE
from site_adapter.onboarding.drafting.codes import Dictionary, find_dictionary
from site_adapter.onboarding.drafting.draft import ColumnGuess, Draft, DraftMeasurement, DraftSource
from site_adapter.onboarding.drafting.events import EventFile
from site_adapter.onboarding.drafting.names import (
    NameMatch,
    is_known_measurement,
    is_other_specimen,
    is_point_of_care,
    match_measurement_name,
    split_unit,
)
from site_adapter.onboarding.drafting.samples import MAX_CERTAIN_RANK, Column, Sample, find_column

_MAX_TEST_NAMES = 3_000
_MAX_UNMATCHED_NAMES = 30  # as many as a person will read
_MIN_WIDE_HEADERS = 2  # one measurement header is not enough, since a dose may be listed with a weight
_MIN_UNIT_SHARE = 0.3  # of a unit column's cells must be known units
_MAX_AMBIGUOUS_UNIT_LENGTH = 2  # a ward may be called C
_MIN_VALUE_COUNT = 30  # for a distribution to be informative
_MAX_DISTANCE = 0.25  # between two hospitals' distributions of one measurement
_MAX_DISTANCE_WITHOUT_UNIT = 0.12  # stricter, since many more quantities are candidates
_MIN_DISTANCE_MARGIN = 0.05  # over the distance to any other task measurement
_MIN_RELATIVE_COUNT = 0.2  # of its file's most frequent name, to match a test that every patient at home has
_MIN_SECOND_NAME_SHARE = 0.02  # of the first name's rows; a rarer name is seldom the same test
_BLOOD_GAS_HOMONYMS = ("spo2", "temperature")  # a laboratory reports other quantities under these vital signs' names


@dataclass(frozen=True, eq=False)
class _MeasurementSeries:
    """The values of one measurement name in one file."""

    file: str
    name: str
    label: str
    """The dictionary's description of `name`, else `name`."""
    context: list[str]
    """The other text in the dictionary's row."""
    values: Floats
    row_unit: str | None = None
    is_wide: bool = False

    @property
    def stated_unit(self) -> str | None:
        return self.row_unit or split_unit(self.label)[1]

    @property
    def full_text(self) -> str:
        return " ".join([self.label, *self.context])


@dataclass(frozen=True)
class MeasurementFile:
    source: DraftSource
    series: list[_MeasurementSeries]
    dictionary: Dictionary | None = None

    @property
    def is_wide(self) -> bool:
        return "name" not in self.source.columns

    @property
    def has_value_header(self) -> bool:
        """Whether a header says that the rows hold values, in which case their names are tests and not codes."""
        return not self.is_wide and self.source.columns["value"].is_certain


def add_measurements(
    draft: Draft, task: Task, schema: FeatureSchema | None, event_files: Sequence[EventFile], lookups: Sequence[Sample]
) -> list[EventFile]:
    """Add the files with the task's measurements, and return the files that hold no measurements."""
    files = [_build_measurement_file(events, lookups) for events in event_files if "time" in events.source.columns]
    all_series = [series for file in files for series in file.series]
    matches_by_name = _match_measurements(task, schema, all_series)
    draft.measurements = {name: _merge_matches(matches) for name, matches in matches_by_name.items()}
    matches_by_series = {match.series: match for matches in matches_by_name.values() for match in matches}
    measurement_files = {file.source.file for file in files if file.has_value_header}
    for file in files:
        if not (matches := [matches_by_series[series] for series in file.series if series in matches_by_series]):
            continue
        measurement_files.add(file.source.file)
        if file.is_wide:
            file.source.wide = [match.series.name for match in matches]
        if all(match.caveat for match in matches):
            file.source.caveat = "none of its measurements is sure"
        draft.add_source("measurements", file.source)
        if file.dictionary and file.dictionary.sample.file not in (source.file for source in draft.dictionaries):
            draft.dictionaries.append(file.dictionary.to_source("measurement"))
    # Only frequent names are shown, since a column that is mistaken for test names may hold patients' data.
    unmatched = [series for series in all_series if series not in matches_by_series]
    frequent = [item for item in unmatched if item.file in measurement_files and len(item.values) >= MIN_PATIENTS]
    frequent.sort(key=lambda series: -len(series.values))
    draft.unmatched_names = [
        series.name if series.name == series.label else f"{series.name} = {series.label}"
        for series in frequent[:_MAX_UNMATCHED_NAMES]
    ]
    return [events for events in event_files if events.sample.file not in measurement_files]


def _build_measurement_file(events: EventFile, lookups: Sequence[Sample]) -> MeasurementFile:
    columns = events.other_columns
    numeric = [column for column in columns if column.is_number]
    units = [column for column in columns if column.is_text and _compute_unit_share(column) > _MIN_UNIT_SHARE]
    unit = find_column("unit", units) or max(units, key=_compute_unit_share, default=None)
    bounds = {role: column for role in ("normal_low", "normal_high") if (column := find_column(role, numeric))}
    columns = [column for column in columns if column not in bounds.values()]
    value = find_column("value", (column for column in columns if column.numbers.notna().any()))
    names = [column for column in columns if column not in (unit, value) and len(column.values) <= _MAX_TEST_NAMES]
    dictionary = find_dictionary(names, lookups)
    name = find_column("name", names)
    if dictionary and not (name and name.is_text and name is not dictionary.foreign_key):
        name = dictionary.foreign_key
    else:
        dictionary = None
    if unit or value:
        name = name or _infer_name_column(names, unit)
    if name and not value:
        value = _infer_value_column([column for column in columns if column.is_number and column is not name], name)
    if not (name and value) or sum(is_known_measurement(column.header) for column in numeric) >= _MIN_WIDE_HEADERS:
        series = [
            _MeasurementSeries(events.sample.file, column.header, column.header, [], values, is_wide=True)
            for column in numeric
            if len(values := column.numbers.dropna().to_numpy())
        ]
        return MeasurementFile(_build_source(events, {}), series)
    roles = {"name": name, "value": value} | ({"unit": unit} if unit else {}) | bounds
    guesses = {role: ColumnGuess(column.header, column.has_name(role)) for role, column in roles.items()}
    series = _split_long(events.sample.file, name, value, unit, dictionary)
    return MeasurementFile(_build_source(events, guesses), series, dictionary)


def _build_source(events: EventFile, columns: dict[str, ColumnGuess]) -> DraftSource:
    """Map an ignored end time to `available_at`: a drug is known from its start, but a result only from its end."""
    source = events.build_source(columns)
    ignored = (events.sample[header] for header in source.ignore)
    candidates = (column for column in ignored if column.rank_name("discharged_at") > MAX_CERTAIN_RANK)
    if end := find_column("ended_at", candidates):
        source.ignore.remove(end.header)
        source.columns["available_at"] = ColumnGuess(end.header)
    return source


def _compute_unit_share(column: Column) -> float:
    """Return the share of cells that are units. Short units count only under a unit header."""
    units = filter(is_unit, column.examples)
    unit_count = sum(len(unit) > _MAX_AMBIGUOUS_UNIT_LENGTH or column.has_name("unit") for unit in units)
    return unit_count / len(column.examples)


def _infer_name_column(columns: Sequence[Column], unit: Column | None) -> Column | None:
    """Return the column that best determines the unit, preferring text to numbers."""

    def score_column(column: Column) -> tuple[float, bool, int]:
        return round(column.compute_determinacy(unit), 1) if unit else 0, column.is_text, len(column.values)

    filled = [column for column in columns if column.fill_rate > SYSTEMATIC_FAULT_SHARE and not column.is_unique]
    return max((column for column in filled if unit or column.is_text), key=score_column, default=None)


def _infer_value_column(columns: Sequence[Column], name: Column) -> Column | None:
    """Return the column with most distinct values among those whose magnitude depends on `name`, unlike an id's."""

    def is_dependent(column: Column) -> bool:
        ranks = column.numbers.rank()
        explained_variance = ranks.groupby(name.cells, observed=True).transform("mean").var()
        return bool(explained_variance > SYSTEMATIC_FAULT_SHARE * ranks.var())

    return max(filter(is_dependent, columns), key=lambda column: len(column.values), default=None)


def _split_long(
    file: str, name: Column, value: Column, unit: Column | None, dictionary: Dictionary | None
) -> list[_MeasurementSeries]:
    """Return one series for each name, with only the rows in its most frequent unit."""
    entries = dictionary.get_entries() if dictionary else {}
    rows = pd.DataFrame({"name": name.cells, "value": value.numbers, "unit": unit.cells if unit else None})
    series = []
    for key, group in rows.dropna(subset="value").groupby("name", observed=True):
        modal_unit = next(iter(group.unit.mode()), None)
        values = group.value if modal_unit is None else group.value[group.unit == modal_unit]
        label, context = entries.get(str(key), (str(key), []))
        series.append(_MeasurementSeries(file, str(key), label, context, values.to_numpy(), modal_unit))
    return series


@dataclass(frozen=True)
class _TaskMeasurement:
    name: str
    feature: MeasuredFeature
    analyte: Analyte | None
    home_distribution: NumberEncoding | None

    def get_conversion(self, unit: str | None) -> Conversion | None:
        return find_conversion(unit, self.feature.unit, self.analyte) if unit and self.feature.unit else Conversion()

    def is_plausible(self, series: _MeasurementSeries, unit: str | None) -> bool | None:
        """Return whether the median of `series` is in the expected range in `unit`, or None if no range is known."""
        if not (convert := self.get_conversion(unit)):
            return False
        bounds = self._get_median_range()
        return bool(bounds[0] <= convert(float(np.median(series.values))) <= bounds[1]) if bounds else None

    def compute_distance(self, series: _MeasurementSeries) -> float:
        """Return the Kolmogorov-Smirnov distance from home's distribution, at home's quantiles.

        Home stores no distribution for a flag. Its distance reaches _MAX_DISTANCE when the median is one normal
        range away from that range's midpoint.
        """
        if not (convert := self.get_conversion(series.stated_unit)):
            return 1
        if not (home := self.home_distribution):
            if not (isinstance(self.feature, FlagFeature) and self.feature.normal and series.stated_unit):
                return 1
            low, high = self.feature.normal
            return _MAX_DISTANCE * abs(convert(float(np.median(series.values))) - (low + high) / 2) / (high - low)
        values = np.sort((series.values * convert.scale + convert.shift).round(6))
        midranks = (np.searchsorted(values, home.knots, "left") + np.searchsorted(values, home.knots, "right")) / 2
        return float(np.abs(midranks / len(values) - home.ranks).max())

    def _get_median_range(self) -> tuple[float, float] | None:
        if self.analyte and (convert := self.get_conversion(self.analyte.unit)) and self.feature.unit:
            return convert(self.analyte.median_range[0]), convert(self.analyte.median_range[1])
        if self.home_distribution:
            return self.home_distribution.knots[0], self.home_distribution.knots[-1]
        return self.feature.range or (self.feature.normal if isinstance(self.feature, FlagFeature) else None)


@dataclass(frozen=True)
class SeriesMatch:
    series: _MeasurementSeries
    unit: str | None = None
    """The unit that site.yaml must state, since the rows do not."""
    caveat: str = ""
    duplicates: Sequence[str] = ()
    """Its names in other files, which are omitted."""


def _match_measurements(
    task: Task, schema: FeatureSchema | None, all_series: Sequence[_MeasurementSeries]
) -> dict[str, list[SeriesMatch]]:
    targets = _list_task_measurements(task, schema)
    matches: dict[str, list[SeriesMatch]] = {}
    unmatched = list(all_series)
    chart_files = {item.file for item in all_series if item.is_wide or match_measurement_name(item.label, "pulse")}
    for target in targets:
        if name_matches := _match_by_name(target, unmatched, chart_files):
            matches[target.name] = name_matches
            matched_names = {match.series.name for match in name_matches}
            unmatched = [series for series in unmatched if series.name not in matched_names]
    # In a file where other series have a unit or a known name, a series with neither is not a measurement.
    labelled_files = {series.file for series in all_series if series.row_unit or is_known_measurement(series.label)}
    candidates = [
        series
        for series in unmatched
        if len(series.values) >= _MIN_VALUE_COUNT
        and not (is_known_measurement(series.label) or is_other_specimen(series.full_text))
        and (series.stated_unit or series.file not in labelled_files)
    ]
    for target in targets:
        if target.name not in matches and (best := _match_by_distribution(target, candidates, all_series, targets)):
            unit = None if best.row_unit else best.stated_unit
            matches[target.name] = [SeriesMatch(best, unit, "only its values are like home's")]
    return matches


def _merge_matches(matches: Sequence[SeriesMatch]) -> DraftMeasurement:
    names = list(dict.fromkeys(match.series.name for match in matches))
    caveats = list(dict.fromkeys(match.caveat for match in matches if match.caveat))
    if len(names) > 1:
        caveats.append("they may not be one test")
    units = {match.unit for match in matches if not match.series.row_unit}
    if len(units) > 1:
        caveats.append("their units differ, so give each a source with `constants: {unit: ...}`")
    labels = list(dict.fromkeys(match.series.label for match in matches if match.series.label != match.series.name))
    unit = units.pop() if len(units) == 1 else None
    return DraftMeasurement(names, unit, labels, caveats, list(matches[0].duplicates))


def _list_task_measurements(task: Task, schema: FeatureSchema | None) -> list[_TaskMeasurement]:
    targets: dict[str, _TaskMeasurement] = {}
    for feature_name, (name, feature) in task.measured_features.items():
        encoding = schema.features.get(feature_name) if schema and feature.is_typical else None
        distribution = encoding if isinstance(encoding, NumberEncoding) and encoding.knots else None
        if name not in targets or (distribution and feature.kind == "last"):
            targets[name] = _TaskMeasurement(name, feature, find_analyte(feature.analyte or name), distribution)
    return list(targets.values())


def _match_by_name(
    target: _TaskMeasurement, candidates: Sequence[_MeasurementSeries], chart_files: set[str]
) -> list[SeriesMatch]:
    """Prefer exact names to partial ones, and laboratory tests to point-of-care. `chart_files` hold vital signs."""
    levels = {series: level for series in candidates if (level := _compare_names(target, series))}
    matches = [match for series, level in levels.items() if (match := _validate_match(target, series, level))]
    if target.analyte and target.analyte.name in _BLOOD_GAS_HOMONYMS:
        charted = [match for match in matches if match.series.file in chart_files]
        matches = charted or [replace(match, caveat="it may be from a blood gas") for match in matches]
    best_level = max((levels[match.series] for match in matches), default=None)
    matches = [match for match in matches if levels[match.series] == best_level]
    matches.sort(key=lambda match: -len(match.series.values))
    matches = [m for m in matches if len(m.series.values) >= _MIN_SECOND_NAME_SHARE * len(matches[0].series.values)]
    laboratory = [match for match in matches if not is_point_of_care(match.series.full_text)]
    laboratory_files = {match.series.file for match in laboratory}
    return _drop_duplicates([m for m in matches if m in laboratory or m.series.file not in laboratory_files])


def _compare_names(target: _TaskMeasurement, series: _MeasurementSeries) -> NameMatch:
    if is_other_specimen(series.full_text) and not is_other_specimen(target.name):
        return NameMatch.NONE
    if {series.name, *series.context} & set(target.feature.loinc):
        return NameMatch.EXACT
    names = (target.name, target.feature.analyte or target.name)
    return max(match_measurement_name(series.label, name) for name in names)


def _drop_duplicates(matches: list[SeriesMatch]) -> list[SeriesMatch]:
    """Drop a chart's copies of laboratory results under its own names. `matches` is in descending frequency."""
    long_series = [match.series for match in matches if not match.series.is_wide]
    primary_names = {series.name for series in long_series if series.file == long_series[0].file}
    duplicates = [series for series in long_series if series.name not in primary_names]
    duplicate_names = [series.name for series in duplicates]
    return [replace(match, duplicates=duplicate_names) for match in matches if match.series not in duplicates]


def _validate_match(target: _TaskMeasurement, series: _MeasurementSeries, level: NameMatch) -> SeriesMatch | None:
    """Return None if the values are implausible for `target`, however well the name matches."""
    unit = series.stated_unit
    label_unit = split_unit(series.label)[1]
    if series.row_unit and label_unit and not target.get_conversion(label_unit):  # the C of protein C is not a unit
        return None
    is_plausible = target.is_plausible(series, unit)
    if is_plausible is False:
        if unit and not is_unit(unit):
            return SeriesMatch(series, None, "its unit is not known here")
        alternatives = target.analyte.common_units if target.analyte and not unit else ()
        inferred_unit = next((other for other in alternatives if target.is_plausible(series, other)), None)
        caveat = "the unit is guessed from the values' size"
        return SeriesMatch(series, inferred_unit, caveat) if inferred_unit else None
    caveat = "" if is_plausible else "only the name fits"
    if level is NameMatch.PARTIAL:
        caveat = "the name fits only in part"
    elif is_point_of_care(series.full_text):
        caveat = "it may be from a blood gas or a bedside device"
    return SeriesMatch(series, None if series.row_unit else unit, caveat)


def _match_by_distribution(
    target: _TaskMeasurement,
    candidates: Sequence[_MeasurementSeries],
    all_series: Sequence[_MeasurementSeries],
    targets: Sequence[_TaskMeasurement],
) -> _MeasurementSeries | None:
    """Return the series with a similar distribution and frequency, unless it is as close to another of `targets`."""
    home = target.home_distribution
    max_counts = {series.file: len(series.values) for series in sorted(all_series, key=lambda item: len(item.values))}
    min_share = _MIN_RELATIVE_COUNT * (1 - home.missing_rate if home else 1)
    competitors = [other for other in targets if other is not target and (other.home_distribution or not home)]
    distances = {
        series: distance
        for series in candidates
        if len(series.values) >= min_share * max_counts[series.file]
        and (distance := target.compute_distance(series))
        <= (_MAX_DISTANCE if series.stated_unit else _MAX_DISTANCE_WITHOUT_UNIT)
        and all(other.compute_distance(series) >= distance + _MIN_DISTANCE_MARGIN for other in competitors)
    }
    if not home and len(distances) > 1:  # a normal range alone cannot break the tie
        return None
    return max(distances, key=lambda series: len(series.values) * (1 - distances[series] / _MAX_DISTANCE), default=None)
