"""Loaded sources whose cells are not interpreted yet."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from site_adapter.config.plan import Dialect
from site_adapter.config.site import Source
from site_adapter.findings import RowOrigin
from site_adapter.sources.cells import is_text, match_pattern, to_text
from site_adapter.sources.relations import ShortRows

_SAMPLE_CELL_COUNT = 200
_SCAN_ROW_COUNT = 20_000


@dataclass
class RawTable:
    """The cells of one file, query or DataFrame."""

    headers: list[str]
    frame: pl.DataFrame
    """One column for each header, accessed by index, since a header can occur twice."""
    row_numbers: pl.Series | range
    """The row numbers that a spreadsheet would show."""
    short: ShortRows = field(default_factory=ShortRows)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def get_first_cells(self, column_index: int, pattern: str = "(?s).*") -> list[str]:
        """Return a sample from the start of a column: non-empty cells that match `pattern`."""
        column = self.frame.to_series(column_index).drop_nulls()
        for start in range(0, len(column), _SCAN_ROW_COUNT):
            cells = column.slice(start, _SCAN_ROW_COUNT if is_text(column) else _SAMPLE_CELL_COUNT)
            strings = to_text(cells).cast(pl.String)
            if sample := strings.filter(match_pattern(strings, pattern)).head(_SAMPLE_CELL_COUNT).to_list():
                return sample
        return []


@dataclass(frozen=True, eq=False)
class RawFile:
    origin: RowOrigin
    rows: RawTable

    def get_row_ids(self) -> pl.Series:
        numbers, first_id = self.rows.row_numbers, self.origin.first_row_id
        if isinstance(numbers, range):
            return pl.int_range(first_id + numbers.start, first_id + numbers.stop, eager=True)
        return numbers + first_id


@dataclass(frozen=True, eq=False)
class RawSource:
    """One of a table's sources: a file or glob, a query, a DataFrame, or one feed of a warehouse."""

    table: str
    name: str
    """The source's name in the plan."""
    label: str
    """The source's name in findings."""
    source: Source
    files: list[RawFile]
    dialect: Dialect = field(default_factory=Dialect)
    is_translated: bool = False
    """Whether a warehouse translation chose its columns."""
    measurement_descriptions: Mapping[str, str] = field(default_factory=dict)
    """A warehouse's descriptions of its measurements, by name."""
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """Columns that the plan proposal has parsed, which the reader reuses. See `extract/source_table.py`."""

    def release(self) -> None:
        """Free the cells, once they are read."""
        for file in self.files:
            file.rows.frame = file.rows.frame.clear()
        self.cache.clear()
