"""Transfers home's code weights to a site's code groups.

A group that is shared with home, or that site.yaml matches explicitly, takes the weight of its home group. Any other
takes the posterior mean of home's weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from bundle.arrays import Floats, Mask
from bundle.code_group import CodeGroup, compute_idf
from bundle.model import CodesSignal
from site_adapter.config.site import CodeMatch
from site_adapter.features.descriptions import describe_group, describe_group_for_display
from site_adapter.features.groups import GroupMatrix
from site_adapter.scoring.matching.code_profiles import (
    SharedGroups,
    average_cooccurring_values,
    compute_group_profiles,
    find_shared_groups,
)
from site_adapter.scoring.matching.matcher import (
    NO_HOME_GROUP,
    DescriptionVectors,
    GroupMatcher,
    MatchResult,
    SiteGroups,
)
from site_adapter.scoring.matching.review import Match, MatchBasis, MatchOverrides, resolve_overrides
from site_adapter.scoring.signals import CodeTerm, SignalChoice

_MIN_MATCHING_NODES = 200  # with fewer, profiles are too noisy to match groups or to validate descriptions
_MATCHED_STRENGTH = 0.9  # at 1, discrimination is barely better and the risks are too extreme
_COOCCURRENCE_SHARE = 0.3  # of the co-occurring groups' weight, added to that of an inferred match
_COOCCURRENCE_HALF_COUNT = 5  # the node count at which half of that share is added
_MAX_LISTED_MATCHES = 1_000


@dataclass(frozen=True)
class SiteCodes:
    """The inputs of matching, for a site's nodes."""

    history: GroupMatrix
    descriptions: Mapping[str, str]
    features: Floats
    """The columns that home's profiles cover."""
    code_load: Floats


@dataclass(frozen=True)
class WeightTransfer:
    term: CodeTerm | None
    shared: SharedGroups
    choices: list[SignalChoice]
    matches: list[Match]


def transfer_weights(
    home: CodesSignal, codes: SiteCodes, site_matches: Sequence[CodeMatch], slopes: Mapping[str, float]
) -> WeightTransfer:
    """Build the site's code term and its match table. `slopes` has the term's weight in each outcome's head."""
    history = codes.history
    vocabulary = home.vocabulary
    home_matrix = history.reindex_columns(vocabulary)
    profiles = compute_group_profiles(home_matrix, codes.features, codes.code_load)
    is_present = np.append(codes.features.any(axis=0), True)
    shared = find_shared_groups(home, home_matrix.sum(axis=0), profiles, is_present, len(codes.features))
    overrides = resolve_overrides(site_matches, vocabulary)
    site = _select_site_groups(vocabulary, history, shared.is_shared, overrides)
    unmatched = []
    for group, count in zip(history.names, history.counts.tolist(), strict=True):
        if count and group in overrides.unmatched:
            description = describe_group_for_display(group, codes.descriptions)
            odds_ratios = dict.fromkeys(home.centres, 1.0)
            unmatched.append(Match(group.label, description, count, "", "", 1.0, "site.yaml", odds_ratios))
    if not site.indicator_matrix.nnz:
        reason = f"{shared.reason}; matching needs {_MIN_MATCHING_NODES} predictions, some of them with codes"
        return WeightTransfer(None, shared, [SignalChoice("codes", False, reason)], unmatched)
    home_descriptions = home.descriptions
    description_vectors = DescriptionVectors.from_texts(
        [describe_group(group, codes.descriptions) for group in site.names],
        [describe_group(group, home_descriptions) for group in vocabulary],
    )
    result = GroupMatcher(home, site, description_vectors, codes.features, codes.code_load).match_groups()
    term = _recentre_term(_build_term(home, site, shared, result), home, shared, history)

    counts = site.indicator_matrix.sum(axis=0)
    is_inferred = site.fixed == NO_HOME_GROUP
    is_overridden = np.array([group in overrides for group in site.names]) & (counts > 0)
    effects = {name: term.strength * slopes[name] * term.compute_group_effects(history, name) for name in home.centres}

    def build_row(index: int) -> Match:
        home_group = None if result.best[index] == NO_HOME_GROUP else vocabulary[result.best[index]]
        basis: MatchBasis = "words and patients" if result.is_description_match[index] else "patients"
        return Match(
            code=site.names[index].label,
            description=describe_group_for_display(site.names[index], codes.descriptions),
            nodes=int(counts[index]),
            home=home_group.label if home_group else "",
            home_description=describe_group_for_display(home_group, home_descriptions) if home_group else "",
            chance=float(result.probability[index]),
            basis=basis if is_inferred[index] else "site.yaml",
            odds_ratios={name: float(np.exp(values[index])) for name, values in effects.items()},
        )

    # The table has the most important inferred matches and all overridden ones, by descending importance.
    order = np.argsort(-counts * np.abs([*effects.values()]).max(axis=0), kind="stable")
    is_listed = is_overridden[order] | (is_inferred[order] & (is_inferred[order].cumsum() <= _MAX_LISTED_MATCHES))
    choices = _describe_choices(term, shared.reason, int(is_inferred.sum()), int(result.is_description_match.sum()))
    return WeightTransfer(term, shared, choices, [*map(build_row, order[is_listed]), *unmatched])


def _select_site_groups(
    home_vocabulary: list[CodeGroup], history: GroupMatrix, is_shared: Mask, overrides: MatchOverrides
) -> SiteGroups:
    """Select the groups that get a weight. A group with a fixed match need not occur in `history`."""
    fixed = {
        group: index
        for index, group in enumerate(home_vocabulary)
        if is_shared[index] and index not in overrides.forbidden.get(group, ())
    }
    fixed |= overrides.fixed
    groups = set(fixed)
    if history.indicator_matrix.shape[0] >= _MIN_MATCHING_NODES:
        groups.update(group for group, count in zip(history.names, history.counts, strict=True) if count)
    names = sorted(groups - overrides.unmatched)
    forbidden = {index: overrides.forbidden[group] for index, group in enumerate(names) if group in overrides.forbidden}
    fixed_indices = np.array([fixed.get(group, NO_HOME_GROUP) for group in names], int)
    return SiteGroups(names, history.reindex_columns(names), fixed_indices, forbidden)


def _build_term(home: CodesSignal, site: SiteGroups, shared: SharedGroups, result: MatchResult) -> CodeTerm:
    counts = site.indicator_matrix.sum(axis=0)
    is_inferred = site.fixed == NO_HOME_GROUP
    # If coding practice differs for the shared groups, it probably differs for the others too.
    shared_strength = shared.strength if shared.is_shared.any() else 1
    strengths = shared_strength * np.where(is_inferred, _MATCHED_STRENGTH / max(result.misfit, 1), 1)
    strength = float(np.average(strengths, weights=counts))
    # A share of the co-occurring groups' weights offsets the shrinkage of a posterior mean.
    centred = result.weights - np.average(result.weights, axis=0, weights=counts)
    is_matched = is_inferred & (result.best != NO_HOME_GROUP)
    shares = _COOCCURRENCE_SHARE * counts / (counts + _COOCCURRENCE_HALF_COUNT) * is_matched
    weights = result.weights + shares[:, None] * average_cooccurring_values(site.indicator_matrix, centred)
    # A term has one strength, so each weight is scaled by its group's strength relative to that.
    weights = weights * (strengths / strength)[:, None]
    home_idf = compute_idf(home.counts, home.nodes)
    return CodeTerm(
        signal="codes" if shared.is_shared.any() else "profiles",
        groups=site.names,
        idf=np.where(is_inferred, compute_idf(counts, site.indicator_matrix.shape[0]), home_idf[site.fixed]),
        weights=dict(zip(home.centres, weights.T.copy(), strict=True)),
        centres=home.centres,
        strength=strength,
    )


def _recentre_term(term: CodeTerm, home: CodesSignal, shared: SharedGroups, history: GroupMatrix) -> CodeTerm:
    """Shift `term` so that its mean over `history` is the mean that the shared groups alone give.

    Groups that the site lacks would shift every risk, so that mean is scaled by the overlap.
    """
    weights = {name: values[shared.is_shared] for name, values in home.weights.items()}
    idf = compute_idf(home.counts[shared.is_shared], home.nodes)
    shared_term = replace(term, groups=list(compress(home.vocabulary, shared.is_shared)), idf=idf, weights=weights)
    centres = {}
    for name, centre in term.centres.items():
        target = shared.overlap * float(shared_term.compute_values(history, name).mean())
        centres[name] = centre + float(term.compute_values(history, name).mean()) - target
    return replace(term, centres=centres)


def _describe_choices(term: CodeTerm, sharing: str, inferred_count: int, description_count: int) -> list[SignalChoice]:
    strength = f"the signal counts at {term.strength:.0%} of its strength"
    matching = f"{inferred_count:,} of the site's code groups, rare ones included, borrow from similar ones of home's"
    if description_count:
        matching += f", {description_count:,} with the help of their descriptions"
    if term.signal == "profiles":
        return [SignalChoice("codes", False, sharing), SignalChoice("profiles", True, f"{matching}; {strength}")]
    reasons = [sharing, matching, strength] if inferred_count else [sharing, strength]
    return [SignalChoice("codes", True, "; ".join(reasons))]
