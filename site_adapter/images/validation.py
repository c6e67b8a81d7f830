"""Parses an image's header without decoding pixels, and validates that it is a supported frontal chest X-ray.

A missing header element is never a reason to reject an image.
"""

import logging
import re
import warnings
from collections.abc import Callable
from typing import BinaryIO

import pydicom
from PIL import Image, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin
from pydicom import Dataset, uid

from bundle.limits import LIMITS
from site_adapter.images.faults import LATERAL, NOT_CHEST, TOO_LARGE, UNPROCESSED, UNREADABLE, UNSUPPORTED, ImageError

_RADIOGRAPH_MODALITIES = {"", "CR", "DR", "DX", "OT", "RG", "SC", "XR"}
_SUPPORTED_SYNTAXES = {
    *(uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *(uid.JPEG2000Lossless, uid.JPEG2000),
}
# Image.open would apply Pillow's pixel limit, and try formats that X-rays never have.
_PILLOW_CLASSES: dict[bytes, Callable[[BinaryIO], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\xff\x4f\xff\x51": Jpeg2KImagePlugin.Jpeg2KImageFile,
    b"\0\0\0\x0cjP  ": Jpeg2KImagePlugin.Jpeg2KImageFile,
}
_CHEST_PATTERN = re.compile(r"CHEST|TH?ORAX|LUNG|PULMO|HEART|CXR|RIB|UNKNOWN")
_FRONTAL_VIEWS = {"AP", "PA"}
_LATERAL_VIEWS = {"LL", "RL", "LLD", "RLD", "LAT", "LATERAL"}
# A code's meaning may be in any language, so its value is read too. These are from PS3.16's context groups 4009 and
# 4010, as listed in pydicom.sr, each in SNOMED CT and in the older SNOMED RT.
_CHEST_CODES = {
    *("816094009", "51185008", "T-D3000"),  # chest
    *("416550000", "R-FAB55", "417437006", "R-FAB52"),  # with the abdomen, or the neck
    *("416775004", "R-FAB56", "416152001", "R-FAB53", "416319003", "R-FAB54"),  # with more of the trunk
    *("39607008", "T-28000", "80891009", "T-32000", "113197003", "T-11300"),  # lung, heart, rib
}
_VIEW_CODES = {
    **dict.fromkeys(("399348003", "R-10206", "272479007", "R-40888", "399033003", "R-10202"), "AP"),
    **dict.fromkeys(("399067008", "R-102CD", "399173006", "R-10236", "399198007", "R-10232"), "LATERAL"),
}


def open_image(file: BinaryIO, *, header_only: bool = False) -> Dataset | Image.Image:
    """Parse `file`, detecting its format by content, since DICOM files can have any name."""
    prefix = file.read(1_024)
    file.seek(0)
    if prefix[128:132] != b"DICM" and not prefix.startswith((b"\x02\0", b"\x08\0")):  # old files omit the preamble
        return open_pillow_image(file)
    if uid.DeflatedExplicitVRLittleEndian.encode() in prefix:  # pydicom would inflate it without a size limit
        raise ImageError(UNSUPPORTED)
    # pydicom quotes malformed header values, such as names and ids, in both its warnings and its log.
    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").setLevel(logging.CRITICAL)
    dicom = pydicom.dcmread(file, stop_before_pixels=header_only, force=True)
    if "TransferSyntaxUID" not in dicom.file_meta:
        is_implicit, _ = dicom.original_encoding
        dicom.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return dicom


def open_pillow_image(file: BinaryIO) -> Image.Image:
    prefix = file.read(8)
    file.seek(0)
    for signature, image_class in _PILLOW_CLASSES.items():
        if prefix.startswith(signature):
            return image_class(file)
    raise ImageError(UNREADABLE)


def validate_header(image: Dataset | Image.Image) -> None:
    """Raise ImageError if the header shows that `image` is unusable."""
    if isinstance(image, Dataset):
        if "Rows" not in image and "Modality" not in image and "DirectoryRecordSequence" not in image:
            raise ImageError(UNREADABLE)
        if _get_uppercase(image, "Modality") not in _RADIOGRAPH_MODALITIES or _is_other_body_part(image):
            raise ImageError(NOT_CHEST)
        if "DirectoryRecordSequence" in image or int(image.get("NumberOfFrames") or 1) > 1:
            raise ImageError(NOT_CHEST)
        if _is_lateral(image):
            raise ImageError(LATERAL)
        if _is_unprocessed(image):
            raise ImageError(UNPROCESSED)
        if image.file_meta.TransferSyntaxUID not in _SUPPORTED_SYNTAXES or image.BitsAllocated not in (8, 16):
            raise ImageError(UNSUPPORTED)
    rows, columns = (image.Rows, image.Columns) if isinstance(image, Dataset) else (image.height, image.width)
    if rows * columns > LIMITS.image_pixels:
        raise ImageError(TOO_LARGE)


def _is_other_body_part(dicom: Dataset) -> bool:
    """Return whether the header names body parts, as text or as codes, and none is the chest."""
    regions = dicom.get("AnatomicRegionSequence") or ()
    codes = {_get_uppercase(region, "CodeValue") for region in regions}
    names = [_get_uppercase(dicom, "BodyPartExamined"), *(_get_uppercase(region, "CodeMeaning") for region in regions)]
    is_chest = bool(codes & _CHEST_CODES) or any(map(_CHEST_PATTERN.search, names))
    return any(names) and not is_chest


def _is_unprocessed(dicom: Dataset) -> bool:
    """Return whether the image is raw detector data, not meant for display (PS3.3, Presentation Intent Type)."""
    intent = _get_uppercase(dicom, "PresentationIntentType")
    return intent == "FOR PROCESSING" or dicom.get("SOPClassUID") == uid.DigitalXRayImageStorageForProcessing


def _is_lateral(dicom: Dataset) -> bool:
    """Decide by the most specific element that names one view. "PA and lateral" describes a study, not an image."""
    view_names = [
        _VIEW_CODES.get(_get_uppercase(view, "CodeValue")) or _get_uppercase(view, "CodeMeaning")
        for view in dicom.get("ViewCodeSequence") or ()
    ]
    coded_views = re.sub(r"ANTERO.?POSTERIOR|POSTERO.?ANTERIOR", "AP", " ".join(view_names))
    for text in (_get_uppercase(dicom, "ViewPosition"), coded_views, _get_uppercase(dicom, "SeriesDescription")):
        words = set(re.findall("[A-Z]+", text))
        if bool(words & _LATERAL_VIEWS) != bool(words & _FRONTAL_VIEWS):
            return bool(words & _LATERAL_VIEWS)
    # An image whose rows or columns run anteriorly or posteriorly is not frontal. A direction's first letter is its
    # principal one, and any others only refine it (PS3.3 C.7.6.1.1.1).
    directions = re.findall("[A-Z]+", _get_uppercase(dicom, "PatientOrientation"))
    return any(direction[0] in "AP" for direction in directions)


def _get_uppercase(dicom: Dataset, keyword: str) -> str:
    return str(dicom.get(keyword) or "").strip().upper()
