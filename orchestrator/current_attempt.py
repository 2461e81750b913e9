"""This module tells code that has no `ctx` which attempt its thread or coroutine belongs to.

Log records use it to name their step. `app.start` and `run.signal` use it so that a step that runs again
does not repeat them.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from orchestrator.errors import Conflict

T = TypeVar("T")


class CallArguments(NamedTuple):
    """A `CallArguments` holds the arguments of a call that a step must repeat unchanged when it reruns."""

    # The arguments in this pass, as JSON.
    current: Any
    # Fetches the first pass's arguments. It is called only if the two passes' digests differ.
    load_earlier: Callable[[], Any] | None = None
    # Says whether the first pass's arguments mean the same as these, although their JSON differs.
    matches: Callable[[Any], bool] | None = None


class NestedRequest(NamedTuple):
    """A `NestedRequest` identifies a start or a signal that a step makes, so that it happens only once."""

    # Both are the same in every pass of the step, so an id that is made from them is the same too.
    token: str
    at_us: int
    # An earlier pass began this request, and may or may not have finished it.
    is_repeat: bool = False
    # An earlier pass certainly finished this request.
    is_done: bool = False

    def ignore_own_conflict(self) -> AbstractContextManager[None]:
        """Suppresses the `Conflict` that a repeated request gets because an earlier pass used its id.

        Use it only around an id that is made from `token`, which nobody else can have used.
        """
        return suppress(Conflict) if self.is_repeat else nullcontext()


ArgumentsOf = Callable[[NestedRequest], CallArguments]


class CurrentAttempt(Protocol):
    """This protocol lists what the layers below the worker may ask of a running attempt.

    The object is also the step's `ctx`, so the methods have underscores to keep them out of users' way.
    """

    def _log_fields(self) -> tuple[object, ...]:
        """Returns the run's id, the saga, the step, the attempt's number and the worker's name."""

    async def _run_shielded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work`, and lets it finish even if it is cancelled because the step has begun to wait."""

    def _nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> AbstractContextManager[NestedRequest | None]:
        """Implements this module's `nested_request` for the attempt."""


current: ContextVar[CurrentAttempt | None] = ContextVar("orchestrator_attempt", default=None)


def nested_request(
    stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
) -> AbstractContextManager[NestedRequest | None]:
    """Wraps a request that a step must make only once, however often it runs. Outside a step it yields None.

    The request is stored under `stem` and a number. `arguments_of` is called once the request has its token,
    so it can fill in the parts of the JSON `arguments` that depend on the token.
    """
    attempt = current.get()
    if attempt is None:
        return nullcontext()
    return attempt._nested_request(stem, arguments, arguments_of, in_session=in_session)
