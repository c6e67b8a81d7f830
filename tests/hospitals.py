"""Builds small extracts and runs the two commands."""

import resource
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from textwrap import dedent

import yaml
from typer.testing import CliRunner

from bundle.task import Task
from bundle_builder.cli import app as home_app
from site_adapter.cli.app import app as site_app
from site_adapter.config.site import load_site
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline

DEMO_TASK = Path(str(files("bundle_builder.demo") / "task.yaml"))
STAYS = "stay_id,patient_id,admitted_at,discharged_at,age\n"
ONE_STAY = STAYS + "1,p,2031-03-01 08:00,2031-03-09 12:00,70\n"


def run_site_command(*arguments):
    return CliRunner().invoke(site_app, [str(argument) for argument in arguments])


def run_home_command(*arguments, **options):
    return CliRunner().invoke(home_app, [str(argument) for argument in arguments], **options)


def run_installed_command(program, *arguments, **options):
    """Run an installed command in a process of its own."""
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


def write_site(directory, **settings):
    (directory / "site.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")


def edit_site(directory, **settings):
    write_site(directory, **yaml.safe_load((directory / "site.yaml").read_text()) | settings)


def write_hospital(hospital, directory, **settings):
    directory.mkdir(exist_ok=True)
    for name, table in hospital.tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    tables = {name: f"{name}.csv" for name in hospital.tables}
    write_site(directory, **{"timezone": "UTC", "extract_end": "2025-12-31", "tables": tables} | settings)


class CheckedExtract:
    """The dataset and check report of a small extract that is given as CSV text."""

    def __init__(self, directory, task=None, site=None, request=None, outcomes_until=None, **texts):
        texts = {"stays": ONE_STAY} | texts
        for name, text in texts.items():
            content = text if isinstance(text, bytes) else dedent(text).encode()
            (directory / f"{name}.csv").write_bytes(content)
        site = {"timezone": "UTC", "extract_end": "2040-01-01"} | (site or {})
        tables = {}
        for name in ("stays", "patients", "measurements", "codes", "features", "images"):
            source = site.get("tables", {}).get(name, {} if name in texts else None)
            if source is not None:
                tables[name] = (
                    {"file": f"{name}.csv"} | source if isinstance(source, dict) and "sql" not in source else source
                )
        write_site(directory, **site | {"tables": tables})
        defaults = {
            "name": "test",
            "predict_at": "admission + 48h",
            "outcomes": {"y": {"kind": "column"}},
            "features": {"age": {"kind": "number"}},
        }
        task = Task.model_validate(defaults | (task or {}))
        with open_pipeline(
            task, load_site(directory / "site.yaml"), None, None, directory, request or PipelineOptions()
        ) as preparation:
            self.dataset, self.report = preparation.run_checks(outcomes_until)

    def get_finding(self, code):
        (finding,) = [finding for finding in self.report.findings if finding.code == code]
        return finding

    @property
    def errors(self):
        return {finding.code for finding in self.report.findings if finding.severity == "error"}

    @property
    def status(self):
        return dict(zip(self.dataset.candidates.node_id, self.dataset.candidates.status, strict=True))

    def _index_by_stay(self, values):
        return {stay: None if v != v else v for stay, v in zip(self.dataset.nodes.stay_id, values, strict=True)}

    def get_values(self, feature):
        return self._index_by_stay(self.dataset.values[feature])

    def get_labels(self, outcome="y"):
        labels = self.dataset.labels[outcome]
        return self._index_by_stay(
            "pending" if is_pending else v for v, is_pending in zip(labels.values, labels.pending, strict=True)
        )

    def get_groups(self, stay="1"):
        history = self.dataset.history
        return {
            str(history.names[at])
            for at in history.indicator_matrix[[list(self.dataset.nodes.stay_id).index(stay)]].indices
        }
