"""Extracts of a synthetic hospital as of a given time, and operations that the storage tests share."""

from datetime import date, timedelta

import pandas as pd

import bundle_builder
import site_adapter
from site_adapter.scoring.risks import SCORE_COLUMNS

DAY = timedelta(days=1)
HOUR = timedelta(hours=1)


def export_known_rows(hospital, now):
    stays, labs, codes = hospital.stays, hospital.measurements, hospital.codes
    stays = stays[stays.admitted_at <= now].assign(discharged_at=stays.discharged_at.where(stays.discharged_at <= now))
    return {"stays": stays, "measurements": labs[labs.available_at <= now], "codes": codes[codes.time <= now]}


def export_last_week(hospital, now):
    """Return every row of the patients who were in hospital in the last seven days."""
    tables = export_known_rows(hospital, now)
    stays = tables["stays"]
    patients = stays.patient_id[~(stays.discharged_at < now - 7 * DAY)]
    return {name: table[table.patient_id.isin(patients)] for name, table in tables.items()}


def select_patient(tables, patient_id):
    return {name: table[table.patient_id == patient_id] for name, table in tables.items()}


def assert_matches_batch(daily, batch):
    """Assert that each row of a daily run equals the batch run's row for that node."""
    expected = batch[batch.node_id.isin(daily.node_id)].reset_index(drop=True)
    pd.testing.assert_frame_equal(daily[SCORE_COLUMNS].reset_index(drop=True), expected, rtol=0, atol=1e-5)


def delete_caches(workspace):
    for path in (*workspace.glob("snapshot-*.npz"), *workspace.glob("neighbours.sqlite")):
        path.unlink()


def renew_bundle(workspace, shipped, days=365):
    """Export the shipped model again with another expiry date, and pin it."""
    path = workspace.parent / f"renewed-{days}.bundle"
    if not path.exists():
        expires = date.today() + days * DAY
        bundle_builder.export(shipped / "run", shipped / "home.key", path, model_version=5, expires=expires)
    site_adapter.update(workspace, path)
