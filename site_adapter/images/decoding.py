"""Decodes an image to its displayed brightness: float32 of shape (rows, columns), from 0 (black) to 1 (white).

The module is also a pydicom plugin for JPEG (libjpeg-turbo), JPEG-LS (CharLS), JPEG 2000 (OpenJPEG) and RLE. Its
codecs come from imagecodecs. They are faster than pydicom's plugins, and release the GIL. On a corrupt stream they
raise an exception, where GDCM can abort the process.
"""

import io
from functools import cache
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, ImageOps
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels.decoders.base import Decoder, DecodeRunner
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array
from scipy.special import expit

from bundle.arrays import Floats, Integers
from site_adapter.images.faults import BLANK, UNREADABLE, ImageError, convert_errors, open_image_file
from site_adapter.images.validation import open_image, open_pillow_image, validate_header

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, as in Pillow
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}  # of the segment with the image size, also in JPEG-LS
_LOOKUP_CHUNK_ROWS = 32
_JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000)
_RLE_HEADER_FIELDS = 16  # the segment count, and the offsets of up to 15 segments


def read_image(path: Path) -> Floats:
    """Decode the file at `path`. Raise ImageError, and no other exception, if it is unusable."""
    with open_image_file(path) as file:
        return decode_image(file)


def decode_image(file: BinaryIO) -> Floats:
    with convert_errors():
        image = open_image(file)
        validate_header(image)
        brightness = _decode_dicom(image) if isinstance(image, Dataset) else _decode_pillow_image(image)
    if not brightness.max() > brightness.min():
        raise ImageError(BLANK)
    return brightness


def _decode_pillow_image(image: Image.Image) -> Floats:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # converting 16 bits to "L" would clip at 255
        return np.asarray(image, np.float32) / 65_535
    return np.asarray(image.convert("L"), np.float32) / 255


def _decode_dicom(dicom: Dataset) -> Floats:
    pixels = _decode_stored_values(dicom)
    brightness = _to_brightness(pixels, dicom)
    # Padding must not affect the brightness range (PS3.3 C.7.5.1.1.2). It is one value, or a range in either order.
    if pixels.ndim == 2 and (padding := _get_number(dicom, "PixelPaddingValue")) is not None:
        limit = _get_number(dicom, "PixelPaddingRangeLimit")
        # The cast corrects a negative value that the header stores as unsigned.
        bounds = np.array([int(value) for value in (padding, limit) if value is not None]).astype(pixels.dtype)
        is_padding = (pixels >= bounds.min()) & (pixels <= bounds.max())
        brightness[is_padding] = brightness.min(where=~is_padding, initial=1)
    return brightness


def _to_brightness(pixels: Integers, dicom: Dataset) -> Floats:
    if dicom.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels, dicom)[..., :3]
        return np.asarray(colours @ _LUMA_WEIGHTS / np.iinfo(colours.dtype).max, np.float32)
    if pixels.ndim == 3:
        return np.asarray(pixels @ _LUMA_WEIGHTS / (2**dicom.BitsStored - 1), np.float32)
    # An image has millions of pixels but at most 65,536 distinct values, so each value is transformed once.
    unsigned_dtype = f"u{pixels.itemsize}"
    values = np.arange(256**pixels.itemsize, dtype=unsigned_dtype).view(f"{pixels.dtype.kind}{pixels.itemsize}")
    table: Floats = _apply_greyscale_pipeline(values.astype(np.float64), dicom).astype(np.float32)
    return _take_in_chunks(table, pixels.astype(values.dtype, copy=False).view(unsigned_dtype))


def _take_in_chunks(table: Floats, indices: Integers) -> Floats:
    """Return `table[indices]`. NumPy widens indices to 64 bits, and a small chunk of those stays in the CPU cache."""
    output = np.empty(indices.shape, table.dtype)
    for start in range(0, len(indices), _LOOKUP_CHUNK_ROWS):
        rows = slice(start, start + _LOOKUP_CHUNK_ROWS)
        table.take(indices[rows], out=output[rows], mode="wrap")  # every index is valid, and "raise" would copy
    return output


def _decode_stored_values(dicom: Dataset) -> Integers:
    """Decode at full resolution: JPEG 2000 at half resolution changes an embedding by over ten times TOLERANCE."""
    syntax = dicom.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return pixel_array(dicom)
    if syntax == uid.RLELossless:
        return decode_frame(dicom)
    stream = get_frame(dicom.PixelData, 0, number_of_frames=1)
    # Decoders use the stream's size, but only the header's size was checked against the limit.
    if _read_stream_shape(stream) != (dicom.Rows, dicom.Columns):
        raise ImageError(UNREADABLE)
    if stream.rfind(_JPEG_END_MARKER) < 0:  # libjpeg would pad a truncated stream without an error
        raise ImageError(UNREADABLE)
    # An explicit plugin makes a lossy image's pixels independent of which other plugins are installed.
    if syntax == uid.JPEGBaseline8Bit or (syntax in _JPEG_2000_SYNTAXES and dicom.SamplesPerPixel > 1):
        return pixel_array(dicom, index=0, decoding_plugin="pillow")
    return decode_frame(dicom)


def _read_stream_shape(stream: bytes) -> tuple[int, int]:
    if not stream.startswith(_JPEG_START_MARKER):
        image = open_pillow_image(io.BytesIO(stream))
        return image.height, image.width
    # Pillow rejects the headers of JPEG-LS, and of JPEG with more than 8 bits.
    offset = len(_JPEG_START_MARKER)
    while (marker := stream[offset + 1]) not in _JPEG_FRAME_MARKERS:
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    return int.from_bytes(stream[offset + 5 : offset + 7]), int.from_bytes(stream[offset + 7 : offset + 9])


def _apply_greyscale_pipeline(values: Floats, dicom: Dataset) -> Floats:
    """Apply the modality transform, the VOI transform and the polarity (PS3.3 C.11)."""
    bounds: Floats = np.array([0, 2**dicom.BitsStored - 1.0]) - dicom.PixelRepresentation * 2 ** (dicom.BitsStored - 1)
    if luts := dicom.get("ModalityLUTSequence"):
        values, maximum = _apply_lut(values, luts[0], dicom)
        bounds = np.array([0, maximum], float)
    else:
        slope = _get_number(dicom, "RescaleSlope") or 1
        intercept = _get_number(dicom, "RescaleIntercept") or 0
        values = values * slope + intercept
        bounds = bounds * slope + intercept
    brightness: Floats
    centre = _get_number(dicom, "WindowCenter")
    width = _get_number(dicom, "WindowWidth")
    if (luts := dicom.get("VOILUTSequence")) and luts[0].get("LUTData"):
        values, maximum = _apply_lut(values, luts[0], dicom)
        brightness = values / maximum
    elif centre is not None and width is not None and width > 0:
        brightness = _apply_window(values, centre, width, dicom.get("VOILUTFunction"))
    else:
        brightness = (values - bounds.min()) / np.ptp(bounds)
    # A MONOCHROME1 image usually also has INVERSE, and the two together mean one inversion.
    is_inverted = dicom.PhotometricInterpretation == "MONOCHROME1" or dicom.get("PresentationLUTShape") == "INVERSE"
    return np.clip(1 - brightness if is_inverted else brightness, 0, 1)


def _apply_window(values: Floats, centre: float, width: float, function: str | None) -> Floats:
    """Map the window to the range 0 to 1, without clipping.

    >>> _apply_window(np.array([50.0, 100.0, 150.0]), centre=100, width=100, function="LINEAR_EXACT").tolist()
    [0.0, 0.5, 1.0]
    """
    if function == "SIGMOID":
        return np.asarray(expit(4 * (values - centre) / width))
    if function != "LINEAR_EXACT":
        centre -= 0.5
        width = max(width - 1, 1e-9)
    return (values - centre) / width + 0.5


def _apply_lut(values: Floats, lut: Dataset, dicom: Dataset) -> tuple[Floats, int]:
    """Return the outputs of `lut`, and its largest possible output. pydicom's version overflows on a long 8-bit LUT."""
    entry_count, first_value, bit_depth = lut.LUTDescriptor
    entry_count = entry_count or 65_536
    entries = lut.LUTData
    if isinstance(entries, bytes):
        word_dtype = "<u2" if dicom.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * entry_count else word_dtype, entry_count)
    indices = np.clip(np.rint(values - first_value), 0, entry_count - 1).astype(int)
    return np.array(entries, np.float64)[indices], 2**bit_depth - 1


def _get_number(dicom: Dataset, keyword: str) -> float | None:
    """Return the element's first value, which is the default for display, or None if it is missing or empty."""
    value = dicom.get(keyword)
    return None if value is None or value == "" else float(np.ravel(value)[0])


def decode_frame(dicom: Dataset) -> Integers:
    """Return the stored values of the first frame. pydicom corrects their sign, unused bits and colour space."""
    pixels, _ = _get_decoder(dicom.file_meta.TransferSyntaxUID).as_array(dicom, index=0)
    return pixels


def is_available(syntax: str) -> bool:
    """Return whether this plugin supports `syntax`. pydicom requires this function of a plugin's module."""
    return syntax in (uid.RLELossless, *uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000_SYNTAXES)


@cache
def _get_decoder(syntax: uid.UID) -> Decoder:
    """Return a private decoder, so that other users of pydicom in this process are unaffected."""
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, _decode_stream.__name__))
    return decoder


def _decode_stream(stream: bytes, runner: DecodeRunner) -> memoryview:
    if runner.transfer_syntax == uid.RLELossless:
        pixels = _decode_rle(stream, runner)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(stream)
    elif runner.transfer_syntax in _JPEG_2000_SYNTAXES:
        pixels = imagecodecs.jpeg2k_decode(stream, numthreads=1)
    else:
        # pydicom converts colours according to the header. Equal input and output spaces disable libjpeg's conversion.
        colour_space = "GRAYSCALE" if runner.samples_per_pixel == 1 else "RGB"
        pixels = imagecodecs.jpeg8_decode(stream, colorspace=colour_space, outcolorspace=colour_space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return np.ascontiguousarray(pixels).data


def _decode_rle(stream: bytes, runner: DecodeRunner) -> Integers:
    """Decode segments that each hold one byte of one sample of every pixel, big-endian, with optional padding."""
    segment_count, *offsets = np.frombuffer(stream, "<u4", _RLE_HEADER_FIELDS).tolist()
    sample_bytes = runner.bits_allocated // 8
    expected_count = runner.samples_per_pixel * sample_bytes
    if segment_count != expected_count:
        raise ValueError(f"The RLE stream has {segment_count} segments; the header implies {expected_count}.")
    bounds = [*offsets[:segment_count], len(stream)]
    pixel_count = runner.rows * runner.columns
    pixels = np.zeros((pixel_count, runner.samples_per_pixel), f"u{sample_bytes}")
    for index in range(segment_count):
        segment = imagecodecs.packbits_decode(stream[bounds[index] : bounds[index + 1]])
        sample = pixels[:, index // sample_bytes]
        sample <<= 8
        sample |= np.frombuffer(segment, np.uint8, pixel_count)
    return pixels
