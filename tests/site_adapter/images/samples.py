"""Writes synthetic images for tests and benchmarks, and locates the public ones."""

from pathlib import Path

import gdcm
import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

REAL_IMAGES = Path(__file__).resolve().parents[4] / "shared/data/chest_xrays/png"


def generate_pattern(seed=0, shape=(64, 80)):
    """Generate smooth brightness from 0 to 1, different for each seed."""
    coarse = Image.fromarray(np.random.default_rng(seed).random((6, 6), np.float32))
    smooth = np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC), float)
    return (smooth - smooth.min()) / np.ptp(smooth)


def quantize_pixels(brightness, bits):
    return np.rint(brightness * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def write_pngs(directory, count):
    paths = [directory / f"{seed}.png" for seed in range(count)]
    for seed, path in enumerate(paths):
        Image.fromarray(quantize_pixels(generate_pattern(seed), 8)).save(path)
    return paths


def write_dicom(path, pixels, bits=12, photometric="MONOCHROME2", syntax=None, **header):
    """Write a DICOM file. `syntax` is a compressed transfer syntax, which GDCM applies."""
    dicom = Dataset()
    dicom.file_meta = FileMetaDataset()
    dicom.SOPClassUID, dicom.Modality = uid.ComputedRadiographyImageStorage, "CR"
    dicom.set_pixel_data(pixels, photometric, bits)
    dicom.update(header)
    dicom.save_as(path, enforce_file_format=True)
    if syntax:
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax))))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    return path


def create_item(**elements):
    """Create one item of a DICOM sequence."""
    dataset = Dataset()
    dataset.update(elements)
    return dataset
