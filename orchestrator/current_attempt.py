"""This module tells code that has no `ctx` which attempt of a step its thread or coroutine is running.

Log records use it to name their step. `app.start` and `run.signal` use it so that a step whose function runs
again does not start the same run, or send the same signal, twice.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from orchestrator.errors import Conflict

T = TypeVar("T")


class CallArguments(NamedTuple):
    """This tuple holds the arguments of a call that a step makes, to compare with its first execution's.

    When the step's function runs again, after a wait, a retry or a crash, it must pass the same arguments.
    """

    # The arguments in this execution of the step's function, as JSON.
    current: Any
    # Fetches the arguments of the first execution. It is called only if the arguments' hashes differ.
    load_earlier: Callable[[], Any] | None = None
    # Says whether the first execution's arguments mean the same as these, although their JSON differs.
    matches: Callable[[Any], bool] | None = None


class NestedRequest(NamedTuple):
    """A `NestedRequest` identifies a step's request to start a run or send a signal, to deduplicate it.

    The request then takes effect only once, however often the step's function runs.
    """

    # Both are the same each time the step's function runs, so an id that is made from them is the same too.
    token: str
    at_us: int
    # An earlier execution of the step began this request, and may or may not have finished it.
    is_repeat: bool = False
    # An earlier execution of the step certainly finished this request.
    is_done: bool = False

    def ignore_own_conflict(self) -> AbstractContextManager[None]:
        """Suppresses the `Conflict` that a step gets when it runs again and repeats a request's id.

        Use it only for an id that is made from this request's `token`, which nobody else can have used.
        """
        return suppress(Conflict) if self.is_repeat else nullcontext()


ArgumentsOf = Callable[[NestedRequest], CallArguments]


class CurrentAttempt(Protocol):
    """This protocol lists what code outside the worker package may ask of a step's running attempt.

    The object is also the step's `ctx`, so the methods have underscores to keep them out of users' way.
    """

    @property
    def run_id(self) -> str: ...

    @property
    def _activity(self) -> Any:
        """The `TaskActivity` that watches the attempt's asyncio tasks."""

    def _log_fields(self) -> tuple[object, ...]:
        """Returns the run's id, the saga, the step, the attempt's number and the worker's name."""

    async def _run_shielded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work`, and shields it from the cancellation that follows when the step suspends to wait.

        Otherwise the work would be interrupted, and repeated when the step's function runs again.
        """

    def _remembered(self, stem: str, get: Callable[[], T]) -> T:
        """Returns the JSON value of `get`, or what that was when the step's function first got here."""

    def _nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> AbstractContextManager[NestedRequest | None]:
        """Wraps this attempt's request to start a run or send a signal, so that it takes effect only once.

        The function `nested_request` explains the arguments.
        """


current: ContextVar[CurrentAttempt | None] = ContextVar("orchestrator_attempt", default=None)


def nested_request(
    stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
) -> AbstractContextManager[NestedRequest | None]:
    """Wraps a step's request to start a run or send a signal, so that it takes effect only once.

    It yields a token that is the same each time the step's function runs, or None outside a step. The request
    is stored as a checkpoint whose name begins with `stem`, unless it is made in the caller's own transaction
    (`in_session`). `arguments_of` is called once the token is known, so it can fill in the parts of the JSON
    `arguments` that depend on the token, such as a run's id.
    """
    attempt = current.get()
    if attempt is None:
        return nullcontext()
    return attempt._nested_request(stem, arguments, arguments_of, in_session=in_session)


# Code that must write nothing, such as the replay in `doctor`, sets this to a function that raises.
refuse_writes: ContextVar[Callable[[], None] | None] = ContextVar("orchestrator_refuse_writes", default=None)


def check_may_write() -> None:
    """Raises if the running code must write nothing."""
    if (refuse := refuse_writes.get()) is not None:
        refuse()
