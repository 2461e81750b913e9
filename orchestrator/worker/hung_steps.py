"""This module restarts a worker's process when too many steps hang, since a thread cannot be killed."""

import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from orchestrator.clock import steady
from orchestrator.rules.failures import has_attempts
from orchestrator.text import counted
from orchestrator.worker.poller import Poller
from orchestrator.worker.settings import WorkerSettings
from orchestrator.worker.shutdown import clean_up_before_exit

logger = logging.getLogger("orchestrator")

# A worker tolerates as many hung attempts as it has slots, and at least this many.
_MIN_HUNG_LIMIT = 8
# Before a restart, the running steps get this long to finish, and then the lifespan gets this long to exit.
_DRAIN_S = 60.0
_CLEAN_UP_S = 10.0


class ProcessRestarter:
    """A `ProcessRestarter` drains a worker that has too many hung attempts, and then restarts its process.

    `restart` does the restarting. It is None for a worker inside a user's own program, which only gets a
    warning in its log.
    """

    def __init__(
        self, settings: WorkerSettings, poller: Poller, restart: Callable[[], object] | None
    ) -> None:
        # When the worker was found to have too many hung attempts.
        self.triggered_at: float | None = None
        self._settings = settings
        self._poller = poller
        self._restart = restart
        self._cleaned_up = threading.Event()
        self._thread = threading.Thread(
            target=self._restart_after_clean_up, name="orchestrator-replace", daemon=True
        )

    @property
    def is_due(self) -> bool:
        return self._restart is not None and self.triggered_at is not None

    def check(self) -> None:
        """Drains the worker if too many attempts hang, and ends the draining if that takes too long."""
        poller = self._poller
        if self.triggered_at is None:
            limit = max(self._settings.concurrency, _MIN_HUNG_LIMIT)
            # One async step that blocks the event loop is enough, because it holds up all the others.
            if len(poller.hung) > limit or self._is_loop_blocked():
                self._trigger()
        elif self._restart and steady() - self.triggered_at > _DRAIN_S:
            # A task's last attempt is still waited for, unless a blocked event loop keeps it from finishing.
            running = list(poller.running.items())
            blocked = {attempt.loop for attempt in poller.hung.values() if attempt.is_loop_blocked()}
            if all(has_attempts(claim.task) or attempt.loop in blocked for claim, attempt in running):
                poller.finish()

    def cancel(self) -> None:
        """Prevents the restart, for a worker that has been told to stop."""
        self._restart = None

    def start_if_due(self) -> None:
        """Schedules the restart. Call it before the worker's clean-up, which a hung step may block."""
        if self.is_due:
            self._thread.start()

    def close(self) -> None:
        """Signals that the worker has cleaned up, and waits for the process's restart if one is scheduled."""
        self._cleaned_up.set()
        if self._thread.ident is not None:
            self._thread.join()

    def _is_loop_blocked(self) -> bool:
        return any(attempt.is_loop_blocked() for attempt in self._poller.hung.values())

    def _trigger(self) -> None:
        hung, self.triggered_at = self._poller.hung, steady()
        [(step, _)] = Counter(claim.task.node.name for claim in hung).most_common(1)
        where = " on a blocked event loop" if self._is_loop_blocked() else ""
        logger.warning(
            "Worker %r has %s hung%s, mostly in step %r. %s",
            *(self._settings.name, counted(len(hung), "attempt"), where, step),
            "It is replacing itself." if self._restart else "Only a restart of this process mends that.",
        )
        if self._restart:
            self._poller.drain()

    def _restart_after_clean_up(self) -> None:
        self._cleaned_up.wait(_CLEAN_UP_S)
        if restart := self._restart:
            restart()


def restart_process(folder: Path) -> NoReturn:
    """Runs this process's command again in `folder`. The process id stays, so a supervisor sees no exit."""
    clean_up_before_exit()
    os.chdir(folder)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
