"""The examples run from raw files, and their cohorts have the counts that were published for these data."""

import json
import shutil

import pandas as pd
import pytest
import yaml

import site_adapter
from bundle import load_task
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import run_pipeline
from tests.manuals import ROOT, read_code_blocks, run_block


@pytest.fixture
def examples(tmp_path, shared_data):
    ignored = shutil.ignore_patterns("data", "run", "*.key", "*.pub", "workspace.json")
    directory = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=ignored)
    (directory / "data").symlink_to(shared_data)
    return directory


def run_readme(directory, count=1):
    for block in read_code_blocks(directory / "README.md", "sh")[:count]:
        run_block(block, directory)
    return pd.read_csv(directory / "scores.csv"), site_adapter.evaluate(directory / "site")


def count_labels(directory, *site_names):
    """Return the numbers of labelled nodes and of events."""
    task, values = load_task(directory / "task.yaml"), []
    for site_name in site_names:
        dataset, _ = run_pipeline(
            task,
            site_adapter.load_site(directory / site_name / "site.yaml"),
            None,
            None,
            None,
            PipelineOptions("required"),
        )
        values += [pd.Series(labels.values) for labels in dataset.labels.values()]
    return pd.concat(values).count(), pd.concat(values).sum()


@pytest.mark.simulation
def test_eicu_from_raw_files_to_three_pooled_regions(examples):
    directory = examples / "eicu"
    _, result = run_readme(directory, 2)
    assert count_labels(directory, "home", "site", "west", "northeast") == (1_602, 140)
    assert result.metrics.value[0] > 0.75
    assert "Existing score: apache" in set(result.comparisons.alternative)
    assert json.loads((directory / "west.json").read_text())["outcomes"]["died"]["auroc"]["value"] > 0.6
    assert "3 of 3 sites" in (directory / "pooled.html").read_text()
    assert site_adapter.fit(directory / "site").recipe.embedder.kind == "temporal"


@pytest.mark.simulation
def test_eicu_to_mimic(examples):
    scores, result = run_readme(examples / "eicu_to_mimic")
    assert (scores.risk.count(), result.cohort.nodes[0], result.cohort.events[0]) == (117, 117, 14)


@pytest.mark.simulation
def test_transfusion(examples):
    scores, result = run_readme(examples / "transfusion")
    assert (scores.risk.count(), result.cohort.nodes[0], result.cohort.events[0]) == (200, 200, 12)


def test_readmission_cohort(examples):
    assert count_labels(examples / "readmission", "home", "site") == (99_343, 11_314)


def test_sepsis_gives_the_same_risks_by_the_commands_and_from_python(examples, shared_data):
    hours = pd.read_parquet(shared_data / "physionet2019" / "hours.parquet")
    hours = hours[pd.factorize(hours.stay)[0] % 12 == 0]
    (examples / "data").unlink()
    (examples / "data" / "physionet2019").mkdir(parents=True)
    hours.to_parquet(examples / "data" / "physionet2019" / "hours.parquet")
    directory = examples / "sepsis"
    for block in read_code_blocks(directory / "README.md", "sh"):
        run_block(block, directory)
    scores, from_python = (pd.read_csv(directory / name) for name in ("scores.csv", "python/scores.csv"))
    assert set(scores.stay_id) == set(hours.stay[hours.hospital == "B"].astype(scores.stay_id.dtype))
    pd.testing.assert_frame_equal(scores, from_python, atol=1e-5)

    guessed = (directory / "site" / "site.suggested.yaml").read_text().replace("\n#?", "\n")
    draft, final = yaml.safe_load(guessed), yaml.safe_load((directory / "site" / "site.yaml").read_text())
    draft["tables"]["codes"][0]["constants"]["system"] = "test"
    assert all(draft[key] == final[key] for key in ("tables", "measurements", "values", "outcomes"))


def test_real_images_with_the_pretrained_embedder(examples):
    scores, _ = run_readme(examples / "chest_xray")
    assert scores.risk.count() == 32 and scores.risk.std() > 0.02
