"""The feature schema: each feature's encoding, as fitted at home. A site never refits it."""

from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from bundle.strict import Duration, StrictModel

Share = Annotated[float, Field(ge=0, le=1)]
_MAX_PROFILE_COLUMNS = 512  # each code group stores one value per column, so this bounds the size of model.json


class _Encoding(StrictModel):
    missing_rate: Share

    @model_serializer(mode="wrap")
    def _serialize_with_kind(self: Any, serialize: SerializerFunctionWrapHandler) -> Any:
        """Serialize `kind` even when defaults are excluded, since it is the union's discriminator."""
        return {"kind": self.kind} | serialize(self)


class NumberEncoding(_Encoding):
    """Two columns: the value as a normal score, and whether it is missing."""

    kind: Literal["number"] = "number"
    knots: list[float]
    """Home's quantiles, ascending."""
    ranks: list[Annotated[float, Field(gt=0, lt=1)]]
    """The share of home's patients below each knot, with ties counted half, from rounded counts."""

    @property
    def width(self) -> int:
        return 2

    @model_validator(mode="after")
    def _check_knots(self) -> Self:
        if len(self.knots) != len(self.ranks) or any(lower >= upper for lower, upper in pairwise(self.knots)):
            raise ValueError(
                f"'knots' must ascend, with one rank each; got {len(self.knots)} and {len(self.ranks)} values"
            )
        return self


class CategoryEncoding(_Encoding):
    """One indicator column for each category that was frequent enough at home."""

    kind: Literal["category"] = "category"
    shares: dict[str, Share]
    """Each category's proportion, among the nodes that have one of these categories."""

    @property
    def width(self) -> int:
        return len(self.shares)


class TextEncoding(_Encoding):
    """One tf-idf column for each word."""

    kind: Literal["text"] = "text"
    idf: dict[str, float]

    @property
    def width(self) -> int:
        return len(self.idf)


class ImageEncoding(_Encoding):
    """The embedding's leading principal components, few enough not to overfit, and a missingness indicator."""

    kind: Literal["image"] = "image"
    mean: list[float]
    components: list[list[float]]
    """The components, each scaled to unit variance at home."""
    spread: float
    """The root mean square distance of home's embeddings from their mean."""

    @property
    def width(self) -> int:
        return len(self.components) + 1

    @model_validator(mode="after")
    def _check_component_lengths(self) -> Self:
        if any(len(component) != len(self.mean) for component in self.components):
            raise ValueError(f"each of 'components' must have the length of 'mean', {len(self.mean)}")
        return self


Encoding = Annotated[NumberEncoding | CategoryEncoding | TextEncoding | ImageEncoding, Field(discriminator="kind")]


class FeatureSchema(StrictModel):
    features: dict[str, Encoding]
    """The encodings, in the order of the networks' input columns."""
    codes_from: Duration
    """The start of home's code look-back, relative to admission."""
    outcome_rates: dict[str, Share]

    @property
    def width(self) -> int:
        return sum(encoding.width for encoding in self.features.values())

    @property
    def profile_width(self) -> int:
        """The number of columns in a code group's profile."""
        return min(self.width, _MAX_PROFILE_COLUMNS)

    @property
    def columns(self) -> dict[str, slice]:
        bounds = pairwise(accumulate((encoding.width for encoding in self.features.values()), initial=0))
        return {name: slice(*pair) for name, pair in zip(self.features, bounds, strict=True)}
