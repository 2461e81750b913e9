"""This module asks a person, through `ctx.ask`, about each tool call that needs an approval."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    RunResult,
    RunResultStreaming,
    RunState,
    ToolApprovalItem,
    ToolOriginType,
)
from agents.function_schema import function_schema
from agents.tool import get_function_tool_origin
from pydantic_core import to_jsonable_python

from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.integrations.openai_agents.wrappers import FunctionWrapper, awaited
from orchestrator.worker.context.control_flow_exceptions import misuse


def wrap_needs_approval(tool: FunctionTool, function: Any) -> None:
    """Makes a tool ask its question where the SDK would interrupt the run, which works in a sub-agent too.

    `function` is the Python function that the tool was made from, if there is one.
    """
    policy: Any = tool.needs_approval
    if policy is not False and type(policy) is not FunctionWrapper:
        is_always = policy is True
        ask = partial(_needs_approval, tool, None if is_always else function)
        tool.needs_approval = FunctionWrapper(_always if is_always else policy, ask)


async def answer_interruptions(run: AgentRun, result: RunResult | RunResultStreaming) -> RunState[Any]:
    """Asks about the calls of other kinds of tool, and returns the state from which the agent goes on."""
    state = result.to_state()
    for item in result.interruptions:
        if item.call_id not in run.tool_calls:
            raise misuse(
                f"The tool {item.name!r} of the sub-agent {item.agent.name!r} needs an approval that cannot "
                "be asked for there. Give the tool to the main agent, or make it a function tool and call "
                "as_tool without run_config=."
            )
        raw = to_jsonable_python(item.raw_item)
        subject = next(
            (raw[name] for name in ("arguments", "action", "operation", "input") if name in raw), raw
        )
        if isinstance(subject, str):
            with suppress(ValueError):
                subject = json.loads(subject)
        if (denial := await _ask(run, item.name, subject)) is None:
            state.approve(item)
        else:
            state.reject(item, rejection_message=denial)
    return state


def origin_of(tool: FunctionTool) -> ToolOriginType | None:
    origin = get_function_tool_origin(tool)
    return origin.type if origin else None


async def _always(*_: Any) -> bool:
    return True


async def _needs_approval(
    tool: FunctionTool,
    function: Any,
    run: AgentRun,
    policy: Any,
    context: RunContextWrapper[Any],
    arguments: dict[str, Any],
    call_id: str,
) -> bool:
    if run.agent is None or call_id not in run.tool_calls:
        return bool(await awaited(policy(context, arguments, call_id)))
    if _reach_unchanged(function, arguments) and not await awaited(policy(context, arguments, call_id)):
        return False
    if (denial := await run.side_by_side(partial(_ask, run, tool.qualified_name, arguments))) is None:
        return False
    if origin_of(tool) is ToolOriginType.MCP:
        # The SDK takes a rejection only with its own request for approval, which it does not show here.
        run.denials[call_id] = denial
        return False
    item = ToolApprovalItem(run.agent, run.tool_calls[call_id], tool_name=tool.name)
    context.reject_tool(item, rejection_message=denial)
    return True


def _reach_unchanged(function: Any, arguments: dict[str, Any]) -> bool:
    """Returns whether the function would get the values that a policy is shown, with nothing converted.

    If it would not, the policy cannot be trusted with the call, and so the SDK wants an approval.
    """
    if function is None:
        return True
    try:
        schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)
        parsed = schema.params_pydantic_model.model_validate(arguments)
    except Exception:
        return False
    return parsed.model_dump(mode="json", by_alias=True) == arguments


async def _ask(run: AgentRun, tool: str | None, subject: Any) -> str | None:
    """Returns None if the call is approved, or else what to tell the model."""
    try:
        answer = await run.ctx.aask(
            f"May the agent call {tool}?",
            subject=subject,
            approvers=run.approvals.approvers,
            timeout=run.approvals.timeout,
        )
    except TimeoutError:
        return "The call was not made, because nobody approved it in time."
    if answer.value:
        return None
    return f"The call was denied: {answer.reason}" if answer.reason else "The call was denied."
