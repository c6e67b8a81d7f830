"""Rebuilds a patient's nodes with each of one stay's inputs removed in turn, to explain a risk.

The patient is copied once for each ablation, and the copies go through the same steps as every stay. So a removal
affects everything that it would really affect, such as the Charlson index or the nodes of an earlier stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import pandas as pd
import polars as pl

from bundle.code_group import CodeGroup
from bundle.features import ColumnFeature, ImageFeature, MeasuredFeature
from bundle.task import Task
from site_adapter.extract.schema import INDEX
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import ROW_INDEX, is_true, to_node_frame
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.node_codes import ADMISSION, NodeCodes, build_edge_windows, build_node_codes
from site_adapter.features.values import compute_feature_values
from site_adapter.pipeline.building import collect_task_codes
from site_adapter.pipeline.run import PipelineRun


@dataclass(frozen=True)
class ValueItem:
    """The stay's cell in a column, the patient's results of one measurement, or the patient's images."""

    source: Literal["stays", "features", "measurements", "images"]
    name: str


@dataclass(frozen=True)
class CodeItem:
    """The patient's codes that share their finest group, such as I50.1 and I50.9, in this stay or before it."""

    group: CodeGroup
    code_indices: tuple[int, ...]
    """Indices into `Extract.codes`."""
    codes: tuple[str, ...]
    source: Literal["codes"] = "codes"

    @property
    def narrowest(self) -> CodeGroup:
        """The code itself, if there is only one and its group's name is a prefix of it. Otherwise the group."""
        first, *others = self.codes
        return replace(self.group, name=first) if first.startswith(self.group.name) and not others else self.group

    @property
    def name(self) -> str:
        return str(self.group)


AblationItem = ValueItem | CodeItem


@dataclass(frozen=True)
class Ablations:
    """The removable inputs of one node, and the patient's nodes without them."""

    items: list[AblationItem]
    sources: dict[str, ValueItem]
    """The input of each feature, except those that are computed from codes."""
    node_ids: pd.Series
    """The patient's nodes, up to the one that is explained."""
    variants: NodeDataset
    """Those nodes with nothing removed, then without each item in turn, without any code, and without any item."""


def build_ablations(run: PipelineRun, codes_from: timedelta, node_id: str) -> Ablations | None:
    """Return the ablations of `node_id`, or None if the extract lacks that node."""
    assert run.extract and run.build_result, "the extract has passed its checks"
    dataset = run.build_result.dataset
    starts = run.build_result.codes.starts
    if not len(matches := np.flatnonzero(dataset.nodes.node_id == node_id)):
        return None
    node = dataset.nodes.iloc[matches[0]]
    node_indices = np.flatnonzero(dataset.patients[: matches[0] + 1] == node.patient)
    sources = dict(_list_feature_sources(run.extract, run.task))
    code_items = _list_code_items(build_node_codes(run.extract, dataset.nodes.iloc[matches[:1]], starts))
    items = [*dict.fromkeys(sources.values()), *code_items]
    removals = [[], *([item] for item in items), code_items, items]

    copier = _PatientCopier(run.extract, node, removals)
    extract = copier.copy_extract()
    patient_nodes = dataset.nodes.iloc[node_indices]
    nodes = to_node_frame(patient_nodes)
    if "film_path" in patient_nodes:
        nodes = nodes.with_columns(pl.from_pandas(patient_nodes.film_path))
    nodes = copier.copy_rows(nodes)
    all_codes, model_codes = collect_task_codes(extract, run.task, nodes, starts)
    variants = dataset[np.tile(node_indices, len(removals))]
    lacks_images = np.repeat(
        [any(item.source == "images" for item in removed) for removed in removals], len(node_indices)
    )
    variants = replace(
        variants,
        values=compute_feature_values(extract, run.task, nodes, all_codes)[0],
        images=np.where(lacks_images[:, None], np.float32("nan"), variants.images),
        windows=build_edge_windows(extract, nodes, model_codes),
        history=model_codes.build_history(codes_from),
    )
    return Ablations(items, sources, patient_nodes.node_id, variants)


def _list_feature_sources(extract: Extract, task: Task) -> Iterator[tuple[str, ValueItem]]:
    ready = extract.stays.ready
    for name, feature in task.features.items():
        if ready and (name in ready.numbers or name in ready.texts):
            yield name, ValueItem("features", name)
        elif isinstance(feature, ColumnFeature):
            yield name, ValueItem("stays", feature.column or name)
        elif isinstance(feature, MeasuredFeature):
            yield name, ValueItem("measurements", feature.measurement or name)
        elif isinstance(feature, ImageFeature):
            yield name, ValueItem("images", name)


def _list_code_items(codes: NodeCodes) -> list[AblationItem]:
    """Return an item for each finest group among the codes of a single node."""
    group_indices: dict[CodeGroup, list[int]] = {}
    for start, end in ((ADMISSION, None), (codes.starts[0], ADMISSION)):
        for index in codes.select_period(start, end).indices.tolist():
            group = CodeGroup.from_code(codes.codes[index].groups[-1])
            group_indices.setdefault(group if end is None else group.earlier, []).append(index)
    return [
        CodeItem(group, tuple(indices), tuple(sorted(codes.codes[index].code for index in indices)))
        for group, indices in sorted(group_indices.items())
    ]


class _PatientCopier:
    """Builds an extract in which patient `i` is a copy of the node's patient without the items `removals[i]`."""

    def __init__(self, extract: Extract, node: Any, removals: Sequence[Sequence[AblationItem]]) -> None:
        self._extract = extract
        self._node = node
        self._removals = removals
        self._stays = (extract.stays.core["patient"] == node.patient).arg_true().cast(INDEX)

    def copy_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the patient's `rows` once for each copy, with the `patient` and `stay` of that copy."""
        copies = pl.select(patient=pl.int_range(len(self._removals), dtype=INDEX))
        rows = rows.filter(pl.col("patient") == self._node.patient).drop("patient")
        rows = copies.join(rows, how="cross", maintain_order="left_right")
        if "stay" not in rows:
            return rows
        stay_offset = pl.col("stay").replace_strict(
            self._stays, range(len(self._stays)), default=None, return_dtype=INDEX
        )
        return rows.with_columns(stay=pl.col("patient") * len(self._stays) + stay_offset)

    def copy_extract(self) -> Extract:
        extract = self._extract
        stays = extract.stays
        ready = stays.ready and replace(
            stays.ready,
            numbers=self._copy_stay_columns(stays.ready.numbers, "features"),
            texts=self._copy_stay_columns(stays.ready.texts, "features"),
        )
        stays = replace(
            stays,
            core=self.copy_rows(stays.core),
            numbers=self._copy_stay_columns(stays.numbers, "stays"),
            texts=self._copy_stay_columns(stays.texts, "stays"),
            ready=ready,
        )
        results = {
            name: self.copy_rows(rows).remove(
                pl.col("patient").is_in(self._find_copies(ValueItem("measurements", name)))
            )
            for name, rows in extract.results.items()
        }
        return replace(extract, stays=stays, results=results, code_rows=self._copy_code_rows())

    def _find_copies(self, item: AblationItem) -> list[int]:
        """Return the indices of the copies from which `item` is removed."""
        return [index for index, removed in enumerate(self._removals) if item in removed]

    def _copy_stay_columns(self, table: pl.DataFrame, source: Literal["stays", "features"]) -> pl.DataFrame:
        """Copy the patient's rows of a table that is aligned with the stays. Only the node's own stay loses cells."""
        stay_count = len(self._stays)
        is_node_stay = ROW_INDEX % stay_count == self._stays.index_of(int(self._node.stay))
        is_removed = {
            name: is_node_stay & (ROW_INDEX // stay_count).is_in(self._find_copies(ValueItem(source, name)))
            for name in table.columns
        }
        copied = table.gather(np.tile(self._stays.to_numpy(), len(self._removals)))
        return copied.with_columns(pl.when(~condition).then(name) for name, condition in is_removed.items())

    def _copy_code_rows(self) -> pl.DataFrame:
        is_earlier = is_true(pl.col("time") < self._node.admitted_at) & pl.col("stay").ne_missing(self._node.stay)
        rows = self._extract.code_rows.filter(pl.col("patient") == self._node.patient)
        removed_codes = [
            (copy, index, item.group.is_earlier)
            for copy, removed in enumerate(self._removals)
            for item in removed
            if isinstance(item, CodeItem)
            for index in item.code_indices
        ]
        keys = pl.DataFrame(removed_codes, {"patient": INDEX, "code": INDEX, "is_earlier": pl.Boolean}, orient="row")
        return (
            self.copy_rows(rows.with_columns(is_earlier=is_earlier)).join(keys, keys.columns, "anti").drop("is_earlier")
        )
