"""The cache of checked nodes and their predictions, which spares consecutive commands from reading unchanged files.

There is one file, named for a digest of all that the nodes depend on. Deleting it changes no result.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self

import pandas as pd

from bundle.arrays import Floats
from bundle.loading import Bundle
from bundle.task import Task
from site_adapter.checks.report import CheckReport
from site_adapter.config.layouts import build_layouts
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site
from site_adapter.features.cohort.feed_schedule import FeedSchedule
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.node_codes import NodeCodes
from site_adapter.findings import Finding
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import PipelineRun
from site_adapter.scoring.risks import Predictions
from site_adapter.storage.archive import load_cache, save_archive
from site_adapter.storage.inputs import FileStamps, get_hashable_stamps, hash_input_files, list_inputs
from site_adapter.storage.lock import remove_files

_FILE_PATTERN = "snapshot-*.npz"
_ERRORS_IF_OUTCOMES_REQUIRED = ("outcome-gap", "outcome-unknown")
_LABEL_FINDING_CODES = (*_ERRORS_IF_OUTCOMES_REQUIRED, "outcome-rate", "outcome-pending", "planned-unknown")
_MODEL_INPUT_FIELDS = ("nodes", "values", "images", "windows", "history")


@dataclass(frozen=True)
class CheckedDataset:
    """Nodes that have passed their checks, with the options that they were read under."""

    dataset: NodeDataset
    codes: NodeCodes
    plan: Plan
    findings: list[Finding]
    feed_schedules: list[FeedSchedule]
    """Empty unless the plan was proposed, since only `fit` needs them."""
    is_plan_proposed: bool
    has_descriptions: bool
    outcomes: Literal["unread", "optional", "required"]
    described_until: datetime | None

    @classmethod
    def from_run(cls, run: PipelineRun, dataset: NodeDataset, findings: list[Finding]) -> Self:
        assert run.build_result, "the run has passed its checks"
        is_plan_proposed = run.options.plan is None
        return cls(
            dataset=dataset,
            codes=run.build_result.codes,
            plan=run.plan,
            findings=findings,
            feed_schedules=run.feed_schedules if is_plan_proposed else [],
            is_plan_proposed=is_plan_proposed,
            has_descriptions=bool(run.unlabelled_dataset.descriptions),
            outcomes=run.options.outcomes,
            described_until=run.options.described_until,
        )

    @property
    def warnings(self) -> list[str]:
        return CheckReport(self.findings, [], self.plan).warnings

    @property
    def accepted(self) -> list[str]:
        return CheckReport(self.findings, [], self.plan).accepted

    def adapt_to_options(self, options: PipelineOptions, task: Task, site: Site) -> Self | None:
        """Return what reading the same files under `options` would give, or None if only reading them can tell."""
        if not (self.plan == options.plan if options.plan else self.is_plan_proposed):
            return None
        if self.has_descriptions and not options.plan and options.described_until != self.described_until:
            return None
        if options.outcomes == self.outcomes:
            return self
        if self.outcomes == "unread":
            return None
        if options.outcomes != "unread":
            return None if any(finding.code in _ERRORS_IF_OUTCOMES_REQUIRED for finding in self.findings) else self
        # Without outcomes, an event that has no source gets a different warning.
        unknown_outcomes = {finding.column for finding in self.findings if finding.code == "outcome-unknown"}
        if not unknown_outcomes.isdisjoint(task.event_outcomes) or not is_independent_of_outcomes(task, site):
            return None
        findings = [finding for finding in self.findings if finding.code not in _LABEL_FINDING_CODES]
        return replace(self, dataset=replace(self.dataset, labels={}), outcomes="unread", findings=findings)


def is_independent_of_outcomes(task: Task, site: Site) -> bool:
    """Return whether `stays` parses the same with and without outcomes. A column such as `planned` can serve both."""
    unlabelled = build_layouts(task, site, outcomes=False)["stays"]
    labelled = build_layouts(task, site)["stays"]
    return (
        all(labelled.texts[name] == values for name, values in unlabelled.texts.items())
        and all(labelled.numbers[name] == quantity for name, quantity in unlabelled.numbers.items())
        and (labelled.numbers.keys() - unlabelled.numbers.keys()).isdisjoint(site.edges.sources)
    )


@dataclass(frozen=True)
class _CachedPredictions:
    fit_digest: str
    plan: Plan
    node_ids: pd.DataFrame
    predictions: Predictions
    """Without `HeadLogits.by_signals`, whose keys are not strings."""
    signal_logits: dict[str, list[tuple[list[str], Floats]]]


@dataclass(frozen=True)
class _Content:
    checked: CheckedDataset
    predictions: _CachedPredictions | None


class Snapshot:
    """The cache, as one command sees it. Create it before reading the extract, so that it notices concurrent edits."""

    def __init__(self, directory: Path, bundle: Bundle, site: Site, stamps: FileStamps) -> None:
        self._directory = directory
        self._bundle = bundle
        self._site = site
        self._stamps = stamps
        self._checked: CheckedDataset | None = None
        self._predictions: _CachedPredictions | None = None
        self._files_digest: Future[str] | None = None

    @classmethod
    def open(cls, directory: Path, bundle: Bundle, site: Site) -> Self | None:
        """Return None if the nodes depend on anything but plain files."""
        stamps = None if bundle.task.image_features else get_hashable_stamps(site, list_inputs(site))
        return cls(directory, bundle, site, stamps) if stamps else None

    def start_hashing(self) -> Future[str]:
        """Hash the input files in the background, so that this overlaps with reading them."""
        if self._files_digest is None:
            executor = ThreadPoolExecutor(1)
            self._files_digest = executor.submit(hash_input_files, self._site, self._stamps)
            executor.shutdown(wait=False)
        return self._files_digest

    def get_dataset(self, options: PipelineOptions) -> CheckedDataset | None:
        """Return the cached nodes, if they are what a read under `options` would give."""
        if self._checked is None and any(self._directory.glob(_FILE_PATTERN)):
            content = load_cache(self._path, _Content)
            self._checked, self._predictions = (content.checked, content.predictions) if content else (None, None)
        return self._checked.adapt_to_options(options, self._bundle.task, self._site) if self._checked else None

    def release_dataset(self) -> None:
        """Free the memory of nodes that are about to be read again."""
        self._checked = None

    def save_dataset(self, checked: CheckedDataset) -> None:
        """Replace the cached nodes. Their predictions stay valid if only outcomes were added or removed."""
        if (cached := self._predictions) and not (
            cached.plan == checked.plan
            and is_independent_of_outcomes(self._bundle.task, self._site)
            and cached.node_ids.equals(checked.dataset.nodes[["node_id", "patient_id"]])
        ):
            self._predictions = None
        self._checked = checked
        self._write_file()

    def get_predictions(self, fit_digest: str, dataset: NodeDataset) -> Predictions | None:
        """Return the cached predictions, if they are for `dataset` and this fit."""
        cached = self._predictions
        if not (cached and cached.fit_digest == fit_digest and self._has_model_inputs(dataset)):
            return None
        heads = {}
        for outcome, head in cached.predictions.heads.items():
            by_signals = {frozenset(signals): logits for signals, logits in cached.signal_logits[outcome]}
            heads[outcome] = replace(head, by_signals=by_signals)
        return replace(cached.predictions, heads=heads)

    def save_predictions(self, fit_digest: str, dataset: NodeDataset, predictions: Predictions) -> None:
        """Add `predictions` to the cache, if `dataset` holds the cached nodes."""
        if not (self._checked and self._has_model_inputs(dataset)):
            return
        heads = {}
        signal_logits = {}
        for outcome, head in predictions.heads.items():
            heads[outcome] = replace(head, by_signals={})
            signal_logits[outcome] = [(sorted(signals), logits) for signals, logits in head.by_signals.items()]
        node_ids = dataset.nodes[["node_id", "patient_id"]]
        stripped = replace(predictions, heads=heads)
        self._predictions = _CachedPredictions(fit_digest, self._checked.plan, node_ids, stripped, signal_logits)
        self._write_file()

    def _has_model_inputs(self, dataset: NodeDataset) -> bool:
        """Compare by identity: merging a history or selecting nodes creates new objects."""
        cached = self._checked.dataset if self._checked else None
        return all(getattr(dataset, name) is getattr(cached, name, None) for name in _MODEL_INPUT_FIELDS)

    @cached_property
    def _path(self) -> Path:
        # Any upgrade of this package changes the latest modification time.
        code_version = max(path.stat().st_mtime_ns for path in Path(__file__).parents[1].rglob("*.py"))
        key = f"{code_version} {self._bundle.id} {self._site.model_dump_json()} {self.start_hashing().result()}"
        return self._directory / _FILE_PATTERN.replace("*", sha256(key.encode()).hexdigest()[:32])

    def _write_file(self) -> None:
        assert self._checked, "there are nodes to cache"
        self.start_hashing().exception()  # hashing must have ended before the stamps are compared
        if get_hashable_stamps(self._site, list_inputs(self._site)) != self._stamps:
            return
        save_archive(self._path, _Content(self._checked, self._predictions), is_cache=True)
        remove_files(set(self._directory.glob(_FILE_PATTERN)) - {self._path})
