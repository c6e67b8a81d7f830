"""Normalizes headers and cells so that variant spellings compare equal, and parses exported numbers and dates."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import MINYEAR, date, datetime
from functools import lru_cache
from typing import Literal


@lru_cache(maxsize=4_096)  # each file of a glob has the same headers
def normalize_header(name: str) -> str:
    """Remove case, spaces and punctuation, which vary between exports."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def split_words(name: str) -> list[str]:
    """Split an identifier into lower-case words.

    >>> split_words("ICU_InTime")
    ['icu', 'in', 'time']
    """
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID\b)", " ", name).casefold())


def normalize_text(text: str) -> str:
    """Normalize case and whitespace, and remove any final full stop.

    >>> normalize_text(" Not  Done.")
    'not done'
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".") or text


NULL_MARKERS = ("NULL", "NA", "N/A", "NAN", "NAT", "#N/A", "\\N", "<NA>", ".", "-")
"""What databases and statistics programs write for an empty number, time, unit or category."""


DecimalMark = Literal["point", "comma"]

_BOUND = r"[<>≤≥]=?"
_THOUSANDS_SPACE = r" (?=\d{3}(?!\d))"
_DIGITS = rf"[+-]?[.,]?\d(?:[\d.,']|{_THOUSANDS_SPACE})*(?:[eE][+-]?\d+)?"
_CELL = re.compile(rf"({_BOUND})?\s*({_DIGITS})\s*(.*)", re.DOTALL)
# For each decimal mark, the pattern of a number and of its thousands separators.
_FORMATS: dict[DecimalMark, tuple[re.Pattern[str], str]] = {
    "point": (re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?([eE][+-]?\d+)?"), r"[, ']"),
    "comma": (re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?([eE][+-]?\d+)?"), r"[. ']"),
}


@dataclass(frozen=True)
class ParsedNumber:
    values: dict[DecimalMark, float]
    """The value under each decimal mark for which the text is valid."""
    bound: str | None
    suffix: str | None
    """The text after the digits, such as a unit."""

    @property
    def side(self) -> int:
        """-1 if the true value is strictly below the number, 1 if strictly above, else 0."""
        return {"<": -1, ">": 1}.get(self.bound or "", 0)

    @property
    def required_mark(self) -> DecimalMark | None:
        """The decimal mark of a number like `1,5`, which is valid under only one."""
        return next(iter(self.values)) if len(self.values) == 1 else None

    @property
    def likely_mark(self) -> DecimalMark | None:
        """The mark that occurs in a number like `1,200`, whose value depends on the decimal mark."""
        return min(self.values, key=lambda mark: abs(self.values[mark])) if len(set(self.values.values())) > 1 else None


def parse_number(cell: str) -> ParsedNumber | None:
    """Parse `cell`, or return None if it does not start with a finite number.

    >>> parse_number("<1,200 mg/L")
    ParsedNumber(values={'point': 1200.0, 'comma': 1.2}, bound='<', suffix='mg/L')
    """
    if not (match := _CELL.fullmatch(unicodedata.normalize("NFKC", cell).replace("−", "-"))):
        return None
    bound, digits, suffix = match.groups()
    values = {
        mark: float(re.sub(separators, "", digits).replace(",", "."))
        for mark, (pattern, separators) in _FORMATS.items()
        if pattern.fullmatch(digits)
    }
    return ParsedNumber(values, bound, suffix or None) if values and all(map(math.isfinite, values.values())) else None


DateOrder = Literal["day-first", "month-first"]
NUMERIC_DATE = re.compile(r"(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+(\d{4}|\d\d)")
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
# A column of numbers that has an empty cell is often saved with ".0" after each.
_YEAR_ONLY = re.compile(r"\d{4}(?:\.0)?")
_COMPACT_DATE = re.compile(r"(\d{4})(\d\d)(\d\d)(?:\.0)?")
_NUMBER_OR_WORD = re.compile(r"\d+|[^\W\d]+")
_MIDDLE_MONTH = 7  # so that an age from a year of birth is at most half a year out
_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
_SHORT_YEAR_FORMATS = ("%d %b %y", "%b %d %y")
_MONTHS = range(1, 13)
_UNAMBIGUOUS_DAYS = range(13, 32)


def infer_date_order(text: str) -> DateOrder | None:
    """Return the order of day and month, if only one order is valid for `text`.

    >>> infer_date_order("25/03/2024"), infer_date_order("04/03/2024")
    ('day-first', None)
    """
    if match := NUMERIC_DATE.fullmatch(text):
        if int(match[1]) in _UNAMBIGUOUS_DAYS and int(match[2]) in _MONTHS:
            return "day-first"
        if int(match[1]) in _MONTHS and int(match[2]) in _UNAMBIGUOUS_DAYS:
            return "month-first"
    return None


def is_ambiguous(text: str) -> bool:
    """Return whether the two orders of day and month give two different dates."""
    match = NUMERIC_DATE.fullmatch(text)
    return bool(match and int(match[1]) != int(match[2]) and int(match[1]) in _MONTHS and int(match[2]) in _MONTHS)


def parse_date(text: str, order: DateOrder | None, *, birth: bool) -> date | None:
    """Parse `text`, or return None. A `birth` may be a year only, but its year must have four digits.

    >>> print(parse_date("04/03/24", "day-first", birth=False), parse_date("1961", None, birth=True))
    2024-03-04 1961-07-01
    """
    if _ISO_DAY.fullmatch(text):  # far quicker than strptime
        with suppress(ValueError):
            return date.fromisoformat(text)
    if birth and _YEAR_ONLY.fullmatch(text):
        return date(max(int(text[:4]), MINYEAR), _MIDDLE_MONTH, 1)
    if match := NUMERIC_DATE.fullmatch(text):
        year = "%Y" if birth or len(match[3]) == 4 else "%y"
        formats: tuple[str, ...] = (f"%d %m {year}" if order == "day-first" else f"%m %d {year}",)
    else:
        formats = _DATE_FORMATS + (() if birth else _SHORT_YEAR_FORMATS)
    compact = _COMPACT_DATE.fullmatch(text)
    parts = compact.groups() if compact else _NUMBER_OR_WORD.findall(text)
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(" ".join(parts), date_format).date()
    return None
