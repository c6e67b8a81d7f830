"""A synthetic hospital in which the results of the limited-codes and subgroup studies are known.

The third diagnosis carries much of the risk, and the second none. A marker raises the risk on the east ward and
lowers it on the west ward, but the ward is not a feature.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from bundle.task import Task

TASK = Task.model_validate(
    {
        "name": "wards",
        "predict_at": "discharge",
        "outcomes": {"returned": {"kind": "column"}},
        "features": {name: {"kind": "number"} for name in ("age", "marker", "noise")},
        "comparators": ["score"],
        "training": {"neighbours": 4},
    }
)
SITE = {"timezone": "UTC", "extract_end": "2030-01-01", "edges": {"windows": ["0h"]}}
PRIMARY_DISEASES = {"I50.9": "cardiovascular", "C34.90": "cancer", "J44.1": "chronic lung", "J18.9": None}


def simulate_ward_tables(count=1_000):
    rng = np.random.default_rng(0)
    is_east, marker, age = rng.random(count) < 0.5, rng.normal(size=count), rng.integers(30, 90, count)
    diagnoses = [
        rng.choice(list(PRIMARY_DISEASES), count),
        rng.choice(["M54.50", "K21.9", "I10"], count),
        rng.choice(["N18.4", "E78.5"], count),
    ]
    logit = -1.5 + 2.5 * (diagnoses[2] == "N18.4") + np.where(is_east, 1.5, -1.5) * marker + (age - 60) / 15
    admitted = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count) * 6, "h")
    ids = [f"s{index:04}" for index in range(count)]
    stays = pd.DataFrame(
        {
            "stay_id": ids,
            "patient_id": ids,
            "admitted_at": admitted,
            "discharged_at": admitted + pd.Timedelta(days=2),
            "age": age,
            "marker": marker.round(3),
            "noise": rng.normal(size=count).round(3),
            "score": age // 10,
            "ward": np.where(np.arange(count) % 100, np.where(is_east, "east", "west"), "annex"),
            "returned": (rng.random(count) < expit(logit)).astype(int),
        }
    )
    codes = pd.concat(
        pd.DataFrame({"stay_id": ids, "patient_id": ids, "system": "icd10cm", "code": code, "position": position})
        for position, code in enumerate(diagnoses, 1)
    )
    return {"stays": stays, "codes": codes.reset_index(drop=True)}
