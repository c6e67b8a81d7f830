"""Tests outcome labels on small hand-written extracts."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import CheckedExtract

STAYS = "stay_id,patient_id,admitted_at,discharged_at,age,died_at,planned\n"
WITH_OUTCOMES = PipelineOptions("optional")
INDEX_STAY = "900,p,2031-01-01 08:00,2031-01-25 10:00,70,,no\n"


def compute_readmission_labels(tmp_path, rows, site=None, codes=None, **options):
    task = {"predict_at": "discharge", "outcomes": {"y": {"kind": "readmission", "within": "30d"} | options}}
    return CheckedExtract(
        tmp_path, task, site, WITH_OUTCOMES, stays=STAYS + rows, **({"codes": codes} if codes else {})
    ).get_labels()


@pytest.mark.parametrize(("within", "expected"), [("30d", 1), ("16d", 1), ("15d", 0)])
def test_readmission_counts_from_discharge_regardless_of_id_order(tmp_path, within, expected):
    rows = "100,p,2031-02-10 10:00,2031-02-12 10:00,70,,no\n" + INDEX_STAY
    assert compute_readmission_labels(tmp_path, rows, within=within) == {"900": expected, "100": 0}


@pytest.mark.parametrize(("day", "expected"), [("01-25", 0), ("01-26", 1), ("02-24", 1), ("02-25", 0)])
def test_readmission_with_dates_alone(tmp_path, day, expected):
    assert (
        compute_readmission_labels(tmp_path, f"900,p,2031-01-01,2031-01-25,70,,no\n2,p,2031-{day},2031-03-01,70,,no\n")[
            "900"
        ]
        == expected
    )


def test_an_outcome_is_pending_until_its_whole_horizon_has_passed(tmp_path):
    rows = "1,p,2031-12-10 08:00,2031-12-20 10:00,70,,no\n2,p,2031-12-27 08:00,,70,,no\n"
    assert compute_readmission_labels(tmp_path, rows, {"extract_end": "2031-12-31"}) == {"1": "pending"}


def test_transfers_planned_returns_and_stays_after_death_are_no_readmissions(tmp_path):
    assert (
        compute_readmission_labels(tmp_path, INDEX_STAY + "2,p,2031-01-25 10:00,2031-01-28 10:00,70,,no\n")["900"] == 0
    )
    planned = INDEX_STAY + "2,p,2031-02-05 10:00,2031-02-08 10:00,70,,yes\n"
    assert compute_readmission_labels(tmp_path, planned)["900"] == 0
    assert compute_readmission_labels(tmp_path, planned, unplanned=False)["900"] == 1
    stay_after_death = (
        "900,p,2031-01-01 08:00,2031-01-25 10:00,70,2031-01-25 10:00,no\n2,p,2031-01-25 10:01,2031-01-26 10:00,70,,no\n"
    )
    assert compute_readmission_labels(tmp_path, stay_after_death, transfer_gap="0h")["900"] is None


@pytest.mark.parametrize(
    ("later_diagnosis", "expected"), [("icd10cm,I50.1", 1), ("icd9cm,428.0", 1), ("icd10cm,J44.1", 0)]
)
def test_same_diagnosis_compares_first_diagnoses(tmp_path, later_diagnosis, expected):
    codes = "stay_id,system,code,position\n900,icd10cm,J44.1,2\n900,icd10cm,I50.9,1\n"
    codes += f"2,{later_diagnosis},1\n2,icd10cm,I50.9,2\n"
    rows = INDEX_STAY + "2,p,2031-02-05 10:00,2031-02-08 10:00,70,,no\n"
    assert compute_readmission_labels(tmp_path, rows, codes=codes, same_diagnosis=True)["900"] == expected


def build_stays(count):
    return STAYS + "".join(f"{index},p{index},2031-03-01 08:00,2031-03-20 08:00,70,,no\n" for index in range(count))


def test_events_within_the_horizon_and_stays_not_at_risk(tmp_path):
    events = """\
        patient_id,time,available_at
        p0,2031-03-02 08:00,
        p1,2031-03-10 08:00,
        p2,2031-03-10 08:01,
        p3,2031-02-01 08:00,
        p4,2031-03-02 08:00,2031-03-05 08:00
        """
    task = {"outcomes": {"y": {"kind": "event", "within": "7d"}}}
    checked = CheckedExtract(
        tmp_path, task, {"outcomes": {"y": "events.csv"}}, WITH_OUTCOMES, stays=build_stays(6), events=events
    )
    assert checked.get_labels() == {"0": None, "1": 1, "2": 0, "3": 0, "4": None, "5": 0}
    assert list(checked.dataset.not_at_risk["y"]) == [True, False, False, False, False, False]


def test_an_outcome_without_a_source_is_unknown(tmp_path):
    checked = CheckedExtract(tmp_path, {"outcomes": {"y": {"kind": "event", "within": "7d"}}}, request=WITH_OUTCOMES)
    assert checked.get_labels() == {"1": None}
    assert "unknown, not 0" in checked.get_finding("outcome-unknown").message


def test_events_of_other_patients_leave_the_outcome_unknown_without_an_error(tmp_path):
    task, events = {"outcomes": {"y": {"kind": "event", "within": "7d"}}}, "patient_id,time\nq,2031-03-04 08:00\n"
    checked = CheckedExtract(tmp_path, task, {"outcomes": {"y": "events.csv"}}, WITH_OUTCOMES, events=events)
    assert (checked.errors, checked.get_labels()) == (set(), {"1": None})


def test_death_discharge_and_a_branch(tmp_path):
    rows = (
        "1,a,2031-03-01 08:00,2031-03-04 14:00,70,2031-03-04,no\n"
        "2,b,2031-03-01 08:00,2031-03-04 14:00,70,2031-03-20 09:00,no\n"
        "3,c,2031-03-01 08:00,2031-03-15 14:00,70,2031-03-15 14:00,no\n"
    )
    outcomes = {
        "in_hospital": {"kind": "death"},
        "in_30d": {"kind": "death", "within": "30d"},
        "still_in": {"kind": "discharge", "after": "3d"},
        "died": {"kind": "death", "within": "3d", "given": "not still_in"},
    }
    checked = CheckedExtract(tmp_path, {"outcomes": outcomes}, request=WITH_OUTCOMES, stays=STAYS + rows)
    actual = {name: list(checked.get_labels(name).values()) for name in outcomes}
    assert actual == {"in_hospital": [1, 0, 1], "in_30d": [1, 1, 1], "still_in": [0, 0, 1], "died": [1, 0, None]}


def test_a_period_counts_only_once_nearly_all_its_stays_have_ended(tmp_path):
    # Every other stay is long and has the event, so the stays that have ended lately are all non-events.
    admitted = pd.date_range("2031-01-01 01:00", periods=400, freq="6h")
    is_long = np.arange(400) % 2
    table = pd.DataFrame(
        {"stay_id": range(400), "patient_id": range(400), "admitted_at": admitted, "age": 70, "y": is_long}
    )
    table["discharged_at"] = admitted + pd.to_timedelta(3 + 27 * is_long, "D")
    labels = CheckedExtract(
        tmp_path, request=WITH_OUTCOMES, outcomes_until=datetime(2031, 4, 1), stays=table.to_csv(index=False)
    ).dataset.labels["y"]
    assert labels.known.sum() > 200
    assert np.nanmean(labels.values) == pytest.approx(0.5, abs=0.01)
