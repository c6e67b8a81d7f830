"""File I/O: bounded reads, atomic writes, and owner-only permissions on POSIX and Windows."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from os import PathLike
from pathlib import Path
from secrets import token_hex

from bundle.errors import UsageError

StrPath = str | PathLike[str]

# Windows cannot replace an open file. These delays outlast a short-lived reader, such as a virus scanner.
_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)


def read_at_most(path: Path, limit: int) -> bytes:
    """Read up to `limit` + 1 bytes, so that the caller can detect an oversized file."""
    with path.open("rb") as file:
        return file.read(min(limit, path.stat().st_size or limit) + 1)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def format_relative_path(path: Path, directory: Path) -> str:
    """Format `path` relative to `directory` with forward slashes, or as absolute if it is on another drive.

    >>> format_relative_path(Path("exports/labs.csv"), Path("site"))
    '../exports/labs.csv'
    """
    try:
        name = os.path.relpath(path, directory)
    except ValueError:
        name = os.path.abspath(path)  # noqa: PTH100 (`resolve` would swap a mapped drive for its server's name)
    return name.replace(os.path.sep, "/")


def make_unique_path(directory: Path, prefix: str, suffix: str = "") -> Path:
    """Return a random path. `tempfile` is avoided, since on Windows it retries for hours in a read-only directory.

    See https://github.com/python/cpython/issues/66305.
    """
    return directory / f"{prefix}{token_hex(6)}{suffix}"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file beside `path`, which replaces `path` if the block succeeds.

    Only its owner can access it, except on Windows, where it inherits its directory's permissions.
    """
    if path.is_dir():
        raise UsageError(f"{path} is a directory; expected the path of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_unique_path(path.parent, f".{path.name}.", ".partial")
    with _report_errors_as(path):
        temporary_path.touch(0o600, exist_ok=False)
    try:
        yield temporary_path
        with _report_errors_as(path):
            _replace_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def _replace_with_retries(temporary_path: Path, path: Path) -> None:
    for delay in (*_RETRY_DELAYS_SECONDS, None):
        try:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
            return
        except PermissionError:
            if delay is None:
                raise
            time.sleep(delay)


@contextmanager
def _report_errors_as(path: Path) -> Iterator[None]:
    """Make a PermissionError name `path` instead of the temporary file."""
    try:
        yield
    except PermissionError as error:
        raise PermissionError(error.errno, error.strerror, str(path)) from error


# Full access for the system, the administrators and the owner, which files inside inherit, and nothing from the parent
# directory. Python gives the same access control list (ACL) to a directory that it creates with mode 0o700.
_OWNER_ONLY_SDDL = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"
_SDDL_REVISION = 1
_DACL_SECURITY_INFORMATION = 4


def make_private_directory(directory: Path) -> None:
    """Create an owner-only directory. On Windows an existing one keeps its ACL, which may name a task's account."""
    is_new = not directory.is_dir()
    directory.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":
        directory.chmod(0o700)
    elif is_new:
        try:
            _set_owner_only_acl(directory)
        except OSError:
            directory.rmdir()  # otherwise a retry would treat it as an existing directory
            raise


def write_private_file(path: Path, content: bytes) -> None:
    """Create an owner-only file, restricting it before any write. Raise FileExistsError if it exists."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            _set_owner_only_acl(path)
        except OSError:
            file.close()
            path.unlink()
            raise
        file.write(content)


def _set_owner_only_acl(path: Path) -> None:
    if sys.platform == "win32":
        import ctypes

        security = ctypes.WinDLL("advapi32", use_last_error=True)
        parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
        descriptor = ctypes.c_void_p()
        try:
            parsed = parse(_OWNER_ONLY_SDDL, _SDDL_REVISION, ctypes.byref(descriptor), None)
            if not (parsed and security.SetFileSecurityW(str(path), _DACL_SECURITY_INFORMATION, descriptor)):
                reason = ctypes.FormatError(ctypes.get_last_error())
                raise OSError(None, f"Owner-only access cannot be set. {reason} Choose a local disk.", str(path))
        finally:
            ctypes.WinDLL("kernel32").LocalFree(descriptor)
