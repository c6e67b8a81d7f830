"""Compiles a site's mapping and frozen plan into the sources and plan that read a request in the standard layout.

Settings about the format of files are dropped: columns, wide tables, offsets, a source's time zone, decimal marks and
date orders. Settings about meaning are kept: names, units, values, code groups, missing markers, births and
availability. Some are stated per source, so a row is read under the settings of the source in which the fit saw its
subject: its measurement, or its code system. If several sources had it, the latest availability applies.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from bundle.errors import DataError, UsageError, suggest_choice
from bundle.task import Task
from site_adapter.clinical.code_systems import FAMILIES, get_system_family
from site_adapter.config.layouts import build_layouts
from site_adapter.config.plan import ALL_ROWS, Plan, SourcePlan
from site_adapter.config.site import Site, Source, Tables
from site_adapter.extract.dictionaries import Lookups, read_site_lookups
from site_adapter.extract.measurements import map_measurement_names
from site_adapter.findings import FindingCollector
from site_adapter.sources.opening import Frame
from site_adapter.text.parsing import normalize_header, normalize_text

PatientTables = Mapping[str, Frame]
"""One patient's rows by table, each as a DataFrame or a list of dicts."""

_LOOKUP_TABLES = ("dictionaries", "code_groups.")
_RECORD_TABLES = {"stays": ("stays", "patients"), "features": ("features",)}
"""The tables with one row for each stay, and the tables that may hold their columns."""
_SUBJECT_COLUMNS = {"measurements": "name", "codes": "system"}
_SEMANTIC_COLUMNS = ("time", "available_at", "unit")
"""Omitting one of these changes the meaning of a row."""
_MIN_TYPO_SIMILARITY = 0.9  # of two names that differ in one letter; methemoglobin and hemoglobin are less similar
_MIN_TYPO_NAME_LENGTH = 6
_CACHE_SIZE = 10_000


@dataclass(frozen=True)
class RequestSources:
    """A request's tables, with the mapping and plan under which the pipeline reads them."""

    site: Site
    plan: Plan
    lookups: Lookups
    frames: dict[str, list[Frame]]
    has_unexpected_columns: bool
    """Whether an event table has an unknown column, or lacks one that the fit saw."""
    missing_tables: list[str]
    """The tables that the fit read, that can change a risk or a status, and that the request omits."""
    misspelt_names: dict[str, tuple[str, list[int]]]
    """For each unknown name that is one letter away from a measurement's: that measurement, and the row numbers."""


class _FittedSource(NamedTuple):
    source: Source
    plan: SourcePlan

    def has_column(self, column: str) -> bool:
        is_in_every_file = column in self.plan.columns and column not in self.plan.in_some_files
        return is_in_every_file or column in self.source.constants

    def is_midnight_exact(self, column: str, subjects: set[str]) -> bool:
        if self.source.precision:
            return self.source.precision == "exact"
        is_exact = not subjects.isdisjoint(self.plan.exact_times.get(column, ()))
        return is_exact and subjects.isdisjoint(self.plan.dated_times.get(column, ()))


class _SourceSettings(NamedTuple):
    """The fields of a `Source` that affect meaning. Rows that differ in them are read as separate sources."""

    available: str | None
    hierarchy: str | None
    split: str | None
    missing: tuple[str, ...]


class _SubjectRules(NamedTuple):
    settings: _SourceSettings
    exact_columns: list[str]
    is_timed_system: bool
    required_columns: list[str]


class StandardLayout:
    """Created once for each fit. `build_sources` then converts each request into pipeline sources."""

    def __init__(self, task: Task, site: Site, plan: Plan) -> None:
        self._task = task
        self._site = site
        self._plan = plan
        layouts = build_layouts(task, site, outcomes=False)
        self._layouts = {table: layout for table, layout in layouts.items() if not table.startswith(_LOOKUP_TABLES)}
        self._fitted = {
            table: [
                _FittedSource(_get_source(site, source), source) for source in plan.sources if source.table == table
            ]
            for table in self._layouts
        }
        self._default_cells = {table: self._compile_default_cells(table) for table in _RECORD_TABLES}
        self._get_rules = lru_cache(_CACHE_SIZE)(self._compile_rules)
        self._get_similar_measurement = lru_cache(_CACHE_SIZE)(self._find_similar_measurement)

    def build_sources(self, tables: PatientTables) -> RequestSources:
        """Return the sources of one request. Raises DataError if `tables` is not a dict of known tables."""
        complete_tables = self._apply_site_settings(self._validate_tables(tables))
        frames: dict[str, list[Frame]] = {}
        sources: dict[str, list[Source]] = {}
        plans = []
        has_unexpected_columns = False
        for table, rows in complete_tables.items():
            for number, (part, rules) in enumerate(self._split_by_settings(table, rows), 1):
                source, plan = self._build_source(table, str(number), rules)
                frames.setdefault(table, []).append(part)
                sources.setdefault(table, []).append(source)
                plans.append(plan)
                has_unexpected_columns |= self._has_unexpected_columns(rows, source, plan)
        return RequestSources(
            site=_replace_sources(self._site, sources),
            plan=self._plan.model_copy(update={"sources": plans}),
            lookups=self._lookups,
            frames=frames,
            has_unexpected_columns=has_unexpected_columns,
            missing_tables=[
                table for table in self._layouts if table not in tables and self._is_required(table, tables)
            ],
            misspelt_names=self._find_misspelt_names(complete_tables.get("measurements", ())),
        )

    @cached_property
    def _lookups(self) -> Lookups:
        collector = FindingCollector(self._site.accepted)
        lookups = read_site_lookups(self._task, self._site, self._plan, collector)
        if collector.has_errors():
            message = collector.get_findings()[0].message
            raise UsageError(f"The site's dictionaries or code groups cannot be read. {message}")
        return lookups

    @cached_property
    def _measurements(self) -> dict[str, str]:
        """The task's measurement for each normalized name."""
        return map_measurement_names(self._task, self._site, self._lookups.dictionary)

    def _validate_tables(self, tables: PatientTables) -> dict[str, Frame]:
        """Return the tables that have rows, and that the task reads."""
        if not isinstance(tables, Mapping):
            raise DataError("Give a dict of tables, like {'stays': [...], 'measurements': [...]}.")
        known = list(dict.fromkeys([*Tables.model_fields, *self._layouts]))
        for table, rows in tables.items():
            if table not in known:
                raise DataError(f"There is no such table as '{str(table)[:60]}'. {suggest_choice(str(table), known)}")
            is_dict_list = isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)
            if not (is_dict_list or isinstance(rows, pd.DataFrame)):
                raise DataError(f"The table '{table}' must be a DataFrame, or a list with a dict for each row.")
        if not len(tables.get("stays", ())):
            raise DataError("There is no row of `stays`. Give the patient's stays, earlier ones too.")
        return {table: rows for table, rows in tables.items() if len(rows) and table in self._layouts}

    def _apply_site_settings(self, tables: dict[str, Frame]) -> dict[str, Frame]:
        """Do to the cells what the site's sources do before they are read: fill constants, and truncate births."""
        for table, origins in _RECORD_TABLES.items():
            if table in tables:
                # An omitted column that the site has is empty. Otherwise it would count as one that the site lacks.
                present = {name for origin in origins for name in _get_headers(tables.get(origin, ()))}
                for name, cell in self._default_cells[table].items():
                    if normalize_header(name) not in present:
                        tables[table] = _set_cells(tables[table], name, [cell] * len(tables[table]))
        for table in self._tables_with_birth_years & tables.keys():
            if header := _get_headers(tables[table]).get(normalize_header("born_at")):
                years = map(_truncate_to_year, _get_cells(tables[table], "born_at"))
                tables[table] = _set_cells(tables[table], header, list(years))
        return tables

    @cached_property
    def _tables_with_birth_years(self) -> set[str]:
        """With `births: year`, both tables that can hold `born_at`, unless the fit read births from a file."""
        if not (self._site.source and self._site.source.births == "year"):
            return set()
        fitted = [source for table in _RECORD_TABLES["stays"] for source in self._fitted[table]]
        from_file = any(source.plan.name.isdigit() and "born_at" in source.plan.columns for source in fitted)
        return set() if from_file else set(_RECORD_TABLES["stays"])

    def _compile_default_cells(self, table: str) -> dict[str, str | None]:
        """Return the value of each column that a request may omit: the site's constant, or else null."""
        required = {column for column, feature in self._task.column_features.values() if feature.required}
        layout = self._layouts[table]
        fitted = [source for origin in _RECORD_TABLES[table] for source in self._fitted[origin]]
        defaults = {}
        for name in (*layout.numbers, *layout.texts):
            constants = {
                source.constants.get(name)
                for source, plan in fitted
                if name in plan.columns or name in source.constants
            }
            constant = next(iter(constants)) if len(constants) == 1 else None
            if constants and (constant or not (name in required or name in self._task.cohort)):
                defaults[name] = constant
        return defaults

    def _is_required(self, table: str, tables: PatientTables) -> bool:
        """Return whether the fit read `table`. The columns of `patients` may be given in `stays` instead."""
        if table != "patients":
            return bool(self._fitted[table])
        used = {column for column, _ in self._task.column_features.values()} | {*self._site.edges.sources}
        columns = {normalize_header(name) for _, plan in self._fitted[table] for name in plan.columns if name in used}
        return not columns <= _get_headers(tables["stays"]).keys()

    def _split_by_settings(self, table: str, rows: Frame) -> Iterator[tuple[Frame, dict[str, _SubjectRules]]]:
        """Yield the rows that share their settings, with their rules by subject."""
        subjects = _get_texts(rows, _SUBJECT_COLUMNS[table]) if table in _SUBJECT_COLUMNS else [ALL_ROWS] * len(rows)
        if table == "codes":
            systems = {subject: self._site.resolve_system(subject) for subject in set(subjects)}
            subjects = [systems[subject] for subject in subjects]
        parts: dict[_SourceSettings, dict[str, _SubjectRules]] = {}
        for subject in dict.fromkeys(subjects):
            if table == "codes" and self._is_excluded_system(subject):
                continue
            rules = self._get_rules(table, subject)
            parts.setdefault(rules.settings, {})[subject] = rules
        for subject_rules in parts.values():
            yield _blank_rows(rows, [subject not in subject_rules for subject in subjects]), subject_rules

    def _is_excluded_system(self, system: str) -> bool:
        """Return whether `source.codes` omits the feed of a code system that the fit never read.

        A served row does not name its feed, so a system that is neither diagnoses nor procedures counts as drugs.
        """
        if not self._site.source or any(system in plan.subjects for _, plan in self._fitted["codes"]):
            return False
        family = get_system_family(system)
        return (family if family in FAMILIES else "drugs") not in self._site.source.codes

    def _compile_rules(self, table: str, subject: str) -> _SubjectRules:
        fitted = self._fitted[table]
        names = {subject}
        fitted_names = {name for _, plan in fitted for name in plan.subjects}
        # A request may use the task's name for a measurement that the site's files name differently.
        if (
            table == "measurements"
            and subject not in fitted_names
            and (measurement := self._measurements.get(normalize_text(subject)))
        ):
            names = {name for name in fitted_names if self._measurements.get(normalize_text(name)) == measurement}
        origins = [source for source in fitted if not names.isdisjoint(source.plan.subjects)] or fitted
        timed = [source for source in origins if "time" in source.plan.columns] or origins
        availabilities = {source.available for source, _ in timed}
        settings = _SourceSettings(
            available="discharge" if "discharge" in availabilities else "time" if availabilities == {"time"} else None,
            hierarchy=next(filter(None, (source.hierarchy for source, _ in origins)), None),
            split=next(filter(None, (source.split for source, _ in origins)), None),
            missing=tuple(sorted({marker for source, _ in origins for marker in source.missing})),
        )
        # A request may have a time of death in `stays` that the fit read from `patients`, or the reverse.
        siblings = self._fitted.get({"stays": "patients", "patients": "stays"}.get(table, ""), [])
        exact_columns = []
        for column in self._layouts[table].times:
            providers = [source for source in origins if column in source.plan.columns]
            providers = providers or [source for source in siblings if column in source.plan.columns]
            if providers and all(source.is_midnight_exact(column, names) for source in providers):
                exact_columns.append(column)
        is_timed = all(source.available == "time" or subject in plan.timed_systems for source, plan in timed)
        required = [
            name for name in _SEMANTIC_COLUMNS if origins and all(source.has_column(name) for source in origins)
        ]
        return _SubjectRules(settings, exact_columns, bool(timed) and is_timed, required)

    def _build_source(self, table: str, name: str, rules: Mapping[str, _SubjectRules]) -> tuple[Source, SourcePlan]:
        fitted = self._fitted[table]
        settings = next(iter(rules.values())).settings
        ignored = [header for source, _ in fitted for header in source.ignore]
        source = Source.model_validate(settings._asdict() | {"missing": list(settings.missing), "ignore": ignored})
        exact_times: dict[str, list[str]] = {}
        for subject, subject_rules in rules.items():
            for column in subject_rules.exact_columns:
                exact_times.setdefault(column, []).append(subject)
        return source, SourcePlan(
            table=table,
            name=name,
            columns={column: column for subject_rules in rules.values() for column in subject_rules.required_columns},
            unused={header: reason for _, plan in fitted for header, reason in plan.unused.items()},
            decimal="point",
            exact_times=exact_times,
            timed_systems=[subject for subject, subject_rules in rules.items() if subject_rules.is_timed_system],
        )

    def _has_unexpected_columns(self, rows: Frame, source: Source, plan: SourcePlan) -> bool:
        layout = self._layouts[plan.table]
        required = set(map(normalize_header, plan.columns))
        known = set(map(normalize_header, (*layout.columns, *source.ignore)))
        return layout.is_event_table and not required <= _get_headers(rows).keys() <= known

    def _find_misspelt_names(self, rows: Frame) -> dict[str, tuple[str, list[int]]]:
        """Find near misses only: the plan does not list unused tests, so any other name is taken for one of those."""
        misspelt: dict[str, tuple[str, list[int]]] = {}
        for number, name in enumerate(_get_texts(rows, "name"), 1):
            if measurement := self._get_similar_measurement(name):
                misspelt.setdefault(name, (measurement, []))[1].append(number)
        return misspelt

    def _find_similar_measurement(self, name: str) -> str | None:
        if normalize_text(name) in self._measurements or not normalize_header(name).isalpha():
            return None
        measurements = {normalize_header(known): measurement for known, measurement in self._measurements.items()}
        # Short or numbered names differ from those of other tests by one character, as po2 does from pco2.
        candidates = [known for known in measurements if known.isalpha() and len(known) >= _MIN_TYPO_NAME_LENGTH]
        matches = get_close_matches(normalize_header(name), candidates, n=1, cutoff=_MIN_TYPO_SIMILARITY)
        return measurements[matches[0]] if matches else None


def _get_source(site: Site, plan: SourcePlan) -> Source:
    if plan.name.isdigit():
        return site.get_sources(plan.table)[int(plan.name) - 1]
    if site.source and not plan.name.startswith("DataFrame"):
        from site_adapter.sources.staging import Feed, build_feed_source

        return build_feed_source(site.source, cast(Feed, plan.name))
    return Source()


def _replace_sources(site: Site, sources: Mapping[str, list[Source]]) -> Site:
    """Return `site` with `sources` alone. Its dictionaries and code groups are read once, for all requests."""
    tables = Tables().model_copy(update={name: sources[name] for name in Tables.model_fields if name in sources})
    update: dict[str, Any] = {"source": None, "tables": tables, "dictionaries": [], "code_groups": {}}
    for kind in ("outcomes", "events"):
        update[kind] = {table.partition(".")[2]: sources[table] for table in sources if table.startswith(f"{kind}.")}
    return site.model_copy(update=update)


def _truncate_to_year(cell: object) -> object:
    """Return 1 January of a birth's year. A cell that is not an ISO date is left for the reader to judge.

    >>> _truncate_to_year("1961-12-30T08:00"), _truncate_to_year(None)
    ('1961-01-01', None)
    """
    year = str(cell).strip()[:4]
    return f"{year}-01-01" if len(year) == 4 and year.isdigit() else cell


def _get_headers(rows: Frame) -> dict[str, Hashable]:
    """Return each header by its normalized name, by which columns are matched."""
    headers = rows.columns.tolist() if isinstance(rows, pd.DataFrame) else {name for row in rows for name in row}
    return {normalize_header(str(header)): header for header in headers}


def _get_cells(rows: Frame, column: str) -> list[object]:
    header = _get_headers(rows).get(normalize_header(column))
    if header is None:
        return [None] * len(rows)
    if isinstance(rows, pd.DataFrame):
        return list(rows.iloc[:, rows.columns.tolist().index(header)].tolist())
    return [row.get(str(header)) for row in rows]


def _get_texts(rows: Frame, column: str) -> list[str]:
    """Return a column's cells as the reader will spell them."""
    return [str(cell).strip().removesuffix(".0") for cell in _get_cells(rows, column)]


def _set_cells(rows: Frame, header: Hashable, cells: Sequence[object]) -> Frame:
    if isinstance(rows, pd.DataFrame):
        return rows.assign(**{str(header): pd.Series(cells, rows.index, object)})
    return [{**row, str(header): cell} for row, cell in zip(rows, cells, strict=True)]


def _blank_rows(rows: Frame, is_blanked: Sequence[bool]) -> Frame:
    """Empty some rows instead of removing them. The reader skips those, so findings keep the request's row numbers."""
    if not any(is_blanked):
        return rows
    if isinstance(rows, pd.DataFrame):
        return rows.astype(object).mask(np.broadcast_to(np.array(is_blanked)[:, None], rows.shape), None)
    return [dict.fromkeys(row) if blank else row for row, blank in zip(rows, is_blanked, strict=True)]
