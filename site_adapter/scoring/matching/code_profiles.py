"""Computes each code group's profile, identically at home and at a site, and tests which code systems they share.

A profile is the mean of each standardized feature among the group's nodes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from bundle.arrays import Floats, Mask, Sparse
from bundle.limits import ROUNDING
from bundle.model import CodesSignal

_MIN_STANDARD_DEVIATION = 0.1  # so that the noise of a nearly constant feature is not amplified
_MIN_COSINE = 0.1  # between the site's profiles and home's
_MAX_COMPARED_GROUPS = 1_000
_PERMUTATIONS = 500
_CRITICAL_Z = 3  # standard deviations of the cosine under permuted names


def standardize_features(features: Floats, code_load: Floats) -> Floats:
    """Return the z-scores of the features and, in a last column, of the current stay's code load."""
    columns = np.column_stack([features, code_load[:, 0]]).astype(np.float32)
    return np.asarray((columns - columns.mean(axis=0)) / np.maximum(columns.std(axis=0), _MIN_STANDARD_DEVIATION))


def compute_group_profiles(indicator_matrix: Sparse, features: Floats, code_load: Floats) -> Floats:
    """Return the mean of each standardized column among each group's nodes, with shape (groups, columns)."""
    sums = indicator_matrix.T @ standardize_features(features, code_load)
    return np.asarray(sums / np.maximum(indicator_matrix.sum(axis=0), 1)[:, None], float)


def compute_cooccurrence(indicator_matrix: Sparse, topics: Floats) -> Floats:
    """Return the mean topic vector of the groups that co-occur with each group, in standard deviations of the nodes.

    `topics` and the result have shape (groups, topics).
    """
    counts = np.maximum(indicator_matrix.sum(axis=0), 1)
    topics = (topics - np.average(topics, axis=0, weights=counts)).astype(np.float32)
    node_topics = indicator_matrix @ topics / np.sqrt(np.maximum(indicator_matrix.sum(axis=1), 1))[:, None]
    return np.asarray(average_cooccurring_values(indicator_matrix, topics) / np.maximum(node_topics.std(axis=0), 1e-9))


def average_cooccurring_values(indicator_matrix: Sparse, values: Floats) -> Floats:
    """Average, over each group's nodes, the sum of the n other groups' `values` divided by sqrt(n).

    >>> from scipy.sparse import csr_array
    >>> average_cooccurring_values(csr_array([[1.0, 1.0], [1.0, 0.0]]), np.array([[10.0], [4.0]])).tolist()
    [[2.0], [10.0]]
    """
    other_counts = indicator_matrix.sum(axis=1) - 1
    scale = (other_counts > 0) / np.sqrt(np.maximum(other_counts, 1))
    totals = indicator_matrix.T @ (scale[:, None] * (indicator_matrix @ values))
    self_contributions = (indicator_matrix.T @ scale)[:, None] * values
    return np.asarray((totals - self_contributions) / np.maximum(indicator_matrix.sum(axis=0), 1)[:, None])


@dataclass(frozen=True)
class SharedGroups:
    is_shared: Mask
    """Whether each home group is in a system that the site shares."""
    overlap: float
    """The share of home's coding that is in shared groups which occur at the site."""
    strength: float
    """From 0 to 1: the shrinkage factor for home's weights."""
    reason: str


def find_shared_groups(
    home: CodesSignal, counts: Floats, profiles: Floats, is_present: Mask, node_count: int
) -> SharedGroups:
    """Share each system whose profiles agree with home's, since equal names can have different meanings.

    `counts` and `profiles` are the site's, for home's groups. `is_present` masks the profile columns that the site has.
    """
    systems = np.array([group.system for group in home.groups])
    is_observed = counts > 0
    if not is_observed.any():
        return SharedGroups(is_observed, 0.0, 0.0, "the site has none of home's code groups")
    support = np.minimum(counts, home.counts)
    # Sicker patients have more of every code, so the mean profile is subtracted. Each group is weighted by its support.
    site_profiles, home_profiles = (
        (columns - np.average(columns, axis=0, weights=support)) * np.sqrt(support)[:, None]
        for columns in (profiles[:, is_present][:, :-1], home.profiles[:, is_present][:, :-1])
    )

    def run_permutation_test(mask: Mask) -> tuple[float, float]:
        """Return the cosine of the masked profiles, and the threshold at which it is significant and large enough."""
        rows = np.flatnonzero(mask)[np.argsort(-support[mask], kind="stable")[:_MAX_COMPARED_GROUPS]]
        norm = np.linalg.norm(site_profiles[rows]) * np.linalg.norm(home_profiles[rows]) + 1e-12
        products = site_profiles[rows] @ home_profiles[rows].T / norm
        indices = np.arange(len(rows))
        rng = np.random.default_rng(0)
        null = np.array([products[indices, rng.permutation(indices)].sum() for _ in range(_PERMUTATIONS)])
        return float(np.trace(products)), max(_MIN_COSINE, float(null.mean() + _CRITICAL_Z * null.std()))

    cosine, threshold = run_permutation_test(is_observed)
    is_shared = np.zeros(len(counts), bool)
    rejected_systems = []
    for system in np.unique(systems[is_observed]):
        in_system = systems == system
        system_cosine, system_threshold = run_permutation_test(is_observed & in_system)
        # A small system cannot reach significance alone, so it need not if all systems together do.
        if system_cosine >= (_MIN_COSINE if cosine >= threshold else system_threshold):
            is_shared |= in_system
        else:
            rejected_systems.append(system)
    coverage = np.average(is_observed, weights=home.counts)
    reason = (
        f"the site has the code groups that make up {coverage:.0%} of home's coding, "
        f"and their patients resemble home's at {cosine:.2f} out of 1, where {threshold:.2f} is needed"
    )
    if rejected_systems and is_shared.any():
        reason += f", but not those of {', '.join(rejected_systems)}"
    overlap = float(np.average(is_shared & is_observed, weights=home.counts))
    return SharedGroups(is_shared, overlap, _compute_strength(home, counts * is_shared, node_count), reason)


def _compute_strength(home: CodesSignal, counts: Floats, node_count: int) -> float:
    """Shrink by how far the groups' frequencies differ from home's, which indicates different coding practice."""
    home_counts = home.counts
    log_odds_ratios = logit((counts + 0.5) / (node_count + 1)) - logit((home_counts + 0.5) / (home.nodes + ROUNDING))
    sampling_variance = 1 / (counts + 0.5) + 1 / (node_count - counts + 0.5) + 1 / home_counts
    influence = (counts > 0) * home_counts * np.abs([*home.weights.values()]).sum(axis=0) + 1e-12
    excess_variance = np.average(np.maximum(log_odds_ratios**2 - sampling_variance, 0), weights=influence)
    return float(1 / (1 + excess_variance / 2))
