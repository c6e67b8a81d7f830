"""Whole columns of times are converted as Python converts each one."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from site_adapter.extract.zones import to_local, to_utc

# Changes at midnight, of half an hour, and of a whole day are among these.
ZONES = [
    "America/New_York",
    "Europe/Berlin",
    "America/Havana",
    "America/Sao_Paulo",
    "Australia/Lord_Howe",
    "Pacific/Apia",
]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("year", [2011, 2150])
def test_conversion_matches_zoneinfo_for_every_half_hour(zone, year):
    rules = ZoneInfo(zone)
    times = [datetime(year, 1, 1, 0, 10) + timedelta(minutes=30 * step) for step in range(365 * 48)]
    column = pl.Series([*times, None])
    local = [time.replace(tzinfo=UTC).astimezone(rules).replace(tzinfo=None) for time in times]
    assert to_local(column, zone).to_list() == [*local, None]

    readings = [[time.replace(tzinfo=rules, fold=fold).astimezone(UTC) for fold in (0, 1)] for time in times]
    instants, is_repeated = to_utc(column, zone)
    assert instants.to_list() == [*(max(folds).replace(tzinfo=None) for folds in readings), None]
    assert is_repeated.to_list() == [*(first < second for first, second in readings), False]
