"""Encodes a result as a FHIR R4 RiskAssessment on one line of NDJSON, or as an HL7 v2.5.1 ORU^R01 message in UTF-8.

The cited rules and tables are those of HL7's package hl7.fhir.r4.examples 4.0.1, which holds R4's definitions and the
CodeSystem-v2-* files.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from hashlib import sha256
from typing import Any
from zoneinfo import ZoneInfo

from bundle.card import RESEARCH_ONLY
from bundle.outcomes import ColumnOutcome, DischargeOutcome, Outcome, ReadmissionOutcome
from bundle.strict import format_duration
from bundle.task import Task
from site_adapter.config.site import Site
from site_adapter.serving.journal import Result, State
from site_adapter.text.formatting import escape_control_characters

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_single_line(text: str) -> str:
    return " ".join(escape_control_characters(text).split())


def describe_outcome(task: Task, name: str) -> str:
    """Describe an outcome: its name, horizon, condition and home's description."""
    if name not in task.outcomes:  # an outcome of an earlier model
        return to_single_line(f"Risk of {name}.")
    outcome = task.outcomes[name]
    condition = f", given {outcome.given}" if outcome.given else ""
    return to_single_line(f"Risk of {name}{_describe_period(outcome)}{condition}. {outcome.description}")


def _describe_period(outcome: Outcome) -> str:
    if isinstance(outcome, ColumnOutcome):
        return ""
    if isinstance(outcome, ReadmissionOutcome):
        return f" within {format_duration(outcome.within)} of discharge"
    if isinstance(outcome, DischargeOutcome) and outcome.after:
        return f" (still in hospital {format_duration(outcome.after)} after the prediction)"
    return f" within {format_duration(outcome.within)} of the prediction" if outcome.within else " before discharge"


def get_horizon(task: Task, name: str) -> timedelta | None:
    """Return how long a risk applies after its prediction, if that is known at prediction time."""
    outcome = task.outcomes.get(name)
    if outcome is None or isinstance(outcome, ColumnOutcome):
        return None
    if isinstance(outcome, ReadmissionOutcome) and task.anchor != "discharge":
        return None
    return outcome.after if isinstance(outcome, DischargeOutcome) and outcome.after else outcome.within


def _to_percent(risk: float) -> float:
    return round(100 * risk, 4)  # four decimals, so that any amendment is visible


def to_local_time(seconds: float, timezone: str) -> datetime:
    """Convert a Unix time to `timezone`, or to UTC if its offset is not whole minutes, as both standards require.

    >>> to_local_time(1_730_615_400, "America/New_York").isoformat()
    '2024-11-03T01:30:00-05:00'
    """
    utc = _EPOCH + timedelta(seconds=seconds)
    local = utc.astimezone(ZoneInfo(timezone))
    return utc if (local.utcoffset() or timedelta(0)) % timedelta(minutes=1) else local


class Writer(ABC):
    """Encodes results in one message format."""

    authority: str | None
    receiver: str
    """Identifies the receiver's settings. If any of them changes, the journal starts afresh."""

    def __init__(self, task: Task, site: Site) -> None:
        self._task = task
        self._timezone = site.timezone
        self._describe_outcome = cache(partial(describe_outcome, task))

    @abstractmethod
    def encode(self, result: Result) -> bytes: ...


# CodeSystem-observation-status. `entered-in-error` is "withdrawn following previous final release".
_FHIR_STATUS: dict[State, str] = {"new": "final", "amended": "amended", "retracted": "entered-in-error"}
_RESOURCE_ID = re.compile(r"[A-Za-z0-9\-.]{1,64}")  # StructureDefinition-id
_URI_SYSTEM = "urn:ietf:rfc:3986"


class FhirWriter(Writer):
    def __init__(self, task: Task, site: Site) -> None:
        super().__init__(task, site)
        self._settings = site.messages.fhir
        self._method = to_single_line(f"Allograph model {task.name}")
        self.authority = self._settings.patient_system
        self.receiver = json.dumps(["fhir", self.authority, self._settings.server_ids])

    def encode(self, result: Result) -> bytes:
        resource: dict[str, Any] = {
            "resourceType": "RiskAssessment",
            "id": result.id,
            "identifier": [{"system": _URI_SYSTEM, "value": f"urn:uuid:{result.id}"}],
            "status": _FHIR_STATUS[result.state],
            "method": {"text": self._method},
            "code": {"text": to_single_line(result.outcome)},
            "subject": self._build_reference("Patient", result.patient_id, self._settings.patient_system),
            "encounter": self._build_reference("Encounter", result.stay_id, self._settings.encounter_system),
            "occurrenceDateTime": self._format_time(result.predicted_at),
        }
        if result.risk is None:
            resource["note"] = [{"text": to_single_line(f"This risk is withdrawn ({result.status}).")}]
        else:
            resource["prediction"] = [self._build_prediction(result, result.risk)]
            resource["note"] = [{"text": RESEARCH_ONLY}]
        return json.dumps(resource, separators=(",", ":")).encode() + b"\n"

    def _build_prediction(self, result: Result, risk: float) -> dict[str, Any]:
        # Without a period, R4 takes a risk to apply "over the subject's lifespan".
        period = {"start": self._format_time(result.predicted_at)}
        if horizon := get_horizon(self._task, result.outcome):
            period["end"] = self._format_time(result.predicted_at + horizon.total_seconds())
        return {
            "outcome": {"text": self._describe_outcome(result.outcome)},
            # "Decimal values are expressed as percentages as well (max = 100)." Some of R4's examples look like
            # fractions, so the rationale repeats the figure with its unit.
            "probabilityDecimal": _to_percent(risk),
            # No code: in CodeSystem-risk-probability `high` is "more likely to occur than not", which a tier is not.
            "qualitativeRisk": {"text": result.tier},
            "whenPeriod": period,
            "rationale": f"The model gives a risk of {_to_percent(risk):.4f}%.",
        }

    def _build_reference(self, resource_type: str, value: str, system: str | None) -> dict[str, Any]:
        """Build a logical reference. It is literal only with `server_ids`: a record number may be another's id."""
        identifier = {"system": system, "value": value} if system else {"value": value}
        reference = {"type": resource_type, "identifier": identifier}
        if self._settings.server_ids and _RESOURCE_ID.fullmatch(value) and value.strip("."):
            return {"reference": f"{resource_type}/{value}"} | reference
        return reference

    def _format_time(self, seconds: float) -> str:
        return to_local_time(seconds, self._timezone).isoformat()


# Table 0085. C "replaces a final result", and W is "post original as wrong".
_OBSERVATION_STATUS: dict[State, str] = {"new": "F", "amended": "C", "retracted": "W"}
_REPORT_STATUS: dict[State, str] = {"new": "F", "amended": "C", "retracted": "C"}  # table 0123
_NO_NAME = "^^^^^^U"  # PID-5 is required, and an extract has no names. In table 0200, U is "unknown"
_ID_LENGTH = 20  # so that an id fits MSH-10 and OBR-3
_SEPARATORS = str.maketrans({"|": "\\F\\", "^": "\\S\\", "&": "\\T\\", "~": "\\R\\", "\\": "\\E\\"})
_NULL = '""'  # as a field's whole value, it tells a receiver to erase what it has


def escape_text(text: str | None) -> str:
    r"""Escape `text` reversibly, so that it cannot end a field, segment or message.

    >>> print(escape_text("a|b^c\r"))
    a\F\b\S\c\X0D\
    """
    if text == _NULL:
        return _escape_hex(text)
    text = (text or "").translate(_SEPARATORS)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape_hex(character) for character in text)


def _escape_hex(text: str) -> str:
    return f"\\X{text.encode().hex().upper()}\\"


def _format_segment(name: str, fields: Mapping[int, str]) -> str:
    """Join `fields`, which are keyed by their number in the standard. MSH-1 is the separator itself."""
    numbers = range(2 if name == "MSH" else 1, max(fields) + 1)
    return "|".join([name, *(fields.get(number, "") for number in numbers)]) + "\r"


class Hl7Writer(Writer):
    def __init__(self, task: Task, site: Site) -> None:
        super().__init__(task, site)
        self._settings = settings = site.messages.hl7
        self.authority = settings.patient_authority
        destination = [settings.receiving_application, settings.receiving_facility, settings.processing_id]
        self.receiver = json.dumps(["hl7", self.authority, *destination])

    def encode(self, result: Result) -> bytes:
        parts = (self._format_header, self._format_patient, self._format_order, self._format_observations)
        return "".join(format_part(result) for format_part in parts).encode()

    def _format_header(self, result: Result) -> str:
        settings = self._settings
        # An engine may drop a message whose control id it has seen, so each version has its own. Batch exports do not
        # advance the journal, so two of them can give one version different content.
        content = f"{result.id} {result.version} {result.risk} {result.tier} {result.predicted_at}"
        fields = {
            2: r"^~\&",
            3: escape_text(settings.sending_application),
            4: escape_text(settings.sending_facility),
            5: escape_text(settings.receiving_application),
            6: escape_text(settings.receiving_facility),
            7: self._format_time(result.issued_at),
            9: "ORU^R01^ORU_R01",
            10: sha256(content.encode()).hexdigest()[:_ID_LENGTH],
            11: settings.processing_id,
            12: "2.5.1",
            18: "UNICODE UTF-8",
        }
        return _format_segment("MSH", fields)

    def _format_patient(self, result: Result) -> str:
        settings = self._settings
        authority = escape_text(settings.patient_authority)
        patient = f"{escape_text(result.patient_id)}^^^{authority}^{settings.patient_id_type}"
        visit = f"{escape_text(result.stay_id)}^^^{escape_text(settings.visit_authority)}^VN"
        identity = _format_segment("PID", {1: "1", 3: patient, 5: _NO_NAME})
        return identity + _format_segment("PV1", {1: "1", 2: settings.patient_class, 19: visit})

    def _format_order(self, result: Result) -> str:
        """Format ORC and OBR. A receiver finds the result that a correction replaces by the filler order number."""
        number = f"{result.id.replace('-', '')[:_ID_LENGTH]}^{escape_text(self._settings.sending_application)}"
        fields = {
            1: "1",
            3: number,
            4: _format_local_code(self._task.name, "Research risk model"),
            7: self._format_time(result.predicted_at),
            22: self._format_time(result.issued_at),
            25: _REPORT_STATUS[result.state],
        }
        return _format_segment("ORC", {1: "RE", 3: number}) + _format_segment("OBR", fields)

    def _format_observations(self, result: Result) -> str:
        name = result.outcome
        shared_fields = {11: _OBSERVATION_STATUS[result.state], 14: self._format_time(result.predicted_at)}
        risk = shared_fields | {1: "1", 2: "NM", 3: _format_local_code(name, f"Risk of {name}")}
        tier = shared_fields | {1: "2", 2: "ST", 3: _format_local_code(f"{name}.tier", f"Risk tier for {name}")}
        if result.risk is None:
            note = escape_text(to_single_line(f"This risk is withdrawn ({result.status})."))
        else:
            risk |= {5: f"{_to_percent(result.risk):.4f}", 6: "%^percent"}
            tier |= {5: escape_text(result.tier)}
            note = f"{escape_text(self._describe_outcome(name))} {RESEARCH_ONLY}"
        return _format_segment("OBX", risk) + _format_segment("NTE", {1: "1", 3: note}) + _format_segment("OBX", tier)

    def _format_time(self, seconds: int) -> str:
        return f"{to_local_time(seconds, self._timezone):%Y%m%d%H%M%S%z}"


def _format_local_code(code: str, text: str) -> str:
    """Format a coded element. In table 0396, L denotes the sender's local codes."""
    return f"{escape_text(code)}^{escape_text(text)}^L"
