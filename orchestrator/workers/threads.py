"""Threads for sync steps, made on demand.

`ThreadPoolExecutor` will not do: a step that hangs past its timeout would use up one of its threads for
good, and keep the process from exiting.
"""

import queue
import threading
from collections.abc import Callable

_IDLE_S = 5.0


class Threads:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

        # Declared only now, since gevent may replace `threading.local` after this module is imported.
        class Local(threading.local):
            is_ours = False
            offered = False
            next: Callable[[], None] | None = None

        self._local = Local()

    def submit(self, job: Callable[[], None]) -> None:
        """The job starts at once. It must not raise."""
        if self._local.offered:
            self._local.offered, self._local.next = False, job
            return
        if not self._take_idle():
            threading.Thread(target=self._serve, name="orchestrator-step", daemon=True).start()
        self._jobs.put(job)

    def volunteer(self) -> bool:
        """Offer the calling thread for the next job that it submits, if it is ours and no other job waits."""
        local = self._local
        local.offered = local.is_ours and self._jobs.empty()
        return local.offered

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
        local = self._local
        local.is_ours = True
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_S)
            except queue.Empty:
                # If none counts as idle, a job that was promised to this thread is on its way.
                if self._take_idle():
                    return
                continue
            if job is None:
                return
            while job is not None:
                job()
                job, local.next, local.offered = local.next, None, False
            with self._lock:
                self._idle += 1
