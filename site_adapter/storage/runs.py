"""Executes, records and replays one run of `score`. Only a daily run changes the history, the index or a card."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from bundle.errors import UsageError
from bundle.files import hash_file, replace_atomically, write_atomically
from site_adapter.features.cohort.cutoff import ExtractSpan
from site_adapter.features.cohort.nodes import NOT_YET_DUE, SCORED
from site_adapter.features.cohort.outcomes import NOT_AT_RISK
from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import FindingCollector
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.progress import log
from site_adapter.scoring.completeness import add_feed_baseline, require_complete
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.fitting import TIME_RESOLUTION, fit_site
from site_adapter.scoring.output import write_scores
from site_adapter.scoring.risks import (
    SCORE_COLUMNS,
    NeighbourPool,
    Predictions,
    build_risk_rows,
    build_score_table,
    iter_scored_blocks,
    score_in_blocks,
)
from site_adapter.scoring.unscorable import NO_RISK
from site_adapter.sources.opening import Frames
from site_adapter.storage.archive import load_archive
from site_adapter.storage.history import History
from site_adapter.storage.lock import remove_files
from site_adapter.storage.migrations.workspaces import map_image_ids, upgrade_plan, verify_imported_runs
from site_adapter.storage.neighbour_index import NeighbourIndex, compute_pool
from site_adapter.storage.pin import mark_format
from site_adapter.storage.record import (
    DELETED_STATUS,
    RECORDED_COLUMNS,
    RISK_TOLERANCE,
    DailyState,
    RunEntry,
    RunRecord,
)
from site_adapter.storage.record_rows import to_microseconds
from site_adapter.storage.revision import Change, Revision
from site_adapter.storage.score_store import ScoreStore
from site_adapter.storage.snapshot import CheckedDataset
from site_adapter.storage.workspace import FIT_HISTORY_PATTERN, SerializedFit, Workspace
from site_adapter.text.ids import is_in_ids

_KEY_COLUMNS = ["node_id", "outcome"]
KEPT_INCOMPLETE = "the extract holds less than was recorded"
KEPT_EARLIER_FIT = "scored by an earlier fit"
_MAX_RUN_INTERVAL = timedelta(hours=36)  # a daily run that is merely late comes sooner


def score_and_record(
    workspace: Workspace, as_of: datetime | None, tables: Frames | None, out: Path | None, *, daily: bool
) -> pd.DataFrame:
    """Score the extract, append the run to the record, write `out` if it is given, and return the scores."""
    started_at = datetime.now(UTC)
    history = History(workspace)
    record = history.record
    fit = workspace.load_fit()
    checked = _load_dataset(history, fit, as_of, tables, daily=daily)
    dataset = checked.dataset
    fit = upgrade_plan(fit, checked.plan, workspace)
    if as_of and as_of + TIME_RESOLUTION < fit.until and len(dataset):
        serialized_fit = _fit_as_of(history, checked, fit, as_of)
    else:
        serialized_fit = SerializedFit(fit, workspace.fit_path.read_bytes())
    previous = record.get_last_run()
    run = previous.entry.run + 1 if previous else 1
    result = _score_daily(history, serialized_fit, dataset, run) if daily else None
    table = result.table if result else _score_batch(workspace, serialized_fit, dataset)
    if warning := serialized_fit.fit.size_warning:
        log.warning("%s", warning)
    entry = RunEntry(
        run=run,
        ran_at=datetime.now(UTC),
        as_of=_get_effective_as_of(dataset, as_of, daily=daily),
        daily=daily,
        bundle_id=workspace.bundle.id,
        mapping=workspace.site.digest,
        fit=serialized_fit.digest,
        counts=table.status.value_counts().to_dict(),
        new_nodes=len(result.revision.new_ids) if result else len(dataset),
        changed_nodes=result.changed_rows.dropna(subset="change").node_id.nunique() if result else 0,
        previous=previous.digest if previous else None,
    )
    # Scores are recorded before anyone can see them, and count as delivered only once someone can.
    with replace_atomically(out) if out else nullcontext() as temporary_path:
        if out and temporary_path:
            write_scores(table, temporary_path, out.suffix)
        mark_format(workspace.directory)
        if not (fit_path := record.get_fit_path(serialized_fit.digest)).exists():
            write_atomically(fit_path, serialized_fit.content)
        if result:
            _record_daily_run(history, entry, serialized_fit, result)
        else:
            record.append_run(entry, table.assign(predicted_at=table.predicted_at.dt.tz_localize(None)))
    record.mark_delivered(run)
    if result:
        try:
            ScoreStore(record).remove_overrides(table, dataset, result.revision.coverage, started_at)
        except UsageError as error:  # a fault in the service's file must not withhold the run's risks
            log.warning("The service's cards were not brought up to date. %s", error)
    return table


def replay_run(workspace: Workspace, entry: RunEntry, tables: Frames | None) -> pd.DataFrame:
    """Return the run's recorded risks beside those that its bundle and fit give from today's extract."""
    record = History(workspace).record
    verify_imported_runs(record)
    record.verify_chain()
    fix = "Restore it from a backup."
    if hash_file(fit_path := record.get_fit_path(entry.fit)) != entry.fit:
        raise UsageError(f"{fit_path} was changed after it was recorded. {fix}")
    if entry.mapping != workspace.site.digest:
        log.warning("site.yaml has changed since this run, which may explain a difference.")
    fit = load_archive(fit_path, Fit, fix)
    workspace = workspace.with_bundle(entry.bundle_id, entry.ran_at.date())
    history = History(workspace, replace(record, before_run=entry.run))
    dataset = _load_dataset(history, fit, entry.as_of, tables, daily=entry.daily).dataset
    recorded = record.get_run_scores(entry.run)
    if entry.daily:
        replayed = _replay_daily(history, SerializedFit(fit, fit_path.read_bytes()), dataset, entry.run)
    else:
        replayed = score_in_blocks(workspace.bundle, fit, dataset)[0]
        recorded = recorded[recorded.status.isin([SCORED, NOT_AT_RISK, NO_RISK])]
    current_ids = map_image_ids(recorded, dataset.nodes)
    recorded["node_id"] = pd.array([current_ids.get(node_id, node_id) for node_id in recorded.node_id], "str")
    table = recorded[[*_KEY_COLUMNS, "risk"]].merge(
        replayed[[*_KEY_COLUMNS, "risk"]], "outer", on=_KEY_COLUMNS, suffixes=("_recorded", "_replayed"), indicator=True
    )
    is_same = np.isclose(table.risk_recorded, table.risk_replayed, rtol=0, atol=RISK_TOLERANCE, equal_nan=True)
    labels = {"left_only": "no longer in the extract", "right_only": "not in the record", "both": "changed"}
    result = table.pop("_merge").astype(str).replace(labels)
    return table.assign(result=result.mask(is_same & (result == "changed"), "same"))


def _load_dataset(
    history: History, fit: Fit, as_of: datetime | None, tables: Frames | None, *, daily: bool
) -> CheckedDataset:
    live_time = (as_of or datetime.now(UTC).replace(tzinfo=None)) if daily else None
    options = PipelineOptions(
        as_of=as_of,
        plan=fit.plan,
        feed_baseline=fit.usual,
        live_time=live_time,
        get_recorded_stays=history.create_stay_query(live_time) if live_time else None,
    )
    return history.workspace.load_dataset(options, tables)


def _fit_as_of(history: History, checked: CheckedDataset, later_fit: Fit, as_of: datetime) -> SerializedFit:
    """Fit on what was known at `as_of`. It needs no outcomes, since a node before `until` has its label-free risk."""
    log.info("The workspace's fit saw later data, so this run makes its own from what was known then")
    workspace = history.workspace
    dataset = history.merge_extract(checked.dataset)
    dataset = dataset[(dataset.nodes.predicted_at <= as_of).to_numpy()]
    fit = fit_site(workspace.bundle, workspace.site, checked.plan, dataset, as_of + TIME_RESOLUTION, "none")
    fit = add_feed_baseline(fit, workspace.bundle.task, workspace.site.timezone, dataset, later_fit.usual.rhythms)
    return SerializedFit.from_fit(fit)


def _score_batch(workspace: Workspace, serialized_fit: SerializedFit, dataset: NodeDataset) -> pd.DataFrame:
    """Score every node afresh, and cache the predictions for `evaluate`, `share` and `monitor`."""
    bundle = workspace.bundle
    fit = serialized_fit.fit
    require_complete(fit, bundle.task, workspace.site.timezone, dataset, FindingCollector(workspace.site.accepted))
    rows = []
    predictions = []
    for block in iter_scored_blocks(bundle, fit, dataset):
        rows.append(build_risk_rows(block, fit))
        predictions.append(Predictions.from_risks(block))
    workspace.cache_predictions(serialized_fit.digest, dataset, Predictions.concatenate(predictions))
    return build_score_table(bundle, dataset.candidates, pd.concat(rows, ignore_index=True))


def _get_effective_as_of(dataset: NodeDataset, as_of: datetime | None, *, daily: bool) -> datetime | None:
    """Return how far the run reached, for its replay. Without --as-of, or with a late feed, the extract decides."""
    pending_times = dataset.candidates.predicted_at[dataset.candidates.status == NOT_YET_DUE]
    if as_of and not (daily and (pending_times <= as_of).any()):
        return as_of
    if daily and dataset.span:
        return dataset.span.cutoff.due_until
    return dataset.nodes.predicted_at.max().to_pydatetime() if len(dataset) else None


def _record_daily_run(history: History, entry: RunEntry, serialized_fit: SerializedFit, result: _DailyResult) -> None:
    history.record.append_run(entry, result.changed_rows, result.state, result.revision.versions, history.vocabulary)
    if result.pool and result.revision.start is not None:
        NeighbourIndex(history.workspace, serialized_fit).add_pool(result.pool, result.revision.start)
        remove_files(history.workspace.directory.glob(FIT_HISTORY_PATTERN))  # the record supersedes them


@dataclass(frozen=True)
class _DailyResult:
    """The output of a daily run, and what it adds to the record and the neighbour index."""

    table: pd.DataFrame
    changed_rows: pd.DataFrame
    """The rows of new nodes, and of nodes whose row has changed."""
    state: DailyState
    revision: Revision
    pool: NeighbourPool | None
    """None if the history has not changed."""


def _score_daily(history: History, serialized_fit: SerializedFit, dataset: NodeDataset, run: int) -> _DailyResult:
    """Revise the history by the extract, score the affected nodes, and mark the new and changed rows.

    Nothing is recorded. Raises ChecksFailed if the extract is incomplete.
    """
    span = dataset.span
    assert span, "a daily run reads its extract"
    workspace = history.workspace
    revision = history.compute_revision(dataset)
    collector = FindingCollector(workspace.site.accepted)
    _check_continuity(history.record, revision, dataset, span, collector)
    is_new = dataset.nodes.node_id.isin(revision.new_ids).to_numpy()
    require_complete(serialized_fit.fit, workspace.bundle.task, workspace.site.timezone, dataset, collector, is_new)
    start = revision.start
    pool = None if start is None else NeighbourIndex(workspace, serialized_fit).get_pool(history, start)
    changed_rows, pool = _rescore_nodes(history, serialized_fit, revision, dataset, pool, run)
    state = history.create_daily_state(span.latest, span.cutoff.due_until, _get_marks_from(history.record, span, run))
    rows = _get_current_rows(history, dataset, changed_rows, state.marks_from)
    table = _build_daily_table(history, revision, dataset, rows)
    table = _add_marks(table, rows, revision, _get_fit_runs(history.record, rows.run, serialized_fit, run), state)
    return _DailyResult(table, changed_rows, state, revision, pool)


def _replay_daily(history: History, serialized_fit: SerializedFit, dataset: NodeDataset, run: int) -> pd.DataFrame:
    """Return the rows that the nodes of `run` would get, and those of others that it would be the first to score.

    `history` must end before `run`.
    """
    record = history.record
    revision = history.compute_revision(dataset, record.get_withdrawn_ids(run))
    pool = None if revision.start is None else compute_pool(history, serialized_fit.fit, revision.start)
    rows, _ = _rescore_nodes(history, serialized_fit, revision, dataset, pool, run)
    node_ids = record.get_run_scores(run).node_id
    unchanged = record.get_scores(node_ids[is_in_ids(node_ids, dataset.candidates.node_id)].tolist())
    rows = rows[is_in_ids(rows.node_id, node_ids) | rows.change.isna()]
    return pd.concat([unchanged, rows]).drop_duplicates(_KEY_COLUMNS, keep="last")


def _check_continuity(
    record: RunRecord, revision: Revision, dataset: NodeDataset, span: ExtractSpan, collector: FindingCollector
) -> None:
    """Report an extract that has lost recorded values, or starts after the last daily run ended."""
    if node_count := revision.truncated_count:
        problem = t"{node_count:,} predictions have lost values that an earlier extract had, while others have not."
        collector.add("error", "record-lost", "stays", problem, count=node_count)
    previous = record.get_last_run(daily=True)
    if not (previous and previous.daily):
        return
    scored_until = previous.daily.due
    if span.latest - scored_until <= _MAX_RUN_INTERVAL or span.stays_from <= scored_until:
        return
    # An extract that still holds all of the last run's final stays holds those after them too.
    final_nodes = record.get_nodes_between(to_microseconds(scored_until - _MAX_RUN_INTERVAL))
    if not final_nodes or {version.node_id for version, _ in final_nodes} - set(dataset.candidates.node_id.tolist()):
        problem = (
            t"The last daily run reached {scored_until:%Y-%m-%d %H:%M} UTC, and this extract is whole only from "
            t"{span.stays_from:%Y-%m-%d %H:%M}. Stays that ended between the two have never been scored."
        )
        collector.add("warning", "runs-gap", "stays", problem)


def _rescore_nodes(
    history: History,
    serialized_fit: SerializedFit,
    revision: Revision,
    dataset: NodeDataset,
    pool: NeighbourPool | None,
    run: int,
) -> tuple[pd.DataFrame, NeighbourPool | None]:
    """Return the rows to record, and the pool after them.

    A new fit is no correction, so an earlier fit's risk is retained unless its node's own data has changed.
    """
    record = history.record
    if (start := revision.start) is None:
        return record.get_scores([]), None
    nodes = history.load_revised_nodes(revision, start, dataset)
    rows, pool = score_in_blocks(history.workspace.bundle, serialized_fit.fit, nodes, pool)
    withdrawn_rows = record.get_scores([version.node_id for version in revision.withdrawn])
    rows = pd.concat([rows, _withdraw_rows(withdrawn_rows, dataset.candidates)], ignore_index=True)
    recorded = record.get_scores(rows.node_id.unique().tolist())
    rows = rows.merge(recorded.set_index(_KEY_COLUMNS).add_suffix("_before").reset_index(), "left", on=_KEY_COLUMNS)

    change = rows.node_id.map({node_id: str(reason) for node_id, reason in revision.changes.items()}).astype("str")
    is_added = rows.node_id.isin({version.node_id for version in revision.added})
    had_row = rows.run_before.notna()
    is_same_patient = rows.patient_id == rows.patient_id_before
    # A node that returns after it was withdrawn is in no revision's `changes`.
    change = change.mask(change.isna() & had_row & (rows.status != rows.status_before), Change.STATUS.value)
    change = change.mask(had_row & ~is_same_patient, Change.PATIENT.value)
    is_same_fit = rows.run_before.isin(_get_fit_runs(record, rows.run_before, serialized_fit, run)).astype(bool)
    is_recorded = (is_added & ~had_row) | (had_row & (change.notna() | is_same_fit) & _has_row_changed(rows))
    is_continued = had_row & is_same_patient & (rows.risk_before.notna() | rows.risk.isna())
    rows = rows.assign(
        run=run,
        first_run=rows.first_run_before.where(is_continued, run),
        change=change.fillna(Change.NEIGHBOURS.value).where(had_row),
        previous_risk=rows.risk_before.where(is_same_patient),
    )
    return rows.loc[is_recorded, RECORDED_COLUMNS], pool


def _withdraw_rows(recorded: pd.DataFrame, candidates: pd.DataFrame) -> pd.DataFrame:
    """Return the rows without their risks, with the ids and status that the extract gives if it still lists them."""
    rows = recorded[SCORE_COLUMNS].assign(risk=np.nan, status=DELETED_STATUS)
    rows[["tier", "neighbours", "signals"]] = rows[["tier", "neighbours", "signals"]].where(rows.risk.notna(), axis=0)
    columns = ["stay_id", "patient_id", "predicted_at", "status"]
    is_listed = is_in_ids(rows.node_id, candidates.node_id)
    listed = rows[is_listed].drop(columns=columns).merge(candidates[["node_id", *columns]].drop_duplicates("node_id"))
    return pd.concat([rows[~is_listed], listed[SCORE_COLUMNS]], ignore_index=True)


def _has_row_changed(rows: pd.DataFrame) -> pd.Series:
    is_same_risk = np.isclose(rows.risk, rows.risk_before, rtol=0, atol=RISK_TOLERANCE, equal_nan=True)
    has_changed = pd.Series(~is_same_risk, rows.index)
    for name in ("patient_id", "predicted_at", "status", "tier", "neighbours"):
        current = rows[name]
        previous = rows[f"{name}_before"]
        has_changed |= ~((current == previous).fillna(False).astype(bool) | (current.isna() & previous.isna()))
    return has_changed


def _get_fit_runs(record: RunRecord, runs: pd.Series, serialized_fit: SerializedFit, current_run: int) -> list[int]:
    """Return those of `runs` that used this fit, and `current_run`, which is not recorded yet."""
    recorded = record.get_runs(set(runs.dropna().unique().tolist()) - {current_run})
    return [*(number for number, run in recorded.items() if run.entry.fit == serialized_fit.digest), current_run]


def _get_marks_from(record: RunRecord, span: ExtractSpan, run: int) -> int:
    """Carry marks over from a run whose output was never written, or whose output this rerun may overwrite."""
    previous = record.get_last_run(daily=True)
    if previous and previous.daily and (not previous.is_delivered or span.latest <= previous.daily.latest):
        return previous.daily.marks_from
    return run


def _get_current_rows(
    history: History, dataset: NodeDataset, changed_rows: pd.DataFrame, marks_from: int
) -> pd.DataFrame:
    """Return the current rows of the extract's nodes, and of any other node that has an undelivered row."""
    assert dataset.span, "a daily run reads its extract"
    listed = history.record.get_scores(dataset.candidates.node_id.dropna().tolist())
    rows = pd.concat([listed, history.record.get_scores_since(marks_from), changed_rows], ignore_index=True)
    rows = rows.drop_duplicates(_KEY_COLUMNS, keep="last")
    is_in_future = rows.predicted_at > (dataset.span.cutoff.known_until or datetime.max)
    return rows[rows.outcome.isin(history.workspace.bundle.task.outcomes) & ~is_in_future]


def _build_daily_table(history: History, revision: Revision, dataset: NodeDataset, rows: pd.DataFrame) -> pd.DataFrame:
    # While a withdrawn node is listed in the extract, its status comes from there, since it may have changed again.
    recorded = history.record.get_nodes(rows.node_id[rows.risk.isna()].tolist())
    active_ids = {version.node_id for version, _ in recorded} | {version.node_id for version in revision.added}
    active_ids -= {version.node_id for version in revision.withdrawn}
    is_shown = rows.risk.notna() | rows.node_id.isin(active_ids) | ~is_in_ids(rows.node_id, dataset.candidates.node_id)
    return build_score_table(history.workspace.bundle, dataset.candidates, rows.loc[is_shown, SCORE_COLUMNS])


def _add_marks(
    table: pd.DataFrame, rows: pd.DataFrame, revision: Revision, fit_runs: list[int], state: DailyState
) -> pd.DataFrame:
    """Add the columns that only a daily run's output has."""
    marks = table[[*_KEY_COLUMNS, "patient_id"]].merge(rows, "left", on=[*_KEY_COLUMNS, "patient_id"])
    is_earlier_fit = marks.risk.notna() & ~marks.run.isin(fit_runs).astype(bool)
    kept = pd.Series(None, table.index, "str").mask(is_earlier_fit, KEPT_EARLIER_FIT)
    return table.assign(
        new=(marks.first_run >= state.marks_from).fillna(False).astype(bool),
        changed=(marks.run >= state.marks_from).fillna(False).astype(bool) & marks.change.notna(),
        change=marks.change.astype("str"),
        previous_risk=marks.previous_risk.astype(float),
        run=marks.run.astype("Int64"),
        kept=kept.mask(table.node_id.isin(revision.incomplete_ids), KEPT_INCOMPLETE),
    )
