"""The parts of `threading`, `queue` and `concurrent.futures` that the engine uses, on fibers."""

from collections import deque
from concurrent.futures import Future
from queue import Empty
from types import SimpleNamespace

from tests.simulator.environment.scheduler import current_fiber


class _Waitable:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._waiting = []

    def _wait_until(self, is_so, timeout_s):
        scheduler, fiber = self._scheduler, current_fiber()
        until = None if timeout_s is None else scheduler.now + timeout_s
        while not is_so():
            if until is not None and scheduler.now >= until:
                return False
            self._waiting.append(fiber)
            scheduler.park(None if until is None else until - scheduler.now)
            self._waiting.remove(fiber)
        return True

    def _tell(self):
        for fiber in self._waiting:
            self._scheduler.wake(fiber)


class Lock(_Waitable):
    _is_held = False

    def acquire(self, blocking=True, timeout=-1):
        if self._is_held and not self._wait_until(
            lambda: not self._is_held, (None if timeout < 0 else timeout) if blocking else 0
        ):
            return False
        self._is_held = True
        return True

    def release(self, *_):
        self._is_held = False
        if self._waiting:
            self._tell()

    __enter__, __exit__ = acquire, release


class RLock(Lock):
    _owner, _depth = None, 0

    def acquire(self, blocking=True, timeout=-1):
        if self._owner is not current_fiber() and not super().acquire(blocking, timeout):
            return False
        self._owner, self._depth = current_fiber(), self._depth + 1
        return True

    def release(self, *_):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            super().release()

    __enter__, __exit__ = acquire, release


class Event(_Waitable):
    _is_set = False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._tell()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return self._wait_until(self.is_set, timeout)


class Queue(_Waitable):
    def __init__(self, scheduler):
        super().__init__(scheduler)
        self._items = deque()

    def empty(self):
        return not self._items

    def put(self, item):
        self._items.append(item)
        self._tell()

    def get(self, timeout=None):
        if not self._wait_until(self._items.__len__, timeout):
            raise Empty
        return self._items.popleft()


class Thread:
    ident = None

    def __init__(self, scheduler, target, args=(), name=None, daemon=None):
        self._scheduler, self._target, self._arguments = scheduler, target, args
        self._over = Event(scheduler)

    def start(self):
        self.ident = self._scheduler.spawn(
            self._scheduler.process, self._run, self._scheduler.delay_of_thread()
        )

    def join(self, timeout=None):
        self._over.wait(timeout)

    def is_alive(self):
        return not self._over.is_set()

    def _run(self):
        self._target(*self._arguments)
        self._over.set()


class Local:
    """Stands in for `threading.local`. Its values belong to fibers."""

    def __getattribute__(self, name):
        values = getattr(current_fiber(), "locals", {})
        return values[self, name] if (self, name) in values else super().__getattribute__(name)

    def __setattr__(self, name, value):
        current_fiber().locals[self, name] = value


def wait(scheduler, futures, timeout=None):
    """Stands in for `concurrent.futures.wait`, for one future."""
    [future], is_done = futures, Event(scheduler)
    future.add_done_callback(lambda _: is_done.set())
    return SimpleNamespace(done={future} if is_done.wait(timeout) else set())


class InlineExecutor:
    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future
