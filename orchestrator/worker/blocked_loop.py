"""Keeps an async step that blocks the event loop from costing its neighbours their time or attempts."""

import logging
from collections.abc import Callable

from orchestrator.clock import steady
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.observability import logs
from orchestrator.rules.commands import DeferTask, MoveTimeout, ReleaseTask, Report
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.event_loop import EventLoop, Loop
from orchestrator.worker.loop_stalls import LOOK_EVERY_S, Stall
from orchestrator.worker.poller import Poller
from orchestrator.worker.settings import Settings

logger = logging.getLogger("orchestrator")

# A neighbour's timeout is moved only when it is this near, so that most stalls write nothing.
_NEAR_S = 3.0
# An attempt that has begun waits a lease for its loop, and at least this long.
_LEAST_PATIENCE_S = 5.0
_MAX_DOUBLINGS = 10
# The worker sleeps briefly for this long after each async attempt begins, so that few have to wake it.
_WATCH_S = 1.0
# After this long behind a hung attempt, timeouts run again. Else one that cannot be moved would never end.
_HOPELESS_S = 60.0


class BlockedLoopGuard:
    """Belongs to the worker's own thread. `may_move`: the application gives its steps no clients."""

    def __init__(
        self, settings: Settings, slots: Poller, loop: EventLoop, nudge: Callable[[], None], *, may_move: bool
    ) -> None:
        self._settings = settings
        self._slots = slots
        self._loop = loop
        self._nudge = nudge
        self._may_move = may_move
        self._patience_s = max(settings.lease_s, _LEAST_PATIENCE_S)
        self._stalls: dict[Loop, Stall] = {}
        self._look_at = self._watch_until = 0.0

    def pause_s(self, longest_s: float) -> float:
        """How long the worker may sleep before it calls `protect` again."""
        is_watching = (
            self._stalls or steady() < self._watch_until or (self._slots.held and self._loop.is_used)
        )
        return min(longest_s, LOOK_EVERY_S) if is_watching else longest_s

    def watch(self) -> None:
        """Called from any thread when an attempt has gone to the loop. It ends the worker's longer sleep."""
        now, until = steady(), self._watch_until
        self._watch_until = now + _WATCH_S
        if now >= until:
            self._nudge()

    def protect(self, *, is_leaving: bool) -> None:
        """`is_leaving`: the worker is replacing itself, so nothing should wait for a blocked loop."""
        if not self._loop.is_used or steady() < self._look_at:
            return
        self._look_at = steady() + LOOK_EVERY_S / 2
        held = [(grant, attempt) for grant, attempt in list(self._slots.held.items()) if attempt.loop]
        loops = {attempt.loop for _, attempt in held if attempt.loop}
        loops.update(loop for loop, stall in self._stalls.items() if stall.is_pending)
        self._stalls = {loop: self._stalls.get(loop) or Stall(loop) for loop in loops}
        for stall in self._stalls.values():
            was_blocked = stall.is_blocked
            stall.look()
            if stall.is_blocked and not was_blocked:
                self._on_blocked(stall)
        self._admit(self._stalls.get(self._loop.current))
        for grant, attempt in held:
            found = self._stalls.get(attempt.loop) if attempt.loop else None
            if found and (report := self._spare(grant, attempt, found, is_leaving)):
                self._slots.incoming.append((grant, report))
                if isinstance(report, DeferTask):
                    attempt.abandon()
                self._nudge()

    def _on_blocked(self, stall: Stall) -> None:
        fields, stack = logs.fields_of(stall.holder), stall.stack()
        has_moved = stall.loop is not self._loop.current or (self._may_move and self._loop.move())
        logger.warning(
            "%s has blocked the event loop of worker %r for %.1f s. %s Use a sync step or asyncio.to_thread "
            "for this call:\n%s",
            *(_culprit(stall), self._settings.name, stall.length_s),
            "Other async steps go to a new loop."
            if has_moved
            else "Clients may be bound to that loop, so other async steps wait or go to other workers.",
            stack,
            extra=fields,
        )

    def _admit(self, stall: Stall | None) -> None:
        """Tells the slots whether async steps may be claimed, and whether that is worth waiting for."""
        slots, is_blocked = self._slots, stall is not None and stall.is_blocked
        slots.waits_for_loop &= is_blocked
        slots.loop_is_hung = stall is not None and self._is_hung(stall, self._patience_s)
        was_blocked, slots.loop_is_blocked = slots.loop_is_blocked, is_blocked
        slots.blocked_by = _culprit(stall) if stall and is_blocked else None
        if was_blocked and not is_blocked:
            slots.doubt_emptiness()

    def _is_hung(self, stall: Stall, after_s: float) -> bool:
        hung = self._slots.hung.values()
        return stall.length_s > after_s and any(attempt.ctx is stall.holder for attempt in hung)

    def _spare(
        self, grant: ClaimedTask, attempt: RunningAttempt, stall: Stall, is_leaving: bool
    ) -> Report | None:
        task, timing = grant.task, attempt.timing
        if attempt.is_given_up:
            return None
        is_held_up = stall.lost_s > 0 and attempt.ctx is not stall.holder
        is_counted = is_held_up and not self._is_hung(stall, _HOPELESS_S)
        if is_counted:
            timing.held_up_s += stall.lost_s
            timing.held_up_at = steady()
        elif stall.is_blocked and not is_held_up:
            timing.has_blocked = True
        if is_held_up and stall.is_blocked:
            if attempt.withdraw():
                return ReleaseTask(task.id, grant.fence)
            # It doubles, or frequent blocks would never let a long step finish.
            patience_s = self._patience_s * 2 ** min(task.deferrals, _MAX_DOUBLINGS)
            if (is_leaving or stall.holder_s > patience_s) and grant.may_run_again and attempt.is_on_loop:
                return DeferTask(task.id, grant.fence, 0, interrupted=True)
        if timing.move(_NEAR_S, is_held_up=is_counted):
            return MoveTimeout(task.id, grant.fence, timing.left_s)
        return None


def _culprit(stall: Stall) -> str:
    if stall.holder is None:
        return "Code outside any step"
    fields = logs.fields_of(stall.holder)
    return f"Step {fields['step']!r} of run {fields['run_id']!r}"
