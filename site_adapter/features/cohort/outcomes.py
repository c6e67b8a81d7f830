"""Computes each node's outcome labels as they were known at a cutoff. An unresolved outcome is pending, never 0."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated, NamedTuple, Self

import numpy as np
import pandas as pd
import polars as pl
from pydantic import Field

from bundle.arrays import Floats, Integers, Mask
from bundle.outcomes import (
    ColumnOutcome,
    DeathOutcome,
    DischargeOutcome,
    EventOutcome,
    Outcome,
    ReadmissionOutcome,
    ThresholdOutcome,
)
from bundle.task import Task
from site_adapter.clinical.code_groups import get_icd10_category
from site_adapter.clinical.code_systems import FAMILIES
from site_adapter.config.warehouse import DIED_IN_HOSPITAL, DIED_IN_STAY
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import (
    ROW_INDEX,
    collect_query,
    is_true,
    is_valid_at,
    join_by_patient,
    to_node_frame,
)

NOT_AT_RISK = "not at risk"
_MIN_RESOLVED_SHARE = 0.95
_MIN_PERIOD_NODES = 20

_ADMITTED_AT = pl.col("admitted_at")
_PREDICTED_AT = pl.col("predicted_at")
_DISCHARGED_AT = pl.col("discharged_at")
_DIED_AT = pl.col("died_at")


@dataclass(frozen=True)
class Labels:
    """One outcome's label for each node."""

    values: Floats
    """1 or 0. NaN where pending, unknown, not at risk, before `outcomes_from` or on the other branch."""
    pending: Mask
    unknown_reason: Annotated[str | None, Field(alias="unknown")] = None
    """Why no node has a value, if the site cannot determine this outcome at all."""

    @classmethod
    def create_unknown(cls, node_count: int, reason: str | None) -> Self:
        return cls(np.full(node_count, np.nan), np.zeros(node_count, bool), reason)

    def __getitem__(self, rows: Mask | Integers | slice) -> Labels:
        return Labels(self.values[rows], self.pending[rows], self.unknown_reason)

    @property
    def known(self) -> Mask:
        return ~np.isnan(self.values)


class _LabelRule(NamedTuple):
    """Expressions over the nodes that define an outcome."""

    value: pl.Expr
    final_at: pl.Expr
    delay: timedelta | None = None
    """If `final_at` depends on the discharge, how long after it the value is final."""


def find_not_at_risk(extract: Extract, task: Task, nodes: pl.DataFrame) -> dict[str, Mask]:
    """Return, for each outcome, a mask of the nodes that had died or had the event by their prediction time."""
    is_dead = is_true((pl.col("left_dead") & (_DISCHARGED_AT <= _PREDICTED_AT)) | (_DIED_AT <= _PREDICTED_AT))
    masks = {}
    for name, outcome in task.outcomes.items():
        if outcome.kind == "column":
            masks[name] = np.zeros(len(nodes), bool)
            continue
        masks[name] = nodes.select(is_dead).to_series().to_numpy(writable=True)
        if len(events := extract.events[f"outcomes.{name}"]):
            first_time = _find_first_times(events, nodes, pl.col("time") >= _ADMITTED_AT, _PREDICTED_AT)
            masks[name] |= first_time.is_not_null().to_numpy()
    return masks


def compute_labels(extract: Extract, task: Task, nodes: pd.DataFrame, cutoff: datetime) -> dict[str, Labels]:
    """Return the labels of a `NodeDataset`'s `nodes`, from the rows that were available at `cutoff`."""
    frame = to_node_frame(nodes)
    site = extract.site
    not_at_risk = find_not_at_risk(extract, task, frame)
    is_unrecorded = (
        (frame["predicted_at"] < site.to_utc(site.outcomes_from)).to_numpy() if site.outcomes_from else False
    )
    ends = pl.col("discharged_at", "died_at")
    frame = frame.with_columns(pl.when(ends <= cutoff).then(ends))
    labels: dict[str, Labels] = {}
    for name, declared in task.outcomes.items():
        warehouse_column = site.source.columns.get(task.outcome_columns.get(name, "")) if site.source else None
        # An outcome column that site.yaml maps to one of these is judged by all records of death.
        is_death = warehouse_column in (DIED_IN_STAY, DIED_IN_HOSPITAL)
        outcome = DeathOutcome(kind="death", given=declared.given) if is_death else declared
        if reason := _describe_missing_source(extract, task, name, outcome):
            labels[name] = Labels.create_unknown(len(frame), reason)
            continue
        if warehouse_column == DIED_IN_STAY:
            outcome_nodes = frame.with_columns(in_hospital_until="in_stay_until")
        else:
            outcome_nodes = frame
        values, pending = _evaluate_outcome(extract, task, name, outcome, outcome_nodes, cutoff)
        is_excluded = not_at_risk[name] | is_unrecorded
        labels[name] = Labels(np.where(pending | is_excluded, np.nan, values), pending & ~is_excluded)
        if outcome.branch:
            parent = labels[outcome.branch[0]]
            values = np.where(parent.values == outcome.branch[1], labels[name].values, np.nan)
            labels[name] = replace(parent, values=values, pending=parent.pending | labels[name].pending)
    return labels


def _describe_missing_source(extract: Extract, task: Task, name: str, outcome: Outcome) -> str | None:
    match outcome.kind:
        case "column" if task.outcome_columns[name] not in extract.stays.texts:
            column = task.outcome_columns[name]
            reason = f"stays has no column '{column}'"
            if extract.site.source and not extract.site.tables.stays:
                death_column = DIED_IN_HOSPITAL if extract.site.source.has_other_stays else DIED_IN_STAY
                reason += (
                    ". Name the warehouse's column for it under `source:`. If it means a death in hospital, that is "
                    f"`columns: {{{column}: {death_column}}}`"
                )
            return reason
        case "event" if name not in extract.outcomes_with_events:
            return "it has no source under `outcomes:` whose rows belong to these patients"
        case "threshold" if name not in extract.outcomes_with_events:
            return "there is no result of its measurement"
        case "death" if not extract.stays.has_deaths:
            return "neither stays nor patients has the column 'died_at', and no stay has `died_in_stay`"
    return None


def _evaluate_outcome(
    extract: Extract, task: Task, name: str, outcome: Outcome, nodes: pl.DataFrame, cutoff: datetime
) -> tuple[Floats, Mask]:
    """Return each node's value, and whether it is pending."""
    rule = _build_label_rule(extract, task, name, outcome, nodes, cutoff)
    is_known = ~_is_undeterminable(extract, outcome, nodes, cutoff)
    result = nodes.select(
        value=pl.when(is_known).then(rule.value.cast(pl.Float64)),
        pending=is_known & ~is_true(rule.final_at <= cutoff),
        is_known=is_known,
    )
    pending = result["pending"].to_numpy()
    if rule.delay is not None:
        resolvable_count = int((nodes["predicted_at"] + rule.delay <= cutoff).sum())
        is_late = np.arange(len(nodes)) >= _count_resolved_nodes(pending, resolvable_count)
        pending = pending | (is_late & result["is_known"].to_numpy())
    return result["value"].to_numpy(), pending


def _build_label_rule(
    extract: Extract, task: Task, name: str, outcome: Outcome, nodes: pl.DataFrame, cutoff: datetime
) -> _LabelRule:
    match outcome:
        case ColumnOutcome(known_after=delay):
            answers = pl.lit(extract.stays.texts[task.outcome_columns[name]].gather(nodes["stay"]))
            return _LabelRule(answers.replace_strict({"yes": 1, "no": 0}, default=None), _DISCHARGED_AT + delay, delay)
        case DischargeOutcome(within=within, after=after):
            end = _PREDICTED_AT + (within or after)
            has_left = is_true(pl.min_horizontal(_DISCHARGED_AT, _DIED_AT) <= end)
            return _LabelRule(has_left if within else ~has_left, end)
        case ReadmissionOutcome(within=within):
            is_readmitted, awaits_diagnosis = _find_readmissions(extract, outcome, nodes, cutoff)
            value = pl.when(~is_true(pl.col("in_stay_until") >= _DIED_AT)).then(is_readmitted)
            return _LabelRule(value, pl.when(~awaits_diagnosis).then(_DISCHARGED_AT + within), within)
        case DeathOutcome(within=within):
            end = _PREDICTED_AT + within if within else pl.col("in_hospital_until")
            return _LabelRule(is_true(end >= _DIED_AT), end, None if within else timedelta(0))
        case EventOutcome(within=within) | ThresholdOutcome(within=within):
            events = extract.events[f"outcomes.{name}"]
            # An earlier event that was recorded late: the node was scored, but was never at risk.
            is_earlier = pl.col("time").is_between(_ADMITTED_AT, _PREDICTED_AT)
            is_decidable = _find_first_times(events, nodes, is_earlier, pl.lit(cutoff)).is_null()
            if isinstance(outcome, ThresholdOutcome) and outcome.unmeasured == "unknown":
                results = extract.results[outcome.measurement]
                is_decidable &= _find_first_times_in_horizon(results, nodes, within, cutoff).is_not_null()
            has_event = _find_first_times_in_horizon(events, nodes, within, cutoff).is_not_null()
            end = _PREDICTED_AT + within if within else _DISCHARGED_AT
            return _LabelRule(pl.when(is_decidable).then(has_event), end, None if within else timedelta(0))


def _is_undeterminable(extract: Extract, outcome: Outcome, nodes: pl.DataFrame, cutoff: datetime) -> pl.Expr:
    """Match the nodes whose outcome depends on a discharge or death that occurred at an unrecorded time."""
    horizon = outcome.within if isinstance(outcome, DeathOutcome | EventOutcome | ThresholdOutcome) else None
    lacks_time = is_true(pl.col("never_closed") & (pl.col("next_admitted_at") <= cutoff) & (horizon is None))
    if isinstance(outcome, DeathOutcome) and nodes["death_undated"].any():
        last_admissions = extract.stays.core.select(
            pl.when(cutoff >= _ADMITTED_AT).then(_ADMITTED_AT).max().over("patient")
        )
        last_admitted_at = pl.lit(last_admissions.to_series().gather(nodes["stay"]))
        end = _PREDICTED_AT + horizon if horizon else pl.col("in_hospital_until")
        lacks_time |= pl.col("death_undated") & ~is_true(last_admitted_at > end)
    return lacks_time


def _count_resolved_nodes(pending: Mask, resolvable_count: int) -> int:
    """Count the nodes up to the last period that is 95% resolved. In later ones, short stays are over-represented."""
    end = resolvable_count
    period = max(_MIN_PERIOD_NODES, end // 100)
    while end > 0 and pending[max(end - period, 0) : end].mean() > 1 - _MIN_RESOLVED_SHARE + 1e-9:
        end -= period
    return end


def get_event_column(outcome: str) -> str:
    return f"event_at.{outcome}"


def find_event_times(extract: Extract, task: Task, nodes: pd.DataFrame, cutoff: datetime) -> pd.DataFrame:
    """Return, by node id, the next occurrence of each outcome that has a time, in its `get_event_column`."""
    frame = to_node_frame(nodes)
    times = pd.DataFrame(index=nodes.node_id)
    for name, outcome in task.outcomes.items():
        if isinstance(outcome, DeathOutcome):
            times[get_event_column(name)] = nodes.died_at.where(nodes.died_at <= cutoff).to_numpy()
        elif isinstance(outcome, EventOutcome | ThresholdOutcome):
            first_times = _find_first_times_in_horizon(
                extract.events[f"outcomes.{name}"], frame, outcome.within, cutoff
            )
            times[get_event_column(name)] = first_times.to_numpy()
    return times


def _find_first_times_in_horizon(
    rows: pl.DataFrame, nodes: pl.DataFrame, within: timedelta | None, cutoff: datetime
) -> pl.Series:
    end = _PREDICTED_AT + within if within else _DISCHARGED_AT
    return _find_first_times(rows, nodes, pl.col("time").is_between(_PREDICTED_AT, end, "right"), pl.lit(cutoff))


def _find_first_times(rows: pl.DataFrame, nodes: pl.DataFrame, condition: pl.Expr, known_at: pl.Expr) -> pl.Series:
    """Return, for each node, the time of its patient's first row that meets `condition` and is valid at `known_at`."""
    indexed = nodes.lazy().select("patient", _ADMITTED_AT, _PREDICTED_AT, _DISCHARGED_AT, node=ROW_INDEX)
    query = join_by_patient(rows, indexed).filter(condition, is_valid_at(known_at)).group_by("node").agg(pl.min("time"))
    first = collect_query(query, len(rows) + len(nodes))
    return first["time"].clear(len(nodes)).scatter(first["node"], first["time"])


def _find_readmissions(
    extract: Extract, outcome: ReadmissionOutcome, nodes: pl.DataFrame, cutoff: datetime
) -> tuple[pl.Expr, pl.Expr]:
    """Match the nodes that were readmitted, and those for which that depends on a diagnosis that is not yet coded."""
    stays = extract.stays
    is_planned = (
        is_true(pl.lit(stays.texts["planned"]) == "yes") if outcome.unplanned and "planned" in stays.texts else False
    )
    diagnoses = _find_principal_diagnoses(extract, cutoff) if outcome.same_diagnosis else None
    # With dates alone, a stay on the day of a discharge is a transfer, and one on the next day is a readmission.
    transfer_until = pl.max_horizontal(pl.col("discharged_at_from") + outcome.transfer_gap, _DISCHARGED_AT)
    is_transfer = transfer_until.cum_max().shift().over("patient") >= _ADMITTED_AT
    later_stays = (
        stays.core.lazy()
        .with_columns(is_planned=is_planned, diagnosis=pl.lit(diagnoses))
        .filter(pl.col("fault").is_null())
        .sort("patient", "admitted_at", "discharged_at", nulls_last=True, maintain_order=True)
        .remove(is_transfer | (_DIED_AT <= _ADMITTED_AT) | pl.col("is_planned") | (cutoff < _ADMITTED_AT))
        .select("patient", "admitted_at", "diagnosis", is_open=~is_true(cutoff >= _DISCHARGED_AT))
    )
    indexed = nodes.lazy().select("patient", "stay", "discharged_at", node=ROW_INDEX)
    in_horizon = _ADMITTED_AT.is_between(_DISCHARGED_AT, _DISCHARGED_AT + outcome.within, "right")
    returns = collect_query(join_by_patient(later_stays, indexed).filter(in_horizon), len(stays.core))
    uncoded = returns.clear()
    if diagnoses is not None:
        uncoded = returns.filter(pl.col("diagnosis").is_null(), "is_open")
        returns = returns.filter(pl.col("diagnosis") == diagnoses.gather(returns["stay"]))
    is_readmitted = ROW_INDEX.is_in(returns["node"].implode())
    return is_readmitted, ROW_INDEX.is_in(uncoded["node"].implode()) & ~is_readmitted


def _find_principal_diagnoses(extract: Extract, cutoff: datetime) -> pl.Series:
    """Return, for each stay, the ICD-10 category of the diagnosis with the lowest position."""
    categories = [
        get_icd10_category(code.system, code.code, extract.grouping) or code.code[:3]
        if code.system in FAMILIES["diagnoses"]
        else None
        for code in extract.codes
    ]
    rows = extract.code_rows
    principal = (
        rows.select(
            "stay", "position", "time", "available", category=pl.Series(categories, dtype=pl.String)[rows["code"]]
        )
        .drop_nulls(["stay", "category"])
        .filter(pl.col("available") <= cutoff)
        .sort("position", "time", "category", nulls_last=True)
        .unique("stay", keep="first")
    )
    return principal["category"].clear(len(extract.stays.core)).scatter(principal["stay"], principal["category"])
