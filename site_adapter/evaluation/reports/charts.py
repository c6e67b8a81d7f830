"""Draws charts as inline SVG.

The SVG is written by hand because the pages need only lines, points and bars, whereas a plotting library would add a
large dependency and a second of import time to every report.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self
from unicodedata import east_asian_width

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from bundle.arrays import Floats

BLUE = "#0b62a4"
ORANGE = "#c8501e"
GREY = "#77808a"
BLACK = "#1c2630"
COLOURS = (BLUE, ORANGE, "#1c6b34", "#7a3e9d", "#a07800", "#00868b", "#b0306a", GREY)
"""The palette for series without a fixed colour."""

# Lengths are in pixels at the page's full width. A narrower page scales the whole chart.
FULL_WIDTH = 960
THIRD_WIDTH = 310
ROW_HEIGHT = 24
_FONT_SIZE = 13
_LINE_HEIGHT = 18
_PADDING = 6
_CHARACTER_WIDTH = 0.58  # of a Latin letter, relative to the font size; slightly above average
_MAX_TICK_INTERVALS = 6
_AXIS_MARGIN = 0.05  # of the data's range, at each end of an axis

Shape = Literal["circle", "square", "triangle", "star"]
_MARKER_PATHS: dict[Shape, str] = {
    "circle": "M-1 0a1 1 0 0 0 2 0a1 1 0 0 0-2 0",
    "square": "M-.9-.9h1.8v1.8h-1.8z",
    "triangle": "M0-1.2L1.2 1H-1.2z",
    "star": "M0-1L.24-.32L.95-.31L.38.12L.59.81L0 .4L-.59.81L-.38.12L-.95-.31L-.24-.32z",
}


@dataclass(frozen=True)
class Axis:
    """A linear scale from `start`, at the left or bottom, to `end`. Without a title or ticks, it is hidden."""

    start: float
    end: float
    title: str = ""
    ticks: Mapping[float, str] = field(default_factory=dict)

    @classmethod
    def from_range(cls, title: str, start: float, end: float, *, percent: bool = False) -> Self:
        """Create an axis with ticks at round numbers.

        >>> list(Axis.from_range("Risk", 0, 0.43, percent=True).ticks.values())
        ['0%', '10%', '20%', '30%', '40%']
        """
        end = end if end > start else start + 1
        min_step = (end - start) / _MAX_TICK_INTERVALS
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
        decimals = max(-math.floor(math.log10(step * 100 if percent else step)), 0)
        spec = f"z,.{decimals}{'%' if percent else 'f'}"
        values = [index * step for index in range(math.ceil(start / step), math.floor(end / step) + 1)]
        return cls(start, end, title, {value: format(value, spec) for value in values})

    @classmethod
    def from_values(cls, title: str, *arrays: ArrayLike) -> Self:
        """Create an axis that spans the finite values of `arrays`, with a margin."""
        values = np.concatenate([np.ravel(np.asarray(array, float)) for array in arrays])
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        margin = _AXIS_MARGIN * (high - low or 1)
        return cls.from_range(title, low - margin, high + margin)

    @classmethod
    def from_column_names(cls, names: Iterable[str], title: str = "") -> Self:
        """Create a categorical axis with `names` at 0, 1, 2, ... from the left."""
        ticks = {float(index): name for index, name in enumerate(names)}
        return cls(-0.7, len(ticks) - 0.3, title, ticks)

    @classmethod
    def from_row_names(cls, names: Iterable[str]) -> Self:
        """Create a categorical axis with `names` at 0, 1, 2, ... from the top."""
        axis = cls.from_column_names(names)
        return cls(axis.end, axis.start, ticks=axis.ticks)

    @property
    def max_tick_width(self) -> float:
        return max(map(_estimate_text_width, self.ticks.values()), default=0)

    def normalize_values(self, values: ArrayLike) -> Floats:
        """Map `start` to 0 and `end` to 1."""
        return np.asarray((np.asarray(values, float) - self.start) / (self.end - self.start))


class Chart:
    """A plot with axes and a legend. Coordinates are in axis units, and non-finite points are skipped.

    A mark's `label` is added to the legend. `height` excludes the tick labels and the legend.
    """

    def __init__(self, caption: str, x: Axis, y: Axis, width: float, height: float) -> None:
        self.caption = caption
        self._x = x
        self._y = y
        self._width = width
        self._plot_height = height
        self._left_margin = y.max_tick_width + (_LINE_HEIGHT + _PADDING) * bool(y.title) + 2 * _PADDING
        self._plot_width = width - self._left_margin - 2 * _PADDING
        self._clipped_marks: list[Markup] = []
        self._marks: list[Markup] = []
        self._legend: dict[str, Markup] = {}

    def draw_line(
        self, x: ArrayLike, y: ArrayLike, colour: str, label: str = "", *, dashed: bool = False, width: float = 1.5
    ) -> None:
        style = {"fill": "none", "stroke": colour, "stroke_width": width, "stroke_dasharray": "5 3" if dashed else "0"}
        self._clipped_marks.append(_render_element("polyline", points=self._format_points(x, y), **style))
        self._legend[label] = _render_element("path", d="M-9 0H9", **style)

    def draw_area(self, x: ArrayLike, y: ArrayLike, colour: str, label: str = "", *, opacity: float = 1) -> None:
        """Fill the polygon with vertices `x`, `y`."""
        style = {"fill": colour, "opacity": opacity}
        self._clipped_marks.append(_render_element("polygon", points=self._format_points(x, y), **style))
        self._legend[label] = _render_element("path", d="M-8-5h16v10h-16z", **style)

    def draw_rectangle(self, left: float, right: float, bottom: float, top: float, colour: str) -> None:
        self.draw_area([left, right, right, left], [bottom, bottom, top, top], colour)

    def draw_horizontal_line(self, y: float, colour: str, label: str = "", *, dashed: bool = False) -> None:
        self.draw_line([self._x.start, self._x.end], y, colour, label, dashed=dashed, width=1)

    def draw_vertical_line(self, x: float, colour: str, *, dashed: bool = False) -> None:
        self.draw_line(x, [self._y.start, self._y.end], colour, dashed=dashed, width=1)

    def draw_points(
        self, x: ArrayLike, y: ArrayLike, colour: str, label: str = "", *, shape: Shape = "circle", radius: float = 3.5
    ) -> None:
        marker = _render_element("path", d=_MARKER_PATHS[shape], fill=colour, transform=f"scale({radius})")
        self._marks += [_translate_element(marker, left, top) for left, top in self._to_pixels(x, y)]
        self._legend[label] = marker

    def draw_error_bars(self, x: ArrayLike, y: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        """Draw points with vertical intervals."""
        for position, *bounds in np.column_stack([x, low, high]):
            self.draw_line(position, bounds, BLUE, width=1)
        self.draw_points(x, y, BLUE)

    def draw_forest(self, values: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        """Draw a forest plot: a square with a horizontal interval in each row, from the top."""
        intervals = np.column_stack([low, high])
        for row, bounds in enumerate(intervals):
            self.draw_line(bounds, row, BLUE)
        self.draw_points(values, np.arange(len(intervals)), BLUE, shape="square")

    def draw_annotation(self, x: float, y: float, text: str, side: Literal["left", "right"]) -> None:
        offset, anchor = (-_PADDING, "end") if side == "left" else (_PADDING, "start")
        self._marks += [_render_text(text, left + offset, top, anchor) for left, top in self._to_pixels(x, y)]

    @property
    def svg(self) -> Markup:
        x_axis, bottom = self._render_x_axis()
        legend, bottom = self._render_legend(bottom)
        # A nested svg element clips its content.
        plot = _render_element("svg", *self._clipped_marks, width=self._plot_width, height=self._plot_height)
        content = Markup().join([plot, *x_axis, *self._render_y_axis(), *self._marks, *legend])
        return _render_element(
            "svg",
            _translate_element(content, self._left_margin, _LINE_HEIGHT / 2),
            viewBox=f"0 0 {self._width:.0f} {bottom + _LINE_HEIGHT:.0f}",
            font_size=_FONT_SIZE,
            fill=BLACK,
            style=f"max-width: {max(self._width, FULL_WIDTH / 2)}px",  # a narrow chart grows when alone in its row
        )

    def _to_pixels(self, x: ArrayLike, y: ArrayLike) -> Floats:
        """Return the finite points' offsets from the plot's top left corner, with shape (points, 2)."""
        left = self._x.normalize_values(x) * self._plot_width
        top = (1 - self._y.normalize_values(y)) * self._plot_height
        points = np.column_stack(np.broadcast_arrays(left, top))
        return np.asarray(points[np.isfinite(points).all(axis=1)])

    def _format_points(self, x: ArrayLike, y: ArrayLike) -> str:
        return " ".join(f"{left:.1f},{top:.1f}" for left, top in self._to_pixels(x, y))

    def _render_x_axis(self) -> tuple[list[Markup], float]:
        """Return the axis's elements and their bottom coordinate. Tick labels that would overlap are rotated."""
        axis = self._x
        bottom = self._plot_height
        elements = [_render_path(f"M0 {bottom:.1f}h{self._plot_width:.1f}")] if axis.title or axis.ticks else []
        is_rotated = len(axis.ticks) * axis.max_tick_width > self._plot_width
        for value, label in axis.ticks.items():
            left = float(axis.normalize_values(value)) * self._plot_width
            elements.append(_render_path(f"M{left:.1f} {bottom:.1f}v4"))
            if is_rotated:
                elements.append(_render_text(label, left, bottom + 2 * _PADDING, "end", rotation=-45))
            else:
                elements.append(_render_text(label, left, bottom + _FONT_SIZE + 2))
        if axis.ticks:
            bottom += _LINE_HEIGHT + (axis.max_tick_width * math.sqrt(0.5) if is_rotated else _PADDING)
        if axis.title:
            elements.append(_render_text(axis.title, self._plot_width / 2, bottom + 2 * _PADDING))
            bottom += _LINE_HEIGHT + _PADDING
        return elements, bottom

    def _render_y_axis(self) -> list[Markup]:
        axis = self._y
        elements = [_render_path(f"M0 0v{self._plot_height:.1f}")] if axis.title or axis.ticks else []
        for value, label in axis.ticks.items():
            top = (1 - float(axis.normalize_values(value))) * self._plot_height
            elements += [_render_path(f"M0 {top:.1f}h-4"), _render_text(label, -_PADDING - 2, top, "end")]
        title = _render_text(axis.title, _LINE_HEIGHT / 2 - self._left_margin, self._plot_height / 2, rotation=-90)
        return [*elements, title]

    def _render_legend(self, bottom: float) -> tuple[list[Markup], float]:
        """Wrap the entries into lines below `bottom`. Return their elements and the new bottom coordinate."""
        elements = []
        left = math.inf
        for label in filter(None, self._legend):
            width = 2 * _LINE_HEIGHT + _estimate_text_width(label)
            if left + width > self._plot_width:
                left = 0
                bottom += _LINE_HEIGHT
            top = bottom - _PADDING / 2
            elements.append(_translate_element(self._legend[label], left + 2 * _PADDING, top))
            elements.append(_render_text(label, left + 26, top, "start"))
            left += width
        return elements, bottom


def _estimate_text_width(text: str) -> float:
    """Estimate the width in pixels. The exact width depends on the browser's font."""
    return _FONT_SIZE * sum(1 if east_asian_width(character) in "WF" else _CHARACTER_WIDTH for character in text)


def _render_element(name: str, *content: str, **attributes: object) -> Markup:
    """Render an SVG element, escaping all content and attribute values that are not `Markup`."""
    rendered = [Markup(' {}="{}"').format(key.replace("_", "-"), value) for key, value in attributes.items()]
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(rendered), Markup().join(content))


def _translate_element(element: Markup, left: float, top: float) -> Markup:
    return _render_element("g", element, transform=f"translate({left:.1f} {top:.1f})")


def _render_path(path: str) -> Markup:
    return _render_element("path", d=path, stroke=BLACK)


def _render_text(text: str, left: float, top: float, anchor: str = "middle", rotation: int = 0) -> Markup:
    transform = f"translate({left:.1f} {top:.1f}) rotate({rotation})"
    return _render_element("text", text, transform=transform, text_anchor=anchor, dominant_baseline="central")
