"""The application: every method checks its arguments and delegates."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, get_args
from uuid import UUID

from orchestrator.app import answers, claim, escalations, starting
from orchestrator.app.answers import Resolutions, Verdict
from orchestrator.app.arguments import run_filter
from orchestrator.app.background import BackgroundWorker
from orchestrator.app.claim import Claim
from orchestrator.app.coordinating import Coordinating
from orchestrator.app.escalations import Escalation
from orchestrator.app.keeping import Keeping
from orchestrator.app.run import Run
from orchestrator.app.runtime import Declared, Kept, Lent, Runtime
from orchestrator.app.starting import Entry
from orchestrator.app.tokens import Tokens
from orchestrator.durations import Duration
from orchestrator.engine import schedules
from orchestrator.engine.queues import set_paused
from orchestrator.errors import DefinitionError
from orchestrator.events.plan import OnFailure
from orchestrator.events.types import Action
from orchestrator.forensics.compacting.retention import Retention
from orchestrator.limits import (
    DEFAULT_RESULT_BYTES,
    DEFAULT_VALUE_BYTES,
    check_choice,
    check_name,
    check_names,
    listed_as,
    value_bytes,
    version_or_none,
)
from orchestrator.projections import queues, registers, runs, workers
from orchestrator.projections.queues import QueueStatus
from orchestrator.projections.registers import BreakerStatus, ScheduleStatus
from orchestrator.projections.status import RunStatus
from orchestrator.projections.workers import WorkerStatus
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.policies.reading import Source
from orchestrator.saga.program import lone_task
from orchestrator.saga.queue import Queue, plans_of
from orchestrator.saga.registry import Registry
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step
from orchestrator.saga.trigger import Trigger, checked_triggers
from orchestrator.saga.view import View, views_by_name
from orchestrator.store.location import Location, database_at
from orchestrator.store.sessions import AnySession
from orchestrator.store.storage import Folders, Place
from orchestrator.twins import awaitable
from orchestrator.workers.lifespan import Lifespan
from orchestrator.workers.middleware import Middleware
from orchestrator.workers.settings import WorkOptions, for_agent, for_drain, for_one_run, settings_from
from orchestrator.workers.signals import stopping_on_signals
from orchestrator.workers.worker import Worker

if TYPE_CHECKING:
    import dramatiq


class Orchestrator(Coordinating, Keeping):
    """Sagas on one database. Building one does no I/O; first use creates the tables where they are absent.

    `url` defaults to `ORCHESTRATOR_DB`, then `sqlite:///orchestrator.db`. Threads may share one.
    `schema` is where the tables go on PostgreSQL. `broker` is a Redis or RabbitMQ URL, or a Dramatiq broker.
    `facts` gives types to patterns of facts' keys. Those, `queues` and `triggers` are recorded on first use,
    and bind every process. Its workers keep `views` up to date.
    `policies` is a YAML or TOML file, read at once, and defaults to `ORCHESTRATOR_POLICIES`.
    `artifacts` and `archive` are folders or fsspec URLs, for large results and for compacted events.
    """

    def __init__(
        self,
        url: "Location | None" = None,
        *,
        sagas: Iterable[Saga] = (),
        queues: Iterable[Queue] = (),
        views: Iterable[View] = (),
        triggers: Iterable[Trigger] = (),
        facts: Mapping[str, Any] | None = None,
        policies: Source | None = None,
        broker: "str | dramatiq.Broker | None" = None,
        deps: Any = None,
        lifespan: Lifespan | None = None,
        middleware: Iterable[Middleware] = (),
        schema: str | None = None,
        max_value_bytes: int | None = None,
        max_result_bytes: int | None = None,
        artifacts: Place | None = None,
        archive: Place | None = None,
        retention: Retention | None = None,
    ) -> None:
        if lifespan is not None and not callable(lifespan):
            raise DefinitionError("lifespan must be a function that returns a context manager.")
        layers = tuple(middleware) if isinstance(middleware, Iterable) else (None,)
        if not all(map(callable, layers)):
            raise DefinitionError(
                "middleware must be a list of functions that each return a context manager."
            )
        declared = Declared(plans_of(queues), checked_triggers(triggers))
        registry = Registry(
            [*listed_as(sagas, Saga, "sagas"), *(trigger.saga for trigger in declared.triggers)],
            os.environ.get("ORCHESTRATOR_POLICIES") or None if policies is None else policies,
        )
        if not isinstance(retention, Retention | None):
            raise DefinitionError(f"retention= takes a Retention, not {retention!r}.")
        sizes = (
            value_bytes(max_value_bytes, "max_value_bytes", DEFAULT_VALUE_BYTES),
            value_bytes(max_result_bytes, "max_result_bytes", DEFAULT_RESULT_BYTES),
        )
        lent = Lent(deps, lifespan, layers, *sizes, FactTypes(facts), views_by_name(views))
        kept = Kept(Folders.named(archive, artifacts), retention)
        database = database_at(url, schema)
        if retention and database.has_many_writers and not kept.folders.archive:
            raise DefinitionError(
                "On PostgreSQL, retention= needs archive= or ORCHESTRATOR_ARCHIVE: a folder that all workers "
                "share, and that outlasts them. It will have the only copy of old events."
            )
        self._schema = schema
        self._runtime = Runtime(database, registry, declared, lent, kept, broker)

    @property
    def broker(self) -> "dramatiq.Broker":
        """For `dramatiq module:broker`. Such a process runs this application's steps beside your actors."""
        if self._runtime.fleet is None:
            raise DefinitionError("This application has no broker. Give it broker=, a Redis or RabbitMQ URL.")
        return self._runtime.fleet.broker

    @property
    def tokens(self) -> Tokens:
        """The tokens that the server accepts."""
        return Tokens(self._runtime)

    def start(
        self,
        saga: Saga | str,
        input: Any = None,
        *,
        id: str | None = None,
        labels: Mapping[str, str] | None = None,
        delay: Duration | None = None,
        priority: int = 0,
        session: "AnySession | None" = None,
    ) -> Run:
        """Record a run for workers to take. The same id and input again gives the same run.

        With `session`, it is part of the caller's transaction, and exists only once that commits.
        """
        program, entry = self._runtime.registry.find(saga), Entry(input, id, "The input")
        prepared = starting.prepare(self._runtime, program, [entry], labels, delay, priority)
        return Run(self._runtime, *prepared.start(session))

    def start_many(
        self,
        saga: Saga | str,
        inputs: Iterable[Any],
        *,
        ids: Iterable[str] | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int = 0,
        session: "AnySession | None" = None,
    ) -> list[Run]:
        """Start a run for each input in one transaction: all of them, or on any error none."""
        program, entries = self._runtime.registry.find(saga), starting.entries(inputs, ids)
        prepared = starting.prepare(self._runtime, program, entries, labels, None, priority)
        return [Run(self._runtime, run_id) for run_id in prepared.start(session)]

    def enqueue(
        self,
        name: str,
        input: Any = None,
        *,
        queue: str = "default",
        id: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
        retry: Retry | None = None,
        on_failure: OnFailure = "compensate",
        assign: str | None = None,
        pin: str | None = None,
        requires: Iterable[str] = (),
        key: str | int | UUID | None = None,
        labels: Mapping[str, str] | None = None,
        session: "AnySession | None" = None,
    ) -> Run:
        """A lone task for an outside agent to `claim`, as a run with one step of that name.

        `assign` puts it in an agent's backlog, open to stealing. With `pin`, only that agent may claim it.
        """
        name, queue = check_name(name, "The task's name"), check_name(queue, "The queue's name")
        on_failure = check_choice(
            on_failure, "on_failure of a lone task", get_args(OnFailure), DefinitionError
        )
        tags, pin = (
            tuple(check_names(requires, "A tag in requires")),
            None if pin is None else check_name(pin, "pin"),
        )
        program = self._runtime.registry.tuned(lone_task(name, queue, retry, on_failure, tags, pin))
        prepared = starting.prepare(
            self._runtime, program, [Entry(input, id, "The input")], labels, delay, priority
        )
        starting.route(prepared, key, assign, pin)
        return Run(self._runtime, *prepared.start(session))

    def run(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """Start a run, and work here on that run alone, until it ends or needs somebody else."""
        program, entry = self._runtime.registry.find(saga), Entry(input, id, "The input")
        prepared = starting.prepare(self._runtime, program, [entry])
        Worker(self._runtime.host, for_one_run(*prepared.ids)).run(join=prepared.start)
        return Run(self._runtime, *prepared.ids)

    async def arun(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """The awaitable twin of `run`. Async steps run on the caller's event loop."""
        run = await self.astart(saga, input, id=id)
        await BackgroundWorker(self._runtime.host, for_one_run(run.id))._to_its_end()
        return run

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Be a worker, until SIGTERM or Ctrl-C, either of which lets the running steps finish.

        `until_idle`: return once all that is left waits for a person, a signal, or code that it lacks.
        `concurrency` defaults to 32, `queues` to all, and `name` to the host and process.
        `lease` defaults to `ORCHESTRATOR_LEASE`, then 15 seconds, and `tags` to `ORCHESTRATOR_TAGS`.
        """
        worker = Worker(self._runtime.host, settings_from(**options))
        with stopping_on_signals(worker.stop):
            worker.run()

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        """The awaitable twin of `work`, on the caller's event loop. Cancelling it stops the worker."""
        await self.worker(**options)._to_its_end()

    def worker(self, **options: Unpack[WorkOptions]) -> BackgroundWorker:
        """`work` in the background, for the length of a `with` or `async with` block."""
        return BackgroundWorker(self._runtime.host, settings_from(**options))

    def drain(self) -> None:
        """For tests: run all that is due now, one task at a time, and return. It waits for no timer."""
        Worker(self._runtime.host, for_drain()).run()

    async def adrain(self) -> None:
        """The awaitable twin of `drain`. Async steps run on the caller's event loop."""
        await BackgroundWorker(self._runtime.host, for_drain())._to_its_end()

    def claim(
        self, queue: str = "default", *, worker: str, lease: Duration = 30, tags: Iterable[str] = ()
    ) -> Claim | None:
        """Take the best ready lone task or remote step of this queue, after expiring what is overdue."""
        return claim.take(self._runtime, for_agent(worker, queue, lease, tags))

    def get(self, run_id: str) -> Run:
        """A handle on a run, or `NotFound`."""
        run = Run(self._runtime, check_name(run_id, "The id"))
        run._standing()
        return run

    def runs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        saga: Saga | str | None = None,
        labels: Mapping[str, str] | None = None,
        waiting_for: str | None = None,
        parent: str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[RunStatus]:
        """The runs that meet all the conditions, newest first. `after` is the last id of the page before.

        `since` and `until` are times or ages. `waiting_for` is a signal's name, and `parent` a run's id.
        """
        wanted = run_filter(
            self._runtime.database, status, saga, labels, (since, until), after, limit, waiting_for, parent
        )
        return self._runtime.read(lambda connection, plans: runs.search(connection, plans, wanted))

    def escalations(
        self,
        *,
        saga: Saga | str | None = None,
        step: Step[Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        error_type: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Escalation]:
        """What waits for a person, oldest first. `after` is the last id of the page before."""
        return escalations.listed(
            self._runtime, escalations.inbox_filter(saga, step, labels, error_type, after, limit)
        )

    def resolve_many(
        self,
        ids: Iterable[str | Escalation],
        action: Action,
        *,
        by: str,
        reason: str,
        rate: str | float | None = None,
        dry_run: bool = False,
    ) -> Resolutions:
        """One action on many escalations, at a `rate` such as `"100/s"`. A refusal stops no other."""
        return answers.resolve_many(self._runtime, ids, Verdict(action, by, reason), rate, dry_run=dry_run)

    def schedule(
        self, name: str, saga: Saga | str, input: Any = None, *, cron: str, timezone: str = "UTC"
    ) -> None:
        """Have workers start the saga at each time of `cron`. The same name again replaces its settings."""
        wanted = starting.recurring(self._runtime, name, saga, input, cron, timezone)
        self._runtime.engine.commit(
            partial(schedules.put, name=name, wanted=wanted, actor=self._runtime.actor)
        )

    def unschedule(self, name: str) -> None:
        """End a recurring start. The runs that it has started go on."""
        name = check_name(name, "A schedule's name")
        self._runtime.engine.commit(partial(schedules.remove, name=name, actor=self._runtime.actor))

    def schedules(self) -> list[ScheduleStatus]:
        """The recurring starts that any application has recorded."""
        return self._runtime.read(lambda connection, _: registers.schedules(connection))

    def breakers(self) -> list[BreakerStatus]:
        """The circuit breakers that have ever counted a failure."""
        return self._runtime.read(lambda connection, _: registers.breakers(connection))

    def queues(self) -> list[QueueStatus]:
        """The queues that have open tasks or settings, and those that this application's sagas name."""
        self._runtime.declare()
        declared = self._runtime.registry.queues()
        return self._runtime.read(lambda connection, _: queues.queues(connection, declared))

    def pause(self, queue: str, *, expected_version: int | None = None) -> None:
        """No worker claims from the queue until `resume`. Running tasks finish, and new ones wait."""
        self._set_paused(queue, True, expected_version)

    def resume(self, queue: str, *, expected_version: int | None = None) -> None:
        """Let workers claim from a paused queue again."""
        self._set_paused(queue, False, expected_version)

    def _set_paused(self, queue: str, paused: bool, version: int | None) -> None:
        runtime, name = self._runtime, check_name(queue, "The queue's name")
        version = version_or_none(version)
        runtime.declare()
        runtime.host.warn_if_unknown(name, "Pausing" if paused else "Resuming")
        runtime.engine.commit(
            partial(set_paused, name=name, paused=paused, expected_version=version, actor=runtime.actor)
        )

    def workers(self) -> list[WorkerStatus]:
        """The workers and agents that were alive within the last hour or so."""
        return self._runtime.read(lambda connection, _: workers.workers(connection))

    def close(self) -> None:
        """Close the connections. Using the application again opens new ones."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    astart = awaitable(start)
    astart_many = awaitable(start_many)
    aenqueue = awaitable(enqueue)
    aworker = worker
    aclaim = awaitable(claim)
    aget = awaitable(get)
    aruns = awaitable(runs)
    aescalations = awaitable(escalations)
    aresolve_many = awaitable(resolve_many)
    aschedule = awaitable(schedule)
    aunschedule = awaitable(unschedule)
    aschedules = awaitable(schedules)
    abreakers = awaitable(breakers)
    aqueues = awaitable(queues)
    apause = awaitable(pause)
    aresume = awaitable(resume)
    aworkers = awaitable(workers)
    aclose = awaitable(close)
