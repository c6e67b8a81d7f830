"""The model's signals: their names and inputs, the site's code term, and the logits under each selection of them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bundle.arrays import Floats, Integers
from bundle.code_group import compute_tfidf
from bundle.forward import HeadLogits
from bundle.model import Signals
from site_adapter.features.groups import GroupMatrix
from site_adapter.features.vocabulary import Vocabulary

SIGNALS = (*Signals.model_fields, "profiles", "rate", "outcomes", "recalibrated")
"""The bundle's signals and then the site's, in display order."""
_MAX_EFFECT_NODES = 50_000  # enough for values that are only displayed


@dataclass(frozen=True)
class SignalChoice:
    signal: str
    used: bool
    reason: str
    outcome: str | None = None


@dataclass(frozen=True)
class NodeInputs:
    """Each node's model inputs, apart from its edges."""

    features: Floats
    vectors: Floats
    code_load: Floats
    history: GroupMatrix
    values: Floats
    """The unencoded features. It has no columns unless the base model is an existing model."""

    def __getitem__(self, rows: Integers | slice) -> NodeInputs:
        return NodeInputs(*(column[rows] for column in vars(self).values()))


def select_logits(heads: HeadLogits, signals: Collection[str]) -> Floats:
    """Return a copy of the logits of the head for `signals`. `profiles` uses the heads of `codes`."""
    return heads.select_signals("codes" if signal == "profiles" else signal for signal in signals).copy()


def format_signals(signals: Collection[str]) -> str:
    """Format `signals` for the `signals` column.

    >>> format_signals({"rate", "graph"})
    'features+graph+rate'
    """
    return "+".join(["features", *(signal for signal in SIGNALS if signal in signals)])


@dataclass(frozen=True)
class CodeTerm:
    """term = tfidf(groups) @ weights[outcome] - centres[outcome]."""

    signal: str
    """`codes` if the site shares a code system with home, and `profiles` if every weight comes from matching."""
    groups: Vocabulary
    idf: Floats
    weights: dict[str, Floats]
    centres: dict[str, float]
    strength: Annotated[float, Field(alias="trust")]
    """From 0 to 1: the weight of the heads that read this term, against those that do not."""

    def compute_values(self, history: GroupMatrix, outcome: str) -> Floats:
        tfidf = compute_tfidf(history.reindex_columns(self.groups), self.idf)
        return np.asarray(tfidf @ self.weights[outcome] - self.centres[outcome])

    def compute_group_effects(self, history: GroupMatrix, outcome: str) -> Floats:
        """Return the mean decrease of the term when each group is removed from the latest nodes that have it."""
        matrix = history[-_MAX_EFFECT_NODES:].reindex_columns(self.groups)
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        contributions = self.idf * self.weights[outcome]
        sums = (matrix @ contributions)[rows]
        squared_norms = (matrix @ self.idf**2)[rows]
        remaining_norms = np.sqrt(np.maximum(squared_norms - self.idf[matrix.indices] ** 2, 1))  # every idf is >= 1
        ablated_values = (sums - contributions[matrix.indices]) / remaining_norms
        totals = np.bincount(matrix.indices, sums / np.sqrt(squared_norms) - ablated_values, len(self.groups))
        return np.asarray(totals / np.maximum(matrix.sum(axis=0), 1))
