"""Tests that findings state the cause in the site's terms, and that their fixes work. The stays are synthetic."""

import pandas as pd
import pytest

from bundle import UsageError, load_task
from site_adapter import check

TASK = {
    "name": "messages",
    "predict_at": "admission + 2h",
    "outcomes": {"died": {"kind": "death"}},
    "features": {"temperature": {"kind": "number", "unit": "Cel"}, "respiration": {"kind": "number", "unit": "1/min"}},
}
IDS = [f"S{index}" for index in range(50)]
ADMITTED = pd.date_range("2024-01-15 09:00", periods=len(IDS), freq="7h")
STAYS = pd.DataFrame({"stay_id": IDS, "patient_id": IDS, "admitted_at": ADMITTED}).assign(
    discharged_at=ADMITTED + pd.Timedelta(days=1), temperature=37.0, respiration=16
)


def collect_messages(site, **tables):
    report = check({"timezone": "UTC"} | site, task=TASK, tables={"stays": STAYS} | tables)
    return {finding.code: finding.message for finding in report.findings}


def test_untimed_codes_are_reported_as_the_cause_and_the_suggested_fix_works():
    codes = pd.DataFrame({"stay_id": IDS, "system": "reasons", "code": "cough"})
    assert "50 codes have no time" in collect_messages({}, codes=codes)["codes-none"]
    on_arrival = {"tables": {"codes": {"offset_unit": "minutes", "constants": {"time": "0"}}}}
    assert "codes-none" not in collect_messages(on_arrival, codes=codes)


@pytest.mark.parametrize(
    ("stay_count", "expected_ending"), [(50, "86 to 108, and found about 990."), (5, "86 to 108.")]
)
def test_expected_range_is_in_the_site_unit_and_small_sample_medians_are_hidden(stay_count, expected_ending):
    in_tenths = STAYS.assign(temperature=986).head(stay_count)
    messages = collect_messages({"measurements": {"temperature": {"unit": "F"}}}, stays=in_tenths)
    assert f"too high for F: expected about {expected_ending}" in messages["unit-suspect"]  # 30 to 42 °C


def test_a_negative_respiration_is_set_aside_without_a_range():
    messages = collect_messages({}, stays=STAYS.assign(respiration=[-3] + [16] * 49))
    assert "0 to 200 1/min" in messages["value-implausible"]


def test_a_missing_admission_points_to_data_without_dates():
    assert "Data without dates" in collect_messages({}, stays=STAYS.drop(columns="admitted_at"))["column-missing"]


def test_unquoted_comma_in_yaml_is_explained(tmp_path):
    (tmp_path / "task.yaml").write_text("outcomes: {died: {kind: death, description: Died, from any cause}}")
    with pytest.raises(UsageError, match="put quotes around that text"):
        load_task(tmp_path / "task.yaml")


def test_diagnoses_that_are_padded_with_dashes_are_read():
    codes = pd.DataFrame({"stay_id": IDS, "system": "icd10cm", "code": ["R05-", "I10--", "J069", "R51-", "Z3A0"] * 10})
    assert "code-malformed" not in collect_messages({}, codes=codes)
    assert "code-malformed" in collect_messages({}, codes=codes.assign(code="----"))
