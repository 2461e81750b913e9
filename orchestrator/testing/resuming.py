"""An execution that stays at its wait and goes on from there, where a worker would enter it again.

A sync step waits in a greenlet, so it keeps the calling thread and all that is bound to that.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from greenlet import getcurrent, greenlet

from orchestrator.engine.taking import Grant
from orchestrator.rules.commands import Await
from orchestrator.rules.state import Memo
from orchestrator.testing.executing import Execution, FaultyContext, Outcome
from orchestrator.testing.faults import Kind
from orchestrator.testing.reachable import reachable
from orchestrator.workers.context import flows
from orchestrator.workers.context.outcomes import Suspended

_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


def _may_be_held(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (_LOCK, asyncio.Lock)):
        return bool(value.locked())
    if kind is _REENTRANT_LOCK:
        return not repr(value).startswith("<unlocked")
    if issubclass(kind, sqlite3.Connection):
        # A closed one raises.
        with suppress(sqlite3.Error):
            return bool(value.in_transaction)
    return issubclass(kind, threading.Semaphore | asyncio.Semaphore)


def _in_own_thread(method: Callable[..., Any]) -> Any:
    """Any number of steps may wait at once, and the event loop's own pool has few threads."""

    async def twin(context: FaultyContext, *args: Any, **kwargs: Any) -> Any:
        def work() -> Awaitable[Any]:
            call = partial(copy_context().run, method, context, *args, **kwargs)
            return asyncio.get_running_loop().run_in_executor(pool, call)

        pool = ThreadPoolExecutor(1)
        try:
            return await context._see_through(work)
        finally:
            pool.shutdown(wait=False)

    return twin


class _StayingContext(FaultyContext):
    # Gives the next claim of its task, or None if the pass is to end as it would on a worker.
    stay: Callable[[Await], Grant | None]
    # Something that runs beside the wait has made a call, and has been told that the pass is over.
    is_disturbed = False

    def _wait(self, name: str, *args: Any, **kwargs: Any) -> Memo:
        try:
            return super()._wait(name, *args, **kwargs)
        except Suspended:
            wait, record = self._waiting, self._record
            is_alone = flows.caller().flow is record.main.flow and len(self._in_flight) <= 1
            if wait is None or self.is_disturbed or not is_alone or (grant := self.stay(wait)) is None:
                raise
        self._grant, self._waiting = grant, None
        record.memos[name] = (grant.task.memos or {})[name]
        del record.used[name]
        record.latest = name
        return super()._wait(name, *args, **kwargs)

    def _require_going(self, name: str) -> None:
        self.is_disturbed |= self._waiting is not None
        super()._require_going(name)

    asleep = _in_own_thread(FaultyContext.sleep)
    await_for = _in_own_thread(FaultyContext.wait_for)
    agather = _in_own_thread(FaultyContext.gather)
    afirst = _in_own_thread(FaultyContext.first)
    acall = _in_own_thread(FaultyContext.call)
    await_for_fact = _in_own_thread(FaultyContext.wait_for_fact)
    adecision = _in_own_thread(FaultyContext.decision)


class Resumable(Execution):
    """`stays_at` says whether to stay at a wait. While it does, that is its `wait`."""

    context_type = _StayingContext
    context: _StayingContext
    stays_at: Callable[[Await], bool]
    wait: Await | None = None
    _greenlet: greenlet | None = None
    _is_on_loop = False
    _go_on: Callable[[Grant | None], object]

    def start(self) -> None:
        if self.wait is not None:
            self.wait = None
            self._go_on(self._grant)
            return
        self.context.stay = self._stay
        self._greenlet = greenlet(super().start)
        self._greenlet.gr_context = copy_context()
        self._greenlet.switch()

    def perform(self, fault: Kind | None) -> Outcome:
        try:
            return super().perform(fault)
        except BaseException:
            # An interrupt. A thread that stayed now would keep the process from exiting.
            self.context.is_disturbed = True
            if self.wait is not None:
                self._go_on(None)
            raise

    def may_hold_lock(self) -> bool:
        """A wait on a worker releases it. If the step stayed, the next to want it would block the proof."""
        runner = self._runner
        roots = self._function.call, runner.deps, *runner.host.middleware
        return any(_may_be_held(value) for _, value in reachable(("", each) for each in roots))

    def take_over(self, later: Execution) -> bool:
        """Goes on in place of that execution of its task when it is next performed, if it can."""
        grant, context = later._grant, self.context
        if self.wait is None or self.wait.name not in (grant.task.memos or ()) or context.is_disturbed:
            return False
        self._grant, context.at_checkpoint = grant, later.context.at_checkpoint
        context.cancelled = later.context.cancelled
        return True

    def leave(self) -> None:
        """Ends the pass at its wait, which has been reported already."""
        self.wait, self.context.is_disturbed = None, True
        self._go_on(None)
        self._reports.get()

    async def _run_async(self, started: Awaitable[Any] | None) -> None:
        self._is_on_loop = True
        await super()._run_async(started)

    def _stay(self, wait: Await) -> Grant | None:
        own = self._greenlet if getcurrent() is self._greenlet else None
        # Elsewhere, staying would block the event loop, or the thread that plays the scenario.
        can_stay = flows.current_task() is None and (own is not None or self._is_on_loop)
        is_sound = self._fault is None and not (self.context.injected or self.context.cancelled)
        if not (can_stay and is_sound and self.stays_at(wait)):
            return None
        grants: SimpleQueue[Grant | None] = SimpleQueue()
        self.wait, self._go_on = wait, grants.put if own is None else own.switch
        self._reports.put(wait)
        grant: Grant | None = own.parent.switch() if own is not None and own.parent else grants.get()
        return grant
