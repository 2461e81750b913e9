"""This module decides what a failed model call means for the run, and finds answers that cannot be used."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from agents import Handoff, ItemHelpers, ModelBehaviorError, UserError
from openai import APIStatusError

from orchestrator.integrations import recording
from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.worker.context.control_flow_exceptions import unretryable

# A request that has timed out or has met a lock may succeed later.
_PASSING_STATUSES = 408, 409


@contextmanager
def classified() -> Iterator[None]:
    """Turns a provider's 429 into `RetryAfter`, and flags the errors that a retry would only repeat."""
    try:
        yield
    except APIStatusError as error:
        # OpenAI also sends a 429 when an account has no credit left, and waiting does not end that.
        if error.status_code == 429 and error.code != "insufficient_quota":
            raise recording.retry_after(error.response.headers) from error
        if 400 <= error.status_code < 500 and error.status_code not in _PASSING_STATUSES:
            unretryable(error)
        raise
    except UserError as error:
        raise unretryable(error) from error.__cause__


def require_usable(
    run: AgentRun, output: Sequence[Any], tools: Sequence[Any], schema: Any, handoffs: Sequence[Handoff]
) -> None:
    """Raises `ModelBehaviorError` for an answer on which the SDK would fail, so that it is not stored."""
    handoffs_by_name = {each.tool_name: each for each in handoffs}
    known = {*handoffs_by_name, *(each.name for each in tools), *(["json_tool_call"] if schema else [])}
    for call in (item for item in output if item.type == "function_call"):
        if call.name not in known and run.config.tool_not_found_behavior == "raise_error":
            raise ModelBehaviorError(f"The model called the tool {call.name!r}, which it was not offered.")
        if _needs_arguments(call.name, tools, handoffs_by_name) and not _is_object(call.arguments):
            raise ModelBehaviorError(f"The model called {call.name!r} with arguments that are not JSON.")
    messages = [item for item in output if item.type == "message"]
    is_final = messages and not any(_is_for_the_program(item) for item in output)
    if is_final and schema and not (schema.is_plain_text() or run.handles_invalid_output):
        text = ItemHelpers.extract_text(messages[-1])
        if text and getattr(messages[-1], "phase", None) != "commentary":
            schema.validate_json(text)


def _needs_arguments(name: str, tools: Sequence[Any], handoffs: dict[str, Handoff]) -> bool:
    """Returns whether the SDK would not simply tell the model that a call's arguments are malformed."""
    if handoff := handoffs.get(name):
        return bool(handoff.input_json_schema.get("properties")) and not handoff.failure_error_function
    return any(each.name == name and getattr(each, "needs_approval", False) for each in tools)


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments or "{}"), dict)
    except ValueError:
        return False


def _is_for_the_program(item: Any) -> bool:
    return hasattr(item, "call_id") or item.type == "mcp_approval_request"
