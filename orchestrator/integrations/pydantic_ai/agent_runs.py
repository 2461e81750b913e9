"""This module keeps what one pass of a workflow or a step knows about each `agent.run` that it has begun."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ModelResponse, RetryFeedbackPart, UnexpectedModelBehavior
from pydantic_ai.durable_exec import ModelRequestParams

from orchestrator.errors import BudgetExceeded, LeaseLost
from orchestrator.integrations import recording
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import is_unretryable

DEFAULT_STREAM = "output"
_BETWEEN_ANSWERS = "\n\n"

# These errors are for the engine, so no hook of the agent may recover from them or show them to the model.
_ENGINE_ERRORS = RetryAfter, BudgetExceeded, LeaseLost

# The agent run whose model call or tool call the running code is inside.
_calling: "ContextVar[AgentRun | None]" = ContextVar("calling_agent_run", default=None)


class AgentRun:
    """An `AgentRun` makes the recorded calls of one `agent.run`, under names that no other one uses."""

    def __init__(
        self, ctx: AttemptContext, agent: str, prompt: str | Sequence[object] | None, stream: str | None
    ) -> None:
        self.ctx, self.agent, prompt = ctx, agent, prompt or ()
        texts = [prompt] if isinstance(prompt, str) else [each for each in prompt if isinstance(each, str)]
        # Concurrent runs of one agent differ by their prompts, or else by the order in which they began.
        self.key = ctx._calls.names.by_identity(f"agent {agent}", texts)
        # A sub-agent's answer is a tool's result, and no part of the run's output.
        is_sub_agent = (outer := _calling.get()) is not None and outer.ctx is ctx
        self.stream = None if is_sub_agent and stream == DEFAULT_STREAM else stream
        # The name of the model's latest recorded call, and the step and the attempt that it answered.
        self._last_model_call: str | None = None
        self._last_request = -1, 0
        # The model's recorded calls whose text is in the stream.
        self._shown_calls: set[str | None] = set()
        # What goes before the next text of the answer that is being written, and whether it has any text yet.
        self._prefix, self._has_written = "", False
        self.held_models = ExitStack()
        self._engine_error: Exception | None = None
        self._in_progress: set[asyncio.Future[None]] = set()
        # The name under which to note that the model's latest answer is unusable, while no call follows it.
        self._last_answer: str | None = None

    def write(self, text: str) -> None:
        """Writes some of the model's text to the run's stream."""
        if text and self.stream is not None:
            self.ctx.stream(self.stream).write(self._prefix + text)
            self._prefix, self._has_written = "", True

    async def record(self, label: str, identity: Any, call: Callable[[], Awaitable[Any]]) -> Any:
        """Returns the JSON that `call` returns, or that it returned in an earlier pass."""
        async with self.calling():
            return await recording.arecord(self.ctx, label, [self.key, identity], call)

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Wraps a recorded call, a call of a step or a question.

        Pydantic AI cancels a response's other tool calls when one raises. So an error that a retry may cure
        leaves the block only after those have ended, and the retry does not have to make them again.
        """
        self.raise_engine_error()
        self._last_answer, is_nested = None, _calling.get() is self
        ended, token = asyncio.get_running_loop().create_future(), _calling.set(self)
        if not is_nested:
            self._in_progress.add(ended)
        try:
            try:
                yield
            finally:
                _calling.reset(token)
                self._in_progress.discard(ended)
                ended.set_result(None)
        except Exception as error:
            if isinstance(error, _ENGINE_ERRORS):
                self._engine_error = self._engine_error or error
            if self._in_progress and not (is_nested or is_unretryable(error)):
                await asyncio.wait(self._in_progress)
            raise

    def raise_engine_error(self) -> None:
        """Raises any error for the engine that a call has raised, in case a hook has swallowed it."""
        if self._engine_error is not None:
            raise self._engine_error

    async def record_answer(
        self, label: str, request: ModelRequestParams, call: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Does what `record` does, but asks the model again if its answer has failed an attempt.

        The text of an answer that the agent has rejected is retracted when the model is asked for another.
        """
        step, messages = request.run_context.run_step, request.run_context.messages
        identity, (last_step, last_attempt) = [step, request.attempt], self._last_request
        is_correction = (step == last_step and request.attempt > last_attempt) or any(
            isinstance(part, RetryFeedbackPart) for message in messages[-1:] for part in message.parts
        )

        async def ask() -> Any:
            if is_correction and self.stream is not None and self._last_model_call is not None:
                recording.retract(self.ctx, self._last_model_call, self.stream)
            # A request that ends with the model's own text asks for the rest of a paused answer.
            goes_on = any(isinstance(last, ModelResponse) and last.text for last in request.messages[-1:])
            self._prefix = _BETWEEN_ANSWERS if self._shown_calls and not goes_on else ""
            self._has_written = False
            stored = {"call": recording.name_of_call(self.ctx), "response": await call()}
            return stored | {"is_shown": True} if self._has_written else stored

        while True:
            if is_correction:
                self._shown_calls.discard(self._last_model_call)
            stored = await self.record(label, identity, ask)
            answer, self._last_model_call = stored["response"], stored["call"]
            self._last_request = step, request.attempt
            if "is_shown" in stored:
                self._shown_calls.add(self._last_model_call)
            name = self.ctx._calls.names.by_identity(f"unusable answer {self.agent}", [self.key, identity])
            if name not in self.ctx._record.stored_calls:
                self._last_answer = name
                return answer
            try:
                await self._check_answer(name, None)
            except UnexpectedModelBehavior:
                # An earlier pass caught the error and went on, so this pass must come to the same error.
                return answer
            is_correction = True

    async def reject_last_answer(self, error: UnexpectedModelBehavior) -> None:
        """Raises `error` as that of a recorded call, if the model's latest answer has led to no other call.

        The engine then retries the function unless it catches the error, and the retry gets a new answer.
        """
        if self._last_answer is not None:
            await self._check_answer(self._last_answer, error)

    async def _check_answer(self, name: str, error: Exception | None) -> None:
        """Stores that an answer is unusable, and then makes a call that raises `error`.

        The engine replays that call's error only if the function caught it. Otherwise the call is made again.
        """

        def check() -> None:
            if error is not None:
                raise error

        await self.ctx.acheckpoint(name, lambda: None, Any)
        await self.ctx.acheckpoint(f"{name} replaced", check, Any)
