"""Builds the nodes of an extract at one cutoff. `checking.py` checks them afterwards."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from bundle.arrays import Floats
from bundle.task import Task
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.cutoff import Cutoff, ExtractSpan
from site_adapter.features.cohort.images import ImageSettings, embed_node_images, list_images
from site_adapter.features.cohort.nodes import SCORED, SET_ASIDE, list_candidates
from site_adapter.features.cohort.outcomes import find_not_at_risk
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.descriptions import collect_site_descriptions
from site_adapter.features.node_codes import NodeCodes, build_edge_windows, collect_node_codes
from site_adapter.features.values import compute_comparators, compute_feature_values, compute_subgroups

_IS_SCORED = pl.col("status") == SCORED


@dataclass(frozen=True)
class BuildResult:
    """A dataset without labels, and the codes from which its code groups were built."""

    dataset: NodeDataset
    codes: NodeCodes


def build_dataset(
    extract: Extract, task: Task, span: ExtractSpan, codes_from: timedelta, image_settings: ImageSettings | None
) -> BuildResult:
    """Build the nodes and their features. `codes_from` is the start of the model's codes, relative to admission."""
    candidates, embeddings = _list_embedded_candidates(extract, task, span.cutoff, image_settings)
    nodes = candidates.filter(_IS_SCORED)
    starts = [*extract.site.edges.windows, codes_from, *task.code_starts]
    all_codes, model_codes = collect_task_codes(extract, task, nodes, starts)
    # These have large intermediate results, so they are built before the feature values.
    history = model_codes.build_history(codes_from)
    windows = build_edge_windows(extract, nodes, model_codes)
    values, result_counts = compute_feature_values(extract, task, nodes, all_codes)
    # In pandas, a stay without a patient has the index -1.
    indices = pl.col("patient", "stay").fill_null(-1).cast(pl.Int64)
    candidate_table = candidates.with_columns(indices).to_pandas()
    is_scored = (candidates["status"] == SCORED).to_numpy()
    node_table = (candidate_table if is_scored.all() else candidate_table[is_scored]).reset_index(drop=True)
    node_table["result_count"] = result_counts
    dataset = NodeDataset(
        candidates=candidate_table,
        nodes=node_table,
        values=values,
        images=embeddings,
        windows=windows,
        history=history,
        not_at_risk=find_not_at_risk(extract, task, nodes),
        labels={},
        subgroups=compute_subgroups(extract, task, nodes),
        comparators=compute_comparators(extract, task, nodes, all_codes),
        descriptions=collect_site_descriptions(extract, span.cutoff.known_until),
        span=span,
    )
    return BuildResult(dataset, model_codes)


def collect_task_codes(
    extract: Extract, task: Task, nodes: pl.DataFrame, starts: Iterable[timedelta]
) -> tuple[NodeCodes, NodeCodes]:
    """Return all codes, which the features read, and those within `task.first_codes`, which the model reads."""
    all_codes = collect_node_codes(extract, nodes, starts)
    if not task.first_codes:
        return all_codes, all_codes
    return all_codes, collect_node_codes(extract, nodes, all_codes.starts, task.first_codes)


def _list_embedded_candidates(
    extract: Extract, task: Task, cutoff: Cutoff, settings: ImageSettings | None
) -> tuple[pl.DataFrame, Floats]:
    """Return every candidate with its status, and the image embedding of each one that gets a risk."""
    has_images = task.image_features.keys() - extract.site.absent
    images = list_images(extract, task, cutoff.known_until) if has_images else None
    candidates = list_candidates(extract, task, images, cutoff)
    scored_indices = (candidates["status"] == SCORED).arg_true()
    embeddings = np.full((len(scored_indices), settings.embedder.width if settings else 0), np.nan, np.float32)
    if images is None or settings is None:
        return candidates, embeddings
    image_indices = candidates["film"].gather(scored_indices)
    has_image = image_indices.is_not_null()
    embeddings[has_image.to_numpy()], faults = embed_node_images(extract, images[image_indices.drop_nulls()], settings)
    candidate_faults = faults.clear(len(candidates)).scatter(scored_indices.filter(has_image), faults)
    candidates = candidates.with_columns(status=pl.coalesce(SET_ASIDE + pl.lit(candidate_faults), "status"))
    return candidates, embeddings[candidate_faults.gather(scored_indices).is_null().to_numpy()]
