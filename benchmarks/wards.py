"""A synthetic ward that is predicted every four hours, and the script that a site could write for it."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.peers import run_graphsage

SIGNS = [f"sign{index}" for index in range(16)]
_VITALS = 6  # of the signs are taken nearly every hour; the others, and the tests, about twice a day
_TESTS = 18
_PREDICTIONS_PER_STAY = 9.5
_HOUR = pd.Timedelta("1h")
TASK = {
    "name": "ward",
    "predict_at": {"every": "4h", "from": "admission + 4h", "until": "admission + 72h"},
    "outcomes": {"event": {"kind": "event", "within": "12h"}},
    "features": {
        "age": {"kind": "number"},
        "hours_in": {"kind": "elapsed"},
        **{f"{sign}_{kind}": {"kind": kind, "measurement": sign} for sign in SIGNS for kind in ("last", "min", "max")},
    },
}


def write_ward(directory, predictions):
    """Write about 170 results and 40 codes a stay, as in intensive care."""
    directory, rng = Path(directory), np.random.default_rng(int(predictions))
    directory.mkdir()
    count = round(int(predictions) / _PREDICTIONS_PER_STAY)
    lengths, severity = rng.integers(8, 72, count), rng.normal(size=count)
    stays = pd.DataFrame({"stay_id": range(count), "patient_id": range(count), "age": rng.integers(18, 90, count)})
    stays["admitted_at"] = pd.Timestamp("2020-01-01 00:30") + stays.index * _HOUR
    stays["discharged_at"] = stays.admitted_at + (lengths + 0.5) * _HOUR
    stay_indices = np.repeat(stays.index, lengths)
    hours = pd.DataFrame({"stay_id": stay_indices})
    hours["time"] = stays.admitted_at.to_numpy()[stay_indices] + (hours.groupby("stay_id").cumcount() + 1) * _HOUR
    codes = pd.concat(
        [hours[rng.random(len(stay_indices)) < 0.05].assign(system="test", code=f"t{n}") for n in range(_TESTS)]
    )
    events = hours[rng.random(len(stay_indices)) < 0.002 * np.exp(severity[stay_indices])].drop_duplicates("stay_id")
    for index, sign in enumerate(SIGNS):
        values = (50 + 2 * severity[stay_indices] + 10 * rng.normal(size=len(stay_indices))).round(1)
        hours[sign] = np.where(rng.random(len(stay_indices)) < (0.6 if index < _VITALS else 0.07), values, np.nan)
    for name, table in {"stays": stays, "hours": hours, "codes": codes, "events": events}.items():
        table.to_parquet(directory / f"{name}.parquet", index=False)
    site = {
        "timezone": "UTC",
        "calendar": "shifted",
        "extract_end": "2100-01-01",
        "tables": {
            "stays": "stays.parquet",
            "measurements": {"file": "hours.parquet", "wide": SIGNS},
            "codes": "codes.parquet",
        },
        "outcomes": {"event": "events.parquet"},
        "edges": {"windows": ["0h"]},
    }
    (directory / "site.yaml").write_text(yaml.safe_dump(site))
    (directory / "task.yaml").write_text(yaml.safe_dump(TASK))


def _compute_features(directory):
    stays, hours, codes, events = (
        pd.read_parquet(Path(directory, f"{name}.parquet")) for name in ("stays", "hours", "codes", "events")
    )
    for table in (hours, codes):
        if table.time.dtype.kind != "M":  # hours since admission
            table["time"] = table.stay_id.map(stays.set_index("stay_id").admitted_at) + table.time * _HOUR
    nodes = stays.merge(pd.Series(range(4, 73, 4), name="hours_in"), how="cross")
    nodes["due"] = nodes.admitted_at + nodes.hours_in * _HOUR
    past = nodes.stay_id.map(events.set_index("stay_id").time) <= nodes.due
    nodes = nodes[(nodes.due < nodes.discharged_at) & ~past].sort_values("due", ignore_index=True)
    keys = nodes[["stay_id", "due"]].reset_index(names="node")
    rows = hours.merge(keys).query("time <= due").sort_values("time")
    signs = list(hours.columns.drop(["stay_id", "time"]))
    summaries = rows.groupby("node")[signs].agg(["last", "min", "max"]).reindex(nodes.index)
    features = np.column_stack([summaries, nodes.age, nodes.hours_in]).astype("float32")
    visible = codes.groupby(["stay_id", "code"], as_index=False).time.min().merge(keys).query("time <= due")
    group, names = pd.factorize(visible.code)
    indicators = np.zeros((len(nodes), len(names)), "float32")
    indicators[visible.node, group] = 1
    return nodes, features, indicators


def run_peer_features(directory):
    """Compute only the features, with no checks, graph or model."""
    _compute_features(directory)


def run_peer_pipeline(directory):
    """Run pandas, exact faiss search with k 32 among the 20,000 nodes before each block, and untrained PyG."""
    import faiss
    import torch

    nodes, features, indicators = _compute_features(directory)
    features = np.nan_to_num((features - np.nanmean(features, axis=0)) / np.nanstd(features, axis=0))
    faiss.normalize_L2(indicators)
    neighbours = []
    for start in range(0, len(nodes), 4_096):
        first = max(start - 20_000, 0)
        neighbours.append(
            first
            + faiss.knn(
                indicators[start : start + 4_096], indicators[first : start + 32], 32, faiss.METRIC_INNER_PRODUCT
            )[1]
        )
    edges = torch.from_numpy(np.stack([np.concatenate(neighbours).ravel(), nodes.index.repeat(32)]))
    risks = run_graphsage(features, edges)[:, 0].numpy()
    nodes[["stay_id", "due"]].assign(risk=risks).to_parquet(Path(directory, "peer.parquet"))
