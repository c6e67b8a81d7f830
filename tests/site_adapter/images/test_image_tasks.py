"""Image tasks, end to end, on synthetic stays and a tiny embedder."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
import yaml
from PIL import Image
from sklearn.metrics import roc_auc_score

import bundle_builder
import site_adapter
from bundle import Task
from bundle_builder.demo.synthetic import simulate
from bundle_builder.image_embedder import building
from bundle_builder.training.run_directory import load_run
from examples.chest_xray.simulate import add_images
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.scoring.risks import score_nodes
from site_adapter.storage.workspace import open_workspace
from tests.hospitals import edit_site, run_home_command, run_site_command, write_site
from tests.tiny_embedder import write_tiny_onnx

TASK = {
    "name": "films",
    "predict_at": "each_image",
    "outcomes": {
        "still_in": {"kind": "discharge", "after": "3d"},
        "died": {"kind": "death", "within": "3d", "given": "not still_in"},
    },
    "features": {"film": {"kind": "image"}, "sex": {"kind": "category", "values": ["female", "male"]}},
}


def write_extract(directory, count, seed):
    tables = add_images(simulate(count, seed, days=200), directory, seed, size=32)
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    write_site(directory, timezone="UTC", extract_end="2025-01-01", tables={name: f"{name}.csv" for name in tables})


@pytest.fixture(scope="module")
def fitted_directory(shipped, tmp_path_factory):
    directory = tmp_path_factory.mktemp("films")
    write_extract(directory / "home", 600, 1)
    write_extract(directory / "site", 250, 2)
    (directory / "task.yaml").write_text(yaml.safe_dump(TASK, sort_keys=False))
    weights = write_tiny_onnx(directory / "tiny.onnx")
    trained = run_home_command(
        "train",
        directory / "task.yaml",
        directory / "home/site.yaml",
        "--out",
        directory / "run",
        "--image-weights",
        weights,
    )
    assert "own ONNX embedder" in trained.stdout, trained.stderr
    bundle_builder.export(directory / "run", shipped / "home.key", directory / "model.bundle")
    site_adapter.init(directory / "site", directory / "model.bundle", shipped / "home.pub")
    site_adapter.fit(directory / "site")
    return directory


@pytest.fixture
def site(fitted_directory, tmp_path):
    return shutil.copytree(fitted_directory / "site", tmp_path / "site")


def read_images_table(site):
    return pd.read_csv(site / "images.csv", dtype={"patient_id": str}, parse_dates=["time"])


def test_each_image_is_a_node_with_both_branches(site):
    scores, stays = site_adapter.score(site), pd.read_csv(site / "stays.csv", parse_dates=["discharged_at"])
    assert scores.dropna(subset="risk").groupby("outcome").size().tolist() == [len(read_images_table(site))] * 2
    assert set(scores.stay_id) == set(stays.stay_id)
    assert set(scores.status) == {"scored", "no image"}
    died = scores.query("outcome == 'died'").dropna(subset="risk").merge(stays, on="stay_id")
    died = died[died.discharged_at <= died.predicted_at.dt.tz_localize(None) + pd.Timedelta(days=3)]
    assert roc_auc_score(died.died_at.notna(), died.risk) > 0.75
    site_adapter.explain(site, died.node_id.iloc[-1], out=site / "page.html", outcome="died")
    assert "data:image/png" in (site / "page.html").read_text()


def test_no_neighbour_is_an_image_of_the_same_patient(site):
    with open_workspace(site) as workspace:
        scored = score_nodes(
            workspace.bundle, workspace.load_fit(), workspace.load_dataset(PipelineOptions(), None).dataset
        )
    nodes, (node, neighbour) = scored.dataset.nodes, scored.edges.nonzero()
    assert nodes.patient_id.duplicated().sum() > 100 and len(node) > 5_000
    assert (nodes.patient_id.to_numpy()[node] != nodes.patient_id.to_numpy()[neighbour]).all()


def test_an_unreadable_image_leaves_its_node_unscored(site):
    image = site / read_images_table(site).path[7]
    image.write_bytes(image.read_bytes()[:-80])
    scores = site_adapter.score(site)
    assert scores[scores.status == "set aside: unreadable image"].risk.isna().tolist() == [True, True]


def test_identical_images_are_an_error_and_shifted_images_a_warning(site):
    paths = [site / path for path in read_images_table(site).path]
    for path in paths:
        Image.fromarray(255 - np.array(Image.open(path))).save(path)
    assert "images-shifted" in set(site_adapter.check(site).to_frame().code)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    result = run_site_command("score", site, "--out", site / "s.csv")
    assert (result.exit_code, "nearly the same embedding" in result.stderr) == (1, True)


def test_a_site_may_supply_embeddings_from_the_same_embedder(site):
    expected, images = site_adapter.score(site), read_images_table(site)
    images = images.join(site_adapter.embed(site, [site / path for path in images.path])[["embedding", "embedder"]])
    shutil.rmtree(site / "films")
    images.to_parquet(site / "images.parquet")
    edit_site(site, tables=yaml.safe_load((site / "site.yaml").read_text())["tables"] | {"images": "images.parquet"})
    pd.testing.assert_frame_equal(site_adapter.score(site), expected, atol=1e-5)
    with pytest.raises(site_adapter.ChecksFailed, match="embedding-foreign"):
        site_adapter.score(site, tables={"images": images.assign(embedder="another")})


def test_a_directory_of_dicom_files_fills_the_table(site):
    expected = site_adapter.score(site).dropna(subset="risk")
    (site / "dicom").mkdir()
    for row in read_images_table(site).itertuples():
        image = pydicom.Dataset()
        image.SOPClassUID, image.PatientID = pydicom.uid.ComputedRadiographyImageStorage, row.patient_id
        image.AcquisitionDateTime, image.ViewPosition = f"{row.time:%Y%m%d%H%M%S}", "LL" if row.Index == 0 else "AP"
        image.set_pixel_data(np.array(Image.open(site / row.path)), "MONOCHROME2", 8)
        image.save_as(site / "dicom" / f"{row.Index}.dcm", enforce_file_format=True)
    edit_site(site, tables=yaml.safe_load((site / "site.yaml").read_text())["tables"] | {"images": {"folder": "dicom"}})
    scores = site_adapter.score(site)
    assert (scores.status == "set aside: lateral film").sum() == 2
    merged = scores.dropna(subset="risk").merge(expected, on=["node_id", "outcome"])
    assert (len(merged), (merged.risk_x - merged.risk_y).abs().median()) == (
        len(expected) - 2,
        pytest.approx(0, abs=1e-4),
    )


def test_at_a_fixed_time_a_node_reads_its_latest_image(fitted_directory, shipped, tmp_path):
    task = Task.model_validate(TASK | {"predict_at": "admission + 24h", "outcomes": {"died": {"kind": "death"}}})
    bundle_builder.train(
        task, fitted_directory / "home/site.yaml", tmp_path / "run", image_weights=fitted_directory / "tiny.onnx"
    )
    nodes = load_run(tmp_path / "run").dataset.nodes
    seen = (
        nodes.merge(read_images_table(fitted_directory / "home"), on="stay_id")
        .query("time <= predicted_at")
        .sort_values("time")
    )
    assert nodes.set_index("stay_id").film_path.dropna().to_dict() == seen.groupby("stay_id").path.last().to_dict()
    assert nodes.film_path.isna().any()


def test_fine_tuning_uses_only_early_patients_and_withholds_their_labels(fitted_directory, tmp_path, monkeypatch):
    seen, build = [], building.build_embedder
    monkeypatch.setattr(building, "build_embedder", lambda weights, tuning, _: seen.append(tuning) or build(weights))
    task = Task.model_validate(TASK | {"outcomes": {"died": {"kind": "death"}}})
    bundle_builder.train(
        task,
        fitted_directory / "home/site.yaml",
        tmp_path / "run",
        image_weights=fitted_directory / "tiny.onnx",
        fine_tune=2,
    )
    dataset = load_run(tmp_path / "run").dataset
    is_tuned = dataset.nodes.film_path.isin([f"films/{path.name}" for path in seen[0].paths])
    is_withheld = dataset.nodes.patient_id.isin(dataset.nodes.patient_id[is_tuned])
    assert (seen[0].epochs, is_tuned.sum()) == (2, len(seen[0].paths))
    assert np.flatnonzero(is_tuned).max() < 0.6 * len(is_tuned)
    assert (dataset.labels["died"].known == ~is_withheld).all()


def test_a_corrupt_image_is_reported_with_its_row(site):
    (site / read_images_table(site).path[3]).write_bytes(b"not an image")
    (finding,) = [finding for finding in site_adapter.check(site).findings if finding.code == "image-unusable"]
    assert (finding.severity, finding.rows) == ("warning", (5,))
