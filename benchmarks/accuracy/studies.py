"""The studies on public data. Each takes the directory that contains the data sets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks.accuracy.from_examples import (
    get_prediction_offset,
    load_example_site,
    load_example_task,
    read_hospital,
    to_column_features,
)
from benchmarks.accuracy.study import OUTCOME, Hospital, Study, anonymize_codes
from examples.emergency import exports

# The survey's value labels for GPMED: 1 is "Given in ED", 2 "RX at discharge" and 3 "Both given and RX marked".
_GIVEN_IN_THE_DEPARTMENT = ["1", "3"]


def load_emergency_diagnoses(data: Path) -> Study:
    """Give home ICD-9, and the site ICD-10 or local ids with ICD-10's descriptions."""
    rows = _read_survey_years(data, 2015, 2016)

    def select_diagnoses(year: int, kind: str, system: str) -> pd.DataFrame:
        codes = exports.extract_diagnoses(rows[year], kind).rename(columns={"label": "description"})
        return codes[["stay_id", "code", "description"]].assign(system=system)

    icd10 = select_diagnoses(2016, "DIAG_ICD10", "icd10cm")
    return _build_emergency_study(rows, select_diagnoses(2015, "DIAG_ICD9", "icd9cm"), icd10, icd10)


def load_emergency_drugs(data: Path) -> Study:
    """Give home ingredients, and the site ingredients or the drugs as they were written, often by brand."""
    rows = _read_survey_years(data, 2017, 2018)
    labels = pd.read_csv(data / "nhamcs_ed" / "code_labels.csv.gz", dtype=str).rename(columns={"label": "description"})

    def select_drugs(year: int, kind: str) -> pd.DataFrame:
        """Return only administered drugs, since a prescription at discharge would leak the outcome."""
        given = rows[year].filter(regex=r"^GPMED\d").isin(_GIVEN_IN_THE_DEPARTMENT).to_numpy()
        cells = rows[year].filter(regex=rf"^{kind}\d").where(given).stack().dropna().droplevel(1)
        codes = cells.rename("code").reset_index().merge(labels[labels.kind == kind])
        return codes[["stay_id", "code", "description"]].assign(system="drug")

    return _build_emergency_study(
        rows, select_drugs(2017, "DRUGID"), select_drugs(2018, "DRUGID"), select_drugs(2018, "MED")
    )


def _read_survey_years(data: Path, *years: int) -> dict[int, pd.DataFrame]:
    exports.DATA = data / "nhamcs_ed"
    return {year: exports.read_survey(year) for year in years}


def _build_emergency_study(
    rows: dict[int, pd.DataFrame], at_home: pd.DataFrame, shared: pd.DataFrame, local: pd.DataFrame
) -> Study:
    """Build a study from `rows`, which has home's year and then the site's."""
    home, site = (
        exports.extract_visits(rows[year], year).rename(columns={"admitted": OUTCOME}).reset_index() for year in rows
    )
    features = to_column_features(load_example_task("emergency"))
    return Study(features, "0d", ["0h"], Hospital(home, at_home), Hospital(site, shared), anonymize_codes(local))


def load_long_term_care(data: Path) -> Study:
    """Give the Northeast ICD-9 diagnoses, and the South the same or only their much broader CCS categories."""
    example = "readmission/nhds2010"
    south = load_example_site(example, data, {"'northeast'": "'south'"})
    study = _build_example_study(example, load_example_site(example, data), south, known_after="0d")
    names = pd.read_csv(data / "nhds2010" / "diagnosis_names.csv.gz", dtype=str)

    def add_descriptions(hospital: Hospital, column: str) -> Hospital:
        diagnoses = hospital.codes[hospital.codes.system == "icd9cm"]
        return replace(hospital, codes=diagnoses.merge(names[["code"]].assign(description=names[column]).dropna()))

    categories = add_descriptions(study.site, "ccs").codes
    local_codes = anonymize_codes(categories.assign(code=categories.description))
    return replace(
        study,
        home=add_descriptions(study.home, "long"),
        site=add_descriptions(study.site, "long"),
        local_codes=local_codes,
    )


def load_readmission(data: Path) -> Study:
    home, site = (load_example_site(f"readmission/{role}", data) for role in ("home", "site"))
    return _build_example_study("readmission", home, site, known_after="30d")


def load_sepsis(data: Path) -> Study:
    def load_mapping(hospital: str) -> dict:
        """Read only the hours before the prediction, since the whole file takes a minute."""
        site = load_example_site("sepsis/home", data, {"'A'": f"'{hospital}'"})
        source = site["tables"]["measurements"]
        source["sql"] = f"select * from '{source.pop('file')}' where hospital = '{hospital}' and ICULOS <= {hours}"
        return site

    hours = get_prediction_offset(load_example_task("sepsis")) / pd.Timedelta(hours=1)
    return _build_example_study("sepsis", load_mapping("A"), load_mapping("B"), known_after="3d")


def load_icu_death(data: Path) -> Study:
    home_regions = "in ('Midwest', 'unknown')"
    other_regions = load_example_site("eicu/home", data, {home_regions: f"not {home_regions}"})
    return _build_example_study("eicu", load_example_site("eicu/home", data), other_regions, known_after="30d")


def _build_example_study(example: str, home_mapping: dict, site_mapping: dict, known_after: str) -> Study:
    """Build a study whose local codes are home's, one to one, with other ids and no descriptions."""
    task = load_example_task(example)
    home = read_hospital(task, home_mapping)
    site = read_hospital(task, site_mapping)
    return Study(
        to_column_features(task), known_after, home_mapping["edges"]["windows"], home, site, anonymize_codes(site.codes)
    )


STUDIES: dict[str, Callable[[Path], Study]] = {
    "emergency-diagnoses": load_emergency_diagnoses,
    "emergency-drugs": load_emergency_drugs,
    "long-term-care": load_long_term_care,
    "readmission": load_readmission,
    "sepsis": load_sepsis,
    "icu-death": load_icu_death,
}
_EICU_TABLES = ("patient", "hospital", "apachePatientResult", "diagnosis", "treatment", "medication")
FILES = {
    "emergency-diagnoses": [f"nhamcs_ed/{name}.csv.gz" for name in ("ed2015", "ed2016", "code_labels")],
    "emergency-drugs": [f"nhamcs_ed/{name}.csv.gz" for name in ("ed2017", "ed2018", "code_labels")],
    "long-term-care": ["nhds2010/discharges.csv.gz", "nhds2010/diagnosis_names.csv.gz"],
    "readmission": ["diabetes130/diabetic_data.csv.gz"],
    "sepsis": ["physionet2019/hours.parquet"],
    "icu-death": ["eicu_demo/hourly_labs_and_vitals.parquet", *(f"eicu_demo/{name}.csv.gz" for name in _EICU_TABLES)],
}
"""What each study reads."""
