"""A site's journey on Windows. docs/windows.md says how to run it, there or under Wine."""

import _winapi
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from secrets import token_urlsafe

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

import site_adapter
from bundle.files import write_atomically
from site_adapter.cli.app import app

RISK_TOLERANCE = 1e-5
NEXT_WEEK = ("--daily", "--as-of", "2023-12-08")


def run_command(*arguments, status=0):
    """In this process, which saves the seconds that each new one spends on imports."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == status, f"{result.output}{result.exception!r}"
    return result.output


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | environment)


def assert_same_risks(path, expected_path):
    actual = pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)
    expected = pd.read_parquet(expected_path)
    assert expected.risk.count() > 100
    assert actual.node_id.tolist() == expected.node_id.tolist()
    assert pd.to_datetime(actual.predicted_at).tolist() == expected.predicted_at.tolist()
    assert actual.risk.tolist() == pytest.approx(expected.risk.tolist(), abs=RISK_TOLERANCE, rel=0, nan_ok=True)
    print(f"{path}: {expected.risk.count()} risks, at most {(actual.risk - expected.risk).abs().max():.0e} apart")


def edit_site(site, old, new):
    text = (site / "site.yaml").read_text(encoding="utf-8-sig")
    assert old in text
    (site / "site.yaml").write_text(text.replace(old, new), encoding="utf-8")


@contextmanager
def open_exclusively(path, *, others_may_read):
    """Open `path` for writing with a share mode that denies other writers."""
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    handle = _winapi.CreateFile(str(path), access, int(others_may_read), 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


def test_home_trains_signs_and_pools_with_no_torch(directory):
    assert find_spec("torch") is None
    demo = run_python("-m", "bundle_builder", "demo", "démo")
    assert demo.returncode == 0, demo.stderr
    assert float(re.search(rb"At the site.*AUROC (\S+)", demo.stdout)[1]) > 0.7
    for name in ("nord", "sud"):
        run_command("share", "démo/site", "--name", name, "--out", f"{name}.json")
    assert run_python("-m", "bundle_builder", "pool", "*.json", "--out", "pooled.html").returncode == 0
    assert "2 of 2 sites" in Path("pooled.html").read_text(encoding="utf-8")


def test_both_forms_of_the_commands_start():
    launcher = Path(sysconfig.get_path("scripts"), "site-adapter.exe")
    assert b"evaluate" in subprocess.run([launcher, "--help"], capture_output=True, check=True).stdout
    assert b"evaluate" in run_python("-m", "site_adapter", "--help").stdout


def test_all_commands_from_init_to_update(prepared, directory):
    site = shutil.copytree(prepared / "extract", "mon modèle")
    bundle, key = (shutil.copy(prepared / name, directory) for name in ("model.bundle", "home.pub"))
    assert "known answers are verified" in run_command("inspect", bundle, "--key", key)
    run_command("init", site, "--bundle", bundle, "--key", key)
    assert "passes its checks" in run_command("check", site)
    run_command("table", site, "--out", "données.csv")
    assert pd.read_csv("données.csv").creatinine.median() == pytest.approx(1, abs=0.5)  # from µmol/L, in cp1252
    run_command("fit", site, "--until", "2023-11-01", "--matches", "équivalents.csv")
    run_command("score", site, "--out", "résultats/risques.parquet")
    run_command("score", site, "--out", "résultats/risques.csv")
    assert_same_risks("résultats/risques.csv", "résultats/risques.parquet")
    scores = pd.read_parquet("résultats/risques.parquet")
    assert scores.risk.corr(pd.read_parquet(prepared / "batch.parquet").risk) > 0.99
    for day in ("2023-12-01", "2023-12-08"):
        run_command("score", site, "--daily", "--as-of", day, "--out", "aujourd'hui.csv")
    assert 0 < pd.read_csv("aujourd'hui.csv").new.sum() < 50
    run_command("replay", site, 4)
    run_command("evaluate", site, "--out", "évaluation.html")
    run_command("explain", site, scores.dropna(subset="risk").stay_id.iloc[-1], "--out", "expliqué.html")
    run_command("share", site, "--out", "résumé.json")
    assert json.loads(Path("résumé.json").read_bytes())["site"] == "mon modèle"
    run_command("monitor", site, "--out", "suivi.html")
    for page in ("évaluation.html", "expliqué.html", "suivi.html"):
        assert "</html>" in Path(page).read_text(encoding="utf-8")
    assert "has a fit" in run_command("update", site, "--bundle", prepared / "newer.bundle")
    run_command("score", site, "--out", "après.csv")
    assert_same_risks("après.csv", "résultats/risques.parquet")
    assert [*directory.rglob("*.partial"), *directory.rglob(".scratch-*")] == []


def test_a_workspace_from_another_system_gives_the_same_risks(prepared, site):
    run_command("replay", site, 1)
    run_command("score", site, *NEXT_WEEK, "--out", "daily.csv")
    assert_same_risks("daily.csv", prepared / "daily.parquet")
    run_command("score", site, "--out", "batch.parquet")
    assert_same_risks("batch.parquet", prepared / "batch.parquet")


@pytest.mark.parametrize(("kind", "line_end"), [("hl7", b"\r"), ("fhir", b"\n")])
def test_messages_keep_their_own_line_ends_and_are_written_once(prepared, site, kind, line_end):
    for _ in range(2):
        run_command("score", site, *NEXT_WEEK, "--format", kind, "--out", "boîte d'envoi")
    (file,) = Path("boîte d'envoi").iterdir()
    content = file.read_bytes()
    assert set(re.findall(rb"[\r\n]+", content)) == {line_end}
    lines = content.decode().splitlines()
    if kind == "hl7":
        percents = [float(line.split("|")[5]) for line in lines if line.startswith("OBX|1|")]
    else:
        percents = [json.loads(line)["prediction"][0]["probabilityDecimal"] for line in lines]
    expected = pd.read_parquet(prepared / "daily.parquet").risk.dropna()
    assert sorted(percents) == pytest.approx(sorted(100 * expected), abs=100 * RISK_TOLERANCE)


def test_images_and_scores_on_another_drive(prepared, directory, other_drive):
    site = shutil.copytree(prepared / "film site", directory / "radiologie")
    images = shutil.move(site / "dicom", other_drive / "clichés")
    quoted = str(images).replace("'", "''")
    edit_site(site, "folder: dicom", f"folder: '{quoted}'")
    run_command("score", site, "--out", other_drive / "films.parquet")
    assert_same_risks(str(other_drive / "films.parquet"), prepared / "films.parquet")
    with open_exclusively(images / "7.dcm", others_may_read=False):
        assert "id-missing" in run_command("score", site, "--out", "locked.parquet")
    assert (
        pd.read_parquet("locked.parquet").risk.count() == pd.read_parquet(prepared / "films.parquet").risk.count() - 1
    )


def test_a_draft_names_exports_on_another_drive(prepared, directory, other_drive):
    shutil.copytree(prepared / "extract/exports", "exports")
    trusted = ("--bundle", prepared / "model.bundle", "--key", prepared / "home.pub")
    run_command("init", other_drive / "site", *trusted, "--exports", "exports")
    draft = (other_drive / "site/site.yaml").read_text(encoding="utf-8")
    assert (directory / "exports/visits.csv").as_posix() in draft


@pytest.mark.parametrize("encoding", ["cp437", "cp1252"])
def test_output_piped_in_a_legacy_encoding(site, encoding):
    edit_site(site, "exports/visits.csv", "exports/séjours Łódź.csv")
    (site / "exports/visits.csv").rename(site / "exports/séjours Łódź.csv")
    result = run_python("-m", "site_adapter", "check", site, PYTHONIOENCODING=encoding)
    assert result.returncode == 0, result.stderr
    assert "séjours ?ód?.csv" in result.stdout.decode(encoding)


@pytest.mark.parametrize("code_page", ["437", "1252"])
def test_output_in_a_console_with_a_legacy_code_page(site, code_page):
    command = [sys.executable, Path(__file__).with_name("in_console.py"), code_page]
    for arguments, expected_text in (
        (["replay", site], "Recorded runs"),
        (["check", "Łódź é"], "Łódź é is not a workspace"),
    ):
        subprocess.run([*command, *arguments], creationflags=subprocess.CREATE_NO_WINDOW)
        assert expected_text in Path("screen.txt").read_text(encoding="utf-8")


def test_an_output_that_is_open_is_kept_and_no_patient_is_lost(prepared, site):
    Path("today.csv").write_text("yesterday's")
    with open_exclusively("today.csv", others_may_read=True):
        assert re.search(
            r"Error: today.csv .* close the file",
            run_command("score", site, *NEXT_WEEK, "--out", "today.csv", status=2),
        )
    assert Path("today.csv").read_text() == "yesterday's"
    run_command("score", site, "--daily", "--as-of", "2023-12-09", "--out", "today.csv")
    missed = pd.read_parquet(prepared / "daily.parquet").query("new").node_id
    assert set(pd.read_csv("today.csv").query("new").node_id) > set(missed) != set()


def test_an_output_that_is_open_for_a_moment_is_replaced(directory):
    write_atomically(directory / "today.csv", "old")
    reader = (directory / "today.csv").open()
    threading.Timer(0.5, reader.close).start()
    write_atomically(directory / "today.csv", "new")
    assert (directory / "today.csv").read_text() == "new"


@pytest.mark.parametrize("name", ["visits.csv", "problems.parquet"])
def test_an_input_that_is_open(site, name):
    with open_exclusively(site / "exports" / name, others_may_read=False):
        assert re.search(
            f"{name} .* close the file", run_command("score", site, *NEXT_WEEK, "--out", "today.csv", status=2)
        )
    with open_exclusively(site / "exports" / name, others_may_read=True):
        run_command("score", site, *NEXT_WEEK, "--out", "today.csv")


def test_a_record_that_is_open(prepared, site):
    with open_exclusively(site / "record/record.sqlite", others_may_read=True):
        refusal = run_command("score", site, *NEXT_WEEK, "--out", "today.csv", status=2)
    assert re.search("record.sqlite .* other program", refusal)
    assert not Path("today.csv").exists()
    run_command("score", site, *NEXT_WEEK, "--out", "today.csv")
    assert_same_risks("today.csv", prepared / "daily.parquet")


def test_a_command_waits_for_another_until_that_is_killed(site):
    lock_script = "from site_adapter.storage.lock import lock_directory; import pathlib, sys\n"
    lock_script += "with lock_directory(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", lock_script, site], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        waiting = [sys.executable, "-m", "site_adapter", "replay", site, "1"]
        with subprocess.Popen(waiting, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as command:
            assert any(b"Waiting for it" in line for line in command.stderr)
            other.kill()
            command.stderr.read()
    assert command.returncode == 0


def test_the_manuals_scheduled_job(prepared, site, directory):
    """Its export here does nothing, so the extract is stale, and the job must pass that status on."""
    page = (Path(__file__).parents[2] / "docs/windows.md").read_text(encoding="utf-8")
    job = re.search(r"(?s)```bat\n(@echo off.*?)```", page)[1]
    Path("score.cmd").write_text(job.replace(r".venv\Scripts\python.exe", f'"{sys.executable}"'))
    Path("export-extract.cmd").write_text("exit /b 0\n")
    site.rename("site")
    assert subprocess.run(["cmd", "/c", directory / "score.cmd"], cwd=directory.parent).returncode == 1
    assert "feed-stale" in Path("site/runs.log").read_text(encoding="utf-8")


@pytest.fixture
def patient(prepared):
    """The rows of the first patient to fall due after the recorded run, and their risk on the other system."""
    due = pd.read_parquet(prepared / "daily.parquet").query("new").dropna(subset="risk").sort_values("predicted_at")
    first = due.iloc[0]
    exports = prepared / "extract/exports"
    mapping = yaml.safe_load((prepared / "extract/site.yaml").read_bytes())["tables"]

    def select_patient_rows(rows, columns, **constants):
        rows = rows[first.patient_id == rows.MRN].rename(columns={header: name for name, header in columns.items()})
        return rows.rename(columns=str.lower).assign(**constants).to_dict("records")

    def read_export(name):
        return pd.read_csv(exports / name, sep=";", dtype=str, keep_default_na=False, encoding="cp1252")

    problems = select_patient_rows(
        pd.read_parquet(exports / "problems.parquet"), mapping["codes"][0]["columns"], system="problem"
    )
    drugs = select_patient_rows(
        read_export("drugs.csv"), {"patient_id": "MRN", "code": "Item", "time": "Given"}, system="formulary"
    )
    tables = {
        "stays": select_patient_rows(read_export("visits.csv"), mapping["stays"]["columns"]),
        "measurements": select_patient_rows(read_export("results.csv"), mapping["measurements"]["columns"]),
        "codes": problems + drugs,
    }
    return tables, first


def test_a_scorer_gives_the_same_risk(site, patient):
    tables, expected = patient
    with site_adapter.Scorer(site) as scorer:
        risks = scorer.score(tables).set_index("node_id").risk
    assert risks[expected.node_id] == pytest.approx(expected.risk, abs=RISK_TOLERANCE)


def test_the_service_goes_on_beside_other_commands_and_keeps_its_record_when_killed(prepared, site, patient):
    tables, expected = patient
    token = token_urlsafe()
    command = [sys.executable, "-m", "site_adapter", "serve", site, "--port", "0"]

    def request_risk(port):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request("POST", "/score", json.dumps(tables), headers)
            answer = json.load(connection.getresponse())
        return next(row["risk"] for row in answer["scores"] if row["node_id"] == expected.node_id)

    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"ALLOGRAPH_TOKEN": token}) as service:
        try:
            port = int(re.search(rb"127.0.0.1:(\d+)", service.stdout.readline())[1])
            risks = [request_risk(port)]
            run_command("score", site, *NEXT_WEEK, "--out", "today.csv")
            run_command("update", site, "--bundle", prepared / "newer.bundle")
            risks.append(request_risk(port))
            run_command("fit", site, "--until", "2023-10-01")
            risks.append(request_risk(port))
        finally:
            service.kill()
    assert risks[:2] == pytest.approx([expected.risk] * 2, abs=RISK_TOLERANCE)
    assert risks[2] != risks[0]
    recorded = site_adapter.served(site).query("node_id == @expected.node_id").risk
    assert set(recorded) == set(risks)


def list_allowed_accounts(path):
    """The accounts on a file's access list, in the short names of SDDL. WD is everyone."""
    security = ctypes.WinDLL("advapi32")
    access_list = 4
    descriptor, text = ctypes.create_string_buffer(4_096), ctypes.c_wchar_p()
    assert security.GetFileSecurityW(str(path), access_list, descriptor, 4_096, ctypes.byref(ctypes.c_ulong()))
    convert_to_string = security.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert convert_to_string(descriptor, 1, access_list, ctypes.byref(text), None)
    return set(re.findall(r";([\w-]+)\)", text.value))


def test_a_key_and_a_new_workspace_are_kept_from_other_users(prepared, other_drive):
    everyone_and_groups_of_users = {"WD", "BU", "AU"}
    assert run_python("-m", "bundle_builder", "keygen", other_drive / "clé", "--no-passphrase").returncode == 0
    run_command("init", other_drive / "site", "--bundle", prepared / "model.bundle", "--key", prepared / "home.pub")
    assert list_allowed_accounts(other_drive / "clé.pub") & everyone_and_groups_of_users
    assert not list_allowed_accounts(other_drive / "clé.key") & everyone_and_groups_of_users
    assert not list_allowed_accounts(other_drive / "site") & everyone_and_groups_of_users
