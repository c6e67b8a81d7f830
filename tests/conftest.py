import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bundle_builder
import site_adapter
from bundle_builder.demo.synthetic import simulate
from tests.hospitals import DEMO_TASK, write_hospital

# huggingface_hub reads this on import, and raises OverflowError while connecting if it is very large.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """A directory with home's run, keys and model.bundle, trained on a synthetic hospital."""
    directory = tmp_path_factory.mktemp("shipped")
    write_hospital(simulate(3_000, seed=11), directory / "home", edges={"embedder": "static"})
    bundle_builder.keygen(directory / "home", None)
    bundle_builder.train(DEMO_TASK, directory / "home" / "site.yaml", directory / "run")
    bundle_builder.export(directory / "run", directory / "home.key", directory / "model.bundle", model_version=5)
    return directory


@pytest.fixture(scope="session")
def hospital():
    return simulate(900, seed=12, mean_age=68, severity_shift=0.3, days=240)


@pytest.fixture(scope="session")
def _initialised(shipped, hospital, tmp_path_factory):
    directory = tmp_path_factory.mktemp("initialised")
    write_hospital(hospital, directory)
    site_adapter.init(directory, shipped / "model.bundle", shipped / "home.pub")
    return directory


@pytest.fixture
def workspace(_initialised, tmp_path):
    """A workspace with `hospital` as CSV files in the standard layout, and no fit."""
    return shutil.copytree(_initialised, tmp_path / "site")
