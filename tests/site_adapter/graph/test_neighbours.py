import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from site_adapter.graph.neighbours import QUANTIZATION_SCALE, NeighbourSearch, find_neighbours, quantize_vectors


def generate_vectors(rng, count, width):
    vectors = rng.normal(size=(count, width))
    return quantize_vectors(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def search_by_brute_force(vectors, times, patients, k, threshold, pool, one_per_patient):
    products = vectors.astype(np.int64) @ vectors.astype(np.int64).T
    for node in range(len(vectors)):
        earlier = np.flatnonzero((times < times[node]) & vectors.any(axis=1))[-pool:]
        allowed = earlier[
            (patients[earlier] != patients[node])
            & (products[node, earlier] >= max(threshold * QUANTIZATION_SCALE**2, 1))
        ]
        ranked = allowed[np.lexsort((allowed, products[node, allowed]))].tolist()
        if one_per_patient:
            best = {patients[other]: other for other in ranked}
            ranked = [other for other in ranked if best[patients[other]] == other]
        yield {other: products[node, other] / QUANTIZATION_SCALE**2 for other in ranked[-k:]}


def to_row_dicts(edges):
    return [
        dict(zip(edges.indices[start:stop], edges.data[start:stop], strict=True))
        for start, stop in pairwise(edges.indptr)
    ]


@settings(max_examples=35)
@given(
    count=st.sampled_from([1, 2, 30, 400, 2_300]),
    distinct_count=st.sampled_from([1, 5, 3_000]),
    k=st.sampled_from([1, 7, 32]),
    threshold=st.sampled_from([0.0, 0.5]),
    pool=st.sampled_from([50, 20_000]),
    timestamp_count=st.sampled_from([3, 10_000]),
    nodes_per_patient=st.sampled_from([3, 40]),
    one_per_patient=st.booleans(),
)
def test_neighbours_match_brute_force(
    count, distinct_count, k, threshold, pool, timestamp_count, nodes_per_patient, one_per_patient
):
    rng = np.random.default_rng(count + distinct_count)
    vectors = generate_vectors(rng, distinct_count, 6)[rng.integers(distinct_count, size=count)] * (
        rng.random((count, 1)) > 0.1
    )
    times, patients = (
        np.sort(rng.integers(timestamp_count, size=count)),
        rng.integers(1 + count // nodes_per_patient, size=count),
    )
    edges = find_neighbours(vectors, times, patients, k, threshold, pool=pool, one_per_patient=one_per_patient)
    assert to_row_dicts(edges) == list(
        search_by_brute_force(vectors, times, patients, k, threshold, pool, one_per_patient)
    )


@pytest.mark.parametrize("one_per_patient", [False, True])
@pytest.mark.parametrize("pool", [40, 20_000])
def test_row_subset_with_query_vectors_and_excluded_nodes_matches_brute_force(one_per_patient, pool):
    rng = np.random.default_rng(pool)
    vectors = generate_vectors(rng, 30, 6)[rng.integers(30, size=700)] * (rng.random((700, 1)) > 0.2)
    times = np.sort(rng.integers(500, size=700))
    patients = rng.integers(60, size=700) * (rng.random(700) < 0.5)  # one patient has half of the nodes
    deleted = patients % 5 == 1
    search = NeighbourSearch.from_nodes(
        vectors, times, patients, 5, pool=pool, one_per_patient=one_per_patient
    ).exclude_nodes(deleted)
    remaining_vectors = vectors * ~deleted[:, None]
    expected = list(search_by_brute_force(remaining_vectors, times, patients, 5, 0, pool, one_per_patient))
    rows = np.arange(0, 700, 23)
    assert to_row_dicts(search.query_neighbours(rows)) == [expected[row] for row in rows]

    remaining_vectors[-1] = generate_vectors(rng, 1, 6)
    *_, last = search_by_brute_force(remaining_vectors, times, patients, 5, 0, pool, one_per_patient)
    assert to_row_dicts(search.query_neighbours(np.array([699]), remaining_vectors[-1:])) == [last]


@pytest.mark.parametrize("distinct_count", [3, 3_000])
def test_one_node_per_patient_with_a_very_long_stay_matches_brute_force(distinct_count):
    rng = np.random.default_rng(distinct_count)
    vectors = generate_vectors(rng, distinct_count, 6)[rng.integers(distinct_count, size=1_500)]
    times = np.arange(1_500)
    patients = rng.integers(-(2**62), 2**62, size=300)[rng.integers(300, size=1_500) * (times % 2)]
    edges = find_neighbours(vectors, times, patients, 4, one_per_patient=True)
    assert to_row_dicts(edges) == list(search_by_brute_force(vectors, times, patients, 4, 0, 20_000, True))


def test_peak_memory_is_far_below_a_square_matrix():
    count = 30_000
    vectors, order = generate_vectors(np.random.default_rng(0), count, 16), np.arange(count)
    tracemalloc.start()
    edges = find_neighbours(vectors, order, order, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert edges.nnz > 7 * count
    assert peak < count**2 * 4 / 10
