"""Numbers, units, text and duplicate rows are read as written, or reported."""

import numpy as np
import pytest

from tests.hospitals import ONE_STAY, STAYS, CheckedExtract


def check_results(tmp_path, name, unit, cells, site=None, **feature):
    """Check one stay for each `value,unit` cell."""
    stays = STAYS + "".join(f"{index},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(len(cells)))
    labs = "patient_id,name,time,value,unit\n" + "".join(
        f"p{index},{name},2031-03-02 09:10,{cell}\n" for index, cell in enumerate(cells)
    )
    task = {"features": {name: {"kind": "last", "unit": unit} | feature}}
    return CheckedExtract(tmp_path, task, site, stays=stays, measurements=labs)


@pytest.mark.parametrize(
    ("name", "unit", "expected", "cells"),
    [
        ("hemoglobin", "g/dL", 9.1, ["9.1,g/dL", "91,g/L", "5.65,mmol/L", "91 g/L,", "9.1,GM/DL"]),
        ("creatinine", "mg/dL", 1.0, ["88.4,µmol/L", "88.4,umol/l", "88.4,micromol/L", "1,mg/dl"]),
        ("platelets", "10*3/uL", 250, ["250,K/uL", "250,10^9/L", "250,x10E9/L", "250000,/mm3", "250,G/L"]),
        ("temperature", "Cel", 37, ["98.6,[degF]", "98.6,°F", "37,deg C"]),
        ("calcium", "mg/dL", 10.02, ["2.5,mmol/L", "5,mEq/L"]),
        ("glucose", "mmol/L", 5.55, ["100,mg/dL", "1,g/L"]),
        ("bun", "mg/dL", 14.0, ["5,mmol/L"]),
        ("hba1c", "%", 7.0, ["53,mmol/mol"]),
        ("pco2", "mm[Hg]", 39.75, ["5.3,kPa", "39.75,mm Hg"]),
        ("pulse", "1/min", 80, ["80,bpm", "80,{beats}/min"]),
    ],
)
def test_units_are_converted(tmp_path, name, unit, expected, cells):
    checked = check_results(tmp_path, name, unit, cells)
    assert checked.report.ok
    assert list(checked.get_values(name).values()) == pytest.approx([expected] * len(cells), rel=1e-3)


def test_unknown_unit_is_an_error_that_names_it_until_it_is_mapped(tmp_path):
    finding = check_results(tmp_path, "hemoglobin", "g/dL", ["9.1,g/dL", "91,grams a litre"]).get_finding(
        "unit-unknown"
    )
    assert (finding.severity, finding.rows) == ("error", (3,))
    assert "grams a litre" in finding.message
    site = {"units": {"grams a litre": "g/L"}}
    assert check_results(tmp_path, "hemoglobin", "g/dL", ["91,grams a litre"], site).get_values("hemoglobin") == {
        "0": 9.1
    }


@pytest.mark.parametrize(
    ("name", "unit", "cells", "likely_unit"),
    [("creatinine", "mg/dL", ["80,", "75,", "91,"], "umol/L"), ("temperature", "Cel", ["98.9,C"], "[degF]")],
)
def test_values_of_the_wrong_magnitude_suggest_a_unit(tmp_path, name, unit, cells, likely_unit):
    finding = check_results(tmp_path, name, unit, cells).get_finding("unit-suspect")
    assert finding.severity == "error"
    assert f"They look like {likely_unit}" in finding.message


def test_site_yaml_gives_the_unit_of_rows_without_one(tmp_path):
    checked = check_results(
        tmp_path, "creatinine", "mg/dL", ["88.4,", "2,mg/dL"], {"measurements": {"creatinine": {"unit": "umol/L"}}}
    )
    assert list(checked.get_values("creatinine").values()) == pytest.approx([1, 2], rel=1e-3)


def test_bounds_and_unreadable_values(tmp_path):
    checked = check_results(
        tmp_path, "x", None, ["<0.01,", "> 5,", "NEG,", "___,", "None,", ",", "NULL,", "2,", '"1,2",']
    )
    assert list(checked.get_values("x").values()) == [0.01, 5, None, None, None, None, None, 2, 1.2]
    assert checked.get_finding("number-unreadable").rows == (4, 5, 6)
    assert checked.report.rows[1].set_aside == {"number-unreadable": 3, "not measured": 2}
    assert checked.report.rows[1].used == 4


@pytest.mark.parametrize(
    ("other", "source", "expected"),
    [
        ("7", {}, None),
        ("7.5", {}, 1200),
        ('"7,5"', {}, 1.2),
        ("7", {"decimal": "point"}, 1200),
        ("7", {"decimal": "comma"}, 1.2),
    ],
)
def test_comma_before_three_digits_needs_evidence(tmp_path, other, source, expected):
    checked = check_results(tmp_path, "x", None, ['"1,200",', f"{other},"], {"tables": {"measurements": source}})
    if expected is None:
        assert checked.errors == {"number-ambiguous"}
    else:
        assert (checked.errors, checked.get_values("x")["0"]) == (set(), expected)


def test_text_stays_as_written(tmp_path):
    stays = STAYS + "1,007,2031-03-01 08:00,2031-03-09 12:00,70\n2,7,2031-03-01 08:00,2031-03-09 12:00,70\n"
    checked = CheckedExtract(
        tmp_path,
        {"features": {"sodium": {"kind": "last"}}},
        {"measurements": {"sodium": {"names": ["NA"]}}},
        stays=stays,
        measurements="patient_id,name,value,time\n007,NA,140,2031-03-02 09:00\n",
        codes="patient_id,system,code,time\n007,local,042,2031-03-02 09:00\n007,local,NA,2031-03-02 09:00\n",
    )
    assert checked.get_values("sodium") == {"1": 140, "2": None}
    assert checked.get_groups("1") == {"local:042", "local:na"}


def test_query_reads_its_files_without_losing_zeros(tmp_path):
    sql = "select mrn as patient_id, 'icd9cm' as system, dx as code, seen as time from 'dx.csv' where rank < 10"
    dx = "Title\n\nmrn;dx;seen;rank\np;042;2031-03-02 09:00;9\np;4280;2031-03-02 09:00;10\n"
    assert CheckedExtract(tmp_path, site={"tables": {"codes": {"sql": sql}}}, dx=dx).get_groups() == {
        "icd10:B20",
        "icd10:B20-B20",
    }


def test_query_literals_do_not_select_the_header_row(tmp_path):
    sql = "select *, if(version = '9', 'own', 'p') as system from 'dx.csv' where '10' <> 'x'"
    dx = "patient_id,code,time,version\np,10,2031-03-02 09:00,9\n"
    assert CheckedExtract(tmp_path, site={"tables": {"codes": {"sql": sql}}}, dx=dx).get_groups() == {"own:10"}


@pytest.mark.parametrize(
    "sql", ["select 1; select 2", "copy (select 1) to 'x.csv'", "select secret::int from 'dx.csv'"]
)
def test_failed_query_is_a_finding_without_values(tmp_path, monkeypatch, sql):
    monkeypatch.chdir(tmp_path)  # where `copy` would write
    finding = CheckedExtract(tmp_path, site={"tables": {"codes": {"sql": sql}}}, dx="secret\nMrs X\n").get_finding(
        "query-failed"
    )
    assert "Mrs X" not in finding.message
    assert not (tmp_path / "x.csv").exists()


def test_duplicate_stay_is_a_note_and_a_conflicting_one_an_error(tmp_path):
    identical = CheckedExtract(tmp_path, stays=ONE_STAY + ONE_STAY.splitlines()[1])
    assert (identical.errors, identical.status, identical.get_finding("row-repeated").severity) == (
        set(),
        {"1": "scored"},
        "note",
    )
    differing = CheckedExtract(tmp_path, stays=ONE_STAY + ONE_STAY.splitlines()[1].replace(",70", ",71"))
    assert (differing.errors, differing.get_finding("key-conflict").rows) == ({"key-conflict"}, (2, 3))


def test_integers_written_as_floats_are_unchanged(tmp_path):
    task = {"features": {"ward": {"kind": "category", "values": ["3", "4"]}}}
    stays = "stay_id,patient_id,admitted_at,discharged_at,ward\n1,5,2031-03-01 08:00,,3.0\n2,6,2031-03-01 08:00,,\n"
    checked = CheckedExtract(
        tmp_path, task, stays=stays, codes="stay_id,system,code,time\n1.0,local,12.0,2031-03-02 09:00\n"
    )
    assert (checked.get_values("ward"), checked.get_groups()) == ({"1": "3", "2": None}, {"local:12"})


def test_errors_in_several_files_are_reported_in_one_pass(tmp_path):
    checked = CheckedExtract(
        tmp_path,
        {"features": {"hemoglobin": {"kind": "last", "unit": "g/dL"}}},
        {"tables": {"measurements": {"columns": {"time": "Drawn"}}}},
        stays=ONE_STAY + "\n1,p,2031-03-02 08:00,2031-03-09 12:00,70\n",
        measurements="Labs\npatient_id,name,value,unit,Drawn\n"
        "p,hemoglobin,9,g/dL,never\np,hemoglobin,9,ells,2031-03-02 09:00\n",
        codes="stay_id,system,code\n1,icd10cm,I10\n1,,E119\n",
    )
    errors = {
        (finding.code, finding.file, finding.rows, finding.column)
        for finding in checked.report.findings
        if finding.severity == "error"
    }
    assert errors == {
        ("key-conflict", "stays.csv", (2, 4), "stay_id"),
        ("time-unreadable", "measurements.csv", (3,), "Drawn"),
        ("unit-unknown", "measurements.csv", (4,), "value"),
        ("system-missing", "codes.csv", (3,), "system"),
    }
    assert all("Fix: " in finding.message for finding in checked.report.findings)


def test_last_flag_and_trend(tmp_path):
    hours, values = [1, 5, 6, 30], [10.0, 14.0, 11.0, 12.5]
    rows = [
        f"p,x,{value},2031-03-0{1 + (8 + hour) // 24} {(8 + hour) % 24}:00,,"
        for hour, value in zip(hours, values, strict=True)
    ]
    settings = {"measurement": "x", "range": [0, 50]}
    features = {kind: {"kind": kind} | settings for kind in ("last", "trend")} | {
        "flag": {"kind": "flag", "normal": [12, 17]} | settings
    }
    header = "patient_id,name,value,time,normal_low,normal_high\n"
    labs = header + "\n".join([*rows, rows[0], "p,x,999,2031-03-03 07:00,,"])
    checked = CheckedExtract(tmp_path, {"features": features}, measurements=labs)
    assert checked.dataset.values.iloc[0].tolist() == [12.5, pytest.approx(np.polyfit(hours, values, 1)[0]), "normal"]
    with_row_range = CheckedExtract(
        tmp_path, {"features": features}, measurements=header + "p,x,12.5,2031-03-02 07:00,13.5,18"
    )
    assert (with_row_range.get_values("flag"), with_row_range.get_values("trend")) == ({"1": "abnormal"}, {"1": None})


def test_patients_give_age_and_other_columns(tmp_path):
    task = {"features": {"age": {"kind": "number"}, "sex": {"kind": "category", "values": ["female", "male"]}}}
    stays = "stay_id,patient_id,admitted_at,discharged_at\n1,a,2031-03-01 08:00,\n2,b,2031-03-01 08:00,\n"
    patients = "patient_id,born_at,sex\nb,1961-03-02,Male\na,1961-03-01,F\n"
    checked = CheckedExtract(tmp_path, task, {"values": {"sex": {"f": "female"}}}, stays=stays, patients=patients)
    assert (checked.get_values("age"), checked.get_values("sex")) == ({"1": 70, "2": 69}, {"1": "female", "2": "male"})


def test_wide_tables_globs_and_missing_markers(tmp_path):
    site = {
        "tables": {"measurements": {"file": "part*.csv", "wide": ["A", "B"], "missing": [-1]}},
        "measurements": {"x": {"names": "A"}},
    }
    task = {"features": {"x": {"kind": "last"}, "b": {"kind": "last"}}}
    first, second = "patient_id,time,A,B\np,2031-03-02 09:00,1,2\n", "b;a;time;patient_id\n-1.0;3;2031-03-02 10:00;p\n"
    assert CheckedExtract(tmp_path, task, site, part1=first, part2=second).dataset.values.iloc[0].tolist() == [3, 2]


def test_ready_made_features_are_checked_and_reported_as_unverified(tmp_path):
    task = {"features": {"x": {"kind": "last", "range": [0, 9]}, "f": {"kind": "flag"}}}
    checked = CheckedExtract(tmp_path, task, features="stay_id,x,f,predicted_at\n1,4,Abnormal,2031-03-03 08:00\n")
    assert (checked.errors, checked.dataset.values.iloc[0].tolist()) == (set(), [4, "abnormal"])
    assert "timing unverified" in checked.get_finding("timing-unverified").message
    late = CheckedExtract(tmp_path, task, features="stay_id,x,f,predicted_at\n1,40,high,2031-03-03 09:00\n")
    assert late.errors == {"time-order", "unit-suspect", "value-unmapped"}


def test_column_name_with_sql_is_read_literally(tmp_path):
    name = 'a"; drop table stays; --'
    stays = 'stay_id,patient_id,admitted_at,discharged_at,"a""; drop table stays; --"\n1,p,2031-03-01 08:00,,4\n'
    assert CheckedExtract(tmp_path, {"features": {name: {"kind": "number"}}}, stays=stays).get_values(name) == {"1": 4}
