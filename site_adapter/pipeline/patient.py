"""Runs the pipeline on the rows of one patient's request."""

from dataclasses import replace
from typing import NamedTuple

from bundle.errors import DataError
from bundle.schema import FeatureSchema
from bundle.task import Task
from site_adapter.checks.report import ChecksFailed
from site_adapter.features.cohort.nodes import find_missing_cohort_values
from site_adapter.features.dataset import NodeDataset
from site_adapter.finding_codes import PATIENT_FIXES
from site_adapter.findings import Finding, FindingCollector, format_list
from site_adapter.onboarding.proposal import propose_plan
from site_adapter.pipeline.checking import check_patient
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import read_and_build
from site_adapter.pipeline.standard_layout import RequestSources
from site_adapter.sources.database import open_scratch_database
from site_adapter.sources.opening import open_sources

_SHARE_DEPENDENT_CODES = ("system-suspect", "time-outside-stay", "code-missing")
"""These are errors when a large share of an extract's rows has them. For one patient, a few rows are a large share."""


class PatientDataset(NamedTuple):
    """One patient's checked nodes."""

    dataset: NodeDataset
    findings: list[Finding]
    missing_cohort_columns: dict[str, list[str]]
    """By stay id, the columns that define the cohort and have no value."""


def prepare_patient(
    task: Task, schema: FeatureSchema, rows: RequestSources, options: PipelineOptions
) -> PatientDataset:
    """Return the nodes that are due by `options.live_time`. Raises ChecksFailed if scores would be wrong."""
    collector = FindingCollector(rows.site.accepted)
    with open_scratch_database(None) as database:
        sources = open_sources(database, task, rows.site, rows.frames, rows.plan, collector)
        if rows.has_unexpected_columns:
            propose_plan(sources, task, rows.plan, options.as_of, rows.lookups)  # for its findings alone
        run = read_and_build(sources, rows.plan, task, schema, replace(options, is_served=True), rows.lookups)
    extract = run.extract
    if extract is None or run.build_result is None:
        raise ChecksFailed(list(map(adapt_finding_to_patient, collector.get_findings())), grouped=False)
    has_unknown_patient = any(finding.code == "patient-unknown" for finding in collector.findings)
    if has_unknown_patient or extract.stays.core["patient"].drop_nulls().n_unique() > 1:
        raise DataError("The rows are of more than one patient. Give one patient's at a time, with all their stays.")
    check_patient(extract, task, schema, run.build_result, options)
    for table in rows.missing_tables:
        if table != "codes" or options.reads_codes:
            collector.add("error", "table-missing", table, t"The model reads `{table}`, and that table was not given.")
    for written, (measurement, row_numbers) in rows.misspelt_names.items():
        if extract.results[measurement].is_empty():
            name = format_list([written])
            problem = t"No measurement is called {name}, and '{measurement}' has no result."
            count = len(row_numbers)
            collector.add("error", "name-unused", "measurements", problem, column="name", rows=row_numbers, count=count)
    findings = list(map(adapt_finding_to_patient, collector.get_findings()))
    if any(finding.severity == "error" for finding in findings):
        raise ChecksFailed(findings, grouped=False)
    is_missing = find_missing_cohort_values(extract.stays, task)
    missing_columns = {
        stay_id: [column for column, mask in is_missing.items() if mask[index]]
        for index, stay_id in enumerate(extract.stays.core["stay_id"])
    }
    return PatientDataset(run.build_result.dataset, findings, missing_columns)


def adapt_finding_to_patient(finding: Finding) -> Finding:
    """Render `finding` for the sender of a request, who cannot edit site.yaml."""
    if finding.accepted:
        return finding
    severity = "warning" if finding.severity == "error" and finding.code in _SHARE_DEPENDENT_CODES else finding.severity
    return replace(finding, severity=severity, hint="").render_message(f"Fix: {PATIENT_FIXES[finding.code]}")
