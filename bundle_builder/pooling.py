"""Implements `pool`: a random-effects meta-analysis of the sites' summaries, and its report with forest plots.

Site i reports y_i with standard error s_i, and y_i ~ Normal(mean, s_i^2 + tau^2), with tau^2 by REML and the
Hartung-Knapp interval. The results are those of metafor's `rma(y, sei=s, method="REML", test="adhoc")`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, stdtrit

from bundle.arrays import Floats
from bundle.compact_repr import CompactRepr
from bundle.errors import UsageError
from bundle.files import StrPath, write_atomically
from bundle.limits import ROUNDING
from bundle.summary import Summary, load_summary
from site_adapter.cli.terminal import print_metrics, print_table, print_text
from site_adapter.evaluation.reports.charts import GREY, ORANGE, ROW_HEIGHT, Axis, Chart
from site_adapter.evaluation.reports.components import Bullets, Section, Table, abbreviate_name, render_page
from site_adapter.evaluation.reports.sections import METRICS, SIGNALS
from site_adapter.evaluation.verdicts import CHANCE_AUROC
from site_adapter.findings import format_list
from site_adapter.stats.inference import Estimate
from site_adapter.storage.destinations import check_destination
from site_adapter.text.formatting import NOT_ESTIMABLE, format_interval, format_number

Transform = Callable[[Floats], Floats]
# Each metric is pooled on the scale where it is closest to normal: the transform, its derivative and its inverse.
_TRANSFORMS: dict[str, tuple[Transform, Transform, Transform]] = {
    "auroc": (logit, lambda value: 1 / (value * (1 - value)), expit),
    "observed_to_expected": (np.log, np.reciprocal, np.exp),
    "calibration_slope": (np.asarray, np.ones_like, np.asarray),
}
_SITE_COLUMNS = ["site", "outcome", "metric", "signals", "nodes", "events", "value", "low", "high", "error"]
_ESTIMATE_COLUMNS = ["outcome", "metric", "sites", "value", "low", "high", "tau2", "i2", "next_low", "next_high"]
_MIN_SITES_FOR_PREDICTION = 3
"""Two sites estimate the between-site variance too poorly for a prediction interval."""
_GRID_POINTS = 50  # the likelihood can have two modes, so the search starts from the best of these
_FOREST_WIDTH = 640
_TERMINAL_HEADERS = {"i2": "I squared", "next_low": "a new site: low", "next_high": "a new site: high"}
_SITE_TABLE_NOTE = (
    f"Figures in brackets are 95% intervals. Counts are rounded to {ROUNDING}, to protect patients. The signals "
    "are what each site's risks drew on:"
)
_LARGE_I2 = 0.5  # heterogeneity then explains more of the variation than chance does


@dataclass(frozen=True, repr=False)
class Pooled(CompactRepr):
    """Sites' results for one model, and their pooled estimates, as `pool` returns them.

    Example:
        >>> pool(["north.json", "south.json"]).sites.query("metric == 'auroc'")  # doctest: +SKIP
    """

    bundle_id: str
    task: str
    sites: pd.DataFrame
    """A row for each site, outcome and metric; NaN where the site had too few events."""
    estimates: pd.DataFrame
    """`tau2` is on the pooling scale. `next_low` and `next_high` are the prediction interval, given three sites."""


def pool(summaries: Sequence[Summary | StrPath], out: StrPath | None = None) -> Pooled:
    """Tabulate the sites' results for one model, and estimate the mean across sites.

    Args:
        summaries: One for each site: the file that `share` wrote, or the summary that it returned.
        out: The .html report to write, if any.

    Example:
        >>> pool(["north.json", "south.json"], "pooled.html").estimates  # doctest: +SKIP
    """
    check_destination(out, ".html")
    if isinstance(summaries, str | PathLike | Summary) or not summaries:
        raise UsageError("`summaries` must be a non-empty list, with one summary for each site.")
    loaded = [summary if isinstance(summary, Summary) else load_summary(Path(summary)) for summary in summaries]
    model_ids = {summary.bundle_id: summary.model_id for summary in loaded if summary.model_id}
    if len({model_ids.get(summary.bundle_id, summary.bundle_id) for summary in loaded}) != 1:
        listing = ", ".join(f"{summary.site}: {summary.bundle_id[:12]}" for summary in loaded)
        raise UsageError(f"The summaries are of different models ({listing}), so they cannot be pooled.")
    if len({summary.site for summary in loaded}) < len(loaded):
        raise UsageError("Two summaries have the same site name. Give each site once, or use `share --name`.")
    rows = [
        {"site": summary.site, "outcome": name, "metric": metric} | dict(outcome) | dict(getattr(outcome, metric) or {})
        for summary in loaded
        for name, outcome in summary.outcomes.items()
        for metric in _TRANSFORMS
    ]
    sites = pd.DataFrame(rows).reindex(columns=_SITE_COLUMNS).astype({"nodes": float, "events": float})
    groups = sites.groupby(["outcome", "metric"], sort=False)
    estimates = [(name, metric, *_pool_metric(group, metric)) for (name, metric), group in groups]
    result = Pooled(loaded[0].bundle_id, loaded[0].task, sites, pd.DataFrame(estimates, columns=_ESTIMATE_COLUMNS))
    if out:
        write_atomically(Path(out), _render_pooled(result))
    return result


def _pool_metric(sites: pd.DataFrame, metric: str) -> tuple[float, ...]:
    """Return the values of _ESTIMATE_COLUMNS, from `sites` onward."""
    transform, derivative, inverse = _TRANSFORMS[metric]
    with np.errstate(all="ignore"):
        values = transform(sites.value.to_numpy())
        errors = sites.error.to_numpy() * derivative(sites.value.to_numpy())
    is_finite = np.isfinite(values + errors)
    if not is_finite.any():
        return 0, *[np.nan] * 7
    pooled = fit_random_effects(values[is_finite], errors[is_finite])
    estimate = inverse(np.array([pooled.mean, *pooled.interval]))
    return int(is_finite.sum()), *estimate, pooled.tau2, pooled.i2, *inverse(np.array(pooled.prediction_interval))


@dataclass(frozen=True)
class RandomEffects:
    mean: float
    interval: tuple[float, float]
    tau2: float
    """The variance between sites."""
    i2: float
    """The share of the variation among the sites' results that is due to heterogeneity."""
    prediction_interval: tuple[float, float]
    """The 95% interval of a new site's true value. NaN with too few sites."""


def fit_random_effects(values: Floats, errors: Floats) -> RandomEffects:
    """Pool the sites' `values`, given their standard `errors`. Intervals are 95%, and one site keeps its own.

    >>> pooled = fit_random_effects(np.array([1.59, 0.85, 0.98]), np.array([0.24, 0.19, 0.36]))
    >>> np.round([pooled.mean, *pooled.interval], 2).tolist()
    [1.14, 0.08, 2.21]
    """
    site_count = len(values)
    if site_count == 1:
        estimate = Estimate(float(values[0]), float(errors[0]))
        return RandomEffects(estimate.value, estimate.interval, np.nan, np.nan, (np.nan, np.nan))
    variances = errors**2
    tau2 = _estimate_tau2(values, variances)
    weights = 1 / (variances + tau2)
    mean = float(np.average(values, weights=weights))
    dispersion = weights @ (values - mean) ** 2 / (site_count - 1)
    # Without the floor of 1, sites that agree by chance would give an interval of almost no width.
    variance = float(max(dispersion, 1) / weights.sum())
    precisions = 1 / variances
    typical_variance = (site_count - 1) * precisions.sum() / (precisions.sum() ** 2 - precisions @ precisions)
    can_predict = site_count >= _MIN_SITES_FOR_PREDICTION
    prediction = _compute_t_interval(mean, variance + tau2, site_count - 1) if can_predict else (np.nan, np.nan)
    interval = _compute_t_interval(mean, variance, site_count - 1)
    return RandomEffects(mean, interval, tau2, float(tau2 / (tau2 + typical_variance)), prediction)


def _estimate_tau2(values: Floats, variances: Floats) -> float:
    """Return the tau^2 that maximises the restricted likelihood."""

    def compute_deviance(tau: float) -> float:
        weights = 1 / (variances + tau**2)
        residuals = values - weights @ values / weights.sum()
        return float(np.log(weights.sum()) - np.log(weights).sum() + weights @ residuals**2)

    grid = np.linspace(0, 2 * np.ptp(values), _GRID_POINTS)
    best_index = int(np.argmin([compute_deviance(tau) for tau in grid]))
    bounds = (grid[max(best_index - 1, 0)], grid[min(best_index + 1, _GRID_POINTS - 1)])
    tau = minimize_scalar(compute_deviance, bounds=bounds, method="bounded", options={"xatol": 1e-8}).x
    return 0.0 if np.isclose(compute_deviance(tau), compute_deviance(0), rtol=0, atol=1e-12) else float(tau**2)


def _compute_t_interval(centre: float, variance: float, degrees_of_freedom: int) -> tuple[float, float]:
    half_width = float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance))
    return centre - half_width, centre + half_width


def _render_pooled(result: Pooled) -> str:
    summary: list[str] = []
    sections = []
    for name, pooled in result.estimates.groupby("outcome", sort=False):
        outcome_sites = result.sites[result.sites.outcome == name]
        summary += _summarize_outcome(name, pooled, outcome_sites)
        forests = [
            [_plot_forest(outcome_sites[outcome_sites.metric == row.metric].dropna(subset="value"), row)]
            for row in pooled.itertuples()
            if row.sites
        ]
        used_signals = set("+".join(outcome_sites.signals).split("+"))
        legend = Bullets([f"{signal}: {meaning}" for signal, meaning in SIGNALS.items() if signal in used_signals])
        table = _build_site_table(outcome_sites)
        across_sites = _build_pooled_section(pooled)
        sections.append(Section(f"Outcome: {name}", [table, _SITE_TABLE_NOTE, legend, *forests, across_sites]))
    audience = "This page holds only sites' totals, and nothing about any one patient."
    title = f"Results across sites: {result.task}"
    return render_page(title, summary, sections, audience=audience, footer=f"Bundle {result.bundle_id}.")


def print_pooled(result: Pooled) -> None:
    titles = {metric: term.title for metric, term in METRICS.items()}
    for name, pooled in result.estimates.groupby("outcome", sort=False):
        outcome_sites = result.sites[result.sites.outcome == name]
        table = _build_site_table(outcome_sites)
        print_table(f"Each site, for '{name}'", table.header, table.rows)
        metrics = pooled.drop(columns=["outcome", "tau2"]).replace({"metric": titles})
        print_metrics("Across sites", metrics.rename(columns=_TERMINAL_HEADERS))
        print_text("\n".join(_summarize_outcome(name, pooled, outcome_sites)))


def _build_site_table(sites: pd.DataFrame) -> Table:
    header = ("Site", "Signals", "Predictions", "Events", *(METRICS[metric].title for metric in sites.metric.unique()))
    rows = [
        (
            site,
            metrics.signals.iloc[0].replace("+", ", "),
            *(format_number(metrics[count].iloc[0], ",.0f", "too few") for count in ("nodes", "events")),
            *(format_interval(row.value, row.low, row.high) for row in metrics.itertuples()),
        )
        for site, metrics in sites.groupby("site", sort=False)
    ]
    return Table(header, rows, 2)


def _build_pooled_section(pooled: pd.DataFrame) -> Section:
    explanation = (
        "'Pooled' is the mean over hospitals like these. Few sites give wide intervals, since they say little of how "
        "hospitals differ. I² is the share of the differences between sites that is more than chance, and τ² is their "
        "variance. The last column says where one more hospital's result is likely to lie."
    )
    too_few_sites = f"needs {_MIN_SITES_FOR_PREDICTION} sites"
    rows = [
        (
            METRICS[row.metric].title,
            row.sites,
            format_interval(row.value, row.low, row.high),
            format_number(row.i2, ".0%", ""),
            format_number(row.tau2, ".3f", ""),
            f"{row.next_low:.2f} to {row.next_high:.2f}" if row.sites >= _MIN_SITES_FOR_PREDICTION else too_few_sites,
        )
        for row in pooled.itertuples()
    ]
    method = (
        "Method: a random-effects mean, by REML with Hartung and Knapp's intervals, of the logit of AUROC, the log of "
        "observed / expected, and the slope."
    )
    table = Table(("Measure", "Sites", "Pooled", "I²", "τ²", "Range for a new site"), rows)
    return Section("Across sites", [explanation, table, method])


def _summarize_outcome(name: str, pooled: pd.DataFrame, sites: pd.DataFrame) -> Iterator[str]:
    pooled = pooled.set_index("metric")
    auroc, ratio, slope = (pooled.loc[metric] for metric in ("auroc", "observed_to_expected", "calibration_slope"))
    if not auroc.sites:
        yield f"For '{name}', no site had enough events: the result is {NOT_ESTIMABLE}."
        return
    yield (
        f"For '{name}', {auroc.sites} of {sites.site.nunique()} sites had enough events to report. Across them "
        f"the AUROC is {format_interval(auroc.value, auroc.low, auroc.high)}, where 0.5 is chance and 1 is perfect."
    )
    occurred = format_interval(100 * ratio.value, 100 * ratio.low, 100 * ratio.high, ",.0f")
    yield f"For each 100 events that the model expected, about {occurred} occurred."
    yield f"The calibration slope is {format_interval(slope.value, slope.low, slope.high)}, where 1 is ideal."
    if pooled.i2.max() > _LARGE_I2:
        yield "The results seem to differ between sites, so each new site should validate the model for itself."
    elif auroc.sites > 1:
        yield "The sites do not clearly differ, but that is no proof that they agree. Validate at each new one."
    else:
        yield "One site says nothing of how the model will do at another."
    if adjusted := _list_sites_with_signal(sites, "outcomes|recalibrated"):
        yield (
            f"These sites adjusted the model with their own outcomes: {adjusted}. That draws the pooled observed / "
            "expected and slope toward 1, so a site that does not adjust it may be further off."
        )
    if rate_adjusted := _list_sites_with_signal(sites, r"\brate\b"):
        yield (
            f"These sites moved the risks to meet their own expected rate: {rate_adjusted}. Their observed / expected "
            "is near 1 partly by construction, and says nothing of a site that gives no rate."
        )


def _list_sites_with_signal(sites: pd.DataFrame, pattern: str) -> str:
    return format_list(sites.site[sites.signals.str.contains(pattern)].unique().tolist())


def _plot_forest(sites: pd.DataFrame, pooled: Any) -> Chart:
    term = METRICS[pooled.metric]
    reference = CHANCE_AUROC if pooled.metric == "auroc" else 1
    x = Axis.from_values(term.title, sites.low, sites.high, pooled.low, pooled.high, reference)
    y = Axis.from_row_names([*map(abbreviate_name, sites.site), "Pooled"])
    caption = f"{term.title}. {term.meaning} The diamond spans the pooled interval."
    chart = Chart(caption, x, y, _FOREST_WIDTH, ROW_HEIGHT * (len(sites) + 2))
    chart.draw_forest(sites.value, sites.low, sites.high)
    row = len(sites)
    chart.draw_area([pooled.low, pooled.value, pooled.high, pooled.value], [row, row - 0.25, row, row + 0.25], ORANGE)
    chart.draw_vertical_line(reference, GREY, dashed=True)
    return chart
