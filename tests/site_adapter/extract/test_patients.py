"""A patient's identity, age and death are reconciled across all rows."""

import json
from datetime import datetime

import pandas as pd
import pytest

from site_adapter.extract.identities import resolve_merges
from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import STAYS, CheckedExtract, run_site_command

READ_OUTCOMES = PipelineOptions("optional")
STAYS_WITH_DEATHS = "stay_id,patient_id,admitted_at,discharged_at,died_at,died_in_stay\n"
DEATH_TASK = {
    "features": {"age": {"kind": "number", "required": False}},
    "outcomes": {"here": {"kind": "death"}, "soon": {"kind": "death", "within": "30d"}},
}
AGE_TASK = {"features": {"age": {"kind": "number", "range": [0, 120]}}}


def test_death_on_the_day_of_discharge_is_in_that_stay(tmp_path):
    rows = (
        "midnight,a,2031-03-01 08:00,2031-03-05 00:00,2031-03-05 22:20,\n"
        "minute past,b,2031-03-01 08:00,2031-03-05 00:01,2031-03-05 23:08,\n"
        "next day,c,2031-03-01 08:00,2031-03-05 12:00,2031-03-06 00:30,\n"
        "went home,d,2031-03-01 08:00,2031-03-05 12:00,2031-03-05 22:20,no\n"
        "moved on,e,2031-03-01 08:00,2031-03-05 12:00,,\n"
        "moved to,e,2031-03-05 13:00,2031-03-05 20:00,2031-03-05,\n"
        "said so,f,2031-03-01 08:00,2031-03-05 23:50,2031-03-06 00:10,yes\n"
    )
    task = DEATH_TASK | {"predict_at": "admission + 1h"}
    checked = CheckedExtract(
        tmp_path, task, {"timezone": "America/New_York"}, READ_OUTCOMES, stays=STAYS_WITH_DEATHS + rows
    )
    dead = {stay for stay, label in checked.get_labels("here").items() if label == 1}
    assert dead == {"midnight", "minute past", "moved to", "said so"}
    assert set(checked.get_labels("here").values()) == {0, 1} and set(checked.get_labels("soon").values()) == {1}


def test_any_death_record_applies_to_every_stay(tmp_path):
    rows = "".join(f"{patient}1,{patient},2031-03-01 08:00,2031-03-05 12:00,,no\n" for patient in "abcde") + (
        "a2,a,2031-03-10 08:00,2031-03-15 12:00,2031-03-15 12:00,\n"
        "b2,b,2031-03-10 08:00,2031-03-15 12:00,,yes\n"
        "d2,d,2031-03-10 08:00,2031-03-15 12:00,,yes\n"
        "d3,d,2031-03-20 08:00,2031-03-25 12:00,,\n"
    )
    checked = CheckedExtract(
        tmp_path,
        DEATH_TASK,
        {"tables": {"patients": ["patients.csv", "registry.csv"]}},
        READ_OUTCOMES,
        stays=STAYS_WITH_DEATHS + rows,
        patients="patient_id,age\n" + "".join(f"{patient},70\n" for patient in "abcde"),
        registry="patient_id,died_at\nc,2031-03-20\nd,2031-09-01\n",
    )
    assert [checked.get_labels("soon")[f"{patient}1"] for patient in "abcde"] == [1, 1, 1, 1, 0]
    assert {stay for stay, label in checked.get_labels("here").items() if label} == {"a2", "b2", "d2"}
    assert checked.status["d3"] == "set aside: death before admission"
    assert (checked.get_finding("deaths-differ").file, checked.get_finding("deaths-differ").rows) == (
        "registry.csv",
        (3,),
    )
    assert not checked.errors


def test_table_command_labels_a_death_after_the_discharge_timestamp(tmp_path):
    (tmp_path / "stays.csv").write_text(STAYS_WITH_DEATHS + "1,p,2031-03-01 08:00,2031-03-05 00:01,2031-03-05 22:20,\n")
    (tmp_path / "site.yaml").write_text("timezone: UTC\nextract_end: 2031-12-31\ntables: {stays: stays.csv}\n")
    (tmp_path / "task.yaml").write_text(json.dumps(DEATH_TASK | {"name": "t", "predict_at": "admission + 24h"}))
    run_site_command("table", tmp_path / "site.yaml", "--task", tmp_path / "task.yaml", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["outcome.here"].tolist() == [1]


def test_later_death_changes_no_earlier_status_or_label(tmp_path):
    deaths = ["", "2031-03-05 22:20", "2031-06-01", "some day"]
    rows = "".join(f"{index},p{index},2031-03-01 08:00,2031-03-05 12:00,{died},\n" for index, died in enumerate(deaths))
    task = DEATH_TASK | {"predict_at": "discharge", "outcomes": {"soon": DEATH_TASK["outcomes"]["soon"]}}
    checked = CheckedExtract(tmp_path, task, request=READ_OUTCOMES, stays=STAYS_WITH_DEATHS + rows)
    assert set(checked.status.values()) == {"scored"} and not checked.dataset.not_at_risk["soon"].any()
    assert checked.get_labels("soon") == {"0": 0, "1": 1, "2": 0, "3": None}
    early = CheckedExtract(
        tmp_path, DEATH_TASK, None, READ_OUTCOMES, datetime(2031, 3, 5, 18), stays=STAYS_WITH_DEATHS + rows
    )
    assert early.get_labels("here")["0"] == early.get_labels("here")["1"] == "pending"


def test_death_in_a_stay_excludes_readmission(tmp_path):
    rows = "".join(
        f"{index},p{index},2031-03-01 08:00,2031-03-05 00:01,{end}\n"
        for index, end in enumerate([",", "2031-03-05 22:20,", "2031-03-05 22:20,yes"])
    )
    task = DEATH_TASK | {"predict_at": "discharge", "outcomes": {"y": {"kind": "readmission"}}}
    checked = CheckedExtract(tmp_path, task, request=READ_OUTCOMES, stays=STAYS_WITH_DEATHS + rows)
    assert checked.get_labels() == {"0": 0, "1": None, "2": None}
    assert checked.dataset.not_at_risk["y"].tolist() == [False, False, True]


def test_undated_death_gives_an_unknown_label(tmp_path):
    rows = "1,a,2031-03-01 08:00,2031-03-05 12:00,,\n2,a,2031-06-01 08:00,2031-06-05 12:00,,\n"
    checked = CheckedExtract(
        tmp_path,
        DEATH_TASK,
        request=READ_OUTCOMES,
        stays=STAYS_WITH_DEATHS + rows,
        patients="patient_id,deceased\na,true\n",
    )
    assert checked.get_labels("soon") == checked.get_labels("here") == {"1": 0, "2": None}
    assert checked.get_finding("time-missing").rows == (2,)


@pytest.mark.parametrize("rows", ["p,,\n", "p,,\nstranger,2031-01-01,1950-01-01\n"])
def test_patients_with_no_death_or_birth_read_normally(tmp_path, rows):
    checked = CheckedExtract(
        tmp_path, DEATH_TASK, request=READ_OUTCOMES, patients="patient_id,died_at,born_at\n" + rows
    )
    assert (checked.errors, checked.get_labels("here"), checked.get_values("age")) == (set(), {"1": 0}, {"1": 70})


def test_placeholder_ids_do_not_merge_patients(tmp_path):
    ids = ["NULL", "NULL", "\\N", "unknown", "p", "q", "r", "0", "0"]
    rows = "".join(
        f"{index},{patient},2031-03-{2 * index + 1:02} 08:00,2031-03-{2 * index + 2:02} 08:00,70\n"
        for index, patient in enumerate(ids)
    )
    task = {"predict_at": "discharge", "outcomes": {"y": {"kind": "readmission"}}}
    codes = "patient_id,stay_id,system,code\nNULL,4,icd10cm,I50.9\n"
    checked = CheckedExtract(tmp_path, task, request=READ_OUTCOMES, stays=STAYS + rows, codes=codes)
    assert [checked.status[stay] for stay in "0123"] == ["set aside: no patient id"] * 4
    assert checked.get_finding("id-missing").rows == (2, 3, 4, 5)
    assert checked.get_labels() == {"4": 0, "5": 0, "6": 0, "7": 1, "8": 0}
    assert "icd10:I50" in checked.get_groups("4")


def test_merged_ids_are_one_person(tmp_path):
    task = {
        "predict_at": "discharge",
        "features": {"age": {"kind": "number"}, "cci": {"kind": "charlson"}},
        "outcomes": {"y": {"kind": "readmission"}, "soon": {"kind": "death", "within": "60d"}},
    }
    checked = CheckedExtract(
        tmp_path,
        task,
        request=READ_OUTCOMES,
        stays=STAYS_WITH_DEATHS
        + "1,old,2031-03-01 08:00,2031-03-05 12:00,,\n2,new,2031-03-10 08:00,2031-03-15 12:00,,\n",
        patients="patient_id,born_at,died_at,merged_into\nold,1950-01-01,2031-04-20,new\nnew,1960-01-01,,\nolder,,,old\n",
        codes="patient_id,system,code,time\nolder,icd10cm,C78.7,2031-01-01 10:00\n",
    )
    assert list(checked.dataset.nodes.patient_id) == ["new", "new"] and not checked.errors
    assert (checked.get_labels(), checked.get_labels("soon")) == ({"1": 1, "2": 0}, {"1": 1, "2": 1})
    assert (checked.get_values("cci"), checked.get_values("age")) == ({"1": 6, "2": 6}, {"1": 71, "2": 71})


def test_cyclic_merges_resolve_to_the_lowest_id():
    assert resolve_merges([("b", "a"), ("a", "b"), ("c", "c")]) == {"b": "a"}


def test_conflicting_patient_rows_are_reported(tmp_path):
    checked = CheckedExtract(tmp_path, patients="patient_id,born_at\np,1950-01-01\np,1960-01-01\n")
    assert checked.get_finding("key-conflict").rows == (2, 3)


def test_stay_that_was_never_closed_has_no_known_end(tmp_path):
    rows = "1,p,2031-03-01 08:00,,,\n2,p,2031-05-01 08:00,2031-05-04 08:00,2031-05-04 08:00,\n3,q,2031-05-02 08:00,,,\n"
    task = DEATH_TASK | {"outcomes": DEATH_TASK["outcomes"] | {"long": {"kind": "discharge", "after": "3d"}}}
    checked = CheckedExtract(tmp_path, task, request=READ_OUTCOMES, stays=STAYS_WITH_DEATHS + rows)
    assert checked.get_labels("long") == {"1": None, "2": 0, "3": 1}
    assert (checked.get_labels("here")["1"], checked.get_labels("soon")["1"]) == (None, 0)
    assert checked.get_finding("stay-never-closed").rows == (2,)


def format_stays(ages, column="age"):
    rows = "".join(f"{index},p{index},2104-03-01 08:00,2104-03-09 08:00,{age}\n" for index, age in enumerate(ages))
    return STAYS.replace("age", column) + rows


def test_age_is_converted_to_years_from_its_unit(tmp_path):
    stays = format_stays(["18 months", "45", "6 wks", "70 y", "300", "> 89", "999"])
    ages = CheckedExtract(tmp_path, AGE_TASK, {"extract_end": "2200-01-01"}, stays=stays).get_values("age")
    assert list(ages.values()) == pytest.approx([1.5, 45, 42 / 365.25, 70, 91, 89, None])


def test_cohort_uses_the_unit_and_bound_of_an_age(tmp_path):
    task, stays = {"cohort": {"age": {"min": 18, "max": 89}}}, format_stays(["18 months", "<18", "18", "89", ">89"])
    checked = CheckedExtract(tmp_path, task, {"extract_end": "2200-01-01"}, stays=stays)
    assert set(checked.get_values("age")) == {"2", "3"}


@pytest.mark.parametrize(
    ("feature", "births", "expected"),
    [
        ({"range": [0, 120]}, ["1804-03-01", "1800-01-01", "2034-03-02", "1900-01-01"], [91, 91, 69, None]),
        ({"range": [18, 90]}, ["1804-03-01"], [90]),
        ({"unit": "days"}, ["2104-02-20"], [10]),
    ],
)
def test_age_is_computed_from_birth(tmp_path, feature, births, expected):
    task, site = {"features": {"age": {"kind": "number"} | feature}}, {"extract_end": "2200-01-01"}
    assert (
        list(CheckedExtract(tmp_path, task, site, stays=format_stays(births, "born_at")).get_values("age").values())
        == expected
    )


def test_birth_is_carried_forward_to_the_next_stay(tmp_path):
    rows = "1,p,2031-03-01 08:00,2031-03-09 08:00,1961-04-01\n2,p,2031-05-01 08:00,2031-05-09 08:00,\n"
    assert CheckedExtract(tmp_path, stays=STAYS.replace("age", "born_at") + rows).get_values("age") == {
        "1": 69,
        "2": 70,
    }


def test_time_in_the_repeated_hour_is_noted(tmp_path):
    times = ["2031-11-02 00:59", "2031-11-02 01:30", "2031-11-02 02:00", "2031-11-02 01:30-04:00", "2031-03-09 02:30"]
    rows = "".join(f"{index},p{index},{time},2031-12-01 12:00,70\n" for index, time in enumerate(times))
    finding = CheckedExtract(tmp_path, site={"timezone": "America/New_York"}, stays=STAYS + rows).get_finding(
        "time-repeated"
    )
    assert (finding.severity, finding.rows) == ("note", (3,))


def test_unclosed_stay_gets_no_image_of_the_next_stay(tmp_path):
    checked = CheckedExtract(
        tmp_path,
        {"predict_at": "each_image", "features": {"film": {"kind": "image"}}},
        stays=STAYS_WITH_DEATHS + "1,p,2031-03-01 08:00,,,\n2,p,2031-05-01 08:00,2031-05-04 08:00,,\n",
        images="patient_id,path,time,embedding\np,a.png,2031-03-02 09:00,[1]\np,b.png,2031-05-02 09:00,[1]\n",
    )
    assert checked.dataset.nodes[["stay_id", "film_path"]].to_numpy().tolist() == [["1", "a.png"], ["2", "b.png"]]
