"""Selects the output format of scores, and writes them as CSV, Parquet or MEDS predictions."""

from pathlib import Path
from typing import Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bundle.errors import DataError, UsageError, suggest_choice
from site_adapter.text.formatting import escape_formula, escape_formula_column

Format = Literal["csv", "parquet", "fhir", "hl7"]
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "csv": (".csv",),
    "parquet": (".parquet",),
    "fhir": (".ndjson", ".jsonl", ".json"),
    "hl7": (".hl7", ".txt"),
}
"""The allowed file suffixes. The first of each is the default, from which the format is inferred."""

_MEDS_SCHEMA = pa.schema(
    {
        "subject_id": pa.int64(),
        "prediction_time": pa.timestamp("us"),
        "boolean_value": pa.bool_(),
        "predicted_boolean_value": pa.bool_(),
        "predicted_boolean_probability": pa.float32(),
    }
)


def choose_format(out: Path, requested: Format | None) -> Format:
    """Return the `requested` format, or else infer it from the suffix of `out`.

    >>> choose_format(Path("risks.ndjson"), None)
    'fhir'
    """
    if requested is not None and requested not in SUFFIXES:
        raise UsageError(f"'{requested}' is not a format. {suggest_choice(requested, SUFFIXES)}")
    by_suffix = {suffixes[0]: name for name, suffixes in SUFFIXES.items()}
    if output_format := requested or by_suffix.get(out.suffix.lower()):
        return output_format
    raise UsageError(f"{out} must end in {' or '.join(by_suffix)}. For a directory of messages, pass --format.")


def is_directory(out: Path) -> bool:
    """Return whether `out` is a directory, or a new path without a suffix."""
    return out.is_dir() or not (out.suffix or out.exists())


def write_scores(scores: pd.DataFrame, path: Path, suffix: str) -> None:
    """Write Parquet if `suffix` is `.parquet`, and otherwise CSV with spreadsheet formulas escaped."""
    if suffix.lower() == ".parquet":
        scores.to_parquet(path, index=False)
        return
    strings = {name: escape_formula_column(scores[name]) for name in scores.select_dtypes("str")}
    times = scores.predicted_at.dt.ceil("s").dt.tz_localize(None).dt.as_unit("s")
    table = pa.Table.from_pandas(scores.assign(**strings, predicted_at=times), preserve_index=False)
    # On Windows, pyarrow formats a zoned timestamp only if the system has the ICU library.
    formatted_times = pc.binary_join_element_wise(table["predicted_at"].cast(pa.string()), "Z", "")
    table = table.set_column(table.column_names.index("predicted_at"), "predicted_at", formatted_times)
    table = table.rename_columns([escape_formula(name) for name in table.column_names])
    needs_quotes = any(character in name for name in table.column_names for character in ',"\r\n')
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_header="needed" if needs_quotes else "none"))


def build_meds_predictions(scores: pd.DataFrame, labels: pd.Series, outcome: str, timezone: str) -> pa.Table:
    """Build the MEDS prediction table of the nodes that have both a risk and a label for `outcome`.

    `labels` holds 1, 0 or NaN by `node_id`. A node is predicted positive if its tier is high. MEDS timestamps are
    naive, so they are written in the site's `timezone`, in which a MEDS source is also read.
    """
    rows = scores[scores.outcome == outcome]
    rows = rows.assign(subject=_to_subject_ids(rows.patient_id), label=rows.node_id.map(labels))
    rows = rows.dropna(subset=["risk", "label"])
    if rows.empty:
        raise DataError(
            f"No prediction has both a risk and a label for outcome '{outcome}'. Run `check` for the cause."
        )
    times = rows.predicted_at.dt.tz_convert(timezone).dt.tz_localize(None)
    columns = (rows.subject.astype("int64"), times, rows.label == 1, rows.tier == "high", rows.risk.astype("float32"))
    return pa.table([pa.array(column) for column in columns], _MEDS_SCHEMA.names).cast(_MEDS_SCHEMA)


def _to_subject_ids(patient_ids: pd.Series) -> pd.Series:
    """Parse the ids if all are canonical 64-bit integers, and otherwise number them in sorted order.

    >>> _to_subject_ids(pd.Series(["12", "7"])).tolist(), _to_subject_ids(pd.Series(["12", "07"])).tolist()
    ([12, 7], [1, 0])
    """
    distinct = sorted(patient_ids.dropna().unique())
    are_integers = pd.Series(distinct, dtype="str").str.fullmatch(r"0|-?[1-9][0-9]{0,18}").all()
    fit_int64 = are_integers and all(abs(int(text)) < 2**63 for text in distinct)
    subject_ids = list(map(int, distinct)) if fit_int64 else range(len(distinct))
    return patient_ids.map(pd.Series(subject_ids, distinct, dtype="Int64"))
