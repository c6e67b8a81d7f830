"""Parses each chart's SVG, and compares the positions of its marks with those of its ticks."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from site_adapter.evaluation.reports.charts import BLUE, Axis, Chart


def get_position(element):
    return [float(number) for number in re.match(r"translate\((\S+) (\S+?)\)", element.get("transform")).groups()]


def test_marks_align_with_ticks_and_labels_are_escaped():
    name = '<b a="1">&'
    x = Axis.from_range("Risk", 0, 0.43, percent=True)
    chart = Chart("", x, Axis.from_row_names([name, "second", "third"]), 500, 90)
    chart.draw_forest([0.2, np.nan, 0.4], [0.1, np.nan, 0.3], [0.3, np.nan, np.inf])
    svg = ElementTree.fromstring(chart.svg)
    ticks = {text.text: get_position(text) for text in svg.iter("text")}
    squares = [get_position(group) for group in svg.findall("g/g")]
    assert squares == [[ticks["20%"][0], ticks[name][1]], [ticks["40%"][0], ticks["third"][1]]]
    assert ticks[name][1] < ticks["third"][1]
    points = svg.find(f".//polyline[@stroke='{BLUE}']").get("points")
    assert [float(point.split(",")[0]) for point in points.split()] == [ticks["10%"][0], ticks["30%"][0]]
    assert not re.search(r"\b(nan|inf)\b", chart.svg)


@pytest.mark.parametrize("values", [[0.7612, 0.7619], [-0.004, 0.02], [3, 3], [0, 1_250_000], [np.nan]])
def test_axis_spans_values_with_few_exactly_labelled_ticks(values):
    axis = Axis.from_values("", values)
    assert 2 <= len(axis.ticks) <= 7
    assert [float(label.replace(",", "")) for label in axis.ticks.values()] == pytest.approx(list(axis.ticks))
    assert not any(value < axis.start or value > axis.end for value in values)
