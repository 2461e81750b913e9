"""asyncio's own event loop, on a fiber. Only its clock and its wait for I/O are replaced."""

import asyncio
from contextlib import suppress
from itertools import count

from orchestrator.worker.event_loop import SharedLoop
from tests.simulator.environment.threads import Event


class EventLoop(asyncio.BaseEventLoop):
    def __init__(self, scheduler):
        super().__init__()
        self._scheduler, self._woken, self._selector = scheduler, Event(scheduler), self
        self.serials = count()

    def select(self, timeout_s):
        """Other threads get a turn even if the loop is busy, as they would in a real process."""
        if timeout_s != 0:
            self._woken.wait(timeout_s)
        elif not self._scheduler.process.is_dead and self._scheduler.random.random() < 0.1:
            self._scheduler.park(0)
        self._woken.clear()
        return []

    def _write_to_self(self):
        self._woken.set()

    def _process_events(self, events):
        """It has no sockets."""

    def default_exception_handler(self, context):
        """An error that nobody has retrieved is reported at a garbage collection, which no seed decides."""
        if "handle" in context and not self._scheduler.process.is_dead:
            self._scheduler.mishaps.append(f"{context['message']}: {context.get('exception')!r}")


class Task(asyncio.Task):
    """asyncio keeps tasks in sets. With this hash, their order there does not depend on their addresses."""

    def __init__(self, coroutine, *, loop, **options):
        self._serial = next(loop.serials)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._serial


class SharedLoops:
    """Stands in for the loop that a process shares, and gives each simulated process its own."""

    def __init__(self, scheduler):
        self._scheduler, self._loops = scheduler, {}
        # The process that another is setting up, if any.
        self.owner = None
        # Every `Loop` that has been used, even one that was then given up as blocked, and what it was given.
        self.used, self.coroutines = {}, []

    def __getattr__(self, name):
        process = self.owner or self._scheduler.process
        if process not in self._loops:
            self._loops[process] = SharedLoop()
        return getattr(self._loops[process], name)

    def stop_serving(self):
        """A loop's thread outlasts any error, so it must be told to end before the fibers are unwound."""
        for each in self.used:
            each._is_closing = True
            self.coroutines += [task.get_coro() for task in asyncio.all_tasks(each.loop)]

    def close_coroutines(self):
        """Otherwise the garbage collector would run their `finally` blocks in the middle of another seed."""
        for coroutine in self.coroutines:
            with suppress(BaseException):
                coroutine.close()
