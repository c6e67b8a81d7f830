import _winapi
import ctypes
import shutil
from pathlib import Path
from secrets import token_hex

import pytest

# Spaces, an accent, a letter that neither cp437 nor cp1252 has, and characters that globs and SQL give a meaning to.
SPECIAL_CHARACTERS = "Hôpital d'Łódź [2]"


def pytest_addoption(parser):
    parser.addoption("--prepared", type=Path, help="the directory that prepare.py wrote")
    parser.addoption("--other-drive", type=Path, help="a directory on another drive than the temporary directory")


def pytest_sessionstart():
    # Wine starts its desktop from the first process to need one. From a child, it would keep that child's pipes open.
    ctypes.WinDLL("user32").GetDesktopWindow()
    # Wine 8 aborts on CopyFile2. Without it, shutil copies the tests' files itself.
    if hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
        del _winapi.CopyFile2


@pytest.fixture(scope="session")
def prepared(pytestconfig):
    return pytestconfig.getoption("prepared").absolute()


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The working directory."""
    (tmp_path / SPECIAL_CHARACTERS).mkdir()
    monkeypatch.chdir(tmp_path / SPECIAL_CHARACTERS)
    return tmp_path / SPECIAL_CHARACTERS


@pytest.fixture
def other_drive(pytestconfig, directory):
    """A new directory on the other drive, with inherited permissions."""
    other = pytestconfig.getoption("other_drive").absolute() / f"{SPECIAL_CHARACTERS} {token_hex(4)}"
    assert other.drive.lower() != directory.drive.lower()
    other.mkdir()
    yield other
    shutil.rmtree(other)


@pytest.fixture
def site(prepared, directory):
    """The workspace that was fitted, and had one daily run, on the other system."""
    return shutil.copytree(prepared / "fitted", directory / "mon modèle")
