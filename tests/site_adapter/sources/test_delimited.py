"""Text that is read in batches gives the rows that Python's csv module gives for the whole of it."""

import csv
import io
import random

import pytest

from site_adapter.sources import delimited
from site_adapter.sources.cells import to_text
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.files import FileReader
from site_adapter.sources.relations import SourceError
from site_adapter.sources.text_blocks import read_text_blocks

HEADER = ["patient_id", "time", "note", "value"]
NOTES = ["", "plain", " padded ", 'said "no"', "two\nlines", "é;\t|", '5" tall']
TIMES = ["2024-03-04 10:15:00", "2024-03-05 00:00:00"]


def load_rows(path):
    with open_scratch_database(path.parent) as db:
        rows = FileReader(db).load_file(path, HEADER)
        columns = [to_text(column).to_list() for column in rows.frame]
    return dict(zip(rows.row_numbers, map(list, zip(*columns, strict=True)), strict=True)), rows.short


def generate_csv(rng, separator):
    lines = []
    for number in range(rng.randint(1, 120)):
        time = rng.choice(TIMES) if number < 90 else rng.choice([*TIMES, "", "4 Mar 2024"])
        cells = [f"p{rng.randint(0, 9)}", time, rng.choice(NOTES), rng.choice(["", "1.5"])]
        cells = rng.choices([cells, cells[:3], [*cells, ""], [], HEADER], [20, 2, 2, 1, 1])[0]
        line = io.StringIO()
        csv.writer(line, delimiter=separator, lineterminator="\n").writerow(cells)
        lines.append(line.getvalue().replace('"5"" tall"', '5" tall'))
    return separator.join(HEADER) + "\n" + "".join(lines)


@pytest.mark.parametrize("seed", range(25))
def test_batches_of_any_size_match_the_csv_module(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    separator = rng.choice(",;\t|")
    text = generate_csv(rng, separator)
    (tmp_path / "a.csv").write_text(text, encoding="utf-8", newline=rng.choice(["\n", "\r\n", "\r"]))
    monkeypatch.setattr(delimited, "_BATCH_BYTES", rng.randint(100, 900))
    monkeypatch.setattr("site_adapter.sources.files.read_text_blocks", read_lines)

    rows = dict(enumerate(csv.reader(io.StringIO(text), delimiter=separator), 1))
    del rows[1]
    expected = {
        number: [cell.strip() or None for cell in [*([] if row[:3] == HEADER[:3] else row), "", "", "", ""][:4]]
        for number, row in rows.items()
    }
    short = [number for number, row in rows.items() if len(row) == 3]
    actual, actual_short = load_rows(tmp_path / "a.csv")
    assert actual == expected
    assert (actual_short.first, actual_short.count) == (short[:10], len(short))


def read_lines(path, encoding):
    """Yield one line at a time, so that a batch can end after any line."""
    return (line for block in read_text_blocks(path, encoding) for line in io.StringIO(block))


@pytest.mark.parametrize(
    ("body", "row"),
    [('a,b,c,d\na,b,c,"d\n', 3), ('a,b,"c,d\na,b,c,d\na,b,c",d\n', 2), ("a,b,c,d\n\na,b,c,d,e\n", 4)],
    ids=["never closed", "stray quote spans a row", "too wide"],
)
def test_ragged_row_is_reported_with_its_number(tmp_path, body, row):
    (tmp_path / "a.csv").write_text(",".join(HEADER) + "\n" + body)
    with pytest.raises(SourceError) as error:
        load_rows(tmp_path / "a.csv")
    assert (error.value.code, error.value.rows) == ("row-ragged", [row])


def test_quote_opens_a_cell_after_a_space(tmp_path):
    (tmp_path / "a.csv").write_text('patient_id, time, note, value\np1, "", "Smith, J", 2\n')
    assert load_rows(tmp_path / "a.csv")[0] == {2: ["p1", None, "Smith, J", "2"]}
