"""Selects and embeds the image that each node reads. An unusable image never gets an embedding."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from bundle.arrays import Floats
from bundle.image import ImageEmbedder
from bundle.task import Task
from site_adapter.extract.images import parse_embedding, resolve_image_paths
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import collect_query, join_by_patient, select_stay_periods
from site_adapter.findings import FindingCollector, Severity
from site_adapter.images.faults import OTHER_VIEWS

_MAX_OTHER_VIEW_SHARE = 0.9  # an archive may be mostly laterals and other organs, but not entirely
_MAX_UNREADABLE_SHARE = 0.2  # more indicate a fault in the export


@dataclass(frozen=True)
class ImageSettings:
    """How to embed images."""

    embedder: ImageEmbedder
    cache: Path
    scheduler: str | None = None
    sample: int | None = None
    """Embed only about this many images, to check them."""


def list_images(extract: Extract, task: Task, as_of: datetime | None) -> pl.DataFrame:
    """Return a row for each stay and each image visible to it, with the `fault` that the image's header shows.

    The rows are in order of availability, and the column `film` is their index.
    """
    (feature,) = task.image_features.values()
    time = pl.col("time")
    query = (
        join_by_patient(extract.images, select_stay_periods(extract))
        .filter(time >= pl.col("admitted_at") - feature.look_back, pl.col("available") <= (as_of or datetime.max))
        .remove(
            (time > pl.col("discharged_at"))
            | (time >= pl.col("superseded_at"))
            | (pl.col("row_stay") != pl.col("stay"))
        )
        .select(
            "stay", "time", "row_id", "path", "embedding", "embedder", pl.max_horizontal("available", "admitted_at")
        )
        .sort("available", "time", "path", "row_id", "stay")
        .unique(["stay", "path"], keep="first", maintain_order=True)
        .with_row_index("film")
    )
    images = collect_query(query, len(extract.images))
    paths = images.filter(pl.col("embedding").is_null())["path"].unique(maintain_order=True)
    faults = pl.Series(dtype=pl.String)
    if len(paths):
        from site_adapter.images.headers import scan_headers

        faults = pl.Series(scan_headers(resolve_image_paths(extract.site, paths)).fault).cast(pl.String)
    header_fault = pl.col("path").replace_strict(paths, faults, default=None, return_dtype=pl.String)
    images = images.with_columns(fault=pl.when(pl.col("embedding").is_null()).then(header_fault))
    _report_faults(extract.collector, images)
    return images


def attach_images(nodes: pl.DataFrame, images: pl.DataFrame) -> pl.DataFrame:
    """Add `film_fault`, `film_path` and, unless the nodes have it, `film`: the latest image by `predicted_at`."""
    if "film" not in nodes:
        latest = (
            images.remove(pl.col("fault").is_in(OTHER_VIEWS))
            .select("stay", "film", "time", "available")
            .join(nodes.select("stay", "node_id", "predicted_at"), "stay")
            .filter(pl.col("available") <= pl.col("predicted_at"))
            .group_by("node_id")
            .agg(pl.col("film").sort_by("time", "film").last())
        )
        nodes = nodes.join(latest, "node_id", "left", maintain_order="left")
    details = images.select("film", film_fault="fault", film_path="path")
    return nodes.join(details, "film", "left", maintain_order="left").cast({"film": pl.Int64})


def embed_node_images(extract: Extract, images: pl.DataFrame, settings: ImageSettings) -> tuple[Floats, pl.Series]:
    """Return each image's embedding and fault. A row is NaN if it has a fault, or is outside the sample."""
    from site_adapter.images.embedding import embed_images

    embedder = settings.embedder
    vectors = np.full((len(images), embedder.width), np.nan, np.float32)
    faults = pl.repeat(None, len(images), dtype=pl.String, eager=True)
    foreign_indices = []
    for index, (text, digest) in enumerate(images.select("embedding", "embedder").iter_rows()):
        if text is None:
            continue
        vector = parse_embedding(text, embedder.width)
        if vector is None or digest != embedder.digest:
            foreign_indices.append(index)
        else:
            vectors[index] = vector
    if foreign_indices:
        faults.scatter(foreign_indices, "embedding from another embedder")
        problem = t"The embedding is not {embedder.width:,} numbers with `embedder` {embedder.digest}."
        row_ids = images["row_id"].gather(foreign_indices)
        extract.collector.add_rows("error", "embedding-foreign", "images", "embedding", problem, row_ids.to_numpy())
    indices = images["embedding"].is_null().arg_true().to_numpy()
    if settings.sample:
        indices = indices[:: max(len(indices) // settings.sample, 1)]
    if len(indices):
        paths = resolve_image_paths(extract.site, images["path"].gather(indices))
        embedded = embed_images(paths, embedder, settings.cache, settings.scheduler)
        vectors[indices] = embedded.vectors
        faults.scatter(indices, pl.Series(embedded.faults, dtype=pl.String))
        _report_faults(extract.collector, images.with_columns(fault=faults)[indices])
    return vectors, faults


def _report_faults(collector: FindingCollector, images: pl.DataFrame) -> None:
    for fault, row_ids in images.drop_nulls("fault").group_by("fault").agg("row_id").sort("fault").iter_rows():
        severity: Severity = "note" if fault in OTHER_VIEWS else "warning"
        max_share = _MAX_OTHER_VIEW_SHARE if fault in OTHER_VIEWS else _MAX_UNREADABLE_SHARE
        if len(row_ids) > max(max_share * len(images), 1):
            severity = "error"
        collector.add_rows(severity, "image-unusable", "images", "path", t"The film is set aside: {fault}.", row_ids)
