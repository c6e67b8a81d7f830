import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import site_adapter
from bundle_builder.demo.synthetic import simulate
from tests.hospitals import edit_site, run_site_command


def compute_auroc(scores, stays):
    joined = scores.dropna(subset="risk").merge(stays, on="stay_id")
    return roc_auc_score(joined.deteriorated, joined.risk)


def test_commands_score_every_stay(workspace, hospital, tmp_path):
    fitted = run_site_command("fit", workspace)
    assert all(phrase in fitted.stdout for phrase in ("of the variation", "Mean degree", "Home", "resemble"))
    for name in ("scores.csv", "scores.parquet"):
        assert run_site_command("score", workspace, "--out", tmp_path / name).exit_code == 0
    scores = pd.read_csv(tmp_path / "scores.csv", dtype={"patient_id": str, "risk": object}).astype({"risk": float})
    assert " ".join(scores) == "node_id stay_id patient_id predicted_at outcome risk tier neighbours signals status"
    assert sorted(scores.stay_id) == sorted(hospital.stays.stay_id)
    assert (scores.risk.notna() == (scores.status == "scored")).all()
    np.testing.assert_array_equal(scores.risk, pd.read_parquet(tmp_path / "scores.parquet").risk)
    assert set(scores.signals.dropna()) == {"features+graph+codes"}
    assert scores.groupby("tier").risk.mean().sort_values().index.tolist() == ["low", "medium", "high"]
    assert compute_auroc(scores, hospital.stays) > 0.65


def test_dataframes_give_the_same_scores_as_files_and_need_no_outcome(workspace, hospital):
    site_adapter.fit(workspace)
    from_files = site_adapter.score(workspace)
    tables = hospital.tables | {"stays": hospital.stays.drop(columns="deteriorated")}
    site_adapter.fit(workspace, tables=tables)
    pd.testing.assert_frame_equal(site_adapter.score(workspace, tables=tables), from_files)
    with pytest.raises(site_adapter.ChecksFailed, match="outcome-unknown"):
        site_adapter.fit(workspace, use_outcomes=True, tables=tables)


def test_check_and_score_import_no_torch(workspace):
    edit_site(workspace, edges={"embedder": "temporal"})
    site_adapter.fit(workspace, use_outcomes=True)
    program = f"""
import sys
from site_adapter.cli.app import app
for arguments in (["check", "{workspace}"], ["score", "{workspace}", "--out", "{workspace}/scores.csv"]):
    assert not app(arguments, standalone_mode=False)
assert "onnxruntime" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert pd.read_csv(workspace / "scores.csv").risk.notna().any()


def test_a_site_without_codes_or_optional_features_is_still_scored(workspace, hospital):
    edit_site(workspace, tables={"stays": "stays.csv", "measurements": "measurements.csv"}, absent=["lactate", "pulse"])
    assert site_adapter.fit(workspace).absent == ["lactate", "pulse"]
    scores = site_adapter.score(workspace).dropna(subset="risk")
    assert (set(scores.signals), set(scores.neighbours)) == ({"features"}, {0})
    assert compute_auroc(scores, hospital.stays) > 0.65


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_code_names_disable_the_codes_signal(workspace, hospital, seed):
    codes, rng = hospital.codes.copy(), np.random.default_rng(seed)
    for _, system_codes in codes.groupby("system"):
        names = system_codes.code.unique()
        codes.loc[system_codes.index, "code"] = system_codes.code.map(
            dict(zip(names, rng.permutation(names), strict=True))
        )
    assert "codes" not in site_adapter.fit(workspace, tables={"codes": codes}).signals


def test_code_term_is_shrunk_if_coding_frequencies_differ(workspace, hospital):
    codes = hospital.codes
    sparse_codes = codes[(codes.system == "drug") | (codes.index % 12 == 0)]
    baseline, different = (
        site_adapter.fit(workspace, tables={"codes": table}).code_term for table in (codes, sparse_codes)
    )
    assert baseline.signal == different.signal == "codes"
    assert baseline.strength > 0.9 > 0.7 > different.strength


def test_local_codes_are_matched_by_profile(workspace):
    other = simulate(3_000, seed=3)
    tables = other.tables | {"codes": other.codes.assign(system="own")}
    assert site_adapter.fit(workspace, tables=tables).signals == ["graph", "profiles"]
    assert compute_auroc(site_adapter.score(workspace, tables=tables), other.stays) > 0.72


def test_past_outcomes_correct_only_later_nodes(workspace):
    other = simulate(2_500, seed=4)
    # Here men are at far higher risk, which home's model cannot know.
    has_extra_event = (other.stays.sex == "male") & (np.random.default_rng(0).random(len(other.stays)) < 0.4)
    stays = other.stays.assign(deteriorated=other.stays.deteriorated | has_extra_event)
    tables = other.tables | {"stays": stays}
    site_adapter.fit(workspace, until="2024-01-01", tables=tables)
    before = site_adapter.score(workspace, tables=tables)
    site_adapter.fit(workspace, until="2024-01-01", use_outcomes=True, tables=tables)
    after = site_adapter.score(workspace, tables=tables)
    later = after.predicted_at >= "2024-01-01"
    pd.testing.assert_frame_equal(after[~later], before[~later])
    assert compute_auroc(after[later], stays) > compute_auroc(before[later], stays) + 0.05
    rate = after[later].dropna(subset="risk").merge(stays, on="stay_id")[["risk", "deteriorated"]].mean()
    assert rate.risk == pytest.approx(rate.deteriorated, abs=0.06)
    assert before.risk[later].mean() < rate.deteriorated - 0.1


def test_a_signal_that_significantly_lowers_auroc_is_dropped(workspace):
    other = simulate(2_500, seed=5)
    site_adapter.fit(workspace, tables=other.tables)
    with_codes = site_adapter.score(workspace, tables=other.tables).set_index("stay_id").risk
    stays = other.stays.assign(deteriorated=other.stays.stay_id.map(with_codes < with_codes.median()))
    fit = site_adapter.fit(workspace, use_outcomes=True, tables=other.tables | {"stays": stays})
    assert "codes" in fit.signals
    assert "codes" not in fit.adjustments["deteriorated"].signals


def test_random_outcomes_give_chance_auroc(workspace):
    other = simulate(4_000, seed=6)
    stays = other.stays.assign(deteriorated=np.random.default_rng(0).random(len(other.stays)) < 0.3)
    tables = other.tables | {"stays": stays}
    site_adapter.fit(workspace, use_outcomes=True, tables=tables)
    assert compute_auroc(site_adapter.score(workspace, tables=tables), stays) == pytest.approx(0.5, abs=0.03)


def test_a_stale_fit_is_rejected(workspace):
    assert "has no fit" in run_site_command("score", workspace, "--out", workspace / "s.csv").stderr
    site_adapter.fit(workspace)
    edit_site(workspace, extract_end="2026-01-31")
    assert run_site_command("score", workspace, "--out", workspace / "s.csv").exit_code == 0
    edit_site(workspace, absent=["pulse"])
    assert "no longer matches" in run_site_command("score", workspace, "--out", workspace / "s.csv").stderr


def test_files_are_read_again_whenever_their_content_changes(workspace):
    site_adapter.fit(workspace)
    assert "are unchanged" in run_site_command("score", workspace, "--out", workspace / "s.csv").stderr
    before, file = site_adapter.score(workspace), workspace / "stays.csv"
    file_status = file.stat()
    file.write_text(file.read_text().replace(",71.0,", ",17.0,"))
    os.utime(file, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    assert site_adapter.score(workspace).risk.count() < before.risk.count()


def test_a_workspace_can_be_moved_and_is_private(workspace, tmp_path):
    site_adapter.fit(workspace)
    expected = site_adapter.score(workspace)
    moved = shutil.move(workspace, tmp_path / "moved [copy]")
    pd.testing.assert_frame_equal(site_adapter.score(moved), expected)
    assert (tmp_path / "moved [copy]").stat().st_mode & 0o077 == 0


def test_ids_are_escaped_against_spreadsheet_formulas(workspace, hospital):
    stays = hospital.stays.assign(stay_id=hospital.stays.stay_id.replace(hospital.stays.stay_id[0], "=1+1"))
    site_adapter.fit(workspace)
    scores = site_adapter.score(workspace, out=workspace / "s.csv", tables={"stays": stays})
    assert "=1+1" in set(scores.stay_id)
    assert "'=1+1" in set(pd.read_csv(workspace / "s.csv").stay_id)
