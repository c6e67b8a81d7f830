"""Seeded synthetic hospitals with the faults and spellings of real exports, and their tasks."""

import numpy as np
import pandas as pd
import yaml

from bundle_builder.demo.synthetic import simulate

PREDICTION_TIMES = [
    "admission + 24h",
    {"every": "12h", "from": "admission + 6h", "until": "admission + 72h"},
    "discharge",
    "admission",
]
TIME_FORMATS = ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ", "%d-%b-%Y %H:%M"]
FAULT_RATE = 0.004


def build_task(seed):
    predict_at = PREDICTION_TIMES[seed % len(PREDICTION_TIMES)]
    pulse = {"measurement": "pulse", "unit": "1/min", "range": [20, 300], "required": False}
    features = {
        "age": {"kind": "number", "range": [0, 120]},
        "sex": {"kind": "category", "values": ["female", "male"]},
        "reason_for_visit": {"kind": "text", "required": False},
        "creatinine": {"kind": "last", "unit": "mg/dL", "window": "admission - 400d", "required": False},
        "hemoglobin": {"kind": "flag", "unit": "g/dL", "normal": [12, 17], "required": False},
        **{f"pulse_{kind}": pulse | {"kind": kind} for kind in ("first", "min", "max", "mean", "count", "trend")},
        "recent_pulse_sum": pulse | {"kind": "sum", "window": "prediction - 12h", "until": "prediction - 1h"},
        "ratio": {"kind": "formula", "formula": "if(sex == 'male', pulse_max / age, 0)", "required": False},
        "heart_failure": {"kind": "has_code", "codes": {"icd10cm": ["I50"]}, "required": False},
        "earlier_stays": {"kind": "earlier_stays", "look_back": "30d"},
        "charlson": {"kind": "charlson", "required": False},
        "elapsed": {"kind": "elapsed"},
    }
    outcomes = {"died": {"kind": "death", "within": "30d"}}
    if predict_at == "discharge":
        outcomes["readmitted"] = {"kind": "readmission", "within": "30d", "same_diagnosis": seed % 8 < 4}
    else:
        conditions = [{"above": 2.5}, {"rise": 0.6, "over": "48h"}]
        outcomes["kidney_injury"] = {"kind": "threshold", "measurement": "creatinine", "when": conditions}
        outcomes["long_stay"] = {"kind": "discharge", "after": "3d"}
        outcomes["deteriorated"] = {"kind": "column"}
        outcomes["transfusion"] = {"kind": "event", "within": "3d"}
    task = {"name": "messy", "predict_at": predict_at, "cohort": {"age": {"min": 18}}, "subgroups": ["sex", "age"]}
    return task | {"outcomes": outcomes, "features": features}


def write_messy_hospital(directory, seed):
    """Write task.yaml, site.yaml and the exports."""
    rng = np.random.default_rng(seed)
    tables = {name: table.copy() for name, table in simulate(400, seed, days=120).tables.items()}
    stays, measurements = tables["stays"], tables["measurements"]
    is_last_stay = ~stays.sort_values("admitted_at").patient_id.duplicated(keep="last").sort_index()
    stays["died_at"] = stays.discharged_at.where(is_last_stay & (rng.random(len(stays)) < 0.1))
    stays["planned"] = np.where(rng.random(len(stays)) < 0.2, "yes", "no")
    events = stays.sample(60, random_state=seed)
    tables["transfusions"] = pd.DataFrame({"stay_id": events.stay_id, "time": events.admitted_at + pd.Timedelta("40h")})
    if rng.random() < 0.6:
        measurements["available_at"] = measurements.time + pd.to_timedelta(rng.integers(0, 180, len(measurements)), "m")
    is_converted = (measurements.name == "creatinine") & (rng.random(len(measurements)) < 0.3)
    measurements["value"] = measurements.value.mask(is_converted, (measurements.value * 88.4).round(1))
    measurements["unit"] = measurements.unit.astype(str).mask(is_converted, "umol/L")

    directory.mkdir(parents=True)
    for name, table in tables.items():
        cells = format_cells(table, rng)
        if name != "transfusions":
            cells = add_faults(cells, rng, include_fatal=seed % 6 == 5)
        cells.to_csv(directory / f"{name}.csv", sep=str(rng.choice([",", ";", "\t"])), index=False)
    task = build_task(seed)
    site = {
        "timezone": str(rng.choice(["UTC", "Europe/Berlin", "America/Chicago"])),
        "extract_end": "2023-05-15",
        "tables": {name: f"{name}.csv" for name in ("stays", "measurements", "codes")},
        "outcomes": {"transfusion": "transfusions.csv"} if "transfusion" in task["outcomes"] else {},
        "history_from": "2023-01-01" if seed % 3 == 0 else None,
    }
    for name, document in (("task", task), ("site", site)):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(document, sort_keys=False))


def format_cells(table, rng):
    time_format = str(rng.choice(TIME_FORMATS))
    cells = table.astype(str).fillna("").reset_index(drop=True)
    for column in table.select_dtypes("datetime"):
        cells[column] = table[column].dt.strftime(time_format).fillna("").to_numpy()
    if "value" in cells:
        cells["value"] = cells.value.mask(rng.random(len(cells)) < 0.02, "<" + cells.value)
        cells["value"] = cells.value.str.replace(".", str(rng.choice([".", ","])))
    return cells


def add_faults(cells, rng, include_fatal):
    """Corrupt a few cells of each column, repeat a few rows, and shuffle the rows."""
    for column in cells if include_fatal else cells.columns.difference(["unit", "system"]):
        replacements = ["", "NULL"] if column.endswith("_id") else ["", "NULL", "n/a", "see note"]
        if column in ("sex", "planned", "deteriorated", "unit", "system"):
            replacements = [""]
        is_faulty = rng.random(len(cells)) < FAULT_RATE
        cells.loc[is_faulty, column] = rng.choice(replacements, is_faulty.sum())
        cells[column] = cells[column].mask(rng.random(len(cells)) < FAULT_RATE, " " + cells[column] + " ")
    repeated = cells[rng.random(len(cells)) < FAULT_RATE]
    return pd.concat([cells, repeated]).sample(frac=1, random_state=rng.integers(1_000))
