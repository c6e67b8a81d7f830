"""Runs the checks on built nodes: all of them for an extract, and those that need no population for one patient."""

import pandas as pd
import polars as pl
import pyarrow as pa

from bundle.arrays import Mask
from bundle.schema import FeatureSchema
from bundle.task import Task
from site_adapter.checks import coverage, distributions, outcomes, sources
from site_adapter.extract.schema import TIMESTAMP
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import to_node_frame
from site_adapter.features.cohort.sampling import sample_one_node_per_stay
from site_adapter.features.dataset import NodeDataset
from site_adapter.pipeline.building import BuildResult
from site_adapter.pipeline.options import PipelineOptions

_RECORDED_SCHEMA = pl.Schema(
    {"stay_id": pl.String(), "patient_id": pl.String(), "predicted_at": TIMESTAMP, "neighbours": pl.Float64()}
)


def check_extract(
    extract: Extract, task: Task, schema: FeatureSchema | None, built: BuildResult, options: PipelineOptions
) -> dict[str, pd.DataFrame]:
    """Add findings to the extract's collector, and return the report's `features` and `coverage` tables."""
    dataset = built.dataset
    collector = extract.collector
    sources.check_columns(extract, task)
    sources.check_sources(extract, task)
    distributions.check_scales(extract, task, schema)
    distributions.check_unit_changes(extract, task)
    sources.check_cohort(extract, task, dataset.candidates)
    if dataset.span:
        coverage.check_feed_delays(collector, dataset.span.cutoff)
    if not options.live_time:
        sources.check_extract_end(extract)
    elif (recorded := _load_recorded_nodes(extract, options)) is not None:
        coverage.check_earlier_stays(extract, task, recorded)
        if options.reads_codes:  # stays may be counted from further back than codes
            codes_start = options.live_time + built.codes.starts[0]
            coverage.check_earlier_codes(extract, recorded.filter(pl.col("predicted_at") >= codes_start))
    if not len(dataset):
        return {}
    for name in task.image_features if options.image_settings else ():
        distributions.check_embeddings(collector, name, dataset.images, schema.features[name] if schema else None)
    nodes = to_node_frame(dataset.nodes)
    sources.check_timing(extract, nodes)
    sources.check_ready_made_times(extract, dataset.nodes)
    coverage.check_counted_feeds(extract, task, nodes, schema, is_fitted=options.plan is not None)
    coverage.check_look_backs(extract, task, nodes)
    sample, feed_masks = _sample_independent_nodes(task, built)
    outcomes.check_at_risk(extract, task, sample.not_at_risk)
    if options.reads_codes:
        sources.check_codes(extract, dataset)
    if options.outcomes == "unread":
        outcomes.check_event_sources(extract, task)
    distributions.check_features(extract, task, sample.nodes, sample.values, schema)
    coverage.check_subgroups(collector, sample.subgroups, feed_masks)
    return {
        "features": distributions.summarize_features(task, sample.values, schema),
        "coverage": coverage.check_coverage(extract, task, sample.nodes, feed_masks),
    }


def check_subgroup_coverage(extract: Extract, task: Task, built: BuildResult) -> None:
    """Run the one check of `check_extract` that depends on columns which are read only with the outcomes."""
    if len(built.dataset):
        sample, feed_masks = _sample_independent_nodes(task, built)
        coverage.check_subgroups(extract.collector, sample.subgroups, feed_masks)


def check_patient(
    extract: Extract, task: Task, schema: FeatureSchema, built: BuildResult, options: PipelineOptions
) -> None:
    """Add the findings about one patient's request to the extract's collector."""
    dataset = built.dataset
    sources.check_columns(extract, task)
    distributions.check_patient_scales(extract, task, schema)
    sources.check_ready_made_times(extract, dataset.nodes)
    # Only the latest prediction counts, since a stay's first predictions often precede its results.
    for name, (_, feature) in task.measured_features.items() if len(dataset) else ():
        if feature.required and name not in extract.site.absent and pd.isna(dataset.values[name].iloc[-1]):
            problem = t"The latest prediction has no value for '{name}', which the task requires."
            extract.collector.add("warning", "feature-empty", "measurements", problem, column=name)
    if (recorded := _load_recorded_nodes(extract, options)) is not None:
        coverage.check_earlier_stays(extract, task, recorded)
        if options.reads_codes and len(dataset):
            codes_start = dataset.nodes.admitted_at.max() + built.codes.starts[0]
            coverage.check_patient_earlier_codes(extract, recorded.filter(pl.col("predicted_at") >= codes_start))


def _load_recorded_nodes(extract: Extract, options: PipelineOptions) -> pl.DataFrame | None:
    """Return the recorded nodes of the extract's patients, under their merged ids too, or None if there are none."""
    if options.get_recorded_stays is None:
        return None
    patient_ids = extract.stays.core["patient_id"].drop_nulls().unique(maintain_order=True).to_list()
    recorded = options.get_recorded_stays([*patient_ids, *extract.stays.merged_ids])
    if recorded.empty:
        return None
    return pl.DataFrame({name: pa.array(recorded[name]) for name in _RECORDED_SCHEMA}).cast(_RECORDED_SCHEMA)


def _sample_independent_nodes(task: Task, built: BuildResult) -> tuple[NodeDataset, dict[coverage.Feed, Mask]]:
    """Return the nodes on which statistical checks run, and which of them have each feed."""
    feed_masks = coverage.compute_feed_masks(task, built.dataset.values, built.codes)
    rows = sample_one_node_per_stay(built.dataset.nodes) if task.schedule else slice(None)
    return built.dataset[rows], {feed: mask[rows] for feed, mask in feed_masks.items()}
