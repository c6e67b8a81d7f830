"""Generates and loads home's ECDSA signing key."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, NoEncryption, PrivateFormat

from bundle.archive import compute_key_fingerprint, encode_public_pem
from bundle.errors import UsageError
from bundle.files import StrPath, read_at_most, write_private_file
from bundle.limits import LIMITS


def keygen(name: StrPath, passphrase: str | None) -> str:
    """Generate a key pair: NAME.key, which only its owner can read, and NAME.pub, for the sites.

    Args:
        name: The path of both files, without a suffix.
        passphrase: The passphrase that encrypts the private key, or None to leave it unencrypted.

    Returns:
        The key's fingerprint, which a site should confirm with you through another channel.

    Example:
        >>> fingerprint = keygen("home", "a long passphrase")  # doctest: +SKIP
    """
    private_path = Path(f"{name}.key")
    public_path = Path(f"{name}.pub")
    if private_path.exists() or public_path.exists():
        raise UsageError(f"{private_path} or {public_path} exists, and sites may have pinned it. Choose another name.")
    if passphrase == "":
        raise UsageError("The passphrase is empty. For a key without one, use --no-passphrase.")
    key = ec.generate_private_key(ec.SECP256R1())
    encryption = BestAvailableEncryption(passphrase.encode()) if passphrase else NoEncryption()
    private_path.parent.mkdir(parents=True, exist_ok=True)
    write_private_file(private_path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption))
    public_path.write_bytes(encode_public_pem(key.public_key()))
    return compute_key_fingerprint(key.public_key())


def is_key_encrypted(path: Path) -> bool:
    return b"ENCRYPTED" in read_at_most(path, LIMITS.key_bytes)


def load_private_key(path: Path, passphrase: str | None) -> ec.EllipticCurvePrivateKey:
    password = (passphrase or "").encode() if is_key_encrypted(path) else None
    try:
        key = serialization.load_pem_private_key(read_at_most(path, LIMITS.key_bytes), password)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        cause = "is not a private key. Give the .key file" if password is None else "does not open with this passphrase"
        raise UsageError(f"{path} {cause}.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise UsageError(f"{path} is not an ECDSA P-256 key. Generate one with `bundle-builder keygen`.")
    return key
