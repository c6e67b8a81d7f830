"""The model card, and its rendering as Markdown. Counts are rounded, and small counts are suppressed."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated

from pydantic import Field

from bundle.features import Quantity
from bundle.limits import MIN_PATIENTS
from bundle.model import DeclaredBase, DeclaredExisting, Equations, get_category_numbers
from bundle.schema import FeatureSchema, Share
from bundle.strict import StrictModel
from bundle.task import Task


class Performance(StrictModel):
    """Discrimination and calibration of one head."""

    auroc: float
    auroc_low: float
    auroc_high: float
    slope: float
    observed_to_expected: float


class HeldOut(StrictModel):
    """Results on home's latest period, from a model that was trained and calibrated before it."""

    nodes: int
    events: int
    by_signals: dict[str, Performance]
    auroc_without: dict[str, float] = Field(default_factory=dict)
    """The AUROC with each optional feature ablated."""

    @property
    def with_all_signals(self) -> Performance:
        return list(self.by_signals.values())[-1]


class Balance(StrictModel):
    """Standardised mean differences between events and non-events, before and after balancing."""

    before: float
    after: float


class OutcomeCard(StrictModel):
    nodes: int
    held_out: HeldOut | None = None
    balance: dict[str, Balance] = Field(default_factory=dict)


class GraphShape(StrictModel):
    embedder: str
    mean_degree: float
    isolated: Share


class Fingerprint(StrictModel):
    """Bits derived from sampling noise in home's data, by which a site can detect that it has the same data."""

    days: Annotated[int, Field(ge=1, le=1 << 20)]
    """The length of a period."""
    bits: dict[int, Annotated[str, Field(pattern="^[01]+$")]]
    """The bits of each period with at least 11 patients, by the period's index since 1970."""


class Card(StrictModel):
    trained_at: datetime
    nodes: int
    patients: int
    graph: GraphShape | None = None
    outcomes: dict[str, OutcomeCard]
    fingerprint: Fingerprint | None = None

    @property
    def has_home(self) -> bool:
        """Whether home's data was used. An equation signed without patient data has an empty schema."""
        return self.nodes > 0


RESEARCH_ONLY = "This is research software, not a cleared medical device."
_TRAINED_MODEL_NOTE = (
    ", from a model trained and calibrated on earlier periods and other patients. "
    "The shipped model was then refitted on all."
)
_EXISTING_MODEL_NOTE = ". If the existing model was trained on any of these patients, the results flatter it."


def escape_markdown(text: object) -> str:
    """Escape user text for Markdown and terminals.

    >>> print(escape_markdown("*a* | b"))
    \\*a\\* \\| b
    """
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    return re.sub(r"[\\`*\[\]<>|&~]|(?<!\w)[_#]|_(?!\w)", r"\\\g<0>", printable)


def format_markdown_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render_card(task: Task, schema: FeatureSchema, card: Card, base: DeclaredBase, image_embedder: str | None) -> str:
    images = ["## Image embedder", escape_markdown(image_embedder)] if image_embedder else []
    return "\n\n".join([*_render_paragraphs(task, schema, card, base), *images]) + "\n"


def describe_origin(task: Task, card: Card, base: DeclaredBase) -> str:
    """Describe the model's provenance, for the card and for a site's reports."""
    day = f"{card.trained_at:%Y-%m-%d}"
    home = f"about {card.nodes:,} predictions of {card.patients:,} patients"
    if base.kind == "trees and ridge":
        settings = f"preset: {task.training.preset}; balancing: {task.training.balance}"
        return f"It was trained on {day}, on {home} ({settings})."
    provenance = f"It is an existing {'equation' if task.equations else 'model'}, which was packaged on {day}"
    if not card.has_home:
        adaptation = " without any patient's data. There are no figures from home to compare a site with."
    elif task.training.adapt:
        adaptation = f". It was recalibrated, and any graph and code terms were trained on top of it, on {home}."
    else:
        adaptation = f", unchanged. Home's figures come from {home}."
    return (
        f"{provenance}{adaptation} Allograph did not train it, and cannot vouch for how it was trained or on whom, "
        f"nor for whether each of its parts rests on {MIN_PATIENTS} patients or more."
    )


def _render_paragraphs(task: Task, schema: FeatureSchema, card: Card, base: DeclaredBase) -> Iterator[str]:
    yield f"# Model card: {escape_markdown(task.name)}"
    yield f"{RESEARCH_ONLY} Validate it on your own patients before any use."
    for key, prose in task.card:
        if prose:
            yield f"**{key.replace('_', ' ').capitalize()}.** {escape_markdown(prose)}"
    yield f"It predicts at {escape_markdown(task.predict_at)}. {describe_origin(task, card, base)}"
    for name, description in task.events.items():
        yield escape_markdown(f"Each site says when {name} happened. {description}")
    criteria = [
        f"{name} {key} {value:g}" if isinstance(value, float) else f"{name} {key} {value}"
        for name, criterion in task.cohort.items()
        for key, value in criterion.model_dump(exclude_none=True).items()
    ]
    if criteria:
        yield f"Cohort: {escape_markdown('; '.join(criteria))}"
    if card.graph:
        yield (
            f"Home's graph used the {escape_markdown(card.graph.embedder)} embedder. A prediction had "
            f"{card.graph.mean_degree:.1f} neighbours on average, and {card.graph.isolated:.1%} had none."
        )
    for name, outcome in task.outcomes.items():
        yield f"## Outcome: {escape_markdown(name)}"
        settings = outcome.model_dump(mode="json", exclude_none=True, exclude={"description"})
        if outcome.kind == "threshold":
            settings["when"] = " or ".join(map(str, outcome.when))
        definition = ", ".join(f"{key}: {value}" for key, value in settings.items())
        rate = f"Rate at home: {schema.outcome_rates[name]:.1%}." if card.has_home else ""
        yield escape_markdown(f"{outcome.description} ({definition}). {rate}".strip())
        if base.kind != "trees and ridge":
            yield from map(escape_markdown, _describe_existing_model(base, name))
        if card.has_home:
            note = _TRAINED_MODEL_NOTE if base.kind == "trees and ridge" else _EXISTING_MODEL_NOTE
            yield from _render_results(card.outcomes[name], note)
    yield "## Features"
    rows = []
    for name, feature in task.features.items():
        unit = (isinstance(feature, Quantity) and feature.unit) or feature.value_unit
        missing_rate = f"{schema.features[name].missing_rate:.0%}" if card.has_home else "not known"
        rows.append((name, feature.kind, unit, "yes" if feature.required else "no", missing_rate))
    yield format_markdown_table(("Feature", "Kind", "Unit", "Required", "Missing at home"), rows)
    for name, feature in task.features.items():
        if feature.kind == "formula":
            yield escape_markdown(f"{name} = {feature.formula}")
        elif feature.kind == "has_code":
            codes = "; ".join(f"{system} {', '.join(system_codes)}" for system, system_codes in feature.codes.items())
            yield escape_markdown(f"{name} is any of: {codes}")


def _describe_existing_model(base: DeclaredExisting, outcome: str) -> Iterator[str]:
    if isinstance(base, Equations):
        equation = base.equations[outcome]
        yield f"{'risk' if equation.risk else 'logit'} = {equation.text}"
        yield f"Source, as the author gives it: {equation.source}" if equation.source else "No source is given."
        return
    inputs = [(name, model_input.as_text) for model_input in base.inputs.values() for name in model_input.features]
    yield f"The model reads: {', '.join(name for name, _ in inputs)}."
    for name, as_text in inputs:
        if (categories := base.features[name]) and not as_text:
            pairs = zip(get_category_numbers(categories), categories, strict=True)
            yield f"It is given {name} as {', '.join(f'{number:g} for {category}' for number, category in pairs)}."
    for name, value in base.stand_ins.items():
        typical = base.features[name][int(value)] if base.features[name] else f"{value:g}"
        yield f"It cannot take a missing {name}, so a stay that lacks it is given home's typical value, {typical}."


def _render_results(outcome: OutcomeCard, note: str) -> Iterator[str]:
    if (held_out := outcome.held_out) is None:
        yield "Home has too few events in its latest period to report how the model did."
    else:
        size = f"about {held_out.nodes:,} predictions and {held_out.events:,} events"
        yield f"Results on home's latest period ({size}){note}"
        metrics = []
        for name, result in held_out.by_signals.items():
            interval = f"{result.auroc:.3f} ({result.auroc_low:.3f} to {result.auroc_high:.3f})"
            metrics.append((name, interval, f"{result.slope:.2f}", f"{result.observed_to_expected:.2f}"))
        header = ("Signals", "AUROC (95% interval)", "Calibration slope", "Observed / expected")
        yield format_markdown_table(header, metrics)
        if ablated := held_out.auroc_without:
            full_auroc = held_out.with_all_signals.auroc
            costs = ((name, f"{auroc:.3f}", f"{full_auroc - auroc:+.3f}") for name, auroc in ablated.items())
            yield format_markdown_table(("Optional feature absent", "AUROC", "Cost"), costs)
    if outcome.balance:
        yield "Standardised mean differences between events and non-events:"
        rows = ((name, f"{balance.before:+.2f}", f"{balance.after:+.2f}") for name, balance in outcome.balance.items())
        yield format_markdown_table(("Matched on", "Before", "After"), rows)
