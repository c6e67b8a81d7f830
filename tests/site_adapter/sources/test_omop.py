import gzip

import pandas as pd
import pytest

SOURCE = {"format": "omop", "path": "cdm"}
CONDITIONS = (
    "person_id,visit_occurrence_id,condition_concept_id,condition_start_date,"
    "condition_source_value,condition_source_concept_id,condition_type_concept_id,condition_status_concept_id\n"
)
TABLES = {
    "person": """person_id,gender_concept_id,year_of_birth,month_of_birth,day_of_birth,\
gender_source_value,race_source_value
1,8532,1960,12,31,,asian
2,0,1980,NULL,NULL,M,white
""",
    "visit_occurrence": """visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_start_datetime,\
visit_end_date,visit_end_datetime,visit_type_concept_id
10,1,9201,2020-03-01,2020-03-01 08:00:00,2020-03-09,2020-03-09 15:00:00,32817
11,1,9202,2020-01-05,2020-01-05 09:00:00,2020-01-05,2020-01-05 11:00:00,32817
20,2,262,2020-04-01,,2020-04-03,,32817
21,2,9201.0,2020-06-01,2020-06-01 10:00:00,2020-06-30,2020-06-30 06:00:00,32220
""",
    "death": "person_id,death_date,death_datetime\n1,2020-03-09,2020-03-09 00:00:00\n",
    "concept": """concept_id,vocabulary_id,concept_code
100,ICD10CM,E11.9
101,SNOMED,44054006
102,LOINC,2160-0
103,UCUM,umol/L
104,RxNorm,860975
105,Local,X
106,CPT4,36430
""",
    "condition_occurrence": CONDITIONS + "1,10,101,2020-03-01,diabetes,100,32821,32902\n",
    "procedure_occurrence": "person_id,visit_occurrence_id,procedure_concept_id,procedure_date\n1,10,106,2020-03-03\n",
    "drug_exposure": """person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_start_datetime,\
drug_source_value
1,104,2020-03-02,2020-03-02 09:30:00,METF
1,0,2020-03-02,2020-03-02 00:00:00,Herbal tea
""",
    "measurement": """person_id,measurement_concept_id,measurement_date,measurement_datetime,measurement_time,\
value_as_number,unit_concept_id,unit_source_value,value_source_value,measurement_source_value
1,102,2020-03-02,2020-03-02 07:00:00,,176.8,103,mg/dL,2.0,CREA
1,102,2020-03-03,,06:30,,103,mg/dL,<0.2,CREA
1,0,2020-03-04,,,120,0,mmHg,,SYS
""",
}


@pytest.fixture
def write_cdm(tmp_path):
    def write_cdm(**overrides):
        (tmp_path / "cdm").mkdir()
        for name, text in (TABLES | overrides).items():
            if text is not None:
                (tmp_path / f"cdm/{name}.csv").write_text(text)
        return tmp_path / "cdm"

    return write_cdm


def test_inpatient_visits_are_the_stays(write_cdm, read_site):
    write_cdm()
    result = read_site({"race_source_value": {"kind": "text"}}, source=SOURCE)
    stays = result.stays
    assert stays[["age", "sex", "race_source_value"]].to_numpy().tolist() == [
        [59, "female", "asian"],
        [40, "male", "white"],
        [40, "male", "white"],
    ]
    assert stays.discharged_at["20"] == pd.Timestamp("2020-04-03 23:59:59")
    assert pd.isna(stays.discharged_at["21"]), "the end of a visit that goes on is the day of the export"
    assert stays.died_at["10"] == pd.Timestamp("2020-03-09 15:00")
    assert result.get_set_aside("visit_occurrence") == {"not a stay: visit concept 9202": 1}


@pytest.mark.parametrize(("visits", "stays"), [([9202], ["11"]), ("all", ["10", "11", "20", "21"])])
def test_visits_setting_selects_other_visits(write_cdm, read_site, visits, stays):
    write_cdm()
    assert read_site(source=SOURCE | {"visits": visits}).stays.index.tolist() == stays


def test_code_availability_times(write_cdm, read_site):
    extra_rows = "1,11,101,2019-06-01,local words,105,32821,\n1,,999,2020-03-02,other words,0,32821,\n"
    write_cdm(condition_occurrence=TABLES["condition_occurrence"] + extra_rows)
    assert {code[1:] for code in read_site(source=SOURCE).codes} == {
        ("icd10cm", "E119", "2020-03-09 15:00:00", 1),
        ("snomed", "44054006", "2020-01-05 11:00:00", None),  # dated back, at an outpatient visit
        ("omop", "999", "2020-03-09 15:00:00", None),  # names no visit, but falls in the stay
        ("cpt", "36430", "2020-03-03 23:59:59", None),
        ("rxnorm", "860975", "2020-03-02 09:30:00", None),
        ("local drug", "herbal tea", "2020-03-02 23:59:59", None),
    }


def test_source_codes_without_vocabulary_need_an_unambiguous_system(write_cdm, read_site):
    rows = [
        *("1,10,1,2020-03-01,V434,7,32821,", "1,10,2,2020-03-01,4280,8,32821,"),  # the visit is in ICD-9
        "2,20,3,2020-04-01,E119,9,32821,",  # of either version, and alone in its visit
        *("1,10,4,2020-03-01,250,0,32817,", "1,10,5,2020-03-01,Sinus rhythm,0,32817,"),  # a local list
    ]
    write_cdm(
        concept=None, condition_occurrence=CONDITIONS + "\n".join(rows), procedure_occurrence=None, drug_exposure=None
    )
    assert {code[1:3] for code in read_site(source=SOURCE).codes} == {
        ("icd9cm", "V434"),
        ("icd9cm", "4280"),
        ("omop", "3"),
        ("omop", "4"),
        ("omop", "5"),
    }


def test_measurements_are_mapped_by_loinc_or_site_names(write_cdm, read_site):
    write_cdm()
    assert read_site(source=SOURCE, measurements={"sbp": {"names": ["sys"]}}).measurements == [
        ("creatinine", 0.2, "2020-03-03 06:30:00", "2020-03-03 06:30:00"),
        ("creatinine", pytest.approx(2, abs=0.001), "2020-03-02 07:00:00", "2020-03-02 07:00:00"),
        ("sbp", 120, "2020-03-04 23:59:59", "2020-03-04 23:59:59"),
    ]


def test_letter_case_sharding_and_compression_do_not_change_rows(write_cdm, read_site):
    directory = write_cdm()
    before = read_site(source=SOURCE)
    for path in list(directory.iterdir()):
        header, *rows = path.read_text().splitlines()
        path.unlink()
        for index, shard_rows in enumerate((rows[:1], rows[1:])):
            text = "\n".join([header.upper(), *shard_rows]).replace(",", "\t")
            (directory / f"{path.stem.upper()}_00{index}.CSV.gz").write_bytes(gzip.compress(text.encode()))
    after = read_site(source=SOURCE)
    assert (after.codes, after.measurements) == (before.codes, before.measurements)
    pd.testing.assert_frame_equal(after.stays, before.stays)


def test_tab_separated_ohdsi_vocabulary_is_read(write_cdm, read_site):
    rows = [line.split(",", 1) for line in TABLES["concept"].splitlines()]
    names = ["concept_name", '"an open quote', *['5" needle'] * (len(rows) - 2)]
    lines = [f"{first},{name},{rest}" for (first, rest), name in zip(rows, names, strict=True)]
    write_cdm(concept="\n".join(lines).replace(",", "\t"))
    assert {code[2] for code in read_site(source=SOURCE).codes} == {"E119", "36430", "860975", "herbal tea"}


@pytest.mark.parametrize(
    ("table_name", "severity"),
    [("person", "error"), ("visit_occurrence", "error"), ("measurement", "error"), ("drug_exposure", "warning")],
)
def test_missing_table_is_reported(write_cdm, read_site, table_name, severity):
    write_cdm(**{table_name: None})
    findings = read_site(source=SOURCE).findings
    assert [
        (finding.severity, finding.table, finding.file) for finding in findings if finding.code == "table-missing"
    ] == [(severity, table_name, "cdm")]


def test_deaths_are_unknown_without_a_death_table(write_cdm, read_site):
    write_cdm(death=None)
    assert not read_site(source=SOURCE, outcome="death", extract_end="2021-01-01").has_deaths


def test_faults_in_several_files_are_reported_in_one_run(write_cdm, read_site):
    write_cdm(
        condition_occurrence=TABLES["condition_occurrence"] + "1,77,101,2020-03-01,,,,\n987654,,101,2020-03-01,,,,\n",
        drug_exposure="person_id,drug_concept_id\n1,104\n",
        procedure_occurrence=TABLES["procedure_occurrence"] + "1,10,106,2020-03-03,stray\n",
    )
    result = read_site(source=SOURCE)
    conditions = "cdm/condition_occurrence.csv"
    assert result.get_locations("reference-dangling") == [("error", conditions, (4,)), ("warning", conditions, (3,))]
    assert result.get_locations("column-missing") == [("error", "cdm/drug_exposure.csv", ())]
    assert result.get_locations("row-ragged") == [("error", "cdm/procedure_occurrence.csv", (3,))]
    assert not result.get_locations("table-missing")
    assert not any("987654" in finding.message for finding in result.findings)


def test_site_stays_table_replaces_visits(write_cdm, read_site, tmp_path):
    write_cdm(visit_occurrence=None)
    (tmp_path / "stays.csv").write_text(
        "stay_id,patient_id,admitted_at,discharged_at\nA,1,2020-03-01,2020-03-08 12:00\n"
    )
    result = read_site(source=SOURCE, tables={"stays": "stays.csv"})
    assert ("A", "icd10cm", "E119", "2020-03-08 12:00:00", 1) in result.codes
    assert not [finding for finding in result.findings if finding.severity == "error"]


def test_billing_code_is_routed_by_vocabulary_from_any_table(write_cdm, read_site):
    def build_table(domain, time, *concepts):
        rows = "".join(f"1,10,0,2020-03-02,{concept}\n" for concept in concepts)
        return f"person_id,visit_occurrence_id,{domain}_concept_id,{time}_date,{domain}_source_concept_id\n{rows}"

    extra_rows = "1,ICD10CM,Z99.2\n2,ICD10GM,Z51.1\n3,CIM10,R73.0\n4,ICD10CN,I10.x00\n5,HCPCS,E0424\n"
    write_cdm(
        concept=TABLES["concept"] + extra_rows,
        observation=build_table("observation", "observation", 1, 101, 0) + "987654,,0,2020-03-02,0\n",
        procedure_occurrence=build_table("procedure", "procedure", 2, 106),
        measurement=build_table("measurement", "measurement", 3),
        condition_occurrence=build_table("condition", "condition_start", 4),
        device_exposure=build_table("device", "device_exposure_start", 5),
        drug_exposure=None,
    )
    discharge, end_of_day = "2020-03-09 15:00:00", "2020-03-02 23:59:59"
    diagnoses = {("icd10cm", "Z992", discharge), *(("icd10", code, discharge) for code in ("Z511", "R730", "I10X00"))}
    result = read_site(source=SOURCE)
    assert {code[1:4] for code in result.codes} == diagnoses | {
        ("cpt", "36430", end_of_day),
        ("cpt", "E0424", end_of_day),
    }
    assert not result.get_locations("reference-dangling"), "the row of an unknown person is not read"
    assert {code[1:4] for code in read_site(source=SOURCE | {"codes": ["diagnoses"]}).codes} == diagnoses


MEASUREMENTS = (
    "person_id,measurement_concept_id,measurement_date,measurement_source_value,operator_concept_id,"
    "value_as_number,unit_concept_id,value_source_value,unit_source_value,range_low,range_high\n"
)


@pytest.mark.parametrize("concept", [TABLES["concept"], None])
def test_number_and_range_use_the_unit_concept(write_cdm, read_site, concept):
    rows = [
        "1,0,2020-03-02,creatinine,,176.8,8749,2.0,mg/dL,44.2,88.4",
        "1,0,2020-03-03,creatinine,,,8749,<0.2,mg/dL,44.2,88.4",
        "1,0,2020-03-04,creatinine,4172704,3,0,,mg/dL,0.5,1",
    ]
    write_cdm(concept=concept, measurement=MEASUREMENTS + "\n".join(rows))
    result = read_site(source=SOURCE)
    assert [row[1] for row in result.measurements] == pytest.approx([0.2, 2, 3], abs=0.001)
    assert result.ranges == [pytest.approx((0.5, 1), abs=0.001)] * 3
    assert [rows for _, _, rows in result.get_locations("number-bound")] == [(3, 4)]


def test_unknown_unit_concept_does_not_default_to_the_source_unit(write_cdm, read_site):
    rows = ["1,0,2020-03-02,creatinine,,20,777,2.0,mg/dL,,", "1,0,2020-03-03,creatinine,,1.5,778,1.50,mg/dL,,"]
    write_cdm(concept=None, measurement=MEASUREMENTS + "\n".join(rows))
    assert read_site(source=SOURCE).get_locations("unit-unknown") == [("error", "cdm/measurement.csv", (2,))]
    assert [row[1] for row in read_site(source=SOURCE, units={"concept 777": "mg/L"}).measurements] == [1.5, 2]


def test_concept_names_provide_code_descriptions(write_cdm, read_site):
    concepts = "concept_id,vocabulary_id,concept_code,concept_name\n104,RxNorm,860975,Metformin\n7,RxNorm,1,Unused\n"
    write_cdm(concept=concepts, drug_exposure=TABLES["drug_exposure"] + "2,104,2020-04-02,,METF\n")
    assert read_site(source=SOURCE).descriptions == {"rxnorm:860975": "Metformin"}


@pytest.mark.parametrize("death", [None, "person_id,death_date\n3,2019-01-01\n"])
def test_expired_discharge_is_a_death_for_every_stay(write_cdm, read_site, death):
    visits = """visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_end_date,visit_end_datetime,\
discharged_to_concept_id
10,1,9201,2020-03-01,2020-03-09,2020-03-09 15:00:00,581476
11,1,9201,2020-04-01,2020-04-09,2020-04-09 15:00:00,4216643
20,2,9201,2020-03-01,2020-03-09,2020-03-09 15:00:00,0
21,2,9203,2020-05-01,2020-05-01,2020-05-01 11:00:00,4216643
"""
    write_cdm(visit_occurrence=visits, death=death, person=TABLES["person"] + "3,8532,1940,,,,\n")
    assert read_site(source=SOURCE).stays.died_at.astype(str).to_dict() == {
        "10": "2020-04-09 15:00:00",
        "11": "2020-04-09 15:00:00",
        "20": "2020-05-01 11:00:00",
    }


def test_deaths_of_persons_without_stays_and_urea_nitrogen_concept(write_cdm, read_site):
    write_cdm(
        death="person_id,death_date\n3,2019-01-01\n",
        person=TABLES["person"] + "3,8532,1940,,,,\n",
        concept=TABLES["concept"] + "107,LOINC,3094-0\n",
        measurement=TABLES["measurement"].splitlines()[0] + "\n1,107,2020-03-02,,07:00,14,8840,,,L7\n",
    )
    site = {"source": SOURCE, "measurements": {"urea": "L7"}, "extract_end": "2021-01-01"}
    result = read_site({"urea": {"kind": "last", "unit": "mmol/L"}}, outcome="death", **site)
    assert result.has_deaths and result.stays.died_at.isna().all()
    assert result.measurements[0][1] == pytest.approx(5, abs=0.01)


def test_warehouse_deaths_apply_to_a_site_patients_table(write_cdm, read_site, tmp_path):
    write_cdm()
    (tmp_path / "patients.csv").write_text("patient_id,sex,died_at\n1,male,\n2,male,2020-07-01 10:00\n")
    stays = read_site(source=SOURCE, tables={"patients": "patients.csv"}).stays
    assert stays.died_at[["10", "20"]].astype(str).tolist() == ["2020-03-09 15:00:00", "2020-07-01 10:00:00"]
    assert stays.sex["10"] == "male"
