"""Writes hospital B's rows to site/exports/ as a warehouse team might send them: five files, with its own names."""

from pathlib import Path

import pandas as pd

VITALS = {"HR": "PULSE", "Temp": "TEMP_C", "MAP": "MAP_MMHG", "Resp": "RR", "O2Sat": "SPO2"}
LABS = {
    "Creatinine": ("CREATININE, SERUM", "mg/dL"),
    "BUN": ("UREA NITROGEN", "mg/dL"),
    "WBC": ("WBC COUNT", "K/uL"),
    "Lactate": ("LACTIC ACID", "mmol/L"),
}
ORDERS = "FiO2 pH PaCO2 SaO2 AST Calcium Chloride Bilirubin_total TroponinI Magnesium Phosphate PTT Fibrinogen"


def build_exports(hospital: str) -> dict[str, pd.DataFrame]:
    hours = pd.read_parquet("../data/physionet2019/hours.parquet", filters=[("hospital", "==", hospital)])
    hours = hours.rename(columns={"stay": "ENC_CSN"}).astype({"ENC_CSN": "str"})
    stays = hours.groupby("ENC_CSN").agg(AGE_YRS=("Age", "max"), GENDER=("Gender", "max"), last=("ICULOS", "max"))
    # There are no dates: ICULOS counts the hours. Stays are laid out one an hour, in order of id.
    admitted = pd.Series(pd.date_range("2020-01-01 01:00", periods=len(stays), freq="h"), stays.index)
    stays = stays.assign(
        MRN="M" + stays.index,
        GENDER=stays.GENDER.map({0: "F", 1: "M"}),
        ICU_IN_DTTM=admitted,
        ICU_OUT_DTTM=admitted + pd.to_timedelta(stays["last"], "h"),
    )
    hours["RECORDED_DTTM"] = hours.ENC_CSN.map(admitted) + pd.to_timedelta(hours.ICULOS, "h")
    keys = ["ENC_CSN", "RECORDED_DTTM"]
    labs = hours.melt(keys, list(LABS), "test", "ORD_VALUE").dropna()
    name, unit = (labs.test.map({test: local[index] for test, local in LABS.items()}) for index in (0, 1))
    onsets = hours[hours.SepsisLabel == 1].groupby("ENC_CSN").RECORDED_DTTM.min()
    return {
        "encounters": stays.drop(columns="last").reset_index(),
        "labs": labs.drop(columns="test").assign(COMPONENT_NAME=name, REFERENCE_UNIT=unit),
        "vitals": hours[[*keys, *VITALS]].rename(columns=VITALS),
        # There are no diagnoses or drugs. Which tests were ordered stands in for them.
        "orders": hours.melt(keys, ORDERS.split(), "PROC_CODE").dropna().drop(columns="value"),
        "sepsis_registry": onsets.rename("ONSET_DTTM").reset_index(),
    }


if __name__ == "__main__":
    Path("site/exports").mkdir(parents=True, exist_ok=True)
    for file, table in build_exports("B").items():
        table.to_csv(f"site/exports/{file}.csv", index=False)
