"""This module gives a fault-injection test its environment: an event log in memory, and a simulated clock.

The user's application runs on that log until the test ends, with its own sagas, policies and deps.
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
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.step_transaction import StepClaim, StepTransactions, in_session
from orchestrator.events.plan import StepPlan
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.graph import Graph
from orchestrator.saga.compiler import CodeSettings, Program, graph_of
from orchestrator.saga.policy_precedence import Policies, PolicyScope
from orchestrator.saga.registry import Registry
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.sqlite.connection import DirectConnection
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.store.tables import Base
from orchestrator.thread_pool import ThreadPool
from orchestrator.worker import middleware_and_lifespan
from orchestrator.worker.chunk_timer import ChunkTimer
from orchestrator.worker.config import AppConfig
from orchestrator.worker.event_loop import EventLoop

T = TypeVar("T")

_MINUTE_US = 60_000_000
# A process has one clock, so the scenarios of concurrent proofs take turns.
_clock_lock = threading.RLock()


class _SimulatedClockConnection(DirectConnection):
    """A `_SimulatedClockConnection` is a SQLite connection whose time is whatever `time_us` is set to."""

    time_us = 0

    def now_us(self) -> int:
        return self.time_us


class InMemoryDatabase(SqliteDatabase):
    """An `InMemoryDatabase` holds the event log and the simulated clock of a fault-injection test.

    Each scenario of the test is one SQLite transaction, which is rolled back to empty the database. That
    keeps the prepared statements, which a new database would lose.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self._lock = threading.RLock()
        raw = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=256
        )
        raw.execute("PRAGMA temp_store = MEMORY")
        self._connection = _SimulatedClockConnection(raw)
        # The migrations would give the same tables, but take as long as a hundred scenarios.
        Base.metadata.create_all(
            sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool),
            checkfirst=False,
        )
        # Tasks are ranked by their run's start time, rounded down. A whole minute makes the ranks repeatable.
        self._start_us = now_us() // _MINUTE_US * _MINUTE_US
        self.on_move: Callable[[int], object] = int
        self.empty()

    def empty(self) -> None:
        """Removes all rows, and sets the clock back to its start."""
        with self._lock:
            self._connection.raw.rollback()
            self._connection.raw.execute("BEGIN")
            self._connection.time_us = self._start_us

    def move_by(self, span_us: int) -> None:
        """Moves the simulated clock forward, and passes the span to the callback `on_move`."""
        if span_us > 0:
            self._connection.time_us += span_us
            self.on_move(span_us)

    def discard(self) -> None:
        """Closes the database and deletes its temporary folder."""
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

    def refresh_epoch(self) -> int:
        return self.epoch

    def clone(self) -> Database:
        return self


@contextmanager
def movable_clock() -> Iterator[Callable[[int], None]]:
    """Yields a function that moves Python's clock forward by some microseconds, and restores it at exit."""
    traveller = None

    def move_by(span_us: int) -> None:
        nonlocal traveller
        span = timedelta(microseconds=span_us)
        if traveller is not None:
            traveller.shift(span)
            return
        # time_machine refuses while freezegun holds the clock, which then stays where the test has put it.
        with suppress(RuntimeError), ExitStack() as moving:
            moving.enter_context(_real_time_for_engines())
            traveller = moving.enter_context(time_machine.travel(span))
            stack.push(moving.pop_all())

    with _clock_lock, ExitStack() as stack:
        yield move_by


@contextmanager
def _real_time_for_engines() -> Iterator[None]:
    """Keeps other engines in this process on the real time while a test moves Python's clock.

    Otherwise their timers on SQLite would fire early.
    """
    outer, start_us, start_s = clock.unmoved_us, clock.now_us(), clock.steady()
    clock.unmoved_us = lambda: start_us + micros(clock.steady() - start_s)
    try:
        yield
    finally:
        clock.unmoved_us = outer


class Sandbox:
    """A `Sandbox` holds the application, the database and the event loop of a fault-injection test."""

    def __init__(
        self, app: Orchestrator, user_database: Database, database: InMemoryDatabase, loop: EventLoop
    ) -> None:
        self.app = app
        self.database = database
        self.loop = loop
        self.deps: Any = None
        self.is_cancelled: Callable[[], bool] = bool
        self._user_database = user_database
        self._plans = Plans()

    def reset(self) -> AppConfig:
        """Empties the event log for the next test run, and returns the configuration for its steps."""
        self.database.empty()
        runtime = self.app._runtime
        runtime.use(self.database)
        runtime.engine.cache.plans = self._plans
        runtime.engine.step_transactions = _UserTransactions(self._user_database, runtime.engine)
        return replace(runtime.config, threads=_InlineThreadPool(), chunk_timer=_StoppedChunkTimer())

    def user_objects(self) -> Iterator[tuple[str, object]]:
        """Yields the application's dependencies (`ctx.deps`) and step functions, each with a name.

        The search for data that the steps have changed starts from these objects.
        """
        yield "ctx.deps", self.deps
        registry = self.app._runtime.registry
        for code in registry.codes():
            if (program := registry.program(code.saga, code.version)) and (found := program.function(code)):
                yield "", found.call

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a user's sync or async function, and returns its result."""
        value = function(*arguments)
        return self.loop.submit(value).result() if inspect.iscoroutine(value) else value


@contextmanager
def open_sandbox(
    app: Orchestrator | None, caller_loop: asyncio.AbstractEventLoop | None
) -> Iterator[Sandbox]:
    """Switches the application to a log in memory, and switches it back at exit.

    The application itself is switched, and not a copy, so that steps and checks which refer to it use that
    log too.
    """
    with ExitStack() as stack:
        app = app or stack.enter_context(Orchestrator(":memory:"))
        runtime, database = app._runtime, InMemoryDatabase()
        stack.callback(database.discard)
        sandbox = Sandbox(
            app, runtime.database, database, stack.enter_context(closing(EventLoop(caller_loop)))
        )
        stack.enter_context(runtime.detached(_JitterFreeRegistry(runtime.registry), database))
        deps = stack.enter_context(
            middleware_and_lifespan.open_lifespan(runtime.config.lifespan, sandbox.loop)
        )
        sandbox.deps = runtime.config.deps if deps is None else deps
        yield sandbox


class _JitterFreeRegistry(Registry):
    """A `_JitterFreeRegistry` is a copy of an application's sagas whose retry delays have no jitter.

    Jitter derives from a run's random seed, which is new in each test run. With jitter, replaying a failed
    scenario could take another course.
    """

    def __init__(self, registry: Registry) -> None:
        vars(self).update(
            vars(registry), _sagas=dict(registry._sagas), _entities=dict(registry._entities), _call_plans={}
        )
        self._workflows: dict[str, Graph] = {}
        self._no_jitter = Policies(PolicyScope({"retry": {"jitter": False}, "undo_retry": {"jitter": False}}))

    def with_policies(self, program: Program) -> Program:
        program = self._no_jitter.apply(replace(super().with_policies(program), own=frozenset()))
        if not (plan := program.graph.plan).workflow:
            return program
        # No policy reaches a workflow's own function, which is retried if one of its checkpoints fails.
        if (graph := self._workflows.get(program.graph.digest)) is None:
            steps = tuple(self._no_jitter.for_step(plan.saga, step, frozenset()) for step in plan.steps)
            graph = self._workflows[program.graph.digest] = graph_of(plan.model_copy(update={"steps": steps}))
        return replace(program, graph=graph)

    def _call_with_policies(self, saga: str, step: StepPlan, own: CodeSettings) -> StepPlan:
        return self._no_jitter.for_step(saga, super()._call_with_policies(saga, step, own), frozenset())


class _UserTransactions(StepTransactions):
    """`_UserTransactions` runs a tested step's `ctx.transaction` on the application's real database.

    The user's tables are there. The transaction's checkpoint goes to the test's event log in memory, and no
    fault is injected between the two commits.
    """

    def __init__(self, user_database: Database, engine: Engine) -> None:
        self._database = user_database
        self._engine = engine

    def commit(
        self, claim: StepClaim, actor: str, name: str, work: Callable[[Session], StoreCheckpoint]
    ) -> Any:
        # A read opens the database, which must be open before it can lend a connection.
        self._database.read(lambda _: None)
        with self._database.user_transaction() as caller:
            command = in_session(caller, work)
            self._engine.commit(lambda own: own.execute(own.get(claim.stream), command, actor))
        return command.value


class _StoppedChunkTimer(ChunkTimer):
    """A `_StoppedChunkTimer` leaves chunks for their function's next commit, so that real time has no say."""

    def call_soon(self, send: Callable[[], None]) -> None:
        pass


class _InlineThreadPool(ThreadPool):
    """An `_InlineThreadPool` runs each job at once, in the calling thread."""

    def submit(self, job: Callable[[], None], *, is_last_act: bool = False) -> None:
        job()
