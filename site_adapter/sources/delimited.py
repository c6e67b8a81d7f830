"""Tokenises delimited text as people save it: any separator, a title above the header, blank or short rows.

It uses Arrow, which reports each row of another width. The Polars CSV reader pads a truncated row silently, reads a
file with CR line ends as empty, and quotes cells in its errors.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bundle.arrays import Integers, Mask
from bundle.limits import LIMITS, MB
from site_adapter.concurrency import prefetch_map
from site_adapter.findings import MAX_ROWS_SHOWN
from site_adapter.sources.relations import ShortRows, SourceError
from site_adapter.text.parsing import normalize_header

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50
_MAX_HEADER_CHARACTERS = 100_000  # of a line; the csv module rejects a longer cell
_BATCH_BYTES = 4 * MB
_REPEATED_HEADER_CELLS = 3  # a row that starts with this many of the header's cells is a repeated header
_MAX_ROW_SEPARATORS = 100  # a line with this many separators is a row, however wide the header is


@dataclass(frozen=True)
class Header:
    separator: str
    row_index: int
    cells: list[str]
    row_width: int
    """The most common cell count below it. Some programs end each row with a separator, and others omit empty cells."""


def find_header(text: str, expected_headers: Collection[str], planned_separator: str | None) -> Header:
    r"""Find the row with the most `expected_headers`. Another separator wins over the planned one only with more.

    >>> find_header("Lab export\nid;value\n1;2\n", ["id"], None)
    Header(separator=';', row_index=1, cells=['id', 'value'], row_width=2)
    """
    expected = set(map(normalize_header, expected_headers))
    lines = [line[:_MAX_HEADER_CHARACTERS] for line in text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]]
    candidates = []
    used_separators = [separator for separator in _SEPARATORS if any(separator in line for line in lines)]
    for separator in used_separators or _SEPARATORS:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]
        width_counts = Counter(map(len, rows))
        for row_index, row in enumerate(rows):
            names = {normalize_header(cell) for cell in row if cell.strip()}
            rank = (
                len(names & expected),
                separator == planned_separator and len(row) > 1,
                (len(row) > 1) * width_counts[len(row)],
                len(names),
                -row_index,
            )
            candidates += [(rank, separator, row_index, rows)] if names else []
    if not candidates:
        raise SourceError("table-empty", "The file is empty.")
    _, separator, row_index, rows = max(candidates)
    cells = rows[row_index]
    if len(cells) > LIMITS.columns:
        raise SourceError("file-too-large", f"It has more columns than the limit of {LIMITS.columns:,}.")
    width_counts = Counter(len(row) for row in rows[row_index:] if 0 < len(row) <= LIMITS.columns)
    while not cells[-1].strip():
        cells.pop()
    return Header(separator, row_index, [cell.strip() for cell in cells], width_counts.most_common(1)[0][0])


@dataclass(frozen=True)
class _ParsedBatch[Batch]:
    batch: Batch
    row_count: int
    ragged_indices: Integers
    short_indices: Integers


class DelimitedReader:
    """Reads one file's rows, in a single pass."""

    def __init__(
        self,
        blocks: Iterator[str],
        expected_headers: Collection[str],
        planned_separator: str | None,
        *,
        is_workbook: bool = False,
    ) -> None:
        head = ""
        for block in blocks:
            head += block
            if head.count("\n") >= _MAX_TITLE_ROWS:
                break
        self.header = find_header(head, expected_headers, planned_separator)
        self.headers = [cell for cell in self.header.cells if cell]  # a column with no header is omitted
        self.first_row = self.header.row_index + 2
        self.short = ShortRows()  # complete once all batches are read
        skipped_count = self.header.row_index + 1
        self._blocks = chain(head.split("\n", skipped_count)[skipped_count:], blocks)
        self._is_workbook = is_workbook  # there, a multi-line cell is never caused by a stray quote
        self._ends_with_newline = True
        self._ends_in_quotes = False

    def read_batches[Batch](self, convert: Callable[[list[pa.Array]], Batch]) -> Iterator[Batch]:
        """Yield `convert(columns)` for each batch. Blank rows are included, so that row numbers are consecutive."""
        row = self.first_row
        ragged_rows: list[int] = []
        for parsed in prefetch_map(lambda text: self._parse_batch(text, convert), self._split_batches()):
            ragged_rows += (row + parsed.ragged_indices[:MAX_ROWS_SHOWN]).tolist()
            short_rows = [*self.short.first, *(row + parsed.short_indices[:MAX_ROWS_SHOWN]).tolist()]
            self.short = ShortRows(short_rows[:MAX_ROWS_SHOWN], self.short.count + len(parsed.short_indices))
            row += parsed.row_count
            if len(ragged_rows) >= MAX_ROWS_SHOWN:
                break
            yield parsed.batch
        if ragged_rows:
            problem = f"The row does not fit the header's {len(self.header.cells)} columns."
            raise SourceError("row-ragged", problem, ragged_rows[:MAX_ROWS_SHOWN])
        if self._ends_in_quotes:
            raise SourceError("row-ragged", "A quote in the row is never closed.", [row - 1])
        # If other rows are short too, the exporter omits trailing empty cells, and the file is not truncated.
        if not self._ends_with_newline and self.short.first == [row - 1]:
            raise SourceError("file-cut", "The file ends in the middle of a row.", [row - 1])

    def _split_batches(self) -> Iterator[bytes]:
        """Yield the text in batches that end between rows, and never inside a quoted cell."""
        buffer: list[bytes] = []
        size = 0
        for block in filter(None, self._blocks):
            self._ends_with_newline = block.endswith("\n")
            buffer.append(block.encode() + b"\n" * (not self._ends_with_newline))
            size += len(buffer[-1])
            if size >= _BATCH_BYTES:
                text = self._strip_spaces_before_quotes(b"".join(buffer))
                end = self._find_last_row_end(text)
                if end:
                    yield text[:end]
                buffer, size = [text[end:]], len(text) - end
                if size >= _BATCH_BYTES:  # no real cell is this long
                    break
        if size:
            text = self._strip_spaces_before_quotes(b"".join(buffer))
            self._ends_in_quotes = not self._has_closed_quotes(text)
            yield text + b'"\n' * self._ends_in_quotes

    def _strip_spaces_before_quotes(self, text: bytes) -> bytes:
        if b'"' not in text or b' "' not in text:
            return text
        separator = re.escape(self.header.separator)
        return re.sub(rf'({separator}) +"(?!"[^{separator}\n])'.encode(), rb'\1"', text)

    def _has_closed_quotes(self, lines: bytes) -> bool:
        """Return whether `lines`, which start with a row, also end with one. A quote inside a cell is plain text."""
        if b'"' not in lines:
            return True
        terminators = rf"{re.escape(self.header.separator)}\n"
        cell = rf'(?:"(?:[^"]|"")*")?(?:[^"{terminators}][^{terminators}]*)?'
        return bool(pc.match_substring_regex(pa.scalar(lines), rf"^(?:{cell}[{terminators}])*$").as_py())

    def _find_last_row_end(self, lines: bytes) -> int:
        """Return the offset after the last complete row. Inside a quoted cell, every quote but the first is doubled."""
        end = len(lines)
        for _ in self.header.cells:
            if self._has_closed_quotes(lines[:end]):
                return end
            opening_quote = lines[:end].replace(b'""', b"  ").rfind(b'"')
            end = lines.rfind(b"\n", 0, opening_quote) + 1
        return end if self._has_closed_quotes(lines[:end]) else 0

    def _parse_batch[Batch](self, text: bytes, convert: Callable[[list[pa.Array]], Batch]) -> _ParsedBatch[Batch]:
        headers = self.header.cells
        columns, widths, is_ragged = _tokenize_rows(text, self.header)
        row_count = len(widths)
        if b'"' in text and not self._is_workbook and text.count(b"\n") != row_count:
            is_ragged = is_ragged | self._find_quoted_rows(columns, row_count)
        short_indices = np.flatnonzero((widths > 1) & (widths < len(headers)))
        if len(short_indices):  # a blank line is not a short row
            is_filled = np.any([np.asarray(column.take(short_indices).is_valid()) for column in columns], axis=0)
            short_indices = short_indices[is_filled]
        columns = [column for column, header in zip(self._mask_header_rows(columns), headers, strict=True) if header]
        return _ParsedBatch(convert(columns), row_count, np.flatnonzero(is_ragged), short_indices)

    def _find_quoted_rows(self, columns: list[pa.Array], row_count: int) -> Mask:
        """Find multi-line cells in which a line looks like a whole row, which indicates a stray quote."""
        separator = re.escape(self.header.separator)
        separator_count = min(len(columns) - 1, _MAX_ROW_SEPARATORS)
        return _match_any_column(columns, rf"\n([^\n{separator}]*{separator}){{{separator_count}}}", row_count)

    def _mask_header_rows(self, columns: list[pa.Array]) -> list[pa.Array]:
        """Blank the rows that repeat the header, as concatenated files do."""
        is_header = np.ones(len(columns[0]), bool)
        for column, header in zip(columns[:_REPEATED_HEADER_CELLS], self.header.cells, strict=False):
            is_header &= np.asarray(pc.equal(column, header).fill_null(not header), bool)
            if not is_header.any():
                return columns
        return [pc.if_else(is_header, pa.scalar(None, column.type), column) for column in columns]


def _tokenize_rows(text: bytes, header: Header) -> tuple[list[pa.Array], Integers, Mask]:
    """Return a column for each header cell, each row's cell count, and whether it has text past the last column."""
    column_count = len(header.cells)
    irregular_rows: dict[int, list[pyarrow.csv.InvalidRow]] = {}

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        irregular_rows.setdefault(row.actual_columns, []).append(row)
        return "skip"

    # Arrow reads rows of one width at a time.
    parts = [_read_csv(text, header.separator, header.row_width, defer_row)]
    for width, rows in irregular_rows.items():
        if width > LIMITS.columns:
            parts.append([pa.nulls(len(rows), pa.string())] * column_count + [pa.array(["too wide"] * len(rows))])
        else:
            parts.append(_read_csv("".join(f"{row.text}\n" for row in rows).encode(), header.separator, width, None))
    widths = np.repeat([len(part) for part in parts], [len(part[0]) for part in parts])
    overflows = np.concatenate([_match_any_column(part[column_count:], r"\S", len(part[0])) for part in parts])
    padded = [
        part[:column_count] + [pa.nulls(len(part[0]), pa.string())] * (column_count - len(part)) for part in parts
    ]
    if not irregular_rows:
        return padded[0], widths, overflows
    irregular_indices = [row.number - 1 for rows in irregular_rows.values() for row in rows]
    order = np.argsort(np.concatenate([np.delete(np.arange(len(widths)), irregular_indices), irregular_indices]))
    columns = [pa.concat_arrays(column).take(order) for column in zip(*padded, strict=True)]
    return columns, widths[order], overflows[order]


def _read_csv(
    text: bytes, separator: str, width: int, on_other_width: Callable[[pyarrow.csv.InvalidRow], str] | None
) -> list[pa.Array]:
    names = [f"c{index}" for index in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_other_width
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False, null_values=[""], strings_can_be_null=True
        ),
    )
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _match_any_column(columns: Iterable[pa.Array], pattern: str, row_count: int) -> Mask:
    matches = np.zeros(row_count, bool)
    for column in columns:
        matches |= np.asarray(pc.match_substring_regex(column, pattern).fill_null(False), bool)
    return matches
