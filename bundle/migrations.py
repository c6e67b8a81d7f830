"""Migrates a verified bundle's members to the current format, in memory. The signed bytes and ids never change.

Each step reads and writes plain JSON, so that later changes to the pydantic models cannot alter it.
"""

import json
from collections.abc import Callable
from typing import Any

from bundle.archive import FORMAT, Members
from bundle.errors import TrustError
from bundle.network import read_weights
from bundle.strict import parse_json


def migrate_members(members: Members) -> Members:
    while members.format < FORMAT:
        try:
            members = _MIGRATIONS[members.format](members)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            message = f"The bundle's members are not those of format {members.format}, which the manifest declares."
            raise TrustError(message) from error
    return members


def _migrate_format_1(members: Members) -> Members:
    """Convert format 1, which had four fixed heads in one network, always a graph, and codes as parallel lists."""
    heads = [[], ["graph"], ["codes"], ["graph", "codes"]]
    terms = ["own", "mean_own", "sage", "load", "earlier_load", "code_term"]
    names = ("task.json", "model.json", "known_answers.json")
    task, model, answers = (parse_json(name, members[name]) for name in names)
    signals: dict[str, Any] = {}
    if model.pop("has_graph"):
        signals["graph"] = {"readout": {}}
    if codes := model.pop("codes"):
        signals["codes"] = {"nodes": codes["nodes"], "centres": codes["centres"], "groups": _migrate_groups(codes)}
    head_columns = [column for column, head in enumerate(heads) if set(head) <= set(signals)]
    model |= {"base": {"kind": "trees and ridge"}, "signals": signals, "heads": {}}
    for outcome_index, outcome in enumerate(task["outcomes"]):
        name = f"networks/{outcome_index}-head.onnx"
        readout, weights, bias = read_weights(name, members[name])
        if "graph" in signals:
            signals["graph"]["readout"][outcome] = readout.ravel().tolist()
        model["heads"][outcome] = []
        for column in head_columns:
            nonzero = {term: float(weight) for term, weight in zip(terms, weights[:, column], strict=True) if weight}
            model["heads"][outcome].append({"signals": heads[column], "bias": float(bias[column]), "weights": nonzero})
    for case in answers["cases"]:
        load, earlier_load = zip(*case.pop("load"), strict=True)
        case["supplied"] = {"load": load, "earlier_load": earlier_load, "code_term": case.pop("code_term")}
        for outcome, rows in case["logits"].items():
            case["logits"][outcome] = [[row[column] for column in head_columns] for row in rows]
    return Members(members | {"model.json": _dump_json(model), "known_answers.json": _dump_json(answers)}, 2)


def _migrate_groups(codes: dict[str, Any]) -> list[dict[str, Any]]:
    groups = []
    for index, label in enumerate(codes["groups"]):
        system, _, name = label.removeprefix("before ").partition(":")
        groups.append(
            {
                "system": system,
                "name": name,
                "earlier": label.startswith("before "),
                "count": codes["counts"][index],
                "profile": codes["profiles"][index],
                "weights": {outcome: weights[index] for outcome, weights in codes["weights"].items()},
            }
        )
    return groups


def _dump_json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


_MIGRATIONS: dict[int, Callable[[Members], Members]] = {1: _migrate_format_1}
"""The migration from each old format to the next."""
