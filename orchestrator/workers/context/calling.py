"""What every call on `ctx` goes through: the record of earlier passes, the check for a cancel, the commit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from orchestrator.clock import steady
from orchestrator.durations import to_datetime
from orchestrator.engine.patience import unless_frozen
from orchestrator.engine.taking import Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost, Unreachable
from orchestrator.events.types import Emission
from orchestrator.limits import check_name
from orchestrator.projections.standing import surely_stands
from orchestrator.rules.basics import require_leave
from orchestrator.rules.commands import Await, Checkpoint, Write
from orchestrator.rules.keys import digest
from orchestrator.rules.state import FORWARD, Memo
from orchestrator.running import Asked, Request
from orchestrator.saga import notes
from orchestrator.saga.program import Program
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.workers.context import flows
from orchestrator.workers.context.outcomes import Suspended, checking, misuse
from orchestrator.workers.context.record import Call, Record
from orchestrator.workers.context.values import Values
from orchestrator.workers.host import Runner

T = TypeVar("T")

# How long a new call gives what runs beside it to get back to a wait that is over, by whether it is main.
_CATCH_UP_S = {True: 1.0, False: 10.0}


class Calling(Values):
    # The wait that ends this pass, once there is one.
    _waiting: Await | None = None
    # The attempt has reported. A task or thread that it left behind is then outside any step.
    _is_over = False

    def __init__(self, runner: Runner, grant: Grant, program: Program) -> None:
        self._runner, self._grant, self._program = runner, grant, program
        self._record = Record(grant.task, runner.host.redactor)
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
        return await flows.see_through(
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
        record, asked = self._record, digest(notes.only_set(arguments))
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
        self, stem: str, arguments: Any, asked: Callable[[Request], Asked], *, in_session: bool
    ) -> Iterator[Request | None]:
        """Around a start or a signal, which its id makes happen once, in this database or another.

        It is stored first, with the answers that led to it, so that a later pass asks for the same. A
        caller's session may hold the database's write lock, so nothing is stored beside one.
        """
        record = self._record
        if self._is_over or record.scope.in_transaction:
            yield None
            return
        with self._numbering(stem, arguments) as (name, is_compared):
            request = Request(digest(self.idempotency_key, name), self._grant.state.created_us)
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
                    command = Checkpoint(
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
            if flows.current_task() is not None:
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
        look = partial(surely_stands, stream=grant.stream, task=grant.task.id, fence=grant.fence)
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
