"""The aggregate summary that a site sends to home. These fields are all that can leave the site."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from bundle.errors import TrustError, UsageError
from bundle.features import Name
from bundle.files import read_at_most
from bundle.limits import LIMITS, ROUNDING
from bundle.strict import StrictModel, parse_json

FORMAT = 1


Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=ROUNDING, multiple_of=ROUNDING)]


class Figure(StrictModel):
    """An estimate with its confidence interval and standard error."""

    value: float
    low: float
    high: float
    error: Annotated[float, Field(gt=0)]


class RiskGroup(StrictModel):
    nodes: Count
    predicted: float
    observed: float


class Subgroup(StrictModel):
    column: Name
    level: str
    nodes: Count
    events: Count
    auroc: float
    observed_to_expected: float


class OutcomeSummary(StrictModel):
    """One outcome's metrics, which are empty if the site has too few patients with or without the outcome."""

    signals: str
    nodes: Count | None = None
    events: Count | None = None
    auroc: Figure | None = None
    auprc: Figure | None = None
    brier: Figure | None = None
    observed_to_expected: Figure | None = None
    calibration_slope: Figure | None = None
    calibration_intercept: Figure | None = None
    label_free_auroc: float | None = None
    calibration: list[RiskGroup] = Field(default_factory=list)
    subgroups: list[Subgroup] = Field(default_factory=list)


class Summary(StrictModel):
    format: int
    note: str = (
        f"Aggregates only. Counts are rounded to the nearest {ROUNDING}, and small groups are merged or left out."
    )
    bundle_id: Digest
    model_id: Digest | None = None
    """A hash that is the same for bundles that differ only in expiry or version."""
    task: Name
    site: Name
    outcomes: dict[Name, OutcomeSummary]


def load_summary(path: Path) -> Summary:
    try:
        content = parse_json(str(path), read_at_most(path, LIMITS.json_bytes))
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise UsageError(f"{path} has format {content['format']}, which needs a newer release of Allograph.")
        return Summary.model_validate(content)
    except (TrustError, ValidationError) as error:
        raise UsageError(f"{path} is not a summary as `site-adapter share` writes it.") from error
