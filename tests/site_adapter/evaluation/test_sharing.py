"""A summary discloses no count of 1 to 10 patients, and can be pooled."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle_builder
import site_adapter
from site_adapter.evaluation.metrics import Sample
from site_adapter.evaluation.sharing import summarize_outcome


def build_sample(counts):
    """Return a sample and its subgroup columns, from the number of rows for each (ward, sex, label)."""
    rows = pd.DataFrame([key for key, count in counts.items() for _ in range(count)], columns=["ward", "sex", "label"])
    labels = rows.label.to_numpy(float)
    risks = np.random.default_rng(0).uniform(0.05, 0.5, len(rows)) + 0.2 * labels
    return Sample(labels, risks, np.arange(len(rows))), rows[["ward", "sex"]]


def test_small_event_count_is_neither_published_nor_derivable():
    sample, subgroups = build_sample({("a", "f", 1): 193, ("b", "f", 1): 7, ("a", "f", 0): 500, ("b", "f", 0): 300})
    summary = summarize_outcome(sample, subgroups, "features", None)
    assert (summary.events, summary.subgroups) == (200, [])


@settings(max_examples=60)
@given(st.lists(st.sampled_from([0, 1, 3, 7, 10, 11, 14, 29, 60, 193]), min_size=12, max_size=12))
def test_subtraction_reveals_no_small_count(sizes):
    sample, subgroups = build_sample(dict(zip(itertools.product("abc", "fm", (0, 1)), sizes, strict=True)))
    summary = summarize_outcome(sample, subgroups, "features", None, draws=25)
    counts = {summary.nodes or 0, summary.events or 0, *(group.nodes for group in summary.calibration)}
    counts |= {count for group in summary.subgroups for count in (group.nodes, group.events)}
    for _ in range(2):  # any sum or difference of up to four published counts
        counts |= {abs(left + sign * right) for left in counts for right in counts for sign in (1, -1)}
    assert not counts & set(range(1, 11))
    assert all(min(group.observed, 1 - group.observed) * group.nodes > 10.5 for group in summary.calibration)
    # The true counts of each published group, and of the rest of its column, are at least 11 too.
    for column, groups in itertools.groupby(summary.subgroups, lambda group: group.column):
        levels = subgroups[column]
        levels = levels.where(levels.isin([group.level for group in groups]), "rest")
        assert pd.crosstab(levels, sample.labels).min(axis=None) >= 11


def test_threshold_counts_patients_instead_of_stays():
    sample, subgroups = build_sample({("a", "f", 1): 100, ("a", "f", 0): 100})
    assert summarize_outcome(replace(sample, patients=np.arange(200) // 10), subgroups, "features", None).nodes is None


def test_pool_requires_same_model_and_distinct_sites(workspace):
    site_adapter.fit(workspace)
    summary = site_adapter.share(workspace, name="a")
    other_model = summary.model_copy(update={"site": "b", "bundle_id": "0" * 64, "model_id": "1" * 64})
    with pytest.raises(Exception, match="different models"):
        bundle_builder.pool([summary, other_model])
    with pytest.raises(Exception, match="same site name"):
        bundle_builder.pool([summary, summary])
    pooled = bundle_builder.pool([summary, summary.model_copy(update={"site": "b"})]).estimates.iloc[0]
    auroc = summary.outcomes["deteriorated"].auroc
    assert (pooled.value, pooled.i2) == (pytest.approx(auroc.value), 0)
    assert pooled.low < auroc.low < auroc.high < pooled.high  # two sites may agree by chance
