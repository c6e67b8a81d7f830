"""site.yaml: the location of a hospital's data, the mapping of its local names, and its output settings."""

import codecs
import json
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from hashlib import sha256
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    StringConstraints,
    field_validator,
    model_validator,
)

from bundle.code_group import CodeGroup
from bundle.errors import suggest_choice
from bundle.features import CategoryValue, Name
from bundle.files import StrPath
from bundle.strict import Duration, StrictModel
from bundle.yaml_file import load_document
from site_adapter.clinical.code_systems import normalize_code, normalize_system
from site_adapter.clinical.measurements import ANALYTES, find_analyte
from site_adapter.config.warehouse import Connection, Warehouse
from site_adapter.finding_codes import ACCEPTABLE_CODES
from site_adapter.text.parsing import DateOrder, DecimalMark, infer_date_order, is_ambiguous, normalize_text, parse_date

NO_MATCH = "nothing"


class CodeMatch(StrictModel):
    """An override of the match that `fit` makes between one of the site's code groups and home's."""

    code: str
    """The site's code group, as the table of matches writes it: `orders:x053`."""
    home: str | None = None
    """The matching group of home's, or `nothing`."""
    never: list[str] = Field(default_factory=list)
    """Groups of home's to exclude from matching."""

    @model_validator(mode="after")
    def _check_home_or_never(self) -> Self:
        if bool(self.home) == bool(self.never):
            raise ValueError(f"Give '{self.code}' either `home:`, with a group of home's or `{NO_MATCH}`, or `never:`.")
        for label in (self.code, *self.never, *([self.home] if self.home and self.home != NO_MATCH else [])):
            if not CodeGroup.from_code(label).name:
                raise ValueError(f"Write '{label}' with its system, like icd10:I50.")
        return self


def parse_code_group(label: str) -> CodeGroup:
    """Parse a user's group label, normalizing case and spacing and dropping any `before` prefix.

    >>> str(parse_code_group("Orders: X053")), str(parse_code_group("before ICD10:i50"))
    ('orders:x053', 'icd10:I50')
    """
    group = CodeGroup.from_code(label.removeprefix("before "))
    system = normalize_system(group.system)
    return CodeGroup(system, normalize_code(system, group.name) or group.name.strip().upper())


_MAX_HL7_NAME_LENGTH = 20  # HL7 v2.5.1's type IS, which names applications, facilities and assigning authorities


def _validate_uri(text: str) -> str:
    scheme, _, rest = text.partition(":")
    if not (scheme.isalpha() and rest and text.split() == [text]):
        raise ValueError(f"'{text}' is not a URI. Write it like https://hospital.example/mrn or urn:oid:1.2.3.")
    return text


IdentifierSystem = Annotated[str, AfterValidator(_validate_uri)]
Hl7Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=_MAX_HL7_NAME_LENGTH)]
IdentifierType = Annotated[str, StringConstraints(pattern=r"^[A-Z0-9]{1,5}$")]


class FhirSettings(StrictModel):
    patient_system: IdentifierSystem | None = None
    """The identifier system of `patient_id`."""
    encounter_system: IdentifierSystem | None = None
    """The identifier system of `stay_id`."""
    server_ids: bool = False
    """Whether `patient_id` and `stay_id` are the server's own ids of the Patient and the Encounter."""


class Hl7Settings(StrictModel):
    sending_application: Hl7Name = "ALLOGRAPH"
    sending_facility: Hl7Name | None = None
    receiving_application: Hl7Name | None = None
    receiving_facility: Hl7Name | None = None
    patient_authority: Hl7Name | None = None
    """The assigning authority of `patient_id`."""
    patient_id_type: IdentifierType = "MR"
    """From HL7's table 0203. MR is a medical record number."""
    visit_authority: Hl7Name | None = None
    """The assigning authority of `stay_id`."""
    patient_class: Literal["I", "E", "O", "B", "U"] = "U"
    """From HL7's table 0004: inpatient, emergency, outpatient, obstetrics or unknown."""
    processing_id: Literal["P", "T", "D"] = "P"
    """Production, training or debugging."""


class Messages(StrictModel):
    """How FHIR and HL7 output identify the site's patients, and who receives it."""

    fhir: FhirSettings = Field(default_factory=FhirSettings)
    hl7: Hl7Settings = Field(default_factory=Hl7Settings)


@cache
def _validate_timezone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError) as error:
        suggestion = suggest_choice(name, sorted(available_timezones()))
        raise ValueError(f"'{name}' is not an IANA time zone. {suggestion}") from error


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError as error:
        raise ValueError(f"'{name}' is not a text encoding. Try utf-8, cp1252 or utf-16.") from error


def _validate_analyte(name: str) -> str:
    if not find_analyte(name):
        suggestion = suggest_choice(name, [analyte.name for analyte in ANALYTES])
        raise ValueError(f"'{name}' is not a known analyte. {suggestion}")
    return name


def parse_time(value: object) -> datetime | date:
    """Parse a date or an ISO time. A date stays a date, since it can denote the start or the end of its day."""
    if isinstance(value, date):
        return value
    text = str(value).strip()
    if not is_ambiguous(text) and (day := parse_date(text, infer_date_order(text), birth=False)):
        return day
    try:
        return datetime.fromisoformat(text)
    except ValueError as error:
        cause = "is ambiguous" if is_ambiguous(text) else "is not a time"
        raise ValueError(f"'{text}' {cause}. Write it like 2025-06-30 or 2025-06-30T08:00.") from error


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _declare_short_forms(input_type: object) -> BeforeValidator:
    """Declare in the JSON schema the short forms that a model accepts."""
    return BeforeValidator(lambda value: value, json_schema_input_type=input_type)


Timezone = Annotated[str, AfterValidator(_validate_timezone)]
StringList = Annotated[
    list[str], BeforeValidator(_wrap_in_list, json_schema_input_type=list[str | float] | str | float)
]
Separator = Annotated[str, StringConstraints(min_length=1)]


class Source(StrictModel):
    """One file, glob or query that gives rows of a table."""

    file: str | None = None
    """CSV, TSV, gzip, Parquet or Excel, relative to site.yaml. May be a glob."""
    folder: str | None = None
    """For `images`: a directory of DICOM files, whose headers fill the table."""
    sql: str | None = None
    """A DuckDB SELECT, in which a quoted file name is a table."""
    database: Connection | None = None
    """Run `sql` on this database, in its own dialect."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Standard name: the source's own name."""
    constants: dict[str, str] = Field(default_factory=dict)
    """Standard name: the value of every row."""
    wide: StringList = Field(default_factory=list)
    """Columns that each hold one measurement, or one code."""
    ignore: StringList = Field(default_factory=list)
    """Columns that say nothing of when a row was known, of its unit, or of whether it is an event."""
    missing: StringList = Field(default_factory=list)
    """The source's own markers for an empty cell."""
    row_count: int | str | None = None
    """How many rows the exporter wrote: a number, or a text file that holds it."""
    sheet: str | None = None
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    day_origin: date | None = None
    """For dates that are written as a count of days: the day that is 0."""
    timezone: Timezone | None = None
    """The zone of this source's times that have no offset, if it is not the site's."""
    offset_unit: Literal["seconds", "minutes", "hours", "days"] | None = None
    """Times are numbers of this unit, counted from the stay's admission."""
    precision: Literal["day", "exact"] | None = None
    """`day`: times at midnight are dates alone. By default this is inferred from the data."""
    available: Literal["discharge", "time"] | None = None
    """When rows become known: at their `time` or, for codes, at `discharge`. By default this is inferred."""
    split: Separator | None = None
    """The separator between several codes in one cell."""
    hierarchy: Separator | None = None
    """The separator between the levels of one code, as in `a|b|c`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_path(cls, value: Any) -> Any:
        return {"file": str(value)} if isinstance(value, str | PathLike) else value

    @field_validator("wide", mode="before")
    @classmethod
    def _reject_non_list_wide(cls, value: Any) -> Any:
        if isinstance(value, dict) or str(value).lower() in ("true", "yes"):
            raise ValueError("List the file's own columns, like [HR, Temp]. Say what each means under `measurements:`.")
        return value

    @model_validator(mode="after")
    def _check_single_origin(self) -> Self:
        if sum(map(bool, (self.file, self.folder, self.sql))) > 1:
            raise ValueError("Give only one of 'file', 'folder' and 'sql'.")
        if self.database and not self.sql:
            raise ValueError("'database' needs 'sql'.")
        if conflicts := sorted(self.columns.keys() & self.constants.keys()):
            raise ValueError(f"'{conflicts[0]}' occurs under both 'columns' and 'constants'; expected only one.")
        return self


Sources = Annotated[
    list[Source], BeforeValidator(_wrap_in_list, json_schema_input_type=list[Source | str] | Source | str)
]


class Tables(StrictModel):
    stays: Sources = Field(default_factory=list)
    patients: Sources = Field(default_factory=list)
    measurements: Sources = Field(default_factory=list)
    codes: Sources = Field(default_factory=list)
    images: Sources = Field(default_factory=list)
    features: Sources = Field(default_factory=list)
    """Precomputed node features, instead of `measurements`."""


class LocalMeasurement(StrictModel):
    names: StringList = Field(default_factory=list)
    """The site's own names for it."""
    unit: str | None = None
    """The unit of rows that have none, or of a column of `stays`."""
    analyte: Annotated[str, AfterValidator(_validate_analyte)] | None = None
    """The analyte that the site measures, if its name does not identify it: `bun` or `urea`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_names(cls, value: Any) -> Any:
        return {"names": value} if isinstance(value, str | int | list) else value


_MeasurementEntry = Annotated[LocalMeasurement, _declare_short_forms(LocalMeasurement | list[str] | str)]


class Edges(StrictModel):
    embedder: Literal["auto", "temporal", "static"] = "auto"
    windows: Annotated[list[Duration], Field(min_length=1, max_length=24)] = Field(
        default_factory=lambda: [timedelta(days=-365), timedelta(days=-182), timedelta(0)]
    )
    """Where each window starts, from admission. The last ends at the prediction."""
    sources: StringList = Field(default_factory=list, alias="from")
    """Code systems, `diagnoses`, `procedures` or columns of `stays`. By default all code systems."""

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if any(earlier >= later for earlier, later in pairwise(self.windows)):
            raise ValueError("'windows' must run from the earliest start to the latest.")
        if self.embedder == "temporal" and len(self.windows) < 2:
            raise ValueError(f"The temporal embedder needs two or more 'windows'; got {len(self.windows)}.")
        return self


class Capacity(StrictModel):
    """The percentage of nodes in each tier."""

    high: Annotated[float, Field(gt=0, le=50)]
    medium: Annotated[float, Field(ge=0, le=50)] = 20


class Acceptance(StrictModel):
    """A finding that the site overrules. Reports list it with its reason."""

    finding: str
    subject: Name
    """The finding's subject, as its message gives it."""
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]

    @field_validator("finding")
    @classmethod
    def _validate_acceptable(cls, code: str) -> str:
        if code not in ACCEPTABLE_CODES:
            raise ValueError(f"'{code}' cannot be accepted. Only these can: {', '.join(sorted(ACCEPTABLE_CODES))}.")
        return code


class Site(StrictModel):
    timezone: Timezone
    """The zone of times that have no offset, such as America/Chicago."""
    extract_end: Annotated[datetime | date, BeforeValidator(parse_time)] | None = None
    """How far follow-up is complete. Needed wherever outcomes are read."""
    outcomes_from: Annotated[datetime | date, BeforeValidator(parse_time)] | None = None
    """The first day on which outcomes were recorded. Those of earlier predictions are unknown."""
    history_from: Annotated[datetime | date, BeforeValidator(parse_time)] | None = None
    """The first day from which every stay, code and result is recorded. No summary reaches back past it."""
    calendar: Literal["real", "shifted"] = "real"
    """`shifted`: dates are made up, so the order of patients is arbitrary."""
    source: Warehouse | None = None
    """A standard warehouse. `tables` replace its stays and patients, and add to its other tables."""
    tables: Tables = Field(default_factory=Tables)
    measurements: dict[str, _MeasurementEntry] = Field(default_factory=dict)
    values: dict[str, dict[str, CategoryValue | None]] = Field(default_factory=dict)
    """For each column, the site's value: the task's value, or null for missing."""
    units: dict[str, str] = Field(default_factory=dict)
    """The site's spelling of a unit: a known spelling."""
    code_groups: dict[str, Annotated[Source, _declare_short_forms(Source | str)]] = Field(default_factory=dict)
    """For a code system, a file with the columns `code` and `group`."""
    absent: StringList = Field(default_factory=list)
    """Optional features that this site does not have."""
    skip_months: list[Annotated[str, StringConstraints(pattern=r"^\d{4}-\d\d$")]] = Field(default_factory=list)
    """Months with a known gap in a feed, like 2024-03. Their stays get no risk."""
    outcomes: dict[str, Sources] = Field(default_factory=dict)
    """How this site records each outcome of kind `event`."""
    events: dict[str, Sources] = Field(default_factory=dict)
    """How this site records the event that the task's predictions count from."""
    edges: Edges = Field(default_factory=Edges)
    capacity: Capacity | None = None
    """Sets the tiers to what this site can act on. By default they are home's."""
    dictionaries: Sources = Field(default_factory=list)
    """Files with the columns `code` and `description`, and optionally `system`. They also name measurements."""
    matches: list[CodeMatch] = Field(default_factory=list)
    expected_rates: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=dict)
    """For an outcome, the site's own rate in this cohort."""
    accept: list[Acceptance] = Field(default_factory=list)
    messages: Messages = Field(default_factory=Messages)

    _directory: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def directory(self) -> Path:
        """The base directory of relative paths."""
        return self._directory

    def with_directory(self, directory: Path) -> Self:
        """Return a copy whose paths are relative to `directory`."""
        site = self.model_copy()
        site._directory = directory
        return site

    @property
    def sources(self) -> list[Source]:
        by_table = (*self.tables, *self.outcomes.items(), *self.events.items())
        table_sources = [source for _, sources in by_table for source in sources]
        return [*self.code_groups.values(), *self.dictionaries, *table_sources]

    def get_sources(self, table: str) -> list[Source]:
        """Return the sources of `table`: a key of `tables`, `dictionaries`, or like `outcomes.NAME`."""
        kind, _, name = table.partition(".")
        if kind == "dictionaries":
            return self.dictionaries
        if kind == "code_groups":
            return [self.code_groups[name]]
        if kind == "events":
            return self.events.get(name, [])
        return self.outcomes.get(name, []) if kind == "outcomes" else getattr(self.tables, table)

    def resolve_system(self, name: str) -> str:
        """Return the standard name of the code system that the site calls `name`."""
        renamed = {normalize_text(local): standard for local, standard in self.values.get("system", {}).items()}
        return normalize_system(renamed.get(normalize_text(name)) or name)

    @property
    def accepted(self) -> dict[tuple[str, str], str]:
        return {(acceptance.finding, acceptance.subject.casefold()): acceptance.reason for acceptance in self.accept}

    def to_utc(self, when: datetime | date, *, end_of_day: bool = False) -> datetime:
        """Convert a user's time to naive UTC, which all steps use."""
        if not isinstance(when, datetime):
            when = datetime.combine(when, time(23, 59, 59) if end_of_day else time())
        if when.tzinfo is None:
            when = when.replace(tzinfo=ZoneInfo(self.timezone), fold=1)
        return when.astimezone(UTC).replace(tzinfo=None)

    @property
    def end(self) -> datetime | None:
        return self.to_utc(self.extract_end, end_of_day=True) if self.extract_end else None

    @property
    def digest(self) -> str:
        """The hash of the settings that affect the data's meaning: not paths, date ranges or accepted findings."""
        sources = {"__all__": {"file", "folder", "database", "ignore", "row_count"}}
        whole_keys = ("extract_end", "outcomes_from", "history_from", "skip_months", "accept", "messages")
        excluded: dict[str, Any] = dict.fromkeys(whole_keys, True)
        excluded |= {key: {"__all__": sources} for key in ("tables", "outcomes", "events")}
        excluded |= {"dictionaries": sources, "source": {"path", "database", "database_schema"}}
        mapping = self.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
        return sha256(json.dumps(mapping, sort_keys=True).encode()).hexdigest()


SiteLike = Site | Mapping[str, Any] | StrPath


def load_site(source: SiteLike) -> Site:
    """Read and validate a site's mapping. Raises UsageError, with the line, if it is wrong.

    Args:
        source: The path of a site.yaml, or a dict with the same content. A file's paths are relative to its own
            directory, and a dict's to the working directory.

    >>> load_site({"timezone": "Europe/London", "tables": {"stays": "stays.csv"}}).tables.stays[0].file
    'stays.csv'
    """
    site = load_document(source, Site)
    return site.with_directory(Path(source).resolve().parent) if isinstance(source, str | PathLike) else site
