"""Loads a query, a Parquet file or a DataFrame into a `RawTable`, holding only one batch at a time as plain strings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa

from site_adapter.concurrency import prefetch_map
from site_adapter.progress import log
from site_adapter.sources.arrow_columns import from_arrow, to_arrow
from site_adapter.sources.cells import concat_cells, create_text_type
from site_adapter.sources.database import Database
from site_adapter.sources.raw import RawTable
from site_adapter.sources.relations import DAMAGED, ROW_COLUMN, Relation, SourceError

type Frame = pd.DataFrame | Sequence[Mapping[str, Any]]
type TextTypes = defaultdict[str, pl.Categorical]
"""The text type of each header. The files of a glob share these, so that they are concatenated without a copy."""

_BATCH_ROWS = 250_000
_MAX_DICTIONARY_GROUP_ROWS = 8 * _BATCH_ROWS
"""Each batch of a dictionary column carries all of its row group's values so far, which for ids is every row."""
_ROWS_PER_LOG_MESSAGE = 10_000_000  # a few seconds of work


class FrameBuilder:
    """Converts batches of Arrow arrays, and concatenates them."""

    def __init__(self, headers: Sequence[str], text_types: TextTypes | None = None) -> None:
        self._text_types = [create_text_type() if text_types is None else text_types[header] for header in headers]

    def convert_batch(self, arrays: Iterable[pa.Array]) -> list[pl.Series]:
        """Convert one batch. Several threads may call this at once."""
        return [from_arrow(array, text_type) for array, text_type in zip(arrays, self._text_types, strict=True)]

    def concat_batches(self, batches: Iterable[list[pl.Series]]) -> pl.DataFrame:
        parts: list[list[pl.Series]] = [[] for _ in self._text_types]
        row_count = 0
        for batch in batches:
            previous_count = row_count
            row_count += len(batch[0]) if batch else 0
            if row_count // _ROWS_PER_LOG_MESSAGE > previous_count // _ROWS_PER_LOG_MESSAGE:
                log.info("Read %d million rows", row_count // 1_000_000)
            for column_parts, cells in zip(parts, batch, strict=True):
                column_parts.append(cells)
        columns = []
        for index, text_type in enumerate(self._text_types):
            columns.append(concat_cells(parts.pop(0), text_type).rechunk().alias(str(index)))
        if row_count > _BATCH_ROWS:
            pa.default_memory_pool().release_unused()  # Arrow keeps freed memory, which Polars cannot reuse
        return pl.DataFrame(columns)


def load_relation(db: Database, rows: Relation) -> RawTable:
    """Load a relation of the scratch database, and drop its scratch tables."""
    headers = [column.header for column in rows.columns]
    row_numbers = [pl.Series(dtype=pl.Int64)]

    def fetch_batches() -> Iterator[list[pa.Array]]:
        selection = ", ".join([f"{ROW_COLUMN}::bigint", *(column.sql for column in rows.columns)])
        for batch in db.connection.sql(f"select {selection} from {rows.sql}").to_arrow_reader(_BATCH_ROWS):
            row_numbers.append(pl.Series(batch.column(0).to_numpy().copy()))
            yield batch.columns[1:]

    builder = FrameBuilder(headers)
    frame = builder.concat_batches(prefetch_map(builder.convert_batch, fetch_batches()))
    for table in rows.scratch_tables:
        db.execute(f"drop table {table}")
    return RawTable(headers, frame, pl.concat(row_numbers, rechunk=True), rows.short)


def load_parquet(path: Path, text_types: TextTypes | None = None) -> RawTable:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            footer = pyarrow.parquet.ParquetFile(file)
            parquet = pyarrow.parquet.ParquetFile(
                file,
                metadata=footer.metadata,
                read_dictionary=_select_dictionary_columns(footer),
                coerce_int96_timestamp_unit="us",
            )
            headers = footer.schema_arrow.names
            builder = FrameBuilder(headers, text_types)
            batches = (batch.columns for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False))
            frame = builder.concat_batches(prefetch_map(builder.convert_batch, batches))
        except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
            if getattr(error, "errno", None):  # an I/O error, and not a damaged file
                raise
            raise SourceError("file-unreadable", DAMAGED) from error
    return RawTable(headers, frame, range(1, frame.height + 1))


def _select_dictionary_columns(parquet: Any) -> list[str]:
    """Return the string columns that are cheaper to read dictionary-encoded."""
    row_groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    if any(group.num_rows > _MAX_DICTIONARY_GROUP_ROWS for group in row_groups):
        return []
    return [field.name for field in parquet.schema_arrow if field.type in (pa.string(), pa.large_string())]


def load_frame(frame: Frame) -> RawTable:
    """Load a pandas DataFrame, or one dict for each row.

    >>> load_frame([{"id": 1}, {"id": 2, "unit": "mg"}]).frame.rows()
    [(1, None), (2, 'mg')]
    """
    columns: list[tuple[Any, Any]]
    if isinstance(frame, pd.DataFrame):
        if any(name is not None and name not in frame for name in frame.index.names):
            frame = frame.reset_index()
        if len(set(map(str, frame.columns))) < len(frame.columns):
            raise SourceError("column-repeated", "Two columns have the same name.")
        columns = list(frame.items())
    else:
        names = dict.fromkeys(name for row in frame for name in row)
        columns = [(name, [row.get(name) for row in frame]) for name in names]
    headers = [str(name) for name, _ in columns]
    builder = FrameBuilder(headers)
    try:
        batch = builder.convert_batch(to_arrow(values) for _, values in columns)
    except pa.ArrowException as error:
        raise SourceError("file-unreadable", "A column has a type that is not text, number or time.") from error
    except UnicodeError as error:
        raise SourceError("file-encoding", "A value is not valid text.") from error
    return RawTable(headers, builder.concat_batches([batch]), range(1, len(frame) + 1))
