"""Tests the baseline month of the feed coverage check, on a synthetic hospital."""

import numpy as np
import pandas as pd
import pytest

import site_adapter

TASK = {
    "name": "test",
    "predict_at": "admission + 24h",
    "outcomes": {"y": {"kind": "column"}},
    "features": {"lactate": {"kind": "last", "unit": "mmol/L", "required": False}},
}


@pytest.mark.parametrize(
    ("earlier_count", "later_count", "is_gap"),
    [(10, 600, False), (50, 2_000, False), (15, 140, False), (300, 600, True)],
)
def test_month_with_few_stays_is_not_the_baseline(earlier_count, later_count, is_gap):
    """Two fifths of the earlier month's stays have a result, and a sixth or an eighth of the later month's."""
    admitted = [
        *pd.date_range("2024-02-03", "2024-02-25", earlier_count),
        *pd.date_range("2024-03-01", "2024-03-09", later_count),
    ]
    stays = pd.DataFrame({"admitted_at": admitted, "stay_id": range(len(admitted)), "patient_id": range(len(admitted))})
    stays["discharged_at"] = stays.admitted_at + pd.Timedelta(days=3)
    is_measured = np.append(
        np.arange(earlier_count) % 5 < 2, np.arange(later_count) % (6 if later_count > 140 else 8) == 0
    )
    results = stays[is_measured][["patient_id"]].assign(name="lactate", value=1.5, time=stays.admitted_at)
    report = site_adapter.check({"timezone": "UTC"}, task=TASK, tables={"stays": stays, "measurements": results})
    assert ("feed-gap" in {finding.code for finding in report.findings}) == is_gap
