"""Tests scheduled and event-anchored predictions, and threshold outcomes."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from bundle.errors import UsageError
from bundle.task import load_task
from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import STAYS, CheckedExtract

EVERY_4H = {"predict_at": {"every": "4h", "from": "admission + 4h", "until": "admission + 12h"}}
SURGERY = {"events": {"surgery": "The first incision."}}
THEATRE = {"events": {"surgery": "theatre.csv"}}
WITH_OUTCOMES = PipelineOptions("optional")


def test_a_stay_is_predicted_while_it_lasts_with_both_ends_included(tmp_path):
    stays = """\
        stay_id,patient_id,admitted_at,discharged_at,died_at,age
        long,a,2031-03-01 08:00,2031-03-09 12:00,,70
        short,b,2031-03-01 08:00,2031-03-01 16:00,,70
        brief,c,2031-03-01 08:00,2031-03-01 09:00,,70
        died,d,2031-03-01 08:00,2031-03-02 12:00,2031-03-01 13:00,70
        open,e,2031-03-31 18:00,,,70
        unclosed,f,2031-03-01 08:00,,,70
        back,f,2031-03-01 15:00,2031-03-01 17:00,,70
        bad,g,2031-03-05 08:00,2031-03-04 12:00,,70
        """
    assert CheckedExtract(tmp_path, EVERY_4H, {"extract_end": "2031-03-31"}, stays=stays).status == {
        "long/20310301T120000Z": "scored",
        "long/20310301T160000Z": "scored",
        "long/20310301T200000Z": "scored",
        "short/20310301T120000Z": "scored",
        "brief/20310301T120000Z": "left before the prediction time",
        "died/20310301T120000Z": "scored",
        "open/20310331T220000Z": "scored",
        "open/20310401T020000Z": "not yet due",
        "unclosed/20310301T120000Z": "scored",
        "back/20310301T190000Z": "left before the prediction time",
        "bad": "set aside: discharge before admission",
    }


def test_as_of_gives_the_nodes_that_were_due_then(tmp_path):
    checked = CheckedExtract(tmp_path, EVERY_4H, request=PipelineOptions(as_of=datetime(2031, 3, 1, 12)))
    assert checked.status == {"1/20310301T120000Z": "scored", "1/20310301T160000Z": "not yet due"}


def test_predictions_count_from_a_stays_first_event_and_never_precede_its_record(tmp_path):
    stays = STAYS + "".join(f"{name},{name},2031-03-01 08:00,2031-03-09 12:00,70\n" for name in ("a", "late", "spared"))
    theatre = """\
        patient_id,time,available_at
        a,2031-03-04 09:00,
        a,2031-03-02 09:00,
        late,2031-03-02 09:00,2031-03-02 10:30
        spared,2031-02-02 09:00,
        spared,2031-04-02 09:00,
        """
    single = CheckedExtract(tmp_path, SURGERY | {"predict_at": "surgery + 1h"}, THEATRE, stays=stays, theatre=theatre)
    assert single.status == {"a": "scored", "late": "scored", "spared": "no event: surgery"}
    assert single.dataset.nodes.predicted_at.astype(str).tolist() == ["2031-03-02 10:00:00", "2031-03-02 10:30:00"]
    task = SURGERY | {"predict_at": {"every": "2h", "from": "surgery", "until": "surgery + 2h"}}
    assert list(CheckedExtract(tmp_path, task, THEATRE, stays=stays).status) == [
        *("a/20310302T090000Z", "a/20310302T110000Z", "late/20310302T110000Z", "spared")
    ]
    before = CheckedExtract(tmp_path, task, THEATRE, PipelineOptions(as_of=datetime(2031, 3, 2, 10)), stays=stays)
    assert before.status["late"] == "no event: surgery"
    assert CheckedExtract(tmp_path, task, stays=stays).errors == {"table-missing"}


def test_ready_made_features_cannot_serve_predictions_before_they_were_made(tmp_path):
    assert CheckedExtract(tmp_path, EVERY_4H, features="stay_id,age\n1,70\n").errors == {"column-missing"}


def test_threshold_outcome_agrees_with_a_pandas_oracle(tmp_path):
    rng, hour = np.random.default_rng(0), pd.Timedelta("1h")
    start = pd.Timestamp("2031-03-01 08:30")
    stays = pd.DataFrame({"stay_id": range(40), "admitted_at": start, "discharged_at": start + 99 * hour})
    results = pd.DataFrame({"stay_id": rng.integers(0, 40, 200), "time": start + rng.integers(-20, 30, 200) * hour})
    results = results.drop_duplicates().assign(name="x", tenths=lambda rows: rng.integers(8, 14, len(rows)))
    results["available_at"] = results.time + rng.integers(0, 3, len(results)) * hour
    when = [{"rise": 0.3, "over": "6h"}, {"times": 1.5, "over": "2d"}, {"below": 0.9}]
    outcome = {"kind": "threshold", "measurement": "x", "when": when, "within": "8h"}
    task = {"features": {"x": {"kind": "last"}}, "outcomes": {"y": outcome, "z": outcome | {"unmeasured": "unknown"}}}
    checked = CheckedExtract(
        tmp_path,
        EVERY_4H | task,
        request=WITH_OUTCOMES,
        stays=stays.assign(patient_id=stays.stay_id).to_csv(index=False),
        measurements=results.assign(value=results.tenths / 10).drop(columns="tenths").to_csv(index=False),
    )

    def find_event_times(rows):
        pairs = rows.merge(rows, "cross", suffixes=("", "_before")).query("time > time_before")
        gap = pairs.time - pairs.time_before
        has_risen = (gap <= 6 * hour) & (pairs.tenths - pairs.tenths_before >= 3)
        has_risen |= (gap <= 48 * hour) & (2 * pairs.tenths >= 3 * pairs.tenths_before)
        times = pd.concat([pairs.time[has_risen], rows.time[rows.tenths < 9]])
        return times[times >= start]

    not_at_risk, labels, measured = [], [], []
    for node in checked.dataset.nodes.itertuples():
        stay_results, predicted_at = results[results.stay_id == int(node.stay_id)], node.predicted_at
        times = find_event_times(stay_results)
        not_at_risk.append(len(find_event_times(stay_results[stay_results.available_at <= predicted_at])) > 0)
        labels.append(np.nan if (times <= predicted_at).any() else (times <= predicted_at + 8 * hour).any())
        measured.append(stay_results.time.between(predicted_at, predicted_at + 8 * hour, "right").any())
    assert {0, 1} <= set(labels) and any(not_at_risk) and not all(measured)
    assert checked.dataset.not_at_risk["y"].tolist() == not_at_risk
    np.testing.assert_array_equal(checked.dataset.labels["y"].values, labels)
    np.testing.assert_array_equal(checked.dataset.labels["z"].values, np.where(measured, labels, np.nan))


def test_corrected_result_is_no_event_but_excludes_nodes_until_its_correction(tmp_path):
    results = """\
        patient_id,name,value,time,available_at,result_id
        p,x,9,2031-03-01 13:00,2031-03-01 13:00,a
        p,x,1,2031-03-01 13:00,2031-03-01 17:00,a
        """
    outcomes = {"y": {"kind": "threshold", "measurement": "x", "when": [{"at_least": 5}]}}
    task = EVERY_4H | {"features": {"x": {"kind": "last"}}, "outcomes": outcomes}
    checked = CheckedExtract(tmp_path, task, request=WITH_OUTCOMES, measurements=results)
    np.testing.assert_array_equal(checked.dataset.labels["y"].values, [0, np.nan, 0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"predict_at": "admision + 4h"}, "not a prediction time.*'admission'"),
        (SURGERY | {"predict_at": "surgery - 1h"}, "only a later one"),
        (SURGERY, "events.surgery"),
        ({"predict_at": {"every": "4h", "from": "admission", "until": "discharge"}}, "stop at discharge anyway"),
        ({"predict_at": {"every": "1s", "from": "admission", "until": "admission + 1d"}}, "expected 1 to 10,000"),
        ({"predict_at": {"every": "4h", "from": "admission"}}, "'until' is needed"),
        ({"outcomes": {"y": {"kind": "threshold", "measurement": "x", "when": [{"above": 1}]}}}, "no feature reads"),
        ({"outcomes": {"y": {"kind": "threshold", "measurement": "x", "when": [{"rise": 1}]}}}, "'over' goes with"),
    ],
)
def test_invalid_task_is_explained(override, message):
    task = {"name": "t", "predict_at": "admission", "outcomes": {"y": {"kind": "death"}}}
    with pytest.raises(UsageError, match=message):
        load_task(task | {"features": {"age": {"kind": "number"}}} | override)


def test_repeated_predictions_of_one_stay_count_once_in_checks(tmp_path):
    """One of four patients has most of the predictions, and is no longer at risk in them."""
    ends = {"a": "09 12:00", "b": "01 13:00", "c": "01 13:00", "d": "01 13:00"}
    stays = STAYS + "".join(f"{name},{name},2031-03-01 08:00,2031-03-{end},70\n" for name, end in ends.items())
    task = {
        "predict_at": {"every": "1h", "from": "admission + 4h", "until": "admission + 7d"},
        "outcomes": {"y": {"kind": "event"}},
    }
    events = "patient_id,time\na,2031-03-01 12:30\n"
    checked = CheckedExtract(tmp_path, task, {"outcomes": {"y": "events.csv"}}, stays=stays, events=events)
    assert checked.dataset.not_at_risk["y"].mean() > 0.95
    assert {finding.code for finding in checked.report.findings} <= {"codes-none"}
