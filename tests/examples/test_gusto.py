"""A published score, signed without any patient's data, in two of GUSTO-I's regions."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import bundle_builder
import site_adapter
from tests.manuals import ROOT, read_code_blocks, run_block


def test_the_timi_risk_index_is_validated_in_each_region_and_pooled(tmp_path, shared_data, monkeypatch):
    directory = shutil.copytree(
        ROOT / "examples" / "gusto", tmp_path / "gusto", ignore=shutil.ignore_patterns("regions", "run", "lab.*")
    )
    (tmp_path / "data").symlink_to(shared_data)
    monkeypatch.chdir(directory)
    run_block(read_code_blocks(directory / "README.md", "sh")[0], directory)
    runpy.run_path("regions.py")["main"]([6, 16])
    pooled = bundle_builder.pool(sorted(directory.glob("regions/*.json")))

    trial = pd.read_csv(shared_data / "gusto1" / "gusto.csv.gz")
    index = (trial.pulse * (trial.age / 10) ** 2 / trial.sysbp.clip(lower=1)).round(9)
    trial["risk"] = np.array([0.008, 0.019, 0.033, 0.073, 0.174])[np.searchsorted([12.5, 17.5, 22.5, 30], index)]
    metrics = pooled.sites.set_index(["site", "metric"]).value
    for region in (6, 16):
        rows, site = trial[trial.regl == region], f"region-{region:02}"
        scores = site_adapter.score(directory / "regions" / site)
        assert len(scores) == len(rows)
        assert scores.risk.to_numpy() == pytest.approx(rows.risk[scores.stay_id.astype(int)].to_numpy(), abs=1e-9)
        assert metrics[site, "auroc"] == pytest.approx(roc_auc_score(rows.day30, rows.risk), abs=0.006)
    assert pooled.estimates.sites.tolist() == [2, 2, 2]
