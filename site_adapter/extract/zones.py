"""Converts between UTC and a site's wall-clock times, by `zoneinfo`.

Polars is not used for this: it gives null for a skipped local time, and ignores daylight saving in the far future,
where date-shifted data lies. Here a time that occurs twice is the later one, and a skipped one is moved forward.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray

MICROSECONDS_PER_DAY = 86_400_000_000
MICROSECONDS_PER_MINUTE = 60_000_000
_FIRST_DAY, _LAST_DAY = -100_000, 160_000  # the years 1696 and 2408; beyond them, the offset is taken as constant


def to_utc(clocks: pl.Series, zone: str) -> tuple[pl.Series, pl.Series]:
    """Return the naive UTC instants of wall-clock times, and whether each time occurred twice.

    >>> instants, is_repeated = to_utc(pl.Series([datetime(2024, 11, 3, 1, 30)]), "America/New_York")
    >>> print(instants[0], is_repeated[0])
    2024-11-03 06:30:00 True
    """
    if zone == "UTC":
        return clocks, pl.Series(np.zeros(len(clocks), bool))
    rules = ZoneInfo(zone)
    values = clocks.to_numpy()
    # The two folds differ only at a time that a transition repeats or skips.
    before = _compute_offsets(values, rules.utcoffset)
    after = _compute_offsets(values, lambda clock: rules.utcoffset(clock.replace(fold=1)))
    return pl.Series(clocks.name, values - np.minimum(before, after)), pl.Series(before > after)


def to_local(times: pl.Series, zone: str) -> pl.Series:
    """Return the wall-clock times of naive UTC `times`."""
    return times if zone == "UTC" else pl.Series(times.name, _to_local_array(times.to_numpy(), zone))


def to_local_series(times: pd.Series, zone: str) -> pd.Series:
    """Apply `to_local` to a pandas Series."""
    return pd.Series(_to_local_array(times.to_numpy("datetime64[us]"), zone), times.index, name=times.name)


def _to_local_array(times: NDArray[np.datetime64], zone: str) -> NDArray[np.datetime64]:
    if zone == "UTC":
        return times
    rules = ZoneInfo(zone)
    offsets = _compute_offsets(times, lambda time: time.replace(tzinfo=UTC).astimezone(rules).utcoffset())
    return np.asarray(times + offsets)


def _compute_offsets(
    times: NDArray[np.datetime64], get_offset: Callable[[datetime], timedelta | None]
) -> NDArray[np.timedelta64]:
    """Call `get_offset` for each distinct day, and for each distinct minute only on a day with a transition."""

    def look_up_offsets(microseconds: NDArray[np.int64]) -> NDArray[np.timedelta64]:
        offsets = map(get_offset, microseconds.view("datetime64[us]").tolist())
        seconds = [offset.total_seconds() if offset else 0 for offset in offsets]
        return np.array(seconds, np.int64).view("timedelta64[s]")

    microseconds = times.astype("datetime64[us]", copy=False).view(np.int64)
    microseconds = microseconds.clip(_FIRST_DAY * MICROSECONDS_PER_DAY, _LAST_DAY * MICROSECONDS_PER_DAY)
    day_indices, days = pd.factorize(microseconds // MICROSECONDS_PER_DAY)
    day_offsets = look_up_offsets(days * MICROSECONDS_PER_DAY)
    has_transition = day_offsets != look_up_offsets((days + 1) * MICROSECONDS_PER_DAY)
    offsets = day_offsets[day_indices]
    if has_transition.any():
        rows = np.flatnonzero(has_transition[day_indices])
        minute_indices, minutes = pd.factorize(microseconds[rows] // MICROSECONDS_PER_MINUTE)
        offsets[rows] = look_up_offsets(minutes * MICROSECONDS_PER_MINUTE)[minute_indices]
    return np.asarray(offsets)
