"""What all event tables share: matching rows to patients and stays, and the rules on their ids and times."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from site_adapter.extract.identities import build_mangled_id_rule, get_ids
from site_adapter.extract.source_table import (
    FALSE,
    ROW_INDEX,
    SYSTEMATIC_FAULT_SHARE,
    Rule,
    SourceTable,
    match_categories,
    match_nulls,
)
from site_adapter.extract.stay_index import StayIndex
from site_adapter.extract.times import ParsedTimes, parse_times, report_ambiguous_times
from site_adapter.sources.cells import get_categories
from site_adapter.sources.relations import MAX_UNUSABLE_SHARE

NULL_INDEX = pl.lit(None, pl.UInt32)
STAY_MARGIN = timedelta(days=2)
"""How far outside its stay a row's time may lie."""
_MAX_FOOTER_SHARE = 0.2  # a small file's totals and notes can be a fifth of it
_MAX_UNTIMED_CODE_SHARE = 0.95  # untimed codes of stays outside a short extract are many, and harmless


class EventRows:
    """A table's rows with their patient, stay and times. `patient` and `stay` are null where there is no match."""

    def __init__(self, table: SourceTable, stay_index: StayIndex) -> None:
        self.table = table
        self.stay_index = stay_index
        self.stays = stay_index.find_stays(table.get_text("stay_id")) if table.has_column("stay_id") else None
        self.stay = NULL_INDEX if self.stays is None else pl.lit(self.stays)
        self.patients = self._find_patients()
        self.patient = pl.lit(self.patients)
        self.time = self.parse_times("time")
        self.available_at = self.parse_times("available_at")

    def _find_patients(self) -> pl.Series:
        if self.stays is None:
            return self.stay_index.find_patients(self.table.get_text("patient_id"))
        if not self.table.has_column("patient_id"):
            return self.stay_index.stays["patient"][self.stays]
        patients = self.stay_index.find_patients(self.table.get_text("patient_id"))
        if (ids := get_ids(self.table, "patient_id")).has_nulls():
            return self.stay_index.stays["patient"][self.stays].zip_with(ids.is_null(), patients)
        return patients

    def get_stay_column(self, name: str) -> pl.Expr:
        """Return a column of the stay that each row names."""
        column = self.stay_index.stays[name]
        return pl.lit(None, column.dtype) if self.stays is None else pl.lit(column).gather(self.stay)

    def parse_times(self, column: str) -> ParsedTimes:
        return parse_times(self.table, column, self.get_stay_column("admitted_at"))

    def select_with_stays(self, condition: pl.Expr, **expressions: pl.Expr) -> pl.DataFrame:
        """Return the matching rows, each with the stay that it names or, if it names none, that it falls in.

        The columns are `index`, `patient`, `time`, `latest` (the end of the day, for a midnight), `stay`,
        `admitted_at`, `discharged_at`, and `expressions`. The rows are in no defined order.
        """
        times = {"time": self.time.instant, "latest": self.time.get_latest()}
        rows = self.table.select(index=ROW_INDEX, patient=self.patient, stay=self.stay, **times, **expressions)
        rows = rows.drop("row_id").filter(condition)
        named = rows.drop_nulls("stay")
        parts = [named.hstack(self.stay_index.stays[["admitted_at", "discharged_at"]][named["stay"]])]
        if named.height < rows.height:
            unnamed = rows.filter(pl.col("stay").is_null())
            admissions = self.stay_index.find_admissions(unnamed["patient"], unnamed["latest"])
            stay = pl.when(pl.col("time") > pl.col("discharged_at")).then(None).otherwise("stay")
            parts.append(
                unnamed.with_columns(admissions[["stay", "admitted_at", "discharged_at"]]).with_columns(stay=stay)
            )
        return pl.concat(parts)


@dataclass(frozen=True)
class MissingColumn:
    name: str
    problem: str


def find_missing_id_column(table: SourceTable) -> MissingColumn | None:
    """Return the column that the table lacks, if its rows cannot be matched to stays without it."""
    if not (table.has_column("patient_id") or table.has_column("stay_id")):
        return MissingColumn("patient_id", "There is neither this column nor stay_id.")
    if table.source.offset_unit and not table.has_column("stay_id"):
        return MissingColumn("stay_id", "Times counted from admission need it.")
    return None


def match_events(table: SourceTable, stay_index: StayIndex) -> EventRows | None:
    """Match the rows to stays, and report ambiguous times. Return None, with a finding, if an id column is missing."""
    if missing := find_missing_id_column(table):
        table.add_finding("error", "column-missing", missing.name, missing.problem)
        return None
    report_ambiguous_times(table, ("time", "available_at"))
    return EventRows(table, stay_index)


def apply_event_rules(events: EventRows, *, requires_time: bool, is_rare: bool = False) -> None:
    """Exclude the rows that belong to no known patient, or have no usable time.

    Args:
        events: The rows.
        requires_time: If false, a row may name its stay instead.
        is_rare: If true, it is plausible that no patient of a small extract has such an event.
    """
    times = {"time": events.time, "available_at": events.available_at}
    rules = [parsed.build_unreadable_rule(name, MAX_UNUSABLE_SHARE) for name, parsed in times.items()]
    if not events.stay_index.is_empty:  # otherwise no row can match, but the times can still be checked
        _apply_id_rules(events, is_rare=is_rare)
        rules += [parsed.build_repeated_rule(name) for name, parsed in times.items()]
        rules += [_build_missing_time_rule(events, requires_time=requires_time), *_build_time_order_rules(events)]
    events.table.apply_rules(rules)


def _apply_id_rules(events: EventRows, *, is_rare: bool) -> None:
    table = events.table
    key = "patient_id" if table.has_column("patient_id") else "stay_id"
    is_unknown = is_footer = match_nulls(events.patients)
    if is_unknown is not FALSE:
        lacks_patient_id, lacks_stay_id = (match_nulls(table.get_text(name)) for name in ("patient_id", "stay_id"))
        is_footer = lacks_stay_id & (lacks_patient_id | (is_unknown & events.time.instant.is_null()))
    problem = "The row has no id, or nothing but one, as in a total."
    footer_rule = Rule(is_footer, "id-missing", key, problem, error_share=_MAX_FOOTER_SHARE)
    table.apply_rules([footer_rule, build_mangled_id_rule(key, table.get_text(key))])
    rules = []
    if table.has_column("stay_id") and table.has_column("patient_id"):
        is_mismatch = events.patient != events.get_stay_column("patient")
        problem = "The stay is another patient's."
        rules.append(Rule(is_mismatch, "id-mismatch", "stay_id", problem, error_share=MAX_UNUSABLE_SHARE))
    if table.count_rows(is_unknown):
        rules += _build_unknown_id_rules(events, key, is_unknown, is_rare=is_rare)
    table.apply_rules(rules)


def _build_unknown_id_rules(events: EventRows, key: str, is_unknown: pl.Expr, *, is_rare: bool) -> list[Rule]:
    table, ids = events.table, events.table.get_text(key)
    known_ids = {"patient_id": events.stay_index.patient_ids["id"], "stay_id": events.stay_index.stay_ids["id"]}
    is_near_match = _normalize_ids(get_categories(ids)).is_in(_normalize_ids(known_ids.pop(key)).implode())
    problem = t"The id matches one in stays only if leading zeros or letter case are ignored."
    near_match_rule = Rule(is_unknown & match_categories(ids, is_near_match), "id-mismatch", key, problem, "error")
    if table.count_rows(is_unknown) < table.kept_count:
        problem = t"The row belongs to no stay or patient in stays."
        return [near_match_rule, Rule(is_unknown, "patient-unknown", key, problem, "note")]
    other_key, other_ids = known_ids.popitem()
    is_other_id = match_categories(ids, get_categories(ids).is_in(other_ids.implode()))
    if table.count_rows(is_other_id) > SYSTEMATIC_FAULT_SHARE * table.kept_count:
        problem = t"These are each a {other_key}, so map the column as that."
        return [near_match_rule, Rule(is_unknown, "id-mismatch", key, problem, "error")]
    problem = t"No id here is in stays."
    return [near_match_rule, Rule(is_unknown, "id-mismatch", key, problem, "warning" if is_rare else "error")]


def _normalize_ids(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.strip_chars_start("0")


def _build_missing_time_rule(events: EventRows, *, requires_time: bool) -> Rule:
    lacks_time = events.time.instant.is_null() & ~events.time.is_unreadable
    if requires_time:
        return Rule(lacks_time, "time-missing", "time", "The row has no time.", error_share=MAX_UNUSABLE_SHARE)
    lacks_time &= events.available_at.instant.is_null() & events.stay.is_null()
    problem = "The row has neither a time nor the id of a known stay."
    return Rule(lacks_time, "time-missing", "time", problem, error_share=_MAX_UNTIMED_CODE_SHARE)


def _build_time_order_rules(events: EventRows) -> list[Rule]:
    time = events.time.instant
    rules = []
    if events.table.has_column("stay_id"):
        is_early = time < events.get_stay_column("admitted_at") - STAY_MARGIN
        is_outside = is_early | (time > events.get_stay_column("discharged_at") + STAY_MARGIN)
        problem = "The time is over two days outside the row's stay."
        rules.append(
            Rule(is_outside, "time-outside-stay", "time", problem, "note", SYSTEMATIC_FAULT_SHARE, excludes_rows=False)
        )
    # The first comparison is cheap, and usually makes the second unnecessary.
    if events.table.has_column("available_at") and events.table.count_rows(events.available_at.instant < time):
        is_early = events.available_at.get_latest() < time
        problem = "The row is available before it happened, so the later time is used."
        rules.append(Rule(is_early, "time-order", "available_at", problem, "note", excludes_rows=False))
    return rules
