"""This module decides what a failed model call means for the run, and finds answers that cannot be used."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from agents import Handoff, ItemHelpers, ModelBehaviorError, UserError
from jsonschema import Draft202012Validator
from openai import APIStatusError

from orchestrator.integrations import recording
from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.control_flow_exceptions import unretryable


@contextmanager
def classified() -> Iterator[None]:
    """Turns a provider's 429 into `RetryAfter`, and flags the errors that a retry would only repeat."""
    try:
        yield
    except APIStatusError as error:
        if (pause := rate_limit_of(error)) is not None:
            raise pause from error
        if error.status_code == 429 or recording.is_refusal(error.status_code):
            unretryable(error)
        raise
    except UserError as error:
        raise unretryable(error) from error.__cause__


def rate_limit_of(error: APIStatusError) -> RetryAfter | None:
    """Returns the error to raise if the provider has asked for a pause."""
    # OpenAI also sends a 429 when an account has no credit left, and waiting does not end that.
    is_limit = error.status_code == 429 and error.code != "insufficient_quota"
    return recording.retry_after(error.response.headers) if is_limit else None


def require_usable(
    run: AgentRun, output: Sequence[Any], tools: Sequence[Any], schema: Any, handoffs: Sequence[Handoff]
) -> None:
    """Raises `ModelBehaviorError` for an answer on which the SDK would fail, so that it is not stored."""
    handoffs_by_name = {each.tool_name: each for each in handoffs}
    known = {*handoffs_by_name, *(each.name for each in tools), *(["json_tool_call"] if schema else [])}
    for call in (item for item in output if item.type == "function_call"):
        if call.name not in known and run.config.tool_not_found_behavior == "raise_error":
            raise ModelBehaviorError(f"The model called the tool {call.name!r}, which it was not offered.")
        if (expected := _required_schema(call.name, tools, handoffs_by_name)) and not _fit(
            call.arguments, expected
        ):
            raise ModelBehaviorError(f"The model called {call.name!r} with malformed arguments.")
    messages = [item for item in output if item.type == "message"]
    is_final = messages and not any(_is_for_the_program(item) for item in output)
    if is_final and schema and not (schema.is_plain_text() or run.handles_invalid_output):
        text = ItemHelpers.extract_text(messages[-1])
        if text and getattr(messages[-1], "phase", None) != "commentary":
            schema.validate_json(text)


def _required_schema(name: str, tools: Sequence[Any], handoffs: dict[str, Handoff]) -> dict[str, Any] | None:
    """Returns the schema that a call's arguments must fit, or None if the SDK would just tell the model."""
    if handoff := handoffs.get(name):
        is_required = handoff.input_json_schema.get("properties") and not handoff.failure_error_function
        return handoff.input_json_schema if is_required else None
    is_asked_about = any(each.name == name and getattr(each, "needs_approval", False) for each in tools)
    return {"type": "object"} if is_asked_about else None


def _fit(arguments: str, schema: dict[str, Any]) -> bool:
    try:
        return bool(Draft202012Validator(schema).is_valid(json.loads(arguments or "{}")))
    except ValueError:
        return False


def _is_for_the_program(item: Any) -> bool:
    return hasattr(item, "call_id") or item.type == "mcp_approval_request"
