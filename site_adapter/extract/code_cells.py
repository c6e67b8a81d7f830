"""Parses each distinct cell of a source of codes, and builds the rules on malformed and misclassified codes."""

import re
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Literal, NamedTuple

import polars as pl

from site_adapter.clinical.code_groups import Grouping, get_code_groups, load_primary_categories
from site_adapter.clinical.code_systems import (
    CODE_PATTERNS,
    FAMILIES,
    SPREADSHEET_DATE,
    Code,
    has_lost_zeros,
    normalize_code,
)
from site_adapter.extract.numbers import parse_counts
from site_adapter.extract.quantities import check_missing_markers
from site_adapter.extract.source_table import FALSE, Rule, SourceTable, to_condition
from site_adapter.findings import Severity
from site_adapter.sources.cells import is_numeric

_MAX_DATE_SHARE = 0.01  # a few real codes look like dates
_MAX_MALFORMED_SHARE = 0.1  # more indicate another system, and not typing errors
_MIN_VALID_SHARE = 0.8  # of the malformed cells, in another system, for that system to be suggested
_MIN_PROCEDURE_SHAPE_SHARE = 0.9  # of real ICD-9 diagnoses, about half have five digits or a letter
_MIN_UNKNOWN_SHARE = 0.15  # of the distinct codes; a hospital's own additions to ICD are far fewer
_MIN_UNKNOWN_COUNT = 3
_MAX_SYSTEM_LENGTH = 60  # characters shown in a finding

type CodeFault = Literal["date", "zeros", "malformed", "ungrouped"]


@dataclass(frozen=True)
class Vocabulary:
    """Assigns an index to each distinct code of an extract."""

    grouping: Grouping
    site_groups: dict[str, dict[str, list[str]]]
    indices: dict[Code, int] = field(default_factory=dict)

    def add_code(self, system: str, code: str, hierarchy: str | None) -> int:
        groups = self.site_groups.get(system, {}).get(code) or get_code_groups(system, code, hierarchy, self.grouping)
        return self.indices.setdefault(Code(system, code, tuple(groups)), len(self.indices))

    def is_ungrouped(self, system: str, code: str) -> bool:
        return system in self.site_groups and code not in self.site_groups[system]


class ParsedCode(NamedTuple):
    """One of the codes in a cell."""

    code: int | None
    """Its index in the vocabulary, or None if it is unusable."""
    fault: CodeFault | None


class CodeCell(NamedTuple):
    system: str
    text: str
    row_count: int
    codes: list[ParsedCode]

    @property
    def fault(self) -> CodeFault | None:
        """The fault of a usable code, if there is one, since the cell is then used."""
        return max(self.codes, key=lambda parsed: -1 if parsed.code is None else parsed.code).fault


@dataclass(frozen=True)
class CodeCells:
    distinct: list[CodeCell]
    indices: pl.Series
    """For each row of the table, its cell's index in `distinct`. Null if no kept row has that cell."""

    def match_rows(self, fault: CodeFault | None, system: str | None = None) -> pl.Expr:
        """Return the condition that a row has `fault` and `system`. None matches any."""
        is_match = [system in (None, cell.system) and (fault is None or fault == cell.fault) for cell in self.distinct]
        return to_condition(pl.Series(is_match)[self.indices]) if any(is_match) else FALSE


def parse_code_cells(table: SourceTable, vocabulary: Vocabulary) -> CodeCells:
    """Parse the cells of the kept rows, and add their codes to `vocabulary`."""
    keys = ["system", "code"]
    rows = table.select(system=table.get_text("system"), code=table.get_verbatim_text("code")).drop("row_id")
    # Codes are indexed in alphabetical order, so the order of the rows changes nothing.
    counts = rows.group_by("is_kept", *keys).len().filter("is_kept").sort(pl.col(keys).cast(pl.String))
    resolve_system = cache(table.site.resolve_system)
    separator = table.source.split
    cells = []
    for _, written_system, text, row_count in counts.iter_rows():
        system = resolve_system(written_system)
        items = [item.strip() for item in text.split(separator) if item.strip()] if separator else []
        codes = [
            _parse_code(vocabulary, system, item, table.source.hierarchy) for item in items or [text.strip() or text]
        ]
        cells.append(CodeCell(system, text, row_count, codes))
    matches = rows[keys].join(counts[keys].with_row_index(), on=keys, how="left", maintain_order="left")
    return CodeCells(cells, matches["index"])


def _parse_code(vocabulary: Vocabulary, system: str, text: str, hierarchy: str | None) -> ParsedCode:
    if re.fullmatch(SPREADSHEET_DATE, text):
        return ParsedCode(None, "date")
    # Fixed-width files pad a short diagnosis with dashes, as in `R05-`. No diagnosis ends in one.
    code = normalize_code(system, text.rstrip("-") if system in FAMILIES["diagnoses"] else text)
    if code is None:
        return ParsedCode(None, "zeros" if has_lost_zeros(system, text) else "malformed")
    fault: CodeFault | None = "ungrouped" if vocabulary.is_ungrouped(system, code) else None
    return ParsedCode(vocabulary.add_code(system, code, hierarchy), fault)


def apply_code_rules(table: SourceTable, cells: CodeCells) -> None:
    became_date = "The code was turned into a date."
    ungrouped = "The code is in no group, so it is its own."
    rules = [
        Rule(cells.match_rows("date"), "text-became-date", "code", became_date, error_share=_MAX_DATE_SHARE),
        Rule(cells.match_rows("ungrouped"), "code-ungrouped", "code", ungrouped, excludes_rows=False),
    ]
    for system, group in groupby(sorted(cells.distinct, key=lambda cell: cell.system), lambda cell: cell.system):
        system_cells = list(group)
        if system in CODE_PATTERNS:
            rules.append(_build_lost_zeros_rule(table, cells, system, system_cells))
            rules.append(_build_malformed_rule(cells, system, system_cells))
        else:
            _check_local_system(table, cells, system, system_cells)
    table.apply_rules(rules)
    _check_for_procedures(table, {cell.text for cell in cells.distinct if cell.system == "icd9cm"})


def _count_codes(cells: list[CodeCell]) -> int:
    return sum(cell.row_count * len(cell.codes) for cell in cells)


def _check_local_system(table: SourceTable, cells: CodeCells, system: str, system_cells: list[CodeCell]) -> None:
    if any(cell.text.startswith("-") for cell in system_cells):
        rows = table.select(number=parse_counts(table, "code")).filter("is_kept", cells.match_rows(None, system))
        check_missing_markers(table, "code", rows["row_id"], rows["number"], system)
    system = system[:_MAX_SYSTEM_LENGTH]
    problem = t"'{system}' is taken as a vocabulary of its own."
    table.add_finding("note", "system-local", "system", problem, _count_codes(system_cells))


def _build_lost_zeros_rule(table: SourceTable, cells: CodeCells, system: str, system_cells: list[CodeCell]) -> Rule:
    if is_numeric(table.columns["code"]) and system.startswith("icd9"):
        problem = t"The {system} codes arrive as numbers, which lose leading and trailing zeros."
        return Rule(cells.match_rows(None, system), "code-lost-zeros", "code", problem, "error")
    # One short code among others that kept their zeros is a typing error. Otherwise all have lost them.
    severity: Severity = "warning" if any(cell.text.startswith("0") for cell in system_cells) else "error"
    problem = t"The code is too short for {system}: it was probably saved as a number and lost its leading zeros."
    return Rule(cells.match_rows("zeros", system), "code-lost-zeros", "code", problem, severity)


def _build_malformed_rule(cells: CodeCells, system: str, system_cells: list[CodeCell]) -> Rule:
    malformed = [cell for cell in system_cells for parsed in cell.codes if parsed.code is None]
    problem = t"This is not a code of {system}."
    if other_systems := [
        name
        for name in CODE_PATTERNS
        if sum(bool(normalize_code(name, cell.text)) for cell in malformed) > _MIN_VALID_SHARE * len(malformed)
    ]:
        problem += t" It would fit {other_systems}."
    is_systematic = sum(cell.row_count for cell in malformed) > _MAX_MALFORMED_SHARE * _count_codes(system_cells)
    severity: Severity = "error" if is_systematic else "warning"
    return Rule(cells.match_rows("malformed", system), "code-malformed", "code", problem, severity)


def _check_for_procedures(table: SourceTable, icd9_codes: set[str]) -> None:
    """Report ICD-9 procedures that are mapped as diagnoses. Without its point, 38.93 looks like the diagnosis 3893."""
    code_count = len(icd9_codes)
    candidates = [code for code in icd9_codes if re.fullmatch(r"\d{2,4}", code)]
    if len(candidates) < max(_MIN_PROCEDURE_SHAPE_SHARE * code_count, _MIN_UNKNOWN_COUNT):
        return
    diagnoses = load_primary_categories()
    unknown_count = sum(code not in diagnoses for code in candidates)
    if unknown_count >= max(_MIN_UNKNOWN_SHARE * code_count, _MIN_UNKNOWN_COUNT):
        problem = t"{unknown_count:,} of the {code_count:,} icd9cm codes are no diagnosis, "
        problem += t"and they are spelled as procedures."
        table.add_finding("error", "system-suspect", "code", problem, unknown_count)
