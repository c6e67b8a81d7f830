"""ASGI middleware that authenticates, limits and logs each request. Its error responses never quote the request."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from hmac import compare_digest
from http import HTTPMethod, HTTPStatus
from typing import Any

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bundle.errors import AllographError, DataError
from site_adapter.checks.report import ChecksFailed
from site_adapter.finding_codes import PATIENT_FIXES
from site_adapter.findings import Finding, Severity

log = logging.getLogger("allograph.service")

HEALTH_PATH = "/health"
"""The only path that needs no token. It accepts no body."""


class RequestError(Exception):
    """An error with an HTTP status, whose message is safe to return to the client."""

    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class RedactedFinding(BaseModel):
    """A finding of `check`, without the part of its message that may quote a cell."""

    code: str
    severity: Severity
    table: str
    column: str | None
    count: int
    rows: tuple[int, ...]
    message: str

    @classmethod
    def from_finding(cls, finding: Finding) -> RedactedFinding:
        fields = {name: getattr(finding, name) for name in cls.model_fields}
        return cls.model_validate(fields | {"message": f"Fix: {PATIENT_FIXES[finding.code]}"})


class ErrorBody(BaseModel):
    error: str
    findings: list[RedactedFinding] = []


def to_error_response(error: Exception) -> JSONResponse:
    if isinstance(error, RequestError):
        return _build_response(error.status, str(error), error.headers)
    if isinstance(error, ChecksFailed):
        findings = [RedactedFinding.from_finding(finding) for finding in error.findings]
        return _build_response(HTTPStatus.UNPROCESSABLE_ENTITY, "The rows fail their checks.", findings=findings)
    if isinstance(error, DataError):
        return _build_response(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
    if isinstance(error, AllographError):  # a workspace problem: an expired bundle, no fit, a full disk
        log.warning("%s", error)
        return _build_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    # A library's message, and a traceback, may quote a patient's values.
    log.error("Unexpected %s. To see its details, give the same rows to `Scorer` in Python.", type(error).__name__)
    return _build_response(HTTPStatus.INTERNAL_SERVER_ERROR, "The service failed unexpectedly.")


def _build_response(
    status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None, **fields: Any
) -> JSONResponse:
    return JSONResponse(ErrorBody(error=message, **fields).model_dump(exclude_unset=True), status, headers)


@dataclass(frozen=True)
class RequestLimits:
    """The limits on clients' requests. Timeouts are in seconds."""

    body_bytes: int = 8 * 2**20
    """About a month in intensive care, at 70 results an hour."""
    cells: int = 1_000_000
    """Rows times columns. Rows with disjoint keys are small as JSON, but very large as a table."""
    receive_timeout: float = 10
    """Applies to a request's headers, and again to its body."""
    response_timeout: float = 30
    """Covers both queueing and processing."""
    linger_timeout: float = 2
    """How long a rejected body is drained. A client that is disconnected while sending never sees the error."""
    connections: int = 128
    """With `body_bytes`, this bounds the memory that waiting requests hold."""


@dataclass
class _Exchange:
    """The ASGI channels of one request, with the progress of each."""

    from_client: Receive
    to_client: Send
    is_body_complete: bool = False
    status: int | None = None

    async def receive(self) -> Message:
        message = await self.from_client()
        self.is_body_complete = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"cache-control", b"no-store")]
        await self.to_client(message)


@dataclass(frozen=True)
class RequestMiddleware:
    app: ASGIApp
    token_digest: bytes
    limits: RequestLimits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started = time.perf_counter()
        exchange = _Exchange(receive, send)
        try:
            await self._handle_request(scope, exchange)
        except Exception as error:
            if exchange.status is None:
                await self._send_error(error, exchange)
        # Log the route's pattern. The requested path or query may contain a patient's id.
        route = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        client = scope["client"][0] if scope.get("client") else "-"
        log.info("%s %s %s %s %.0f ms", client, method, route, exchange.status, 1000 * (time.perf_counter() - started))

    async def _handle_request(self, scope: Scope, exchange: _Exchange) -> None:
        headers = Headers(scope=scope)
        is_public = scope["path"] == HEALTH_PATH
        if not is_public:
            self._require_token(headers.get("authorization", ""))
        body = await self._read_body(headers, exchange, 0 if is_public else self.limits.body_bytes)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            return unread.pop() if unread else await exchange.receive()

        try:
            async with asyncio.timeout(self.limits.response_timeout):
                await self.app(scope, replay_body, exchange.send)
        except TimeoutError as error:
            message = "The service is busy. Send the request again."
            raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, message) from error

    def _require_token(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        # Digests have a fixed length, so the comparison's timing does not reveal the token's length.
        is_valid = compare_digest(sha256(token.strip().encode("latin-1")).digest(), self.token_digest)
        if not (is_valid and scheme.lower() == "bearer"):
            message = "Send the service's token in the header `Authorization: Bearer TOKEN`."
            raise RequestError(HTTPStatus.UNAUTHORIZED, message, {"www-authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, exchange: _Exchange, limit: int) -> bytes:
        """Read at most `limit` bytes, counting them as they arrive, since a chunked body declares no length."""
        too_large = f"The body is over {limit:,} bytes."
        if int(headers.get("content-length", 0)) > limit:
            raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.receive_timeout):
                while not exchange.is_body_complete:
                    message = await exchange.receive()
                    if message["type"] == "http.disconnect":
                        raise RequestError(HTTPStatus.BAD_REQUEST, "The body is truncated.")
                    body += message.get("body", b"")
                    if len(body) > limit:
                        raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
        except TimeoutError as error:
            message_text = f"The body took over {self.limits.receive_timeout:g} seconds to arrive."
            raise RequestError(HTTPStatus.REQUEST_TIMEOUT, message_text) from error
        return bytes(body)

    async def _send_error(self, error: Exception, exchange: _Exchange) -> None:
        response = to_error_response(error)
        if not exchange.is_body_complete:
            response.headers["connection"] = "close"
        start = {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        await exchange.send(start)
        await exchange.send({"type": "http.response.body", "body": response.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(self.limits.linger_timeout):
                while not exchange.is_body_complete:
                    await exchange.receive()
        await exchange.send({"type": "http.response.body"})
