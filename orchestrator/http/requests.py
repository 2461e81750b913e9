"""Notices that a caller has gone.

MERGED: Reads a request's body, and refuses a bad one as soon as that shows.
"""

import asyncio
import gc
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import Executor
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from orchestrator.http.problems import HttpError
from orchestrator.limits import MAX_DEPTH

SILENCE_S = 30.0
MAX_CONTAINERS = 2_000_000
# So much is parsed in about a millisecond, which the event loop can spare.
_SMALL_BYTES = 64 * 1024
_PLACE = re.compile(r"at line (\d+) column (\d+)$")
# An error this near the end of a part may only be that of a token which is cut in two.
_TOKEN_BYTES = 16


async def parts(request: Request, most: int) -> AsyncIterator[bytearray]:
    """All that has come so far, after each chunk."""
    declared = request.headers.get("content-length", "0")
    if declared.isascii() and declared.isdigit() and (len(declared) > 18 or int(declared) > most):
        raise _too_large(most)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "malformed_body", "The body is compressed. Send it as plain UTF-8.")
    body, chunks = bytearray(), request.stream()
    while True:
        try:
            async with asyncio.timeout(SILENCE_S):
                chunk = await anext(chunks, None)
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, "timeout", f"The body broke off after {len(body):,} bytes.") from None
        if chunk is None:
            return
        if len(body) + len(chunk) > most:
            raise _too_large(most)
        body += chunk
        yield body


async def json_of(request: Request, most: int, parser: Executor) -> tuple[bytes, Any]:
    """Whatever its Content-Type, which `curl -d` gets wrong. No body is an empty object.

    While it is small, what has come is parsed each time that it has doubled, so that a bad start is refused
    early. A large one is parsed once, by `parser`.
    """
    body, checked, declared = bytearray(), 0, request.headers.get("content-length")
    async for body in parts(request, most):
        if (
            len(body) > max(2 * checked, len(BOM_UTF8))
            and checked < _SMALL_BYTES
            and str(len(body)) != declared
        ):
            checked = len(body)
            _parsed(bytes(body[:_SMALL_BYTES]).removeprefix(BOM_UTF8), is_whole=False)
    text = bytes(body).removeprefix(BOM_UTF8) or b"{}"
    if len(text) <= _SMALL_BYTES:
        return text, _parsed(text, is_whole=True)
    body.clear()
    return text, await asyncio.wrap_future(parser.submit(_parsed_if_bounded, text))


def _parsed_if_bounded(text: bytes) -> Any:
    """An empty array takes 3 bytes as text and over 60 as an object, so size alone does not bound memory."""
    if text.count(b"[") + text.count(b"{") > MAX_CONTAINERS and _has_too_many_containers(text):
        raise HttpError(
            413,
            "too_large",
            f"The body has more than {MAX_CONTAINERS:,} arrays and objects, which is the limit. "
            "Send such a value as text, or store it elsewhere and pass a reference.",
        )
    # The parser keeps the GIL, and the collector would take three quarters of its time and find nothing.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return _parsed(text, is_whole=True)
    finally:
        if was_enabled:
            gc.enable()


def _has_too_many_containers(text: bytes) -> bool:
    """Counts the brackets outside strings, a slice at a time so that other threads can run."""
    count, is_in_string, escape = 0, False, b""
    for start in range(0, len(text), _SMALL_BYTES):
        part = (escape + text[start : start + _SMALL_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces, escape = part.split(b'"'), b"\\" if part.endswith(b"\\") else b""
        outside = b"".join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0
        if (count := count + outside.count(b"[") + outside.count(b"{")) > MAX_CONTAINERS:
            return True
    return False


def _parsed(text: bytes, *, is_whole: bool) -> Any:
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
        if is_whole or not _may_go_on(text, str(error)):
            raise HttpError(400, "malformed_body", f"The body is not valid JSON: {error}.") from None
        return None


def _may_go_on(text: bytes, error: str) -> bool:
    if error.startswith("EOF") or (place := _PLACE.search(error)) is None:
        return True
    last_line = len(text) - text.rfind(b"\n") - 1
    return int(place[1]) > text.count(b"\n") and int(place[2]) > last_line - _TOKEN_BYTES


def _too_large(most: int) -> HttpError:
    return HttpError(413, "too_large", f"The body is too large: the limit here is {most:,} bytes.")


T = TypeVar("T")

_DEAF_S = 0.05


async def while_connected(receive: Receive, work: Awaitable[T]) -> T | None:
    """`work` is cancelled if the caller hangs up."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [working]
    try:
        # Most work is done before it is worth listening.
        await asyncio.wait(tasks, timeout=_DEAF_S)
        if not working.done():
            tasks.append(asyncio.ensure_future(hang_up()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        for task in tasks:
            task.cancel()
