"""This module hands an async function the outcomes of its calls and waits, in the same order in every pass.

It acts only when all the function's asyncio tasks have come to rest. It then delivers one outcome, and lets
the tasks come to rest again. If there was more than one task, the choice is stored as an answer, and later
passes repeat it. When no outcome is left to deliver, it sends the function's new commands and waits for more.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count
from typing import TypeVar

from orchestrator.async_wrappers import run_on_loop
from orchestrator.clock import steady
from orchestrator.rules.checkpoints import CANCELLED_PREFIX, ORDER_PREFIX
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling.exchanges import Exchange, Reply
from orchestrator.worker.asyncio_timers import TIMER_PREFIX, has_asyncio_timeout
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calling_task import CallOrigin
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, Suspended, misuse
from orchestrator.worker.context.error_replay import CutShort
from orchestrator.worker.paused_passes import MAX_PAUSE_S
from orchestrator.worker.task_activity import OutcomeFuture, TaskActivity

T = TypeVar("T")

# The tasks are at rest once none has run for this many turns of the event loop. A few turns can pass between
# one task and the next, in the callbacks of `asyncio.gather` and the like.
_QUIET_TURNS = 4
_MAX_TURNS = 1_000
# How long a replay waits for a task that is busy outside the engine to reach its next recorded call.
# It waits less if the function may leave out all its remaining calls.
_CATCH_UP_S = 10.0
_OPTIONAL_CATCH_UP_S = 1.0
# A new call stops waiting for the recorded ones once the other tasks have been idle for this many pauses.
_IDLE_PAUSES = 50
# While some task is busy outside the engine, other workers' results are fetched at intervals in this range.
_POLL_INTERVALS_S = 0.01, 0.5


@dataclass(slots=True, eq=False)
class _Waiter:
    """A `_Waiter` is an asyncio task that awaits the outcome of one called step, wait or checkpoint."""

    future: OutcomeFuture
    call: Call
    flow: object
    began_at: float
    is_ready: bool = False


class AsyncOutcomes:
    """`AsyncOutcomes` serves one pass of an async function. Only the event loop's thread may use it."""

    def __init__(self, calls: StepCalls, activity: TaskActivity) -> None:
        self._state, self._record, self._suspension = calls.state, calls.record, calls.suspension
        self._activity, self._loop = activity, asyncio.get_running_loop()
        self._waiters: dict[str, _Waiter] = {}
        # The waiters that have their outcomes, by the order in which those came.
        self._ready: list[tuple[int, int, str]] = []
        self._positions = {name: position for position, name in enumerate(self._record.outcomes)}
        self._serials = count()
        self._replies: deque[Reply] = deque()
        # A timer is found only when its task yields, so every recorded call must then yield as it first did.
        self._has_timers = any(name.startswith(TIMER_PREFIX) for name in self._record.stored_calls)
        # How many deliveries and cancellations are in the stored order, and the names that it has.
        self._ordered = 0
        self._ordered_names = {each.value for key, each in self._record.answers.items() if _is_order(key)}
        self._cancelled: set[str] = set()
        # The first new call whose command is unsent, and its line. It must not come before a recorded call.
        self._first_new: tuple[Call, str] | None = None
        # How many `ctx` calls are running, as opposed to awaiting their outcomes.
        self._running = 0
        # How many new calls wait for the recorded ones to be replayed.
        self._catching_up = 0
        self._is_watching = self._is_closed = self._has_given_up = False
        self._timer: asyncio.TimerHandle | None = None
        self._stalled_at: float | None = None
        self._poll_s = _POLL_INTERVALS_S[0]
        self._suspension.on_reply = self._on_reply

    def use_running_loop(self) -> bool:
        """Moves to the running event loop, unless the earlier one is still open. Returns whether it is there.

        A sync function gets a new loop each time that it calls `asyncio.run`.
        """
        if (loop := asyncio.get_running_loop()) is not self._loop and self._loop.is_closed():
            self._loop, self._is_watching, self._timer = loop, False, None
        return loop is self._loop

    async def run(self, method: Callable[[], T], origin: CallOrigin) -> T:
        """Runs a blocking wait method of `ctx` on the event loop. It awaits where it would block."""
        self._running += 1
        try:
            with calling_task.on_behalf_of(origin):
                return await run_on_loop(method)
        finally:
            self._running -= 1
            self._watch()

    async def outcome_within_run(self, call: Call) -> None:
        """Does what `outcome` does, for a method that `run` is running."""
        self._running -= 1
        try:
            await self.outcome(call)
        finally:
            self._running += 1

    def on_new(self, call: Call) -> None:
        """Notes that a call's command has been queued. It is sent once the tasks have come to rest."""
        if self._first_new is None and self._record.expected and not call.is_unordered:
            self._first_new = call, calling_task.user_line()
        self._watch()

    async def outcome(self, call: Call) -> None:
        """Waits until the call has its outcome, and until it is this call's turn to return."""
        name, record = call.name, self._record
        has_outcome = call.kind == "checkpoint" or record.outcome_of(name) is not None
        if call.kind == "checkpoint" and self._is_closed:
            return
        is_ordered = name in self._ordered_names or CANCELLED_PREFIX + name in record.answers
        if has_outcome and not (is_ordered or self._has_timers or self._is_concurrent(call)):
            return
        waiter = _Waiter(OutcomeFuture(loop=self._loop), call, calling_task.caller().flow, steady())
        self._waiters[name] = waiter
        if has_outcome:
            self._mark_ready(name)
        self._watch()
        try:
            await waiter.future
        except asyncio.CancelledError:
            if not (self._is_closed or self._state.wait or self._state.fatal_error or self._state.cancelled):
                self._cancel(waiter)
            raise
        finally:
            self._waiters.pop(name, None)

    def is_caller_alone(self) -> bool:
        """Returns whether all the function's other tasks only wait for the running one, or for each other."""
        activity = self._activity
        if (
            self._waiters
            or self._running
            or self._is_watching
            or self._state.in_flight
            or self._suspension.open
        ):
            return False
        return activity.tasks == len(activity.begun) and not activity.others_await_outside()

    async def catch_up(self, pauses: Iterator[float]) -> None:
        """Pauses a new call while the other tasks replay theirs. It stops early if none of them can go on."""
        idle_pauses, self._catching_up = 0, self._catching_up + 1
        is_watched = isinstance(self._state.main_flow, asyncio.Task)
        try:
            for pause_s in pauses:
                await asyncio.sleep(pause_s)
                is_idle = not self._waiters and self._activity.count_outside() <= self._catching_up
                idle_pauses = idle_pauses + 1 if is_idle and is_watched else 0
                if idle_pauses >= _IDLE_PAUSES:
                    return
        finally:
            self._catching_up -= 1

    async def close(self, *, has_returned: bool) -> None:
        """Ends the function's waits, and sends what it has left unsent if it has returned.

        A function that has failed leaves its calls as they are, for its retry or for the run's undo.
        """
        state, suspension = self._state, self._suspension
        self._is_closed = True
        if suspension.waiting is not None:
            await asyncio.to_thread(suspension.interrupt().wait)
        if has_returned and state.wait is None and state.fatal_error is None:
            for name, waiter in self._waiters.items():
                if waiter.call.kind not in ("step", "checkpoint"):
                    suspension.cancel(name)
            with suppress(StoredDataMismatch):
                self._check_new_calls()
                suspension.send()
        self._set_timer(None)
        for waiter in self._waiters.values():
            waiter.future.cancel()

    # Waiting for the tasks to come to rest

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_soon(self._look, self._activity.steps, 0, 0)

    def _look(self, steps: int, quiet_turns: int, turns: int) -> None:
        activity = self._activity
        quiet_turns = quiet_turns + 1 if activity.steps == steps else 0
        is_alone = activity.tasks <= 1 and len(self._waiters) == 1 and not activity.unexplained
        # A task that has just ended may have left a callback that cancels the other.
        is_alone &= activity.is_awaiting_outcome or not activity.steps
        if not (is_alone or self._running or quiet_turns >= _QUIET_TURNS or turns >= _MAX_TURNS):
            self._loop.call_soon(self._look, activity.steps, quiet_turns, turns + 1)
            return
        self._is_watching = False
        if not (self._running or self._is_closed):
            with suppress(StoredDataMismatch):
                self._act()
        if (self._state.wait or self._state.fatal_error) and not self._is_closed:
            self._end_pass()

    def _set_timer(self, delay_s: float | None, callback: Callable[[], object] | None = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if delay_s is None else self._loop.call_later(delay_s, callback or self._watch)

    def _is_concurrent(self, call: Call) -> bool:
        return (
            self._activity.tasks > 1 or not call.is_main or len(self._waiters) > (call.name in self._waiters)
        )

    # What to do at rest

    def _act(self) -> None:
        state, suspension = self._state, self._suspension
        # This is read first, so that a wait which is over has left its reply before the replies are read.
        is_waiting = suspension.waiting is not None
        self._take_replies()
        if state.wait or state.fatal_error or self._deliver_next():
            return
        if is_waiting:
            if suspension.unsent:
                suspension.interrupt()
        elif (self._waiters or suspension.unsent) and not (
            self._first_new and self._record.expected and self._may_catch_up()
        ):
            self._check_new_calls()
            self._send()

    def _deliver_next(self) -> bool:
        """Delivers one outcome, or waits until it may. Returns False if none is left to deliver."""
        answers = self._record.answers
        while (entry := answers.get(f"{ORDER_PREFIX}{self._ordered + 1}")) is not None:
            name = entry.value.removeprefix(CANCELLED_PREFIX)
            if (waiter := self._waiters.get(name)) and waiter.is_ready:
                self._ordered += 1
                return self._deliver(waiter)
            if waiter and CANCELLED_PREFIX + name in answers:
                return self._await_cancel(waiter)
            if name not in self._cancelled and name not in self._record.skipped:
                if self._may_catch_up():
                    return True
                if unordered := next(filter(self._is_unordered, self._waiters.values()), None):
                    return self._deliver(unordered)
            self._ordered += 1
        while self._ready:
            if (waiter := self._waiters.get(heappop(self._ready)[2])) and not waiter.future.done():
                if self._is_concurrent(waiter.call):
                    self._store_order(waiter.call.name)
                return self._deliver(waiter)
        return False

    def _is_unordered(self, waiter: _Waiter) -> bool:
        return waiter.is_ready and waiter.call.name not in self._ordered_names

    def _deliver(self, waiter: _Waiter) -> bool:
        self._stalled_at, self._poll_s, waiter.is_ready = None, _POLL_INTERVALS_S[0], False
        if not waiter.future.done():
            waiter.future.set_result(None)
        self._watch()
        return True

    def _store_order(self, name: str) -> None:
        self._ordered += 1
        self._record.add_own_answer(f"{ORDER_PREFIX}{self._ordered}", name)

    def _may_catch_up(self) -> bool:
        """Returns whether a task may yet reach a recorded call, in which case this looks again shortly."""
        self._stalled_at = self._stalled_at or steady()
        limit_s = _CATCH_UP_S if self._record.expected else _OPTIONAL_CATCH_UP_S
        self._has_given_up |= steady() - self._stalled_at > limit_s
        # Nothing watches the tasks of a loop that a sync function runs, so they may not be at rest.
        is_unwatched = bool(self._record.expected) and not isinstance(self._state.main_flow, asyncio.Task)
        if self._has_given_up or not (
            is_unwatched or self._has_work_in_flight() or self._activity.awaits_outside()
        ):
            return False
        self._set_timer(_POLL_INTERVALS_S[0])
        return True

    def _await_cancel(self, waiter: _Waiter) -> bool:
        """Waits for the function to cancel a call again, as something outside made an earlier pass do."""
        after_s = self._record.answers[CANCELLED_PREFIX + waiter.call.name].value
        if (left_s := waiter.began_at + after_s + 1 - steady()) > 0:
            self._set_timer(left_s)
        elif not waiter.future.done():
            self._cancelled.add(waiter.call.name)
            waiter.future.set_exception(CutShort())
            self._watch()
        return True

    def _cancel(self, waiter: _Waiter) -> None:
        name, record = waiter.call.name, self._record
        self._cancelled.add(name)
        is_new = waiter.call.kind != "checkpoint" and CANCELLED_PREFIX + name not in record.answers
        if is_new and self._suspension.cancel(name):
            record.add_own_answer(CANCELLED_PREFIX + name, round(steady() - waiter.began_at, 3))
            if f"{ORDER_PREFIX}{self._ordered + 1}" not in record.answers:
                self._store_order(CANCELLED_PREFIX + name)
        elif is_new:
            record.withdrawn.add(name)
        self._watch()

    def _check_new_calls(self) -> None:
        first_new, self._first_new, self._stalled_at = self._first_new, None, None
        if first_new and self._suspension.unsent:
            self._record.check_all_repeated(f"has {first_new[0].describe()}", first_new[1])

    def _has_work_in_flight(self) -> bool:
        """Returns whether a checkpoint or a write is under way, apart from those that await an outcome."""
        if not self._state.in_flight:
            return False
        waiting = {
            call
            for waiter in self._waiters.values()
            for call in waiter.call.outwards()
            if call is not waiter.call
        }
        return len(self._state.in_flight) > sum(call.outer is not None for call in waiting)

    def _send(self) -> None:
        """Sends the function's new commands, and has it wait for its next outcome."""
        state, suspension, activity = self._state, self._suspension, self._activity
        if not self._waiters:
            suspension.send()
            return
        self._refuse_timeouts()
        if state.fatal_error is not None:
            return
        # A step that only waits is suspended whatever its other tasks are doing, and does that again later.
        is_patient = state.is_workflow or any(suspension.open.values())
        is_busy = self._has_work_in_flight() or (is_patient and activity.awaits_outside())
        wait, only = suspension.wait_for_outcomes(), next(iter(self._waiters))
        if len(self._waiters) == 1 and not is_busy:
            command = suspension.unsent.get(only)
            if type(command) is BeginWait and (activity.tasks <= 1 or not suspension.may_stay_alive(command)):
                # The function's own task can do the waiting, which takes fewer events.
                del suspension.unsent[only], suspension.open[only]
                wait = replace(command, is_concurrent=False, fence=state.claim.fence)
        if is_busy:
            suspension.begin(wait, self._on_over, is_busy=True)
            self._set_timer(self._poll_s, suspension.interrupt)
            self._poll_s = min(self._poll_s * 2, _POLL_INTERVALS_S[1])
        elif suspension.may_stay_alive(wait) and not (
            activity.awaits_outside() or has_asyncio_timeout(state.main_flow)
        ):
            exchange = suspension.begin(wait, self._on_over)
            self._set_timer(MAX_PAUSE_S, lambda: self._expire(exchange))
        else:
            suspension.end_pass(wait)

    def _refuse_timeouts(self) -> None:
        """Fails a new call or wait that relies on a timeout which is not durable, as a step's own is not."""
        main = self._state.main_flow
        covers_all = bool(self._suspension.unsent) and has_asyncio_timeout(main)
        for name, command in self._suspension.unsent.items():
            waiter = self._waiters.get(name)
            if type(command) is BeginWait and (command.seconds is not None or command.kind == "undo"):
                continue
            if waiter and (covers_all or (waiter.flow is not main and has_asyncio_timeout(waiter.flow))):
                what = "wait" if type(command) is BeginWait else "called step"
                self._state.fatal_error = misuse(
                    f"An asyncio timeout cannot end {waiter.call.describe()}, since the step does not run "
                    f"while it waits. Give the {what} itself a timeout=, or use a workflow."
                )

    def _expire(self, exchange: Exchange) -> None:
        self._state.services.config.paused.end(self._state.claim, exchange)
        if self._suspension.waiting is exchange:
            self._set_timer(MAX_PAUSE_S, lambda: self._expire(exchange))

    def _end_pass(self) -> None:
        """Makes the function exit, since its task waits without it or it has departed from its record."""
        state, self._is_closed = self._state, True
        self._set_timer(None)
        is_main_waiting = False
        for waiter in self._waiters.values():
            if waiter.call.is_main and not waiter.future.done():
                waiter.future.set_exception(state.fatal_error or Suspended())
                is_main_waiting = True
            else:
                waiter.future.cancel()
        if self._waiters and not is_main_waiting and isinstance(state.main_flow, asyncio.Task):
            state.main_flow.cancel()

    # Replies, which come in any thread

    def _on_over(self) -> None:
        # A loop that has been closed has no function left to wake.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._after_wait)

    def _on_reply(self, reply: Reply) -> None:
        self._replies.append(reply)
        if self._suspension.waiting is None:
            self._on_over()

    def _after_wait(self) -> None:
        if self._suspension.waiting is None:
            self._set_timer(None)
        self._watch()

    def _take_replies(self) -> None:
        while self._replies:
            reply = self._replies.popleft()
            self._ordered_names.update(each.value for key, each in reply.answers.items() if _is_order(key))
            for name in reply.outcomes:
                self._positions.setdefault(name, len(self._positions))
            for name in (*reply.outcomes, *reply.calls):
                if name in self._waiters and self._record.outcome_of(name):
                    self._mark_ready(name)

    def _mark_ready(self, name: str) -> None:
        waiter = self._waiters[name]
        if not (waiter.is_ready or CANCELLED_PREFIX + name in self._record.answers):
            waiter.is_ready = True
            heappush(self._ready, (self._positions.get(name, -1), next(self._serials), name))


def _is_order(key: str) -> bool:
    return key.startswith(ORDER_PREFIX)
