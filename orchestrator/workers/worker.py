"""The pull worker. Its one thread talks to the database and runs no user code, so no step can block it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from orchestrator.clock import now_us, steady
from orchestrator.engine.claims import Claimant, Grant
from orchestrator.engine.engine import Engine
from orchestrator.engine.exchange import Answer, Request, exchange
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import StoreError
from orchestrator.rules.commands import Complete, Release, Report
from orchestrator.rules.graph import read_lane
from orchestrator.saga.registry import Registry
from orchestrator.workers import lifespan
from orchestrator.workers.agenda import Agenda
from orchestrator.workers.eventloop import EventLoop
from orchestrator.workers.runner import Attempt, Runner
from orchestrator.workers.settings import Settings
from orchestrator.workers.threads import Threads

logger = logging.getLogger("orchestrator")

# A worker that someone is waiting for gives up on a failing database after this long. Others never do.
_PATIENCE_S = 3.0
_RETRY_S = 0.1


@dataclass(frozen=True, slots=True)
class Host:
    """What an application lends its workers."""

    engine: Engine
    threads: Threads
    registry: Registry
    deps: Any
    lifespan: lifespan.Lifespan | None
    max_value_bytes: int


class Worker:
    def __init__(self, host: Host, settings: Settings, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.settings = settings
        self._host = host
        self._loop = EventLoop(loop)
        self._claimant = Claimant(settings.name, settings.lease_s, self._wants, settings.only)
        self._agenda = Agenda(settings.lease_s, beat_now=not settings.brief)
        # Attempts' reports, and None as a nudge. Its `put` is safe in a signal handler.
        self._inbox: SimpleQueue[tuple[Grant, Report] | None] = SimpleQueue()
        self._reports: list[tuple[Grant, Report]] = []
        self._held: dict[Grant, Attempt] = {}
        self._look_for_work = True
        self._ask_if_idle = False
        self._listed = False
        self._stopping = False
        self._gone = False

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Work for as long as the settings say. `on_ready` is called once the worker has joined."""
        host = self._host
        with closing(self._loop), lifespan.entered(host.lifespan, self._loop) as deps:
            self._runner = Runner(
                host.registry,
                host.threads,
                self._loop,
                self.settings.name,
                host.deps if deps is None else deps,
                host.max_value_bytes,
                self._deliver,
            )
            host.engine.listen(self._on_commit)
            try:
                finished = self._turn(first=True)
                on_ready()
                while not finished:
                    self._wait()
                    finished = self._turn()
            finally:
                host.engine.unlisten(self._on_commit)
                self._leave()

    def stop(self) -> None:
        """Claim no more, and end once the running steps have. Safe from any thread or signal handler."""
        self._stopping = True
        self._agenda.beat_soon()
        self._inbox.put(None)

    def _wants(self, lane: str) -> bool:
        queue, code = read_lane(lane)
        queues = self.settings.queues
        return code is not None and (queues is None or queue in queues) and self._host.registry.has(code)

    def _on_commit(self, transaction: Transaction) -> None:
        if transaction.seen.get(self._claimant) != transaction.appended:
            self._inbox.put(None)

    def _deliver(self, grant: Grant, report: Report) -> None:
        self._inbox.put((grant, report))
        if self._gone:
            self._record_leftovers()

    def _wait(self) -> None:
        if not (self._reports or self._ask_if_idle or (self._look_for_work and self._free_slots())):
            try:
                self._receive(self._inbox.get(timeout=self._agenda.pause()))
            except Empty:
                if (epoch := self._host.engine.database.poll()) != self._agenda.epoch:
                    self._agenda.epoch = epoch
                    self._receive(None)
        while not self._inbox.empty():
            self._receive(self._inbox.get())

    def _receive(self, message: tuple[Grant, Report] | None) -> None:
        if message is None:
            self._look_for_work = True
            self._agenda.log_changed()
        else:
            self._held.pop(message[0], None)
            self._reports.append(message)

    def _free_slots(self) -> int:
        return 0 if self._stopping else self.settings.concurrency - len(self._held)

    def _turn(self, *, first: bool = False) -> bool:
        """One exchange with the database, if anything calls for it. True when the worker is finished."""
        request = self._request()
        if request is None:
            return self._stopping and not self._held
        began_us = now_us()
        answer = self._host.engine.commit(self._job(request), last=True) if first else self._persist(request)
        self._reports, self._look_for_work = [], bool(answer.lost)
        self._agenda.note(answer)
        if request.heartbeat is not None:
            self._listed = True
            self._agenda.beaten(began_us)
        self._act_on(answer)
        if self._held or self._reports:
            self._ask_if_idle = False
            return answer.run_is_over
        if self._stopping or answer.run_is_over:
            return True
        self._ask_if_idle = self.settings.until != "stopped" and not request.ask_if_idle
        if self.settings.until == "drained" and request.ask_if_idle and answer.swept:
            return not self._agenda.has_overdue()
        return answer.nothing_under_way

    def _request(self) -> Request | None:
        slots, beat = self._free_slots(), self._agenda.beat_is_due()
        sweep = self._ask_if_idle or self._agenda.sweep_is_due()
        if not (self._reports or (self._look_for_work and slots) or sweep or beat):
            return None
        request = Request(self._claimant, self._reports, slots, sweep=sweep)
        request.ask_if_idle = sweep and self.settings.until != "stopped" and not self._held
        if sweep or beat:
            request.held = list(self._held)
        if beat:
            state = "draining" if self._stopping else "working"
            request.heartbeat = self.settings.heartbeat(state, self._host.registry.codes())
        return request

    def _job(self, request: Request) -> Callable[[Transaction], Answer]:
        asked = steady()

        def job(transaction: Transaction) -> Answer:
            if self._agenda.postpones_sweep(steady() - asked):
                request.sweep = False
            return exchange(transaction, request)

        return job

    def _persist(self, request: Request) -> Answer:
        """Results are kept, and leases tried for again, for as long as the database fails."""
        job, failing_since = self._job(request), None
        while True:
            try:
                return self._host.engine.commit(job, last=True)
            except StoreError as error:
                if failing_since is None:
                    failing_since = steady()
                    logger.warning("Worker %r will keep trying: %s", self.settings.name, error)
                awaited = self._stopping or self.settings.until != "stopped"
                if awaited and steady() - failing_since > _PATIENCE_S:
                    raise
            time.sleep(min(_RETRY_S, self.settings.lease_s / 10))

    def _act_on(self, answer: Answer) -> None:
        for grant in answer.lost:
            self._held.pop(grant).abandon()
        for grant in answer.asked_to_stop:
            self._held[grant].ask_to_stop()
        for grant in answer.grants:
            if self._stopping:
                self._reports.append((grant, Release(grant.task.id, grant.fence)))
            else:
                attempt = self._held[grant] = Attempt(self._runner, grant)
                attempt.start()

    def _leave(self) -> None:
        for attempt in self._held.values():
            attempt.abandon()
        self._gone = True
        self._record_leftovers()
        if self._listed:
            request = Request(self._claimant, [], heartbeat=self.settings.heartbeat("stopped", []))
            with suppress(StoreError):
                self._host.engine.commit(partial(exchange, request=request))

    def _record_leftovers(self) -> None:
        """A result that comes after the worker has gone is still recorded, so that it can be undone."""
        results: list[tuple[Grant, Report]] = []
        with suppress(Empty):
            while True:
                message = self._inbox.get_nowait()
                if message is not None and isinstance(message[1], Complete):
                    results.append(message)
        try:
            if results:
                self._host.engine.commit(partial(exchange, request=Request(self._claimant, results)))
        except StoreError as error:
            logger.warning(
                "Worker %r could not record %d late results: %s", self.settings.name, len(results), error
            )
