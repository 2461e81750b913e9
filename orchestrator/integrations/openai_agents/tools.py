"""This module records the calls of the tools that run in this process, sub-agents among them."""

from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, get_args, get_origin

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    GuardrailFunctionOutput,
    InputGuardrail,
    LocalShellTool,
    ShellTool,
    Tool,
    ToolOriginType,
    Usage,
)
from agents.tool import resolve_function_tool_failure_error_function, set_function_tool_failure_error_function
from agents.tool_context import ToolContext
from openai import APIStatusError

from orchestrator.integrations import recording
from orchestrator.integrations.openai_agents import approvals, guardrails, model_errors
from orchestrator.integrations.openai_agents.agent_runs import ENGINE_ERRORS, AgentRun, current_run
from orchestrator.integrations.openai_agents.functions import record_function
from orchestrator.integrations.openai_agents.step_tools import STEP
from orchestrator.integrations.openai_agents.wrappers import FunctionWrapper, Wrapper, wrap_function
from orchestrator.worker.context.control_flow_exceptions import misuse

# The attribute of a wrapped tool that holds the Python function which it was made from.
_FUNCTION = "_orchestrator_function"
_KINDS = tuple(get_origin(each) or each for each in get_args(Tool))


def wrap_own(tool: Any) -> None:
    """Wraps one of the tools that an agent lists, so that its calls are recorded."""
    if isinstance(tool, FunctionTool):
        guardrails.wrap_all(tool.tool_input_guardrails, tool.tool_output_guardrails)
        if not hasattr(_function_of(tool), STEP):
            wrap_function(tool, "on_invoke_tool", _call_function_tool)
    elif isinstance(tool, CustomTool):
        wrap_function(tool, "on_invoke_tool", _call_other_tool)
    elif isinstance(tool, ShellTool | LocalShellTool) and tool.executor is not None:
        wrap_function(tool, "executor", _call_other_tool)
    elif isinstance(tool, ApplyPatchTool) and type(tool.editor) is not _RecordedEditor:
        tool.editor = _RecordedEditor(tool.editor)
    elif isinstance(tool, ComputerTool):
        raise misuse(
            "A ComputerTool cannot be replayed, since its screen does not survive a restart. Run its agent "
            "inside a step, with the Runner of the SDK."
        )
    elif not isinstance(tool, _KINDS):
        name = getattr(tool, "name", None) or getattr(tool, "__name__", None)
        raise misuse(
            f"The tool {name!r} is a {type(tool).__module__}.{type(tool).__qualname__}, which the OpenAI "
            "Agents SDK cannot use. For a step, use the tool() of orchestrator.integrations.openai_agents. "
            "For a plain function, use agents.function_tool."
        )


def wrap_offered(tool: Any) -> None:
    """Wraps a tool that a model is about to be offered. An MCP server's tools are recorded by the server."""
    if not isinstance(tool, FunctionTool):
        wrap_own(tool)
        return
    if approvals.origin_of(tool) is ToolOriginType.MCP:
        guardrails.wrap_all(tool.tool_input_guardrails, tool.tool_output_guardrails)
        wrap_function(tool, "on_invoke_tool", _call_mcp_tool)
    else:
        wrap_own(tool)
    approvals.wrap_needs_approval(tool, _function_of(tool))


def _function_of(tool: FunctionTool) -> Any:
    if type(tool.on_invoke_tool) is not FunctionWrapper:
        setattr(tool, _FUNCTION, getattr(tool, "__wrapped__", None))
    return getattr(tool, _FUNCTION, None)


async def _call_mcp_tool(
    _: FunctionTool, run: AgentRun, invoke: Any, context: ToolContext[Any], arguments: str
) -> Any:
    return run.denials.get(context.tool_call_id) or await invoke(context, arguments)


async def _call_function_tool(
    tool: FunctionTool, run: AgentRun, invoke: Any, context: ToolContext[Any], arguments: str
) -> Any:
    if denial := run.denials.get(context.tool_call_id):
        return denial
    label, identity = f"tool {tool.qualified_name}", [run.position, context.tool_call_id]
    if approvals.origin_of(tool) is not ToolOriginType.AGENT_AS_TOOL:
        return await record_function(
            run, label, identity, context.context, partial(invoke, context, arguments)
        )
    call = partial(_noting_failures(tool) or invoke, context, arguments)
    result, usage = await record_function(
        run, label, identity, context.context, partial(_call_sub_agent, context, call)
    )
    context.usage.add(usage)
    return result


def _noting_failures(tool: FunctionTool) -> Any:
    """Returns a function that calls a sub-agent's tool, and keeps a 429 from becoming the tool's result.

    That is needed for a sub-agent with its own `RunConfig`, whose model is not wrapped.
    """
    if (handler := resolve_function_tool_failure_error_function(tool)) is None:
        return None
    watched = copy(tool)

    def note(context: Any, error: Exception) -> Any:
        # The SDK leaves an error's details out of its traces only if it finds its own default handler.
        set_function_tool_failure_error_function(watched, handler)
        found = model_errors.rate_limit_of(error) if isinstance(error, APIStatusError) else error
        if (run := current_run()) is not None and isinstance(found, ENGINE_ERRORS):
            run.failure = run.failure or found
        return handler(context, error)

    set_function_tool_failure_error_function(watched, note)
    return None if type(watched.on_invoke_tool) is FunctionWrapper else watched.on_invoke_tool


async def _call_sub_agent(context: ToolContext[Any], call: Callable[[], Awaitable[Any]]) -> tuple[Any, Usage]:
    """Returns the result of a tool that `Agent.as_tool` has made, and the sub-agent's usage.

    The tool does not expose its agent. However, the agent inherits the `RunConfig`, whose input guardrails
    are given the agent before its first turn.
    """
    run = current_run()
    assert run is not None

    def begin(_: Any, agent: Agent[Any], __: Any) -> GuardrailFunctionOutput:
        run.switch_to(agent)
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    inherited = run.config.input_guardrails or []
    first = InputGuardrail[Any](begin, name="begin recording", run_in_parallel=False)
    context.run_config = replace(run.config, input_guardrails=[first, *inherited])
    total, context.usage = context.usage, Usage()
    try:
        return await call(), context.usage
    finally:
        used, context.usage = context.usage, total
        if not run.position:
            # A sub-agent that has its own `RunConfig` has not been wrapped, and has spent nothing so far.
            for request in used.request_usage_entries:
                recording.spend_usage(run.ctx, request.input_tokens, request.output_tokens)
            # Of a request without usage, nothing is known here but the text that the sub-agent was given.
            for _ in range(used.requests - len(used.request_usage_entries)):
                recording.spend_usage(run.ctx, recording.estimated_tokens(context.tool_arguments), 0)


async def _call_other_tool(tool: Any, run: AgentRun, execute: Any, *args: Any) -> Any:
    # A shell's executor gets a request, and a custom tool gets a context and then its input.
    call_id = getattr(args[0], "tool_call_id", None) or args[0].data.call_id
    return await record_function(
        run, f"tool {tool.name}", [run.position, call_id], None, partial(execute, *args), Exception
    )


class _RecordedEditor(Wrapper):
    """A `_RecordedEditor` records each operation of an `ApplyPatchTool`."""

    def create_file(self, operation: Any) -> Any:
        return _edit(self.__wrapped__.create_file, operation)

    def update_file(self, operation: Any) -> Any:
        return _edit(self.__wrapped__.update_file, operation)

    def delete_file(self, operation: Any) -> Any:
        return _edit(self.__wrapped__.delete_file, operation)


def _edit(method: Any, operation: Any) -> Any:
    if (run := current_run()) is None:
        return method(operation)
    identity = [run.position, operation.type, operation.path]
    return record_function(run, "tool apply_patch", identity, None, partial(method, operation), Exception)
