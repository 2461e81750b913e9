"""This module defines `Orchestrator`, the application object through which users reach everything else."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, Unpack
from uuid import UUID

from orchestrator import current_attempt
from orchestrator.app import argument_checks, claim, escalations, questions, start
from orchestrator.app.access_tokens import Tokens
from orchestrator.app.background_worker import BackgroundWorker
from orchestrator.app.claim import Claim
from orchestrator.app.entities import EntityHandle, runs_to_execute
from orchestrator.app.escalations import Escalation, ResolutionInput, Resolutions
from orchestrator.app.questions import Question
from orchestrator.app.run import Run
from orchestrator.app.runtime import AppOptions, Runtime
from orchestrator.app.start import StartRequest
from orchestrator.app.views import ViewHandle
from orchestrator.async_wrappers import awaitable
from orchestrator.coordination.decisions.api import Decisions
from orchestrator.coordination.entities import queries as entity_queries
from orchestrator.coordination.entities.queries import EntityStatus
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.coordination.facts.api import Facts
from orchestrator.coordination.facts.queries import TriggerStatus
from orchestrator.coordination.markers.api import Markers
from orchestrator.durations import Duration
from orchestrator.engine.queues import set_paused
from orchestrator.errors import DefinitionError, InvalidInput, StoreError, short_repr
from orchestrator.events.envelope import Event
from orchestrator.events.plan import OnFailure
from orchestrator.events.types import Action
from orchestrator.history import past_system_state
from orchestrator.history.past_system_state import Moment
from orchestrator.history.search import EventSearch
from orchestrator.limits import (
    DEFAULT_RESULT_BYTES,
    DEFAULT_VALUE_BYTES,
    MAX_PAGE,
    MAX_POSITION,
    LabelValue,
    check_expected_version,
    check_int,
    check_list_of,
    check_name,
    value_bytes,
)
from orchestrator.maintenance import export_file, rebuild, verify
from orchestrator.maintenance.compact import DEFAULT_AGE_S, Compaction, Retention
from orchestrator.maintenance.export import Export, Exporter
from orchestrator.maintenance.export_file import File
from orchestrator.maintenance.import_ import Import, import_file
from orchestrator.maintenance.rebuild import Rebuild
from orchestrator.maintenance.verify import Verification, Verifier
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import non_run_streams, queues, runs, view_status, workers
from orchestrator.queries.non_run_streams import BreakerStatus, ScheduleStatus
from orchestrator.queries.questions import parse_id as parse_question_id
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.view_status import ViewStatus
from orchestrator.queries.workers import Peer, WorkerStatus
from orchestrator.saga.codec import encode_untyped
from orchestrator.saga.debounce import Debounce
from orchestrator.saga.entity import Entity, S, check_entity_key, check_entity_name
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.function_types import NO_INPUT, Fields, In, Key, Out
from orchestrator.saga.policy_validation import Source
from orchestrator.saga.queue import Queue, plans_of
from orchestrator.saga.registry import Registry
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step
from orchestrator.saga.trigger import Trigger, checked_triggers
from orchestrator.saga.view import View, views_by_name
from orchestrator.scheduling import schedules
from orchestrator.store import log_scans
from orchestrator.store.archive_and_artifacts import FolderName, Folders
from orchestrator.store.database_url import Location, database_at
from orchestrator.store.orm_session import AnySession
from orchestrator.worker.middleware_and_lifespan import Lifespan, Middleware
from orchestrator.worker.settings import WorkOptions, for_agent, for_drain, for_one_run, settings_from
from orchestrator.worker.shutdown import stopping_on_signals
from orchestrator.worker.worker import Worker

if TYPE_CHECKING:
    import dramatiq


class Orchestrator:
    """An `Orchestrator` is your application: it starts, executes and inspects runs on one database.

    Constructing one does not touch the database. The first use creates the tables if they are absent.
    Threads may share an `Orchestrator`.

    - `url` is the database. It defaults to `ORCHESTRATOR_DB`, and then to `sqlite:///orchestrator.db`.
    - `schema` is the PostgreSQL schema that holds the tables.
    - `sagas` are the sagas whose steps this application's workers can execute.
    - `entities` are the kinds of entity whose handlers this application's workers can execute.
    - `queues`, `triggers` and `facts` are recorded in the database on first use, and then apply to every
      process. `facts` gives the types of shared facts (versioned values), by patterns of their keys. A
      trigger starts a run when a fact is written.
    - `views` are your own tables, which this application's workers keep up to date from the event log.
    - `policies` is a YAML or TOML file that overrides settings such as retries. It is read immediately, and
      defaults to `ORCHESTRATOR_POLICIES`.
    - `broker` is a Redis or RabbitMQ URL, or a Dramatiq broker.
    - `artifacts` is the folder for large results, and `archive` is the folder for old runs' events. Each can
      also be an fsspec URL.
    - `redact` receives each error's text before the text is stored, logged or traced, and returns the text
      that may be kept.
    """

    def __init__(
        self,
        url: "Location | None" = None,
        *,
        sagas: Iterable[Saga] = (),
        entities: Iterable[Entity[Any]] = (),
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
        artifacts: FolderName | None = None,
        archive: FolderName | None = None,
        retention: Retention | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        options = AppOptions(
            lifespan=argument_checks.lifespan(lifespan),
            middleware=argument_checks.middleware(middleware),
            queues=plans_of(queues),
            triggers=checked_triggers(triggers),
            retention=argument_checks.retention(retention),
            max_value_bytes=value_bytes(max_value_bytes, "max_value_bytes", DEFAULT_VALUE_BYTES),
            max_result_bytes=value_bytes(max_result_bytes, "max_result_bytes", DEFAULT_RESULT_BYTES),
            fact_types=FactTypes(facts),
            views=views_by_name(views),
            redactor=Redactor(redact),
            folders=Folders.named(archive, artifacts),
            deps=deps,
            run_handle=Run,
            question_handle=questions.asked_at,
        )
        registry = Registry(
            [*check_list_of(sagas, Saga, "sagas"), *(trigger.saga for trigger in options.triggers)],
            os.environ.get("ORCHESTRATOR_POLICIES") or None if policies is None else policies,
            check_list_of(entities, Entity, "entities"),
        )
        self._schema = schema
        self._runtime = Runtime(database_at(url, schema), registry, options, broker)

    def close(self) -> None:
        """Closes the database connections. Using the application again opens new connections."""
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

    # Starting runs

    def start(
        self,
        saga: Saga[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        labels: Mapping[str, LabelValue] | None = None,
        delay: Duration | None = None,
        priority: int = 0,
        debounce: Debounce | None = None,
        budget: Mapping[str, float] | None = None,
        session: "AnySession | None" = None,
    ) -> Run[Out]:
        """Records a new run for workers to execute, and returns a handle on the run.

        Repeating the call with the same `id`, input and options returns the existing run. With `session`,
        your own database session or connection, the start is part of your transaction, and the run exists
        only once that transaction commits. With `debounce`, a burst of starts gives one run. `budget`, such
        as `{"tokens": 1000}`, limits what the run and its descendants may spend with `ctx.spend`.
        """
        program, request = self._runtime.registry.find(saga), StartRequest(input, id, "The input")
        prepared = start.prepare(self._runtime, program, [request], labels, delay, priority, budget)
        if debounce is not None:
            prepared = start.prepare_debounced(prepared, debounce)
        return Run(self._runtime, *prepared.start(session))

    def start_many(
        self,
        saga: Saga[In, Out] | str,
        inputs: Iterable[In | Fields],
        *,
        ids: Iterable[str] | None = None,
        labels: Mapping[str, LabelValue] | None = None,
        priority: int = 0,
        budget: Mapping[str, float] | None = None,
        session: "AnySession | None" = None,
    ) -> list[Run[Out]]:
        """Starts one run for each input, in one transaction. If any start fails, no run is started."""
        program, requests = self._runtime.registry.find(saga), start.batch_requests(inputs, ids)
        prepared = start.prepare(self._runtime, program, requests, labels, None, priority, budget)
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
        labels: Mapping[str, LabelValue] | None = None,
        budget: Mapping[str, float] | None = None,
        session: "AnySession | None" = None,
    ) -> Run:
        """Creates a standalone task for an external agent to `claim`, as a run with one step called `name`.

        `assign` names the agent that should get the task, though other agents may steal it from that agent's
        backlog. With `pin`, only the named agent may claim the task.
        """
        runtime, task = self._runtime, start.task_program(name, queue, retry, on_failure, requires, pin)
        request = StartRequest(encode_untyped(input, "The input", runtime.max_value_bytes), id, "The input")
        prepared = start.prepare(
            runtime, runtime.registry.with_policies(task), [request], labels, delay, priority, budget
        )
        start.set_task_options(prepared, task.graph.plan.steps[0], retry, key, assign)
        return Run(runtime, *prepared.start(session))

    def schedule(
        self,
        name: str,
        saga: Saga[In] | str,
        input: In | Fields = NO_INPUT,
        *,
        cron: str,
        timezone: str = "UTC",
    ) -> None:
        """Records a schedule, so that workers start a run of the saga at each time that matches `cron`.

        Using the same `name` again replaces that schedule's settings.
        """
        start.schedule(self._runtime, name, saga, input, cron, timezone)

    def unschedule(self, name: str) -> None:
        """Removes a schedule. The runs that the schedule has already started continue."""
        name = check_name(name, "A schedule's name")
        self._runtime.engine.commit(partial(schedules.remove, name=name, actor=self._runtime.actor))

    def schedules(self) -> list[ScheduleStatus]:
        """Returns the schedules that any application has recorded in this database."""
        return self._runtime.read(lambda connection, _: non_run_streams.schedules(connection))

    astart = awaitable(start, on_loop=True)
    astart_many = awaitable(start_many)
    aenqueue = awaitable(enqueue, on_loop=True)
    aschedule = awaitable(schedule)
    aunschedule = awaitable(unschedule)
    aschedules = awaitable(schedules)

    # Executing tasks

    def run(
        self,
        saga: Saga[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> Run[Out]:
        """Starts a run, and executes its steps, its child runs and its calls of entities in this process.

        The call returns when the run has ended, or needs something from outside, such as a signal.
        """
        prepared = start.prepare_to_run(self._runtime, saga, input, id, budget)
        if current_attempt.current.get() is None:
            Worker(self._runtime.config, for_one_run(*prepared.ids)).run(first_poll=prepared.start)
        else:
            # Inside a step, the run's id is known only after the start.
            Worker(self._runtime.config, for_one_run(*prepared.start())).run()
        for run_id in runs_to_execute(self._runtime, prepared.ids[0]):
            Worker(self._runtime.config, for_one_run(run_id)).run()
        return Run(self._runtime, *prepared.ids)

    async def arun(
        self,
        saga: Saga[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> Run[Out]:
        """Starts a run and executes it in this process, like `run`. Async steps use your event loop."""
        [run_id] = await asyncio.to_thread(
            lambda: start.prepare_to_run(self._runtime, saga, input, id, budget).start()
        )
        following, current = runs_to_execute(self._runtime, run_id), run_id
        while current:
            await BackgroundWorker(self._runtime.config, for_one_run(current))._run_to_end()
            current = await asyncio.to_thread(next, following, "")
        return Run(self._runtime, run_id)

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Runs a worker until SIGTERM or Ctrl-C. After either signal, the running steps get time to finish.

        With `until_idle`, the call returns once all remaining work waits for an operator, for a signal, or
        for code that this application lacks.

        `concurrency` defaults to 32, `queues` to all queues, and `name` to the host name and process id.
        `lease` defaults to `ORCHESTRATOR_LEASE`, and then to 15 seconds. `tags` defaults to
        `ORCHESTRATOR_TAGS`.
        """
        worker = Worker(self._runtime.config, settings_from(**options))
        with stopping_on_signals(worker.stop):
            worker.run()

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        """Runs a worker, like `work`, with async steps on your event loop. Cancel the call to stop it."""
        await self.worker(**options)._run_to_end()

    def worker(self, **options: Unpack[WorkOptions]) -> BackgroundWorker:
        """Returns a worker that runs in the background during a `with` or `async with` block.

        The options are those of `work`.
        """
        return BackgroundWorker(self._runtime.config, settings_from(**options))

    def drain(self) -> None:
        """Executes every task that is due now, one at a time, and returns without waiting for any timer.

        Use this method in tests.
        """
        Worker(self._runtime.config, for_drain()).run()

    async def adrain(self) -> None:
        """Executes every task that is due now, like `drain`. Async steps use your event loop."""
        await BackgroundWorker(self._runtime.config, for_drain())._run_to_end()

    def claim(
        self, queue: str = "default", *, worker: str, lease: Duration = 30, tags: Iterable[str] = ()
    ) -> Claim | None:
        """Claims the queue's next task for the external agent named `worker`.

        An external agent can claim a task from `enqueue`, or a saga's step that is declared as remote.
        Overdue leases are expired first. Returns None if no task is ready, or if other transactions keep the
        ready tasks locked.
        """
        return claim.claim_next(self._runtime, for_agent(worker, queue, lease, tags))

    @property
    def broker(self) -> "dramatiq.Broker":
        """The application's Dramatiq broker, which you pass to the command `dramatiq module:broker`.

        A process started that way executes this application's steps as well as your own Dramatiq actors.
        """
        if self._runtime.broker_binding is None:
            raise DefinitionError("This application has no broker. Give it broker=, a Redis or RabbitMQ URL.")
        return self._runtime.broker_binding.broker

    aworker = worker
    aclaim = awaitable(claim)

    # Finding runs, and resolving escalations

    def get(self, run_id: str) -> Run:
        """Returns a handle on an existing run. Raises `NotFound` if no run has this id."""
        run = Run(self._runtime, check_name(run_id, "The id"))
        run._brief_status()
        return run

    def runs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        saga: Saga | str | None = None,
        labels: Mapping[str, LabelValue] | None = None,
        waiting_for: str | None = None,
        parent: str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[RunStatus]:
        """Returns the runs that meet all the given conditions, newest first.

        `since` and `until` are each a time or an age. `waiting_for` is a signal's name, and `parent` is a
        run's id. To get the next page, pass the id of the previous page's last run as `after`.
        """
        run_filter = argument_checks.run_filter(
            self._runtime.database, status, saga, labels, (since, until), after, limit, waiting_for, parent
        )
        return self._runtime.read(lambda connection, plans: runs.search(connection, plans, run_filter))

    def escalations(
        self,
        *,
        saga: Saga | str | None = None,
        step: Step[Any] | str | None = None,
        labels: Mapping[str, LabelValue] | None = None,
        error_type: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Escalation]:
        """Returns the matching escalations (problems that wait for an operator), oldest first.

        To get the next page, pass the id of the previous page's last escalation as `after`.
        """
        return escalations.list_open(
            self._runtime, escalations.escalation_filter(saga, step, labels, error_type, after, limit)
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
        """Applies one action, such as `retry`, to many escalations. A refusal does not stop the others.

        `rate`, such as `"100/s"`, spreads the work over time. `expected_versions` maps escalations' ids to
        the `version` at which you read each. `despite_progress` accepts an older version if the only events
        since then are the progress of the run's tasks.
        """
        versions = escalations.versions_by_key(expected_versions)
        resolution = ResolutionInput(action, by, reason, despite_progress=despite_progress, versions=versions)
        return escalations.resolve_many(self._runtime, ids, resolution, rate, dry_run=dry_run)

    def questions(
        self,
        *,
        saga: Saga | str | None = None,
        run: Run | str | None = None,
        labels: Mapping[str, LabelValue] | None = None,
        approver: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Question]:
        """Returns the matching open questions, which runs have asked with `ctx.ask`, oldest first.

        `run` selects those of a run and its descendants, and `approver` those that this person may answer.
        To get the next page, pass the id of the previous page's last question as `after`.
        """
        run_id = run.id if isinstance(run, Run) else run
        wanted = questions.question_filter(self._runtime, saga, run_id, labels, approver, after)
        return questions.list_open(self._runtime, wanted, limit)

    def question(self, id: str) -> Question:
        """Returns the question with this id, even if it is no longer open."""
        return questions.asked_at(self._runtime, *parse_question_id(id))

    aquestions = awaitable(questions)
    aquestion = awaitable(question)
    aget = awaitable(get)
    aruns = awaitable(runs)
    aescalations = awaitable(escalations)
    aresolve_many = awaitable(resolve_many)

    # Queues, workers and tokens

    def queues(self) -> list[QueueStatus]:
        """Returns the queues that have open tasks or settings, or that this application's sagas name."""
        self._runtime.record_declarations()
        declared = self._runtime.registry.queues()
        return self._runtime.read(lambda connection, _: queues.statuses(connection, declared))

    def workers(self) -> list[WorkerStatus]:
        """Returns the workers and external agents that were alive within about the last hour."""
        return self._runtime.read(lambda connection, _: workers.workers(connection))

    def peers(self, tag: str | Iterable[str] = (), *, queue: str | None = None) -> list[Peer]:
        """Returns the live workers and external agents that have these tags, and that serve `queue`."""
        return self._runtime.read(lambda connection, _: workers.peers(connection, tag, queue))

    def breakers(self) -> list[BreakerStatus]:
        """Returns the circuit breakers that have ever counted a failure."""
        return self._runtime.read(lambda connection, _: non_run_streams.breakers(connection))

    def pause(self, queue: str, *, expected_version: int | None = None) -> None:
        """Stops workers from claiming the queue's tasks until you call `resume`. Running tasks finish.

        Raises `NotFound` if no saga, task, setting or worker names the queue.
        """
        self._set_paused(queue, True, expected_version)
        # On PostgreSQL, a worker that has just read the queue's settings may yet commit a claim.
        if not self._runtime.database.wait_for_open_writes():
            raise StoreError(
                f"Queue {queue!r} is paused, but a transaction that began before the pause is still open, "
                "and may yet claim tasks. Pause the queue again to wait longer."
            )

    def resume(self, queue: str, *, expected_version: int | None = None) -> None:
        """Lets workers claim the tasks of a paused queue again."""
        self._set_paused(queue, False, expected_version)

    def _set_paused(self, queue: str, paused: bool, version: int | None) -> None:
        runtime, name = self._runtime, check_name(queue, "The queue's name")
        version = check_expected_version(version)
        runtime.record_declarations()
        runtime.config.require_queue(name)
        runtime.engine.commit(
            partial(set_paused, name=name, paused=paused, expected_version=version, actor=runtime.actor)
        )

    @property
    def tokens(self) -> Tokens:
        """The access tokens that the HTTP server accepts."""
        return Tokens(self._runtime)

    aqueues = awaitable(queues)
    apeers = awaitable(peers)
    aworkers = awaitable(workers)
    abreakers = awaitable(breakers)
    apause = awaitable(pause)
    aresume = awaitable(resume)

    # Entities

    def entity(self, entity: Entity[S] | str, key: Key) -> EntityHandle[S]:
        """Returns a handle on the entity with this key. Every key has an entity, so nothing is created."""
        return EntityHandle(self._runtime, entity, key)

    def entities(
        self,
        entity: Entity[Any] | str | None = None,
        *,
        prefix: str = "",
        after: EntityStatus | tuple[str, str] | None = None,
        limit: int = 100,
    ) -> list[EntityStatus]:
        """Returns the entities that have ever been called, in order of name and key.

        `prefix` picks the keys of `entity` that begin with it. To get the next page, pass the previous page's
        last entry, or its name and key, as `after`.
        """
        name = (
            None
            if entity is None
            else check_entity_name(entity.name if isinstance(entity, Entity) else entity)
        )
        if (prefix := check_name(prefix, "prefix", empty=True)) and name is None:
            raise InvalidInput("A prefix picks among the keys of one kind of entity, so name that entity.")
        last = (after.entity, after.key) if isinstance(after, EntityStatus) else after
        last = last and (check_entity_name(last[0]), check_entity_key(last[1]))
        limit = check_int(limit, "limit", 0, MAX_PAGE)
        return self._runtime.read(
            lambda connection, _: entity_queries.statuses(connection, name, prefix, last, limit)
        )

    aentities = awaitable(entities)

    # Facts, markers, decisions and views

    @property
    def facts(self) -> Facts:
        """The facts, which are shared values that each have a key and a version."""
        return Facts(self._runtime.requester)

    @property
    def markers(self) -> Markers:
        """The markers, which are keys that agents compete for, so that only one agent takes on a job."""
        return Markers(self._runtime.requester)

    @property
    def decisions(self) -> Decisions:
        """The group decisions, each of which is a vote, a consensus or an auction."""
        return Decisions(self._runtime.requester)

    def triggers(self) -> list[TriggerStatus]:
        """Returns the triggers that any application has recorded in this database.

        A trigger starts a run whenever a shared fact (a versioned value) with a matching key is written.
        """
        self._runtime.record_declarations()
        return self._runtime.read(fact_queries.trigger_statuses)

    def remove_trigger(self, saga: Saga | str) -> None:
        """Removes the trigger that starts this saga when a shared fact (a versioned value) is written.

        Triggers are stored in the database, so a `Trigger` that you delete from your code stays in force
        until you call this method.
        """
        name = check_name(saga.name if isinstance(saga, Saga) else saga, "The saga's name")
        self._runtime.engine.commit(partial(fact_writes.remove_trigger, saga=name, actor=self._runtime.actor))

    def views(self) -> list[ViewStatus]:
        """Returns the status of each view (your own tables, kept up to date from the event log).

        The list has this application's views, and every view that has run on the database.
        """
        return self._runtime.database.read(partial(view_status.statuses, declared=self._runtime.config.views))

    def view(self, view: View | str) -> ViewHandle:
        """Returns a handle on a view (your own tables, kept up to date from the event log).

        Raises `NotFound` if there is no such view.
        """
        name = check_name(view.name if isinstance(view, View) else view, "A view's name")
        handle = ViewHandle(self._runtime, name)
        handle.status()
        return handle

    atriggers = awaitable(triggers)
    aremove_trigger = awaitable(remove_trigger)
    aviews = awaitable(views)
    aview = awaitable(view)

    # History and maintenance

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
        labels: Mapping[str, LabelValue] | None = None,
        archived: bool = False,
    ) -> list[Event]:
        """Returns the matching events whose position in the log is greater than `after`, oldest first.

        The list stops before any position that an open transaction could still fill, so paging skips no
        event. `since` and `until` are each a time or an age. With `archived`, the list includes the events
        that compaction has moved to the archive.
        """
        after, limit = check_int(after, "after", 0, MAX_POSITION), check_int(limit, "limit", 0, MAX_PAGE)
        log_reader = self._runtime.log_reader
        event_filter = argument_checks.event_filter(
            log_reader.database, type, worker, step, since, until, labels
        )
        search = EventSearch(log_reader, event_filter, after, min(limit, log_scans.PAGE), archived=archived)
        return list(islice(search, limit))

    def replay(self, at: datetime, *, limit: int = 100) -> Moment:
        """Returns the state of the whole system at a past time: what was queued, and who held which task.

        `limit` bounds each list of tasks.
        """
        if not isinstance(at, datetime):
            raise InvalidInput(f"at must be a datetime with a time zone, not {short_repr(at)}.")
        return past_system_state.system_at(
            self._runtime.log_reader,
            argument_checks.moment_us(at, "The time"),
            check_int(limit, "limit", 0, MAX_PAGE),
        )

    def verify(self, digest: str | None = None, *, files: bool = True) -> Verification:
        """Checks every stream's hash chain, every projection, and the archive and result files.

        The result has a `digest`, which is a hash of the whole log. Pass an earlier verification's `digest`
        to also check that none of the events that existed then has been lost or changed.
        """
        earlier = None if digest is None else verify.parse_digest(digest)
        with self._runtime.log_reader.with_own_connection() as log_reader:
            return Verifier(log_reader, earlier, with_files=files).run()

    def rebuild(self) -> Rebuild:
        """Recomputes the projections from the event log. Workers may keep running meanwhile."""
        with self._runtime.log_reader.with_own_connection() as log_reader:
            return rebuild.rebuild(log_reader)

    def compact(
        self,
        older_than: Duration = DEFAULT_AGE_S,
        *,
        failures_older_than: Duration | None = None,
        archive: FolderName | None = None,
    ) -> Compaction:
        """Moves the events of runs that ended at least `older_than` ago to the archive.

        A snapshot of each run stays in the database. `failures_older_than` is a separate age for the runs
        that did not complete. `archive` is a folder, which the database remembers for later compactions.
        """
        return self._runtime.compact(older_than, failures_older_than, threading.Event(), archive)

    def export(self, file: File, *, run: str | None = None, files: bool = True) -> Export:
        """Writes the current event log to a file, or with `run` only that run and the runs related to it.

        With `files`, the export includes the archived events and the large results that are stored in files.
        """
        run = argument_checks.name_or_none(run, "The run's id")
        with self._runtime.log_reader.with_own_connection() as log_reader, export_file.writing(file) as out:
            return Exporter(
                log_reader, out, run, with_files=files, replaces=export_file.has_content(file)
            ).run()

    def import_(self, file: File) -> Import:
        """Imports a file that `export` wrote, completely or not at all. Other writers wait meanwhile."""
        with (
            export_file.reading(file) as reader,
            self._runtime.log_reader.with_own_connection() as log_reader,
        ):
            return import_file(log_reader, reader)

    def artifact(self, stored: Any) -> Any:
        """Returns a step's result in full, given the form in which a status or an event shows it.

        A large result is stored in a file, called an artifact, and statuses and events only refer to that
        file.
        """
        return self._runtime.load_result(stored)

    aevents = awaitable(events)
    areplay = awaitable(replay)
    averify = awaitable(verify)
    arebuild = awaitable(rebuild)
    acompact = awaitable(compact)
    aexport = awaitable(export)
    aimport_ = awaitable(import_)
    aartifact = awaitable(artifact)
