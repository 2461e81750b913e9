"""This module keeps what one pass of a workflow or a step knows about each `agent.run` that it has begun."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext, UnexpectedModelBehavior

from orchestrator.errors import BudgetExceeded, LeaseLost
from orchestrator.integrations import recording
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import is_unretryable

# These errors are for the engine, so no hook of the agent may recover from them or show them to the model.
_ENGINE_ERRORS = RetryAfter, BudgetExceeded, LeaseLost

# The agent run whose model call or tool call the running code is inside.
_calling: "ContextVar[AgentRun | None]" = ContextVar("calling_agent_run", default=None)


class AgentRun:
    """An `AgentRun` makes the recorded calls of one `agent.run`, under names that no other one uses."""

    def __init__(self, ctx: AttemptContext, agent: str, run_context: RunContext[Any]) -> None:
        self.ctx, self.agent = ctx, agent
        prompt = run_context.prompt or ()
        texts = [prompt] if isinstance(prompt, str) else [each for each in prompt if isinstance(each, str)]
        # Concurrent runs of one agent differ by their prompts, or else by the order in which they began.
        self.key = ctx._calls.names.by_identity(f"agent {agent}", texts)
        self.is_sub_agent = (outer := _calling.get()) is not None and outer.ctx is ctx
        self._engine_error: Exception | None = None
        self._in_progress: set[asyncio.Future[None]] = set()
        # The name under which to note that the model's latest answer is unusable, while no call follows it.
        self._last_answer: str | None = None

    @staticmethod
    def of(ctx: AttemptContext, agent: str, run_context: RunContext[Any]) -> "AgentRun":
        """Returns the pass's `AgentRun` for the agent run that `run_context` belongs to."""
        runs: dict[tuple[str, str | None], AgentRun] = vars(ctx).setdefault("_pydantic_ai_runs", {})
        if (key := (agent, run_context.run_id)) not in runs:
            runs[key] = AgentRun(ctx, agent, run_context)
        return runs[key]

    def end(self, run_context: RunContext[Any]) -> None:
        vars(self.ctx)["_pydantic_ai_runs"].pop((self.agent, run_context.run_id), None)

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

    async def record_answer(self, label: str, identity: Any, call: Callable[[], Awaitable[Any]]) -> Any:
        """Does what `record` does, but asks the model again if its answer has failed an attempt."""
        while True:
            answer = await self.record(label, identity, call)
            name = self.ctx._calls.names.by_identity(f"unusable answer {self.agent}", [self.key, identity])
            if name not in self.ctx._record.stored_calls:
                self._last_answer = name
                return answer
            try:
                await self._check_answer(name, None)
            except UnexpectedModelBehavior:
                # An earlier pass caught the error and went on, so this pass must come to the same error.
                return answer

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
