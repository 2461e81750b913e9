"""This module runs Pydantic AI's durable operations, such as a model's request, as recorded calls."""

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic_ai import ModelResponse, RunContext, RunUsage, TextPart
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerId,
    JournalOperationNamer,
    ModelCompactMessagesId,
    ModelRequestId,
    ToolsetCallToolId,
    ToolsetGetInstructionsId,
    ToolsetGetToolsId,
    ToolsetValidateToolArgumentsId,
    durable_unit_scope,
    record_durable_unit,
)
from pydantic_ai.exceptions import ModelAPIError

from orchestrator.integrations import recording
from orchestrator.integrations.pydantic_ai.agent_runs import AgentRun
from orchestrator.integrations.pydantic_ai.model_errors import restore_http_class
from orchestrator.integrations.pydantic_ai.model_requests import SentRequest, sending

Operation = DurableOperation[Any, Any, Any]
FindRun = Callable[[RunContext[Any]], AgentRun | None]


class RecordingBackend(DurableOperationBackend[None]):
    """A `RecordingBackend` binds one agent's operations. `find_run` returns None outside a run."""

    def __init__(self, find_run: FindRun) -> None:
        self._find_run = find_run

    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        match operation.operation_id:
            case ModelRequestId() | ModelCompactMessagesId():
                return _ModelCall(operation, self._find_run)
            case ToolsetCallToolId():
                return _ToolCall(operation, self._find_run)
            case EventStreamHandlerId():
                return _EventHandlerCall(operation, self._find_run)
        return _RecordedOperation(operation, self._find_run)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return 1 if (ctx := recording.running_context()) is None else ctx.fence


class _RecordedOperation(BoundDurableOperation[Any, Any, Any]):
    """A `_RecordedOperation` stores only the result, since the parameters hold the whole conversation."""

    def __init__(self, operation: Operation, find_run: FindRun) -> None:
        self._operation, self._find_run = operation, find_run

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        run_context = params.ctx if hasattr(params, "ctx") else params.run_context
        if (run := self._find_run(run_context)) is None:
            return await self._operation.handler(params)
        has_run = False

        async def call() -> Any:
            nonlocal has_run
            has_run = True
            with durable_unit_scope():
                return await self._execute(run, params)

        try:
            stored = await self._record(run, params, [run_context.run_step, run_context.tool_call_id], call)
        except ModelAPIError as error:
            if not has_run:
                restore_http_class(error)
            raise
        finally:
            record_durable_unit(executed=has_run)
        return self._load(stored, run_context)

    async def _record(
        self, run: AgentRun, params: Any, place: Any, call: Callable[[], Awaitable[Any]]
    ) -> Any:
        return await run.record(self._label(run, params), place, call)

    async def _execute(self, run: AgentRun, params: Any) -> Any:
        return self._operation.result_codec.dump(await self._operation.handler(params))

    def _load(self, stored: Any, run_context: RunContext[Any]) -> Any:
        return self._operation.result_codec.load(stored)

    def _label(self, run: AgentRun, params: Any) -> str:
        """Returns what the run's history calls this operation. This is a stored format."""
        match operation_id := self._operation.operation_id:
            case ModelRequestId():
                return f"model {run.agent}"
            case ToolsetCallToolId():
                return f"tool {params.name}"
            case ToolsetValidateToolArgumentsId():
                return f"arguments of {params.name}"
            case ToolsetGetToolsId():
                return f"tools of {operation_id.toolset_id}"
            case ToolsetGetInstructionsId():
                return f"instructions of {operation_id.toolset_id}"
            case CapabilityOperationId():
                return f"{operation_id.capability_id}.{operation_id.operation}"
        return JournalOperationNamer(run.agent).operation_name(operation_id)


class _ModelCall(_RecordedOperation):
    """A `_ModelCall` also spends the usage, and writes the text of an answer that is not streamed."""

    async def _record(
        self, run: AgentRun, params: Any, place: Any, call: Callable[[], Awaitable[Any]]
    ) -> Any:
        if isinstance(self._operation.operation_id, ModelRequestId):
            return await run.record_answer(self._label(run, params), params, call)
        return await super()._record(run, params, place, call)

    async def _execute(self, run: AgentRun, params: Any) -> Any:
        await recording.arequire_budget(run.ctx)
        operation_id = self._operation.operation_id
        is_request = isinstance(operation_id, ModelRequestId)
        request = SentRequest(run.ctx, params if is_request else params.request_context)
        token = sending.set(request)
        try:
            result = await self._operation.handler(params)
        except BaseException as error:
            request.spend_failure(error)
            raise
        finally:
            sending.reset(token)
        response = result if isinstance(result, ModelResponse) else result.response
        request.spend(response)
        if isinstance(operation_id, ModelRequestId) and operation_id.streaming:
            request.require_whole(response)
        elif is_request:
            run.write("".join(part.content for part in response.parts if isinstance(part, TextPart)))
        return self._operation.result_codec.dump(result)


class _ToolCall(_RecordedOperation):
    """A `_ToolCall` also stores what the tool adds to `ctx.usage`, as a sub-agent does, for later passes."""

    async def _execute(self, run: AgentRun, params: Any) -> Any:
        # With a copy, the usage of concurrent tool calls stays apart.
        before, usage = copy(params.ctx.usage), copy(params.ctx.usage)
        stored = {
            "result": await super()._execute(run, replace(params, ctx=replace(params.ctx, usage=usage)))
        }
        return stored if usage == before else stored | {"usage": JSON_CODEC.dump(RunUsage, usage - before)}

    def _load(self, stored: Any, run_context: RunContext[Any]) -> Any:
        if "usage" in stored:
            run_context.usage.incr(JSON_CODEC.load(RunUsage, stored["usage"]))
        return super()._load(stored["result"], run_context)


class _EventHandlerCall(_RecordedOperation):
    """An `_EventHandlerCall` gives one event to the user's handler.

    A replay may make a new call before it gets here, since an unfinished tool may have emitted the event.
    """

    async def _record(
        self, run: AgentRun, params: Any, place: Any, call: Callable[[], Awaitable[Any]]
    ) -> Any:
        identity = [run.key, place, getattr(params.event, "tool_call_id", None)]
        name = run.ctx._calls.names.by_identity(f"event {params.event.event_kind}", identity)
        return await run.ctx.acheckpoint(name, call, Any)
