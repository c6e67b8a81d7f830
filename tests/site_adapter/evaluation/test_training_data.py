"""Home's training data is detected, and another hospital's is not. All data is synthetic."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle import DataError, load_bundle
from bundle.card import Fingerprint
from bundle_builder.demo.synthetic import simulate
from bundle_builder.training.run_directory import load_run
from site_adapter.evaluation.training_data import compute_fingerprint, detect_training_data, reject_training_data
from site_adapter.features.dataset import concatenate_datasets


@pytest.fixture(scope="module")
def bundle(shipped):
    return load_bundle(shipped / "model.bundle", shipped / "home.pub")


@pytest.fixture(scope="module")
def home(shipped):
    return load_run(shipped / "run").dataset


def replace_fingerprint(bundle, fingerprint):
    return replace(bundle, card=bundle.card.model_copy(update={"fingerprint": fingerprint}))


def assign_node_columns(dataset, **columns):
    return replace(dataset, nodes=dataset.nodes.assign(**columns))


def shuffle_values(dataset, seed):
    """Simulate the most similar other hospital: identical times and case mix, with other patients at each time."""
    return replace(dataset, values=dataset.values.sample(frac=1, random_state=seed).reset_index(drop=True))


def append_later_stays(dataset):
    times = dataset.nodes.predicted_at + timedelta(days=731)
    later = assign_node_columns(
        shuffle_values(dataset, 0), predicted_at=times, patient_id="new" + dataset.nodes.patient_id
    )
    return concatenate_datasets([dataset, later])


def test_detection_ignores_identifiers(bundle, home):
    patients = home.patients.max() - home.patients
    renamed = assign_node_columns(home, patient=patients, patient_id="x", stay_id="y", node_id="z")
    assert detect_training_data(bundle, renamed).rows.mean() > 0.99
    with pytest.raises(DataError, match="home's own training data"):
        reject_training_data(bundle, renamed)


def test_subset_is_detected(bundle, home):
    assert detect_training_data(bundle, home[1_000:1_500])
    assert detect_training_data(bundle, home[home.patients % 2 == 0])
    assert detect_training_data(bundle, replace(home, values=home.values.drop(columns="reason_for_visit")))


def test_later_stays_are_not_marked(bundle, home):
    extended = append_later_stays(home)
    rows = detect_training_data(bundle, extended).rows
    assert rows[: len(home)].mean() > 0.99
    assert rows[len(home) :].mean() < 0.03
    assert detect_training_data(bundle, extended[len(home) :]) is None


def test_other_hospital_is_not_detected(bundle, home):
    for seed in range(20):
        assert detect_training_data(bundle, shuffle_values(home, seed)) is None
    assert detect_training_data(bundle, home[:1]) is None


def test_shared_calendar_effect_is_not_detected(bundle, home):
    """Times are dates only, and each day has a different case mix, which is the same at both hospitals."""
    dated = assign_node_columns(home, predicted_at=home.nodes.predicted_at.dt.floor("D"))
    days = pd.factorize(dated.times)[0]
    age_shifts = np.random.default_rng(0).normal(0, 5, days.max() + 1)[days]
    training, external = (
        replace(dataset, values=dataset.values.assign(age=dataset.values.age + age_shifts))
        for dataset in (shuffle_values(dated, 1), shuffle_values(dated, 2))
    )
    model = replace_fingerprint(bundle, compute_fingerprint(bundle.schema, training))
    assert detect_training_data(model, training)
    assert detect_training_data(model, external) is None


def test_fingerprint_is_insensitive_to_single_patients(bundle, home):
    bits = bundle.card.fingerprint.bits
    assert sum(map(len, bits.values())) < len(home) / 10
    assert compute_fingerprint(bundle.schema, home[:10]).bits == {}
    # Removing a patient usually changes no bit.
    is_unchanged = [
        compute_fingerprint(bundle.schema, home[home.patients != patient]).bits == bits for patient in range(100, 120)
    ]
    assert np.mean(is_unchanged) >= 0.5


def test_empty_fingerprint_detects_nothing(bundle, home):
    assert detect_training_data(replace_fingerprint(bundle, Fingerprint(days=1, bits={})), home) is None


def test_bundle_without_fingerprint_uses_exact_ranks(bundle, home):
    features = dict(bundle.schema.features)
    for name, encoding in features.items():
        if encoding.kind == "number":
            values = home.values[name].groupby(home.patients).last().dropna()
            ranks = [round(((values < knot).mean() + (values <= knot).mean()) / 2, 4) for knot in encoding.knots]
            features[name] = encoding.model_copy(update={"ranks": ranks})
    model = replace(replace_fingerprint(bundle, None), schema=bundle.schema.model_copy(update={"features": features}))
    assert detect_training_data(model, home).rows.all()
    assert detect_training_data(model, append_later_stays(home)).rows.sum() == pytest.approx(len(home), abs=10)
    resampled = home[np.sort(np.random.default_rng(0).integers(len(home), size=len(home)))]
    assert detect_training_data(model, resampled) is None


def test_training_data_is_reported_passes_no_verdict_and_cannot_be_shared(workspace):
    tables = simulate(3_000, seed=11).tables
    site_adapter.fit(workspace, tables=tables)
    result = site_adapter.evaluate(workspace, tables=tables, out=workspace / "report.html")
    page = (workspace / "report.html").read_text()
    assert result.training_data and "passed" not in set(result.verdicts.status)
    assert "<h1>Training data" in page and "external validation" not in page.lower()
    with pytest.raises(DataError, match="training data"):
        site_adapter.share(workspace, tables=tables)
