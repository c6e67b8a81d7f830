"""Reads the site's dictionaries, which describe its codes and measurement names, and its own code groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import polars as pl

from bundle.task import Task
from site_adapter.clinical.code_systems import normalize_code, normalize_system
from site_adapter.config.layouts import build_layouts
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site, Tables
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.source_table import SourceTable
from site_adapter.findings import FindingCollector
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.opening import open_sources
from site_adapter.text.parsing import normalize_text

ANY_SYSTEM = ""


@dataclass(frozen=True)
class Dictionary:
    entries: dict[tuple[str, str], str]
    """Descriptions by system, or ANY_SYSTEM, and normalized code."""

    def describe_code(self, system: str, code: str) -> str | None:
        return self.entries.get((system, code)) or self.entries.get((ANY_SYSTEM, code))

    def describe_measurement(self, name: str) -> str | None:
        """Return the description of `name` in any system, since a measurement name belongs to none."""
        code = normalize_code(ANY_SYSTEM, name) or name
        return self.entries.get((ANY_SYSTEM, code)) or self._descriptions_by_code.get(code)

    @cached_property
    def _descriptions_by_code(self) -> dict[str, str]:
        return {code: description for (_, code), description in reversed(self.entries.items())}

    @cached_property
    def codes_by_description(self) -> dict[str, list[str]]:
        codes: dict[str, list[str]] = {}
        for (_, code), description in self.entries.items():
            codes.setdefault(normalize_text(description), []).append(normalize_text(code))
        return codes


@dataclass(frozen=True)
class Lookups:
    """The reference tables, which are the same for every patient."""

    dictionary: Dictionary
    own_groups: dict[str, dict[str, list[str]]]
    """Each code's groups, for each system under `code_groups` in site.yaml."""


def read_site_lookups(task: Task, site: Site, plan: Plan, collector: FindingCollector) -> Lookups:
    """Read only the reference tables, for a caller that then reads one patient at a time."""
    site = site.model_copy(update={"source": None, "tables": Tables(), "outcomes": {}, "events": {}})
    with open_scratch_database(None) as db:
        sources = open_sources(db, task, site, {}, plan, collector)
        return read_lookups(ExtractReader(sources, plan, build_layouts(task, site)))


def read_lookups(reader: ExtractReader) -> Lookups:
    entries: dict[tuple[str, str], str] = {}
    for table in reader.open_tables("dictionaries"):
        entries = read_dictionary_entries(table) | entries
        table.close()
    return Lookups(Dictionary(entries), _read_code_groups(reader))


def read_dictionary_entries(table: SourceTable) -> dict[tuple[str, str], str]:
    """Read one source. Of two descriptions of one code, the first in alphabetical order wins."""
    resolve_system = cache(table.site.resolve_system)
    entries: dict[tuple[str, str], str] = {}
    columns = (table.get_text("system"), table.get_text("code"), table.get_verbatim_text("description"))
    for written_system, code, description in _get_distinct_rows(*columns):
        if code and description:
            system = resolve_system(written_system) if written_system else ANY_SYSTEM
            key = (system, normalize_code(system, code) or code)
            entries[key] = min(description, entries.get(key, description))
    return entries


def _read_code_groups(reader: ExtractReader) -> dict[str, dict[str, list[str]]]:
    groups_by_system: dict[str, dict[str, list[str]]] = {}
    for name in reader.site.code_groups:
        system = normalize_system(name)
        groups = groups_by_system[system] = {}
        for table in reader.open_tables(f"code_groups.{name}"):
            pairs = _get_distinct_rows(table.get_verbatim_text("code"), table.get_text("group"))
            for code, group in sorted((code, group) for code, group in pairs if code and group):
                groups.setdefault(normalize_code(system, code) or code, []).append(f"{system}:{normalize_text(group)}")
            table.close()
    return groups_by_system


def _get_distinct_rows(*columns: pl.Series) -> Iterable[tuple[str | None, ...]]:
    return dict.fromkeys(zip(*(column.to_list() for column in columns), strict=True))
