"""Checks that each feed covers every month and subgroup up to the present, and each look-back into the past.

Otherwise a count of 0, or the absence of a code, would mean "not exported" instead of "none". The `recorded` frames
have a row for each node that daily runs have scored: `stay_id`, `patient_id`, `predicted_at` and `neighbours`.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import ArrayLike
from scipy.special import bdtr, bdtrc

from bundle.arrays import Integers, Mask
from bundle.features import CountFeature, EarlierStaysFeature, Feature, HasCodeFeature
from bundle.schema import Encoding, FeatureSchema, NumberEncoding
from bundle.strict import format_duration
from bundle.task import Task
from site_adapter.clinical.code_systems import get_system_family
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.cutoff import Cutoff
from site_adapter.features.cohort.feed_schedule import COMMON_FEED_SHARE, MAX_HOLIDAY_LENGTH, MIN_MONITORED_SHARE
from site_adapter.features.cohort.nodes import MONTH_FORMAT, to_local_month
from site_adapter.features.cohort.queries import collect_query, get_earliest, join_by_patient, select_stay_periods
from site_adapter.features.node_codes import ADMISSION, NodeCodes
from site_adapter.features.values import normalize_listed_codes
from site_adapter.findings import FindingCollector, Severity, format_list

_DROP_P_VALUE = 1e-6
_BASELINE_P_VALUE = 1e-3
_OUTAGE_FRACTION = 0.1  # of the baseline share; a change of practice stays above this
_REDUCED_FRACTION = 0.6
_MIN_BASELINE_NODES = 5  # in a month that serves as the baseline
_MIN_BASELINE_FRACTION = 0.1  # of the busiest month's nodes
_BUSY_MONTH_STAYS = 20  # between two months with this many stays, an empty month is not chance
_MIN_MAJORITY_SHARE = 0.8
_MIN_AFFECTED_PATIENTS = 3  # one or two may have had their codes deleted
_MIN_EXPECTED_PATIENTS = 10  # with a row, at home's rate; the probability that none has one is then 1 in 20,000
_MAX_TRUNCATED_SHARE = 0.05  # of the nodes; the first days of any extract have a few truncated look-backs


class Feed(NamedTuple):
    """A feature or a code family, and the table that it is read from."""

    table: str
    name: str


def has_fallen(count: ArrayLike, total: ArrayLike, baseline: float, max_ratio: float) -> Mask:
    """Return whether `count` of `total` is significantly below the share `baseline`, and at most `max_ratio` times it.

    >>> has_fallen([2, 70], [100, 100], 0.8, 0.1).tolist()
    [True, False]
    """
    is_low = np.asarray(count, float) / np.asarray(total, float) <= max_ratio * baseline
    is_significant = bdtr(count, total, min(baseline, 0.99)) < _DROP_P_VALUE
    return np.asarray((baseline >= MIN_MONITORED_SHARE) & is_low & is_significant)


def is_recorded(feature: Feature, values: pd.Series) -> pd.Series:
    """Return whether each node has a row behind `feature`. Without one, a count is 0 and not missing."""
    return values > 0 if feature.kind == "count" else values.notna()


def compute_feed_masks(task: Task, values: pd.DataFrame, codes: NodeCodes) -> dict[Feed, Mask]:
    """Return which nodes have each feed. ICD-9 and ICD-10 are one feed, since one replaced the other."""
    masks = {}
    for name, column in values.items():
        feature = task.features[name]
        if feature.source != "codes" and feature.kind not in ("formula", "earlier_stays"):  # those are derived
            masks[Feed(feature.source, name)] = is_recorded(feature, column).to_numpy()
    families = np.array([get_system_family(code.system) for code in codes.codes])
    current_stay = codes.select_period(ADMISSION, None)
    for family in np.unique(families).tolist():
        masks[Feed("codes", family)] = current_stay @ (families == family) > 0
    return masks


def _count_by_group(groups: pl.Series, masks: Mapping[Feed, Mask]) -> tuple[pl.DataFrame, dict[Feed, Integers]]:
    """Return each sorted non-null `group` with its `size`, and the number of its nodes that have each feed."""
    frame = pl.DataFrame({"group": groups, **{str(index): mask for index, mask in enumerate(masks.values())}})
    counts = frame.group_by("group").agg(pl.all().sum(), size=pl.len()).drop_nulls("group").sort("group")
    counts = counts.cast({pl.UInt32: pl.Int64})
    return counts.select("group", "size"), {feed: counts[str(index)].to_numpy() for index, feed in enumerate(masks)}


def check_coverage(extract: Extract, task: Task, nodes: pd.DataFrame, masks: Mapping[Feed, Mask]) -> pd.DataFrame:
    """Report gaps in feeds. Return, for each month, the number of nodes and the share that has each feed."""
    site = extract.site
    if site.calendar == "shifted":
        return pd.DataFrame()
    times = pl.from_pandas(nodes[["predicted_at", "admitted_at"]])
    month = to_local_month(times["predicted_at"], site.timezone)
    # A stay that spans two months can have its data from either.
    month = month.set(month != to_local_month(times["admitted_at"], site.timezone), None)
    months, feed_counts = _count_by_group(month, masks)
    labels = months["group"].dt.strftime(MONTH_FORMAT)
    sizes = months["size"].to_numpy()
    # A month that has only begun may be all weekend or holiday.
    duration = pl.max("predicted_at") - pl.min("predicted_at")
    durations = times.group_by(month=month).agg(duration).drop_nulls("month").sort("month")["predicted_at"]
    outlasts_holidays = (durations > MAX_HOLIDAY_LENGTH).to_numpy()
    max_code_share = max((mask.mean() for feed, mask in masks.items() if feed.table == "codes"), default=0)
    for feed, counts in feed_counts.items():
        if (baseline := _find_baseline_share(counts, sizes)) is None:
            continue
        is_outage = has_fallen(counts, sizes, baseline, _OUTAGE_FRACTION)
        is_reduced = has_fallen(counts, sizes, baseline, _REDUCED_FRACTION)
        if feed.table == "codes":  # a minor code system may be seasonal
            is_common = counts[~is_reduced].sum() >= COMMON_FEED_SHARE * sizes[~is_reduced].sum()
            is_essential = is_common or masks[feed].mean() == max_code_share
        else:
            is_essential = task.features[feed.name].required
        severity: Severity = "error" if is_essential and (is_outage & outlasts_holidays).any() else "warning"
        is_reported = is_outage if is_outage.any() else is_reduced
        gap_months = labels.filter(is_reported).to_list()
        node_count = sizes[is_reported].sum()
        share = counts[is_reported].sum() / node_count
        problem = (
            t"In {gap_months}, {share:.0%} of predictions have '{feed.name}', against {baseline:.0%} in a usual month."
        )
        extract.collector.add(severity, "feed-gap", feed.table, problem, column=feed.name, count=node_count)
    _check_empty_months(extract)
    shares = {f"{feed.table}: {feed.name}": counts / sizes for feed, counts in feed_counts.items()}
    return pd.DataFrame({"month": pd.array(labels.to_list(), "str"), "nodes": sizes, **shares})


def _find_baseline_share(counts: Integers, sizes: Integers) -> float | None:
    """Return a feed's share of the nodes in a normal month, if some month is significantly below it."""
    # A rolling extract has only the longest stays of the months before its window, and those are not typical.
    is_full = sizes >= max(_MIN_BASELINE_NODES, _MIN_BASELINE_FRACTION * sizes.max(initial=0))
    if not is_full.any():
        return None
    shares = counts / sizes
    baseline = float(np.quantile(shares[is_full], 0.75, method="higher"))
    is_reduced = has_fallen(counts, sizes, baseline, _REDUCED_FRACTION)
    if not is_reduced.any():
        return None
    # A small baseline month may have reached its share by chance, at the rate of the reduced months.
    size = sizes[is_full & (shares == baseline)].max()
    is_chance = bdtrc(round(baseline * size) - 1, size, shares[is_reduced].min()) > _BASELINE_P_VALUE
    return None if is_chance else baseline


def check_subgroups(collector: FindingCollector, subgroups: pd.DataFrame, masks: Mapping[Feed, Mask]) -> None:
    """Report feeds that miss a subgroup: a campus without an interface looks like one whose patients get no drugs."""
    node_count = len(subgroups)
    for column, values in subgroups.items():
        groups, feed_counts = _count_by_group(pl.Series(values), masks)
        for feed, counts in feed_counts.items():
            total = masks[feed].sum()
            for (value, size), count in zip(groups.iter_rows(), counts, strict=True):
                other_share = (total - count) / (node_count - size) if size < node_count else 0
                if other_share >= COMMON_FEED_SHARE and has_fallen(count, size, other_share, _OUTAGE_FRACTION):
                    subgroup = format_list([value])
                    share = count / size
                    problem = (
                        t"Where '{column}' is {subgroup}, {share:.0%} of predictions have '{feed.name}', "
                        t"against {other_share:.0%} elsewhere."
                    )
                    collector.add("warning", "feed-uneven", feed.table, problem, column=feed.name, count=size)


def _check_empty_months(extract: Extract) -> None:
    site = extract.site
    sizes = to_local_month(extract.stays.core["admitted_at"], site.timezone).drop_nulls().value_counts()
    busy_months = sizes.filter(pl.col("count") >= _BUSY_MONTH_STAYS)["admitted_at"].sort()
    if len(busy_months) < 2:
        return
    calendar = pl.datetime_range(busy_months[0], busy_months[-1], "1mo", eager=True).dt.strftime(MONTH_FORMAT)
    explained = {*sizes["admitted_at"].dt.strftime(MONTH_FORMAT), *site.skip_months}
    if months := [month for month in calendar if month not in explained]:
        problem = t"No stay starts in {months}, between months that have many."
        extract.collector.add("warning", "stays-gap", "stays", problem, column="admitted_at", count=len(months))


def check_feed_delays(collector: FindingCollector, cutoff: Cutoff) -> None:
    for delay in cutoff.feed_delays:
        hours = delay.duration / timedelta(hours=1)
        stops_early = t"'{delay.feed}' stops {hours:.0f} hours early"
        if delay.status == "stale":
            days = delay.duration / timedelta(days=1)
            problem = t"The latest of '{delay.feed}' is {days:.1f} days old."
            collector.add("error", "feed-stale", delay.table, problem, column=delay.feed)
        elif delay.status == "paused":
            problem = stops_early + t". A holiday or a season may explain it, so predictions go on without it."
            collector.add("warning", "feed-late", delay.table, problem, column=delay.feed)
        elif delay.last_arrival == cutoff.due_until:
            problem = stops_early + t", so later predictions are not yet due."
            collector.add("warning", "feed-late", delay.table, problem, column=delay.feed)


def check_earlier_codes(extract: Extract, recorded: pl.DataFrame) -> None:
    """Report an extract that has lost the codes of returning patients' recorded stays.

    A recorded stay had codes if it had neighbours, or if nearly every finished stay in the extract has some.
    """
    _check_orphan_codes(extract, recorded)
    finished = _collect_stay_periods(extract).drop_nulls("discharged_at")["stay"]
    coded_count = finished.is_in(extract.code_rows["stay"].unique().implode()).sum()
    if finished.is_empty() or coded_count / len(finished) < _MIN_MAJORITY_SHARE:
        recorded = recorded.filter(pl.col("neighbours") > 0)
    returning_count, affected_count = _count_returning_patients(extract, recorded)
    if affected_count >= max(_MIN_AFFECTED_PATIENTS, _MIN_MAJORITY_SHARE * returning_count):
        problem = (
            t"{affected_count:,} of {returning_count:,} returning patients have lost the codes of their earlier stays."
        )
        extract.collector.add("error", "stay-missing", "codes", problem, count=affected_count)


def check_patient_earlier_codes(extract: Extract, recorded: pl.DataFrame) -> None:
    """Report a request that omits a recorded earlier stay and its codes."""
    first_admission = get_earliest(extract.stays.core["admitted_at"])
    if first_admission and (recorded["predicted_at"] < first_admission).any():
        _check_orphan_codes(extract, recorded)
        if _count_returning_patients(extract, recorded.filter(pl.col("neighbours") > 0))[1]:
            problem = "The patient has an earlier stay that was scored with codes, and neither it nor they were given."
            extract.collector.add("error", "stay-missing", "codes", problem)


def _collect_stay_periods(extract: Extract) -> pl.DataFrame:
    return collect_query(select_stay_periods(extract), len(extract.stays.core))


def _check_orphan_codes(extract: Extract, recorded: pl.DataFrame) -> None:
    """Report codes that name only their stay, which are lost when that stay leaves a rolling extract."""
    row_ids = extract.orphan_codes.join(recorded, "stay_id", "semi")["row_id"].to_numpy()
    problem = "The code is of an earlier stay of a patient here. That stay is not in stays, so the code is lost."
    extract.collector.add_rows("error", "stay-missing", "codes", "stay_id", problem, row_ids)


def _count_returning_patients(extract: Extract, recorded: pl.DataFrame) -> tuple[int, int]:
    """Count the patients who were scored before their first stay here, and those of them with no code before it."""
    if extract.site.edges.sources or extract.collector.has_errors("codes"):
        return 0, 0
    first_stays = extract.stays.core.group_by("patient", "patient_id").agg(pl.min("admitted_at"))
    first_scores = recorded.group_by("patient_id").agg(pl.min("predicted_at"))
    returning = first_stays.join(first_scores, "patient_id").filter(pl.col("predicted_at") < pl.col("admitted_at"))
    earlier_codes = join_by_patient(extract.code_rows, returning.lazy()).filter(pl.col("time") < pl.col("admitted_at"))
    coded_patients = collect_query(earlier_codes.select("patient").unique(), len(extract.code_rows))
    return len(returning), len(returning) - len(coded_patients)


def check_counted_feeds(
    extract: Extract, task: Task, nodes: pl.DataFrame, schema: FeatureSchema | None, *, is_fitted: bool
) -> None:
    """Report counts whose feed is absent. A fit must see each feed; a later small extract may lack a rare one."""
    for name, feature in _get_counted_features(extract, task).items():
        if extract.collector.has_errors(feature.source):
            continue
        if is_fitted and schema:
            expected_patients = nodes["patient"].n_unique() * _compute_nonzero_share(schema.features.get(name))
            if expected_patients < _MIN_EXPECTED_PATIENTS:
                continue
        if missing_feed := _describe_missing_feed(extract, name, feature):
            problem = t"There is no {missing_feed}, so '{name}' would be 0 where nothing is known."
            extract.collector.add("error", "feature-empty", feature.source, problem, column=name, count=len(nodes))


def check_look_backs(extract: Extract, task: Task, nodes: pl.DataFrame) -> None:
    """Report look-backs that begin before the extract does, unless `history_from` says where the records start."""
    if extract.site.history_from:
        return
    for name, feature in _get_counted_features(extract, task).items():
        if not isinstance(feature, EarlierStaysFeature | HasCodeFeature):
            continue
        first_time = get_earliest(_collect_stay_periods(extract)["admitted_at"])
        if feature.source == "codes":
            first_time = min(filter(None, (first_time, get_earliest(extract.code_rows["time"]))))
        count = int((nodes["admitted_at"] - feature.look_back < first_time).sum())
        if (share := count / len(nodes)) > _MAX_TRUNCATED_SHARE:
            look_back = format_duration(feature.look_back)
            problem = (
                t"'{name}' looks back {look_back}, which for {share:.0%} of "
                t"predictions is before the first row of {feature.source}. It may be too low for them."
            )
            extract.collector.add("warning", "history-short", feature.source, problem, column=name, count=count)


def check_earlier_stays(extract: Extract, task: Task, recorded: pl.DataFrame) -> None:
    """Report recorded stays of returning patients that a rolling extract has dropped, but a feature counts."""
    features = _get_counted_features(extract, task).values()
    look_backs = [feature.look_back for feature in features if isinstance(feature, EarlierStaysFeature)]
    if not look_backs or extract.site.history_from:
        return
    stays = extract.stays.core
    # Patients who are still in hospital keep a few old stays in any window.
    window_start = stays["admitted_at"].quantile(_MAX_TRUNCATED_SHARE, "linear")
    # A stay that was deleted within the extract's period is a correction, and not a loss.
    dropped = recorded.join(stays, "stay_id", "anti").filter(pl.col("predicted_at") < pl.lit(window_start))
    affected = stays.join(dropped.group_by("patient_id").agg(pl.max("predicted_at")), "patient_id")
    row_ids = affected.filter(pl.col("predicted_at") >= pl.col("admitted_at") - max(look_backs))["row_id"].to_numpy()
    problem = "The patient has an earlier stay that was scored and is no longer in stays, so it would not be counted."
    extract.collector.add_rows("error", "history-lost", "stays", "patient_id", problem, row_ids)


def _get_counted_features(extract: Extract, task: Task) -> dict[str, Feature]:
    """Return the features that are computed from this extract by counting rows."""
    ready = extract.stays.ready
    return {
        name: feature
        for name, feature in task.features.items()
        if feature.counts_rows and name not in extract.site.absent and not (ready and name in ready.numbers)
    }


def _describe_missing_feed(extract: Extract, name: str, feature: Feature) -> str | None:
    if isinstance(feature, CountFeature):
        measurement = feature.measurement or name
        return None if len(extract.results.get(measurement, ())) else f"result of '{measurement}'"
    if isinstance(feature, HasCodeFeature):
        systems = normalize_listed_codes(name, feature).keys()
        families = {get_system_family(code.system) for code in extract.codes if code.system in systems}
        missing_systems = [system for system in systems if get_system_family(system) not in families]
        return f"code of {format_list(missing_systems)}" if missing_systems else None
    return None


def _compute_nonzero_share(home: Encoding | None) -> float:
    """Return the share of home's patients whose count is not 0. A rank counts half of its ties."""
    if not (isinstance(home, NumberEncoding) and home.knots):
        return 0.0
    return 1.0 if home.knots[0] > 0 else float(np.clip(1 - 2 * home.ranks[0], 0, 1))
