"""This module has the worker's main loop, which waits for work, polls and supervises attempts."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.engine.notifier import LogListener
from orchestrator.errors import OrchestratorError, StoreError, Unreachable
from orchestrator.events.types import Failure
from orchestrator.rules.claims import CompleteTask, MoveTimeout, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.workers import ReportedStatus
from orchestrator.scheduling import worker_liveness
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, WorkerReport
from orchestrator.scheduling.worker_transactions import record_all
from orchestrator.worker import crash_isolation, middleware_and_lifespan, shutdown, view_threads
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.blocked_loop import BlockedLoopGuard
from orchestrator.worker.config import AppConfig, WorkerServices
from orchestrator.worker.event_loop import EventLoop
from orchestrator.worker.hung_steps import ProcessRestarter
from orchestrator.worker.paused_passes import LONG_RECORD, Pass
from orchestrator.worker.poller import Poller
from orchestrator.worker.settings import DEFAULT_LEASE_S, WorkerSettings
from orchestrator.worker.thread_leaks import ThreadLeakReporter

logger = logging.getLogger("orchestrator")

# A worker that is stopping, or that runs only until it is out of work, gives up on a failing database after
# this long. If the database is unreachable, it allows time for PostgreSQL to restart. Other workers never
# give up.
_GIVE_UP_S = 3.0
_GIVE_UP_UNREACHABLE_S = 60.0
_RETRY_S = 0.1
# A worker writes no heartbeat while it enters its lifespan, so it has this long before it counts as dead.
_STARTUP_LEASE_S = 300.0
# A worker that ends gives the coroutines that it has cancelled this long to report.
_CANCELLED_REPORT_S = 2.0
_CANCELLED_POLL_S = 0.005
# A worker that is told to stop is stuck once its database has not answered for a lease plus this long.
_STUCK_S = 5.0
_LIFESPAN_EXIT_S = 60.0
_WAIT_AFTER_STOP = Failure(type="LeaseLost", message="The step began to wait after its worker had stopped.")


class Worker:
    """A `Worker` claims tasks and runs them, until it is stopped or its settings say that it is done.

    The thread that calls `run` executes no step, so it is always free to renew leases and fire timers.
    Steps start from the context variables of the code that created the worker, plus those that the lifespan
    sets. Async steps run on `loop`, if it is given. The worker calls `replace` to get a new process when too
    many of its steps hang.
    """

    def __init__(
        self,
        config: AppConfig,
        settings: WorkerSettings,
        loop: asyncio.AbstractEventLoop | None = None,
        replace: Callable[[], object] | None = None,
    ) -> None:
        self._settings = settings
        self._config = config
        self._engine = config.engine
        self._loop = EventLoop(loop)
        self._listener = LogListener(config.engine.database)
        self._wake = self._listener.wake
        # A step may call `app.run`, whose worker must not wait for that step to leave the process's gate.
        gate = crash_isolation.PROCESS if settings.kind == "worker" else crash_isolation.IsolationGate()
        self._poller = Poller(settings, config.registry, self._start_attempt, self._wake, config.engine, gate)
        self._restarter = ProcessRestarter(settings, self._poller, replace)
        has_no_clients = config.deps is None and config.lifespan is None
        self._loop_guard = BlockedLoopGuard(
            settings, self._poller, self._loop, self._wake, may_switch_loop=has_no_clients
        )
        self._leaks = ThreadLeakReporter()
        self._services: WorkerServices | None = None
        self._variables = copy_context()
        self._has_ended = self._was_stopped = self._is_exiting_lifespan = False
        # When the worker was told to stop, or last made progress after that.
        self._progressed_at = steady()

    def run(self, first_poll: Callable[[], object] | None = None) -> None:
        """Runs the worker in the calling thread until it ends.

        `first_poll`, if given, is called to make the worker's first transaction. An error in that transaction
        is raised, and not retried.
        """
        with shutdown.resetting_signals_in_forks(), closing(self._leaks):
            self._variables.run(self._run, first_poll or self._engine.run_hooks)

    def poll_and_log_start(self) -> None:
        """Makes the worker's first transaction, and then logs that the worker has started.

        Pass this method to `run` as `first_poll`.
        """
        self._engine.run_hooks()
        logger.info("Worker %r is working on %s.", self._settings.name, self._engine.database.name)

    def stop(self) -> None:
        """Stops claiming, so `run` ends after the running steps. Safe in any thread or signal handler."""
        if not self._was_stopped:
            self._progressed_at = steady()
        self._was_stopped = True
        self._poller.drain()
        self._restarter.cancel()
        self._wake()

    def why_stuck(self) -> str | None:
        """Returns a message if the worker was told to stop and has been stuck for too long, or else None."""
        limit_s = max(self._settings.lease_s, DEFAULT_LEASE_S) + _STUCK_S
        what = "has had no answer from its database"
        if self._is_exiting_lifespan:
            limit_s, what = _LIFESPAN_EXIT_S, "has been leaving its lifespan"
        elif self._services is None and self._config.lifespan is not None:
            what = "has been starting"
        if not self._was_stopped or steady() - max(self._progressed_at, self._poller.committed_at) < limit_s:
            return None
        return f"Worker {self._settings.name!r} was told to stop, and {what} for {limit_s:g} s."

    def request_search(self) -> None:
        """Searches for ready tasks now, without waiting for a notification. Safe in any thread."""
        self._poller.request_search()

    @property
    def next_claim_us(self) -> int | None:
        """The time when a task delayed by a rate limit, `RetryAfter` or circuit breaker may be claimed."""
        return self._poller.next_claim_us

    def _run(self, first_poll: Callable[[], object]) -> None:
        config, settings, poller = self._config, self._settings, self._poller
        with closing(self._restarter), closing(self._loop), ExitStack() as stack:
            stack.callback(self._wait_for_cancelled)
            if config.lifespan is not None and settings.kind == "worker":
                self._write_heartbeat("starting", _STARTUP_LEASE_S)
            try:
                self._enter_lifespan(stack)
                self._engine.database.expect_lease(settings.lease_s)
                poller.isolation.register()
                self._engine.attach(poller)
                first_poll()
                if config.views:
                    stack.enter_context(view_threads.following(config, settings, lambda: self._was_stopped))
                if settings.until == "stopped":
                    stack.enter_context(config.maintenance())
                for name in settings.queues or ():
                    config.warn_if_unknown(name, f"Worker {settings.name!r} is told to serve")
                with self._listener.subscribed(poller.topics):
                    while poller.state != "finished":
                        self._wait_until_poll_is_needed()
                        self._poll()
                        self._supervise()
            finally:
                self._shut_down()
            self._restarter.start_if_due()
        if poller.error is not None:
            raise poller.error

    def _enter_lifespan(self, stack: ExitStack) -> None:
        """Runs the application's set-up (its lifespan), and creates the services that attempts use.

        The lifespan's clean-up is pushed onto `stack`.
        """
        config = self._config
        stack.callback(self._note_lifespan_exit, is_exiting=False)
        deps = stack.enter_context(middleware_and_lifespan.open_lifespan(config.lifespan, self._loop))
        stack.callback(self._note_lifespan_exit, is_exiting=True)
        self._services = WorkerServices(
            config,
            self._loop,
            self._settings.name,
            config.deps if deps is None else deps,
            self._deliver,
            self._poller.on_progress,
            self._leaks,
            self._poller.interrupt,
        )

    def _note_lifespan_exit(self, *, is_exiting: bool) -> None:
        self._progressed_at, self._is_exiting_lifespan = steady(), is_exiting

    def _wait_until_poll_is_needed(self) -> None:
        database, poller = self._engine.database, self._poller
        while not (poller.state == "finished" or (self._engine.is_idle and poller.needs_poll())):
            self._supervise()
            pause_s = poller.pause_s(database.refresh_interval_s())
            if not self._listener.wait(self._loop_guard.pause_s(pause_s) if self._loop.is_used else pause_s):
                database.refresh_epoch()

    def _poll(self) -> None:
        """Runs one transaction, and retries it while the database fails. Results are kept meanwhile."""
        poller, backoff = self._poller, None
        while poller.state != "finished":
            try:
                self._engine.run_hooks()
                return
            except StoreError as error:
                if backoff is None:
                    pause_s = min(_RETRY_S, self._settings.lease_s / 10)
                    # The limit depends on the latest error and on the worker's state, so it is checked below.
                    backoff = Backoff(math.inf, shortest_s=pause_s, longest_s=pause_s)
                    logger.warning("Worker %r will keep trying: %s", self._settings.name, error)
                poller.finish_if_drained()
                may_give_up = poller.state == "draining" or (
                    poller.state == "working" and self._settings.until != "stopped"
                )
                limit_s = _GIVE_UP_UNREACHABLE_S if isinstance(error, Unreachable) else _GIVE_UP_S
                if may_give_up and backoff.waited_s > limit_s:
                    raise
            backoff.pause()

    def _supervise(self) -> None:
        """Deals with hung attempts, a blocked event loop and leaked threads."""
        if self._poller.hung or self._restarter.triggered_at is not None:
            self._restarter.check()
        if self._loop.is_used:
            self._loop_guard.check(is_restarting=self._restarter.is_due)
        self._leaks.report()

    def _start_attempt(self, claim: ClaimedTask) -> RunningAttempt:
        assert self._services is not None
        paused = self._config.paused.take(claim)
        attempt = paused and paused.attempt
        if not (
            paused
            and isinstance(attempt, RunningAttempt)
            and attempt.resume(self._services, claim, paused.exchange)
        ):
            attempt = RunningAttempt(self._services, claim)
            attempt.start()
        if attempt.loop is not None:
            self._loop_guard.on_async_attempt()
        return attempt

    def _deliver(self, claim: ClaimedTask, report: WorkerReport) -> None:
        """Takes an attempt's outcome, in the attempt's thread, and sees that a transaction records it."""
        if self._has_ended:
            self._poller.incoming.append((claim, report))
        else:
            self._poller.deliver(claim, report)
        # The worker may have ended in the meantime.
        if self._has_ended:
            self._record_late_results()

    def _shut_down(self) -> None:
        """Stops polling, abandons the attempts that still run, and writes the worker's last heartbeat."""
        poller = self._poller
        poller.finish()
        self._has_ended = True
        self._engine.detach(poller)
        poller.isolation.unregister()
        for attempt in [*poller.running.values(), *poller.waiting.values()]:
            attempt.abandon()
        poller.incoming.extendleft(reversed([*poller.reports, *poller.callers.take_all()]))
        self._config.paused.end_all(self._ends_with_worker)
        self._record_late_results()
        if poller.heartbeat_state is not None:
            self._write_heartbeat("stopped", 0)

    def _wait_for_cancelled(self) -> None:
        """Gives the coroutines that were cancelled at shutdown a short time to report."""
        until = steady() + _CANCELLED_REPORT_S
        for attempt in [*self._poller.running.values(), *self._poller.lost.attempts()]:
            while attempt.has_unreported_coroutine and steady() < until:
                time.sleep(_CANCELLED_POLL_S)
        if self._loop.is_used and not self._loop.current.is_borrowed:
            # An attempt that has just ended may still be recording its late result, on the loop.
            wait([self._loop.current.probe()], max(until - steady(), 0))

    def _write_heartbeat(self, state: ReportedStatus, lease_s: float) -> None:
        """Writes a heartbeat outside a poll, at startup or shutdown. A failure to write it is ignored."""
        heartbeat, first = self._settings.heartbeat(state, []), self._poller.heartbeat_state is None
        with suppress(OrchestratorError):
            self._engine.commit(
                partial(worker_liveness.record_heartbeat, heartbeat=heartbeat, lease_s=lease_s, first=first)
            )
            self._poller.heartbeat_state = state

    def _ends_with_worker(self, paused: Pass) -> bool:
        """Returns whether a paused function must end now that the worker has, and be replayed later.

        A long one is kept for the next `drain` or `run`. A short one is not, so that users' tests replay it.
        """
        if not (isinstance(paused, RunningAttempt) and paused.is_of(self._services)):
            return False
        needs_worker = self._settings.until == "stopped" or self._config.lifespan or not self._loop.is_shared
        return bool(needs_worker) or paused.record_size < LONG_RECORD

    def _record_late_results(self) -> None:
        """Records the outcomes that arrive after the worker has stopped, so their effects can be undone."""
        results: list[tuple[ClaimedTask, WorkerReport]] = []
        with suppress(IndexError):
            while True:
                claim, report = self._poller.incoming.popleft()
                if isinstance(report, CompleteTask):
                    results.append((claim, report))
                elif isinstance(report, FailTask):
                    results.append((claim, replace(report, only_if_late=True)))
                elif isinstance(report, Exchange):
                    # The function's last report may depend on commands that expected no reply.
                    if report.on_reply is None and report.commands:
                        results.append((claim, report))
                    report.reply(None)
                elif not isinstance(report, ReleaseTask | MoveTimeout):
                    failure = FailTask(report.task, report.fence, _WAIT_AFTER_STOP, only_if_late=True)
                    results.append((claim, failure))
        try:
            if results:
                self._engine.commit(partial(record_all, claimant=self._poller.claimant, reports=results))
        except OrchestratorError as error:
            logger.warning("Worker %r could not record a late result: %s", self._settings.name, error)
