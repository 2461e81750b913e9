"""One connection, for one thread at a time, that is made again when it is lost or stops answering."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg

from orchestrator import deadlines
from orchestrator.clock import steady
from orchestrator.errors import StoreError, Unanswered, Unreachable
from orchestrator.store.postgres import backends, errors, pipeline
from orchestrator.store.postgres.backends import Backend
from orchestrator.store.postgres.connect import Connector
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.pipeline import Silent
from orchestrator.store.postgres.server_check import ServerCheck

T = TypeVar("T")

logger = logging.getLogger("orchestrator")

# How long a call waits for a server that has gone away.
RECONNECT_S = 5.0
RETRY_S = 0.1
# After a silence, the next try may take twice as long, or this many times if the server was still working.
_FOR_SLOW_WORK = 12
_LONGEST_ANSWER_S = 3_600
# A call gives up after losing this many connections, even though the server grants new ones.
_MAX_LOSSES = 5


class StillCommitting(psycopg.OperationalError):
    """An earlier commit has not ended. Each further one would wait too, and hold a server process."""

    def __init__(self, found: Backend) -> None:
        super().__init__(
            f"a commit waits for {'a synchronous standby' if found.awaits_standby else 'its disk'}"
        )


class _Tries:
    """How one call has fared so far."""

    def __init__(self, away_since: float | None) -> None:
        self.are_over = False
        # The connection may have been closed long ago, so even a caller who is out of time gets a new one.
        self.is_first_closed_connection = False
        self._away_since = away_since
        self._connections_lost = 0
        self._answer_s = pipeline.ANSWER_S
        self._was_silent = False

    def note(self, error: psycopg.Error, *, had_connection: bool) -> None:
        if had_connection:
            self._connections_lost += 1
            self._away_since, self._was_silent = steady(), isinstance(error, Silent)
            self.are_over = self._connections_lost >= _MAX_LOSSES
        else:
            self._away_since = self._away_since or steady()
            self.are_over = steady() - self._away_since >= RECONNECT_S
        self.is_first_closed_connection = (
            had_connection and self._connections_lost == 1 and not self._was_silent
        )

    def next_answer_s(self, *, was_slow: bool) -> float:
        if self._was_silent:
            self._answer_s = min(self._answer_s * (_FOR_SLOW_WORK if was_slow else 2), _LONGEST_ANSWER_S)
        return self._answer_s


class ReconnectingConnection:
    """Runs calls on one connection, and replaces it when it is lost. Unless `kept`, each call closes it."""

    def __init__(self, server: ServerCheck, name: str, *, kept: bool = True) -> None:
        self._is_kept = kept
        self._lock = threading.Lock()
        # How many connections were made, and how many were lost since the server last answered.
        self.made = 0
        self.losses = 0
        # When, by the steady clock, the first of those was lost.
        self.lost_at: float | None = None
        self._server = server
        self._name = name
        self._connection: PipelinedConnection | None = None
        self._connecting = Connector(server.dialer.dial)
        self._connected_at = 0.0
        # The key of a transaction whose connection was lost, and which the server may still have open.
        self._abandoned: int | None = None
        # Whether the server was still working on that transaction when it was ended.
        self._was_slow = False
        # When a call last gave up, and why.
        self._gave_up: tuple[float, psycopg.Error] | None = None

    def run(self, attempt: Callable[[PipelinedConnection], T], deadline: float | None = None) -> T:
        """Calls `attempt` with the connection, and again with a new one if that is lost."""
        began = steady()
        wait_s = -1 if deadline is None else deadlines.shortened(threading.TIMEOUT_MAX, deadline)
        if not self._lock.acquire(timeout=wait_s):
            raise Unanswered(f"The database {self._name} has not answered in time.")
        try:
            if self._gave_up and self._gave_up[0] > began:
                # Those who queued behind that call do not each wait in turn.
                raise errors.explain(self._gave_up[1], self._name, Unreachable)
            return self._persist(attempt, deadline)
        finally:
            if not self._is_kept:
                self._drop()
            self._lock.release()

    def get(self, deadline: float | None = None) -> PipelinedConnection:
        """Gives the connection, or a new one if it is broken or another has since stopped answering."""
        current = self._connection
        if current is None or current.wire.is_broken or self._connected_at < self._server.watchdog.silent_at:
            self._drop()
            self._connected_at = steady()
            self._connection = current = self._server.meet(self._connecting.connect(deadline), deadline)
            self.made += 1
        current.wire.answer_s, current.wire.deadline = pipeline.ANSWER_S, deadline
        return current

    def end_abandoned(self, connection: PipelinedConnection) -> Backend:
        """Ends the transaction of a lost connection, unless it is committing. Gives its state before."""
        if self._abandoned is None:
            return Backend("over")
        found = backends.find(connection.wire, self._abandoned)
        if found.state == "over":
            self._abandoned = None
        elif found.state != "committing":
            self._was_slow |= found.state == "working"
            backends.end(connection.wire, self._abandoned)
        return found

    def note_loss(self, error: psycopg.Error) -> None:
        if not isinstance(error, StillCommitting):
            self.losses += self._connection is not None
            if isinstance(error, Silent):
                self._server.watchdog.silent_at = steady()
            self._drop()
        if self.lost_at is None:
            self.lost_at = steady()
            logger.warning("Connecting to the database %s again: %s.", self._name, errors.cause(error))

    def close(self) -> None:
        with self._lock:
            self._drop()
            self._connecting.close()

    def _drop(self) -> None:
        if (connection := self._connection) is not None:
            connection.wire.close()
            if connection.is_open:
                self._abandoned = connection.key
        self._connection = None

    def _persist(self, attempt: Callable[[PipelinedConnection], T], deadline: float | None) -> T:
        """Retries after a lost connection, but not if the server never answered: its URL may be wrong."""
        tries = _Tries(self.lost_at)
        while True:
            used, lost = None, False
            try:
                used = self._get_settled(deadline)
                used.wire.answer_s, self._was_slow = tries.next_answer_s(was_slow=self._was_slow), False
                result = attempt(used)
                if self.lost_at is not None:
                    logger.info("The database %s answers again.", self._name)
                return result
            except psycopg.Error as error:
                if self._server.facts is not None and not errors.is_contention(error):
                    lost = used is None or used.wire.is_broken or errors.is_loss(error)
                if not lost:
                    kind = Unanswered if deadlines.has_passed(deadline) else StoreError
                    raise errors.explain(error, self._name, kind) from error
                # The lookup of a lost commit has noted it, and has made a new connection.
                if used is None or used is self._connection:
                    self.note_loss(error)
                tries.note(error, had_connection=used is not None)
                if deadlines.has_passed(deadline) and not tries.is_first_closed_connection:
                    raise errors.explain(error, self._name, Unanswered) from error
                if not tries.is_first_closed_connection:
                    time.sleep(RETRY_S)
                if tries.are_over:
                    self._gave_up = steady(), error
                    raise errors.explain(error, self._name, Unreachable) from error
            finally:
                if not lost:
                    self.losses, self.lost_at = 0, None

    def _get_settled(self, deadline: float | None) -> PipelinedConnection:
        """Gives the connection, once the transaction that its predecessor left has been dealt with."""
        connection = self.get(deadline)
        if (found := self.end_abandoned(connection)).state == "committing":
            raise StillCommitting(found)
        self._abandoned = None
        return connection
