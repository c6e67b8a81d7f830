"""Turns raw files into a hospital's two tables, by an example's own task.yaml and site.yaml."""

from pathlib import Path

import duckdb
import pandas as pd
import yaml

import site_adapter
from benchmarks.accuracy.study import OUTCOME, Hospital
from bundle.yaml_file import StringScalarLoader

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
# Charlson needs ICD codes, which a site with its own codes lacks. The baselines read no text.
_EXCLUDED_KINDS = ("charlson", "text")
_FLAG_VALUES = ["normal", "abnormal", "unknown"]
_SHORT_STAY = pd.Timedelta(hours=1)  # for a prediction at discharge, whose codes have no times


def load_example_task(name: str) -> dict:
    task = yaml.safe_load((EXAMPLES / name / "task.yaml").read_text(encoding="utf-8"))
    features = {name: feature for name, feature in task["features"].items() if feature["kind"] not in _EXCLUDED_KINDS}
    return task | {"features": features, "comparators": [], "subgroups": []}


def load_example_site(name: str, data: Path, replacements: dict[str, str] | None = None) -> dict:
    """Load an example's site.yaml for the files in `data`. `replacements` edit its text, to select other hospitals."""
    text = (EXAMPLES / name / "site.yaml").read_text(encoding="utf-8")
    for old, new in {**(replacements or {}), "../../data": data.resolve().as_posix()}.items():
        if old not in text:
            raise ValueError(f"examples/{name}/site.yaml no longer has the text {old}")
        text = text.replace(old, new)
    return yaml.load(text, StringScalarLoader)  # as Allograph reads it: `yes` stays a string


def to_column_features(task: dict) -> dict[str, dict]:
    """Return the task's features, redefined as precomputed columns of stays."""
    columns = {}
    for name, feature in task["features"].items():
        values = _FLAG_VALUES if feature["kind"] == "flag" else feature.get("values")
        column = {"kind": "category", "values": values} if values else {"kind": "number"}
        columns[name] = column | {"required": feature.get("required", True)}
    return columns


def get_prediction_offset(task: dict) -> pd.Timedelta:
    """Return the time from admission to the prediction."""
    _, _, hours = task["predict_at"].partition(" + ")
    return pd.Timedelta(hours) if hours else _SHORT_STAY


def read_hospital(task: dict, site: dict) -> Hospital:
    """Read the stays in the task's cohort whose outcome is known."""
    tables = dict(site["tables"])
    sources = tables.pop("codes")
    (outcome,) = task["outcomes"]
    rows = site_adapter.table(site | {"tables": tables}, task=task).rename(columns={f"outcome.{outcome}": OUTCOME})
    rows = rows.dropna(subset=OUTCOME).sort_values(["predicted_at", "stay_id"], ignore_index=True)
    predicted_at = rows.predicted_at.dt.tz_localize(None)
    stays = rows[["stay_id", "patient_id", *task["features"]]].assign(
        admitted_at=predicted_at - get_prediction_offset(task),
        discharged_at=predicted_at,
        **{OUTCOME: rows[OUTCOME].astype(int)},
    )
    codes = [_read_codes(source, stays) for source in (sources if isinstance(sources, list) else [sources])]
    return Hospital(stays, pd.concat(codes, ignore_index=True))


def _read_codes(source: dict, stays: pd.DataFrame) -> pd.DataFrame:
    """Read one source's codes that were known by the end of each stay."""
    rows = duckdb.sql(source["sql"]).df() if "sql" in source else pd.read_csv(source["file"], low_memory=False)
    rows = rows.rename(columns={header: standard for standard, header in source.get("columns", {}).items()})
    rows = rows.assign(**source.get("constants", {})).dropna(subset="code")
    rows = rows[~rows.code.isin(source.get("missing", []))]
    codes = rows[["stay_id", "system", "code"]].convert_dtypes().astype("str")
    if unit := source.get("offset_unit"):
        offset = pd.to_timedelta(rows.get("available_at", rows.time).clip(lower=0), unit)
        times = stays.set_index("stay_id")
        codes["time"] = times.admitted_at.reindex(codes.stay_id).to_numpy() + offset
        codes = codes[codes.time <= times.discharged_at.reindex(codes.stay_id).to_numpy()]
    if separator := source.get("hierarchy"):
        codes = codes.assign(code=[_list_hierarchy_levels(code, separator) for code in codes.code]).explode("code")
    return codes[codes.stay_id.isin(stays.stay_id)].drop_duplicates()


def _list_hierarchy_levels(code: str, separator: str) -> list[str]:
    segments = code.split(separator)
    return [separator.join(segments[:depth]) for depth in range(1, len(segments) + 1)]
