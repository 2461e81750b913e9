"""Lets a task that may be what kills its workers have its last attempt alone in the process.

Each crash costs every task in the process an attempt, so a killer's neighbours would run out with it.
"""

import os
import threading
from collections.abc import Collection

from orchestrator.clock import steady
from orchestrator.engine.claimed_task import Admission, ClaimedTask
from orchestrator.rules.failures import has_attempts

_LEAST_PATIENCE_S = 10.0


class IsolationGate:
    """The workers of one process."""

    def __init__(self) -> None:
        self.empty()

    def empty(self) -> None:
        self.lock = threading.Lock()
        self.seats: tuple[IsolationTicket, ...] = ()
        # The worker that has such a task, or waits to. No other claims meanwhile.
        self.taker: IsolationTicket | None = None

    def claims(self) -> list[ClaimedTask]:
        # Copies, since other threads change them.
        return [grant for seat in self.seats for grant in list(seat.held)]


class IsolationTicket:
    """One worker's part in it. `held` has the worker's claims."""

    def __init__(self, room: IsolationGate, held: Collection[ClaimedTask], lease_s: float) -> None:
        # Its transaction may have won claims that are not in `held` yet.
        self.is_claiming = False
        self.held = held
        self._room = room
        self._patience_s = max(lease_s, _LEAST_PATIENCE_S)
        self._since = 0.0
        self._has_asked = False
        self._alone: ClaimedTask | None = None
        self._in_the_way: set[ClaimedTask] = set()
        self._waits_in_vain = 0

    @property
    def may_claim(self) -> bool:
        taker = self._room.taker
        return taker is None or (taker is self and self._alone not in self.held)

    def enter(self) -> None:
        with self._room.lock:
            self._room.seats += (self,)

    def leave(self) -> None:
        with self._room.lock:
            self._room.seats = tuple(seat for seat in self._room.seats if seat is not self)
        self._give_way()

    def admits(self, won: list[ClaimedTask]) -> Admission:
        """What to do about such a task, in a transaction that has `won` these so far.

        A step may run for hours. So in the end the task runs beside those that can afford to lose an attempt.
        If one cannot, other work goes on until that ends, and the next wait is twice as long.
        """
        room = self._room
        if not self._in_the_way.isdisjoint([*won, *room.claims()]):
            return "pass"
        self._in_the_way.clear()
        with room.lock:
            if room.taker not in (None, self):
                return "wait"
            if room.taker is None or self._alone is not None:
                room.taker, self._since, self._alone = self, steady(), None
        self._has_asked = True
        if any(seat.is_claiming for seat in room.seats if seat is not self):
            return "wait"
        running = [*won, *room.claims()]
        if running and steady() - self._since < self._patience_s * 2**self._waits_in_vain:
            return "wait"
        self._in_the_way = {grant for grant in running if not has_attempts(grant.task)}
        self._waits_in_vain = self._waits_in_vain + 1 if self._in_the_way else 0
        self._has_asked = not self._in_the_way
        return "pass" if self._in_the_way else "now"

    def took(self, grants: list[ClaimedTask]) -> None:
        """After each commit, once its claims are in `held`."""
        if self._room.taker is self:
            self._alone = next((grant for grant in grants if grant.is_alone), self._alone)
            if not (self._has_asked or self._alone in self.held):
                self._give_way()
        self.is_claiming = self._has_asked = False

    def _give_way(self) -> None:
        if self._room.taker is self:
            self._room.taker = self._alone = None


PROCESS = IsolationGate()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS.empty)
