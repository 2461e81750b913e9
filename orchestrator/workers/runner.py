"""Runs one attempt's user code, away from the worker's own thread, and reports how it ended."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.claims import Grant
from orchestrator.errors import Permanent
from orchestrator.rules.commands import Complete, Fail, Report
from orchestrator.saga.registry import Registry
from orchestrator.workers.context import AttemptContext, MisusedContext, StoredDataMismatch
from orchestrator.workers.eventloop import EventLoop
from orchestrator.workers.failures import failure_of
from orchestrator.workers.threads import Threads

logger = logging.getLogger("orchestrator")


@dataclass(frozen=True, slots=True)
class Runner:
    registry: Registry
    threads: Threads
    loop: EventLoop
    worker: str
    deps: Any
    max_value_bytes: int
    deliver: Callable[[Grant, Report], None]


class Attempt:
    __slots__ = ("_context", "_function", "_future", "_grant", "_program", "_runner")

    def __init__(self, runner: Runner, grant: Grant) -> None:
        code = grant.task.action.code
        program = code and runner.registry.program(code.saga, code.version)
        assert code and program, "a worker claims only what it has code for"
        self._runner = runner
        self._grant = grant
        self._program = program
        self._function = program.functions[code]
        self._context = AttemptContext(grant, program, runner.worker, runner.deps)
        self._future: Future[None] | None = None

    def start(self) -> None:
        if self._function.is_async:
            self._future = self._runner.loop.submit(self._run_async(None))
        else:
            self._runner.threads.submit(self._run_sync)

    def ask_to_stop(self) -> None:
        self._context.cancelled = True

    def abandon(self) -> None:
        """The claim is lost. A coroutine is cancelled; a thread can only be left to finish."""
        self._context.cancelled = True
        if self._future is not None:
            self._future.cancel()

    def _run_sync(self) -> None:
        try:
            value = self._function.call(*self._context._arguments())
            if hasattr(type(value), "__await__") and inspect.isawaitable(value):
                # A plain function that returns a coroutine, as a lambda or a decorator may.
                self._future = self._runner.loop.submit(self._run_async(value))
                return
        except BaseException as error:
            self._failed(error)
        else:
            self._returned(value)

    async def _run_async(self, started: Awaitable[Any] | None) -> None:
        try:
            value = await (self._function.call(*self._context._arguments()) if started is None else started)
        except BaseException as error:
            self._failed(error)
        else:
            self._returned(value)

    def _returned(self, value: Any) -> None:
        grant = self._grant
        step = grant.task.node.name
        try:
            # Nothing reads what a compensation returns, so it is not kept and cannot fail an undo.
            stored = None
            if not grant.task.compensation:
                what = f"The result of step {step!r}"
                stored = self._program.results[step].encode(value, what, self._runner.max_value_bytes)
        except BaseException as error:
            # The effect has happened, and another attempt would only give the same result.
            self._report(Fail(grant.task.id, grant.fence, failure_of(error, trace=False), permanent=True))
        else:
            self._runner.deliver(grant, Complete(grant.task.id, grant.fence, stored))

    def _failed(self, error: BaseException) -> None:
        self._report(
            Fail(
                self._grant.task.id,
                self._grant.fence,
                failure_of(error),
                permanent=_is(error, Permanent, MisusedContext),
                escalate=_is(error, StoredDataMismatch),
            )
        )

    def _report(self, fail: Fail) -> None:
        grant = self._grant
        logger.info(
            "%s of run %r failed on attempt %d: %s: %r",
            *(self._function.what, grant.state.id, grant.attempt, fail.error.type, fail.error.message),
        )
        self._runner.deliver(grant, fail)


def _is(error: BaseException, *kinds: type[BaseException]) -> bool:
    """A task group wraps what its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kinds) is not None
    return isinstance(error, kinds)
