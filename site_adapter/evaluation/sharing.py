"""Builds the aggregate summary behind `share`, the only output that is meant to leave a site.

Every group in it has at least 11 patients with the outcome and 11 without. Groups always partition the whole cohort,
so no remainder can be derived by subtraction. Counts are rounded, so overlapping groups disclose no small count.
"""

from collections.abc import Iterator
from typing import SupportsFloat

import numpy as np
import pandas as pd

from bundle.limits import MIN_PATIENTS, ROUNDING, round_count
from bundle.summary import Figure, OutcomeSummary, RiskGroup, Subgroup
from site_adapter.evaluation.metrics import DRAW_COUNT, Sample, compute_metrics
from site_adapter.evaluation.validation_tables import OTHER_LEVELS, normalize_levels


def summarize_outcome(
    sample: Sample, subgroups: pd.DataFrame, signals: str, label_free_auroc: float | None, draws: int = DRAW_COUNT
) -> OutcomeSummary:
    if not _is_publishable(sample):
        return OutcomeSummary(signals=signals)
    metrics = compute_metrics(sample.labels, sample.risks, sample.patients, draws=draws).dropna().set_index("metric")
    estimates = {
        name: Figure(**{key: _round_significant(row[key], 2 if key == "error" else 3) for key in Figure.model_fields})
        for name, row in metrics.iterrows()
        if row.error > 0
    }
    return OutcomeSummary(
        signals=signals,
        nodes=round_count(len(sample)),
        events=round_count(sample.event_count),
        label_free_auroc=label_free_auroc and _round_significant(label_free_auroc, 3),
        calibration=_summarize_risk_groups(sample),
        subgroups=[group for name in subgroups for group in _summarize_subgroups(sample, name, subgroups[name])],
        **estimates,
    )


def _is_publishable(sample: Sample, min_patients: int = MIN_PATIENTS) -> bool:
    return sample.minority_patient_count >= min_patients


def _round_significant(value: SupportsFloat, digits: int) -> float:
    return float(f"{float(value):.{digits}g}")


def _summarize_risk_groups(sample: Sample) -> list[RiskGroup]:
    """Merge deciles of risk, from the lowest up, until each group is large enough to publish its event rate."""
    deciles = np.searchsorted(np.quantile(sample.risks, np.linspace(0.1, 0.9, 9)), sample.risks)
    starts = [0]
    for end in range(1, 10):
        masks = ((deciles >= starts[-1]) & (deciles < end), deciles >= end)
        if all(_is_publishable(sample[mask], ROUNDING) for mask in masks):
            starts.append(end)
    if len(starts) == 1:
        return []
    group_indices = np.searchsorted(starts, deciles, "right") - 1
    return [
        RiskGroup(
            nodes=round_count(len(group)),
            predicted=_round_significant(group.risks.mean(), 2),
            observed=_round_significant(group.labels.mean(), 2),
        )
        for group in (sample[group_indices == index] for index in range(len(starts)))
    ]


def _summarize_subgroups(sample: Sample, column: str, values: pd.Series) -> Iterator[Subgroup]:
    """Merge the small levels, and add the next smallest level while the merged group is still too small."""
    levels = normalize_levels(values)
    published = [
        level
        for level in levels.value_counts().index
        if level != OTHER_LEVELS and _is_publishable(sample[(levels == level).to_numpy()])
    ]
    while published and len(merged := sample[~levels.isin(published).to_numpy()]) and not _is_publishable(merged):
        published.pop()
    levels = levels.where(levels.isin(published), OTHER_LEVELS)
    if levels.nunique() == 1:
        return
    for level in sorted(levels.unique()):
        group = sample[(levels == level).to_numpy()]
        yield Subgroup(
            column=column,
            level=level,
            nodes=round_count(len(group)),
            events=round_count(group.event_count),
            auroc=_round_significant(group.auroc.value, 2),
            observed_to_expected=_round_significant(group.observed_to_expected, 2),
        )
