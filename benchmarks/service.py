"""Times the scoring service through HTTP, and kills it under load, on a synthetic hospital.

python -m benchmarks.service BUNDLE KEY [--history 200000] [--timed 1000] [--requests 10000] [--clients 16]

The bundle is one of the demo's task. It exits 1 if a risk differs from the batch's, or an acknowledged one is lost.
"""

import argparse
import http.client
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import site_adapter
from benchmarks import hospitals

COMMAND = [sys.executable, "-m", "site_adapter"]
RISK_TOLERANCE = 1e-5
_LIVE_STAYS = 500  # that come after the history, and that the live run scores
_PREDICTION_OFFSET = timedelta(hours=24)  # after admission, in the demo's task
_TIMEOUT_SECONDS = 600  # for one command, or for the service to start
_RETRY_SECONDS = 0.2


class Service:
    """`site-adapter serve` in a subprocess, on loopback."""

    def __init__(self, workspace, log, *options):
        self.token = secrets.token_urlsafe()
        self.command = [*COMMAND, "serve", str(workspace), *map(str, options)]
        self.log = Path(log)
        self.port = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        """Start on a free port, or after a kill on the same port."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.command, "--port", str(self.port)],
                env=os.environ | {"ALLOGRAPH_TOKEN": self.token},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        watchdog = threading.Timer(_TIMEOUT_SECONDS, self.process.kill)
        watchdog.start()
        line = self.process.stdout.readline()
        watchdog.cancel()
        if not line:
            raise RuntimeError(f"The service did not start:\n{self.log.read_text()[-2_000:]}")
        self.url = line.split()[2].rstrip(".")
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def get_megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def get_cpu_seconds(self):
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def score(self, connection, body):
        connection.request("POST", "/score", body, {"Authorization": f"Bearer {self.token}"})
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(f"The service answered {response.status}: {content[:500]}")
        return [row for row in json.loads(content)["scores"] if row["risk"] is not None]


def build_request_bodies(tables, patients):
    """Return a request body for each patient, with all their rows."""
    rows = {patient: {name: [] for name in tables} for patient in patients}
    for name, table in tables.items():
        for row in json.loads(table[table.patient_id.isin(patients)].to_json(orient="records", date_format="iso")):
            rows[row["patient_id"]][name].append(row)
    return [json.dumps(request).encode() for request in rows.values()]


def prefix_ids(body, index):
    """Prefix the ids with `index`, so that each request records distinct risks."""
    for name in ("patient_id", "stay_id"):
        body = body.replace(f'"{name}": "'.encode(), f'"{name}": "{index}-'.encode())
    return body


def time_requests(service, bodies):
    """Send the requests sequentially on one connection. Return their latencies in milliseconds, and their risks."""
    times = []
    rows = []
    with service.connect() as connection:
        for body in bodies:
            start_time = time.perf_counter()
            rows += service.score(connection, body)
            times.append(1_000 * (time.perf_counter() - start_time))
    return np.array(times), pd.DataFrame(rows)


@dataclass
class LoadResult:
    acknowledged: list = field(default_factory=list)
    """The rows of each response."""
    retried: list = field(default_factory=list)
    """The indices of the requests that the kill interrupted."""
    megabytes: list = field(default_factory=list)
    """For each of the two processes, after each twentieth of the requests."""
    during_run: int = 0
    """How many requests were answered while the daily run was alive."""


def run_load_test_with_kill(service, bodies, requests, clients, daily_run, seconds):
    """Send concurrent requests, start `daily_run` after a tenth of them, and kill the service after half."""
    load = LoadResult(megabytes=[[], []])
    deadline = time.monotonic() + seconds
    stopped = threading.Event()

    def run_client(indices):
        with service.connect() as connection:
            for index in indices:
                while not stopped.is_set():
                    try:
                        body = prefix_ids(bodies[index % len(bodies)], index)
                        load.acknowledged.append(service.score(connection, body))
                        break
                    except OSError, http.client.HTTPException:
                        connection.close()
                        load.retried.append(index)
                        time.sleep(_RETRY_SECONDS)

    run = None
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(run_client, range(first, requests, clients)) for first in range(clients)]
        try:
            for step in range(1, 21):
                while len(load.acknowledged) < requests * step // 20:
                    for finished in filter(lambda future: future.done(), futures):
                        finished.result()
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"Only {len(load.acknowledged)} requests were answered in {seconds} s.")
                    before = len(load.acknowledged)
                    time.sleep(0.01)
                    if run and run.poll() is None:
                        load.during_run += len(load.acknowledged) - before
                load.megabytes[step > 10].append(service.get_megabytes())
                if step == 2:
                    run = subprocess.Popen(daily_run, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
                if step == 10:
                    service.kill()
                    service.start()
            errors = run.communicate(timeout=_TIMEOUT_SECONDS)[1]
        finally:
            stopped.set()
            if run:
                run.kill()
    if run.returncode:
        raise RuntimeError(f"The daily run failed:\n{errors[-2_000:]}")
    return load


def find_lost_risks(workspace, load):
    """Return the acknowledged risks that are missing from the record."""
    served = site_adapter.served(workspace)
    recorded = set(zip(served.node_id, served.outcome, served.risk, strict=True))
    rows = (row for answer in load.acknowledged for row in answer)
    return [row for row in rows if (row["node_id"], row["outcome"], row["risk"]) not in recorded]


def run_site_command(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True, timeout=_TIMEOUT_SECONDS)


def print_row(label, value):
    print(f"| {label} | {value} |", flush=True)


def main(directory, options):
    hospitals.write_hospital(directory, options.history + _LIVE_STAYS, "parquet")
    tables = {name: pd.read_parquet(directory / f"{name}.parquet") for name in ("stays", "measurements", "codes")}
    stays = tables["stays"]
    start = (stays.admitted_at.iloc[-_LIVE_STAYS - 1] + _PREDICTION_OFFSET).isoformat()
    end = (stays.admitted_at.iloc[-1] + _PREDICTION_OFFSET).isoformat()
    latest = stays.patient_id.iloc[::-1].drop_duplicates()
    bodies = build_request_bodies(tables, latest[: options.timed].tolist())
    del tables
    run_site_command("init", directory, "--bundle", options.bundle, "--key", options.key)
    run_site_command("fit", directory, "--until", start)
    run_site_command("score", directory, "--out", directory / "out" / "batch.parquet")
    run_site_command("score", directory, "--daily", "--as-of", start, "--out", directory / "out" / "daily.parquet")
    daily_run = [
        *COMMAND,
        "score",
        str(directory),
        "--daily",
        "--as-of",
        end,
        "--out",
        str(directory / "out" / "live.csv"),
    ]

    print("| Measure | Result |\n| --- | --- |")
    start_time = time.perf_counter()
    with Service(directory, directory / "service.log") as service:
        print_row(f"Start, on a history of {options.history:,} stays", f"{time.perf_counter() - start_time:.1f} s")
        start_time = time.perf_counter()
        load = run_load_test_with_kill(service, bodies, options.requests, options.clients, daily_run, options.seconds)
        print_row(
            f"{options.requests:,} requests from {options.clients} clients", f"{time.perf_counter() - start_time:.0f} s"
        )
        print_row("Answered during the daily run, at least", f"{load.during_run:,}")
        print_row("Cut off by the kill, and sent again", len(set(load.retried)))
        for name, megabytes in zip(("before", "after"), load.megabytes, strict=True):
            print_row(
                f"Memory {name} the kill, after each twentieth", " ".join(f"{value:.0f}" for value in megabytes) + " MB"
            )
        # The daily run has now completed the history, so each node has the neighbours that it has in the batch.
        before = service.get_cpu_seconds()
        times, served = time_requests(service, bodies)
        cpu_seconds = service.get_cpu_seconds() - before
    missing = find_lost_risks(directory, load)
    print_row("Acknowledged risks that were lost", f"{len(missing)} of {sum(map(len, load.acknowledged)):,}")
    median, p99 = np.percentile(times, [50, 99])
    print_row(
        f"Latency of {len(times):,} requests, one at a time",
        f"median {median:.0f} ms, 99th percentile {p99:.0f} ms",
    )
    print_row("The service's processor time for each", f"{1_000 * cpu_seconds / len(times):.0f} ms")
    merged = served.merge(pd.read_parquet(directory / "out" / "batch.parquet"), "left", on=["node_id", "outcome"])
    difference = np.abs(merged.risk_x.to_numpy() - merged.risk_y.to_numpy()).max()
    print_row(f"Largest difference from the batch, in {len(merged):,} risks", f"{difference:.1e}")
    return difference <= RISK_TOLERANCE and not missing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("key")
    parser.add_argument("--history", type=int, default=200_000, help="stays")
    parser.add_argument("--timed", type=int, default=1_000, help="patients whose requests are timed")
    parser.add_argument("--requests", type=int, default=10_000, help="under load")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=int, default=1_200, help="after which the load is given up")
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(0 if main(Path(temporary_directory), parser.parse_args()) else 1)
