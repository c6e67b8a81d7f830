"""Translates the Parquet shards of a Medical Event Data Standard (MEDS) data set into feeds.

A row has a subject, time, code and value. The standard defines only the codes of birth and death; the others are
classified by MIMIC-IV's conventions.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from bundle.errors import suggest_choice
from site_adapter.clinical.code_systems import CODE_PATTERNS, FAMILIES, normalize_system
from site_adapter.clinical.measurements import find_measured_analyte
from site_adapter.config.warehouse import DIED_IN_HOSPITAL, HOSPITAL_ADMISSION, HOSPITAL_DISCHARGE
from site_adapter.findings import ROW_IDS_PER_FILE
from site_adapter.sources.database import is_in, quote_identifier, quote_list, quote_literal
from site_adapter.sources.files import PARQUET_SUFFIXES
from site_adapter.sources.relations import ROW_COLUMN, SourceError
from site_adapter.sources.staging import DEATH_DISPOSITIONS, Feed, Partition, Staging, is_corruption_error, scan_parquet
from site_adapter.text.parsing import normalize_text

_METADATA_PATH = "metadata/codes.parquet"
_SEX_CODE = re.compile(r"(?i)(?:gender|sex)/+(?:(f|female)|m|male)")
_VOCABULARY_CODE = re.compile(r"\S*\d\S*")
# The formats of old and new releases of the MIMIC-IV pipeline: see event_configs.yaml in
# github.com/Medical-Event-Data-Standard/MIMIC_IV_MEDS.
_ICD_CODE = re.compile(r"(DIAGNOSIS|PROCEDURE)//ICD//(9|10)(?:CM|PCS)?//(.+)")
_LAB_CODE = re.compile(r"(?P<name>(?:LAB//RESULT|LAB|ICU_CHART|SUBJECT_FLUID_OUTPUT)//[^/]+)(?://(?P<unit>.+))?")
_SPECIMEN_PREFIX = "LAB//SPECIMEN_COLLECTED"  # it has its test's LOINC code, but the result is a later event
_FEEDS_BY_ROOT = {"DIAGNOSIS": "diagnoses", "PROCEDURE": "procedures", "MEDICATION": "drugs", "DRUG": "drugs"}
_FEEDS_BY_SYSTEM = {system: feed for feed, systems in FAMILIES.items() for system in systems}
# A SNOMED code may be of any domain. As a diagnosis it is available only at discharge, which cannot leak.
_FEEDS_BY_SYSTEM |= {"snomed": "diagnoses", "atc": "drugs", "rxnorm": "drugs", "ndc": "drugs"}
_EVENT_FEEDS: tuple[Feed, ...] = ("measurements", "diagnoses", "procedures", "drugs", "other codes")
_STAY_ID_COLUMNS = ("hadm_id", "visit_id", "visit_occurrence_id", "encounter_id", "stay_id")
_REQUIRED_COLUMNS = ("subject_id", "time", "code")
_OPTIONAL_COLUMNS = ("numeric_value", "text_value", "unit", "end")


class _Classification(NamedTuple):
    role: str | None
    """A feed, `birth`, `death`, `sex`, `admission` or `discharge`. With None, only numeric events are read."""
    code_value: str | None = None
    """The measurement's name, the code within `system`, the sex, or whether a stay is planned or ends in death."""
    system: str | None = None
    code_unit: str | None = None
    measured_analyte: str | None = None
    """The analyte that the LOINC code or description names, for a substance that has several."""


class _CodeMetadata(NamedTuple):
    description: str | None = None
    parents: Sequence[str] = ()
    unit: str | None = None


@dataclass
class _CodeClassifier:
    staging: Staging
    metadata: Mapping[str, _CodeMetadata]
    _cache: dict[str, _Classification] = field(default_factory=dict)

    def create_table(self, events: str) -> str:
        """Create a table with the `event_code`, `root`, `description` and classification of each code in `events`."""
        db = self.staging.db
        rows = []
        for code in db.fetch_column(f"select distinct code::varchar from {events} where code is not null"):
            metadata = self.metadata.get(code, _CodeMetadata())
            if code not in self._cache:
                self._cache[code] = self._classify_code(code, metadata)
            rows.append((code, _get_root(code), metadata.description, *self._cache[code]))
        names = ["event_code", "root", "description", *_Classification._fields]
        return db.import_rows(pa.schema((name, pa.string()) for name in names), rows)

    def select_unused_roots(self) -> str:
        """Return a relation whose column `type` has the first level of each code without a role."""
        roots = {_get_root(code) for code, classification in self._cache.items() if classification.role is None}
        return f"(select unnest({quote_list(roots)}::varchar[]) as type)"

    def _classify_code(self, code: str, metadata: _CodeMetadata) -> _Classification:
        warehouse = self.staging.warehouse
        root = _get_root(code)
        if root in ("MEDS_BIRTH", "MEDS_DEATH"):
            return _Classification(root.removeprefix("MEDS_").lower())
        if sex := _SEX_CODE.fullmatch(code):
            return _Classification("sex", "female" if sex[1] else "male")
        if _has_prefix(code, warehouse.admission):
            suffix = code.removeprefix(warehouse.admission).upper()
            return _Classification("admission", ("yes" if "/ELECTIVE" in suffix else "no") if suffix else None)
        if _has_prefix(code, warehouse.discharge):
            return _Classification("discharge", _parse_disposition(code.removeprefix(warehouse.discharge)))
        if _has_prefix(code, _SPECIMEN_PREFIX):
            return _Classification(None, code)
        terms = [_parse_term(term) for term in (code, *metadata.parents)]
        lab = _LAB_CODE.fullmatch(code)
        local_name = lab["name"] if lab else code
        unit = lab["unit"] if lab and lab["unit"] not in (None, "UNK") else metadata.unit
        loinc_codes = [value for system, value in terms if system == "loinc"]
        names = (*loinc_codes, code, local_name, metadata.description)
        requested = [name for name in names if name and normalize_text(name) in self.staging.requested_names]
        if requested or loinc_codes:
            analyte = next(filter(None, map(find_measured_analyte, (*loinc_codes, metadata.description or ""))), None)
            analyte_name = analyte.name if analyte and self.staging.needs_analytes else None
            return _Classification("measurements", (requested or loinc_codes)[0], None, unit, analyte_name)
        for system, value in sorted(terms, key=lambda term: term[0] not in CODE_PATTERNS):
            if system in _FEEDS_BY_SYSTEM:
                return _Classification(_FEEDS_BY_ROOT.get(root, _FEEDS_BY_SYSTEM[system]), value, system)
        if root in _FEEDS_BY_ROOT or any(_has_prefix(code, prefix) for prefix in warehouse.codes):
            local_code = code.removeprefix(root).lstrip("/") or code
            return _Classification(_FEEDS_BY_ROOT.get(root, "other codes"), local_code, root)
        return _Classification(None, local_name, code_unit=unit)


def _read_code_metadata(staging: Staging, files: Mapping[str, Path]) -> dict[str, _CodeMetadata]:
    metadata = {}
    metadata_path = staging.directory / _METADATA_PATH
    file = next((file for file, path in files.items() if path == metadata_path), None)
    if file is None:
        staging.report_missing_table(_METADATA_PATH, "codes have no descriptions or parent codes")
        return {}
    with staging.capture_errors("codes", file):
        rows = staging.reader.open_relation(files[file])
        columns = dict(rows.columns)
        if "code" not in columns:
            raise SourceError("column-missing", "The required column 'code' is missing.")
        query = f"""select code, {columns.get("description", "null")}::varchar,
            list_filter({columns.get("parent_codes", "null")}::varchar[], lambda parent: parent is not null),
            {columns.get("unit", "null")}::varchar from {rows.sql}"""
        for code, description, parents, unit in staging.db.fetch_rows(query):
            metadata[code] = _CodeMetadata(description, parents or (), unit)
    return metadata


def _parse_disposition(suffix: str) -> str | None:
    """Return whether the `suffix` of a discharge code means death, or None if it does not say.

    >>> _parse_disposition("//DIED"), _parse_disposition("//HOME"), _parse_disposition("//UNK")
    ('yes', 'no', None)
    """
    levels = set(suffix.lower().split("/"))
    return "yes" if levels & set(DEATH_DISPOSITIONS) else "no" if "home" in levels else None


def _get_root(code: str) -> str:
    return code.split("/")[0]


def _has_prefix(code: str, prefix: str) -> bool:
    return code == prefix or code.startswith(f"{prefix.rstrip('/')}/")


def _parse_term(code: str) -> tuple[str, str]:
    """Split a MEDS code into a code system and a code in it.

    >>> _parse_term("ICD10CM/I95.1"), _parse_term("DIAGNOSIS//ICD//10//I951")
    (('icd10cm', 'I95.1'), ('icd10cm', 'I951'))
    """
    if icd := _ICD_CODE.fullmatch(code):
        return f"icd{icd[2]}{'cm' if icd[1] == 'DIAGNOSIS' else 'pcs'}", icd[3]
    vocabulary, _, value = code.partition("/")
    value = value.lstrip("/")
    # Some data sets put a description, not a code, under a vocabulary's name.
    return (normalize_system(vocabulary), value) if _VOCABULARY_CODE.fullmatch(value) else ("", code)


@dataclass(frozen=True)
class _ShardGroup:
    """Shards with the same schema. They are read together, since each query has a fixed cost."""

    events: Partition
    """It has the required and optional columns, `source_stay_id`, and the `extra_columns`."""
    has_stay_ids: bool
    extra_columns: str
    """A select list, with a leading comma, of the other columns of the alias `e` that the task or site.yaml names."""
    code_counts: str
    """A table with the `event_count` for each `code` and `has_number`, and whether any of those events `has_text`."""


def translate_meds(staging: Staging) -> None:
    files = staging.list_files(*PARQUET_SUFFIXES)
    data_directory = staging.directory / "data"
    shards = {file: path for file, path in files.items() if path.is_relative_to(data_directory)}
    if not shards:
        raise SourceError("table-missing", "`source.path` has no Parquet file under data/.")
    classifier = _CodeClassifier(staging, _read_code_metadata(staging, files))
    for group in _open_shards(staging, shards):
        _translate_group(staging, group, classifier.create_table(group.code_counts))
    staging.check_has_stays(classifier.select_unused_roots(), "admission")


def _open_shards(staging: Staging, shards: Mapping[str, Path]) -> Iterator[_ShardGroup]:
    """Yield the readable shards in groups, and report the others."""
    schemas = {}
    for file, path in shards.items():
        with staging.capture_errors("events", file):
            schemas[file] = _read_schema(staging, path)
    for schema, files in groupby(schemas, key=schemas.__getitem__):
        paths = {file: shards[file] for file in files}
        groups = []
        try:
            groups.append(_open_group(staging, paths, list(schema)))
        except duckdb.Error as error:
            if not is_corruption_error(error):
                raise
            for file, path in paths.items():  # the error does not identify the corrupt shard
                with staging.capture_errors("events", file):
                    groups.append(_open_group(staging, {file: path}, list(schema)))
        yield from groups


def _read_schema(staging: Staging, path: Path) -> dict[str, str]:
    types = staging.db.get_column_types(staging.reader.open_relation(path).sql)
    del types[ROW_COLUMN]
    for name in (*_REQUIRED_COLUMNS, staging.warehouse.stay_column):
        if name and name not in types:
            problem = f"The required column '{name}' is missing. {suggest_choice(name, types)}"
            raise SourceError("column-missing", problem)
    return types


def _open_group(staging: Staging, paths: Mapping[str, Path], columns: list[str]) -> _ShardGroup:
    task, warehouse = staging.task, staging.warehouse
    requested_columns = {
        *(column for column, _ in task.column_features.values()),
        *(*task.cohort, *task.subgroups, *task.comparators),
        *task.outcome_columns.values(),
        *staging.site.edges.sources,
        *warehouse.columns.values(),
    }
    read_columns = {*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS, *requested_columns}
    stay_column = warehouse.stay_column or next((name for name in _STAY_ID_COLUMNS if name in columns), None)
    selected = [
        f"file_index::bigint * {ROW_IDS_PER_FILE} + file_row_number + 1 as {ROW_COLUMN}",
        f"{quote_identifier(stay_column) if stay_column else 'null'} as source_stay_id",
        *(f"null as {quote_identifier(name)}" for name in _OPTIONAL_COLUMNS if name not in columns),
        *(quote_identifier(name) for name in columns if name in read_columns),
    ]
    relation = f"(select {', '.join(selected)} from {scan_parquet(paths.values())})"
    # The hash forces this query to read every cell that later queries will, so any corruption is raised here.
    code_counts = staging.db.create_table(
        f"""select code::varchar as code, numeric_value is not null as has_number, count(*) as event_count,
            count(text_value) > 0 as has_text, max(hash(*columns(*))) from {relation} group by 1, 2"""
    )
    extra_columns = "".join(f", e.{quote_identifier(name)}" for name in columns if name in requested_columns)
    return _ShardGroup(Partition("events", list(paths), relation), stay_column is not None, extra_columns, code_counts)


def _select_role(has_number: str) -> str:
    """Return SQL for an event's role. An event whose code has none is a measurement if it has a number."""
    return f"coalesce(c.role, if({has_number}, 'measurements', null))"


def _translate_group(staging: Staging, group: _ShardGroup, codes: str) -> None:
    """Translate one group by itself, since MEDS keeps all of a subject's events in one shard."""
    db = staging.db
    join = f"left join {codes} c on c.event_code = e.code"
    counts = f"(select e.*, c.root, {_select_role('has_number')} as role from {group.code_counts} e {join})"
    is_unused = is_in("role", [feed for feed in _EVENT_FEEDS if not staging.needs_feed(feed)])
    reason = f"if(role is null or {is_unused}, 'not read: ' || coalesce(root, 'no code'), null)"
    staging.set_aside_rows(group.events.with_relation(counts), reason, "sum(event_count)::bigint")
    staging.measurement_descriptions |= db.fetch_rows(
        f"""select code_value, min(description) from {codes}
        where coalesce(role, 'measurements') = 'measurements' and description is not null group by code_value"""
    )
    has_text = dict(db.fetch_rows(f"select role, bool_or(has_text) from {counts} group by role"))
    value = "coalesce(numeric_value::varchar, text_value::varchar)" if has_text.get("measurements") else "numeric_value"
    events = group.events.with_relation(
        f"""(select {ROW_COLUMN}, subject_id as patient_id, source_stay_id::varchar as stay_id, time,
            e.code::varchar as code, {_select_role("numeric_value is not null")} as role, c.code_value, c.system,
            {value} as value, c.measured_analyte, coalesce(e.unit::varchar, c.code_unit) as unit,
            try_cast("end" as timestamp) as ended {group.extra_columns}
        from {group.events.relation} e {join})"""
    )
    _add_patients(staging, events)
    hospital_events = _read_hospital_events(staging, events) if staging.warehouse.has_other_stays else None
    if staging.needs_feed("stays"):
        _add_stays(staging, group, events, hospital_events)
    for feed in _EVENT_FEEDS:
        if feed in has_text and staging.needs_feed(feed):
            _add_events(staging, feed, events, codes)


def _add_events(staging: Staging, feed: Feed, events: Partition, codes: str) -> None:
    if feed == "measurements":
        columns = "code_value as name, value, unit" + ", measured_analyte as description" * staging.needs_analytes
        descriptions = None
    else:
        columns = "system, code_value as code"
        descriptions = f"(select system, code_value as code, description from {codes} where role = '{feed}')"
    query = f"select {ROW_COLUMN}, patient_id, stay_id, time, {columns} from {events.relation} where role = '{feed}'"
    staging.add_rows(feed, events.files, query, descriptions, materialize=False)


def _add_patients(staging: Staging, events: Partition) -> None:
    if not staging.needs_feed("patients"):
        staging.add_deaths(events, "patient_id", "time", "role = 'death'")
        return
    query = f"""select min({ROW_COLUMN}) as {ROW_COLUMN}, patient_id, min(time) filter (role = 'birth') as born_at,
            min(time) filter (role = 'death') as died_at, max('yes') filter (role = 'death') as deceased,
            arg_min(code_value, {ROW_COLUMN}) filter (role = 'sex') as sex
        from {events.relation} group by patient_id"""
    staging.add_rows("patients", events.files, query)


def _add_stays(staging: Staging, group: _ShardGroup, events: Partition, hospital_events: str | None) -> None:
    bounds = staging.db.create_table(f"select * from {events.relation} where role in ('admission', 'discharge')")
    stay_id = "coalesce(stay_id, patient_id || '-' || strftime(time::timestamp, '%Y%m%dT%H%M%S'))"
    admissions = f"(select * replace ({stay_id} as stay_id) from {bounds} where role = 'admission')"
    # A discharge without a stay id ends the latest stay that began before it.
    discharges = f"""(select d.{ROW_COLUMN}, coalesce(d.stay_id, a.stay_id) as ended_stay, d.time, d.code_value as died
        from (select * from {bounds} where role = 'discharge') d
        asof left join {admissions} a on a.patient_id = d.patient_id and a.time < d.time)"""
    stays = f"""(select {ROW_COLUMN}, stay_id, patient_id, time as admitted_at,
            coalesce(discharged, ended) as discharged_at, code_value as planned, died_in_stay {group.extra_columns}
        from {admissions} e left join (
            select ended_stay, min(time) as discharged, max(died) as died_in_stay from {discharges} group by all
        ) on ended_stay = stay_id)"""
    if hospital_events:
        query = _join_hospital_admissions(staging, events.with_relation(stays), hospital_events)
    else:
        query = f"select *, died_in_stay as {DIED_IN_HOSPITAL} from {stays}"
    staging.add_rows("stays", events.files, query)
    if not staging.db.count_rows(admissions):
        return  # the absence of stays is reported once, and not for each event
    if group.has_stay_ids:
        staging.check_foreign_key(events, "stay_id", f"(select stay_id as id from {admissions})", "stay")
    problem = "The discharge has no preceding admission."
    staging.report_dangling_rows(events.with_relation(discharges), "ended_stay is null", "time", problem)


def _read_hospital_events(staging: Staging, events: Partition) -> str:
    """Return the hospital admissions and discharges, for stays of another kind. Add the deaths that they record."""
    table = staging.db.create_table(
        f"""select {ROW_COLUMN}, patient_id, time, ended, code,
            split_part(code, '/', 1) = '{HOSPITAL_ADMISSION}' as is_admission
        from {events.relation} where split_part(code, '/', 1) in ('{HOSPITAL_ADMISSION}', '{HOSPITAL_DISCHARGE}')"""
    )
    cases = " ".join(
        f"when code = {quote_literal(code)} then '{died}'"
        for code in staging.db.fetch_column(f"select distinct code from {table} where not is_admission")
        if (died := _parse_disposition(code.removeprefix(HOSPITAL_DISCHARGE)))
    )
    hospital_events = f"(select *, case when is_admission then null::varchar {cases} end as died from {table})"
    staging.add_deaths(events.with_relation(hospital_events), "patient_id", "time", "died = 'yes'")
    return hospital_events


def _join_hospital_admissions(staging: Staging, stays: Partition, hospital_events: str) -> str:
    """Return a query that adds `left_hospital_at` and `died_in_hospital`. An unmatched stay keeps its own discharge.

    Events are paired by time, since the stay id column identifies the shorter stays. A stay may start before its
    admission, as in an emergency department, so any overlap is a match.
    """
    admissions = f"""(select a.patient_id, a.time as entered_at, coalesce(d.time <= a.next_at, true) as is_paired,
            coalesce(if(is_paired, d.time, null), a.ended) as left_at, if(is_paired, d.died, null) as died
        from (select *, lead(time) over (partition by patient_id order by time) as next_at
            from {hospital_events} where is_admission) a
        asof left join (select * from {hospital_events} where not is_admission) d
            on d.patient_id = a.patient_id and d.time > a.time)"""
    joined = staging.db.create_table(
        f"""select s.*, h.entered_at is not null and coalesce(h.left_at > s.admitted_at, true) as is_matched,
            case when not is_matched then s.discharged_at
                when h.left_at is not null then greatest(h.left_at, s.discharged_at) end as left_hospital_at,
            if(is_matched, h.died, s.died_in_stay) as {DIED_IN_HOSPITAL}
        from {stays.relation} s asof left join {admissions} h
            on h.patient_id = s.patient_id and h.entered_at <= coalesce(s.discharged_at, s.admitted_at)"""
    )
    if DIED_IN_HOSPITAL in staging.warehouse.columns.values():
        problem = "The stay overlaps no HOSPITAL_ADMISSION, so only a death before its discharge counts as in hospital."
        staging.report_dangling_rows(stays.with_relation(joined), "not is_matched", "time", problem)
    return f"select * exclude (is_matched) from {joined}"
