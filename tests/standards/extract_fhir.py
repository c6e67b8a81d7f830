"""Generates fhir-r4.json: the part of HL7's definitions of FHIR R4 (licence CC0) that a RiskAssessment needs.

npm pack hl7.fhir.r4.examples@4.0.1 && tar xzf hl7.fhir.r4.examples-4.0.1.tgz
python tests/standards/extract_fhir.py package
"""

import json
import sys
from pathlib import Path

STRUCTURES = ["RiskAssessment", "Identifier", "Reference", "CodeableConcept", "Period", "Annotation"]
PRIMITIVES = ["id", "code", "string", "uri", "dateTime", "decimal", "markdown"]
CODE_SYSTEMS = ["observation-status", "identifier-use"]


def read_definition(directory, name):
    return json.loads((directory / f"{name}.json").read_text(encoding="utf-8"))


def extract_element(definition):
    binding = definition.get("binding", {})
    return {
        "min": definition["min"],
        "max": definition["max"],
        "types": [entry["code"] for entry in definition.get("type", [])],
        "targets": [
            url.split("/")[-1] for entry in definition.get("type", []) for url in entry.get("targetProfile", [])
        ],
        "codes": binding["valueSet"].split("/")[-1].split("|")[0] if binding.get("strength") == "required" else None,
        "rules": [entry["key"] for entry in definition.get("constraint", []) if entry["severity"] == "error"],
    }


def extract_pattern(structure):
    (kind,) = structure["snapshot"]["element"][-1]["type"]
    return next(extension["valueString"] for extension in kind["extension"] if extension["url"].endswith("/regex"))


def list_codes(concepts):
    return [code for concept in concepts for code in (concept["code"], *list_codes(concept.get("concept", [])))]


def extract_definitions(directory):
    structures = [read_definition(directory, f"StructureDefinition-{name}") for name in STRUCTURES]
    definitions = [definition for structure in structures for definition in structure["snapshot"]["element"]]
    return {
        "elements": {definition["path"]: extract_element(definition) for definition in definitions},
        "rules": {
            rule["key"]: rule["expression"] for definition in definitions for rule in definition.get("constraint", [])
        },
        "patterns": {
            name: extract_pattern(read_definition(directory, f"StructureDefinition-{name}")) for name in PRIMITIVES
        },
        "codes": {
            name: list_codes(read_definition(directory, f"CodeSystem-{name}")["concept"]) for name in CODE_SYSTEMS
        },
    }


if __name__ == "__main__":
    parts = [
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in part.items())
        + "\n}"
        for title, part in extract_definitions(Path(sys.argv[1])).items()
    ]
    Path(__file__).with_name("fhir-r4.json").write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
