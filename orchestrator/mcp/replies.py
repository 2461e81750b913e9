"""This module keeps the replies of MCP tools small, and adds advice for the model to their errors."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from anyio import to_thread
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent
from pydantic_core import from_json, to_json

from orchestrator.app.authorization import Access
from orchestrator.coordination.decisions.commands import is_late
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.errors import Conflict, LeaseLost, OrchestratorError, StoreError
from orchestrator.limits import storable
from orchestrator.mcp.authorization import CallerResolver, check_permission
from orchestrator.queries.run_status import RunStatus
from orchestrator.saga.fact import Fact

MAX_REPLY_CHARS = 8_000
# A large value is read in parts of this size. A part still fits in a reply after it is escaped as JSON.
_PART_CHARS = 3_000
MAX_ERROR_CHARS = 2_000
_MAX_STALE_FACTS = 10
_ADVICE: dict[type, str] = {
    LeaseLost: "The task is no longer yours. Do nothing more for it, and call claim_task.",
    StoreError: "Try the same call again in a moment.",
}


def wrap_tool(tool: Callable[..., Any], callers: CallerResolver) -> Callable[..., Any]:
    """Wraps an MCP tool's method, so that it checks the caller's permissions and limits its reply's size."""

    @wraps(tool)
    async def reply(**arguments: Any) -> CallToolResult:
        try:
            result = await _call_tool(tool, callers.access(arguments["ctx"]), arguments)
        except OrchestratorError as error:
            raise ToolError(
                f"{storable(str(error), MAX_ERROR_CHARS // 2)} {_advice(error)}".strip()
            ) from None
        truncated = _truncate_fields(result)
        return CallToolResult(
            content=[TextContent(type="text", text=_json_text(truncated))], structured_content=truncated
        )

    return reply


async def _call_tool(tool: Callable[..., Any], access: Access, arguments: dict[str, Any]) -> Any:
    check_permission(tool, access)
    try:
        if inspect.iscoroutinefunction(tool):
            return await tool(**arguments)
        return await to_thread.run_sync(partial(tool, **arguments))
    except Conflict as conflict:
        await to_thread.run_sync(access.check_conflict, conflict)
        raise


def value_part(value: Any, offset: int) -> dict[str, Any]:
    """Returns a small value whole. For a large value, returns the part of its JSON text from `offset`."""
    text = _json_text(value)
    if len(text) <= _PART_CHARS and not offset:
        return {"value": value}
    end = offset + _PART_CHARS
    return {
        "json_part": text[offset:end],
        "total_chars": len(text),
        "next_offset": end if end < len(text) else None,
    }


def _truncate_fields(reply: dict[str, Any]) -> dict[str, Any]:
    """Shrinks a reply to `MAX_REPLY_CHARS`.

    The largest fields are replaced by the start of their JSON text, and the field `cut` lists them.
    """
    plain: dict[str, Any] = from_json(to_json(reply))
    texts, keep = {name: _json_text(value) for name, value in plain.items()}, MAX_REPLY_CHARS // 2
    while len(_json_text(plain)) > MAX_REPLY_CHARS:
        cut = [name for name, text in texts.items() if len(text) > keep]
        plain |= {name: texts[name][:keep] for name in cut} | {
            "cut": {name: len(texts[name]) for name in cut}
        }
        keep //= 2
    return plain


def _json_text(value: Any) -> str:
    return to_json(value).decode()


def _advice(error: OrchestratorError) -> str:
    """Returns a sentence that tells the model what to do after `error`, or an empty string."""
    if is_late(error):
        return "Your task has not failed. Call read_decision to see the outcome, and carry on."
    if not isinstance(error, Conflict):
        return next((advice for kind, advice in _ADVICE.items() if isinstance(error, kind)), "")
    current = error.current
    if isinstance(current, Fact):
        return (
            f"Call read_fact with key {current.key!r}, work your value out again from what it has, and call "
            "write_fact with the version that you read."
        )
    if isinstance(current, RunStatus):
        return f"Call read_brief with run_id {current.id!r} to see its status."
    if isinstance(current, DecisionStatus):
        return f"Call read_decision with decision_id {current.id!r} to see its status."
    if isinstance(current, dict):
        versions = ", ".join(
            f"{key[:80]!r} (now version {fact.version})"
            for key, fact in list(current.items())[:_MAX_STALE_FACTS]
        )
        return (
            f"You still hold the task. Call read_fact again for {versions}, rework your result, "
            "and complete it again."
        )
    return ""
