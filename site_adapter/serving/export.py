"""Runs `score` with a file of FHIR or HL7 messages as its output. Only a daily run writes to the journal."""

import glob
import stat
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import pandas as pd

from bundle.files import replace_atomically
from site_adapter.scoring.output import SUFFIXES, Format, is_directory
from site_adapter.serving.journal import (
    Checkpoint,
    ExportContext,
    Journal,
    Result,
    State,
    compute_changes,
    parse_score_rows,
)
from site_adapter.serving.message_formats import FhirWriter, Hl7Writer, Writer
from site_adapter.sources.opening import Frames
from site_adapter.storage.destinations import check_not_an_input
from site_adapter.storage.record import RunRecord
from site_adapter.storage.runs import score_and_record
from site_adapter.storage.workspace import Workspace

_GROUP_READABLE_MODE = 0o640
_MAX_DELAY_SECONDS = 7 * 86_400  # a stay from just before the first run may reach the extract some days late


WRITERS: dict[Format, type[Writer]] = {"fhir": FhirWriter, "hl7": Hl7Writer}


def export_messages(
    workspace: Workspace, as_of: datetime | None, tables: Frames | None, out: Path, format: Format, *, daily: bool
) -> pd.DataFrame:
    """Return the scores. Their `attrs["messages"]` names the `file`, if one was written, and counts each state."""
    path = _choose_output_path(out, SUFFIXES[format][0], daily=daily)
    check_not_an_input(path, workspace.site)
    writer = WRITERS[format](workspace.bundle.task, workspace.site)
    journal = Journal(workspace.directory, writer.receiver)
    checkpoint = journal.get_checkpoint()  # a damaged journal stops the run before it is recorded
    scores = score_and_record(workspace, as_of, tables, None, daily=daily)
    now = int(datetime.now(UTC).timestamp())
    cutoff = int(as_of.replace(tzinfo=UTC).timestamp()) if as_of else None
    context = ExportContext(workspace.bundle.task.name, writer.authority, now, cutoff, lists_every_node=not daily)
    is_named_file = path == out
    if daily:
        _update_journal(workspace, journal, checkpoint, scores, context)
        repeated = _get_marked_results(journal, scores) if is_named_file else []
        results = _merge_results(journal.get_unwritten_results(), repeated)
    else:
        known = journal.get_results(scores.stay_id.dropna().unique().tolist())
        results = _merge_results(known, compute_changes(known, parse_score_rows(scores), context))
    if has_file := bool(results) or is_named_file:
        _write_messages(results, writer, path)
    if daily:
        journal.mark_written()
    counts = Counter(result.state for result in results)
    state_counts = {state: counts[state] for state in get_args(State)}
    scores.attrs["messages"] = {"file": str(path) if has_file else None} | state_counts
    return scores


def _choose_output_path(out: Path, suffix: str, *, daily: bool) -> Path:
    """Name the file so that names sort by time. A daily file holds only changes, so it never replaces another."""
    timestamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z"
    if is_directory(out):
        return out / f"risks_{timestamp}{suffix}"
    pattern = f"{glob.escape(out.stem)}_{'[0-9]' * 8}T*Z{out.suffix}"
    if daily and (out.exists() or any(out.parent.glob(pattern))):
        return out.with_stem(f"{out.stem}_{timestamp}")
    return out


def _update_journal(
    workspace: Workspace, journal: Journal, checkpoint: Checkpoint, scores: pd.DataFrame, context: ExportContext
) -> None:
    """Add what `scores` and the daily runs since `checkpoint` change for the receiver."""
    # The recorded rows include those of stays that have since left the extract.
    record = RunRecord.from_workspace(workspace.directory)
    this_run = record.get_last_run()
    assert this_run, "this run has just been recorded"
    first_run = this_run.entry.run if checkpoint.last_run is None else checkpoint.last_run + 1
    outcomes = workspace.bundle.task.outcomes
    recorded = [row for row in parse_score_rows(record.get_scores_since(first_run)) if row.outcome in outcomes]
    due = [row for row in recorded if context.as_of is None or (row.predicted_at or 0) <= context.as_of]
    last_run = this_run.entry.run if len(due) == len(recorded) else checkpoint.last_run
    rows = list({(row.node_id, row.outcome): row for row in (*due, *parse_score_rows(scores))}.values())
    known = journal.get_results({row.stay_id for row in rows})
    started = checkpoint.started
    if started:
        # A whole extract after rolling ones must not fill the chart with years that the receiver never asked for.
        known_stays = {result.stay_id for result in known}
        earliest = started - _MAX_DELAY_SECONDS
        rows = [row for row in rows if row.stay_id in known_stays or (row.predicted_at or 0) >= earliest]
    else:
        started = max((row.predicted_at or 0 for row in rows if row.risk is not None), default=None)
    journal.add_results(compute_changes(known, rows, context), Checkpoint(last_run, started))


def _get_marked_results(journal: Journal, scores: pd.DataFrame) -> list[Result]:
    """Return the results of the rows that `scores` marks as new or changed, which a rerun repeats."""
    marked = scores[scores.new | scores.changed]
    keys = set(zip(marked.node_id, marked.outcome, strict=True))
    results = journal.get_results(marked.stay_id.dropna().unique().tolist())
    return [result for result in results if (result.node_id, result.outcome) in keys]


def _merge_results(results: Iterable[Result], newer: Iterable[Result]) -> list[Result]:
    """Return the latest version of each. Retractions come first, so that no stay has two patients' risks at once."""
    by_key = {result.key: result for result in (*results, *newer)}
    return sorted(by_key.values(), key=lambda result: (result.risk is not None, result.predicted_at, result.key))


def _write_messages(results: list[Result], writer: Writer, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.writelines(map(writer.encode, results))
        # An interface engine runs under another account. The setgid bit marks a directory that is shared with a group.
        if path.parent.stat().st_mode & stat.S_ISGID:
            temporary_path.chmod(_GROUP_READABLE_MODE)
