"""An on-disk index of the history's coded nodes, with their vectors and messages, for daily runs and the `Scorer`.

It is a cache for one fit, and is rebuilt if it is missing or damaged. A daily run needs only the latest nodes, and so
may leave it partial; a `Scorer` completes it. While the history is the fit's, the index also holds those nodes'
versions and risks, in the record's tables.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from bundle.arrays import Floats, Integers, Sparse
from bundle.errors import UsageError
from site_adapter.features.dataset import NodeDataset
from site_adapter.graph.neighbours import POOL_SIZE
from site_adapter.progress import log
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import NeighbourPool, ScoredBlock, build_risk_rows, score_in_blocks, score_nodes
from site_adapter.sqlite import DamagedDatabaseError, insert_rows, open_transaction
from site_adapter.storage.history import History, load_fit_history
from site_adapter.storage.inputs import get_file_stamp
from site_adapter.storage.record import RECORD_SCHEMA, RUN_TABLES, RunEntry, RunRecord, insert_history_rows, insert_run
from site_adapter.storage.record_rows import (
    MIN_TIME,
    Vocabulary,
    create_empty_dataset,
    from_sql_rows,
    to_sql_rows,
    to_versions,
)
from site_adapter.storage.workspace import SerializedFit, Workspace

type PackedNodes = NDArray[np.void]
"""A structured array of `NeighbourIndex._packed_type`, in order of time."""

_BLOCK_SIZE = 1_024  # nodes whose vectors are read and written together
_POOL_DEPENDENCY_COUNT = 3 * POOL_SIZE  # a `NeighbourPool` has under two pools of nodes, whose neighbours span one more
_ID_COLUMNS = ("node_id", "patient_id", "predicted_at")
_PACKED_FIELDS = ("position", "time", "patient", "node")
_NOT_INDEXED = -1
_FIT_HISTORY_RUN = 0
_MESSAGE_TYPE = np.dtype("<f4")
_SCHEMA = f"""
pragma page_size = 65536;
create table if not exists state (fit, run, digest, is_complete);
create table if not exists neighbours (position integer primary key, node_id, patient_id, predicted_at, messages);
create table if not exists blocks (number integer primary key, nodes);
create index if not exists neighbours_by_time on neighbours (predicted_at);
{RECORD_SCHEMA}"""


class _IndexState(NamedTuple):
    """What the index was computed from."""

    fit: str
    run: int
    """The last run that changed the history, or _FIT_HISTORY_RUN."""
    digest: str
    """That run's digest, or the stamp of the fit's history file."""
    is_complete: bool = True
    """Whether it reaches back to the first node."""


class Links(NamedTuple):
    """The neighbours of one patient's nodes."""

    edges: Sparse
    """Rows are the nodes. Columns are their neighbours, and then the nodes themselves."""
    messages: dict[str, Floats] | None
    """The neighbours' messages, for each outcome."""


def compute_pool(history: History, fit: Fit, end: int) -> NeighbourPool | None:
    """Compute the possible neighbours of nodes from `end` on, reading a bounded part of the record.

    A node's messages depend only on its neighbours' features, so a pool depends on one pool before it.
    """
    bundle = history.workspace.bundle
    version_count = _POOL_DEPENDENCY_COUNT * 3 // 2  # some are replaced versions, or have no codes
    while fit.embedder:
        start = history.record.find_time_before(end, version_count)
        dataset = history.load_nodes(start, end)
        if start == MIN_TIME or fit.embed_nodes(bundle, dataset).any(axis=1).sum() >= _POOL_DEPENDENCY_COUNT:
            return score_in_blocks(bundle, fit, dataset)[1] if len(dataset) else None
        version_count *= 2
    return None


@dataclass(frozen=True)
class NeighbourIndex:
    """The index of a workspace under one fit."""

    workspace: Workspace
    serialized_fit: SerializedFit

    @property
    def path(self) -> Path:
        return self.workspace.directory / "neighbours.sqlite"

    def synchronize(self) -> None:
        """Index the whole history. Raises UsageError if the fit links nodes and the workspace has no history."""
        self._run_transaction(self._synchronize)

    def get_history(self) -> History:
        """Return the history of the daily runs, or before the first that of the fit."""
        if self._record.get_last_change():
            return History(self.workspace, self._record)
        self.synchronize()
        return History(self.workspace, RunRecord(self.path))

    def link_patient(self, dataset: NodeDataset, vectors: Floats) -> Links:
        """Find the neighbours of one patient's nodes, which replace that patient's nodes in the history."""
        if not vectors.any():
            return Links(csr_array((len(dataset), len(dataset)), dtype=np.float32), None)
        return self._run_transaction(lambda connection: self._link_patient(connection, dataset, vectors))

    def get_pool(self, history: History, end: int) -> NeighbourPool | None:
        """Return the possible neighbours of a daily run's nodes from `end` on."""
        if not (self._fit.embedder and history.record.get_last_change()):
            return None

        def read_pool(connection: sqlite3.Connection) -> NeighbourPool | None:
            if self._can_resume(_read_state(connection)):
                self._synchronize(connection)
            state = _read_state(connection)
            if state is None or state._replace(is_complete=True) != self._get_current_state():
                return None
            return self._read_pool(connection, _count_nodes_before(connection, end), state.is_complete)

        pool = self._run_transaction(read_pool)
        return pool if pool and pool.is_full else compute_pool(history, self._fit, end)

    def add_pool(self, pool: NeighbourPool, start: int) -> None:
        """Index the `pool` of the daily run that was just recorded, which changed the nodes from `start` on."""
        current = self._get_current_state()
        previous = self._get_current_state(before_run=current.run)

        def write_pool(connection: sqlite3.Connection) -> None:
            state = _read_state(connection)
            count = _count_nodes_before(connection, start)
            is_previous = state and state._replace(is_complete=True) == previous and previous.run != _FIT_HISTORY_RUN
            has_all_changes = pool.is_complete or _get_times(pool.nodes)[0] < start
            if state and is_previous and has_all_changes and (state.is_complete or count >= POOL_SIZE):
                self._replace_nodes(connection, count, pool, start)
                _write_state(connection, current._replace(is_complete=state.is_complete))
            elif not self._can_resume(state):  # otherwise the next reader resumes it, and it stays complete
                _clear_index(connection)
                self._replace_nodes(connection, 0, pool, MIN_TIME)
                _write_state(connection, current._replace(is_complete=pool.is_complete))

        if self._fit.embedder:
            self._run_transaction(write_pool)

    @property
    def _fit(self) -> Fit:
        return self.serialized_fit.fit

    @property
    def _record(self) -> RunRecord:
        return RunRecord.from_workspace(self.workspace.directory)

    @cached_property
    def _empty_pool(self) -> NeighbourPool:
        """A pool without nodes, which gives the widths of vectors and messages."""
        bundle = self.workspace.bundle
        return score_nodes(bundle, self._fit, create_empty_dataset(bundle, self.workspace.site)).pool

    @cached_property
    def _packed_type(self) -> np.dtype[Any]:
        """The type of a node in a block. Ids are hashed."""
        width = self._empty_pool.vectors.shape[1]
        return np.dtype([*((name, "<i8") for name in _PACKED_FIELDS), ("vector", "<i2", (width,))])

    def _run_transaction[Result](self, operation: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run `operation` with the write lock. If the file is damaged, delete it and retry once."""
        try:
            with open_transaction(self.path, _SCHEMA, writable=True) as connection:
                return operation(connection)
        except DamagedDatabaseError as error:
            if error.path != self.path:
                raise
        self.path.unlink()
        with open_transaction(self.path, _SCHEMA, writable=True) as connection:
            return operation(connection)

    def _get_current_state(self, before_run: int | None = None) -> _IndexState:
        record = replace(self._record, before_run=before_run) if before_run else self._record
        if run := record.get_last_change():
            return _IndexState(self.serialized_fit.digest, run.entry.run, run.digest)
        stamp = get_file_stamp(self.workspace.fit_history_path)
        return _IndexState(self.serialized_fit.digest, _FIT_HISTORY_RUN, str(stamp))

    def _can_resume(self, state: _IndexState | None) -> bool:
        """Return whether `state` is a complete index of this fit, for the record as it was after some run."""
        if not (state and state.is_complete and state.fit == self.serialized_fit.digest):
            return False
        return self._record.has_run(state.run, state.digest)

    def _synchronize(self, connection: sqlite3.Connection) -> None:
        """Score again only the nodes from the first changed one on, if the index can be resumed."""
        state = _read_state(connection)
        current = self._get_current_state()
        if state == current:
            return
        history = History(self.workspace, replace(self._record, before_run=current.run + 1))
        if state and self._can_resume(state):
            start = history.record.find_first_changed_time(state.run)
        else:
            log.info("Indexing the history for this fit")
            start = MIN_TIME
            _clear_index(connection)
        count = _count_nodes_before(connection, start)
        pool = self._read_pool(connection, count, is_complete=True)
        self._replace_nodes(connection, count, self._empty_pool, start)
        if current.run == _FIT_HISTORY_RUN:
            blocks = self._record_fit_history(connection, history)
        else:
            chunks = history.iter_chunks(start, POOL_SIZE) if self._fit.embedder else iter(())
            blocks = self._score_chunks(chunks, pool)
        for block in blocks:
            count = self._replace_nodes(connection, count, block.pool, block.dataset.times[0])
        _write_state(connection, current)

    def _score_chunks(self, chunks: Iterator[NodeDataset], pool: NeighbourPool | None) -> Iterator[ScoredBlock]:
        for chunk in filter(len, chunks):
            block = score_nodes(self.workspace.bundle, self._fit, chunk, pool)
            pool = block.pool
            yield block

    def _record_fit_history(self, connection: sqlite3.Connection, history: History) -> Iterator[ScoredBlock]:
        """Score the fit's history, and store it as if one daily run had recorded it."""
        fit_history = load_fit_history(self.workspace)
        if fit_history is None and self._fit.embedder:
            directory = self.workspace.directory
            raise UsageError(
                "The workspace has no history in which to find a patient's neighbours. "
                f"Run `site-adapter score {directory} --daily`, or `site-adapter fit {directory}`."
            )
        if fit_history is None:
            return
        vocabulary = Vocabulary()
        for block in self._score_chunks(_split_by_time(fit_history.dataset), None):
            scores = build_risk_rows(block, self._fit)
            scores = scores.assign(run=_FIT_HISTORY_RUN, first_run=_FIT_HISTORY_RUN, change=None, previous_risk=None)
            versions = to_versions(block.dataset, vocabulary)
            insert_history_rows(connection, _FIT_HISTORY_RUN, scores, versions, vocabulary)
            yield block
        entry = RunEntry(
            run=_FIT_HISTORY_RUN,
            ran_at=fit_history.fitted_at,
            as_of=None,
            daily=True,
            bundle_id=self.workspace.bundle.id,
            mapping=fit_history.mapping,
            fit=self.serialized_fit.digest,
            counts={},
            new_nodes=len(fit_history.dataset),
            previous=None,
        )
        daily = history.create_daily_state(self._fit.until, self._fit.until, _FIT_HISTORY_RUN)
        insert_run(connection, entry, daily, external_digest=self.serialized_fit.digest)

    def _replace_nodes(self, connection: sqlite3.Connection, count: int, pool: NeighbourPool, start: int) -> int:
        """Keep the first `count` nodes, append those of `pool` from `start` on, and return the new count."""
        first = int(np.searchsorted(_get_times(pool.nodes), start))
        nodes = pool.nodes[first:]
        messages = np.hstack([values[first:] for values in pool.messages.values()]).astype(_MESSAGE_TYPE)
        rows = enumerate(zip(to_sql_rows(nodes, _ID_COLUMNS), messages, strict=True), count)
        connection.execute("delete from neighbours where position >= ?", [count])
        insert_rows(connection, "neighbours", [(position, *ids, row.tobytes()) for position, (ids, row) in rows])
        first_block = count // _BLOCK_SIZE
        packed = self._pack_nodes(nodes, pool.vectors[first:])
        packed["position"] = count + np.arange(len(packed))
        packed = np.concatenate([*self._read_blocks(connection, first_block * _BLOCK_SIZE, count), packed])
        blocks = [packed[offset : offset + _BLOCK_SIZE].tobytes() for offset in range(0, len(packed), _BLOCK_SIZE)]
        connection.execute("delete from blocks where number >= ?", [first_block])
        insert_rows(connection, "blocks", list(enumerate(blocks, first_block)))
        return count + len(nodes)

    def _read_pool(self, connection: sqlite3.Connection, count: int, is_complete: bool) -> NeighbourPool | None:
        """Return the last POOL_SIZE of the first `count` nodes. `is_complete` is that of the index."""
        if not count:
            return None
        first = max(count - POOL_SIZE, 0)
        query = f"""select {", ".join(_ID_COLUMNS)}, messages from neighbours
            where position >= ? and position < ? order by position"""
        rows = connection.execute(query, [first, count]).fetchall()
        return NeighbourPool(
            nodes=from_sql_rows([row[:-1] for row in rows], _ID_COLUMNS),
            vectors=_get_vectors(self._read_blocks(connection, first, count)),
            messages=self._unpack_messages([row[-1] for row in rows]),
            is_complete=is_complete and first == 0,
        )

    def _link_patient(self, connection: sqlite3.Connection, dataset: NodeDataset, vectors: Floats) -> Links:
        self._synchronize(connection)
        patient_nodes = self._pack_nodes(dataset.nodes, vectors)
        replaced_ids = _hash_ids(dataset.candidates.node_id)
        stays = dataset.nodes.stay.to_numpy()
        is_coded = vectors.any(axis=1)
        rows = []
        neighbour_positions = []
        cosines = []
        for stay in np.unique(stays[is_coded]):
            queried = np.flatnonzero(is_coded & (stays == stay))
            first, stop = (_count_nodes_before(connection, time) for time in patient_nodes["time"][queried[[0, -1]]])
            blocks = self._read_blocks(connection, max(first - POOL_SIZE - len(replaced_ids), 0), stop)
            # The patient's own nodes are no neighbours, but each occupies a position in the pool.
            blocks = _insert_by_time(blocks, patient_nodes[is_coded])
            positions, times, patients, ids = (
                np.concatenate([block[name] for block in blocks]) for name in _PACKED_FIELDS
            )
            is_requested = positions == _NOT_INDEXED
            search = self._fit.recipe.create_search(_get_vectors(blocks), times, patients)
            search = search.exclude_nodes(np.isin(ids, replaced_ids) & ~is_requested)
            edges = search.query_neighbours(np.flatnonzero(is_requested)[stays[is_coded] == stay])
            rows.append(queried.repeat(np.diff(edges.indptr)))
            neighbour_positions.append(positions[edges.indices])
            cosines.append(edges.data)
        neighbours, columns = np.unique(np.concatenate(neighbour_positions), return_inverse=True)
        shape = (len(dataset), len(neighbours) + len(dataset))
        edges = csr_array((np.concatenate(cosines), (np.concatenate(rows), columns)), shape=shape)
        query = "select messages from neighbours where position in (select value from json_each(?)) order by position"
        messages = [blob for (blob,) in connection.execute(query, [json.dumps(neighbours.tolist())])]
        return Links(edges, self._unpack_messages(messages) if messages else None)

    def _read_blocks(self, connection: sqlite3.Connection, first: int, stop: int) -> list[PackedNodes]:
        """Return the nodes at the positions from `first` up to `stop`."""
        query = "select number * ?, nodes from blocks where number between ? and ? order by number"
        rows = connection.execute(query, [_BLOCK_SIZE, first // _BLOCK_SIZE, (stop - 1) // _BLOCK_SIZE])
        blocks = [np.frombuffer(blob, self._packed_type)[max(first - start, 0) : stop - start] for start, blob in rows]
        return [block for block in blocks if len(block)]

    def _pack_nodes(self, nodes: pd.DataFrame, vectors: Floats) -> PackedNodes:
        packed = np.empty(len(nodes), self._packed_type)
        packed["position"] = _NOT_INDEXED
        packed["time"] = _get_times(nodes)
        packed["patient"] = _hash_ids(nodes.patient_id)
        packed["node"] = _hash_ids(nodes.node_id)
        packed["vector"] = vectors
        return packed

    def _unpack_messages(self, blobs: list[bytes]) -> dict[str, Floats]:
        ends = np.cumsum([messages.shape[1] for messages in self._empty_pool.messages.values()])
        matrix = np.frombuffer(b"".join(blobs), _MESSAGE_TYPE).reshape(len(blobs), ends[-1])
        return dict(zip(self._empty_pool.messages, np.split(matrix, ends[:-1], axis=1), strict=True))


def _read_state(connection: sqlite3.Connection) -> _IndexState | None:
    return next(map(_IndexState._make, connection.execute("select * from state")), None)


def _write_state(connection: sqlite3.Connection, state: _IndexState) -> None:
    connection.execute("delete from state")
    insert_rows(connection, "state", [state])


def _clear_index(connection: sqlite3.Connection) -> None:
    for table in ("neighbours", "blocks", "runs", *RUN_TABLES):
        connection.execute(f"delete from {table}")


def _count_nodes_before(connection: sqlite3.Connection, time: int) -> int:
    query = """select position + 1 from neighbours where predicted_at < ?
        order by predicted_at desc, position desc limit 1"""
    (count,) = connection.execute(query, [int(time)]).fetchone() or (0,)
    return int(count)


def _split_by_time(dataset: NodeDataset) -> Iterator[NodeDataset]:
    """Yield chunks that each hold one prediction time, or at most POOL_SIZE nodes."""
    times = dataset.times
    bounds = [np.searchsorted(times, times[::POOL_SIZE], side) for side in ("left", "right")]
    for start, stop in pairwise(np.unique([*bounds[0], *bounds[1], len(times)])):
        yield dataset[start:stop]


def _insert_by_time(blocks: list[PackedNodes], nodes: PackedNodes) -> list[PackedNodes]:
    """Return `blocks` with `nodes` inserted in order of time. Only the blocks that gain a node are copied."""
    blocks = blocks.copy() or [nodes[:0]]
    block_indices = np.searchsorted([block["time"][-1] for block in blocks[:-1]], nodes["time"])
    for index in np.unique(block_indices):
        inserted = nodes[block_indices == index]
        blocks[index] = np.insert(blocks[index], np.searchsorted(blocks[index]["time"], inserted["time"]), inserted)
    return blocks


def _get_vectors(blocks: list[PackedNodes]) -> Floats:
    return np.concatenate([block["vector"] for block in blocks], dtype=np.float32)


def _get_times(nodes: pd.DataFrame) -> Integers:
    return np.asarray(nodes.predicted_at.to_numpy("datetime64[us]").view(np.int64))


def _hash_ids(ids: pd.Series) -> Integers:
    """Hash to 64 bits, so that two of ten million ids collide once in about 400,000 histories."""
    return np.frombuffer(b"".join(blake2b(value.encode(), digest_size=8).digest() for value in ids.tolist()), "<i8")
