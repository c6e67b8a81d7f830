"""Tests the severity and row numbers of findings that a few rows can trigger."""

import numpy as np
import pytest

from site_adapter.checks.distributions import check_embeddings
from site_adapter.findings import FindingCollector
from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import ONE_STAY, STAYS, CheckedExtract

RESULTS = "stay_id,name,value,time\n"
CODES = "patient_id,system,code,time\n"
PULSE = {"features": {"pulse": {"kind": "last", "unit": "/min"}}}
PULSES = "".join(f"1,pulse,80,2031-03-01 1{hour}:10\n" for hour in range(3))
I50 = "p,icd10cm,I50,2031-03-01 10:10\n"
READMISSION = {
    "predict_at": "discharge",
    "outcomes": {"y": {"kind": "readmission", "within": "30d", "unplanned": True}},
}
ADULTS = {"cohort": {"age": {"min": 18}}}
SECOND_STAY = "2,q,2031-03-02 08:00,2031-03-09 12:00,"

CASES = {
    "file-encoding": (
        {"stays": ONE_STAY.encode() + b"2,\xff,2031-03-02,,70\n", "site": {"tables": {"stays": {"encoding": "utf-8"}}}},
        ("error", ()),
    ),
    "patient-unknown": ({"codes": CODES + I50 + "z,icd10cm,I10,2031-03-01 10:10\n"}, ("note", (3,))),
    "stays-overlap": ({"stays": ONE_STAY + "2,p,2031-03-05 08:00,2031-03-19 12:00,70\n"}, ("warning", (3,))),
    "time-outside-stay": (
        {"task": PULSE, "measurements": RESULTS + PULSES + "1,pulse,80,2031-04-01 10:10\n"},
        ("note", (5,)),
    ),
    "unit-found": (
        {"task": PULSE, "measurements": "stay_id,name,value,time,einheit\n" + PULSES.replace("\n", ",/min\n")},
        ("warning", ()),
    ),
    "system-local": ({"codes": CODES + "p,ward,A1,2031-03-01 10:10\n"}, ("note", ())),
    "code-missing": ({"codes": CODES + I50 + "p,icd10cm,,2031-03-01 10:10\n"}, ("note", (3,))),
    "cohort-empty": ({"task": ADULTS, "stays": STAYS + SECOND_STAY + "12\n"}, ("warning", ())),
    "cohort-undecided": ({"task": ADULTS, "stays": ONE_STAY + SECOND_STAY + "\n"}, ("warning", (3,))),
    "outcome-pending": ({"task": READMISSION, "site": {"extract_end": "2031-03-20"}}, ("note", ())),
    "planned-unknown": ({"task": READMISSION}, ("warning", ())),
}


@pytest.mark.parametrize("code", CASES)
def test_finding_has_the_expected_severity_and_rows(tmp_path, code):
    arguments, expected = CASES[code]
    finding = CheckedExtract(tmp_path, request=PipelineOptions("optional"), **arguments).get_finding(code)
    assert (finding.severity, finding.rows) == expected


def test_a_table_with_no_code_at_all_is_an_error(tmp_path):
    assert "code-missing" in CheckedExtract(tmp_path, codes=CODES + "p,icd10cm,,2031-03-01 10:10\n" * 30).errors


@pytest.mark.parametrize(("noise", "codes"), [(1e-4, ["images-alike"]), (0.5, [])])
def test_near_identical_embeddings_are_reported(noise, codes):
    collector = FindingCollector()
    check_embeddings(collector, "image", np.random.default_rng(0).normal(1, noise, (20, 8)), None)
    assert [finding.code for finding in collector.findings] == codes
