"""Turns stays into candidate nodes, and gives each a status. A node is one stay at one prediction time."""

import numpy as np
import polars as pl

from bundle.task import Criterion, Task
from site_adapter.clinical.measurements import is_outside
from site_adapter.extract.stays import Stays
from site_adapter.extract.tables import Extract
from site_adapter.extract.zones import to_local
from site_adapter.features.cohort.cutoff import Cutoff
from site_adapter.features.cohort.images import attach_images
from site_adapter.features.cohort.prediction_times import expand_stays
from site_adapter.features.cohort.queries import ROW_INDEX, is_true
from site_adapter.text.parsing import normalize_text

SCORED = "scored"
NOT_YET_DUE = "not yet due"
SET_ASIDE = "set aside: "
MONTH_FORMAT = "%Y-%m"


def list_candidates(extract: Extract, task: Task, images: pl.DataFrame | None, cutoff: Cutoff) -> pl.DataFrame:
    """Return every node of every stay that is known at `cutoff`, with its `status`, in order of time."""
    stays = extract.stays.core.lazy().with_columns(stay=ROW_INDEX, status=_get_cohort_status(extract.stays, task))
    if cutoff.known_until:
        ends = pl.col("discharged_at", "died_at")
        stays = stays.with_columns(pl.when(ends <= cutoff.known_until).then(ends))
        stays = stays.remove(pl.col("admitted_at") > cutoff.known_until)
    nodes = expand_stays(stays.collect(engine="in-memory"), extract, task, images, cutoff)
    if images is not None:
        nodes = attach_images(nodes, images)
    nodes = nodes.with_columns(
        status=_get_node_status(nodes, extract, task, cutoff),
        predicted_at=pl.when(pl.col("fault").is_null()).then("predicted_at"),
    )
    return nodes.sort("predicted_at", "node_id", nulls_last=True)


def _get_node_status(nodes: pl.DataFrame, extract: Extract, task: Task, cutoff: Cutoff) -> pl.Expr:
    """Return the first reason why a node gets no risk, else SCORED."""
    predicted_at = pl.col("predicted_at")
    reasons: dict[str, pl.Expr] = {}
    if task.anchor == "each_image":
        reasons["no image"] = predicted_at.is_null()
    if task.anchor in task.events:
        reasons[f"no event: {task.anchor}"] = predicted_at.is_null()
    if task.anchor != "discharge":
        reasons["left before the prediction time"] = pl.min_horizontal("discharged_at", "died_at") <= predicted_at
    reasons[NOT_YET_DUE] = ~is_true(predicted_at <= cutoff.due_until)
    if skip_months := extract.site.skip_months:
        months = (to_local_month(nodes[name], extract.site.timezone) for name in ("admitted_at", "predicted_at"))
        is_skipped = (month.dt.strftime(MONTH_FORMAT).is_in(skip_months) for month in months)
        reasons["in a skipped month"] = pl.any_horizontal(is_skipped)
    return pl.coalesce(
        SET_ASIDE + pl.col("fault"),
        "status",
        *(pl.when(applies).then(pl.lit(reason)) for reason, applies in reasons.items()),
        *([SET_ASIDE + pl.col("film_fault")] if "film_fault" in nodes else []),
        pl.lit(SCORED),
    )


def to_local_month(times: pl.Series, zone: str) -> pl.Series:
    """Return the first instant of the local month of each UTC time."""
    return to_local(times, zone).dt.truncate("1mo")


def find_missing_cohort_values(stays: Stays, task: Task) -> dict[str, pl.Series]:
    """Return, for each column that defines the cohort, a mask of the valid stays that have no value."""
    return {
        column: values.is_null() & stays.core["fault"].is_null()
        for column, (values, criterion) in _get_cohort_columns(stays, task).items()
        if criterion.numeric or criterion.values
    }


def _get_cohort_columns(stays: Stays, task: Task) -> dict[str, tuple[pl.Series, Criterion]]:
    """Return the values and criterion of each cohort column. A missing column is reported by its own check."""
    return {
        column: (table[column], criterion)
        for column, criterion in task.cohort.items()
        if column in (table := stays.numbers if criterion.numeric else stays.texts)
    }


def _get_cohort_status(stays: Stays, task: Task) -> pl.Expr:
    """Return the status of each stay that is not in the cohort, and null for the others."""
    is_undecided = pl.any_horizontal(False, *find_missing_cohort_values(stays, task).values())
    meets_criteria = [
        _meets_criterion(values, stays.sides.get_column(column, default=None), criterion)
        for column, (values, criterion) in _get_cohort_columns(stays, task).items()
    ]
    return (
        pl.when(is_undecided)
        .then(pl.lit(f"{SET_ASIDE}no value to decide the cohort by"))
        .when(~pl.all_horizontal(True, *meets_criteria))
        .then(pl.lit("outside the cohort"))
    )


def _meets_criterion(values: pl.Series, sides: pl.Series | None, criterion: Criterion) -> pl.Series:
    if criterion.numeric:
        low = -np.inf if criterion.min is None else criterion.min
        high = np.inf if criterion.max is None else criterion.max
        is_out_of_range = is_outside(values.to_numpy(), None if sides is None else sides.to_numpy(), low, high)
        return values.is_not_null() & pl.Series(~is_out_of_range)
    included = set(map(normalize_text, criterion.values or ()))
    excluded = set(map(normalize_text, criterion.exclude or ()))
    rejected = [
        value
        for value in values.drop_nulls().unique()
        if normalize_text(value) in excluded or (included and normalize_text(value) not in included)
    ]
    return (~values.is_in(rejected)).fill_null(not included)
