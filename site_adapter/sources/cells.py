"""Columns of uninterpreted cells as Polars Series: text is Categorical, and typed values keep their type.

Each text column has its own categories, so text is interpreted once for each distinct cell, however long the column is:
compute on `get_categories(cells)`, then `broadcast` the result to the rows. Never compare a Categorical with a string,
since Polars adds that string to its categories.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

TIMESTAMP = pl.Datetime("us")
INSTANT = pl.Datetime("us", "UTC")
DURATION = pl.Duration("us")
MIN_TIMESTAMP_LENGTH = len("2024-03-04 10:15")  # a shorter cell may be a date, which is not the same as its midnight
_MAX_PYTHON_LOOP_LENGTH = 200
"""Up to this many strings, as in one patient's request, a Python loop is faster than starting a Polars query."""


def create_text_type() -> pl.Categorical:
    """Return a Categorical type that shares its categories with no other."""
    return pl.Categorical(pl.Categories.random())


def is_text(cells: pl.Series) -> bool:
    return isinstance(cells.dtype, pl.Categorical)


def is_numeric(cells: pl.Series) -> bool:
    return cells.dtype.is_numeric() or cells.dtype == pl.Boolean


def get_categories(text: pl.Series) -> pl.Series:
    """Return the distinct strings of a text column, in no defined order. After a filter, some may be in no row."""
    dtype = text.dtype
    assert isinstance(dtype, pl.Categorical)
    categories = dtype.categories
    if _MAX_PYTHON_LOOP_LENGTH not in categories:
        return categories.to_series().alias("cell")  # which loops in Python
    count = bisect_left(range(2**32), True, key=lambda index: index not in categories)  # Categories has no length
    return pl.int_range(count, dtype=pl.UInt32, eager=True).cat.to(dtype).cast(pl.String).alias("cell")


def broadcast(values: pl.Series, text: pl.Series) -> pl.Series:
    """Expand one value for each category of `text` to one for each row. An empty cell gives null.

    >>> sex = to_text(pl.Series(["f", None, "m", "f"]))
    >>> broadcast(get_categories(sex).str.to_uppercase(), sex).to_list()
    ['F', None, 'M', 'F']
    """
    return values[text.to_physical()]


def replace_categories(text: pl.Series, strings: pl.Series) -> pl.Series:
    """Return `text` with each category replaced by the string, or null, at its index in `strings`."""
    return broadcast(strings.cast(create_text_type()), text)


def map_text(text: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """Apply `function` once to each distinct cell."""
    return replace_categories(text, pl.Series([function(cell) for cell in get_categories(text)], dtype=pl.String))


def count_values(text: pl.Series) -> dict[str, int]:
    """Return the row count of each non-empty cell, by descending count and then alphabetically.

    >>> count_values(to_text(pl.Series(["b", None, "c", "a", "c"])))
    {'c': 2, 'a': 1, 'b': 1}
    """
    counts = [(cell, count) for cell, count in text.alias("cell").value_counts().rows() if cell is not None]
    return dict(sorted(counts, key=lambda pair: (-pair[1], pair[0])))


def match_pattern(strings: pl.Series, pattern: str) -> pl.Series:
    r"""Return whether each of `strings`, none of them null, matches `pattern` in full. `\d` means an ASCII digit."""
    pattern = pattern.replace(r"\d", "[0-9]")
    if len(strings) > _MAX_PYTHON_LOOP_LENGTH:
        return strings.str.contains(f"^(?:{pattern})$")
    fullmatch = re.compile(pattern).fullmatch
    return pl.Series([fullmatch(string) is not None for string in strings.to_list()], dtype=pl.Boolean)


def match_ignoring_case(strings: pl.Series, words: Collection[str]) -> pl.Series:
    """Return whether each string is one of `words`."""
    return match_pattern(strings, f"(?i){'|'.join(map(pl.escape_regex, words))}")


def parse_plain_numbers(strings: pl.Series) -> pl.Series:
    """Parse numbers as programs write them. Any other string gives null.

    >>> parse_plain_numbers(pl.Series(["1e3", "1,5", "inf"])).to_list()
    [1000.0, None, None]
    """
    numbers = strings.cast(pl.Float64, strict=False)
    return mask_values(numbers, ~numbers.is_finite())


def mask_values(values: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `values` with null wherever `mask` is true."""
    return values.set(mask, None) if mask.any() else values


def to_floats(numeric: pl.Series) -> pl.Series:
    """Convert a typed column. A 32-bit 0.1 goes through text, to become the 0.1 that a CSV file would give."""
    if numeric.dtype.is_decimal() or numeric.dtype == pl.Float32:
        numeric = numeric.cast(pl.String)
    return numeric.cast(pl.Float64)


def to_text(cells: pl.Series, text_type: pl.Categorical | None = None) -> pl.Series:
    """Format typed cells as a CSV file would hold them, in the categories of `text_type` if it is given."""
    if is_text(cells):
        if text_type is None or cells.dtype == text_type:
            return cells
        return broadcast(get_categories(cells).cast(text_type), cells)
    text_type = text_type or create_text_type()
    if cells.dtype in (pl.String, pl.Null):
        return cells.cast(text_type)
    encoded = cells.to_arrow().dictionary_encode()
    return from_dictionary(_format_values(encoded.dictionary), encoded.indices, text_type)


def from_dictionary(strings: pa.Array, indices: pa.Array, text_type: pl.Categorical) -> pl.Series:
    """Build a text column from the two parts of an Arrow dictionary array."""
    return pl.Series(strings).cast(text_type)[pl.Series(indices).cast(pl.UInt32)]


def _format_values(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        clocks = pc.replace_substring(values.cast(pa.timestamp("us")).cast(pa.string()), ".000000", "")
        return pc.replace_substring_regex(clocks, "$", "Z") if values.type.tz else clocks
    if pa.types.is_floating(values.type):
        return pa.array([str(number) for number in np.asarray(values)], pa.string())
    if pa.types.is_duration(values.type):  # Arrow would give a bare count of microseconds
        return pa.array([f"{seconds} s" for seconds in np.asarray(values) / np.timedelta64(1, "s")], pa.string())
    return values.cast(pa.large_string())


def concat_cells(parts: Sequence[pl.Series], text_type: pl.Categorical | None = None) -> pl.Series:
    """Concatenate columns. Different types become text, unless all are numeric. Integers keep every digit.

    >>> concat_cells([pl.Series([1]), pl.Series([2.5])]).to_list()
    [1.0, 2.5]
    """
    if len(parts) == 1:
        return parts[0]
    typed_parts = [part for part in parts if part.dtype != pl.Null]
    if not typed_parts:
        return pl.Series(dtype=pl.Null).clear(sum(map(len, parts)))
    if all(part.dtype == typed_parts[0].dtype for part in typed_parts):
        return pl.concat([part.cast(typed_parts[0].dtype) for part in parts])
    if all(map(_is_integral, typed_parts)):
        with suppress(pl.exceptions.InvalidOperationError):  # too long for 64 bits
            return pl.concat([part.cast(pl.Int64) for part in parts])
    elif all(map(is_numeric, typed_parts)):
        return pl.concat([to_floats(part) for part in parts])
    text_type = text_type or create_text_type()
    return pl.concat([to_text(part, text_type) for part in parts])


def _is_integral(cells: pl.Series) -> bool:
    return cells.dtype.is_integer() or (isinstance(cells.dtype, pl.Decimal) and cells.dtype.scale == 0)


def mask_markers(cells: pl.Series, markers: Collection[str]) -> pl.Series:
    """Empty the cells that hold one of a source's `missing` markers. A number or a time matches in any format."""
    if not markers:
        return cells
    text = to_text(cells)
    categories = get_categories(text)
    normalized_markers = set(map(_normalize_marker, markers))
    is_marker = pl.Series([_normalize_marker(cell) in normalized_markers for cell in categories], dtype=pl.Boolean)
    if not is_marker.any():
        return cells
    if is_text(cells):
        return replace_categories(text, mask_values(categories, is_marker))
    return mask_values(cells, broadcast(is_marker, text))


def _normalize_marker(cell: str) -> object:
    with suppress(ValueError):
        return float(cell) if cell[-1:].isdigit() and "_" not in cell else cell.lower()
    with suppress(ValueError):
        return datetime.fromisoformat(cell) if len(cell) >= MIN_TIMESTAMP_LENGTH else cell.lower()
    return cell.lower()
