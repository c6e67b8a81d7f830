"""Scores one patient's rows and records the risks, under the workspace's files as they were at one instant."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import pandas as pd

from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import Finding, FindingCollector, format_list
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.patient import adapt_finding_to_patient, prepare_patient
from site_adapter.pipeline.standard_layout import PatientTables, StandardLayout
from site_adapter.progress import log
from site_adapter.scoring.risks import build_risk_rows, build_score_table, score_with_edges
from site_adapter.storage.history import History
from site_adapter.storage.inputs import FileStamps, get_file_stamp, get_lookup_stamps
from site_adapter.storage.migrations.workspaces import require_complete_plan
from site_adapter.storage.neighbour_index import NeighbourIndex
from site_adapter.storage.pin import PIN_FILE, get_bundle_path, get_fit_path, read_pin, require_workspace
from site_adapter.storage.record import RunRecord
from site_adapter.storage.record_rows import MIN_TIME, to_microseconds, to_versions
from site_adapter.storage.revision import list_missing_data
from site_adapter.storage.score_store import ScoreStore
from site_adapter.storage.workspace import SerializedFit, Workspace, read_workspace

_MISSING_DATA_STATUSES = ("set aside: ", "no image", "no event: ")
"""The prefixes of statuses that come from what the rows lack. Other statuses say that no risk is needed."""

_is_log_muted = ContextVar("is_log_muted", default=False)
log.addFilter(lambda _: not _is_log_muted.get())


@dataclass(frozen=True)
class PatientScorer:
    """One version of a workspace's bundle, fit and site.yaml. `Scorer` replaces it when they change."""

    workspace: Workspace
    serialized_fit: SerializedFit
    file_stamps: FileStamps
    lookup_stamps: FileStamps

    @classmethod
    def from_workspace(cls, directory: Path) -> Self:
        """Read the workspace without locking it, and again if any file changed meanwhile."""
        require_workspace(directory)
        while True:
            stamps = {path: get_file_stamp(path) for path in (directory / PIN_FILE, directory / "site.yaml")}
            bundle_id = read_pin(directory).bundle_id
            for path in (get_bundle_path(directory, bundle_id), get_fit_path(directory, bundle_id)):
                stamps[path] = get_file_stamp(path)
            workspace = read_workspace(directory)
            lookup_stamps = get_lookup_stamps(workspace.site)
            fit = workspace.load_fit()
            require_complete_plan(fit, directory)
            History(workspace)  # migrates an earlier format
            scorer = cls(workspace, SerializedFit(fit, workspace.fit_path.read_bytes()), stamps, lookup_stamps)
            if scorer.is_current:
                return scorer

    @property
    def is_current(self) -> bool:
        """Whether the bundle has not expired, and no file has changed since it was read."""
        expires = self.workspace.bundle.manifest.expires
        return (
            (expires is None or expires >= datetime.now(UTC).date())
            and all(get_file_stamp(path) == stamp for path, stamp in self.file_stamps.items())
            and get_lookup_stamps(self.workspace.site) == self.lookup_stamps
        )

    @property
    def store(self) -> ScoreStore:
        return ScoreStore(RunRecord.from_workspace(self.workspace.directory))

    @cached_property
    def index(self) -> NeighbourIndex:
        return NeighbourIndex(self.workspace, self.serialized_fit)

    def get_cards(self, patient_id: str) -> pd.DataFrame:
        return self.store.get_cards(patient_id, self.index.get_history().record)

    def score_patient(self, tables: PatientTables, as_of: datetime | None) -> pd.DataFrame:
        """Return the patient's rows of the score table, once their risks are recorded."""
        bundle = self.workspace.bundle
        fit = self.serialized_fit.fit
        history = self.index.get_history()
        now = as_of or datetime.now(UTC).replace(tzinfo=None)
        get_stays = partial(history.record.get_scored_stays, start=MIN_TIME, end=to_microseconds(now))
        options = replace(self._options, as_of=as_of, live_time=now, get_recorded_stays=get_stays)
        with _is_log_muted.set(True):  # progress messages for one patient are only noise
            rows = self._layout.build_sources(tables)
            dataset, findings, missing_cohort_columns = prepare_patient(bundle.task, bundle.schema, rows, options)
        vectors = fit.embed_nodes(bundle, dataset)
        risks, _ = score_with_edges(bundle, fit, dataset, vectors, *self.index.link_patient(dataset, vectors))
        table = build_score_table(bundle, dataset.candidates, build_risk_rows(risks, fit))
        table.attrs["findings"] = [*self._record_risks(history, table, dataset, missing_cohort_columns), *findings]
        return table

    @cached_property
    def _layout(self) -> StandardLayout:
        return StandardLayout(self.workspace.bundle.task, self.workspace.site, self.serialized_fit.fit.plan)

    @cached_property
    def _options(self) -> PipelineOptions:
        return self.workspace.complete_options(PipelineOptions())

    def _record_risks(
        self, history: History, table: pd.DataFrame, dataset: NodeDataset, missing_columns: Mapping[str, list[str]]
    ) -> list[Finding]:
        """Record the risks, and return a warning for each stay whose rows hold too little to change its card.

        No request is known to be complete, so missing data never counts as a correction.
        """
        missing_data = self._find_missing_data(history, dataset)
        candidates = zip(dataset.candidates.stay_id.tolist(), dataset.candidates.status.tolist(), strict=True)
        statuses = {stay_id: status for stay_id, status in candidates if status.startswith(_MISSING_DATA_STATUSES)}
        stays_with_cards = self.store.add_served_risks(
            table,
            dataset,
            history.record,
            bundle_id=self.workspace.bundle.id,
            serialized_fit=self.serialized_fit,
            incomplete_stays={*missing_data, *statuses},
        )
        statuses = {stay_id: status for stay_id, status in statuses.items() if stay_id in stays_with_cards}
        missing_data |= {stay_id: missing_columns.get(stay_id, []) for stay_id in statuses}
        return [_create_warning(stay, names, statuses.get(stay)) for stay, names in sorted(missing_data.items())]

    def _find_missing_data(self, history: History, dataset: NodeDataset) -> dict[str, list[str]]:
        """Return, by stay, what the history or an earlier request had of its nodes and `dataset` lacks."""
        node_ids = dataset.nodes.node_id.tolist()
        recorded_nodes, vocabulary = history.get_recorded_nodes(node_ids)
        recorded_nodes += self.store.get_served_nodes(node_ids, self.serialized_fit.digest)
        if not recorded_nodes:
            return {}
        versions = {version.node_id: version for version in to_versions(dataset, vocabulary)}
        missing_data: dict[str, list[str]] = {}
        for recorded in recorded_nodes:
            version = versions[recorded.version.node_id]
            if names := list_missing_data(recorded, version, vocabulary):
                missing_data[version.stay_id] = list(dict.fromkeys([*missing_data.get(version.stay_id, ()), *names]))
        return missing_data


def _create_warning(stay_id: str, missing_names: Sequence[str], status: str | None) -> Finding:
    stay = format_list([stay_id])
    problem = t"The rows of stay {stay} hold less than was recorded"
    if missing_names:
        missing = format_list(missing_names, len(missing_names))
        problem += t": they lack {missing}"
    if status:
        problem += t", so it is '{status}'"
    collector = FindingCollector()
    collector.add("warning", "record-lost", "stays", problem + t". The recorded risk stands, and so does its card.")
    return adapt_finding_to_patient(collector.findings[0])
