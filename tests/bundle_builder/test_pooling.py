"""Expected values are from metafor 4.8.0: `predict(rma(y, sei=s, method="REML", test="adhoc"))`."""

import html

import numpy as np
import pytest
from scipy.special import expit

from bundle.summary import Figure, OutcomeSummary, Summary
from bundle_builder.pooling import fit_random_effects
from tests.hospitals import run_home_command


def get_statistics(pooled):
    return pooled.mean, *pooled.interval, pooled.tau2, pooled.i2


def test_the_bcg_trials_match_metafor():
    # Colditz et al. (1994): cases and non-cases among the vaccinated, then among the controls.
    trials = np.array(
        [
            [4, 119, 11, 128], [6, 300, 29, 274], [3, 228, 11, 209], [62, 13536, 248, 12619], [33, 5036, 47, 5761],
            [180, 1361, 372, 1079], [8, 2537, 10, 619], [505, 87886, 499, 87892], [29, 7470, 45, 7232],
            [17, 1699, 65, 1600], [186, 50448, 141, 27197], [5, 2493, 3, 2338], [27, 16886, 29, 17825],
        ]
    )  # fmt: skip
    a, b, c, d = trials.T
    log_ratios, errors = np.log(a / (a + b) / (c / (c + d))), np.sqrt(1 / a - 1 / (a + b) + 1 / c - 1 / (c + d))
    pooled = fit_random_effects(log_ratios, errors)
    assert get_statistics(pooled) == pytest.approx((-0.714532, -1.108444, -0.320621, 0.313243, 0.922214), abs=2e-6)
    assert pooled.prediction_interval == pytest.approx((-1.996017, 0.566952), abs=2e-6)


@pytest.mark.parametrize(
    ("values", "errors", "expected"),
    [
        ([1.6, 0.8], [0.24, 0.2], (1.189, -3.891560, 6.269560, 0.2712, 0.8475)),
        ([1.59, 0.85, 0.98], [0.24, 0.19, 0.36], (1.142092, 0.078046, 2.206138, 0.116598, 0.646716)),
        ([0.24, 0.3, 0.35], [0.16, 0.15, 0.3], (0.281101, -0.161232, 0.723434, 0, 0)),
        ([1.1, 0.2, 0.9, 1.6, 0.7], [0.1, 0.4, 0.2, 0.3, 0.15], (0.935168, 0.393054, 1.477283, 0.099750, 0.747136)),
    ],
)
def test_a_few_sites_match_metafor(values, errors, expected):
    assert get_statistics(fit_random_effects(np.array(values), np.array(errors))) == pytest.approx(expected, abs=2e-6)


def test_the_command_pools_aurocs_on_the_logit_scale(tmp_path):
    for site, (logit, error) in enumerate([(1.59, 0.24), (0.85, 0.19), (0.98, 0.36)]):
        auroc = expit(logit)
        outcome = OutcomeSummary(
            signals="features" + "+recalibrated" * (site == 1),
            auroc=Figure(value=auroc, low=0.5, high=0.9, error=error * auroc * (1 - auroc)),
        )
        summary = Summary(format=1, bundle_id="0" * 64, task="task", site=f"site {site}", outcomes={"died": outcome})
        (tmp_path / f"{site}.json").write_text(summary.model_dump_json())
    result = run_home_command("pool", *tmp_path.glob("*.json"), "--out", tmp_path / "page.html")
    value, low, high = expit([1.142092, 0.078046, 2.206138])
    for text in (" ".join(result.stdout.split()), html.unescape((tmp_path / "page.html").read_text())):
        assert f"the AUROC is {value:.2f} ({low:.2f} to {high:.2f})" in text
        assert "with their own outcomes: 'site 1'." in text and "site 2" in text


def compute_coverage(errors, tau, run_count):
    """Return the share of intervals that contain the true mean, given a between-site standard deviation `tau`."""
    results = np.random.default_rng(0).normal(0, np.hypot(errors, tau), (run_count, len(errors)))
    low, high = np.array([fit_random_effects(values, errors).interval for values in results]).T
    return np.mean((low < 0) & (high > 0))


@pytest.mark.simulation
@pytest.mark.parametrize("sites", [2, 3, 5])
@pytest.mark.parametrize("tau", [0, 0.3, 0.6])
def test_intervals_cover_the_true_mean(sites, tau):
    # On the logit of AUROC, these are the errors of sites with about 300 events down to 20.
    assert compute_coverage(np.geomspace(0.08, 0.32, sites), tau, run_count=1_000) >= 0.93
