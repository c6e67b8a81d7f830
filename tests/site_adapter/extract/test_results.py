"""Result versions, bounds, analytes and markers of missing values."""

import pandas as pd
import pytest

from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import STAYS, CheckedExtract

COLLECTED_AT = "2031-03-02 08:00"
BEFORE, AFTER = "2031-03-03 07:00", "2031-03-03 09:00"  # the prediction is between them
UREA_IN_BUN = 10 / 28.014  # mmol/L in 1 mg/dL: each molecule has two atoms of nitrogen


def format_stays(names):
    return STAYS + "".join(f"{name},{name},2031-03-01 08:00,2031-03-09 12:00,70\n" for name in names)


def test_features_use_the_version_valid_at_prediction_time(tmp_path):
    # Each patient has 4, and then 7 a day later. These are the further rows: id, value, available_at, status.
    versions_by_patient = {
        "corrected": [("r", 5, BEFORE, "")],
        "corrected too late": [("r", 5, AFTER, "C")],
        "corrected twice": [("r", 6, "2031-03-02 10:00", "C"), ("r", 5, BEFORE, "C"), ("r", 9, AFTER, "C")],
        "corrected at once": [("r", 5, "2031-03-02 09:00", "Corrected")],
        "corrected to words": [("r", "haemolysed", BEFORE, "amended")],
        "voided": [("r", 7, BEFORE, "Entered in error")],
        "voided in German": [("r", "", BEFORE, "storniert")],
        "voided too late": [("r", "", AFTER, "D")],
        "voided with no id": [("", "", BEFORE, "cancelled")],
        "another voided": [("other", 8, BEFORE, "X")],
    }
    rows = []
    for patient, versions in versions_by_patient.items():
        first = ("" if "no id" in patient else "r", 7, "2031-03-02 09:00", "F")
        rows.append((patient, "2031-03-01 08:00", "q", 4, "2031-03-01 09:00", "F"))
        rows += [(patient, COLLECTED_AT, *version) for version in (*versions, first)]
    table = pd.DataFrame(rows, columns=["patient_id", "time", "result_id", "value", "available_at", "status"])
    features = {
        "k": {"kind": "last"},
        "slope": {"kind": "trend", "measurement": "k"},
        "high": {"kind": "flag", "measurement": "k", "normal": [3, 5]},
    }
    site, text = {"values": {"status": {"storniert": "cancelled"}}}, table.assign(name="k").to_csv(index=False)
    checked = CheckedExtract(
        tmp_path, {"features": features}, site, stays=format_stays(versions_by_patient), measurements=text
    )
    expected = dict(zip(versions_by_patient, [5, 7, 5, 5, 4, 4, 4, 7, 4, 7], strict=True))
    assert checked.get_values("k") == expected
    assert checked.get_values("high") == {
        patient: "abnormal" if value > 5 else "normal" for patient, value in expected.items()
    }
    assert checked.get_values("slope") == pytest.approx(
        {patient: (value - 4) / 24 or None for patient, value in expected.items()}
    )
    assert checked.get_finding("result-void").count == 5 and not checked.errors


def test_result_is_valid_until_withdrawn_or_replaced(tmp_path):
    text = f"""\
        patient_id,name,value,time,available_at,withdrawn_at
        a,k,7,{COLLECTED_AT},{COLLECTED_AT},{BEFORE}
        b,k,7,{COLLECTED_AT},{COLLECTED_AT},{AFTER}
        c,k,4,2031-03-01 08:00,{COLLECTED_AT},
        c,k,70,{COLLECTED_AT},{COLLECTED_AT},
        c,k,7,{COLLECTED_AT},{BEFORE},
        """
    task = {"features": {"k": {"kind": "last"}, "slope": {"kind": "trend", "measurement": "k"}}}
    checked = CheckedExtract(tmp_path, task, stays=format_stays("abc"), measurements=text)
    assert (checked.get_values("k"), checked.get_values("slope")["c"]) == ({"a": None, "b": 7, "c": 7}, 3 / 24)
    assert "result-time-missing" not in {finding.code for finding in checked.report.findings}


def check_results(directory, feature, cells, site=None, name="x", **texts):
    """Check one stay for each of `cells`, which gives a name, a value and a unit."""
    rows = "".join(f"{index},{COLLECTED_AT},{cell}\n" for index, cell in enumerate(cells))
    text = "patient_id,time,name,value,unit\n" + rows
    checked = CheckedExtract(
        directory,
        {"features": {name: feature}},
        site,
        stays=format_stays(range(len(cells))),
        measurements=text,
        **texts,
    )
    return checked, [checked.get_values(name)[str(index)] for index in range(len(cells))]


def test_flag_uses_the_side_of_a_bound(tmp_path):
    expected = {"<30": "abnormal", ">200": "abnormal", "30": "normal", "<=30": "normal", ">30": "normal"}
    expected |= {"<200": "normal", "<10": "abnormal", "<500": None, ">10": None}
    checked, flags = check_results(tmp_path, {"kind": "flag", "normal": [30, 200]}, [f"x,{cell}," for cell in expected])
    assert flags == list(expected.values())
    assert checked.get_finding("result-time-missing").severity == "note"


def test_all_nines_placeholder_is_missing(tmp_path):
    cells = ["9999999", "9999999.0", "-999999", "0.04", "10000000", ">9999999"]
    checked, values = check_results(tmp_path, {"kind": "last"}, [f"x,{cell}," for cell in cells])
    assert values == [None, None, None, 0.04, 1e7, 9_999_999]
    assert checked.get_finding("number-placeholder").rows == (2, 3, 4)
    assert {"number-placeholder": 3} in [counts.set_aside for counts in checked.report.rows]


def test_urea_nitrogen_is_identified_by_name_code_or_description(tmp_path):
    names = ["BUN", "Urea Nitrogen (POC)", "3094-0", "51006", "Harnstoff"]
    site = {"measurements": {"urea": names}, "dictionaries": "items.csv"}
    cells, items = [f"{name},14,mg/dL" for name in names], "code,description\n51006,Urea Nitrogen\n"
    _, values = check_results(tmp_path, {"kind": "last", "unit": "mmol/L"}, cells, site, "urea", items=items)
    assert values == pytest.approx([14 * UREA_IN_BUN] * 4 + [140 / 60.06])


@pytest.mark.parametrize(
    ("name", "unit", "local", "cell", "expected"),
    [
        ("urea", "mg/dL", "BUN", "BUN,14,", 14 * 60.06 / 28.014),
        ("urea", None, "BUN", "BUN,14,mg/dL", 14 * 60.06 / 28.014),
        ("bun", "mg/dL", "Urea", "Urea,30,mg/dL", 30 * 28.014 / 60.06),
        ("bun", "mg/dL", {"names": "Urea", "analyte": "bun"}, "Urea,30,mg/dL", 30),
        ("urea", "mmol/L", {"names": "L7", "analyte": "bun"}, "L7,14,mg/dL", 14 * UREA_IN_BUN),
    ],
)
def test_conversion_depends_on_the_analyte(tmp_path, name, unit, local, cell, expected):
    _, values = check_results(tmp_path, {"kind": "last", "unit": unit}, [cell], {"measurements": {name: local}}, name)
    assert values == pytest.approx([expected])


def test_charlson_is_missing_if_diagnoses_are_not_in_icd(tmp_path):
    codes = "patient_id,system,code,time\n0,icd10cm,I50.9,2031-01-01 10:00\n"
    codes += "".join(f"{index},snomed,84114007,2031-01-01 10:00\n" for index in range(1, 49))
    checked = CheckedExtract(
        tmp_path, {"features": {"cci": {"kind": "charlson"}}}, stays=format_stays(range(50)), codes=codes
    )
    assert checked.get_values("cci") == {"0": 1} | dict.fromkeys(map(str, range(1, 50)))


def test_lace_is_unknown_where_it_is_not_recorded_whether_a_stay_was_planned(tmp_path):
    rows = "".join(
        f"{index},p{index},2031-03-01 08:00,2031-03-04 08:00,70,0,{planned}\n"
        for index, planned in enumerate(["no", "yes", ""])
    )
    checked = CheckedExtract(
        tmp_path,
        {"predict_at": "discharge", "comparators": ["lace"]},
        request=PipelineOptions("optional"),
        stays=STAYS.replace("age", "age,emergency_visits,planned") + rows,
        codes="stay_id,system,code\n0,icd10cm,R05\n1,icd10cm,R05\n2,icd10cm,R05\n",
    )
    assert checked.dataset.comparators.lace.fillna(-1).tolist() == [6, 3, -1]


@pytest.mark.parametrize(
    ("codes", "errors"),
    [("3893 9604 9671 966 8856 3722 5491 9904", {"system-suspect"}), ("4280 4019 2724 5849 5990 486 311 496", set())],
    ids=["procedures", "short diagnoses"],
)
def test_procedures_mapped_as_diagnoses_are_detected(tmp_path, codes, errors):
    rows = "".join(f"1,icd9cm,{code}\n" for code in codes.split())
    assert CheckedExtract(tmp_path, codes="stay_id,system,code\n" + rows).errors == errors


@pytest.mark.parametrize(("file", "errors"), [("procedures_icd", {"system-suspect"}), ("diagnoses_icd", set())])
def test_mimic_procedures_are_distinguished_from_diagnoses(tmp_path, shared_data, file, errors):
    rows = pd.read_csv(shared_data / f"mimic4_demo/hosp/{file}.csv.gz", dtype=str).query("icd_version == '9'")
    codes = pd.DataFrame({"stay_id": "1", "system": "icd9cm", "code": rows.icd_code})
    assert CheckedExtract(tmp_path, codes=codes.to_csv(index=False)).errors == errors


@pytest.mark.parametrize(
    ("negatives", "site", "is_error"),
    [
        ([-9] * 12, {}, True),
        ([-9] * 12, {"tables": {"measurements": {"missing": [-9]}}}, False),
        ([-9] * 12 + [-3], {}, False),
    ],
    ids=["a survey's marker", "once it is listed", "a quantity that can be negative"],
)
def test_undeclared_missing_marker_in_values_is_an_error(tmp_path, negatives, site, is_error):
    cells = [f"x,{value}," for value in [*range(100), *negatives]]
    checked, _ = check_results(tmp_path, {"kind": "last"}, cells, site)
    assert ("missing-marker" in checked.errors) == is_error


def test_undeclared_missing_marker_in_codes_is_an_error(tmp_path):
    codes = "stay_id,system,code\n" + "".join(f"1,reason,{code}\n" for code in [*range(100), *[-9] * 12])
    assert CheckedExtract(tmp_path, codes=codes).get_finding("missing-marker").rows[0] == 102
