"""Aggregates the results in each node's time window, as they were known at its prediction time.

A measurement's results are sorted by patient and time, so a window is a range of rows, found by binary search. The
ranges are expanded and aggregated in blocks, so memory does not grow with the number of results in a window. For few
nodes, all windows share each query, since the cost is then per query and not per row.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, pairwise
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from bundle.arrays import Floats, Integers
from bundle.features import FlagFeature, MeasuredFeature, parse_relative_time
from site_adapter.clinical.measurements import is_outside, is_range_undetermined
from site_adapter.features.cohort.queries import ROW_INDEX, is_valid_at

_BLOCK_ROWS = 250_000  # pairs of a node and a result that are held at once
_BATCH_ROWS = 20_000  # nodes and results, over all the windows that share a query
_DECIMALS = 9  # so that a sum which equals a score's limit in decimal arithmetic does so here

_VALUE = pl.col("value")
_HOURS = (pl.col("time") - pl.col("time").first()).dt.total_microseconds() / 3.6e9
_CENTRED_HOURS = _HOURS - _HOURS.mean()
_AGGREGATIONS = {
    "last": _VALUE.last(),
    "first": _VALUE.first(),
    "count": pl.len(),
    # The least-squares slope. With a single time it is 0 / 0, and so missing.
    "trend": ((_CENTRED_HOURS * (_VALUE - _VALUE.first())).sum() / (_CENTRED_HOURS**2).sum()).round(_DECIMALS),
    "flag": pl.col("row").last(),  # `_classify_results` reads this row
}
# On many small groups, these are twice as fast over lists of values as inside `group_by`.
_LIST_AGGREGATIONS = {
    "min": _VALUE.list.min(),
    "max": _VALUE.list.max(),
    "mean": _VALUE.list.mean().round(_DECIMALS),
    "sum": _VALUE.list.sum().round(_DECIMALS),
}


class _Window(NamedTuple):
    measurement: str
    start: str
    end: str


class ResultSummaries(NamedTuple):
    """The measured features of each node."""

    values: dict[str, Floats | pl.Series]
    result_counts: Integers
    """The number of results that each node could read: the sum, over measurements, of the fullest window's count."""


def summarize_results(
    results: Mapping[str, pl.DataFrame], nodes: pl.DataFrame, features: Mapping[str, MeasuredFeature]
) -> ResultSummaries:
    """Return each feature's value for each node. For an empty window, a count is 0 and any other value is missing.

    >>> from datetime import datetime
    >>> from bundle.features import LevelFeature
    >>> times = [datetime(2031, 3, day) for day in (1, 2, 3)]
    >>> lactate = pl.DataFrame({"patient": 0, "value": [1.0, 4.0, 9.0], "time": times, "available": times})
    >>> lactate = lactate.with_columns(withdrawn=pl.lit(None, pl.Datetime))
    >>> nodes = pl.DataFrame({"patient": [0, 1], "admitted_at": times[0], "predicted_at": times[1]})
    >>> summarize_results({"lactate": lactate}, nodes, {"lactate": LevelFeature(kind="max")}).values
    {'lactate': array([ 4., nan])}
    """
    window_features: dict[_Window, dict[str, MeasuredFeature]] = {}
    for name, feature in features.items():
        window = _Window(feature.measurement or name, feature.window, feature.until)
        window_features.setdefault(window, {})[name] = feature
    # In the results' own order, the nodes read memory sequentially.
    nodes = nodes.select("patient", "admitted_at", "predicted_at", node=ROW_INDEX).sort("patient", maintain_order=True)
    limits = {limit for window in window_features for limit in (window.start, window.end)}
    keys = nodes.select(_to_sort_key(to_time_expression(limit)).alias(limit) for limit in limits)
    max_rows = len(nodes) + max(len(results[window.measurement]) for window in window_features)
    values: dict[str, Floats | pl.Series] = {}
    counts = {window.measurement: np.zeros(len(nodes), np.int32) for window in window_features}
    for windows in batched(window_features, 1 + _BATCH_ROWS // (1 + max_rows), strict=False):
        kinds = sorted({"count", *(feature.kind for window in windows for feature in window_features[window].values())})
        window_results = [results[window.measurement] for window in windows]
        rows = pl.concat(window_results, rechunk=len(windows) > 1)
        summaries = {kind: np.full((len(windows), len(nodes)), 0.0 if kind == "count" else np.nan) for kind in kinds}
        for block in _aggregate_ranges(rows, _find_ranges(window_results, nodes, keys, windows), kinds):
            for kind in kinds:
                summaries[kind].ravel()[block["cell"].to_numpy()] = block[kind].to_numpy()
        for index, window in enumerate(windows):
            counts[window.measurement] = np.maximum(
                counts[window.measurement], summaries["count"][index].astype(np.int32)
            )
            for name, feature in window_features[window].items():
                summary = summaries[feature.kind][index]
                values[name] = (
                    _classify_results(rows, summary, feature) if isinstance(feature, FlagFeature) else summary
                )
    return ResultSummaries(values, np.sum(list(counts.values()), axis=0, dtype=np.int32))


def to_time_expression(relative_time: str) -> pl.Expr:
    """Return the expression, over nodes, for a time like `admission - 24h`."""
    anchor, offset = parse_relative_time(relative_time)
    return pl.col("predicted_at" if anchor == "prediction" else "admitted_at") + offset


def _to_sort_key(time: pl.Expr) -> pl.Expr:
    """Combine `patient` and `time` in one integer, which Polars searches three times faster than a struct."""
    return pl.col("patient").cast(pl.Int128) * (1 << 64) + time.to_physical()


def _prefix_with_window(keys: pl.Expr, key_counts: Sequence[int]) -> pl.Expr:
    """Keep the concatenated `keys` of several windows sorted, by adding each window's index as their top bits."""
    if len(key_counts) == 1:
        return keys
    return keys + pl.lit(np.repeat(np.arange(len(key_counts)), key_counts)).cast(pl.Int128) * (1 << 96)


def _find_ranges(
    results: Sequence[pl.DataFrame], nodes: pl.DataFrame, node_keys: pl.DataFrame, windows: Sequence[_Window]
) -> pl.DataFrame:
    """Return, for each window and node, the range from `start` to `stop` in the windows' concatenated `results`.

    `cell` is the flat index into a matrix of windows by nodes.
    """
    row_keys = _prefix_with_window(_to_sort_key(pl.col("time")), list(map(len, results)))
    sorted_keys = pl.lit(pl.concat(results).select(row_keys).to_series())

    def search_limits(limits: list[str], side: Literal["left", "right"]) -> pl.Expr:
        keys = pl.lit(pl.concat([node_keys[limit] for limit in limits]))
        return sorted_keys.search_sorted(_prefix_with_window(keys, [len(nodes)] * len(windows)), side)

    ranges = pl.select(
        cell=np.add.outer(np.arange(len(windows)) * len(nodes), nodes["node"].to_numpy()).ravel(),
        predicted_at=np.tile(nodes["predicted_at"].to_numpy(), len(windows)),
        start=search_limits([window.start for window in windows], "left"),
        stop=search_limits([window.end for window in windows], "right"),
    )
    return ranges.filter(pl.col("start") < pl.col("stop"))


def _aggregate_ranges(results: pl.DataFrame, ranges: pl.DataFrame, kinds: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield blocks with the `cell` of each range that has a valid result, and a column for each of `kinds`."""
    results = results.select("value", "available", "withdrawn", *(["time"] if "trend" in kinds else []))
    block_indices = np.cumsum(ranges["stop"].to_numpy() - ranges["start"].to_numpy()) // _BLOCK_ROWS
    rows = pl.int_ranges("start", "stop", dtype=pl.UInt32)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist(), len(ranges)]):
        block = ranges.slice(start, stop - start)
        pairs = block.select("predicted_at", range=ROW_INDEX, row=rows).explode("row")
        query = (
            pairs.hstack(results[pairs["row"]])
            .lazy()
            .filter(is_valid_at(pl.col("predicted_at")))
            .set_sorted("range")
            .group_by("range")
            .agg(_VALUE, **{kind: _AGGREGATIONS[kind] for kind in kinds if kind in _AGGREGATIONS})
            .select(
                *(_LIST_AGGREGATIONS.get(kind, pl.col(kind)).alias(kind) for kind in kinds),
                cell=pl.lit(block["cell"]).gather(pl.col("range")),
            )
        )
        yield query.collect(engine="in-memory")


def _classify_results(results: pl.DataFrame, row_indices: Floats, feature: FlagFeature) -> pl.Series:
    """Flag results as normal or abnormal. A result's own range comes first: it is that laboratory's and patient's."""
    latest = results[pl.Series(row_indices, nan_to_null=True).cast(pl.UInt32)]
    value, side, low, high = (latest[name].to_numpy() for name in ("value", "side", "normal_low", "normal_high"))
    if feature.normal:
        low = np.where(np.isnan(low), feature.normal[0], low)
        high = np.where(np.isnan(high), feature.normal[1], high)
    is_undecided = np.isnan(value) | (np.isnan(low) & np.isnan(high)) | is_range_undetermined(value, side, low, high)
    return pl.Series(["normal", "abnormal", None]).gather(np.where(is_undecided, 2, is_outside(value, side, low, high)))
