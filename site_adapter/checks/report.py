"""The result of `check`: its findings and statistics, as text, a DataFrame or JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

import pandas as pd

from bundle.compact_repr import CompactRepr
from bundle.errors import DataError
from site_adapter.config.plan import Plan
from site_adapter.findings import Finding, RowCounts, Severity, format_fix, format_list, get_sort_key

# Every error needs its own fix. Of the other findings in a group, the largest are representative.
_MAX_FINDINGS_SHOWN: dict[Severity, int] = {"error": 10, "warning": 3, "note": 3}
_MAX_SUBJECTS_SHOWN = 40  # more than most tasks have features


@dataclass(frozen=True, repr=False)
class CheckReport(CompactRepr):
    """Everything that the checks found in one extract."""

    _repr_fields = ("ok", "stays", "features", "coverage", "findings")

    findings: list[Finding]
    """All findings, in order of importance."""
    rows: list[RowCounts]
    plan: Plan
    """How the sources were read: the fit's frozen plan, else the one proposed from this extract."""
    stays: dict[str, int] = field(default_factory=dict)
    """The number of candidates with each status."""
    features: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Each feature's missing rate and typical value, at the site and at home."""
    coverage: pd.DataFrame = field(default_factory=pd.DataFrame)
    """For each month, the number of nodes and the share of them that has each feed."""

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return not any(finding.severity == "error" for finding in self.findings)

    @property
    def warnings(self) -> list[str]:
        """One message for each warning code."""
        groups = group_findings(self.findings)
        return [f"{group.code}: {group.message}" for group in groups if group.severity == "warning"]

    @property
    def accepted(self) -> list[str]:
        """The messages of the findings that site.yaml accepts, each with its reason."""
        return [f"{finding.code}: {finding.message}" for finding in self.findings if finding.accepted]

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each finding."""
        return pd.DataFrame(map(asdict, self.findings), columns=list(Finding.__annotations__))

    def to_json(self) -> str:
        """Return the report as `check --json` prints it."""
        content = {
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "rows": [asdict(counts) | {"used": counts.used} for counts in self.rows],
            "plan": self.plan.model_dump(mode="json", exclude_defaults=True),
            "stays": self.stays,
            "features": json.loads(self.features.to_json(orient="records")),
            "coverage": json.loads(self.coverage.to_json(orient="records")),
        }
        return json.dumps(content, indent=1)


class ChecksFailed(DataError):
    """Raised instead of returning scores that would be wrong."""

    def __init__(self, findings: list[Finding], *, grouped: bool = True) -> None:
        """Keep the errors among `findings`. Unless `grouped`, each has its own line and fix in the message."""
        self.findings = sorted((finding for finding in findings if finding.severity == "error"), key=get_sort_key)
        entries = group_findings(self.findings) if grouped else self.findings
        lines = [f"{entry.code}: {entry.message}" for entry in entries]
        super().__init__("\n".join(["The data fails its checks.", *lines]))


@dataclass(frozen=True)
class FindingGroup:
    """Findings with the same severity and code, the largest first."""

    severity: Severity
    code: str
    findings: list[Finding]

    @property
    def lines(self) -> list[str]:
        """The largest findings, the subjects of the others, and the fix once."""
        if len(self.findings) == 1:
            return [self.findings[0].message]
        shown = self.findings[: _MAX_FINDINGS_SHOWN[self.severity]]
        lines = [f"{len(self.findings)} alike, the largest first.", *(finding.statement for finding in shown)]
        if others := self.findings[len(shown) :]:
            subjects = format_list(_list_subjects(others), _MAX_SUBJECTS_SHOWN)
            lines.append(f"And {len(others)} more, about {subjects}. `check --json` gives each.")
        return [*lines, format_fix(self.severity, self.code, _list_subjects(shown))]

    @property
    def message(self) -> str:
        return " ".join(self.lines)


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Group findings in order of importance. An accepted finding is a group of its own, since it has its own reason."""
    groups: dict[tuple[Severity, str, Finding | None], FindingGroup] = {}
    for finding in sorted(findings, key=get_sort_key):
        key = (finding.severity, finding.code, finding if finding.accepted else None)
        groups.setdefault(key, FindingGroup(finding.severity, finding.code, [])).findings.append(finding)
    return list(groups.values())


def _list_subjects(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.subject for finding in findings))
