"""Finds the codes that were available to each node, by time span, and aggregates them into code groups."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np
import pandas as pd
import polars as pl
from scipy.sparse import csr_array

from bundle.arrays import Floats, Mask, Sparse
from bundle.code_group import CodeGroup
from site_adapter.clinical.code_systems import FAMILIES, Code, get_system_family, normalize_system
from site_adapter.clinical.risk_indices import WEIGHTS_OF_1987, compute_charlson_index
from site_adapter.extract.codes import MAX_CODES_PER_CELL
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import ROW_INDEX, collect_query, is_true, join_by_patient, to_node_frame
from site_adapter.features.groups import GroupMatrix, binarize_matrix, build_indicator_matrix, union_matrices

ADMISSION = timedelta(0)
_NON_ICD_DIAGNOSIS_SYSTEMS = ("snomed", "local condition")  # no list of comorbidities covers these

# Successive requests have mostly the same groups, and each `CodeGroup` caches its label.
_get_group = lru_cache(maxsize=200_000)(CodeGroup.from_code)
_get_earlier_group = lru_cache(maxsize=200_000)(attrgetter("earlier"))


@dataclass(frozen=True)
class NodeCodes:
    """For each of several time spans, an indicator matrix of nodes by codes."""

    codes: list[Code]
    starts: list[timedelta]
    """The start of each span, relative to admission. The last span ends at the prediction time."""
    spans: list[Sparse]
    diagnoses_in_icd: bool
    """Whether the site codes its diagnoses in ICD."""

    def select_period(self, start: timedelta, end: timedelta | None) -> Sparse:
        """Return the matrix of nodes by codes for the spans from `start` to `end`."""
        return self._union_spans(self.spans, start, end)

    def _union_spans(self, spans: list[Sparse], start: timedelta, end: timedelta | None) -> Sparse:
        selected = [
            span
            for span_start, span in zip(self.starts, spans, strict=True)
            if span_start >= start and (end is None or span_start < end)
        ]
        return union_matrices(selected) if selected else csr_array(spans[0].shape, dtype=np.float32)

    def has_code(self, matrix: Sparse, predicate: Callable[[Code], bool]) -> Mask:
        """Return whether each node has a code in `matrix` that satisfies `predicate`."""
        return np.asarray(matrix @ np.array(list(map(predicate, self.codes)), np.float32) > 0)

    def is_coded_in_icd(self, matrix: Sparse) -> Mask:
        """Return whether the absence of an ICD diagnosis from `matrix` means the absence of the disease.

        For a node without any, that needs a site that codes in ICD, and no diagnosis in another system.
        """
        has_icd = self.has_code(matrix, lambda code: code.system in FAMILIES["diagnoses"])
        has_other = self.has_code(matrix, lambda code: code.system in _NON_ICD_DIAGNOSIS_SYSTEMS)
        return has_icd | (self.diagnoses_in_icd & ~has_other)

    def compute_charlson(self, start: timedelta, weights: Mapping[str, int] = WEIGHTS_OF_1987) -> Floats:
        matrix = self.select_period(start, None)
        return np.where(self.is_coded_in_icd(matrix), compute_charlson_index(self.codes, matrix, weights), np.nan)

    def select_groups(
        self, start: timedelta, end: timedelta | None, systems: Collection[str] | None = None
    ) -> GroupMatrix:
        """Return the groups of the codes from `start` to `end`, by default of all `systems`."""
        key = None if systems is None else frozenset(systems)
        if key not in self._grouped_spans:
            membership = self._build_membership(key)
            spans = [binarize_matrix(span @ membership.indicator_matrix) for span in self.spans]
            self._grouped_spans[key] = (membership.names, spans)
        names, spans = self._grouped_spans[key]
        return GroupMatrix(names, self._union_spans(spans, start, end))

    @cached_property
    def _grouped_spans(self) -> dict[frozenset[str] | None, tuple[list[CodeGroup], list[Sparse]]]:
        """A cache by systems, which the edge windows and the history share."""
        return {}

    def _build_membership(self, systems: frozenset[str] | None) -> GroupMatrix:
        """Return the matrix of codes by groups."""
        code_labels = [
            code.groups if systems is None or {code.system, get_system_family(code.system)} & systems else ()
            for code in self.codes
        ]
        names = sorted({label for labels in code_labels for label in labels})
        indices = {label: index for index, label in enumerate(names)}
        rows = np.repeat(np.arange(len(code_labels)), [len(labels) for labels in code_labels])
        columns = np.array([indices[label] for labels in code_labels for label in labels], int)
        matrix = build_indicator_matrix(rows, columns, (len(self.codes), len(names)))
        return GroupMatrix(list(map(_get_group, names)), matrix)

    def build_history(self, start: timedelta) -> GroupMatrix:
        """Return the groups of the current stay and, in separate columns, those from `start` to its admission."""
        earlier = self.select_groups(start, ADMISSION)
        earlier = GroupMatrix(list(map(_get_earlier_group, earlier.names)), earlier.indicator_matrix)
        return GroupMatrix.stack_columns([self.select_groups(ADMISSION, None), earlier])


def build_node_codes(
    extract: Extract, nodes: pd.DataFrame, starts: Iterable[timedelta], first: int | None = None
) -> NodeCodes:
    """Call `collect_node_codes` for the `nodes` of a `NodeDataset`."""
    return collect_node_codes(extract, to_node_frame(nodes), starts, first)


def collect_node_codes(
    extract: Extract, nodes: pl.DataFrame, starts: Iterable[timedelta], max_position: int | None = None
) -> NodeCodes:
    """Assign each node's available codes to the spans that begin at `starts` and at admission."""
    span_starts = sorted({*starts, ADMISSION})
    rows = extract.code_rows.lazy()
    if max_position is not None:
        rows = rows.remove(pl.col("position") // MAX_CODES_PER_CELL > max_position)
    offset = pl.col("time") - pl.col("admitted_at")
    # A code of the node's own stay belongs to that stay, even if it was entered just before admission.
    is_own_stay = is_true(pl.col("row_stay") == pl.col("stay"))
    offset = pl.when(is_own_stay).then(pl.max_horizontal(offset, pl.lit(ADMISSION))).otherwise(offset)
    span = pl.sum_horizontal((pl.col("offset") >= start).cast(pl.Int16) for start in span_starts) - 1

    def assign_spans(periods: pl.LazyFrame) -> pl.LazyFrame:
        pairs = join_by_patient(rows, periods).with_columns(offset=offset)
        return pairs.filter(pl.col("offset") >= span_starts[0]).with_columns(span=span)

    indexed = nodes.lazy().select("patient", "stay", "admitted_at", "predicted_at", node=ROW_INDEX)
    if nodes["stay"].n_unique() == len(nodes):
        pairs = assign_spans(indexed)
    else:
        # Only the first availability counts, so an hourly drug is joined with a stay's many nodes only once.
        stay_codes = assign_spans(indexed.select("patient", "stay", "admitted_at").unique("stay"))
        pairs = stay_codes.group_by("stay", "span", "code").agg(pl.min("available")).join(indexed, "stay")
    query = pairs.filter(pl.col("available") <= pl.col("predicted_at")).select("node", "code", "span")
    node_indices, code_indices, span_indices = (
        column.to_numpy() for column in collect_query(query, len(extract.code_rows))
    )
    shape = (len(nodes), len(extract.codes))
    masks = (span_indices == index for index in range(len(span_starts)))
    spans = [build_indicator_matrix(node_indices[mask], code_indices[mask], shape) for mask in masks]
    return NodeCodes(extract.codes, span_starts, spans, extract.plan.codes_diagnoses_in_icd)


def build_edge_windows(extract: Extract, nodes: pl.DataFrame, codes: NodeCodes) -> list[GroupMatrix]:
    """Return the embedder's input: the groups in each window of `edges`. Columns of `stays` count in the last."""
    stays = extract.stays
    edges = extract.site.edges
    column_groups = [
        _build_column_groups(extract, nodes, name)
        for name in edges.sources
        if name in stays.texts or name in stays.numbers
    ]
    empty_groups = [
        GroupMatrix(groups.names, csr_array(groups.indicator_matrix.shape, dtype=np.float32))
        for groups in column_groups
    ]
    systems = {normalize_system(name) for name in edges.sources} or None
    return [
        GroupMatrix.stack_columns(
            [codes.select_groups(start, end, systems), *(column_groups if end is None else empty_groups)]
        )
        for start, end in zip(edges.windows, [*edges.windows[1:], None], strict=True)
    ]


def _build_column_groups(extract: Extract, nodes: pl.DataFrame, column: str) -> GroupMatrix:
    """Return one group for each value of a column of `stays`, or for each decade of `age`."""
    if column == "age" and column in extract.stays.numbers:
        values = (extract.stays.numbers[column].gather(nodes["stay"]) // 10 * 10).cast(pl.Int64)
        labels = {decade: f"{decade}s" for decade in values.drop_nulls().unique()}
    else:
        values = extract.stays.texts[column].gather(nodes["stay"])
        labels = {text: text.casefold() for text in values.drop_nulls().unique()}
    names = {label: index for index, label in enumerate(sorted(set(labels.values())))}
    columns = values.drop_nulls().replace_strict(
        list(labels), [names[label] for label in labels.values()], return_dtype=pl.Int32
    )
    rows = values.is_not_null().arg_true()
    matrix = build_indicator_matrix(rows.to_numpy(), columns.cast(pl.Int32).to_numpy(), (len(nodes), len(names)))
    return GroupMatrix([CodeGroup(column, name, "column") for name in names], matrix)
