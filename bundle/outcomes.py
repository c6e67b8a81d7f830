"""The kinds of outcome that a task can predict."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bundle.features import Delay, Horizon, Name
from bundle.strict import StrictModel, format_duration


class _Outcome(StrictModel):
    description: str = ""
    given: str | None = None
    """A branch: the risk among nodes that have an earlier outcome (`name`) or lack it (`not name`)."""

    @property
    def branch(self) -> tuple[str, bool] | None:
        """The parent outcome and its required label, if `given` is set."""
        return (self.given.removeprefix("not ").strip(), not self.given.startswith("not ")) if self.given else None


class ColumnOutcome(_Outcome):
    kind: Literal["column"]
    column: Name | None = None
    """A yes/no column of `stays`; by default the outcome's name."""
    known_after: Delay = timedelta(0)
    """How long after discharge the column is final."""


class EventOutcome(_Outcome):
    kind: Literal["event"]
    within: Horizon | None = None
    """Counted from the prediction; by default until discharge."""


class ThresholdCondition(StrictModel):
    """A condition that makes a result an event. Give one limit, in the unit of the measurement's features."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    rise: Annotated[float, Field(gt=0)] | None = None
    """At least this much above the baseline."""
    times: Annotated[float, Field(gt=1)] | None = None
    """At least this many times the baseline."""
    over: Horizon | None = None
    """The baseline is the patient's lowest result in this time before."""

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for key, limit in self if key != "over" and limit is not None}

    def __str__(self) -> str:
        ((key, limit),) = self.limits.items()
        if self.over is None:
            return f"{key.replace('_', ' ')} {limit:g}"
        relation = "above" if self.rise else "times"
        return f"at least {limit:g} {relation} the lowest of {format_duration(self.over)} before"

    @model_validator(mode="after")
    def _check_single_limit(self) -> Self:
        if len(self.limits) != 1:
            raise ValueError(f"Give one of at_least, above, at_most, below, rise and times; got {len(self.limits)}.")
        if bool(self.rise or self.times) != bool(self.over):
            raise ValueError("'over' goes with 'rise' or 'times', like {rise: 0.3, over: 48h}.")
        return self


class ThresholdOutcome(_Outcome):
    kind: Literal["threshold"]
    measurement: Name
    """The measurement's name. A feature must read it too, which declares its unit and range."""
    when: Annotated[list[ThresholdCondition], Field(min_length=1, max_length=16)]
    """A result that meets any of these is an event."""
    within: Horizon | None = None
    """Counted from the prediction; by default until discharge."""
    unmeasured: Literal["negative", "unknown"] = "negative"
    """The label of a horizon that contains no result."""


class DeathOutcome(_Outcome):
    kind: Literal["death"]
    within: Horizon | None = None
    """Counted from the prediction; by default death in hospital."""


class DischargeOutcome(_Outcome):
    kind: Literal["discharge"]
    within: Horizon | None = None
    """Yes if the stay ends, alive or not, this soon after the prediction."""
    after: Horizon | None = None
    """Yes if the patient is still in hospital this long after the prediction."""

    @model_validator(mode="after")
    def _check_single_horizon(self) -> Self:
        if (self.within is None) == (self.after is None):
            raise ValueError("Give either 'within' or 'after'.")
        return self


class ReadmissionOutcome(_Outcome):
    kind: Literal["readmission"]
    within: Horizon = timedelta(days=30)
    """Counted from discharge."""
    unplanned: bool = True
    """Whether stays marked `planned` are left out. False gives all-cause readmission."""
    same_diagnosis: bool = False
    """Whether the two stays' first diagnoses must share an ICD-10 category."""
    transfer_gap: Delay = timedelta(hours=1)
    """A stay that starts this soon after another ends is a transfer."""


Outcome = Annotated[
    ColumnOutcome | EventOutcome | ThresholdOutcome | DeathOutcome | DischargeOutcome | ReadmissionOutcome,
    Field(discriminator="kind"),
]
