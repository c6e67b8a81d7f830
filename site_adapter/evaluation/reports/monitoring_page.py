"""Renders the monitoring page: the verdicts, then performance, volume, drift and missing rates by period."""

import numpy as np
import pandas as pd

from bundle.loading import Bundle
from site_adapter.evaluation.drift import MAX_STABILITY_INDEX, Baseline
from site_adapter.evaluation.monitoring import Monitoring
from site_adapter.evaluation.reports.charts import BLUE, FULL_WIDTH, GREY, ORANGE, Axis, Chart
from site_adapter.evaluation.reports.components import Section, Table, VerdictTable, format_column, format_intervals
from site_adapter.evaluation.reports.sections import GLOSSARY_SECTION, render_report
from site_adapter.evaluation.verdicts import CHANCE_AUROC, Status
from site_adapter.scoring.fit import Fit
from site_adapter.stats.inference import Z95

_PLOT_HEIGHT = 170
_MAX_PERIODS = 24  # the page shows the latest periods
_MAX_PERIOD_COLUMNS = 8  # more would not fit a printed table
_DATE_LENGTH = len("2024-01-01")  # a week is labelled by its first day


def render_monitoring_page(bundle: Bundle, fit: Fit, result: Monitoring) -> str:
    periods = result.periods.tail(_MAX_PERIODS)
    latest = periods.iloc[-1]
    verdicts = sorted(result.verdicts, key=lambda verdict: list(Status).index(verdict.status))
    volume_note = f"The latest period is {latest.period}. Number of predictions in it so far: {latest.nodes:,}."
    rate_notes = [
        f"The risks of '{outcome}' were moved to meet the rate under `expected_rates`, in every period alike. So "
        "observed / expected is partly by construction, and only a change in it is news."
        for outcome in fit.rate_shifts
        if outcome not in fit.adjustments
    ]
    summary = Section(result.headline, [volume_note, VerdictTable(verdicts), *rate_notes])
    drift_note = (
        "How far each period's values differ from those that the fit was made on. 0 means no more than by chance, and "
        f"above {MAX_STABILITY_INDEX} in the latest period is an alert. It is the population stability index, less "
        "chance's part."
    )
    missing_note = "The share of predictions that lack each feature."
    feature_drift = result.drift[result.drift.measure.isin(bundle.task.features)]
    body = [
        *(
            _build_performance_section(outcome, performance, periods.period, result.baselines.get(outcome))
            for outcome, performance in result.performance.groupby("outcome", sort=False)
            if performance.known.any()
        ),
        _build_volume_section(periods),
        Section("Drift", [drift_note, _pivot_by_period(result.drift, "drift", ".2f")]),
        Section("Missing values", [missing_note, _pivot_by_period(feature_drift, "missing", ".0%")]),
        GLOSSARY_SECTION,
    ]
    return render_report("Monitoring", bundle, [summary], body)


def _build_performance_section(
    outcome: str, performance: pd.DataFrame, periods: pd.Series, baseline: Baseline | None
) -> Section:
    table = performance[performance.period.isin(periods)]
    margin = Z95 * table.error
    table = table.assign(low=(table.auroc - margin).clip(lower=0), high=(table.auroc + margin).clip(upper=1))
    columns = {
        "Period": table.period,
        "Outcome known": format_column(table.known),
        "Not known yet": format_column(table.pending),
        "Events": format_column(table.events),
        "AUROC": format_intervals(table, "auroc"),
        "Observed / expected": format_intervals(table, "observed_to_expected"),
    }
    note = "There are too few outcomes for a baseline."
    if baseline:
        note = (
            f"Later outcomes are compared with a fixed baseline: the predictions {baseline.date_range}, which had "
            f"{baseline.event_count:,} events. A pass says that nothing has clearly changed since then. The validation "
            "report says whether the model was good enough to begin with."
        )
    has_auroc = table.auroc.notna().any()
    charts = _build_charts(table, periods, baseline) if has_auroc else ["No period has enough events to chart."]
    return Section(f"Performance over time: {outcome}", [note, *charts, Table.from_columns(columns)])


def _build_charts(table: pd.DataFrame, periods: pd.Series, baseline: Baseline | None) -> list[list[Chart]]:
    positions = pd.Index(periods).get_indexer(table.period)
    x = Axis.from_column_names(periods.str[:_DATE_LENGTH])

    caption = "Ranking in each period, with 95% intervals. The latest periods may still lack some outcomes."
    baseline_auroc = baseline.auroc.value if baseline else np.nan
    y = Axis.from_values("AUROC", table.auroc, table.low, table.high, CHANCE_AUROC, baseline_auroc)
    discrimination = Chart(caption, x, y, FULL_WIDTH, _PLOT_HEIGHT)
    discrimination.draw_error_bars(positions, table.auroc, table.low, table.high)

    caption = "Events as a multiple of those that the model expected, with 95% intervals."
    ratio, low, high = (table[f"observed_to_expected{suffix}"] for suffix in ("", "_low", "_high"))
    # The interval of a period with very few outcomes would otherwise dominate the scale.
    limit = np.nanmax([2, 1.5 * high.median(), 1.1 * ratio.max()])
    calibration = Chart(caption, x, Axis.from_range("Observed / expected", 0, limit), FULL_WIDTH, _PLOT_HEIGHT)
    calibration.draw_error_bars(positions, ratio, low, high)

    if baseline:
        discrimination.draw_horizontal_line(baseline.auroc.value, ORANGE, "Baseline")
        calibration.draw_horizontal_line(baseline.observed_to_expected, ORANGE, "Baseline")
    discrimination.draw_horizontal_line(CHANCE_AUROC, GREY, "Chance", dashed=True)
    calibration.draw_horizontal_line(1, GREY, "As many as expected", dashed=True)
    return [[discrimination], [calibration]]


def _build_volume_section(periods: pd.DataFrame) -> Section:
    columns = {
        "Period": periods.period,
        "Predictions": format_column(periods.nodes),
        "New code groups": format_column(periods.new_codes, ".1%", ""),
        "Mean neighbours": format_column(periods.mean_degree, ".1f", ""),
        "No neighbour": format_column(periods.isolated, ".1%", ""),
    }
    x = Axis.from_column_names(periods.period.str[:_DATE_LENGTH])
    y = Axis.from_range("Predictions", 0, 1.05 * periods.nodes.max())
    chart = Chart("Predictions in each period. The latest may be incomplete.", x, y, FULL_WIDTH, _PLOT_HEIGHT)
    for index, count in enumerate(periods.nodes):
        chart.draw_rectangle(index - 0.4, index + 0.4, 0, count, BLUE)
    note = (
        "'New code groups' is the share of the patients' code groups that the fit never saw. A prediction's neighbours "
        "are the similar earlier stays that the model draws on, and 'No neighbour' is the share that had none."
    )
    return Section("Volume, codes and neighbours", [[chart], note, Table.from_columns(columns)])


def _pivot_by_period(drift: pd.DataFrame, column: str, spec: str) -> Table:
    table = drift.pivot_table(column, "measure", "period", sort=False).sort_index(axis=1).iloc[:, -_MAX_PERIOD_COLUMNS:]
    rows = [(measure, *format_column(values, spec, "")) for measure, values in table.iterrows()]
    return Table(["", *table.columns.str[:_DATE_LENGTH]], rows)
