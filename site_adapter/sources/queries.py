"""Runs a source's `sql:`, either in DuckDB over files or read-only on a site's SQL database.

The files that a query names are parsed by the ordinary FileReader. A database's result is streamed into DuckDB.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa

from bundle.errors import require_extra
from site_adapter.config.warehouse import Connection
from site_adapter.findings import MAX_ROWS_SHOWN
from site_adapter.sources.database import Database, quote_identifier, quote_literal
from site_adapter.sources.files import PARQUET_SUFFIXES, FileReader, find_files
from site_adapter.sources.relations import ROW_COLUMN, Relation, RelationColumn, SourceError, describe_relation

if TYPE_CHECKING:
    import sqlalchemy

_BATCH_ROWS = 50_000
_MAX_DRIVER_MESSAGE_LENGTH = 300
_SELECT_STATEMENT = re.compile(r"(?is)(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(select|with)\b")
# In other dialects the transaction is still never committed.
_READ_ONLY_STATEMENTS = {
    "postgresql": "set transaction isolation level repeatable read, read only",
    "sqlite": "pragma query_only = on",
    **dict.fromkeys(("mysql", "mariadb", "oracle"), "set transaction read only"),
}
# The prefixes of each driver's syntax, name and permission errors. Other messages may quote cell values.
_SAFE_ERROR_PREFIX = re.compile(
    r"42|25|0A|3F"  # classes of SQLSTATE
    r"|no such |near |attempt to write"  # SQLite
    r"|\(?(1054|1064|1142|1143|1146)\b"  # MySQL: column, syntax, permissions, table (PyMySQL's constants/ER.py)
    r"|\((102|156|207|208|229|230),"  # SQL Server: syntax, column, table, permissions
    r"|\('42S|\('42000', .*\((102|156|229|230)\) \(SQL"  # the same through ODBC, where 42000 is too broad
    r"|ORA-(009\d\d|01031)\b"  # Oracle: syntax and names, such as ORA-00942 for a table; permissions
)
# A column gets the first type that matches all its cells. A leading zero matches none, so `042` stays text.
_TYPE_PATTERNS = {
    "bigint": r"-?(0|[1-9]\d{0,17})",
    "double": r"-?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+|\d\.\d+[eE]-\d+)",
    "date": r"\d{4}-\d\d-\d\d",
    "timestamp": r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?",
}
_MAX_MESSAGE_LENGTH = 600


def open_query(reader: FileReader, directory: Path, sql: str) -> Relation:
    """Run `sql`, whose file names are relative to `directory`, and return its numbered rows."""
    db = reader.db
    tree = json.loads(db.fetch_rows("select json_serialize_sql(?::varchar)", sql)[0][0])
    if tree["error"] or len(tree["statements"]) != 1:
        raise SourceError("query-failed", f"`sql` must be exactly one SELECT. {tree.get('error_message', '')}".strip())
    nodes = [node for node in _walk_tree(tree) if isinstance(node, dict)]
    table_names = {node["table_name"] for node in nodes if node.get("type") == "BASE_TABLE"}
    column_names = [name for node in nodes for key in ("column_names", "using_columns") for name in node.get(key, ())]
    operands = _find_operands(tree["statements"][0]["node"])
    scratch_tables = []
    try:
        for pattern in sorted(name for name in table_names if "." in name):
            files = {path: reader.open_relation(path, column_names) for path in find_files(directory, pattern)}
            text_files = [rows for path, rows in files.items() if path.suffix.lower() not in PARQUET_SUFFIXES]
            parquet_files = [rows for rows in files.values() if rows not in text_files]
            types = _resolve_types(reader, text_files, operands)
            selects = [f"select * exclude {ROW_COLUMN} from {rows.sql}" for rows in parquet_files]
            selects += [_select_typed_cells(rows, types) for rows in text_files]
            db.execute(f"create or replace view {quote_identifier(pattern)} as {' union all by name '.join(selects)}")
            scratch_tables += [table for rows in text_files for table in rows.scratch_tables]
        db.execute(f"set file_search_path = {quote_literal(str(directory))}")
        table = db.create_table(sql)
    except SourceError as error:
        raise SourceError(error.code, f"In '{pattern}': {error.problem}", error.rows) from error
    except (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException, duckdb.IOException) as error:
        message = " ".join(str(error).split("\n\nLINE")[0].split())
        raise SourceError("query-failed", message[:_MAX_MESSAGE_LENGTH]) from error
    except duckdb.Error as error:  # the other errors quote cell values
        problem = f"{type(error).__name__}: a value is invalid for an operation in the query. Use try_cast."
        raise SourceError("query-failed", problem) from error
    db.drop_tables(scratch_tables)
    return replace(describe_relation(db, f"(select rowid + 1 as {ROW_COLUMN}, * from {table})"), scratch_tables=[table])


def _walk_tree(node: Any) -> Iterator[Any]:
    """Yield every node and leaf of a syntax tree."""
    yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _walk_tree(child)


def _find_operands(query: dict[str, Any]) -> set[str] | None:
    """Return the case-folded names that `query` computes with and does not merely select, or None for any column."""
    if any(isinstance(node, dict) and node.get("columns") is True for node in _walk_tree(query)):
        return None
    select_list = query.get("select_list", ())
    references = [item for item in select_list if item["class"] == "COLUMN_REF"]
    remainder = query | {"select_list": [item for item in select_list if item not in references]}
    names = {node.casefold() for node in _walk_tree(remainder) if isinstance(node, str)}
    aliased = [item for item in references if item["alias"] and item["alias"].casefold() in names]
    return names | {item["column_names"][-1].casefold() for item in aliased}


def _resolve_types(reader: FileReader, files: list[Relation], operands: set[str] | None) -> dict[str, str]:
    """Return each operand's planned type, else its inferred type. Record the types of non-empty columns."""
    # A glob pattern may contain a date, so the plan identifies a query's files by their order.
    key = str(len(reader.types) + 1)
    planned_types = reader.planned_dialect.types.get(key, {})
    recorded_types = reader.types[key] = {}
    types = {}
    for header in dict.fromkeys(column.header for rows in files for column in rows.columns):
        if operands is not None and header.casefold() not in operands:
            continue
        cells = " union all ".join(
            f"select {ROW_COLUMN}, nullif(trim({column.sql}), '') as cell from {rows.sql}"
            for rows in files
            for column in rows.columns
            if column.header == header
        )
        tests = ", ".join(f"bool_and(regexp_full_match(cell, {quote_literal(p)}))" for p in _TYPE_PATTERNS.values())
        (results,) = reader.db.fetch_rows(f"select {tests} from (select distinct cell from ({cells}))")
        matches = dict(zip(_TYPE_PATTERNS, results, strict=True))  # all None for an empty column
        inferred_type = next((name for name, is_match in matches.items() if is_match is not False), "varchar")
        sql_type = types[header] = planned_types.get(header) or inferred_type
        if matches.get(sql_type) is False:
            query = f"select min({ROW_COLUMN}, {MAX_ROWS_SHOWN}) from ({cells}) where not regexp_full_match(cell, ?)"
            problem = f"The query computes with '{header}', which held only the type {sql_type} at the fit."
            raise SourceError("plan-contradicted", problem, reader.db.fetch_rows(query, _TYPE_PATTERNS[sql_type])[0][0])
        if None not in results:
            recorded_types[header] = sql_type
    return types


def _select_typed_cells(rows: Relation, types: dict[str, str]) -> str:
    """Return a query for the non-blank rows of a text file, with cells trimmed and cast to `types`."""
    cells = (
        f"nullif(trim({sql}), '')::{types.get(header, 'varchar')} as {quote_identifier(header)}"
        for header, sql in rows.columns
    )
    is_non_blank = " or ".join(f"{sql} <> ''" for _, sql in rows.columns)
    return f"select {', '.join(cells)} from {rows.sql} where {is_non_blank}"


def open_database(db: Database, connection: Connection, sql: str) -> Relation:
    """Copy the whole result of `sql` into `db`, or raise SourceError."""
    with connect_database(connection) as session:
        return fetch_relation(db, session, sql)


@contextmanager
def connect_database(connection: Connection) -> Iterator[sqlalchemy.Connection]:
    """Open one read-only transaction, and convert database errors within it to SourceError.

    The message includes the cause, with the password masked. The cause is not chained, since a traceback would show it.
    """
    require_extra("database", "sqlalchemy")
    import sqlalchemy

    password = os.environ.get(connection.password_env)
    try:
        session = _create_engine(connection.url, password).connect()
    except (ImportError, sqlalchemy.exc.NoSuchModuleError) as error:
        raise _build_error(f"The driver is not installed: {error}", password) from None
    except sqlalchemy.exc.ArgumentError, ValueError:
        problem = "`url` is invalid; expected a URL like postgresql+psycopg://user@host/db"
        raise _build_error(problem, password) from None
    except sqlalchemy.exc.DBAPIError as error:
        password_note = "" if password else f" ({connection.password_env} is not set)"
        raise _build_error(f"Cannot connect{password_note}: {error.orig}", password) from None
    try:
        if statement := _READ_ONLY_STATEMENTS.get(session.dialect.name):
            session.exec_driver_sql(statement)
        yield session
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise _build_error(_describe_error(error), password) from None
    finally:
        with suppress(sqlalchemy.exc.SQLAlchemyError):  # a lost connection cannot roll back, and need not
            session.close()


def fetch_relation(db: Database, session: sqlalchemy.Connection, sql: str) -> Relation:
    """Copy the result of `sql` into `db` as text, with rows numbered in order of arrival."""
    if not _SELECT_STATEMENT.match(sql):
        raise SourceError("database-failed", "`sql` must be exactly one SELECT.")
    # With `no_parameters`, the driver does not interpret `%` and `:` in the query.
    options = {"yield_per": _BATCH_ROWS, "no_parameters": True}
    with session.exec_driver_sql(sql.strip().removesuffix(";"), execution_options=options) as result:
        columns = [RelationColumn(header, f"c{index}") for index, header in enumerate(result.keys())]
        names = [column.sql for column in columns]
        table = db.import_rows(pa.schema((name, pa.string()) for name in names), [])
        for batch in result.partitions(_BATCH_ROWS):
            db.append_rows(table, pa.table([_to_array(cells) for cells in zip(*batch, strict=True)], names))
    return Relation(f"(select rowid + 1 as {ROW_COLUMN}, * from {table})", columns, [table])


def _create_engine(url_text: str, password: str | None) -> sqlalchemy.Engine:
    import sqlalchemy

    url = sqlalchemy.make_url(url_text)
    if url.get_backend_name() != "sqlite":
        url = url.set(password=password)
    elif not ((path := Path(url.database or "")).is_absolute() and path.is_file()):  # SQLite would create the file
        problem = "`url` names no SQLite file; expected the absolute path of one, like sqlite:////data/cdm.db."
        raise SourceError("database-failed", problem)
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    if password and "odbc_connect" in url.query:
        # SQLAlchemy passes only this string to the driver, without the URL's password (its connectors/pyodbc.py).
        @sqlalchemy.event.listens_for(engine, "do_connect")
        def add_password(_dialect: object, _record: object, arguments: list[str], _keywords: object) -> None:
            arguments[0] = f"{arguments[0].rstrip('; ')};PWD={_quote_odbc_value(password)}"

    return engine


def _quote_odbc_value(value: str) -> str:
    return "{" + value.replace("}", "}}") + "}"


def _to_array(cells: Sequence[Any]) -> pa.Array:
    """Keep a column of one primitive type as it is, since DuckDB formats it several times faster than Python."""
    types = set(map(type, cells)) - {type(None)}
    if len(types) == 1 and types <= {str, int, float, date, datetime}:
        with suppress(OverflowError):
            return pa.array(cells)
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _describe_error(error: Exception) -> str:
    if getattr(error, "connection_invalidated", False):
        return "The connection was lost before all rows had arrived, so the partial result is discarded"
    cause = getattr(error, "orig", None) or error
    if not _SAFE_ERROR_PREFIX.match(getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or str(cause)):
        return f"The query failed with {type(cause).__name__}. Its message is hidden, as it may quote patients' values"
    message = cause.args[1] if len(cause.args) > 1 else cause  # some drivers give a code, then text or bytes
    text = message.decode(errors="replace") if isinstance(message, bytes) else message
    return f"The database rejected the query: {text}"


def _build_error(problem: str, password: str | None) -> SourceError:
    masked = problem.replace(_quote_odbc_value(password), "***").replace(password, "***") if password else problem
    return SourceError("database-failed", masked.splitlines()[0][:_MAX_DRIVER_MESSAGE_LENGTH].rstrip(".") + ".")
