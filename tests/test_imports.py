"""On a small hospital, imports are most of a command's time. So the usual commands import no slow library."""

import subprocess
import sys

import yaml

SLOW_MODULES = {
    *("torch", "torch_geometric", "numba", "sklearn", "onnx", "matplotlib", "jinja2", "sqlalchemy", "pydicom", "PIL"),
    *("scipy.stats", "scipy.optimize", "scipy.cluster", "scipy.interpolate", "scipy.spatial"),
    *("fastapi", "starlette", "uvicorn", "distributed", "duckdb", "bundle_builder", "site_adapter.evaluation"),
}
DATAFRAME_MODULES = {"pandas", "polars", "pyarrow"}
PROGRAM = """
import sys
from site_adapter.cli.app import app
try:
    app()
finally:
    print("\\n", *sys.modules)
"""


def list_imported_modules(*arguments):
    result = subprocess.run([sys.executable, "-c", PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    modules = set(result.stdout.splitlines()[-1].split())
    assert "site_adapter.cli.app" in modules
    return modules


def test_help_imports_no_numerical_library():
    assert not list_imported_modules("--help") & (
        SLOW_MODULES | DATAFRAME_MODULES | {"numpy", "pydantic", "onnxruntime"}
    )


def test_inspect_imports_no_dataframe_library(shipped):
    assert not list_imported_modules("inspect", shipped / "model.bundle", "--key", shipped / "home.pub") & (
        SLOW_MODULES | DATAFRAME_MODULES
    )


def test_check_fit_and_score_import_nothing_slow_even_for_the_lstm(workspace):
    site = yaml.safe_load((workspace / "site.yaml").read_text())
    (workspace / "site.yaml").write_text(yaml.safe_dump(site | {"edges": {"embedder": "temporal"}}))
    assert not list_imported_modules("check", workspace) & SLOW_MODULES
    assert not list_imported_modules("fit", workspace) & SLOW_MODULES
    assert not list_imported_modules("score", workspace, "--out", workspace.parent / "scores.csv") & SLOW_MODULES
