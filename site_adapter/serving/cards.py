"""The CDS Hooks `patient-view` service: resolves a call's patient, and builds the cards.

It follows docs/specification/current.md and docs/hooks/patient-view.md of github.com/cds-hooks/docs.
"""

from datetime import datetime, timedelta
from http import HTTPStatus
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import BaseModel, Field

from bundle.card import RESEARCH_ONLY, escape_markdown
from bundle.task import Task
from site_adapter.config.site import FhirSettings
from site_adapter.serving.message_formats import describe_outcome, get_horizon, to_local_time, to_single_line
from site_adapter.serving.middleware import RequestError

SERVICE_ID = "allograph-risk"
_MAX_SUMMARY_LENGTH = 139  # "<140-character summary message"
_DISPLAYED_RISK_RANGE = (0.001, 0.999)  # beyond these, one decimal would show a risk as impossible or certain
_RECORD_NUMBER_TYPE = ("http://terminology.hl7.org/CodeSystem/v2-0203", "MR")
_PATIENT_MISSING = (
    "`prefetch.patient` must be the Patient resource whose id is `context.patientId`. This service fetches nothing. "
    "If the extract's `patient_id` is that id, set `server_ids` under `messages.fhir` in site.yaml."
)
_IDENTIFIER_MISSING = "The Patient has no current identifier in the `patient_system` that site.yaml specifies."
_IDENTIFIER_AMBIGUOUS = (
    "The Patient's identifiers do not establish which one is the extract's `patient_id`. "
    "Set `patient_system` or `server_ids` under `messages.fhir` in site.yaml."
)

NonEmptyString = Annotated[str, Field(min_length=1)]


class Service(BaseModel):
    hook: Literal["patient-view"]
    id: str
    title: str
    description: str
    prefetch: dict[str, str] | None = None


class Discovery(BaseModel):
    services: list[Service]


class Context(BaseModel):
    patientId: NonEmptyString


class Coding(BaseModel):
    system: str | None = None
    code: str | None = None


class CodeableConcept(BaseModel):
    coding: list[Coding] = []


class Identifier(BaseModel):
    system: str | None = None
    value: str | None = None
    use: str | None = None
    type: CodeableConcept = CodeableConcept()

    @property
    def is_record_number(self) -> bool:
        return any((coding.system, coding.code) == _RECORD_NUMBER_TYPE for coding in self.type.coding)


class Patient(BaseModel):
    """The prefetched resource, which is an OperationOutcome if the client's prefetch failed."""

    resourceType: str | None = None
    id: str | None = None
    identifier: list[Identifier] = []


class Prefetch(BaseModel):
    patient: Patient | None = None


class HookRequest(BaseModel):
    """A CDS Hooks call. `fhirServer` and `fhirAuthorization` may be sent, but are never read."""

    hook: Literal["patient-view"]
    hookInstance: NonEmptyString
    context: Context
    prefetch: Prefetch | None = None


class Source(BaseModel):
    label: str


class Card(BaseModel):
    summary: str
    detail: str
    indicator: Literal["info"]
    source: Source


class Cards(BaseModel):
    cards: list[Card]


def build_discovery(task: Task, settings: FhirSettings) -> Discovery:
    service = Service(
        hook="patient-view",
        id=SERVICE_ID,
        title=to_single_line(f"Allograph: {task.name}"),
        description=f"Shows the patient's latest recorded risk. {RESEARCH_ONLY}",
        prefetch={"patient": "Patient/{{context.patientId}}"} if not settings.server_ids else None,
    )
    return Discovery(services=[service])


def resolve_patient_ids(request: HookRequest, settings: FhirSettings) -> list[str]:
    """Return the extract's `patient_id` values for `context.patientId`, which is a FHIR resource id.

    One patient's resource id can equal another's record number, so an identity that the prefetched Patient does not
    establish is rejected with status 412.
    """
    resource_id = request.context.patientId
    if settings.server_ids:
        return [resource_id]
    patient = request.prefetch.patient if request.prefetch else None
    if patient is None or patient.resourceType != "Patient" or patient.id != resource_id:
        raise RequestError(HTTPStatus.PRECONDITION_FAILED, _PATIENT_MISSING)
    identifiers = [identifier for identifier in patient.identifier if identifier.value and identifier.use != "old"]
    if settings.patient_system:
        values = {identifier.value for identifier in identifiers if identifier.system == settings.patient_system}
        if not values:
            raise RequestError(HTTPStatus.PRECONDITION_FAILED, _IDENTIFIER_MISSING)
        return sorted(filter(None, values))
    if not _is_only_record_number(resource_id, identifiers):
        raise RequestError(HTTPStatus.PRECONDITION_FAILED, _IDENTIFIER_AMBIGUOUS)
    return [resource_id]


def _is_only_record_number(resource_id: str, identifiers: list[Identifier]) -> bool:
    """Return whether `resource_id` is the patient's only record number.

    An untyped identifier in an unknown system proves nothing: some servers repeat the resource id as one.
    """
    if record_numbers := {identifier.value for identifier in identifiers if identifier.is_record_number}:
        return record_numbers == {resource_id}
    return {(identifier.system, identifier.value) for identifier in identifiers} == {(None, resource_id)}


def build_cards(rows: pd.DataFrame, task: Task, timezone: str, now: datetime) -> Cards:
    """Build one card for each outcome, from its latest row."""
    latest = {row.outcome: row for row in rows.sort_values(["predicted_at", "node_id"]).itertuples()}
    return Cards(cards=[_build_card(latest[name], task, timezone, now) for name in task.outcomes if name in latest])


def _build_card(row: Any, task: Task, timezone: str, now: datetime) -> Card:
    elapsed = now - row.predicted_at
    timestamp = f"{to_local_time(row.predicted_at.timestamp(), timezone):%Y-%m-%d %H:%M %Z}"
    prefix = "Research only: risk of "
    suffix = f" {_format_risk(row.risk)} ({row.tier} tier), as of {timestamp} ({format_age(elapsed)})"
    name = to_single_line(row.outcome)
    max_name_length = _MAX_SUMMARY_LENGTH - len(prefix + suffix)
    paragraphs = [
        describe_outcome(task, row.outcome),
        f"It was predicted for {timestamp} ({format_age(elapsed)}), in stay {row.stay_id} of patient {row.patient_id}.",
    ]
    if (length := get_horizon(task, row.outcome)) and elapsed > length:
        paragraphs.append("The time that it covered has passed.")
    return Card(
        summary=prefix + (name if len(name) <= max_name_length else f"{name[: max_name_length - 1]}…") + suffix,
        detail="\n\n".join([*map(escape_markdown, paragraphs), f"**{RESEARCH_ONLY}**"]),
        indicator="info",  # software that is not cleared raises no alarm
        source=Source(label=to_single_line(f"Allograph model {task.name}")),
    )


def _format_risk(risk: float) -> str:
    minimum, maximum = _DISPLAYED_RISK_RANGE
    if risk < minimum:
        return f"under {minimum:.1%}"
    return f"over {maximum:.1%}" if risk > maximum else f"{risk:.1%}"


def format_age(elapsed: timedelta) -> str:
    """Format the time since a prediction.

    >>> [format_age(timedelta(minutes=minutes)) for minutes in (-5, 1, 119, 120, 3_000)]
    ['in the future', '1 minute ago', '119 minutes ago', '2 hours ago', '2 days ago']
    """
    if elapsed < timedelta(0):
        return "in the future"
    for unit, length in (("days", timedelta(days=1)), ("hours", timedelta(hours=1))):
        if elapsed >= 2 * length:
            return f"{elapsed // length:,} {unit} ago"
    minutes = elapsed // timedelta(minutes=1)
    return f"{minutes} minute{'s' * (minutes != 1)} ago"
