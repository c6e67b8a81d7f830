"""Renders the readiness report for a site without outcomes. The terminal prints the same summary sections."""

from collections.abc import Iterator
from math import isnan

import pandas as pd

from bundle.loading import Bundle
from site_adapter.evaluation.readiness import Readiness
from site_adapter.evaluation.reports import sections
from site_adapter.evaluation.reports.components import Bullets, Section, Table, build_effect_chart, format_column
from site_adapter.evaluation.reports.sections import SAMPLE_SIZE_CRITERIA
from site_adapter.evaluation.validation import Evaluation
from site_adapter.evaluation.verdicts import MIN_CLASS_PATIENTS
from site_adapter.findings import format_list
from site_adapter.scoring.fit import Fit
from site_adapter.text.formatting import format_number

_MAX_CHART_ITEMS = 12  # the JSON output has all items
_MAX_SUMMARY_ITEMS = 3
_MIN_SUMMARY_EFFECT = 0.02  # relative to the mean risk; a smaller effect appears only in the table
_SETTING_TITLES = {
    "home": "At home",
    "as shipped": "Here, as the model came",
    "as scored": "Here, with this site's settings",
}
_MAPPING_NOTE = (
    "A difference may be real, or a mistake in site.yaml. Check the largest ones against a few patients' records."
)


def render_readiness_page(bundle: Bundle, fit: Fit, result: Evaluation, readiness: Readiness) -> str:
    summary = [Section(title, [Bullets(lines)]) for title, lines in summarize_readiness(readiness).items()]
    summary.append(sections.build_intended_use_section(bundle))
    body = [_build_outcome_section(readiness, outcome) for outcome in bundle.task.outcomes]
    body += [sections.build_case_mix_section(bundle, result), sections.build_model_section(bundle, fit)]
    return sections.render_evaluation_page("Readiness, before any outcomes", bundle, result, summary, body)


def summarize_readiness(readiness: Readiness) -> dict[str, list[str]]:
    """Return the summary's sentences by section title."""
    outcomes = readiness.risks.outcome.unique()
    summary = {f"Risks of '{outcome}'": list(_describe_risks(readiness, outcome)) for outcome in outcomes}
    return summary | {"Still unknown": list(_list_limitations(readiness))}


def _describe_risks(readiness: Readiness, outcome: str) -> Iterator[str]:
    risks = readiness.risks[readiness.risks.outcome == outcome].set_index("where")
    home, shipped, scored = (row for _, row in risks.reindex(["home", "as shipped", "as scored"]).iterrows())
    home_rate = f", against a rate of {home.mean_risk:.1%} at home" if readiness.has_home else ""
    home_share = "" if isnan(home.high) else f", against {home.high:.0%} at home"
    yield (
        f"The model gives a mean risk of {shipped.mean_risk:.1%} here{home_rate}. "
        f"It puts {shipped.high:.0%} of predictions in the high tier{home_share}."
    )
    differences = readiness.differences[readiness.differences.outcome == outcome]
    largest = differences[differences.effect.abs() >= _MIN_SUMMARY_EFFECT * shipped.mean_risk][:_MAX_SUMMARY_ITEMS]
    for row in largest.itertuples():
        yield (
            f"'{row.description}' {'raises' if row.effect > 0 else 'lowers'} the mean risk by "
            f"{100 * abs(row.effect):.2f} percentage points. Here: {row.here}. At home: {row.home}."
        )
    if readiness.has_home:
        yield _MAPPING_NOTE if len(largest) else "No single feature or code that was compared moves it by much."
    if not scored.equals(shipped):
        yield (
            f"With this site's own rate, outcomes or tiers, the mean risk is {scored.mean_risk:.1%}, and "
            f"{scored.high:.0%} are in the high tier. That does not mend a mistake in site.yaml."
        )


def _list_limitations(readiness: Readiness) -> Iterator[str]:
    yield "How well the model ranks patients here, and in each subgroup. That takes outcomes, and none is known."
    if readiness.size_warning:
        yield readiness.size_warning
    for outcome, sizes in readiness.needed.dropna().groupby("outcome", sort=False):
        yield (
            f"A precise validation of '{outcome}' would need about {sizes.predictions.max():,.0f} predictions with "
            f"known outcomes, {sizes.events.max():,.0f} of them events. A first, rough verdict needs "
            f"{MIN_CLASS_PATIENTS} patients with the outcome and {MIN_CLASS_PATIENTS} without."
        )
    if not readiness.has_home:
        yield "How these patients differ from those that the model was made on. It came with no figures from home."
        return
    if readiness.not_compared:
        names = format_list(readiness.not_compared)
        yield f"How these differ from home, as each is text, absent here or rare there: {names}."
    if not readiness.codes_compared:
        yield "How the codes differ from home's, since this site does not share home's names for them."


def _build_outcome_section(readiness: Readiness, outcome: str) -> Section:
    differences, risks, sizes = (
        table[table.outcome == outcome] for table in (readiness.differences, readiness.risks, readiness.needed)
    )
    items = [_build_attribution_section(differences, risks.set_index("where").mean_risk)] if len(differences) else []
    items += [_build_risk_section(risks), _build_sample_size_section(sizes, has_home=readiness.has_home)]
    return Section(f"Outcome: {outcome}", items)


def _build_attribution_section(differences: pd.DataFrame, mean_risks: pd.Series) -> Section:
    largest = differences[:_MAX_CHART_ITEMS]
    remainder = mean_risks["as shipped"] - mean_risks["home"] - largest.effect.sum()
    caption = "How many percentage points each difference from home adds to the mean risk."
    effects = list(zip(largest.description, largest.effect, strict=True))
    chart = build_effect_chart(caption, effects, {"All else": remainder}, _format_points)
    rows = [(row.description, row.here, row.home, _format_points(row.effect)) for row in largest.itertuples()]
    rows.append(("All else", "", "", _format_points(remainder)))
    note = (
        "Each effect says how much higher the mean risk is than it would be if that one feature or code were as at "
        f"home. {sections.MEDIAN_NOTE} 'All else' is the rest of the difference: smaller items, what could not be "
        "compared, what the items do only together, and any gap at home between the risks and the real rate. "
        f"{_MAPPING_NOTE}"
    )
    table = Table(("Feature or code", "Here", "At home", "Percentage points of risk"), rows, 3)
    return Section("What accounts for the difference", [[chart], note, table])


def _format_points(effect: float) -> str:
    """Format a difference of risks in percentage points.

    >>> _format_points(0.1), _format_points(-0.00001)
    ('+10.00', '+0.00')
    """
    return f"{100 * effect:+z.2f}"


def _build_risk_section(risks: pd.DataFrame) -> Section:
    columns = ["mean_risk", "low", "medium", "high"]
    distinct = risks.drop_duplicates(columns).set_index("where")[columns]
    rows = [(_SETTING_TITLES[where], *format_column(shares, ".1%")) for where, shares in distinct.iterrows()]
    note = "Home's mean risk is the share of its patients who had the outcome. Its tiers were set to these shares."
    notes = [note] if risks[risks["where"] == "home"].high.notna().any() else []
    return Section("Risks and tiers", [*notes, Table(("Where", "Mean risk", "Low tier", "Medium", "High"), rows)])


def _build_sample_size_section(sizes: pd.DataFrame, *, has_home: bool) -> Section:
    rows = [
        (SAMPLE_SIZE_CRITERIA[row.aim], format_number(row.predictions, ",.0f"), format_number(row.events, ",.0f"))
        for row in sizes.dropna().itertuples()
    ]
    note = "These numbers of known outcomes come from the criteria of Riley et al. (2021). They assume that the risks "
    if has_home:
        note += "here are of the right size, and that the model ranks patients as well as at home. "
        note += "Neither has been measured."
    else:
        note += "here are right, which has not been measured."
    return Section("What a validation would need", [note, Table(("To know", "Predictions", "Events"), rows)])
