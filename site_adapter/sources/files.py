"""Opens CSV, Excel and Parquet files, with rows numbered as a spreadsheet would show them."""

import csv
import glob
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from bundle.errors import suggest_choice
from site_adapter.config.plan import Dialect
from site_adapter.config.site import Source
from site_adapter.sources.cells import create_text_type
from site_adapter.sources.database import Database, quote_literal
from site_adapter.sources.delimited import DelimitedReader
from site_adapter.sources.loading import FrameBuilder, TextTypes, load_parquet
from site_adapter.sources.raw import RawTable
from site_adapter.sources.relations import DAMAGED, ROW_COLUMN, Relation, RelationColumn, SourceError, describe_relation
from site_adapter.sources.text_blocks import detect_encoding, read_text_blocks

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


def find_files(directory: Path, pattern: str) -> list[Path]:
    """Return the files that a path or glob names, in a platform-independent order. Raises SourceError if none."""
    path = directory / Path(pattern.replace("\\", "/")).expanduser()
    if path.is_file():
        return [path]
    matches = (directory / name for name in glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    # Spreadsheet programs keep a lock file beside each open workbook.
    if files := [match for match in matches if match.is_file() and not match.name.startswith("~$")]:
        return sorted(files, key=lambda file: file.parts)  # Path objects sort differently on Windows
    siblings = [sibling.name for sibling in path.parent.glob("[!.]*")] if path.parent.is_dir() else []
    suggestion = suggest_choice(path.name, siblings) if siblings else ""
    raise SourceError("file-missing", f"No such file. {suggestion}".strip())


@dataclass
class FileReader:
    """Opens the files of one source in their planned dialect, and records the dialect that it detects."""

    db: Database
    source: Source = field(default_factory=Source)
    planned_dialect: Dialect = field(default_factory=Dialect)
    types: dict[str, dict[str, str]] = field(default_factory=dict)
    standard_codes: dict[str, dict[str, bool]] = field(default_factory=dict)
    _encodings: dict[str, str | None] = field(default_factory=dict)
    _separator: str | None = None
    _text_types: TextTypes = field(default_factory=lambda: defaultdict(create_text_type))

    @property
    def dialect(self) -> Dialect:
        counts = Counter(filter(None, self._encodings.values()))
        most_common = max(counts, key=counts.__getitem__, default="utf-8")
        return Dialect(
            encoding=most_common if self._encodings else None,
            other_encodings={
                name: encoding for name, encoding in self._encodings.items() if encoding not in (None, most_common)
            },
            separator=self._separator,
            types=self.types,
            standard_codes=self.standard_codes,
        )

    def load_file(self, path: Path, expected_headers: Collection[str] = ()) -> RawTable:
        """Load a file into memory. `expected_headers` identify the header row below a title."""
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return load_parquet(path, self._text_types)
        with self._open_delimited(path, expected_headers) as reader:
            builder = FrameBuilder(reader.headers, self._text_types)
            frame = builder.concat_batches(reader.read_batches(builder.convert_batch))
        return RawTable(reader.headers, frame, range(reader.first_row, reader.first_row + frame.height), reader.short)

    def open_relation(self, path: Path, expected_headers: Collection[str] = ()) -> Relation:
        """Make a file available to queries in the scratch database. A text file's cells stay text."""
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _open_parquet(self.db, path)
        with self._open_delimited(path, expected_headers) as reader:
            names = [f"c{index}" for index in range(len(reader.headers))]
            table = self.db.create_table(f"select {', '.join(f'null::varchar as {name}' for name in names)} limit 0")
            for batch in reader.read_batches(lambda columns: pa.table(columns, names)):
                self.db.append_rows(table, batch)
        sql = f"(select rowid + {reader.first_row} as {ROW_COLUMN}, * from {table})"
        return Relation(sql, list(map(RelationColumn, reader.headers, names, strict=True)), [table], reader.short)

    @contextmanager
    def _open_delimited(self, path: Path, expected_headers: Collection[str]) -> Iterator[DelimitedReader]:
        try:
            if path.suffix.lower() in WORKBOOK_SUFFIXES:
                from site_adapter.sources.workbooks import convert_sheet_to_csv

                text = convert_sheet_to_csv(path, self.source.sheet)
                yield DelimitedReader(iter([text]), expected_headers, ",", is_workbook=True)
                return
            with closing(read_text_blocks(path, self._resolve_encoding(path))) as blocks:
                reader = DelimitedReader(blocks, expected_headers, self.planned_dialect.separator)
                self._separator = reader.header.separator
                yield reader
        except UnicodeError as error:
            raise SourceError("file-encoding", "The bytes are not text in one encoding throughout.") from error
        except (csv.Error, pa.ArrowInvalid) as error:  # their messages quote cells
            raise SourceError("file-unreadable", DAMAGED) from error

    def _resolve_encoding(self, path: Path) -> str:
        dialect = self.planned_dialect
        detected = self._encodings[path.name] = self.source.encoding or detect_encoding(path)
        planned = self.source.encoding or dialect.other_encodings.get(path.name, dialect.encoding)
        if detected and planned and detected != planned:
            raise SourceError("plan-contradicted", f"The file is in {detected}, and the fit saw {planned}.")
        return planned or detected or "utf-8"


def _open_parquet(db: Database, path: Path) -> Relation:
    import duckdb

    path.open("rb").close()  # DuckDB would report a locked file as a disk error
    scan = f"read_parquet({quote_literal(glob.escape(str(path)))}, file_row_number = true, hive_partitioning = false)"
    try:
        return describe_relation(
            db, f"(select * exclude file_row_number, file_row_number + 1 as {ROW_COLUMN} from {scan})"
        )
    except duckdb.InvalidInputException as error:
        raise SourceError("file-unreadable", DAMAGED) from error
