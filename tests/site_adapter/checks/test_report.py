"""Tests the grouping and order of findings in a `CheckReport`."""

import json

from site_adapter.checks.report import CheckReport, ChecksFailed
from site_adapter.cli.terminal import print_check_report
from site_adapter.config.plan import Plan
from site_adapter.finding_codes import FIXES
from site_adapter.findings import FindingCollector


def build_noisy_report():
    """Return a report with 18 shifted features, of which lab7 is the most shifted, and one wrong unit."""
    collector = FindingCollector()
    collector.add("note", "name-unused", "measurements", "No feature uses it.")
    for index in range(18):
        size = 0.49 if index == 7 else 0.16 + index / 1000
        collector.add("warning", "feature-shifted", "measurements", "It is shifted.", column=f"lab{index}", size=size)
    collector.add("warning", "id-missing", "codes", "The row has no id.")
    collector.add("warning", "unit-suspect", "measurements", "It is 88 times too large.", column="creatinine")
    return CheckReport(collector.get_findings(), [], Plan())


def test_warnings_are_grouped_by_code_after_the_cause_with_the_largest_first():
    warnings = build_noisy_report().warnings
    assert [warning.split(":")[0] for warning in warnings] == ["unit-suspect", "id-missing", "feature-shifted"]
    grouped_message = warnings[-1]
    assert grouped_message.index("'lab7'") < grouped_message.index("'lab17'") < grouped_message.index("And 15 more")
    assert all(f"'lab{index}'" in grouped_message for index in range(18))
    assert grouped_message.count(FIXES["feature-shifted"]) == 1


def test_json_lists_every_finding_in_order():
    findings = json.loads(build_noisy_report().to_json())["findings"]
    assert len(findings) == 21
    assert [finding["subject"] for finding in findings[:4]] == ["creatinine", "codes", "lab7", "lab17"]


def test_terminal_output_starts_with_the_most_important_finding(capsys):
    print_check_report(build_noisy_report())
    output = capsys.readouterr().out
    assert output.index("unit-suspect") < output.index("feature-shifted") < output.index("name-unused")
    assert output.count("It is shifted.") == 3
    assert "Start with the warning unit-suspect" in output
    assert "Warnings: 20." in output


def test_checks_failed_lists_causes_first_and_each_fix_once():
    collector = FindingCollector({("feature-empty", "pulse"): "No monitors"})
    for name, count in (("bun", 5), ("sodium", 9), ("pulse", 9)):
        collector.add("error", "feature-empty", "measurements", "None has a value.", column=name, count=count)
    collector.add("error", "file-missing", "measurements", "No such file.", file="labs.csv")
    error = ChecksFailed(collector.findings)
    _, cause, empty = str(error).splitlines()
    assert cause.startswith("file-missing: labs.csv")
    assert empty.count("Fix:") == 1
    assert empty.endswith("with the subjects 'sodium', 'bun'.")
    assert len(error.findings) == 3
