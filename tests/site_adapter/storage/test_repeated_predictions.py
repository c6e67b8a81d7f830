"""Daily runs of a task with repeated predictions. The hospital is synthetic."""

import shutil

import pandas as pd
import pytest

import bundle_builder
import site_adapter
from bundle_builder.demo.synthetic import simulate
from bundle_builder.training import steps
from tests.hospitals import write_hospital
from tests.site_adapter.storage.exports import DAY, HOUR, assert_matches_batch, export_known_rows

pytestmark = pytest.mark.simulation

HOSPITAL = simulate(300, seed=7, days=40)
NOW = pd.Timestamp("2023-01-25 06:00")
TASK = {
    "name": "repeats",
    "predict_at": {"every": "12h", "from": "admission + 12h", "until": "admission + 5d"},
    "outcomes": {"deteriorated": {"kind": "column"}},
    "features": {
        "age": {"kind": "number"},
        "highest": {"kind": "max", "measurement": "pulse"},
        "taken": {"kind": "count", "measurement": "pulse"},
        "doubled": {"kind": "formula", "formula": "2 * highest"},
        "admissions": {"kind": "earlier_stays"},
    },
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repeats")
    write_hospital(simulate(300, seed=8), directory / "home", edges={"embedder": "static"})
    bundle_builder.keygen(directory / "home", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "_MAX_REPEATED_NODES", 500)
        assert bundle_builder.train(TASK, directory / "home/site.yaml", directory / "run").card.nodes == 500
    bundle_builder.export(directory / "run", directory / "home.key", directory / "model.bundle")
    write_hospital(HOSPITAL, directory / "site", edges={"embedder": "static"})
    site_adapter.init(directory / "site", directory / "model.bundle", directory / "home.pub")
    site_adapter.fit(directory / "site", tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    return directory / "site"


@pytest.fixture
def site(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "site")


def test_risks_after_a_late_entered_discharge_are_withdrawn(site):
    tables = export_known_rows(HOSPITAL, NOW)
    stays = tables["stays"]
    unentered = stays.assign(discharged_at=stays.discharged_at.where(stays.discharged_at < NOW - 2 * DAY))
    first = site_adapter.score(site, as_of=NOW, daily=True, tables=tables | {"stays": unentered}).dropna(subset="risk")
    later = {"as_of": NOW + 12 * HOUR, "tables": export_known_rows(HOSPITAL, NOW + 12 * HOUR)}
    daily, batch = site_adapter.score(site, daily=True, **later), site_adapter.score(site, **later)
    mistaken = set(first.node_id) - set(batch.dropna(subset="risk").node_id)
    assert len(mistaken) >= 5
    assert mistaken <= set(daily.node_id[daily.risk.isna()])
    assert_matches_batch(daily.dropna(subset="risk"), batch)


def test_window_without_a_returning_patients_stay_stops_the_run(site):
    site_adapter.score(site, as_of=NOW, daily=True, tables=export_known_rows(HOSPITAL, NOW))
    tables = export_known_rows(HOSPITAL, NOW + DAY)
    recent = tables["stays"][tables["stays"].admitted_at > NOW - 9 * DAY]
    with pytest.raises(site_adapter.ChecksFailed, match="would not be counted") as failure:
        site_adapter.score(site, as_of=NOW + DAY, daily=True, tables=tables | {"stays": recent})
    assert "history-lost" in {finding.code for finding in failure.value.findings}


def test_zero_count_does_not_hide_a_truncated_file(site):
    tables = export_known_rows(HOSPITAL, NOW)
    labs = tables["measurements"].sort_values("patient_id")
    report = site_adapter.check(site, tables=tables | {"measurements": labs[: len(labs) * 8 // 10]})
    assert ("feed-changed", "error", "measurements") in {
        (finding.code, finding.severity, finding.subject) for finding in report.findings
    }


def test_one_long_stay_without_results_is_not_a_truncated_file(site):
    tables = export_known_rows(HOSPITAL, NOW)
    stays, labs = tables["stays"], tables["measurements"]
    patient_id = stays[(stays.admitted_at < NOW - 5 * DAY) & ~(stays.discharged_at < NOW)].patient_id.iloc[-1]
    assert site_adapter.check(site, tables=tables | {"measurements": labs[labs.patient_id != patient_id]}).ok
