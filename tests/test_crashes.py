"""A command that is killed or runs out of disk leaves the last good state, and the next run succeeds."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys

import pandas as pd
import pytest

import bundle_builder
import site_adapter
from bundle import load_bundle
from bundle_builder.demo.synthetic import simulate
from tests.hospitals import run_site_command, write_hospital

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["site_adapter.api.steps", "bundle_builder.exporting.signing", "sklearn.utils.extmath", __name__]
)
DISK_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "sqlite3.connect")


def run_command(command, site, shipped):
    if command == "fit":
        site_adapter.fit(site, until="2023-02-01")
    elif command == "score":
        site_adapter.score(site, out=site / "scores.parquet", as_of="2023-03-01", daily=True)
    else:
        bundle_builder.export(shipped / "run", shipped / "home.key", site / "out.bundle", model_version=5)


def kill_at_step(step, command, site, shipped, count):
    """Kill the process at `step`. Steps are the calls that change the disk in this test's directory."""

    def count_step(event, arguments):
        if event in DISK_EVENTS and str(site) in str(arguments[0]):
            count.value += 1
            if count.value == step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_step)
    run_command(command, site, shipped)


def run_out_of_disk(size, command, site, shipped):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.stderr = None
    run_command(command, site, shipped)


def run_in_process(target, *arguments):
    process = PROCESSES.Process(target=target, args=arguments)
    process.start()
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize(
    ("command", "kills"), [("fit", 10), pytest.param("score", 20, marks=pytest.mark.simulation), ("export", 6)]
)
def test_last_good_state_survives_a_crash(shipped, tmp_path, command, kills):
    site, hospital = tmp_path / "site", simulate(150, seed=1, days=60)
    write_hospital(hospital, site, tables={name: f"{name}.parquet" for name in hospital.tables})
    for name, table in hospital.tables.items():
        table.to_parquet(site / f"{name}.parquet")
    site_adapter.init(site, shipped / "model.bundle", shipped / "home.pub")
    for first in ("fit", "export"):
        run_command(first, site, shipped)
    expected = site_adapter.score(site, out=site / "scores.parquet", as_of="2023-03-01")
    site_adapter.score(site, as_of="2023-02-01", daily=True)
    bundle_id = load_bundle(site / "out.bundle", shipped / "home.pub").id
    before = shutil.copytree(site / "record", tmp_path / "record")
    due = expected.risk.notna() & (expected.predicted_at > "2023-02-01 00:00Z")

    def verify_and_restore():
        assert load_bundle(site / "out.bundle", shipped / "home.pub").id == bundle_id
        written = pd.read_parquet(site / "scores.parquet")
        pd.testing.assert_frame_equal(written[expected.columns], expected, atol=1e-5)
        if command != "export":
            # A minute later is no rerun, so these are `new` only because they were never delivered.
            scores = site_adapter.score(site, as_of="2023-03-01 00:01", daily=True)
            pd.testing.assert_frame_equal(scores[expected.columns], expected, atol=1e-5)
            assert (scores.new | written.get("new", False)).equals(due)
            assert not [*site.glob(".scratch-*"), *site.rglob("*.partial")]
        expected.to_parquet(site / "scores.parquet")
        shutil.rmtree(site / "record")
        shutil.copytree(before, site / "record")

    steps = PROCESSES.Value("i", 0, lock=False)
    for _ in range(2):  # the second has the steps of all that follow
        steps.value = 0
        assert run_in_process(kill_at_step, -1, command, site, shipped, steps) == 0
        verify_and_restore()
    total = steps.value
    points = [*range(total, 0, -1)][: kills // 2] + random.Random(0).choices(
        range(1, total + 1), k=kills - min(kills // 2, total)
    )
    for step in points:
        steps.value = 0
        assert run_in_process(kill_at_step, step, command, site, shipped, steps) == -signal.SIGKILL
        verify_and_restore()
    for size in (0, 3_000):
        assert run_in_process(run_out_of_disk, size, command, site, shipped) == 1
        verify_and_restore()
    run_command(command, site, shipped)
    assert run_site_command("check", site).exit_code == 0
