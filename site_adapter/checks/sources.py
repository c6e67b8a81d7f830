"""Checks that the extract has every column and table that the task needs, and that its rows are available in time."""

import pandas as pd
import polars as pl

from bundle.errors import suggest_choice
from bundle.task import Task
from site_adapter.clinical.code_systems import get_system_family, normalize_system
from site_adapter.extract.source_table import SYSTEMATIC_FAULT_SHARE
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.nodes import SCORED, find_missing_cohort_values
from site_adapter.features.cohort.queries import collect_query
from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import Severity

_MAX_TIED_NODES = 50  # a small extract may be of one ward round


def check_columns(extract: Extract, task: Task) -> None:
    """Report the missing columns of `stays` that required features or the cohort read."""
    stays = extract.stays
    collector = extract.collector
    ready_features = [*stays.ready.numbers.columns, *stays.ready.texts.columns] if stays.ready else []
    required_by = {
        column: f"the feature '{name}'"
        for name, (column, feature) in task.column_features.items()
        if feature.required and name not in ready_features
    }
    for column, dependent in (required_by | dict.fromkeys(task.cohort, "the cohort")).items():
        if not (column in stays.numbers or column in stays.texts or collector.has_errors("patients", "features")):
            problem = t"No such column, and {dependent} needs it."
            if column == "age":
                problem += t" It can also come from born_at."
            file = next((source.file for source in extract.site.tables.stays), None)
            collector.add("error", "column-missing", "stays", problem, column=column, file=file)
    if task.schedule and ready_features and stays.ready and "predicted_at" not in stays.ready.core:
        problem = t"A stay's ready-made features serve all its predictions, so they must say when they were made."
        collector.add("error", "column-missing", "features", problem, column="predicted_at")


def check_sources(extract: Extract, task: Task) -> None:
    """Report missing or empty tables, and unknown names in `edges.from`."""
    stays = extract.stays
    collector = extract.collector
    needs_images = any(feature.required for feature in task.image_features.values()) or task.anchor == "each_image"
    if needs_images and "images" not in extract.named_tables:
        collector.add("error", "table-missing", "images", "site.yaml names no source for it.")
    for table in {f"events.{name}" for name in task.events} - extract.named_tables:
        problem = t"Predictions count from '{task.anchor}', and site.yaml names no source for it under `events:`."
        collector.add("error", "table-missing", table, problem)
    for counts in collector.row_counts:
        if not counts.read and counts.table in ("measurements", "codes", "patients", "features", "images"):
            collector.add("error", "table-empty", counts.table, "There is no row.", file=counts.source)
    systems = {name for code in extract.codes for name in (code.system, get_system_family(code.system))}
    for name in extract.site.edges.sources:
        is_known = normalize_system(name) in systems or name in stays.texts or name in stays.numbers
        if not (is_known or collector.has_errors("codes")):
            suggestion = suggest_choice(name, sorted(systems))
            problem = t"`edges.from` names '{name}', which is no code system or column here. {suggestion}"
            collector.add("error", "codes-none", "codes", problem)


def check_extract_end(extract: Extract) -> None:
    if end := extract.site.end:
        stays = extract.stays.core
        row_ids = stays["row_id"].filter(stays["admitted_at"] > end).to_numpy()
        problem = "The stay starts after `extract_end`, so only a daily run scores it, and its outcomes are not read."
        extract.collector.add_rows("warning", "time-past-end", "stays", "admitted_at", problem, row_ids)


def check_cohort(extract: Extract, task: Task, candidates: pd.DataFrame) -> None:
    """Report stays without a value in a cohort column, and a cohort without any node."""
    for column, is_missing in find_missing_cohort_values(extract.stays, task).items():
        problem = t"The cohort is defined by this value, so the stay is set aside."
        row_ids = extract.stays.core["row_id"].filter(is_missing).to_numpy()
        severity: Severity = "error" if len(row_ids) / len(is_missing) > SYSTEMATIC_FAULT_SHARE else "warning"
        extract.collector.add_rows(severity, "cohort-undecided", "stays", column, problem, row_ids)
    end = extract.site.end
    is_after_end = end and len(candidates) and candidates.admitted_at.min() > end  # `check_extract_end` reports that
    if not ((candidates.status == SCORED).any() or is_after_end):
        counts = candidates.status.value_counts().items()
        reasons = ", ".join(f"{count:,} {status}" for status, count in counts) or "none is admitted by then"
        problem = t"No stay gets a risk ({reasons})."
        extract.collector.add("warning", "cohort-empty", "stays", problem, count=len(candidates))


def check_codes(extract: Extract, dataset: NodeDataset) -> None:
    """Report a dataset in which no node has a code."""
    if any(window.indicator_matrix.nnz for window in dataset.windows) or extract.collector.has_errors("codes"):
        return
    problem = t"No stay has a code by its prediction time, so risks rest on each patient's own features."
    if billed_count := extract.code_rows["billed"].sum():
        problem += t" {billed_count:,} codes have no time or are billing codes, so they count only from discharge."
    elif code_count := len(extract.code_rows):
        problem += t" All {code_count:,} codes come too late, or are older than the look-back."
    extract.collector.add("warning", "codes-none", "codes", problem, count=len(dataset))


def check_timing(extract: Extract, nodes: pl.DataFrame) -> None:
    """Report how predictions relate to billing codes, to each other's times, and to ready-made features."""
    collector = extract.collector
    last_predictions = nodes.lazy().group_by("stay").agg(pl.max("predicted_at"))
    billed = extract.code_rows.lazy().filter("billed").join(last_predictions, "stay", build_side="force_right")
    counts = billed.select(pl.len(), (pl.col("available") <= pl.col("predicted_at")).sum())
    billed_count, used_count = collect_query(counts, len(extract.code_rows)).row(0)
    if withheld_count := billed_count - used_count:
        problem = (
            t"{withheld_count:,} codes count from their stay's discharge, so its own prediction does not use them."
        )
        collector.add("note", "codes-withheld", "codes", problem, count=withheld_count)
    if used_count:
        problem = t"Predictions rely on {used_count:,} codes of their own stay that are only assigned at discharge."
        collector.add("warning", "codes-at-discharge", "codes", problem, count=used_count)
    tied_count = nodes.select(pl.col("predicted_at").rle().struct["len"].max()).item()
    if tied_count > max(len(nodes) / 2, _MAX_TIED_NODES):
        problem = t"{tied_count:,} predictions share one time. None of them is earlier, so none is another's neighbour."
        collector.add("warning", "times-alike", "stays", problem, column="admitted_at", count=tied_count)
    if extract.stays.ready:
        problem = t"The features are ready-made: timing unverified."
        collector.add("warning", "timing-unverified", "features", problem, count=len(nodes))


def check_ready_made_times(extract: Extract, nodes: pd.DataFrame) -> None:
    ready = extract.stays.ready
    if ready and "predicted_at" in ready.core:
        rows = ready.core[nodes.stay.to_numpy()]
        row_ids = rows["row_id"].filter(rows["predicted_at"] > pl.from_pandas(nodes.predicted_at)).to_numpy()
        problem = "The features were made after the task's prediction time."
        extract.collector.add_rows("error", "time-order", "features", "predicted_at", problem, row_ids)
