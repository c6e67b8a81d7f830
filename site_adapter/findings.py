"""Findings of the checks, and the collector that accumulates them during one pipeline run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string.templatelib import Template, convert
from typing import Any, Literal, Self, TypedDict, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from site_adapter.finding_codes import ACCEPTABLE_CODES, DATE_DEPENDENT_CODES, FIXES, WARNING_PRIORITIES

Severity = Literal["error", "warning", "note"]
type Problem = str | Template
"""A constant sentence, or a t-string whose interpolations become `Finding.values`."""

MAX_ROWS_SHOWN = 10
MAX_FILES_SHOWN = 10
ROW_IDS_PER_FILE = 1 << 40
"""A row id is the file's index times this, plus the row number."""
_MAX_ITEMS_SHOWN = 8
_MAX_ITEM_LENGTH = 60  # characters of users' text in one item of a list


@dataclass(frozen=True)
class Finding:
    """One result of a check. `message` is rendered from the other fields."""

    code: str
    severity: Severity
    table: str
    column: str | None
    count: int
    rows: tuple[int, ...]
    """The first row numbers, as a spreadsheet shows them."""
    message: str
    file: str | None
    subject: str = ""
    """The name that `accept:` uses: a feature, feed or outcome, else a file or table."""
    accepted: str | None = None
    """The site's reason, if site.yaml accepts the finding."""
    size: float | None = None
    """The magnitude that orders findings with the same code, where `count` does not."""
    problem: str = ""
    """The description, without location or fix."""
    hint: str = ""
    """A suggestion that applies only to someone who can edit site.yaml."""
    values: dict[str, Any] = field(default_factory=dict, hash=False)
    """The values in `problem`, by name, as JSON types. Each is rounded or truncated as it is there."""

    @property
    def statement(self) -> str:
        """The message without its fix."""
        location = [self.file or self.table]
        if self.rows:
            remainder = f" and {self.count - len(self.rows):,} more" if self.count > len(self.rows) else ""
            location.append(f"row{'s' * (len(self.rows) > 1)} {', '.join(map(str, self.rows))}{remainder}")
        if self.column:
            location.append(f"column '{self.column}'")
        return f"{', '.join(location)}: {self.problem} {self.hint}".rstrip()

    def render_message(self, fix: str) -> Self:
        """Return a copy whose `message` ends with `fix`, which depends on the audience."""
        return replace(self, message=f"{self.statement} {fix}")

    def __str__(self) -> str:
        return f"{self.severity} {self.code}: {self.message}"


@dataclass(frozen=True)
class RowCounts:
    """The number of rows read from one source, and the number set aside under each finding code."""

    table: str
    source: str
    read: int
    set_aside: dict[str, int]

    @property
    def used(self) -> int:
        return self.read - sum(self.set_aside.values())


@dataclass(frozen=True)
class RowOrigin:
    """A file, query or DataFrame, with the header that it uses for each standard column name."""

    name: str
    first_row_id: int
    headers: dict[str, str] = field(default_factory=dict)


class FindingDetails(TypedDict, total=False):
    """The optional fields of a `Finding`."""

    column: str | None
    count: int
    rows: Sequence[int]
    file: str | None
    subject: str | None
    size: float | None
    hint: str


@dataclass
class FindingCollector:
    """Accumulates findings and row counts.

    >>> collector, unit = FindingCollector(), "furlong"
    >>> collector.add("error", "unit-unknown", "measurements", t"The unit '{unit}' is unknown.", rows=[7])
    >>> [(finding.statement, finding.values) for finding in collector.get_findings()]
    [("measurements, row 7: The unit 'furlong' is unknown.", {'unit': 'furlong'})]
    """

    accepted: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The site's reason to accept a finding, by code and case-folded subject."""
    findings: list[Finding] = field(default_factory=list)
    row_counts: list[RowCounts] = field(default_factory=list)
    origins: list[RowOrigin] = field(default_factory=list)

    def register_file(self, name: str) -> RowOrigin:
        """Reserve a range of row ids for a file."""
        self.origins.append(RowOrigin(name, len(self.origins) * ROW_IDS_PER_FILE))
        return self.origins[-1]

    def add(
        self, severity: Severity, code: str, table: str, problem: Problem, **details: Unpack[FindingDetails]
    ) -> None:
        column, file, size = details.get("column"), details.get("file"), details.get("size")
        subject = details.get("subject") or column or file or table
        reason = self.accepted.get((code, subject.casefold()))
        text, values = render_problem(problem)
        finding = Finding(
            code=code,
            severity="note" if reason else severity,
            table=table,
            column=column,
            count=int(details.get("count", 1)),
            rows=tuple(int(row) for row in details.get("rows", ())[:MAX_ROWS_SHOWN]),
            message="",
            file=file,
            subject=subject,
            accepted=reason,
            size=None if size is None else float(size),
            problem=text,
            hint=details.get("hint", ""),
            values=values,
        )
        fix = f"Accepted in site.yaml: {reason}" if reason else format_fix(severity, code, [subject])
        self.findings.append(finding.render_message(fix))

    def add_rows(
        self, severity: Severity, code: str, table: str, column: str | None, problem: Problem, row_ids: ArrayLike
    ) -> None:
        """Add one finding for each file that `row_ids` refer to."""
        if not np.size(row_ids):
            return
        distinct = np.unique(np.asarray(row_ids, np.int64))
        file_starts = np.flatnonzero(np.diff(distinct // ROW_IDS_PER_FILE)) + 1
        for in_file in np.split(distinct, file_starts)[:MAX_FILES_SHOWN]:
            self.add_row_sample(severity, code, table, column, problem, in_file[:MAX_ROWS_SHOWN].tolist(), len(in_file))

    def add_row_sample(
        self,
        severity: Severity,
        code: str,
        table: str,
        column: str | None,
        problem: Problem,
        row_ids: Sequence[int],
        count: int,
        subject: str | None = None,
    ) -> None:
        """Add one finding about `count` rows, of which `row_ids` are the first."""
        file_index = min(row_ids) // ROW_IDS_PER_FILE
        origin = self.origins[file_index]
        rows = sorted({row_id % ROW_IDS_PER_FILE for row_id in row_ids if row_id // ROW_IDS_PER_FILE == file_index})
        header = origin.headers.get(column, column) if column else None
        self.add(
            severity, code, table, problem, column=header, count=count, rows=rows, file=origin.name, subject=subject
        )

    def get_findings(self) -> list[Finding]:
        """Return the findings by importance, without those that an unknown date order makes meaningless."""
        unaccepted_codes = {finding.code for finding in self.findings if not finding.accepted}
        suppressed = DATE_DEPENDENT_CODES if unaccepted_codes & {"time-ambiguous", "dates-swapped"} else set()
        return sorted((finding for finding in self.findings if finding.code not in suppressed), key=get_sort_key)

    def has_errors(self, *tables: str) -> bool:
        """Return whether there is an error in any of `tables`, by default in any table."""
        return any(finding.severity == "error" and (not tables or finding.table in tables) for finding in self.findings)


def render_problem(problem: Problem) -> tuple[str, dict[str, Any]]:
    """Return the text of `problem`, and each interpolated value under the last name in its expression.

    A value holds no more than the text shows: an unrounded median or a list's tail may be one patient's data.

    >>> share, names = 0.2512, ["a", "b"]
    >>> render_problem(t"{share:.0%} of rows have {names}.")
    ("25% of rows have 'a', 'b'.", {'share': 0.25, 'names': ['a', 'b']})
    """
    text = ""
    values: dict[str, Any] = {}
    for part in Template(problem) if isinstance(problem, str) else problem:
        if isinstance(part, str):
            text += part
            continue
        name = part.expression.rpartition(".")[2]
        value = part.value.item() if isinstance(part.value, np.generic) else part.value
        if isinstance(value, list | tuple):
            text += format_list(value)
            values[name] = _truncate_items(value, _MAX_ITEMS_SHOWN)
        else:
            text += (shown := format(convert(value, part.conversion), part.format_spec))
            values[name] = _parse_shown_number(shown) if type(value) in (int, float) else shown
    return text, values


def _parse_shown_number(text: str) -> float | None:
    """Parse a formatted number such as `1,200` or `25%`. JSON has no NaN or infinity, so those give None."""
    digits = text.replace(",", "").replace("%", "e-2")
    if "nan" in digits or "inf" in digits:
        return None
    return int(digits) if digits.lstrip("-").isdigit() else float(digits)


def _truncate_items(items: Sequence[object], max_count: int) -> list[str]:
    return [str(item)[:_MAX_ITEM_LENGTH] for item in items[:max_count]]


def format_fix(severity: Severity, code: str, subjects: Sequence[str]) -> str:
    """Return the end of the message of one or more findings with `code`."""
    fix = f"Fix: {FIXES[code]}"
    if code not in ACCEPTABLE_CODES or severity != "error":
        return fix
    names = ", ".join(f"'{subject}'" for subject in subjects)
    return f"{fix} If the data is right, say so under `accept:`, with the subject{'s' * (len(subjects) > 1)} {names}."


def strip_fix(message: str) -> str:
    """Return `message` without its fix.

    >>> strip_fix(f"It is empty. {format_fix('error', 'feature-empty', ['lactate'])}")
    'It is empty.'
    """
    start = max(message.rfind(f" Fix: {fix}") for fix in FIXES.values())
    return message[:start] if start >= 0 else message


def get_sort_key(finding: Finding) -> tuple[int, int, int, float, int]:
    """Order by severity, then causes before consequences, then by descending magnitude."""
    priority = WARNING_PRIORITIES.get(finding.code, 0) if finding.severity == "warning" else 0
    severity = get_args(Severity).index(finding.severity)
    return severity, priority, list(FIXES).index(finding.code), -(finding.size or 0), -finding.count


def format_list(items: Sequence[object], max_count: int = _MAX_ITEMS_SHOWN) -> str:
    """Quote the first `max_count` items, and count the rest.

    >>> format_list(["a", "b", "c"], 2)
    "'a', 'b' and 1 more"
    """
    shown = ", ".join(f"'{item}'" for item in _truncate_items(items, max_count))
    return f"{shown} and {len(items) - max_count} more" if len(items) > max_count else shown
