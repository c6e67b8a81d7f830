import json

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import bundle_builder
import site_adapter
from bundle import DataError, Task
from bundle.archive import unpack_archive
from bundle_builder.demo.synthetic import simulate
from site_adapter import Site
from tests.hospitals import DEMO_TASK

HOME = Site.model_validate({"timezone": "UTC", "extract_end": "2026-01-01", "edges": {"embedder": "static"}})


def build_demo_task(**changes):
    return Task.model_validate(yaml.safe_load(DEMO_TASK.read_text()) | changes)


def ship_and_score(directory, shipped, hospital, **settings):
    bundle_builder.export(directory / "run", shipped / "home.key", directory / "model.bundle")
    site_adapter.init(directory / "site", directory / "model.bundle", shipped / "home.pub")
    (directory / "site" / "site.yaml").write_text(yaml.safe_dump({"timezone": "UTC"} | settings))
    site_adapter.fit(directory / "site", tables=hospital.tables)
    return (
        site_adapter.score(directory / "site", tables=hospital.tables)
        .dropna(subset="risk")
        .merge(hospital.stays, on="stay_id")
    )


def test_random_labels_give_chance_at_home_and_at_a_site(tmp_path, shipped):
    home, site, rng = simulate(5_000, seed=1), simulate(2_500, seed=2), np.random.default_rng(0)
    for hospital in (home, site):
        hospital.stays["deteriorated"] = rng.random(len(hospital.stays)) < 0.3
    model = bundle_builder.train(build_demo_task(), HOME, tmp_path / "run", home.tables)
    for result in model.card.outcomes["deteriorated"].held_out.by_signals.values():
        assert result.auroc == pytest.approx(0.5, abs=0.06)
    scores = ship_and_score(tmp_path, shipped, site, edges={"embedder": "static"})
    assert roc_auc_score(scores.deteriorated, scores.risk) == pytest.approx(0.5, abs=0.04)
    assert scores.risk.std() < 0.05


@pytest.mark.parametrize("balance", ["undersample", "weight", "match"])
def test_risks_stay_calibrated_to_the_unsampled_cohort(tmp_path, shipped, balance):
    match = {"match": {"features": ["age", "sex"], "groups": ["icd10:I50"]}} if balance == "match" else {}
    model = bundle_builder.train(
        build_demo_task(training={"balance": balance} | match), HOME, tmp_path / "run", simulate(4_000, 1).tables
    )
    scores = ship_and_score(tmp_path, shipped, simulate(3_000, seed=2), edges={"embedder": "static"})
    assert scores.risk.mean() == pytest.approx(scores.deteriorated.mean(), rel=0.2)
    assert roc_auc_score(scores.deteriorated, scores.risk) > 0.72
    table = model.card.outcomes["deteriorated"].balance
    assert bool(table) == bool(match)
    if match:
        assert table["age"].before > 0.15 > 0.1 > max(abs(row.after) for row in table.values())


def test_published_preset_trains_graphsage_alone(tmp_path, shipped):
    task = build_demo_task(training={"preset": "published", "threshold": 0.6})
    model = bundle_builder.train(task, HOME, tmp_path / "run", simulate(1_200, seed=1).tables)
    assert model.networks["deteriorated"].stages.networks["second"].inputs["root"] == [4 * 128]
    scores = ship_and_score(tmp_path, shipped, simulate(1_200, seed=2), edges={"from": ["diagnoses"]})
    assert set(scores.signals) == {"features+graph"}
    assert roc_auc_score(scores.deteriorated, scores.risk) > 0.65


def test_several_outcomes_and_a_branch_in_one_bundle(tmp_path, shipped):
    outcomes = {"long": {"kind": "discharge", "after": "3d"}, "deteriorated": {"kind": "column", "given": "not long"}}
    model = bundle_builder.train(
        build_demo_task(outcomes=outcomes), HOME, tmp_path / "run", simulate(2_000, seed=1).tables
    )
    scores = ship_and_score(tmp_path, shipped, simulate(1_000, seed=2))
    long = scores.discharged_at - scores.admitted_at > pd.Timedelta(days=4)
    assert scores.risk[scores.outcome == "long"].mean() == pytest.approx(long.mean(), abs=0.06)
    assert scores.risk[(scores.outcome == "deteriorated") & ~long].mean() == pytest.approx(
        scores.deteriorated[~long].mean(), abs=0.05
    )
    assert model.card.outcomes["deteriorated"].nodes < model.card.outcomes["long"].nodes


def test_bundle_omits_values_that_few_patients_have(tmp_path, shipped):
    hospital = simulate(1_500, seed=1)
    stays, codes = hospital.stays.copy(), hospital.codes
    rare_rows = stays.index[::10]  # many stays, of ten patients
    stays.loc[rare_rows, "patient_id"] = [f"frequent{n % 10}" for n in range(len(rare_rows))]
    stays.loc[rare_rows, ["reason_for_visit", "age", "sex"]] = ["zebra bite", 117.0, "other"]
    rare = pd.DataFrame(
        {
            "patient_id": stays.patient_id[rare_rows],
            "time": stays.admitted_at[rare_rows],
            "system": "drug",
            "code": "antivenom",
        }
    )
    features = yaml.safe_load(DEMO_TASK.read_text())["features"] | {
        "sex": {"kind": "category", "values": ["female", "male", "other"]}
    }
    tables = hospital.tables | {"stays": stays, "codes": pd.concat([codes, rare])}
    bundle_builder.train(build_demo_task(features=features), HOME, tmp_path / "run", tables)
    bundle_builder.export(tmp_path / "run", shipped / "home.key", tmp_path / "model.bundle")
    members = unpack_archive((tmp_path / "model.bundle").read_bytes())
    content = b"".join(members.values())
    assert b"furosemide" in content
    assert not any(word in content for word in (b"zebra", b"antivenom", b"frequent", b"S0000", str(tmp_path).encode()))
    schema = json.loads(members["schema.json"])["features"]
    assert (117.0 in schema["age"]["knots"], list(schema["sex"]["shares"])) == (False, ["female", "male"])


def test_home_may_have_no_codes_and_lack_optional_features(tmp_path, shipped):
    features = yaml.safe_load(DEMO_TASK.read_text())["features"] | {
        "ward": {"kind": "category", "values": ["a"], "required": False}
    }
    home = simulate(600, seed=1)
    tables = {
        "stays": home.stays.drop(columns="reason_for_visit"),
        "measurements": home.measurements.query("name != 'lactate'"),
    }
    bundle_builder.train(build_demo_task(features=features), HOME, tmp_path / "run", tables)
    scores = ship_and_score(tmp_path, shipped, simulate(900, seed=2))
    assert set(scores.signals) == {"features"}
    assert roc_auc_score(scores.deteriorated, scores.risk) > 0.62


def test_too_few_events_is_a_clear_error_and_leaves_nothing(tmp_path):
    with pytest.raises(DataError, match="needs 11 patients"):
        bundle_builder.train(build_demo_task(), HOME, tmp_path / "run", simulate(40, seed=1).tables)
    assert not (tmp_path / "run").exists()
