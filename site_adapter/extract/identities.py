"""Patient and stay ids: placeholders for no id, ids damaged by a spreadsheet, and merged patients."""

from collections.abc import Iterable

import polars as pl

from site_adapter.extract.source_table import Rule, SourceTable, match_categories
from site_adapter.sources.cells import (
    get_categories,
    mask_values,
    match_ignoring_case,
    match_pattern,
    replace_categories,
)
from site_adapter.text.parsing import NULL_MARKERS

_PLACEHOLDER_IDS = (*NULL_MARKERS, "(NULL)", "<NULL>", "NONE", "UNKNOWN", "UNK", "MISSING", "?")
"""Read as ids, these would merge all unidentified people into one patient."""


def get_ids(table: SourceTable, column: str) -> pl.Series:
    """Return a column of ids as text, with null for each placeholder."""

    def mask_placeholders() -> pl.Series:
        categories = get_categories(text)
        is_placeholder = match_ignoring_case(categories, _PLACEHOLDER_IDS)
        return replace_categories(text, mask_values(categories, is_placeholder)) if is_placeholder.any() else text

    text = table.get_text(column)
    return table.memoize(column, "ids", mask_placeholders) if table.has_column(column) else text


def build_mangled_id_rule(column: str, ids: pl.Series) -> Rule:
    problem = "The id was turned into a number like 1.23E+15, which loses digits."
    is_mangled = match_pattern(get_categories(ids), r"\d([.,]\d+)?[eE]\+\d+")
    return Rule(match_categories(ids, is_mangled), "id-mangled", column, problem, "error")


def resolve_merges(merges: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """Map each retired id to its person's surviving id.

    That is the id that was merged into no other. If there are several such ids, or none, it is the lowest.

    >>> resolve_merges([("a", "b"), ("b", "c"), ("c", None)])
    {'a': 'c', 'b': 'c'}
    """
    links = [(old_id, new_id) for old_id, new_id in merges if new_id is not None and new_id != old_id]
    if not links:
        return {}
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and most extracts have no merges

    persons = DisjointSet([patient_id for link in links for patient_id in link])
    for old_id, new_id in links:
        persons.merge(old_id, new_id)
    retired_ids = {old_id for old_id, _ in links}
    surviving_ids: dict[str, str] = {}
    for ids in persons.subsets():
        surviving_id = min(ids - retired_ids or ids)
        surviving_ids |= dict.fromkeys(sorted(ids - {surviving_id}), surviving_id)
    return surviving_ids
