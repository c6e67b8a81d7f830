"""Defines the terms, sections and page frame that the validation, readiness, monitoring and pooling reports share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bundle.card import describe_origin
from site_adapter.evaluation.reports.components import Bullets, Section, Table, format_column, render_page
from site_adapter.findings import strip_fix
from site_adapter.text.formatting import format_number

if TYPE_CHECKING:  # `pool` reads the terms, and must not import a site's pipeline
    from bundle.loading import Bundle
    from site_adapter.evaluation.validation import Evaluation
    from site_adapter.scoring.fit import Fit


@dataclass(frozen=True)
class Term:
    title: str
    meaning: str


METRICS = {
    "auroc": Term("AUROC", "How well the risks rank patients: 0.5 is chance, and 1 is perfect."),
    "auprc": Term(
        "AUPRC", "How well the highest risks find the events: chance gives the event rate, and 1 is perfect."
    ),
    "brier": Term("Brier score", "The mean squared error of the risks: lower is better."),
    "observed_to_expected": Term(
        "Observed / expected", "Events that occurred for each one predicted: above 1, the risks are too low."
    ),
    "calibration_slope": Term(
        "Calibration slope", "1 is ideal. Below 1 the risks are too extreme, and above 1 too close together."
    ),
    "calibration_intercept": Term("Calibration intercept", "0 is ideal. Above 0, the risks are too low."),
}
THRESHOLD_METRICS = {
    "sensitivity": Term("Sensitivity", "The share of events that get an alert."),
    "specificity": Term("Specificity", "The share of predictions with no event that get no alert."),
    "ppv": Term("Positive predictive value", "The share of alerts that are followed by the event."),
    "f1": Term("F1", "A mean of sensitivity and positive predictive value: 1 is perfect."),
    "mcc": Term("Matthews correlation", "How well alerts and events agree: 0 is chance, and 1 is perfect."),
    "alerts_per_100": Term("Alerts per 100", "How many of 100 predictions raise an alert."),
}
SIGNALS = {
    "features": "The patient's own values, such as age and test results.",
    "graph": "The values of similar earlier patients here, who are found by their codes.",
    "codes": "The patient's codes, such as diagnoses and drugs, with the weights that home learned for them.",
    "profiles": "The patient's codes, each with the weights of those of home's codes that it resembles.",
    "rate": "Every risk is moved so that the mean risk meets the rate that this hospital stated.",
    "outcomes": "A correction that was learned from this hospital's earlier outcomes.",
    "recalibrated": "The size of the risks is adjusted to this hospital's earlier outcomes. Their order is kept.",
}
ALTERNATIVES = {
    "The label-free model": "The model before it learned from this hospital's outcomes",
    "The patient's own features alone": "The patient's own values alone, without codes or similar stays",
    "No graph": "The model without similar stays (no graph)",
    "The graph alone, without a term for codes": "The model with similar stays, but without its weights for codes",
    "Edges without adaptation (home's vocabulary)": "The model with similar stays found by home's codes alone",
    "A ridge model trained at the site, on earlier stays": "A logistic regression, trained here on the earlier stays",
}
"""Titles for `Evaluation.comparisons.alternative`. An existing score keeps its name."""
SAMPLE_SIZE_CRITERIA = {
    "O/E, interval 0.2 wide": "Observed / expected, to within 0.1",
    "Calibration slope, interval 0.2 wide": "The calibration slope, to within 0.1",
    "AUROC, interval 0.1 wide": "AUROC, to within 0.05",
}
"""Titles for `Evaluation.sample_size.aim`."""
_GLOSSARY = (
    "Home is the hospital that made the model. A bundle is the signed file in which it came.",
    "A code is a diagnosis, procedure, drug or order. A code group is a set of related codes.",
    "A prediction is one risk, for one stay at one time. An event is an outcome that happened.",
    "The fit is the step in which the model is set up on this hospital's own data.",
    "Unless a table says otherwise, figures in brackets are 95% intervals: where the true value is likely to lie.",
)
GLOSSARY_SECTION = Section("Words on this page", [Bullets(_GLOSSARY)])
MEDIAN_NOTE = "A number is given as its median, with the middle half of its values in brackets."


def render_report(kind: str, bundle: Bundle, summary: Sequence[Section], sections: Sequence[Section]) -> str:
    """Render an internal report, which may contain small patient counts."""
    audience = (
        "Keep this page inside the hospital, since it may show small numbers of patients. "
        "Only the share command's summary is meant to leave."
    )
    title = f"{kind}: {bundle.task.name}"
    return render_page(title, summary, sections, audience=audience, footer=f"Bundle {bundle.id}.")


def render_evaluation_page(
    kind: str, bundle: Bundle, result: Evaluation, summary: list[Section], body: list[Section]
) -> str:
    """Render a validation or readiness report, adding the warnings about its data and the glossary."""
    if result.training_data:
        warning = (
            f"The extract holds stays that the model was trained on: {result.training_data}. The figures flatter the "
            "model, and say nothing of another hospital. The model card has a fair test at home."
        )
        summary = [Section("This is home's own training data", [warning]), *summary]
    if result.findings:
        title = "Warnings about the data, and findings that this hospital overruled"
        summary = [*summary, Section(title, [Bullets([strip_fix(line) for line in result.findings])])]
    return render_report(kind, bundle, summary, [GLOSSARY_SECTION, *body])


def build_intended_use_section(bundle: Bundle) -> Section:
    card = bundle.task.card
    parts = [card.intended_use or "The hospital that made the model has not stated one. Ask for it before deciding."]
    parts += [f"Population: {card.population}"] if card.population else []
    parts += [f"Limitations: {card.limitations}"] if card.limitations else []
    return Section("Intended use", [" ".join(parts)])


def build_case_mix_section(bundle: Bundle, result: Evaluation) -> Section:
    title = "This hospital beside home"
    features = result.characteristics
    columns = {
        "Feature": features.feature,
        "Here": features.typical,
        "At home": features.home_typical,
        "Missing here": format_column(features.missing, ".0%", ""),
        "Missing at home": format_column(features.home_missing, ".0%"),
    }
    if not bundle.card.has_home:
        del columns["At home"], columns["Missing at home"]
        note = f"The model came with no figures from home. {MEDIAN_NOTE}"
        return Section(title, [Section("Characteristics", [note, Table.from_columns(columns)])])
    characteristics = Section("Characteristics", [MEDIAN_NOTE, Table.from_columns(columns)])
    placeholder = "not known" if bundle.is_existing and not bundle.task.training.adapt else "rare or none"
    rows = [
        (row.description, f"{row.site:.0%}", format_number(row.home, ".0%", placeholder))
        for row in result.code_groups.itertuples()
    ]
    note = "The share of predictions for which the patient had a code of each group."
    groups = Section("The commonest code groups", [note, Table(("Code group", "Here", "At home"), rows)])
    return Section(title, [characteristics, groups])


def build_model_section(bundle: Bundle, fit: Fit) -> Section:
    card = bundle.card
    adaptation = "has no codes by which to find similar stays"
    if embedder := fit.recipe.embedder:
        source = f"the codes of {fit.nodes:,} predictions (a {embedder.kind} embedder)"
        adaptation = f"learned which stays are alike from {source}"
    if bundle.is_existing:
        origin = (
            f"{describe_origin(bundle.task, card, bundle.settings.base)} If it was trained on this hospital's "
            "patients, no check here would show it. Missing values are handled by the model itself, or as its card "
            "says."
        )
    else:
        origin = (
            f"Home trained it on {card.trained_at:%Y-%m-%d}, on about {card.nodes:,} predictions for {card.patients:,} "
            f"patients. Its weights were not changed here. This hospital {adaptation}. The model is told when a value "
            "is missing, and nothing is filled in."
        )
    signals = [("features", SIGNALS["features"], "yes", "every model reads them")]
    signals += [
        (choice.signal, SIGNALS.get(choice.signal, ""), "yes" if choice.used else "no", choice.reason)
        for choice in fit.choices
    ]
    paragraphs = [f"{key.replace('_', ' ').capitalize()}: {text}" for key, text in bundle.task.card if text]
    paragraphs.append(f"It predicts at {bundle.task.predict_at}, from what was available by then. {origin}")
    return Section("The model", [*paragraphs, Table(("Signal", "What it is", "Used", "Why"), signals, 4)])
