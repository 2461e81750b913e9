"""An application's tie to its broker.

MERGED: Runs the ordinary worker inside a `dramatiq` process, and refills the broker from the log.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import dramatiq

from orchestrator.clock import steady
from orchestrator.engine.group_commit import Engine
from orchestrator.errors import OrchestratorError, nearest
from orchestrator.limits import MAX_CONCURRENCY
from orchestrator.queries import ready_tasks
from orchestrator.rules.lanes import read_lane
from orchestrator.store.database import Finding
from orchestrator.worker.config import Host
from orchestrator.worker.dramatiq import broker as dramatiq_broker
from orchestrator.worker.dramatiq.broker import Publisher
from orchestrator.worker.settings import Settings, default_lease_s, settings_from
from orchestrator.worker.shutdown import bound_exit
from orchestrator.worker.worker import Worker

logger = logging.getLogger("orchestrator")

REFILL_S = 2.0
_RETRY_S = 2.0
_POLL_S = 0.25
# Dramatiq's own default for its actors.
_SHUTDOWN_S = 600.0

# An application's wiring, asked for only in the process that works: that may be a fork.
Wiring = Callable[[], tuple[Host, Publisher]]


def install(broker: dramatiq.Broker, wiring: Wiring, queues: set[str]) -> None:
    """Several applications may share a broker."""
    # A wrong ORCHESTRATOR_LEASE is raised here, since Dramatiq only logs what its hooks raise.
    default_lease_s()
    hosting = next((each for each in broker.middleware if isinstance(each, WorkerMiddleware)), None)
    names = [dramatiq_broker.queue_for(queue) for queue in sorted(queues) or ["default"]]
    if hosting is None:
        broker.add_middleware(hosting := WorkerMiddleware())
        dramatiq.actor(actor_name=dramatiq_broker.ACTOR, queue_name=names[0], broker=broker)(hosting.wake)
    hosting.applications.append(wiring)
    for name in names:
        broker.declare_queue(name)


class WorkerMiddleware(dramatiq.Middleware):
    def __init__(self) -> None:
        self.applications: list[Wiring] = []
        self._tenants: dict[dramatiq.Worker, list[_HostedWorker]] = {}

    def wake(self, *_: Any, **__: Any) -> None:
        """The actor. It reads nothing from its message, and returns at once, so no step delays the ack."""
        for tenants in list(self._tenants.values()):
            for tenant in tenants:
                tenant.look()

    def before_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        tenants = self._tenants[worker] = []
        wirings = [wiring() for wiring in self.applications]
        known = broker.get_declared_queues().union(*(host.registry.queues() for host, _ in wirings))
        for queue in sorted((worker.consumer_whitelist or set()) - known):
            logger.warning("--queues has %r, which no saga or actor names.%s", queue, nearest(queue, known))
        for host, publisher in wirings:
            queues = _served(worker, host.registry.queues())
            if queues != []:
                concurrency = min(worker.worker_threads, MAX_CONCURRENCY)
                name = os.environ.get("ORCHESTRATOR_WORKER") or None
                settings = settings_from(concurrency=concurrency, queues=queues, name=name)
                tenants.append(_HostedWorker(host, publisher, settings))

    def after_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for tenant in self._tenants.get(worker, ()):
            tenant.start()

    def before_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for tenant in self._tenants.get(worker, ()):
            tenant.stop()

    def after_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for tenant in self._tenants.pop(worker, ()):
            tenant.wait()
        if _command_pid() is not None:
            bound_exit(0, runs_handlers=False)


def _served(worker: dramatiq.Worker, declared: set[str]) -> list[str] | None:
    """`--queues payments` means the steps of that queue too, so our queue for it is consumed as well."""
    wanted = worker.consumer_whitelist
    if not wanted:
        return None
    queues = [queue for queue in sorted(declared) if wanted & {queue, dramatiq_broker.queue_for(queue)}]
    wanted.update(map(dramatiq_broker.queue_for, queues))
    return queues


def _command_pid() -> int | None:
    """Gives the process id of the `dramatiq` command, if this is one of its worker processes."""
    parent = multiprocessing.parent_process()
    target = getattr(multiprocessing.current_process(), "_target", None)
    return parent.pid if parent and getattr(target, "__module__", "") == "dramatiq.cli" else None


def _reloader() -> Callable[[], None] | None:
    """The `dramatiq` command ends if one of its processes does, but starts them all anew on SIGHUP."""
    if (pid := _command_pid()) is None:
        return None
    # As `python -m dramatiq` it comes back as the PATH's `python`, and another environment's would fail.
    python = shutil.which("python")
    is_lost = sys.argv[0].endswith("__main__.py") and (
        not python or Path(python).parent != Path(sys.executable).parent
    )
    return None if is_lost or not hasattr(signal, "SIGHUP") else partial(os.kill, pid, signal.SIGHUP)


class _HostedWorker:
    """One application's worker in this process."""

    def __init__(self, host: Host, publisher: Publisher, settings: Settings) -> None:
        self._host = host
        self._publisher = publisher
        self._settings = settings
        self._worker = Worker(host, settings, replace=_reloader())
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._work,), name="orchestrator-worker", daemon=True
        )

    def start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._refill, name="orchestrator-refill", daemon=True).start()

    def look(self) -> None:
        self._worker.look()

    def stop(self) -> None:
        self._stopped.set()
        self._worker.stop()

    def wait(self) -> None:
        until = steady() + _SHUTDOWN_S
        while self._thread.is_alive() and steady() < until:
            if why := self._worker.why_stuck():
                logger.error("%s It is not waited for.", why)
                break
            self._thread.join(_POLL_S)
        self._publisher.flush()

    def _work(self) -> None:
        """The process has other actors to serve, so it outlives our failure, and we try again."""
        said = None
        while not self._stopped.is_set():
            try:
                self._worker.run(self._worker.join_aloud)
            except Exception as error:
                if said != (said := str(error)):
                    traced = not isinstance(error, OrchestratorError)
                    logger.error(
                        "Worker %r will keep trying: %s", self._settings.name, error, exc_info=traced
                    )
            self._worker = Worker(self._host, self._settings, replace=_reloader())
            self._stopped.wait(_RETRY_S)

    def _refill(self) -> None:
        """For runs started by a client without the broker, or whose message was lost."""
        database, registry = self._host.engine.database, self._host.registry
        while not self._stopped.wait(REFILL_S):
            # The worker reports a failing database.
            with suppress(OrchestratorError):
                lanes = database.read(ready_tasks.lanes)
                known = [lane for lane in lanes if (code := read_lane(lane).code) and registry.has(code)]
                self._publisher.offer(known)


class BrokerBinding:
    # Made by `follow`, which must come before any use.
    publisher: Publisher

    def __init__(self, given: object, host: Callable[[], Host], queues: set[str]) -> None:
        self.broker = dramatiq_broker.broker_from(given)
        # At once, since a user who has a broker of their own gives `dramatiq` that, and never asks us for it.
        install(self.broker, lambda: (host(), self.publisher), queues)

    def follow(self, engine: Engine) -> None:
        """Publish what this engine's commits leave ready. A forked child calls again, with its new engine."""
        self.publisher = Publisher(self.broker)
        engine.attach(self.publisher)

    def examine(self) -> Finding:
        try:
            dramatiq_broker.is_empty(self.broker, self.broker.get_actor(dramatiq_broker.ACTOR).queue_name)
        except Exception as error:
            return Finding("broker", "fault", dramatiq_broker.explain(error))
        finally:
            dramatiq_broker.hang_up(self.broker)
        return Finding("broker", "ok", f"{type(self.broker).__name__} answers.")
