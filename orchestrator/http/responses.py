"""This module builds JSON responses: single values, values with an `ETag`, and pages of a list."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.clock import steady
from orchestrator.http.parameters import version_in_etag

T = TypeVar("T")
# This is the cursor that continues after an item, and the item. An entry whose item is None only says how
# far a search has come.
PageEntry = tuple[object, Any]

# This describes, for OpenAPI, the response to a request whose `If-None-Match` has the current version.
NOT_MODIFIED: dict[int | str, Any] = {304: {"description": "The resource has not changed."}}

# A page ends early after this many bytes or seconds.
_MAX_PAGE_BYTES = 4 * 1024 * 1024
_MAX_PAGE_S = 2.0
# Items may be large, so they are read a few at a time.
_FIRST_BATCH_SIZE = 5
_BATCH_SIZE = 32


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def versioned_response(request: Request, value: Any, status: int = 200) -> Response:
    """Returns `value` as JSON with its `version` as the `ETag`, or 304 if a GET already has that version."""
    headers = {"ETag": f'"{value.version}"'}
    known = map(version_in_etag, request.headers.get("if-none-match", "").split(","))
    if request.method == "GET" and value.version in known:
        return Response(status_code=304, headers=headers)
    return json_response(value, status, headers)


def page_response(request: Request, entries: Iterable[PageEntry], limit: int) -> Response:
    """Returns up to `limit` items as a JSON array, with a `Link` to the next page if there is one."""
    items: list[bytes] = []
    size, deadline, cursor, headers = 0, steady() + _MAX_PAGE_S, None, {}
    for next_cursor, item in entries:
        if cursor is not None and (len(items) == limit or size > _MAX_PAGE_BYTES or steady() > deadline):
            query = [(name, value) for name, value in request.query_params.multi_items() if name != "after"]
            url = f"{relative_url(request, _route_path(request))}?{urlencode([*query, ('after', cursor)])}"
            headers["Link"] = f'<{url}>; rel="next"'
            break
        cursor = next_cursor
        if item is not None:
            items.append(to_json(item))
            size += len(items[-1])
    return Response(b"[%b]" % b",".join(items), headers=headers, media_type="application/json")


def read_in_batches(
    fetch: Callable[[Any, int], Sequence[T]], cursor: str | Callable[[T], object], after: object, limit: int
) -> Iterator[PageEntry]:
    """Yields the items of a paginated list, each with its cursor, and reads them a few at a time.

    `fetch(after, count)` returns the items after a cursor. `cursor` names the attribute of an item that
    serves as its cursor, or is a function that returns an item's cursor.
    """
    cursor_of = attrgetter(cursor) if isinstance(cursor, str) else cursor
    count = min(limit + 1, _FIRST_BATCH_SIZE)
    # A short batch does not mean the end, because an item that cannot be read is left out of its batch.
    while batch := fetch(after, count):
        count = min(limit + 1, _BATCH_SIZE)
        yield from ((cursor_of(each), each) for each in batch)
        after = cursor_of(batch[-1])


def relative_url(request: Request, path: str) -> str:
    """Returns `path` relative to the request's URL, so that it keeps any prefix that a proxy has removed."""
    return "../" * (_route_path(request).count("/") - 1) + path.removeprefix("/")


def _route_path(request: Request) -> str:
    path: str = request.scope["path"]
    return path.removeprefix(request.scope["root_path"])
