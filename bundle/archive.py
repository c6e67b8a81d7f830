"""The bundle's container: a zip of members, with a manifest and a signature. Nothing is extracted to disk.

The SHA-256 of manifest.json is the bundle's id. model.sig follows OpenSSF Model Signing: an in-toto statement in a DSSE
envelope, signed with ECDSA P-256.
"""

import io
import json
import re
import stat
import zipfile
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import date
from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import PositiveInt

from bundle.errors import TrustError
from bundle.limits import LIMITS
from bundle.strict import StrictModel, parse_json

FORMAT = 2
MANIFEST = "manifest.json"
SIGNATURE = "model.sig"
_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_MEMBER_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class Manifest(StrictModel):
    format: PositiveInt
    written_by: str
    """The release of Allograph that exported the bundle."""
    name: str
    model_version: PositiveInt
    """Higher for a newer model of the same task."""
    code_grouping: str
    """Digest of the rules that roll codes up to groups."""
    expires: date | None = None
    """The last day of use, in UTC."""
    sizes: dict[str, int]
    """The size in bytes of each other member."""
    digests: dict[str, str]
    """SHA-256 of each other member, so that the id covers the whole content."""

    @property
    def model_id(self) -> str:
        """A hash that is the same for every export of one run, whatever its expiry or version."""
        return sha256(json.dumps([self.code_grouping, self.digests], sort_keys=True).encode()).hexdigest()


class Members(dict[str, bytes]):
    """A bundle's members by name, with their format version. A missing member raises TrustError."""

    def __init__(self, contents: Mapping[str, bytes], format: int = FORMAT) -> None:
        super().__init__(contents)
        self.format = format

    def __missing__(self, name: str) -> bytes:
        raise TrustError(f"The bundle lacks {name}.")


def get_network_member_name(outcome_index: int, stage: str) -> str:
    return f"networks/{outcome_index}-{stage}.onnx"


def pack_archive(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(members.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack_archive(content: bytes) -> dict[str, bytes]:
    """Return the members by name, enforcing the limits on their count and total size.

    >>> unpack_archive(pack_archive({"task.json": b"{}"}))
    {'task.json': b'{}'}
    """
    too_large = f"The bundle is larger than the limit of {LIMITS.bundle_bytes:,} bytes"
    too_many = f"The bundle has more members than the limit of {LIMITS.bundle_members}"
    if len(content) > LIMITS.bundle_bytes:
        raise TrustError(f"{too_large}.")
    # zipfile builds an object for each directory record, so bound their number before it starts.
    if (record_count := content.count(b"PK\x01\x02")) > 4 * LIMITS.bundle_members:
        raise TrustError(f"{too_many}: found {record_count:,} directory records.")
    members: dict[str, bytes] = {}
    remaining_bytes = LIMITS.bundle_bytes
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if len(archive.infolist()) > LIMITS.bundle_members:
                raise TrustError(f"{too_many}: found {len(archive.infolist()):,}.")
            for entry in archive.infolist():
                _check_entry(entry, members)
                with archive.open(entry) as file:
                    members[entry.filename] = file.read(remaining_bytes + 1)
                if (remaining_bytes := remaining_bytes - len(members[entry.filename])) < 0:
                    raise TrustError(f"{too_large} once {entry.filename} is decompressed.")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise TrustError(f"The bundle is not an intact zip file ({error}). Ask home to send it again.") from error
    return members


def _check_entry(entry: zipfile.ZipInfo, seen_members: Mapping[str, bytes]) -> None:
    name = entry.orig_filename
    if not _MEMBER_NAME.fullmatch(name) or ".." in name:
        raise TrustError(f"The member name {name[:100]!r} is not a plain relative path.")
    if name in seen_members:
        raise TrustError(f"The member {name} is listed twice; expected once.")
    if (file_type := stat.S_IFMT(entry.external_attr >> 16)) not in (0, stat.S_IFREG):
        raise TrustError(f"The member {name} is a link or special file (type {file_type:#o}); expected a regular file.")
    # The other methods decompress without a bound on memory.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise TrustError(f"The member {name} has compression method {entry.compress_type}; expected 0 or 8 (deflate).")


def encode_public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def compute_key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    return sha256(encode_public_pem(key)).hexdigest()


def parse_public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise TrustError("The key is not a public key in PEM form. Use the .pub file from home.") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        actual = key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else type(key).__name__
        raise TrustError(f"The key's type or curve is {actual}; expected ECDSA P-256 (secp256r1).")
    return key


def hash_members(members: Mapping[str, bytes]) -> dict[str, str]:
    return {name: sha256(content).hexdigest() for name, content in sorted(members.items())}


def sign_members(members: Mapping[str, bytes], key: ec.EllipticCurvePrivateKey) -> bytes:
    digests = hash_members(members)
    root_digest = sha256(b"".join(map(bytes.fromhex, digests.values()))).hexdigest()
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "model", "digest": {"sha256": root_digest}}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": {
            "serialization": {"method": "files", "hash_type": "sha256", "allow_symlinks": False},
            "resources": [{"name": name, "algorithm": "sha256", "digest": value} for name, value in digests.items()],
        },
    }
    payload = json.dumps(statement).encode()
    return _build_envelope(payload, key.sign(_encode_pae(payload), ec.ECDSA(hashes.SHA256())), key.public_key())


def verify_members(members: Mapping[str, bytes], key: ec.EllipticCurvePublicKey) -> dict[str, bytes]:
    """Verify that `key` signed exactly these members, and return them without the signature."""
    signed = dict(members)
    if (content := signed.pop(SIGNATURE, None)) is None:
        raise TrustError(f"The bundle has no signature ({SIGNATURE} is missing).")
    if len(content) > LIMITS.signature_bytes:
        raise TrustError(f"{SIGNATURE} is larger than the limit of {LIMITS.signature_bytes:,} bytes.")
    try:
        statement = parse_json(SIGNATURE, _verify_envelope(content, key))
        if (predicate_type := statement["predicateType"]) != _PREDICATE_TYPE:
            raise TrustError(f"The signature has another type, {predicate_type!r:.100}; expected {_PREDICATE_TYPE!r}.")
        expected = {str(item["name"]): item["digest"] for item in statement["predicate"]["resources"]}
    except (KeyError, TypeError, ValueError) as error:
        raise TrustError(f"{SIGNATURE} is not a well-formed signature.") from error
    actual = hash_members(signed)
    differences = {
        "missing": expected.keys() - actual.keys(),
        "added": actual.keys() - expected.keys(),
        "changed": {name for name in actual.keys() & expected.keys() if actual[name] != expected[name]},
    }
    if any(differences.values()):
        listing = "; ".join(f"{kind}: {', '.join(sorted(names))}" for kind, names in differences.items() if names)
        raise TrustError(f"The bundle is not what was signed ({listing}).")
    return signed


def _verify_envelope(content: bytes, key: ec.EllipticCurvePublicKey) -> bytes:
    envelope = parse_json(SIGNATURE, content)["dsseEnvelope"]
    if len(envelope["signatures"]) != 1:
        raise TrustError(f"Expected one signature, found {len(envelope['signatures'])}.")
    payload = b64decode(envelope["payload"])
    signature = b64decode(envelope["signatures"][0]["sig"])
    try:
        key.verify(signature, _encode_pae(payload), ec.ECDSA(hashes.SHA256()))
    except InvalidSignature as error:
        key_id = compute_key_fingerprint(key)[:16]
        message = f"The signature does not match the key {key_id}: it is by another key, or was changed."
        raise TrustError(message) from error
    # The envelope around the payload is not signed, so only its canonical serialization is accepted.
    if content != _build_envelope(payload, signature, key):
        raise TrustError(f"{SIGNATURE} was changed after signing, or is of another type.")
    return payload


def _encode_pae(payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding, which is the byte string that is signed."""
    return b"DSSEv1 %d %s %d %s" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE.encode(), len(payload), payload)


def _build_envelope(payload: bytes, signature: bytes, key: ec.EllipticCurvePublicKey) -> bytes:
    envelope = {
        "mediaType": _MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": compute_key_fingerprint(key)}, "tlogEntries": []},
        "dsseEnvelope": {
            "payload": b64encode(payload).decode(),
            "payloadType": _PAYLOAD_TYPE,
            "signatures": [{"sig": b64encode(signature).decode(), "keyid": ""}],
        },
    }
    return json.dumps(envelope).encode()
