"""Serializes a tree of dataclasses, arrays and DataFrames to one .npz file, without pickle.

The tree is JSON, in which each array is a reference to an .npz entry. The dataclasses' type annotations define the
format, as pydantic reads them: `Annotated[int, Field(alias="key")]` keeps a stored key under a new field name, and
`ValidateAs` with `PlainSerializer` gives a field another stored representation. Any other change to a field of a
`Record` needs a migration.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import to_jsonable_python
from scipy.sparse import csr_array

from bundle.errors import UsageError
from bundle.files import replace_atomically
from bundle.release import format_upgrade_message, get_release_version
from site_adapter.storage.migrations.archives import get_archive_format, migrate_tree

FORMAT = 3
"""The format of a workspace, and of every .npz file."""
_PLACEHOLDER_COLUMN = "__present"  # a frame without columns would lose its row count


class Record(Protocol):
    """A dataclass that later releases must be able to load, unlike a cache."""

    record_type: ClassVar[str]
    """It selects the migrations."""


def save_archive(path: Path, value: object, *, is_cache: bool = False) -> None:
    """Save `value` atomically. With `is_cache`, frames and matrices get faster encodings, for `load_cache`."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_archive(file, value, is_cache=is_cache)


def write_archive(file: BinaryIO, value: Any, *, is_cache: bool = False) -> None:
    arrays: dict[str, Any] = {}

    def encode_value(item: object) -> object:
        if isinstance(item, np.ndarray):
            name = f"a{len(arrays)}"
            arrays[name] = item
            return {"\0array": name}
        return _encode_for_cache(item) if is_cache else _encode_for_record(item)

    # A NumPy scalar in a field of type int or bool is not worth a warning.
    (tree,) = _get_list_adapter(value.__class__).dump_python([value], by_alias=True, warnings=False)
    content = np.frombuffer(json.dumps(tree, default=encode_value).encode(), np.uint8)
    np.savez(file, format=FORMAT, written_by=get_release_version(), tree=content, **arrays)


def load_archive[Value: Record](path: Path, record_type: type[Value], remedy: str) -> Value:
    """Load a record of the current or an earlier format. `remedy` ends the error message for a damaged file."""
    with _open_arrays(path, remedy) as arrays:
        file_format = get_archive_format(arrays)
        if file_format > FORMAT:
            raise UsageError(format_upgrade_message(str(path), str(arrays.get("written_by", ""))))
        return _validate_tree(migrate_tree(record_type.record_type, _read_tree(arrays), file_format), record_type)


def load_cache[Value](path: Path, value_type: type[Value]) -> Value | None:
    """Load a cache, or return None if it is missing, damaged or of another format."""
    with suppress(UsageError, FileNotFoundError), _open_arrays(path, "") as arrays:
        if get_archive_format(arrays) == FORMAT:
            return _validate_tree(_read_tree(arrays), value_type)
    return None


def _encode_for_record(item: object) -> object:
    match item:
        case csr_array():
            return {"\0sparse": [item.data, item.indices, item.indptr, item.shape]}
        case bytes():
            return {"\0bytes": np.frombuffer(item, np.uint8)}
        case pd.DataFrame():
            return {"\0frame": item.assign(**{_PLACEHOLDER_COLUMN: True}).to_parquet(index=False)}
        case np.generic():
            return item.item()
    return to_jsonable_python(item)


def _encode_for_cache(item: object) -> object:
    if isinstance(item, pd.DataFrame):
        # Float columns are most of a cache, and as arrays they are written without a copy.
        floats = {name: column.to_numpy() for name, column in item.items() if column.dtype == np.float64}
        others = item.drop(columns=list(floats)).assign(**{_PLACEHOLDER_COLUMN: True})
        table = pa.Table.from_pandas(others, preserve_index=False, nthreads=1)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return {"\0arrow": [list(item), floats, np.frombuffer(sink.getvalue(), np.uint8)]}
    if isinstance(item, csr_array) and item.dtype == np.float32 and (item.data == 1).all():
        return {"\0ones": [item.indices, item.indptr, item.shape]}
    return _encode_for_record(item)


@contextmanager
def _open_arrays(path: Path, remedy: str) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged. {remedy}") from error


def _read_tree(arrays: Any) -> Any:
    def decode_object(item: dict[str, Any]) -> Any:
        match item:
            case {"\0array": name}:
                return arrays[name]
            case {"\0sparse": [data, indices, indptr, shape]}:
                return csr_array((data, indices, indptr), shape=tuple(shape))
            # A format 2 cache has these two encodings, and is read by a migration.
            case {"\0ones": [indices, indptr, shape]}:
                return csr_array((np.ones(len(indices), np.float32), indices, indptr), shape=tuple(shape))
            case {"\0arrow": [names, floats, stream]}:
                others = pa.ipc.open_stream(pa.py_buffer(stream)).read_pandas()
                columns = {name: floats[name] if name in floats else others[name] for name in names}
                return pd.DataFrame(columns, others.index, copy=False)
            case {"\0bytes": content}:
                return content.tobytes()
            case {"\0frame": content}:
                return pd.read_parquet(io.BytesIO(content)).drop(columns=_PLACEHOLDER_COLUMN)
        return item

    return json.loads(arrays["tree"].tobytes(), object_hook=decode_object)


def _validate_tree[Value](tree: Any, value_type: type[Value]) -> Value:
    values: list[Value] = _get_list_adapter(value_type).validate_python([tree])  # type: ignore[arg-type]
    return values[0]


@cache
def _get_list_adapter(value_type: Any) -> TypeAdapter[list[Any]]:
    # pydantic accepts a config for a list of dataclasses, but not for a dataclass itself.
    return TypeAdapter(list[value_type], config=ConfigDict(arbitrary_types_allowed=True))
