"""Exact search for each node's most similar earlier nodes of other patients.

It is written by hand because each query has its own candidates (a time range, less one patient), and because an
approximate index would make a risk depend on the batch. It works in tiles, and never builds an N by N matrix.

Within a tile, the top k are selected without sorting all dot products. A key packs an integer dot product above a
candidate's index, so the largest keys are the most similar candidates, and the most recent among ties. Candidates are
interleaved into layers, so that each block's maximum is an elementwise maximum over layers, which NumPy vectorizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from bundle.arrays import Floats, Integers, Mask, Sparse
from site_adapter.concurrency import parallel_map

POOL_SIZE = 20_000
"""The number of most recent earlier nodes that a node searches, so that the cost grows linearly."""
QUANTIZATION_SCALE = 2_048
_TILE_SIZE = 256  # queries; with fewer the matrix product is slower, and with more its result exceeds the CPU cache
_INDEX_BITS = 30
_KEY_BITS = _INDEX_BITS + 23  # a product of quantized vectors is below 2**23; ten bits remain for the query's index
_BLOCK_SIZE = 16  # near sqrt(pool size / k), where selecting among blocks and within them cost the same
_BATCH_CANDIDATES = 640  # their products with a tile's queries fit the CPU cache
_BUCKETS_PER_NEIGHBOUR = 8  # with this many, two of the top patients rarely share a bucket


def quantize_vectors(unit_vectors: Floats) -> Floats:
    """Round to integers small enough that every float32 dot product is exact, in any summation order.

    >>> quantize_vectors(np.array([[0.6, 0.8]])).tolist()
    [[1229.0, 1638.0]]
    """
    return np.rint(unit_vectors * QUANTIZATION_SCALE).astype(np.float32)


@dataclass(frozen=True)
class _Candidates:
    """The nodes with a non-zero vector."""

    rows: Integers
    vectors: Floats
    times: Integers
    patients: Integers
    is_excluded: Mask


@dataclass(frozen=True)
class NeighbourSearch:
    """A k-nearest-neighbour search over nodes in time order, with vectors from `quantize_vectors`.

    Ties go to the more recent node. A node with a zero vector has no edges in either direction, and an edge needs a
    positive similarity. With `one_per_patient`, each patient supplies only their most similar node.
    """

    vectors: Floats
    times: Integers
    patients: Integers
    k: int
    threshold: float
    pool_size: int
    one_per_patient: bool
    _candidates: _Candidates

    @classmethod
    def from_nodes(
        cls,
        vectors: Floats,
        times: Integers,
        patients: Integers,
        k: int,
        threshold: float = 0.0,
        pool: int = POOL_SIZE,
        *,
        one_per_patient: bool = False,
    ) -> Self:
        patients = np.unique(patients, return_inverse=True)[1]
        rows = np.flatnonzero(vectors.any(axis=1))
        nonzero_vectors = vectors if len(rows) == len(vectors) else vectors[rows]
        candidates = _Candidates(rows, nonzero_vectors, times[rows], patients[rows], np.zeros(len(rows), bool))
        return cls(vectors, times, patients, k, threshold, pool, one_per_patient, candidates)

    def exclude_nodes(self, deleted: Mask) -> Self:
        """Return a search in which the `deleted` nodes have no edges, and do not count towards `pool_size`."""
        is_excluded = self._candidates.is_excluded | deleted[self._candidates.rows]
        return replace(self, _candidates=replace(self._candidates, is_excluded=is_excluded))

    def query_neighbours(self, rows: Integers, queries: Floats | None = None) -> Sparse:
        """Return the cosines of the edges of the ascending `rows`, with shape (rows, nodes).

        `queries`, if given, replace those rows' vectors.
        """
        candidates = self._candidates
        ends = np.searchsorted(candidates.times, self.times[rows])
        earlier_counts = np.searchsorted(self._active_indices, ends)
        has_vector = self._has_vector[rows] if queries is None else queries.any(axis=1)
        query_indices = np.flatnonzero(has_vector & (earlier_counts > 0))
        ends = ends[query_indices]
        starts = self._active_indices[np.maximum(earlier_counts[query_indices] - self.pool_size, 0)]
        min_product = np.float32(max(self.threshold * QUANTIZATION_SCALE**2 - 0.5, 0))
        edge_counts = np.zeros(len(rows) + 1, np.int64)
        select_neighbours = _select_top_k_patients if self.one_per_patient else _select_top_k

        def search_tile(batch: slice) -> tuple[Integers, Floats]:
            indices = query_indices[batch]
            offset = starts[batch.start]
            span = slice(offset, ends[batch.stop - 1])
            tile = _Tile(
                query_vectors=self.vectors[rows[indices]] if queries is None else queries[indices].astype(np.float32),
                query_patients=self.patients[rows[indices]],
                starts=starts[batch] - offset,
                ends=ends[batch] - offset,
                vectors=candidates.vectors[span],
                patients=candidates.patients[span],
                is_excluded=candidates.is_excluded[span],
            )
            products, nodes = select_neighbours(tile, self.k)
            is_edge = products > min_product
            edge_counts[indices + 1] = is_edge.sum(axis=1)
            cosines = products[is_edge] / QUANTIZATION_SCALE**2
            return candidates.rows[offset + nodes[is_edge]].astype(np.int32), cosines.astype(np.float32)

        results = parallel_map(search_tile, _split_into_tiles(starts, self.pool_size), "Finding neighbours")
        neighbours = np.concatenate([np.empty(0, np.int32), *(nodes for nodes, _ in results)])
        cosines = np.concatenate([np.empty(0, np.float32), *(cosines for _, cosines in results)])
        indptr = edge_counts.cumsum().astype(np.int32 if len(neighbours) < 2**31 else np.int64)
        return csr_array((cosines, neighbours, indptr), shape=(len(rows), len(self.vectors)))

    @cached_property
    def _active_indices(self) -> Integers:
        """The indices of the candidates that are not excluded."""
        return np.flatnonzero(~self._candidates.is_excluded)

    @cached_property
    def _has_vector(self) -> Mask:
        has_vector = np.zeros(len(self.vectors), bool)
        has_vector[self._candidates.rows[self._active_indices]] = True
        return has_vector


def find_neighbours(
    vectors: Floats,
    times: Integers,
    patients: Integers,
    k: int,
    threshold: float = 0.0,
    first: int = 0,
    pool: int = POOL_SIZE,
    *,
    one_per_patient: bool = False,
) -> Sparse:
    """Return the weighted adjacency matrix under `NeighbourSearch`. Rows before index `first` are empty.

    >>> vectors = quantize_vectors(np.array([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]))
    >>> find_neighbours(vectors, times=np.arange(3), patients=np.arange(3), k=1).toarray().round(1)
    array([[0. , 0. , 0. ],
           [0. , 0. , 0. ],
           [0. , 0.8, 0. ]], dtype=float32)
    """
    search = NeighbourSearch.from_nodes(vectors, times, patients, k, threshold, pool, one_per_patient=one_per_patient)
    edges = search.query_neighbours(np.arange(first, len(vectors)))
    return csr_array((edges.data, edges.indices, np.pad(edges.indptr, (first, 0))), shape=(len(vectors),) * 2)


def _split_into_tiles(starts: Integers, pool_size: int) -> list[slice]:
    """Split the queries into runs whose pools overlap, as they do unless very many nodes share one timestamp."""
    tiles = []
    start = 0
    while start < len(starts):
        stop = min(start + _TILE_SIZE, int(np.searchsorted(starts, starts[start] + pool_size)))
        tiles.append(slice(start, stop))
        start = stop
    return tiles


@dataclass(frozen=True)
class _Tile:
    """A batch of queries in time order, and the union of their candidates."""

    query_vectors: Floats
    query_patients: Integers
    starts: Integers
    ends: Integers
    """Query i may select the candidates in range(starts[i], ends[i])."""
    vectors: Floats
    patients: Integers
    """Numbered from 0."""
    is_excluded: Mask

    def compute_products(self, candidates: Integers | slice, out: Floats | None = None) -> Floats:
        """Return dot products of shape (candidates, queries), with 0 outside a query's range and for its patient."""
        vectors = self.vectors[candidates] if isinstance(candidates, slice) else self.vectors.take(candidates, axis=0)
        products = np.matmul(vectors, self.query_vectors.T, out=out)
        mask_rows, is_allowed = self._restrictions
        mask_rows = mask_rows[candidates]
        (restricted,) = (mask_rows >= 0).nonzero()
        products[restricted] *= is_allowed[mask_rows[restricted]]
        return products

    @cached_property
    def _restrictions(self) -> tuple[Integers, Mask]:
        """Each candidate's row in the mask or -1, and the mask of allowed queries for the few restricted candidates."""
        is_restricted = np.isin(self.patients, self.query_patients) | self.is_excluded
        is_restricted[: self.starts[-1]] = is_restricted[self.ends[0] :] = True
        restricted = np.flatnonzero(is_restricted)[:, None]
        mask_rows = np.full(len(is_restricted), -1)
        mask_rows[is_restricted] = np.arange(len(restricted))
        in_range = (restricted >= self.starts) & (restricted < self.ends) & ~self.is_excluded[restricted]
        return mask_rows, in_range & (self.patients[restricted] != self.query_patients)


def _select_top_k(tile: _Tile, k: int) -> tuple[Integers, Integers]:
    """Return each query's k largest products, ascending, and their candidates. Only positive products are valid.

    They lie in the k blocks of consecutive candidates with the largest maxima, so only those blocks are examined.
    """
    query_count = len(tile.starts)
    block_count = -(-len(tile.vectors) // _BLOCK_SIZE)
    layers = np.empty((_BLOCK_SIZE, block_count, query_count), np.float32)
    block_maxima = np.zeros((block_count, query_count), np.float32)
    for offset, layer in enumerate(layers):
        size = len(range(offset, len(tile.vectors), _BLOCK_SIZE))
        tile.compute_products(slice(offset, None, _BLOCK_SIZE), out=layer[:size])
        layer[size:] = 0
        np.maximum(block_maxima, layer, out=block_maxima)
    _, blocks = _unpack_keys(_partition_largest(_pack_keys(block_maxima.T, np.arange(block_count)), k))
    products = layers.reshape(_BLOCK_SIZE, -1).take(blocks * query_count + np.arange(query_count)[:, None], axis=1)
    keys = _pack_keys(products.transpose(1, 0, 2), _BLOCK_SIZE * blocks[:, None] + np.arange(_BLOCK_SIZE)[:, None])
    # Sorting makes the order of every later sum over a node's neighbours independent of its tile.
    return _unpack_keys(np.sort(_partition_largest(keys.reshape(query_count, -1), k), axis=1))


def _select_top_k_patients(tile: _Tile, k: int) -> tuple[Integers, Integers]:
    """Select as `_select_top_k` does, but only each patient's most similar candidate."""
    query_count = len(tile.starts)
    candidates, offsets, counts = _group_by_patient(tile.patients)
    maxima = np.empty((len(counts), query_count), np.float32)
    argmax_layers = np.empty(maxima.shape, np.min_scalar_type(counts[-1]))
    for batch in _iter_patient_batches(counts):
        layers = np.arange(counts[batch.start], dtype=argmax_layers.dtype)[:, None]
        products = tile.compute_products(candidates[offsets[batch] + layers].ravel()).reshape(len(layers), -1)
        batch_maxima = products.max(axis=0, out=maxima[batch].ravel())
        ((products == batch_maxima).view(np.uint8) * layers).max(axis=0, out=argmax_layers[batch].ravel())
    flat_indices = np.flatnonzero(maxima >= _compute_lower_bounds(maxima, k))
    patients, queries = np.divmod(flat_indices, query_count)
    keys = _pack_keys(maxima.take(flat_indices), candidates[offsets[patients] + argmax_layers.take(flat_indices)])
    return _unpack_keys(_select_largest_by_query(keys, queries, query_count, k))


def _group_by_patient(patients: Integers) -> tuple[Integers, Integers, Integers]:
    """Return the candidates sorted by patient, and each patient's offset and count in them, by ascending count."""
    # Sorting packed keys is several times faster than a stable argsort.
    sorted_patients, candidates = _unpack_keys(np.sort(_pack_keys(patients, np.arange(len(patients)))))
    offsets = np.flatnonzero(np.diff(sorted_patients, prepend=-1))
    counts = np.diff(offsets, append=len(candidates))
    order = np.argsort(counts)
    return candidates, offsets[order], counts[order]


def _iter_patient_batches(counts: Integers) -> Iterator[slice]:
    """Yield batches of patients with equal candidate counts."""
    start = 0
    while start < len(counts):
        count = counts[start]
        stop = min(start + max(_BATCH_CANDIDATES // count, 1), counts.searchsorted(count, "right"))
        yield slice(start, stop)
        start = stop


def _compute_lower_bounds(values: Floats, k: int) -> Floats:
    """Return a tight positive lower bound on each column's k largest positive entries.

    The entries are interleaved into buckets, and at least k of them reach the k-th largest bucket maximum.
    """
    bucket_count = _BUCKETS_PER_NEIGHBOUR * k
    if len(values) < bucket_count:
        return np.ones(values.shape[1], np.float32)
    buckets = values[: len(values) // bucket_count * bucket_count].reshape(-1, bucket_count, values.shape[1])
    return np.asarray(np.maximum(_partition_largest(buckets.max(axis=0).T.copy(), k).min(axis=1), 1))


def _partition_largest[Numbers: (Floats, Integers)](keys: Numbers, k: int) -> Numbers:
    """Partition `keys` in place, and return each row's k largest, unordered."""
    if keys.shape[1] > k:
        keys.partition(-k, axis=1)
    return keys[:, -k:]


def _select_largest_by_query(keys: Integers, queries: Integers, query_count: int, k: int) -> Integers:
    """Return each query's k largest positive keys, ascending and left-padded with 0.

    >>> _select_largest_by_query(np.array([5, 9, 4, 7]), np.array([0, 0, 1, 0]), query_count=2, k=2).tolist()
    [[7, 9], [0, 4]]
    """
    sorted_keys = np.append(np.sort(queries << _KEY_BITS | keys), 0) & (2**_KEY_BITS - 1)
    counts = np.bincount(queries, minlength=query_count)[:, None]
    ranks = np.arange(k, 0, -1)
    return np.asarray(sorted_keys[np.where(ranks <= counts, counts.cumsum(axis=0) - ranks, -1)])


def _pack_keys(values: Floats | Integers, indices: Integers) -> Integers:
    keys = values.astype(np.int64, order="C")
    keys <<= _INDEX_BITS
    keys |= indices
    return keys


def _unpack_keys(keys: Integers) -> tuple[Integers, Integers]:
    return keys >> _INDEX_BITS, keys & (2**_INDEX_BITS - 1)
