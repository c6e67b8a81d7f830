"""Reads home's extract again for what a run does not store: individual codes, other edges and other subgroups."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bundle.arrays import Integers
from bundle.errors import AllographError, UsageError
from bundle.task import Task
from bundle_builder.training.run_directory import TrainingRun
from site_adapter.clinical.code_groups import CURRENT_GROUPING, find_grouping, get_icd10_category
from site_adapter.clinical.code_systems import FAMILIES, Code, describe_code
from site_adapter.config.site import Site
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.node_codes import NodeCodes, build_node_codes
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline, run_pipeline
from site_adapter.progress import log
from site_adapter.sources.opening import Frames

_FIX = "If the files have moved, give their site.yaml with --site. If they have changed, train again."
_DIAGNOSIS = "diagnosis"
_DISEASE_RANGES = {"cardiovascular": ("I00", "I99"), "cancer": ("C00", "D09"), "chronic lung": ("J30", "J99")}


@dataclass(frozen=True)
class HomeExtract:
    """The extract on which `run` was trained, which must be unchanged. Results have one row for each run node."""

    run: TrainingRun
    task: Task
    site: Site
    tables: Frames
    temporary_directory: Path

    def read_dataset(self, edge_sources: list[str] | None = None, **task_changes: Any) -> NodeDataset:
        """Return the nodes under other edge sources or task fields, without image embeddings."""
        rows = self._run_rows
        edges = self.run.edges.model_copy(update={"sources": edge_sources or self.run.edges.sources})
        site = self.site.model_copy(update={"edges": edges})
        return self._run_pipeline(self.task.model_copy(update=task_changes), site)[rows]

    def read_codes(self, max_position: int | None) -> NodeCodes:
        """Return the individual codes, of which a run stores only the groups."""
        rows = self._run_rows
        with (
            _suppress_warnings(),
            open_pipeline(self.task, self.site, None, self.tables, self.temporary_directory, self._options) as pipeline,
        ):
            if pipeline.extract is None:
                raise UsageError(f"Home's stays can no longer be read. {_FIX}")
            starts = [*self.run.edges.windows, *self.task.code_starts]
            codes = build_node_codes(pipeline.extract, pipeline.unlabelled_dataset.nodes, starts, max_position)
        return replace(codes, spans=[span[rows] for span in codes.spans])

    def read_subgroups(self, columns: Sequence[str]) -> pd.DataFrame:
        """Return each node's subgroup, if any, for each of `columns`: a column of stays, or "diagnosis"."""
        subgroups = self.run.dataset.subgroups
        if leaks := sorted(self.task.post_outcome_columns & set(columns)):
            raise UsageError(f"--by: '{leaks[0]}' is an outcome, id or time, so it cannot define subgroups.")
        if unread := [name for name in columns if name not in subgroups and name != _DIAGNOSIS]:
            subgroups = self.read_dataset(subgroups=[*self.task.subgroups, *unread]).subgroups
        if _DIAGNOSIS in columns and _DIAGNOSIS not in subgroups:
            subgroups = subgroups.assign(**{_DIAGNOSIS: self._read_primary_diseases()})
        if missing := [name for name in columns if name not in subgroups]:
            raise UsageError(f"--by: stays has no column '{missing[0]}'. Give one of its columns, or '{_DIAGNOSIS}'.")
        return subgroups[list(dict.fromkeys(columns))]

    def _read_primary_diseases(self) -> pd.Series:
        """Return the disease group of each node that has exactly one diagnosis at position 1."""
        codes = self.read_codes(1)
        unpositioned = self.read_codes(-1)  # a code with no position passes any limit
        columns = [index for index, code in enumerate(codes.codes) if code.system in FAMILIES["diagnoses"]]
        primary = (codes.select_period(timedelta(0), None) > unpositioned.select_period(timedelta(0), None))[:, columns]
        rows = np.flatnonzero(np.diff(primary.indptr) == 1)
        if not len(rows):
            raise UsageError(
                "No stay has a primary diagnosis by its prediction time. That needs a diagnosis with `position` 1, "
                "and usually a task that predicts at discharge."
            )
        diseases = pd.array([_get_disease(codes.codes[column]) for column in columns], "str")
        return pd.Series(diseases.take(primary[rows].indices), rows).reindex(range(primary.shape[0]))

    def _run_pipeline(self, task: Task, site: Site) -> NodeDataset:
        with _suppress_warnings():
            return run_pipeline(task, site, None, self.tables, self.temporary_directory, self._options)[0]

    @property
    def _options(self) -> PipelineOptions:
        grouping = find_grouping(self.run.code_grouping) or CURRENT_GROUPING
        return PipelineOptions("required", plan=self.run.origin.plan, grouping=grouping)

    @cached_property
    def _run_rows(self) -> Integers:
        """The verified rows of the run's nodes in the extract, which also has the nodes with unreadable images."""
        if missing := sorted(set(self.run.origin.frames) - set(self.tables)):
            raise UsageError(
                f"The comparison needs home's extract, and the run was trained on DataFrames ({', '.join(missing)}). "
                "Pass them to bundle_builder.compare as `tables`."
            )
        log.info("Reading home's extract again")
        try:
            dataset = self._run_pipeline(self.task, self.site)
        except AllographError as error:
            message = f"The comparison needs home's extract, from {self.site.directory}. {_FIX}\n{error}"
            raise UsageError(message) from error
        rows = pd.Index(dataset.nodes.node_id).get_indexer(self.run.dataset.nodes.node_id)
        changed = "stays" if (rows < 0).any() else _find_changed_part(self.task, self.run.dataset, dataset[rows])
        if changed:
            raise UsageError(f"Home's {changed} are no longer those that the run was trained on. {_FIX}")
        return np.asarray(rows)


def build_node_texts(codes: NodeCodes, start: timedelta) -> list[str]:
    """Join the descriptions of each node's codes since `start`, latest first, so that truncation loses the oldest."""
    descriptions = [describe_code(code) for code in codes.codes]
    spans = [span.tolil().rows for offset, span in zip(codes.starts, codes.spans, strict=True) if offset >= start]
    return [
        "; ".join(dict.fromkeys(descriptions[index] for indices in node for index in indices))
        for node in zip(*reversed(spans), strict=True)
    ]


def _get_disease(code: Code) -> str | None:
    category = get_icd10_category(code.system, code.code) or ""
    return next((name for name, (first, last) in _DISEASE_RANGES.items() if first <= category <= last), None)


def _find_changed_part(task: Task, old: NodeDataset, new: NodeDataset) -> str | None:
    groups = sorted({*old.history.names, *new.history.names})
    image_columns = list(task.image_features)  # these hold paths, which may change
    old_values, new_values = (dataset.values.drop(columns=image_columns, errors="ignore") for dataset in (old, new))
    is_equal = {
        "stays": np.array_equal(old.times, new.times),
        "features": old_values.equals(new_values),
        "codes": not (old.history.reindex_columns(groups) != new.history.reindex_columns(groups)).nnz,
        "outcomes": all(
            (labels.values == new.labels[name].values)[labels.known].all() for name, labels in old.labels.items()
        ),
    }
    return next((part for part in is_equal if not is_equal[part]), None)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Log only errors, since `train` has shown the extract's warnings, and each further read would repeat them."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
