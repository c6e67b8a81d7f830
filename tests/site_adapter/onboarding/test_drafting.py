"""Drafts of synthetic exports, and of the two public demos."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bundle.schema import FeatureSchema
from bundle.task import load_task
from site_adapter import load_site, table
from site_adapter.onboarding.drafting import samples
from site_adapter.onboarding.drafting.mapping import draft_mapping
from site_adapter.onboarding.drafting.names import NameMatch, match_measurement_name, split_unit
from tests.site_adapter.onboarding.references import EICU, MIMIC, grade_draft

TASK = load_task(
    {
        "name": "draft",
        "predict_at": "admission + 24h",
        "outcomes": {"transfusion": {"kind": "event"}},
        "features": {
            "sex": {"kind": "category", "values": ["female", "male"]},
            "creatinine": {"kind": "last", "unit": "mg/dL"},
            "sodium": {"kind": "last", "unit": "mmol/L"},
        },
    }
)
STAY_COUNT = 60
HEADERS = {
    "German": "Fallnummer PatNr Aufnahme Entlassung Geschlecht Analyt Wert Einheit Abnahme Freigabe",
    "French": "NDA IPP date_entrée date_sortie sexe examen résultat unité date_prélèvement date_validation",
    "Spanish": "episodio NHC fecha_ingreso fecha_alta sexo prueba valor unidad fecha_extracción fecha_informe",
    "none": "a b c d e f g h i j",
}


def build_exports(headers=HEADERS["German"], tests=("Kreatinin", "Natrium", "Chlorid"), sexes="WM"):
    stay, patient, admitted, discharged, sex, name, value, unit, drawn, released = headers.split()
    random = np.random.default_rng(0)
    start = pd.Series(pd.date_range("2024-01-13 08:00", periods=STAY_COUNT, freq="31h"))
    ids = pd.Series(range(700, 700 + STAY_COUNT))
    stays = pd.DataFrame({discharged: start + pd.Timedelta(days=4), admitted: start, stay: ids})
    stays[patient] = "P" + (ids // 2).astype(str)
    stays[sex] = [sexes[number // 2 % 2] for number in ids]
    labs = pd.concat(
        pd.DataFrame(
            {
                released: start + pd.Timedelta(hours=3),
                drawn: start + pd.Timedelta(hours=2),
                stay: ids,
                value: random.normal(mean, deviation, STAY_COUNT).round(1),
                name: test,
                unit: unit_text,
            }
        )
        for test, mean, deviation, unit_text in zip(
            tests, (88.4, 139, 102), (17.7, 4, 4), ("µmol/L", "mmol/L", "mmol/L"), strict=True
        )
    )
    return {"one": stays, "two": labs, "three": pd.DataFrame({patient: stays[patient], "k": "x"})}


def draft_exports(directory, files, schema=None):
    for name, frame in files.items():
        frame.to_csv(directory / f"{name}.csv", sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M")
    return draft_mapping(TASK, schema, directory, directory)


def build_stay_rows(count, **columns):
    return pd.DataFrame({"Fallnummer": 700 + np.arange(count) % STAY_COUNT, **columns})


def get_expected_columns(headers):
    names = "stay_id patient_id admitted_at discharged_at sex name value unit time available_at".split()  # noqa: SIM905
    pairs = list(zip(names, headers.split(), strict=True))
    return dict(pairs[:5]), dict(pairs[:1] + pairs[5:])


@pytest.mark.parametrize(
    ("language", "tests", "sexes"),
    [
        ("German", ("Kreatinin", "Natrium", "Chlorid"), "WM"),
        ("French", ("Créatinine", "Sodium", "Chlore"), "FH"),
        ("Spanish", ("Creatinina", "Sodio", "Cloro"), "MH"),
    ],
)
def test_german_french_and_spanish_headers(tmp_path, language, tests, sexes):
    draft = draft_exports(tmp_path, build_exports(HEADERS[language], tests, sexes))
    (stays,), (labs,) = draft.tables["stays"], draft.tables["measurements"]
    assert (stays.headers, labs.headers) == get_expected_columns(HEADERS[language])
    assert stays.uncertain_columns == labs.uncertain_columns == []
    assert [(measurement.names, measurement.caveats) for measurement in draft.measurements.values()] == [
        ([tests[0]], []),
        ([tests[1]], []),
    ]
    assert draft.values["sex"].mapping == {sexes[0]: "female", sexes[1]: "male"}


def test_meaningless_headers_give_uncertain_guesses_from_cells(tmp_path):
    def build_encoding(mean, deviation):
        knots = [mean + z * deviation for z in (-1.28, -0.52, 0, 0.52, 1.28)]
        return {"kind": "number", "missing_rate": 0, "knots": knots, "ranks": [0.1, 0.3, 0.5, 0.7, 0.9]}

    features = {"creatinine": build_encoding(1, 0.2), "sodium": build_encoding(139, 4)}
    schema = FeatureSchema.model_validate({"features": features, "codes_from": "0h", "outcome_rates": {}})
    draft = draft_exports(tmp_path, build_exports(HEADERS["none"], ("t1", "t2", "t3"), "FM"), schema)
    (stays,), (labs,) = draft.tables["stays"], draft.tables["measurements"]
    assert (stays.headers, labs.headers) == get_expected_columns(HEADERS["none"])
    assert (stays.uncertain_columns, labs.uncertain_columns) == (
        list(stays.columns),
        [name for name in labs.columns if name != "stay_id"],
    )
    assert [(measurement.names, bool(measurement.caveats)) for measurement in draft.measurements.values()] == [
        (["t1"], True),
        (["t2"], True),
    ]


def test_dictionary_provides_names_and_specimens(tmp_path):
    files = build_exports(tests=(9001, 9002, 9003))
    files["items"] = pd.DataFrame(
        {"nr": [9001, 9002, 9003], "label": ["Creatinine", "Sodium", "Sodium"], "of": ["Blood", "Blood", "Urine"]}
    )
    files["two"].loc[files["two"].Analyt == 9003, "Wert"] = 135
    draft = draft_exports(tmp_path, files)
    assert {name: measurement.names for name, measurement in draft.measurements.items()} == {
        "creatinine": ["9001"],
        "sodium": ["9002"],
    }
    assert [dictionary.headers for dictionary in draft.dictionaries] == [{"code": "nr", "description": "label"}]


def test_name_with_implausible_values_is_not_drafted(tmp_path):
    assert list(draft_exports(tmp_path, build_exports(tests=("Natrium", "x", "Kreatinin"))).measurements) == []


@pytest.mark.parametrize(
    ("file", "codes", "system"),
    [
        ("diagnoses_icd", ["4280", "41401", "V4581"], "icd9cm"),
        ("procedures_icd", ["3893", "9604", "966"], "icd9pcs"),
        ("second_list", [str(code) for code in range(3601, 3641)], "icd9pcs"),
        ("procedures", ["02HV33Z", "0BH17EZ"], "icd10pcs"),
    ],
)
def test_procedure_codes_are_distinguished_from_diagnoses(tmp_path, file, codes, system):
    draft = draft_exports(tmp_path, build_exports() | {file: build_stay_rows(len(codes) * 2, ICD_CODE=codes * 2)})
    assert [source.settings["constants"] for source in draft.tables["codes"]] == [{"system": system}]


@pytest.mark.parametrize(("header", "available", "ignored"), [("Ende", None, ["Ende"]), ("Zeit2", "Zeit2", [])])
def test_later_time_is_ignored_only_with_an_end_header(tmp_path, header, available, ignored):
    start = pd.date_range("2024-01-13 09:00", periods=STAY_COUNT, freq="31h")
    drugs = build_stay_rows(
        STAY_COUNT, Beginn=start, Medikament=["D1", "D2"] * 30, Bezeichnung=["Heparin", "Insulin"] * 30
    )
    drugs[header] = start + pd.Timedelta(hours=5)
    (source,) = draft_exports(tmp_path, build_exports() | {"drugs": drugs}).tables["codes"]
    assert (source.headers.get("available_at"), source.ignore) == (available, ignored)
    assert source.headers["description"] == "Bezeichnung"


def test_result_is_available_at_its_end_time_despite_stay_time_columns(tmp_path):
    files = build_exports()
    files["two"] = files["two"].rename(columns={"Abnahme": "Zeit", "Freigabe": "Analyse_Ende"})
    files["two"] = files["two"].merge(files["one"][["Fallnummer", "Aufnahme", "Entlassung"]])
    (labs,) = draft_exports(tmp_path, files).tables["measurements"]
    assert (labs.headers["time"], labs.headers["available_at"], labs.ignore) == ("Zeit", "Analyse_Ende", ["Entlassung"])


def test_outcome_status_column_is_never_ignored(tmp_path):
    times = pd.date_range("2024-01-15 09:00", periods=STAY_COUNT, freq="31h")
    events = build_stay_rows(STAY_COUNT, Zeit=times, Status=["given", "cancelled"] * 30, ml=np.arange(STAY_COUNT) // 2)
    (source,) = draft_exports(tmp_path, build_exports() | {"transfusions": events}).outcomes["transfusion"]
    assert source.ignore == ["ml"]
    assert "Status" in source.notes[0]


@pytest.mark.parametrize("in_stays", [False, True])
def test_anchor_event_is_drafted_and_readable(tmp_path, in_stays):
    task = load_task(TASK.model_dump(mode="json") | {"events": {"surgery": "Incision."}, "predict_at": "surgery + 1h"})
    files = build_exports()
    stays = files["one"]
    started = (stays.Aufnahme + pd.Timedelta(hours=5)).where(stays.index % 2 == 0)
    if in_stays:
        stays["surgery_start"] = started
    else:
        files["surgery"] = pd.DataFrame({"Fallnummer": stays.Fallnummer, "Zeit": started}).dropna()
    for name, frame in files.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    draft = draft_mapping(task, None, tmp_path, tmp_path)

    def to_mapping(source):
        return {"sql" if source.sql else "file": source.sql or source.file, "columns": source.headers}

    site = {
        "timezone": "UTC",
        "tables": {name: list(map(to_mapping, draft.tables[name])) for name in ("stays", "measurements")},
        "events": {"surgery": list(map(to_mapping, draft.events["surgery"]))},
        "measurements": {name: measurement.names for name, measurement in draft.measurements.items()},
        "values": {"sex": draft.values["sex"].mapping},
    }
    rows = table(load_site(site).with_directory(tmp_path), task=task)
    assert (
        rows.predicted_at.dropna().dt.tz_localize(None).tolist() == (started.dropna() + pd.Timedelta(hours=1)).tolist()
    )


def test_lengths_of_stay_give_synthetic_admissions(tmp_path):
    visits = pd.DataFrame({"VisitNo": [f"V{number:05}" for number in range(STAY_COUNT)], "Gender": ["F", "M"] * 30})
    draft = draft_exports(tmp_path, {"visits": visits.assign(MinutesInED=[-9, 50, 100] * 20)})
    (stays,) = draft.tables["stays"]
    site = {
        "timezone": "UTC",
        "calendar": "shifted",
        "extract_end": "2100-01-01",
        "values": {"sex": {"F": "female", "M": "male"}},
    }
    site["tables"] = {"stays": {"sql": stays.sql, "columns": stays.headers}}
    task = TASK.model_dump(mode="json") | {"predict_at": "admission + 1h"}
    task["features"] = {"sex": task["features"]["sex"]}
    statuses = table(load_site(site).with_directory(tmp_path), task=task).status
    assert statuses.value_counts().to_dict() == {"left before the prediction time": 40, "scored": 20}


@pytest.mark.parametrize("open_file", [open, gzip.open])
def test_large_file_is_sampled_evenly(tmp_path, monkeypatch, open_file):
    files = build_exports()
    labs = files.pop("two").sample(9_000, replace=True, random_state=0).sort_values("Analyt")
    with open_file(tmp_path / ("labs.csv" if open_file is open else "labs.csv.gz"), "wt", encoding="utf-8") as file:
        labs.to_csv(file, index=False)
    monkeypatch.setattr(samples, "_MAX_EXCERPT_BYTES", 96 * 400)
    monkeypatch.setattr(samples, "_COMPRESSION_RATIO", 40)
    assert list(draft_exports(tmp_path, files).measurements) == ["creatinine", "sodium"]


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("fhir", ["Patient.ndjson.gz"]),
        ("omop", ["PERSON.csv", "VISIT_OCCURRENCE.csv"]),
        ("meds", ["data/train/0.parquet", "metadata/dataset.json"]),
    ],
)
def test_warehouse_format_is_detected(tmp_path, kind, files):
    for name in files:
        (tmp_path / "dump" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dump" / name).touch()
    assert draft_mapping(TASK, None, tmp_path, tmp_path).warehouse == {"format": kind, "path": "dump"}


def test_malformed_files_are_listed_and_skipped(tmp_path):
    malformed = {"empty": "", "header": "MRN,Time,Value\n", "twice": "a,a\n1,2\n", "blank": "MRN,when,x\n1,,\n"}
    for name, text in malformed.items():
        (tmp_path / f"{name}.csv").write_text(text)
    draft = draft_exports(tmp_path, build_exports())
    assert {*draft.unused_files, *draft.unreadable_files} == {f"{name}.csv" for name in (*malformed, "three")}


@pytest.mark.parametrize(
    ("name", "measurement"),
    [
        ("Creatine Kinase", "creatinine"),
        ("Creatinine Clearance", "creatinine"),
        ("Kreatinin im Urin", "creatinine"),
        ("Harnstoff", "bun"),
        ("Lactate Dehydrogenase", "lactate"),
        ("Bilirubin, Direct", "bilirubin"),
        ("Free Calcium", "calcium"),
        ("Arterial Blood Pressure systolic", "map"),
        ("Heart Rate Alarm - Low", "pulse"),
    ],
)
def test_similar_name_of_another_test_does_not_match(name, measurement):
    assert match_measurement_name(name, measurement) is NameMatch.NONE


def test_trailing_abbreviation_or_unit_word():
    assert match_measurement_name("Asparate Aminotransferase (AST)", "ast") is NameMatch.EXACT
    assert match_measurement_name("Alarm (AST)", "ast") is NameMatch.PARTIAL
    assert [split_unit(name)[1] for name in ("Inspired O2 Fraction", "FiO2 fraction")] == [None, "fraction"]


@pytest.mark.simulation
@pytest.mark.parametrize(("directory", "reference"), [("mimic4_demo", MIMIC), ("eicu_demo", EICU)])
def test_draft_accuracy_on_public_demos(shared_data, tmp_path, directory, reference):
    task = load_task(Path(__file__).parents[3] / "examples" / "eicu" / "task.yaml")
    correct, missed, wrongly_certain = grade_draft(
        draft_mapping(task, None, shared_data / directory, tmp_path), reference
    )
    print(f"{directory}: {len(correct)} of {len(correct) + len(missed)} right. Missed: {missed}")
    assert len(correct) >= 0.8 * (len(correct) + len(missed))
    assert wrongly_certain == []
