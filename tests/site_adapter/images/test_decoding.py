import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageFile
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import apply_windowing, pixel_array

from bundle.limits import LIMITS
from site_adapter.images import decoding
from site_adapter.images.decoding import decode_frame, read_image
from site_adapter.images.faults import ImageError
from tests.site_adapter.images.samples import create_item, generate_pattern, quantize_pixels, write_dicom

LOSSLESS = [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless]
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


def rewrite_dicom(source, path, stream=None, **header):
    dicom = pydicom.dcmread(source)
    dicom.update(header)
    if stream:
        dicom.PixelData = encapsulate([stream(get_frame(dicom.PixelData, 0, number_of_frames=1))])
    dicom.save_as(path)
    return path


@pytest.mark.parametrize("extra_header", [{}, {"PresentationLUTShape": "INVERSE"}])
def test_monochrome1_is_windowed_and_then_inverted_once(path, extra_header):
    write_dicom(
        path, np.uint16([[0, 750, 1000, 4095]]), 12, "MONOCHROME1", WindowCenter=1000, WindowWidth=1001, **extra_header
    )
    np.testing.assert_allclose(read_image(path), [[1, 0.7495, 0.4995, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "photometric", "padding", "expected"),
    [
        (np.uint16([[4095, 819, 1638]]), "MONOCHROME2", [4095], [0.2, 0.2, 0.4]),
        (np.uint16([[0, 9, 819, 1638]]), "MONOCHROME2", [0, 9], [0.2, 0.2, 0.2, 0.4]),
        (np.uint16([[4095, 4000, 819, 1638]]), "MONOCHROME1", [4095, 4000], [0.6, 0.6, 0.8, 0.6]),
        (np.int16([[-2000, -1229, -410]]), "MONOCHROME2", [-2000], [0.2, 0.2, 0.4]),
    ],
)
def test_padding_does_not_affect_the_brightness_range(path, pixels, photometric, padding, expected):
    dicom = pydicom.dcmread(write_dicom(path, pixels, 12, photometric))
    for keyword, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
        dicom.add_new(keyword, "SS" if value < 0 else "US", value)
    dicom.save_as(path)
    np.testing.assert_allclose(read_image(path), [expected], atol=1e-6)


def test_signed_values_are_rescaled_before_the_first_window(path):
    header = {"RescaleSlope": 2, "RescaleIntercept": 100, "WindowCenter": [0.5, 900], "WindowWidth": [401, 10]}
    write_dicom(path, np.int16([[-2000, -100, -50, 0, 2000]]), **header)
    np.testing.assert_allclose(read_image(path), [[0, 0.25, 0.5, 0.75, 1]], atol=1e-6)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_window_functions_agree_with_pydicom(path, function):
    pixels = quantize_pixels(generate_pattern(), 12)
    write_dicom(path, pixels, WindowCenter=1800, WindowWidth=900, VOILUTFunction=function)
    np.testing.assert_allclose(read_image(path), apply_windowing(pixels, pydicom.dcmread(path)) / 4095, atol=1e-6)


@pytest.mark.parametrize("window", [{}, {"WindowCenter": "", "WindowWidth": ""}, {"WindowCenter": 0, "WindowWidth": 0}])
def test_without_a_usable_window_the_stored_range_is_used(path, window):
    write_dicom(path, np.int16([[-512, -171, 511]]), 10, RescaleSlope=3, RescaleIntercept=7, **window)
    np.testing.assert_allclose(read_image(path), [[0, 1 / 3, 1]], atol=1e-6)


@pytest.mark.parametrize(("bits", "dtype"), [(8, "u1"), (8, "<u2"), (12, "<u2")])
def test_a_voi_lut_takes_precedence_over_a_window(path, bits, dtype):
    table = create_item(LUTDescriptor=[1000, 100, bits])
    table.add_new("LUTData", "OW", (np.arange(1000) // 4).astype(dtype).tobytes())
    write_dicom(path, np.uint16([[0, 104, 900, 4095]]), VOILUTSequence=[table], WindowCenter=5, WindowWidth=9)
    np.testing.assert_allclose(read_image(path) * (2**bits - 1), [[0, 1, 200, 249]], atol=1e-3)


def test_a_modality_lut_is_applied_before_the_window(path):
    table = create_item(LUTDescriptor=[3, 0, 16])
    table.add_new("LUTData", "US", [300, 200, 150])
    write_dicom(path, np.uint16([[0, 1, 2]]), ModalityLUTSequence=[table], WindowCenter=200.5, WindowWidth=201)
    np.testing.assert_allclose(read_image(path), [[1, 0.5, 0.25]], atol=1e-6)


@pytest.mark.parametrize("syntax", [None, *LOSSLESS])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_lossless_encodings_preserve_every_pixel(path, syntax, bits):
    pixels = quantize_pixels(generate_pattern(), bits)
    write_dicom(path, pixels, bits, syntax=syntax)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == (syntax or uid.ExplicitVRLittleEndian)
    np.testing.assert_allclose(read_image(path), pixels / (2**bits - 1), atol=1e-6)


def test_baseline_jpeg_in_dicom(path):
    write_dicom(path, quantize_pixels(generate_pattern(), 8), 8, syntax=uid.JPEGBaseline8Bit)
    np.testing.assert_allclose(read_image(path), generate_pattern(), atol=0.02)


def test_twelve_bit_jpeg_matches_pydicoms_reference_values(path):
    rewrite_dicom(SAMPLES / "JPGExtended.dcm", path, Modality="CR", BodyPartExamined="CHEST", SeriesDescription="")
    np.testing.assert_allclose(read_image(path)[[420, 230], [140, 120]] * 4095, [244, 95], atol=1e-3)


@pytest.mark.parametrize("name", ["bigendian", "implicit", "RLE", "jp2klossless", "jpeg_ls_lossless"])
def test_signed_files_from_other_writers(path, name):
    uncompressed = pydicom.dcmread(SAMPLES / "MR_small.dcm")
    expected = (apply_windowing(uncompressed.pixel_array, uncompressed) + 32_768) / 65_535
    rewrite_dicom(SAMPLES / f"MR_small_{name}.dcm", path, Modality="DX")
    np.testing.assert_allclose(read_image(path), expected, atol=1e-6)


def test_dicom_with_no_preamble(path):
    dicom = pydicom.Dataset(pydicom.dcmread(write_dicom(path, quantize_pixels(generate_pattern(), 12))))
    dicom.preamble, dicom.file_meta = None, pydicom.FileMetaDataset()
    pydicom.dcmwrite(path, dicom, implicit_vr=True, little_endian=True)
    assert b"DICM" not in path.read_bytes()
    np.testing.assert_allclose(read_image(path), generate_pattern(), atol=2e-4)


def test_greyscale_image_stored_as_colour_dicom(path):
    write_dicom(path, np.dstack([quantize_pixels(generate_pattern(), 8)] * 3), 8, "RGB")
    np.testing.assert_allclose(read_image(path), generate_pattern(), atol=0.002)


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "L"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "L"), ("JPEG", "RGB")]
)
def test_png_and_jpeg_files(path, kind, mode):
    Image.fromarray(quantize_pixels(generate_pattern(), 8)).convert(mode).save(path, kind, quality=98)
    np.testing.assert_allclose(read_image(path), generate_pattern(), atol=0.02)


def test_sixteen_bit_png_keeps_its_depth(path):
    Image.fromarray(quantize_pixels(generate_pattern(), 16)).save(path, "PNG")
    np.testing.assert_allclose(read_image(path), generate_pattern(), atol=1e-5)


def test_exif_orientation_is_applied(path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(quantize_pixels(generate_pattern(), 8)).save(path, "JPEG", quality=98, exif=exif)
    np.testing.assert_allclose(read_image(path), generate_pattern()[::-1, ::-1], atol=0.02)


@pytest.fixture
def decoder_calls(monkeypatch):
    calls = []
    for target, name in [(decoding, "pixel_array"), (decoding, "decode_frame"), (ImageFile.ImageFile, "load")]:
        monkeypatch.setattr(target, name, lambda *_, name=name, **__: calls.append(name))
    return calls


def test_a_png_over_the_pixel_limit_is_rejected_before_decoding(path, decoder_calls):
    Image.fromarray(quantize_pixels(generate_pattern(), 8)).save(buffer := io.BytesIO(), "PNG")
    content = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", LIMITS.image_pixels // 1_000 + 1, 1_000) + content[24:29]
    path.write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    with pytest.raises(ImageError, match="image too large"):
        read_image(path)
    assert not decoder_calls


def test_a_dicom_over_the_pixel_limit_is_rejected_before_decoding(path, decoder_calls):
    write_dicom(path, quantize_pixels(generate_pattern(), 12), Rows=10_000, Columns=LIMITS.image_pixels // 10_000 + 1)
    with pytest.raises(ImageError, match="image too large"):
        read_image(path)
    assert not decoder_calls


@pytest.mark.parametrize("syntax", LOSSLESS[:3])
def test_a_stream_larger_than_its_header_declares_is_not_decoded(path, syntax, decoder_calls):
    rewrite_dicom(write_dicom(path, quantize_pixels(generate_pattern(), 12), syntax=syntax), path, Rows=8, Columns=8)
    with pytest.raises(ImageError, match="unreadable image"):
        read_image(path)
    assert not decoder_calls


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_a_truncated_stream_is_unreadable(path, syntax):
    rewrite_dicom(
        write_dicom(path, quantize_pixels(generate_pattern(), 12), syntax=syntax),
        path,
        lambda data: data[: len(data) // 2],
    )
    with pytest.raises(ImageError, match="unreadable image"):
        read_image(path)


def test_a_missing_huffman_table_affects_only_that_image(path, tmp_path):
    valid = write_dicom(tmp_path / "valid", quantize_pixels(generate_pattern(), 12), syntax=uid.JPEGLosslessSV1)
    rewrite_dicom(valid, path, lambda data: data.replace(b"\xff\xc4", b"\x12\x34", 1))
    with pytest.raises(ImageError, match="unreadable image"):
        read_image(path)
    np.testing.assert_allclose(read_image(valid), generate_pattern(), atol=2e-4)


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_a_corrupt_stream_decodes_or_raises_image_error(path, tmp_path, syntax):
    valid = write_dicom(tmp_path / "valid", quantize_pixels(generate_pattern(), 12), syntax=syntax)
    rng = np.random.default_rng(0)
    fault_count = 0
    for offset in range(0, 120, 3):
        rewrite_dicom(valid, path, lambda data, offset=offset: data[:offset] + rng.bytes(2) + data[offset + 2 :])
        try:
            assert read_image(path).shape == generate_pattern().shape
        except ImageError:
            fault_count += 1
    assert fault_count > 0


@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        ("SC_rgb_rle.dcm", "pydicom"),
        ("SC_rgb_rle_16bit.dcm", "pydicom"),
        ("SC_rgb_jpeg_gdcm.dcm", "gdcm"),
        ("SC_rgb_jls_lossy_line.dcm", "gdcm"),
        ("SC_rgb_jls_lossy_sample.dcm", "gdcm"),
        ("JPEGLSNearLossless_08.dcm", "gdcm"),
        ("JPEGLSNearLossless_16.dcm", "gdcm"),
    ],
)
def test_colour_and_lossy_files_match_another_decoder(name, plugin):
    dicom = pydicom.dcmread(SAMPLES / name)
    np.testing.assert_array_equal(decode_frame(dicom), pixel_array(dicom, decoding_plugin=plugin))


@pytest.mark.parametrize("syntax", LOSSLESS[:2])
def test_signed_values_with_unused_bits_keep_their_sign(path, syntax):
    pixels = quantize_pixels(generate_pattern(shape=(63, 81)), 12).astype(np.int16) - 2_048
    write_dicom(path, pixels, syntax=syntax)
    np.testing.assert_allclose(read_image(path), (pixels + 2_048) / 4_095, atol=1e-6)


def test_a_uniform_image_is_blank(path):
    write_dicom(path, quantize_pixels(generate_pattern(), 12), WindowCenter=9_000, WindowWidth=100)
    with pytest.raises(ImageError, match="blank image"):
        read_image(path)
