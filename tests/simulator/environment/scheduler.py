"""Runs greenlets in place of threads, one at a time, in simulated time."""

import asyncio
import traceback
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet

# Every switch takes this long, so that a loop of very short waits still sees time pass.
_TICK_S = 0.000_02
_MAX_SWITCHES = 100_000


class Process:
    """What crashes or is paused as one. `ended` is when it crashed, or when its worker returned."""

    def __init__(self, number, name, kind, began):
        self.number, self.name, self.kind, self.began = number, name, kind, began
        self.ended = None
        self.is_dead = False
        self.paused_until = 0.0


class _Fiber(greenlet):
    # Rises each time it runs, which makes void any other wake-up of the same wait.
    ticket = 0
    # Where it goes on: itself, or a greenlet that the engine has made in it.
    left_in = None


def current_fiber():
    """Outside a simulation, this is the main greenlet."""
    found = getcurrent()
    while type(found) is not _Fiber and found.parent is not None:
        found = found.parent
    return found


class Scheduler:
    def __init__(self, random, wall_us):
        self.random = random
        # The steady clock. The log's clock is `wall_us` ahead of it, and can jump.
        self.now = 0.0
        self.wall_us = wall_us
        self.mishaps = []
        # Set while the running fiber must not be left, as in the middle of a database's write.
        self.is_atomic = False
        # Gives how long a new thread takes to get going.
        self.delay_of_thread = float
        self._hub = getcurrent()
        self._due = []
        self._order = count()
        self._fibers = []

    @property
    def process(self):
        return current_fiber().process

    def now_us(self):
        return self.wall_us + int(self.now * 1_000_000)

    def spawn(self, process, work, after_s=0.0):
        def run():
            try:
                work()
            except Exception:
                if not process.is_dead:
                    self.mishaps.append(f"A thread of {process.name} died:\n{traceback.format_exc()}")

        fiber = _Fiber(run, self._hub)
        fiber.process, fiber.locals = process, {}
        self._fibers.append(fiber)
        self.wake(fiber, after_s)
        return fiber

    def call_later(self, after_s, call):
        """For what never waits, and so needs no fiber."""
        heappush(self._due, (self.now + after_s, next(self._order), call, None))

    def wake(self, fiber, after_s=0.0):
        at = self.now + after_s + _TICK_S * (1 + self.random.random())
        heappush(self._due, (at, next(self._order), fiber, fiber.ticket))

    def park(self, timeout_s=None):
        """Until a `wake`, or the timeout."""
        fiber = current_fiber()
        if fiber.process.is_dead:
            raise GreenletExit
        assert not self.is_atomic, "a fiber waits in the middle of a write"
        if timeout_s is not None:
            self.wake(fiber, timeout_s)
        self._leave(fiber)

    def crash(self, process):
        """None of its code runs again, not even a `finally`, until the evidence has been taken."""
        process.is_dead = True
        process.ended = process.ended or self.now
        if process is self.process:
            self._leave(current_fiber())

    def _leave(self, fiber):
        """asyncio keeps the running loop and task for each real thread, and all fibers share one."""
        fiber.left_in, loop = getcurrent(), asyncio._get_running_loop()
        if loop is None:
            self._hub.switch()
            return
        if task := asyncio.current_task():
            asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)
        try:
            self._hub.switch()
        finally:
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)

    def run(self, main):
        for _ in range(_MAX_SWITCHES):
            if main.dead:
                return
            at, _, fiber, ticket = heappop(self._due)
            self.now = at
            if ticket is None:
                fiber()
            elif ticket == fiber.ticket and not fiber.process.is_dead:
                if fiber.process.paused_until > at:
                    self.wake(fiber, fiber.process.paused_until - at)
                else:
                    fiber.ticket += 1
                    (fiber.left_in or fiber).switch()
        self.mishaps.append(f"The simulation was still busy after {_MAX_SWITCHES:,} switches.")

    def unwind(self):
        """A suspended greenlet is never collected, so each is made to end."""
        for fiber in self._fibers:
            fiber.process.is_dead = True
        for fiber in self._fibers:
            with suppress(GreenletExit):
                if fiber:
                    (fiber.left_in or fiber).throw()
        self._fibers.clear()
        self._due.clear()
