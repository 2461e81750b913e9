"""An attempt's facts, markers and decisions. This is the whole `Context`.

MERGED: A step as the author of facts, markers and decisions.

MERGED: An attempt's children and waits.

MERGED: An attempt's waits for its turn under a shared rate. They keep its claim and its
slot.

MERGED: What an attempt stores under a name: checkpoints and transactions, and the events that it
emits.

MERGED: What every call on `ctx` goes through: the record of earlier passes, the check for a cancel, the
commit.

MERGED: What an attempt reads of its run.
"""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from hashlib import sha256
from types import MappingProxyType
from typing import Any, TypeVar

from pydantic_core import to_json
from sqlalchemy import CursorResult
from sqlmodel import Session

from orchestrator.aio import awaitable
from orchestrator.backoff import Backoff, retry
from orchestrator.clock import steady
from orchestrator.coordination import arguments
from orchestrator.coordination.caller import MARKER, AnswerCodec, Author, Job, Written, release_of
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.commands import ReadOutcome
from orchestrator.coordination.decisions.handle import Decision, Decisions
from orchestrator.coordination.decisions.status import DecisionStatus, status_of
from orchestrator.coordination.facts.handle import Facts
from orchestrator.coordination.facts.queries import at_versions
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers.handle import Markers
from orchestrator.coordination.markers.queries import Marker
from orchestrator.current_attempt import CallArguments, NestedRequest
from orchestrator.durations import Duration, seconds, spacing, timeout_or_none, to_datetime
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.step_transaction import unless_frozen
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import (
    Conflict,
    DefinitionError,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    OrchestratorError,
    Refused,
    RunFailed,
    Unreachable,
    nearest,
    shown,
)
from orchestrator.events.artifacts import names_in
from orchestrator.events.catalog import EVENT_TYPES
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Effect, Emission, WaitKind
from orchestrator.limits import MAX_COUNT, MAX_EMITTED, MAX_VALUE_BYTES, bounded, check_int, check_name
from orchestrator.queries import runs
from orchestrator.queries.run_status import ErrorInfo, run_failed
from orchestrator.queries.runs import claim_is_current
from orchestrator.rules import state
from orchestrator.rules.checkpoints import CLAIM, checkpoints_in
from orchestrator.rules.commands import BeginWait, SpawnChild, StoreCheckpoint, Write
from orchestrator.rules.common import require_claim, require_leave
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.rules.state import FORWARD, Memo, StepState
from orchestrator.saga import codec_metadata, function
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of, published
from orchestrator.saga.context import Child
from orchestrator.saga.fact import Fact
from orchestrator.saga.function import Function
from orchestrator.saga.program import Program
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step, name_of
from orchestrator.scheduling import limits
from orchestrator.scheduling.limits import RateReservation
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.store.files import FolderUnavailable, MissingFile
from orchestrator.worker.config import Runner
from orchestrator.worker.context import call_origin, format_1
from orchestrator.worker.context.call_record import FINALLY, Call, CallRecord, CutShort
from orchestrator.worker.context.function_identity import code_of, likeness_of
from orchestrator.worker.context.outcomes import (
    StoredDataMismatch,
    Suspended,
    checking,
    hopeless,
    misuse,
    outcome_of,
)

_INPUT = "The run's stored input"
_OUTAGE_S = 30
_UNREAD: Any = object()


class ContextValues:
    _runner: Runner
    _grant: ClaimedTask
    _program: Program
    # Class attributes, since most attempts never change them.
    cancelled = False
    item: Any = None
    _input = _UNREAD

    @property
    def input(self) -> Any:
        if self._input is _UNREAD:
            self._input = decode(self._program.input.decode, self._grant.state.input, _INPUT)
        return self._input

    @property
    def deps(self) -> Any:
        return self._runner.deps

    @property
    def worker(self) -> str:
        return self._runner.worker_name

    @property
    def saga(self) -> str:
        return self._grant.state.graph.plan.saga

    @property
    def step(self) -> str:
        return self._grant.task.node.name

    @property
    def role(self) -> str:
        return self._grant.task.role

    @property
    def run_id(self) -> str:
        return self._grant.state.id

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._grant.state.labels)

    @property
    def fence(self) -> int:
        return self._grant.fence

    @property
    def idempotency_key(self) -> str:
        return self._grant.idempotency_key

    @property
    def forward_key(self) -> str:
        return self._grant.forward_key

    def result(self, step: Step[Any] | str) -> Any:
        name, state, own = name_of(step), self._grant.state, self._grant.task
        if name not in self._program.results:
            raise misuse(f"There is no step named {name!r}.{nearest(name, self._program.results)}")
        graph = state.graph
        # An undo may also read its own step, and a hook any. Those have no result if they are not done.
        if name not in graph.nodes or not (
            own.role == "hook"
            or graph.follows(own.node.name, name)
            or (own.role == "undo" and name == own.node.name)
        ):
            problem = f"Step {own.node.name!r} asks for the result of {name!r}, which it does not follow"
            if name not in graph.nodes or self._program.graph.follows(own.node.name, name):
                raise StoredDataMismatch(f"{problem} in the plan that this run started with.")
            raise misuse(f"{problem}. Add it to after=.")
        return self._result_of(name, state.steps.get(name))

    def progress(self, done: float, total: float | None = None) -> None:
        for figure in (done, 0 if total is None else total):
            if not isinstance(figure, int | float) or not -math.inf < figure < math.inf:
                raise misuse(f"progress takes finite numbers, not {shown(figure)}.")
        self._grant.progress = to_json([done + 0, total]).decode()
        self._runner.on_progress()

    def _arguments(self) -> tuple[Any, ...]:
        """Decodes what the function is given, so that a mismatch shows before any effect."""
        task = self._grant.task
        name = task.node.name
        if task.index is None:
            self._input = decode(self._program.input.decode, self._grant.state.input, _INPUT)
        else:
            # The input may be as large as all the items together, so an item's task decodes it only if asked.
            item = self._grant.state.item_of(task)
            # A snapshot takes the place of a run's tasks, and keeps only the items that an undo may need.
            if self._grant.state.tasks.get(task.id) is not task:
                raise LeaseLost(f"Run {self.run_id!r} has been compacted since this item was claimed. Stop.")
            self.item = decode(self._decode_item, item, f"Stored item {task.index} of step {name!r}")
        if task.role == "undo":
            return self, None if task.subject is None else self._decode_result(name, task.subject)
        if task.role == "fallback" and task.of is not None and (error := task.of.error):
            return self, ErrorInfo(error.type, error.message, name, error.traceback)
        return (self,)

    def _decode_item(self, stored: Any, what: str) -> Any:
        return self._program.item_codec(self.step, self._grant.state.steps[self.step].model).decode(
            stored, what
        )

    def _result_of(self, name: str, step: StepState | None) -> Any:
        if step is None or step.unsettled > 0:
            return None
        if step.items is not None:
            what = f"A stored result of step {name!r}"
            own = name == self.step
            results = [None if own and task.error else task.result for task in step.tasks]
            return decode(self._program.results[name].decode_each, self._loaded(results), what)
        task = step.tasks[0] if step.tasks else step.preparation
        if task is None or task.phase != "completed":
            return None
        # A fallback's value may be None whatever the step's type, and never reaches the step's own undo.
        if task.error is not None and (task.result is None or name == self.step):
            return None
        return self._decode_result(name, task.result)

    def _decode_result(self, step: str, stored: Any) -> Any:
        what = f"The stored result of step {step!r}"
        return decode(self._program.results[step].decode, self._loaded(stored), what)

    def _loaded(self, stored: Any) -> Any:
        """A missing artifact is for a person, since an undo would need it too. A short outage is sat out."""
        load = partial(self._runner.host.storage.artifacts.load, stored)
        try:
            return retry(load, FolderUnavailable, Backoff(_OUTAGE_S)) if names_in(stored) else stored
        except MissingFile as error:
            raise StoredDataMismatch(str(error)) from None


def decode(decoder: Callable[[Any, str], Any], stored: Any, what: str) -> Any:
    try:
        return decoder(stored, what)
    except InvalidInput as error:
        raise StoredDataMismatch(str(error)) from None
    except Exception as error:
        raise StoredDataMismatch(f"{what} could not be decoded: {error!r}.") from error


T = TypeVar("T")

# How long a new call gives what runs beside it to get back to a wait that is over, by whether it is main.
_CATCH_UP_S = {True: 1.0, False: 10.0}


class ContextCalls(ContextValues):
    # The wait that ends this pass, once there is one.
    _waiting: BeginWait | None = None
    # The attempt has reported. A task or thread that it left behind is then outside any step.
    _is_over = False

    def __init__(self, runner: Runner, grant: ClaimedTask, program: Program) -> None:
        self._runner, self._grant, self._program = runner, grant, program
        self._record = CallRecord(grant.task, runner.host.redactor)
        self._emitted: list[Emission] = []
        # The awaited calls that are under way.
        self._in_flight: set[asyncio.Task[Any]] = set()

    @property
    def attempt(self) -> int:
        """A step that asks for this may go another way in each attempt."""
        record, attempt = self._record, self._grant.attempt
        record.excuse(name for name, memo in record.unmet.copy().items() if memo.attempt < attempt)
        return attempt

    def now(self) -> datetime:
        return to_datetime(self._answer("now", self._runner.host.engine.database.now_us))

    def _log_fields(self) -> tuple[object, ...]:
        return self.run_id, self.saga, self.step, self._grant.attempt, self.worker

    async def _see_through(self, work: Callable[[], Awaitable[T]]) -> T:
        """A task group cancels what runs beside a wait, and the next pass would then do that again."""
        return await call_origin.see_through(
            work, self._in_flight, lambda: self._waiting is not None and not self.cancelled
        )

    def _answer(
        self,
        stem: str,
        get: Callable[[], T],
        store: Callable[[T], Any] = lambda value: value,
        load: Callable[[Any], T] = lambda stored: stored,
    ) -> T:
        record = self._record
        key = record.next_name(stem + record.path())
        if key in record.answers:
            return load(record.answers[key].value)
        record.note(key, store(value := get()))
        return value

    @contextmanager
    def _numbering(self, stem: str, arguments: Any) -> Iterator[tuple[str, bool]]:
        """Gives a name for a call with these JSON arguments, and whether a later pass must repeat them.

        Calls that run side by side come in any order, so they are known by their arguments. A handler may
        have less of an error in a later pass, and so word the same call otherwise.
        """
        record, asked = self._record, digest(codec_metadata.only_set(arguments))
        stem, path = stem if record.is_main() else f"{stem} {asked[:12]}", record.path()
        with record.numbering(stem, asked=asked, path=path) as name:
            yield name, not path

    @contextmanager
    def _calling(self, name: str, kind: str) -> Iterator[Call]:
        self._require_going(name)
        with checking():
            check_name(name, "The name of a checkpoint, child or wait")
        with self._record.calling(name, kind) as call:
            yield call

    @contextmanager
    def _requesting(
        self, stem: str, arguments: Any, asked: Callable[[NestedRequest], CallArguments], *, in_session: bool
    ) -> Iterator[NestedRequest | None]:
        """Around a start or a signal, which its id makes happen once, in this database or another.

        It is stored first, with the answers that led to it, so that a later pass asks for the same. A
        caller's session may hold the database's write lock, so nothing is stored beside one.
        """
        record = self._record
        if self._is_over or record.scope.in_transaction:
            yield None
            return
        with self._numbering(stem, arguments) as (name, is_compared):
            request = NestedRequest(digest(self.idempotency_key, name), self._grant.state.created_us)
            if in_session:
                if self._waiting is not None:
                    raise Suspended
                asked(request)
                yield request
                return
            with self._calling(name, "checkpoint") as call:
                settled, is_repeat = asked(request), call.memo is not None
                record.compare(call, settled, strictly=is_compared)
                # A pass that went on to a later call had finished this one, unless it had caught its error.
                is_done = bool(call.memo and call.memo.required and record.unmet and not call.has_failed)
                if call.memo is None:
                    self._check_order(call)
                    command = StoreCheckpoint(
                        self._grant.task.id, self.fence, name, None, (), call.trace(), "request"
                    )
                    self._write(call, command, is_begun=False)
                elif not is_done:
                    # The pass that stored it may not have made it.
                    self._require_leave()
                yield request._replace(is_repeat=is_repeat, is_done=is_done)

    def _require_going(self, name: str) -> None:
        if self._record.fault is not None:
            raise self._record.fault
        if self._waiting is not None:
            raise Suspended
        self._refuse_in_transaction(name)

    def _refuse_in_transaction(self, name: str) -> None:
        if self._record.scope.in_transaction:
            raise misuse(f"{name!r} is asked for inside a transaction, which can only use its session.")

    def _require_effects(self, call: str) -> None:
        if self.role in ("prepare", "fallback"):
            raise misuse(f"A preparation and a fallback are never undone, so they cannot use ctx.{call}.")

    def _check_order(self, call: Call) -> None:
        """On the event loop it cannot wait for the others, so it takes a call beside them on trust."""
        if not call.is_main:
            if call_origin.current_task() is not None:
                return
            for pause_s in self._catching_up(call):
                time.sleep(pause_s)
        self._record.check_order(call)

    def _catching_up(self, call: Call) -> Iterator[float]:
        until = steady() + _CATCH_UP_S[call.is_main]
        while not call.is_free and self._record.awaits_wait() and steady() < until:
            yield 0.005

    def _require_leave(self) -> None:
        """Before the user's function is called. The worker would hear of a cancel only a little later."""
        grant = self._grant
        look = partial(claim_is_current, stream=grant.stream, task=grant.task.id, fence=grant.fence)
        read = partial(self._runner.host.engine.database.read, partial(look, stops=self.role in FORWARD))
        if not _outlasting_restart(read):
            self._commit(self._check_leave)

    def _check_leave(self, transaction: Transaction) -> None:
        state = transaction.get(self._grant.stream).state
        require_leave(state, state.tasks[self._grant.task.id], self.fence, transaction.now_us)

    def _write(self, call: Call, command: Write, *, is_begun: bool = True) -> Memo:
        """What `is_begun` is stored even after a cancel."""

        def work(transaction: Transaction) -> Memo:
            stream = transaction.get(self._grant.stream)
            task = stream.state.tasks[command.task]
            if not is_begun and command.name not in (task.memos or ()):
                self._check_leave(transaction)
            transaction.execute(stream, command, self.worker)
            return (task.memos or {})[command.name]

        self._record.stored(call, memo := self._commit(work))
        return memo

    def _commit(self, work: Callable[[Transaction], T]) -> T:
        engine = self._runner.host.engine
        once, again = partial(engine.commit, work, patience_s=0), self._grant.may_run_again
        with self._noting_loss():
            return _outlasting_restart(partial(unless_frozen, once, engine.database, may_run_again=again))

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self.cancelled = True
            raise


def _outlasting_restart(work: Callable[[], T]) -> T:
    """Of the server, since what the step has so far may have been costly to get."""
    began = steady()
    while steady() - began < LOCK_WAIT_S:
        with suppress(Unreachable):
            return work()
        time.sleep(0.1)
    return work()


class Storing(ContextCalls):
    # The checkpoints that were made after the claim was lost.
    _refused: dict[str, Any] | None = None

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        task, record = self._grant.task, self._record
        found = checkpoints_in(task.of.memos.copy()) if task.of and task.of.memos else {}
        if task.role != "undo":
            # It may now leave out a call whose value it has seen here.
            record.excuse(own := checkpoints_in(record.memos.copy()))
            found |= own
        elif task.of and task.of.refused and task.undoes in task.of.refused:
            found |= task.of.refused[task.undoes]
        return {name: codec_metadata.remove(value) for name, value in found.items()}

    def emit(self, type: str, data: Any = None) -> None:
        with checking():
            if check_name(type, "An event's type") in EVENT_TYPES:
                raise InvalidInput(f"{type} is an event of the engine's own. Give yours another type.")
            what = f"The data of event {type!r}"
            stored = published({} if data is None else data, what, self._runner.host.max_value_bytes)
            if not isinstance(stored, dict):
                raise InvalidInput(f"{what} must be a dict or a model, not {data.__class__.__name__}.")
            self._keep([Emission(type=type, data=stored)])

    def checkpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, (), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            self._check_order(call)
            self._require_leave()
            value = fn()
            if inspect.isawaitable(value):
                getattr(value, "close", int)()
                raise misuse(f"Checkpoint {name!r} has an async function. Use `await ctx.acheckpoint(...)`.")
            return self._store(call, self._command(call, value, codec), codec)

    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        try:
            return await self._see_through(partial(self._acheckpoint, name, fn, type))
        except CutShort as error:
            if not self._record.is_main():
                # Whoever cancelled it then is about to do so again.
                await asyncio.sleep(error.after_s + 1)
            raise

    def transaction(self, name: str, fn: Callable[[Session], Any], type: Any = None) -> Any:
        self._require_effects("transaction")
        if function.is_async(fn):
            raise misuse(
                f"Transaction {name!r} must have a plain function. `atransaction` runs it in a thread."
            )
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, ("session",), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            self._check_order(call)
            self._require_leave()
            call.in_transaction = True

            def work(session: Session) -> StoreCheckpoint:
                self._take_back_emitted(call)
                value = fn(session)
                # So that a new row has its generated key.
                session.flush()
                only_wrote = isinstance(value, CursorResult) and not value.returns_rows
                return self._command(call, None if only_wrote else value, codec, "write")

            try:
                with self._noting_loss():
                    stored = self._runner.host.engine.shared.commit(self._grant, self.worker, call.name, work)
            except BaseException:
                self._take_back_emitted(call)
                raise
            self._record.stored(call, Memo("checkpoint", stored, attempt=self._grant.attempt))
            return self._decode(name, stored, codec)

    atransaction = awaitable(transaction)

    async def aemit(self, type: str, data: Any = None) -> None:
        self.emit(type, data)

    async def aprogress(self, done: float, total: float | None = None) -> None:
        self.progress(done, total)

    async def _acheckpoint(self, name: str, fn: Callable[[], Any], type: Any) -> Any:
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, (), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            for pause_s in self._catching_up(call):
                await asyncio.sleep(pause_s)
            self._record.check_order(call)
            await asyncio.to_thread(self._require_leave)
            value = fn()
            value = await value if inspect.isawaitable(value) else value
            store = partial(asyncio.to_thread, self._store, call, self._command(call, value, codec), codec)
            return await call_origin.see_through(store, self._in_flight, lambda: True)

    def _codec(self, name: str, fn: Callable[..., Any], parameters: tuple[str, ...], given: Any) -> Codec:
        what = f"Checkpoint {name!r}"
        with checking():
            if given is not None:
                return codec_of(given, what)
            return Function(fn, parameters, what).codec()

    def _command(self, call: Call, value: Any, codec: Codec, effect: Effect = "value") -> StoreCheckpoint:
        what, limit = f"The value of checkpoint {call.name!r}", self._runner.host.max_value_bytes
        with checking():
            stored = codec.store(value, what, limit)
        return StoreCheckpoint(
            self._grant.task.id, self.fence, call.name, stored, call.emitted, call.trace(), effect
        )

    def _store(self, call: Call, command: StoreCheckpoint, codec: Codec) -> Any:
        try:
            return self._decode(call.name, self._write(call, command).value, codec)
        except LeaseLost:
            # Its effect has happened, and a compensation needs to know.
            vars(self).setdefault("_refused", {})[call.name] = command.value
            raise

    def _recall(self, name: str, memo: Memo, codec: Codec) -> Any:
        self._keep(list(memo.emitted))
        return self._decode(name, memo.value, codec)

    def _decode(self, name: str, stored: Any, codec: Codec) -> Any:
        self._record.named()
        return decode(codec.decode, stored, f"The stored value of checkpoint {name!r}")

    def _take_back_emitted(self, call: Call) -> None:
        """What a transaction emitted before it was rolled back has not happened."""
        if undone := set(map(id, call.emitted)):
            for emitted in (self._emitted, *(each.emitted for each in self._record.scope.outwards())):
                emitted[:] = [each for each in emitted if id(each) not in undone]

    def _keep(self, emitted: list[Emission]) -> None:
        """Also with each checkpoint under way, since a later pass does not call its function again."""
        if len(self._emitted) + len(emitted) > MAX_EMITTED:
            raise hopeless(LimitExceeded(f"A task may emit at most {MAX_EMITTED:,} events."))
        self._emitted += emitted
        for call in self._record.scope.outwards():
            call.emitted += emitted


_NOTICE_CANCEL_S = 0.05


class Throttling(Storing):
    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        with closing(self._pauses(name, self._book(name, rate, cost))) as pauses:
            for pause_s in pauses:
                time.sleep(pause_s)

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        with closing(self._pauses(name, await asyncio.to_thread(self._book, name, rate, cost))) as pauses:
            for pause_s in pauses:
                await asyncio.sleep(pause_s)

    def _book(self, name: str, rate: str | float, cost: float) -> RateReservation:
        self._refuse_in_transaction(name)
        with checking():
            name = check_name(name, "A throttle's name")
            gap_s = spacing(rate, f"In throttle {name!r}, rate")
            if isinstance(cost, bool) or not isinstance(cost, int | float) or not cost > 0:
                raise InvalidInput(
                    f"The cost in throttle {name!r} must be a number above 0, not {shown(cost)}."
                )
            span_s = seconds(gap_s * cost, f"The time that this cost takes in throttle {name!r}")
        turn = self._commit(
            partial(limits.book, name=name, span_s=span_s, timeout_us=self._grant.task.timeout_us)
        )
        if turn is None:
            raise TimeoutError(f"The turn in throttle {name!r} would come after this attempt's timeout.")
        return turn

    def _pauses(self, name: str, turn: RateReservation) -> Generator[float, None, None]:
        until = steady() + turn.wait_s
        try:
            while (left_s := until - steady()) > 0:
                if self.cancelled:
                    raise LeaseLost(
                        f"Step {self.step!r} was told to stop while it waited for throttle {name!r}."
                    )
                yield min(left_s, _NOTICE_CANCEL_S)
        except BaseException:
            # In another thread, since this may be the event loop's.
            self._runner.host.threads.submit(partial(self._give_back, turn))
            raise

    def _give_back(self, turn: RateReservation) -> None:
        with suppress(OrchestratorError):
            self._runner.host.engine.commit(partial(limits.give_back, turn=turn))


_beginning = threading.Lock()


class Waiting(Throttling):
    # The thread or task that began the wait that ends this pass.
    _waiter: object = None

    def spawn(
        self,
        name: str,
        saga: Saga | str,
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
    ) -> Child:
        self._require_effects("spawn")
        host = self._runner.host
        with self._calling(name, "child") as call, checking():
            if isinstance(saga, Saga) and host.registry.was_left_out(saga):
                host.engine.memory.complain(
                    f"Saga {saga.name!r} is not in sagas=. Add it, or a restart will strand its runs."
                )
            self._record.named()
            if call.memo is not None:
                self._compare_child(call, call.memo.value, saga, input)
                return Child(call.memo.value.id, name)
            program = host.registry.find(saga)
            stored = program.input.store(input, f"The input of child {name!r}", host.max_value_bytes)
            earlier = self._ids([after] if isinstance(after, Child) else after)
            self._record.compare(call, CallArguments({program.graph.plan.saga: stored}))
            self._check_order(call)
            task, trace = self._grant.task.id, call.trace()
            command = SpawnChild(task, self.fence, name, program.graph, stored, earlier, trace, bool(detach))
            return Child(self._write(call, command).value.id, name)

    def sleep(self, name: str, duration: Duration) -> None:
        self._wait(name, "sleep", duration)

    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any:
        with checking():
            signal = check_name(signal, "A signal's name")
            codec = ANY_JSON if type is None else codec_of(type, f"Signal {signal!r}")
        name = signal if name is None else name
        memo = self._wait(name, "signal", timeout, signal=signal)
        with outcome_of(name):
            if memo.outcome == "timed_out":
                raise TimeoutError(f"Signal {signal!r} did not come in time.")
            # A pass that went on from here had accepted it.
            again = name != self._record.latest
            return decode(
                partial(codec.decode_foreign, again=again), memo.value, f"The payload of signal {signal!r}"
            )

    def gather(self, handles: Iterable[Child], timeout: Duration | None = None) -> list[Any]:
        ids = self._ids(handles)
        return self._join("gather", ids, timeout) if ids else []

    def first(self, handles: Iterable[Child], timeout: Duration | None = None) -> Any:
        ids = self._ids(handles)
        if not ids:
            raise misuse("first needs at least one child.")
        return self._join("first", ids, timeout)[0]

    def call(self, name: str, saga: Saga | str, input: Any = None, timeout: Duration | None = None) -> Any:
        self._refuse_second_wait(name)
        return self.gather([self.spawn(name, saga, input)], timeout)[0]

    aspawn = awaitable(spawn)
    asleep = awaitable(sleep)
    await_for = awaitable(wait_for)
    agather = awaitable(gather)
    afirst = awaitable(first)
    acall = awaitable(call)

    def _wait(
        self,
        name: str,
        kind: WaitKind,
        timeout: Duration | None,
        signal: str | None = None,
        children: Iterable[str] = (),
        topic: str | None = None,
        after_version: int = 0,
    ) -> Memo:
        self._refuse_second_wait(name)
        with self._calling(name, kind) as call, checking():
            self._record.named()
            if call.memo is not None:
                return call.memo
            limit, flow = _time_left(name, kind, timeout), call_origin.caller().flow
            if limit is None and call_origin.is_under_asyncio_timeout(flow, self._record.main.flow):
                raise DefinitionError(
                    f"An asyncio timeout cannot end the wait {name!r}, since the step does not run while it "
                    "waits. Give the wait itself a timeout=."
                )
            self._record.check_order(call)
            task, ids = self._grant.task.id, list(children)
            wait = BeginWait(
                task, self.fence, name, kind, limit, signal, ids, topic, after_version, 0, call.trace()
            )
            with _beginning:
                self._refuse_second_wait(name)
                self._waiter, self._waiting = flow, self._waiting or wait
            raise Suspended

    def _refuse_second_wait(self, name: str) -> None:
        record, first = self._record, self._waiting
        if first is None or record.fault is not None or call_origin.caller().flow is self._waiter:
            return
        # One that is over is no second wait, and a `finally` block may come here as the first ends the pass.
        if name not in record.memos and record.handling() is None:
            record.fault = misuse(
                f"Step {self.step!r} waits for {first.name!r} and {name!r} at once, but a step has one wait "
                "at a time. Wait for them in turn, send one signal with the answer as its payload, or spawn "
                "children and use ctx.gather or ctx.first."
            )
            raise record.fault

    def _compare_child(self, call: Call, child: state.ChildState, saga: Saga | str, input: Any) -> None:
        host, name = self._runner.host, saga.name if isinstance(saga, Saga) else saga
        # Even though the child exists, this registers the saga, and so its steps and its result's type.
        program = host.registry.find(saga) if isinstance(saga, Saga) else host.registry.latest(saga)
        if program is None:
            return
        try:
            now = program.input.store(input, "The input", host.max_value_bytes)
        except InvalidInput:
            # A validator may depend on the moment.
            now = repr(input)
        read = partial(host.engine.read, partial(runs.one, stream=RUN_PREFIX + child.id))

        def same(earlier: dict[str, Any]) -> bool:
            return name in earlier and program.input.repeats(input, earlier[name])

        self._record.compare(call, CallArguments({name: now}, lambda: {child.saga: read()._stored()}, same))

    def _ids(self, handles: Iterable[Child]) -> list[str]:
        if not isinstance(handles, Iterable):
            raise misuse(f"Expected a list of handles from ctx.spawn, not {shown(handles)}.")
        with checking():
            listed = list(bounded(handles, "The handles"))
        for handle in listed:
            memo = self._record.memos.get(handle.name) if isinstance(handle, Child) else None
            if memo is None or memo.kind != "child" or memo.value.id != handle.id:
                raise misuse(f"{shown(handle)} is not a handle that this task got from ctx.spawn.")
        return [handle.id for handle in listed]

    def _join(self, kind: WaitKind, ids: list[str], timeout: Duration | None) -> list[Any]:
        """Named by its children in any order, and by how often this pass has waited for the same before."""
        digest = sha256("\0".join(sorted(ids)).encode()).hexdigest()[:12]
        with self._record.numbering(f"{kind} {digest}") as name:
            memo = self._wait(name, kind, timeout, children=ids)
        if memo.outcome != "completed":
            error = self._failure_of(memo.value[0]) if memo.outcome == "failed" else None
            with outcome_of(name):
                raise error or TimeoutError("The child runs did not end in time.")
        children = {child.id: child for child in memo.value}
        return [self._result_of_child(children[each]) for each in (ids if kind == "gather" else children)]

    def _failure_of(self, child: state.ChildState) -> RunFailed:
        return run_failed(self._runner.host.engine.read(partial(runs.one, stream=RUN_PREFIX + child.id)))

    def _result_of_child(self, child: state.ChildState) -> Any:
        what = f"The result of child {child.id!r}"
        if child.too_large:
            raise hopeless(
                LimitExceeded(f"{what} is over {MAX_VALUE_BYTES:,} bytes. End it with a step that sums up.")
            )
        program = self._runner.host.registry.program(child.saga, child.saga_version)
        result = self._loaded(child.result)
        if program is None or result is None:
            return decode(ANY_JSON.decode_foreign, result, what)
        last = program.graph.plan.steps[-1]
        codec = program.results[last.name]
        return decode(codec.decode_each if last.each else codec.decode, result, what)


def _time_left(name: str, kind: WaitKind, given: Duration | None) -> float | None:
    """A time that has passed is no error, since `due - now` comes to that by itself."""
    with suppress(TypeError):
        if given is not None and given < (timedelta() if isinstance(given, timedelta) else 0):  # type: ignore[operator]
            return 0
    return seconds(given, f"The duration of sleep {name!r}") if kind == "sleep" else timeout_or_none(given)


class StepAuthor(Author):
    """Each write checks the attempt's claim, under its run's lock and in the write's own commit."""

    def __init__(self, context: ContextCalls) -> None:
        host = context._runner.host
        super().__init__(lambda: host.engine, context.worker, host.fact_types, host.max_value_bytes)
        self.reading = ReadOutcome(context.run_id, context.step)
        self._context, self._record = context, context._record
        self._has_won: dict[str, bool] = {}
        self._has_forgotten = any(memo.forgotten for memo in self._record.memos.copy().values())
        self._old_puts = format_1.puts_in(self._record.memos.copy())

    def checking(self) -> AbstractContextManager[None]:
        return checking()

    def refuse_blocking(self, call: str, instead: str) -> None:
        raise misuse(f"{call} would hold this step's slot while it waits. Use {instead}.")

    def decode(self, stored: Fact) -> Fact:
        fact: Fact = decode(lambda fact, _: self.types.decode(fact), stored, f"Fact {stored.key!r}")
        return fact

    def answer(self, question: tuple[Any, ...], get: Callable[[], T], stored: AnswerCodec[T]) -> T:
        return self._context._answer(f"{question[0]} {digest(*question)[:12]}", get, *stored)

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        record = self._record
        name = record.next_name(f"{CLAIM}{digest(key, agent)[:12]}{record.path()}")
        # Any but the first only renews it, and a step may do that as often as it takes.
        if name not in record.answers and name.endswith(" 1"):
            record.check_effect(f"the claim of {key!r}")
        if name in record.answers and record.answers[name].value is not None:
            marker = MARKER.load(record.answers[name].value)
        else:
            record.note(name, MARKER.store(marker := self.commit(job)))
        # A claim that was lost before this one stays lost, with what the step did about that.
        release = release_of(key, agent)
        earlier = record.claims.get(release, []) if self._has_won.get(release) else []
        record.claims[release], self._has_won[release] = [*earlier, name], marker.winner == agent
        return marker

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        self._admit(has_effect)
        return self._context._commit(
            lambda transaction: job(transaction, self._origin(transaction, is_new=has_effect))
        )

    def has_made(self, stem: str) -> bool:
        return any(name.startswith(stem) for name in self._record.memos.copy())

    def request(
        self,
        stem: str,
        job: Job[T | OrchestratorError],
        stored: AnswerCodec[T],
        *,
        asked: Any = None,
        is_new: bool = True,
    ) -> T:
        self._admit(has_effect=True)
        with self._record.numbering(stem) as name, self._context._calling(name, "checkpoint") as call:
            if asked is not None:
                self._record.compare(call, CallArguments(asked))
            if call.memo is not None:
                return stored.load(call.memo.value)
            self._context._check_order(call)
            return self._commit_call(call, job, stored, "request", is_new=is_new)

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], Written]) -> Written:
        record, old = self._record, self._old_puts
        if old and (
            found := by_content
            if by_content in old
            else format_1.put_before_a_wait(record.memos.copy(), old, values, record.used)
        ):
            old.remove(found)
            return self._written.load(record.memos[found].value)
        try:
            with self._context._numbering(stem, values) as (name, is_compared):
                return self._once(name, attempt, values, is_compared=is_compared)
        except Conflict as conflict:
            if not hasattr(conflict, "current"):
                conflict.current = self._written.load(dict(vars(conflict)["versions"]))
            raise

    def update(self, stem: str, name: str | None, fn: object, attempt: Callable[[], Written]) -> Written:
        record = self._record
        # Format 1 numbered all the updates of a key alike.
        is_old = format_1.is_write(record.memos.get(f"{stem} 1"))
        path, asked = "" if is_old else record.path(), code_of(fn)
        likeness = partial(likeness_of, fn, call_origin.caller().flow)
        if not (is_old or record.is_main()):
            stem = f"{stem} {likeness()[:12]}"
        if path not in ("", FINALLY):
            asked = likeness()
        with record.numbering(stem, name, asked, path, may_differ=bool(path)) as numbered:
            written = self._once(numbered, attempt, asked=asked)
        if name is not None:
            self._record.named()
        return written

    def _once(
        self,
        name: str,
        attempt: Callable[[], Written],
        values: Any = None,
        asked: str = "",
        *,
        is_compared: bool = True,
    ) -> Written:
        with self._context._calling(name, "checkpoint") as call:
            call.asked = asked
            if values is not None:
                self._record.compare(
                    call, CallArguments(values, partial(self._values_in, call.memo)), strictly=is_compared
                )
            if call.memo is not None:
                return self._written.load(call.memo.value)
            self._context._check_order(call)
            try:
                return attempt()
            except Conflict as conflict:
                # If the step catches it, this is how a later pass gets the same facts.
                with suppress(AttributeError):
                    vars(conflict)["versions"] = [*map(list, self._written.store(conflict.current).items())]
                raise

    def write(self, job: Job[Written]) -> Written:
        self._admit(has_effect=True)
        # It may rest on a read from before the write with which a failed attempt reported that.
        call, replaces = self._record.scope, self._has_forgotten
        return self._commit_call(
            call,
            lambda transaction, origin: job(transaction, origin._replace(replaces_own=replaces)),
            self._written,
            "write",
        )

    @property
    def _written(self) -> AnswerCodec[Written]:
        return AnswerCodec(
            lambda written: {key: fact.version for key, fact in written.items()},
            lambda versions: self.read(partial(at_versions, versions=versions)),
        )

    def _values_in(self, memo: Memo | None) -> dict[str, Any] | None:
        return memo and {key: fact.value for key, fact in self._written.load(memo.value).items()}

    def _commit_call(
        self,
        call: Call,
        job: Job[T | OrchestratorError],
        stored: AnswerCodec[T],
        effect: Effect,
        *,
        is_new: bool = True,
    ) -> T:
        """A refusal that the job gives is raised after the commit, which keeps what else the job did."""
        grant = self._context._grant

        def once(transaction: Transaction) -> tuple[Memo | None, Callable[[], T | OrchestratorError]]:
            stream = transaction.get(grant.stream)
            task = stream.state.tasks[grant.task.id]
            # An earlier try has committed, though its answer was lost.
            if memo := (task.memos or {}).get(call.name):
                return memo, partial(stored.load, memo.value)
            outcome = job(transaction, self._origin(transaction, is_new=is_new))
            if not isinstance(outcome, OrchestratorError):
                value, trace = stored.store(outcome), call.trace()
                command = StoreCheckpoint(task.id, grant.fence, call.name, value, (), trace, effect)
                transaction.execute(stream, command, self.actor)
            return (task.memos or {}).get(call.name), lambda: outcome

        memo, give = self._context._commit(once)
        if memo is not None:
            self._record.stored(call, memo)
        if isinstance(outcome := give(), OrchestratorError):
            raise outcome
        return outcome

    def _admit(self, has_effect: bool) -> None:
        self._context._require_going("ctx.facts, ctx.markers or ctx.decisions")
        if has_effect:
            self._context._require_effects("facts, ctx.markers or ctx.decisions to write")

    def _origin(self, transaction: Transaction, *, is_new: bool) -> Origin:
        """What `is_new` is refused after a cancel."""
        grant = self._context._grant
        stream = transaction.get(grant.stream)
        transaction.catch_up(stream, self.actor)
        task = stream.state.tasks[grant.task.id]
        (require_leave if is_new else require_claim)(stream.state, task, grant.fence, transaction.now_us)
        source = (transaction.peek(stream.root) or stream).state.source
        depth = source.depth if source else 0
        return Origin(self.actor, stream.state.id, task.node.name, task.id, depth, task.role == "hook")


class AttemptContext(Waiting):
    # The versions of the facts that its result depends on.
    _expected: dict[str, int] | None = None

    @cached_property
    def facts(self) -> Facts:
        return Facts(self._author)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self._author)

    @cached_property
    def decisions(self) -> Decisions:
        return Decisions(self._author)

    def expect(self, versions: Mapping[str, int]) -> None:
        with checking():
            self._expected = arguments.versions((self._expected or {}) | arguments.versions(versions))

    def wait_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> Fact:
        with checking():
            key, after_version = arguments.key(key), check_int(after_version, "after_version", 0, MAX_COUNT)
        with self._record.numbering(f"fact {brief(key)}", name) as name:
            memo = self._wait(name, "fact", timeout, topic=key, after_version=after_version)
        with outcome_of(name):
            if memo.outcome == "timed_out":
                raise TimeoutError(f"Fact {key!r} did not pass version {after_version} in time.")
        stored = self._author.read(partial(at_versions, versions={key: memo.value}))[key]
        with outcome_of(name):
            return self._author.decode(stored)

    def decision(self, id: str | Decision, timeout: Duration | None = None) -> DecisionStatus:
        with checking():
            id = check_name(id.id if isinstance(id, Decision) else id, "A decision's id")
        while True:
            with self._record.numbering(f"decision {brief(id)}") as name:
                memo = self._wait(name, "decision", timeout, topic=id)
            with outcome_of(name):
                if memo.outcome == "timed_out":
                    raise TimeoutError(f"Decision {id!r} had no outcome in time.")
            if status := self._outcome(id, f"{name} read"):
                with outcome_of(name):
                    if status.state == "withdrawn":
                        raise Refused(f"The {status.kind} {id!r} is withdrawn, with no outcome. {status.why}")
                return status

    async def aexpect(self, versions: Mapping[str, int]) -> None:
        self.expect(versions)

    await_for_fact = awaitable(wait_for_fact)
    adecision = awaitable(decision)

    def _outcome(self, decision_id: str, name: str) -> DecisionStatus | None:
        """It is read only now, so it may have been overridden since the wait ended, or its award given up."""
        decision = Decision(self._author, decision_id)
        # Format 1 kept the version that it had read in a checkpoint.
        if memo := self._record.memos.get(name):
            fold = partial(decision_queries.fold, decision_id=decision_id, version=memo.value)
            return status_of(self._author.read(fold)) if memo.value else None
        status = decision._answer("outcome", decision._settle)
        return status if status.kind != "auction" or status.state in ("decided", "withdrawn") else None

    @cached_property
    def _author(self) -> StepAuthor:
        return StepAuthor(self)
