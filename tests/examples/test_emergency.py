"""The emergency department's example runs by its README, on a sixth of the visits."""

import shutil

import pandas as pd
from sklearn.metrics import roc_auc_score

import site_adapter
from tests.manuals import ROOT, read_code_blocks, run_block


def test_a_model_of_icd9_serves_a_site_with_only_its_own_codes(tmp_path, shared_data):
    data = tmp_path / "data" / "nhamcs_ed"
    data.mkdir(parents=True)
    shutil.copy(shared_data / "nhamcs_ed" / "code_labels.csv.gz", data)
    for name in ("ed2015.csv.gz", "ed2016.csv.gz"):
        pd.read_csv(shared_data / "nhamcs_ed" / name, dtype=str)[::6].to_csv(data / name, index=False)
    ignored = shutil.ignore_patterns("run", "*.key", "*.pub", "workspace.json")
    directory = shutil.copytree(ROOT / "examples" / "emergency", tmp_path / "emergency", ignore=ignored)
    for block in read_code_blocks(directory / "README.md", "sh")[:2]:
        run_block(block, directory)

    scored = pd.read_csv(directory / "scores.csv").merge(pd.read_csv(directory / "site" / "visits.csv"), on="stay_id")
    assert set(scored.signals) == {"features+graph+profiles"}
    assert roc_auc_score(scored.admitted, scored.risk) > 0.84
    matches = site_adapter.fit(directory / "site").match_table.set_index("description")
    assert matches.home["Pneumonia, unspecified organism"] in ("icd10:J18", "icd10:J09-J18")
