"""Runs the pipeline: open the sources, propose a plan, read the extract, build the nodes and check them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from bundle.schema import FeatureSchema
from bundle.task import Task
from site_adapter.checks.outcomes import check_outcomes
from site_adapter.checks.report import CheckReport, ChecksFailed
from site_adapter.config.layouts import check_names
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site
from site_adapter.extract.dictionaries import Lookups
from site_adapter.extract.tables import Extract, read_extract
from site_adapter.features.cohort.cutoff import (
    Cutoff,
    ExtractSpan,
    compute_batch_cutoff,
    compute_daily_cutoff,
    compute_span,
)
from site_adapter.features.cohort.feed_schedule import FeedSchedule, list_feed_arrivals
from site_adapter.features.cohort.outcomes import Labels, compute_labels, find_event_times, get_event_column
from site_adapter.features.cohort.queries import to_node_frame
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.descriptions import collect_site_descriptions
from site_adapter.features.values import compute_comparators
from site_adapter.findings import Finding, FindingCollector, get_sort_key
from site_adapter.onboarding.proposal import propose_plan
from site_adapter.pipeline.building import BuildResult, build_dataset
from site_adapter.pipeline.checking import check_extract, check_subgroup_coverage
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.progress import log
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.opening import Frames, Sources, open_sources

_MONITORED_CODES = ("feed-gap", "feature-empty")
_TABLES_WITH_OUTCOME_COLUMNS = ("stays", "patients")
_NODE_KEY_COLUMNS = ["node_id", "stay", "patient"]


@dataclass(frozen=True)
class PipelineRun:
    """An extract with its nodes built, but not yet checked. A caller can inspect them to choose the labels' cutoff."""

    task: Task
    schema: FeatureSchema | None
    options: PipelineOptions
    plan: Plan
    collector: FindingCollector
    extract: Extract | None
    """None, as is `build_result`, if no stay could be read."""
    build_result: BuildResult | None
    cached_findings: list[Finding] | None = None
    """For nodes from an earlier run, its findings. Only the outcomes then remain to be checked."""

    @property
    def unlabelled_dataset(self) -> NodeDataset:
        if self.build_result is None:
            raise ChecksFailed(self.collector.get_findings())
        return self.build_result.dataset

    @property
    def feed_schedules(self) -> list[FeedSchedule]:
        """When each feed's rows arrive in this extract."""
        if self.extract is None or self.extract.site.calendar == "shifted":
            return []
        return [feed.schedule for feed in list_feed_arrivals(self.extract)]

    def run_checks(self, outcomes_until: datetime | None = None) -> tuple[NodeDataset | None, CheckReport]:
        """Return the nodes, with the outcomes that were known by `outcomes_until`, and all findings."""
        collector = self.collector
        if self.extract is None or self.build_result is None:
            return None, CheckReport(collector.get_findings(), collector.row_counts, self.plan)
        if self.cached_findings is not None:
            check_subgroup_coverage(self.extract, self.task, self.build_result)
            dataset = self.add_labels(outcomes_until)
            # The outcome checks supersede the warning about an event that has no source.
            cached = [finding for finding in self.cached_findings if finding.code != "outcome-unknown"]
            findings = sorted(dict.fromkeys([*cached, *collector.findings]), key=get_sort_key)
            return dataset, CheckReport(findings, [], self.plan)
        tables = check_extract(self.extract, self.task, self.schema, self.build_result, self.options)
        dataset = self.unlabelled_dataset if self.options.outcomes == "unread" else self.add_labels(outcomes_until)
        if until := min(filter(None, (outcomes_until, self.options.described_until)), default=None):
            descriptions = collect_site_descriptions(self.extract, min(until, self.options.as_of or until))
            dataset = replace(dataset, descriptions=descriptions)
        return dataset, CheckReport(
            collector.get_findings(), collector.row_counts, self.plan, dataset.statuses, **tables
        )

    def add_labels(self, outcomes_until: datetime | None = None) -> NodeDataset:
        """Return the nodes with the outcomes that were known by `outcomes_until`, and check those outcomes."""
        dataset = self.unlabelled_dataset
        assert self.extract, "the dataset was built from it"
        if extract_end := self.extract.site.end:
            cutoff = min(filter(None, (extract_end, self.options.as_of, outcomes_until)))
            labels = compute_labels(self.extract, self.task, dataset.nodes, cutoff)
            if self.task.schedule:
                event_times = find_event_times(self.extract, self.task, dataset.nodes, cutoff)
                dataset = replace(dataset, candidates=dataset.candidates.join(event_times, on="node_id"))
        else:
            unknown = Labels.create_unknown(len(dataset), "site.yaml has no `extract_end`")
            labels = dict.fromkeys(self.task.outcomes, unknown)
        home_rates = self.schema.outcome_rates if self.schema else {}
        is_required = self.options.outcomes == "required"
        labels = check_outcomes(self.extract, self.task, dataset.nodes, labels, home_rates, is_required=is_required)
        return replace(dataset, labels=labels)

    def require_valid(self, outcomes_until: datetime | None = None) -> tuple[NodeDataset, CheckReport]:
        """Call `run_checks` and log its warnings. Raises ChecksFailed if scores would be wrong."""
        dataset, report = self.run_checks(outcomes_until)
        errors = {finding.code for finding in report.findings if finding.severity == "error"}
        if dataset is None or errors.difference(_MONITORED_CODES if self.options.is_monitoring else ()):
            raise ChecksFailed(report.findings)
        for warning in report.warnings:
            log.warning("%s", warning)
        return dataset, report


@contextmanager
def open_pipeline(
    task: Task,
    site: Site,
    schema: FeatureSchema | None,
    tables: Frames | None,
    scratch: Path | None,
    request: PipelineOptions,
) -> Iterator[PipelineRun]:
    """Read a site's sources and build its nodes, as far as the data allows. `schema` is None at home."""
    collector = FindingCollector(site.accepted)
    check_names(task, site, tables or {}, collector)
    with open_scratch_database(scratch) as database:
        sources = open_sources(database, task, site, tables or {}, request.plan, collector)
        if request.plan and request.patient is not None:
            plan = request.plan  # the run that numbered the patients has compared these files with the plan
        else:
            plan = propose_plan(sources, task, request.plan, request.as_of)
        yield read_and_build(sources, plan, task, schema, request)


def run_pipeline(
    task: Task,
    site: Site,
    schema: FeatureSchema | None,
    tables: Frames | None,
    scratch: Path | None,
    request: PipelineOptions,
) -> tuple[NodeDataset, CheckReport]:
    """Return the checked nodes and the report. Raises ChecksFailed if scores would be wrong."""
    with open_pipeline(task, site, schema, tables, scratch, request) as run:
        return run.require_valid()


def read_and_build(
    sources: Sources,
    plan: Plan,
    task: Task,
    schema: FeatureSchema | None,
    options: PipelineOptions,
    lookups: Lookups | None = None,
) -> PipelineRun:
    """Read open `sources` under `plan`, and build their nodes. `lookups` are those of an earlier read."""
    reads_outcomes = options.outcomes != "unread"
    extract = read_extract(
        sources, plan, task, options.grouping, outcomes=reads_outcomes, lookups=lookups, patient=options.patient
    )
    built = None
    if extract:
        log.info("Building and checking the nodes")
        codes_from = schema.codes_from if schema else min(sources.site.edges.windows[0], timedelta(0))
        built = build_dataset(extract, task, _compute_run_span(extract, options), codes_from, options.image_settings)
    return PipelineRun(task, schema, options, plan, sources.collector, extract, built)


def _compute_run_span(extract: Extract, options: PipelineOptions) -> ExtractSpan:
    """Choose the cutoff, which is all that distinguishes the nodes of a request, a daily run and a batch run."""
    if options.is_served:
        # One patient's latest row says nothing about the progress of the feeds, so the clock decides what is due.
        cutoff = Cutoff(options.as_of, options.live_time or datetime.max)
        if options.as_of is None and extract.site.calendar == "shifted":
            cutoff = compute_batch_cutoff(extract, None)
        return ExtractSpan(cutoff, cutoff.due_until, cutoff.due_until, cutoff.due_until)
    if options.live_time:
        cutoff = compute_daily_cutoff(extract, options.as_of, options.live_time, options.feed_baseline.rhythms)
    else:
        cutoff = compute_batch_cutoff(extract, options.as_of)
    return compute_span(extract, cutoff, options.live_time)


def attach_cached_nodes(run: PipelineRun, cached: BuildResult, cached_findings: list[Finding]) -> PipelineRun | None:
    """Return `run` with the `cached` nodes of the same files. `run` may have skipped measurements and codes.

    Returns None if the outcome columns have an error or change the nodes, since only a full read reports that.
    """
    findings = run.collector.findings
    findings[:] = [finding for finding in findings if finding.table in _TABLES_WITH_OUTCOME_COLUMNS]
    nodes = cached.dataset.nodes
    if run.extract is None or run.collector.has_errors():
        return None
    if not run.unlabelled_dataset.nodes[_NODE_KEY_COLUMNS].equals(nodes[_NODE_KEY_COLUMNS]):
        return None
    # The cached nodes may have been labelled, up to another cutoff.
    event_columns = [get_event_column(outcome) for outcome in run.task.outcomes]
    dataset = replace(
        cached.dataset,
        candidates=cached.dataset.candidates.drop(columns=event_columns, errors="ignore"),
        subgroups=run.unlabelled_dataset.subgroups,
        comparators=compute_comparators(run.extract, run.task, to_node_frame(nodes), cached.codes),
    )
    return replace(run, build_result=replace(cached, dataset=dataset), cached_findings=cached_findings)
