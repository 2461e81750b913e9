"""This module keeps several worker processes running, and releases the tasks of a process that dies."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from orchestrator.clock import steady
from orchestrator.coordination import deferred_work
from orchestrator.engine.group_commit import Engine
from orchestrator.errors import OrchestratorError
from orchestrator.scheduling.worker_liveness import release_claims_of
from orchestrator.store.database import Database
from orchestrator.thread_pool import ThreadPool
from orchestrator.worker.settings import host_name

logger = logging.getLogger("orchestrator")

_POLL_S = 0.05
# A child that dies sooner than this is restarted after a growing pause, so that a broken one does not spin.
_EARLY_EXIT_S = 5.0
_LONGEST_PAUSE_S = 2.0
# How long to wait for locked runs when releasing a dead child's tasks.
_LOCK_WAIT_S = 1.0
# The longest that the parent waits for that release, during which it checks on no child.
_ON_EXIT_WAIT_S = 5.0


@dataclass(slots=True)
class _ChildSlot:
    """A `_ChildSlot` holds one numbered child process, and the pause before its replacement is started."""

    number: int
    child: subprocess.Popen[bytes] | None = None
    # When the child was started, or when the next one may be.
    start_at: float = 0
    pause_s: float = 0


class Supervisor:
    """A `Supervisor` starts `count` child processes, and replaces each one that exits.

    `command(n)` returns the command line of child n. `ended(n, pid)` is called when that child has exited,
    before its replacement starts. A child that exits with a code in `final` is not replaced, and `final` maps
    that code to the supervisor's own exit code.
    """

    def __init__(
        self,
        command: Callable[[int], list[str]],
        count: int,
        environment: Mapping[str, str],
        final: Mapping[int, int],
        ended: Callable[[int, int], None],
    ) -> None:
        self._command = command
        self._slots = [_ChildSlot(number) for number in range(1, count + 1)]
        self._environment = {**os.environ, **environment}
        self._final_codes = final
        self._on_exit = ended
        self._stopping = False
        self._exit_code = 0
        self._exit_thread: threading.Thread | None = None

    def run(self) -> int:
        """Supervises the child processes until none is left, and returns the supervisor's exit code.

        That is the highest code to which `final` maps a child's exit code, or else 0.
        """
        try:
            while self._slots:
                for slot in list(self._slots):
                    self._check(slot)
                time.sleep(_POLL_S)
        finally:
            for slot in self._slots:
                if slot.child is not None:
                    slot.child.kill()
                    slot.child.wait()
        return self._exit_code

    def stop(self) -> None:
        """Asks the children to stop, and replaces none from now on. Safe in a signal handler."""
        self._stopping = True

    def _check(self, slot: _ChildSlot) -> None:
        """Checks one child process: starts it if its start is due, or deals with its exit."""
        child = slot.child
        if child is None:
            if self._stopping:
                self._slots.remove(slot)
            elif steady() >= slot.start_at:
                # In its own session, the child does not get Ctrl-C. See `stop_with_parent`.
                command = self._command(slot.number)
                slot.child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=sys.stdout,
                    env=self._environment,
                    start_new_session=True,
                )
                slot.start_at = steady()
            return
        code = child.poll()
        if child.stdin is not None and (self._stopping or code is not None):
            child.stdin.close()
        if code is None:
            return
        # A worker that was asked to stop, and exited cleanly, holds no claims.
        if code or not self._stopping:
            self._notify_exit(slot.number, child.pid)
        if self._stopping or code in self._final_codes:
            self._slots.remove(slot)
            self._exit_code = max(self._exit_code, self._final_codes.get(code, 0))
            return
        is_early = steady() - slot.start_at < _EARLY_EXIT_S
        slot.child, slot.start_at = None, steady() + (slot.pause_s if is_early else 0)
        slot.pause_s = min(slot.pause_s * 2 + _POLL_S, _LONGEST_PAUSE_S) if is_early else 0
        logger.warning("Worker process %d ended with code %d, and is being replaced.", child.pid, code)

    def _notify_exit(self, number: int, pid: int) -> None:
        """Calls the `ended` callback for a child process that has exited, and waits a limited time for it.

        The callback runs in a thread. While one such call hangs, no other is made.
        """
        if self._exit_thread is None or not self._exit_thread.is_alive():
            self._exit_thread = threading.Thread(
                target=self._on_exit, args=(number, pid), name="orchestrator-free", daemon=True
            )
            self._exit_thread.start()
            self._exit_thread.join(_ON_EXIT_WAIT_S)


def release_tasks(database: Database, worker: str, pid: int, actor: str) -> None:
    """Releases the claims of a dead worker process on this machine, without waiting for their leases."""
    job = partial(release_claims_of, worker=worker, host=host_name(), pid=pid, actor=actor)
    try:
        with closing(database):
            Engine(database, deferred_work.settle_or_defer, ThreadPool()).commit(job, _LOCK_WAIT_S)
    except OrchestratorError as error:
        logger.warning("Any tasks of worker %r must wait for their leases: %s", worker, error)


def stop_with_parent(stop: Callable[[], None]) -> None:
    """Calls `stop` in a child process when its supervisor asks it to stop, or is killed.

    In both cases the child's standard input closes.
    """
    parent_pipe = os.dup(0)
    with open(os.devnull) as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 0)

    def watch() -> None:
        with suppress(OSError):
            os.read(parent_pipe, 1)
        stop()

    threading.Thread(target=watch, name="orchestrator-lifeline", daemon=True).start()
