import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from bundle.errors import UsageError
from bundle.image import DOCUMENT_MEMBER, ImageEmbedder, parse_embedder
from site_adapter.images.embedding import embed_images
from tests.site_adapter.images.samples import generate_pattern, quantize_pixels, write_dicom, write_pngs
from tests.tiny_embedder import write_tiny_onnx


def compute_expected_vectors(paths):
    """Compute the tiny embedder's output with Pillow."""
    rows = []
    for path in paths:
        image = Image.open(path).convert("F").crop((8, 0, 72, 64))
        small = np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR))
        cells = ((small - small.min()) / np.ptp(small)).reshape(4, 8, 4, 8).mean(axis=(1, 3))
        rows.append((cells.ravel() - 0.5) / 0.25)
    return np.array(rows)


def test_an_unreadable_image_has_a_fault_and_no_vector(tmp_path, embedder):
    paths = write_pngs(tmp_path, 20)
    expected = compute_expected_vectors(paths)
    expected[7] = np.nan
    paths[7].write_bytes(paths[7].read_bytes()[:300])
    result = embed_images(paths, embedder, tmp_path / "cache")
    assert result.faults == [None] * 7 + ["unreadable image"] + [None] * 12
    assert (result.computed_count, result.vectors.dtype) == (19, np.float32)
    np.testing.assert_allclose(result.vectors, expected, atol=1e-5)


def test_missing_and_lateral_images_are_not_embedded(tmp_path, embedder):
    lateral = write_dicom(tmp_path / "lateral", quantize_pixels(generate_pattern(), 12), ViewPosition="LL")
    result = embed_images([lateral, tmp_path / "missing", lateral], embedder, tmp_path / "cache")
    assert result.faults == ["lateral film", "file missing", "lateral film"]
    assert np.isnan(result.vectors).all()


def test_no_images(tmp_path, embedder):
    assert embed_images([], embedder, tmp_path / "cache").vectors.shape == (0, 16)


def test_identical_files_are_embedded_once(tmp_path, embedder, monkeypatch):
    calls, embed = [], ImageEmbedder.embed
    monkeypatch.setattr(ImageEmbedder, "embed", lambda *arguments: calls.append(1) or embed(*arguments))
    paths = write_pngs(tmp_path, 9)
    paths.insert(2, shutil.copy(paths[5], tmp_path / "copy"))
    first = embed_images(paths, embedder, tmp_path / "cache")
    np.testing.assert_allclose(first.vectors, compute_expected_vectors(paths), atol=1e-5)
    second = embed_images([path.rename(f"{path}.moved") for path in paths[::-1]], embedder, tmp_path / "cache")
    assert (len(calls), first.computed_count, second.computed_count) == (9, 10, 0)
    np.testing.assert_array_equal(second.vectors, first.vectors[::-1])


def test_a_changed_file_or_embedder_is_embedded_again(tmp_path, embedder):
    paths = write_pngs(tmp_path, 3)
    embed_images(paths, embedder, tmp_path / "cache")
    Image.fromarray(quantize_pixels(generate_pattern(99), 8)).save(paths[1])
    result = embed_images(paths, embedder, tmp_path / "cache")
    assert result.computed_count == 1
    np.testing.assert_allclose(result.vectors, compute_expected_vectors(paths), atol=1e-5)
    document = embedder.members[DOCUMENT_MEMBER].replace(b'"mean":[0.5]', b'"mean":[0.500001]')
    assert (
        embed_images(
            paths, parse_embedder(embedder.members | {DOCUMENT_MEMBER: document}), tmp_path / "cache"
        ).computed_count
        == 3
    )


def test_the_cache_is_private_and_corruption_is_reported(tmp_path, embedder):
    embed_images(paths := write_pngs(tmp_path, 1), embedder, cache := tmp_path / "cache")
    (file,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    file.write_bytes(b"damaged" * 1_000)
    with pytest.raises(UsageError, match="Delete it"):
        embed_images(paths, embedder, cache)


SELF_KILLING_PROGRAM = """
import itertools, os, signal, sys
from pathlib import Path
from bundle_builder.image_embedder.building import build_embedder
from site_adapter.images.embedding import EmbeddingCache
from site_adapter.images.embedding import embed_images

def write_and_kill(cache, vectors, write=EmbeddingCache.write_vectors, count=itertools.count(1)):
    write(cache, vectors)
    if next(count) == 3:
        assert "torch" not in sys.modules
        os.kill(os.getpid(), signal.SIGKILL)

EmbeddingCache.write_vectors = write_and_kill
network, cache, *paths = map(Path, sys.argv[1:])
embed_images(paths, build_embedder(network), cache)
"""


def test_a_killed_run_resumes(tmp_path, embedder):
    paths, network = write_pngs(tmp_path, 40), write_tiny_onnx(tmp_path / "tiny.onnx")
    run = subprocess.run([sys.executable, "-c", SELF_KILLING_PROGRAM, network, tmp_path / "cache", *paths])
    assert run.returncode == -signal.SIGKILL
    result = embed_images(paths, embedder, tmp_path / "cache")
    assert 0 < result.computed_count < 40
    np.testing.assert_allclose(result.vectors, compute_expected_vectors(paths), atol=1e-5)
