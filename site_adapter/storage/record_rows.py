"""Converts nodes and scores to and from the record's SQLite rows. Times are microseconds since 1970, in UTC.

A node's row holds model inputs, and so outlasts any model or embedder.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

from bundle.arrays import Integers
from bundle.code_group import CodeGroup, GroupKind
from bundle.loading import Bundle
from site_adapter.config.site import Site
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix, build_indicator_matrix

MAX_TIME = 2**62
MIN_TIME = -MAX_TIME
_FLOAT_COLUMNS = ("risk", "previous_risk")
_INTEGER_COLUMNS = ("neighbours", "run", "first_run")
_NAT = np.iinfo(np.int64).min  # NumPy's representation of NaT
HISTORY_PART = -1
"""The `Term.part` of `NodeDataset.history`. Any other part is an index into `NodeDataset.windows`."""
NODE_COLUMNS = ["node_id", "stay_id", "patient_id", "admitted_at", "predicted_at"]
_TERM_ID_TYPE = np.dtype("<i4")
_EMBEDDING_TYPE = np.dtype("<f4")


def to_microseconds(time: datetime) -> int:
    """Convert a time, which is in UTC if it is naive.

    >>> to_microseconds(datetime(1970, 1, 1, 0, 0, 1))
    1000000
    """
    naive_time = time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    return int(np.datetime64(naive_time, "us").astype(np.int64))


def to_sql_rows(frame: pd.DataFrame, columns: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return `columns` of each row as plain values, with None for a missing one."""
    return list(zip(*(_to_sql_column(name, frame[name]) for name in columns), strict=True))


def from_sql_rows(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Build a DataFrame whose types follow from the column names. Its times are naive.

    >>> frame = from_sql_rows([("S1", 0, None)], ["node_id", "predicted_at", "risk"])
    >>> frame.predicted_at[0].year, to_sql_rows(frame, list(frame))
    (1970, [('S1', 0, None)])
    """
    by_column = zip(*rows, strict=True) if rows else [()] * len(columns)
    return pd.DataFrame({name: _from_sql_column(name, values) for name, values in zip(columns, by_column, strict=True)})


def _to_sql_column(name: str, column: pd.Series) -> list[Any]:
    if name.endswith("_at"):
        times = column.to_numpy("datetime64[us]").view(np.int64).tolist()
        return [None if time == _NAT else time for time in times]
    return list(column.to_numpy(object, na_value=None).tolist())


def _from_sql_column(name: str, values: Sequence[Any]) -> Any:
    if name.endswith("_at"):
        return np.array([_NAT if value is None else value for value in values], np.int64).view("datetime64[us]")
    if name in _FLOAT_COLUMNS:
        return np.array(values, float)
    return pd.array(list(values), "Int64" if name in _INTEGER_COLUMNS else "str")


class NodeVersion(NamedTuple):
    """A node as one run read it."""

    node_id: str
    stay_id: str
    patient_id: str
    admitted_at: int
    predicted_at: int
    features: str | None
    """JSON: each feature's value. None marks a withdrawn node."""
    not_at_risk: str
    """JSON: for each outcome, whether the node is no longer at risk of it."""
    groups: bytes
    """Sorted indices into the `Vocabulary`."""
    image: bytes
    result_count: int | None = None
    """The number of measurement results that the node could see, if that was recorded."""

    @property
    def values(self) -> dict[str, float | str | None]:
        return dict(json.loads(self.features or "{}"))

    @property
    def term_ids(self) -> Integers:
        return np.frombuffer(self.groups, _TERM_ID_TYPE)

    def renumber_terms(self, term_ids: Sequence[int]) -> NodeVersion:
        """Return a copy for a vocabulary that holds only the sorted `term_ids`."""
        return self._replace(groups=np.searchsorted(term_ids, self.term_ids).astype(_TERM_ID_TYPE).tobytes())

    def to_withdrawal(self) -> NodeVersion:
        return self._replace(features=None, groups=b"", image=b"", result_count=None)


class Term(NamedTuple):
    """A code group in one part of a node."""

    part: int
    system: str
    name: str
    kind: GroupKind


@dataclass
class Vocabulary:
    """Every term in the record, in order of id. It only grows."""

    terms: list[Term] = field(default_factory=list)

    def assign_ids(self, terms: Sequence[Term]) -> Integers:
        """Return each term's id, adding those that are new.

        >>> first, second = Term(0, "icd10", "I50", "code"), Term(0, "icd10", "J18", "code")
        >>> Vocabulary([first]).assign_ids([second, first]).tolist()
        [1, 0]
        """
        ids_by_term = {term: term_id for term_id, term in enumerate(self.terms)}
        term_ids = [ids_by_term.setdefault(term, len(ids_by_term)) for term in terms]
        self.terms = list(ids_by_term)
        return np.array(term_ids, _TERM_ID_TYPE)


def to_versions(dataset: NodeDataset, vocabulary: Vocabulary) -> list[NodeVersion]:
    """Convert each node, adding new terms to `vocabulary`."""
    parts = {HISTORY_PART: dataset.history} | dict(enumerate(dataset.windows))
    terms = [Term(part, group.system, group.name, group.kind) for part in parts for group in parts[part].names]
    indicators = hstack([groups.indicator_matrix for groups in parts.values()], format="csr")
    used_columns = np.unique(indicators.indices)
    term_ids = np.zeros(len(terms), _TERM_ID_TYPE)
    term_ids[used_columns] = vocabulary.assign_ids([terms[column] for column in used_columns])
    term_ids_by_node = np.split(term_ids[indicators.indices], indicators.indptr[1:-1])[: len(dataset)]
    columns = (
        to_sql_rows(dataset.nodes, NODE_COLUMNS),
        to_json_rows(dataset.values),
        to_json_rows(pd.DataFrame(dataset.not_at_risk)),
        [np.sort(node_term_ids).tobytes() for node_term_ids in term_ids_by_node],
        [embedding.tobytes() for embedding in dataset.images.astype(_EMBEDDING_TYPE)],
        get_result_counts(dataset),
    )
    return [NodeVersion(*identity, *content) for identity, *content in zip(*columns, strict=True)]


def get_result_counts(dataset: NodeDataset) -> list[int | None]:
    """Return each node's number of measurement results, or None where the nodes do not have it."""
    return list(dataset.nodes.result_count.tolist()) if "result_count" in dataset.nodes else [None] * len(dataset)


def to_json_rows(frame: pd.DataFrame) -> list[str]:
    """Serialize each row as a JSON object."""
    names = list(frame)
    rows = frame.to_numpy(object, na_value=None).tolist()
    return [json.dumps(dict(zip(names, row, strict=True))) for row in rows]


def create_empty_dataset(bundle: Bundle, site: Site) -> NodeDataset:
    """Return a dataset without nodes, with the columns that `bundle` and `site` determine."""
    nodes = from_sql_rows([], NODE_COLUMNS)
    types = {name: float if feature.encoding == "number" else "str" for name, feature in bundle.task.features.items()}
    no_groups = GroupMatrix([], csr_array((0, 0), dtype=np.float32))
    return NodeDataset(
        candidates=nodes,
        nodes=nodes,
        values=pd.DataFrame(columns=list(types)).astype(types),
        images=np.empty((0, bundle.image_embedder.width if bundle.image_embedder else 0), np.float32),
        windows=[no_groups] * len(site.edges.windows),
        history=no_groups,
        not_at_risk={name: np.empty(0, bool) for name in bundle.task.outcomes},
        labels={},
        subgroups=nodes[[]],
        comparators=nodes[[]],
        descriptions={},
    )


def from_versions(versions: Sequence[NodeVersion], vocabulary: Vocabulary, template: NodeDataset) -> NodeDataset:
    """Build a dataset with the features and outcomes of `template`. A value that a version lacks is missing."""
    nodes = from_sql_rows([version[: len(NODE_COLUMNS)] for version in versions], NODE_COLUMNS)
    values = pd.DataFrame([version.values for version in versions], nodes.index).reindex(columns=list(template.values))
    for name, column in values.items():
        is_number = pd.api.types.is_float_dtype(template.values[name])
        values[name] = pd.to_numeric(column, errors="coerce").astype(float) if is_number else column.astype("str")
    flags = [json.loads(version.not_at_risk) for version in versions]
    not_at_risk = {name: np.array([row.get(name, False) for row in flags], bool) for name in template.not_at_risk}
    images = np.full((len(versions), template.images.shape[1]), np.nan, np.float32)
    for row, version in enumerate(versions):
        if version.image:
            images[row] = np.frombuffer(version.image, _EMBEDDING_TYPE)
    history, *windows = _build_group_matrices(versions, vocabulary, len(template.windows))
    return replace(
        template,
        nodes=nodes,
        values=values,
        images=images,
        windows=windows,
        history=history,
        not_at_risk=not_at_risk,
        labels={},
        subgroups=nodes[[]],
        comparators=nodes[[]],
    )


def _build_group_matrices(
    versions: Sequence[NodeVersion], vocabulary: Vocabulary, window_count: int
) -> list[GroupMatrix]:
    """Return the history's matrix and then the windows', which share their column names."""
    rows = np.repeat(np.arange(len(versions)), [len(version.groups) // _TERM_ID_TYPE.itemsize for version in versions])
    all_term_ids = np.frombuffer(b"".join(version.groups for version in versions), _TERM_ID_TYPE)
    term_ids, columns = np.unique(all_term_ids, return_inverse=True)
    terms = [vocabulary.terms[term_id] for term_id in term_ids]
    groups = [CodeGroup(term.system, term.name, term.kind) for term in terms]
    column_parts = np.array([term.part for term in terms], int)
    matrices = []
    for part in (HISTORY_PART, *range(window_count)):
        shares_names = (column_parts == HISTORY_PART) == (part == HISTORY_PART)
        names = sorted({groups[column] for column in np.flatnonzero(shares_names)})
        in_part = column_parts[columns] == part
        indicators = build_indicator_matrix(rows[in_part], columns[in_part], (len(versions), len(terms)))
        matrices.append(GroupMatrix(names, GroupMatrix(groups, indicators).reindex_columns(names)))
    return matrices
