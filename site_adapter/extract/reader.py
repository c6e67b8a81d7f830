"""Gives each table's reader its sources as `SourceTable`s, mapped by the plan."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from site_adapter.config.layouts import Layout
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site
from site_adapter.extract.column_mapping import build_source_table
from site_adapter.extract.source_table import SourceTable
from site_adapter.extract.stay_index import StayIndex
from site_adapter.findings import FindingCollector
from site_adapter.sources.opening import Sources


@dataclass(frozen=True)
class ExtractReader:
    sources: Sources
    plan: Plan
    layouts: dict[str, Layout]
    patient: int | None = None

    @property
    def site(self) -> Site:
        return self.sources.site

    @property
    def collector(self) -> FindingCollector:
        return self.sources.collector

    def open_tables(self, name: str, stay_index: StayIndex | None = None) -> Iterator[SourceTable]:
        """Yield each usable source of a table. With `stay_index`, only the rows of `patient`, if that is set."""
        for raw in self.sources.get_sources(name):
            plan = self.plan.get_source_plan(name, raw.name)
            if plan and (table := build_source_table(self.sources, raw, plan, self.layouts[name], self.collector)):
                raw.release()  # the table holds the columns that it needs
                if stay_index and self.patient is not None:
                    by_stay = stay_index.stays["patient"][stay_index.find_stays(table.get_text("stay_id"))]
                    by_id = stay_index.find_patients(table.get_text("patient_id"))
                    table = table.filter_rows(pl.lit((by_stay == self.patient) | (by_id == self.patient)), self.patient)
                yield table
