"""What an attempt stores under a name: checkpoints and transactions, and the events that it emits."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from time import sleep
from typing import Any, TypeVar

from sqlalchemy import CursorResult
from sqlmodel import Session

from orchestrator.clock import steady
from orchestrator.engine.taking import Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, LeaseLost, LimitExceeded
from orchestrator.events.catalog import EVENT_TYPES
from orchestrator.events.types import Emission
from orchestrator.limits import MAX_EMITTED, check_name
from orchestrator.rules.commands import Await, Checkpoint, Write
from orchestrator.rules.lanes import brief
from orchestrator.rules.state import Memo
from orchestrator.saga import callables, notes
from orchestrator.saga.codec import Codec, codec_of, published
from orchestrator.saga.function import Function
from orchestrator.saga.program import Program
from orchestrator.store.database import LOCK_WAIT_S, Unreachable
from orchestrator.twins import awaitable
from orchestrator.workers.context.outcomes import StoredDataMismatch, Suspended, checking, hopeless, misuse
from orchestrator.workers.context.values import Values, decode
from orchestrator.workers.host import Runner

T = TypeVar("T")

# What the function of each checkpoint under way has emitted. A later pass does not call it again.
_captures: ContextVar[tuple[list[Emission], ...]] = ContextVar("captures", default=())
# The name of the innermost of those checkpoints.
_within = ContextVar("within", default="")
_numbering_lock = threading.Lock()
_in_transaction = ContextVar("in_transaction", default=False)


class Storing(Values):
    # The wait that ends this pass, once there is one.
    _waiting: Await | None = None
    # How many calls of `acheckpoint` are under way.
    _in_flight = 0

    def __init__(self, runner: Runner, grant: Grant, program: Program) -> None:
        """Called just after the claim's commit, when the task holds only what is stored."""
        self._runner, self._grant, self._program = runner, grant, program
        self._memos = grant.task.memos.copy() if grant.task.memos else {}
        self._used: dict[str, object] = {}
        self._emitted: list[Emission] = []

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        memos = self._inherited() | self._memos
        return {name: notes.remove(memo.value) for name, memo in memos.items() if memo.kind == "checkpoint"}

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
        with self._naming(name, "checkpoint", inherit=self.role == "undo") as memo:
            codec = self._codec(name, fn, (), type)
            if memo is None:
                with _capturing(name) as emitted:
                    value = fn()
                if inspect.isawaitable(value):
                    getattr(value, "close", int)()
                    raise misuse(
                        f"Checkpoint {name!r} has an async function. Use `await ctx.acheckpoint(...)`."
                    )
                return self._store(self._command(name, value, codec, emitted), codec)
            return self._recall(name, memo, codec)

    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        with self._naming(name, "checkpoint", inherit=self.role == "undo") as memo:
            codec = self._codec(name, fn, (), type)
            if memo is not None:
                return self._recall(name, memo, codec)
            self._in_flight += 1
            try:
                with _capturing(name) as emitted:
                    value = fn()
                    value = await value if inspect.isawaitable(value) else value
                return await asyncio.to_thread(self._store, self._command(name, value, codec, emitted), codec)
            finally:
                self._in_flight -= 1

    def transaction(self, name: str, fn: Callable[[Session], Any], type: Any = None) -> Any:
        self._require_effects("transaction")
        if callables.is_async(fn):
            raise misuse(
                f"Transaction {name!r} must have a plain function. `atransaction` runs it in a thread."
            )
        with self._naming(name, "checkpoint") as memo:
            codec = self._codec(name, fn, ("session",), type)
            if memo is not None:
                return self._recall(name, memo, codec)

            def work(session: Session) -> Checkpoint:
                token = _in_transaction.set(True)
                try:
                    with _capturing(name) as emitted:
                        value = fn(session)
                finally:
                    _in_transaction.reset(token)
                # So that a new row has its generated key.
                session.flush()
                only_wrote = isinstance(value, CursorResult) and not value.returns_rows
                return self._command(name, None if only_wrote else value, codec, emitted)

            kept = len(self._emitted)
            try:
                with self._noting_loss():
                    stored = self._runner.host.engine.shared.commit(self._grant, self.worker, work)
            except BaseException:
                # What was rolled back has not happened.
                del self._emitted[kept:]
                raise
            return self._remember(name, stored, codec)

    atransaction = awaitable(transaction)

    async def aemit(self, type: str, data: Any = None) -> None:
        self.emit(type, data)

    async def aprogress(self, done: float, total: float | None = None) -> None:
        self.progress(done, total)

    @contextmanager
    def _naming(self, name: str, kind: str, *, inherit: bool = False) -> Iterator[Memo | None]:
        """Gives what is stored under the name. A call that fails with nothing stored leaves the name free."""
        if self._waiting is not None:
            raise Suspended
        self._refuse_in_transaction(name)
        with checking():
            check_name(name, "The name of a checkpoint, child or wait")
        if self._used.setdefault(name, mine := object()) is not mine:
            raise misuse(
                f"Step {self.step!r} uses the name {name!r} twice in one pass. In a loop, number it."
            )
        memo = self._memos.get(name)
        if memo is not None and memo.kind != kind:
            raise StoredDataMismatch(
                f"{name!r} is stored as a {memo.kind}, but the code now has it as a {kind}."
            )
        if memo is None and inherit and (theirs := self._inherited().get(name)) and theirs.kind == kind:
            memo = theirs._replace(emitted=())
        try:
            yield memo
        except Exception:
            if name not in self._memos:
                del self._used[name]
            raise

    @contextmanager
    def _numbering(self, stem: str, given: str | None = None) -> Iterator[str]:
        """For a call without a name: its stem, and how often this pass has made such a call before.

        Those within a checkpoint are counted apart, since a later pass leaves them out.
        """
        if given is not None:
            yield given
            return
        stem = f"{stem} in {brief(_within.get())}" if _within.get() else stem
        with _numbering_lock:
            number = self._numbers[stem] = self._numbers[stem] + 1
        try:
            yield (name := f"{stem} {number}")
        except Exception:
            with _numbering_lock:
                self._numbers[stem] -= name not in self._memos and self._numbers[stem] == number
            raise

    @cached_property
    def _numbers(self) -> Counter[str]:
        return Counter()

    def _refuse_in_transaction(self, name: str) -> None:
        if _in_transaction.get():
            raise misuse(f"{name!r} is asked for inside a transaction, which can only use its session.")

    def _inherited(self) -> dict[str, Memo]:
        of = self._grant.task.of
        return dict(of.memos or ()) if of else {}

    def _require_effects(self, call: str) -> None:
        if self.role in ("prepare", "fallback"):
            raise misuse(f"A preparation and a fallback are never undone, so they cannot use ctx.{call}.")

    def _codec(self, name: str, fn: Callable[..., Any], parameters: tuple[str, ...], given: Any) -> Codec:
        what = f"Checkpoint {name!r}"
        with checking():
            if given is not None:
                return codec_of(given, what)
            return Function(fn, parameters, what).codec()

    def _command(self, name: str, value: Any, codec: Codec, emitted: list[Emission]) -> Checkpoint:
        with checking():
            stored = codec.store(
                value, f"The value of checkpoint {name!r}", self._runner.host.max_value_bytes
            )
        return Checkpoint(self._grant.task.id, self.fence, name, stored, emitted)

    def _store(self, command: Checkpoint, codec: Codec) -> Any:
        return self._remember(command.name, self._write(command).value, codec)

    def _remember(self, name: str, stored: Any, codec: Codec) -> Any:
        self._memos[name] = Memo("checkpoint", stored)
        return decode(codec.decode, stored, f"The stored value of checkpoint {name!r}")

    def _recall(self, name: str, memo: Memo, codec: Codec) -> Any:
        self._keep(list(memo.emitted))
        return decode(codec.decode, memo.value, f"The stored value of checkpoint {name!r}")

    def _keep(self, emitted: list[Emission]) -> None:
        if len(self._emitted) + len(emitted) > MAX_EMITTED:
            raise hopeless(LimitExceeded(f"A task may emit at most {MAX_EMITTED:,} events."))
        for each in (self._emitted, *_captures.get()):
            each += emitted

    def _write(self, command: Write) -> Memo:
        return self._commit(partial(self._record, command))

    def _commit(self, work: Callable[[Transaction], T]) -> T:
        """It outlasts a restart of the server, since what the step has so far may have been costly to get."""
        commit, began = partial(self._runner.host.engine.commit, work), steady()
        with self._noting_loss():
            while steady() - began < LOCK_WAIT_S:
                with suppress(Unreachable):
                    return commit()
                sleep(0.1)
            return commit()

    def _record(self, command: Write, transaction: Transaction) -> Memo:
        stream = transaction.get(self._grant.stream)
        transaction.execute(stream, command, self.worker)
        return (stream.state.tasks[command.task].memos or {})[command.name]

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self.cancelled = True
            raise


@contextmanager
def _capturing(name: str) -> Iterator[list[Emission]]:
    emitted: list[Emission] = []
    token, outer = _captures.set((*_captures.get(), emitted)), _within.set(name)
    try:
        yield emitted
    finally:
        _captures.reset(token)
        _within.reset(outer)
