"""This module holds the state of one call of `Runner`, which the wrappers of models and tools record in."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agents import Agent, RunConfig

from orchestrator.durations import Duration
from orchestrator.errors import BudgetExceeded, LeaseLost, StoreError
from orchestrator.integrations import recording
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.context import AttemptContext

# The engine must get these errors, so no model is told of them.
ENGINE_ERRORS = RetryAfter, BudgetExceeded, LeaseLost, StoreError

_current: "ContextVar[AgentRun | None]" = ContextVar("openai_agents_run", default=None)


@dataclass(frozen=True)
class Approvals:
    """`Approvals` says who may approve a tool call, and how long they have."""

    approvers: Sequence[str] | None = None
    timeout: Duration | None = None


@dataclass(eq=False)
class AgentRun:
    """An `AgentRun` is one loop of an agent, with its handoffs, in one pass of a workflow or a step.

    The function of a tool or a guardrail gets an inner `AgentRun`, in which a sub-agent's calls are recorded.
    """

    ctx: AttemptContext
    config: RunConfig
    approvals: Approvals
    # Wraps an agent's model, tools and guardrails.
    wrap_agent: Callable[[Agent[Any]], None]
    # Tells this run's calls from those of concurrent runs.
    identity: Any = None
    stream: str | None = None
    # The program has an error handler for a final output that is not valid.
    handles_invalid_output: bool = False
    # The agent whose turn it is.
    agent: Agent[Any] | None = None
    # A hash of the model's answers so far. It leaves out the prompts, so that a deploy may change those.
    position: str = ""
    # The model's requests to call tools, by their ids.
    tool_calls: dict[str, Any] = field(default_factory=dict)
    # What to tell the model of each call of an MCP tool that has been denied, by the call's id.
    denials: dict[str, str] = field(default_factory=dict)
    # The latest list of tools from each MCP server, by the server's name.
    mcp_tools: dict[str, Any] = field(default_factory=dict)
    # The text that is kept from the stream until the guardrails have passed, or None if none is kept.
    held_text: list[str] | None = None
    # An earlier answer has had text, from which the next text must be set apart.
    has_text: bool = False
    # The error that must end the run, even if the SDK has wrapped it or has made it a tool's result.
    failure: Exception | None = None
    _calls: set[asyncio.Event] = field(default_factory=set)

    def inner(self) -> "AgentRun":
        return AgentRun(self.ctx, self.config, self.approvals, self.wrap_agent)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def switch_to(self, agent: Agent[Any]) -> None:
        """Notes that it is this agent's turn."""
        self.wrap_agent(agent)
        self.agent = agent
        guarded = agent, self.config
        if self.held_text is None and any(
            each.input_guardrails or each.output_guardrails for each in guarded
        ):
            self.held_text = []

    async def record(
        self, label: str, identity: Any, call: Callable[[], Awaitable[Any]], *told: type[Exception]
    ) -> Any:
        """Returns the plain JSON that `call` returns, or that it returned in an earlier pass."""
        return await self.side_by_side(
            lambda: recording.arecord(self.ctx, label, [self.identity, identity], call), *told
        )

    async def side_by_side(self, call: Callable[[], Awaitable[Any]], *told: type[Exception]) -> Any:
        """Awaits a call that others may overlap. Its error ends the run, unless it is of a type in `told`.

        The error is raised only when the other calls have ended. The SDK would cancel them at once, and the
        retry would then have to make them again.
        """
        self.raise_failure()
        self._calls.add(ended := asyncio.Event())
        try:
            return await call()
        except Exception as error:
            if isinstance(error, told) and not isinstance(error, ENGINE_ERRORS):
                raise
            self.failure = self.failure or error
        finally:
            self._calls.discard(ended)
            ended.set()
        for other in list(self._calls):
            await other.wait()
        raise self.failure

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure


def current_run() -> AgentRun | None:
    """Returns the run of an agent that the caller is part of, if `Runner` is recording one."""
    run = _current.get()
    return run if run is not None and run.ctx is recording.running_context() else None
