"""Codes are normalized, validated and grouped."""

import pytest

from site_adapter.clinical.code_groups import get_code_groups
from site_adapter.clinical.code_systems import normalize_code
from tests.hospitals import STAYS, CheckedExtract

AT_DISCHARGE = {"predict_at": "discharge"}


def check_codes(tmp_path, system, codes, site=None, **texts):
    text = "stay_id,system,code\n" + "".join(f'1,{system},"{code}"\n' for code in codes)
    return CheckedExtract(tmp_path, AT_DISCHARGE, site, codes=text, **texts)


def test_formats_of_one_code_give_the_same_groups(tmp_path):
    assert check_codes(tmp_path, "ICD-10-CM", ["E11.9", "e119", " E119 "]).get_groups() == {
        "icd10:E11",
        "icd10:E08-E13",
    }


def test_codes_without_a_system_are_an_error(tmp_path):
    assert CheckedExtract(tmp_path, codes="stay_id,code\n1,E119\n1,V434\n").errors == {"system-missing"}


@pytest.mark.parametrize(
    ("icd9_code", "icd10_code"), [("250.00", "E11.9"), ("428", "I50.9"), ("042", "B20"), ("V43.4", "Z95.828")]
)
def test_icd9_and_icd10_share_groups(tmp_path, icd9_code, icd10_code):
    assert (
        check_codes(tmp_path, "icd9cm", [icd9_code]).get_groups()
        == check_codes(tmp_path, "icd10cm", [icd10_code]).get_groups()
        != set()
    )


@pytest.mark.parametrize(
    ("system", "code", "groups"),
    [
        ("icd9pcs", "99.04", ["icd9pcs:99", "icd9pcs:990"]),
        ("icd10pcs", "30233n1", ["icd10pcs:30", "icd10pcs:302"]),
        ("cpt", "36430-59", ["cpt:33010-38099", "cpt:364"]),
        ("atc", "C03CA01", ["atc:C03", "atc:C03CA"]),
    ],
)
def test_procedures_and_drugs_group_by_prefix_or_range(system, code, groups):
    assert get_code_groups(system, normalize_code(system, code)) == groups


@pytest.mark.parametrize(
    ("system", "codes", "finding_code", "cause"),
    [
        ("icd9cm", ["4280", "42"], "code-lost-zeros", "saved as a number"),
        ("lab", ["2160-0", "Feb-75"], "text-became-date", "date"),
        ("icd10cm", ["4280", "25000"], "code-malformed", "'icd9cm'"),
    ],
)
def test_damaged_codes_report_the_likely_cause(tmp_path, system, codes, finding_code, cause):
    checked = check_codes(tmp_path, system, codes)
    assert checked.errors == {finding_code}
    assert cause in checked.get_finding(finding_code).message


def test_cells_hierarchies_wide_columns_and_group_files(tmp_path):
    site = {"tables": {"codes": {"split": ";", "hierarchy": "|"}}}
    assert check_codes(tmp_path, "own", ["a|b; c"], site).get_groups() == {"own:a", "own:a|b", "own:c"}
    site = {"code_groups": {"drug": "classes.csv"}}
    checked = check_codes(tmp_path, "drug", ["Lasix", "other"], site, classes="code,group\nlasix,Diuretic\n")
    assert (checked.get_groups(), checked.get_finding("code-ungrouped").rows) == ({"drug:diuretic", "drug:other"}, (3,))
    site = {"tables": {"codes": {"wide": ["dx1", "dx2", "dx3"], "constants": {"system": "own"}}}}
    assert CheckedExtract(tmp_path, AT_DISCHARGE, site, codes="stay_id,dx1,dx2,dx3\n1,a,b,\n").get_groups() == {
        "own:a",
        "own:b",
    }


def test_edges_come_from_the_chosen_systems_and_columns(tmp_path):
    codes = "stay_id,system,code\n1,icd10cm,I10\n1,drug,x\n"
    window = CheckedExtract(tmp_path, AT_DISCHARGE, {"edges": {"from": ["drug", "age"]}}, codes=codes).dataset.windows[
        -1
    ]
    assert {str(window.names[index]) for index in window.indicator_matrix.indices} == {"drug:x", "age=70s"}


def compute_charlson(tmp_path, cases):
    stays = STAYS + "".join(
        f"{index:02},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(len(cases))
    )
    codes = "stay_id,system,code\n" + "".join(
        f"{index:02},icd{version}cm,{code}\n"
        for index, (version, case_codes) in enumerate(cases)
        for code in case_codes.split(" ")
    )
    task = AT_DISCHARGE | {"features": {"charlson": {"kind": "charlson"}}}
    return list(CheckedExtract(tmp_path, task, stays=stays, codes=codes).get_values("charlson").values())


def test_charlson_of_hypertension_and_a_blank_is_zero(tmp_path):
    assert compute_charlson(tmp_path, [(10, "I10 "), (10, "")]) == [0, 0]


def test_charlson_matches_the_reference_cases(tmp_path):
    """The cases are invented, and model-labelled from Quan's lists of codes with the weights of 1987."""
    expected = {
        (10, "I10"): 0,
        (10, "I21.4"): 1,
        (10, "I50.9 J44.9"): 2,
        (10, "E11.9"): 1,
        (10, "E11.9 E11.22"): 2,
        (10, "K74.60 K76.6"): 3,
        (10, "C50.911 C78.7"): 6,
        (10, "B20"): 6,
        (10, "I50.9 I50.22 I11.0"): 1,
        (10, "I13.2"): 1,
        (10, "Z85.3"): 0,
        (10, "V43.42XA"): 0,
        (10, "F03.90 G81.90 N18.6 M06.9 K25.9 I63.9 I70.0"): 9,
        (9, "042"): 6,
        (9, "447.1"): 1,
        (9, "047.1"): 0,
        (9, "V43.4"): 1,
        (9, "250.00 250.40"): 2,
        (9, "404.03"): 3,
        (9, "016.00"): 0,
        (9, "160.0"): 2,
        (9, "583.0"): 2,
    }
    assert dict(zip(expected, compute_charlson(tmp_path, list(expected)), strict=True)) == expected
