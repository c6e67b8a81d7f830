"""The invariances of a score, daily runs, bundle updates and the record. The hospital is synthetic."""

import os
import shutil
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle_builder
import site_adapter
from bundle import loading
from site_adapter.graph import neighbours
from site_adapter.scoring import risks
from site_adapter.storage import lock
from tests.hospitals import DEMO_TASK, edit_site, run_installed_command, run_site_command
from tests.site_adapter.storage.exports import export_known_rows

UNTIL = pd.Timestamp("2023-06-01")
DAY = timedelta(days=1)


@pytest.fixture(scope="module")
def fitted(_initialised, tmp_path_factory):
    """Return a workspace that is fitted with the LSTM and past outcomes, and its batch scores."""
    directory = shutil.copytree(_initialised, tmp_path_factory.mktemp("fitted") / "site")
    edit_site(directory, edges={"embedder": "temporal"})
    site_adapter.fit(directory, until=UNTIL, use_outcomes=True)
    return directory, site_adapter.score(directory)


@pytest.fixture
def site(fitted, tmp_path):
    return shutil.copytree(fitted[0], tmp_path / "site")


def assert_same_risks(scores, expected, count):
    both = scores.dropna(subset="risk").merge(expected, "left", on="node_id")
    assert len(both) >= count
    np.testing.assert_allclose(both.risk_x, both.risk_y, rtol=0, atol=1e-5)
    assert both.neighbours_x.equals(both.neighbours_y)


@settings(max_examples=3)
@given(seed=st.integers(0, 1_000))
def test_row_order_changes_neither_fit_nor_scores(fitted, hospital, seed):
    tables = {name: table.sample(frac=1, random_state=seed) for name, table in hospital.tables.items()}
    site_adapter.fit(fitted[0], until=UNTIL, use_outcomes=True, tables=tables)
    assert_same_risks(site_adapter.score(fitted[0], tables=tables), fitted[1], 800)


@settings(max_examples=4)
@given(hours=st.integers(24, 2_000))
def test_later_data_does_not_change_scores(fitted, hospital, hours):
    now = UNTIL + timedelta(hours=hours)
    then = site_adapter.score(fitted[0], as_of=now, tables=export_known_rows(hospital, now))
    assert_same_risks(then, fitted[1], 500)
    pd.testing.assert_frame_equal(site_adapter.score(fitted[0], as_of=now), then, atol=1e-5)
    assert then.risk[then.stay_id.isin(hospital.stays.stay_id[hospital.stays.discharged_at > now])].notna().any()


@settings(max_examples=3)
@given(seed=st.integers(0, 1_000))
def test_data_after_until_does_not_affect_the_fit(fitted, hospital, seed):
    tables, stays = export_known_rows(hospital, UNTIL + seed * DAY / 10), hospital.stays
    scrambled = stays.deteriorated.mask(
        stays.discharged_at >= UNTIL, np.random.default_rng(seed).integers(2, size=len(stays))
    )
    site_adapter.fit(
        fitted[0],
        until=UNTIL,
        use_outcomes=True,
        tables=tables | {"stays": tables["stays"].assign(deteriorated=scrambled)},
    )
    assert_same_risks(
        site_adapter.score(fitted[0], tables={"stays": stays.assign(deteriorated=scrambled)}), fitted[1], 800
    )


@pytest.mark.parametrize("size", [97, 400])
def test_block_size_does_not_change_scores(fitted, monkeypatch, size):
    monkeypatch.setattr(risks, "_BLOCK_SIZE", size)
    monkeypatch.setattr(neighbours, "_TILE_SIZE", size // 7)
    assert_same_risks(site_adapter.score(fitted[0]), fitted[1], 800)


def test_thread_count_and_system_timezone_do_not_change_scores(fitted, tmp_path):
    environment = os.environ | {"TZ": "Pacific/Auckland", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    one_core = {min(os.sched_getaffinity(0))}
    run_installed_command(
        "site-adapter",
        "score",
        fitted[0],
        "--out",
        tmp_path / "s.parquet",
        env=environment,
        preexec_fn=lambda: os.sched_setaffinity(0, one_core),
    )
    assert_same_risks(pd.read_parquet(tmp_path / "s.parquet"), fitted[1], 800)


def export_two_weeks(hospital, now):
    """Return the last two weeks' stays, with their patients' look-back."""
    tables = export_known_rows(hospital, now)
    stays = tables["stays"][tables["stays"].admitted_at > now - 14 * DAY]
    return {name: table[table.patient_id.isin(stays.patient_id)] for name, table in tables.items()} | {"stays": stays}


def test_daily_runs_on_a_rolling_window_equal_one_batch_run(site, fitted, hospital):
    site_adapter.score(site, as_of=UNTIL, daily=True)
    run_times = [UNTIL + days * DAY for days in (10, 20, 30)]
    files = pd.concat(
        site_adapter.score(site, as_of=now, daily=True, tables=export_two_weeks(hospital, now)) for now in run_times
    )
    batch = fitted[1].dropna(subset="risk")
    expected = batch[batch.predicted_at.dt.tz_localize(None).between(UNTIL, run_times[-1])]
    assert_same_risks(files, batch, len(expected))
    assert sorted(files.query("new").node_id) == sorted(expected.node_id)
    assert not files.changed.any()


@pytest.mark.parametrize("daily", [False, True])
def test_run_without_due_predictions_lists_its_stays(site, hospital, daily):
    scores = site_adapter.score(site, out=site / "s.csv", as_of=hospital.stays.admitted_at[0], daily=daily)
    assert scores.status.tolist() == ["not yet due"]


@pytest.mark.parametrize("pattern", ["midnight", "admission"])
def test_time_pattern_of_the_fit_applies_to_later_data(workspace, hospital, pattern):
    stays, codes = hospital.stays, hospital.codes
    if pattern == "midnight":
        codes = codes.assign(time=codes.time.mask(codes.time < UNTIL, codes.time.dt.floor("D")))
    else:
        stamp = stays.admitted_at.where(stays.admitted_at < UNTIL, stays.admitted_at + DAY / 8)
        billed = stays[["patient_id"]].assign(time=stamp, system="icd10", code="A41.9")
        codes = pd.concat([codes, billed])
    early = {"codes": codes[codes.time < UNTIL], "stays": stays[stays.admitted_at < UNTIL - 2 * DAY]}
    site_adapter.fit(workspace, tables=early)
    expected = site_adapter.score(workspace, tables=early)
    assert_same_risks(expected, site_adapter.score(workspace, tables={"codes": codes}), 400)


def test_corrected_mapping_updates_the_history(site, fitted):
    edit_site(site, values={"sex": {"male": "female", "female": "male"}}, edges={"windows": ["-30d", "0h"]})
    site_adapter.fit(site, until=UNTIL)
    site_adapter.score(site, as_of=UNTIL, daily=True)
    edit_site(site, values={}, edges={"embedder": "temporal"})
    site_adapter.fit(site, until=UNTIL, use_outcomes=True)
    scores = site_adapter.score(site, as_of=UNTIL + 9 * DAY, daily=True)
    assert_same_risks(scores[scores.predicted_at > UNTIL.tz_localize("UTC")], fitted[1], 20)


def test_replay_reports_changed_data_and_a_tampered_record(site, hospital):
    site_adapter.score(site, as_of=UNTIL, daily=True)
    run = str(len(site_adapter.runs(site)))
    assert run_site_command("replay", site, run).exit_code == 0
    hospital.stays.assign(age=hospital.stays.age + 9).to_csv(site / "stays.csv", index=False)
    replayed = run_site_command("replay", site, run)
    assert (replayed.exit_code, "changed" in replayed.stdout) == (1, True)
    with closing(sqlite3.connect(site / "record" / "record.sqlite")) as connection, connection:
        connection.execute("update scores set risk = risk / 2 where rowid = 9")
    assert "changed after it was recorded" in run_site_command("replay", site, run).stderr


def test_stale_feed_or_short_look_back_stops_a_daily_run(site, hospital):
    now = UNTIL + 20 * DAY
    tables = export_known_rows(hospital, now)
    for name, table, code in [
        ("measurements", export_known_rows(hospital, now - 5 * DAY)["measurements"], "feed-stale"),
        ("codes", tables["codes"][tables["codes"].system == "drug"], "feed-changed"),
    ]:
        with pytest.raises(site_adapter.ChecksFailed, match=code):
            site_adapter.score(site, as_of=now, daily=True, tables=tables | {name: table})
    today = run_site_command("score", site, "--daily", "--out", site / "s.csv")
    assert (today.exit_code, "feed-stale" in today.stderr) == (1, True)


def test_update_keeps_mapping_and_history_and_roll_back_needs_a_flag(site, fitted, shipped, hospital, tmp_path):
    site_adapter.score(site, as_of=UNTIL, daily=True)
    bundle_builder.keygen(tmp_path / "other", None)
    bundle_builder.export(shipped / "run", shipped / "home.key", tmp_path / "6.bundle", model_version=6)
    bundle_builder.export(shipped / "run", tmp_path / "other.key", tmp_path / "7.bundle", model_version=7)
    assert run_site_command("update", site, "--bundle", tmp_path / "6.bundle").exit_code == 0
    assert_same_risks(
        site_adapter.score(site, as_of=UNTIL + 3 * DAY, daily=True, tables=export_two_weeks(hospital, UNTIL + 3 * DAY)),
        fitted[1],
        40,
    )
    older, rekeyed = (
        ("--bundle", shipped / "model.bundle"),
        ("--bundle", tmp_path / "7.bundle", "--key", tmp_path / "other.pub"),
    )
    assert run_site_command("init", site, *older, "--key", shipped / "home.pub").exit_code == 3
    for arguments, permission in ((older, "--roll-back"), (rekeyed, "--change-key")):
        refused = run_site_command("update", site, *arguments)
        assert (refused.exit_code, permission in refused.stderr) == (3, True)
        assert run_site_command("update", site, *arguments, permission).exit_code == 0


def test_renewal_is_not_a_roll_back(site, shipped, tmp_path, hospital):
    bundle_builder.export(
        shipped / "run", shipped / "home.key", tmp_path / "renewed.bundle", model_version=5, expires=date.max
    )
    assert site_adapter.update(site, tmp_path / "renewed.bundle").manifest.expires == date.max
    bundle_builder.train(
        DEMO_TASK,
        {"timezone": "UTC", "extract_end": "2026-01-01"},
        tmp_path / "run",
        {"stays": hospital.stays, "measurements": hospital.measurements},
    )
    bundle_builder.export(tmp_path / "run", shipped / "home.key", tmp_path / "other.bundle", model_version=5)
    refused = run_site_command("update", site, "--bundle", tmp_path / "other.bundle")
    assert (refused.exit_code, "the same as the pinned 5" in refused.stderr) == (3, True)
    bundle_builder.export(tmp_path / "run", shipped / "home.key", tmp_path / "other.bundle", model_version=6)
    assert "Next: `site-adapter fit`" in run_site_command("update", site, "--bundle", tmp_path / "other.bundle").stdout
    assert "has no fit" in run_site_command("score", site, "--out", site / "s.csv").stderr


def test_swapped_bundle_is_rejected(site, shipped, tmp_path):
    bundle_builder.export(shipped / "run", shipped / "home.key", next(site.glob("*.bundle")), model_version=1)
    assert run_site_command("check", site).exit_code == 3


def test_second_command_waits_for_the_lock_and_times_out(site, monkeypatch):
    monkeypatch.setattr(lock, "_TIMEOUT_SECONDS", 0.2)
    results = []
    with lock.lock_directory(site):
        second = threading.Thread(target=lambda: results.append(run_site_command("check", site)))
        second.start()
        second.join()
    assert (results[0].exit_code, "Waiting" in results[0].stderr, "has held" in results[0].stderr) == (2, True, True)


@pytest.mark.parametrize("command", ["score", "export-meds"])
@pytest.mark.parametrize("name", ["stays.parquet", "record/000001.parquet"])
def test_output_never_overwrites_the_extract_or_the_record(site, hospital, command, name):
    for path in ("stays.parquet", name):
        hospital.stays.to_parquet(site / path)
    edit_site(site, tables={"stays": "stays.parquet", "measurements": "measurements.csv", "codes": "codes.csv"})
    before = (site / name).read_bytes()
    refused = run_site_command(command, site, "--out", site / name)
    assert (refused.exit_code, "somewhere else" in refused.stderr, (site / name).read_bytes()) == (2, True, before)


@pytest.mark.parametrize("daily", [False, True])
def test_as_of_run_uses_nothing_that_the_fit_saw_later(workspace, hospital, tmp_path, daily):
    then = shutil.copytree(workspace, tmp_path / "then")
    site_adapter.fit(then, tables=export_known_rows(hospital, UNTIL))
    expected = site_adapter.score(then, as_of=UNTIL, tables=export_known_rows(hospital, UNTIL))
    site_adapter.fit(workspace)
    today = site_adapter.score(workspace)
    assert_same_risks(site_adapter.score(workspace, as_of=UNTIL, daily=daily), expected, 400)
    assert (today.merge(expected, on="node_id").eval("risk_x - risk_y").abs() > 1e-4).any()
    assert set(site_adapter.replay(workspace, 2).result) == {"same"}
    pd.testing.assert_frame_equal(site_adapter.score(workspace), today)


def test_date_order_of_the_fit_applies_to_an_ambiguous_window(workspace, hospital):
    def format_dates(tables, order="%d/%m"):
        return {
            name: table.assign(
                **{c: table[c].dt.strftime(f"{order}/%Y %H:%M") for c in table.select_dtypes("datetime")}
            )
            for name, table in tables.items()
        }

    now = UNTIL + 9 * DAY
    window = export_two_weeks(hospital, now)
    window["stays"] = window["stays"][window["stays"].admitted_at >= UNTIL]
    unfitted = site_adapter.check(workspace, tables=format_dates(window))
    assert {finding.code for finding in unfitted.findings if finding.severity == "error"} == {"time-ambiguous"}
    site_adapter.fit(workspace, until=UNTIL, tables=format_dates(hospital.tables))
    assert_same_risks(
        site_adapter.score(workspace, tables=format_dates(window)), site_adapter.score(workspace, tables=window), 20
    )
    assert site_adapter.check(workspace, tables=format_dates(window)).ok
    with pytest.raises(site_adapter.ChecksFailed, match="time-ambiguous"):
        site_adapter.score(workspace, tables=format_dates(window, "%m/%d"))


def test_predictions_wait_for_a_late_feed(site, fitted, hospital):
    now = fitted[1].dropna(subset="risk").predicted_at.dt.tz_localize(None).loc[lambda times: times > UNTIL].iloc[40]
    cut = export_known_rows(hospital, now) | {
        "measurements": export_known_rows(hospital, now - 1.4 * DAY)["measurements"]
    }
    first = site_adapter.score(site, as_of=now, daily=True, tables=cut)
    assert_same_risks(first, fitted[1], 400)
    assert set(first.status[first.predicted_at == now.tz_localize("UTC")]) == {"not yet due"}
    assert set(site_adapter.replay(site, len(site_adapter.runs(site))).result) == {"same"}
    second = site_adapter.score(site, as_of=now, daily=True)
    assert_same_risks(second, fitted[1], first.risk.count() + 1)


def test_new_stays_that_lose_a_feature_stop_a_daily_run(site, hospital):
    site_adapter.score(site, as_of=UNTIL, daily=True)
    stays = hospital.stays
    recoded = stays.sex.mask(stays.admitted_at.between(UNTIL, UNTIL + 9 * DAY) & (stays.sex == "male"), "m")
    with pytest.raises(site_adapter.ChecksFailed, match=r"feed-changed.*'sex'"):
        site_adapter.score(site, as_of=UNTIL + 9 * DAY, daily=True, tables={"stays": stays.assign(sex=recoded)})


def test_returning_patients_without_look_back_stop_a_daily_run(workspace, hospital):
    drugs = {"codes": hospital.codes[hospital.codes.system == "drug"]}
    site_adapter.fit(workspace, until=UNTIL, tables=drugs)
    site_adapter.score(workspace, as_of=UNTIL, daily=True, tables=drugs)
    window = export_two_weeks(replace(hospital, **drugs), now := UNTIL + 13 * DAY)
    short = window | {"codes": window["codes"][window["codes"].time > now - 14 * DAY]}
    with pytest.raises(site_adapter.ChecksFailed, match="returning patients"):
        site_adapter.score(workspace, as_of=now, daily=True, tables=short)
    assert site_adapter.score(workspace, as_of=now, daily=True, tables=window).new.any()


def test_codes_of_a_stay_outside_the_window_stop_a_daily_run(workspace, hospital):
    billed = hospital.stays[["stay_id"]].assign(system="icd10", code="A41.9")
    site_adapter.fit(workspace, until=UNTIL, tables={"codes": [hospital.codes, billed]})
    site_adapter.score(workspace, as_of=UNTIL, daily=True, tables={"codes": [hospital.codes, billed]})
    window = export_two_weeks(hospital, now := UNTIL + 13 * DAY)
    window["codes"] = [window["codes"], billed]
    with pytest.raises(site_adapter.ChecksFailed, match="stay-missing"):
        site_adapter.score(workspace, as_of=now, daily=True, tables=window)
    stays = export_known_rows(hospital, now)["stays"]
    window["stays"] = stays[stays.patient_id.isin(window["stays"].patient_id)]
    scores = site_adapter.score(workspace, as_of=now, daily=True, tables=window)
    assert_same_risks(scores, site_adapter.score(workspace, tables={"codes": [hospital.codes, billed]}), 30)


def test_daily_run_after_extract_end_raises_no_warning(workspace, hospital, caplog):
    edit_site(workspace, extract_end="2023-05-01")
    site_adapter.fit(workspace)
    caplog.clear()
    scores = site_adapter.score(workspace, as_of=UNTIL, daily=True, tables=export_two_weeks(hospital, UNTIL))
    assert (scores.risk.count() > 30, "time-past-end" in caplog.text) == (True, False)


def test_expiry_is_announced_and_renewal_keeps_fit_and_record(workspace, shipped, tmp_path, monkeypatch):
    def export_bundle(days):
        expires, out = date.today() + days * DAY, tmp_path / f"{days}.bundle"
        bundle_builder.export(shipped / "run", shipped / "home.key", out, model_version=5, expires=expires)
        return out

    site_adapter.update(workspace, export_bundle(10))
    assert "The bundle expires after" in run_site_command("fit", workspace, "--use-outcomes").stderr
    before, summary = site_adapter.score(workspace), site_adapter.share(workspace, name="A")

    class FutureDatetime(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + 20 * DAY

    monkeypatch.setattr(loading, "datetime", FutureDatetime)
    assert run_site_command("check", workspace).exit_code == 3
    assert "has a fit" in run_site_command("update", workspace, "--bundle", export_bundle(400)).stdout
    pd.testing.assert_frame_equal(site_adapter.score(workspace), before)
    assert set(site_adapter.replay(workspace, 1).result) == {"same"}
    assert set(bundle_builder.pool([summary, site_adapter.share(workspace, name="B")]).estimates.sites) == {2}


def test_missing_look_back_is_detected_when_codes_arrive_at_discharge(workspace, hospital):
    stays, now = hospital.stays, UNTIL + 13 * DAY
    billed = stays[["stay_id"]].assign(system="icd10", code="A41.9")
    site_adapter.fit(workspace, until=UNTIL, tables={"codes": billed})
    site_adapter.score(workspace, as_of=UNTIL, daily=True, tables={"codes": billed})
    recent = stays[stays.admitted_at.between(now - 14 * DAY, now)]
    whole = stays[stays.patient_id.isin(recent.patient_id)]

    def run_daily(selected_stays):
        tables = {"stays": selected_stays, "codes": billed[billed.stay_id.isin(selected_stays.stay_id)]}
        return site_adapter.score(workspace, as_of=now, daily=True, tables=tables)

    with pytest.raises(site_adapter.ChecksFailed, match="returning patients"):
        run_daily(recent)
    assert_same_risks(run_daily(whole), site_adapter.score(workspace, tables={"codes": billed}), 30)
