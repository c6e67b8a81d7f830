"""A source under a tentative plan, whose rows the proposal inspects without reporting or excluding any."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from site_adapter.config.layouts import Layout
from site_adapter.config.plan import SourcePlan
from site_adapter.extract.column_mapping import build_source_table
from site_adapter.extract.events import EventRows, find_missing_id_column
from site_adapter.extract.measurements import filter_used_names
from site_adapter.extract.source_table import SourceTable
from site_adapter.extract.stay_index import StayIndex
from site_adapter.extract.times import ParsedTimes, has_offsets, parse_times
from site_adapter.findings import FindingCollector, Problem, Severity
from site_adapter.sources.opening import Sources
from site_adapter.sources.raw import RawFile, RawSource


@dataclass(frozen=True)
class TentativeSource:
    """Its accessors return None if the source lacks a required column, which the reader reports."""

    sources: Sources
    measurement_names: dict[str, str]
    """The result of `map_measurement_names`."""
    raw: RawSource
    layout: Layout
    plan: SourcePlan
    get_stay_index: Callable[[], StayIndex]

    def update_plan(self, **fields: Any) -> Self:
        return replace(self, plan=self.plan.model_copy(update=fields))

    def update_settings(self, **settings: Any) -> Self:
        """Return a copy that behaves as if site.yaml had these settings for the source."""
        return replace(self, raw=replace(self.raw, source=self.raw.source.model_copy(update=settings)))

    def map_column(self, name: str, header: str) -> Self:
        return self.update_settings(columns=self.raw.source.columns | {name: header})

    def select_files(self, files: list[RawFile]) -> Self:
        return replace(self, raw=replace(self.raw, files=files))

    @cached_property
    def table(self) -> SourceTable | None:
        """The rows; of measurements, only those that the task uses."""
        table = build_source_table(self.sources, self.raw, self.plan, self.layout, FindingCollector())
        return filter_used_names(table, self.measurement_names) if table and table.name == "measurements" else table

    def match_events(self) -> EventRows | None:
        if self.table is None or find_missing_id_column(self.table):
            return None
        return EventRows(self.table, self.get_stay_index())

    def parse_times(self, column: str) -> ParsedTimes | None:
        if self.table is None or not self.table.has_column(column):
            return None
        if not has_offsets(self.table, column):
            return parse_times(self.table, column)
        events = self.match_events()
        return events.parse_times(column) if events else None

    def add_finding(
        self, severity: Severity, code: str, column: str, problem: Problem, count: int = 1, file: str | None = None
    ) -> None:
        header = self.plan.columns.get(column, column)
        self.sources.collector.add(
            severity, code, self.raw.table, problem, column=header, count=count, file=file or self.raw.label
        )
