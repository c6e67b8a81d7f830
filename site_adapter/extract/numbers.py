"""Parses a column of numbers under the planned decimal mark, with any bounds and units in its cells."""

from dataclasses import dataclass

import polars as pl

from site_adapter.clinical.measurements import is_unit
from site_adapter.extract.source_table import (
    FALSE,
    FILE_INDEX,
    SYSTEMATIC_FAULT_SHARE,
    Rule,
    SourceTable,
    match_categories,
    to_condition,
)
from site_adapter.sources.cells import (
    broadcast,
    get_categories,
    is_numeric,
    mask_values,
    match_pattern,
    parse_plain_numbers,
    to_floats,
    to_text,
)
from site_adapter.text.parsing import NULL_MARKERS, ParsedNumber, parse_number

_MIN_OTHER_MARK_ROWS = 20  # this many with the other decimal mark are a file's format, and not typing errors
_PLACEHOLDERS = (999_999.0, 9_999_999.0, 99_999_999.0, 999_999_999.0)
"""Epic's ORD_NUM_VALUE is 9999999 for a result that is text. Other systems fill a field with more or fewer nines."""
_MAYBE_THOUSANDS = r"[<>=≤≥ +-]*[1-9]\d{0,2}[.,]\d{3}(\D.*)?"
_NO_SIDE = pl.lit(0, pl.Int8)
_DETAILS_SCHEMA = pl.Schema(
    {
        "index": pl.UInt32(),
        "value": pl.Float64(),
        "is_unreadable": pl.Boolean(),
        "is_bound": pl.Boolean(),
        "side": pl.Int8(),
        "unit": pl.String(),
        "required_mark": pl.String(),
        "likely_mark": pl.String(),
    }
)


@dataclass(frozen=True)
class ParsedNumbers:
    """Columns and conditions that are aligned with the rows of a `SourceTable`."""

    values: pl.Series
    """Null where there is no usable number."""
    is_unreadable: pl.Expr
    is_placeholder: pl.Expr
    """Whether the cell only marks a result that is not a number."""
    is_bound: pl.Expr = FALSE
    side: pl.Expr = _NO_SIDE
    """For a bound, `ParsedNumber.side`. Otherwise 0."""
    units: pl.Series | None = None
    """The text after each number. None if no cell has any."""

    def build_rules(self, column: str) -> list[Rule]:
        unreadable = "The value is not a number. It is counted apart from values that were not measured, and not used."
        placeholder = "The value is all nines, which marks a result that is no number, so it is not used."
        share = SYSTEMATIC_FAULT_SHARE
        return [
            Rule(self.is_unreadable, "number-unreadable", column, unreadable, error_share=share, excludes_rows=False),
            Rule(
                self.is_bound, "number-bound", column, "The value is a bound, like <0.01.", "note", excludes_rows=False
            ),
            Rule(self.is_placeholder, "number-placeholder", column, placeholder, excludes_rows=False),
        ]


def parse_numbers(table: SourceTable, column: str) -> ParsedNumbers:
    cells = table.columns[column]
    if not is_numeric(cells):
        return _parse_text(table, column)
    values = to_floats(cells)
    is_infinite, is_placeholder = values.is_infinite(), _is_placeholder(values)
    values = mask_values(values, is_infinite | is_placeholder)
    return ParsedNumbers(values, to_condition(is_infinite), to_condition(is_placeholder))


def parse_counts(table: SourceTable, column: str) -> pl.Series:
    """Parse offsets or positions, which only programs write. Any cell that is not a plain number gives null."""
    if table.has_column(column) and is_numeric(table.columns[column]):
        return to_floats(table.columns[column])
    text = table.get_verbatim_text(column)
    return broadcast(parse_plain_numbers(get_categories(text)), text)


def parse_quantity(cell: str) -> ParsedNumber | None:
    """Parse a number that is followed by a known unit, or by nothing.

    >>> parse_quantity("<5 mg/dL").side, parse_quantity("5 apples")
    (-1, None)
    """
    number = parse_number(cell)
    return number if number and (not number.suffix or is_unit(number.suffix)) else None


def _is_placeholder(values: pl.Series) -> pl.Series:
    is_large = (values >= _PLACEHOLDERS[0]) | (values <= -_PLACEHOLDERS[0])
    return values.abs().is_in(_PLACEHOLDERS) if is_large.any() else is_large


def _parse_text(table: SourceTable, column: str) -> ParsedNumbers:
    """Parse each distinct cell once: plain numbers in bulk, and the others in Python."""
    text = table.get_verbatim_text(column)
    categories = get_categories(text)
    values = parse_plain_numbers(categories)
    if table.source.decimal == "comma":
        values = mask_values(values, categories.str.contains(".", literal=True))
    if not values.has_nulls():
        is_placeholder = _is_placeholder(values)
        values = mask_values(values, is_placeholder)
        return ParsedNumbers(broadcast(values, text), FALSE, match_categories(text, is_placeholder))

    used_indices = text.to_physical().unique().drop_nulls()
    indices = used_indices.filter(values[used_indices].is_null())
    configured_mark = table.raw.source.decimal
    parsed: list[tuple[object, ...]] = []
    for index, cell in zip(indices, categories[indices], strict=True):
        number = parse_quantity(cell)
        # A number that is valid under only one mark is read by that mark, unless site.yaml sets `decimal`.
        mark = configured_mark or (number and number.required_mark) or table.source.decimal or "point"
        if number and mark in number.values:
            marks = (number.required_mark, number.likely_mark)
            parsed.append((index, number.values[mark], False, bool(number.bound), number.side, number.suffix, *marks))
        else:
            parsed.append((index, None, cell.upper() not in NULL_MARKERS, False, 0, None, None, None))
    details = pl.DataFrame(parsed, _DETAILS_SCHEMA, orient="row")
    cells = values.to_frame("plain").with_row_index().join(details, on="index", how="left", maintain_order="left")
    if not configured_mark:
        _report_ambiguous_marks(table, column, cells)
    values = cells["plain"].fill_null(cells["value"])
    is_placeholder = _is_placeholder(values) & ~cells["is_bound"].fill_null(False)
    return ParsedNumbers(
        values=broadcast(mask_values(values, is_placeholder), text),
        is_unreadable=match_categories(text, cells["is_unreadable"]),
        is_placeholder=match_categories(text, is_placeholder),
        is_bound=match_categories(text, cells["is_bound"]),
        side=pl.lit(broadcast(cells["side"].fill_null(0), text)) if (cells["side"] != 0).any() else _NO_SIDE,
        units=broadcast(to_text(cells["unit"]), text) if cells["unit"].count() else None,
    )


def _report_ambiguous_marks(table: SourceTable, column: str, cells: pl.DataFrame) -> None:
    """Report cells with the other decimal mark. They change no other cell, but can show that some are ambiguous."""
    text = table.get_verbatim_text(column)
    expected_mark = table.source.decimal or "point"
    has_other_mark = match_categories(text, cells["required_mark"] != expected_mark)
    has_thousands = match_categories(text, cells["likely_mark"] != expected_mark)
    if has_other_mark is FALSE and has_thousands is FALSE:
        return
    other_mark_count = table.select(matches=has_other_mark).select(pl.col("matches").sum().over(FILE_INDEX)).to_series()
    rules = []
    if table.source.decimal:
        problem = t"The decimal mark is not a {expected_mark}, as in the rest of the source. "
        problem += t"The number is read by its own."
        rules.append(Rule(has_other_mark, "number-mark", column, problem, excludes_rows=False))
        has_thousands &= other_mark_count > 0
    may_have_thousands = match_categories(text, match_pattern(get_categories(text), _MAYBE_THOUSANDS))
    is_ambiguous = has_thousands | (may_have_thousands & (other_mark_count >= _MIN_OTHER_MARK_ROWS))
    problem = t"A number written like 1,200 is ambiguous here: the mark could be decimal or for thousands."
    table.apply_rules([*rules, Rule(is_ambiguous, "number-ambiguous", column, problem, "error", excludes_rows=False)])
