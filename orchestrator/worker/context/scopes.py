"""This module implements `ctx.scope`, which undoes what a block has started if an exception leaves it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from orchestrator.events.types import Failure
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import causing_wait, misuse
from orchestrator.worker.context.waits import StepWaits


class Scope:
    """A `Scope` collects the steps that a block calls and the child runs that it starts.

    `awaited` runs a blocking wait for async code, and `failure_of` converts an error to what the log stores.
    Only the errors in `undone_by` undo the block.
    """

    def __init__(
        self,
        calls: StepCalls,
        waits: StepWaits,
        awaited: Callable[[Callable[[], None]], Awaitable[None]],
        failure_of: Callable[[BaseException], Failure],
        undone_by: tuple[type[BaseException], ...],
    ) -> None:
        self._undone_by = undone_by
        self._calls, self._waits, self._awaited, self._failure_of = calls, waits, awaited, failure_of
        self._name = ""

    def __enter__(self) -> None:
        if self._name:
            raise misuse("A scope can be entered only once. Call ctx.scope() for each block.")
        names = self._calls.names
        self._name = names.next_name(f"scope{names.handler_suffix()}")
        self._block = self._calls.record.scopes.enter(is_main=self._calls.record.is_main_flow())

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
        state, record, block = self._calls.state, self._calls.record, self._block
        record.scopes.leave(block)
        if error is None and self._name in record.stored_calls:
            record.fail_differs("the undo of a scope", "leaves that scope without an exception")
        # After a cancel or a lost claim, the run's own undo or the next attempt takes over.
        if not isinstance(error, self._undone_by) or state.wait or state.fatal_error or state.cancelled:
            return None
        block.has_failed = True
        calls = [name for name in dict.fromkeys(block.calls) if name not in record.withdrawn]
        if not (calls or block.children):
            return None
        record.undone_scopes[self._name] = error
        cause = {"error": self._failure_of(error), "caused_by": causing_wait(error)}
        return partial(
            self._waits.wait, self._name, "undo", None, calls=calls, children=block.children, **cause
        )
