"""Computes the per-period statistics behind `monitor`, and runs the drift tests on the latest period."""

from dataclasses import astuple, dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit

from bundle.arrays import Integers
from bundle.compact_repr import CompactRepr
from site_adapter.evaluation import drift
from site_adapter.evaluation.drift import Baseline, TimedSample, assess_performance_drift
from site_adapter.evaluation.verdicts import Status, Verdict
from site_adapter.extract.zones import to_local_series
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix
from site_adapter.progress import track_progress
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import Predictions
from site_adapter.scoring.signals import select_logits

PERIOD_FREQUENCIES = {"week": "W", "month": "M", "quarter": "Q"}
_NEIGHBOUR_MEASURE = "number of neighbours"
_MAX_CATEGORIES = 50  # a column with more distinct values is free text, and only its missing rate is monitored
_PERFORMANCE_COLUMNS = [
    *("period", "outcome", "known", "pending", "events", "expected", "auroc", "error", "adjusted"),
    *("observed_to_expected", "observed_to_expected_low", "observed_to_expected_high"),
]


@dataclass(frozen=True, repr=False)
class Monitoring(CompactRepr):
    """The result of `monitor`."""

    _repr_fields = ("periods", "drift", "performance", "alerts", "not_tested")

    periods: pd.DataFrame
    """A row for each period: its `nodes`, `new_codes`, `mean_degree` and `isolated` share."""
    drift: pd.DataFrame
    """A row for each period and each feature, risk and the number of neighbours: its `missing` rate and `drift`."""
    performance: pd.DataFrame
    """A row for each period and outcome. `adjusted` is the share of risks that were adjusted to the site's outcomes."""
    baselines: dict[str, Baseline]
    """By outcome. An outcome with too few events has none."""
    verdicts: list[Verdict]

    @property
    def alerts(self) -> list[str]:
        return [verdict.reason for verdict in self.verdicts if verdict.status == Status.CONCERN]

    @property
    def not_tested(self) -> list[str]:
        """The reasons of the tests with too little evidence for a pass or an alert."""
        return [verdict.reason for verdict in self.verdicts if verdict.status in (Status.NOT_TESTED, Status.UNCLEAR)]

    @property
    def ok(self) -> bool:
        """Whether `alerts` is empty. It ignores `not_tested`."""
        return not self.alerts

    @property
    def headline(self) -> str:
        pass_count = sum(verdict.status == Status.PASSED for verdict in self.verdicts)
        counts = f"Alerts: {len(self.alerts)}. Not tested or unclear: {len(self.not_tested)}. Passed: {pass_count}."
        if self.alerts:
            return f"Something has changed. {counts}"
        return f"This is not an all-clear. {counts}" if self.not_tested else f"All {pass_count} tests passed."


def monitor_predictions(
    fit: Fit, dataset: NodeDataset, predictions: Predictions, timezone: str, period_length: str
) -> Monitoring:
    patients = dataset.patients
    local_times = to_local_series(dataset.nodes.predicted_at, timezone)
    times = local_times.cummax().to_numpy()  # stays monotonic where daylight saving ends
    periods = local_times.dt.to_period(PERIOD_FREQUENCIES[period_length])
    rows_by_period = {str(period): rows for period, rows in sorted(periods.groupby(periods).indices.items())}
    is_after_fit = np.arange(len(dataset)) >= predictions.fitted_count

    verdicts: list[Verdict] = []
    baselines: dict[str, Baseline] = {}
    performance_rows = []
    for outcome, labels in dataset.labels.items():
        sample = TimedSample(labels.values, expit(predictions.logits[outcome]), patients, times, labels.pending)
        is_adjusted = outcome in fit.adjustments
        baseline, outcome_verdicts = assess_performance_drift(
            outcome, sample, predictions.fitted_count, is_adjusted=is_adjusted, outcome_count=len(dataset.labels)
        )
        verdicts += outcome_verdicts
        if baseline:
            baselines[outcome] = baseline
        for period, rows in rows_by_period.items():
            known = sample[rows].known
            totals = (len(known), int(labels.pending[rows].sum()), known.event_count, known.expected_event_count)
            adjusted_share = float((is_adjusted & is_after_fit[rows]).mean())
            statistics = (*astuple(known.auroc), adjusted_share, *known.observed_to_expected_with_interval)
            performance_rows.append((period, outcome, *totals, *statistics))
    if not dataset.labels:
        verdicts.append(Verdict("Performance", Status.NOT_TESTED, "Performance is not tested: no outcome is mapped."))

    # A period with too few patients so far is tested together with the previous period.
    first_recent_period = periods.max()
    if len(np.unique(patients[periods == first_recent_period])) < drift.MIN_SAMPLE_PATIENTS:
        first_recent_period -= 1
    recent = (periods >= first_recent_period).to_numpy()
    reference = ~recent & ~is_after_fit
    samples = drift.SamplePair.from_rows(patients, reference, recent)
    counts = _count_groups_and_neighbours(fit, dataset, predictions)
    measures = _collect_measures(fit, dataset, predictions, counts.neighbours)
    bins_by_measure = {name: drift.assign_bins(column, reference) for name, column in measures.items()}
    verdicts.append(drift.assess_volume_drift(times, patients, samples, first_recent_period.start_time.to_datetime64()))
    # The number of neighbours increases while a site's history accumulates, so only a decrease is tested.
    tested = bins_by_measure.copy()
    if not counts.neighbours[recent].mean() < counts.neighbours[reference].mean():
        del tested[_NEIGHBOUR_MEASURE]
    verdicts += drift.assess_value_drift(tested, samples)
    if fit.recipe.embedder:
        verdicts.append(drift.assess_code_drift(counts.new.to_numpy(), counts.total.to_numpy(), patients, samples))
    return Monitoring(
        periods=_build_period_table(counts, periods),
        drift=_build_drift_table(bins_by_measure, samples, patients, rows_by_period),
        performance=pd.DataFrame(performance_rows, columns=_PERFORMANCE_COLUMNS),
        baselines=baselines,
        verdicts=verdicts,
    )


def _count_groups_and_neighbours(fit: Fit, dataset: NodeDataset, predictions: Predictions) -> pd.DataFrame:
    """Count each node's code groups (`total`), those outside the fit's vocabulary (`new`), and its `neighbours`."""
    groups = GroupMatrix.union_windows(dataset.windows)
    vocabulary = set(fit.recipe.embedder.vocabulary if fit.recipe.embedder else [])
    is_new = np.array([group not in vocabulary for group in groups.names], bool)
    counts = {"total": groups.indicator_matrix.sum(axis=1), "new": groups.indicator_matrix @ is_new}
    return pd.DataFrame(counts | {"neighbours": predictions.neighbour_counts}, dtype=float)


def _collect_measures(
    fit: Fit, dataset: NodeDataset, predictions: Predictions, neighbour_counts: pd.Series
) -> dict[str, pd.Series]:
    # The label-free risk comes from one model throughout, whereas an adjusted risk changes model at `fit.until`.
    measures = {
        f"risk of {outcome}": pd.Series(expit(select_logits(heads, fit.signals)))
        for outcome, heads in predictions.heads.items()
    }
    measures[_NEIGHBOUR_MEASURE] = neighbour_counts
    for name, column in dataset.values.items():
        is_text = column.dtype != float and column.nunique() > _MAX_CATEGORIES
        measures[name] = column.where(column.isna(), "present") if is_text else column
    return measures


def _build_period_table(counts: pd.DataFrame, periods: pd.Series) -> pd.DataFrame:
    all_periods = pd.period_range(periods.min(), periods.max())
    totals = counts.assign(nodes=1, isolated=counts.neighbours == 0).groupby(periods).sum()
    totals = totals.reindex(all_periods, fill_value=0)
    columns = {
        "period": all_periods.astype(str),
        "nodes": totals.nodes,
        "new_codes": totals.new / totals.total,
        "mean_degree": totals.neighbours / totals.nodes,
        "isolated": totals.isolated / totals.nodes,
    }
    return pd.DataFrame(columns).reset_index(drop=True)


def _build_drift_table(
    bins_by_measure: dict[str, Integers], samples: drift.SamplePair, patients: Integers, periods: dict[str, Integers]
) -> pd.DataFrame:
    reference_counts = {name: np.bincount(bins[samples.reference]) for name, bins in bins_by_measure.items()}
    records = []
    for period, rows in track_progress(list(periods.items()), "Comparing the periods"):
        period_samples = replace(samples, recent=rows, recent_patient_count=len(np.unique(patients[rows])))
        for name, bins in bins_by_measure.items():
            counts = np.bincount(bins[rows])
            index = drift.compute_stability_index(reference_counts[name], counts, period_samples, len(bins_by_measure))
            records.append((period, name, counts[drift.MISSING_BIN] / len(rows), index))
    return pd.DataFrame(records, columns=["period", "measure", "missing", "drift"])
