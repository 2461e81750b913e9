"""What a step is given."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, overload

from typing_extensions import TypeVar

from orchestrator.durations import Duration

if TYPE_CHECKING:
    from sqlmodel import Session

    from orchestrator.coordination.decisions.handle import Decision, Decisions
    from orchestrator.coordination.decisions.status import DecisionStatus
    from orchestrator.coordination.facts.handle import Facts
    from orchestrator.coordination.markers.handle import Markers
    from orchestrator.saga.fact import Fact
    from orchestrator.saga.saga import Saga
    from orchestrator.saga.step import Step

T = TypeVar("T")
Input = TypeVar("Input", covariant=True, default=Any)
Deps = TypeVar("Deps", covariant=True, default=Any)


@dataclass(frozen=True, slots=True)
class Child:
    """A handle on a child run, from `ctx.spawn`. `id` is the run's."""

    id: str
    name: str


class Context(Protocol[Input, Deps]):
    """One attempt's view of its run.

    A wait frees the worker by raising a `BaseException`, and the step is entered again from its top
    afterwards. So each call that takes a name is remembered by it, and a name serves once in a pass.
    What the step has read through `ctx` is remembered too, so each pass sees the same.
    """

    @property
    def input(self) -> Input:
        """The run's input, read from the log."""

    @property
    def item(self) -> Any:
        """Under `each`, this task's item: in its compensation and its fallback too."""

    @property
    def deps(self) -> Deps:
        """What the application's `lifespan` yielded, or else its `deps`."""

    @property
    def run_id(self) -> str:
        """The run's id."""

    @property
    def saga(self) -> str:
        """The saga's name."""

    @property
    def step(self) -> str:
        """The name of the step, or of the hook."""

    @property
    def role(self) -> str:
        """What this task is: `do`, `undo`, `prepare` (such as `when` or `key`), `fallback` or `hook`."""

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        """What is stored so far, as plain JSON. In a compensation, it is what its step has stored."""

    @property
    def labels(self) -> Mapping[str, str]:
        """The run's labels."""

    @property
    def worker(self) -> str:
        """The name of the worker that runs this attempt."""

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this task, and different for every other task."""

    @property
    def forward_key(self) -> str:
        """The idempotency key of the step's forward action: in a compensation, of what it undoes."""

    @property
    def fence(self) -> int:
        """Rises with every claim in the run, so a service can refuse a caller that was replaced."""

    @property
    def cancelled(self) -> bool:
        """The run is being undone or this claim is lost: stop when you can."""

    @property
    def facts(self) -> "Facts":
        """The application's facts. A write checks this claim, and happens exactly once."""

    @property
    def markers(self) -> "Markers":
        """The application's markers. A write checks this claim."""

    @property
    def decisions(self) -> "Decisions":
        """The application's decisions. To wait for one, use `decision`."""

    def expect(self, versions: Mapping[str, int]) -> None:
        """The attempt fails unless these facts are still at these versions as its result is recorded."""

    @overload
    def result(self, step: "Step[T]") -> T: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: "Step[Any] | str") -> Any:
        """The result of a step that this one follows. That of a skipped step is None."""

    def now(self) -> datetime:
        """The time in UTC. A later pass gets the same time here."""

    def progress(self, done: float, total: float | None = None) -> None:
        """Shown in the step's status while it runs. It is not an event, and this does not block."""

    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """Block until it is this call's turn, under a limit such as `"100/s"` that all workers share."""

    def emit(self, type: str, data: Any = None) -> None:
        """An event of your own, committed with this task's result. `data` is a dict or a model."""

    def checkpoint(self, name: str, fn: Callable[[], T], type: Any = None) -> T:
        """Call `fn()` and store its value. Once that is stored, any later attempt gets it without a call."""

    def transaction(self, name: str, fn: "Callable[[Session], T]", type: Any = None) -> T:
        """`fn(session)` writes to the log's database, in the same commit as its checkpoint: exactly once."""

    def spawn(
        self,
        name: str,
        saga: "Saga | str",
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
    ) -> Child:
        """Start a child run, once the children in `after` have completed.

        With `detach`, this run neither waits for it nor undoes it.
        """

    def sleep(self, name: str, duration: Duration) -> None:
        """Wait this long, and hold no worker meanwhile. A negative duration counts as none."""

    @overload
    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, *, type: builtins.type[T]
    ) -> T: ...
    @overload
    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any: ...
    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any:
        """The payload of the oldest signal of that name that is not consumed yet, or `TimeoutError`."""

    def wait_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> "Fact":
        """The fact once it is past that version, or `TimeoutError`."""

    def decision(self, id: "str | Decision", timeout: Duration | None = None) -> "DecisionStatus":
        """Its status once it is decided, by a person if it escalates. From then on nobody can override it."""

    def gather(self, handles: Iterable[Child], timeout: Duration | None = None) -> list[Any]:
        """All the children's results. `RunFailed` as soon as one has ended without completing."""

    def first(self, handles: Iterable[Child], timeout: Duration | None = None) -> Any:
        """The result of the first child to complete, or `RunFailed` if none does. The others are undone."""

    def call(self, name: str, saga: "Saga | str", input: Any = None, timeout: Duration | None = None) -> Any:
        """Spawn a child, and wait for its result."""

    async def aprogress(self, done: float, total: float | None = None) -> None:
        """The awaitable twin of `progress`."""

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """The awaitable twin of `throttle`."""

    async def aemit(self, type: str, data: Any = None) -> None:
        """The awaitable twin of `emit`."""

    @overload
    async def acheckpoint(self, name: str, fn: Callable[[], Awaitable[T]], type: Any = None) -> T: ...
    @overload
    async def acheckpoint(self, name: str, fn: Callable[[], T], type: Any = None) -> T: ...
    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        """The awaitable twin of `checkpoint`. `fn` runs on the event loop, and may give an awaitable."""

    async def atransaction(self, name: str, fn: "Callable[[Session], T]", type: Any = None) -> T:
        """The awaitable twin of `transaction`. `fn` is a plain function, and runs in a thread."""

    async def aspawn(
        self,
        name: str,
        saga: "Saga | str",
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
    ) -> Child:
        """The awaitable twin of `spawn`."""

    async def asleep(self, name: str, duration: Duration) -> None:
        """The awaitable twin of `sleep`."""

    @overload
    async def await_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, *, type: builtins.type[T]
    ) -> T: ...
    @overload
    async def await_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any: ...
    async def await_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any:
        """The awaitable twin of `wait_for`."""

    async def aexpect(self, versions: Mapping[str, int]) -> None:
        """The awaitable twin of `expect`."""

    async def await_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> "Fact":
        """The awaitable twin of `wait_for_fact`."""

    async def adecision(self, id: "str | Decision", timeout: Duration | None = None) -> "DecisionStatus":
        """The awaitable twin of `decision`."""

    async def agather(self, handles: Iterable[Child], timeout: Duration | None = None) -> list[Any]:
        """The awaitable twin of `gather`."""

    async def afirst(self, handles: Iterable[Child], timeout: Duration | None = None) -> Any:
        """The awaitable twin of `first`."""

    async def acall(
        self, name: str, saga: "Saga | str", input: Any = None, timeout: Duration | None = None
    ) -> Any:
        """The awaitable twin of `call`."""
