"""Tests each contribution of an explanation against rescoring a synthetic extract without that item."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import site_adapter
from bundle.task import Task
from site_adapter.config.site import load_site
from site_adapter.evaluation.explanation import Neighbourhood, select_reachable_nodes
from site_adapter.graph.neighbours import NeighbourSearch, find_neighbours, quantize_vectors
from site_adapter.pipeline.ablation import build_ablations
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline
from tests.hospitals import edit_site, run_site_command


@pytest.mark.parametrize("use_outcomes", [False, True])
def test_each_contribution_equals_the_effect_of_rescoring(workspace, hospital, use_outcomes):
    """The patient has earlier stays, which are neighbours' neighbours, and has one code both before and in this."""
    stays, results, codes = hospital.stays, hospital.measurements, hospital.codes
    long_stays = stays[stays.discharged_at - stays.admitted_at > pd.Timedelta("2D")]
    stay = long_stays[long_stays.groupby("patient_id").cumcount() >= 2].iloc[-1]
    hour = pd.Timedelta("1h")
    added = [("I50.1", hour), ("I50.9", 2 * hour), ("I50.9", -900 * hour)]
    added = [(stay.patient_id, stay.admitted_at + offset, "icd10cm", code) for code, offset in added]
    codes = pd.concat([codes, pd.DataFrame(added, columns=codes.columns)], ignore_index=True)
    tables = hospital.tables | {"codes": codes}
    edit_site(workspace, expected_rates={"deteriorated": 0.1})
    site_adapter.fit(workspace, use_outcomes=use_outcomes, tables=tables)
    result = site_adapter.explain(workspace, stay.stay_id, tables=tables)

    def compute_logit(**changed):
        return logit(site_adapter.score(workspace, tables=tables | changed).set_index("stay_id").risk[stay.stay_id])

    is_patient_code = codes.patient_id == stay.patient_id
    is_earlier = codes.time < stay.admitted_at
    is_patient_result = results.patient_id == stay.patient_id
    drug = result.own_groups.query("group.str.startswith('before drug:')").iloc[0]
    neighbour = stays.set_index("stay_id").patient_id[result.neighbours.node_id[0]]

    def blank_cells(*columns):
        return stays.assign(**{name: stays[name].mask(stays.stay_id == stay.stay_id) for name in columns})

    effects = result.parts.set_index("item").contribution
    expected = [
        (effects["icd10:I50"], {"codes": codes[~(is_patient_code & ~is_earlier & codes.code.str.startswith("I50"))]}),
        (effects[drug.group], {"codes": codes[~(is_patient_code & is_earlier & (codes.code == drug.codes))]}),
        (effects["creatinine"], {"measurements": results[~(is_patient_result & (results.name == "creatinine"))]}),
        (effects["sex"], {"stays": blank_cells("sex")}),
        (
            result.neighbours.contribution[0],
            {name: table[table.patient_id != neighbour] for name, table in tables.items()},
        ),
    ]
    full_logit = logit(result.risk)
    assert compute_logit() == pytest.approx(full_logit, abs=1e-5)
    for effect, changed in expected:
        assert abs(effect) > 1e-4
        assert full_logit - compute_logit(**changed) == pytest.approx(effect, abs=1e-5)
    assert logit(result.baseline) + effects.sum() + result.remainder == pytest.approx(full_logit)
    assert result.own_groups.set_index("group").loc["icd10:I50", "codes"] == "I501, I509"
    descriptions = result.own_groups.set_index("group").description
    assert descriptions["before icd10:I50"] == "Heart failure, unspecified"
    assert descriptions["icd10:I50"] == "Codes like: Heart failure, unspecified"
    assert result.size_warning is None


def test_removal_affects_charlson_every_feature_of_a_measurement_and_the_edges(tmp_path):
    start = pd.Timestamp("2031-03-01")
    hour = pd.Timedelta("1h")
    stay = {"stay_id": "1", "patient_id": "p", "admitted_at": start, "discharged_at": start + 99 * hour, "sex": "male"}
    tables = {
        "stays": pd.DataFrame([stay]),
        "features": pd.DataFrame({"stay_id": ["1"], "frailty": [4.0]}),
        "measurements": pd.DataFrame(
            {"patient_id": "p", "name": "pulse", "value": [80, 90], "time": [start + hour, start + 3 * hour]}
        ),
        "codes": pd.DataFrame(
            {"patient_id": "p", "system": "icd10cm", "code": ["I50.9", "J44.9"], "time": start - 99 * hour}
        ),
    }
    features = {
        "sex": {"kind": "category", "values": ["female", "male"]},
        "frailty": {"kind": "number"},
        "pulse": {"kind": "last"},
        "rise": {"kind": "trend", "measurement": "pulse"},
        "charlson": {"kind": "charlson"},
    }
    outcomes = {"y": {"kind": "column"}}
    task = Task.model_validate(
        {"name": "t", "predict_at": "admission + 48h", "outcomes": outcomes, "features": features}
    )
    site = load_site({"timezone": "UTC", "extract_end": "2040-01-01", "edges": {"from": ["icd10cm", "sex"]}})
    with open_pipeline(task, site, None, tables, tmp_path, PipelineOptions()) as run:
        ablations = build_ablations(run, -pd.Timedelta("365D"), "1")
    names = ["nothing", *(item.name for item in ablations.items), "codes", "all"]
    values = ablations.variants.values.set_axis(names)
    assert {name: set(row.index[row.isna()]) for name, row in values.iterrows()} == {
        "nothing": set(),
        "sex": {"sex"},
        "frailty": {"frailty"},
        "pulse": {"pulse", "rise"},
        "before icd10:I50": set(),
        "before icd10:J44": set(),
        "codes": set(),
        "all": {"sex", "frailty", "pulse", "rise"},
    }
    assert values.charlson.tolist() == [2, 2, 2, 2, 1, 1, 0, 0]
    assert ablations.variants.windows[-1].indicator_matrix.sum(axis=1).tolist() == [1, 0, 1, 1, 1, 1, 1, 0]


def test_stay_that_left_the_extract_has_its_recorded_risk_without_contributions(workspace, hospital):
    site_adapter.fit(workspace)
    scores = site_adapter.score(workspace, daily=True, as_of="2023-08-01").dropna(subset="risk")
    old = scores.iloc[100]
    hospital.stays[hospital.stays.admitted_at > "2023-04-01"].to_csv(workspace / "stays.csv", index=False)
    result = run_site_command("explain", workspace, old.stay_id, "--out", workspace / "page.html")
    page = (workspace / "page.html").read_text()
    assert f"{old.risk:.1%}" in result.stdout and "no longer holds this stay" in page
    assert "is not adjusted to this site" in result.stdout and "is not adjusted to this site" in page


@pytest.mark.parametrize(("threshold", "one_per_patient"), [(0, False), (0.6, False), (0, True)])
def test_subgraph_edges_equal_scoring_edges_with_ties_and_a_small_pool(threshold, one_per_patient):
    rng = np.random.default_rng(0)
    node_count, pool = 400, 30
    directions = rng.integers(-1, 2, (node_count, 3)) * (rng.random((node_count, 1)) < 0.6)
    vectors = quantize_vectors(directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1))
    times = np.sort(rng.integers(0, 80, node_count))
    patients = rng.integers(0, 150, node_count)
    scored = find_neighbours(vectors, times, patients, 4, threshold, pool=pool, one_per_patient=one_per_patient)

    class Nodes(SimpleNamespace):
        def __len__(self):
            return len(self.rows)

        def __getitem__(self, rows):
            return Nodes(**{name: column[rows] for name, column in vars(self).items()})

    recipe = SimpleNamespace(embed=lambda nodes: vectors[nodes.rows])
    for node in range(0, node_count, 7):
        nodes = Nodes(rows=np.arange(node_count), times=times, patients=patients)[: node + 1]
        nodes, reachable = select_reachable_nodes(recipe, nodes, pool)
        search = NeighbourSearch.from_nodes(
            reachable, nodes.times, nodes.patients, 4, threshold, pool, one_per_patient=one_per_patient
        )
        rows, edges = Neighbourhood(search).build_subgraph(vectors[node])
        rows = nodes.rows[rows]
        for receiver in (node, *scored[[node]].indices):
            actual = edges[[list(rows).index(receiver)]]
            expected = scored[[receiver]]
            assert dict(zip(rows[actual.indices], actual.data, strict=True)) == dict(
                zip(expected.indices, expected.data, strict=True)
            )
    assert len(nodes) < node_count / 2
