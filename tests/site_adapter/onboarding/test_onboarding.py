import re
from dataclasses import replace
from datetime import date

import pandas as pd
import pytest
import yaml

import bundle_builder
import site_adapter
from bundle import UsageError, load_task
from bundle_builder.demo.synthetic import write_exports
from site_adapter.onboarding.starter import write_starter_files
from site_adapter.storage.workspace import open_workspace
from tests.hospitals import DEMO_TASK, run_site_command


def run_init(shipped, directory, *options):
    result = run_site_command(
        "init", directory, "--bundle", shipped / "model.bundle", "--key", shipped / "home.pub", *options
    )
    assert result.exit_code == 0, result.stderr
    return (directory / "site.yaml").read_text()


def test_example_files_pass_check_with_the_default_draft(shipped, tmp_path):
    draft = run_init(shipped, tmp_path)
    assert "timezone: It needs a value" in run_site_command("check", tmp_path).stderr
    for file in (tmp_path / "example_files").iterdir():
        file.rename(tmp_path / file.name)
    (tmp_path / "site.yaml").write_text(draft.replace("timezone: ", "timezone: UTC"))
    report = site_adapter.check(tmp_path)
    assert (report.ok, report.stays) == (True, {"scored": 1})
    request = (tmp_path / "data_request.md").read_text()
    assert all(text in request for text in ("| creatinine | mg/dL | yes |", "365d before", "available_at"))
    assert "| drug | " in request and "| icd10 | " in request


@pytest.mark.parametrize("kind", ["last", "number"])
def test_data_request_gives_home_median_when_no_unit_is_stated(workspace, hospital, tmp_path, kind):
    with open_workspace(workspace) as opened:
        bundle = opened.bundle
    task = bundle.task.model_dump(mode="json")
    task["features"]["creatinine"] = {"kind": kind}
    write_starter_files(tmp_path / "request", replace(bundle, task=load_task(task)), None)
    request = (tmp_path / "request" / "data_request.md").read_text()
    typical = re.search(r"\| creatinine \|.*Home stated no unit.* is ([\d.]+)\. .*ask home", request)[1]
    assert float(typical) == pytest.approx(hospital.measurements.query("name == 'creatinine'").value.median(), rel=0.2)
    assert "| age | a number, in years" in request


def test_draft_offers_history_from_only_for_a_counting_feature(workspace, tmp_path):
    with open_workspace(workspace) as opened:
        bundle = opened.bundle
    task = bundle.task.model_dump(mode="json")
    task["features"]["earlier_stays"] = {"kind": "earlier_stays"}
    write_starter_files(tmp_path / "without", bundle, None)
    write_starter_files(tmp_path / "with", replace(bundle, task=load_task(task)), None)
    assert "history_from" not in (tmp_path / "without" / "site.yaml").read_text()
    assert "# history_from:" in (tmp_path / "with" / "site.yaml").read_text()


def test_guesses_take_effect_only_when_confirmed(shipped, hospital, tmp_path):
    write_exports(hospital, tmp_path / "exports")
    directory = tmp_path / "site"
    draft = run_init(shipped, directory, "--exports", tmp_path / "exports").replace("timezone: ", "timezone: UTC")
    (directory / "site.yaml").write_text(draft)
    assert not site_adapter.check(directory).ok
    (directory / "site.yaml").write_text(draft.replace("\n#?", "\n"))
    report = site_adapter.check(directory)
    assert report.ok, report.findings
    assert report.features.set_index("feature").missing[["sex", "creatinine", "hemoglobin", "pulse"]].max() < 0.15


def test_guesses_use_headers_and_cells(shipped, tmp_path):
    files = {
        "adt": (
            "PAT_ENC_CSN_ID,PatientID,HospAdmsnTime,DISCH_DTTM,ADMIT_SOURCE,Age (yrs)\n1,9,2/13/2024 "
            "08:00,2/19/2024 08:00,ED,70"
        ),
        "chem": "CSN,Test Name,Result,RESULT_DTTM,Collected\n"
        + "".join(
            f'1,"{name}",1,2024-02-13 10:00,2024-02-13 09:00\n' for name in ("Creatinine, serum", "Creatinine, urine")
        ),
        "obs": "visit_no,when,Heart Rate (bpm),SBP,HGB_G_L\n1,13 Feb 2024 09:00,80,120,99",
        "dx": "CSN,ICD code\n1,4280\n1,I509",
    }
    (tmp_path / "exports").mkdir()
    for name, text in files.items():
        (tmp_path / "exports" / f"{name}.csv").write_text(text)
    draft = yaml.safe_load(
        run_init(shipped, tmp_path / "site", "--exports", tmp_path / "exports").replace("\n#?", "\n")
    )
    (stays,), (labs, vitals), (codes,) = (draft["tables"][name] for name in ("stays", "measurements", "codes"))
    assert list(stays["columns"].values()) == [
        "PAT_ENC_CSN_ID",
        "PatientID",
        "HospAdmsnTime",
        "DISCH_DTTM",
        "Age (yrs)",
    ]
    assert (labs["columns"]["time"], labs["columns"]["available_at"]) == ("Collected", "RESULT_DTTM")
    assert (vitals["columns"]["time"], vitals["wide"]) == ("when", ["Heart Rate (bpm)", "HGB_G_L"])
    assert draft["measurements"]["creatinine"] == {"names": ["Creatinine, serum"]}
    assert draft["measurements"]["hemoglobin"] == {"names": ["HGB_G_L"], "unit": "g/l"}
    assert "constants" not in codes  # two versions of ICD: a guess would be wrong for half


def test_mapping_from_python_is_written_and_backs_up_site_yaml(shipped, workspace, hospital):
    before = (workspace / "site.yaml").read_text()
    site_adapter.fit(workspace)
    expected = site_adapter.score(workspace)
    labs = hospital.measurements
    pulses = labs[labs.name == "pulse"].rename(columns={"value": "HR"})
    mapping = {
        "timezone": "UTC",
        "extract_end": date(2025, 12, 31),
        "tables": {"measurements": [{}, {"wide": ["HR"]}]},
        "measurements": {"pulse": {"names": ["HR"]}},
    }
    for _ in range(2):
        site_adapter.init(workspace, shipped / "model.bundle", shipped / "home.pub", site=mapping)
    assert [path.read_text() for path in workspace.glob("site.*.yaml")] == [before]
    tables = hospital.tables | {"measurements": [labs[labs.name != "pulse"], pulses]}
    site_adapter.fit(workspace, tables=tables)
    pd.testing.assert_frame_equal(site_adapter.score(workspace, tables=tables), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("site", "tables", "message"),
    [
        ({"timezone": "UTC", "tabels": {}}, {}, "The site, tabels: Unknown key 'tabels'. Did you mean 'tables'?"),
        ({"timezone": "UTC"}, {"stays": "stays.csv"}, "'stays' must be a pandas DataFrame"),
        ({"timezone": "UTC", "tables": {"stays": {"columns": {"CSN": "stay_id"}}}}, {}, "write `stay_id: CSN`"),
        ({"timezone": "UTC", "tables": {"stays": {"offset_unit": "hours"}}}, {}, "Data without dates"),
        ({"timezone": "UTC", "tables": {"measurements": {"wide": True}}}, {}, "tables.measurements.wide: List the"),
    ],
)
def test_common_mapping_mistakes_are_explained(hospital, site, tables, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        site_adapter.check(site, task=DEMO_TASK, tables=hospital.tables | tables)


def test_mixed_type_dataframe_column_is_read_as_text(hospital):
    stays, site = hospital.stays, {"timezone": "UTC", "extract_end": "2026-01-01"}
    is_later = stays.index > 500
    mixed = stays.assign(
        age=stays.age.astype(object).mask(is_later, stays.age.astype("str")),
        deteriorated=stays.deteriorated.astype(object).mask(is_later, stays.deteriorated == 1),
        admitted_at=stays.admitted_at.astype(object).mask(is_later, stays.admitted_at.astype("str")),
    )
    expected, actual = (
        site_adapter.check(site, task=DEMO_TASK, tables=hospital.tables | {"stays": frame}) for frame in (stays, mixed)
    )
    assert replace(actual, plan=expected.plan).to_json() == expected.to_json()


def test_model_without_codes_does_not_request_them(shipped, hospital, tmp_path):
    tables, site = (
        {"stays": hospital.stays, "measurements": hospital.measurements},
        {"timezone": "UTC", "extract_end": "2026-01-01"},
    )
    bundle_builder.train(DEMO_TASK, site, tmp_path / "run", tables)
    bundle_builder.export(tmp_path / "run", shipped / "home.key", tmp_path / "model.bundle")
    site_adapter.init(tmp_path / "site", tmp_path / "model.bundle", shipped / "home.pub")
    assert "codes.csv" not in (tmp_path / "site" / "site.yaml").read_text()
    assert "## codes" not in (tmp_path / "site" / "data_request.md").read_text()
    site_adapter.init(tmp_path / "site", tmp_path / "model.bundle", shipped / "home.pub", site=site)
    assert "codes-none" not in set(site_adapter.check(tmp_path / "site", tables=tables).to_frame().code)
    assert "codes-none" in set(site_adapter.check(site, task=DEMO_TASK, tables=tables).to_frame().code)


def test_existing_site_yaml_is_preserved(shipped, workspace):
    before = (workspace / "site.yaml").read_text()
    assert run_init(shipped, workspace, "--exports", workspace) == before
    assert '"stays.csv"' in (workspace / "site.suggested.yaml").read_text()


def test_unknown_value_is_never_mapped_to_null(shipped, hospital, tmp_path):
    (exports := tmp_path / "exports").mkdir()
    hospital.stays.assign(sex=hospital.stays.sex.map({"male": "Male", "female": "X"})).to_csv(exports / "stays.csv")
    (exports / "notes.csv").write_text("Ward;Text\n1;Seen\n")
    draft = run_init(shipped, tmp_path / "site", "--exports", exports)
    assert not yaml.safe_load(draft.replace("\n#?", "\n"))["values"]
    assert all(text in draft for text in ('No guess for ["X"]', 'No guess for ["../exports/notes.csv"]'))
    assert "mg/dL" not in draft
