"""Simulates hospitals in the standard layout. No row comes from a real patient.

Each patient has a chronic condition and a latent severity. Both affect the labs, the past diagnoses, the drugs and
the outcome, so that features and codes each carry information that the other lacks.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from bundle.arrays import Floats, Integers

# For each of the task's measurements: the site's name, its unit, and the conversion factor to that unit.
_LOCAL_TESTS = {
    "creatinine": ("CREA", "µmol/L", 88.4),
    "hemoglobin": ("HB", "g/L", 10.0),
    "lactate": ("LACT", "mmol/L", 1.0),
    "pulse": ("HR", "bpm", 1.0),
}


class _Condition(NamedTuple):
    logit_effect: float
    reason_for_visit: str
    diagnoses: str
    drugs: str


_CONDITIONS = (
    _Condition(0.7, "breathless with swollen legs", "I50.9 I48.91 I25.10 I42.0", "furosemide bisoprolol digoxin"),
    _Condition(0.5, "reduced urine output", "N18.4 N17.9 I12.9 D63.1", "sevelamer epoetin bicarbonate"),
    _Condition(0.1, "cough and wheeze", "J44.1 J96.01 J45.909 F17.210", "salbutamol prednisolone tiotropium"),
    _Condition(1.0, "fever and weight loss", "C34.90 C78.7 D70.1 R64", "morphine ondansetron filgrastim"),
    _Condition(0.8, "confused and jaundiced", "K74.60 K76.6 R18.8 F10.20", "lactulose spironolactone thiamine"),
    _Condition(-0.4, "thirst and high sugar", "E11.9 E11.65 E78.5 E66.9", "insulin metformin atorvastatin"),
    _Condition(-1.2, "fall with hip pain", "M16.9 M81.0 S72.001A M54.50", "paracetamol enoxaparin colecalciferol"),
    _Condition(-1.0, "abdominal pain", "K80.20 K21.9 K57.30 R10.9", "omeprazole hyoscine metronidazole"),
)
_RESCUE_DRUGS = ("noradrenaline", "meropenem", "oxygen", "albumin")
# Unit, median, and on the log scale: standard deviation, slope on severity, and slope on the condition's effect.
_MEASUREMENTS = {
    "creatinine": ("mg/dL", 1.0, 0.3, 0.15, 0.25),
    "hemoglobin": ("g/dL", 12.3, 0.12, -0.05, -0.08),
    "lactate": ("mmol/L", 1.5, 0.35, 0.25, 0.05),
    "pulse": ("1/min", 84.0, 0.08, 0.04, 0.02),
}
_MINUTE = np.timedelta64(60, "s")
_HOUR = 60 * _MINUTE


@dataclass(frozen=True)
class Hospital:
    stays: pd.DataFrame
    measurements: pd.DataFrame
    codes: pd.DataFrame

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return dict(vars(self))


def simulate(count: int, seed: int, *, mean_age: float = 62, severity_shift: float = 0.0, days: int = 730) -> Hospital:
    """Return about `count` stays from 2023 on, with about 50 events each, in local wall-clock time.

    `severity_shift` shifts the case mix toward higher severity and riskier conditions.

    >>> list(simulate(10, seed=0).tables)
    ['stays', 'measurements', 'codes']
    """
    rng = np.random.default_rng(seed)
    effects = np.array([condition.logit_effect for condition in _CONDITIONS])
    reasons = np.array([condition.reason_for_visit for condition in _CONDITIONS])
    odds = np.exp(severity_shift * effects)
    patients = rng.integers(0, 3 * count, count)
    conditions = rng.choice(len(effects), 3 * count, p=odds / odds.sum())[patients]
    ages = rng.normal(mean_age, 15, 3 * count).clip(16, 99).round()[patients]
    severity = rng.normal(severity_shift / 2, 1, count)
    admitted_at = np.datetime64("2023-01-01T00:00:00") + np.sort(rng.integers(0, days * 1_440, count)) * _MINUTE
    stay_hours = (6 + rng.gamma(3, 35, count) * np.exp(0.2 * severity)).round()
    risks = expit(-2.6 + 1.1 * severity + effects[conditions] + (ages - 60) / 45)
    stays = pd.DataFrame(
        {
            "stay_id": pd.Series(np.arange(count)).map("S{:07}".format),
            "patient_id": pd.Series(patients).map("{:08}".format),
            "admitted_at": admitted_at,
            "discharged_at": admitted_at + stay_hours.astype(int) * _HOUR,
            "age": ages,
            "sex": np.where(patients % 2, "female", "male"),
            "reason_for_visit": np.where(rng.random(count) < 0.25, reasons[conditions], "feels unwell"),
            "deteriorated": (rng.random(count) < risks).astype(int),
        }
    )
    ordered = stays.sort_values("patient_id", kind="stable")
    previous_end = ordered.discharged_at.groupby(ordered.patient_id).cummax().groupby(ordered.patient_id).shift()
    rows = np.sort(ordered.index[~(ordered.admitted_at <= previous_end)])  # drops overlapping stays
    stays = stays.iloc[rows].reset_index(drop=True)
    measurements = _simulate_measurements(stays, severity[rows], effects[conditions[rows]], rng)
    return Hospital(stays, measurements, _simulate_codes(stays, severity[rows], conditions[rows], rng))


def _build_event_columns(stays: pd.DataFrame, rows: Integers, hours: Floats) -> dict[str, object]:
    offsets = (hours * 60).astype(int) * _MINUTE
    return {"patient_id": stays.patient_id.array.take(rows), "time": stays.admitted_at.to_numpy()[rows] + offsets}


def _simulate_measurements(
    stays: pd.DataFrame, severity: Floats, effects: Floats, rng: np.random.Generator
) -> pd.DataFrame:
    frames = []
    for name, (unit, median, std, severity_slope, effect_slope) in _MEASUREMENTS.items():
        level = np.log(median) + severity_slope * severity + effect_slope * effects + rng.normal(0, std, len(stays))
        rows = np.repeat(np.arange(len(stays)), rng.poisson({"pulse": 20, "lactate": 1.5}.get(name, 5), len(stays)))
        hours = rng.uniform(0, 40, len(rows))
        trend = severity_slope * severity[rows] * hours / 48
        values = np.exp(level[rows] + trend + rng.normal(0, std / 2, len(rows))).round(2)
        frame = pd.DataFrame(_build_event_columns(stays, rows, hours) | {"name": name, "value": values, "unit": unit})
        frames.append(frame.assign(available_at=frame.time + (0 if name == "pulse" else 1) * _HOUR))
    return pd.concat(frames, ignore_index=True)


def _simulate_codes(
    stays: pd.DataFrame, severity: Floats, conditions: Integers, rng: np.random.Generator
) -> pd.DataFrame:
    def draw_codes(system: str, lists: list[list[str]], rate: Floats | float, start: float, end: float) -> pd.DataFrame:
        """Draw from `lists`, one for each condition, between `start` and `end` hours after admission."""
        rows = np.repeat(np.arange(len(stays)), rng.poisson(rate, len(stays)))
        sources = np.where(rng.random(len(rows)) < 0.7, conditions[rows], rng.integers(0, len(_CONDITIONS), len(rows)))
        indices = sources % len(lists) * len(lists[0]) + rng.integers(0, len(lists[0]), len(rows))
        codes = pd.array([code for code_list in lists for code in code_list], "str").take(indices)
        columns = _build_event_columns(stays, rows, rng.uniform(start, end, len(rows)))
        return pd.DataFrame(columns | {"system": system, "code": codes})

    frames = [
        draw_codes("icd10cm", [condition.diagnoses.split() for condition in _CONDITIONS], 8, -8_700, -24),
        draw_codes("drug", [condition.drugs.split() for condition in _CONDITIONS], 8, 0, 40),
        draw_codes("drug", [list(_RESCUE_DRUGS)], 1.2 * np.exp(0.8 * severity), 0, 40),
    ]
    return pd.concat(frames, ignore_index=True)


def write_exports(hospital: Hospital, directory: Path) -> None:
    stays = hospital.stays
    results = hospital.measurements
    codes = hospital.codes
    test, unit, factor = (
        results.name.map({name: row[index] for name, row in _LOCAL_TESTS.items()}) for index in range(3)
    )
    local_code = pd.Series(pd.factorize(codes.code)[0]).map("X{:03}".format)
    is_drug = codes.system == "drug"
    files = {
        "visits": {
            "Visit": stays.stay_id,
            "MRN": stays.patient_id,
            "Arrived": stays.admitted_at,
            "Left": stays.discharged_at,
            "Age": stays.age.astype(int),
            "Gender": stays.sex.str[0].str.upper(),
            "Complaint": stays.reason_for_visit.str.capitalize(),
            "Escalated": stays.deteriorated.map({0: "N", 1: "Y"}),
        },
        "results": {
            "MRN": results.patient_id,
            "Test": test,
            "Result": (results.value * factor).round(1),
            "Units": unit,
            "Drawn": results.time,
            "Resulted": results.available_at,
        },
        "problems": {
            "MRN": codes.patient_id[~is_drug],
            "Problem": local_code[~is_drug],
            "Recorded": codes.time[~is_drug],
        },
        "drugs": {"MRN": codes.patient_id[is_drug], "Item": local_code[is_drug], "Given": codes.time[is_drug]},
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, columns in files.items():
        pd.DataFrame(columns).to_csv(directory / f"{name}.csv", sep=";", index=False)
