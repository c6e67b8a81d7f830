"""Implements `export`: audits a run, and signs it into one bundle file."""

from datetime import date
from pathlib import Path

from bundle.archive import MANIFEST, SIGNATURE, Manifest, encode_public_pem, hash_members, pack_archive, sign_members
from bundle.errors import TrustError, UsageError
from bundle.files import StrPath, write_atomically
from bundle.loading import Bundle, open_bundle
from bundle.release import get_release_version
from bundle.strict import dump_document
from bundle_builder.exporting.audit import audit_model
from bundle_builder.exporting.keys import load_private_key
from bundle_builder.training.run_directory import TrainingRun, load_run, verify_members


def export(
    run: StrPath,
    key: StrPath,
    out: StrPath,
    *,
    passphrase: str | None = None,
    model_version: int | None = None,
    expires: date | None = None,
) -> Bundle:
    """Check that a run discloses no small count and reproduces its model, and sign it into one file.

    Args:
        run: The directory that `train` wrote.
        key: The private key that `keygen` wrote, NAME.key.
        out: The bundle to write, such as model.bundle.
        passphrase: The key's passphrase, if it is encrypted.
        model_version: Higher for a newer model. By default it is the time of training, like 20270131093000.
        expires: The last day on which sites may use the bundle.

    Returns:
        The bundle, opened as a site would open it.

    Example:
        >>> export("run", "home.key", "model.bundle", expires=date(2030, 12, 31)).id  # doctest: +SKIP
    """
    if Path(out).suffix in (".key", ".pub", ".yaml", ".npz") or Path(out).resolve() == Path(key).resolve():
        raise UsageError(f"{out} would overwrite a key or another input. Use a name such as model.bundle.")
    private_key = load_private_key(Path(key), passphrase)
    saved_run = load_run(Path(run))
    model = verify_members(saved_run.members)
    if isinstance(saved_run, TrainingRun):  # an equation alone uses no patient data
        audit_model(model, saved_run)
    members = saved_run.members | {"model_card.md": model.card_text.encode()}
    manifest = Manifest(
        format=saved_run.members.format,
        written_by=get_release_version(),
        name=model.task.name,
        model_version=model_version or int(f"{model.card.trained_at:%Y%m%d%H%M%S}"),
        code_grouping=saved_run.code_grouping,
        expires=expires,
        sizes={name: len(content) for name, content in members.items()},
        digests=hash_members(members),
    )
    members[MANIFEST] = dump_document(manifest, indent=1)
    content = pack_archive(members | {SIGNATURE: sign_members(members, private_key)})
    try:
        bundle = open_bundle(content, encode_public_pem(private_key.public_key()))
    except TrustError as error:
        raise UsageError(f"A site would refuse this bundle. {error}") from error
    write_atomically(Path(out), content)
    return bundle
