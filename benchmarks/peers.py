"""Peer implementations that a site could write without Allograph. Weights are random: only the time matters."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

_TIME_COLUMNS = {"stays": ["admitted_at", "discharged_at"], "measurements": ["time", "available_at"], "codes": ["time"]}


def read_table(directory, name):
    times = _TIME_COLUMNS[name]
    if (path := Path(directory, f"{name}.parquet")).exists():
        return pd.read_parquet(path)
    return pd.read_csv(path.with_suffix(".csv"), dtype={"patient_id": str}, parse_dates=times, date_format="ISO8601")


def run_graphsage(features, edge_index):
    import torch

    from benchmarks.geometric import GraphSAGE

    with torch.no_grad():
        return GraphSAGE(features.shape[1], 128, 2, 1).eval()(torch.as_tensor(features), edge_index).sigmoid()


def run_pipeline(directory):
    """Run pandas, ten epochs of a 128-wide LSTM on half the stays, exact faiss search with k 64, and PyG."""
    import faiss
    import torch

    stays = read_table(directory, "stays").sort_values("admitted_at", ignore_index=True)
    stays = stays.assign(node=stays.index, due=stays.admitted_at + pd.Timedelta(hours=24))
    keys = stays[["node", "patient_id", "admitted_at", "due"]]
    labs = read_table(directory, "measurements").merge(keys)
    labs = labs[(labs.available_at <= labs.due) & (labs.time >= labs.admitted_at - pd.Timedelta(hours=24))]
    last = labs.sort_values("time").groupby(["node", "name"]).value.last().unstack().reindex(stays.index)
    features = last.assign(age=stays.age, sex=stays.sex == "male").astype("float32")
    features = ((features - features.mean()) / features.std()).fillna(0).to_numpy("float32")

    codes = read_table(directory, "codes").merge(keys).query("time <= due")
    window = np.searchsorted([-365, -182, 0], (codes.time - codes.admitted_at) / pd.Timedelta(days=1), "right") - 1
    group, names = pd.factorize(codes.code)
    sequence = torch.zeros(len(stays), 3, len(names))
    sequence[codes.node.to_numpy()[window >= 0], window[window >= 0], group[window >= 0]] = 1
    lstm, output = torch.nn.LSTM(len(names), 128, batch_first=True), torch.nn.Linear(128, len(names))
    optimiser = torch.optim.Adam([*lstm.parameters(), *output.parameters()])
    for _ in range(10):
        for rows in torch.randperm(len(stays) // 2).split(256):
            optimiser.zero_grad()
            predicted = output(lstm(sequence[rows, :-1])[0])
            torch.nn.functional.binary_cross_entropy_with_logits(predicted, sequence[rows, 1:]).backward()
            optimiser.step()
    with torch.no_grad():
        vectors = torch.nn.functional.normalize(lstm(sequence)[1][0][0]).numpy()

    index = faiss.IndexFlatIP(128)
    index.add(vectors)
    neighbours = torch.from_numpy(index.search(vectors, 64)[1])
    edges = torch.stack([neighbours.ravel(), torch.arange(len(stays)).repeat_interleave(64)])
    stays[["stay_id"]].assign(risk=run_graphsage(features, edges)[:, 0].numpy()).to_csv(Path(directory, "peer.out"))


def generate_unit_vectors(count, width=96):
    vectors = np.random.default_rng(0).normal(size=(count, width)).astype("float32")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def time_dense_graph(count):
    """Time the papers' method: a dense cosine matrix, thresholded to a mean degree of 32, and PyG."""
    import torch
    from sklearn.metrics.pairwise import cosine_similarity

    import benchmarks.geometric  # noqa: F401

    vectors, features = generate_unit_vectors(int(count)), generate_unit_vectors(int(count), 32)
    threshold = np.quantile(vectors[:200] @ vectors.T, 1 - 32 / int(count))
    start_time = time.perf_counter()
    run_graphsage(features, torch.from_numpy(np.array(np.nonzero(cosine_similarity(vectors) >= threshold))))
    print(time.perf_counter() - start_time)


def time_faiss_search(queries, pool, k):
    import faiss

    vectors = generate_unit_vectors(int(pool) + int(queries))
    start_time = time.perf_counter()
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors[: int(pool)])
    index.search(vectors[int(pool) :], int(k))
    print(time.perf_counter() - start_time)


def time_matrix_product(queries, pool):
    vectors = generate_unit_vectors(int(pool) + int(queries))
    products = np.empty((1_000, int(pool)), "float32")
    start_time = time.perf_counter()
    for block in np.split(vectors[int(pool) :], int(queries) // 1_000):
        np.matmul(block, vectors[: int(pool)].T, out=products)
    print(time.perf_counter() - start_time)


def check_with_pandera(directory):
    """Validate types, keys, time order, units, ranges, code shapes, and coverage by month."""
    import pandera.pandas as pa

    stays, labs, codes = (read_table(directory, name) for name in ("stays", "measurements", "codes"))
    units = {"creatinine": "mg/dL", "hemoglobin": "g/dL", "lactate": "mmol/L", "pulse": "1/min"}
    maximums = {"creatinine": 30, "hemoglobin": 30, "lactate": 40, "pulse": 300}
    patient, timestamp = (
        pa.Column(str, pa.Check.isin(stays.patient_id.unique())),
        pa.Column("datetime64[us]", coerce=True),
    )
    columns = {"stay_id": pa.Column(str, unique=True), "admitted_at": timestamp, "discharged_at": timestamp}
    columns |= {
        "age": pa.Column(float, pa.Check.between(0, 120), coerce=True),
        "sex": pa.Column(str, pa.Check.isin(["female", "male"])),
    }
    pa.DataFrameSchema(columns, pa.Check(lambda t: t.discharged_at >= t.admitted_at)).validate(stays, lazy=True)
    columns = {
        "patient_id": patient,
        "name": pa.Column(str, pa.Check.isin(list(units))),
        "value": pa.Column(float),
        "time": timestamp,
        "available_at": timestamp,
    }
    rules = [
        pa.Check(lambda t: t.unit == t.name.map(units)),
        pa.Check(lambda t: t.value.between(0, t.name.map(maximums))),
        pa.Check(lambda t: t.available_at >= t.time),
    ]
    pa.DataFrameSchema(columns, rules).validate(labs, lazy=True)
    shape = pa.Check(lambda t: (t.system != "icd10cm") | t.code.str.fullmatch(r"[A-Z]\d\w(\.\w+)?"))
    pa.DataFrameSchema({"patient_id": patient, "code": pa.Column(str), "time": timestamp}, shape).validate(
        codes, lazy=True
    )
    for table, feed in ((labs, "name"), (codes, "system")):
        joined = table.merge(stays[["stay_id", "patient_id", "admitted_at"]])
        joined = joined[(joined.time - joined.admitted_at).between(pd.Timedelta(hours=-24), pd.Timedelta(hours=24))]
        joined.groupby([joined.admitted_at.dt.to_period("M"), feed]).stay_id.nunique()
        assert (table.time == table.time.dt.normalize()).mean() < 0.9
    labs.groupby("name").value.quantile([0.25, 0.5, 0.75])


def time_bootstrap_loop(count, draws):
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    risks = rng.beta(1, 7, int(count))
    labels = rng.random(len(risks)) < risks
    start_time = time.perf_counter()
    for _ in range(int(draws)):
        rows = rng.integers(len(risks), size=len(risks))
        roc_auc_score(labels[rows], risks[rows])
    print(time.perf_counter() - start_time)
