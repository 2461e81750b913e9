"""This module has the `Runner` that takes the place of the SDK's, and records an agent's calls in a run."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from inspect import signature
from typing import Any, TypeVar, Unpack, cast

import agents
from agents import (
    Agent,
    ModelTimeoutError,
    RunConfig,
    RunResult,
    RunResultStreaming,
    RunState,
    TResponseInputItem,
    UserError,
)
from agents.run_config import RunOptions
from pydantic_core import to_jsonable_python

from orchestrator.async_wrappers import current_task
from orchestrator.durations import Duration, seconds
from orchestrator.errors import StepFailed
from orchestrator.integrations import recording
from orchestrator.integrations.openai_agents import agent_wrapping, approvals
from orchestrator.integrations.openai_agents.agent_runs import AgentRun, Approvals, current_run
from orchestrator.integrations.openai_agents.blocking import run_on_worker_loop
from orchestrator.integrations.openai_agents.sessions import RecordedSession
from orchestrator.integrations.openai_agents.wrappers import Wrapper
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.worker.asyncio_timers import PACKAGES_WITH_REAL_TIMERS
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import misuse, validating

# The SDK sets a timer for each event of a stream, and as it cancels tools, so a replay would set others.
PACKAGES_WITH_REAL_TIMERS.add(agents.__name__)

T = TypeVar("T")
Input = str | list[TResponseInputItem] | RunState[T]

_OWN_OPTIONS = "stream", "approvers", "approval_timeout"
# `run_streamed` takes these by position too.
_STREAMED_PARAMETERS = list(signature(agents.Runner.run_streamed).parameters)[2:]
_UNREAD = (
    "The events of Runner.run_streamed were never read, so its agent has not finished. Write `async for "
    "event in result.stream_events()`, or use `await Runner.run(...)`."
)


class Options(RunOptions[T], total=False):
    """`Options` are the keywords of the SDK's `Runner`, and three more."""

    # The name of the run's stream that gets the model's text, or None for no stream.
    stream: str | None
    # Who may approve a tool call, and after how long without an answer the call is denied.
    approvers: Sequence[str] | None
    approval_timeout: Duration | None


class Runner:
    """This `Runner` has the methods of the SDK's, and makes an agent durable inside a workflow or a step.

    There, it records each call of a model, a tool, a guardrail, an MCP server or a session, and it asks for
    approvals through `ctx.ask`. Anywhere else, it only calls the SDK's `Runner`.
    """

    @classmethod
    async def run(cls, starting_agent: Agent[T], input: Input[T], **options: Unpack[Options[T]]) -> RunResult:
        """Runs an agent until it has its final output."""
        if (ctx := recording.running_context()) is None:
            return await agents.Runner.run(starting_agent, input, **_for_sdk(options))
        return await _Loop(ctx, starting_agent, input, options).run(input)

    @classmethod
    def run_sync(cls, starting_agent: Agent[T], input: Input[T], **options: Unpack[Options[T]]) -> RunResult:
        """Does what `run` does, for a function that is not async."""
        if (ctx := recording.running_context()) is None:
            return agents.Runner.run_sync(starting_agent, input, **_for_sdk(options))
        if current_task() is not None:
            raise misuse("Runner.run_sync would block the event loop. Write `await Runner.run(...)`.")
        return run_on_worker_loop(ctx, cls.run(starting_agent, input, **options))

    @classmethod
    def run_streamed(
        cls, starting_agent: Agent[T], input: Input[T], *more: Any, **options: Unpack[Options[T]]
    ) -> RunResultStreaming:
        """Starts an agent whose text reaches the run's stream, and `stream_events`, as it is generated."""
        if (ctx := recording.running_context()) is None:
            return agents.Runner.run_streamed(starting_agent, input, *more, **_for_sdk(options))
        given = dict(zip(_STREAMED_PARAMETERS, more, strict=False), **options)
        return cast(RunResultStreaming, _StreamedResult(_Loop(ctx, starting_agent, input, given), input))


class _Loop:
    """A `_Loop` runs the SDK's loop for one call of `Runner`, and resumes it after each interruption."""

    def __init__(self, ctx: AttemptContext, agent: Agent[Any], input: Input[Any], options: Any) -> None:
        given, outer = options.get("run_config") or {}, current_run()
        config = agent_wrapping.wrapped_config(RunConfig(**given) if isinstance(given, dict) else given)
        self._owns_provider = isinstance(given, dict) and "model_provider" not in given
        inherited = outer.approvals if outer else Approvals()
        approvers = options.get("approvers", inherited.approvers)
        if (timeout := options.get("approval_timeout", inherited.timeout)) is not None:
            with validating():
                seconds(timeout, "approval_timeout")
        self._agent = agent
        self.state = AgentRun(
            ctx,
            config,
            Approvals(approvers, timeout),
            agent_wrapping.wrap_agent,
            identity=digest(agent.name, None if isinstance(input, RunState) else to_jsonable_python(input)),
            # What a tool or a guardrail asks another agent is no part of the answer.
            stream=options.get("stream", None if outer else "output"),
            handles_invalid_output="invalid_final_output" in (options.get("error_handlers") or ()),
        )
        if self.state.stream is not None:
            # This refuses a bad name before a model's answer has been paid for.
            ctx.stream(self.state.stream)
        self._options: dict[str, Any] = _for_sdk(options) | {"run_config": config}
        if (session := options.get("session")) is not None:
            self._options["session"] = RecordedSession(self.state, session)
        self.state.switch_to(agent)
        if isinstance(input, RunState):
            agent_wrapping.wrap_resumed(agent, input)

    async def run(self, input: Input[Any]) -> RunResult:
        try:
            while True:
                async with self.raising_failure():
                    with self.state.as_current():
                        result = await agents.Runner.run(self._agent, input, **self._options)
                if not result.interruptions:
                    await self._write_held_text()
                    return result
                input = await self.resume(result)
        finally:
            await self.close()

    def start_streaming(self, input: Input[Any]) -> RunResultStreaming:
        with self.state.as_current():
            return agents.Runner.run_streamed(self._agent, input, **self._options)

    async def resume(self, result: RunResult | RunResultStreaming) -> RunState[Any]:
        # The state has the context, with the approvals in it.
        self._options.pop("context", None)
        return await approvals.answer_interruptions(self.state, result)

    async def close(self) -> None:
        if self._owns_provider:
            await self.state.config.model_provider.aclose()

    @asynccontextmanager
    async def raising_failure(self) -> AsyncIterator[None]:
        """Raises a recorded call's error as itself, whatever the SDK has made of it."""
        failure: BaseException | None = None
        try:
            yield
        except ModelTimeoutError as error:
            # The SDK has cancelled the call from outside. Only an error that leaves a call is retried.
            await self.state.record("model timeout", self.state.position, partial(_raise_timeout, error))
        except Exception as error:
            is_steps = isinstance(error, UserError) and isinstance(error.__cause__, StepFailed)
            failure = self.state.failure or (error.__cause__ if is_steps else None)
            if failure is None:
                raise
        if failure := failure or self.state.failure:
            raise failure

    async def _write_held_text(self) -> None:
        run = self.state

        async def write() -> None:
            for text in run.held_text or ():
                run.ctx.stream(cast(str, run.stream)).write(text)

        if run.held_text and run.stream is not None:
            await run.record("answer", run.position, write)


class _StreamedResult(Wrapper):
    """A `_StreamedResult` stands for the latest `RunResultStreaming` of a `_Loop`."""

    _loop: _Loop = cast(_Loop, None)
    _is_read = False

    def __init__(self, loop: _Loop, input: Input[Any]) -> None:
        super().__init__(loop.start_streaming(input))
        self._loop = loop
        loop.state.ctx._calls.unawaited.unread[loop] = _UNREAD
        if (task := current_task()) is not None:
            task.add_done_callback(self._stop_if_left)

    @property
    def final_output(self) -> Any:
        self._require_read()
        return self.__wrapped__.final_output

    def final_output_as(self, *args: Any, **kwargs: Any) -> Any:
        self._require_read()
        return self.__wrapped__.final_output_as(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self._loop.state.ctx._calls.unawaited.unread.pop(self._loop, None)
        self.__wrapped__.cancel(*args, **kwargs)

    def _require_read(self) -> None:
        if not self._is_read:
            self.__wrapped__.cancel()
            raise misuse(_UNREAD)

    def _stop_if_left(self, _: Any) -> None:
        """Stops an agent that has outlived its workflow or step, since nothing would record its calls."""
        if self._loop.state.ctx._state.has_reported and not self.__wrapped__.is_complete:
            self.__wrapped__.cancel()

    async def stream_events(self) -> AsyncIterator[Any]:
        self._is_read = True
        self._loop.state.ctx._calls.unawaited.unread.pop(self._loop, None)
        try:
            while True:
                async with self._loop.raising_failure(), aclosing(self.__wrapped__.stream_events()) as events:
                    async for event in events:
                        yield event
                if not self.__wrapped__.interruptions:
                    return
                self.__wrapped__ = self._loop.start_streaming(await self._loop.resume(self.__wrapped__))
        finally:
            await self._loop.close()


async def _raise_timeout(error: ModelTimeoutError) -> None:
    # This cause tells the engine that its retry must make the cancelled call again.
    raise error from asyncio.CancelledError()


def _for_sdk(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
