"""The result tables of `compare`, rendered as an HTML report or printed to the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import pandas as pd

from bundle.compact_repr import CompactRepr
from bundle_builder.comparison.trial import NON_INFERIORITY_MARGIN
from site_adapter.cli.terminal import print_table, print_text
from site_adapter.evaluation.reports.charts import COLOURS, FULL_WIDTH, GREY, ROW_HEIGHT, Axis, Chart
from site_adapter.evaluation.reports.components import Section, Table, render_page
from site_adapter.text.formatting import format_interval, format_number, format_p_value

_TITLES = {
    "models": "Models",
    "signals": "The shipped model's signals",
    "importance": "Variable importance",
    "edges": "Sources of edges",
    "limited_codes": "The first k codes against all codes",
    "subgroups": "One general model against specialised ones",
}
_MAX_VARIABLES_SHOWN = 15
# For each table, the headings of its text columns and of its numeric columns, by key.
_AUCS = {"auroc": "AUROC", "auprc": "AUPRC"}
_SUBGROUP_AUROCS = {"auroc": "General AUROC", "specialised_auroc": "Specialised AUROC"}
_LAYOUTS = {
    "models": (
        {"model": "Model"},
        {"trained_on": "Trained on", "nodes": "Tested on", **_AUCS, "difference": "AUROC minus shipped", "p": "p"},
    ),
    "signals": ({"signals": "Signals", "added": "Signal added"}, {**_AUCS, "difference": "Its gain", "p": "p"}),
    "edges": ({"edges": "Edges from"}, {**_AUCS, "difference": "Gain over features alone", "p": "p"}),
    "limited_codes": (
        {"model": "Model", "first_codes": "k", "verdict": "Limited is"},
        {"codes_per_node": "Codes a prediction", "auroc": "AUROC", "difference": "Minus all codes", "p": "p"},
    ),
    "subgroups": (
        {"subgroup": "Subgroup", "model": "Model", "test_set": "Test set", "verdict": "General is"},
        {"events": "Events", **_SUBGROUP_AUROCS, "difference": "Difference"},
    ),
}
_VERDICT_LEGEND = (
    f"'As good' means that the interval rules out a loss of {NON_INFERIORITY_MARGIN} in AUROC, and 'worse' that it "
    "shows a loss which may be larger."
)
_METHODS = {
    "models": "Each model is trained on home's first period, calibrated on the second and judged on the third. "
    "Intervals are 95%, from a bootstrap over patients. Differences and p come from paired DeLong tests, which are "
    "clustered by patient and are not corrected for their number. A prediction alerts at a risk above the event rate.",
    "signals": "Each row adds one signal to the others that it names.",
    "importance": "One variable at a time is shuffled among the test predictions. Variables that stand in for "
    "each other both look small. The shipped model is read without its graph here.",
    "edges": "The shipped design with features and graph alone, trained anew on each graph.",
    "limited_codes": "Baselines read only the codes and the Charlson index. Graph models also read the task's "
    f"features, as they would with first_codes in task.yaml. Codes with no position are always kept. {_VERDICT_LEGEND}",
    "subgroups": "A specialised model is trained and calibrated on its subgroup alone. The balanced test set has as "
    f"many predictions with the outcome as without. {_VERDICT_LEGEND}",
}
_ALERT_METRICS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "f1": "F1", "mcc": "MCC"}


@dataclass(frozen=True, repr=False)
class Comparison(CompactRepr):
    """The results of `compare`. A table is empty if its study was not requested.

    All but `importance` hold the test period's `nodes` and `events`; each metric with its `_low` and `_high`; and a
    `difference` in AUROC, with its `low`, `high` and the `p` of a paired DeLong test. In `models`,
    `limited_codes` and `subgroups`, a model that is `weakened` had less than its full training, and is not tested.

    Example:
        >>> compare("run", models=["lasso"]).models[["auroc", "difference", "p"]]  # doctest: +SKIP
    """

    task: str
    notes: list[str]
    """The outcomes, subgroups and edge sources that were skipped, with reasons."""
    models: pd.DataFrame
    """The difference is each model minus the shipped one."""
    signals: pd.DataFrame
    """The difference is the gain from the signal `added`."""
    importance: pd.DataFrame
    """`subgroup` is empty for a general model."""
    edges: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The difference is the gain over the node's features."""
    limited_codes: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The difference is limited minus all codes."""
    subgroups: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The difference is general minus specialised."""


def render_comparison(result: Comparison) -> str:
    sections = []
    for outcome in result.models.outcome.unique():
        studies = [
            Section(_TITLES[name], [_METHODS[name], main_table, *_build_details(name, rows)])
            for name, rows, main_table in _build_main_tables(result, outcome)
        ]
        sections.append(Section(f"Outcome: {outcome}", studies))
    audience = "For use inside this hospital: it may show small counts."
    summary = list(_summarize_comparison(result))
    return render_page(f"Model comparison: {result.task}", summary, sections, audience=audience)


def print_comparison(result: Comparison) -> None:
    for outcome in result.models.outcome.unique():
        for name, _, table in _build_main_tables(result, outcome):
            print_table(f"{_TITLES[name]}: {outcome}", table.header, table.rows)
    print_text("\n".join(_summarize_comparison(result)))


def _summarize_comparison(result: Comparison) -> Iterator[str]:
    for outcome, models in result.models.groupby("outcome", sort=False):
        shipped, baselines = models.iloc[0], models.iloc[1:]
        yield (
            f"For '{outcome}', the shipped model's AUROC is "
            f"{format_interval(shipped.auroc, shipped.auroc_low, shipped.auroc_high, '.3f')} on home's latest "
            f"{shipped.nodes:,} predictions, with {shipped.events:,} events."
        )
        if len(tested := baselines[~baselines.weakened]):
            worse_count = (tested.high < 0).sum()
            better_titles = "; ".join(tested.model[tested.low > 0]) or "none"
            yield (
                f"It clearly beats {worse_count} of {len(tested)} full-strength rivals. "
                f"Clearly better than it: {better_titles}."
            )
        if baselines.weakened.any():
            yield (
                "Not tested against, since they had less than their full training (raise --effort): "
                f"{'; '.join(baselines.model[baselines.weakened])}."
            )
        studies = {name: rows for name, rows, _ in _build_main_tables(result, outcome)}
        if (limited := studies.get("limited_codes")) is not None:
            for limit, rows in limited[limited.verdict != ""].groupby("first_codes", sort=False):
                yield f"Limited to k = {limit}, against all codes: {_count_verdicts(rows)}."
        if (subgroups := studies.get("subgroups")) is not None:
            verdicts = _count_verdicts(subgroups[subgroups.test_set == "whole"])
            yield f"The general model against specialised ones: {verdicts}."
    yield from result.notes


def _count_verdicts(rows: pd.DataFrame) -> str:
    return ", ".join(f"{verdict} in {count} of {len(rows)}" for verdict, count in rows.verdict.value_counts().items())


def _build_details(name: str, rows: pd.DataFrame) -> Iterator[Table | Sequence[Chart] | Section]:
    if name == "models":
        yield [_plot_aurocs(rows)]
        yield _build_table(rows, {"model": "Model"}, {"brier": "Brier score", **_ALERT_METRICS})
    elif name == "limited_codes":
        yield [_plot_code_limits(rows)]
        yield _build_table(rows, {"model": "Model", "first_codes": "k"}, {"auprc": "AUPRC", "f1": "F1", "mcc": "MCC"})
    elif name == "subgroups":
        text_columns = {"subgroup": "Subgroup", "model": "Model", "test_set": "Test set"}
        auprcs = {"auprc": "General AUPRC", "specialised_auprc": "Specialised AUPRC"}
        yield _build_table(rows, text_columns, {"nodes": "Predictions", **auprcs, "p": "p for AUROC"})
    elif name == "importance":
        for subgroup in filter(None, rows.subgroup.unique()):
            yield Section(f"Specialised models for {subgroup}", [_build_importance_table(rows, subgroup)])


def _plot_aurocs(models: pd.DataFrame) -> Chart:
    caption = "AUROC with its 95% interval. The dashed line is the shipped model's."
    x = Axis.from_values("AUROC", models.auroc, models.auroc_low, models.auroc_high)
    y = Axis.from_row_names(models.model.str[:40] + models.weakened.map({True: " (weakened)", False: ""}))
    chart = Chart(caption, x, y, FULL_WIDTH, ROW_HEIGHT * len(models))
    chart.draw_forest(models.auroc, models.auroc_low, models.auroc_high)
    chart.draw_vertical_line(models.auroc.iloc[0], GREY, dashed=True)
    return chart


def _plot_code_limits(limited: pd.DataFrame) -> Chart:
    limited = limited.sort_values("first_codes", key=lambda limit: limit == "all", kind="stable")
    positions, limits = pd.factorize(limited.first_codes)
    x = Axis.from_column_names(map(str, limits), "First k codes")
    chart = Chart("AUROC by the number of codes kept.", x, Axis.from_values("AUROC", limited.auroc), FULL_WIDTH, 280)
    for (model, rows), colour in zip(limited.assign(position=positions).groupby("model", sort=False), cycle(COLOURS)):
        chart.draw_line(rows.position, rows.auroc, colour, model)
        chart.draw_points(rows.position, rows.auroc, colour)
    return chart


def _build_main_tables(result: Comparison, outcome: str) -> Iterator[tuple[str, pd.DataFrame, Table]]:
    """Yield the name, the rows and the main table of each study that has results for `outcome`."""
    for name in _TITLES:
        frame = getattr(result, name)
        if len(frame) and len(rows := frame[frame.outcome == outcome]):
            table = _build_importance_table(rows, "") if name == "importance" else _build_table(rows, *_LAYOUTS[name])
            yield name, rows, table


def _build_table(frame: pd.DataFrame, text_columns: dict[str, str], number_columns: dict[str, str]) -> Table:
    columns = text_columns | number_columns
    rows = [[_format_cell(row, key) for key in columns] for row in frame.to_dict("records")]
    return Table(list(columns.values()), rows, len(text_columns))


def _build_importance_table(frame: pd.DataFrame, subgroup: str) -> Table:
    losses = frame[frame.subgroup == subgroup].pivot_table("auroc_lost", "variable", "model", sort=False)
    largest = losses.loc[losses.mean(axis=1).nlargest(_MAX_VARIABLES_SHOWN).index]
    rows = [(name, *(format_number(loss, "z.3f", "") for loss in row)) for name, *row in largest.itertuples()]
    return Table(("AUROC lost by shuffling", *losses.columns), rows)


def _format_cell(row: dict[str, Any], key: str) -> str:
    if isinstance(row[key], str):
        return f"{row[key]} (weakened)" if key == "model" and row.get("weakened") else str(row[key])
    if key == "difference":
        return "" if pd.isna(row[key]) else format_interval(row[key], row["low"], row["high"], "+z.3f")
    if f"{key}_low" in row:
        return format_interval(row[key], row[f"{key}_low"], row[f"{key}_high"], ".3f")
    if key == "p":
        return format_p_value(row[key])
    return format_number(row[key], ".1f" if key == "codes_per_node" else ",.0f")
