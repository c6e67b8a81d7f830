"""Compares findings, feature tables, labels and scores between two revisions, through the public API.

On the earlier revision: python -m tests.golden save DIRECTORY DATA_DIRECTORY
On the later one:        python -m tests.golden compare DIRECTORY [PATTERN]
"""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml

import bundle_builder
import site_adapter
from tests.golden.messy import write_messy_hospital

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-5
MESSY_COUNT = 24
EXAMPLES = ["eicu", "eicu_to_mimic", "transfusion", "readmission"]
SCORED_CASES = ["eicu-site", "eicu_to_mimic-site", "transfusion-site", "messy-00", "messy-01", "messy-04"]


def write_cases(directory, data_directory):
    """Write the inputs. Return the paths of site.yaml and task.yaml by case name."""
    from tests.site_adapter.sources import warehouses

    cases = {}
    for seed in range(MESSY_COUNT):
        write_messy_hospital(case := directory / f"messy-{seed:02}", seed)
        cases[case.name] = case / "site.yaml", case / "task.yaml"

    examples = shutil.copytree(ROOT / "examples", directory / "examples")
    (examples / "data").symlink_to(data_directory)
    for name in EXAMPLES:
        for role in ("home", "site"):
            cases[f"{name}-{role}"] = examples / name / role / "site.yaml", examples / name / "task.yaml"
    subprocess.run([sys.executable, "exports.py"], cwd=examples / "emergency", check=True)
    cases["emergency-home"] = examples / "emergency/home/site.yaml", examples / "emergency/task.yaml"

    warehouses.write_standard(standard := directory / "standard", 500, 1)
    (task := standard / "task.yaml").write_text(yaml.safe_dump(warehouses.TASK))
    for name in ("omop", "meds", "fhir"):
        getattr(warehouses, f"write_{name}")(standard, directory / name)
        for case, path, settings in (
            (f"synthetic-{name}", directory / name, {"timezone": warehouses.ZONE, "extract_end": "2025-12-31"}),
            (f"mimic-{name}", data_directory / f"mimic4_demo_{name}", {"timezone": "America/New_York"}),
        ):
            defaults = {"source": {"format": name, "path": str(path)}}
            if case.startswith("mimic"):
                defaults |= {"calendar": "shifted", "extract_end": "2300-01-01"}
            (site := directory / f"{case}.yaml").write_text(yaml.safe_dump(defaults | settings))
            cases[case] = site, task
    return {name: list(map(str, paths)) for name, paths in cases.items()}


def compute_outputs(name, site, task, key_directory):
    """Return the case's outputs as DataFrames. Messages are left out, since their wording may change."""
    report = site_adapter.check(site, task=task)
    findings = report.to_frame()[["code", "severity", "table", "column", "file", "count", "rows"]].astype(str)
    counts = [(rows.table, rows.source, rows.read, str(sorted(rows.set_aside.items()))) for rows in report.rows]
    outputs = {
        "findings": findings.sort_values(list(findings), ignore_index=True),
        "row_counts": pd.DataFrame(counts, columns=["table", "source", "read", "set_aside"]),
        "coverage": report.coverage.astype({"month": str} if "month" in report.coverage else {}),
    }
    if report.ok:
        outputs["table"] = site_adapter.table(site, task=task)
    if report.ok and name in SCORED_CASES:
        outputs |= compute_scores(Path(site), task, key_directory)
    return outputs


def compute_scores(site, task, key_directory):
    home = site.parents[1] / "home/site.yaml" if site.parent.name == "site" else site
    with tempfile.TemporaryDirectory(dir=site.parents[1]) as scratch:
        workspace, run = Path(scratch), Path(scratch) / "run"
        shutil.copytree(site.parent, workspace, dirs_exist_ok=True)
        bundle_builder.train(task, home, run)
        bundle_builder.export(run, key_directory / "home.key", run / "model.bundle")
        site_adapter.init(workspace, run / "model.bundle", key_directory / "home.pub")
        site_adapter.fit(workspace)
        return {"scores": site_adapter.score(workspace), "metrics": site_adapter.evaluate(workspace).metrics}


def save_outputs(directory, data_directory):
    cases = write_cases(directory, Path(data_directory).resolve())
    (directory / "cases.json").write_text(json.dumps(cases))
    bundle_builder.keygen(directory / "home", None)
    for name, paths in cases.items():
        outputs = compute_outputs(name, *paths, directory)
        pd.to_pickle(outputs, directory / f"{name}.pickle")
        print(name, {part: len(frame) for part, frame in outputs.items()}, flush=True)


def compare_outputs(directory, pattern="*"):
    """Print each difference, and exit with status 1 if there is any."""
    difference_count = 0
    cases = json.loads((directory / "cases.json").read_text())
    for name in (name for name in cases if Path(name).match(pattern)):
        actual = compute_outputs(name, *cases[name], directory)
        for part, expected in pd.read_pickle(directory / f"{name}.pickle").items():
            try:
                pd.testing.assert_frame_equal(actual.get(part), expected, rtol=0, atol=TOLERANCE)
            except AssertionError as error:
                difference_count += 1
                print(f"{name}, {part} (left is actual): {str(error)[:700]}")
                if part == "findings":
                    print(actual[part].merge(expected, "outer", indicator=True).query("_merge != 'both'").to_string())
        print(f"{name} compared", flush=True)
    print(f"{difference_count} differences")
    sys.exit(difference_count > 0)


if __name__ == "__main__":
    logging.getLogger("allograph").setLevel("ERROR")
    {"save": save_outputs, "compare": compare_outputs}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
