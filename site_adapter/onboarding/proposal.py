"""Proposes the reading plan from the data. It is the only step that may guess, and it reports what it cannot decide.

Under a frozen plan it gathers the same evidence, but only to report what contradicts that plan.
"""

from collections.abc import Callable
from datetime import datetime
from functools import cache

import polars as pl

from bundle.task import Task
from site_adapter.clinical.code_systems import FAMILIES
from site_adapter.config.layouts import build_layouts
from site_adapter.config.plan import Plan, SourcePlan
from site_adapter.extract.availability import get_subjects
from site_adapter.extract.dictionaries import Dictionary, Lookups, read_dictionary_entries
from site_adapter.extract.measurements import map_measurement_names
from site_adapter.extract.source_table import IS_KEPT, match_values
from site_adapter.extract.stay_index import PATIENT_NUMBER, StayIndex
from site_adapter.extract.times import parse_times
from site_adapter.onboarding.formats import check_date_order, propose_formats
from site_adapter.onboarding.tentative_source import TentativeSource
from site_adapter.onboarding.timing import check_timing, propose_timing
from site_adapter.onboarding.unmapped_columns import classify_columns
from site_adapter.sources.cells import count_values
from site_adapter.sources.opening import Sources
from site_adapter.sources.raw import RawSource

_MIN_DIAGNOSED_SHARE = 0.2
"""The share of patients with an ICD diagnosis above which a site codes in ICD, and does not just have a few strays."""


def propose_plan(
    sources: Sources,
    task: Task,
    frozen: Plan | None = None,
    until: datetime | None = None,
    lookups: Lookups | None = None,
) -> Plan:
    """Return the plan to read by. A `frozen` plan is checked only against the rows up to `until`."""
    layouts = build_layouts(task, sources.site)

    def plan_source(raw: RawSource, names: dict[str, str], get_stay_index: Callable[[], StayIndex]) -> TentativeSource:
        blank_plan = SourcePlan(table=raw.table, name=raw.name, label=raw.label, dialect=raw.dialect)
        source = TentativeSource(sources, names, raw, layouts[raw.table], blank_plan, get_stay_index)
        return _apply_frozen_plan(source, frozen, until) if frozen else _propose_source_plan(source, None)

    dictionaries = [plan_source(raw, {}, StayIndex) for raw in sources.get_sources("dictionaries")]
    names = map_measurement_names(task, sources.site, lookups.dictionary if lookups else _read_dictionary(dictionaries))
    stays = [plan_source(raw, names, StayIndex) for raw in sources.get_sources("stays")]
    get_stay_index = cache(lambda: _build_stay_index(stays))
    others = [
        plan_source(raw, names, get_stay_index)
        for raw in sources.raw_sources
        if raw.table not in ("stays", "dictionaries")
    ]
    for source in (*stays, *others):
        check_date_order(source)
    plans = [source.plan for source in (*stays, *dictionaries, *others)]
    if frozen and not frozen.partial:
        unplanned = [plan for plan in plans if not frozen.get_source_plan(plan.table, plan.name)]
        return frozen.model_copy(update={"sources": [*frozen.sources, *unplanned]})
    has_icd = _has_icd_diagnoses(task, [source for source in others if source.raw.table == "codes"])
    return Plan(sources=plans, warehouse=sources.warehouse_dialect, codes_diagnoses_in_icd=has_icd)


def _apply_frozen_plan(source: TentativeSource, frozen: Plan, until: datetime | None) -> TentativeSource:
    raw = source.raw
    if frozen.partial:  # it names each source by its index among those of its table
        index = source.sources.get_sources(raw.table).index(raw)
        return _propose_source_plan(source, frozen.get_source_plan(raw.table, str(index)) or source.plan)
    if plan := frozen.get_source_plan(raw.table, raw.name):
        source = source.update_plan(**dict(plan))
        classify_columns(source, is_frozen=True)
        check_timing(source, until)
        return source
    problem = "The fit did not see this source, so how to read it is guessed from this extract."
    source.sources.collector.add("warning", "source-unplanned", raw.table, problem, file=raw.label)
    return _propose_source_plan(source, None)


def _propose_source_plan(source: TentativeSource, partial_plan: SourcePlan | None) -> TentativeSource:
    """Decide formats, then columns, then timing. Each step reads the source by the decisions before it."""
    formats = propose_formats(source)
    if partial_plan and partial_plan.date_order and not formats.get("date_order"):
        formats["date_order"] = partial_plan.date_order
    source = source.update_plan(**formats)
    source = source.update_plan(
        **classify_columns(source, is_frozen=False, adopts_result_time=partial_plan is not None)
    )
    subjects = []
    if source.table and source.raw.table in ("measurements", "codes"):
        subjects = sorted(count_values(get_subjects(source.table).filter(source.table.rows["is_kept"])))
    return source.update_plan(**propose_timing(source, partial_plan), subjects=subjects)


def _read_dictionary(sources: list[TentativeSource]) -> Dictionary:
    tables = [source.table for source in reversed(sources) if source.table]
    return Dictionary({key: text for table in tables for key, text in read_dictionary_entries(table).items()})


def _build_stay_index(sources: list[TentativeSource]) -> StayIndex:
    """Index the stays as they are written, before any is merged or excluded."""
    parts = [
        table.select(
            stay_id=table.get_text("stay_id").cast(pl.String),
            patient_id=table.get_text("patient_id").cast(pl.String),
            admitted_at=parse_times(table, "admitted_at").instant,
            discharged_at=parse_times(table, "discharged_at").get_latest(),
        )
        for source in sources
        if (table := source.table)
    ]
    return StayIndex(pl.concat(parts).filter(IS_KEPT).with_columns(patient=PATIENT_NUMBER)) if parts else StayIndex()


def _has_icd_diagnoses(task: Task, sources: list[TentativeSource]) -> bool:
    if not (sources and (task.code_starts or "lace" in task.comparators)):
        return False
    diagnosed = pl.Series(dtype=pl.UInt32)
    for source in sources:
        if events := source.match_events():
            is_diagnosis = events.table.evaluate(match_values(get_subjects(events.table), FAMILIES["diagnoses"]))
            diagnosed.append(events.patients.filter(is_diagnosis))
    patient_count = sources[0].get_stay_index().patient_ids.height
    return diagnosed.drop_nulls().n_unique() > _MIN_DIAGNOSED_SHARE * patient_count
