"""This module runs jobs, such as sync steps, on daemon threads, with as few thread switches as possible."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from orchestrator.clock import steady

# A thread ends after being idle for this long.
_IDLE_S = 5.0
# Once a job has waited this long, a thread is woken for every waiting job.
_LONG_WAIT_S = 0.02


class ThreadPool:
    """A `ThreadPool` begins each job as soon as Python can run it, on an idle daemon thread or a new one.

    Only one thread is woken at a time. It takes the oldest job, and wakes the next thread if more are
    waiting. Under the global interpreter lock, that thread gets its turn when the job blocks or has computed
    for a few milliseconds. So slow jobs each get a thread, while one thread runs many quick jobs without a
    switch.

    `ThreadPoolExecutor` is not suitable: a step that hangs past its timeout would use up one of its threads
    for good, and would keep the process from exiting.
    """

    def __init__(self) -> None:
        # Each job with the time at which it was submitted.
        self._jobs: deque[tuple[Callable[[], None], float]] = deque()
        # An idle thread takes an item from here. True makes it look for jobs, and False ends it.
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # The threads that are idle, and those that have been woken but have not run yet.
        self._idle = self._waking = 0

        # This is declared here, since gevent may replace `threading.local` after this module is imported.
        class PoolThreadState(threading.local):
            """This state says whether a thread belongs to the pool, and is about to take another job."""

            is_pool_thread = False
            is_finishing = False

        self._local = PoolThreadState()

    def submit(self, job: Callable[[], None], *, is_last_act: bool = False) -> None:
        """Starts a job, which must not raise.

        Pass `is_last_act` if the calling thread's own job is about to end. A thread of the pool then takes
        the new job itself, which saves a thread switch.
        """
        self._jobs.append((job, steady()))
        local = self._local
        if not (self._waking or local.is_finishing or (is_last_act and local.is_pool_thread)):
            self._wake(1)

    def finish_current_job(self) -> None:
        """Makes every `submit` count as the last act of this thread's job, which must not block again."""
        self._local.is_finishing = self._local.is_pool_thread

    def run_waiting_jobs(self) -> None:
        """Runs the waiting jobs in the calling thread. Use it when `submit` has failed to start a thread."""
        jobs, local = self._jobs, self._local
        while True:
            try:
                job, submitted_at = jobs.popleft()
            except IndexError:
                return
            if jobs and not self._waking:
                # If no more threads can start, the waiting jobs get the next thread that is free.
                with suppress(RuntimeError):
                    self._wake(len(jobs) if steady() - submitted_at > _LONG_WAIT_S else 1)
            local.is_finishing = False
            job()

    def stop_idle_threads(self) -> None:
        with self._lock:
            for _ in range(self._idle):
                self._wake_ups.put(False)
            self._idle = 0

    def _wake(self, wanted: int) -> None:
        """Wakes or starts threads until `wanted` are about to look for a job."""
        try:
            for _ in range(wanted):
                with self._lock:
                    if self._waking >= wanted:
                        return
                    self._waking += 1
                    if self._idle:
                        self._idle -= 1
                        self._wake_ups.put(True)
                        continue
                threading.Thread(target=self._serve, name="orchestrator-step", daemon=True).start()
        except BaseException:
            # After Ctrl-C, it is unknown whether a thread has started. Too low a count only wakes one more.
            self._count_as_awake()
            raise

    def _count_as_awake(self) -> None:
        with self._lock:
            self._waking = max(self._waking - 1, 0)

    def _serve(self) -> None:
        self._local.is_pool_thread = True
        while True:
            self._count_as_awake()
            self.run_waiting_jobs()
            if not self._wait_for_wake_up():
                return

    def _wait_for_wake_up(self) -> bool:
        """Blocks until the calling thread is needed again, or returns False if it should end."""
        with self._lock:
            self._idle += 1
        while True:
            try:
                return self._wake_ups.get(timeout=_IDLE_S)
            except queue.Empty:
                # If no thread counts as idle, this one has been counted on, and its wake-up is on the way.
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return False
