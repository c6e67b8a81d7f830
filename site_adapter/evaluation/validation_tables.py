"""Builds the descriptive tables of a validation: flow, subgroups, curves, code prevalence and sample size."""

import math

import numpy as np
import pandas as pd
from scipy.special import logit

from bundle.arrays import Floats, Mask
from bundle.loading import Bundle
from site_adapter.evaluation.code_labels import format_full_label
from site_adapter.evaluation.metrics import Sample
from site_adapter.features.cohort.nodes import SCORED
from site_adapter.features.dataset import NodeDataset
from site_adapter.stats.inference import Z95, compute_proportion_interval

OTHER_LEVELS = "(others)"
_MAX_LEVELS = 20  # of one subgroup column; rarer levels are merged
_MIN_BIN_SIZE = 30  # predictions; the observed rate of a smaller calibration bin is mostly noise
_TOP_CODE_GROUP_COUNT = 12
_SUBGROUP_COLUMNS = [
    *("column", "level", "nodes", "events", "rarer_patients", "auroc", "low", "high"),
    *("observed_to_expected", "observed_to_expected_low", "observed_to_expected_high"),
    *("false_negative_rate", "false_negative_rate_low", "false_negative_rate_high"),
    *("false_positive_rate", "false_positive_rate_low", "false_positive_rate_high"),
]


def build_flow_table(dataset: NodeDataset, outcome: str, evaluation_mask: Mask) -> pd.DataFrame:
    """Count each candidate under the first exclusion that applies, so that the steps sum to the total."""
    labels = dataset.labels[outcome]
    unscored = dataset.candidates.status.value_counts().drop(SCORED, errors="ignore")
    counts = {"All": len(dataset) + int(unscored.sum())}
    counts |= {status.capitalize(): count for status, count in unscored.items()}
    remaining = np.ones(len(dataset), bool)
    for step, excluded in (
        ("Not at risk", dataset.not_at_risk[outcome]),
        ("Outcome pending", labels.pending),
        ("Outcome unknown, or on the other branch", ~labels.known),
        ("Before --until, so the fit saw the outcome", ~evaluation_mask),
    ):
        if count := int((remaining & excluded).sum()):
            counts[step] = count
        remaining &= ~excluded
    counts["Judged"] = int(remaining.sum())
    return pd.DataFrame(counts.items(), columns=["step", "nodes"])


def normalize_levels(column: pd.Series) -> pd.Series:
    """Give missing values a level, and merge the rarest levels.

    >>> normalize_levels(pd.Series(["female", None])).tolist()
    ['female', '(missing)']
    """
    column = column.fillna("(missing)")
    return column.where(column.isin(column.value_counts().index[:_MAX_LEVELS]), OTHER_LEVELS)


def build_subgroup_table(sample: Sample, subgroups: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Compute metrics with 95% intervals for each level of each column. Error rates are those at `threshold`."""
    rows = []
    for column in subgroups:
        levels = normalize_levels(subgroups[column])
        for level, indices in sorted(levels.groupby(levels).indices.items()):
            group = sample[indices]
            auroc = group.auroc
            # A few events that all rank first have an estimated standard error of zero, which gives no valid interval.
            interval = np.clip(auroc.interval, 0, 1) if auroc.standard_error > 0 else (np.nan, np.nan)
            row = [column, level, len(group), group.event_count, group.minority_patient_count, auroc.value, *interval]
            row += group.observed_to_expected_with_interval
            for label in (1, 0):
                in_class = group[group.labels == label]
                errors = ((in_class.risks >= threshold) != label).astype(float)
                error_rate = errors.mean() if len(errors) else np.nan
                row += [error_rate, *compute_proportion_interval(errors, in_class.patients)]
            rows.append(row)
    return pd.DataFrame(rows, columns=_SUBGROUP_COLUMNS)


def compute_calibration_curve(sample: Sample) -> pd.DataFrame:
    """Return the mean risk and the observed rate, with its interval, in up to ten quantile bins of risk."""
    bin_count = int(np.clip(len(sample) // _MIN_BIN_SIZE, 1, 10))
    edges = np.quantile(sample.risks, np.linspace(0, 1, bin_count + 1)[1:-1]) if len(sample) else np.empty(0)
    bins = np.searchsorted(edges, sample.risks)
    rows = [
        (len(part), part.risks.mean(), part.labels.mean(), *compute_proportion_interval(part.labels, part.patients))
        for part in (sample[bins == index] for index in np.unique(bins))
    ]
    return pd.DataFrame(rows, columns=["nodes", "predicted", "observed", "low", "high"])


def compute_decision_curve(labels: Floats, risks: Floats, thresholds: Floats | None = None) -> pd.DataFrame:
    """Return the net benefit, TP/n - FP/n * t/(1 - t), of treating risks of t or more, and of treating everyone.

    >>> compute_decision_curve(np.array([0.0, 1.0]), np.array([0.1, 0.9]), np.array([0.5]))
       threshold  model  everyone
    0        0.5    0.5       0.0
    """
    if thresholds is None:
        max_threshold = float(np.clip(np.quantile(risks, 0.99), 0.02, 0.95)) if len(risks) else 0.5
        thresholds = np.linspace(0, max_threshold, 51)[1:]
    odds = thresholds / (1 - thresholds)
    row_count = max(len(labels), 1)
    true_positives, false_positives = (
        (labels == label).sum() - np.searchsorted(np.sort(risks[labels == label]), thresholds) for label in (1, 0)
    )
    model = (true_positives - false_positives * odds) / row_count
    everyone = (labels.sum() - (len(labels) - labels.sum()) * odds) / row_count
    return pd.DataFrame({"threshold": thresholds, "model": model, "everyone": everyone})


def compute_risk_histogram(sample: Sample) -> pd.DataFrame:
    edges = np.linspace(0, sample.risks.max(initial=0.01), 31)
    events, non_events = (np.histogram(sample.risks[sample.labels == label], edges)[0] for label in (1, 0))
    return pd.DataFrame({"start": edges[:-1], "end": edges[1:], "events": events, "non_events": non_events})


def build_code_prevalence_table(bundle: Bundle, dataset: NodeDataset) -> pd.DataFrame:
    """Return the prevalence of the most frequent code groups at the site and at home (NaN if too rare to ship)."""
    codes = bundle.settings.signals.codes
    history = dataset.history
    site = pd.Series(history.counts / max(len(dataset), 1), list(map(str, history.names)), float)
    home = pd.Series(codes.counts / codes.nodes, list(map(str, codes.vocabulary))) if codes else site[:0]
    top_at_site = site[site > 0].nlargest(_TOP_CODE_GROUP_COUNT).index
    keys = top_at_site.union(home.nlargest(_TOP_CODE_GROUP_COUNT).index, sort=False)
    groups = {str(group): group for group in (*history.names, *(codes.vocabulary if codes else ()))}
    table = pd.DataFrame({"site": site.reindex(keys, fill_value=0), "home": home.reindex(keys)})
    table["description"] = [format_full_label(groups[key], dataset.descriptions) for key in keys]
    return table.rename_axis("group").reset_index()


def compute_size_for_observed_to_expected(prevalence: float, interval_width: float) -> int:
    """Return the sample size at which the 95% interval around a ratio of 1 has `interval_width`.

    >>> compute_size_for_observed_to_expected(0.1, 0.2)
    3469
    """
    log_standard_error = math.asinh(interval_width / 2) / Z95
    return math.ceil((1 - prevalence) / (prevalence * log_standard_error**2))


def compute_size_for_auroc(prevalence: float, auroc: float, interval_width: float) -> int:
    """Solve Newcombe's variance, C(1 - C)(1 + (n/2 - 1) s) / (n^2 p (1 - p)), for n."""
    s = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
    k = auroc * (1 - auroc) / (prevalence * (1 - prevalence) * (interval_width / 2 / Z95) ** 2)
    return math.ceil(k * s / 4 + math.sqrt((k * s / 4) ** 2 + k * (1 - s)))


def compute_required_sizes(prevalence: float, risks: Floats, auroc: float | None) -> dict[str, float]:
    """Return the number of predictions that a validation needs, or NaN, by each criterion of Riley et al. (2021)."""
    ratio_size = slope_size = auroc_size = np.nan
    if 0 < prevalence < 1:
        ratio_size = compute_size_for_observed_to_expected(prevalence, 0.2)
        # The slope's Fisher information, assuming that `risks` are calibrated.
        weights = risks * (1 - risks)
        logits = logit(np.clip(risks, 1e-12, 1 - 1e-12))
        information = np.mean(weights * (logits - np.average(logits, weights=weights)) ** 2)
        if information > 1e-12:
            slope_size = math.ceil(1 / (information * (0.2 / 2 / Z95) ** 2))
        if auroc and 0 < auroc < 1:
            auroc_size = compute_size_for_auroc(prevalence, auroc, 0.1)
    return {
        "O/E, interval 0.2 wide": ratio_size,
        "Calibration slope, interval 0.2 wide": slope_size,
        "AUROC, interval 0.1 wide": auroc_size,
    }
