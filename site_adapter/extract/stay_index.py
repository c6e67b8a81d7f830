"""Looks up the stay and the patient of other tables' rows, by id or by time."""

from collections.abc import Mapping
from functools import cached_property

import polars as pl

from site_adapter.extract.asof import find_previous
from site_adapter.sources.cells import TIMESTAMP, broadcast, get_categories, mask_values

_SCHEMA = pl.Schema(
    {
        "stay_id": pl.String(),
        "patient_id": pl.String(),
        "patient": pl.UInt32(),
        "admitted_at": TIMESTAMP,
        "discharged_at": TIMESTAMP,
    }
)
_MIN_PREFILTER_ROWS = 100  # for fewer, the filter costs more than it saves
PATIENT_NUMBER = pl.col("patient_id").rank("dense") - 1
"""Numbers the patients in the order of their ids."""


class StayIndex:
    """Stay and patient numbers are UInt32 here, the type by which Polars gathers."""

    def __init__(self, stays: pl.DataFrame | None = None, merged_ids: Mapping[str, str] | None = None) -> None:
        self.stays = _SCHEMA.to_frame() if stays is None else stays[_SCHEMA.names()]
        self._merged_ids = merged_ids

    @property
    def is_empty(self) -> bool:
        """Whether no stay has a patient."""
        return self.stays["patient"].null_count() == self.stays.height

    @cached_property
    def stay_ids(self) -> pl.DataFrame:
        """The `number` of each `id`. A stay with no patient is omitted, since no row can belong to it."""
        stays = self.stays.with_row_index("number").filter(pl.col("patient").is_not_null())
        return stays.select("number", id="stay_id").unique("id", keep="first")

    @cached_property
    def patient_ids(self) -> pl.DataFrame:
        """The `number` of each `id`, including the retired ids of merged patients."""
        patients = self.stays.select(id="patient_id", number="patient").drop_nulls().unique("number")
        if not self._merged_ids:
            return patients
        merges = pl.DataFrame({"retired_id": list(self._merged_ids), "id": list(self._merged_ids.values())})
        return pl.concat(
            [patients, merges.join(patients, on="id", how="left").select(id="retired_id", number="number")]
        )

    @cached_property
    def admissions(self) -> pl.DataFrame:
        """The `stay` and `discharged_at` of each `patient` and `admitted_at`. Simultaneous stays count as one."""
        stays = self.stays.with_row_index("stay").drop_nulls(["patient", "admitted_at"])
        return stays.group_by("patient", "admitted_at").agg(pl.col("stay", "discharged_at").max())

    def find_patients(self, ids: pl.Series) -> pl.Series:
        return _find_numbers(ids, self.patient_ids)

    def find_stays(self, ids: pl.Series) -> pl.Series:
        return _find_numbers(ids, self.stay_ids)

    def find_admissions(self, patients: pl.Series, times: pl.Series) -> pl.DataFrame:
        """Return the row of `admissions` that is each patient's last one up to each time, or nulls."""
        if len(times) > _MIN_PREFILTER_ROWS:  # history from before a patient's first stay need not be sorted
            first = self.admissions.group_by("patient").agg(pl.col("admitted_at").min())
            first_times = times.clear(self.patient_ids.height).scatter(first["patient"], first["admitted_at"])
            patients = mask_values(patients, times < first_times[patients])
        candidates = self.admissions.with_row_index("value").select("value", group="patient", key="admitted_at")
        return self.admissions[find_previous(pl.DataFrame({"group": patients, "key": times}), candidates)]


def _find_numbers(ids: pl.Series, known_ids: pl.DataFrame) -> pl.Series:
    matches = get_categories(ids).to_frame("id").join(known_ids, on="id", how="left", maintain_order="left")
    return broadcast(matches["number"], ids)
