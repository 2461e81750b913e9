"""Makes a caller's timeout hold for the reads of the database that are made while it waits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.errors import Unanswered, Unreachable

T = TypeVar("T")

# A timeout of 0 still means one read, which may have to connect first.
_SHORTEST_S = 2.0
# The read that is made as the time runs out gets this long for each answer.
_LAST_ANSWER_S = 1.0

# When, by the steady clock, the current caller's time runs out.
current: ContextVar[float | None] = ContextVar("deadline", default=None)


class Timeout:
    """The time that a caller is willing to wait. With None, there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        began = steady()
        self._end = None if seconds is None else began + seconds
        self._deadline = None if seconds is None else began + max(seconds, _SHORTEST_S)

    def left_s(self) -> float | None:
        return None if self._end is None else max(self._end - steady(), 0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, a read that the server has not answered in time raises `Unanswered`."""
        token = current.set(self._deadline)
        try:
            yield
        finally:
            current.reset(token)

    def read(self, query: Callable[[], T]) -> T | None:
        """Gives None if the server is away and time is left, so that a wait outlasts a restart."""
        try:
            with self.applied():
                return query()
        except Unreachable as error:
            if self.left_s() == 0:
                raise Unanswered(str(error)) from error
            return None


def shortened(wait_s: float, deadline: float | None) -> float:
    """Gives how long one wait for the server may last, if it could otherwise last `wait_s`."""
    return wait_s if deadline is None else min(wait_s, max(deadline - steady(), _LAST_ANSWER_S))


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and steady() >= deadline
