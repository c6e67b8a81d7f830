"""The append-only, hash-chained record of runs, with the nodes and scores of the daily ones.

It is one SQLite file, so that neither a run's duration nor the file count grows with the number of runs. A correction
is a later row for the same node.
"""

import io
import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import pandas as pd

from bundle.errors import UsageError
from bundle.strict import StrictModel
from site_adapter.scoring.risks import SCORE_COLUMNS
from site_adapter.sqlite import DamagedDatabaseError, insert_rows, open_transaction
from site_adapter.storage.record_rows import (
    MAX_TIME,
    MIN_TIME,
    NodeVersion,
    Term,
    Vocabulary,
    from_sql_rows,
    to_sql_rows,
)

RISK_TOLERANCE = 1e-5
"""A smaller difference between two risks is no change."""
DELETED_STATUS = "set aside: no longer in the extract"
RECORDED_COLUMNS = [*SCORE_COLUMNS, "run", "first_run", "change", "previous_risk"]
"""`first_run` is the run that first gave this patient a row. `change` says why an earlier row was replaced."""
RUN_TABLES = ("terms", "nodes", "scores", "result_counts")
"""The tables whose rows belong to a run, in the order in which they enter its digest."""
_NODE_FIELDS = ", ".join(name for name in NodeVersion._fields if name != "result_count")
_TERM_FIELDS = ", ".join(Term._fields)
RECORD_SCHEMA = f"""
create table if not exists runs (run integer primary key, entry, daily, batch_scores, digest, imported, passed_on);
create table if not exists terms (number integer primary key, {_TERM_FIELDS}, run);
create table if not exists nodes ({_NODE_FIELDS}, run, primary key (node_id, run));
create table if not exists scores ({", ".join(RECORDED_COLUMNS)}, primary key (node_id, outcome, run));
create table if not exists result_counts (node_id, result_count, run, primary key (run, node_id));
create index if not exists daily_runs on runs (run) where daily is not null;
create index if not exists terms_by_run on terms (run);
create index if not exists nodes_by_run on nodes (run);
create index if not exists nodes_by_time on nodes (predicted_at);
create index if not exists scores_by_run on scores (run);
create index if not exists scores_by_patient on scores (patient_id);
"""
_HAS_NODE_ID = "node_id in (select value from json_each(:node_ids))"
_HAS_PATIENT_ID = "patient_id in (select value from json_each(:patient_ids))"
_MAX_RUN = 2**62


class RunEntry(StrictModel):
    """One row of `runs`."""

    run: int
    ran_at: datetime
    as_of: datetime | None
    """In UTC."""
    daily: bool
    bundle_id: str
    mapping: str
    fit: str
    """The digest of the fit, a copy of which is stored beside the record."""
    counts: dict[str, int]
    """The number of rows with each status."""
    new_nodes: int
    changed_nodes: int = 0
    previous: str | None
    """The digest of the previous run."""


class DailyState(StrictModel):
    """What later daily runs need to know of a daily run."""

    latest: datetime
    """How far its extract reached. A run that reaches no further is a rerun."""
    due: datetime
    marks_from: int
    """Its output marked the rows of this run and later ones as new or changed."""
    window_starts: list[float]
    image_embedder: str | None
    node_definition: str | None = None
    """A digest of what the bundle determines of a node, apart from the image embedder."""


@dataclass(frozen=True)
class Run:
    entry: RunEntry
    daily: DailyState | None
    digest: str
    has_external_digest: bool
    """Whether `digest` is that of a file from which the run was copied."""
    is_delivered: bool
    """Whether its scores are known to have reached their file or their caller."""


@dataclass(frozen=True)
class RunRecord:
    """Queries and appends to the record at `path`."""

    path: Path
    before_run: int = _MAX_RUN
    """Only earlier runs are visible."""
    _run_cache: dict[int, Run] = field(default_factory=dict)

    @classmethod
    def from_workspace(cls, directory: Path) -> Self:
        return cls(directory / "record" / "record.sqlite")

    def get_fit_path(self, digest: str) -> Path:
        return self.path.with_name(f"fit-{digest[:16]}.npz")

    def list_runs(self) -> list[Run]:
        return self._select_runs("run < :before order by run")

    def has_run(self, number: int, digest: str) -> bool:
        """Return whether this is the record in which that run had that digest, or a continuation of it."""
        return [run.digest for run in self._select_runs("run = :run", run=number)] == [digest]

    def get_runs(self, numbers: Iterable[int]) -> dict[int, Run]:
        """Fetch runs by number in one query, since a week's nodes may each belong to another run."""
        requested = set(numbers)
        if uncached := sorted(requested - self._run_cache.keys()):
            runs = self._select_runs("run in (select value from json_each(:runs))", runs=json.dumps(uncached))
            self._run_cache.update({run.entry.run: run for run in runs})
        if requested - self._run_cache.keys():
            raise DamagedDatabaseError(self.path)
        return {number: self._run_cache[number] for number in requested}

    def get_last_run(self, *, daily: bool = False) -> Run | None:
        condition = "daily is not null and" if daily else ""
        return next(iter(self._select_runs(f"{condition} run < :before order by run desc limit 1")), None)

    def get_last_change(self) -> Run | None:
        """Return the last run that changed the history."""
        return next(iter(self._select_runs("run = (select max(run) from nodes where run < :before)")), None)

    def get_vocabulary(self, term_ids: Sequence[int] | None = None) -> Vocabulary:
        """Return all terms, or only those with `term_ids`, in order of id."""
        condition = "" if term_ids is None else "where number in (select value from json_each(:ids))"
        rows = self._select(f"select {_TERM_FIELDS} from terms {condition} order by number", ids=json.dumps(term_ids))
        return Vocabulary(list(map(Term._make, rows)))

    def get_nodes(self, node_ids: Sequence[str]) -> list[tuple[NodeVersion, int]]:
        """Return the current version of each node that is not withdrawn, with its run."""
        return self._select_nodes(_HAS_NODE_ID, node_ids=json.dumps(node_ids))

    def get_nodes_between(self, start: int = MIN_TIME, end: int = MAX_TIME) -> list[tuple[NodeVersion, int]]:
        """Select as `get_nodes` does, by prediction time. `end` is excluded."""
        return self._select_nodes("predicted_at >= :start and predicted_at < :end", start=start, end=end)

    def get_withdrawn_ids(self, run: int) -> set[str]:
        rows = self._select("select node_id from nodes where run = :run and features is null", run=run)
        return {node_id for (node_id,) in rows}

    def find_first_changed_time(self, after_run: int) -> int:
        """Return the earliest prediction time of any version of a node that a later run has recorded."""
        query = """select min(+predicted_at) from nodes
            where node_id in (select node_id from nodes where run > :run and run < :before)"""
        ((start,),) = self._select(query, run=after_run)
        return MAX_TIME if start is None else int(start)

    def find_time_after(self, start: int, count: int) -> int:
        """Return a time with at most `count` versions from `start` up to it, unless they share one prediction time."""
        query = """select predicted_at from nodes where predicted_at >= :start
            order by predicted_at limit 1 offset :count"""
        rows = self._select(query, start=start, count=count)
        return max(rows[0][0], start + 1) if rows else MAX_TIME

    def find_time_before(self, end: int, count: int) -> int:
        """Return a time with at least `count` versions from it up to `end`, or MIN_TIME if there are fewer."""
        query = """select predicted_at from nodes where predicted_at < :end
            order by predicted_at desc limit 1 offset :count"""
        rows = self._select(query, end=end, count=count)
        return int(rows[0][0]) if rows else MIN_TIME

    def get_scores(self, node_ids: Sequence[str]) -> pd.DataFrame:
        """Return the current row of each node and outcome."""
        rows = self._select_scores(_HAS_NODE_ID, RECORDED_COLUMNS, node_ids=json.dumps(node_ids))
        return from_sql_rows(rows, RECORDED_COLUMNS)

    def get_scores_since(self, run: int) -> pd.DataFrame:
        """Return the current rows that `run` or a later run recorded."""
        return from_sql_rows(self._select_scores("run >= :run", RECORDED_COLUMNS, run=run), RECORDED_COLUMNS)

    def get_card_rows(self, patient_ids: Sequence[str], node_ids: Sequence[str]) -> list[Any]:
        """Return SCORE_COLUMNS and `run` of the current rows that belong to any of the patients or nodes."""
        ids = {"patient_ids": json.dumps(patient_ids), "node_ids": json.dumps(node_ids)}
        return self._select_scores(f"({_HAS_PATIENT_ID} or {_HAS_NODE_ID})", [*SCORE_COLUMNS, "run"], **ids)

    def get_scored_stays(self, patient_ids: Sequence[str], start: int, end: int) -> pd.DataFrame:
        """Return both ids, `predicted_at` and `neighbours` of the patients' risks from `start` to `end`."""
        condition = f"{_HAS_PATIENT_ID} and neighbours is not null and +predicted_at between :start and :end"
        columns = ["stay_id", "patient_id", "predicted_at", "neighbours"]
        rows = self._select_scores(condition, columns, patient_ids=json.dumps(patient_ids), start=start, end=end)
        return from_sql_rows(rows, columns)

    def get_run_scores(self, run: int) -> pd.DataFrame:
        """Return the rows that `run` recorded, including those that a later run replaced."""
        ((batch_scores,),) = self._select("select batch_scores from runs where run = :run", run=run)
        if batch_scores:
            return pd.read_parquet(io.BytesIO(batch_scores))
        return from_sql_rows(self._select("select * from scores where run = :run", run=run), RECORDED_COLUMNS)

    def append_run(
        self,
        entry: RunEntry,
        scores: pd.DataFrame,
        daily: DailyState | None = None,
        versions: Sequence[NodeVersion] = (),
        vocabulary: Vocabulary | None = None,
        external_digest: str | None = None,
    ) -> None:
        """Append a run in one transaction. A batch run's scores are stored as one blob, apart from the history."""
        with self.open_transaction(writable=True) as connection:
            if daily:
                insert_history_rows(connection, entry.run, scores, versions, vocabulary or Vocabulary())
            insert_run(connection, entry, daily, None if daily else scores.to_parquet(index=False), external_digest)

    def mark_delivered(self, run: int) -> None:
        with self.open_transaction(writable=True) as connection:
            connection.execute("update runs set passed_on = true where run = ?", [run])

    def verify_chain(self) -> None:
        """Raise UsageError if a run's link or digest is wrong. An external digest is not recomputed."""
        runs = self.list_runs()
        with self.open_transaction() as connection:
            previous_digest = None
            for number, run in enumerate(runs, 1):
                query = "select entry, daily, batch_scores from runs where run = ?"
                header = connection.execute(query, [run.entry.run]).fetchone()
                is_linked = (run.entry.run, run.entry.previous) == (number, previous_digest)
                if not (is_linked and (run.has_external_digest or run.digest == _hash_run(connection, number, header))):
                    problem = f"Run {number} in {self.path} was changed after it was recorded."
                    raise UsageError(f"{problem} Restore it from a backup.")
                previous_digest = run.digest

    def open_transaction(self, *, writable: bool = False) -> AbstractContextManager[sqlite3.Connection]:
        return open_transaction(self.path, RECORD_SCHEMA, writable=writable)

    def _select_runs(self, condition: str, **parameters: object) -> list[Run]:
        query = f"select entry, daily, digest, imported, passed_on from runs where {condition}"
        runs = []
        try:
            for entry, daily, digest, imported, passed_on in self._select(query, **parameters):
                state = daily and DailyState.model_validate_json(daily)
                runs.append(Run(RunEntry.model_validate_json(entry), state, digest, bool(imported), bool(passed_on)))
        except ValueError as error:
            raise DamagedDatabaseError(self.path) from error
        return runs

    def _select_nodes(self, condition: str, **parameters: object) -> list[tuple[NodeVersion, int]]:
        query = f"""select {_NODE_FIELDS}, result_count, run
            from nodes this left join result_counts using (node_id, run) where {condition} and features is not null
            and run = (select max(run) from nodes where node_id = this.node_id and run < :before)"""
        return [(NodeVersion(*fields), run) for *fields, run in self._select(query, **parameters)]

    def _select_scores(self, condition: str, columns: Sequence[str], /, **parameters: object) -> list[Any]:
        query = f"""select {", ".join(columns)} from scores this where {condition} and run =
            (select max(run) from scores where node_id = this.node_id and outcome = this.outcome and run < :before)"""
        return self._select(query, **parameters)

    def _select(self, query: str, **parameters: object) -> list[Any]:
        if not self.path.exists():  # otherwise each query of a request would create the schema in memory
            return []
        with self.open_transaction() as connection:
            return connection.execute(query, parameters | {"before": self.before_run}).fetchall()


def insert_history_rows(
    connection: sqlite3.Connection,
    run: int,
    scores: pd.DataFrame,
    versions: Sequence[NodeVersion],
    vocabulary: Vocabulary,
) -> None:
    """Insert a run's scores and node versions, and the terms of `vocabulary` that are not stored yet."""
    (term_count,) = connection.execute("select count(*) from terms").fetchone()
    new_terms = enumerate(vocabulary.terms[term_count:], term_count)
    insert_rows(connection, "terms", [(term_id, *term, run) for term_id, term in new_terms])
    insert_rows(connection, "nodes", [(*version[:-1], run) for version in versions])
    insert_rows(connection, "scores", to_sql_rows(scores, RECORDED_COLUMNS))
    counted = [version for version in versions if version.result_count is not None]
    insert_rows(connection, "result_counts", [(version.node_id, version.result_count, run) for version in counted])


def insert_run(
    connection: sqlite3.Connection,
    entry: RunEntry,
    daily: DailyState | None,
    batch_scores: bytes | None = None,
    external_digest: str | None = None,
) -> None:
    """Insert the row of `runs`, whose digest covers the run's other rows. Insert those first."""
    header = (entry.model_dump_json(), daily.model_dump_json() if daily else None, batch_scores)
    digest = external_digest or _hash_run(connection, entry.run, header)
    insert_rows(connection, "runs", [(entry.run, *header, digest, bool(external_digest), bool(external_digest))])


def _hash_run(connection: sqlite3.Connection, run: int, header: Sequence[object]) -> str:
    digest = sha256()
    tables = [connection.execute(f"select * from {name} where run = ? order by rowid", [run]) for name in RUN_TABLES]
    for rows in ([header], *tables):
        for row in rows:
            digest.update(json.dumps(list(row), default=lambda blob: sha256(blob).hexdigest()).encode())
    return digest.hexdigest()
