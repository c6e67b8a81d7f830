"""Sparse indicator matrices of the code groups that each node has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, hstack

from bundle.arrays import Integers, Mask, Sparse
from bundle.code_group import CodeGroup
from site_adapter.features.vocabulary import Vocabulary


def build_indicator_matrix(rows: Integers, columns: Integers, shape: tuple[int, int]) -> Sparse:
    """Return a matrix with a 1 at each pair of `rows` and `columns`, however often the pair occurs.

    >>> build_indicator_matrix(np.array([1, 0, 1]), np.array([2, 0, 2]), (2, 3)).toarray().tolist()
    [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    # Sorting packed keys is several times faster than SciPy's conversion from coordinates.
    keys = np.sort(np.asarray(rows, np.int64) << 32 | columns)
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    keys = keys[is_first]
    row_offsets = np.searchsorted(keys, np.arange(shape[0] + 1) << 32).astype(np.int32)
    return csr_array((np.ones(len(keys), np.float32), keys.astype(np.int32), row_offsets), shape=shape)


def union_matrices(matrices: Sequence[Sparse]) -> Sparse:
    """Return the element-wise logical or of indicator matrices."""
    return matrices[0] if len(matrices) == 1 else binarize_matrix(reduce(add, matrices))


def binarize_matrix(matrix: Sparse) -> Sparse:
    """Set every stored element of `matrix` to 1, in place."""
    # Sorted columns fix the order of every later sum, whatever the order of the files' rows.
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


@dataclass(frozen=True)
class GroupMatrix:
    """An indicator matrix of nodes by code groups, with the group of each column."""

    names: Vocabulary
    indicator_matrix: Annotated[Sparse, Field(alias="held")]

    def __getitem__(self, rows: Mask | Integers | slice) -> GroupMatrix:
        return GroupMatrix(self.names, self.indicator_matrix[rows])

    @property
    def counts(self) -> Integers:
        """The number of nodes with each group."""
        return np.bincount(self.indicator_matrix.indices, minlength=len(self.names))

    def reindex_columns(self, vocabulary: Sequence[CodeGroup]) -> Sparse:
        """Return the matrix of nodes by `vocabulary`."""
        matrix = self.indicator_matrix
        indices = _index_labels(_IdentityKey(vocabulary))
        columns = np.array([indices.get(group.label, -1) for group in self.names], np.int32)[matrix.indices]
        kept = np.flatnonzero(columns >= 0)
        row_offsets = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
        elements = (np.ones(len(kept), np.float32), columns[kept], row_offsets)
        return binarize_matrix(csr_array(elements, shape=(matrix.shape[0], len(vocabulary))))

    @staticmethod
    def stack_columns(parts: Sequence[GroupMatrix]) -> GroupMatrix:
        if len(parts) == 1:
            return parts[0]
        names = [name for part in parts for name in part.names]
        return GroupMatrix(names, hstack([part.indicator_matrix for part in parts], format="csr"))

    @staticmethod
    def union_windows(windows: Sequence[GroupMatrix]) -> GroupMatrix:
        """Return the groups that occur in any of `windows`, which must have the same names."""
        return GroupMatrix(windows[0].names, union_matrices([window.indicator_matrix for window in windows]))


@dataclass(frozen=True, eq=False)
class _IdentityKey:
    """A cache key that compares a vocabulary by identity. Vocabularies are never mutated."""

    vocabulary: Sequence[CodeGroup]

    def __hash__(self) -> int:
        return id(self.vocabulary)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.vocabulary is other.vocabulary


@lru_cache(maxsize=8)  # a fit's vocabularies are long, and one patient's codes are few
def _index_labels(key: _IdentityKey) -> dict[str, int]:
    return {group.label: index for index, group in enumerate(key.vocabulary)}
