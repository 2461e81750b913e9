"""This module sends the chunks that a process's steps have written, all together and at short intervals.

A model writes dozens of chunks a second. The interval lets several of them share an event, and the chunks of
all steps share a commit.
"""

import threading
import time
from collections.abc import Callable

_INTERVAL_S = 0.03


class ChunkTimer:
    """A `ChunkTimer` calls each function that it is given within one interval. It is safe in any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: list[Callable[[], None]] = []
        self._is_running = False

    def call_soon(self, send: Callable[[], None]) -> None:
        with self._lock:
            self._due.append(send)
            if not self._is_running:
                threading.Thread(target=self._run, name="orchestrator-chunks", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            with self._lock:
                due, self._due = self._due, []
                if not due:
                    self._is_running = False
                    return
            for send in due:
                send()
