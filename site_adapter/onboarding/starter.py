"""Writes the files of `init` for a bundle: the data request, the example files and a draft site.yaml."""

import csv
import io
import json
import re
from collections import defaultdict
from datetime import timedelta
from itertools import count
from pathlib import Path

import numpy as np
import yaml

from bundle.code_group import CodeGroup
from bundle.features import CategoryFeature, HasCodeFeature, NumberFeature
from bundle.files import write_atomically
from bundle.loading import Model
from bundle.model import CodesSignal
from bundle.schema import NumberEncoding
from site_adapter.clinical.code_systems import CODE_PATTERNS
from site_adapter.config.layouts import is_age
from site_adapter.config.site import Edges, Site
from site_adapter.features.descriptions import describe_group_for_display
from site_adapter.onboarding.drafting.mapping import draft_mapping
from site_adapter.text.formatting import escape_control_characters, escape_formula
from site_adapter.text.templating import render_template

_PACKAGE = "site_adapter.onboarding"
_EXAMPLES_PER_SYSTEM = 4
_EXAMPLE_CODE_ROWS: list[list[object]] = [
    ["patient_id", "stay_id", "system", "code", "description", "time"],
    ["P1", "", "icd10cm", "I50.9", "Heart failure", "2023-11-20 09:15"],
    ["P1", "S1", "drug", "D1042", "Furosemide 40 mg tablet", "2024-03-04 12:00"],
]


def write_starter_files(directory: Path, model: Model, exports: Path | None) -> None:
    """Write the files. If site.yaml exists, a draft from `exports` goes to site.suggested.yaml."""
    task = model.task
    codes = model.settings.signals.codes
    systems = {group.system for group in codes.groups} if codes else set()
    context = {
        "task": task,
        "measurements": dict(task.measured_features.values()),
        "events": task.event_outcomes,
        "reads_codes": model.reads_codes,
        "home_systems": sorted(systems - CODE_PATTERNS.keys()),
    }
    write_atomically(directory / "data_request.md", _render_data_request(model, context))
    write_atomically(directory / "site.schema.json", json.dumps(Site.model_json_schema(), indent=1))
    for name, rows in _build_example_tables(model).items():
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([escape_formula(str(cell)) for cell in row] for row in rows)
        write_atomically(directory / "example_files" / f"{name}.csv", text.getvalue())
    path = directory / "site.yaml"
    if exports or not path.exists():
        draft = exports and draft_mapping(task, model.schema, exports, directory, reads_codes=model.reads_codes)
        content = render_template(_PACKAGE, "site.yaml", **context, draft=draft, flow=_format_flow)
        write_atomically(directory / "site.suggested.yaml" if path.exists() else path, content)


def write_site(directory: Path, site: Site) -> None:
    """Write site.yaml. An existing file with other content is renamed to site.1.yaml, site.2.yaml and so on."""
    path = directory / "site.yaml"
    text = yaml.safe_dump(site.model_dump(mode="json", exclude_defaults=True), sort_keys=False, allow_unicode=True)
    if path.exists() and path.read_bytes() != text.encode():
        backups = (directory / f"site.{number}.yaml" for number in count(1))
        path.rename(next(backup for backup in backups if not backup.exists()))
    write_atomically(path, text)


def _format_flow(value: object) -> str:
    """Format `value` as YAML in flow style, quoting only where needed.

    >>> print(_format_flow({"sex": ["F", "no", "1"]}))
    {sex: [F, "no", "1"]}
    """
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_flow(key)}: {_format_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_flow, value))}]"
    text = str(value)
    is_plain = re.fullmatch(r"[A-Za-z]\w*", text) and yaml.safe_load(text) == text
    return text if is_plain else escape_control_characters(json.dumps(text, ensure_ascii=False))


def _render_data_request(model: Model, context: dict[str, object]) -> str:
    task = model.task
    codes = model.settings.signals.codes
    look_backs = [feature.look_back_span for _, feature in task.measured_features.values()]
    thresholds = [outcome for outcome in task.outcomes.values() if outcome.kind == "threshold"]
    look_backs += [condition.over for outcome in thresholds for condition in outcome.when if condition.over]
    horizons = [value for outcome in task.outcomes.values() for _, value in outcome if isinstance(value, timedelta)]
    return render_template(
        _PACKAGE,
        "data_request.md",
        **context,
        measurement_rows=_describe_measurements(model),
        columns=_describe_stay_columns(model),
        listed_codes=[
            (name, system, ", ".join(listed))
            for name, feature in task.features.items()
            if isinstance(feature, HasCodeFeature)
            for system, listed in feature.codes.items()
        ],
        home_codes=_describe_code_systems(codes) if codes else [],
        code_look_back=-min(model.schema.codes_from, Edges().windows[0], *task.code_starts),
        stay_look_back=task.stays_look_back,
        measurement_look_back=max([timedelta(0), *look_backs]),
        follow_up=max([timedelta(0), *horizons]),
    )


def _describe_code_systems(codes: CodesSignal) -> list[tuple[str, str, str]]:
    """Return each of home's code systems, its share of home's codes, and descriptions of its most frequent groups."""
    counts_by_system = defaultdict[str, list[tuple[int, CodeGroup]]](list)
    for stay_count, group in zip(codes.counts.tolist(), codes.vocabulary, strict=True):
        counts_by_system[group.system].append((stay_count, group))
    descriptions = codes.descriptions
    rows = []
    for system, counts in sorted(counts_by_system.items()):
        most_frequent = sorted(counts, key=lambda item: -item[0])[:_EXAMPLES_PER_SYSTEM]
        examples = dict.fromkeys(describe_group_for_display(group, descriptions) for _, group in most_frequent)
        share = sum(stay_count for stay_count, _ in counts) / codes.counts.sum()
        rows.append((system, f"{share:.0%}", "; ".join(examples)))
    return rows


def _describe_measurements(model: Model) -> list[tuple[str, str, str]]:
    """Return each measurement's name, its unit, and whether it is required."""
    measured_features = model.task.measured_features
    rows = []
    for measurement, last_feature in dict(measured_features.values()).items():
        features = {name: feature for name, (source, feature) in measured_features.items() if source == measurement}
        # The median of a typical result, such as the last, is more informative than that of the maximum.
        names = sorted(features, key=lambda name: not features[name].is_typical)
        is_required = any(feature.required for feature in features.values())
        unit = last_feature.unit or _describe_missing_unit(model, names)
        rows.append((measurement, unit, "yes" if is_required else "no"))
    return rows


def _describe_stay_columns(model: Model) -> list[tuple[str, str, str]]:
    """Return the name, content and purpose of each column of `stays` other than ids and times."""
    task = model.task
    columns = dict.fromkeys(task.cohort, ("as recorded", "the cohort"))
    columns |= dict.fromkeys(task.subgroups, ("as recorded", "validation only"))
    columns |= dict.fromkeys(task.comparators, ("an existing score, as a number", "validation only"))
    columns |= dict.fromkeys(task.outcome_columns.values(), ("yes or no", "validation only"))
    for name, (column, feature) in task.column_features.items():
        content = "free text"
        if isinstance(feature, NumberFeature):
            unit = feature.unit or ("years" if is_age(name, feature) else None)
            content = f"a number, in {unit}" if unit else f"a number. {_describe_missing_unit(model, [name])}"
            content += ", or give born_at" * (column == "age")
        elif isinstance(feature, CategoryFeature):
            content = f"one of {', '.join(feature.values)}, or your own words for them"
        purpose = "scoring" if feature.required else "scoring, optional"
        columns[column] = (f"{content}. {feature.description}".strip(), purpose)
    outcome_kinds = {outcome.kind for outcome in task.outcomes.values()}
    if outcome_kinds & {"death", "readmission"}:
        columns["died_at"] = ("the time of death, in hospital or later", "validation, and leaving out the dead")
    if any(outcome.kind == "death" and not outcome.within for outcome in task.outcomes.values()):
        content = "only if stays are in one unit, such as intensive care: the time of leaving hospital"
        columns["left_hospital_at"] = (content, "validation only")
    if "readmission" in outcome_kinds:
        columns["planned"] = ("yes or no: was the admission planned?", "validation only")
    return [(name, *description) for name, description in columns.items()]


def _describe_missing_unit(model: Model, feature_names: list[str]) -> str:
    median = next(filter(None, (_format_home_median(model, name) for name in feature_names)), None)
    example = f" A typical value at home is {median}." if median else ""
    return f"Home stated no unit, so nothing is converted.{example} If it has a unit, ask home which"


def _format_home_median(model: Model, feature_name: str) -> str | None:
    """Return None unless the feature is a measured value, as opposed to a count or a slope."""
    encoding = model.schema.features.get(feature_name)
    if isinstance(encoding, NumberEncoding) and encoding.knots and model.task.features[feature_name].is_level:
        return f"{np.interp(0.5, encoding.ranks, encoding.knots):.4g}"
    return None


def _format_example_value(model: Model, feature_name: str) -> str:
    feature = model.task.features[feature_name]
    bounds = getattr(feature, "normal", None) or getattr(feature, "range", None) or (1, 1)
    return _format_home_median(model, feature_name) or f"{np.mean(bounds):.4g}"


def _build_example_tables(model: Model) -> dict[str, list[list[object]]]:
    """Return the header and rows of each table for one synthetic stay, with home's medians as values."""
    task = model.task
    stay: dict[str, object] = {
        "stay_id": "S1",
        "patient_id": "P1",
        "admitted_at": "2024-03-04 10:30",
        "discharged_at": "2024-03-19 14:00",
    }
    for column, criterion in task.cohort.items():
        stay[column] = criterion.values[0] if criterion.values else criterion.min or criterion.max or "other"
    for name, (column, feature) in task.column_features.items():
        text = feature.values[0] if isinstance(feature, CategoryFeature) else "shortness of breath"
        stay[column] = _format_example_value(model, name) if isinstance(feature, NumberFeature) else text
    stay |= dict.fromkeys(task.outcome_columns.values(), "no")
    tables = {"stays": [list[object](stay), list(stay.values())]}
    if model.reads_codes:
        tables["codes"] = _EXAMPLE_CODE_ROWS
    # Of a measurement's features, the last in this order supplies the example.
    features = sorted(task.measured_features.items(), key=lambda item: (item[1][1].is_level, item[1][1].is_typical))
    times = ("2024-03-04 11:00", "2024-03-04 11:45")
    rows: dict[str, list[object]] = {
        measurement: ["P1", measurement, _format_example_value(model, name), feature.unit or "", *times]
        for name, (measurement, feature) in features
    }
    if rows:
        tables["measurements"] = [["patient_id", "name", "value", "unit", "time", "available_at"], *rows.values()]
    return tables
