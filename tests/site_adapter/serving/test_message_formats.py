"""Validates each format against its standard: hl7apy for HL7 v2, and HL7's own definitions for FHIR."""

import json
from datetime import UTC, datetime

import pytest
from hl7apy.exceptions import HL7apyException
from hypothesis import given, settings
from hypothesis import strategies as st

from bundle.errors import UsageError
from bundle.task import Task
from site_adapter import load_site
from site_adapter.serving.journal import ExportContext, ScoreRow, compute_changes
from site_adapter.serving.message_formats import FhirWriter, Hl7Writer, describe_outcome
from tests.standards import fhir, hl7

SPECIAL_CHARACTERS = 'a|b^c~d\\e&f "é患者"\r\nMSH|\x0b\x1c\u2028'
OUTCOMES = {
    "died": {"kind": "death", "within": "48h", "description": SPECIAL_CHARACTERS},
    "back": {"kind": "readmission", "given": "not died"},
    "long": {"kind": "discharge", "after": "7d"},
    "a|b": {"kind": "column"},
    "bled": {"kind": "event"},
}
TASK = Task.model_validate(
    {"name": "ward & co", "predict_at": "admission", "outcomes": OUTCOMES, "features": {"age": {"kind": "number"}}}
)
SETTINGS = {
    "fhir": {"patient_system": "urn:oid:1.2.3", "encounter_system": "https://hospital.example/visit"},
    "hl7": {
        "sending_facility": "A&B",
        "receiving_application": "EHR",
        "patient_authority": "GEN",
        "processing_id": "T",
    },
}
SITE = load_site({"timezone": "America/New_York", "messages": SETTINGS})
DEFAULT_SITE = load_site({"timezone": "UTC"})
# The second 01:30 of the night on which New York's clocks went back.
TIME = int(datetime(2024, 11, 3, 6, 30, tzinfo=UTC).timestamp())
CONTEXT = ExportContext(TASK.name, None, TIME + 60, None, lists_every_node=True)
ROW = ScoreRow("S1", "S1", "died", "P1", TIME, 0.123456, "high", "scored")


def build_lifecycle(row):
    """Return the new, amended and retracted versions of a result."""
    new = compute_changes([], [row], CONTEXT)
    amended = compute_changes(new, [row._replace(risk=1e-9, tier="low")], CONTEXT)
    return [*new, *amended, *compute_changes(amended, [row._replace(risk=None, status="outside the cohort")], CONTEXT)]


def encode_fhir(row, site=SITE):
    return [json.loads(FhirWriter(TASK, site).encode(result)) for result in build_lifecycle(row)]


def encode_hl7(row, site=SITE):
    return hl7.split_messages(b"".join(map(Hl7Writer(TASK, site).encode, build_lifecycle(row))))


@pytest.mark.parametrize("site", [SITE, DEFAULT_SITE])
def test_hl7_result_id_is_stable_across_amendment_and_retraction(site):
    texts = encode_hl7(ROW, site)
    for text in texts:
        hl7.validate_message(text)
    assert [hl7.get_field(text, "OBX", 11) for text in texts] == ["F", "C", "W"]
    assert [hl7.get_field(text, "OBR", 25) for text in texts] == ["F", "C", "C"]
    assert [hl7.get_field(text, "OBX", 5) for text in texts] == ["12.3456", "0.0000", ""]
    assert len({hl7.get_field(text, "OBR", 3) for text in texts}) == 1
    assert len({hl7.get_field(text, "MSH", 10) for text in texts}) == 3


@pytest.mark.parametrize("change", [{"risk": 0.2}, {"tier": "medium"}, {"predicted_at": TIME - 60}])
def test_hl7_control_id_differs_when_one_version_has_other_content(change):
    first, second = (encode_hl7(row)[0] for row in (ROW, ROW._replace(**change)))
    assert hl7.get_field(first, "MSH", 10) != hl7.get_field(second, "MSH", 10)


def test_hl7_names_the_sender_the_receiver_the_patient_and_the_instant():
    text = encode_hl7(ROW)[0]
    assert [hl7.get_field(text, "MSH", number) for number in (3, 4, 5, 11)] == ["ALLOGRAPH", "A&B", "EHR", "T"]
    assert [hl7.get_field(text, "PID", 3, component) for component in (1, 4, 5)] == ["P1", "GEN", "MR"]
    assert hl7.get_field(text, "PV1", 19) == "S1"
    assert hl7.get_field(text, "OBX", 14) == "20241103013000-0500"
    assert "not a cleared medical device" in hl7.get_field(text, "NTE", 3)


@pytest.mark.parametrize("site", [SITE, DEFAULT_SITE])
@pytest.mark.parametrize("outcome", [*OUTCOMES, "of an earlier model"])
def test_fhir_result_id_is_stable_across_amendment_and_retraction(site, outcome):
    resources = encode_fhir(ROW._replace(outcome=outcome), site)
    assert [fhir.find_violations(resource) for resource in resources] == [[], [], []]
    assert [resource["status"] for resource in resources] == ["final", "amended", "entered-in-error"]
    assert len({resource["id"] for resource in resources}) == 1
    assert "prediction" not in resources[2]


def test_fhir_gives_a_percentage_and_the_period_that_it_covers():
    resource = encode_fhir(ROW)[0]
    (prediction,) = resource["prediction"]
    assert prediction["probabilityDecimal"] == 12.3456
    assert prediction["whenPeriod"] == {"start": "2024-11-03T01:30:00-05:00", "end": "2024-11-05T01:30:00-05:00"}
    assert resource["subject"] == {"type": "Patient", "identifier": {"system": "urn:oid:1.2.3", "value": "P1"}}
    assert "end" not in encode_fhir(ROW._replace(outcome="back"))[0]["prediction"][0]["whenPeriod"]


def test_outcome_description_states_horizon_and_condition():
    assert [describe_outcome(TASK, name) for name in ("back", "long", "bled")] == [
        "Risk of back within 30d of discharge, given not died.",
        "Risk of long (still in hospital 7d after the prediction).",
        "Risk of bled before discharge.",
    ]


@pytest.mark.parametrize(
    ("patient", "reference"), [("P-1.a", "Patient/P-1.a"), ("a/b", None), ("..", None), ("é", None)]
)
def test_only_a_valid_resource_id_becomes_a_literal_reference(patient, reference):
    site = load_site({"timezone": "UTC", "messages": {"fhir": {"server_ids": True}}})
    subject = encode_fhir(ROW._replace(patient_id=patient), site)[0]["subject"]
    assert (subject.get("reference"), subject["identifier"]["value"]) == (reference, patient)


@pytest.mark.parametrize("text", [SPECIAL_CHARACTERS, '""'])
def test_ids_with_special_characters_are_valid_hl7(text):
    hl7.validate_message(encode_hl7(ROW._replace(patient_id=text, stay_id=text, outcome="a|b"))[0])


@settings(max_examples=60)
@given(st.text(st.sampled_from(SPECIAL_CHARACTERS + "FSXE0D") | st.characters(codec="utf-8"), min_size=1))
def test_any_id_round_trips(text):
    row = ROW._replace(patient_id=text, stay_id=text, node_id=text)
    message, _, _ = encode_hl7(row)
    assert [line[:3] for line in message.splitlines()] == ["MSH", "PID", "PV1", "ORC", "OBR", "OBX", "NTE", "OBX"]
    assert hl7.get_field(message, "PID", 3) == hl7.get_field(message, "PV1", 19) == text
    (line,) = FhirWriter(TASK, SITE).encode(build_lifecycle(row)[0]).decode().splitlines()
    assert json.loads(line)["subject"]["identifier"]["value"] == text


def test_a_time_before_the_zone_had_a_standard_offset_is_in_utc():
    row = ROW._replace(predicted_at=int(datetime(1880, 1, 1, tzinfo=UTC).timestamp()))
    assert encode_fhir(row)[0]["occurrenceDateTime"] == "1880-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"status": "done"},
        {"prediction": [{"probabilityDecimal": 250}]},
        {"prediction": [{"probabilityDecimal": "12"}]},
        {"prediction": [{"whenPeriod": {"start": "2024-02-02T00:00:00Z", "end": "2024-02-01T00:00:00Z"}}]},
        {"occurrenceDateTime": "2024-02-01T00:00:00"},
        {"id": "a/b"},
        {"subject": {}},
        {"encounter": {"type": "Patient"}},
        {"note": {"text": "not in a list"}},
        {"risk": 0.1},
    ],
)
def test_fhir_oracle_rejects_an_invalid_resource(invalid_fields):
    assert fhir.find_violations(encode_fhir(ROW)[0] | invalid_fields)


@pytest.mark.parametrize(("valid", "invalid"), [("^^^^^^U", ""), ("|F|", "|Q|"), ("-0500", "-5")])
def test_hl7apy_rejects_an_invalid_message(valid, invalid):
    with pytest.raises((HL7apyException, AssertionError, ValueError)):
        hl7.validate_message(encode_hl7(ROW)[0].replace(valid, invalid))


@pytest.mark.parametrize("invalid", [{"fhir": {"patient_system": "MRN"}}, {"hl7": {"sending_facility": "x" * 21}}])
def test_invalid_message_settings_are_rejected(invalid):
    with pytest.raises(UsageError, match="messages"):
        load_site({"timezone": "UTC", "messages": invalid})


def test_only_nodes_known_to_be_absent_are_retracted():
    later = ROW._replace(node_id="S1/later", predicted_at=TIME + 3600)
    known = compute_changes([], [ROW, later], CONTEXT)
    waiting = later._replace(risk=None, tier=None, status="not yet due")
    assert compute_changes(known, [ROW, waiting], CONTEXT) == []
    assert compute_changes(known, [ROW], ExportContext(TASK.name, None, TIME, None, lists_every_node=False)) == []
    assert compute_changes(known, [ROW], ExportContext(TASK.name, None, TIME, TIME, lists_every_node=True)) == []
    for rows in ([ROW], [ROW, waiting._replace(predicted_at=TIME + 7200)]):
        assert [(result.node_id, result.state) for result in compute_changes(known, rows, CONTEXT)] == [
            ("S1/later", "retracted")
        ]
