"""Reads each image file's patient, acquisition time and fault from its header, without decoding pixels."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bundle.errors import require_extra
from site_adapter.images.faults import ImageError, open_image_file
from site_adapter.progress import track_progress

if TYPE_CHECKING:
    from pydicom import Dataset

_TIME_PREFIXES = ("Acquisition", "Content", "Series", "Study")
"""The prefixes of the date and time elements, from the closest to the exposure to the furthest."""


def scan_headers(paths: Sequence[Path]) -> pd.DataFrame:
    """Return a row for each path, with the nullable string columns `patient_id`, `time` and `fault`.

    `time` is an ISO 8601 date or time, with an offset if the header has one. PNG and JPEG files have neither patient
    nor time. An image with a fault keeps the values of its header.

    >>> scan_headers([Path("missing.dcm")]).fault.tolist()
    ['file missing']
    """
    require_extra("xray", "pydicom", "PIL")
    from pydicom import Dataset

    from site_adapter.images.validation import open_image, validate_header

    rows = []
    for path in track_progress(paths, "Reading image headers"):
        patient_id = time = fault = None
        try:
            with open_image_file(path) as file:
                image = open_image(file, header_only=True)
                if isinstance(image, Dataset):
                    patient_id = _get_text(image, "PatientID") or None
                    time = _get_acquisition_time(image)
                validate_header(image)
        except ImageError as error:
            fault = str(error)
        rows.append((patient_id, time, fault))
    return pd.DataFrame(rows, columns=["patient_id", "time", "fault"], dtype="str")


def _get_acquisition_time(dicom: Dataset) -> str | None:
    from pydicom.valuerep import DA, DT, TM

    timestamp, separator, offset = _get_text(dicom, "AcquisitionDateTime").replace("-", "+-").partition("+")
    offset = (offset if offset.startswith("-") else separator + offset) or _get_text(dicom, "TimezoneOffsetFromUTC")
    fallbacks = [(_get_text(dicom, f"{prefix}Date"), _get_text(dicom, f"{prefix}Time")) for prefix in _TIME_PREFIXES]
    first_date = None
    for date_text, time_text in [(timestamp[:8], timestamp[8:]), *fallbacks]:
        with suppress(ValueError):
            if (date := DA(date_text)) is None:
                continue
            first_date = first_date or date
            # A later element may supply the time of day, but only for the same date.
            if date == first_date and (time := TM(time_text.replace(":", ""))) is not None:
                return datetime.combine(date, time, DT(f"{date:%Y%m%d}{offset}").tzinfo).isoformat()
    return first_date.isoformat() if first_date else None


def _get_text(dicom: Dataset, keyword: str) -> str:
    return str(dicom.get(keyword) or "").strip()
