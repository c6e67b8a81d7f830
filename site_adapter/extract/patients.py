"""Completes each stay with its patient's attributes: the columns of `patients`, and the age from the birth."""

import polars as pl

from bundle.features import Quantity
from site_adapter.clinical.measurements import find_conversion
from site_adapter.extract.keyed_tables import NUMBER, SIDE, TEXT, is_years, report_conflicts, unmask_ages
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.zones import to_local
from site_adapter.findings import Severity

_MAX_UNKNOWN_PATIENT_SHARE = 0.05  # of stays; more mean that the two tables use different ids


def join_patients(reader: ExtractReader, stays: pl.DataFrame, patients: pl.DataFrame) -> pl.DataFrame:
    """Fill the nulls of `stays` from `patients`, which has both its `written_id` and its surviving `patient_id`.

    A person's rows complete each other. Those with one written id must agree, and those of the surviving id come first.
    """
    attributes = [name for name in patients.columns if name == "born_at" or name.startswith((NUMBER, TEXT))]
    _check_consistency(reader, patients, [name for name in attributes if name != TEXT + "deceased"])
    sides = {name: NUMBER + name.removeprefix(SIDE) for name in patients.columns if name.startswith(SIDE)}
    if patients["patient_id"].n_unique() < patients.height:
        patients = patients.sort(pl.col("written_id") != pl.col("patient_id"), maintain_order=True)
        patients = patients.group_by("patient_id").agg(
            pl.col("row_id").first(),
            pl.col("has_unreadable_time").any(),
            *(pl.col(name).drop_nulls().first() for name in attributes),
            *(pl.col(side).filter(pl.col(number).is_not_null()).first() for side, number in sides.items()),
        )
    matches = stays[["patient_id"]].join(patients, on="patient_id", how="left", maintain_order="left")
    unknown = stays["row_id"].filter(matches["row_id"].is_null() & matches["patient_id"].is_not_null())
    is_systematic = len(unknown) > _MAX_UNKNOWN_PATIENT_SHARE * stays.height
    report_unknown_ids(reader, "patients", "patient_id", unknown, "error" if is_systematic else "warning")

    fallbacks = {name: pl.lit(matches[name]) for name in attributes}
    for side, number in sides.items():
        is_used = fallbacks[number].is_not_null() & (pl.col(number).is_null() if number in stays else True)
        fallbacks[side] = pl.when(is_used).then(matches[side])
    return stays.with_columns(
        pl.col("has_unreadable_time") | matches["has_unreadable_time"].fill_null(False),
        **{name: pl.coalesce(name, fallback) if name in stays else fallback for name, fallback in fallbacks.items()},
    )


def report_unknown_ids(reader: ExtractReader, table: str, key: str, row_ids: pl.Series, severity: Severity) -> None:
    """Report the stays whose `key` is missing from another table."""
    reader.collector.add_rows(severity, "id-mismatch", "stays", key, t"The id is not in {table}.", row_ids.to_numpy())


def _check_consistency(reader: ExtractReader, patients: pl.DataFrame, attributes: list[str]) -> None:
    if attributes and patients["written_id"].n_unique() < patients.height:
        repeated = patients.filter(pl.col("written_id").is_duplicated())
        differs = pl.any_horizontal(pl.col(name).drop_nulls().n_unique().over("written_id") > 1 for name in attributes)
        report_conflicts(reader, "patients", "patient_id", repeated.filter(differs)["row_id"])


def add_ages(reader: ExtractReader, stays: pl.DataFrame) -> pl.DataFrame:
    """Carry each birth forward to the patient's later stays, and compute the age where none is stated."""
    if "born_at" not in stays:
        return stays
    if stays["born_at"].has_nulls():
        stays = stays.with_columns(
            pl.col("born_at").forward_fill().over("patient", order_by="admitted_at", nulls_last=True)
        )
    if not (declared := reader.layouts["stays"].numbers.get("age")):
        return stays
    born, admitted = (
        pl.lit(to_local(stays[name], reader.site.timezone)).dt.date() for name in ("born_at", "admitted_at")
    )
    stated = pl.col(NUMBER + "age") if NUMBER + "age" in stays else pl.lit(None, pl.Float64)
    ages = stays.select(pl.when(stated.is_null()).then(compute_age(born, admitted, declared))).to_series()
    if declared.range:
        low, high = declared.range
        is_implausible = (ages < low) | (ages > high)
        problem = t"The age is outside the plausible range of {low:g} to {high:g}, so it is not used."
        row_ids = stays["row_id"].filter(is_implausible).to_numpy()
        reader.collector.add_rows("warning", "value-implausible", "stays", "born_at", problem, row_ids)
        ages = ages.set(is_implausible, None)
    return stays.with_columns(stated.fill_null(ages).alias(NUMBER + "age"))


def compute_age(born: pl.Expr, day: pl.Expr, declared: Quantity) -> pl.Expr:
    """Return the age on `day`, in completed years or in the task's unit.

    >>> pl.select(compute_age(pl.date(1960, 3, 5), pl.date(2030, 3, 4), Quantity())).item()
    69.0
    """
    is_before_birthday = (
        day.dt.month().cast(pl.Int32) * 100 + day.dt.day() < born.dt.month().cast(pl.Int32) * 100 + born.dt.day()
    )
    years = (day.dt.year() - born.dt.year() - is_before_birthday).cast(pl.Float64)
    if is_years(declared.unit):
        return unmask_ages(years, declared)
    if from_days := find_conversion("days", str(declared.unit), None):
        return ((day - born).dt.total_days() * from_days.scale).floor()
    return years
