"""Validates the service's token, TLS settings and address, and runs it on uvicorn."""

import asyncio
import gc
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from bundle.errors import UsageError
from site_adapter.serving.middleware import RequestLimits, log
from site_adapter.serving.routes import create_app
from site_adapter.serving.scorer import Scorer

TOKEN_VARIABLE = "ALLOGRAPH_TOKEN"
_MIN_TOKEN_LENGTH = 20  # characters; as many random letters and digits hold about 120 bits
_GC_THRESHOLD = 2_000  # allocations between garbage collections
_TOKEN_HINT = 'To make one: python -c "import secrets; print(secrets.token_urlsafe())"'


def serve(workspace: Path, host: str, port: int, certificate: Path | None, key: Path | None) -> None:
    """Serve requests until the process is stopped. All settings are validated before the port is opened."""
    token = _read_token()
    family, address = _resolve_address(host, port, has_tls=_validate_tls(certificate, key))
    limits = RequestLimits()
    with Scorer(workspace) as scorer, _open_listener(family, address) as listener, _log_to_stderr():
        url_host = f"[{host}]" if ":" in host else host
        url = f"{'https' if certificate else 'http'}://{url_host}:{listener.getsockname()[1]}"
        # Collect garbage more often than other commands do, for steady memory. Loaded objects are frozen, for speed.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        with suppress(KeyboardInterrupt):
            print(f"Serving on {url}. Press Ctrl+C to stop.", flush=True)
            create_server(create_app(scorer, token, limits), limits, certificate, key).run([listener])


def create_server(
    app: FastAPI, limits: RequestLimits, certificate: Path | None = None, key: Path | None = None
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_build_protocol_class(limits.receive_timeout),
        ws="none",
        loop="asyncio",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        limit_concurrency=limits.connections,
        timeout_graceful_shutdown=round(limits.response_timeout),
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level="warning",
        access_log=False,  # it shows a request's path and query
    )
    return uvicorn.Server(config)


def _read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise UsageError(f"Set {TOKEN_VARIABLE} to the secret that clients must send. {_TOKEN_HINT}")
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in a header. {_TOKEN_HINT}")
    if len(token) < _MIN_TOKEN_LENGTH:
        log.warning("%s is short enough to be guessed. %s", TOKEN_VARIABLE, _TOKEN_HINT)
    return token


def _validate_tls(certificate: Path | None, key: Path | None) -> bool:
    """Return whether TLS is configured. Raise UsageError if its files are unusable."""
    if certificate is None:
        if key:
            raise UsageError("--tls-key needs --tls-cert.")
        return False
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(
            f"{certificate} and its key cannot be read. They must be PEM files that match, and the key must have no "
            "passphrase."
        ) from error
    return True


def _resolve_address(host: str, port: int, *, has_tls: bool) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Resolve `host` once, so that the address that is checked is also the one that is bound."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--host '{host}' is not an address. Give one of this machine's, like 127.0.0.1.") from error
    family, _, _, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not (has_tls or ip_address(address[0]).is_loopback):
        raise UsageError(f"Other machines can reach {host}, so it needs TLS. Give --tls-cert and --tls-key.")
    return family, address


def _open_listener(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UsageError(
            f"Port {address[1]} of {address[0]} cannot be opened. It may be in use, or the address not this machine's."
        ) from error
    # Connections inherit this. Without it, a response's body waits about 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.propagate = True
        log.removeHandler(handler)


def _build_protocol_class(timeout: float) -> type[H11Protocol]:
    class HeaderTimeoutProtocol(H11Protocol):
        """Adds a header timeout. uvicorn has none, so a few idle clients could occupy every connection."""

        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._restart_timer()

        def on_response_complete(self) -> None:
            self._restart_timer()
            super().on_response_complete()

        def _restart_timer(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_later(timeout, self._abort_if_idle)

        def _abort_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

    return HeaderTimeoutProtocol
