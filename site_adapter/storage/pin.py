"""Records which key and bundle a workspace trusts, and validates changes to them."""

import json
from contextlib import suppress
from datetime import date
from pathlib import Path

from pydantic import Field

from bundle.archive import compute_key_fingerprint, encode_public_pem, parse_public_key
from bundle.errors import TrustError, UsageError
from bundle.files import make_private_directory, read_at_most, write_atomically
from bundle.limits import LIMITS
from bundle.loading import Bundle, open_bundle
from bundle.release import format_upgrade_message, get_release_version
from bundle.strict import StrictModel
from site_adapter.storage.archive import FORMAT
from site_adapter.storage.lock import lock_directory

PIN_FILE = "workspace.json"


class Pin(StrictModel):
    """workspace.json. Replacing this one file moves a workspace to another bundle."""

    format: int
    written_by: str | None = None
    """The release that gave the workspace its format."""
    bundle_id: str
    key: str
    """The public key, as PEM."""
    name: str
    model_version: int
    model_ids: dict[str, str] = Field(default_factory=dict)
    """The model id of each bundle that has been renewed, and of its renewals."""


def get_bundle_path(directory: Path, bundle_id: str) -> Path:
    return directory / f"model-{bundle_id[:12]}.bundle"


def get_fit_path(directory: Path, bundle_id: str) -> Path:
    return directory / f"fit-{bundle_id[:12]}.npz"


def open_pinned_bundle(directory: Path, bundle_id: str, key: str, day: date | None = None) -> Bundle:
    """Verify and open a bundle of the workspace. Its expiry is compared with `day`, by default today."""
    if not (path := get_bundle_path(directory, bundle_id)).is_file():
        raise TrustError(f"The pinned bundle {path} is missing. Run `site-adapter init` again.")
    bundle = open_bundle(read_at_most(path, LIMITS.bundle_bytes), key.encode(), day)
    if bundle.id != bundle_id:
        raise TrustError(
            f"{path} is not the pinned bundle: its id is {bundle.id[:12]}; expected {bundle_id[:12]}. "
            "To change the model, use `site-adapter update`."
        )
    return bundle


def is_workspace(directory: Path) -> bool:
    return (directory / PIN_FILE).is_file()


def require_workspace(directory: Path) -> None:
    if not is_workspace(directory):
        raise UsageError(f"{directory} is not a workspace: it has no {PIN_FILE}. Create one with `site-adapter init`.")


def read_pin(directory: Path) -> Pin:
    path = directory / PIN_FILE
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UsageError(format_upgrade_message(f"The workspace {directory}", content.get("written_by")))
        return Pin.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged. Remove it, and run `site-adapter init` again.") from error


def mark_format(directory: Path) -> None:
    """Set the current format. Call it before storing a fit or a run, so that an older release stops here."""
    if (pin := read_pin(directory)).format < FORMAT:
        _write_pin(directory, pin.model_copy(update={"format": FORMAT, "written_by": get_release_version()}))


def _write_pin(directory: Path, pin: Pin) -> None:
    write_atomically(directory / PIN_FILE, pin.model_dump_json(indent=1))


def pin_bundle(
    directory: Path, bundle_path: Path, key_path: Path | None, *, roll_back: bool = False, change_key: bool = False
) -> Bundle:
    """Create or update a workspace. Nothing is written unless the bundle is trusted."""
    pinned_key = read_pin(directory).key.encode() if is_workspace(directory) else b""
    pem = read_at_most(key_path, LIMITS.key_bytes) if key_path else pinned_key
    content = read_at_most(bundle_path, LIMITS.bundle_bytes)
    bundle = open_bundle(content, pem)
    make_private_directory(directory)
    with lock_directory(directory):
        model_ids = {}
        if is_workspace(directory):
            previous = read_pin(directory)
            model_ids = dict(previous.model_ids)
            is_same_model = _is_same_model(directory, previous, bundle)
            _check_update(previous, bundle, is_same_model=is_same_model, roll_back=roll_back, change_key=change_key)
            if is_same_model and previous.bundle_id != bundle.id:
                model_ids |= dict.fromkeys((previous.bundle_id, bundle.id), bundle.manifest.model_id)
                # The copy has the same digest, so recorded risks still count as this fit's.
                if (fit_path := get_fit_path(directory, previous.bundle_id)).exists():
                    write_atomically(get_fit_path(directory, bundle.id), fit_path.read_bytes())
        write_atomically(get_bundle_path(directory, bundle.id), content)
        pin = Pin(
            format=FORMAT,
            written_by=get_release_version(),
            bundle_id=bundle.id,
            key=encode_public_pem(parse_public_key(pem)).decode(),
            name=bundle.manifest.name,
            model_version=bundle.manifest.model_version,
            model_ids=model_ids,
        )
        _write_pin(directory, pin)
    return bundle


def _check_update(pin: Pin, bundle: Bundle, *, is_same_model: bool, roll_back: bool, change_key: bool) -> None:
    if bundle.signed_by != compute_key_fingerprint(parse_public_key(pin.key.encode())) and not change_key:
        raise TrustError(
            "The bundle is signed by another key than the pinned one. "
            "If home has confirmed the new key, use `update --change-key`."
        )
    if bundle.manifest.name != pin.name:
        raise TrustError(f"The bundle is for '{bundle.manifest.name}', not '{pin.name}'. Give it a separate workspace.")
    version = bundle.manifest.model_version
    is_renewal = is_same_model and version == pin.model_version
    if version <= pin.model_version and not (is_renewal or roll_back):
        raise TrustError(
            f"The bundle's model version {version} is {'older than' if version < pin.model_version else 'the same as'} "
            f"the pinned {pin.model_version}. To go back, use `update --roll-back`. If the model is newer, ask home "
            "to export it with a higher --model-version; the default is the time of training."
        )


def _is_same_model(directory: Path, pin: Pin, bundle: Bundle) -> bool:
    """Compare model ids. The pinned bundle may have expired, or be missing."""
    if bundle.id == pin.bundle_id:
        return True
    with suppress(TrustError):
        pinned = open_pinned_bundle(directory, pin.bundle_id, pin.key, date.min)
        return pinned.manifest.model_id == bundle.manifest.model_id
    return False
