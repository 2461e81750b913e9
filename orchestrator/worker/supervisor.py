"""Keeps a number of worker processes running, and frees the tasks of one that dies."""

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
from orchestrator.engine.group_commit import Engine
from orchestrator.errors import OrchestratorError
from orchestrator.scheduling.heartbeats import release_claims_of
from orchestrator.store.database import Database
from orchestrator.worker.settings import host_name

logger = logging.getLogger("orchestrator")

_POLL_S = 0.05
# A child that dies younger than this is replaced after a growing pause, lest a broken one spin.
_YOUNG_S = 5.0
_LONGEST_PAUSE_S = 2.0
_HELD_S = 1.0
# The longest that the parent waits for the database, while it tends no child.
_FREEING_S = 5.0


@dataclass(slots=True)
class _ChildSlot:
    number: int
    child: subprocess.Popen[bytes] | None = None
    start_at: float = 0
    pause_s: float = 0


class Supervisor:
    """`command(n)` starts child n, and `ended(n, pid)` hears of its end before the next is started.

    `final` maps the exit codes that end a child for good to ours.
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
        self._places = [_ChildSlot(number) for number in range(1, count + 1)]
        self._environment = {**os.environ, **environment}
        self._final = final
        self._ended = ended
        self._stopping = False
        self._code = 0
        self._freeing: threading.Thread | None = None

    def run(self) -> int:
        """Returns once no child is left, with the highest exit code that `final` gave."""
        try:
            while self._places:
                for place in list(self._places):
                    self._tend(place)
                time.sleep(_POLL_S)
        finally:
            for place in self._places:
                if place.child is not None:
                    place.child.kill()
                    place.child.wait()
        return self._code

    def stop(self) -> None:
        self._stopping = True

    def _tend(self, place: _ChildSlot) -> None:
        child = place.child
        if child is None:
            if self._stopping:
                self._places.remove(place)
            elif steady() >= place.start_at:
                # In a session of its own, so that Ctrl-C reaches only us. See `stop_with_parent`.
                command = self._command(place.number)
                place.child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=sys.stdout,
                    env=self._environment,
                    start_new_session=True,
                )
                place.start_at = steady()
            return
        code = child.poll()
        if child.stdin is not None and (self._stopping or code is not None):
            child.stdin.close()
        if code is None:
            return
        # A worker that was asked to stop, and did, holds nothing.
        if code or not self._stopping:
            self._tell_of_end(place.number, child.pid)
        if self._stopping or code in self._final:
            self._places.remove(place)
            self._code = max(self._code, self._final.get(code, 0))
            return
        young = steady() - place.start_at < _YOUNG_S
        place.child, place.start_at = None, steady() + (place.pause_s if young else 0)
        place.pause_s = min(place.pause_s * 2 + _POLL_S, _LONGEST_PAUSE_S) if young else 0
        logger.warning("Worker process %d ended with code %d, and is being replaced.", child.pid, code)

    def _tell_of_end(self, number: int, pid: int) -> None:
        """While one call of `ended` hangs, no other is made."""
        if self._freeing is None or not self._freeing.is_alive():
            self._freeing = threading.Thread(
                target=self._ended, args=(number, pid), name="orchestrator-free", daemon=True
            )
            self._freeing.start()
            self._freeing.join(_FREEING_S)


def free_tasks(database: Database, worker: str, pid: int, actor: str) -> None:
    """Of a process on this machine that has ended. It only saves time: leases would free them too."""
    job = partial(release_claims_of, worker=worker, host=host_name(), pid=pid, actor=actor)
    try:
        with closing(database):
            Engine(database).commit(job, _HELD_S)
    except OrchestratorError as error:
        logger.warning("Any tasks of worker %r must wait for their leases: %s", worker, error)


def stop_with_parent(stop: Callable[[], None]) -> None:
    """In a child: standard input closes when the parent asks us to stop, and also when it is killed."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        with suppress(OSError):
            os.read(lifeline, 1)
        stop()

    threading.Thread(target=watch, name="orchestrator-lifeline", daemon=True).start()
