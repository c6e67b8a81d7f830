"""Writes the synthetic hospitals that are timed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bundle_builder.demo.synthetic import simulate


def write_hospital(directory, stay_count, suffix, edge_case=""):
    """Write about 50 events for each stay. A hospital of any size spans the same two years."""
    directory, rng = Path(directory), np.random.default_rng(0)
    tables = simulate(int(stay_count), seed=int(stay_count)).tables
    codes, labs, first_stay = tables["codes"], tables["measurements"], tables["stays"].iloc[0]
    if edge_case == "vocabulary":
        tables["codes"] = codes.assign(
            system="own", code=codes.code + pd.Series(rng.integers(834, size=len(codes))).astype(str)
        )
    elif edge_case == "long patient":
        times = first_stay.admitted_at + pd.to_timedelta(rng.integers(86_400, size=50_000), "s")
        for name, table in (("codes", codes), ("measurements", labs)):
            extra_rows = table.sample(50_000, replace=True, random_state=0).assign(
                patient_id=first_stay.patient_id, time=times
            )
            tables[name] = pd.concat(
                [table, extra_rows.assign(available_at=times) if name == "measurements" else extra_rows]
            )
    elif edge_case == "identical":
        tables["codes"] = codes.assign(code=np.where(codes.system == "drug", "heparin", "I10"))
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        if suffix == "csv":
            options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
            times = dict.fromkeys(table.select_dtypes("datetime"), "datetime64[s]")
            pyarrow.csv.write_csv(
                pa.Table.from_pandas(table.astype(times), preserve_index=False), directory / f"{name}.csv", options
            )
        else:
            table.to_parquet(directory / f"{name}.parquet", index=False)
    site = {"timezone": "UTC", "extract_end": "2025-06-30", "tables": {name: f"{name}.{suffix}" for name in tables}}
    edges = {"embedder": "temporal"}
    (directory / "site.yaml").write_text(json.dumps(site | {"edges": edges}))
