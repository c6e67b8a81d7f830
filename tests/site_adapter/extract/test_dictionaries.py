"""Dictionaries describe codes and measurements, and one site.yaml serves several tasks."""

import pytest

from bundle import UsageError
from bundle.code_group import CodeGroup
from site_adapter.features.descriptions import describe_group
from tests.hospitals import STAYS, CheckedExtract

DICTIONARY = "itemid,label\n50912,Creatinine\n50931,Glucose\n51478,Glucose\nX53,Furosemide 40 mg\n"
SITE = {"dictionaries": [{"file": "items.csv", "columns": {"code": "itemid", "description": "label"}}]}
LABS = "patient_id,name,value,time\n" + "".join(
    f"p,{item},{value},2031-03-02 09:{minute}\n"
    for item, value, minute in ((50912, 1.1, 10), (50931, 90, 11), (51478, 300, 12))
)


def test_dictionary_maps_a_code_to_a_measurement(tmp_path):
    checked = CheckedExtract(
        tmp_path, {"features": {"creatinine": {"kind": "last"}}}, SITE, measurements=LABS, items=DICTIONARY
    )
    assert (checked.errors, checked.get_values("creatinine")) == (set(), {"1": 1.1})


def test_two_codes_with_one_description_are_ambiguous(tmp_path):
    task = {"features": {"glucose": {"kind": "last"}}}
    assert (
        "'50931', '51478'"
        in CheckedExtract(tmp_path, task, SITE, measurements=LABS, items=DICTIONARY)
        .get_finding("name-ambiguous")
        .message
    )
    with_listed_code = CheckedExtract(tmp_path, task, SITE | {"measurements": {"glucose": [50931]}}, measurements=LABS)
    assert (with_listed_code.errors, with_listed_code.get_values("glucose")) == (set(), {"1": 90})


def test_codes_are_described_by_a_dictionary_a_column_or_the_standard_but_not_by_free_text(tmp_path):
    stays = STAYS + "".join(f"{index},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(12))
    rows = [
        f"p{index},own,{code},2031-03-02 09:10,{description}\n"
        for index in range(12)
        for code, description in (("x53", ""), ("a", "Oxygen"), ("b", f"Seen by Dr {index}"))
    ]
    checked = CheckedExtract(
        tmp_path,
        site=SITE,
        stays=stays,
        codes="patient_id,system,code,time,description\n" + "".join(rows),
        items=DICTIONARY,
    )
    assert checked.dataset.descriptions == {"own:x53": "Furosemide 40 mg", "own:a": "Oxygen"}
    assert describe_group(CodeGroup("own", "a").earlier, checked.dataset.descriptions) == "Oxygen"
    assert "heart failure" in describe_group(CodeGroup("icd10", "I50"), {}).lower()


def test_settings_for_another_task_are_ignored_and_a_typo_is_an_error(tmp_path):
    site = {
        "tables": {"stays": {"columns": {"smoker": "Tobacco"}}},
        "measurements": {"urine_creatinine": ["50912"], "creatinine": ["50912"]},
        "values": {"smoker": {"Y": "yes"}},
        "absent": ["troponin"],
        "outcomes": {"sepsis": "registry.csv"},
    }
    task = {"features": {"creatinine": {"kind": "last"}}}
    checked = CheckedExtract(tmp_path, task, site, measurements=LABS)
    assert (checked.errors, checked.get_values("creatinine")) == (set(), {"1": 1.1})
    assert sum(finding.code == "setting-unused" for finding in checked.report.findings) == 4
    with pytest.raises(UsageError, match="Did you mean 'creatinine'"):
        CheckedExtract(tmp_path, task, {"measurements": {"creatnine": ["50912"]}}, measurements=LABS)


def test_one_patients_free_text_does_not_describe_a_common_code(tmp_path):
    stays = STAYS + "".join(f"{index},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(12))
    header = "patient_id,system,code,time,description\n"
    rows = "".join(f"p{index},own,a,2031-03-02 09:10,{'' if index else 'For Mr Smith'}\n" for index in range(12))
    rows += "".join(f"p{index},own,b,2031-03-02 09:10,Oxygen\n" for index in range(12))
    second_source = header + "p0,own,b,2031-03-02 10:10,For Mrs Jones\n"
    site = {"tables": {"codes": [{"file": "codes.csv"}, {"file": "more.csv"}]}}
    checked = CheckedExtract(tmp_path, site=site, stays=stays, codes=header + rows, more=second_source)
    assert checked.dataset.descriptions == {"own:b": "Oxygen"}
