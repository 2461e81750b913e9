"""This module isolates a task that is suspected of crashing workers: its last attempt runs alone.

A crash costs every task in the process one attempt. Without isolation, the tasks that run beside a crashing
task would use up their attempts together with it.
"""

import os
import threading
from collections.abc import Collection

from orchestrator.clock import steady
from orchestrator.rules.failures import has_attempts
from orchestrator.scheduling.claim import Admission, ClaimedTask

# A suspect task waits one lease for the process to become idle, and at least this long.
_MIN_WAIT_S = 10.0


class IsolationGate:
    """An `IsolationGate` stops a process from claiming tasks while a task suspected of crashes runs alone."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.tickets: tuple[IsolationTicket, ...] = ()
        # The ticket of the worker that runs a suspect task, or is waiting to.
        self.owner: IsolationTicket | None = None

    def claims(self) -> list[ClaimedTask]:
        """Returns the claims of all the workers in the process."""
        # Each worker's claims are copied, because other threads change them.
        return [claim for ticket in self.tickets for claim in list(ticket.claims)]


class IsolationTicket:
    """An `IsolationTicket` decides when one worker may claim a task suspected of crashing workers."""

    def __init__(self, gate: IsolationGate, claims: Collection[ClaimedTask], lease_s: float) -> None:
        # A live view of the worker's claims.
        self.claims = claims
        # The worker's current transaction may have won claims that are not in `claims` yet.
        self.is_claiming = False
        self._gate = gate
        self._wait_s = max(lease_s, _MIN_WAIT_S)
        self._waiting_since = 0.0
        # The worker's current transaction has found a suspect task, and needs the gate for it.
        self._needs_gate = False
        self._suspect: ClaimedTask | None = None
        # The tasks on their last attempt that still ran when the latest wait for an idle process timed out.
        self._blockers: set[ClaimedTask] = set()
        # How many waits in a row have timed out with such tasks running. Each one doubles the next wait.
        self._failed_waits = 0

    @property
    def may_claim(self) -> bool:
        """Whether this worker may claim tasks now, or must let a task suspected of crashes run alone."""
        owner = self._gate.owner
        return owner is None or (owner is self and self._suspect not in self.claims)

    def register(self) -> None:
        with self._gate.lock:
            self._gate.tickets += (self,)

    def unregister(self) -> None:
        with self._gate.lock:
            self._gate.tickets = tuple(ticket for ticket in self._gate.tickets if ticket is not self)
        self._release_gate()

    def admit_suspect(self, won: list[ClaimedTask]) -> Admission:
        """Decides whether to claim a task suspected of crashes now, wait for an idle process, or skip it.

        `won` has the claims that the current transaction has made so far. A step may run for hours, so after
        a limited wait the suspect runs beside other tasks, provided that each has an attempt to spare. If one
        has none, other work continues until that task ends, and the next wait is twice as long.
        """
        gate = self._gate
        if not self._blockers.isdisjoint([*won, *gate.claims()]):
            return "pass"
        self._blockers.clear()
        with gate.lock:
            if gate.owner not in (None, self):
                return "wait"
            if gate.owner is None or self._suspect is not None:
                gate.owner, self._waiting_since, self._suspect = self, steady(), None
        self._needs_gate = True
        if any(ticket.is_claiming for ticket in gate.tickets if ticket is not self):
            return "wait"
        running = [*won, *gate.claims()]
        if running and steady() - self._waiting_since < self._wait_s * 2**self._failed_waits:
            return "wait"
        self._blockers = {claim for claim in running if not has_attempts(claim.task)}
        self._failed_waits = self._failed_waits + 1 if self._blockers else 0
        self._needs_gate = not self._blockers
        return "pass" if self._blockers else "now"

    def on_owner_commit(self, won: list[ClaimedTask]) -> None:
        """Lets the process claim tasks again, unless a task suspected of crashes is running or waiting to.

        The worker that paused the claiming calls this after each of its transactions, once the claims that it
        has just made (`won`) are in `claims`.
        """
        self._suspect = next((claim for claim in won if claim.is_alone), self._suspect)
        if not (self._needs_gate or self._suspect in self.claims):
            self._release_gate()
        self._needs_gate = False

    def _release_gate(self) -> None:
        if self._gate.owner is self:
            self._gate.owner = self._suspect = None


# The gate that the workers of this process share.
PROCESS = IsolationGate()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS.reset)
