"""An exclusive lock on a directory, so that one command runs in it at a time, and the removal of stale files."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bundle.errors import UsageError
from site_adapter.progress import log

_TIMEOUT_SECONDS = 600


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock on `directory` for the block. The operating system releases it if the process is killed."""
    lock = FileLock(directory / ".lock", mode=0o600)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.warning("Another command is using %s. Waiting for it.", directory)
        try:
            lock.acquire(timeout=_TIMEOUT_SECONDS)
        except Timeout as error:
            raise UsageError(
                f"Another command has held the lock on {directory} for {_TIMEOUT_SECONDS // 60} minutes. "
                "Run this one again when it has ended."
            ) from error
    try:
        _remove_temporary_files(directory)
        yield
    finally:
        lock.release()


def _remove_temporary_files(directory: Path) -> None:
    """Remove what killed commands left."""
    for scratch_directory in directory.glob(".scratch-*"):
        shutil.rmtree(scratch_directory, ignore_errors=True)
    remove_files([*directory.glob(".*.partial"), *directory.glob("*/.*.partial")])


def remove_files(paths: Iterable[Path]) -> None:
    """Delete the files, apart from those that Windows cannot because they are open. A later command retries."""
    for path in paths:
        with suppress(PermissionError):
            path.unlink(missing_ok=True)
