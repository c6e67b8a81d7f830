"""The fields of `Fit` are a stored format, so renaming one must not change its stored key."""

import io
import json

import numpy as np
import pytest

from site_adapter.scoring.fit import Fit
from site_adapter.storage.archive import load_archive, write_archive


def read_keys(file):
    with np.load(file) as arrays:
        return set(json.loads(arrays["tree"].tobytes()))


@pytest.mark.parametrize("file_format", [2, 3])
def test_stored_fit_opens_and_keeps_its_keys(pytestconfig, file_format):
    (path,) = (pytestconfig.rootpath / f"tests/stored/format-{file_format}/site").glob("fit-*.npz")
    buffer = io.BytesIO()
    write_archive(buffer, load_archive(path, Fit, ""))
    buffer.seek(0)
    assert read_keys(buffer) >= read_keys(path)
