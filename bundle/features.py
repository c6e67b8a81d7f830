"""The kinds of feature that a task can declare.

A kind declares its `source`, `encoding` and `look_back_span`, which is all that reading, checking, training and the
data request need. `site_adapter.features` computes its values.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, StringConstraints, WithJsonSchema, field_validator

from bundle.errors import suggest_choice
from bundle.formula import Formula, parse_formula
from bundle.strict import Duration, StrictModel, authoring_validator, parse_duration

Table = Literal["stays", "measurements", "codes", "images"]
EncodingKind = Literal["number", "category", "text", "image"]
Name = Annotated[str, StringConstraints(min_length=1, max_length=100)]
CategoryValue = Annotated[Name, WithJsonSchema({"type": ["string", "number", "boolean"]})]
Horizon = Annotated[Duration, Field(gt=timedelta(0))]
Delay = Annotated[Duration, Field(ge=timedelta(0))]


def _validate_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError(f"Give the lower bound first, then a higher one; got [{bounds[0]:g}, {bounds[1]:g}].")
    return bounds


Bounds = Annotated[tuple[float, float], AfterValidator(_validate_bounds)]


def parse_relative_time(text: str) -> tuple[str, timedelta]:
    """Split a relative time into its anchor and its offset.

    >>> parse_relative_time("admission + 48h")
    ('admission', datetime.timedelta(days=2))
    """
    anchor, offset = re.findall(r"(?s)^((?:[a-z_][a-z0-9_]*)?)\s*(.*)$", text.strip().lower())[0]
    return anchor, parse_duration(offset) if offset else timedelta(0)


class _Feature(StrictModel):
    source: ClassVar[Table]
    encoding: ClassVar[EncodingKind] = "number"
    is_level: ClassVar[bool] = False
    """Whether the value is on the measured quantity's scale, so that the quantity's unit and range apply."""
    counts_rows: ClassVar[bool] = False
    """Whether no rows means 0, which is valid only if the site has the feed for the whole look-back."""

    required: bool = True
    """Whether a site must have this feature. A single stay may always lack it."""
    description: str = ""

    @property
    def is_typical(self) -> bool:
        """Whether the values follow the quantity's own distribution, which a minimum or maximum does not."""
        return self.is_level

    @property
    def look_back_span(self) -> timedelta:
        """How long before admission the feature's rows may lie."""
        return timedelta(0)

    @property
    def value_unit(self) -> str:
        return ""

    @property
    def categories(self) -> list[str] | None:
        """The allowed values of a categorical feature, else None."""
        return None


class ColumnFeature(_Feature):
    source: ClassVar[Table] = "stays"

    column: Name | None = None
    """The column of `stays`; by default the feature's name."""


class Quantity(_Feature):
    unit: str | None = None
    range: Bounds | None = None
    """Plausible values. Others are set aside."""
    analyte: str | None = None
    """The substance, for molar conversions, if the name does not identify it."""

    @property
    def value_unit(self) -> str:
        return (self.is_level and self.unit) or ""


class NumberFeature(ColumnFeature, Quantity):
    is_level: ClassVar[bool] = True

    kind: Literal["number"]


class CategoryFeature(ColumnFeature):
    encoding: ClassVar[EncodingKind] = "category"

    kind: Literal["category"]
    values: Annotated[list[CategoryValue], Field(min_length=1, max_length=1_000)]

    @property
    def categories(self) -> list[str]:
        return self.values

    @authoring_validator
    def _check_distinct_values(self) -> None:
        if len({value.strip().casefold() for value in self.values}) < len(self.values):
            raise ValueError("Two of 'values' are the same but for letter case or spaces; expected distinct values.")


class TextFeature(ColumnFeature):
    encoding: ClassVar[EncodingKind] = "text"

    kind: Literal["text"]


class MeasuredFeature(Quantity):
    source: ClassVar[Table] = "measurements"

    kind: str
    measurement: Name | None = None
    """The measurement's name; by default the feature's name."""
    loinc: list[Name] = Field(default_factory=list)
    """LOINC codes that identify a site's rows without any mapping."""
    window: str = "admission - 24h"
    """Where the window starts: `admission - 24h` or `prediction - 6h`."""
    until: str = "prediction"
    """Where it ends, if before the prediction: `prediction - 6h` or `admission + 24h`."""

    @property
    def look_back_span(self) -> timedelta:
        return max(-parse_relative_time(self.window)[1], timedelta(0))

    @field_validator("window")
    @classmethod
    def _validate_window(cls, window: str) -> str:
        anchor, offset = parse_relative_time(window)
        if anchor != "admission" and (anchor not in ("", "prediction") or offset >= timedelta(0)):
            raise ValueError(f"'window' is '{window}'; expected a start like 'admission - 24h' or 'prediction - 6h'.")
        return window

    @field_validator("until")
    @classmethod
    def _validate_until(cls, until: str) -> str:
        anchor, offset = parse_relative_time(until)
        if anchor != "admission" and (anchor != "prediction" or offset > timedelta(0)):
            examples = "'prediction - 6h' or 'admission + 24h'"
            raise ValueError(f"'until' is '{until}'; state where the window ends, like {examples}.")
        return until

    @authoring_validator
    def _check_window_order(self) -> None:
        start_anchor, start = parse_relative_time(self.window)
        end_anchor, end = parse_relative_time(self.until)
        if start_anchor == end_anchor and start >= end:
            raise ValueError(f"'window' must start before 'until'; got '{self.window}' and '{self.until}'.")


class LevelFeature(MeasuredFeature):
    is_level: ClassVar[bool] = True

    kind: Literal["last", "first", "min", "max", "mean"]

    @property
    def is_typical(self) -> bool:
        return self.kind not in ("min", "max")


class SumFeature(MeasuredFeature):
    kind: Literal["sum"]

    @property
    def value_unit(self) -> str:
        return self.unit or ""


class CountFeature(MeasuredFeature):
    counts_rows: ClassVar[bool] = True

    kind: Literal["count"]


class FlagFeature(MeasuredFeature):
    encoding: ClassVar[EncodingKind] = "category"

    kind: Literal["flag"]
    normal: Bounds | None = None
    """The reference range, for results that have none."""

    @property
    def categories(self) -> list[str]:
        return ["normal", "abnormal", "unknown"]


class TrendFeature(MeasuredFeature):
    kind: Literal["trend"]

    @property
    def value_unit(self) -> str:
        return f"{self.unit or ''} per hour".strip()


class ElapsedFeature(_Feature):
    source: ClassVar[Table] = "stays"

    kind: Literal["elapsed"]

    @property
    def value_unit(self) -> str:
        return "hours"


class FormulaFeature(_Feature):
    source: ClassVar[Table] = "stays"

    kind: Literal["formula"]
    formula: str
    """An expression over other features, in their units. Any formula feature in it must be declared earlier."""
    unit: str | None = None
    """The unit of the result, for display only."""

    @property
    def parsed(self) -> Formula:
        return parse_formula(self.formula)

    @property
    def value_unit(self) -> str:
        return self.unit or ""

    @field_validator("formula")
    @classmethod
    def _validate_formula(cls, formula: str) -> str:
        parse_formula(formula)
        return formula


class _LookBackFeature(_Feature):
    look_back: Delay

    @property
    def look_back_span(self) -> timedelta:
        return self.look_back


class ImageFeature(_LookBackFeature):
    source: ClassVar[Table] = "images"
    encoding: ClassVar[EncodingKind] = "image"

    kind: Literal["image"]
    look_back: Delay = timedelta(hours=24)
    """How long before admission an image may have been acquired."""


class CharlsonFeature(_LookBackFeature):
    source: ClassVar[Table] = "codes"

    kind: Literal["charlson"]
    look_back: Delay = timedelta(days=365)
    """How long before admission diagnoses count from."""


class HasCodeFeature(_LookBackFeature):
    source: ClassVar[Table] = "codes"
    counts_rows: ClassVar[bool] = True

    kind: Literal["has_code"]
    codes: Annotated[dict[Name, Annotated[list[Name], Field(min_length=1, max_length=5_000)]], Field(min_length=1)]
    """The codes of each code system. In a standard system, a code also matches its descendants."""
    look_back: Delay = timedelta(days=365)
    """How long before admission codes count from."""

    @field_validator("codes", mode="before")
    @classmethod
    def _reject_float_codes(cls, value: object) -> object:
        code_lists = [codes for codes in value.values() if isinstance(codes, list)] if isinstance(value, dict) else []
        if any(isinstance(code, float) for codes in code_lists for code in codes):
            raise ValueError("'codes' contains a float. Put quotes around each code, or 250.00 loses its zeros.")
        return value


class EarlierStaysFeature(_LookBackFeature):
    source: ClassVar[Table] = "stays"
    counts_rows: ClassVar[bool] = True

    kind: Literal["earlier_stays"]
    look_back: Horizon = timedelta(days=365)
    """How long before admission an earlier stay may have started."""


Feature = Annotated[
    NumberFeature
    | CategoryFeature
    | TextFeature
    | LevelFeature
    | SumFeature
    | CountFeature
    | FlagFeature
    | TrendFeature
    | ElapsedFeature
    | FormulaFeature
    | CharlsonFeature
    | HasCodeFeature
    | EarlierStaysFeature
    | ImageFeature,
    Field(discriminator="kind"),
]


def check_formula_names(key: str, formula: Formula, features: Mapping[str, Feature]) -> None:
    """Raise ValueError, naming `key`, unless each name in `formula` is one of `features`, used as its type allows."""
    for reference in formula.references:
        name, category = reference.name, reference.category
        if name not in features:
            suggestion = suggest_choice(name, features)
            raise ValueError(f"{key}: '{name}' is no feature, or is a formula that stands later. {suggestion}")
        if category is None and features[name].encoding != "number":
            raise ValueError(
                f"{key}: '{name}' is not a number. Compare a category with one of its values: sex == 'male'."
            )
        if category is not None and category not in (categories := features[name].categories or []):
            raise ValueError(f"{key}: '{category}' is not a value of '{name}'. {suggest_choice(category, categories)}")
