"""Tests that the forward pass accepts any base model and any signal."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from bundle.code_group import CodeGroup
from bundle.forward import Head, ModelInputs, RiskNetwork, Signal, Stages


class DoublingBase:
    def predict_logits(self, stages, inputs):
        return 2 * inputs.features[:, 0]


class NeighbourMeanSignal(Signal):
    def compute_terms(self, stages, inputs, base_logit, aggregator):
        return {"mean": aggregator.compute_mean(inputs.features)[:, 0]}


def test_incremental_pass_matches_full_pass_with_custom_base_and_signal():
    heads = [Head(signals=(), bias=0, weights={"own": 1}), Head(signals=("mean",), bias=1, weights={"mean": 10})]
    network = RiskNetwork(DoublingBase(), [NeighbourMeanSignal()], heads, Stages("y", {}))
    features = np.array([[1.0], [5.0], [7.0]])
    edges = csr_array([[0, 0, 0], [0.5, 0, 0], [0.25, 0.75, 0]])
    full_logits, _ = network.run(ModelInputs(features, edges, {}))
    assert full_logits.select_signals([]).tolist() == [2, 10, 14]
    assert full_logits.with_all_signals == pytest.approx([1, 1 + 10 * 1, 1 + 10 * (0.25 * 1 + 0.75 * 5)])
    _, messages = network.run(ModelInputs(features[:2], edges[:2, :2], {}))
    last_logits, _ = network.run(ModelInputs(features[2:], edges[2:], {}), messages)
    assert last_logits.matrix.tolist() == full_logits[2:].matrix.tolist()


def test_code_groups_sort_by_label():
    heart_failure = CodeGroup.from_code("icd10:I50")
    groups = [
        CodeGroup("sex", "male", "column"),
        heart_failure,
        heart_failure.earlier,
        CodeGroup("atc", "C03"),
        CodeGroup("icd10-x", "A"),
    ]
    assert list(map(str, sorted(groups))) == ["atc:C03", "before icd10:I50", "icd10-x:A", "icd10:I50", "sex=male"]
