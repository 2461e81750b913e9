"""This module records the calls of LangChain tools, and turns a `@step` into such a tool."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableWithFallbacks
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel, Field, create_model
from pydantic_core import to_json

from orchestrator.errors import DefinitionError, StepFailed, short_repr
from orchestrator.integrations.langgraph.failures import translating_model_errors
from orchestrator.integrations.langgraph.node_calls import aonce, once
from orchestrator.integrations.langgraph.step_nodes import context_for
from orchestrator.integrations.langgraph.threaded_steps import call_step, working
from orchestrator.integrations.langgraph.values import decode, encode
from orchestrator.integrations.recording import arecord, record, running_context
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.context import AttemptContext

if TYPE_CHECKING:
    from langchain.mcp import MCPAdapter

_COPIED_FIELDS = BaseTool.model_fields.keys() - {"callbacks"}


class _Unrecorded(BaseException):
    """This exception takes an interrupt out of a tool's checkpoint, which would store it as a failure."""


class RecordedTool(BaseTool):
    """A `RecordedTool` stands for another tool, and records its calls while it is used inside a run."""

    tool: BaseTool
    # The tool calls a step, which is recorded as a task of its own.
    is_step: bool = False

    # LangGraph finds the arguments to inject in the annotations of these two.
    @property
    def func(self) -> Any:
        return getattr(self.tool, "func", None)

    @property
    def coroutine(self) -> Any:
        return getattr(self.tool, "coroutine", None)

    @property
    def args(self) -> dict[str, Any]:
        return self.tool.args

    @property
    def tool_call_schema(self) -> Any:
        return self.tool.tool_call_schema

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.tool.get_input_schema(config)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (ctx := running_context()) is None:
            return self.tool.invoke(input, config, **kwargs)

        def call() -> Any:
            with _carrying_interrupts(), translating_model_errors():
                return self._encode(self.tool.invoke(input, config, **kwargs))

        with working(ctx), _raising_interrupts():
            identity = self._identify(input)
            return decode(once(identity, call, self._recorder(record, ctx, identity)))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (ctx := running_context()) is None:
            return await self.tool.ainvoke(input, config, **kwargs)

        async def call() -> Any:
            with _carrying_interrupts(), translating_model_errors():
                return self._encode(await self.tool.ainvoke(input, config, **kwargs))

        with _raising_interrupts():
            identity = self._identify(input)
            return decode(await aonce(identity, call, self._recorder(arecord, ctx, identity)))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self.invoke(args[0] if args else kwargs)

    async def _arun(self, *args: Any, **kwargs: Any) -> Any:
        return await self.ainvoke(args[0] if args else kwargs)

    def _identify(self, input: Any) -> Any:
        # A tool call's arguments include injected objects, which cannot be stored.
        if isinstance(input, dict) and input.get("type") == "tool_call":
            return [
                self.name,
                input.get("id") or encode(self._models_arguments(input["args"]), "A tool call"),
            ]
        return [self.name, encode(input, f"The input of tool {self.name!r}")]

    def _models_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: given[name] for name in self.args if name in given}

    def _recorder(self, recorder: Any, ctx: AttemptContext, identity: Any) -> Any:
        return None if self.is_step else partial(recorder, ctx, f"tool {self.name}", identity)

    def _encode(self, result: Any) -> Any:
        return encode(result, f"The result of tool {self.name!r}")


def tool(source: CalledStep[..., Any] | BaseTool, /, **options: Any) -> BaseTool:
    """Returns a LangChain tool that calls a `@step`, with its retries, queue, idempotency key and undo.

    The name, the description and the parameters are the step's, without `ctx`. `options` are the fields of a
    LangChain tool, such as `name`, `description` and `return_direct`. A step that fails for good is undone
    and raises `StepFailed`. With `handle_tool_error=True`, the model is told instead.

    Given a LangChain tool, this returns one whose calls are recorded even if no `ToolNode` makes them.
    """
    if not isinstance(source, CalledStep | BaseTool):
        raise DefinitionError(f"tool() takes a @step or a LangChain tool, not {short_repr(source)}.")
    _check_options(source, options)
    if isinstance(source, BaseTool):
        return _recorded(source.model_copy(update=options) if options else source)
    step, tells_model = source, bool(options.get("handle_tool_error"))
    has_artifact = options.get("response_format") == "content_and_artifact"

    def shown(result: Any) -> Any:
        is_plain = has_artifact or result is None or isinstance(result, str | int | float)
        return result if is_plain else to_json(result).decode()

    @contextmanager
    def reporting_failure() -> Iterator[None]:
        try:
            yield
        except StepFailed as failed:
            if tells_model:
                raise ToolException(failed.error.message) from failed
            raise

    def call(**arguments: Any) -> Any:
        with reporting_failure():
            return shown(call_step(context_for(step), step, arguments))

    async def acall(**arguments: Any) -> Any:
        with reporting_failure():
            return shown(await context_for(step)._step_calls.acall(step, (), arguments))

    fields = {"name": step.name, "description": inspect.getdoc(step.fn) or "", **options}
    fields["args_schema"] = options.get("args_schema") or _schema_of(step)
    return _recorded(StructuredTool(func=call, coroutine=acall, **fields), is_step=True)


async def mcp_tools(adapter: "MCPAdapter") -> list[BaseTool]:
    """Returns the tools of LangChain's `MCPAdapter`. Inside a run, a replay gets the same list."""
    from langchain.mcp import as_langchain_tool
    from mcp.types import Tool

    async def listed() -> list[Any]:
        async with adapter:
            found = await adapter.client.list_tools()
        return [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in found]

    ctx = running_context()
    stored = await (listed() if ctx is None else arecord(ctx, "MCP tools", None, listed))
    return [_recorded(await as_langchain_tool(Tool.model_validate(each), adapter.client)) for each in stored]


def with_recorded_tools(action: Runnable[Any, Any]) -> Runnable[Any, Any]:
    """Returns a node's runnable, or if that is a `ToolNode`, a copy whose tools are recorded."""
    if isinstance(action, RunnableWithFallbacks):
        return action.model_copy(update={"runnable": with_recorded_tools(action.runnable)})
    if isinstance(action, RunnableBinding):
        return action.model_copy(update={"bound": with_recorded_tools(action.bound)})
    if not isinstance(action, ToolNode):
        return action
    # A deep copy binds the node's own methods to the new node. All else that the node refers to is shared.
    shared = {
        id(value): value for value in vars(action).values() if getattr(value, "__self__", None) is not action
    }
    shared[id(action.tools_by_name)] = {name: _recorded(each) for name, each in action.tools_by_name.items()}
    return copy.deepcopy(action, shared)


def _check_options(source: CalledStep[..., Any] | BaseTool, options: dict[str, Any]) -> None:
    kind = type(source) if isinstance(source, BaseTool) else BaseTool
    if unknown := options.keys() - kind.model_fields.keys():
        option, name = min(unknown), options.get("name", source.name)
        problem = f"The tool {name!r} has no option {option!r}."
        if "approval" in option:
            middleware = f"HumanInTheLoopMiddleware({{{name!r}: True}})"
            problem += f" To ask before each call, give the agent middleware=[{middleware}]."
        raise DefinitionError(problem)


def _recorded(inner: BaseTool, *, is_step: bool = False) -> BaseTool:
    if isinstance(inner, RecordedTool):
        return inner
    fields = {name: getattr(inner, name) for name in _COPIED_FIELDS}
    return RecordedTool.model_construct(tool=inner, is_step=is_step, **fields)


def _schema_of(step: CalledStep[..., Any]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, parameter in step._parameters.signature.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                f"Step {step.name!r} cannot be a tool, since a model could not pass {parameter} by name."
            )
        default = Field() if parameter.default is parameter.empty else parameter.default
        fields[name] = step._parameters.type_of(name), default
    return create_model(step.name, **fields)


@contextmanager
def _carrying_interrupts() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, GraphBubbleUp) or is_invalid_resume(error):
            raise _Unrecorded(error) from None
        raise


@contextmanager
def _raising_interrupts() -> Iterator[None]:
    try:
        yield
    except _Unrecorded as carrier:
        raise carrier.args[0] from None
