"""Disclosure control: rounds a bundle's statistics, and suppresses the code groups that few patients have."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bundle.arrays import Floats, Integers
from bundle.code_group import CodeGroup
from bundle.limits import MIN_PATIENTS, ROUNDING, round_count
from bundle.model import DESCRIPTION_CHARACTERS, CodesSignal
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.groups import GroupMatrix

THRESHOLD_STEP = 1 / 32
"""Trees split on this grid of the encoded features, rather than midway between two patients' values."""
LEAF_STEP = 1 / 128
"""An exact leaf value discloses its patient and event counts. One patient moves it by less than this: 0.07 / 10."""
VECTOR_DECIMALS = 2
"""The precision of a code group's profile and topics."""
COOCCURRENCE_DECIMALS = 3
"""Enough precision to represent a multiple of `compute_cooccurrence_steps`."""
MIN_GROUPS_PER_TOPIC = 3
"""With as many topics as code groups, co-occurrence vectors would disclose the count of each pair of groups."""

_COOCCURRENCE_STEP = 0.5  # in standard errors; one of 11 or more patients typically moves the value by less
_NEARLY_BINARY_SHARE = 0.8  # if two values cover this share of a column, its mean is effectively a count
_MIN_STD = 0.1  # as in `compute_group_profiles`
_MAX_GROUPS = 4_000  # bounds the bundle's size, and a site's work in matching


def round_to_grid(values: Floats, step: Floats | float) -> Floats:
    """Round to a multiple of `step`, never giving -0.0, which would disclose the sign.

    >>> round_to_grid(np.array([0.3, -0.1]), 0.25).tolist()
    [0.25, 0.0]
    """
    return np.asarray(np.round(values / step) * step + 0.0)


def compute_rounded_share(mask: pd.Series, patients: pd.Series) -> float:
    """Return the share of true values from rounded counts, or 0 or 1 if either side has too few patients.

    >>> patients = pd.Series(range(100))
    >>> compute_rounded_share(patients < 23, patients), compute_rounded_share(patients < 10, patients)
    (0.2, 0.0)
    """
    if min(patients[mask].nunique(), patients[~mask].nunique()) < MIN_PATIENTS:
        return float(round(mask.mean()))
    true_count = round_count(mask.sum())
    return true_count / (true_count + round_count((~mask).sum()))


def compute_count_steps(columns: Floats) -> Floats:
    """Return how much ROUNDING nodes add to each standardised column's sum, or 0 if it is not nearly binary."""
    steps = np.zeros(columns.shape[1])
    for index, column in enumerate(columns.T):
        counts = np.sort(np.unique(column, return_counts=True)[1])
        if counts[-2:].sum() >= _NEARLY_BINARY_SHARE * len(column):
            share = round_count(counts[-1]) / max(round_count(len(column)), ROUNDING)
            steps[index] = ROUNDING / max(np.sqrt(share * (1 - share)), _MIN_STD)
    return steps


def round_means(means: Floats, node_count: int, steps: Floats) -> Floats:
    """Round standardised means so that each count's excess over its expectation is a multiple of ROUNDING."""
    sums = round_to_grid(means * node_count, np.where(steps > 0, steps, 1))
    rounded = np.where(steps > 0, sums / round_count(node_count), means).round(VECTOR_DECIMALS)
    return np.asarray(rounded + 0.0)  # -0.0 would disclose the sign


def compute_cooccurrence_steps(rounded_counts: Integers) -> Floats:
    """Return the grid step of each code group's co-occurrence vector, with shape [groups, 1]."""
    return np.asarray(_COOCCURRENCE_STEP / np.sqrt(rounded_counts[:, None]))


def select_shareable_groups(history: GroupMatrix, patients: Integers) -> list[CodeGroup]:
    """Return the most frequent groups among those that at least MIN_PATIENTS patients have."""
    patient_nodes = csr_array((np.ones(len(patients), np.float32), (patients, np.arange(len(patients)))))
    counts = np.bincount((patient_nodes @ history.indicator_matrix).indices, minlength=len(history.names))
    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_GROUPS]
    return sorted(history.names[index] for index in most_frequent if counts[index] >= MIN_PATIENTS)


def get_shareable_descriptions(dataset: NodeDataset) -> dict[CodeGroup, str]:
    """Return the descriptions of the shareable groups. Rare descriptions were dropped when the extract was read."""
    return {
        group: description[:DESCRIPTION_CHARACTERS]
        for group in select_shareable_groups(dataset.history, dataset.patients)
        if (description := dataset.descriptions.get(f"{group.system}:{group.name}"))
    }


def find_unshareable_descriptions(codes: CodesSignal | None, dataset: NodeDataset) -> Iterator[str]:
    """Yield an audit label for each description in `codes` that `dataset` does not permit, without quoting it."""
    if codes is None:
        return
    allowed = get_shareable_descriptions(dataset)
    for group, declared in zip(codes.vocabulary, codes.groups, strict=True):
        if declared.description and declared.description != allowed.get(group):
            yield "the description of a code group"
