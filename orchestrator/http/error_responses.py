"""This module turns every error into an HTTP response in the problem details format of RFC 9457."""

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
from orchestrator.app.authentication import Unauthorized
from orchestrator.app.authorization import Forbidden
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.limits import storable

logger = logging.getLogger("orchestrator")

MEDIA_TYPE = "application/problem+json"
_MAX_VALIDATION_ERRORS = 5
# This gives each error its HTTP status, and the `code` by which clients tell it from other errors.
_STATUS_AND_CODE: dict[type[Exception], tuple[int, str]] = {
    Unauthorized: (401, "unauthorized"),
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
    """A problem is the body of an error response. A program should decide what to do from its `code`.

    After a conflict, `current` has the present state of the resource.
    """

    type: str
    title: str
    status: int
    detail: str
    code: str
    current: Any = None


class HttpError(Exception):
    """An `HttpError` carries all that its response needs: the status, the error's details and any headers."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        headers: Mapping[str, str] | None = None,
        current: Any = None,
    ) -> None:
        self.status, self.code, self.detail, self.current = status, code, detail, current
        self.headers = dict(headers or {})

    def response(self) -> Response:
        urn, title = f"urn:saga-orchestrator:{self.code}", self.code.replace("_", " ").capitalize()
        problem = Problem(urn, title, self.status, storable(self.detail), self.code, self.current)
        return Response(to_json(problem), self.status, self.headers, MEDIA_TYPE)


def error_response(error: Exception, request: Request) -> Response:
    """Returns the response for any error that a route has raised."""
    return as_http_error(error, request).response()


def as_http_error(error: Exception, request: Request) -> HttpError:
    """Returns the HTTP form of any error. An unexpected error is logged, and becomes a 500."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestValidationError):
        return HttpError(422, "invalid_input", _validation_message(error))
    for kind in _STATUS_AND_CODE:
        if isinstance(error, kind):
            return _from_orchestrator_error(error, kind, request)
    logger.error("%s %s failed.", request.method, request.scope["route"].path_format, exc_info=error)
    return HttpError(500, "internal_error", "The server failed. Its log has the cause.")


async def unknown_route_response(request: Request, error: Any) -> Response:
    """Returns the response for a path or a method that no route has."""
    assert isinstance(error, HTTPException)
    code = HTTPStatus(error.status_code).name.lower()
    detail = f"There is no route for {request.method} at this path. /openapi.json lists them."
    return HttpError(error.status_code, code, detail, error.headers).response()


def _from_orchestrator_error(error: Exception, kind: type[Exception], request: Request) -> HttpError:
    status, code = _STATUS_AND_CODE[kind]
    current: Any = getattr(error, "current", None) or getattr(error, "status", None)
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = 'Bearer realm="orchestrator"'
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 503:
        logger.warning("%s", error)
    if kind is errors.LimitExceeded and request.method == "GET":
        status = 422
    if kind is errors.Conflict and ("if-match" in request.headers or "if-none-match" in request.headers):
        status = 412
    if hasattr(current, "version"):
        headers["ETag"] = f'"{current.version}"'
    return HttpError(status, code, str(error), headers, current)


def _validation_message(error: RequestValidationError) -> str:
    """Names the invalid fields, but leaves out their values, which may be large or secret."""
    lines = [f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in error.errors()]
    omitted = len(lines) - _MAX_VALIDATION_ERRORS
    more = f"; and {omitted:,} more" if omitted > 0 else ""
    return f"The request is not valid: {'; '.join(lines[:_MAX_VALIDATION_ERRORS])}{more}."
