"""Workspaces of formats 1 and 2 are migrated, and a newer one is rejected. The samples are synthetic."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle.errors import UsageError
from bundle.release import get_release_version
from site_adapter.scoring.fit import Feed, Fit
from site_adapter.storage.archive import FORMAT, load_archive, save_archive
from site_adapter.storage.migrations.workspaces import Segment
from tests.hospitals import run_site_command

SAMPLE = Path(__file__).parents[2] / "stored" / "format-1"
FIT = "fit-74b2487bf221.npz"
FORMAT_2 = SAMPLE.with_name("format-2")
# What release 0.3.0 wrote when `score` ran on the format 2 sample without its record.
SCORED_NODES = Path(__file__).with_name("nodes-scored-unread-0.npz")


@pytest.fixture
def site(tmp_path):
    return shutil.copytree(SAMPLE / "site", tmp_path / "site")


def read_format_and_release(site):
    pin = json.loads((site / "workspace.json").read_text())
    return pin["format"], pin.get("written_by")


def rewrite_archive(path, **changes):
    with np.load(path) as arrays:
        content = dict(arrays) | changes
    np.savez(path, **content)


def assert_scores_as_stored(site):
    expected = pd.read_parquet(SAMPLE / "scores.parquet")
    scores = site_adapter.score(site, as_of="2023-03-01", daily=True)
    pd.testing.assert_frame_equal(scores[expected.columns], expected, atol=1e-5)


def test_first_write_updates_the_format_and_keeps_the_old_record(site):
    before = {path: path.read_bytes() for path in site.glob("record/*.npz")}
    site_adapter.runs(site)
    assert read_format_and_release(site) == (1, None)
    assert_scores_as_stored(site)
    assert read_format_and_release(site) == (FORMAT, get_release_version())
    assert {path: path.read_bytes() for path in before} == before
    assert {int(np.load(path)["format"]) for path in set(site.rglob("*.npz")) - set(before)} == {FORMAT}


def test_a_migrated_fit_can_be_stored_again(site):
    save_archive(site / FIT, load_archive(site / FIT, Fit, ""))
    assert_scores_as_stored(site)


def test_format_1_labels_become_typed_values(site):
    fit = load_archive(site / FIT, Fit, "")
    assert set(fit.feeds) >= {
        Feed("earlier codes"),
        Feed("system", "drug"),
        Feed("feature", "age"),
        Feed("known codes"),
    }
    segment = site / "record" / "000001.npz"
    tree = np.load(segment)["tree"].tobytes()
    tree = tree.replace(b'"drug:albumin"', b'"ward=a:b"').replace(b'"before drug:albumin"', b'"before lab:k=high"')
    rewrite_archive(segment, tree=np.frombuffer(tree, np.uint8))
    groups = {
        (group.system, group.name, group.kind) for group in load_archive(segment, Segment, "").nodes.history.names
    }
    assert groups >= {("ward", "a:b", "column"), ("lab", "k=high", "earlier code"), ("icd10", "S72", "code")}


@pytest.mark.parametrize("file", [FIT, "record/000001.npz", "workspace.json"])
def test_a_newer_format_is_rejected_with_its_release(site, file):
    if file.endswith(".npz"):
        rewrite_archive(site / file, format=FORMAT + 1, written_by="9.1.0", tree=np.zeros(3))
    else:
        (site / file).write_text(json.dumps({"format": FORMAT + 1, "written_by": "9.1.0"}))
    result = run_site_command("score", site, "--daily", "--as-of", "2023-03-01", "--out", site / "scores.csv")
    assert (result.exit_code, "Install Allograph 9.1.0 or later" in result.stderr) == (2, True), result.stderr


@pytest.fixture
def batch_site(tmp_path):
    """A format 2 workspace with a fit and no daily run."""
    site = shutil.copytree(FORMAT_2 / "site", tmp_path / "site", ignore=shutil.ignore_patterns("record"))
    os.utime(shutil.copy(SCORED_NODES, site), (0, pd.Timestamp("2024-01-01").timestamp()))
    return site


@pytest.mark.parametrize("runs_batch_first", [False, True])
def test_format_2_cache_becomes_the_history(batch_site, runs_batch_first):
    if runs_batch_first:
        site_adapter.score(batch_site, as_of="2023-01-20")
    expected = pd.read_parquet(FORMAT_2 / "scores.parquet").dropna(subset="risk").tail(10)
    with site_adapter.Scorer(batch_site) as scorer:
        cards = pd.concat(map(scorer.latest, expected.patient_id.unique())).set_index("node_id")
    assert cards.risk[expected.node_id].tolist() == pytest.approx(expected.risk.tolist(), abs=1e-5)
    assert set(cards.recorded_at) == {pd.Timestamp("2024-01-01", tz="UTC")}
    assert not list(batch_site.glob("nodes-*"))


@pytest.mark.parametrize("fault", ["model_id", "mapping", "fewer nodes", "damaged"])
def test_unusable_format_2_cache_does_not_become_the_history(batch_site, fault):
    path = batch_site / SCORED_NODES.name
    if fault == "damaged":
        path.write_bytes(path.read_bytes()[:100])
    elif fault == "fewer nodes":
        fit_path = next(batch_site.glob("fit-*.npz"))
        fit = load_archive(fit_path, Fit, "")
        save_archive(fit_path, replace(fit, nodes=fit.nodes + 1))
    else:
        with np.load(path) as arrays:
            tree = json.loads(arrays["tree"].tobytes()) | {fault: "0" * 64}
        rewrite_archive(path, tree=np.frombuffer(json.dumps(tree).encode(), np.uint8))
    with pytest.raises(UsageError, match="has no history"):
        site_adapter.Scorer(batch_site)
    assert not path.exists()
