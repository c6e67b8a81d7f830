"""Validates a resource against HL7's definitions of FHIR R4 in fhir-r4.json."""

import json
import re
from datetime import datetime
from pathlib import Path

R4 = json.loads(Path(__file__).with_name("fhir-r4.json").read_text(encoding="utf-8"))


def _is_ordered(period):
    ends = [datetime.fromisoformat(period[end]) for end in ("start", "end") if end in period]
    return ends == sorted(ends)


def _has_no_contained(resource):
    return "contained" not in resource


# The definitions' FHIRPath rules, which are under "rules" there. One that is missing here is a KeyError.
RULES = {
    "ele-1": lambda value: value not in (None, "", [], {}),
    "per-1": _is_ordered,
    "ras-1": lambda value: not isinstance(value, dict),
    "ras-2": lambda prediction: float(prediction.get("probabilityDecimal", 0)) <= 100,
    "ref-1": lambda reference: not reference.get("reference", "").startswith("#"),
    **dict.fromkeys(["dom-2", "dom-3", "dom-4", "dom-5"], _has_no_contained),
}


def find_violations(resource):
    fields = dict(resource)
    kind = fields.pop("resourceType")
    return [*_validate_structure(fields, kind), *_validate_primitive(resource.get("id"), "id", "id")]


def _validate_structure(value, path):
    if not isinstance(value, dict):
        yield f"{path} is not an object"
        return
    yield from (f"{path} breaks {rule}" for rule in R4["elements"][path]["rules"] if not RULES[rule](value))
    unknown = set(value)
    for child, element in R4["elements"].items():
        parent, _, name = child.rpartition(".")
        if parent != path:
            continue
        names = {name.replace("[x]", kind[0].upper() + kind[1:]): kind for kind in element["types"]}
        present = [key for key in names if key in value]
        if not element["min"] <= len(present) <= 1:
            yield f"{child} is given {len(present)} times"
        for key in present:
            unknown.remove(key)
            if isinstance(value[key], list) != (element["max"] == "*") or value[key] == []:
                yield f"{child} has the wrong cardinality"
            for item in value[key] if isinstance(value[key], list) else [value[key]]:
                yield from _validate_element(item, child, names[key])
    yield from (f"{path}.{key} is not an element" for key in unknown)


def _validate_element(value, path, kind):
    element = R4["elements"][path]
    yield from (f"{path} breaks {rule}" for rule in element["rules"] if not RULES[rule](value))
    if element["codes"] and value not in R4["codes"][element["codes"]]:
        yield f"{path} is not in its value set"
    if kind == "Reference" and value.get("type", element["targets"][0]) not in element["targets"]:
        yield f"{path} refers to the wrong type"
    if kind == "BackboneElement":
        yield from _validate_structure(value, path)
    elif kind in R4["elements"]:
        yield from _validate_structure(value, kind)
    else:
        yield from _validate_primitive(value, path, "string" if kind.endswith("System.String") else kind)


def _validate_primitive(value, path, kind):
    has_valid_type = isinstance(value, int | float if kind == "decimal" else str)
    if not (has_valid_type and re.fullmatch(R4["patterns"][kind], str(value), re.ASCII)):
        yield f"{path} is no {kind}"
