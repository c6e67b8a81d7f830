"""Builds home's image embedder from DenseNet-121 weights or a custom ONNX file, and verifies it against the source.

The module is importable without torch or the image decoders, which a custom ONNX embedder does not need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd

from bundle import image as bundle_image
from bundle.arrays import Floats, Integers
from bundle.errors import DataError, TrustError, UsageError, require_extra
from bundle.files import hash_file
from bundle.image import DOCUMENT_MEMBER, NETWORK_MEMBER, TOLERANCE, EmbedderDocument, ImageEmbedder, Recipe
from bundle.limits import MIN_PATIENTS
from bundle.strict import dump_document, parse_document
from bundle.task import Task
from bundle_builder.model import splits
from site_adapter.config.site import Site
from site_adapter.extract.images import resolve_image_paths
from site_adapter.features.dataset import NodeDataset

_METADATA_FIELDS = {"doc_string", "metadata_props"}  # exporters leave stack traces, and so source paths, in these
_TEST_IMAGE_SHAPES = ((48, 60), (300, 256), (512, 512))  # the first becomes the known answer


@dataclass(frozen=True)
class FineTuning:
    """The data and settings for fine-tuning. Use only images of the training period: the network learns the labels."""

    paths: Sequence[Path]
    labels: Floats
    """[images, outcomes]: 1, 0, or NaN where unknown."""
    epochs: int
    seed: int


def build_home_embedder(
    task: Task, site: Site, dataset: NodeDataset, weights: Path | None, epochs: int, device: str
) -> tuple[ImageEmbedder, pd.Series]:
    """Return the embedder, and the ids of the patients used to fine-tune it: half of the training period's."""
    nodes = dataset.nodes
    if not epochs:
        return build_embedder(weights), nodes.patient_id[:0]
    eligible = nodes[(splits.split_by_time(len(nodes)) == splits.TRAIN) & nodes.film_path.notna()]
    patient_ids = eligible.patient_id.drop_duplicates().sample(frac=0.5, random_state=task.training.seed)
    if len(patient_ids) < MIN_PATIENTS:
        raise DataError(
            f"Fine-tuning needs images of {2 * MIN_PATIENTS} patients in home's training period, which has "
            f"{eligible.patient_id.nunique()}. Add images, or omit --fine-tune."
        )
    selected = eligible[eligible.patient_id.isin(patient_ids)]
    labels = np.column_stack([outcome.values[selected.index] for outcome in dataset.labels.values()])
    tuning = FineTuning(resolve_image_paths(site, selected.film_path), labels, epochs, task.training.seed)
    return build_embedder(weights, tuning, device), patient_ids


def mask_labels(dataset: NodeDataset, patient_ids: pd.Series) -> NodeDataset:
    """Set these patients' labels to NaN. Their embeddings leak their labels, so a model would overweight images."""
    mask = dataset.nodes.patient_id.isin(patient_ids)
    masked = {
        name: replace(labels, values=np.where(mask, np.nan, labels.values)) for name, labels in dataset.labels.items()
    }
    return replace(dataset, labels=masked)


def build_embedder(weights: Path | None, fine_tune: FineTuning | None = None, device: str = "cpu") -> ImageEmbedder:
    """Build from DenseNet-121 weights, from a custom .onnx embedder, or with None from the ImageNet weights.

    `device` is the PyTorch device for fine-tuning.
    """
    if weights is not None and not weights.is_file():
        raise UsageError(f"The weights file {weights} does not exist.")
    try:
        if weights is None or weights.suffix.lower() != ".onnx":
            return _build_from_densenet(weights, fine_tune, device)
        if fine_tune:
            raise UsageError("An ONNX embedder cannot be fine-tuned. Give DenseNet-121 weights, or omit --fine-tune.")
        return _build_from_onnx(weights)
    except TrustError as error:  # at home this means unsuitable weights, not an untrustworthy bundle
        raise UsageError(f"The image embedder cannot be exported. {error}") from error


def _build_from_densenet(weights: Path | None, fine_tune: FineTuning | None, device: str) -> ImageEmbedder:
    require_extra(
        "xray-home", "torch", "torchvision", "safetensors", "huggingface_hub", "pydicom", "PIL", "imagecodecs"
    )
    from bundle_builder.image_embedder import densenet

    path = weights or densenet.download_default_weights()
    network, recipe = densenet.load_densenet(path)
    digest = _format_digest(path)
    if weights is None:
        origin = f"ImageNet weights ({densenet.DEFAULT_REPOSITORY}, {digest}). These are not the papers' CheXpert ones"
    else:
        layout = "TorchXRayVision" if recipe == densenet.TORCHXRAYVISION else "torchvision"
        origin = (
            f"weights that home supplied, in {layout}'s layout ({digest}). "
            "The file does not say what they were trained on, and ImageNet weights are not the papers' CheXpert ones"
        )
    tuning = "Not fine-tuned."
    if fine_tune:
        image_count = densenet.fine_tune_network(
            network, recipe, fine_tune.paths, fine_tune.labels, fine_tune.epochs, fine_tune.seed, device
        )
        tuning = f"Fine-tuned at home on {image_count:,} films (epochs: {fine_tune.epochs})."
    content = densenet.export_densenet(network, recipe)
    embed_reference = partial(densenet.embed_with_torch, network, recipe)
    return _package_embedder(content, recipe, embed_reference, f"DenseNet-121 with {origin}. {tuning}")


def _build_from_onnx(path: Path) -> ImageEmbedder:
    """Package a custom embedder as one self-contained network, without its metadata."""
    try:
        model = onnx.load(path)  # this inlines any external data
    except Exception as error:  # the errors of protobuf and onnx share no narrower base class
        raise UsageError(f"{path} is not a valid ONNX file, or its external data is missing.") from error
    # A guessed normalisation would give plausible but wrong embeddings.
    if (recipe_json := {entry.key: entry.value for entry in model.metadata_props}.get("recipe")) is None:
        raise UsageError(
            f"{path} does not specify its image preprocessing. Give it the metadata entry 'recipe', such as "
            '{"size": 224, "channels": 1, "mean": [0.5], "std": [0.25]}. See docs/images.md.'
        )
    recipe = parse_document("Its recipe", recipe_json.encode(), Recipe)
    _strip_metadata(model)
    content = model.SerializeToString()
    network = bundle_image.open_network(content)

    def embed_reference(image: Floats) -> Floats:
        try:
            return bundle_image.embed_image(network, recipe, image)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise UsageError(
                f"{path} must have one output, and one float32 input that accepts its recipe's shape, "
                f"[1, {recipe.channels}, {recipe.size}, {recipe.size}]."
            ) from error

    description = f"Home's own ONNX embedder ({_format_digest(path)}), as given."
    return _package_embedder(content, recipe, embed_reference, description)


def _strip_metadata(message: Any) -> None:
    for field, value in message.ListFields():
        if field.name in _METADATA_FIELDS:
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _strip_metadata(child)


def _package_embedder(
    network: bytes, recipe: Recipe, embed_reference: Callable[[Floats], Floats], description: str
) -> ImageEmbedder:
    """Add a known answer, and compare the exported `network` with `embed_reference` on further images."""
    known_image, *test_images = (_generate_test_image(seed, *shape) for seed, shape in enumerate(_TEST_IMAGE_SHAPES))
    expected = embed_reference(known_image.astype(np.float32) / 255)
    if not np.isfinite(expected).all():
        raise UsageError("The image embedder gives values that are NaN or infinite. Check its weights.")
    document = EmbedderDocument(
        description=description, recipe=recipe, known_image=known_image.tolist(), known_embedding=expected.tolist()
    )
    embedder = bundle_image.parse_embedder({NETWORK_MEMBER: network, DOCUMENT_MEMBER: dump_document(document)})
    for pixels in test_images:
        image = pixels.astype(np.float32) / 255
        if not (error := bundle_image.compute_max_error(embedder.embed(image), embed_reference(image))) <= TOLERANCE:
            raise UsageError(f"The exported embedder is off by {error:.2g}; at most {TOLERANCE:g} is allowed.")
    return embedder


def _generate_test_image(seed: int, height: int, width: int) -> Integers:
    """Return asymmetric waves with noise and a reduced range, so that every preprocessing step affects the result."""
    y, x = np.mgrid[:height, :width] / height
    waves = 120 + 70 * np.sin(7 * x + 3 * y**2 + seed) * np.cos(5 * y)
    return np.asarray(waves + np.random.default_rng(seed).uniform(-20, 20, x.shape), np.uint8)


def _format_digest(path: Path) -> str:
    return f"SHA-256 {hash_file(path)[:16]}"
