"""Every refusal, as an RFC 9457 problem."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from orchestrator import errors
from orchestrator.app.access import Forbidden
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.limits import storable

logger = logging.getLogger("orchestrator")

MEDIA_TYPE = "application/problem+json"
_MAX_FAULTS = 5
# Each error's HTTP status, and the `code` by which clients tell it from the others.
_PROBLEMS: dict[type[Exception], tuple[int, str]] = {
    Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.Conflict: (409, "conflict"),
    errors.Refused: (409, "refused"),
    errors.LeaseLost: (409, "lease_lost"),
    errors.RunFailed: (409, "run_failed"),
    errors.LimitExceeded: (413, "limit_exceeded"),
    errors.InvalidInput: (422, "invalid_input"),
    errors.DefinitionError: (422, "definition_error"),
    errors.QueueFull: (429, "queue_full"),
    TooManyWaiters: (429, "crowded"),
    errors.StoreError: (503, "store_error"),
}


@dataclass(frozen=True, slots=True)
class Problem:
    """`code` is what a program should go by. After a conflict, `current` is what to plan from."""

    type: str
    title: str
    status: int
    detail: str
    code: str
    current: Any = None


class HttpError(Exception):
    """One that is about HTTP itself."""

    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.code, self.detail, self.headers = status, code, detail, dict(headers or {})

    def response(self, current: Any = None) -> Response:
        kind, title = f"urn:saga-orchestrator:{self.code}", self.code.replace("_", " ").capitalize()
        problem = Problem(kind, title, self.status, storable(self.detail), self.code, current)
        return Response(to_json(problem), self.status, self.headers, MEDIA_TYPE)


def of(error: Exception, request: Request) -> Response:
    if isinstance(error, HttpError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return HttpError(422, "invalid_input", _faults(error)).response()
    for kind, (status, code) in _PROBLEMS.items():
        if isinstance(error, kind):
            return _of_engine(error, kind, status, code, request)
    logger.error("%s %s failed.", request.method, request.scope["route"].path_format, exc_info=error)
    return HttpError(500, "internal_error", "The server failed. Its log has the cause.").response()


async def of_routing(request: Request, error: Any) -> Response:
    assert isinstance(error, HTTPException)
    code = HTTPStatus(error.status_code).name.lower()
    detail = f"There is no route for {request.method} at this path. /openapi.json lists them."
    return HttpError(error.status_code, code, detail, error.headers).response()


def _of_engine(error: Exception, kind: type[Exception], status: int, code: str, request: Request) -> Response:
    refusal = HttpError(status, code, str(error))
    current = getattr(error, "current", None) or getattr(error, "status", None)
    if status in (429, 503):
        refusal.headers["Retry-After"] = "1"
    if status == 503:
        logger.warning("%s", error)
    if kind is errors.LimitExceeded and request.method == "GET":
        refusal.status = 422
    if kind is errors.Conflict and ("if-match" in request.headers or "if-none-match" in request.headers):
        refusal.status = 412
    if hasattr(current, "version"):
        refusal.headers["ETag"] = f'"{current.version}"'  # type: ignore[union-attr]
    return refusal.response(current)


def _faults(error: RequestValidationError) -> str:
    """The values are left out, since they may be large or secret."""
    faults = [f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in error.errors()]
    more = f"; and {len(faults) - _MAX_FAULTS:,} more" if len(faults) > _MAX_FAULTS else ""
    return f"The request does not fit: {'; '.join(faults[:_MAX_FAULTS])}{more}."
