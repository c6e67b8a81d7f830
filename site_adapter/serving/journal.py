"""Records the results that daily runs have sent to each receiver, and computes the amendments and retractions due.

The record of runs cannot do that: it does not know which runs became messages, nor for which receiver.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple
from uuid import UUID, uuid5

import pandas as pd

from site_adapter.features.cohort.nodes import NOT_YET_DUE
from site_adapter.sqlite import open_transaction
from site_adapter.storage.record import RISK_TOLERANCE

State = Literal["new", "amended", "retracted"]

ANOTHER_PATIENT = "the stay is another patient's"
NO_SUCH_PREDICTION = "the stay no longer has this prediction time"
# Chosen at random, once. With another, every receiver would get a second copy of every risk.
_ID_NAMESPACE = UUID("6f1d0c52-8f0b-4b7e-9a53-0b1f4c7de2a9")


class ScoreRow(NamedTuple):
    """A row of the scores. Times in this module are Unix seconds."""

    stay_id: str
    node_id: str
    outcome: str
    patient_id: str | None
    predicted_at: int | None
    risk: float | None
    tier: str | None
    status: str


class Result(NamedTuple):
    """One patient's risk of one outcome at one node. It keeps its id through every correction."""

    stay_id: str
    node_id: str
    outcome: str
    patient_id: str
    predicted_at: int
    risk: float | None
    """None once it is retracted."""
    tier: str | None
    status: str
    id: str
    version: int
    issued_at: int

    @property
    def key(self) -> tuple[str, str, str]:
        return self.node_id, self.outcome, self.patient_id

    @property
    def state(self) -> State:
        if self.risk is None:
            return "retracted"
        return "new" if self.version == 1 else "amended"


@dataclass(frozen=True)
class ExportContext:
    """The parameters of one export."""

    task: str
    authority: str | None
    """The assigning authority of patient ids, so that two hospitals' result ids cannot collide on one server."""
    now: int
    as_of: int | None
    lists_every_node: bool
    """Whether the rows include every node of each stay that they mention."""


def parse_score_rows(scores: pd.DataFrame) -> list[ScoreRow]:
    times = pd.to_datetime(scores.predicted_at, utc=True).dt.ceil("s").dt.as_unit("s")
    seconds = (times - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().astype("Int64")
    cells = scores.assign(predicted_at=seconds)[list(ScoreRow._fields)].astype(object)
    return [ScoreRow(*values) for values in cells.where(cells.notna(), None).to_numpy().tolist()]


def compute_changes(known: Iterable[Result], rows: list[ScoreRow], context: ExportContext) -> list[Result]:
    """Return the results that update a receiver from `known` to `rows`.

    >>> context = ExportContext("sepsis", None, now=100, as_of=None, lists_every_node=True)
    >>> row = ScoreRow("S1", "S1", "died", "P1", 50, 0.2, "high", "scored")
    >>> known = compute_changes([], [row], context)
    >>> compute_changes(known, [row], context)
    []
    >>> changes = compute_changes(known, [row._replace(patient_id="P2")], context)
    >>> [(result.patient_id, result.state) for result in changes]
    [('P1', 'retracted'), ('P2', 'new')]
    """
    by_node: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in known:
        by_node[result.node_id, result.outcome].append(result)
    changed: list[Result] = []
    for row in rows:
        changed += _compute_node_changes(by_node.pop((row.node_id, row.outcome), []), row, context)
    if context.lists_every_node:
        # A stay with a pending prediction does not list its later ones, so their absence is no retraction.
        completed = {(row.stay_id, row.outcome) for row in rows}
        completed -= {(row.stay_id, row.outcome) for row in rows if row.status == NOT_YET_DUE}
        for result in chain.from_iterable(by_node.values()):
            if (result.stay_id, result.outcome) in completed and _can_retract(result, context):
                changed.append(_retract_result(result, NO_SUCH_PREDICTION, context))
    return changed


def _compute_node_changes(known: list[Result], row: ScoreRow, context: ExportContext) -> Iterator[Result]:
    """Yield one node's changes. `known` has a result for each patient to whom the node has been assigned."""
    current = None
    for result in known:
        if result.patient_id == row.patient_id:
            current = result
        elif _can_retract(result, context):
            yield _retract_result(result, ANOTHER_PATIENT if row.patient_id else row.status, context)
    if row.risk is None:
        if current and _can_retract(current, context):
            is_awaiting_feed = row.status == NOT_YET_DUE and row.predicted_at == current.predicted_at
            if not is_awaiting_feed:
                yield _retract_result(current, row.status, context)
    elif current is None:
        name = json.dumps([context.task, context.authority, row.patient_id, row.node_id, row.outcome])
        yield Result._make((*row, str(uuid5(_ID_NAMESPACE, name)), 1, context.now))
    else:
        has_new_risk = current.risk is None or abs(current.risk - row.risk) > RISK_TOLERANCE
        if has_new_risk or current.tier != row.tier or current.predicted_at != row.predicted_at:
            yield Result._make((*row, current.id, current.version + 1, context.now))


def _can_retract(result: Result, context: ExportContext) -> bool:
    """Return whether `result` is active and within this export: an `as_of` run does not cover later predictions."""
    return result.risk is not None and (context.as_of is None or result.predicted_at <= context.as_of)


def _retract_result(result: Result, reason: str, context: ExportContext) -> Result:
    return result._replace(risk=None, tier=None, status=reason, version=result.version + 1, issued_at=context.now)


_RESULT_FIELDS = ", ".join(Result._fields)
_RECEIVER_ID = "(select receiver from receivers where name = ?)"
_UNWRITTEN = f"where receiver = {_RECEIVER_ID} and not written"
_SCHEMA = f"""
create table if not exists receivers (receiver integer primary key, name unique, last_run, started);
create table if not exists results (receiver, {_RESULT_FIELDS}, written,
    primary key (receiver, stay_id, node_id, outcome, patient_id)) without rowid;
create index if not exists unwritten on results (receiver) where not written;
"""


class Checkpoint(NamedTuple):
    """How far a receiver's messages reach."""

    last_run: int | None = None
    """The last run in the record that they cover."""
    started: int | None = None
    """The latest prediction time in the receiver's first daily run, in Unix seconds."""


class Journal:
    """One receiver's part of the journal in `workspace_directory`."""

    def __init__(self, workspace_directory: Path, receiver: str) -> None:
        self.receiver = receiver
        self._open_transaction = partial(open_transaction, workspace_directory / "record" / "messages.sqlite", _SCHEMA)

    def get_checkpoint(self) -> Checkpoint:
        with self._open_transaction() as connection:
            row = connection.execute("select last_run, started from receivers where name = ?", [self.receiver])
            return Checkpoint(*row.fetchone() or ())

    def get_results(self, stay_ids: Iterable[str]) -> list[Result]:
        condition = f"where receiver = {_RECEIVER_ID} and stay_id in (select value from json_each(?))"
        return self._select_results(condition, json.dumps(list(stay_ids)))

    def get_unwritten_results(self) -> list[Result]:
        return self._select_results(f"indexed by unwritten {_UNWRITTEN}")

    def add_results(self, results: Iterable[Result], checkpoint: Checkpoint) -> None:
        """Store `results` as unwritten. Call it before their file appears, since a receiver may have them from then."""
        with self._open_transaction(writable=True) as connection:
            ((receiver_id,),) = connection.execute(
                """insert into receivers (name, last_run, started) values (?1, ?2, ?3)
                on conflict do update set last_run = ?2, started = ?3 returning receiver""",
                [self.receiver, *checkpoint],
            ).fetchall()
            connection.executemany(
                f"insert or replace into results values (?, {'?, ' * len(Result._fields)} false)",
                ((receiver_id, *result) for result in results),
            )

    def mark_written(self) -> None:
        with self._open_transaction(writable=True) as connection:
            connection.execute(f"update results indexed by unwritten set written = true {_UNWRITTEN}", [self.receiver])

    def _select_results(self, clause: str, *parameters: object) -> list[Result]:
        with self._open_transaction() as connection:
            rows = connection.execute(f"select {_RESULT_FIELDS} from results {clause}", [self.receiver, *parameters])
            return list(map(Result._make, rows))
