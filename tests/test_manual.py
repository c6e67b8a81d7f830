"""The manual's commands and examples run."""

import json
import re
import shutil
from contextlib import chdir

import pytest
import yaml

import bundle
import bundle_builder
import site_adapter
from tests.manuals import ROOT, read_code_blocks, run_block, run_page

DOCS = ROOT / "docs"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    (commands,) = read_code_blocks(ROOT / "README.md", "sh")
    return directory / "demo", run_block(commands, directory)


def test_readme_commands_run(demo):
    directory, output = demo
    assert "Embedder: temporal" in output and "known answers are verified" in output
    assert float(re.search(r"At the site.*AUROC (\S+)", output)[1]) > 0.7
    assert {"model.bundle", "scores.csv", "report.html"} <= {path.name for path in directory.iterdir()}


@pytest.mark.parametrize(("guide", "expected_last_line"), [("ship", "Wrote pooled.html"), ("receive", "has a fit")])
def test_guide_commands_run(demo, tmp_path, guide, expected_last_line):
    output = run_page(DOCS / f"{guide}.md", shutil.copytree(demo[0], tmp_path / "demo"))
    assert "passes its checks. Errors: 0. Warnings: 0." in output
    assert expected_last_line in output.splitlines()[-1]


@pytest.mark.simulation
def test_ward_page_commands_run(demo, tmp_path):
    directory = shutil.copytree(demo[0], tmp_path / "demo")
    output = run_page(DOCS / "ward.md", directory)
    assert "with 6 new, 0 amended and 0 retracted risks" in output
    assert output.endswith("Wrote monitor.html.\n")
    site_adapter.load_site({"timezone": "UTC"} | yaml.safe_load(read_code_blocks(DOCS / "ward.md", "yaml")[0]))
    with site_adapter.Scorer(directory / "site") as scorer:
        assert scorer.score(json.loads(read_code_blocks(DOCS / "ward.md", "json")[0])).risk.notna().all()


def test_api_page_example_runs_and_lists_every_public_name(demo, tmp_path):
    names = {}
    with chdir(shutil.copytree(demo[0], tmp_path / "demo")):
        exec(read_code_blocks(DOCS / "api.md", "python")[0], names)
    assert names["scores"].signals.str.contains("outcomes").any()
    page = (DOCS / "api.md").read_text()
    public = [*bundle.__all__, *site_adapter.__all__, *bundle_builder.__all__]
    assert [name for name in public if not re.search(rf"`{name}[`(]", page)] == []
