"""Renders the validation report: a summary for a governance board, each outcome's results, and a TRIPOD+AI list."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple

import numpy as np
import pandas as pd

from bundle.loading import Bundle
from bundle.strict import format_duration
from bundle.task import Schedule, Task
from site_adapter.evaluation.reports import sections
from site_adapter.evaluation.reports.charts import BLUE, GREY, ORANGE, THIRD_WIDTH, Axis, Chart
from site_adapter.evaluation.reports.components import (
    Bullets,
    Section,
    Table,
    VerdictTable,
    format_column,
    format_intervals,
)
from site_adapter.evaluation.reports.sections import ALTERNATIVES, METRICS, SAMPLE_SIZE_CRITERIA, THRESHOLD_METRICS
from site_adapter.evaluation.validation import Evaluation
from site_adapter.evaluation.verdicts import MIN_CLASS_PATIENTS, Status, Verdict
from site_adapter.scoring.fit import Fit
from site_adapter.text.formatting import format_interval, format_number, format_p_value

type _Tables = Mapping[str, pd.DataFrame]

_PLOT_HEIGHT = 230
_MAX_LISTED_SUBGROUPS = 6  # more would not fit the summary
_STANDARD_SUBGROUPS = {"sex": {"sex", "gender"}, "age": {"age"}}
"""The subgroups that a board expects, so that their absence is reported, with the names that a task may use."""
_ALERT_METRICS = {
    "events_warned_of": ("Events warned of", ".0%"),
    "lead_hours": ("Median lead time, in hours", ".1f"),
    "alerts_per_100_days": ("Alerts per 100 patient-days", ".1f"),
    "true_alerts": ("Alerts followed by the event", ".1%"),
}
_FORMAT_SPECS = {"brier": ".3f", "alerts_per_100": ".1f"} | {name: spec for name, (_, spec) in _ALERT_METRICS.items()}
"""Any other metric has two decimals."""
_NOT_COVERED = "A person must write this"
_TRIPOD_ITEMS = {
    "1, 2": ("Title and abstract", _NOT_COVERED),
    "3, 4": ("Background and objectives", _NOT_COVERED),
    "5": ("Data sources and dates", "In part: the dates are under each outcome. A person must describe the sources"),
    "6": (
        "Setting, eligibility and treatments",
        "In part: the cohort is in the model card. A person must add the rest",
    ),
    "7": ("Data preparation", "In part: attach site.yaml and the output of `check`"),
    "8": ("Outcome", "In part: the definition is in the model card. A person must say how it was assessed"),
    "9": ("Predictors", "Covered: Characteristics, and the model card"),
    "10": ("Sample size", "Covered: Is the sample large enough?"),
    "11": ("Missing data", "Covered: Characteristics, and The model"),
    "12": ("Analytical methods", "Covered: Performance, Against the alternatives, and The model"),
    "13": ("Class imbalance", "Covered: the model card"),
    "14": ("Fairness", "In part: Subgroups. A person must say what is done about any difference"),
    "15": ("Model output", "Covered: Risk tiers"),
    "16": ("Training against evaluation data", "Covered: This hospital beside home"),
    "17 to 19": ("Ethics, open science, and patient involvement", _NOT_COVERED),
    "20, 21": ("Participants and their numbers", "Covered: Who was judged, and This hospital beside home"),
    "22": ("Model specification", "Covered: the bundle, whose id is at the foot of this page"),
    "23": ("Performance", "Covered: Performance, and Subgroups"),
    "24": ("Model updating", "Covered: The model"),
    "25 to 27": ("Interpretation, limitations and usability", _NOT_COVERED),
}
_TRIPOD_DATES_ITEM = "5"
_TRIPOD_TRAINING_ITEMS = ("13", "16")  # an existing model's training is unknown


def render_validation_page(bundle: Bundle, fit: Fit, result: Evaluation) -> str:
    tables_by_outcome = {outcome: result.get_outcome_tables(outcome) for outcome in bundle.task.outcomes}
    summary = [
        sections.build_intended_use_section(bundle),
        *(_build_verdict_section(fit, result, outcome, tables) for outcome, tables in tables_by_outcome.items()),
        Section("Still unknown", [Bullets(list(_list_limitations(bundle.task, result, tables_by_outcome)))]),
    ]
    body = [
        *(_build_outcome_section(bundle, fit, outcome, tables) for outcome, tables in tables_by_outcome.items()),
        sections.build_case_mix_section(bundle, result),
        sections.build_model_section(bundle, fit),
        _build_tripod_section(is_existing=bundle.is_existing, real_dates=result.real_dates),
    ]
    kind = "Training data" if result.training_data else "External validation"
    return sections.render_evaluation_page(kind, bundle, result, summary, body)


def _build_verdict_section(fit: Fit, result: Evaluation, outcome: str, tables: _Tables) -> Section:
    if result.training_data:
        adaptation = "was trained on stays from here"
    elif outcome in fit.adjustments:
        adaptation = "learned from this hospital's earlier outcomes, and is judged only on later ones"
    elif outcome in fit.rate_shifts:
        adaptation = "was given this hospital's overall rate of events"
    else:
        adaptation = "has learned nothing from this hospital's outcomes"
    cohort = tables["cohort"].iloc[0]
    text = (
        f"Judged on {cohort.nodes:,} predictions for {cohort.patients:,} patients, with {cohort.events:,} events. "
        f"The model {adaptation}."
    )
    high_tier = tables["metrics"].query("tier == 'high'").set_index("metric").value
    if high_tier.alerts_per_100 > 0 and cohort.events:
        text += (
            f" Of 100 predictions, {high_tier.alerts_per_100:.0f} are in the high tier, and {high_tier.ppv:.0%} of "
            f"those are followed by an event. That tier catches {high_tier.sensitivity:.0%} of all events."
        )
    verdicts = [Verdict(row.topic, Status(row.status), row.reason) for row in tables["verdicts"].itertuples()]
    return Section(f"Verdict on '{outcome}'", [text, VerdictTable(verdicts)])


def _list_limitations(task: Task, result: Evaluation, tables_by_outcome: Mapping[str, _Tables]) -> Iterator[str]:
    for outcome, tables in tables_by_outcome.items():
        sizes = tables["sample_size"]
        if not sizes.enough.all():
            unit = "stays" if sizes.nodes.iloc[0] < tables["cohort"].nodes.iloc[0] else "predictions"
            requirement = f"about {sizes.needed.max():,.0f} {unit}" if sizes.needed.notna().any() else "more outcomes"
            yield f"Precise figures for '{outcome}': they would take {requirement}."
        small = tables["subgroups"].query(f"rarer_patients < {MIN_CLASS_PATIENTS}")
        if len(small):
            names = [f"{row.column} {row.level}" for row in small.nlargest(_MAX_LISTED_SUBGROUPS, "nodes").itertuples()]
            names += [f"and {len(small) - len(names)} more"] if len(small) > len(names) else []
            yield f"How well the model ranks '{outcome}' in subgroups with too few outcomes: {'; '.join(names)}."
        if not tables["comparisons"].alternative.str.startswith("Existing score").any():
            yield f"Whether the model predicts '{outcome}' better than a score that this hospital already uses."
    yield from list_untested_subgroups(task, set(result.subgroups.column))
    if not result.real_dates:
        yield (
            "When these stays took place. Their dates are shifted or made up, so 'earlier' and 'later' on this page "
            "need not be their true order."
        )
    yield "Whether acting on these risks helps patients, and whether these figures will hold over time."


def list_untested_subgroups(task: Task, tested: Collection[str]) -> Iterator[str]:
    tokens = {token for name in task.subgroups for token in name.lower().split("_")}
    undeclared = [name for name, aliases in _STANDARD_SUBGROUPS.items() if not aliases & tokens]
    reasons = {name: "this hospital's stays have no such column" for name in task.subgroups if name not in tested}
    reasons |= dict.fromkeys(undeclared, "home's task does not name it among its subgroups")
    for name, reason in reasons.items():
        yield f"How the model does by {name}. It was not tested, since {reason}."


def _build_outcome_section(bundle: Bundle, fit: Fit, outcome: str, tables: _Tables) -> Section:
    cohort = tables["cohort"].iloc[0]
    schedule = bundle.task.schedule
    alerts = tables.get("early_warning", pd.DataFrame())
    sentences = [
        bundle.task.outcomes[outcome].description,
        f"The risks draw on these signals, which 'The model' explains below: {cohort.signals.replace('+', ', ')}.",
    ]
    if pd.notna(cohort["first"]):
        sentences.append(f"The predictions run from {cohort['first']:%Y-%m-%d} to {cohort['last']:%Y-%m-%d}.")
    flow_note = "Each row between the first and the last gives a reason for leaving predictions out."
    flow_rows = [(row.step, f"{row.nodes:,}") for row in tables["flow"].itertuples()]
    subsections = [
        _build_performance_section(bundle, outcome, tables),
        _build_tier_section(tables["metrics"], *fit.tiers[outcome]),
        *([_build_early_warning_section(schedule, alerts)] if schedule and len(alerts) else []),
        _build_comparison_section(tables["comparisons"]),
        _build_subgroup_section(tables["subgroups"]),
        Section("Who was judged", [flow_note, Table(("Step", "Predictions"), flow_rows)]),
        _build_sample_size_section(tables["sample_size"], unit="stays" if schedule else "predictions"),
    ]
    return Section(f"Outcome: {outcome}", [" ".join(sentences), *subsections])


def _format_metrics(metrics: pd.DataFrame) -> dict[tuple[str, str], str]:
    """Return each value with its interval, by metric and tier."""
    return {
        (row.metric, row.tier): format_interval(row.value, row.low, row.high, _FORMAT_SPECS.get(row.metric, ".2f"))
        for row in metrics.itertuples()
    }


def _build_performance_section(bundle: Bundle, outcome: str, tables: _Tables) -> Section:
    home_values = {}
    home_title = f"At home: {'too few events' if bundle.card.has_home else 'no data'}"
    if held_out := bundle.card.outcomes[outcome].held_out:
        home = held_out.with_all_signals
        ratio = home.observed_to_expected
        home_values = {"auroc": home.auroc, "observed_to_expected": ratio, "calibration_slope": home.slope}
        home_title = "At home"
    cells = _format_metrics(tables["metrics"])
    rows = [
        (term.title, term.meaning, cells[metric, ""], format_number(home_values.get(metric), empty="–"))
        for metric, term in METRICS.items()
    ]
    note = "The intervals come from drawing the patients again at random, many times (a bootstrap)."
    table = Table(("Measure", "How to read it", "Here", home_title), rows, 2)
    if not tables["cohort"].events.iloc[0]:
        return Section("Performance", [note, table])
    charts = [
        _build_calibration_chart(tables["calibration"]),
        _build_decision_chart(tables["decision_curve"]),
        _build_histogram_chart(tables["risk_distribution"]),
    ]
    return Section("Performance", [note, table, charts])


def _build_tier_section(metrics: pd.DataFrame, medium_threshold: float, high_threshold: float) -> Section:
    note = "What would happen if every prediction in these tiers raised an alert."
    medium = f"Medium and high (a risk of {medium_threshold:.1%} or more)"
    header = ("Measure", "How to read it", medium, f"High (a risk of {high_threshold:.1%} or more)")
    cells = _format_metrics(metrics)
    rows = [(*astuple(term), cells[name, "medium"], cells[name, "high"]) for name, term in THRESHOLD_METRICS.items()]
    return Section("Risk tiers", [note, Table(header, rows, 2)])


def _build_early_warning_section(schedule: Schedule, metrics: pd.DataFrame) -> Section:
    cells = _format_metrics(metrics)
    rows = [(title, cells[metric, "medium"], cells[metric, "high"]) for metric, (title, _) in _ALERT_METRICS.items()]
    note = (
        "What a ward would see if these tiers raised alerts. After an alert, the stay raises no other for "
        f"{format_duration(schedule.silence)}. Each prediction looks a set time ahead, and an event counts as warned "
        "of if it came within that time of an alert. Its lead time runs from the first such alert. Only the events and "
        "the patient-days that the judged predictions cover are counted."
    )
    return Section("As an early warning", [note, Table(("Measure", "Medium and high tiers", "High tier"), rows)])


def _build_comparison_section(comparisons: pd.DataFrame) -> Section:
    columns = {
        "Alternative": comparisons.alternative.replace(ALTERNATIVES),
        "Predictions": format_column(comparisons.nodes),
        "Its AUROC": format_column(comparisons.auroc, ".3f"),
        "The model's": format_column(comparisons.model_auroc, ".3f"),
        "Difference": format_intervals(comparisons, "difference", "+.3f"),
        "p": map(format_p_value, comparisons.p),
    }
    note = (
        "Would something simpler rank patients as well? A positive difference favours the model, and it is clear if "
        "its interval leaves out 0. Each row is a paired DeLong test, which allows for a patient having several "
        "predictions."
    )
    return Section("Against the alternatives", [note, Table.from_columns(columns)])


def _build_subgroup_section(subgroups: pd.DataFrame) -> Section:
    is_estimable = subgroups.rarer_patients >= MIN_CLASS_PATIENTS
    columns = {
        "Subgroup": [f"{row.column}: {row.level}" for row in subgroups.itertuples()],
        "Predictions": format_column(subgroups.nodes),
        "Events": format_column(subgroups.events),
        "AUROC": np.where(is_estimable, format_intervals(subgroups, "auroc"), "too few").tolist(),
        "Observed / expected": format_intervals(subgroups, "observed_to_expected"),
        "Events missed": format_intervals(subgroups, "false_negative_rate", ".0%"),
        "False alerts": format_intervals(subgroups, "false_positive_rate", ".0%"),
    }
    note = (
        "'Events missed' is the share of events that were not in the high tier. 'False alerts' is the share of "
        "predictions with no event that were in it. The intervals allow for a patient having several predictions, but "
        "not for the number of subgroups, so one of many may stand out by chance."
    )
    return Section("Subgroups", [note, Table.from_columns(columns)])


def _build_sample_size_section(sizes: pd.DataFrame, *, unit: str) -> Section:
    note = f"How many {unit} it takes to measure each figure closely, by the criteria of Riley et al. (2021)."
    columns = {
        "To know": sizes.aim.map(SAMPLE_SIZE_CRITERIA),
        "Needed": format_column(sizes.needed),
        "Judged": format_column(sizes.nodes),
        "Enough": sizes.enough.map({True: "yes", False: "no"}),
    }
    return Section("Is the sample large enough?", [note, Table.from_columns(columns)])


def _build_calibration_chart(curve: pd.DataFrame) -> Chart:
    caption = "Calibration: risks are right on the dashed line. Bars are 95% intervals."
    limit = 1.05 * max(curve.high.max(), curve.predicted.max())
    x = Axis.from_range("Predicted risk", 0, limit, percent=True)
    y = Axis.from_range("Share who had the outcome", 0, limit, percent=True)
    chart = Chart(caption, x, y, THIRD_WIDTH, _PLOT_HEIGHT)
    chart.draw_line([0, limit], [0, limit], GREY, dashed=True, width=1)
    chart.draw_error_bars(curve.predicted, curve.observed, curve.low, curve.high)
    return chart


def _build_decision_chart(curve: pd.DataFrame) -> Chart:
    caption = "Decision curve: the model helps at the risks where its line is highest."
    limit = 1.1 * max(curve.model.max(), curve.everyone.max(), 0.01)
    x = Axis.from_range("Risk at which one would act", 0, curve.threshold.max(), percent=True)
    chart = Chart(caption, x, Axis.from_range("Net benefit", -0.2 * limit, limit), THIRD_WIDTH, _PLOT_HEIGHT)
    chart.draw_line(curve.threshold, curve.model, BLUE, "Act on the model")
    chart.draw_line(curve.threshold, curve.everyone, ORANGE, "Act on everyone", dashed=True)
    chart.draw_horizontal_line(0, GREY, "Act on no one")
    return chart


def _build_histogram_chart(bins: pd.DataFrame) -> Chart:
    caption = "The risks given to those who did and did not have the outcome."
    counts = bins[["non_events", "events"]]
    shares = counts / counts.sum().clip(lower=1)
    x = Axis.from_range("Predicted risk", 0, bins.end.max(), percent=True)
    y = Axis.from_range("Share of the group", 0, 1.05 * shares.max(axis=None), percent=True)
    chart = Chart(caption, x, y, THIRD_WIDTH, _PLOT_HEIGHT)
    edges = np.repeat([0, *bins.end], 2)
    chart.draw_area(edges, [0, *shares.non_events.repeat(2), 0], BLUE, "No event", opacity=0.5)
    chart.draw_area(edges, [0, *shares.events.repeat(2), 0], ORANGE, "Event", opacity=0.5)
    return chart


def _build_tripod_section(*, is_existing: bool, real_dates: bool) -> Section:
    overrides = dict.fromkeys(_TRIPOD_TRAINING_ITEMS, _NOT_COVERED) if is_existing else {}
    if not real_dates:
        overrides[_TRIPOD_DATES_ITEM] = f"{_NOT_COVERED}, since the dates in the data are shifted or made up"
    rows = [(item, topic, overrides.get(item, coverage)) for item, (topic, coverage) in _TRIPOD_ITEMS.items()]
    note = (
        "TRIPOD+AI (Collins et al., BMJ 2024) lists what a report on a prediction model should say. This shows which "
        "section has each item, and what a person must still add."
    )
    return Section("TRIPOD+AI checklist", [note, Table(("Item", "Topic", "Where"), rows, 3)])
