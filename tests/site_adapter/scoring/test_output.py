from datetime import datetime

import pandas as pd
import pytest

from bundle.errors import DataError
from site_adapter.scoring.output import build_meds_predictions

LABELS = pd.Series({"a": 1.0, "b": 0.0, "c": 1.0, "d": float("nan")})


def build_scores(patient_ids):
    rows = pd.DataFrame(
        {
            "node_id": list("abcd"),
            "patient_id": patient_ids,
            "predicted_at": pd.Timestamp("2020-03-01 13:00", tz="UTC"),
            "risk": [0.75, 0.25, None, 0.5],
            "tier": ["high", "medium", None, "high"],
        }
    )
    return pd.concat([rows.assign(outcome="died"), rows.assign(outcome="other", risk=0.0)], ignore_index=True)


def test_predictions_have_meds_types_and_only_labelled_scored_nodes():
    table = build_meds_predictions(
        build_scores(["9007199254740993", "-2", None, "4"]), LABELS, "died", "America/New_York"
    )
    assert table.to_pydict() == {
        "subject_id": [9007199254740993, -2],
        "prediction_time": [datetime(2020, 3, 1, 8)] * 2,
        "boolean_value": [True, False],
        "predicted_boolean_value": [True, False],
        "predicted_boolean_probability": [0.75, 0.25],
    }
    assert list(map(str, table.schema.types)) == ["int64", "timestamp[us]", "bool", "bool", "float"]


@pytest.mark.parametrize("patient_ids", [["7", "007", "8", "9"], ["B", "A", "C", "D"], ["9" * 19, "1", "2", "3"]])
def test_non_numeric_patient_ids_remain_distinct(patient_ids):
    assert (
        len(set(build_meds_predictions(build_scores(patient_ids), LABELS, "died", "UTC")["subject_id"].to_pylist()))
        == 2
    )


def test_export_without_known_labels_raises():
    with pytest.raises(DataError, match="a label for outcome 'died'"):
        build_meds_predictions(build_scores(list("1234")), LABELS * float("nan"), "died", "UTC")
