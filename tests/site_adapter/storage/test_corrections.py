"""The record retains every version of a risk, and a daily run's output shows the current one."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest
import yaml

import bundle_builder
import site_adapter
from bundle_builder.demo.synthetic import simulate
from site_adapter.storage import record, runs
from tests.hospitals import DEMO_TASK, write_hospital
from tests.site_adapter.storage.exports import (
    DAY,
    HOUR,
    assert_matches_batch,
    export_known_rows,
    export_last_week,
    renew_bundle,
)

HOSPITAL = simulate(420, seed=7, days=50)
NOW = pd.Timestamp("2023-01-25 06:00")


@pytest.fixture(scope="module")
def first_run(_initialised, tmp_path_factory):
    """Return a workspace after its first daily run, and that run's risks for the last five days."""
    directory = shutil.copytree(_initialised, tmp_path_factory.mktemp("first_run") / "site")
    site_adapter.fit(directory, tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    first = run_daily(directory, NOW, export_known_rows(HOSPITAL, NOW)).dropna(subset="risk")
    return directory, first[first.predicted_at > (NOW - 5 * DAY).tz_localize("UTC")]


@pytest.fixture
def site(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "site")


def run_daily(site, now, tables):
    return site_adapter.score(site, as_of=now, daily=True, tables=tables)


def run_batch(site, now, hospital):
    return site_adapter.score(site, as_of=now, tables=export_known_rows(hospital, now))


def test_each_correction_has_its_reason_and_the_record_retains_both_rows(site, first_run):
    reused, aged, left, cancelled = (first_run[1].iloc[row] for row in (3, 5, 7, 9))
    stays = HOSPITAL.stays.set_index("stay_id")
    tomorrow = stays.index[stays.admitted_at.between(NOW - DAY, NOW) & (stays.discharged_at > NOW + DAY)][0]
    stays = stays.drop([reused.stay_id, cancelled.stay_id]).rename({tomorrow: reused.stay_id})
    stays.loc[aged.stay_id, "age"] = 97
    stays.loc[left.stay_id, "discharged_at"] = stays.admitted_at[left.stay_id] + HOUR
    hospital = replace(HOSPITAL, stays=stays.reset_index())

    scores = run_daily(site, NOW + DAY, export_last_week(hospital, NOW + DAY))
    assert_matches_batch(scores[scores.stay_id != cancelled.stay_id], run_batch(site, NOW + DAY, hospital))
    rows = scores.set_index("stay_id").loc[[reused.stay_id, aged.stay_id, left.stay_id, cancelled.stay_id]]
    assert rows.change.tolist() == ["patient", "features", "status", "status"]
    assert rows.status.tolist() == ["scored", "scored", "left before the prediction time", record.DELETED_STATUS]
    assert (rows.new.tolist(), rows.changed.all()) == ([True, False, False, False], True)
    assert rows.previous_risk.fillna(0).tolist() == [0, aged.risk, left.risk, cancelled.risk]
    assert set(scores.change.dropna()) == {"patient", "features", "status", "neighbours"}
    with closing(sqlite3.connect(site / "record" / "record.sqlite")) as connection:
        versions = connection.execute(
            "select risk from scores where node_id = ? order by run", [aged.node_id]
        ).fetchall()
    assert versions == [(aged.risk,), (rows.risk.iloc[1],)]
    (site / "neighbours.sqlite").unlink()
    assert set(site_adapter.replay(site, 2, tables=export_last_week(hospital, NOW + DAY)).result) == {"same"}

    undone = run_daily(site, NOW + 2 * DAY, export_last_week(HOSPITAL, NOW + 2 * DAY))
    assert_matches_batch(undone, run_batch(site, NOW + 2 * DAY, HOSPITAL))


def test_window_that_drops_old_rows_corrects_nothing(site):
    tables = export_last_week(HOSPITAL, NOW + DAY)
    labs, codes = tables["measurements"], tables["codes"]
    short = {"measurements": labs[labs.time > NOW - 3 * DAY], "codes": codes[codes.time > NOW - 366 * DAY]}
    scores = run_daily(site, NOW + DAY, tables | short)
    assert_matches_batch(scores, run_batch(site, NOW + DAY, HOSPITAL))
    assert (scores.changed.any(), set(scores.kept.dropna())) == (False, {runs.KEPT_INCOMPLETE})


def test_truncated_file_that_loses_recorded_values_stops_the_run(site):
    tables = export_last_week(HOSPITAL, NOW + HOUR)
    labs = tables["measurements"].sort_values("patient_id")
    with pytest.raises(site_adapter.ChecksFailed, match="record-lost"):
        run_daily(site, NOW + HOUR, tables | {"measurements": labs[: int(0.75 * len(labs))]})


def test_undelivered_rows_remain_new(site, monkeypatch):
    def get_new_ids(now):
        return set(run_daily(site, now, export_last_week(HOSPITAL, now)).query("new").node_id)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(record.RunRecord, "mark_delivered", interrupt)
        get_new_ids(NOW + 6 * DAY)
    due = run_batch(site, NOW + 12 * DAY, HOSPITAL).dropna(subset="risk")
    expected = set(due.node_id[due.predicted_at > NOW.tz_localize("UTC")])
    assert expected - set(export_last_week(HOSPITAL, NOW + 12 * DAY)["stays"].stay_id), "some have left the window"
    assert get_new_ids(NOW + 12 * DAY) == get_new_ids(NOW + 12 * DAY) == expected
    assert not get_new_ids(NOW + 13 * DAY) & expected


@pytest.mark.parametrize(
    ("days", "export", "gap"),
    [(19, export_last_week, True), (5, export_last_week, False), (19, export_known_rows, False)],
)
def test_gap_between_runs_is_reported(site, caplog, days, export, gap):
    run_daily(site, NOW + days * DAY, export(HOSPITAL, NOW + days * DAY))
    assert ("runs-gap" in caplog.text) == gap


def test_new_fit_retains_recorded_risks_and_marks_them(site, first_run):
    site_adapter.fit(site, tables=export_known_rows(HOSPITAL, NOW))
    scores = run_daily(site, NOW + DAY, export_last_week(HOSPITAL, NOW + DAY)).set_index("node_id")
    before = scores.loc[first_run[1].node_id]
    assert (before.risk.tolist(), set(before.kept)) == (first_run[1].risk.tolist(), {runs.KEPT_EARLIER_FIT})
    assert scores.kept[scores.new].isna().all()


def export_without_codes(now, patient_id):
    tables = export_known_rows(HOSPITAL, now)
    codes = tables["codes"]
    return tables | {"codes": codes[(codes.patient_id != patient_id) | (codes.time < NOW - DAY)]}


@pytest.fixture
def late_stay(site):
    """Record a run in which one new stay lacks its codes, and return that stay."""
    stays = HOSPITAL.stays
    stay = stays[stays.admitted_at.between(NOW - DAY, NOW) & (stays.discharged_at > NOW + DAY)].iloc[0]
    run_daily(site, NOW + DAY, export_without_codes(NOW + DAY, stay.patient_id))
    return stay


@pytest.mark.parametrize("has_run_between", [False, True])
def test_renewal_does_not_hide_late_codes_or_their_effect_on_neighbours(site, shipped, late_stay, has_run_between):
    renew_bundle(site, shipped)
    if has_run_between:
        run_daily(site, NOW + 2 * DAY, export_without_codes(NOW + 2 * DAY, late_stay.patient_id))
    scores = run_daily(site, NOW + 3 * DAY, export_known_rows(HOSPITAL, NOW + 3 * DAY))
    assert scores.set_index("stay_id").change[late_stay.stay_id] == "codes"
    assert scores.kept.isna().all()
    assert_matches_batch(scores, run_batch(site, NOW + 3 * DAY, HOSPITAL))


@pytest.mark.parametrize("has_new_task", [False, True])
def test_new_model_does_not_hide_late_codes(site, shipped, late_stay, tmp_path, has_new_task):
    """Under another task, codes are comparable only once a run has recorded the node again."""
    task = yaml.safe_load(DEMO_TASK.read_text()) | ({"subgroups": ["sex"]} if has_new_task else {})
    write_hospital(simulate(600, seed=5), tmp_path / "home", edges={"embedder": "static"})
    bundle_builder.train(task, tmp_path / "home" / "site.yaml", tmp_path / "run")
    bundle_builder.export(tmp_path / "run", shipped / "home.key", tmp_path / "new.bundle", model_version=6)
    site_adapter.update(site, tmp_path / "new.bundle")
    site_adapter.fit(site, tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    if has_new_task:
        assert not run_daily(
            site, NOW + 2 * DAY, export_without_codes(NOW + 2 * DAY, late_stay.patient_id)
        ).changed.any()
    scores = run_daily(site, NOW + 3 * DAY, export_known_rows(HOSPITAL, NOW + 3 * DAY))
    assert scores.stay_id[scores.changed & (scores.change != "neighbours")].tolist() == [late_stay.stay_id]
    assert_matches_batch(scores[scores.changed], run_batch(site, NOW + 3 * DAY, HOSPITAL))
