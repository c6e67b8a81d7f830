"""As-of joins for unsorted rows, which `pl.DataFrame.join_asof` requires to be sorted."""

from collections.abc import Sequence

import polars as pl


def find_previous(rows: pl.DataFrame, candidates: pl.DataFrame) -> pl.Series:
    """Return for each row the `value` of the last candidate in its `group` whose `key` is at most the row's, or null.

    >>> candidates = pl.DataFrame({"group": [1, 1], "key": [5, 2], "value": [50, 20]})
    >>> find_previous(pl.DataFrame({"group": [1, 1, 2], "key": [5, 3, 9]}), candidates).to_list()
    [50, 20, None]
    """
    return _join_unsorted(rows, candidates.lazy(), is_forward=False)


def find_next(
    rows: pl.DataFrame, by: Sequence[str], key: pl.Expr, value: pl.Expr, is_candidate: pl.Expr | bool = True
) -> pl.Series:
    """Return for each row the `value` of the first candidate row in its group with a greater `key`, or null.

    Nulls in the `by` columns are equal to each other.

    >>> rows = pl.DataFrame({"patient": [1, 1, 1, 2], "day": [3, 3, 4, 5]})
    >>> find_next(rows, ["patient"], pl.col("day"), pl.col("day")).to_list()
    [4, 4, None, None]
    """
    group = pl.col("group_start").first().over(by) if len(by) > 1 or rows[by[0]].has_nulls() else pl.col(by[0])
    keyed = rows.with_row_index("group_start").select(group=group, key=key, value=value, is_candidate=is_candidate)
    return _join_unsorted(keyed[["group", "key"]], keyed.lazy().filter("is_candidate"), is_forward=True)


def _join_unsorted(rows: pl.DataFrame, candidates: pl.LazyFrame, *, is_forward: bool) -> pl.Series:
    matches = (
        rows.lazy()
        .with_row_index()
        .drop_nulls()
        .sort("key")
        .join_asof(
            candidates.drop_nulls("key").sort("key"),
            on="key",
            by="group",
            strategy="forward" if is_forward else "backward",
            allow_exact_matches=not is_forward,
            check_sortedness=False,
        )
        .select("index", "value")
        .collect(engine="in-memory")
    )
    return matches["value"].clear(rows.height).scatter(matches["index"], matches["value"])
