"""Class balancing for rare outcomes, by weighting, undersampling or propensity matching."""

from bisect import bisect_left

import numpy as np

from bundle.arrays import Floats
from bundle.card import Balance
from bundle.limits import MIN_PATIENTS
from bundle_builder.model.disclosure import compute_count_steps, round_means
from site_adapter.stats.logistic import fit_logistic


def compute_training_weights(method: str, labels: Floats, covariates: Floats, rng: np.random.Generator) -> Floats:
    """Return each node's weight, 0 if it is excluded from training. Only the method `match` uses `covariates`.

    >>> labels = np.array([1, 0, 0, np.nan])
    >>> compute_training_weights("weight", labels, np.empty((4, 0)), np.random.default_rng(0)).tolist()
    [1.0, 0.5, 0.5, 0.0]
    """
    weights = (~np.isnan(labels)).astype(float)
    minority, majority = sorted((np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)), key=len)
    if method == "weight":  # the total is twice the minority count, so that penalties keep their scale
        weights[majority] = len(minority) / len(majority)
    elif method == "undersample":
        weights[rng.permutation(majority)[len(minority) :]] = 0
    elif method == "match":
        is_labelled = weights > 0
        propensity = covariates @ fit_logistic(covariates[is_labelled], labels[is_labelled], 1.0)[0]
        propensity = propensity + 1e-9 * rng.random(len(labels))  # breaks ties at random
        weights[majority] = 0
        weights[majority[_match_nearest(propensity[minority], propensity[majority])]] = 1
    return weights


def _match_nearest(cases: Floats, controls: Floats) -> list[int]:
    """Match each case, in descending order, to the nearest control without replacement. Return control indices."""
    order = np.argsort(controls)
    scores = [-np.inf, *controls[order], np.inf]
    # Two union-find forests, whose roots are the nearest unmatched control on each side of an index.
    lower = list(range(len(scores)))
    upper = list(range(len(scores)))

    def find_root(parents: list[int], index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    matched = []
    for case in np.sort(cases)[::-1]:
        position = bisect_left(scores, case)
        candidates = (find_root(lower, position - 1), find_root(upper, position))
        nearest = min(candidates, key=lambda index: abs(scores[index] - case))
        lower[nearest] = nearest - 1
        upper[nearest] = nearest + 1
        matched.append(int(order[nearest - 1]))
    return matched


def compute_balance(names: list[str], covariates: Floats, labels: Floats, weights: Floats) -> dict[str, Balance]:
    """Return standardised mean differences before and after matching, both on the unmatched cohort's scale."""
    cases = labels == 1
    controls = labels == 0
    pooled_std = np.sqrt((covariates[cases].var(axis=0) + covariates[controls].var(axis=0)) / 2)
    # An exact difference in a binary covariate would disclose the number of cases that have it.
    steps = compute_count_steps(covariates[cases | controls])
    node_count = max(int(min(cases.sum(), controls.sum())), MIN_PATIENTS)
    differences = (
        covariates[cases & included].mean(axis=0) - covariates[controls & included].mean(axis=0)
        for included in (cases | controls, weights > 0)
    )
    before, after = (round_means(raw / np.maximum(pooled_std, 1e-9), node_count, steps) for raw in differences)
    return {
        name: Balance(before=round(float(before[index]), 2), after=round(float(after[index]), 2))
        for index, name in enumerate(names)
        if pooled_std[index] > 1e-6
    }
