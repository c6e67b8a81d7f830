"""Tests the service's responses: risks, findings, cards and the OpenAPI document."""

import json
import socket
from datetime import UTC, date, datetime, timedelta

import jsonschema
import pandas as pd
import pytest

import bundle_builder
import site_adapter
from bundle import load_task, loading
from site_adapter.serving import cards
from site_adapter.storage import patient_scoring
from tests.hospitals import DEMO_TASK, edit_site
from tests.site_adapter.serving.harness import HOSPITAL, PATIENTS, build_hook_request, build_score_request, run_service
from tests.standards import cds_hooks

CARD_ROUTE = "/cds-services/allograph-risk"


class NextYear(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + timedelta(days=365)


def get_risks(response):
    assert response.status_code == 200, response.text
    return {row["node_id"]: row["risk"] for row in response.json()["scores"] if row["risk"] is not None}


def test_served_rows_match_batch_scores_and_are_recorded(site):
    site_adapter.score(site, out=site / "scores.csv")
    batch = pd.read_csv(site / "scores.csv", dtype={"patient_id": str}, parse_dates=["predicted_at"])
    with run_service(site) as client:
        description = client.get("/openapi.json").json()
        for patient in PATIENTS:
            payload = client.post("/score", json=build_score_request(patient)).json()
            expected = batch[batch.patient_id == patient].reset_index(drop=True)
            served = pd.DataFrame(payload["scores"]).astype({"predicted_at": expected.predicted_at.dtype})
            pd.testing.assert_frame_equal(served, expected, check_dtype=False, rtol=0, atol=1e-5)
            assert set(served.risk.dropna()) <= set(site_adapter.served(site).risk)
            for name, body in (("Tables", build_score_request(patient)), ("Scores", payload)):
                jsonschema.validate(body, description | {"$ref": f"#/components/schemas/{name}"})
    assert set(description["paths"]) == {"/score", "/health", "/cds-services", CARD_ROUTE}


def test_invalid_rows_return_findings_without_values(site, caplog):
    rows = build_score_request(PATIENTS[0])
    rows["measurements"][0]["value"] = "SECRET"
    stays = [{name: cell for name, cell in stay.items() if name != "admitted_at"} for stay in rows["stays"]]
    with run_service(site) as client:
        warned = client.post("/score", json=rows)
        rejected = client.post("/score", json=rows | {"stays": [stay | {"sex": "SECRET"} for stay in stays]})
    assert (warned.status_code, rejected.status_code) == (200, 422)
    assert "SECRET" not in rejected.text + caplog.text and PATIENTS[0] not in rejected.text + caplog.text

    measurements = pd.concat([pd.DataFrame(rows["measurements"][:1]), HOSPITAL.measurements.astype(str)])
    extracts = ({"measurements": measurements}, {"stays": HOSPITAL.stays.drop(columns="admitted_at")})
    for response, tables in zip((warned, rejected), extracts, strict=True):
        report = site_adapter.check(site, tables=HOSPITAL.tables | tables)
        actual = {(finding["code"], finding["table"], finding["column"]) for finding in response.json()["findings"]}
        assert actual and actual <= {(finding.code, finding.table, finding.column) for finding in report.findings}


def test_service_reloads_fit_and_bundle_and_rejects_an_expired_bundle(site, shipped, monkeypatch):
    rows = build_score_request(PATIENTS[0])
    with run_service(site) as client:
        first = get_risks(client.post("/score", json=rows))
        edit_site(site, expected_rates={"deteriorated": 0.01})
        assert "site-adapter fit" in client.post("/score", json=rows).json()["error"]
        assert client.get("/health").status_code == 503

        site_adapter.fit(site)
        expected = site_adapter.score(site).set_index("node_id").risk[list(first)].to_dict()
        assert get_risks(client.post("/score", json=rows)) == pytest.approx(expected, abs=1e-5)
        assert expected != pytest.approx(first, abs=1e-3)

        expiry = date.today() + timedelta(days=90)
        bundle_builder.export(shipped / "run", shipped / "home.key", site / "new.bundle", expires=expiry)
        site_adapter.update(site, site / "new.bundle")
        assert client.get("/health").json() == {"status": "ok"}
        for module in (loading, patient_scoring):
            monkeypatch.setattr(module, "datetime", NextYear)
        for response in (
            client.post("/score", json=rows),
            client.post(CARD_ROUTE, json=build_hook_request(PATIENTS[0])),
        ):
            assert (response.status_code, "expired" in response.json()["error"]) == (503, True)
        assert client.get("/health").json() == {"status": "unavailable"}


def test_a_card_shows_the_latest_recorded_risk_and_nothing_is_fetched(site):
    with run_service(site) as client, socket.create_server(("127.0.0.1", 0)) as fhir_server:
        cds_hooks.assert_discovery(discovery := client.get("/cds-services").json())
        (service,) = discovery["services"]
        assert (service["hook"], f"/cds-services/{service['id']}") == ("patient-view", CARD_ROUTE)
        request = build_hook_request(PATIENTS[0], fhirServer=f"http://127.0.0.1:{fhir_server.getsockname()[1]}")
        assert client.post(CARD_ROUTE, json=build_hook_request("unknown-patient")).json() == {"cards": []}

        scores = site_adapter.score(site, daily=True, as_of="2023-01-31 12:00").dropna(subset="risk")
        latest = scores[scores.patient_id == PATIENTS[0]].iloc[-1]
        cds_hooks.assert_cards(payload := client.post(CARD_ROUTE, json=request).json())
        fhir_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            fhir_server.accept()
    (card,) = payload["cards"]
    assert card["summary"] == (
        f"Research only: risk of deteriorated {latest.risk:.1%} ({latest.tier} tier), as of "
        f"{latest.predicted_at:%Y-%m-%d %H:%M} UTC ({(datetime.now(UTC) - latest.predicted_at).days:,} days ago)"
    )
    assert "not a cleared medical device" in card["detail"] and latest.stay_id in card["detail"]


def test_resource_id_is_not_confused_with_a_record_number(site):
    viewed, colliding_id = PATIENTS[:2]
    identifiers = [{"system": "urn:oid:1.2", "value": viewed}, {"system": "urn:oid:9", "value": PATIENTS[2]}]
    request = build_hook_request(
        colliding_id, prefetch={"patient": {"resourceType": "Patient", "id": colliding_id, "identifier": identifiers}}
    )
    with run_service(site) as client:
        for patient in (viewed, colliding_id):
            assert get_risks(client.post("/score", json=build_score_request(patient)))
        assert client.post(CARD_ROUTE, json=request).status_code == 412
        for settings, patient in (({"server_ids": True}, colliding_id), ({"patient_system": "urn:oid:1.2"}, viewed)):
            edit_site(site, messages={"fhir": settings})
            cds_hooks.assert_discovery(client.get("/cds-services").json())
            (card,) = client.post(CARD_ROUTE, json=request).json()["cards"]
            assert f"of patient {patient}." in card["detail"]
        assert client.post(CARD_ROUTE, json=build_hook_request(colliding_id)).status_code == 412


def test_card_escapes_markdown_and_reports_an_elapsed_horizon():
    name = "<img src=x> [a](b) " * 5
    outcomes = {name: {"kind": "death", "within": "24h", "description": "![c](d)"}}
    task = load_task(json.loads(load_task(DEMO_TASK).model_dump_json()) | {"outcomes": outcomes})
    now = datetime(2024, 7, 3, 12, tzinfo=UTC)
    row = {"stay_id": "<b>", "patient_id": "*p*", "outcome": name, "tier": "medium", "node_id": "n"}
    rows = [row | {"risk": risk, "predicted_at": now - timedelta(days=days)} for risk, days in ((1e-5, 2), (0.5, 3))]
    payload = cards.build_cards(pd.DataFrame(rows), task, "Europe/London", now).model_dump()
    cds_hooks.assert_cards(payload)
    (card,) = payload["cards"]
    assert card["summary"].endswith("… under 0.1% (medium tier), as of 2024-07-01 13:00 BST (2 days ago)")
    assert "has passed" in card["detail"]
    assert all(card["detail"].count(mark) == card["detail"].count(f"\\{mark}") > 0 for mark in "<[")
