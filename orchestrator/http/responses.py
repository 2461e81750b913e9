"""Writes values and pages as JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.clock import steady
from orchestrator.http.parameters import version_in

T = TypeVar("T")
# An item after the cursor that follows it. Without an item, it says how far a search has come.
Entry = tuple[object, Any]

# A page ends early after so many bytes or seconds. Items are read a few at a time, since they may be large.
_PAGE_BYTES = 4 * 1024 * 1024
_PAGE_S = 2.0
_CHUNK = 32
_FIRST_CHUNK = 5


def answer(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def versioned(request: Request, value: Any, status: int = 200) -> Response:
    headers = {"ETag": f'"{value.version}"'}
    known = map(version_in, request.headers.get("if-none-match", "").split(","))
    if request.method == "GET" and value.version in known:
        return Response(status_code=304, headers=headers)
    return answer(value, status, headers)


def link(request: Request, path: str) -> str:
    """Gives one of our paths relative to the request's, so that it keeps a prefix that a proxy strips."""
    return "../" * (_own_path(request).count("/") - 1) + path.removeprefix("/")


def _own_path(request: Request) -> str:
    path: str = request.scope["path"]
    return path.removeprefix(request.scope["root_path"])


def page(request: Request, entries: Iterable[Entry], limit: int) -> Response:
    """A list, with a `Link` to the next page unless this is the last."""
    items: list[bytes] = []
    size, deadline, cursor, headers = 0, steady() + _PAGE_S, None, {}
    for following, item in entries:
        if cursor is not None and (len(items) == limit or size > _PAGE_BYTES or steady() > deadline):
            query = [each for each in request.query_params.multi_items() if each[0] != "after"]
            headers["Link"] = (
                f'<{link(request, _own_path(request))}?{urlencode([*query, ("after", cursor)])}>; rel="next"'
            )
            break
        cursor = following
        if item is not None:
            items.append(to_json(item))
            size += len(items[-1])
    return Response(b"[%b]" % b",".join(items), headers=headers, media_type="application/json")


def by_cursor(
    fetch: Callable[[Any, int], Sequence[T]], field: str, after: object, limit: int
) -> Iterator[Entry]:
    """`fetch` takes the `field` of the item before, and how many to give."""
    size = min(limit + 1, _FIRST_CHUNK)
    while found := fetch(after, size):
        size = min(limit + 1, _CHUNK)
        yield from ((getattr(each, field), each) for each in found)
        # Not as soon as a chunk is short, which it also is if an item could not be read.
        after = getattr(found[-1], field)
