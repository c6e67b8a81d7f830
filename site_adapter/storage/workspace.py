"""An open workspace: its verified bundle, site.yaml and fit, and the pipeline runs that read its extract."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Self

import pandas as pd
import pyarrow as pa

from bundle.errors import UsageError
from bundle.files import StrPath, hash_file
from bundle.loading import Bundle
from bundle.outcomes import ReadmissionOutcome, ThresholdOutcome
from site_adapter.checks.report import CheckReport
from site_adapter.clinical.code_groups import CURRENT_GROUPING, find_grouping
from site_adapter.config.site import Site, load_site
from site_adapter.features.cohort.images import ImageSettings
from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import format_list
from site_adapter.pipeline.building import BuildResult
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import PipelineRun, attach_cached_nodes, open_pipeline
from site_adapter.progress import log
from site_adapter.scoring.completeness import check_completeness
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import Predictions, iter_scored_blocks
from site_adapter.sources.opening import Frames
from site_adapter.storage.archive import load_archive, save_archive, write_archive
from site_adapter.storage.destinations import check_not_an_input
from site_adapter.storage.inputs import find_changed_lookups
from site_adapter.storage.lock import lock_directory
from site_adapter.storage.pin import Pin, get_fit_path, mark_format, open_pinned_bundle, read_pin, require_workspace
from site_adapter.storage.snapshot import CheckedDataset, Snapshot, is_independent_of_outcomes

FIT_HISTORY_PATTERN = "history-*.npz"
_EXPIRY_NOTICE = timedelta(days=30)
_CHECK_IMAGE_COUNT = 100  # enough to show a fault of the export, in a minute or two
_LONG_TABLES = ("measurements", "codes")


@dataclass(frozen=True)
class SerializedFit:
    """A fit, and the bytes that the record stores of it."""

    fit: Fit
    content: bytes

    @classmethod
    def from_fit(cls, fit: Fit) -> Self:
        buffer = io.BytesIO()
        write_archive(buffer, fit)
        return cls(fit, buffer.getvalue())

    @cached_property
    def digest(self) -> str:
        return sha256(self.content).hexdigest()


@dataclass(frozen=True)
class Workspace:
    """A workspace directory, as one command or one version of a `Scorer` sees it."""

    directory: Path
    bundle: Bundle
    site: Site
    pin: Pin
    scheduler: str | None = None

    @property
    def fit_path(self) -> Path:
        return get_fit_path(self.directory, self.bundle.id)

    @property
    def fit_history_path(self) -> Path:
        return self.directory / FIT_HISTORY_PATTERN.replace("*", self.bundle.manifest.model_id[:12])

    def save_fit(self, fit: Fit) -> None:
        mark_format(self.directory)
        save_archive(self.fit_path, fit)

    def load_fit(self) -> Fit:
        """Return the fit. Raises UsageError if there is none, or the inputs that define its meaning have changed."""
        fix = f"Run `site-adapter fit {self.directory}`."
        if not self.fit_path.exists():
            raise UsageError(f"The workspace has no fit for its bundle. {fix}")
        fit = load_archive(self.fit_path, Fit, fix)
        if not self.has_same_model(fit.bundle_id) or fit.mapping != self.site.digest:
            raise UsageError(f"site.yaml or the bundle has changed since the fit, which no longer matches. {fix}")
        if keys := find_changed_lookups(self.bundle.task, self.site, fit.plan, fit.input_digests):
            raise UsageError(
                f"The files under {format_list(keys)} in site.yaml give codes another meaning than at the fit, "
                f"which no longer matches. {fix}"
            )
        return fit

    def has_same_model(self, bundle_id: str) -> bool:
        """Return whether that bundle is the workspace's, or differs from it only in expiry, version or signature."""
        return bundle_id == self.bundle.id or self.pin.model_ids.get(bundle_id) == self.bundle.manifest.model_id

    def with_bundle(self, bundle_id: str, day: date) -> Workspace:
        """Return the workspace with the bundle that it had on `day`, which may have expired since."""
        if bundle_id == self.bundle.id:
            return self
        return replace(self, bundle=open_pinned_bundle(self.directory, bundle_id, self.pin.key, day))

    def get_image_settings(self, image_count: int | None = None) -> ImageSettings | None:
        """Return None if the task has no images. `image_count` is the number to embed, by default all."""
        if not (embedder := self.bundle.image_embedder):
            return None
        return ImageSettings(embedder, self.directory / "embeddings", self.scheduler, image_count)

    def complete_options(self, options: PipelineOptions, image_count: int | None = None) -> PipelineOptions:
        """Return `options` with the settings that the bundle determines."""
        return replace(
            options,
            grouping=find_grouping(self.bundle.manifest.code_grouping) or CURRENT_GROUPING,
            image_settings=self.get_image_settings(image_count),
            reads_codes=self.bundle.reads_codes,
        )

    def open_pipeline(
        self, options: PipelineOptions, tables: Frames | None, image_count: int | None = None
    ) -> AbstractContextManager[PipelineRun]:
        """Read the whole extract, bypassing the snapshot."""
        options = self.complete_options(options, image_count)
        return open_pipeline(self.bundle.task, self.site, self.bundle.schema, tables, self.directory, options)

    def check_extract(self, tables: Frames | None) -> tuple[NodeDataset | None, CheckReport]:
        """Return the nodes and every finding. With a fit, the extract is checked as `score` would check it."""
        try:
            fit = self.load_fit()
        except UsageError:
            fit = None
        options = PipelineOptions("optional", plan=fit.plan if fit else None)
        snapshot = self._get_snapshot(options, tables)
        with self.open_pipeline(options, tables, _CHECK_IMAGE_COUNT) as run:
            if fit and run.build_result:
                check_completeness(fit, self.bundle.task, self.site.timezone, run.unlabelled_dataset, run.collector)
            dataset, report = run.run_checks()
            if snapshot and dataset is not None and report.ok:
                # Each later command compares the nodes with the fit itself.
                findings = [finding for finding in report.findings if finding.code != "feed-changed"]
                snapshot.save_dataset(CheckedDataset.from_run(run, dataset, findings))
        return dataset, report

    def load_dataset(self, options: PipelineOptions, tables: Frames | None) -> CheckedDataset:
        """Return the checked nodes, from the snapshot if possible. Raises ChecksFailed if scores would be wrong."""
        snapshot = self._get_snapshot(options, tables)
        if snapshot and (checked := snapshot.get_dataset(options)):
            log.info("The input files are unchanged since they were last checked")
            for warning in checked.warnings:
                log.warning("%s", warning)
            return checked
        if not (checked := self._label_cached_nodes(options, tables)):
            if snapshot:
                snapshot.release_dataset()
            checked = self._read_dataset(options, tables)
        pa.default_memory_pool().release_unused()
        if snapshot and not any(finding.severity == "error" for finding in checked.findings):
            snapshot.save_dataset(checked)
        return checked

    @contextmanager
    def open_patient_pipeline(
        self, options: PipelineOptions, tables: Frames | None, select_nodes: Callable[[pd.DataFrame], pd.DataFrame]
    ) -> Iterator[PipelineRun]:
        """Open a run over all nodes, whose extract may hold measurements and codes of only one patient.

        `select_nodes` returns that patient's rows of `NodeDataset.nodes`.
        """
        # Code descriptions as of the patient's prediction depend on all patients' rows.
        if (cached := self._get_unlabelled_nodes(options, tables)) and not cached.has_descriptions:
            patients = select_nodes(cached.dataset.nodes).patient
            with self._open_labelling_run(options, cached, int(patients.iloc[-1]) if len(patients) else None) as run:
                if run:
                    yield run
                    return
        with self.open_pipeline(options, tables) as run:
            yield run

    def get_predictions(self, fit: Fit, dataset: NodeDataset) -> Predictions:
        """Return the predictions for `dataset` under the workspace's `fit`, from the snapshot if possible."""
        fit_digest = hash_file(self.fit_path)
        if self._snapshot and (predictions := self._snapshot.get_predictions(fit_digest, dataset)):
            log.info("The predictions are unchanged since they were last computed")
            return predictions
        blocks = [Predictions.from_risks(block) for block in iter_scored_blocks(self.bundle, fit, dataset)]
        predictions = Predictions.concatenate(blocks)
        self.cache_predictions(fit_digest, dataset, predictions)
        return predictions

    def cache_predictions(self, fit_digest: str, dataset: NodeDataset, predictions: Predictions) -> None:
        if self._snapshot:
            self._snapshot.save_predictions(fit_digest, dataset, predictions)

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        return Snapshot.open(self.directory, self.bundle, self.site)

    def _get_snapshot(self, options: PipelineOptions, tables: Frames | None) -> Snapshot | None:
        """Return None unless the run reads the whole extract from its files."""
        if tables or options.as_of or options.live_time or not self._snapshot:
            return None
        self._snapshot.start_hashing()
        return self._snapshot

    def _read_dataset(self, options: PipelineOptions, tables: Frames | None) -> CheckedDataset:
        with self.open_pipeline(options, tables) as run:
            dataset, report = run.require_valid()
            return CheckedDataset.from_run(run, dataset, report.findings)

    def _label_cached_nodes(self, options: PipelineOptions, tables: Frames | None) -> CheckedDataset | None:
        if options.outcomes == "unread" or not (cached := self._get_unlabelled_nodes(options, tables)):
            return None
        with self._open_labelling_run(options, cached) as run:
            if run is None:
                return None
            dataset, report = run.require_valid()
        return replace(cached, dataset=dataset, outcomes=options.outcomes, findings=report.findings)

    def _get_unlabelled_nodes(self, options: PipelineOptions, tables: Frames | None) -> CheckedDataset | None:
        """Return the cached nodes, if their outcomes can be computed without the long tables."""
        task = self.bundle.task
        needs_long_tables = any(
            isinstance(outcome, ThresholdOutcome)
            or (isinstance(outcome, ReadmissionOutcome) and outcome.same_diagnosis)
            for outcome in task.outcomes.values()
        )
        snapshot = self._get_snapshot(options, tables)
        if not snapshot or needs_long_tables or not is_independent_of_outcomes(task, self.site):
            return None
        return snapshot.get_dataset(replace(options, outcomes="unread"))

    @contextmanager
    def _open_labelling_run(
        self, options: PipelineOptions, cached: CheckedDataset, patient: int | None = None
    ) -> Iterator[PipelineRun | None]:
        """Read only `patient`'s rows of the long tables, or none. Yields None if a full read is needed."""
        log.info("The input files are unchanged since they were last checked, so only the outcomes are checked now")
        skipped_tables: Frames = {table: [] for table in _LONG_TABLES} if patient is None else {}
        with self.open_pipeline(replace(options, plan=cached.plan, patient=patient), skipped_tables) as run:
            yield attach_cached_nodes(run, BuildResult(cached.dataset, cached.codes), cached.findings)


def read_workspace(directory: Path, scheduler: str | None = None) -> Workspace:
    """Verify the bundle and parse site.yaml. The workspace is not locked, so the caller must replace no file in it."""
    pin = read_pin(directory)
    bundle = open_pinned_bundle(directory, pin.bundle_id, pin.key)
    if (expires := bundle.manifest.expires) and expires - datetime.now(UTC).date() <= _EXPIRY_NOTICE:
        log.warning("The bundle expires after %s. Ask home to export it again, then run `update`.", expires)
    return Workspace(directory, bundle, load_site(directory / "site.yaml"), pin, scheduler)


@contextmanager
def open_workspace(directory: Path, scheduler: str | None = None, out: StrPath | None = None) -> Iterator[Workspace]:
    """Lock the workspace and verify its bundle. `out` is the path that the command will write."""
    require_workspace(directory)
    with lock_directory(directory):
        workspace = read_workspace(directory, scheduler)
        if out:
            check_not_an_input(Path(out), workspace.site)
        yield workspace
