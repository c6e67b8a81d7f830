"""A card is returned only for a patient whose identity the request establishes."""

import pytest

import site_adapter
from tests.hospitals import edit_site
from tests.site_adapter.serving.harness import PATIENTS, build_hook_request, run_service

CARD_ROUTE = "/cds-services/allograph-risk"
RESOURCE_ID, OTHER_ID = PATIENTS[:2]
SYSTEM = "urn:oid:1.2"
RECORD_NUMBER_TYPE = {"coding": [{"system": "http://terminology.hl7.org/CodeSystem/v2-0203", "code": "MR"}]}
REPEATED_RESOURCE_ID = {"system": "https://ehr.example/fhir-id", "value": RESOURCE_ID}


def build_prefetch(*identifiers, **overrides):
    return {"patient": {"resourceType": "Patient", "id": RESOURCE_ID, "identifier": identifiers} | overrides}


def build_record_number(value, **overrides):
    return {"system": SYSTEM, "value": value, "type": RECORD_NUMBER_TYPE} | overrides


FAILED_PREFETCHES = [
    None,
    {},
    {"patient": None},
    {"patient": {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "timeout"}]}},
    build_prefetch(build_record_number(RESOURCE_ID), resourceType="OperationOutcome"),
    build_prefetch(build_record_number(RESOURCE_ID), id=OTHER_ID),
    build_prefetch(),
    build_prefetch(build_record_number(RESOURCE_ID, use="old")),
    build_prefetch(REPEATED_RESOURCE_ID),
]
AMBIGUOUS_PREFETCHES = [
    build_prefetch(REPEATED_RESOURCE_ID, {"system": SYSTEM, "value": OTHER_ID}),
    build_prefetch({"value": RESOURCE_ID}, {"value": OTHER_ID}),
    build_prefetch({"value": RESOURCE_ID}, build_record_number(OTHER_ID)),
    build_prefetch(build_record_number(RESOURCE_ID), build_record_number(OTHER_ID)),
]


@pytest.mark.parametrize(
    ("settings", "prefetches"),
    [({}, FAILED_PREFETCHES + AMBIGUOUS_PREFETCHES), ({"patient_system": SYSTEM}, FAILED_PREFETCHES)],
)
def test_unestablished_identity_returns_412(site, settings, prefetches):
    edit_site(site, messages={"fhir": settings})
    site_adapter.score(site, daily=True, as_of="2023-01-31 12:00")
    established = build_prefetch(build_record_number(RESOURCE_ID), {"system": "urn:oid:9", "value": OTHER_ID})
    with run_service(site) as client:
        (card,) = client.post(CARD_ROUTE, json=build_hook_request(RESOURCE_ID, prefetch=established)).json()["cards"]
        responses = [
            client.post(CARD_ROUTE, json=build_hook_request(RESOURCE_ID, prefetch=prefetch)) for prefetch in prefetches
        ]
    assert f"of patient {RESOURCE_ID}." in card["detail"]
    assert [response.status_code for response in responses] == [412] * len(prefetches)
