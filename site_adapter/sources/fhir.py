"""Translates a FHIR R4 bulk export into feeds: reads its NDJSON files, and resolves versions and references."""

import codecs
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from bundle.limits import LIMITS, MB
from site_adapter.concurrency import run_in_background
from site_adapter.findings import MAX_ROWS_SHOWN
from site_adapter.sources.database import Database, is_in, quote_list, quote_literal
from site_adapter.sources.fhir_resources import (
    FEEDS_BY_TYPE,
    VERSION_ORDER,
    ResourceSchema,
    build_resource_schemas,
    complete_date,
    format_instant,
    select_deletions,
)
from site_adapter.sources.relations import ROW_COLUMN, SourceError, open_decompressed
from site_adapter.sources.staging import Partition, Staging, scan_parquet, union_partitions

# Inpatient encounter, inpatient acute and inpatient non-acute, in HL7's code system v3-ActCode.
_INPATIENT_CLASSES = ("IMP", "ACUTE", "NONAC")
_HAS_OCCURRED = f"not {is_in('status', ('planned', 'cancelled', 'entered-in-error'))}"
_MAX_NESTING_DEPTH = 8  # of Encounter.partOf; the limit also terminates a cycle
_BLOCK_BYTES = 16 * MB
_CHUNK_LINES = 2_048  # DuckDB gives each chunk of an Arrow table to one thread
# Few lines start with whitespace, so the first test avoids trimming the others.
_IS_BLANK = "if(line < '!', trim(line, ' \t\r\n\v\f') = '', false)"
_TYPE_COLUMN = "try(json_extract_string(line, '$.resourceType')) as type"
_MAX_TYPE_LENGTH = 40  # in row counts, since a type is arbitrary text
# A block has several row groups of this size, so that several threads can write it.
_PARQUET_OPTIONS = "row_group_size 16384, compression uncompressed, write_bloom_filter false"


@dataclass(frozen=True)
class _Lookups:
    """The scratch tables that events refer to."""

    patients: str
    encounters: str
    medications: str
    diagnosis_ranks: str


def translate_fhir(staging: Staging) -> None:
    if not (files := staging.list_files(".ndjson", ".ndjson.gz", ".jsonl", ".jsonl.gz")):
        raise SourceError("table-missing", "`source.path` has no .ndjson or .ndjson.gz file.")
    schemas = build_resource_schemas(staging)
    all_versions: dict[str, list[Partition]] = {}
    for file, path in files.items():
        if path.name.lower() != "log.ndjson":  # Bulk Data clients write their log beside the export
            with staging.capture_errors("resources", file):
                for partition in _read_resources(staging, schemas, file, path):
                    all_versions.setdefault(partition.table, []).append(partition)
    _report_missing_types(staging, all_versions)
    if "Patient" not in all_versions or "Encounter" not in all_versions:
        return
    resources = _resolve_versions(staging, all_versions)
    patients = _index_patients(staging, union_partitions(resources["Patient"]))
    encounters = _read_encounters(staging, resources["Encounter"], patients)
    _add_patients(staging, resources["Patient"], patients)
    no_rows = "(select '' id, '' system, '' code, '' description limit 0)"
    drugs = union_partitions(resources["Medication"]) if "Medication" in resources else no_rows
    query = f"select distinct on (id) id, system, code, description from {drugs} order by all"
    medications = staging.db.create_table(query)
    ranks = _rank_diagnoses(staging, union_partitions(resources["Encounter"]), encounters)
    for resource_type in FEEDS_BY_TYPE:
        for partition in resources.get(resource_type, ()):
            _add_events(staging, partition, _Lookups(patients, encounters, medications, ranks))


def _report_missing_types(staging: Staging, present_types: Collection[str]) -> None:
    for resource_type in ("Patient", "Encounter"):
        if resource_type not in present_types:
            problem = t"The warehouse has no {resource_type}, so the other resources' references cannot be resolved."
            staging.collector.add("error", "table-missing", resource_type, problem, file=staging.label)
    for feed in dict.fromkeys(FEEDS_BY_TYPE.values()):
        types = [name for name in FEEDS_BY_TYPE if FEEDS_BY_TYPE[name] == feed]
        if not any(name in present_types for name in types):
            staging.report_missing_table(" or ".join(types), f"there are no {feed}", feed)


def _index_patients(staging: Staging, resources: str) -> str:
    """Create a table of each `id` and its `patient_id`. A merged Patient may occur only as the target of a link."""
    return staging.db.create_table(
        f"""select id, coalesce(min(local_id), id) as patient_id from (select id, local_id from {resources}
            union all select unnest(links).other, null from {resources}) group by id"""
    )


def _read_encounters(staging: Staging, partitions: Sequence[Partition], patients: str) -> str:
    """Add the stays. Create a table of each encounter's `id`, the `stay` and `stay_id` that contain it, and its end."""
    db = staging.db
    stay_types = staging.warehouse.visits or _INPATIENT_CLASSES
    has_stay_type = "true" if stay_types == "all" else f"list_has_any(visit_types, {quote_list(stay_types)})"
    resources = union_partitions(partitions)
    candidates = db.create_table(
        f"select id, local_id, partOf, ended, {has_stay_type} and {_HAS_OCCURRED} as is_eligible from {resources}"
    )
    # The outermost eligible encounter is the stay, so that a transfer to intensive care does not start another.
    encounters = db.create_table(
        f"""with recursive chain as (select id, id as outer_id, 0 as depth from {candidates} union
            select c.id, e.partOf, depth + 1 from chain c join {candidates} e on e.id = outer_id
            where e.partOf is not null and depth < {_MAX_NESTING_DEPTH})
        select c.id, arg_max(e.id, depth) filter (is_eligible) as stay,
            arg_max(local_id, depth) filter (is_eligible) as stay_id, max(ended) filter (depth = 0) as ended
        from chain c join {candidates} e on e.id = outer_id group by c.id"""
    )
    reason = f"""case when not {_HAS_OCCURRED} then 'not a stay: ' || status when stay <> id then 'part of a stay'
        when not {has_stay_type} then 'not a stay: class ' || coalesce(left(class, 20), 'missing') end"""
    is_not_in_stays = "stay is distinct from id" if staging.needs_feed("stays") else "true"
    died = f"died_in_stay = 'yes' and {_HAS_OCCURRED} and {is_not_in_stays}"
    for partition in partitions:
        rows = f"""(select e.*, stay, patient_id from {partition.relation} e left join {encounters} using (id)
            join {patients} p on p.id = subject)"""
        staging.add_deaths(partition.with_relation(rows), "patient_id", "ended", died)
    for partition in partitions if staging.needs_feed("stays") else ():
        staging.check_foreign_key(partition, "subject", patients, "Patient", is_required=True)
        staging.check_foreign_key(partition, "partOf", encounters, "Encounter")
        rows = f"(select e.*, stay from {partition.relation} e left join {encounters} using (id))"
        stays = staging.set_aside_rows(partition.with_relation(rows), reason)
        query = f"""select {ROW_COLUMN}, local_id as stay_id, coalesce(patient_id, subject) as patient_id,
            started as admitted_at, ended as discharged_at, planned, died_in_stay
            from {stays.relation} left join {patients} p on p.id = subject"""
        staging.add_rows("stays", partition.files, query)
    staging.check_has_stays(f"(select unnest(visit_types) as type from {resources})", "visits")
    return encounters


def _add_patients(staging: Staging, partitions: Sequence[Partition], patients: str) -> None:
    for partition in partitions:
        if staging.needs_feed("patients"):
            query = f"""select {ROW_COLUMN}, local_id as patient_id,
                if(gender in ('female', 'male'), gender, null) as sex,
                if(len(birthDate) = 7, birthDate || '-15', birthDate) as born_at from {partition.relation}"""
            staging.add_rows("patients", partition.files, query)
        is_deceased = "deceasedDateTime is not null or deceasedBoolean = 'true'"
        staging.add_deaths(partition, "local_id", complete_date("deceasedDateTime"), is_deceased)
        # Every type of link joins records of one person. Only `replaces` starts at the surviving one (R4, LinkType).
        query = f"""select {ROW_COLUMN}, if(type = 'replaces', p.patient_id, local_id) as patient_id,
                if(type = 'replaces', local_id, p.patient_id) as merged_into
            from (select {ROW_COLUMN}, local_id, unnest(links, recursive := true) from {partition.relation})
            join {patients} p on p.id = other"""
        staging.add_rows("patients", partition.files, query)


def _add_events(staging: Staging, partition: Partition, lookups: _Lookups) -> None:
    feed = FEEDS_BY_TYPE[partition.table]
    partition = staging.set_aside_rows(partition, "if(is_void, 'void by its status', null)")
    staging.check_foreign_key(partition, "subject", lookups.patients, "Patient", is_required=True)
    staging.check_foreign_key(partition, "encounter", lookups.encounters, "Encounter")
    rows = partition.relation
    columns = "system, code, description"
    join = ""
    if feed == "measurements":
        columns = "name, description, value, unit, available_at, withdrawn_at, normal_low, normal_high"
    elif feed == "drugs":
        staging.check_foreign_key(partition, "medication", lookups.medications, "Medication")
        columns = ", ".join(f"coalesce(m.{name}, r.{name}) as {name}" for name in ("system", "code", "description"))
        join = f"left join {lookups.medications} m on m.id = medication"
    elif feed == "diagnoses":  # an encounter that is not a stay is also coded after its end
        columns += ", position, if(stay_id is null, ended, null) as available_at"
        rows = _join_diagnosis_ranks(rows, lookups)
    query = f"""select {ROW_COLUMN}, coalesce(patient_id, subject) as patient_id, stay_id, time, {columns}
        from {rows} r left join {lookups.patients} p on p.id = subject
        left join {lookups.encounters} e on e.id = encounter {join}"""
    staging.add_rows(feed, partition.files, query, materialize=False)


def _rank_diagnoses(staging: Staging, resources: str, encounters: str) -> str:
    """Create a table with the `position` of each Condition in each visit that lists it.

    A visit is a stay with all its parts, or an encounter outside any stay. A rank applies within one encounter, "for
    each role type" (R4, Encounter.diagnosis.rank), so a visit can have several rankings. The stay's own is preferred
    to that of a part, and the ranking at discharge to any other.
    """
    return staging.db.create_table(
        f"""select condition, visit, min(started) as started, min(rank) filter (preference = 1) as position
        from (select *, dense_rank() over (
                partition by visit order by rank is null, id <> visit, not at_discharge, id) as preference
            from (select id, coalesce(stay, id) as visit, started, unnest(diagnoses, recursive := true)
                from {resources} join {encounters} using (id) where {_HAS_OCCURRED}))
        group by all"""
    )


def _join_diagnosis_ranks(conditions: str, lookups: _Lookups) -> str:
    """Return the Conditions with their `position`, plus one row for each other visit that lists them.

    A Condition without an encounter keeps its own row if it was recorded before every visit that lists it.
    """
    ranks = lookups.diagnosis_ranks
    with_visit = f"""(select c.*, coalesce(e.stay, c.encounter) as recording_visit
        from {conditions} c left join {lookups.encounters} e on e.id = c.encounter)"""
    # A later visit that lists an old Condition repeats the diagnosis. Only dates are compared, as zones may differ.
    is_earlier = "left(c.time, 10) < left(l.started, 10)"
    return f"""(select c.*, l.position from {with_visit} c
        left join {ranks} l on l.condition = c.id and l.visit = c.recording_visit
        where c.encounter is not null or not exists (
            select 1 from {ranks} l where l.condition = c.id and ({is_earlier}) is not true)
        union all by name
        select c.* replace (l.visit as encounter, if({is_earlier}, l.started, c.time) as time), l.position
        from {with_visit} c join {ranks} l on l.condition = c.id and l.visit is distinct from c.recording_visit)"""


def _resolve_versions(staging: Staging, resources: Mapping[str, list[Partition]]) -> Mapping[str, list[Partition]]:
    """Give each version of an Observation its validity interval. Of other resources, keep only the latest version."""
    all_versions = " union all ".join(
        f"select resource, {VERSION_ORDER} from {partition.relation}"
        for partitions in resources.values()
        for partition in partitions
    )
    history = staging.db.create_table(
        f"""with versions as not materialized ({all_versions})
        select *, lead(changed_at) over revisions as next_change, row_number() over revisions > 1 as is_revision
        from (select distinct * from versions
            where resource in (select resource from versions group by resource having count(*) > 1))
        window revisions as (partition by resource order by {VERSION_ORDER})
        qualify next_change is not null or is_revision"""
    )
    if not staging.db.count_rows(history):
        return resources
    return {
        resource_type: [_apply_history(staging, partition, history) for partition in partitions]
        for resource_type, partitions in resources.items()
        if resource_type != "Bundle"
    }


def _apply_history(staging: Staging, partition: Partition, history: str) -> Partition:
    rows = f"{partition.relation} r left join {history} using (resource, {VERSION_ORDER})"
    columns = "r.*"
    is_dropped = "next_change is not null"
    if partition.table == "Observation":
        columns += f""" replace (next_change as withdrawn_at, if(is_revision and isfinite(r.changed_at),
            {format_instant("r.changed_at")}, available_at) as available_at)"""
        is_dropped += " and not isfinite(next_change)"  # its validity interval is unknown
    if dropped_count := staging.db.count_rows(rows, is_dropped):
        staging.record_row_counts(partition.table, partition.files, {"replaced or deleted": dropped_count})
    return partition.with_relation(f"(select {columns} from {rows} where not ({is_dropped}))")


def _read_resources(staging: Staging, schemas: Mapping[str, ResourceSchema], file: str, path: Path) -> list[Partition]:
    """Partition one NDJSON file by `resourceType`, not by its name. A Bundle is expanded into its entries.

    The rows are written as Parquet, since appending to a table takes twice as long beyond DuckDB's memory limit.
    """
    db = staging.db
    outputs = defaultdict[str, list[Path]](list)
    row_counts = Counter[str | None]()
    invalid_rows: list[int] = []

    def write_parquet(resource_type: str, query: str) -> None:
        output = db.directory / f"{db.generate_name()}.parquet"
        db.execute(f"copy ({query}) to {quote_literal(str(output))} ({_PARQUET_OPTIONS})")
        outputs[resource_type].append(output)

    for block in _read_blocks(db, path):
        lines = f"(select *, {_TYPE_COLUMN} from {block})"
        type_counts = _count_types(db, lines)
        # Most blocks have a single type, and need no copy with a type column.
        if is_mixed := "Bundle" in type_counts or len(type_counts) > 1:
            lines = db.create_table(f"select * from {lines}")
        if "Bundle" in type_counts:
            bundles = f"(select * from {lines} where type = 'Bundle')"
            write_parquet("Bundle", select_deletions(bundles))
            entry = "unnest(json_extract_string(line, '$.entry[*].resource'))"
            entries = f"(select {ROW_COLUMN}, {entry} as line from {bundles})"
            db.execute(f"insert into {lines} select *, {_TYPE_COLUMN} from {entries} where line is not null")
            type_counts = _count_types(db, lines)
        for name, (count, first_rows) in type_counts.items():
            if name is None:
                row_counts["line-broken"] += count
                invalid_rows = (invalid_rows + first_rows)[:MAX_ROWS_SHOWN]
            elif schema := schemas.get(name):
                row_counts[None] += count
                selected = f"(from {lines} where type = '{name}')" if is_mixed else block
                write_parquet(name, schema.build_query(name, selected))
            else:
                row_counts[None if name == "Bundle" else f"not read: {name[:_MAX_TYPE_LENGTH]}"] += count
        if is_mixed:
            db.drop_tables([lines])
    if count := row_counts["line-broken"]:
        problem = "The line is not a FHIR resource in JSON."
        staging.collector.add("error", "line-broken", "resources", problem, count=count, rows=invalid_rows, file=file)
    staging.record_row_counts("resources", [file], row_counts)
    return [Partition(name, [file], f"(from {scan_parquet(paths)})") for name, paths in outputs.items()]


def _count_types(db: Database, lines: str) -> dict[str | None, tuple[int, list[int]]]:
    """Return the line count and the first row numbers of each resource type."""
    query = f"select type, count(*), min({ROW_COLUMN}, {MAX_ROWS_SHOWN}) from {lines} group by all"
    return {name: (count, first_rows) for name, count, first_rows in db.fetch_rows(query)}


def _read_blocks(db: Database, path: Path) -> Iterator[str]:
    """Yield relations of ROW_COLUMN and `line`, which is null for invalid UTF-8. Each is valid until the next."""
    first_row = 1
    byte_count = 0
    for lines in _prefetch_lines(path):
        byte_count += lines.total_values_length
        if len(lines[-1].as_py().removesuffix(b"\n")) > LIMITS.json_bytes:
            problem = f"A line exceeds the limit of {LIMITS.json_bytes:,} bytes."
            raise SourceError("file-too-large", problem, [first_row + len(lines) - 1])
        if byte_count > LIMITS.text_file_bytes:
            raise SourceError("file-too-large", f"The file exceeds the limit of {LIMITS.text_file_bytes:,} bytes.")
        try:
            content, line = lines.cast(pa.string()), "content"
        except pa.ArrowInvalid:
            content, line = lines, "try(decode(content))"
        block = pa.table({ROW_COLUMN: np.arange(first_row, first_row + len(lines)), "content": content})
        with db.register_view(pa.Table.from_batches(block.to_batches(_CHUNK_LINES))) as view:
            yield f"(select * from (select {ROW_COLUMN}, {line} as line from {view}) where not {_IS_BLANK})"
        first_row += len(lines)


def _prefetch_lines(path: Path) -> Iterator[pa.BinaryArray]:
    """Yield blocks of lines, decompressing the next block while the caller processes this one."""
    with open_decompressed(path) as file:
        lines = _read_lines(file)
        while lines and lines.total_values_length >= _BLOCK_BYTES - len(codecs.BOM_UTF8):
            with run_in_background(lambda: _read_lines(file)) as next_lines:
                yield lines
                lines = next_lines.result()
        if lines:  # a short block is the last
            yield lines


def _read_lines(file: BinaryIO | BufferedIOBase) -> pa.BinaryArray:
    """Read one block of complete lines, with their line breaks. It is empty at the end of the file."""
    block = (file.read(_BLOCK_BYTES) + file.readline(LIMITS.json_bytes + 1)).removeprefix(codecs.BOM_UTF8)
    starts = np.flatnonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n")) + 1
    offsets = np.concatenate([[0], starts, [len(block)]], dtype=np.int32)
    line_count = len(offsets) - 1 if block else 0
    return pa.Array.from_buffers(pa.binary(), line_count, [None, pa.py_buffer(offsets), pa.py_buffer(block)])
