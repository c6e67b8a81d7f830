import shutil

import pytest

import site_adapter
from tests.hospitals import write_hospital
from tests.site_adapter.serving.harness import HOSPITAL


@pytest.fixture(scope="package")
def fitted(_initialised, tmp_path_factory):
    """Create a workspace with a fit and no run."""
    directory = shutil.copytree(_initialised, tmp_path_factory.mktemp("serving") / "site")
    write_hospital(HOSPITAL, directory, edges={"embedder": "static"})
    site_adapter.fit(directory, until="2023-01-20")
    return directory


@pytest.fixture
def site(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "site")
