"""This module builds and owns the live parts of one application: its engine, threads, files and broker."""

import getpass
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.coordination import deferred_work
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.coordination.requester import RemoteRequester, Requester
from orchestrator.durations import Duration, micros, seconds
from orchestrator.engine import queues
from orchestrator.engine.chunk_notifier import ChunkNotifier
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.notifier import RunNotifier
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import DefinitionError
from orchestrator.events.plan import QueuePlan
from orchestrator.history.log_reader import LogReader
from orchestrator.limits import storable
from orchestrator.maintenance.compact import Compaction, Compactor, Retention, compacting_in_background
from orchestrator.observability.error_text import Redactor
from orchestrator.queries.saga_plans import Plans
from orchestrator.saga import codec_metadata
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.registry import Registry
from orchestrator.saga.trigger import Trigger
from orchestrator.saga.view import View
from orchestrator.store.archive_and_artifacts import FolderName, Folders, Storage
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.thread_pool import ThreadPool
from orchestrator.worker.chunk_timer import ChunkTimer
from orchestrator.worker.config import AppConfig
from orchestrator.worker.middleware_and_lifespan import Lifespan, Middleware
from orchestrator.worker.paused_passes import PausedPasses

if TYPE_CHECKING:
    from orchestrator.worker.dramatiq.middleware import BrokerBinding

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class AppOptions:
    """`AppOptions` holds the checked arguments of `Orchestrator` that do not depend on its database."""

    queues: dict[str, QueuePlan]
    triggers: list[Trigger]
    fact_types: FactTypes
    views: dict[str, View]
    deps: Any
    lifespan: Lifespan | None
    middleware: Sequence[Middleware]
    max_value_bytes: int
    max_result_bytes: int
    redactor: Redactor
    folders: Folders
    retention: Retention | None
    # These return a `Run` and a `Question`. Those classes need this module, so it cannot import them.
    run_handle: "Callable[[Runtime, str], Any]"
    question_handle: "Callable[[Runtime, str, int], Any]"


class Runtime:
    """A `Runtime` owns the live parts of one application: its database, engine, threads and broker.

    An `Orchestrator` shares its `Runtime` with every handle that it returns.
    """

    def __init__(self, database: Database, registry: Registry, options: AppOptions, broker: object) -> None:
        if options.retention and database.has_many_writers and not options.folders.archive:
            raise DefinitionError(
                "On PostgreSQL, retention= needs archive= or ORCHESTRATOR_ARCHIVE: a folder that all workers "
                "share, and that outlasts them. It will have the only copy of old events."
            )
        self.registry = registry
        self.max_value_bytes = options.max_value_bytes
        self._options = options
        self.broker_binding: BrokerBinding | None = None
        if broker is not None:
            # Importing Dramatiq takes time, so only an application with a broker pays for it.
            from orchestrator.worker.dramatiq import middleware

            self.broker_binding = middleware.BrokerBinding(broker, lambda: self.config, registry.queues())
        self.use(database)

    def use(self, database: Database) -> None:
        """Switches the application to `database`, with a new engine."""
        options = self._options
        declares_any = options.queues or options.triggers or options.fact_types.patterns()
        self._build(database, self._declare if declares_any else None)

    @contextmanager
    def detached(self, registry: Registry, database: Database) -> Iterator[None]:
        """Points the application at other sagas and another database, during a `with` block.

        Meanwhile it has no message broker, and no folders for archived events or large results.
        """
        before = dict(vars(self))
        self.registry, self.broker_binding = registry, None
        self._options = replace(self._options, folders=Folders(None, None), retention=None)
        try:
            self.use(database)
            yield
        finally:
            vars(self).update(before)

    @property
    def config(self) -> AppConfig:
        self._rebuild_after_fork()
        return self._config

    @property
    def notifier(self) -> RunNotifier:
        self._rebuild_after_fork()
        return self._notifier

    @property
    def chunk_notifier(self) -> ChunkNotifier:
        self._rebuild_after_fork()
        return self._chunk_notifier

    @property
    def engine(self) -> Engine:
        return self.config.engine

    @property
    def database(self) -> Database:
        return self.engine.database

    @property
    def log_reader(self) -> LogReader:
        return LogReader(self.database, self.engine.cache.plans, self.config.storage)

    @cached_property
    def actor(self) -> str:
        """The operating system user, whom the log records as the author of this process's own calls.

        Workers record their own names instead.
        """
        try:
            return storable(getpass.getuser())
        except (OSError, KeyError):
            return "unknown"

    @cached_property
    def requester(self) -> Requester:
        return Requester(lambda: self.engine, self.actor, self._options.fact_types, self.max_value_bytes)

    def on_behalf_of(self, name: str) -> "Runtime":
        """Returns a copy that records `name`, a server's client, as the author of the events it writes.

        The copy shares the database, the threads and everything else with this runtime.
        """
        self._rebuild_after_fork()
        acting = copy(self)
        acting.actor = name
        acting.requester = RemoteRequester(
            lambda: self.engine, name, self._options.fact_types, self.max_value_bytes
        )
        return acting

    def record_declarations(self) -> None:
        """Saves the application's declarations to the database, unless an earlier write has done so.

        They are its queues' settings, the types of its shared values, and the triggers on those values.
        """
        if self.engine.cache.pending_declarations:
            self.engine.run_hooks()

    def read(self, query: Callable[[Connection, Plans], T]) -> T:
        """Calls `query` with a connection for reading and the cache of stored saga definitions."""
        return self.engine.read(query)

    def load_result(self, stored: Any) -> Any:
        """Returns a stored result as plain JSON, after loading any part of it that is kept in a file."""
        return codec_metadata.remove(self.config.storage.artifacts.load(stored))

    def compact(
        self,
        age: Duration,
        failure_age: Duration | None,
        stop: threading.Event,
        archive: FolderName | None = None,
    ) -> Compaction:
        """Archives the events of the runs that ended at least `age` ago. Setting `stop` ends this early."""
        age_us = micros(seconds(age, "older_than"))
        failure_age_us = (
            age_us if failure_age is None else micros(seconds(failure_age, "failures_older_than"))
        )
        with self.log_reader.with_own_connection(
            None if archive is None else Folders.named(archive, None)
        ) as log_reader:
            return Compactor(log_reader, self._options.views, stop).run(age_us, failure_age_us)

    def wake_workers(self, lanes: set[str]) -> None:
        """Tells workers about new tasks, after a transaction that the engine did not batch with its own.

        An example is a user's transaction that starts a run. `lanes` names the groups of tasks that it made
        ready.
        """
        self.database.notify_work()
        if self.broker_binding is not None:
            self.broker_binding.publisher.offer(lanes)

    def close(self) -> None:
        """Ends paused functions and idle threads, sends the broker's messages, and closes the connections."""
        self.config.paused.end_all()
        self.config.threads.stop_idle_threads()
        if self.broker_binding is not None:
            self.broker_binding.publisher.flush()
        self.database.close()

    def _build(self, database: Database, declare: Callable[[Transaction], None] | None) -> None:
        """Creates the engine and the other objects that depend on the database.

        The engine calls `declare` in its first write, to save the application's queue settings and the like.
        """
        threads, options = ThreadPool(), self._options
        engine = Engine(database, deferred_work.settle_or_defer, threads)
        engine.cache.pending_declarations = declare
        self._config = AppConfig(
            engine,
            Storage(database, options.folders),
            self._enforce_retention,
            threads,
            self.registry,
            deps=options.deps,
            lifespan=options.lifespan,
            middleware=options.middleware,
            max_value_bytes=options.max_value_bytes,
            max_result_bytes=options.max_result_bytes,
            fact_types=options.fact_types,
            views=options.views,
            redactor=options.redactor,
            paused=PausedPasses(engine),
            chunk_timer=ChunkTimer(),
            run_handle=partial(options.run_handle, self),
            question_handle=partial(options.question_handle, self),
        )
        self._notifier = RunNotifier(engine)
        self._chunk_notifier = ChunkNotifier(engine)
        if self.broker_binding is not None:
            self.broker_binding.attach(engine)
        self._pid = os.getpid()

    def _rebuild_after_fork(self) -> None:
        # A forked process has its parent's locks and queues, but none of the threads that would release them.
        if self._pid != os.getpid():
            self._build(
                self._config.engine.database.after_fork(), self._config.engine.cache.pending_declarations
            )

    def _enforce_retention(self) -> AbstractContextManager[None]:
        if (retention := self._options.retention) is None:
            return nullcontext()
        return compacting_in_background(
            retention, partial(self.compact, retention.older_than, retention.failures_older_than)
        )

    def _declare(self, transaction: Transaction) -> None:
        queues.declare(transaction, self._options.queues, self.actor)
        fact_writes.declare_types(transaction, self._options.fact_types.patterns(), self.actor)
        for trigger in self._options.triggers:
            graph = self.registry.find(trigger.saga).graph
            fact_writes.declare_trigger(transaction, graph, list(trigger.on), trigger.max_depth, self.actor)
