import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bundle_builder
from bundle.errors import DataError, UsageError
from bundle_builder.comparison.home_extract import HomeExtract
from bundle_builder.comparison.models import MODELS
from bundle_builder.comparison.trial import (
    BaselineInputs,
    BaselineSettings,
    Trial,
    classify_difference,
    encode_for_comparison,
)
from bundle_builder.model import splits
from bundle_builder.training.fitting import assign_periods
from bundle_builder.training.run_directory import load_run, save_run, verify_members
from site_adapter.features.cohort.outcomes import Labels
from tests.bundle_builder.comparison.wards import PRIMARY_DISEASES, TASK, simulate_ward_tables
from tests.hospitals import run_home_command


@pytest.fixture(scope="module")
def trial(wards):
    run = load_run(wards / "run")
    periods = assign_periods(TASK, run.dataset)
    home = encode_for_comparison(TASK, run.dataset, run.edges, periods)
    return Trial(home, BaselineInputs.from_home(home), "returned", periods, BaselineSettings(0.2, "", "cpu", 0))


def open_home_extract(directory):
    run = load_run(directory / "run")
    return HomeExtract(run, TASK, run.origin.site.with_directory(Path(run.origin.folder)), {}, directory / "run")


def test_every_study_recovers_the_simulated_effects(wards, tmp_path):
    result = bundle_builder.compare(wards / "run", edges=["demographics", "procedures", "diagnoses"], effort=0.2)
    studies = bundle_builder.compare(
        wards / "run", tmp_path / "page.html", models="lasso", first_codes=[3, 2], by="ward"
    )
    models = result.models.set_index("model")
    card = verify_members(load_run(wards / "run").members).card.outcomes["returned"].held_out.by_signals
    assert result.signals.groupby("signals").auroc.first().round(3).to_dict() == {k: v.auroc for k, v in card.items()}
    assert result.signals.query("added == 'codes' and signals == 'features+codes'").low.item() > 0
    assert set(models.index) == {
        *("Shipped model", "Plain GraphSAGE", "LASSO", "Random forest", "Boosted trees", "Late fusion"),
        *("Only columns of stays", "Only codes: diagnoses", "Existing score: score"),
    }
    assert models.auroc["Late fusion"] > models.auroc.filter(like="Only").max()
    assert np.allclose(models.difference[1:], models.auroc[1:] - models.auroc["Shipped model"])
    assert models.auroc["Plain GraphSAGE"] != models.auroc["Shipped model"]
    assert ((models.auroc_low < models.auroc) & (models.auroc < models.auroc_high)).all()

    losses = result.importance.query("subgroup == ''").pivot_table("auroc_lost", "variable", "model")
    assert len(losses.columns) == 4
    assert (losses.loc["codes: diagnoses"] > 0.08).all() and (losses.loc["noise"].abs() < 0.03).all()

    edges = result.edges.set_index("edges").auroc
    assert len(edges) == 3 and edges["diagnoses"] == edges["as shipped"] != edges["demographics"]
    assert any("'procedures' are left out" in note for note in result.notes)

    limited = studies.limited_codes.set_index("first_codes")
    assert limited.codes_per_node.to_dict() == {"all": 3, "2": 2, "3": 3}
    # Charlson reads the third diagnosis whatever k is, and so keeps much of its risk.
    assert limited.auroc["2"] > 0.6 and limited.difference["3"] == 0 and limited.verdict["3"] == "as good"

    subgroups = studies.subgroups.set_index(["test_set", "subgroup"])
    assert subgroups.verdict["whole"].to_dict() == {"ward: east": "worse", "ward: west": "worse"}
    assert (subgroups.nodes["balanced"] == 2 * subgroups.events["balanced"]).all()
    assert any("ward: annex is left out" in note for note in studies.notes)
    page = (tmp_path / "page.html").read_text()
    assert "Specialised models for ward: east" in page


def test_undertrained_baseline_gets_no_test_or_verdict(wards, tmp_path):
    options = {"models": "lasso,trees", "first_codes": [2], "by": "ward"}
    result = bundle_builder.compare(wards / "run", tmp_path / "page.html", effort=0.01, **options)
    tests = result.models.set_index("model")[["low", "high", "p"]]
    assert tests.loc["Boosted trees"].isna().all() and tests.loc["LASSO"].notna().all(axis=None)
    for study in (result.limited_codes.query("first_codes == '2'"), result.subgroups):
        assert list(study.verdict == "not tested") == list(study.model == "Boosted trees") == list(study.p.isna())
    page = (tmp_path / "page.html").read_text()
    assert "of 2 full-strength rivals" in page and "Boosted trees (weakened)" in page
    assert bundle_builder.compare(wards / "run", models="trees").models.p[1:].notna().all()


def test_command_trains_the_optional_baselines(wards, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("catboost")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "kidney", "heart", "hyperlipidemia"]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    options = ("--effort", 0.03, "--language-model", tmp_path)
    completed = run_home_command("compare", wards / "run", "--models", "catboost, distilbert,mlp", *options)
    assert completed.exit_code == 0, completed.output
    rows = {line.split()[0]: line.split() for line in reversed(completed.stdout.splitlines()) if line.strip()}
    assert rows["DistilBERT"][1:4] == ["(weakened)", "60", "60"] and float(rows["CatBoost"][4]) > 0.7
    assert "MLP with entity embeddings" in (wards / "run" / "comparison.html").read_text()


@pytest.mark.parametrize("name", ["lasso", "forest", "trees", "mlp"])
def test_baseline_learns_without_reading_test_labels(trial, name):
    trial = replace(trial, settings=replace(trial.settings, effort=3.0)) if name == "mlp" else trial
    flipped = np.where(trial.periods == splits.TEST, 1 - trial.labels, trial.labels)
    dataset = replace(trial.home.dataset, labels={"returned": Labels(flipped, np.zeros(len(flipped), bool))})
    flipped_trial = replace(trial, home=replace(trial.home, dataset=dataset))
    logits = MODELS[name].fit(trial).logits
    rows = trial.get_labelled_rows(splits.TEST)
    np.testing.assert_array_equal(logits, MODELS[name].fit(flipped_trial).logits)
    assert np.corrcoef(logits[rows], trial.labels[rows])[0, 1] > 0.3


def test_calibration_does_not_reverse_a_ranking(trial):
    logits = trial.calibrate_scores(-trial.labels[:, None])
    assert logits[trial.labels == 1].max() < logits[trial.labels == 0].min()


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(-0.005, 0.02, "as good"), (-0.008, -0.001, "as good"), (-0.05, 0.05, "unclear"), (-0.05, -0.001, "worse")],
)
def test_verdict_follows_the_non_inferiority_margin(low, high, expected):
    assert classify_difference({"low": low, "high": high}) == expected


def test_subgroups_follow_the_primary_diagnosis(wards):
    expected = simulate_ward_tables()["codes"].query("position == 1").code.map(PRIMARY_DISEASES)
    assert list(open_home_extract(wards).read_subgroups(["diagnosis"]).diagnosis.fillna("")) == list(
        expected.fillna("")
    )


def test_a_diagnosis_with_no_position_is_not_primary(wards):
    codes = simulate_ward_tables()["codes"]
    extract = replace(
        open_home_extract(wards), tables={"codes": codes.assign(position=codes.position.mask(codes.position == 1))}
    )
    with pytest.raises(UsageError, match="No stay has a primary diagnosis"):
        extract.read_subgroups(["diagnosis"])


def test_a_graph_model_loses_the_codes_beyond_k(wards):
    result = bundle_builder.compare(wards / "run", models=["shipped"], first_codes=[2])
    assert list(result.limited_codes.verdict) == ["", "worse"]
    assert result.limited_codes.auroc[0] == result.models.auroc[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--models", "laso"), "no model 'laso'. Choose from: "),
        (("--first-codes", "1-5"), "whole numbers"),
        (("--first-codes", "0"), "1 or more"),
        (("--first-codes", "3"), "nothing to limit"),
        (("--by", "returned"), "is an outcome"),
        (("--by", "floor"), "no column 'floor'"),
        (("--edges", "returned"), "is an outcome"),
        (("--effort", "0"), "above 0"),
        (("--device", "abacus"), "device 'abacus'"),
        (("--out", "page.pdf"), "must end in .html"),
    ],
)
def test_invalid_option_gives_a_usage_error(wards, options, message):
    completed = run_home_command("compare", wards / "run", *options)
    assert completed.exit_code == 2 and message in completed.stderr


@pytest.mark.parametrize("name", ["catboost", "distilbert"])
def test_a_missing_extra_gives_its_install_command(wards, monkeypatch, name):
    monkeypatch.setattr("bundle.errors.find_spec", lambda module: None)
    completed = run_home_command("compare", wards / "run", "--models", name)
    assert completed.exit_code == 2 and 'pip install ".[study]"' in completed.stderr


def write_modified_run(wards, directory, **changes):
    run = load_run(wards / "run")
    (directory / "run").mkdir()
    save_run(
        directory / "run",
        replace(run, **{k: change(run) for k, change in changes.items()}),
        verify_members(run.members),
    )
    return directory / "run"


def test_too_few_events_are_refused(wards, tmp_path):
    run = write_modified_run(wards, tmp_path, dataset=lambda run: run.dataset[:80])
    with pytest.raises(DataError, match="too few patients to compare"):
        bundle_builder.compare(run)


def test_moved_files_are_reported_and_can_be_given(wards, tmp_path):
    run = write_modified_run(wards, tmp_path, origin=lambda run: replace(run.origin, folder=str(tmp_path / "gone")))
    completed = run_home_command("compare", run, "--by", "floor")
    assert completed.exit_code == 2 and "with --site" in completed.stderr
    assert (
        "no column 'floor'"
        in run_home_command("compare", run, "--by", "floor", "--site", wards / "home/site.yaml").stderr
    )


@pytest.mark.parametrize(
    ("table", "column", "value", "part"),
    [
        ("stays", "marker", 9.0, "features"),
        ("stays", "returned", None, "outcomes"),
        ("stays", "discharged_at", "2024-01-02 12:00:00", "stays"),
        ("codes", "code", "G20", "codes"),
    ],
)
def test_a_changed_extract_is_refused(wards, tmp_path, table, column, value, part):
    path = shutil.copytree(wards / "home", tmp_path / "home") / f"{table}.csv"
    rows = pd.read_csv(path)
    rows.loc[1, column] = 1 - rows[column][1] if value is None else value
    rows.to_csv(path, index=False)
    with pytest.raises(UsageError, match=f"Home's {part} are no longer"):
        bundle_builder.compare(wards / "run", by=["ward"], site=tmp_path / "home" / "site.yaml")


def test_a_run_from_dataframes_needs_them_again(wards, tmp_path):
    tables = simulate_ward_tables(120)
    bundle_builder.train(TASK, wards / "home" / "site.yaml", tmp_path / "run", tables)
    with pytest.raises(UsageError, match=r"DataFrames \(codes, stays\)"):
        bundle_builder.compare(tmp_path / "run", by=["ward"])
    assert list(
        replace(open_home_extract(tmp_path), tables=tables).read_dataset(subgroups=["ward"]).subgroups.ward
    ) == list(tables["stays"].ward)
