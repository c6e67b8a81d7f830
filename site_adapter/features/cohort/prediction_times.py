"""Expands stays into one row for each prediction, with the columns `node_id` and `predicted_at`.

A node id is derived from the node's stay and time, never from its rank, so rows that arrive later cannot change it.
"""

from datetime import datetime, timedelta
from hashlib import sha256

import polars as pl

from bundle.task import Schedule, Task
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.cutoff import Cutoff
from site_adapter.features.cohort.queries import (
    SUPERSEDED_AT,
    collect_query,
    is_true,
    join_by_patient,
    select_stay_periods,
)

_ID_SUFFIX_FORMAT = "/%Y%m%dT%H%M%SZ"
_PATH_DIGEST_LENGTH = 8


def expand_stays(
    stays: pl.DataFrame, extract: Extract, task: Task, images: pl.DataFrame | None, cutoff: Cutoff
) -> pl.DataFrame:
    """Return the predictions of each stay. A stay without any keeps one row."""
    anchor, offset = task.first_prediction_time
    if anchor == "each_image":
        assert images is not None, "task validation requires an image feature for `each_image`"
        return expand_per_image(stays, images)
    if anchor in task.events:
        events = stays.select("stay").join(
            _find_first_events(extract, anchor, cutoff), "stay", "left", maintain_order="left"
        )
        start = pl.lit(events["time"]) + offset
        known_at = pl.lit(events["available"])
    else:
        start = known_at = pl.col("discharged_at" if anchor == "discharge" else "admitted_at") + offset
    if task.schedule:
        return expand_schedule(stays, task.schedule, start, known_at, cutoff.due_until)
    return stays.with_columns(node_id="stay_id", predicted_at=pl.max_horizontal(start, known_at))


def _find_first_events(extract: Extract, name: str, cutoff: Cutoff) -> pl.DataFrame:
    """Return, for each stay, the `time` and `available` of the first event `name` that became available."""
    events = extract.events[f"events.{name}"]
    query = (
        join_by_patient(events, select_stay_periods(extract))
        .filter(pl.col("time") >= pl.col("admitted_at"))
        .remove(
            (pl.col("time") >= pl.coalesce("discharged_at", "superseded_at"))
            | (pl.col("row_stay") != pl.col("stay"))
            | (pl.col("available") > (cutoff.known_until or datetime.max))
        )
        .select("stay", "time", "available")
        .sort("available", "time", nulls_last=True)
        .unique("stay", keep="first")
    )
    return collect_query(query, len(events))


def expand_schedule(
    stays: pl.DataFrame, schedule: Schedule, start: pl.Expr, known_at: pl.Expr, due_until: datetime
) -> pl.DataFrame:
    """Return each stay's scheduled predictions from `known_at` on, up to the first that is not yet due."""
    interval = schedule.every // timedelta(microseconds=1)

    def count_steps_before(time: pl.Expr) -> pl.Expr:
        return -((start - time).dt.total_microseconds() // interval)

    first_step = count_steps_before(known_at).clip(lower_bound=0)
    stops = [count_steps_before(end) for end in (pl.col("discharged_at"), pl.col("died_at"), SUPERSEDED_AT)]
    stops.append((due_until - start).dt.total_microseconds() // interval + 2)
    step_count = pl.lit(schedule.count, pl.Int64)
    is_scheduled = pl.col("fault").is_null() & start.is_not_null() & ~is_true(first_step >= step_count)
    stop = pl.max_horizontal(pl.min_horizontal(*stops, step_count), first_step + 1)
    steps = pl.int_ranges(pl.when(is_scheduled).then(first_step), stop)
    predicted_at = pl.col("start") + pl.duration(microseconds=pl.col("step") * interval)
    query = (
        stays.lazy()
        .with_columns(start=start, step=steps)
        .explode("step")
        .with_columns(node_id="stay_id", predicted_at=predicted_at)
        .with_columns(pl.col("node_id") + pl.col("predicted_at").dt.strftime(_ID_SUFFIX_FORMAT).fill_null(""))
        .drop("start", "step")
    )
    return query.collect(engine="in-memory")


def expand_per_image(stays: pl.DataFrame, images: pl.DataFrame) -> pl.DataFrame:
    """Return a prediction for each image. Images that became available together are distinguished by their paths.

    >>> stays = pl.DataFrame({"stay": [0, 1], "stay_id": ["A", "B"]})
    >>> images = pl.DataFrame({"film": 0, "stay": 0, "path": "a.dcm", "available": datetime(2031, 3, 1, 12)})
    >>> expand_per_image(stays, images)["node_id"].to_list()
    ['A/20310301T120000Z', 'B']
    """
    suffix = pl.col("available").dt.strftime(_ID_SUFFIX_FORMAT)
    tied_path = pl.when(pl.len().over("stay", suffix) > 1).then("path")
    digest = tied_path.map_elements(lambda path: sha256(path.encode()).hexdigest()[:_PATH_DIGEST_LENGTH], pl.String)
    predictions = images.select(
        "stay", "film", predicted_at="available", suffix=pl.concat_str(suffix, digest, separator="-", ignore_nulls=True)
    )
    nodes = stays.join(predictions, "stay", "left", maintain_order="left_right")
    return nodes.with_columns(node_id=pl.col("stay_id") + pl.col("suffix").fill_null("")).drop("suffix")
