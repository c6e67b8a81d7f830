"""Columns that arrive with a type, from Parquet or a DataFrame, mean what the same cells would as text."""

from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from site_adapter.pipeline.options import PipelineOptions
from site_adapter.sources import loading
from site_adapter.sources.cells import get_categories
from site_adapter.sources.relations import SourceError
from tests.hospitals import STAYS, CheckedExtract

TASK = {"features": {"x": {"kind": "last"}}}
LONG_ID = 2**60 + 1
TWO_STAYS = STAYS + f"1,1,2031-03-01 08:00,,70\n2,{LONG_ID},2031-03-02 08:00,,60\n"
LABS = "patient_id,name,value,time"


def check_parquet(directory, *files, task=TASK, **source):
    """Check Parquet files of one result each, in which the given columns replace the defaults."""
    defaults = {"patient_id": [1], "name": ["x"], "value": [1.5], "time": [datetime(2031, 3, 2, 9)]}
    for number, columns in enumerate(files):
        pq.write_table(pa.table(defaults | columns), directory / f"labs{number}.parquet")
    site = {"timezone": "America/New_York", "tables": {"measurements": {"file": "labs*.parquet"} | source}}
    return CheckedExtract(directory, task, site, stays=TWO_STAYS)


@pytest.mark.parametrize("short_id", [pa.array([1], pa.int32()), pa.array([Decimal(1)], pa.decimal32(5, 0))])
def test_long_ids_keep_their_digits_when_concatenated_with_a_narrower_type(tmp_path, short_id):
    checked = check_parquet(tmp_path, {"patient_id": short_id}, {"patient_id": [LONG_ID], "value": [2.5]})
    assert checked.get_values("x") == {"1": 1.5, "2": 2.5}


def test_zoned_midnight_stays_a_date_when_concatenated_with_naive_times(tmp_path):
    day_of_prediction = pd.Timestamp("2031-03-03", tz="America/New_York")
    checked = check_parquet(tmp_path, {"time": [day_of_prediction]}, {"patient_id": [LONG_ID]}, precision="day")
    assert checked.get_values("x") == {"1": None, "2": 1.5}


def test_duration_is_a_value_in_seconds(tmp_path):
    task = {"features": {"x": {"kind": "last", "unit": "min"}}}
    assert check_parquet(tmp_path, {"value": [timedelta(hours=1)]}, task=task).get_values("x")["1"] == 60


@pytest.mark.parametrize("cells", [[b"a\xffb", b"c"], [b"c", b"a\xffb"]])
def test_parquet_text_that_is_not_utf8_is_a_finding(tmp_path, cells):
    two_rows = {"patient_id": [1, 1], "name": ["x", "x"], "time": ["2031-03-02 09:00"] * 2}
    assert "file-unreadable" in check_parquet(tmp_path, two_rows | {"value": pa.array(cells).view(pa.string())}).errors


@pytest.mark.parametrize("max_group_rows", [0, 1_000])
def test_batches_of_a_long_row_group_share_one_set_of_categories(tmp_path, monkeypatch, max_group_rows):
    monkeypatch.setattr(loading, "_BATCH_ROWS", 10)
    monkeypatch.setattr(loading, "_MAX_DICTIONARY_GROUP_ROWS", max_group_rows)
    ids = [f"id{number}" for number in range(100)]
    pq.write_table(pa.table({"id": ids}), tmp_path / "ids.parquet")
    (column,) = loading.load_parquet(tmp_path / "ids.parquet").frame
    assert sorted(get_categories(column)) == sorted(ids)
    assert column.to_list() == ids


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.Categorical([1, "<5"]), ["1", "<5"]),
        (pd.Categorical(["01/03/2031"], ["01/03/2031", "03/25/2031"]), ["01/03/2031"]),
        (pd.period_range("2031-03-01", periods=1), ["2031-03-01"]),
        (pd.Series([np.datetime64("NaT", "s"), "pending"], dtype=object), ["pending"]),
    ],
)
def test_dataframe_column_has_only_the_categories_in_use(cells, expected):
    (column,) = loading.load_frame(pd.DataFrame({"cells": cells})).frame
    assert get_categories(column).to_list() == expected


def test_dataframe_with_invalid_text_is_rejected():
    with pytest.raises(SourceError):
        loading.load_frame(pd.DataFrame({"cells": ["\udc80"]}, dtype=object))


@pytest.mark.parametrize("later", ["2031-03-02T11:00:00Z", "2031-03-02T11:00+01:00", "2031-03-02T11:00"])
def test_unmapped_column_of_later_iso_times_is_an_error(tmp_path, later):
    labs = f"{LABS},filed\np,x,1,2031-03-02 09:00,{later}\np,x,2,2031-03-02 09:30,pending\n"
    assert CheckedExtract(tmp_path, TASK, measurements=labs).errors == {"result-time-unknown"}


def test_daily_run_reports_that_no_stay_has_a_patient(tmp_path):
    stays = STAYS + "1,,2031-03-01 08:00,,70\n"
    labs = f"{LABS}\np,x,1,2031-03-02 09:00\n"
    checked = CheckedExtract(
        tmp_path, TASK, request=PipelineOptions(live_time=datetime(2031, 3, 4)), stays=stays, measurements=labs
    )
    assert "id-missing" in checked.errors
