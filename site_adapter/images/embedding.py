"""Embeds image files: hashes each file's content, then runs the embedder on those that are not cached."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundle.arrays import Floats
from bundle.errors import UsageError, require_extra
from bundle.image import ImageEmbedder
from site_adapter.concurrency import prefetch_map
from site_adapter.images.faults import MISSING, UNREADABLE, ImageError, open_image_file
from site_adapter.progress import track_progress
from site_adapter.sqlite import open_transaction

_DECODER_VERSION = 2
"""Increment this whenever a file would decode to different pixels, to invalidate older embeddings."""
_SCHEMA = "create table if not exists embeddings (content blob primary key, vector blob not null);"
type _FileFunction = Callable[[ImageEmbedder, Path], Any]
type _Job = Callable[[ImageEmbedder, Sequence[Path]], list[Any]]
type _JobMapper = Callable[[_Job, Sequence[Sequence[Path]]], Iterator[list[Any]]]

_HASH_CHUNK_SIZE = 32
_EMBED_CHUNK_SIZE = 4  # the cache is written after each chunk


class EmbeddingCache:
    """One SQLite file for each embedder, keyed by file content. A killed run loses only the write in flight."""

    def __init__(self, directory: Path, embedder_digest: str) -> None:
        path = directory / f"{embedder_digest}-{_DECODER_VERSION}.sqlite"
        fix = "Delete it, and the images will be embedded again."
        self._open_transaction = partial(open_transaction, path, _SCHEMA, fix=fix)

    def read_vectors(self, keys: Iterable[bytes]) -> dict[bytes, Floats]:
        """Return the embeddings of those `keys` that are cached."""
        with self._open_transaction(writable=False) as connection:
            query = "select content, vector from embeddings where content = ?"
            rows = (row for key in keys for row in connection.execute(query, (key,)))
            return {key: np.frombuffer(vector, "<f4") for key, vector in rows}

    def write_vectors(self, vectors: Mapping[bytes, Floats]) -> None:
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
        with self._open_transaction(writable=True) as connection:
            connection.executemany("insert or replace into embeddings values (?, ?)", rows)


@dataclass(frozen=True)
class ImageEmbeddings:
    vectors: Floats
    """float32, with shape (images, width). The row of an image with a fault is NaN."""
    faults: list[str | None]
    computed_count: int
    """The number of rows whose embedding was not cached."""


def embed_images(
    paths: Sequence[Path], embedder: ImageEmbedder, cache: Path, scheduler: str | None = None
) -> ImageEmbeddings:
    """Embed each image on local threads, or on the Dask cluster at `scheduler`. `cache` is a directory."""
    require_extra("xray", "pydicom", "PIL", "imagecodecs")
    paths = [path.absolute() for path in paths]  # a cluster's workers have other working directories
    vectors = np.full((len(paths), embedder.width), np.nan, np.float32)
    faults: list[str | None] = [None] * len(paths)
    computed_count = 0
    store = EmbeddingCache(cache, embedder.digest)
    with _open_mapper(embedder, scheduler) as map_job:
        uncached_rows = defaultdict(list)
        for start, keys in _map_chunks(map_job, _hash_file, paths, _HASH_CHUNK_SIZE, "Reading images"):
            cached = store.read_vectors(key for key in keys if isinstance(key, bytes))
            for row, key in enumerate(keys, start):
                if isinstance(key, str):
                    faults[row] = key
                    if scheduler and key == MISSING and paths[row].exists():
                        raise UsageError(
                            f"A worker of the scheduler {scheduler} cannot find an image that exists here. "
                            "Mount the images at the same paths on every worker."
                        )
                elif key in cached:
                    vectors[row] = cached[key]
                else:
                    uncached_rows[key].append(row)
        row_groups = list(uncached_rows.values())
        distinct_paths = [paths[rows[0]] for rows in row_groups]
        for start, results in _map_chunks(map_job, _embed_file, distinct_paths, _EMBED_CHUNK_SIZE, "Embedding"):
            store.write_vectors(dict(result for result in results if not isinstance(result, str)))
            for index, result in enumerate(results, start):
                rows = row_groups[index]
                if isinstance(result, str):
                    for row in rows:
                        faults[row] = result
                else:
                    vectors[rows] = result[1]
                    computed_count += len(rows)
    return ImageEmbeddings(vectors, faults, computed_count)


def _open_mapper(embedder: ImageEmbedder, scheduler: str | None) -> AbstractContextManager[_JobMapper]:
    if scheduler is None:
        # Threads are sufficient: hashing, decoding, resizing and inference all release the GIL.
        return nullcontext(lambda job, chunks: prefetch_map(partial(job, embedder), chunks))
    require_extra("cluster", "distributed")
    from site_adapter.images.cluster import connect_cluster

    return connect_cluster(embedder, scheduler)


def _map_chunks(
    map_job: _JobMapper, function: _FileFunction, paths: Sequence[Path], chunk_size: int, label: str
) -> Iterator[tuple[int, list[Any]]]:
    """Yield each chunk's first index, and the result of `function` or the fault for each of its files, in order."""
    starts = range(0, len(paths), chunk_size)
    results = map_job(partial(_apply_to_files, function), [paths[start : start + chunk_size] for start in starts])
    yield from zip(track_progress(starts, label), results, strict=True)


def _apply_to_files(function: _FileFunction, embedder: ImageEmbedder, paths: Sequence[Path]) -> list[Any]:
    results = []
    for path in paths:
        try:
            results.append(function(embedder, path))
        except ImageError as error:
            results.append(str(error))
    return results


def _hash_file(_: ImageEmbedder, path: Path) -> bytes:
    with open_image_file(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def _embed_file(embedder: ImageEmbedder, path: Path) -> tuple[bytes, Floats]:
    """Return the digest and the embedding. The bytes are hashed again, in case the file was replaced meanwhile."""
    from site_adapter.images.decoding import decode_image

    with open_image_file(path) as file:
        content = file.read()
    vector = embedder.embed(decode_image(io.BytesIO(content)))
    if not np.isfinite(vector).all():
        raise ImageError(UNREADABLE)
    return hashlib.sha256(content).digest(), vector
