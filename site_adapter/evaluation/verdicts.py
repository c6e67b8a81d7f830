"""Defines a verdict, and derives those of a validation: on discrimination, calibration and subgroups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from site_adapter.text.formatting import format_interval

if TYPE_CHECKING:  # every page imports this module, and not all need the metrics
    from site_adapter.evaluation.metrics import Sample

MIN_CLASS_PATIENTS = 10
"""Patients required in each class. Below this, the standard errors of AUROC and calibration slope are unreliable."""
CHANCE_AUROC = 0.5
MIN_USEFUL_AUROC = 0.6
"""An AUROC clearly below this is a concern, whatever the model achieved before."""
EXPECTED_RATE_NOTE = (
    "The risks were moved to meet the rate that this hospital stated under `expected_rates`. So observed / expected "
    "tests that rate, and not the model as it came: a figure near 1 is partly by construction."
)
_EQUIVALENCE_BOUNDS = (0.8, 1.25)  # of observed / expected and of the slope: a factor of 1.25 either way
_MIN_ALTERNATIVE_GAIN = 0.01  # of AUROC; in a large sample even a trivial gain is significant
_MAX_SUBGROUP_LOSS = 0.05  # of AUROC; some loss is expected, since age does not discriminate within an age band
_MAX_LISTED_SUBGROUPS = 4  # more would not fit the summary, and the table has them all
_SAMPLE_REQUIREMENT = f"that needs {MIN_CLASS_PATIENTS} patients with the outcome and {MIN_CLASS_PATIENTS} without"


class Status(StrEnum):
    """The result of a test, worst first. `PASSED` requires evidence; without it a test is `UNCLEAR` or `NOT_TESTED`."""

    CONCERN = "concern"
    UNCLEAR = "unclear"
    NOT_TESTED = "not tested"
    PASSED = "passed"


@dataclass(frozen=True)
class Verdict:
    topic: str
    status: Status
    reason: str
    """Complete sentences that can be shown without the topic."""


def derive_verdicts(
    sample: Sample, tables: Mapping[str, pd.DataFrame], unadjusted: Sample | None = None, *, has_rate: bool = False
) -> list[Verdict]:
    """Return the four verdicts on one outcome, from its `sample` and its tables in `Evaluation`.

    `unadjusted` has the same predictions before the fit used outcomes. `has_rate` means that the site stated a rate.
    """
    metrics = tables["metrics"]
    overall = metrics[metrics.tier == ""].set_index("metric")[["value", "low", "high"]]
    ratio = overall.loc["observed_to_expected"]
    if sample.minority_patient_count >= MIN_CLASS_PATIENTS:
        discrimination = _assess_discrimination(overall.loc["auroc"], tables["comparisons"])
        slope = _assess_calibration_slope(overall.loc["calibration_slope"])
    else:
        discrimination = Status.NOT_TESTED, f"How well the model does is not estimable: {_SAMPLE_REQUIREMENT}."
        slope = Status.NOT_TESTED, f"The calibration slope is not estimable: {_SAMPLE_REQUIREMENT}."
        # The bootstrap fails here, but the exact interval still detects zero events where fifty were expected.
        ratio = pd.Series(sample.observed_to_expected_with_interval, ratio.index)
    status, reason = _assess_calibration_in_the_large(ratio, sample)
    if unadjusted:
        reason += f" {_describe_unadjusted_calibration(sample, unadjusted, status)}"
    elif has_rate and len(sample):
        reason += f" {EXPECTED_RATE_NOTE}"
    return [
        Verdict("Ranking", *discrimination),
        Verdict("Size of the risks", status, reason),
        Verdict("Spread of the risks", *slope),
        Verdict("Subgroups", *_assess_subgroups(tables["subgroups"], overall.value["auroc"])),
    ]


def _describe_unadjusted_calibration(adjusted: Sample, unadjusted: Sample, status: Status) -> str:
    ratio, low, high = unadjusted.observed_to_expected_with_interval
    interval = format_interval(ratio, low, high)
    note = f"Before it learned from outcomes, the model gives {interval} on the same predictions."
    if status == Status.CONCERN and ratio > 0 and abs(np.log(ratio)) < abs(np.log(adjusted.observed_to_expected)):
        note += (
            " That is nearer to 1, so a fit without outcomes would give risks of a better size. Keep this fit only if "
            "it ranks clearly better: see 'Against the alternatives'."
        )
    return note


def _assess_equivalence(low: float, high: float) -> Status:
    """Test whether a statistic is equivalent to 1, from its interval. An interval that contains 1 is not enough.

    >>> [str(_assess_equivalence(*bounds)) for bounds in [(1.01, 1.1), (0.87, 1.67), (1.11, 2.07)]]
    ['passed', 'unclear', 'concern']
    """
    if np.isnan(low + high):
        return Status.NOT_TESTED
    if _EQUIVALENCE_BOUNDS[0] <= low and high <= _EQUIVALENCE_BOUNDS[1]:
        return Status.PASSED
    return Status.CONCERN if low > 1 or high < 1 else Status.UNCLEAR


def _assess_discrimination(auroc: pd.Series, comparisons: pd.DataFrame) -> tuple[Status, str]:
    reason = (
        f"AUROC {format_interval(*auroc)}: a patient with the outcome had a higher risk than one without "
        f"{100 * auroc.value:.0f} times in 100."
    )
    if auroc.high < MIN_USEFUL_AUROC:
        chance = f"Chance would give {100 * CHANCE_AUROC:.0f} in 100, so this is of little or no use."
        return Status.CONCERN, f"{reason} {chance}"
    superior = comparisons[(comparisons.high < 0) & (comparisons.difference < -_MIN_ALTERNATIVE_GAIN)]
    if len(superior):
        names = [f"{row.alternative} ({row.auroc:.3f} against {row.model_auroc:.3f})" for row in superior.itertuples()]
        return Status.CONCERN, f"{reason} These ranked patients clearly better: {'; '.join(names)}."
    if auroc.low > MIN_USEFUL_AUROC:
        return Status.PASSED, reason
    return Status.UNCLEAR, f"{reason} It may be little better than chance."


def _assess_calibration_in_the_large(ratio: pd.Series, sample: Sample) -> tuple[Status, str]:
    status = _assess_equivalence(ratio.low, ratio.high)
    if status == Status.NOT_TESTED:
        return status, "Observed / expected is not estimable."
    interpretations = {
        Status.PASSED: "Risks are about the right size overall.",
        Status.UNCLEAR: "There are too few events to show that risks are the right size.",
        Status.CONCERN: f"Risks are too {'low' if ratio.value > 1 else 'high'} overall.",
    }
    counts = f"The model expected {sample.expected_event_count:,.0f} events and {sample.event_count:,} occurred"
    return status, f"{interpretations[status]} {counts}: observed / expected {format_interval(*ratio)}."


def _assess_calibration_slope(slope: pd.Series) -> tuple[Status, str]:
    status = _assess_equivalence(slope.low, slope.high)
    if status == Status.NOT_TESTED:
        return status, "The calibration slope is not estimable."
    underconfident = "Risks are too close together: high-risk and low-risk patients differ more than the model says."
    overconfident = "Risks are too extreme: high-risk and low-risk patients differ less than the model says."
    interpretations = {
        Status.PASSED: "High and low risks are about as far apart as they should be.",
        Status.UNCLEAR: "There are too few events to show that high and low risks are the right distance apart.",
        Status.CONCERN: underconfident if slope.value > 1 else overconfident,
    }
    return status, f"{interpretations[status]} Calibration slope {format_interval(*slope)}."


def _assess_subgroups(table: pd.DataFrame, overall_auroc: float) -> tuple[Status, str]:
    if table.empty:
        return Status.NOT_TESTED, "Home has named no subgroup that this hospital's data holds."
    statuses = map(_assess_equivalence, table.observed_to_expected_low, table.observed_to_expected_high, strict=True)
    table = table.assign(calibration=list(statuses), is_testable=table.rarer_patients >= MIN_CLASS_PATIENTS)
    if failures := list(_describe_subgroup_failures(table, overall_auroc)):
        listed = failures[:_MAX_LISTED_SUBGROUPS]
        if len(failures) > len(listed):
            listed.append(f"The table has {len(failures) - len(listed)} more.")
        return Status.CONCERN, f"{' '.join(listed)} Among {len(table)} subgroups, one may stand out by chance."
    passed = table.is_testable & (table.calibration == Status.PASSED) & (table.low > MIN_USEFUL_AUROC)
    if passed.all():
        return Status.PASSED, f"In all {len(table)} subgroups the model ranks usefully, with risks of the right size."
    reason = f"No subgroup clearly fails, but for {(~passed).sum()} of {len(table)} the events are too few to be sure."
    return Status.UNCLEAR if table.is_testable.any() else Status.NOT_TESTED, reason


def _describe_subgroup_failures(table: pd.DataFrame, overall_auroc: float) -> Iterator[str]:
    """Yield poor discrimination first, then miscalibration by descending distance of its interval from 1."""
    is_inferior = table.high < max(overall_auroc - _MAX_SUBGROUP_LOSS, MIN_USEFUL_AUROC)
    for row in table[table.is_testable & is_inferior].itertuples():
        yield f"For {row.column} {row.level}, ranking is weaker: AUROC {format_interval(row.auroc, row.low, row.high)}."
    miscalibrated = table[table.calibration == Status.CONCERN]
    min_factor = np.maximum(miscalibrated.observed_to_expected_low, 1 / miscalibrated.observed_to_expected_high)
    for row in miscalibrated.loc[min_factor.sort_values(ascending=False).index].itertuples():
        ratio = format_interval(row.observed_to_expected, row.observed_to_expected_low, row.observed_to_expected_high)
        direction = "low" if row.observed_to_expected > 1 else "high"
        yield f"For {row.column} {row.level}, risks are too {direction}: observed / expected {ratio}."
