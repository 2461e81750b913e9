"""This module defines the object that a step receives as `ctx`. `protocol.py` documents it for users."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar
from uuid import UUID

from pydantic_core import to_json
from sqlmodel import Session

from orchestrator.async_wrappers import awaitable
from orchestrator.coordination.decisions.api import Decision, Decisions
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.coordination.facts.api import Facts
from orchestrator.coordination.markers.api import Markers
from orchestrator.current_attempt import ArgumentsOf, NestedRequest
from orchestrator.durations import Duration, to_datetime
from orchestrator.errors import short_repr
from orchestrator.rules.state import RecordedSpending
from orchestrator.saga.entity import Entity, Key
from orchestrator.saga.fact import Fact
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step, name_of
from orchestrator.scheduling.exchanges import RecordSize, Reply, reply_for
from orchestrator.worker.asyncio_timers import DurableTimers
from orchestrator.worker.context import calling_task, questions, results
from orchestrator.worker.context.async_outcomes import AsyncOutcomes
from orchestrator.worker.context.call_record import CallRecord
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.checkpoints import StepCheckpoints
from orchestrator.worker.context.children import StepChildren
from orchestrator.worker.context.control_flow_exceptions import misuse, raise_undecodable
from orchestrator.worker.context.coordination import StepCoordination
from orchestrator.worker.context.entities import EntityInRun
from orchestrator.worker.context.handle_waits import Handle, HandleWaits
from orchestrator.worker.context.protocol import Answer, Child, Selected
from orchestrator.worker.context.run_updates import RunUpdates
from orchestrator.worker.context.scopes import Scope
from orchestrator.worker.context.spending import StepSpending
from orchestrator.worker.context.state import AttemptState
from orchestrator.worker.context.step_calls import StepCaller
from orchestrator.worker.context.streams import StreamWriter
from orchestrator.worker.context.throttles import StepThrottles
from orchestrator.worker.context.waits import StepWaits
from orchestrator.worker.failure_conversion import failure_of
from orchestrator.worker.task_activity import TaskActivity

P = ParamSpec("P")
T = TypeVar("T")

_INPUT = "The run's stored input"
_NOT_DECODED: Any = object()
_EMPTY_RECORD = Reply({}, {}, {}, None)
_RANDOM_BITS = 53


class LazyPart(Generic[T]):
    """This decorator makes an attribute that is created on first use, and that all threads then share.

    `functools.cached_property` could give two threads different objects, from Python 3.12 on.
    """

    def __init__(self, create: Callable[[Any], T]) -> None:
        self._create = create

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        part: T = vars(instance).setdefault(self._create.__name__, self._create(instance))
        return part


def _must_be_awaited(
    method: Callable[Concatenate["AttemptContext", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["AttemptContext", P], Coroutine[Any, Any, T]]:
    """Makes a call of an async method fail its function if the call is not awaited."""

    def checked(ctx: "AttemptContext", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return ctx._calls.unawaited.track(method(ctx, *args, **kwargs), f"ctx.{method.__name__}")

    return checked


def _awaitable_wait(
    method: Callable[Concatenate["AttemptContext", P], T],
) -> Callable[Concatenate["AttemptContext", P], Coroutine[Any, Any, T]]:
    """Returns the async counterpart of a method that waits. Any number of those may wait at once."""

    def counterpart(ctx: "AttemptContext", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return ctx._awaited(partial(method, ctx, *args, **kwargs))

    counterpart.__name__ = f"a{method.__name__}"
    return _must_be_awaited(counterpart)


class AttemptContext:
    """An `AttemptContext` is the `ctx` of one attempt. It delegates each operation to a helper.

    The helpers, such as those for checkpoints and waits, are created on first use, so a step that only reads
    its input pays for none of them.
    """

    _input = _NOT_DECODED
    # The calls and reads that earlier executions of the task have stored, if there are any.
    _earlier_passes: CallRecord | None = None
    _earlier_spendings: Mapping[str, RecordedSpending] = MappingProxyType({})
    # The labels that this pass has set so far.
    _own_labels: Mapping[str, str] = MappingProxyType({})

    def __init__(self, state: AttemptState) -> None:
        self._state = state
        task = state.claim.task
        # These are copied now, just after the claim's commit, while the task holds only committed data.
        if task.calls or task.answers:
            self._earlier_passes = CallRecord(state, reply_for(task, RecordSize()))
        if task.spendings:
            self._earlier_spendings = task.spendings.copy()
        if task.chunks:
            self._calls.suspension.chunk_buffer().earlier = {
                (within, name): len(written.values)
                for within, streams in task.chunks.items()
                for name, written in streams.items()
            }

    @LazyPart
    def _record(self) -> CallRecord:
        return self._earlier_passes or CallRecord(self._state, _EMPTY_RECORD)

    @LazyPart
    def _calls(self) -> StepCalls:
        return StepCalls(self._state, self._record)

    @LazyPart
    def _activity(self) -> TaskActivity:
        if not self._state.is_workflow:
            return TaskActivity()
        return TaskActivity(DurableTimers(self.asleep, lambda: self._record.current.outer is not None).update)

    @LazyPart
    def _async(self) -> AsyncOutcomes:
        return AsyncOutcomes(self._calls, self._activity)

    def _async_outcomes(self) -> AsyncOutcomes:
        return self._async

    @LazyPart
    def _checkpoints(self) -> StepCheckpoints:
        return StepCheckpoints(self._calls, self._async_outcomes, lambda: self._spending)

    @LazyPart
    def _spending(self) -> StepSpending:
        return StepSpending(self._calls, self._earlier_spendings)

    @LazyPart
    def _throttles(self) -> StepThrottles:
        return StepThrottles(self._calls)

    @LazyPart
    def _waits(self) -> StepWaits:
        return StepWaits(self._calls, self._async_outcomes)

    @LazyPart
    def _step_calls(self) -> StepCaller:
        return StepCaller(self, self._calls, self._async_outcomes)

    @LazyPart
    def _children(self) -> StepChildren:
        return StepChildren(self._calls)

    @LazyPart
    def _handles(self) -> HandleWaits:
        return HandleWaits(self._calls, self._waits, self._step_calls, self._children)

    @LazyPart
    def _updates(self) -> RunUpdates:
        return RunUpdates(self._calls)

    @LazyPart
    def _coordination(self) -> StepCoordination:
        return StepCoordination(self._calls, self._waits)

    def _awaited(self, wait: Callable[[], T]) -> Coroutine[Any, Any, T]:
        """Returns a coroutine that runs a blocking wait method on the event loop."""
        return self._await(wait, calling_task.user_line() if self._record.expected else "")

    async def _await(self, wait: Callable[[], T], line: str) -> T:
        if not self._async.use_running_loop():
            return wait()
        return await self._async.run(wait, calling_task.caller()._replace(line=line))

    # The run and the task

    @property
    def input(self) -> Any:
        if self._input is _NOT_DECODED:
            try:
                self._input = self._state.program.input.decode(self._state.claim.state.input, _INPUT)
            except Exception as error:
                raise_undecodable(error, _INPUT)
        return self._input

    @property
    def item(self) -> Any:
        return self._state.item

    @property
    def deps(self) -> Any:
        return self._state.services.deps

    @property
    def worker(self) -> str:
        return self._state.services.worker_name

    @property
    def saga(self) -> str:
        return self._state.claim.state.graph.plan.saga

    @property
    def step(self) -> str:
        return self._state.claim.task.node.plan.name

    @property
    def role(self) -> str:
        return self._state.claim.task.role

    @property
    def run_id(self) -> str:
        return self._state.claim.state.id

    @property
    def root_id(self) -> str:
        run = self._state.claim.state
        return run.id if run.lineage is None else run.lineage.root

    @property
    def entity_key(self) -> str:
        source = self._state.claim.state.source
        if source is None or source.entity is None or source.key is None:
            raise misuse("ctx.entity_key is only for an entity's handler, and the steps that it calls.")
        return source.key

    @property
    def labels(self) -> Mapping[str, str]:
        # Labels that other tasks set meanwhile are left out, so that every pass sees the same.
        return MappingProxyType({**self._state.claim.task.labels, **self._own_labels})

    @property
    def fence(self) -> int:
        return self._state.claim.fence

    @property
    def idempotency_key(self) -> str:
        return self._state.claim.idempotency_key

    @property
    def forward_key(self) -> str:
        return self._state.claim.forward_key

    @property
    def cancelled(self) -> bool:
        return self._state.cancelled

    @property
    def attempt(self) -> int:
        number = self._state.claim.attempt
        # A step that reads this number may branch on it, so it need not repeat earlier attempts' calls.
        if record := self._earlier_passes:
            record.make_optional(
                name for name, call in record.expected.copy().items() if call.attempt < number
            )
        return number

    def result(self, step: Step[Any] | str) -> Any:
        return results.result_of(self._state, name_of(step))

    @property
    def earlier_results(self) -> Mapping[str, Any]:
        return results.earlier_results(self._state)

    def now(self) -> datetime:
        return to_datetime(self._calls.answer("now", self._state.services.config.engine.database.now_us))

    def uuid(self) -> UUID:
        return UUID(self._calls.answer("uuid", lambda: os.urandom(16).hex()), version=4)

    def random(self) -> float:
        bits = self._calls.answer("random", lambda: int.from_bytes(os.urandom(8)) >> 64 - _RANDOM_BITS)
        return bits / (1 << _RANDOM_BITS)

    def changed(self, name: str) -> bool:
        return self._updates.changed(name)

    def set_labels(self, /, **labels: str | float | datetime) -> None:
        self._own_labels = {**self._own_labels, **self._updates.set_labels(labels)}

    def publish(self, name: str, value: Any) -> None:
        self._updates.publish(name, value)

    def commit(self) -> None:
        self._updates.commit()

    def continue_as_new(self, input: Any = None) -> NoReturn:
        self._updates.continue_as_new(input)

    def scope(self) -> Scope:
        return self._scope(Exception, asyncio.CancelledError)

    def _scope(self, *undone_by: type[BaseException]) -> Scope:
        to_failure = partial(failure_of, redactor=self._state.services.config.redactor)
        return Scope(self._calls, self._waits, self._awaited, to_failure, undone_by)

    def entity(self, entity: Entity[Any] | str, key: Key) -> EntityInRun[Any]:
        return EntityInRun(self._calls, self._waits, self._coordination.requester, self._awaited, entity, key)

    aset_labels = _must_be_awaited(awaitable(set_labels))
    apublish = _must_be_awaited(awaitable(publish))
    acommit = _must_be_awaited(awaitable(commit))

    def stream(self, name: str = "output") -> StreamWriter:
        return StreamWriter(self._calls, name)

    def spend(self, name: str, amount: float | Decimal, *, upfront: bool = False) -> None:
        self._spending.spend(name, amount, upfront=upfront)

    aspend = _must_be_awaited(awaitable(spend))

    def progress(self, done: float, total: float | None = None) -> None:
        for number in (done, 0 if total is None else total):
            if not isinstance(number, int | float) or not -math.inf < number < math.inf:
                raise misuse(f"progress takes finite numbers, not {short_repr(number)}.")
        # Adding 0 turns a bool into a number.
        self._state.claim.progress = to_json([done + 0, total]).decode()
        self._state.services.on_progress()

    async def aprogress(self, done: float, total: float | None = None) -> None:
        self.progress(done, total)

    # Checkpoints and events

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        return self._checkpoints.stored_values()

    def checkpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        return self._checkpoints.checkpoint(name, fn, type)

    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        return await self._checkpoints.acheckpoint(name, fn, type)

    def transaction(self, name: str, fn: Callable[[Session], Any], type: Any = None) -> Any:
        return self._checkpoints.transaction(name, fn, type)

    atransaction = awaitable(transaction)

    def emit(self, type: str, data: Any = None) -> None:
        self._checkpoints.emit(type, data)

    async def aemit(self, type: str, data: Any = None) -> None:
        self.emit(type, data)

    # Throttles and waits

    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        self._throttles.throttle(name, rate, cost)

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        await self._throttles.athrottle(name, rate, cost)

    def sleep(self, name: str | Duration | None = None, duration: Duration | None = None) -> None:
        self._waits.sleep(name, duration)

    def sleep_until(self, when: datetime, name: str | None = None) -> None:
        self._waits.sleep_until(when, name)

    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any:
        return self._waits.wait_for_signal(signal, timeout, name, type)

    def select(
        self, *sources: str | Handle, timeout: Duration | None = None, types: Mapping[str, Any] | None = None
    ) -> Selected:
        return self._handles.select(sources, timeout, types or {})

    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        type: Any = bool,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> Answer[Any]:
        return questions.ask(self._calls, self._waits, question, subject, type, approvers, timeout)

    aask = _awaitable_wait(ask)
    asleep = _awaitable_wait(sleep)
    asleep_until = _awaitable_wait(sleep_until)
    await_for = _awaitable_wait(wait_for)
    aselect = _awaitable_wait(select)

    # Child runs

    def spawn(
        self,
        name: str | Saga,
        saga: Any = None,
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: Mapping[str, float] | None = None,
    ) -> Child:
        return self._children.spawn(name, saga, input, after, detach=detach, budget=budget)

    def gather(self, handles: Iterable[Handle], timeout: Duration | None = None) -> list[Any]:
        return self._handles.gather(handles, timeout)

    def first(self, handles: Iterable[Handle], timeout: Duration | None = None) -> Any:
        return self._handles.first(handles, timeout)

    def call(
        self, name: str | Saga, saga: Any = None, input: Any = None, timeout: Duration | None = None
    ) -> Any:
        self._waits.refuse_concurrent_wait(name.name if isinstance(name, Saga) else name)
        return self.gather([self.spawn(name, saga, input)], timeout)[0]

    aspawn = _must_be_awaited(awaitable(spawn))
    agather = _awaitable_wait(gather)
    afirst = _awaitable_wait(first)

    @_must_be_awaited
    async def acall(
        self, name: str | Saga, saga: Any = None, input: Any = None, timeout: Duration | None = None
    ) -> Any:
        # If the task is cancelled, a workflow's child is undone like a called step.
        async with self._scope(asyncio.CancelledError) if self._state.is_workflow else nullcontext():
            return (await self.agather([await self.aspawn(name, saga, input)], timeout))[0]

    # Facts, markers and decisions

    @property
    def facts(self) -> Facts:
        return self._coordination.facts

    @property
    def markers(self) -> Markers:
        return self._coordination.markers

    @property
    def decisions(self) -> Decisions:
        return self._coordination.decisions

    def expect(self, versions: Mapping[str, int]) -> None:
        self._coordination.expect(versions)

    async def aexpect(self, versions: Mapping[str, int]) -> None:
        self.expect(versions)

    def wait_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> Fact:
        return self._coordination.wait_for_fact(key, after_version, timeout, name)

    def decision(self, id: str | Decision, timeout: Duration | None = None) -> DecisionStatus:
        return self._coordination.wait_for_decision(id, timeout)

    await_for_fact = _awaitable_wait(wait_for_fact)
    adecision = _awaitable_wait(decision)

    # The `CurrentAttempt` protocol

    def _log_fields(self) -> tuple[object, ...]:
        return self.run_id, self.saga, self.step, self._state.claim.attempt, self.worker

    async def _run_shielded(self, work: Callable[[], Awaitable[T]]) -> T:
        return await self._checkpoints.run_in_order(work)

    def _remembered(self, stem: str, get: Callable[[], T]) -> T:
        return self._calls.answer(stem, get)

    def _nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> AbstractContextManager[NestedRequest | None]:
        return self._calls.nested_request(stem, arguments, arguments_of, in_session=in_session)
