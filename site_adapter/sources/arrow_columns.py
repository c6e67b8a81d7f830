"""Converts the Arrow arrays and Python values that loaders produce into columns of cells.

Text is trimmed, and a blank or NaN cell becomes null. Nothing else is interpreted, with one exception that saves most
of the work on a large file: a batch of ISO 8601 times with no offset has only one meaning, so it becomes timestamps.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from site_adapter.sources.cells import MIN_TIMESTAMP_LENGTH, from_dictionary

_TIMESTAMP = pa.timestamp("us")
_DURATION = pa.duration("us")
_NULL_STRING = pa.scalar(None, pa.large_string())
_EMPTY_STRING = pa.scalar("", pa.large_string())
_NAN_TYPES = (float, np.floating, np.datetime64, np.timedelta64)
_PADDING = " \t\xa0"
_MAX_DECIMAL_DIGITS = 38  # in Polars
_DAYS_PER_MONTH = 30  # as SQL counts a month in an interval
_MICROSECONDS_PER_DAY = 86_400_000_000


def from_arrow(array: pa.Array | pa.ChunkedArray, text_type: pl.Categorical) -> pl.Series:
    """Convert one batch of a column. Text gets the categories of `text_type`.

    >>> from_arrow(pa.array([" a ", "", None]), pl.Categorical()).to_list()
    ['a', None, None]
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.null_count == len(array):
        return pl.Series(pa.nulls(len(array)))
    if pa.types.is_dictionary(array.type):
        if not _is_string(array.type.value_type) or _parse_iso_timestamps(array.dictionary) is not None:
            return from_arrow(array.dictionary_decode(), text_type)
        # A category that no row holds must not influence how the column is read.
        used = array.indices.dictionary_encode()
        return _encode_text(array.dictionary.cast(pa.large_string()).take(used.dictionary), used.indices, text_type)
    if not _is_string(array.type):
        typed = _normalize_type(array)
        if typed is None:
            return from_arrow(_format_objects(array.to_pylist()), text_type)
        return pl.Series(typed)
    array = array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array
    if (timestamps := _parse_iso_timestamps(array)) is not None:
        return pl.Series(timestamps)
    encoded = array.dictionary_encode()
    return _encode_text(encoded.dictionary.cast(pa.large_string()), encoded.indices, text_type)


def to_arrow(values: Sequence[Any] | pd.Series) -> pa.Array:
    """Convert Python values. A column that mixes numbers, words and times, as a spreadsheet's does, becomes text."""
    if isinstance(values, pd.Series):
        dtype = values.dtype.categories.dtype if isinstance(values.dtype, pd.CategoricalDtype) else values.dtype
        # Arrow rejects objects of mixed types, and would give a period as its ordinal.
        if dtype != np.dtype(object) and not isinstance(dtype, pd.PeriodDtype):
            return pa.array(values, from_pandas=True)
    cells = [None if _is_missing(value) else value for value in values]
    classes = {type(cell) for cell in cells if cell is not None}
    are_numbers = bool not in classes and all(issubclass(cls, Number) for cls in classes)
    if are_numbers or classes == {bool} or all(issubclass(cls, timedelta) for cls in classes):
        with suppress(OverflowError, pa.ArrowException):
            return pa.array(cells)
    return _format_objects(cells)


def _normalize_type(array: pa.Array) -> pa.Array | None:
    """Cast numbers and times to the types that the reader handles. Return None for any other type."""
    dtype = array.type
    if pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        return array
    if pa.types.is_floating(dtype):
        return pa.array(np.asarray(array), from_pandas=True)
    if pa.types.is_decimal(dtype) and 0 <= dtype.scale <= _MAX_DECIMAL_DIGITS:
        with suppress(pa.ArrowInvalid):
            return array.cast(pa.decimal128(_MAX_DECIMAL_DIGITS, dtype.scale))
    if pa.types.is_timestamp(dtype):
        return array.cast(pa.timestamp("us", "UTC" if dtype.tz else None), safe=False)
    if pa.types.is_date(dtype):
        return array.cast(pa.date32(), safe=False)
    if pa.types.is_duration(dtype):
        return array.cast(_DURATION, safe=False)
    if pa.types.is_interval(dtype):
        return pa.array([interval and _to_microseconds(*interval) for interval in array.to_pylist()], _DURATION)
    return None


def _is_string(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype))


def _parse_iso_timestamps(strings: pa.Array) -> pa.Array | None:
    first = strings[0].as_py() if len(strings) else None
    if first is not None and first[13:14] != ":":
        return None
    if (pc.min(pc.binary_length(strings)).as_py() or 0) >= MIN_TIMESTAMP_LENGTH:
        with suppress(pa.ArrowInvalid):
            strings.drop_null()[:1].cast(_TIMESTAMP)  # a cast that fails on every cell of a long column is slow
            return strings.cast(_TIMESTAMP)
    return None


def _encode_text(strings: pa.Array, indices: pa.Array, text_type: pl.Categorical) -> pl.Series:
    strings.validate(full=True)  # the Parquet reader accepts bytes that are not UTF-8
    trimmed = pc.utf8_trim(strings, _PADDING)
    return from_dictionary(pc.if_else(pc.equal(trimmed, _EMPTY_STRING), _NULL_STRING, trimmed), indices, text_type)


def _is_missing(value: Any) -> bool:
    return bool(
        value is None or value is pd.NA or value is pd.NaT or (isinstance(value, _NAN_TYPES) and value != value)
    )


def _format_objects(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else _format_object(value) for value in values], pa.large_string())


def _format_object(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value.tolist() if isinstance(value, np.ndarray) else value)


def _to_microseconds(months: int, days: int, nanoseconds: int) -> int:
    return (months * _DAYS_PER_MONTH + days) * _MICROSECONDS_PER_DAY + nanoseconds // 1_000
