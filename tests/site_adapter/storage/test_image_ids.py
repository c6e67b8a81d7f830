"""An image node's id depends only on its image, and format 1's numbered ids are migrated."""

import pandas as pd
import polars as pl

from site_adapter.features.cohort.prediction_times import expand_per_image
from site_adapter.storage.migrations.workspaces import upgrade_image_ids
from site_adapter.storage.record import RECORDED_COLUMNS, DailyState, RunEntry, RunRecord
from site_adapter.storage.record_rows import NodeVersion, to_microseconds

NOW = pd.Timestamp("2031-03-01")
ON_TIME = {"a.dcm": 5, "b.dcm": 9, "c.dcm": 9}
WITH_LATE = {"late.dcm": 2} | ON_TIME


def build_nodes(hours_by_path):
    times = NOW + pd.to_timedelta(list(hours_by_path.values()), "h")
    images = pd.DataFrame({"stay": 0, "path": list(hours_by_path), "time": times, "available": times})
    stays = pl.DataFrame({"stay": [0], "stay_id": ["S"]})
    return expand_per_image(stays, pl.from_pandas(images).with_row_index("film")).to_pandas()


def test_late_arriving_image_changes_no_other_id():
    before, after = build_nodes(ON_TIME).node_id.tolist(), build_nodes(WITH_LATE).node_id.tolist()
    assert (after[1:], len(set(after))) == (before, 4)


def test_numbered_images_of_format_1_keep_their_risks_under_current_ids(tmp_path):
    old = build_nodes(ON_TIME).assign(node_id=["S/1", "S/2", "S/3"], outcome="y", risk=[0.1, 0.2, 0.3], run=1)
    versions = [
        NodeVersion(node.node_id, "S", "p", 0, to_microseconds(node.predicted_at), "{}", "{}", b"", b"")
        for node in old.itertuples()
    ]
    entry_fields = {"bundle_id": "", "mapping": "", "fit": "", "counts": {}, "new_nodes": 3, "previous": None}
    record = RunRecord.from_workspace(tmp_path)
    record.append_run(
        RunEntry(run=1, ran_at=NOW, as_of=NOW, daily=True, **entry_fields),
        old.reindex(columns=RECORDED_COLUMNS),
        DailyState(latest=NOW, due=NOW, marks_from=1, window_starts=[], image_embedder=None),
        versions,
        external_digest="of its file",
    )
    current = build_nodes(WITH_LATE)
    upgrade_image_ids(record, current)
    risks = record.get_scores(current.node_id.tolist()).set_index("node_id").risk
    assert current.node_id.map(risks).fillna(0).tolist() == [0, 0.1, 0.2, 0.3]
    assert {version.node_id for version, _ in record.get_nodes_between()} == set(current.node_id[1:])
