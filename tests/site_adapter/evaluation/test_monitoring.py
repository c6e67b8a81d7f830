"""`monitor` on synthetic extracts with injected changes."""

import numpy as np
import pytest

import site_adapter
from bundle_builder.demo.synthetic import simulate
from site_adapter.evaluation.verdicts import Status
from tests.hospitals import run_site_command, write_hospital


def test_each_injected_change_alerts_and_stable_data_does_not(workspace):
    hospital = simulate(3_000, seed=8, days=300)
    site_adapter.fit(workspace, until="2023-07-01", tables=hospital.tables)
    assert site_adapter.monitor(workspace, tables=hospital.tables).alerts == []
    labs, codes, stays = hospital.measurements, hospital.codes, hospital.stays
    is_recent = stays.admitted_at > "2023-10"
    is_recent_drug = (codes.time > "2023-10") & (codes.system == "drug")
    labels = stays.deteriorated.mask(is_recent, stays.age < 50).astype(int)
    changes = {
        "'lactate' is missing": {"measurements": labs[(labs.name != "lactate") | (labs.time < "2023-10")]},
        "'creatinine' is missing": {"measurements": labs[(labs.name != "creatinine") | (labs.time < "2023-10")]},
        "'age' has drifted": {"stays": stays.assign(age=stays.age.mask(is_recent, stays.age / 4 + 70))},
        "new to the fit": {"codes": codes.assign(code=codes.code.mask(is_recent_drug, "new"))},
        "are usual": {"stays": stays[~is_recent | (stays.index % 4 == 0)]},
        "The AUROC": {"stays": stays.assign(deteriorated=labels)},
    }
    for expected, tables in changes.items():
        assert expected in " ".join(site_adapter.monitor(workspace, tables=hospital.tables | tables).alerts)
    for name, table in (hospital.tables | changes["new to the fit"]).items():
        table.to_csv(workspace / f"{name}.csv", index=False)
    assert run_site_command("monitor", workspace).exit_code == 1


@pytest.mark.parametrize("until", ["2023-07-01", "2023-10-01"])
def test_recalibration_causes_no_alert_but_later_rate_change_does(workspace, until):
    hospital = simulate(4_000, seed=8, days=300)
    original_labels = hospital.stays.deteriorated
    stays = hospital.stays.assign(deteriorated=original_labels | (hospital.stays.index % 3 == 0))
    tables = hospital.tables | {"stays": stays}
    site_adapter.fit(workspace, until=until, recalibrate="intercept", tables=tables)
    assert site_adapter.monitor(workspace, tables=tables).alerts == []
    tables["stays"] = stays.assign(deteriorated=stays.deteriorated.mask(stays.admitted_at > "2023-10", original_labels))
    assert "were likely" in " ".join(site_adapter.monitor(workspace, tables=tables).alerts)


def test_year_of_shuffled_outcomes_within_fit_still_alerts(workspace):
    hospital = simulate(3_000, seed=2)
    write_hospital(hospital, workspace)
    site_adapter.fit(workspace)
    stable = run_site_command("monitor", workspace)
    assert (stable.exit_code, "All 5 tests passed" in stable.stdout) == (0, True), stable.output
    stays = hospital.stays.copy()
    is_recent = stays.admitted_at >= "2024"
    stays.loc[is_recent, "deteriorated"] = np.random.default_rng(0).permutation(stays.deteriorated[is_recent])
    stays.to_csv(workspace / "stays.csv", index=False)
    shuffled = run_site_command("monitor", workspace)
    assert (shuffled.exit_code, "Alert: The AUROC of 'deteriorated'" in shuffled.stdout) == (1, True)
    assert "Ranking in each period" in (workspace / "monitor.html").read_text()


def test_single_prediction_is_not_tested(workspace, hospital):
    site_adapter.fit(workspace)
    stay_id = site_adapter.score(workspace).dropna(subset="risk").stay_id.iloc[-1]
    hospital.stays[hospital.stays.stay_id == stay_id].to_csv(workspace / "stays.csv", index=False)
    result = site_adapter.monitor(workspace, out=workspace / "page.html")
    assert {verdict.status for verdict in result.verdicts} == {Status.NOT_TESTED}
    assert "This is not an all-clear" in (workspace / "page.html").read_text()
