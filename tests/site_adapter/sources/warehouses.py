"""Writes one synthetic hospital in the standard layout and in each warehouse format."""

from datetime import timedelta
from pathlib import Path

import duckdb

from bundle_builder.demo.synthetic import simulate

ZONE = "America/Chicago"
TASK = {
    "name": "formats",
    "predict_at": "admission + 24h",
    "outcomes": {"long_stay": {"kind": "discharge", "after": "5d"}},
    "features": {
        "age": {"kind": "number"},
        "sex": {"kind": "category", "values": ["female", "male"]},
        "creatinine": {"kind": "last", "unit": "mg/dL", "loinc": ["2160-0"]},
        "lactate": {"kind": "last", "unit": "mmol/L", "loinc": ["2524-7"]},
        "hemoglobin": {"kind": "flag", "unit": "g/dL", "normal": [12, 17], "loinc": ["718-7"]},
        "pulse": {"kind": "trend", "unit": "1/min", "loinc": ["8867-4"]},
    },
}
STANDARD_TABLES = {
    "stays": "stays.parquet",
    "patients": "patients.parquet",
    "measurements": "measurements.parquet",
    "codes": [{"file": "diagnoses.parquet", "available": "discharge"}, "drugs.parquet"],
}
_STANDARD_QUERIES = {
    "stays": """select stay_id[2:]::int + 1 as stay_id, patient_id::int + 1 as patient_id, admitted_at, discharged_at,
        deteriorated from s""",
    "patients": """select patient_id::int + 1 as patient_id, any_value(sex) as sex,
        (min(admitted_at) - to_days((min(age) * 365.25)::int))::date as born_at from s group by all""",
    "measurements": "select patient_id::int + 1 as patient_id, name, value, unit, time from m",
    "diagnoses": "select patient_id::int + 1 as patient_id, system, code, time from c where system = 'icd10cm'",
    "drugs": """select patient_id::int + 1 as patient_id, 'rxnorm' as system, (hash(code) % 1000000)::varchar as code,
        time from c where system = 'drug'""",
}
_LOINC = """(values ('creatinine', '2160-0'), ('lactate', '2524-7'), ('hemoglobin', '718-7'), ('pulse', '8867-4'))
    codes(name, loinc)"""


def write_standard(directory: Path, stay_count: int, seed: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as db:
        db.execute("set enable_progress_bar = false")
        for name, frame in zip("smc", simulate(stay_count, seed).tables.values(), strict=True):
            # A warehouse's code at midnight is taken as a date alone, so none is put there.
            db.register(name, frame.assign(time=frame.time + timedelta(seconds=1)) if name == "c" else frame)
        for name, query in _STANDARD_QUERIES.items():
            db.execute(f"copy ({query}) to '{directory / name}.parquet'")


def _open_standard_tables(standard_directory: Path, directory: Path) -> duckdb.DuckDBPyConnection:
    directory.mkdir(parents=True, exist_ok=True)
    db = duckdb.connect()
    db.execute("set enable_progress_bar = false")
    for name in _STANDARD_QUERIES:
        db.execute(f"create view {name} as from '{standard_directory / name}.parquet'")
    db.execute(f"create view labs as from measurements join {_LOINC} using (name)")
    return db


def write_omop(standard_directory: Path, directory: Path, suffix: str = "csv") -> None:
    def select_time(prefix: str, time: str = "time") -> str:
        return f"{time}::date as {prefix}_date, {time} as {prefix}_datetime"

    def select_nulls(names: str) -> str:
        return ", ".join(f"null::int as {name}" for name in names.split())

    tables = {
        "concept": "from concept",
        "person": """select patient_id as person_id, if(sex = 'female', 8532, 8507) as gender_concept_id,
            year(born_at) as year_of_birth, month(born_at) as month_of_birth, day(born_at) as day_of_birth
            from patients""",
        "visit_occurrence": f"""select stay_id as visit_occurrence_id, patient_id as person_id,
            9201 as visit_concept_id, {select_time("visit_start", "admitted_at")},
            {select_time("visit_end", "discharged_at")} from stays""",
        "condition_occurrence": f"""select patient_id as person_id, 4000000 as condition_concept_id,
            {select_time("condition_start")}, code as condition_source_value, concept_id as condition_source_concept_id
            from diagnoses join concept on concept_code = code""",
        "procedure_occurrence": f"select {select_nulls('person_id procedure_concept_id procedure_date')} limit 0",
        "drug_exposure": f"""select patient_id as person_id, concept_id as drug_concept_id,
            {select_time("drug_exposure_start")} from drugs join concept on concept_code = code""",
        "measurement": f"""select row_number() over () as measurement_id, patient_id as person_id,
            c.concept_id as measurement_concept_id, {select_time("measurement")}, 32817 as measurement_type_concept_id,
            value as value_as_number, u.concept_id as unit_concept_id, 'L' || c.concept_id as measurement_source_value,
            0 as measurement_source_concept_id, unit as unit_source_value, value::varchar as value_source_value,
            {select_nulls("measurement_time operator_concept_id value_as_concept_id range_low range_high provider_id")},
            {select_nulls("visit_occurrence_id visit_detail_id unit_source_concept_id measurement_event_id")}
            from labs join concept c on c.concept_code = loinc join concept u on u.concept_code = unit""",
    }
    with _open_standard_tables(standard_directory, directory) as db:
        db.execute(
            """create table concept as select row_number() over (order by concept_code) as concept_id, * from (
                select 'LOINC' as vocabulary_id, loinc as concept_code from labs union select 'UCUM', unit from labs
                union select 'ICD10CM', code from diagnoses union select 'RxNorm', code from drugs)"""
        )
        for name, query in tables.items():
            db.execute(f"copy ({query}) to '{directory / name}.{suffix}'")


def write_meds(standard_directory: Path, directory: Path, shard_count: int = 3) -> None:
    (directory / "data/train").mkdir(parents=True)
    (directory / "metadata").mkdir()
    with _open_standard_tables(standard_directory, directory) as db:
        db.execute(
            """create table events as from (
            select patient_id::bigint, born_at::timestamp, 'MEDS_BIRTH', null::float, null::bigint from patients
            union all select patient_id, null, 'GENDER//' || upper(sex[1]), null, null from patients
            union all select patient_id, admitted_at, 'HOSPITAL_ADMISSION', null, stay_id from stays
            union all select patient_id, discharged_at, 'HOSPITAL_DISCHARGE//HOME', null, stay_id from stays
            union all select patient_id, time, 'LAB//' || upper(name[:2]) || '//' || unit, value::float, null from labs
            union all select patient_id, time, 'ICD10CM/' || code, null, null from diagnoses
            union all select patient_id, time, 'RxNorm/' || code, null, null from drugs
            ) t(subject_id, time, code, numeric_value, hadm_id)"""
        )
        for shard in range(shard_count):
            query = f"from events where subject_id % {shard_count} = {shard} order by subject_id, time nulls first"
            db.execute(f"copy ({query}) to '{directory}/data/train/{shard}.parquet'")
        query = """select distinct 'LAB//' || upper(name[:2]) || '//' || unit as code, null::varchar as description,
            ['LOINC/' || loinc] as parent_codes from labs"""
        db.execute(f"copy ({query}) to '{directory}/metadata/codes.parquet'")


def write_fhir(standard_directory: Path, directory: Path, suffix: str = "ndjson") -> None:
    subject = "{'reference': 'Patient/' || patient_id} as subject"
    event = f"uuid() as id, {subject}"
    resources = {
        "Patient": "patient_id::varchar as id, sex as gender, born_at as birthDate from patients",
        "Encounter": f"""stay_id::varchar as id, {subject}, 'finished' as status, {{'code': 'IMP'}} as class,
            {{'start': instant(admitted_at), 'end': instant(discharged_at)}} as period from stays""",
        "Condition": f"""{event}, coded('http://hl7.org/fhir/sid/icd-10-cm', code) as code,
            instant(time) as recordedDate from diagnoses""",
        "MedicationAdministration": f"""{event}, 'completed' as status, instant(time) as effectiveDateTime,
            coded('http://www.nlm.nih.gov/research/umls/rxnorm', code) as medicationCodeableConcept from drugs""",
        "Observation": f"""{event}, 'final' as status, coded('http://loinc.org', loinc) as code,
            instant(time) as effectiveDateTime, instant(time) as issued,
            {{'value': value, 'system': 'http://unitsofmeasure.org', 'code': unit}} as valueQuantity from labs""",
    }
    with _open_standard_tables(standard_directory, directory) as db:
        db.execute(f"create macro instant(t) as strftime(timezone('UTC', timezone('{ZONE}', t)), '%Y-%m-%dT%H:%M:%SZ')")
        db.execute("create macro coded(s, c) as {'coding': [{'system': s, 'code': c}]}")
        for resource_type, query in resources.items():
            path = directory / f"{resource_type}.{suffix}"
            db.execute(f"copy (select '{resource_type}' as resourceType, {query}) to '{path}' (format json)")
