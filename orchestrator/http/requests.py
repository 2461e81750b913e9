"""This module receives from the client: it reads request bodies within limits, and notices disconnects."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import Executor
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from orchestrator import garbage_collection
from orchestrator.http.error_responses import HttpError
from orchestrator.limits import MAX_DEPTH

T = TypeVar("T")

# A client may pause for this long while it sends a body.
BODY_TIMEOUT_S = 30.0
MAX_CONTAINERS = 2_000_000
# Parsing this many bytes takes about a millisecond, which the event loop can spare.
_SMALL_BYTES = 64 * 1024
_ERROR_POSITION = re.compile(r"at line (\d+) column (\d+)$")
# A syntax error this near the end of an incomplete body may only be a JSON token that is cut in two.
_TOKEN_BYTES = 16
# Most work finishes within this time, so waiting for it first saves the cost of watching the connection.
_DISCONNECT_CHECK_DELAY_S = 0.05


class ParsedRequest(Request):
    """A parsed request hands FastAPI a JSON body that has already been read and parsed within the limits."""

    def __init__(self, request: Request, text: bytes, parsed: Any) -> None:
        # Without a Content-Type, FastAPI treats the body as JSON. `curl -d` sends the wrong one.
        headers = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._checked_text, self._checked_value = text, parsed

    async def body(self) -> bytes:
        return self._checked_text

    async def json(self) -> Any:
        return self._checked_value


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Returns a request's body, and raises `HttpError` if the body is too large or stops arriving."""
    return b"".join([chunk async for chunk in _chunks(request, max_bytes)])


async def read_json(request: Request, max_bytes: int, parser: Executor) -> ParsedRequest:
    """Reads a body that must be a JSON object, whatever its Content-Type. An empty body counts as `{}`.

    The start of the body is parsed each time that its size has doubled, so that a malformed body is rejected
    early. A large body is parsed on the executor `parser`, to keep the event loop free.
    """
    body, checked, declared = bytearray(), 0, request.headers.get("content-length")
    async for chunk in _chunks(request, max_bytes):
        body += chunk
        if (
            len(body) > max(2 * checked, len(BOM_UTF8))
            and checked < _SMALL_BYTES
            and str(len(body)) != declared
        ):
            checked = len(body)
            _parse(bytes(body[:_SMALL_BYTES]).removeprefix(BOM_UTF8), is_whole=False)
    text = bytes(body).removeprefix(BOM_UTF8) or b"{}"
    if len(text) <= _SMALL_BYTES:
        return ParsedRequest(request, text, _parse(text, is_whole=True))
    body.clear()
    return ParsedRequest(request, text, await asyncio.wrap_future(parser.submit(_parse_large, text)))


async def _chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    declared = request.headers.get("content-length", "0")
    if declared.isascii() and declared.isdigit() and (len(declared) > 18 or int(declared) > max_bytes):
        raise _too_large(max_bytes)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "malformed_body", "The body is compressed. Send it as plain UTF-8.")
    received, chunks = 0, request.stream()
    while True:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                chunk = await anext(chunks, None)
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, "timeout", f"The body broke off after {received:,} bytes.") from None
        if chunk is None:
            return
        if (received := received + len(chunk)) > max_bytes:
            raise _too_large(max_bytes)
        yield chunk


def _parse_large(text: bytes) -> Any:
    """Parses a large body, unless it has too many arrays and objects.

    An empty array takes 3 bytes as text and over 60 as an object, so a size limit does not bound the memory.
    """
    if text.count(b"[") + text.count(b"{") > MAX_CONTAINERS and _has_too_many_containers(text):
        raise HttpError(
            413,
            "too_large",
            f"The body has more than {MAX_CONTAINERS:,} arrays and objects, which is the limit. "
            "Send such a value as text, or store it elsewhere and pass a reference.",
        )
    # The parser holds the GIL. Garbage collection would take three quarters of that time, and free nothing.
    with garbage_collection.paused():
        return _parse(text, is_whole=True)


def _has_too_many_containers(text: bytes) -> bool:
    """Returns whether a JSON text has too many arrays and objects, by counting brackets outside strings.

    It scans a slice at a time, so that other threads can run.
    """
    count, is_in_string, escape = 0, False, b""
    for start in range(0, len(text), _SMALL_BYTES):
        part = (escape + text[start : start + _SMALL_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces, escape = part.split(b'"'), b"\\" if part.endswith(b"\\") else b""
        outside = b"".join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0
        if (count := count + outside.count(b"[") + outside.count(b"{")) > MAX_CONTAINERS:
            return True
    return False


def _parse(text: bytes, *, is_whole: bool) -> Any:
    if text.lstrip()[:1] not in (b"{", b""):
        raise HttpError(
            400, "malformed_body", "The body must be a JSON object in UTF-8, and so begin with {."
        )
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise HttpError(
                400, "too_deep", f"The body is nested too deep: the limit is {MAX_DEPTH} levels."
            ) from None
        if is_whole or not _may_be_incomplete(text, str(error)):
            raise HttpError(400, "malformed_body", f"The body is not valid JSON: {error}.") from None
        return None


def _may_be_incomplete(text: bytes, error: str) -> bool:
    """Returns whether a parse error may be due only to the rest of the body not having arrived."""
    if error.startswith("EOF") or (position := _ERROR_POSITION.search(error)) is None:
        return True
    last_line = len(text) - text.rfind(b"\n") - 1
    return int(position[1]) > text.count(b"\n") and int(position[2]) > last_line - _TOKEN_BYTES


def _too_large(max_bytes: int) -> HttpError:
    return HttpError(413, "too_large", f"The body is too large: the limit here is {max_bytes:,} bytes.")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T | None:
    """Returns the result of `work`. If the client disconnects first, cancels `work` and returns None."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [working]
    try:
        await asyncio.wait(tasks, timeout=_DISCONNECT_CHECK_DELAY_S)
        if not working.done():
            tasks.append(asyncio.ensure_future(wait_for_disconnect()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        for task in tasks:
            task.cancel()
