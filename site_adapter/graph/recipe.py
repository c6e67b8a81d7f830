"""The fitted parameters with which one hospital builds its patient graph and scores its nodes' code load.

Code load is a node's number of code groups, as a normal score within its site. It needs no shared vocabulary.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from bundle.arrays import Floats, Integers, Sparse
from site_adapter.config.site import Edges
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix
from site_adapter.graph.embedder import Embedder, fit_embedder
from site_adapter.graph.neighbours import NeighbourSearch, find_neighbours
from site_adapter.progress import log

_TAIL_QUANTILE = 0.005  # counts beyond it share one code load, so that none is an outlier


@dataclass(frozen=True)
class Graph:
    vectors: Floats
    edges: Sparse
    code_load: Floats


@dataclass(frozen=True)
class GraphRecipe:
    embedder: Embedder | None
    """None if there are no codes, so that every node is isolated."""
    code_load_scores: list[Floats]
    """For the current stay and for the time before it: the normal score of each group count, from 0."""
    neighbours: int
    threshold: float
    one_per_patient: bool
    """Whether a patient supplies at most one neighbour, which a task with repeated predictions needs."""

    def embed(self, dataset: NodeDataset) -> Floats:
        if self.embedder is None:
            return np.zeros((len(dataset), 0), np.float32)
        return self.embedder.embed(dataset.windows)

    def compute_code_load(self, history: GroupMatrix) -> Floats:
        """Return the code load of the current stay and of the time before it, with shape (nodes, 2)."""
        pairs = zip(self.code_load_scores, _count_groups(history), strict=True)
        return np.column_stack([scores[np.minimum(counts, len(scores) - 1)] for scores, counts in pairs])

    def create_search(self, vectors: Floats, times: Integers, patients: Integers) -> NeighbourSearch:
        return NeighbourSearch.from_nodes(
            vectors, times, patients, self.neighbours, self.threshold, one_per_patient=self.one_per_patient
        )

    def build(self, dataset: NodeDataset, first: int = 0) -> Graph:
        """Build the graph. Nodes before index `first` can be neighbours, but have none."""
        log.info("Linking %s predictions", f"{len(dataset) - first:,}")
        vectors = self.embed(dataset)
        edges = find_neighbours(
            vectors,
            dataset.times,
            dataset.patients,
            self.neighbours,
            self.threshold,
            first,
            one_per_patient=self.one_per_patient,
        )
        return Graph(vectors, edges, self.compute_code_load(dataset.history))


def fit_recipe(
    dataset: NodeDataset, edges: Edges, neighbours: int, threshold: float, *, one_per_patient: bool
) -> GraphRecipe:
    log.info("Fitting the embedder")
    embedder = fit_embedder(dataset.windows, edges.embedder)
    code_load_scores = [_fit_normal_scores(counts) for counts in _count_groups(dataset.history)]
    return GraphRecipe(embedder, code_load_scores, neighbours, threshold, one_per_patient)


def _fit_normal_scores(counts: Integers) -> Floats:
    """Return the centred normal score of the mid-rank of each count, from 0 to the largest.

    >>> _fit_normal_scores(np.array([0, 1, 2, 2])).round(2).tolist()
    [-0.83, -0.24, 0.54]
    """
    frequencies = np.bincount(counts, minlength=1)
    ranks = (frequencies.cumsum() - frequencies / 2 + 0.5) / (len(counts) + 1)
    scores = ndtri(np.clip(ranks, _TAIL_QUANTILE, 1 - _TAIL_QUANTILE))
    return np.asarray(scores - scores @ frequencies / max(len(counts), 1))


def _count_groups(history: GroupMatrix) -> list[Integers]:
    """Count each node's groups from the current stay, and from before it."""
    is_earlier = np.array([group.is_earlier for group in history.names], bool)
    return [(history.indicator_matrix @ mask.astype(np.float32)).astype(int) for mask in (~is_earlier, is_earlier)]
