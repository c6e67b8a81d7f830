"""The public functions for setting up a workspace, checking, fitting and scoring. Each command wraps one of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from bundle.errors import DataError, UsageError
from bundle.files import StrPath, replace_atomically
from bundle.loading import Bundle
from bundle.task import Task, TaskLike, load_task
from site_adapter.checks.report import CheckReport, ChecksFailed
from site_adapter.config.site import Site, SiteLike, load_site, parse_time
from site_adapter.features.dataset import NodeDataset, build_feature_table
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import open_pipeline
from site_adapter.progress import log
from site_adapter.scoring.adjustment import OutcomeUse
from site_adapter.scoring.completeness import add_feed_baseline
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.fitting import TIME_RESOLUTION, fit_site
from site_adapter.scoring.matching.review import write_matches
from site_adapter.scoring.output import SUFFIXES, Format, choose_format, is_directory, write_scores
from site_adapter.serving.export import WRITERS, export_messages
from site_adapter.sources.opening import Frames
from site_adapter.storage.destinations import check_destination, check_not_an_input
from site_adapter.storage.history import History
from site_adapter.storage.inputs import compute_lookup_digests
from site_adapter.storage.pin import pin_bundle, require_workspace
from site_adapter.storage.record import RunEntry
from site_adapter.storage.runs import replay_run, score_and_record
from site_adapter.storage.snapshot import CheckedDataset
from site_adapter.storage.workspace import open_workspace

Time = str | date | datetime
"""ISO 8601, in the site's zone unless it carries an offset."""


def init(
    workspace: StrPath,
    bundle: StrPath,
    key: StrPath,
    *,
    exports: StrPath | None = None,
    site: Site | Mapping[str, Any] | None = None,
) -> Bundle:
    """Pin a bundle and its key in a workspace, and write the data request and a draft of site.yaml.

    Args:
        workspace: The directory to create. An existing site.yaml in it is kept, unless `site` is given.
        bundle: The bundle's file.
        key: The file of home's public key.
        exports: A directory of raw exports, from which the draft suggests a mapping.
        site: The mapping. It becomes site.yaml, so any paths in it are relative to the workspace.

    Example:
        site_adapter.init("site", "model.bundle", "home.pub", exports="exports")
    """
    from site_adapter.onboarding.starter import write_site, write_starter_files

    if exports and not Path(exports).is_dir():
        raise UsageError(f"`exports` must be a directory, and {exports} is not one.")
    mapping = None if site is None else load_site(site)
    pinned = pin_bundle(Path(workspace), Path(bundle), Path(key))
    if mapping:
        write_site(Path(workspace), mapping)
    write_starter_files(Path(workspace), pinned, Path(exports) if exports else None)
    return pinned


def update(
    workspace: StrPath,
    bundle: StrPath,
    *,
    key: StrPath | None = None,
    roll_back: bool = False,
    change_key: bool = False,
) -> Bundle:
    """Move a workspace to a newer bundle, keeping its mapping and history.

    Args:
        workspace: A directory that `init` created.
        bundle: The newer bundle's file.
        key: The file of a public key, instead of the pinned one.
        roll_back: Accept an older model.
        change_key: Accept and pin a `key` that differs from the pinned one.

    Example:
        site_adapter.update("site", "newer.bundle")
    """
    require_workspace(Path(workspace))
    key_path = Path(key) if key else None
    return pin_bundle(Path(workspace), Path(bundle), key_path, roll_back=roll_back, change_key=change_key)


def check(where: SiteLike, *, task: TaskLike | None = None, tables: Frames | None = None) -> CheckReport:
    """Report every fault in an extract. Faults are findings in the report, and raise nothing.

    Args:
        where: A workspace. With a `task` no bundle is needed, and this is a site.yaml or its content.
        task: A task.yaml or its content.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        report = site_adapter.check("site")
        print(report.ok, report.warnings)
    """
    return _check_extract(where, task, tables)[2]


def table(
    where: SiteLike, *, task: TaskLike | None = None, out: StrPath | None = None, tables: Frames | None = None
) -> pd.DataFrame:
    """Return every stay's features, in the task's units, and its outcomes. Raises ChecksFailed if a check fails.

    Args:
        where: A workspace. With a `task` no bundle is needed, and this is a site.yaml or its content.
        task: A task.yaml or its content.
        out: A file to write the table to: .csv or .parquet.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        rows = site_adapter.table("site.yaml", task="task.yaml", out="features.csv")
    """
    check_destination(out, ".csv", ".parquet")
    loaded_task, dataset, report = _check_extract(where, task, tables, out)
    if dataset is None or not report.ok:
        raise ChecksFailed(report.findings)
    for warning in report.warnings:
        log.warning("%s", warning)
    rows = build_feature_table(loaded_task, dataset)
    if out:
        with replace_atomically(Path(out)) as temporary_path:
            write_scores(rows, temporary_path, Path(out).suffix)
    return rows


def _check_extract(
    where: SiteLike, task: TaskLike | None, tables: Frames | None, out: StrPath | None = None
) -> tuple[Task, NodeDataset | None, CheckReport]:
    path = Path(where) if isinstance(where, str | PathLike) else None
    if task is not None:
        site = load_site(path / "site.yaml" if path and path.is_dir() else where)
        if out:
            check_not_an_input(Path(out), site)
        scratch_directory = site.directory if path else None
        with open_pipeline(load_task(task), site, None, tables, scratch_directory, PipelineOptions("optional")) as run:
            return run.task, *run.run_checks()
    if path is None or path.is_file():
        raise UsageError("`where` is not a workspace directory, so give the task too: --task task.yaml.")
    with open_workspace(path, out=out) as opened:
        return opened.bundle.task, *opened.check_extract(tables)


def fit(
    workspace: StrPath,
    *,
    until: Time | None = None,
    use_outcomes: bool = False,
    recalibrate: Literal["intercept", "slope"] | None = None,
    matches: StrPath | None = None,
    tables: Frames | None = None,
    scheduler: str | None = None,
) -> Fit:
    """Fit the site's embedder and choose its signals. Outcomes are read only for `use_outcomes` or `recalibrate`.

    Args:
        workspace: A directory that `init` created.
        until: Use only what was known before this time. Where outcomes are read, it is by default the median
            prediction time.
        use_outcomes: Learn from past outcomes what the site's own codes and features add, and recalibrate.
        recalibrate: Use past outcomes only to correct the calibration `intercept`, or the `slope` as well.
        matches: A .csv file for the match of each of the site's codes.
        tables: DataFrames by table name, instead of the files that site.yaml names.
        scheduler: The address of a Dask cluster to embed images on.

    Example:
        site_adapter.fit("site", until="2024-01-01", recalibrate="intercept")
    """
    if use_outcomes and recalibrate:
        raise UsageError("Choose one of --use-outcomes and --recalibrate: the first recalibrates too.")
    if recalibrate not in (None, "intercept", "slope"):
        raise UsageError(f"`recalibrate` is {recalibrate!r}; expected 'intercept' or 'slope'.")
    outcome_use: OutcomeUse = "correction" if use_outcomes else recalibrate or "none"
    check_destination(matches, ".csv")
    with open_workspace(Path(workspace), scheduler, matches) as opened:
        bundle = opened.bundle
        history = History(opened)
        end = _parse_site_time(opened.site, until)
        if outcome_use == "none":
            options = PipelineOptions(described_until=end - TIME_RESOLUTION if end else None)
            checked = opened.load_dataset(options, tables)
        else:
            with opened.open_pipeline(PipelineOptions("required"), tables) as run:
                if end is None:
                    times = history.merge_extract(run.unlabelled_dataset).nodes.predicted_at
                    end = times.iloc[len(times) // 2].to_pydatetime() if len(times) else datetime.max
                dataset, report = run.require_valid(end - TIME_RESOLUTION)
                checked = CheckedDataset.from_run(run, dataset, report.findings)
        dataset = history.merge_extract(checked.dataset)
        times = dataset.nodes.predicted_at
        if times.empty or (end and times.min() >= end):
            raise DataError("No prediction comes before --until, so there is nothing to fit on. `check` says why.")
        end = end or times.max().to_pydatetime() + TIME_RESOLUTION
        dataset = dataset[: int((times < end).sum())]
        fitted = fit_site(bundle, opened.site, checked.plan, dataset, end, outcome_use)
        fitted = add_feed_baseline(fitted, bundle.task, opened.site.timezone, dataset, checked.feed_schedules)
        fitted = replace(fitted, input_digests=compute_lookup_digests(bundle.task, opened.site, checked.plan))
        history.save_fit_history(checked.dataset)
        opened.save_fit(fitted)
        if matches:
            write_matches(fitted.matches, Path(matches))
        if fitted.size_warning:
            log.warning("%s", fitted.size_warning)
        return fitted


def score(
    workspace: StrPath,
    *,
    out: StrPath | None = None,
    format: Format | None = None,
    as_of: Time | None = None,
    daily: bool = False,
    tables: Frames | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Return one row for each stay and outcome, with its risk or the reason why it has none, and record the run.

    Args:
        workspace: A directory on which `fit` has run.
        out: A file to write the scores to. FHIR and HL7 also take a directory, in which each run creates a new file.
        format: `csv`, `parquet`, `fhir` or `hl7`. By default the end of `out` says which.
        as_of: Use only what was known at this time.
        daily: Score only new and corrected nodes, against the history that earlier daily runs have left. Only a daily
            run changes the history, the cards and the journal of messages.
        tables: DataFrames by table name, instead of the files that site.yaml names.
        scheduler: The address of a Dask cluster to embed images on.

    Example:
        scores = site_adapter.score("site", daily=True, out="outbox", format="hl7")
    """
    if format and not out:
        raise UsageError("`format` needs `out`, the file to write.")
    path = Path(out) if out else None
    output_format = choose_format(path, format) if path else None
    if path and output_format and not (output_format in WRITERS and is_directory(path)):
        check_destination(path, *SUFFIXES[output_format])
    with open_workspace(Path(workspace), scheduler, out) as opened:
        cutoff = _parse_site_time(opened.site, as_of)
        if path and output_format and output_format in WRITERS:
            return export_messages(opened, cutoff, tables, path, output_format, daily=daily)
        return score_and_record(opened, cutoff, tables, path, daily=daily)


def runs(workspace: StrPath) -> pd.DataFrame:
    """Return the record, with one row for each run of `score`.

    Args:
        workspace: A directory that `init` created.

    Example:
        last = site_adapter.runs("site").iloc[-1]
    """
    with open_workspace(Path(workspace)) as opened:
        entries = [run.entry.model_dump() for run in History(opened).record.list_runs()]
        return pd.DataFrame(entries, columns=list(RunEntry.model_fields))


def replay(workspace: StrPath, run: int, *, tables: Frames | None = None) -> pd.DataFrame:
    """Score a recorded run again, with its own bundle and fit, and compare each risk with the record.

    Args:
        workspace: A directory that `init` created.
        run: The run's number, as `runs` lists it.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        site_adapter.replay("site", 1).result.value_counts()
    """
    with open_workspace(Path(workspace)) as opened:
        entries = [recorded.entry for recorded in History(opened).record.list_runs()]
        if not 1 <= run <= len(entries):
            raise UsageError(f"There is no run {run}: the record has {len(entries)}.")
        return replay_run(opened, entries[run - 1], tables)


def embed(workspace: StrPath, paths: Sequence[StrPath], *, scheduler: str | None = None) -> pd.DataFrame:
    """Return each image's `embedding`, `embedder` and `fault`, as columns that an `images` table can carry.

    Args:
        workspace: A workspace whose bundle's task has images.
        paths: The image files.
        scheduler: The address of a Dask cluster to embed images on.

    Example:
        images = site_adapter.embed("site", ["images/1.dcm", "images/2.dcm"])
    """
    from site_adapter.images.embedding import embed_images

    with open_workspace(Path(workspace), scheduler) as opened:
        if (settings := opened.get_image_settings()) is None:
            raise UsageError("The bundle's task has no image feature, so there is no embedder.")
        embedded = embed_images([Path(path) for path in paths], settings.embedder, settings.cache, scheduler)
    vectors = [None if fault else vector for vector, fault in zip(embedded.vectors, embedded.faults, strict=True)]
    columns = {"embedding": vectors, "embedder": settings.embedder.digest, "fault": embedded.faults}
    return pd.DataFrame({"path": list(map(str, paths))} | columns)


def _parse_site_time(site: Site, time: Time | None) -> datetime | None:
    """Convert a time argument to naive UTC."""
    try:
        return site.to_utc(parse_time(time)) if time is not None else None
    except ValueError as error:
        raise UsageError(str(error)) from error
