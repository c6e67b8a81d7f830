"""Detects times that are earlier than a row was really known: dates stored as midnight, and backdated billing codes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from site_adapter.clinical.code_systems import BILLING_SYSTEMS
from site_adapter.config.plan import SourcePlan
from site_adapter.extract.availability import IS_AT_ADMISSION, IS_DURING_STAY, get_subjects
from site_adapter.extract.keyed_tables import START_TIMES
from site_adapter.extract.source_table import FALSE, IS_KEPT, SourceTable, match_values
from site_adapter.extract.times import ParsedTimes
from site_adapter.extract.zones import MICROSECONDS_PER_DAY, MICROSECONDS_PER_MINUTE
from site_adapter.onboarding.tentative_source import TentativeSource
from site_adapter.sources.cells import count_values

_MIN_MIDNIGHT_SHARE = 0.9
_PEAK_RATIO, _PEAK_MARGIN = 3, 10
"""No schedule favours midnight threefold over its busiest other minute, even one that daylight saving splits."""
_OTHER_MINUTES = 24 * 60 - 1
_MICROSECONDS_PER_WEEK = 7 * MICROSECONDS_PER_DAY
_MIN_ADMISSION_SHARE = 0.8
_MIN_PEAK_PATIENTS = 5  # fewer may each have an unusual chart
_MIN_BACKDATED_PATIENTS = 20  # a quiet week's few patients may all have been coded on the day of admission


@dataclass(frozen=True)
class TimingEvidence:
    """The evidence of imprecise times in one subject's rows: a measurement's, a code system's, or a whole source's."""

    subject: str
    row_count: int
    """The number of rows with such a time."""
    is_overall: bool
    """Whether the rows as a whole suggest it, however few they are. Acting on that can only delay a row."""
    is_weekly: bool
    """Whether some week shows it beyond doubt."""

    @property
    def is_detected(self) -> bool:
        return self.is_overall or self.is_weekly


def propose_timing(source: TentativeSource, partial_plan: SourcePlan | None) -> dict[str, Any]:
    """Return the plan's fields for precision and availability. What `partial_plan` has detected is kept."""
    exact_times: dict[str, list[str]] = {}
    dated_times: dict[str, list[str]] = {}
    for column, evidence in _detect_midnights(source, None).items():
        detected = {item.subject: item.row_count for item in evidence if item.is_detected}
        dated_times[column] = sorted({*detected, *(partial_plan.dated_times.get(column, ()) if partial_plan else ())})
        exact_times[column] = [item.subject for item in evidence if item.subject not in dated_times[column]]
        if count := sum(detected.values()):
            problem = t"{count:,} times are stamped at midnight, so they count from the end of their day."
            source.add_finding("warning", "time-at-midnight", column, problem, count)
    evidence = _detect_backdating(source, None)
    discharge_systems = {item.subject for item in evidence if item.is_detected}
    discharge_systems.update(partial_plan.discharge_systems if partial_plan else ())
    for item in evidence:
        if item.row_count:
            problem = t"{item.row_count:,} {item.subject} codes are stamped at admission, so they count from discharge."
            source.add_finding("warning", "codes-at-admission", "time", problem, item.row_count)
    return {
        "exact_times": exact_times,
        "dated_times": dated_times,
        "timed_systems": [item.subject for item in evidence if item.subject not in discharge_systems],
        "discharge_systems": sorted(discharge_systems),
    }


def check_timing(source: TentativeSource, until: datetime | None) -> None:
    """Report times that the frozen plan trusts and that have become imprecise, since rows would be used too early."""
    for column, evidence in _detect_midnights(source, until).items():
        for item in evidence:
            if item.is_weekly and item.subject in source.plan.exact_times.get(column, ()):
                problem = t"Times of '{item.subject}'" if item.subject else t"Times"
                problem += t" have become dates, stamped at midnight. The fit saw real times."
                source.add_finding("error", "plan-contradicted", column, problem, item.row_count)
    for item in _detect_backdating(source, until) if source.plan.timed_systems else ():
        if item.is_weekly and item.subject in source.plan.timed_systems:
            problem = t"{item.subject} codes are now dated with the day of admission. The fit saw real times."
            source.add_finding("error", "plan-contradicted", "time", problem, item.row_count)


def _is_until(time: pl.Expr, until: datetime | None) -> pl.Expr:
    return time <= until if until else time.is_not_null()


def _detect_midnights(source: TentativeSource, until: datetime | None) -> dict[str, list[TimingEvidence]]:
    """Return the evidence for each time column, sorted by subject."""
    if source.raw.source.precision is not None or source.table is None:
        return {}
    columns = {name: source.parse_times(name) for name in source.layout.times if name not in START_TIMES}
    return {name: _inspect_midnights(source.table, times, until) for name, times in columns.items() if times}


def _inspect_midnights(table: SourceTable, times: ParsedTimes, until: datetime | None) -> list[TimingEvidence]:
    owner = table.columns.get("patient_id" if table.has_column("patient_id") else "stay_id", pl.lit(None))
    columns = table.select(
        subject=get_subjects(table),
        clock=times.clock,
        is_midnight=times.is_midnight,
        is_date=times.is_date,
        owner=owner,
    )
    # The streaming engine aggregates without a copy of the rows.
    rows = columns.lazy().filter(IS_KEPT, ~pl.col("is_date"), _is_until(pl.col("clock"), until)).drop_nulls("subject")
    totals = rows.group_by("subject").len().collect(engine="streaming")
    midnights = rows.filter("is_midnight").collect(engine="streaming")
    midnight_counts = count_values(midnights["subject"])
    overall, weekly = set(), set()
    if midnights.height >= _PEAK_MARGIN:
        overall = set(_find_peaks(rows, midnights, [])["subject"])
        week = (pl.col("clock").cast(pl.Int64) // _MICROSECONDS_PER_WEEK).alias("week")
        peaks = _find_peaks(rows, midnights, [week])
        weekly = set(peaks.filter(pl.col("owner_count") >= _MIN_PEAK_PATIENTS)["subject"])
    evidence = []
    for subject, row_count in sorted(totals.iter_rows()):
        count = midnight_counts.get(subject, 0)
        is_overall = subject in overall or count >= _MIN_MIDNIGHT_SHARE * row_count
        evidence.append(TimingEvidence(subject, count, is_overall, subject in weekly))
    return evidence


def _find_peaks(rows: pl.LazyFrame, midnights: pl.DataFrame, keys: list[pl.Expr]) -> pl.DataFrame:
    """Return the groups of `subject` and `keys` in which midnight is far busier than any other minute."""

    def is_peak(other_count: pl.Expr) -> pl.Expr:
        return pl.col("count") >= _PEAK_RATIO * other_count + _PEAK_MARGIN

    names = ["subject", *(key.meta.output_name() for key in keys)]
    owner_count = pl.col("owner").drop_nulls().n_unique()
    groups = midnights.group_by("subject", *keys).agg(count=pl.len(), owner_count=owner_count)
    groups = groups.filter(is_peak(pl.lit(0)))
    if groups.height:
        # The busiest minute is expensive to find, and has at least the mean count, which alone clears most groups.
        totals = rows.group_by("subject", *keys).len().collect(engine="streaming")
        groups = groups.join(totals, on=names).filter(is_peak((pl.col("len") - pl.col("count")) / _OTHER_MINUTES))
    if groups.is_empty():
        return groups
    minute = pl.col("clock").cast(pl.Int64) % MICROSECONDS_PER_DAY // MICROSECONDS_PER_MINUTE
    others = rows.filter(~pl.col("is_midnight")).select("subject", *keys, minute=minute)
    minute_counts = others.join(groups.lazy(), on=names, how="semi").group_by(*names, "minute").len()
    busiest = minute_counts.group_by(names).agg(busiest_count=pl.col("len").max()).collect(engine="streaming")
    return groups.join(busiest, on=names, how="left").filter(is_peak(pl.col("busiest_count").fill_null(0)))


def _detect_backdating(source: TentativeSource, until: datetime | None) -> list[TimingEvidence]:
    """Return the evidence for each billing system. Some codes on the day of admission are real, so most must be."""
    table = source.table
    if not (table and table.name == "codes" and table.has_column("time")) or source.raw.source.available:
        return []
    systems = get_subjects(table)
    is_billing = match_values(systems, BILLING_SYSTEMS)
    if is_billing is FALSE or not (events := source.match_events()):
        return []
    rows = events.select_with_stays(
        is_billing & _is_until(events.time.instant, until),
        system=pl.lit(systems),
        lacks_available_at=events.available_at.instant.is_null(),
    )
    is_early = pl.col("admitted_at").is_between("time", "latest")
    inspected = rows.select(
        "system", "patient", "admitted_at", is_early=is_early, is_at_admission=IS_AT_ADMISSION
    ).filter(rows.select(IS_DURING_STAY & pl.col("lacks_available_at")).to_series())
    rows_by_system = inspected.partition_by("system", as_dict=True)
    return [
        _inspect_system(system, rows_by_system.get((system,), inspected.clear()))
        for system in sorted(count_values(rows["system"]))
    ]


def _inspect_system(system: str, rows: pl.DataFrame) -> TimingEvidence:
    early_count = int(rows["is_early"].sum())
    is_overall = early_count > 0 and early_count / rows.height >= _MIN_ADMISSION_SHARE
    is_dated = rows["is_early"] & ~rows["is_at_admission"]  # with the day of admission, and no time
    is_weekly = False
    if is_dated.sum() >= _MIN_BACKDATED_PATIENTS:
        has_many_patients = pl.col("patient").filter("is_dated").n_unique() >= _MIN_BACKDATED_PATIENTS
        is_mostly_early = pl.col("is_early").sum() >= _MIN_ADMISSION_SHARE * pl.len()
        weeks = rows.with_columns(is_dated=is_dated).group_by(pl.col("admitted_at").dt.truncate("1w"))
        is_weekly = weeks.agg(is_backdated=has_many_patients & is_mostly_early)["is_backdated"].any()
    row_count = early_count if is_overall or is_weekly else int(rows["is_at_admission"].sum())
    return TimingEvidence(system, row_count, is_overall, is_weekly)
