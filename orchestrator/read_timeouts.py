"""This module applies a caller's timeout to the database reads that are made while the caller waits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.errors import Unanswered, Unreachable

T = TypeVar("T")

# Even a timeout of 0 allows one read, and that read may have to connect first.
_SHORTEST_S = 2.0
# A read that starts just before the deadline still gets this long for each answer from the database.
_LAST_ANSWER_S = 1.0

# The time on the monotonic clock at which the current caller's timeout runs out.
current: ContextVar[float | None] = ContextVar("deadline", default=None)


class Timeout:
    """A `Timeout` tracks how much is left of the time that a caller is willing to wait.

    None means no limit.
    """

    def __init__(self, seconds: float | None) -> None:
        began = steady()
        self._end = None if seconds is None else began + seconds
        self._deadline = None if seconds is None else began + max(seconds, _SHORTEST_S)

    def left_s(self) -> float | None:
        """Returns the seconds that are left, or None if there is no limit."""
        return None if self._end is None else max(self._end - steady(), 0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Makes database reads inside the block raise `Unanswered` if they outlast this timeout."""
        token = current.set(self._deadline)
        try:
            yield
        finally:
            current.reset(token)

    def read(self, query: Callable[[], T]) -> T | None:
        """Runs a query within this timeout.

        Returns None if the database is unreachable and time is left, so that the caller can keep waiting
        through a restart of the database.
        """
        try:
            with self.applied():
                return query()
        except Unreachable as error:
            if self.left_s() == 0:
                raise Unanswered(str(error)) from error
            return None


def limit_wait(wait_s: float, deadline: float | None) -> float:
    """Returns `wait_s`, reduced so that one wait for the database does not go far past the deadline."""
    return wait_s if deadline is None else min(wait_s, max(deadline - steady(), _LAST_ANSWER_S))


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and steady() >= deadline
