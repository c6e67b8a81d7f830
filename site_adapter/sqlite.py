"""Opens a SQLite file for one transaction. No connection stays open, so a workspace can be moved on any system."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bundle.errors import UsageError

_BUSY_TIMEOUT_SECONDS = 600  # the same as for the workspace lock
_RESTORE_BACKUP = "Restore it from a backup."


class DamagedDatabaseError(UsageError):
    """The file at `path` is not a SQLite database, or is corrupt."""

    def __init__(self, path: Path, fix: str = _RESTORE_BACKUP) -> None:
        super().__init__(f"{path} is damaged. {fix}")
        self.path = path


@contextmanager
def open_transaction(
    path: Path, schema: str, *, writable: bool = False, fix: str = _RESTORE_BACKUP
) -> Iterator[sqlite3.Connection]:
    """Yield a connection whose writes are committed atomically when the block ends. A missing file reads as empty.

    Args:
        path: The database file. If `writable`, it is created with permissions for its owner only.
        schema: SQL statements that create any missing tables and indexes.
        writable: Acquire the write lock at the start.
        fix: The end of the error message for a damaged file.

    >>> with open_transaction(Path("missing.sqlite"), "create table if not exists runs (run);") as connection:
    ...     connection.execute("select count(*) from runs").fetchone()
    (0,)
    """
    if writable and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # SQLite gives its journal the same mode
    database = path if path.exists() else ":memory:"
    try:
        with closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SECONDS)) as connection, connection:
            connection.executescript(f"{schema} begin {'immediate' if writable else 'deferred'};")
            yield connection
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"{path} cannot be read or written ({error}). "
            "Close it in any other program, and check that the disk is not full."
        ) from error
    except sqlite3.DatabaseError as error:
        raise DamagedDatabaseError(path, fix) from error


def insert_rows(connection: sqlite3.Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
    """Insert `rows`, each with a value for every column of `table`."""
    if rows:
        connection.executemany(f"insert into {table} values ({', '.join('?' * len(rows[0]))})", rows)
