"""The public `inspect`. It is separate from the other steps so that it need not import the extract readers."""

from bundle.files import StrPath
from bundle.loading import Bundle, load_bundle


def inspect(bundle: StrPath, key: StrPath) -> Bundle:
    """Verify a bundle's signature and known answers.

    Args:
        bundle: The bundle's file.
        key: The file of home's public key.

    Example:
        print(site_adapter.inspect("model.bundle", "home.pub").card_text)
    """
    return load_bundle(bundle, key)
