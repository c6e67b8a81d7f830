"""The reading plan: every decision about a site's sources that is made before a row is read.

`onboarding` proposes it from the data, `fit` and `train` freeze it, and `extract` follows it. A row's meaning therefore
depends only on that row and the plan. Settings in site.yaml always take precedence.
"""

from datetime import date
from typing import Literal

from pydantic import Field

from bundle.strict import StrictModel
from site_adapter.findings import format_list
from site_adapter.text.parsing import DateOrder, DecimalMark

ALL_ROWS = ""
"""The only subject of a table whose rows have no measurement name or code system."""


class Dialect(StrictModel):
    """The settings by which a source's bytes are parsed into cells."""

    encoding: str | None = None
    other_encodings: dict[str, str] = Field(default_factory=dict)
    """The encoding of each file of a glob that does not use `encoding`, by file name."""
    separator: str | None = None
    types: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each text file of a query, the SQL type of each column that the query computes with."""
    standard_codes: dict[str, dict[str, bool]] = Field(default_factory=dict)
    """For each OMOP domain and record type, whether its source values are ICD or CPT codes."""


class UnusedColumn(StrictModel):
    """A column that is not read, with the reason why that is safe."""

    reason: Literal["ignored", "harmless", "constant", "nothing shown"]
    """A later extract can invalidate the last two reasons, so those columns are checked on every run."""
    digest: str | None = None
    """The hash of a constant column's value."""


class SourcePlan(StrictModel):
    table: str
    name: str
    """Its index under its table in site.yaml, or the name of a warehouse's feed."""
    label: str = ""
    """Its display name when the plan was made."""
    dialect: Dialect = Field(default_factory=Dialect)
    columns: dict[str, str] = Field(default_factory=dict)
    """The header of each standard column."""
    in_some_files: list[str] = Field(default_factory=list)
    """The standard names that not every file has."""
    subjects: list[str] = Field(default_factory=list)
    """The measurement names or code systems that it contains."""
    unused: dict[str, UnusedColumn] = Field(default_factory=dict)
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    day_origin: date | None = None
    births_are_day_counts: bool = False
    """If false, a birth like 1961 is a year."""
    exact_times: dict[str, list[str]] = Field(default_factory=dict)
    """For each time column, the subjects whose midnight is a real time. For the others it denotes a date only."""
    dated_times: dict[str, list[str]] = Field(default_factory=dict)
    """The date-only subjects that were observed in the data."""
    timed_systems: list[str] = Field(default_factory=list)
    """The billing systems whose times are trusted. Codes of the others become available at discharge."""
    discharge_systems: list[str] = Field(default_factory=list)
    """The untrusted billing systems that were observed in the data."""

    def describe_by_topic(self) -> dict[str, str]:
        def format_subjects(subjects: list[str]) -> str:
            return "" if subjects == [ALL_ROWS] else f" of {format_list(subjects)}"

        formats = [
            self.dialect.encoding,
            self.dialect.separator and f"separator {self.dialect.separator!r}",
            self.decimal and f"decimal {self.decimal}",
            self.date_order and f"dates {self.date_order}",
            f"days counted from {self.day_origin}" if self.day_origin else None,
        ]
        timing = [
            f"midnight is a date alone in {name}{format_subjects(subjects)}"
            for name, subjects in self.dated_times.items()
            if subjects
        ]
        if self.discharge_systems:
            timing.append(f"codes{format_subjects(self.discharge_systems)} count from discharge")
        columns = [name if name == header else f"{name} = {header}" for name, header in self.columns.items()]
        return {
            "columns": ", ".join(columns),
            "unused": ", ".join(header for header, column in self.unused.items() if column.reason != "ignored"),
            "ignored": ", ".join(header for header, column in self.unused.items() if column.reason == "ignored"),
            "spelling": ", ".join(filter(None, formats)),
            "times": "; ".join(timing),
        }


class Plan(StrictModel):
    sources: list[SourcePlan] = Field(default_factory=list)
    warehouse: Dialect = Field(default_factory=Dialect)
    codes_diagnoses_in_icd: bool = False
    """If true, a patient with no diagnosis has no comorbidity. Otherwise comorbidity is unknown."""
    partial: bool = False
    """Whether it has only the sources' date order and time patterns, as after a migration. A proposal completes it."""

    def get_source_plan(self, table: str, name: str) -> SourcePlan | None:
        return next((source for source in self.sources if (source.table, source.name) == (table, name)), None)

    def describe_decisions(self) -> list[tuple[str, str, str, str]]:
        """Return a (table, source label, topic, decision) row for each decision, for display."""
        return [
            (source.table, source.label, *topic)
            for source in self.sources
            for topic in source.describe_by_topic().items()
            if topic[1]
        ]
