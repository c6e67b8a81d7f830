"""Builds the table of code matches that a site reviews, and resolves the overrides under `matches` in site.yaml."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import pandas as pd

from bundle.code_group import CodeGroup
from bundle.errors import UsageError, suggest_choice
from bundle.files import write_atomically
from site_adapter.config.site import NO_MATCH, CodeMatch, parse_code_group
from site_adapter.features.groups import GroupMatrix
from site_adapter.progress import log
from site_adapter.text.formatting import escape_formula

MatchBasis = Literal["words and patients", "patients", "site.yaml"]
_INTERPRETATIONS: dict[MatchBasis, str] = {
    "words and patients": "like words and patients",
    "patients": "nearest only: may mean something else",
    "site.yaml": "as site.yaml says",
}


@dataclass(frozen=True)
class Match:
    code: str
    """The site's group, as `matches` in site.yaml names it."""
    description: str
    nodes: int
    home: str
    """The most probable home group, or empty if there is none."""
    home_description: str
    chance: float
    """The posterior probability of `home`, which is its share of the group's weight."""
    basis: MatchBasis
    odds_ratios: dict[str, float]
    """The group's mean effect on a node's odds through the code term, by outcome."""

    @property
    def reading(self) -> str:
        """The interpretation of `basis`, for a reviewer."""
        return _INTERPRETATIONS[self.basis]


def build_match_table(matches: Sequence[Match]) -> pd.DataFrame:
    """Return a row for each match, with a column `odds_ratio.NAME` for each outcome.

    >>> table = build_match_table([Match("local:a", "", 3, "dx:b", "", 0.5, "patients", {"died": 1.25})])
    >>> table[["code", "home", "odds_ratio.died"]].values.tolist()
    [['local:a', 'dx:b', 1.25]]
    """
    columns = [field.name for field in fields(Match) if field.name != "odds_ratios"]
    table = pd.DataFrame(map(vars, matches), columns=columns)
    table["reading"] = [match.reading for match in matches]
    return table.join(pd.DataFrame([match.odds_ratios for match in matches]).add_prefix("odds_ratio."))


def write_matches(matches: Sequence[Match], path: Path) -> None:
    """Write the table as CSV, with a byte order mark so that spreadsheets detect UTF-8."""
    table = build_match_table(matches).map(lambda cell: escape_formula(cell) if isinstance(cell, str) else cell)
    write_atomically(path, table.to_csv(index=False, float_format="%.3g", lineterminator="\n").encode("utf-8-sig"))


@dataclass(frozen=True)
class MatchOverrides:
    """Indices into home's vocabulary, by site group. An override covers the current stay and the time before it."""

    fixed: dict[CodeGroup, int] = field(default_factory=dict)
    forbidden: dict[CodeGroup, list[int]] = field(default_factory=dict)
    unmatched: set[CodeGroup] = field(default_factory=set)

    def __contains__(self, group: CodeGroup) -> bool:
        return group in self.fixed or group in self.forbidden or group in self.unmatched


def resolve_overrides(matches: Iterable[CodeMatch], home_vocabulary: Sequence[CodeGroup]) -> MatchOverrides:
    home_indices = {group: index for index, group in enumerate(home_vocabulary)}

    def find_home_indices(label: str) -> list[int | None]:
        """Return the group's index for the current stay, and for the time before it."""
        group = parse_code_group(label)
        if group not in home_indices and group.earlier not in home_indices:
            suggestion = suggest_choice(label, sorted({f"{other.system}:{other.name}" for other in home_vocabulary}))
            raise UsageError(f"site.yaml, matches: the model has no code group '{label}'. {suggestion}")
        return [home_indices.get(group), home_indices.get(group.earlier)]

    overrides = MatchOverrides()
    for match in matches:
        site_group = parse_code_group(match.code)
        if site_group in overrides:
            raise UsageError(f"site.yaml, matches: '{match.code}' is given more than once. Keep one entry for it.")
        variants = (site_group, site_group.earlier)
        if match.home is None:
            forbidden = [index for label in match.never for index in find_home_indices(label) if index is not None]
            overrides.forbidden.update(dict.fromkeys(variants, forbidden))
            continue
        indices = [None, None] if match.home == NO_MATCH else find_home_indices(match.home)
        for group, index in zip(variants, indices, strict=True):
            if index is None:
                overrides.unmatched.add(group)
            else:
                overrides.fixed[group] = index
    return overrides


def warn_about_unused_matches(matches: Iterable[CodeMatch], history: GroupMatrix) -> None:
    counts = history.counts
    observed = {f"{group.system}:{group.name}" for group, count in zip(history.names, counts, strict=True) if count}
    for match in matches:
        if parse_code_group(match.code).label not in observed:
            suggestion = suggest_choice(match.code, sorted(observed))
            log.warning("site.yaml, matches: no stay in this fit has the code '%s'. %s", match.code, suggestion)
