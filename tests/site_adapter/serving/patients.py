"""One patient's rows of a synthetic hospital, and a workspace in which to score them."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import site_adapter
from bundle_builder.demo.synthetic import simulate
from site_adapter.scoring.risks import SCORE_COLUMNS
from tests.hospitals import edit_site
from tests.site_adapter.storage.exports import DAY, export_known_rows, select_patient

HOSPITAL = simulate(260, seed=7, days=40)
NOW = pd.Timestamp("2023-01-25 06:00")
TABLES = export_known_rows(HOSPITAL, NOW)
STATIC = {"embedder": "static"}


class ScoredWorkspace(NamedTuple):
    directory: Path
    batch: pd.DataFrame
    patient_id: str
    """The last patient who got a risk."""


def create_scored_workspace(initialised, directory):
    """Copy the workspace, fit it on TABLES, and score them in one batch run."""
    shutil.copytree(initialised, directory)
    edit_site(directory, edges=STATIC)
    site_adapter.fit(directory, until=NOW - 5 * DAY, tables=TABLES)
    batch = site_adapter.score(directory, as_of=NOW, tables=TABLES)
    return ScoredWorkspace(directory, batch, batch.dropna(subset="risk").patient_id.iloc[-1])


def get_rows(patient_id, tables=TABLES):
    return select_patient(tables, patient_id)


def to_json_tables(tables):
    return {name: json.loads(table.to_json(orient="records", date_format="iso")) for name, table in tables.items()}


def assert_patient_matches(batch, scores):
    expected = batch[batch.patient_id == scores.patient_id[0]].reset_index(drop=True)
    pd.testing.assert_frame_equal(scores, expected[SCORE_COLUMNS], rtol=0, atol=1e-5)
