"""The application: how it is built and closed. What it does is in `methods`.

MERGED: The part of the application that runs steps, or hands them to an outside agent.

MERGED: The part of the application that finds runs, and answers those that wait for a person.

MERGED: The part of the application that starts runs: at once, later, or by a schedule.

MERGED: The part of an application that looks into its past, and looks after its record.

MERGED: The part of the application that shows queues, workers and breakers, and pauses a queue.

MERGED: The part of the application that is about facts, markers, decisions, triggers and views.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, Unpack, get_args
from uuid import UUID

from orchestrator import current_attempt
from orchestrator.aio import awaitable
from orchestrator.app import arguments, claim, escalations, start
from orchestrator.app.arguments import run_filter
from orchestrator.app.background_worker import BackgroundWorker
from orchestrator.app.claim import Claim
from orchestrator.app.escalations import Escalation, ResolutionInput, Resolutions
from orchestrator.app.run import Run
from orchestrator.app.runtime import Declared, Kept, Lent, Runtime
from orchestrator.app.start import StartRequest
from orchestrator.app.tokens import Tokens
from orchestrator.app.views import ViewHandle
from orchestrator.coordination.decisions.handle import Decisions
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.coordination.facts.handle import Facts
from orchestrator.coordination.facts.queries import TriggerStatus
from orchestrator.coordination.markers.handle import Markers
from orchestrator.durations import Duration
from orchestrator.engine.queues import set_paused
from orchestrator.errors import DefinitionError, InvalidInput, shown
from orchestrator.events.envelope import Event
from orchestrator.events.plan import OnFailure
from orchestrator.events.types import Action
from orchestrator.history import snapshot_at
from orchestrator.history.search import EventSearch
from orchestrator.history.snapshot_at import Moment
from orchestrator.limits import (
    DEFAULT_RESULT_BYTES,
    DEFAULT_VALUE_BYTES,
    MAX_PAGE,
    MAX_POSITION,
    bounded,
    check_choice,
    check_int,
    check_name,
    check_names,
    listed_as,
    value_bytes,
    version_or_none,
)
from orchestrator.maintenance import export_file, rebuild, verify
from orchestrator.maintenance.compact import DEFAULT_AGE_S, Compaction, Retention
from orchestrator.maintenance.export import Export, Exporter
from orchestrator.maintenance.export_file import File
from orchestrator.maintenance.import_ import Import, take_in
from orchestrator.maintenance.rebuild import Rebuild
from orchestrator.maintenance.verify import Verification, Verifier
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import queues, registers, runs, views, workers
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.registers import BreakerStatus, ScheduleStatus
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.views import ViewStatus
from orchestrator.queries.workers import WorkerStatus
from orchestrator.saga import codec_metadata
from orchestrator.saga.codec import plain
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.policy_files import Source
from orchestrator.saga.program import lone_task
from orchestrator.saga.queue import Queue, plans_of
from orchestrator.saga.registry import Registry
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step
from orchestrator.saga.trigger import Trigger, checked_triggers
from orchestrator.saga.view import View, views_by_name
from orchestrator.scheduling import schedules
from orchestrator.store import log_scans
from orchestrator.store.caller_session import AnySession
from orchestrator.store.location import Location, database_at
from orchestrator.store.storage import Folders, Place
from orchestrator.worker.middleware import Lifespan, Middleware
from orchestrator.worker.settings import WorkOptions, for_agent, for_drain, for_one_run, settings_from
from orchestrator.worker.shutdown import stopping_on_signals
from orchestrator.worker.worker import Worker

if TYPE_CHECKING:
    import dramatiq


class Coordinating:
    _runtime: Runtime

    @property
    def facts(self) -> Facts:
        """Shared, versioned values."""
        return Facts(self._runtime.author)

    @property
    def markers(self) -> Markers:
        """Competing claims on keys."""
        return Markers(self._runtime.author)

    @property
    def decisions(self) -> Decisions:
        """Votes, consensus and auctions."""
        return Decisions(self._runtime.author)

    def triggers(self) -> list[TriggerStatus]:
        """The triggers that any application has recorded."""
        self._runtime.declare()
        return self._runtime.read(fact_queries.trigger_statuses)

    def remove_trigger(self, saga: Saga | str) -> None:
        """End a saga's trigger. Taking a `Trigger` out of the code leaves it in force until then."""
        name = check_name(saga.name if isinstance(saga, Saga) else saga, "The saga's name")
        self._runtime.engine.commit(partial(fact_writes.remove, saga=name, actor=self._runtime.actor))

    def views(self) -> list[ViewStatus]:
        """This application's views, and all that have ever run on the database."""
        return self._runtime.database.read(partial(views.statuses, declared=self._runtime.host.views))

    def view(self, view: View | str) -> ViewHandle:
        """A handle on a view, or `NotFound`."""
        handle = ViewHandle(
            self._runtime, check_name(view.name if isinstance(view, View) else view, "A view's name")
        )
        handle.status()
        return handle

    atriggers = awaitable(triggers)
    aremove_trigger = awaitable(remove_trigger)
    aviews = awaitable(views)
    aview = awaitable(view)


class Dispatching:
    _runtime: Runtime

    def queues(self) -> list[QueueStatus]:
        """The queues that have open tasks or settings, and those that this application's sagas name."""
        self._runtime.declare()
        declared = self._runtime.registry.queues()
        return self._runtime.read(lambda connection, _: queues.queues(connection, declared))

    def workers(self) -> list[WorkerStatus]:
        """The workers and agents that were alive within the last hour or so."""
        return self._runtime.read(lambda connection, _: workers.workers(connection))

    def breakers(self) -> list[BreakerStatus]:
        """The circuit breakers that have ever counted a failure."""
        return self._runtime.read(lambda connection, _: registers.breakers(connection))

    def pause(self, queue: str, *, expected_version: int | None = None) -> None:
        """No worker claims from the queue until `resume`. Running tasks finish, and new ones wait.

        A queue that no saga, task, setting or worker names is `NotFound`.
        """
        self._set_paused(queue, True, expected_version)

    def resume(self, queue: str, *, expected_version: int | None = None) -> None:
        """Let workers claim from a paused queue again."""
        self._set_paused(queue, False, expected_version)

    def _set_paused(self, queue: str, paused: bool, version: int | None) -> None:
        runtime, name = self._runtime, check_name(queue, "The queue's name")
        version = version_or_none(version)
        runtime.declare()
        runtime.host.require_queue(name)
        runtime.engine.commit(
            partial(set_paused, name=name, paused=paused, expected_version=version, actor=runtime.actor)
        )

    aqueues = awaitable(queues)
    aworkers = awaitable(workers)
    abreakers = awaitable(breakers)
    apause = awaitable(pause)
    aresume = awaitable(resume)


class Keeping:
    _runtime: Runtime

    def events(
        self,
        *,
        after: int = 0,
        limit: int = 1000,
        type: str | Iterable[str] | None = None,
        worker: str | None = None,
        step: Step[Any] | str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        labels: Mapping[str, str] | None = None,
        archived: bool = False,
    ) -> list[Event]:
        """The log from the position after `after`, as far as no open transaction can still add to it.

        `since` and `until` are times, or ages. With `archived`, it has what compaction has taken out too.
        """
        after, limit = check_int(after, "after", 0, MAX_POSITION), check_int(limit, "limit", 0, MAX_PAGE)
        sources = self._runtime.sources
        wanted = arguments.event_filter(sources.database, type, worker, step, since, until, labels)
        return list(
            islice(EventSearch(sources, wanted, after, min(limit, log_scans.PAGE), archived=archived), limit)
        )

    def replay(self, at: datetime, *, limit: int = 100) -> Moment:
        """The whole system then: what was queued, and who held what. `limit` is for each list of tasks."""
        if not isinstance(at, datetime):
            raise InvalidInput(f"at must be a datetime with a time zone, not {shown(at)}.")
        return snapshot_at.at(
            self._runtime.sources, arguments.moment_us(at, "The time"), check_int(limit, "limit", 0, MAX_PAGE)
        )

    def verify(self, digest: str | None = None, *, files: bool = True) -> Verification:
        """Check every chain, projection and file, and that the log has all that an earlier `digest` saw."""
        kept = None if digest is None else verify.parse(digest)
        with self._runtime.sources.apart() as sources:
            return Verifier(sources, kept, with_files=files).run()

    def rebuild(self) -> Rebuild:
        """Make the projections again from the log. Workers may go on meanwhile."""
        with self._runtime.sources.apart() as sources:
            return rebuild.rebuild(sources)

    def compact(
        self,
        older_than: Duration = DEFAULT_AGE_S,
        *,
        failures_older_than: Duration | None = None,
        archive: Place | None = None,
    ) -> Compaction:
        """Move the events of runs that ended this long ago to the archive, and leave a snapshot of each.

        A failure is any run that did not complete. `archive` is a folder, and is remembered for next time.
        """
        return self._runtime.compact(older_than, failures_older_than, threading.Event(), archive)

    def export(self, file: File, *, run: str | None = None, files: bool = True) -> Export:
        """Write the log as it is now, or a run and its relatives. `files`: with archive and artifacts."""
        run = arguments.name_or_none(run, "The run's id")
        with self._runtime.sources.apart() as sources, export_file.writing(file) as out:
            return Exporter(sources, out, run, with_files=files, replaces=export_file.is_taken(file)).run()

    def import_(self, file: File) -> Import:
        """Take in an export, whole or not at all. Other writers wait meanwhile."""
        with export_file.reading(file) as reader, self._runtime.sources.apart() as sources:
            return take_in(sources, reader)

    def artifact(self, stored: Any) -> Any:
        """A result from a status or an event, with the content of any artifact in place of its reference."""
        return codec_metadata.remove(self._runtime.host.storage.artifacts.load(stored))

    aevents = awaitable(events)
    areplay = awaitable(replay)
    averify = awaitable(verify)
    arebuild = awaitable(rebuild)
    acompact = awaitable(compact)
    aexport = awaitable(export)
    aimport_ = awaitable(import_)
    aartifact = awaitable(artifact)


class Launching:
    _runtime: Runtime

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
        """Record a run for workers to take. The same id, input and options again give the same run.

        With `session`, it is part of the caller's transaction, and exists only once that commits.
        """
        program, entry = self._runtime.registry.find(saga), StartRequest(input, id, "The input")
        prepared = start.prepare(self._runtime, program, [entry], labels, delay, priority)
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
        program, entries = self._runtime.registry.find(saga), start.entries(inputs, ids)
        prepared = start.prepare(self._runtime, program, entries, labels, None, priority)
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
        task = lone_task(name, queue, retry, on_failure, tags, pin)
        program = self._runtime.registry.tuned(task)
        entry = StartRequest(plain(input, "The input", self._runtime.max_value_bytes), id, "The input")
        prepared = start.prepare(self._runtime, program, [entry], labels, delay, priority)
        start.route(prepared, task.graph.plan.steps[0], retry, key, assign)
        return Run(self._runtime, *prepared.start(session))

    def schedule(
        self, name: str, saga: Saga | str, input: Any = None, *, cron: str, timezone: str = "UTC"
    ) -> None:
        """Have workers start the saga at each time of `cron`. The same name again replaces its settings."""
        wanted = start.recurring(self._runtime, name, saga, input, cron, timezone)
        graph, actor = self._runtime.registry.find(saga).graph, self._runtime.actor
        plan_for = partial(start.scheduled_plan, self._runtime)
        self._runtime.engine.commit(
            partial(schedules.put, name=name, wanted=wanted, graph=graph, plan_for=plan_for, actor=actor)
        )

    def unschedule(self, name: str) -> None:
        """End a recurring start. The runs that it has started go on."""
        name = check_name(name, "A schedule's name")
        self._runtime.engine.commit(partial(schedules.remove, name=name, actor=self._runtime.actor))

    def schedules(self) -> list[ScheduleStatus]:
        """The recurring starts that any application has recorded."""
        return self._runtime.read(lambda connection, _: registers.schedules(connection))

    astart = awaitable(start)
    astart_many = awaitable(start_many)
    aenqueue = awaitable(enqueue)
    aschedule = awaitable(schedule)
    aunschedule = awaitable(unschedule)
    aschedules = awaitable(schedules)


class Overseeing:
    _runtime: Runtime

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
        expected_versions: Mapping[str, int] | None = None,
        despite_progress: bool = False,
    ) -> Resolutions:
        """One action on many escalations, at a `rate` such as `"100/s"`. A refusal stops no other."""
        versions = escalations.versions_by_place(expected_versions)
        return escalations.resolve_many(
            self._runtime,
            ids,
            ResolutionInput(action, by, reason, None, None, despite_progress, versions),
            rate,
            dry_run=dry_run,
        )

    aget = awaitable(get)
    aruns = awaitable(runs)
    aescalations = awaitable(escalations)
    aresolve_many = awaitable(resolve_many)


class Working(Launching):
    def run(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """Start a run, and work here on that run alone, until it ends or needs somebody else."""
        prepared = self._prepared(saga, input, id)
        if current_attempt.current.get() is None:
            Worker(self._runtime.host, for_one_run(*prepared.ids)).run(join=prepared.start)
        else:
            # In a step, only the start tells the run's id.
            Worker(self._runtime.host, for_one_run(*prepared.start())).run()
        return Run(self._runtime, *prepared.ids)

    async def arun(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """The awaitable twin of `run`. Async steps run on the caller's event loop."""
        run = Run(self._runtime, *await asyncio.to_thread(lambda: self._prepared(saga, input, id).start()))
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

    def _prepared(self, saga: Saga | str, input: Any, id: str | None) -> start.PreparedStarts:
        program, entry = self._runtime.registry.find(saga), StartRequest(input, id, "The input")
        return start.with_any_delay(start.prepare(self._runtime, program, [entry]))

    aworker = worker
    aclaim = awaitable(claim)


class Orchestrator(Working, Overseeing, Dispatching, Coordinating, Keeping):
    """Sagas on one database. Building one does no I/O; first use creates the tables where they are absent.

    `url` defaults to `ORCHESTRATOR_DB`, then `sqlite:///orchestrator.db`. Threads may share one.
    `schema` is where the tables go on PostgreSQL. `broker` is a Redis or RabbitMQ URL, or a Dramatiq broker.
    `facts` gives types to patterns of facts' keys. Those, `queues` and `triggers` are recorded on first use,
    and bind every process. Its workers keep `views` up to date.
    `policies` is a YAML or TOML file, read at once, and defaults to `ORCHESTRATOR_POLICIES`.
    `artifacts` and `archive` are folders or fsspec URLs, for large results and for compacted events.
    `redact` is given each error's text before it is stored, logged or traced, and returns what may be kept.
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
        redact: Callable[[str], str] | None = None,
    ) -> None:
        if lifespan is not None and not callable(lifespan):
            raise DefinitionError("lifespan must be a function that returns a context manager.")
        layers = (
            tuple(bounded(middleware, "middleware=", error=DefinitionError))
            if isinstance(middleware, Iterable)
            else (None,)
        )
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
            raise DefinitionError(f"retention= takes a Retention, not {shown(retention)}.")
        sizes = (
            value_bytes(max_value_bytes, "max_value_bytes", DEFAULT_VALUE_BYTES),
            value_bytes(max_result_bytes, "max_result_bytes", DEFAULT_RESULT_BYTES),
        )
        lent = Lent(deps, lifespan, layers, *sizes, FactTypes(facts), views_by_name(views), Redactor(redact))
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

    aclose = awaitable(close)
