"""Cached nodes can be labelled again, at another cutoff."""

from dataclasses import replace
from datetime import datetime

from bundle.task import load_task
from site_adapter.config.site import load_site
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import attach_cached_nodes, open_pipeline

TASK = {
    "name": "test",
    "predict_at": {"every": "4h", "from": "admission + 4h", "until": "admission + 12h"},
    "outcomes": {"y": {"kind": "event", "within": "2d"}},
    "features": {"age": {"kind": "number"}},
}
STAY = {"stay_id": "1", "patient_id": "p", "admitted_at": "2031-03-01 08:00", "discharged_at": "2031-03-09", "age": 70}
TABLES = {"stays": [STAY], "outcomes.y": [{"patient_id": "p", "time": "2031-03-02 09:00"}]}


def test_labelled_nodes_keep_no_event_time_from_a_later_cutoff(tmp_path):
    site = load_site({"timezone": "UTC", "extract_end": "2040-01-01"})
    with open_pipeline(load_task(TASK), site, None, TABLES, tmp_path, PipelineOptions("optional")) as run:
        labelled = run.add_labels()
        restored = attach_cached_nodes(run, replace(run.build_result, dataset=labelled), [])
        relabelled = restored.add_labels(datetime(2031, 3, 2))
    assert labelled.candidates["event_at.y"].count() == 3
    assert relabelled.candidates["event_at.y"].count() == 0
