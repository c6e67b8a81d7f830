import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from bundle.errors import TrustError
from bundle.image import DOCUMENT_MEMBER, NETWORK_MEMBER, Recipe, parse_embedder
from tests.tiny_embedder import RECIPE, write_tiny_onnx

IDENTITY_RECIPE = {"stretch": False, "channels": 1, "mean": [0], "std": [1]}


@pytest.fixture
def members(tmp_path):
    """Build a valid embedder. Its image has the network's input size, so the embedding is easy to compute here."""
    image = np.random.default_rng(0).integers(0, 256, (32, 32))
    image[0, :2] = 0, 255
    embedding = (image.reshape(4, 8, 4, 8).mean(axis=(1, 3)).ravel() / 255 - 0.5) / 0.25
    document = {
        "description": "Tiny.",
        "recipe": RECIPE,
        "known_image": image.tolist(),
        "known_embedding": [*embedding],
    }
    return {
        NETWORK_MEMBER: write_tiny_onnx(tmp_path / "tiny.onnx").read_bytes(),
        DOCUMENT_MEMBER: json.dumps(document).encode(),
    }


def edit_document(members, **changes):
    return members | {DOCUMENT_MEMBER: json.dumps(json.loads(members[DOCUMENT_MEMBER]) | changes).encode()}


def edit_network(members, change):
    model = onnx.load_from_string(members[NETWORK_MEMBER])
    change(model.graph)
    return members | {NETWORK_MEMBER: model.SerializeToString()}


@pytest.mark.parametrize("resize", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(224, 224), (256, 313), (1500, 1201), (37, 90), (1, 5)])
def test_resizing_matches_pillow(resize, shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = Image.fromarray(image).resize((224, 224), Image.Resampling[resize.upper()])
    np.testing.assert_allclose(
        Recipe(crop="none", resize=resize, **IDENTITY_RECIPE).apply(image)[0], expected, atol=1e-5
    )


def test_the_crop_is_the_central_square():
    image = np.random.default_rng(0).random((8, 14), np.float32)
    np.testing.assert_array_equal(Recipe(size=8, **IDENTITY_RECIPE).apply(image)[0], image[:, 3:11])
    np.testing.assert_array_equal(Recipe(size=8, **IDENTITY_RECIPE).apply(image.T)[0], image.T[3:11])


def test_each_channel_is_normalised_after_the_stretch():
    image = np.tile(np.float32([0.2, 0.3, 0.6, 0.6]), (8, 2))
    normalized = Recipe(size=8, mean=(0, 0.5, 1), std=(1, 0.25, 2)).apply(image)
    np.testing.assert_allclose(normalized[:, 0, :3], [[0, 0.25, 1], [-2, -1, 2], [-0.5, -0.375, 0]], atol=1e-6)


def test_embedder_retains_only_its_members(members):
    embedder = parse_embedder(members | {"task.json": b"{}"})
    assert (embedder.width, embedder.description, embedder.members) == (16, "Tiny.", members)


def test_digest_covers_network_and_recipe_but_not_description(members):
    digest = parse_embedder(members).digest
    assert parse_embedder(edit_document(members, description="Other words.")).digest == digest
    assert parse_embedder(edit_document(members, recipe=RECIPE | {"crop": "none"})).digest != digest
    assert parse_embedder(edit_network(members, lambda graph: setattr(graph, "name", "other"))).digest != digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": RECIPE | {"mean": [0.501]}}, "known answer is wrong"),
        ({"recipe": RECIPE | {"size": 64}}, "cannot turn"),
        ({"recipe": RECIPE | {"size": 100_000}}, "not valid at recipe.size"),
        ({"recipe": RECIPE | {"std": [0]}}, "not valid at recipe.std"),
        ({"recipe": RECIPE | {"channels": 3}}, "each channel"),
        ({"known_embedding": [0.0]}, "cannot turn"),
        ({"known_image": [[1, 2], [3]]}, "cannot turn"),
        ({"known_image": [[]]}, "cannot turn"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_invalid_document_is_rejected(members, changes, message):
    with pytest.raises(TrustError, match=message):
        parse_embedder(edit_document(members, **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: setattr(graph.node[1], "op_type", "Loop"), "unlisted operator 'Loop'"),
        (lambda graph: graph.initializer[0].external_data.add(key="location", value="w.bin"), "external data"),
        (lambda graph: setattr(graph.initializer[0], "raw_data", bytes(256)), "known answer is wrong"),
    ],
)
def test_invalid_network_is_rejected(members, change, message):
    with pytest.raises(TrustError, match=message):
        parse_embedder(edit_network(members, change))


@pytest.mark.parametrize("name", [NETWORK_MEMBER, DOCUMENT_MEMBER])
def test_missing_or_corrupt_member_is_reported(members, name):
    with pytest.raises(TrustError, match=f"{name} is not"):
        parse_embedder(members | {name: b"garbled"})
    del members[name]
    with pytest.raises(TrustError, match=f"lacks {name}"):
        parse_embedder(members)


def test_module_imports_no_torch_pandas_or_pillow():
    code = "import sys, bundle.image; sys.exit(bool({'torch', 'pandas', 'PIL'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
