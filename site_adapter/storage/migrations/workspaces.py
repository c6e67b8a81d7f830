"""Upgrades the runs, history, plans, node ids and cards that workspaces of formats 1 and 2 stored.

Each function does nothing for a workspace in the current format. Format 1's run files are copied, never rewritten.
"""

import json
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pyarrow.parquet as pq

from bundle.errors import UsageError
from bundle.files import hash_file
from site_adapter.config.plan import Plan
from site_adapter.features.dataset import NodeDataset
from site_adapter.scoring.fit import Fit
from site_adapter.storage.archive import load_archive
from site_adapter.storage.lock import remove_files
from site_adapter.storage.record import DailyState, RunEntry, RunRecord
from site_adapter.storage.record_rows import to_versions
from site_adapter.storage.workspace import Workspace

_SCORED_NODES_PATTERN = "nodes-scored-*.npz"
_OBSOLETE_CACHES = (_SCORED_NODES_PATTERN, "nodes-reviewed-*.npz", "predictions.npz", "pool.npz", "pool.sqlite")
_RESTORE_BACKUP = "Restore it from a backup."


@dataclass(frozen=True)
class Segment:
    """One daily run's new nodes, as format 1 stored them."""

    record_type: ClassVar[str] = "segment"

    nodes: NodeDataset
    window_starts: list[float]
    image_embedder: str | None


@dataclass(frozen=True)
class _ScoredNodes:
    """Format 2's cache of the nodes that `fit` or `score` last read, which was its history until a daily run."""

    record_type: ClassVar[str] = "scored nodes"

    dataset: NodeDataset
    model_id: str
    mapping: str


def upgrade_caches(workspace: Workspace, save_history: Callable[[NodeDataset, datetime], None]) -> None:
    """Save the history that format 2's caches hold, and delete them, since they hold patient data."""
    paths = list(workspace.directory.glob(_SCORED_NODES_PATTERN))
    if paths and not workspace.fit_history_path.exists():
        # If the fit or the cache is unusable, a `Scorer` asks for a new fit. Another process may have migrated it.
        with suppress(UsageError, FileNotFoundError):
            path = max(paths, key=lambda path: path.stat().st_mtime_ns)
            fit = workspace.load_fit()
            cache = load_archive(path, _ScoredNodes, "")
            has_same_rules = (cache.model_id, cache.mapping) == (workspace.bundle.manifest.model_id, fit.mapping)
            # A batch run over part of the extract, or with an early --as-of, replaced the cache too.
            if has_same_rules and (cache.dataset.nodes.predicted_at < fit.until).sum() >= fit.nodes:
                save_history(cache.dataset, datetime.fromtimestamp(path.stat().st_mtime, UTC))
    for pattern in _OBSOLETE_CACHES:
        remove_files(workspace.directory.glob(pattern))


def upgrade_record(record: RunRecord) -> None:
    """Import format 1's runs into `record`."""
    last_run = record.get_last_run()
    # The earlier release may add more runs until this one has recorded one.
    if last_run is None or last_run.has_external_digest:
        imported_count = last_run.entry.run if last_run else 0
        paths = sorted(record.path.parent.glob("[0-9]*.parquet"))[imported_count:]
        for run, path in enumerate(paths, imported_count + 1):
            _import_run(record, run, path)


def _import_run(record: RunRecord, run: int, path: Path) -> None:
    try:
        entry = RunEntry.model_validate(json.loads(pq.read_metadata(path).metadata[b"allograph"]))
        scores = pd.read_parquet(path)
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise UsageError(f"{path} is damaged. {_RESTORE_BACKUP}") from error
    if entry.run != run:
        raise UsageError(f"{_get_run_path(record, run)} is missing. {_RESTORE_BACKUP}")
    if not (entry.daily and entry.new_nodes and entry.as_of):
        record.append_run(entry, scores, external_digest=hash_file(path))
        return
    segment = load_archive(path.with_suffix(".npz"), Segment, _RESTORE_BACKUP)
    state = DailyState(
        latest=entry.as_of,
        due=entry.as_of,
        marks_from=run,
        window_starts=segment.window_starts,
        image_embedder=segment.image_embedder,
    )
    vocabulary = record.get_vocabulary()
    scores = scores.assign(run=run, first_run=run, change=None, previous_risk=None)
    record.append_run(entry, scores, state, to_versions(segment.nodes, vocabulary), vocabulary, hash_file(path))


def verify_imported_runs(record: RunRecord) -> None:
    """Raise UsageError if the file of a format 1 run differs from its digest."""
    for run in record.list_runs():
        path = _get_run_path(record, run.entry.run)
        if run.has_external_digest and hash_file(path) != run.digest:
            raise UsageError(f"{path} was changed after it was recorded. {_RESTORE_BACKUP}")


def _get_run_path(record: RunRecord, run: int) -> Path:
    return record.path.with_name(f"{run:06}.parquet")


def upgrade_plan(fit: Fit, completed_plan: Plan, workspace: Workspace) -> Fit:
    """Replace the partial plan of a format 1 fit by the one that a pipeline run completed, and save the fit."""
    if fit.plan.partial:
        fit = replace(fit, plan=completed_plan)
        workspace.save_fit(fit)
    return fit


def require_complete_plan(fit: Fit, directory: Path) -> None:
    """Raise UsageError for a format 1 fit, whose plan only a whole extract can complete."""
    if fit.plan.partial:
        raise UsageError(f"The fit is from an earlier release. Run `site-adapter score {directory}` once.")


def map_image_ids(recorded: pd.DataFrame, nodes: pd.DataFrame) -> dict[str, str]:
    """Map each of format 1's `recorded` image ids, which number a stay's images in order, to its id in `nodes`."""
    if "film" not in nodes or recorded.empty:
        return {}
    numbers = recorded.node_id.str.extract(r"/(\d+)$")[0].where(recorded.node_id != recorded.stay_id).astype(float)
    key_columns = ["stay_id", "predicted_at"]
    numbered = recorded.assign(film=numbers).dropna(subset="film").drop_duplicates("node_id")
    old, new = (
        frame[["node_id", *key_columns]].assign(rank=frame.groupby(key_columns).film.rank())
        for frame in (numbered, nodes)
    )
    pairs = old.merge(new, on=[*key_columns, "rank"], suffixes=("_old", ""))
    return dict(zip(pairs.node_id_old, pairs.node_id, strict=True))


def upgrade_image_ids(record: RunRecord, nodes: pd.DataFrame) -> None:
    """Give imported image nodes the ids that they have in `nodes`. Format 1's own files keep the recorded ids."""
    if "film" not in nodes:
        return
    columns = {"node_id": "str", "stay_id": "str", "predicted_at": "datetime64[us]"}
    query = f"""select {", ".join(columns)} from nodes
        where run < coalesce((select run from runs where not imported order by run limit 1), ?)"""
    with record.open_transaction() as connection:
        imported = pd.DataFrame(connection.execute(query, [record.before_run]).fetchall(), columns=list(columns))
    if not (current_ids := map_image_ids(imported.astype(columns), nodes)):
        return
    with record.open_transaction(writable=True) as connection:
        for table in ("nodes", "scores"):
            connection.executemany(
                f"""update {table} set node_id = ?2
                where node_id = ?1 and (select imported from runs where runs.run = {table}.run)""",
                current_ids.items(),
            )


def upgrade_cards(connection: sqlite3.Connection) -> None:
    """Move the requests' cards of format 2 to the table `overrides`. Its other cards were copies of runs' rows."""
    if not connection.execute("select 1 from sqlite_master where name = 'latest'").fetchone():
        return
    connection.execute(
        """insert or replace into overrides
        select node_id, latest.stay_id, latest.patient_id, latest.predicted_at, outcome, risk, tier, neighbours,
            signals, status, run, latest.served_at, fit, admitted_at, features, null
        from latest join unsettled using (node_id) where latest.served_at is not null"""
    )
    for table in ("latest", "unsettled", "indexed"):
        connection.execute(f"drop table {table}")
