"""Compares an extract with the history, to find which nodes are new, corrected or withdrawn. There is no I/O here.

A value that differs is a correction. A value that is only missing is a correction where the extract is known to be
complete, since a rolling window drops old stays and old rows, and a truncated file can drop any.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from site_adapter.features.cohort.cutoff import ExtractSpan
from site_adapter.features.cohort.nodes import NOT_YET_DUE
from site_adapter.features.dataset import NodeDataset
from site_adapter.storage.record_rows import HISTORY_PART, NodeVersion, Vocabulary, to_microseconds, to_sql_rows

_MAX_DELETED_SHARE = 0.1  # of the recorded stays in a period; deletions are rarer, so more marks the window's start
_MIN_TRUNCATED_STAYS = 5
_MIN_TRUNCATED_SHARE = 0.05  # of stays that lose a value between two runs; voided results are far rarer


class Change(StrEnum):
    """Why a row replaced an earlier one, as the column `change` spells it."""

    PATIENT = "patient"
    TIMES = "times"
    FEATURES = "features"
    CODES = "codes"
    STATUS = "status"
    NEIGHBOURS = "neighbours"


class RecordedNode(NamedTuple):
    """A node's current version, and whether it was built by today's rules."""

    version: NodeVersion
    has_same_definition: bool
    """Whether the task and the code grouping are unchanged. If not, other codes are no correction."""
    has_same_mapping: bool
    """Whether site.yaml and the image embedder are unchanged. If not, the extract's version always replaces it."""


class Coverage(NamedTuple):
    """The predictions that an extract must hold, unless they have been deleted."""

    admitted_from: int
    due_until: int

    def contains_node(self, admitted_at: int, predicted_at: int) -> bool:
        return admitted_at >= self.admitted_from and predicted_at <= self.due_until


@dataclass
class Revision:
    """The changes that one extract makes to the history."""

    coverage: Coverage
    added: list[NodeVersion] = field(default_factory=list)
    """New nodes, and the new versions of `replaced`."""
    replaced: list[NodeVersion] = field(default_factory=list)
    withdrawn: list[NodeVersion] = field(default_factory=list)
    changes: dict[str, Change] = field(default_factory=dict)
    """By node id, where the node's own data has changed. Gaining a new model's feature is no change."""
    incomplete_ids: set[str] = field(default_factory=set)
    """The nodes of which the extract holds less than the record, so that the recorded version is retained."""
    truncated_count: int = 0
    """The number of nodes whose loss of values indicates a truncated file, or 0 if too few do."""

    @property
    def versions(self) -> list[NodeVersion]:
        """The rows to append to the record."""
        return [*self.added, *(version.to_withdrawal() for version in self.withdrawn)]

    @property
    def new_ids(self) -> set[str]:
        return {version.node_id for version in self.added} - {version.node_id for version in self.replaced}

    @property
    def start(self) -> int | None:
        """The earliest prediction time that is affected, or None if nothing changes."""
        return min((version.predicted_at for version in (*self.added, *self.replaced, *self.withdrawn)), default=None)


class _Loss(NamedTuple):
    """What a new version lacks of the recorded one, where it has gained nothing."""

    values: bool = False
    stay_codes: bool = False
    earlier_codes: bool = False


def compute_revision(
    recorded: Mapping[str, RecordedNode],
    versions: Sequence[NodeVersion],
    dataset: NodeDataset,
    vocabulary: Vocabulary,
    look_back: timedelta,
    *,
    accepts_truncation: bool = False,
    withdrawn_ids: Collection[str] | None = None,
) -> Revision:
    """Compare the `versions` of `dataset` with the `recorded` nodes.

    Args:
        recorded: By id, the recorded nodes that the extract lists, and all since its `stays_from`.
        versions: The extract's nodes.
        dataset: The same nodes, with the extract's candidates and span.
        vocabulary: The terms of both sets of versions.
        look_back: The negative offset from admission at which a node's codes start.
        accepts_truncation: Whether site.yaml accepts the finding `record-lost`.
        withdrawn_ids: For a replay, the nodes that its run withdrew, since today's extract may have another window.
    """
    span = dataset.span
    assert span, "a revision needs nodes that were just read"
    pairs = [(recorded[version.node_id], version) for version in versions if version.node_id in recorded]
    differing = [(old, new) for old, new in pairs if _needs_new_version(old, new)]
    losses = {new.node_id: _compute_loss(old, new, vocabulary) for old, new in differing}
    lossy_ids = {node_id for node_id, loss in losses.items() if loss.values or loss.stay_codes}
    due_until = to_microseconds(span.cutoff.due_until)
    due = [old.version for old in recorded.values() if old.version.predicted_at <= due_until]
    absent_ids = {version.node_id for version in due} - set(dataset.candidates.node_id.tolist())
    ended_ids = _find_nodes_after_stay_end([version for version in due if version.node_id in absent_ids], dataset)
    absent_ids -= ended_ids
    complete_from = _estimate_complete_from(due, absent_ids | lossy_ids, span)
    codes_complete_from = max(complete_from, to_microseconds(span.codes_from - look_back))
    # A stay that began before the window's rows do may have lost some and still have a value, though a wrong one.
    incomplete_until = max(
        (old.predicted_at for old in due if old.node_id in lossy_ids and old.admitted_at < complete_from),
        default=-np.inf,
    )

    coverage = Coverage(complete_from, due_until)
    revision = Revision(coverage, added=[version for version in versions if version.node_id not in recorded])
    lost_value_ids = {node_id for node_id, loss in losses.items() if loss.values}
    revision.truncated_count = _count_truncated_nodes([new for _, new in pairs], lost_value_ids, span)
    for old, new in differing:
        change = _classify_change(old, new)
        lacks_rows = new.admitted_at <= incomplete_until and not _has_gained_data(old, new)
        lacks_look_back = losses[new.node_id].earlier_codes and new.admitted_at < codes_complete_from
        is_data_change = old.has_same_mapping and change in (Change.FEATURES, Change.CODES)
        if is_data_change and (lacks_rows or lacks_look_back) and not (revision.truncated_count and accepts_truncation):
            revision.incomplete_ids.add(new.node_id)
            continue
        revision.added.append(new)
        revision.replaced.append(old.version)
        if change:
            revision.changes[new.node_id] = change

    if withdrawn_ids is None:
        covered_ids = {old.node_id for old in due if coverage.contains_node(old.admitted_at, old.predicted_at)}
        withdrawn_ids = (absent_ids & covered_ids) | ended_ids
    scored_ids = {version.node_id for version in versions}
    unscored = [old.version for node_id, old in recorded.items() if node_id not in scored_ids]
    excluded_ids = _find_excluded_nodes(unscored, dataset, span)
    revision.withdrawn = [old for old in unscored if old.node_id in withdrawn_ids or old.node_id in excluded_ids]
    revision.changes |= {version.node_id: Change.STATUS for version in revision.withdrawn}
    return revision


def list_missing_data(recorded: RecordedNode, new: NodeVersion, vocabulary: Vocabulary) -> list[str]:
    """Return the features that `new` has lost, or else "results" if it has fewer; and "codes" if it has lost any."""
    names = _list_lost_features(recorded, new)
    is_count_comparable = recorded.has_same_definition and _is_comparable(recorded, new)
    if not names and is_count_comparable and (new.result_count or 0) < (recorded.version.result_count or 0):
        names = ["results"]
    loss = _compute_loss(recorded, new, vocabulary)
    return [*names, "codes"] if loss.stay_codes or loss.earlier_codes else names


def _needs_new_version(recorded: RecordedNode, new: NodeVersion) -> bool:
    """A node that was built by other rules is recorded again even if equal, so that later changes are comparable."""
    if recorded.version.result_count is None:
        new = new._replace(result_count=None)
    return recorded.version != new or not (recorded.has_same_mapping and recorded.has_same_definition)


def _find_nodes_after_stay_end(unlisted: Sequence[NodeVersion], dataset: NodeDataset) -> set[str]:
    """Find repeated predictions that were made before a discharge or death was entered, which may take hours."""
    stays = dataset.candidates.drop_duplicates("stay_id")
    stays = stays.assign(ended_at=stays[["discharged_at", "died_at"]].min(axis=1)).dropna(subset="ended_at")
    end_times = dict(to_sql_rows(stays, ["stay_id", "ended_at"]))
    return {version.node_id for version in unlisted if version.predicted_at >= end_times.get(version.stay_id, np.inf)}


def _find_excluded_nodes(unscored: Sequence[NodeVersion], dataset: NodeDataset, span: ExtractSpan) -> set[str]:
    """Find the recorded nodes that the extract lists with a reason for having no risk.

    A run that looks back, or waits for a feed, has no information on the nodes beyond its cutoff.
    """
    candidates = dataset.candidates
    listed_ids = set(candidates.node_id.tolist())
    pending = set(to_sql_rows(candidates[candidates.status == NOT_YET_DUE], ["node_id", "patient_id", "predicted_at"]))
    known_until = to_microseconds(span.cutoff.known_until or datetime.max)
    return {
        version.node_id
        for version in unscored
        if version.node_id in listed_ids
        and version.predicted_at <= known_until
        and (version.node_id, version.patient_id, version.predicted_at) not in pending
    }


def _classify_change(recorded: RecordedNode, new: NodeVersion) -> Change | None:
    """Return the most significant difference. Another task's features and codes are no correction."""
    old = recorded.version
    if old.patient_id != new.patient_id:
        return Change.PATIENT
    if (old.admitted_at, old.predicted_at) != (new.admitted_at, new.predicted_at):
        return Change.TIMES
    old_values = old.values
    new_values = new.values
    if any(old_values[name] != new_values[name] for name in old_values.keys() & new_values.keys()):
        return Change.FEATURES
    if not recorded.has_same_definition:
        return None
    if old.not_at_risk != new.not_at_risk:
        return Change.STATUS
    if old.groups != new.groups:
        return Change.CODES
    return Change.FEATURES if old.image != new.image else None


def _has_gained_data(recorded: RecordedNode, new: NodeVersion) -> bool:
    old = recorded.version
    new_values = new.values
    if any(value is None and new_values.get(name) is not None for name, value in old.values.items()):
        return True
    return recorded.has_same_definition and not np.isin(new.term_ids, old.term_ids).all()


def _is_comparable(recorded: RecordedNode, new: NodeVersion) -> bool:
    old = recorded.version
    return recorded.has_same_mapping and (old.patient_id, old.predicted_at) == (new.patient_id, new.predicted_at)


def _list_lost_features(recorded: RecordedNode, new: NodeVersion) -> list[str]:
    if not _is_comparable(recorded, new):
        return []
    old_values = recorded.version.values
    return [name for name, value in new.values.items() if value is None and old_values.get(name) is not None]


def _compute_loss(recorded: RecordedNode, new: NodeVersion, vocabulary: Vocabulary) -> _Loss:
    if not _is_comparable(recorded, new) or _has_gained_data(recorded, new):
        return _Loss()
    lost_ids = np.setdiff1d(recorded.version.term_ids, new.term_ids)
    terms = [vocabulary.terms[term_id] for term_id in lost_ids] if recorded.has_same_definition else []
    stay_codes = any(term.part == HISTORY_PART and term.kind == "code" for term in terms)
    # A window's groups do not name their stay, so they count as earlier unless the stay's own codes are lost too.
    earlier_codes = any(term.kind == "earlier code" or (term.kind == "code" and not stay_codes) for term in terms)
    return _Loss(bool(_list_lost_features(recorded, new)), stay_codes, earlier_codes)


def _estimate_complete_from(recorded: Sequence[NodeVersion], lossy_ids: Collection[str], span: ExtractSpan) -> int:
    """Return the admission time from which the extract holds nearly all that was recorded."""
    start = to_microseconds(span.stays_from)
    stays = {version.stay_id: version for version in recorded if version.admitted_at >= start}
    latest_first = sorted(stays.values(), key=lambda version: -version.admitted_at)
    lossy_stays = {version.stay_id for version in recorded if version.node_id in lossy_ids}
    # A cumulative sum backwards in time, which rises with each complete stay and falls with each incomplete one.
    evidence = np.cumsum([0, *(_MAX_DELETED_SHARE - (version.stay_id in lossy_stays) for version in latest_first)])
    if evidence[-1] > max(-1, evidence.max() - _MIN_TRUNCATED_STAYS):  # one deletion counts, however short the window
        return start
    return latest_first[int(evidence.argmax())].admitted_at + 1


def _count_truncated_nodes(versions: Sequence[NodeVersion], lossy_ids: Collection[str], span: ExtractSpan) -> int:
    """Count the nodes that lost values among later, complete ones. A rolling window affects only the oldest."""
    start = to_microseconds(span.stays_from)
    in_window = [version for version in versions if version.admitted_at >= start]
    complete_times = [version.predicted_at for version in in_window if version.node_id not in lossy_ids]
    if not complete_times:
        return 0
    first_quartile = float(np.quantile(complete_times, 0.25))
    truncated = [node for node in in_window if node.node_id in lossy_ids and node.predicted_at > first_quartile]
    # The threshold counts stays, since one voided result reaches all nodes of its stay.
    threshold = max(_MIN_TRUNCATED_STAYS, _MIN_TRUNCATED_SHARE * len({version.stay_id for version in in_window}))
    return len(truncated) if len({version.stay_id for version in truncated}) >= threshold else 0
