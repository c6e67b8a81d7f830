"""Saves and loads the run directory, which `train` writes and `export` and `compare` read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from bundle.archive import Members
from bundle.errors import AllographError, TrustError, UsageError
from bundle.files import make_private_directory, write_atomically
from bundle.loading import Model, parse_model
from site_adapter.config.plan import Plan
from site_adapter.config.site import Edges, Site
from site_adapter.features.dataset import NodeDataset
from site_adapter.storage.archive import load_archive, save_archive
from site_adapter.storage.lock import lock_directory

_RUN_FILE = "run.npz"
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class ExtractOrigin:
    """The source of the run's extract, from which `compare` reads it again."""

    site: Site
    folder: str
    """The base directory of the site's relative paths."""
    frames: list[str]
    """The names of the tables that were passed as DataFrames, of which the run keeps no copy."""
    plan: Plan | None = None


@dataclass(frozen=True)
class TrainingRun:
    members: Members
    """The bundle's members, without the manifest and signature."""
    code_grouping: str
    edges: Edges
    dataset: NodeDataset
    leaf_patients: float
    """The smallest number of patients in any tree leaf."""
    origin: ExtractOrigin


@dataclass(frozen=True)
class EquationRun:
    """The run of an equation that was packaged without home's data."""

    members: Members
    code_grouping: str


@dataclass(frozen=True)
class _RunRecord:
    record_type: ClassVar[str] = "run"

    members: dict[str, bytes]
    bundle_format: int
    code_grouping: str
    edges: Edges | None
    nodes: NodeDataset | None
    leaf_patients: float
    origin: ExtractOrigin | None
    existing: bool = False
    """Whether the base model was trained elsewhere."""


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Lock a directory that is new, empty or an earlier run. Remove a new one if nothing is written to it."""
    is_new = not directory.exists()
    names = set() if is_new else {path.name for path in directory.iterdir()}
    if names and names.isdisjoint([_LOCK_FILE, _RUN_FILE]):
        raise UsageError(f"{directory} contains other files. Give a new directory, or that of an earlier run.")
    make_private_directory(directory)
    try:
        with lock_directory(directory):
            yield
    finally:
        if is_new and all(path.name == _LOCK_FILE for path in directory.iterdir()):
            (directory / _LOCK_FILE).unlink(missing_ok=True)
            directory.rmdir()


def save_run(directory: Path, run: TrainingRun | EquationRun, model: Model) -> None:
    record = _RunRecord(run.members, run.members.format, run.code_grouping, None, None, 0.0, None, model.is_existing)
    if isinstance(run, TrainingRun):
        nodes = replace(run.dataset, span=None)
        record = replace(record, edges=run.edges, nodes=nodes, leaf_patients=run.leaf_patients, origin=run.origin)
    save_archive(directory / _RUN_FILE, record)
    write_atomically(directory / "model_card.md", model.card_text)


def load_run(directory: Path) -> TrainingRun | EquationRun:
    if not (directory / _RUN_FILE).is_file():
        raise UsageError(f"{directory} is not a run: it has no {_RUN_FILE}. Create one with `bundle-builder train`.")
    record = load_archive(directory / _RUN_FILE, _RunRecord, "Train again.")
    members = Members(record.members, record.bundle_format)
    if record.edges is None or record.nodes is None or record.origin is None:
        return EquationRun(members, record.code_grouping)
    return TrainingRun(members, record.code_grouping, record.edges, record.nodes, record.leaf_patients, record.origin)


def verify_members(members: Members) -> Model:
    """Load the model as a site will. The known answers come from the trained model, so this verifies the ONNX."""
    try:
        return parse_model(members)
    except TrustError as error:
        raise AllographError(f"The ONNX networks do not reproduce the trained model. {error}") from error
