"""The public functions that evaluate, explain, share and monitor a site's scores."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd

from bundle.errors import DataError, UsageError, suggest_choice
from bundle.files import StrPath, replace_atomically, write_atomically
from bundle.summary import FORMAT, Summary
from site_adapter.checks.report import ChecksFailed
from site_adapter.evaluation.explanation import Explanation, explain_last_node
from site_adapter.evaluation.monitoring import PERIOD_FREQUENCIES, Monitoring, monitor_predictions
from site_adapter.evaluation.sharing import summarize_outcome
from site_adapter.evaluation.training_data import reject_training_data
from site_adapter.evaluation.validation import Evaluation, get_evaluation_mask, select_sample, validate_model
from site_adapter.extract.images import resolve_image_paths
from site_adapter.features.cohort.outcomes import compute_labels
from site_adapter.features.dataset import NodeDataset
from site_adapter.findings import FindingCollector
from site_adapter.pipeline.ablation import Ablations, build_ablations
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.scoring.completeness import require_complete
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import build_score_table, score_in_blocks
from site_adapter.scoring.signals import select_logits
from site_adapter.scoring.unscorable import select_scorable_nodes
from site_adapter.sources.opening import Frames
from site_adapter.stats.inference import compute_auroc
from site_adapter.storage.destinations import check_destination
from site_adapter.storage.history import History
from site_adapter.storage.workspace import Workspace, open_workspace

_MAX_SITE_NAME_LENGTH = 100  # the limit of `Summary.site`


def evaluate(workspace: StrPath, *, out: StrPath | None = None, tables: Frames | None = None) -> Evaluation:
    """Validate the model on this site's outcomes. While none is known, the result has the site's `readiness`.

    Args:
        workspace: A directory that `init` created, and that has a fit.
        out: An .html file for the report, or a .json file for its tables.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        result = site_adapter.evaluate("site", out="report.html")
        print(result.verdicts)
    """
    check_destination(out, ".html", ".json")
    with open_workspace(Path(workspace), out=out) as opened:
        fit = opened.load_fit()
        try:
            dataset, findings = _load_evaluation_dataset(opened, fit, tables)
        except ChecksFailed as failure:
            dataset, findings = _load_unlabelled_dataset(opened, fit, tables, failure)
        predictions = opened.get_predictions(fit, dataset)
    real_dates = opened.site.calendar == "real"
    result = validate_model(opened.bundle, fit, dataset, predictions, real_dates=real_dates, findings=findings)
    if out and Path(out).suffix.lower() == ".json":
        write_atomically(Path(out), result.to_json())
    elif out and result.readiness:
        from site_adapter.evaluation.reports.readiness_page import render_readiness_page

        write_atomically(Path(out), render_readiness_page(opened.bundle, fit, result, result.readiness))
    elif out:
        from site_adapter.evaluation.reports.validation_page import render_validation_page

        write_atomically(Path(out), render_validation_page(opened.bundle, fit, result))
    return result


def export_meds(workspace: StrPath, out: StrPath, *, outcome: str | None = None, tables: Frames | None = None) -> None:
    """Write the risks and labels that `evaluate` uses, in the layout that `meds-evaluation` reads.

    Args:
        workspace: A directory that `init` created, and that has a fit.
        out: The .parquet file to write. It contains patient data.
        outcome: The outcome's name in the task; by default the first.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        site_adapter.export_meds("site", "predictions.parquet")
    """
    import pyarrow.parquet

    from site_adapter.scoring.output import build_meds_predictions

    check_destination(out, ".parquet")
    with open_workspace(Path(workspace), out=out) as opened:
        outcome = _resolve_outcome(opened, outcome)
        fit = opened.load_fit()
        dataset, _ = _load_evaluation_dataset(opened, fit, tables)
    mask = get_evaluation_mask(fit, dataset, outcome)
    labels = pd.Series(dataset.labels[outcome].values, dataset.nodes.node_id)[mask]
    scores = build_score_table(opened.bundle, dataset.candidates, score_in_blocks(opened.bundle, fit, dataset)[0])
    predictions = build_meds_predictions(scores, labels, outcome, opened.site.timezone)
    with replace_atomically(Path(out)) as temporary_path:
        pyarrow.parquet.write_table(predictions, temporary_path)


def share(
    workspace: StrPath, *, out: StrPath | None = None, name: str | None = None, tables: Frames | None = None
) -> Summary:
    """Summarize the model's results as aggregates that may leave the site. Nothing is sent.

    Args:
        workspace: A directory that `init` created, and that has a fit.
        out: A .json file for the summary.
        name: The site's name in the summary; by default the name of the workspace directory.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        site_adapter.share("site", out="summary.json", name="St Mary's")
    """
    check_destination(out, ".json")
    name = name or Path(workspace).resolve().name
    if len(name) > _MAX_SITE_NAME_LENGTH:
        raise UsageError(
            f"The site name has {len(name):,} characters; expected at most {_MAX_SITE_NAME_LENGTH}. "
            "Pass a shorter one with --name."
        )
    with open_workspace(Path(workspace), out=out) as opened:
        fit = opened.load_fit()
        dataset, _ = _load_evaluation_dataset(opened, fit, tables)
        reject_training_data(opened.bundle, dataset)
        predictions = opened.get_predictions(fit, dataset)
    outcomes = {}
    for outcome in opened.bundle.task.outcomes:
        mask = get_evaluation_mask(fit, dataset, outcome)
        sample = select_sample(dataset, predictions, outcome, mask)
        label_free_auroc = None
        if outcome in fit.adjustments:
            label_free_logits = select_logits(predictions.heads[outcome], fit.signals)[mask]
            label_free_auroc = compute_auroc(sample.labels, label_free_logits, sample.patients).value
        signals = fit.format_signals(outcome)
        outcomes[outcome] = summarize_outcome(sample, dataset.subgroups[mask], signals, label_free_auroc)
    summary = Summary(
        format=FORMAT,
        bundle_id=opened.bundle.id,
        model_id=opened.bundle.manifest.model_id,
        task=opened.bundle.task.name,
        site=name,
        outcomes=outcomes,
    )
    if out:
        write_atomically(Path(out), summary.model_dump_json(indent=1) + "\n")
    return summary


def explain(
    workspace: StrPath,
    stay_id: str,
    *,
    out: StrPath | None = None,
    outcome: str | None = None,
    tables: Frames | None = None,
) -> Explanation:
    """Compute the contribution of each value, code and neighbour to one risk. The result contains patient data.

    Args:
        workspace: A directory that `init` created, and that has a fit.
        stay_id: A `node_id` from the scores, or a `stay_id` for that stay's latest prediction.
        out: An .html file for the page.
        outcome: The outcome's name in the task; by default the first.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        result = site_adapter.explain("site", "S0003000", out="explanation.html")
        print(result.risk, result.parts)
    """
    check_destination(out, ".html")
    with open_workspace(Path(workspace), out=out) as opened:
        outcome = _resolve_outcome(opened, outcome)
        fit = opened.load_fit()
        dataset, ablations = _load_explanation_inputs(opened, fit, str(stay_id), tables)
    if dataset.not_at_risk[outcome][-1]:
        raise UsageError(f"The stay is not at risk of '{outcome}', so it has no risk to explain. Pass a scored stay.")
    result = explain_last_node(opened.bundle, fit, dataset, outcome, ablations)
    images = dataset.values.filter(opened.bundle.task.image_features).iloc[-1].dropna()
    image_path = next(iter(resolve_image_paths(opened.site, images)), None)
    result = replace(result, image_path=image_path, real_dates=opened.site.calendar == "real")
    if out:
        from site_adapter.evaluation.reports.explanation_page import render_explanation_page

        write_atomically(Path(out), render_explanation_page(result, opened.bundle.id))
    return result


def monitor(
    workspace: StrPath,
    *,
    out: StrPath | None = None,
    period: Literal["week", "month", "quarter"] = "month",
    tables: Frames | None = None,
) -> Monitoring:
    """Test the latest data and outcomes for drift, and compute each period's statistics.

    Args:
        workspace: A directory that `init` created, and that has a fit.
        out: An .html file for the page.
        period: The length of a period. The latest period's data is tested.
        tables: DataFrames by table name, instead of the files that site.yaml names.

    Example:
        result = site_adapter.monitor("site", period="week")
        print(result.alerts, result.not_tested)
    """
    check_destination(out, ".html")
    if period not in PERIOD_FREQUENCIES:
        raise UsageError(f"`period` has the unknown value '{period}'. {suggest_choice(period, PERIOD_FREQUENCIES)}")
    with open_workspace(Path(workspace), out=out) as opened:
        fit = opened.load_fit()
        options = PipelineOptions("optional", plan=fit.plan, is_monitoring=True)
        dataset = _merge_history(opened, fit, opened.load_dataset(options, tables).dataset)
        predictions = opened.get_predictions(fit, dataset)
    result = monitor_predictions(fit, dataset, predictions, opened.site.timezone, period)
    if out:
        from site_adapter.evaluation.reports.monitoring_page import render_monitoring_page

        write_atomically(Path(out), render_monitoring_page(opened.bundle, fit, result))
    return result


def _load_explanation_inputs(
    workspace: Workspace, fit: Fit, identifier: str, tables: Frames | None
) -> tuple[NodeDataset, Ablations | None]:
    """Return the nodes up to the one with `identifier`, with the labels known at its time, and its ablations."""

    def select_nodes(nodes: pd.DataFrame) -> pd.DataFrame:
        return nodes[(nodes.node_id == identifier) | (nodes.stay_id == identifier)]

    history = History(workspace)
    with workspace.open_patient_pipeline(PipelineOptions("optional", plan=fit.plan), tables, select_nodes) as run:
        times = select_nodes(history.merge_extract(run.unlabelled_dataset).nodes).predicted_at
        extracted, _ = run.require_valid(times.iloc[-1].to_pydatetime() if len(times) else None)
        dataset = select_scorable_nodes(workspace.bundle, history.merge_extract(extracted), fit.absent)
        if len(nodes := select_nodes(dataset.nodes)):
            ablations = build_ablations(run, workspace.bundle.schema.codes_from, nodes.node_id.iloc[-1])
            return dataset[: nodes.index[-1] + 1], ablations
    if len(statuses := select_nodes(dataset.candidates).status):
        status = statuses.iloc[-1]
        raise UsageError(f"The stay has the status '{status}', so it has no risk to explain. Pass a scored stay.")
    raise UsageError(
        "`stay_id` matches no stay. Pass a `stay_id` or `node_id` from the scores, and not a patient's id."
    )


def _merge_history(workspace: Workspace, fit: Fit, extracted: NodeDataset) -> NodeDataset:
    if not len(dataset := History(workspace).merge_extract(extracted)):
        raise DataError(
            "The extract and the history have 0 scorable stays; expected at least 1. Run `check` for the cause."
        )
    return select_scorable_nodes(workspace.bundle, dataset, fit.absent)


def _load_evaluation_dataset(workspace: Workspace, fit: Fit, tables: Frames | None) -> tuple[NodeDataset, list[str]]:
    """Return the labelled dataset, and the warnings and accepted findings that a report must list."""
    checked = workspace.load_dataset(PipelineOptions("required", plan=fit.plan), tables)
    dataset = _merge_history(workspace, fit, checked.dataset)
    if fit.adjustments and not any(get_evaluation_mask(fit, dataset, outcome).any() for outcome in dataset.labels):
        raise UsageError(
            f"The fit used the outcomes before {fit.until:%Y-%m-%d %H:%M} UTC, and no later outcome is known, so the "
            "evaluation set is empty. Wait for later outcomes, or fit with an earlier --until."
        )
    collector = FindingCollector(workspace.site.accepted)
    require_complete(fit, workspace.bundle.task, workspace.site.timezone, dataset, collector)
    completeness_findings = [f"{finding.code}: {finding.message}" for finding in collector.findings]
    return dataset, [*checked.accepted, *checked.warnings, *completeness_findings]


def _load_unlabelled_dataset(
    workspace: Workspace, fit: Fit, tables: Frames | None, failure: ChecksFailed
) -> tuple[NodeDataset, list[str]]:
    """Load the dataset of a site that maps no outcome. Re-raise `failure` if it has any other cause."""
    if any(finding.code != "outcome-unknown" for finding in failure.findings):
        raise failure
    with workspace.open_pipeline(PipelineOptions("optional", plan=fit.plan), tables) as run:
        assert run.extract, "only the outcome checks failed, so the extract was read"
        event_tables = [f"outcomes.{name}" for name in run.task.event_outcomes]
        if any(run.extract.site.get_sources(table) or table in (tables or {}) for table in event_tables):
            raise failure
        nodes = run.unlabelled_dataset.nodes
        labels_by_outcome = compute_labels(run.extract, run.task, nodes, nodes.predicted_at.max())
        if not all(labels.unknown_reason for labels in labels_by_outcome.values()):
            raise failure
        extracted, report = run.require_valid()
    return _merge_history(workspace, fit, extracted), [*report.accepted, *report.warnings]


def _resolve_outcome(workspace: Workspace, name: str | None) -> str:
    outcomes = list(workspace.bundle.task.outcomes)
    if name is not None and name not in outcomes:
        raise UsageError(f"`outcome` is '{name}', which the task does not declare. {suggest_choice(name, outcomes)}")
    return name or outcomes[0]
