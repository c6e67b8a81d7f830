"""Runs Allograph on a study, through its public functions and with its default settings."""

from pathlib import Path

import numpy as np
import pandas as pd

import bundle_builder
import site_adapter
from benchmarks.accuracy.study import OUTCOME, Hospital, Study

_FOLLOW_UP = pd.Timedelta(days=365)  # from the last stay to the extract's end, so that no outcome is pending


def train_and_export(study: Study, directory: Path) -> None:
    """Write model.bundle and home.pub to `directory`."""
    task = {
        "name": "accuracy",
        "predict_at": "discharge",
        "outcomes": {OUTCOME: {"kind": "column", "known_after": study.known_after}},
        "features": study.features,
    }
    bundle_builder.train(task, _build_site_config(study, study.home), directory / "run", _get_tables(study.home))
    bundle_builder.keygen(directory / "home", None)
    bundle_builder.export(directory / "run", directory / "home.key", directory / "model.bundle")


def score_site(study: Study, site: Hospital, workspace: Path, *, use_outcomes: bool) -> np.ndarray:
    """Return the test stays' risks, without exposing their outcomes. `workspace` is a sibling of the bundle."""
    directory = workspace.parent
    site_adapter.init(
        workspace, directory / "model.bundle", directory / "home.pub", site=_build_site_config(study, site)
    )
    earlier = study.select_training_stays(site if use_outcomes else site.drop_outcomes())
    site_adapter.fit(workspace, until=study.until.isoformat(), use_outcomes=use_outcomes, tables=_get_tables(earlier))
    scores = site_adapter.score(workspace, tables=_get_tables(site.drop_outcomes()))
    return scores.set_index("stay_id").risk[study.select_test_stays(site).stays.stay_id].to_numpy(float)


def evaluate_ablations(site: Hospital, workspace: Path) -> pd.DataFrame:
    """Return the ablation results of `evaluate`, indexed by the alternative's name."""
    return site_adapter.evaluate(workspace, tables=_get_tables(site)).comparisons.set_index("alternative")


def _build_site_config(study: Study, hospital: Hospital) -> dict:
    extract_end = (hospital.stays.discharged_at.max() + _FOLLOW_UP).date()
    return {"timezone": "UTC", "calendar": "shifted", "extract_end": extract_end, "edges": {"windows": study.windows}}


def _get_tables(hospital: Hospital) -> dict[str, pd.DataFrame]:
    return {"stays": hospital.stays, "codes": hospital.codes}
