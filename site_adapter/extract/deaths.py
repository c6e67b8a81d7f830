"""Reconciles all records of a patient's death: a time on any stay or in `patients`, or a stay that ends in death.

The patient died on the earliest day that any record gives. On that day, a time of death wins over the time of a
discharge, and that over a date. A death on the day of a discharge is a death in that stay, unless the stay says
otherwise or another has begun: hospitals often stamp such a discharge with the start of its day.
"""

from datetime import timedelta

import polars as pl

from site_adapter.config.warehouse import DIED_IN_HOSPITAL
from site_adapter.extract.keyed_tables import match_text
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.times import NULL_TIME
from site_adapter.extract.zones import to_local, to_utc

_TIMED, _AT_DISCHARGE, _DATED = range(3)  # the precedence of records on one day
_DAY = timedelta(days=1)
_SECOND = timedelta(seconds=1)
_ADMITTED_AT, _DISCHARGED_AT, _DIED_AT = pl.col("admitted_at"), pl.col("discharged_at"), pl.col("died_at")


def add_deaths(reader: ExtractReader, stays: pl.DataFrame, patients: pl.DataFrame | None) -> pl.DataFrame:
    """Set `died_at`, `death_undated`, `in_stay_until` and `in_hospital_until`. Both tables must have surviving ids."""
    zone = reader.site.timezone
    records = _collect_records(stays, patients)
    died_at = NULL_TIME
    if records.height:
        died_at = _align_with_discharge(stays, _select_earliest_records(reader, records))
    death_undated = _find_undated_deaths(reader, stays, patients, records)
    next_admitted_at = pl.col("next_admitted_at")
    in_stay_until = in_hospital_until = _get_deadline(
        stays["discharged_at"], pl.col("left_alive"), next_admitted_at, zone
    )
    if "left_hospital_at" in stays:
        readmitted_at = pl.when(next_admitted_at >= pl.col("left_hospital_at")).then(next_admitted_at)
        left_alive = match_text(stays, DIED_IN_HOSPITAL, "no")
        in_hospital_until = _get_deadline(stays["left_hospital_at"], left_alive, readmitted_at, zone)
    return stays.with_columns(
        died_at=died_at, death_undated=death_undated, in_stay_until=in_stay_until, in_hospital_until=in_hospital_until
    )


def _collect_records(stays: pl.DataFrame, patients: pl.DataFrame | None) -> pl.DataFrame:
    """Return each dated record. `died_at_from` is the start of the day, where the record is a date."""
    parts = []
    if stays["left_dead"].any():
        discharges = stays.filter("left_dead", _DISCHARGED_AT >= _ADMITTED_AT)
        times = {"died_at": _DISCHARGED_AT, "died_at_from": _DISCHARGED_AT}
        parts.append(discharges.select("patient_id", "row_id", **times, is_discharge=True))
    for table in (stays, patients):
        if table is not None and "died_at" in table and table["died_at"].count():
            parts.append(table.select("patient_id", "row_id", "died_at", "died_at_from", is_discharge=False))
    return pl.concat(parts).drop_nulls(["patient_id", "died_at"]) if parts else stays[["patient_id"]].clear()


def _select_earliest_records(reader: ExtractReader, records: pl.DataFrame) -> pl.DataFrame:
    """Return the record that wins for each patient, and report those that contradict it."""
    clock = pl.lit(to_local(records["died_at"], reader.site.timezone))
    day = clock.dt.truncate("1d")
    is_date = (pl.col("died_at_from") < _DIED_AT) | (clock == day)
    precedence = pl.when("is_discharge").then(_AT_DISCHARGE).when(is_date).then(_DATED).otherwise(_TIMED)
    records = records.with_columns(day=day, precedence=precedence).sort(
        "day", "precedence", "died_at", maintain_order=True
    )
    # A discharge can be entered on the morning after a death.
    later = records.filter(pl.col("day") > pl.col("day").min().over("patient_id") + _DAY)
    problem = "Another record gives this patient's death over a day earlier, and that one counts."
    reader.collector.add_rows("warning", "deaths-differ", "stays", None, problem, later["row_id"].to_numpy())
    return records.unique("patient_id", keep="first")[["patient_id", "died_at", "died_at_from"]]


def _align_with_discharge(stays: pl.DataFrame, deaths: pl.DataFrame) -> pl.Expr:
    """Return the death of each stay's patient. A date becomes the last discharge, if that is on the same day."""
    ends = stays[["patient_id", "admitted_at", "discharged_at", "never_closed", "left_alive"]]
    last_stays = (
        ends.join(deaths, on="patient_id", maintain_order="left")
        .filter(_ADMITTED_AT <= _DIED_AT, ~pl.col("never_closed"))
        .sort("discharged_at", nulls_last=True, maintain_order=True)
        .unique("patient_id", keep="last")
        .filter(~pl.col("left_alive"), _DISCHARGED_AT.is_between("died_at_from", "died_at"))
    )
    deaths = deaths.update(last_stays.select("patient_id", died_at=_DISCHARGED_AT), on="patient_id")
    return pl.lit(stays[["patient_id"]].join(deaths, on="patient_id", how="left", maintain_order="left")["died_at"])


def _find_undated_deaths(
    reader: ExtractReader, stays: pl.DataFrame, patients: pl.DataFrame | None, records: pl.DataFrame
) -> pl.Expr:
    """Report the patients who are recorded as dead with no date, and return the condition that a stay is theirs."""
    columns = ["patient_id", "row_id"]
    parts = [stays[columns].filter(stays["left_dead"] | stays["has_unreadable_death"])]
    if patients is not None:
        parts.append(patients.filter(pl.col("has_unreadable_death") | match_text(patients, "deceased", "yes"))[columns])
    if not any(part.height for part in parts):
        return pl.lit(False)
    undated = pl.concat(parts).drop_nulls("patient_id").join(records, on="patient_id", how="anti")
    problem = "The death has no date, so outcomes that it could decide are unknown."
    reader.collector.add_rows("warning", "time-missing", "patients", "died_at", problem, undated["row_id"].to_numpy())
    return pl.col("patient_id").is_in(undated["patient_id"].implode()).fill_null(False)


def _get_deadline(ended_at: pl.Series, left_alive: pl.Expr, next_admitted_at: pl.Expr, zone: str) -> pl.Expr:
    """Return the last instant at which a death counts as part of a stay that ends at `ended_at`."""
    next_midnight, _ = to_utc(to_local(ended_at, zone).dt.truncate("1d") + _DAY, zone)
    deadline = pl.when(next_admitted_at < next_midnight).then(next_admitted_at).otherwise(next_midnight) - _SECOND
    return pl.when(left_alive | (deadline < ended_at)).then(ended_at).otherwise(deadline)
