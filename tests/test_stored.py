"""Every stored format opens with all its content. The samples are synthetic, and are never edited.

Each directory of tests/stored is one format: a workspace with its bundle, an LSTM fit that used outcomes, and one daily
run; the scores of a second daily run; and a summary. From format 2 on, that first run was written as FHIR, and a
`Scorer` has given one patient's risks. From format 3 on, `history-*.npz` is the file that the daily run removed.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import bundle_builder
import site_adapter
from bundle import UsageError, archive, summary
from site_adapter.storage import pin

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_newest_formats_have_a_sample():
    assert (STORED / f"format-{max(archive.FORMAT, pin.FORMAT, summary.FORMAT)}").is_dir()


def test_stored_workspace_gives_the_stored_scores(sample):
    assert "stored-sample" in site_adapter.inspect(next(sample.glob("site/*.bundle")), sample / "home.pub").card_text
    scores = site_adapter.score(sample / "site", as_of="2023-03-01", daily=True)
    expected = pd.read_parquet(sample / "scores.parquet")
    pd.testing.assert_frame_equal(scores[expected.columns], expected, atol=1e-5)
    assert set(site_adapter.replay(sample / "site", 1).result) == {"same"}


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_served_risks_and_journal_are_retained(tmp_path, name):
    site = shutil.copytree(STORED / name / "site", tmp_path / "site")
    served = site_adapter.served(site)
    scores = site_adapter.score(site, as_of="2023-03-01", daily=True, out=tmp_path / "outbox", format="fhir")
    assert 0 < scores.attrs["messages"]["new"] == (scores.new & scores.risk.notna()).sum() < scores.risk.notna().sum()
    assert len(served)
    assert served.risk.tolist() == pytest.approx(scores.set_index("node_id").risk[served.node_id].tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_cards_of_requests_are_retained(tmp_path, name):
    site = shutil.copytree(STORED / name / "site", tmp_path / "site")
    served = site_adapter.served(site)
    with site_adapter.Scorer(site) as scorer:
        cards = scorer.latest(served.patient_id[0])
    assert (cards.risk.tolist(), cards.recorded_at.tolist()) == (served.risk.tolist(), served.served_at.tolist())


def test_stored_history_of_a_fit_gives_cards(tmp_path):
    site = shutil.copytree(STORED / "format-3" / "site", tmp_path / "site", ignore=shutil.ignore_patterns("record"))
    shutil.copy(next((STORED / "format-3").glob("history-*.npz")), site)
    expected = pd.read_parquet(STORED / "format-3" / "scores.parquet").dropna(subset="risk").iloc[-1]
    with site_adapter.Scorer(site) as scorer:
        cards = scorer.latest(expected.patient_id).set_index("node_id")
    assert cards.risk[expected.node_id] == pytest.approx(expected.risk, abs=1e-5)


def test_caches_of_format_2_are_deleted(tmp_path):
    site = shutil.copytree(STORED / "format-2" / "site", tmp_path / "site")
    paths = [site / name for name in ("nodes-scored-unread-1.npz", "predictions.npz", "pool.npz", "pool.sqlite")]
    for path in paths:
        path.touch()
    site_adapter.runs(site)
    assert not any(path.exists() for path in paths)


def test_stored_summary_can_be_pooled(sample):
    assert 0.5 < bundle_builder.pool([sample / "summary.json"]).estimates.value[0] < 1


def test_newer_format_is_rejected(sample):
    for file, open_file in (
        ("summary.json", lambda path: bundle_builder.pool([path])),
        ("site/workspace.json", lambda path: site_adapter.check(path.parent)),
    ):
        (sample / file).write_text('{"format": 999}')
        with pytest.raises(UsageError, match="newer release"):
            open_file(sample / file)
