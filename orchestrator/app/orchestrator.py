"""The application: every method checks its arguments and delegates."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from orchestrator.app import starting
from orchestrator.app.arguments import run_filter
from orchestrator.app.background import BackgroundWorker
from orchestrator.app.claim import Claim
from orchestrator.app.run import Run
from orchestrator.app.runtime import Runtime
from orchestrator.app.starting import Entry
from orchestrator.app.twins import awaitable
from orchestrator.durations import Duration, seconds
from orchestrator.engine import outside
from orchestrator.engine.claims import Claimant
from orchestrator.engine.runs import readable
from orchestrator.errors import DefinitionError
from orchestrator.events.envelope import Event
from orchestrator.events.plan import OnFailure
from orchestrator.limits import MAX_PAGE, MAX_POSITION, check_int, check_name, value_bytes
from orchestrator.projections import queues, runs, workers
from orchestrator.projections.queues import QueueStatus
from orchestrator.projections.status import RunStatus
from orchestrator.projections.workers import WorkerStatus
from orchestrator.rules.graph import lane_of
from orchestrator.saga.program import lone_task
from orchestrator.saga.registry import Registry
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.store import log
from orchestrator.store.database import Busy
from orchestrator.store.location import Location, database_at
from orchestrator.store.sessions import AnySession
from orchestrator.workers.lifespan import Lifespan
from orchestrator.workers.settings import WorkOptions, for_drain, for_one_run, names, settings_from
from orchestrator.workers.signals import stopping_on_signals
from orchestrator.workers.worker import Worker

if TYPE_CHECKING:
    import dramatiq


class Orchestrator:
    """Sagas on one database. Building one does no I/O; first use creates the tables where they are absent.

    `url` defaults to `ORCHESTRATOR_DB`, then `sqlite:///orchestrator.db`. Threads may share one.
    `schema` is where the tables go on PostgreSQL. `broker` is a Redis or RabbitMQ URL, or a Dramatiq broker.
    """

    def __init__(
        self,
        url: "Location | None" = None,
        *,
        sagas: Iterable[Saga] = (),
        broker: "str | dramatiq.Broker | None" = None,
        deps: Any = None,
        lifespan: Lifespan | None = None,
        schema: str | None = None,
        max_value_bytes: int | None = None,
    ) -> None:
        if lifespan is not None and not callable(lifespan):
            raise DefinitionError("lifespan must be a function that returns a context manager.")
        database = database_at(url, schema)
        self._schema = schema
        self._runtime = Runtime(
            database, Registry(sagas), deps, lifespan, value_bytes(max_value_bytes), broker
        )

    @property
    def broker(self) -> "dramatiq.Broker":
        """For `dramatiq module:broker`. Such a process runs this application's steps beside your actors."""
        if self._runtime.fleet is None:
            raise DefinitionError("This application has no broker. Give it broker=, a Redis or RabbitMQ URL.")
        return self._runtime.fleet.broker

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
        return starting.prepare(self._runtime, program, [entry], labels, delay, priority).start(session)[0]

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
        return starting.prepare(self._runtime, program, entries, labels, None, priority).start(session)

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
        labels: Mapping[str, str] | None = None,
        session: "AnySession | None" = None,
    ) -> Run:
        """A lone task for an outside agent to `claim`, as a run with one step of that name."""
        name, queue = check_name(name, "The task's name"), check_name(queue, "The queue's name")
        program, entry = lone_task(name, queue, retry, on_failure), Entry(input, id, "The input")
        return starting.prepare(self._runtime, program, [entry], labels, delay, priority).start(session)[0]

    def run(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """Start a run, and work here on that run alone, until it ends or needs somebody else."""
        program, entry = self._runtime.registry.find(saga), Entry(input, id, "The input")
        prepared = starting.prepare(self._runtime, program, [entry])
        Worker(self._runtime.host, for_one_run(*prepared.ids)).run(join=prepared.start)
        return Run(self._runtime, *prepared.ids)

    async def arun(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        run = await self.astart(saga, input, id=id)
        await BackgroundWorker(self._runtime.host, for_one_run(run.id))._to_its_end()
        return run

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Be a worker, until SIGTERM or Ctrl-C, either of which lets the running steps finish.

        `until_idle`: return once all that is left waits for a person or for code that this worker lacks.
        """
        worker = Worker(self._runtime.host, settings_from(**options))
        with stopping_on_signals(worker.stop):
            worker.run()

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        await self.worker(**options)._to_its_end()

    def worker(self, **options: Unpack[WorkOptions]) -> BackgroundWorker:
        """`work` in the background, for the length of a `with` or `async with` block."""
        return BackgroundWorker(self._runtime.host, settings_from(**options))

    def drain(self) -> None:
        """For tests: run all that is due now, one task at a time, and return. It waits for no timer."""
        Worker(self._runtime.host, for_drain()).run()

    async def adrain(self) -> None:
        await BackgroundWorker(self._runtime.host, for_drain())._to_its_end()

    def claim(
        self, queue: str = "default", *, worker: str, lease: Duration = 30, tags: Iterable[str] = ()
    ) -> Claim | None:
        """Take the best ready lone task or remote step of this queue, after expiring what is overdue."""
        lane = lane_of(check_name(queue, "The queue's name"), None)
        names(tags, "A tag")
        claimant = Claimant(
            check_name(worker, "A worker's name"), seconds(lease, "lease", zero=False), lane.__eq__
        )
        try:
            job = partial(outside.claim_one, claimant=claimant)
            grant = self._runtime.engine.commit(job, outside.CLAIM_PATIENCE_S)
        except Busy:
            return None
        return None if grant is None else Claim(self._runtime, claimant, grant)

    def get(self, run_id: str) -> Run:
        """Raises `NotFound` if there is no such run."""
        run = Run(self._runtime, check_name(run_id, "The id"))
        run._standing()
        return run

    def runs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        saga: Saga | str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | Duration | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[RunStatus]:
        """Newest first. `after` is the last id of the page before. `since` is a time, or an age."""
        wanted = run_filter(
            status, saga.name if isinstance(saga, Saga) else saga, labels, since, after, limit
        )
        return self._runtime.read(lambda connection, plans: runs.search(connection, plans, wanted))

    def queues(self) -> list[QueueStatus]:
        """The queues that have open tasks, and those that this application's sagas name."""
        declared = self._runtime.registry.queues()
        return self._runtime.read(lambda connection, _: queues.queues(connection, declared))

    def workers(self) -> list[WorkerStatus]:
        """The workers that were alive within the last hour or so."""
        return self._runtime.read(lambda connection, _: workers.workers(connection))

    def events(self, *, after: int = 0, limit: int = 1000) -> list[Event]:
        """The log from the position after `after`, as far as no open transaction can still add to it."""
        after, limit = check_int(after, "after", 0, MAX_POSITION), check_int(limit, "limit", 0, MAX_PAGE)
        page = partial(log.from_position, after=after, limit=limit)
        return readable(self._runtime.database.read(page, following=True))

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
    aqueues = awaitable(queues)
    aworkers = awaitable(workers)
    aevents = awaitable(events)
    aclose = awaitable(close)
