"""Drafts a mapping for a directory of exports: a warehouse if one is detected, else a table for each file."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bundle.files import format_relative_path
from bundle.schema import FeatureSchema
from bundle.task import Task
from site_adapter.onboarding.drafting.codes import add_codes
from site_adapter.onboarding.drafting.draft import ColumnGuess, Draft, DraftSource
from site_adapter.onboarding.drafting.events import (
    add_event_columns,
    add_event_file,
    build_event_file,
    find_event_name,
    find_id_columns,
)
from site_adapter.onboarding.drafting.measurements import add_measurements
from site_adapter.onboarding.drafting.samples import Sample, read_sample
from site_adapter.onboarding.drafting.stays import StayFile, add_attributes, find_stay_file
from site_adapter.progress import log
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from site_adapter.sources.relations import SourceError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
_MAX_FILES = 200  # further files are shards of a few tables, and would only slow the draft down
_MEDS_ADMISSION_CODE = re.compile(r"(?i)admission|admit|registration")
_MAX_MEDS_EVENTS = 1_000_000  # a few thousand stays, read in well under a second


def draft_mapping(
    task: Task, schema: FeatureSchema | None, exports: Path, workspace: Path, *, reads_codes: bool = True
) -> Draft:
    """Draft a mapping whose paths are relative to `workspace`. `schema` holds home's distributions."""
    paths = sorted(exports.rglob("*"), key=lambda path: path.parts)  # on Windows, Path ordering ignores case
    paths = [path for path in paths if path.is_file() and _is_export(path.relative_to(exports))]
    if warehouse := _detect_warehouse(exports, paths):
        name, directory = warehouse
        admission_types = _list_admission_types(directory, paths) if name == "meds" else []
        return Draft({"format": name, "path": format_relative_path(directory, workspace)}, admission_types)
    draft = Draft()
    samples = _read_samples(draft, [path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES], workspace)
    stays = find_stay_file(samples)
    lookups, event_files = [], []
    for sample in _add_stays(draft, task, stays, samples) if stays else samples:
        if not (ids := find_id_columns(sample, stays)):
            lookups.append(sample)
        elif not _add_patients(draft, task, sample, ids):
            event_files.append(build_event_file(sample, ids, stays))
    # An outcome's file would leak the label as codes. The file of an anchor event may be used as both.
    event_files = [events for events in event_files if not add_event_file(draft.outcomes, task.event_outcomes, events)]
    for events in event_files:
        add_event_file(draft.events, task.events, events)
    event_files = add_measurements(draft, task, schema, event_files, lookups)
    for events in event_files if reads_codes else ():
        add_codes(draft, events, lookups)
    source_lists = (*draft.tables.values(), *draft.outcomes.values(), *draft.events.values(), draft.dictionaries)
    used_files = {source.file for sources in source_lists for source in sources}
    draft.unused_files += [sample.file for sample in samples if sample.file not in used_files]
    return draft


def _is_export(path: Path) -> bool:
    """Exclude the workspace's example files, hidden files, and spreadsheets' lock files."""
    return not any(part == "example_files" or part.startswith((".", "~$")) for part in path.parts)


def _detect_warehouse(exports: Path, paths: Sequence[Path]) -> tuple[str, Path] | None:
    """Return the format and directory of a warehouse, detected by the files that its standard requires."""
    tables = {(path.parent, path.name.split(".")[0].lower()) for path in paths}
    for path in paths:
        if ".ndjson" in map(str.lower, path.suffixes):
            return "fhir", path.parent
        if {(path.parent, "person"), (path.parent, "visit_occurrence")} <= tables:
            return "omop", path.parent
        for parent in path.parents if path.suffix.lower() in PARQUET_SUFFIXES else ():
            if parent.name == "data" and parent.is_relative_to(exports) and (parent.parent / "metadata").is_dir():
                return "meds", parent.parent
    return None


def _list_admission_types(directory: Path, paths: Sequence[Path]) -> list[str]:
    """Return the first levels of the codes that look like admissions, among the first events of a MEDS data set."""
    roots: set[str] = set()
    event_count = 0
    for path in paths:
        if path.suffix.lower() not in PARQUET_SUFFIXES or not path.is_relative_to(directory / "data"):
            continue
        # `check` reports an unreadable shard.
        with suppress(pa.ArrowException, OSError, KeyError), pq.ParquetFile(path) as shard:
            for batch in islice(shard.iter_batches(_MAX_MEDS_EVENTS, columns=["code"]), 1):
                roots |= {str(code).split("/")[0] for code in batch["code"].unique().to_pylist()}
                event_count += len(batch)
        if event_count >= _MAX_MEDS_EVENTS:
            break
    return sorted(filter(_MEDS_ADMISSION_CODE.search, roots))


def _read_samples(draft: Draft, paths: Sequence[Path], workspace: Path) -> list[Sample]:
    samples = []
    with open_scratch_database(workspace) as db:
        for path in paths[:_MAX_FILES]:
            log.info("Sampling %s", path.name)
            file = format_relative_path(path, workspace)
            try:
                samples.append(read_sample(db, path, file))
            except SourceError:
                draft.unreadable_files.append(file)
    draft.unused_files += [format_relative_path(path, workspace) for path in paths[_MAX_FILES:]]
    return samples


def _add_stays(draft: Draft, task: Task, stays: StayFile, samples: Sequence[Sample]) -> list[Sample]:
    """Add every file with the same headers as `stays`, and return the other samples."""
    add_attributes(draft, task, stays.sample, stays.source)
    draft.has_synthetic_dates = bool(stays.source.sql)
    shards = [sample for sample in samples if sample.headers == stays.sample.headers]
    for sample in [stays.sample] if draft.has_synthetic_dates else shards:
        draft.add_source("stays", replace(stays.source, file=sample.file))
        add_event_columns(draft.outcomes, task.event_outcomes, stays, sample.file)
        add_event_columns(draft.events, task.events, stays, sample.file)
    return [sample for sample in samples if sample not in shards]


def _add_patients(draft: Draft, task: Task, sample: Sample, ids: dict[str, ColumnGuess]) -> bool:
    """Add the file if it has one row for each patient and at least one attribute. Return whether it does."""
    if ids.keys() != {"patient_id"} or not sample[ids["patient_id"].header].is_unique:
        return False
    if find_event_name(sample.title, [*task.event_outcomes, *task.events]):
        return False
    source = DraftSource(sample.file, dict(ids))
    mapped = [name for stays in draft.tables.get("stays", ()) for name in stays.columns]
    add_attributes(draft, task, sample, source, mapped)
    if source.columns == ids:
        return False
    draft.add_source("patients", source)
    return True
