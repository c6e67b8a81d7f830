import json
import os
import shutil
from importlib import import_module

import pytest
from threadpoolctl import threadpool_limits

import bundle_builder
import site_adapter
from bundle.task import Task
from site_adapter.config.site import load_site
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import PipelineRun, open_pipeline
from tests.site_adapter.sources import warehouses
from tests.site_adapter.sources.extract_rows import collect_codes, list_results
from tests.site_adapter.sources.postgres import BINARY_DIRECTORY, run_server


@pytest.fixture(scope="session")
def server():
    if BINARY_DIRECTORY is None and os.environ.get("CI") != "true":
        pytest.skip("PostgreSQL is not installed: apt-get install postgresql")
    assert BINARY_DIRECTORY, "CI must install PostgreSQL."
    with run_server() as server:
        yield server


@pytest.fixture(scope="session")
def standard_directory(tmp_path_factory):
    """A synthetic hospital in the standard layout."""
    directory = tmp_path_factory.mktemp("standard")
    warehouses.write_standard(directory, 200, seed=2)
    return directory


@pytest.fixture(scope="session")
def build_bundle(tmp_path_factory):
    """Train a task on a synthetic home, and return the paths of the bundle and its public key."""

    import_module("bundle_builder.training.steps")  # thread pools can be limited only once they are loaded

    def build_bundle(task):
        home = tmp_path_factory.mktemp("home")
        warehouses.write_standard(home, 700, seed=1)
        site = {"timezone": warehouses.ZONE, "extract_end": "2025-06-30", "tables": warehouses.STANDARD_TABLES}
        (home / "site.yaml").write_text(json.dumps(site))
        with threadpool_limits(1):  # on so few rows, threads only add overhead
            bundle_builder.train(Task.model_validate(task), home / "site.yaml", home / "run")
        bundle_builder.keygen(home / "home", None)
        bundle_builder.export(home / "run", home / "home.key", home / "model.bundle")
        return home / "model.bundle", home / "home.pub"

    return build_bundle


@pytest.fixture(scope="session")
def bundle_paths(build_bundle):
    return build_bundle(warehouses.TASK)


@pytest.fixture(scope="session")
def create_workspace(tmp_path_factory):
    """Create a workspace from a signed bundle and the keys of site.yaml."""

    def create_workspace(bundle_paths, **site):
        directory = tmp_path_factory.mktemp("workspace")
        (directory / "site.yaml").write_text(json.dumps({"timezone": warehouses.ZONE} | site, default=str))
        site_adapter.init(directory, *bundle_paths)
        return directory

    return create_workspace


@pytest.fixture(scope="session")
def standard_scores(standard_directory, bundle_paths, create_workspace):
    directory = create_workspace(bundle_paths, tables=warehouses.STANDARD_TABLES)
    shutil.copytree(standard_directory, directory, dirs_exist_ok=True)
    site_adapter.fit(directory)
    return site_adapter.score(directory)


class PipelineResult:
    """The outputs of a pipeline run, before the checks of the nodes. Times are in UTC."""

    def __init__(self, run: PipelineRun) -> None:
        self.findings = list(run.collector.findings)
        self.row_counts = run.collector.row_counts
        if run.extract is None:
            return
        dataset = run.add_labels()
        stays = dataset.candidates.set_index("stay_id")[["patient_id", "admitted_at", "discharged_at", "died_at"]]
        values = dataset.values.join(dataset.subgroups).set_axis(dataset.nodes.stay_id)
        self.stays = stays.join(values).sort_index()
        self.descriptions = dataset.descriptions
        self.has_deaths = dataset.labels["death"].unknown_reason is None if "death" in dataset.labels else None
        self.codes = collect_codes(run.extract)
        self.results = list_results(run.extract)
        self.measurements = [(row.name, row.value, str(row.time), str(row.available)) for row in self.results]
        self.ranges = [(row.normal_low, row.normal_high) for row in self.results]

    def get_locations(self, code: str) -> list[tuple[str, str | None, tuple[int, ...]]]:
        return [(finding.severity, finding.file, finding.rows) for finding in self.findings if finding.code == code]

    def get_set_aside(self, table: str) -> dict[str, int]:
        tables = [counts.set_aside for counts in self.row_counts if counts.table == table]
        return {reason: count for set_aside in tables for reason, count in set_aside.items()}


@pytest.fixture
def read_site(tmp_path):
    """Run the pipeline on a site.yaml in `tmp_path`, for a task on age, sex, creatinine and systolic pressure."""
    features = {name: warehouses.TASK["features"][name] for name in ("age", "sex", "creatinine")}
    features["sbp"] = {"kind": "last", "unit": "mmHg", "loinc": ["8480-6"], "required": False}

    def read_site(extra_features=None, *, outcome="readmission", subgroups=(), **site):
        task = Task.model_validate(
            {
                "name": "t",
                "predict_at": "admission",
                "outcomes": {outcome: {"kind": outcome}},
                "features": features | (extra_features or {}),
                "subgroups": list(subgroups),
            }
        )
        path = tmp_path / "site.yaml"
        path.write_text(json.dumps({"timezone": "UTC"} | site, default=str))
        with open_pipeline(task, load_site(path), None, None, None, PipelineOptions("optional")) as run:
            return PipelineResult(run)

    return read_site
