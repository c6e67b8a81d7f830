"""Builds the synthetic bundles, workspaces and expected risks that the Windows tests compare with.

In the clone, with the `dev` extra: python .ci/windows/prepare.py DIRECTORY
"""

import shutil
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image
from pydicom import uid

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import bundle_builder
import site_adapter
from bundle_builder.demo.synthetic import simulate, write_exports
from examples.chest_xray.simulate import add_images
from tests.site_adapter.images.samples import write_dicom
from tests.tiny_embedder import write_tiny_onnx

DEMO = files("bundle_builder.demo")
IMAGE_TASK = {
    "name": "films",
    "predict_at": "each_image",
    "outcomes": {"still_in": {"kind": "discharge", "after": "3d"}},
    "features": {"film": {"kind": "image"}, "sex": {"kind": "category", "values": ["female", "male"]}},
}


def write_tables(directory, tables, **other_tables):
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_parquet(directory / f"{name}.parquet")
    sources = {name: f"{name}.parquet" for name in tables} | other_tables
    site = {"timezone": "UTC", "extract_end": "2025-03-31", "tables": sources}
    (directory / "site.yaml").write_text(yaml.safe_dump(site), encoding="utf-8")
    return directory / "site.yaml"


def write_extract(site):
    """The demo's site, with results as a spreadsheet on Windows saves them, and problems as Parquet."""
    exports = site / "exports"
    write_exports(simulate(1_200, seed=2, mean_age=69, severity_shift=0.3, days=365), exports)
    results = (exports / "results.csv").read_text(encoding="utf-8")
    (exports / "results.csv").write_text(results, encoding="cp1252", newline="\r\n")
    pd.read_csv(exports / "problems.csv", sep=";", dtype=str).to_parquet(exports / "problems.parquet")
    (exports / "problems.csv").unlink()
    mapping = (DEMO / "site.yaml").read_text(encoding="utf-8").replace("problems.csv", "problems.parquet")
    (site / "site.yaml").write_text(mapping, encoding="utf-8-sig", newline="\r\n")


def prepare_tables(directory):
    home = write_tables(directory / "home", simulate(2_000, seed=1).tables)
    bundle_builder.train(str(DEMO / "task.yaml"), home, directory / "home/run")
    for name, version in (("model", 1), ("newer", 2)):
        bundle_builder.export(
            directory / "home/run", directory / "home.key", directory / f"{name}.bundle", model_version=version
        )
    write_extract(directory / "extract")
    site = shutil.copytree(directory / "extract", directory / "fitted")
    site_adapter.init(site, directory / "model.bundle", directory / "home.pub")
    site_adapter.fit(site, until="2023-11-01")
    site_adapter.score(site, daily=True, as_of="2023-12-01")
    # The workspace travels as it is now. Its copy goes on here, to give the expected risks.
    copy = shutil.copytree(site, directory / "went on")
    site_adapter.score(copy, daily=True, as_of="2023-12-08", out=directory / "daily.parquet")
    site_adapter.score(copy, out=directory / "batch.parquet")


def prepare_images(directory):
    home = write_tables(
        directory / "film home", add_images(simulate(400, 1, days=200), directory / "film home", 1, size=32)
    )
    weights = write_tiny_onnx(directory / "tiny.onnx")
    bundle_builder.train(IMAGE_TASK, home, directory / "film home/run", image_weights=weights)
    bundle_builder.export(directory / "film home/run", directory / "home.key", directory / "films.bundle")
    site = directory / "film site"
    tables = add_images(simulate(100, 2, days=60), site, 2, size=32)
    (site / "dicom").mkdir()
    for image in tables.pop("images").itertuples():
        write_dicom(
            site / "dicom" / f"{image.Index}.dcm",
            np.array(Image.open(site / image.path)),
            bits=8,
            syntax=uid.JPEGLosslessSV1 if image.Index % 10 == 0 else None,
            PatientID=image.patient_id,
            AcquisitionDateTime=f"{image.time:%Y%m%d%H%M%S}",
        )
    shutil.rmtree(site / "films")
    write_tables(site, tables, images={"folder": "dicom"})
    site_adapter.init(site, directory / "films.bundle", directory / "home.pub")
    site_adapter.fit(site)
    site_adapter.score(site, out=directory / "films.parquet")
    shutil.rmtree(site / "embeddings")  # so that Windows decodes and embeds each image itself


if __name__ == "__main__":
    prepared = Path(sys.argv[1])
    prepared.mkdir(parents=True)
    bundle_builder.keygen(prepared / "home", None)
    prepare_tables(prepared)
    prepare_images(prepared)
