"""Explains one risk by ablating each of the stay's values and codes, and each of its neighbours.

Each ablation rescores only the two-hop subgraph that the risk depends on.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, vstack
from scipy.special import expit

from bundle.arrays import Floats, Integers, Mask, Sparse
from bundle.compact_repr import CompactRepr
from bundle.loading import Bundle
from bundle.task import Task
from site_adapter.clinical.code_systems import CODE_PATTERNS
from site_adapter.concurrency import parallel_map
from site_adapter.evaluation.code_labels import format_full_label, format_short_label
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix
from site_adapter.graph.neighbours import POOL_SIZE, NeighbourSearch
from site_adapter.graph.recipe import GraphRecipe
from site_adapter.pipeline.ablation import AblationItem, Ablations, CodeItem, ValueItem
from site_adapter.progress import track_progress
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import TIERS
from site_adapter.scoring.signals import NodeInputs

_MAX_SHARED_GROUPS = 15  # a longer table is hard to read
_DENSE_INPUTS = ("features", "vectors", "code_load", "values")


@dataclass(frozen=True, repr=False)
class Explanation(CompactRepr):
    """The result of `explain`. It contains patient data.

    Each `contribution` is the logit with the item minus the logit from an extract without it.
    """

    node_id: str
    outcome: str
    predicted_at: pd.Timestamp
    risk: float
    tier: str
    baseline: float
    """The risk with all `parts` ablated. NaN if the extract no longer contains the stay as it was scored."""
    without_codes: float
    """The risk with all of the stay's codes ablated, and its values kept."""
    parts: pd.DataFrame
    """Each ablated `item`. Their contributions, the baseline's logit and `remainder` sum to the risk's logit."""
    remainder: float
    """The interaction of the parts, on the logit scale."""
    neighbours: pd.DataFrame
    """The ablated item is the neighbour's patient. `outcome` is NaN if it was unknown at the prediction time."""
    features: pd.DataFrame
    """Features with the same `source` share its contribution. A feature derived from codes has NaN."""
    shared_groups: pd.DataFrame
    own_groups: pd.DataFrame
    """The most specific groups of the stay's `codes`."""
    code_load: pd.DataFrame
    """The number of `groups` in and before this stay, and the median (`typical`). The codes' parts include it."""
    code_lookback: timedelta
    """The period before admission in which a code has a weight and counts toward the code load."""
    size_warning: str | None = None
    image_path: Path | None = None
    real_dates: bool = True
    """False under `calendar: shifted`."""


def explain_last_node(
    bundle: Bundle, fit: Fit, dataset: NodeDataset, outcome: str, ablations: Ablations | None
) -> Explanation:
    rescorer = _Rescorer(bundle, fit, dataset, outcome)
    logit = rescorer.logit
    reachable = rescorer.dataset
    edges = rescorer.graph.query_edges(rescorer.inputs.vectors[-1]).sorted_indices()
    neighbour_patients = reachable.patients[edges.indices].tolist()
    neighbour_logits = parallel_map(rescorer.score_without_patient, neighbour_patients, "Ablating each neighbour")
    neighbours = reachable.nodes.iloc[edges.indices][["node_id", "predicted_at"]].assign(
        similarity=edges.data,
        outcome=reachable.labels[outcome].values[edges.indices],
        contribution=logit - np.array(neighbour_logits),
    )
    contributions: dict[AblationItem, float] = {}
    baseline_logit = logit_without_codes = np.nan
    if ablations and (ablated_logits := rescorer.score_ablations(ablations)):
        *item_logits, logit_without_codes, baseline_logit = ablated_logits
        contributions = {item: logit - ablated for item, ablated in zip(ablations.items, item_logits, strict=True)}
    features = _build_feature_table(bundle.task, reachable, ablations.sources if ablations else {}, contributions)
    parts = [(item.source, item.name, contribution) for item, contribution in contributions.items()]
    risk = float(expit(logit))
    return Explanation(
        node_id=reachable.nodes.node_id.iloc[-1],
        outcome=outcome,
        predicted_at=reachable.nodes.predicted_at.iloc[-1].tz_localize("UTC"),
        risk=risk,
        tier=TIERS[fit.assign_tiers(outcome, risk)],
        baseline=float(expit(baseline_logit)),
        without_codes=float(expit(logit_without_codes)),
        parts=sort_by_contribution(pd.DataFrame(parts, columns=["table", "item", "contribution"])),
        remainder=logit - baseline_logit - sum(contributions.values()),
        neighbours=sort_by_contribution(neighbours),
        features=sort_by_contribution(features),
        shared_groups=_find_enriched_groups(reachable, edges.indices),
        own_groups=sort_by_contribution(_build_code_table(contributions, dataset.descriptions)),
        code_load=_build_code_load_table(rescorer),
        code_lookback=-bundle.schema.codes_from,
        size_warning=None if outcome in (*fit.rate_shifts, *fit.adjustments) else fit.size_warning,
    )


def sort_by_contribution(table: pd.DataFrame) -> pd.DataFrame:
    """Sort by descending absolute `contribution`.

    >>> sort_by_contribution(pd.DataFrame({"contribution": [1, None, -2]})).contribution.tolist()
    [-2.0, 1.0, nan]
    """
    table = table.astype({"contribution": float})
    return table.sort_values("contribution", key=abs, ascending=False, ignore_index=True, kind="stable")


def _build_feature_table(
    task: Task, dataset: NodeDataset, sources: Mapping[str, ValueItem], contributions: Mapping[AblationItem, float]
) -> pd.DataFrame:
    values = dataset.values.reindex(columns=list(task.features)).iloc[-1]
    rows = []
    for name, feature in task.features.items():
        source = sources.get(name)
        contribution = contributions.get(source, np.nan) if source else np.nan
        rows.append((name, values[name], feature.value_unit, source.name if source else None, contribution))
    return pd.DataFrame(rows, columns=["feature", "value", "unit", "source", "contribution"], dtype=object)


def _build_code_table(contributions: Mapping[AblationItem, float], descriptions: Mapping[str, str]) -> pd.DataFrame:
    rows = []
    for item, contribution in contributions.items():
        if isinstance(item, CodeItem):
            # An ICD category has no description of its own, so a single code's description is more informative.
            described = item.narrowest if item.group.system in CODE_PATTERNS else item.group
            label = format_short_label(described, descriptions)
            rows.append((str(item.group), label, ", ".join(item.codes), item.group.is_earlier, contribution))
    return pd.DataFrame(rows, columns=["group", "description", "codes", "earlier", "contribution"])


def _build_code_load_table(rescorer: _Rescorer) -> pd.DataFrame:
    history = rescorer.dataset.history
    is_earlier = np.array([group.is_earlier for group in history.names], bool)
    rows = []
    for column, (window, mask) in enumerate((("in this stay", ~is_earlier), ("before this stay", is_earlier))):
        counts = history.indicator_matrix @ mask.astype(np.float32)
        contribution = rescorer.logit - rescorer.score_with_median_code_load(column)
        rows.append((window, int(counts[-1]), float(np.median(counts)), contribution))
    return pd.DataFrame(rows, columns=["when", "groups", "typical", "contribution"])


def _find_enriched_groups(dataset: NodeDataset, neighbours: Integers) -> pd.DataFrame:
    """Return the code groups whose prevalence among `neighbours` most exceeds their prevalence in `dataset`."""
    groups = GroupMatrix.union_windows(dataset.windows)
    table = pd.DataFrame({"group": list(map(str, groups.names))})
    table["neighbours"] = groups[neighbours].counts / max(len(neighbours), 1)
    table["site"] = groups.counts / len(dataset)
    table["patient"] = groups[-1:].counts > 0
    indices = (table.neighbours - table.site)[table.neighbours > 0].nlargest(_MAX_SHARED_GROUPS).index
    labels = [format_full_label(groups.names[index], dataset.descriptions) for index in indices]
    return table.loc[indices].assign(description=labels).reset_index(drop=True)


def select_reachable_nodes(
    recipe: GraphRecipe, dataset: NodeDataset, pool_size: int = POOL_SIZE
) -> tuple[NodeDataset, Floats]:
    """Return the nodes that two hops from the last can reach, even with one patient excluded, and their vectors."""
    hop_size = pool_size + int(np.bincount(dataset.patients).max())
    length = 21 * hop_size // 10  # slightly over two hops, since a node without codes is in no candidate pool
    while True:
        suffix = dataset[-length:]
        vectors = recipe.embed(suffix)
        times = suffix.times[vectors.any(axis=1)]
        hop_start = int(np.searchsorted(times, suffix.times[-1])) - hop_size
        if length >= len(dataset) or (hop_start >= 0 and np.searchsorted(times, times[hop_start]) >= hop_size):
            return suffix, vectors
        length *= 2


@dataclass(frozen=True)
class Neighbourhood:
    """The graph around the last node. It caches the other nodes' edges, which do not depend on the last node."""

    search: NeighbourSearch
    _edges_by_node: dict[int, Sparse] = field(default_factory=dict, init=False)

    def query_edges(self, vector: Floats) -> Sparse:
        """Return the last node's edges if its embedding were `vector`, as one row."""
        return self.search.query_neighbours(np.array([len(self.search.times) - 1]), vector[None])

    def build_subgraph(self, vector: Floats) -> tuple[Integers, Sparse]:
        """Return the nodes within two hops of the last if its embedding were `vector`, in order, and their edges."""
        last_edges = self.query_edges(vector)
        neighbours = np.sort(last_edges.indices)
        uncached = np.setdiff1d(neighbours, list(self._edges_by_node))
        queried = self.search.query_neighbours(uncached)
        self._edges_by_node.update({node: queried[row : row + 1] for row, node in enumerate(uncached.tolist())})
        edges = vstack([*(self._edges_by_node[node] for node in neighbours.tolist()), last_edges], format="csr")
        receivers = np.concatenate([neighbours, [len(self.search.times) - 1]])
        nodes = np.union1d(edges.indices, receivers)
        degrees = np.zeros(len(nodes) + 1, int)
        degrees[np.searchsorted(nodes, receivers) + 1] = np.diff(edges.indptr)
        shape = (len(nodes), len(nodes))
        return nodes, csr_array((edges.data, np.searchsorted(nodes, edges.indices), degrees.cumsum()), shape)


class _Rescorer:
    """Computes the logit that scoring would give the last node after a change to the dataset."""

    def __init__(self, bundle: Bundle, fit: Fit, dataset: NodeDataset, outcome: str) -> None:
        self._bundle = bundle
        self._fit = fit
        self._outcome = outcome
        self.dataset, vectors = select_reachable_nodes(fit.recipe, dataset)
        self.inputs = fit.build_inputs(bundle, self.dataset, vectors)
        self.graph = self._build_graph(vectors)
        self._rows = np.arange(len(self.dataset))
        self.logit = self._compute_logit(self.graph, self.inputs, self._rows)

    def score_without_patient(self, patient: int) -> float:
        graph = Neighbourhood(self.graph.search.exclude_nodes(self.dataset.patients == patient))
        return self._compute_logit(graph, self.inputs, self._rows)

    def score_with_median_code_load(self, column: int) -> float:
        code_load = self.inputs.code_load.copy()
        code_load[-1, column] = np.median(code_load[:, column])
        return self._compute_logit(self.graph, replace(self.inputs, code_load=code_load), self._rows)

    def score_ablations(self, ablations: Ablations) -> list[float] | None:
        """Return a logit for each variant after the first, which is unchanged.

        Return None if the last node's inputs in the extract differ from those that were scored.
        """
        node_count = len(self.dataset)
        variant_size = len(ablations.node_ids)
        variants = self._fit.build_inputs(self._bundle, ablations.variants, self._fit.recipe.embed(ablations.variants))
        inputs = _concatenate_inputs(self.inputs, variants)
        # An ablation cannot affect a node whose scored inputs remain only in the history.
        indices = pd.Index(self.dataset.nodes.node_id).get_indexer(ablations.node_ids)
        is_equal = _compare_rows(inputs[indices % node_count], inputs[node_count : node_count + variant_size])
        matching = np.flatnonzero((indices >= 0) & is_equal)
        if variant_size - 1 not in matching:
            return None
        earlier = indices[matching[:-1]]
        starts = range(node_count + variant_size, len(inputs.features), variant_size)
        logits = []
        for start in track_progress(starts, "Ablating each value and code"):
            rows = self._rows.copy()
            rows[indices[matching]] = start + matching
            changes_graph = (inputs.vectors[rows[earlier]] != inputs.vectors[earlier]).any()
            graph = self._build_graph(inputs.vectors[rows]) if changes_graph else self.graph
            logits.append(self._compute_logit(graph, inputs, rows))
        return logits

    def _build_graph(self, vectors: Floats) -> Neighbourhood:
        return Neighbourhood(self._fit.recipe.create_search(vectors, self.dataset.times, self.dataset.patients))

    def _compute_logit(self, graph: Neighbourhood, inputs: NodeInputs, rows: Integers) -> float:
        """Score the last node. `rows` gives the index in `inputs` of each node of `graph`."""
        nodes, edges = graph.build_subgraph(inputs.vectors[rows[-1]])
        inputs = inputs[rows[nodes]]
        heads, _ = self._fit.run_model(self._bundle, self._outcome, inputs, edges)
        fitted_count = int(self.dataset.nodes.predicted_at.iloc[-1] < self._fit.until)
        return float(self._fit.compute_logits(self._outcome, inputs[-1:], heads[-1:], fitted_count)[0])


def _concatenate_inputs(first: NodeInputs, second: NodeInputs) -> NodeInputs:
    names = first.history.names
    history = vstack([first.history.indicator_matrix, second.history.reindex_columns(names)], format="csr")
    arrays = {name: np.vstack([getattr(first, name), getattr(second, name)]) for name in _DENSE_INPUTS}
    return NodeInputs(history=GroupMatrix(names, history), **arrays)


def _compare_rows(first: NodeInputs, second: NodeInputs) -> Mask:
    """Return for each row whether all model inputs are equal, within rounding."""
    left, right = (np.hstack([getattr(inputs, name) for name in _DENSE_INPUTS]) for inputs in (first, second))
    has_same_groups = abs(first.history.indicator_matrix - second.history.indicator_matrix).sum(axis=1) == 0
    return np.asarray(np.isclose(left, right, atol=1e-5, equal_nan=True).all(axis=1) & has_same_groups)
