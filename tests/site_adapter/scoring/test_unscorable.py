"""An equation with log(marker) gives no risk where `marker` is 0. All patients are synthetic."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import bundle_builder
import site_adapter
from bundle.errors import UsageError
from tests.hospitals import run_site_command, write_site

NO_RISK = "set aside: the model gives no risk for these values"
TASK = {
    "name": "equation",
    "predict_at": "admission",
    "outcomes": {"ill": {"kind": "column"}},
    "features": {"age": {"kind": "number", "range": [18, 110]}, "marker": {"kind": "number"}},
    "equations": {"ill": {"logit": "-4 + 0.04 * coalesce(age, 60) + log(coalesce(marker, 1))", "tiers": [0.2, 0.4]}},
}


def simulate_stays(year, count):
    """Simulate stays in which only a code reveals the `hidden` cause of the outcome."""
    rng = np.random.default_rng(year)
    stays = pd.DataFrame({"stay_id": [f"s{number:03}" for number in range(count)]})
    stays["patient_id"] = stays.stay_id
    stays["admitted_at"] = pd.date_range(f"{year}-01-01 08:10", periods=count, freq="7h")
    stays["discharged_at"] = stays.admitted_at + pd.Timedelta(days=2)
    stays["age"] = rng.integers(20, 95, count)
    stays["marker"] = rng.lognormal(size=count).round(2) + 0.01
    stays["hidden"] = rng.random(count) < 0.3
    return stays.assign(ill=(rng.random(count) < expit(compute_expected_logits(stays) - 0.5 + 3 * stays.hidden)) * 1)


def compute_expected_logits(stays):
    return -4 + 0.04 * stays.age + np.log(stays.marker)


SITE = simulate_stays(2022, 300)
SITE_WITH_ZERO = SITE.assign(marker=SITE.marker.mask(SITE.index == 5, 0))


def write_extract(directory, stays):
    directory.mkdir(exist_ok=True)
    stays.drop(columns="hidden").to_csv(directory / "stays.csv", index=False)
    rows = stays[["patient_id", "stay_id"]].assign(system="icd10cm", time=stays.admitted_at - pd.Timedelta("37min"))
    common = np.array(["I10", "E11.9", "J44.9"])[stays.index % 3]
    pd.concat([rows.assign(code=common), rows[stays.hidden].assign(code="C34.90")]).to_csv(
        directory / "codes.csv", index=False
    )
    write_site(directory, timezone="UTC", extract_end="2025-01-01", tables={"stays": "stays.csv", "codes": "codes.csv"})
    return directory


def export_bundle(directory, task, home):
    bundle_builder.train(task, home, directory / "run")
    bundle_builder.keygen(directory / "lab", None)
    bundle_builder.export(directory / "run", directory / "lab.key", directory / "m.bundle")
    return directory / "m.bundle", directory / "lab.pub"


@pytest.fixture(scope="module")
def equation_bundle(tmp_path_factory):
    return export_bundle(tmp_path_factory.mktemp("plain"), TASK, None)


@pytest.fixture(scope="module")
def adapted_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapted")
    home = write_extract(directory / "home", simulate_stays(2021, 500)) / "site.yaml"
    return export_bundle(directory, TASK | {"training": {"adapt": True}}, home)


def create_fitted_site(directory, bundle, stays, **options):
    site_adapter.init(write_extract(directory, stays), *bundle)
    site_adapter.fit(directory, **options)
    return directory


def test_an_unscorable_stay_is_set_aside_and_the_others_are_scored(tmp_path, equation_bundle):
    site = create_fitted_site(tmp_path / "site", equation_bundle, SITE_WITH_ZERO)
    result = run_site_command("score", site, "--out", tmp_path / "scores.csv")
    assert result.exit_code == 0 and f"299 scored, 1 {NO_RISK}" in result.output
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.status[5] == NO_RISK
    assert scores.loc[5, ["risk", "tier"]].isna().all()
    assert scores.risk.drop(5).to_numpy() == pytest.approx(expit(compute_expected_logits(SITE.drop(5))).to_numpy())


def test_an_unscorable_stay_is_excluded_from_evaluation(tmp_path, equation_bundle):
    site = create_fitted_site(tmp_path / "site", equation_bundle, SITE_WITH_ZERO)
    evaluation = site_adapter.evaluate(site)
    assert evaluation.flow.set_index("step").nodes[["All", NO_RISK.capitalize(), "Judged"]].tolist() == [300, 1, 299]
    others = SITE.drop(5)
    assert evaluation.metrics.value[0] == pytest.approx(roc_auc_score(others.ill, compute_expected_logits(others)))
    with pytest.raises(UsageError, match=NO_RISK):
        site_adapter.explain(site, "s005")
    assert site_adapter.explain(site, "s006").risk == pytest.approx(expit(compute_expected_logits(SITE)[6]))
    assert run_site_command("monitor", site).exit_code in (0, 1)
    assert "nan%" not in (site / "monitor.html").read_text()


def test_a_daily_run_scores_an_unscorable_stay_after_its_correction(tmp_path, equation_bundle):
    site = create_fitted_site(tmp_path / "site", equation_bundle, SITE_WITH_ZERO)
    now = SITE.admitted_at.iloc[-1].isoformat()
    assert site_adapter.score(site, daily=True, as_of=now).status[5] == NO_RISK
    write_extract(site, SITE)
    row = site_adapter.score(site, daily=True, as_of=now).iloc[5]
    assert (row.status, row.risk) == ("scored", pytest.approx(expit(compute_expected_logits(SITE)[5])))


def test_a_run_fails_if_many_stays_are_unscorable(tmp_path, equation_bundle):
    site = create_fitted_site(tmp_path / "site", equation_bundle, SITE)
    write_extract(site, SITE.assign(marker=SITE.marker.mask(SITE.index % 5 == 0, 0)))
    for command in (["score", site, "--out", tmp_path / "scores.csv"], ["fit", site]):
        result = run_site_command(*command)
        assert result.exit_code == 1 and "no risk from 0 to 1 for 60 of 300 predictions" in result.output


def test_an_adapted_equation_learns_from_codes(tmp_path, adapted_bundle):
    scores = site_adapter.score(create_fitted_site(tmp_path / "site", adapted_bundle, SITE))
    assert scores.signals.str.startswith("features+graph+").all()
    assert roc_auc_score(SITE.ill, scores.risk) > roc_auc_score(SITE.ill, compute_expected_logits(SITE)) + 0.05


@pytest.mark.parametrize("options", [{}, {"use_outcomes": True, "until": "2022-02-20"}])
def test_an_unscorable_stay_does_not_affect_other_risks_of_an_adapted_equation(tmp_path, adapted_bundle, options):
    with_stay = site_adapter.score(create_fitted_site(tmp_path / "with", adapted_bundle, SITE_WITH_ZERO, **options))
    without_stay = site_adapter.score(create_fitted_site(tmp_path / "without", adapted_bundle, SITE.drop(5), **options))
    assert with_stay.status[5] == NO_RISK
    assert with_stay.neighbours.drop(5).tolist() == without_stay.neighbours.tolist()
    assert with_stay.risk.drop(5).to_numpy() == pytest.approx(without_stay.risk.to_numpy(), abs=1e-6)
