"""The proposal infers formats and timing, and a frozen plan detects a feed that changes after the fit."""

import json

import numpy as np
import pandas as pd
import pytest

import site_adapter
from site_adapter.config.plan import Plan
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.storage.migrations.archives import parse_format_1_plan
from tests.hospitals import STAYS, CheckedExtract, edit_site, run_site_command

HOUR = pd.Timedelta(hours=1)
LAST = {"features": {"x": {"kind": "last"}}}
EVENT = {"outcomes": {"y": {"kind": "event"}}}
LABS = "patient_id,name,value,time\n"
TWO_STAYS = STAYS + "1,p,2031-03-01 08:00,2031-03-09 12:00,70\n2,q,2031-03-01 08:00,2031-03-09 12:00,70\n"


def freeze_plan(checked):
    return PipelineOptions(plan=checked.report.plan)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("name", ["x", "z"])
def test_one_later_comma_changes_no_earlier_number(tmp_path, fitted, name):
    task = {"features": {"x": {"kind": "last"}, "z": {"kind": "last", "required": False}}}
    labs = LABS + "p,x,1.015,2031-03-02 09:00\nq,x,1.020,2031-03-02 09:00\n"
    options = freeze_plan(CheckedExtract(tmp_path, task, stays=TWO_STAYS, measurements=labs)) if fitted else None
    checked = CheckedExtract(
        tmp_path, task, None, options, measurements=labs + f'p,{name},"1,02",2031-03-08 09:00\n', stays=TWO_STAYS
    )
    assert (checked.errors, checked.get_values("x"), checked.get_finding("number-mark").rows) == (
        set(),
        {"1": 1.015, "2": 1.02},
        (4,),
    )


def test_point_is_a_thousands_separator_if_other_values_have_that_magnitude(tmp_path):
    labs = LABS + 'p,x,1.200,2031-03-02 09:00\nq,x,"950,5",2031-03-02 09:00\n'
    assert CheckedExtract(tmp_path, LAST, stays=TWO_STAYS, measurements=labs).get_values("x") == {"1": 1200, "2": 950.5}


def test_changed_decimal_mark_is_an_error_for_ambiguous_numbers(tmp_path):
    options = freeze_plan(CheckedExtract(tmp_path, LAST, measurements=LABS + "p,x,1.5,2031-03-02 09:00\n"))
    labs = LABS + 'p,x,"1,5",2031-03-02 09:00\np,x,"1,015",2031-03-02 10:00\n'
    assert CheckedExtract(tmp_path, LAST, None, options, measurements=labs).get_finding("number-ambiguous").rows == (3,)


@pytest.mark.parametrize("count", [1, 49, 50])
def test_column_classification_is_independent_of_row_count(tmp_path, count):
    rows = "".join(f"p,x,{minute},2031-03-02 09:{minute:02},2032-01-01 06:00\n" for minute in range(count))
    labs = "patient_id,name,value,time,report_run_time\n" + rows
    assert CheckedExtract(tmp_path, LAST, measurements=labs).errors == {"result-time-unknown"}
    ignored = CheckedExtract(tmp_path, LAST, {"tables": {"measurements": {"ignore": "Report Run Time"}}})
    assert (ignored.errors, ignored.get_values("x")) == (set(), {"1": count - 1})


TIME_FORMATTERS = {
    "Endbefund": lambda times: times.dt.strftime("%d.%m.%Y %H:%M"),
    "Analysis end": lambda times: times.dt.strftime("%Y-%m-%d %H:%M"),
    "Befundzeit": lambda times: times.dt.strftime("%H:%M"),
    "hora": lambda times: times.dt.strftime("%I:%M:%S %p"),
    "heure": lambda times: times.dt.strftime("%H%M"),
    "Freigabe": lambda times: times.dt.strftime("%Y%m%d%H%M"),
    "結果": lambda times: times.astype("datetime64[s]").astype(int),
    "serial": lambda times: (times - pd.Timestamp("1899-12-30")) / (24 * HOUR),
}


@pytest.mark.parametrize("header", TIME_FORMATTERS)
def test_unmapped_later_times_are_an_error_and_earlier_ones_are_not(tmp_path, header):
    collected_at = pd.Series(pd.date_range("2031-03-01 09:07", periods=40, freq="61min"))
    lag = pd.to_timedelta(np.arange(40) % 3 * 95, "m")  # a third are known at once, as vitals are
    labs = pd.DataFrame(
        {"patient_id": "p", "name": "x", "value": 1, "time": collected_at, "order": 20310300 + np.arange(40) * 977}
    )
    for times, errors in (
        (collected_at + lag, {"result-time-unknown"}),
        (collected_at - lag, set()),
        (collected_at, set()),
    ):
        checked = CheckedExtract(
            tmp_path, LAST, measurements=labs.assign(**{header: TIME_FORMATTERS[header](times)}).to_csv(index=False)
        )
        assert checked.errors == errors
        assert [finding.column for finding in checked.report.findings if finding.severity == "error"] == [header] * len(
            errors
        )


@pytest.mark.parametrize("placeholder", ["NULL", "ausstehend", "1900-01-01 00:00"])
def test_result_times_are_detected_among_placeholders(tmp_path, placeholder):
    rows = f"p,x,1,2031-03-02 09:10,{placeholder}\n" * 300 + "p,x,2,2031-03-02 09:20,2031-03-02 11:00\n"
    assert CheckedExtract(tmp_path, LAST, measurements=LABS.replace("\n", ",fertig\n") + rows).errors == {
        "result-time-unknown"
    }


def test_compact_time_can_be_mapped(tmp_path):
    labs = "patient_id,name,value,time,Freigabe\np,x,1,2031-03-02 07:00,203103030800\n"
    labs += "p,x,2,2031-03-03 07:00,203103030801\n"
    site = {"tables": {"measurements": {"columns": {"available_at": "Freigabe"}}}}
    assert CheckedExtract(tmp_path, LAST, site, measurements=labs).get_values("x") == {"1": 1}


def test_later_times_are_detected_in_codes_and_among_offsets(tmp_path):
    codes = "stay_id,system,code,kodiert\n1,icd10cm,I10,2031-03-20 09:00\n"
    assert CheckedExtract(tmp_path, codes=codes).get_finding("result-time-unknown").column == "kodiert"
    rows = "".join(
        f"1,x,1,{60 * index},{60 * index + 30 + index % 7},{3000 + index * 37 % 90}\n" for index in range(30)
    )
    site = {"tables": {"measurements": {"offset_unit": "minutes"}}}
    checked = CheckedExtract(tmp_path, LAST, site, measurements="stay_id,name,value,time,fertig,weight\n" + rows)
    assert checked.get_finding("result-time-unknown").column == "fertig"


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("Verlegt", ["ja", "nein"]),
        ("état", ["réalisé", "annulé", "prévu"]),
        ("c7", [1, 0]),
        ("mark", ["x", ""]),
        ("y", [0]),
        ("rise", [index / 7 for index in range(60)]),
    ],
)
def test_outcome_status_column_is_an_error_until_filtered_or_ignored(tmp_path, header, values):
    events = pd.DataFrame({"patient_id": "p", "time": "2031-03-04 09:00", "order": range(60), "kind": "icu"})
    events[header] = np.resize(values, 60)
    checked = CheckedExtract(tmp_path, EVENT, {"outcomes": {"y": "e.csv"}}, e=events.to_csv(index=False))
    assert (checked.errors, checked.get_finding("outcome-not-events").column) == ({"outcome-not-events"}, header)
    assert not CheckedExtract(tmp_path, EVENT, {"outcomes": {"y": {"file": "e.csv", "ignore": [header]}}}).errors
    assert not CheckedExtract(
        tmp_path, EVENT, {"outcomes": {"y": {"sql": "select patient_id, time from 'e.csv'"}}}
    ).errors


def test_constant_outcome_column_that_changes_after_the_fit_is_an_error(tmp_path):
    site, events = {"outcomes": {"y": "e.csv"}}, "patient_id,time,Verlegt\np,2031-03-04 09:00,{}\n"
    options = freeze_plan(CheckedExtract(tmp_path, EVENT, site, e=events.format("ja")))
    assert not CheckedExtract(tmp_path, EVENT, site, options).errors
    assert CheckedExtract(tmp_path, EVENT, site, options, e=events.format("nein")).errors == {"outcome-not-events"}


@pytest.mark.parametrize(("table", "column"), [("measurements", "time"), ("stays", "admitted_at")])
def test_month_first_file_in_a_day_first_glob_is_reported(workspace, hospital, table, column):
    rows = hospital.tables[table].drop(columns="available_at", errors="ignore")
    if table == "stays":
        rows = rows.assign(discharged_at=pd.NaT)[rows.admitted_at < "2023-04-01"]
    is_month_first = rows[column].between("2023-02-09", "2023-02-11")
    edit_site(workspace, tables={"stays": "stays.csv", "measurements": "measurements.csv", table: "part-*.csv"})
    rows[~is_month_first].to_csv(workspace / "part-rest.csv", index=False, date_format="%d/%m/%Y %H:%M")
    for order, errors in (("%d/%m", []), ("%m/%d", [("dates-swapped", "part-odd.csv")])):
        rows[is_month_first].to_csv(workspace / "part-odd.csv", index=False, date_format=f"{order}/%Y %H:%M")
        assert [
            (finding.code, finding.file)
            for finding in site_adapter.check(workspace).findings
            if finding.severity == "error"
        ] == errors


def test_times_that_become_dates_after_the_fit_change_no_earlier_score(workspace, hospital):
    codes, change = hospital.codes, pd.Timestamp("2023-08-10")
    codes = codes.assign(time=codes.time.dt.round("4h"))
    site_adapter.fit(workspace, until="2023-07-01", tables={"codes": codes})
    before = site_adapter.score(workspace, as_of=change - 24 * HOUR, tables={"codes": codes})
    changed = {"codes": codes.assign(time=codes.time.mask(codes.time >= change, codes.time.dt.floor("D")))}
    with pytest.raises(
        site_adapter.ChecksFailed, match=r"plan-contradicted.*'drug' have become dates.*run `fit` again"
    ):
        site_adapter.score(workspace, tables=changed)
    pd.testing.assert_frame_equal(site_adapter.score(workspace, as_of=change - 24 * HOUR, tables=changed), before)
    site_adapter.fit(workspace, tables=changed)
    assert site_adapter.score(workspace, tables=changed).risk.count() > 800


@pytest.mark.parametrize(("origin", "births"), [("1960-01-01", [425, -3287]), ("1899-12-30", [22341, 18629])])
def test_births_as_day_counts_need_their_origin(tmp_path, origin, births):
    stays = "stay_id,patient_id,admitted_at,discharged_at,born_at\n1,p,2031-03-01 08:00,,{}\n2,q,2031-03-01 08:00,,{}\n"
    assert "day-origin-unknown" in CheckedExtract(tmp_path, stays=stays.format(*births)).errors
    with_origin = CheckedExtract(
        tmp_path, site={"tables": {"stays": {"day_origin": origin}}}, stays=stays.format(*births)
    )
    assert (with_origin.errors, with_origin.get_values("age")) == (set(), {"1": 70, "2": 80})
    assert CheckedExtract(tmp_path, stays=stays.format(1960, 1950)).get_values("age") == {"1": 70, "2": 80}


def test_albumin_in_an_unusual_unit_passes(tmp_path):
    rows = "".join(f"p,albumin,{value},mg/L,2031-03-02 09:{value}\n" for value in (20, 30, 45))
    task = {"features": {"albumin": {"kind": "last", "unit": "mg/L"}}}
    checked = CheckedExtract(tmp_path, task, measurements="patient_id,name,value,unit,time\n" + rows)
    assert (checked.errors, checked.get_values("albumin")) == (set(), {"1": 45})


def test_declared_category_unknown_stays_in_ready_made_features(tmp_path):
    task = {"features": {"smoker": {"kind": "category", "values": ["yes", "no", "unknown"]}, "f": {"kind": "flag"}}}
    checked = CheckedExtract(tmp_path, task, features="stay_id,smoker,f\n1,Unknown,unknown\n")
    assert (checked.get_values("smoker"), checked.get_values("f")) == ({"1": "unknown"}, {"1": None})


@pytest.mark.parametrize(
    "later",
    [
        LABS + "p,x,1,2031-03-02 09:00\n",
        "patient_id,name,value,time,available_at,UOM\np,x,1,2031-03-02 09:00,,mg/dL\n",
        "patient_id,name,value,time,available_at,note\np,x,1,2031-03-02 09:00,,caf\xe9 tr\xe8s fort\n".encode("cp1252"),
    ],
    ids=["result times gone", "units appear", "another encoding"],
)
def test_changed_feed_contradicts_the_frozen_plan(tmp_path, later):
    options = freeze_plan(
        CheckedExtract(
            tmp_path, LAST, measurements="patient_id,name,value,time,available_at\np,x,1,2031-03-02 09:00,\n"
        )
    )
    assert (
        "run `fit` again"
        in CheckedExtract(tmp_path, LAST, None, options, measurements=later).get_finding("plan-contradicted").message
    )


def test_query_keeps_its_planned_types(tmp_path):
    sql = "select mrn as patient_id, 'own' as system, code, seen as time from 'dx.csv' where rank < 10"
    site, rows = {"tables": {"codes": {"sql": sql}}}, "mrn,code,seen,rank\np,1.50,2031-03-02 09:00,9\n"
    first = CheckedExtract(tmp_path, site=site, dx=rows)
    later = CheckedExtract(tmp_path, None, site, freeze_plan(first), dx=rows + "q,A1,2031-03-02 09:00,1\n")
    assert first.get_groups() == later.get_groups() == {"own:1.50"}
    contradicted = CheckedExtract(tmp_path, None, site, freeze_plan(first), dx=rows + "q,A1,2031-03-02 09:00,first\n")
    assert contradicted.get_finding("plan-contradicted").rows == (3,)


def test_check_shows_the_plan_and_fit_freezes_it(workspace, hospital):
    hospital.stays.assign(ward="A").to_csv(workspace / "stays.csv", sep=";", index=False, date_format="%d/%m/%Y %H:%M")
    assert "separator ';', decimal point, dates day-first" in run_site_command("check", workspace).stdout
    site_adapter.fit(workspace)
    hospital.stays.to_csv(workspace / "stays.csv", index=False)
    report = json.loads(run_site_command("check", workspace, "--json").stdout)
    assert (report["ok"], report["plan"]["sources"][0]["date_order"]) == (True, "day-first")
    with_two_sources = site_adapter.check(workspace, tables={"codes": [hospital.codes, hospital.codes]})
    assert {finding.code for finding in with_two_sources.findings} >= {"source-unplanned"}


def test_heuristic_finding_can_be_accepted_and_an_unreadable_row_cannot(workspace, hospital):
    hospital.stays.assign(age=50).to_csv(workspace / "stays.csv", index=False)
    rejected = run_site_command("fit", workspace)
    assert (rejected.exit_code, "under `accept:`, with the subject 'age'" in rejected.stderr) == (1, True)
    edit_site(workspace, accept=[{"finding": "feature-constant", "subject": "sex", "reason": "Another"}])
    assert not site_adapter.check(workspace).ok
    edit_site(
        workspace, accept=[{"finding": "feature-constant", "subject": "age", "reason": "A trial of 50-year-olds"}]
    )
    report = site_adapter.check(workspace)
    assert (report.ok, [finding.accepted for finding in report.findings if finding.accepted]) == (
        True,
        ["A trial of 50-year-olds"],
    )
    edit_site(workspace, accept=[{"finding": "time-unreadable", "subject": "time", "reason": "Never mind"}])
    assert "cannot be accepted" in run_site_command("check", workspace).stderr


def test_fit_reads_outcomes_only_up_to_the_time_that_it_reports(workspace, hospital):
    stays = hospital.stays
    site_adapter.fit(workspace)
    site_adapter.score(workspace, daily=True, as_of="2023-08-20")
    later_stays = stays[stays.admitted_at > "2023-03-01"]
    fit = site_adapter.fit(workspace, recalibrate="intercept", tables={"stays": later_stays})
    flipped = later_stays.deteriorated.mask(later_stays.discharged_at >= fit.until, 1 - later_stays.deteriorated)
    refit = site_adapter.fit(
        workspace, recalibrate="intercept", tables={"stays": later_stays.assign(deteriorated=flipped)}
    )
    assert (refit.until, refit.choices) == (fit.until, fit.choices)
    assert "recalibrated" in fit.format_signals("deteriorated")


def test_format_1_plan_keeps_its_timing_patterns_and_result_times(tmp_path):
    patterns = ["codes 0 time at midnight: drug", "codes 0 at admission: icd10cm", "measurements 0 dates: day-first"]
    options = PipelineOptions(plan=Plan.model_validate(parse_format_1_plan(patterns)))
    codes = "patient_id,system,code,time\np,drug,a,2031-03-02 11:15\np,drug,b,2031-03-03 00:00\n"
    labs = "patient_id,name,value,time,RESULT_TIME\np,x,1,02/03/2031 09:00,02/03/2031 10:00\n"
    labs += "p,x,2,03/03/2031 07:00,03/03/2031 10:00\n"
    checked = CheckedExtract(
        tmp_path, LAST, None, options, measurements=labs, codes=codes + "p,icd10cm,I10,2031-03-02 09:00\n"
    )
    assert (checked.errors, checked.get_values("x"), checked.get_groups()) == (set(), {"1": 1}, {"drug:a"})
    assert not CheckedExtract(tmp_path, LAST, None, freeze_plan(checked), measurements=labs).errors
