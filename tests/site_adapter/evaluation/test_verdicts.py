"""Verdicts on simulated samples with known faults."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from site_adapter.evaluation.metrics import Sample, compute_metrics
from site_adapter.evaluation.validation_tables import build_subgroup_table
from site_adapter.evaluation.verdicts import derive_verdicts


def simulate_verdicts(row_count, compute_true_logits):
    """Return each verdict by topic. `compute_true_logits` takes the model's logits and a mask of female patients."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-1.5, 1, row_count)
    is_female = np.arange(row_count) % 2 == 0
    labels = (rng.random(row_count) < expit(compute_true_logits(logits, is_female))).astype(float)
    sample = Sample(labels, expit(logits), np.arange(row_count))
    tables = {
        "metrics": compute_metrics(labels, sample.risks, sample.patients, draws=100),
        "subgroups": build_subgroup_table(sample, pd.DataFrame({"sex": np.where(is_female, "female", "male")}), 0.3),
        "comparisons": pd.DataFrame(columns=["difference", "high"]),
    }
    return {verdict.topic: f"{verdict.status}: {verdict.reason}" for verdict in derive_verdicts(sample, tables)}


@pytest.mark.parametrize(
    ("compute_true_logits", "topic", "expected"),
    [
        (lambda logit, _: 1.5 * logit + 0.45, "Spread of the risks", "concern: Risks are too close together"),
        (lambda logit, _: 0.6 * logit - 0.45, "Spread of the risks", "concern: Risks are too extreme"),
        (lambda logit, _: logit + 0.7, "Size of the risks", "concern: Risks are too low"),
        (lambda logit, _: logit - 0.7, "Size of the risks", "concern: Risks are too high"),
        (lambda logit, _: 0 * logit - 1.3, "Ranking", "concern"),
        (lambda logit, female: logit + female, "Subgroups", "concern: For sex female, risks are too low"),
        (
            lambda logit, female: np.where(female, -1.3, logit),
            "Subgroups",
            "concern: For sex female, ranking is weaker",
        ),
    ],
)
def test_each_injected_fault_is_reported(compute_true_logits, topic, expected):
    assert simulate_verdicts(4_000, compute_true_logits)[topic].startswith(expected)


def test_calibrated_model_passes_only_with_large_sample():
    assert all(text.startswith("passed") for text in simulate_verdicts(6_000, lambda logit, _: logit).values())
    assert not any(text.startswith("passed") for text in simulate_verdicts(30, lambda logit, _: logit).values())


def test_zero_events_with_many_expected_is_concern():
    assert simulate_verdicts(300, lambda logit, _: logit - 50)["Size of the risks"].startswith("concern")
