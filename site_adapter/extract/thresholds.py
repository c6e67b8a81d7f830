"""Finds the events of a threshold outcome: the results that reach a level, or rise from an earlier result."""

import operator
from collections.abc import Iterator
from datetime import timedelta
from itertools import count

import polars as pl

from bundle.outcomes import ThresholdCondition, ThresholdOutcome
from site_adapter.extract.schema import EVENTS_SCHEMA, concat_rows

_DECIMALS = 9  # rounding makes 1.4 - 1.1 a rise of 0.3, as it is on paper
_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_COLUMNS = ["patient", "time", "available", "withdrawn", "value"]


def find_threshold_events(outcome: ThresholdOutcome, results: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct events, sorted. `results` must be sorted by patient and time."""
    parts = [events for condition in outcome.when for events in _find_crossings(results[_COLUMNS], condition)]
    return concat_rows(parts, EVENTS_SCHEMA).unique().sort(pl.all(), nulls_last=True)


def _find_crossings(results: pl.DataFrame, condition: ThresholdCondition) -> Iterator[pl.DataFrame]:
    ((kind, limit),) = condition.limits.items()
    value, baseline = pl.col("value"), pl.col("earlier_value")
    if not condition.over:
        yield results.filter(_COMPARISONS[kind](value, limit))
    elif kind == "rise":
        yield from _find_rises(results, condition.over, (value - baseline - limit).round(_DECIMALS) >= 0)
    else:
        is_multiple = (baseline > 0) & ((value - baseline * limit).round(_DECIMALS) >= 0)
        yield from _find_rises(results, condition.over, is_multiple)


def _find_rises(results: pl.DataFrame, window: timedelta, is_rise: pl.Expr) -> Iterator[pl.DataFrame]:
    """Pair each result with each earlier one in `window`. A pair is an event for as long as both results are valid.

    It takes one lag at a time, since a self-join would need memory for every pair at once.
    """
    earlier_results = results.rename(lambda name: f"earlier_{name}")
    time, earlier_time = pl.col("time"), pl.col("earlier_time")
    is_in_window = (pl.col("earlier_patient") == pl.col("patient")) & (earlier_time >= time - window)
    is_event = is_rise & (earlier_time < time)
    # Most earlier results are valid for longer than the later one. Such pairs are all one event, which is yielded once.
    is_redundant = (pl.col("earlier_available") <= pl.col("available")) & pl.col("earlier_withdrawn").is_null()
    later = results.with_row_index().with_columns(is_yielded=False)
    for lag in count(1):
        later = later.filter(pl.col("index") >= lag)
        pairs = later.hstack(earlier_results[later["index"] - lag]).filter(is_in_window)
        if pairs.is_empty():
            return
        yield pairs.filter(is_event & ~(is_redundant & pl.col("is_yielded"))).select(
            "patient",
            "time",
            pl.max_horizontal("available", "earlier_available"),
            pl.min_horizontal("withdrawn", "earlier_withdrawn"),
        )
        later = pairs.select("index", *_COLUMNS, pl.col("is_yielded") | (is_event & is_redundant))
