"""Which risk a card shows after requests, daily runs and batch runs. The hospital is synthetic."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import site_adapter
from site_adapter.scoring.risks import SCORE_COLUMNS
from site_adapter.serving.scorer import Scorer, served
from site_adapter.storage.lock import lock_directory
from tests.site_adapter.serving.patients import (
    HOSPITAL,
    NOW,
    TABLES,
    assert_patient_matches,
    create_scored_workspace,
    get_rows,
)
from tests.site_adapter.storage.exports import DAY, HOUR, export_known_rows, export_last_week


@pytest.fixture(scope="module")
def scored(_initialised, tmp_path_factory):
    return create_scored_workspace(_initialised, tmp_path_factory.mktemp("scored") / "site")


@pytest.fixture
def site(scored, tmp_path):
    return shutil.copytree(scored.directory, tmp_path / "site")


def get_card_risks(scorer, patient):
    return scorer.latest(patient).risk.tolist()


def get_warning(scores, code):
    return " ".join(
        finding.message for finding in scores.attrs["findings"] if (finding.code, finding.severity) == (code, "warning")
    )


def copy_as_patient(rows, name):
    """Return the same rows, for a patient and stays that are in no extract."""
    rows = {table: frame.assign(patient_id=name) for table, frame in rows.items()}
    return rows | {"stays": rows["stays"].assign(stay_id=name + rows["stays"].stay_id)}


def test_each_risk_is_recorded_once_and_latest_returns_the_current_one(site, scored):
    _, batch, patient = scored
    rows = get_rows(patient)
    with Scorer(site) as scorer:
        assert_patient_matches(batch.dropna(subset="risk"), scorer.latest(patient)[SCORE_COLUMNS])
        assert scorer.latest("nobody").empty
        first = scorer.score(rows, as_of=NOW)
        with ThreadPoolExecutor(3) as threads, lock_directory(site):
            list(threads.map(lambda _: scorer.score(rows, as_of=NOW), range(3)))
        assert served(site).risk.tolist() == first.risk.dropna().tolist()

        older = scorer.score(rows | {"stays": rows["stays"].assign(age=99)}, as_of=NOW)
        assert scorer.latest(patient).risk.iloc[-1] == older.risk.iloc[-1] != first.risk.iloc[-1]
        assert json.loads(served(site).features.iloc[-1])["age"] == 99
        scorer.score(rows, as_of=rows["stays"].admitted_at.max() + HOUR)
        assert scorer.latest(patient).risk.iloc[-1] == older.risk.iloc[-1]

        site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
        assert scorer.latest(patient).risk.iloc[-1] == pytest.approx(first.risk.iloc[-1], abs=1e-5)
        assert scorer.latest(patient).recorded_at.iloc[-1] == site_adapter.runs(site).ran_at.iloc[-1]

        scorer.score(rows | {"stays": rows["stays"].assign(age=12)}, as_of=NOW)
        assert scorer.latest(patient).empty
        assert served(site).status.iloc[-1] == "outside the cohort"


def test_incomplete_rows_are_scored_but_do_not_change_the_card(site, scored):
    patient = scored.patient_id
    rows = get_rows(patient)
    labs = rows["measurements"]
    no_pulse = {"measurements": labs[labs.name != "pulse"]}
    daily = site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    recorded = daily.risk[daily.patient_id == patient].dropna().tolist()
    with Scorer(site) as scorer:
        for incomplete, missing_name in (
            ({"measurements": []}, "'creatinine'"),
            (no_pulse, "'pulse"),
            (no_pulse | {"codes": pd.concat([rows["codes"], rows["codes"].assign(code="X999")])}, "'pulse"),
            ({"codes": []}, "'codes'"),
            ({"stays": rows["stays"].assign(age=None)}, "'age'"),
        ):
            scores = scorer.score(rows | incomplete, as_of=NOW)
            assert missing_name in get_warning(scores, "record-lost")
            assert scores.risk.dropna().tolist() != recorded == get_card_risks(scorer, patient)
            assert set(scores.risk.dropna()) <= set(served(site).risk)
        assert not get_warning(scorer.score(rows, as_of=NOW), "record-lost")

        new = copy_as_patient(rows, "new")
        without_results = scorer.score(new | {"measurements": []}, as_of=NOW)
        assert "'creatinine'" in get_warning(without_results, "feature-empty") and not get_warning(
            without_results, "record-lost"
        )
        complete = scorer.score(new, as_of=NOW)
        assert not get_warning(complete, "feature-empty")
        assert get_warning(scorer.score(new | {"measurements": []}, as_of=NOW), "record-lost")
        assert get_card_risks(scorer, "new") == complete.risk.dropna().tolist()

        incomplete = scorer.score(rows | no_pulse, as_of=NOW)
    others = TABLES["measurements"].query("patient_id != @patient")
    tables = TABLES | {"measurements": pd.concat([others, no_pulse["measurements"]])}
    assert_patient_matches(site_adapter.score(site, as_of=NOW, tables=tables), incomplete)


@pytest.mark.parametrize("age", [99, 12])
def test_daily_run_without_changes_still_overrides_a_request(site, scored, age):
    patient = scored.patient_id
    rows = get_rows(patient)
    site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    with Scorer(site) as scorer:
        recorded = get_card_risks(scorer, patient)
        scorer.score(rows | {"stays": rows["stays"].assign(age=age)}, as_of=NOW)
        assert get_card_risks(scorer, patient) != recorded
        again = site_adapter.score(site, as_of=NOW, daily=True, tables=export_last_week(HOSPITAL, NOW))
        assert not again.changed.any()
        assert get_card_risks(scorer, patient) == recorded


def test_daily_run_withdraws_only_served_stays_that_its_extract_covers(site, scored):
    batch = scored.batch
    once = batch.drop_duplicates("patient_id", keep=False).dropna(subset="risk")
    early, recent, cancelled = once.patient_id.iloc[[len(once) // 4, -3, -2]]
    later = export_known_rows(HOSPITAL, NOW + 3 * DAY)
    stays = later["stays"].drop_duplicates("patient_id", keep=False)
    newer = stays.patient_id[(stays.admitted_at > NOW) & stays.discharged_at.isna()].iloc[0]
    without = {name: rows[rows.patient_id != cancelled] for name, rows in export_last_week(HOSPITAL, NOW).items()}
    site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    site_adapter.score(site, as_of=NOW, daily=True, tables=without)
    patients = [cancelled, "nonexistent", "early", newer]
    with Scorer(site) as scorer:
        assert not get_card_risks(scorer, cancelled)
        scorer.score(get_rows(cancelled), as_of=NOW)
        scorer.score(copy_as_patient(get_rows(recent), "nonexistent"), as_of=NOW)
        scorer.score(copy_as_patient(get_rows(early), "early"), as_of=NOW)
        scorer.score(get_rows(newer, later), as_of=NOW + 3 * DAY)
        assert all(get_card_risks(scorer, patient) for patient in patients)
        site_adapter.score(site, as_of=NOW, daily=True, tables=without)
        assert [patient for patient in patients if get_card_risks(scorer, patient)] == ["early", newer]
        assert set(served(site).query("risk.isna()").patient_id) == {cancelled, "nonexistent"}
        site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
        assert [patient for patient in patients if get_card_risks(scorer, patient)] == [cancelled, newer]


def test_card_follows_a_stay_that_moves_to_another_patient(site, scored):
    patient = scored.patient_id
    with Scorer(site) as scorer:
        scorer.score({name: rows.assign(patient_id="new") for name, rows in get_rows(patient).items()}, as_of=NOW)
        assert (scorer.latest(patient).empty, scorer.latest("new").empty) == (True, False)


@pytest.mark.parametrize("source", ["fit", "daily run", "request"])
def test_request_with_fewer_results_does_not_change_the_card(site, scored, source):
    """Every feature keeps a value, so only the number of results shows the loss."""
    rows = get_rows(scored.patient_id)
    if source == "daily run":
        site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    if source == "request":
        rows = copy_as_patient(rows, "new")
    patient_id = rows["stays"].patient_id.iloc[0]
    labs = rows["measurements"]
    is_visible = (labs.time - rows["stays"].admitted_at.max()).between(0 * HOUR, 20 * HOUR)
    last_pulse = labs[is_visible & (labs.name == "pulse")].time.idxmax()
    with Scorer(site) as scorer:
        if source == "request":
            scorer.score(rows, as_of=NOW)
        expected = pytest.approx(get_card_risks(scorer, patient_id), abs=1e-6)
        scores = scorer.score(rows | {"measurements": labs.drop(last_pulse)}, as_of=NOW)
        assert "'results'" in get_warning(scores, "record-lost")
        assert scores.risk.dropna().tolist() != expected == get_card_risks(scorer, patient_id)

        corrected = scorer.score(rows | {"measurements": labs.assign(value=labs.value * 1.3)}, as_of=NOW)
        assert expected != get_card_risks(scorer, patient_id) == corrected.risk.dropna().tolist()


@pytest.mark.parametrize("has_daily_run", [False, True])
def test_batch_runs_change_neither_cards_nor_neighbours(site, scored, has_daily_run):
    if has_daily_run:
        site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    with Scorer(site) as scorer:
        expected = scorer.latest(scored.patient_id)
        site_adapter.score(
            site, as_of=NOW, tables=TABLES | {"stays": TABLES["stays"].assign(age=TABLES["stays"].age + 9)}
        )
        site_adapter.score(site, as_of=NOW - 15 * DAY, tables=TABLES)
        site_adapter.score(site, as_of=NOW, tables=export_last_week(HOSPITAL, NOW))
        pd.testing.assert_frame_equal(scorer.latest(scored.patient_id), expected)
        assert_patient_matches(scored.batch, scorer.score(get_rows(scored.patient_id), as_of=NOW))


def test_first_daily_run_replaces_the_history_of_the_fit(site, scored):
    with Scorer(site) as scorer:
        assert get_card_risks(scorer, scored.patient_id)
        site_adapter.score(site, as_of=NOW - 4 * DAY, daily=True, tables=TABLES)
        assert (scorer.latest(scored.patient_id).predicted_at <= (NOW - 4 * DAY).tz_localize("UTC")).all()
    site_adapter.fit(site, tables=TABLES)
    assert not list(site.glob("history-*"))
