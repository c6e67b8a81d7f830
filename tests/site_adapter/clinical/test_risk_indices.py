import pytest

from site_adapter.pipeline.options import PipelineOptions
from tests.hospitals import CheckedExtract


@pytest.mark.parametrize(
    ("codes", "points"),
    [("I50.9 J44.9", 5), ("I50.9", 2), ("F03.90", 3), ("I25.2 E11.9", 2), ("K72.10 K74.60", 5), ("K25.9 G81.90", 0)],
)
def test_lace_uses_its_own_comorbidity_weights(tmp_path, codes, points):
    stays = """stay_id,patient_id,admitted_at,discharged_at,age,planned,emergency_visits,y
    1,1,2020-03-01 08:00,2020-03-04 09:00,70,no,0,0""".replace(" " * 4, "")
    rows = "stay_id,system,code\n" + "".join(f"1,icd10cm,{code}\n" for code in codes.split())
    task = {"predict_at": "discharge", "comparators": ["lace"]}
    checked = CheckedExtract(tmp_path, task, request=PipelineOptions(outcomes=True), stays=stays, codes=rows)
    three_days, acute = 3, 3
    assert checked.dataset.comparators.lace.tolist() == [three_days + acute + points]
