"""User-facing exceptions, classified by cause. No message contains a patient's values."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_MIN_SIMILARITY = 0.55  # the difflib ratio from which a word counts as a typo
_MAX_CHOICES_SHOWN = 40


class AllographError(Exception):
    """A failure with a user-facing message, and the exit status of the command that raised it.

    Example:
        try:
            site_adapter.score("site")
        except AllographError as error:
            print(error, error.exit_status)
    """

    exit_status = 2


class DataError(AllographError):
    """The extract fails its checks."""

    exit_status = 1


class UsageError(AllographError):
    """A command's arguments or a configuration file are invalid."""


class TrustError(AllographError):
    """The bundle is not trusted."""

    exit_status = 3


class UnknownContentError(TrustError):
    """A member contains something that this release does not support, but a newer release may."""

    def __init__(self, message: str, description: str) -> None:
        super().__init__(message)
        self.description = description


def require_extra(extra: str, *modules: str) -> None:
    """Raise UsageError with the install command unless all `modules` of an optional `extra` are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(f'This needs {", ".join(missing)}. In Allograph\'s directory, run: pip install ".[{extra}]"')


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to `word`, or else lists the choices.

    >>> suggest_choice("trnd", ["last", "trend"])
    "Did you mean 'trend'?"
    """
    by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(word.casefold(), by_casefold, n=1, cutoff=_MIN_SIMILARITY):
        return f"Did you mean '{by_casefold[matches[0]]}'?"
    listing = ", ".join(list(by_casefold.values())[:_MAX_CHOICES_SHOWN])
    return f"Choose from: {listing}." if by_casefold else "There is none to choose from."
