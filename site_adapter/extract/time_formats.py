"""Splits written times into date, time of day and UTC offset. `times.py` interprets the date, under the plan."""

import polars as pl

from site_adapter.sources.cells import DURATION, broadcast, get_categories, parse_plain_numbers, to_text

_MAX_DAY_COUNT = 150_000  # the year 2310 in a spreadsheet; a larger number is a date like 20240304
_MAX_SECONDS = 1e12  # more than lie between any two real times

_ISO = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?(Z|[+-][0-9]{2}(:?[0-9]{2})?)?$"
_COMPACT = r"^([0-9]{8})[T _]?([0-9]{2})([0-9]{2})([0-9]{2})?(?:\.0+)?(Z|[+-][0-9]{4})?$"
_CLOCK_SUFFIX = (
    r"(?i-u)[ T,:]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?)?)?"
    r" ?(?:(?P<meridiem>[AP])\.?M\.?)? ?"
    r"(?:(?P<utc>Z|UTC|GMT)|(?P<sign>[+-])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?$"
)


def to_duration(seconds: pl.Expr) -> pl.Expr:
    """Convert a number of seconds. An impossibly large one gives null."""
    return pl.when(seconds.abs() < _MAX_SECONDS).then(seconds * 1e6).round().cast(pl.Int64).cast(DURATION)


def _build_clock_fields() -> dict[str, pl.Expr]:
    hour, minute, second, offset_hours, offset_minutes = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "offset_hours", "offset_minutes")
    )
    meridiem, sign = pl.col("meridiem").str.to_uppercase(), pl.col("sign")
    is_valid = (hour <= pl.when(meridiem.is_null()).then(24).otherwise(12)) & (minute < 60)
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "P"))
    offset = (offset_hours * 3_600 + offset_minutes * 60) * pl.when(sign == "-").then(-1).otherwise(1)
    return {
        "time_of_day": to_duration(pl.when(is_valid).then(hour * 3_600 + minute * 60 + second)),
        "utc_offset": to_duration(pl.when(sign.is_not_null() | pl.col("utc").is_not_null()).then(offset)),
        "is_date": pl.col("hour").is_null(),
    }


_CLOCK_FIELDS = _build_clock_fields()


def split_times(strings: pl.Series) -> pl.DataFrame:
    """Return one row for each string.

    The columns are `date`, as text; `time_of_day`, null if no clock shows it; `utc_offset`, null if none is written;
    `is_date`, for a date with no time; `day_count`, if the string could be a number of days; and `is_iso`.

    >>> parts = split_times(pl.Series(["4 Mar 2024 1:30 PM +01"])).row(0, named=True)
    >>> print(parts["date"], parts["time_of_day"], parts["utc_offset"])
    4 Mar 2024 13:30:00 1:00:00
    """
    is_iso = strings.str.contains(_ISO)
    day_counts = pl.Series(dtype=pl.Float64).clear(len(strings))
    if not is_iso.all():
        day_counts = parse_plain_numbers(strings.str.replace_all(",", ".", literal=True))
        day_counts = day_counts.set(day_counts.abs() >= _MAX_DAY_COUNT, None)
        strings = strings.str.replace(_COMPACT, "${1} ${2}:${3}:${4}${5}")
    # Dates and clock times each repeat far more than whole cells do, and a regex with groups is slow.
    dates = strings.str.replace(_CLOCK_SUFFIX, "")
    suffixes = to_text(strings.str.strip_prefix(dates))
    clocks = get_categories(suffixes).str.extract_groups(_CLOCK_SUFFIX).struct.unnest().select(**_CLOCK_FIELDS)
    fields = {field.name: broadcast(field, suffixes) for field in clocks}
    return pl.DataFrame({"date": to_text(dates), **fields, "day_count": day_counts, "is_iso": is_iso})
