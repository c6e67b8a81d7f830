"""Compares each feature's distribution with home's, and each quantity's magnitude with what its unit implies."""

from bisect import bisect_left, bisect_right
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from bundle.arrays import Floats
from bundle.schema import CategoryEncoding, Encoding, FeatureSchema, ImageEncoding, NumberEncoding, TextEncoding
from bundle.task import Task
from site_adapter.clinical.measurements import Analyte, find_conversion
from site_adapter.extract.quantities import QuantitySummary, resolve_analyte
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.nodes import MONTH_FORMAT
from site_adapter.features.cohort.queries import ROW_INDEX
from site_adapter.features.encoding import tokenize_texts
from site_adapter.findings import FindingCollector, Problem, Severity

_MIN_SAMPLE_SIZE = 20  # nodes, below which a difference means nothing
_MIN_EXPECTED_VALUES = 5  # at home's rate; with fewer, there may be none by chance
_NEONATAL_RANK_GAP = 0.4  # from home's median
# A difference from home is a warning when it exceeds one of these by more than chance would.
_MAX_MISSING_RATE_GAP = 0.2
_MAX_RANK_GAP = 0.15  # between the mean rank among home's values and the median
_MAX_CATEGORY_GAP = 0.2  # the total variation distance
_MIN_KNOWN_TEXT_SHARE = 0.5  # of texts, that contain a word from home's vocabulary
_TEXT_SAMPLE_SIZE = 5_000
_MISSING_MARKERS = (-1, -9, -99, -999, -9999, 999, 9999, 99999)
_MIN_MARKER_COUNT = 3  # fewer are typing errors
_MIN_MARKER_SHARE = 0.01
_MIN_VARYING_KNOTS = 10  # with fewer, home's values are too few to say that a constant is unusual
_CONSTANT_P_VALUE = 1e-9
_MIN_IMAGE_COUNT = 5  # below this, the spread of embeddings means nothing
_MIN_SPREAD_TO_HOME = 0.1  # the embeddings' spread, as a fraction of home's
_MIN_SPREAD_TO_MEAN = 0.01  # as a fraction of their mean's norm, where there is no home to compare with
_MAX_EMBEDDING_SHIFT = 0.6  # in units of home's spread, beyond what chance gives
_MIN_SYSTEMATIC_VALUES = 3  # fewer, among many in other units, are isolated errors
_MAX_IMPLAUSIBLE_SHARE = 0.2
_BATCH_SIZE = 40  # consecutive patients, whose values are compared with the others'
_DECILE_INDICES = {"low": 3, "median": 19, "high": 35}  # of the first, fifth and ninth decile in a sorted batch
_MIN_UNIT_RATIO = 1.5  # between two units of one analyte
_MIN_KNOTS = 5  # fewer say little about a distribution
_MAX_HOME_RATIO = 5  # how many times beyond home's range a quantity without known units may be


def check_features(
    extract: Extract, task: Task, nodes: pd.DataFrame, values: pd.DataFrame, schema: FeatureSchema | None
) -> None:
    """Report features that are empty, or whose values differ from home's."""
    collector = extract.collector
    node_count = len(nodes)
    # A table that could not be read explains its empty features.
    tables = ("stays", "measurements", "codes", "images")
    failed_tables = {table for table in tables if collector.has_errors(table, "features")}
    for name, feature in task.features.items():
        if name in extract.site.absent or (name not in values and feature.required):
            continue  # a missing required column has its own finding
        home = schema.features.get(name) if schema else None
        table = feature.source
        present = values[name].dropna() if name in values else pd.Series([], dtype=float)
        home_share = 1 - home.missing_rate if home else np.inf
        home_clause = t" At home {home_share:.0%} have one." if home else t""
        if present.empty:
            problem = t"None of {node_count:,} predictions has a value for '{name}'." + home_clause
            measurement = task.measured_features[name][0] if name in task.measured_features else None
            if measurement and (similar_names := extract.similar_names.get(measurement)):
                problem += t" These names of yours resemble it: {similar_names}."
            is_significant = node_count * home_share >= min(_MIN_EXPECTED_VALUES, node_count / 2)
            is_error = feature.required and is_significant and table not in failed_tables
            collector.add(
                "error" if is_error else "warning", "feature-empty", table, problem, column=name, count=node_count
            )
        elif home and node_count >= _MIN_SAMPLE_SIZE:
            share = len(present) / node_count
            if (gap := abs(share - home_share)) > _MAX_MISSING_RATE_GAP + 1.5 / np.sqrt(node_count):
                problem = t"{share:.0%} of predictions have a value for '{name}'." + home_clause
                count = node_count - len(present)
                collector.add("warning", "feature-missing-rate", table, problem, column=name, count=count, size=gap)
            if len(present) >= _MIN_SAMPLE_SIZE and not (name == "age" and _is_neonatal(values, schema)):
                _check_distribution(collector, table, name, present, home)


def _is_neonatal(values: pd.DataFrame, schema: FeatureSchema | None) -> bool:
    """Return whether every age is 0, and another feature confirms it. Among adults, 0 would mark an empty cell."""
    if schema is None or values.age.dropna().ne(0).any():
        return False
    for name, column in values.drop(columns="age").items():
        home = schema.features.get(name)
        if not isinstance(home, NumberEncoding) or len(home.knots) < 2 or column.nunique() < 2:
            continue
        if abs(_compute_mean_rank(column.dropna(), home) - 0.5) > _NEONATAL_RANK_GAP:
            return True
    return False


def _compute_mean_rank(values: pd.Series, home: NumberEncoding) -> float:
    return float(np.interp(values, home.knots, home.ranks).mean())


def _check_distribution(collector: FindingCollector, table: str, name: str, values: pd.Series, home: Encoding) -> None:
    def report_shift(problem: Problem, size: float) -> None:
        collector.add("warning", "feature-shifted", table, problem, column=name, count=len(values), size=size)

    noise = 1 / np.sqrt(len(values))
    if isinstance(home, NumberEncoding) and len(home.knots) > 1:
        _check_missing_markers(collector, table, name, values, home)
        if _is_improbably_constant(values, home):
            problem = t"'{name}' has the same value for every prediction, while at home it varies."
            collector.add("error", "feature-constant", table, problem, column=name, count=len(values))
        elif abs((rank := _compute_mean_rank(values, home)) - 0.5) > _MAX_RANK_GAP + noise / 2:
            percentile = 100 * rank
            problem = t"The typical value of '{name}' lies at home's percentile {percentile:.0f}."
            report_shift(problem, 2 * abs(rank - 0.5))
    elif isinstance(home, CategoryEncoding) and home.shares:
        gaps = values.value_counts(normalize=True).sub(pd.Series(home.shares), fill_value=0)
        if (distance := gaps.abs().sum() / 2) > _MAX_CATEGORY_GAP + noise:
            category = gaps.idxmax()
            points = 100 * gaps.max()
            report_shift(t"'{category}' is {points:.0f} points more common in '{name}' than at home.", distance)
    elif isinstance(home, TextEncoding) and home.idf:
        sample = values.iloc[-_TEXT_SAMPLE_SIZE:]
        words = tokenize_texts(sample)
        if (share := words[words.isin(home.idf)].index.nunique() / len(sample)) < _MIN_KNOWN_TEXT_SHARE:
            report_shift(t"Only {share:.0%} of the texts in '{name}' hold a word that home knows.", 1 - share)


def _check_missing_markers(
    collector: FindingCollector, table: str, name: str, values: pd.Series, home: NumberEncoding
) -> None:
    home_range = home.knots[-1] - home.knots[0]
    outliers = values[(values < min(home.knots[0], 0)) | (values > home.knots[-1] + home_range)].to_numpy()
    min_count = max(_MIN_MARKER_COUNT, _MIN_MARKER_SHARE * len(values), len(outliers) / 2)
    for marker in _MISSING_MARKERS:
        if (count := int((outliers == marker).sum())) >= min_count:
            problem = t"'{name}' is often exactly {marker}, which home never has. It looks like a marker for missing."
            collector.add("error", "value-implausible", table, problem, column=name, count=count)


def _is_improbably_constant(values: pd.Series, home: NumberEncoding) -> bool:
    if values.min() != values.max() or len(home.knots) < _MIN_VARYING_KNOTS:
        return False
    # The largest share of home's patients that could have exactly this value. A count can be 0 for nearly all.
    ranks = [0.0, *home.ranks, 1.0]
    max_share = ranks[bisect_right(home.knots, values.iloc[0]) + 1] - ranks[bisect_left(home.knots, values.iloc[0])]
    return bool(max_share ** len(values) < _CONSTANT_P_VALUE)


def check_embeddings(collector: FindingCollector, name: str, vectors: Floats, home: Encoding | None) -> None:
    """Report image embeddings that are nearly constant, or far from home's."""
    vectors = vectors[~np.isnan(vectors[:, 0])]
    if len(vectors) < _MIN_IMAGE_COUNT:
        return
    mean = vectors.mean(axis=0)
    spread = float(np.sqrt(vectors.var(axis=0).sum()))
    max_distance = _MAX_EMBEDDING_SHIFT + 2 / np.sqrt(len(vectors))
    baseline = home if isinstance(home, ImageEncoding) and home.components else None
    if spread <= (_MIN_SPREAD_TO_HOME * baseline.spread if baseline else _MIN_SPREAD_TO_MEAN * np.linalg.norm(mean)):
        problem = t"Every image gives nearly the same embedding."
        collector.add("error", "images-alike", "images", problem, column=name, count=len(vectors))
    elif baseline and (distance := np.linalg.norm(mean - baseline.mean) / baseline.spread) > max_distance:
        problem = t"The mean embedding is {distance:.1f} times as far from home's as one of home's own images is."
        collector.add("warning", "images-shifted", "images", problem, column=name, count=len(vectors))


def summarize_features(task: Task, values: pd.DataFrame, schema: FeatureSchema | None) -> pd.DataFrame:
    """Return each feature's missing rate and typical value, at the site and at home."""
    rows = []
    for name, column in values.reindex(columns=list(task.features)).items():
        home = schema.features.get(name) if schema else None
        missing_rates = (column.isna().mean(), home.missing_rate if home else np.nan)
        rows.append((name, task.features[name].kind, *missing_rates, *_format_typical_values(column.dropna(), home)))
    return pd.DataFrame(rows, columns=["feature", "kind", "missing", "home_missing", "typical", "home_typical"])


def _format_typical_values(values: pd.Series, home: Encoding | None) -> tuple[str, str]:
    """Return the site's and home's median and quartiles, or their shares of home's most common category."""
    quantiles = [0.5, 0.25, 0.75]
    format_quartiles = "{:.3g} ({:.3g} to {:.3g})".format
    site_text = home_text = ""
    if len(values) and pd.api.types.is_float_dtype(values):
        site_text = format_quartiles(*values.quantile(quantiles))
    if isinstance(home, NumberEncoding) and home.knots:
        home_text = format_quartiles(*np.interp(quantiles, home.ranks, home.knots))
    if isinstance(home, CategoryEncoding) and home.shares:
        mode = max(home.shares, key=home.shares.__getitem__)
        site_text = f"{(values == mode).mean():.0%} {mode}" if len(values) else ""
        home_text = f"{home.shares[mode]:.0%} {mode}"
    return site_text, home_text


class _ScaleMismatch(NamedTuple):
    """How a quantity's median differs from what its unit implies."""

    side: Literal["high", "low"]
    unit: str
    expected_range: tuple[float, float]
    """In the task's unit."""
    likely_unit: str | None
    home_unit: str | None
    """If the task names no unit, the one that home's values seem to be in."""


def check_scales(extract: Extract, task: Task, schema: FeatureSchema | None) -> None:
    """Report suspected wrong units and implausible values in a whole extract."""
    totals: Counter[str] = Counter()
    for summary in extract.quantity_summaries:
        totals[summary.quantity] += summary.count
    for summary in extract.quantity_summaries:
        is_systematic = summary.count >= min(_MIN_SYSTEMATIC_VALUES, totals[summary.quantity])
        if is_systematic and (mismatch := _find_mismatch(summary, _get_home_encoding(task, schema, summary))):
            _report_unit(extract.collector, summary, mismatch)
        elif summary.implausible_count:
            is_error = is_systematic and summary.implausible_count > max(_MAX_IMPLAUSIBLE_SHARE * summary.count, 1)
            _report_implausible(extract.collector, summary, "error" if is_error else "warning")


def check_patient_scales(extract: Extract, task: Task, schema: FeatureSchema) -> None:
    """Report one patient's implausible values. They may be real, so are an error only if another unit explains them."""
    for summary in extract.quantity_summaries:
        is_majority = summary.implausible_count > summary.count / 2
        mismatch = _find_mismatch(summary, _get_home_encoding(task, schema, summary)) if is_majority else None
        if mismatch and mismatch.likely_unit:
            _report_unit(extract.collector, summary, mismatch)
        elif summary.implausible_count:
            _report_implausible(extract.collector, summary, "warning")


def _report_unit(collector: FindingCollector, summary: QuantitySummary, mismatch: _ScaleMismatch) -> None:
    def report_error(code: str, problem: Problem) -> None:
        rows = (summary.first_row_ids, summary.count)
        collector.add_row_sample("error", code, summary.table, summary.column, problem, *rows, summary.quantity)

    quantity = _format_quantity(summary)
    if mismatch.home_unit and (mismatch.likely_unit or _states_different_unit(summary, mismatch.home_unit)):
        problem = (
            t"Home gave no unit for {quantity}, so no value is converted. Home's values look like "
            t"{mismatch.home_unit}, and yours "
        )
        problem += t"look like {mismatch.likely_unit}." if mismatch.likely_unit else t"are in {summary.unit}."
        report_error("unit-unstated", problem)
        return
    problem = t"Most values of {quantity} are too {mismatch.side} for {mismatch.unit}"
    if mismatch.likely_unit:
        problem += t". They look like {mismatch.likely_unit}."
    else:
        low, high = (_round_significant(summary.conversion.invert(bound), 3) for bound in mismatch.expected_range)
        median = _round_significant(summary.median, 2)
        problem += t": expected about {low:g} to {high:g}"
        # The median of a few values is some patient's own value.
        problem += t", and found about {median:g}." if summary.count >= _BATCH_SIZE else t"."
    report_error("unit-suspect", problem)


def _round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _report_implausible(collector: FindingCollector, summary: QuantitySummary, severity: Severity) -> None:
    quantity = _format_quantity(summary)
    low, high = summary.plausible_range
    problem = t"{quantity} is outside the plausible range of {low:g} to {high:g}"
    if unit := summary.declared.unit:
        problem += t" {unit}"
    problem += t", so the value is not used."
    rows = (summary.implausible_row_ids, summary.implausible_count)
    collector.add_row_sample(
        severity, "value-implausible", summary.table, summary.column, problem, *rows, summary.quantity
    )


def _format_quantity(summary: QuantitySummary) -> str:
    if summary.local_name.casefold() == summary.quantity.casefold():
        return f"'{summary.quantity}'"
    return f"'{summary.quantity}' (here '{summary.local_name}')"


def check_unit_changes(extract: Extract, task: Task) -> None:
    """Report a known analyte whose magnitude differs for a whole batch of consecutive patients.

    It is only a warning if every row states its unit, or if dates are shifted so that one ward may follow another.
    """
    site = extract.site
    without_units = {summary.quantity for summary in extract.quantity_summaries if not summary.has_row_unit}
    analytes = {name for name, feature in task.measured_features.values() if resolve_analyte(name, feature)}
    for name in sorted(analytes & extract.results.keys()):
        batches = _summarize_patient_batches(extract.results[name]).remove(pl.col("month").is_in(site.skip_months))
        if batches.is_empty():
            continue
        typical = batches.row(len(batches) // 2, named=True)
        baseline = typical["median"]
        is_higher = (pl.col("low") > typical["high"]) & (pl.col("median") > _MIN_UNIT_RATIO * baseline)
        is_lower = (pl.col("high") < typical["low"]) & (_MIN_UNIT_RATIO * pl.col("median") < baseline)
        if len(outliers := batches.filter(is_higher | is_lower)):
            months = sorted(set(outliers["month"]))
            median = outliers["median"].median()
            problem = (
                t"In {months}, '{name}' is about {median:.3g} for patient after patient, "
                t"against {baseline:.3g} at other times."
            )
            severity: Severity = "error" if name in without_units and site.calendar == "real" else "warning"
            count = _BATCH_SIZE * len(outliers)
            extract.collector.add(severity, "unit-changed", "measurements", problem, column=name, count=count)


def _summarize_patient_batches(results: pl.DataFrame) -> pl.DataFrame:
    """Return the deciles and month of each full batch of patients' last values, sorted by median."""
    patients = results["patient"]
    last_results = results.select("time", "value").filter(patients.ne_missing(patients.shift(-1)))
    query = (
        last_results.lazy()
        .sort("time", descending=True, maintain_order=True)
        .filter(len(last_results) // _BATCH_SIZE * _BATCH_SIZE > ROW_INDEX)
        .group_by(batch=ROW_INDEX // _BATCH_SIZE)
        .agg(pl.col("value").sort(), pl.col("time").get(_BATCH_SIZE // 2))
        .with_columns(
            *(pl.col("value").list.get(index).alias(name) for name, index in _DECILE_INDICES.items()),
            month=pl.col("time").dt.strftime(MONTH_FORMAT),
        )
        .sort("median", "month", "batch")
    )
    return query.collect(engine="in-memory")


def _get_home_encoding(task: Task, schema: FeatureSchema | None, summary: QuantitySummary) -> NumberEncoding | None:
    """Return home's distribution of the quantity, from the last feature that holds it unaggregated."""
    for name, (source, feature) in reversed((task.column_features | task.measured_features).items()):
        encoding = schema.features.get(name) if schema else None
        if summary.table == "features":
            holds_quantity = name == summary.quantity and feature.is_level
        else:
            holds_quantity = source == summary.quantity and feature.is_typical
        if holds_quantity and isinstance(encoding, NumberEncoding) and len(encoding.knots) >= _MIN_KNOTS:
            return encoding
    return None


def _find_mismatch(summary: QuantitySummary, home: NumberEncoding | None) -> _ScaleMismatch | None:
    analyte = resolve_analyte(summary.quantity, summary.declared)
    home_unit = None if summary.declared.unit else _infer_home_unit(analyte, home)
    unit = summary.declared.unit or home_unit
    median = summary.conversion(summary.median)
    low, high = summary.plausible_range
    is_possible = low <= median <= high
    if analyte and unit and (convert := find_conversion(analyte.unit, unit, analyte)):
        low = max(low, convert(analyte.median_range[0]))
        high = min(high, convert(analyte.median_range[1]))
    if low <= median <= high:
        # A stated unit overrides home, whose patients may simply differ, unless that unit is other than home's.
        overrides_home = summary.unit and not (home_unit and _states_different_unit(summary, home_unit))
        if not home or overrides_home or _get_quantile(home, 0.025) <= median <= _get_quantile(home, 0.975):
            return None
        is_far_above = home.knots[-1] > 0 and median > _MAX_HOME_RATIO * home.knots[-1]
        is_possible = analyte is not None or not (is_far_above or 0 < median < home.knots[0] / _MAX_HOME_RATIO)
        low = _get_quantile(home, 0.2)
        high = _get_quantile(home, 0.8)
    side: Literal["high", "low"] = "high" if median > high else "low"
    mismatch = _ScaleMismatch(side, summary.unit or unit or "the task", (low, high), None, home_unit)
    for candidate in analyte.common_units if analyte and unit else ():
        if (convert := find_conversion(candidate, unit or "", analyte)) and low <= convert(summary.median) <= high:
            return mismatch._replace(likely_unit=candidate)
    return None if is_possible else mismatch


def _states_different_unit(summary: QuantitySummary, unit: str) -> bool:
    """Return whether the site states a unit of another magnitude than `unit`."""
    analyte = resolve_analyte(summary.quantity, summary.declared)
    conversion = find_conversion(summary.unit, unit, analyte) if summary.unit else None
    return conversion is not None and not np.allclose((conversion.scale, conversion.shift), (1, 0))


def _get_quantile(home: NumberEncoding, rank: float) -> float:
    return float(np.interp(rank, home.ranks, home.knots))


def _infer_home_unit(analyte: Analyte | None, home: NumberEncoding | None) -> str | None:
    """Return the first common unit in which home's median is a typical value of `analyte`."""
    if not (analyte and home):
        return None
    low, high = analyte.median_range
    for unit in analyte.common_units:
        convert = find_conversion(unit, analyte.common_units[0], analyte)
        if convert and low <= convert(_get_quantile(home, 0.5)) <= high:
            return unit
    return None
