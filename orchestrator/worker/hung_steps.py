"""A thread cannot be killed, so a worker with too many that hang finishes its work and gets a new process."""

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
from orchestrator.worker.settings import Settings
from orchestrator.worker.shutdown import prepare_to_vanish

logger = logging.getLogger("orchestrator")

# It bears as many as it has slots, and at least this many.
_FEW_HUNG = 8
# Its running steps get this long to finish, and then its lifespan this long.
_DRAIN_S = 60.0
_CLEAN_UP_S = 10.0


class Replacement:
    """`replace` gets the new process. It is None in a user's own program, which is not ours to restart."""

    def __init__(self, settings: Settings, slots: Poller, replace: Callable[[], object] | None) -> None:
        self._settings = settings
        self._slots = slots
        self._replace = replace
        self._worn_out_at: float | None = None
        self._cleaned_up = threading.Event()
        self._thread = threading.Thread(target=self._carry_out, name="orchestrator-replace", daemon=True)

    @property
    def is_due(self) -> bool:
        return self._replace is not None and self._worn_out_at is not None

    def consider(self) -> None:
        slots = self._slots
        if self._worn_out_at is None:
            if slots.hung and (
                len(slots.hung) > max(self._settings.concurrency, _FEW_HUNG) or self._is_blocked()
            ):
                self._wear_out()
        elif self._replace and steady() - self._worn_out_at > _DRAIN_S:
            # What is on a blocked event loop will never finish.
            held = list(slots.held.items())
            blocked = {attempt.loop for attempt in slots.hung.values() if attempt.finds_loop_blocked()}
            if all(has_attempts(grant.task) or attempt.loop in blocked for grant, attempt in held):
                slots.finished = True

    def call_off(self) -> None:
        self._replace = None

    def begin(self) -> None:
        """Before the worker cleans up, which may wait for ever on what a hung step holds."""
        if self.is_due:
            self._thread.start()

    def close(self) -> None:
        self._cleaned_up.set()
        if self._thread.ident is not None:
            self._thread.join()

    def _is_blocked(self) -> bool:
        """One async step that blocks holds up all the others."""
        return any(attempt.finds_loop_blocked() for attempt in self._slots.hung.values())

    def _wear_out(self) -> None:
        hung, self._worn_out_at = self._slots.hung, steady()
        [(step, _)] = Counter(grant.task.node.name for grant in hung).most_common(1)
        logger.warning(
            "Worker %r has %s hung%s, mostly in step %r. %s",
            *(
                self._settings.name,
                counted(len(hung), "attempt"),
                " on a blocked event loop" * self._is_blocked(),
                step,
            ),
            "It is replacing itself." if self._replace else "Only a restart of this process mends that.",
        )
        if self._replace:
            self._slots.stopping = True

    def _carry_out(self) -> None:
        self._cleaned_up.wait(_CLEAN_UP_S)
        if replace := self._replace:
            replace()


def start_anew(folder: Path) -> NoReturn:
    """The same command, in the same process id, so that whatever supervises it sees no exit."""
    prepare_to_vanish()
    os.chdir(folder)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
