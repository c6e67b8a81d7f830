"""Tests the `site-adapter serve` command. No test listens on any address but loopback."""

import json
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import site_adapter
from benchmarks.service import COMMAND, Service, build_request_bodies, find_lost_risks, run_load_test_with_kill
from site_adapter.serving import server
from tests.hospitals import run_site_command
from tests.site_adapter.serving.harness import HOSPITAL, PATIENTS, TOKEN, build_hook_request, build_score_request


def write_certificate(directory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    (directory / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return directory / "cert.pem", directory / "key.pem"


@pytest.mark.parametrize(
    ("token", "options", "expected"),
    [
        (None, [], "Set ALLOGRAPH_TOKEN"),
        (" ", [], "Set ALLOGRAPH_TOKEN"),
        ("é" * 30, [], "printable ASCII"),
        (TOKEN, ["--host", "0.0.0.0"], "needs TLS"),
        (TOKEN, ["--tls-key", "key.pem"], "needs --tls-cert"),
        (TOKEN, ["--tls-cert", "none.pem"], "cannot be read"),
    ],
)
def test_invalid_settings_open_no_port(fitted, monkeypatch, token, options, expected):
    monkeypatch.setattr(server, "_open_listener", lambda *address: pytest.fail("a port was opened"))
    monkeypatch.delenv("ALLOGRAPH_TOKEN", raising=False)
    if token:
        monkeypatch.setenv("ALLOGRAPH_TOKEN", token)
    result = run_site_command("serve", fitted, *options)
    assert (result.exit_code, expected in result.output) == (2, True), result.output


def test_missing_fit_and_occupied_port_are_reported(fitted, _initialised, monkeypatch):
    monkeypatch.setenv("ALLOGRAPH_TOKEN", TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for workspace, expected in ((_initialised, "has no fit"), (fitted, "cannot be opened")):
            result = run_site_command("serve", workspace, "--port", occupied.getsockname()[1])
            assert (result.exit_code, expected in result.output) == (2, True), result.output


def test_the_command_scores_over_tls_and_logs_no_value(site, tmp_path):
    certificate, key = write_certificate(tmp_path)
    rows = build_score_request(PATIENTS[0])
    rows["measurements"][0]["value"] = "SECRET"
    with Service(site, tmp_path / "log", "--tls-cert", certificate, "--tls-key", key) as service:
        assert service.url.startswith("https://127.0.0.1:")
        ssl_context = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=service.url, verify=ssl_context, trust_env=False, timeout=60) as client:
            assert client.post("/score", json=rows).status_code == 401
            client.headers["Authorization"] = f"Bearer {service.token}"
            risk = client.post("/score", json=rows).json()["scores"][-1]["risk"]
            (card,) = client.post("/cds-services/allograph-risk", json=build_hook_request(PATIENTS[0])).json()["cards"]
            assert f"{risk:.1%}" in card["summary"]
            assert client.post("/score", content=json.dumps(rows)[:-1]).status_code == 400
            assert client.post("/score", content=b" " * 9_000_000).status_code == 413
        service.process.terminate()
        service.process.wait(60)
    log = service.log.read_text()
    assert "127.0.0.1 POST /score 200" in log
    assert not any(secret in log for secret in ("SECRET", PATIENTS[0], service.token, "Traceback"))


@pytest.mark.simulation
def test_a_kill_under_load_and_a_live_run_lose_no_acknowledged_risk(site, tmp_path):
    site_adapter.score(site, daily=True, as_of="2023-01-25")
    daily_run = [*COMMAND, "score", site, "--daily", "--as-of", "2023-01-31", "--out", tmp_path / "today.csv"]
    with Service(site, tmp_path / "log") as service:
        load = run_load_test_with_kill(
            service, build_request_bodies(HOSPITAL.tables, PATIENTS), 200, 8, daily_run, seconds=300
        )
    assert len(load.acknowledged) == 200 and all(load.acknowledged) and load.retried
    assert find_lost_risks(site, load) == []
    load.acknowledged.append([load.acknowledged[0][0] | {"node_id": "never sent"}])
    assert len(find_lost_risks(site, load)) == 1
    assert site_adapter.replay(site, 2).result.eq("same").all()
