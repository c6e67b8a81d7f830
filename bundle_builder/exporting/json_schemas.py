"""Writes the JSON Schemas for editor completion: python -m bundle_builder.exporting.json_schemas DIRECTORY."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from bundle.archive import Manifest
from bundle.schema import FeatureSchema
from bundle.summary import Summary
from bundle.task import Task
from site_adapter.config.site import Site

_DOCUMENTS: dict[str, type[BaseModel]] = {
    "task": Task,
    "site": Site,
    "manifest": Manifest,
    "features": FeatureSchema,
    "summary": Summary,
}


def build_json_schemas() -> dict[str, str]:
    return {
        f"{name}.schema.json": json.dumps(model.model_json_schema(), indent=1) + "\n"
        for name, model in _DOCUMENTS.items()
    }


if __name__ == "__main__":
    for file_name, text in build_json_schemas().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
