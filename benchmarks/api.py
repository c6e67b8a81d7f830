"""Workloads for Allograph's Python API. Each `time_` function prints its wall time, without imports."""

import time
from contextlib import contextmanager
from datetime import timedelta

import numpy as np

import bundle
import site_adapter
from benchmarks.peers import generate_unit_vectors, read_table
from bundle.forward import ModelInputs
from site_adapter.evaluation.metrics import compute_metrics
from site_adapter.graph.neighbours import find_neighbours, quantize_vectors


@contextmanager
def print_elapsed_time():
    start_time = time.perf_counter()
    yield
    print(time.perf_counter() - start_time)


def time_fit_and_score(directory, extract):
    tables = {name: read_table(extract, name) for name in ("stays", "measurements", "codes")}
    fit, score = site_adapter.fit, site_adapter.score
    with print_elapsed_time():
        fit(directory, tables=tables)
        score(directory, tables=tables)


def time_check(directory):
    check = site_adapter.check
    with print_elapsed_time():
        assert check(directory).ok


def time_graph_and_inference(count, path, key):
    model, order = bundle.load_bundle(path, key), np.arange(int(count))
    (network,) = model.networks.values()
    vectors, features = generate_unit_vectors(len(order)), generate_unit_vectors(len(order), model.schema.width)
    with print_elapsed_time():
        edges = find_neighbours(quantize_vectors(vectors), order, order, 32)
        network.run(
            ModelInputs(features, edges, dict.fromkeys(("load", "earlier_load", "code_term"), np.zeros(len(order))))
        )


def time_search(queries, pool, k):
    pool, order = int(pool), np.arange(int(pool) + int(queries))
    vectors = quantize_vectors(generate_unit_vectors(len(order)))
    start_time = time.perf_counter()
    edges = find_neighbours(vectors, np.minimum(order, pool), order, int(k), first=pool, pool=pool)
    seconds = time.perf_counter() - start_time
    for row in order[pool::500]:
        exact = vectors[:pool].astype(np.int64) @ vectors[row].astype(np.int64)
        assert set(edges[[row]].indices) == set(np.argsort(exact, kind="stable")[-int(k) :])
    print(seconds)


def time_bootstrap(count, draws):
    rng = np.random.default_rng(0)
    risks = rng.beta(1, 7, int(count))
    labels = (rng.random(len(risks)) < risks).astype(float)
    compute_metrics(labels[:99], risks[:99], np.arange(99), draws=0)
    with print_elapsed_time():
        compute_metrics(labels, risks, np.arange(len(risks)), {"medium": 0.15, "high": 0.3}, int(draws))


def keep_latest_stays(directory, count):
    """Truncate the extract to its latest stays, as a rolling window."""
    stays = read_table(directory, "stays")[-int(count) :]
    for name in ("measurements", "codes"):
        table = read_table(directory, name)
        table[table.patient_id.isin(stays.patient_id)].to_parquet(f"{directory}/{name}.parquet")
    stays.to_parquet(f"{directory}/stays.parquet")


def print_daily_cutoffs(directory):
    """Print the prediction times before and after the last 500 stays."""
    due = read_table(directory, "stays").admitted_at + timedelta(hours=24)
    print(due.iloc[-501].isoformat(), due.iloc[-1].isoformat(), 0)
