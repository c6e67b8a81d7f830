"""A daily run's work and files do not grow with the number of runs before it. The hospital is synthetic."""

import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pandas as pd

import site_adapter
from bundle_builder.demo.synthetic import simulate
from tests.hospitals import edit_site
from tests.site_adapter.storage.exports import DAY, export_known_rows, export_last_week

HOSPITAL = simulate(260, seed=7, days=40)
NOW = pd.Timestamp("2023-01-25 06:00")


def add_runs(site, count):
    """Insert `count` runs after the first, each with a risk for a patient who has since left the extract.

    The recorded nodes are spread over them, as runs every few minutes leave them.
    """
    with closing(sqlite3.connect(site / "record" / "record.sqlite")) as connection, connection:
        connection.executescript(
            f"""create temp table numbers as with recursive n(run) as
                (select 2 union all select run + 1 from n where run <= {count}) select run from n;
            insert into runs select n.run, json_set(entry, '$.run', n.run), daily, null, digest, 0, 1
                from numbers n, runs;
            update nodes set run = rowid % {count} + 1;
            update scores set run = (select run from nodes where node_id = scores.node_id);
            insert into scores select 'X' || n.run, 'X' || n.run, 'X' || n.run, predicted_at, outcome, risk,
                tier, neighbours, signals, status, n.run, n.run, null, null
                from numbers n, (select * from scores limit 1);"""
        )


def test_daily_run_after_20000_runs_costs_no_more_than_after_200(workspace, tmp_path, monkeypatch):
    edit_site(workspace, edges={"embedder": "static"})
    site_adapter.fit(workspace, tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    site_adapter.score(workspace, as_of=NOW, daily=True, tables=export_known_rows(HOSPITAL, NOW))
    sites = {count: shutil.copytree(workspace, tmp_path / str(count)) for count in (200, 20_000)}
    for count, site in sites.items():
        add_runs(site, count)
    work = Counter()
    connect = sqlite3.connect

    def connect_and_count(*arguments, **options):
        connection = connect(*arguments, **options)
        work[count, "connections"] += 1
        connection.set_progress_handler(lambda: work.update([(count, "steps")]), 20)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_and_count)
    for count, site in sites.items():
        for now in (NOW + DAY, NOW + 2 * DAY):
            assert site_adapter.score(site, as_of=now, daily=True, tables=export_last_week(HOSPITAL, now)).new.any()
        assert len(list(site.rglob("*"))) == len(list(workspace.rglob("*")))
        assert work[count, "connections"] < 60
    assert 0 < work[20_000, "steps"] < 1.1 * work[200, "steps"]
