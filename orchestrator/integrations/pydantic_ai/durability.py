"""This module defines `SagaDurability`, the capability that makes a Pydantic AI agent durable."""

import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from datetime import datetime
from typing import Any
from uuid import UUID

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelResponse,
    ModelSettings,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolDenied,
    UnexpectedModelBehavior,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    HandleDeferredToolCalls,
    WrapModelRequestHandler,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelResolutionContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import AgentDepsT

from orchestrator.durations import Duration, seconds
from orchestrator.errors import InvalidInput
from orchestrator.integrations import recording
from orchestrator.integrations.pydantic_ai.agent_runs import DEFAULT_STREAM, AgentRun
from orchestrator.integrations.pydantic_ai.backend import RecordingBackend
from orchestrator.integrations.pydantic_ai.external_events import SignalWaiter
from orchestrator.integrations.pydantic_ai.model_errors import as_retry_after, cannot_succeed
from orchestrator.integrations.pydantic_ai.model_requests import sending
from orchestrator.integrations.pydantic_ai.model_slots import ModelSlots
from orchestrator.limits import check_name, check_names
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import (
    Continued,
    StoredDataMismatch,
    Suspended,
    unretryable,
)

# The name that the running model request's model was built from, if any, and that model.
_requested: ContextVar[tuple[str | None, Model | None]] = ContextVar("requested_model", default=(None, None))


def _unstorable(error: Exception) -> BaseException:
    return unretryable(InvalidInput(f"The result of an agent's call cannot be stored as JSON: {error}"))


class SagaDurability(BaseDurabilityCapability[AgentDepsT]):
    """This capability records an agent's model calls and tool calls while it runs in a workflow or a step.

    The model's text goes to the run's stream that is named `stream`. A tool call that needs approval becomes
    a question to `approvers`, and is denied if nobody answers within `approval_timeout`. `name` stands for
    the agent in the run's history, and defaults to the agent's own. `models` and `event_stream_handler` are
    as for Pydantic AI's other durability capabilities. Outside a run, the capability records nothing.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="saga-orchestrator",
        durable_unit_noun="recorded call",
        durable_container_noun="run",
        codec=JSON_CODEC,
        serialization_failure=_unstorable,
        # Each recorded call connects to its MCP server, so a replay connects to none.
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-never", "dynamic": "enter-never"},
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(Suspended, Continued),
        nondeterminism_error_types=(StoredDataMismatch,),
    )

    def __init__(
        self,
        *,
        stream: str | None = DEFAULT_STREAM,
        approvers: Iterable[str] | None = None,
        approval_timeout: Duration | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=self._handle_events, name=name)
        self._stream = None if stream is None else check_name(stream, "A stream's name")
        self._approvers = None if approvers is None else check_names(approvers, "An approver")
        self._timeout_s = None if approval_timeout is None else seconds(approval_timeout, "approval_timeout")
        self._users_handler = event_stream_handler
        self._model_slots = ModelSlots(self.register_model)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        own = copy(self)
        own.name = self.name or agent.name or "agent"
        if _has_background_tools(agent):
            # That capability refuses an engine with control flow errors, lest a wait cancel its calls. Here
            # a function is suspended only after its calls have been stored.
            vars(own)["engine_spec"] = replace(self.engine_spec, control_flow_error_types=())
        return super(SagaDurability, own).for_agent(agent)

    def get_ordering(self) -> CapabilityOrdering:
        # The agent's own handlers get an approval before it becomes a question.
        ordering = super().get_ordering()
        return replace(ordering, wrapped_by=(*ordering.wrapped_by, HandleDeferredToolCalls))

    @property
    def in_durable_context(self) -> bool:
        return recording.running_context() is not None

    def get_durable_operation_backend(self) -> RecordingBackend:
        return RecordingBackend(self._agent_run)

    def get_default_run_id(self) -> str | None:
        if (ctx := recording.running_context()) is None:
            return None
        numbered = ctx._calls.names.by_identity("agent run", self.name)
        return str(UUID(digest(ctx.idempotency_key, numbered), version=4))

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if (run := self._agent_run(ctx)) is None:
            return await handler()
        try:
            with run.held_models, replay_scope():
                self._hold(ctx, ctx.model)
                result = await super().wrap_run(ctx, handler=handler)
        finally:
            _agent_runs_of(run.ctx).pop((self.name, ctx.run_id), None)
        run.raise_engine_error()
        _fix_timestamps(result.new_messages())
        return result

    async def on_run_error(self, ctx: RunContext[AgentDepsT], *, error: BaseException) -> AgentRunResult[Any]:
        """Converts an error only as it leaves the agent, so the agent's fallbacks and retries come first."""
        if isinstance(error, Exception) and (run := self._agent_run(ctx)) is not None:
            run.raise_engine_error()
            if pause := as_retry_after(error):
                raise pause from error
            if cannot_succeed(error):
                unretryable(error)
            elif isinstance(error, UnexpectedModelBehavior):
                await run.reject_last_answer(error)
        raise error

    # Models

    async def wrap_model_request(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        self._hold(ctx, request_context.model)
        token = _requested.set((ctx.model_id, ctx.model if isinstance(ctx.model, Model) else None))
        try:
            return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)
        finally:
            _requested.reset(token)

    async def resolve_model_id(
        self, ctx: ModelResolutionContext[AgentDepsT], *, model_id: str
    ) -> Model | None:
        """Gives a recorded call the model that the agent run has built, and so its open connections."""
        requested_id, model = _requested.get()
        if model_id == requested_id and ctx.agent is self.agent and self.in_durable_unit:
            return model
        return await super().resolve_model_id(ctx, model_id=model_id)

    async def resolve_model_settings(
        self, ctx: ModelResolutionContext[AgentDepsT], *, model: Model
    ) -> ModelSettings | None:
        return None if (request := sending.get()) is None else request.settings_for(model)

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._hold(ctx, _innermost(request_context.model))
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._hold(ctx, _innermost(request_context.model))
        return await super().prepare_model_request(ctx, request_context)

    def _hold(self, ctx: RunContext[AgentDepsT], model: object) -> None:
        """Registers a model that the agent run or one of its hooks has chosen, until that agent run ends."""
        if not isinstance(model, Model) or self.agent is None or model is self.agent.model:
            return
        if (run := self._agent_run(ctx)) is not None:
            run.held_models.enter_context(self._model_slots.holding(model))

    # Waits

    async def durable_sleep(self, seconds: float) -> None:
        ctx = recording.running_context()
        await (asyncio.sleep(seconds) if ctx is None else ctx.asleep(seconds))

    def external_event_waiter(self) -> SignalWaiter | None:
        return None if (ctx := recording.running_context()) is None else SignalWaiter(ctx)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Asks about all the calls that need approval at once, each in a question of its own."""
        if not requests.approvals or (run := self._agent_run(ctx)) is None:
            return None
        results = DeferredToolResults()

        async def ask(call: ToolCallPart) -> None:
            call_id = call.tool_call_id
            try:
                answer = await run.ctx.aask(
                    f"May the agent call {call.tool_name}?",
                    subject=call.args_as_dict(),
                    approvers=self._approvers,
                    timeout=self._timeout_s,
                )
            except TimeoutError:
                results.approvals[call_id] = ToolDenied("Nobody approved the tool call in time.")
            else:
                denial = ToolDenied(f"The tool call was denied. {answer.reason}".strip())
                results.approvals[call_id], results.answered_by[call_id] = answer.value or denial, answer.by

        async with run.calling():
            await asyncio.gather(*map(ask, requests.approvals))
        return requests.build_results(approvals=results.approvals, answered_by=results.answered_by)

    # Streams

    @property
    def has_wrap_run_event_stream(self) -> bool:
        # If this is true, every request is streamed, which not every model supports.
        return self._users_handler is not None

    def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        return stream if self._users_handler is None else super().wrap_run_event_stream(ctx, stream=stream)

    async def _handle_events(
        self, ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent], /
    ) -> None:
        """Writes a streamed answer's text as it comes, and passes each event on to the user's handler."""
        # The base class calls this on the capability that the user made, and not on the agent's copy of it.
        durability = self.from_run_context(ctx)
        run = None if durability is None else durability._agent_run(ctx)

        async def written() -> AsyncIterator[AgentStreamEvent]:
            async for event in events:
                if run and isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    run.write(event.part.content)
                elif run and isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    run.write(event.delta.content_delta)
                yield event

        remaining = written()
        if self._users_handler is not None:
            await self._users_handler(ctx, remaining)
        async for _ in remaining:
            pass

    def _agent_run(self, run_context: RunContext[Any]) -> AgentRun | None:
        """Returns the pass's state for the agent run that `run_context` belongs to, or None outside a run."""
        if (ctx := recording.running_context()) is None:
            return None
        runs = _agent_runs_of(ctx)
        if (key := (self.name, run_context.run_id)) not in runs:
            runs[key] = AgentRun(ctx, self.name, run_context.prompt, self._stream)
        return runs[key]


def _innermost(model: Model) -> Model:
    """Returns the model inside any wrappers, such as the one that records its requests."""
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def _agent_runs_of(ctx: AttemptContext) -> dict[tuple[str, str | None], AgentRun]:
    """Returns a pass's unfinished agent runs, by agent and id. They are kept on `ctx`, and so end with it."""
    runs: dict[tuple[str, str | None], AgentRun] = vars(ctx).setdefault("_pydantic_ai_runs", {})
    return runs


def _has_background_tools(agent: AbstractAgent[Any, Any]) -> bool:
    """Returns whether the agent has the `BackgroundTools` capability of the package pydantic-ai-harness."""
    if (module := sys.modules.get("pydantic_ai_harness.background_tools")) is None:
        return False
    found: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(found.append)
    return any(isinstance(each, module.BackgroundTools) for each in found)


def _fix_timestamps(messages: list[ModelMessage]) -> None:
    """Gives each request the recorded time of the nearest response, in place of the time of this pass.

    The messages are then the same in every pass, so a workflow can give them to a step.
    """
    responses = [each for each in messages if isinstance(each, ModelResponse)]
    when: datetime | None = responses[-1].timestamp if responses else None
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            when = message.timestamp
        elif when is not None:
            for each in (message, *message.parts):
                if hasattr(each, "timestamp"):
                    each.timestamp = when
