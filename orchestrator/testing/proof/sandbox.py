"""Puts an application on a scratch log for the length of a proof, with its own sagas, policies and deps.

MERGED: Moves the clock that a user's code reads, as far as a scenario has moved the log's.

MERGED: A log in memory, with a clock of its own, that is emptied between scenarios.
"""

import asyncio
import inspect
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import sqlalchemy
import time_machine
from sqlmodel import Session

from orchestrator import clock
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.clock import now_us
from orchestrator.durations import micros
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.step_transaction import StepTransactions, in_session
from orchestrator.queries.plans import Plans
from orchestrator.rules.commands import StoreCheckpoint
from orchestrator.saga.policies import Policies, PolicyScope
from orchestrator.saga.program import Program
from orchestrator.saga.registry import Registry
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.sqlite.connection import DirectConnection
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.store.tables import Base
from orchestrator.worker import middleware
from orchestrator.worker.config import Host
from orchestrator.worker.event_loop import EventLoop
from orchestrator.worker.threads import ThreadPool

T = TypeVar("T")

_MINUTE_US = 60_000_000


class _Timed(DirectConnection):
    time_us = 0

    def now_us(self) -> int:
        return self.time_us


class Scratch(SqliteDatabase):
    """It is all one transaction. Rolling that back keeps the prepared statements, as a new file would not."""

    def __init__(self) -> None:
        super().__init__(None)
        self._lock = threading.RLock()
        raw = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=256
        )
        raw.execute("PRAGMA temp_store = MEMORY")
        self._connection = _Timed(raw)
        # Not by the migrations, which give the same tables and take as long as a hundred scenarios.
        Base.metadata.create_all(
            sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool),
            checkfirst=False,
        )
        # Tasks are ranked by their run's start, in steps. So every scenario begins at the start of one.
        self._start_us = now_us() // _MINUTE_US * _MINUTE_US
        self.on_move: Callable[[int], object] = int
        self.empty()

    def empty(self) -> None:
        with self._lock:
            self._connection.raw.rollback()
            self._connection.raw.execute("BEGIN")
            self._connection.time_us = self._start_us

    def move_by(self, span_us: int) -> None:
        if span_us > 0:
            self._connection.time_us += span_us
            self.on_move(span_us)

    def discard(self) -> None:
        self._connection.raw.close()
        self._folder.cleanup()

    def write(self, work: Callable[[Connection], T]) -> T:
        with self._lock:
            (raw := self._connection.raw).execute("SAVEPOINT write")
            try:
                return work(self._connection)
            except BaseException:
                raw.execute("ROLLBACK TO write")
                raise
            finally:
                raw.execute("RELEASE write")

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        with self._lock:
            return work(self._connection)

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        return self.write(work)

    def now_us(self) -> int:
        return self._connection.time_us

    def poll(self) -> int:
        return self.epoch

    def twin(self) -> Database:
        return self


# A process has one clock, so the scenarios of proofs that run at once take turns.
_turn = threading.RLock()


@contextmanager
def movable() -> Iterator[Callable[[int], None]]:
    """Gives a function that moves it on by so many microseconds. It is put back at the end."""
    traveller = None

    def move_by(span_us: int) -> None:
        nonlocal traveller
        span = timedelta(microseconds=span_us)
        if traveller is not None:
            traveller.shift(span)
            return
        # It refuses while freezegun holds the clock, which then stays where the test has put it.
        with suppress(RuntimeError), ExitStack() as moving:
            moving.enter_context(_engines_unmoved())
            traveller = moving.enter_context(time_machine.travel(span))
            stack.push(moving.pop_all())

    with _turn, ExitStack() as stack:
        yield move_by


@contextmanager
def _engines_unmoved() -> Iterator[None]:
    """A worker of another SQLite database in this process would fire its timers early."""
    outer, began_us, began = clock.unmoved_us, clock.now_us(), clock.steady()
    clock.unmoved_us = lambda: began_us + micros(clock.steady() - began)
    try:
        yield
    finally:
        clock.unmoved_us = outer


class Sandbox:
    def __init__(self, app: Orchestrator, home: Database, scratch: Scratch, loop: EventLoop) -> None:
        self.app = app
        self.scratch = scratch
        self.loop = loop
        self.deps: Any = None
        self.is_called_off: Callable[[], bool] = bool
        self._home = home
        self._plans = Plans()

    def clear(self) -> Host:
        """For the next scenario. Gives what its attempts are run with."""
        self.scratch.empty()
        runtime = self.app._runtime
        runtime.use(self.scratch)
        runtime.engine.memory.plans = self._plans
        runtime.engine.shared = _UserTransactions(self._home, runtime.engine)
        return replace(runtime.host, threads=_ThisThread())

    def users_objects(self) -> Iterator[tuple[str, object]]:
        """Those from which the steps' own data can be reached, each with a name."""
        yield "ctx.deps", self.deps
        registry = self.app._runtime.registry
        for code in registry.codes():
            if program := registry.program(code.saga, code.version):
                yield "", program.functions[code].call

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """A user's function, sync or async."""
        value = function(*arguments)
        return self.loop.submit(value).result() if inspect.iscoroutine(value) else value


@contextmanager
def staged(app: Orchestrator | None, borrowed: asyncio.AbstractEventLoop | None) -> Iterator[Sandbox]:
    """The application itself is moved, and not a copy, so that steps and checks which name it follow."""
    with ExitStack() as stack:
        app = app or stack.enter_context(Orchestrator(":memory:"))
        runtime, scratch = app._runtime, Scratch()
        stack.callback(scratch.discard)
        stage = Sandbox(app, runtime.database, scratch, stack.enter_context(closing(EventLoop(borrowed))))
        stack.enter_context(runtime.detached(_WithoutJitter(runtime.registry), scratch))
        deps = stack.enter_context(middleware.entered(runtime.host.lifespan, stage.loop))
        stage.deps = runtime.host.deps if deps is None else deps
        yield stage


class _WithoutJitter(Registry):
    """Each scenario has new keys, and jitter derives from the same seed. A replay would go another way."""

    def __init__(self, registry: Registry) -> None:
        vars(self).update(vars(registry), _sagas=dict(registry._sagas))
        self._steady = Policies(PolicyScope({"retry": {"jitter": False}, "undo_retry": {"jitter": False}}))

    def tuned(self, program: Program) -> Program:
        return self._steady.apply(replace(super().tuned(program), own=frozenset()))


class _UserTransactions(StepTransactions):
    """`ctx.transaction` writes where the user's tables are. No fault is injected between the two commits."""

    def __init__(self, home: Database, engine: Engine) -> None:
        self._database = home
        self._engine = engine

    def commit(
        self, grant: ClaimedTask, actor: str, name: str, work: Callable[[Session], StoreCheckpoint]
    ) -> Any:
        # Only a database that has been opened can be lent.
        self._database.read(lambda _: None)
        with self._database.lend() as caller:
            command = in_session(caller, work)
            self._engine.commit(lambda own: own.execute(own.get(grant.stream), command, actor))
        return command.value


class _ThisThread(ThreadPool):
    def submit(self, job: Callable[[], None]) -> None:
        job()
