"""The content, escaping and offline rendering of the HTML pages."""

import json
import os
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from scipy.special import expit, logit

import site_adapter
from bundle import load_task
from site_adapter.evaluation.reports.explanation_page import render_explanation_page
from site_adapter.evaluation.reports.validation_page import list_untested_subgroups, render_validation_page
from tests.hospitals import DEMO_TASK, edit_site, run_home_command, run_site_command

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def pages(workspace, hospital):
    stays = hospital.stays.assign(reason_for_visit=SCRIPT, stay_id=hospital.stays.stay_id + SCRIPT)
    stays.to_csv(workspace / "stays.csv", index=False)
    hospital.codes.replace({"furosemide": SCRIPT}).to_csv(workspace / "codes.csv", index=False)
    site_adapter.fit(workspace)
    stay_id = site_adapter.score(workspace).dropna(subset="risk").stay_id.iloc[-1]
    for command, *arguments in (["evaluate"], ["explain", stay_id], ["monitor"]):
        result = run_site_command(command, workspace, *arguments, "--out", workspace / f"{command}.html")
        assert "Wrote" in result.stdout, result.stderr
    summaries = {"$a_b$": workspace / "first.json", SCRIPT: workspace / "second.json"}
    for name, path in summaries.items():
        assert run_site_command("share", workspace, "--name", name, "--out", path).exit_code == 0
    assert run_home_command("pool", *summaries.values(), "--out", workspace / "pool.html").exit_code == 0
    return sorted(workspace.glob("*.html"))


def test_pages_escape_user_text_and_make_no_requests(pages, tmp_path):
    assert len(pages) == 4
    assert not any("<script" in page.read_text() for page in pages)
    for page in pages:
        assert not re.search(r"\b(nodes?|degree)\b", page.read_text(), re.IGNORECASE), page.name
    assert "holds patient data" in pages[1].read_text() and "&lt;script&gt;" in pages[1].read_text()
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI"), ".ci/run installs Chromium"
        pytest.skip("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    control = tmp_path / "control.html"
    with socket.create_server(("127.0.0.1", 0)) as server:
        image = f'<img src="http://127.0.0.1:{server.getsockname()[1]}/x.png">'
        control.write_text(pages[0].read_text().replace("<footer>", f"{image}<footer>"))
        for page in (*pages, control):
            command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / page.stem}", page.as_uri()]
            result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
            assert "In short" in result.stdout
            # The content security policy blocks every request and logs it to the console, as the control shows.
            assert bool(re.search(r":CONSOLE[(:]", result.stderr)) == (page == control)


def test_summary_has_intended_use_verdicts_limitations_and_findings(workspace, shipped):
    fit = site_adapter.fit(workspace)
    result = replace(site_adapter.evaluate(workspace), findings=["Accepted: <age> is constant."])
    bundle = site_adapter.inspect(shipped / "model.bundle", shipped / "home.pub")
    summary = render_validation_page(bundle, fit, result).split("Outcome: deteriorated")[0]
    for text in (bundle.task.card.intended_use, "Calibration slope", "Subgroups", "Still unknown", "&lt;age&gt; is"):
        assert text in summary
    report = json.loads(result.to_json())
    assert (report["findings"], len(report["verdicts"])) == (result.findings, 4)


def test_pages_omit_shifted_dates_inapplicable_comparisons_and_fixes(workspace, hospital):
    hospital.codes.assign(system="own").to_csv(workspace / "codes.csv", index=False)
    hospital.stays.assign(age=hospital.stays.age / 4 + 70).to_csv(workspace / "stays.csv", index=False)
    edit_site(workspace, calendar="shifted")
    site_adapter.fit(workspace)
    result = site_adapter.evaluate(workspace, out=workspace / "report.html")
    page = (workspace / "report.html").read_text()
    assert page.count("shifted or made up") == 2 and "the dates are under each outcome" not in page
    assert "codes alone" not in page
    assert any("Fix:" in line for line in result.findings) and "feature-shifted" in page and "Fix:" not in page
    stay_id = site_adapter.score(workspace).dropna(subset="risk").stay_id.iloc[-1]
    assert len(site_adapter.explain(workspace, stay_id, out=workspace / "explanation.html").neighbours)
    body = (workspace / "explanation.html").read_text().split("Made by Allograph")[0]
    assert not re.search(r"\d{4}-\d\d-\d\d", body)


def test_explanation_page_reports_dominant_code_interaction(workspace):
    site_adapter.fit(workspace)
    result = site_adapter.explain(workspace, site_adapter.score(workspace).nlargest(1, "risk").stay_id.iloc[0])
    additive_logit = logit(result.risk) - result.own_groups.contribution.sum()
    assert "occurring together" not in render_explanation_page(replace(result, without_codes=expit(additive_logit)), "")
    page = render_explanation_page(replace(result, without_codes=expit(additive_logit - np.log(500))), "")
    assert "the codes raise the risk by occurring together" in page and "500.0 times" in page
    assert "the 365d before admission" in page and "Before this stay<" in page and " UTC" in page
    page = render_explanation_page(replace(result, code_lookback=timedelta(0)), "")
    assert "neither counts nor weighs" in page and "Before this stay<" not in page


def test_report_lists_untested_subgroups():
    task = load_task(DEMO_TASK).model_copy(update={"subgroups": ["sex", "ward"]})
    assert list(list_untested_subgroups(task, ["sex"])) == [
        "How the model does by ward. It was not tested, since this hospital's stays have no such column.",
        "How the model does by age. It was not tested, since home's task does not name it among its subgroups.",
    ]
    assert not list(list_untested_subgroups(task.model_copy(update={"subgroups": ["sex", "age"]}), ["sex", "age"]))
