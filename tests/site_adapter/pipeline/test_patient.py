"""Tests that one patient's request is read with the same meaning as the site's extract. The data is synthetic."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bundle.task import load_task
from site_adapter.config.site import Source, load_site
from site_adapter.config.warehouse import Warehouse
from site_adapter.findings import FindingCollector
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.patient import adapt_finding_to_patient, prepare_patient
from site_adapter.pipeline.run import run_pipeline
from site_adapter.pipeline.standard_layout import StandardLayout

TASK = load_task(
    {
        "name": "test",
        "predict_at": "admission + 24h",
        "outcomes": {"y": {"kind": "column"}},
        "features": {"age": {"kind": "number"}},
    }
)
SCHEMA = SimpleNamespace(codes_from=timedelta(days=-365), features={})
BIRTH = {"born_at": "1961-12-30T00:00"}
STAY = {"stay_id": "S", "patient_id": "1", "admitted_at": "2031-03-01T08:10", "discharged_at": "2031-03-05T08:10"}
REQUESTS = {
    "dicts": {"stays": [STAY | BIRTH]},
    "DataFrame": {"stays": pd.DataFrame([STAY]).assign(born_at=pd.Timestamp(BIRTH["born_at"]))},
    "patients table": {"stays": [STAY], "patients": [{"patient_id": "1"} | BIRTH]},
}


def write_meds(directory):
    times = pd.to_datetime([BIRTH["born_at"], STAY["admitted_at"], STAY["discharged_at"]])
    codes = ["MEDS_BIRTH", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"]
    (directory / "data").mkdir(parents=True)
    events = pd.DataFrame({"subject_id": 1, "time": times, "code": codes, "numeric_value": np.nan})
    events.to_parquet(directory / "data" / "0.parquet", index=False)


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize(("births", "expected_age"), [("date", 69), ("year", 70)])
def test_births_setting_applies_to_a_request_as_to_the_extract(tmp_path, request_name, births, expected_age):
    write_meds(tmp_path / "meds")
    site = load_site({"timezone": "UTC", "source": {"format": "meds", "path": "meds", "births": births}})
    site = site.with_directory(tmp_path)
    dataset, report = run_pipeline(TASK, site, None, None, tmp_path, PipelineOptions())
    sources = StandardLayout(TASK, site, report.plan).build_sources(REQUESTS[request_name])
    served = prepare_patient(TASK, SCHEMA, sources, PipelineOptions(live_time=datetime(2031, 4, 1)))
    assert served.dataset.values.age.tolist() == dataset.values.age.tolist() == [expected_age]


@pytest.mark.parametrize(
    ("model", "applied_to_requests", "about_files_only"),
    [
        (
            Source,
            "available constants hierarchy ignore missing precision split",
            "columns database date_order day_origin decimal encoding file folder offset_unit row_count sheet sql "
            "timezone wide",
        ),
        (
            Warehouse,
            "available births precision",
            "admission codes columns database database_schema discharge format identifiers path stay_column visits",
        ),
    ],
)
def test_every_source_setting_is_classified_for_requests(model, applied_to_requests, about_files_only):
    """A request keeps all of `Site` except its sources, so a new setting of these must go into `StandardLayout`."""
    assert sorted(model.model_fields) == sorted([*applied_to_requests.split(), *about_files_only.split()])


def test_finding_for_a_request_keeps_its_problem_and_drops_the_site_yaml_hint():
    collector = FindingCollector()
    collector.add("error", "column-missing", "measurements", "No such column.", hint="List them under `wide:`.")
    finding = adapt_finding_to_patient(collector.findings[0])
    assert finding.message.startswith("measurements: No such column. Fix: ")
    assert "`wide:`" not in finding.message
