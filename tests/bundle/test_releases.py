"""Tests that bundles are compatible between releases."""

import json
from hashlib import sha256
from pathlib import Path

import pytest
from pydantic import ValidationError

from bundle import Task, TrustError, UsageError, load_bundle, load_task
from bundle.archive import unpack_archive
from bundle.loading import open_bundle
from bundle.strict import dump_document, parse_document
from tests.bundle.tampering import edit_json_member, edit_network_member, resign_members

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
FORMAT_1_BUNDLE = FORMAT_1 / "site" / "model-74b2487bf221.bundle"
# As text, 10 would sort before the minor number of this release.
SET_NEWER_RELEASE = edit_json_member("manifest.json", lambda manifest: manifest.update(written_by="0.10.0"))


@pytest.fixture
def open_modified(shipped):
    def open_with_changes(*changes, path=shipped / "model.bundle"):
        content = resign_members(unpack_archive(path.read_bytes()), shipped, *changes)
        return open_bundle(content, (shipped / "home.pub").read_bytes())

    return open_with_changes


def test_a_format_1_bundle_keeps_its_ids_and_its_codes():
    members = unpack_archive(FORMAT_1_BUNDLE.read_bytes())
    bundle = load_bundle(FORMAT_1_BUNDLE, FORMAT_1 / "home.pub")
    assert bundle.id == json.loads((FORMAT_1 / "site" / "workspace.json").read_text())["bundle_id"]
    assert bundle.manifest.format == 1
    assert bundle.manifest.digests["model.json"] == sha256(members["model.json"]).hexdigest()
    stored = json.loads(members["model.json"])["codes"]
    migrated = bundle.settings.signals.codes
    assert list(map(str, migrated.vocabulary)) == stored["groups"]
    assert {(group.system, group.earlier) for group in migrated.groups} >= {
        ("drug", False),
        ("drug", True),
        ("icd10", True),
    }
    assert migrated.weights["deteriorated"].tolist() == stored["weights"]["deteriorated"]


def test_a_format_1_bundle_without_a_graph_or_codes_has_one_head(open_modified):
    bundle = open_modified(
        edit_json_member("model.json", lambda model: model.update(has_graph=False, codes=None)), path=FORMAT_1_BUNDLE
    )
    assert [head.signals for head in bundle.settings.heads["deteriorated"]] == [()]
    assert not bundle.reads_codes


def test_members_must_match_the_declared_format(open_modified):
    with pytest.raises(TrustError, match="not those of format 1"):
        open_modified(edit_json_member("manifest.json", lambda manifest: manifest.update(format=1)))


UNKNOWN_CONTENTS = {
    "format 99": edit_json_member("manifest.json", lambda manifest: manifest.update(format=99, sizes=None)),
    "the key 'origin' in manifest.json": edit_json_member(
        "manifest.json", lambda manifest: manifest.update(origin="x")
    ),
    "the key 'distil' in task.json": edit_json_member("task.json", lambda task: task.update(training={"distil": True})),
    "the kind 'median' in task.json": edit_json_member(
        "task.json", lambda task: task["features"]["age"].update(kind="median")
    ),
    "task.json has at predict_at": edit_json_member("task.json", lambda task: task.update(predict_at="moonrise")),
    "the key 'notes' in model.json": edit_json_member("model.json", lambda model: model["signals"].update(notes={})),
    "the kind 'oracle' in model.json": edit_json_member(
        "model.json", lambda model: model["base"].update(kind="oracle")
    ),
    "the operator 'Erf'": edit_network_member(lambda graph: setattr(graph.node[0], "op_type", "Erf")),
}


@pytest.mark.parametrize("description", UNKNOWN_CONTENTS)
def test_unknown_content_reports_the_release_to_install(open_modified, description):
    with pytest.raises(TrustError, match=rf"validly signed.*Install Allograph 0\.10\.0 or later.*{description}"):
        open_modified(UNKNOWN_CONTENTS[description], SET_NEWER_RELEASE)


def test_other_errors_suggest_no_upgrade(open_modified):
    corrupt_known_answer = edit_json_member(
        "known_answers.json", lambda known: known["cases"][2]["supplied"]["code_term"].reverse()
    )
    for changes, cause in (
        ([UNKNOWN_CONTENTS["the key 'distil' in task.json"]], "not valid"),
        ([corrupt_known_answer, SET_NEWER_RELEASE], "is wrong"),
    ):
        with pytest.raises(TrustError, match=cause) as error:
            open_modified(*changes)
        assert "Install" not in str(error.value)


def test_newer_bundle_without_new_keys_loads(open_modified):
    class LaterTask(Task):
        distil: bool = False

    def add_task_fields(**fields):
        def change(members):
            members["task.json"] = dump_document(LaterTask.model_validate(json.loads(members["task.json"]) | fields))

        return change

    assert open_modified(add_task_fields(distil=False), SET_NEWER_RELEASE).task == open_modified().task
    with pytest.raises(TrustError, match="newer release"):
        open_modified(add_task_fields(distil=True), SET_NEWER_RELEASE)


AUTHORING_ERRORS = {
    "cannot be a feature or define the cohort": lambda task: task.update(cohort={"stay_id": {"min": 1}}),
    "the same but for letter case": lambda task: task["features"]["sex"]["values"].append("MALE"),
    "or neither": lambda task: task.update(training={"balance": "match"}),
}


@pytest.mark.parametrize("rule", AUTHORING_ERRORS)
def test_authoring_validators_skip_a_signed_task(open_modified, rule):
    task = open_modified(edit_json_member("task.json", AUTHORING_ERRORS[rule])).task.model_dump(mode="json")
    with pytest.raises(UsageError, match=rule):
        load_task(task)
    with pytest.raises(ValidationError, match=rule):
        Task(**task)


def test_omitted_defaults_are_stable():
    """Pin the defaults: changing one alters signed bundles, and so needs a new format and a migration."""
    minimal_task = {
        "name": "x",
        "predict_at": "admission",
        "features": {kind: {"kind": kind} for kind in ("last", "flag", "trend", "charlson", "image")},
        "outcomes": {kind: {"kind": kind} for kind in ("column", "event", "death", "readmission")},
    }
    task = parse_document("task.json", json.dumps(minimal_task).encode(), Task).model_dump(mode="json")
    measured = {"required": True, "window": "admission - 24h", "unit": None, "range": None, "loinc": []}
    expected = {
        **dict.fromkeys(("last", "flag", "trend"), measured),
        "charlson": {"look_back": "365d"},
        "image": {"look_back": "1d"},
        "column": {"known_after": "0d"},
        "event": {"within": None},
        "death": {"within": None},
        "readmission": {"within": "30d", "unplanned": True, "same_diagnosis": False, "transfer_gap": "1h"},
        "training": {"preset": "default", "balance": "none", "neighbours": 32, "threshold": 0.0, "seed": 0},
        "task": {"first_codes": None, "cohort": {}},
    }
    parts = task["features"] | task["outcomes"] | {"training": task["training"], "task": task}
    assert {part: {key: parts[part][key] for key in keys} for part, keys in expected.items()} == expected
