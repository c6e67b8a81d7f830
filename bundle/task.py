"""task.yaml: the cohort, prediction time, outcomes and features that every site shares."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, ValidationInfo, field_validator, model_validator

from bundle.errors import suggest_choice
from bundle.features import (
    Bounds,
    CategoryFeature,
    CategoryValue,
    ColumnFeature,
    Delay,
    Feature,
    FormulaFeature,
    Horizon,
    ImageFeature,
    MeasuredFeature,
    Name,
    NumberFeature,
    Quantity,
    TextFeature,
    check_formula_names,
    parse_relative_time,
)
from bundle.files import StrPath
from bundle.formula import Formula, parse_formula
from bundle.limits import LIMITS
from bundle.outcomes import Outcome
from bundle.strict import StrictModel, authoring_validator, format_duration
from bundle.yaml_file import load_document


class Equation(StrictModel):
    """A published equation or point score. Give either `risk` or `logit`, as a formula over the task's features."""

    risk: str | None = None
    """A probability, from 0 to 1."""
    logit: str | None = None
    """The log of the odds, as a logistic regression gives it."""
    tiers: Bounds | None = None
    """The risks at which the medium and high tiers start. Without home's data they must be given."""
    source: Annotated[str, Field(max_length=2_000)] = ""
    """Where it was published, for the model card."""

    @property
    def text(self) -> str:
        return self.risk or self.logit or ""

    @property
    def parsed(self) -> Formula:
        return parse_formula(self.text)

    @model_validator(mode="after")
    def _check_equation(self) -> Self:
        if bool(self.risk) == bool(self.logit):
            raise ValueError("Give either 'risk' or 'logit'.")
        if self.tiers and not 0 < self.tiers[0] < self.tiers[1] < 1:
            raise ValueError(f"'tiers' is {list(self.tiers)}; expected two risks between 0 and 1, like [0.05, 0.15].")
        parse_formula(self.text)
        return self


class Criterion(StrictModel):
    """An inclusion criterion on a column of `stays`. Bounds are inclusive."""

    min: float | None = None
    max: float | None = None
    values: list[CategoryValue] | None = None
    exclude: list[CategoryValue] | None = None

    @property
    def numeric(self) -> bool:
        return self.min is not None or self.max is not None

    @model_validator(mode="after")
    def _check_bounds_or_lists(self) -> Self:
        if self.numeric == bool(self.values or self.exclude):
            raise ValueError("Give either bounds (min, max) or lists (values, exclude).")
        return self


class Matching(StrictModel):
    """One-to-one propensity matching of non-events to events."""

    features: list[Name]
    """The features to match on."""
    groups: list[Name] = Field(default_factory=list)
    """Code groups to match on too, such as `icd10:I50`."""


class Training(StrictModel):
    """Training settings. The defaults suit most cohorts."""

    preset: Literal["default", "published"] = "default"
    """`published` is the papers' model: plain GraphSAGE, 128 wide, with no other signal."""
    balance: Literal["none", "undersample", "weight", "match"] = "none"
    match: Matching | None = None
    neighbours: Annotated[int, Field(ge=1, le=LIMITS.neighbours)] = 32
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The minimum cosine similarity of an edge."""
    adapt: bool = False
    """For an existing model: add the graph and code terms. Otherwise sites get exactly its risk."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @authoring_validator
    def _check_match_settings(self) -> None:
        if (self.balance == "match") != (self.match is not None):
            raise ValueError("Give both 'balance: match' and 'match: {features: [...]}', or neither.")


class CardProse(StrictModel):
    """The free-text sections of the model card."""

    intended_use: str = ""
    population: str = ""
    limitations: str = ""
    contact: str = ""


_MAX_PREDICTIONS = 10_000  # per stay: hourly for over a year


class Schedule(StrictModel):
    """Repeated predictions while the patient is in hospital. Both ends are included."""

    every: Horizon
    start: str = Field(alias="from")
    """The first prediction, like `admission + 4h`, or relative to one of the task's `events`."""
    until: str
    """The last prediction, relative to the same anchor."""
    silence: Delay = timedelta(hours=12)
    """For reports: how long after an alert the stay raises no other."""

    @property
    def count(self) -> int:
        return (parse_relative_time(self.until)[1] - parse_relative_time(self.start)[1]) // self.every + 1

    def __str__(self) -> str:
        return f"{self.start}, and then every {format_duration(self.every)} until {self.until}"

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        anchor = parse_relative_time(self.start)[0]
        if anchor != parse_relative_time(self.until)[0] or anchor in ("discharge", "each_image"):
            raise ValueError(
                "Count 'from' and 'until' from admission, or from one event. Predictions stop at discharge anyway."
            )
        if not 1 <= self.count <= _MAX_PREDICTIONS:
            raise ValueError(
                f"'from', 'every' and 'until' give {self.count:,}; expected 1 to {_MAX_PREDICTIONS:,} predictions."
            )
        return self


def _parse_schedule(value: Any) -> Any:
    """Validate a dict as a Schedule first, so that its errors are not also reported for the union's `str` branch."""
    return Schedule.model_validate(value) if isinstance(value, dict) else value


_EventName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,99}$")]
_ANCHORS = ("admission", "discharge", "each_image")
_POST_OUTCOME_COLUMNS = (
    *("stay_id", "patient_id", "merged_into", "admitted_at", "discharged_at", "born_at"),
    *("died_at", "died_in_stay", "deceased", "left_hospital_at"),
)


def _parse_first_prediction_time(predict_at: str | Schedule) -> tuple[str, timedelta]:
    return parse_relative_time(predict_at if isinstance(predict_at, str) else predict_at.start)


class Task(StrictModel):
    name: Name
    events: dict[_EventName, str] = Field(default_factory=dict)
    """The event that `predict_at` counts from, with what it means. Each site names a source for it."""
    predict_at: Annotated[str | Schedule, BeforeValidator(_parse_schedule)]
    """`admission`, `admission + 48h`, `discharge`, `each_image`, an event like `surgery + 1h`, or a schedule."""
    cohort: dict[Name, Criterion] = Field(default_factory=dict)
    outcomes: Annotated[dict[Name, Outcome], Field(min_length=1, max_length=32)]
    features: Annotated[dict[Name, Feature], Field(min_length=1, max_length=2_000)]
    equations: dict[Name, Equation] = Field(default_factory=dict)
    """For each outcome, a published equation or point score, to be shipped in place of a trained model."""
    first_codes: Annotated[int, Field(ge=1)] | None = None
    """Use only this many of each stay's codes that have a `position`. Charlson still reads them all."""
    subgroups: list[Name] = Field(default_factory=list)
    """Columns of `stays` by which results are broken down."""
    comparators: list[Name] = Field(default_factory=list)
    """Columns of `stays` that hold existing scores, higher for more risk. `lace` can be computed."""
    training: Training = Field(default_factory=Training)
    card: CardProse = Field(default_factory=CardProse)

    @field_validator("predict_at")
    @classmethod
    def _validate_predict_at(cls, predict_at: str | Schedule, info: ValidationInfo) -> str | Schedule:
        anchor, offset = _parse_first_prediction_time(predict_at)
        anchors = [*_ANCHORS, *info.data.get("events", ())]
        if anchor not in anchors:
            suggestion = f"{suggest_choice(anchor, anchors)} Any other goes under `events:`." if anchor else ""
            raise ValueError(f"'{predict_at}' is not a prediction time, like admission + 12h. {suggestion}")
        if offset < timedelta(0) or (offset and anchor in ("discharge", "each_image")):
            raise ValueError(f"'{predict_at}': only 'admission' or an event takes an offset, and only a later one.")
        return predict_at

    @model_validator(mode="after")
    def _check_events_used(self) -> Self:
        if unused := [name for name in self.events if name != self.anchor or name in _ANCHORS]:
            raise ValueError(f"events.{unused[0]}: expected only a custom event that `predict_at` counts from.")
        return self

    @property
    def schedule(self) -> Schedule | None:
        return self.predict_at if isinstance(self.predict_at, Schedule) else None

    @property
    def first_prediction_time(self) -> tuple[str, timedelta]:
        """The anchor and the offset of a stay's first prediction."""
        return _parse_first_prediction_time(self.predict_at)

    @property
    def anchor(self) -> str:
        return self.first_prediction_time[0]

    @property
    def repeats(self) -> bool:
        """Whether a stay may have several nodes."""
        return self.anchor == "each_image" or self.schedule is not None

    @property
    def column_features(self) -> dict[str, tuple[str, NumberFeature | CategoryFeature | TextFeature]]:
        """Each feature that is a column of `stays`, with that column's name."""
        return {
            name: (feature.column or name, feature)
            for name, feature in self.features.items()
            if isinstance(feature, ColumnFeature)
        }

    @property
    def measured_features(self) -> dict[str, tuple[str, MeasuredFeature]]:
        """Each feature that comes from `measurements`, with that measurement's name."""
        return {
            name: (feature.measurement or name, feature)
            for name, feature in self.features.items()
            if isinstance(feature, MeasuredFeature)
        }

    @property
    def formula_features(self) -> dict[str, FormulaFeature]:
        return {name: feature for name, feature in self.features.items() if isinstance(feature, FormulaFeature)}

    @property
    def image_features(self) -> dict[str, ImageFeature]:
        """The image features, of which there is at most one."""
        return {name: feature for name, feature in self.features.items() if isinstance(feature, ImageFeature)}

    @property
    def code_starts(self) -> list[timedelta]:
        """The start of each code feature's look-back, relative to admission."""
        return [-feature.look_back_span for feature in self.features.values() if feature.source == "codes"]

    @property
    def stays_look_back(self) -> timedelta:
        """How long before admission a patient's earlier stays are counted."""
        spans = [feature.look_back_span for feature in self.features.values() if feature.source == "stays"]
        return max(spans, default=timedelta(0))

    @property
    def event_outcomes(self) -> list[str]:
        """The outcomes for which each site maps its own source."""
        return [name for name, outcome in self.outcomes.items() if outcome.kind == "event"]

    @property
    def one_neighbour_per_patient(self) -> bool:
        """Whether to cap neighbours per patient. A stay's hourly nodes would fill a neighbourhood; images are few."""
        return self.repeats and self.anchor != "each_image"

    @property
    def outcome_columns(self) -> dict[str, str]:
        return {name: outcome.column or name for name, outcome in self.outcomes.items() if outcome.kind == "column"}

    @property
    def post_outcome_columns(self) -> set[str]:
        """The columns of `stays` that would leak the outcome into features, the cohort or edges."""
        return {*self.outcome_columns.values(), *_POST_OUTCOME_COLUMNS}

    @authoring_validator
    def _check_no_leakage(self) -> None:
        inputs = {column for column, _ in self.column_features.values()} | set(self.cohort)
        if leaks := sorted(inputs & self.post_outcome_columns):
            raise ValueError(f"'{leaks[0]}' is an outcome, id or time, so it cannot be a feature or define the cohort.")

    @model_validator(mode="after")
    def _check_formulas(self) -> Self:
        available: dict[str, Feature] = {
            name: feature for name, feature in self.features.items() if feature.kind != "formula"
        }
        for name, feature in self.formula_features.items():
            check_formula_names(f"features.{name}.formula", feature.parsed, available)
            available[name] = feature
        if self.equations and self.equations.keys() != self.outcomes.keys():
            raise ValueError(f"equations: give one for each outcome, under its name: {', '.join(self.outcomes)}.")
        for name, equation in self.equations.items():
            check_formula_names(f"equations.{name}", equation.parsed, self.features)
        return self

    @authoring_validator
    def _check_threshold_measurements(self) -> None:
        measured = dict(self.measured_features.values())
        for name, outcome in self.outcomes.items():
            if outcome.kind == "threshold" and outcome.measurement not in measured:
                raise ValueError(
                    f"outcomes.{name}: no feature reads the measurement '{outcome.measurement}'. Add one, such as its "
                    f"`last`, to state its unit. {suggest_choice(outcome.measurement, measured)}"
                )

    @authoring_validator
    def _check_image_features(self) -> None:
        if len(self.image_features) > 1 or (self.anchor == "each_image" and not self.image_features):
            count = len(self.image_features)
            raise ValueError(f"{count} features have kind image; expected at most one, and 'each_image' needs one.")

    @authoring_validator
    def _check_consistent_units(self) -> None:
        declared: dict[tuple[str, str], tuple[str, object]] = {}
        for table, features in (("column", self.column_features), ("measurement", self.measured_features)):
            for name, (source, feature) in features.items():
                actual = (feature.unit, feature.range) if isinstance(feature, Quantity) else feature.kind
                first, expected = declared.setdefault((table, source), (name, actual))
                if actual != expected:
                    raise ValueError(
                        f"features.{name} and features.{first} read the {table} '{source}', so give both the same "
                        "unit and range."
                    )

    @authoring_validator
    def _check_outcomes(self) -> None:
        for index, (name, outcome) in enumerate(self.outcomes.items()):
            if outcome.branch and outcome.branch[0] not in (earlier := list(self.outcomes)[:index]):
                suggestion = suggest_choice(outcome.branch[0], earlier)
                raise ValueError(f"outcomes.{name}.given must name an earlier outcome. {suggestion}")
            if self.anchor != "discharge":
                continue
            if outcome.kind == "discharge":
                raise ValueError(f"outcomes.{name}: discharge cannot be predicted at discharge.")
            if outcome.kind != "column" and outcome.within is None:
                raise ValueError(f"outcomes.{name} needs 'within', since the prediction is made at discharge.")

    @authoring_validator
    def _check_match_features(self) -> None:
        for name in self.training.match.features if self.training.match else ():
            if name not in self.features:
                raise ValueError(f"training.match names no feature '{name}'. {suggest_choice(name, self.features)}")


TaskLike = Task | Mapping[str, Any] | StrPath


def load_task(source: TaskLike) -> Task:
    """Validate a task.

    Args:
        source: The path of a task.yaml, a dict with the same content, or a `Task`.

    Raises:
        UsageError: If the task is invalid. It lists every error, each with its line and key.

    >>> outcomes, features = {"died": {"kind": "death"}}, {"age": {"kind": "number"}}
    >>> task = load_task({"name": "ward", "predict_at": "admission + 24h", "outcomes": outcomes, "features": features})
    >>> task.anchor, list(task.features)
    ('admission', ['age'])
    """
    return load_document(source, Task)
