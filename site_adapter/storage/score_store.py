"""The score store: the record of runs, the log of served risks, and the cards that follow from both.

A card is a prediction's current row in the history, unless a request has overridden it. A daily run removes the
overrides that its extract covers. Nothing else is stored of cards, so a batch run cannot change one.

Requests write to a file of their own, so that a long run never delays a response.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from site_adapter.features.cohort.nodes import NOT_YET_DUE
from site_adapter.features.dataset import NodeDataset
from site_adapter.scoring.risks import SCORE_COLUMNS
from site_adapter.sqlite import insert_rows, open_transaction
from site_adapter.storage.migrations.workspaces import upgrade_cards
from site_adapter.storage.record import DELETED_STATUS, RISK_TOLERANCE, RunRecord
from site_adapter.storage.record_rows import (
    NodeVersion,
    from_sql_rows,
    get_result_counts,
    to_json_rows,
    to_microseconds,
    to_sql_rows,
)
from site_adapter.storage.revision import Coverage, RecordedNode
from site_adapter.storage.workspace import SerializedFit
from site_adapter.text.ids import is_in_ids

SERVED_COLUMNS = [*SCORE_COLUMNS, "served_at", "run", "bundle_id", "fit", "features"]
"""`run` is the last run before the request, or 0. `features` is JSON: the values that the model was given."""
_SCORE_FIELDS = ", ".join(SCORE_COLUMNS)
_SCHEMA = f"""
create table if not exists served ({", ".join(SERVED_COLUMNS)});
create table if not exists fits (digest primary key, content);
create table if not exists overrides
    ({_SCORE_FIELDS}, run, served_at, fit, admitted_at, features, result_count, primary key (node_id, outcome));
create index if not exists served_by_node on served (node_id, outcome);
create index if not exists overrides_by_patient on overrides (patient_id);
create index if not exists overrides_by_stay on overrides (stay_id);
create index if not exists overrides_by_admission on overrides (admitted_at);
"""
_IN_JSON_ARRAY = "in (select value from json_each(?))"
_TRANSACTION_SIZE = 500  # stays or nodes in one transaction of a run, so that a request waits milliseconds at most


class _ScoreRow(NamedTuple):
    """The values of SCORE_COLUMNS."""

    node_id: str
    stay_id: str
    patient_id: str
    predicted_at: int | None
    outcome: str
    risk: float | None
    tier: str | None
    neighbours: int | None
    signals: str | None
    status: str

    @property
    def key(self) -> tuple[str, str]:
        return self.node_id, self.outcome

    def is_close_to(self, other: _ScoreRow | None) -> bool:
        if other is None or self._replace(risk=other.risk) != other:
            return False
        return abs((self.risk or 0) - (other.risk or 0)) <= RISK_TOLERANCE

    def to_withdrawal(self) -> _ScoreRow:
        return self._replace(risk=None, tier=None, neighbours=None, signals=None, status=DELETED_STATUS)


class _Card(NamedTuple):
    row: _ScoreRow
    run: int
    """The run that recorded the row, or for an override the last run before it."""
    served_at: int | None = None


@dataclass(frozen=True)
class ScoreStore:
    """All scores of a workspace. A `history` parameter is the record whose rows are the cards."""

    record: RunRecord

    @property
    def served_path(self) -> Path:
        return self.record.path.with_name("served.sqlite")

    def get_cards(self, patient_id: str, history: RunRecord) -> pd.DataFrame:
        """Return SCORE_COLUMNS and `recorded_at` of each of the patient's current risks, in order of time."""
        with self._open_transaction() as connection:
            cards = _select_cards(connection, history, [patient_id], [])
        cards.sort(key=lambda card: (card.row.predicted_at, card.row.node_id))
        runs = history.get_runs(card.run for card in cards if card.served_at is None)
        rows = [(*card.row, card.served_at or to_microseconds(runs[card.run].entry.ran_at)) for card in cards]
        return _to_utc_frame(rows, [*SCORE_COLUMNS, "recorded_at"])

    def get_served_risks(self) -> pd.DataFrame:
        return _to_utc_frame(self._select("select * from served order by rowid"), SERVED_COLUMNS)

    def get_served_nodes(self, node_ids: Sequence[str], fit_digest: str) -> list[RecordedNode]:
        """Return those of the nodes whose card a request has overridden. Their codes are not stored."""
        query = f"""select distinct node_id, stay_id, patient_id, admitted_at, predicted_at, features, result_count, fit
            from overrides where node_id {_IN_JSON_ARRAY}"""
        return [
            RecordedNode(NodeVersion._make([*fields, "{}", b"", b"", count]), fit == fit_digest, fit == fit_digest)
            for *fields, count, fit in self._select(query, json.dumps(node_ids))
        ]

    def add_served_risks(
        self,
        table: pd.DataFrame,
        dataset: NodeDataset,
        history: RunRecord,
        *,
        bundle_id: str,
        serialized_fit: SerializedFit,
        incomplete_stays: Collection[str],
    ) -> set[str]:
        """Log one patient's risks and withdrawals, and override their cards. A repeated request adds nothing.

        The risks of `incomplete_stays` are logged, but change no card. Returns the stays that had a card.
        """
        assert dataset.span, "the rows were just read"
        rows = list(map(_ScoreRow._make, to_sql_rows(table, SCORE_COLUMNS)))
        node_ids = dataset.nodes.node_id.tolist()
        features = dict(zip(node_ids, to_json_rows(dataset.values), strict=True))
        result_counts = dict(zip(node_ids, get_result_counts(dataset), strict=True))
        admission_times = dict(to_sql_rows(dataset.candidates, ["stay_id", "admitted_at"]))
        digest = serialized_fit.digest
        with self._open_transaction(writable=True) as connection:
            patient_ids = list({row.patient_id for row in rows})
            row_node_ids = [row.node_id for row in rows]
            cards = [card.row for card in _select_cards(connection, history, patient_ids, row_node_ids)]
            complete_rows = [row for row in rows if row.stay_id not in incomplete_stays]
            due_until = to_microseconds(dataset.span.cutoff.due_until)
            overrides = list(_iter_card_changes(connection, complete_rows, cards, due_until))
            incomplete_rows = [row for row in rows if row.stay_id in incomplete_stays and row.risk is not None]
            logged = overrides + [row for row in incomplete_rows if not _is_repeat(connection, row)]
            if logged and not connection.execute("select 1 from fits where digest = ?", [digest]).fetchone():
                insert_rows(connection, "fits", [(digest, serialized_fit.content)])
            now = to_microseconds(datetime.now(UTC))
            run = self._get_last_run_number()
            for row in logged:
                insert_rows(connection, "served", [(*row, now, run, bundle_id, digest, features.get(row.node_id))])
            for row in overrides:
                node = (admission_times[row.stay_id], features.get(row.node_id), result_counts.get(row.node_id))
                connection.execute("delete from overrides where node_id = ? and outcome = ?", row.key)
                insert_rows(connection, "overrides", [(*row, run, now, digest, *node)])
        return {card.stay_id for card in cards}

    def remove_overrides(
        self, table: pd.DataFrame, dataset: NodeDataset, coverage: Coverage, started_at: datetime
    ) -> None:
        """Remove the overrides that a daily run covers, and log the withdrawal of those with no risk in its `table`.

        An override from after `started_at` is newer than the run's extract, and waits for the next run.
        """
        if not self.served_path.exists():
            return
        node_ids = self._find_covered_nodes(dataset, coverage)
        listed = table[is_in_ids(table.node_id, pd.Series(node_ids, dtype="str"))]
        rows = {row.key: row for row in map(_ScoreRow._make, to_sql_rows(listed, SCORE_COLUMNS))}
        run = self._get_last_run_number()
        query = f"delete from overrides where node_id {_IN_JSON_ARRAY} and served_at <= ? returning {_SCORE_FIELDS}"
        for batch in batched(node_ids, _TRANSACTION_SIZE, strict=False):
            with self._open_transaction(writable=True) as connection:
                removed = connection.execute(query, [json.dumps(batch), to_microseconds(started_at)]).fetchall()
                for override in map(_ScoreRow._make, removed):
                    row = rows.get(override.key) or override.to_withdrawal()
                    if row.risk is None and override.risk is not None:
                        now = to_microseconds(datetime.now(UTC))
                        insert_rows(connection, "served", [(*row, now, run, None, None, None)])

    def _find_covered_nodes(self, dataset: NodeDataset, coverage: Coverage) -> list[str]:
        """Return the overridden nodes that the extract holds, or would hold if they had not been deleted."""
        scored_ids = set(dataset.nodes.node_id.tolist())
        covered_ids = set()
        query = "select node_id, admitted_at, coalesce(predicted_at, admitted_at) from overrides where"
        for batch in batched(dataset.candidates.stay_id.dropna().unique().tolist(), _TRANSACTION_SIZE, strict=False):
            for node_id, _, predicted_at in self._select(f"{query} stay_id {_IN_JSON_ARRAY}", json.dumps(batch)):
                if node_id in scored_ids or predicted_at <= coverage.due_until:
                    covered_ids.add(node_id)
        # --as-of may be later than the export, which then lacks the newest stays.
        if pd.notna(last_admission := dataset.candidates.admitted_at.max()):
            period = (coverage.admitted_from, to_microseconds(last_admission))
            rows = self._select(f"{query} admitted_at between ? and ?", *period)
            covered_ids |= {node_id for node_id, *times in rows if coverage.contains_node(*times)}
        return sorted(covered_ids)

    def _get_last_run_number(self) -> int:
        run = self.record.get_last_run()
        return run.entry.run if run else 0

    def _select(self, query: str, *parameters: object) -> list[Any]:
        with self._open_transaction() as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def _open_transaction(self, *, writable: bool = False) -> Iterator[sqlite3.Connection]:
        with open_transaction(self.served_path, _SCHEMA, writable=writable) as connection:
            upgrade_cards(connection)
            yield connection


def _select_cards(
    connection: sqlite3.Connection, history: RunRecord, patient_ids: Sequence[str], node_ids: Sequence[str]
) -> list[_Card]:
    """Return the current risks of these patients and nodes. Either source may have moved a node to another patient."""

    def select_overrides(column: str, ids: Sequence[str]) -> list[_Card]:
        query = f"select {_SCORE_FIELDS}, run, served_at from overrides where {column} {_IN_JSON_ARRAY} order by rowid"
        rows = connection.execute(query, [json.dumps(ids)])
        return [_Card(_ScoreRow._make(fields), run, served_at) for *fields, run, served_at in rows]

    known_ids = [*node_ids, *(card.row.node_id for card in select_overrides("patient_id", patient_ids))]
    recorded = [_Card(_ScoreRow._make(fields), run) for *fields, run in history.get_card_rows(patient_ids, known_ids)]
    cards = {card.row.key: card for card in recorded}
    for override in select_overrides("node_id", [*known_ids, *(card.row.node_id for card in recorded)]):
        if override.run >= cards.get(override.row.key, override).run:
            cards[override.row.key] = override
    with_risk = (card for card in cards.values() if card.row.risk is not None)
    return [card for card in with_risk if card.row.patient_id in patient_ids or card.row.node_id in node_ids]


def _is_repeat(connection: sqlite3.Connection, row: _ScoreRow) -> bool:
    query = f"select {_SCORE_FIELDS} from served where node_id = ? and outcome = ? order by rowid desc limit 1"
    return bool(row == connection.execute(query, row.key).fetchone())


def _iter_card_changes(
    connection: sqlite3.Connection, rows: Sequence[_ScoreRow], cards: Sequence[_ScoreRow], due_until: int
) -> Iterator[_ScoreRow]:
    """Yield the rows that differ from their card or were not served before, and the withdrawals that follow."""
    unmatched = {card.key: card for card in cards}
    for row in rows:
        card = unmatched.pop(row.key, None)
        if row.risk is not None:
            if not (row.is_close_to(card) and _is_repeat(connection, row)):
                yield row
        elif card and not (row.status == NOT_YET_DUE and row.predicted_at in (None, card.predicted_at)):
            yield row
    # Repeated predictions end with a discharge, which may be entered hours after it happened.
    stay_ids = {row.stay_id for row in rows}
    for card in unmatched.values():
        if card.stay_id in stay_ids and (card.predicted_at or 0) <= due_until:
            yield card.to_withdrawal()


def _to_utc_frame(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    frame = from_sql_rows(rows, columns)
    return frame.assign(**{name: frame[name].dt.tz_localize("UTC") for name in columns if name.endswith("_at")})
