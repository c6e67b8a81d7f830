"""Validates output paths, so that a result never overwrites an input or the workspace's own files."""

import glob
import os
from fnmatch import fnmatch
from pathlib import Path

from bundle.errors import UsageError
from bundle.files import StrPath
from site_adapter.config.site import Site


def check_destination(path: StrPath | None, *suffixes: str) -> None:
    """Raise UsageError unless `path` is None or ends in one of `suffixes`."""
    if path and Path(path).suffix.lower() not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
    if path and Path(path).name == "workspace.json":
        raise UsageError(f"{path} is the name of a workspace's own file. Choose another output path.")


def check_not_an_input(path: Path, site: Site) -> None:
    """Raise UsageError if `path` is in the record, or matches an input of `site`."""
    from site_adapter.storage.inputs import list_inputs  # `pool` needs only `check_destination`, and no reader

    if path.resolve().is_relative_to(site.directory / "record"):
        raise UsageError(f"{path} is in the workspace's record. Write the result somewhere else.")
    # Where the input directory is the workspace itself, results have nowhere else to go.
    for pattern in {entry.pattern for entry in list_inputs(site)} - {"", "./**"}:
        if fnmatch(str(path.resolve()), os.path.normpath(Path(glob.escape(str(site.directory)), pattern))):
            raise UsageError(f"{path} matches the input '{pattern}' of site.yaml. Write the result somewhere else.")
