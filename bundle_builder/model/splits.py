"""Splits nodes into time periods and cross-validation folds, never dividing a patient."""

import numpy as np

from bundle.arrays import Floats, Integers

FOLD_COUNT = 4
TRAIN, CALIBRATE, TEST, EXCLUDED = range(4)
_PERIOD_END_FRACTIONS = (0.6, 0.8)


def split_by_time(node_count: int) -> Integers:
    """Return the period of each of `node_count` nodes in time order.

    >>> split_by_time(5).tolist() == [TRAIN, TRAIN, TRAIN, CALIBRATE, TEST]
    True
    """
    return np.searchsorted(np.multiply(_PERIOD_END_FRACTIONS, node_count), np.arange(node_count), "right")


def split_patients_by_time(patients: Integers, rng: np.random.Generator) -> Integers:
    """Assign each patient to the period of one random node, and mark their nodes in other periods EXCLUDED."""
    periods = split_by_time(len(patients))
    _, patient_indices = np.unique(patients, return_inverse=True)
    return np.where(periods == periods[sample_one_per_key(patients, rng)][patient_indices], periods, EXCLUDED)


def sample_one_per_key(keys: Integers, rng: np.random.Generator) -> Integers:
    """Return the index of one random occurrence of each distinct key, in key order."""
    shuffled = rng.permutation(len(keys))
    return shuffled[np.unique(keys[shuffled], return_index=True)[1]]


def assign_folds(patients: Integers, labels: Floats, rng: np.random.Generator) -> Integers:
    """Return each node's fold, grouped by patient and stratified by label. Unlabelled nodes get a fold too."""
    _, patient_indices = np.unique(patients, return_inverse=True)
    has_event, has_label = (np.bincount(patient_indices, mask) > 0 for mask in (labels == 1, ~np.isnan(labels)))
    folds = np.empty(len(has_event), int)
    folds[np.lexsort((rng.random(len(folds)), has_event, has_label))] = np.arange(len(folds)) % FOLD_COUNT
    return folds[patient_indices]
