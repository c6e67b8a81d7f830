"""Text columns give the same results on the Python path for few categories and on the Polars path for many."""

import polars as pl
import pytest

from site_adapter.sources.cells import broadcast, get_categories, match_ignoring_case, match_pattern, to_text


@pytest.mark.parametrize("padding_count", [0, 195, 196, 197, 5_000])
def test_matching_is_independent_of_the_category_count(padding_count):
    cells = ["12.0", "١٢.0", "n/A", "<null>", None, *(f"id{index}" for index in range(padding_count))]
    text = to_text(pl.Series(cells))
    categories = get_categories(text)
    assert broadcast(categories, text).to_list() == cells
    assert categories.filter(match_pattern(categories, r"\d+\.0")).to_list() == ["12.0"]
    assert set(categories.filter(match_ignoring_case(categories, ["N/A", ".", "<NULL>"]))) == {"n/A", "<null>"}
