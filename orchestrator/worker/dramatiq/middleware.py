"""This module runs an ordinary worker inside each process of the `dramatiq` command."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import dramatiq

from orchestrator.clock import steady
from orchestrator.engine.group_commit import Engine
from orchestrator.errors import OrchestratorError, did_you_mean
from orchestrator.limits import MAX_CONCURRENCY
from orchestrator.queries import ready_tasks
from orchestrator.rules.lanes import read_lane
from orchestrator.store.database import Finding
from orchestrator.worker.config import AppConfig
from orchestrator.worker.dramatiq import broker as dramatiq_broker
from orchestrator.worker.dramatiq.broker import Publisher
from orchestrator.worker.settings import WorkerSettings, default_lease_s, settings_from
from orchestrator.worker.shutdown import limit_exit_time
from orchestrator.worker.worker import Worker

logger = logging.getLogger("orchestrator")

# How often a worker sends messages for the ready tasks that it finds in the log.
REFILL_S = 2.0
_RETRY_S = 2.0
_POLL_S = 0.25
# How long a stopping worker is waited for. It is Dramatiq's own default for its actors.
_SHUTDOWN_S = 600.0

# Returns an application's config and publisher. It is called in the worker's process, which may be a fork.
AppLoader = Callable[[], tuple[AppConfig, Publisher]]


def _install(broker: dramatiq.Broker, load_app: AppLoader, queues: set[str]) -> None:
    """Registers an application with a Dramatiq broker, so that Dramatiq's processes run a worker for it.

    Several applications may share the broker's one `WorkerMiddleware`.
    """
    # A wrong ORCHESTRATOR_LEASE is raised here, since Dramatiq only logs what its hooks raise.
    default_lease_s()
    middleware = next((each for each in broker.middleware if isinstance(each, WorkerMiddleware)), None)
    names = [dramatiq_broker.queue_for(queue) for queue in sorted(queues) or ["default"]]
    if middleware is None:
        broker.add_middleware(middleware := WorkerMiddleware())
        dramatiq.actor(actor_name=dramatiq_broker.ACTOR, queue_name=names[0], broker=broker)(middleware.wake)
    middleware.applications.append(load_app)
    for name in names:
        broker.declare_queue(name)


class WorkerMiddleware(dramatiq.Middleware):
    """This Dramatiq middleware starts and stops each application's worker together with Dramatiq's worker."""

    def __init__(self) -> None:
        self.applications: list[AppLoader] = []
        self._workers: dict[dramatiq.Worker, list[_EmbeddedWorker]] = {}

    def wake(self, *_: Any, **__: Any) -> None:
        """Makes the workers search for ready tasks. This is the Dramatiq actor that receives our messages.

        It ignores the message and returns at once, so no step delays the acknowledgement.
        """
        for embedded in list(self._workers.values()):
            for each in embedded:
                each.request_search()

    def before_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        embedded = self._workers[worker] = []
        apps = [load_app() for load_app in self.applications]
        known = broker.get_declared_queues().union(*(config.registry.queues() for config, _ in apps))
        for queue in sorted((worker.consumer_whitelist or set()) - known):
            logger.warning(
                "--queues has %r, which no saga or actor names.%s", queue, did_you_mean(queue, known)
            )
        for config, publisher in apps:
            queues = _served_queues(worker, config.registry.queues())
            if queues != []:
                concurrency = min(worker.worker_threads, MAX_CONCURRENCY)
                name = os.environ.get("ORCHESTRATOR_WORKER") or None
                settings = settings_from(concurrency=concurrency, queues=queues, name=name)
                embedded.append(_EmbeddedWorker(config, publisher, settings))

    def after_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for each in self._workers.get(worker, ()):
            each.start()

    def before_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for each in self._workers.get(worker, ()):
            each.stop()

    def after_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for each in self._workers.pop(worker, ()):
            each.wait()
        if _command_pid() is not None:
            limit_exit_time(0, runs_handlers=False)


def _served_queues(worker: dramatiq.Worker, declared: set[str]) -> list[str] | None:
    """Returns those of our queues that `dramatiq --queues` selects, or None if it selects all of them.

    `--queues payments` also means our queue of that name, so this adds the matching Dramatiq queue to those
    that the Dramatiq worker consumes.
    """
    # Dramatiq has no documented way for a middleware to read or extend `--queues`.
    wanted = worker.consumer_whitelist
    if not wanted:
        return None
    queues = [queue for queue in sorted(declared) if wanted & {queue, dramatiq_broker.queue_for(queue)}]
    wanted.update(map(dramatiq_broker.queue_for, queues))
    return queues


def _command_pid() -> int | None:
    """Returns the process id of the `dramatiq` command, if that command is what started this worker.

    Call it only from Dramatiq's worker boot and shutdown hooks, since it looks at who is calling.
    """
    parent = multiprocessing.parent_process()
    # The `after_process_boot` hook cannot tell: it fires before the command imports the user's other modules.
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return parent.pid if parent and "dramatiq.cli" in callers else None


def _restart_function() -> Callable[[], None] | None:
    """Returns a function that makes the `dramatiq` command restart its processes, or None if it cannot.

    The command exits if one of its processes does, but restarts them all on SIGHUP.
    """
    if (pid := _command_pid()) is None:
        return None
    # `python -m dramatiq` restarts with the `python` on the PATH, which fails in another environment.
    python = shutil.which("python")
    cannot_restart = sys.argv[0].endswith("__main__.py") and (
        not python or Path(python).parent != Path(sys.executable).parent
    )
    return None if cannot_restart or not hasattr(signal, "SIGHUP") else partial(os.kill, pid, signal.SIGHUP)


class _EmbeddedWorker:
    """An `_EmbeddedWorker` runs one application's worker in a background thread of a Dramatiq process."""

    def __init__(self, config: AppConfig, publisher: Publisher, settings: WorkerSettings) -> None:
        self._config = config
        self._publisher = publisher
        self._settings = settings
        self._restart = _restart_function()
        self._worker = Worker(config, settings, replace=self._restart)
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._work,), name="orchestrator-worker", daemon=True
        )

    def start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._refill, name="orchestrator-refill", daemon=True).start()

    def request_search(self) -> None:
        self._worker.request_search()

    def stop(self) -> None:
        self._stopped.set()
        self._worker.stop()

    def wait(self) -> None:
        """Waits for the stopped worker to end, unless it is stuck, and then flushes the unsent messages."""
        until = steady() + _SHUTDOWN_S
        while self._thread.is_alive() and steady() < until:
            if why := self._worker.why_stuck():
                logger.error("%s It is not waited for.", why)
                break
            self._thread.join(_POLL_S)
        self._publisher.flush()

    def _work(self) -> None:
        """Runs the worker, and starts a new one after a failure. The process's other actors keep going."""
        last_error = None
        while not self._stopped.is_set():
            try:
                self._worker.run(self._worker.poll_and_log_start)
            except Exception as error:
                if str(error) != last_error:
                    last_error = str(error)
                    traced = not isinstance(error, OrchestratorError)
                    logger.error(
                        "Worker %r will keep trying: %s", self._settings.name, error, exc_info=traced
                    )
            self._worker = Worker(self._config, self._settings, replace=self._restart)
            self._stopped.wait(_RETRY_S)

    def _refill(self) -> None:
        """Regularly sends the broker wake-up messages for the ready tasks in the database.

        An earlier message may have been lost, or the process that created a task may have no broker.
        """
        database, registry = self._config.engine.database, self._config.registry
        while not self._stopped.wait(REFILL_S):
            # The worker reports a failing database.
            with suppress(OrchestratorError):
                lanes = database.read(ready_tasks.lanes)
                known = [lane for lane in lanes if (code := read_lane(lane).code) and registry.has(code)]
                self._publisher.offer(known)


class BrokerBinding:
    """A `BrokerBinding` connects one application to its Dramatiq broker, as publisher and as consumer."""

    # `attach` creates this, and must be called before any other method.
    publisher: Publisher

    def __init__(self, given: object, config: Callable[[], AppConfig], queues: set[str]) -> None:
        self.broker = dramatiq_broker.broker_from(given)
        # This cannot wait until the broker is asked for: a user may give `dramatiq` their own broker object.
        _install(self.broker, lambda: (config(), self.publisher), queues)

    def attach(self, engine: Engine) -> None:
        """Makes the engine send the broker a wake-up message whenever a commit leaves tasks ready.

        A forked process calls this again.
        """
        self.publisher = Publisher(self.broker)
        engine.attach(self.publisher)

    def diagnose(self) -> Finding:
        """Checks that the broker can be reached, for `orchestrator doctor`."""
        try:
            dramatiq_broker.is_empty(self.broker, self.broker.get_actor(dramatiq_broker.ACTOR).queue_name)
        except Exception as error:
            return Finding("broker", "fault", dramatiq_broker.describe_error(error))
        finally:
            dramatiq_broker.close_connection(self.broker)
        return Finding("broker", "ok", f"{type(self.broker).__name__} answers.")
