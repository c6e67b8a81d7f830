"""The model's forward pass: a base model, each signal's terms, then one logistic head per combination of signals.

Dense stages run in ONNX, and the weighted means between them are sparse products. The known answers are synthetic
inputs with home's outputs, which a bundle must reproduce before any use.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Annotated, ClassVar, Protocol

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from bundle.arrays import Floats, Integers, Mask, Sparse
from bundle.network import Network
from bundle.schema import FeatureSchema
from bundle.strict import StrictModel

type Terms = dict[str, Floats]
"""The heads' inputs by name, each with one value per node."""
BASE_TERM = "own"
"""The term that is the base model's logit."""
TOLERANCE = 1e-4
"""The allowed absolute error in a known answer's logit."""


def list_signal_combinations(signals: Sequence[str]) -> list[tuple[str, ...]]:
    """List every subset of `signals`, by ascending size.

    >>> list_signal_combinations(["graph", "codes"])
    [(), ('graph',), ('codes',), ('graph', 'codes')]
    """
    return [subset for size in range(len(signals) + 1) for subset in combinations(signals, size)]


class Head(StrictModel):
    """logit = bias + the sum of each term times its weight."""

    signals: tuple[str, ...]
    """The signals whose terms it may use, besides the base logit."""
    bias: float
    weights: dict[str, float]

    def compute_logits(self, terms: Terms) -> Floats:
        logits = np.full(len(terms[BASE_TERM]), self.bias)
        for name, weight in self.weights.items():
            logits += weight * terms[name].astype(float)
        return logits


@dataclass(frozen=True)
class HeadLogits:
    """Each node's logit under each combination of signals."""

    by_signals: Mapping[frozenset[str], Floats]
    base_logit: Floats
    """The base model's logit, which is NaN where an existing model gives no risk."""

    @classmethod
    def concatenate(cls, blocks: Sequence[HeadLogits]) -> HeadLogits:
        subsets = blocks[0].by_signals
        by_signals = {subset: np.concatenate([block.by_signals[subset] for block in blocks]) for subset in subsets}
        return cls(by_signals, np.concatenate([block.base_logit for block in blocks]))

    def __getitem__(self, rows: Mask | Integers | slice) -> HeadLogits:
        return HeadLogits({signals: logits[rows] for signals, logits in self.by_signals.items()}, self.base_logit[rows])

    @property
    def signals(self) -> frozenset[str]:
        return max(self.by_signals, key=len)

    @property
    def with_all_signals(self) -> Floats:
        return self.by_signals[self.signals]

    def select_signals(self, signals: Iterable[str]) -> Floats:
        """Return the logits of the head that uses `signals`, ignoring any that the model lacks."""
        return self.by_signals[self.signals.intersection(signals)]

    @property
    def matrix(self) -> Floats:
        """The logits, with shape [nodes, heads]."""
        return np.column_stack(list(self.by_signals.values()))


def run_heads(heads: Iterable[Head], terms: Terms) -> HeadLogits:
    return HeadLogits({frozenset(head.signals): head.compute_logits(terms) for head in heads}, terms[BASE_TERM])


@dataclass(frozen=True)
class ModelInputs:
    """The model's inputs for N nodes."""

    features: Floats
    """[N, F], encoded by the schema."""
    edges: Sparse
    """[N, E + N] similarities, where E nodes were scored earlier."""
    site_terms: Terms
    """The terms that each hospital computes from its own codes."""
    values: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """[N, task features] for an existing model: raw numbers, category indices, and NaN for missing."""
    base_logit: Floats | None = None
    """[N], if an earlier pass over these nodes has computed it."""


def normalize_edge_weights(edges: Sparse) -> Sparse:
    """Scale each row to sum to 1, or to 0 for a node with no neighbours."""
    row_sums = np.repeat(edges.sum(axis=1), np.diff(edges.indptr))
    return csr_array(((edges.data / row_sums).astype(np.float32), edges.indices, edges.indptr), shape=edges.shape)


class NeighbourAggregator:
    """Averages messages over neighbours, and retains them so that a later run can attach new nodes."""

    def __init__(self, edges: Sparse, earlier_messages: Floats | None) -> None:
        self._weights = normalize_edge_weights(edges)
        self._earlier_messages = earlier_messages
        self._messages: list[Floats] = [np.empty((edges.shape[0], 0), np.float32)]

    def compute_mean(self, message: Floats) -> Floats:
        """Return each node's weighted mean of its neighbours' `message`. Both have shape [N, W]."""
        start = sum(previous.shape[1] for previous in self._messages)
        self._messages.append(message)
        if self._earlier_messages is not None:
            message = np.vstack([self._earlier_messages[:, start : start + message.shape[1]], message])
        return np.asarray(self._weights @ message)

    @property
    def messages(self) -> Floats:
        return np.hstack(self._messages)


@dataclass(frozen=True)
class Stages:
    """One outcome's ONNX networks, by the names that the base model and the signals give them."""

    outcome: str
    networks: Mapping[str, Network]


class BasePredictor(Protocol):
    """A base model, which predicts from a node's features alone. model.json declares it under `base`."""

    stages: ClassVar[tuple[str, ...]]
    """The names of the networks that it has for each outcome."""
    operators: ClassVar[frozenset[str]]
    """The ONNX operators that its networks may use."""

    def predict_logits(self, stages: Stages, inputs: ModelInputs) -> Floats:
        """Return the logits, with shape [N]."""


class Signal(StrictModel):
    """A source of further terms for the heads. model.json declares it by name under `signals`."""

    stages: ClassVar[tuple[str, ...]] = ()
    """The names of the networks that it has for each outcome."""
    supplied: ClassVar[tuple[str, ...]] = ()
    """The names of its terms that the hospital supplies."""

    def compute_terms(
        self, stages: Stages, inputs: ModelInputs, base_logit: Floats, aggregator: NeighbourAggregator
    ) -> Terms:
        """Return the terms that are not in `supplied`."""
        return {}

    def matches_schema(self, schema: FeatureSchema) -> bool:
        """Return whether the signal is consistent with `schema`, in ways that the known answers do not test."""
        return True


@dataclass(frozen=True)
class RiskNetwork:
    """One outcome's model: logits = heads(base(x), each signal's terms)."""

    base: BasePredictor
    signals: Sequence[Signal]
    heads: Sequence[Head]
    stages: Stages

    def run(self, inputs: ModelInputs, earlier_messages: Floats | None = None) -> tuple[HeadLogits, Floats]:
        """Return the logits, and each node's messages to later nodes. `earlier_messages` are those of the E nodes."""
        aggregator = NeighbourAggregator(inputs.edges, earlier_messages)
        base_logit = self.base.predict_logits(self.stages, inputs) if inputs.base_logit is None else inputs.base_logit
        terms = {BASE_TERM: base_logit} | inputs.site_terms
        for signal in self.signals:
            terms |= signal.compute_terms(self.stages, inputs, base_logit, aggregator)
        return run_heads(self.heads, terms), aggregator.messages


class Case(StrictModel):
    features: Annotated[list[list[float]], Field(min_length=1, max_length=1_000)]
    values: list[list[float | None]] = Field(default_factory=list)
    """Raw values for an existing model, with None for missing."""
    edges: list[tuple[int, int, float]]
    """(node, neighbour, similarity) triples."""
    supplied: dict[str, list[float]]
    logits: dict[str, list[list[float]]] = Field(default_factory=dict)
    """The expected [nodes, heads] logits of each outcome."""

    @property
    def model_inputs(self) -> ModelInputs:
        nodes, neighbours, weights = np.array(self.edges).reshape(-1, 3).T
        edges = csr_array((weights, (nodes.astype(int), neighbours.astype(int))), shape=(len(self.features),) * 2)
        supplied: dict[str, Floats] = {name: np.array(values) for name, values in self.supplied.items()}
        return ModelInputs(np.array(self.features, np.float32), edges, supplied, np.array(self.values, float))


class KnownAnswers(StrictModel):
    cases: Annotated[list[Case], Field(min_length=1, max_length=16)]

    def compute_max_error(self, networks: Mapping[str, RiskNetwork]) -> float:
        """Return the maximum absolute error in any logit, or NaN if a logit is NaN."""
        pairs = (
            (network.run(case.model_inputs)[0].matrix, case.logits[name])
            for case in self.cases
            for name, network in networks.items()
        )
        return float(np.max([np.abs(actual - np.reshape(expected, actual.shape)).max() for actual, expected in pairs]))
