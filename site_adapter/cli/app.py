"""Defines the commands of site-adapter. Each imports its modules when it runs, which keeps --help fast."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

import site_adapter
from bundle.errors import require_extra
from site_adapter.cli import terminal
from site_adapter.cli.runner import Scheduler, create_app, handle_errors
from site_adapter.cli.terminal import print_text

app = create_app("Check a hospital's extract against a signed model, and score it without retraining.")

Workspace = Annotated[Path, typer.Argument(help="The workspace directory.", metavar="WORKSPACE")]
WorkspaceOrSite = Annotated[
    Path, typer.Argument(help="The workspace or, with --task, a site.yaml.", metavar="WORKSPACE")
]
TaskFile = Annotated[Path | None, typer.Option(help="A task.yaml, before there is a bundle.")]
Outcome = Annotated[str | None, typer.Option(help="The outcome's name; by default the task's first.")]
BundleFile = Annotated[Path, typer.Option(help="The bundle from home.")]
PublicKey = Annotated[Path, typer.Option(help="Home's public key, NAME.pub.")]


def register_command(function: Callable[..., None]) -> None:
    app.command()(handle_errors(function))


@register_command
def inspect(file: Annotated[Path, typer.Argument(help="The bundle.")], key: PublicKey) -> None:
    """Verify a bundle, run its known answers and show its model card."""
    bundle = site_adapter.inspect(file, key)
    terminal.print_model_card(bundle)
    print_text(f"\nThe signature and the known answers are verified.\nBundle id: {bundle.id}\nKey: {bundle.signed_by}")
    print_text(f"Model version: {bundle.manifest.model_version}\nExpires: {bundle.manifest.expires or 'never'}")


@register_command
def init(
    workspace: Workspace,
    bundle: BundleFile,
    key: PublicKey,
    exports: Annotated[Path | None, typer.Option(help="A directory of raw exports, to draft the mapping from.")] = None,
) -> None:
    """Pin a bundle and key in a workspace, and draft site.yaml and a data request."""
    pinned = site_adapter.init(workspace, bundle, key, exports=exports)
    print(f"Pinned bundle {pinned.id[:12]} and key {pinned.signed_by}.")
    print(f"Next: read data_request.md and edit site.yaml in {workspace}, then run `site-adapter check {workspace}`.")


@register_command
def check(
    workspace: WorkspaceOrSite,
    task: TaskFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Report every error and warning in the extract, in one pass."""
    report = site_adapter.check(workspace, task=task)
    if as_json:
        print(report.to_json())
    else:
        terminal.print_check_report(report)
    raise typer.Exit(0 if report.ok else 1)


@register_command
def table(
    workspace: WorkspaceOrSite,
    out: Annotated[Path, typer.Option(help="The file to write: .csv or .parquet.")],
    task: TaskFile = None,
) -> None:
    """Write every stay's features and outcomes, for chart review. The output contains patient data."""
    rows = site_adapter.table(workspace, task=task, out=out)
    print(f"Wrote {out}, with {len(rows):,} rows for {rows.stay_id.nunique():,} stays. It holds patient data.")


@register_command
def fit(
    workspace: Workspace,
    until: Annotated[str | None, typer.Option(help="Use only what was known before this time.", metavar="TIME")] = None,
    use_outcomes: Annotated[bool, typer.Option("--use-outcomes", help="Add a correction from past outcomes.")] = False,
    recalibrate: Annotated[
        Literal["intercept", "slope"] | None, typer.Option(help="Use past outcomes only to recalibrate.")
    ] = None,
    matches: Annotated[Path | None, typer.Option(help="The file to write each code's match to: .csv.")] = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit this site's embedder and choose its signals."""
    result = site_adapter.fit(
        workspace, until=until, use_outcomes=use_outcomes, recalibrate=recalibrate, matches=matches, scheduler=scheduler
    )
    terminal.print_fit(result)


@register_command
def score(
    workspace: Workspace,
    out: Annotated[
        Path, typer.Option(help="The file to write: .csv, .parquet, .ndjson or .hl7. Or a directory of messages.")
    ],
    format: Annotated[
        Literal["csv", "parquet", "fhir", "hl7"] | None,
        typer.Option(help="By default inferred from the suffix of --out."),
    ] = None,
    as_of: Annotated[str | None, typer.Option(help="Score as of this time.", metavar="TIME")] = None,
    daily: Annotated[bool, typer.Option("--daily", help="Score only new predictions, against the history.")] = False,
    scheduler: Scheduler = None,
) -> None:
    """Write every stay's risk, or the reason why it has none."""
    scores = site_adapter.score(workspace, out=out, format=format, as_of=as_of, daily=daily, scheduler=scheduler)
    counts = ", ".join(f"{count:,} {status}" for status, count in scores.status.value_counts().items())
    summary = f"{len(scores):,} rows for {scores.stay_id.nunique():,} stays: {counts}"
    if messages := scores.attrs.get("messages"):
        print(f"The scores have {summary}.")
        risks = "{new:,} new, {amended:,} amended and {retracted:,} retracted risks".format_map(messages)
        print(f"Wrote {messages['file']}, with {risks}. Nothing is sent." if messages["file"] else "Nothing is new.")
        return
    print(f"Wrote {out}, with {summary}.")
    if daily:
        print(f"Pass on the {scores.new.sum():,} rows marked `new` and the {scores.changed.sum():,} marked `changed`.")


@register_command
def serve(
    workspace: Workspace,
    port: Annotated[int, typer.Option(help="0 selects any free port.", min=0, max=65_535, metavar="N")] = 8000,
    host: Annotated[str, typer.Option(help="A non-loopback address requires TLS.", metavar="ADDRESS")] = "127.0.0.1",
    tls_cert: Annotated[Path | None, typer.Option(help="The certificate, with its chain: PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key: PEM.")] = None,
) -> None:
    """Score one patient at a time over HTTP. Clients must send the token in ALLOGRAPH_TOKEN."""
    require_extra("serve", "fastapi", "uvicorn")
    from site_adapter.serving import server

    server.serve(workspace, host, port, tls_cert, tls_key)


@register_command
def evaluate(
    workspace: Workspace, out: Annotated[Path, typer.Option(help="The report (.html), or its tables (.json).")]
) -> None:
    """Validate the model on this site's outcomes. Without any, compare its risks with home's."""
    terminal.print_evaluation(site_adapter.evaluate(workspace, out=out))
    print(f"Wrote {out}.")


@register_command
def explain(
    workspace: Workspace,
    stay_id: Annotated[str, typer.Argument(help="A `stay_id` or `node_id` from the scores.")],
    out: Annotated[Path, typer.Option(help="The page to write: .html.")],
    outcome: Outcome = None,
) -> None:
    """Explain one prediction. The page contains patient data."""
    result = site_adapter.explain(workspace, stay_id, out=out, outcome=outcome)
    print_text(f"The risk of '{result.outcome}' is {result.risk:.1%}, in the {result.tier} tier.")
    if result.size_warning:
        print_text(result.size_warning)
    print(f"Wrote {out}. It holds patient data.")


@register_command
def share(
    workspace: Workspace,
    out: Annotated[Path, typer.Option(help="The summary to write: .json.")],
    name: Annotated[str | None, typer.Option(help="This site's name; by default the workspace directory's.")] = None,
) -> None:
    """Write aggregate results that may leave the site. Nothing is sent."""
    from site_adapter.evaluation.verdicts import EXPECTED_RATE_NOTE

    summary = site_adapter.share(workspace, out=out, name=name)
    for outcome, results in summary.outcomes.items():
        if results.nodes is None:
            print_text(f"'{outcome}' has no figures: too few patients had it, or too few did not.")
        if "rate" in results.signals.split("+"):
            print_text(f"'{outcome}' has the signal `rate`. {EXPECTED_RATE_NOTE}")
    print_text(f"Wrote {out}, under the name '{summary.site}'. It is plain text: read it before you send it.")


@register_command
def monitor(
    workspace: Workspace,
    out: Annotated[Path | None, typer.Option(help="The page; by default monitor.html in the workspace.")] = None,
    period: Annotated[Literal["week", "month", "quarter"], typer.Option(help="The length of a period.")] = "month",
) -> None:
    """Test volume, data, risks and performance for drift. Exits 1 on an alert."""
    out = out or workspace / "monitor.html"
    result = site_adapter.monitor(workspace, out=out, period=period)
    alerts = [f"Alert: {alert}" for alert in result.alerts]
    print_text("\n".join([result.headline, *alerts, *result.not_tested, f"Wrote {out}."]))
    raise typer.Exit(0 if result.ok else 1)


@register_command
def export_meds(
    workspace: Workspace,
    out: Annotated[Path, typer.Option(help="The file to write: .parquet.")],
    outcome: Outcome = None,
) -> None:
    """Write risks and outcomes in the layout that meds-evaluation reads."""
    site_adapter.export_meds(workspace, out, outcome=outcome)
    print(f"Wrote {out}. It holds patient data.")


@register_command
def replay(
    workspace: Workspace,
    run: Annotated[int | None, typer.Argument(help="The run's number. Omit it to list the runs.")] = None,
) -> None:
    """Score a recorded run again, and compare it with the record. Exits 1 if a risk differs."""
    if run is None:
        columns = ["run", "ran_at", "as_of", "daily", "new_nodes", "changed_nodes"]
        terminal.print_table("Recorded runs (UTC)", columns, site_adapter.runs(workspace)[columns].to_numpy().tolist())
        return
    counts = site_adapter.replay(workspace, run).result.value_counts()
    terminal.print_table(f"Run {run}, replayed", ("Result", "Risks"), counts.items())
    if "no longer in the extract" in counts:
        print("To replay every risk of this run, use an extract that still holds its stays.")
    raise typer.Exit(0 if set(counts.index) <= {"same"} else 1)


@register_command
def update(
    workspace: Workspace,
    bundle: BundleFile,
    key: Annotated[Path | None, typer.Option(help="A new public key, with --change-key.")] = None,
    roll_back: Annotated[bool, typer.Option("--roll-back", help="Accept an older model.")] = False,
    change_key: Annotated[bool, typer.Option("--change-key", help="Accept and pin another key.")] = False,
) -> None:
    """Update to a newer bundle, keeping the mapping and history."""
    from site_adapter.storage.pin import get_fit_path

    pinned = site_adapter.update(workspace, bundle, key=key, roll_back=roll_back, change_key=change_key)
    print(f"Pinned bundle {pinned.id[:12]}, model version {pinned.manifest.model_version}.")
    if get_fit_path(workspace, pinned.id).exists():
        print("The workspace has a fit for this model already.")
    else:
        print("Next: `site-adapter fit`, with the options that you used before.")
