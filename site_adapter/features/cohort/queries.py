"""Polars expressions and joins that relate stays and nodes to the rows of their patients."""

from datetime import datetime
from typing import cast

import pandas as pd
import polars as pl

from site_adapter.extract.schema import INDEX
from site_adapter.extract.tables import Extract

_MIN_STREAMING_ROWS = 100_000  # the streaming engine bounds a join's memory, but takes about 1 ms to start

ROW_INDEX = pl.int_range(pl.len(), dtype=INDEX)
SUPERSEDED_AT = pl.when("never_closed").then("next_admitted_at")
"""A stay that was never closed has ended by its patient's next admission."""


def collect_query(query: pl.LazyFrame, row_count: int) -> pl.DataFrame:
    """Run `query` on the engine that suits an input of `row_count` rows."""
    return query.collect(engine="streaming" if row_count >= _MIN_STREAMING_ROWS else "in-memory")


def is_true(condition: pl.Expr) -> pl.Expr:
    """Treat a comparison with a missing value as false."""
    return condition.fill_null(False)


def is_valid_at(time: pl.Expr) -> pl.Expr:
    """Match the results or events that were available at `time`, and not yet withdrawn."""
    return (pl.col("available") <= time) & ~is_true(pl.col("withdrawn") <= time)


def get_earliest(times: pl.Series) -> datetime | None:
    return cast("datetime | None", times.min())


def select_stay_periods(extract: Extract) -> pl.LazyFrame:
    """Select the times of each stay that has a patient. The discharge of an excluded stay is unreliable, so null."""
    periods = extract.stays.core.lazy().select(
        "patient",
        "admitted_at",
        stay=ROW_INDEX,
        discharged_at=pl.when(pl.col("fault").is_null()).then("discharged_at"),
        superseded_at=SUPERSEDED_AT,
    )
    return periods.drop_nulls("patient")


def join_by_patient(rows: pl.DataFrame | pl.LazyFrame, periods: pl.LazyFrame) -> pl.LazyFrame:
    """Pair each row with each of its patient's stays or nodes, in no order. A row's `stay` becomes `row_stay`.

    >>> rows = pl.DataFrame({"patient": [7, 3], "stay": [None, 1]})
    >>> join_by_patient(rows, pl.LazyFrame({"patient": [3, 3], "stay": [0, 1]})).sort("stay").collect().rows()
    [(3, 1, 0), (3, 1, 1)]
    """
    # The rows are the long side, and must stream through the join instead of being held in its hash table.
    return rows.lazy().rename({"stay": "row_stay"}, strict=False).join(periods, "patient", build_side="force_right")


def to_node_frame(nodes: pd.DataFrame) -> pl.DataFrame:
    """Return the indices, times and flags of a `NodeDataset`'s nodes, which share the memory of its time columns."""
    return pl.from_pandas(nodes.select_dtypes(exclude="str")).cast({"patient": INDEX, "stay": INDEX})
