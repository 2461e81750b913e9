"""Reads a request's body, and refuses a bad one as soon as that shows."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from orchestrator.http.problems import Refusal
from orchestrator.limits import MAX_DEPTH

SILENCE_S = 30.0
_PLACE = re.compile(r"at line (\d+) column (\d+)$")
# An error this near the end of a part may only be that of a token which is cut in two.
_TOKEN_BYTES = 16


async def parts(request: Request, most: int) -> AsyncIterator[bytearray]:
    """All that has come so far, after each chunk."""
    declared = request.headers.get("content-length", "0")
    if declared.isascii() and declared.isdigit() and (len(declared) > 18 or int(declared) > most):
        raise _too_large(most)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "malformed_body", "The body is compressed. Send it as plain UTF-8.")
    body, chunks = bytearray(), request.stream()
    while True:
        try:
            async with asyncio.timeout(SILENCE_S):
                chunk = await anext(chunks, None)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, "timeout", f"The body broke off after {len(body):,} bytes.") from None
        if chunk is None:
            return
        if len(body) + len(chunk) > most:
            raise _too_large(most)
        body += chunk
        yield body


async def json_of(request: Request, most: int) -> tuple[bytes, Any]:
    """Whatever its Content-Type, which `curl -d` gets wrong. No body is an empty object.

    What has come is parsed each time that it has doubled, so all that costs as much as one more parse.
    """
    body, checked, declared = bytearray(), 0, request.headers.get("content-length")
    async for body in parts(request, most):
        if len(body) > max(2 * checked, len(BOM_UTF8)) and str(len(body)) != declared:
            checked = len(body)
            _parsed(bytes(body).removeprefix(BOM_UTF8), is_whole=False)
    text = bytes(body).removeprefix(BOM_UTF8) or b"{}"
    return text, _parsed(text, is_whole=True)


def _parsed(text: bytes, *, is_whole: bool) -> Any:
    if text.lstrip()[:1] not in (b"{", b""):
        raise Refusal(400, "malformed_body", "The body must be a JSON object in UTF-8, and so begin with {.")
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Refusal(
                400, "too_deep", f"The body is nested too deep: the limit is {MAX_DEPTH} levels."
            ) from None
        if is_whole or not _may_go_on(text, str(error)):
            raise Refusal(400, "malformed_body", f"The body is not valid JSON: {error}.") from None
        return None


def _may_go_on(text: bytes, error: str) -> bool:
    if error.startswith("EOF") or (place := _PLACE.search(error)) is None:
        return True
    last_line = len(text) - text.rfind(b"\n") - 1
    return int(place[1]) > text.count(b"\n") and int(place[2]) > last_line - _TOKEN_BYTES


def _too_large(most: int) -> Refusal:
    return Refusal(413, "too_large", f"The body is too large: the limit here is {most:,} bytes.")
