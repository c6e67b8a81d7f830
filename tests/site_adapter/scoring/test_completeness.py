"""A truncated or stopped feed is detected, and a regular closure is accepted. All hospitals are synthetic."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle import load_task
from bundle.schema import NumberEncoding
from bundle_builder.demo.synthetic import simulate
from site_adapter.checks.distributions import check_features
from site_adapter.features.cohort.feed_schedule import FeedBaseline, FeedSchedule
from site_adapter.findings import FindingCollector
from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import CheckedExtract

HOUR = pd.Timedelta(hours=1)
RANKS = np.linspace(0.05, 0.95, 19).tolist()
BUSY_HOSPITAL = simulate(1_000, seed=8, days=40)


def get_codes_and_severities(report):
    return {(finding.code, finding.severity) for finding in report.findings}


@pytest.fixture(scope="module")
def fitted_workspace(_initialised, tmp_path_factory):
    directory = shutil.copytree(_initialised, tmp_path_factory.mktemp("complete") / "site")
    site_adapter.fit(directory, until="2023-01-25", tables=BUSY_HOSPITAL.tables)
    return directory


@pytest.mark.parametrize(
    ("order", "kept_share", "subject"),
    [("patient_id", 0.9, "measurements"), ("name", 0.7, "pulse"), ("time", 0.93, "measurements")],
)
def test_check_detects_a_file_truncated_in_any_order(fitted_workspace, order, kept_share, subject):
    labs = BUSY_HOSPITAL.measurements.sort_values([order, "patient_id"])
    report = site_adapter.check(
        fitted_workspace, tables=BUSY_HOSPITAL.tables | {"measurements": labs[: int(kept_share * len(labs))]}
    )
    assert ("feed-changed", "error", subject) in {
        (finding.code, finding.severity, finding.subject) for finding in report.findings
    }


@pytest.mark.parametrize("command", [site_adapter.evaluate, site_adapter.share])
def test_a_truncated_file_is_not_evaluated(fitted_workspace, command):
    labs = BUSY_HOSPITAL.measurements.sort_values("patient_id")
    with pytest.raises(site_adapter.ChecksFailed, match="feed-changed"):
        command(fitted_workspace, tables=BUSY_HOSPITAL.tables | {"measurements": labs[: int(0.9 * len(labs))]})


def test_a_holiday_closure_of_a_lab_is_only_a_warning(fitted_workspace):
    labs = BUSY_HOSPITAL.measurements
    is_closed = (labs.name == "creatinine") & labs.time.between("2023-02-03", "2023-02-07")
    report = site_adapter.check(fitted_workspace, tables=BUSY_HOSPITAL.tables | {"measurements": labs[~is_closed]})
    assert (report.ok, ("feed-changed", "warning") in get_codes_and_severities(report)) == (True, True)


@pytest.mark.parametrize(
    ("closures", "now", "accept", "expected", "is_deferred"),
    [
        ({}, "2031-03-08 20:00", [], {("feed-late", "warning")}, True),
        ({}, "2031-03-08 20:00", ["feed-late"], {("feed-late", "note")}, False),
        ({}, "2031-03-10 06:00", [], {("feed-stale", "error")}, False),
        ({"closed_weekdays": [5, 6]}, "2031-03-10 00:30", [], set(), False),
        ({"closed_dates": ["03-08", "03-09"]}, "2031-03-10 00:30", [], set(), False),
        ({"closed_weekdays": [5, 6]}, "2031-03-11 06:00", [], {("feed-late", "warning")}, False),
        ({"closed_weekdays": [5, 6]}, "2031-03-14 06:00", [], {("feed-stale", "error")}, False),
    ],
)
def test_a_gap_since_friday_is_compared_with_the_feed_schedule(tmp_path, closures, now, accept, expected, is_deferred):
    now = pd.Timestamp(now).to_pydatetime()
    admissions = pd.date_range("2031-03-03", now, freq="6h")
    stays = "".join(f"{index},p{index},{time},,70\n" for index, time in enumerate(admissions))
    results = "".join(f"p0,x,1,{time}\n" for time in pd.date_range("2031-03-03", "2031-03-07 23:00", freq="h"))
    baseline = FeedBaseline(rhythms=[FeedSchedule(table="measurements", feed="x", share=1, **closures)])
    checked = CheckedExtract(
        tmp_path,
        {"features": {"x": {"kind": "last"}}},
        {"accept": [{"finding": code, "subject": "x", "reason": "Closed"} for code in accept]},
        PipelineOptions(as_of=now, live_time=now, feed_baseline=baseline),
        stays="stay_id,patient_id,admitted_at,discharged_at,age\n" + stays,
        measurements="patient_id,name,value,time\n" + results,
    )
    assert {
        pair for pair in get_codes_and_severities(checked.report) if pair[0] in ("feed-late", "feed-stale")
    } == expected
    assert (checked.dataset.span.cutoff.due_until < now) == is_deferred


def test_a_campus_with_no_drug_feed_is_a_warning(tmp_path):
    campuses = ["south", "north", "north"] * 20
    stays = "".join(
        f"{index},p{index},2031-03-01 08:10,2031-03-09 08:10,70,{campus}\n" for index, campus in enumerate(campuses)
    )
    drugs = "".join(
        f"{index},drug,d{index % 5},2031-03-01 10:10\n" for index, campus in enumerate(campuses) if campus == "north"
    )
    checked = CheckedExtract(
        tmp_path,
        {"subgroups": ["campus"]},
        request=PipelineOptions("optional"),
        stays="stay_id,patient_id,admitted_at,discharged_at,age,campus\n" + stays,
        codes="stay_id,system,code,time\n" + drugs,
    )
    finding = checked.get_finding("feed-uneven")
    assert (finding.severity, finding.count, "'south'" in finding.message) == ("warning", 20, True)


def test_a_code_system_used_only_in_winter_passes(workspace, hospital):
    stays = hospital.stays
    winter = stays[stays.admitted_at.dt.month <= 3][::3]
    swabs = winter[["patient_id"]].assign(time=winter.admitted_at + HOUR, system="respiratory_panel", code="flu A")
    report = site_adapter.check(workspace, tables={"codes": pd.concat([hospital.codes, swabs])})
    assert (report.ok, ("feed-gap", "warning") in get_codes_and_severities(report)) == (True, True)


@pytest.mark.parametrize(("weights", "errors"), [((1, 4), []), ((50, 110), ["feature-constant"])])
def test_constant_age_0_is_accepted_only_if_the_patients_differ_from_homes_adults(weights, errors):
    def create_home_encoding(low, high):
        return NumberEncoding(knots=np.linspace(low, high, 19).tolist(), ranks=RANKS, missing_rate=0)

    features = {"age": {"kind": "number"}, "weight": {"kind": "number"}}
    task = load_task(
        {"name": "t", "predict_at": "discharge", "outcomes": {"y": {"kind": "column"}}, "features": features}
    )
    schema = SimpleNamespace(features={"age": create_home_encoding(20, 90), "weight": create_home_encoding(50, 110)})
    extract = SimpleNamespace(collector=FindingCollector(), site=SimpleNamespace(absent=[]))
    values = pd.DataFrame({"age": 0.0, "weight": np.linspace(*weights, 50)})
    check_features(extract, task, values, values, schema)
    assert [finding.code for finding in extract.collector.findings if finding.severity == "error"] == errors


@pytest.mark.parametrize(
    ("gap", "is_seasonal", "expected"),
    [
        (("2031-03-01", "2031-03-26"), False, {"outcome-gap"}),
        (("2031-06-03", "2031-06-30"), False, {"outcome-gap"}),
        (("2031-03-01", "2031-03-05"), False, set()),
        (("2031-01-01", "2031-01-01"), True, set()),
    ],
    ids=["a gap", "an early end", "a holiday", "a season"],
)
def test_a_gap_in_an_outcome_source_is_an_error_if_outcomes_are_required(tmp_path, gap, is_seasonal, expected):
    times = pd.Series(pd.date_range("2031-01-01", "2031-06-29", freq="2h"))
    rate = 0.3 * np.cos(np.linspace(0, np.pi, len(times))) ** 4 if is_seasonal else 0.15
    occurred = (np.random.default_rng(0).random(len(times)) < rate) & ~times.between(*gap)
    stays = pd.DataFrame({"stay_id": times.index, "patient_id": times.index, "admitted_at": times, "age": 70})
    stays = stays.assign(discharged_at=times + 72 * HOUR, y=occurred.astype(int))
    assert (
        CheckedExtract(tmp_path, request=PipelineOptions("required"), stays=stays.to_csv(index=False)).errors
        == expected
    )
