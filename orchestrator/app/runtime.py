"""The wiring of one application: its database, engine, threads and broker."""

import getpass
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from orchestrator.coordination.caller import Author, RemoteAuthor
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.durations import Duration, micros, seconds
from orchestrator.engine import queues
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.notifier import RunNotifier
from orchestrator.engine.transaction import Transaction
from orchestrator.events.plan import QueuePlan
from orchestrator.history.sources import Sources
from orchestrator.limits import storable
from orchestrator.maintenance.compact import Compaction, Compactor, Retention, enforced
from orchestrator.observability.error_text import Redactor
from orchestrator.queries.plans import Plans
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.registry import Registry
from orchestrator.saga.trigger import Trigger
from orchestrator.saga.view import View
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.storage import Folders, Place, Storage
from orchestrator.worker.config import Host
from orchestrator.worker.middleware import Lifespan, Middleware
from orchestrator.worker.threads import ThreadPool

if TYPE_CHECKING:
    from orchestrator.worker.dramatiq.middleware import BrokerBinding

T = TypeVar("T")


class Declared(NamedTuple):
    """What an application records in the log on its first use."""

    queues: dict[str, QueuePlan]
    triggers: list[Trigger]


class Lent(NamedTuple):
    """The part of a `Host` that stays the same whatever the database."""

    deps: Any
    lifespan: Lifespan | None
    middleware: Sequence[Middleware]
    max_value_bytes: int
    max_result_bytes: int
    fact_types: FactTypes
    views: dict[str, View]
    redactor: Redactor


class Kept(NamedTuple):
    """Where an application's files go, and when its workers compact."""

    folders: Folders
    retention: Retention | None


class Runtime:
    def __init__(
        self,
        database: Database,
        registry: Registry,
        declared: Declared,
        lent: Lent,
        kept: Kept,
        broker: object,
    ) -> None:
        self.registry = registry
        self.max_value_bytes = lent.max_value_bytes
        self._declared = declared
        self._lent = lent
        self._kept = kept
        self.fleet: BrokerBinding | None = None
        if broker is not None:
            # Only now, since importing Dramatiq takes time.
            from orchestrator.worker.dramatiq import middleware

            self.fleet = middleware.BrokerBinding(broker, lambda: self.host, registry.queues())
        self.use(database)

    def use(self, database: Database) -> None:
        self._wire(
            database, self._record if any(self._declared) or self._lent.fact_types.patterns() else None
        )

    @contextmanager
    def detached(self, registry: Registry, database: Database) -> Iterator[None]:
        """For a while it has other sagas and another database, and neither its broker nor its folders."""
        before = dict(vars(self))
        self.registry, self.fleet, self._kept = registry, None, Kept(Folders(None, None), None)
        try:
            self.use(database)
            yield
        finally:
            vars(self).update(before)

    def _wire(self, database: Database, undeclared: Callable[[Transaction], None] | None) -> None:
        engine = Engine(database)
        engine.memory.undeclared = undeclared
        storage = Storage(database, self._kept.folders)
        self._host = Host(engine, storage, self._upkeep, ThreadPool(), self.registry, *self._lent)
        self._watcher = RunNotifier(engine)
        if self.fleet is not None:
            self.fleet.follow(engine)
        self._pid = os.getpid()

    @property
    def host(self) -> Host:
        self._renew_after_fork()
        return self._host

    @property
    def watcher(self) -> RunNotifier:
        self._renew_after_fork()
        return self._watcher

    @property
    def engine(self) -> Engine:
        return self.host.engine

    @property
    def database(self) -> Database:
        return self.engine.database

    @property
    def sources(self) -> Sources:
        return Sources(self.database, self.engine.memory.plans, self.host.storage)

    @cached_property
    def actor(self) -> str:
        """Who the log names for what this process asks for, as opposed to what its workers do."""
        try:
            return storable(getpass.getuser())
        except (OSError, KeyError):
            return "unknown"

    @cached_property
    def author(self) -> Author:
        return Author(lambda: self.engine, self.actor, self._lent.fact_types, self.max_value_bytes)

    def on_behalf_of(self, name: str) -> "Runtime":
        """For the calls of one outside caller. It shares all else with this one."""
        self._renew_after_fork()
        acting = copy(self)
        acting.actor = name
        acting.author = RemoteAuthor(lambda: self.engine, name, self._lent.fact_types, self.max_value_bytes)
        return acting

    def declare(self) -> None:
        """Any first write does this too."""
        if self.engine.memory.undeclared:
            self.engine.turn()

    def read(self, query: Callable[[Connection, Plans], T]) -> T:
        return self.engine.read(query)

    def compact(
        self, age: Duration, failure_age: Duration | None, stop: threading.Event, archive: Place | None = None
    ) -> Compaction:
        age_us = micros(seconds(age, "older_than"))
        failure_age_us = (
            age_us if failure_age is None else micros(seconds(failure_age, "failures_older_than"))
        )
        with self.sources.apart(None if archive is None else Folders.named(archive, None)) as sources:
            return Compactor(sources, self._lent.views, stop).run(age_us, failure_age_us)

    def close(self) -> None:
        self.host.threads.dismiss_idle()
        if self.fleet is not None:
            self.fleet.publisher.flush()
        self.database.close()

    def announce(self, lanes: set[str]) -> None:
        """A transaction outside the group commit has left tasks ready in these lanes."""
        self.database.announce_work()
        if self.fleet is not None:
            self.fleet.publisher.offer(lanes)

    def _upkeep(self) -> AbstractContextManager[None]:
        if (retention := self._kept.retention) is None:
            return nullcontext()
        return enforced(retention, partial(self.compact, retention.older_than, retention.failures_older_than))

    def _record(self, transaction: Transaction) -> None:
        queues.declare(transaction, self._declared.queues, self.actor)
        fact_writes.declare_types(transaction, self._lent.fact_types.patterns(), self.actor)
        for each in self._declared.triggers:
            graph = self.registry.find(each.saga).graph
            fact_writes.declare(transaction, graph, list(each.on), each.max_depth, self.actor)

    def _renew_after_fork(self) -> None:
        # A child has its parent's locks and queues, but none of the threads that would release them.
        if self._pid != os.getpid():
            self._wire(self._host.engine.database.after_fork(), self._host.engine.memory.undeclared)
