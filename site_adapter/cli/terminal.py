"""Prints text, tables and the commands' results, with the control characters in users' text escaped.

Every command imports this module, so each function imports the slow modules that it needs.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from site_adapter.text.formatting import NOT_ESTIMABLE, escape_control_characters, format_number, format_p_value

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import RenderableType

    from bundle.loading import Model
    from site_adapter.checks.report import CheckReport, FindingGroup
    from site_adapter.evaluation.validation import Evaluation
    from site_adapter.scoring.fit import Fit
    from site_adapter.scoring.matching.review import Match

_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow"}
_REDIRECTED_WIDTH = 160  # a file or pipe has no width, and rich's default of 80 would wrap most findings
_MAX_COVERAGE_MONTHS = 12  # a year includes every season
_MAX_COVERAGE_FEATURES = 3  # more columns would not fit beside those of the codes
_MAX_MATCHES = 12  # `--matches` writes them all


def _print_renderable(renderable: RenderableType) -> None:
    from rich.console import Console

    console = Console()
    (console if console.is_terminal else Console(width=_REDIRECTED_WIDTH)).print(renderable)


def print_text(text: str) -> None:
    print(escape_control_characters(text))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without its empty columns. Print nothing if `rows` is empty."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    heading = Text(escape_control_characters(title), "bold")
    table = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    columns = [column for column in range(len(header)) if any(row[column] for row in cells)]
    for column in columns:
        table.add_column(Text(escape_control_characters(header[column])), overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[column], _SEVERITY_STYLES.get(row[column], "")) for column in columns))
    if table.rows:
        _print_renderable(table)


def print_metrics(title: str, table: pd.DataFrame) -> None:
    header = [str(name).replace("_", " ") for name in table]
    rows = (list(map(_format_cell, header, row, strict=True)) for row in table.itertuples(index=False))
    print_table(title, header, rows)


def _format_cell(column: str, cell: object) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    if not isinstance(cell, float):
        return str(cell)
    if column == "p":
        return format_p_value(cell) or NOT_ESTIMABLE
    return format_number(cell, ".3f")


def print_model_card(model: Model) -> None:
    from rich.markdown import Markdown

    _print_renderable(Markdown(model.card_text, hyperlinks=False))


def print_check_report(report: CheckReport) -> None:
    """Print the errors and warnings first, and then what was read."""
    from site_adapter.checks.report import group_findings

    groups = group_findings(report.findings)
    problems = [group for group in groups if group.severity != "note"]
    _print_findings("Findings, the most important first", problems)
    row_counts = []
    for counts in report.rows:
        set_aside = ", ".join(f"{count:,} {code}" for code, count in counts.set_aside.items())
        row_counts.append((counts.table, counts.source, f"{counts.read:,}", f"{counts.used:,}", set_aside))
    print_table("Rows", ("Table", "Source", "Read", "Used", "Set aside"), row_counts)
    print_table("Stays", ("Status", "Stays"), ((status, f"{count:,}") for status, count in report.stays.items()))
    features = (
        (name, kind, _format_share(missing), _format_share(home_missing), typical, home_typical)
        for name, kind, missing, home_missing, typical, home_typical in report.features.itertuples(index=False)
    )
    print_table("Features", ("Feature", "Kind", "Missing", "At home", "Typical", "At home"), features)
    _print_coverage(report.coverage.tail(_MAX_COVERAGE_MONTHS))
    decisions: list[Sequence[str]] = []
    for _, (first, *others) in groupby(report.plan.describe_decisions(), lambda row: row[:2]):
        decisions += [first, *(("", "", topic, decision) for _, _, topic, decision in others)]
    print_table("Reading plan", ("Table", "Source", "What", "How it is read"), decisions)
    _print_findings("Notes", [group for group in groups if group.severity == "note"])
    if problems:  # the top of the report may have scrolled out of view
        print_text(f"Start with the {problems[0].severity} {problems[0].code}, at the top of this report.")
    severities = [finding.severity for finding in report.findings]
    totals = f"Errors: {severities.count('error')}. Warnings: {severities.count('warning')}."
    print_text(f"The extract {'passes' if report.ok else 'fails'} its checks. {totals}")


def _print_findings(title: str, groups: Sequence[FindingGroup]) -> None:
    rows: list[tuple[str, str, str]] = []
    for group in groups:
        first_line, *other_lines = group.lines
        rows += [(group.severity, group.code, first_line), *(("", "", line) for line in other_lines)]
    print_table(title, ("Severity", "Code", "Where, what and the fix"), rows)


def _print_coverage(coverage: pd.DataFrame) -> None:
    """Print every code feed, and the features whose coverage varies most between months."""
    if coverage.empty:
        return
    shares = coverage.drop(columns=["month", "nodes"])
    code_feeds = [name for name in shares if name.startswith("codes")]
    feeds = [*code_feeds, *shares.drop(columns=code_feeds).std().nlargest(_MAX_COVERAGE_FEATURES).index]
    rows = ((row["month"], row["nodes"], *map(_format_share, row[feeds])) for _, row in coverage.iterrows())
    title = "Coverage in the latest months (codes, and the least steady features)"
    print_table(title, ("Month", "Predictions", *feeds), rows)


def _format_share(share: float | None) -> str:
    return format_number(share, ".0%", "")


def print_fit(fit: Fit) -> None:
    print_text(f"Fitted on {fit.nodes:,} predictions before {fit.until:%Y-%m-%d %H:%M} UTC.")
    if embedder := fit.recipe.embedder:
        print_text(f"Embedder: {embedder.kind}, since {embedder.reason}.")
        if embedder.trivial_loss > 0:
            share = 1 - embedder.held_out_loss / embedder.trivial_loss
            print_text(f"It keeps {share:.0%} of the variation in the codes of predictions that it was not fitted on.")
    if fit.absent:
        print_text(f"Absent features: {', '.join(fit.absent)}.")
    graphs = (
        (name, shape.embedder, f"{shape.mean_degree:.1f}", f"{shape.isolated:.1%}")
        for name, shape in (("This site", fit.shape), ("Home", fit.home_shape))
        if shape
    )
    print_table("Graph", ("", "Embedder", "Mean degree", "Isolated"), graphs)
    choices = (
        (choice.signal, choice.outcome or "all", "yes" if choice.used else "no", choice.reason)
        for choice in fit.choices
    )
    print_table("Signals", ("Signal", "Outcome", "Used", "Why"), choices)
    if fit.matches:
        _print_matches(fit.matches[:_MAX_MATCHES])
    for outcome, (medium, high) in fit.tiers.items():
        print_text(
            f"'{outcome}' is in the medium tier from a risk of {medium:.1%}, and in the high tier from {high:.1%}."
        )
    if fit.adjustments:
        print_text(
            "The risks have moved, and with them each tier's share. `capacity` in site.yaml holds the shares instead."
        )


def _print_matches(matches: Sequence[Match]) -> None:
    header = ["The site's code", "Stays", "Borrows most from", "Part of the weight", "Why that one"]
    header += [f"Odds of {outcome}" for outcome in matches[0].odds_ratios]
    rows = (
        (
            _format_code(match.code, match.description),
            f"{match.nodes:,}",
            _format_code(match.home, match.home_description) or "nothing",
            f"{match.chance:.0%}",
            match.reading,
            *(f"x {ratio:.2f}" for ratio in match.odds_ratios.values()),
        )
        for match in matches
    )
    print_table("Matches that matter most", header, rows)
    print_text(
        "These are not translations. A code with no counterpart at home still borrows a weight from the nearest, so "
        "100% does not say that the two mean the same. Judge a row by its odds: near x 1.00, it hardly moves a risk. "
        "`matches:` in site.yaml corrects or forbids a match."
    )


def _format_code(code: str, description: str) -> str:
    return code if code.endswith(description) else f"{description} ({code})"


def print_evaluation(result: Evaluation) -> None:
    from site_adapter.evaluation.reports.sections import ALTERNATIVES, METRICS

    if result.training_data:
        print_text(f"This is home's own training data, so its figures flatter the model: {result.training_data}.")
    if result.readiness:
        from site_adapter.evaluation.reports.readiness_page import summarize_readiness

        print_text("No outcome is known here, so this is a readiness report and not a validation.")
        for title, lines in summarize_readiness(result.readiness).items():
            print_text("\n  ".join([f"\n{title}", *lines]))
        return
    headers = {"nodes": "predictions", "auroc": "its AUROC", "model_auroc": "the model's"}
    print_metrics("Judged", result.cohort[["outcome", "nodes", "events", "signals"]].rename(columns=headers))
    overall = result.metrics.query("tier == ''").drop(columns=["tier", "error"])
    titles = {metric: term.title for metric, term in METRICS.items()}
    print_metrics("Performance, with 95% intervals", overall.replace({"metric": titles}))
    alternatives = result.comparisons[["outcome", "alternative", "nodes", "auroc", "model_auroc", "p"]]
    print_metrics("Alternatives", alternatives.replace({"alternative": ALTERNATIVES}).rename(columns=headers))
    for verdict in result.verdicts.itertuples():
        print_text(f"{verdict.topic}, for '{verdict.outcome}': {verdict.status}. {verdict.reason}")
