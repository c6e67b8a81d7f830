"""The service's routes, with their request and response bodies and their OpenAPI description."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from hashlib import sha256
from http import HTTPStatus
from typing import Any, Literal

import pandas as pd
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from bundle.card import RESEARCH_ONLY
from bundle.errors import AllographError
from bundle.release import get_release_version
from site_adapter.findings import Finding
from site_adapter.serving import cards
from site_adapter.serving.middleware import (
    HEALTH_PATH,
    ErrorBody,
    RequestError,
    RequestLimits,
    RequestMiddleware,
    log,
    to_error_response,
)
from site_adapter.serving.scorer import Scorer

Rows = list[dict[str, str | bool | int | float | None]]

_NAMED_TABLE = re.compile(r"(events|outcomes)\..{1,100}")


class Tables(BaseModel):
    """One patient's rows in the standard layout. Any other key is `events.NAME` or `outcomes.NAME`."""

    model_config = ConfigDict(extra="allow", strict=True)
    __pydantic_extra__: dict[str, Rows] = Field(init=False)

    stays: Rows = Field(min_length=1)
    patients: Rows = []
    measurements: Rows = []
    codes: Rows = []
    features: Rows = []
    images: Rows = Field([], max_length=0)
    """Must be empty: its rows would name files, and the service opens no file that a request names."""

    def to_dict(self, max_cells: int) -> dict[str, Rows]:
        if not all(map(_NAMED_TABLE.fullmatch, self.__pydantic_extra__)):
            allowed = ", ".join([*type(self).model_fields, "events.NAME and outcomes.NAME"])
            message = f"The body has an unknown table. Expected one of {allowed}."
            raise RequestError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
        tables = {name: rows for name, rows in self if name in self.model_fields_set}
        cell_count = sum(len(rows) * len(set().union(*rows)) for rows in tables.values())
        if cell_count > max_cells:
            message = f"The tables have {cell_count:,} cells; expected at most {max_cells:,}."
            raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        return tables


class Score(BaseModel):
    """A row of the scores."""

    node_id: str | None
    stay_id: str | None
    patient_id: str | None
    predicted_at: datetime | None
    outcome: str
    risk: float | None = Field(description="From 0 to 1.")
    tier: Literal["low", "medium", "high"] | None
    neighbours: int | None
    signals: str | None
    status: str


class Scores(BaseModel):
    scores: list[Score]
    findings: list[Finding] = Field([], description="The warnings of `check`, if there are any.")


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


def _serialize_scores(scores: pd.DataFrame) -> bytes:
    rows = scores.to_dict("records")
    rows = [{name: None if pd.isna(cell) else cell for name, cell in row.items()} for row in rows]
    content: dict[str, Any] = {"scores": rows}
    if findings := scores.attrs.get("findings"):
        content["findings"] = [asdict(finding) for finding in findings]
    return json.dumps(content, default=lambda time: f"{time.ceil('s'):%Y-%m-%dT%H:%M:%SZ}", allow_nan=False).encode()


def _parse_body[Body: BaseModel](body: bytes, model_class: type[Body], expected: str) -> Body:
    """Validate a JSON body. pydantic's error is not passed on: it quotes the input, and its path the request's keys."""
    try:
        return model_class.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
    if first_error["type"] == "json_invalid":
        raise RequestError(HTTPStatus.BAD_REQUEST, "The body is not valid JSON in UTF-8.")
    key, row, *_ = (*first_error["loc"], None, None)
    location = f"`{key}`" if key in model_class.model_fields else "The body"
    if key in model_class.model_fields and isinstance(row, int):
        location = f"Item {row + 1} of {location}"
    raise RequestError(HTTPStatus.UNPROCESSABLE_ENTITY, f"{location} is not as expected. {expected}")


_CARDS_PATH = f"/cds-services/{cards.SERVICE_ID}"
_SCHEMA_PREFIX = "#/components/schemas/"
_EXPECTED_TABLES = "Send an object of tables, with at least one row in `stays`. A row is an object of plain values."
_EXPECTED_HOOK_REQUEST = "Send a CDS Hooks call with `hook: patient-view`, a `hookInstance` and a `context.patientId`."


def create_app(scorer: Scorer, token: str, limits: RequestLimits) -> FastAPI:
    # Scoring is CPU-bound, so more threads would add memory and no speed. Cards do not queue behind it.
    scoring_executor = ThreadPoolExecutor(1, "scoring")
    reading_executor = ThreadPoolExecutor(1, "reading")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with scoring_executor, reading_executor:
            yield

    app = FastAPI(
        title="Allograph",
        description=RESEARCH_ONLY,
        version=get_release_version(),
        docs_url=None,  # both pages load their scripts from the internet
        redoc_url=None,
        openapi_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        exception_handlers={HTTPException: _handle_unknown_route},
    )
    app.add_middleware(RequestMiddleware, token_digest=sha256(token.encode()).digest(), limits=limits)
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}}

    # Each `name` sets the route's OpenAPI operationId, from which generated clients name their methods.
    @app.post("/score", name="score", response_model=Scores, responses=errors, openapi_extra=_describe_body(Tables))
    async def score_patient(request: Request) -> Response:
        """Score one patient's rows. Each risk is recorded before it is returned."""

        def process_body(body: bytes) -> bytes:
            return _serialize_scores(scorer.score(_parse_body(body, Tables, _EXPECTED_TABLES).to_dict(limits.cells)))

        content = await asyncio.wrap_future(scoring_executor.submit(process_body, await request.body()))
        return Response(content, media_type="application/json")

    @app.get(
        HEALTH_PATH,
        name="health",
        response_model=Health,
        responses={503: {"model": Health}},
        openapi_extra={"security": []},
    )
    async def check_health() -> Response:
        """Report whether there is a fit and a trusted bundle. This needs no token, so the cause is only logged."""
        try:
            await asyncio.wrap_future(reading_executor.submit(scorer.status))
        except AllographError as error:
            log.warning("%s", error)
            return JSONResponse({"status": "unavailable"}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "ok"})

    @app.get("/cds-services", name="discovery", response_model_exclude_none=True, responses=errors)
    async def list_services() -> cards.Discovery:
        """List the CDS Hooks services."""
        status = await asyncio.wrap_future(reading_executor.submit(scorer.status))
        return cards.build_discovery(status.bundle.task, status.site.messages.fhir)

    @app.post(_CARDS_PATH, name="patient_view", responses=errors, openapi_extra=_describe_body(cards.HookRequest))
    async def get_cards(request: Request) -> cards.Cards:
        """Return the patient's latest recorded risk of each outcome as CDS Hooks cards. Nothing is scored."""

        def process_body(body: bytes) -> cards.Cards:
            hook_request = _parse_body(body, cards.HookRequest, _EXPECTED_HOOK_REQUEST)
            status = scorer.status()
            rows = map(scorer.latest, cards.resolve_patient_ids(hook_request, status.site.messages.fhir))
            return cards.build_cards(pd.concat(rows), status.bundle.task, status.site.timezone, datetime.now(UTC))

        return await asyncio.wrap_future(reading_executor.submit(process_body, await request.body()))

    @app.get("/openapi.json", include_in_schema=False)
    async def get_openapi() -> Response:
        return JSONResponse(_build_openapi(app))

    return app


def _describe_body(model_class: type[BaseModel]) -> dict[str, Any]:
    """Declare a body for OpenAPI. Routes parse their own, because FastAPI's validation errors quote the input."""
    content = {"application/json": {"schema": {"$ref": _SCHEMA_PREFIX + model_class.__name__}}}
    return {"requestBody": {"required": True, "content": content}}


def _build_openapi(app: FastAPI) -> dict[str, Any]:
    generated = app.openapi()
    bodies = [(Tables, "validation"), (cards.HookRequest, "validation")]
    schemas = models_json_schema(bodies, ref_template=_SCHEMA_PREFIX + "{model}")[1]["$defs"]  # type: ignore[arg-type]
    components = {
        "schemas": generated["components"]["schemas"] | schemas,
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    return generated | {"components": components, "security": [{"token": []}]}


async def _handle_unknown_route(request: Request, error: HTTPException) -> Response:
    status = HTTPStatus(error.status_code)
    message = f"{status.phrase}. GET /openapi.json lists the routes."
    return to_error_response(RequestError(status, message, error.headers))
