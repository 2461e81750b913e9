"""The pull worker. Its own thread runs no step, so it is always free to renew leases and fire timers."""

import asyncio
import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from orchestrator.clock import steady
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.errors import OrchestratorError, StoreError, Unreachable
from orchestrator.events.types import Failure
from orchestrator.rules.commands import CompleteTask, FailTask, MoveTimeout, ReleaseTask, Report
from orchestrator.rules.workers import Said
from orchestrator.scheduling import heartbeats
from orchestrator.scheduling.poll import record_all
from orchestrator.store.connection import Topic
from orchestrator.worker import crash_isolation, middleware, shutdown, views
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.blocked_loop import BlockedLoopGuard
from orchestrator.worker.config import Host, Runner
from orchestrator.worker.event_loop import EventLoop
from orchestrator.worker.hung_steps import Replacement
from orchestrator.worker.poller import Poller
from orchestrator.worker.settings import DEFAULT_LEASE_S, Settings
from orchestrator.worker.threads import ThreadLeakReporter

logger = logging.getLogger("orchestrator")

# A worker that someone is waiting for gives up on a failing database after this long, or after the
# time that a server may need to restart. Others never do.
_PATIENCE_S = 3.0
_RESTART_S = 60.0
_RETRY_S = 0.1
# Nothing renews a worker while its lifespan is entered, so it has this long before it is taken for dead.
_START_S = 300.0
# A worker that ends gives the coroutines that it has cancelled this long to report.
_ENDING_S = 2.0
# One that is told to stop is stuck once it has had no answer from the database for a lease and this long.
_STUCK_S = 5.0
_LIFESPAN_EXIT_S = 60.0
_LEFT = Failure(type="LeaseLost", message="The step began to wait after its worker had stopped.")


class Worker:
    """`replace` gets a new process for it, once too many of its steps hang.

    User code starts from the context variables of whoever made the worker, and those that its lifespan sets.
    """

    def __init__(
        self,
        host: Host,
        settings: Settings,
        loop: asyncio.AbstractEventLoop | None = None,
        replace: Callable[[], object] | None = None,
    ) -> None:
        self._settings = settings
        self._host = host
        self._engine = host.engine
        self._loop = EventLoop(loop)
        # Its `put` is safe in a signal handler, where a lock's or an event's is not.
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        # A step may call `run`, which must then not wait for that step.
        room = crash_isolation.PROCESS if settings.kind == "worker" else crash_isolation.IsolationGate()
        self._slots = Poller(
            settings, host.registry, self._begin, self._nudge, host.engine.database.now_us, room
        )
        self._replacement = Replacement(settings, self._slots, replace)
        may_move = host.deps is None and host.lifespan is None
        self._neighbours = BlockedLoopGuard(settings, self._slots, self._loop, self._nudge, may_move=may_move)
        self._leaks = ThreadLeakReporter()
        self._runner: Runner | None = None
        self._variables = copy_context()
        self._gone = self._was_stopped = self._is_leaving_lifespan = False
        # When it was told to stop, or last made progress after that.
        self._progressed_at = steady()

    def run(self, join: Callable[[], object] | None = None) -> None:
        """Work for as long as the settings say. `join` makes the first commit, whose failure is raised."""
        with shutdown.resetting_signals(), closing(self._leaks):
            self._variables.run(self._run, join)

    def _run(self, join: Callable[[], object] | None) -> None:
        host, slots, database = self._host, self._slots, self._engine.database
        with closing(self._replacement), closing(self._loop), ExitStack() as stack:
            stack.callback(self._wait_for_cancelled)
            if host.lifespan is not None and self._settings.kind == "worker":
                self._say("starting", _START_S)
            try:
                stack.callback(self._note_lifespan, is_leaving=False)
                deps = stack.enter_context(middleware.entered(host.lifespan, self._loop))
                stack.callback(self._note_lifespan, is_leaving=True)
                deps = host.deps if deps is None else deps
                self._runner = Runner(
                    host,
                    self._loop,
                    self._settings.name,
                    deps,
                    self._deliver,
                    slots.note_progress,
                    self._leaks,
                )
                database.expect_lease(self._settings.lease_s)
                slots.seat.enter()
                self._engine.attach(slots)
                (join or self._engine.turn)()
                if host.views:
                    stack.enter_context(views.following(host, self._settings, lambda: self._was_stopped))
                if self._settings.until == "stopped":
                    stack.enter_context(host.maintenance())
                for name in self._settings.queues or ():
                    host.warn_if_unknown(name, f"Worker {self._settings.name!r} is told to serve")
                with database.listening(self._topics(), self._nudge):
                    while not slots.finished:
                        self._wait_for_business()
                        self._insist_on_turn()
                        self._supervise()
            finally:
                self._leave()
            self._replacement.begin()
        if slots.error is not None:
            raise slots.error

    def join_aloud(self) -> None:
        """A `join` for a worker whose operator reads its log."""
        self._engine.turn()
        logger.info("Worker %r is working on %s.", self._settings.name, self._engine.database.name)

    def stop(self) -> None:
        """Claim no more, and end once the running steps have. Safe from any thread or signal handler."""
        if not self._was_stopped:
            self._progressed_at = steady()
        self._slots.stopping = self._was_stopped = True
        self._replacement.call_off()
        self._nudge()

    def why_stuck(self) -> str | None:
        """Says why a worker that was told to stop should not be waited for any longer, if that is so."""
        limit_s = max(self._settings.lease_s, DEFAULT_LEASE_S) + _STUCK_S
        what = "has had no answer from its database"
        if self._is_leaving_lifespan:
            limit_s, what = _LIFESPAN_EXIT_S, "has been leaving its lifespan"
        elif self._runner is None and self._host.lifespan is not None:
            what = "has been starting"
        if not self._was_stopped or steady() - max(self._progressed_at, self._slots.answered_at) < limit_s:
            return None
        return f"Worker {self._settings.name!r} was told to stop, and {what} for {limit_s:g} s."

    def look(self) -> None:
        """Search the log now, without waiting for a signal from the database. Safe from any thread."""
        self._slots.doubt_emptiness()

    @property
    def next_claim_us(self) -> int | None:
        """When a task that a rate, a hold or a breaker has kept back may be claimed."""
        return self._slots.next_claim_us

    def _topics(self) -> list[Topic]:
        # A worker that ends by itself may be waiting for a run that others finish.
        return ["work"] if self._settings.until == "stopped" else ["work", "settled"]

    def _nudge(self) -> None:
        if self._nudges.empty():
            self._nudges.put(None)

    def _begin(self, grant: ClaimedTask) -> RunningAttempt:
        assert self._runner is not None
        attempt = RunningAttempt(self._runner, grant)
        attempt.start()
        if attempt.loop is not None:
            self._neighbours.watch()
        return attempt

    def _deliver(self, grant: ClaimedTask, report: Report) -> None:
        self._slots.incoming.append((grant, report))
        if self._gone:
            self._record_leftovers()
        elif not self._engine.is_idle:
            # The next transaction takes it along, or else `Poller.at_rest` asks for one.
            return
        elif self._host.threads.volunteer():
            # No other result is about to join this one, so a thread switch would only add delay.
            try:
                self._engine.turn()
            except Exception:
                # The report is kept. The worker's own thread tries again, and says what is wrong.
                self._nudge()
        else:
            self._nudge()

    def _supervise(self) -> None:
        self._replacement.consider()
        self._neighbours.protect(is_leaving=self._replacement.is_due)
        self._leaks.report()

    def _note_lifespan(self, *, is_leaving: bool) -> None:
        self._progressed_at, self._is_leaving_lifespan = steady(), is_leaving

    def _wait_for_cancelled(self) -> None:
        until = steady() + _ENDING_S
        for attempt in [*self._slots.held.values(), *self._slots.stragglers.attempts()]:
            while attempt.is_ending and steady() < until:
                time.sleep(0.005)
        if self._loop.is_used and not self._loop.current.is_borrowed:
            # An attempt that has just ended is still recording its late result, on the loop.
            wait([self._loop.current.probe()], max(until - steady(), 0))

    def _wait_for_business(self) -> None:
        database, slots = self._engine.database, self._slots
        epoch = database.epoch
        while not (slots.finished or (self._engine.is_idle and slots.wants_turn(epoch))):
            self._supervise()
            try:
                self._nudges.get(timeout=self._neighbours.pause_s(slots.pause_s(database.poll_pause())))
            except queue.Empty:
                epoch = database.poll()
            else:
                epoch = database.epoch

    def _insist_on_turn(self) -> None:
        """Results are kept, and renewals tried again, for as long as the database fails."""
        slots, failing_since = self._slots, None
        while not slots.finished:
            try:
                self._engine.turn()
                return
            except StoreError as error:
                if failing_since is None:
                    failing_since = steady()
                    logger.warning("Worker %r will keep trying: %s", self._settings.name, error)
                if slots.stopping and not (slots.held or slots.reports):
                    slots.finished = True
                elif (slots.stopping or self._settings.until != "stopped") and (
                    steady() - failing_since > (_RESTART_S if isinstance(error, Unreachable) else _PATIENCE_S)
                ):
                    raise
            time.sleep(min(_RETRY_S, self._settings.lease_s / 10))

    def _leave(self) -> None:
        slots = self._slots
        slots.stopping = slots.finished = self._gone = True
        self._engine.detach(slots)
        slots.seat.leave()
        for attempt in list(slots.held.values()):
            attempt.abandon()
        slots.incoming.extend(slots.reports)
        self._record_leftovers()
        if slots.listed_as is not None:
            self._say("stopped", 0)

    def _say(self, state: Said, lease_s: float) -> None:
        """A heartbeat from before or after its work. Failing to write one stops neither."""
        heartbeat, first = self._settings.heartbeat(state, []), self._slots.listed_as is None
        with suppress(OrchestratorError):
            self._engine.commit(partial(heartbeats.beat, heartbeat=heartbeat, lease_s=lease_s, first=first))
            self._slots.listed_as = state

    def _record_leftovers(self) -> None:
        """What ends after the worker has gone is still recorded, so that it can be undone."""
        results: list[tuple[ClaimedTask, Report]] = []
        with suppress(IndexError):
            while True:
                grant, report = self._slots.incoming.popleft()
                if isinstance(report, CompleteTask):
                    results.append((grant, report))
                elif isinstance(report, FailTask):
                    results.append((grant, replace(report, only_if_late=True)))
                elif not isinstance(report, ReleaseTask | MoveTimeout):
                    results.append((grant, FailTask(report.task, report.fence, _LEFT, only_if_late=True)))
        try:
            if results:
                self._engine.commit(partial(record_all, claimant=self._slots.claimant, reports=results))
        except OrchestratorError as error:
            logger.warning("Worker %r could not record a late result: %s", self._settings.name, error)
