"""This module fails an async function that calls a step or an async method of `ctx` without `await`.

Python only warns of that, so a workflow would go on without its approval or its payment.
"""

import inspect
from collections.abc import Coroutine
from typing import Any, TypeVar

from orchestrator.errors import DefinitionError
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.control_flow_exceptions import misuse

C = TypeVar("C", bound=Coroutine[Any, Any, Any])

# These instructions discard a value, or only test whether it is true.
_DISCARDING = "POP_TOP", "TO_BOOL", "UNARY_NOT", "POP_JUMP"
_MIN_TRACKED = 64


class UnawaitedCalls:
    """`UnawaitedCalls` holds the coroutines that one pass has been given, and may not have started."""

    def __init__(self) -> None:
        self._given: list[tuple[Coroutine[Any, Any, Any], str]] = []
        self._prune_at = _MIN_TRACKED
        # The streamed results that the function has not read, each with the error's message if it never does.
        self.unread: dict[object, str] = {}

    def track(self, coroutine: C, what: str) -> C:
        """Returns the coroutine of a call, or raises if the calling code is about to discard it."""
        if calling_task.use_of_result().startswith(_DISCARDING):
            coroutine.close()
            raise _error(what)
        self._given.append((coroutine, what))
        if len(self._given) >= self._prune_at:
            self._prune_at = 2 * len(self.unstarted()) + _MIN_TRACKED
        return coroutine

    def unstarted(self) -> list[tuple[Coroutine[Any, Any, Any], str]]:
        """Returns the coroutines that have neither started nor been cancelled, and forgets the others."""
        self._given = [each for each in self._given if inspect.getcoroutinestate(each[0]) == "CORO_CREATED"]
        return self._given

    def refuse_any(self) -> None:
        """Raises if a coroutine has not started or a result is unread, once the function has returned."""
        unstarted = self.unstarted()
        for coroutine, _ in unstarted:
            coroutine.close()
        if unstarted:
            raise _error(unstarted[0][1])
        if self.unread:
            raise misuse(next(iter(self.unread.values())))


def _error(what: str) -> DefinitionError:
    return misuse(f"A call of {what} was never awaited, so it has not happened. Put `await` before it.")
