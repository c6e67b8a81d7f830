"""Lists every input that site.yaml names. Cache keys, staleness checks and a fit's digests derive from that list."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal

from bundle.files import format_relative_path, hash_file
from bundle.task import Task
from site_adapter.concurrency import prefetch_map
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site, Source
from site_adapter.extract.dictionaries import read_site_lookups
from site_adapter.findings import FindingCollector
from site_adapter.sources.files import find_files
from site_adapter.sources.relations import SourceError
from site_adapter.text.parsing import normalize_text

type InputRole = Literal["rows", "row count", "query", "directory", "external"]
"""`query` is a file that `sql` names. `external` is a database, a DataFrame or the result of `sql`."""
type FileStamps = dict[Path, tuple[int, ...]]

_QUOTED_FILE_NAME = re.compile(r"""'([^']+)'|"([^"]+\.[^"]+)\"""")
_LOOKUP_FILES_KEY = "lookup_files"
_DESCRIPTION_DIGEST_LENGTH = 8  # a fit holds one for each dictionary entry


@dataclass(frozen=True)
class Input:
    """One file, glob, directory or database that site.yaml names."""

    table: str
    """Like `stays`, `outcomes.NAME` or `code_groups.SYSTEM`, or `source` for a warehouse."""
    role: InputRole
    pattern: str = ""
    """A path or glob, relative to site.yaml. It is empty for the role `external`."""


def list_inputs(site: Site) -> list[Input]:
    """Return every input of `site`.

    >>> from site_adapter.config.site import load_site
    >>> site = load_site({"timezone": "UTC", "tables": {"stays": {"file": "s.csv", "row_count": "s.txt"}}})
    >>> [(entry.table, entry.role, entry.pattern) for entry in list_inputs(site)]
    [('stays', 'rows', 's.csv'), ('stays', 'row count', 's.txt')]
    """
    tables = [name for name, _ in site.tables] + ["dictionaries"]
    tables += [f"{key}.{name}" for key in ("code_groups", "outcomes", "events") for name in getattr(site, key)]
    inputs = [entry for table in tables for source in site.get_sources(table) for entry in _iter_inputs(table, source)]
    if site.source:
        inputs.append(_create_directory_input("source", site.source.path))
    return inputs


def _iter_inputs(table: str, source: Source) -> Iterator[Input]:
    yield Input(table, "rows", source.file) if source.file else _create_directory_input(table, source.folder)
    if source.sql and not source.database:
        yield from (Input(table, "query", "".join(groups)) for groups in _QUOTED_FILE_NAME.findall(source.sql))
    if source.row_count is not None and not str(source.row_count).isdigit():
        yield Input(table, "row count", str(source.row_count))


def _create_directory_input(table: str, directory: str | None) -> Input:
    return Input(table, "directory", f"{directory.rstrip('/')}/**") if directory else Input(table, "external")


def get_file_stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file is written, replaced or removed. It is empty for a missing file."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_input_stamps(site: Site, inputs: Iterable[Input]) -> FileStamps:
    """Return the stamp of each file of `inputs`, including the missing ones."""
    paths = []
    for pattern in filter(None, (entry.pattern for entry in inputs)):
        try:
            paths += find_files(site.directory, pattern)
        except SourceError:
            paths.append(site.directory / pattern)
    return {path: get_file_stamp(path) for path in paths}


def get_lookup_stamps(site: Site) -> FileStamps:
    return _get_input_stamps(site, _list_lookups(site))


def get_hashable_stamps(site: Site, inputs: Sequence[Input]) -> FileStamps | None:
    """Return the stamps of `inputs`, or None unless all are existing files whose content determines their rows."""
    if not all(entry.role in ("rows", "row count") for entry in inputs):
        return None
    stamps = _get_input_stamps(site, inputs)
    return stamps if all(stamps.values()) else None


def hash_input_files(site: Site, paths: Collection[Path]) -> str:
    """Return one digest of the names and contents of the files."""
    names = [format_relative_path(path, site.directory) for path in paths]
    return _hash_json(dict(zip(names, prefetch_map(hash_file, paths), strict=True)))


def compute_lookup_digests(task: Task, site: Site, plan: Plan) -> dict[str, str]:
    """Return digests of the parsed code groups and dictionary entries, for `Fit.input_digests`.

    They do not depend on row order or file format. A lookup that cannot be read is left for the pipeline to report.
    """
    if not _list_lookups(site):
        return {}
    files_digest = _hash_lookup_files(site)
    collector = FindingCollector(site.accepted)
    lookups = read_site_lookups(task, site, plan, collector)
    if collector.has_errors():
        return {}
    digests = {
        f"dictionaries {system}:{code}": _hash_json(normalize_text(text))[:_DESCRIPTION_DIGEST_LENGTH]
        for (system, code), text in sorted(lookups.dictionary.entries.items())
    }
    if site.code_groups:
        code_groups = {
            system: {code: sorted(set(groups)) for code, groups in groups_by_code.items()}
            for system, groups_by_code in lookups.own_groups.items()
        }
        digests["code_groups"] = _hash_json(code_groups)
    return digests | ({_LOOKUP_FILES_KEY: files_digest} if files_digest else {})


def find_changed_lookups(task: Task, site: Site, plan: Plan, fit_digests: Mapping[str, str]) -> list[str]:
    """Return the site.yaml keys whose files have changed in meaning since `fit_digests` were computed.

    Any change of a code's groups counts. A dictionary may gain and lose entries, but not describe a code differently.
    """
    if not fit_digests or _hash_lookup_files(site) == fit_digests.get(_LOOKUP_FILES_KEY, ""):
        return []
    digests = compute_lookup_digests(task, site, plan)
    changed = {key for key in digests.keys() & fit_digests.keys() if digests[key] != fit_digests[key]}
    return sorted({key.partition(" ")[0] for key in changed - {_LOOKUP_FILES_KEY}})


def _list_lookups(site: Site) -> list[Input]:
    """Return the inputs that define the meaning of other inputs' codes."""
    return [entry for entry in list_inputs(site) if entry.table.startswith(("dictionaries", "code_groups."))]


def _hash_lookup_files(site: Site) -> str | None:
    stamps = get_hashable_stamps(site, _list_lookups(site))
    return hash_input_files(site, stamps) if stamps else None


def _hash_json(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
