"""Embeds each node's code groups, with a model that a site fits on its codes without labels.

`static` is tf-idf and SVD over the union of all windows. `temporal` appends the last state of an LSTM that reads the
same projection window by window. Embedding runs in float64 and ends with quantization, so that neither the batch nor
the BLAS implementation changes a node's neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bundle.arrays import Floats, Sparse
from bundle.code_group import compute_idf, compute_tfidf
from site_adapter.concurrency import parallel_map
from site_adapter.features.groups import GroupMatrix
from site_adapter.features.vocabulary import Vocabulary
from site_adapter.graph.lstm import LstmEncoder, train_lstm
from site_adapter.graph.neighbours import quantize_vectors
from site_adapter.progress import log

_MIN_TEMPORAL_NODES = 2_000  # with codes in two windows, for `auto` to choose the LSTM; on fewer it performs worse
_DIMENSIONS = 64
_MAX_SVD_NODES = 50_000  # the latest; this limit and the next bound the time of a fit
_MAX_LSTM_NODES = 20_000
_TEMPORAL_NORM = 0.5  # of the LSTM's part of a vector, where the static part has norm 1
_MAX_EXACT_SVD_GROUPS = 1_000  # up to this count, the exact SVD is faster than the randomized one
_MIN_RELATIVE_EIGENVALUE = 1e-10  # a smaller component is rounding error
_MIN_NORM = 1e-6
_BATCH_SIZE = 1_024  # nodes; with more, the LSTM's gates exceed the CPU cache


@dataclass(frozen=True)
class Embedder:
    vocabulary: Vocabulary
    idf: Floats
    basis: Floats
    """Shape (groups, dimensions)."""
    lstm: LstmEncoder | None
    reason: str
    """Why this kind of embedder was chosen."""
    held_out_loss: float
    """The squared reconstruction error on the latest tenth of the nodes."""
    trivial_loss: float
    """The same error when predicting the mean."""

    @property
    def kind(self) -> str:
        return "temporal" if self.lstm else "static"

    def embed(self, windows: Sequence[GroupMatrix]) -> Floats:
        """Return each node's quantized vector, which is zero if the node has no group in the vocabulary."""
        union_matrix = GroupMatrix.union_windows(windows).reindex_columns(self.vocabulary)
        window_matrices = [window.reindex_columns(self.vocabulary) for window in windows] if self.lstm else []
        width = self.basis.shape[1] + (len(self.lstm.centre) if self.lstm else 0)
        output = np.zeros((union_matrix.shape[0], width), np.float32)

        def embed_batch(rows: slice) -> None:
            vectors = _normalize_rows(self._project_groups(union_matrix[rows]))
            if self.lstm:
                sequence = self._project_windows([matrix[rows] for matrix in window_matrices])
                state = self.lstm.compute_last_state(sequence) - self.lstm.centre
                state *= vectors.any(axis=1, keepdims=True)
                vectors = _normalize_rows(np.hstack([vectors, _TEMPORAL_NORM * _normalize_rows(state)]))
            output[rows] = quantize_vectors(vectors)

        batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(output), _BATCH_SIZE)]
        parallel_map(embed_batch, batches, "Embedding")
        return output

    def _project_groups(self, indicator_matrix: Sparse) -> Floats:
        return np.asarray(compute_tfidf(indicator_matrix, self.idf) @ self.basis)

    def _project_windows(self, window_matrices: Sequence[Sparse]) -> Floats:
        return np.stack([self._project_groups(matrix) for matrix in window_matrices], axis=1)


def fit_embedder(windows: Sequence[GroupMatrix], choice: Literal["auto", "temporal", "static"]) -> Embedder | None:
    """Fit an embedder, or return None if no two nodes share a code group."""
    union = GroupMatrix.union_windows(windows)
    coded_rows = np.flatnonzero(np.diff(union.indicator_matrix.indptr))[-_MAX_SVD_NODES:]
    union = union[coded_rows]
    vocabulary = sorted(group for group, count in zip(union.names, union.counts, strict=True) if count >= 2)
    if not vocabulary:
        return None
    indicator_matrix = union.reindex_columns(vocabulary)
    idf = compute_idf(indicator_matrix.sum(axis=0), len(coded_rows))
    basis, loss, trivial_loss = _fit_basis(compute_tfidf(indicator_matrix, idf))
    reason = "site.yaml asks for it"
    if choice == "auto":
        window_counts = np.sum([np.diff(window.indicator_matrix.indptr) > 0 for window in windows], axis=0)
        node_count = int((window_counts >= 2).sum())
        choice = "temporal" if node_count >= _MIN_TEMPORAL_NODES else "static"
        reason = f"{node_count:,} predictions have codes in two windows, and the LSTM needs {_MIN_TEMPORAL_NODES:,}"
    embedder = Embedder(vocabulary, idf, basis, None, reason, loss, trivial_loss)
    if choice == "static":
        return embedder
    log.info("Fitting the LSTM")
    window_matrices = [window[coded_rows[-_MAX_LSTM_NODES:]].reindex_columns(vocabulary) for window in windows]
    lstm, loss, trivial_loss = train_lstm(embedder._project_windows(window_matrices))
    return replace(embedder, lstm=lstm, held_out_loss=loss, trivial_loss=trivial_loss)


def _fit_basis(tfidf: Sparse) -> tuple[Floats, float, float]:
    """Return the basis, its loss on the held-out latest tenth of the rows, and the loss of predicting the mean."""
    row_count = tfidf.shape[0]
    training_count = row_count - row_count // 10
    basis = _compute_singular_vectors(tfidf[:training_count])
    held_out = tfidf[min(training_count, row_count - 1) :]
    mean = tfidf[:training_count].mean(axis=0)
    squared_norm = (held_out * held_out).sum(axis=1).mean()
    loss = squared_norm - np.square(held_out @ basis).sum(axis=1).mean()
    trivial_loss = squared_norm - 2 * (held_out @ mean).mean() + mean @ mean
    return basis, max(float(loss), 0.0), float(trivial_loss)


def _compute_singular_vectors(matrix: Sparse) -> Floats:
    """Return the leading right singular vectors as columns, by descending singular value."""
    if matrix.shape[1] <= _MAX_EXACT_SVD_GROUPS:
        eigenvalues, vectors = np.linalg.eigh((matrix.T @ matrix).toarray())
        eigenvalues = eigenvalues[::-1][:_DIMENSIONS]
        vectors = vectors[:, ::-1][:, :_DIMENSIONS]
    else:
        from sklearn.utils.extmath import randomized_svd

        _, singular_values, rows = randomized_svd(matrix, min(_DIMENSIONS, matrix.shape[0]), n_iter=4, random_state=0)
        eigenvalues = singular_values**2
        vectors = rows.T
    return np.ascontiguousarray(vectors[:, eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[0]])


def _normalize_rows(vectors: Floats) -> Floats:
    """Scale each row to norm 1, or to zero if it is only rounding error.

    >>> _normalize_rows(np.array([[3.0, 4.0], [1e-9, 0.0]])).tolist()
    [[0.6, 0.8], [0.0, 0.0]]
    """
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(norms > _MIN_NORM, norms, np.inf))
