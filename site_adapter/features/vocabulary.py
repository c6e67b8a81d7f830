"""The type of a list of code groups in a stored dataclass."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, TypedDict

from pydantic import PlainSerializer, ValidateAs

from bundle.code_group import CodeGroup, GroupKind

# The vocabularies of one workspace mostly overlap, so equal groups share one object.
_intern_group = lru_cache(maxsize=200_000)(CodeGroup)


class _Columns(TypedDict):
    systems: list[str]
    names: list[str]
    kinds: list[GroupKind]


def _to_columns(groups: Sequence[CodeGroup]) -> _Columns:
    return {
        "systems": [group.system for group in groups],
        "names": [group.name for group in groups],
        "kinds": [group.kind for group in groups],
    }


def _from_columns(columns: _Columns) -> list[CodeGroup]:
    return list(map(_intern_group, columns["systems"], columns["names"], columns["kinds"], strict=True))


Vocabulary = Annotated[
    list[CodeGroup], ValidateAs(_Columns, _from_columns), PlainSerializer(_to_columns, return_type=_Columns)
]
"""Stored by column, which loads several times faster than one JSON object for each group."""
