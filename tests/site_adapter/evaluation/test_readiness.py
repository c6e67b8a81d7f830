"""`evaluate` on a synthetic site without outcomes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle.schema import CategoryEncoding, NumberEncoding
from bundle_builder.demo.synthetic import simulate
from site_adapter.evaluation.readiness import match_distribution
from tests.hospitals import run_site_command


@pytest.fixture(scope="module")
def unlabelled_tables():
    """Another hospital with home's case mix."""
    hospital = simulate(1_200, seed=21, days=240)
    return hospital.tables | {"stays": hospital.stays.drop(columns="deteriorated")}


def test_misscaled_feature_ranks_first_with_its_true_effect(workspace, unlabelled_tables):
    """As when the motor score is mapped as the Glasgow scale, each value is plausible and all are too low."""
    site_adapter.fit(workspace, tables=unlabelled_tables)
    correct_mean = site_adapter.score(workspace, tables=unlabelled_tables).risk.mean()
    labs = unlabelled_tables["measurements"]
    misscaled = labs.assign(value=labs.value.mask(labs.name == "creatinine", labs.value * 0.6))
    for name, table in (unlabelled_tables | {"measurements": misscaled}).items():
        table.to_csv(workspace / f"{name}.csv", index=False)
    scores = site_adapter.score(workspace).dropna(subset="risk")

    output = run_site_command("evaluate", workspace, "--out", workspace / "report.html").stdout
    page = re.sub(r"(?s)<style>.*?</style>", "", (workspace / "report.html").read_text())
    for text in (output, page):
        assert re.search(r"\b(age|sex|creatinine|lactate|hemoglobin|pulse)\b", text)[0] == "creatinine"
        assert "is not adjusted to this site" in text and "would need about" in text
        assert not re.search(r"(?i)\b(nodes?|degree|external validation|AUROC (is |of )?0)", text)
    result = site_adapter.evaluate(workspace, out=workspace / "report.json")
    largest = json.loads((workspace / "report.json").read_text())["readiness"]["differences"][0]
    assert largest["item"] == "creatinine"
    assert largest["effect"] == pytest.approx(scores.risk.mean() - correct_mean, rel=0.15)
    assert result.metrics.value.isna().all() and set(result.verdicts.status) == {"not tested"}
    scored = result.readiness.risks.set_index("where").loc["as scored"]
    assert (scored.mean_risk, scored.high) == pytest.approx((scores.risk.mean(), (scores.tier == "high").mean()))


def test_code_on_every_stay_ranks_first(workspace, unlabelled_tables):
    stays = unlabelled_tables["stays"]
    codes = pd.DataFrame(
        {"patient_id": stays.patient_id, "time": stays.admitted_at, "system": "drug", "code": "oxygen"}
    )
    tables = unlabelled_tables | {"codes": pd.concat([unlabelled_tables["codes"], codes])}
    site_adapter.fit(workspace, tables=tables)
    largest = site_adapter.evaluate(workspace, tables=tables).readiness.differences.iloc[0]
    assert (largest["item"], largest.here, largest.effect > 0) == ("drug:oxygen", "100.0% of stays", True)


def test_format_1_bundle_supports_readiness(tmp_path):
    site = shutil.copytree(Path(__file__).parents[2] / "stored" / "format-1" / "site", tmp_path / "site")
    stays = pd.read_parquet(site / "stays.parquet")
    stays.drop(columns="deteriorated").assign(age=stays.age / 4 + 75).to_parquet(site / "stays.parquet")
    shutil.rmtree(site / "record")
    assert site_adapter.evaluate(site).readiness.differences["item"][0] == "age"


def test_mapping_matches_missing_rate_and_category_shares():
    numbers = pd.Series([np.nan] * 60 + [5.0] * 40)
    mapped = match_distribution(numbers, NumberEncoding(missing_rate=0.1, knots=[1, 3], ranks=[0.25, 0.75]))
    assert (mapped.isna().sum(), mapped[60:].tolist()) == (10, [2] * 40)
    categories = pd.Series(["a"] * 90 + [None] * 10, dtype="str")
    mapped = match_distribution(categories, CategoryEncoding(missing_rate=0.2, shares={"a": 0.5, "b": 0.5}))
    assert (mapped.value_counts().to_dict(), mapped[90:].isna().all()) == ({"a": 40, "b": 40}, True)
