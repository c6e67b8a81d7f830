"""A synthetic hospital, request builders, and the service in a thread on a free loopback port."""

import json
import socket
import threading
from contextlib import contextmanager

import httpx

from benchmarks.service import build_request_bodies
from bundle_builder.demo.synthetic import simulate
from site_adapter import Scorer
from site_adapter.serving.middleware import RequestLimits
from site_adapter.serving.routes import create_app
from site_adapter.serving.server import create_server

HOSPITAL = simulate(260, seed=7, days=30)
TOKEN = "the-right-token-of-this-test"
_STAYS = HOSPITAL.stays
_LONG_STAYS = _STAYS[(_STAYS.age >= 18) & ((_STAYS.discharged_at - _STAYS.admitted_at).dt.days >= 2)]
PATIENTS = _LONG_STAYS.patient_id.drop_duplicates().tolist()[-5:]


def build_score_request(patient):
    return json.loads(build_request_bodies(HOSPITAL.tables, [patient])[0])


def build_hook_request(patient, **overrides):
    context = {"userId": "Practitioner/1", "patientId": patient}
    prefetch = {"patient": {"resourceType": "Patient", "id": patient, "identifier": [{"value": patient}]}}
    hook = {"hook": "patient-view", "hookInstance": "d1577c69-dfbe-44ad-ba6d-3e05e953b2ea"}
    return hook | {"context": context, "prefetch": prefetch} | overrides


@contextmanager
def run_service(workspace, **limits):
    """Start the service, and yield a client that sends the token."""
    with Scorer(workspace) as scorer, socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = create_server(create_app(scorer, TOKEN, RequestLimits(**limits)), RequestLimits(**limits))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
