import re

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from pydicom import uid
from safetensors.torch import save_file
from torch.nn import functional

from bundle.errors import DataError, UsageError
from bundle.image import NETWORK_MEMBER, Recipe
from bundle_builder.image_embedder import densenet
from bundle_builder.image_embedder.building import FineTuning, build_embedder
from site_adapter.images.embedding import embed_images
from tests.site_adapter.images.samples import generate_pattern, quantize_pixels, write_dicom, write_pngs
from tests.tiny_embedder import write_tiny_onnx


def preprocess_with_pillow(path):
    """Apply the default recipe with Pillow, up to its normalisation."""
    image = Image.open(path).convert("F")
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    small = np.array(image.crop((left, top, left + side, top + side)).resize((224, 224), Image.Resampling.BILINEAR))
    return torch.from_numpy((small - small.min()) / np.ptp(small))[None, None]


def run_reference_densenet(state, x):
    """Run Huang et al.'s network on torchvision's keys, sharing no code with torchvision or the exporter."""

    def activate(name, x):
        parts = (state[f"features.{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts).relu()

    def convolve(name, x, **geometry):
        return functional.conv2d(x, state[f"features.{name}.weight"], **geometry)

    x = functional.max_pool2d(activate("norm0", convolve("conv0", x, stride=2, padding=3)), 3, 2, 1)
    for block, layers in enumerate((6, 12, 24, 16), 1):
        for prefix in (f"denseblock{block}.denselayer{layer + 1}" for layer in range(layers)):
            bottleneck = convolve(f"{prefix}.conv1", activate(f"{prefix}.norm1", x))
            x = torch.cat([x, convolve(f"{prefix}.conv2", activate(f"{prefix}.norm2", bottleneck), padding=1)], 1)
        if block < 4:
            x = functional.avg_pool2d(convolve(f"transition{block}.conv", activate(f"transition{block}.norm", x)), 2)
    return activate("norm5", x).mean((2, 3)).numpy()


def test_real_images_match_pytorch_with_the_pretrained_weights(pretrained, state, real_images, tmp_path):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    expected = run_reference_densenet(
        state, (torch.cat([preprocess_with_pillow(path) for path in real_images]) - mean) / std
    )
    np.testing.assert_allclose(embed_images(real_images, pretrained, tmp_path).vectors, expected, rtol=0, atol=1e-4)


def test_image_has_nearly_the_same_embedding_in_every_format(pretrained, real_images, tmp_path):
    image = np.asarray(Image.open(real_images[0])) / 255
    twelve_bit = quantize_pixels(image, 12)
    Image.fromarray(quantize_pixels(image, 16)).save(tmp_path / "16.png")
    Image.fromarray(twelve_bit).save(tmp_path / "12-in-16.png")
    copies = [
        tmp_path / "16.png",
        tmp_path / "12-in-16.png",
        write_dicom(tmp_path / "1", 4095 - twelve_bit, 12, "MONOCHROME1"),
        write_dicom(tmp_path / "1-in-16", 4095 - twelve_bit, 16, "MONOCHROME1"),
        write_dicom(tmp_path / "2", twelve_bit, WindowCenter=2048, WindowWidth=4096),
        write_dicom(tmp_path / "j2k", twelve_bit, syntax=uid.JPEG2000Lossless),
    ]
    vectors = embed_images([*real_images, *copies], pretrained, tmp_path / "cache").vectors
    distances = np.linalg.norm(vectors - vectors[0], axis=1)
    assert distances[len(real_images) :].max() < 0.01 * distances[1 : len(real_images)].min()


def test_default_embedder_describes_its_weights_and_contains_no_path(pretrained):
    assert pretrained.width == 1024
    assert re.search("ImageNet.*timm/densenet121.tv_in1k.*not the papers' CheXpert.*Not fine", pretrained.description)
    assert not any(re.search(rb"\.py\b.{0,3}line|site-packages|\.cache", part) for part in pretrained.members.values())


def test_an_early_torchvision_checkpoint_gives_the_same_embedder(pretrained, state, tmp_path):
    legacy_state = {
        "module.densenet121." + re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", name): value
        for name, value in state.items()
        if "num_batches" not in name
    }
    torch.save({"epoch": 3, "state_dict": legacy_state}, tmp_path / "ward7.pth")
    embedder = build_embedder(tmp_path / "ward7.pth")
    assert embedder.digest == pretrained.digest
    assert "home supplied" in embedder.description
    assert "ward7" not in embedder.description


def test_torchxrayvision_weights_use_their_input_range(state, tmp_path):
    grey = state["features.conv0.weight"].sum(1, keepdim=True) / 512
    state = state | {"features.conv0.weight": grey, "op_threshs": torch.ones(18)}
    save_file(state, tmp_path / "xrv.safetensors")
    paths = write_pngs(tmp_path, 1)
    actual = embed_images(paths, build_embedder(tmp_path / "xrv.safetensors"), tmp_path / "cache").vectors
    np.testing.assert_allclose(
        actual, run_reference_densenet(state, (2 * preprocess_with_pillow(paths[0]) - 1) * 1024), rtol=0, atol=1e-4
    )


def test_weights_that_lack_a_layer_are_refused(state, tmp_path):
    save_file({name: value for name, value in state.items() if "norm5" not in name}, tmp_path / "w.safetensors")
    with pytest.raises(UsageError, match="is not a DenseNet-121"):
        build_embedder(tmp_path / "w.safetensors")


def test_a_pickled_model_or_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        build_embedder(tmp_path / "model.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(UsageError, match="could run code"):
        build_embedder(tmp_path / "model.pt")


def test_export_fails_if_onnx_disagrees_with_pytorch(monkeypatch):
    export = densenet.export_densenet
    monkeypatch.setattr(densenet, "export_densenet", lambda network, recipe: export(network[:1] + network[2:], recipe))
    with pytest.raises(UsageError, match="off by"):
        build_embedder(None)


def test_custom_onnx_is_stripped_of_metadata_and_inlines_external_data(tmp_path):
    model = onnx.load(path := write_tiny_onnx(tmp_path / "custom.onnx"))
    plain = build_embedder(path)
    model.doc_string = model.graph.input[0].doc_string = "/home/someone/train.py"
    model.graph.node[0].metadata_props.add(key="stack_trace", value="/home/someone/train.py")
    onnx.save(model, path, save_as_external_data=True, location="someone.bin", size_threshold=0)
    embedder = build_embedder(path)
    assert b"someone" not in embedder.members[NETWORK_MEMBER]
    np.testing.assert_array_equal(embedder.embed(generate_pattern()), plain.embed(generate_pattern()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.ClearField("metadata_props"), "image preprocessing"),
        (lambda model: setattr(model.metadata_props[0], "value", '{"sise": 32}'), "Did you mean 'size'"),
        (lambda model: setattr(model.metadata_props[0], "value", '{"mean": [0,0,0], "std": [1,1,1]}'), "3, 224, 224"),
        (lambda model: setattr(model.graph.node[1], "op_type", "Scan"), "unlisted operator 'Scan'"),
    ],
)
def test_invalid_custom_onnx_gives_a_usage_error(tmp_path, change, message):
    change(model := onnx.load(path := write_tiny_onnx(tmp_path / "custom.onnx")))
    onnx.save(model, path)
    with pytest.raises(UsageError, match=message):
        build_embedder(path)


def test_fine_tuning_separates_the_classes(tmp_path, monkeypatch):
    # Small images make this quick, and DenseNet takes any size.
    monkeypatch.setattr(densenet, "IMAGENET", Recipe(**dict(densenet.IMAGENET) | {"size": 32}))
    paths, labels = write_pngs(tmp_path, 14), np.arange(14) % 2

    def compute_separation(embedder):
        vectors = embed_images(paths, embedder, tmp_path / "cache").vectors
        return np.linalg.norm(vectors[::2].mean(0) - vectors[1::2].mean(0)) / np.linalg.norm(vectors.std(0))

    labels = np.array([*labels, 1, np.nan])[:, None]
    tuned = build_embedder(None, FineTuning([*paths, tmp_path / "gone", paths[0]], labels, 6, 0))
    assert "Fine-tuned at home on 14 films" in tuned.description
    assert compute_separation(tuned) > 1.2 * compute_separation(build_embedder(None))


def test_fine_tuning_rejects_a_single_class_or_an_onnx_embedder(tmp_path):
    tuning = FineTuning(write_pngs(tmp_path, 12), np.zeros((12, 1)), 1, 0)
    with pytest.raises(DataError, match="both 0s and 1s"):
        build_embedder(None, tuning)

    with pytest.raises(UsageError, match="cannot be fine-tuned"):
        build_embedder(write_tiny_onnx(tmp_path / "custom.onnx"), tuning)


def test_download_error_names_and_chains_its_cause(monkeypatch):
    cause = OverflowError("timeout is too large")

    def raise_cause(*arguments):
        raise cause

    monkeypatch.setattr(densenet, "hf_hub_download", raise_cause)
    with pytest.raises(UsageError, match="OverflowError: timeout is too large") as raised:
        densenet.download_default_weights()
    assert raised.value.__cause__ is cause
