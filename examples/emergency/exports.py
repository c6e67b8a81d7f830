"""Writes two years of the survey as two hospitals would export them: 2015 for home, and 2016 for the site."""

from pathlib import Path

import pandas as pd

DATA = Path("../data/nhamcs_ed")
VITALS = {"TEMPF": "temperature", "PULSE": "pulse", "RESPR": "respiratory_rate", "BPSYS": "systolic", "POPCT": "spo2"}
BY_DOPPLER = 998  # the survey's mark for a pulse or pressure that has no number


def extract_visits(rows: pd.DataFrame, year: int) -> pd.DataFrame:
    """Return the visits, spaced 20 minutes apart, since the survey has no dates."""
    arrived = pd.Series(pd.date_range(f"{year}-01-01 00:10", periods=len(rows), freq="20min"), rows.index)
    numbers = rows[["AGE", *VITALS]].astype(float)
    numbers = numbers.where((numbers >= 0) & (numbers != BY_DOPPLER)).rename(columns=VITALS | {"AGE": "age"})
    return numbers.assign(
        temperature=numbers.temperature / 10,  # the survey gives tenths of a degree Fahrenheit
        patient_id=rows.index,
        admitted_at=arrived,
        discharged_at=arrived + pd.Timedelta(hours=4),
        sex=rows.SEX.map({"1": "female", "2": "male"}),
        arrival=rows.ARREMS.map({"1": "ambulance", "2": "other"}),
        admitted=((rows.ADMITHOS == "1") | (rows.OBSHOS == "1")).astype(int),
    )


def extract_diagnoses(rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return the diagnoses with their descriptions, without survey markers such as "left before being seen"."""
    labels = pd.read_csv(DATA / "code_labels.csv.gz", dtype=str)
    labels = labels[(labels.kind == kind) & ~labels.code.str.match("ZZZ|V99|-")]
    cells = rows.filter(regex=r"^DIAG\d").stack().dropna().str.rstrip("-").droplevel(1)
    return cells.rename("code").reset_index().merge(labels.assign(code=labels.code.str.rstrip("-")))


def read_survey(year: int) -> pd.DataFrame:
    rows = pd.read_csv(DATA / f"ed{year}.csv.gz", dtype=str).sample(frac=1, random_state=0)
    return rows.set_axis(pd.Index([f"{year}-{index}" for index in range(len(rows))], name="stay_id"))


def write_home() -> None:
    rows = read_survey(2015)
    extract_visits(rows, 2015).to_csv("home/visits.csv")
    extract_diagnoses(rows, "DIAG_ICD9")[["stay_id", "code"]].to_csv("home/diagnoses.csv", index=False)


def write_site() -> None:
    """Write the site's files, with local problem ids and a dictionary of their names."""
    rows = read_survey(2016)
    extract_visits(rows, 2016).to_csv("site/visits.csv")
    problems = extract_diagnoses(rows, "DIAG_ICD10")
    problems["problem"] = [f"p{index}" for index in pd.factorize(problems.code)[0]]
    problems[["stay_id", "problem"]].to_csv("site/problems.csv", index=False)
    problems[["problem", "label"]].drop_duplicates().to_csv("site/problem_names.csv", index=False)


if __name__ == "__main__":
    write_home()
    write_site()
