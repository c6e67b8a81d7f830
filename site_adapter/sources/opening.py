"""Opens every source that a task needs, and loads its cells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import polars as pl

from bundle.errors import UsageError
from bundle.files import format_relative_path, read_at_most
from bundle.task import Task
from site_adapter.config.layouts import Layout, build_layouts, check_source
from site_adapter.config.plan import Dialect, Plan
from site_adapter.config.site import Site, Source
from site_adapter.findings import FindingCollector
from site_adapter.progress import log, track_progress
from site_adapter.sources.database import Database
from site_adapter.sources.files import FileReader, find_files
from site_adapter.sources.loading import Frame as Frame
from site_adapter.sources.loading import load_frame, load_relation
from site_adapter.sources.raw import RawFile, RawSource, RawTable
from site_adapter.sources.relations import SourceError, report_source_errors

_MAX_ROW_COUNT_FILE_BYTES = 100

Frames = Mapping[str, Frame | Sequence[Frame]]
"""DataFrames that replace files, by table name, or `outcomes.NAME` for an outcome's events.

A list of dicts, one for each row, serves as a DataFrame.
"""


@dataclass
class Sources:
    """The loaded sources of one pipeline run."""

    site: Site
    collector: FindingCollector
    raw_sources: list[RawSource] = field(default_factory=list)
    named_tables: set[str] = field(default_factory=set)
    """The tables that were given a source, whether or not it could be opened."""
    warehouse_dialect: Dialect = field(default_factory=Dialect)

    def get_sources(self, table: str) -> list[RawSource]:
        return [raw for raw in self.raw_sources if raw.table == table]


def open_sources(
    db: Database, task: Task, site: Site, frames: Frames, plan: Plan | None, collector: FindingCollector
) -> Sources:
    """Load all sources. One that cannot be opened becomes a finding, and the others are still loaded."""
    sources = Sources(site, collector)
    plan = plan or Plan()
    translated: list[RawSource] = []
    if site.source:
        from site_adapter.sources.warehouses import translate_warehouse

        file_reader = FileReader(db, planned_dialect=plan.warehouse)
        translated = translate_warehouse(file_reader, site, site.source, task, collector, replaced=set(frames))
        sources.warehouse_dialect = file_reader.dialect
        sources.named_tables.add("stays")
    for table, layout in build_layouts(task, site).items():
        sources.raw_sources += [raw for raw in translated if raw.table == table]
        for name, source, frame in _list_sources(site, table, frames):
            check_source(table, source, layout)
            sources.named_tables.add(table)
            source_plan = plan.get_source_plan(table, name)
            file_reader = FileReader(db, source, source_plan.dialect if source_plan else Dialect())
            sources.raw_sources.append(_open_source(sources, file_reader, table, name, layout, frame))
    return sources


def _list_sources(site: Site, table: str, frames: Frames) -> Iterator[tuple[str, Source, Frame | None]]:
    """Yield each source's name, mapping and DataFrame.

    DataFrames use the mappings of site.yaml if there is one for each of its sources, and else the standard layout.
    """
    configured = site.get_sources(table)
    if table not in frames:
        yield from ((str(number), source, None) for number, source in enumerate(configured, 1))
        return
    value = frames[table]
    table_frames = [value] if _is_frame(value) or not isinstance(value, list | tuple) else list(value)
    if not all(map(_is_frame, table_frames)):
        raise UsageError(f"tables: '{table}' must be a pandas DataFrame, or a list of them.")
    for number, frame in enumerate(table_frames, 1):
        if len(table_frames) == len(configured):
            yield str(number), configured[number - 1], frame
        else:
            yield f"DataFrame {number}", Source(), frame


def _is_frame(value: object) -> bool:
    is_row_list = isinstance(value, list | tuple) and bool(value) and all(isinstance(row, Mapping) for row in value)
    return is_row_list or isinstance(value, pd.DataFrame)


def _open_source(
    sources: Sources, file_reader: FileReader, table: str, name: str, layout: Layout, frame: Frame | None
) -> RawSource:
    source, directory = file_reader.source, sources.site.directory
    label = source.file or source.folder or f"the query of {table}"
    if frame is not None:
        number = name.split()[-1]
        label = f"the DataFrame of {table}" if number == "1" else f"DataFrame {number} of {table}"
    log.info("Reading %s", label)
    loaded: dict[str, RawTable] = {}
    with report_source_errors(sources.collector, table, label):
        if frame is not None:
            loaded[label] = load_frame(frame)
        elif source.sql:
            loaded[label] = _load_query(file_reader, sources.site, source.sql)
        elif source.folder:
            loaded[label] = load_frame(_scan_image_directory(directory, source.folder))
        elif source.file:
            expected_headers = [*(source.columns.get(column, column) for column in layout.columns), *source.wide]
            paths = find_files(directory, source.file)
            for path in track_progress(paths, label):
                file_name = label if len(paths) == 1 else path.as_posix().removeprefix(f"{directory.as_posix()}/")
                with report_source_errors(sources.collector, table, file_name):
                    loaded[file_name] = file_reader.load_file(path, expected_headers)
        else:
            raise UsageError(f"site.yaml, {table}: give 'file' or 'sql' or, from Python, its DataFrame in `tables`.")
        if source.row_count is not None and frame is None:
            _check_row_count(list(loaded.values()), source.row_count, directory)
    files = [RawFile(sources.collector.register_file(file_name), rows) for file_name, rows in loaded.items()]
    return RawSource(table, name, label, source, files, file_reader.dialect)


def _load_query(file_reader: FileReader, site: Site, sql: str) -> RawTable:
    db, source = file_reader.db, file_reader.source
    db.set_timezone(source.timezone or site.timezone)
    if source.database:
        from site_adapter.sources.queries import open_database

        return load_relation(db, open_database(db, source.database, sql))
    from site_adapter.sources.queries import open_query

    return load_relation(db, open_query(file_reader, site.directory, sql))


def _check_row_count(tables: list[RawTable], row_count: int | str, directory: Path) -> None:
    """Compare the number of non-blank rows with `row_count`, which is a number or the name of a file that holds one."""
    text = str(row_count)
    if not text.isdigit():
        content = read_at_most(find_files(directory, text)[0], _MAX_ROW_COUNT_FILE_BYTES)
        text = content.decode("utf-8-sig", "replace").strip()
    if not text.isdecimal():
        raise SourceError("file-unreadable", f"'{row_count}' must hold the number of rows, and nothing else.")
    non_blank_count = pl.any_horizontal(pl.all().is_not_null()).sum()
    actual = sum(table.frame.select(non_blank_count).item() for table in tables if table.headers)
    if actual != int(text):
        raise SourceError("file-cut", f"It has {actual:,} rows, and the exporter wrote {int(text):,}.")


def _scan_image_directory(site_directory: Path, name: str) -> pd.DataFrame:
    from site_adapter.images.headers import scan_headers

    files = (path for path in (site_directory / name).rglob("[!.]*") if path.is_file() and path.name != "DICOMDIR")
    paths = sorted(files, key=lambda path: path.parts)
    if not paths:
        raise SourceError("file-missing", "There is no such directory, or it is empty.")
    relative_paths = [format_relative_path(path, site_directory) for path in paths]
    return scan_headers(paths)[["patient_id", "time"]].assign(path=relative_paths)
