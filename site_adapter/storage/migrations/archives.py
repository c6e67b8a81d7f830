"""Migrates archives of earlier formats to the current one in memory. Stored files are never rewritten.

Each migration works on the plain tree, so that a later change to a dataclass cannot alter its result.
"""

import re
from collections.abc import Mapping
from typing import Any

type Tree = dict[str, Any]

_FORMAT_1_PATTERN = re.compile(r"(?s)(.*?) (\d+) (?:(\w+) )??(at \w+|dates): (.*)")


def get_archive_format(arrays: Mapping[str, Any]) -> int:
    return int(arrays.get("format", 1))  # format 1 did not store its number


def migrate_tree(record_type: str, tree: Tree, source_format: int) -> Tree:
    """Convert `tree` to the current format. Format 3 changed no record of format 2, so most need no step."""
    if record_type == "scored nodes":
        return _migrate_format_2_cache(tree)
    return _migrate_format_1(record_type, tree) if source_format == 1 else tree


def _migrate_format_2_cache(tree: Tree) -> Tree:
    """Drop the labels and span, and store the groups by column, as a record does."""
    nodes = tree["prepared"] | {"labels": {}, "span": None}
    for groups in (*nodes["windows"], nodes["history"]):
        groups["names"] = {f"{key}s": [group[key] for group in groups["names"]] for key in ("system", "name", "kind")}
    return tree | {"dataset": nodes}


def _migrate_format_1(record_type: str, tree: Tree) -> Tree:
    """Convert format 1, which stored groups and feeds as their labels, to format 2."""
    if record_type == "fit":
        return _migrate_format_1_fit(tree)
    if record_type == "run":
        tree |= {"bundle_format": 1, "nodes": tree.pop("prepared")}
    tree["nodes"]["descriptions"] = {}
    for groups in (*tree["nodes"]["windows"], tree["nodes"]["history"]):
        groups["names"] = _parse_format_1_groups(groups["names"])
    return tree


def _migrate_format_1_fit(fit: Tree) -> Tree:
    fit |= fit.pop("recipe") | {"one_each": False, "rate_shifts": {}, "usual": {}}
    fit["plan"] = parse_format_1_plan(fit.pop("delayed"))
    fit["load"] = fit["load"]["scores"]
    fit["feeds"] = [(*_parse_format_1_feed(label), share) for label, share in fit["feeds"].items()]
    if embedder := fit["embedder"]:
        embedder["vocabulary"] = _parse_format_1_groups(embedder["vocabulary"])
    for term in (fit["code_term"], *(adjustment["correction"] for adjustment in fit["adjustments"].values())):
        if term:
            term["groups"] = _parse_format_1_groups(term["groups"])
    return fit


def parse_format_1_plan(patterns: list[str]) -> Tree:
    """Build a partial plan from patterns such as `codes 0 time at midnight: proc` and `stays 0 dates: day-first`.

    >>> parse_format_1_plan(["codes 1 at admission: icd10cm"])["sources"]
    [{'table': 'codes', 'name': '1', 'dated_times': {}, 'discharge_systems': ['icd10cm']}]
    """
    sources: dict[tuple[str, str], Tree] = {}
    for pattern in patterns:
        table, index, column, kind, subject = _FORMAT_1_PATTERN.findall(pattern)[0]
        default = {"table": table, "name": index, "dated_times": {}, "discharge_systems": []}
        source = sources.setdefault((table, index), default)
        if kind == "dates":
            source["date_order"] = subject
        elif kind == "at admission":
            source["discharge_systems"].append(subject)
        else:
            source["dated_times"].setdefault(column, []).append(subject if table in ("measurements", "codes") else "")
    return {"sources": list(sources.values()), "partial": True}


def _parse_format_1_groups(labels: list[str]) -> Tree:
    """Split labels such as `icd10:I50`, `before icd10:I50` and `sex=male` into columns."""
    groups: Tree = {"systems": [], "names": [], "kinds": []}
    for label in labels:
        system, separator, name = re.split("([:=])", label, maxsplit=1)
        kind = "column" if separator == "=" else "code"
        if kind == "code" and system.startswith("before "):
            kind = "earlier code"
            system = system.removeprefix("before ")
        groups["systems"].append(system)
        groups["names"].append(name)
        groups["kinds"].append(kind)
    return groups


def _parse_format_1_feed(label: str) -> tuple[str, str]:
    if label == "codes from before the stay":
        return "earlier codes", ""
    if label == "codes that the fit knows":
        return "known codes", ""
    if label.endswith("'"):
        return "feature", label[1:-1]
    return "system", label.removesuffix(" codes")
