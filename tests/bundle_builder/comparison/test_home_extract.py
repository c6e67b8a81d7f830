from datetime import timedelta

import pytest

from bundle_builder.comparison.home_extract import build_node_texts
from site_adapter.clinical.code_systems import Code, describe_code
from site_adapter.features.groups import build_indicator_matrix
from site_adapter.features.node_codes import NodeCodes
from tests.hospitals import CheckedExtract

CODES = """\
    stay_id,patient_id,system,code,position
    1,p,icd10cm,C78.7,3
    1,p,icd10cm,K21.9,1
    1,p,icd10cm,I50.9,2
    1,p,icd9pcs,99.04,1
    1,p,drug,insulin,
    """


def test_first_codes_limits_groups_and_edges_but_not_charlson(tmp_path):
    task = {"predict_at": "discharge", "features": {"charlson": {"kind": "charlson"}}}
    unlimited, limited = (CheckedExtract(tmp_path, task | {"first_codes": k}, codes=CODES) for k in (None, 1))
    assert {"icd10:K21", "icd9pcs:990", "drug:insulin"} <= limited.get_groups()
    assert {"icd10:I50", "icd10:C78"} <= unlimited.get_groups() - limited.get_groups()
    assert limited.dataset.windows[-1].indicator_matrix.nnz == len(limited.get_groups())
    assert limited.get_values("charlson") == unlimited.get_values("charlson") == {"1": 7}


@pytest.mark.parametrize(
    ("system", "code", "expected"),
    [
        ("icd9cm", "4280", "Congestive heart failure, unspecified"),
        ("icd9cm", "410", "Acute myocardial infarction"),
        ("icd9pcs", "9904", "Transfusion of packed cells"),
        ("icd10cm", "E11", "Type 2 diabetes mellitus"),
        ("icd10", "I109", "Essential (primary) hypertension"),
        ("cpt", "99213", "cpt 99213"),
        ("drug", "insulin", "insulin"),
    ],
)
def test_codes_are_described(system, code, expected):
    assert describe_code(Code(system, code, ())) == expected


def test_node_text_starts_with_the_latest_codes():
    codes = [Code("drug", name, ()) for name in ("aspirin", "insulin")]
    spans = [build_indicator_matrix([0, 0], [0, 1], (2, 2)), build_indicator_matrix([0], [1], (2, 2))]
    node_codes = NodeCodes(codes, [timedelta(days=-9), timedelta(0)], spans, True)
    assert build_node_texts(node_codes, timedelta(days=-9)) == ["insulin; aspirin", ""]
    assert build_node_texts(node_codes, timedelta(0)) == ["insulin", ""]
