"""No small count can be recovered from a bundle. All data here is synthetic."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from bundle import load_bundle
from bundle.card import Card
from bundle.schema import FeatureSchema, NumberEncoding
from bundle_builder.exporting.audit import find_recoverable_counts
from bundle_builder.model.base_model import fit_trees
from bundle_builder.model.disclosure import compute_count_steps, compute_rounded_share, round_means
from bundle_builder.training.fitting import compute_performance
from bundle_builder.training.run_directory import load_run, save_run
from bundle_builder.training.schema_learning import learn_idf, learn_quantiles, learn_shares
from site_adapter.scoring.matching.code_profiles import compute_group_profiles
from tests.bundle.tampering import edit_json_member
from tests.hospitals import run_home_command

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format-1"


def list_recoverable_counts(nodes, **features):
    schema = FeatureSchema.model_validate({"features": features, "codes_from": timedelta(0), "outcome_rates": {}})
    return list(
        find_recoverable_counts(schema, Card(trained_at=datetime.now(UTC), nodes=nodes, patients=nodes, outcomes={}))
    )


def test_datasets_that_differ_by_a_few_patients_have_equal_statistics():
    """A statistic that is equal for every count from 1 to 10 cannot disclose the count."""

    def compute_statistics(extra_count):
        ages = pd.Series([60.0] * 200 + [70.0] * 200 + [87.0] * 120 + [88.0] * extra_count + [90.0] * 20)
        words = pd.Series(["fall"] * (31 + extra_count) + ["fall pain"] * 500)
        patients = pd.Series(range(len(words)))
        return (
            learn_quantiles(ages),
            learn_idf(words, patients),
            learn_shares(words, patients),
            compute_rounded_share(words == "fall", patients),
        )

    assert all(compute_statistics(extra_count) == compute_statistics(0) for extra_count in range(1, 10))


def test_knots_disclose_neither_the_total_nor_a_patient_value():
    values = np.random.default_rng(0).lognormal(size=3_009)
    for count in (2_990, 2_997, 3_009):
        knots, ranks = learn_quantiles(pd.Series(values[:count]))
        assert ranks == learn_quantiles(pd.Series(values[:3_000]))[1]
        assert not set(knots) & set(values)
        assert ranks == pytest.approx([(values[:count] < knot).mean() for knot in knots], abs=20 / count)
        assert min((values[:count] <= knots[0]).sum(), (values[:count] >= knots[-1]).sum()) >= 11


def test_flag_of_eleven_patients_is_still_encoded():
    assert learn_quantiles(pd.Series([0.0] * 989 + [1.0] * 11)) == ([0, 1], [0.5, 0.98])
    assert learn_quantiles(pd.Series([0.0] * 990 + [1.0] * 10))[0] == [0]


@pytest.mark.parametrize("count", [22, 31, 59, 541, 4_321])
def test_the_audit_recovers_nothing_from_rounded_counts(count):
    rng = np.random.default_rng(count)
    patients = pd.Series(range(count))
    knots, ranks = learn_quantiles(pd.Series(rng.normal(60, 15, count).round()))
    words = pd.Series(rng.choice([f"w{letter}" for letter in "abcdefghijklmnop"], count))
    common = {"missing_rate": compute_rounded_share(patients < count / 2, patients)}
    assert not list_recoverable_counts(
        20 * round(count / 20),
        age={"kind": "number", "knots": knots, "ranks": ranks} | common,
        ward={"kind": "category", "shares": learn_shares(words, patients)} | common,
        note={"kind": "text", "idf": learn_idf(words, patients)} | common,
    )


def test_the_audit_recovers_exact_counts():
    counts = [37, 81, 133, 208, 340, 411, 473, 520, 523]
    ranks = [round(count / 541, 4) for count in counts]
    age = NumberEncoding(missing_rate=0, knots=list(range(len(ranks))), ranks=ranks)
    assert list_recoverable_counts(540, age=age) == [
        "the ranks of 'age' gave the exact total 541, with counts that differ by 3"
    ]


def test_the_audit_refuses_the_schema_of_the_first_release():
    bundle = load_bundle(next(FORMAT_1.glob("site/*.bundle")), FORMAT_1 / "home.pub")
    leaks = "; ".join(find_recoverable_counts(bundle.schema, bundle.card))
    assert "the ranks of 'age' gave the exact total" in leaks
    assert "the idf of 'reason_for_visit'" in leaks


def test_a_profile_does_not_count_a_groups_patients():
    flag = (np.arange(1_000) < 400).astype(np.float32)[:, None]

    def compute_profile(flagged, size):
        indicators = np.zeros((1_000, 1))
        indicators[400 - flagged : 400 - flagged + size] = 1
        exact = compute_group_profiles(indicators, flag, np.zeros((1_000, 1)))[0, :1]
        return round_means(exact, size, compute_count_steps(flag)).item()

    assert {repr(compute_profile(flagged, 13)) for flagged in range(14)} == {"0.0"}
    assert compute_profile(160, 200) == pytest.approx((0.8 - 0.4) / np.sqrt(0.4 * 0.6), abs=0.005)
    assert not compute_count_steps(np.arange(1_000.0)[:, None]).any()


def test_leaves_and_thresholds_disclose_no_count_or_patient_value():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 1)).astype(np.float32)
    labels = (rng.random(300) < 0.2 + 0.3 * (features[:, 0] > 1)) * 1.0
    trees = fit_trees(features, labels, np.ones(300), seed=0)
    nodes = trees._predictors[0][0].nodes
    rate = labels.mean()
    size, events = np.meshgrid(np.arange(22, 300), np.arange(labels.sum()))
    newton_steps = 0.07 * (events - size * rate) / (size * rate * (1 - rate) + 10)
    for leaf in nodes[nodes["is_leaf"] == 1]:
        is_consistent = np.abs(newton_steps - leaf["value"]) <= 1 / 256
        assert (size[is_consistent] == leaf["count"]).any()
        assert len(set(events[is_consistent])) > 20
    root = nodes[0]
    assert (features[:, 0] <= root["num_threshold"]).sum() == nodes[root["left"]]["count"]
    assert not (nodes["num_threshold"] * 32 % 1).any()


def test_an_auroc_of_few_pairs_has_two_decimals():
    labels = (np.arange(42) < 13) * 1.0
    auroc = compute_performance(labels, labels + np.random.default_rng(0).normal(size=42), np.arange(42)).auroc
    assert auroc == round(auroc, 2)


def perturb_trees(name):
    def tamper(members):
        network = onnx.load_from_string(members["networks/0-own.onnx"])
        (attribute,) = [entry for node in network.graph.node for entry in node.attribute if entry.name == name]
        attribute.floats[0] += 2e-5 if name == "target_weights" else 1e-3  # too little for the known answers to detect
        members["networks/0-own.onnx"] = network.SerializeToString()

    return tamper


def unround_profile(model):
    group = min(model["signals"]["codes"]["groups"], key=lambda group: group["count"])
    group["profile"] = [value + 0.07 for value in group["profile"]]


def perturb_group(part, change):
    def tamper(model):
        group = min(model["signals"]["codes"]["groups"], key=lambda group: group["count"])
        group[part][0] += change

    return edit_json_member("model.json", tamper)


def add_topic_per_group(model):
    groups = model["signals"]["codes"]["groups"]
    for group in groups:
        group["topics"] = group["company"] = [0.0] * len(groups)


TAMPERINGS = {
    "co-occurrence vectors of code groups": perturb_group("company", 0.003),
    "topics of code groups": perturb_group("topics", 0.001),
    "profiles of code groups have more": perturb_group("profile", 0.001),
    "one topic for every 3": edit_json_member("model.json", add_topic_per_group),
    "rate of 'deteriorated'": edit_json_member(
        "schema.json", lambda entry: entry["outcome_rates"].update(deteriorated=0.1237)
    ),
    "isolated nodes": edit_json_member("card.json", lambda card: card["graph"].update(isolated=0.004)),
    "an exact count": edit_json_member("card.json", lambda card: card.update(patients=2_003)),
    "profiles of code groups": edit_json_member("model.json", unround_profile),
    "the thresholds": perturb_trees("nodes_values"),
    "the leaves": perturb_trees("target_weights"),
}


@pytest.mark.parametrize("part", TAMPERINGS)
def test_export_rejects_an_unrounded_statistic(tmp_path, shipped, part):
    run = load_run(shipped / "run")
    TAMPERINGS[part](run.members)
    save_run(tmp_path, run, load_bundle(shipped / "model.bundle", shipped / "home.pub"))
    result = run_home_command("export", tmp_path, "--key", shipped / "home.key", "--out", tmp_path / "m.bundle")
    message = " ".join(result.stderr.split())
    assert (result.exit_code, part in message, "Train again" in message) == (1, True, True), message
    assert not (tmp_path / "m.bundle").exists()
