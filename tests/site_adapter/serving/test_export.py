"""`score --format fhir` and `hl7`, run after run, as a receiver sees them. The hospital is synthetic."""

import json
import shutil
import stat
import sys
from dataclasses import replace

import pandas as pd
import pytest

import site_adapter
from bundle_builder.demo.synthetic import simulate
from site_adapter.serving import export
from tests.hospitals import edit_site, run_site_command, write_hospital
from tests.site_adapter.storage.exports import DAY, HOUR, export_known_rows, export_last_week
from tests.standards import fhir, hl7

HOSPITAL = simulate(260, seed=7, days=30)
NOW = pd.Timestamp("2023-01-25 06:00")


@pytest.fixture(scope="module")
def first_run(_initialised, tmp_path_factory):
    """Return a workspace whose first daily run is in its outbox, and that run's risks for the last five days."""
    directory = shutil.copytree(_initialised, tmp_path_factory.mktemp("messages") / "site")
    write_hospital(HOSPITAL, directory, edges={"embedder": "static"})
    site_adapter.fit(directory, until=NOW - 5 * DAY)
    first = run_daily(directory, NOW, export_known_rows(HOSPITAL, NOW)).dropna(subset="risk")
    return directory, first[first.predicted_at > (NOW - 5 * DAY).tz_localize("UTC")]


@pytest.fixture
def site(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "site")


@pytest.fixture(scope="module")
def corrected(first_run):
    """Return the hospital with one stay each moved to another patient, corrected, shortened and deleted."""
    moved, aged, left, deleted = ids = first_run[1].stay_id.iloc[[3, 5, 7, 9]].tolist()
    stays = HOSPITAL.stays.set_index("stay_id").drop(deleted)
    stays.loc[moved, "patient_id"] = "another"
    stays.loc[aged, "age"] = 97
    stays.loc[left, "discharged_at"] = stays.admitted_at[left] + HOUR
    tables = {name: HOSPITAL.tables[name] for name in ("measurements", "codes")}
    for name, table in tables.items():
        if "stay_id" in table:
            tables[name] = table.assign(patient_id=table.patient_id.mask(table.stay_id == moved, "another"))
    return replace(HOSPITAL, stays=stays.reset_index(), **tables), ids


def run_daily(site, now, tables, **options):
    options = {"out": site / "outbox", "format": "fhir"} | options
    return site_adapter.score(site, as_of=now, daily=True, tables=tables, **options)


def read_resources(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def load_into_server(*files):
    """Return what a server holds once it has put each resource under its id."""
    return {resource["id"]: resource for path in files for resource in read_resources(path)}


def assert_server_matches(resources, scores):
    """Assert that the current risks are the table's, each once and for the right patient."""
    risks = {}
    for resource in resources.values():
        if resource["status"] != "entered-in-error":
            key = (resource["subject"]["identifier"]["value"], resource["encounter"]["identifier"]["value"])
            assert key not in risks
            risks[key] = resource["prediction"][0]["probabilityDecimal"] / 100
    expected = scores.dropna(subset="risk").set_index(["patient_id", "stay_id"]).risk.to_dict()
    assert len(expected) > 100
    assert risks == pytest.approx(expected, abs=2e-5)


def get_statuses(resources, stay):
    return [
        resource["status"] for resource in resources.values() if resource["encounter"]["identifier"]["value"] == stay
    ]


def test_command_writes_each_format_with_stable_ids(site, tmp_path):
    edit_site(site, messages={"hl7": {"patient_authority": "GEN"}, "fhir": {"patient_system": "urn:oid:1.2"}})
    for name, options in {"a.csv": [], "a.ndjson": [], "a.hl7": [], "b.txt": ["--format", "hl7"]}.items():
        result = run_site_command("score", site, "--out", tmp_path / name, *options)
        assert result.exit_code == 0, result.output
    scores = pd.read_csv(tmp_path / "a.csv", dtype={"patient_id": str})
    assert scores.risk.isna().any()
    assert_server_matches(load_into_server(tmp_path / "a.ndjson"), scores)
    assert [
        violation for resource in read_resources(tmp_path / "a.ndjson") for violation in fhir.find_violations(resource)
    ] == []

    texts, repeated = (hl7.split_messages((tmp_path / name).read_bytes()) for name in ("a.hl7", "b.txt"))
    for field in (("MSH", 10), ("OBR", 3), ("OBX", 5)):
        assert [hl7.get_field(text, *field) for text in texts] == [hl7.get_field(text, *field) for text in repeated]
    hl7.validate_message(texts[0])
    risks = {hl7.get_field(text, "PV1", 19): float(hl7.get_field(text, "OBX", 5)) / 100 for text in texts}
    assert risks == pytest.approx(scores.set_index("stay_id").risk.dropna().to_dict(), abs=1e-6)
    assert f"with {len(texts)} new, 0 amended and 0 retracted risks. Nothing is sent." in result.stdout


def test_corrections_reach_the_receiver_after_a_csv_run_recorded_them(site, corrected):
    hospital, (moved, aged, left, deleted) = corrected
    run_daily(site, NOW + DAY, export_last_week(hospital, NOW + DAY), out=site / "today.csv", format=None)
    run_daily(site, NOW + 2 * DAY, export_last_week(hospital, NOW + 2 * DAY))
    first, second = sorted((site / "outbox").iterdir())
    resources = load_into_server(first, second)
    assert_server_matches(
        resources, site_adapter.score(site, as_of=NOW + 2 * DAY, tables=export_known_rows(hospital, NOW + 2 * DAY))
    )
    assert [get_statuses(resources, stay) for stay in (moved, aged, left, deleted)] == [
        ["entered-in-error", "final"],
        ["amended"],
        ["entered-in-error"],
        ["entered-in-error"],
    ]
    assert len(read_resources(second)) < len(read_resources(first)) / 2

    # The mistakes were the corrections, and each earlier result comes back under its own id.
    run_daily(site, NOW + 2 * DAY + HOUR, export_last_week(HOSPITAL, NOW + 2 * DAY + HOUR))
    resources = load_into_server(*sorted((site / "outbox").iterdir()))
    assert [get_statuses(resources, stay) for stay in (moved, deleted)] == [
        ["amended", "entered-in-error"],
        ["amended"],
    ]


def test_batch_export_shows_amendments_and_retractions(site, corrected, tmp_path):
    hospital, (_, aged, left, _) = corrected
    site_adapter.score(site, as_of=NOW, tables=export_known_rows(hospital, NOW), out=tmp_path / "all.ndjson")
    resources = load_into_server(*(site / "outbox").iterdir(), tmp_path / "all.ndjson")
    assert [get_statuses(resources, stay) for stay in (aged, left)] == [["amended"], ["entered-in-error"]]


def test_run_without_changes_writes_no_file_to_a_directory(site):
    result = run_site_command("score", site, "--daily", "--as-of", NOW, "--out", site / "outbox", "--format", "fhir")
    assert result.stdout.endswith("Nothing is new.\n")
    assert len(list((site / "outbox").iterdir())) == 1


def test_daily_file_never_replaces_an_uncollected_one_and_names_sort_by_time(site, tmp_path):
    out = tmp_path / "drop" / "risks [ward].ndjson"
    written = []
    for day in (1, 2, 3):
        scores = run_daily(site, NOW + day * DAY, export_known_rows(HOSPITAL, NOW + day * DAY), out=out)
        written.append(scores.attrs["messages"]["file"])
        if day == 2:  # the engine collects the first, and has not yet come to the second
            out.rename(tmp_path / "collected")
    waiting = sorted(out.parent.iterdir())
    assert written == [str(out), *map(str, waiting)]
    assert_server_matches(load_into_server(*(site / "outbox").iterdir(), tmp_path / "collected", *waiting), scores)


def test_failed_write_leaves_no_file_and_loses_no_message(site, corrected, monkeypatch):
    def raise_disk_error(writer, result):
        raise OSError

    hospital = corrected[0]
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(export.FhirWriter, "encode", raise_disk_error)
        run_daily(site, NOW + DAY, export_last_week(hospital, NOW + DAY))
    assert len(list((site / "outbox").iterdir())) == 1
    scores = run_daily(site, NOW + 2 * DAY, export_known_rows(hospital, NOW + 2 * DAY))
    assert_server_matches(load_into_server(*sorted((site / "outbox").iterdir())), scores)


def test_new_processing_id_is_a_new_receiver(site):
    counts = []
    for processing_id in "TTP":
        edit_site(site, messages={"hl7": {"processing_id": processing_id}})
        counts.append(run_daily(site, NOW, export_known_rows(HOSPITAL, NOW), format="hl7").attrs["messages"]["new"])
    assert counts[0] == counts[2] > 100 and counts[1] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="a file there takes its directory's access list")
@pytest.mark.parametrize(("directory_mode", "file_mode"), [(0o755, 0o600), (0o2770, 0o640)])
def test_only_a_setgid_directory_gets_group_readable_files(site, directory_mode, file_mode):
    (site / "drop").mkdir()
    (site / "drop").chmod(directory_mode)
    run_daily(site, NOW, export_known_rows(HOSPITAL, NOW), out=site / "drop", format="hl7")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (site / "drop").iterdir()] == [file_mode]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.csv", ["--format", "hl7"], "must end in .hl7"),
        ("outbox", [], "pass --format"),
        ("outbox", ["--format", "csv"], "must end in .csv"),
        ("workspace.json", ["--format", "fhir"], "workspace's own file"),
        ("record", ["--format", "fhir"], "in the workspace's record"),
    ],
)
def test_invalid_destination_is_rejected_before_scoring(first_run, out, options, message):
    result = run_site_command("score", first_run[0], "--out", first_run[0] / out, *options)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert len(site_adapter.runs(first_run[0])) == 1


def test_whole_extract_sends_no_risk_from_long_before_the_first_file(site):
    edit_site(site, messages={"fhir": {"patient_system": "urn:oid:1.2"}})  # a new receiver
    live = site / "live"
    run_daily(site, NOW + DAY, export_last_week(HOSPITAL, NOW + DAY), out=live)
    whole = run_daily(site, NOW + 2 * DAY, export_known_rows(HOSPITAL, NOW + 2 * DAY), out=live).dropna(subset="risk")
    first, second = (
        {resource["encounter"]["identifier"]["value"] for resource in read_resources(path)}
        for path in sorted(live.iterdir())
    )
    times = whole.set_index("stay_id").predicted_at.dt.tz_localize(None)
    assert set(times.index[times < NOW - 8 * DAY]) - first
    assert set(times.index[times > NOW + DAY]) <= second <= set(times.index[times > NOW - 8 * DAY])


@pytest.mark.parametrize(("format", "out"), [("fhir", "preview.ndjson"), ("fhir", "previews"), ("hl7", "preview.hl7")])
def test_batch_export_does_not_consume_daily_messages(site, corrected, tmp_path, format, out):
    options = {"now": NOW + DAY, "tables": export_known_rows(corrected[0], NOW + DAY), "format": format}
    run_daily(site, NOW, export_known_rows(HOSPITAL, NOW), format=format)
    control = shutil.copytree(site, tmp_path / "control")
    journal = (site / "record" / "messages.sqlite").read_bytes()
    site_adapter.score(site, as_of=NOW + DAY, tables=options["tables"], format=format, out=tmp_path / out)
    assert (site / "record" / "messages.sqlite").read_bytes() == journal
    actual, expected = (run_daily(path, **options).attrs["messages"] | {"file": None} for path in (site, control))
    assert actual == expected
    assert min(actual[state] for state in ("new", "amended", "retracted")) > 0
