"""The staging area of a warehouse translation: it collects translated rows, row counts and findings."""

import glob
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import duckdb

from bundle.errors import suggest_choice
from bundle.task import Task
from site_adapter.clinical.measurements import UREA_LOINC, find_measured_analyte
from site_adapter.config.site import Site, Source
from site_adapter.config.warehouse import DIED_IN_HOSPITAL, DIED_IN_STAY, Warehouse
from site_adapter.findings import MAX_ROWS_SHOWN, ROW_IDS_PER_FILE, FindingCollector, Problem, RowCounts, Severity
from site_adapter.progress import log
from site_adapter.sources.database import Database, is_in, quote_identifier, quote_list
from site_adapter.sources.files import FileReader
from site_adapter.sources.loading import load_relation
from site_adapter.sources.raw import RawFile, RawSource
from site_adapter.sources.relations import (
    MAX_UNUSABLE_SHARE,
    ROW_COLUMN,
    Relation,
    RelationColumn,
    SourceError,
    report_source_errors,
)
from site_adapter.text.parsing import normalize_text

Feed = Literal["stays", "patients", "measurements", "diagnoses", "procedures", "drugs", "other codes"]
"""Rows that share their source settings. The last four belong to the table `codes`."""

DEATH_DISPOSITIONS = ("died", "dead", "death", "deceased", "expired", "dead/expired", "patient died")
"""The local discharge dispositions that mean death, in lower case."""

_REQUIRED_COLUMNS = (
    *("stay_id", "patient_id", "admitted_at", "discharged_at", "left_hospital_at"),
    *("name", "value", "time", "system", "code"),
)
_FILE_INDEX = f"{ROW_COLUMN} // {ROW_IDS_PER_FILE}"


@dataclass(frozen=True)
class Partition:
    """The rows of one warehouse table that come from `files`."""

    table: str
    files: Sequence[str]
    relation: str
    """SQL whose ROW_COLUMN is the index in `files` times ROW_IDS_PER_FILE, plus the row number."""

    def with_relation(self, relation: str) -> Self:
        return replace(self, relation=relation)

    def filter_rows(self, condition: str) -> Self:
        return self.with_relation(f"(select * from {self.relation} where {condition})")


@dataclass
class Staging:
    reader: FileReader
    site: Site
    warehouse: Warehouse
    task: Task
    collector: FindingCollector
    replaced_tables: set[str]
    """The tables that the caller supplies as DataFrames."""
    measurement_descriptions: dict[str, str] = field(default_factory=dict)
    """The warehouse's description of each measurement name."""
    _raw_files: dict[Feed, list[RawFile]] = field(default_factory=dict)
    _file_names: dict[Feed, set[str]] = field(default_factory=dict)
    """The first and last non-empty file of each partition."""
    _row_counts: dict[str, tuple[list[str], Counter[str | None]]] = field(default_factory=dict)

    @property
    def db(self) -> Database:
        return self.reader.db

    @property
    def label(self) -> str:
        """The warehouse's name in findings."""
        return self.warehouse.path or "the database"

    @property
    def directory(self) -> Path:
        directory = self.site.directory / Path(self.label.replace("\\", "/")).expanduser()
        if not directory.is_dir():
            raise SourceError("file-missing", "`source.path` is not a directory.")
        return directory

    def list_files(self, *suffixes: str) -> dict[str, Path]:
        """Return the non-hidden files with one of `suffixes`, in any letter case, by their names in findings."""
        directory = self.directory
        paths = sorted(directory.rglob("*"), key=lambda path: path.parts)  # on Windows, Path ordering ignores case
        files = {path.relative_to(directory): path for path in paths if path.is_file()}
        return {
            (self.label / name).as_posix(): path
            for name, path in files.items()
            if name.name.lower().endswith(suffixes) and not any(part.startswith(".") for part in name.parts)
        }

    @contextmanager
    def capture_errors(self, table: str, file: str) -> Iterator[None]:
        """Report an error in reading `file` as a finding, and continue after the block."""
        log.info("Reading %s", file)
        with report_source_errors(self.collector, table, file):
            try:
                yield
            except duckdb.Error as error:
                if not is_corruption_error(error):
                    raise
                raise SourceError("file-unreadable", "The file is corrupt, or a column has the wrong type.") from error

    def needs_feed(self, feed: Feed) -> bool:
        """Return whether the task and site.yaml need `feed` from the warehouse."""
        if _get_table(feed) in self.replaced_tables:
            return False
        if feed in ("stays", "patients"):
            return not getattr(self.site.tables, feed)
        if feed == "measurements":
            return not self.task.measured_features.keys() <= set(self.site.absent)
        return feed in self.warehouse.codes or feed == "other codes"

    @cached_property
    def requested_names(self) -> list[str]:
        """The task's LOINC codes and the measurement names in site.yaml, normalized."""
        codes = [code for _, feature in self.task.measured_features.values() for code in feature.loinc]
        site_names = [name for measurement in self.site.measurements.values() for name in measurement.names]
        return [normalize_text(name) for name in (*codes, *site_names)]

    @cached_property
    def needs_analytes(self) -> bool:
        """Whether a row's LOINC code can change its value, as urea nitrogen's does for a task that reads urea."""
        features = self.task.measured_features.values()
        return any(find_measured_analyte(feature.analyte or name) for name, feature in features)

    def select_measurement_name(self, candidates: str) -> str:
        """Return SQL for the columns `name` and `description`, from a SQL list of a measurement's names.

        `name` is the first requested candidate, else the first. `description` is a LOINC code that names the analyte.
        """
        requested = f"list_filter({candidates}, lambda text: {is_in('lower(text)', self.requested_names)})[1]"
        urea_code = f"list_intersect({candidates}, {quote_list(UREA_LOINC)})[1]"
        analyte = urea_code if self.needs_analytes else "null::tinyint"
        return f"coalesce({requested}, list_any_value({candidates})) as name, {analyte} as description"

    def add_rows(
        self, feed: Feed, files: Sequence[str], query: str, descriptions: str | None = None, *, materialize: bool = True
    ) -> None:
        """Add the result of `query` to `feed`. It has the standard column names, and ROW_COLUMN as in a Partition.

        `descriptions` is a relation of `system`, `code` and `description`. Turn `materialize` off for a query that
        is cheaper to run again than to copy.
        """
        db = self.db
        relation = db.create_table(query) if materialize else f"({query})"
        scratch_tables = [relation] if materialize else []
        names = [name for name in db.get_column_types(relation) if name != ROW_COLUMN]
        # An all-null column is dropped: a warehouse that records no death does not show that everyone survived.
        counts = ", ".join("1" if name in _REQUIRED_COLUMNS else f"count({quote_identifier(name)})" for name in names)
        summary = f"select min({_FILE_INDEX}), max({_FILE_INDEX}), {counts} from {relation}"
        first_file, last_file, *value_counts = db.fetch_rows(summary)[0]
        if first_file is None:
            return
        columns = {name: quote_identifier(name) for name, count in zip(names, value_counts, strict=True) if count}
        if "born_at" in columns and self.warehouse.births == "year":
            columns["born_at"] = "(left(born_at::varchar, 4) || '-01-01')"
        if feed == "stays":
            columns = _apply_aliases(columns, self.warehouse.columns, names)
        row_order = "rowid" if materialize else ROW_COLUMN
        if descriptions and (described_rows := self._describe_first_rows(relation, descriptions, row_order)):
            relation = f"(select * from {relation} left join {described_rows} using ({ROW_COLUMN}))"
            columns["description"] = quote_identifier("description")
        rows = Relation(relation, [RelationColumn(*item) for item in columns.items()], scratch_tables)
        # The files get consecutive ranges of row ids, so ROW_COLUMN is an offset from the first file's range.
        origins = [self.collector.register_file(file) for file in files]
        self._raw_files.setdefault(feed, []).append(RawFile(origins[0], load_relation(db, rows)))
        self._file_names.setdefault(feed, set()).update((files[first_file], files[last_file]))

    def add_deaths(self, partition: Partition, patient_id: str, time: str, condition: str = "true") -> None:
        """Add death records to `patients`, even if the site replaces that table. The reader reconciles them."""
        columns = f"{ROW_COLUMN}, {patient_id} as patient_id, {time} as died_at, 'yes' as deceased"
        self.add_rows("patients", partition.files, f"select {columns} from {partition.relation} where {condition}")

    def _describe_first_rows(self, relation: str, descriptions: str, row_order: str) -> str | None:
        """Create a table of ROW_COLUMN and `description` for each code's first row in each file, unless it is empty."""
        if not self.db.count_rows(descriptions, "description is not null"):
            return None
        first_rows = f"""select system, code, arg_min({ROW_COLUMN}, {row_order}) as {ROW_COLUMN} from {relation}
            group by system, code, {_FILE_INDEX}"""
        table = self.db.create_table(
            f"""select {ROW_COLUMN}, min(description) as description
            from ({first_rows}) join {descriptions} using (system, code) where description is not null group by all"""
        )
        return table if self.db.count_rows(table) else None

    def record_row_counts(self, table: str, files: Sequence[str], counts: Mapping[str | None, int]) -> None:
        """Record how many rows are set aside for each reason. The key None counts the rows that are kept."""
        file_names, totals = self._row_counts.setdefault(table, ([], Counter()))
        file_names.extend(files)
        totals.update(counts)

    def set_aside_rows(self, partition: Partition, reason: str, row_count: str = "count(*)") -> Partition:
        """Count the rows by the SQL expression `reason`, and return those for which it is null."""
        counts = self.db.fetch_rows(f"select {reason}, {row_count} from {partition.relation} group by 1 order by 1")
        self.record_row_counts(partition.table, partition.files, dict(counts))
        return partition.filter_rows(f"({reason}) is null")

    def report_missing_table(self, table: str, consequence: str, feed: Feed | None = None) -> None:
        """Report a missing warehouse table: as an error if the task requires its `feed`, else as a warning."""
        if self.collector.has_errors(table) or (feed and not self.needs_feed(feed)):
            return  # it exists but is unreadable, or it is replaced
        is_required = feed in ("stays", "patients")
        if feed == "measurements" and not self.site.tables.measurements:
            is_required = any(feature.required for _, feature in self.task.measured_features.values())
        problem = t"The warehouse has no {table}, so {consequence}."
        self.collector.add("error" if is_required else "warning", "table-missing", table, problem, file=self.label)

    def report_dangling_rows(
        self, partition: Partition, condition: str, column: str, problem: Problem, max_share: float = 1.0
    ) -> None:
        """Report each file with rows that meet `condition`: as an error if they exceed `max_share` of its rows."""
        first_rows = f"min({ROW_COLUMN} % {ROW_IDS_PER_FILE}, {MAX_ROWS_SHOWN})"
        query = f"select {_FILE_INDEX}, count(*), {first_rows} from {partition.relation} where {condition}"
        if not (matches := self.db.fetch_rows(f"{query} group by 1 order by 1")):
            return
        totals = dict(self.db.fetch_rows(f"select {_FILE_INDEX}, count(*) from {partition.relation} group by 1"))
        for index, count, rows in matches:
            severity: Severity = "error" if count > max_share * totals[index] else "warning"
            table, file = partition.table, partition.files[index]
            self.collector.add(
                severity, "reference-dangling", table, problem, column=column, count=count, rows=rows, file=file
            )

    def check_foreign_key(
        self, partition: Partition, column: str, targets: str, target_type: str, *, is_required: bool = False
    ) -> None:
        """Report rows whose `column` is not an `id` of `targets`. A row is unusable without a required key."""
        condition = f"{column} is not null and not exists (select 1 from {targets} k where k.id = {column})"
        problem = t"The referenced {target_type} is not in the warehouse."
        self.report_dangling_rows(partition, condition, column, problem, MAX_UNUSABLE_SHARE if is_required else 1.0)

    def check_has_stays(self, visit_types: str, setting: str) -> None:
        """Report that no stay was added, and list the choices for `setting`: the column `type` of `visit_types`."""
        if "stays" in self._raw_files or not self.needs_feed("stays"):
            return
        query = f"select type from {visit_types} where type is not null group by type order by count(*) desc, type"
        if choices := self.db.fetch_column(query):
            problem = t"The warehouse has no inpatient stay. Its types of visit or event are {choices}."
            hint = f"Set `{setting}:` under `source:`."
            self.collector.add("error", "table-missing", "stays", problem, file=self.label, hint=hint)

    def build_sources(self) -> list[RawSource]:
        """Pass the row counts to the collector, and return one source for each feed."""
        if "stays" not in self._raw_files and self.needs_feed("stays") and not self.collector.has_errors():
            self.collector.add("error", "table-empty", "stays", "The warehouse has no stay.", file=self.label)
        for table, (file_names, counts) in self._row_counts.items():
            if set_aside := {reason: count for reason, count in counts.most_common() if reason}:
                label = file_names[0] if len(file_names) == 1 else self.label
                self.collector.row_counts.append(RowCounts(table, label, counts.total(), set_aside))
        return [self._build_source(feed) for feed in self._raw_files]

    def _build_source(self, feed: Feed) -> RawSource:
        table = _get_table(feed)
        file_name, *other_names = self._file_names[feed]
        return RawSource(
            table,
            feed,
            file_name if feed == table and not other_names else f"the {feed} of {self.label}",
            build_feed_source(self.warehouse, feed),
            self._raw_files[feed],
            is_translated=True,
            measurement_descriptions=self.measurement_descriptions,
        )


def build_feed_source(warehouse: Warehouse, feed: Feed) -> Source:
    """Return the settings that site.yaml would give `feed` if it were a file.

    >>> source = build_feed_source(Warehouse(format="omop", path="cdm"), "diagnoses")
    >>> source.precision, source.available
    ('day', 'discharge')
    """
    # Warehouses store a date as midnight, mixed with real times. A death or a code can safely move to the end of that
    # day. That would reorder discharges and measurements, so their precision is inferred from the data.
    return Source(
        precision=warehouse.precision or (None if feed in ("stays", "measurements") else "day"),
        available={"diagnoses": warehouse.available or "discharge", "procedures": warehouse.available}.get(feed),
    )


def is_corruption_error(error: duckdb.Error) -> bool:
    """Return whether a file's content caused `error`. Its message can quote cell values, so it is never shown."""
    if isinstance(error, duckdb.IOException):  # any other I/O error is in the scratch directory
        return "Could not read enough bytes" in str(error)
    # The Parquet reader raises the base class for a corrupt page.
    return type(error) in (duckdb.Error, duckdb.InvalidInputException, duckdb.ConversionException)


def scan_parquet(paths: Iterable[Path]) -> str:
    """Return a SQL relation over Parquet files that have the same columns."""
    return f"read_parquet({quote_list(glob.escape(str(path)) for path in paths)}, hive_partitioning = false)"


def union_partitions(partitions: Iterable[Partition]) -> str:
    return f"({' union all by name '.join(f'select * from {partition.relation}' for partition in partitions)})"


def _get_table(feed: Feed) -> str:
    return feed if feed in ("stays", "patients", "measurements") else "codes"


def _apply_aliases(columns: Mapping[str, str], aliases: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Add `source.columns` to `columns`, the SQL of each non-empty column. `names` includes the empty columns."""
    for column in aliases.values():
        if column not in names:
            problem = f"The warehouse's stays have no column '{column}'. {suggest_choice(column, names)}"
            raise SourceError("column-missing", problem)
    unchanged = {name: sql for name, sql in columns.items() if name not in aliases}
    # An outcome that is mapped to a death column is computed from all death records, and is not copied.
    copyable = columns.keys() - {DIED_IN_STAY, DIED_IN_HOSPITAL}
    return unchanged | {alias: columns[column] for alias, column in aliases.items() if column in copyable}
