"""This module implements `ctx.scope`, which undoes what a block has started if an exception leaves it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from orchestrator.events.types import Failure
from orchestrator.worker.context.call_record import CallRecord
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import causing_wait, misuse
from orchestrator.worker.context.waits import StepWaits

# The scopes that the running code is in. An asyncio task that is created in a scope belongs to it too.
_entered: "ContextVar[tuple[Scope, ...]]" = ContextVar("scopes", default=())


class Scope:
    """A `Scope` collects the steps that a block calls and the child runs that it starts.

    `awaited` runs a blocking wait for async code, and `failure_of` converts an error to what the log stores.
    """

    def __init__(
        self,
        calls: StepCalls,
        waits: StepWaits,
        awaited: Callable[[Callable[[], None]], Awaitable[None]],
        failure_of: Callable[[BaseException], Failure],
    ) -> None:
        self.record = calls.record
        self.calls: list[str] = []
        self.children: list[str] = []
        self._calls, self._waits, self._awaited, self._failure_of = calls, waits, awaited, failure_of
        self._name = ""

    def __enter__(self) -> None:
        if self._name:
            raise misuse("A scope can be entered only once. Call ctx.scope() for each block.")
        names = self._calls.names
        self._name = names.next_name(f"scope{names.handler_suffix()}")
        self._token = _entered.set((*_entered.get(), self))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if undo := self._leave(error):
            undo()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if undo := self._leave(error):
            await self._awaited(undo)

    def _leave(self, error: BaseException | None) -> Callable[[], Any] | None:
        """Returns the wait that undoes the block, or None if there is nothing to undo."""
        _entered.reset(self._token)
        state, record = self._calls.state, self.record
        if error is None and self._name in record.stored_calls:
            record.fail_differs("the undo of a scope", "leaves that scope without an exception")
        # After a cancel or a lost claim, the run's own undo or the next attempt takes over.
        if (
            not isinstance(error, Exception | asyncio.CancelledError)
            or state.wait
            or state.fatal_error
            or state.cancelled
        ):
            return None
        calls = [name for name in self.calls if name not in record.withdrawn]
        if not (calls or self.children):
            return None
        record.undone_scopes[self._name] = error
        cause = {"error": self._failure_of(error), "caused_by": causing_wait(error)}
        return partial(
            self._waits.wait, self._name, "undo", None, calls=calls, children=self.children, **cause
        )


def add_call(record: CallRecord, name: str) -> None:
    """Adds a call of a step to the scopes that the running code is in."""
    for scope in _entered.get():
        # If a step calls `app.run`, that run's attempts inherit the step's context variables.
        if scope.record is record:
            scope.calls.append(name)


def add_child(record: CallRecord, run_id: str) -> None:
    """Adds a child run to the scopes that the running code is in."""
    for scope in _entered.get():
        if scope.record is record:
            scope.children.append(run_id)
