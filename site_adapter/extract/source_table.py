"""One source's rows under the standard column names, and the row rules that report and exclude them.

A rule's condition is a Polars expression over the table's rows. Parsed columns enter it as `pl.lit(series)`, and a
column that the source lacks as a scalar. Excluded rows stay in the table, flagged by `is_kept`, so nothing is copied.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from site_adapter.config.plan import SourcePlan
from site_adapter.config.site import Site, Source
from site_adapter.findings import ROW_IDS_PER_FILE, FindingCollector, Problem, RowCounts, Severity
from site_adapter.sources.cells import broadcast, get_categories, match_pattern, replace_categories, to_text
from site_adapter.sources.raw import RawSource

SYSTEMATIC_FAULT_SHARE = 0.5
"""Above this share of a source's rows, a fault is a property of the source, and not a set of typing errors."""
_MIN_FAULTY_FILE_ROWS = 100  # a smaller file that is mostly faulty may hold a few typing errors

FALSE = pl.lit(False)
"""A condition that is known to match no row. A rule with this very object is skipped without evaluation."""
IS_KEPT = pl.col("is_kept")
ROW_INDEX = pl.int_range(pl.len(), dtype=pl.UInt32)
FILE_INDEX = pl.col("row_id") // ROW_IDS_PER_FILE

type Cache = dict[Hashable, Any]


@dataclass(frozen=True)
class Rule:
    """A check on each row, which yields a finding if any row matches."""

    condition: pl.Expr
    """Null counts as false."""
    code: str
    column: str | None
    problem: Problem
    severity: Severity = "warning"
    error_share: float = 1.0
    """The share of matching rows above which the finding is an error."""
    excludes_rows: bool = True


def to_condition(mask: pl.Series) -> pl.Expr:
    """Return a Boolean column as a condition with no nulls."""
    if not mask.any():
        return FALSE
    return pl.lit(mask.fill_null(False) if mask.has_nulls() else mask)


def match_categories(text: pl.Series, is_match: pl.Series | Sequence[bool]) -> pl.Expr:
    """Return the condition that a cell of `text` is in a matching category."""
    is_match = pl.Series(is_match, dtype=pl.Boolean)
    return to_condition(broadcast(is_match, text)) if is_match.any() else FALSE


def match_values(text: pl.Series, values: Collection[str]) -> pl.Expr:
    """Return the condition that a cell of `text` is one of `values`."""
    return match_categories(text, [cell in values for cell in get_categories(text)])


def match_nulls(values: pl.Series) -> pl.Expr:
    return pl.lit(values).is_null() if values.has_nulls() else FALSE


def memoize[Value](cache: Cache, key: Hashable, compute: Callable[[], Value]) -> Value:
    if key not in cache:
        cache[key] = compute()
    value: Value = cache[key]
    return value


@dataclass
class SourceTable:
    site: Site
    collector: FindingCollector
    raw: RawSource
    source: Source
    """The settings of site.yaml, completed from the plan."""
    plan: SourcePlan
    rows: pl.DataFrame
    """The columns `row_id` and `is_kept`. A blank row is never kept."""
    columns: dict[str, pl.Series]
    """The cells under each standard name, aligned with `rows`."""
    column_keys: dict[str, Hashable]
    """What each standard name is mapped to, as part of a cache key."""
    cache: Cache
    """Shared by all tables over the same rows, so that the proposal and the reader parse each column once."""
    read_count: int
    """The number of rows in the source that are not blank."""
    excluded_counts: Counter[str] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        return self.raw.table

    @property
    def kept_count(self) -> int:
        return int(self.rows["is_kept"].sum())

    def has_column(self, column: str) -> bool:
        return column in self.columns

    def memoize[Value](self, column: str, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Compute a value from `column` once. `key` must identify everything else that it depends on."""
        return memoize(self.cache, (column, self.column_keys.get(column), key), compute)

    def get_verbatim_text(self, column: str) -> pl.Series:
        """Return a column as text, exactly as written. One that the source lacks is all null."""
        if column not in self.columns:
            return memoize(self.cache, "nulls", lambda: to_text(pl.Series(dtype=pl.Null).clear(self.rows.height)))
        return self.memoize(column, "verbatim", lambda: to_text(self.columns[column]))

    def get_text(self, column: str) -> pl.Series:
        """Return a column as text. Integers lose the `.0` that one empty cell gives them in pandas."""
        text = self.get_verbatim_text(column)
        return self.memoize(column, "text", lambda: _strip_zero_fraction(text)) if column in self.columns else text

    def select(self, **expressions: pl.Expr | pl.Series) -> pl.DataFrame:
        """Evaluate expressions for all rows, beside `row_id` and `is_kept`."""
        return self.rows.with_columns(**expressions)

    def evaluate(self, expression: pl.Expr) -> pl.Series:
        return self.select(value=expression)["value"]

    def count_rows(self, condition: pl.Expr) -> int:
        """Count the kept rows that match."""
        return 0 if condition is FALSE else int(self.evaluate(condition & IS_KEPT).sum())

    def filter_rows(self, condition: pl.Expr, key: Hashable) -> SourceTable:
        """Return a table without the other rows, which are then never parsed. Equal keys must select equal rows."""

        def select_rows() -> tuple[pl.Series | None, Cache]:
            mask = self.evaluate(condition)
            return (None if mask.all(ignore_nulls=False) else mask), {}

        mask, cache = memoize(self.cache, ("filter", key), select_rows)
        if mask is None:
            return self
        table = replace(self, rows=memoize(cache, "rows", lambda: self.rows.filter(mask)), columns={}, cache=cache)
        for name, cells in self.columns.items():
            table.columns[name] = table.memoize(name, "cells", lambda cells=cells: cells.filter(mask))  # type: ignore[misc]
        return table

    def apply_rules(self, rules: Sequence[Rule]) -> None:
        """Report the kept rows that match each rule, then exclude them. A row is counted under its first fault."""
        rules = [rule for rule in rules if rule.condition is not FALSE]
        if not rules:
            return
        masks = self.rows.select(**{str(index): rule.condition & IS_KEPT for index, rule in enumerate(rules)})
        matches = [(rule, mask) for rule, mask in zip(rules, masks, strict=True) if mask.any()]
        for rule, mask in matches:
            severity = "error" if self._is_systematic(mask, rule.error_share) else rule.severity
            row_ids = self.rows["row_id"].filter(mask).to_numpy()
            self.collector.add_rows(severity, rule.code, self.name, rule.column, rule.problem, row_ids)
        for rule, mask in matches:
            if rule.excludes_rows:
                previous_count = self.kept_count
                self.rows = self.select(is_kept=IS_KEPT & ~pl.lit(mask).fill_null(False))
                self.excluded_counts += {rule.code: previous_count - self.kept_count}

    def _is_systematic(self, mask: pl.Series, error_share: float) -> bool:
        if mask.sum() > error_share * self.kept_count:
            return True
        if error_share >= 1 or mask.sum() <= _MIN_FAULTY_FILE_ROWS:
            return False
        # One day's file may be entirely wrong, and still be a small share of a glob.
        files = self.select(matches=mask).group_by(FILE_INDEX).agg(pl.col("matches", "is_kept").sum())
        limit = (max(error_share, SYSTEMATIC_FAULT_SHARE) * IS_KEPT).clip(lower_bound=_MIN_FAULTY_FILE_ROWS)
        return not files.filter(pl.col("matches") > limit).is_empty()

    def add_finding(self, severity: Severity, code: str, column: str | None, problem: Problem, count: int = 1) -> None:
        """Add a finding about the source as a whole."""
        header = self.source.columns.get(column, column) if column else None
        self.collector.add(severity, code, self.name, problem, column=header, count=count, file=self.raw.label)

    def release_cells(self) -> None:
        """Free the cells, once every column is parsed."""
        self.columns.clear()
        self.cache.clear()

    def close(self) -> None:
        """Record the row counts, and free the cells."""
        counts = RowCounts(self.name, self.raw.label, self.read_count, dict(self.excluded_counts))
        self.collector.row_counts.append(counts)
        self.release_cells()


def _strip_zero_fraction(text: pl.Series) -> pl.Series:
    categories = get_categories(text)
    if not match_pattern(categories, r"-?\d+\.0").any():
        return text
    return replace_categories(text, categories.str.replace(r"^(-?[0-9]+)\.0$", "${1}"))
