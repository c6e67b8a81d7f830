import json
from datetime import datetime

import numpy as np
import pytest

from site_adapter.findings import FindingCollector, render_problem


def test_values_hold_no_more_of_a_list_than_the_message_shows():
    collector = FindingCollector()
    cells = [f"{index} {'x' * 100}" for index in range(20)]
    collector.add("warning", "value-unmapped", "stays", t"Unmapped: {cells}.")
    (finding,) = collector.get_findings()
    assert finding.values == {"cells": [cell[:60] for cell in cells[:8]]}
    assert all(f"'{cell}'" in finding.message for cell in finding.values["cells"])


@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        (np.float32(88.4172), ".3g", 88.4),
        (0.07349, ".0%", 0.07),
        (-1234567.8, "g", -1.23457e6),
        (np.int64(12_345), ",", 12_345),
        (np.nan, ".0%", None),
        (-np.inf, "g", None),
        ("a long free text", ".6", "a long"),
        (datetime(2031, 3, 1, 8, 30, 59), "%Y-%m-%d %H:%M", "2031-03-01 08:30"),
    ],
)
def test_a_value_has_the_precision_that_the_message_shows(value, spec, expected):
    _, values = render_problem(t"It is {value:{spec}}.")
    assert json.dumps(values) == json.dumps({"value": expected})
