"""Renders one prediction's explanation: the contributions of its values and codes, its image and its neighbours."""

import base64
import io
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from bundle.strict import format_duration
from site_adapter.evaluation.code_labels import HIERARCHY_SEPARATOR
from site_adapter.evaluation.explanation import Explanation, sort_by_contribution
from site_adapter.evaluation.reports.charts import BLACK, BLUE, GREY, ORANGE, Axis, Chart, Shape
from site_adapter.evaluation.reports.components import InlineImage, Section, Table, build_effect_chart, render_page

_UNKNOWN_LABEL = -1.0
_LABEL_STYLES: dict[float, tuple[str, str, Shape]] = {
    1.0: ("Had the outcome", ORANGE, "triangle"),
    0.0: ("Did not", BLUE, "circle"),
    _UNKNOWN_LABEL: ("Not known by then", GREY, "square"),
}
_EDGE_COLOUR = "#aab3bb"
_MAX_ROWS = 12  # of the bar chart, and of the table of neighbours
_MAX_SUMMARY_ITEMS = 3
_MIN_SUMMARY_CONTRIBUTION = 0.01  # on the logit scale: about 1% of the odds
_MAX_PERCENT_ODDS_RATIO = 2  # a larger odds ratio is easily misread as a percentage
_CODE_INTERACTION_TITLE = "Remainder: the codes together"


def render_explanation_page(result: Explanation, bundle_id: str) -> str:
    parts = _label_parts(result)
    body = [_build_contribution_section(result, parts)]
    if result.code_load.groups.any() or result.code_load.typical.any():
        body.append(_build_code_load_section(result.code_load, result.code_lookback))
    if result.image_path:
        body.append(Section("The X-ray", [_load_thumbnail(result.image_path)]))
    body.append(_build_neighbour_section(result))
    title = f"Explanation: {result.node_id}"
    summary = list(_summarize_explanation(result, parts))
    audience = "This page holds patient data. Keep it inside the hospital."
    return render_page(title, summary, body, audience=audience, footer=f"Bundle {bundle_id}.")


def _label_parts(result: Explanation) -> pd.DataFrame:
    """Return each part's display `name`, formatted `value` and `contribution`, largest first."""
    rows = []
    for source, features in result.features.dropna(subset="contribution").groupby("source", sort=False):
        values = {row.feature: _format_value(row.value, row.unit) for row in features.itertuples()}
        if len(values) == 1:
            rows.append((*values.popitem(), features.contribution.iloc[0]))
        else:
            joined = "; ".join(text if name == source else f"{name} {text}" for name, text in values.items())
            rows.append((source, joined, features.contribution.iloc[0]))
    for row in result.own_groups.itertuples():
        window = "before this stay" if row.earlier else "in this stay"
        codes = "" if row.codes.replace("|", HIERARCHY_SEPARATOR) in row.description else f"{row.codes}, "
        rows.append((row.description, f"{codes}coded {window}", row.contribution))
    return sort_by_contribution(pd.DataFrame(rows, columns=["name", "value", "contribution"]))


def _summarize_explanation(result: Explanation, parts: pd.DataFrame) -> Iterator[str]:
    time = f" at {result.predicted_at:%Y-%m-%d %H:%M} UTC" if result.real_dates else ""
    yield f"The risk of '{result.outcome}' was {result.risk:.1%}{time}, in the {result.tier} tier."
    if parts.empty:
        yield (
            "The extract no longer holds this stay as it was scored, so the effects of its values and codes are not "
            "known. To see them, give an extract that holds the stay and the patient's history."
        )
    else:
        yield f"With none of this stay's values and codes, the model would give a baseline of {result.baseline:.1%}."
    if len(result.own_groups):
        yield f"With the values, but no code such as a diagnosis or drug, it would give {result.without_codes:.1%}."
    for verb, sign in (("raise", 1), ("lower", -1)):
        largest = parts[sign * parts.contribution > _MIN_SUMMARY_CONTRIBUTION][:_MAX_SUMMARY_ITEMS]
        if len(largest):
            names = "; ".join(f"{row.name} ({row.value})" for row in largest.itertuples())
            yield f"Taken one at a time, these {verb} the risk most: {names}."
    interaction = _split_remainder(result).get(_CODE_INTERACTION_TITLE, 0)
    if abs(interaction) > parts.contribution.abs().max():
        yield (
            f"More than any one item, the codes {'raise' if interaction > 0 else 'lower'} the risk by occurring "
            f"together. The chart calls this '{_CODE_INTERACTION_TITLE}'."
        )
    if result.size_warning:
        yield result.size_warning
    yield "These effects show what the model does with the data. They do not show what would help the patient."


def _split_remainder(result: Explanation) -> dict[str, float]:
    """Separate the codes' interaction, their joint contribution minus their individual ones, from the remainder."""
    if result.own_groups.empty:
        return {"Remainder": result.remainder}
    interaction = float(logit(result.risk) - logit(result.without_codes) - result.own_groups.contribution.sum())
    return {_CODE_INTERACTION_TITLE: interaction, "Remainder: all else": result.remainder - interaction}


def _build_contribution_section(result: Explanation, parts: pd.DataFrame) -> Section:
    title = "The patient's own values and codes"
    unattributed = result.features[result.features.contribution.isna()]
    values = [(row.feature, _format_value(row.value, row.unit)) for row in unattributed.itertuples()]
    if parts.empty:
        return Section(title, [Table(("Feature", "Value"), values, 2)])
    remainders = _split_remainder(result)
    steps = [*parts.itertuples(index=False), *((name, "", effect) for name, effect in remainders.items())]
    cumulative_risks = expit(logit(result.baseline) + np.cumsum([effect for _, _, effect in steps]))
    rows = [("Baseline", "with none of the items below", "", f"{result.baseline:.1%}")]
    rows += [
        (name, value, _format_odds_ratio(effect), f"{risk:.1%}")
        for (name, value, effect), risk in zip(steps, cumulative_risks, strict=True)
    ]
    note = (
        "Each effect compares the odds with those that the model would give if that one item had never been recorded. "
        "The odds are the risk divided by one minus the risk. The last column starts from the baseline and applies the "
        "effects one after another. The remainder is what the items do only together. It is large for a stay with many "
        "codes, since each changes little while the others are there."
    )
    derived_notes = [
        f"{name} is {value}. It is worked out from other data, and has no effect of its own here."
        for name, value in values
    ]
    table = Table(("Item", "Value", "Effect on the odds", "Risk so far"), rows, 2)
    # The bars are on the logit scale, on which contributions are additive.
    effects = list(zip(parts.name[:_MAX_ROWS], parts.contribution[:_MAX_ROWS], strict=True))
    omitted = {"The other items": parts.contribution[_MAX_ROWS:].sum()} if len(parts) > _MAX_ROWS else {}
    caption = "What each item does to the odds. Together, the bars lead from the baseline to the risk."
    chart = build_effect_chart(caption, effects, omitted | remainders, _format_odds_ratio)
    return Section(title, [[chart], note, table, *derived_notes])


def _build_code_load_section(code_load: pd.DataFrame, lookback: timedelta) -> Section:
    note = (
        "The model also reads how many code groups a patient has, whichever they are. The effect compares this "
        "patient's number with a typical one. The effects of the codes above include it, so it is not added to them."
    )
    if lookback:
        scope = f"Before this stay, only the codes of the {format_duration(lookback)} before admission are counted."
    else:
        scope = "This model neither counts nor weighs the codes from before the stay."
        code_load = code_load[code_load.when == "in this stay"]
    scope += (
        " Any earlier code in the list above acts only through the choice of similar stays, or through a feature that "
        "is made from codes. A code can lie in several groups, so the count can differ from the length of that list."
    )
    rows = [
        (row.when.capitalize(), row.groups, f"{row.typical:g}", _format_odds_ratio(row.contribution))
        for row in code_load.itertuples()
    ]
    table = Table(("Code groups", "This patient", "Typical", "Effect on the odds"), rows)
    return Section("How many codes the patient has (code load)", [note, scope, table])


def _build_neighbour_section(result: Explanation) -> Section:
    title = "Similar earlier stays"
    neighbours = result.neighbours.fillna({"outcome": _UNKNOWN_LABEL})
    if neighbours.empty:
        return Section(title, ["None was found. Similar stays are found by the codes that they share."])
    outcomes = "No outcome of theirs was known by then"
    if known_count := (neighbours.outcome != _UNKNOWN_LABEL).sum():
        outcomes = f"Of the {known_count} whose outcome was known by then, {(neighbours.outcome == 1).sum()} had it"
    note = (
        f"This stay has {len(neighbours)} neighbours: the most similar earlier stays of other patients. {outcomes}. "
        "The model reads their values, not their outcomes. Each effect compares the odds with those that the model "
        "would give without that patient, when the next most similar stay would take the place. Similarity runs from "
        "0 to 1."
    )
    listed = neighbours[:_MAX_ROWS]
    columns = {
        "Neighbour": listed.node_id,
        "Outcome": [_LABEL_STYLES[label][0] for label in listed.outcome],
        "Predicted on": [f"{time:%Y-%m-%d}" for time in listed.predicted_at],
        "Similarity": [f"{similarity:.2f}" for similarity in listed.similarity],
        "Effect on the odds": map(_format_odds_ratio, listed.contribution),
    }
    if not result.real_dates:
        note += " The dates here are shifted or made up, so an 'earlier' stay need not truly have come first."
        del columns["Predicted on"]
    table = Table.from_columns(columns, 2)
    groups = [
        (row.description, f"{row.neighbours:.0%}", f"{row.site:.0%}", "yes" if row.patient else "no")
        for row in result.shared_groups.itertuples()
    ]
    group_table = Table(("Code group", "Neighbours who have it", "Recent stays that have it", "This stay"), groups)
    chart = _build_neighbour_chart(neighbours)
    return Section(title, [note, [chart], table, Section("What the neighbours share", [group_table])])


def _build_neighbour_chart(neighbours: pd.DataFrame) -> Chart:
    caption = "This stay is at the centre. More similar stays are nearer, and those that matter more have wider lines."
    neighbours = neighbours.sort_values("outcome")
    angles = np.linspace(0, 2 * np.pi, len(neighbours), endpoint=False)
    radii = 0.55 + 0.45 * neighbours.similarity.rank(ascending=False) / len(neighbours)
    x = radii * np.cos(angles)
    y = radii * np.sin(angles)
    weights = neighbours.contribution.abs() / max(neighbours.contribution.abs().max(), 1e-9)
    chart = Chart(caption, Axis(-2.1, 2.1), Axis(-1.05, 1.05), width=624, height=300)  # equal scale on both axes
    for end_x, end_y, weight in zip(x, y, weights, strict=True):
        chart.draw_line([0, end_x], [0, end_y], _EDGE_COLOUR, width=round(0.5 + 5 * weight, 1))
    for label, (legend, colour, shape) in _LABEL_STYLES.items():
        mask = neighbours.outcome == label
        chart.draw_points(x[mask], y[mask], colour, legend, shape=shape, radius=6)
    chart.draw_points(0, 0, BLACK, "This stay", shape="star", radius=11)
    return chart


def _format_odds_ratio(contribution: float) -> str:
    """Format a contribution to the logit as its effect on the odds.

    >>> [_format_odds_ratio(np.log(ratio)) for ratio in (8.117, 1.55, 0.5)]
    ['8.1 times', '+55.0%', '-50.0%']
    """
    ratio = np.exp(contribution)
    return f"{ratio:,.1f} times" if ratio >= _MAX_PERCENT_ODDS_RATIO else f"{ratio - 1:+z.1%}"


def _format_value(value: object, unit: str) -> str:
    if pd.isna(value):
        return "missing"
    return f"{value:.4g} {unit}".strip() if isinstance(value, float) else str(value)


def _load_thumbnail(path: Path) -> InlineImage | str:
    """Return the image as a PNG thumbnail, or a paragraph that says why it cannot be decoded."""
    from PIL import Image

    from site_adapter.images.decoding import read_image
    from site_adapter.images.faults import ImageError

    try:
        image = Image.fromarray((255 * read_image(path)).astype(np.uint8))
    except ImageError as error:
        return f"The film cannot be shown: {error}."
    image.thumbnail((512, 512))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return InlineImage("The film that the model read. Not for diagnosis.", base64.b64encode(buffer.getvalue()).decode())
