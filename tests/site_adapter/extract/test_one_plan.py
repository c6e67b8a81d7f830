"""Under one plan, a node's features depend on its own patient's earlier rows and on nothing else.

Each seed makes an extract with a format of its own: separator, decimal mark, date order, midnights, and billing codes
that are backdated. The rows that are then added have another format, which would change a new proposal.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from bundle import load_task
from site_adapter import load_site
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline

TASK = load_task(
    {
        "name": "t",
        "predict_at": "admission + 36h",
        "outcomes": {"y": {"kind": "discharge", "after": "2d"}},
        "features": {
            "age": {"kind": "number"},
            "density": {"kind": "last"},
            "count": {"kind": "last"},
            "slope": {"kind": "trend", "measurement": "count"},
            "level": {"kind": "flag", "normal": [2, 5]},
            "comorbidity": {"kind": "charlson"},
        },
    }
)
SITE = {
    "timezone": "Europe/Berlin",
    "extract_end": "2040-01-01",
    "tables": {
        "stays": "stays*.csv",
        "measurements": "labs*.csv",
        "codes": ["billed*.csv", {"sql": "select patient_id, system, code, time from 'drugs*.csv' where code <> 'x'"}],
    },
}
HOUR = pd.Timedelta(hours=1)


@dataclass
class ExportFormat:
    separator: str
    decimal: str
    date_format: str
    midnight_subjects: list[str]
    """Names and systems whose times are saved as midnight."""
    is_backdated: bool
    drugs: list[str]

    @classmethod
    def sample(cls, rng):
        return cls(
            rng.choice(list(",;\t")),
            rng.choice(list(".,")),
            rng.choice(["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%Y%m%d%H%M"]),
            [name for name in ("density", "count", "level", "drug") if rng.random() < 0.3],
            rng.random() < 0.4,
            [["1.50", "2.10", "7"], ["042", "7", "heparin"]][rng.integers(2)],
        )


def generate_files(rng, export_format, patients, start="2031-01-01"):
    """Return each file's rows as text."""
    patient_ids = rng.choice(patients, int(1.5 * len(patients)))
    admitted = pd.Timestamp(start) + pd.to_timedelta(rng.choice(90 * 24, len(patient_ids), replace=False), "h")
    stays = pd.DataFrame({"patient_id": patient_ids, "admitted_at": admitted, "discharged_at": admitted + 70 * HOUR})
    stays["stay_id"] = stays.patient_id + stays.admitted_at.dt.strftime("-%j%H%y")
    stays["age"] = rng.integers(20, 90, len(stays))

    def generate_events(column, choices, rows_per_stay):
        rows = stays.sample(rows_per_stay * len(stays), replace=True, random_state=rng)
        time = rows.admitted_at + pd.to_timedelta(4 * rng.integers(0, 12, len(rows)), "h")
        rows = rows.assign(**{column: rng.choice(choices, len(rows))}, time=time.dt.round("4h"))
        return rows.assign(
            time=rows.time.mask(rows[column].isin(export_format.midnight_subjects), rows.time.dt.floor("D"))
        )

    labs = generate_events("name", ["density", "count", "level"], 8)
    values = {"density": "1.0{:02}", "count": "{}00", "level": "{:.1f}"}
    sizes = rng.integers(1, 40, len(labs))
    labs["value"] = [
        values[name].format(size / 5 if name == "level" else size).replace(".", export_format.decimal)
        for name, size in zip(labs.name, sizes, strict=True)
    ]
    billed = generate_events("system", ["icd10cm", "icd10cm", "snomed"], 1)
    billed["code"] = np.where(billed.system == "snomed", "84114007", rng.choice(["I50.9", "C78.7", "R05"], len(billed)))
    if export_format.is_backdated:
        billed["time"] = billed.admitted_at.dt.floor("D")
    drugs = generate_events("system", ["drug"], 3)
    drugs["code"] = rng.choice([*export_format.drugs, "x"], len(drugs))
    code_columns = ["patient_id", "system", "code", "time"]
    files = {"stays": stays, "labs": labs[["patient_id", "name", "value", "time"]], "billed": billed[code_columns]}
    return {
        name: rows.assign(
            **{
                column: rows[column].dt.strftime(str(export_format.date_format))
                for column in rows.select_dtypes("datetime")
            }
        )
        for name, rows in (files | {"drugs": drugs[code_columns]}).items()
    }


def read_features(directory, parts, separator, plan=None):
    """Write each of `parts` as separate files. Return the plan, and each node's features and code groups."""
    directory.mkdir()
    for number, files in enumerate(parts):
        for name, rows in files.items():
            rows.to_csv(directory / f"{name}{number}.csv", sep=str(separator), index=False)
    with open_pipeline(
        TASK, load_site(SITE).with_directory(directory), None, None, directory, PipelineOptions(plan=plan)
    ) as run:
        nodes = run.unlabelled_dataset
    groups = [
        [sorted(str(matrix.names[index]) for index in row) for row in matrix.indicator_matrix.tolil().rows]
        for matrix in (nodes.history, *nodes.windows)
    ]
    features = nodes.values.assign(at=nodes.nodes.predicted_at, groups=list(map(str, zip(*groups, strict=True))))
    return run.plan, features.set_axis(nodes.nodes.node_id)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.simulation) for seed in range(8, 48))]
)
def test_other_rows_change_no_feature(tmp_path, seed):
    rng = np.random.default_rng(seed)
    export_format, other_format = ExportFormat.sample(rng), ExportFormat.sample(rng)
    patients = [f"p{number}" for number in range(rng.integers(8, 40))]
    original = generate_files(rng, export_format, patients)
    plan, expected = read_features(tmp_path / "whole", [original], export_format.separator)
    assert len(expected) >= 12 and expected.density.between(1, 1.04).any()

    def select_patients(patient_ids):
        return {name: rows[rows.patient_id.isin(patient_ids)] for name, rows in original.items()}

    other_patients = generate_files(rng, other_format, [f"q{number}" for number in range(120)])
    later_stays = generate_files(rng, other_format, patients, start="2032-01-01")
    half = patients[::2]
    variants = {
        "more": [original, other_patients, later_stays],
        "split": [select_patients(half), select_patients(set(patients) - set(half))],
        "fewer": [select_patients(half)],
        "alone": [select_patients([rng.choice(original["stays"].patient_id)])],
    }
    for name, parts in variants.items():
        frozen, features = read_features(tmp_path / name, parts, export_format.separator, plan)
        expected_subset = expected[expected.index.isin(pd.concat(files["stays"].stay_id for files in parts))]
        pd.testing.assert_frame_equal(features.loc[expected_subset.index], expected_subset, obj=name)
        assert frozen == plan
