"""Tests the `table` command, which exports the model's input features."""

import pandas as pd

import site_adapter
from tests.hospitals import DEMO_TASK, run_site_command

DAY = pd.Timedelta(days=1)


def test_table_agrees_with_the_source_rows(workspace, hospital, tmp_path):
    results = hospital.measurements
    is_creatinine = results.name == "creatinine"
    results.assign(
        value=results.value.mask(is_creatinine, results.value * 10), unit=results.unit.mask(is_creatinine, "mg/L")
    ).to_csv(workspace / "measurements.csv", index=False)
    assert run_site_command("table", workspace, "--out", tmp_path / "t.csv").exit_code == 0
    table = pd.read_csv(tmp_path / "t.csv").set_index("stay_id")
    features = ["age", "sex", "reason_for_visit", "creatinine", "lactate", "hemoglobin", "pulse"]
    assert list(table) == ["node_id", "patient_id", "predicted_at", "status", *features, "outcome.deteriorated"]
    assert sorted(table.index) == sorted(hospital.stays.stay_id)
    scored = table[table.status == "scored"]
    rows = hospital.stays.merge(results[is_creatinine], on="patient_id")
    rows = rows[(rows.time >= rows.admitted_at - DAY) & (rows.available_at <= rows.admitted_at + DAY)]
    latest = rows.sort_values(["time", "value"]).groupby("stay_id").value.last()
    pd.testing.assert_series_equal(scored.creatinine, latest.reindex(scored.index), check_names=False)
    assert (scored["outcome.deteriorated"] == hospital.stays.set_index("stay_id").deteriorated[scored.index]).all()
    assert table.loc[table.status != "scored", features].isna().all(axis=None)


def test_table_needs_no_bundle_or_outcome_and_escapes_formulas(workspace, hospital, tmp_path):
    stays = hospital.stays.drop(columns="deteriorated").assign(reason_for_visit="=1+1")
    table = site_adapter.table(workspace / "site.yaml", task=DEMO_TASK, out=tmp_path / "t.csv", tables={"stays": stays})
    assert ("outcome.deteriorated" in table, set(table.reason_for_visit.dropna())) == (False, {"=1+1"})
    assert set(pd.read_csv(tmp_path / "t.csv").reason_for_visit.dropna()) == {"'=1+1"}


def test_table_fails_on_check_errors_and_never_overwrites_the_extract(workspace, hospital, tmp_path):
    assert run_site_command("table", workspace, "--task", DEMO_TASK, "--out", workspace / "stays.csv").exit_code == 2
    hospital.stays.drop(columns="sex").to_csv(workspace / "stays.csv", index=False)
    result = run_site_command("table", workspace, "--out", tmp_path / "t.csv")
    assert (result.exit_code, "column-missing" in result.stderr, (tmp_path / "t.csv").exists()) == (1, True, False)
