"""The snapshot spares a command the previous one's work, and never changes its result. The data is synthetic."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import site_adapter
from site_adapter.pipeline import run as pipeline_run
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.scoring import risks
from site_adapter.scoring.risks import score_nodes
from site_adapter.storage.archive import FORMAT
from site_adapter.storage.workspace import SerializedFit, open_workspace
from tests.hospitals import edit_site
from tests.site_adapter.storage.exports import delete_caches


def evaluate_to_json(workspace):
    return json.loads(site_adapter.evaluate(workspace).to_json())


def test_check_reads_the_extract_once_for_fit_score_and_share(workspace, monkeypatch, tmp_path):
    calls = []
    read_extract = pipeline_run.read_extract
    monkeypatch.setattr(
        pipeline_run, "read_extract", lambda *args, **kwargs: calls.append(1) or read_extract(*args, **kwargs)
    )
    edit_site(workspace, edges={"embedder": "static"})
    unchecked = shutil.copytree(workspace, tmp_path / "unchecked")
    assert site_adapter.check(workspace).ok
    fit = site_adapter.fit(workspace)
    scores = site_adapter.score(workspace)
    site_adapter.share(workspace)
    assert len(calls) == 1
    assert len(list(workspace.glob("snapshot-*"))) == 1
    assert SerializedFit.from_fit(site_adapter.fit(unchecked)).digest == SerializedFit.from_fit(fit).digest
    pd.testing.assert_frame_equal(site_adapter.score(unchecked), scores)


def test_fit_uses_no_description_from_after_its_cutoff(workspace, hospital):
    codes = hospital.codes[hospital.codes.system == "drug"]
    cutoff = pd.Timestamp("2023-04-01")
    descriptions = codes.code.where(codes.time < cutoff, "renamed " + codes.code)
    local_codes = codes.assign(system="orders", code=pd.factorize(codes.code)[0], description=descriptions)
    local_codes.to_csv(workspace / "codes.csv", index=False)
    edit_site(workspace, edges={"embedder": "static"})
    assert site_adapter.fit(workspace).match_table.description.str.startswith("renamed").all()
    for options in ({}, {"recalibrate": "intercept"}):
        matched = site_adapter.fit(workspace, until=cutoff, **options).match_table.description
        assert len(matched) and set(matched) <= set(codes.code)


def test_evaluate_after_score_reads_no_long_table_and_scores_nothing(workspace, hospital, caplog, monkeypatch):
    """The findings come from a long table, from an outcome and from a subgroup."""
    monkeypatch.setattr(risks, "_BLOCK_SIZE", 300)
    stays = hospital.stays.assign(deteriorated=hospital.stays.deteriorated | (hospital.stays.index % 4 > 0))
    stays.to_csv(workspace / "stays.csv", index=False)
    labs = hospital.measurements.copy()
    labs.loc[labs.index[labs.name == "creatinine"][0], "value"] = 999
    is_female = labs.patient_id.isin(stays.patient_id[stays.sex == "female"])
    labs[~(is_female & (labs.name == "lactate"))].to_csv(workspace / "measurements.csv", index=False)
    site_adapter.fit(workspace)
    delete_caches(workspace)  # so that `score` has nodes that were never stored
    site_adapter.score(workspace)
    file_count = len(list(workspace.iterdir()))
    caplog.clear()
    with caplog.at_level(logging.INFO, "allograph"):
        cached = evaluate_to_json(workspace)
        monitoring = site_adapter.monitor(workspace)
    assert "Reading stays.csv" in caplog.text
    assert "Reading codes.csv" not in caplog.text and "Scoring" not in caplog.text
    assert len(list(workspace.iterdir())) == file_count
    assert len(cached["findings"]) >= 3, cached["findings"]
    monkeypatch.undo()
    delete_caches(workspace)
    assert evaluate_to_json(workspace) == cached
    assert site_adapter.monitor(workspace).verdicts == monitoring.verdicts


def test_explanation_from_cached_nodes_equals_the_uncached_one(workspace, hospital, caplog):
    """The patient has earlier stays, and some neighbours' outcomes are not known yet."""
    stays = hospital.stays[hospital.stays.discharged_at - hospital.stays.admitted_at > pd.Timedelta("2D")]
    stay_id = stays[stays.groupby("patient_id").cumcount() >= 1].stay_id.iloc[2]
    site_adapter.fit(workspace)
    with caplog.at_level(logging.INFO, "allograph"):
        cached = site_adapter.explain(workspace, stay_id)
    assert "only the outcomes are checked now" in caplog.text
    assert cached.own_groups.earlier.any() and cached.neighbours.outcome.isna().any()
    delete_caches(workspace)
    for name, expected in vars(site_adapter.explain(workspace, stay_id)).items():
        if isinstance(expected, pd.DataFrame):
            pd.testing.assert_frame_equal(getattr(cached, name), expected)
        else:
            assert getattr(cached, name) == expected


def test_invalid_outcomes_stop_an_evaluation_of_cached_nodes(workspace, hospital):
    hospital.stays.assign(deteriorated="perhaps").to_csv(workspace / "stays.csv", index=False)
    site_adapter.fit(workspace)
    with pytest.raises(site_adapter.ChecksFailed) as cached:
        site_adapter.evaluate(workspace)
    delete_caches(workspace)
    with pytest.raises(site_adapter.ChecksFailed) as uncached:
        site_adapter.evaluate(workspace)
    assert cached.value.findings == uncached.value.findings


def test_duplicate_stays_that_differ_only_in_their_outcome_score_alike_after_check(workspace, hospital):
    stays = hospital.stays
    duplicates = stays[100:103].assign(deteriorated=1 - stays.deteriorated.astype(int))
    pd.concat([stays.astype({"deteriorated": int}), duplicates]).to_csv(workspace / "stays.csv", index=False)
    edit_site(workspace, edges={"embedder": "static"})
    site_adapter.fit(workspace)
    expected = site_adapter.score(workspace)
    site_adapter.check(workspace)
    pd.testing.assert_frame_equal(site_adapter.score(workspace), expected)


def test_cached_predictions_are_never_stale(workspace):
    """Each change is the smallest of its kind, and the oracle is scoring without the cache."""

    def get_logits(transform=lambda dataset: dataset):
        with open_workspace(workspace) as opened:
            fit = opened.load_fit()
            dataset = transform(opened.load_dataset(PipelineOptions(plan=fit.plan), None).dataset)
            logits = opened.get_predictions(fit, dataset).logits["deteriorated"].tolist()
        assert logits == score_nodes(opened.bundle, fit, dataset).logits["deteriorated"].tolist()
        return logits

    def swap_rows(groups):
        return groups[np.r_[0:100, 101, 100, 102 : groups.indicator_matrix.shape[0]]]

    fit = site_adapter.fit(workspace)
    baseline = get_logits()
    for transform in (
        lambda dataset: replace(dataset, values=dataset.values.assign(age=dataset.values.age + 9)),
        lambda dataset: replace(dataset, nodes=dataset.nodes.assign(patient_id="P1")),
        lambda dataset: replace(dataset, history=swap_rows(dataset.history)),
        lambda dataset: replace(dataset, windows=list(map(swap_rows, dataset.windows))),
    ):
        assert get_logits(transform) != baseline == get_logits()
    (path,) = workspace.glob("snapshot-*")
    path.write_bytes(path.read_bytes()[:2_000])
    assert get_logits() == baseline
    with open_workspace(workspace) as opened:
        opened.save_fit(replace(fit, rate_shifts={"deteriorated": 1.0}))
    assert get_logits() == pytest.approx(np.add(baseline, 1))


@pytest.mark.parametrize("change", [{"format": FORMAT - 1}, {"format": FORMAT + 1}, {"tree": np.zeros(3)}])
def test_snapshot_of_another_format_is_rebuilt(workspace, change):
    edit_site(workspace, edges={"embedder": "static"})
    site_adapter.fit(workspace)
    expected = site_adapter.score(workspace)
    (path,) = workspace.glob("snapshot-*")
    # If this file were read, its zeroed arrays would change every risk.
    with np.load(path) as arrays:
        content = {name: 0 * array if array.dtype.kind == "f" else array for name, array in arrays.items()}
    np.savez(path, **content | change)
    pd.testing.assert_frame_equal(site_adapter.score(workspace), expected)
