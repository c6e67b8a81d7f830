"""Seeded samples of nodes."""

import numpy as np
import pandas as pd

from bundle.arrays import Integers


def sample_one_node_per_stay(nodes: pd.DataFrame) -> Integers:
    """Return the sorted indices of one node of each stay, for statistics that need independent rows.

    The node is drawn at random, since a stay's first and last nodes are not typical.
    """
    shuffled = np.random.default_rng(0).permutation(len(nodes))
    stays = pd.factorize(nodes.stay_id)[0]
    return np.sort(shuffled[np.unique(stays[shuffled], return_index=True)[1]])


def sample_indices(max_count: int, count: int, seed: int = 0) -> Integers | slice:
    """Return the sorted indices of `max_count` random nodes among `count`, or of all if there are no more.

    >>> sample_indices(10, 4)
    slice(None, None, None)
    """
    if count <= max_count:
        return slice(None)
    return np.sort(np.random.default_rng(seed).choice(count, max_count, replace=False))
