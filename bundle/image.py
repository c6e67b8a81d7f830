"""The bundle's image embedder: an ONNX network, its exact preprocessing, and a synthetic known answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.sparse import csr_array

from bundle.arrays import Floats, Sparse
from bundle.errors import TrustError
from bundle.network import Network
from bundle.strict import StrictModel, parse_document

NETWORK_MEMBER = "image/embedder.onnx"
DOCUMENT_MEMBER = "image/embedder.json"

OPERATORS = frozenset(
    {
        *("Conv", "BatchNormalization", "Gemm", "MatMul"),
        *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"),
        *("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
        *("Add", "Div", "Mul", "Sub"),
        *("Concat", "Constant", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Shape", "Squeeze", "Unsqueeze"),
    }
)
"""The operators of convolutional networks. None contains a subgraph, which the audit would not inspect."""

TOLERANCE = 1e-4
"""The allowed error in each value of an embedding: absolute up to a magnitude of 1, and relative above."""


class Recipe(StrictModel):
    """Preprocessing from brightness, 0 (black) to 1 (white), to the network's input. Steps run in field order."""

    crop: Literal["centre", "none"] = "centre"
    """Crop to the largest central square, or resize the whole image."""
    size: Annotated[int, Field(ge=8, le=2_048)] = 224
    resize: Literal["bilinear", "bicubic"] = "bilinear"
    """Antialiased, as in Pillow."""
    stretch: bool = True
    """Rescale to [0, 1], so that the result does not depend on how much of its range a file uses."""
    channels: Literal[1, 3] = 3
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    """Each channel is (brightness − mean) / std."""

    @model_validator(mode="after")
    def _check_channel_count(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            counts = f"'mean' has {len(self.mean)} values and 'std' {len(self.std)}"
            raise ValueError(f"{counts}; expected one for each channel, {self.channels}.")
        return self

    def apply(self, brightness: Floats) -> Floats:
        """Convert [rows, columns] to float32 [channels, size, size]."""
        if self.crop == "centre":
            side = min(brightness.shape)
            top, left = ((length - side) // 2 for length in brightness.shape)
            brightness = brightness[top : top + side, left : left + side]
        row_weights, column_weights = map(self._build_resampling_matrix, brightness.shape)
        resized = (column_weights @ (row_weights @ brightness).T).T
        if self.stretch and (value_range := np.ptp(resized)) > 0:
            resized = (resized - resized.min()) / value_range
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (self.mean, self.std))
        return np.ascontiguousarray((resized - mean) / std, np.float32)

    def _build_resampling_matrix(self, length: int) -> Sparse:
        """Return [size, length] weights. A sparse product uses no BLAS, so the thread count cannot change it."""
        step = length / self.size
        filter_scale = max(step, 1)
        support = int(np.ceil(filter_scale * (1 if self.resize == "bilinear" else 2)))
        centres = (np.arange(self.size)[:, None] + 0.5) * step
        taps = centres.astype(int) + np.arange(-support, support + 1)
        distance = np.abs(taps + 0.5 - centres) / filter_scale
        if self.resize == "bilinear":
            weights = np.maximum(1 - distance, 0)
        else:  # Keys' cubic, with a = −0.5
            weights = np.select(
                [distance < 1, distance < 2],
                [(1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2],
            )
        weights *= (taps >= 0) & (taps < length)
        weights /= weights.sum(axis=1, keepdims=True)
        nonzero = np.nonzero(weights)
        return csr_array((weights[nonzero].astype(np.float32), (nonzero[0], taps[nonzero])), shape=(self.size, length))


class EmbedderDocument(StrictModel):
    description: Annotated[str, Field(max_length=2_000)]
    recipe: Recipe
    known_image: Annotated[list[list[Annotated[int, Field(ge=0, le=255)]]], Field(min_length=1, max_length=512)]
    """Rows of a synthetic 8-bit image."""
    known_embedding: Annotated[list[float], Field(min_length=1, max_length=16_384)]


@dataclass(frozen=True)
class ImageEmbedder:
    digest: str
    """The hash of the network and the recipe. Embeddings are comparable only if they share it."""
    width: int
    description: str
    """The origin of the weights, for the model card."""
    recipe: Recipe
    members: dict[str, bytes] = field(repr=False)
    network: Network = field(repr=False, compare=False)

    def embed(self, brightness: Floats) -> Floats:
        """Embed one image on the calling thread. This method is thread-safe."""
        return embed_image(self.network, self.recipe, brightness)


def open_network(content: bytes) -> Network:
    return Network(NETWORK_MEMBER, content, OPERATORS, threads=1)


def embed_image(network: Network, recipe: Recipe, brightness: Floats) -> Floats:
    # Batching is no faster on one core, and could make an embedding depend on the other images in its batch.
    (name,) = network.inputs
    (embedding,) = network(**{name: recipe.apply(brightness)[None]})
    return embedding.ravel().astype(np.float32)


def compute_max_error(actual: Floats, expected: Floats) -> float:
    """Return the maximum error on the scale of TOLERANCE, or NaN if any value is NaN."""
    return float(np.max(np.abs(actual.reshape(expected.shape) - expected) / np.maximum(np.abs(expected), 1)))


def parse_embedder(members: Mapping[str, bytes]) -> ImageEmbedder:
    """Audit the embedder in `members` and run its known answer. Raise TrustError if either fails."""
    if missing := [name for name in (NETWORK_MEMBER, DOCUMENT_MEMBER) if name not in members]:
        raise TrustError(f"The bundle lacks {' and '.join(missing)}.")
    document = parse_document(DOCUMENT_MEMBER, members[DOCUMENT_MEMBER], EmbedderDocument)
    network = open_network(members[NETWORK_MEMBER])
    recipe = document.recipe
    expected = np.array(document.known_embedding)
    try:
        actual = embed_image(network, recipe, np.array(document.known_image, np.float32) / 255)
        max_error = compute_max_error(actual, expected)
    except Exception as error:  # onnxruntime's errors share no narrower base
        message = f"{NETWORK_MEMBER} cannot turn its known-answer image into {len(expected):,} values."
        raise TrustError(message) from error
    if not max_error <= TOLERANCE:
        detail = f"off by {max_error:.2g}; expected at most {TOLERANCE:g}"
        raise TrustError(f"The image embedder's known answer is wrong: {detail}.")
    digest = sha256(sha256(members[NETWORK_MEMBER]).digest() + recipe.model_dump_json().encode()).hexdigest()
    embedder_members = {name: members[name] for name in (NETWORK_MEMBER, DOCUMENT_MEMBER)}
    return ImageEmbedder(digest, len(expected), document.description, recipe, embedder_members, network)
