"""Tests that a valid bundle is rejected after any single corruption."""

import io
import json
import random
import stat
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import onnx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from bundle import TrustError
from bundle.archive import encode_public_pem, pack_archive, sign_members, unpack_archive
from bundle.limits import LIMITS
from bundle.loading import open_bundle
from bundle_builder.exporting.keys import load_private_key
from tests.bundle.tampering import NETWORK_MEMBER, edit_json_member, edit_network_member, resign_members
from tests.hospitals import limit_memory, run_installed_command, run_site_command


@pytest.fixture
def members(shipped):
    return unpack_archive((shipped / "model.bundle").read_bytes())


@pytest.fixture
def assert_rejected(shipped, tmp_path):
    def assert_init_fails(content, cause, key=None):
        (tmp_path / "x.bundle").write_bytes(content)
        (tmp_path / "x.pub").write_bytes(key or (shipped / "home.pub").read_bytes())
        result = run_site_command(
            "init", tmp_path / "site", "--bundle", tmp_path / "x.bundle", "--key", tmp_path / "x.pub"
        )
        assert (result.exit_code, cause in result.stderr) == (3, True), result.stderr
        assert not (tmp_path / "site").exists()

    return assert_init_fails


def test_the_reference_tool_verifies_an_unzipped_bundle(shipped, tmp_path):
    zipfile.ZipFile(shipped / "model.bundle").extractall(tmp_path)
    command = (
        "model_signing",
        "verify",
        "key",
        tmp_path,
        "--signature",
        tmp_path / "model.sig",
        "--public_key",
        shipped / "home.pub",
    )
    assert run_installed_command(*command).returncode == 0
    (tmp_path / "task.json").write_text("{}")
    assert run_installed_command(*command).returncode != 0


def test_inspect_shows_the_card(shipped):
    result = run_site_command("inspect", shipped / "model.bundle", "--key", shipped / "home.pub")
    assert all(
        expected in result.stdout for expected in ("not a cleared medical device", "AUROC", "Optional feature absent")
    )


def test_changed_byte_in_any_member_is_rejected(members, assert_rejected):
    for name, content in members.items():
        changed = bytearray(content)
        changed[len(content) // 2] ^= 1
        assert_rejected(
            pack_archive(members | {name: bytes(changed)}), "sig" if name == "model.sig" else f"changed: {name}"
        )


def test_changed_byte_in_the_signature_is_rejected(members, shipped):
    for offset in [*range(0, 200, 3), *range(-200, 0, 3)]:
        changed = bytearray(members["model.sig"])
        changed[offset] ^= 1
        with pytest.raises(TrustError):
            open_bundle(pack_archive(members | {"model.sig": bytes(changed)}), (shipped / "home.pub").read_bytes())


def test_invalid_signatures_and_keys_are_rejected(members, assert_rejected):
    signature = members.pop("model.sig")
    doubled = json.loads(signature)
    doubled["dsseEnvelope"]["signatures"] *= 2
    assert_rejected(pack_archive(members), "no signature")
    for corrupted, cause in [
        (signature[:-20], "not valid JSON"),
        (json.dumps(doubled).encode(), "one signature, found 2"),
        (signature.replace(b"in-toto", b"x-other"), "another type"),
        (sign_members(members, ec.generate_private_key(ec.SECP256R1())), "another key"),
    ]:
        assert_rejected(pack_archive(members | {"model.sig": corrupted}), cause)
    valid_bundle = pack_archive(members | {"model.sig": signature})
    assert_rejected(
        valid_bundle, "another key", encode_public_pem(ec.generate_private_key(ec.SECP256R1()).public_key())
    )
    assert_rejected(
        valid_bundle, "type or curve", encode_public_pem(ec.generate_private_key(ec.SECP384R1()).public_key())
    )
    assert_rejected(valid_bundle, "type or curve", encode_public_pem(ed25519.Ed25519PrivateKey.generate().public_key()))


def append_entry(members, name, content=b"x", mode=stat.S_IFREG):
    buffer = io.BytesIO(pack_archive(members))
    with zipfile.ZipFile(buffer, "a") as archive, warnings.catch_warnings(action="ignore"):
        entry = zipfile.ZipInfo(name)
        entry.external_attr = mode << 16
        archive.writestr(entry, content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def test_invalid_archive_entries_are_rejected(members, assert_rejected):
    assert_rejected(append_entry(members, "extra"), "added: extra")
    assert_rejected(append_entry(members, "task.json", members["task.json"]), "listed twice")
    assert_rejected(append_entry(members, "link", mode=stat.S_IFLNK), "link")
    for name in ("/abs", "../up", "a/../b", "a\\b"):
        assert_rejected(append_entry(members, name), "plain relative path")
    assert_rejected(
        pack_archive(members | {f"m{index}": b"" for index in range(LIMITS.bundle_members)}), "more members"
    )
    assert_rejected(append_entry(members, "big", bytes(LIMITS.bundle_bytes)), "larger than the limit")
    assert_rejected(pack_archive(members)[:-40], "not an intact zip")
    card = members.pop("card.json")
    assert_rejected(pack_archive(members), "missing: card.json")
    assert_rejected(pack_archive(members | {"card2.json": card}), "missing: card.json; added: card2.json")


def scale_weights(graph, factor):
    weights = graph.initializer[0]
    weights.raw_data = (onnx.numpy_helper.to_array(weights) * np.float32(factor)).tobytes()


INVALID_CONTENTS = {
    "expired on 2020-01-01": edit_json_member("manifest.json", lambda manifest: manifest.update(expires="2020-01-01")),
    "duplicate keys": lambda members: members.update({"task.json": b'{"name": "x", ' + members["task.json"][1:]}),
    "external data": edit_network_member(lambda graph: setattr(graph.initializer[0], "data_location", 1)),
    "unlisted operator": edit_network_member(lambda graph: setattr(graph.node[0], "op_type", "Loop")),
    "NaN": edit_network_member(lambda graph: scale_weights(graph, np.nan)),
    "not a valid ONNX": lambda members: members.update({NETWORK_MEMBER: b"\xff\xff\xff"}),
    "disagree": edit_json_member("schema.json", lambda schema: schema["features"]["sex"]["shares"].pop("male")),
    "model.json (tiers) declares outcomes []; task.json declares ['deteriorated']": edit_json_member(
        "model.json", lambda model: model["tiers"].clear()
    ),
    "known answer is wrong": edit_json_member(
        "known_answers.json", lambda known: known["cases"][2]["supplied"]["code_term"].reverse()
    ),
    "a head for each combination": edit_json_member("model.json", lambda model: model["heads"]["deteriorated"].pop()),
    "'codes' disagrees": edit_json_member(
        "model.json", lambda model: model["signals"]["codes"]["groups"][0]["profile"].pop()
    ),
    "feature 1 is ('years', 'number'); expected ('age', 'number')": lambda members: members.update(
        {"schema.json": members["schema.json"].replace(b'"age"', b'"years"')}
    ),
    "lacks card.json": lambda members: members.pop("card.json"),
}


@pytest.mark.parametrize("cause", INVALID_CONTENTS)
def test_signed_but_invalid_content_is_rejected(members, assert_rejected, shipped, cause):
    assert_rejected(resign_members(members, shipped, INVALID_CONTENTS[cause]), cause)


def test_manifest_mismatch_reports_actual_and_expected_size(members, assert_rejected, shipped):
    del members["model.sig"]
    edit_json_member("manifest.json", lambda manifest: manifest["sizes"].update({"card.json": 1}))(members)
    signature = sign_members(members, load_private_key(shipped / "home.key", None))
    expected = f"the size of 'card.json' is {len(members['card.json'])}; expected 1."
    assert_rejected(pack_archive(members | {"model.sig": signature}), expected)


def fuzz_bundle(directory):
    limit_memory()
    content, key = (directory / "model.bundle").read_bytes(), (directory / "home.pub").read_bytes()
    original, members, rng, outcomes = open_bundle(content, key), unpack_archive(content), random.Random(0), []
    headers = [entry.header_offset for entry in zipfile.ZipFile(io.BytesIO(content)).infolist()]
    for _ in range(2_000):
        offset = rng.choice(
            [rng.randrange(len(content)), rng.choice(headers) + rng.randrange(40), len(content) - rng.randrange(1, 900)]
        )
        mutant = (
            content[:offset]
            + rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
            + content[offset + rng.choice([0, 1, 1, 1, 4, 10**7]) :]
        )
        try:
            outcomes.append(open_bundle(mutant, key).id == original.id and unpack_archive(mutant) == members)
        except TrustError:
            outcomes.append("rejected")
    assert set(outcomes) == {True, "rejected"}


def test_fuzzed_bundle_is_rejected_or_identical(shipped, request):
    program = f"import pathlib, tests.bundle.test_loading as t; t.fuzz_bundle(pathlib.Path({str(shipped)!r}))"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300, cwd=request.config.rootpath)


def test_telemetry_is_off_before_onnxruntime_loads():
    program = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
seen = []
class Watch:
    def find_spec(self, name, *rest):
        if name == "onnxruntime":
            seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, Watch())
import site_adapter.api.steps
assert seen == ["1"], seen
"""
    subprocess.run([sys.executable, "-c", program], check=True)
