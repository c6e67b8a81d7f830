"""Computes each node's features in the task's units and categories, from the rows available at its prediction time."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl

from bundle.arrays import Floats, Integers, Mask
from bundle.errors import UsageError
from bundle.features import (
    CharlsonFeature,
    ColumnFeature,
    EarlierStaysFeature,
    ElapsedFeature,
    Feature,
    FlagFeature,
    HasCodeFeature,
    ImageFeature,
    MeasuredFeature,
)
from bundle.task import Task
from site_adapter.clinical.code_systems import CODE_PATTERNS, FAMILIES, Code, normalize_code, normalize_system
from site_adapter.clinical.risk_indices import COMORBIDITY_WEIGHTS, compute_lace_index
from site_adapter.extract.tables import Extract
from site_adapter.features.cohort.queries import collect_query, join_by_patient, select_stay_periods
from site_adapter.features.node_codes import NodeCodes
from site_adapter.features.summaries import ResultSummaries, summarize_results, to_time_expression

_AGE_BANDS = {0: "under 18", 18: "18 to 44", 45: "45 to 64", 65: "65 to 79", 80: "80 and over"}
_SYSTEM_EDITIONS = (FAMILIES["diagnoses"], ("icd9pcs", "icd10pcs"))
"""Sets of code systems that replace each other. A fact is recorded in only one system of a set."""
_ICD10PCS_LENGTH = 7

type Column = Floats | pl.Series
"""Numbers with NaN where missing, or any Polars column."""


def compute_feature_values(
    extract: Extract, task: Task, nodes: pl.DataFrame, codes: NodeCodes
) -> tuple[pd.DataFrame, Integers]:
    """Return a column for each feature that has a source, and the number of results that each node could read.

    A column holds floats, or strings for categories, flags and text.
    """
    features = {name: feature for name, feature in task.features.items() if name not in extract.site.absent}
    columns: dict[str, Column] = {}
    if ready := extract.stays.ready:
        for column in (*ready.numbers, *ready.texts):
            is_flag = isinstance(task.features[column.name], FlagFeature)
            columns[column.name] = (column.replace("unknown", None) if is_flag else column).gather(nodes["stay"])
    computed = {name: feature for name, feature in features.items() if name not in columns}
    result_counts: Integers = np.zeros(len(nodes), np.int32)
    if measured := {name: feature for name, feature in computed.items() if isinstance(feature, MeasuredFeature)}:
        summaries, result_counts = _compute_measured_features(extract, nodes, measured)
        columns |= summaries
    for name, feature in computed.items():
        if (values := _compute_feature(extract, nodes, codes, name, feature)) is not None:
            columns[name] = values
    for name, feature in task.formula_features.items():
        if name in computed:
            formula = feature.parsed
            inputs = {other: np.asarray(_to_array(columns[other])) for other in formula.names if other in columns}
            columns[name] = formula.evaluate(inputs, len(nodes))
    return _to_pandas({name: columns[name] for name in features if name in columns}, len(nodes)), result_counts


def _to_array(column: Column) -> Floats | pd.api.extensions.ExtensionArray:
    if not isinstance(column, pl.Series):
        return column
    return pd.array(column.to_arrow(), "str") if column.dtype == pl.String else column.to_numpy(writable=True)


def _to_pandas(columns: Mapping[str, Column], node_count: int) -> pd.DataFrame:
    """Build a frame without consolidating its columns, which would hold every value twice."""
    arrays = {name: _to_array(column) for name, column in columns.items()}
    return pd.DataFrame(arrays, pd.RangeIndex(node_count), copy=False)


def _compute_measured_features(
    extract: Extract, nodes: pl.DataFrame, features: Mapping[str, MeasuredFeature]
) -> ResultSummaries:
    summaries = summarize_results(extract.results, nodes, features)
    for name, feature in features.items():
        if extract.site.history_from and feature.kind not in ("last", "flag"):  # the others need their whole window
            is_truncated = _is_before_history(extract, nodes, to_time_expression(feature.window))
            summaries.values[name] = np.where(is_truncated, np.nan, summaries.values[name])
    return summaries


def _compute_feature(
    extract: Extract, nodes: pl.DataFrame, codes: NodeCodes, name: str, feature: Feature
) -> Column | None:
    """Return None for a feature that has no source, reads measurements or is a formula."""
    match feature:
        case ColumnFeature():
            table = extract.stays.numbers if feature.encoding == "number" else extract.stays.texts
            column = feature.column or name
            return table[column].gather(nodes["stay"]) if column in table else None
        case ElapsedFeature():
            return _divide_duration(nodes["predicted_at"] - nodes["admitted_at"], timedelta(hours=1))
        case CharlsonFeature():
            return codes.compute_charlson(-feature.look_back)
        case HasCodeFeature():
            values = _compute_has_code(codes, name, feature)
            is_truncated = _is_before_history(extract, nodes, pl.col("admitted_at") - feature.look_back)
            return np.where((values == 0) & is_truncated, np.nan, values)
        case EarlierStaysFeature():
            is_truncated = _is_before_history(extract, nodes, pl.col("admitted_at") - feature.look_back)
            return np.where(is_truncated, np.nan, _count_earlier_stays(extract, nodes, feature.look_back))
        case ImageFeature():
            return nodes["film_path"]
    return None


def _divide_duration(durations: pl.Series, unit: timedelta) -> Floats:
    return np.asarray(durations.to_numpy() / np.timedelta64(unit))


def _is_before_history(extract: Extract, nodes: pl.DataFrame, start: pl.Expr) -> Mask:
    """Return whether each node's look-back, which begins at `start`, precedes the site's records."""
    site = extract.site
    if not site.history_from:
        return np.zeros(len(nodes), bool)
    return nodes.select(start < site.to_utc(site.history_from)).to_series().to_numpy()


def _count_earlier_stays(extract: Extract, nodes: pl.DataFrame, look_back: timedelta) -> Floats:
    """Count stays by their admission alone, since how one ended may not have been known yet."""
    stays = select_stay_periods(extract)
    admissions = stays.select("patient", time="admitted_at").unique()
    admitted_at = pl.col("admitted_at")
    pairs = join_by_patient(admissions, stays).filter(
        pl.col("time").is_between(admitted_at - look_back, admitted_at, "left")
    )
    counts = collect_query(pairs.group_by("stay").len(), len(extract.stays.core))
    return nodes["stay"].replace_strict(counts["stay"], counts["len"], default=0, return_dtype=pl.Float64).to_numpy()


def normalize_listed_codes(name: str, feature: HasCodeFeature) -> dict[str, tuple[str, ...]]:
    """Return the feature's codes by system, both in their standard spelling.

    >>> normalize_listed_codes("ckd", HasCodeFeature(kind="has_code", codes={"ICD-10-CM": ["N18.6"]}))
    {'icd10cm': ('N186',)}
    """
    listed: dict[str, tuple[str, ...]] = {}
    for system_name, codes in feature.codes.items():
        system = normalize_system(system_name)
        for code in codes:
            # A prefix of ICD-10-PCS is not a valid code, but stands for the codes under it.
            is_prefix = system == "icd10pcs" and normalize_code(system, code.ljust(_ICD10PCS_LENGTH, "0"))
            if not (normalized := normalize_code(system, code) or (code.upper() if is_prefix else None)):
                raise UsageError(
                    f"task.yaml, features.{name}: '{code}' is not a code of {system}. "
                    "Put quotes around a code that starts with 0."
                )
            listed[system] = (*listed.get(system, ()), normalized)
    return listed


def _compute_has_code(codes: NodeCodes, name: str, feature: HasCodeFeature) -> Floats:
    """Return 1 for a node with a listed code, and 0 only where such a code could have been recorded."""
    listed = normalize_listed_codes(name, feature)
    matrix = codes.select_period(-feature.look_back, None)

    def is_listed(code: Code) -> bool:
        system_codes = listed.get(code.system, ())
        return code.code.startswith(system_codes) if code.system in CODE_PATTERNS else code.code in system_codes

    other_editions = {system for systems in _SYSTEM_EDITIONS if listed.keys() & systems for system in systems}
    is_unknown = codes.has_code(matrix, lambda code: code.system in other_editions and code.system not in listed)
    if listed.keys() <= {*FAMILIES["diagnoses"]}:
        is_unknown |= ~codes.is_coded_in_icd(matrix)
    return np.where(codes.has_code(matrix, is_listed), 1.0, np.where(is_unknown, np.nan, 0.0))


def compute_subgroups(extract: Extract, task: Task, nodes: pl.DataFrame) -> pd.DataFrame:
    """Return each node's value in the subgroup columns that validation reports on. `age` is banded."""
    stays = extract.stays
    columns = {name: stays.texts[name].gather(nodes["stay"]) for name in task.subgroups if name in stays.texts}
    if "age" in task.subgroups and "age" in stays.numbers:
        age = pl.lit(stays.numbers["age"].gather(nodes["stay"]))
        bands = (pl.when(age >= lowest).then(pl.lit(band)) for lowest, band in reversed(_AGE_BANDS.items()))
        columns["age"] = pl.select(pl.coalesce(bands)).to_series()
    return _to_pandas(columns, len(nodes))


def compute_comparators(extract: Extract, task: Task, nodes: pl.DataFrame, codes: NodeCodes) -> pd.DataFrame:
    """Return the existing scores to compare with. For a task at discharge, `lace` is computed if `stays` lacks it."""
    numbers = extract.stays.numbers
    texts = extract.stays.texts
    columns: dict[str, Column] = {
        name: numbers[name].gather(nodes["stay"]) for name in task.comparators if name in numbers
    }
    has_lace_inputs = task.anchor == "discharge" and "planned" in texts and "emergency_visits" in numbers
    if "lace" in task.comparators and "lace" not in columns and has_lace_inputs:
        planned = texts["planned"].gather(nodes["stay"])
        lace = compute_lace_index(
            _divide_duration(nodes["discharged_at"] - nodes["admitted_at"], timedelta(days=1)),
            planned.eq_missing("no").to_numpy(),
            codes.compute_charlson(codes.starts[0], COMORBIDITY_WEIGHTS),
            numbers["emergency_visits"].gather(nodes["stay"]).to_numpy(),
        )
        columns["lace"] = np.where(planned.is_null().to_numpy(), np.nan, lace)
    return _to_pandas(columns, len(nodes))
