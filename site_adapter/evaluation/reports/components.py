"""Defines the components of an HTML page (sections, tables, lists and a bar chart), and renders the page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import pandas as pd

from site_adapter.evaluation.code_labels import HIERARCHY_SEPARATOR
from site_adapter.evaluation.reports.charts import BLUE, FULL_WIDTH, GREY, ORANGE, ROW_HEIGHT, Axis, Chart
from site_adapter.evaluation.verdicts import Verdict
from site_adapter.text.formatting import NOT_ESTIMABLE, format_interval, format_number

_MAX_LABEL_LENGTH = 44  # a longer label would leave too little width for the bars
_ANNOTATION_MARGIN = 0.17  # of the bars' range, reserved on each side for their values


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    text_columns: int = 1
    """The number of leading text columns. The other columns are right-aligned."""

    @classmethod
    def from_columns(cls, columns: Mapping[str, Iterable[object]], text_columns: int = 1) -> Self:
        return cls(list(columns), list(zip(*columns.values(), strict=True)), text_columns)


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[str]


@dataclass(frozen=True)
class VerdictTable:
    verdicts: Sequence[Verdict]


@dataclass(frozen=True)
class InlineImage:
    caption: str
    png_base64: str


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[str | Bullets | VerdictTable | Table | Sequence[Chart] | InlineImage | Section]
    """A string is a paragraph, and a sequence of charts is one row."""


def format_column(values: Iterable[float], spec: str = ",.0f", empty: str = NOT_ESTIMABLE) -> list[str]:
    return [format_number(value, spec, empty) for value in values]


def format_intervals(table: pd.DataFrame, column: str, spec: str = ".2f") -> list[str]:
    """Format `column` with its interval: `<column>_low` and `<column>_high` if they exist, else `low` and `high`."""
    bounds = [f"{column}_low", f"{column}_high"] if f"{column}_low" in table else ["low", "high"]
    return [format_interval(value, low, high, spec) for value, low, high in table[[column, *bounds]].to_numpy(float)]


def render_page(
    title: str, summary: Sequence[str | Section], sections: Sequence[Section], *, audience: str, footer: str = ""
) -> str:
    """Render a page that opens with the plain-language `summary`. `audience` states who may receive it.

    >>> "<li>a &lt; b</li>" in render_page("Title", ["a < b"], [], audience="Anyone.")
    True
    """
    from site_adapter.text.templating import render_template  # Jinja is slow to import

    return render_template(
        "site_adapter.evaluation.reports",
        "page.html",
        title=title,
        sentences=[item for item in summary if isinstance(item, str)],
        summary_sections=[item for item in summary if isinstance(item, Section)],
        sections=sections,
        audience=audience,
        footer=footer,
        created_on=f"{datetime.now(UTC):%Y-%m-%d}",
    )


def build_effect_chart(
    caption: str,
    items: Sequence[tuple[str, float]],
    remainders: Mapping[str, float],
    format_effect: Callable[[float], str],
) -> Chart:
    """Draw a horizontal bar for each item's effect on the risk, followed by `remainders` in grey."""
    names, effects = zip(*items, *remainders.items(), strict=True)
    colours = [ORANGE if effect > 0 else BLUE for _, effect in items] + [GREY] * len(remainders)
    low = min(0, *effects)
    high = max(0, *effects)
    margin = _ANNOTATION_MARGIN * (high - low or 1)
    x = Axis(low - margin, high + margin, "Left of the line lowers the risk, and right of it raises the risk")
    chart = Chart(caption, x, Axis.from_row_names(map(abbreviate_name, names)), FULL_WIDTH, ROW_HEIGHT * len(names))
    for row, (effect, colour) in enumerate(zip(effects, colours, strict=True)):
        chart.draw_rectangle(0, effect, row - 0.4, row + 0.4, colour)
        chart.draw_annotation(effect, row, format_effect(effect), "left" if effect < 0 else "right")
    chart.draw_vertical_line(0, GREY)
    return chart


def abbreviate_name(name: str) -> str:
    """Truncate a long name. A hierarchy keeps its last levels, which are the most specific."""
    if len(name) <= _MAX_LABEL_LENGTH:
        return name
    return f"…{name[-_MAX_LABEL_LENGTH:]}" if HIERARCHY_SEPARATOR in name else f"{name[:_MAX_LABEL_LENGTH]}…"
