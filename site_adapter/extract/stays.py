"""Reads the stays, joins them to their patients and to any ready-made features, and flags the invalid ones."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from site_adapter.extract.asof import find_next
from site_adapter.extract.deaths import add_deaths
from site_adapter.extract.identities import resolve_merges
from site_adapter.extract.keyed_tables import NUMBER, SIDE, TEXT, match_text, read_keyed_table, select_prefixed
from site_adapter.extract.patients import add_ages, join_patients, report_unknown_ids
from site_adapter.extract.quantities import QuantitySummary
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.schema import INDEX, STAYS_SCHEMA
from site_adapter.extract.source_table import SYSTEMATIC_FAULT_SHARE
from site_adapter.extract.stay_index import PATIENT_NUMBER, StayIndex
from site_adapter.extract.times import NULL_TIME
from site_adapter.findings import Severity

_BIRTH_TOLERANCE = timedelta(days=1)  # a newborn's admission and birth can each be a date
_ADMITTED_AT = pl.col("admitted_at")


@dataclass(frozen=True)
class ReadyMade:
    """Features that the site has computed itself, in frames that are aligned with `Stays.core`."""

    core: pl.DataFrame
    """`row_id`, which is null for a stay with no row, and `predicted_at` if the source has it."""
    numbers: pl.DataFrame
    sides: pl.DataFrame
    texts: pl.DataFrame


@dataclass(frozen=True)
class Stays:
    """Row-aligned frames, sorted by `stay_id`."""

    core: pl.DataFrame
    """See STAYS_SCHEMA."""
    numbers: pl.DataFrame
    """The task's numeric columns, in its units."""
    sides: pl.DataFrame
    """For each of `numbers` that was written as text: `ParsedNumber.side` where it is a bound, else null."""
    texts: pl.DataFrame
    ready: ReadyMade | None
    has_deaths: bool
    merged_ids: dict[str, str]
    """The surviving id for each retired patient id."""
    readings: list[QuantitySummary]


def read_stays(reader: ExtractReader) -> tuple[Stays | None, StayIndex]:
    if "stays" not in reader.sources.named_tables:
        reader.collector.add("error", "table-missing", "stays", "site.yaml names no source for it.")
    summaries: list[QuantitySummary] = []
    stays, patients, features = (
        read_keyed_table(reader, name, summaries) for name in ("stays", "patients", "features")
    )
    if stays is None or stays.is_empty():
        if stays is not None:
            reader.collector.add("error", "table-empty", "stays", "There is no stay.")
        return None, StayIndex()
    merged_ids = {}
    if patients is not None and "merged_into" in patients:
        merged_ids = resolve_merges(patients[["patient_id", "merged_into"]].drop_nulls().iter_rows())
    surviving_id = pl.col("patient_id").replace(merged_ids) if merged_ids else pl.col("patient_id")
    stays = _add_stay_ends(stays.with_columns(surviving_id) if merged_ids else stays)
    if patients is not None:
        patients = patients.with_columns(surviving_id, written_id="patient_id")
        stays = join_patients(reader, stays, patients)
    ready = None if features is None else _join_ready_made(reader, stays, features)
    has_deaths = stays["left_dead"].any() or any(
        table is not None and "died_at" in table for table in (stays, patients)
    )
    stays = _add_faults(reader, add_ages(reader, add_deaths(reader, stays, patients)))
    _report_overlaps(reader, stays)

    core = stays[STAYS_SCHEMA.names()].cast({"patient": INDEX})
    numbers, sides, texts = (select_prefixed(stays, prefix) for prefix in (NUMBER, SIDE, TEXT))
    if stays["fault"].count():  # the discharge of an invalid stay must not time its codes
        stays = stays.with_columns(discharged_at=pl.when(pl.col("fault").is_null()).then("discharged_at"))
    return Stays(core, numbers, sides, texts, ready, has_deaths, merged_ids, summaries), StayIndex(stays, merged_ids)


def _add_stay_ends(stays: pl.DataFrame) -> pl.DataFrame:
    """Number the patients, and add how each stay ended."""
    stays = stays.with_columns(
        patient=PATIENT_NUMBER,
        left_dead=match_text(stays, "died_in_stay", "yes"),
        left_alive=match_text(stays, "died_in_stay", "no"),
    )
    next_admitted_at = NULL_TIME
    if stays["patient"].n_unique() < stays.height:
        has_patient = pl.col("patient").is_not_null()
        next_admitted_at = pl.lit(find_next(stays, ["patient"], _ADMITTED_AT, _ADMITTED_AT, has_patient))
    never_closed = pl.col("discharged_at").is_null() & next_admitted_at.is_not_null()
    return stays.with_columns(next_admitted_at=next_admitted_at, never_closed=never_closed)


def _join_ready_made(reader: ExtractReader, stays: pl.DataFrame, features: pl.DataFrame) -> ReadyMade:
    features = stays[["stay_id"]].join(features, on="stay_id", how="left", maintain_order="left")
    unknown = stays["row_id"].filter(features["row_id"].is_null())
    # Ready-made features need exist only for the stays that reach their prediction time.
    report_unknown_ids(reader, "features", "stay_id", unknown, "error" if len(unknown) == stays.height else "warning")
    core = features[[name for name in ("row_id", "predicted_at") if name in features]]
    return ReadyMade(core, *(select_prefixed(features, prefix) for prefix in (NUMBER, SIDE, TEXT)))


def _add_faults(reader: ExtractReader, stays: pl.DataFrame) -> pl.DataFrame:
    """Add `fault`, the first reason to exclude each stay, and report every reason."""
    is_unreadable = pl.col("has_unreadable_time")
    born_at = pl.col("born_at") if "born_at" in stays else _ADMITTED_AT
    checks = {
        "unreadable time": (is_unreadable, None, None),  # reported when it was parsed
        "no patient id": (pl.col("patient_id").is_null(), "id-missing", "patient_id"),
        "no admission time": (_ADMITTED_AT.is_null() & ~is_unreadable, "time-missing", "admitted_at"),
        "discharge before admission": (pl.col("discharged_at") < _ADMITTED_AT, "time-order", "discharged_at"),
        "death before admission": (pl.col("died_at") < _ADMITTED_AT, "time-order", "died_at"),
        "birth after admission": (born_at > _ADMITTED_AT + _BIRTH_TOLERANCE, "time-order", "born_at"),
    }
    masks = stays.select(**{reason: condition for reason, (condition, _, _) in checks.items()})
    faults = []
    for reason, (_, code, column) in checks.items():
        if not masks[reason].any():
            continue
        faults.append(pl.when(masks[reason]).then(pl.lit(reason)))
        if code:
            row_ids = stays["row_id"].filter(masks[reason]).to_numpy()
            severity: Severity = "error" if len(row_ids) > SYSTEMATIC_FAULT_SHARE * stays.height else "warning"
            reader.collector.add_rows(severity, code, "stays", column, t"The stay is set aside: {reason}.", row_ids)
    return stays.with_columns(fault=pl.coalesce(*faults, pl.lit(None, pl.String)))


def _report_overlaps(reader: ExtractReader, stays: pl.DataFrame) -> None:
    if stays["patient"].n_unique() == stays.height:
        return
    valid = stays[["patient", "admitted_at", "discharged_at_from", "never_closed", "row_id"]].filter(
        stays["fault"].is_null()
    )
    valid = valid.sort("patient", "admitted_at", maintain_order=True)
    overlaps = (pl.col("patient") == pl.col("patient").shift()) & (pl.col("discharged_at_from").shift() > _ADMITTED_AT)
    problem = "The stay starts before the same patient's previous stay ends."
    row_ids = valid.filter(overlaps)["row_id"].to_numpy()
    reader.collector.add_rows("warning", "stays-overlap", "stays", "admitted_at", problem, row_ids)
    problem = "The stay has no discharge, but its patient was admitted again. Outcomes that need its end are unknown."
    row_ids = valid["row_id"].filter(valid["never_closed"]).to_numpy()
    reader.collector.add_rows("warning", "stay-never-closed", "stays", "discharged_at", problem, row_ids)
