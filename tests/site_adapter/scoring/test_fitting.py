import numpy as np
import pytest
import yaml
from scipy.special import logit

import site_adapter
from site_adapter.scoring import fitting, risks
from tests.hospitals import edit_site, run_site_command


def test_fit_does_not_depend_on_the_block_size(workspace, monkeypatch):
    site = yaml.safe_load((workspace / "site.yaml").read_text())
    site |= {"expected_rates": {"deteriorated": 0.1}, "capacity": {"high": 5, "medium": 10}}
    (workspace / "site.yaml").write_text(yaml.safe_dump(site))
    single_block = site_adapter.fit(workspace, use_outcomes=True)
    monkeypatch.setattr(risks, "_BLOCK_SIZE", 100)
    monkeypatch.setattr(fitting, "_ADJUSTMENT_BLOCK_SIZE", 70)
    in_blocks = site_adapter.fit(workspace, use_outcomes=True)

    assert in_blocks.rate_shifts == pytest.approx(single_block.rate_shifts)
    assert in_blocks.tiers["deteriorated"] == pytest.approx(single_block.tiers["deteriorated"])
    actual, expected = (fit.adjustments["deteriorated"].correction.coefficients for fit in (in_blocks, single_block))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_expected_rate_shifts_the_intercept_and_removes_the_calibration_warning(workspace, hospital):
    hospital.stays.drop(columns="deteriorated").to_csv(workspace / "stays.csv", index=False)
    score_arguments = ("score", workspace, "--out", workspace / "scores.csv")
    assert "is not adjusted to this site" in run_site_command("fit", workspace).stderr
    assert "is not adjusted to this site" in run_site_command(*score_arguments).stderr
    before = site_adapter.score(workspace).dropna(subset="risk")
    edit_site(workspace, expected_rates={"deteriorated": 0.021})
    assert "not adjusted" not in run_site_command("fit", workspace).stderr + run_site_command(*score_arguments).stderr
    after = site_adapter.score(workspace).dropna(subset="risk")
    assert (after.risk.mean(), before.risk.mean() > 0.1) == (pytest.approx(0.021, rel=1e-3), True)
    assert np.ptp(logit(after.risk) - logit(before.risk)) < 1e-6
    assert after.signals.str.endswith("+rate").all()
