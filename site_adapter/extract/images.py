"""Reads the `images` table, and interprets its paths and embeddings."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from bundle.arrays import Floats
from site_adapter.config.site import Site
from site_adapter.extract.availability import select_events
from site_adapter.extract.events import apply_event_rules, match_events
from site_adapter.extract.reader import ExtractReader
from site_adapter.extract.schema import IMAGES_SCHEMA, concat_rows
from site_adapter.extract.source_table import Rule, match_nulls
from site_adapter.extract.stay_index import StayIndex

_MAX_MISSING_PATH_SHARE = 0.2  # as for images that cannot be decoded


def read_images(reader: ExtractReader, stay_index: StayIndex) -> pl.DataFrame:
    """Read the list of images, without opening any."""
    parts = []
    for table in reader.open_tables("images"):
        if events := match_events(table, stay_index):
            texts = {name: table.get_text(name) for name in ("path", "embedding", "embedder")}
            apply_event_rules(events, requires_time=True)
            lacks_path, problem = match_nulls(texts["path"]), "The row names no file."
            table.apply_rules(
                [Rule(lacks_path, "image-unusable", "path", problem, error_share=_MAX_MISSING_PATH_SHARE)]
            )
            parts.append(select_events(events, **texts))
            table.close()
    return concat_rows(parts, IMAGES_SCHEMA)


def resolve_image_paths(site: Site, names: Iterable[str]) -> list[Path]:
    return [site.directory / name.replace("\\", "/") for name in names]


def parse_embedding(text: str, width: int) -> Floats | None:
    """Parse a JSON list of `width` finite numbers, not all zero. Return None for anything else.

    >>> parse_embedding("[0, 1.5]", 2).tolist(), parse_embedding("[0, 1.5]", 3)
    ([0.0, 1.5], None)
    """
    try:
        vector = np.array(json.loads(text), np.float32)
    except ValueError, TypeError:
        return None
    return vector if vector.shape == (width,) and np.isfinite(vector).all() and vector.any() else None
