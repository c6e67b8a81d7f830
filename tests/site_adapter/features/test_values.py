"""Tests each kind of feature against a pandas oracle and against worked examples."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
import yaml

from bundle.errors import UsageError
from bundle.task import load_task
from site_adapter.features import summaries
from site_adapter.features.cohort import queries
from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import ONE_STAY, STAYS, CheckedExtract
from tests.manuals import ROOT, read_code_blocks

HOUR = pd.Timedelta("1h")
START = pd.Timestamp("2031-03-01 08:30")
RESULTS = "patient_id,name,value,time,available_at\n"
CODES = "patient_id,stay_id,system,code,time\n"
SUMMARIES = {
    "last": lambda rows: rows.value.iloc[-1],
    "first": lambda rows: rows.value.iloc[0],
    "min": lambda rows: rows.value.min(),
    "max": lambda rows: rows.value.max(),
    "mean": lambda rows: rows.value.mean(),
    "sum": lambda rows: rows.value.sum(),
    "count": len,
    "trend": lambda rows: (
        np.polyfit((rows.time - START) / HOUR, rows.value, 1)[0] if rows.time.nunique() > 1 else np.nan
    ),
}
WINDOWS = {
    ("admission - 24h", "prediction"): lambda node: (node.admitted_at - 24 * HOUR, node.predicted_at),
    ("prediction - 12h", "prediction - 3h"): lambda node: (node.predicted_at - 12 * HOUR, node.predicted_at - 3 * HOUR),
    ("admission", "admission + 9h"): lambda node: (node.admitted_at, node.admitted_at + 9 * HOUR),
}


def generate_tables(rng):
    """Return rows on whole hours, so that many lie on a window's boundary. Some results are delayed or corrected."""
    stays = pd.DataFrame({"stay_id": range(12), "patient_id": [f"p{index % 4}" for index in range(12)]})
    stays["admitted_at"] = START + (stays.stay_id // 4 * 48 + rng.integers(0, 3, 12)) * HOUR
    stays["discharged_at"] = stays.admitted_at + rng.integers(5, 30, 12) * HOUR
    results = pd.DataFrame({"patient_id": rng.choice(stays.patient_id, 120), "name": "x", "result_id": range(120)})
    results["time"] = START + rng.integers(-30, 130, 120) * HOUR
    results = results.assign(available_at=results.time + rng.integers(0, 5, 120) * HOUR, status="final")
    revisions = results.sample(40, random_state=rng).assign(status=rng.choice(["corrected", "deleted"], 40))
    results = pd.concat(
        [results, revisions.assign(available_at=revisions.available_at + rng.integers(1, 9, 40) * HOUR)]
    )
    results["value"] = rng.integers(1, 99, len(results)) / 10
    codes = pd.DataFrame({"patient_id": rng.choice(stays.patient_id, 40), "system": "icd10cm"})
    codes["code"] = rng.choice(["N18.6", "N18.3", "I50.9", "I50.21", "J44.9"], 40)
    codes["time"] = START + rng.integers(-60, 130, 40) * HOUR
    codes["available_at"] = codes.time + rng.integers(0, 9, 40) * HOUR
    return stays, results, codes


@pytest.mark.parametrize("seed", range(2))
def test_every_feature_kind_agrees_with_a_pandas_oracle(tmp_path, monkeypatch, seed):
    if seed:  # take the code paths of a large extract
        monkeypatch.setattr(summaries, "_BLOCK_ROWS", 70)
        monkeypatch.setattr(summaries, "_BATCH_ROWS", 0)
        monkeypatch.setattr(queries, "_MIN_STREAMING_ROWS", 0)
    rng = np.random.default_rng(seed)
    stays, results, codes = generate_tables(rng)
    features = {
        f"{kind}{index}": {"kind": kind, "measurement": "x", "window": window, "until": until}
        for index, (window, until) in enumerate(WINDOWS)
        for kind in SUMMARIES
    }
    features |= {
        "hours": {"kind": "elapsed"},
        "stays": {"kind": "earlier_stays", "look_back": "48h"},
        "coded": {"kind": "has_code", "codes": {"ICD-10-CM": ["N18.6", "I50.2"]}, "look_back": "24h"},
        "spread": {"kind": "formula", "formula": "(max0 - min1) / hours"},
    }
    task = {"predict_at": {"every": "6h", "from": "admission + 3h", "until": "admission + 21h"}, "features": features}
    with_duplicates = pd.concat([results, results[:30]]).sample(frac=1, random_state=rng)
    tables = {"stays": stays, "measurements": with_duplicates, "codes": codes}
    checked = CheckedExtract(tmp_path, task, **{name: table.to_csv(index=False) for name, table in tables.items()})

    nodes = stays.merge(pd.Series([3, 9, 15, 21], name="hours"), how="cross")
    nodes["predicted_at"] = nodes.admitted_at + nodes.hours * HOUR
    expected = {}
    for node in nodes[nodes.predicted_at < nodes.discharged_at].itertuples():
        row = expected[f"{node.stay_id}/{node.predicted_at:%Y%m%dT%H%M%SZ}"] = {}
        known = results[(results.patient_id == node.patient_id) & (results.available_at <= node.predicted_at)]
        valid = known.sort_values("available_at").drop_duplicates("result_id", keep="last")
        valid = valid[valid.status != "deleted"].sort_values(["time", "available_at", "value"])
        for index, window in enumerate(WINDOWS.values()):
            in_window = valid[valid.time.between(*window(node))]
            for kind, summary in SUMMARIES.items():
                row[f"{kind}{index}"] = summary(in_window) if len(in_window) or kind == "count" else np.nan
        admissions = stays.admitted_at[stays.patient_id == node.patient_id]
        patient_codes = codes[(codes.patient_id == node.patient_id) & (codes.available_at <= node.predicted_at)]
        row["hours"] = node.hours
        row["stays"] = admissions.between(node.admitted_at - 48 * HOUR, node.admitted_at, "left").sum()
        row["coded"] = (
            patient_codes.code[patient_codes.time >= node.admitted_at - 24 * HOUR].isin(["N18.6", "I50.21"]).any()
        )
        row["spread"] = (row["max0"] - row["min1"]) / node.hours
    expected = pd.DataFrame(expected).T.astype(float).sort_index()
    assert (expected.nunique() > 1).all()
    actual = checked.dataset.values.set_axis(list(checked.dataset.nodes.node_id)).sort_index()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-8)


def test_features_use_only_available_rows_and_the_task_unit(tmp_path):
    results = """\
        patient_id,name,value,unit,time,available_at
        p,x,9,mL,2031-02-28 07:59,
        p,x,0.2,L,2031-03-02 09:00,
        p,x,99,L,2031-03-02 10:00,
        p,x,100,mL,2031-03-03 07:00,2031-03-03 08:00:00
        p,x,900,mL,2031-03-03 07:30,2031-03-03 08:00:01
        p,x,900,mL,2031-03-03,
        """
    expected = {"first": 200, "min": 100, "max": 200, "mean": 150, "sum": 300, "count": 2}
    features = {kind: {"kind": kind, "measurement": "x", "unit": "mL", "range": [0, 5_000]} for kind in expected}
    features["coded"] = {"kind": "has_code", "codes": {"icd10cm": ["D62"]}}
    checked = CheckedExtract(tmp_path, {"features": features}, measurements=results, codes=CODES + "p,1,icd10cm,D62,\n")
    assert checked.dataset.values.iloc[0].to_dict() == expected | {"coded": 0}


def test_two_drains_at_one_instant_add_up_and_a_later_entry_replaces(tmp_path):
    rows = "p,left,50,{0},\np,right,50,{0},\np,left,50,{0},\np,right,70,{0},2031-03-02 11:00\n"
    task = {"features": {"drained": {"kind": "sum"}}}
    site = {"measurements": {"drained": ["left", "right"]}}
    checked = CheckedExtract(tmp_path, task, site, measurements=RESULTS + rows.format("2031-03-02 09:00"))
    assert checked.get_values("drained") == {"1": 120}


def test_count_without_a_feed_is_an_error_unless_declared_absent(tmp_path):
    task = {"features": {"x": {"kind": "last"}, "tests": {"kind": "count", "required": False}}}
    results = RESULTS + "p,x,1,2031-03-02 09:00,\n"
    assert CheckedExtract(tmp_path, task, measurements=results).errors == {"feature-empty"}
    checked = CheckedExtract(tmp_path, task, {"absent": ["tests"]}, measurements=results)
    assert checked.report.ok and "tests" not in checked.dataset.values


def test_a_code_is_unknown_for_a_patient_who_is_coded_in_another_edition(tmp_path):
    stays = STAYS + "".join(f"{name},{name},2031-03-01 08:00,2031-03-09 12:00,70\n" for name in "abcde")
    coded = {"a": "icd10cm,N18.6", "b": "icd10cm,I10", "c": "icd9cm,585.6", "d": "snomed,46177005"}
    rows = {name: f"{name},,{code},2031-01-05 10:00\n" for name, code in coded.items()}

    def check_has_code(listed, patients="abcd"):
        task = {"features": {"x": {"kind": "has_code", "codes": listed}}}
        return CheckedExtract(tmp_path, task, stays=stays, codes=CODES + "".join(map(rows.get, patients)))

    assert check_has_code({"icd10cm": ["N18"]}).get_values("x") == {"a": 1, "b": 0, "c": None, "d": None, "e": 0}
    assert check_has_code({"icd10cm": ["N18"], "icd9cm": ["585"]}).get_values("x")["c"] == 1
    assert check_has_code({"icd10cm": ["N18"]}, "c").errors == {"feature-empty"}
    with pytest.raises(UsageError, match="'N1' is not a code of icd10cm"):
        check_has_code({"icd10cm": ["N1"]})


def test_a_look_back_past_the_start_of_the_records_is_missing(tmp_path):
    stays = ONE_STAY + "2,p,2031-04-01 08:00,2031-04-09 12:00,70\n"
    features = {
        "stays": {"kind": "earlier_stays", "look_back": "31d"},
        "coded": {"kind": "has_code", "codes": {"drug": ["insulin"]}, "look_back": "31d"},
        "tests": {"kind": "count"},
    }
    tables = {
        "measurements": RESULTS + "p,tests,1,2031-03-02 09:00,\n",
        "codes": CODES + "p,1,drug,x,2031-03-02 09:00\n",
    }
    checked = CheckedExtract(tmp_path, {"features": features}, {"history_from": "2031-03-01"}, stays=stays, **tables)
    assert checked.dataset.values.iloc[0].isna().all()
    assert checked.dataset.values.iloc[1].tolist() == [1, 0, 0]
    without_history_from = CheckedExtract(tmp_path, {"features": features}, stays=stays, **tables)
    assert {finding.column for finding in without_history_from.report.findings if finding.code == "history-short"} == {
        "stays",
        "coded",
    }


def test_a_formula_reads_ready_made_features_or_is_ready_made_itself(tmp_path):
    features = {
        "urine": {"kind": "sum", "unit": "mL", "range": [0, 1_000]},
        "given": {"kind": "formula", "formula": "urine"},
        "both": {"kind": "formula", "formula": "urine + given"},
    }
    checked = CheckedExtract(tmp_path, {"features": features}, features="stay_id,urine,given\n1,2 L,5\n")
    assert checked.dataset.values.iloc[0].tolist() == [2_000, 5, 2_005]


def test_documented_news2_formula_matches_cases_from_its_chart(tmp_path):
    """Chart 1 of the National Early Warning Score 2 (Royal College of Physicians, 2017), with SpO2 scale 1."""
    (features,) = [
        block
        for block in map(yaml.safe_load, read_code_blocks(ROOT / "docs/task.md", "yaml"))
        if "news2" in block["features"]
    ]
    names = ["respiration", "spo2", "oxygen", "systolic", "pulse", "temperature", "consciousness"]
    cases = [
        ((12, 96, 0, 111, 51, 36.1, "alert"), 0),
        ((20, 100, 0, 219, 90, 38.0, "alert"), 0),
        ((9, 94, 0, 101, 41, 35.1, "alert"), 1 + 1 + 1 + 1 + 1),
        ((11, 95, 2, 110, 50, 36.0, "alert"), 1 + 1 + 2 + 1 + 1 + 1),
        ((21, 92, 0, 91, 91, 38.1, "alert"), 2 + 2 + 2 + 1 + 1),
        ((24, 93, 0, 100, 110, 39.0, "voice"), 2 + 2 + 2 + 1 + 1 + 3),
        ((25, 96, 0, 220, 111, 39.1, "alert"), 3 + 3 + 2 + 2),
        ((16, 96, 0, 120, 130, 37.0, "confusion"), 2 + 3),
        ((8, 91, 15, 90, 40, 35.0, "unresponsive"), 20),
        ((16, 96, 0, 120, 131, 37.0, "alert"), 3),
        ((16, "", 0, 120, 70, 37.0, "alert"), None),
    ]
    stays = STAYS + "".join(f"{index},{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(len(cases)))
    rows = [["stay_id", *names], *([index, *signs] for index, (signs, _) in enumerate(cases))]
    checked = CheckedExtract(
        tmp_path, features, stays=stays, features="\n".join(",".join(map(str, row)) for row in rows)
    )
    assert checked.get_values("news2") == {str(index): score for index, (_, score) in enumerate(cases)}


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"kind": "formula", "formula": "agee + 1"}, "'agee' is no feature.*'age'"),
        ({"kind": "formula", "formula": "x + 1"}, "stands later"),
        ({"kind": "formula", "formula": "sex + 1"}, "not a number"),
        ({"kind": "formula", "formula": "sex == 'mail'"}, "not a value of 'sex'"),
        ({"kind": "formula", "formula": "age +"}, "in place of its end"),
        ({"kind": "max", "until": "prediction + 1h"}, "where the window ends"),
        ({"kind": "max", "window": "prediction - 2h", "until": "prediction - 3h"}, "must start before"),
        ({"kind": "has_code", "codes": {"icd9cm": [250.00]}}, "quotes"),
    ],
)
def test_invalid_feature_is_explained(feature, message):
    features = {"age": {"kind": "number"}, "sex": {"kind": "category", "values": ["female", "male"]}, "x": feature}
    with pytest.raises(UsageError, match=message):
        load_task({"name": "t", "predict_at": "admission", "outcomes": {"y": {"kind": "death"}}, "features": features})


def test_result_count_counts_each_readable_result_once(tmp_path):
    results = """\
        patient_id,name,value,time,available_at
        p,x,1,2031-02-20 09:00,
        p,x,1,2031-03-01 09:00,
        p,x,1,2031-03-03 07:00,
        p,x,1,2031-03-03 07:30,2031-03-03 09:00
        p,y,1,2031-03-02 09:00,
        """
    features = {
        "x": {"kind": "last"},
        "recent_x": {"kind": "max", "measurement": "x", "window": "prediction - 6h"},
        "y": {"kind": "mean"},
    }
    stays = ONE_STAY + "2,q,2031-03-02 08:00,2031-03-09 12:00,70\n"
    checked = CheckedExtract(tmp_path, {"features": features}, stays=stays, measurements=results)
    assert checked.dataset.nodes.result_count.tolist() == [3, 0]


@pytest.mark.parametrize(
    "predict_at", ["admission + 48h", {"every": "1d", "from": "admission", "until": "admission + 1d"}]
)
@pytest.mark.parametrize("as_of", [datetime(2031, 1, 1), datetime(2031, 3, 5)])
def test_every_kind_handles_an_extract_without_rows_or_nodes(tmp_path, predict_at, as_of):
    features = {kind: {"kind": kind} for kind in (*SUMMARIES, "flag", "elapsed", "charlson", "earlier_stays")}
    features["coded"] = {"kind": "has_code", "codes": {"icd10cm": ["I50"]}}
    outcomes = {
        "low": {"kind": "threshold", "measurement": "last", "when": [{"below": 1}], "unmeasured": "unknown"},
        "died": {"kind": "death"},
    }
    task = {"predict_at": predict_at, "features": features, "outcomes": outcomes, "subgroups": ["age"]}
    options = PipelineOptions("optional", as_of=as_of)
    dataset = CheckedExtract(tmp_path, task, {"edges": {"from": ["age"]}}, options, measurements=RESULTS).dataset
    assert (len(dataset) > 0) == (as_of.month == 3)
    assert list(dataset.values) == list(features)
    assert (dataset.values[["count", "earlier_stays"]] == 0).all(axis=None)
    assert dataset.values[["last", "sum", "trend", "flag"]].isna().all(axis=None)
