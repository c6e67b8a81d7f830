"""The data model of a draft site.yaml. A guess is certain only if a name and the cells under it agree."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ColumnGuess:
    header: str
    is_certain: bool = False


@dataclass
class DraftSource:
    file: str
    columns: dict[str, ColumnGuess]
    settings: dict[str, object] = field(default_factory=dict)
    """Its other keys in site.yaml, which are never certain."""
    wide: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    sql: str | None = None
    """A query, if the file cannot be read directly."""
    caveat: str = ""
    """The reason why the file may not belong to its table."""
    notes: list[str] = field(default_factory=list)

    @property
    def headers(self) -> dict[str, str]:
        return {name: guess.header for name, guess in self.columns.items()}

    @property
    def uncertain_columns(self) -> list[str]:
        return [name for name, guess in self.columns.items() if not guess.is_certain]


@dataclass(frozen=True)
class DraftMeasurement:
    names: list[str]
    unit: str | None
    labels: list[str]
    """A dictionary's descriptions of `names`."""
    caveats: list[str]
    duplicates: list[str]
    """Its names in other files, which are omitted."""


@dataclass(frozen=True)
class DraftValueMap:
    mapping: dict[str, str]
    unmapped: list[str] = field(default_factory=list)
    """The values without a guess. Mapping them to null would drop them silently."""
    is_certain: bool = False


@dataclass
class Draft:
    warehouse: dict[str, str] | None = None
    admission_types: list[str] = field(default_factory=list)
    """The admission codes in a MEDS data set."""
    has_synthetic_dates: bool = False
    tables: dict[str, list[DraftSource]] = field(default_factory=dict)
    dictionaries: list[DraftSource] = field(default_factory=list)
    outcomes: dict[str, list[DraftSource]] = field(default_factory=dict)
    events: dict[str, list[DraftSource]] = field(default_factory=dict)
    measurements: dict[str, DraftMeasurement] = field(default_factory=dict)
    unmatched_names: list[str] = field(default_factory=list)
    """The most frequent measurement names that match nothing in the task."""
    values: dict[str, DraftValueMap] = field(default_factory=dict)
    unused_files: list[str] = field(default_factory=list)
    unreadable_files: list[str] = field(default_factory=list)

    def add_source(self, table: str, source: DraftSource) -> None:
        self.tables.setdefault(table, []).append(source)
