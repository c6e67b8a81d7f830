"""A temporary DuckDB database for queries and warehouses, with no network access and its own scratch directory."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bundle.errors import UsageError
from bundle.files import make_unique_path
from site_adapter.concurrency import get_cpu_count

if TYPE_CHECKING:
    import duckdb

_MAX_THREADS = 8
_MEGABYTES_PER_THREAD = 500  # beyond this, DuckDB spills to the scratch directory


class Database:
    """Creates its directory and connection on first use, since a source without SQL needs neither.

    >>> with open_scratch_database(None) as db:
    ...     db.fetch_column(f"select n * 2 from {db.create_table('select unnest([1, 2]) as n')}")
    [2, 4]
    """

    def __init__(self, parent: Path, cleanup: ExitStack) -> None:
        self._parent = parent
        self._cleanup = cleanup
        self._name_counter = count()

    @cached_property
    def directory(self) -> Path:
        directory = make_unique_path(self._parent, ".scratch-").absolute()
        directory.mkdir(0o700)
        # Windows cannot delete a file that a virus scanner has open. The workspace's next command retries.
        self._cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        return directory

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        import duckdb

        thread_count = min(get_cpu_count(), _MAX_THREADS)
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": str(self.directory / "spill"),
            "threads": thread_count,
            "memory_limit": f"{_MEGABYTES_PER_THREAD * max(thread_count, 2)}MB",
        }
        connection = self._cleanup.enter_context(duckdb.connect(config=config))
        self._cleanup.enter_context(self._convert_resource_errors())
        return connection.execute("set enable_progress_bar = false; set timezone = 'UTC'")

    @contextmanager
    def _convert_resource_errors(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise UsageError(f"DuckDB ran out of memory, or of disk space in {self._parent}.") from error

    def set_timezone(self, zone: str) -> None:
        self.execute(f"set timezone = {quote_literal(zone)}")

    def generate_name(self) -> str:
        return f"t{next(self._name_counter)}"

    def execute(self, sql: str, *parameters: object) -> duckdb.DuckDBPyConnection:
        return self.connection.execute(sql, parameters)

    def fetch_rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self.execute(sql, *parameters).fetchall()

    def fetch_column(self, sql: str) -> list[Any]:
        return [value for (value,) in self.fetch_rows(sql)]

    def count_rows(self, relation: str, condition: str = "true") -> int:
        return int(self.fetch_column(f"select count(*) from {relation} where {condition}")[0])

    def get_column_types(self, relation: str) -> dict[str, str]:
        return {name: sql_type for name, sql_type, *_ in self.fetch_rows(f"describe select * from {relation}")}

    def create_table(self, sql: str, *parameters: object) -> str:
        """Store the result of a query in a new table, and return the table's name."""
        name = self.generate_name()
        self.execute(f"create table {name} as {sql}", *parameters)
        return name

    def drop_tables(self, names: Iterable[str]) -> None:
        for name in names:
            self.execute(f"drop table {name}")

    @contextmanager
    def register_view(self, rows: pa.Table) -> Iterator[str]:
        """Expose `rows` to queries without copying them, and yield the view's name."""
        name = self.generate_name()
        self.connection.register(name, rows)
        yield name
        self.connection.unregister(name)

    def import_rows(self, schema: pa.Schema, rows: Iterable[Iterable[object]]) -> str:
        """Store Python tuples in a new table, and return the table's name."""
        records = [dict(zip(schema.names, row, strict=True)) for row in rows]
        with self.register_view(pa.Table.from_pylist(records, schema)) as view:
            return self.create_table(f"select * from {view}")

    def append_rows(self, table: str, rows: pa.Table) -> None:
        with self.register_view(rows) as view:
            self.execute(f"insert into {table} select * from {view}")


@contextmanager
def open_scratch_database(parent: Path | None) -> Iterator[Database]:
    """Yield a database whose directory is under `parent`, by default the system's temporary directory."""
    with ExitStack() as cleanup:
        yield Database(parent or Path(tempfile.gettempdir()), cleanup)


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: str) -> str:
    """Quote `text` for a view or a reader option, which cannot take bound parameters."""
    return "'" + text.replace("'", "''") + "'"


def quote_list(values: Iterable[str]) -> str:
    """Format a SQL list literal.

    >>> print(quote_list(["a", "it's"]))
    ['a', 'it''s']
    """
    return f"[{', '.join(map(quote_literal, values))}]"


def is_in(expression: str, values: Collection[str]) -> str:
    """Return a SQL membership test that is false, not null, for a null `expression`.

    >>> is_in("status", ["draft"])
    "coalesce(status in ('draft'), false)"
    """
    return f"coalesce({expression} in ({', '.join(map(quote_literal, values))}), false)" if values else "false"
