"""Injects one fault at a time into a valid extract, and asserts that `check` reports it."""

import json

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle_builder.demo.synthetic import simulate
from tests.hospitals import DEMO_TASK, CheckedExtract, edit_site, run_site_command

HOUR = pd.Timedelta(hours=1)


def sample_rows(table, share=0.3):
    return np.random.default_rng(0).random(len(table)) < share


def replace_cells(table, rows, **columns):
    return table.assign(**{name: table[name].astype(object).mask(rows, value) for name, value in columns.items()})


def replace_results(table, measurement, **columns):
    return replace_cells(table, table.name == measurement, **columns)


ERRORS = {
    "no admission column": ("stays", lambda table: table.drop(columns="admitted_at"), "column-missing"),
    "no feature column": ("stays", lambda table: table.drop(columns="sex"), "column-missing"),
    "no stays": ("stays", lambda table: table[:0], "table-empty"),
    "conflicting stay": ("stays", lambda table: pd.concat([table, table[:1].assign(age=19)]), "key-conflict"),
    "ids as exponents": (
        "stays",
        lambda table: replace_cells(table, sample_rows(table), patient_id="1.2E+11"),
        "id-mangled",
    ),
    "times swapped": (
        "stays",
        lambda table: table.assign(admitted_at=table.discharged_at, discharged_at=table.admitted_at),
        "time-order",
    ),
    "mixed date orders": (
        "stays",
        lambda table: table.assign(
            admitted_at=table.admitted_at.dt.strftime("%d/%m/%Y").mask(
                sample_rows(table), table.admitted_at.dt.strftime("%m/%d/%Y")
            )
        ),
        "time-ambiguous",
    ),
    "age in days": ("stays", lambda table: table.assign(age=table.age * 365), "unit-suspect"),
    "age in words": ("stays", lambda table: table.assign(age="elderly"), "number-unreadable"),
    "age marker": ("stays", lambda table: replace_cells(table, sample_rows(table), age=999), "value-implausible"),
    "one age": ("stays", lambda table: table.assign(age=50), "feature-constant"),
    "sex as numbers": ("stays", lambda table: table.assign(sex=(table.sex == "male") + 1), "value-unmapped"),
    "sex empty": ("stays", lambda table: table.assign(sex=None), "feature-empty"),
    "no labs": ("measurements", lambda table: table[:0], "table-empty"),
    "lab renamed": ("measurements", lambda table: replace_results(table, "creatinine", name="CREA"), "feature-empty"),
    "unknown unit": (
        "measurements",
        lambda table: replace_results(table, "creatinine", unit="mg/stone"),
        "unit-unknown",
    ),
    "unit left out": (
        "measurements",
        lambda table: replace_results(table, "creatinine", unit=None, value=table.value * 88.4),
        "unit-suspect",
    ),
    "unit mislabelled": (
        "measurements",
        lambda table: replace_results(table, "hemoglobin", value=table.value * 10),
        "unit-suspect",
    ),
    "labs swapped": (
        "measurements",
        lambda table: table.assign(name=table.name.replace({"creatinine": "pulse", "pulse": "creatinine"}), unit=None),
        "unit-suspect",
    ),
    "units mixed": (
        "measurements",
        lambda table: replace_cells(table, sample_rows(table) & (table.name == "creatinine"), value=table.value * 88.4),
        "value-implausible",
    ),
    "ambiguous commas": ("measurements", lambda table: table.assign(value="1,200"), "number-ambiguous"),
    "zeros lost from ids": (
        "measurements",
        lambda table: table.assign(patient_id=table.patient_id.astype(int)),
        "id-mismatch",
    ),
    "other ids": ("measurements", lambda table: table.assign(patient_id="X" + table.patient_id), "id-mismatch"),
    "times unreadable": (
        "measurements",
        lambda table: replace_cells(table, sample_rows(table), time="########"),
        "time-unreadable",
    ),
    "times empty": ("measurements", lambda table: replace_cells(table, sample_rows(table), time=None), "time-missing"),
    "wrong year": ("measurements", lambda table: table.assign(time=table.time - 9_000 * HOUR), "feature-empty"),
    "lab feed gap": ("measurements", lambda table: table[table.time.dt.month != 4], "feed-gap"),
    "drug feed gap": ("codes", lambda table: table[(table.system != "drug") | (table.time.dt.month != 4)], "feed-gap"),
    "no system": ("codes", lambda table: table.drop(columns="system"), "system-missing"),
    "wrong system": (
        "codes",
        lambda table: table.assign(system=table.system.replace("icd10cm", "icd9cm")),
        "code-malformed",
    ),
    "codes as numbers": (
        "codes",
        lambda table: replace_cells(table, sample_rows(table), system="icd9cm", code="42"),
        "code-lost-zeros",
    ),
    "codes as dates": (
        "codes",
        lambda table: replace_cells(table, sample_rows(table), code="01-Mar"),
        "text-became-date",
    ),
    "several codes a cell": ("codes", lambda table: table.assign(code=table.code + ", I10"), "code-malformed"),
}
WARNINGS = {
    "labs mostly lost": ("measurements", lambda table: table[sample_rows(table, 0.1)], "feature-missing-rate"),
    "times cut to dates": (
        "measurements",
        lambda table: table.assign(available_at=table.time.dt.strftime("%F 00:00")),
        "time-at-midnight",
    ),
    "month of stays lost": ("stays", lambda table: table[table.admitted_at.dt.month != 4], "stays-gap"),
    "outcome never occurs": ("stays", lambda table: table.assign(deteriorated=0), "outcome-unknown"),
    "outcome inverted": ("stays", lambda table: table.assign(deteriorated=1 - table.deteriorated), "outcome-rate"),
    "another language": ("stays", lambda table: table.assign(reason_for_visit="mal au ventre"), "feature-shifted"),
}


@pytest.mark.parametrize("name", [*ERRORS, *WARNINGS])
def test_each_injected_fault_is_reported(workspace, hospital, name):
    table, inject_fault, code = (ERRORS | WARNINGS)[name]
    inject_fault(hospital.tables[table]).to_csv(workspace / f"{table}.csv", index=False)
    result = run_site_command("check", workspace, "--json")
    report = json.loads(result.stdout)
    assert (code, "error" if name in ERRORS else "warning") in {
        (finding["code"], finding["severity"]) for finding in report["findings"]
    }
    assert (result.exit_code, report["ok"]) == ((1, False) if name in ERRORS else (0, True))


@pytest.mark.parametrize(("age", "severity_shift", "count"), [(30, -1.0, 700), (88, 2.0, 700), (62, 0.0, 12)])
def test_another_population_raises_no_error(workspace, age, severity_shift, count):
    report = site_adapter.check(
        workspace, tables=simulate(count, seed=age, mean_age=age, severity_shift=severity_shift).tables
    )
    assert report.ok
    assert ("feature-shifted" in set(report.to_frame().code)) == (count > 100)


def test_every_row_and_stay_is_accounted_for(workspace, hospital):
    report = site_adapter.check(workspace)
    assert {counts.table: counts.read for counts in report.rows} == {
        name: len(table) for name, table in hospital.tables.items()
    }
    assert sum(report.stays.values()) == len(hospital.stays)
    is_long_enough = hospital.stays.discharged_at - hospital.stays.admitted_at > 24 * HOUR
    assert report.stays["scored"] == (is_long_enough & (hospital.stays.age >= 18)).sum()
    assert "passes its checks" in run_site_command("check", workspace).stdout


def test_month_with_a_feed_gap_is_refused_or_skipped(workspace, hospital):
    table, inject_fault, _ = ERRORS["drug feed gap"]
    site_adapter.fit(workspace)
    inject_fault(hospital.codes).to_csv(workspace / f"{table}.csv", index=False)
    result = run_site_command("score", workspace, "--out", workspace / "scores.csv")
    assert (result.exit_code, "2023-04" in result.stderr, (workspace / "scores.csv").exists()) == (1, True, False)
    edit_site(workspace, skip_months=["2023-04"])
    scores = site_adapter.score(workspace)
    assert scores.risk[scores.predicted_at.dt.month == 4].isna().all()
    assert scores.risk[scores.predicted_at.dt.month == 6].notna().any()


def test_check_needs_no_bundle(workspace):
    (workspace / "workspace.json").unlink()
    assert run_site_command("check", workspace / "site.yaml", "--task", DEMO_TASK).exit_code == 0
    assert run_site_command("check", workspace).exit_code == 2


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"timezon": "UTC"}, "Did you mean 'timezone'"),
        ({"timezone": "America/Chicgo"}, "Did you mean 'America/Chicago'"),
        ({"edges": {"embedder": "statc"}}, "edges.embedder: 'statc' is not valid here. Did you mean 'static'"),
        ({"measurements": {"creatnine": {"names": "x"}}}, "Did you mean 'creatinine'"),
        ({"values": {"sex": {"F": "femal"}}}, "Did you mean 'female'"),
        ({"tables": {"stays": {"file": "stays.csv", "columns": {"stayid": "x"}}}}, "Did you mean 'stay_id'"),
        ({"absent": ["creatinine"]}, "'creatinine' is required"),
        ({"edges": {"from": ["deteriorated"]}}, "cannot make edges"),
    ],
)
def test_invalid_site_yaml_gets_a_suggestion(workspace, settings, expected_message):
    edit_site(workspace, **settings)
    result = run_site_command("check", workspace)
    assert (result.exit_code, expected_message in result.stderr) == (2, True), result.stderr


def test_every_required_feature_that_is_empty_is_an_error(tmp_path):
    task = {"features": {name: {"kind": "last"} for name in "xyz"}}
    checked = CheckedExtract(tmp_path, task, measurements="patient_id,name,value,time\np,x,1,2031-03-02 09:00\n")
    assert [(finding.code, finding.column) for finding in checked.report.findings if finding.severity == "error"] == [
        ("feature-empty", "y"),
        ("feature-empty", "z"),
    ]


def test_wide_file_gets_a_hint_about_wide(tmp_path):
    checked = CheckedExtract(
        tmp_path, {"features": {"x": {"kind": "last"}}}, measurements="patient_id,time,x\np,2031-03-02,1\n"
    )
    assert any("under `wide:`" in finding.message for finding in checked.report.findings)


def test_an_outcome_whose_ids_are_of_stays_is_an_error_and_one_with_no_source_a_warning(tmp_path):
    task = {"outcomes": {"y": {"kind": "event"}}}
    assert "already had it" in CheckedExtract(tmp_path, task).get_finding("outcome-unknown").message
    checked = CheckedExtract(
        tmp_path, task, {"outcomes": {"y": "events.csv"}}, events="patient_id,time\n1,2031-03-02 09:00\n"
    )
    assert (checked.errors, "each a stay_id" in checked.get_finding("id-mismatch").message) == ({"id-mismatch"}, True)


@pytest.mark.parametrize(("factor", "change_date"), [(1 / 9, "2023-07-20"), (2.0, "2023-03-01")])
def test_a_unit_that_changes_midway_is_an_error_until_it_is_stated(workspace, hospital, factor, change_date):
    results = hospital.measurements
    is_changed = (results.name == "lactate") & (results.time > change_date)
    stable_values = results.value.mask(results.name == "lactate", 4 + results.value / 10)
    changed = results.assign(value=stable_values.mask(is_changed, stable_values * factor))
    report_with_units = site_adapter.check(workspace, tables={"measurements": changed})
    assert (report_with_units.ok, "unit-changed" in "".join(report_with_units.warnings)) == (True, True)
    report = site_adapter.check(workspace, tables={"measurements": changed.drop(columns="unit")})
    assert [(finding.code, finding.column) for finding in report.findings if finding.severity == "error"] == [
        ("unit-changed", "lactate")
    ]
    stated = results.assign(
        value=stable_values.mask(is_changed, stable_values * 9.008), unit=results.unit.mask(is_changed, "mg/dL")
    )
    assert site_adapter.check(workspace, tables={"measurements": stated}).ok


@pytest.mark.parametrize(
    ("name", "unit", "implausible_value", "plausible_value"),
    [("temp", "Cel", 98.6, 37), ("temp", "[degF]", 37, 99), ("sodium", "mEq/L", 0, 140), ("hr", "bpm", 9999, 0)],
)
def test_an_impossible_value_is_set_aside_even_if_the_task_has_no_range(
    tmp_path, name, unit, implausible_value, plausible_value
):
    rows = [f"p,{name},{plausible_value},2031-03-02 0{hour}:10\n" for hour in range(6)]
    checked = CheckedExtract(
        tmp_path,
        {"features": {name: {"kind": "last", "unit": unit}}},
        measurements="".join(
            ["patient_id,name,value,time\n", *rows, f"p,{name},{implausible_value},2031-03-02 09:10\n"]
        ),
    )
    assert (checked.get_values(name), checked.get_finding("value-implausible").rows) == ({"1": plausible_value}, (8,))


@pytest.mark.parametrize(
    ("header", "cell", "constants", "expected"),
    [
        ("UOM", "mmol/L", {}, 28.014),
        ("Einheit", "mmol/L", {}, 28.014),
        ("Nursing unit", "C", {}, 10),
        ("UOM", "mmol/L", {"unit": "NA"}, 10),
    ],
)
def test_unit_column_is_used_without_a_mapping(tmp_path, header, cell, constants, expected):
    checked = CheckedExtract(
        tmp_path,
        {"features": {"bun": {"kind": "last", "unit": "mg/dL"}}},
        {"measurements": {"bun": "L7"}, "tables": {"measurements": {"constants": constants}}},
        measurements=f"patient_id,name,value,time,{header}\np,L7,10,2031-03-02 09:00,{cell}\n",
    )
    assert checked.get_values("bun") == {"1": pytest.approx(expected)}


def test_hourly_labels_are_rejected_as_an_event_source(hospital):
    task = {"name": "t", "predict_at": "admission + 24h", "outcomes": {"y": {"kind": "event"}}}
    task["features"] = {"age": {"kind": "number"}}
    stays = hospital.stays
    labels = pd.concat(stays[["stay_id"]].assign(time=stays.admitted_at + hours * HOUR, septic=0) for hours in (1, 30))
    report = site_adapter.check({"timezone": "UTC"}, task=task, tables={"stays": stays, "outcomes.y": labels})
    assert [finding.code for finding in report.findings if finding.severity == "error"] == ["outcome-not-events"] * 2


@pytest.mark.parametrize("start", ["2023-04-01", "2023-01-01"])
def test_outcomes_from_resolves_early_months_without_events(workspace, hospital, start):
    stays = hospital.stays
    site_adapter.fit(workspace)
    assert "outcome-gap" not in set(site_adapter.check(workspace).to_frame().code)
    stays = stays.assign(deteriorated=stays.deteriorated * (stays.admitted_at >= "2023-03-31"))
    with pytest.raises(site_adapter.ChecksFailed, match="'2023-01', '2023-02', '2023-03'"):
        site_adapter.evaluate(workspace, tables={"stays": stays})
    edit_site(workspace, outcomes_from=start)
    (cohort,) = site_adapter.evaluate(workspace, tables={"stays": stays}).cohort.itertuples()
    scores = site_adapter.score(workspace).dropna(subset="risk")
    scored = scores[scores.predicted_at >= start].merge(stays, on="stay_id")
    assert (cohort.events, cohort.nodes) == (scored.deteriorated.sum(), len(scored))


def test_rows_that_are_labelled_as_no_event_are_refused(tmp_path):
    task, events = {"outcomes": {"y": {"kind": "event"}}}, "patient_id,time,Label\np,2031-03-02 09:00,0\n"
    assert CheckedExtract(tmp_path, task, {"outcomes": {"y": "e.csv"}}, e=events).errors == {"outcome-not-events"}
    filtered = {"outcomes": {"y": {"sql": "select * from 'e.csv' where label = 1"}}}
    assert CheckedExtract(tmp_path, task, filtered).errors == set()


@pytest.mark.parametrize(
    ("headers", "cells"), [("RESULT_DATE,RESULT_TIME", "2031-03-02,09:01"), ("RESULT_TIME", "1930208700")]
)
def test_unusable_result_time_is_an_error(tmp_path, headers, cells):
    task = {"features": {"x": {"kind": "last"}}}
    rows = f"patient_id,name,value,time,{headers}\np,x,5,2031-03-02 09:00,{cells}\n"
    assert CheckedExtract(tmp_path, task, measurements=rows).errors == {"result-time-unknown"}
    assert CheckedExtract(tmp_path, task, {"tables": {"measurements": {"available": "time"}}}).get_values("x") == {
        "1": 5
    }


def test_ward_and_export_time_columns_do_not_affect_values(tmp_path):
    rows = [f"p,2031-03-02 09:{minute:02},{minute},MICU,2032-01-01 06:00\n" for minute in range(60)]
    checked = CheckedExtract(
        tmp_path,
        {"features": {"x": {"kind": "last", "unit": "mg/dL"}}},
        {"tables": {"measurements": {"wide": ["x"], "ignore": ["ReportRunTime"]}}},
        measurements="".join(["patient_id,time,x,Unit,ReportRunTime\n", *rows]),
    )
    assert (checked.errors, checked.get_values("x")) == (set(), {"1": 59})


def test_blood_ranges_do_not_apply_to_urine(tmp_path):
    task = {"features": {"urine_creatinine": {"kind": "last", "unit": "mg/dL", "analyte": "creatinine"}}}
    rows = "patient_id,name,value,unit,time\np,urine_creatinine,10,mmol/L,2031-03-02 09:00\n"
    checked = CheckedExtract(tmp_path, task, measurements=rows)
    assert (checked.errors, checked.get_values("urine_creatinine")) == (set(), {"1": pytest.approx(113.12)})


def test_a_unit_that_changed_days_ago_is_an_error(workspace, hospital):
    results = hospital.measurements
    is_recent = (results.name == "creatinine") & (results.time > results.time.max() - 120 * HOUR)
    report = site_adapter.check(
        workspace, tables={"measurements": replace_cells(results, is_recent, value=results.value * 88.4)}
    )
    assert [finding.code for finding in report.findings if finding.severity == "error"] == ["unit-changed"]


def test_one_corrupt_file_of_a_glob_is_an_error(workspace, hospital):
    results = hospital.measurements
    results[200:].to_csv(workspace / "labs-1.csv", index=False)
    results[:200].assign(time="####").to_csv(workspace / "labs-2.csv", index=False)
    edit_site(workspace, tables={"stays": "stays.csv", "measurements": "labs-*.csv"})
    errors = [
        (finding.code, finding.file)
        for finding in site_adapter.check(workspace).findings
        if finding.severity == "error"
    ]
    assert errors == [("time-unreadable", "labs-2.csv")]
