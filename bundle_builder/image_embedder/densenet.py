"""Loads DenseNet-121 without its classifier, fine-tunes it, and exports it to ONNX.

Loading never runs code from the weights file. The export is by hand, layer by layer, since PyTorch's exporter embeds
stack traces with source paths.
"""

import re
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models import densenet121
from torchvision.models.densenet import _DenseBlock, _Transition

from bundle.arrays import Floats
from bundle.errors import DataError, UsageError
from bundle.image import Recipe
from bundle.limits import MIN_PATIENTS
from bundle_builder.model.onnx_export import OnnxGraphBuilder
from site_adapter.concurrency import parallel_map, prefetch_map
from site_adapter.images.decoding import read_image
from site_adapter.images.faults import ImageError
from site_adapter.progress import track_progress

DEFAULT_REPOSITORY = "timm/densenet121.tv_in1k"

IMAGENET = Recipe(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
TORCHXRAYVISION = Recipe(channels=1, mean=(0.5,), std=(1 / 2_048,))
"""TorchXRayVision's networks take one channel, from −1,024 to 1,024."""

_FIRST_WEIGHT_KEY = "conv0.weight"
_PARAMETERLESS_OPERATORS = {nn.ReLU: "Relu", nn.AdaptiveAvgPool2d: "GlobalAveragePool", nn.Flatten: "Flatten"}
_BATCH_SIZE = 16
_EMBEDDING_WIDTH = 1_024
_NETWORK_LEARNING_RATE = 1e-5
_HEAD_LEARNING_RATE = 1e-3


def download_default_weights() -> Path:
    try:
        return Path(hf_hub_download(DEFAULT_REPOSITORY, "model.safetensors"))
    except Exception as error:  # the errors of the hub and its HTTP client share no narrower base class
        raise UsageError(
            f"Cannot download {DEFAULT_REPOSITORY} from huggingface.co ({type(error).__name__}: {error}). "
            "Fetch its model.safetensors on another machine, and give that file as the weights."
        ) from error


def load_densenet(path: Path) -> tuple[nn.Sequential, Recipe]:
    """Return the network, [images, channels, 224, 224] to [images, 1024], and the recipe that its layout implies."""
    state = _normalize_keys(_read_state_dict(path))
    try:
        recipe = {1: TORCHXRAYVISION, 3: IMAGENET}[state[_FIRST_WEIGHT_KEY].shape[1]]
        with torch.random.fork_rng(devices=[]):
            features = densenet121().features
            stem = features.conv0
            features.conv0 = nn.Conv2d(
                recipe.channels, stem.out_channels, stem.kernel_size, stem.stride, stem.padding, bias=False
            )
        features.load_state_dict(state)
    except (KeyError, IndexError, RuntimeError) as error:
        raise UsageError(f"{path} is not a DenseNet-121 in torchvision's or TorchXRayVision's layout.") from error
    return nn.Sequential(features, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval(), recipe


def embed_with_torch(network: nn.Module, recipe: Recipe, image: Floats) -> Floats:
    with torch.inference_mode():
        embedding: Floats = network(torch.from_numpy(recipe.apply(image)[None]))[0].numpy()
    return embedding


def _read_state_dict(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        return dict(next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state))
    except Exception as error:  # the errors of pickle, zip and safetensors share no narrower base class
        raise UsageError(
            f"{path} is neither safetensors nor a plain state dict. A pickled model, as TorchXRayVision publishes, "
            "could run code and is not read: save it with torch.save(model.state_dict(), ...) first."
        ) from error


def _normalize_keys(state: dict[str, Any]) -> dict[str, Any]:
    """Drop the classifier and any wrapper's prefix, and rewrite early torchvision's `norm.1` as `norm1`."""
    prefixes = (key.removesuffix(_FIRST_WEIGHT_KEY) for key in map(str, state) if key.endswith(_FIRST_WEIGHT_KEY))
    prefix = next(prefixes, "features.")
    layer_pattern = re.compile(r"(denselayer\d+)\.(?:layers\.)?(norm|conv)\.?([12])")
    return {
        layer_pattern.sub(r"\1.\2\3", key.removeprefix(prefix)): value
        for key, value in state.items()
        if str(key).startswith(prefix)
    }


def export_densenet(network: nn.Sequential, recipe: Recipe) -> bytes:
    graph = OnnxGraphBuilder({"image": [recipe.channels, recipe.size, recipe.size]})
    return graph.to_bytes({_add_layer(graph, network, "image"): ["width"]})


def _add_layer(graph: OnnxGraphBuilder, layer: nn.Module, tensor: str) -> str:
    """Apply `layer` to the named `tensor`, and return the name of its output."""
    match layer:
        case _DenseBlock():
            for dense_layer in layer.values():
                new_features = _add_layer(graph, nn.Sequential(*dense_layer.children()), tensor)
                tensor = graph.add_node("Concat", tensor, new_features, axis=1)
            return tensor
        case _Transition():
            # Average pooling commutes with a 1×1 convolution, and pooling first leaves a quarter of the pixels.
            norm, relu, convolution, pool = layer
            return _add_layer(graph, nn.Sequential(norm, relu, pool, convolution), tensor)
        case nn.Sequential():
            for child in layer:
                tensor = _add_layer(graph, child, tensor)
            return tensor
        case nn.Conv2d():
            return graph.add_node("Conv", tensor, layer.weight.detach().numpy(), **_get_kernel_attributes(layer))
        case nn.BatchNorm2d():
            names = ("weight", "bias", "running_mean", "running_var")
            weights = (getattr(layer, name).detach().numpy() for name in names)
            return graph.add_node("BatchNormalization", tensor, *weights, epsilon=layer.eps)
        case nn.MaxPool2d():
            return graph.add_node("MaxPool", tensor, **_get_kernel_attributes(layer))
        case nn.AvgPool2d():
            return graph.add_node("AveragePool", tensor, **_get_kernel_attributes(layer))
    return graph.add_node(_PARAMETERLESS_OPERATORS[type(layer)], tensor)


def _get_kernel_attributes(layer: nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) -> dict[str, list[Any]]:
    kernel, stride, padding = (
        [size, size] if isinstance(size, int) else list(size)
        for size in (layer.kernel_size, layer.stride, layer.padding)
    )
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}


def fine_tune_network(
    network: nn.Module, recipe: Recipe, paths: Sequence[Path], labels: Floats, epochs: int, seed: int, device: str
) -> int:
    """Train `network` in place through a temporary linear head, move it back to the CPU, and return the image count.

    Images are decoded again in each epoch, so memory does not grow with their number.
    """

    def is_readable(path: Path) -> bool:
        try:
            read_image(path)
        except ImageError:
            return False
        return True

    readable = np.array(parallel_map(is_readable, paths, "Reading images"), bool)
    rows = np.flatnonzero(readable & ~np.isnan(labels).all(axis=1))
    targets = torch.tensor(labels, dtype=torch.float32, device=device)
    positives, negatives = ((targets[rows.tolist()] == label).sum(dim=0) for label in (1, 0))
    if len(rows) < MIN_PATIENTS or not (positives * negatives).any():
        raise DataError(f"Fine-tuning needs {MIN_PATIENTS} or more readable labelled images, with both 0s and 1s.")
    loss = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=negatives.clamp(min=1) / positives.clamp(min=1))
    # A head initialised to zero cannot push the pretrained features in a random direction, and needs no seed.
    head = torch.zeros(_EMBEDDING_WIDTH + 1, targets.shape[1], device=device, requires_grad=True)
    # Batch norm keeps its statistics: small batches would corrupt them, and they would then describe home's images.
    network.to(device).eval()
    optimizer = torch.optim.AdamW(network.parameters(), _NETWORK_LEARNING_RATE)
    optimizer.add_param_group({"params": [head], "lr": _HEAD_LEARNING_RATE})
    rng = np.random.default_rng(seed)
    for epoch in range(1, epochs + 1):
        batches = np.array_split(rng.permutation(rows), ceil(len(rows) / _BATCH_SIZE))
        for batch in track_progress(batches, f"Fine-tuning, epoch {epoch} of {epochs}"):
            batch_paths = [paths[row] for row in batch.tolist()]
            images = np.array(list(prefetch_map(lambda path: recipe.apply(read_image(path)), batch_paths)))
            logits = network(torch.from_numpy(images).to(device)) @ head[1:] + head[0]
            optimizer.zero_grad()
            batch_targets = targets[batch.tolist()]
            loss(logits, batch_targets.nan_to_num())[~batch_targets.isnan()].mean().backward()
            optimizer.step()
    network.zero_grad()
    network.cpu()
    return len(rows)
