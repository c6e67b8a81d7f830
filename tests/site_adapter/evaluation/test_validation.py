"""`evaluate` on a synthetic site with outcomes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import bundle_builder
import site_adapter
from tests.hospitals import edit_site, run_site_command


def test_metrics_agree_with_scores(workspace, hospital):
    site_adapter.fit(workspace)
    scores = site_adapter.score(workspace).dropna(subset="risk").merge(hospital.stays, on="stay_id")
    assert run_site_command("evaluate", workspace, "--out", workspace / "report.json").exit_code == 0
    report = json.loads((workspace / "report.json").read_text())
    auroc = report["metrics"][0]
    assert auroc["low"] < auroc["value"] == pytest.approx(roc_auc_score(scores.deteriorated, scores.risk))
    counts = [row["nodes"] for row in report["flow"]]
    assert (counts[0], sum(counts[1:]), counts[-1]) == (len(hospital.stays), len(hospital.stays), len(scores))
    female = next(row for row in report["subgroups"] if row["level"] == "female")
    expected = (scores.query("sex == 'female' and deteriorated").tier != "high").mean()
    assert female["false_negative_rate"] == pytest.approx(expected)
    assert len(report["comparisons"]) == 5


@pytest.mark.parametrize("options", [["--use-outcomes"], ["--recalibrate", "intercept"], ["--recalibrate", "slope"]])
def test_fit_with_outcomes_is_evaluated_only_after_until(workspace, hospital, options):
    labels = hospital.stays.deteriorated | (np.random.default_rng(0).random(len(hospital.stays)) < 0.3)
    hospital.stays.assign(deteriorated=labels).to_csv(workspace / "stays.csv", index=False)
    site_adapter.fit(workspace)
    label_free = site_adapter.evaluate(workspace)
    assert run_site_command("fit", workspace, *options).exit_code == 0
    adjusted = site_adapter.evaluate(workspace)
    assert adjusted.cohort.nodes[0] == pytest.approx(label_free.cohort.nodes[0] / 2, abs=1)
    assert adjusted.comparisons.alternative[0] == "The label-free model"
    assert abs(adjusted.metrics.value[3] - 1) < 0.2 < 0.5 < label_free.metrics.value[3] - 1  # observed / expected
    shared_count = site_adapter.share(workspace).outcomes["deteriorated"].nodes
    assert shared_count == pytest.approx(adjusted.cohort.nodes[0], abs=10)


def test_capacity_sets_tier_shares(workspace):
    edit_site(workspace, capacity={"high": 5, "medium": 10})
    site_adapter.fit(workspace)
    shares = site_adapter.score(workspace).tier.value_counts(normalize=True)
    assert shares.to_dict() == pytest.approx({"high": 0.05, "medium": 0.1, "low": 0.85}, abs=0.005)


def test_small_sample_without_events_gives_valid_report(workspace, hospital):
    hospital.stays[:40].assign(deteriorated=0).to_csv(workspace / "stays.csv", index=False)
    site_adapter.fit(workspace)
    assert run_site_command("evaluate", workspace, "--out", workspace / "report.html").exit_code == 0
    assert "How well the model does is not estimable" in (workspace / "report.html").read_text()
    summary = site_adapter.share(workspace).outcomes["deteriorated"]
    assert summary.model_dump(exclude_defaults=True).keys() == {"signals"}


def test_harmful_recalibration_is_compared_with_unadjusted_model(workspace, hospital):
    stays = hospital.stays
    site_adapter.fit(workspace)
    scores = site_adapter.score(workspace).dropna(subset="risk").merge(stays, on="stay_id")
    labels = stays.deteriorated | (stays.admitted_at < stays.admitted_at.quantile(0.3))
    stays.assign(deteriorated=labels).to_csv(workspace / "stays.csv", index=False)
    site_adapter.fit(workspace, recalibrate="intercept")
    result = site_adapter.evaluate(workspace)
    evaluated = scores.sort_values("predicted_at").tail(result.cohort.nodes[0])
    reason = result.verdicts.set_index("topic").reason["Size of the risks"]
    assert f"the model gives {evaluated.deteriorated.sum() / evaluated.risk.sum():.2f} (" in reason
    assert "a fit without outcomes would give risks of a better size" in reason


def test_expected_rate_is_disclosed_in_every_output_and_causes_no_drift(workspace):
    site_adapter.fit(workspace, until="2023-06-01")
    unshifted = site_adapter.monitor(workspace)
    edit_site(workspace, expected_rates={"deteriorated": 0.4})
    site_adapter.fit(workspace, until="2023-06-01")
    shifted = site_adapter.monitor(workspace, out=workspace / "monitor.html")
    pd.testing.assert_frame_equal(shifted.drift, unshifted.drift)
    assert shifted.alerts == []
    output = run_site_command("share", workspace, "--out", workspace / "summary.json").stdout
    bundle_builder.pool([workspace / "summary.json"], workspace / "pool.html")
    site_adapter.evaluate(workspace, out=workspace / "report.html")
    for text in (output, *((workspace / f"{name}.html").read_text() for name in ("monitor", "pool", "report"))):
        assert "partly by construction" in text
