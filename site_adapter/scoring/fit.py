"""`Fit`: a site's fitted parameters, and the bundle's forward pass with them.

The fields of `Fit` and of its parts are the stored format of a fit: see storage/archive.py before changing one.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field, PlainSerializer, ValidateAs

from bundle.arrays import Floats, Integers, Sparse
from bundle.card import GraphShape
from bundle.compact_repr import CompactRepr
from bundle.forward import HeadLogits, ModelInputs
from bundle.loading import Bundle
from bundle.model import CODE_TERM, build_code_load_terms
from site_adapter.config.plan import Plan
from site_adapter.features.cohort.feed_schedule import FeedBaseline
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix
from site_adapter.findings import format_list
from site_adapter.graph.embedder import Embedder
from site_adapter.graph.recipe import GraphRecipe
from site_adapter.scoring.adjustment import Adjustment
from site_adapter.scoring.matching.review import Match, build_match_table
from site_adapter.scoring.signals import CodeTerm, NodeInputs, SignalChoice, format_signals, select_logits
from site_adapter.scoring.unscorable import find_unscorable_nodes

FeedKind = Literal["feature", "system", "earlier codes", "known codes", "measurements"]


@dataclass(frozen=True)
class Feed:
    kind: FeedKind
    name: str = ""
    """The name of the feature or code system."""

    def __str__(self) -> str:
        return {
            "feature": f"'{self.name}'",
            "system": f"{self.name} codes",
            "earlier codes": "codes from before the stay",
            "known codes": "codes that the fit knows",
            "measurements": "any measurement",
        }[self.kind]


FeedShares = Annotated[
    dict[Feed, float],
    ValidateAs(list[tuple[FeedKind, str, float]], lambda rows: {Feed(kind, name): share for kind, name, share in rows}),
    PlainSerializer(lambda shares: [(feed.kind, feed.name, share) for feed, share in shares.items()]),
]
"""The share of nodes that have each feed, stored as rows of kind, name and share."""


@dataclass(frozen=True, repr=False)
class Fit(CompactRepr):
    record_type: ClassVar[str] = "fit"
    _repr_fields = ("nodes", "until", "signals", "tiers", "absent", "choices")

    bundle_id: str
    mapping: str
    """The digest of site.yaml."""
    until: datetime
    """In UTC. The fit used only data that was available before it."""
    nodes: int
    absent: list[str]
    """The optional features that the site lacks."""
    # The fields of `recipe`, which are stored inline.
    embedder: Embedder | None
    code_load_scores: Annotated[list[Floats], Field(alias="load")]
    neighbours: int
    threshold: float
    one_per_patient: Annotated[bool, Field(alias="one_each")]

    shape: GraphShape | None
    home_shape: GraphShape | None
    feeds: FeedShares
    """Among the nodes from `feeds_from` on."""
    feeds_from: datetime
    plan: Plan
    code_term: CodeTerm | None
    signals: list[str]
    """The signals of the label-free model."""
    adjustments: dict[str, Adjustment]
    choices: list[SignalChoice]
    tiers: dict[str, tuple[float, float]]
    rate_shifts: dict[str, float] = field(default_factory=dict)
    """For each outcome under `expected_rates`, the shift of the label-free logit that gives that mean risk."""
    usual: FeedBaseline = field(default_factory=FeedBaseline)
    matches: list[Match] = field(default_factory=list)
    """The code matches with the largest effect on risk, and those that site.yaml names."""
    input_digests: dict[str, str] = field(default_factory=dict)
    """The digests of the inputs, other than site.yaml, whose change invalidates the fit."""

    @property
    def recipe(self) -> GraphRecipe:
        return GraphRecipe(self.embedder, self.code_load_scores, self.neighbours, self.threshold, self.one_per_patient)

    @property
    def match_table(self) -> pd.DataFrame:
        return build_match_table(self.matches)

    @property
    def size_warning(self) -> str | None:
        """The calibration warning for outcomes that have neither an expected rate nor an adjustment."""
        unadjusted = [outcome for outcome in self.tiers if outcome not in (*self.rate_shifts, *self.adjustments)]
        if not unadjusted:
            return None
        return (
            f"The size of the risks of {format_list(unadjusted)} is not adjusted to this site. Unless `evaluate` has "
            "passed it, they may be several times too high or too low. To adjust it, give the site's own rate "
            "under `expected_rates:`, or fit with --recalibrate."
        )

    def format_signals(self, outcome: str, *, before_until: bool = False) -> str:
        """Format the signals that score `outcome`, for nodes from `until` on or before it."""
        if outcome in self.adjustments and not before_until:
            return format_signals(self.adjustments[outcome].signals)
        return format_signals([*self.signals, *(["rate"] if outcome in self.rate_shifts else [])])

    def assign_tiers(self, outcome: str, risks: Floats | float) -> Integers:
        """Return each risk's index in TIERS."""
        return np.asarray(np.searchsorted(self.tiers[outcome], risks, "right"))

    def embed_nodes(self, bundle: Bundle, dataset: NodeDataset) -> Floats:
        """Return each node's vector. That of an unscorable node is zero, so that it is never a neighbour."""
        vectors = self.recipe.embed(dataset)
        vectors[find_unscorable_nodes(bundle, dataset, self.absent)] = 0
        return vectors

    def build_inputs(self, bundle: Bundle, dataset: NodeDataset, vectors: Floats) -> NodeInputs:
        values: Floats = np.empty((len(dataset), 0))
        if bundle.is_existing:
            values = build_raw_value_matrix(bundle.task, dataset.values, self.absent)
        features = dataset.encode_features(bundle.schema, self.absent)
        return NodeInputs(features, vectors, self.recipe.compute_code_load(dataset.history), dataset.history, values)

    def run_model(
        self,
        bundle: Bundle,
        outcome: str,
        inputs: NodeInputs,
        edges: Sparse,
        earlier_messages: Floats | None = None,
        base_logit: Floats | None = None,
    ) -> tuple[HeadLogits, Floats]:
        """Run the bundle's forward pass with the site's code term, and return the heads and the nodes' messages.

        Pass `base_logit` if it is already computed for `inputs`.
        """
        term = self.code_term
        code_values = term.compute_values(inputs.history, outcome) if term else np.zeros(len(inputs.features))
        terms = build_code_load_terms(inputs.code_load) | {CODE_TERM: code_values}
        model_inputs = ModelInputs(inputs.features, edges, terms, inputs.values, base_logit)
        heads, messages = bundle.networks[outcome].run(model_inputs, earlier_messages)
        return _shrink_code_term(heads, term.strength if term else 0), messages

    def compute_label_free_logits(self, outcome: str, heads: HeadLogits) -> Floats:
        return select_logits(heads, self.signals) + self.rate_shifts.get(outcome, 0.0)

    def compute_logits(self, outcome: str, inputs: NodeInputs, heads: HeadLogits, fitted_count: int) -> Floats:
        """Return the final logits. The first `fitted_count` nodes trained the adjustment, so they stay label-free."""
        logits = self.compute_label_free_logits(outcome, heads)
        if adjustment := self.adjustments.get(outcome):
            logits[fitted_count:] = adjustment.compute_logits(inputs[fitted_count:], heads[fitted_count:])
        return logits


def _shrink_code_term(heads: HeadLogits, strength: float) -> HeadLogits:
    """Interpolate each head between the head without codes (`strength` 0) and itself (`strength` 1).

    >>> logits = {frozenset(): np.array([1.0]), frozenset({"codes"}): np.array([3.0])}
    >>> _shrink_code_term(HeadLogits(logits, np.array([1.0])), 0.25).with_all_signals.tolist()
    [1.5]
    """
    shrunk = {}
    for signals, logits in heads.by_signals.items():
        baseline = heads.select_signals(signals - {"codes"})
        shrunk[signals] = baseline + strength * (logits - baseline)
    return HeadLogits(shrunk, heads.base_logit)
