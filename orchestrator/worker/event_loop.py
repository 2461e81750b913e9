"""This module provides the event loop on which workers run async code, and keeps steps from breaking it.

A worker either borrows its caller's loop or uses the one loop that the whole process shares. The shared loop
outlasts the workers, because the clients that are bound to it do.
"""

import asyncio
import atexit
import gc
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet, ref

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.current_attempt import CurrentAttempt
from orchestrator.thread_pool import ThreadPool
from orchestrator.worker import thread_leaks
from orchestrator.worker.task_activity import TaskActivity, TrackedCoroutine

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("orchestrator")

# Each attempt may use as many threads for `asyncio.to_thread` as asyncio gives to a whole loop.
THREADS_PER_ATTEMPT = min(32, (os.cpu_count() or 1) + 4)
# A loop counts as blocked once one piece of code has kept it for this long.
BLOCKED_S = 1.0
# At exit, cancelled tasks get this long to end.
_SHUTDOWN_S = 2.0
# A new worker waits this long for a loop that an earlier worker left blocked.
_RECOVERY_S = 10.0
_RETIRED_POLL_S = 1.0
# Objects of these types work only on the loop that first used them.
_LOOP_BOUND_TYPES = asyncio.BaseTransport, asyncio.Lock, asyncio.Semaphore, asyncio.Event, asyncio.Queue

# The attempt that each asyncio task belongs to. The reference is weak because an attempt refers to its tasks.
_task_owners: "WeakKeyDictionary[asyncio.Task[Any], ref[CurrentAttempt]]" = WeakKeyDictionary()


@dataclass(slots=True)
class _AttemptCalls:
    """An `_AttemptCalls` queues one attempt's `asyncio.to_thread` calls, and counts their threads."""

    threads: int = 0
    calls: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)


class _PerAttemptExecutor(ThreadPoolExecutor):
    """This executor runs the `asyncio.to_thread` calls of each attempt on daemon threads of its own.

    In asyncio's default pool, one step's hung calls would take every thread and keep the process from
    exiting. The base class is there only because asyncio accepts no other type.
    """

    def __init__(self) -> None:
        super().__init__()
        self._daemons = ThreadPool()
        self._by_attempt: dict[object, _AttemptCalls] = {}
        self._calls_lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        attempt = current_attempt.current.get()
        thread_leaks.track_executor_call(future)
        with self._calls_lock:
            queued = self._by_attempt.setdefault(attempt, _AttemptCalls())
            queued.calls.append((future, partial(fn, *args, **kwargs)))
            if queued.threads < THREADS_PER_ATTEMPT:
                self._daemons.submit(partial(self._serve, attempt, queued))
                queued.threads += 1
        return future

    def _serve(self, attempt: object, queued: _AttemptCalls) -> None:
        while True:
            with self._calls_lock:
                if not queued.calls:
                    queued.threads -= 1
                    if not queued.threads:
                        del self._by_attempt[attempt]
                    return
                future, call = queued.calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(Context().run(call))
                except BaseException as error:
                    future.set_exception(error)


class GuardedCoroutine(TrackedCoroutine):
    """This wrapper keeps a coroutine's `SystemExit` or `KeyboardInterrupt` from ending the user's event loop.

    asyncio lets those two errors out of a task and out of the loop. A loop of our own is then restarted, but
    a caller's loop cannot be. So the wrapper raises them inside an exception group, which asyncio treats as
    an ordinary error.
    """

    def send(self, value: Any) -> Any:
        return _resume(super().send, value)

    def throw(self, *error: Any) -> Any:
        return _resume(super().throw, *error)


class _GuardingTaskFactory:
    """This asyncio task factory wraps a step's coroutines, so that a `SystemExit` cannot end the event loop.

    It leaves the creation of each task to the factory that the loop had before.
    """

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        return _create_task(loop, coroutine, self._earlier, GuardedCoroutine, **options)


def _create_task(
    loop: asyncio.AbstractEventLoop,
    coroutine: Any,
    factory: Callable[..., Any] | None = None,
    wrapper: Callable[[Any, TaskActivity], TrackedCoroutine] = TrackedCoroutine,
    /,
    **options: Any,
) -> Any:
    """Creates an asyncio task, and assigns it to the attempt whose context variables it inherits."""
    variables = options.get("context")
    attempt = current_attempt.current.get() if variables is None else variables.get(current_attempt.current)
    if (
        attempt is not None
        and isinstance(coroutine, Coroutine)
        and not isinstance(coroutine, TrackedCoroutine)
    ):
        coroutine = wrapper(coroutine, attempt._activity)
    task = factory(loop, coroutine, **options) if factory else asyncio.Task(coroutine, loop=loop, **options)
    assign_task(task, attempt)
    return task


def assign_task(task: "asyncio.Task[Any] | None", attempt: CurrentAttempt | None) -> None:
    """Records which attempt an asyncio task belongs to, for `Loop.running_attempt`.

    Only Python 3.11 needs the record, because it has no `Task.get_context`.
    """
    if sys.version_info < (3, 12) and task is not None and attempt is not None:
        _task_owners[task] = ref(attempt)


def _guard_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Installs a task factory that keeps a `SystemExit` in a step's asyncio task from ending the loop.

    The factory stays after the worker ends, because a step's tasks may still be running.
    """
    if not isinstance(earlier := loop.get_task_factory(), _GuardingTaskFactory):
        loop.set_task_factory(_GuardingTaskFactory(earlier))


def _resume(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except (SystemExit, KeyboardInterrupt) as error:
        raise BaseExceptionGroup(f"A step's task raised {type(error).__name__}.", [error]) from None


class Loop:
    """A `Loop` wraps one asyncio event loop: the caller's, or our own, whose thread starts on first use."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None = None) -> None:
        self.is_borrowed = borrowed is not None
        self.loop = borrowed
        self.thread_id = threading.get_ident() if borrowed and borrowed is _running_loop() else None
        # The workers that may still submit to it.
        self.users: WeakSet[object] = WeakSet()
        # The `probe` that the last worker sent as it ended. While that is pending, the loop is blocked.
        self.last_probe: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closing = False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs a coroutine on the loop, from any thread."""
        with self._lock:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                # With this clock, `asyncio.sleep` still ends while freezegun has frozen the time.
                self.loop.time = steady  # type: ignore[method-assign]
                self.loop.set_default_executor(_PerAttemptExecutor())
                self.loop.set_task_factory(_create_task)
                self._thread = threading.Thread(
                    target=self._serve, args=(self.loop,), name="orchestrator-async", daemon=True
                )
                self._thread.start()
                self.thread_id = self._thread.ident
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def probe(self) -> Future[None]:
        """Returns a future that is done as soon as the loop has run a callback."""
        answered: Future[None] = Future()

        def answer() -> None:
            self.thread_id = threading.get_ident()
            answered.set_result(None)

        if self.loop is not None:
            # A closed loop raises, and does not count as blocked.
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(answer)
                return answered
        answered.set_result(None)
        return answered

    def running_attempt(self) -> CurrentAttempt | None:
        """Returns the attempt whose task or callback the loop is running now. Safe in any thread."""
        if self.loop is None:
            return None
        if (task := asyncio.current_task(self.loop)) is None:
            return self._owner_of_callback()
        if sys.version_info >= (3, 12):
            return task.get_context().get(current_attempt.current)
        owner = _task_owners.get(task)
        return None if owner is None else owner()

    def _owner_of_callback(self) -> CurrentAttempt | None:
        """Returns the attempt that scheduled the callback which the event loop is running now.

        It reads the context variables of the callback's asyncio handle.
        """
        frame = sys._current_frames().get(self.thread_id or 0)
        while frame is not None:
            if frame.f_globals.get("__name__") == "asyncio.events":
                # `Handle.get_context` exists only from Python 3.12 on.
                for each in gc.get_referents(frame.f_locals.get("self")):
                    if type(each) is Context:
                        return each.get(current_attempt.current)
            frame = frame.f_back
        return None

    def has_clients(self) -> bool:
        """Returns whether a connection, lock or queue in this process is bound to the loop, or may yet be."""
        gc.collect()
        kinds: list[type] = list(_LOOP_BOUND_TYPES)
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        # `gc.get_objects` would also hold any tuple that the blocked thread is building, and so make it fail.
        for each in gc.get_referrers(*kinds):
            if issubclass(type(each), _LOOP_BOUND_TYPES):
                # asyncio cannot be asked for an object's loop, so this looks at what the object refers to.
                referents = [*gc.get_referents(each), *getattr(each, "__dict__", {}).values()]
                loops = [one for one in referents if issubclass(type(one), asyncio.AbstractEventLoop)]
                # A lock or a queue has no loop until something has had to wait for it.
                if self.loop in loops or not (loops or isinstance(each, asyncio.BaseTransport)):
                    return True
        return False

    def retire(self) -> None:
        """Closes the loop once it has no task and no worker left."""

        def close_if_unused(loop: asyncio.AbstractEventLoop) -> None:
            if self.users or asyncio.all_tasks(loop):
                loop.call_later(_RETIRED_POLL_S, close_if_unused, loop)
            else:
                self._stop(loop)

        if self.loop is not None:
            self.loop.call_soon_threadsafe(close_if_unused, self.loop)

    def close(self) -> None:
        """Cancels the loop's tasks and closes it. A step that blocks the loop delays this only briefly."""
        if self.loop is not None and self._thread is not None:
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._stop, self.loop)
            self._thread.join(_SHUTDOWN_S)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_closing = True
        loop.stop()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closing:
            try:
                loop.run_forever()
            except BaseException as error:
                # asyncio lets SystemExit and KeyboardInterrupt out of any task or callback.
                what = type(error).__name__
                logger.warning("A task or callback raised %s. The event loop goes on.", what, exc_info=True)
            else:
                if not self._is_closing:
                    logger.warning("Something stopped the event loop that async steps share. It goes on.")
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        with suppress(BaseException):
            if tasks:
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class SharedLoop:
    """A `SharedLoop` holds the event loop that the workers of a process share, and replaces it if blocked."""

    def __init__(self) -> None:
        self._inherited: list[Loop] = []
        self._lock = threading.Lock()
        self._loop = Loop()

    def acquire(self, user: object) -> Loop:
        """Returns the loop for a new worker. A loop that an earlier worker left blocked is replaced first."""
        loop = self._loop
        if loop.last_probe is not None and not wait([loop.last_probe], _RECOVERY_S).done:
            return self.replace(loop, user)
        with self._lock:
            self._loop.users.add(user)
            return self._loop

    def replace(self, blocked: Loop, user: object) -> Loop:
        """Returns the event loop that replaces a blocked one, creating it unless another worker has."""
        with self._lock:
            if self._loop is blocked:
                self._loop = Loop()
                blocked.retire()
            blocked.users.discard(user)
            self._loop.users.add(user)
            return self._loop

    def is_running_here(self) -> bool:
        """Returns whether the calling code runs on the shared loop."""
        return self._loop.loop is not None and self._loop.loop is _running_loop()

    def close(self) -> None:
        self._loop.close()

    def renew_after_fork(self) -> None:
        # The parent's loop is kept open, since closing it would remove the parent's sockets from their epoll.
        self._inherited.append(self._loop)
        self._lock, self._loop = threading.Lock(), Loop()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


SHARED = SharedLoop()

atexit.register(SHARED.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SHARED.renew_after_fork)


class EventLoop:
    """An `EventLoop` gives one worker its loop: the caller's if there is one, or else the shared loop."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None) -> None:
        self.is_used = False
        if borrowed is not None:
            _guard_tasks(borrowed)
        # An async step that calls `app.run` blocks the shared loop, so that run's worker needs its own.
        self._is_private = borrowed is None and SHARED.is_running_here()
        self.current = Loop(borrowed) if borrowed or self._is_private else SHARED.acquire(self)

    @property
    def is_shared(self) -> bool:
        """Whether the worker uses the loop of the whole process, which outlasts it."""
        return not (self.current.is_borrowed or self._is_private)

    def submit(self, coroutine: Coroutine[Any, Any, T], loop: Loop | None = None) -> Future[T]:
        """Runs a coroutine on `loop`, or else on the worker's current loop."""
        self.is_used = True
        return (loop or self.current).submit(coroutine)

    def switch(self) -> bool:
        """Moves the worker from a blocked event loop to a new one, and returns whether it did.

        It stays if the loop is not the shared one, or if a connection, lock or queue may be bound to the
        loop.
        """
        if not self.is_shared or self.current.has_clients():
            return False
        self.current = SHARED.replace(self.current, self)
        return True

    @contextmanager
    def enter_async(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Lets a thread use an async context manager, which is entered and exited on the event loop.

        One asyncio task does both, as task groups, cancel scopes and context tokens require. The thread sees
        the context variables that the manager sets, and the manager sees the thread's error.
        """
        entered: Future[tuple[T, Context]] = Future()
        exit_with: Future[tuple[Any, Any, Any]] = Future()

        async def enter_and_exit() -> None:
            entered.set_result((await manager.__aenter__(), copy_context()))
            error: tuple[Any, Any, Any] = None, None, None
            try:
                error = await asyncio.wrap_future(exit_with)
            finally:
                await manager.__aexit__(*error)

        task: Future[Any] = self.submit(enter_and_exit())
        wait([entered, task], return_when=FIRST_COMPLETED)
        if not entered.done():
            task.result()
        value, variables = entered.result()
        tokens = [variable.set(setting) for variable, setting in variables.items()]
        raised: tuple[Any, Any, Any] = None, None, None
        try:
            yield value
        except BaseException as error:
            raised = type(error), error, error.__traceback__
            raise
        finally:
            for token in tokens:
                token.var.reset(token)
            if not exit_with.cancelled():
                exit_with.set_result(raised)
            task.result()

    def close(self) -> None:
        """Gives up the worker's use of its loop. The shared loop keeps running."""
        self.current.users.discard(self)
        if self._is_private:
            self.current.close()
        elif self.is_used and not self.current.is_borrowed:
            self.current.last_probe = self.current.probe()
