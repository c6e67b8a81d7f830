"""The event rows of an Extract as plain tuples, since a NodeDataset does not show their exact codes and times."""

from datetime import datetime
from typing import NamedTuple

import polars as pl

from site_adapter.extract.codes import MAX_CODES_PER_CELL
from site_adapter.extract.tables import Extract


class ResultRow(NamedTuple):
    name: str
    value: float
    time: datetime
    available: datetime
    withdrawn: datetime | None
    normal_low: float | None
    normal_high: float | None


class CodeRow(NamedTuple):
    stay_id: str | None
    system: str
    code: str
    available: str | None
    position: int | None


def list_results(extract: Extract) -> list[ResultRow]:
    rows = [
        ResultRow(name, *row)
        for name, results in extract.results.items()
        for row in results.select(ResultRow._fields[1:]).iter_rows()
    ]
    return sorted(rows, key=lambda row: row[:4])


def collect_codes(extract: Extract) -> set[CodeRow]:
    stay_ids = dict(enumerate(extract.stays.core["stay_id"]))
    rows = extract.code_rows.select("stay", "code", "available", pl.col("position") // MAX_CODES_PER_CELL)
    return {
        CodeRow(stay_ids.get(stay), extract.codes[code].system, extract.codes[code].code, time and str(time), position)
        for stay, code, time, position in rows.iter_rows()
    }
