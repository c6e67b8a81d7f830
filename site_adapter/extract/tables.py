"""Reads a site's loaded sources into an `Extract`, the standard tables. It guesses nothing: the plan has decided."""

from dataclasses import dataclass

import polars as pl

from bundle.outcomes import ThresholdOutcome
from bundle.task import Task
from site_adapter.clinical.code_groups import Grouping
from site_adapter.clinical.code_systems import Code
from site_adapter.config.layouts import build_layouts
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site
from site_adapter.extract.availability import select_events
from site_adapter.extract.codes import read_codes
from site_adapter.extract.descriptions import CodeDescriptions
from site_adapter.extract.dictionaries import Lookups, read_lookups
from site_adapter.extract.events import apply_event_rules, match_events
from site_adapter.extract.images import read_images
from site_adapter.extract.measurements import read_measurements
from site_adapter.extract.quantities import QuantitySummary
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.schema import EVENTS_SCHEMA, concat_rows
from site_adapter.extract.stay_index import StayIndex
from site_adapter.extract.stays import Stays, read_stays
from site_adapter.extract.thresholds import find_threshold_events
from site_adapter.findings import FindingCollector
from site_adapter.sources.opening import Sources


@dataclass(frozen=True)
class Extract:
    """The standard tables. `schema.py` documents their columns."""

    site: Site
    plan: Plan
    grouping: Grouping
    collector: FindingCollector
    named_tables: set[str]
    """The tables that were given a source."""
    lookups: Lookups
    stays: Stays
    results: dict[str, pl.DataFrame]
    """For each of the task's measurements."""
    quantity_summaries: list[QuantitySummary]
    similar_names: dict[str, list[str]]
    """For each measurement with no rows, the site's unused names that resemble it."""
    codes: list[Code]
    code_rows: pl.DataFrame
    orphan_codes: pl.DataFrame
    descriptions: CodeDescriptions
    images: pl.DataFrame
    events: dict[str, pl.DataFrame]
    """Under names like `outcomes.NAME` and `events.NAME`."""
    outcomes_with_events: set[str]
    """The outcomes whose events have a usable source, even an empty one."""


def read_extract(
    sources: Sources,
    plan: Plan,
    task: Task,
    grouping: Grouping,
    *,
    outcomes: bool,
    lookups: Lookups | None = None,
    patient: int | None = None,
) -> Extract | None:
    """Read and check every table, and release `sources`. Return None if there are no stays.

    Args:
        sources: The result of `open_sources`, whose collector receives the findings.
        plan: How to read each source.
        task: The task, which determines the tables and columns.
        grouping: How codes are grouped.
        outcomes: Whether to read the columns of `stays` that only evaluation needs.
        lookups: The reference tables of an earlier call, to reuse.
        patient: A patient number. If given, only that patient's measurements and codes are read.
    """
    reader = ExtractReader(sources, plan, build_layouts(task, sources.site, outcomes=outcomes), patient)
    stays, stay_index = read_stays(reader)
    lookups = lookups or read_lookups(reader)
    measurements = read_measurements(reader, stay_index, task, lookups.dictionary)
    codes = read_codes(reader, stay_index, grouping, lookups)
    images = read_images(reader, stay_index)
    event_tables = [*(f"outcomes.{name}" for name in task.outcomes), *(f"events.{name}" for name in task.events)]
    events = {name: _read_events(reader, stay_index, name) for name in event_tables}
    if stays is None:
        return None
    results, code_rows = measurements.results, codes.rows
    for name, outcome in task.outcomes.items():
        if isinstance(outcome, ThresholdOutcome) and len(results.get(outcome.measurement, ())):
            events[f"outcomes.{name}"] = find_threshold_events(outcome, results[outcome.measurement])
    if stay_index.is_empty:  # no stay has a patient, so these tables were read only to be checked
        code_rows, images = code_rows.clear(), images.clear()
    return Extract(
        site=sources.site,
        plan=plan,
        grouping=grouping,
        collector=sources.collector,
        named_tables=sources.named_tables,
        lookups=lookups,
        stays=stays,
        results=results,
        quantity_summaries=stays.readings + measurements.summaries,
        similar_names=measurements.similar_names,
        codes=codes.distinct,
        code_rows=code_rows,
        orphan_codes=codes.orphans,
        descriptions=codes.descriptions,
        images=images,
        events={name: EVENTS_SCHEMA.to_frame() if rows is None else rows for name, rows in events.items()},
        outcomes_with_events={name for name in task.outcomes if events[f"outcomes.{name}"] is not None},
    )


def _read_events(reader: ExtractReader, stay_index: StayIndex, name: str) -> pl.DataFrame | None:
    """Read a table like `outcomes.NAME`. Return None if it has no source, or has rows but no usable one."""
    parts = []
    for table in reader.open_tables(name):
        if events := match_events(table, stay_index):
            apply_event_rules(events, requires_time=True, is_rare=True)
            if table.kept_count or not table.read_count:
                parts.append(select_events(events))
            table.close()
    return concat_rows(parts, EVENTS_SCHEMA) if parts else None
