import pandas as pd
import pyarrow.parquet as pq
import pytest

from bundle import UsageError, load_task
from site_adapter import check
from site_adapter.config.site import load_site
from site_adapter.onboarding.drafting.mapping import draft_mapping
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import run_pipeline

SOURCE = {"format": "meds", "path": "meds"}
EVENTS = [
    (None, "GENDER//F", None, None),
    ("1960-05-01 00:00", "MEDS_BIRTH", None, None),
    ("2020-03-01 08:00", "HOSPITAL_ADMISSION//ELECTIVE//CLINIC", None, 10),
    ("2020-03-01 08:00", "DIAGNOSIS//ICD//9//0420", None, 10),
    ("2020-03-02 07:00", "LAB//50912//umol/L", 88.4, 10),
    ("2020-03-02 09:00", "LAB//220050//mmHg", 120.1, 10),
    ("2020-03-02 09:30", "MEDICATION//Heparin", None, 10),
    ("2020-03-03 00:00", "OP//77", None, 10),
    ("2020-03-04 10:00", "TRANSFER_TO//ICU", None, 10),
    ("2020-03-09 15:00", "HOSPITAL_DISCHARGE//HOME", None, 10),
    ("2020-04-01 10:00", "HOSPITAL_ADMISSION//URGENT", None, 11),
    ("2020-04-02 10:00", "HOSPITAL_DISCHARGE//DIED", None, 11),
    ("2020-04-02 00:00", "MEDS_DEATH", None, None),
]
PARENTS = {"LAB//50912//umol/L": ["LOINC/2160-0"], "OP//77": [None, "SNOMED/116859006", "ICD10PCS/30233N1"]}


@pytest.fixture
def write_dataset(tmp_path):
    def write_dataset(events=EVENTS, drop=()):
        directory = tmp_path / "meds"
        for name in ("data/train", "metadata"):
            (directory / name).mkdir(parents=True)
        frame = pd.DataFrame(events, columns=["time", "code", "numeric_value", "hadm_id"])
        frame = frame.astype({"time": "datetime64[us]", "numeric_value": "float32", "hadm_id": "Int64"})
        frame.assign(subject_id=1, insurance="public").drop(columns=list(drop)).to_parquet(
            directory / "data/train/0.parquet"
        )
        pd.DataFrame(PARENTS.items(), columns=["code", "parent_codes"]).to_parquet(directory / "metadata/codes.parquet")
        return directory

    return write_dataset


@pytest.mark.parametrize("drop", [[], ["hadm_id"]])
def test_stays_are_paired_by_id_or_by_time(write_dataset, read_site, drop):
    write_dataset(drop=drop)
    stays = read_site({"insurance": {"kind": "text"}}, source=SOURCE, subgroups=["planned"]).stays
    assert stays.discharged_at.astype(str).tolist() == ["2020-03-09 15:00:00", "2020-04-02 10:00:00"]
    assert stays[["age", "sex", "planned", "insurance"]].to_numpy().tolist() == [
        [59, "female", "yes", "public"],
        [59, "female", "no", "public"],
    ]
    assert stays.died_at.iloc[1] == pd.Timestamp("2020-04-02 10:00")


def test_codes_and_measurements_are_identified_by_metadata(write_dataset, read_site):
    write_dataset()
    result = read_site(source=SOURCE, measurements={"sbp": {"names": ["LAB//220050"]}})
    assert {code[1:4] for code in result.codes} == {
        ("icd9cm", "0420", "2020-03-09 15:00:00"),
        ("icd10pcs", "30233N1", "2020-03-03 23:59:59"),
        ("medication", "heparin", "2020-03-02 09:30:00"),
    }
    assert [row[:2] for row in result.measurements] == [("creatinine", pytest.approx(1, abs=0.001)), ("sbp", 120.1)]
    assert result.get_set_aside("events") == {"not read: TRANSFER_TO": 1}


def test_codes_setting_selects_the_code_feeds(write_dataset, read_site):
    write_dataset()
    result = read_site(source=SOURCE | {"codes": ["diagnoses", "TRANSFER_TO"]})
    assert {code[1:3] for code in result.codes} == {("icd9cm", "0420"), ("transfer_to", "icu")}
    assert result.get_set_aside("events") == {"not read: MEDICATION": 1, "not read: OP": 1}


def test_other_admission_codes_are_suggested_and_configurable(write_dataset, read_site):
    write_dataset([(time, code.replace("HOSPITAL_", "WARD_"), *rest) for time, code, *rest in EVENTS])
    (error,) = [finding for finding in read_site(source=SOURCE).findings if finding.severity == "error"]
    assert "`admission:`" in error.message and "'WARD_ADMISSION'" in error.message
    assert len(read_site(source=SOURCE | {"admission": "WARD_ADMISSION", "discharge": "WARD_DISCHARGE"}).stays) == 2


def test_findings_report_shard_and_row(write_dataset, read_site):
    directory = write_dataset([*EVENTS, ("2020-05-01 10:00", "ICD10CM/I10", None, 99)])
    (directory / "data/train/1.parquet").write_bytes(b"PAR1 cut short")
    pd.DataFrame({"patient_id": [1]}).to_parquet(directory / "data/train/2.parquet")
    (directory / "metadata/codes.parquet").unlink()
    result = read_site(source=SOURCE)
    assert result.get_locations("reference-dangling") == [("warning", "meds/data/train/0.parquet", (14,))]
    assert result.get_locations("file-unreadable") == [("error", "meds/data/train/1.parquet", ())]
    assert result.get_locations("column-missing") == [("error", "meds/data/train/2.parquet", ())]
    assert result.get_locations("table-missing") == [("warning", "meds", ())]


def test_codes_of_later_mimic_pipeline_releases(write_dataset, read_site):
    later_release_events = [
        ("2020-03-02 06:00", "LAB//SPECIMEN_COLLECTED//50912//STAT", None, 10),
        ("2020-03-02 07:00", "LAB//RESULT//50912//umol/L", 88.4, 10),
        ("2020-03-02 08:00", "ICU_CHART//220050//mmHg", 120, 10),
        ("2020-03-02 09:00", "ICU_CHART//220051//UNK", 20, 10),
        ("2020-03-09 15:00", "DIAGNOSIS//ICD//10CM//I509", None, 10),
        ("2020-03-09 15:00", "PROCEDURE//ICD//9CM//9904", None, 10),
    ]
    directory = write_dataset(
        [event for event in EVENTS if event[1].startswith(("HOSPITAL", "MEDS", "GENDER"))] + later_release_events
    )
    metadata = {"code": [event[1] for event in later_release_events[:4]], "unit": [None, None, None, "kPa"]}
    metadata["parent_codes"] = [["LOINC//2160-0"], ["LOINC//2160-0"], [], []]
    pd.DataFrame(metadata).to_parquet(directory / "metadata/codes.parquet")
    result = read_site(source=SOURCE, measurements={"sbp": {"names": ["ICU_CHART//220050", "ICU_CHART//220051"]}})
    assert [row[1] for row in result.measurements] == pytest.approx([1, 120, 150], rel=0.001)
    assert result.measurements[0][3] == "2020-03-02 07:00:00"
    assert {code[1:3] for code in result.codes} == {("icd10cm", "I509"), ("icd9pcs", "9904")}
    assert result.get_set_aside("events") == {"not read: LAB": 1}


def test_metadata_provides_code_descriptions(write_dataset, read_site):
    metadata = pd.DataFrame(
        {"code": ["MEDICATION//Heparin", "TRANSFER_TO//ICU"], "description": ["Heparin IV", "Move"]}
    )
    metadata.to_parquet(write_dataset() / "metadata/codes.parquet")
    assert read_site(source=SOURCE).descriptions == {"medication:heparin": "Heparin IV"}


def test_died_discharge_is_a_death_and_description_identifies_the_analyte(write_dataset, read_site):
    directory = write_dataset([*EVENTS[:-1], ("2020-03-02 07:00", "LAB//51006//mg/dL", 14, 10)])
    metadata = pd.DataFrame({"code": ["LAB//51006//mg/dL"], "description": ["Urea nitrogen in serum"]})
    metadata.to_parquet(directory / "metadata/codes.parquet")
    result = read_site({"urea": {"kind": "last", "unit": "mmol/L"}}, source=SOURCE, measurements={"urea": "LAB//51006"})
    assert result.stays.died_at.astype(str).tolist() == ["2020-04-02 10:00:00"] * 2
    assert result.measurements[0][:2] == ("urea", pytest.approx(5, abs=0.01))


def add_shard(directory, name, subject, events, **columns):
    """Write another patient's shard, with the first shard's columns plus `columns`."""
    first = pd.read_parquet(directory / "data/train/0.parquet")
    frame = pd.DataFrame(events, columns=["time", "code", "numeric_value", "hadm_id"])
    frame = frame.assign(subject_id=subject, insurance="public").astype(first.dtypes)
    frame = frame.assign(hadm_id=frame.hadm_id + 100 * subject, **columns)
    frame.to_parquet(path := directory / f"data/train/{name}.parquet", compression=None)
    return path


def test_shards_read_as_a_group_report_their_file_and_row(write_dataset, read_site):
    directory = write_dataset()
    add_shard(directory, 1, 2, [*EVENTS, ("2020-05-01 10:00", "ICD10CM/I10", None, 99)])
    add_shard(directory, 2, 3, [(None, "LAB//50912//umol/L", 70, 10), *EVENTS])
    add_shard(directory, 3, 4, [*EVENTS, ("2020-03-02 08:00", "LAB//50912//umol/L", None, 10)], text_value="<17.68")
    result = read_site(source=SOURCE)
    assert len(result.stays) == 8
    assert result.get_locations("reference-dangling") == [("warning", "meds/data/train/1.parquet", (14,))]
    assert [location[1:] for location in result.get_locations("time-missing")] == [("meds/data/train/2.parquet", (1,))]
    assert [row[1] for row in result.measurements] == pytest.approx([0.2, 1, 1, 1, 1], abs=0.001)
    assert result.get_set_aside("events") == {"not read: TRANSFER_TO": 4}


@pytest.mark.parametrize("column", ["time", "code", "numeric_value", "hadm_id", "subject_id"])
def test_corrupt_shard_is_identified_within_its_group(write_dataset, read_site, column):
    directory = write_dataset()
    path = add_shard(directory, 1, 2, EVENTS)
    add_shard(directory, 2, 3, EVENTS)
    metadata = pq.read_metadata(path)
    start = metadata.row_group(0).column(metadata.schema.names.index(column)).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 12 + content[start + 12 :])
    result = read_site(source=SOURCE)
    assert [finding.file for finding in result.findings if finding.severity == "error"] == ["meds/data/train/1.parquet"]
    assert result.get_locations("file-unreadable") == [("error", "meds/data/train/1.parquet", ())]


MORTALITY_TASK = {
    "name": "died",
    "predict_at": "admission + 23h",
    "outcomes": {"died": {"kind": "column"}},
    "features": {"age": {"kind": "number"}},
}


def build_site(directory, **source):
    return {"timezone": "UTC", "extract_end": "2021-01-01", "source": SOURCE | {"path": str(directory)} | source}


def test_outcome_mapped_to_died_in_stay_is_known_for_every_discharge(write_dataset, tmp_path):
    """The discharges say neither `HOME` nor `DIED`, so only MEDS_DEATH determines the label."""
    directory = write_dataset(
        [(time, code.replace("HOME", "REHAB").replace("DIED", "UNK"), *rest) for time, code, *rest in EVENTS]
    )
    (unknown,) = [
        finding
        for finding in check(build_site(directory), task=MORTALITY_TASK).findings
        if finding.code == "outcome-unknown"
    ]
    assert "`columns: {died: died_in_stay}`" in unknown.message
    site = load_site(build_site(directory, columns={"died": "died_in_stay"}))
    dataset, _ = run_pipeline(load_task(MORTALITY_TASK), site, None, None, tmp_path, PipelineOptions("optional"))
    assert dataset.labels["died"].values.tolist() == [0, 1]


ICU_SETTINGS = {"admission": "ICU_ADMISSION", "discharge": "ICU_DISCHARGE"}


def write_icu_stays(write_dataset, *endings):
    """Write one patient for each ending, in hospital from 1 March and in intensive care from the 2nd to the 5th."""
    start = [
        ("1960-05-01 00:00", "MEDS_BIRTH"),
        ("2020-03-01 08:00", "HOSPITAL_ADMISSION//URGENT"),
        ("2020-03-02 08:00", "ICU_ADMISSION//MICU"),
        ("2020-03-05 08:00", "ICU_DISCHARGE//MICU"),
    ]
    rows = [(subject, *event) for subject, ending in enumerate(endings) for event in (*start, *ending)]
    directory = write_dataset()
    frame = pd.DataFrame(rows, columns=["subject_id", "time", "code"]).astype({"time": "datetime64[us]"})
    frame.to_parquet(directory / "data/train/0.parquet")
    return directory


@pytest.mark.parametrize(
    ("kind", "columns", "expected"),
    [
        ("column", {"died": "died_in_hospital"}, [1, 1, 1, 0, 0, 1, 1]),
        ("death", {}, [1, 1, 1, 0, 0, 1, 1]),
        ("column", {"died": "died_in_stay"}, [1, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_ward_death_after_intensive_care_is_a_death_in_hospital(write_dataset, tmp_path, kind, columns, expected):
    left_hospital_at = "2020-03-20 10:00"
    icu_readmission = [("2020-03-10 08:00", "ICU_ADMISSION//MICU"), ("2020-03-12 08:00", "ICU_DISCHARGE//MICU")]
    date_only_death = [(left_hospital_at, "HOSPITAL_DISCHARGE//UNK"), ("2020-03-20 00:00", "MEDS_DEATH")]
    readmitted = [("2020-04-01 10:00", "HOSPITAL_ADMISSION"), ("2020-04-02 10:00", "HOSPITAL_DISCHARGE//DIED")]
    directory = write_icu_stays(
        write_dataset,
        [("2020-03-05 07:00", "MEDS_DEATH"), ("2020-03-05 07:00", "HOSPITAL_DISCHARGE//DIED")],
        [(left_hospital_at, "HOSPITAL_DISCHARGE//DIED")],
        date_only_death,
        [(left_hospital_at, "HOSPITAL_DISCHARGE//HOME"), ("2020-03-20 22:00", "MEDS_DEATH")],
        [(left_hospital_at, "HOSPITAL_DISCHARGE//REHAB"), *readmitted],
        [*icu_readmission, *date_only_death],
    )
    site = load_site(build_site(directory, columns=columns, **ICU_SETTINGS))
    task = load_task(MORTALITY_TASK | {"outcomes": {"died": {"kind": kind}}})
    dataset, _ = run_pipeline(task, site, None, None, tmp_path, PipelineOptions("optional"))
    labels = pd.Series(dataset.labels["died"].values, dataset.nodes.stay_id).sort_index()
    assert labels.tolist() == expected


@pytest.mark.parametrize(
    "ending",
    [
        [("2020-12-01 10:00", "MEDS_DEATH")],
        [("2020-04-01 10:00", "HOSPITAL_ADMISSION"), ("2020-04-02 10:00", "HOSPITAL_DISCHARGE//DIED")],
    ],
)
def test_death_in_hospital_is_pending_until_that_admission_ends(write_dataset, tmp_path, ending):
    directory = write_icu_stays(write_dataset, ending)
    site = load_site(build_site(directory, columns={"died": "died_in_hospital"}, **ICU_SETTINGS))
    dataset, _ = run_pipeline(load_task(MORTALITY_TASK), site, None, None, tmp_path, PipelineOptions("optional"))
    assert dataset.labels["died"].pending.tolist() == [True]


def test_check_suggests_died_in_hospital_for_icu_stays(write_dataset):
    outside = [("2020-06-01 08:00", "ICU_ADMISSION"), ("2020-06-03 08:00", "ICU_DISCHARGE")]
    directory = write_icu_stays(write_dataset, [("2020-03-20 10:00", "HOSPITAL_DISCHARGE//HOME"), *outside])
    result = {
        finding.code: finding for finding in check(build_site(directory, **ICU_SETTINGS), task=MORTALITY_TASK).findings
    }
    assert "`columns: {died: died_in_hospital}`" in result["outcome-unknown"].message
    site = build_site(directory, columns={"died": "died_in_hospital"}, **ICU_SETTINGS)
    result = {finding.code: finding for finding in check(site, task=MORTALITY_TASK).findings}
    assert list(result["reference-dangling"].rows) == [6]


def test_admission_column_can_be_renamed(write_dataset, read_site):
    write_dataset()
    stays = read_site({"payer": {"kind": "text"}}, source=SOURCE | {"columns": {"payer": "insurance"}}).stays
    assert stays.payer.tolist() == ["public", "public"]


@pytest.mark.parametrize(
    "columns",
    [
        {"payer": "died_in_stay"},
        {"payer": "died_in_hospital"},
        {"payer": "left_hospital_at"},
        {"payer": "died"},
        {"payer": "discharged_to_concept_id"},
        {"payer": "insurance", "died": "insurance"},
        {"died": "payer"},
        {"admitted_at": "discharged_at"},
    ],
)
def test_renaming_cannot_leak_an_outcome_into_features(write_dataset, columns):
    with pytest.raises(UsageError, match=r"source\.columns"):
        check(
            build_site(write_dataset(), columns=columns),
            task=MORTALITY_TASK | {"features": {"payer": {"kind": "text"}}},
        )


def test_empty_feature_suggests_names_with_similar_descriptions(write_dataset):
    labs = [(f"2020-03-01 {hour}:00", code, 1.5, 10) for hour in range(10, 22) for code in ("LAB//1", "LAB//2")]
    directory = write_dataset([*EVENTS, *labs])
    metadata = pd.DataFrame({"code": ["LAB//1", "LAB//2"], "description": ["Lactate in Blood", "Sodium in Blood"]})
    metadata.to_parquet(directory / "metadata/codes.parquet")
    report = check(build_site(directory), task=MORTALITY_TASK | {"features": {"lactate": {"kind": "last"}}})
    result = {finding.code: finding.statement for finding in report.findings}
    assert result["feature-empty"].endswith("resemble it: 'LAB//1 (Lactate in Blood)'.")
    assert "uses 4 of the names. The commonest: 'LAB//" in result["name-unused"]
    assert "'LAB//2 (Sodium in Blood)'" in result["name-unused"] and "more" not in result["name-unused"]


def test_draft_lists_the_admission_types(write_dataset, tmp_path):
    directory = write_dataset([*EVENTS, ("2020-03-04 10:00", "ICU_ADMISSION//MICU", None, 10)])
    (directory / "data/broken.parquet").write_text("not Parquet")
    assert draft_mapping(load_task(MORTALITY_TASK), None, directory, tmp_path).admission_types == [
        "HOSPITAL_ADMISSION",
        "ICU_ADMISSION",
    ]
