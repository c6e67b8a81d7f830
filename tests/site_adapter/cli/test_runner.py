"""Entry points and error handling, with the cases that differ on Windows. `make windows` repeats those under Wine."""

import errno
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.hospitals import DEMO_TASK, ONE_STAY, run_site_command, write_site


@pytest.mark.parametrize(("package", "command"), [("site_adapter", "inspect"), ("bundle_builder", "keygen")])
def test_each_program_runs_as_module(package, command):
    assert command in subprocess.check_output([sys.executable, "-m", package, "--help"], text=True)


@pytest.mark.parametrize("program", ["site-adapter", "bundle-builder"])
def test_version_option_prints_project_version(program, pytestconfig):
    expected = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["version"]
    output = subprocess.check_output([Path(sys.executable).with_name(program), "--version"], text=True)
    assert output == f"{program} {expected}\n"


def test_debug_variable_prints_cause_and_keeps_exit_status(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("timezone: [UTC")
    assert "Traceback" not in run_site_command("check", tmp_path, "--task", DEMO_TASK).stderr
    monkeypatch.setenv("ALLOGRAPH_DEBUG", "1")
    result = run_site_command("check", tmp_path, "--task", DEMO_TASK)
    assert result.exit_code == 2
    assert "yaml.parser.ParserError" in result.stderr


def test_legacy_encoding_replaces_only_unencodable_characters(tmp_path):
    (tmp_path / "séjours Łódź.csv").write_text(ONE_STAY)
    write_site(tmp_path, timezone="UTC", tables={"stays": "séjours Łódź.csv"})
    command = [sys.executable, "-m", "site_adapter", "check", tmp_path, "--task", DEMO_TASK]
    output = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp437"}).stdout
    assert "séjours ?ód?.csv" in output.decode("cp437")
    assert b"The extract fails its checks" in output


@pytest.mark.parametrize("name", ["stays.csv", "stays.parquet", "stays.xlsx"])
def test_permission_error_names_file_and_fix(tmp_path, monkeypatch, name):
    (tmp_path / name).touch()
    write_site(tmp_path, timezone="UTC", tables={"stays": name})
    original_open = Path.open

    def deny_access(path, *args, **kwargs):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", deny_access)
    result = run_site_command("check", tmp_path, "--task", DEMO_TASK)
    assert result.exit_code == 2
    assert f"{name} cannot be used" in result.stderr
    assert "close the file" in result.stderr
