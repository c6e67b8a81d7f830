"""Compares release versions, and formats the error for a file from a newer release."""

import re
from functools import cache
from importlib.metadata import version


@cache
def get_release_version() -> str:
    return version("allograph")


def is_newer_release(release: object) -> bool:
    return _parse_version(str(release)) > _parse_version(get_release_version())


def _parse_version(release: str) -> list[int]:
    """Return the major, minor and patch numbers."""
    return [int(number) for number in re.findall(r"[0-9]{1,9}", release)[:3]]


def format_upgrade_message(subject: str, written_by: object) -> str:
    """Name the release to install. `written_by` is untrusted, so it is quoted only if it looks like a version."""
    problem = f"{subject} needs a newer release than this one, {get_release_version()}."
    if isinstance(written_by, str) and re.fullmatch(r"[\w.+!-]{1,40}", written_by, re.ASCII):
        return f"{problem} Install Allograph {written_by} or later."
    return f"{problem} Install the latest Allograph."
