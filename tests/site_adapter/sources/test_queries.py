import json
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pandas as pd
import pytest
import sqlalchemy

from site_adapter.config.warehouse import Connection
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.queries import connect_database, open_database
from site_adapter.sources.relations import ROW_COLUMN, SourceError
from tests.hospitals import run_site_command
from tests.site_adapter.sources import warehouses

PASSWORD_VARIABLE = "ALLOGRAPH_DATABASE_PASSWORD"


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, server.password)
    return server.url


def run_query(url, sql):
    with open_scratch_database(None) as db:
        rows = open_database(db, Connection(url=url), sql)
        return db.execute(f"select * from {rows.sql} order by {ROW_COLUMN}").fetchall()


def get_failure(url, sql):
    with pytest.raises(SourceError) as caught:
        run_query(url, sql)
    assert caught.value.code == "database-failed"
    return caught.value.problem


def test_omop_in_postgresql_matches_files_and_recovers_from_a_dropped_connection(
    server, url, standard_directory, standard_scores, bundle_paths, create_workspace, tmp_path
):
    warehouses.write_omop(standard_directory, tmp_path)
    server.load(tmp_path, "cdm")
    with server.connect() as session:
        session.execute('alter table cdm.person rename to "PERSON"')
        session.execute('alter table cdm."PERSON" rename person_id to "Person_Id"')
    directory = create_workspace(
        bundle_paths, source={"format": "omop", "database": {"url": url}, "database_schema": "cdm"}
    )
    out = directory / "scores.parquet"
    results = [run_site_command("fit", directory), run_site_command("score", directory, "--out", out)]
    assert [result.exit_code for result in results] == [0, 0]
    pd.testing.assert_frame_equal(pd.read_parquet(out), standard_scores, atol=1e-9, rtol=0)

    def read_workspace_files():
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    before = read_workspace_files()
    with server.connect() as session:  # the server ends the reader's connection after its first batch of rows
        session.execute("alter table cdm.measurement rename to kept")
        session.execute(
            """create view cdm.measurement as select kept.* from cdm.kept, generate_series(1, 20) n
            where case when n < 20 then true else pg_terminate_backend(pg_backend_pid() + 0 * n) end"""
        )
        results += [run_site_command("score", directory, "--out", out), run_site_command("fit", directory)]
        session.execute("create or replace view cdm.measurement as select * from cdm.kept")
    assert all(result.exit_code == 1 and "connection was lost" in result.stderr for result in results[2:])
    assert read_workspace_files() == before
    assert run_site_command("score", directory, "--out", out).exit_code == 0
    pd.testing.assert_frame_equal(pd.read_parquet(out), standard_scores, atol=1e-9, rtol=0)
    assert not any(server.password.encode() in content for content in read_workspace_files().values())
    assert not any(server.password in result.output for result in results)


def test_rows_keep_order_and_formatting_across_batches(url):
    rows = run_query(url, "select n, case when n > 60000 then '0' || n || '%:x' end from generate_series(1, 70000) n;")
    assert rows == [(n, str(n), f"0{n}%:x" if n > 60_000 else None) for n in range(1, 70_001)]
    typed = "select 9007199254740993, 1.50::numeric, date '2020-03-01', timestamptz '2020-03-01 08:00-05'"
    assert run_query(url, typed) == [(1, "9007199254740993", "1.50", "2020-03-01", "2020-03-01 13:00:00+00")]


def test_connection_lost_after_first_batches_returns_no_rows(url):
    sql = (
        "select case when n = 120000 then pg_terminate_backend(pg_backend_pid()) end from generate_series(1, 200000) n"
    )
    assert "connection was lost" in get_failure(url, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "delete from notes",
        "with gone as (delete from notes returning 1) select * from gone",
        "select 1; commit; delete from notes",
        "select nextval('counter')",
    ],
)
def test_writes_are_refused(server, url, sql):
    with server.connect() as session:
        session.execute("create table if not exists notes as select 1 as n")
        session.execute("create sequence if not exists counter")
        get_failure(url, sql)
        assert session.execute("select (select count(*) from notes), is_called from counter").fetchall() == [(1, False)]


def test_errors_contain_no_cell_value_or_password(url, monkeypatch):
    assert 'relation "nothing" does not exist' in get_failure(url, "select * from nothing")
    assert "Smith" not in get_failure(url, "select name::int from (values ('Smi' || 'th')) t(name)")
    monkeypatch.setenv(PASSWORD_VARIABLE, "not-the-password")
    problem = get_failure(url, "select 1")
    assert "authentication failed" in problem and "not-the-password" not in problem
    monkeypatch.delenv(PASSWORD_VARIABLE)
    assert f"{PASSWORD_VARIABLE} is not set" in get_failure(url, "select 1")


@pytest.mark.parametrize(
    "url_with_password", ["postgresql://me:hunter2@127.0.0.1/cdm", "mssql:///?odbc_connect=PWD%3Dhunter2"]
)
def test_password_in_site_yaml_is_rejected_and_not_echoed(tmp_path, url_with_password):
    (tmp_path / "task.yaml").write_text(json.dumps(warehouses.TASK))
    site = {"timezone": "UTC", "source": {"format": "omop", "database": {"url": url_with_password}}}
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    result = run_site_command("check", tmp_path, "--task", tmp_path / "task.yaml")
    assert result.exit_code == 2 and PASSWORD_VARIABLE in result.stderr and "hunter2" not in result.output


def test_any_table_can_be_a_database_query(tmp_path, read_site):
    with closing(sqlite3.connect(tmp_path / "ehr.db")) as ehr:
        ehr.executescript(
            """create table visits (csn, mrn, came, went, age);
            insert into visits values (1, '007', '2020-03-01 08:00', '2020-03-02 09:00', 61),
                (2, '008', '2020-03-05 08:00', null, 70.5)"""
        )
    columns = {"stay_id": "csn", "patient_id": "mrn", "admitted_at": "came", "discharged_at": "went"}
    source = {"database": {"url": f"sqlite:///{tmp_path}/ehr.db"}, "sql": "select * from visits", "columns": columns}
    assert read_site(tables={"stays": source}).stays[["patient_id", "age"]].to_numpy().tolist() == [
        ["007", 61],
        ["008", 70.5],
    ]
    assert "readonly" in get_failure(source["database"]["url"], "with t as (select 1) delete from visits")


def test_invalid_url_is_explained(tmp_path):
    assert "names no SQLite file" in get_failure(f"sqlite:///{tmp_path}/none.db", "select 1")
    assert not (tmp_path / "none.db").exists()
    assert "driver is not installed" in get_failure("nosuchdatabase:///cdm", "select 1")
    assert "expected a URL like" in get_failure("cdm", "select 1")


def test_odbc_string_receives_the_password_and_errors_mask_it(monkeypatch):
    class Error(Exception):
        pass

    connection_strings = []

    def connect(string):
        connection_strings.append(string)
        raise Error("28000", f"Login failed for {string}")

    driver = SimpleNamespace(connect=connect, Error=Error, paramstyle="qmark", version="5.1.0", Cursor=object)
    monkeypatch.setitem(sys.modules, "pyodbc", SimpleNamespace(**vars(driver), ProgrammingError=Error, SQL_VARCHAR=12))
    monkeypatch.setenv(PASSWORD_VARIABLE, "hun;ter}+%2")
    problem = get_failure("mssql+pyodbc:///?odbc_connect=DSN%3Dcdm%3BUID%3Dreader%3B", "select 1")
    assert connection_strings == ["DSN=cdm;UID=reader;PWD={hun;ter}}+%2}"]
    assert "Login failed" in problem and "hun" not in problem


@pytest.mark.parametrize(
    ("arguments", "is_shown"),
    [
        (("42S02", "[42S02] [SQL Server]Invalid object name 'word'. (208) (SQLExecDirectW)"), True),
        (("42000", "[42000] The SELECT permission was denied on the object 'word'. (229) (SQLExecDirectW)"), True),
        ((208, b"Invalid object name 'word'.DB-Lib error message 20018, severity 16:\nGeneral"), True),
        ((1146, "Table 'cdm.word' doesn't exist"), True),
        (('ORA-00942: table or view "word" does not exist',), True),
        (("22018", "[22018] Conversion failed when converting the varchar value 'word' (245) (SQLFetch)"), False),
        (("42000", "[42000] A function's own complaint about 'word' (50000) (SQLExecDirectW)"), False),
        ((245, b"Conversion failed when converting the varchar value 'word'"), False),
        ((1292, "Truncated incorrect DOUBLE value: 'word'"), False),
        (("ORA-01722: unable to convert string value 'word' to a number",), False),
    ],
)
def test_other_drivers_show_query_errors_but_never_values(tmp_path, arguments, is_shown):
    (tmp_path / "empty.db").touch()
    with pytest.raises(SourceError) as caught, connect_database(Connection(url=f"sqlite:///{tmp_path}/empty.db")):
        raise sqlalchemy.exc.DBAPIError("select 1", None, Exception(*arguments))
    assert ("word" in caught.value.problem) == is_shown
