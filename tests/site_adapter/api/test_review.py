"""Errors and printed results of `evaluate`, `explain`, `share` and `monitor`."""

import subprocess
import sys

import pytest

import site_adapter
from bundle import UsageError
from tests.hospitals import run_site_command


def test_fit_on_all_outcomes_cannot_be_evaluated(workspace):
    site_adapter.fit(workspace, until="2030-01-01", use_outcomes=True)
    for command, name in (("evaluate", "report.html"), ("share", "summary.json")):
        result = run_site_command(command, workspace, "--out", workspace / name)
        assert (result.exit_code, "earlier --until" in result.stderr, (workspace / name).exists()) == (2, True, False)


def test_invalid_outcomes_raise_instead_of_reporting_readiness(workspace, hospital):
    site_adapter.fit(workspace)
    with pytest.raises(site_adapter.ChecksFailed, match="gives no event"):
        site_adapter.evaluate(workspace, tables={"stays": hospital.stays.assign(deteriorated=0)})


def test_explain_reports_why_stay_has_no_risk(workspace):
    site_adapter.fit(workspace)
    unscored = site_adapter.score(workspace).query("status == 'left before the prediction time'").iloc[0]
    for identifier, expected in ((unscored.stay_id, unscored.status), (unscored.patient_id, "not a patient's id")):
        assert expected in run_site_command("explain", workspace, identifier, "--out", workspace / "x.html").stderr
    assert run_site_command("explain", workspace, "unknown", "--out", workspace / "x.html").exit_code == 2


def test_invalid_arguments_are_named(workspace):
    with pytest.raises(UsageError, match=r"`period`.*'weak'.*week"):
        site_adapter.monitor(workspace, period="weak")
    with pytest.raises(UsageError, match=r"`outcome` is 'deteriorate'.*deteriorated"):
        site_adapter.explain(workspace, "1", outcome="deteriorate")
    with pytest.raises(UsageError, match="101 characters; expected at most 100"):
        site_adapter.share(workspace, name="x" * 101)


def test_results_have_compact_repr_and_progress_needs_no_logging_setup(workspace):
    program = "import site_adapter as s; print(s.check('.'), s.fit('.'), s.evaluate('.'), sep='\\n')"
    result = subprocess.run([sys.executable, "-c", program], cwd=workspace, capture_output=True, text=True, check=True)
    assert ".ok: True" in result.stdout and ".metrics: 18 rows of outcome, metric" in result.stdout
    assert len(result.stdout) < 4_000 and result.stderr.count("Fitting the embedder") == 1
