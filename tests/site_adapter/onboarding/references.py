"""Reference mappings of two raw exports for the task of examples/eicu, and the grading of a draft.

They follow the examples' site.yaml files. An item is a column of a file, a code system, the unit of a file's offsets,
a measurement's names, or a category's words. Each has its correct answers, separated by `|`.
"""

import re
from pathlib import Path

MIMIC = {
    "stays admissions": {
        "stay_id": "hadm_id",
        "patient_id": "subject_id",
        "admitted_at": "admittime",
        "discharged_at": "dischtime",
        "died_at": "deathtime",
        "died": "hospital_expire_flag",
        "ethnicity": "race",
    },
    "patients patients": {"patient_id": "subject_id", "sex": "gender", "died_at": "dod", "age": "needs sql"},
    "measurements labevents": {
        "patient_id": "subject_id",
        "name": "itemid",
        "value": "valuenum",
        "unit": "valueuom",
        "time": "charttime",
        "available_at": "storetime",
        "normal_low": "ref_range_lower",
        "normal_high": "ref_range_upper",
    },
    "measurements vitalsign": {"patient_id": "subject_id", "time": "charttime"},
    "codes prescriptions": {"patient_id": "subject_id", "code": "drug", "time": "starttime", "systems": "local"},
    "codes diagnoses_icd": {
        "patient_id": "subject_id",
        "stay_id": "hadm_id",
        "code": "icd_code",
        "position": "seq_num",
        "systems": "icd10cm icd9cm",
    },
    "codes procedures_icd": {
        "patient_id": "subject_id",
        "stay_id": "hadm_id",
        "code": "icd_code",
        "systems": "icd10pcs icd9pcs",
    },
    "codes hcpcsevents": {"patient_id": "subject_id", "stay_id": "hadm_id", "code": "hcpcs_cd", "systems": "cpt"},
    "names": {
        "creatinine": "50912",
        "bun": "51006",
        "sodium": "50983",
        "potassium": "50971",
        "bicarbonate": "50882",
        "glucose": "50931",
        "hemoglobin": "51222",
        "platelets": "51265",
        "wbc": "51301|51300 51301",
        "lactate": "50813",
        "albumin": "50862",
        "pulse": "heartrate",
        "respiratory_rate": "resprate",
        "spo2": "o2sat",
    },
    "values": {"sex": "F=female M=male"},
}
EICU = {
    "stays patient": {
        "stay_id": "patientunitstayid",
        "patient_id": "uniquepid",
        "admitted_at": "made up",
        "discharged_at": "unitdischargeoffset",
        "age": "age",
        "sex": "gender",
        "ethnicity": "ethnicity",
        "reason_for_admission": "apacheadmissiondx",
        "died": "hospitaldischargestatus",
        "apache": "needs sql",
    },
    # A row sums up the hour that starts at its time, so it is known an hour later.
    "measurements hourly_labs_and_vitals": {"stay_id": "stay_id", "time": "needs sql", "offset_unit": "seconds"},
    "codes diagnosis": {
        "stay_id": "patientunitstayid",
        "code": "diagnosisstring",
        "time": "diagnosisoffset",
        "offset_unit": "minutes",
        "hierarchy": "bar",
        "systems": "local",
    },
    "codes treatment": {
        "stay_id": "patientunitstayid",
        "code": "treatmentstring",
        "time": "treatmentoffset",
        "offset_unit": "minutes",
        "hierarchy": "bar",
        "systems": "local",
    },
    "codes medication": {
        "stay_id": "patientunitstayid",
        "code": "drughiclseqno|drugname",
        "time": "drugstartoffset",
        "available_at": "drugorderoffset",
        "offset_unit": "minutes",
        "systems": "local",
    },
    "names": {
        "creatinine": "crea",
        "bun": "bun",
        "sodium": "na",
        "potassium": "k",
        "bicarbonate": "bicar",
        "glucose": "glu",
        "hemoglobin": "hgb",
        "platelets": "plt",
        "wbc": "wbc",
        "lactate": "lact",
        "albumin": "alb",
        "pulse": "hr",
        "map": "map|map noninvasivemean",
        "respiratory_rate": "resp",
        "spo2": "o2sat",
    },
    "values": {"died": "Alive=no Expired=yes"},
}
# Also correct, though a mapping does not need them.
_OPTIONAL_ANSWERS = {"stay_id": "hadm_id|patientunitstayid", "position": "seq_num", "time": "chartdate|starttime"}
_OPTIONAL_ANSWERS |= {"patient_id": "subject_id", "available_at": "storetime"}


def flatten_draft(draft):
    """Return the draft's answer and certainty for each group and name, keyed as in the references."""
    items = {}
    for table, sources in draft.tables.items():
        for source in sources:
            group = f"{table} {Path(source.file).name.split('.')[0]}"
            items |= {(group, name): (guess.header, guess.is_certain) for name, guess in source.columns.items()}
            if "offset_unit" in source.settings:
                items[group, "offset_unit"] = (source.settings["offset_unit"], False)
            if source.settings.get("hierarchy") == "|":
                items[group, "hierarchy"] = ("bar", False)
            if table == "codes":
                items[group, "systems"] = (_format_systems(draft, source), False)
            if table == "stays" and source.sql:
                items[group, "admitted_at"] = ("made up", False)
                items[group, "discharged_at"] = (re.search(r'made_up_start \+ "(\w+)"', source.sql)[1], False)
    for name, measurement in draft.measurements.items():
        items["names", name] = (" ".join(sorted(measurement.names)), not measurement.caveats)
    for name, value_map in draft.values.items():
        items["values", name] = (" ".join(sorted(map("=".join, value_map.mapping.items()))), value_map.is_certain)
    return items


def _format_systems(draft, source):
    if "system" not in source.columns:
        system = source.settings["constants"]["system"]
        return system if re.match("icd|cpt|atc", system) else "local"
    systems = re.findall(r"icd\d+\w+", source.sql) if source.sql else draft.values["system"].mapping.values()
    return " ".join(sorted(systems))


def grade_draft(draft, reference):
    """Return the reference's correct and missed items, and the wrong answers that are marked as certain."""
    items = flatten_draft(draft)
    expected = {
        (group, name): answer.split("|") for group, answers in reference.items() for name, answer in answers.items()
    }
    correct = [key for key, answers in expected.items() if key in items and items[key][0] in answers]
    wrongly_certain = [
        key
        for key, (answer, is_certain) in items.items()
        if is_certain and answer not in expected.get(key, _OPTIONAL_ANSWERS.get(key[1], "").split("|"))
    ]
    return correct, [key for key in expected if key not in correct], wrongly_certain
