"""The attempt that this thread or coroutine is in, for code that is not given its `ctx`."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from orchestrator.errors import Conflict

T = TypeVar("T")


class CallArguments(NamedTuple):
    """The JSON arguments of a call, which a later pass must repeat.

    `earlier` fetches those of the first pass, to show or to compare by `same`, if the two differ as JSON.
    """

    now: Any
    earlier: Callable[[], Any] | None = None
    same: Callable[[Any], bool] | None = None


class NestedRequest(NamedTuple):
    """`token` and `at_us` are the same in each pass, for making ids.

    `is_repeat`: an earlier pass has set out to make it. `is_done`: and has surely made it.
    """

    token: str
    at_us: int
    is_repeat: bool = False
    is_done: bool = False

    def sparing_own(self) -> AbstractContextManager[None]:
        """Around the use of an id made from the token. A `Conflict` can only be with an earlier pass."""
        return suppress(Conflict) if self.is_repeat else nullcontext()


class CurrentAttempt(Protocol):
    def _log_fields(self) -> tuple[object, ...]: ...

    async def _see_through(self, work: Callable[[], Awaitable[T]]) -> T: ...

    def _requesting(
        self, stem: str, arguments: Any, asked: Callable[[NestedRequest], CallArguments], *, in_session: bool
    ) -> AbstractContextManager[NestedRequest | None]: ...


current: ContextVar[CurrentAttempt | None] = ContextVar("orchestrator_attempt", default=None)


def requesting(
    stem: str, arguments: Any, asked: Callable[[NestedRequest], CallArguments], *, in_session: bool
) -> AbstractContextManager[NestedRequest | None]:
    """Around what a step must do only once, however often it runs. Outside a step it gives None.

    `asked` is called once the request has its token, and may settle the JSON `arguments` by that.
    """
    attempt = current.get()
    return (
        nullcontext()
        if attempt is None
        else attempt._requesting(stem, arguments, asked, in_session=in_session)
    )
