import numpy as np
import pandas as pd
import pydicom
import pytest
from pydicom import uid

from site_adapter.images.headers import scan_headers
from tests.site_adapter.images.samples import create_item, write_dicom, write_pngs

PIXELS = np.uint16([[0, 1], [2, 3]])


def scan_single_header(tmp_path, column, header):
    value = scan_headers([write_dicom(tmp_path / "image", PIXELS, **header)])[column][0]
    return None if pd.isna(value) else value


def test_result_has_a_row_for_each_path_in_order(tmp_path):
    (tmp_path / "notes.dcm").write_text("not an image")
    paths = [
        write_dicom(tmp_path / "a", PIXELS, PatientID="0042", StudyDate="20240301", PixelData=b""),
        tmp_path / "missing",
        tmp_path / "notes.dcm",
        tmp_path,
        *write_pngs(tmp_path, 1),
        write_dicom(tmp_path / "b", PIXELS, PatientID="NA", ViewPosition="LL"),
    ]
    assert scan_headers(paths).fillna("-").to_dict("list") == {
        "patient_id": ["0042", "-", "-", "-", "-", "NA"],
        "time": ["2024-03-01", "-", "-", "-", "-", "-"],
        "fault": ["-", "file missing", "unreadable image", "unreadable image", "-", "lateral film"],
    }


def test_no_paths():
    assert scan_headers([]).to_dict("list") == {"patient_id": [], "time": [], "fault": []}


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ({"AcquisitionDateTime": "20240301141516.5-0500"}, "2024-03-01T14:15:16.500000-05:00"),
        ({"AcquisitionDateTime": "202403011415+0530", "TimezoneOffsetFromUTC": "-0100"}, "2024-03-01T14:15:00+05:30"),
        ({"StudyDate": "20240301", "StudyTime": "0900", "TimezoneOffsetFromUTC": "-0600"}, "2024-03-01T09:00:00-06:00"),
        (
            {"AcquisitionDate": "20240302", "AcquisitionTime": "000500", "StudyDate": "20240301", "StudyTime": "2350"},
            "2024-03-02T00:05:00",
        ),
        ({"AcquisitionDate": "20240302", "StudyDate": "20240301", "StudyTime": "2350"}, "2024-03-02"),
        ({"AcquisitionDate": "20240301", "StudyDate": "20240301", "StudyTime": "2350"}, "2024-03-01T23:50:00"),
        ({"AcquisitionDateTime": "20240301"}, "2024-03-01"),
        ({"AcquisitionDate": "20240231", "StudyDate": "20240227"}, "2024-02-27"),
        ({"StudyDate": "", "StudyTime": "1200"}, None),
    ],
)
def test_the_time_closest_to_the_exposure_is_used(tmp_path, header, time):
    assert scan_single_header(tmp_path, "time", header) == time


@pytest.mark.parametrize(
    ("header", "fault"),
    [
        ({"ViewPosition": "AP", "BodyPartExamined": "PORT CHEST"}, None),
        ({"ViewPosition": "PA", "SeriesDescription": "Chest lateral"}, None),
        ({"SeriesDescription": "Chest PA and lateral", "PatientOrientation": ["L", "F"]}, None),
        ({"SeriesDescription": "Bilateral plate, latest"}, None),
        ({"ViewPosition": "RL"}, "lateral film"),
        ({"SeriesDescription": "Thorax lat."}, "lateral film"),
        ({"ViewCodeSequence": [create_item(CodeMeaning="left lateral")]}, "lateral film"),
        ({"ViewCodeSequence": [create_item(CodeMeaning="postero-anterior")], "SeriesDescription": "LAT"}, None),
        ({"SeriesDescription": "Chest PA and lateral", "PatientOrientation": ["A", "F"]}, "lateral film"),
        ({"PatientOrientation": ["AL", "F"]}, "lateral film"),
        ({"PatientOrientation": ["F", "P"]}, "lateral film"),
        ({"PatientOrientation": ["LA", "F"]}, None),
        ({"ViewCodeSequence": [create_item(CodeValue="399173006", CodeMeaning="seitlich")]}, "lateral film"),
        ({"AnatomicRegionSequence": [create_item(CodeValue="818981001", CodeMeaning="Abdomen")]}, "not a chest film"),
        ({"AnatomicRegionSequence": [create_item(CodeValue="T-D3000", CodeMeaning="Poitrine")]}, None),
        (
            {"AnatomicRegionSequence": [create_item(CodeValue="1", CodeMeaning="Borst")], "BodyPartExamined": "CHEST"},
            None,
        ),
        ({"PresentationIntentType": "FOR PRESENTATION"}, None),
        ({"PresentationIntentType": "FOR PROCESSING"}, "unprocessed film"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "unprocessed film"),
        ({"BodyPartExamined": "KNEE", "ViewPosition": "AP"}, "not a chest film"),
        ({"BodyPartExamined": "CHEST", "Modality": "CT"}, "not a chest film"),
        ({"NumberOfFrames": 30}, "not a chest film"),
        ({"Rows": 60_000, "Columns": 60_000}, "image too large"),
        ({"BitsAllocated": 32}, "unsupported image encoding"),
    ],
)
def test_header_determines_the_fault(tmp_path, header, fault):
    assert scan_single_header(tmp_path, "fault", header) == fault


def test_a_deflated_file_is_not_inflated(tmp_path):
    dicom = pydicom.dcmread(path := write_dicom(tmp_path / "image", PIXELS))
    dicom.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dicom.save_as(path)
    assert scan_headers([path]).fault[0] == "unsupported image encoding"


def test_a_malformed_value_is_not_in_any_warning_or_log(tmp_path, recwarn, caplog):
    path = write_dicom(tmp_path / "image", PIXELS, SpecificCharacterSet="ISO_IR 100", PatientID="7")
    path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"JANE SMITH"))
    assert scan_headers([path]).patient_id[0] == "7"
    assert "SMITH" not in caplog.text + "".join(str(warning.message) for warning in recwarn)
