"""Daily runs and the `Scorer` share one index, whose state never changes a risk. The pool is shrunk to 15 nodes."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest

import site_adapter
from bundle_builder.demo.synthetic import simulate
from site_adapter.graph.neighbours import NeighbourSearch
from site_adapter.scoring import risks
from site_adapter.storage import history, neighbour_index
from tests.hospitals import edit_site
from tests.site_adapter.storage.exports import DAY, assert_matches_batch, export_known_rows, select_patient

HOSPITAL = simulate(260, seed=7, days=40)
NOW = pd.Timestamp("2023-01-25 06:00")
POOL_SIZE = 15


@pytest.fixture
def site(workspace, monkeypatch):
    """Create a workspace after its first daily run."""
    monkeypatch.setattr(NeighbourSearch.from_nodes.__func__, "__defaults__", (0.0, POOL_SIZE))
    monkeypatch.setattr(risks, "POOL_SIZE", POOL_SIZE)
    monkeypatch.setattr(risks, "_POOL_CAPACITY", 2 * POOL_SIZE - 1)
    monkeypatch.setattr(neighbour_index, "POOL_SIZE", POOL_SIZE)
    monkeypatch.setattr(neighbour_index, "_POOL_DEPENDENCY_COUNT", 3 * POOL_SIZE)
    monkeypatch.setattr(neighbour_index, "_BLOCK_SIZE", 8)
    edit_site(workspace, edges={"embedder": "static"})
    site_adapter.fit(workspace, tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    run_daily(workspace, NOW)
    return workspace


@pytest.fixture
def loaded_counts(site, monkeypatch):
    """Collect the number of nodes in each read of the history from now on."""
    counts = []
    from_versions = history.from_versions
    monkeypatch.setattr(
        history, "from_versions", lambda versions, *args: counts.append(len(versions)) or from_versions(versions, *args)
    )
    return counts


def run_daily(site, now, hospital=HOSPITAL):
    """Run daily, compare with a batch run, and return the scores."""
    options = {"as_of": now, "tables": export_known_rows(hospital, now)}
    daily = site_adapter.score(site, daily=True, **options)
    assert_matches_batch(daily, site_adapter.score(site, **options))
    return daily


def assert_scorer_matches(site, daily, now, hospital=HOSPITAL):
    with site_adapter.Scorer(site) as scorer:
        for patient_id in daily.dropna(subset="risk").patient_id.iloc[[20, 90, -1]]:
            scores = scorer.score(select_patient(export_known_rows(hospital, now), patient_id), as_of=now)
            assert_matches_batch(scores, daily[scores.columns])


def is_index_complete(site):
    with closing(sqlite3.connect(site / "neighbours.sqlite")) as connection:
        return bool(connection.execute("select is_complete from state").fetchone()[0])


def test_next_daily_run_reads_no_history(site, loaded_counts):
    for days in (1, 2):
        run_daily(site, NOW + days * DAY)
    assert not loaded_counts


@pytest.mark.parametrize("content", [None, b"not a database" * 100], ids=["deleted", "damaged"])
def test_daily_run_rebuilds_its_pool_from_a_bounded_part_of_the_history(site, loaded_counts, content):
    (site / "neighbours.sqlite").unlink()
    if content:
        (site / "neighbours.sqlite").write_bytes(content)
    daily = run_daily(site, NOW + DAY)
    assert 3 * POOL_SIZE <= sum(loaded_counts) < daily.risk.count() / 2


@pytest.mark.parametrize("has_scorer", [False, True])
def test_early_correction_and_large_run_keep_the_index_right(site, has_scorer):
    assert not is_index_complete(site)
    if has_scorer:
        site_adapter.Scorer(site).close()
    stays = HOSPITAL.stays
    corrected = replace(HOSPITAL, stays=stays.assign(age=stays.age.mask(stays.index % 40 == 30, 95)))
    for days, hospital in ((1, HOSPITAL), (2, corrected), (3, corrected), (12, corrected), (13, HOSPITAL)):
        daily = run_daily(site, NOW + days * DAY, hospital)
        assert is_index_complete(site) == has_scorer
    assert_scorer_matches(site, daily, NOW + days * DAY)
