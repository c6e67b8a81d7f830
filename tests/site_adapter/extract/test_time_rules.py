"""A node sees only what was available by its prediction time."""

import time

import pandas as pd
import pytest

from tests.hospitals import STAYS, CheckedExtract

LAST = {"features": {"x": {"kind": "last"}}}
LABS = "patient_id,name,value,time,available_at\n"
CODES = "patient_id,stay_id,system,code,time\n"


def test_untimed_code_is_available_at_discharge(tmp_path):
    stays = STAYS + "1,p,2031-03-01 08:00,2031-03-09 12:00,70\n2,p,2031-04-01 08:00,2031-04-09 12:00,70\n"
    checked = CheckedExtract(tmp_path, stays=stays, codes=CODES + "p,1,icd10cm,D62,\n")
    assert checked.get_groups("1") == set()
    assert checked.get_groups("2") == {"before icd10:D62", "before icd10:D60-D64"}
    assert checked.get_finding("codes-withheld").count == 1


def test_task_at_discharge_warns_of_untimed_codes(tmp_path):
    checked = CheckedExtract(tmp_path, {"predict_at": "discharge"}, codes=CODES + "p,1,icd10cm,D62,\n")
    assert "icd10:D62" in checked.get_groups()
    assert checked.get_finding("codes-at-discharge").severity == "warning"


@pytest.mark.parametrize(("result_time", "expected"), [("10:00:00", 1.0), ("08:00:01", 1.0), ("08:00:00", 2.0)])
def test_lab_is_available_from_its_result_time_inclusive(tmp_path, result_time, expected):
    labs = LABS + f"p,x,1,2031-03-02 09:00,\np,x,2,2031-03-03 07:00,2031-03-03 {result_time}\n"
    assert CheckedExtract(tmp_path, LAST, measurements=labs).get_values("x") == {"1": expected}


@pytest.mark.parametrize(("window", "expected"), [("admission - 24h", None), ("-48h", 1.0), ("prediction - 6h", None)])
def test_window_bounds_the_look_back(tmp_path, window, expected):
    task = {"features": {"x": {"kind": "last", "window": window}}}
    assert CheckedExtract(tmp_path, task, measurements=LABS + "p,x,1,2031-02-28 07:59,\n").get_values("x") == {
        "1": expected
    }


@pytest.mark.parametrize("clock", ["", " 00:00:00"])
def test_date_or_midnight_is_available_at_the_end_of_its_day(tmp_path, clock):
    checked = CheckedExtract(
        tmp_path, codes=CODES + f"p,1,proc,today,2031-03-03{clock}\np,1,proc,earlier,2031-03-02{clock}\n"
    )
    assert checked.get_groups() == {"proc:earlier"}
    assert ("time-at-midnight" in {finding.code for finding in checked.report.findings}) == bool(clock)


def test_precision_is_inferred_for_each_system_or_declared(tmp_path):
    codes = CODES + "p,1,proc,a,2031-03-03 00:00\n" + "p,1,drug,b,2031-03-03 00:00\np,1,drug,c,2031-03-02 11:15\n"
    assert CheckedExtract(tmp_path, codes=codes).get_groups() == {"drug:b", "drug:c"}
    assert CheckedExtract(tmp_path, site={"tables": {"codes": {"precision": "day"}}}, codes=codes).get_groups() == {
        "drug:c"
    }
    assert (
        len(CheckedExtract(tmp_path, site={"tables": {"codes": {"precision": "exact"}}}, codes=codes).get_groups()) == 3
    )


@pytest.mark.parametrize("stay", ["1", ""])
@pytest.mark.parametrize("timestamp", ["2031-03-01 08:00", "2031-03-01"])
def test_billing_codes_stamped_at_admission_are_not_used_early(tmp_path, stay, timestamp):
    codes = CODES + f"p,{stay},icd10cm,D62,{timestamp}\np,{stay},drug,heparin,2031-03-01 08:00\n"
    checked = CheckedExtract(tmp_path, codes=codes)
    assert checked.get_groups() == {"drug:heparin"}
    assert checked.get_finding("codes-at-admission").count == 1
    assert (
        "icd10:D62"
        in CheckedExtract(tmp_path, site={"tables": {"codes": {"available": "time"}}}, codes=codes).get_groups()
    )


def test_midnight_lab_among_timed_vitals_is_available_at_the_end_of_its_day(tmp_path):
    rows = "p,x,1,2031-03-03 00:00,\n" + "".join(f"p,pulse,80,2031-03-02 1{hour}:00,\n" for hour in range(9))
    task = {"features": {"x": {"kind": "last"}, "pulse": {"kind": "last"}}}
    assert CheckedExtract(tmp_path, task, measurements=LABS + rows).get_values("x") == {"1": None}


def test_billing_code_at_admission_is_withheld_even_among_timed_codes(tmp_path):
    codes = (
        CODES
        + "p,1,icd10cm,D62,2031-03-01 08:00\n"
        + "".join(f"p,1,icd10cm,I50,2031-03-02 1{index}:00\n" for index in range(9))
    )
    checked = CheckedExtract(tmp_path, codes=codes)
    assert ("icd10:I50" in checked.get_groups(), "icd10:D62" in checked.get_groups()) == (True, False)
    assert checked.get_finding("codes-at-admission").count == 1


@pytest.mark.parametrize(("clocks", "is_date"), [("00 00 00 00 06 09 11 14 17 20", True), ("00 06 12 18", False)])
def test_midnight_peak_is_read_as_dates_but_a_schedule_is_not(tmp_path, clocks, is_date):
    days = pd.date_range("2031-01-01", periods=40)
    rows = "".join(f"p,,proc,usual,{day:%F} {hour}:00\n" for day in days for hour in clocks.split())
    checked = CheckedExtract(tmp_path, codes=CODES + rows + "p,1,proc,today,2031-03-03 00:00\n")
    assert ("proc:today" not in checked.get_groups()) == is_date


def test_identical_admission_times_are_reported(tmp_path):
    rows = "".join(f"{index},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(60))
    assert CheckedExtract(tmp_path, stays=STAYS + rows).get_finding("times-alike").count == 60


def test_available_at_discharge_overrides_the_time(tmp_path):
    site = {"tables": {"codes": {"available": "discharge"}}}
    assert CheckedExtract(tmp_path, site=site, codes=CODES + "p,1,icd10cm,D62,2031-03-01 15:00\n").get_groups() == set()


def test_every_stay_gets_a_status_and_an_invalid_one_is_no_error(tmp_path):
    rows = """\
        1,a,2031-03-01 08:00,2031-03-09 12:00,70
        2,b,2031-03-05 08:00,2031-03-04 12:00,70
        3,c,2031-03-01 08:00,2031-03-03 08:00,70
        4,d,2031-03-01 08:00,2031-03-09 12:00,17
        5,e,2031-03-30 08:00,,70
        6,f,2031-03-20 08:00,,70
        7,g,2031-03-01 08:00,soon,70
        """.replace("        ", "")
    checked = CheckedExtract(
        tmp_path, {"cohort": {"age": {"min": 18}}}, {"extract_end": "2031-03-31"}, stays=STAYS + rows
    )
    assert checked.report.ok
    assert checked.status == {
        "1": "scored",
        "2": "set aside: discharge before admission",
        "3": "left before the prediction time",
        "4": "outside the cohort",
        "5": "not yet due",
        "6": "scored",
        "7": "set aside: unreadable time",
    }
    assert checked.get_finding("time-order").rows == (3,)


@pytest.mark.parametrize("machine_zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_zone_conversion_ignores_the_system_zone(tmp_path, monkeypatch, request, machine_zone):
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    monkeypatch.setenv("TZ", machine_zone)
    time.tzset()
    site = {"timezone": "America/New_York", "tables": {"measurements": {"timezone": "UTC"}}}
    stays = STAYS + "1,p,2024-11-03 01:30,2024-11-09 12:00,70\n"
    labs = LABS + "p,x,1,2024-11-05 06:30,\np,x,2,2024-11-05 06:31,\np,x,3,2024-11-05T01:31:00-05:00,\n"
    checked = CheckedExtract(tmp_path, LAST, site, stays=stays, measurements=labs)
    assert checked.dataset.nodes.predicted_at[0] == pd.Timestamp("2024-11-05 06:30")  # the later 01:30, which is EST
    assert checked.get_values("x") == {"1": 1.0}


def test_times_may_be_offsets_from_admission(tmp_path):
    site = {"tables": {"measurements": {"offset_unit": "minutes"}}}
    labs = "stay_id,name,value,time\n1,x,1,2880\n1,x,2,2881\n"
    assert CheckedExtract(tmp_path, LAST, site, measurements=labs).get_values("x") == {"1": 1.0}


@pytest.mark.parametrize("column", ["y", "died_in_stay", "deceased", "merged_into"])
def test_task_cannot_read_its_own_outcome(tmp_path, column):
    with pytest.raises(ValueError, match="cannot be a feature"):
        CheckedExtract(tmp_path, {"features": {"hint": {"kind": "number", "column": column}}})
