"""Translates the tables of the OMOP Common Data Model (CDM), version 5.3 or 5.4, into feeds."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bundle.errors import suggest_choice
from site_adapter.clinical.code_systems import CODE_PATTERNS, FAMILIES, normalize_code, normalize_system
from site_adapter.clinical.measurements import find_analyte, find_conversion
from site_adapter.progress import log
from site_adapter.sources.database import Database, is_in, quote_identifier, quote_literal
from site_adapter.sources.files import PARQUET_SUFFIXES, FileReader
from site_adapter.sources.queries import connect_database, fetch_relation
from site_adapter.sources.relations import ROW_COLUMN, Relation, describe_relation
from site_adapter.sources.staging import DEATH_DISPOSITIONS, Feed, Partition, Staging, union_partitions
from site_adapter.text.parsing import normalize_text

if TYPE_CHECKING:
    import sqlalchemy

_SUFFIXES = (*PARQUET_SUFFIXES, ".csv", ".tsv", ".csv.gz", ".tsv.gz")
_OHDSI_HEADER = b"concept_id\tconcept_name\t"
_CONCEPT_COLUMNS = "columns('(?i)^(concept_(id|name|code)|vocabulary_id)$')"
# Inpatient Visit, Emergency Room and Inpatient Visit, Inpatient Hospital, Intensive Care, Inpatient Critical Care
_INPATIENT_CONCEPTS = ("9201", "262", "8717", "32037", "581379")
_STILL_PATIENT_CONCEPT = "32220"  # such a visit ends on the day of the export (CDM, conventions of visit_end_date)
_DIED_CONCEPT = "4216643"  # the discharge destination that MIMIC's OMOP pipelines use for dead or expired
_PRIMARY_CONCEPTS = ("32902", "32903")  # Primary diagnosis, Primary discharge diagnosis
# The vocabulary Gender, as in github.com/answerdigital/oxford-omop-data-mapper and OpenMRS's OMOP pipeline.
_FEMALE_CONCEPT = "8532"
_MALE_CONCEPT = "8507"
_BILLING_FEEDS: tuple[Feed, ...] = ("diagnoses", "procedures")
_STATUS = "condition_status_concept_id"
_MIN_STANDARD_SHARE = 0.95
"""The share of a record type's source values that must match a standard system for any to be read as one."""
_MATCHES_SCHEMA = pa.schema({"type": pa.string(), "value": pa.string(), "systems": pa.list_(pa.string())})
_MEASUREMENT_COLUMNS = (
    *("measurement_time", "operator_concept_id", "value_as_number", "value_source_value"),
    *("unit_concept_id", "unit_source_value", "range_low", "range_high"),
)
"""The columns that are read in addition to those of every event table."""
_TYPE_KEY = (
    *("measurement_concept_id", "measurement_source_concept_id", "measurement_source_value"),
    *("unit_concept_id", "unit_source_value"),
)
_CONVERSIONS_SCHEMA = pa.schema({"type_id": pa.int64(), "scale": pa.float64(), "shift": pa.float64()})
_OPERATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
# OHDSI's concepts for common units, for a warehouse that is shared without its vocabulary. The ids are from the
# vocabulary of Synthea's OMOP data set, and from published OMOP pipelines.
_COMMON_UNITS = {
    "8840": "mg/dL",
    "8713": "g/dL",
    "8636": "g/L",
    "8837": "ug/dL",
    "8748": "ug/L",
    "8859": "ug/mL",
    "8842": "ng/mL",
    "8725": "ng/L",
    "8845": "pg/mL",
    "8753": "mmol/L",
    "8749": "umol/L",
    "9557": "mEq/L",
    "8645": "U/L",
    "8923": "[iU]/L",
    "8848": "10*3/uL",
    "8815": "10*6/uL",
    "9444": "10*9/L",
    "8647": "/uL",
    "8785": "/mm3",
    "8876": "mm[Hg]",
    "8541": "/min",
    "586323": "Cel",
    "8554": "%",
    "8482": "pH",
    "9529": "kg",
    "8582": "cm",
    "9531": "kg/m2",
    "8583": "fL",
    "8564": "pg",
    "8795": "mL/min",
    "8523": "{ratio}",
}


@dataclass(frozen=True)
class _EventTable:
    name: str
    domain: str
    """The prefix of its concept and source columns."""
    time_prefix: str
    feed: Feed | None = None
    systems: Sequence[str] = ()
    """The code systems that its source values may be in."""
    extra_columns: Sequence[str] = ()


_EVENT_TABLES = (
    _EventTable("measurement", "measurement", "measurement", "measurements", extra_columns=_MEASUREMENT_COLUMNS),
    _EventTable("condition_occurrence", "condition", "condition_start", "diagnoses", ("icd9cm", "icd10cm"), [_STATUS]),
    _EventTable("procedure_occurrence", "procedure", "procedure", "procedures", FAMILIES["procedures"]),
    _EventTable("drug_exposure", "drug", "drug_exposure_start", "drugs"),
    _EventTable("observation", "observation", "observation"),
    _EventTable("device_exposure", "device", "device_exposure_start"),
)


@dataclass(frozen=True)
class _Lookups:
    """Scratch tables with a column `id`. None for a missing table, which is reported once and not for each row."""

    persons: str | None
    visits: str | None
    concepts: str
    descriptions: str | None
    """Concept names by `system` and `code`. They are separate, so that no join with the events carries them."""


def translate_omop(staging: Staging) -> None:
    connection = staging.warehouse.database
    # One transaction keeps a database's tables consistent with each other.
    with connect_database(connection) if connection else nullcontext() as session:
        reader = _TableReader(staging, session)
        persons = _read_persons(staging, reader)
        lookups = _Lookups(persons, _read_visits(staging, reader, persons), *_read_concepts(staging, reader))
        reader.drop_open_tables()
        for table in _EVENT_TABLES:
            _read_events(staging, reader, lookups, table)
            reader.drop_open_tables()


def _select_time(prefix: str) -> str:
    """Return SQL that falls back to the date, which is all that the CDM requires."""
    return f"coalesce({prefix}_datetime, {prefix}_date)"


def _read_persons(staging: Staging, reader: _TableReader) -> str | None:
    optional = ["month_of_birth", "day_of_birth", "birth_datetime", "gender_concept_id", "gender_source_value"]
    partitions = reader.open_table("person", ["person_id", "year_of_birth"], optional, all_columns=True)
    deaths = reader.open_table("death", ["person_id", "death_date"], ["death_datetime"])
    if not partitions:
        staging.report_missing_table("person", "age and sex are unknown", "patients")
        return None
    persons = staging.db.create_table(f"select distinct person_id as id from {union_partitions(partitions)}")
    if not deaths and any(outcome.kind in ("death", "readmission") for outcome in staging.task.outcomes.values()):
        staging.report_missing_table("death", "deaths are known only from discharges")
    # With only a year of birth, age is the difference of years, as in OHDSI's own tools.
    born_at = """coalesce(left(birth_datetime, 10), year_of_birth || '-' || lpad(coalesce(month_of_birth, '1'), 2, '0')
        || '-' || lpad(coalesce(day_of_birth, '1'), 2, '0'))"""
    sex = f"""case coalesce(gender_concept_id, upper(gender_source_value))
        when '{_FEMALE_CONCEPT}' then 'female' when 'F' then 'female'
        when '{_MALE_CONCEPT}' then 'male' when 'M' then 'male' end"""
    for partition in partitions if staging.needs_feed("patients") else ():
        query = f"select person_id as patient_id, {born_at} as born_at, {sex} as sex, * from {partition.relation}"
        staging.add_rows("patients", partition.files, query)
    for partition in deaths:
        staging.check_foreign_key(partition, "person_id", persons, "person", is_required=True)
        staging.add_deaths(partition, "person_id", _select_time("death"))
    return persons


def _read_visits(staging: Staging, reader: _TableReader, persons: str | None) -> str | None:
    required = ["visit_occurrence_id", "person_id", "visit_concept_id", "visit_start_date", "visit_end_date"]
    status_columns = ["visit_type_concept_id", "discharge_to_concept_id", "discharged_to_concept_id"]  # renamed in 5.4
    disposition_columns = ["discharge_to_source_value", "discharged_to_source_value"]
    optional = ["visit_start_datetime", "visit_end_datetime", *status_columns, *disposition_columns]
    partitions = reader.open_table("visit_occurrence", required, optional, all_columns=True)
    if not partitions:
        staging.report_missing_table("visit_occurrence", "there are no stays", "stays")
        return None
    stay_concepts = staging.warehouse.visits or _INPATIENT_CONCEPTS
    concept = "coalesce(visit_concept_id, '0')"
    is_stay = "true" if stay_concepts == "all" else is_in(concept, stay_concepts)
    is_open = f"list_contains([{', '.join(status_columns)}], '{_STILL_PATIENT_CONCEPT}')"
    end = f"if({is_open}, null, {_select_time('visit_end')})"
    destination = "coalesce(discharge_to_concept_id, discharged_to_concept_id)"
    disposition = f"lower(coalesce({', '.join(disposition_columns)}))"
    died = f"({destination} = '{_DIED_CONCEPT}' or {is_in(disposition, DEATH_DISPOSITIONS)})"
    died_in_stay = f"case when {died} then 'yes' when {destination} is not null then 'no' end"
    is_not_in_stays = f"not {is_stay}" if staging.needs_feed("stays") else "true"
    for partition in partitions:
        staging.add_deaths(partition, "person_id", end, f"{died} and {is_not_in_stays}")
    for partition in partitions if staging.needs_feed("stays") else ():
        if persons:
            staging.check_foreign_key(partition, "person_id", persons, "person", is_required=True)
        stays = staging.set_aside_rows(partition, f"if({is_stay}, null, 'not a stay: visit concept ' || {concept})")
        query = f"""select visit_occurrence_id as stay_id, person_id as patient_id,
            {_select_time("visit_start")} as admitted_at, {end} as discharged_at, {died_in_stay} as died_in_stay, *
            from {stays.relation}"""
        staging.add_rows("stays", partition.files, query)
    visits = union_partitions(partitions)
    staging.check_has_stays(f"(select {concept} as type from {visits})", "visits")
    return staging.db.create_table(
        f"""select visit_occurrence_id as id, max({end}) filter (not {is_stay}) as outpatient_end
        from {visits} group by all"""
    )


def _read_concepts(staging: Staging, reader: _TableReader) -> tuple[str, str | None]:
    """Create the tables `concepts` and `descriptions` of _Lookups."""
    descriptions = None
    if partitions := reader.open_table("concept", ["concept_id", "vocabulary_id", "concept_code"], ["concept_name"]):
        descriptions = staging.db.create_table(
            f"""select vocabulary_id as system, concept_code as code, concept_name as description
            from {union_partitions(partitions)} where concept_name is not null"""
        )
        query = f"select distinct concept_id, vocabulary_id, concept_code from {union_partitions(partitions)}"
    else:
        staging.report_missing_table("concept", "codes and measurements are identified by source value or concept id")
        query = "select '', '', '' limit 0"
    return staging.db.create_table(f"select * from ({query}) concepts(id, vocabulary, code)"), descriptions


def _read_events(staging: Staging, reader: _TableReader, lookups: _Lookups, table: _EventTable) -> None:
    """Add the rows of one event table, routing each billing code to the feed of its vocabulary.

    The CDM stores a row by the domain of its standard concept, so Z99.2, dependence on dialysis, is an observation.
    """
    routes = {} if table.feed == "diagnoses" else _build_billing_routes(staging, lookups, table)
    needed_routes = {feed: condition for feed, condition in routes.items() if staging.needs_feed(feed)}
    main_feed = table.feed if table.feed and staging.needs_feed(table.feed) else None
    if not (main_feed or needed_routes):
        return
    required = ["person_id", f"{table.domain}_concept_id", f"{table.time_prefix}_date"]
    optional = [f"{table.domain}_{name}" for name in ("source_value", "source_concept_id", "type_concept_id")]
    optional += ["visit_occurrence_id", f"{table.time_prefix}_datetime", *table.extra_columns]
    partitions = reader.open_table(table.name, required, optional)
    if not partitions:
        if main_feed:
            staging.report_missing_table(table.name, f"there are no {main_feed}", main_feed)
        return
    for partition in partitions:
        used_rows = partition if main_feed else partition.filter_rows(" or ".join(needed_routes.values()))
        if lookups.persons:
            staging.check_foreign_key(used_rows, "person_id", lookups.persons, "person", is_required=True)
        if lookups.visits:
            staging.check_foreign_key(used_rows, "visit_occurrence_id", lookups.visits, "visit")
    for feed, condition in needed_routes.items():
        _add_codes(staging, lookups, table, feed, [partition.filter_rows(condition) for partition in partitions])
    if main_feed == "measurements":  # a test that is coded in CPT can also have a result
        _add_measurements(staging, partitions, lookups.concepts)
    elif main_feed:
        is_unrouted = f"not ({' or '.join(['false', *routes.values()])})"
        _add_codes(staging, lookups, table, main_feed, [partition.filter_rows(is_unrouted) for partition in partitions])


def _build_billing_routes(staging: Staging, lookups: _Lookups, table: _EventTable) -> dict[Feed, str]:
    """Return, for each billing feed except the table's own, SQL for whether a row's source concept belongs to it."""
    routes = {}
    for feed in _BILLING_FEEDS:
        if feed != table.feed and (vocabularies := _find_vocabularies(staging.db, lookups.concepts, FAMILIES[feed])):
            ids = f"select id from {lookups.concepts} where {is_in('vocabulary', vocabularies)}"
            routes[feed] = f"coalesce({table.domain}_source_concept_id in ({ids}), false)"
    return routes


def _add_codes(
    staging: Staging, lookups: _Lookups, table: _EventTable, feed: Feed, partitions: Sequence[Partition]
) -> None:
    columns = f"system, code, {_select_time(table.time_prefix)} as time"
    join = ""
    if _STATUS in table.extra_columns:
        columns += f", if({is_in(_STATUS, _PRIMARY_CONCEPTS)}, 1, null) as position"
    if feed == "diagnoses" and lookups.visits:  # a visit that is not a stay is also coded after its end
        columns += ", outpatient_end as available_at"
        join = f"left join {lookups.visits} on id = visit_occurrence_id"
    systems = table.systems if feed == table.feed else ()
    for partition in _join_codes(staging.reader, partitions, lookups.concepts, table.domain, systems):
        query = f"""select {ROW_COLUMN}, person_id as patient_id, visit_occurrence_id as stay_id, {columns}
            from {partition.relation} {join}"""
        staging.add_rows(feed, partition.files, query, lookups.descriptions)


@dataclass
class _TableReader:
    """Opens tables from files or a database, ignoring the letter case of names."""

    staging: Staging
    session: sqlalchemy.Connection | None
    _scratch_tables: list[str] = field(default_factory=list)

    def open_table(
        self, table: str, required: Sequence[str], optional: Sequence[str], *, all_columns: bool = False
    ) -> list[Partition]:
        """Return one partition for each file, with cells as text. A missing `optional` column is null."""
        requested = [*required, *optional]
        if self.session:
            relations = self._query_database(self.session, table, None if all_columns else requested)
        else:
            relations = self._read_files(table, requested)
        partitions = []
        for file, rows in relations:
            self._scratch_tables += rows.scratch_tables
            columns = {header.strip().lower(): sql for header, sql in rows.columns}
            missing_names = [name for name in required if name not in columns]
            for name in missing_names:
                suggestion = suggest_choice(name, filter(str.isidentifier, columns))
                problem = t"The required column is missing. {suggestion}"
                self.staging.collector.add("error", "column-missing", table, problem, column=name, file=file)
            if not missing_names:
                names = dict.fromkeys((*requested, *(columns if all_columns else ())))
                cells = (f"{_normalize_cell(name, columns.get(name))} as {quote_identifier(name)}" for name in names)
                relation = f"(select {ROW_COLUMN}, {', '.join(cells)} from {rows.sql})"
                partitions.append(Partition(table, [file], relation))
        return partitions

    def drop_open_tables(self) -> None:
        self.staging.db.drop_tables(self._scratch_tables)
        self._scratch_tables.clear()

    def _read_files(self, table: str, expected_headers: Collection[str]) -> Iterator[tuple[str, Relation]]:
        staging = self.staging
        for file, path in staging.list_files(*_SUFFIXES).items():
            if _is_table_file(path.relative_to(staging.directory), table):
                with staging.capture_errors(table, file):
                    rows = _read_ohdsi_vocabulary(staging.db, path) if table == "concept" else None
                    yield file, rows or staging.reader.open_relation(path, expected_headers)

    def _query_database(
        self, session: sqlalchemy.Connection, table: str, requested: Collection[str] | None
    ) -> Iterator[tuple[str, Relation]]:
        import sqlalchemy

        inspector = sqlalchemy.inspect(session)
        schema = self.staging.warehouse.database_schema
        names = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
        for name in [name for name in names if name.lower() == table]:
            log.info("Reading the table %s", name)
            available = [column["name"] for column in inspector.get_columns(name, schema)]
            columns = [column for column in available if requested is None or column.lower() in requested] or available
            query = sqlalchemy.table(name, *map(sqlalchemy.column, columns), schema=schema).select()
            yield f"the table {name}", fetch_relation(self.staging.db, session, str(query.compile(session)))


def _read_ohdsi_vocabulary(db: Database, path: Path) -> Relation | None:
    """Read `concept` if it is in OHDSI's download format: tab-separated, with quotes as ordinary characters."""
    with path.open("rb") as file:
        if file.read(len(_OHDSI_HEADER)).lower() != _OHDSI_HEADER:
            return None
    reader = "read_csv(?, delim = '\t', quote = '', header = true, all_varchar = true, hive_partitioning = false)"
    table = db.create_table(f"select {_CONCEPT_COLUMNS} from {reader}", glob.escape(str(path)))
    return replace(describe_relation(db, f"(select rowid + 2 as {ROW_COLUMN}, * from {table})"), scratch_tables=[table])


def _is_table_file(path: Path, table: str) -> bool:
    """Return whether `path` is named after `table`, is a numbered shard of it, or is in a directory with its name.

    >>> [_is_table_file(Path(name), "person") for name in ("PERSON_001.csv.gz", "person/a.csv", "personnel.csv")]
    [True, True, False]
    """
    return any(re.fullmatch(rf"{table}([-_]?\d+)*", part.lower().split(".")[0]) for part in path.parts)


def _normalize_cell(column: str, expression: str | None) -> str:
    """Return SQL that casts `expression` to text, and converts the null markers of `column` to null."""
    if expression is None:
        return "null::varchar"
    text = f"{expression}::varchar"
    if column.endswith("_value"):  # a site's own text, where `NA` may be sodium
        return f"nullif(nullif(trim({text}), ''), 'NULL')"
    # Concept 0 means no concept. One blank cell makes pandas write a column's ids with `.0`.
    null_markers = ["", "NULL", "NA", "\\N", *(["0", "0.0"] if column.endswith("concept_id") else [])]
    to_integer = f"when ends_with({text}, '.0') then left({text}, -2)" if column.endswith(("_id", "_of_birth")) else ""
    return f"case when {is_in(text, null_markers)} then null {to_integer} else {text} end"


def _find_vocabularies(db: Database, concepts: str, systems: Collection[str]) -> list[str]:
    """Return the warehouse's vocabulary ids for any of `systems`, such as ICD10GM for icd10."""
    vocabularies = db.fetch_column(f"select distinct vocabulary from {concepts} where vocabulary is not null")
    return [name for name in vocabularies if normalize_system(name) in systems]


def _join_codes(
    reader: FileReader, partitions: Sequence[Partition], concepts: str, domain: str, systems: Sequence[str]
) -> list[Partition]:
    """Add `system` and `code`: the source code if it is usable, else the concept.

    `systems` are the candidates for source values without a concept.
    """
    is_standard = is_in("s.vocabulary", _find_vocabularies(reader.db, concepts, CODE_PATTERNS))
    matches, visit_systems = _match_source_values(reader, union_partitions(partitions), concepts, domain, systems)
    value = f"r.{domain}_source_value"
    choices = (  # condition, system, code
        (is_standard, "s.vocabulary", "s.code"),
        ("s.id is null and len(m.systems) = 1", "m.systems[1]", value),
        ("s.id is null and list_contains(m.systems, v.system)", "v.system", value),
        ("c.id is not null", "c.vocabulary", "c.code"),
        (f"{domain}_concept_id is not null", "'omop'", f"{domain}_concept_id"),
        ("s.id is not null", "s.vocabulary", "s.code"),
        ("true", quote_literal(f"local {domain}"), value),
    )
    system_cases = " ".join(f"when {condition} then {system}" for condition, system, _ in choices)
    code_cases = " ".join(f"when {condition} then {code}" for condition, _, code in choices)
    columns = f"r.*, case {system_cases} end as system, case {code_cases} end as code"
    joins = f"""left join {concepts} s on s.id = {domain}_source_concept_id
        left join {concepts} c on c.id = {domain}_concept_id
        left join {matches} m on m.value = {value} and m.type = coalesce({domain}_type_concept_id, '')
        left join {visit_systems} v on v.visit = r.visit_occurrence_id"""
    return [rows.with_relation(f"(select {columns} from {rows.relation} r {joins})") for rows in partitions]


def _match_source_values(
    reader: FileReader, events: str, concepts: str, domain: str, systems: Sequence[str]
) -> tuple[str, str]:
    """Create two tables: the systems that each source value matches, and the single system of each visit.

    Warehouses are often shared without their vocabulary. A local code can match a standard system by chance, but
    not all of a record type's codes. `E119` matches both ICD versions, so the visit's other diagnoses decide.
    """
    db = reader.db
    rows = f"""(select coalesce({domain}_type_concept_id, '') as type, {domain}_source_value as value,
        visit_occurrence_id as visit from {events} anti join {concepts} on id = {domain}_source_concept_id)"""
    row_counts, match_counts = Counter[str](), Counter[str]()
    matches = []
    query = f"select type, value, count(*) from {rows} where value is not null group by all"
    for record_type, value, count in db.fetch_rows(query):
        row_counts[record_type] += count
        if matching_systems := [system for system in systems if normalize_code(system, value)]:
            match_counts[record_type] += count
            matches.append((record_type, value, matching_systems))
    inferred = {name: match_counts[name] / row_counts[name] >= _MIN_STANDARD_SHARE for name in sorted(row_counts)}
    is_standard = reader.standard_codes[domain] = inferred | reader.planned_dialect.standard_codes.get(domain, {})
    match_table = db.import_rows(_MATCHES_SCHEMA, (match for match in matches if is_standard[match[0]]))
    visit_systems = db.create_table(
        f"""select visit, min(systems[1]) as system from {rows} join {match_table} using (type, value)
        where len(systems) = 1 group by visit having system = max(systems[1])"""
    )
    return match_table, visit_systems


def _add_measurements(staging: Staging, partitions: Sequence[Partition], concepts: str) -> None:
    """Add `value_as_number`, in the unit concept's unit, or else the source value, such as `<0.01`, in the source unit.

    "Ranges have the same unit as the VALUE_AS_NUMBER" (CDM).
    """
    types = _create_type_table(staging, partitions, concepts)
    has_same_type = " and ".join(f"m.{column} is not distinct from t.{column}" for column in _TYPE_KEY)
    operators = " ".join(f"when '{concept}' then '{operator}'" for concept, operator in _OPERATORS.items())
    number = f"case operator_concept_id {operators} else '' end || value_as_number"
    # An unknown unit concept is assumed to be the source unit only if the number equals the source value.
    is_unconverted = "try_cast(value_as_number as double) = try_cast(value_source_value as double)"
    unit = f"""case when value_as_number is null then coalesce(m.unit_source_value, standard_unit)
        when standard_unit is not null then standard_unit
        when m.unit_concept_id is null or {is_unconverted} then m.unit_source_value
        else 'concept ' || m.unit_concept_id end"""
    time = """coalesce(measurement_datetime, case when measurement_time like '%_:__%' and len(measurement_time) <= 8
        then left(measurement_date, 10) || ' ' || measurement_time end, measurement_date)"""
    for partition in partitions:
        query = f"""select {ROW_COLUMN}, person_id as patient_id, visit_occurrence_id as stay_id, name, description,
            coalesce({number}, value_source_value) as value, {unit} as unit, {time} as time,
            {_convert_bound("range_low")} as normal_low, {_convert_bound("range_high")} as normal_high
            from {partition.relation} m join {types} t on {has_same_type}"""
        staging.add_rows("measurements", partition.files, query)


def _convert_bound(column: str) -> str:
    """Return SQL for one bound of the normal range in the value's unit, or null if there is no conversion."""
    converted = f"(try_cast({column} as double) * scale + shift)::varchar"
    return f"if(value_as_number is not null or (scale = 1 and shift = 0), {column}, {converted})"


def _create_type_table(staging: Staging, partitions: Sequence[Partition], concepts: str) -> str:
    """Give each distinct _TYPE_KEY its `name`, its `standard_unit`, and the `scale` and `shift` to the source unit."""
    names = """[if(c.vocabulary = 'LOINC', c.code, null), if(s.vocabulary = 'LOINC', s.code, null),
        measurement_source_value, c.code, s.code, measurement_concept_id]"""
    common_units = " ".join(f"when '{concept}' then {quote_literal(unit)}" for concept, unit in _COMMON_UNITS.items())
    types = staging.db.create_table(
        f"""select t.*, row_number() over () as type_id, {staging.select_measurement_name(names)},
            coalesce(u.code, case unit_concept_id {common_units} end) as standard_unit
        from (select distinct {", ".join(_TYPE_KEY)} from {union_partitions(partitions)}) t
        left join {concepts} c on c.id = measurement_concept_id
        left join {concepts} s on s.id = measurement_source_concept_id
        left join {concepts} u on u.id = unit_concept_id and u.vocabulary = 'UCUM'"""
    )
    conversions = staging.db.import_rows(_CONVERSIONS_SCHEMA, _iter_conversions(staging, types))
    return staging.db.create_table(f"select * from {types} left join {conversions} using (type_id)")


def _iter_conversions(staging: Staging, types: str) -> Iterator[tuple[int, float, float]]:
    analytes = {}
    for name, feature in staging.task.measured_features.values():
        mapping = staging.site.measurements.get(name)
        for alias in (name, *feature.loinc, *(mapping.names if mapping else ())):
            analytes[normalize_text(alias)] = find_analyte(feature.analyte or name)
    unit_aliases = {alias.casefold(): unit for alias, unit in staging.site.units.items()}
    query = f"select type_id, name, unit_concept_id, standard_unit, unit_source_value from {types}"
    for type_id, name, concept, standard_unit, source_unit in staging.db.fetch_rows(query):
        if concept is None or source_unit is None:  # the row has at most one unit
            yield type_id, 1.0, 0.0
            continue
        units = (standard_unit or f"concept {concept}", source_unit)
        from_unit, to_unit = (unit_aliases.get(unit.casefold(), unit) for unit in units)
        if conversion := find_conversion(from_unit, to_unit, analytes.get(normalize_text(name or ""))):
            yield type_id, conversion.scale, conversion.shift
