import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
import pytest
from pydantic import Field
from scipy.sparse import csr_array

from bundle.arrays import Sparse
from bundle.code_group import CodeGroup
from bundle.errors import UsageError
from site_adapter.features.vocabulary import Vocabulary
from site_adapter.scoring.fit import Fit
from site_adapter.storage.archive import load_archive, load_cache, save_archive

FORMAT_2_FIT = Path(__file__).parents[2] / "stored" / "format-2" / "site" / "fit-5ba0a017b1e2.npz"


@dataclass(frozen=True)
class SampleRecord:
    record_type: ClassVar[str] = "sample"

    row_count: Annotated[int, Field(alias="rows")]
    groups: Vocabulary
    content: bytes
    times: tuple[datetime, timedelta]
    matrix: Sparse
    frames: list[pd.DataFrame]


RECORD = SampleRecord(
    row_count=np.int64(2),
    groups=[CodeGroup("icd10", "I50").earlier, CodeGroup("sex", "male", "column")],
    content=b"\xff\0",
    times=(datetime(2031, 3, 1, 8, 0, 0, 1), timedelta(hours=-36)),
    matrix=csr_array(np.eye(2, dtype=np.float32)),
    frames=[pd.DataFrame({"name": ["a", None], "value": [0.5, np.nan]}), pd.DataFrame(index=range(2))],
)


def read_tree(path):
    """Return the JSON tree of an archive, with each array as a list."""
    with np.load(path) as arrays:
        return json.loads(
            arrays["tree"].tobytes(),
            object_hook=lambda item: arrays[item["\0array"]].tolist() if "\0array" in item else item,
        )


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (save_archive, lambda *arguments: load_archive(*arguments, "")),
        (partial(save_archive, is_cache=True), load_cache),
    ],
)
def test_values_survive_a_round_trip(tmp_path, save, load):
    save(tmp_path / "record.npz", RECORD)
    loaded = load(tmp_path / "record.npz", SampleRecord)
    for name in ("row_count", "groups", "content", "times"):
        assert getattr(loaded, name) == getattr(RECORD, name)
    np.testing.assert_array_equal(loaded.matrix.toarray(), np.eye(2))
    pd.testing.assert_frame_equal(loaded.frames[0], RECORD.frames[0])
    assert loaded.frames[1].shape == (2, 0)
    assert read_tree(tmp_path / "record.npz")["rows"] == 2


def test_a_rewritten_fit_keeps_every_stored_key_and_value(tmp_path):
    save_archive(tmp_path / "fit.npz", load_archive(FORMAT_2_FIT, Fit, ""))
    actual, expected = read_tree(tmp_path / "fit.npz"), read_tree(FORMAT_2_FIT)
    assert actual.keys() >= expected.keys()
    # These models gain keys that have defaults, and are tested with their packages.
    for key in expected.keys() - {"plan", "usual"}:
        assert actual[key] == expected[key], key


def test_a_damaged_record_raises_and_a_damaged_cache_is_ignored(tmp_path):
    path = tmp_path / "record.npz"
    save_archive(path, RECORD)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match=r"record\.npz is damaged\. Restore it\."):
        load_archive(path, SampleRecord, "Restore it.")
    assert load_cache(path, SampleRecord) is None
