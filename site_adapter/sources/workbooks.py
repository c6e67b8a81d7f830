"""Converts one sheet of a workbook to CSV, so that it is read like any other text file."""

import csv
import fnmatch
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from datetime import date, datetime, time
from pathlib import Path

import python_calamine

from bundle.errors import suggest_choice
from bundle.limits import LIMITS
from site_adapter.sources.relations import DAMAGED, SourceError


def convert_sheet_to_csv(path: Path, sheet: str | None) -> str:
    """Return `sheet` as comma-separated text. By default it is the only sheet that is not empty."""
    path.open("rb").close()  # calamine would report a locked file as damaged
    try:
        cells = _read_cells(path, sheet)
    except (zlib.error, EOFError, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise SourceError("file-unreadable", DAMAGED) from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in cells)
    return text.getvalue().replace("\r", "")


def _read_cells(path: Path, sheet: str | None) -> Sequence[Sequence[object]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_workbook_size(archive)
    with python_calamine.CalamineWorkbook.from_path(path) as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise SourceError("file-missing", f"It has no sheet '{sheet}'. {suggest_choice(sheet, book.sheet_names)}")
        names = [sheet] if sheet else book.sheet_names
        sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        non_empty = [candidate for candidate in sheets if candidate.height]
        if len(non_empty) > 1:
            choices = ", ".join(candidate.name for candidate in non_empty)
            raise SourceError("file-unreadable", f"Set `sheet:` to one of {choices}.")
        return non_empty[0].to_python(skip_empty_area=False) if non_empty else []


def _check_workbook_size(archive: zipfile.ZipFile) -> None:
    if sum(entry.file_size for entry in archive.infolist()) > LIMITS.workbook_bytes:
        raise SourceError("file-too-large", f"It is past the limit of {LIMITS.workbook_bytes:,} bytes.")
    # A sheet is read as a full rectangle, so one distant cell could exhaust memory.
    for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
        with archive.open(name) as sheet:
            corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4_096))
        columns = sum(26**power * (letter - 64) for power, letter in enumerate(reversed(corner[1]))) if corner else 0
        if corner and columns * int(corner[2]) > LIMITS.workbook_cells:
            problem = (
                f"A sheet reaches cell {(corner[1] + corner[2]).decode()}, past the limit of "
                f"{LIMITS.workbook_cells:,} cells."
            )
            raise SourceError("file-too-large", problem)


def _format_cell(cell: object) -> str:
    if type(cell) is date:  # a workbook stores a date as its midnight, so the plan decides which is meant
        return str(datetime.combine(cell, time()))
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))
    return str(cell)
