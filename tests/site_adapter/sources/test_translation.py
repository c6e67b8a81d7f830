"""The same patients give the same scores in every format, through the commands."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle import load_task
from site_adapter.extract.zones import to_local_series
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline
from tests.hospitals import run_site_command
from tests.site_adapter.sources import warehouses

IDENTIFIERS = "http://mimic.mit.edu/fhir/mimic/identifier"


@pytest.mark.parametrize(
    ("name", "options"), [("omop", ["csv.gz"]), ("omop", ["parquet"]), ("meds", []), ("fhir", ["ndjson.gz"])]
)
def test_warehouse_scores_equal_standard_layout_scores(
    standard_directory, standard_scores, bundle_paths, create_workspace, name, options
):
    directory = create_workspace(bundle_paths, source={"format": name, "path": "copy"})
    getattr(warehouses, f"write_{name}")(standard_directory, directory / "copy", *options)
    assert run_site_command("fit", directory).exit_code == 0
    assert run_site_command("score", directory, "--out", directory / "scores.parquet").exit_code == 0
    assert standard_scores.risk.nunique() > 150 and standard_scores.neighbours.max() > 0
    pd.testing.assert_frame_equal(pd.read_parquet(directory / "scores.parquet"), standard_scores, atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", ["omop", "meds", "fhir"])
@pytest.mark.parametrize(("path", "code"), [("nowhere", "file-missing"), (".", "table-missing")])
def test_wrong_path_is_reported(bundle_paths, create_workspace, name, path, code):
    result = run_site_command("check", create_workspace(bundle_paths, source={"format": name, "path": path}), "--json")
    assert result.exit_code == 1
    assert {finding["code"] for finding in json.loads(result.stdout)["findings"]} == {code}


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [({"format": "omop"}, "'path'"), ({"format": "meds", "path": ".", "visits": "all"}, "only for omop and fhir")],
)
def test_invalid_source_settings_are_rejected(bundle_paths, create_workspace, source, expected_message):
    result = run_site_command("check", create_workspace(bundle_paths, source=source))
    assert result.exit_code == 2 and expected_message in result.stderr


@pytest.mark.parametrize(("name", "options"), [("omop", ["parquet"]), ("meds", []), ("fhir", ["ndjson.gz"])])
def test_unknown_column_in_source_columns_is_reported(standard_directory, read_site, tmp_path, name, options):
    getattr(warehouses, f"write_{name}")(standard_directory, tmp_path / "copy", *options)
    result = read_site(source={"format": name, "path": "copy", "columns": {"died": "dies_in_stay"}})
    assert any(finding.code == "column-missing" and "'died_in_stay'" in finding.message for finding in result.findings)


@pytest.fixture(scope="module")
def mimic(shared_data):
    """The keys of site.yaml for each copy of the MIMIC-IV demo."""
    hospital = shared_data / "mimic4_demo/hosp"
    stays = {"stay_id": "hadm_id", "patient_id": "subject_id", "admitted_at": "admittime", "discharged_at": "dischtime"}
    stays["died_at"] = "deathtime"
    tables = {
        "stays": {"file": hospital / "admissions.csv.gz", "columns": stays},
        "patients": {
            "sql": f"""select subject_id as patient_id, if(gender = 'F', 'female', 'male') as sex,
                make_date(anchor_year - anchor_age, 1, 1) as born_at from '{hospital}/patients.csv.gz'"""
        },
        "codes": {
            "sql": f"""select hadm_id as stay_id, 'icd' || icd_version || 'cm' as system, icd_code as code
                from '{hospital}/diagnoses_icd.csv.gz'"""
        },
    }
    fhir = {
        "visits": [f"{IDENTIFIERS}/encounter-hosp"],
        "identifiers": [f"{IDENTIFIERS}/encounter-hosp", f"{IDENTIFIERS}/patient"],
        "births": "year",
    }
    sources = {"meds": {}, "fhir": fhir, "omop": {"visits": "all"}}
    copies = {"csv": {"tables": tables}} | {
        name: {
            "source": {"format": name, "path": shared_data / f"mimic4_demo_{name}", "codes": ["diagnoses"]} | extra_keys
        }
        for name, extra_keys in sources.items()
    }
    shared = {"timezone": "America/New_York", "calendar": "shifted"}
    return {name: shared | keys for name, keys in copies.items()}


def collect_diagnoses(result):
    return {(stay, system, code) for stay, system, code, *_ in result.codes if system != "omop"}


@pytest.fixture(scope="module")
def published(shared_data):
    rows = pd.read_csv(shared_data / "mimic4_demo/hosp/diagnoses_icd.csv.gz", dtype=str)
    return list(zip(rows.hadm_id, "icd" + rows.icd_version + "cm", rows.icd_code.str.strip(), strict=True))


@pytest.mark.parametrize("name", ["csv", "meds", "fhir"])
def test_mimic_copies_contain_the_published_diagnoses(mimic, published, read_site, name):
    assert len(published) == 4_506
    assert collect_diagnoses(read_site(**mimic[name])) == set(published)


@pytest.mark.parametrize("name", ["csv", "meds", "fhir", "omop"])
def test_mimic_copies_label_every_death_in_hospital(mimic, shared_data, tmp_path, name):
    admissions = pd.read_csv(shared_data / "mimic4_demo/hosp/admissions.csv.gz")
    published = sorted(admissions.dischtime[admissions.hospital_expire_flag == 1])
    keys = mimic[name] | {"extract_end": "2300-01-01"}
    if name != "csv":
        keys["source"] = keys["source"] | {"codes": []}
    task = {"name": "t", "predict_at": "admission", "outcomes": {"y": {"kind": "death"}}}
    task = load_task(task | {"features": {"age": {"kind": "number"}}})
    site = site_adapter.load_site(json.loads(json.dumps(keys, default=str)))
    with open_pipeline(task, site, None, None, tmp_path, PipelineOptions("optional")) as run:
        dataset, _ = run.run_checks()
    ends = dataset.nodes.discharged_at[dataset.labels["y"].values == 1]
    assert len(published) == 15  # one died within a day, so a task at admission + 24h has 14
    assert sorted(to_local_series(ends, site.timezone).astype(str)) == published


def test_mimic_copies_give_identical_scores(mimic, build_bundle, create_workspace):
    features = {name: warehouses.TASK["features"][name] for name in ("age", "sex")} | {"charlson": {"kind": "charlson"}}
    # Only a disposition shows at a discharge that it is a death, and the CSV copy is mapped without one.
    outcomes = {"deteriorated": {"kind": "column"}}
    bundle_paths = build_bundle(
        {"name": "at-discharge", "predict_at": "discharge", "outcomes": outcomes, "features": features}
    )
    scores = {}
    for name in ("csv", "meds", "fhir"):
        directory = create_workspace(bundle_paths, **mimic[name])
        site_adapter.fit(directory)
        scores[name] = site_adapter.score(directory)
    assert (
        scores["csv"].risk.count() == 275 and scores["csv"].risk.nunique() > 200 and scores["csv"].neighbours.max() > 0
    )
    pd.testing.assert_frame_equal(scores["meds"], scores["csv"], check_exact=True)
    pd.testing.assert_frame_equal(scores["fhir"], scores["csv"], check_exact=True)


def test_mimic_omop_copy_has_only_the_published_differences(mimic, published, read_site):
    omop, csv = read_site({"visit_source_value": {"kind": "text"}}, **mimic["omop"]), read_site(**mimic["csv"])
    admission = omop.stays.visit_source_value.str.split("|").str[1]
    shared = omop.stays.set_index(admission.astype("str").rename("stay_id")).loc[csv.stays.index]
    assert (len(omop.stays), len(shared)) == (852, 275)
    assert (shared.admitted_at < csv.stays.admitted_at).sum() == 180
    assert (shared.admitted_at <= csv.stays.admitted_at).all()
    pd.testing.assert_frame_equal(shared[["discharged_at", "sex", "age"]], csv.stays[["discharged_at", "sex", "age"]])
    translated = {(admission[stay], system, code) for stay, system, code in collect_diagnoses(omop)}
    assert translated <= set(published)
    assert sum(row not in translated for row in published) == 866


def test_synthea_scores_use_its_measurements(shared_data, build_bundle, create_workspace, tmp_path):
    with zipfile.ZipFile(shared_data / "omop_synthea/Synthea27Nj_5.4.zip") as archive:
        archive.extractall(tmp_path)
    pulse = {"kind": "last", "unit": "1/min", "loinc": ["8867-4"], "window": "admission - 730d"}
    bundle_paths = build_bundle(
        warehouses.TASK | {"features": {"age": {"kind": "number"}, "pulse": pulse | {"required": False}}}
    )
    risks = []
    for absent in ([], ["pulse"]):
        directory = create_workspace(bundle_paths, source={"format": "omop", "path": tmp_path}, absent=absent)
        site_adapter.fit(directory)
        risks.append(site_adapter.score(directory).set_index("stay_id").risk)
    assert len(risks[0]) == 13 and risks[0].notna().sum() == 13
    assert not np.allclose(*risks)
