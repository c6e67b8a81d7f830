"""Computes each node's risk under a fit, and builds the score table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray
from scipy.sparse import csr_array
from scipy.special import expit

from bundle.arrays import Floats, Integers, Sparse
from bundle.forward import HeadLogits
from bundle.loading import Bundle
from site_adapter.features.cohort.nodes import SCORED
from site_adapter.features.cohort.outcomes import NOT_AT_RISK
from site_adapter.features.dataset import NodeDataset
from site_adapter.graph.neighbours import POOL_SIZE
from site_adapter.progress import log
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.signals import NodeInputs
from site_adapter.scoring.unscorable import NO_RISK
from site_adapter.text.ids import is_in_ids

TIERS = ("low", "medium", "high")
_IDENTITY_COLUMNS = ["node_id", "stay_id", "patient_id", "predicted_at"]
SCORE_COLUMNS = [*_IDENTITY_COLUMNS, "outcome", "risk", "tier", "neighbours", "signals", "status"]
_NON_STRING_TYPES = {"predicted_at": pa.timestamp("us"), "risk": pa.float64(), "neighbours": pa.int64()}
_STRING_DTYPE = pd.StringDtype("pyarrow", np.nan)
_BLOCK_SIZE = 100_000  # nodes scored at once; bounds memory
_POOL_CAPACITY = POOL_SIZE + POOL_SIZE // 4  # nodes in a pool; the surplus serves late or corrected nodes


@dataclass(frozen=True)
class NeighbourPool:
    """The latest nodes that have codes, with the vectors and messages that later nodes need."""

    nodes: pd.DataFrame
    """`node_id`, `patient_id` and `predicted_at`."""
    vectors: Floats
    messages: dict[str, Floats]
    is_complete: bool
    """Whether no earlier node has been evicted."""

    @property
    def is_full(self) -> bool:
        """Whether it contains every possible neighbour of a later node."""
        return self.is_complete or len(self.nodes) >= POOL_SIZE

    def select_before(self, time: np.datetime64) -> NeighbourPool:
        count = int((self.nodes.predicted_at < time).sum())
        messages = {outcome: values[:count] for outcome, values in self.messages.items()}
        return NeighbourPool(self.nodes[:count], self.vectors[:count], messages, self.is_complete)


@dataclass(frozen=True)
class Risks:
    """The logits of a dataset, with the inputs and edges that produced them."""

    dataset: NodeDataset
    inputs: NodeInputs
    edges: Sparse
    """Shape (nodes, earlier nodes + nodes)."""
    heads: dict[str, HeadLogits]
    logits: dict[str, Floats]
    fitted_count: int
    """The number of nodes before the fit's `until`."""


@dataclass(frozen=True)
class ScoredBlock(Risks):
    pool: NeighbourPool
    """The pool after this block."""


@dataclass(frozen=True)
class Predictions:
    """The part of `Risks` that evaluation reads, without inputs and edges."""

    heads: dict[str, HeadLogits]
    logits: dict[str, Floats]
    neighbour_counts: Integers
    fitted_count: int

    @classmethod
    def from_risks(cls, risks: Risks) -> Self:
        return cls(risks.heads, risks.logits, np.diff(risks.edges.indptr), risks.fitted_count)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        outcomes = blocks[0].logits
        return cls(
            heads={name: HeadLogits.concatenate([block.heads[name] for block in blocks]) for name in outcomes},
            logits={name: np.concatenate([block.logits[name] for block in blocks]) for name in outcomes},
            neighbour_counts=np.concatenate([block.neighbour_counts for block in blocks]),
            fitted_count=sum(block.fitted_count for block in blocks),
        )


def score_with_edges(
    bundle: Bundle,
    fit: Fit,
    dataset: NodeDataset,
    vectors: Floats,
    edges: Sparse,
    earlier: Mapping[str, Floats] | None = None,
) -> tuple[Risks, dict[str, Floats]]:
    """Score nodes whose `edges` are known, and return their risks and their messages by outcome.

    `earlier` has the messages of the earlier nodes, which are the first columns of `edges`.
    """
    inputs = fit.build_inputs(bundle, dataset, vectors)
    fitted_count = int((dataset.nodes.predicted_at.to_numpy() < np.datetime64(fit.until)).sum())
    heads = {}
    messages = {}
    for name in bundle.task.outcomes:
        heads[name], messages[name] = fit.run_model(bundle, name, inputs, edges, earlier[name] if earlier else None)
    logits = {name: fit.compute_logits(name, inputs, heads[name], fitted_count) for name in heads}
    return Risks(dataset, inputs, edges, heads, logits, fitted_count), messages


def score_nodes(bundle: Bundle, fit: Fit, dataset: NodeDataset, earlier: NeighbourPool | None = None) -> ScoredBlock:
    """Score `dataset`, with neighbours from itself and from the pool `earlier`."""
    new_vectors = vectors = fit.embed_nodes(bundle, dataset)
    nodes = dataset.nodes[["node_id", "patient_id", "predicted_at"]]
    if earlier:
        nodes = pd.concat([earlier.nodes, nodes], ignore_index=True)
        vectors = np.vstack([earlier.vectors, vectors])
    # A late node may precede nodes of the pool. So the search is in time order, and its edges are then reordered.
    order = nodes.sort_values(["predicted_at", "node_id"]).index.to_numpy()
    times = nodes.predicted_at.to_numpy("datetime64[us]").astype(np.int64)[order]
    patients = pd.factorize(nodes.patient_id.iloc[order])[0]
    rows = np.flatnonzero(order >= len(nodes) - len(dataset))
    edges = fit.recipe.create_search(vectors[order], times, patients).query_neighbours(rows)[np.argsort(order[rows])]
    edges = csr_array((edges.data, order.astype(np.int32)[edges.indices], edges.indptr), shape=edges.shape)
    risks, messages = score_with_edges(bundle, fit, dataset, new_vectors, edges, earlier.messages if earlier else None)
    if earlier:
        messages = {name: np.vstack([earlier.messages[name], values]) for name, values in messages.items()}
    coded_rows = order[np.asarray(vectors.any(axis=1))[order]]
    pool_rows = coded_rows[-_POOL_CAPACITY:]
    pool = NeighbourPool(
        nodes=nodes.iloc[pool_rows].reset_index(drop=True),
        vectors=vectors[pool_rows],
        messages={name: values[pool_rows] for name, values in messages.items()},
        is_complete=len(coded_rows) <= _POOL_CAPACITY and (earlier is None or earlier.is_complete),
    )
    return ScoredBlock(**vars(risks), pool=pool)


def iter_scored_blocks(
    bundle: Bundle, fit: Fit, dataset: NodeDataset, pool: NeighbourPool | None = None
) -> Iterator[ScoredBlock]:
    """Score `dataset` in blocks, in bounded memory. Yield at least one block."""
    log.info("Scoring %s predictions", f"{len(dataset):,}")
    # Nodes with one timestamp share a block: they cannot be each other's neighbours, so must not fill the pool.
    starts = np.unique(np.searchsorted(dataset.times, dataset.times[::_BLOCK_SIZE])).tolist() or [0]
    # Splitting is also invalid if the pool has nodes later than the dataset's first.
    if pool and pool.nodes.predicted_at.max() > dataset.nodes.predicted_at.min():
        starts = [0]
    for start, stop in zip(starts, [*starts[1:], len(dataset)], strict=True):
        block = score_nodes(bundle, fit, dataset[start:stop], pool)
        pool = block.pool
        yield block


def score_in_blocks(
    bundle: Bundle, fit: Fit, dataset: NodeDataset, pool: NeighbourPool | None = None
) -> tuple[pd.DataFrame, NeighbourPool]:
    """Return the nodes' rows of the score table, and the final pool."""
    tables = []
    for block in iter_scored_blocks(bundle, fit, dataset, pool):
        tables.append(build_risk_rows(block, fit))
    return pd.concat(tables, ignore_index=True), block.pool


def compute_rate_weights(bundle: Bundle, dataset: NodeDataset, outcome: str, logits: Mapping[str, Floats]) -> Floats:
    """Weight the nodes like the denominator of a rate: 0 if not at risk, else the probability of the branch."""
    weights: Floats = ~dataset.not_at_risk[outcome] * 1.0
    if branch := bundle.task.outcomes[outcome].branch:
        parent, occurred = branch
        weights *= expit(logits[parent] if occurred else -logits[parent])
    return weights


def build_risk_rows(scored: Risks, fit: Fit) -> pd.DataFrame:
    """Return a score table row for each outcome and node, ordered by outcome."""
    outcomes = list(scored.logits)
    outcome_index, node_index = np.indices((len(outcomes), len(scored.dataset))).reshape(2, -1)
    risks = {name: expit(logits) for name, logits in scored.logits.items()}
    tiers = np.concatenate([fit.assign_tiers(name, values) for name, values in risks.items()])
    is_not_at_risk = np.concatenate([scored.dataset.not_at_risk[name] for name in outcomes])
    is_unscorable = np.isnan(np.stack([heads.base_logit for heads in scored.heads.values()])).any(axis=0)
    status_index = np.select([is_not_at_risk, np.tile(is_unscorable, len(outcomes))], [1, 2])
    is_null = status_index > 0
    signals = [fit.format_signals(name, before_until=before) for name in outcomes for before in (True, False)]

    def take_strings(strings: Sequence[str], indices: Integers) -> ExtensionArray:
        return pd.array(strings, "str").take(np.where(is_null, -1, indices), allow_fill=True)

    columns = {
        **{name: scored.dataset.nodes[name].array.take(node_index) for name in _IDENTITY_COLUMNS},
        "outcome": pd.array(outcomes, "str").take(outcome_index),
        "risk": np.where(is_null, np.nan, np.concatenate(list(risks.values()))),
        "tier": take_strings(TIERS, tiers),
        "neighbours": pd.arrays.IntegerArray(np.diff(scored.edges.indptr).astype(np.int64)[node_index], is_null),
        "signals": take_strings(signals, 2 * outcome_index + (node_index >= scored.fitted_count)),
        "status": pd.array([SCORED, NOT_AT_RISK, NO_RISK], "str").take(status_index),
    }
    return pd.DataFrame(columns, copy=False)


def build_score_table(bundle: Bundle, candidates: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Add a row for each outcome of every candidate that `rows` lacks, and sort by time."""
    # Arrow concatenates and sorts five times faster than pandas, for one row or for a million.
    outcomes = pa.array(bundle.task.outcomes, pa.large_string())
    table = _to_arrow(rows, SCORE_COLUMNS)
    if (is_unscored := ~is_in_ids(candidates.node_id, rows.node_id)).any():
        unscored = _to_arrow(candidates, [*_IDENTITY_COLUMNS, "status"]).filter(is_unscored)
        parts = [unscored.append_column("outcome", pa.repeat(name, len(unscored))) for name in outcomes]
        table = pa.concat_tables([table, *parts], promote_options="default")
    keys = table.select(["predicted_at", "node_id"]).append_column("rank", pc.index_in(table["outcome"], outcomes))
    table = table.take(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))
    string_names = [name for name in SCORE_COLUMNS if name not in _NON_STRING_TYPES]
    columns = {name: pd.arrays.ArrowStringArray(table[name], dtype=_STRING_DTYPE) for name in string_names}
    columns["predicted_at"] = pd.array(table["predicted_at"].to_numpy()).tz_localize("UTC")
    columns["risk"] = table["risk"].to_numpy().copy()
    columns["neighbours"] = pd.Int64Dtype().__from_arrow__(table["neighbours"])
    return pd.DataFrame({name: columns[name] for name in SCORE_COLUMNS}, copy=False)


def _to_arrow(frame: pd.DataFrame, names: Sequence[str]) -> pa.Table:
    columns = {name: pa.array(frame[name]).cast(_NON_STRING_TYPES.get(name, pa.large_string())) for name in names}
    return pa.table(columns)
