"""A short way to the routes that agents call for every task. FastAPI's own costs as much as their commit."""

from collections.abc import Iterable
from functools import partial
from inspect import Parameter, signature
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator.http.routing import CALL, AuthorizedRoute


class Express:
    """For async routes that take `call`, perhaps a `body`, and path parameters that need no decoding."""

    def __init__(self, app: ASGIApp, routes: Iterable[Any]) -> None:
        self._app = app
        self._routes = [(each, signature(each.endpoint).parameters.get("body")) for each in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            path = scope["path"].removeprefix(scope["root_path"])
            for route, body in self._routes if "%" not in path else ():
                if match := route.path_regex.match(path):
                    scope["route"], scope["path_params"] = route, match.groupdict()
                    handle = partial(_handle, route, body, match.groupdict())
                    response: Response = await route.guard(handle, Request(scope, receive))
                    return await response(scope, receive, send)
        return await self._app(scope, receive, send)


async def _handle(
    route: AuthorizedRoute, body: Parameter | None, given: dict[str, Any], request: Request
) -> Response:
    if body is not None:
        given["body"] = _validated(body.annotation, request._json)
    response: Response = await route.endpoint(call=request.scope[CALL], **given)
    return response


def _validated(model: Any, given: Any) -> Any:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError(
            [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        ) from None
