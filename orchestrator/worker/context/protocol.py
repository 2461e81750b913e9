"""This module declares and documents `Context`, the type of the `ctx` of every workflow and step."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, overload
from uuid import UUID

from typing_extensions import TypeVar

from orchestrator.durations import Duration
from orchestrator.saga.function_types import NO_INPUT, Fields, In, Key, Out, T

# These are not imported at run time, so that importing `Context` does not load the database libraries.
if TYPE_CHECKING:
    from sqlmodel import Session

    from orchestrator.coordination.decisions.api import Decision, Decisions
    from orchestrator.coordination.decisions.status import DecisionStatus
    from orchestrator.coordination.facts.api import Facts
    from orchestrator.coordination.markers.api import Markers
    from orchestrator.saga.called_step import Call
    from orchestrator.saga.entity import Entity
    from orchestrator.saga.fact import Fact
    from orchestrator.saga.saga import Saga
    from orchestrator.saga.step import Step
    from orchestrator.worker.context.entities import EntityInRun
    from orchestrator.worker.context.scopes import Scope
    from orchestrator.worker.context.streams import StreamWriter

Input = TypeVar("Input", covariant=True, default=Any)
Deps = TypeVar("Deps", covariant=True, default=Any)
Value = TypeVar("Value", covariant=True, default=Any)
Source = TypeVar("Source", covariant=True, default=Any)


@dataclass(frozen=True, slots=True)
class Child(Generic[T]):
    """A `Child` is the handle of a child run, which `ctx.spawn` returns.

    Pass it to `ctx.gather`, `ctx.first` or `ctx.select`. `id` is the child's run id, and `name` identifies
    the child among those of its parent. `Child[Receipt]` is a child whose result is a `Receipt`.
    """

    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Answer(Generic[T]):
    """An `Answer` is what `ctx.ask` returns: the `value` that the person named `by` gave, and their `reason`.

    It is true if its value is, so `if ctx.ask("Ship it?"):` means what it says.
    """

    value: T
    by: str
    reason: str = ""

    def __bool__(self) -> bool:
        return bool(self.value)


class Selected(Generic[Value, Source]):
    """A `Selected` is what `ctx.select` returns. It says which source ended first, and how.

    `source` is the signal's name or the handle that you passed. `failed` says whether that was a call or a
    child run that failed.
    """

    __slots__ = ("_source", "_value", "failed")

    def __init__(self, source: Source, value: Callable[[], Value], *, failed: bool = False) -> None:
        self._source = source
        self._value = value
        self.failed = failed

    def __repr__(self) -> str:
        return f"Selected({self.source!r}, failed={self.failed})"

    @property
    def source(self) -> Source:
        """The name of the signal that arrived, or the handle that ended."""
        return self._source

    @property
    def value(self) -> Value:
        """The signal's payload or the handle's result. Raises `StepFailed` or `RunFailed` if it failed."""
        return self._value()


class Context(Protocol[Input, Deps]):
    """A `Context` is the `ctx` that a workflow or a step receives. It gives access to the run.

    A function may run again from its first line after a wait, a retry or a crash, and each such execution is
    called a pass. Its calls of steps, checkpoints, child runs and waits are stored, so a later pass gets
    their outcomes without repeating them. Values that it reads through `ctx` are stored with the next such
    call, so later passes see the same values. A pass that makes other calls than the stored ones stops before
    any effect, and the run escalates to an operator.

    Waits and child runs need no names, since repeats are numbered. Use the name of a checkpoint or of a child
    run only once in a pass. A wait may free the worker by raising a `BaseException`. Do not catch that
    exception.

    To a type checker, `Context[Order, Clients]` has an `Order` as `input` and a `Clients` as `deps`. Either
    may be left out from the right, and is then `Any`.
    """

    @property
    def input(self) -> Input:
        """The run's input: what it was started with, or what `continue_as_new` last gave it."""

    @property
    def item(self) -> Any:
        """The list element that this task processes, in a step that fans out with `each=`.

        The step's compensation and fallback get the element too.
        """

    @property
    def deps(self) -> Deps:
        """The dependencies that the application gives its steps, such as clients.

        This is the value that the application's `lifespan` yielded, or else the application's `deps`.
        """

    @property
    def run_id(self) -> str:
        """The id of the run that this task belongs to."""

    @property
    def root_id(self) -> str:
        """The id of the run at the top of this run's tree, which is `run_id` unless this is a child run."""

    @property
    def entity_key(self) -> str:
        """The key of the entity whose handler this run executes, as text.

        The steps that the handler calls have it too. In any other run, it raises `DefinitionError`.
        """

    @property
    def saga(self) -> str:
        """The name of the run's saga."""

    @property
    def step(self) -> str:
        """The name of the workflow, step or hook that is running."""

    @property
    def role(self) -> str:
        """The kind of this task: `do`, `undo`, `prepare`, `fallback` or `hook`.

        A workflow and a step are `do`, and a compensation is `undo`. A `prepare` task evaluates the `when`,
        `each`, `key`, `affinity` and `pin` functions of a graph's step before the step runs.
        """

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        """The checkpoints stored so far, by name, as plain JSON. A compensation sees those of its step."""

    @property
    def labels(self) -> Mapping[str, str]:
        """The labels that the run had when this task was created, with those that the task has set since."""

    @property
    def worker(self) -> str:
        """The name of the worker that runs this attempt."""

    @property
    def attempt(self) -> int:
        """The number of this attempt at the task. The first attempt is 1."""

    @property
    def idempotency_key(self) -> str:
        """A key that is the same for every attempt of this task, and different for every other task.

        Each call of a step is a task of its own. Send the key to the services that the step calls, so that
        they can recognise a repeated request.
        """

    @property
    def forward_key(self) -> str:
        """The idempotency key of the step itself. A compensation uses it to identify what to reverse."""

    @property
    def fence(self) -> int:
        """The fencing token: a number that increases with each claim in the run.

        A service can compare fencing tokens to reject a request from a worker that has been replaced.
        """

    @property
    def cancelled(self) -> bool:
        """Whether the step should stop early, because the run is being undone or the claim is lost."""

    @property
    def facts(self) -> "Facts":
        """The application's facts: versioned values that all runs share.

        A write happens exactly once, and fails if the task's claim is lost.
        """

    @property
    def markers(self) -> "Markers":
        """The application's markers: keys that agents compete for, to choose who handles a piece of work.

        A write fails if the task's claim is lost.
        """

    @property
    def decisions(self) -> "Decisions":
        """The application's votes, consensus decisions and auctions. To wait for one, use `decision`."""

    def expect(self, versions: Mapping[str, int]) -> None:
        """Fails the attempt if any of these shared facts has changed by the time its result is recorded.

        `versions` maps the key of each fact (a versioned value) to the version that it must still have.
        """

    @overload
    def result(self, step: "Step[T]") -> T: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: "Step[Any] | str") -> Any:
        """Returns the result of a graph's step that this step follows, or None if that step was skipped.

        In a child run, `step` may also be the name of a child that it comes after. A workflow needs it for
        nothing else, since each of its calls returns its step's result.
        """

    @property
    def earlier_results(self) -> Mapping[str, Any]:
        """The results of the child runs that this one was spawned `after`, by name and in that order."""

    def now(self) -> datetime:
        """Returns the current time in UTC. In a later pass, this call returns the same time.

        Use it in a workflow instead of `datetime.now`. It follows `testing.advance`.
        """

    def uuid(self) -> UUID:
        """Returns a random UUID. In a later pass, this call returns the same one."""

    def random(self) -> float:
        """Returns a random number from 0 up to 1. In a later pass, this call returns the same one."""

    def changed(self, name: str) -> bool:
        """Returns whether this run takes the new path of a change to the code, which `name` identifies.

        It is False only for a run that had got past this point before the change was deployed. Put the new
        calls under `if ctx.changed(name)` and the old ones under `else`, until no such run is open.
        """

    def set_labels(self, **labels: str | float | datetime) -> None:
        """Adds labels to the run, or replaces their values, so that `Orchestrator.runs` finds it by them.

        A value is text, a number or a time.
        """

    def publish(self, name: str, value: Any) -> None:
        """Publishes a value, such as a status for a web page, which `Run.published` reads or waits for.

        It replaces the value that the run has published under this name before. The value is plain JSON, a
        model or a dataclass.
        """

    def commit(self) -> None:
        """Makes final the calls and child runs that have completed.

        A later failure or cancel undoes only what follows, and what is in another asyncio task's open scope.
        A compensation, a fallback, a hook and an entity's handler cannot commit.
        """

    def scope(self) -> "Scope":
        """Returns a context manager that undoes its block's calls and child runs if the block raises.

        The exception leaves the block once the undo has ended, so you can catch it and go on another way. In
        an async function, use `async with`.
        """

    def continue_as_new(self, input: Any = None) -> NoReturn:
        """Starts the workflow again from its top, under the same run id, with this input and a short history.

        It never returns. It commits, and keeps the run's labels, published values and unconsumed signals.
        Call it in a workflow that loops without end, since the calls between two of these are limited. Only a
        workflow's own function can call it, and not a step or an entity's handler.
        """

    def entity(self, entity: "Entity[T] | str", key: Key) -> "EntityInRun[T]":
        """Returns a handle on the entity with this key, with which to call its handlers and read its state.

        Each call is made only once, however many passes there are. It is not undone if this run is.
        """

    def stream(self, name: str = "output") -> "StreamWriter":
        """Returns the run's output stream of this name, whose `write` sends a chunk to its readers."""

    def spend(self, name: str, amount: float | Decimal, *, upfront: bool = False) -> None:
        """Adds `amount` to what the run has spent of `name`, such as "tokens". A failed attempt's counts too.

        Raises `BudgetExceeded` if that takes the run, or a run above it, past its budget. The amount still
        counts, since the work has been done. With `upfront=True` the work is still to come, so an amount that
        does not fit is not counted. A compensation or a hook is never stopped by a budget.
        """

    def progress(self, done: float, total: float | None = None) -> None:
        """Reports how far the step has got, for display in the run's status.

        This call does not block, and writes no event.
        """

    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """Blocks until the call fits under a named rate limit, such as `"100/s"`, that all workers share.

        `cost` is the number of units that the call uses. The step keeps its worker's slot meanwhile.
        """

    def emit(self, type: str, data: Any = None) -> None:
        """Adds an event of your own to the log, in the same commit as this task's result.

        `data` is a dict or a model.
        """

    def checkpoint(self, name: str, fn: Callable[[], T], type: Any = None) -> T:
        """Calls `fn()`, stores its value under `name`, and returns the value.

        Once the value is stored, the step gets it without calling `fn` whenever it runs again. The value is
        decoded as `type`, or else as the return annotation of `fn`.
        """

    def transaction(self, name: str, fn: "Callable[[Session], T]", type: Any = None) -> T:
        """Calls `fn(session)` to write to your own tables in the log's database, exactly once.

        The writes are committed together with a checkpoint that stores the value of `fn` under `name`.
        """

    @overload
    def spawn(
        self,
        name: str,
        saga: "Saga[In, Out] | str",
        input: In | Fields = NO_INPUT,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child[Out]: ...
    @overload
    def spawn(
        self,
        saga: "Saga[In, Out]",
        /,
        input: In | Fields = NO_INPUT,
        *,
        after: Iterable[Child] | Child = (),
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child[Out]: ...
    def spawn(  # type: ignore[misc]
        self,
        name: Any,
        saga: Any = None,
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child:
        """Starts a child run of a saga or a workflow, and returns its handle without waiting for it.

        The name is optional, unless you give the saga by its name. The child begins once those in `after`
        have completed, and reads their results from `ctx.earlier_results`. If this run is undone, so is the
        child. With `detach=True` the child is independent: it may outlive this run, which never undoes it.
        What the child spends counts towards this run's budget, and towards its own `budget` if it has one.
        """

    @overload
    def sleep(self, duration: Duration) -> None: ...
    @overload
    def sleep(self, name: str, duration: Duration) -> None: ...
    def sleep(  # type: ignore[misc]
        self, name: str | Duration | None = None, duration: Duration | None = None
    ) -> None:
        """Waits for `duration`, in seconds or as a `timedelta`. A negative duration counts as zero.

        The wait survives a restart, and a long one occupies no worker. A name may precede the duration.
        """

    def sleep_until(self, when: datetime, name: str | None = None) -> None:
        """Waits like `sleep` until `when`, which needs a time zone. A time in the past ends it at once."""

    @overload
    def select(
        self, *sources: str, timeout: Duration | None = None, types: Mapping[str, Any] | None = None
    ) -> Selected[Any, str]: ...
    @overload
    def select(self, *sources: "Call[T]", timeout: Duration | None = None) -> "Selected[T, Call[T]]": ...
    @overload
    def select(self, *sources: Child[T], timeout: Duration | None = None) -> Selected[T, Child[T]]: ...
    @overload
    def select(
        self,
        *sources: "str | Call | Child",
        timeout: Duration | None = None,
        types: Mapping[str, Any] | None = None,
    ) -> Selected: ...
    def select(
        self,
        *sources: "str | Call | Child",
        timeout: Duration | None = None,
        types: Mapping[str, Any] | None = None,
    ) -> Selected:
        """Waits for the first of several signals, given by name, and handles to end, and says which that was.

        A handle that has failed counts as ended. The other handles keep running, and the other signals are
        not consumed. `types` gives the types of the signals' payloads, by name. Raises `TimeoutError` if none
        ends within `timeout`.
        """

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
        """Waits for a signal with this name, and returns the payload of the oldest one not yet consumed.

        The payload is decoded as `type`, and is plain JSON without it. Raises `TimeoutError` if none arrives
        within `timeout`.
        """

    @overload
    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[bool]: ...
    @overload
    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: builtins.type[T],
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[T]: ...
    @overload
    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: Any,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[Any]: ...
    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: Any = bool,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[Any]:
        """Puts a question about `subject` to a person, waits for the answer, and returns it.

        The question appears in `Orchestrator.questions` and in the console's inbox, with a form made from
        `type`. Only the `approvers` may answer, if any are named. Raises `TimeoutError` if no answer comes
        within `timeout`.
        """

    def wait_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> "Fact":
        """Waits until a shared fact (a versioned value) has a version above `after_version`, and returns it.

        Raises `TimeoutError` if that does not happen within `timeout`.
        """

    def decision(self, id: "str | Decision", timeout: Duration | None = None) -> "DecisionStatus":
        """Waits until a group decision (a vote, consensus or auction) has an outcome, and returns its status.

        If the decision escalates, the step waits for an operator to decide. Once the step has read the
        outcome, nobody can override it. Raises `TimeoutError` if there is no outcome within `timeout`.
        """

    # A handle's type is invariant, so handles with mixed results fit only the second form, which gives `Any`.
    @overload
    def gather(self, handles: "Iterable[Call[T] | Child[T]]", timeout: Duration | None = None) -> list[T]: ...
    @overload
    def gather(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> list[Any]: ...
    def gather(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> list[Any]:
        """Waits for all the given calls and child runs, and returns their results in the order of `handles`.

        Raises `StepFailed` or `RunFailed` as soon as one of them ends without completing, and `TimeoutError`
        after `timeout`.
        """

    @overload
    def first(self, handles: "Iterable[Call[T] | Child[T]]", timeout: Duration | None = None) -> T: ...
    @overload
    def first(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> Any: ...
    def first(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> Any:
        """Waits for the first of the given calls and child runs to complete, and returns its result.

        The others are undone when the function returns. Raises `StepFailed` or `RunFailed` if none of them
        completes, and `TimeoutError` after `timeout`.
        """

    @overload
    def call(
        self,
        name: str,
        saga: "Saga[In, Out] | str",
        input: In | Fields = NO_INPUT,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    def call(
        self, saga: "Saga[In, Out]", /, input: In | Fields = NO_INPUT, *, timeout: Duration | None = None
    ) -> Out: ...
    def call(  # type: ignore[misc]
        self, name: Any, saga: Any = None, input: Any = None, timeout: Duration | None = None
    ) -> Any:
        """Starts a child run like `spawn`, waits for it, and returns its result.

        Raises `RunFailed` if the child does not complete, and `TimeoutError` after `timeout`. To call a step,
        write `charge(ctx, order)` instead.
        """

    async def aprogress(self, done: float, total: float | None = None) -> None:
        """The async counterpart of `progress`."""

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """The async counterpart of `throttle`."""

    async def aemit(self, type: str, data: Any = None) -> None:
        """The async counterpart of `emit`."""

    @overload
    async def acheckpoint(self, name: str, fn: Callable[[], Awaitable[T]], type: Any = None) -> T: ...
    @overload
    async def acheckpoint(self, name: str, fn: Callable[[], T], type: Any = None) -> T: ...
    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        """The async counterpart of `checkpoint`. `fn` runs on the event loop, and may be async."""

    async def atransaction(self, name: str, fn: "Callable[[Session], T]", type: Any = None) -> T:
        """The async counterpart of `transaction`. `fn` is a plain function, and runs in a thread."""

    @overload
    async def aspawn(
        self,
        name: str,
        saga: "Saga[In, Out] | str",
        input: In | Fields = NO_INPUT,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child[Out]: ...
    @overload
    async def aspawn(
        self,
        saga: "Saga[In, Out]",
        /,
        input: In | Fields = NO_INPUT,
        *,
        after: Iterable[Child] | Child = (),
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child[Out]: ...
    async def aspawn(  # type: ignore[misc]
        self,
        name: Any,
        saga: Any = None,
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child:
        """The async counterpart of `spawn`."""

    @overload
    async def asleep(self, duration: Duration) -> None: ...
    @overload
    async def asleep(self, name: str, duration: Duration) -> None: ...
    async def asleep(  # type: ignore[misc]
        self, name: str | Duration | None = None, duration: Duration | None = None
    ) -> None:
        """The async counterpart of `sleep`."""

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
        """The async counterpart of `wait_for`."""

    @overload
    async def aask(
        self,
        question: str,
        *,
        subject: Any = None,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[bool]: ...
    @overload
    async def aask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: builtins.type[T],
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[T]: ...
    @overload
    async def aask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: Any,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[Any]: ...
    async def aask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: Any = bool,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[Any]:
        """The async counterpart of `ask`."""

    async def aspend(self, name: str, amount: float | Decimal, *, upfront: bool = False) -> None:
        """The async counterpart of `spend`."""

    async def asleep_until(self, when: datetime, name: str | None = None) -> None:
        """The async counterpart of `sleep_until`."""

    @overload
    async def aselect(
        self, *sources: str, timeout: Duration | None = None, types: Mapping[str, Any] | None = None
    ) -> Selected[Any, str]: ...
    @overload
    async def aselect(
        self, *sources: "Call[T]", timeout: Duration | None = None
    ) -> "Selected[T, Call[T]]": ...
    @overload
    async def aselect(self, *sources: Child[T], timeout: Duration | None = None) -> Selected[T, Child[T]]: ...
    @overload
    async def aselect(
        self,
        *sources: "str | Call | Child",
        timeout: Duration | None = None,
        types: Mapping[str, Any] | None = None,
    ) -> Selected: ...
    async def aselect(
        self,
        *sources: "str | Call | Child",
        timeout: Duration | None = None,
        types: Mapping[str, Any] | None = None,
    ) -> Selected:
        """The async counterpart of `select`."""

    async def aset_labels(self, **labels: str | float | datetime) -> None:
        """The async counterpart of `set_labels`."""

    async def apublish(self, name: str, value: Any) -> None:
        """The async counterpart of `publish`."""

    async def acommit(self) -> None:
        """The async counterpart of `commit`."""

    async def aexpect(self, versions: Mapping[str, int]) -> None:
        """The async counterpart of `expect`, which ties the step's result to the versions of shared facts."""

    async def await_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> "Fact":
        """The async counterpart of `wait_for_fact`, which waits for a shared, versioned value to change."""

    async def adecision(self, id: "str | Decision", timeout: Duration | None = None) -> "DecisionStatus":
        """The async counterpart of `decision`, which waits for a vote, consensus or auction to end."""

    @overload
    async def agather(
        self, handles: "Iterable[Call[T] | Child[T]]", timeout: Duration | None = None
    ) -> list[T]: ...
    @overload
    async def agather(
        self, handles: "Iterable[Call | Child]", timeout: Duration | None = None
    ) -> list[Any]: ...
    async def agather(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> list[Any]:
        """The async counterpart of `gather`, which waits for several calls and child runs."""

    @overload
    async def afirst(self, handles: "Iterable[Call[T] | Child[T]]", timeout: Duration | None = None) -> T: ...
    @overload
    async def afirst(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> Any: ...
    async def afirst(self, handles: "Iterable[Call | Child]", timeout: Duration | None = None) -> Any:
        """The async counterpart of `first`, which waits for the first of several calls and child runs."""

    @overload
    async def acall(
        self,
        name: str,
        saga: "Saga[In, Out] | str",
        input: In | Fields = NO_INPUT,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    async def acall(
        self, saga: "Saga[In, Out]", /, input: In | Fields = NO_INPUT, *, timeout: Duration | None = None
    ) -> Out: ...
    async def acall(  # type: ignore[misc]
        self, name: Any, saga: Any = None, input: Any = None, timeout: Duration | None = None
    ) -> Any:
        """The async counterpart of `call`, which starts a child run and waits for its result."""
