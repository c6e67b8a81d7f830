"""Modifies a bundle's members, and re-signs them with home's key."""

import json

import onnx

from bundle.archive import hash_members, pack_archive, sign_members
from bundle_builder.exporting.keys import load_private_key

NETWORK_MEMBER = "networks/0-first.onnx"


def edit_json_member(name, edit):
    def mutate(members):
        content = json.loads(members[name])
        edit(content)
        members[name] = json.dumps(content).encode()

    return mutate


def edit_network_member(edit):
    def mutate(members):
        network = onnx.load_from_string(members[NETWORK_MEMBER])
        edit(network.graph)
        members[NETWORK_MEMBER] = network.SerializeToString()

    return mutate


def resign_members(members, shipped, *changes):
    members = {name: content for name, content in members.items() if name != "model.sig"}
    for change in changes:
        change(members)
    others = {name: content for name, content in members.items() if name != "manifest.json"}
    sizes = {name: len(content) for name, content in others.items()}
    edit_json_member("manifest.json", lambda manifest: manifest.update(digests=hash_members(others), sizes=sizes))(
        members
    )
    return pack_archive(members | {"model.sig": sign_members(members, load_private_key(shipped / "home.key", None))})
