"""Files as people really save them give the clean file's result, or a message that names the cause."""

import gzip
import io

import openpyxl
import pandas as pd
import pytest

from bundle.limits import LIMITS
from tests.hospitals import DEMO_TASK, STAYS, CheckedExtract, limit_memory, run_installed_command, write_site

CLEAN = STAYS + "1,é,2031-03-01 08:00,2031-03-19 15:30,70.5\n2,007,2031-03-14 00:00,,61\n"


def get_nodes(checked):
    assert checked.report.ok, checked.report.findings
    nodes = checked.dataset.nodes[["stay_id", "patient_id", "admitted_at", "discharged_at"]].astype(str).fillna("")
    return nodes.assign(age=checked.dataset.values.age).to_numpy().tolist()


EXPECTED = [["1", "é", "2031-03-01 08:00:00", "2031-03-19 15:30:00", 70.5], ["2", "007", "2031-03-14 00:00:00", "", 61]]


def read_clean_frame():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"patient_id": str}, parse_dates=["admitted_at", "discharged_at"])


FORMATS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Stays, March 2031\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "header spelling": CLEAN.replace("stay_id", "STAY_ID ").replace("admitted_at", "Admitted At"),
    "header again": CLEAN + STAYS,
    "footer": CLEAN + "(2 rows affected)\n",
    "null": CLEAN.replace(",,", ",NULL,"),
    "spreadsheet days": STAYS + "1,é,47908.333333333,47926.645833333,70.5\n2,007,47921,,61\n",
    **{
        date_format: read_clean_frame().to_csv(index=False, date_format=date_format)
        for date_format in (
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M:%S",
            "%d%b%Y:%H:%M:%S",
            "%B %d, %Y %H:%M",
            "%Y-%m-%dT%H:%MZ",
        )
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_text_formats_give_the_same_nodes(tmp_path, name):
    content = FORMATS[name]
    assert (
        get_nodes(CheckedExtract(tmp_path, stays=content if isinstance(content, bytes) else content.encode()))
        == EXPECTED
    )


@pytest.mark.parametrize("name", ["s.xlsx", "s.parquet", "zoned.parquet", "s.CSV.gz"])
def test_binary_formats_give_the_same_nodes(tmp_path, name):
    table = read_clean_frame()
    if name == "zoned.parquet":
        table["admitted_at"] = table.admitted_at.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    if name.endswith("xlsx"):
        table.to_excel(tmp_path / name, index=False, startrow=2)
    elif name.endswith("parquet"):
        table.to_parquet(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(gzip.compress(CLEAN.encode()))
    assert get_nodes(CheckedExtract(tmp_path, site={"tables": {"stays": name}})) == EXPECTED


def test_ambiguous_dates_are_an_error_without_date_order(tmp_path):
    stays = STAYS + "1,p,03/04/2024 08:00,,70\n"
    assert "ambiguous" in CheckedExtract(tmp_path, stays=stays).get_finding("time-ambiguous").message
    checked = CheckedExtract(tmp_path, site={"tables": {"stays": {"date_order": "day-first"}}}, stays=stays)
    assert get_nodes(checked)[0][2] == "2024-04-03 08:00:00"


def test_one_column_determines_the_date_order_of_another(tmp_path):
    assert (
        get_nodes(CheckedExtract(tmp_path, stays=STAYS + "1,p,03/04/2024 08:00,25/04/2024 08:00,70\n"))[0][2]
        == "2024-04-03 08:00:00"
    )


def test_encoding_can_be_declared(tmp_path):
    stays = CLEAN.replace("é", "ж").encode("cp1251")
    assert (
        get_nodes(CheckedExtract(tmp_path, site={"tables": {"stays": {"encoding": "cp1251"}}}, stays=stays))[0][1]
        == "ж"
    )


@pytest.mark.parametrize(
    ("content", "code", "rows"),
    [
        (b"", "table-empty", ()),
        (STAYS, "table-empty", ()),
        (CLEAN + "3,Smith, J,2031-03-14 00:00,,61\n", "row-ragged", (4,)),
        (CLEAN.replace(",é", ',"é'), "row-ragged", (2,)),
        (CLEAN.replace("admitted_at", "admited"), "column-missing", ()),
        (CLEAN.replace("age", "stay_id"), "column-repeated", ()),
        (CLEAN.replace("007", "1.23E+15"), "id-mangled", (3,)),
        (CLEAN + "x" * (LIMITS.line_characters + 1), "file-too-large", (4,)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_malformed_file_is_an_error_with_row_numbers(tmp_path, content, code, rows):
    finding = CheckedExtract(tmp_path, stays=content).get_finding(code)
    assert (finding.severity, finding.rows) == ("error", rows)


def test_truncated_last_row_is_an_error(tmp_path):
    finding = CheckedExtract(tmp_path, stays=CLEAN[:-5]).get_finding("file-cut")
    assert (finding.severity, finding.rows) == ("error", (3,))
    assert CheckedExtract(tmp_path, stays=CLEAN[:-5] + "\n").get_finding("row-short").rows == (3,)
    assert get_nodes(CheckedExtract(tmp_path, stays=CLEAN[:-1])) == EXPECTED


@pytest.mark.parametrize(("row_count", "errors"), [(2, set()), (3, {"file-cut"}), ("count.csv", set())])
def test_row_count_setting_is_verified(tmp_path, row_count, errors):
    site = {"tables": {"stays": {"row_count": row_count}}}
    assert CheckedExtract(tmp_path, site=site, stays=CLEAN + "\n", count="2\r\n").errors == errors


@pytest.mark.parametrize("name", ["endless.csv.gz", "stray.xlsx"])
def test_oversized_input_is_rejected_under_a_memory_limit(tmp_path, name):
    if name.endswith("gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"x" * 2**20) * 4_000)
    else:
        book = openpyxl.Workbook()
        book.active["A1"], book.active["XFD1000000"] = "stay_id", "stray"
        book.save(tmp_path / name)
    write_site(tmp_path, timezone="UTC", tables={"stays": name})
    result = run_installed_command(
        "site-adapter", "check", tmp_path, "--task", DEMO_TASK, "--json", preexec_fn=limit_memory, timeout=60
    )
    assert (result.returncode, "file-too-large" in result.stdout) == (1, True)


def test_missing_file_suggests_the_closest_name(tmp_path):
    assert (
        "'stays.csv'"
        in CheckedExtract(tmp_path, site={"tables": {"stays": "stay.csv"}}).get_finding("file-missing").message
    )
