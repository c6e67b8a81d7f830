"""Validates the signed score in GUSTO-I's regions, each as a site of its own. Give numbers to run only some."""

import shutil
import sys
from pathlib import Path

import pandas as pd

import site_adapter

DATA = Path("../data/gusto1/gusto.csv.gz")


def build_stays(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the stays in random order, four hours apart, since the data has no dates."""
    rows = rows.sample(frac=1, random_state=0)
    admitted = pd.Series(pd.date_range("1991-01-01 00:10", periods=len(rows), freq="4h"), rows.index)
    return rows[["age", "sex", "pulse", "sysbp", "day30"]].assign(
        stay_id=rows.index, patient_id=rows.index, admitted_at=admitted, discharged_at=admitted + pd.Timedelta(days=7)
    )


def validate_region(region: int, rows: pd.DataFrame) -> None:
    site = Path("regions", f"region-{region:02}")
    site_adapter.init(site, "timi.bundle", "lab.pub")
    shutil.copy("site.yaml", site)
    build_stays(rows).to_csv(site / "patients.csv", index=False)
    site_adapter.fit(site)
    site_adapter.share(site, out=site.with_suffix(".json"))


def main(regions: list[int]) -> None:
    for region, rows in pd.read_csv(DATA).groupby("regl"):
        if not regions or region in regions:
            validate_region(region, rows)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
