"""The history: the nodes that daily runs have scored, which remain neighbours after they leave a rolling extract.

Until the first daily run, the history is the nodes that `fit` read. They are stored in a file beside the fit.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from hashlib import sha256
from typing import ClassVar

import numpy as np
import pandas as pd

from bundle.errors import UsageError
from site_adapter.features.dataset import NodeDataset, concatenate_datasets
from site_adapter.storage.archive import load_archive, save_archive
from site_adapter.storage.migrations.workspaces import upgrade_caches, upgrade_image_ids, upgrade_record
from site_adapter.storage.record import DailyState, Run, RunRecord
from site_adapter.storage.record_rows import (
    MAX_TIME,
    MIN_TIME,
    NODE_COLUMNS,
    NodeVersion,
    Vocabulary,
    create_empty_dataset,
    from_versions,
    to_microseconds,
    to_versions,
)
from site_adapter.storage.revision import RecordedNode, Revision, compute_revision
from site_adapter.storage.workspace import Workspace
from site_adapter.text.ids import is_in_ids


@dataclass(frozen=True)
class FitHistory:
    """The model inputs of all nodes that `fit` read, including those after its `until`."""

    record_type: ClassVar[str] = "history"

    dataset: NodeDataset
    mapping: str
    """The digest of site.yaml."""
    fitted_at: datetime


def load_fit_history(workspace: Workspace) -> FitHistory | None:
    """Return None if there is none for the workspace's model and site.yaml."""
    if not workspace.fit_history_path.exists():
        return None
    fit_history = load_archive(workspace.fit_history_path, FitHistory, f"Run `site-adapter fit {workspace.directory}`.")
    return fit_history if fit_history.mapping == workspace.site.digest else None


class History:
    """Reads the nodes of `record` as datasets for the workspace's bundle. The default record is migrated first."""

    def __init__(self, workspace: Workspace, record: RunRecord | None = None) -> None:
        self.workspace = workspace
        self.record = record or RunRecord.from_workspace(workspace.directory)
        bundle = workspace.bundle
        self._window_starts = [start.total_seconds() for start in workspace.site.edges.windows]
        self._look_back = min(bundle.schema.codes_from, workspace.site.edges.windows[0], *bundle.task.code_starts)
        if record is None:
            upgrade_record(self.record)
            upgrade_caches(workspace, self.save_fit_history)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.record.get_vocabulary()

    def create_daily_state(self, latest: datetime, due: datetime, marks_from: int) -> DailyState:
        """Return the state of a daily run, with the rules by which it built its nodes."""
        return DailyState(
            latest=latest,
            due=due,
            marks_from=marks_from,
            window_starts=self._window_starts,
            image_embedder=self._image_embedder,
            node_definition=self._node_definition,
        )

    def save_fit_history(self, dataset: NodeDataset, read_at: datetime | None = None) -> None:
        """Store the nodes that `fit` read, by default just now, unless daily runs have recorded a history."""
        if self.record.get_last_change():
            return
        model_inputs = replace(
            create_empty_dataset(self.workspace.bundle, self.workspace.site),
            nodes=dataset.nodes.filter([*NODE_COLUMNS, "result_count"]),
            values=dataset.values,
            images=dataset.images,
            windows=dataset.windows,
            history=dataset.history,
            not_at_risk=dataset.not_at_risk,
            subgroups=dataset.nodes[[]],
            comparators=dataset.nodes[[]],
        )
        fit_history = FitHistory(model_inputs, self._mapping, read_at or datetime.now(UTC))
        save_archive(self.workspace.fit_history_path, fit_history)

    def create_stay_query(self, now: datetime) -> Callable[[Sequence[str]], pd.DataFrame] | None:
        """Return a function from patient ids to the recorded stays that a node at `now` could see or count."""
        bundle = self.workspace.bundle
        if not ((bundle.reads_codes or bundle.task.stays_look_back) and self.record.get_last_change()):
            return None
        start = now + min(self._look_back, -bundle.task.stays_look_back)
        return partial(self.record.get_scored_stays, start=to_microseconds(start), end=to_microseconds(now))

    def compute_revision(self, dataset: NodeDataset, withdrawn_ids: Collection[str] | None = None) -> Revision:
        """Return what `dataset` would change in the history. A replay passes its run's `withdrawn_ids`."""
        assert dataset.span, "a revision needs nodes that were just read"
        upgrade_image_ids(self.record, dataset.nodes)
        rows = self.record.get_nodes_between(to_microseconds(dataset.span.stays_from))
        listed_ids = {*dataset.candidates.node_id.dropna().tolist(), *(withdrawn_ids or ())}
        rows += self.record.get_nodes(sorted(listed_ids - {version.node_id for version, _ in rows}))
        return compute_revision(
            {node.version.node_id: node for node in self._to_recorded_nodes(rows)},
            to_versions(dataset, self.vocabulary),
            dataset,
            self.vocabulary,
            self._look_back,
            accepts_truncation=("record-lost", "stays") in self.workspace.site.accepted,
            withdrawn_ids=withdrawn_ids,
        )

    def get_recorded_nodes(self, node_ids: Sequence[str]) -> tuple[list[RecordedNode], Vocabulary]:
        """Return the nodes with a vocabulary of only their terms, since reading all terms is too slow for a request."""
        if not (rows := self.record.get_nodes(node_ids)):
            return [], Vocabulary()
        term_ids = np.unique(np.concatenate([version.term_ids for version, _ in rows])).tolist()
        rows = [(version.renumber_terms(term_ids), run) for version, run in rows]
        return self._to_recorded_nodes(rows), self.record.get_vocabulary(term_ids)

    def merge_extract(self, dataset: NodeDataset) -> NodeDataset:
        """Return the history as `dataset` corrects it, with its new nodes. Only its nodes have labels and subgroups."""
        if not self.record.get_last_change():
            return dataset
        revision = self.compute_revision(dataset)
        complete = dataset[~dataset.nodes.node_id.isin(revision.incomplete_ids).to_numpy()]
        excluded_ids = {*complete.nodes.node_id.tolist(), *(version.node_id for version in revision.withdrawn)}
        merged = self._build_dataset(self.record.get_nodes_between(), excluded_ids, complete)
        indices = pd.Index(dataset.nodes.node_id).get_indexer(merged.nodes.node_id)  # -1 selects the appended value
        labels = {}
        for name, extracted in dataset.labels.items():
            values = np.append(extracted.values, np.nan)[indices]
            labels[name] = replace(extracted, values=values, pending=np.append(extracted.pending, False)[indices])
        subgroups = dataset.subgroups.reindex(indices).reset_index(drop=True)
        comparators = dataset.comparators.reindex(indices).reset_index(drop=True)
        return replace(merged, labels=labels, subgroups=subgroups, comparators=comparators)

    def load_revised_nodes(self, revision: Revision, start: int, dataset: NodeDataset) -> NodeDataset:
        """Return the revised history from `start` on: any of these nodes may have a changed one as a neighbour."""
        added_ids = pd.Series([version.node_id for version in revision.added], dtype="str")
        added = dataset[is_in_ids(dataset.nodes.node_id, added_ids)]
        replaced_ids = {version.node_id for version in revision.versions}
        return self._build_dataset(self.record.get_nodes_between(start), replaced_ids, added)

    def load_nodes(self, start: int = MIN_TIME, end: int = MAX_TIME) -> NodeDataset:
        """Return the nodes that were predicted from `start` up to `end`."""
        template = create_empty_dataset(self.workspace.bundle, self.workspace.site)
        return self._build_dataset(self.record.get_nodes_between(start, end), (), template)

    def iter_chunks(self, start: int, chunk_size: int) -> Iterator[NodeDataset]:
        """Yield the nodes from `start` on, at most `chunk_size` at a time unless they share one prediction time."""
        while start < MAX_TIME:
            end = self.record.find_time_after(start, chunk_size)
            yield self.load_nodes(start, end)
            start = end

    def _to_recorded_nodes(self, rows: Sequence[tuple[NodeVersion, int]]) -> list[RecordedNode]:
        flags = {}
        for number, run in self.record.get_runs(number for _, number in rows).items():
            state = _get_daily_state(run)
            is_same_model = self.workspace.has_same_model(run.entry.bundle_id)
            has_same_mapping = (run.entry.mapping, state.image_embedder) == (self._mapping, self._image_embedder)
            flags[number] = (is_same_model or state.node_definition == self._node_definition, has_same_mapping)
        return [RecordedNode(version, *flags[number]) for version, number in rows]

    def _build_dataset(
        self, rows: Sequence[tuple[NodeVersion, int]], excluded_ids: Collection[str], dataset: NodeDataset
    ) -> NodeDataset:
        """Concatenate the recorded `rows` that are not excluded with `dataset`, in order of time."""
        versions = []
        runs = self.record.get_runs(number for _, number in rows)
        for version, number in rows:
            if version.node_id in excluded_ids:
                continue
            state = _get_daily_state(runs[number])
            if state.window_starts != self._window_starts:
                raise UsageError(
                    "`edges.windows` has changed, and the history was built with the old windows. Change it back, or "
                    "give an extract that reaches back to the first daily run."
                )
            # Another embedder's vectors mean nothing to this model, so as neighbours these nodes have no image.
            versions.append(version if state.image_embedder == self._image_embedder else version._replace(image=b""))
        if not versions:
            return dataset
        return concatenate_datasets([from_versions(versions, self.vocabulary, dataset), dataset])

    @cached_property
    def _image_embedder(self) -> str | None:
        embedder = self.workspace.bundle.image_embedder
        return embedder.digest if embedder else None

    @cached_property
    def _node_definition(self) -> str:
        bundle = self.workspace.bundle
        task = bundle.task.model_dump_json(exclude_defaults=True)
        return sha256(f"{bundle.manifest.code_grouping} {bundle.schema.codes_from} {task}".encode()).hexdigest()

    @cached_property
    def _mapping(self) -> str:
        return self.workspace.site.digest


def _get_daily_state(run: Run) -> DailyState:
    assert run.daily, "only daily runs record nodes"
    return run.daily
