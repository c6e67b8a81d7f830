"""model.json: the base model, signals, heads and tiers.

Each base model implements `forward.BasePredictor`. Each signal is one class and one field of `Signals`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from scipy.special import expit, logit

from bundle.arrays import Floats, Integers
from bundle.code_group import CodeGroup
from bundle.features import Feature
from bundle.forward import Head, ModelInputs, NeighbourAggregator, Signal, Stages, Terms, list_signal_combinations
from bundle.limits import LIMITS
from bundle.network import IMPORTED_OPERATORS, OPERATORS
from bundle.schema import FeatureSchema, Share
from bundle.strict import StrictModel
from bundle.task import Equation

CODE_TERM = "code_term"
DESCRIPTION_CHARACTERS = 200
"""The length to which a code group's description is truncated."""
_RISK_EPSILON = 1e-6  # a forest can predict 0 or 1, which has no logit; float32 sums can overshoot by this much


class TreesAndRidge(StrictModel):
    """base_logit = trees(x) + linear(x), trained at home."""

    stages: ClassVar[tuple[str, ...]] = ("own",)
    operators: ClassVar[frozenset[str]] = OPERATORS

    kind: Literal["trees and ridge"]

    def predict_logits(self, stages: Stages, inputs: ModelInputs) -> Floats:
        (logits,) = stages.networks["own"](features=inputs.features)
        return logits[:, 0]


def get_categories_by_feature(features: Mapping[str, Feature]) -> dict[str, list[str]]:
    """Return each feature's categories. A numeric feature has none."""
    return {name: feature.categories or [] for name, feature in features.items()}


class ExistingModel(StrictModel):
    """base_logit = logit(risk(values)) - centre, for an externally trained model that reads raw values."""

    stages: ClassVar[tuple[str, ...]] = ()
    operators: ClassVar[frozenset[str]] = IMPORTED_OPERATORS

    features: dict[str, list[str]]
    """The columns of `ModelInputs.values`, as `get_categories_by_feature` returns them."""
    centres: dict[str, float] = Field(default_factory=dict)
    """For each outcome, home's mean logit. Only signals on top of the model need it."""

    def predict_risks(self, stages: Stages, values: Floats) -> Floats:
        """Return the model's raw outputs, which may lie outside [0, 1]."""
        raise NotImplementedError

    def predict_logits(self, stages: Stages, inputs: ModelInputs) -> Floats:
        """Return the centred logits, with NaN where the output is not a probability."""
        return risks_to_logits(self.predict_risks(stages, inputs.values)) - self.centres.get(stages.outcome, 0.0)

    def split_columns(self, values: Floats) -> dict[str, Floats]:
        return dict(zip(self.features, values.T, strict=True))


def risks_to_logits(risks: Floats) -> Floats:
    """Convert probabilities to finite logits, and any other value to NaN.

    >>> risks_to_logits(np.array([0.5, 0.0, 1.2])).round(1).tolist()
    [0.0, -13.8, nan]
    """
    is_risk = (risks >= -_RISK_EPSILON) & (risks <= 1 + _RISK_EPSILON)
    return np.asarray(np.where(is_risk, logit(np.clip(risks, _RISK_EPSILON, 1 - _RISK_EPSILON)), np.nan))


def decode_categories(indices: Floats, labels: list[Any], missing: object) -> NDArray[Any]:
    """Replace each category index by its label, and NaN by `missing`.

    >>> decode_categories(np.array([1, np.nan]), ["female", "male"], None).tolist()
    ['male', None]
    """
    return np.asarray(np.array([*labels, missing], object)[np.nan_to_num(indices, nan=-1).astype(int)])


class Equations(ExistingModel):
    """A published equation for each outcome."""

    kind: Literal["equation"]
    equations: dict[str, Equation]

    def predict_risks(self, stages: Stages, values: Floats) -> Floats:
        columns = self.split_columns(values)
        for name, categories in self.features.items():
            if categories:
                columns[name] = decode_categories(columns[name], categories, None)
        equation = self.equations[stages.outcome]
        result = equation.parsed.evaluate(columns, len(values))
        return result if equation.risk else np.asarray(expit(result))


class ModelInput(StrictModel):
    """One input tensor of an imported network."""

    features: Annotated[list[str], Field(min_length=1)]
    """Its columns, in order."""
    as_text: bool = False
    """Whether its single categorical feature is passed as a string rather than a number."""


def get_category_numbers(categories: list[str]) -> list[float]:
    """Return each category's numeric encoding: its value if all are numeric, else its index.

    >>> get_category_numbers(["female", "male"]), get_category_numbers(["1", "2", "4"])
    ([0.0, 1.0], [1.0, 2.0, 4.0])
    """
    try:
        return [float(category) for category in categories]
    except ValueError:
        return [float(index) for index in range(len(categories))]


class ImportedModel(ExistingModel):
    """An ONNX network with one output, of which one column is the risk."""

    stages: ClassVar[tuple[str, ...]] = ("own",)

    kind: Literal["imported"]
    inputs: dict[str, ModelInput]
    column: NonNegativeInt
    missing_word: str = ""
    """The string by which the network represents a missing category."""
    stand_ins: dict[str, float] = Field(default_factory=dict)
    """The imputed value of each feature for which the model accepts no missing value: home's typical value."""

    def impute_missing(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), [self.stand_ins.get(name, np.nan) for name in self.features], values)

    def build_input_feed(self, values: Floats) -> dict[str, NDArray[Any]]:
        columns = self.split_columns(self.impute_missing(values))

        def encode_column(name: str, as_text: bool) -> NDArray[Any]:
            if not (categories := self.features[name]):
                return columns[name]
            if as_text:
                return decode_categories(columns[name], categories, self.missing_word)
            return decode_categories(columns[name], get_category_numbers(categories), np.nan).astype(float)

        return {
            name: np.column_stack([encode_column(feature, model_input.as_text) for feature in model_input.features])
            for name, model_input in self.inputs.items()
        }

    def predict_risks(self, stages: Stages, values: Floats) -> Floats:
        if not len(values):
            return np.empty(0)
        (output,) = stages.networks["own"](**self.build_input_feed(values))
        return output.reshape(len(values), -1)[:, self.column].astype(float)


DeclaredExisting = Equations | ImportedModel
DeclaredBase = Annotated[TreesAndRidge | DeclaredExisting, Field(discriminator="kind")]


class GraphSignal(Signal):
    """Two GraphSAGE layers. With x a node's features, b its base logit, and m the weighted mean over neighbours:

    mean_own = m(b)
    h1 = relu(R1 x + m(L1 x))
    h2 = relu(R2 h1 + m(L2 h1))
    sage = readout . h2
    """

    stages: ClassVar[tuple[str, ...]] = ("first", "second")
    supplied: ClassVar[tuple[str, ...]] = ("load", "earlier_load")

    readout: dict[str, list[float]]
    """The readout weights of each outcome."""

    def compute_terms(
        self, stages: Stages, inputs: ModelInputs, base_logit: Floats, aggregator: NeighbourAggregator
    ) -> Terms:
        mean_base_logit = aggregator.compute_mean(base_logit[:, None])[:, 0]
        root, message = stages.networks["first"](features=inputs.features)
        root, message = stages.networks["second"](root=root, mean=aggregator.compute_mean(message))
        state = np.maximum(root + aggregator.compute_mean(message), 0)
        # Summed row by row, and not by BLAS, so that a node's term does not depend on its batch.
        state *= np.array(self.readout[stages.outcome], np.float32)
        return {"mean_own": mean_base_logit, "sage": state.sum(axis=1, dtype=float)}


def build_code_load_terms(load: Floats) -> Terms:
    """Name the columns of `load`, [nodes, 2]: the code load during the stay, and before it."""
    return dict(zip(GraphSignal.supplied, load.T, strict=True))


class HomeGroup(StrictModel):
    """One of home's code groups, which occurs in at least 11 patients."""

    system: str
    name: str
    earlier: bool = False
    """Whether it was coded before the node's stay."""
    count: PositiveInt
    profile: list[float]
    """The mean, among the nodes that have the group, of the standardised features and then of the code load."""
    weights: dict[str, float]
    """For each outcome, the weight of the group's tf-idf."""
    description: Annotated[str, Field(max_length=DESCRIPTION_CHARACTERS)] = ""
    """Home's description. A group of a standard system needs none."""
    topics: list[float] = Field(default_factory=list)
    """Its coordinates on the leading components of home's node-by-group matrix."""
    company: list[float] = Field(default_factory=list)
    """The mean coordinates of the groups that co-occur with it."""


class CodesSignal(Signal):
    """Home's weights for code groups, from which each site computes the code term over its own groups."""

    supplied: ClassVar[tuple[str, ...]] = (CODE_TERM,)

    nodes: PositiveInt
    groups: Annotated[list[HomeGroup], Field(min_length=1)]
    centres: dict[str, float]
    """For each outcome, the mean of the weighted sum."""

    @property
    def vocabulary(self) -> list[CodeGroup]:
        return [
            CodeGroup(group.system, group.name, "earlier code" if group.earlier else "code") for group in self.groups
        ]

    @property
    def counts(self) -> Integers:
        return np.array([group.count for group in self.groups])

    @property
    def profiles(self) -> Floats:
        return np.array([group.profile for group in self.groups])

    @property
    def topics(self) -> Floats:
        return np.array([group.topics for group in self.groups], np.float32)

    @property
    def cooccurrence(self) -> Floats:
        return np.array([group.company for group in self.groups], np.float32)

    @property
    def descriptions(self) -> dict[str, str]:
        """Home's descriptions, by `system:name`."""
        return {f"{group.system}:{group.name}": group.description for group in self.groups if group.description}

    @property
    def weights(self) -> dict[str, Floats]:
        return {outcome: np.array([group.weights[outcome] for group in self.groups]) for outcome in self.centres}

    def matches_schema(self, schema: FeatureSchema) -> bool:
        outcomes = schema.outcome_rates.keys()
        return (
            self.centres.keys() == outcomes
            and len(set(self.vocabulary)) == len(self.groups)
            and all(group.weights.keys() == outcomes for group in self.groups)
            and {len(group.profile) for group in self.groups} == {schema.profile_width + 1}
            and len({len(part) for group in self.groups for part in (group.topics, group.company)}) == 1
        )


class Signals(StrictModel):
    """The model's signals. One is absent if home had no data to train it."""

    graph: GraphSignal | None = None
    codes: CodesSignal | None = None

    @property
    def present(self) -> dict[str, Signal]:
        return {name: signal for name, signal in self if signal is not None}


HOME_TIER_SHARES = (0.7, 0.2, 0.1)
"""The proportions of home's nodes in the low, medium and high tiers."""


class ModelSettings(StrictModel):
    neighbours: Annotated[int, Field(ge=1, le=LIMITS.neighbours)]
    threshold: Share
    tiers: dict[str, tuple[Share, Share]]
    """For each outcome, the risks at which the medium and high tiers start."""
    base: DeclaredBase
    signals: Signals
    heads: dict[str, list[Head]]
    """The heads of each outcome."""

    @property
    def stages(self) -> list[str]:
        """The names of each outcome's networks."""
        return [*self.base.stages, *(stage for signal in self.signals.present.values() for stage in signal.stages)]

    @model_validator(mode="after")
    def _check_head_combinations(self) -> Self:
        expected = list_signal_combinations(list(self.signals.present))
        for outcome, heads in self.heads.items():
            actual = [head.signals for head in heads]
            if set(map(frozenset, actual)) != set(map(frozenset, expected)):
                raise ValueError(f"{outcome!r} has heads {actual}; expected a head for each combination: {expected}")
        return self
