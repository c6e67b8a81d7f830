"""Code groups, by which nodes are compared with each other and sites with home, and their tf-idf weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from bundle.arrays import Floats, Sparse

GroupKind = Literal["code", "earlier code", "column"]
"""A code of the node's stay, a code from before that stay, or a value in a column of `stays`."""


@dataclass(frozen=True, eq=False)
class CodeGroup:
    """A group of codes. Groups are compared and sorted by `label`, which fixes every matrix's column order.

    >>> str(CodeGroup("icd10", "I50").earlier), str(CodeGroup("sex", "male", "column"))
    ('before icd10:I50', 'sex=male')
    """

    system: str
    """The code system, or the column name."""
    name: str
    kind: GroupKind = "code"

    @classmethod
    def from_code(cls, label: str) -> CodeGroup:
        """Parse a label like `icd10:I50`, as the grouping rules and task.yaml write it."""
        system, _, name = label.partition(":")
        return cls(system, name)

    @property
    def is_earlier(self) -> bool:
        return self.kind == "earlier code"

    @property
    def earlier(self) -> CodeGroup:
        """The same group, coded before the node's stay."""
        return CodeGroup(self.system, self.name, "earlier code")

    @cached_property
    def label(self) -> str:
        if self.kind == "column":
            return f"{self.system}={self.name}"
        return f"{'before ' if self.is_earlier else ''}{self.system}:{self.name}"

    def __str__(self) -> str:
        return self.label

    def __hash__(self) -> int:
        return hash(self.label)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodeGroup) and self.label == other.label

    def __lt__(self, other: CodeGroup) -> bool:
        return self.label < other.label


def compute_idf(counts: ArrayLike, node_count: int) -> Floats:
    """Return the smoothed inverse document frequency of groups that occur in `counts` nodes."""
    return np.asarray(np.log((1 + node_count) / (1 + np.asarray(counts, float))) + 1)


def compute_tfidf(indicator_matrix: Sparse, idf: Floats) -> Sparse:
    """Weight the columns of a binary matrix by `idf`, and scale each row to unit length.

    >>> compute_tfidf(csr_array([[1, 1], [0, 1]]), np.array([3.0, 4.0])).toarray().tolist()
    [[0.6, 0.8], [0.0, 1.0]]
    """
    norms = np.sqrt(indicator_matrix @ np.square(idf, dtype=float))
    weights = idf[indicator_matrix.indices] / np.repeat(norms, np.diff(indicator_matrix.indptr))
    return csr_array((weights, indicator_matrix.indices, indicator_matrix.indptr), shape=indicator_matrix.shape)
