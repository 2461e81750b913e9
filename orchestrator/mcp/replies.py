"""Keeps a tool's answers small, and turns its refusals into advice."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from anyio import to_thread
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent
from pydantic_core import from_json, to_json

from orchestrator.app.access import Access
from orchestrator.coordination.decisions.commands import is_late
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.errors import Conflict, LeaseLost, OrchestratorError, StoreError
from orchestrator.limits import storable
from orchestrator.mcp import access as mcp_access
from orchestrator.mcp.access import Identity
from orchestrator.queries.run_status import RunStatus
from orchestrator.saga.fact import Fact

MAX_CHARS = 8_000
# Of a value that is read in parts. Escaped once more, it still fits.
PART_CHARS = 3_000
MAX_ERROR_CHARS = 2_000
_MAX_STALE = 10
_ADVICE: dict[type, str] = {
    LeaseLost: "The task is no longer yours. Do nothing more for it, and call claim_task.",
    StoreError: "Try the same call again in a moment.",
}


def replying(tool: Callable[..., Any], identity: Identity) -> Callable[..., Any]:
    """`tool` gives a dict."""

    @wraps(tool)
    async def reply(**arguments: Any) -> CallToolResult:
        try:
            given = await _call(tool, identity.access(arguments["ctx"]), arguments)
        except OrchestratorError as error:
            raise ToolError(
                f"{storable(str(error), MAX_ERROR_CHARS // 2)} {_advice(error)}".strip()
            ) from None
        fitted = _fitted(given)
        return CallToolResult(
            content=[TextContent(type="text", text=_text(fitted))], structured_content=fitted
        )

    return reply


async def _call(tool: Callable[..., Any], access: Access, arguments: dict[str, Any]) -> Any:
    mcp_access.admit(tool.__name__, access)
    try:
        if inspect.iscoroutinefunction(tool):
            return await tool(**arguments)
        return await to_thread.run_sync(partial(tool, **arguments))
    except Conflict as conflict:
        await to_thread.run_sync(access.check_conflict, conflict)
        raise


def part(value: Any, offset: int) -> dict[str, Any]:
    """A small value whole, and a large one as a part of its JSON text."""
    text = _text(value)
    if len(text) <= PART_CHARS and not offset:
        return {"value": value}
    end = offset + PART_CHARS
    return {
        "json_part": text[offset:end],
        "total_chars": len(text),
        "next_offset": end if end < len(text) else None,
    }


def _fitted(answer: dict[str, Any]) -> dict[str, Any]:
    """The largest fields give way to the start of their JSON, and are named in `cut`."""
    plain: dict[str, Any] = from_json(to_json(answer))
    texts, keep = {name: _text(value) for name, value in plain.items()}, MAX_CHARS // 2
    while len(_text(plain)) > MAX_CHARS:
        cut = [name for name, text in texts.items() if len(text) > keep]
        plain |= {name: texts[name][:keep] for name in cut} | {
            "cut": {name: len(texts[name]) for name in cut}
        }
        keep //= 2
    return plain


def _text(value: Any) -> str:
    return to_json(value).decode()


def _advice(error: OrchestratorError) -> str:
    if is_late(error):
        return "That is no failure of your task. Call read_decision to see how it stands, and carry on."
    if not isinstance(error, Conflict):
        return next((advice for kind, advice in _ADVICE.items() if isinstance(error, kind)), "")
    current = error.current
    if isinstance(current, Fact):
        return (
            f"Call read_fact with key {current.key!r}, work your value out again from what it has, and call "
            "write_fact with the version that you read."
        )
    if isinstance(current, RunStatus):
        return f"Call read_brief with run_id {current.id!r} to see the run as it is."
    if isinstance(current, DecisionStatus):
        return f"Call read_decision with decision_id {current.id!r} to see how it stands."
    if isinstance(current, dict):
        versions = ", ".join(
            f"{key[:80]!r} (now version {fact.version})" for key, fact in list(current.items())[:_MAX_STALE]
        )
        return (
            f"You still hold the task. Call read_fact again for {versions}, rework your result, "
            "and complete it again."
        )
    return ""
