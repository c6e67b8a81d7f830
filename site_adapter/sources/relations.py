"""Relations of numbered rows in the scratch database, and the error of a source that cannot be loaded."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from site_adapter.findings import FindingCollector
from site_adapter.sources.database import Database, quote_identifier

ROW_COLUMN = "__row"
MAX_UNUSABLE_SHARE = 0.02
"""The share of a source's rows that may be unusable before that is an error."""
DAMAGED = "The file is cut short, damaged, or not what its name says."


class SourceError(Exception):
    """A file or query cannot be loaded. `code` is the finding code."""

    def __init__(self, code: str, problem: str, rows: Collection[int] = ()) -> None:
        self.code = code
        self.problem = problem
        self.rows = sorted(rows)


@contextmanager
def report_source_errors(collector: FindingCollector, table: str, file: str) -> Iterator[None]:
    """Convert a SourceError in the block into a finding, and continue after the block."""
    try:
        yield
    except SourceError as error:
        collector.add("error", error.code, table, error.problem, file=file, rows=error.rows, count=len(error.rows) or 1)


@contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise SourceError("file-unreadable", DAMAGED) from error


@dataclass(frozen=True)
class ShortRows:
    """The rows that have fewer cells than the header."""

    first: list[int] = field(default_factory=list)
    count: int = 0


class RelationColumn(NamedTuple):
    header: str
    sql: str


@dataclass(frozen=True)
class Relation:
    sql: str
    """A subquery that has ROW_COLUMN and `columns`."""
    columns: list[RelationColumn]
    scratch_tables: list[str] = field(default_factory=list)
    """Scratch tables to drop once the rows are read."""
    short: ShortRows = field(default_factory=ShortRows)


def describe_relation(db: Database, relation: str) -> Relation:
    return Relation(
        relation,
        [RelationColumn(name, quote_identifier(name)) for name in db.get_column_types(relation) if name != ROW_COLUMN],
    )
