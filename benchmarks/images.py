"""Times images from file to embedding, against a pydicom and PyTorch script: python -m benchmarks.images

Both sides start with an empty cache and are timed without their imports and the loading of their network. The script
leaves out what Allograph does besides: it reads no header for the view, body part or size, ignores padding, stops at
the first damaged file, and neither hashes the files nor saves embeddings for the next run.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.timing import Cost, run_function

_DETECTOR_SHAPE = (3_000, 2_500)
_NOISE_STD = 0.004  # of the whole range; with it an image compresses about two and a half times
_BATCH_SIZE = 4


@dataclass(frozen=True)
class ImageFormat:
    syntax: str | None
    """pydicom's keyword for the transfer syntax, or None for small PNGs."""
    plugin: str
    """The fastest of pydicom's decoders for it."""
    image_count: int


FORMATS = {
    "256-pixel PNG": ImageFormat(None, "", 96),
    "uncompressed": ImageFormat("ExplicitVRLittleEndian", "", 48),
    "RLE": ImageFormat("RLELossless", "pylibjpeg", 32),
    "JPEG Lossless": ImageFormat("JPEGLosslessSV1", "gdcm", 32),
    "JPEG-LS": ImageFormat("JPEGLSLossless", "pyjpegls", 32),
    "JPEG 2000": ImageFormat("JPEG2000Lossless", "pylibjpeg", 16),
}


def measure_costs() -> Iterator[tuple[str, Cost, Cost | None]]:
    """Yield each workload with the costs of Allograph and the script. Raise if their embeddings disagree."""
    from bundle.image import TOLERANCE, compute_max_error

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_function("images.write_embedder", directory)
        for name, image_format in FORMATS.items():
            run_function("images.write_images", directory, name)
            costs = run_function("images.time_allograph", directory), run_function("images.time_peer", directory, name)
            difference = compute_max_error(np.load(directory / "allograph.npy"), np.load(directory / "script.npy"))
            if not difference <= TOLERANCE:
                raise RuntimeError(f"The embeddings of {name} images differ from the script's by {difference:.1e}.")
            size = " of {:,} × {:,} pixels".format(*_DETECTOR_SHAPE) if image_format.syntax else ""
            yield f"Embedding {image_format.image_count} films{size}, {name}", *costs
            shutil.rmtree(directory / "images")


def write_embedder(directory: str) -> None:
    from bundle_builder.image_embedder.building import build_embedder

    Path(directory, "image").mkdir()
    for name, content in build_embedder(None).members.items():
        Path(directory, name).write_bytes(content)


def write_images(directory: str, name: str) -> None:
    """Write synthetic images. The DICOM files are copies with distinct preambles, so that each misses the cache."""
    from PIL import Image
    from pydicom import uid

    from tests.site_adapter.images.samples import generate_pattern, quantize_pixels, write_dicom

    def generate_image(seed: int, shape: tuple[int, int]) -> np.ndarray:
        return np.clip(generate_pattern(seed, shape) + np.random.default_rng(seed).normal(0, _NOISE_STD, shape), 0, 1)

    image_format = FORMATS[name]
    (image_directory := Path(directory, "images")).mkdir()
    paths = [image_directory / f"{index:03}" for index in range(image_format.image_count)]
    if image_format.syntax is None:
        for seed, path in enumerate(paths):
            Image.fromarray(quantize_pixels(generate_image(seed, (256, 256)), 8)).save(path, "PNG")
        return
    syntax = getattr(uid, image_format.syntax)
    pixels = quantize_pixels(generate_image(0, _DETECTOR_SHAPE), 12)
    write_dicom(
        paths[0], pixels, syntax=syntax if syntax.is_compressed else None, WindowCenter=2_048, WindowWidth=3_600
    )
    content = paths[0].read_bytes()
    for index, path in enumerate(paths):
        path.write_bytes(index.to_bytes(4) + content[4:])


def time_allograph(directory: str) -> None:
    import site_adapter.images.decoding  # noqa: F401  (so that its import is not timed)
    from bundle.image import DOCUMENT_MEMBER, NETWORK_MEMBER, parse_embedder
    from site_adapter.images.embedding import embed_images

    embedder = parse_embedder({name: Path(directory, name).read_bytes() for name in (NETWORK_MEMBER, DOCUMENT_MEMBER)})
    paths = sorted(Path(directory, "images").iterdir())
    start_time = time.perf_counter()
    embedded = embed_images(paths, embedder, Path(tempfile.mkdtemp(dir=directory)))
    seconds = time.perf_counter() - start_time
    assert embedded.computed_count == len(paths)
    np.save(Path(directory, "allograph.npy"), embedded.vectors)
    print(seconds)


def time_peer(directory: str, name: str) -> None:
    """Decode, resize and embed channels-last batches in one DataLoader worker for each core."""
    import pydicom
    import torch
    from PIL import Image
    from pydicom.pixels import apply_modality_lut, apply_voi_lut, pixel_array

    from bundle_builder.image_embedder.densenet import IMAGENET, download_default_weights, load_densenet
    from site_adapter.concurrency import get_cpu_count

    image_format = FORMATS[name]
    paths = sorted(Path(directory, "images").iterdir())
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET.mean, IMAGENET.std))

    def crop_centre(pixels: np.ndarray) -> np.ndarray:
        side = min(pixels.shape)
        top, left = ((length - side) // 2 for length in pixels.shape)
        return pixels[top : top + side, left : left + side]

    def decode_image(path: Path) -> np.ndarray:
        if image_format.syntax is None:
            return crop_centre(np.asarray(Image.open(path)))
        dataset = pydicom.dcmread(path)
        stored = crop_centre(pixel_array(dataset, decoding_plugin=image_format.plugin))
        windowed = apply_voi_lut(apply_modality_lut(stored, dataset), dataset)
        return -windowed if dataset.PhotometricInterpretation == "MONOCHROME1" else windowed

    def preprocess_image(path: Path) -> torch.Tensor:
        large = torch.from_numpy(decode_image(path).astype(np.float32))[None, None]
        small = torch.nn.functional.interpolate(large, IMAGENET.size, mode="bilinear", antialias=True)[0]
        return ((small - small.min()) / (small.max() - small.min()) - mean) / std

    @torch.inference_mode()
    def embed_batch(batch_paths: list[Path]) -> np.ndarray:
        batch = torch.stack([preprocess_image(path) for path in batch_paths])
        return network(batch.contiguous(memory_format=torch.channels_last)).numpy()

    torch.set_num_threads(1)
    network = load_densenet(download_default_weights())[0].to(memory_format=torch.channels_last)
    embed_batch(paths[:1])  # as Allograph runs its known answer on loading
    loader = torch.utils.data.DataLoader(
        paths, _BATCH_SIZE, num_workers=get_cpu_count(), collate_fn=embed_batch, multiprocessing_context="fork"
    )
    start_time = time.perf_counter()
    vectors = np.concatenate(list(loader))
    seconds = time.perf_counter() - start_time
    np.save(Path(directory, "script.npy"), vectors)
    print(seconds)


if __name__ == "__main__":
    print("| Work | Allograph | Peer | Times as fast |\n| --- | --- | --- | --- |")
    for work, cost, peer in measure_costs():
        print(f"| {work} | {cost} | {peer} | {peer.seconds / cost.seconds:.1f} |", flush=True)
