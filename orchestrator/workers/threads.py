"""Threads for sync steps, made on demand.

`ThreadPoolExecutor` will not do: a step that hangs past its timeout would use up one of its threads for
good, and keep the process from exiting.
"""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_S = 5.0


class Threads:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def submit(self, job: Callable[[], None]) -> None:
        """The job starts at once. It must not raise."""
        if not self._take_idle():
            threading.Thread(target=self._serve, name="orchestrator-step", daemon=True).start()
        self._jobs.put(job)

    def dismiss_idle(self) -> None:
        while self._take_idle():
            self._jobs.put(None)

    def _take_idle(self) -> bool:
        with self._lock:
            if not self._idle:
                return False
            self._idle -= 1
            return True

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_S)
            except Empty:
                # If none counts as idle, a job that was promised to this thread is on its way.
                if self._take_idle():
                    return
                continue
            if job is None:
                return
            job()
            del job
            with self._lock:
                self._idle += 1
