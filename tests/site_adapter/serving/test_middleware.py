"""Tests the service's error responses, and that neither they nor the log quote the request."""

import http.client
import json
import logging
import shutil
import socket
import threading

import pytest

from site_adapter import Scorer
from tests.site_adapter.serving.harness import PATIENTS, TOKEN, build_hook_request, build_score_request, run_service

SECRET = "Mrs-Secret-1234"
MAX_BODY_BYTES = 100_000
REQUEST_HEAD = f"POST /score HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {TOKEN}\r\n".encode()


@pytest.fixture(scope="module")
def client(fitted, tmp_path_factory):
    site = shutil.copytree(fitted, tmp_path_factory.mktemp("errors") / "site")
    with run_service(site, body_bytes=MAX_BODY_BYTES, cells=10_000) as client:
        yield client


@pytest.fixture(scope="module")
def short_timeout_client(fitted):
    with run_service(fitted, receive_timeout=0.3, response_timeout=0.3, linger_timeout=0.1) as client:
        yield client


@pytest.fixture(autouse=True)
def _assert_log_has_no_secret(caplog):
    caplog.set_level(logging.INFO)
    yield
    records = [record for record in caplog.get_records("call") if not record.name.startswith("httpx")]
    assert not any(
        record.exc_info or SECRET in record.getMessage() or TOKEN in record.getMessage() for record in records
    )


def assert_error_response(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"]
    assert SECRET not in response.text and "Traceback" not in response.text


def open_connection(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xe9"]
)
def test_only_the_health_check_needs_no_token(client, authorization):
    for method, path in [("POST", "/score"), ("GET", "/cds-services"), ("GET", "/openapi.json"), ("GET", "/health/")]:
        request = client.build_request(
            method, path, json={"stays": [{"patient_id": SECRET}]}, headers={"Authorization": authorization or ""}
        )
        if authorization is None:
            del request.headers["Authorization"]
        assert_error_response(response := client.send(request), 401)
        assert response.headers["www-authenticate"] == "Bearer"
    assert client.get("/health", headers={"Authorization": ""}).json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("", 400),
        ('{"stays": [{"patient_id": "@"', 400),
        (b'{"stays": [{"patient_id": "@\xff"}]}', 400),
        ('{"stays": [{"patient_id": "@\\ud800"}]}', 400),
        ("[" * 50_000, 400),
        ('["@"]', 422),
        ('{"stays": []}', 422),
        ('{"stays": "@"}', 422),
        ('{"stays": [{"@": {"@": 1}}]}', 422),
        ('{"stays": [{"patient_id": "@"}], "@": 1}', 422),
        ('{"stays": [{"patient_id": "@"}], "@": []}', 422),
        ('{"stays": [{"patient_id": "@"}], "events.surgery": [{"@": "@"}]}', 422),
        ('{"stays": [{"patient_id": "@"}], "images": [{"path": "@"}]}', 422),
        ('{"stays": [{"@": "@"}]}', 422),
        ('{"stays": [{}]}', 422),
        (json.dumps({"stays": [{f"@{number}": 1} for number in range(200)]}), 413),
    ],
    ids=lambda value: str(value)[:60],
)
def test_malformed_body_is_rejected(client, body, status):
    content = (body if isinstance(body, bytes) else body.encode()).replace(b"@", SECRET.encode())
    assert_error_response(client.post("/score", content=content), status)


@pytest.mark.parametrize(
    "body",
    [
        build_hook_request(SECRET, hook="order-sign"),
        build_hook_request(""),
        build_hook_request([SECRET]),
        {"context": SECRET},
    ],
)
def test_malformed_hook_request_is_rejected(client, body):
    assert_error_response(client.post("/cds-services/allograph-risk", json=body), 422)


def test_unknown_routes_and_methods_are_rejected(client, caplog):
    for path in ("/docs", "/redoc", f"/{SECRET}?id={SECRET}", "/score/"):
        assert_error_response(client.get(path), 404)
    assert_error_response(client.get("/score"), 405)
    assert client.get(f"/health?id={SECRET}").headers["cache-control"] == "no-store"


def test_oversized_body_is_rejected_with_or_without_content_length(client):
    body = json.dumps(build_score_request(PATIENTS[0])).encode().ljust(MAX_BODY_BYTES)
    assert client.post("/score", content=iter([body[:10], body[10:]])).status_code == 200
    assert_error_response(client.post("/score", content=body + b" "), 413)
    assert_error_response(client.post("/score", content=iter([body, b" "])), 413)
    with open_connection(client) as connection:
        connection.sendall(REQUEST_HEAD + b"Content-Length: 99999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_oversized_body_is_drained_so_the_client_receives_the_error(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    connection.request("POST", "/score", b" " * 100 * MAX_BODY_BYTES, {"Authorization": f"Bearer {TOKEN}"})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"", b""),
        (REQUEST_HEAD, b""),
        (REQUEST_HEAD + b"Content-Length: 100\r\n\r\n{", b"HTTP/1.1 408"),
        (REQUEST_HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", b"HTTP/1.1 408"),
        (b"GET /none HTTP/1.1\r\nHost: test\r\n\r\n" + REQUEST_HEAD, b"HTTP/1.1 401"),
    ],
    ids=["silent", "headers", "body", "chunks", "second request"],
)
def test_stalled_client_times_out(short_timeout_client, sent, expected):
    with open_connection(short_timeout_client) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read()[:12] == expected


def test_slow_scoring_times_out_without_blocking_other_routes(short_timeout_client, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Scorer, "score", lambda scorer, tables: released.wait(30))
    try:
        assert_error_response(short_timeout_client.post("/score", json=build_score_request(PATIENTS[0])), 503)
        assert_error_response(short_timeout_client.get("/none"), 404)
    finally:
        released.set()


def test_unexpected_error_logs_only_its_type(client, monkeypatch, caplog):
    def raise_error(scorer, tables):
        raise ValueError(SECRET)

    monkeypatch.setattr(Scorer, "score", raise_error)
    assert_error_response(client.post("/score", json=build_score_request(PATIENTS[0])), 500)
    assert "Unexpected ValueError" in caplog.text
