"""Tests file I/O. Windows's sharing violations are simulated here; `make windows` tests the real ones."""

import errno
import ntpath
import os
import time
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from bundle import files
from bundle.files import format_relative_path, make_private_directory, write_atomically, write_private_file


@pytest.fixture
def replace_errors(monkeypatch):
    """Return a list of error messages, each of which fails one `Path.replace`, as an open file does on Windows."""
    pending_errors = []
    replace = Path.replace

    def replace_or_fail(temporary_path, path):
        if pending_errors:
            raise PermissionError(errno.EACCES, pending_errors.pop(), str(temporary_path))
        return replace(temporary_path, path)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return pending_errors


def test_atomic_write_retries_after_permission_errors(tmp_path, replace_errors):
    replace_errors += ["Access is denied"] * 3
    write_atomically(tmp_path / "scores.csv", "new")
    assert (tmp_path / "scores.csv").read_text() == "new"


def test_locked_file_is_reported_and_unchanged(tmp_path, replace_errors):
    path = tmp_path / "scores.csv"
    path.write_text("old")
    replace_errors += ["Access is denied"] * 100
    with pytest.raises(PermissionError) as error:
        write_atomically(path, "new")
    assert error.value.filename == str(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"scores.csv": "old"}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (r"C:\site\images\a.dcm", "images/a.dcm"),
        (r"c:\Données\labs.csv", "../Données/labs.csv"),
        (r"D:\images\a.dcm", "D:/images/a.dcm"),
        (r"\\pacs\images\a.dcm", "//pacs/images/a.dcm"),
    ],
)
def test_windows_paths_use_forward_slashes(monkeypatch, path, name):
    monkeypatch.setattr(files, "os", SimpleNamespace(path=ntpath))
    assert format_relative_path(PureWindowsPath(path), PureWindowsPath(r"C:\site")) == name


def test_owner_only_modes_ignore_umask(tmp_path):
    previous_umask = os.umask(0)
    try:
        make_private_directory(tmp_path / "site")
        write_private_file(tmp_path / "home.key", b"secret")
        write_atomically(tmp_path / "scores.csv", "risk")
    finally:
        os.umask(previous_umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"site": 0o700, "home.key": 0o600, "scores.csv": 0o600}
    with pytest.raises(FileExistsError):
        write_private_file(tmp_path / "home.key", b"another")
